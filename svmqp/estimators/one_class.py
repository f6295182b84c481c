"""Novelty detection: OneClassSVM."""

from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin

from svmqp.estimators.kernel_base import BaseKernelSVM
from svmqp.problems import kinds
from svmqp.utils.arrays import Floats


class OneClassSVM(OutlierMixin, BaseKernelSVM):
    """A one-class SVM, as in `sklearn.svm.OneClassSVM`, with a certified duality gap.

    Parameters
    ----------
    nu : float, default=0.5
        An upper bound on the fraction of training outliers, and a lower bound on the fraction of support vectors.
    kernel : {"rbf", "linear", "poly", "sigmoid", "precomputed"}, Kernel or callable, default="rbf"
        As in `SVC`.
    degree : int, default=3
        The degree of the polynomial kernel.
    gamma : float, "scale" or "auto", default="scale"
        As in `SVC`.
    coef0 : float, default=0.0
        The constant term of the polynomial and sigmoid kernels.
    tol : float, default=1e-6
        The relative duality gap to certify.
    shrinking : bool, default=True
        Accepted, and without effect.
    cache_size : float, default=512
        The size of the kernel cache in megabytes.
    verbose : bool, default=False
        Whether to print the certificate.
    max_iter : int, default=-1
        The maximum number of candidates to certify, or -1 for no limit.
    backend : str or Backend, default="auto"
        The solver, as in `svmqp.solve`.

    Attributes
    ----------
    certificate_ : Certificate or None
        The bounds on the optimal objective. It is None after an edit of the fitted attributes.
    model_ : Model
        The model that makes the predictions.
    support_, support_vectors_, n_support_, dual_coef_, intercept_, coef_, fit_status_, n_iter_
        As in `SVC`.
    offset_ : ndarray of shape (1,)
        The negated intercept: `decision_function` equals `score_samples` minus `offset_`.

    Examples
    --------
    >>> from svmqp import OneClassSVM
    >>> model = OneClassSVM(gamma=0.1).fit([[0], [1], [2], [3]])
    >>> model.predict([[1.5], [10]])
    array([ 1, -1])
    """

    def __init__(
        self,
        *,
        nu: float = 0.5,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float = 1e-6,
        shrinking: bool = True,
        cache_size: float = 512,
        verbose: bool = False,
        max_iter: int = -1,
        backend: Any = "auto",
    ) -> None:
        self.nu = nu
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.tol = tol
        self.shrinking = shrinking
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.backend = backend

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Estimate the support of the distribution of X. `y` is ignored."""
        return super().fit(X, None, sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        """Return +1 for each inlier in X, and −1 for each outlier."""
        model, X = self._prepare_prediction(X)
        return model.predict_prepared(X)

    def decision_function(self, X: Any) -> Floats:
        """Return f(x) for each row of X. It is positive for an inlier."""
        model, X = self._prepare_prediction(X)
        return model.compute_scores(X)

    def score_samples(self, X: Any) -> Floats:
        """Return w·φ(x) for each row of X, which is f(x) without the intercept."""
        return self.decision_function(X) + self.offset_

    @property
    def offset_(self) -> Floats:
        """The negated intercept. Assigning to it changes `intercept_`."""
        return -self.model_.b

    @offset_.setter
    def offset_(self, offset: Any) -> None:
        self.intercept_ = np.negative(offset)

    def _build_kind(self) -> kinds.Kind:
        return kinds.OneClass(self.nu)
