"""Validating output paths, and atomic replacement that keeps a file's permissions and leaves no temporary file."""

import os
import secrets
import signal
import stat
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from svmqp.utils.errors import InputError

if sys.platform != "win32":
    import fcntl

type PathLike = str | os.PathLike[str]

_TEMPORARY_NAME = ".svmqp-{}.part"
_cleaned_directories: set[Path] = set()


def resolve_output_path(path: PathLike, overwrite: bool, inputs: Iterable[PathLike] = ()) -> Path:
    """Return the absolute path to write to. A non-empty file requires `overwrite`, and one of `inputs` is an error."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise InputError(f"{path} cannot be written, because there is no directory {Path(path).parent}.")
    if not target.exists():
        return target
    if not target.is_file():
        raise InputError(f"{path} is not an ordinary file; name a file to write.")
    sources = (Path(each).expanduser() for each in inputs)
    if any(source.exists() and target.samefile(source) for source in sources):
        raise InputError(f"{path} is one of this command's inputs; write to another file.")
    if target.stat().st_size and not overwrite:
        raise InputError(f"{path} exists already; choose another name, or replace it with --overwrite.")
    return target


@contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` only if the block succeeds. If `durable`, it is also synced to disk.

    A symbolic link at `path` is replaced and not followed, so that a link inside a directory from another user cannot
    redirect the write. Resolve a path that the user named before passing it.
    """
    if durable or path.parent not in _cleaned_directories:  # list a directory once for a study's many small files
        _cleaned_directories.add(path.parent)
        _remove_stale_temporary_files(path.parent)
    try:
        with _unwind_on_signals(), ExitStack() as cleanup:
            old_status = _stat_regular_file(path)
            mode = 0o666 if old_status is None else 0o600  # private until it has the old file's group and mode
            temporary_path, file = _create_temporary_file(path.parent, mode, cleanup)
            with file:
                yield file
                if old_status is not None:
                    _copy_permissions(old_status, file.fileno())
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            temporary_path.replace(path)
    except OSError as error:
        error.filename = str(path)  # the temporary name means nothing to the user
        error.filename2 = None
        raise


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a private directory that is removed after the block, even if SIGINT or SIGTERM ends the process."""
    with _unwind_on_signals(), TemporaryDirectory(prefix="svmqp-", ignore_cleanup_errors=True) as directory:
        yield Path(directory)


def _stat_regular_file(path: Path) -> os.stat_result | None:
    try:
        status = path.lstat()
    except FileNotFoundError:
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def _copy_permissions(old_status: os.stat_result, descriptor: int) -> None:
    """Give the open file the owner, group and mode of `old_status`, as far as this user may."""
    mode = old_status.st_mode & 0o777
    if sys.platform != "win32":
        for user_id, group_id in ((-1, old_status.st_gid), (old_status.st_uid, -1)):
            with suppress(OSError):
                os.fchown(descriptor, user_id, group_id)
        if os.fstat(descriptor).st_gid != old_status.st_gid:  # a different group gets no more than other users had
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with suppress(OSError):  # a file system without permissions
        os.fchmod(descriptor, mode)


def _create_temporary_file(directory: Path, mode: int, cleanup: ExitStack) -> tuple[Path, BinaryIO]:
    """Create and lock a file. The lock distinguishes it from a file whose writer was killed."""
    while True:
        path = directory / _TEMPORARY_NAME.format(secrets.token_hex(8))
        cleanup.callback(path.unlink, missing_ok=True)
        file = cleanup.enter_context(open(path, "xb", opener=partial(os.open, mode=mode)))  # noqa: SIM115
        if sys.platform != "win32":  # Windows cannot delete an open file, so it needs no lock
            lock_descriptor = os.dup(file.fileno())  # holds the lock after `file` closes, until the rename
            cleanup.callback(os.close, lock_descriptor)
            with suppress(OSError):  # a file system without locks
                fcntl.flock(lock_descriptor, fcntl.LOCK_EX)
        if path.exists():  # otherwise another process removed it as stale before it was locked
            return path, file


def _remove_stale_temporary_files(directory: Path) -> None:
    for path in directory.glob(_TEMPORARY_NAME.format("*")):
        with suppress(OSError), ExitStack() as lock:
            if sys.platform != "win32":
                fcntl.flock(lock.enter_context(path.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


@contextmanager
def _unwind_on_signals() -> Iterator[None]:
    """Let the block clean up before a SIGINT or SIGTERM with the default handler ends the process."""
    fatal_signals = []
    if threading.current_thread() is threading.main_thread():
        fatal_signals = [each for each in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(each) == signal.SIG_DFL]
    received_signals = []

    def handle_signal(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        raise SystemExit(128 + signal_number)

    try:
        for signal_number in fatal_signals:
            signal.signal(signal_number, handle_signal)
        yield
    finally:
        for signal_number in fatal_signals:
            signal.signal(signal_number, signal.SIG_DFL)
        if received_signals:
            signal.raise_signal(received_signals[0])
