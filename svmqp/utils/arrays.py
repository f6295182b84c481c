"""Array type aliases, and helpers that treat dense matrices, CSR matrices and any library's data frames alike."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from svmqp.utils.errors import InputError
from svmqp.utils.formatting import format_list, quote_value

type Floats = NDArray[np.floating[Any]]
type Indices = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool_]
type Matrix = Any  # a two-dimensional array, or a scipy CSR array; scipy ships no types

_CHUNK_SIZE = 1 << 17


def to_dense(X: Matrix) -> Floats:
    return X.toarray() if sp.issparse(X) else X


def stack_rows(blocks: Sequence[Matrix]) -> Matrix:
    """Stack blocks of rows that are all dense or all sparse."""
    return sp.vstack(blocks, format="csr") if sp.issparse(blocks[0]) else np.vstack(blocks)


def as_readonly(X: Matrix) -> Matrix:
    """Return a read-only view of an array or a CSR array, so that no backend can modify what the certifier reads.

    Compiled functions always receive read-only arrays, or numba would compile them twice.
    """
    if isinstance(X, np.ndarray):
        view = X.view()
        view.setflags(write=False)
        return view
    view = copy.copy(X)
    view.data = as_readonly(X.data)
    view.indices = as_readonly(X.indices)
    view.indptr = as_readonly(X.indptr)
    return view


def get_csr_arrays(X: Matrix) -> tuple[Indices, Indices, Floats]:
    """Return indptr, indices and data with fixed dtypes, so that each function on them is compiled once.

    Unsigned indices spare those functions the test for a negative index.
    """
    indices = X.indices.astype(np.int32, copy=False).view(np.uint32)
    return (
        as_readonly(X.indptr.astype(np.uint64)),
        as_readonly(indices),
        as_readonly(np.ascontiguousarray(X.data, float)),
    )


def select_index_dtype(max_value: int) -> type[np.signedinteger]:
    """Return the dtype of a CSR array's indices. SciPy's own function takes longer than a small conversion."""
    return np.int32 if max_value < 2**31 else np.int64


def get_stored_values(X: Matrix) -> Floats:
    return X.data if sp.issparse(X) else X


def compute_mean_row_nnz(X: Matrix) -> float:
    """Return the mean number of values that a row stores."""
    return get_stored_values(X).size / max(X.shape[0], 1)


def compute_variance(X: Matrix) -> float:
    """Return the variance of all entries, zeros included, without copying X."""
    values = get_stored_values(X).ravel()
    size = X.shape[0] * X.shape[1]
    with np.errstate(over="ignore", invalid="ignore"):
        mean = values.sum() / size
        sum_of_squares = (size - values.size) * mean**2
        for start in range(0, values.size, _CHUNK_SIZE):
            deviations = values[start : start + _CHUNK_SIZE] - mean
            sum_of_squares += np.einsum("i,i", deviations, deviations)
    return float(sum_of_squares / size)


def get_column_names(X: Any) -> tuple[str, ...] | None:
    """Return the column names if X is a data frame whose names are all strings, and otherwise None."""
    frame = _wrap_frame(X)
    names = () if frame is None else tuple(frame.columns)
    return names if names and all(isinstance(name, str) for name in names) else None


def has_columns(X: Any, names: Sequence[str]) -> bool:
    """Return whether X is a data frame that has a column for each of `names`."""
    frame = _wrap_frame(X)
    return frame is not None and not _find_absent_names(_index_columns(frame), names)


def select_columns(X: Any, names: Sequence[str] | None) -> Any:
    """Return the columns `names` of a data frame in that order, or X itself if it has no names to match."""
    frame = None if names is None else _wrap_frame(X)
    if names is None or frame is None or tuple(frame.columns) == tuple(names):
        return X
    indices = _index_columns(frame)
    absent_names = _find_absent_names(indices, names)
    if not absent_names:
        return frame[:, [indices.get(name, indices[name.strip()]) for name in names]].to_native()
    if any(isinstance(name, str) for name in frame.columns):
        raise InputError(
            f"X lacks columns that the model was trained on: {format_list(list(map(quote_value, absent_names)))}."
        )
    return X  # pandas' default names 0, 1, 2 ... are only positions


def _wrap_frame(X: Any) -> Any:
    """Return X as a narwhals DataFrame, or None if it is not a data frame."""
    if not hasattr(X, "columns"):
        return None
    import narwhals

    if type(X).__name__ == "RecordBatch":  # narwhals supports only pyarrow's Table
        import pyarrow

        X = pyarrow.table(X)
    try:
        frame = narwhals.from_native(X, pass_through=True)
    except narwhals.exceptions.DuplicateError:
        raise InputError("X has several columns with the same name; give each column a unique name.") from None
    if isinstance(frame, narwhals.LazyFrame):
        return frame.collect()
    return frame if isinstance(frame, narwhals.DataFrame) else None


def _index_columns(frame: Any) -> dict[str, int]:
    """Map each name to its index, both as written and stripped, since the file readers strip names."""
    exact = {str(name): index for index, name in enumerate(frame.columns)}
    return {name.strip(): index for name, index in exact.items()} | exact


def _find_absent_names(indices: dict[str, int], names: Sequence[str]) -> list[str]:
    return [name for name in names if name.strip() not in indices]
