"""The options of a solve, for one problem or for the subproblems of one model."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral
from typing import Any

from svmqp.backends.base import Backend, is_builtin
from svmqp.backends.registry import get_backend
from svmqp.models.model import Model
from svmqp.problems import validation
from svmqp.utils.errors import InputError

_SMO_BACKENDS = ("auto", "smo")
_THREAD_SAFE_BACKENDS = (*_SMO_BACKENDS, "newton", "interior", "coordinate")
_MIN_UNTRACED_CANDIDATES = 100
"""A backend yields few candidates unless it is traced, so a lower `max_candidates` would never take effect."""


@dataclass(frozen=True)
class SolverOptions:
    """How to solve. Invalid values raise InputError. `solve` documents the fields that it shares."""

    backend: Any = "auto"
    tol: float = 1e-6
    time_limit: float | None = None
    """In seconds, for all subproblems together."""
    _: KW_ONLY
    backend_options: Mapping[str, Any] | None = None
    threads: int | None = None
    trace: bool = False
    cache_mb: float | None = None
    """The size of SMO's kernel cache. Other backends ignore it."""
    max_candidates: int | None = None
    """The number of candidates after which each subproblem stops."""
    stop_at_tol: bool = False
    """Stop at the first certified candidate, without converging w further or post-processing the solution."""
    polish: bool = True
    """False disables polishing for every backend."""
    limit_solver_time: bool = False
    """Apply `time_limit` to the solver time, which excludes certification, instead of the wall-clock time."""
    observer: Callable[[Model], Mapping[str, float]] | None = None
    """Scores the model of each candidate for the trace. Its time is not counted."""
    label: str = ""
    """The value of `Solution.backend`. It defaults to the backend's name."""

    def __post_init__(self) -> None:
        validate_tol(self.tol)
        if self.time_limit is not None:
            validation.validate_positive(self.time_limit, "time_limit")
        if self.threads is not None and not (isinstance(self.threads, Integral) and self.threads >= 1):
            raise InputError(f"threads must be an integer of at least 1, not {self.threads!r}.")

    def resolve_backend(self) -> SolverOptions:
        """Return these options with `backend` as a `Backend` instance, and with a `label`."""
        if isinstance(self.backend, Backend) and self.label and not self.backend_options:
            return self
        backend_options = self.backend_options
        if self.cache_mb and self._backend_name in _SMO_BACKENDS:
            backend_options = {"cache_mb": self.cache_mb, **(backend_options or {})}
        backend = get_backend(self.backend, backend_options)
        label = self.label or (self.backend if isinstance(self.backend, str) else backend.name)
        return replace(self, backend=backend, backend_options=None, label=label)

    @property
    def is_traced(self) -> bool:
        """Whether the backend is asked to yield its intermediate iterates."""
        return self.trace or (self.max_candidates is not None and self.max_candidates < _MIN_UNTRACED_CANDIDATES)

    @property
    def is_polished(self) -> bool:
        """Whether the backend's candidates are polished. A plug-in cannot opt in."""
        backend = self.resolve_backend().backend
        return self.polish and is_builtin(backend) and backend.polishes

    @property
    def allows_batch(self) -> bool:
        """Whether small subproblems may go to a compiled driver, which certifies only final iterates."""
        return self._backend_name in _SMO_BACKENDS and self.polish and not (self.backend_options or self.is_traced)

    @property
    def is_auto(self) -> bool:
        """Whether svmqp may select the method."""
        return self._backend_name == "auto"

    @property
    def is_thread_safe(self) -> bool:
        """Whether subproblems may be solved concurrently. A QP engine or a plug-in may not allow that."""
        return self._backend_name in _THREAD_SAFE_BACKENDS

    @property
    def needs_worker(self) -> bool:
        """Whether `time_limit` can be enforced only by terminating a worker process."""
        return self.time_limit not in (None, math.inf) and not self.resolve_backend().backend.interruptible

    @property
    def _backend_name(self) -> str | None:
        return self.backend.strip().lower() if isinstance(self.backend, str) else None


def validate_tol(tol: float) -> float:
    """Return `tol` as a float, or raise InputError unless 0 < tol < 1."""
    if not validation.validate_positive(tol, "tol") < 1:
        raise InputError(f"tol is a relative gap, so it must be less than 1, not {tol!r}.")
    return float(tol)
