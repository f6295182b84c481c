import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import svmqp
from svmqp.solving import api
from svmqp.utils.errors import is_system_error
from svmqp.utils.files import write_atomically
from svmqp.utils.parallel.workers import WorkerPool

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="these use POSIX signals and devices")


def solve_and_save(directory, output, errors):
    command = [sys.executable, "-m", "svmqp", "solve", "moons", "--save", directory / "m.model"]
    process = subprocess.run(command, stdout=output, stderr=errors, text=True)
    assert len(svmqp.load_model(directory / "m.model").predict([[0.0, 0.0]])) == 1
    return process


def test_model_is_saved_despite_closed_pipe(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        assert solve_and_save(tmp_path, pipe, pipe).returncode == 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no device that is always full")
def test_full_stdout_saves_model_and_exits_with_error(tmp_path):
    with Path("/dev/full").open("w") as full:
        process = solve_and_save(tmp_path, full, subprocess.PIPE)
    assert process.returncode == 2
    assert process.stderr.endswith("svmqp: standard output: No space left on device.\n")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_interrupted_save_keeps_old_file_and_removes_temporary_file(run_script, tmp_path, name):
    (tmp_path / "model").write_text("old")
    script = f"""
        import pathlib, signal
        from svmqp.utils.files import write_atomically

        signal.signal(signal.SIGINT, signal.SIG_DFL)
        with write_atomically(pathlib.Path("model")) as file:
            file.write(b"new")
            signal.raise_signal(signal.{name})
    """
    run_script(script, status=-getattr(signal, name))
    assert (tmp_path / "model").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == (2 if name == "SIGKILL" else 1)
    with write_atomically(tmp_path / "another"):
        pass
    assert sorted(path.name for path in tmp_path.iterdir()) == ["another", "model"]


def test_save_keeps_temporary_file_of_concurrent_save(tmp_path):
    with write_atomically(tmp_path / "first") as first:
        with write_atomically(tmp_path / ("long" * 63)):
            first.write(b"1")
        first.write(b"2")
    assert (tmp_path / "first").read_text() == "12"


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o666, 0o755])
def test_replacing_a_file_keeps_its_mode(tmp_path, mode):
    path = tmp_path / "model"
    path.touch()
    path.chmod(mode)
    with write_atomically(path) as file:
        assert os.fstat(file.fileno()).st_mode & 0o077 == 0
        file.write(b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", mode)


def test_saving_through_a_symlink_keeps_the_link_and_the_targets_mode(tmp_path):
    target = tmp_path / "target"
    target.touch(0o600)
    link = tmp_path / "link"
    link.symlink_to(target)
    svmqp.save_model(svmqp.solve(svmqp.Problem([[0.0], [1.0]], [0, 1]), "dual").model, link)
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert svmqp.load_model(target).predict([[2.0]]).tolist() == [1]


def test_unresolved_symlink_is_replaced_and_its_target_is_untouched(tmp_path):
    target = tmp_path / "target"
    target.write_text("old")
    link = tmp_path / "link"
    link.symlink_to(target)
    with write_atomically(link) as file:
        file.write(b"new")
    assert (target.read_text(), link.read_text()) == ("old", "new")
    assert link.stat().st_mode == target.stat().st_mode


def test_is_system_error_follows_causes():
    wrapped = RuntimeError("the plug-in failed to load")
    wrapped.__cause__ = OSError(errno.EMFILE, "Too many open files")
    assert all(map(is_system_error, [OSError(errno.ENOSPC, ""), wrapped]))
    assert not any(map(is_system_error, [OSError(errno.ENOENT, ""), MemoryError(), TimeoutError(), ValueError()]))


def test_system_error_at_worker_start_is_raised(monkeypatch):
    def raise_too_many_files(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(api, "_worker_pool", WorkerPool())
    monkeypatch.setattr(subprocess, "Popen", raise_too_many_files)
    with pytest.raises(OSError, match="Too many open files"):
        svmqp.solve(svmqp.Problem([[0.0], [1.0]], [0, 1]), "dual", time_limit=60)
