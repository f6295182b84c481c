"""Files of named arrays: numpy's npz and MATLAB's mat. Nothing in them is unpickled."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from svmqp.data import table
from svmqp.data.dataset import FormatOptions, ParsedData
from svmqp.data.formats.files import ZIP_ERRORS, check_zip_size, translate_read_errors
from svmqp.data.table import TEXT, Cells, Table
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import format_list, quote_value

type Shape = tuple[int, ...]


def read_npz(path: Path, options: FormatOptions) -> Table | ParsedData:
    """Read the feature matrix and the labels of an npz file."""
    with translate_read_errors(path, *ZIP_ERRORS, MemoryError, ValueError):
        check_zip_size(path)
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            names = _select_by_name(archive.files, options, path.name)
            try:
                arrays = {name: np.asarray(archive[name]) for name in names or archive.files}
            except ValueError as error:
                raise InputError(
                    f"{path.name} is damaged or holds Python objects, which could run code when opened; "
                    "save X.astype(float) and y.astype(str)."
                ) from error
            names = names or _select_by_shape({name: array.shape for name, array in arrays.items()}, path.name)
            return _convert_arrays(path.name, {name: arrays[name] for name in names}, archive.files, options)


def read_matlab(path: Path, options: FormatOptions) -> Table | ParsedData:
    """Read the feature matrix and the labels of a mat file. The field X of a struct s has the name "s.X"."""
    from scipy.io import matlab

    with translate_read_errors(path, MemoryError, TypeError):
        try:
            return _read_matlab_variables(path, options)
        except InputError:
            raise
        except (LookupError, NotImplementedError, ValueError, matlab.MatReadError) as error:
            raise InputError(
                f"{path.name} is damaged, or is in MATLAB's format 7.3 or Octave's text format; "
                "save it again with save('-v7', 'data.mat', 'X', 'y')."
            ) from error


def _read_matlab_variables(path: Path, options: FormatOptions) -> Table | ParsedData:
    from scipy.io import matlab

    def load_variables(names: list[str]) -> dict[str, Any]:
        variables = matlab.loadmat(path, variable_names=names, spmatrix=False)
        return {name: variables[name] for name in names}

    try:
        contents = matlab.whosmat(path)
    except TypeError as error:  # SciPy cannot list an instance of a MATLAB class
        raise InputError(
            f"{path.name} is damaged, or holds a MATLAB object such as a table, categorical or string array; "
            "convert it with table2array or cellstr, and save only X and y."
        ) from error
    shapes = {name: shape for name, shape, kind in contents if kind != "struct"}
    structs = load_variables([name for name, _, kind in contents if kind == "struct"])
    arrays = {field: value for name, struct in structs.items() for field, value in _flatten_struct(name, struct)}
    shapes |= {name: array.shape for name, array in arrays.items()}

    names = _select_by_name(list(shapes), options, path.name) or _select_by_shape(shapes, path.name)
    for name, shape, kind in contents:
        if name in names and kind != "sparse":
            table.VALUES.check(math.prod(shape), path.name)
    arrays |= load_variables([name for name in names if name not in arrays])
    return _convert_arrays(path.name, {name: _unwrap_cells(arrays[name]) for name in names}, list(shapes), options)


def _flatten_struct(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the array of each field. A struct array gives one row for each of its elements."""
    if value.dtype.names is None:
        yield name, value
        return
    for field in value.dtype.names:
        elements = value[field].ravel()
        if len(elements) == 1:
            yield from _flatten_struct(f"{name}.{field}", elements[0])
        else:
            yield f"{name}.{field}", _unwrap_cells(elements[:, None])


def _unwrap_cells(value: Any) -> Any:
    """Convert a cell array of scalars, or a cell vector of equally long vectors, to a plain array if possible."""
    if value.dtype != object or not all(isinstance(cell, np.ndarray) for cell in value.flat):
        return value
    sizes = {cell.size for cell in value.flat}
    if sizes == {1}:
        return np.array([cell.flat[0] for cell in value.flat]).reshape(value.shape)
    if len(sizes) == 1 and value.size == max(value.shape):
        return np.array([cell.ravel() for cell in value.flat])
    return value


def _select_by_name(names: list[str], options: FormatOptions, source: str) -> list[str]:
    """Return the arrays that --variables names, or else X and y if they are unambiguous, or else none."""
    if options.variables is not None:
        requested = [name.strip() for name in options.variables.split(",")]
        if len(requested) > 2 or not set(requested) <= set(names):
            raise InputError(
                f"{source} holds {format_list(names)}; --variables takes its matrix and then its labels, "
                f"not {quote_value(options.variables)}."
            )
        return requested
    # The spellings X and y sort last, so they take precedence over x and Y.
    by_key = {name.lower(): name for name in sorted(names, key=lambda name: name.rpartition(".")[2] in ("X", "y"))}
    prefixes = [key[:-1] for key in by_key if key.rpartition(".")[2] == "x" and f"{key[:-1]}y" in by_key]
    if "" in prefixes:
        prefixes = [""]
    return [by_key[f"{prefixes[0]}x"], by_key[f"{prefixes[0]}y"]] if len(prefixes) == 1 else []


def _select_by_shape(shapes: Mapping[str, Shape], source: str) -> list[str]:
    """Return the only array, or the only matrix and the only vector whose length matches one of its sides."""
    if len(shapes) == 1:
        return list(shapes)
    matrices = [name for name, shape in shapes.items() if len(shape) == 2 and min(shape) > 1]
    lengths = shapes[matrices[0]] if len(matrices) == 1 else ()
    vectors = [name for name, shape in shapes.items() if math.prod(shape) == max(shape, default=0) in lengths]
    if len(vectors) != 1:
        struct_note = " (a dot marks the field of a struct)" if any("." in name for name in shapes) else ""
        raise InputError(
            f"{source} holds {format_list(list(shapes)) or 'nothing'}{struct_note}; "
            "name its matrix of features and its labels with --variables, such as --variables X,y."
        )
    return [*matrices, *vectors]


def _convert_arrays(
    source: str, arrays: dict[str, Any], all_names: list[str], options: FormatOptions
) -> Table | ParsedData:
    """Convert `arrays`, which holds the feature matrix and then the labels, if there are any."""
    (name, X), *labels = arrays.items()
    unused_names = [other for other in all_names if other not in arrays]
    notes = [f"read {' and '.join(arrays)}, but not {format_list(unused_names)}"] if unused_names else []
    if X.ndim != 2 or X.dtype.kind not in "biuf":
        raise InputError(f"{source}: {name} must be a matrix of real numbers, not {_describe_array(X)}.")
    y = _convert_labels(*labels[0], X.shape, source) if labels else None
    if y is not None and len(y) != X.shape[0]:
        X = X.T
        notes.append(f"took each column of {name} as a row")
    if sp.issparse(X):
        data = ParsedData.from_sparse(source, X, y, options)
        return replace(data, notes=(*notes, *data.notes))
    table.check_table_size(X.shape[0], X.shape[1], source)
    if y is None:  # a matrix named X holds only features, and any other may include its labels
        return Table(source, None, [list(X.T)], notes=tuple(notes), has_labels=name.rpartition(".")[2].lower() != "x")
    return Table(source, None, [[*X.T, y]], label_column=X.shape[1], notes=tuple(notes))


def _convert_labels(name: str, y: Any, matrix_shape: Shape, source: str) -> Cells:
    if sp.issparse(y) and min(y.shape) == 1:
        y = y.toarray()
    if y.size not in matrix_shape or y.size not in y.shape or y.dtype.kind not in "biufSU":
        raise InputError(
            f"{source}: {name} must be one label for each of {matrix_shape[0]:,} rows, not {_describe_array(y)}."
        )
    return y.ravel() if y.dtype.kind in "biuf" else np.strings.strip(y.ravel().astype(TEXT))


def _describe_array(array: Any) -> str:
    kinds = {"O": "a cell array of mixed values", "V": "a struct or an object", "U": "text", "S": "text"}
    return f"{kinds.get(array.dtype.kind, array.dtype)} of shape {array.shape}"
