"""Support vector regression: SVR and NuSVR."""

from typing import Any

from sklearn.base import RegressorMixin

from svmqp.estimators.kernel_base import BaseKernelSVM
from svmqp.problems import kinds
from svmqp.utils.arrays import Floats


class BaseKernelRegressor(RegressorMixin, BaseKernelSVM):
    """The base class of SVR and NuSVR, whose decision value is the prediction."""

    def predict(self, X: Any) -> Floats:
        """Return the predicted target for each row of X."""
        model, X = self._prepare_prediction(X)
        return model.predict_prepared(X)


class SVR(BaseKernelRegressor):
    """Epsilon-support vector regression, as in `sklearn.svm.SVR`, with a certified duality gap.

    Parameters
    ----------
    C : float, default=1.0
        The cost of each unit of error outside the tube.
    epsilon : float, default=0.1
        The half-width of the tube, in the units of y. An error within the tube has no cost.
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

    Examples
    --------
    >>> from svmqp import SVR
    >>> model = SVR(kernel="linear", C=10, epsilon=0.5).fit([[0], [1], [2]], [0, 2, 4])
    >>> model.predict([[1], [3]]).round(3)
    array([2., 5.])
    """

    def __init__(
        self,
        *,
        C: float = 1.0,
        epsilon: float = 0.1,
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
        self.C = C
        self.epsilon = epsilon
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

    def _build_kind(self) -> kinds.Kind:
        return kinds.SVR(self.epsilon)


class NuSVR(BaseKernelRegressor):
    """Nu-support vector regression, as in `sklearn.svm.NuSVR`, with a certified duality gap.

    Parameters
    ----------
    nu : float, default=0.5
        An upper bound on the fraction of rows outside the tube, and a lower bound on the fraction of support vectors.
    C : float, default=1.0
        The cost of each unit of error outside the tube.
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

    Examples
    --------
    >>> from svmqp import NuSVR
    >>> model = NuSVR(kernel="linear", C=10).fit([[0], [1], [2]], [0, 2, 4])
    >>> model.predict([[1], [3]]).round(3)
    array([2., 6.])
    """

    def __init__(
        self,
        *,
        nu: float = 0.5,
        C: float = 1.0,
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
        self.C = C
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

    def _build_kind(self) -> kinds.Kind:
        return kinds.NuSVR(self.nu)
