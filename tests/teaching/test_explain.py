import json
import math
import re
import shutil
import subprocess
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from helpers import Median, compute_outputs
from sklearn import svm

import svmqp
from svmqp.report.document import Equations


def get_text(explanation):
    return " ".join(str(explanation).split())


def compute_reference_outputs(problem):
    """Return scikit-learn's decision function on the training rows."""
    kernel = problem.kernel
    kind = problem.kind
    K = kernel(problem.X, problem.X)
    C = min(problem.C, 1e7)
    if kind.name == "squared-svc":
        K = K + np.eye(problem.rows) / (2 * C)
        C = 1e7
    if not problem.intercept:
        model = svm.LinearSVC(C=C, loss="hinge", fit_intercept=False, tol=1e-10, max_iter=10**6, random_state=0)
        return model.fit(problem.X, problem.y).decision_function(problem.X)
    estimators = {"nu-svc": svm.NuSVC, "svr": svm.SVR, "nu-svr": svm.NuSVR, "one-class": svm.OneClassSVM}
    parameters = kind.parameters | ({"C": C} if kind.has_C else {})
    model = estimators.get(kind.name, svm.SVC)(kernel="precomputed", tol=1e-9, **parameters).fit(K, problem.y)
    return compute_outputs(model, kernel(problem.X, problem.X))


def get_formulas(explanation, name):
    """Return the formulas of the equations `name`, each joined with its continuation lines."""
    (block,) = [block for block in explanation._blocks if isinstance(block, Equations) and block.name == name]
    return "\n".join(formula for _, formula in block.lines).replace("\n\N{EM SPACE}", "").split("\n")


def evaluate_formula(formula, values):
    """Evaluate a formula as it is printed. `values` maps symbols such as "α1" and "ξ2*" to numbers."""
    source = formula.replace("\n", " ").replace("²", "^").replace("½", "(1/2)").replace("−", "-")
    source = unicodedata.normalize("NFKC", source)
    source = re.sub(r"[wbαβμξρε]\d*\*?", lambda symbol: f"({float(values[symbol[0]])!r})", source)
    source = re.sub(r"(?<=[\d)^]) (?=[\d(])", "*", source)
    return eval(source.replace("^", "**2"))


def test_answer_matches_libsvm_and_smo_converges_to_it(small_problem):
    explanation = svmqp.explain(small_problem)
    result = explanation.to_dict()
    assert [row["f"] for row in result["rows"]] == pytest.approx(compute_reference_outputs(small_problem), abs=2e-4)
    assert [row["row"] for row in result["rows"]] == list(range(1, 10))
    assert result["trial"]["dual"] < result["dual"] == pytest.approx(result["primal"], rel=1e-12)
    assert result["primal"] < result["trial"]["primal"]
    duals = [step["dual"] for step in result["steps"]]
    assert np.diff(duals).min() > -1e-13
    assert duals[-1] == pytest.approx(result["dual"], rel=1e-7)
    primals = [step["primal"] for step in result["steps"] if step["primal"] is not None]
    assert min(primals) >= result["primal"]
    assert primals[-1] == pytest.approx(result["primal"], rel=1e-5)
    assert "the bounds agree to six digits" in get_text(explanation)


@pytest.mark.parametrize(
    "parameters",
    [
        {"C": 2},
        {"C": math.inf},
        {"C": 2, "intercept": False, "sample_weight": [1, 2, 1, 0.5]},
        {"kind": "squared-svc", "C": 0.25},
        {"kind": "nu-svc"},
        {"kind": "svr", "epsilon": 0.25},
        {"kind": "nu-svr", "C": 3},
        {"kind": "one-class"},
        {"kind": "squared-svr"},
        {"kind": "huber", "C": 2},
        {"kind": Median()},
    ],
    ids=str,
)
def test_printed_derivatives_and_dual_follow_from_printed_lagrangian(parameters):
    y = None if parameters.get("kind") == "one-class" else [0, 0, 1, 1]
    explanation = svmqp.explain(svmqp.Problem([[1, 2], [0, 2], [1, 4], [3, 1.5]], y, **parameters))
    (lagrangian,) = [formula.removeprefix("L = ") for formula in get_formulas(explanation, "lagrangian")]
    rng = np.random.default_rng(0)
    symbols = [f"{letter}{row}{star}" for letter in "wαβμξ" for row in "1234" for star in ("", "*")]
    values = {symbol: rng.uniform() for symbol in [*symbols, "b", "ρ", "ε"]}

    def differentiate(symbol):
        above, below = (evaluate_formula(lagrangian, values | {symbol: values[symbol] + step}) for step in (1, -1))
        return (above - below) / 2  # exact for a quadratic

    differentiated = set()
    for line in get_formulas(explanation, "stationarity"):
        symbol, left, right = re.fullmatch(r"∂L/∂(\S+) = 0 ⇒ (.*) = (.*)", line.replace("ᵢ", "₁"), re.DOTALL).groups()
        symbol = unicodedata.normalize("NFKC", symbol)
        residual = evaluate_formula(left, values) - evaluate_formula(right, values)
        factor = 2 * 0.25 if left == "ξ₁" else 1  # the squared hinge's condition is divided by 2 C
        assert abs(differentiate(symbol)) == pytest.approx(abs(factor * residual))
        differentiated.add(symbol[0])
    assert differentiated == set(re.findall("[wbξρε]", lagrangian))

    # With w and any squared slack at their minimum and the linear variables at 0, L is the dual objective.
    values |= {symbol: 0.0 for symbol in values if symbol[0] in "wbξρε"}
    for symbol in ["w1", "w2", *(f"ξ{row}" for row in "1234" if "ξ₁²" in lagrangian)]:
        values[symbol] = -differentiate(symbol) / (1 if symbol[0] == "w" else 2 * 0.25)
    if "α₁*" in lagrangian:
        values |= {f"β{row}": values[f"α{row}"] - values[f"α{row}*"] for row in "1234"}
    minimum = evaluate_formula(lagrangian, values)
    assert evaluate_formula(get_formulas(explanation, "substitution")[0][4:], values) == pytest.approx(minimum)
    assert evaluate_formula(get_formulas(explanation, "dual")[0], values) == pytest.approx(minimum)


def test_numbers_are_all_fractions_or_all_decimals(five_point_problem):
    fractions = get_text(svmqp.explain(five_point_problem))
    assert "α₅ = 6/13, α₃ = 7/13 18/13 18/13" in fractions
    assert not re.search(r"\d\.\d", re.sub(r"≈ (\(.*?\)|\S+)", "", fractions))
    decimals = get_text(
        svmqp.explain(svmqp.Problem(five_point_problem.X + np.c_[[0.123, 0, 0.457, 0, 0]], five_point_problem.y))
    )
    assert re.search(r"\d\.\d", decimals)
    assert not re.search(r"\d/\d", decimals)


def test_steps_have_float64_accuracy(five_point_problem):
    last_step = svmqp.explain(five_point_problem).to_dict()["steps"][-1]
    assert last_step["alpha_j"] == pytest.approx(7 / 13, rel=1e-14)


@pytest.mark.parametrize(
    ("X", "y", "parameters", "expected"),
    [
        (
            [[-3], [-1], [0.5], [1], [-0.25], [0]],
            [0, 0, 0, 1, 0, 1],
            {"C": 1e6, "sample_weight": [1, 1e6, 1e-9, 1e6, 1e-9, 1e-9]},
            ["beyond", "on the margin", "misclassified", "on the margin", "inside the margin", "on the boundary"],
        ),
        (
            [[0], [0], [0], [0], [0]],
            [-5, -1, 0, 1, 5],
            {"kind": "svr", "epsilon": 1},
            ["below", "lower edge", "inside", "upper edge", "above"],
        ),
        ([[1], [2], [3]], None, {"kind": "one-class"}, ["outside the region", "on the boundary", "inside the region"]),
        ([[0], [1], [5]], [0, 1, 0], {"C": 9, "sample_weight": [1, 1, 0]}, ["on the", "on the", "ignored"]),
    ],
)
def test_each_row_has_its_kkt_case(X, y, parameters, expected):
    rows = svmqp.explain(svmqp.Problem(X, y, **parameters)).to_dict()["rows"]
    for phrase, row in zip(expected, rows, strict=True):
        assert phrase in row["case"]
        assert "$" not in row["case"]


def test_non_unique_alpha_and_b_are_reported(five_point_problem):
    square = get_text(svmqp.explain(svmqp.Problem([[0, 0], [0, 1], [2, 0], [2, 1], [5, 5]], [0, 0, 1, 1, 1])))
    assert "α is not unique: rows 1, 2, 3 and 4 can" in square
    assert "b is not unique" not in square
    bounded = svmqp.explain(svmqp.Problem([[0], [2]], [0, 1], C=0.1))
    assert "b is not unique: any b from -1 to 0.6 is optimal" in get_text(bounded)
    assert "α is not unique" not in get_text(bounded)
    assert bounded.to_dict()["b"] == pytest.approx(-0.2)
    # Four rows lie on the margin, but the box admits only one α.
    assert "not unique" not in get_text(svmqp.explain(svmqp.Problem([[0, 0], [0, 1], [2, 0], [2, -1]], [0, 0, 1, 1])))
    assert "not unique" not in get_text(svmqp.explain(five_point_problem))


def test_infeasible_hard_margin_shows_witness():
    explanation = svmqp.explain(svmqp.Problem([[0, 0], [4, 0], [1, 1], [1, -3]], [0, 0, 1, 1], C=math.inf))
    result = explanation.to_dict()
    assert (result["status"], result["w"]) == ("infeasible", None)
    assert result["witness"] == pytest.approx([0.75, 0.25, 0.75, 0.25])
    assert "both classes have the mean (1, 0)" in get_text(explanation)


@pytest.mark.parametrize("row_count", [60, 2500])
def test_large_problem_is_truncated_with_a_notice(row_count):
    X, y = svmqp.load("overlap", rows=row_count)
    explanation = svmqp.explain(svmqp.Problem(X, y))
    result = explanation.to_dict()
    assert f"The table leaves out {row_count - 30:,} rows" in get_text(explanation)
    assert len(str(explanation).splitlines()) < 300
    assert len(result["rows"]) == row_count
    assert result["w"] == pytest.approx(svm.SVC(kernel="linear", tol=1e-9).fit(X, y).coef_[0], abs=1e-3)
    assert np.diff([step["dual"] for step in result["steps"]]).min() > -1e-10


def test_large_offset_keeps_answer_exact(five_point_problem):
    text = get_text(svmqp.explain(svmqp.Problem(five_point_problem.X + 10**6, five_point_problem.y)))
    assert "w = (12/13, 8/13)" in text
    assert f"b = {-31 - 20 * 10**6}/13" in text


def test_user_defined_kind_uses_standard_form():
    explanation = svmqp.explain(svmqp.Problem([[0], [0], [0]], [1, 2, 7], kind=Median()))
    assert [(row["beta"], row["slack"]) for row in explanation.to_dict()["rows"]] == [(-1, 1), (0, 0), (1, 5)]
    assert "-1 ≤ β₁, β₂, β₃ ≤ 1" in get_text(explanation)


def test_command_prints_strict_json(run, write_file):
    status, out, _ = run("explain five.csv --json")
    result = json.loads(out, parse_constant=pytest.fail)
    assert (status, result["w"], result["b"]) == (0, [12 / 13, 8 / 13], -31 / 13)
    assert [(row["alpha"], row["slack"]) for row in result["rows"][:3]] == [(1, 10 / 13), (0, 0), (7 / 13, 0)]


def test_report_typesets_formulas_and_escapes_labels(run, write_file):
    write_file("a_b.csv", "$x_{,y&z,label\n0,0,<b>\\no%$\n2,1,yes$\n")
    assert run("explain a_b.csv --report out").status == 0
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "<b>" not in page
    assert "<script" not in page
    assert "<mfrac>" in page
    assert page.count("<img") == 3
    assert {"primal.tex", "lagrangian.tex", "dual.tex", "rows.tex"} <= {
        path.name for path in Path("out/tables").iterdir()
    }
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("pdflatex or pdftotext is not on PATH")
    subprocess.run(["pdflatex", "-halt-on-error", "example.tex"], cwd="out", check=True, capture_output=True, input=b"")
    text = subprocess.check_output(["pdftotext", "out/example.pdf", "-"], encoding="utf-8")
    assert "w = (0.8, 0.4)" in text
    assert "yes$" in text


def test_notebook_html_has_tables_figures_and_escaped_labels():
    page = svmqp.explain(svmqp.Problem([[0], [2]], ["<script>", "yes"]))._repr_html_()
    assert "<script>" not in page
    assert "<table>" in page
    assert page.count("<img") == 2
