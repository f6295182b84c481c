import numpy as np
import pytest
import scipy.sparse as sp

import svmqp
from svmqp.kernels.gram import Gram
from svmqp.kernels.operands import CompiledOperand


@pytest.mark.parametrize("is_sparse", [False, True])
def test_blocks_of_long_rows_are_exact_and_reuse_values(is_sparse, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.integers(-3, 4, size=(600, 200)).astype(float)
    subset = Gram(svmqp.Linear(), sp.csr_array(X) if is_sparse else X).select_rows(np.arange(100, 600), np.float32, 1e9)
    value_counts = []
    fill_tile = CompiledOperand.fill_tile

    def count_values(targets, sources, *arguments):
        value_counts.append(len(targets) * len(sources))
        fill_tile(targets, sources, *arguments)

    monkeypatch.setattr(CompiledOperand, "fill_tile", count_values)

    def compute_block(rows):
        """Compare the block with exact integer products, and return the number of values that were computed."""
        value_counts.clear()
        block = subset.compute_block(rows, np.empty((len(rows), len(rows)), np.float32))
        np.testing.assert_array_equal(block, X[100 + rows] @ X[100 + rows].T)
        return sum(value_counts)

    assert compute_block(np.arange(450).repeat(2)) < 0.75 * 450**2
    assert compute_block(np.arange(0, 450, 3)) == 0
    assert compute_block(np.arange(300, 460)) == 10 * 160
    assert compute_block(np.arange(5)) == 25
