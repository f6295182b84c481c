"""Tests that a Gram matrix is finite, symmetric and positive semi-definite, which weak duality requires.

Up to `MAX_CHOLESKY_ROWS` rows, a Cholesky factorisation decides. A larger matrix gets O(n²) tests with the same
tolerances. They can prove it indefinite but not semi-definite, so its certificates state that assumption.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigvalsh_tridiagonal

from svmqp.kernels.functions import Kernel, describe_kernel
from svmqp.kernels.gram import Gram
from svmqp.utils.arrays import Floats, Indices, Matrix, as_readonly
from svmqp.utils.errors import InputError
from svmqp.utils.linalg import factor_cholesky
from svmqp.utils.matrix_ops import compute_max_magnitude
from svmqp.utils.numba.jit import jit
from svmqp.utils.parallel import threads

MAX_CHOLESKY_ROWS = 6000
"""Up to this size, Cholesky costs little more than Lanczos, and finds negative eigenvalues that Lanczos misses."""
_SAMPLE_COUNT = 4
_SAMPLE_ROWS = 600
_LANCZOS_STEPS = 100
_MAX_LANCZOS_ROWS = 12_000
"""For a kernel that is not precomputed, whose lower triangle must be stored for the test: 600 MB at this size."""
_MAX_SCANNED_ROWS = 20_000
"""For a kernel that is not precomputed, whose every value must be computed for the scan."""
_SLAB_ROWS = 512
_TILE = 64
"""A square tile of this side and its transpose fit in the CPU cache."""
_MAX_ROW_NORM = 1e120
"""Its square, times a sum of multipliers, still fits in float64."""
_FLOAT64_ROUNDING = 1e-14
"""The error, relative to the diagonal, of entries that were computed in float64."""
_INPUT_ROUNDING = 1e-6
"""The same for entries that were stored as float32 or as text."""
_PARTIAL_TEST_ASSUMPTION = (
    f"The kernel is assumed positive semi-definite: above {MAX_CHOLESKY_ROWS:,} rows, Lanczos iterations and tests of "
    "its entries, of samples and of the curvature met while solving can miss a small negative eigenvalue."
)
_ROUNDING_ASSUMPTION = (
    "The kernel matrix is positive semi-definite only to about six digits; "
    "the bounds assume that the rest is rounding in its entries."
)
_ASYMMETRY_MESSAGE = "The kernel matrix is not symmetric: K[i, j] must equal K[j, i], to about five digits."

type Matvec = Callable[[Floats], Floats]


class Definiteness(NamedTuple):
    """What the tests established about a Gram matrix."""

    assumptions: tuple[str, ...] = ()
    is_conditional: bool = False
    """K is semi-definite only where Σ β = 0 (Schölkopf, The kernel trick for distances, NIPS 2000)."""
    is_indefinite: bool = False
    """K has a negative eigenvalue beyond rounding error, so the dual is not concave."""


_INDEFINITE = Definiteness(is_indefinite=True)


def check_kernel(kernel: Kernel, X: Matrix, is_balanced: bool = True) -> Definiteness:
    """Test the kernel's Gram matrix on X. `is_balanced` states that Σ β = 0."""
    if kernel.is_linear or kernel.is_indefinite:
        _check_range(compute_max_magnitude(X))
    if kernel.is_indefinite:
        return _INDEFINITE
    if kernel.is_linear or kernel.is_bounded:
        return Definiteness()
    gram = Gram(kernel, X)
    with np.errstate(over="ignore"):
        _check_range(float(gram.row_norms.max()))
    if kernel.is_positive_semidefinite:
        return Definiteness()
    if len(gram) <= MAX_CHOLESKY_ROWS:
        result = check_block(X if kernel.is_precomputed else gram.block(), is_balanced)
    else:
        result = _check_large_gram(gram, is_balanced)
    if result.is_indefinite and kernel.has_formula:
        raise InputError(
            f"The kernel {describe_kernel(kernel)} is not positive semi-definite on these rows; use coef0 ≥ 0, "
            "or pass its matrix as a precomputed kernel to get a stationary point."
        )
    return result


def check_block(K: Floats, is_balanced: bool) -> Definiteness:
    """Test a stored matrix by Cholesky factorisation. Raise InputError if it is not symmetric up to rounding."""
    K = as_readonly(np.ascontiguousarray(K, dtype=float))
    scaled = np.empty(K.shape)
    for rounding in (_FLOAT64_ROUNDING, _INPUT_ROUNDING):
        for is_conditional in _list_conditions(is_balanced):
            means: Floats = np.zeros(len(K))
            if is_conditional:
                means = _compute_means(K.diagonal(), lambda vector: (K @ vector + vector @ K) / 2)
            norms = _compute_norms(K.diagonal(), K[0], means, rounding)
            is_symmetric = _fill_scaled_matrix(K, means, norms, scaled) <= 10 * rounding
            scaled.flat[:: len(K) + 1] += _compute_eigenvalue_tolerance(len(K), rounding)
            if is_symmetric and _is_positive_definite(scaled):
                return Definiteness((_ROUNDING_ASSUMPTION,) if rounding == _INPUT_ROUNDING else (), is_conditional)
    if not is_symmetric:
        raise InputError(_ASYMMETRY_MESSAGE)
    return _INDEFINITE


def build_indefinite_error(evidence: str) -> InputError:
    """Return the error for a large matrix that passed its tests, but proved indefinite during the solve."""
    return InputError(f"The kernel matrix is not positive semi-definite ({evidence}), so it has no dual to certify.")


def _is_positive_definite(M: Floats) -> bool:
    """Overwrite M with its factor. Only the outcome is used, so BLAS may have threads even inside a solve."""
    with threads.limit_threads(threads.get_thread_count() if len(M) > _SAMPLE_ROWS else None):
        return factor_cholesky(M, len(M))


def _check_range(max_row_norm: float) -> None:
    if 0 < max_row_norm < 1 / _MAX_ROW_NORM:
        raise InputError("The kernel's values underflow float64; standardize the features.")
    if not max_row_norm < _MAX_ROW_NORM:
        raise InputError(
            "The kernel's values overflow float64; standardize the features, or lower gamma or the degree."
        )


def _list_conditions(is_balanced: bool) -> tuple[bool, ...]:
    """Return the values of `is_conditional` under which a matrix may be accepted, the stronger result first."""
    return (False, True) if is_balanced else (False,)


def _compute_eigenvalue_tolerance(row_count: int, rounding: float) -> float:
    """Return the spectral norm of a symmetric matrix of independent errors with standard deviation `rounding`."""
    return 2 * rounding * math.sqrt(row_count)


def _compute_means(diagonal: Floats, matvec: Matvec) -> Floats:
    """Return m such that K[i, j] − m[i] − m[j] is K centred in feature space. Rows of outlying norm are not counted."""
    magnitudes = np.abs(diagonal)
    is_typical = magnitudes <= 16 * np.median(magnitudes)
    row_means = matvec(is_typical.astype(float)) / np.count_nonzero(is_typical)
    return row_means - row_means[is_typical].mean() / 2


def _compute_norms(diagonal: Floats, first_row: Floats, means: Floats, rounding: float) -> Floats:
    """Return the divisors that give the centred K about a unit diagonal, so that a long row hides no short one."""
    magnitudes = np.maximum(np.abs(diagonal - 2 * means), np.abs(means))
    return np.sqrt(np.maximum(magnitudes, _compute_min_magnitude(first_row, magnitudes, rounding)))


def _compute_min_magnitude(first_row: Floats, magnitudes: Floats, rounding: float) -> float:
    """Return the least magnitude to which a row's rounding errors are taken to be relative.

    Text rounds short rows as coarsely as long ones. So does centring, which leaves the entries on a coarse grid.
    """
    quartile = float(
        np.quantile(magnitudes[magnitudes > 0], 0.25) if magnitudes.any() else np.abs(first_row).max() or 1.0
    )
    if rounding == _FLOAT64_ROUNDING:
        return 1e-8 * quartile
    fractions, exponents = np.frexp(first_row[first_row != 0])
    mantissas = np.abs(np.ldexp(fractions, 53)).astype(np.int64)
    lowest_bits = np.ldexp((mantissas & -mantissas).astype(float), exponents - 53)
    grid_spacing = np.quantile(np.append(lowest_bits, 0), 0.3)
    return max(quartile, 8 * grid_spacing / rounding) if grid_spacing < 1e-3 * quartile else quartile


def _fill_scaled_matrix(K: Floats, means: Floats, norms: Floats, out: Floats) -> float:
    """Fill the upper triangle of `out` with K, symmetrised, centred and scaled. Return the largest scaled asymmetry."""

    def fill_rows(rows: slice) -> float:
        return _fill_scaled_rows(K, rows.start, rows.stop, means, 1 / norms, out)

    return max(threads.map_spans(fill_rows, len(K), K.size, _TILE))


@jit
def _fill_scaled_rows(K: Floats, start: int, stop: int, means: Floats, scales: Floats, out: Floats) -> float:
    transposed = np.empty((_TILE, _TILE))
    asymmetry = np.zeros(_TILE)
    for top in range(start, min(stop, len(K)), _TILE):
        for left in range(top, len(K), _TILE):
            height = min(_TILE, len(K) - top)
            width = min(_TILE, len(K) - left)
            for j in range(width):
                column = K[left + j, top:]
                for i in range(height):
                    transposed[i, j] = column[i]
            column_means = means[left:]
            column_scales = scales[left:]
            for i in range(top, top + height):
                row = K[i, left:]
                mirrored = transposed[i - top]
                out_row = out[i, left:]
                mean = means[i]
                scale = scales[i]
                for j in range(width):
                    out_row[j] = ((row[j] + mirrored[j]) / 2 - mean - column_means[j]) * (scale * column_scales[j])
                    asymmetry[j] = max(asymmetry[j], abs(row[j] - mirrored[j]) * (scale * column_scales[j]))
    return asymmetry.max()


def _check_large_gram(gram: Gram, is_balanced: bool) -> Definiteness:
    """Factor samples of the rows, scan every entry, and search for a negative eigenvalue."""
    random = np.random.default_rng(0)

    def sample_rows(count: int) -> Indices:
        return np.sort(random.choice(len(gram), min(count, len(gram)), replace=False))

    samples = [sample_rows(_SAMPLE_ROWS) for _ in range(_SAMPLE_COUNT)]
    with threads.limit_threads(None if gram.get_operand().is_thread_safe else 1):
        results = threads.parallel_map(lambda rows: check_block(gram.block(rows), is_balanced), samples)
    assumptions = (_PARTIAL_TEST_ASSUMPTION, *{text for result in results for text in result.assumptions})
    is_sample_conditional = any(result.is_conditional for result in results)
    is_indefinite = any(result.is_indefinite for result in results)
    if gram.kernel.is_precomputed or len(gram) <= _MAX_SCANNED_ROWS:
        is_indefinite |= _has_negative_minor(gram, is_sample_conditional)
    if is_indefinite:
        return _INDEFINITE

    rows = np.arange(len(gram)) if gram.kernel.is_precomputed else sample_rows(_MAX_LANCZOS_ROWS)
    matvec = _create_symmetric_matvec(gram, rows)
    for is_conditional in (True,) if is_sample_conditional else _list_conditions(is_balanced):
        means = _compute_means(gram.diagonal[rows], matvec) if is_conditional else np.zeros(len(rows))
        norms = _compute_norms(gram.diagonal[rows], gram.first_row, means, _INPUT_ROUNDING)
        if not _has_negative_ritz_value(matvec, means, norms):
            return Definiteness(assumptions, is_conditional)
    return _INDEFINITE


def _has_negative_ritz_value(matvec: Matvec, means: Floats, norms: Floats) -> bool:
    """Run Lanczos with full reorthogonalisation on the centred and scaled K. A Ritz value is at least λ_min."""
    row_count = len(norms)
    tolerance = _compute_eigenvalue_tolerance(row_count, _INPUT_ROUNDING)
    basis = np.empty((_LANCZOS_STEPS, row_count))
    diagonal: list[float] = []
    off_diagonal: list[float] = []
    vector = np.random.default_rng(0).normal(size=row_count)
    with threads.serial_blas:
        for step in range(_LANCZOS_STEPS):
            basis[step] = vector / np.linalg.norm(vector)
            scaled = basis[step] / norms
            vector = (matvec(scaled) - means * scaled.sum() - means @ scaled) / norms
            diagonal.append(basis[step] @ vector)
            if eigvalsh_tridiagonal(diagonal, off_diagonal, select="i", select_range=(0, 0))[0] < -tolerance:
                return True
            for _ in range(2):  # the second pass removes the rounding error of the first
                vector -= (basis[: step + 1] @ vector) @ basis[: step + 1]
            off_diagonal.append(float(np.linalg.norm(vector)))
            if off_diagonal[-1] < 1e-6 * tolerance:  # the Krylov space is invariant, so it holds every eigenvalue
                break
    return False


def _create_symmetric_matvec(gram: Gram, rows: Indices) -> Matvec:
    """Return v ↦ K[rows, rows] @ v, which reads the lower triangle. Each value is computed once."""
    operand = gram.get_operand()[rows]
    tops = range(0, len(rows), _SLAB_ROWS)[::-1]  # the longest slabs first, to balance the threads
    slabs = {}
    for top in tops:
        stop = top + _SLAB_ROWS
        slab = gram.raw[top:stop] if gram.kernel.is_precomputed else operand[top:stop].compute_block(operand[:stop])
        slabs[top] = as_readonly(slab)
    return lambda vector: np.sum(
        threads.parallel_map(lambda top: _multiply_slab(slabs[top], top, vector), tops), axis=0
    )


@jit
def _multiply_slab(slab: Floats, top: int, vector: Floats) -> Floats:
    """Return the terms of K @ vector from the lower triangle's rows `top` onwards, and from their transpose."""
    product = np.zeros(vector.size)
    for i in range(top, top + len(slab)):
        row = slab[i - top]
        weight = vector[i]
        total = row[i] * weight
        for j in range(i):
            total += row[j] * vector[j]
            product[j] += row[j] * weight
        product[i] += total
    return product


def _has_negative_minor(gram: Gram, is_conditional: bool) -> bool:
    """Scan the 2 × 2 principal minors. Raise InputError if K @ v differs from Kᵀ @ v for a random v."""
    row_count = len(gram)
    first_row = gram.first_row
    means = first_row - first_row[0] / 2 if is_conditional else np.zeros(row_count)
    slack = 10 * _INPUT_ROUNDING * _compute_norms(gram.diagonal, first_row, means, _INPUT_ROUNDING) ** 2
    bounds = np.sqrt(np.maximum(gram.diagonal - 2 * means, 0) + slack)
    probe = np.random.default_rng(0).choice([-1.0, 1.0], row_count) / bounds
    operand = gram.get_operand()

    def scan_slab(top: int) -> tuple[Floats, Floats]:
        rows = slice(top, top + _SLAB_ROWS)
        slab = gram.raw[rows] if gram.kernel.is_precomputed else operand[rows].compute_block(operand)
        return _scan_slab(as_readonly(slab), top, means, bounds, probe)

    with threads.limit_threads(None if gram.kernel.is_precomputed else 1):
        violation_counts, differences = np.sum(threads.parallel_map(scan_slab, range(0, row_count, _SLAB_ROWS)), axis=0)
    magnitudes = np.maximum(np.abs(gram.diagonal - 2 * means), np.abs(means))
    if (np.abs(differences) > 10 * _INPUT_ROUNDING * np.sqrt(row_count * np.maximum(magnitudes, bounds**2))).any():
        raise InputError(_ASYMMETRY_MESSAGE)
    return bool(violation_counts.any())


@jit
def _scan_slab(slab: Floats, top: int, means: Floats, bounds: Floats, probe: Floats) -> tuple[Floats, Floats]:
    """For the rows from `top`, count the entries above bounds[i] · bounds[j], and sum their terms of (K − Kᵀ) probe."""
    violation_counts = np.zeros(means.size)
    differences = np.zeros(means.size)
    for i in range(top, top + len(slab)):
        row = slab[i - top]
        mean = means[i]
        bound = bounds[i]
        weight = probe[i]
        count = 0
        total = 0.0
        for j in range(row.size):
            count += abs(row[j] - mean - means[j]) > bound * bounds[j]
            total += row[j] * probe[j]
            differences[j] -= row[j] * weight
        violation_counts[i] = count
        differences[i] += total
    return violation_counts, differences
