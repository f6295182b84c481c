"""OSQP, an operator-splitting solver, called directly."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import osqp
import scipy.sparse as sp

from svmqp.backends.base import TIGHTENED
from svmqp.backends.qp.program import QP, Engine, EngineError, QPResult, read_attributes
from svmqp.utils.errors import InputError, reraise_interrupt

_Status = osqp.SolverStatus
_STATUSES_WITH_SOLUTION = (
    _Status.OSQP_SOLVED,
    _Status.OSQP_SOLVED_INACCURATE,
    _Status.OSQP_MAX_ITER_REACHED,
    _Status.OSQP_TIME_LIMIT_REACHED,
)
"""After any other status, x holds a placeholder."""
_TOLERANCE_NAMES = ("eps_abs", "eps_rel")
# The default infeasibility tolerances classify a thin margin as infeasible.
_TIGHTENING_SETTINGS = {"polishing": True, "max_iter": 50_000, "eps_prim_inf": 1e-14, "eps_dual_inf": 1e-14}
_solve_lock = threading.Lock()
"""OSQP replaces the SIGINT handler during a solve. Two overlapping solves would not restore it."""


class OSQP(Engine):
    resumes = True

    def get_settings(self, options: Mapping[str, Any], tighten: bool) -> dict[str, Any]:
        overrides = _TIGHTENING_SETTINGS | dict.fromkeys(_TOLERANCE_NAMES, TIGHTENED) if tighten else {}
        return {**read_osqp_defaults(), "verbose": False, **overrides, **options}

    def get_version(self) -> str:
        return f"osqp {osqp.__version__}"

    def solver(self, qp: QP, options: Mapping[str, Any]) -> Callable[[float | None], QPResult]:
        # If no constraint is active, OSQP's polishing prints to stdout even with verbose=False. An equality is always
        # active, so a QP without one gets the row 0 = 0.
        A, b = (qp.A, qp.b) if len(qp.b) else (sp.csc_array((1, len(qp.q))), np.zeros(1))
        # OSQP has one kind of constraint, lower ≤ M x ≤ upper.
        bounded = np.flatnonzero(np.isfinite(qp.lower) | np.isfinite(qp.upper))
        M = sp.vstack([A, qp.G, sp.eye_array(len(qp.q), format="csr")[bounded]])
        lower = np.concatenate([b, qp.h, qp.lower[bounded]])
        upper = np.concatenate([b, np.full(len(qp.h), np.inf), qp.upper[bounded]])
        P = sp.triu(sp.coo_array(qp.P))
        solver = osqp.OSQP()
        invalid_value = f"osqp refuses the value of an option among {dict(options)}."
        try:
            solver.setup(sp.csc_matrix(P), qp.q, sp.csc_matrix(M), lower, upper, **{"verbose": False, **options})
        except ValueError as error:
            raise InputError(f"osqp refuses its options: {str(error).rstrip('.')}.") from None
        except TypeError:
            raise InputError(invalid_value) from None
        except osqp.OSQPException as error:
            if error == osqp.SolverError.OSQP_SETTINGS_VALIDATION_ERROR:
                raise InputError(invalid_value) from None
            raise EngineError(f"its setup gave {osqp.SolverError(error.args[0]).name}") from None

        def solve(tolerance: float | None) -> QPResult:
            if tolerance is not None:
                overrides = _TIGHTENING_SETTINGS | dict.fromkeys(_TOLERANCE_NAMES, tolerance)
                solver.update_settings(**{name: value for name, value in overrides.items() if name not in options})
            with _solve_lock:
                result = solver.solve(raise_error=False)
            if result.info.status_val == _Status.OSQP_SIGINT:
                reraise_interrupt()
            if result.info.status_val not in _STATUSES_WITH_SOLUTION:
                raise EngineError(result.info.status)
            equality, inequality, bound_rows = np.split(result.y, [len(b), len(b) + len(qp.h)])
            bound = np.zeros(len(qp.q))
            bound[bounded] = -bound_rows
            return QPResult(
                result.x.copy(),
                equality[: len(qp.b)].copy(),
                -inequality,
                bound,
                claim=result.info.status,
                claims_optimal=result.info.status_val == _Status.OSQP_SOLVED,
                iterations=result.info.iter,
                tolerance=max(getattr(solver.settings, name) for name in _TOLERANCE_NAMES),
            )

        return solve


def read_osqp_defaults() -> dict[str, Any]:
    """Return the default settings of the installed OSQP."""
    extension = osqp.OSQP().ext
    settings = extension.OSQPSettings()
    extension.osqp_set_default_settings(settings)
    return read_attributes(settings) | {"polishing": bool(settings.polishing)}
