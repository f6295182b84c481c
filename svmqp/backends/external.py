"""LIBSVM, LIBLINEAR and Intel's solver, run through their scikit-learn estimators on the user's own rows."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn import svm
from sklearn.exceptions import ConvergenceWarning

from svmqp.backends.base import TIGHTENED, Backend, Task, generate_tolerances
from svmqp.certificate.result import Candidate
from svmqp.kernels.functions import CallableKernel
from svmqp.problems.presolve import PresolvedProblem
from svmqp.problems.problem import Problem, select_training_rows
from svmqp.problems.validation import validate_positive
from svmqp.utils.arrays import Floats, Indices, Matrix, compute_mean_row_nnz, to_dense
from svmqp.utils.errors import InputError, build_unknown_name_error
from svmqp.utils.formatting import to_json_value
from svmqp.utils.imports import describe_distribution
from svmqp.utils.parallel import threads
from svmqp.utils.warning_filters import ignore_warnings

_HARD_MARGIN_COST = 1e12
"""Replaces C = ∞, in units of 1 / mean k(x, x)."""
_ESTIMATOR_NAMES = {"svc": "SVC", "nu-svc": "NuSVC", "svr": "SVR", "nu-svr": "NuSVR", "one-class": "OneClassSVM"}
_LIBLINEAR_MAX_ITERATIONS = 100_000
"""Used while tightening. The default of 1,000 passes is often too few even for the default tolerance."""
_INTELEX_MAX_ITERATIONS = 10_000
"""Its own cap. Each of its iterations solves a whole working set."""


class TrainingData(NamedTuple):
    """The arguments of scikit-learn's `fit`. An external solver gains nothing from svmqp's presolve."""

    row_indices: Indices
    """The rows with non-zero weight. SVC numbers its support vectors without the others."""
    X: Any
    y: Floats
    weights: Floats | None
    C: float


class ExternalSolver(Backend):
    """Fits an estimator at decreasing tolerances, or once at its defaults with `tighten=False`.

    Every other option is a parameter of the estimator.
    """

    option_names: tuple[str, ...]
    max_sparse_density = 1.0
    """Sparse input with a larger fraction of non-zeros is made dense, which is then usually faster."""

    def __init__(self, tighten: bool = True, **options: Any) -> None:
        for name in options.keys() - set(self.option_names):
            raise build_unknown_name_error(f"{self.name} option", name, ("tighten", *self.option_names))
        if "tol" in options:
            validate_positive(options["tol"], f"{self.name}'s tol")
        self.tighten = tighten
        self.options = options

    def get_settings(self) -> dict[str, Any]:
        settings = {"tighten": self.tighten} | self._get_default_settings() | self.options
        if self.tighten:
            settings["tol"] = f"{TIGHTENED} from {self.options['tol']}" if "tol" in self.options else TIGHTENED
        return to_json_value(settings)

    def get_version(self) -> str:
        return describe_distribution("sklearn")

    def memory(self, problem: PresolvedProblem) -> float:
        original = problem.original
        if original.kernel.is_user_defined:
            return 16.0 * original.rows**2
        return 16.0 * math.prod(original.X.shape) if self._should_densify(original.X) else 0.0

    def candidates(self, task: Task) -> Iterator[Candidate]:
        problem = task.problem
        data = self._build_training_data(problem)
        # The estimator's tol is in the units of the targets.
        target_scale = (float(problem.y.std()) or 1.0) if problem.original.kind.task == "regression" else 1.0
        setup_seconds = task.timer.elapsed
        for tolerance in self._generate_tolerances(task, target_scale) if self.tighten else [None]:
            task.timer.reset(setup_seconds)  # each fit starts from scratch, so it is timed and counted alone
            parameters = self.options if tolerance is None else self.options | {"tol": tolerance * target_scale}
            estimator = self._build_estimator(problem, data).set_params(**parameters)
            try:
                with ignore_warnings(ConvergenceWarning):  # the claim reports it
                    self._fit_estimator(estimator, data)
            except ValueError as error:
                if any(f"'{name}' parameter" in str(error) for name in self.options):
                    raise InputError(f"{self.name} refuses an option: {error}") from None
                raise
            iteration_count = int(np.sum(estimator.n_iter_))
            task.counters["iterations"] = iteration_count
            has_converged = bool(estimator.max_iter < 0 or iteration_count < estimator.max_iter)
            yield replace(
                self._read_candidate(estimator, problem, data),
                claim=f"converged to tol {estimator.tol:.2g}" if has_converged else "iteration limit",
                claims_optimal=has_converged,
                claim_tolerance=tolerance or estimator.tol / target_scale,
                verbatim=True,
            )
            if not has_converged:
                return

    @abstractmethod
    def _get_default_settings(self) -> dict[str, Any]:
        """Return the value of each of `option_names` if the user sets none."""

    @abstractmethod
    def _build_estimator(self, problem: PresolvedProblem, data: TrainingData) -> Any: ...

    def _fit_estimator(self, estimator: Any, data: TrainingData) -> None:
        estimator.fit(data.X, data.y, sample_weight=data.weights)

    @abstractmethod
    def _read_candidate(self, estimator: Any, problem: PresolvedProblem, data: TrainingData) -> Candidate:
        """Convert the fitted estimator's model to the standard form."""

    def _should_densify(self, X: Matrix) -> bool:
        return sp.issparse(X) and compute_mean_row_nnz(X) > self.max_sparse_density * X.shape[1]

    def _build_training_data(self, problem: PresolvedProblem) -> TrainingData:
        original = problem.original
        kernel = original.kernel
        row_indices = np.flatnonzero(original.weights)
        X: Any = (
            original.X if len(row_indices) == original.rows else select_training_rows(kernel, original.X, row_indices)
        )
        if isinstance(kernel, CallableKernel):  # some of scikit-learn's kernel functions refuse read-only arrays
            X = kernel(X.copy(), X.copy())
        elif self._should_densify(original.X):
            X = to_dense(X)
        if sp.issparse(X):  # scikit-learn takes only 32-bit indices, which this constructor chooses where they fit
            X = sp.csr_matrix((X.data, X.indices, X.indptr), X.shape, copy=True)
        y = original.y[row_indices]
        if problem.is_hard:
            C = _HARD_MARGIN_COST / (float(np.mean(problem.gram.row_norms**2)) or 1.0)
            return TrainingData(row_indices, X, y, None, C)
        weights = original.weights[row_indices]
        return TrainingData(row_indices, X, y, None if (weights == 1).all() else weights, original.C)

    def _generate_tolerances(self, task: Task, target_scale: float) -> Iterator[float | None]:
        """Start at the goal, because a fit cannot resume and its gap is usually below its tolerance."""
        previous_gap = math.inf

        def choose_divisor() -> float | None:
            """Stop once the gap no longer halves. LIBSVM's float32 kernel values put a floor under it."""
            nonlocal previous_gap
            has_halved = task.gap < previous_gap / 2
            previous_gap = task.gap
            return 10 * max(task.gap / task.goal, 1) if has_halved else None

        target = self.options["tol"] / target_scale if "tol" in self.options else task.goal
        return generate_tolerances(target, task.detailed, choose_divisor)


class LIBSVM(ExternalSolver):
    """LIBSVM, through scikit-learn's SVC, NuSVC, SVR, NuSVR and OneClassSVM.

    See Chang and Lin, ACM TIST 2, 2011.
    """

    kinds = tuple(_ESTIMATOR_NAMES)
    convex_only = False
    option_names = ("tol", "shrinking", "cache_size", "max_iter")
    max_sparse_density = 0.15

    def _get_default_settings(self) -> dict[str, Any]:
        defaults = self._import_library().SVC().get_params()
        return {name: defaults[name] for name in self.option_names} | {"max_iter": "max(10000000, 100 * rows)"}

    def _build_estimator(self, problem: PresolvedProblem, data: TrainingData) -> Any:
        kind = problem.original.kind
        kernel = problem.original.kernel
        parameters = {"kernel": kernel.name} | kernel.parameters if kernel.has_formula else {"kernel": "precomputed"}
        parameters |= kind.parameters | ({"C": data.C} if kind.has_C else {})
        estimator_class = getattr(self._import_library(), _ESTIMATOR_NAMES[kind.name])
        return estimator_class(max_iter=self._get_max_iterations(len(data.row_indices)), **parameters)

    def _read_candidate(self, estimator: Any, problem: PresolvedProblem, data: TrainingData) -> Candidate:
        support = estimator.support_
        dual_coef = to_dense(estimator.dual_coef_).ravel().astype(float)
        b = float(estimator.intercept_[0])
        group_offsets = np.zeros(1)
        if problem.original.kind.name == "nu-svc":
            # LIBSVM returns the model divided by ρ. Before that division, Σ α was ν Σ c.
            rho = np.abs(problem.form.totals).sum() / (dual_coef @ data.y[support])
            dual_coef = rho * dual_coef
            b = rho * b
            group_offsets = np.array([-rho, rho])
        original_coef = np.zeros(problem.original.rows)
        original_coef[data.row_indices[support]] = dual_coef
        coef = problem.sum_duplicates(original_coef)
        b = b - problem.offset
        if not problem.is_linear:
            return Candidate(coef=coef, b=b + group_offsets)
        w = data.X[support].T @ dual_coef
        return Candidate(beta=problem.form.split_coef(coef), w=w, b=b + float(w @ problem.gram.centre) + group_offsets)

    def _import_library(self) -> ModuleType:
        return svm

    def _get_max_iterations(self, row_count: int) -> int:
        """Return LIBSVM's own cap, which scikit-learn removes."""
        return min(max(10_000_000, 100 * row_count), 2**31 - 1)


class Intelex(LIBSVM):
    """Intel's build of scikit-learn's SVC, NuSVC, SVR and NuSVR, from the extra `intelex`."""

    kinds = ("svc", "nu-svc", "svr", "nu-svr")
    max_sparse_density = 0.02

    def __init__(self, tighten: bool = True, **options: Any) -> None:
        super().__init__(tighten, **options)
        self._import_library()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Import the library when a worker receives the backend, which is before any timer starts."""
        self.__dict__.update(state)
        self._import_library()

    def get_version(self) -> str:
        return describe_distribution("sklearnex")

    def _get_default_settings(self) -> dict[str, Any]:
        return super()._get_default_settings() | {"max_iter": _INTELEX_MAX_ITERATIONS}

    def _fit_estimator(self, estimator: Any, data: TrainingData) -> None:
        """Set the thread count directly, because off the main thread the library ignores `n_jobs` and warns."""
        import daal4py

        previous_thread_count = daal4py.num_threads()
        daal4py.daalinit(threads.get_thread_count())
        try:
            with ignore_warnings(message="'Threading' parallel backend"):
                super()._fit_estimator(estimator.set_params(n_jobs=threads.get_thread_count()), data)
        finally:
            daal4py.daalinit(previous_thread_count)

    def _import_library(self) -> ModuleType:
        try:
            from sklearnex import svm
        except ModuleNotFoundError:
            raise InputError(
                "The backend intelex needs an extra: in a clone of svmqp, run pip install '.[intelex]'."
            ) from None
        return svm

    def _get_max_iterations(self, row_count: int) -> int:
        return _INTELEX_MAX_ITERATIONS


class LIBLINEAR(ExternalSolver):
    """LIBLINEAR, through scikit-learn's LinearSVC, for linear problems without an intercept.

    See Fan, Chang, Hsieh, Wang and Lin, JMLR 9, 2008.
    """

    kinds = ("svc", "squared-svc")
    needs_intercept = False
    linear_only = True
    option_names = ("tol", "dual", "max_iter", "random_state")

    def refusal(self, problem: Problem) -> str | None:
        if not problem.intercept:
            return None
        return (
            "liblinear solves only problems without an intercept. Its own is the weight of a constant column, "
            "so add such a column, and set intercept=False."
        )

    def _get_default_settings(self) -> dict[str, Any]:
        defaults = svm.LinearSVC(random_state=0).get_params()
        if self.tighten:
            defaults["max_iter"] = _LIBLINEAR_MAX_ITERATIONS
        return {name: defaults[name] for name in self.option_names}

    def _build_estimator(self, problem: PresolvedProblem, data: TrainingData) -> Any:
        # Under a hard margin the two losses are the same problem, and only the hinge solver handles a huge C.
        loss = "squared_hinge" if problem.form.ridge.any() else "hinge"
        return svm.LinearSVC(C=data.C, loss=loss, fit_intercept=False, **self._get_default_settings())

    def _read_candidate(self, estimator: Any, problem: PresolvedProblem, data: TrainingData) -> Candidate:
        """LinearSVC keeps no multipliers, so the lower bound comes from those that svmqp fits to its w."""
        return Candidate(w=estimator.coef_[0])
