"""Linear estimators that solve LIBLINEAR's problems (Fan et al., JMLR 9, 2008)."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from svmqp.data.dataset import Layout
from svmqp.estimators import base
from svmqp.estimators.base import BaseSVM, FittedArray
from svmqp.kernels.functions import Kernel, Linear
from svmqp.models.model import Model
from svmqp.models.multiclass import Scheme
from svmqp.problems import kinds, validation
from svmqp.solving.training_set import TrainingSet
from svmqp.utils.arrays import Floats, Indices, Matrix, to_dense
from svmqp.utils.errors import InputError, build_unknown_name_error

_CLASSIFICATION_KINDS = {"hinge": kinds.SVC(), "squared_hinge": kinds.SquaredSVC()}
_REGRESSION_KINDS = {"epsilon_insensitive": kinds.SVR, "squared_epsilon_insensitive": kinds.SquaredSVR}


class BaseLinearSVM(BaseSVM):
    """The base class of the estimators whose model is w alone. The intercept is the weight of a constant column."""

    C: float
    fit_intercept: bool
    intercept_scaling: float
    _has_sparse_coef = False

    def build_hyperparameters(self) -> tuple[Kernel, kinds.Kind, float]:
        kind = self._build_kind()
        self._validate_choices({"dual": ["auto", True, False], "fit_intercept": [True, False]})
        if self.fit_intercept and validation.validate_positive(self.intercept_scaling, "intercept_scaling") == math.inf:
            raise InputError("intercept_scaling must be finite; SVC and SVR have an unpenalized intercept.")
        return Linear(), kind, validation.validate_positive(self.C, "C")

    @FittedArray
    def coef_(self, model: Model) -> Matrix:
        """The weight vector w of each subproblem. For regression it is one-dimensional."""
        w = model.compute_linear_weights()
        if self._has_sparse_coef:
            return sp.csr_matrix(w)
        return to_dense(w)[0] if model.classes is None else to_dense(w)

    @FittedArray
    def intercept_(self, model: Model) -> Floats | float:
        """The intercept b of each subproblem, or 0.0 without `fit_intercept`."""
        return model.b if model.intercept_scaling is not None or model.b.any() else 0.0

    def __sklearn_is_fitted__(self) -> bool:
        """As in scikit-learn, assigning the coefficients is an alternative to calling `fit`."""
        return super().__sklearn_is_fitted__() or "coef_" in self._exposed_arrays

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @abstractmethod
    def _build_kind(self) -> kinds.Kind:
        """Return the kind, with the parameters of the subclass validated."""

    def _get_training_set_arguments(self, y: Any) -> dict[str, Any]:
        """Return the fields of the training set that do not depend on the task."""
        kernel, kind, C = self.build_hyperparameters()
        return {
            "kernel": kernel,
            "kind": kind,
            "C": C,
            "intercept": False,
            "intercept_scaling": self._get_intercept_scaling(),
            "keeps_vectors": False,
            "feature_names": base.get_feature_names(self),
            "label_name": base.get_label_name(y),
        }

    def _get_intercept_scaling(self) -> float | None:
        return float(self.intercept_scaling) if self.fit_intercept else None

    def _set_fitted_attributes(self, model: Model, iteration_counts: Indices) -> None:
        self.n_iter_ = int(iteration_counts.max())
        self._has_sparse_coef = False

    def _build_edited_model(self, edited_names: set[str]) -> Model:
        _, kind, C = self.build_hyperparameters()
        is_classifier = kind.task == "classification"
        if self._model is None:
            required_names = {"coef_", "intercept_", "classes_"} if is_classifier else {"coef_", "intercept_"}
            if missing_names := sorted(required_names - edited_names):
                raise NotFittedError(f"{type(self).__name__} is not fitted; call fit, or assign {missing_names[0]}.")

        self._has_sparse_coef = sp.issparse(self.coef_)
        w = validation.validate_features(self.coef_ if self._has_sparse_coef else np.atleast_2d(self.coef_), copy=True)
        subproblem_count, feature_count = w.shape
        if subproblem_count > 1 and not is_classifier:
            raise InputError(f"coef_ must have the shape (n_features,), not {w.shape}.")
        b = base.validate_intercept(self.intercept_, subproblem_count)
        classes = base.validate_classes(self.classes_, max(subproblem_count, 2)) if is_classifier else None
        labels = () if classes is None else tuple(classes.tolist())

        previous = self._model
        if previous is not None and w.shape == (len(previous.b), previous.features):  # keep its training metadata
            layout = replace(previous.layout, labels=labels)
            return replace(previous, w=w, b=b, classes=classes, layout=layout, certificate=None)
        feature_names = base.get_feature_names(self)
        if feature_names is not None and len(feature_names) != feature_count:
            raise InputError(f"coef_ has {feature_count:,} columns, but feature_names_in_ has {len(feature_names):,}.")
        return Model(
            kernel=Linear(),
            support_vectors=np.empty((0, feature_count)),
            coef=sp.csr_array((subproblem_count, 0)),
            b=b,
            w=w,
            layout=Layout(feature_count, feature_names, labels=labels, task=kind.task),
            scheme=Scheme.SINGLE if subproblem_count == 1 else Scheme.ONE_VS_REST,
            classes=classes,
            counts=None if classes is None else np.zeros(len(classes), int),
            kind=kind.name,
            parameters=kind.parameters,
            C=C,
            intercept=False,
            intercept_scaling=self._get_intercept_scaling(),
        )

    def _validate_choices(self, choices_by_parameter: Mapping[str, Sequence[Any]]) -> None:
        for name, choices in choices_by_parameter.items():
            if getattr(self, name) not in choices:
                raise build_unknown_name_error(name, getattr(self, name), map(str, choices))


class LinearSVC(ClassifierMixin, BaseLinearSVM):
    """Linear support vector classification, as in `sklearn.svm.LinearSVC`, with a certified duality gap.

    With more than two classes, one one-vs-rest subproblem is solved and certified for each class.

    Parameters
    ----------
    penalty : "l2", default="l2"
        The regularizer. The L1 penalty is not supported.
    loss : {"squared_hinge", "hinge"}, default="squared_hinge"
        The loss function.
    dual : bool or "auto", default="auto"
        Accepted, and without effect: the primal and the dual have the same solution.
    tol : float, default=1e-6
        The relative duality gap to certify.
    C : float, default=1.0
        The cost of slack.
    multi_class : "ovr", default="ovr"
        The multiclass scheme. Crammer-Singer is not supported.
    fit_intercept : bool, default=True
        Whether to append a constant column to X. Its weight is penalized like any other.
    intercept_scaling : float, default=1
        The value of that column. A larger value penalizes the intercept less.
    class_weight : dict or "balanced", default=None
        A factor on C for each label. With more than two classes, it applies only in that class's own subproblem.
    verbose : int, default=0
        Whether to print the certificate.
    random_state : object, default=None
        Accepted, and without effect.
    max_iter : int, default=-1
        The maximum number of candidates to certify for each subproblem, or -1 for no limit.
    backend : str or Backend, default="auto"
        The solver, as in `svmqp.solve`.

    Attributes
    ----------
    coef_ : ndarray of shape (n_subproblems, n_features)
        The weight vector of each subproblem.
    intercept_ : ndarray of shape (n_subproblems,) or float
        The intercept of each subproblem, or 0.0 without `fit_intercept`.
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    n_iter_ : int
        The largest number of candidates that were certified for one subproblem.
    certificate_, certificates_, model_, fit_status_
        As in `SVC`.

    Examples
    --------
    >>> from svmqp import LinearSVC
    >>> model = LinearSVC(loss="hinge", C=10).fit([[-2], [-1], [1], [2]], [0, 0, 1, 1])
    >>> model.coef_.round(3)
    array([[1.]])
    >>> model.intercept_ += 0.5
    >>> print(model.certificate_)
    None
    """

    def __init__(
        self,
        penalty: str = "l2",
        loss: str = "squared_hinge",
        *,
        dual: bool | str = "auto",
        tol: float = 1e-6,
        C: float = 1.0,
        multi_class: str = "ovr",
        fit_intercept: bool = True,
        intercept_scaling: float = 1,
        class_weight: dict[Any, float] | str | None = None,
        verbose: int = 0,
        random_state: Any = None,
        max_iter: int = -1,
        backend: Any = "auto",
    ) -> None:
        self.penalty = penalty
        self.loss = loss
        self.dual = dual
        self.tol = tol
        self.C = C
        self.multi_class = multi_class
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.class_weight = class_weight
        self.verbose = verbose
        self.random_state = random_state
        self.max_iter = max_iter
        self.backend = backend

    def build_training_set(self, X: Any, y: Any, sample_weight: Any = None) -> TrainingSet:
        X, labels = base.validate_training_data(self, X, y)
        classes, class_indices = base.encode_labels(labels)
        sample_weights = validation.validate_sample_weight(sample_weight, len(labels))
        return TrainingSet(
            X=X,
            y=class_indices,
            classes=classes,
            weights=sample_weights,
            own_class_weights=base.compute_class_weights(self.class_weight, classes, class_indices, sample_weights),
            **self._get_training_set_arguments(y),
        )

    def decision_function(self, X: Any) -> Floats:
        """Return the decision values of the rows of X: one for two classes, and otherwise one for each class."""
        model, X = self._prepare_prediction(X)
        return model.compute_scores(X)

    def predict(self, X: Any) -> np.ndarray:
        """Return the class with the largest decision value for each row of X."""
        model, X = self._prepare_prediction(X)
        return model.predict_prepared(X)

    def sparsify(self) -> Self:
        """Convert `coef_` to a sparse matrix."""
        return self._set_coef_format(is_sparse=True)

    def densify(self) -> Self:
        """Convert `coef_` to a dense array."""
        return self._set_coef_format(is_sparse=False)

    @FittedArray
    def classes_(self, model: Model) -> np.ndarray | None:
        """The class labels."""
        return model.classes

    def _set_coef_format(self, is_sparse: bool) -> Self:
        self._replace_model(self.model_)  # this discards the exposed coef_, so that it is read again
        self._has_sparse_coef = is_sparse
        return self

    def _build_kind(self) -> kinds.Kind:
        if self.penalty == "l1":
            raise InputError("The L1 penalty (penalty='l1') is not an SVM that svmqp can certify; use penalty='l2'.")
        if self.multi_class == "crammer_singer":
            raise InputError(
                "The Crammer-Singer problem (multi_class='crammer_singer') is not one that svmqp can certify; "
                "use multi_class='ovr'."
            )
        self._validate_choices({"penalty": ["l2"], "loss": list(_CLASSIFICATION_KINDS), "multi_class": ["ovr"]})
        return _CLASSIFICATION_KINDS[self.loss]


class LinearSVR(RegressorMixin, BaseLinearSVM):
    """Linear support vector regression, as in `sklearn.svm.LinearSVR`, with a certified duality gap.

    Parameters
    ----------
    epsilon : float, default=0.0
        The half-width of the tube, in the units of y. An error within the tube has no cost.
    tol : float, default=1e-6
        The relative duality gap to certify.
    C : float, default=1.0
        The factor on the loss.
    loss : {"epsilon_insensitive", "squared_epsilon_insensitive"}, default="epsilon_insensitive"
        The loss function.
    fit_intercept : bool, default=True
        Whether to append a constant column to X. Its weight is penalized like any other.
    intercept_scaling : float, default=1.0
        The value of that column. A larger value penalizes the intercept less.
    dual : bool or "auto", default="auto"
        Accepted, and without effect: the primal and the dual have the same solution.
    verbose : int, default=0
        Whether to print the certificate.
    random_state : object, default=None
        Accepted, and without effect.
    max_iter : int, default=-1
        The maximum number of candidates to certify, or -1 for no limit.
    backend : str or Backend, default="auto"
        The solver, as in `svmqp.solve`.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The weight vector.
    intercept_ : ndarray of shape (1,) or float
        The intercept, or 0.0 without `fit_intercept`.
    n_iter_ : int
        The number of candidates that were certified.
    certificate_, model_, fit_status_
        As in `SVC`.

    Examples
    --------
    >>> from svmqp import LinearSVR
    >>> model = LinearSVR(C=10).fit([[0], [1], [2]], [1, 3, 5])
    >>> model.coef_.round(3), model.intercept_.round(3)
    (array([2.]), array([1.]))
    """

    def __init__(
        self,
        *,
        epsilon: float = 0.0,
        tol: float = 1e-6,
        C: float = 1.0,
        loss: str = "epsilon_insensitive",
        fit_intercept: bool = True,
        intercept_scaling: float = 1.0,
        dual: bool | str = "auto",
        verbose: int = 0,
        random_state: Any = None,
        max_iter: int = -1,
        backend: Any = "auto",
    ) -> None:
        self.epsilon = epsilon
        self.tol = tol
        self.C = C
        self.loss = loss
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.dual = dual
        self.verbose = verbose
        self.random_state = random_state
        self.max_iter = max_iter
        self.backend = backend

    def build_training_set(self, X: Any, y: Any, sample_weight: Any = None) -> TrainingSet:
        X, targets = base.validate_training_data(self, X, y)
        _, targets = validation.validate_targets("regression", targets, len(targets))
        sample_weights = validation.validate_sample_weight(sample_weight, len(targets))
        return TrainingSet(X=X, y=targets, weights=sample_weights, **self._get_training_set_arguments(y))

    def predict(self, X: Any) -> Floats:
        """Return the predicted target for each row of X."""
        model, X = self._prepare_prediction(X)
        return model.predict_prepared(X)

    def _build_kind(self) -> kinds.Kind:
        self._validate_choices({"loss": list(_REGRESSION_KINDS)})
        return _REGRESSION_KINDS[self.loss](self.epsilon)
