import io
import math
import os
import threading
import time
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.svm import SVC

import svmqp
from svmqp.certificate.certifier import Certifier
from svmqp.solving import driver, stopping
from svmqp.solving.batch import Batch, layout
from svmqp.testing import make_overlapping_classes

PROBLEM = svmqp.Problem(*make_overlapping_classes())


class ScriptedBackend(svmqp.Backend):
    """Yields half the optimum, and then calls `callback`."""

    def __init__(self, callback=lambda: None):
        self.callback = callback
        self.alpha = svmqp.solve(PROBLEM).alpha

    def candidates(self, task):
        yield svmqp.Candidate(alpha=task.problem.sum_duplicates(self.alpha / 2), claim="solved", claims_optimal=True)
        self.callback()


def raise_error(error):
    raise error


def test_backend_claim_is_reported_but_does_not_set_status():
    solution = svmqp.solve(PROBLEM, ScriptedBackend())
    assert (solution.status, solution.claim, solution.claims_optimal) == ("inaccurate", "solved", True)
    assert [point.gap for point in solution.trace] == [solution.certificate.gap]


@pytest.mark.parametrize(("error", "status"), [(RuntimeError("no licence"), "failed"), (MemoryError(), "too_large")])
def test_backend_exception_keeps_best_solution(error, status):
    solution = svmqp.solve(PROBLEM, ScriptedBackend(lambda: raise_error(error)))
    assert solution.status == status
    assert str(error) in solution.message
    assert solution.certificate.gap < 1


def test_backend_that_never_improves_is_stopped():
    class ConstantBackend(svmqp.Backend):
        def candidates(self, task):
            while True:
                yield svmqp.Candidate(alpha=np.zeros(len(task.problem)))

    assert svmqp.solve(PROBLEM, ConstantBackend()).status == "inaccurate"


def test_hanging_backend_is_terminated_and_best_solution_is_returned():
    assert svmqp.solve(PROBLEM, "dual", time_limit=100).status == "optimal"  # and the worker is now warm
    solution = svmqp.solve(PROBLEM, ScriptedBackend(lambda: time.sleep(3600)), time_limit=3)
    assert solution.status == "time_limit"
    assert solution.certificate.gap < 1


def test_worker_crash_gives_status_failed():
    solution = svmqp.solve(PROBLEM, ScriptedBackend(lambda: os._exit(3)), time_limit=100)
    assert (solution.status, "exit code 3" in solution.message) == ("failed", True)


@pytest.mark.parametrize("backend", ["auto", "smo", "newton", "interior", "coordinate"])
def test_builtin_backends_stop_at_time_limit(backend):
    solution = svmqp.solve(svmqp.Problem(*make_overlapping_classes(3000)), backend, time_limit=1e-9)
    assert solution.status == "time_limit"
    assert solution.certificate.gap > 1e-6


@pytest.mark.parametrize("backend", ["primal", "dual"])
def test_oversized_qp_is_rejected_before_allocation(backend):
    problem = svmqp.Problem(*make_overlapping_classes(250_000), kernel="rbf")
    tracemalloc.start()
    solution = svmqp.solve(problem, backend)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (solution.status, "smo" in solution.message) == ("too_large", True)
    assert peak < 100e6
    with pytest.raises(svmqp.InputError, match="no model"):
        solution.predict(problem.X)


def test_solve_continues_until_w_converges():
    problem = PROBLEM.with_C(1e-8)
    solution = svmqp.solve(problem)
    assert solution.certificate.w_radius <= 0.1
    assert solution.w == pytest.approx(1e-8 * problem.y @ problem.X, rel=0.1)  # every α is at C


def test_message_reports_unconverged_w():
    solution = svmqp.solve(svmqp.Problem([[-1.0], [0.0], [1.0]], [0, 1, 0]))
    assert (solution.status, "direction of w is not proved" in solution.message) == ("optimal", True)


@pytest.mark.parametrize("backend", ["auto", "smo"])
@pytest.mark.parametrize("kernel", ["linear", "rbf", "poly"])
@pytest.mark.parametrize(("standardize", "tol"), [(True, 1e-10), (False, 1e-6)])
def test_real_data_is_certified_with_and_without_scaling(backend, kernel, standardize, tol):
    problem = svmqp.Problem(*svmqp.load("wdbc", standardize=standardize), kernel=kernel)
    assert svmqp.solve(problem, backend, tol).status == "optimal"


def make_sparse_data(rows=1500):
    X = sp.random_array((rows, 3000), density=0.01, format="csr", rng=0)
    X.indices = X.indices.astype(np.int32)
    X.indptr = X.indptr.astype(np.int32)
    return X, X @ np.random.default_rng(0).normal(size=3000) > 0


@pytest.mark.parametrize(
    ("data", "kernel", "method"),
    [
        (make_overlapping_classes(3000), "linear", "newton"),
        (make_overlapping_classes(12_000, apart=1.5), "linear", "newton"),
        (make_overlapping_classes(4000), "rbf", "smo"),
        (make_overlapping_classes(2500, 150, apart=2), "rbf", "smo"),
        (make_sparse_data(), "linear", "coordinate"),
        (make_sparse_data(), "rbf", "smo"),
    ],
)
def test_auto_matches_libsvm_on_problems_large_enough_to_shrink_and_cache(data, kernel, method):
    X, y = data
    problem = svmqp.Problem(X, y, kernel=kernel)
    solution = svmqp.solve(problem)
    assert (solution.status, solution.method) == ("optimal", method)
    expected = SVC(kernel=kernel, tol=1e-6).fit(X, y).decision_function(X[:200])
    assert solution.decision_function(X[:200]) == pytest.approx(expected, abs=2e-3)
    assert svmqp.solve(problem, threads=1).alpha.tolist() == solution.alpha.tolist()
    assert svmqp.solve(problem, options={"cache_mb": 4}).status == "optimal"


@pytest.mark.parametrize("C", [1e-3, 1e-2, 1e-1])
def test_coordinate_terminates_when_every_variable_is_at_a_bound(C):
    for seed in range(10):
        X = sp.random_array((60, 2000), density=0.02, format="csr", rng=seed)
        assert svmqp.solve(svmqp.Problem(X, np.arange(60) % 3 == 0, C)).status == "optimal"


def test_auto_reports_fallback_to_another_method():
    X, y = make_sparse_data(300)
    X = sp.vstack([X, 1.001 * X]).tocsr()  # near copies with the other label defeat single-variable steps
    solution = svmqp.solve(svmqp.Problem(X, np.append(y, ~y), C=1e4))
    assert (solution.status, solution.method) == ("optimal", "coordinate, then smo")
    assert "coordinate was slow or stalled" in solution.message


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_path_matches_cold_starts_in_requested_order(kernel):
    problem = svmqp.Problem(*make_overlapping_classes(900), kernel=kernel)
    Cs = [4, 0.1, 1, 2]
    for C, warm in zip(Cs, svmqp.solve_path(problem, Cs), strict=True):
        assert warm.problem.C == C
        assert svmqp.Comparison(warm.problem, {"warm": warm, "cold": svmqp.solve(warm.problem, "dual")}).agree


def test_warm_start_at_optimum_needs_fewer_steps():
    problem = svmqp.Problem(*make_overlapping_classes(900), kernel="rbf")
    cold = svmqp.solve(problem, "smo", 1e-9)
    warm = svmqp.solve(problem, "smo", start=cold)
    assert warm.status == "optimal"
    assert warm.counters["pair_steps"] < cold.counters["pair_steps"] / 10


@pytest.mark.parametrize("backend", ["smo", "newton", "interior", "primal", "dual:osqp"])
def test_trace_has_decreasing_gap_and_increasing_time(backend):
    trace = svmqp.solve(svmqp.Problem(*make_overlapping_classes(400, 10)), backend, trace=True).trace
    assert len(trace) >= 3
    assert trace[0].gap > 1e-4 > 1e-6 >= trace[-1].gap
    if backend != "primal":  # whose engine restarts, so that each solve is timed alone
        assert [point.seconds for point in trace] == sorted(point.seconds for point in trace)


def test_engine_at_default_tolerance_claims_success_but_is_inaccurate():
    solution = svmqp.solve(PROBLEM, "dual:osqp", options={"tighten": False})
    assert (solution.claim, solution.status) == ("solved", "inaccurate")
    limited = svmqp.solve(PROBLEM, "primal", options={"tighten": False, "max_iter": 1})
    assert (limited.claim, limited.method) == ("max iter reached", "primal:piqp")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"backend": "smoo"}, "did you mean 'smo'"),
        ({"backend": "dual:clarabell"}, "did you mean 'clarabel'"),
        ({"backend": "smo:osqp"}, "only primal and dual"),
        ({"backend": "no_such_module:Thing"}, "No module named"),
        ({"backend": "smo", "options": {"cache": 1}}, "did you mean 'cache_mb'"),
        ({"backend": "dual", "options": {"max_iters": 1}}, "did you mean 'max_iter'"),
        ({"backend": "dual:osqp", "options": {"max_iters": 1}}, "max_iters"),
        ({"tol": 0}, "tol"),
        ({"tol": math.inf}, "less than 1"),
        ({"time_limit": -1}, "time_limit"),
        ({"threads": 0}, "threads"),
    ],
)
def test_invalid_argument_error_names_the_cause(arguments, cause):
    with pytest.raises(svmqp.InputError, match=cause):
        svmqp.solve(PROBLEM, **arguments)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_shown_only_on_a_terminal(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(driver, "_PROGRESS_DELAY", 0)
    svmqp.solve(PROBLEM)
    assert ("auto: gap about" in stream.getvalue()) == is_terminal


@pytest.mark.parametrize("name", ["costs", "y", "X"])
def test_problem_arrays_are_read_only_for_backends(name):
    class MutatingBackend(svmqp.Backend):
        def candidates(self, task):
            getattr(task.problem, name)[:] = 0
            yield svmqp.Candidate()

    assert "read-only" in svmqp.solve(svmqp.Problem(PROBLEM.X + 100, PROBLEM.y), MutatingBackend()).message


def test_warm_start_is_skipped_if_it_would_exceed_time_limit():
    problem = svmqp.Problem(*make_overlapping_classes(200_000, 30), kernel="rbf")
    solution = svmqp.solve(problem, start=np.ones(problem.rows), time_limit=0.01)
    assert (solution.status, len(solution.support) < 5000) == ("time_limit", True)


@pytest.mark.parametrize("backend", ["auto", "smo", "primal", "libsvm"])
def test_empty_columns_are_not_stored_during_the_solve(backend):
    X, y = make_overlapping_classes(20)
    feature_count = 2**22
    columns = [5, 70_000, feature_count - 1]
    wide_X = sp.csr_array((X.ravel(), np.tile(columns, 20), np.arange(0, 61, 3)), (20, feature_count))
    problem = svmqp.Problem(wide_X, y)
    svmqp.solve(problem, backend)  # compiles what is needed
    tracemalloc.start()
    solution = svmqp.solve(problem, backend)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert solution.status == "optimal"
    assert np.flatnonzero(solution.w).tolist() == columns
    assert solution.w[columns] == pytest.approx(SVC(kernel="linear", tol=1e-9).fit(X, y).coef_[0], abs=1e-3)
    assert peak_bytes < 1.5 * solution.w.nbytes


def test_unpicklable_backend_gives_status_failed():
    solution = svmqp.solve(PROBLEM, ScriptedBackend(threading.Lock()), time_limit=100)
    assert (solution.status, "pickle" in solution.message) == ("failed", True)


def test_negative_gap_in_driver_gives_status_failed(monkeypatch):
    bound_dual = Certifier.bound_dual

    def overestimate_dual(*arguments):
        point = bound_dual(*arguments)
        return point._replace(bound=point.bound._replace(value=point.bound.value + 1))

    monkeypatch.setattr(Certifier, "bound_dual", overestimate_dual)
    solution = svmqp.solve(PROBLEM, "smo")
    assert (solution.status, solution.certificate) == ("failed", None)
    assert "exceeds primal" in solution.message


def test_negative_gap_in_batch_is_solved_again_by_driver(monkeypatch):
    solve = Batch.solve

    def overestimate_dual(self, deadline):
        solve(self, deadline)
        self.results[..., layout.DUAL] += 1

    monkeypatch.setattr(Batch, "solve", overestimate_dual)
    model = svmqp.SVC(kernel="linear").fit(PROBLEM.X, PROBLEM.y)
    assert 0 <= model.certificate_.gap <= 1e-6
    assert model.n_iter_[0] > 1


def test_costly_certification_is_not_repeated_once_the_gap_is_rounding_error(monkeypatch):
    problem = svmqp.Problem(*make_overlapping_classes(500, 5), kernel="rbf")
    repeated = svmqp.solve(problem, "smo", tol=1e-16)
    monkeypatch.setattr(stopping, "_MAX_CHEAP_CERTIFICATION_SECONDS", 0.0)
    stopped = svmqp.solve(problem, "smo", tol=1e-16)
    assert stopped.status == repeated.status == "inaccurate"
    assert len(stopped.trace) < len(repeated.trace)
    assert stopped.certificate.gap < 2 * repeated.certificate.gap
    assert svmqp.solve(problem, "smo", tol=1e-13).status == "optimal"
