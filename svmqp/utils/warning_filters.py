"""Ignoring a library's warning in one thread only.

`warnings.catch_warnings` replaces the filters of the whole process unless Python runs with `-X context_aware_warnings`.
The interpreter reads its context variable of filters with or without that option, so this module sets it directly.
"""

import _warnings
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

type _Filter = tuple[str, re.Pattern[str] | None, type[Warning], re.Pattern[str] | None, int]


class _FilterContext:
    """The object that the interpreter expects in its context variable."""

    def __init__(self, local_filters: list[_Filter]) -> None:
        self.local_filters = local_filters

    @property
    def _filters(self) -> list[Any]:
        # Read at each warning, so that a `catch_warnings` inside the library still takes effect.
        return [*self.local_filters, *warnings.filters]


@contextmanager
def ignore_warnings(category: type[Warning] = Warning, message: str = "", module: str = "") -> Iterator[None]:
    """Ignore matching warnings in the current context. The parameters are those of `warnings.filterwarnings`."""
    if sys.flags.context_aware_warnings:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message, category, module)
            yield
        return
    variable = _warnings._warnings_context  # type: ignore[attr-defined]
    outer_context = variable.get(None)
    outer_filters = [] if outer_context is None else outer_context.local_filters
    new_filter = ("ignore", re.compile(message, re.IGNORECASE), category, re.compile(module), 0)
    token = variable.set(_FilterContext([new_filter, *outer_filters]))
    try:
        yield
    finally:
        variable.reset(token)
