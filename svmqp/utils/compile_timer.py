"""The time that numba spends compiling, which no solver is charged for, and the notice that explains a long wait."""

import logging
import math
import threading
import time
from collections.abc import Callable

from numba.core import event

_NOTICE_DELAY_SECONDS = 2.0
"""One small specialisation compiles in less time, and needs no notice."""


class _CompileTimer(event.Listener):
    """Measures the time under numba's compiler lock, which covers compiling and loading from the cache."""

    def __init__(self) -> None:
        self._depth = 0
        # The finished total and the current start time are one attribute, so that other threads read them together.
        self._total_and_start = (0.0, math.inf)
        self.listeners: list[Callable[[bool], object]] = []
        """Each is called with True when compiling starts, and with False when it ends."""

    def get_time_excluding_compilation(self) -> float:
        """Return seconds on a monotonic clock that stops while any thread compiles."""
        total_seconds, start_time = self._total_and_start
        return min(time.perf_counter(), start_time) - total_seconds

    def on_start(self, _: event.Event) -> None:
        if self._depth == 0:
            self._total_and_start = self._total_and_start[0], time.perf_counter()
            self._notify_listeners(True)
        self._depth += 1

    def on_end(self, _: event.Event) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._total_and_start = time.perf_counter() - self.get_time_excluding_compilation(), math.inf
            self._notify_listeners(False)

    def _notify_listeners(self, is_compiling: bool) -> None:
        for listener in self.listeners:
            listener(is_compiling)


class _CompileNotice(event.Listener):
    """Logs one warning when compiling svmqp's code has taken `_NOTICE_DELAY_SECONDS` in total."""

    def __init__(self) -> None:
        self._total_seconds = 0.0
        self._depth = 0
        self._start_time = 0.0
        self._timer: threading.Timer | None = None
        self._is_logged = False

    def on_start(self, start_event: event.Event) -> None:
        self._depth += 1
        is_svmqp_function = (start_event.data["dispatcher"].py_func.__module__ or "").startswith("svmqp.")
        if self._depth == 1 and is_svmqp_function and not self._is_logged:
            self._start_time = time.perf_counter()
            self._timer = threading.Timer(_NOTICE_DELAY_SECONDS - self._total_seconds, self._log_notice)
            self._timer.start()

    def on_end(self, _: event.Event) -> None:
        self._depth -= 1
        if self._depth == 0 and self._timer is not None:
            self._timer.cancel()
            self._timer = None
            self._total_seconds += time.perf_counter() - self._start_time

    def _log_notice(self) -> None:
        self._is_logged = True
        logging.getLogger("svmqp").warning("svmqp is compiling its inner loops; later runs reuse them.")


compile_timer = _CompileTimer()
event.register("numba:compiler_lock", compile_timer)
event.register("numba:compile", _CompileNotice())
