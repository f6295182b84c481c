"""Audits of every kind, against objectives that are computed here from scikit-learn's own outputs."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn import svm
from sklearn.datasets import load_iris
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import compute_class_weight

import svmqp
from svmqp.problems.kinds import KINDS

X, MULTICLASS_LABELS = load_iris(return_X_y=True)
X, TARGETS, BINARY_LABELS = X[:, :3], X[:, 3], MULTICLASS_LABELS == 1
WEIGHTS = np.random.default_rng(0).uniform(0.2, 3, len(X)) * (np.arange(len(X)) % 7 > 0)
Y_BY_ESTIMATOR = {"NuSVC": BINARY_LABELS, "SVR": TARGETS, "NuSVR": TARGETS, "OneClassSVM": None}


def minimize_piecewise_linear(objective, breakpoints):
    return min(objective(point) for point in breakpoints)


def compute_objectives(model, y, c):
    """The primal and the dual for an RBF kernel with γ = 0.5 and C = 1."""
    coef = model.dual_coef_[0]
    squared_norm = coef @ rbf_kernel(model.support_vectors_, gamma=0.5) @ coef
    f = rbf_kernel(X, model.support_vectors_, 0.5) @ coef + model.intercept_
    if isinstance(model, svm.OneClassSVM):
        return squared_norm / 2 + c @ np.maximum(-f, 0) + model.nu * c.sum() * model.intercept_[0], -squared_norm / 2
    if isinstance(model, svm.NuSVC):
        margins = np.where(y, f, -f)
        rho = model.nu * c.sum() / np.abs(coef).sum()
        linear_term = minimize_piecewise_linear(
            lambda edge: c @ np.maximum(edge - margins, 0) - model.nu * c.sum() * edge, margins
        )
        primal = -(linear_term**2) / (2 * squared_norm)  # the minimum of s² ‖w‖² / 2 + s · linear_term
        return primal, -(rho**2) * squared_norm / 2
    errors = np.abs(y - f)
    dual = y[c > 0][model.support_] @ coef - squared_norm / 2
    if isinstance(model, svm.SVR):
        return squared_norm / 2 + c @ np.maximum(errors - model.epsilon, 0), dual - model.epsilon * np.abs(coef).sum()
    return squared_norm / 2 + minimize_piecewise_linear(
        lambda tube: c @ np.maximum(errors - tube, 0) + model.nu * c.sum() * tube, errors
    ), dual


@pytest.mark.parametrize("weights", [np.ones(len(X)), WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("name", Y_BY_ESTIMATOR)
def test_loose_fit_bounds_match_independent_objectives(name, weights):
    model = getattr(svm, name)(gamma=0.5, tol=0.05).fit(X, Y_BY_ESTIMATOR[name], weights)
    certificate = svmqp.audit(model, X, Y_BY_ESTIMATOR[name], weights)
    assert (certificate.primal, certificate.dual) == pytest.approx(
        compute_objectives(model, Y_BY_ESTIMATOR[name], weights), rel=1e-8
    )
    assert certificate.gap > 1e-5
    assert not certificate.notes


@pytest.mark.parametrize("kernel", ["linear", "precomputed"])
@pytest.mark.parametrize("name", Y_BY_ESTIMATOR)
def test_tight_fit_is_certified(name, kernel):
    rows = rbf_kernel(X) if kernel == "precomputed" else sp.csr_matrix(X)
    y = MULTICLASS_LABELS if name == "NuSVC" else Y_BY_ESTIMATOR[name]
    assert svmqp.audit(getattr(svm, name)(kernel=kernel, tol=1e-9).fit(rows, y), rows, y).gap < 1e-4


@pytest.mark.parametrize("name", ["NuSVC", "SVR", "NuSVR"])
def test_intelex_bounds_match_the_libsvm_optimum(name):
    intelex = pytest.importorskip("sklearnex.svm")
    weights = WEIGHTS + 0.5
    options = {"class_weight": {True: 2}} if name == "NuSVC" else {}
    model = getattr(intelex, name)(gamma=0.5, tol=1e-7, **options).fit(X, Y_BY_ESTIMATOR[name], weights)
    costs = weights * (1 + BINARY_LABELS) if options else weights
    optimum = compute_objectives(
        getattr(svm, name)(gamma=0.5, tol=1e-9).fit(X, Y_BY_ESTIMATOR[name], costs), Y_BY_ESTIMATOR[name], costs
    )[1]
    certificate = svmqp.audit(model, X, Y_BY_ESTIMATOR[name], weights)
    assert (certificate.primal, certificate.dual) == pytest.approx((optimum, optimum), rel=1e-3)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("y", [BINARY_LABELS, MULTICLASS_LABELS], ids=["two", "three"])
@pytest.mark.parametrize("class_weight", [{1: 3}, "balanced"], ids=str)
def test_linear_svc_primal_matches_independent_objective(loss, y, class_weight):
    options = {"loss": loss, "C": 0.5, "intercept_scaling": 2, "class_weight": class_weight, "dual": True}
    stopped = svm.LinearSVC(max_iter=3, random_state=0, **options).fit(X, y, WEIGHTS)
    certificate = svmqp.audit(stopped, X, y, WEIGHTS)
    factors = compute_class_weight(class_weight, classes=stopped.classes_, y=y, sample_weight=WEIGHTS)[y.astype(int)]
    for k, each in enumerate([certificate] if y is BINARY_LABELS else certificate.pairs.values()):
        is_own = y == k + (y is BINARY_LABELS)
        w = stopped.coef_[k]
        b = stopped.intercept_[k]
        losses = np.maximum(1 - np.where(is_own, 1, -1) * (X @ w + b), 0) ** (1 + (loss != "hinge"))
        costs = 0.5 * WEIGHTS * np.where(is_own | (y is BINARY_LABELS), factors, 1)
        assert each.primal == pytest.approx((w @ w + (b / 2) ** 2) / 2 + costs @ losses)
    assert certificate.gap > 1e-2
    converged = svm.LinearSVC(tol=1e-9, max_iter=10**6, random_state=0, **options).fit(X, y, WEIGHTS)
    assert svmqp.audit(converged, X, y, WEIGHTS).gap < 1e-6
    ours = svmqp.LinearSVC(**options).fit(X, y, WEIGHTS)
    assert svmqp.audit(ours, X, y).gap == pytest.approx(ours.certificate_.gap, abs=1e-9)


@pytest.mark.parametrize(
    "create_estimator", [svm.LinearSVC, svmqp.LinearSVC, lambda: svm.SVC(kernel="linear", tol=1e-8)]
)
def test_empty_sparse_column_does_not_change_the_primal(create_estimator):
    rows = sp.csr_matrix(np.insert(X, 1, 0, axis=1))
    model = create_estimator().fit(rows, BINARY_LABELS)
    assert svmqp.audit(model, rows, BINARY_LABELS).primal == pytest.approx(
        svmqp.audit(create_estimator().fit(X, BINARY_LABELS), X, BINARY_LABELS).primal, 1e-4
    )


def test_weight_on_an_empty_column_counts_in_the_primal():
    rows = sp.csr_matrix(np.insert(X, 1, 0, axis=1))
    model = svm.LinearSVC().fit(rows, BINARY_LABELS)
    before = svmqp.audit(model, rows, BINARY_LABELS).primal
    model.coef_[0, 1] = 2
    assert svmqp.audit(model, rows, BINARY_LABELS).primal == pytest.approx(before + 2**2 / 2)


def test_linear_svr_bounds_match_independent_objective():
    model = svm.LinearSVR(epsilon=0.2, tol=1e-9, max_iter=10**6, random_state=0).fit(X - 4, TARGETS)
    w = np.append(model.coef_, model.intercept_)
    errors = np.abs(TARGETS - model.predict(X - 4))
    certificate = svmqp.audit(model, X - 4, TARGETS)
    assert (certificate.primal, certificate.dual) == pytest.approx([w @ w / 2 + np.maximum(errors - 0.2, 0).sum()] * 2)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("kind", [*KINDS, "hard"])
def test_audit_agrees_with_solve_on_repeated_rows(kind, kernel):
    repeats = np.random.default_rng(0).integers(len(X), size=3000)
    task = "hard" if kind == "hard" else KINDS[kind].task
    y = {"hard": MULTICLASS_LABELS == 0, "classification": MULTICLASS_LABELS == 2, "regression": TARGETS}.get(task)
    rows = X[repeats]
    y = None if y is None else y[repeats]
    weights = np.resize(WEIGHTS, 3000)
    options = {"C": math.inf} if kind == "hard" else {"kind": kind}
    solution = svmqp.solve(svmqp.Problem(rows, y, kernel=kernel, sample_weight=weights, **options))
    ours = solution.certificate
    audited = svmqp.audit(solution, rows, y)
    assert (audited.primal, audited.dual) == pytest.approx((ours.primal, ours.dual), rel=1e-9)
    assert audited.gap <= 1e-6
    assert not audited.notes


def test_infeasible_multiplier_is_reported_first_with_its_row_number():
    model = svm.SVC(tol=1e-9).fit(X, MULTICLASS_LABELS)
    model.dual_coef_[0, -1] = -1.5  # of the last vector, in the pair (0, 2)
    expected = f"For 0 against 2: The multipliers are not feasible: in row {model.support_[-1] + 1}, α = 1.5 is beyond"
    assert str(svmqp.audit(model, X, MULTICLASS_LABELS)).startswith(expected)


def test_scaled_hard_margin_model_gets_a_note():
    model = svmqp.solve(svmqp.Problem([[0], [2]], [0, 1], C=math.inf)).model
    certificate = svmqp.audit(replace(model, w=model.w / 2, b=model.b / 2), [[0], [2]], [0, 1])
    assert str(certificate).startswith("The model's least y f(x) is 0.5")


@pytest.mark.parametrize("fitted", [svm.SVC(tol=1e-7), svm.SVR(tol=1e-7)], ids=repr)
@pytest.mark.parametrize(("trained", "audited"), [(np.float32, np.float64), (np.float64, np.float32)])
def test_float32_rounding_is_not_an_error(fitted, trained, audited):
    rows = X + 30
    far = X + 2000
    pipeline = make_pipeline(StandardScaler(), fitted).fit(far.astype(trained), MULTICLASS_LABELS)
    assert svmqp.audit(pipeline, far.astype(audited), MULTICLASS_LABELS).gap < 1e-3  # these rows keep only four digits
    with pytest.raises(svmqp.InputError, match="not among the rows"):
        svmqp.audit(pipeline, far + 0.01, MULTICLASS_LABELS)
    assert (
        svmqp.audit(
            fitted.fit(rows.astype(trained), MULTICLASS_LABELS), rows[::-1].astype(audited), MULTICLASS_LABELS[::-1]
        ).gap
        < 1e-4
    )


@dataclass(frozen=True)
class Median(svmqp.Kind):
    name = "elsewhere:Median"
    task = "regression"

    def variables(self, y, costs):
        return [svmqp.Variable(y, -costs, costs)]


def test_custom_kind_is_never_imported_from_a_file(tmp_path):
    solution = svmqp.solve(svmqp.Problem(X, TARGETS, kind=Median()))
    svmqp.save_model(solution, path := tmp_path / "model")
    assert max(svmqp.audit(solution, X, TARGETS).gap, svmqp.audit(path, X, TARGETS, kind=Median).gap) <= 1e-6
    with pytest.raises(svmqp.InputError, match="pass it to audit as kind="):
        svmqp.audit(path, X, TARGETS)
