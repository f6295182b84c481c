"""Edge cases of each kind, on which solvers tend to hang or to diverge, and input that has no solution."""

import math

import numpy as np
import pytest
from referee import Referee
from sklearn import preprocessing

import svmqp

BACKENDS = ["primal", "dual", "smo", "auto"]
parametrize_backends = pytest.mark.parametrize("backend", BACKENDS)
RBF = svmqp.RBF(1)


def make_wave(rows=40, scale=1.0, offset=0.0):
    random = np.random.default_rng(1)
    X = random.uniform(-2, 2, (rows, 2))
    return X, offset + scale * (np.sin(2 * X[:, 0]) + X[:, 1] + 0.1 * random.normal(size=rows))


def make_plane():
    X = np.random.default_rng(2).integers(-5, 6, (40, 3)).astype(float)
    return X, X @ [2.0, -1.0, 0.5] + 3


def make_repeated_rows():
    random = np.random.default_rng(3)
    X = random.integers(3, size=(300, 2)).astype(float)
    return X, X[:, 0] * X[:, 1] + random.integers(4, size=300)


def make_blobs(separation, positives=15, negatives=35, offset=0.0):
    y = np.repeat([1.0, -1.0], [positives, negatives])
    return offset + np.random.default_rng(4).normal(size=(len(y), 2)) + separation * y[:, None] / 2, y


def build_problem(kind, data, **parameters):
    return svmqp.Problem(data[0], None if kind == "one-class" else data[1], kind=kind, **parameters)


EDGE_CASES = {
    "all inside the tube": build_problem("svr", make_wave(), epsilon=50, kernel=RBF),
    "no tube": build_problem("svr", make_wave(), C=100, epsilon=0, kernel=RBF),
    "targets near 1e8": build_problem("svr", make_wave(offset=1e8), kernel=RBF),
    "tiny units": build_problem("svr", make_wave(scale=1e-9), C=1e-8, epsilon=1e-10, kernel=RBF),
    "huge units": build_problem("svr", make_wave(scale=1e9), C=1e10, epsilon=1e8),
    "one row with many targets": build_problem("svr", make_repeated_rows(), C=5, epsilon=0.25, kernel=RBF),
    "only one row, with many targets": build_problem("nu-svr", (np.ones((9, 2)), np.arange(9.0)), kernel=RBF),
    "weights": build_problem("svr", make_wave(), C=2, kernel=RBF, sample_weight=np.resize([0, 1, 3, 0.25], 40)),
    "constant targets": build_problem("nu-svr", make_wave(scale=0, offset=3), kernel=RBF),
    "constant targets and no intercept": build_problem(
        "svr", make_wave(scale=0, offset=3), kernel=RBF, intercept=False
    ),
    "nu-svr at 1": build_problem("nu-svr", make_wave(), nu=1, kernel=RBF),
    "nu-svr under one row": build_problem("nu-svr", make_wave(), nu=1e-4, kernel=RBF),
    "nu-svr near 1e8": build_problem("nu-svr", make_wave(offset=1e8)),
    "an exact fit": build_problem("nu-svr", make_plane(), C=10),
    "one-class at 1": build_problem("one-class", make_wave(), nu=1, kernel=RBF),
    "one-class under one row": build_problem("one-class", make_wave(), nu=1e-4, kernel=RBF),
    "one-class far from the origin": build_problem("one-class", make_blobs(0, offset=1e3), nu=0.2),
    "one-class of one row": build_problem("one-class", (np.ones((1, 2)),), kernel=RBF),
    "nu-svc at its most": build_problem("nu-svc", make_blobs(2, 10, 30), nu=0.5, kernel=RBF),
    "nu-svc at 1": build_problem("nu-svc", make_blobs(2, 20, 20), nu=1),
    "nu-svc under one row": build_problem("nu-svc", make_blobs(8), nu=1e-4),
    "nu-svc far from the origin": build_problem("nu-svc", make_blobs(3, offset=1e7), nu=0.4),
    "a hard squared hinge": build_problem("squared-svc", make_blobs(8), C=math.inf),
    "a hard margin through the origin": build_problem("svc", make_blobs(8), C=math.inf, intercept=False),
}
INFEASIBLE_CASES = {
    "one class around the origin": build_problem("one-class", (np.vstack([make_wave()[0], -make_wave()[0]]),), nu=0.2),
    "classes that overlap": build_problem("nu-svc", make_blobs(0.5), nu=0.05),
    "the same on monomials": build_problem("nu-svc", make_blobs(0.5), nu=0.05, kernel=svmqp.Polynomial(2, 1, 1)),
    "each row with both labels": build_problem(
        "nu-svc", (np.tile(make_wave(5)[0], (2, 1)), np.arange(10) < 5), kernel=RBF
    ),
    "separable, but not through the origin": build_problem(
        "svc", ([[1.0], [2.0]], [0, 1]), C=math.inf, intercept=False
    ),
}


@pytest.mark.parametrize("name", EDGE_CASES)
def test_edge_case_is_certified_by_every_backend(name):
    comparison = svmqp.compare(EDGE_CASES[name], BACKENDS)
    referee = Referee(EDGE_CASES[name])
    for solution in comparison.solutions.values():
        assert solution.status == "optimal", f"{solution.backend}: {solution.message}"
        referee.check_solution(solution)
    assert comparison.agree


@parametrize_backends
@pytest.mark.parametrize("name", INFEASIBLE_CASES)
def test_infeasible_problem_has_valid_witness_and_remedy(name, backend):
    problem = INFEASIBLE_CASES[name]
    solution = svmqp.solve(problem, backend)
    assert (solution.status, solution.method) == ("infeasible", "witness search")
    assert ("finite C" if problem.is_hard else "Raise nu") in solution.message
    Referee(problem).check_witness(solution.witness)


@pytest.mark.parametrize("estimator", ["NuSVC", "OneClassSVM"])
def test_batch_rejects_zero_objective_as_no_margin(estimator):
    """Rows of zeros can hold all of Σ α, and then both bounds are exactly 0."""
    X = np.array([[0.0], [0.0], [0.0], [0.0], [1.0], [2.0]])
    y = [0, 1] * 3
    with pytest.raises(svmqp.InputError, match="margin"):
        getattr(svmqp, estimator)(kernel="linear", nu=0.3).fit(X, y)


@parametrize_backends
def test_tube_containing_all_targets_gives_constant_model(backend):
    X, y = make_wave(scale=0.01)
    solution = svmqp.solve(svmqp.Problem(X, y, kind="svr"), backend)
    assert (solution.method, solution.certificate.primal, solution.certificate.gap) == ("tube test", 0, 0)
    assert "lower epsilon" in solution.message
    assert solution.certificate.b_interval == pytest.approx((y.max() - 0.1, y.min() + 0.1))
    assert solution.predict(X) == pytest.approx((y.max() + y.min()) / 2)


def test_maximum_nu_in_error_message_is_feasible():
    X, y = make_blobs(3, 7, 16)
    with pytest.raises(svmqp.InputError, match=r"0\.608695\.$"):
        svmqp.Problem(X, y, kind="nu-svc", nu=0.61)
    assert svmqp.solve(svmqp.Problem(X, y, kind="nu-svc", nu=0.608695)).status == "optimal"
    with pytest.raises(svmqp.InputError, match="at most twice"):
        svmqp.solve_path(svmqp.Problem(X, y, kind="nu-svc"), nus=[0.1, 0.61])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        *(({"epsilon": value}, "epsilon must be") for value in (-0.1, math.nan, math.inf, "0.1", True)),
        *(({"kind": "nu-svr", "nu": value}, "nu is a fraction") for value in (0, -1, 1.01, math.nan, "0.5")),
        ({"nu": 0.5}, "no parameter nu"),
        ({"kind": "nu-svr", "epsilon": 0.1}, "no parameter epsilon"),
        ({"kind": "one-class", "y": None, "C": 1}, "no parameter C"),
        ({"kind": "nu-svr", "intercept": False}, "needs its intercept"),
        ({"kind": "one-class", "y": None, "intercept": False}, "needs its intercept"),
        ({"C": math.inf}, "finite C"),
        ({"kind": "svm"}, "did you mean 'svr'"),
        ({"kind": "svc"}, "continuous target.*kind='svr'"),
        ({"y": None}, "y is missing"),
        ({"y": ["low", "high"] * 20}, "low"),
        ({"y": np.where(np.arange(40) == 2, np.nan, 1)}, "NaN.*row 3"),
        ({"y": np.where(np.arange(40) == 2, np.inf, 1)}, "row 3"),
        ({"class_weight": "balanced"}, "for classification only"),
        ({"sample_weight": np.zeros(40)}, "Every row has weight zero"),
    ],
)
def test_invalid_problem_error_names_the_cause(change, cause):
    X, y = make_wave()
    with pytest.raises(svmqp.InputError, match=cause):
        svmqp.Problem(**{"X": X, "y": y, "kind": "svr"} | change)


@pytest.mark.parametrize(
    ("values", "cause"),
    [({}, "Cs or nus"), ({"Cs": [1], "nus": [0.5]}, "Cs or nus"), ({"nus": [0.5]}, "no parameter nu")],
)
def test_path_requires_exactly_one_valid_parameter(values, cause):
    with pytest.raises(svmqp.InputError, match=cause):
        svmqp.solve_path(EDGE_CASES["no tube"], **values)


def test_witness_for_small_nu_on_noisy_rows_needs_no_linear_program(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 30))
    y = np.where(X[:, 0] + rng.normal(size=3000) > 0, 1.0, -1.0)
    monkeypatch.setattr("svmqp.solving.witness_search.linprog", lambda *_, **__: pytest.fail("linprog was called"))
    solution = svmqp.solve(svmqp.Problem(X, y, kind="nu-svc", nu=0.2))
    assert solution.status == "infeasible"
    assert np.abs(X.T @ (y * solution.witness)).max() < 1e-12
    assert solution.witness[y > 0].sum() == pytest.approx(1)
    assert solution.witness.max() <= 2 / (0.2 * 3000) * (1 + 1e-12)


@pytest.mark.parametrize("seed", [1, 2])
def test_margin_within_rounding_of_zero_is_infeasible_after_warm_start(seed):
    rng = np.random.default_rng(seed)
    bits = rng.integers(2, size=(400, 15))
    X = preprocessing.scale(np.hstack([bits, 1 - bits]))  # only rounding keeps the origin out of the rows' hull
    problem = svmqp.Problem(X, None, kernel="linear", kind="one-class", nu=0.06)
    for start in np.full(400, 0.06), rng.random(400):
        assert svmqp.solve(problem, "newton", start=start).status == "infeasible"
