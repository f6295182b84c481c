import math
import os
import sys
import time

import pytest

from svmqp.utils.parallel.workers import GRACE_SECONDS, ResetTimeout, Worker, WorkerDiedError


@pytest.fixture(scope="module")
def worker():
    with Worker() as worker:
        yield worker


def test_standard_input_is_the_null_device(worker):
    def inspect_stdin():
        yield os.path.samestat(os.fstat(0), os.stat(os.devnull)), sys.stdin.read()  # noqa: PTH116

    assert list(worker.stream(inspect_stdin)) == [(True, "")]


def test_compilation_does_not_count_against_timeout(worker):
    def compile_slowly():
        from numba.core.compiler_lock import global_compiler_lock

        yield ResetTimeout(0)
        with global_compiler_lock:
            time.sleep(GRACE_SECONDS + 0.3)
            yield ResetTimeout(math.inf)
        yield "finished"

    assert list(worker.stream(compile_slowly))[-1] == "finished"


def test_call_is_killed_after_timeout_and_worker_restarts(worker):
    def hang():
        yield ResetTimeout(0.01)
        time.sleep(600)

    with pytest.raises(TimeoutError):
        list(worker.stream(hang))
    assert worker.elapsed >= 0.01 + GRACE_SECONDS
    with pytest.raises(WorkerDiedError, match="exit code 3"):
        list(worker.stream(os._exit, 3))
