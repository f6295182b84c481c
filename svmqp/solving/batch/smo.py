"""The batch that solves subproblems of any built-in kernel by SMO."""

import math
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import scipy.sparse as sp

from svmqp.backends.smo import SMO
from svmqp.backends.smo.compiled_loop import allocate_block_memory
from svmqp.backends.smo.state import create_state
from svmqp.kernels.cache import allocate_slot_table
from svmqp.kernels.gram import Gram
from svmqp.kernels.operands import CompiledOperand
from svmqp.solving.batch.base import Batch
from svmqp.solving.batch.layout import BatchProblems
from svmqp.solving.batch.smo_driver import BatchKernel, Workspace, solve_batch
from svmqp.solving.fit_result import Variant
from svmqp.solving.options import SolverOptions
from svmqp.solving.training_set import TrainingSet
from svmqp.utils.arrays import Floats, Indices, Matrix
from svmqp.utils.parallel.deadline import Deadline

_PREDICTION_BLOCK_ROWS = 512


def get_max_cached_rows(options: SolverOptions) -> float:
    """Return the size of the largest subproblem whose kernel matrix fits the cache."""
    return math.sqrt((options.cache_mb or SMO.DEFAULT_CACHE_MB) * 2**20 / 8)


class SMOBatch(Batch):
    """Its weights are coef, with one for each entry of `Subproblems.rows`."""

    def __init__(self, training_set: TrainingSet, variants: Sequence[Variant], options: SolverOptions) -> None:
        super().__init__(training_set, variants, options)
        kernel = training_set.kernel
        is_centred = training_set.is_balanced and not kernel.is_linear
        self._X = self._append_constant(training_set.X)
        self._gram = Gram(kernel, self._X, is_centred, products=training_set.products)
        operand = self._gram.get_operand()
        assert isinstance(operand, CompiledOperand)
        self._kernel = BatchKernel(operand.parameters, operand.data, self._gram.rounding_model, operand.cost)
        self._max_cached_rows = get_max_cached_rows(options)
        self._workspaces: dict[int, Workspace] = {}
        """Each thread keeps its workspace for all its chunks, since page faults are slow."""

    def solve(self, deadline: Deadline) -> None:
        try:
            super().solve(deadline)
        finally:
            self._workspaces.clear()

    def compute_model(self, variant: int) -> tuple[Floats, Floats]:
        return self._compute_coef(variant), self._compute_b(variant)

    def compute_outputs(self, X: Matrix, weights: Floats) -> Floats:
        """Each kernel value is used for every model."""
        subproblems = self._subproblems
        gram = self._gram
        dense_coef = np.zeros((len(weights), len(subproblems), len(gram)))
        dense_coef[:, np.repeat(np.arange(len(subproblems)), subproblems.sizes), subproblems.rows] = weights
        table = dense_coef.reshape(-1, len(gram))
        support = np.flatnonzero(table.any(axis=0))
        table = table[:, support]
        constants = gram.shift * table.sum(axis=1)
        new_rows = gram.build_operand(self._append_constant(X))
        support_vectors = gram.get_operand()[support]
        outputs = np.empty((len(new_rows), len(table)))
        for start in range(0, len(new_rows), _PREDICTION_BLOCK_ROWS):
            block = slice(start, start + _PREDICTION_BLOCK_ROWS)
            outputs[block] = new_rows[block].compute_block(support_vectors) @ table.T + constants
        return outputs.reshape(-1, len(weights), len(subproblems)).transpose(1, 0, 2)

    def _compute_w(self, variant: int, coef: Floats) -> Matrix:
        subproblems = self._subproblems
        shape = len(subproblems), len(self._training_set.y)
        return sp.csr_array((coef, subproblems.rows, subproblems.indptr), shape) @ self._X

    def _estimate_work(self, sizes: Indices) -> Floats:
        return np.square(sizes, dtype=float)

    def _solve_variants(
        self, problems: BatchProblems, subproblems: slice, ranges: Iterator[range], beta: Floats, results: Floats
    ) -> None:
        thread_id = threading.get_ident()
        if thread_id not in self._workspaces:
            self._workspaces[thread_id] = self._allocate_workspace(problems.forms.width)
        workspace = self._workspaces[thread_id]
        state = create_state(False)
        for variants in ranges:
            solve_batch(
                self._kernel, problems, variants.start, variants.stop, self._tol, workspace, state, beta, results
            )

    def _allocate_workspace(self, width: int) -> Workspace:
        sizes = self._subproblems.sizes
        max_size = int(sizes.max())
        cached_row_count = int(sizes[sizes <= self._max_cached_rows].max(initial=0))
        return Workspace(
            beta=np.empty(max_size * width),
            coef=np.empty(max_size),
            outputs=np.empty(max_size),
            errors=np.empty(max_size),
            cache_values=np.empty(cached_row_count**2),
            slot_table=allocate_slot_table(max_size),
            block_memory=allocate_block_memory(max_size * width),
        )
