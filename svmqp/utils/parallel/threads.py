"""Thread limits for svmqp and BLAS, cooperative cancellation, and a parallel map."""

import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ContextDecorator, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any

import scipy.linalg  # noqa: F401  # SciPy ships its own BLAS, which must be loaded before it can be controlled
from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

from svmqp.utils import resources

_MIN_PARALLEL_NANOSECONDS = 120_000
"""Nanoseconds of work that repay waking another thread."""
_MAX_CHUNK_NANOSECONDS = 2e7
"""Shorter chunks balance the threads' loads, and keep Ctrl-C responsive."""
_NO_LIMIT = sys.maxsize


class _BlasSetting:
    """Sets some libraries to the lowest thread count that any thread requests."""

    def __init__(self, libraries: list[LibController]) -> None:
        self.libraries = libraries
        self._lock = threading.Lock()
        self._requests_by_thread: dict[int, int] = {}
        self._limit = _NO_LIMIT
        self._user_counts = [0] * len(libraries)
        self._applied_counts = [0] * len(libraries)

    def set_request(self, thread_count: int | None) -> None:
        """Replace the calling thread's request. None withdraws it."""
        with self._lock:
            if thread_count is None:
                del self._requests_by_thread[threading.get_ident()]
            else:
                self._requests_by_thread[threading.get_ident()] = thread_count
            new_limit = min(self._requests_by_thread.values(), default=_NO_LIMIT)
            if new_limit != self._limit:
                self._apply_limit(new_limit)

    def _apply_limit(self, new_limit: int) -> None:
        # threadpoolctl lets one thread control OpenBLAS and ignores the others. Here `_lock` serialises them instead.
        OpenBLASController.clear_controlling_thread(force=True)
        for index, library in enumerate(self.libraries):
            current_count = library.get_num_threads()
            if self._limit == _NO_LIMIT or current_count != self._applied_counts[index]:  # the user set this count
                self._user_counts[index] = current_count
            target_count = self._user_counts[index] if new_limit == _NO_LIMIT else new_limit
            if target_count != current_count:
                library.set_num_threads(target_count)
                current_count = library.get_num_threads() if target_count > 1 else 1  # a library may grant fewer
            self._applied_counts[index] = current_count
        OpenBLASController.clear_controlling_thread()
        self._limit = new_limit


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.requests: list[int] = []
        self.setting: _BlasSetting | None = None


class BlasController:
    """Most builds have one setting for the process. MKL, and OpenBLAS on OpenMP, have one for each thread."""

    def __init__(self, libraries: list[LibController]) -> None:
        self._per_thread_libraries = [library for library in libraries if _has_per_thread_setting(library)]
        self.process_setting = _BlasSetting([library for library in libraries if not _has_per_thread_setting(library)])
        self._thread_state = _ThreadState()

    def add_request(self, thread_count: int) -> None:
        """Request `thread_count` threads. A thread's latest request overrides its earlier ones."""
        requests = self._thread_state.requests
        if not requests and self._per_thread_libraries:
            self._thread_state.setting = _BlasSetting(self._per_thread_libraries)
        requests.append(thread_count)
        if len(requests) == 1 or requests[-2] != thread_count:
            self._set_request(thread_count)

    def remove_request(self, thread_count: int) -> None:
        """Withdraw a request. It need not be the latest, because a generator may be suspended while it has one."""
        requests = self._thread_state.requests
        previous_request = requests[-1]
        del requests[-1 - requests[::-1].index(thread_count)]
        if not requests or requests[-1] != previous_request:
            self._set_request(requests[-1] if requests else None)

    def _set_request(self, thread_count: int | None) -> None:
        self.process_setting.set_request(thread_count)
        if self._thread_state.setting is not None:
            self._thread_state.setting.set_request(thread_count)


def _has_per_thread_setting(library: LibController) -> bool:
    uses_openmp = library.internal_api == "openblas" and library.threading_layer == "openmp"
    return library.internal_api == "mkl" or (uses_openmp and sys.platform != "win32")


blas_controller = BlasController(ThreadpoolController().select(user_api="blas").lib_controllers)

_thread_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)
_scope_errors: ContextVar[tuple[list[BaseException], ...]] = ContextVar("scope_errors", default=())
"""The errors so far in each enclosing parallel map or cancellation scope. Any error cancels the work inside."""
_get_cpu_quota = cache(resources.read_cgroup_cpu_quota)


class Cancelled(BaseException):
    """Unwinds work whose result is no longer needed. Like KeyboardInterrupt, it is not a failure of that work."""


def get_core_count() -> int:
    """Return the number of cores that this process's affinity and its container's CPU quota allow."""
    return math.ceil(min(os.process_cpu_count() or 1, _get_cpu_quota()))


def get_thread_count() -> int:
    """Return the enclosing thread limit, else OMP_NUM_THREADS (which joblib sets), else the number of cores."""
    if thread_limit := _thread_limit.get():
        return thread_limit
    variable = os.environ.get("OMP_NUM_THREADS", "")
    if variable.isdecimal() and int(variable) > 0:
        return int(variable)
    return get_core_count()


def build_thread_environment(thread_count: int) -> dict[str, str]:
    """Return the environment variables that limit a new process's libraries to `thread_count` threads."""
    names = [f"{library}_NUM_THREADS" for library in ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMBA", "RAYON")]
    return dict.fromkeys([*names, "VECLIB_MAXIMUM_THREADS"], str(thread_count))


class _BlasLimit(ContextDecorator):
    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count

    def __enter__(self) -> None:
        blas_controller.add_request(self._thread_count)

    def __exit__(self, *_: object) -> None:
        blas_controller.remove_request(self._thread_count)


serial_blas = _BlasLimit(1)
"""Limits BLAS to one thread. After even one threaded call, its threads spin on cores that a parallel map needs."""


def limit_threads(thread_count: int | None) -> AbstractContextManager[None]:
    """Limit svmqp and BLAS to `thread_count` threads inside the block. None changes nothing."""
    return nullcontext() if thread_count is None else _set_thread_limit(int(thread_count))


@contextmanager
def _set_thread_limit(thread_count: int) -> Iterator[None]:
    token = _thread_limit.set(thread_count)
    try:
        with _BlasLimit(thread_count):
            yield
    finally:
        _thread_limit.reset(token)


def is_cancelled() -> bool:
    """Return whether `check_cancelled` would raise."""
    return any(_scope_errors.get())


def check_cancelled() -> None:
    """Raise Cancelled if an enclosing scope was cancelled or had an error. Long-running work calls this often."""
    if any(_scope_errors.get()):
        raise Cancelled


@contextmanager
def cancellation_scope() -> Iterator[Callable[[], None]]:
    """Yield a function for any thread or signal handler to call, which ends the block at its next `check_cancelled`."""
    requests: list[BaseException] = []
    token = _scope_errors.set((*_scope_errors.get(), requests))
    try:
        yield lambda: requests.append(Cancelled())
    except Cancelled:
        if not requests:
            raise
    finally:
        _scope_errors.reset(token)


@contextmanager
def shield_from_cancellation() -> Iterator[None]:
    """Let a short block finish after a cancellation, so that earlier results are not lost."""
    token = _scope_errors.set(())
    try:
        yield
    finally:
        _scope_errors.reset(token)


def count_chunks(nanoseconds: float) -> int:
    """Return the number of chunks that suits so much estimated work."""
    if nanoseconds < _MIN_PARALLEL_NANOSECONDS:
        return 1
    return 2 * (1 + int(math.sqrt(nanoseconds / 4e6) + nanoseconds / _MAX_CHUNK_NANOSECONDS))


def split_work(size: int, nanoseconds: float, unit: int) -> list[slice]:
    """Split range(size) at multiples of `unit`, into a number of chunks that suits the estimated work."""
    unit_count = -(-size // unit)
    count = min(unit_count, count_chunks(nanoseconds))
    if count <= 1:
        return [slice(0, size)]
    return [slice(k * unit_count // count * unit, (k + 1) * unit_count // count * unit) for k in range(count)]


def map_spans[Result](
    function: Callable[[slice], Result], size: int, nanoseconds: float, unit: int = 1
) -> list[Result]:
    """Apply `function` to the spans of `split_work` in parallel.

    A single span runs directly, without `serial_blas`, which would cost as much as a tiny span.
    """
    spans = split_work(size, nanoseconds, unit)
    return parallel_map(function, spans) if len(spans) > 1 else [function(spans[0])]


def parallel_map[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return [function(item) for item in items], computed on the allowed threads. A nested call runs serially."""
    results: list[Any] = [None] * len(items)
    pending_indices = deque(range(len(items)))  # unlike an iterator, a deque is thread-safe without the GIL

    def process_items() -> None:
        with serial_blas:
            while True:
                try:
                    index = pending_indices.popleft()
                except IndexError:
                    return
                check_cancelled()
                results[index] = function(items[index])

    if len(items) > 1 and (thread_count := min(get_thread_count(), len(items))) > 1:
        _run_on_threads(process_items, thread_count)
    else:
        process_items()
    return results


def _run_on_threads(function: Callable[[], None], thread_count: int) -> None:
    """Run `function` on this thread and on pool threads. All calls have ended when this returns or raises."""
    errors: list[BaseException] = []
    futures: list[Future[None]] = []

    def run_and_record_error() -> None:
        _thread_limit.set(1)
        _scope_errors.set((*_scope_errors.get(), errors))
        try:
            function()
        except BaseException as error:
            errors.append(error)

    def submit_to_pool() -> None:
        try:
            for _ in range(thread_count - 1):
                futures.append(_get_thread_pool(os.getpid()).submit(copy_context().run, run_and_record_error))
        except RuntimeError as error:
            # Python shuts every executor down when the main thread exits. The calling thread then does all the work.
            if not str(error).startswith("cannot schedule new futures"):
                raise

    def wait_for_pool() -> None:
        for future in futures:
            if not future.cancel():
                future.result()

    with serial_blas:
        try:
            submit_to_pool()
            copy_context().run(run_and_record_error)
            wait_for_pool()
        except BaseException as error:  # Ctrl-C, while this thread waits for the others
            errors.append(error)
            wait_for_pool()
    if errors:
        raise next((error for error in errors if isinstance(error, KeyboardInterrupt)), errors[0])


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of a process. A forked child needs its own, because it does not inherit the threads."""
    return ThreadPoolExecutor(max_workers=get_core_count(), thread_name_prefix="svmqp")
