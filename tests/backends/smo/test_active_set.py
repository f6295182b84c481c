"""SMO's linear algebra, each piece against a dense solve. In a whole solve, another method would hide its faults."""

import numpy as np
import pytest
from scipy.linalg import solve_triangular
from scipy.optimize import minimize
from sklearn.metrics.pairwise import rbf_kernel

import svmqp
from svmqp.backends.smo import newton_direction
from svmqp.backends.smo.active_set import NOT_SEMIDEFINITE, take_active_set_steps
from svmqp.backends.smo.block_pivoting import solve_by_pivoting
from svmqp.backends.smo.direct_system import DirectSystem
from svmqp.backends.smo.iterative_system import IterativeSystem
from svmqp.backends.smo.state import Variables
from svmqp.kernels.gram import Gram
from svmqp.kernels.inverse_factor import compute_inverse_factor
from svmqp.kernels.symmetric import SymmetricCache
from svmqp.utils.blocked_cholesky import BlockedCholesky

parametrize_group_count = pytest.mark.parametrize("group_count", [0, 1, 2])


def make_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def make_definite_matrix(n):
    A = make_normal(n, 2 * n)
    return A @ A.T / n


def make_groups(n, group_count):
    """Each variable's group, and a row of ones and zeros for each group."""
    groups = np.arange(n) % max(group_count, 1)
    return groups, 1.0 * (groups == np.arange(group_count)[:, None])


def solve_kkt_system(K, residual, sums):
    system = np.block([[K, sums.T], [sums, np.zeros((len(sums),) * 2)]])
    return np.linalg.solve(system, np.append(residual, np.zeros(len(sums))))[: len(K)]


def make_block(n, group_count, ridge=0.0):
    """Targets of both signs, with boxes so small that many variables end on a bound."""
    signs = np.where(np.arange(n) % 4 < 2, 1.0, -1.0)
    extremes = np.zeros((max(group_count, 1), 3))
    arrays = (
        np.zeros(n),
        signs + make_normal(n, seed=1) / 2,
        np.minimum(signs, 0),
        np.maximum(signs, 0),
        np.full(n, ridge),
    )
    return Variables(*arrays, make_groups(n, group_count)[0], np.arange(n), np.arange(n), extremes, group_count > 0)


def compute_reference_optimum(K, block, sums):
    result = minimize(
        lambda beta: (beta @ K @ beta / 2 - block.residual @ beta, K @ beta - block.residual),
        np.zeros(len(K)),
        jac=True,
        method="SLSQP",
        bounds=np.c_[block.lo, block.hi],
        constraints=[{"type": "eq", "fun": lambda beta: sums @ beta, "jac": lambda _: sums}] if len(sums) else [],
        options={"ftol": 1e-14, "maxiter": 1000},
    )
    return -result.fun


def test_appending_rows_matches_numpy_cholesky():
    M = make_definite_matrix(9)
    rhs = make_normal(2, 9)
    R = np.zeros((12, 12))
    vectors = rhs.copy()
    for m in range(9):
        column = M[m : m + 1].copy()
        newton_direction.substitute_forward(R, 0, m, column)
        newton_direction.append_to_factor(R, m, column[0], M[m, m], 0.0, vectors)
    assert R[:9, :9] == pytest.approx(np.linalg.cholesky(M).T)
    newton_direction.substitute_backward(R, vectors[0])
    assert vectors[0] == pytest.approx(np.linalg.solve(M, rhs[0]))


def test_forward_substitution_resumes_from_a_solved_prefix():
    R = np.linalg.cholesky(make_definite_matrix(9)).T.copy()
    rhs = make_normal(2, 9)
    vectors = rhs.copy()
    for start, stop in ((0, 4), (4, 9)):
        newton_direction.substitute_forward(R, start, stop, vectors)
    assert vectors == pytest.approx(solve_triangular(R, rhs.T, trans="T").T)


@pytest.mark.parametrize("deleted", [0, 3, 8])
def test_deleting_a_row_matches_the_factor_of_the_submatrix(deleted):
    M = make_definite_matrix(9)
    rhs = make_normal(2, 9)
    rest = np.delete(np.arange(9), deleted)
    R = np.linalg.cholesky(M).T.copy()
    vectors = rhs.copy()
    newton_direction.substitute_forward(R, 0, 9, vectors)
    newton_direction.delete_from_factor(R, 9, deleted, vectors)
    expected = np.linalg.cholesky(M[np.ix_(rest, rest)]).T
    assert np.triu(R[:8, :8]) == pytest.approx(expected)
    assert vectors[:, :8] == pytest.approx(solve_triangular(expected, rhs[:, rest].T, trans="T").T)


@parametrize_group_count
@pytest.mark.parametrize("offset", [0, 30])
def test_gram_and_feature_directions_solve_the_kkt_system(group_count, offset):
    X = make_normal(11, 9) + offset
    residual = make_normal(11, seed=1)
    free_indices = np.array([7, 0, 2, 3, 8, 10])
    groups, sums = make_groups(11, group_count)
    expected = solve_kkt_system(X[free_indices] @ X[free_indices].T, residual[free_indices], sums[:, free_indices])

    M = X @ X.T
    R = np.zeros((11, 11))
    solved = np.vstack([residual, sums])[:, free_indices].copy()
    assert (
        newton_direction.factor_face(
            M, newton_direction.make_definite(M, np.zeros(11), groups, group_count > 0), free_indices, R
        )
        < 1e-14
    )
    newton_direction.substitute_forward(R, 0, len(free_indices), solved)
    assert newton_direction.compute_gram_direction(R, len(free_indices), solved) == pytest.approx(expected)

    direction, w_direction = newton_direction.compute_feature_direction(
        X, 1e-16, residual, free_indices, groups, group_count
    )
    assert direction == pytest.approx(expected)
    assert w_direction == pytest.approx(expected @ X[free_indices])


@parametrize_group_count
@pytest.mark.parametrize(
    ("by", "features", "ridge"), [("K", 60, 0), ("K", 3, 0), ("K", 3, 0.5), ("X", 3, 0), ("X", 60, 0)]
)
def test_active_set_steps_alone_reach_the_optimum(group_count, by, features, ridge):
    """With three features, most faces are singular."""
    X = make_normal(30, features) / np.sqrt(features)
    block = make_block(30, group_count, float(ridge))
    K = X @ X.T + ridge * np.eye(30)
    sums = make_groups(30, group_count)[1]
    targets = block.residual.copy()
    w = np.zeros(features)
    expected = compute_reference_optimum(K, block, sums)
    take_active_set_steps(block, 1e-12, *((X @ X.T, None, 0.0) if by == "K" else (None, X, 1e-16)), w)
    beta = block.beta
    assert targets @ beta - beta @ K @ beta / 2 == pytest.approx(expected, rel=1e-9)
    assert ((block.lo <= beta) & (beta <= block.hi)).all()
    assert sums @ beta == pytest.approx(0, abs=1e-12)
    assert w == pytest.approx(beta @ X * (by == "X"), abs=1e-9)


def test_active_set_steps_report_a_face_of_negative_curvature():
    block = make_block(4, 1)
    block.beta[:] = (block.lo + block.hi) / 2
    assert take_active_set_steps(block, 1e-12, 2 - np.eye(4), None, 0.0, np.empty(0)) == NOT_SEMIDEFINITE


def compute_factor(lower):
    factor = BlockedCholesky()
    factor.factor(lower)
    return factor


@parametrize_group_count
def test_block_pivoting_reaches_the_optimum_with_one_factor(group_count):
    K = make_definite_matrix(40) / 2
    block = make_block(40, group_count)
    sums = make_groups(40, group_count)[1]
    targets = block.residual.copy()
    expected = compute_reference_optimum(K, block, sums)
    system = DirectSystem(compute_factor(K.copy()), sums)
    for _ in range(2):  # the second finds nothing to gain, from the rows that the first has kept
        beta, pivots = solve_by_pivoting(system, block)
        assert targets @ beta - beta @ K @ beta / 2 == pytest.approx(expected, rel=1e-9)
        assert ((block.lo <= beta) & (beta <= block.hi)).all()
        assert sums @ beta == pytest.approx(0, abs=1e-12)
        block.beta[:] = beta
        block.residual[:] = targets - K @ beta
    assert 0 < np.count_nonzero(np.abs(beta) == 1) < 40
    assert pivots == 1


def test_block_pivoting_in_float32_resolves_residuals_far_below_those_at_bounds():
    K = make_definite_matrix(40)
    block = make_block(40, 0)
    is_free = np.arange(40) % 2 == 0
    block.beta[:] = np.where(is_free, (block.lo + block.hi) / 2, block.hi)
    block.residual[:] = np.where(is_free, 1e-7 * np.cos(np.arange(40)), 1.0)
    expected = np.linalg.solve(K[is_free][:, is_free], block.residual[is_free])
    beta, _ = solve_by_pivoting(DirectSystem(compute_factor(K.astype(np.float32)), np.empty((0, 40))), block)
    assert (beta - block.beta)[is_free] == pytest.approx(expected, abs=1e-3 * np.abs(expected).max())


def build_iterative_case(group_count):
    """More variables than a row of the preconditioner has entries, so that it is inexact."""
    X = make_normal(150, 4)
    block = make_block(150, group_count, 0.2)
    sums = make_groups(150, group_count)[1]
    gram = Gram(svmqp.RBF(0.3), X)
    triangle = SymmetricCache(gram.get_operand(np.float32), 1e9)
    G = compute_inverse_factor(triangle, gram.row_norms, 0.0, block.ridge, 150)
    return IterativeSystem(triangle, block.ridge, G, sums), block, rbf_kernel(X, gamma=0.3) + 0.2 * np.eye(150), sums


@parametrize_group_count
def test_block_pivoting_reaches_the_optimum_with_conjugate_gradients(group_count):
    system, block, K, sums = build_iterative_case(group_count)
    targets = block.residual.copy()
    expected = compute_reference_optimum(K, block, sums)
    for _ in range(2):  # one call may leave a few variables fixed that should be free
        beta, _ = solve_by_pivoting(system, block)
        block.beta[:] = beta
        block.residual[:] = targets - K @ beta
    assert targets @ beta - beta @ K @ beta / 2 == pytest.approx(expected, rel=1e-6)
    assert ((block.lo <= beta) & (beta <= block.hi)).all()
    assert sums @ beta == pytest.approx(0, abs=1e-12)
    assert 0 < np.count_nonzero(np.abs(beta) == 1) < 150


@parametrize_group_count
def test_conjugate_gradients_solve_the_kkt_system_with_fixed_variables(group_count):
    system, block, K, sums = build_iterative_case(group_count)
    fixed = np.array([3, 70, 149])
    fixed_changes = np.array([0.5, 0.0, -2.0])
    constraints = np.vstack([sums, np.eye(150)[fixed]])
    matrix = np.block([[K, constraints.T], [constraints, np.zeros((len(constraints),) * 2)]])
    expected = np.linalg.solve(matrix, np.concatenate([block.residual, np.zeros(group_count), fixed_changes]))
    system.set_limits(1e-6, lambda _: True)
    system.set_residual(block.residual, np.zeros(150, bool))
    *_, step = system.generate_steps(fixed, fixed_changes)
    assert step.changes == pytest.approx(expected[:150], abs=1e-4)
    assert step.multipliers == pytest.approx(expected[-3:], abs=1e-4)
    assert step.gain == pytest.approx(block.residual @ step.changes - step.changes @ K @ step.changes / 2, rel=1e-5)
    assert system.product_count < 10


@pytest.mark.parametrize("max_columns", [0, 150])
def test_conjugate_gradients_compute_no_product_when_time_is_short(max_columns):
    system, block, _, _ = build_iterative_case(1)
    system.set_limits(1e-6, lambda columns: columns <= max_columns)
    assert solve_by_pivoting(system, block)[0].tolist() == [0] * 150
    assert system.product_count == 0
