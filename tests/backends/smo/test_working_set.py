"""The selection of maximal violators, against sorting."""

import numpy as np
import pytest

import svmqp
from svmqp.backends.smo.state import compute_violation, create_state, gather_variables
from svmqp.backends.smo.working_set import select_working_set

ROW_COUNT = 2500
SIDE_SIZE = 100
"""Half of a first working set, which has 4 √n variables."""
RANDOM = np.random.default_rng(0)
VIOLATIONS = {
    "distinct": RANDOM.random(ROW_COUNT),
    "equal": np.ones(ROW_COUNT),
    "tied": RANDOM.integers(1, 30, ROW_COUNT).astype(float),
    "heavy-tailed": np.exp(10 * RANDOM.normal(size=ROW_COUNT)),
    "nearly equal": 1 + 1e-13 * RANDOM.random(ROW_COUNT),
}


@pytest.mark.parametrize("name", VIOLATIONS)
def test_working_set_holds_the_maximal_violators_of_each_side(name):
    violations = VIOLATIONS[name]
    form = svmqp.Problem(np.ones((ROW_COUNT, 1)), np.arange(ROW_COUNT) % 2).form
    variables = gather_variables(form, np.arange(ROW_COUNT), np.zeros(ROW_COUNT), form.signs * violations)
    state = create_state(False)
    compute_violation(variables, state)
    working_set = select_working_set(variables, state, False)
    assert (np.diff(working_set) > 0).all()
    exact_count = SIDE_SIZE - SIDE_SIZE // 8
    for sign in (-1, 1):
        selected = np.sort(violations[working_set[form.signs[working_set] == sign]])[::-1]
        expected = np.sort(violations[form.signs == sign])[::-1]
        assert len(selected) == SIDE_SIZE
        assert np.array_equal(selected[:exact_count], expected[:exact_count])


def select_sampled_working_set(is_violator):
    """Return the working set, and the stride of its sample, where only these variables violate."""
    form = svmqp.Problem(np.ones((ROW_COUNT, 1)), np.arange(ROW_COUNT) % 2).form
    residual = form.signs * np.where(is_violator, 1.0, -10.0)
    variables = gather_variables(form, np.arange(ROW_COUNT), np.zeros(ROW_COUNT), residual)
    state = create_state(False)
    compute_violation(variables, state)
    state.max_sampling_stride = ROW_COUNT
    return select_working_set(variables, state, False), state.sampling_stride


def test_sample_has_enough_violators_to_fill_the_working_set():
    working_set, stride = select_sampled_working_set(np.ones(ROW_COUNT, bool))
    assert stride > 10
    assert 1.8 * SIDE_SIZE <= len(working_set) <= 2 * SIDE_SIZE


def test_working_set_is_not_empty_if_the_sample_misses_every_violator():
    is_violator = np.arange(ROW_COUNT) % 11 != 0
    working_set, stride = select_sampled_working_set(is_violator)
    assert stride == 11
    assert len(working_set) == 2 * SIDE_SIZE
    assert is_violator[working_set].all()
