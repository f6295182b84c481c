"""Records: mutable state with named fields, which Python and compiled code both update in place."""

from collections.abc import Sequence
from operator import itemgetter

import numpy as np


def create_record_dtype(fields: Sequence[tuple[str, str]]) -> np.dtype:
    """Return the dtype of a record that has an attribute for each pair of a name and a numpy type code.

    `np.record` would do, but it takes microseconds to read a field, which is a tenth of a small solve.
    """
    record_class = type("Record", (np.void,), {name: _create_field_property(name) for name, _ in fields})
    return np.dtype((record_class, list(fields)), align=True)


def _create_field_property(name: str) -> property:
    return property(itemgetter(name), lambda record, value: record.__setitem__(name, value))
