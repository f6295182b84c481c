"""The elapsed time and the time limit of one solve."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager

from svmqp.utils.compile_timer import compile_timer
from svmqp.utils.parallel.threads import check_cancelled

MAX_OVERRUN_SECONDS = 0.4
"""A last step may be planned to end this many seconds after the time limit."""


class Deadline:
    """A timer that starts at its creation, expires after `limit` seconds, and stops while numba compiles."""

    def __init__(self, limit: float | None = None) -> None:
        self.limit = math.inf if limit is None else limit
        self._end = self.limit
        self._start = compile_timer.get_time_excluding_compilation()

    @property
    def elapsed(self) -> float:
        return compile_timer.get_time_excluding_compilation() - self._start

    @property
    def remaining(self) -> float:
        """Seconds until expiry. Long-running work reads this often, so it also raises if that work is cancelled."""
        check_cancelled()
        return self._end - self.elapsed

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Exclude the time inside the block."""
        elapsed_before = self.elapsed
        try:
            yield
        finally:
            self._start += self.elapsed - elapsed_before

    def copy_shortened(self, seconds: float) -> Deadline:
        """Return a copy that expires `seconds` earlier."""
        deadline = copy.copy(self)
        deadline._end -= seconds
        return deadline

    def expire(self) -> None:
        """Expire now, because too little time remains for another step."""
        self._end = min(self._end, self.elapsed)
