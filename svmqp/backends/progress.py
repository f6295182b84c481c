"""A backend's progress: stall detection, which counts iterations so that runs are repeatable, and the solver timer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from svmqp.utils.arrays import Floats
from svmqp.utils.numba.jit import jit
from svmqp.utils.parallel.deadline import Deadline

# The entries of a stall state.
_GAP, _DUAL, _ITERATIONS, _ITERATIONS_AT_PROGRESS, _DUAL_GAIN_COUNT = range(5)
_MIN_DUAL_GAIN = 0.01
"""The increase of the dual that counts as progress, as a fraction of the gap."""
_MAX_DUAL_GAIN_COUNT = 1000
"""The dual cannot rise by ten times the gap, so more gains than this at one gap are rounding drift."""


@jit
def create_stall_state() -> Floats:
    """Return a new stall state. It is an array, so that compiled code can update it in place."""
    state = np.zeros(5)
    state[_GAP] = np.inf
    state[_DUAL] = -np.inf
    return state


@jit
def record_iteration(state: Floats, gap: float, dual: float) -> bool:
    """Count an iteration, and return whether it made progress: the gap halved, or the dual rose noticeably.

    Far from the optimum, the dual can rise at a constant gap. Near it, the gap can fall at a constant dual.
    """
    state[_ITERATIONS] += 1
    min_gain = max(_MIN_DUAL_GAIN * min(gap, 1.0), 1e-14) * abs(dual)
    if gap < state[_GAP] / 2:
        state[_DUAL_GAIN_COUNT] = 0
    elif dual - state[_DUAL] > min_gain and state[_DUAL_GAIN_COUNT] < _MAX_DUAL_GAIN_COUNT:
        if gap < 0.5:
            state[_DUAL_GAIN_COUNT] += 1
    else:
        return False
    state[_GAP] = min(gap, state[_GAP])
    if dual > state[_DUAL]:
        state[_DUAL] = dual
    state[_ITERATIONS_AT_PROGRESS] = state[_ITERATIONS]
    return True


@jit
def has_stalled(state: Floats, max_stalled_iterations: float, growth_factor: float) -> bool:
    """Return whether the iterations since the last progress exceed both limits.

    The second limit is `growth_factor` times the number of iterations up to that progress.
    """
    stalled_iterations = state[_ITERATIONS] - state[_ITERATIONS_AT_PROGRESS]
    return stalled_iterations > max(max_stalled_iterations, growth_factor * state[_ITERATIONS_AT_PROGRESS])


class StallDetector:
    """A stall state for Python callers."""

    def __init__(self) -> None:
        self._state = create_stall_state()

    def record_iteration(self, gap: float, dual: float = -np.inf) -> bool:
        return record_iteration(self._state, float(gap), float(dual))

    def has_stalled(self, max_stalled_iterations: float, growth_factor: float = 0.0) -> bool:
        return has_stalled(self._state, float(max_stalled_iterations), float(growth_factor))


class SolverTimer(Deadline):
    """A stopwatch for a backend's own work. It is stopped until the driver runs it, and while numba compiles."""

    def __init__(self, limit: float | None = None) -> None:
        super().__init__(limit)
        self._accumulated_seconds = 0.0
        self._running_since: float | None = None

    @property
    def elapsed(self) -> float:
        if self._running_since is None:
            return self._accumulated_seconds
        return self._accumulated_seconds + super().elapsed - self._running_since

    def running(self) -> AbstractContextManager[None]:
        """Count the time inside the block."""
        return self._switch(is_running=True)

    def paused(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Exclude the time inside the block, such as file I/O for an external program."""
        return self._switch(is_running=False)

    def reset(self, seconds: float) -> None:
        """Set the elapsed time: back to the set-up time when a solver restarts, or to a time that a solver reports."""
        self._accumulated_seconds += seconds - self.elapsed

    @contextmanager
    def _switch(self, is_running: bool) -> Iterator[None]:
        was_running = self._running_since is not None
        self._set_running(is_running)
        try:
            yield
        finally:
            self._set_running(was_running)

    def _set_running(self, is_running: bool) -> None:
        self._accumulated_seconds = self.elapsed
        self._running_since = super().elapsed if is_running else None
