import json
import signal
import subprocess
import sys
from importlib.metadata import version

import psutil
import pytest


def test_compare_prints_table_residuals_and_verdict(run):
    status, out, _ = run("compare", "wdbc")
    assert status == 0
    assert out.startswith("wdbc: 569 rows, 30 features")
    assert [line.split()[0] for line in out.splitlines() if " optimal " in line] == ["primal:piqp", "dual:piqp", "smo"]
    assert "slack_complementary" in out
    assert out.endswith("All 3 backends closed the gap to 1e-06, and their solutions agree.\n")


def test_json_is_one_strict_object(run, tmp_path):
    (tmp_path / "two.csv").write_text("x,class\n4,no\n6,yes\n")
    status, out, _ = run("compare", tmp_path / "two.csv", "--C", "inf", "--backends", "SMO,dual:osqp", "--json")
    result = json.loads(out, parse_constant=pytest.fail)
    assert (status, result["agree"], result["problem"]["rows"], result["problem"]["C"]) == (0, True, 2, None)
    assert [each["primal"] for each in result["solutions"]] == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["sinc", "--kind", "SVR", "--epsilon", "0.05", "--C", "3"], {"kind": "svr", "epsilon": 0.05, "C": 3}),
        (["iris", "--kind", "one-class", "--nu", "0.2"], {"nu": 0.2, "C": None, "classes": None}),
        (["moons", "--no-intercept"], {"kind": "svc", "C": 1, "intercept": False}),
    ],
)
def test_options_are_passed_to_problem(run, arguments, expected):
    status, out, _ = run("solve", *arguments, "--kernel", "rbf", "--backend", "dual", "--json")
    assert status == 0
    assert expected.items() <= json.loads(out)["problem"].items()


def test_uncertified_solution_exits_with_1(run):
    status, out, _ = run("solve", "overlap", "--backend", "dual:osqp", "--option", "tighten=false")
    assert (status, "inaccurate" in out) == (1, True)


def test_proved_infeasibility_exits_with_0(run):
    status, out, _ = run("compare", "overlap", "--C", "inf")
    assert (status, "Use a finite C" in out) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.csv"], "missing.csv"),
        (["iris"], "--classes"),
        (["moons", "--C", "-1"], "C must be a positive number"),
        (["moons", "--backends", "smo,duel"], "did you mean 'dual'"),
        (["moons", "--gamma", "2"], "--kernel rbf"),
        (["moons", "--kernel", "rbf", "--gamma", "wide"], "gamma"),
        (["moons", "--option", "tighten"], "NAME=VALUE"),
        (["sinc"], "--kind svr"),
        (["moons", "--kind", "nu-svc", "--C", "2"], "no parameter C"),
        (["moons", "--epsilon", "0.2"], "no parameter epsilon"),
        (["sinc", "--kind", "svrr"], "did you mean 'svr'"),
    ],
)
def test_bad_input_is_one_line_and_exits_with_2(run, arguments, cause):
    status, out, err = run("compare", *arguments, "--json")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_backends_command_lists_backends_and_engines(run):
    listed = json.loads(run("backends", "--json")[1])
    assert {"auto", "primal", "dual", "smo"} <= set(listed["backends"])
    assert {"piqp", "osqp", "clarabel"} <= set(listed["engines"])


def test_version(run):
    assert run("--version") == (0, f"svmqp {version('svmqp')}\n", "")


def test_resumed_study_reports_stored_runs(run, tmp_path):
    study = tmp_path / "study.toml"
    out = tmp_path / "out"
    study.write_text("backends = ['dual']\ntrace = false\n[[problems]]\ndata = 'gaussians'\nrows = 20\nC = [1, 2]")
    assert "stored already" not in run("run", study, "--out", out).err
    next(out.glob(".svmqp/runs/*")).unlink()
    unfinished = run("report", out)
    assert (unfinished.status, "The study is unfinished" in unfinished.out) == (1, True)
    resumed = run("run", study, "--out", out)
    assert (resumed.status, resumed.err.splitlines()[0]) == (0, "Runs stored already: 1 of 2.")


def test_help_does_not_import_numerical_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "svmqp", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in lines}
    assert "svmqp.cli" in loaded
    assert not loaded & {"numba", "cvxpy", "sklearn", "matplotlib", "numpy"}


GIL_HOLDING_BACKEND = """
import os, sys, svmqp
class Busy(svmqp.Backend):
    def candidates(self, task):
        print(os.getpid(), file=sys.stderr, flush=True)
        yield sum(range(10**13))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses signals")
@pytest.mark.parametrize(("stop", "limit"), [("SIGINT", []), ("SIGKILL", ["--time-limit", "3600"])])
def test_signal_terminates_solver_that_holds_the_gil(tmp_path, stop, limit):
    (tmp_path / "busy.py").write_text(GIL_HOLDING_BACKEND)
    command = [sys.executable, "-m", "svmqp", "solve", "moons", "--backend", "busy:Busy", *limit]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        solver = psutil.Process(int(next(line for line in process.stderr if line.strip().isdigit())))
        process.send_signal(signal.Signals[stop])
        try:
            assert process.communicate(timeout=30)[1] == ""  # the pipe closes once the solver has gone too
        finally:
            if solver.is_running():
                solver.kill()


def test_plugin_is_imported_from_the_working_directory(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    (tmp_path / "local_backend.py").write_text("from svmqp.backends.smo import SMO\nclass Mine(SMO): pass\n")
    assert run("solve moons --backend local_backend:Mine").status == 0
