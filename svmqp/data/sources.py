"""Data sources: files, scikit-learn's bundled sets, OpenML, and seeded synthetic sets."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.random import Generator

from svmqp.data import table
from svmqp.data.dataset import FormatOptions, Layout, ParsedData
from svmqp.data.formats import read_file
from svmqp.data.table import TEXT, Cells, Table
from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import format_list

type Source = str | os.PathLike[str]

_OPENML_PREFIX = "openml:"
_SKLEARN_LOADERS = {
    "wdbc": "load_breast_cancer",
    "digits": "load_digits",
    "wine": "load_wine",
    "iris": "load_iris",
    # Efron, Hastie, Johnstone and Tibshirani (2004). The name "diabetes" would shadow LIBSVM's file of that name.
    "progression": "load_diabetes",
}
_SYNTHETIC_NAMES = ("separable", "overlap", "moons", "circles", "gaussians", "sinc")
BUNDLED_NAMES = (*_SKLEARN_LOADERS, *_SYNTHETIC_NAMES)


def is_file_source(source: Source) -> bool:
    """Return whether `source` is a path. A bundled name takes precedence, so a file called wine is `./wine`."""
    if not isinstance(source, str):
        return True
    return source.lower() not in BUNDLED_NAMES and not source.lower().startswith(_OPENML_PREFIX)


def open_source(
    source: Source,
    options: FormatOptions,
    training_layout: Layout | None,
    *,
    rows: int | None,
    features: int | None,
    seed: int,
) -> Table | ParsedData:
    """Return a `Table` if the user can choose among its columns, and otherwise `ParsedData`."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"The data must be a bundled name or a path, not a {type(source).__name__}.")
    name = os.fspath(source)
    if is_file_source(source):
        return read_file(_resolve_path(name), options, training_layout)
    if name.lower() in _SYNTHETIC_NAMES:
        return _generate_dataset(name.lower(), rows, features, seed)
    if name.lower() in _SKLEARN_LOADERS:
        return _load_sklearn_dataset(name.lower())
    return _fetch_openml(name[len(_OPENML_PREFIX) :].strip(), options)


def _resolve_path(name: str) -> Path:
    # Unlike the methods of Path, these two never raise, whatever the name is.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if not os.path.exists(path):  # noqa: PTH110
        raise InputError(f"There is no file {name!r}, and the bundled sets are {format_list(BUNDLED_NAMES)}.")
    if not path.is_file():
        raise InputError(f"{name!r} is a {'directory' if path.is_dir() else 'pipe or device'}, not a data file.")
    return path


def _load_sklearn_dataset(name: str) -> Table:
    from sklearn import datasets

    keywords = {"scaled": False} if name == "progression" else {}
    bunch = getattr(datasets, _SKLEARN_LOADERS[name])(**keywords)
    names = (*map(str, bunch.feature_names), "target")
    return Table(name, names, [[*bunch.data.T, bunch.target]], label_column=len(names) - 1)


def _fetch_openml(name: str, options: FormatOptions) -> Table | ParsedData:
    """Fetch by numeric id or by name. A name means its oldest active version, as in scikit-learn."""
    from sklearn import datasets

    source = _OPENML_PREFIX + name
    try:
        bunch = datasets.fetch_openml(data_id=int(name)) if name.isdecimal() else datasets.fetch_openml(name)
    except (OSError, ValueError) as error:
        raise InputError(f"{source} could not be fetched ({str(error).rstrip('.')}).") from error
    target_count = len(bunch.target_names)

    if sp.issparse(bunch.data):
        if target_count != 1:
            raise InputError(f"{source} has no single target.")
        return ParsedData.from_sparse(source, bunch.data, np.asarray(bunch.target).astype(TEXT), options)

    if target_count > 1:
        raise InputError(f"{source} has several targets, and svmqp takes one label for each row.")
    names = tuple(map(str, bunch.frame.columns))
    columns = [_convert_series(series) for _, series in bunch.frame.items()]
    return Table(source, names, [columns], label_column=names.index(bunch.target_names[0]) if target_count else None)


def _convert_series(series: Any) -> Cells:
    values = series.to_numpy()
    return values if values.dtype.kind in "biuf" else values.astype(TEXT)


def _generate_dataset(name: str, rows: int | None, features: int | None, seed: int) -> ParsedData:
    """Generate the classes −1 and +1 in equal numbers, or a curve for regression."""
    if name == "gaussians":
        row_count = rows or 1000
        feature_count = features or 10
    else:
        row_count = rows or 200
        feature_count = 1 if name == "sinc" else 2
    if row_count < 2:
        raise InputError(f"{name} needs at least 2 rows.")
    table.check_table_size(row_count, feature_count, f"{name} with {row_count:,} rows and {feature_count:,} features")
    random = np.random.default_rng(seed)
    if name == "sinc":
        return ParsedData(name, *_generate_sinc(random, row_count), Layout(feature_count))
    y = np.arange(row_count) % 2 * 2 - 1
    X = (
        _PLANAR_GENERATORS[name](random, y)
        if name in _PLANAR_GENERATORS
        else _generate_gaussians(random, y, feature_count)
    )
    return ParsedData(name, X, y, Layout(feature_count))


def _generate_separable(random: Generator, y: Indices) -> Floats:
    """Generate two clusters that a diagonal band of width 1 separates."""
    normal = np.sqrt([0.5, 0.5])
    distances = y * (0.5 + random.rayleigh(0.7, len(y)))
    return np.outer(distances, normal) + np.outer(random.standard_normal(len(y)), normal * [1, -1])


def _generate_moons(random: Generator, y: Indices) -> Floats:
    half_circle = _compute_unit_vectors(random.uniform(0, np.pi, len(y)))
    return -y[:, None] * (half_circle - [0.5, 0.25]) + random.normal(0, 0.12, (len(y), 2))


def _generate_circles(random: Generator, y: Indices) -> Floats:
    radius = np.where(y > 0, 0.5, 1.0) + random.normal(0, 0.07, len(y))
    return radius[:, None] * _compute_unit_vectors(random.uniform(0, 2 * np.pi, len(y)))


def _generate_gaussians(random: Generator, y: Indices, feature_count: int) -> Floats:
    """Generate unit Gaussians whose means are 2.5 apart in any dimension, so the Bayes error is 10.6%."""
    X = random.standard_normal((len(y), feature_count))
    X += (y * (1.25 / np.sqrt(feature_count)))[:, None]
    return X


def _generate_sinc(random: Generator, row_count: int) -> tuple[Floats, Floats]:
    """Generate sin(πx) / (πx) on [−3, 3], with noise of standard deviation 0.1."""
    x = random.uniform(-3, 3, row_count)
    return x[:, None], np.sinc(x) + random.normal(0, 0.1, row_count)


def _compute_unit_vectors(angles: Floats) -> Floats:
    return np.column_stack([np.cos(angles), np.sin(angles)])


_PLANAR_GENERATORS: dict[str, Callable[[Generator, Indices], Floats]] = {
    "separable": _generate_separable,
    "moons": _generate_moons,
    "circles": _generate_circles,
}
