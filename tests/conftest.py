import shutil
import signal
import subprocess
import sys
from textwrap import dedent
from typing import NamedTuple

import pytest

from svmqp.cli import main

pytest.register_assert_rewrite("helpers", "referee")


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(monkeypatch, capsys):
    """Run `svmqp` in this process: a line that is split at spaces, then arguments that are not."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(line, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["svmqp", *line.split(), *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return Outcome(exit_info.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def run_script(tmp_path):
    """Run Python source in a new process, in a temporary directory, and check its exit status."""

    def run_script(script, status=0):
        command = [sys.executable, "-B", "-c", dedent(script)]
        process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=300)
        assert process.returncode == status, process.stderr
        return process

    return run_script


@pytest.fixture
def typeset(tmp_path):
    """Compile LaTeX with booktabs and graphicx alone, and return the text of the PDF. Paths start in `directory`."""
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("pdflatex or pdftotext is not on PATH")

    def typeset(body, directory=tmp_path):
        paper = tmp_path / "paper.tex"
        preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\pdfpagewidth=40in"
        paper.write_text(rf"{preamble}\begin{{document}}{body}\end{{document}}", encoding="utf-8")
        command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", f"-output-directory={tmp_path}", paper]
        process = subprocess.run(command, cwd=directory, capture_output=True, errors="replace")
        assert process.returncode == 0, process.stdout[-2000:]
        return subprocess.check_output(["pdftotext", "-layout", tmp_path / "paper.pdf", "-"], encoding="utf-8")

    return typeset
