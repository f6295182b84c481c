"""`solver_seconds` measures a backend's own work, and a backend is stopped only when it has stalled."""

import itertools

import numpy as np
import pytest

import svmqp
from svmqp.backends.qp.engines import get_engine
from svmqp.certificate.certifier import Certifier
from svmqp.solving import driver, stopping
from svmqp.solving.driver import Driver
from svmqp.solving.options import SolverOptions
from svmqp.solving.stopping import IncumbentTracker
from svmqp.testing import make_overlapping_classes
from svmqp.utils.compile_timer import compile_timer

PROBLEM = svmqp.Problem(*make_overlapping_classes(40))


@pytest.fixture(scope="module")
def optimal_alpha():
    return svmqp.solve(PROBLEM, "dual", 1e-11).alpha


@pytest.fixture
def advance_time(monkeypatch):
    """Replace real time by a simulated clock, and return the function that advances it."""
    now = [0.0]
    monkeypatch.setattr(compile_timer, "get_time_excluding_compilation", lambda: now[0])

    def advance_clock(seconds):
        now[0] += seconds

    return advance_clock


@pytest.fixture
def slow_certification(monkeypatch, advance_time):
    """Make the certification of each candidate take 100 simulated seconds."""
    add_candidate = IncumbentTracker.add_candidate

    def add_slowly(self, candidate):
        advance_time(100)
        return add_candidate(self, candidate)

    monkeypatch.setattr(IncumbentTracker, "add_candidate", add_slowly)


class LinearAscent(svmqp.Backend):
    """Moves from 0 to `alpha` in `step_count` equal steps, and calls `work(task)` before each."""

    interruptible = True

    def __init__(self, alpha, step_count, work=lambda task: None):
        self.alpha = alpha
        self.step_count = step_count
        self.work = work

    def candidates(self, task):
        for step in range(1, self.step_count + 1):
            self.work(task)
            yield svmqp.Candidate(alpha=self.alpha * step / self.step_count)


class WrappedPIQP(svmqp.Engine):
    """A plug-in engine that calls `work()` in each solve."""

    def __init__(self, work=lambda: None, resumes=False):
        self.work = work
        self.resumes = resumes

    def solver(self, qp, options):
        solve = get_engine("piqp").solver(qp, options)

        def work_and_solve(tolerance):
            self.work()
            return solve(tolerance)

        return work_and_solve


@pytest.mark.parametrize("trace", [False, True])
@pytest.mark.parametrize("step_count", [1, 50])
@pytest.mark.usefixtures("slow_certification")
def test_solver_seconds_exclude_certification(optimal_alpha, advance_time, step_count, trace):
    backend = LinearAscent(optimal_alpha, step_count, lambda task: advance_time(2 / step_count))
    solution = svmqp.solve(PROBLEM, backend, trace=trace)
    assert solution.solver_seconds == solution.trace[-1].seconds == pytest.approx(2)
    assert solution.certification_seconds == pytest.approx(100 * step_count)
    assert solution.seconds == pytest.approx(2 + 100 * step_count)


def test_solver_seconds_include_polishing_of_the_certified_candidate_only(monkeypatch, advance_time):
    def add_delay(owner, name, seconds):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: (advance_time(seconds), function(*arguments))[1])

    add_delay(Certifier, "compute_bounds", 100)
    monkeypatch.setattr(stopping, "sparsify_solution", lambda certifier, bounds: (bounds, True))
    add_delay(stopping, "sparsify_solution", 1)
    solution = svmqp.solve(PROBLEM, "dual:osqp", trace=True)
    assert len(solution.trace) > 2
    assert solution.solver_seconds == 1
    assert solution.certification_seconds == 100 * len(solution.trace)


def test_solver_seconds_exclude_time_that_the_backend_pauses(optimal_alpha, advance_time):
    def work(task):
        advance_time(1)
        with task.timer.paused():
            advance_time(10)

    assert svmqp.solve(PROBLEM, LinearAscent(optimal_alpha, 3, work)).solver_seconds == 3


@pytest.mark.parametrize("resumes", [False, True])
def test_engine_is_charged_for_earlier_tolerances_only_if_it_resumes(advance_time, resumes):
    engine = WrappedPIQP(lambda: advance_time(1), resumes)
    times = [point.seconds for point in svmqp.solve(PROBLEM, "dual", options={"engine": engine}, trace=True).trace]
    assert len(times) > 2
    assert times == (list(range(1, len(times) + 1)) if resumes else [1] * len(times))


@pytest.mark.parametrize(("limit_solver_time", "expected_status"), [(False, "time_limit"), (True, "optimal")])
@pytest.mark.usefixtures("slow_certification")
def test_time_limit_can_exclude_certification(optimal_alpha, advance_time, limit_solver_time, expected_status):
    backend = LinearAscent(optimal_alpha, 5, lambda task: advance_time(1))
    options = SolverOptions(backend, time_limit=10, limit_solver_time=limit_solver_time)
    assert Driver(PROBLEM, options).solve().status == expected_status


def test_plugin_engine_is_not_polished():
    solution = svmqp.solve(PROBLEM, "dual", options={"engine": WrappedPIQP()})
    assert solution.status == "optimal"
    assert all(adjustment.startswith("derived") for adjustment in solution.adjustments)
    assert len(svmqp.solve(PROBLEM, "dual").support) < len(solution.support)


@pytest.mark.parametrize("backend", ["smo", "newton", "dual"])
def test_polishing_can_be_disabled_for_any_backend(backend):
    def list_improvements(polish):
        solution = Driver(PROBLEM, SolverOptions(backend, polish=polish)).solve()
        return [adjustment for adjustment in solution.adjustments if not adjustment.startswith("derived")]

    assert list_improvements(polish=True)
    assert not list_improvements(polish=False)


def test_backend_whose_dual_improves_slowly_is_not_stopped(optimal_alpha):
    solution = svmqp.solve(PROBLEM, LinearAscent(optimal_alpha, 1500))
    assert solution.status == "optimal"
    assert len(solution.trace) == 1500


def test_backend_whose_bounds_change_only_by_rounding_has_stalled(optimal_alpha):
    class Jitter(svmqp.Backend):
        def candidates(self, task):
            for step in itertools.count():
                yield svmqp.Candidate(alpha=optimal_alpha / 2 * (1 + 1e-18 * step))

    solution = svmqp.solve(PROBLEM, Jitter())
    assert (solution.status, len(solution.trace)) == ("inaccurate", 302)
    assert "stopped improving" in solution.message


def test_candidate_budget_applies_only_without_time_limit(optimal_alpha, monkeypatch):
    monkeypatch.setattr(driver, "CANDIDATE_BUDGET", 10)
    backend = LinearAscent(optimal_alpha, 20)
    solution = svmqp.solve(PROBLEM, backend)
    assert (solution.status, len(solution.trace)) == ("inaccurate", 10)
    assert "budget of 100,000 candidates" in solution.message
    assert svmqp.solve(PROBLEM, backend, time_limit=1000).status == "optimal"


@pytest.mark.parametrize("time_limit", ["1e-09", "0.002"])
def test_multiclass_timeout_reports_the_limit_that_was_passed(run, tmp_path, time_limit):
    table = np.column_stack([np.random.default_rng(0).normal(size=(6000, 4)), np.arange(6000) % 3])
    np.savetxt(tmp_path / "classes.csv", table, delimiter=",", fmt="%.4g")
    status, out, err = run("solve --kernel rbf --time-limit", time_limit, tmp_path / "classes.csv")
    assert status == 1
    assert f"time limit of {time_limit} s" in " ".join((out + err).split())
