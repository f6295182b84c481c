"""The base class of the estimators: it validates input by scikit-learn's rules, solves, and holds the model."""

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from numbers import Integral
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils import compute_class_weight
from sklearn.utils.metadata_routing import MetadataRequest
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from svmqp.certificate.result import Certificate, MulticlassCertificate, describe_pair
from svmqp.kernels.functions import Kernel
from svmqp.models.decision_bounds import DecisionBounds
from svmqp.models.model import Model
from svmqp.problems.kinds import Kind
from svmqp.problems.validation import validate_features, validate_vector
from svmqp.solving.fit_result import FitResult, assemble_model
from svmqp.solving.multiclass import solve_subproblems
from svmqp.solving.options import SolverOptions
from svmqp.solving.subproblems import get_pair_labels, list_class_pairs
from svmqp.solving.training_set import TrainingSet
from svmqp.utils.arrays import Floats, Indices, Matrix, get_column_names
from svmqp.utils.errors import InputError

_ARRAY_FORMAT: dict[str, Any] = {"dtype": np.float64, "order": "C", "accept_sparse": "csr"}


def validate_training_data(estimator: Any, X: Any, y: Any) -> tuple[Matrix, np.ndarray]:
    """Return X and y as arrays, and set the estimator's `n_features_in_` and `feature_names_in_`."""
    if _is_numeric_matrix(X) and _is_finite_vector(y, X.shape[0]):
        estimator.n_features_in_ = X.shape[1]
        delete_attributes(estimator, "feature_names_in_")
    else:
        X, y = validate_data(estimator, X, y, ensure_all_finite=False, **_ARRAY_FORMAT)  # NaN is checked below
    return validate_features(X), y


def validate_prediction_rows(estimator: Any, X: Any, feature_count: int) -> Matrix:
    """Return X as an array. It must have the feature count and the column names of the training data."""
    expected_names = get_feature_names(estimator)
    if expected_names is None or get_column_names(X) == expected_names:
        values = X if expected_names is None else np.asarray(X)
        if _is_numeric_matrix(values) and values.shape[1] == feature_count:
            return validate_features(values)
    X = validate_data(estimator, X, reset=False, **_ARRAY_FORMAT)
    if X.shape[1] != feature_count:  # assigned coefficients may disagree with n_features_in_, or come without it
        raise InputError(f"X has {X.shape[1]:,} features, but the model has coefficients for {feature_count:,}.")
    return validate_features(X)


def get_feature_names(estimator: Any) -> tuple[str, ...] | None:
    """Return the column names of the estimator's training data, if it had any."""
    return tuple(getattr(estimator, "feature_names_in_", ())) or None


def get_label_name(y: Any) -> str | None:
    """Return the name of a series, if it is a string."""
    name = getattr(y, "name", None)
    return name if isinstance(name, str) else None


def delete_attributes(estimator: Any, *names: str) -> None:
    """Delete those of the attributes that an earlier fit has set."""
    for name in names:
        if hasattr(estimator, name):
            delattr(estimator, name)


def encode_labels(y: np.ndarray) -> tuple[np.ndarray, Indices]:
    """Return the sorted classes, and the class index of each row."""
    is_integral = y.dtype.kind in "iub" or (y.dtype.kind == "f" and np.array_equal(y, np.rint(y)))
    if not is_integral:
        check_classification_targets(y)
    classes = np.unique(y)
    if is_integral and 2 * len(classes) > len(y):  # the only integer labels that scikit-learn warns about
        check_classification_targets(y)
    if len(classes) < 2:
        raise InputError(f"An SVM needs two classes, but y has only one class, {classes.tolist()[0]!r}.")
    return classes, np.searchsorted(classes, y)


def compute_class_weights(
    class_weight: Any, classes: np.ndarray, class_indices: Indices, sample_weights: Floats | None = None
) -> Floats:
    """Return the weight of each class. "balanced" uses the row counts, or the sums of `sample_weights`."""
    if class_weight is None:
        return np.ones(len(classes))
    if isinstance(class_weight, str) and class_weight == "balanced":
        class_sizes = np.bincount(class_indices, sample_weights)
        return class_sizes.sum() / (len(classes) * np.where(class_sizes > 0, class_sizes, np.inf))
    if not isinstance(class_weight, dict):
        raise InputError(f"class_weight must be 'balanced' or a dict from label to weight, not {class_weight!r}.")
    weights = compute_class_weight(class_weight, classes=classes, y=classes)
    if not (np.isfinite(weights).all() and weights.min() >= 0):
        raise InputError(f"Class weights must be finite and non-negative, not {class_weight!r}.")
    return weights


def validate_intercept(intercept: Any, subproblem_count: int) -> Floats:
    """Return an assigned `intercept_` as a vector. A scalar applies to every subproblem."""
    values = intercept if np.ndim(intercept) else [intercept] * subproblem_count
    return validate_vector(values, subproblem_count, "intercept_", per="subproblem")


def validate_classes(classes: Any, class_count: int) -> np.ndarray:
    """Return a copy of an assigned `classes_`, which must have `class_count` labels."""
    classes = np.array(classes)
    if classes.shape != (class_count,):
        raise InputError(f"classes_ must have the shape ({class_count},) to match the model, not {classes.shape}.")
    return classes


def _is_numeric_matrix(X: Any) -> bool:
    """Return whether X can bypass scikit-learn's checks, which take longer than a small fit or prediction."""
    is_array = type(X) is np.ndarray or (sp.issparse(X) and X.format == "csr")
    return is_array and X.dtype.kind in "fiub" and X.ndim == 2 and min(X.shape) > 0


def _is_finite_vector(y: Any, length: int) -> bool:
    return type(y) is np.ndarray and y.dtype.kind in "fiub" and y.shape == (length,) and bool(np.isfinite(y).all())


class _ExposedArray(NamedTuple):
    """The value of a `FittedArray` that the user may hold a reference to."""

    value: Any
    snapshot: Any
    """The value that matches the model, or None after an assignment."""

    @property
    def is_edited(self) -> bool:
        if self.snapshot is None:
            return True
        if not sp.issparse(self.value):
            return not np.array_equal(self.value, self.snapshot)
        components = ("shape", "data", "indices", "indptr")
        return not all(np.array_equal(getattr(self.value, name), getattr(self.snapshot, name)) for name in components)


class FittedArray:
    """Decorator for a fitted attribute that users may assign to or edit in place, as they can in scikit-learn.

    The decorated method reads the attribute from the model. The user gets a copy, because a `Model` is immutable.
    `BaseSVM.model_` detects an edit of the copy, and replaces the model with one that has no certificate.
    """

    def __init__(self, read_from_model: Callable[[Any, Model], Any]) -> None:
        self._read_from_model = read_from_model
        self._name = read_from_model.__name__
        self.__doc__ = read_from_model.__doc__

    def __get__(self, estimator: BaseSVM | None, owner: type | None = None) -> Any:
        if estimator is None:
            return self
        if self._name not in estimator._exposed_arrays:
            snapshot = self._read_from_model(estimator, estimator._get_stored_model())
            estimator._expose_array(self._name, copy.deepcopy(snapshot), snapshot)
        return estimator._exposed_arrays[self._name].value

    def __set__(self, estimator: BaseSVM, value: Any) -> None:
        if isinstance(value, list | tuple):
            value = np.array(value)
        elif sp.issparse(value):
            value = value.tocsr()
        estimator._expose_array(self._name, value, snapshot=None)


class BaseSVM(BaseEstimator, ABC):
    """`fit` calls `build_training_set`, solves, and calls `set_fit_result`. A grid search calls them separately."""

    tol: float
    max_iter: int
    verbose: Any
    backend: Any
    _model: Model | None = None
    _is_converged = False
    _exposed_arrays: Mapping[str, _ExposedArray] = MappingProxyType({})

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train the model. If its duality gap exceeds `tol`, issue a ConvergenceWarning that states the gap.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The training rows. With a precomputed kernel, the kernel matrix.
        y : array-like of shape (n_samples,)
            The labels or regression targets.
        sample_weight : array-like of shape (n_samples,), optional
            A factor on each row's cost. A row of weight zero is ignored.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._replace_model(None)  # a failed fit must not leave the attributes of two different models
        options = self.build_solver_options()
        training_set = self.build_training_set(X, y, sample_weight)
        result = solve_subproblems(training_set, options)
        self.set_fit_result(training_set, result)
        if self.verbose:
            print(f"[svmqp] {self.certificate_}")
        if not self._is_converged:
            warnings.warn(self._describe_nonconvergence(training_set, result), ConvergenceWarning, stacklevel=2)
        return self

    @abstractmethod
    def build_training_set(self, X: Any, y: Any, sample_weight: Any = None) -> TrainingSet:
        """Validate the arguments of `fit`, and set the attributes that describe them, such as `n_features_in_`."""

    def build_solver_options(self) -> SolverOptions:
        """Return the options that `fit` passes to the solver."""
        if not (isinstance(self.max_iter, Integral) and self.max_iter >= -1):
            raise InputError(f"max_iter must be an integer, or -1 for no limit, not {self.max_iter!r}.")
        max_candidates = None if self.max_iter == -1 else max(int(self.max_iter), 1)
        return SolverOptions(self.backend, self.tol, max_candidates=max_candidates)

    @abstractmethod
    def build_hyperparameters(self) -> tuple[Kernel, Kind, float]:
        """Return the kernel, the kind and C. Raise InputError if one of their parameters is invalid."""

    def validate_rows(self, X: Any, feature_count: int) -> Matrix:
        """Return new rows in the representation of the training set, which has `feature_count` columns."""
        return validate_prediction_rows(self, X, feature_count)

    def set_fit_result(self, training_set: TrainingSet, result: FitResult) -> Self:
        """Become fitted with the solution of a training set from `build_training_set`."""
        iteration_counts = np.zeros(len(training_set.subproblems.class_pairs), np.int32)
        iteration_counts[training_set.subproblems.pair_indices] = result.iterations
        model = assemble_model(training_set, result)
        self.model_ = model
        self._set_fitted_attributes(model, iteration_counts)
        return self

    @property
    def model_(self) -> Model:
        """The model that makes the predictions. It includes every edit of the fitted attributes."""
        edited_names = {name for name, array in self._exposed_arrays.items() if array.is_edited}
        if edited_names:
            self._model = self._build_edited_model(edited_names)
            for name in edited_names:
                value = self._exposed_arrays[name].value
                self._expose_array(name, value, copy.deepcopy(value))
        return self._get_stored_model()

    @model_.setter
    def model_(self, model: Model) -> None:
        self._replace_model(model)
        self._is_converged = model.certificate is not None and model.certificate.gap <= self.tol

    @property
    def certificate_(self) -> Certificate | None:
        """The certificate of the subproblem with the largest gap, or None after an edit of the model."""
        return self.model_.certificate

    @property
    def certificates_(self) -> list[Certificate | None]:
        """A certificate for each subproblem, in the order of `intercept_`. It is None where a class has no weight."""
        model = self.model_
        if isinstance(model.certificate, MulticlassCertificate):
            label_pairs = get_pair_labels(model.classes, list_class_pairs(model.scheme, model.classes)).tolist()
            return [model.certificate.pairs.get((negative, positive)) for negative, positive in label_pairs]
        if len(model.b) == 1:
            return [model.certificate]
        # At most one subproblem was solved, and only that one has support vectors.
        return [model.certificate if support_count else None for support_count in np.diff(model.coef.indptr)]

    @property
    def fit_status_(self) -> int:
        """0 if the model is certified to the `tol` of its fit, and 1 otherwise."""
        return 0 if self.certificate_ is not None and self._is_converged else 1

    def compute_decision_bounds(self, X: Any, diagonal: Any = None) -> tuple[Floats, Floats]:
        """Bound the exact optimum's decision values, or a regressor's predictions, from the certificate.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, as for `predict`.
        diagonal : array-like of shape (n_samples,), optional
            k(x, x) for each row. ``kernel="precomputed"`` requires it.

        Returns
        -------
        lower, upper : ndarray
            Bounds with the shape of `decision_function`, or of a regressor's `predict`.
        """
        return self._create_decision_bounds(X, diagonal).bound_scores()

    def _create_decision_bounds(self, X: Any, diagonal: Any) -> DecisionBounds:
        return DecisionBounds(*self._prepare_prediction(X), diagonal)

    def get_metadata_routing(self) -> MetadataRequest:
        """Return the metadata requests. As in scikit-learn's estimators, `sample_weight` is requested by default."""
        requests = super().get_metadata_routing()
        for method_requests in (requests.fit, requests.score):
            if "sample_weight" in method_requests.requests:
                method_requests.add_auto_request("sample_weight")
        return requests

    def __sklearn_is_fitted__(self) -> bool:
        return self._model is not None

    def __getstate__(self) -> dict[str, Any]:
        """Omit the fitted attributes that duplicate the model."""
        state = dict(super().__getstate__())
        if "_exposed_arrays" in state:
            state["_exposed_arrays"] = {name: array for name, array in self._exposed_arrays.items() if array.is_edited}
        return state

    @abstractmethod
    def _set_fitted_attributes(self, model: Model, iteration_counts: Indices) -> None:
        """Set the fitted attributes that are not read from the model."""

    @abstractmethod
    def _build_edited_model(self, edited_names: set[str]) -> Model:
        """Return a model, without a certificate, that has the current values of these fitted attributes."""

    def _get_stored_model(self) -> Model:
        if self._model is None:
            raise NotFittedError(f"This {type(self).__name__} instance is not fitted yet; call fit first.")
        return self._model

    def _replace_model(self, model: Model | None) -> None:
        self._model = model
        self._exposed_arrays = {}

    def _expose_array(self, name: str, value: Any, snapshot: Any) -> None:
        # The mapping is replaced and never mutated, because another thread may be iterating over it in `model_`.
        self._exposed_arrays = {**self._exposed_arrays, name: _ExposedArray(value, snapshot)}

    def _prepare_prediction(self, X: Any) -> tuple[Model, Matrix]:
        """Return the current model, and X validated for it."""
        model = self.model_
        return model, self.validate_rows(X, model.features)

    def _describe_nonconvergence(self, training_set: TrainingSet, result: FitResult) -> str:
        worst_index = result.certificates.worst_index
        message = f"The fit is not certified: the gap is {result.certificates.gaps[worst_index]:.1e}"
        if len(training_set.subproblems.class_pairs) > 1:
            message += f" for {describe_pair(tuple(training_set.pair_labels[worst_index]))}"
        if 0 <= self.max_iter <= result.iterations[worst_index]:
            return f"{message}. It stopped at max_iter={self.max_iter}."
        return f"{message}. {result.messages[worst_index]}"
