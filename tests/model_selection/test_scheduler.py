"""Interrupts, time and memory limits, and Dask."""

import json
import signal
import threading
import time

import pytest
from sklearn import svm
from sklearn.datasets import make_moons

import svmqp
from svmqp.backends.registry import get_backend
from svmqp.model_selection import jobs
from svmqp.model_selection.jobs import Hyperparameters, MetricScorer, build_paths
from svmqp.model_selection.metrics import EvaluationTargets
from svmqp.solving.multiclass import build_training_set
from svmqp.solving.options import SolverOptions
from svmqp.utils.compile_timer import compile_timer
from svmqp.utils.parallel import threads

SEARCH = "tune moons --rows 40 --C 1,10 --gamma 0.5,4,16 --cv 2 --json"
set_handler = signal.signal
"""The fixture `run` replaces it."""


def call_before_job(monkeypatch, job_number, action):
    started = []
    solve_variants = jobs.solve_variants

    def solve_with_hook(*arguments):
        started.append(arguments)
        if len(started) == job_number:
            action()
        return solve_variants(*arguments)

    monkeypatch.setattr(jobs, "solve_variants", solve_with_hook)
    return started


def list_scored_settings(out):
    return [each for each in json.loads(out)["grid"] if each["score"] is not None]


def test_interrupt_reports_and_saves_the_best_setting_so_far(run, monkeypatch, tmp_path):
    all_settings = list_scored_settings(run(SEARCH).out)
    before = signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(signal, "signal", set_handler)
    call_before_job(monkeypatch, 4, lambda: signal.raise_signal(signal.SIGINT))
    try:
        status, out, _ = run(f"{SEARCH} --threads 1 --save", tmp_path / "model")
    finally:
        set_handler(signal.SIGINT, before)
    assert (status, json.loads(out)["stopped_by"]) == (130, "Ctrl-C")
    assert [each["score"] for each in list_scored_settings(out)] == [
        each["score"] for each in all_settings if each["gamma"] == 0.5
    ]
    assert (tmp_path / "model").exists()


def test_cancelled_job_returns_its_finished_fits():
    X, y = make_moons(40, noise=0.3, random_state=0)
    training_set = build_training_set(X, y, kernel=svmqp.RBF(1.0))
    (path,) = build_paths({k: Hyperparameters(training_set.kernel, training_set.kind, 10.0**k) for k in range(3)})
    scorer = MetricScorer(X, [EvaluationTargets.from_labels(y, training_set.classes)], "accuracy")
    started_tasks = []

    with threads.cancellation_scope() as cancel:

        class CancellingBackend(svmqp.Backend):
            def candidates(self, task):
                started_tasks.append(task)
                if len(started_tasks) == 2:
                    cancel()
                    threads.check_cancelled()
                yield from get_backend("smo").candidates(task)

        trials = jobs.Job(jobs.Fold(0, training_set, scorer, [path], SolverOptions(CancellingBackend())), path).run(100)
    assert [trial[:3] for trial in trials] == [(0, 0, (svm.SVC(gamma=1.0).fit(X, y).score(X, y),))]


@pytest.mark.parametrize(("job", "status", "settings"), [(3, 0, 2), (1, 1, 0)])
def test_time_limit_reports_the_best_setting_so_far(run, monkeypatch, job, status, settings):
    def expire_time_limit():
        now = time.perf_counter
        monkeypatch.setattr(time, "perf_counter", lambda: now() + 5000)
        raise jobs.InputError("The time is up.")

    call_before_job(monkeypatch, job, expire_time_limit)
    outcome = run(f"{SEARCH} --threads 1 --time-limit 1000")
    result = json.loads(outcome.out)
    assert (outcome.status, result["stopped_by"], len(list_scored_settings(outcome.out))) == (
        status,
        "The time limit",
        settings,
    )
    assert not any(each["error"] for each in result["grid"])


def test_concurrent_jobs_share_the_memory_limit(run, monkeypatch):
    started = call_before_job(monkeypatch, 0, None)
    assert run(f"{SEARCH} --threads 4 --memory 100").status == 0
    assert 4 * max(options.cache_mb for _, _, options, _ in started) <= 100


@pytest.fixture
def scheduler():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "protocol": "tcp://", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, processes=False, **options) as local:
        yield local.scheduler_address


def test_dask_gives_the_same_scores(run, scheduler):
    status, out, _ = run(f"{SEARCH} --scheduler", scheduler)
    assert status == 0
    assert [each["scores"] for each in list_scored_settings(out)] == [
        each["scores"] for each in list_scored_settings(run(SEARCH).out)
    ]


def test_stopped_search_cancels_its_dask_jobs(run, monkeypatch, scheduler):
    has_started = threading.Event()
    has_ended = threading.Event()

    def wait_for_cancellation():
        has_started.set()
        try:
            for _ in range(3000):
                threads.check_cancelled()
                time.sleep(0.01)
        except threads.Cancelled:
            has_ended.set()
            raise

    call_before_job(monkeypatch, 1, wait_for_cancellation)
    monkeypatch.setattr(compile_timer, "get_time_excluding_compilation", lambda: 5000.0 * has_started.is_set())
    assert json.loads(run(f"{SEARCH} --time-limit 1000 --scheduler", scheduler).out)["stopped_by"] == "The time limit"
    assert has_ended.wait(30)
