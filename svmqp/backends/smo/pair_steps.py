"""SMO on one dense block, with second-order pair selection (Platt, 1998; Fan, Chen and Lin, JMLR 6, 2005)."""

from typing import NamedTuple

import numpy as np

from svmqp.backends.smo.constants import MAX_BLOCK_SIZE
from svmqp.backends.smo.curvatures import TAU
from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.numba.jit import jit, jit_force_inline

_INDEX_MASK = MAX_BLOCK_SIZE - 1


class StepLimits(NamedTuple):
    """When the steps on a block end. A reduction is the factor by which the maximal violation has fallen."""

    reduction: float
    sufficient_reduction: float
    """It replaces `reduction` after `step_budget` steps."""
    step_budget: int
    max_steps: int


@jit_force_inline
def take_pair_step(beta: Floats, lo: Floats, hi: Floats, i: int, j: int, slope: float, curvature: float) -> float:
    """Increase β_i and decrease β_j by the optimal t, and return t.

    The dual gains slope · t − ½ curvature · t², where slope = g_i − g_j > 0 and curvature = K_ii + K_jj − 2 K_ij.
    The maximum is at slope / curvature, unless a bound comes first, as it does without positive curvature.
    """
    max_increase = hi[i] - beta[i]
    max_decrease = beta[j] - lo[j]
    t = min(max_increase, max_decrease)
    if slope < t * curvature:
        t = slope / curvature
    beta[i] = hi[i] if t == max_increase else beta[i] + t
    beta[j] = lo[j] if t == max_decrease else beta[j] - t
    return t


@jit
def _pack_index(score_bits: np.int32, index: int) -> np.int32:
    """Put `index` into the low bits of a score. LLVM does not vectorise an argmax, but does the maximum of these."""
    return np.int32((score_bits & ~_INDEX_MASK) | index)


@jit
def take_pair_steps(
    curvatures: Floats,
    unit: float,
    residual: Floats,
    beta: Floats,
    lo: Floats,
    hi: Floats,
    groups: Indices,
    group_count: int,
    limits: StepLimits,
) -> int:
    """Improve β in place until one of the `limits` is reached. Return the step count.

    The groups alternate. Only differences between residuals matter, so the curvatures suffice to update them:
    K_ik − K_jk is half of curvature(j, k) − curvature(i, k), plus a term that does not depend on k.
    """
    size = beta.size
    up_masks = np.zeros((group_count, size), np.float32)
    low_masks = np.zeros((group_count, size), np.float32)
    offsets = np.zeros(group_count)
    violation = 0.0
    for group in range(group_count):
        max_up = -np.inf
        min_low = np.inf
        for k in range(size):
            if groups[k] == group:
                up_masks[group, k] = beta[k] < hi[k]
                low_masks[group, k] = beta[k] > lo[k]
                max_up = max(max_up, residual[k]) if beta[k] < hi[k] else max_up
                min_low = min(min_low, residual[k]) if beta[k] > lo[k] else min_low
        violation = max(violation, max_up - min_low)
        offsets[group] = min_low if min_low < np.inf else max_up if max_up > -np.inf else 0.0
    if not violation > 0:
        return 0
    g = np.empty(size, np.float32)
    for k in range(size):  # in units of the violation, float32 suffices at any scale of the problem
        g[k] = max(min((residual[k] - offsets[groups[k]]) / violation, 1e15), -1e15)

    i = j = group = converged_groups = step_count = 0
    pending_step = pending_offset = np.float32(0)  # the last step's update of g, which the next search applies
    while step_count < limits.max_steps and converged_groups < group_count:
        group = group + 1 if group + 1 < group_count else 0
        is_up = up_masks[group]
        is_low = low_masks[group]

        # i has the largest residual in I_up.
        curvatures_i = curvatures[i]
        curvatures_j = curvatures[j]
        best_i = np.int32(-(2**31))
        for k in range(size):
            g[k] += pending_step * (curvatures_i[k] - curvatures_j[k]) - pending_offset
            bits = np.float32(g[k] if is_up[k] else np.float32(-np.inf)).view(np.int32)
            ordered_bits = np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))  # negative floats order backwards as integers
            best_i = max(best_i, _pack_index(ordered_bits, k))
        pending_step = pending_offset = np.float32(0)
        i = int(best_i) & _INDEX_MASK

        # j gives the largest gain in I_low, which is proportional to slope² / curvature.
        curvatures_i = curvatures[i]
        g_i = g[i]
        best_j = max_slope_bits = np.int32(0)
        for k in range(size):
            slope = (g_i - g[k]) * is_low[k]
            gain = np.float32(slope * abs(slope) / max(curvatures_i[k], np.float32(TAU)))
            best_j = max(best_j, _pack_index(np.float32(gain).view(np.int32), k))
            max_slope_bits = max(max_slope_bits, np.float32(slope).view(np.int32))
        reduction = limits.reduction if step_count < limits.step_budget else limits.sufficient_reduction
        if not is_up[i] or np.int32(max_slope_bits).view(np.float32) <= reduction:
            converged_groups += 1
            continue
        j = int(best_j) & _INDEX_MASK

        t = take_pair_step(beta, lo, hi, i, j, violation * (g_i - g[j]), unit * curvatures_i[j])
        is_up[i] = beta[i] < hi[i]
        is_low[i] = beta[i] > lo[i]
        is_up[j] = beta[j] < hi[j]
        is_low[j] = beta[j] > lo[j]
        pending_step = np.float32(t * unit / violation / 2)
        pending_offset = (g_i + g[j]) / np.float32(2)  # keeps the residuals that matter near zero
        converged_groups = 0
        step_count += 1
    return step_count
