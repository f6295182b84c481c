"""Validation, immutability and presolve of `Problem`."""

import math

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.metrics.pairwise import rbf_kernel, sigmoid_kernel
from sklearn.preprocessing import KernelCenterer
from sklearn.svm import SVC

import svmqp
from svmqp.kernels import psd_check
from svmqp.problems.presolve import find_first_equal_rows
from svmqp.testing import make_overlapping_classes

X, y = make_overlapping_classes()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"X": np.where(X[3, 1] == X, np.nan, X)}, "NaN in row 4, column 2"),
        ({"X": sp.csr_array(np.where(X[3, 1] == X, np.inf, X))}, "infinite value in row 4"),
        ({"X": X[:, 0]}, "two dimensions"),
        ({"X": X * 1j}, "complex"),
        ({"X": pd.DataFrame({"size": X[:, 0], "city": "Oslo"})}, "column 'city'"),
        ({"X": X * 1e200}, "overflow"),
        ({"y": y[1:]}, "60 rows but y has 59"),
        ({"y": np.ones(60)}, "only the class 1.0"),
        ({"y": np.arange(60) % 3}, "3 classes.*one against the rest"),
        ({"y": np.where(y > 0, np.nan, 0)}, "NaN"),
        ({"y": ["a", None] * 30}, "missing labels"),
        ({"C": 0}, "C must be a positive number"),
        ({"C": math.nan}, "C must be a positive number"),
        ({"C": "1"}, "C must be a positive number"),
        ({"kernel": "rfb"}, "did you mean 'rbf'"),
        ({"kernel": svmqp.RBF}, "instance"),
        ({"kernel": "precomputed"}, "square"),
        ({"kernel": svmqp.Polynomial(400, 10.0)}, "overflow"),
        ({"kernel": lambda A, B: A @ B.T + A[:, :1]}, "not symmetric"),
        ({"kernel": lambda A, B: 1.0}, "one value for each pair"),
        ({"sample_weight": y}, "negative in row 2"),
        ({"class_weight": {1: 0}}, "class 1.0 has weight zero"),
        ({"class_weight": {"cat": 2}}, "names 'cat'"),
    ],
)
def test_bad_input_names_its_cause(change, cause):
    with pytest.raises(svmqp.InputError, match=cause):
        svmqp.Problem(**{"X": X, "y": y} | change)


def test_problem_is_immutable():
    rows = X.copy()
    problem = svmqp.Problem(rows, y)
    rows[:] = 0
    assert (problem.X == X).all()
    with pytest.raises(AttributeError, match="immutable"):
        problem.C = 2
    with pytest.raises(ValueError, match="read-only"):
        problem.X[0, 0] = 1
    assert (problem.with_C(2).C, problem.C) == (2, 1)


def test_wide_sparse_input_stays_sparse():
    wide = sp.csr_array((np.ones(60), (np.arange(60), np.where(y > 0, 0, 4_999_999))))
    for kernel in ("linear", svmqp.RBF(1.0)):
        solution = svmqp.solve(svmqp.Problem(wide, y, kernel=kernel))
        assert sp.issparse(solution.model.support_vectors)
        assert (solution.predict(wide) == y).all()


def test_data_frame_columns_are_matched_by_name_and_labels_are_restored():
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    labels = pd.Series(np.where(y > 0, "ja", "nein"))
    solution = svmqp.solve(svmqp.Problem(frame, labels))
    assert solution.w[0] < 0  # "nein" sorts last, so it is +1
    assert (solution.predict(frame[["c", "a", "b"]]) == SVC(kernel="linear").fit(X, labels).predict(X)).all()
    with pytest.raises(svmqp.InputError, match=r"lacks columns .*'b'"):
        solution.predict(frame[["a", "c"]])


@pytest.mark.parametrize("class_weight", ["balanced", {1: 3}])
def test_weights_and_gamma_match_scikit_learn(class_weight):
    labels = np.where(np.arange(60) % 3, 0, 1)
    weights = 1.0 + np.arange(60) % 4
    weights = None if class_weight == "balanced" else weights
    solution = svmqp.solve(svmqp.Problem(X, labels, 1, "rbf", weights, class_weight), tol=1e-10)
    reference = SVC(class_weight=class_weight, tol=1e-9).fit(X, labels, sample_weight=weights)
    assert solution.decision_function(X) == pytest.approx(reference.decision_function(X), abs=1e-5)


@pytest.mark.parametrize("backend", ["smo", "primal", "dual"])
def test_precomputed_and_callable_kernels_match_the_built_in_kernel(backend):
    new = X[:7] + 0.3
    weights = np.arange(60) % 5
    expected = SVC(gamma=0.5, tol=1e-9).fit(X, y, sample_weight=weights).decision_function(new)
    with_callable = svmqp.Problem(X, y, kernel=lambda A, B: rbf_kernel(A, B, gamma=0.5), sample_weight=weights)
    given = svmqp.Problem(rbf_kernel(X, gamma=0.5), y, kernel=svmqp.Precomputed(), sample_weight=weights)
    for problem, rows in ((with_callable, new), (given, rbf_kernel(new, X, gamma=0.5))):
        assert svmqp.solve(problem, backend, 1e-9).decision_function(rows) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("backend", ["smo", "primal", "dual"])
@pytest.mark.parametrize("rounded", [lambda K: K.astype(np.float32), lambda K: K.round(6)], ids=["float32", "text"])
def test_rounded_gram_matrix_is_accepted_with_an_assumption(backend, rounded):
    rows = X * math.pi / 3
    solution = svmqp.solve(svmqp.Problem(rounded(rows @ rows.T), y, kernel="precomputed"), backend)
    assert solution.status == "optimal"
    assert "rounding" in solution.certificate.assumptions[0]
    assert solution.certificate.primal == pytest.approx(
        svmqp.solve(svmqp.Problem(rows, y)).certificate.primal, rel=1e-5
    )


def test_large_kernel_is_sampled_with_an_assumption(monkeypatch):
    monkeypatch.setattr(psd_check, "MAX_CHOLESKY_ROWS", 1000)
    rows, labels = make_overlapping_classes(1001, apart=2)
    solution = svmqp.solve(svmqp.Problem(rows, labels, kernel=rbf_kernel))
    assert solution.status == "optimal"
    assert "assumed positive semi-definite" in solution.message
    assert not svmqp.Problem(rows, labels, kernel=sigmoid_kernel).is_convex


@settings(derandomize=True, deadline=None)
@given(rows=arrays(float, (12, 3), elements=st.sampled_from([0.0, -0.0, 1.0, 2.0])), sparse=st.booleans())
def test_equal_rows_are_found(rows, sparse):
    groups = np.arange(12) % 2
    keys = [(*row, kind) for row, kind in zip(rows.tolist(), groups, strict=True)]
    assert find_first_equal_rows(sp.csr_array(rows) if sparse else rows, groups).tolist() == [
        keys.index(key) for key in keys
    ]


def test_postsolve_distributes_multipliers_within_each_rows_cost():
    rows = np.repeat([[-1.0], [1.0]], 10, axis=0)
    labels = np.repeat([-1, 1], 10)
    solution = svmqp.solve(svmqp.Problem(rows, labels, C=0.2), "smo")
    assert solution.alpha == pytest.approx(2 * ([0.2, 0.2, 0.1] + [0] * 7))
    assert (solution.bounded.tolist(), solution.free.tolist()) == ([0, 1, 10, 11], [2, 12])
    assert solution.margin == pytest.approx(1)


@pytest.mark.parametrize("outlier", [1e9, 1e18])
def test_one_long_row_does_not_hide_an_indefinite_kernel(outlier):
    assert not svmqp.Problem([[1, 2, 0], [2, 1, 0], [0, 0, outlier]], [1, -1, 1], kernel="precomputed").is_convex


def test_sparse_index_out_of_range_is_rejected():
    with pytest.raises(svmqp.InputError, match="not a valid sparse matrix"):
        svmqp.Problem(sp.csr_array(([1.0, 1.0], [0, 50], [0, 1, 2]), (2, 50)), [0, 1])


def test_masked_value_counts_as_missing():
    with pytest.raises(svmqp.InputError, match="NaN in row 2"):
        svmqp.Problem(np.ma.masked_equal([[0.0], [9.0]], 9), [0, 1])


def test_overflow_in_prediction_raises_input_error():
    with pytest.raises(svmqp.InputError, match="overflow"):
        svmqp.solve(svmqp.Problem(X, y, kernel="poly")).predict(X * 1e110)


@pytest.mark.parametrize("gamma", [0.001, 0.1 / 30, 1 / 30])
def test_kernel_that_was_centred_in_float32_is_accepted(gamma):
    rows, labels = svmqp.load("wdbc", standardize=True)
    K = KernelCenterer().fit_transform(rbf_kernel(rows.astype(np.float32), gamma=gamma))
    actual, expected = (kind(kernel="precomputed").fit(K, labels).decision_function(K) for kind in (svmqp.SVC, SVC))
    assert actual == pytest.approx(expected, abs=0.01)
