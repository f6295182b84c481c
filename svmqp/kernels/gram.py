"""The Gram matrix of the training rows, with its cache. It is stored whole only on request."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from svmqp.kernels import double_double, symmetric
from svmqp.kernels.block_cache import BlockCache
from svmqp.kernels.cache import READ_COST_PER_BYTE, RowCache
from svmqp.kernels.functions import Kernel
from svmqp.kernels.inputs import INPUT_CLASSES, SharedProducts
from svmqp.kernels.operands import CompiledOperand, CPUOperand, KernelOperand, WorkLog
from svmqp.kernels.rounding import RoundingErrorModel, bound_float32_errors, has_float32_bound
from svmqp.kernels.sparse_cache import PEAK_BYTES_PER_VALUE, SparseCache
from svmqp.kernels.symmetric import SymmetricBlock, SymmetricCache
from svmqp.utils.arrays import Floats, Indices, Matrix
from svmqp.utils.errors import InputError
from svmqp.utils.matrix_ops import has_finite_sum
from svmqp.utils.parallel import threads
from svmqp.utils.parallel.deadline import Deadline
from svmqp.utils.summation import GAMMA_1, compute_compensated_sum

_FORMULA_COST_IN_PRODUCTS = 16
"""About how many multiplications of stored values cost as much as the formula of one kernel value."""
_MIN_CACHED_COST = 0.24
"""Nanoseconds to compute one byte of a kernel row, above which storing the row and reading it back is cheaper."""
_MIN_CACHED_COST_IF_REUSED = 0.15
"""The same where several solves share the Gram matrix."""
_MIN_FLOAT64_TRIANGLE_COST = 1.8
"""Nanoseconds for a value, above which the certificate's reuse of a cached triangle repays twice the memory traffic."""
_SAMPLE_REPEATS = 3
_PRIOR_SECONDS = 0.1
"""The weight of the timing sample beside the work done so far, so that a short delay early on changes little."""
_ALWAYS_CACHED_ROWS = 256
_MIN_CACHED_FRACTION = 0.3
"""A cache of whole rows, which the certificate uses too, pays even after it is full if it fits this fraction."""
_MAX_SPARSE_DENSITY = 0.1
"""With more values, assembling and reading a sparse matrix costs as much as the dense triangle."""

type Cache = RowCache | BlockCache | SymmetricCache | SparseCache
_WHOLE_CACHES = (SymmetricCache, SparseCache)
"""A product reads all of such a cache, however few columns it has."""


class Gram:
    """K[i, j] = k(x_i, x_j), with bounds on its entries and their rounding errors.

    The caches are private and hold only values that this class computed, so a backend can influence how fast the
    certificate is evaluated but not what is evaluated. `KernelInput` documents the attributes that are delegated to it.

    Parameters
    ----------
    kernel : Kernel
        The kernel, with a numeric gamma.
    X : array or sparse array
        The training rows.
    is_balanced : bool
        Σ β = 0, so a constant may be subtracted from K, or from the linear kernel's rows.
    is_conditional : bool
        K is positive semi-definite only where Σ β = 0.
    products : SharedProducts, optional
        Dot products that other kernels share. With them, new rows can be the rows of a block but not its columns.
    is_indefinite : bool
        K has negative eigenvalues, so its diagonal does not bound its entries.
    """

    def __init__(
        self,
        kernel: Kernel,
        X: Matrix,
        is_balanced: bool = False,
        is_conditional: bool = False,
        products: SharedProducts | None = None,
        is_indefinite: bool = False,
    ) -> None:
        self._input = INPUT_CLASSES[kernel.name](kernel, X, is_balanced, is_conditional, is_indefinite, products)
        self.kernel = kernel
        self.is_conditional = is_conditional
        self.is_reused = False
        """Whether several solves share this matrix, which makes cheaper values worth caching."""
        self._cache: RowCache | SymmetricCache | SparseCache | None = None
        """Values in float64, for solvers and the certificate."""
        self._float32_cache: RowCache | SymmetricCache | None = None
        """Values in float32, for solvers and for the rows that the certificate finds far beyond the margin."""
        self._cached_block: SymmetricBlock | None = None
        """Without `_cache`, the values in float64 among a few rows."""
        self._block_cache: BlockCache | None = None
        """The linear kernel's only cache."""
        self._sampled_seconds: dict[type, float] = {}
        if kernel.is_precomputed:
            self._cache = RowCache.from_matrix(self.get_operand(), self.raw)

    def __len__(self) -> int:
        return len(self._input)

    @property
    def raw(self) -> Matrix:
        return self._input.raw

    @property
    def X(self) -> Matrix:
        return self._input.X

    @property
    def centre(self) -> Floats:
        return self._input.centre

    @property
    def shift(self) -> float:
        return self._input.shift

    @property
    def row_norms(self) -> Floats:
        return self._input.row_norms

    @property
    def diagonal(self) -> Floats:
        return self._input.diagonal

    @property
    def first_row(self) -> Floats:
        return self._input.first_row

    @property
    def off_diagonal_mass(self) -> float:
        return self._input.sparsity.off_diagonal_mass

    @property
    def supports_float32(self) -> bool:
        return self._input.supports_float32

    @property
    def has_float32_bound(self) -> bool:
        """Whether the errors of float32 values have a worst-case bound."""
        return self.supports_float32 and has_float32_bound(self.get_operand(np.float32))

    @property
    def rounding_model(self) -> RoundingErrorModel:
        return self._input.rounding_model

    @property
    def extended_cost(self) -> float:
        """Estimated nanoseconds per kernel value in `compute_extended_matvec`."""
        return self._input.extended_cost

    def compute_extended_matvec(self, rows: Indices, coef: Floats) -> tuple[Floats, Floats]:
        """Return K[rows, rows] @ coef from double-double arithmetic, and a bound on the error of each entry."""
        tile_size = double_double.TILE_SIZE
        spans = [slice(start, start + tile_size) for start in range(0, len(rows), tile_size)]
        outputs = np.empty(len(rows))

        def compute_span(span: slice) -> None:
            sums = np.zeros((2, len(rows[span])))
            for columns in spans:
                threads.check_cancelled()
                high, low = self._input.compute_extended_block(rows[columns], rows[span])
                double_double.add_matvec(high, coef[columns], sums, is_transposed=True)
                sums[1] += np.einsum("i,ij->j", coef[columns], low)
            outputs[span] = sums[0] + sums[1]

        with threads.limit_threads(None if self.get_operand().is_thread_safe else 1):
            threads.parallel_map(compute_span, spans)
        row_norms = self.row_norms[rows]
        relative_error = self._input.extended_error + double_double.bound_sum_error(len(rows))
        return outputs, relative_error * float(np.abs(coef) @ row_norms) * row_norms + GAMMA_1 * np.abs(outputs)

    def get_operand(self, dtype: type = np.float64) -> KernelOperand:
        return self._input.get_operand(dtype)

    def build_operand(self, X: Matrix, dtype: type = np.float64) -> KernelOperand:
        return self._input.build_operand(X, dtype)

    def block(self, rows: Indices | None = None) -> Floats:
        """Return K[rows, rows], or all of K, as a new array."""
        if isinstance(self._cache, RowCache) and rows is not None:
            K = self._cache.compute_block(rows, np.empty((len(rows), len(rows))))
        else:
            operand = self.get_operand() if rows is None else self.get_operand()[rows]
            K = operand.compute_block(operand)
        return self._add_shift(K)

    def multiply(self, coef: Floats, rows: Indices | None = None) -> Floats:
        """Return K @ coef, or only these `rows` of it, computed from the columns where coef is not zero."""
        return self.compute_sums(coef, rows, with_abs_sum=False)[0]

    def compute_sums(self, coef: Floats, rows: Indices | None = None, with_abs_sum: bool = True) -> Floats:
        """Return K[rows] @ coef as a row, and optionally the sums of the absolute values of its terms as another."""
        support = np.flatnonzero(coef)
        if self._cache is not None:
            sums = self._cache.compute_sums(support, coef[support], with_abs_sum)
            if rows is not None:
                sums = sums[:, rows]
        else:
            targets = np.arange(len(self)) if rows is None else rows
            sums = symmetric.compute_symmetric_matvec(
                self.get_operand(), targets, support, coef[support], with_abs_sum, self._cached_block
            )
        if self.shift:
            sums[0] += compute_compensated_sum(coef[support])
        return sums

    @np.errstate(over="ignore", invalid="ignore")  # an overflow gives a bound that is infinite or NaN
    def compute_float32_matvec(self, coef: Floats, rows: Indices) -> tuple[Floats, Floats]:
        """Return K[rows] @ coef from float32 values, and a bound on each entry's error. See `has_float32_bound`."""
        support = np.flatnonzero(coef)
        operand = self.get_operand(np.float32)
        targets = operand[rows]
        if isinstance(self._float32_cache, RowCache):
            outputs, abs_sums = self._float32_cache.compute_sums(support, coef[support])[:, rows]
        else:
            outputs, abs_sums = targets.compute_sums(operand[support], coef[support])
        depth = operand.float32_summation_depth
        return outputs, bound_float32_errors(targets, operand, depth, abs_sums, float(np.abs(coef).sum()))

    def compute_cross_matvec(self, X: Matrix, coef: Floats) -> Floats:
        """Return K(X, training rows) @ coef for new rows X. The kernel must not be precomputed."""
        if self.kernel.is_linear:
            return X @ (self.raw.T @ coef)
        with np.errstate(over="ignore", invalid="ignore"):
            outputs = self.build_operand(X).compute_matvec(self.get_operand(), coef)
            _check_finite(outputs)
        return outputs + coef.sum(axis=0) if self.shift else outputs

    def compute_cross_block(self, X: Matrix) -> Floats:
        """Return K(training rows, X) for new rows X."""
        with np.errstate(over="ignore", invalid="ignore"):
            K = self.get_operand().compute_block(self.build_operand(X))
            if not self.kernel.is_bounded:
                _check_finite(K)
        return self._add_shift(K)

    @property
    def is_cached(self) -> bool:
        """Whether float64 values are cached."""
        return self._cache is not None

    def reserve_cache(self, budget_bytes: float, is_near_identity: bool = False) -> None:
        """Create a cache that outlives the current solve, if there is none and one would pay.

        Solvers multiply a matrix that is near the identity by dense vectors, so all of it is cached: as a sparse
        matrix if most values are negligible, and otherwise as its lower triangle.
        """
        if self.is_reused and isinstance(self._float32_cache, RowCache):
            self._float32_cache = None  # every solve's certificate needs the support vectors' values in float64
        if self._cache is not None or self._float32_cache is not None or self.kernel.is_linear:
            return
        if not is_near_identity:
            self._reserve_rows(budget_bytes)
            return
        operand = self.get_operand()
        density = self._input.sparsity.density
        value_count = density * len(self) ** 2
        is_sparse = density < _MAX_SPARSE_DENSITY and PEAK_BYTES_PER_VALUE * value_count <= budget_bytes
        if is_sparse and isinstance(operand, CPUOperand):
            self._cache = SparseCache(operand, value_count)
        else:
            self._reserve_triangle(budget_bytes)

    def _reserve_rows(self, budget_bytes: float) -> None:
        is_costly = _is_worth_caching(self.get_operand(), self.is_reused)
        is_small = len(self) <= _ALWAYS_CACHED_ROWS
        fits_row = budget_bytes >= 8 * len(self)
        if is_costly and fits_row and not (is_small or self.is_reused) and self.has_float32_bound:
            self._float32_cache = RowCache(self.get_operand(np.float32), budget_bytes)
        elif (is_costly or is_small) and budget_bytes >= 8 * _MIN_CACHED_FRACTION * len(self) ** 2:
            self._cache = RowCache(self.get_operand(), budget_bytes)

    def _reserve_triangle(self, budget_bytes: float) -> None:
        operand = self.get_operand()
        is_costly = operand.cost > _MIN_FLOAT64_TRIANGLE_COST or (self.is_reused and _is_worth_caching(operand, True))
        if (is_costly and budget_bytes >= 4 * len(self) ** 2) or not self.supports_float32:
            self._cache = _create_symmetric_cache(operand, budget_bytes)
        else:
            self._float32_cache = _create_symmetric_cache(self.get_operand(np.float32), budget_bytes)

    def reserve_block(self, rows: Indices, budget_bytes: float) -> None:
        """Cache K[rows, rows] in float64 when a product next needs it, if its values are costly enough."""
        if self.is_cached or (self._cached_block is not None and self._cached_block.contains_rows(rows)):
            return
        operand = self.get_operand()
        if isinstance(operand, CompiledOperand) and operand.cost > _MIN_FLOAT64_TRIANGLE_COST:
            self._cached_block = SymmetricBlock(operand, rows, budget_bytes)

    def release_float32_cache(self) -> None:
        self._float32_cache = None

    def select_rows(self, rows: Indices, dtype: type, budget_bytes: float) -> GramSubset:
        """Return K[rows, rows] − shift in `dtype`. Without a cache here, it may use `budget_bytes` for its own."""
        operand = self.get_operand(dtype)
        cache: Cache | None = self._float32_cache if self._cache is None and dtype is np.float32 else self._cache
        if self.kernel.is_linear and _is_worth_caching(operand):
            if self._block_cache is None or self._block_cache.operand is not operand:
                self._block_cache = BlockCache(operand)
            cache = self._block_cache
        return GramSubset(operand[rows], cache, budget_bytes, self.release_float32_cache)

    @property
    def seconds_per_column(self) -> float:
        """The expected time for one column of a float64 product. Only time limits use it.

        A small sample gives each dtype's speed on one idle thread. The work done so far shows how the threads and
        the machine's load change that speed.
        """
        measured_seconds = expected_seconds = _PRIOR_SECONDS
        for dtype, operand in self._input.operands.items():
            if operand.work_log.value_count:
                measured_seconds += operand.work_log.seconds
                expected_seconds += operand.work_log.value_count * self._sample_seconds_per_value(dtype)
        return measured_seconds / expected_seconds * self._sample_seconds_per_value(np.float64) * len(self)

    def estimate_uncached_columns(self, rows: Indices) -> int:
        """Return the number of average columns that cost as much as a product with K[:, rows], given the cache."""
        count = float(len(rows))
        if isinstance(self._cache, _WHOLE_CACHES):
            count = min(count, self._cache.matvec_cost / (len(self) * self.get_operand().cost))
        elif self._cache is not None:
            count = max(count - self._cache.capacity, 0)
        else:
            count -= count**2 / (4 * len(self))  # symmetry saves at least this much within K[rows, rows]
        if count and sp.issparse(self.raw):  # the lengths of sparse rows can differ a thousandfold
            work = np.diff(self.raw.indptr) + _FORMULA_COST_IN_PRODUCTS
            count *= work[rows].mean() / work.mean()
        return int(count)

    def _sample_seconds_per_value(self, dtype: type) -> float:
        """Return the fastest of a few timings of a small product on one thread. It is measured once for each dtype."""
        if dtype not in self._sampled_seconds:
            operand = self.get_operand(dtype)
            rows = operand[np.linspace(0, len(self) - 1, min(len(self), 256)).astype(int)]
            rows.work_log = WorkLog()
            columns = rows[::2]
            durations = []
            with threads.limit_threads(1):
                for _ in range(_SAMPLE_REPEATS):
                    timer = Deadline()
                    rows.compute_matvec(columns, np.zeros(len(columns)))
                    durations.append(timer.elapsed)
            self._sampled_seconds[dtype] = min(durations) / (len(rows) * len(columns))
        return self._sampled_seconds[dtype]

    def _add_shift(self, K: Floats) -> Floats:
        if self.shift:
            K += self.shift
        return K


class GramSubset:
    """A principal submatrix of K − shift, for a solver's active rows. Row indices count within the subset.

    `cache` belongs to the whole matrix, which gives up a float32 one if `release_cache` is called.
    """

    def __init__(
        self, operand: KernelOperand, cache: Cache | None, budget_bytes: float, release_cache: Callable[[], None]
    ) -> None:
        self._release_cache = release_cache
        self.operand = operand
        self._budget_bytes = budget_bytes
        self._cache = cache
        self._cache_rows = operand.rows
        """Each row's index in the cache."""
        self._is_cache_shared = cache is not None
        if cache is None and _is_worth_caching(operand) and budget_bytes >= 8 * len(operand):
            self._set_own_cache(RowCache(operand, budget_bytes))
        self._narrow_triangle()

    @property
    def is_cached(self) -> bool:
        return self._cache is not None

    @property
    def value_cost(self) -> float:
        """Estimated nanoseconds for one value of a row that has been used before."""
        return self.operand.cost if self._cache is None else READ_COST_PER_BYTE * self.operand.dtype.itemsize

    def shrink(self, rows: Indices) -> None:
        """Keep only these rows, in increasing order, and their cached values."""
        self.operand = self.operand[rows]
        self._cache_rows = self._cache_rows[rows]
        if isinstance(self._cache, RowCache) and not self._is_cache_shared:
            self._cache.shrink(rows)
            self._set_own_cache(self._cache)
        self._narrow_triangle()

    def estimate_matvec_cost(self, column_count: int) -> float:
        """Return the estimated nanoseconds for a product with so many columns."""
        if isinstance(self._cache, _WHOLE_CACHES):
            return min(column_count * len(self.operand) * self.operand.cost, self._cache.matvec_cost)
        return column_count * len(self.operand) * self.value_cost

    def compute_matvec(self, rows: Indices, coef: Floats) -> Floats:
        """Return K[:, rows] @ coef."""
        self._narrow_full_cache()
        cache = self._cache
        bypasses_cache = isinstance(cache, _WHOLE_CACHES) and self.estimate_matvec_cost(len(rows)) < cache.matvec_cost
        if cache is None or bypasses_cache:
            return self.operand.compute_matvec(self.operand[rows], coef)
        return cache.compute_sums(self._cache_rows[rows], coef, with_abs_sum=False)[0][self._cache_rows]

    def compute_block(self, rows: Indices, out: Floats) -> Floats:
        """Set `out` to K[rows, rows], for rows in increasing order."""
        if self._cache is None:
            operand = self.operand[rows]
            return operand.compute_block(operand, out)
        return self._cache.compute_block(self._cache_rows[rows], out)

    def _narrow_full_cache(self) -> None:
        """Shorten the rows of a shared float32 cache that proves too small to serve the certificate as well."""
        cache = self._cache
        if not (isinstance(cache, RowCache) and self._is_cache_shared and self.operand.dtype == np.float32):
            return
        if cache.is_full and cache.capacity < _MIN_CACHED_FRACTION * len(cache) and len(self.operand) < len(cache):
            self._release_cache()
            cache.shrink(self._cache_rows)
            self._set_own_cache(cache)

    def _narrow_triangle(self) -> None:
        """Cache these rows' own triangle once it is half the size. Only float32 values are cheap enough to refill."""
        operand = self.operand
        if not (isinstance(self._cache, SymmetricCache) and operand.dtype == np.float32):
            return
        if 2 * len(operand) ** 2 <= len(self._cache) ** 2:
            self._set_own_cache(_create_symmetric_cache(operand, self._budget_bytes / 2))

    def _set_own_cache(self, cache: Cache | None) -> None:
        """Use a cache of exactly these rows."""
        self._cache = cache
        self._cache_rows = np.arange(len(self.operand))
        self._is_cache_shared = False


def _create_symmetric_cache(operand: KernelOperand, budget_bytes: float) -> SymmetricCache | None:
    """Return None for an operand on another device, which recomputes values faster than the host reads them."""
    return SymmetricCache(operand, budget_bytes) if isinstance(operand, CPUOperand) else None


def _is_worth_caching(operand: KernelOperand, is_reused: bool = False) -> bool:
    return operand.cost > (_MIN_CACHED_COST_IF_REUSED if is_reused else _MIN_CACHED_COST) * operand.dtype.itemsize


def _check_finite(values: Floats) -> None:
    if not has_finite_sum(values):
        raise InputError("The kernel's values overflow float64 on the new rows; scale them as the training rows were.")
