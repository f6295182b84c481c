"""Properties of every kind of SVM on seeded problems, against high-precision arithmetic and against LIBSVM."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import sklearn.svm
from helpers import compute_outputs
from referee import Referee
from scipy.optimize import minimize
from scipy.special import huber
from sklearn.linear_model import QuantileRegressor
from sklearn.metrics.pairwise import polynomial_kernel

import svmqp
from svmqp.problems.kinds import KINDS
from svmqp.testing import PROBLEM_VARIANTS, RandomCase, make_overlapping_classes

BACKENDS = ["primal", "dual", "smo", "auto"]
parametrize_variants = pytest.mark.parametrize(("kind", "intercept"), PROBLEM_VARIANTS)
parametrize_backends = pytest.mark.parametrize("backend", BACKENDS)


def make_data(kind, rows=40, features=3, seed=0):
    X, y = make_overlapping_classes(rows, features, seed, apart=1.5)
    return X + 1, {"classification": y, "regression": X[:, 0] + np.sin(3 * X[:, 1]), "novelty": None}[KINDS[kind].task]


def solve_to_optimality(problem, backend="auto", tol=1e-6):
    solution = svmqp.solve(problem, backend, tol)
    assert solution.status == "optimal", solution.message
    return solution


def do_bounds_overlap(*solutions):
    return max(each.certificate.dual for each in solutions) <= min(each.certificate.primal for each in solutions)


@parametrize_variants
@pytest.mark.parametrize("seed", range(6))
def test_backends_agree_and_their_bounds_hold_in_exact_arithmetic(kind, intercept, seed):
    problem = RandomCase.from_seed(seed, kind, intercept).problem
    comparison = svmqp.compare(problem, BACKENDS)
    referee = Referee(problem)
    for solution in comparison.solutions.values():
        assert solution.status == "optimal", solution.message
        assert intercept or solution.b == 0
        assert list(solution.certificate.kkt) == [
            name for name in problem.kind.conditions if intercept or name != "stationary_b"
        ]
        referee.check_solution(solution)
    assert comparison.agree


@parametrize_variants
@parametrize_backends
def test_equivalent_problems_have_the_same_optimum(kind, intercept, backend):
    for seed in (6, 7):
        case = RandomCase.from_seed(seed, kind, intercept)
        original = solve_to_optimality(case.problem, backend)
        for change, other in case.build_equivalent_cases().items():
            assert do_bounds_overlap(original, solve_to_optimality(other.problem, backend)), change


@parametrize_variants
@parametrize_backends
def test_kernel_representations_have_the_same_optimum(kind, intercept, backend):
    X, y = make_data(kind, 30)
    X = np.hstack([X, np.eye(30)])

    def compute_cubic_kernel(A, B):
        return polynomial_kernel(A, B, 3, 0.25, 1)

    def solve_with(rows, kernel):
        return solve_to_optimality(svmqp.Problem(rows, y, kernel=kernel, kind=kind, intercept=intercept), backend)

    built_in = svmqp.Polynomial(3, 0.25, 1)
    for representations in (
        [
            (X, built_in),
            (sp.csr_array(X), built_in),
            (X, compute_cubic_kernel),
            (compute_cubic_kernel(X, X), "precomputed"),
        ],
        [(X, "linear"), (sp.csr_array(X), "linear"), (X @ X.T, "precomputed")],
    ):
        assert do_bounds_overlap(*(solve_with(*representation) for representation in representations))


@parametrize_backends
@pytest.mark.parametrize(
    ("kind", "estimator"), [("svr", "SVR"), ("nu-svr", "NuSVR"), ("nu-svc", "NuSVC"), ("one-class", "OneClassSVM")]
)
def test_model_matches_libsvm_in_scale_and_sign(backend, kind, estimator):
    (X, y) = make_data(kind)
    new = make_data(kind, seed=1)[0]
    solution = solve_to_optimality(svmqp.Problem(X, y, kernel=svmqp.RBF(0.5), kind=kind), backend, 1e-10)
    reference = getattr(sklearn.svm, estimator)(gamma=0.5, tol=1e-9).fit(X, y)
    expected = compute_outputs(reference, new)
    assert solution.decision_function(new) == pytest.approx(expected, abs=2e-4)
    assert solution.support.tolist() == sorted(reference.support_)


@parametrize_backends
@pytest.mark.parametrize(("kind", "loss"), [("svc", "hinge"), ("squared-svc", "squared_hinge")])
def test_problem_without_intercept_matches_liblinear(backend, kind, loss):
    X, y = make_data(kind)
    reference = sklearn.svm.LinearSVC(loss=loss, fit_intercept=False, tol=1e-10, max_iter=10**6, random_state=0)
    solution = solve_to_optimality(svmqp.Problem(X, y, kind=kind, intercept=False), backend, 1e-10)
    assert solution.w == pytest.approx(reference.fit(X, y).coef_[0], abs=1e-4)


@parametrize_backends
@pytest.mark.parametrize("kind", ["nu-svc", "nu-svr", "one-class"])
@pytest.mark.parametrize("nu", [0.13, 0.47, 0.81])
def test_nu_lies_between_the_fractions_of_errors_and_of_support_vectors(backend, kind, nu):
    (X, y) = make_data(kind, 60)
    weights = 1.0 + np.arange(60) % 3
    solution = solve_to_optimality(svmqp.Problem(X, y, None, svmqp.RBF(0.5), weights, kind=kind, nu=nu), backend, 1e-9)
    errors = weights[solution.slacks > 1e-4].sum()
    support = weights[solution.support].sum()
    assert errors <= nu * weights.sum()
    if solution.found.get("epsilon", 1) > 1e-6:  # a tube of no width need not use up its ν
        assert support >= nu * weights.sum()


@parametrize_backends
@pytest.mark.parametrize("kernel", [svmqp.Linear(), svmqp.RBF(0.5)], ids=["linear", "rbf"])
@pytest.mark.parametrize("seed", range(2))
def test_nu_problem_matches_the_equivalent_c_problem(backend, kernel, seed):
    def approximate_outputs(solution):
        return pytest.approx(solution.outputs - solution.b, abs=2e-3)

    X, y = make_data("svc", seed=seed)
    by_nu = solve_to_optimality(svmqp.Problem(X, y, kernel=kernel, kind="nu-svc", nu=0.43), backend, 1e-9)
    equivalent = solve_to_optimality(svmqp.Problem(X, y, 1 / by_nu.found["rho"], kernel), backend, 1e-9)
    assert equivalent.outputs - equivalent.b == approximate_outputs(by_nu)

    X, y = make_data("svr", seed=seed)
    by_nu = solve_to_optimality(svmqp.Problem(X, y, 2, kernel, kind="nu-svr", nu=0.43), backend, 1e-9)
    equivalent = solve_to_optimality(
        svmqp.Problem(X, y, 2, kernel, kind="svr", epsilon=by_nu.found["epsilon"]), backend, 1e-9
    )
    assert equivalent.outputs - equivalent.b == approximate_outputs(by_nu)

    # One class is separated from the origin as it would be from its mirror image, at C = 1/ρ.
    by_nu = solve_to_optimality(svmqp.Problem(X + 3, kind="one-class", nu=0.43), backend, 1e-9)
    equivalent = svmqp.Problem(np.vstack([X + 3, -X - 3]), np.repeat([1, -1], len(X)), -0.5 / by_nu.b)
    assert solve_to_optimality(equivalent, backend, 1e-9).w == pytest.approx(-by_nu.w / by_nu.b, rel=2e-3)


@parametrize_variants
@parametrize_backends
@pytest.mark.parametrize("seed", [8, 9])
def test_path_matches_cold_starts_in_the_requested_order(kind, intercept, backend, seed):
    problem = RandomCase.from_seed(seed, kind, intercept).problem
    if "nu" in problem.kind.parameters:
        nus = [problem.kind.nu * fraction for fraction in (1, 0.8, 0.9)]
        path = svmqp.solve_path(problem, backend=backend, nus=nus)
        assert [each.problem.kind.nu for each in path] == nus
    else:
        path = svmqp.solve_path(problem, [30, 0.01, 1], backend)
        assert [each.problem.C for each in path] == [30, 0.01, 1]
    for warm in path:
        assert warm.status == "optimal"
        assert svmqp.Comparison(warm.problem, {"warm": warm, "cold": solve_to_optimality(warm.problem, "dual")}).agree


@parametrize_variants
@parametrize_backends
def test_any_warm_start_converges_to_the_optimum(kind, intercept, backend):
    problem = RandomCase.from_seed(10, kind, intercept).problem
    cold = solve_to_optimality(problem, backend)
    noise = np.random.default_rng(0).normal(size=problem.rows)
    for start in (cold, 0 * noise, noise, -np.abs(noise), 1e100 * noise):
        warm = svmqp.solve(problem, backend, start=start)
        assert warm.status == "optimal"
        assert do_bounds_overlap(cold, warm)


@parametrize_variants
@pytest.mark.parametrize("seed", range(4))
def test_certify_agrees_with_solve_on_its_own_solution(kind, intercept, seed):
    problem = RandomCase.from_seed(seed, kind, intercept).problem
    solution = solve_to_optimality(problem, "smo", 1e-9)
    model = {"w": solution.w} if problem.is_linear else {"coef": solution.coef}
    certificate = svmqp.certify(problem, beta=solution.beta, b=solution.b, **model)
    expected = solution.certificate.primal, solution.certificate.dual
    assert (certificate.primal, certificate.dual) == pytest.approx(expected, rel=2e-9)
    assert certificate.notes == ()
    assert svmqp.certify(problem, beta=solution.beta).gap < 1e-5
    assert svmqp.certify(problem, b=solution.b, **model).gap < 1e-5


@pytest.mark.parametrize("kind", KINDS)
def test_row_of_weight_zero_changes_nothing(kind):
    case = RandomCase.from_seed(3, kind)
    X = np.vstack([case.X, 1e6 * case.X[:1]])
    y = np.append(case.y, case.y[1])
    weights = np.append(case.weights, 0)
    solution = solve_to_optimality(replace(case, X=X, y=y, weights=weights).problem)
    assert solution.beta[-1] == 0
    assert do_bounds_overlap(solution, solve_to_optimality(case.problem))


def test_squared_svr_without_intercept_matches_liblinear():
    X, y = make_data("squared-svr")
    solution = solve_to_optimality(svmqp.Problem(X, y, 2, kind="squared-svr", epsilon=0.3, intercept=False), tol=1e-10)
    options = {"loss": "squared_epsilon_insensitive", "fit_intercept": False, "dual": False, "tol": 1e-12}
    assert solution.w == pytest.approx(sklearn.svm.LinearSVR(C=2, epsilon=0.3, **options).fit(X, y).coef_, abs=1e-5)


def test_quantile_with_large_c_matches_unregularized_quantile_regression():
    X, y = make_data("quantile")
    solution = solve_to_optimality(svmqp.Problem(X, y, 1e4, kind="quantile", tau=0.83), tol=1e-10)
    assert solution.predict(X) == pytest.approx(
        QuantileRegressor(quantile=0.83, alpha=0).fit(X, y).predict(X), abs=1e-4
    )


def test_huber_matches_direct_minimization():
    X, y = make_data("huber")
    solution = solve_to_optimality(svmqp.Problem(X, y, 2, kind="huber", delta=0.4), tol=1e-10)
    expected = minimize(lambda v: v[:3] @ v[:3] / 2 + 2 * huber(0.4, y - X @ v[:3] - v[3]).sum(), np.zeros(4))
    assert [*solution.w, solution.b] == pytest.approx(expected.x, abs=1e-4)


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"kind": "quantile", "tau": 1}, "tau is a quantile level"),
        ({"kind": "huber", "delta": 0}, "delta must be"),
        ({"kind": "squared-svr", "epsilon": -1}, "epsilon must be"),
        ({"kind": "svr", "tau": 0.5}, "use the kind quantile"),
    ],
)
def test_invalid_kind_parameter_is_rejected(parameters, cause):
    with pytest.raises(svmqp.InputError, match=cause):
        svmqp.Problem(*make_data("svr"), **parameters)


def test_infeasible_nu_message_mentions_weights_only_if_they_differ():
    X, y = make_data("nu-svc")
    with pytest.raises(svmqp.InputError, match=r"total weight .* which is 0\.2\."):
        svmqp.Problem(X, y, kind="nu-svc", sample_weight=np.where(y > 0, 9, 1))
    with pytest.raises(svmqp.InputError, match=r"fraction of the rows, which is 0\.2\."):
        svmqp.Problem(X, np.arange(40) < 4, kind="nu-svc")
