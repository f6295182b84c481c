"""One adapter for every QP solver that cvxpy supports, and each solver's tolerances and defaults."""

import importlib
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.reductions.solvers import defines
from cvxpy.reductions.solvers.qp_solvers.daqp_qpif import DAQP

from svmqp.backends.base import TIGHTENED
from svmqp.backends.qp.engines.osqp import read_osqp_defaults
from svmqp.backends.qp.engines.piqp import PIQP_TOLERANCE_NAMES, read_piqp_defaults
from svmqp.backends.qp.program import QP, Engine, EngineError, QPResult, read_attributes
from svmqp.utils.arrays import Floats
from svmqp.utils.errors import InputError, build_unknown_name_error, is_system_error, reraise_interrupt
from svmqp.utils.imports import describe_distribution
from svmqp.utils.warning_filters import ignore_warnings

SOLVERS_WITHOUT_MULTIPLIERS = ("scip",)
_CVXPY_OPTION_NAMES = ("verbose", "warm_start")


@dataclass(frozen=True)
class SolverSpec:
    """How to configure one of cvxpy's solvers, and how to interpret its raw result."""

    module: str = ""
    """The solver's Python module, if that differs from its name."""
    tolerance_names: tuple[str, ...] = ()
    """If empty, the solver runs once, with its defaults and the user's options."""
    tolerance_table: str = ""
    """The option that holds the tolerances as a dict, if they are not options themselves."""
    min_tolerance: float = 0.0
    max_tolerances: Mapping[str, float] = field(default_factory=dict)
    tightening_settings: Mapping[str, Any] = field(default_factory=dict)
    restored_defaults: Mapping[str, Any] = field(default_factory=dict)
    """The solver's own defaults that cvxpy would override."""
    cvxpy_defaults: Mapping[str, Any] = field(default_factory=dict)
    """What cvxpy sets unless it is given a value."""
    read_defaults: Callable[[], Mapping[str, Any]] | None = None
    """Returns every default setting, if the solver exposes them."""
    option_names: tuple[str, ...] | None = None
    """The valid options, if cvxpy or the solver would silently ignore any other."""
    is_interrupted: Callable[[Any], bool] = lambda result: False
    """For a solver that catches Ctrl-C itself."""
    has_invalid_settings: Callable[[Any], bool] = lambda result: False
    """For a solver that reports invalid settings as a status."""
    create_context: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Returns the context in which the solver must run."""

    def build_keywords(self, tolerance: float | None, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return cvxpy's keywords for `tolerance`, or for the solver's own defaults if it is None."""
        if tolerance is None:
            return {**self.restored_defaults, **options}
        tolerances = {
            name: min(max(tolerance, self.min_tolerance), self.max_tolerances.get(name, 1))
            for name in self.tolerance_names
        }
        if not self.tolerance_table:
            return {**tolerances, **self.tightening_settings, **options}
        if "eps" in options:  # cvxpy expands it to all of MOSEK's tolerances
            tolerances = {}
        table = {**tolerances, **options.get(self.tolerance_table, {})}
        return {**self.tightening_settings, **options, self.tolerance_table: table}

    def flatten_keywords(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Return `keywords` with the entries of `tolerance_table` at the top level."""
        flattened = dict(keywords)
        table = flattened.pop(self.tolerance_table, {})
        return flattened | table


def _read_defaults(module: str, class_name: str) -> dict[str, Any]:
    return read_attributes(getattr(importlib.import_module(module), class_name)())


def _read_moreau_defaults() -> dict[str, Any]:
    moreau = importlib.import_module("moreau")
    defaults = moreau.Settings().model_dump(mode="json")
    return defaults | defaults.pop("ipm_settings")


def _read_proxqp_defaults() -> dict[str, Any]:
    return read_attributes(importlib.import_module("proxsuite").proxqp.dense.QP(1, 0, 0).settings)


_EPS_NAMES = ("eps_abs", "eps_rel")
_CLARABEL_TOLERANCE_NAMES = ("tol_gap_abs", "tol_gap_rel", "tol_feas")
_CVXOPT_TOLERANCE_NAMES = ("abstol", "reltol", "feastol")
_STRICT_FEASIBILITY = {"feastol": 1e-7}
"""feastol also decides infeasibility, so a loose value would classify a solvable problem as unbounded."""
_ACCEPT_STALLED_RESULT = {"accept_unknown": True}
# SCS does not expose its defaults. A test checks that passing these changes nothing.
_SCS_DEFAULTS = {
    "eps_abs": 1e-4,
    "eps_rel": 1e-4,
    "eps_infeas": 1e-7,
    "alpha": 1.5,
    "scale": 0.1,
    "adaptive_scale": True,
    "max_iters": 1_000_000,
    "normalize": True,
    "rho_x": 1e-6,
    "acceleration_lookback": 10,
    "acceleration_interval": 5,
    "acceleration_type_1": 1,
    "acceleration_regularization": 1e-8,
    "acceleration_relaxation": 1.0,
    "linear_solver": "auto",
}

SOLVER_SPECS = {
    "clarabel": SolverSpec(
        tolerance_names=_CLARABEL_TOLERANCE_NAMES,
        tightening_settings=_ACCEPT_STALLED_RESULT,
        read_defaults=partial(_read_defaults, "clarabel", "DefaultSettings"),
    ),
    "copt": SolverSpec(
        module="coptpy",
        tolerance_names=("FeasTol", "DualTol"),
        min_tolerance=1e-9,
        max_tolerances={"FeasTol": 1e-4, "DualTol": 1e-4},
    ),
    "cplex": SolverSpec(tolerance_names=("barrier.convergetol",), tolerance_table="cplex_params", min_tolerance=1e-12),
    "cvxopt": SolverSpec(
        tolerance_names=_CVXOPT_TOLERANCE_NAMES,
        max_tolerances=_STRICT_FEASIBILITY,
        option_names=(*_CVXOPT_TOLERANCE_NAMES, "max_iters", "maxiters", "refinement", "kktsolver", "kktreg", "debug"),
    ),
    "daqp": SolverSpec(tolerance_names=("primal_tol", "dual_tol"), option_names=tuple(DAQP.ALLOWED_SOLVER_OPTS)),
    "ecos": SolverSpec(
        tolerance_names=_CVXOPT_TOLERANCE_NAMES,
        max_tolerances=_STRICT_FEASIBILITY,
        is_interrupted=lambda result: result["info"]["exitFlag"] == -4,
    ),
    "gurobi": SolverSpec(module="gurobipy", tolerance_names=("BarConvTol",)),
    "highs": SolverSpec(
        module="highspy",
        tolerance_names=("primal_feasibility_tolerance", "dual_feasibility_tolerance"),
        min_tolerance=1e-10,
        tightening_settings={"qp_regularization_value": 1e-12, "qp_iteration_limit": 200_000},
        cvxpy_defaults={"log_to_console": False},
        read_defaults=partial(_read_defaults, "highspy", "HighsOptions"),
    ),
    "moreau": SolverSpec(
        tolerance_names=_CLARABEL_TOLERANCE_NAMES,
        tolerance_table="ipm_settings",
        tightening_settings=_ACCEPT_STALLED_RESULT,
        read_defaults=_read_moreau_defaults,
    ),
    # cvxpy's option `eps` would set 17 of MOSEK's parameters, and some of those refuse a value like 1e-9.
    "mosek": SolverSpec(
        tolerance_names=tuple(f"MSK_DPAR_INTPNT_CO_TOL_{name}" for name in ("PFEAS", "DFEAS", "REL_GAP", "MU_RED")),
        tolerance_table="mosek_params",
        tightening_settings=_ACCEPT_STALLED_RESULT,
    ),
    "mpax": SolverSpec(
        tolerance_names=_EPS_NAMES,
        tightening_settings={"iteration_limit": 50_000},
        create_context=lambda: importlib.import_module("jax").enable_x64(True),  # JAX defaults to float32
    ),
    "osqp": SolverSpec(
        tolerance_names=_EPS_NAMES,
        restored_defaults={"eps_abs": 1e-3, "eps_rel": 1e-3, "max_iter": 4000, "polishing": False},
        cvxpy_defaults={"max_iter": 10_000, "polishing": True},
        read_defaults=read_osqp_defaults,
        is_interrupted=lambda result: result.info.status == "interrupted",
    ),
    "piqp": SolverSpec(
        tolerance_names=PIQP_TOLERANCE_NAMES,
        read_defaults=read_piqp_defaults,
        has_invalid_settings=lambda result: result.info.status.name == "PIQP_INVALID_SETTINGS",
    ),
    "proxqp": SolverSpec(
        module="proxsuite",
        tolerance_names=_EPS_NAMES,
        restored_defaults={"eps_abs": 1e-5},
        cvxpy_defaults={"backend": "dense"},
        read_defaults=_read_proxqp_defaults,
        option_names=(*_EPS_NAMES, "backend", "max_iter", "rho", "mu_eq", "mu_in"),
    ),
    "qpalm": SolverSpec(
        tolerance_names=_EPS_NAMES,
        restored_defaults={"eps_abs": 1e-4, "eps_rel": 1e-4, "eps_prim_inf": 1e-5, "eps_dual_inf": 1e-5},
        cvxpy_defaults={"eps_prim_inf": 1e-8, "eps_dual_inf": 1e-8},
        read_defaults=partial(_read_defaults, "qpalm", "Settings"),
    ),
    "scs": SolverSpec(
        tolerance_names=_EPS_NAMES,
        restored_defaults={"eps_abs": 1e-4, "eps_rel": 1e-4},
        read_defaults=_SCS_DEFAULTS.copy,
        is_interrupted=lambda result: result["info"]["status_val"] == -5,
    ),
    "xpress": SolverSpec(tolerance_names=("bargapstop", "barprimalstop", "bardualstop")),
}


@cache
def list_installed_solvers() -> list[str]:
    """Return the installed solvers that accept a quadratic objective, directly or as a cone."""

    def accepts_quadratics(name: str) -> bool:
        conic_solver = defines.SOLVER_MAP_CONIC.get(name)
        return name in defines.QP_SOLVERS or (conic_solver is not None and cp.SOC in conic_solver.SUPPORTED_CONSTRAINTS)

    names = [name.lower() for name in cp.installed_solvers() if accepts_quadratics(name)]
    return [name for name in names if name not in SOLVERS_WITHOUT_MULTIPLIERS]


class Cvxpy(Engine):
    """The solver `solver_name`, called through cvxpy and reported as `label`."""

    def __init__(self, solver_name: str, label: str) -> None:
        self._solver_name = solver_name
        self._label = label

    @property
    def name(self) -> str:
        return self._label

    @property
    def _spec(self) -> SolverSpec:
        return SOLVER_SPECS.get(self._solver_name, SolverSpec())

    def get_settings(self, options: Mapping[str, Any], tighten: bool) -> dict[str, Any]:
        spec = self._spec
        defaults = spec.read_defaults() if spec.read_defaults else {"other settings": "the solver's defaults"}
        overrides = spec.restored_defaults
        if tighten:
            overrides = {**dict.fromkeys(spec.tolerance_names, TIGHTENED), **spec.tightening_settings}
        return {**defaults, "verbose": False, **spec.cvxpy_defaults, **overrides, **spec.flatten_keywords(options)}

    def get_version(self) -> str:
        solver = describe_distribution(self._spec.module or self._solver_name) or self._solver_name
        return f"{solver} through cvxpy {cp.__version__}"

    def accepts_tolerance(self, options: Mapping[str, Any]) -> bool:
        return bool(self._spec.tolerance_names)

    def solver(self, qp: QP, options: Mapping[str, Any]) -> Callable[[float | None], QPResult]:
        if (option_names := self._spec.option_names) is not None:
            for name in options.keys() - {*option_names, *_CVXPY_OPTION_NAMES}:
                raise build_unknown_name_error(f"{self.name} option", name, option_names)
        if not isinstance(table := options.get(self._spec.tolerance_table, {}), Mapping):
            raise InputError(f"{self.name}'s option {self._spec.tolerance_table} must be a dict, not {table!r}.")
        x = cp.Variable(len(qp.q))
        lower_indices = np.flatnonzero(np.isfinite(qp.lower))
        upper_indices = np.flatnonzero(np.isfinite(qp.upper))
        equality = qp.A @ x == qp.b if len(qp.b) else None
        inequality = qp.G @ x >= qp.h if len(qp.h) else None
        lower = x[lower_indices] >= qp.lower[lower_indices] if lower_indices.size else None
        upper = x[upper_indices] <= qp.upper[upper_indices] if upper_indices.size else None
        constraints = [each for each in (equality, inequality, lower, upper) if each is not None]
        # A Gram matrix is positive semi-definite only up to rounding, which cvxpy's own test would refuse.
        P = cp.psd_wrap(sp.csc_array(qp.P) if sp.issparse(qp.P) else (qp.P + qp.P.T) / 2)
        problem = cp.Problem(cp.Minimize(cp.quad_form(x, P) / 2 + qp.q @ x), constraints)

        def solve(tolerance: float | None) -> QPResult:
            # The warnings concern the accuracy, which the certificate measures.
            with ignore_warnings(), self._spec.create_context():
                self._solve_problem(problem, tolerance, options)
            if x.value is None:
                raise EngineError(problem.status)
            bound = np.zeros(len(qp.q))
            bound[lower_indices] += _get_multipliers(lower)
            bound[upper_indices] -= _get_multipliers(upper)
            return QPResult(
                np.asarray(x.value, float),
                _get_multipliers(equality),
                _get_multipliers(inequality),
                bound,
                claim=problem.status,
                claims_optimal=problem.status == cp.OPTIMAL,
                iterations=problem.solver_stats.num_iters,
                tolerance=self._get_effective_tolerance(tolerance, options),
            )

        return solve

    def _get_effective_tolerance(self, tolerance: float | None, options: Mapping[str, Any]) -> float:
        """Return the loosest tolerance in effect, or infinity if one of them is unknown."""
        spec = self._spec
        settings = spec.flatten_keywords(spec.build_keywords(tolerance, options))
        if tolerance is None and spec.read_defaults is not None:
            settings = {**spec.read_defaults(), **settings}
        return max((float(settings.get(name, math.inf)) for name in spec.tolerance_names), default=math.inf)

    def _solve_problem(self, problem: cp.Problem, tolerance: float | None, options: Mapping[str, Any]) -> None:
        try:
            raw_results = self._call_solver(problem, tolerance, options)
        except Exception as error:
            if isinstance(error, MemoryError) or is_system_error(error):
                raise
            self._raise_for_invalid_options(options)
            raise EngineError(_get_first_line(error)) from error
        try:
            problem.unpack_results(*raw_results)
        except cp.SolverError:
            raise EngineError("it stopped without an answer") from None

    def _call_solver(
        self, problem: cp.Problem, tolerance: float | None, options: Mapping[str, Any]
    ) -> tuple[Any, Any, Any]:
        """Run `problem.solve` up to its last step, which would report Ctrl-C as a failure of the solver."""
        keywords = self._spec.build_keywords(tolerance, options)
        verbose = keywords.pop("verbose", False)
        warm_start = keywords.pop("warm_start", False)
        data, chain, inverse_data = problem.get_problem_data(self._solver_name.upper(), solver_opts=keywords)
        result = chain.solve_via_data(problem, data, warm_start, verbose, keywords)
        if self._spec.is_interrupted(result):
            reraise_interrupt()
        if self._spec.has_invalid_settings(result):
            raise ValueError("invalid settings")
        return result, chain, inverse_data

    def _raise_for_invalid_options(self, options: Mapping[str, Any]) -> None:
        """Solvers reject options in different ways, so an option counts as invalid if it breaks a trivial problem."""

        def get_error_message(trial_options: Mapping[str, Any]) -> str | None:
            x = cp.Variable(2)
            try:
                self._call_solver(cp.Problem(cp.Minimize(cp.sum_squares(x)), [x >= 1]), None, trial_options)
            except Exception as error:
                return _get_first_line(error)
            return None

        if not options:
            return
        message = get_error_message(options)
        baseline_message = get_error_message({})
        if message not in (None, baseline_message):
            names = [name for name, value in options.items() if get_error_message({name: value}) != baseline_message]
            raise InputError(f"{self.name} refuses the option {', '.join(names or options)}: {message}.") from None


def _get_multipliers(constraint: Any) -> Floats:
    if constraint is None:
        return np.zeros(0)
    if constraint.dual_value is None:
        raise EngineError("it gave no multipliers")
    return np.atleast_1d(constraint.dual_value).astype(float)


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
