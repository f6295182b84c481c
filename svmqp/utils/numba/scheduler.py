"""Compiling on every core. numba holds one lock while it compiles, so the other cores run worker processes.

When a function is missing from the disk cache, the workers compile its callees and then the functions that usually
follow it, into that cache. They are only an optimisation: this process compiles whatever they have not delivered.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import Context
from functools import cache
from typing import Any

from svmqp.utils.compile_timer import compile_timer
from svmqp.utils.numba.call_graph import CallGraph, CompileUnit, load_call_graph
from svmqp.utils.numba.disk_cache import find_writable_cache_directory
from svmqp.utils.parallel import threads
from svmqp.utils.parallel.workers import Worker
from svmqp.utils.resources import get_available_bytes

_MAX_WORKER_COUNT = 7
"""Every worker imports numba and lowers shared callees, so their number is bounded on a large machine."""
_BYTES_PER_WORKER = 2**30
"""The free memory that each worker requires, which is about twice what it uses."""
_IDLE_TIMEOUT = 10.0
"""The seconds without compiling after which the workers are killed."""


class CompileScheduler:
    """Distributes the units of `graph` over this process and `worker_count` workers, callees first."""

    def __init__(self, graph: CallGraph, worker_count: int) -> None:
        self.graph = graph
        self.worker_count = worker_count
        self._condition = threading.Condition()
        self._queue: list[CompileUnit] = []
        """All units, by decreasing priority."""
        self._started: set[CompileUnit] = set()
        self._finished: set[CompileUnit] = set()
        self._workers: list[Worker] = []
        self._is_suspended = False
        self._idle_timer: threading.Timer | None = None

    def prepare_entry(self, function: Callable[..., Any], argument_types: tuple[Any, ...]) -> None:
        """Return when a worker has compiled this call, or when its callees are done and the caller should compile it.

        The caller must hold numba's compiler lock. While a worker has what it needs, it lowers other functions.
        """
        entry = CompileUnit.from_call(function, argument_types, is_entry=True)
        if entry not in self.graph or not self.worker_count:
            return
        needed = list(dict.fromkeys(self._generate_subtree(entry)))
        units = list(self.graph)
        index = units.index(entry)
        with self._condition:
            # The workers start from the other end than this process, so that it seldom waits for them.
            self._queue = needed[-2::-1] + units[index + 1 :] + units[:index]
            if not self._workers:
                self._start_workers()
            self._condition.notify_all()
        while (unit := self._take_local_unit(entry, needed)) not in (None, entry):
            self._run_unit(unit, CompileUnit.compile)

    def set_compiling(self, is_compiling: bool) -> None:
        """Let the workers run only while this process compiles, so that they never slow down a solver that is timed."""
        with self._condition:
            self._is_suspended = not is_compiling
            for worker in self._workers:
                worker.set_suspended(self._is_suspended)
            if self._idle_timer is not None:
                self._idle_timer.cancel()
            if self._workers and self._is_suspended:
                self._idle_timer = threading.Timer(_IDLE_TIMEOUT, self.close_workers)
                self._idle_timer.daemon = True
                self._idle_timer.start()
            self._condition.notify_all()

    def close_workers(self) -> None:
        with self._condition:
            for worker in self._workers:
                worker.close()
            self._workers = []
            self._condition.notify_all()

    def _generate_subtree(self, unit: CompileUnit) -> Iterator[CompileUnit]:
        for callee in self.graph[unit]:
            yield from self._generate_subtree(callee)
        yield unit

    def _start_workers(self) -> None:
        self._workers = [Worker(threads.build_thread_environment(1)) for _ in range(self.worker_count)]
        for worker in self._workers:
            threading.Thread(target=self._serve_worker, args=(worker,), daemon=True, context=Context()).start()

    def _serve_worker(self, worker: Worker) -> None:
        def compile_in_worker(unit: CompileUnit) -> None:
            list(worker.stream(_compile_unit, unit))

        with worker:
            with suppress(Exception):  # no unit waits for the imports
                list(worker.stream(_compile_unit, next(iter(self.graph))))
            while worker.is_running and (unit := self._take_worker_unit(worker)) is not None:
                self._run_unit(unit, compile_in_worker)

    def _take_local_unit(self, entry: CompileUnit, needed: list[CompileUnit]) -> CompileUnit | None:
        """Return the next unit for this process, or None if `entry` is finished. Other entries could take too long."""
        with self._condition:
            candidates = needed + [unit for unit in self._queue if not unit.is_entry]
            while entry not in self._finished:
                if (unit := self._take_ready_unit(candidates)) is not None:
                    if unit == entry:
                        self._finished.add(entry)  # no unit depends on it
                    return unit
                self._condition.wait()
            return None

    def _take_worker_unit(self, worker: Worker) -> CompileUnit | None:
        """Return the next unit for a worker, or None if the worker was closed."""
        with self._condition:
            while worker in self._workers:
                if not self._is_suspended and (unit := self._take_ready_unit(self._queue)) is not None:
                    return unit
                self._condition.wait()
            return None

    def _take_ready_unit(self, candidates: list[CompileUnit]) -> CompileUnit | None:
        for unit in candidates:
            if unit not in self._started and self._finished.issuperset(self.graph[unit]):
                self._started.add(unit)
                return unit
        return None

    def _run_unit(self, unit: CompileUnit, compile_unit: Callable[[CompileUnit], None]) -> None:
        try:
            with suppress(Exception):  # a call that needs the unit compiles it again, and reports the error
                compile_unit(unit)
        finally:
            with self._condition:
                self._finished.add(unit)
                self._condition.notify_all()


def _compile_unit(unit: CompileUnit) -> Iterator[None]:
    import logging

    logging.getLogger("svmqp").setLevel(logging.ERROR)  # the parent process logs the notice about compiling
    unit.compile()
    yield


def get_scheduler() -> CompileScheduler:
    """Return the scheduler of this process. A forked child has its own, because it does not inherit the threads."""
    return _create_scheduler(os.getpid())


@cache
def _create_scheduler(process_id: int) -> CompileScheduler:
    # A parallel map limits each of its items to one thread, although its other threads wait for the compiler too.
    idle_core_count = Context().run(threads.get_thread_count) - 1
    worker_count = min(idle_core_count, _MAX_WORKER_COUNT, get_available_bytes() // _BYTES_PER_WORKER)
    return CompileScheduler(load_call_graph(), worker_count if find_writable_cache_directory() else 0)


compile_timer.listeners.append(lambda is_compiling: get_scheduler().set_compiling(is_compiling))
