"""The model and its parts, against sums that are written out here."""

import pickle
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.datasets import make_blobs
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.multiclass import OneVsRestClassifier

import svmqp
from svmqp.models import multiclass
from svmqp.models.builder import build_model
from svmqp.models.multiclass import Scheme
from svmqp.problems.kinds import Kind, Variable
from svmqp.solving.multiclass import build_training_set, train_model
from svmqp.utils.arrays import to_dense

KERNELS = {"linear": svmqp.Linear(), "rbf": svmqp.RBF(0.3), "poly": svmqp.Polynomial(3, 0.3, 1.0)}


def generate_hashed_data(rows, classes, words=20):
    columns = np.random.default_rng(0).integers(2**20, size=(rows, words))
    X = sp.csr_matrix((np.ones(columns.size), (np.arange(rows).repeat(words), columns.ravel())), (rows, 2**20))
    return X, np.arange(rows) % classes


@pytest.mark.parametrize("kernel", [*KERNELS, "precomputed"])
@pytest.mark.parametrize("problems", [1, 400])
@pytest.mark.parametrize("convert", [to_dense, sp.csr_array])
def test_values_are_the_sum_over_support_vectors(kernel, problems, convert):
    X, new = (sp.random_array((rows, 40), density=0.1, rng=rows, format="csr") for rows in (70, 1500))
    coef, beta = (sp.random_array((problems, 70), density=0.2, rng=seed, format="csr") for seed in (0, 1))
    b = np.arange(problems) / 10
    metric = kernel.replace("precomputed", "rbf")
    K = pairwise_kernels(new, X, metric, filter_params=True, gamma=0.3, degree=3, coef0=1)
    if kernel == "precomputed":
        X = np.eye(70)
        new = K
    model = build_model(convert(X), KERNELS.get(kernel, svmqp.Precomputed()), coef, beta, b)
    assert_array_equal(model.support, np.union1d(coef.indices, beta.indices))
    assert_array_equal(to_dense(model.beta), to_dense(beta)[:, model.support])
    for rows in (1, 7, 1500):
        assert_allclose(model.compute_decision_values(convert(new[:rows])), (K @ coef.T + b)[:rows], atol=1e-11)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("problems", [1, 3])
def test_values_include_columns_that_no_support_vector_uses(kernel, problems):
    X = generate_hashed_data(30, 2, words=3)[0]
    new = X[:10] + X[20:] / 2
    coef = sp.csr_array(np.ones((problems, 1)) * (np.arange(30) < 15))
    K = pairwise_kernels(new, X, kernel, filter_params=True, gamma=0.3, degree=3, coef0=1)
    model = build_model(X, KERNELS[kernel], coef, coef, np.zeros(problems))
    assert_allclose(model.compute_decision_values(new), K @ coef.T)


@pytest.mark.parametrize("density", [0.01, 0.5])
@pytest.mark.parametrize("convert", [to_dense, sp.csr_array])
def test_sparse_and_dense_w_give_the_same_values(density, convert):
    X, w = (sp.random_array((rows, 300), density=density, rng=rows, format="csr") for rows in (50, 4))
    empty = sp.csr_array((4, 50))
    model = build_model(X, svmqp.Linear(), empty, empty, np.ones(4), w)
    assert sp.issparse(model.w) == (density < 0.1)
    assert_allclose(model.compute_decision_values(convert(X)), to_dense(X @ w.T) + 1)


def test_votes_and_libsvm_coef_match_explicit_loops():
    random = np.random.default_rng(0)
    counts = np.array([2, 0, 3, 1, 4])
    values = random.integers(-1, 2, (10, 50)).astype(float)
    table = random.normal(size=(4, 10))
    wins = np.zeros((5, 50))
    codes = np.repeat(np.arange(5), counts)
    coef = np.zeros((10, 10))
    for pair, (first, second) in enumerate(combinations(range(5), 2)):
        wins[np.where(values[pair] >= 0, second, first), np.arange(50)] += 1
        coef[pair] = table[second - 1] * (codes == first) + table[first] * (codes == second)
    assert_array_equal(multiclass.count_votes(values, 5, zero_is_positive=True), wins)
    assert_array_equal(to_dense(multiclass.from_libsvm_coef(table, counts)), coef)
    assert_array_equal(multiclass.to_libsvm_coef(sp.csr_array(coef), counts), table)


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ({"task": "regression"}, [-2, 0, 2]),
        ({"task": "novelty"}, [-1, -1, 1]),
        ({"classes": np.array(["no", "yes"])}, ["no", "no", "yes"]),
        ({"classes": np.array(["no", "yes"]), "zero_is_positive": True}, ["no", "yes", "yes"]),
    ],
)
def test_prediction_depends_on_task_and_tie_rule(description, expected):
    coef = sp.csr_array([[1.0, -1.0]])
    model = build_model(np.array([[1.0], [-1.0]]), svmqp.Linear(), coef, coef, np.zeros(1), **description)
    assert model.predict([[-1], [0], [1]]).tolist() == expected


@pytest.mark.parametrize(("estimator", "classes"), [(svmqp.SVC(kernel="linear"), 12), (svmqp.LinearSVC(), 5)], ids=str)
def test_model_size_is_proportional_to_nonzeros(estimator, classes, tmp_path):
    X, y = generate_hashed_data(120, classes)
    estimator.fit(X, y).predict(X[:1])
    svmqp.save_model(estimator.model_, tmp_path / "model")
    assert max(len(pickle.dumps(estimator)), (tmp_path / "model").stat().st_size) < 8 * 12 * X.nnz
    assert estimator.certificate_.gap <= 1e-6
    assert_array_equal(svmqp.load_model(tmp_path / "model").predict(X), y)


@pytest.mark.parametrize("offset", [0, 1e7], ids=["without w", "with w, since the kernel's values cancel"])
def test_wide_multiclass_linear_model_matches_scikit_learn(offset):
    X, y = make_blobs(40, 200, centers=20, cluster_std=20, random_state=0)
    actual = svmqp.SVC(kernel="linear", decision_function_shape="ovo").fit(X + offset, y)
    reference = svm.SVC(kernel="linear", decision_function_shape="ovo", tol=1e-9).fit(X, y)
    assert (actual.model_.w is None) == (offset == 0)
    assert_allclose(actual.decision_function(X + offset), reference.decision_function(X), atol=5e-3)
    assert_allclose(actual.coef_, reference.coef_, atol=1e-5)
    assert svmqp.audit(actual, X + offset, y).gap < 2e-6


def test_each_pair_has_its_rows_of_nonzero_weight():
    random = np.random.default_rng(0)
    y = random.integers(6, size=80)
    weights = random.integers(3, size=80)
    training = build_training_set(np.eye(80), y, sample_weight=weights * (y != 2))
    expected = [pair for pair in combinations(range(6), 2) if 2 not in pair]
    assert [tuple(each) for each in training.pair_labels] == expected
    for part, pair in enumerate(expected):
        problem, rows = training.build_subproblem(part)
        assert sorted(rows) == np.flatnonzero(np.isin(y, pair) & (weights > 0)).tolist()
        assert_array_equal(problem.X.argmax(axis=1), rows)
        assert_array_equal(problem.y > 0, y[rows] == pair[1])
        assert_array_equal(problem.weights, weights[rows])


def test_precomputed_kernel_is_not_copied():
    K = np.eye(6)
    assert np.shares_memory(
        svmqp.SVC(kernel="precomputed").build_training_set(K, [0, 1] * 3).build_subproblem(0)[0].X, K
    )


def test_train_model_matches_scikit_learn():
    X, codes = make_blobs(90, centers=4, cluster_std=3, random_state=0)
    y = np.array(list("dcba"))[codes % 3]
    model = train_model(build_training_set(X, y, C=2, kernel="rbf", class_weight="balanced"), tol=1e-10, time_limit=600)
    reference = svm.SVC(C=2, class_weight="balanced", tol=1e-9).fit(X, y)
    assert_allclose(model.decision_function(X), reference.decision_function(X), atol=1e-3)
    assert list(model.certificate.pairs) == list(combinations("bcd", 2))
    assert model.certificate.gap == max(each.gap for each in model.certificate.pairs.values())


def test_every_pair_has_a_model_and_its_true_gap_after_timeout():
    X, y = make_blobs(3000, 20, centers=3, cluster_std=20, random_state=0)
    model = train_model(build_training_set(X, y, C=100, kernel="rbf"), time_limit=1e-9)
    assert len(model.certificate.pairs) == 3
    assert model.certificate.gap == pytest.approx(svmqp.audit(model, X, y).gap)


def test_user_defined_kind_is_saved_without_its_code(tmp_path):
    @dataclass(frozen=True)
    class Quantile(Kind):
        tau: float = 0.5
        name = "quantile"
        task = "regression"

        def variables(self, y, costs):
            return [Variable(y, 0, self.tau * costs), Variable(y, (self.tau - 1) * costs, 0)]

    y = np.arange(101.0)  # with equal rows, f is the quantile of y
    svmqp.save_model(train_model(build_training_set(np.ones((101, 1)), y, kind=Quantile(0.9))), tmp_path / "model")
    model = svmqp.load_model(tmp_path / "model")
    assert (model.kind, model.parameters, model.task) == ("quantile", {"tau": 0.9}, "regression")
    assert_allclose(model.predict([[1]]), [90], atol=1e-3)


def test_one_vs_rest_rbf_matches_scikit_learn():
    X, y = make_blobs(90, centers=3, cluster_std=3, random_state=0)
    model = train_model(replace(build_training_set(X, y, kernel="rbf"), own_class_weights=np.ones(3)), tol=1e-10)
    reference = OneVsRestClassifier(svm.SVC(tol=1e-9)).fit(X, y)
    assert model.scheme == Scheme.ONE_VS_REST
    assert_allclose(model.decision_function(X), reference.decision_function(X), atol=1e-3)
    assert "against the rest" in str(model.certificate)
