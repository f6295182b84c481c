"""Precomputed kernel matrices. Column j belongs to training row j, so selecting rows also selects columns."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from svmqp.data import table as limits
from svmqp.data.dataset import Dataset, Layout, ParsedData
from svmqp.data.table import Table, parse_numbers
from svmqp.data.tabular import ColumnRoles
from svmqp.utils.arrays import Indices, Matrix, to_dense
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import format_count


def convert_svmlight_kernel(data: ParsedData, zero_based: bool | None, training_layout: Layout | None) -> ParsedData:
    """Interpret svmlight rows, whose column indices are as written, as a kernel matrix.

    LIBSVM writes `label 0:i 1:K(x, x₁) 2:K(x, x₂) ...`, where the serial number i is the row's own column. In a test
    file i is arbitrary. Other programs write only the matrix, with indices from 0 or from 1.
    """
    X = data.X
    row_count, column_count = X.shape
    uses_index_0 = not X.indices.all()
    if zero_based is None and training_layout is None:
        zero_based = column_count <= row_count and uses_index_0 and not _has_serial_numbers(X)
    elif zero_based is None and training_layout is not None:
        training_width = training_layout.kernel_width or training_layout.features
        has_no_extra_column = column_count == training_width and not training_layout.open_ended
        zero_based = training_layout.index_base == 0 or (has_no_extra_column and training_layout.index_base is None)
    if zero_based:
        return replace(data, layout=Layout(column_count, index_base=0))
    layout = Layout(column_count - 1, index_base=1)
    if training_layout is None and uses_index_0:
        layout = replace(layout, kernel_columns=tuple((_read_serial_numbers(data) - 1).tolist()))
    return replace(data, X=X[:, 1:], layout=layout)


def reject_kernel_as_features(X: Matrix, source: str) -> None:
    """Raise InputError if X is a LIBSVM kernel file, whose serial numbers would become a feature."""
    if X.shape[1] == X.shape[0] + 1 > 3 and _has_serial_numbers(X):
        raise InputError(
            f"{source} is LIBSVM's file for a precomputed kernel, since its column 0 numbers the rows; "
            "use --kernel precomputed (precomputed=True in Python), or --zero-based if column 0 is a feature."
        )


def drop_serial_numbers(table: Table, roles: ColumnRoles) -> ColumnRoles:
    """Drop a first column of 1, 2, 3 ..., which LIBSVM's MATLAB and Python interfaces require before the matrix."""
    first, *others = roles.features
    if len(others) != table.row_count:
        return roles
    numbers = parse_numbers(table.get_cells(first), table.decimal)
    if numbers is None or not np.array_equal(numbers, np.arange(table.row_count) + 1):
        return roles
    return replace(roles, features=others, row_indices=[*roles.row_indices, first])


def find_kernel_columns(data: Dataset) -> Indices:
    """Return the column that belongs to each row of a training file."""
    if data.layout.kernel_columns:
        return np.array(data.layout.kernel_columns)
    row_count, column_count = data.X.shape
    if row_count != column_count:
        raise InputError(
            f"{data.name} has {format_count(row_count, 'row')} and {format_count(column_count, 'column')} of values, "
            "but a kernel matrix for training has one column for each row."
        )
    return np.arange(row_count)


def select_training_kernel(data: Dataset, columns: Indices) -> Dataset:
    """Return the square matrix, given the column that belongs to each row."""
    column_count = data.X.shape[1]
    is_identity = np.array_equal(columns, np.arange(column_count))
    layout = replace(
        data.layout,
        features=len(columns),
        feature_names=data.feature_names and tuple(data.feature_names[column] for column in columns),
        kernel_columns=() if is_identity else tuple(columns.tolist()),
        kernel_width=None if is_identity else column_count,
    )
    return replace(data, X=_densify(data.X if is_identity else data.X[:, columns], data.name), layout=layout)


def select_test_kernel(data: ParsedData, training_layout: Layout) -> Matrix:
    """Return the kernel matrix between new rows and the rows that the model was trained on."""
    X = data.X
    column_count = X.shape[1]
    is_matched_by_name = bool(training_layout.feature_names and data.layout.feature_names)
    if training_layout.kernel_columns and column_count == training_layout.kernel_width and not is_matched_by_name:
        X = X[:, list(training_layout.kernel_columns)]
    elif training_layout.open_ended and column_count > training_layout.features:
        X = X[:, : training_layout.features]
    elif column_count != training_layout.features:
        raise InputError(
            f"{data.source} has {format_count(column_count, 'column')} of kernel values, but needs one for each of the "
            f"{training_layout.kernel_width or training_layout.features:,} training rows, even where the value is 0."
        )
    return _densify(X, data.source)


def _densify(X: Matrix, source: str) -> Matrix:
    if sp.issparse(X):
        limits.VALUES.check(X.shape[0] * X.shape[1], source)
    return np.ascontiguousarray(to_dense(X))


def _has_serial_numbers(X: Matrix) -> bool:
    """Return whether column 0 is 1, 2, 3 ... and, unlike a column of a symmetric matrix, differs from row 0."""
    column = X[:, :1].toarray().ravel()
    if not np.array_equal(column, np.arange(X.shape[0]) + 1):
        return False
    return X.shape[1] != X.shape[0] or not np.allclose(column, X[:1].toarray().ravel())


def _read_serial_numbers(data: ParsedData) -> Indices:
    numbers = data.X[:, :1].toarray().ravel()
    max_number = data.X.shape[1] - 1
    is_invalid = (numbers % 1 != 0) | (numbers < 1) | (numbers > max_number)
    if is_invalid.any():
        row = int(is_invalid.argmax())
        raise InputError(
            f"{data.describe_location(row)}: a row of a kernel file for training starts with 0:i, where i is the "
            f"number of its own column, from 1 to {max_number:,}; this row has {numbers[row]:g}."
        )
    return numbers.astype(np.intp)
