"""Pair curvatures, computed whole and updated from the previous working set, against squared distances."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import svmqp
from svmqp.backends.smo.compiled_loop import _CurvatureBlock, _update_block, allocate_block_memory
from svmqp.backends.smo.curvatures import compute_curvatures
from svmqp.kernels.cache import CompiledGram, allocate_slot_table, clear_slot_table
from svmqp.kernels.gram import Gram
from svmqp.problems.standard_form import StandardForm

ROW_COUNT = 40
RIDGE = np.linspace(0.0, 1.0, ROW_COUNT)


def compute_expected_curvatures(X, rows, has_origin):
    """The ridge is a further feature for each row."""
    features = np.hstack([X, np.diag(np.sqrt(RIDGE))])[rows]
    features = np.pad(features, ((0, int(has_origin)), (0, 0)))
    return cdist(features, features, "sqeuclidean")


@pytest.mark.parametrize("has_origin", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [1, 2, 3, 25])
def test_curvatures_are_squared_distances_although_they_overwrite_the_block(size, dtype, has_origin):
    X = np.random.default_rng(size).normal(size=(ROW_COUNT, 6))
    K = (X[:size] @ X[:size].T).astype(dtype)
    curvatures, unit = compute_curvatures(K, np.pad(RIDGE[:size], (0, int(has_origin))), False)
    expected = compute_expected_curvatures(X, np.arange(size), has_origin)
    np.testing.assert_allclose(unit * curvatures, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("has_origin", [False, True])
@pytest.mark.parametrize("memory_size", [15, ROW_COUNT], ids=["small memory", "ample memory"])
def test_updated_curvatures_are_squared_distances_as_variables_and_an_outlier_come_and_go(memory_size, has_origin):
    random = np.random.default_rng(0)
    X = random.normal(size=(ROW_COUNT, 6))
    X[7] *= 1e25  # its curvatures would overflow float32 in the unit of the others
    operand = Gram(svmqp.Linear(), X).get_operand()
    all_rows = np.arange(ROW_COUNT)
    cached_rows = np.empty((ROW_COUNT, ROW_COUNT))
    gram = CompiledGram(operand.parameters, operand.data, all_rows, cached_rows, allocate_slot_table(ROW_COUNT), False)
    clear_slot_table(gram.slot_table, ROW_COUNT)
    form = StandardForm(RIDGE, RIDGE, RIDGE, RIDGE, all_rows, np.zeros(1 - has_origin), 1)
    memory = allocate_block_memory(memory_size)
    block = _CurvatureBlock(all_rows[:0], np.empty(0), np.empty((0, 0), np.float32), 0.0, 0)
    is_selected = random.random(ROW_COUNT) < 0.5
    for step in range(60):
        is_selected[random.integers(ROW_COUNT, size=step % 4)] ^= True
        is_selected[7] = step % 10 in (3, 4, 5)
        rows = np.flatnonzero(is_selected)
        block = _update_block(block, gram, form, rows, rows, memory)
        expected = compute_expected_curvatures(X, rows, has_origin)
        np.testing.assert_allclose(
            block.unit * block.curvatures.astype(float), expected, rtol=1e-6, atol=1e-18 * expected.max()
        )
