"""The SMO backend: its outer loop, its choice of subproblem solver, and when it yields a candidate."""

import math
from collections.abc import Generator, Iterator
from enum import StrEnum

import numpy as np

from svmqp.backends import progress
from svmqp.backends.base import Backend, Task
from svmqp.backends.initial_point import compute_initial_beta
from svmqp.backends.smo import constants, iteration
from svmqp.backends.smo.active_problem import ActiveProblem
from svmqp.backends.smo.active_set import NOT_SEMIDEFINITE
from svmqp.backends.smo.conjugate_gradient import ConjugateGradient
from svmqp.backends.smo.large_faces import LargeFaceSolver
from svmqp.backends.smo.working_set import select_working_set
from svmqp.certificate.result import Candidate
from svmqp.kernels.psd_check import build_indefinite_error, check_block
from svmqp.problems import validation
from svmqp.utils.arrays import Floats, Indices, to_dense
from svmqp.utils.matrix_ops import drop_empty_columns
from svmqp.utils.parallel.threads import serial_blas

_COUNTERS = ("pair_steps", "gradient_steps", "pivots", "active_set_steps", "iterations")


class SMO(Backend):
    """Sequential minimal optimisation on working sets, with an active-set method where pair steps converge slowly.

    It suits any kernel and any size: its memory is linear in the data, plus the kernel cache.

    Parameters
    ----------
    cache_mb : float, default=512
        The size of the kernel cache, in megabytes.
    """

    kinds = None
    needs_intercept = False
    convex_only = False
    polishes = True
    interruptible = True
    DEFAULT_CACHE_MB = 512
    handover_cost = math.inf
    """`auto` sets this. Once the solve is estimated to cost more nanoseconds, it ends without a further candidate."""

    def __init__(self, cache_mb: float = DEFAULT_CACHE_MB) -> None:
        self.cache_bytes = validation.validate_positive(cache_mb, "cache_mb") * 2**20

    def candidates(self, task: Task) -> Iterator[Candidate]:
        with serial_blas:
            task.counters.update(dict.fromkeys(_COUNTERS, 0) | task.counters)
            beta = _select_start(task)
            for subsample in _generate_subsamples(task, beta):
                beta = yield from _Solver(task, beta, self.cache_bytes, subsample).generate_subsample_candidates()
                if task.clock.remaining <= 0:
                    return
            yield from _Solver(task, beta, self.cache_bytes).generate_candidates(self.handover_cost)


def _select_start(task: Task) -> Floats | None:
    """Return the initial β, or None for a cold start by herding, which needs the solver's kernel values."""
    form = task.problem.form
    if task.start is not None or not form.totals.any() or task.problem.is_linear:
        return compute_initial_beta(task)
    return form.split_coef(np.zeros(len(task.problem))) if form.has_cancelling_variables else None


def _generate_subsamples(task: Task, beta: Floats | None) -> Iterator[Indices]:
    """Yield the variables of nested random subsamples of the rows, if the time limit may end the solve early.

    SMO's early iterates predict badly, while a subsample's solution predicts well. It is feasible for the whole
    problem if β = 0 is, and the driver keeps its model until a later one has a lower primal objective.
    """
    problem = task.problem
    sizes = []
    size = len(problem)
    while (size := size // constants.SUBSAMPLE_GROWTH) >= constants.MIN_SUBSAMPLE_ROWS:
        sizes.append(size)
    starts_at_zero = beta is not None and not beta.any()
    if not (sizes and starts_at_zero) or task.has_time_for(constants.AMPLE_KERNEL_PASSES * len(problem)):
        return
    ranks = np.random.default_rng(0).permutation(len(problem))[problem.form.rows]
    for size in reversed(sizes):
        yield np.flatnonzero(ranks < size)


class _Claim(StrEnum):
    """Why the outer iterations ended, or why a candidate is yielded before that."""

    CONVERGED = "converged"
    STALLED = "stalled"
    OUT_OF_TIME = "out of time"
    TOO_COSTLY = "too costly"
    NOT_FINISHED = "not finished"


class _Solver:
    """One run of SMO from `beta`, on all variables or on those at the indices `subsample`."""

    def __init__(self, task: Task, beta: Floats | None, cache_bytes: float, subsample: Indices | None = None) -> None:
        self._task = task
        self._active = ActiveProblem(task, beta, cache_bytes, subsample)
        self._state = self._active.state
        self._cache_bytes = cache_bytes
        self._large_face_solver = LargeFaceSolver(task, self._active, cache_bytes)
        self._last_traced_gap = math.inf
        self._initial_counters = dict(task.counters)

    def generate_subsample_candidates(self) -> Generator[Candidate, None, Floats]:
        """Optimise a subsample to a loose gap, yield its β, and return it."""
        claim = yield from self._optimize(constants.SUBSAMPLE_GAP)
        yield self._build_candidate(claim if claim is _Claim.OUT_OF_TIME else _Claim.NOT_FINISHED)
        return self._active.full_beta

    def generate_candidates(self, handover_cost: float) -> Iterator[Candidate]:
        """Optimise, reconstruct the gradient by a float64 pass that the certificate shares, yield β, and repeat."""
        task = self._task
        active = self._active
        state = self._state
        target_gap = task.goal / 2
        if active.dtype is np.float32 and len(task.problem) > constants.DEFAULT_WORKING_SET:
            target_gap = max(target_gap, constants.FLOAT32_TARGET_GAP)
        pass_stall_detector = progress.StallDetector()
        while True:
            claim = yield from self._optimize(target_gap, handover_cost)
            if claim is _Claim.TOO_COSTLY:
                self._update_counters()
                return
            if target_gap > task.goal and claim is _Claim.CONVERGED:
                active.recompute_active_residuals()
                claim = yield from self._optimize(task.goal / 2)
            self._expire_clock_if_too_short()
            is_last = task.clock.remaining <= 0 or active.is_dominated_by_rounding()
            if not is_last:
                active.reconstruct_gradient(self._min_active)
            is_last |= state.use_active_set and pass_stall_detector.has_stalled(constants.MAX_STALLED_PASSES - 1)
            has_improved = pass_stall_detector.record_iteration(state.gap, state.dual)
            if is_last or not has_improved or state.gap <= 2 * task.goal or claim is not _Claim.CONVERGED:
                yield self._build_candidate(claim)
            if is_last:
                return
            if (claim is _Claim.STALLED or not has_improved) and not state.use_active_set:
                state.use_active_set = True
                pass_stall_detector = progress.StallDetector()
                active.switch_to_float64()
            # The certificate may have rejected a β whose estimated gap met the goal, so aim lower.
            target_gap = min(task.goal / 2, state.gap / 4)

    def _optimize(self, target_gap: float, max_cost: float = math.inf) -> Generator[Candidate, None, _Claim]:
        """Run outer iterations until the estimated gap is at most `target_gap`. Return why they ended."""
        task = self._task
        active = self._active
        state = self._state
        state.target_gap = target_gap
        state.is_stalled = False
        stall_detector = progress.create_stall_state()
        conjugate_gradient = ConjugateGradient(active)
        while True:
            if active.update_form():  # the block, the previous step and the best dual belong to the old form
                stall_detector = progress.create_stall_state()
                self._large_face_solver = LargeFaceSolver(task, active, self._cache_bytes)
                conjugate_gradient = ConjugateGradient(active)
            if not (gap := state.gap) > target_gap:
                return _Claim.CONVERGED
            if task.clock.remaining > 0 and not self._has_time_for_iteration():
                # A long pass is hard to predict. After it, only the variables that move need another.
                yield self._build_candidate(_Claim.NOT_FINISHED)
                self._expire_clock_if_too_short()
            if task.clock.remaining <= 0:
                return _Claim.OUT_OF_TIME
            if state.is_stalled or (state.use_active_set and active.is_dominated_by_rounding()):
                return _Claim.STALLED
            if state.total_cost + constants.MIN_COST_PER_FACE_ENTRY * state.free_count**2 > max_cost:
                return _Claim.TOO_COSTLY
            task.show_gap(gap)
            if task.detailed and state.iterations and self._should_trace(gap):
                self._last_traced_gap = gap
                yield self._build_candidate(_Claim.NOT_FINISHED)

            used_active_set = state.use_active_set
            if used_active_set and self._face_size <= constants.MAX_FACE_SIZE:
                if state.is_indefinite:
                    self._run_pair_iteration()
                    self._try_active_set_iteration()
                elif self._run_active_set_iteration() <= 1 and state.sampling_stride == 1 and not state.gap < gap / 2:
                    return _Claim.STALLED
            elif (method := self._large_face_solver.select_method()) is not None:
                self._large_face_solver.run_iteration(method)
            elif state.is_near_identity and conjugate_gradient.is_preferred and task.has_time_for(len(task.problem)):
                conjugate_gradient.run_iteration()
                fits_block = state.free_count < constants.MAX_BLOCK_SIZE or self._large_face_solver.can_iterate
                if state.gradient_steps > constants.MAX_GRADIENT_STEPS and fits_block:
                    active.disable_gradient_steps()
            else:
                conjugate_gradient.record_pair_iteration(self._run_pair_iteration())

            value_cost = active.gram.value_cost
            iteration.update_strategy(state, stall_detector, task.goal, len(active), self._face_size, value_cost)
            if state.use_active_set and not used_active_set:
                self._start_factoring()
            elif self._can_shrink:
                active.do_shrinking()

    def _start_factoring(self) -> None:
        """Replace pair steps. On a large face, block pivoting is faster than the active-set method's updates."""
        if not self._state.is_indefinite and self._large_face_solver.try_factoring():
            self._state.use_active_set = False
        else:
            self._active.switch_to_float64()

    def _run_pair_iteration(self) -> float:
        """Solve one subproblem by pair steps. Return the dual gain per cost."""
        active = self._active
        state = self._state
        if self._should_select_neighbourhood:
            working_set = active.select_neighbourhood(constants.MAX_WORKING_SET)
        else:
            working_set = select_working_set(active.variables, state, False)
        K = self._compute_block(working_set)
        curvatures, unit = iteration.compute_block_curvatures(active.variables, working_set, K, state)
        beta = iteration.solve_by_pair_steps(active.variables, working_set, curvatures, unit, state)
        active.update_variables(working_set, beta)
        cost = 2 * state.subproblem_cost + active.gram.estimate_matvec_cost(state.moved_count)
        return float(state.dual_gain / cost) if cost else 0.0

    def _run_active_set_iteration(self) -> int:
        """Solve one subproblem by the active-set method. Return the step count."""
        active = self._active
        state = self._state
        variables = active.variables
        working_set = select_working_set(variables, state, True)
        if (features := self._get_face_features(working_set)) is None:
            K = self._compute_block(working_set)
            beta, step_count = iteration.solve_by_active_set(variables, working_set, K, None, 0.0, np.empty(0), state)
            if step_count == NOT_SEMIDEFINITE:
                raise build_indefinite_error("a negative curvature appeared while solving")
            active.update_variables(working_set, beta)
            return step_count

        X, columns = features
        magnitudes = np.abs(X).max(axis=0)
        order = np.argsort(-magnitudes)  # Householder QR is accurate for every feature if the largest come first
        X = np.ascontiguousarray(X[:, order])
        regularization = float(np.finfo(float).eps * (np.median(magnitudes) if len(columns) else 1.0))
        change = np.zeros(len(columns))
        beta, step_count = iteration.solve_by_active_set(variables, working_set, None, X, regularization, change, state)
        w_change = np.zeros(active.X.shape[1])
        w_change[columns[order]] = change
        active.update_variables(working_set, beta, w_change)
        return step_count

    def _try_active_set_iteration(self) -> None:
        """Run the active-set method on an indefinite K, and keep the result only if the dual increases.

        The face of a local maximum is semi-definite, so this succeeds once pair steps have come near one.
        """
        active = self._active
        variables = active.variables
        working_set = select_working_set(variables, self._state, True)
        if not working_set.size:
            return
        K = active.compute_block(working_set)
        beta, _ = iteration.solve_by_active_set(variables, working_set, K, None, 0.0, np.empty(0), self._state)
        changes = beta - variables.beta[working_set]
        if not (changes.any() and np.isfinite(changes).all()):
            return
        output_changes = active.compute_output_changes(working_set, beta)
        hessian_product = output_changes[variables.rows[working_set]] + variables.ridge[working_set] * changes
        if changes @ (active.compute_slopes()[working_set] - hessian_product / 2) > 0:
            active.update_variables(working_set, beta, output_changes)

    def _compute_block(self, working_set: Indices) -> Floats:
        """Return the working set's block. If K is only assumed semi-definite, part of the block is sometimes tested."""
        problem = self._task.problem
        K = self._active.compute_block(working_set)
        if problem.original.assumptions and self._is_checkpoint:
            corner = K[: constants.MIN_ACTIVE, : constants.MIN_ACTIVE]
            if check_block(corner, problem.form.is_balanced).is_indefinite:
                raise build_indefinite_error("a negative curvature appeared while solving")
        return K

    def _get_face_features(self, working_set: Indices) -> tuple[Floats, Indices] | None:
        """Return the working set's non-empty columns of X and their indices, if they should be factored and not K."""
        active = self._active
        variables = active.variables
        if active.w is None or variables.ridge.any():
            return None
        max_beta = max(np.abs(variables.beta).max(), min((variables.hi - variables.lo).max(), 1.0))
        residual_scale = abs(self._state.dual) / (np.abs(active.full_beta).sum() or 1.0) or 1.0
        cancellation = self._task.problem.gram.row_norms.max() ** 2 * max_beta / residual_scale
        if cancellation < constants.MIN_CANCELLATION_FOR_FEATURES and not self._has_few_features:
            return None
        X, columns = drop_empty_columns(active.X[variables.rows[working_set]])
        max_columns = (
            constants.MAX_FACE_FEATURES if cancellation > constants.TOTAL_CANCELLATION else constants.FEW_FEATURES
        )
        return (to_dense(X), columns) if len(columns) <= max_columns else None

    @property
    def _should_select_neighbourhood(self) -> bool:
        """Whether this is one of the alternate iterations on a face that is too large for one working set."""
        state = self._state
        has_neighbours = self._active.w is None and not state.is_near_identity
        is_large = state.free_count >= constants.LARGE_FACE and state.violator_count > constants.MAX_WORKING_SET
        return bool(has_neighbours and is_large and state.iterations % 2)

    @property
    def _has_few_features(self) -> bool:
        active = self._active
        if active.w is None or active.variables.ridge[0]:
            return False
        return bool(active.X.shape[1] < min(self._state.free_count / 5, constants.FEW_FEATURES))

    @property
    def _face_size(self) -> int:
        """The order of the matrix that the active-set method factors."""
        return self._active.X.shape[1] + 1 if self._has_few_features else int(self._state.free_count)

    @property
    def _can_shrink(self) -> bool:
        is_worthwhile = len(self._active) > max(self._min_active, 1.5 * self._state.free_count)
        return is_worthwhile and not self._large_face_solver.is_pivoting  # its factor needs all its variables

    @property
    def _min_active(self) -> int:
        return constants.MIN_ACTIVE_FOR_ACTIVE_SET if self._state.use_active_set else constants.MIN_ACTIVE

    @property
    def _is_checkpoint(self) -> bool:
        """Whether the iteration count is zero or a power of two."""
        return int(self._state.iterations).bit_count() <= 1

    def _should_trace(self, gap: float) -> bool:
        return gap < self._last_traced_gap / 3 or self._is_checkpoint

    def _has_time_for_iteration(self) -> bool:
        """Whether the time limit allows another iteration, and the pass after it. The first model is always allowed."""
        task = self._task
        active = self._active
        state = self._state
        if task.clock.limit == math.inf or (not state.iterations and task.best is None):
            return True
        moved_count = state.moved_count if state.iterations else min(len(active), constants.MAX_WORKING_SET)
        pass_columns = task.images.estimate_pass_columns(active.form.sum_by_row(active.full_beta))
        return task.has_time_for(int(pass_columns + moved_count), active.estimate_block_operations())

    def _expire_clock_if_too_short(self) -> None:
        if not self._has_time_for_iteration():
            self._task.clock.expire()

    def _update_counters(self) -> None:
        self._task.counters.update({name: self._initial_counters[name] + int(self._state[name]) for name in _COUNTERS})

    def _build_candidate(self, claim: _Claim) -> Candidate:
        self._update_counters()
        return Candidate(beta=self._active.compute_problem_beta(), w=self._active.w, claim=claim.value)
