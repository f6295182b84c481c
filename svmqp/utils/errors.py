"""svmqp's exception for bad input, and the classification of other errors."""

import errno
import signal
from collections.abc import Iterable
from difflib import get_close_matches
from typing import NoReturn

_SYSTEM_ERRNOS = {
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO, errno.ESTALE),  # the disk
    *(errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM, errno.ENOBUFS),  # exhausted resources
}


class InputError(ValueError):
    """Input that svmqp cannot use. The message names the cause, and the remedy where there is one.

    Examples
    --------
    >>> import svmqp
    >>> try:
    ...     svmqp.Problem([[0.0], [1.0]], [0, 1], C=-1)
    ... except svmqp.InputError:
    ...     print("refused")
    refused
    """


def is_system_error(error: BaseException | None) -> bool:
    """Return whether `error` or one of its causes is an operating system failure, which is never a backend's result.

    MemoryError is excluded, because a backend is responsible for the memory that it allocates.
    """
    visited_ids = set()
    while error is not None and id(error) not in visited_ids:
        if isinstance(error, OSError) and error.errno in _SYSTEM_ERRNOS:
            return True
        if isinstance(error, RuntimeError) and str(error) == "can't start new thread":
            return True
        visited_ids.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def reraise_interrupt() -> NoReturn:
    """Deliver a SIGINT that a library caught to the program's own handler, and abort the current work."""
    signal.raise_signal(signal.SIGINT)
    raise KeyboardInterrupt


def build_unknown_name_error(category: str, name: object, valid_names: Iterable[str]) -> InputError:
    """Return the error for an unknown `name`, with the closest of `valid_names` as a suggestion."""
    valid_names = list(valid_names)
    matches = get_close_matches(str(name), valid_names, n=1)
    choices = ", ".join(valid_names) or "none"
    advice = f"did you mean {matches[0]!r} (of {choices})?" if matches else f"the choices are {choices}."
    return InputError(f"Unknown {category} {name!r}: {advice}")
