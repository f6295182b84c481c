import json
import math
from fractions import Fraction

import numpy as np
import pytest
from sklearn import svm

import svmqp


def format_list(values, style):
    return ", ".join(format(value, style) for value in values)


@pytest.mark.parametrize(
    ("text", "summary"),
    [
        ("w = 12/13, 8/13\nb = -31/13", "w and b are exactly right."),
        ("alpha\n1\n0\n7/13\n0\n6/13", "α is exactly right."),
        ("beta = -1, 0, 7/13, 0, 6/13", "β is exactly right."),
        ("w = 0.92, 0.62\nb = -2.4", "w and b are right to 2 digits."),
        ("alpha = 1, 0, 0.5385, 0, 0.4615", "α is right to 4 digits."),
        ("alpha = 1.0, 0.0, 0.54, 0.0, 0.462\nb = -31/13", "α and b are right to 2 digits."),
        ("alpha = 0.99999999871, 2.3e-09, 0.53846152, -1e-10, 0.46153847", "α is right to 6 digits."),
    ],
)
def test_right_answers_pass(grade_text, five_point_problem, text, summary):
    grade = grade_text(five_point_problem, text)
    assert (grade.passed, grade.summary) == (True, summary)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("alpha = 1, 0, -0.4, 0, 0.2", "row 3: α = -0.4 is negative"),
        ("alpha = 1.5, 0, 1, 0, 0.5", "row 1: α = 1.5 is above C = 1"),
        ("alpha = 1, 0, 1/2, 0, 1/3", "Σ α y = -1/6, but it must be 0"),
        ("alpha = 1, 0, 1/2, 0, 1/2", "no b meets the KKT conditions: row 3 needs b ≥ -2, but row 5 needs b ≤ -2.5"),
        (
            "alpha = 1, 0, 1/2, 0, 1/2\nb = -2",
            "row 5: α = 1/2 is strictly between its bounds, so y f(x) must be 1, but it is 1.5",
        ),
        (
            "alpha = 1, 0, 7/13, 0, 6/13\nw = 1, 1",
            "w is not the sum of the rows that these multipliers give, which is (12/13, 8/13)",
        ),
        ("w = 12/13, 8/13\nb = -2", "b = -2, but the optimum has -31/13 ≈ -2.38462"),
        ("w = 0.923, 0.616", "entry 2 of w is 0.616, but the optimum has 8/13 ≈ 0.615385"),
        (f"w = {Fraction(12, 13) + Fraction(1, 10**30)}, 8/13", "entry 1 of w"),
        ("w = 1, 1", "entry 1 of w is 1,"),
        ("alpha = 1, 0, 0.5384, 0, 0.4616", "row 3: α = 0.5384, but the optimum has 7/13"),
        ("alpha = 1, 0, 0.53812345678, 0, 0.46187654322", "row 3: α = 0.53812345678, but"),
    ],
)
def test_wrong_answers_fail_with_their_rows_and_conditions(grade_text, five_point_problem, text, fault):
    grade = grade_text(five_point_problem, text)
    assert (grade.passed, grade.mistake) == (False, None)
    assert any(each.startswith(fault) for each in grade.faults), grade.faults


def format_libsvm_answer(problem, C, alpha_factor=1, model_factor=1):
    model = svm.SVC(C=C, kernel="linear", tol=1e-9).fit(problem.X, problem.y)
    alpha = np.zeros(problem.rows)
    alpha[model.support_] = np.abs(model.dual_coef_[0]) * alpha_factor
    w = model.coef_[0] * model_factor
    b = model.intercept_[0] * model_factor
    return f"alpha = {format_list(alpha, '.3f')}\nw = {format_list(w, '.3f')}\nb = {b:.3f}"


@pytest.mark.parametrize(
    ("text", "mistake"),
    [
        ("w = 12/13, 8/13\nb = 31/13", "b has the wrong sign"),
        ("w = -0.923, -0.615\nb = 2.385", "The labels are swapped"),
        ("alpha = -1, 0, 7/13, 0, 6/13", "These are α y, not α"),
        ("alpha = -1, 0, 7/13, 0, 6/13\nb = 31/13", "These are α y, not α: leave out the signs. b has the wrong sign"),
        ("alpha = 2, 0, 14/13, 0, 12/13", "A ½ is forgotten"),
    ],
)
def test_sign_and_scale_mistakes_are_recognised(grade_text, five_point_problem, text, mistake):
    grade = grade_text(five_point_problem, text)
    assert (grade.passed, grade.summary[: len(mistake)]) == (False, mistake)


@pytest.mark.parametrize(
    ("arguments", "mistake"),
    [
        ((1e6,), "hard margin"),
        ((1,), "C is forgotten"),
        ((0.35, 2), "minimises ‖w‖²"),
        ((1.4, 0.5, 0.5), "the dual without"),
        ((0.7, 1 / 0.7), "divided by C"),
    ],
)
def test_another_problems_answer_is_recognised(grade_text, five_point_problem, arguments, mistake):
    problem = five_point_problem.with_C(0.7)
    assert grade_text(problem, format_libsvm_answer(problem, 0.7)).passed
    assert mistake in grade_text(problem, format_libsvm_answer(problem, *arguments)).mistake


def test_any_optimum_passes_where_it_is_not_unique(grade_text):
    square = svmqp.Problem([[0, 0], [0, 1], [2, 0], [2, 1]], [0, 0, 1, 1])
    for text in ("1/2 0 1/2 0", "0 1/2 0 1/2", "1/6 1/3 1/6 1/3", "0.167 0.333 0.167 0.333"):
        assert grade_text(square, text).passed, text
    for text in ("1/2 0 0 1/2", "0.167 0.333 0.169 0.331", "-1/6 2/3 -1/6 2/3"):
        assert not grade_text(square, text).passed, text
    small_C = svmqp.Problem([[0], [2]], [0, 1], C=0.1)
    for b, expected in {"-1": True, "0": True, "3/5": True, "0.61": False, "-101/100": False}.items():
        assert grade_text(small_C, f"w = 1/5\nb = {b}").passed == expected, b


def test_zeros_with_few_decimals_do_not_pass_for_small_multipliers(grade_text, five_point_problem):
    scaled = svmqp.Problem(100 * five_point_problem.X, five_point_problem.y)
    assert not grade_text(scaled, "alpha = 0.0, 0.0, 0.0, 0.0, 0.0").passed


def test_a_hard_margin_rejects_a_rescaled_model(grade_text):
    problem = svmqp.Problem([[0], [3]], [0, 1], C=math.inf)
    assert grade_text(problem, "w = 0.66666666666667\nb = -1.0000000000").passed
    assert not grade_text(problem, "w = 2.00000000000001\nb = -3.0000000000").passed
    assert "row 1: a hard margin needs y f(x) ≥ 1, but it is 0.3" in grade_text(problem, "w = 1/5\nb = -3/10").faults


def test_nothing_passes_where_there_is_no_optimum(grade_text):
    grade = grade_text(svmqp.Problem([[0], [1], [2]], [0, 1, 0], C=math.inf), "w = 1\nb = 0")
    assert (grade.passed, "No hard margin exists" in grade.notes[0]) == (False, True)


def test_every_kind_passes_its_optimum_rounded_and_fails_a_perturbed_answer(grade_text, small_problem):
    explanation = svmqp.explain(small_problem).to_dict()
    beta = np.array([row["beta"] for row in explanation["rows"]])
    assert grade_text(small_problem, json.dumps(explanation)).passed
    for style in (".3f", ".4e", ""):
        assert grade_text(small_problem, f"beta = {format_list(beta, style)}\nb = {explanation['b']:{style}}").passed
        assert grade_text(small_problem, f"alpha = {format_list(np.abs(beta), style)}").passed
        assert not grade_text(small_problem, f"beta = {format_list(0.98 * beta, style)}").passed
        assert not grade_text(
            small_problem, f"beta = {format_list(beta, style)}\nb = {explanation['b'] + 0.02:{style}}"
        ).passed


def test_a_regression_may_give_both_sides_of_the_tube(grade_text):
    problem = svmqp.Problem([[0], [2]], [0, 2], kind="svr", epsilon=0.5)  # w = 1/2, so β = ∓1/4
    assert grade_text(problem, "alpha = 0, 1/4\nalpha* = 1/4, 0").passed
    assert "row 2: α and α* cannot both be above 0" in grade_text(problem, "alpha = 0, 1/2\nalpha* = 1/4, 1/4").faults


def test_a_nu_svc_model_may_be_divided_by_any_optimal_rho(grade_text):
    problem = svmqp.Problem([[-3], [-1], [1], [3]], [0, 0, 1, 1], kind="nu-svc")  # w = 2, and ρ is from 2 to 6
    for w, expected in {"2": True, "1": True, "1/2": True, "2/5": True, "1/4": False, "3": False}.items():
        assert grade_text(problem, f"w = {w}\nb = 0").passed == expected, w


def test_libsvms_answer_to_a_larger_problem_passes_if_it_converged(grade_text):
    X, y = svmqp.load("moons", rows=200)
    problem = svmqp.Problem(X, y, kernel=svmqp.RBF(1.0))
    for tol, passes in ((1e-9, True), (1e-1, False)):
        model = svm.SVC(gamma=1, tol=tol).fit(X, y)
        alpha = np.zeros(200)
        alpha[model.support_] = np.abs(model.dual_coef_[0])
        assert grade_text(problem, f"alpha = {format_list(alpha, '')}\nb = {model.intercept_[0]}").passed == passes


def test_solver_output_that_passes_by_its_gap_fails_with_a_wrong_epsilon(grade_text):
    problem = svmqp.Problem([[0], [2]], [0, 2], kind="nu-svr", nu=0.25)  # β = ∓1/4, so w = 1/2, b = 1/2 and ε = 1/2
    text = "beta = -0.2499999876, 0.2499999876\nepsilon = "
    assert "certified" in grade_text(problem, text + "0.5000017532").summary
    assert not grade_text(problem, text + "7.5000017532").passed
