import time

import pytest

import svmqp
from svmqp.backends import describe_backends
from svmqp.backends.qp import Dual
from svmqp.backends.qp.engines import get_engine
from svmqp.testing import make_overlapping_classes

PROBLEM = svmqp.Problem(*make_overlapping_classes())
PLUGIN = '''
from svmqp.backends.qp.engines.piqp import PIQP
from svmqp.backends.smo import SMO

class Mine(SMO):
    """My solver."""

    interruptible = False

class MyEngine(PIQP):
    pass
'''


@pytest.fixture
def install_plugins(tmp_path, monkeypatch):
    (tmp_path / "my_plugin.py").write_text(PLUGIN)
    (tmp_path / "my_broken_plugin.py").write_text("import a_library_that_is_missing")
    metadata = tmp_path / "my_plugin-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: my-plugin\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[svmqp.backends]\nmine = my_plugin:Mine\nbroken = my_broken_plugin:Broken\n"
        "[svmqp.engines]\nmyengine = my_plugin:MyEngine\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.usefixtures("install_plugins")
@pytest.mark.parametrize("time_limit", [None, 100], ids=["here", "in a worker"])
def test_entry_points_are_found_and_broken_plugin_fails_alone(time_limit):
    svmqp.solve(PROBLEM, "dual", time_limit=time_limit)
    names = ["Mine", "my_plugin:Mine", "dual:myengine", "primal:my_plugin:MyEngine", "broken"]
    *working, broken = svmqp.compare(PROBLEM, names, time_limit=time_limit).solutions.values()
    assert [(each.status, each.method) for each in working] == [
        ("optimal", method) for method in ("mine", "mine", "dual:myengine", "primal:myengine")
    ]
    assert (broken.status, "a_library_that_is_missing" in broken.message) == ("failed", True)


@pytest.mark.usefixtures("install_plugins")
def test_describe_backends_lists_plugins():
    summaries = describe_backends()
    assert summaries["mine"] == "My solver."
    assert summaries["broken"].startswith("Unavailable")


@pytest.mark.parametrize(("resumes", "first"), [(False, 1e-9), (True, 1.0)])
def test_only_resuming_engine_starts_with_loose_tolerances(resumes, first):
    tolerances = []

    class Recording(svmqp.Engine):
        def solver(self, qp, options):
            solve = get_engine("piqp").solver(qp, options)
            return lambda tolerance: (tolerances.append(tolerance), solve(tolerance))[1]

    Recording.resumes = resumes
    assert svmqp.solve(svmqp.Problem(*svmqp.load("moons")), Dual(Recording())).status == "optimal"
    assert tolerances[0] == pytest.approx(first)


def test_plugin_engine_result_is_not_polished():
    class Inexact(svmqp.Engine):
        def solver(self, qp, options):
            exact = get_engine("piqp").solver(qp, options)(1e-10)
            return lambda tolerance: svmqp.QPResult(0.999 * exact.x, None, None, None, "solved", True)

    solution = svmqp.solve(svmqp.Problem(*make_overlapping_classes(), kernel="rbf"), Dual(Inexact()))
    assert solution.status == "inaccurate"
    assert solution.alpha.max() == pytest.approx(0.999, abs=1e-4)


def test_timed_out_engine_claims_nothing():
    class Hanging(svmqp.Engine):
        resumes = True

        def solver(self, qp, options):
            def solve(tolerance):
                if tolerance < 1:
                    time.sleep(600)
                return svmqp.QPResult(0 * qp.q, None, None, None, "solved", True)

            return solve

    svmqp.solve(PROBLEM, "dual", time_limit=100)  # starts the worker
    solution = svmqp.solve(PROBLEM, Dual(Hanging()), time_limit=2)
    assert solution.certificate is not None
    assert (solution.status, solution.claims_optimal, solution.claim_tolerance) == ("time_limit", None, None)
