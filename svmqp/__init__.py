"""One support vector machine, many solvers, and a certificate that proves how close each came."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from svmqp.auditing import audit
    from svmqp.backends.base import Backend, Task
    from svmqp.backends.qp import QP, Engine, EngineError, QPResult
    from svmqp.certificate import Candidate, Certificate, certify
    from svmqp.data import load, read
    from svmqp.estimators.linear import LinearSVC, LinearSVR
    from svmqp.estimators.one_class import OneClassSVM
    from svmqp.estimators.svc import SVC, NuSVC
    from svmqp.estimators.svr import SVR, NuSVR
    from svmqp.experiment import Experiment, Results, run
    from svmqp.io import export_libsvm, export_qp, load_model, save_model
    from svmqp.kernels.functions import RBF, Linear, Polynomial, Precomputed, Sigmoid
    from svmqp.model_selection.grid_search import GridSearchCV
    from svmqp.models.model import Model
    from svmqp.problems.kinds import Kind, Variable
    from svmqp.problems.problem import Problem
    from svmqp.report.writing import write_report
    from svmqp.solving import solve, solve_path
    from svmqp.solving.compare import Comparison, compare
    from svmqp.solving.solution import Solution, Status
    from svmqp.teaching.explain import explain
    from svmqp.utils.errors import InputError

# Each name is imported on first use, so that `import svmqp` loads no numba, cvxpy, scikit-learn or matplotlib.
_NAMES_BY_MODULE = {
    "auditing": ["audit"],
    "backends.base": ["Backend", "Task"],
    "backends.qp": ["QP", "Engine", "EngineError", "QPResult"],
    "certificate": ["Candidate", "Certificate", "certify"],
    "solving.compare": ["Comparison", "compare"],
    "data": ["load", "read"],
    "utils.errors": ["InputError"],
    "estimators.linear": ["LinearSVC", "LinearSVR"],
    "estimators.one_class": ["OneClassSVM"],
    "model_selection.grid_search": ["GridSearchCV"],
    "estimators.svc": ["SVC", "NuSVC"],
    "estimators.svr": ["SVR", "NuSVR"],
    "experiment": ["Experiment", "Results", "run"],
    "io": ["export_libsvm", "export_qp", "load_model", "save_model"],
    "kernels.functions": ["RBF", "Linear", "Polynomial", "Precomputed", "Sigmoid"],
    "models.model": ["Model"],
    "problems.kinds": ["Kind", "Variable"],
    "problems.problem": ["Problem"],
    "teaching.explain": ["explain"],
    "report.writing": ["write_report"],
    "solving.solution": ["Solution", "Status"],
    "solving": ["solve", "solve_path"],
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = [
    "QP",
    "RBF",
    "SVC",
    "SVR",
    "Backend",
    "Candidate",
    "Certificate",
    "Comparison",
    "Engine",
    "EngineError",
    "Experiment",
    "GridSearchCV",
    "InputError",
    "Kind",
    "Linear",
    "LinearSVC",
    "LinearSVR",
    "Model",
    "NuSVC",
    "NuSVR",
    "OneClassSVM",
    "Polynomial",
    "Precomputed",
    "Problem",
    "QPResult",
    "Results",
    "Sigmoid",
    "Solution",
    "Status",
    "Task",
    "Variable",
    "audit",
    "certify",
    "compare",
    "explain",
    "export_libsvm",
    "export_qp",
    "load",
    "load_model",
    "read",
    "run",
    "save_model",
    "solve",
    "solve_path",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("svmqp")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'svmqp' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"svmqp.{_MODULE_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
