"""The kernel functions, their construction from user input, and their explicit feature maps.

Calling a kernel evaluates its textbook formula. `Gram` computes the same values faster.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from itertools import combinations_with_replacement
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp
from scipy.linalg.lapack import dpstrf

from svmqp.utils.arrays import Floats, Matrix, compute_variance, to_dense
from svmqp.utils.errors import InputError, build_unknown_name_error

type Gamma = float | str


@dataclass(frozen=True)
class Kernel:
    """Base class of the kernels. Code outside this package reads these attributes and does not test types."""

    name: ClassVar[str]
    is_linear: ClassVar[bool] = False
    """The feature map is the identity, so a model has an explicit weight vector w."""
    is_precomputed: ClassVar[bool] = False
    """X holds kernel values, with one column for each training row."""
    is_user_defined: ClassVar[bool] = False
    """The values come from a Python callable, which cannot be saved and may not be thread-safe."""
    is_strictly_positive_definite: ClassVar[bool] = False
    """Distinct rows are linearly independent in feature space, so any labelling of them is separable."""
    is_indefinite: ClassVar[bool] = False
    """Its Gram matrices are treated as indefinite without a test."""
    is_bounded: ClassVar[bool] = False
    """Every value lies in [−1, 1], so none overflows."""
    can_share_products: ClassVar[bool] = False
    """Kernels of this class that differ only in their parameters can share one table of dot products."""

    @property
    def has_formula(self) -> bool:
        """Whether svmqp computes the values from the features. Otherwise the user supplies them."""
        return not (self.is_precomputed or self.is_user_defined)

    @property
    def is_positive_semidefinite(self) -> bool:
        """Whether every Gram matrix is positive semi-definite by construction. Otherwise each must be tested."""
        return self.is_linear or self.is_strictly_positive_definite

    @property
    def parameters(self) -> dict[str, Any]:
        """Those of degree, gamma and coef0 that this kernel has."""
        return {field.name: getattr(self, field.name) for field in fields(self)} if self.has_formula else {}


@dataclass(frozen=True)
class Linear(Kernel):
    """The linear kernel, k(x, z) = x·z.

    It is the only kernel whose solutions have an explicit weight vector w.

    Examples
    --------
    >>> import svmqp
    >>> problem = svmqp.Problem([[0.0], [2.0]], [0, 1], kernel=svmqp.Linear())
    >>> svmqp.solve(problem).w.round(3)
    array([1.])
    """

    name: ClassVar[str] = "linear"
    is_linear: ClassVar[bool] = True

    def __call__(self, A: Matrix, B: Matrix) -> Floats:
        return to_dense(A @ B.T)


@dataclass(frozen=True)
class RBF(Kernel):
    """The Gaussian radial basis function kernel, k(x, z) = exp(−γ‖x − z‖²).

    Parameters
    ----------
    gamma : float or {"scale", "auto"}, default="scale"
        γ, which must be positive. With d features, "scale" means 1 / (d · X.var()), and "auto" means 1 / d.

    Examples
    --------
    >>> import svmqp
    >>> svmqp.Problem([[0.0], [4.0]], [0, 1], kernel=svmqp.RBF("scale")).kernel
    RBF(gamma=0.25)
    """

    gamma: Gamma = "scale"
    name: ClassVar[str] = "rbf"
    is_strictly_positive_definite: ClassVar[bool] = True
    is_bounded: ClassVar[bool] = True
    can_share_products: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "gamma", _validate_gamma(self.gamma))

    def __call__(self, A: Matrix, B: Matrix) -> Floats:
        if sp.issparse(A):
            used = np.union1d(A.indices, B.indices)
            A = to_dense(A[:, used])
            B = to_dense(B[:, used])
        squared_distances = np.zeros((len(A), len(B)))
        with np.errstate(over="ignore"):
            for a, b in zip(A.T, B.T, strict=True):
                squared_distances += np.square(a[:, None] - b)
            return np.exp(-float(self.gamma) * squared_distances)


@dataclass(frozen=True)
class Polynomial(Kernel):
    """The polynomial kernel, k(x, z) = (γ x·z + coef0)^degree.

    Parameters
    ----------
    degree : int, default=3
        The exponent, which must not be negative.
    gamma : float or {"scale", "auto"}, default="scale"
        γ, which must be positive. With d features, "scale" means 1 / (d · X.var()), and "auto" means 1 / d.
    coef0 : float, default=0.0
        The constant term. If it is negative, the kernel matrix is tested, and is refused if it is indefinite.

    Examples
    --------
    >>> import svmqp
    >>> X, y = [[0, 0], [1, 1], [0, 1], [1, 0]], [0, 0, 1, 1]
    >>> problem = svmqp.Problem(X, y, C=100, kernel=svmqp.Polynomial(degree=2, gamma=1, coef0=1))
    >>> svmqp.solve(problem).predict(X)
    array([0, 0, 1, 1])
    """

    degree: int = 3
    gamma: Gamma = "scale"
    coef0: float = 0.0
    name: ClassVar[str] = "poly"
    can_share_products: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not (isinstance(self.degree, Real) and float(self.degree).is_integer() and self.degree >= 0):
            raise InputError(f"The degree must be a whole number, 0 or more, not {self.degree!r}.")
        object.__setattr__(self, "degree", int(self.degree))
        object.__setattr__(self, "gamma", _validate_gamma(self.gamma))
        object.__setattr__(self, "coef0", _validate_coef0(self.coef0))

    @property
    def is_positive_semidefinite(self) -> bool:
        return self.coef0 >= 0

    def __call__(self, A: Matrix, B: Matrix) -> Floats:
        return (float(self.gamma) * to_dense(A @ B.T) + self.coef0) ** self.degree


@dataclass(frozen=True)
class Sigmoid(Kernel):
    """The sigmoid kernel, k(x, z) = tanh(γ x·z + coef0).

    It is not positive semi-definite, so the problem is not convex. The backends `smo` and `auto` find a KKT point,
    whose status is "stationary", and nothing is proved about the global optimum.

    Parameters
    ----------
    gamma : float or {"scale", "auto"}, default="scale"
        γ, which must be positive. With d features, "scale" means 1 / (d · X.var()), and "auto" means 1 / d.
    coef0 : float, default=0.0
        The constant term.

    Examples
    --------
    >>> import svmqp
    >>> problem = svmqp.Problem([[-2.0], [-1.0], [1.0], [2.0]], [0, 0, 1, 1], kernel=svmqp.Sigmoid(gamma=0.5))
    >>> print(svmqp.solve(problem).status)
    stationary
    """

    gamma: Gamma = "scale"
    coef0: float = 0.0
    name: ClassVar[str] = "sigmoid"
    is_indefinite: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "gamma", _validate_gamma(self.gamma))
        object.__setattr__(self, "coef0", _validate_coef0(self.coef0))

    def __call__(self, A: Matrix, B: Matrix) -> Floats:
        values = to_dense(A @ B.T) * float(self.gamma)
        values += self.coef0
        return np.tanh(values, out=values)


@dataclass(frozen=True)
class Precomputed(Kernel):
    """A kernel whose values are supplied in place of the rows.

    For training, X is the symmetric kernel matrix. For prediction, X has the kernel values between each new row and
    every training row. An indefinite matrix is solved to a KKT point, as for `Sigmoid`.

    Examples
    --------
    >>> import numpy as np
    >>> import svmqp
    >>> X = np.array([[-1.0], [1.0]])
    >>> solution = svmqp.solve(svmqp.Problem(X @ X.T, [0, 1], kernel=svmqp.Precomputed()))
    >>> solution.predict(np.array([[3.0]]) @ X.T)
    array([1])
    """

    name: ClassVar[str] = "precomputed"
    is_precomputed: ClassVar[bool] = True


@dataclass(frozen=True)
class CallableKernel(Kernel):
    """A user-defined kernel. `function(A, B)` returns the kernel values between the rows of A and those of B."""

    function: Callable[[Matrix, Matrix], Matrix]
    name: ClassVar[str] = "custom"
    is_user_defined: ClassVar[bool] = True

    def __call__(self, A: Matrix, B: Matrix) -> Floats:
        values = np.asarray(to_dense(self.function(A, B)), dtype=float)
        expected_shape = A.shape[0], B.shape[0]
        if values.shape != expected_shape:
            raise InputError(
                f"The kernel function must return one value for each pair of rows, {expected_shape}, "
                f"not an array of shape {values.shape}."
            )
        if not np.isfinite(values).all():
            raise InputError("The kernel function returned NaN, or values that overflow.")
        return values


def create_kernel(name: str, gamma: Gamma = "scale", degree: int = 3, coef0: float = 0.0) -> Kernel:
    """Return the kernel with this case-insensitive name. Parameters that it does not have are ignored."""
    match name.strip().lower():
        case "linear":
            return Linear()
        case "rbf":
            return RBF(gamma)
        case "poly" | "polynomial":
            return Polynomial(degree, gamma, coef0)
        case "sigmoid":
            return Sigmoid(gamma, coef0)
        case "precomputed":
            return Precomputed()
    raise build_unknown_name_error("kernel", name, ["linear", "rbf", "poly", "sigmoid", "precomputed"])


def as_kernel(kernel: object) -> Kernel:
    """Convert a kernel's name or a callable to a `Kernel`."""
    if isinstance(kernel, Kernel):
        return kernel
    if isinstance(kernel, str):
        return create_kernel(kernel)
    if isinstance(kernel, type):
        raise InputError(f"The kernel must be an instance, such as {kernel.__name__}(), not a class.")
    if callable(kernel):
        return CallableKernel(kernel)
    raise InputError(f"The kernel must be a name, a kernel such as RBF(), or a function, not {kernel!r}.")


def resolve_gamma(kernel: Kernel, X: Matrix) -> Kernel:
    """Return the kernel with gamma="scale" or "auto" replaced by its value on X, as scikit-learn defines it."""
    gamma = kernel.parameters.get("gamma")
    if not isinstance(gamma, str):
        return kernel
    variance = compute_variance(X) if gamma == "scale" else 1.0
    if not (variance == 0 or 1e-290 < variance < math.inf):
        raise InputError("The variance of X overflows or underflows, so gamma='scale' has no value; rescale X.")
    changes: dict[str, Any] = {"gamma": 1 / (X.shape[1] * variance) if variance > 0 else 1.0}
    return replace(kernel, **changes)


def describe_kernel(kernel: Kernel) -> str:
    """Return the name and the parameters, such as "rbf (gamma 0.5)"."""
    settings = [
        f"{name} {value}" if isinstance(value, str) else f"{name} {value:.4g}"
        for name, value in kernel.parameters.items()
    ]
    return f"{kernel.name} ({', '.join(settings)})" if settings else kernel.name


def _validate_coef0(coef0: float) -> float:
    if not (isinstance(coef0, Real) and math.isfinite(coef0)):
        raise InputError(f"coef0 must be a finite number, not {coef0!r}.")
    return float(coef0)


def _validate_gamma(gamma: Gamma) -> Gamma:
    if isinstance(gamma, str) and gamma.lower() in ("scale", "auto"):
        return gamma.lower()
    try:
        if 0 < float(gamma) < math.inf:
            return float(gamma)
    except TypeError, ValueError:
        pass
    raise InputError(f"gamma must be a positive number, 'scale' or 'auto', not {gamma!r}.")


def compute_cholesky_features(K: Floats) -> Floats:
    """Return a pivoted Cholesky factor Φ, with Φ Φᵀ = K up to rounding and as many columns as K's numerical rank."""
    row_norms = np.sqrt(np.maximum(K.diagonal(), 0))
    row_norms[row_norms == 0] = 1
    # With a unit diagonal, a short row is factored as accurately as a long one.
    scaled = (K / row_norms / row_norms[:, None]).T
    factor, pivots, rank, _ = dpstrf(scaled, lower=True, overwrite_a=True, tol=np.finfo(float).eps * np.sqrt(len(K)))
    features = np.empty((len(K), rank))
    features[pivots - 1] = np.tril(factor[:, :rank])
    return features * row_norms[:, None]


def count_monomials(kernel: Polynomial, feature_count: int) -> int:
    """Return the number of columns of `compute_monomial_features`."""
    variable_count = feature_count + 1 if kernel.coef0 else feature_count
    return math.comb(variable_count + kernel.degree - 1, kernel.degree)


def compute_monomial_features(kernel: Polynomial, X: Floats) -> Floats:
    """Return the polynomial kernel's feature map, from the multinomial theorem on z = (√γ x, √coef0)."""
    Z = math.sqrt(float(kernel.gamma)) * X
    if kernel.coef0:
        Z = np.column_stack([Z, np.full(len(X), math.sqrt(abs(kernel.coef0)))])
    monomials = list(combinations_with_replacement(range(Z.shape[1]), kernel.degree))
    multinomial_coefficients = [
        math.factorial(kernel.degree) / math.prod(map(math.factorial, Counter(monomial).values()))
        for monomial in monomials
    ]
    features = np.tile(np.sqrt(multinomial_coefficients), (len(X), 1))
    for columns in zip(*monomials, strict=True):
        features *= Z[:, columns]
    return features
