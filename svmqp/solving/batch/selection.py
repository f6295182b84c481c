"""Which batch, if any, suits a training set."""

import math
from collections.abc import Sequence

from svmqp.backends.auto import estimate_capacity, is_text
from svmqp.kernels.functions import Polynomial
from svmqp.solving.batch.base import Batch
from svmqp.solving.batch.linear import CoordinateBatch, NewtonBatch
from svmqp.solving.batch.smo import SMOBatch, get_max_cached_rows
from svmqp.solving.fit_result import Variant
from svmqp.solving.options import SolverOptions
from svmqp.solving.training_set import TrainingSet
from svmqp.utils.parallel import threads

_MAX_ROW_COUNT = 10_000
"""Beyond this size, the Python driver's overhead is negligible, except in many linear solves that share the GIL."""
_SMALL_ROW_COUNT = 1100
"""A subproblem of this size has a kernel matrix that fits the shared CPU cache, and gains nothing from two cores."""
_MEDIUM_ROW_COUNT = 1900
"""Up to this size, the batch saves more overhead than the Python driver's float32 iterations would."""
_MAX_SERIAL_WORK = 1e9
"""The multiplications in a kernel matrix, above which it is faster to compute on all cores."""
_LINEAR_ROWS = 450
_LINEAR_ROWS_WITH_RIDGE = 150
_LINEAR_ROWS_PER_FEATURE = 3
"""With more rows, Newton's method repays its overhead. A ridge leaves most multipliers free, which slows SMO."""
_MAX_UNSHARED_ROW_COUNT = 2500
"""Beyond this size, the Python driver's float32 iterations are faster, unless other variants reuse a kernel cache."""
_MAX_NEWTON_FEATURES = 200
"""A larger Hessian costs more than the Python driver, whose choice of methods then matters."""
_MAX_SINGLE_NEWTON_VALUES = 400_000
"""On more stored values, the Python driver's presolve can save more than that driver's overhead."""
_MAX_NEWTON_ROW_COUNT = 30_000
"""The same for the rows of each of many solves."""
_MIN_NEWTON_ROWS_PER_CAPACITY = 3
"""With fewer rows, most are fitted exactly, and SMO needs few steps."""
_MAX_COORDINATE_VALUES = 3e6
"""On more values, the Python driver's overhead is negligible, and a solve would delay Ctrl-C."""
_MAX_WEIGHT_COUNT = 2**24
"""A batch stores every w as a dense vector."""


def select_batch_class(
    training_set: TrainingSet, variants: Sequence[Variant], options: SolverOptions
) -> type[Batch] | None:
    """Return None unless the subproblems are small, or else numerous enough to keep every core busy with one each."""
    if training_set.kernel.is_user_defined or not options.allows_batch:
        return None
    sizes = training_set.subproblems.sizes
    if not variants or any(math.inf == C for _, C in variants):
        return None
    typical_size = math.sqrt(sizes @ sizes / len(sizes))  # so that one large pair does not decide
    if options.is_auto and _prefers_newton(training_set, typical_size, len(variants)):
        batch_class: type[Batch] = NewtonBatch
    elif options.is_auto and _prefers_coordinate(training_set, len(variants)):
        batch_class = CoordinateBatch
    elif _prefers_smo(training_set, typical_size, len(variants), options):
        batch_class = SMOBatch
    else:
        return None
    definiteness = training_set.definiteness
    return None if definiteness.is_conditional or definiteness.is_indefinite else batch_class


def _has_many_solves(training_set: TrainingSet, variant_count: int) -> bool:
    return len(training_set.subproblems) * variant_count > 1


def _prefers_newton(training_set: TrainingSet, typical_size: float, variant_count: int) -> bool:
    has_many_solves = _has_many_solves(training_set, variant_count)
    max_size = _MAX_NEWTON_ROW_COUNT if has_many_solves else _MAX_ROW_COUNT
    if not training_set.kernel.is_linear or training_set.subproblems.sizes.max() > max_size:
        return False
    X = training_set.prepared_rows.X
    if X.size > _MAX_SINGLE_NEWTON_VALUES and not has_many_solves:
        return False
    feature_count = X.shape[1]
    min_size = _MIN_NEWTON_ROWS_PER_CAPACITY * estimate_capacity(
        feature_count, training_set.kind, training_set.has_ridge
    )
    return feature_count <= _MAX_NEWTON_FEATURES and typical_size > min_size and not training_set.omits_w


def _prefers_coordinate(training_set: TrainingSet, variant_count: int) -> bool:
    if not training_set.kernel.is_linear or not is_text(X := training_set.prepared_rows.X) or training_set.omits_w:
        return False
    sizes = training_set.subproblems.sizes
    weight_count = variant_count * len(sizes) * X.shape[1]
    return sizes.max() * training_set.row_cost <= _MAX_COORDINATE_VALUES and weight_count <= _MAX_WEIGHT_COUNT


def _prefers_smo(training_set: TrainingSet, typical_size: float, variant_count: int, options: SolverOptions) -> bool:
    if training_set.subproblems.sizes.max() > _MAX_ROW_COUNT:
        return False
    thread_count = threads.get_thread_count()
    has_enough_subproblems = thread_count == 1 or len(training_set.subproblems) >= 2 * thread_count
    fills_cores = has_enough_subproblems and _has_many_solves(training_set, variant_count)
    if not fills_cores and typical_size**2 * training_set.row_cost > _MAX_SERIAL_WORK:
        return False
    if training_set.kernel.is_linear:
        return typical_size <= _get_max_linear_row_count(training_set, variant_count)
    is_cached = typical_size <= get_max_cached_rows(options)
    is_reused = is_cached and variant_count > 1
    if fills_cores and (is_reused or typical_size <= _MAX_UNSHARED_ROW_COUNT):
        return True
    return typical_size <= (_get_max_single_row_count(training_set) if is_cached else _SMALL_ROW_COUNT)


def _get_max_single_row_count(training_set: TrainingSet) -> int:
    """Return the size up to which one kernel problem is solved faster in a batch than by the Python driver."""
    # Only that driver has monomials, and the methods for the large faces that regressions have at these sizes.
    needs_driver = isinstance(training_set.kernel, Polynomial) or training_set.kind.task == "regression"
    return _SMALL_ROW_COUNT if needs_driver else _MEDIUM_ROW_COUNT


def _get_max_linear_row_count(training_set: TrainingSet, variant_count: int) -> int:
    """Return the subproblem size up to which SMO in a batch is faster than the Python driver on all cores."""
    base_count = _LINEAR_ROWS_WITH_RIDGE if training_set.has_ridge else _LINEAR_ROWS
    if _has_many_solves(training_set, variant_count):  # the Python driver would hold the GIL for most of each
        base_count *= 2
    return min(base_count + _LINEAR_ROWS_PER_FEATURE * training_set.X.shape[1], _SMALL_ROW_COUNT)
