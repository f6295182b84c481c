"""Every number of the example in docs/by_hand.md, worked out here in fractions with nothing from svmqp."""

import re
from fractions import Fraction as F
from itertools import combinations_with_replacement

import numpy as np
import pytest

import svmqp

X = np.array([[1, 2], [0, 2], [1, 4], [2, 3], [3, 1]], object)
y = np.array([-1, -1, 1, 1, 1], object)
K = X @ X.T
ETA = K.diagonal()[:, None] + K.diagonal() - 2 * K  # the curvature of each pair
ALPHA = np.array([F(1), F(0), F(7, 13), F(0), F(6, 13)])
B = F(-31, 13)
W = (ALPHA * y) @ X
NUMBER = r"-?\d+(?:[./]\d+)?"


def compute_slacks(w, b):
    return np.maximum(1 - y * (X @ w + b), 0)


def compute_primal(w, b):
    return F(w @ w, 2) + compute_slacks(w, b).sum()


def compute_dual(alpha):
    return alpha.sum() - F((alpha * y) @ K @ (alpha * y), 2)


def compute_best_primal(alpha):
    w = (alpha * y) @ X
    # The objective is piecewise linear in b, so a breakpoint minimises it.
    return min(compute_primal(w, b) for b in y - X @ w)


def generate_smo_steps():
    """The textbook's second-order SMO, with ties to the later row."""
    alpha = np.array([F(0)] * 5)
    while compute_best_primal(alpha) > compute_dual(alpha):
        E = K @ (alpha * y) - y
        up = np.where(y > 0, 1 - alpha, alpha)
        down = np.where(y > 0, alpha, 1 - alpha)
        i = max(np.flatnonzero(up), key=lambda k: (-E[k], k))
        j = max((k for k in np.flatnonzero(down) if E[k] > E[i]), key=lambda k: ((E[k] - E[i]) ** 2 / ETA[i, k], k))
        unclipped = (E[j] - E[i]) / ETA[i, j]
        t = min(unclipped, up[i], down[j])
        alpha[i] += y[i] * t
        alpha[j] -= y[j] * t
        yield [
            i + 1,
            j + 1,
            E[i],
            E[j],
            ETA[i, j],
            unclipped,
            t,
            alpha[i],
            alpha[j],
            compute_dual(alpha),
            compute_best_primal(alpha),
        ]


@pytest.fixture(scope="module")
def text(five_point_problem):
    return str(svmqp.explain(five_point_problem))


def parse_table(text, title):
    lines = text.partition(f"{title}\n")[2].partition("\n\n")[0].splitlines()
    return [re.split(r" {2,}", line) for line in lines[next(k for k, line in enumerate(lines) if "──" in line) + 1 :]]


def parse_table_body(text, title):
    return [cell for row in parse_table(text, title) for cell in row[1:]]


def assert_shows(shown, values):
    """A fraction must be the value itself, and a decimal must be the value rounded to six digits."""
    numbers = re.findall(NUMBER, shown if isinstance(shown, str) else " ".join(shown))
    assert len(numbers) == len(values), (numbers, values)
    for number, value in zip(numbers, values, strict=True):
        assert F(number) == (F(f"{float(value):.6g}") if "." in number else value), (number, value)


def extract_between(text, start, end):
    return " ".join(text.split()).partition(start)[2].partition(end)[0]


def test_the_reference_is_the_optimum():
    assert (ALPHA @ y, compute_primal(W, B)) == (0, compute_dual(ALPHA))


def test_primal_and_dual_have_the_expected_coefficients(text):
    assert_shows(parse_table_body(text, "The kernel matrix K"), K.ravel())
    for row in range(5):
        left = re.search(rf"row {row + 1} +(.*) ≥ 1 − ξ{'₁₂₃₄₅'[row]}", text)[1]
        assert parse_coefficients(left) == {
            k: v for k, v in zip(("w₁", "w₂", "b"), y[row] * np.append(X[row], 1), strict=True) if v
        }
    names = [f"α{digit}" for digit in "₁₂₃₄₅"]
    expected = dict.fromkeys(names, 1)
    for i, j in combinations_with_replacement(range(5), 2):
        expected[f"{names[i]}²" if i == j else f"{names[i]} {names[j]}"] = -F(y[i] * y[j] * K[i, j], 1 + (i == j))
    assert (
        parse_coefficients(extract_between(text.rpartition("With these numbers")[2], "maximise", "subject to"))
        == expected
    )
    assert parse_coefficients(extract_between(text, "α₅ ≤ 1 and", "= 0")) == dict(zip(names, y, strict=True))


def test_stationarity_of_the_lagrangian_gives_w(text):
    names = [f"α{digit}" for digit in "₁₂₃₄₅"]
    for subscript, column in zip("₁₂", X.T, strict=True):
        formula = re.search(f"⇒ w{subscript} = (.*)", text)[1]
        assert parse_coefficients(formula) == {
            name: value for name, value in zip(names, y * column, strict=True) if value
        }


def parse_coefficients(formula):
    terms = re.findall(r"([−+]?) ?([\d./]*) ?([^−+\d]*[^−+\d ])", re.sub("[()]", "", formula).strip())
    return {name: F(size or 1) * (-1 if sign == "−" else 1) for sign, size, name in terms}


def test_the_optimum_is_shown_exactly(text):
    assert_shows(extract_between(text, "- w =", "- The margin"), [*W, *W, B, B])
    assert_shows(extract_between(text, "1/‖w‖ ≈", "That"), [float(W @ W) ** -0.5])
    for row, cells in enumerate(parse_table(text, "Each row at the optimum")):
        assert_shows(cells[2:], [ALPHA[row], X[row] @ W + B, compute_slacks(W, B)[row]])
    assert_shows(extract_between(text, "yᵢ xᵢ = −", "α₃ is"), [*X[0], ALPHA[2], *X[2], ALPHA[4], *X[4], *W])
    assert_shows(extract_between(text, "w·x₃ + b =", "Weak"), [1, X[2] @ W, B])


def test_weak_duality_terms_match_the_reference(text):
    pairs = [(2 * W, 2 * B, ALPHA / 2), (W, B, ALPHA)]
    assert_shows(
        extract_between(text, "As a trial", "so the"),
        [*2 * W, 2 * B, *ALPHA / 2, compute_primal(2 * W, 2 * B), compute_dual(ALPHA / 2)],
    )
    terms = [
        [
            F(w @ w, 2),
            compute_slacks(w, b).sum(),
            compute_primal(w, b),
            a.sum(),
            compute_dual(a) - a.sum(),
            compute_dual(a),
            compute_primal(w, b) - compute_dual(a),
        ]
        for w, b, a in pairs
    ]
    assert_shows(parse_table_body(text, "term by term"), np.transpose(terms).ravel())
    parts = []
    for w, b, a in pairs:
        difference = w - (a * y) @ X
        xi = compute_slacks(w, b)
        row_gaps = a * (y * (X @ w + b) - 1 + xi) + (1 - a) * xi
        parts.append(
            [
                F(difference @ difference, 2),
                *row_gaps[[0, 2, 4]],
                row_gaps[[1, 3]].sum(),
                compute_primal(w, b) - compute_dual(a),
            ]
        )
    assert_shows(parse_table_body(text, "The parts of the difference"), np.transpose(parts).ravel())


def test_smo_steps_match_the_reference(text, five_point_problem):
    steps = list(generate_smo_steps())
    assert len(steps) == 3
    for number, (step, cells) in enumerate(zip(steps, parse_table(text, "The pairs"), strict=True), 1):
        assert_shows(cells, [number, *step[: 7 if step[6] < step[5] else 6]])
    start, *results = parse_table(text, "After each step")
    assert_shows(start, [0, 0, compute_best_primal(0 * ALPHA)])
    for number, (step, cells) in enumerate(zip(steps, results, strict=True), 1):
        assert_shows(cells, [number, *step[7:]])
    assert_shows(extract_between(text, "Step 1 takes", "Step 2"), [*steps[0][:6], *steps[0][7:9]])
    assert_shows(extract_between(text, "Step 2 takes", "The pairs"), steps[1][:9])
    keys = ["i", "j", "error_i", "error_j", "curvature", "unclipped", "t", "alpha_i", "alpha_j", "dual", "primal"]
    records = [[record[key] for key in keys] for record in svmqp.explain(five_point_problem).to_dict()["steps"]]
    assert np.array(records) == pytest.approx(np.array(steps, float), abs=1e-12)
