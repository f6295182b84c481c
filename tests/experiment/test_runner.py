import csv
import errno
import signal
import subprocess
import sys

import pytest
from helpers import wait_for_exit

import svmqp
from svmqp import Results
from svmqp.experiment.store import Store

MOONS = "[[problems]]\ndata = 'moons'\nrows = 40\n"
SWEEP = "trace = false\nbackends = [LOGGED]\n" + MOONS + "C = [1, 2, 3, 4]"


def run_study(study, text, **keywords):
    return svmqp.run(study.write(text), study.out, report=False, progress=False, **keywords)


def test_no_curve_is_kept_without_trace(study):
    assert {each.trace for each in run_study(study, SWEEP).runs} == {()}


def test_a_study_warms_up_traces_its_timed_solves_and_can_be_extended(study):
    results = run_study(study, "repeats = 3\nbackends = [LOGGED]\n" + MOONS + "C = [1, 2]")
    solves = study.read_solves()
    assert [(C, traced) for C, traced, *_ in solves] == [(C, True) for C in (1, 2) for _ in range(4)]
    assert len({process for _, _, process, _ in solves}) == 1

    direct = svmqp.solve(svmqp.Problem(*svmqp.load("moons", rows=40)), "dual")
    first = results.runs[0]
    assert (first.backend, first.status, len(first.timings), first.threads) == ("logged", "optimal", 3, 1)
    assert (first.certificate.primal, first.slack_total) == pytest.approx(
        (direct.certificate.primal, sum(direct.slacks))
    )
    assert len(first.trace) > len(direct.trace)
    assert first.trace[-1].gap <= 1e-6
    assert first.versions.keys() >= {"svmqp", "numpy"}
    assert sys.platform != "linux" or first.peak_memory > 10**7

    extended = run_study(study, "repeats = 3\nbackends = ['primal', LOGGED]\n" + MOONS + "C = 1")
    assert study.read_solves() == solves
    (case,) = Results.open(study.out).cases
    assert (extended.agree, case.runs[1]) == (True, first)
    assert [(pair.first, pair.second, pair.agree) for pair in case.pairs] == [("primal", "logged", True)]
    assert case.comparison.solutions["logged"].w == pytest.approx(direct.w)


def test_each_kind_of_failure_affects_only_its_own_run(study):
    (study.directory / "broken.py").write_text("def (")
    backends = ["plugins:Crashes", "plugins:ExhaustsMemory", "broken:Solver", "dual"]
    text = f"{MOONS}backends = 'plugins:Hangs'\ntime_limit = 0.5\n{MOONS}backends = {backends}"
    results = run_study(study, text, jobs=64)
    hangs, crashes, exhausts_memory, broken, healthy = results.runs
    assert [each.status for each in results.runs] == ["time_limit", "failed", "too_large", "failed", "optimal"]
    assert hangs.claim == "nearly"
    assert hangs.certificate.dual < healthy.certificate.primal < hangs.certificate.primal
    assert "exit code 70" in crashes.message
    assert "memory" in exhausts_memory.message
    assert "SyntaxError" in broken.message
    assert not results.agree


def test_a_failure_is_kept_until_it_is_retried_and_an_edit_is_always_run(study):
    source = "from plugins import *\nclass Solver(Dual):\n    def refusal(self, problem): return Path({!r}).read_text()"
    (study.directory / "refusing.py").write_text(source.format(str(study.log)))
    text = "backends = ['refusing:Solver']\n" + MOONS
    study.log.write_text("not today")
    assert run_study(study, text).runs[0].message == "not today"
    study.log.write_text("")
    assert run_study(study, text).runs[0].message == "not today"
    assert run_study(study, text, retry=True).agree
    (study.directory / "refusing.py").write_text(source.format(str(study.log)) + " or 'edited'")
    assert run_study(study, text).runs[0].message == "edited"


def test_compiling_counts_against_no_limit_in_a_backend_passed_as_an_object(tmp_path):
    class Compiles(svmqp.Backend):
        def candidates(self, task):
            import time

            from numba.core.compiler_lock import global_compiler_lock

            from svmqp.backends.qp import Dual

            if not vars(self):
                with global_compiler_lock:
                    self.slept = time.sleep(2.5)
            yield from Dual().candidates(task)

    experiment = svmqp.Experiment(backends=Compiles(), time_limit=1, problems={"data": "moons", "rows": 40})
    (only,) = svmqp.run(experiment, tmp_path, report=False, progress=False).runs
    assert (only.backend, only.status) == ("compiles", "optimal")


def test_a_full_disk_loses_only_the_current_run(study, monkeypatch):
    def write_until_full(store, key, stored, solution, write=Store.write_run):
        if solution.problem.C == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(store, key, stored, solution)

    with monkeypatch.context() as full:
        full.setattr(Store, "write_run", write_until_full)
        with pytest.raises(OSError, match="No space"):
            run_study(study, SWEEP)
    wait_for_exit(study.read_solves()[0][2])
    study.log.write_text("")
    assert run_study(study, SWEEP).agree
    assert {C for C, *_ in study.read_solves()} == {3, 4}


def test_system_errors_are_not_stored_as_a_backend_result(study):
    fault = study.directory / "log.fault"
    text = (
        f"trace = false\nbackends = [{{name = 'plugins:InjectsFaults', options = {{log = '{study.log}'}}}}]\n" + MOONS
    )
    for faults, message in (("ENOSPC", "No space left"), ("SIGTERM SIGINT", "SIGINT.*run the command again")):
        fault.write_text(faults)
        with pytest.raises(OSError, match=message):
            run_study(study, text)
        assert not any(study.out.glob(".svmqp/runs/*"))
    fault.write_text("SIGKILL SIGKILL SIGKILL")
    assert "memory" in run_study(study, text).runs[0].message
    assert run_study(study, text).runs[0].status == "optimal"  # it is retried by default, and survives one more kill
    assert fault.read_text() == ""


def test_a_run_ends_when_the_gap_first_reaches_tol(tmp_path):
    problem = svmqp.Problem(*svmqp.load("moons", rows=40), C=100)
    approximate = 0.999 * svmqp.solve(problem, "dual", tol=1e-10).alpha

    class RepeatsAnswer(svmqp.Backend):
        def candidates(self, task):
            for task.counters["answers"] in range(1, 5):
                yield svmqp.Candidate(alpha=approximate)

    experiment = svmqp.Experiment(backends=RepeatsAnswer(), tol=0.1, problems={"data": "moons", "rows": 40, "C": 100})
    (case,) = svmqp.run(experiment, tmp_path, report=False, progress=False).cases
    assert (case.runs[0].status, case.runs[0].counters) == ("optimal", {"answers": 1})
    assert case.comparison.solutions["repeatsanswer"].alpha == pytest.approx(approximate, rel=1e-12), "it was polished"


def test_a_second_command_waits_for_the_lock_and_resumes_after_a_kill(study):
    study.write(SWEEP)
    study.block_file.touch()
    first = subprocess.Popen(study.command)
    second = None
    try:
        worker, _ = study.wait_for_blocked_solve()
        second = subprocess.Popen(study.command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        assert any("Waiting for another" in line for line in second.stderr)
        interrupted = Results.open(study.out)
        assert (len(interrupted.cases), interrupted.missing) == (2, 2)

        study.log.write_text("")
        first.kill()
        wait_for_exit(worker)
        study.block_file.unlink()
        printed, progress = second.communicate(timeout=120)
    finally:
        for process in filter(None, (first, second)):
            process.kill()
            process.wait()
    assert (second.returncode, {C for C, *_ in study.read_solves()}) == (0, {3, 4})
    assert "4 optimal" in printed
    assert "2/2" in progress
    with (study.out / "results.csv").open(encoding="utf-8-sig") as table:
        rows = [(row["data"], row["backend"], float(row["C"]), row["status"]) for row in csv.DictReader(table)]
    assert rows == [("moons", "logged", C, "optimal") for C in (1, 2, 3, 4)]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_in_python_leaves_no_worker(study):
    study.write(SWEEP)
    study.block_file.touch()
    script = (
        "import signal, sys, psutil, svmqp\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "try: svmqp.run(*sys.argv[1:])\n"
        "except KeyboardInterrupt: print(psutil.Process().children(), svmqp.Results.open(sys.argv[2]).missing)"
    )
    with subprocess.Popen([sys.executable, "-c", script, study.file, study.out], stdout=subprocess.PIPE) as process:
        try:
            study.wait_for_blocked_solve()
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[0].strip() == b"[] 2"
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("text", "status"), [("backends = ['plugins:ExhaustsMemory']\n" + MOONS, 1), ("titel = ''", 2)]
)
def test_exit_status_is_1_for_a_failed_run_and_2_for_bad_input(study, text, status):
    study.write(text)
    assert subprocess.run(study.command, capture_output=True).returncode == status
