"""A large face's Newton system, when it is updated for new variables, against a dense solve."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

import svmqp
from svmqp.backends.smo.face_blocks import FaceBlockBuilder
from svmqp.backends.smo.state import Variables
from svmqp.kernels.gram import Gram

X = np.random.default_rng(0).normal(size=(900, 4))
RIDGE = 0.1
FREE_COUNT = 700


def create_builder():
    """The first `FREE_COUNT` variables are free, and the others are on a bound."""
    indices = np.arange(len(X))
    ones = np.ones(len(X))
    beta = np.where(indices < FREE_COUNT, 0.5, 0.0)
    variables = Variables(
        beta, ones, 0 * ones, ones, RIDGE * ones, 0 * indices, indices, indices, np.zeros((1, 3)), False
    )
    active = SimpleNamespace(variables=variables, indices=indices, get_problem_rows=indices.take)
    return FaceBlockBuilder(Gram(svmqp.RBF(0.5), X), active, 1e9)


@pytest.mark.parametrize(
    ("method", "entering_count", "is_updated"),
    [
        ("build_direct_system", 30, True),
        ("build_direct_system", 150, True),
        ("build_iterative_system", 0, True),
        ("build_iterative_system", 30, True),
        ("build_iterative_system", 150, False),  # only 50 variables can be replaced
    ],
)
def test_second_system_reuses_the_first_and_solves_its_own_block(method, entering_count, is_updated):
    build_system = getattr(create_builder(), method)
    first_set, _ = build_system(np.arange(FREE_COUNT + 50), 0.0)
    candidates = np.append(np.arange(FREE_COUNT), FREE_COUNT + 50 + np.arange(entering_count))
    working_set, system = build_system(candidates, 0.0)
    assert set(candidates) <= set(working_set)
    assert (len(set(first_set) - set(working_set)) < 50) == is_updated

    residual = np.cos(working_set)
    system.set_residual(residual, np.zeros(len(working_set), bool))
    *_, step = system.generate_steps(np.arange(0), np.empty(0))
    hessian = rbf_kernel(X[working_set], gamma=0.5) + RIDGE * np.eye(len(working_set))
    assert step.changes == pytest.approx(np.linalg.solve(hessian, residual), abs=1e-2)
    assert getattr(system, "product_count", 0) < 15
