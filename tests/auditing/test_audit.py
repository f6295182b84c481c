"""Audits of fitted estimators, against objectives that are computed here from scikit-learn's own outputs."""

from itertools import combinations

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn import svm
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.decomposition import PCA
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import svmqp
from svmqp.utils.arrays import to_dense

X, Y = load_iris(return_X_y=True)
WEIGHTS = np.random.default_rng(0).uniform(0.2, 3, len(Y))


def compute_objectives(model, X, y, weights=1.0):
    """The primal and the dual of a two-class SVC."""
    values = model.decision_function(X)
    coef = to_dense(model.dual_coef_)[0]
    at_support = model.decision_function(model.support_vectors_) if model.support_vectors_.size else None
    squared_norm = coef @ ((values[model.support_] if at_support is None else at_support) - model.intercept_)
    positive = y == model.classes_[1]
    costs = model.C * weights * model.class_weight_[positive.astype(int)]
    return squared_norm / 2 + costs @ np.maximum(1 - np.where(positive, values, -values), 0), np.abs(
        coef
    ).sum() - squared_norm / 2


def approximate_bounds(certificate):
    return pytest.approx((certificate.primal, certificate.dual), rel=1e-8)


@pytest.mark.parametrize("kernel", ["linear", "rbf", "poly", laplacian_kernel])
@pytest.mark.parametrize("to_matrix", [np.asarray, sp.csr_matrix])
def test_loose_fit_bounds_match_independent_objectives(kernel, to_matrix):
    model = svm.SVC(kernel=kernel, C=3, tol=0.5).fit(to_matrix(X), Y == 1)
    certificate = svmqp.audit(model, to_matrix(X), Y == 1)
    assert compute_objectives(model, to_matrix(X), Y == 1) == approximate_bounds(certificate)
    assert certificate.gap > 1e-4


def test_precomputed_kernel_bounds_match_independent_objectives():
    model = svm.SVC(kernel="precomputed", tol=0.1).fit(rbf_kernel(X), Y == 1)
    assert compute_objectives(model, rbf_kernel(X), Y == 1) == approximate_bounds(
        svmqp.audit(model, rbf_kernel(X), Y == 1)
    )


@pytest.mark.parametrize("weights", [WEIGHTS, WEIGHTS * (np.arange(150) % 4 > 0)], ids=["positive", "some zero"])
def test_weighted_bounds_match_independent_objectives(weights):
    model = svm.SVC(class_weight="balanced", tol=1e-8).fit(X, Y == 1, weights)
    certificate = svmqp.audit(model, X, Y == 1, weights)
    assert compute_objectives(model, X, Y == 1, weights) == approximate_bounds(certificate)
    assert certificate.gap < 1e-5 < 1e-2 < svmqp.audit(model, X, Y == 1).gap


def test_multiclass_pairs_match_binary_optima():
    labels = np.array(["c", "a", "b"])[Y]
    certificate = svmqp.audit(svm.SVC(gamma=0.2, tol=1e-9).fit(X, labels), X, labels)
    assert list(certificate.pairs) == list(combinations("abc", 2))
    for pair, each in certificate.pairs.items():
        rows = np.isin(labels, pair)
        optimum = compute_objectives(svm.SVC(gamma=0.2, tol=1e-9).fit(X[rows], labels[rows]), X[rows], labels[rows])[1]
        assert (each.primal, each.dual) == pytest.approx((optimum, optimum), rel=1e-5)


def test_multiclass_gap_is_that_of_the_worst_pair():
    model = svm.SVC(tol=1e-9).fit(X, Y)
    model.intercept_[1] += 0.5
    certificate = svmqp.audit(model, X, Y)
    assert certificate.worst_pair == (0, 2)
    assert certificate.gap == certificate.pairs[0, 2].gap > 0.1 > 1e-5 > certificate.pairs[0, 1].gap
    assert certificate.kkt["slack_complementary"] == certificate.pairs[0, 2].kkt["slack_complementary"] > 0.1


def test_search_over_pipeline_is_audited_on_reordered_data_frame():
    frame, y = load_breast_cancer(return_X_y=True, as_frame=True)
    search = GridSearchCV(make_pipeline(StandardScaler(), PCA(5), svm.SVC()), {"svc__C": [1, 2]}, cv=2).fit(frame, y)
    best = search.best_estimator_
    expected = compute_objectives(best[-1], best[:-1].transform(frame), y.to_numpy())
    assert expected == approximate_bounds(svmqp.audit(search, frame[frame.columns[::-1]], y))


def test_rows_may_be_shuffled_and_repeated():
    rows = np.tile(X, (2, 1))
    y = np.tile(Y == 1, 2)
    model = svm.SVC().fit(rows, y)
    order = np.random.default_rng(0).permutation(300)
    assert compute_objectives(model, rows, y) == approximate_bounds(svmqp.audit(model, rows[order], y[order]))


@pytest.mark.parametrize("precision", [np.float64, np.float32])
def test_intelex_bounds_match_the_libsvm_optimum(precision):
    intelex = pytest.importorskip("sklearnex.svm")
    model = intelex.SVC(gamma=0.2, tol=1e-5, class_weight={1: 2}).fit(X.astype(precision), Y, WEIGHTS)
    reference = svm.SVC(gamma=0.2, tol=1e-9, class_weight={1: 2}).fit(X[50:], Y[50:], WEIGHTS[50:])
    optimum = compute_objectives(reference, X[50:], Y[50:], WEIGHTS[50:])[1]
    certificate = svmqp.audit(model, X, Y, WEIGHTS)
    assert certificate.pairs[1, 2].dual == pytest.approx(optimum, rel=1e-4)
    assert certificate.gap < 1e-2


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("to_matrix", [np.asarray, sp.csr_matrix])
def test_intelex_model_with_interleaved_classes_and_empty_column_matches_libsvm(kernel, to_matrix, tmp_path):
    intelex = pytest.importorskip("sklearnex.svm")
    rows = to_matrix(np.c_[X, np.zeros(len(X))])
    labels = Y == 1
    certificate = svmqp.audit(model := intelex.SVC(kernel=kernel, C=3, tol=1e-6).fit(rows, labels), rows, labels)
    reference = svm.SVC(kernel=kernel, C=3, tol=1e-9).fit(rows, labels)
    assert compute_objectives(reference, rows, labels) == pytest.approx(
        (certificate.primal, certificate.dual), rel=1e-4
    )
    svmqp.save_model(model, tmp_path / "model.svmqp")
    assert svmqp.load_model(tmp_path / "model.svmqp").predict(rows).tolist() == reference.predict(rows).tolist()


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_svmqp_models_store_their_weights(kernel):
    model = svmqp.SVC(kernel=kernel, class_weight={1: 2}).fit(X, Y, WEIGHTS)
    solution = svmqp.solve(svmqp.Problem(X, Y == 1, kernel=kernel, sample_weight=WEIGHTS, class_weight="balanced"))
    for weights in (None, WEIGHTS):
        pairs = svmqp.audit(model, X, Y, weights).pairs.values()
        assert [each.primal for each in pairs] == pytest.approx([each.primal for each in model.certificates_])
        assert svmqp.audit(solution, X, Y == 1, weights).gap <= 1e-6
    with pytest.raises(svmqp.InputError, match="other sample weights"):
        svmqp.audit(model, X, Y, WEIGHTS[::-1])
    with pytest.raises(svmqp.InputError, match="in the order that they had"):
        svmqp.audit(model, X[::-1], Y[::-1])


@pytest.mark.parametrize(
    ("rows", "labels", "evidence"),
    [
        (X[1:], Y[1:], "it had 150 rows, and here are 149"),
        (X * 1.001, Y, "support vectors are not among the rows"),
        (X, 2 - Y, "support vectors are not among the rows"),
        (X, Y + 1, "it has no class 3"),
    ],
)
def test_mismatched_data_is_rejected_with_evidence(rows, labels, evidence):
    with pytest.raises(svmqp.InputError, match=f"not trained on this data: .*{evidence}"):
        svmqp.audit(svm.SVC().fit(X, Y), rows, labels)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (svm.SVC(), "not been fitted"),
        (svm.SVC(kernel="sigmoid").fit(X, Y), "not positive semi-definite"),
        (svm.LinearSVC(penalty="l1", tol=1).fit(X, Y), "The L1 penalty"),
        (svm.LinearSVC(multi_class="crammer_singer", tol=9).fit(X, Y), "Crammer-Singer"),
        (GridSearchCV(svm.SVC(), {"C": [1]}, cv=2, refit=False).fit(X, Y), "refit=True"),
        (PCA(), "not a PCA"),
    ],
)
def test_unsupported_models_are_rejected(model, reason):
    with pytest.raises(svmqp.InputError, match=reason):
        svmqp.audit(model, X, Y)
