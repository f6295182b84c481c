import os
import signal
import subprocess
import sys
import tempfile
import time
from textwrap import dedent

import numpy as np
import pytest
from helpers import wait_for_exit
from sklearn.svm import SVC

import svmqp
from svmqp.backends import get_backend
from svmqp.backends.qp.backend import Dual

X, Y = svmqp.load("moons", rows=40)
PROBLEM = svmqp.Problem(X, Y, kernel=svmqp.RBF(0.5))
HIGHS_SOLVER = """
    import highspy
    solver = highspy.Highs()
    solver.setOptionValue("qp_regularization_value", 1e-12)
    solver.readModel(sys.argv[1])
    solver.run()
    solution = solver.getSolution()
    print(*solution.col_value, sep="\\n", file=output)
"""
ROW_DUALS = "    print(*solution.row_dual, sep='\\n', file=output)\n"
SLEEPING_TREE = """
    import os, pathlib, subprocess, time
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    pathlib.Path("pids.part").write_text(f"{os.getpid()} {child.pid}")
    os.rename("pids.part", "pids")
"""


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, monkeypatch):
    (temporary_directory := tmp_path / "temporary files").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    monkeypatch.chdir(tmp_path)
    yield
    assert list(temporary_directory.iterdir()) == []


def build_command(script, *arguments):
    source = "import sys\noutput = open(sys.argv[2], 'w', buffering=1)\n" + dedent(script)
    return [sys.executable, "-c", source, "{problem}", "{solution}", *arguments]


def solve_with(script, backend="dual:command", problem=PROBLEM, arguments=(), tighten=False, **keywords):
    options = {"command": build_command(script, *arguments), "tighten": tighten}
    return svmqp.solve(problem, backend, options=options, **keywords)


def assert_processes_end(pid_file):
    for pid in pid_file.read_text().split():
        wait_for_exit(int(pid))


@pytest.mark.parametrize("row_duals", ["", ROW_DUALS], ids=["x only", "with duals"])
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("backend", ["primal:command", "dual:command"])
def test_external_solution_is_certified_and_matches_libsvm(backend, kernel, row_duals):
    problem = svmqp.Problem(X, Y, kernel=svmqp.RBF(0.5) if kernel == "rbf" else kernel)
    solution = solve_with(HIGHS_SOLVER + row_duals, backend, problem, tol=1e-5)
    assert solution.status == "optimal", solution.message
    expected = SVC(kernel=kernel, gamma=0.5, tol=1e-9).fit(X, Y).decision_function(X)
    assert solution.decision_function(X) == pytest.approx(expected, abs=1e-3)
    assert solution.claims_optimal is None


def test_wrong_solution_is_not_polished_or_believed():
    solution = solve_with("print('status optimal', *['0.5'] * 40, sep='\\n', file=output)")
    assert (solution.status, solution.claim, solution.claims_optimal) == ("inaccurate", "optimal", True)
    assert solution.alpha == pytest.approx(np.full(40, 0.5))
    assert not get_backend("dual:command", {"command": build_command("")}).polishes


def test_reported_time_and_iterations_are_used():
    solution = solve_with(HIGHS_SOLVER + "    print('# note\\nseconds 1D3\\niterations 7', file=output)", tol=1e-5)
    assert 1000 <= solution.solver_seconds < 1010
    assert solution.counters == {"iterations": 7}


def test_writing_the_problem_is_not_charged(monkeypatch):
    from svmqp.backends.qp.engines import command

    def generate_slowly(qp, generate=command.generate_mps):
        time.sleep(0.5)
        return generate(qp)

    monkeypatch.setattr(command, "generate_mps", generate_slowly)
    solution = solve_with("print(*['0.5'] * 40, sep='\\n', file=output)")
    assert 0 < solution.solver_seconds <= solution.seconds - 0.5


def test_tolerance_is_substituted_and_no_shell_is_used(tmp_path):
    script = HIGHS_SOLVER + "    open('arguments', 'w').write(repr(sys.argv[3:]))"
    solve_with(script, arguments=["--tol={tolerance}", "$HOME; *"], tighten=True, tol=2**-10)
    assert (tmp_path / "arguments").read_text() == repr([f"--tol={2**-10 / 1000}", "$HOME; *"])


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("sys.exit('no licence')", "exit code 1, and its last output was 'no licence'"),
        ("import os; os.abort()", "exit code" if sys.platform == "win32" else "signal SIGABRT"),
        ("import os; output.close(); os.remove(sys.argv[2])", "wrote no solution file"),
        ("print('1\\n2', file=output)", "has 2 numbers, not 40 for x, or 41 with"),
        ("print('1\\nnan', file=output)", "line 2 of the solution file is 'nan'"),
        ("print('x1 = 3', file=output)", "line 1 of the solution file is 'x1 = 3'"),
        ("print('seconds -1', file=output)", "negative seconds"),
    ],
)
def test_failure_names_its_cause(script, cause):
    solution = solve_with(script)
    assert solution.status == "failed"
    assert cause in solution.message


def test_missing_program_fails_the_solve():
    solution = svmqp.solve(PROBLEM, "dual:command", options={"command": "./absent {problem} {solution}"})
    assert solution.status == "failed"
    assert "'./absent' could not be started" in solution.message


@pytest.mark.parametrize("options", [{}, {"command": "solver"}, {"command": ["solver", 1, "{problem}", "{solution}"]}])
def test_invalid_command_is_bad_input(options):
    with pytest.raises(svmqp.InputError, match="option command"):
        get_backend("dual:command", options)


def test_timeout_kills_the_process_tree(tmp_path):
    for time_limit in (0.5, 4, 32):  # on a loaded machine, the limit may expire before the program starts its child
        solution = solve_with(SLEEPING_TREE + "    time.sleep(600)", time_limit=time_limit)
        assert (solution.status, solution.claims_optimal) == ("time_limit", None)
        if (tmp_path / "pids").exists():
            break
    assert_processes_end(tmp_path / "pids")


@pytest.mark.skipif(sys.platform == "win32", reason="it needs process groups")
def test_orphaned_child_is_killed(tmp_path):
    assert solve_with(SLEEPING_TREE).status == "failed"
    assert_processes_end(tmp_path / "pids")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can signal the program")
def test_killing_svmqp_kills_the_program(tmp_path):
    command = build_command(SLEEPING_TREE + "    time.sleep(600)")
    options = {"command": command}
    script = f"import svmqp; svmqp.solve(svmqp.Problem([[0], [1]], [0, 1]), 'dual:command', options={options})"
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(tmp_path)}) as parent:
        while not (tmp_path / "pids").exists():
            assert parent.poll() is None
            time.sleep(0.05)
        parent.send_signal(signal.SIGKILL)
    assert_processes_end(tmp_path / "pids")


@pytest.mark.parametrize(("placeholder", "expected"), [("", "the program's own"), ("{tolerance}", "tightened")])
def test_settings_say_whether_tolerance_is_tightened(placeholder, expected):
    backend = Dual("command", command=f"solver {{problem}} {{solution}} {placeholder}")
    assert backend.get_settings()["tolerance"] == expected
