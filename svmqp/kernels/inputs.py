"""Kernel inputs: the training rows, preprocessed so that kernel values are fast to compute and accurate.

Each kernel has one subclass of `KernelInput`, which centres and scales the rows, creates their operands, and bounds the
kernel's values and rounding errors.
"""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from svmqp.kernels import double_double, evaluator
from svmqp.kernels.evaluator import KernelParameters
from svmqp.kernels.functions import RBF, CallableKernel, Kernel, Linear, Polynomial, Precomputed, Sigmoid
from svmqp.kernels.operands import CallableOperand, KernelOperand, create_operand
from svmqp.kernels.rounding import (
    RoundingErrorModel,
    build_exact_value_model,
    build_gaussian_model,
    build_power_model,
    count_row_terms,
)
from svmqp.kernels.sparse_cache import NEGLIGIBLE_VALUE
from svmqp.kernels.storage import (
    compact_columns,
    compute_centre,
    compute_centred_squared_norms,
    is_dense_when_centred,
    scale_centred_rows,
    select_storage_format,
    subtract_centre,
    to_csr,
)
from svmqp.utils.arrays import Floats, Indices, Matrix, as_readonly, compute_mean_row_nnz, to_dense
from svmqp.utils.matrix_ops import compute_squared_row_norms, find_nonempty_columns

_MAX_FAR_ROW_FRACTION = 0.02
"""Above this fraction of far rows, computing every exponent from differences is faster than recomputing some."""
_MAX_DIFFERENCE_FEATURES = 96
"""Differences need dense rows, and cost more than dot products. Longer rows are seldom close enough to cancel."""
_MAX_SHIFTED_EXPONENT = 0.1
"""Below this mean exponent, the RBF kernel's values are so near 1 that K − 1 is computed instead."""
_SLAB_ROWS = 256
_DOT_PRODUCT = KernelParameters(evaluator.POLYNOMIAL)


class Sparsity(NamedTuple):
    """How near a kernel matrix is to the identity."""

    off_diagonal_mass: float
    """The mean of Σ K[i, j]² over j ≠ i."""
    density: float
    """The fraction of the values that are not negligible."""


_DENSE = Sparsity(off_diagonal_mass=math.inf, density=1.0)


class SharedProducts:
    """Tables of dot products with one set of training rows, for kernels that differ only in γ, degree or coef0.

    On long rows, x·z is nearly all of a kernel value's cost. It gives distances too: ‖x − z‖² = ‖x‖² + ‖z‖² − 2 x·z.
    """

    def __init__(self) -> None:
        self._tables: dict[tuple[type, int], tuple[Matrix | None, Floats]] = {}
        self._lock = threading.Lock()

    def get_table(self, kernel_class: type, new_rows: Matrix | None, compute_table: Callable[[], Floats]) -> Floats:
        """Return the table of `new_rows`, or of the training rows if it is None. Each is computed once, under a lock.

        Each `kernel_class` has its own tables, because it has its own centre.
        """
        key = kernel_class, id(new_rows)
        with self._lock:
            if key not in self._tables:
                self._tables[key] = new_rows, compute_table()  # the reference keeps the id from being reused
            return self._tables[key][1]


class KernelInput[KernelType: Kernel](ABC):
    """The training rows of one kernel. See `Gram` for the parameters."""

    def __init__(
        self,
        kernel: KernelType,
        X: Matrix,
        is_balanced: bool,
        is_conditional: bool,
        is_indefinite: bool,
        products: SharedProducts | None,
    ) -> None:
        self.kernel = kernel
        self.raw = as_readonly(select_storage_format(X) if kernel.has_formula else X)
        """The rows before centring."""
        self._is_balanced = is_balanced
        self._is_conditional = is_conditional
        self._is_indefinite = is_indefinite
        self._products = products
        self.operands: dict[type, KernelOperand] = {}

    def __len__(self) -> int:
        return int(self.raw.shape[0])

    def get_operand(self, dtype: type = np.float64) -> KernelOperand:
        """Return the operand of the training rows, which is created once for each dtype."""
        if dtype not in self.operands:
            self.operands[dtype] = self._create_operand(self.raw, dtype)
        return self.operands[dtype]

    def build_operand(self, X: Matrix, dtype: type = np.float64) -> KernelOperand:
        """Return an operand for new rows, which can be evaluated against that of the training rows."""
        if X is not self.raw and self.kernel.has_formula:
            X = to_csr(X) if sp.issparse(self.raw) else to_dense(X)
        return self._create_operand(X, dtype)

    @abstractmethod
    def _create_operand(self, X: Matrix, dtype: type) -> KernelOperand:
        """Return the operand of X, which is `raw` itself or has its storage format."""

    @cached_property
    def centre(self) -> Floats:
        """The vector that is subtracted from each row."""
        return np.broadcast_to(0.0, self.raw.shape[1]) if self._nonzero_centre is None else self._nonzero_centre

    @cached_property
    def X(self) -> Matrix:
        """The centred rows."""
        if self._nonzero_centre is None:
            return self.raw
        return as_readonly(select_storage_format(subtract_centre(self.raw, self.centre)))

    @cached_property
    def shift(self) -> float:
        """The constant that the operands subtract from every kernel value."""
        return 0.0

    @cached_property
    def row_norms(self) -> Floats:
        """Bounds with |K[i, j]| ≤ row_norms[i] · row_norms[j]. For a semi-definite kernel they are ‖φ(x_i)‖."""
        if self._is_indefinite:  # |K[i, j]| is at most the largest magnitude in either row
            operand = self.get_operand()
            slabs = (operand[top : top + _SLAB_ROWS].compute_block(operand) for top in range(0, len(self), _SLAB_ROWS))
            return np.sqrt(np.concatenate([np.abs(slab).max(axis=1) for slab in slabs]))
        if self._is_conditional:  # by the triangle inequality through the first row
            return np.full(len(self), math.sqrt(4 * np.abs(self.first_row).max() + 6 * np.abs(self.diagonal).max()))
        return np.sqrt(np.abs(self.diagonal))

    @cached_property
    def diagonal(self) -> Floats:
        operand = self.get_operand()
        chunks = [operand[rows] for rows in np.array_split(np.arange(len(self)), 1 + len(self) // 128)]
        return np.concatenate([chunk.compute_block(chunk).diagonal() for chunk in chunks]) + self.shift

    @cached_property
    def first_row(self) -> Floats:
        return self.get_operand().compute_matvec(self.get_operand()[:1], np.ones(1)) + self.shift

    @cached_property
    def sparsity(self) -> Sparsity:
        """An estimate from a sample. Only the RBF kernel's matrix can be near the identity."""
        return _DENSE

    @cached_property
    def supports_float32(self) -> bool:
        """Whether float32 has enough precision and range for a solver's search."""
        return self.kernel.has_formula and bool(1e-5 < self.row_norms.max() < 1e5)

    @cached_property
    def rounding_model(self) -> RoundingErrorModel:
        """The rounding error model of the float64 operand."""
        return build_exact_value_model(self.row_norms, self.get_operand().summation_depth)

    @property
    def extended_cost(self) -> float:
        """Estimated nanoseconds per value of `compute_extended_block`; infinite if the kernel has no such method."""
        return math.inf if self.kernel.has_formula else self.get_operand().cost + 10

    @property
    def extended_error(self) -> float:
        """The error of a value of `compute_extended_block`, relative to row_norms[i] · row_norms[j]."""
        return 0.0

    def compute_extended_block(self, rows: Indices, columns: Indices) -> Floats:
        """Return the high and low parts of K[rows, columns] in double-double arithmetic."""
        block = np.zeros((2, len(rows), len(columns)))
        self.get_operand()[rows].compute_block(self.get_operand()[columns], block[0])
        return block

    def _compute_centre(self) -> Floats | None:
        """Return None for a kernel whose rows may not be centred. Hashed rows can have millions of columns."""
        return None

    @cached_property
    def _nonzero_centre(self) -> Floats | None:
        centre = self._compute_centre()
        return None if centre is None or not centre.any() else as_readonly(centre)

    def _centre_rows(self, X: Matrix) -> Matrix:
        """Return X − centre, in the storage format of the centred training rows."""
        if X is self.raw:
            return self.X
        if self._nonzero_centre is None:
            return X
        rows = subtract_centre(X, self.centre)
        return to_csr(rows) if sp.issparse(self.X) else to_dense(rows)

    @cached_property
    def _used_columns(self) -> Indices | None:
        """The non-empty columns of sparse rows that leave most columns empty, as hashed text does; otherwise None."""
        X = self.X
        return find_nonempty_columns(X) if sp.issparse(X) and X.shape[1] > X.nnz / 4 > 0 else None

    def _drop_unused_columns(self, X: Matrix) -> Matrix:
        """Drop the columns that no training row uses. Dot products with those rows are unchanged."""
        return X if self._used_columns is None else compact_columns(X, self._used_columns)

    def _get_shared_products(self, X: Matrix) -> Floats | None:
        """Return the dot products of the centred rows of X with the training rows, if other kernels share them."""

        def compute_products() -> Floats:
            rows = create_operand(_DOT_PRODUCT, self._drop_unused_columns(self._centre_rows(X)), np.float64)
            return rows.compute_block(create_operand(_DOT_PRODUCT, self._drop_unused_columns(self.X), np.float64))

        if self._products is None:
            return None
        return self._products.get_table(type(self.kernel), None if X is self.raw else X, compute_products)


class LinearInput(KernelInput[Linear]):
    """Rows are centred if Σ β = 0, since that changes only b."""

    def _compute_centre(self) -> Floats | None:
        return compute_centre(self.raw) if self._is_balanced else None

    @cached_property
    def row_norms(self) -> Floats:
        return np.sqrt(compute_squared_row_norms(self.X))

    @cached_property
    def rounding_model(self) -> RoundingErrorModel:
        return build_power_model(self.row_norms, self.X, 1, self.get_operand().summation_depth)

    def _create_operand(self, X: Matrix, dtype: type) -> KernelOperand:
        return create_operand(_DOT_PRODUCT, self._drop_unused_columns(self._centre_rows(X)), dtype)


class PolynomialInput(KernelInput[Polynomial]):
    """Rows are never centred, since that would change the kernel."""

    @cached_property
    def row_norms(self) -> Floats:
        kernel = self.kernel
        return (float(kernel.gamma) * compute_squared_row_norms(self.X) + abs(kernel.coef0)) ** (kernel.degree / 2)

    @cached_property
    def rounding_model(self) -> RoundingErrorModel:
        return build_power_model(self.row_norms, self.X, self.kernel.degree, self.get_operand().summation_depth)

    @property
    def extended_cost(self) -> float:
        return double_double.estimate_value_cost(self.raw)

    @property
    def extended_error(self) -> float:
        dot_error = double_double.bound_sum_error(float(count_row_terms(self.raw).max()))
        return self.kernel.degree * (dot_error + 2 * double_double.MULTIPLY_ADD_ERROR * double_double.UNIT_SQUARED)

    def compute_extended_block(self, rows: Indices, columns: Indices) -> Floats:
        kernel = self.kernel
        A = self.raw[rows]
        B = self.raw[columns]
        return double_double.compute_polynomial_block(A, B, kernel.degree, float(kernel.gamma), kernel.coef0)

    def _create_operand(self, X: Matrix, dtype: type) -> KernelOperand:
        kernel = self.kernel
        parameters = KernelParameters(evaluator.POLYNOMIAL, float(kernel.gamma), kernel.coef0, kernel.degree)
        if (table := self._get_shared_products(X)) is not None:
            return create_operand(parameters._replace(table_scale=1.0), table, dtype)
        return create_operand(parameters, self._drop_unused_columns(X), dtype)


class RBFInput(KernelInput[RBF]):
    """Rows are always centred, since the kernel depends only on their differences."""

    def _compute_centre(self) -> Floats:
        return compute_centre(self.raw, every_column=True)

    @cached_property
    def shift(self) -> float:
        return 1.0 if self._is_balanced and self._exponents.mean() < _MAX_SHIFTED_EXPONENT else 0.0

    @cached_property
    def row_norms(self) -> Floats:
        return np.ones(len(self))

    @cached_property
    def sparsity(self) -> Sparsity:
        if self.shift:
            return _DENSE
        row_count = len(self)
        operand = self.get_operand()
        stride = 1 + int(row_count * max(operand.cost, 1) / 8192)
        columns = operand[np.linspace(0, row_count - 1, 32).astype(int)]
        K = operand[np.arange(0, row_count, stride)].compute_block(columns)
        diagonal_count = np.count_nonzero(columns.rows % stride == 0)
        off_diagonal_mass = float(row_count * (np.vdot(K, K) - diagonal_count) / K.size)
        return Sparsity(off_diagonal_mass, float(np.count_nonzero(K > NEGLIGIBLE_VALUE) / K.size))

    @cached_property
    def supports_float32(self) -> bool:
        distances = np.sqrt(np.minimum(self._exponents, 1e7))  # the effect of rounding a row is proportional to these
        return bool(1e-6 < distances.mean() < 300 and self._exponents.max() < 1e30)

    @cached_property
    def rounding_model(self) -> RoundingErrorModel:
        operand = self.get_operand()
        X = self.raw if self._is_dense else self.X
        return build_gaussian_model(
            self._exponents, X, self.shift, self._uses_differences, operand.exp2_error, operand.summation_depth
        )

    @property
    def extended_cost(self) -> float:
        return double_double.estimate_value_cost(self.raw)

    @property
    def extended_error(self) -> float:
        distance_error = double_double.bound_sum_error(2 * float(count_row_terms(self.raw).max()))
        return distance_error + double_double.EXP_ERROR * double_double.UNIT_SQUARED

    def compute_extended_block(self, rows: Indices, columns: Indices) -> Floats:
        return double_double.compute_rbf_block(self.raw[rows], self.raw[columns], float(self.kernel.gamma))

    @property
    def _base2_gamma(self) -> float:
        """The γ₂ with exp(−γ r²) = 2^(−γ₂ r²)."""
        return float(self.kernel.gamma) / math.log(2)

    @cached_property
    def _exponents(self) -> Floats:
        """2 γ₂ ‖x − centre‖² for each row."""
        return self._compute_exponents(self._centre_if_sparse(self.raw))

    @cached_property
    def _is_dense(self) -> bool:
        """Whether the centred rows are dense. Operands are then built from the raw rows, with no centred copy."""
        return is_dense_when_centred(self.raw, self.centre)

    def _centre_if_sparse(self, X: Matrix) -> Matrix:
        return X if self._is_dense else self._centre_rows(X)

    @np.errstate(over="ignore", invalid="ignore")
    def _compute_exponents(self, rows: Matrix) -> Floats:
        """Return `_exponents` for a result of `_centre_if_sparse`."""
        if self._is_dense:
            return 2 * self._base2_gamma * compute_centred_squared_norms(rows, self.centre)
        return 2 * self._base2_gamma * compute_squared_row_norms(rows)

    def _scale_rows(self, rows: Matrix, dtype: type) -> Matrix:
        """Return √(2 γ₂) (X − centre) for a result of `_centre_if_sparse`."""
        scale = math.sqrt(2 * self._base2_gamma)
        return scale_centred_rows(rows, self.centre, scale, dtype) if self._is_dense else rows * scale

    @cached_property
    def _uses_differences(self) -> bool:
        """Whether exponents are computed from x − z, because ‖x‖² + ‖z‖² − 2 x·z would cancel for many rows."""
        is_short = self.raw.shape[1] <= _MAX_DIFFERENCE_FEATURES
        far_row_count = np.count_nonzero(self._exponents > 2 * evaluator.MAX_EXPANDED_TERM)
        return is_short and bool(far_row_count > _MAX_FAR_ROW_FRACTION * len(self))

    @np.errstate(over="ignore", invalid="ignore")
    def _create_operand(self, X: Matrix, dtype: type) -> KernelOperand:
        gamma = self._base2_gamma
        if self._uses_differences and dtype is np.float64:
            return create_operand(KernelParameters(evaluator.RBF_DIRECT, gamma, shift=self.shift), to_dense(X), dtype)
        rows = self._centre_if_sparse(X)
        if self._uses_differences:
            parameters = KernelParameters(evaluator.RBF_DIRECT, 0.5, shift=self.shift)
            return create_operand(parameters, to_dense(self._scale_rows(rows, dtype)), dtype)
        parameters = KernelParameters(evaluator.RBF_EXPANDED, gamma, shift=self.shift)
        terms = (self._exponents if X is self.raw else self._compute_exponents(rows)) / -2
        # With γ in this range, a dot product that overflows or underflows before scaling affects no kernel value.
        if 1e-100 < gamma < 1e100 and (table := self._get_shared_products(X)) is not None:
            return create_operand(parameters._replace(table_scale=2 * gamma), table, dtype, terms, X)
        rows = self._scale_rows(rows, dtype)
        return create_operand(parameters, rows if self._is_dense else self._drop_unused_columns(rows), dtype, terms, X)


class SigmoidInput(KernelInput[Sigmoid]):
    """BLAS and numpy's tanh compute the values. No bound depends on their rounding, so they count as exact."""

    @cached_property
    def row_norms(self) -> Floats:
        return np.ones(len(self))

    @cached_property
    def supports_float32(self) -> bool:
        return False

    def _create_operand(self, X: Matrix, dtype: type) -> KernelOperand:
        return CallableOperand(X, self.kernel, cost=5 + 0.1 * compute_mean_row_nnz(X), is_thread_safe=True)


class PrecomputedInput(KernelInput[Precomputed]):
    """The evaluator reads the values as a table of dot products."""

    @cached_property
    def diagonal(self) -> Floats:
        return self.raw.diagonal().copy()

    @cached_property
    def first_row(self) -> Floats:
        return self.raw[0]

    def _create_operand(self, X: Matrix, dtype: type) -> KernelOperand:
        return create_operand(_DOT_PRODUCT._replace(table_scale=1.0), to_dense(X), dtype)


class CallableInput(KernelInput[CallableKernel]):
    """The function gets the rows as the user gave them, and is called on one thread at a time."""

    def _create_operand(self, X: Matrix, dtype: type) -> KernelOperand:
        return CallableOperand(X, self.kernel, cost=5 + 0.7 * compute_mean_row_nnz(X), is_thread_safe=False)


INPUT_CLASSES: dict[str, type[KernelInput[Any]]] = {
    Linear.name: LinearInput,
    Polynomial.name: PolynomialInput,
    RBF.name: RBFInput,
    Sigmoid.name: SigmoidInput,
    Precomputed.name: PrecomputedInput,
    CallableKernel.name: CallableInput,
}
