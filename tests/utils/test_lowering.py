"""Compiled functions must agree with Python, and must free all their memory but none of it early."""

import operator
from typing import NamedTuple

import numpy as np
import pytest
from numba import njit, typeof
from numba.core import ir
from numba.core.runtime import _nrt_python, rtsys

from svmqp.utils.numba.jit import jit
from svmqp.utils.numba.lowering import _find_borrowers


class Halves(NamedTuple):
    head: np.ndarray
    tail: np.ndarray


@jit
def _allocate_filled(size, value):
    """A block that was freed too early is reused here, so its views change."""
    values = np.empty(size)
    for k in range(size):
        values[k] = value + k
    return values


@jit
def _split_halves(values):
    return Halves(values[: values.size // 2], values[values.size // 2 :])


@jit
def _return_views_of_local(values):
    return _split_halves(_allocate_filled(values.size, 1.0))


@jit
def _keep_view_of_earlier_iteration(values):
    earlier = values[1:]
    total = 0.0
    for step in range(4):
        current = _allocate_filled(values.size, 10.0 * step)
        total += earlier[0] * _allocate_filled(values.size, -1.0)[0]
        if step % 2:
            earlier = current[1:]
    return earlier, total


@jit
def _use_view_after_reassigning_source(values):
    current = _allocate_filled(values.size, 0.0)
    total = 0.0
    for step in range(4):
        view = current[1:]
        current = _allocate_filled(values.size, 10.0 * step)
        total += _allocate_filled(values.size, -5.0)[0] * view[0]
    return current, total


@jit
def _return_from_loop(values):
    for step in range(5):
        head, tail = _split_halves(_allocate_filled(values.size, float(step)))
        if head[0] == 3:
            return tail
    return values


@jit
def _allocate_conditionally(values):
    if values.size > 100:
        scratch = _allocate_filled(values.size, 2.0)
    return scratch[0] if values.size > 100 else values[-1]


@jit
def _iterate_over_temporaries(values):
    total = 0.0
    for index, row in enumerate(_allocate_filled(6, 1.0).reshape(3, 2)):
        total += index * row[1] * _allocate_filled(6, 7.0)[0]
    return total, values[np.arange(2)]


@jit
def _sum_halves(halves):
    head, tail = halves
    total = 0.0
    for index, value in enumerate(head):
        tail = tail[1:] if index % 2 else tail
        total += value * tail[0]
    return total


@jit
def _swap_items(matrix, i, j):
    matrix[i, j], matrix[-1, 0] = matrix[-1, 0], matrix[i, j]


@pytest.mark.parametrize(
    "function",
    [
        _return_views_of_local,
        _keep_view_of_earlier_iteration,
        _use_view_after_reassigning_source,
        _return_from_loop,
        _allocate_conditionally,
        _iterate_over_temporaries,
    ],
)
def test_result_matches_python_and_no_memory_leaks(function):
    values = np.arange(8.0)
    function(values)
    _nrt_python.memsys_enable_stats()
    try:
        before = rtsys.get_allocation_stats()
        np.testing.assert_equal(function(values), function.py_func(values))
        after = rtsys.get_allocation_stats()
    finally:
        _nrt_python.memsys_disable_stats()
    assert after.mi_alloc - before.mi_alloc == after.mi_free - before.mi_free > 0


def test_only_views_of_arguments_and_of_variables_assigned_once_borrow():
    """A use after free need not change a result, so the analysis is also tested by itself."""
    location = ir.unknown_loc

    def copy_variable(name):
        return ir.Var(ir.Scope(None, location), name, location)

    allocation = ir.Expr.binop(operator.add, copy_variable("argument"), copy_variable("argument"), location)
    definitions = {
        "argument": [ir.Arg("argument", 0, location)],
        "reassigned_argument_view": [copy_variable("argument"), copy_variable("reassigned_argument_view")],
        "local": [allocation],
        "local_view": [copy_variable("local")],
        "reassigned": [copy_variable("argument"), copy_variable("local_view")],
        "view_of_reassigned": [copy_variable("reassigned")],
    }
    assert _find_borrowers(definitions, {}) == {"argument", "reassigned_argument_view", "local_view"}


def test_views_of_arguments_count_no_references():
    halves = Halves(np.arange(3.0), np.arange(1.0, 4.0))
    assert _sum_halves(halves) == 0 * 1 + 1 * 2 + 2 * 2
    assert "NRT_" not in _sum_halves.lower_function((typeof(halves),)).library.get_llvm_str()


@pytest.mark.parametrize(
    "matrix",
    [
        np.arange(12).reshape(3, 4) % 3 == 0,
        np.arange(12.0).reshape(4, 3).T,
        np.arange(24, dtype=np.int32).reshape(3, 8)[:, ::2],
    ],
    ids=["boolean", "fortran order", "strided"],
)
def test_item_access_matches_numpy(matrix):
    expected = matrix.copy()
    for i, j in [(0, 3), (1, -2), (-3, -1)]:
        _swap_items(matrix, i, np.int8(j))
        _swap_items.py_func(expected, i, j)
        np.testing.assert_array_equal(matrix, expected)


def test_plain_numba_function_compiles_in_same_process():
    _allocate_filled(2, 0.0)
    assert njit(lambda size: np.array([max(k, 1) for k in range(size)]) + np.empty(size).size)(3).tolist() == [4, 4, 5]
