"""The compiled driver for small subproblems of any kernel: SMO proposes, and the certificate's functions certify."""

from typing import NamedTuple

import numpy as np

from svmqp.backends.initial_point import compute_cold_start, compute_warm_start, compute_warm_start_scale
from svmqp.backends.smo.compiled_loop import BlockMemory, run_compiled_smo
from svmqp.backends.smo.iteration import estimate_min_dual
from svmqp.backends.smo.state import SMOState, reset_state
from svmqp.certificate.bounds import (
    Bound,
    ModelEvaluation,
    bound_expansion_error,
    build_kernel_evaluation,
    compute_dual_bound,
    is_gap_mostly_rounding,
    rescale_evaluation,
    update_outputs,
)
from svmqp.certificate.intercepts import find_intercept_intervals, select_intercepts
from svmqp.kernels.cache import MIN_SYMMETRY_COST, CompiledGram, clear_slot_table, compute_gram_matvec
from svmqp.kernels.evaluator import KernelParameters, PackedRows
from svmqp.kernels.rounding import RoundingErrorModel, select_rows
from svmqp.problems.standard_form import StandardForm, restore_feasibility
from svmqp.solving.batch import layout
from svmqp.solving.batch.layout import (
    CANDIDATE_COUNT,
    DUAL,
    IS_CERTIFIED,
    PRIMAL,
    ROUNDING,
    SCALE,
    B,
    BatchProblems,
    OutputTransform,
)
from svmqp.solving.polish import FACE_IDENTIFIED_GAP, REFINED_GAP, find_best_scaling, is_refinement_cheap
from svmqp.solving.small_intercept import (
    compute_compiled_off_diagonal_outputs,
    compute_small_intercept,
    is_intercept_unresolved,
)
from svmqp.solving.stopping import MIN_GOAL, compute_goal, compute_target_gap, has_converged
from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.numba.indexing import copy_values, find_true_indices, take_indices
from svmqp.utils.numba.jit import jit
from svmqp.utils.summation import UNIT_ROUNDOFF, compute_compensated_sum

_MAX_CANDIDATES = 8
_MAX_STALLS = 2
_CACHED_VALUE_COST = 0.15
"""In nanoseconds, to read one kernel value from the cache."""


class BatchKernel(NamedTuple):
    parameters: KernelParameters
    data: PackedRows
    rounding_model: RoundingErrorModel
    value_cost: float


class Workspace(NamedTuple):
    """The current subproblem's iterate and kernel cache, which persist between the calls that solve its variants."""

    beta: Floats
    coef: Floats
    outputs: Floats
    """K @ coef, without the kernel's constant shift."""
    errors: Floats
    cache_values: Floats
    slot_table: Indices
    block_memory: BlockMemory


@jit
def solve_batch(
    kernel: BatchKernel,
    problems: BatchProblems,
    first_variant: int,
    stop_variant: int,
    tol: float,
    shared: Workspace,
    state: SMOState,
    coef: Floats,
    results: Floats,
) -> None:
    """Solve a range of variants of every subproblem, each warm-started from the last, into `coef` and the results."""
    uses_symmetry = kernel.value_cost >= MIN_SYMMETRY_COST
    for subproblem in range(problems.indptr.size - 1):
        start = problems.indptr[subproblem]
        rows = problems.rows[start : problems.indptr[subproblem + 1]]
        n = rows.size
        cached_row_count = n if n * n <= shared.cache_values.size else 0
        cache_values = shared.cache_values[: cached_row_count**2].reshape(cached_row_count, cached_row_count)
        gram = CompiledGram(
            kernel.parameters, kernel.data, rows, cache_values, shared.slot_table[: n + 1], uses_symmetry
        )
        rounding_model = select_rows(kernel.rounding_model, rows)
        value_cost = _CACHED_VALUE_COST if cached_row_count else kernel.value_cost
        workspace = Workspace(
            shared.beta[: n * problems.forms.width],
            shared.coef[:n],
            shared.outputs[:n],
            shared.errors[:n],
            shared.cache_values,
            shared.slot_table[: n + 1],
            shared.block_memory,
        )
        if first_variant == 0:
            workspace.beta[:] = 0.0
            workspace.coef[:] = 0.0
            workspace.outputs[:] = 0.0
            workspace.errors[:] = 0.0
            clear_slot_table(workspace.slot_table, cached_row_count)
        for variant in range(first_variant, stop_variant):
            form = layout.get_form(problems, variant, subproblem)
            result = results[variant, subproblem]
            _solve_subproblem(gram, rounding_model, form, problems.transform, workspace, state, tol, value_cost, result)
            for i in range(n):
                coef[variant, start + i] = workspace.coef[i]


@jit
def _solve_subproblem(
    gram: CompiledGram,
    rounding_model: RoundingErrorModel,
    form: StandardForm,
    transform: OutputTransform,
    workspace: Workspace,
    state: SMOState,
    tol: float,
    value_cost: float,
    result: Floats,
) -> None:
    """Alternate between SMO and certification, starting from the β in `workspace`, and fill in `result`."""
    beta = workspace.beta
    row_norms = rounding_model.row_norms
    gradient = np.empty(beta.size)
    for k in range(beta.size):
        gradient[k] = form.targets[k]
    scale = compute_warm_start_scale(
        form, beta, build_kernel_evaluation(workspace.coef, workspace.outputs, workspace.errors).squared_norm
    )
    iterate = compute_warm_start(form, beta, scale) if scale else compute_cold_start(form, gradient)
    reset_state(state, form.width == 1 and form.targets[0] != 0)
    evaluation = _update_iterate(gram, rounding_model, form, iterate, workspace, scale)

    goal = tol / 2
    is_recomputed = False
    stall_count = 0
    for candidate_count in range(1, _MAX_CANDIDATES + 1):
        state.dual = -evaluation.squared_norm / 2
        for k in range(beta.size):
            gradient[k] = form.targets[k] - evaluation.outputs[k // form.width] - form.ridge[k] * beta[k]
            state.dual += beta[k] * (form.targets[k] - form.ridge[k] * beta[k] / 2)
        state.min_dual = estimate_min_dual(rounding_model, workspace.coef)
        iterate = beta.copy()
        may_refine = candidate_count == 1 and tol <= FACE_IDENTIFIED_GAP and gram.cached_rows.size > 0
        is_within_budget = _run_smo(
            gram, form, iterate, gradient, state, goal, value_cost, workspace.block_memory, may_refine
        )
        evaluation = _update_iterate(
            gram, rounding_model, form, restore_feasibility(form, iterate, True), workspace, 1.0
        )
        model = _certify_iterate(gram, form, transform, beta, evaluation, row_norms, tol, result)
        allowed_gap = tol * abs(result[PRIMAL])
        if not result[IS_CERTIFIED] and result[ROUNDING] > allowed_gap / 4 and not is_recomputed:
            is_recomputed = True  # from scratch, without the error that the updates have accumulated
            evaluation = _update_iterate(gram, rounding_model, form, beta, workspace, 0.0)
            model = _certify_iterate(gram, form, transform, beta, evaluation, row_norms, tol, result)
        result[CANDIDATE_COUNT] = candidate_count

        target_gap = compute_target_gap(form, beta, evaluation.squared_norm, result[B], row_norms)
        if has_converged(result[PRIMAL], result[DUAL], result[ROUNDING], tol, target_gap):
            break
        if state.is_stalled:
            stall_count += 1
            state.use_active_set = True
        gap = result[PRIMAL] - result[DUAL]
        is_rounding = is_gap_mostly_rounding(result[PRIMAL], result[DUAL], result[ROUNDING])
        is_limited_by_rounding = candidate_count > 2 and gap > allowed_gap and is_rounding
        if not is_within_budget or stall_count > _MAX_STALLS or is_limited_by_rounding:
            break
        goal = min(tol, gap / abs(result[PRIMAL]) / 2, compute_goal(result[PRIMAL], result[ROUNDING], target_gap)) / 2

    w_mismatch = (result[SCALE] - 1) * np.sqrt(max(evaluation.squared_norm, 0.0))
    layout.write_diagnostics(form, beta, model, w_mismatch, row_norms, result)


@jit
def _run_smo(
    gram: CompiledGram,
    form: StandardForm,
    beta: Floats,
    gradient: Floats,
    state: SMOState,
    goal: float,
    value_cost: float,
    memory: BlockMemory,
    may_refine: bool,
) -> bool:
    """Improve β to `goal`, and on to rounding accuracy if that is cheap. Return False if SMO's work budget ran out."""
    row_count = gram.rows.size
    if may_refine and is_refinement_cheap(row_count, row_count, row_count):
        goal = FACE_IDENTIFIED_GAP  # the refinement is certain, and replaces the last pair steps
    while True:
        is_within_budget = run_compiled_smo(gram, form, beta, gradient, state, goal, value_cost, memory)
        if not (is_within_budget and may_refine and state.gap > MIN_GOAL):
            return is_within_budget
        support_count = 0
        for k in range(beta.size):
            support_count += beta[k] != 0
        if not is_refinement_cheap(min(state.free_count, row_count), row_count, support_count):
            return True
        may_refine = False
        goal = min(REFINED_GAP, state.gap / 2)  # at least one iteration
        state.use_active_set = True


@jit
def _update_iterate(
    gram: CompiledGram,
    rounding_model: RoundingErrorModel,
    form: StandardForm,
    beta: Floats,
    workspace: Workspace,
    scale: float,
) -> ModelEvaluation:
    """Store β in the workspace, and evaluate it from `scale` times the last outputs and the coefficients' changes."""
    coef = workspace.coef
    n = coef.size
    changes = np.empty(n)
    is_changed = np.empty(n, np.bool_)
    for i in range(n):
        total = 0.0
        for k in range(i * form.width, (i + 1) * form.width):
            total += beta[k]
            workspace.beta[k] = beta[k]
        change = total - scale * coef[i]
        # The error bound of the update covers a change that is only the rounding of scale · coef.
        threshold = 0.0 if scale == 1 else UNIT_ROUNDOFF * abs(total)
        is_changed[i] = abs(change) > threshold
        changes[i] = change if is_changed[i] else 0.0
        coef[i] = total
    changed_rows = find_true_indices(is_changed)
    sums = compute_gram_matvec(gram, np.arange(n), changed_rows, take_indices(changes, changed_rows), with_abs_sum=True)
    update_outputs(rounding_model, workspace.outputs, workspace.errors, scale, changes, sums)

    constant = compute_compensated_sum(coef) * gram.parameters.shift
    outputs = np.empty(n)
    errors = np.empty(n)
    for i in range(n):
        outputs[i] = workspace.outputs[i] + constant
        errors[i] = workspace.errors[i] + (2 * UNIT_ROUNDOFF * (abs(constant) + abs(outputs[i])) if constant else 0.0)
    return build_kernel_evaluation(coef, outputs, errors)


@jit
def _certify_iterate(
    gram: CompiledGram,
    form: StandardForm,
    transform: OutputTransform,
    beta: Floats,
    evaluation: ModelEvaluation,
    row_norms: Floats,
    tol: float,
    result: Floats,
) -> ModelEvaluation:
    """Write the bounds to `result`, and return the model: β's own, or a scaled one if β's own misses `tol`."""
    dual = compute_dual_bound(form, beta, evaluation, row_norms)
    rounding_count = int(transform.is_divided)
    if transform.is_expanded:
        for coefficient in evaluation.weights:
            rounding_count += coefficient != 0
    _write_model_bounds(gram, form, transform, beta, dual, evaluation, row_norms, rounding_count, tol, result)
    if result[IS_CERTIFIED]:
        return evaluation
    scale = find_best_scaling(form, evaluation, tol)
    coef = evaluation.weights.copy()
    for i in range(coef.size):
        coef[i] *= scale
    scaled = rescale_evaluation(evaluation, coef, scale, row_norms)
    scaled_result = result.copy()
    _write_model_bounds(gram, form, transform, beta, dual, scaled, row_norms, rounding_count, tol, scaled_result)
    if not scaled_result[PRIMAL] < result[PRIMAL]:
        return evaluation
    copy_values(scaled_result, result)
    result[SCALE] = scale
    return scaled


@jit
def _write_model_bounds(
    gram: CompiledGram,
    form: StandardForm,
    transform: OutputTransform,
    beta: Floats,
    dual: Bound,
    model: ModelEvaluation,
    row_norms: Floats,
    rounding_count: int,
    tol: float,
    result: Floats,
) -> None:
    """Write the bounds of `model` with its best intercepts. Each of its terms will pass through further roundings."""
    intervals = find_intercept_intervals(form, model.outputs, model.errors)
    intercepts = select_intercepts(intervals)
    if is_intercept_unresolved(form, beta, intercepts[0], row_norms):
        intercepts[0] = compute_small_intercept(form, compute_compiled_off_diagonal_outputs(gram, beta), row_norms)
    w_error = bound_expansion_error(model.weights, row_norms, rounding_count)
    layout.write_bounds(
        form, dual, model, row_norms, intervals, intercepts, transform.target_offset, w_error, tol, result
    )
