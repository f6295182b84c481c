import numba
import numpy as np
import pytest

from svmqp.backends.smo.state import create_state
from svmqp.problems.kinds import SVC
from svmqp.utils.arrays import as_readonly
from svmqp.utils.numba.call_graph import CompileUnit, load_call_graph, save_call_graph
from svmqp.utils.numba.simd import SIMD_BYTES, SIMDType


@pytest.mark.parametrize(
    "create_value",
    [
        lambda: None,
        lambda: True,
        lambda: np.uint64(1),
        lambda: (1.0, (2, 3)),
        lambda: np.zeros((2, 3), np.float32, order="F"),
        lambda: as_readonly(np.arange(4)[::2]),
        lambda: SVC().build_standard_form(np.ones(2), np.ones(2)),
        lambda: create_state(False),
    ],
)
def test_argument_type_survives_encoding(create_value):
    expected = (numba.typeof(create_value()),)
    assert CompileUnit.from_call(create_state, expected, is_entry=True).argument_types == expected


def test_vector_types_survive_encoding():
    expected = SIMDType(numba.float32, SIMD_BYTES // 2), SIMDType(numba.float64, SIMD_BYTES)
    assert CompileUnit.from_call(create_state, expected, is_entry=False).argument_types == expected


def test_saved_graph_loads_with_its_order_and_callees(tmp_path):
    graph = load_call_graph()
    save_call_graph(graph, tmp_path / "graph.json")
    assert list(load_call_graph(tmp_path / "graph.json").items()) == list(graph.items())
    assert any(graph.values())
