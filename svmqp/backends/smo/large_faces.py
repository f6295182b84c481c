"""Outer iterations on a large face that is identified, where working sets smaller than the face would zigzag.

One block holds every free variable, and is reused for as long as no variable outside it needs to move. Pair steps are
tried on it first, and block pivoting if they converge slowly. On the largest faces, conjugate gradients replace its
factor. They need only a triangle, so they also serve faces whose square block would not fit.

On a nearly singular face, a Newton step takes most variables out of their boxes. Pivoting is then damped: a ridge on
the step makes it a proximal step (Rockafellar, SIAM J. Control Optim. 14, 1976), and shrinks as the steps get short.
"""

import math
from enum import Enum, auto

import numpy as np

from svmqp.backends.base import Task
from svmqp.backends.smo import constants, iteration
from svmqp.backends.smo.active_problem import ActiveProblem
from svmqp.backends.smo.block_pivoting import solve_by_pivoting
from svmqp.backends.smo.direct_system import DirectSystem
from svmqp.backends.smo.face_blocks import FaceBlockBuilder
from svmqp.backends.smo.iterative_system import IterativeSystem
from svmqp.utils.arrays import Floats, Indices


class FaceMethod(Enum):
    PAIR_STEPS = auto()
    DIRECT = auto()
    ITERATIVE = auto()


class LargeFaceSolver:
    """Selects the method, the block and the damping. The block takes at most `budget_bytes`."""

    def __init__(self, task: Task, active: ActiveProblem, budget_bytes: float) -> None:
        gram = task.problem.gram
        self._task = task
        self._active = active
        self._builder = FaceBlockBuilder(gram, active, budget_bytes)
        self._can_pivot = gram.supports_float32 and not gram.is_conditional
        self._method = FaceMethod.PAIR_STEPS
        self._failure_count = 0
        self._damping = 0.0
        self._form_indices: Indices = np.arange(0)
        """The indices of the block's variables in the standard form."""
        self._block: DirectSystem | IterativeSystem | tuple[Floats, float] | None = None

    @property
    def is_pivoting(self) -> bool:
        return self._method is not FaceMethod.PAIR_STEPS

    def run_iteration(self, method: FaceMethod) -> None:
        self._set_method(method)
        working_set = self._active.find_reusable_working_set(self._form_indices)
        if working_set is None:
            if method is FaceMethod.DIRECT and not self._can_factor:  # the time limit has come too close
                self._set_method(FaceMethod.PAIR_STEPS)
                return
            working_set = self._build_block()
        if isinstance(self._block, tuple):
            self._run_pair_steps(working_set, *self._block)
        elif self._block is not None:
            self._run_pivots(working_set, self._block)

    def try_factoring(self) -> bool:
        """Switch to a factor if the face is large, and that fits the budget and the time limit."""
        if self._can_factor:
            self._set_method(FaceMethod.DIRECT)
        return self._method is FaceMethod.DIRECT

    def select_method(self) -> FaceMethod | None:
        """Return None unless the next outer iteration should be on the whole face."""
        state = self._active.state
        size = int(state.free_count)
        if size < constants.LARGE_FACE:
            return None
        if self._method is FaceMethod.DIRECT and size < self._builder.max_factor_size:
            return FaceMethod.DIRECT
        # Both the block and the update of the residuals compute a column for each free variable.
        if state.is_near_identity or not self._task.has_time_for(2 * size):
            return None
        if self._method is FaceMethod.ITERATIVE and self.can_iterate:
            return FaceMethod.ITERATIVE
        is_ill_conditioned = state.stage_cost > constants.MAX_STAGE_COST_PER_FACE_ENTRY * size**2
        if is_ill_conditioned and size > constants.MAX_FACE_SIZE and self._can_factor:
            return FaceMethod.DIRECT
        violator_fraction = state.violator_count / size - 1
        if size <= self._builder.max_curvature_size - 2 * constants.MAX_ENTERING_PER_SIDE:
            return FaceMethod.PAIR_STEPS if violator_fraction < constants.MAX_VIOLATOR_FRACTION else None
        if not (self.can_iterate and violator_fraction < constants.MAX_ITERATIVE_VIOLATOR_FRACTION):
            return None
        cost = size**2 * (constants.ITERATIVE_COST_PER_FACE_ENTRY + self._active.gram.operand.cost)
        is_faster = cost < iteration.estimate_pair_step_cost(state, state.gap / state.target_gap) < math.inf
        return FaceMethod.ITERATIVE if is_faster else None

    @property
    def _can_factor(self) -> bool:
        size = int(self._active.state.free_count)
        fits_budget = constants.LARGE_FACE <= size < self._builder.max_factor_size
        return self._can_pivot and fits_budget and self._task.has_time_for(size, size**3 / 3)

    @property
    def can_iterate(self) -> bool:
        """Whether conjugate gradients could solve the face."""
        fits_budget = self._active.state.free_count <= self._builder.max_triangle_size
        return self._can_pivot and fits_budget and not self._task.problem.is_linear

    def _set_method(self, method: FaceMethod) -> None:
        if method is not self._method:
            self._method = method
            self._discard_block()

    def _discard_block(self) -> None:
        self._form_indices = np.arange(0)
        self._builder.discard_block()

    def _run_pair_steps(self, working_set: Indices, curvatures: Floats, unit: float) -> None:
        active = self._active
        state = active.state
        size = len(working_set)
        previous_violation = state.violation
        previous_steps = state.pair_steps
        beta = iteration.solve_by_pair_steps(active.variables, working_set, curvatures, unit, state)
        active.update_variables(working_set, beta)
        # Each further digit would cost as many steps again, and a factor costs about one step for each of its entries.
        digits = math.log10(previous_violation / state.violation) if 0 < state.violation < previous_violation else 0.0
        is_slow = state.pair_steps - previous_steps > constants.MAX_STEPS_PER_DIGIT * size * max(digits, 0.5)
        if is_slow and self.can_iterate and state.free_count >= constants.MIN_ITERATIVE_FACE:
            self._set_method(FaceMethod.ITERATIVE)
        elif is_slow:
            self.try_factoring()

    def _run_pivots(self, working_set: Indices, system: DirectSystem | IterativeSystem) -> None:
        active = self._active
        state = active.state
        previous_gap = state.gap
        previous_violation = state.violation
        block = iteration.gather_block(active.variables, working_set, False)
        if isinstance(system, IterativeSystem):
            reduction = iteration.select_reduction(state, constants.MIN_REDUCTION, constants.REDUCTION)
            system.set_limits(reduction, self._task.has_time_for)
        beta, pivot_count = solve_by_pivoting(system, block, constants.MAX_NEWLY_FIXED_FRACTION * len(working_set))
        order = np.argsort(working_set)
        output_changes = None
        if isinstance(system, IterativeSystem):
            output_changes = active.compute_output_changes(working_set[order], beta[order], self._builder.float32_block)
            state.gradient_steps += system.product_count
        active.update_variables(working_set[order], beta[order], output_changes)
        state.pivots += pivot_count
        state.stage_cost = state.previous_stage_cost = state.subproblem_cost = 0.0
        if state.free_count < constants.LARGE_FACE:
            self._set_method(FaceMethod.PAIR_STEPS)
            return
        is_slow = (
            state.gap > constants.MAX_PIVOTING_REDUCTION * previous_gap
            and state.violation > constants.MAX_PIVOTING_REDUCTION * previous_violation
        )
        has_cycled = is_slow and pivot_count > constants.MAX_PIVOTS // 2
        if has_cycled or not state.dual_gain > 0:
            self._increase_damping()
        elif is_slow:
            self._decrease_damping()
        if is_slow:
            self.try_factoring()

    def _increase_damping(self) -> None:
        """After a failure, shorten the steps. The damping returns at least halfway to its previous value."""
        beta, _, lo, hi = self._active.variables[:4]
        magnitude = np.abs(beta[(lo < beta) & (beta < hi)]).mean()
        initial_damping = self._active.state.violation / (constants.MAX_DAMPED_STEP * magnitude)
        self._damping = max(initial_damping, math.sqrt(constants.DAMPING_FACTOR) * self._damping)
        self._failure_count += 1
        self._discard_block()
        if self._failure_count == constants.MAX_PIVOTING_FAILURES:
            self._can_pivot = False
            self._method = FaceMethod.PAIR_STEPS

    def _decrease_damping(self) -> None:
        """After a slow iteration, lengthen the steps, or else remove the ridge that float32 needs."""
        rounding_ridge = self._builder.rounding_ridge
        if self._damping > rounding_ridge or self._builder.try_float64():
            self._damping = max(self._damping, rounding_ridge) / constants.DAMPING_FACTOR
            self._discard_block()

    def _build_block(self) -> Indices:
        """Select a working set, compute its block, and return it. If a factorisation fails, there is no block."""
        builder = self._builder
        self._block = None  # release the old block before the new one is allocated
        working_set = self._select_working_set()
        try:
            match self._method:
                case FaceMethod.PAIR_STEPS:
                    working_set, self._block = builder.build_curvatures(working_set)
                case FaceMethod.DIRECT:
                    working_set, self._block = builder.build_direct_system(working_set, self._damping)
                case FaceMethod.ITERATIVE:
                    working_set, self._block = builder.build_iterative_system(working_set, self._damping)
            self._form_indices = self._active.indices[working_set]
        except np.linalg.LinAlgError:
            self._discard_block()
            if not (self._damping and builder.try_float64()):
                self._increase_damping()
        return working_set

    def _select_working_set(self) -> Indices:
        """Return the free variables, by decreasing distance to a bound, and then those most likely to become free."""
        variables = self._active.variables
        free_count = self._active.state.free_count
        violations = self._active.compute_bound_violations()
        violator_count = np.count_nonzero(violations > 0) - free_count
        entering_count = min(int(1.5 * violator_count) + constants.MAX_ENTERING_PER_SIDE, free_count // 3)
        distances = np.minimum(variables.beta - variables.lo, variables.hi - variables.beta)
        return np.lexsort((-distances, -violations))[: free_count + entering_count]
