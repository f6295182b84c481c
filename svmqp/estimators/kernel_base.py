"""The base class of the five kernel estimators, and scikit-learn's conventions for their kernels and signs."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils import Tags, check_consistent_length, column_or_1d

from svmqp.estimators import base
from svmqp.estimators.base import BaseSVM, FittedArray
from svmqp.kernels.functions import Gamma, Kernel, Precomputed, as_kernel, create_kernel, resolve_gamma
from svmqp.models.decision_bounds import DecisionBounds
from svmqp.models.model import Model
from svmqp.models.multiclass import from_libsvm_coef, to_libsvm_coef
from svmqp.problems import validation
from svmqp.problems.kinds import Kind
from svmqp.solving.options import SolverOptions
from svmqp.solving.training_set import TrainingSet
from svmqp.utils.arrays import Floats, Indices, Matrix, as_readonly, to_dense
from svmqp.utils.errors import InputError


def is_callable_kernel(kernel: Any) -> bool:
    """Return whether `kernel` is a user-defined callable, as opposed to a name or a `Kernel`."""
    return callable(kernel) and not isinstance(kernel, Kernel | type)


def build_estimator_kernel(estimator: Any, gamma: Gamma) -> Kernel:
    """Return the estimator's kernel. A callable is evaluated once on all the rows, so it counts as precomputed."""
    if isinstance(estimator.kernel, str):
        return create_kernel(estimator.kernel, gamma, estimator.degree, estimator.coef0)
    return Precomputed() if is_callable_kernel(estimator.kernel) else as_kernel(estimator.kernel)


def get_sklearn_sign(classes: np.ndarray | None) -> int:
    """Return the factor between a `Model`'s coefficients and an estimator's.

    With more than two classes, scikit-learn's decision value is positive for the first class of a pair, and a
    `Model`'s is positive for the second.
    """
    return 1 if classes is None or len(classes) == 2 else -1


class BaseKernelSVM(BaseSVM):
    """A subclass defines `_build_kind`, and has scikit-learn's parameters for that kind."""

    C: float
    kernel: Any
    gamma: float | str
    cache_size: float
    _function: Any = None
    """The callable kernel of the last fit. Prediction uses it even if `kernel` has been changed since."""
    _function_rows: Any = None
    """The training rows, which are the callable's second argument."""
    _sparse_type: type = sp.csr_array

    def build_training_set(self, X: Any, y: Any, sample_weight: Any = None) -> TrainingSet:
        kernel, kind, C = self.build_hyperparameters()
        label_name = base.get_label_name(y)
        if kind.task == "novelty":
            y = np.ones(_count_rows(X))
        if is_callable_kernel(self.kernel):  # the rows may be of any type that the callable accepts, such as strings
            self._function = self.kernel
            self._function_rows = X
            check_consistent_length(X, y)
            y = column_or_1d(y, warn=True)
            self.shape_fit_ = getattr(X, "shape", y.shape)
            base.delete_attributes(self, "n_features_in_", "feature_names_in_")
            X = self._evaluate_callable_kernel(X)
        else:
            if kernel.is_precomputed and sp.issparse(X):
                raise TypeError("Sparse precomputed kernels cannot be used; pass X.toarray().")
            self._function = None
            self._function_rows = None
            self._sparse_type = sp.csr_matrix if sp.isspmatrix(X) else sp.csr_array
            X, y = base.validate_training_data(self, X, y)
            self.shape_fit_ = X.shape
        classes, targets, weights = self._validate_targets(y, validation.validate_sample_weight(sample_weight, len(y)))
        return TrainingSet(
            X=X,
            y=targets,
            classes=classes,
            weights=weights,
            kernel=resolve_gamma(kernel, X),
            kind=kind,
            C=C if kind.has_C else None,
            zero_is_positive=classes is not None,
            feature_names=base.get_feature_names(self),
            label_name=label_name,
        )

    def build_hyperparameters(self) -> tuple[Kernel, Kind, float]:
        kind = self._build_kind()
        kernel = build_estimator_kernel(self, self.gamma)
        return kernel, kind, validation.validate_positive(self.C, "C") if kind.has_C else 1.0

    def build_solver_options(self) -> SolverOptions:
        return replace(
            super().build_solver_options(), cache_mb=validation.validate_positive(self.cache_size, "cache_size")
        )

    def validate_rows(self, X: Any, feature_count: int) -> Matrix:
        if self._function is None:
            return super().validate_rows(X, feature_count)
        return self._evaluate_callable_kernel(X)

    @FittedArray
    def support_(self, model: Model) -> np.ndarray:
        """The indices of the support vectors in the training data."""
        return np.asarray(model.support, np.int32)

    @FittedArray
    def n_support_(self, model: Model) -> np.ndarray:
        """The number of support vectors of each class."""
        return np.array([model.coef.shape[1]] if model.counts is None else model.counts, np.int32)

    @FittedArray
    def support_vectors_(self, model: Model) -> Matrix:
        """The support vectors. It is empty with a precomputed or callable kernel."""
        return np.empty((0, 0)) if model.kernel.is_precomputed else self._match_input_format(model.support_vectors)

    @FittedArray
    def dual_coef_(self, model: Model) -> Matrix:
        """The coefficients of the support vectors, in LIBSVM's layout."""
        table = model.coef if model.counts is None else to_libsvm_coef(model.coef, model.counts)
        return self._match_input_format(get_sklearn_sign(model.classes) * table)

    @FittedArray
    def intercept_(self, model: Model) -> Floats:
        """The intercept b of each subproblem."""
        return get_sklearn_sign(model.classes) * model.b

    @property
    def coef_(self) -> Matrix:
        """The linear kernel's weight vector w, with a row for each subproblem. It is read-only."""
        model = self.model_
        if not model.kernel.is_linear:
            raise AttributeError("coef_ is only available when using a linear kernel")
        return as_readonly(self._match_input_format(get_sklearn_sign(model.classes) * model.compute_linear_weights()))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        is_precomputed = str(getattr(self.kernel, "name", self.kernel)).lower() == Precomputed.name
        tags.input_tags.pairwise = is_precomputed
        tags.input_tags.sparse = not is_precomputed
        return tags

    @abstractmethod
    def _build_kind(self) -> Kind:
        """Return the kind, with its parameters validated."""

    def _validate_targets(self, y: np.ndarray, sample_weights: Floats) -> tuple[np.ndarray | None, np.ndarray, Floats]:
        """Return the classes, the targets and the row weights of the training set."""
        _, targets = validation.validate_targets("regression", y, len(y))
        return None, targets, sample_weights

    def _set_fitted_attributes(self, model: Model, iteration_counts: Indices) -> None:
        self.n_iter_ = int(iteration_counts[0]) if model.classes is None else iteration_counts
        self._gamma = model.kernel.parameters.get("gamma", 0.0)

    def _build_edited_model(self, edited_names: set[str]) -> Model:
        model = self._get_stored_model()
        sign = get_sklearn_sign(model.classes)
        changes: dict[str, Any] = {"certificate": None}
        if "intercept_" in edited_names:
            changes["b"] = sign * base.validate_intercept(self.intercept_, len(model.b))
        if "classes_" in edited_names:
            classes = base.validate_classes(self.classes_, len(self.n_support_))
            changes["classes"] = classes
            changes["layout"] = replace(model.layout, labels=tuple(classes.tolist()))
        if edited_names - {"intercept_", "classes_"}:
            changes |= self._read_kernel_expansion(model)
        return replace(model, **changes)

    def _read_kernel_expansion(self, model: Model) -> dict[str, Any]:
        """Return the fields of `Model` that the support vectors and their coefficients determine."""
        table = get_sklearn_sign(model.classes) * np.array(to_dense(self.dual_coef_), float)
        support = np.array(self.support_, int)
        counts = None if model.counts is None else np.array(self.n_support_, int)
        vectors = model.support_vectors
        actual_shapes = {"dual_coef_": table.shape}
        expected_shapes = {"dual_coef_": (1 if model.counts is None else len(model.counts) - 1, len(support))}
        if not model.kernel.is_precomputed:
            vectors = self.support_vectors_
            actual_shapes["support_vectors_"] = vectors.shape
            expected_shapes["support_vectors_"] = (len(support), model.features)
        for name, expected in expected_shapes.items():
            if actual_shapes[name] != expected:
                raise InputError(f"{name} must have the shape {expected} to match support_, not {actual_shapes[name]}.")
        if counts is not None and (counts.shape != (len(table) + 1,) or counts.sum() != len(support)):
            raise InputError(f"n_support_ must have one count for each class, and their sum must be {len(support):,}.")
        if not np.isfinite(table).all():
            raise InputError("dual_coef_ contains NaN or infinity.")
        return {
            "support_vectors": validation.validate_features(vectors, copy=True),
            "coef": sp.csr_array(table) if counts is None else from_libsvm_coef(table, counts),
            "support": support,
            "counts": counts,
            "beta": None,
            "w": None,
        }

    def _match_input_format(self, matrix: Matrix) -> Matrix:
        """Return `matrix` as sparse if the training rows were sparse, and as dense otherwise."""
        if sp.issparse(self._get_stored_model().support_vectors):
            return self._sparse_type(matrix)
        return to_dense(matrix)

    def _create_decision_bounds(self, X: Any, diagonal: Any) -> DecisionBounds:
        if self._function is not None and diagonal is None:
            blocks = [X[start : start + 128] for start in range(0, _count_rows(X), 128)]
            diagonal = np.concatenate([np.diagonal(to_dense(self._function(block, block))) for block in blocks])
        return super()._create_decision_bounds(X, diagonal)

    def _evaluate_callable_kernel(self, X: Any) -> Floats:
        """Return the kernel matrix between X and the training rows."""
        values = to_dense(self._function(X, self._function_rows))
        expected_shape = (_count_rows(X), _count_rows(self._function_rows))
        if np.shape(values) != expected_shape:
            raise InputError(
                "The kernel function must return a row for each row of its first argument and a column for each of "
                f"its second, which is the shape {expected_shape}, but it returned the shape {np.shape(values)}."
            )
        try:
            return validation.validate_features(values)
        except InputError:
            raise InputError("The kernel function must return finite real numbers, without NaN.") from None


def _count_rows(X: Any) -> int:
    if getattr(X, "shape", None):
        return int(X.shape[0])
    return len(X) if hasattr(X, "__len__") else len(np.asarray(X))
