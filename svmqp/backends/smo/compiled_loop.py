"""SMO's outer loop in compiled code, for the small problems that a batch solves by the thousand."""

from typing import NamedTuple

import numpy as np

from svmqp.backends import progress
from svmqp.backends.smo import constants
from svmqp.backends.smo.curvatures import copy_retained_rows, estimate_unit, fill_curvature_rows, view_as_matrix
from svmqp.backends.smo.iteration import (
    compute_coef_changes,
    solve_by_active_set,
    solve_by_pair_steps,
    update_strategy,
    update_variables,
)
from svmqp.backends.smo.state import SMOState, Variables, compute_shrinking_mask, compute_violation, gather_variables
from svmqp.backends.smo.working_set import select_working_set
from svmqp.kernels.cache import CompiledGram, compute_gram_matvec, fill_gram_block
from svmqp.problems.standard_form import StandardForm
from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.numba.indexing import find_true_indices, take_indices
from svmqp.utils.numba.jit import jit

_MAX_UNIT_RATIO = 4.0
"""Two estimates of the unit of one block differ by at most this factor."""


class BlockMemory(NamedTuple):
    """The memory for a working set's kernel values, and for the curvatures of two successive working sets."""

    kernel_values: Floats
    curvatures: Floats


class _CurvatureBlock(NamedTuple):
    form_indices: Indices
    """The working set's indices in the standard form."""
    diagonal: Floats
    curvatures: Floats
    unit: float
    memory_index: int


def allocate_block_memory(variable_count: int) -> BlockMemory:
    """Return the memory for problems of up to this size. Its pages are mapped on first write."""
    size = min(variable_count + 1, constants.MAX_WORKING_SET) ** 2
    return BlockMemory(np.empty(size), np.empty((2, size), np.float32))


@jit
def run_compiled_smo(
    gram: CompiledGram,
    form: StandardForm,
    beta: Floats,
    residual: Floats,
    state: SMOState,
    target_gap: float,
    value_cost: float,
    memory: BlockMemory,
) -> bool:
    """Improve β in place until the estimated gap is at most `target_gap`. Return False if the problem is too costly."""
    active = np.arange(beta.size)
    active_rows = np.arange(gram.rows.size)
    variables = gather_variables(form, active, beta, residual)
    compute_violation(variables, state)
    state.target_gap = target_gap
    state.is_stalled = False
    stall_detector = progress.create_stall_state()
    can_shrink = not gram.cached_rows.size  # a cache reads whole rows anyway
    block = _CurvatureBlock(active[:0], beta[:0], np.empty((0, 0), np.float32), 0.0, 0)
    total_cost = 0.0
    while state.gap > target_gap and not state.is_stalled and total_cost < constants.MAX_COMPILED_COST:
        if can_shrink and active.size > constants.MIN_ACTIVE and state.dual != 0:
            remaining = _scatter_variables(variables, active, beta, residual, state)
            if 2 <= remaining.size <= constants.MAX_SHRUNK_FRACTION * active.size:
                active = take_indices(active, remaining)
                ages = take_indices(variables.age, remaining)
                variables = gather_variables(form, active, beta, residual)
                active_rows = np.empty(variables.rows[-1] + 1, np.int64)
                for index, k in enumerate(active):
                    active_rows[variables.rows[index]] = k // form.width
                    variables.age[index] = ages[index]
                compute_violation(variables, state)
        if state.free_count > constants.MAX_COMPILED_FACE_SIZE:
            total_cost = np.inf
            break

        uses_active_set = state.use_active_set
        previous_gap = state.gap
        working_set = select_working_set(variables, state, uses_active_set)
        rows = take_indices(active_rows, take_indices(variables.rows, working_set))
        is_idle = False
        if uses_active_set:
            K = view_as_matrix(memory.kernel_values, rows.size, rows.size)
            fill_gram_block(gram, rows, rows, K)
            new_beta, step_count = solve_by_active_set(variables, working_set, K, None, 0.0, residual, state)
            is_idle = step_count <= 1
        else:
            block = _update_block(block, gram, form, take_indices(active, working_set), rows, memory)
            new_beta = solve_by_pair_steps(variables, working_set, block.curvatures, block.unit, state)

        changed_rows, coef_changes = compute_coef_changes(variables, working_set, new_beta)
        sources = take_indices(active_rows, changed_rows)
        output_changes = compute_gram_matvec(gram, active_rows, sources, coef_changes, with_abs_sum=False)[0]
        update_variables(variables, working_set, new_beta, output_changes, state)
        update_strategy(state, stall_detector, target_gap, active.size, state.free_count, value_cost)
        state.is_stalled |= is_idle and state.sampling_stride == 1 and not state.gap < previous_gap / 2
        state.is_stalled |= uses_active_set and abs(state.dual) < state.min_dual
        total_cost += state.subproblem_cost + changed_rows.size * active_rows.size * value_cost
    _scatter_variables(variables, active, beta, residual, state)
    return total_cost < constants.MAX_COMPILED_COST


@jit
def _update_block(
    previous: _CurvatureBlock,
    gram: CompiledGram,
    form: StandardForm,
    form_indices: Indices,
    rows: Indices,
    memory: BlockMemory,
) -> _CurvatureBlock:
    """Return the curvatures of these variables. Reading K is slow, so those that `previous` has are copied from it."""
    previous_indices = _match_indices(form_indices, previous.form_indices)
    is_unchanged = rows.size == previous.form_indices.size
    for k, index in enumerate(previous_indices):
        is_unchanged &= index == k
    if is_unchanged:
        return previous

    previous_indices[0] = -1  # the first row gives the unit
    size = rows.size + (form.totals.size == 0)
    diagonal = np.zeros(size)
    is_entering = np.empty(rows.size, np.bool_)
    for k, index in enumerate(previous_indices):
        is_entering[k] = index < 0
        diagonal[k] = 0.0 if index < 0 else previous.diagonal[index]
    entering = find_true_indices(is_entering)
    K = _compute_entering_rows(gram, form, form_indices, rows, entering, memory, diagonal)
    unit = estimate_unit(K[0], diagonal, False)
    if previous.unit / _MAX_UNIT_RATIO <= unit <= previous.unit * _MAX_UNIT_RATIO:
        unit = previous.unit
    elif entering.size < rows.size:  # an outlier has entered or left
        entering = np.arange(rows.size)
        K = _compute_entering_rows(gram, form, form_indices, rows, entering, memory, diagonal)
    memory_index = 1 - previous.memory_index
    curvatures = view_as_matrix(memory.curvatures[memory_index], size, size)
    fill_curvature_rows(K, entering, diagonal, unit, False, curvatures)
    if entering.size < rows.size:
        copy_retained_rows(previous.curvatures, previous_indices, entering, curvatures)
    return _CurvatureBlock(form_indices, diagonal, curvatures, unit, memory_index)


@jit
def _match_indices(values: Indices, others: Indices) -> Indices:
    """Return each value's index in `others`, or −1. Both are increasing."""
    indices = np.empty(values.size, np.int64)
    index = 0
    for k, value in enumerate(values):
        while index < others.size and others[index] < value:
            index += 1
        indices[k] = index if index < others.size and others[index] == value else -1
    return indices


@jit
def _compute_entering_rows(
    gram: CompiledGram,
    form: StandardForm,
    form_indices: Indices,
    rows: Indices,
    entering: Indices,
    memory: BlockMemory,
    diagonal: Floats,
) -> Floats:
    """Return the rows `entering` of the block K[rows, rows], and fill in their `diagonal`."""
    K = view_as_matrix(memory.kernel_values, entering.size, rows.size)
    fill_gram_block(gram, take_indices(rows, entering), rows, K)
    for index, k in enumerate(entering):
        diagonal[k] = K[index, k] + form.ridge[form_indices[k]]
    return K


@jit
def _scatter_variables(
    variables: Variables, active: Indices, beta: Floats, residual: Floats, state: SMOState
) -> Indices:
    """Write the active variables into `beta` and `residual`. Return the indices of those that shrinking would keep."""
    for index, k in enumerate(active):
        beta[k] = variables.beta[index]
        residual[k] = variables.residual[index]
    return find_true_indices(compute_shrinking_mask(variables, state))
