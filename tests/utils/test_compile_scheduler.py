import sys
from textwrap import dedent, indent

import pytest

LOOPS = """
    from svmqp.utils.numba.jit import jit

    @jit
    def double(x):
        return 2 * x

    @jit
    def first(x):
        return double(x) + 1

    @jit
    def second(x):
        return double(x) + 2
"""
PRELUDE = """
    import time, psutil
    from loops.functions import first, second
    from svmqp.utils.numba import scheduler
    from svmqp.utils.numba.call_graph import CompileUnit

    def create_unit(name, is_entry=False):
        return CompileUnit(f"loops.functions:{name}", ('"int64"',), is_entry)

    def wait_until(condition):
        deadline = time.monotonic() + 100
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def list_worker_statuses():
        return [child.status() for child in psutil.Process().children()]

    graph = {create_unit("double"): []}
    for name in ("first", "second"):
        graph[create_unit(name)] = [create_unit("double")]
        graph[create_unit(name, True)] = [create_unit(name)]
    instance = scheduler.CompileScheduler(graph, worker_count=1)
    scheduler.get_scheduler = lambda: instance
"""


@pytest.fixture
def run_with_scheduler(tmp_path, run_script, monkeypatch):
    """Run statements in a process that has one compile worker, an empty cache, and the call graph of LOOPS."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "loops").mkdir()
    (tmp_path / "loops" / "functions.py").write_text(dedent(LOOPS))
    return lambda statements: run_script(PRELUDE + indent(dedent(statements), "    ")).stdout.split()


def test_worker_compiles_the_next_entry(run_with_scheduler):
    assert run_with_scheduler("""
        print(first(1))
        instance.set_compiling(True)
        wait_until(lambda: create_unit("second", True) in instance._finished)
        print(second(1), bool(first.stats.cache_hits), bool(second.stats.cache_hits))
    """) == ["3", "4", "False", "True"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux suspends workers")
def test_worker_is_suspended_after_compiling_and_killed_when_idle(run_with_scheduler):
    assert run_with_scheduler("""
        first(1)
        wait_until(lambda: instance._workers[0].is_running)
        instance.set_compiling(False)
        wait_until(lambda: list_worker_statuses() == [psutil.STATUS_STOPPED])
        scheduler._IDLE_TIMEOUT = 0.0
        instance.set_compiling(False)
        wait_until(lambda: not psutil.Process().children())
        print(second(1))
    """) == ["4"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux suspends workers")
def test_suspended_worker_ends_with_parent_that_skips_cleanup(run_with_scheduler):
    # The worker shares the parent's stderr, so the run returns only when both have ended.
    assert run_with_scheduler("""
        import os
        instance._start_workers()
        wait_until(lambda: instance._workers[0].is_running)
        instance.set_compiling(False)
        print(first(1), flush=True)
        os._exit(0)
    """) == ["3"]


@pytest.mark.parametrize(
    "fault",
    [
        "import sys; sys.executable = 'no such program'",
        "scheduler._compile_unit = lambda unit: __import__('os')._exit(1)",
        "graph[create_unit('removed')] = []; graph[create_unit('first')].append(create_unit('removed'))",
    ],
)
def test_failed_worker_or_stale_graph_does_not_fail_the_call(run_with_scheduler, fault):
    assert run_with_scheduler(f"{fault}\nprint(first(1), second(1))") == ["3", "4"]
