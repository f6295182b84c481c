"""Running cancellable tasks on local threads or on a Dask cluster, through one interface.

A task is a function without arguments. It runs in a cancellation scope, and may use `acquire_worker` for work that must
be killable. Closing the executor cancels its tasks and kills their workers, wherever they run.
"""

import logging
import math
import threading
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Self

import cloudpickle

from svmqp.utils.errors import InputError
from svmqp.utils.parallel import threads
from svmqp.utils.parallel.deadline import Deadline
from svmqp.utils.parallel.workers import Worker, WorkerPool
from svmqp.utils.warning_filters import ignore_warnings

_CONNECT_TIMEOUT_SECONDS = 10
_POLL_SECONDS = 0.2
"""The interval between checks of the deadline and of the capacity."""


class Executor(ABC):
    """Runs tasks concurrently. Use it as a context manager."""

    def __init__(self) -> None:
        self._group_id = uuid.uuid4().hex

    @abstractmethod
    def get_capacity(self) -> int:
        """Return the number of tasks to keep submitted."""

    @abstractmethod
    def submit(self, task: Callable[[], Any]) -> Future[Any]: ...

    def get_result[Result](self, future: Future[Result]) -> Result:
        """Wait for a task, and return its result or raise its exception."""
        return future.result()

    @abstractmethod
    def close(self) -> None:
        """Cancel the unfinished tasks, and kill their workers."""

    def run_unordered[Key, Result](
        self, tasks: Iterable[tuple[Key, Callable[[], Result]] | None], deadline: Deadline | None = None
    ) -> Iterator[tuple[Key, Result]]:
        """Yield each task's key and result in order of completion, until all are done or `deadline` expires.

        The next task is taken from `tasks` only when there is capacity for it, after the caller has handled the result
        that freed that capacity. An entry of None says that no task is ready until a submitted one has finished.
        """
        keys: dict[Future[Result], Key] = {}
        unsubmitted = iter(tasks)
        while deadline is None or deadline.remaining > 0:
            if len(keys) < self.get_capacity() and (entry := next(unsubmitted, None)):
                key, task = entry
                keys[self.submit(task)] = key
            elif keys:
                for future in wait(keys, _POLL_SECONDS, FIRST_COMPLETED).done:
                    yield keys.pop(future), self.get_result(future)
            else:
                return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LocalExecutor(Executor):
    """Runs up to `task_count` tasks at once on threads of this process."""

    def __init__(self, task_count: int) -> None:
        super().__init__()
        self._task_count = task_count
        self._threads = ThreadPoolExecutor(task_count)

    def get_capacity(self) -> int:
        return self._task_count

    def submit(self, task: Callable[[], Any]) -> Future[Any]:
        return self._threads.submit(_run_task, self._group_id, task)

    def close(self) -> None:
        _cancel_group(self._group_id)
        self._threads.shutdown()


class DaskExecutor(Executor):
    """Runs tasks on the workers of the Dask scheduler at `address`. Tasks carry their data, so no files are shared.

    `recovery_advice` ends the error message when Dask loses a task.
    """

    def __init__(self, address: str, recovery_advice: str = "") -> None:
        super().__init__()
        try:
            from distributed import Client
        except ModuleNotFoundError:
            raise InputError('A scheduler needs Dask: in a clone of svmqp, run pip install ".[dask]".') from None
        try:
            self._client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler answers at {address}: {error}.") from None
        self._executor = self._client.get_executor(pure=False)
        self._recovery_advice = recovery_advice
        if self.count_threads() == 0:
            logging.getLogger("svmqp").warning("Waiting for workers to join the scheduler at %s.", address)

    def count_threads(self) -> int:
        """Return the total thread count of the Dask workers that are connected now."""
        return sum(self._client.nthreads().values())

    def get_capacity(self) -> int:
        """Return twice the thread count, so that each thread has its next task queued."""
        return max(1, 2 * self.count_threads())

    def submit(self, task: Callable[[], Any]) -> Future[Any]:
        # Dask advises scattering large data, but scattered data is lost with its worker.
        with ignore_warnings(message="Sending large graph"):
            return self._executor.submit(_run_pickled_task, self._group_id, cloudpickle.dumps(task))

    def get_result[Result](self, future: Future[Result]) -> Result:
        """Raise ConnectionError if Dask has lost the task."""
        from distributed import KilledWorker

        try:
            return future.result()
        except (CancelledError, KilledWorker) as error:
            lost = "several workers in a row" if isinstance(error, KilledWorker) else "the scheduler"
            raise ConnectionError(f"Dask lost {lost}. {self._recovery_advice}".strip()) from None

    def close(self) -> None:
        with self._client, suppress(OSError):  # the scheduler may be unreachable
            self._executor.shutdown(wait=False)
            self._client.run(_cancel_group, self._group_id, on_error="ignore")


def get_dask_worker_limits() -> tuple[int, float]:
    """Return the thread count and the memory limit in bytes of the Dask worker that runs the current task."""
    from distributed import get_worker

    worker = get_worker()
    return worker.state.nthreads, worker.memory_manager.memory_limit or math.inf


class _TaskGroup:
    """The state of one executor's tasks, in a process that runs them."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self.cancel_callbacks: set[Callable[[], None]] = set()
        self.pool: WorkerPool | None = None
        self.busy_thread_count = 0


_groups: defaultdict[str, _TaskGroup] = defaultdict(_TaskGroup)
_groups_changed = threading.Condition()
"""Guards `_groups` and the attributes of each group."""
_current_group: ContextVar[_TaskGroup] = ContextVar("current_group")


@contextmanager
def acquire_worker(thread_count: int, files: Mapping[str, bytes]) -> Iterator[tuple[Worker, str]]:
    """Yield a worker from the current task's pool, and the directory that holds `files`.

    Waits until `thread_count` cores are free. All tasks of one executor must pass the same arguments.
    """
    group = _current_group.get()
    with _groups_changed:
        _groups_changed.wait_for(lambda: group.is_cancelled or thread_count <= _count_free_cores())
        threads.check_cancelled()
        if group.pool is None:
            for other_group in _groups.values():  # a client that crashed never cancels its group
                if other_group.pool is not None:
                    other_group.pool.close_idle_workers()
            group.pool = WorkerPool(thread_count, files)
        pool = group.pool
        group.busy_thread_count += thread_count
    try:
        with pool.acquire() as worker:
            yield worker, pool.directory
    finally:
        with _groups_changed:
            group.busy_thread_count -= thread_count
            if group.is_cancelled:  # the worker may have started its process after the cancellation
                pool.close()
            _groups_changed.notify_all()


def _count_free_cores() -> int:
    return threads.get_core_count() - sum(group.busy_thread_count for group in _groups.values())


def _run_task[Result](group_id: str, task: Callable[[], Result]) -> Result | None:
    """Return the task's result, or None if its group is cancelled."""
    with threads.cancellation_scope() as cancel:
        with _groups_changed:
            group = _groups[group_id]
            if group.is_cancelled:
                return None
            group.cancel_callbacks.add(cancel)
        token = _current_group.set(group)
        try:
            return task()
        finally:
            _current_group.reset(token)
            with _groups_changed:
                group.cancel_callbacks.remove(cancel)
    return None


def _run_pickled_task(group_id: str, pickled_task: bytes) -> Any:
    """Tasks are sent as bytes, which Dask neither traverses nor tokenizes."""
    return _run_task(group_id, cloudpickle.loads(pickled_task))


def _cancel_group(group_id: str) -> None:
    with _groups_changed:
        group = _groups[group_id]
        group.is_cancelled = True
        for cancel in group.cancel_callbacks:
            cancel()
        if group.pool is not None:
            group.pool.close()
            group.pool = None
        _groups_changed.notify_all()
