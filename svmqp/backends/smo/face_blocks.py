"""The block of a large face, in the form that each method needs: curvatures, a factor, or a preconditioned triangle."""

import math

import numpy as np
import scipy.sparse as sp

from svmqp.backends.smo import constants, iteration
from svmqp.backends.smo.active_problem import ActiveProblem
from svmqp.backends.smo.direct_system import DirectSystem
from svmqp.backends.smo.iterative_system import IterativeSystem
from svmqp.kernels.gram import Gram
from svmqp.kernels.inverse_factor import compute_inverse_factor
from svmqp.kernels.operands import CPUOperand, KernelOperand
from svmqp.kernels.symmetric import SymmetricBlock
from svmqp.utils.arrays import Floats, Indices, Matrix
from svmqp.utils.blocked_cholesky import BlockedCholesky


class FaceBlockBuilder:
    """Owns the memory of the latest block, which is at most `budget_bytes`.

    Each `build_` method takes variables by decreasing priority, and returns the block with its own working set. One
    for Newton steps adds `damping` to the diagonal, and raises LinAlgError if the result is not positive definite.
    """

    def __init__(self, gram: Gram, active: ActiveProblem, budget_bytes: float) -> None:
        self._gram = gram
        self._active = active
        self._budget_bytes = budget_bytes
        self._dtype: type[np.floating] = np.float32
        self._buffer: Floats = np.empty((0, 0))
        self._factor = BlockedCholesky()
        self._previous_indices: Indices = np.arange(0)
        """The indices in the standard form of the latest Newton system's variables."""
        self._G: Matrix = sp.csr_array((0, 0))
        self._added_constant = 0.0
        self._relative_rounding = 0.0
        self.rounding_ridge = 0.0
        """The mean ridge that covers the rounding errors of the latest Newton system."""
        self.float32_block: SymmetricBlock | None = None
        """The kernel values of the latest block, if that is an iterative system."""

    @property
    def max_factor_size(self) -> int:
        return self._compute_max_size(self._dtype)

    @property
    def max_curvature_size(self) -> int:
        return min(self.max_factor_size, constants.MAX_BLOCK_SIZE - 1)

    @property
    def max_triangle_size(self) -> int:
        """The largest order of a float32 triangle. Conjugate gradients gain nothing if they must recompute it."""
        return math.isqrt(int(self._budget_bytes / 2))

    def try_float64(self) -> bool:
        """Factor in float64 from now on, unless that is so already or would not fit. Return whether it changed."""
        max_size = self._compute_max_size(np.float64)
        if self._dtype is np.float64 or self._active.state.free_count > max_size - 2 * constants.MAX_ENTERING_PER_SIDE:
            return False
        self._dtype = np.float64
        self._buffer = np.empty((0, 0))
        self.discard_block()
        self._active.switch_to_float64()
        return True

    def discard_block(self) -> None:
        """Build the next block from scratch, as a new method or a new damping requires."""
        self.float32_block = None
        self._factor = BlockedCholesky()
        self._previous_indices = np.arange(0)

    def build_curvatures(self, candidates: Indices) -> tuple[Indices, tuple[Floats, float]]:
        """The block has memory of its own, since it must outlast iterations on other working sets."""
        active = self._active
        working_set = np.sort(candidates[: self.max_curvature_size])
        size = len(working_set)
        if active.gram.is_cached or not self._gram.supports_float32:
            K = active.gram.compute_block(active.variables.rows[working_set], np.empty((size, size), active.dtype))
        else:
            operand = self._select_operand(working_set)
            K = operand.compute_block(operand, self._get_buffer(size).ravel()[: size * size].reshape(size, size))
        return working_set, iteration.compute_block_curvatures(active.variables, working_set, K, active.state)

    def build_direct_system(self, candidates: Indices, damping: float) -> tuple[Indices, DirectSystem]:
        """The previous factor is extended, if it can be."""
        working_set = self._extend_factored_set(candidates[: self.max_factor_size])
        size = len(working_set)
        factored_count = len(self._factor)
        self._select_operand(working_set).fill_triangle(self._get_buffer(size), factored_count, is_mirrored=False)
        lower = self._buffer[:size, :size]
        if not factored_count:
            self._select_regularization(working_set, self._dtype)
        if self._added_constant:
            lower[factored_count:] += self._added_constant
        new = np.arange(factored_count, size)
        lower[new, new] += self._compute_ridge(working_set[new], damping)
        self._factor.factor(lower)
        self._previous_indices = self._active.indices[working_set]
        return working_set, DirectSystem(self._factor, self._build_indicators(working_set))

    def build_iterative_system(self, candidates: Indices, damping: float) -> tuple[Indices, IterativeSystem]:
        """The previous triangle and preconditioner are updated, if they can be."""
        working_set, changed_count = self._update_preconditioned_set(candidates)
        rows = self._active.get_problem_rows(working_set)
        if self.float32_block is None:
            operand = self._gram.get_operand(np.float32)
            assert isinstance(operand, CPUOperand)
            self._buffer = np.empty((0, 0))
            self.float32_block = SymmetricBlock(operand, rows, self._budget_bytes)
            self._select_regularization(working_set, np.float32)
        else:
            self.float32_block.replace_rows(rows)
        K = self.float32_block.triangle
        ridge = self._compute_ridge(working_set, damping)
        G = compute_inverse_factor(K, self._gram.row_norms[rows], self._added_constant, ridge, changed_count)
        self._G = G if changed_count == len(rows) else sp.vstack([G, self._G[changed_count:]], format="csr")
        self._previous_indices = self._active.indices[working_set]
        return working_set, IterativeSystem(K, ridge, self._G, self._build_indicators(working_set))

    def _select_regularization(self, working_set: Indices, dtype: type[np.floating]) -> None:
        """Prepare a new Newton system. A constant makes K − shift definite, and does not affect feasible steps."""
        if self._gram.shift:
            operand = self._select_operand(working_set)
            self._added_constant = 2 * float(np.abs(operand[:1].compute_block(operand)).max())
        self._relative_rounding = float(np.finfo(dtype).eps) * math.sqrt(len(working_set))
        self.rounding_ridge = self._relative_rounding * float(self._compute_diagonal(working_set).mean())

    def _compute_ridge(self, working_set: Indices, damping: float) -> Floats:
        rounding = self._relative_rounding * self._compute_diagonal(working_set)
        return self._active.variables.ridge[working_set] + rounding + damping

    def _compute_diagonal(self, working_set: Indices) -> Floats:
        return self._gram.diagonal[self._active.get_problem_rows(working_set)] - self._gram.shift + self._added_constant

    def _extend_factored_set(self, candidates: Indices) -> Indices:
        """Return the factored variables followed by the others, if the factor can grow so far. Otherwise discard it."""
        previous = self._find_previous_set()
        extended = np.append(previous, candidates[~np.isin(candidates, previous)])
        if previous.size and len(extended) <= min(len(self._buffer), constants.MAX_BLOCK_GROWTH * len(candidates)):
            return extended
        self.discard_block()
        return candidates

    def _update_preconditioned_set(self, candidates: Indices) -> tuple[Indices, int]:
        """Return the working set, and the length of the prefix in which it differs from the previous one.

        A variable affects only the panels and the rows of the preconditioner up to its own. So those on a bound come
        first, and new candidates replace the first that are no longer needed.
        """
        working_set = self._find_previous_set()
        entering = candidates[~np.isin(candidates, working_set)]
        vacancies = np.flatnonzero(~np.isin(working_set, candidates))[: len(entering)]
        if len(vacancies) == len(entering) and len(working_set) <= constants.MAX_BLOCK_GROWTH * len(candidates):
            working_set[vacancies] = entering
            return working_set, int(vacancies.max(initial=0)) + 1
        self.discard_block()
        beta, _, lo, hi = self._active.variables[:4]
        shuffled = np.random.default_rng(0).permutation(candidates)
        is_free = ((lo < beta) & (beta < hi))[shuffled]
        return np.append(shuffled[~is_free], shuffled[is_free]), len(shuffled)

    def _find_previous_set(self) -> Indices:
        """Return the working set of the previous Newton system, or an empty one unless all of it is still active."""
        active_indices = self._active.indices
        is_active = np.isin(self._previous_indices, active_indices).all()
        return np.searchsorted(active_indices, self._previous_indices) if is_active else np.arange(0)

    def _build_indicators(self, working_set: Indices) -> Floats:
        variables = self._active.variables
        groups = np.arange(len(variables.extremes) if variables.has_intercept else 0)
        return (variables.groups[working_set] == groups[:, None]).astype(float)

    def _select_operand(self, working_set: Indices) -> KernelOperand:
        return self._gram.get_operand(self._dtype)[self._active.get_problem_rows(working_set)]

    def _get_buffer(self, size: int) -> Floats:
        """Return a square array of at least this size. It is reused, since page faults are slow."""
        if len(self._buffer) < size:
            capacity = min(size * 5 // 4, self.max_factor_size)
            self._buffer = np.zeros((capacity, capacity), self._dtype)
        return self._buffer

    def _compute_max_size(self, dtype: type[np.floating]) -> int:
        return math.isqrt(int(self._budget_bytes / np.dtype(dtype).itemsize))
