"""Error bounds against exact arithmetic, on structured data whose rounding errors all have the same sign."""

import math
from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse as sp
from referee import Referee, compute_exact_kernel, to_decimal

import svmqp
from svmqp.certificate import certifier
from svmqp.certificate.bounds import Bound, meets_tolerance
from svmqp.certificate.outputs import create_evaluator
from svmqp.certificate.result import NegativeGapError
from svmqp.kernels.functions import CallableKernel
from svmqp.kernels.gram import Gram
from svmqp.kernels.rounding import bound_output_errors
from svmqp.problems.presolve import PresolvedProblem
from svmqp.utils.numba.simd import EXP2_ERROR, EXP2_FLOAT64_COEFFICIENTS
from svmqp.utils.summation import UNIT_ROUNDOFF, compute_compensated_dot

to_fraction = np.vectorize(Fraction, otypes=[object])


@pytest.fixture(autouse=True)
def decimal_precision():
    with localcontext(prec=70, Emin=-(10**17)):
        yield


def sum_exactly(values, power=1):
    distinct, counts = np.unique(values, return_counts=True)
    return sum(Fraction(value) ** power * int(count) for value, count in zip(distinct, counts, strict=True))


@pytest.mark.parametrize("is_sparse", [True, False])
@pytest.mark.parametrize(("block_size", "value", "C"), [(3_200, 255, 10), (20_000, 255, 10_000), (23_000, 1, 1_000)])
def test_bounds_hold_on_long_rows_of_repeated_values(block_size, value, C, is_sparse):
    """Row i equals `value` on its own block of columns. The rows are orthogonal, so the optimum has a closed form."""
    X = sp.csr_array(sp.kron(sp.eye_array(6), np.full((1, block_size), float(value))))
    y = np.resize([1, -1], 6)
    solution = svmqp.solve(svmqp.Problem(X if is_sparse else X.toarray(), y, C=C))
    outputs = [value * sum_exactly(block) + Fraction(solution.b) for block in solution.w.reshape(6, -1)]
    primal = sum_exactly(solution.w, 2) / 2 + C * sum(np.maximum(1 - y.astype(object) * outputs, 0))
    assert solution.status == "optimal"
    assert solution.certificate.dual <= Fraction(6, 2 * block_size * value**2)
    assert primal <= solution.certificate.primal


@pytest.mark.parametrize("C", [0.3, 0.1, 1 / 3])
def test_bounds_hold_on_many_equal_loss_terms(C):
    """Each x occurs once with each label, so w = 0 is optimal and each row costs C."""
    row_count = 50_000
    X = (np.arange(row_count) // 2 / row_count)[:, None]
    y = np.arange(row_count) % 2
    certificate = svmqp.certify(svmqp.Problem(X, y, C=C), alpha=np.full(row_count, C), w=[0.0], b=0.0)
    assert certificate.dual <= row_count * Fraction(C) <= certificate.primal
    assert 0 <= certificate.gap < 1e-13


def make_distinct_rows(name):
    steps = np.arange(1, 6)[:, None]
    return {
        "short": 0.1 * steps * np.ones(3),
        "strip": 0.1 + 0.01 * steps * np.ones(96),
        "long": (0.1 + 0.01 * steps) * np.ones(1500) / 10,
        "sparse": np.kron(np.eye(5, 10) + 0.3 * np.eye(5, 10, 1), np.full(150, 0.1)),
        "offset": 1e9 + 0.1 * steps * np.ones(4),
        "far": np.where(steps > 3, 1e4, 0) + 0.01 * steps * np.ones(120),
    }[name]


KERNELS = {
    "linear": svmqp.Linear(),
    "rbf": svmqp.RBF(0.7),
    "wide rbf": svmqp.RBF(1e-9),
    "poly": svmqp.Polynomial(3, 0.3, 0.1),
}


@pytest.mark.parametrize("rows", ["short", "strip", "long", "sparse", "offset", "far"])
@pytest.mark.parametrize("name", KERNELS)
def test_matvec_errors_hold_on_repeated_rows(name, rows):
    distinct = make_distinct_rows(rows)
    row_index = np.sort(np.arange(1000 if distinct.shape[1] < 200 else 300) % 5)
    gram = Gram(KERNELS[name], distinct[row_index], is_balanced="rbf" in name)
    K = compute_exact_kernel(KERNELS[name], distinct)
    for coef in (np.full(len(gram), 0.1), 0.1 * (np.arange(len(gram)) % 3 == 0)):
        expected = (K @ (to_decimal(np.bincount(row_index, coef > 0)) * Decimal.from_float(0.1)))[row_index]
        outputs, abs_sums = gram.compute_sums(coef)
        errors = bound_output_errors(gram.rounding_model, coef, abs_sums)
        assert (abs(to_decimal(outputs) - expected) <= to_decimal(errors)).all()
        assert (errors <= 1e-11 * gram.row_norms * (coef @ gram.row_norms)).all()


@pytest.mark.parametrize("is_callable", [False, True])
def test_matvec_errors_hold_on_equal_given_values(is_callable):
    if is_callable:
        gram = Gram(CallableKernel(lambda A, B: np.full((len(A), len(B)), 0.7)), np.zeros((1500, 1)))
    else:
        gram = Gram(svmqp.Precomputed(), np.full((1500, 1500), 0.7))
    coef = np.full(1500, 0.1)
    outputs, abs_sums = gram.compute_sums(coef)
    expected = 1500 * Fraction(0.7) * Fraction(0.1)
    assert (abs(to_fraction(outputs) - expected) <= bound_output_errors(gram.rounding_model, coef, abs_sums)).all()
    outputs, errors = gram.compute_extended_matvec(np.arange(1500), coef)
    assert (abs(to_fraction(outputs) - expected) <= errors).all()


@pytest.mark.parametrize("rows", ["short", "long", "sparse", "offset", "far"])
@pytest.mark.parametrize("name", ["rbf", "wide rbf", "poly"])
def test_double_double_kernel_values_are_within_their_stated_error(name, rows):
    X = make_distinct_rows(rows) * np.array([1, 1, 1, 3, 10])[:, None] ** (rows == "short")
    kernel_input = Gram(KERNELS[name], X)._input
    high, low = to_decimal(kernel_input.compute_extended_block(np.arange(5), np.arange(5)))
    allowed = kernel_input.extended_error * np.outer(kernel_input.row_norms, kernel_input.row_norms)
    assert (abs(high + low - compute_exact_kernel(KERNELS[name], X)) <= to_decimal(allowed)).all()
    assert kernel_input.extended_error < 1e-23


@pytest.mark.parametrize("extended", [False, True])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_linear_evaluation_is_within_its_stated_errors(is_sparse, extended):
    """The first column is centred, which rounds its one small value."""
    X = np.random.default_rng(0).choice([0, 0.1], size=(200, 40), p=[0.9, 0.1])
    X[:, 0] = np.append(1e-3, 1e6 + np.arange(199) / 7)
    problem = PresolvedProblem(svmqp.Problem(sp.csr_array(X) if is_sparse else X + 0.3, np.arange(200) % 2))
    raw = problem.gram.raw.toarray() if sp.issparse(problem.gram.raw) else problem.gram.raw
    centred = to_fraction(raw) - to_fraction(problem.gram.centre)
    coef = np.resize([0.1, -0.1], 200)
    evaluation = create_evaluator(problem).evaluate_multipliers(coef, extended)
    w = to_fraction(coef) @ centred
    assert problem.gram.centre[0] > 0
    assert abs(Fraction(evaluation.squared_norm) - w @ w) <= evaluation.squared_norm_error
    assert (abs(to_fraction(evaluation.outputs) - centred @ w) <= evaluation.errors).all()
    assert evaluation.squared_norm_error < (1e-15 if extended else 1e-12) * evaluation.squared_norm


def test_compensated_dot_is_within_its_stated_error():
    a = np.resize([1e16, 0.1, -1e16], 3000)
    b = np.full(3000, 0.3)
    high, low, error = compute_compensated_dot(a, b)
    assert abs(Fraction(high) + Fraction(low) - to_fraction(a) @ to_fraction(b)) <= error < 1e-9
    assert compute_compensated_dot(np.array([0.5, 3.0]), np.array([4.0, 1.0])) == (5, 0, 0)


def test_exp2_error_constant_follows_from_its_coefficients():
    """With q(r) = (2^r − 1) / r on |r| ≤ ½, the result is 2^k r q(r) + (2^k − shift)."""
    ln2 = Fraction(Decimal(2).ln())
    coefficients = [Fraction(value) for value in reversed(EXP2_FLOAT64_COEFFICIENTS)] + [0] * 20
    # The error of the polynomial, in powers of 2 r. Each Chebyshev polynomial is at most 1 there.
    series = [(value - ln2 ** (k + 1) / math.factorial(k + 1)) / 2**k for k, value in enumerate(coefficients)]
    approximation_error = Fraction(1, 10**40)  # bounds the Taylor terms beyond these
    for degree in reversed(range(len(series))):
        chebyshev = [round(value) for value in np.polynomial.chebyshev.cheb2poly(np.eye(degree + 1)[degree])]
        weight = series[degree] / chebyshev[degree]
        series = [value - weight * factor for value, factor in zip(series, chebyshev, strict=False)]
        approximation_error += abs(weight)
    horner_error = sum((2 * k + 1) * value / 2**k for k, value in enumerate(coefficients))  # Higham, section 5.1
    min_q = 2 * (1 - 2**-0.5)
    product_error = float(approximation_error / Fraction(UNIT_ROUNDOFF) + horner_error) / min_q + 1
    # The product 2^k r q(r) is at most the result in magnitude. The last addition rounds once.
    assert product_error + 1 <= EXP2_ERROR


@pytest.mark.parametrize("kind", ["svc", "squared-svc", "nu-svc", "svr", "nu-svr", "one-class"])
def test_bounds_hold_at_the_tightest_tolerance_on_merged_rows_with_inexact_costs(kind):
    rng = np.random.default_rng(0)
    X = 0.1 * rng.integers(3, size=(600, 2))
    y = 1e3 + X[:, 0] + 0.3 * rng.integers(2, size=600) if "svr" in kind else rng.random(600) < 0.1 + 4 * X[:, 0]
    parameters = {"nu": 0.7} if kind in ("nu-svc", "one-class") else {"C": 0.3}
    weights = rng.choice([0.1, 0.7], 600)
    problem = svmqp.Problem(
        X, None if kind == "one-class" else y, kernel=svmqp.RBF(30), sample_weight=weights, kind=kind, **parameters
    )
    solution = svmqp.solve(problem, tol=1e-14)
    Referee(problem).check_solution(solution)
    assert solution.certificate.gap < 1e-11


def test_tube_that_touches_the_targets_has_an_objective_of_exactly_zero():
    solution = svmqp.solve(svmqp.Problem([[0], [1], [2]], [0, 1, 0], kind="svr", epsilon=0.5))
    assert (solution.status, solution.certificate.primal, solution.b) == ("optimal", 0, 0.5)


def test_tube_that_misses_a_target_by_rounding_has_a_positive_upper_bound():
    problem = svmqp.Problem([[0], [1], [2]], [-1e-20, 1, 1], kind="svr", epsilon=0.5)
    assert svmqp.certify(problem, w=[0.0], b=0.5).primal >= 1e-20


@pytest.mark.parametrize(
    ("primal", "dual", "expected"),
    [(1, 1, True), (0, 0, True), (1, 1 + 1e-15, False), (0, 1e-9, False), (math.inf, 1, False), (math.nan, 1, False)],
)
def test_only_a_small_non_negative_gap_meets_the_tolerance(primal, dual, expected):
    assert meets_tolerance(float(primal), float(dual), 1e-6) is expected


def test_negative_gap_is_an_error_and_never_optimal(monkeypatch):
    monkeypatch.setattr(certifier, "compute_dual_bound", lambda *_: Bound(100.0, 0.0))
    problem = svmqp.Problem([[-1], [1]], [0, 1])
    with pytest.raises(NegativeGapError, match="dual=100"):
        svmqp.certify(problem, alpha=[0.5, 0.5])
    solution = svmqp.solve(problem, "smo")
    assert (solution.status, solution.certificate) == ("failed", None)
    assert "internal error" in solution.message
