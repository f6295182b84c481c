import os
import queue
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from svmqp.utils.parallel.executors import LocalExecutor, acquire_worker


def test_next_task_is_requested_only_after_a_result_is_handled():
    events = []

    def generate_tasks():
        for index in range(3):
            events.append(f"request {index}")
            yield index, partial(pow, index, 2)

    with LocalExecutor(1) as executor:
        for index, result in executor.run_unordered(generate_tasks()):
            events.append(f"{index}² = {result}")
    assert events == ["request 0", "0² = 0", "request 1", "1² = 1", "request 2", "2² = 4"]


def test_task_exception_is_raised():
    with LocalExecutor(1) as executor, pytest.raises(ZeroDivisionError):
        list(executor.run_unordered([(None, partial(divmod, 1, 0))]))


def test_worker_is_reused_and_close_kills_it_and_removes_its_files():
    started = queue.SimpleQueue()

    def sleep_in_worker(seconds):
        yield os.getpid()
        time.sleep(seconds)

    def run_task(seconds):
        with acquire_worker(1, {"plugin.py": b"source"}) as (worker, directory):
            for process_id in worker.stream(sleep_in_worker, seconds):
                started.put((process_id, Path(directory, "plugin.py")))

    with LocalExecutor(1) as executor:
        executor.submit(partial(run_task, 0)).result()
        executor.submit(partial(run_task, 600))
        process_id, path = started.get(timeout=60)
        assert started.get(timeout=60) == (process_id, path)
        assert path.read_bytes() == b"source"
    assert not psutil.pid_exists(process_id)
    assert not path.exists()
