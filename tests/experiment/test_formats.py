"""versionN/.svmqp is a store in format N, which every later release must read. Never regenerate one."""

import math
import shutil
from pathlib import Path

import pandas as pd
import pytest

import svmqp
from svmqp import Results

FIXTURES = Path(__file__).parent


def test_format_1_opens_completely():
    results = Results.open(FIXTURES / "version1")
    assert (results.title, results.missing, results.agree) == ("Format 1", 0, True)
    assert results.backends == ["dual", "small cache"]
    separable, inseparable = results.cases
    assert (separable.problem.C, separable.problem.feature_names) == (math.inf, ("width", "height"))
    assert [(pair.first, pair.second, pair.agree) for pair in separable.pairs] == [("dual", "small cache", True)]
    assert [(run.method, run.options, len(run.trace)) for run in separable.runs] == [
        ("dual:piqp", {}, 3),
        ("smo", {"cache_mb": 10}, 1),
    ]
    assert (separable.runs[1].counters["pair_steps"], separable.runs[1].machine["cores"]) == (3, 4)
    for solution in separable.comparison.solutions.values():  # the boundary is width = 1
        assert [*solution.w, solution.b, solution.certificate.primal] == pytest.approx([1, 0, -1, 0.5], abs=1e-6)
        assert solution.alpha == pytest.approx([0.5, 0, 0.5, 0], abs=1e-6)
        assert solution.predict([[0.9, 5], [1.1, 5]]).tolist() == ["no", "yes"]
    for solution in inseparable.comparison.solutions.values():  # the diagonals of a square cross at their midpoints
        assert solution.witness == pytest.approx([0.5] * 4)


def test_format_2_opens_completely():
    results = Results.open(FIXTURES / "version2")
    assert (results.title, results.missing, results.agree, results.accuracies) == ("Format 2", 0, True, [0.01])
    assert [(figure.name, figure.x) for figure in results.focus.figures] == [("steps", "pair_steps")]
    scored, nu, regression = results.cases

    assert [(run.backend, run.name) for run in scored.runs[1:]] == [(f"platt (seed={k})", "platt") for k in (0, 1)]
    smo = scored.runs[0]
    assert smo.scores == smo.trace[-1].scores == {"test_accuracy": 0.75}
    assert (smo.format, smo.is_traced_apart, smo.trace[-1].counters["pair_steps"] > 0) == (2, True, True)

    solution = nu.comparison.solutions["smo"]  # the two nearest rows, 2 apart, share Σ α = ν n = 2
    assert (nu.problem.parameters["nu"], nu.problem.parameters["C"]) == (0.5, None)
    assert solution.beta == pytest.approx([-1, 0, 1, 0], abs=1e-6)
    assert [*solution.w, solution.b] == pytest.approx([2 / solution.divisor, 0, -2 / solution.divisor], abs=1e-6)
    assert (solution.certificate.primal, solution.divisor) == pytest.approx((-2, solution.found["rho"]))

    solution = regression.comparison.solutions["smo"]  # the flattest line within 0.5 of y = 2.5 x
    assert solution.predict([[0], [2]]) == pytest.approx([0.5, 4.5], abs=1e-6)


def test_format_3_opens_completely():
    results = Results.open(FIXTURES / "version3")
    assert (results.title, results.missing, results.agree, results.shift) == ("Format 3", 0, True, 0.5)
    (case,) = results.cases
    assert (case.problem.name, case.problem.data) == ("Four points", "four.csv")
    assert [(run.backend, run.is_polished) for run in case.runs] == [("dual:osqp", True), ("libsvm", False)]
    osqp = case.runs[0]
    assert (osqp.format, osqp.tol, osqp.options, osqp.is_self_timed) == (3, 1e-6, {"max_iter": 5000}, False)
    assert (osqp.settings["max_iter"], osqp.solver_version[:6], osqp.claim_tolerance > 0) == (5000, "osqp 1", True)
    for run in case.runs:
        assert run.solver_seconds == sorted(run.solver_timings)[1] == run.trace[-1].seconds <= run.seconds
        solution = case.comparison.solutions[run.backend]  # the boundary is width = 1
        assert [*solution.w, solution.b, solution.certificate.primal] == pytest.approx([1, 0, -1, 0.5], abs=1e-5)


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_format_has_one_clock_and_default_names(version):
    results = Results.open(FIXTURES / f"version{version}")
    assert [case.problem.name for case in results.cases] == [Path(case.problem.data).stem for case in results.cases]
    for row in results.rows():
        assert (row["solver_seconds"], row["certification_seconds"]) == (row["seconds"], None)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_format_can_be_reported(run, tmp_path, version):
    directory = shutil.copytree(FIXTURES / f"version{version}", tmp_path / "study")
    assert run("report", directory).status == 0
    assert f"Format {version}" in (directory / "report.html").read_text(encoding="utf-8")
    statuses = pd.read_csv(directory / "results.csv")["status"].tolist()
    assert statuses == [each.status for each in Results.open(directory).runs]


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_format_is_backed_up_and_not_reused(tmp_path, version):
    directory = shutil.copytree(FIXTURES / f"version{version}", tmp_path / "study")
    old = Results.open(directory)
    experiment = svmqp.Experiment(backends="dual", trace=False, problems={"data": "moons", "rows": 20})
    new = svmqp.run(experiment, directory, report=False, progress=False)
    assert [each.format for each in new.runs] == [3]
    assert Results.open(directory / f"format-{version}").runs == old.runs

    old.save(tmp_path / "saved")
    assert {each.format for each in Results.open(tmp_path / "saved").runs} == {version}
