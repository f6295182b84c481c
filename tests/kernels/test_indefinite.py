"""The sigmoid kernel and indefinite matrices, through every interface."""

import json

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn import svm
from sklearn.datasets import make_blobs
from sklearn.metrics.pairwise import sigmoid_kernel
from sklearn.model_selection import GridSearchCV, LeaveOneOut

import svmqp
from svmqp.testing import make_overlapping_classes

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

X, y = make_overlapping_classes(120, 4)
KERNEL = svmqp.Sigmoid(0.5, -0.5)
K = sigmoid_kernel(X, gamma=0.5, coef0=-0.5)


def compute_kkt_violation(K, form, beta):
    """Return LIBSVM's stopping criterion, m(α) − M(α), for the largest over the groups."""
    gradient = form.targets - np.repeat(K @ beta.reshape(len(K), -1).sum(axis=1), form.width)
    if not form.totals.size:
        return max(gradient[beta < form.hi].max(), -gradient[beta > form.lo].min())
    return max(
        gradient[(form.groups == group) & (beta < form.hi)].max()
        - gradient[(form.groups == group) & (beta > form.lo)].min()
        for group in range(form.totals.size)
    )


def test_the_matrix_is_indefinite_on_feasible_directions():
    centring = np.eye(len(K)) - 1 / len(K)
    assert np.linalg.eigvalsh(centring @ K @ centring)[0] < -1


@pytest.mark.parametrize(
    ("rows", "kernel"),
    [(X, KERNEL), (K, "precomputed"), (X, lambda A, B: np.tanh(0.5 * A @ B.T - 0.5))],
    ids=["sigmoid", "precomputed", "callable"],
)
@pytest.mark.parametrize(
    "parameters",
    [
        {"C": 1},
        {"C": 1000},
        {"intercept": False},
        {"kind": "nu-svc", "nu": 0.6},
        {"kind": "svr"},
        {"kind": "one-class"},
    ],
    ids=str,
)
def test_solution_satisfies_the_kkt_conditions(rows, kernel, parameters):
    problem = svmqp.Problem(rows, None if parameters.get("kind") == "one-class" else y, kernel=kernel, **parameters)
    solution = svmqp.solve(problem, tol=1e-10)
    assert solution.status == "stationary"
    assert not solution.certificate.is_convex
    form = problem.form
    beta = solution.beta if form.width == 1 else np.clip(np.repeat(solution.beta, 2), form.lo, form.hi)
    assert compute_kkt_violation(K, form, beta) < 1e-6 * problem.C


def test_negative_definite_matrix_ends_at_a_vertex():
    """With K = −I the dual is convex, so its maximum has every α at C, and βᵀKβ is negative."""
    solution = svmqp.solve(svmqp.Problem(-np.eye(6), [0, 1] * 3, C=2, kernel="precomputed"))
    assert solution.status == "stationary"
    assert solution.alpha == pytest.approx(2)
    assert solution.certificate.dual == pytest.approx(6 * 2 + 6 * 2**2 / 2)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("name", ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"])
def test_estimators_match_libsvm_where_the_kernel_is_nearly_linear(name, is_sparse):
    rows, labels = make_blobs(90, 20, centers=3, cluster_std=15, random_state=0)
    rows = np.where(rows > 15, rows / 15, 0)
    rows = sp.csr_matrix(rows) if is_sparse else rows
    actual, expected = (
        getattr(library, name)(kernel="sigmoid", gamma=0.01, coef0=-0.5, tol=1e-8).fit(rows, labels)
        for library in (svmqp, svm)
    )
    method = "predict" if "SVR" in name else "decision_function"
    assert getattr(actual, method)(rows) == pytest.approx(getattr(expected, method)(rows), abs=1e-3)


@pytest.mark.parametrize("cv", [3, LeaveOneOut()], ids=str)
def test_grid_search_equals_separate_fits(cv):
    grid = {"kernel": ["linear", "rbf", "sigmoid"], "C": [1, 30]}
    actual, expected = (
        search(svmqp.SVC(gamma=0.5), grid, cv=cv).fit(X[:40], y[:40]).cv_results_["mean_test_score"]
        for search in (svmqp.GridSearchCV, GridSearchCV)
    )
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("backend", ["primal:piqp", "dual:osqp", "platt"])
def test_convex_backends_refuse_the_kernel_by_name(backend):
    solution = svmqp.solve(svmqp.Problem(X, y, kernel=KERNEL), backend)
    assert solution.status == "failed"
    assert "sigmoid kernel is not positive semi-definite" in solution.message
    assert f"{backend} solves only convex problems" in solution.message


@pytest.mark.parametrize("parameters", [{"C": np.inf}, {"kind": "squared-svc"}], ids=str)
def test_unbounded_multipliers_are_refused(parameters):
    solution = svmqp.solve(svmqp.Problem(X, y, kernel=KERNEL, **parameters))
    assert solution.status == "failed"
    assert "dual may be unbounded" in solution.message


def test_no_bounds_or_agreement_are_claimed(tmp_path):
    problem = svmqp.Problem(X, y, kernel=KERNEL)
    comparison = svmqp.compare(problem, ["smo", "auto"])
    solution = comparison.solutions["smo"]
    assert not comparison.agree
    assert solution.certificate.w_radius == np.inf
    for text in (str(comparison), str(solution), str(solution.certificate)):
        assert not any(claim in text.lower() for claim in ("≤ optimum", "certified", "gap proves"))
    for action in (
        lambda: svmqp.certify(problem, alpha=solution.alpha),
        lambda: solution.compute_decision_bounds(X),
        lambda: svmqp.explain(svmqp.Problem(X[:8], y[:8], kernel=KERNEL)),
        lambda: svmqp.export_qp(problem, tmp_path / "dual.npz"),
    ):
        with pytest.raises(svmqp.InputError, match="not positive semi-definite"):
            action()


@pytest.mark.parametrize("class_count", [2, 3])
def test_saved_and_exported_models_predict_the_same(class_count, tmp_path):
    labels = np.arange(len(X)) % 3 if class_count == 3 else y
    estimator = svmqp.SVC(kernel="sigmoid", gamma=0.5, coef0=-0.5).fit(X, labels)
    svmqp.save_model(estimator, tmp_path / "saved.model")
    svmqp.export_libsvm(estimator, tmp_path / "libsvm.model")
    assert "kernel_type sigmoid\ngamma 0.5\ncoef0 -0.5\n" in (tmp_path / "libsvm.model").read_text()
    saved, exported = (svmqp.load_model(tmp_path / name) for name in ("saved.model", "libsvm.model"))
    assert not saved.certificate.is_convex
    for model in (saved, exported):
        assert model.kernel == KERNEL
        assert np.array_equal(model.predict(X), estimator.predict(X))


@pytest.mark.parametrize("data", ["moons", "iris"])
def test_command_line_reports_stationary_and_succeeds(run, data):
    status, out, _ = run(f"solve {data} --kernel sigmoid --coef0 -1 --json")
    assert status == 0
    assert json.loads(out)["solutions"][0]["status"] == "stationary"


def test_study_reports_stationary_runs_without_bounds_or_false_claims(run, tmp_path):
    spec = tmp_path / "study.toml"
    spec.write_text('backends = ["smo", "libsvm"]\n[[problems]]\ndata = "moons"\nkernel = ["rbf", "sigmoid"]\n')
    assert run("run", spec, "--out", tmp_path / "study").status == 1  # a stationary run is not certified
    report = (tmp_path / "study" / "report.md").read_text()
    assert "2 runs reached a stationary point" in report
    assert "| moons, sigmoid, coef0 = 0 | – | – | – |" in report
    assert "Reported success without" not in report
    assert "missed it" not in report
