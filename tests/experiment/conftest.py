import sys
from pathlib import Path

import pytest
from helpers import wait_until

PLUGINS = '''
import errno
import os
import signal
import time
from pathlib import Path

from svmqp import Backend, Candidate, solve
from svmqp.backends.qp import Dual


class Logged(Dual):
    """Logs each solve to a file. At C = `block_at`, it blocks while the file LOG.block exists."""

    def __init__(self, log, block_at=None):
        super().__init__()
        self.log = log
        self.block_at = block_at

    def candidates(self, task):
        C = task.problem.original.C
        with open(self.log, "a") as file:
            print(C, task.detailed, os.getpid(), os.getppid(), file=file)
        while C == self.block_at and Path(self.log + ".block").exists():
            time.sleep(0.02)
        yield from super().candidates(task)


class Hangs(Backend):
    def candidates(self, task):
        yield Candidate(alpha=task.problem.costs / 2, claim="nearly")
        sum(range(10**18))  # never releases the GIL


class Crashes(Backend):
    def candidates(self, task):
        os._exit(70)
        yield


class InjectsFaults(Logged):
    """In each solve, triggers and removes the first fault that the file LOG.fault lists."""

    def candidates(self, task):
        path = Path(self.log + ".fault")
        fault, *rest = path.read_text().split() or [""]
        path.write_text(" ".join(rest))
        if fault == "ENOSPC":
            raise OSError(errno.ENOSPC, "No space left on device")
        if fault:
            os.kill(os.getpid(), getattr(signal, fault))
        yield from super().candidates(task)


class Converges(Backend):
    """Yields models without multipliers, and halves their error at each step."""

    def __init__(self, seed=0):
        self.seed = seed

    def candidates(self, task):
        best = solve(task.problem.original, "dual", tol=1e-10).w
        for step in range(1, 9):
            task.counters["steps"] = step
            yield Candidate(w=best * (1 - 0.5**step / (1 + self.seed)))


def count_rows(model, X, y):
    return len(model.predict(X))


def raises(model, X, y):
    raise KeyError("no such column")


class ExhaustsMemory(Backend):
    def candidates(self, task):
        yield bytearray(2**60)
'''


class Study:
    """A TOML file with plug-ins beside it, in a directory of its own."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.file = directory / "study.toml"
        self.out = directory / "out"
        self.log = directory / "log"
        self.block_file = directory / "log.block"
        self.command = [sys.executable, "-m", "svmqp", "run", str(self.file), "--out", str(self.out)]
        (directory / "plugins.py").write_text(PLUGINS)
        self.log.touch()

    def write(self, text: str) -> Path:
        """Write the TOML file. LOGGED in `text` is replaced by the logging backend, which can block at C = 3."""
        logged = f"{{name = 'plugins:Logged', label = 'logged', options = {{log = '{self.log}', block_at = 3}}}}"
        self.file.write_text(text.replace("LOGGED", logged), encoding="utf-8")
        return self.file

    def read_solves(self) -> list[tuple[float, bool, int, int]]:
        """Return C, whether it was traced, the process id and the parent's id for each logged solve."""
        lines = [line.split() for line in self.log.read_text().splitlines()]
        return [(float(C), traced == "True", int(process), int(parent)) for C, traced, process, parent in lines]

    def wait_for_blocked_solve(self) -> tuple[int, int]:
        """Wait for the solve at C = 3, and return the ids of its process and of the parent."""
        wait_until(lambda: any(C == 3 for C, *_ in self.read_solves()))
        return next((process, parent) for C, _, process, parent in self.read_solves() if C == 3)


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path)
