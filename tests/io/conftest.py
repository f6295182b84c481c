import shutil
import subprocess

import pytest


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_libsvm():
    """Run a line of svm-train or svm-predict, and return what it printed."""
    if not (shutil.which("svm-train") and shutil.which("svm-predict")):
        pytest.skip("LIBSVM's tools are not installed")
    return lambda line: subprocess.run(line.split(), check=True, capture_output=True, text=True).stdout
