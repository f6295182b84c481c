"""SMO's choice of method, where the free variables are very many or very few."""

from itertools import product

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import compute_outputs
from sklearn.base import clone
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC, SVR, NuSVR

import svmqp
from svmqp.backends.base import Task
from svmqp.backends.progress import StallDetector
from svmqp.backends.smo import backend, constants
from svmqp.certificate.certifier import Certifier
from svmqp.kernels.gram import Gram
from svmqp.problems.presolve import PresolvedProblem
from svmqp.solving import polish
from svmqp.solving.polish import generate_snapped_candidates
from svmqp.testing import make_overlapping_classes
from svmqp.utils.blocked_cholesky import BlockedCholesky

# Parity is an eigenvector of the RBF kernel on a cube's corners, with the least eigenvalue, so every α is 1 over that.
CORNERS = np.array(list(product([0.0, 1.0], repeat=12)))
PARITY = CORNERS.sum(axis=1) % 2
NEIGHBOUR_VALUE = 0.17
ALPHA = (1 - NEIGHBOUR_VALUE) ** -12


def solve_parity(tol):
    return svmqp.solve(svmqp.Problem(CORNERS, PARITY, 2 * ALPHA, svmqp.RBF(-np.log(NEIGHBOUR_VALUE))), "smo", tol)


def test_damped_pivoting_solves_a_large_face_that_is_singular_in_float32():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2200, 4))
    y = np.sin(X.sum(axis=1)) + 0.1 * rng.normal(size=2200)
    solution = svmqp.solve(svmqp.Problem(X, y, kind="svr", epsilon=0.01, C=1000, kernel=svmqp.RBF(1)), "smo")
    assert solution.counters["pivots"] > solution.counters["active_set_steps"] == 0
    beta = solution.beta
    outputs = rbf_kernel(X, gamma=1) @ beta
    primal = beta @ outputs / 2 + 1000 * np.maximum(np.abs(y - outputs - solution.b) - 0.01, 0).sum()
    assert y @ beta - 0.01 * np.abs(beta).sum() - beta @ outputs / 2 == pytest.approx(primal, rel=1e-6)


def test_slow_pair_steps_on_a_large_face_are_replaced_by_pivoting(monkeypatch):
    monkeypatch.setattr(constants, "LARGE_FACE", 100)
    monkeypatch.setattr(constants, "MAX_VIOLATOR_FRACTION", -1)  # the face never counts as identified
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 4))
    y = np.sin(X.sum(axis=1)) + 0.1 * rng.normal(size=600)
    solution = svmqp.solve(svmqp.Problem(X, y, kind="svr", epsilon=0.01, C=30, kernel=svmqp.RBF(0.3)), "smo")
    assert solution.status == "optimal"
    assert solution.counters["pivots"] > solution.counters["active_set_steps"] == 0
    expected = SVR(epsilon=0.01, C=30, gamma=0.3, tol=1e-6).fit(X, y)
    assert solution.outputs == pytest.approx(expected.predict(X), abs=1e-3)


@pytest.mark.parametrize("method", ["gradient_steps", "pivots"])
def test_a_large_ill_conditioned_face_reaches_its_closed_form(method, monkeypatch):
    monkeypatch.setattr(Gram, "off_diagonal_mass", 0 if method == "gradient_steps" else np.inf)
    solution = solve_parity(1e-7)
    assert solution.status == "optimal"
    assert solution.alpha == pytest.approx(ALPHA, rel=1e-4)
    assert solution.counters[method] > 0


def test_conjugate_gradients_replace_the_factor_of_a_large_face_and_reach_its_closed_form(monkeypatch):
    monkeypatch.setattr(Gram, "off_diagonal_mass", np.inf)
    monkeypatch.setattr(constants, "MIN_ITERATIVE_FACE", 0)
    monkeypatch.setattr(constants, "MAX_FACE_SIZE", 0)
    monkeypatch.delattr(BlockedCholesky, "factor")
    solution = solve_parity(1e-7)
    assert solution.status == "optimal"
    assert solution.alpha == pytest.approx(ALPHA, rel=1e-4)
    assert solution.counters["gradient_steps"] > solution.counters["pivots"] > 0


@pytest.mark.parametrize(("kind", "reference"), [("svr", SVR(epsilon=0.1)), ("nu-svr", NuSVR(nu=0.3))])
def test_face_whose_square_block_exceeds_the_cache_matches_libsvm(kind, reference, monkeypatch):
    monkeypatch.setattr(constants, "MAX_FACE_SIZE", 0)
    monkeypatch.setattr(constants, "ITERATIVE_COST_PER_FACE_ENTRY", 0)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2500, 6))
    y = np.sin(X.sum(axis=1)) + 0.3 * rng.normal(size=2500)
    reference = clone(reference).set_params(C=3, gamma=0.5, tol=1e-6)
    problem = svmqp.Problem(X, y, 3, svmqp.RBF(0.5), kind=kind, **({"epsilon": 0.1} if kind == "svr" else {"nu": 0.3}))
    solution = svmqp.solve(problem, "smo", options={"cache_mb": 6})
    assert solution.status == "optimal"
    assert solution.outputs == pytest.approx(reference.fit(X, y).predict(X), abs=1e-4)
    assert len(solution.free) > 1100
    assert solution.counters["gradient_steps"] > solution.counters["pivots"] > 0


def test_large_face_stays_feasible_while_variables_reach_their_bounds():
    random = np.random.default_rng(0)
    problem = svmqp.Problem(random.normal(size=(3500, 6)), random.integers(2, size=3500), 10, svmqp.RBF(1))
    solution = svmqp.solve(problem, "smo")
    assert solution.status == "optimal"
    assert len(solution.free) > 2048
    assert len(solution.bounded) > 100
    assert max(solution.certificate.kkt[name] for name in ("stationary_b", "alpha_nonnegative")) < 1e-12


@pytest.mark.parametrize(("iterations_to_halve", "stalls"), [(75, False), (np.inf, True)])
def test_slow_linear_convergence_is_not_a_stall(iterations_to_halve, stalls):
    progress = StallDetector()
    results = []
    for count in range(400):
        progress.record_iteration(gap=1e-5 * 0.5 ** (count / iterations_to_halve), dual=1.0)
        results.append(progress.has_stalled(max(constants.MAX_STALLED_ITERATIONS, (1000 + count) // 4), 1))
    assert any(results) == stalls


def test_steps_between_bounds_do_not_trigger_the_active_set_method():
    X = np.random.default_rng(0).normal(size=(8000, 100))
    y = np.arange(8000) % 2
    X[:, 0] += 4 * y
    solution = svmqp.solve(svmqp.Problem(X, y, 0.01, "rbf"), "smo")
    assert solution.status == "optimal"
    assert solution.counters["active_set_steps"] < 100


def test_candidate_is_snapped_only_if_certified_and_large_face_is_not_refitted(monkeypatch):
    problem = svmqp.Problem(*svmqp.load("wdbc", standardize=True), 10, "rbf")
    solution = svmqp.solve(problem)
    alpha = solution.alpha.copy()
    presolved = PresolvedProblem(problem)
    farthest = np.argmax(problem.y * solution.outputs)
    partner = next(row for row in solution.free if problem.y[row] == problem.y[farthest])
    alpha[[farthest, partner]] += [1e-4, -1e-4]
    certifier = Certifier(presolved, 1e-6)
    bounds = certifier(svmqp.Candidate(alpha=alpha))
    assert not list(generate_snapped_candidates(certifier, bounds._replace(tol=bounds.gap / 2)))
    snapped, _ = next(generate_snapped_candidates(certifier, bounds._replace(tol=bounds.gap)))
    assert np.count_nonzero(snapped.beta) == len(solution.support)
    monkeypatch.setattr(polish, "_MAX_INTERMEDIATE_REFIT_SIZE", len(solution.free) // 2)
    assert len(list(generate_snapped_candidates(certifier, bounds._replace(tol=bounds.gap)))) == 1


def test_refit_on_wide_sparse_rows_restores_the_multipliers_without_densifying_them(monkeypatch):
    X = sp.random_array((40, 2000), density=0.01, rng=0, format="csr")
    y = np.resize([-1.0, 1.0], 40)
    expected = np.linalg.solve((X @ X.T).toarray(), y)  # every row is on the margin
    problem = PresolvedProblem(svmqp.Problem(X, y, 1000, intercept=False))
    beta = expected * np.linspace(0.9, 1.1, 40)
    monkeypatch.setattr(polish, "to_dense", lambda _: pytest.fail("the rows were made dense"))
    change = polish._refit_free_multipliers(Certifier(problem, 1e-6), beta, np.arange(40), X.T @ expected, y)
    assert beta + change == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
def test_skipping_far_rows_of_the_squared_hinge_raises_no_warning():
    X, y = make_overlapping_classes(6000, 20)
    assert svmqp.solve(svmqp.Problem(X, y, 10, "rbf", kind="squared-svc"), tol=1e-8).status == "optimal"


@pytest.mark.parametrize(("kind", "reference"), [("svc", SVC), ("svr", SVR)])
def test_tight_time_limit_starts_from_subsamples_and_reaches_the_same_optimum(kind, reference, monkeypatch):
    X, y = make_overlapping_classes(800, 5)
    problem = svmqp.Problem(X, y, kernel=svmqp.RBF(0.2), kind=kind)
    monkeypatch.setattr(constants, "MIN_SUBSAMPLE_ROWS", 50)
    monkeypatch.setattr(Task, "has_time_for", lambda task, columns=0, operations=0: columns < 10 * len(X))
    candidates = []
    build_candidate = backend._Solver._build_candidate

    def record_candidate(solver, claim):
        candidates.append(build_candidate(solver, claim))
        return candidates[-1]

    monkeypatch.setattr(backend._Solver, "_build_candidate", record_candidate)
    solution = svmqp.solve(problem, "smo")
    assert solution.status == "optimal"
    first_count, second_count = (np.count_nonzero(candidate.beta) for candidate in candidates[:2])
    assert 0 < first_count <= 50 < second_count <= 200
    assert solution.trace[1].primal < 1.3 * solution.certificate.primal
    expected = reference(gamma=0.2, tol=1e-8).fit(X, y)
    assert solution.outputs == pytest.approx(compute_outputs(expected, X), abs=1e-2)


def test_smo_continues_after_a_pass_that_the_time_limit_would_not_allow_later(monkeypatch):
    X, y = make_overlapping_classes(2000, 5)
    problem = svmqp.Problem(X, y, kernel=svmqp.RBF(0.2))
    monkeypatch.setattr(Task, "has_time_for", lambda task, columns=0, operations=0: columns < 800)
    solution = svmqp.solve(problem, "smo", time_limit=1000)
    assert len(solution.support) > 800
    assert solution.status == "optimal"


def test_neighbourhoods_save_iterations_on_a_face_that_exceeds_the_cache(monkeypatch):
    rng = np.random.default_rng(0)
    problem = svmqp.Problem(rng.random((5000, 4)), rng.normal(size=5000), C=100, kernel=svmqp.RBF(40), kind="svr")

    def solve():
        return svmqp.solve(problem, "smo", tol=0.03, options={"cache_mb": 10})

    monkeypatch.setattr(constants, "MAX_FACE_SIZE", 0)
    solution = solve()
    monkeypatch.setattr(backend._Solver, "_should_select_neighbourhood", False)
    reference = solve()
    assert solution.status == reference.status == "optimal"
    assert solution.counters["iterations"] < 0.7 * reference.counters["iterations"]
