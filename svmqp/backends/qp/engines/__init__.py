"""Looking up a QP engine by name."""

from typing import Any

from svmqp.backends.qp.program import Engine
from svmqp.backends.registry import find_plugin_path, get_entry_points, load_object, normalize_name
from svmqp.utils.errors import InputError, build_unknown_name_error

_DIRECT_ENGINES = {
    "piqp": f"{__name__}.piqp:PIQP",
    "osqp": f"{__name__}.osqp:OSQP",
    "command": f"{__name__}.command:Command",
}
_CVXPY_PREFIX = "cvxpy-"
"""Selects cvxpy's interface to a solver that also has a direct engine."""


def list_engine_names() -> list[str]:
    """Return the direct engines, the `svmqp.engines` entry points, and every QP solver that cvxpy finds."""
    from svmqp.backends.qp.engines.cvxpy import list_installed_solvers

    names = list(get_entry_points("svmqp.engines") | _DIRECT_ENGINES)
    return names + [_CVXPY_PREFIX + name if name in names else name for name in list_installed_solvers()]


def get_engine(engine: Any) -> Engine:
    """Return an engine, given its name, a `module:name`, a class or an instance."""
    if isinstance(engine, str):
        name = normalize_name(engine)
        path = _DIRECT_ENGINES.get(name) or find_plugin_path(name, "svmqp.engines")
        engine = load_object(path, "engine") if path else _create_cvxpy_engine(name)
    if isinstance(engine, type):
        engine = engine()
    if not isinstance(engine, Engine):
        raise InputError(f"An engine must be a name, or a subclass or instance of svmqp.Engine, not {engine!r}.")
    return engine


def _create_cvxpy_engine(name: str) -> Engine:
    from svmqp.backends.qp.engines.cvxpy import SOLVERS_WITHOUT_MULTIPLIERS, Cvxpy, list_installed_solvers

    solver_name = name.removeprefix(_CVXPY_PREFIX)
    if solver_name in SOLVERS_WITHOUT_MULTIPLIERS:
        raise InputError(f"The engine {name} gives no multipliers through cvxpy; run it with the engine command.")
    if solver_name not in list_installed_solvers():
        raise build_unknown_name_error("engine", name, list_engine_names())
    return Cvxpy(solver_name, name)
