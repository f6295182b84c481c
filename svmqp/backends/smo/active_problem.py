"""The problem that SMO iterates on: the active variables, their residuals, and their part of the kernel matrix."""

import numpy as np

from svmqp.backends.base import Task
from svmqp.backends.initial_point import compute_herding_start
from svmqp.backends.smo import constants, iteration
from svmqp.backends.smo.state import (
    INTERCEPT,
    Variables,
    compute_shrinking_mask,
    compute_violation,
    create_state,
    gather_variables,
)
from svmqp.kernels.gram import GramSubset
from svmqp.kernels.symmetric import SymmetricBlock
from svmqp.problems.standard_form import StandardForm, restore_feasibility
from svmqp.utils.arrays import Floats, Indices, Matrix
from svmqp.utils.matrix_ops import combine_rows, multiply_rows
from svmqp.utils.summation import EPSILON

_MAX_BUFFER_BYTES = 9 * constants.MAX_WORKING_SET**2
"""A float32 block of 1.5 working sets, which is the most that the retained and the entering variables add up to."""


class ActiveProblem:
    """Variables that shrinking removes keep their values, and are examined again by `reconstruct_gradient`.

    A `working_set` holds indices into `variables`. With `subsample`, only the variables at those indices can be active.
    If `beta` is None, the start is computed by herding.
    """

    variables: Variables
    gram: GramSubset
    """The kernel matrix of the active variables' rows."""
    X: Matrix
    """Those rows, for the linear kernel only."""

    def __init__(self, task: Task, beta: Floats | None, cache_bytes: float, subsample: Indices | None = None) -> None:
        problem = task.problem
        form = problem.form
        gram = problem.gram
        self._problem = problem
        self.form = form
        """The problem's standard form, or that of its merged variables."""
        self._can_merge = subsample is None and form.has_cancelling_variables
        self._images = task.images
        self._full_beta = np.zeros(len(form.targets)) if beta is None else beta
        self._cache_bytes = cache_bytes
        self._subsample = subsample
        self._buffer = np.empty(0, np.uint8)
        self.w = combine_rows(problem.X, form.sum_by_row(self._full_beta)) if problem.is_linear else None
        """The linear kernel's w is updated with β, because recomputing it from β cancels on unscaled columns."""
        is_convex = problem.original.is_convex
        self.state = create_state(is_convex and form.width == 1 and not form.is_homogeneous)
        self.state.is_indefinite = not is_convex
        if len(gram) >= constants.LARGE_FACE and not problem.is_linear and subsample is None:
            is_near_identity = gram.off_diagonal_mass < constants.MAX_OFF_DIAGONAL_MASS * max(
                gram.get_operand().cost, 1
            )
            # One step and its certificate each compute half of K.
            self.state.is_near_identity = is_near_identity and task.has_time_for(len(gram))
        gram.reserve_cache(cache_bytes, bool(self.state.is_near_identity))
        self.dtype: type[np.floating] = np.float32 if not gram.is_cached and gram.supports_float32 else np.float64
        """The precision of the kernel values that the search uses."""
        self.indices: Indices = np.arange(0)
        """The active variables' indices in `form`."""
        self._rows: Indices = np.arange(0)
        """The indices of their rows in the problem."""
        # A cache reads whole rows anyway, and a warm start may be far from the optimum, so do not shrink yet.
        min_active = len(form.targets) if gram.is_cached else 0
        if beta is None:
            self._start_by_herding(min_active)
        else:
            self.reconstruct_gradient(min_active)
        if task.start is not None:  # put the free variables into the first working set
            self.state.moved_count = self.state.free_count
            self.variables.age[:] = 1

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def full_beta(self) -> Floats:
        """The current values of all variables."""
        if len(self):
            self._full_beta[self.indices] = self.variables.beta
        return self._full_beta

    def compute_problem_beta(self) -> Floats:
        """Return the current β in the problem's own standard form, made feasible."""
        form = self._problem.form
        return restore_feasibility(form, self.full_beta if self.form is form else form.split_coef(self.full_beta), True)

    def update_form(self) -> bool:
        """Merge each row's cancelling variables, or split them again. Return whether `form` changed.

        While the tube has width zero, both variables of a row become free, so a face is singular and up to twice as
        large as it need be. Their sum also loses the digits that cancel. The merged form is equivalent for as long as
        Σ |coef| is within its limit.
        """
        form = self._problem.form
        if self.form is not form:
            if np.abs(self.full_beta).sum() <= form.max_coef_norm:
                return False
            self._set_form(form, self.compute_problem_beta())
            return True
        needs_factor = self.state.free_count >= constants.LARGE_FACE or self.state.use_active_set
        if not (self._can_merge and needs_factor):
            return False
        coef = form.sum_by_row(self.full_beta)
        is_near_limit = np.abs(coef).sum() > constants.MAX_MERGED_NORM_FRACTION * form.max_coef_norm
        if is_near_limit or np.count_nonzero(coef) < constants.MIN_MERGED_SUPPORT_FRACTION * len(coef):
            return False
        self._can_merge = False  # so that the forms cannot alternate
        self._set_form(form.merge_variables(), coef)
        return True

    def reconstruct_gradient(self, min_active: int) -> None:
        """Recompute every residual by the certificate's float64 pass, and select the active variables again.

        A problem with at most `min_active` variables is not shrunk.
        """
        problem = self._problem
        self._full_beta = restore_feasibility(self.form, self.full_beta, True)
        if self.w is None:
            outputs = self._images.evaluate_multipliers(self.form.sum_by_row(self._full_beta)).outputs
        else:
            outputs = multiply_rows(problem.X, self.w)
        self._select_active_variables(outputs, min_active)

    def do_shrinking(self) -> None:
        """Remove the variables that are unlikely to move, if there are enough to repay it."""
        is_kept = compute_shrinking_mask(self.variables, self.state)
        if 2 <= np.count_nonzero(is_kept) <= constants.MAX_SHRUNK_FRACTION * len(self):
            residual = np.empty(len(self.full_beta))
            residual[self.indices] = self.variables.residual
            ages = self.variables.age[is_kept]
            self._activate(self.indices[is_kept], residual)
            self.variables.age[:] = ages

    def switch_to_float64(self) -> None:
        """Use float64 kernel values from now on, and remove the float32 errors from the active residuals."""
        if self.dtype is not np.float64:
            self.dtype = np.float64
            self.disable_gradient_steps()
            self.recompute_active_residuals()

    def disable_gradient_steps(self) -> None:
        """Stop treating K as near the identity, and release the cache that was kept for that."""
        self.state.is_near_identity = False
        self._problem.gram.release_float32_cache()
        self._select_gram_rows()

    def recompute_active_residuals(self) -> None:
        """Recompute them in float64, alone or by `reconstruct_gradient`.

        The latter is needed at the end anyway. If it runs now, only the later changes must be added to its result.
        """
        form = self.form
        variables = self.variables
        coef = form.sum_by_row(self.full_beta)
        if self.w is None and len(self._rows) < 2 * np.count_nonzero(coef[self._rows]):  # the next pass needs it too
            self._problem.gram.reserve_block(self._rows, self._cache_bytes / 4)
        update_cost = min(self.state.violator_count, np.count_nonzero(coef) / 2) * len(self._problem)
        if self.w is not None or update_cost < len(self._rows) * np.count_nonzero(coef):
            self.reconstruct_gradient(constants.MIN_ACTIVE)
            return
        outputs = self._problem.gram.multiply(coef, self._rows)
        variables.residual[:] = form.targets[self.indices] - outputs[variables.rows] - variables.ridge * variables.beta
        compute_violation(variables, self.state)

    def get_problem_rows(self, working_set: Indices) -> Indices:
        return self._rows[self.variables.rows[working_set]]

    def compute_slopes(self) -> Floats:
        """Return each residual less its group's b, which is the free variables' mean residual if there are any."""
        variables = self.variables
        return variables.residual - variables.extremes[:, INTERCEPT][variables.groups]

    def compute_bound_violations(self, slopes: Floats | None = None) -> Floats:
        """Return each bounded variable's slope into the box, which is positive if it violates; inf if it is free."""
        beta, _, lo, hi = self.variables[:4]
        slopes = self.compute_slopes() if slopes is None else slopes
        return np.where((beta > lo) & (beta < hi), np.inf, slopes * np.where(beta == lo, 1, -1))

    def select_neighbourhood(self, size: int) -> Indices:
        """Return the `size` free or violating variables that are nearest to the maximal violator in feature space.

        The dual has little curvature along differences of nearby rows. Maximal violators are scattered, so working
        sets of them alone zigzag in those directions.
        """
        rows = self.variables.rows
        slopes = self.compute_slopes()
        candidates = np.flatnonzero(self.compute_bound_violations(slopes) > 0)
        centre = candidates[np.abs(slopes[candidates]).argmax()]
        similarities = self.gram.compute_matvec(rows[[centre]], np.ones(1))[rows[candidates]]
        squared_norms = self._problem.gram.row_norms[self.get_problem_rows(candidates)] ** 2
        return np.sort(candidates[np.argsort(squared_norms - 2 * similarities, kind="stable")[:size]])

    def find_reusable_working_set(self, form_indices: Indices) -> Indices | None:
        """Return the working set of these variables, if all are active and no other is free or a large violator."""
        is_included = np.isin(self.indices, form_indices)
        if np.count_nonzero(is_included) < len(form_indices) or not len(form_indices):
            return None
        is_sufficient = self.compute_bound_violations()[~is_included].max(initial=0) < self.state.violation / 8
        return np.searchsorted(self.indices, form_indices) if is_sufficient else None

    def compute_block(self, working_set: Indices) -> Floats:
        """Return the working set's block of K − shift. The next block may overwrite it."""
        return self.gram.compute_block(self.variables.rows[working_set], self._get_block_buffer(len(working_set)))

    def compute_output_changes(
        self, working_set: Indices, beta: Floats, float32_block: SymmetricBlock | None = None
    ) -> Floats:
        """Return the change of each active row's w·φ(x) if the working set took the values `beta`.

        `float32_block` caches the values among some of the problem's rows.
        """
        rows, coef_changes = iteration.compute_coef_changes(self.variables, working_set, beta)
        if float32_block is None or self.dtype is np.float64 or self.gram.is_cached:
            return self.gram.compute_matvec(rows, coef_changes)
        return float32_block.compute_sums(self._rows, self._rows[rows], coef_changes, with_abs_sum=False)[0]

    def update_variables(self, working_set: Indices, beta: Floats, change: Floats | None = None) -> None:
        """Assign `beta` to the working set. `change` is Δw for the linear kernel, and otherwise the output changes."""
        if self.w is None:
            output_changes = self.compute_output_changes(working_set, beta) if change is None else change
        else:
            rows, coef_changes = iteration.compute_coef_changes(self.variables, working_set, beta)
            w_change = self.X[rows].T @ coef_changes if change is None else change
            self.w = self.w + w_change
            output_changes = multiply_rows(self.X, w_change)
        iteration.update_variables(self.variables, working_set, beta, output_changes, self.state)

    def estimate_block_operations(self) -> float:
        """Return the operations for a linear problem's next block, which no estimate of a kernel pass includes."""
        if self.w is None:
            return 0.0
        size = min(len(self), max(2 * int(self.state.moved_count), constants.MIN_WORKING_SET))
        return 50 * size**2 * self.gram.operand.cost

    def is_dominated_by_rounding(self) -> bool:
        """Whether the residuals' rounding errors make steps meaningless. An explicit w has far smaller ones."""
        min_dual = iteration.estimate_min_dual(self._problem.gram.rounding_model, self.form.sum_by_row(self.full_beta))
        return bool(0 < abs(self.state.dual) < (min_dual if self.w is None else 1e4 * EPSILON * min_dual))

    def _set_form(self, form: StandardForm, beta: Floats) -> None:
        if self.w is not None:
            coef_changes = form.sum_by_row(beta) - self.form.sum_by_row(self.full_beta)
            self.w = self.w + combine_rows(self._problem.X, coef_changes)
        self.form = form
        self._full_beta = beta
        self.indices = np.arange(0)
        self.reconstruct_gradient(len(beta))

    def _start_by_herding(self, min_active: int) -> None:
        """Compute a cold start. That is far from the optimum, so the search's precision suffices."""
        problem = self._problem
        gram = problem.gram.select_rows(np.arange(len(problem)), self.dtype, 0.0)
        self._full_beta, outputs = compute_herding_start(problem.form, gram.compute_matvec)
        self._select_active_variables(outputs + problem.gram.shift * self._full_beta.sum(), min_active)

    def _select_active_variables(self, outputs: Floats, min_active: int) -> None:
        """Compute the dual and the residuals from the `outputs` of `_full_beta`, and activate the needed variables."""
        form = self.form
        beta = self._full_beta
        residual = form.targets - form.repeat_by_variable(outputs) - form.ridge * beta
        squared_norm = form.sum_by_row(beta) @ outputs if self.w is None else self.w @ self.w
        self.state.dual = beta @ (form.targets - form.ridge * beta / 2) - squared_norm / 2
        if self._subsample is not None:
            self._activate(self._subsample, residual)
            return

        indices = np.arange(len(beta))
        variables = gather_variables(form, indices, beta, residual)
        compute_violation(variables, self.state)
        is_needed = compute_shrinking_mask(variables, self.state)
        needed_count = np.count_nonzero(is_needed)
        reactivated_count = needed_count - np.count_nonzero(is_needed[self.indices])
        if len(self) and (not reactivated_count or len(self) + reactivated_count < 1.5 * needed_count):
            is_needed[self.indices] = True  # so that their cache or factor stays valid
            indices = np.flatnonzero(is_needed)
        elif min_active < len(beta) and 2 <= needed_count <= constants.MAX_SHRUNK_FRACTION * len(beta) and beta.any():
            indices = np.flatnonzero(is_needed)
        self._activate(indices, residual)

    def _activate(self, indices: Indices, residual: Floats) -> None:
        """Make these the active variables. `_full_beta` must be up to date."""
        problem = self._problem
        self.indices = indices
        self.variables = gather_variables(self.form, indices, self._full_beta, residual)
        compute_violation(self.variables, self.state)
        old_rows = self._rows
        self._rows = np.empty(self.variables.rows[-1] + 1, np.int64)
        self._rows[self.variables.rows] = indices // self.form.width
        if np.array_equal(self._rows, old_rows):
            return
        if np.isin(self._rows, old_rows).all():
            self.gram.shrink(np.searchsorted(old_rows, self._rows))
        else:
            self._select_gram_rows()
        if self.w is not None:
            self.X = problem.X if len(self._rows) == len(problem) else problem.X[self._rows]

    def _select_gram_rows(self) -> None:
        self.gram = self._problem.gram.select_rows(self._rows, self.dtype, self._cache_bytes)

    def _get_block_buffer(self, size: int) -> Floats:
        """Return a square array that reuses memory, since page faults are slow."""
        byte_count = size * size * self.gram.operand.dtype.itemsize
        if byte_count > _MAX_BUFFER_BYTES:
            return np.empty((size, size), self.dtype)
        if len(self._buffer) < byte_count:
            self._buffer = np.empty(min(8 * byte_count, _MAX_BUFFER_BYTES), np.uint8)
        values: Floats = self._buffer[:byte_count].view(self.dtype)
        return values.reshape(size, size)
