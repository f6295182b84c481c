"""Every backend is timed by one clock, and a run's curve and times come from the same solve."""

import numpy as np
import pytest

import svmqp
from svmqp.experiment.worker import select_trace_indices
from svmqp.solving.solution import TracePoint

MOONS = "[[problems]]\ndata = 'moons'\nrows = 40\nkernel = 'rbf'\n"
PLUGINS = '''
import os
from pathlib import Path

import svmqp
from svmqp.utils.compile_timer import compile_timer


def advance_time(seconds):
    """Advance the worker's clock by far more than machine load could."""
    get_time = compile_timer.get_time_excluding_compilation
    compile_timer.get_time_excluding_compilation = lambda: get_time() + seconds


class Delayed(svmqp.Backend):
    """Takes the next of `durations` in each solve, and logs `tag`. Only its last candidate is optimal."""

    def __init__(self, log, tag, durations=(0.0,)):
        self.log = Path(log)
        self.tag = tag
        self.durations = durations

    def candidates(self, task):
        with task.timer.paused():
            duration = self.durations[self.log.read_text().count(self.tag) % len(self.durations)]
            self.log.write_text(self.log.read_text() + self.tag)
            alpha = svmqp.solve(task.problem.original, "dual", tol=1e-10).alpha
        for step in (1, 2):
            advance_time(duration / 2)
            task.counters["milliseconds"] = round(1000 * duration)
            yield svmqp.Candidate(alpha=alpha * step / 2)


class Claims(svmqp.Backend):
    """Claims success for a poor answer, at `factor` times the default tol."""

    def __init__(self, factor, unused="default"):
        self.factor = factor

    def candidates(self, task):
        yield svmqp.Candidate(alpha=0 * task.problem.y, claims_optimal=True, claim_tolerance=self.factor * 1e-6)


def slow_metric(model, X, y):
    advance_time(100)
    return 1


def crashing_metric(model, X, y):
    os._exit(70)
'''


@pytest.fixture
def run_study(study):
    (study.directory / "timed.py").write_text(PLUGINS)

    def run_study(text, **durations):
        """Each keyword adds a delayed backend with that tag."""
        tables = [
            f"{{name = 'timed:Delayed', label = '{tag}', options = {{log = '{study.log}', tag = '{tag}', "
            f"durations = [{seconds}]}}}}"
            for tag, seconds in durations.items()
        ]
        backends = f"backends = [{', '.join(tables)}]\n" if tables else ""
        return svmqp.run(study.write(backends + text), study.out, report=False, progress=False)

    return run_study


def test_repeats_are_interleaved_and_the_median_repeat_is_reported(study, run_study):
    first, _ = run_study("repeats = 3\n" + MOONS, a=[0.0, 80.0, 0.0, 40.0], b=[0.0]).runs
    assert study.log.read_text() == "aabb" + "ab" + "ab"  # each starts with a warm-up solve
    assert first.solver_timings == pytest.approx((80, 0, 40), abs=10)
    assert first.solver_seconds == first.solver_timings[2] == first.trace[-1].seconds
    assert first.counters == {"milliseconds": 40_000}
    assert 0 < first.certification_seconds < first.seconds


def test_each_curve_reaches_tol_at_the_time_in_the_table(run_study):
    results = run_study("backends = ['smo', 'libsvm', 'dual:piqp', 'dual:osqp']\ntol = 1e-4\nrepeats = 2\n" + MOONS)
    for run, row in zip(results.runs, results.rows(), strict=True):
        assert (run.status, run.is_traced_apart, row["repeats"]) == ("optimal", False, 2)
        assert run.trace[-1].seconds == row["solver_seconds"] == row["solver_seconds_min"]
        assert row["solver_seconds"] + row["certification_seconds"] == pytest.approx(row["seconds"])


def test_scoring_counts_against_neither_the_time_nor_the_limit(run_study):
    (run,) = run_study("metrics = 'timed:slow_metric'\ntime_limit = 50\n" + MOONS, a=[0.0]).runs
    assert (run.status, run.scores["train_slow_metric"]) == ("optimal", 1)
    assert [point.scores["train_slow_metric"] for point in run.trace] == [1, 1]
    assert run.seconds < 50


def test_a_metric_that_crashes_the_worker_costs_only_the_scores(run_study):
    results = run_study("metrics = 'timed:crashing_metric'\nrepeats = 2\n" + MOONS, a=[0.0])
    assert [(run.status, run.scores, len(run.timings)) for run in results.runs] == [("optimal", {}, 2)]
    assert "exit code 70" in results.score_faults[0]


def test_polishing_can_be_switched_off_for_every_backend(run_study):
    for polish in (True, False):
        results = run_study(f"backends = ['dual:osqp', 'libsvm']\npolish = {str(polish).lower()}\ntol = 1e-3\n" + MOONS)
        assert [run.is_polished for run in results.runs] == [polish, False]
    assert all(step.startswith("derived") for run in results.runs for step in run.adjustments)


def test_a_figure_may_use_a_counter_that_a_backend_records(run_study):
    results = run_study(
        "shift = 2\n"
        + MOONS
        + "name = 'Two moons'\n[[figures]]\nname = 'a'\nx = 'milliseconds'\nproblems = 'Two moons'",
        a=[0.01],
    )
    assert (results.shift, results.rows()[0]["name"], results.focus.figures[0].x) == (2, "Two moons", "milliseconds")


def test_a_claim_is_false_only_at_the_tolerance_of_the_study(run_study):
    results = run_study("backends = [{name = 'timed:Claims', options = {factor = [0.1, 1, 10]}}]\n" + MOONS)
    assert [(row["status"], row["false_claim"]) for row in results.rows()] == [
        ("inaccurate", True),
        ("inaccurate", True),
        ("inaccurate", False),
    ]
    assert (results.runs[0].options, results.runs[0].settings) == (
        {"factor": 0.1},
        {"factor": 0.1, "unused": "default"},
    )


def test_an_indefinite_kernel_gives_no_lower_bound(run_study):
    results = run_study("backends = 'smo'\n[[problems]]\ndata = 'moons'\nrows = 40\nkernel = 'sigmoid'\ngamma = 2")
    (row,) = results.rows()
    assert (row["status"], row["suboptimality"], row["seconds_to_0.01"]) == ("stationary", None, None)


def test_a_method_without_multipliers_uses_the_best_lower_bound_of_any_run(study):
    (study.directory / "two.csv").write_text("-1,a\n1,b\n")
    backends = "['dual', {name = 'plugins:Converges', label = 'w', options = {seed = [0, 1]}}]"
    text = f"backends = {backends}\ntol = 1e-9\naccuracies = [0.2, 1e-5]\n[[problems]]\ndata = 'two.csv'\nC = 10"
    results = svmqp.run(study.write(text), study.out, report=False, progress=False)
    (case,) = results.cases
    (_, first, second) = results.runs
    assert [(run.backend, run.name) for run in (first, second)] == [("w (seed=0)", "w"), ("w (seed=1)", "w")]

    w = 1 - 0.5 ** np.arange(1, 9)
    bound = results.lower_bound(case)
    primal = w**2 / 2 + 20 * (1 - w)  # the optimum is w = 1, where it is 1/2
    assert bound == pytest.approx(0.5)
    assert [point.primal for point in first.trace[:8]] == pytest.approx(primal)
    assert [point.counters for point in first.trace[:8]] == [
        {"steps": step, "candidates": step} for step in range(1, 9)
    ]
    row = results.rows()[1]
    assert row["suboptimality"] == pytest.approx(1 - 0.5 / primal[-1])
    assert row["seconds_to_0.2"] == first.trace[7].seconds
    assert row["seconds_to_1e-05"] is None


def test_a_long_trace_is_downsampled_and_keeps_its_best_bounds():
    primal, dual = np.random.default_rng(0).random((2, 50_000))
    trace = [TracePoint(second, *bounds) for second, bounds in enumerate(zip(primal + 1, dual, strict=True))]
    kept = [trace[index] for index in select_trace_indices(trace)]
    assert len(kept) < 1000
    assert kept[:20] == trace[:20]
    assert {point.seconds for point in kept} >= {primal.argmin(), dual.argmax(), 49_999}
