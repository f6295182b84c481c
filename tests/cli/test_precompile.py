import logging
from pathlib import Path

from svmqp.utils.numba.scheduler import get_scheduler

SCRIPT = Path(__file__).parents[2] / "scripts" / "record_call_graph.py"


def test_command_compiles_exactly_the_signatures_that_the_workloads_use(run_script):
    prelude = """
        import runpy, sys
        from numba.core.dispatcher import Dispatcher
        from svmqp.cli import app

        def print_signatures():
            modules = [module for name, module in list(sys.modules.items()) if name.startswith("svmqp.")]
            functions = {each for module in modules for each in vars(module).values() if isinstance(each, Dispatcher)}
            for function in functions:
                for signature in function.signatures:
                    print("signature", function.py_func.__name__, signature)
    """

    def list_signatures(statement):
        lines = run_script(f"{prelude}\n        {statement}\n        print_signatures()").stdout.splitlines()
        return {line for line in lines if line.startswith("signature ")}

    compiled = list_signatures("assert not app(['compile'], standalone_mode=False)")
    used = list_signatures(f"runpy.run_path({str(SCRIPT)!r})['run_workloads']()")
    assert len(used) > 50
    assert compiled == used, f"run {SCRIPT.name} to update the call graph"


def test_jobs_counts_the_calling_process(run, monkeypatch):
    scheduler = get_scheduler()
    monkeypatch.setattr(scheduler, "worker_count", 0)
    monkeypatch.setattr(scheduler, "graph", {})
    monkeypatch.setattr(logging.getLogger("svmqp"), "setLevel", lambda _: None)
    assert run("compile --jobs 3").status == 0
    assert scheduler.worker_count == 2
