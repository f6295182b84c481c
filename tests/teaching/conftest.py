import functools
import math
from pathlib import Path

import numpy as np
import pytest

import svmqp
from svmqp.teaching.answer_file import read_answer
from svmqp.teaching.grading import Grader

KINDS = [
    {"C": 2},
    {"C": math.inf, "kernel": svmqp.Polynomial(2, 1, 1)},
    {"C": 0.5, "intercept": False},
    {"C": 3, "kernel": svmqp.RBF(0.5)},
    {"kind": "squared-svc", "C": 0.5},
    {"kind": "nu-svc", "nu": 0.6},
    {"kind": "svr", "epsilon": 0.3},
    {"kind": "nu-svr", "nu": 0.4, "C": 5, "kernel": svmqp.RBF(0.5)},
    {"kind": "one-class", "nu": 0.3, "kernel": svmqp.RBF(0.5)},
]


@pytest.fixture(params=KINDS, ids=lambda each: "-".join(map(str, each.values())))
def small_problem(request):
    """Nine rows with one decimal, of each kind in turn."""
    rng = np.random.default_rng(3)
    kind = request.param.get("kind", "svc")
    y = np.arange(9) % 2
    X = (rng.normal(size=(9, 2)) + 1.5 * y[:, None]).round(1)
    if "svr" in kind:
        y = (X @ [1, -1] + rng.normal(size=9)).round(1)
    return svmqp.Problem(X, None if kind == "one-class" else y, **request.param)


@pytest.fixture(scope="session")
def five_point_problem():
    """The problem of docs/by_hand.md: w = (12/13, 8/13), b = −31/13 and α = (1, 0, 7/13, 0, 6/13)."""
    return svmqp.Problem([[1, 2], [0, 2], [1, 4], [2, 3], [3, 1]], ["no", "no", "yes", "yes", "yes"])


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    """Change to a directory that contains only five.csv, and return a function that writes a file there."""
    monkeypatch.chdir(tmp_path)

    def write_file(name, text):
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return Path(name)

    write_file("five.csv", "x1,x2,label\n1,2,no\n0,2,no\n1,4,yes\n2,3,yes\n3,1,yes\n")
    return write_file


@pytest.fixture
def grade_text(write_file):
    """Return a function that grades the text of an answer. Each problem is solved once."""
    get_grader = functools.cache(Grader)

    def grade_text(problem, text):
        return get_grader(problem).grade_answer(read_answer(write_file("answer.txt", text), problem))

    return grade_text
