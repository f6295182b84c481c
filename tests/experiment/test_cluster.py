"""A real scheduler and two workers, on loopback."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers import wait_for_exit

import svmqp
from svmqp.experiment import provenance
from svmqp.experiment.plan import Plan
from svmqp.experiment.supervisor import measure_remote_job

distributed = pytest.importorskip("distributed")


@pytest.fixture
def dask_cluster(study, tmp_path_factory):
    """The scheduler's address, and the workers by process id. They run outside the study's directory."""
    cluster_directory = tmp_path_factory.mktemp("cluster")
    processes = []

    def start(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1"]
        command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", "scheduler.json"]
        environment = os.environ | {"TMPDIR": str(cluster_directory)}
        processes.append(subprocess.Popen(command, cwd=cluster_directory, env=environment, stderr=subprocess.DEVNULL))
        return processes[-1]

    try:
        start("scheduler", "--port", "0")
        workers = [start("worker", "--nthreads", "1", "--no-nanny") for _ in range(2)]
        with distributed.Client(
            scheduler_file=cluster_directory / "scheduler.json", timeout=120, set_as_default=False
        ) as client:
            client.wait_for_workers(2, timeout=120)
        yield (
            json.loads((cluster_directory / "scheduler.json").read_text())["address"],
            {each.pid: each for each in workers},
        )
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_study_survives_a_lost_worker_and_enforces_its_limits(study, dask_cluster):
    address, workers = dask_cluster
    (study.directory / "points.csv").write_text("0,0,a\n1,0,a\n3,3,b\n4,3,b\n")
    table = "[[problems]]\ndata = 'points.csv'\n"
    study.write(f"backends = [LOGGED]\n{table}C = [1, 2, 3, 4]\n{table}backends = 'plugins:Hangs'\ntime_limit = 0.2")
    study.block_file.touch()
    with ThreadPoolExecutor(1) as background:
        running = background.submit(svmqp.run, study.file, study.out, scheduler=address, report=False, progress=False)
        try:
            solver, killed_worker = study.wait_for_blocked_solve()
            (study.directory / "points.csv").unlink()  # the workers have been sent all that they need
            (study.directory / "plugins.py").unlink()
            workers.pop(killed_worker).kill()
            wait_for_exit(solver)
        finally:
            study.block_file.unlink()
        results = running.result(timeout=120)

    statuses = [[run.status for run in case.runs] for case in results.cases]
    assert statuses == [["optimal", "time_limit"], ["optimal"], ["optimal"], ["optimal"]]
    (survivor,) = workers
    assert {parent for C, _, _, parent in study.read_solves() if C == 3} == {killed_worker, survivor}
    assert psutil.Process(survivor).children() == []


def test_a_worker_with_other_versions_is_refused(monkeypatch):
    plan = Plan(svmqp.Experiment(backends="dual", problems={"data": "moons"}))
    (case,) = plan.cases
    (job,) = case.jobs.values()
    monkeypatch.setattr(
        provenance,
        "get_version",
        lambda package, real=provenance.get_version: None if package == "piqp" else real(package),
    )
    with pytest.raises(svmqp.InputError, match="piqp missing"):
        measure_remote_job(plan.setup, job, b"")
