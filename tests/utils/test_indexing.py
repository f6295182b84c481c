"""Compiled indexing, against numpy's."""

import numpy as np
import pytest
import scipy.sparse as sp

from svmqp.kernels.storage import to_csr
from svmqp.utils.numba.indexing import add_at, find_true_indices

SIZES = [0, 1, 63, 64, 65, 200]


@pytest.mark.parametrize("density", [0, 0.3, 1])
@pytest.mark.parametrize("size", SIZES)
def test_true_indices_match_numpy(size, density):
    mask = np.random.default_rng(size).random(size) < density
    assert find_true_indices(mask).tolist() == np.flatnonzero(mask).tolist()


@pytest.mark.parametrize("width", SIZES[1:])
def test_csr_conversion_matches_scipy(width):
    X = np.random.default_rng(width).choice([0.0, -0.0, 5e-324, -2.0], (9, width))
    actual, expected = to_csr(X), sp.csr_array(X)
    for name in ("indptr", "indices", "data"):
        assert np.array_equal(getattr(actual, name), getattr(expected, name))


@pytest.mark.parametrize("stop", range(2, 12))
def test_add_at_accumulates_repeated_indices(stop):
    indices = np.random.default_rng(stop).integers(5, size=12, dtype=np.uint32)
    values = np.arange(1.0, 13)
    target = np.zeros(5)
    add_at(target, indices, 2.0, values, np.uint64(2), np.uint64(stop))
    assert target.tolist() == np.bincount(indices[2:stop], 2 * values[2:stop], 5).tolist()
