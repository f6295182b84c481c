"""Parquet files. A struct column gives a column for each field, and a list column a column for each element."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from svmqp.data import table as limits
from svmqp.data.formats.files import translate_read_errors
from svmqp.data.table import TEXT, Cells, Table
from svmqp.utils.formatting import format_list

_ROWS_PER_BLOCK = 8192
_SPARK_VECTOR_FIELDS = ["type", "size", "indices", "values"]
_NESTED_VALUES = "this column holds nested values, such as lists of different lengths or maps; expand it into columns"


def read_parquet(path: Path) -> Table:
    """Read every column except a pandas index."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    with translate_read_errors(path, pa.ArrowException, ValueError), ParquetFile(path) as file:
        metadata = file.metadata
        limits.check_table_size(metadata.num_rows, metadata.num_columns, path.name)
        size = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
        limits.UNCOMPRESSED_BYTES.check(size, path.name)

        # pandas stores its index as further columns, after the one that the user knows as the last.
        index_columns = (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
        index_names = [name for name in index_columns if isinstance(name, str)]
        table = file.read()
        columns = [
            flat_column
            for name, array in zip(table.column_names, table.columns, strict=True)
            if name not in index_names
            for flat_column in _flatten_column(name.strip(), array.combine_chunks())
        ]
        limits.check_table_size(table.num_rows, len(columns), path.name)
        blocks = [
            [_convert_array(array.slice(start, _ROWS_PER_BLOCK)) for _, array in columns]
            for start in range(0, table.num_rows, _ROWS_PER_BLOCK)
        ]
    errors = {index: _NESTED_VALUES for index, (_, array) in enumerate(columns) if pa.types.is_nested(array.type)}
    notes = (f"left out the pandas index {format_list(index_names)}",) if index_names else ()
    return Table(path.name, tuple(name for name, _ in columns), blocks, notes=notes, column_errors=errors)


def _flatten_column(name: str, array: Any) -> Iterator[tuple[str, Any]]:
    """Yield (name, array) pairs, with names such as "size.width" and "embedding[0]"."""
    import pyarrow.compute as pc
    from pyarrow import types

    if types.is_struct(array.type) and array.type.names == _SPARK_VECTOR_FIELDS:
        yield from _flatten_spark_vectors(name, array)
        return
    if types.is_struct(array.type):
        for field, values in zip(array.type, array.flatten(), strict=True):
            yield from _flatten_column(f"{name}.{field.name}", values)
        return
    is_list = types.is_list(array.type) or types.is_large_list(array.type) or types.is_fixed_size_list(array.type)
    lengths = pc.list_value_length(array).drop_null().unique().to_pylist() if is_list else []
    if len(lengths) != 1 or lengths == [0]:
        yield name, array
        return
    limits.check_table_size(len(array), lengths[0], f"The column {name!r}")
    for index in range(lengths[0]):
        yield from _flatten_column(f"{name}[{index}]", pc.list_element(array, index))


def _flatten_spark_vectors(name: str, array: Any) -> Iterator[tuple[str, Any]]:
    """Yield a column for each element of Spark ML's vectors. A dense one has null for its size and its indices."""
    import pyarrow as pa

    vectors = {row: vector for row, vector in enumerate(array.to_pylist()) if vector is not None}
    sizes = {vector["size"] or len(vector["values"] or ()) for vector in vectors.values()}
    if len(sizes) != 1:
        yield name, array
        return
    (size,) = sizes
    limits.check_table_size(len(array), size, f"The column {name!r}")
    columns = np.full((size, len(array)), np.nan)
    for row, vector in vectors.items():
        indices = range(size) if vector["indices"] is None else vector["indices"]
        if not all(index in range(size) for index in indices):
            raise ValueError(f"row {row + 1} of {name!r} has an index outside its size of {size}")
        columns[:, row] = 0
        columns[indices, row] = vector["values"]
    for index, column in enumerate(columns):
        yield f"{name}[{index}]", pa.array(column)


def _convert_array(array: Any) -> Cells:
    from pyarrow import types

    # Integers with nulls stay text, since a float may not hold all their digits.
    if types.is_floating(array.type) or (types.is_integer(array.type) and not array.null_count):
        # to_numpy converts nulls to NaN, but it imports pandas.
        return array.to_numpy(zero_copy_only=False) if array.null_count else np.from_dlpack(array)
    return np.array(["" if value is None else str(value).strip() for value in array.to_pylist()], dtype=TEXT)
