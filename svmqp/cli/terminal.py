"""Standard output, error messages and exit statuses of the commands."""

import errno
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, NoReturn, TextIO

import typer

from svmqp.utils.formatting import escape_control_characters, to_json_value

EXIT_NOT_CERTIFIED = 1
EXIT_BAD_INPUT = 2
_CLOSED_PIPE_ERRNOS = (errno.EPIPE, errno.ECONNRESET, errno.EINVAL)
"""Windows reports a closed pipe as EINVAL."""


class _ErrorDeferringStream:
    """A stream that discards its output from the first failed write on, and keeps the error."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._defer_errors():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._defer_errors():
            self._stream.flush()

    @contextmanager
    def _defer_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = error
            null_descriptor = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null_descriptor, self._stream.fileno())
            os.close(null_descriptor)


@contextmanager
def tolerate_closed_pipe() -> Iterator[None]:
    """Let a command finish and write its files even if standard output fails, as after `| head`.

    A closed pipe is ignored. Any other error on standard output is raised at the end.
    """
    out: Any = sys.stdout and _ErrorDeferringStream(sys.stdout)
    err: Any = sys.stderr and _ErrorDeferringStream(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            print(end="", flush=True)
            if out and out.error and out.error.errno not in _CLOSED_PIPE_ERRNOS:
                raise OSError(out.error.errno, out.error.strerror, "standard output")


def print_output(text: str) -> None:
    print(escape_control_characters(text), flush=True)


def print_error(text: str) -> None:
    print(f"svmqp: {escape_control_characters(text)}", file=sys.stderr and _ErrorDeferringStream(sys.stderr))


def print_json(value: Any) -> None:
    print(json.dumps(to_json_value(value), indent=2, allow_nan=False))


def exit_with_status(is_certified: bool) -> NoReturn:
    raise typer.Exit(0 if is_certified else EXIT_NOT_CERTIFIED)
