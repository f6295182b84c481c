"""Which method `auto` gives each sort of linear problem. That method must then certify it alone."""

import math

import numpy as np
import pytest
import scipy.sparse as sp

import svmqp
from svmqp.testing import make_overlapping_classes


def generate_text(rows, words=2000, row_nnz=10):
    X = sp.random_array((rows, words), density=row_nnz / words, format="csr", rng=0)
    return X, X @ np.random.default_rng(0).normal(size=words) > 0


EXPECTED_METHODS = {
    "few features": (make_overlapping_classes(500, 10), {}, "newton"),
    "a hard margin": (make_overlapping_classes(500, 10, apart=5), {"C": math.inf}, "interior"),
    "few rows": (make_overlapping_classes(200, 150), {}, "smo"),
    "few support vectors": (make_overlapping_classes(1500, 150, apart=5), {}, "smo"),
    "too many free variables for a ridge": (make_overlapping_classes(280, 150), {"kind": "squared-svc"}, "newton"),
    "many support vectors": (make_overlapping_classes(1500, 150), {}, "newton"),
    "more targets than features": (make_overlapping_classes(250, 150), {"kind": "svr"}, "newton"),
    "a total that needs many rows": (
        make_overlapping_classes(1000, 110),
        {"kind": "nu-svr", "C": 1e3, "nu": 0.2},
        "newton",
    ),
    "many support vectors and a moderate C": (make_overlapping_classes(700, 150), {"C": 0.01}, "smo"),
    "a small C": (make_overlapping_classes(1500, 150), {"C": 1e-3}, "coordinate"),
    "text": (generate_text(1000), {}, "coordinate"),
    "much text, with a ridge": (generate_text(5000), {"kind": "squared-svc"}, "coordinate"),
    "many sparse rows, with a ridge": (generate_text(5000, 500), {"kind": "squared-svc"}, "newton"),
    "many long sparse rows, with a ridge": (
        generate_text(5000, 500, 100),
        {"kind": "squared-svc", "C": 0.01},
        "coordinate",
    ),
}


@pytest.mark.parametrize("name", EXPECTED_METHODS)
def test_auto_selects_method_by_shape_and_support_count(name):
    data, options, method = EXPECTED_METHODS[name]
    solution = svmqp.solve(svmqp.Problem(*data, **options))
    assert (solution.status, solution.method) == ("optimal", method)


def test_newton_needs_less_work_from_the_passes_that_selected_it():
    problem = svmqp.Problem(*make_overlapping_classes(3000, 150, apart=2), C=0.1, kind="squared-svc")
    warm, cold = svmqp.solve(problem), svmqp.solve(problem, "newton")
    assert warm.method == "newton"
    assert warm.counters["newton_steps"] < cold.counters["newton_steps"]
    assert warm.w == pytest.approx(cold.w, abs=1e-4)


def test_auto_tries_no_further_method_once_rounding_limits_the_gap():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 2))
    solution = svmqp.solve(svmqp.Problem(X, rng.integers(2, size=len(X)), kernel=svmqp.RBF(0.3), kind="nu-svc", nu=0.2))
    assert solution.status == "inaccurate"
    certificate = solution.certificate
    assert certificate.primal - certificate.dual <= 2 * certificate.rounding
    assert solution.methods == ("smo",)
