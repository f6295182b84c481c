"""Kernel classifiers: SVC and NuSVC."""

import warnings
from typing import Any, NoReturn

import numpy as np
from sklearn.base import ClassifierMixin

from svmqp.estimators import base
from svmqp.estimators.base import FittedArray
from svmqp.estimators.kernel_base import BaseKernelSVM, get_sklearn_sign
from svmqp.models.model import Model
from svmqp.problems import kinds
from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.errors import InputError, build_unknown_name_error


class BaseSVC(ClassifierMixin, BaseKernelSVM):
    """The base class of the one-vs-one classifiers, which solve a subproblem for each pair of classes."""

    probability: bool | str
    class_weight: dict[Any, float] | str | None
    decision_function_shape: str
    break_ties: bool

    def decision_function(self, X: Any) -> Floats:
        """Return the decision values of the rows of X.

        With two classes there is one value for each row. Otherwise there is a column for each class if
        `decision_function_shape` is "ovr", and for each pair of classes if it is "ovo".
        """
        model, X = self._prepare_prediction(X)
        if self._validate_decision_function_shape() == "ovr" or len(model.b) == 1:
            return model.compute_scores(X)
        return get_sklearn_sign(model.classes) * model.compute_decision_values(X)

    def compute_decision_bounds(self, X: Any, diagonal: Any = None) -> tuple[Floats, Floats]:
        """Bound the exact optimum's decision values, from the certificate.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, as for `predict`.
        diagonal : array-like of shape (n_samples,), optional
            k(x, x) for each row. ``kernel="precomputed"`` requires it.

        Returns
        -------
        lower, upper : ndarray
            Bounds with the shape of `decision_function`.
        """
        bounds = self._create_decision_bounds(X, diagonal)
        return bounds.bound_scores(is_pairwise=self._validate_decision_function_shape() == "ovo")

    def predict(self, X: Any) -> np.ndarray:
        """Return the class with the most one-vs-one votes for each row of X."""
        if self.break_ties and self._validate_decision_function_shape() == "ovo":
            raise InputError("break_ties must be False when decision_function_shape is 'ovo'.")
        model, X = self._prepare_prediction(X)
        return model.predict_prepared(X, bool(self.break_ties))

    @property
    def predict_proba(self) -> NoReturn:
        """Not available; use `sklearn.calibration.CalibratedClassifierCV`."""
        raise AttributeError(self._format_probability_error())

    predict_log_proba = predict_proba

    @FittedArray
    def classes_(self, model: Model) -> np.ndarray | None:
        """The class labels."""
        return model.classes

    def _validate_targets(self, y: np.ndarray, sample_weights: Floats) -> tuple[np.ndarray, Indices, Floats]:
        if self.probability and self.probability != "deprecated":
            raise InputError(self._format_probability_error())
        self._validate_decision_function_shape()
        classes, class_indices = base.encode_labels(y)
        self.class_weight_ = base.compute_class_weights(self.class_weight, classes, class_indices)
        return classes, class_indices, self._apply_class_weights(sample_weights, class_indices)

    def _apply_class_weights(self, sample_weights: Floats, class_indices: Indices) -> Floats:
        return sample_weights * self.class_weight_[class_indices]

    def _validate_decision_function_shape(self) -> str:
        """Return the parameter. It is validated at each use, because it may be changed after `fit`."""
        if self.decision_function_shape not in ("ovr", "ovo"):
            raise build_unknown_name_error("decision_function_shape", self.decision_function_shape, ["ovr", "ovo"])
        return self.decision_function_shape

    def _format_probability_error(self) -> str:
        name = f"svmqp.{type(self).__name__}"
        return (
            f"{name} gives no probabilities, since no certificate covers them; "
            f"use CalibratedClassifierCV({name}(), ensemble=False) from sklearn.calibration."
        )


class SVC(BaseSVC):
    """C-support vector classification, as in `sklearn.svm.SVC`, with a certified duality gap.

    With more than two classes, one subproblem is solved and certified for each pair of classes.

    Parameters
    ----------
    C : float, default=1.0
        The cost of slack. `math.inf` gives the hard margin.
    kernel : {"rbf", "linear", "poly", "sigmoid", "precomputed"}, Kernel or callable, default="rbf"
        A name, a kernel such as `RBF(0.5)`, or a callable that returns the kernel matrix between two sets of rows.
    degree : int, default=3
        The degree of the polynomial kernel.
    gamma : float, "scale" or "auto", default="scale"
        The kernel coefficient γ. "scale" is 1 / (n_features · X.var()), and "auto" is 1 / n_features.
    coef0 : float, default=0.0
        The constant term of the polynomial and sigmoid kernels.
    shrinking : bool, default=True
        Accepted, and without effect.
    probability : bool, default="deprecated"
        It must not be True, since no certificate covers probabilities.
    tol : float, default=1e-6
        The relative duality gap to certify.
    cache_size : float, default=512
        The size of the kernel cache in megabytes.
    class_weight : dict or "balanced", default=None
        A factor on C for each label. "balanced" gives every class the same total weight.
    verbose : bool, default=False
        Whether to print the certificate.
    max_iter : int, default=-1
        The maximum number of candidates to certify, or -1 for no limit.
    decision_function_shape : {"ovr", "ovo"}, default="ovr"
        Whether `decision_function` has a column for each class, or for each pair of classes.
    break_ties : bool, default=False
        Whether to break a tied vote by the decision values. Otherwise the first of the tied classes wins.
    random_state : object, default=None
        Accepted, and without effect.
    backend : str or Backend, default="auto"
        The solver, as in `svmqp.solve`.

    Attributes
    ----------
    certificate_ : Certificate or None
        The certificate of the subproblem with the largest gap. It is None after an edit of the fitted attributes.
    certificates_ : list of Certificate or None
        The certificate of each subproblem, in the order of `intercept_`.
    model_ : Model
        The model that makes the predictions.
    classes_, class_weight_ : ndarray of shape (n_classes,)
        The class labels, and the factor on C for each.
    support_ : ndarray of shape (n_SV,)
        The indices of the support vectors in the training data.
    support_vectors_ : ndarray or sparse matrix of shape (n_SV, n_features)
        The support vectors.
    n_support_ : ndarray of shape (n_classes,)
        The number of support vectors of each class.
    dual_coef_ : ndarray or sparse matrix of shape (n_classes - 1, n_SV)
        The coefficients of the support vectors, in LIBSVM's layout.
    intercept_ : ndarray of shape (n_subproblems,)
        The intercept of each subproblem.
    coef_ : ndarray or sparse matrix of shape (n_subproblems, n_features)
        The weight vectors, which only the linear kernel has. It is read-only.
    fit_status_ : int
        0 if the model is certified to `tol`, and 1 otherwise.
    n_iter_ : ndarray of shape (n_subproblems,)
        The number of candidates that were certified for each subproblem.

    Examples
    --------
    >>> from svmqp import SVC
    >>> model = SVC(kernel="linear").fit([[0, 0], [1, 1], [3, 3], [4, 4]], ["low", "low", "high", "high"])
    >>> model.predict([[0.5, 0.5]]).tolist()
    ['low']
    >>> bool(model.certificate_.gap <= 1e-6)
    True
    """

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool | str = "deprecated",
        tol: float = 1e-6,
        cache_size: float = 512,
        class_weight: dict[Any, float] | str | None = None,
        verbose: bool = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        backend: Any = "auto",
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.probability = probability
        self.tol = tol
        self.cache_size = cache_size
        self.class_weight = class_weight
        self.verbose = verbose
        self.max_iter = max_iter
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state
        self.backend = backend

    def _build_kind(self) -> kinds.Kind:
        return kinds.SVC()


class NuSVC(BaseSVC):
    """Nu-support vector classification, as in `sklearn.svm.NuSVC`, with a certified duality gap.

    Parameters
    ----------
    nu : float, default=0.5
        For each pair of classes, an upper bound on the fraction of margin errors, and a lower bound on the fraction
        of support vectors.
    kernel : {"rbf", "linear", "poly", "sigmoid", "precomputed"}, Kernel or callable, default="rbf"
        As in `SVC`.
    degree : int, default=3
        The degree of the polynomial kernel.
    gamma : float, "scale" or "auto", default="scale"
        As in `SVC`.
    coef0 : float, default=0.0
        The constant term of the polynomial and sigmoid kernels.
    shrinking : bool, default=True
        Accepted, and without effect.
    probability : bool, default="deprecated"
        It must not be True, since no certificate covers probabilities.
    tol : float, default=1e-6
        The relative duality gap to certify.
    cache_size : float, default=512
        The size of the kernel cache in megabytes.
    class_weight : dict or "balanced", default=None
        Without effect, as in scikit-learn. Pass `sample_weight` to `fit` instead.
    verbose : bool, default=False
        Whether to print the certificate.
    max_iter : int, default=-1
        The maximum number of candidates to certify, or -1 for no limit.
    decision_function_shape : {"ovr", "ovo"}, default="ovr"
        Whether `decision_function` has a column for each class, or for each pair of classes.
    break_ties : bool, default=False
        Whether to break a tied vote by the decision values. Otherwise the first of the tied classes wins.
    random_state : object, default=None
        Accepted, and without effect.
    backend : str or Backend, default="auto"
        The solver, as in `svmqp.solve`.

    Attributes
    ----------
    certificate_ : Certificate or None
        The bounds on the optimal objective. It is None after an edit of the fitted attributes.
    model_ : Model
        The model that makes the predictions.
    classes_, support_, support_vectors_, n_support_, dual_coef_, intercept_, coef_, fit_status_, n_iter_
        As in `SVC`.

    Examples
    --------
    >>> from svmqp import NuSVC
    >>> NuSVC(nu=0.5).fit([[0], [1], [3], [4]], [0, 0, 1, 1]).predict([[0.5], [3.5]])
    array([0, 1])
    """

    def __init__(
        self,
        *,
        nu: float = 0.5,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool | str = "deprecated",
        tol: float = 1e-6,
        cache_size: float = 512,
        class_weight: dict[Any, float] | str | None = None,
        verbose: bool = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        backend: Any = "auto",
    ) -> None:
        self.nu = nu
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.probability = probability
        self.tol = tol
        self.cache_size = cache_size
        self.class_weight = class_weight
        self.verbose = verbose
        self.max_iter = max_iter
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state
        self.backend = backend

    def _build_kind(self) -> kinds.Kind:
        return kinds.NuSVC(self.nu)

    def _apply_class_weights(self, sample_weights: Floats, class_indices: Indices) -> Floats:
        if np.ptp(self.class_weight_):
            message = "class_weight has no effect on NuSVC, here as in scikit-learn; pass sample_weight to fit instead."
            warnings.warn(message, stacklevel=5)
        return sample_weights
