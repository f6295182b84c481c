"""The intercepts that are optimal for a given w."""

import numpy as np

from svmqp.problems.standard_form import StandardForm, bound_target_error, is_hard_margin, maximize_loss
from svmqp.utils.arrays import Floats
from svmqp.utils.numba.jit import jit
from svmqp.utils.summation import UNIT_ROUNDOFF


@jit
def compute_safe_residuals(form: StandardForm, outputs: Floats, errors: Floats, error_factor: float) -> Floats:
    """Return t − w·φ(x) for each variable, moved towards its costlier side by `error_factor` times its error or more.

    A b that makes such a residual zero leaves the row with no loss at any rounding, which matters if C is huge.
    """
    residuals = np.empty(form.targets.size)
    is_constant = True  # then the residuals are exact, and so is the best b
    for output in outputs:
        is_constant &= output == 0
    for row in range(outputs.size):
        shift = error_factor * errors[row]
        if not is_constant:
            shift += 4 * bound_target_error(form.targets, form.width, row) + 8 * UNIT_ROUNDOFF * abs(outputs[row])
        for k in range(row * form.width, (row + 1) * form.width):
            residuals[k] = form.targets[k] - outputs[row] + (shift if form.hi[k] >= -form.lo[k] else -shift)
    return residuals


@jit
def find_intercept_intervals(form: StandardForm, outputs: Floats, errors: Floats) -> Floats:
    """Return the smallest and the largest b that minimise the primal, for each group. With no intercept, b is 0."""
    intervals = np.zeros((max(form.totals.size, 1), 2))
    residuals = compute_safe_residuals(form, outputs, errors, 1.0)
    r = np.empty(residuals.size)
    lo = np.empty(residuals.size)
    hi = np.empty(residuals.size)
    ridge = np.empty(residuals.size)
    for group in range(form.totals.size):
        count = 0
        for k in range(residuals.size):  # branch-free, since the groups alternate unpredictably
            r[count] = residuals[k]
            lo[count] = form.lo[k]
            hi[count] = form.hi[k]
            ridge[count] = form.ridge[k]
            count += (form.groups[k] == group) & (form.lo[k] < form.hi[k])
        if is_hard_margin(form):
            low, high = _find_hard_margin_interval(r[:count], hi[:count])
        else:
            low, high = find_optimal_shifts(r[:count], lo[:count], hi[:count], ridge[:count], form.totals[group])
        intervals[group, 0] = low
        intervals[group, 1] = high
    return intervals


@jit
def _find_hard_margin_interval(r: Floats, hi: Floats) -> tuple[float, float]:
    low = -np.inf
    high = np.inf
    for k in range(r.size):
        if hi[k] > 0:
            low = max(low, r[k])
        else:
            high = min(high, r[k])
    if low > high:  # w is too short for a margin of 1, and the midpoint maximises the minimum margin
        low = high = (low + high) / 2
    return low, high


def find_intercepts(form: StandardForm, outputs: Floats, errors: Floats) -> Floats:
    """Return each group's best intercept for these outputs."""
    return select_intercepts(find_intercept_intervals(form, outputs, errors))


@jit
def select_intercepts(intervals: Floats) -> Floats:
    """Return the midpoint of each group's interval."""
    intercepts = np.empty(len(intervals))
    for group in range(len(intervals)):
        intercepts[group] = compute_midpoint(intervals[group, 0], intervals[group, 1])
    return intercepts


@jit
def compute_midpoint(low: float, high: float) -> float:
    """Return the midpoint of an interval, or its finite end if the other is infinite."""
    if low == -np.inf:
        return high if high < np.inf else 0.0
    return low if high == np.inf else (low + high) / 2


@jit
def find_optimal_shifts(r: Floats, lo: Floats, hi: Floats, ridge: Floats, total: float) -> tuple[float, float]:
    """Return the interval of s that minimise total · s + Σ loss(r − s).

    The slope is total − Σ β(r − s), which is linear between breakpoints. Each end of the interval is found by
    quickselect among the breakpoints. A slope within the rounding error of the costs counts as zero.
    """
    breakpoints = np.empty(2 * r.size)
    breakpoint_count = 0
    for k in range(r.size):
        if hi[k] < np.inf or ridge[k] == 0:
            breakpoints[breakpoint_count] = r[k] - ridge[k] * hi[k] if ridge[k] > 0 else r[k]
            breakpoint_count += 1
        if ridge[k] > 0 and lo[k] > -np.inf:
            breakpoints[breakpoint_count] = r[k] - ridge[k] * lo[k]
            breakpoint_count += 1

    remaining = np.empty(breakpoint_count + 1)
    ends = np.full(2, -np.inf)
    for end in range(2):
        is_upper = end == 1
        left = ends[0]
        right = np.inf
        count = breakpoint_count
        for k in range(count):
            remaining[k] = breakpoints[k]
        pivot = remaining[count // 2] if count and not is_upper else left
        while count:
            if abs(pivot) < np.inf:
                slope, slope_error, _ = _compute_right_slope(pivot, r, lo, hi, ridge, total)
                if _is_beyond_end(slope, slope_error, is_upper):
                    right = pivot
                else:
                    left = pivot
            previous_count = count
            count = 0
            for k in range(previous_count):
                remaining[count] = remaining[k]
                count += (remaining[k] > left) & (remaining[k] < right)
            pivot = _compute_median(remaining[0], remaining[count // 2], remaining[max(count - 1, 0)])
        ends[end] = _find_root_in_segment(left, right, is_upper, r, lo, hi, ridge, total)
        if not is_upper and abs(ends[0]) < np.inf:
            slope, slope_error, curvature = _compute_right_slope(ends[0], r, lo, hi, ridge, total)
            if slope > slope_error or curvature > 0:
                return ends[0], ends[0]
    return ends[0], ends[1]


@jit
def _find_root_in_segment(
    left: float, right: float, is_upper: bool, r: Floats, lo: Floats, hi: Floats, ridge: Floats, total: float
) -> float:
    """Return where the slope crosses zero. Between two breakpoints it is linear, and constant without a ridge."""
    point = compute_midpoint(left, right)
    if left == -np.inf:
        point -= abs(point) + 1
    elif right == np.inf:
        point += abs(point) + 1
    slope, slope_error, curvature = _compute_right_slope(point if point < right else left, r, lo, hi, ridge, total)
    if curvature > 0:
        root = point - slope / curvature
        # A root within rounding of the next breakpoint is moved onto it, because a flat segment may follow.
        return right if right - root <= 8 * UNIT_ROUNDOFF * (abs(point) + abs(root)) else max(root, left)
    return left if _is_beyond_end(slope, slope_error, is_upper) else right


@jit
def _compute_right_slope(
    s: float, r: Floats, lo: Floats, hi: Floats, ridge: Floats, total: float
) -> tuple[float, float, float]:
    """Return the slope just above s, a tolerance for its rounding error, and the curvature there."""
    beta_sum = curvature = 0.0
    abs_sum = abs(total)
    for k in range(r.size):
        # Scaling the residual to a ridge of 1 needs one division, and at a kink selects the slope on the right.
        inverse_ridge = 1 / ridge[k] if ridge[k] > 0 else 0.0
        scaled_residual = (r[k] - s) * inverse_ridge if ridge[k] > 0 else np.inf if r[k] > s else -np.inf
        beta = maximize_loss(scaled_residual, lo[k], hi[k], 1.0)
        beta_sum += beta
        abs_sum += abs(beta)
        # s is often a breakpoint, and the scaled residual could round to the wrong side of its bound there.
        is_curved = (r[k] - ridge[k] * hi[k] <= s) & (s < r[k] - ridge[k] * lo[k])
        curvature += inverse_ridge if is_curved else 0.0
    return total - beta_sum, UNIT_ROUNDOFF * (16 + r.size / 4) * abs_sum, curvature


@jit
def _is_beyond_end(slope: float, slope_error: float, is_upper: bool) -> bool:
    """The lower end is where the slope stops being negative, and the upper end is where it turns positive."""
    return slope > slope_error if is_upper else slope >= -slope_error


@jit
def _compute_median(a: float, b: float, c: float) -> float:
    return max(min(a, b), min(max(a, b), c))


def find_intercepts_with_mean(form: StandardForm, outputs: Floats, errors: Floats, b: float) -> Floats:
    """Return the best intercepts whose mean is b.

    Two groups have b + s and b − s, so negating the second group leaves one search for s.
    """
    if len(form.totals) < 2:
        return np.array([b if len(form.totals) else 0.0])
    signs = 1.0 - 2 * form.groups
    r = signs * (compute_safe_residuals(form, outputs, errors, 1.0) - b)
    limits = signs * np.array([form.lo, form.hi])
    total = form.totals[0] - form.totals[1]
    s = compute_midpoint(*find_optimal_shifts(r, limits.min(axis=0), limits.max(axis=0), form.ridge.copy(), total))
    return np.array([b + s, b - s])
