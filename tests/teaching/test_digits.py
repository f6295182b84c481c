import json
import math
import re
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

import svmqp
from svmqp.utils.formatting import format_certified_digits, format_with_decimal

EIGHT_POINT_CSV = "x1,x2,label\n3,3,1\n4,3,1\n3,5,1\n6,6,1\n1,1,-1\n0,1,-1\n1,0,-1\n-1,0.5,-1\n"


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (2**0.5, 0, "1.41421"),
        (1.41371, 2e-3, "1.4"),
        (-2.0000001, 1e-6, "-2"),
        (-2.00035, 1e-3, "-2.00"),
        (0.04, 0.03, "0.04 ± 0.03"),
    ],
)
def test_only_guaranteed_digits_are_formatted(value, error, text):
    assert format_certified_digits(value, error) == text


def test_fraction_is_formatted_with_its_decimal_value():
    assert [format_with_decimal(Fraction(*each)) for each in ((4, 9), (1, 4), (6, 2))] == [
        "4/9 ≈ 0.444444",
        "0.25",
        "3",
    ]


@pytest.mark.parametrize("C", ["1", "100", "inf"])
@pytest.mark.parametrize("command", ["solve", "solve --backend smo", "solve --backend dual:osqp", "compare"])
def test_a_small_problem_prints_its_true_margin_and_b(run, write_file, command, C):
    status, out, _ = run(command, write_file("eight.csv", EIGHT_POINT_CSV), "--C", C)
    assert (status, "Margin 1.41421, b = -2, w = (0.5, 0.5)." in out) == (0, True), out


@pytest.mark.parametrize("backend", ["auto", "smo", "dual:osqp", "libsvm"])
@pytest.mark.parametrize("tol", [1e-1, 1e-3, 1e-6])
def test_a_loose_solution_prints_no_wrong_digit(five_point_problem, backend, tol):
    line = re.search(
        "Margin (.*), b = (.*), w = \\((.*), (.*)\\)\\.", str(svmqp.solve(five_point_problem, backend, tol))
    )
    for text, expected in zip(line.groups(), [13 / math.sqrt(208), -31 / 13, 12 / 13, 8 / 13], strict=True):
        value, _, error = text.partition(" ± ")
        assert abs(float(value) - expected) <= float(error or 10.0 ** Decimal(value).as_tuple().exponent / 2)


def test_refinement_keeps_the_status_and_skips_untightened_engines(run, write_file):
    def run_solve(options):
        return json.loads(run(f"solve moons --rows 40 --json {options}").out)["solutions"][0]

    default_result = run_solve("")
    assert (default_result["status"], default_result["tol"], default_result["gap"] < 1e-11) == ("optimal", 1e-6, True)
    problem = svmqp.Problem(*svmqp.load("moons", rows=40))
    for backend, options in (("dual:piqp", {"tighten": False}), ("libsvm", {})):
        api_result = svmqp.solve(problem, backend, options=options)
        cli_result = run_solve(f"--backend {backend}" + " --option tighten=false" * bool(options))
        assert (cli_result["status"], cli_result["gap"]) == (
            api_result.status,
            pytest.approx(api_result.certificate.gap, rel=1e-3),
        )


def test_five_backends_make_one_table_of_residuals(five_point_problem):
    text = str(svmqp.compare(five_point_problem, ["primal", "dual", "smo", "dual:osqp", "auto"]))
    (line,) = re.findall("^stationary_w.*", text, re.MULTILINE)
    assert len(line.partition("φ(x)")[2].split()) == 5


def test_each_kind_prints_its_own_conditions_and_unknowns(small_problem):
    solution = svmqp.solve(small_problem, tol=1e-10)
    text = str(solution)
    exact = svmqp.explain(small_problem).to_dict()
    assert all(small_problem.kind.conditions[name] in text for name in solution.certificate.kkt)
    assert ("Margin" in text) == (small_problem.classes is not None)
    for name, letter in {"b": "b", "rho": "ρ", "epsilon": "ε"}.items():
        if name in solution.found or (name == "b" and small_problem.intercept):
            shown = re.search(rf"^(?:Margin.*|b =.*|){letter} = (-?[\d.]*\d)", text, re.MULTILINE)[1]
            assert np.isclose(float(shown), exact[name], rtol=0, atol=10.0 ** Decimal(shown).as_tuple().exponent)
