"""Exported QPs, solved by PIQP alone and compared with scikit-learn's SVC."""

from functools import partial

import numpy as np
import piqp
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import loadmat
from sklearn import svm
from sklearn.datasets import load_iris

import svmqp
from svmqp.utils.arrays import to_dense

X, Y = (part[50::2] for part in load_iris(return_X_y=True))
WEIGHTS = np.resize([0, 1, 2.5], len(Y))


def solve_with_piqp(qp):
    P, A, G = (np.asfortranarray(to_dense(qp[name])) for name in "PAG")
    solver = piqp.DenseSolver()
    solver.setup(P, qp["q"], A, qp["b"], G, None, qp["h"], qp["lb"], qp["ub"])
    assert solver.solve() == piqp.PIQP_SOLVED
    return np.array(solver.result.x), solver.result.info.primal_obj


def test_matrices_match_hand_calculation():
    problem = svmqp.Problem([[100, 0], [102, 0], [102, 0]], ["no", "yes", "yes"], C=2, sample_weight=[1, 1, 3])
    primal = svmqp.export_qp(problem, form="primal")
    dual = svmqp.export_qp(problem)
    assert_array_equal(to_dense(primal["P"]), np.diag([1, 1, 0, 0, 0, 0]))
    assert_array_equal(primal["q"], [0, 0, 0, 2, 2, 6])
    assert_array_equal(to_dense(primal["G"]), [[100, 0, 1, -1, 0, 0], [-102, 0, -1, 0, -1, 0], [-102, 0, -1, 0, 0, -1]])
    assert_array_equal(dual["P"], np.outer([-100, 102, 102], [-100, 102, 102]))
    assert_array_equal(dual["A"], [[-1, 1, 1]])
    assert_array_equal(dual["ub"], [2, 2, 6])


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_both_forms_have_libsvm_optimum(kernel):
    reference = svm.SVC(kernel=kernel, gamma=0.5, C=2, tol=1e-10).fit(X, Y, WEIGHTS)
    coef = reference.dual_coef_[0]
    squared_norm = coef @ (reference.decision_function(reference.support_vectors_) - reference.intercept_)
    problem = svmqp.Problem(X, Y, 2, svmqp.RBF(0.5) if kernel == "rbf" else kernel, WEIGHTS)
    optima = solve_with_piqp(svmqp.export_qp(problem, form="primal"))[1], -solve_with_piqp(svmqp.export_qp(problem))[1]
    assert_allclose(optima, np.abs(coef).sum() - squared_norm / 2, rtol=1e-6)


def test_a_hard_margin_ignores_a_row_of_weight_zero():
    problem = svmqp.Problem([[0], [2], [5]], [0, 1, 0], C=np.inf, sample_weight=[1, 1, 0])
    assert_allclose(solve_with_piqp(svmqp.export_qp(problem, form="primal"))[0], [1, -1], atol=1e-6)
    assert_allclose(solve_with_piqp(svmqp.export_qp(problem))[0], [0.5, 0.5, 0], atol=1e-6)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("kind", ["nu-svc", "svr", "nu-svr", "one-class"])
def test_variable_order_matches_documentation(kind, kernel):
    rows = X[:, :3] - 4
    n = len(Y)
    weights = WEIGHTS + 0.5
    y = {"nu-svc": Y, "one-class": None}.get(kind, X[:, 3])
    estimator_class = {"nu-svc": svm.NuSVC, "svr": svm.SVR, "nu-svr": svm.NuSVR, "one-class": svm.OneClassSVM}[kind]
    reference = estimator_class(kernel=kernel, gamma=0.5, tol=1e-10).fit(rows, y, weights)
    problem = svmqp.Problem(rows, y, None, svmqp.RBF(0.5) if kernel == "rbf" else kernel, weights, kind=kind)
    (x, primal), (alpha, dual) = (solve_with_piqp(svmqp.export_qp(problem, form=form)) for form in ("primal", "dual"))
    assert primal == pytest.approx(-dual, rel=1e-6)

    beta = alpha[::2] - alpha[1::2] if kind.endswith("svr") else alpha * problem.y
    *w, first, second = x[: len(x) - len(alpha)]
    b, rho = ((first + second) / 2, 1) if kind.startswith("nu") else (second, 1)
    rho = (second - first) / 2 if kind == "nu-svc" else rho
    expected = reference.predict(rows) if kind.endswith("svr") else reference.decision_function(rows)
    assert_allclose((problem.kernel(rows, rows) @ beta + b) / rho, expected, atol=2e-3)
    if kernel == "linear":
        assert_allclose([*w, first][:3], rho * reference.coef_[0], atol=1e-3)
    assert len(alpha) == n * (1 + kind.endswith("svr"))


def test_squared_hinge_without_intercept_matches_liblinear():
    reference = svm.LinearSVC(fit_intercept=False, tol=1e-10).fit(X, Y, WEIGHTS)
    problem = svmqp.Problem(X, Y, sample_weight=WEIGHTS, kind="squared-svc", intercept=False)
    (x, primal), (alpha, dual) = (solve_with_piqp(svmqp.export_qp(problem, form=form)) for form in ("primal", "dual"))
    assert_allclose([x[:4], X.T @ (alpha * problem.y)], [reference.coef_[0]] * 2, atol=1e-4)
    assert_allclose(x[4:], np.maximum(1 - problem.y * reference.decision_function(X), 0) * (WEIGHTS > 0), atol=1e-3)
    assert primal == pytest.approx(-dual, rel=1e-6)


def test_command_accepts_kind(run):
    np.savez("data.npz", X=X[:, :3], y=X[:, 3])
    assert run("export data.npz qp.npz --as dual --kind svr --epsilon 0.25").status == 0
    assert_allclose(np.load("qp.npz")["q"], np.c_[0.25 - X[:, 3], 0.25 + X[:, 3]].ravel())


def load_npz(path):
    stored = dict(np.load(path))
    for name in {"P", "G"} - set(stored):
        columns = tuple(stored[f"{name}_{part}"] for part in ("data", "indices", "indptr"))
        stored[name] = sp.csc_array(columns, stored[f"{name}_shape"])
    return stored


@pytest.mark.parametrize("name", ["qp.npz", "qp.mat"])
def test_linear_primal_file_size_is_linear_in_data(tmp_path, name):
    rows = np.random.default_rng(0).normal(size=(200_000, 2))
    svmqp.export_qp(svmqp.Problem(rows, rows[:, 0] > 0), tmp_path / name, "primal")
    assert (tmp_path / name).stat().st_size < 10 * rows.nbytes


@pytest.mark.parametrize("form", ["primal", "dual"])
def test_command_writes_matrices(run, form):
    np.savez("data.npz", X=X, y=Y)
    for name, load in (("qp.npz", load_npz), ("qp.mat", partial(loadmat, spmatrix=False))):
        assert run(f"export data.npz {name} --as {form} --C 3").status == 0
        stored = load(name)
        for key, matrix in svmqp.export_qp(svmqp.Problem(X, Y, 3), form=form).items():
            assert_array_equal(to_dense(stored[key]).ravel(), to_dense(matrix).ravel())
    assert run(f"export data.npz data.npz --as {form} --overwrite").status == 2


@pytest.mark.parametrize("form", ["primal", "dual"])
@pytest.mark.parametrize(("kind", "C"), [("svc", 2), ("svc", np.inf), ("squared-svc", 2), ("nu-svr", 2)])
def test_highs_reads_the_exact_matrices_from_mps(tmp_path, kind, C, form):
    import highspy
    import scipy.sparse as sp

    problem = svmqp.Problem(X, X[:, 0] if kind == "nu-svr" else Y, C, sample_weight=WEIGHTS, kind=kind)
    expected = svmqp.export_qp(problem, tmp_path / "qp.mps", form)
    reader = highspy.Highs()
    assert reader.readModel(str(tmp_path / "qp.mps")) == highspy.HighsStatus.kOk
    model = reader.getModel()
    lp = model.lp_
    hessian = model.hessian_
    P = sp.csc_array((hessian.value_, hessian.index_, hessian.start_), (lp.num_col_, lp.num_col_))
    rows = sp.csc_array((lp.a_matrix_.value_, lp.a_matrix_.index_, lp.a_matrix_.start_), (lp.num_row_, lp.num_col_))
    assert_array_equal(np.tril(P.toarray()), np.tril(sp.csc_array(expected["P"]).toarray()))
    assert_array_equal(rows.toarray(), np.vstack([expected["A"], -sp.csc_array(expected["G"]).toarray()]))
    assert_array_equal([lp.col_cost_, lp.col_lower_, lp.col_upper_], [expected[key] for key in ("q", "lb", "ub")])
    assert_array_equal(lp.row_lower_, np.append(expected["b"], -expected["h"]))
    assert_array_equal(lp.row_upper_, np.append(expected["b"], np.full(len(expected["h"]), np.inf)))


def test_mps_export_without_form_is_refused(run):
    outcome = run("export moons qp.mps")
    assert outcome.status == 2
    assert "add --as primal or --as dual" in outcome.err
