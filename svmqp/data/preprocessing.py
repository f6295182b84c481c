"""Feature preprocessing: standardization, min-max scaling and one-hot encoding.

A fitted scaling depends only on the values of X, so dense and sparse storage give the same model.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from svmqp.data.table import FactorizedText, LabelMatcher, is_missing
from svmqp.utils.arrays import Floats, Indices, Matrix
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import format_count, format_list, quote_value

type Range = tuple[float, float]

# Shifting a column fills in its zeros. At this density, dense storage takes under three times the memory of CSR.
_MIN_DENSITY_TO_SHIFT = 0.25
# A table within both limits is cheap to store and to solve densely, whatever its density.
_MAX_COLUMNS_TO_DENSIFY = 2**10
_MAX_VALUES_TO_DENSIFY = 2**27
# A column whose values differ only by rounding error, such as 0.3 and 0.1 + 0.2, is constant.
_MAX_RELATIVE_SPAN_OF_CONSTANT = 4 * np.finfo(float).eps
_VALUES_PER_BLOCK = 2**18


@dataclass(frozen=True, eq=False)
class Scaling:
    """The affine map x → (x − mean) / scale, for each feature.

    Attributes
    ----------
    mean : ndarray of shape (n_features,)
        The shift. It is 0 for a column that must stay sparse.
    scale : ndarray of shape (n_features,)
        The divisor. It is infinite for a feature that was constant in training, which therefore maps to 0.
    default_scale : float
        The divisor of any further columns, which an svmlight file may have: 1 keeps them, and infinity zeroes them.
    """

    mean: Floats
    scale: Floats
    default_scale: float = 1.0

    @classmethod
    def fit(cls, X: Matrix, feature_range: Range | None = None) -> Scaling:
        """Return the scaling that standardizes the columns of X, or that maps each onto `feature_range`.

        X is a float64 array or CSR array. If it is large and mostly zero, its sparse columns are not shifted.
        """
        mean = np.zeros(X.shape[1])
        scale = np.full(X.shape[1], math.inf)
        columns = np.arange(X.shape[1])
        if sp.issparse(X):  # hashed features leave most columns empty
            columns, indices = np.unique(X.indices, return_inverse=True)
            X = sp.csr_array((X.data, indices, X.indptr), shape=(X.shape[0], len(columns)))
        if len(columns):
            mean[columns], scale[columns] = _fit_columns(X, feature_range)
        return cls(mean, scale, default_scale=math.inf)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Scaling):
            return NotImplemented
        return (
            np.array_equal(self.mean, other.mean)
            and np.array_equal(self.scale, other.scale)
            and self.default_scale == other.default_scale
        )

    def apply(self, X: Any) -> Matrix:
        """Return a scaled copy of X."""
        X = sp.csr_array(X, dtype=np.float64, copy=True) if sp.issparse(X) else np.array(X, dtype=np.float64, ndmin=2)
        if X.shape[1] < len(self.scale):
            raise InputError(f"The data has {X.shape[1]:,} features, but the scaling is for {len(self.scale):,}.")
        return self.apply_in_place(X)

    def apply_in_place(self, X: Matrix) -> Matrix:
        """Return X scaled, reusing its memory where possible. X must be a float64 array or CSR array."""
        if sp.issparse(X):
            row_count, column_count = X.shape
            nonzero_count = max(X.nnz, row_count * np.count_nonzero(self.mean))
            if nonzero_count < _MIN_DENSITY_TO_SHIFT * row_count * column_count:
                return self._scale_sparse(X)
            X = X.toarray()
        width = len(self.scale)
        X[:, :width] -= self.mean
        X[:, :width] /= self.scale
        X[:, width:] /= self.default_scale
        return X

    def invert(self, X: Matrix) -> Matrix:
        """Return scaled rows in their original units. A constant feature becomes 0."""
        X = X[:, : len(self.scale)] * np.where(np.isinf(self.scale), 0, self.scale)
        return X + self._repeat_mean(X.shape) if sp.issparse(X) else X + self.mean

    def to_dict(self) -> dict[str, Any]:
        """Return values for `json.dumps`, in which None stands for an infinite scale."""
        return {
            "mean": self.mean.tolist(),
            "scale": [None if math.isinf(scale) else scale for scale in self.scale.tolist()],
            "default_scale": None if math.isinf(self.default_scale) else self.default_scale,
        }

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Scaling:
        """Invert `to_dict`."""
        scale = np.array([math.inf if scale is None else scale for scale in values["scale"]], float)
        default_scale = values.get("default_scale", 1.0)
        return cls(np.array(values["mean"], float), scale, math.inf if default_scale is None else float(default_scale))

    def _scale_sparse(self, X: Matrix) -> Matrix:
        if self.mean.any():
            X = X - self._repeat_mean(X.shape)
        is_known = X.indices < len(self.scale)
        X.data /= np.where(is_known, self.scale.take(X.indices, mode="clip"), self.default_scale)
        X.eliminate_zeros()
        return X

    def _repeat_mean(self, shape: tuple[int, int]) -> Matrix:
        """Return a CSR array in which every row equals `mean`."""
        columns = np.flatnonzero(self.mean).astype(np.int32)
        row = sp.csr_array((self.mean[columns], columns, np.array([0, len(columns)], np.int32)), (1, shape[1]))
        return row[np.zeros(shape[0], np.int32)]


def parse_range(ends: str | Sequence[float]) -> Range:
    """Parse a pair of numbers, or text such as "-1,1"."""
    try:
        low, high = map(float, ends.split(",") if isinstance(ends, str) else ends)
    except TypeError, ValueError:
        low = high = math.nan
    if not 0 < high - low < math.inf:
        raise InputError(f"--scale-to takes two numbers, the lower one first, such as -1,1 or 0,1, not {ends!r}.")
    return low, high


def find_range_defining_rows(X: Matrix) -> Indices:
    """Return a superset of the rows whose removal changes the scaling of X onto a range."""
    row_count, column_count = X.shape
    if column_count > _MAX_COLUMNS_TO_DENSIFY or row_count * column_count > _MAX_VALUES_TO_DENSIFY:
        return np.arange(row_count)  # any row may change a column's density, and so whether it is shifted
    return np.union1d(X.argmin(axis=0), X.argmax(axis=0))


def _fit_columns(X: Matrix, feature_range: Range | None) -> tuple[Floats, Floats]:
    """Return the shift and the scale of each column."""
    minimum = X.min(axis=0)
    maximum = X.max(axis=0)
    if sp.issparse(X):
        minimum = minimum.toarray()
        maximum = maximum.toarray()
    is_varying = maximum - minimum > _MAX_RELATIVE_SPAN_OF_CONSTANT * np.maximum(maximum, -minimum)
    span = np.where(is_varying, maximum - minimum, 1.0)
    if feature_range is None:
        shift = X.sum(axis=0) / X.shape[0]
        scale = span * np.sqrt(_sum_squared_deviations(X, shift, span) / X.shape[0])
    else:
        low, high = feature_range
        scale = span / (high - low)
        shift = minimum - low * scale
    return np.where(_select_shifted_columns(X, is_varying), shift, 0.0), np.where(is_varying, scale, math.inf)


def _sum_squared_deviations(X: Matrix, mean: Floats, span: Floats) -> Floats:
    """Return Σ ((x − mean) / span)² for each column. Dividing by the span prevents overflow and underflow."""
    if not sp.issparse(X):
        blocks = np.array_split(X, 1 + X.size // _VALUES_PER_BLOCK)
        return np.sum([np.square((block - mean) / span).sum(axis=0) for block in blocks], axis=0)
    deviations = (X.data - mean[X.indices]) / span[X.indices]
    zero_counts = X.shape[0] - np.bincount(X.indices)
    return np.bincount(X.indices, deviations**2) + zero_counts * np.where(zero_counts > 0, mean / span, 0) ** 2


def _select_shifted_columns(X: Matrix, is_varying: np.ndarray) -> np.ndarray:
    """Return a mask of every varying column, or of only the dense ones if filling in the others costs too much."""
    row_count = X.shape[0]
    column_count = np.count_nonzero(is_varying)
    if column_count <= _MAX_COLUMNS_TO_DENSIFY and row_count * column_count <= _MAX_VALUES_TO_DENSIFY:
        return is_varying
    densities = (X != 0).sum(axis=0) / row_count
    if densities[is_varying].mean() >= _MIN_DENSITY_TO_SHIFT:
        return is_varying
    return is_varying & (densities >= _MIN_DENSITY_TO_SHIFT)


@dataclass(frozen=True)
class TextColumn:
    """A categorical column, which becomes one feature of 0 or 1 for each of its values."""

    position: int  # the index among the feature columns, before encoding
    name: str
    values: tuple[str, ...]

    def encode(self, cells: FactorizedText, describe_location: Callable[[int], str]) -> Floats:
        """Return the one-hot matrix of `cells`. `describe_location` names a row in error messages."""
        matcher = LabelMatcher(self.values)
        codes = []
        for cell in cells.values:
            if (value := matcher.find(cell)) is not None:
                codes.append(self.values.index(value))
                continue
            location = describe_location(cells.find_first_row(cell))
            if is_missing(cell):
                raise InputError(
                    f"{location}: the value is missing ({quote_value(cell)}); fill it in, or use --drop-missing."
                )
            raise InputError(
                f"{location}: the training data never had the value {quote_value(cell)}, only "
                f"{format_list(self.values)}; "
                "correct it, remove the row, or train again on data that has it."
            )
        return np.eye(len(self.values))[codes].take(cells.codes, axis=0)


def is_categorical(distinct_count: int, row_count: int) -> bool:
    """Return whether values repeat, as categories do and identifiers do not. Up to three values always pass."""
    return distinct_count <= max(3, row_count / 2)


def insert_encoded_columns(numbers: Floats, text_columns: Sequence[TextColumn], encoded: Sequence[Floats]) -> Floats:
    """Return the numeric columns, with each text column's one-hot matrix inserted at that column's position."""
    if not text_columns:
        return numbers
    runs = np.split(numbers, [column.position - index for index, column in enumerate(text_columns)], axis=1)
    return np.hstack([runs[0], *(part for pair in zip(encoded, runs[1:], strict=True) for part in pair)])


def encode_rows(X: Any, text_columns: Sequence[TextColumn], column_count: int) -> Floats:
    """One-hot encode rows that have the training columns in the training order."""
    cells = np.asarray(X, dtype=object)
    if cells.ndim != 2 or cells.shape[1] != column_count:
        expected = format_count(column_count, "column")
        raise InputError(f"X has the shape {cells.shape}, but the model takes rows of {expected}.")
    try:
        numbers = np.delete(cells, [column.position for column in text_columns], axis=1).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"X has a non-numeric value in a column that was numeric in training ({error}).") from None

    def describe_location(column: TextColumn, row: int) -> str:
        return f"X, row {row + 1}, column {quote_value(column.name)}"

    encoded = []
    for column in text_columns:
        texts = ["" if cell is None else str(cell) for cell in cells[:, column.position]]
        encoded.append(column.encode(FactorizedText.from_texts(texts), partial(describe_location, column)))
    return insert_encoded_columns(numbers, text_columns, encoded)


def expand_column_names(names: Sequence[str], text_columns: Sequence[TextColumn]) -> tuple[str, ...]:
    """Return the feature names after encoding, such as "region=south"."""
    expanded = list(names)
    for column in reversed(text_columns):
        expanded[column.position : column.position + 1] = [f"{column.name}={value}" for value in column.values]
    return tuple(expanded)


def collapse_feature_names(names: Sequence[str], text_columns: Sequence[TextColumn]) -> tuple[str, ...]:
    """Invert `expand_column_names`."""
    collapsed = list(names)
    for column in text_columns:
        collapsed[column.position : column.position + len(column.values)] = [column.name]
    return tuple(collapsed)
