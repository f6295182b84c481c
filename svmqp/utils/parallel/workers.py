"""Worker processes that are killed when a call exceeds its timeout, and a pool that reuses them.

A worker is a fresh interpreter rather than a `multiprocessing` child, so it needs no `__main__` guard in the user's
script and can be started from a daemon, such as a Dask worker. Pickles pass only over its private pipes.
"""

import contextlib
import contextvars
import math
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, Self

import cloudpickle
import psutil

from svmqp.utils.parallel import threads, worker_process
from svmqp.utils.parallel.deadline import Deadline

GRACE_SECONDS = 0.7
"""The delay between a timeout and the kill, in which a call that stops by itself can send its last result."""
_POLL_SECONDS = 0.25
"""Waits are this short so that cancellation is noticed. On Windows, Ctrl-C does not interrupt a wait on a queue."""


@dataclass(frozen=True)
class ResetTimeout:
    """A call in a worker yields this to restart its timer with a timeout of `seconds`."""

    seconds: float


class WorkerDiedError(RuntimeError):
    """The worker process ended during a call."""

    def __init__(self, exit_code: int) -> None:
        self.exit_code = exit_code
        super().__init__(f"the worker process ended with {describe_exit_code(exit_code)}")


def describe_exit_code(exit_code: int) -> str:
    """Return "exit code 3" for 3, or "signal SIGKILL" for -9."""
    if -exit_code in signal.Signals:
        return f"signal {signal.Signals(-exit_code).name}"
    return f"exit code {exit_code}"


class Worker:
    """Runs one call at a time in a child process. After a kill or a crash, the next call starts a new process."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = dict(environment or {})
        self._process: subprocess.Popen[bytes] | None = None
        self._restart_timer(math.inf)

    @property
    def elapsed(self) -> float:
        """Seconds since the timer was last restarted, excluding numba's compilation."""
        return (self._compile_start_time or time.monotonic()) - self._start_time

    @property
    def is_running(self) -> bool:
        process = self._process
        return process is not None and process.poll() is None

    def stream[Item](
        self, generator: Callable[..., Iterable[Item]], *args: Any, timeout: float = math.inf
    ) -> Iterator[Item]:
        """Yield the items of `generator(*args)` from the worker, which is killed `GRACE_SECONDS` after `timeout`.

        Raises the generator's own exception, TimeoutError after the kill, or WorkerDiedError.
        """
        threads.check_cancelled()
        self._restart_timer(timeout)
        request = cloudpickle.dumps((generator, args))
        process = self._process
        if process is None or process.poll() is not None:
            process = self._start_process()
        threading.Thread(target=worker_process.send_message, args=(process.stdin, request), daemon=True).start()
        kind: worker_process.ReplyKind = "item"
        try:
            while kind == "item":
                kind, value = self._receive_reply(process)
                if kind == "error":
                    raise value
                if kind == "item":
                    if isinstance(value, ResetTimeout):
                        self._restart_timer(value.seconds)
                    yield value
        finally:
            if kind == "item":  # the call is still running
                self.close()

    def set_suspended(self, is_suspended: bool) -> None:
        """Suspend or resume the process, if there is one. Any thread may call this.

        It has no effect outside Linux, where a suspended worker would outlive a parent that is killed.
        """
        process = self._process
        if sys.platform == "linux" and process is not None and process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                handle = psutil.Process(process.pid)
                if is_suspended:
                    handle.suspend()
                else:
                    handle.resume()

    def close(self) -> None:
        """Kill the process and its descendants. Any thread may call this."""
        if self._process is not None:
            self._kill_process()
            self._process = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_process(self) -> subprocess.Popen[bytes]:
        self.close()
        environment = os.environ | self._environment | {"PYTHONPATH": os.pathsep.join(sys.path)}
        liveness_pipe = os.pipe() if sys.platform == "linux" else ()  # closes when this process exits
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", worker_process.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            pass_fds=liveness_pipe[:1],
        )
        if liveness_pipe:
            _kill_when_closed(liveness_pipe[0], process.pid)
        self._kill_process = weakref.finalize(self, _kill_worker_process, process, os.getpid(), liveness_pipe)
        self._process = process
        self._replies: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        threading.Thread(
            target=worker_process.receive_messages, args=(process.stdout, self._replies.put), daemon=True
        ).start()
        return process

    def _restart_timer(self, timeout: float) -> None:
        self._start_time = time.monotonic()
        self._kill_after_seconds = timeout + GRACE_SECONDS
        self._compile_start_time: float | None = None

    def _receive_reply(self, process: subprocess.Popen[bytes]) -> tuple[worker_process.ReplyKind, Any]:
        while True:
            threads.check_cancelled()
            remaining = math.inf if self._compile_start_time else self._kill_after_seconds - self.elapsed
            try:
                reply = self._replies.get(timeout=min(max(remaining, 0), _POLL_SECONDS))
            except queue.Empty:
                if remaining > _POLL_SECONDS:
                    continue
                raise TimeoutError("the worker ran past its time limit") from None
            if reply is None:
                threads.check_cancelled()
                raise WorkerDiedError(process.wait())
            kind, value = cloudpickle.loads(reply)
            if kind != "compiling":
                return kind, value
            now = time.monotonic()
            self._start_time = now - self.elapsed
            self._compile_start_time = now if value else None


class WorkerPool:
    """Keeps idle workers for reuse, and grows to the number of concurrent callers.

    `thread_count` limits the libraries in each worker. `files` maps relative paths to contents, which are written
    under `directory` for the workers to import.
    """

    def __init__(self, thread_count: int | None = None, files: Mapping[str, bytes] | None = None) -> None:
        self._environment = {} if thread_count is None else threads.build_thread_environment(thread_count)
        self._idle_workers: queue.LifoQueue[Worker] = queue.LifoQueue()  # the last used has the most code loaded
        self._workers: weakref.WeakSet[Worker] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._cleanup = contextlib.ExitStack()
        self.directory = self._cleanup.enter_context(TemporaryDirectory(prefix="svmqp-")) if files else ""
        for name, content in (files or {}).items():
            path = Path(self.directory, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    @contextlib.contextmanager
    def acquire(
        self, warm_up: Callable[[], Iterable[object]] | None = None, timeout: float | None = None
    ) -> Iterator[Worker]:
        """Yield an idle worker or a new one, and release it afterwards.

        A new worker first runs `warm_up`. If that outlasts `timeout`, TimeoutError is raised, and the worker joins the
        pool when it is ready.
        """
        try:
            worker = self._idle_workers.get_nowait()
        except queue.Empty:
            worker = self._create_worker() if warm_up is None else self._wait_for_new_worker(warm_up, timeout)
        try:
            yield worker
        finally:
            if worker.is_running:
                self._idle_workers.put(worker)
            else:
                worker.close()

    def close_idle_workers(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._idle_workers.get_nowait().close()

    def close(self) -> None:
        """Kill every worker, busy or idle, and remove `directory`."""
        with self._lock:
            workers = list(self._workers)
        for worker in workers:
            worker.close()
        self._cleanup.close()

    def _create_worker(self) -> Worker:
        worker = Worker(self._environment)
        with self._lock:
            self._workers.add(worker)
        return worker

    def _wait_for_new_worker(self, warm_up: Callable[[], Iterable[object]], timeout: float | None) -> Worker:
        def add_worker() -> None:
            worker = self._create_worker()
            with contextlib.suppress(Exception):  # the caller's own call meets the same error, and reports it
                list(worker.stream(warm_up))
            self._idle_workers.put(worker)

        threading.Thread(target=add_worker, daemon=True, context=contextvars.Context()).start()
        try:
            return self._idle_workers.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError("no worker started within the time limit") from None


def run_program(arguments: list[str], environment: Mapping[str, str], log: IO[bytes], deadline: Deadline) -> int:
    """Run a program without a shell, and return its exit code. Raise TimeoutError when `deadline` expires.

    Every process that it started is killed before this returns or raises, and on Linux also if this process is killed.
    """
    with contextlib.ExitStack() as cleanup:
        liveness_pipe = os.pipe() if sys.platform == "linux" else ()
        for descriptor in liveness_pipe:
            cleanup.callback(os.close, descriptor)
        process = subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            pass_fds=liveness_pipe[:1],
            start_new_session=True,
        )
        if sys.platform != "win32":
            cleanup.callback(_kill_process_group, process.pid)
        cleanup.callback(_kill_process_tree, process)
        if liveness_pipe:
            _kill_when_closed(liveness_pipe[0], -process.pid)
        # Popen.wait polls if it has a timeout, which would add up to 50 ms to the program's measured time.
        waiter = threading.Thread(target=process.wait, daemon=True)
        waiter.start()
        while waiter.is_alive():
            if (remaining := deadline.remaining) <= 0:
                raise TimeoutError("the program ran past its time limit")
            waiter.join(min(remaining, _POLL_SECONDS))
        return process.returncode


def _kill_when_closed(descriptor: int, owner_id: int) -> None:
    """Make Linux kill a process when the write end of a pipe closes. A negative `owner_id` is a process group.

    `descriptor` is the read end. This needs no cooperation from the process, which may hold the GIL or be suspended.
    """
    import fcntl

    fcntl.fcntl(descriptor, fcntl.F_SETOWN, owner_id)
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)


def _kill_process_group(group_id: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # the group is empty
        os.killpg(group_id, signal.SIGKILL)


def _kill_process_tree(process: subprocess.Popen[bytes]) -> None:
    """Kill a child process and its descendants, and wait for the child."""
    if process.poll() is None:  # after that, the process id may belong to another process
        with contextlib.suppress(psutil.Error):
            for descendant in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    descendant.kill()
        process.kill()
    process.wait()


def _kill_worker_process(process: subprocess.Popen[bytes], parent_id: int, liveness_pipe: tuple[int, ...]) -> None:
    if os.getpid() != parent_id:  # a forked copy of the parent is exiting
        return
    _kill_process_tree(process)
    for descriptor in liveness_pipe:
        os.close(descriptor)
    assert process.stdin is not None
    with contextlib.suppress(OSError):
        process.stdin.close()
