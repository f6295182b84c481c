"""Data in memory, and the `Layout` that a model stores in order to read new data in the same way."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, TypedDict

import numpy as np
import scipy.sparse as sp

from svmqp.data import table
from svmqp.data.preprocessing import Scaling, TextColumn, collapse_feature_names, encode_rows
from svmqp.data.table import Cells, find_missing
from svmqp.utils.arrays import Indices, Matrix, get_column_names, has_columns, select_columns
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import format_count, format_list

type Label = int | float | str
type Task = Literal["classification", "regression", "novelty"]

TASKS: tuple[Task, ...] = ("classification", "regression", "novelty")


@dataclass(frozen=True)
class Layout:
    """How a data set was read. Indices count from 0, and the field names are keys in saved models.

    For a model from another tool, ``Layout(features=d)`` is enough.

    Attributes
    ----------
    features : int
        The number of columns of X, after one-hot encoding.
    feature_names : tuple of str or None
        A name for each column of X, such as "age" or "region=south".
    label_name, label_column : str or None, int or None
        The name and the index of the label column in the table.
    dropped_columns : tuple of int
        The table's columns that are neither features nor the label.
    index_base : int or None
        The first index of an svmlight file, 0 or 1.
    labels : tuple
        Every class of the source, as it is spelt there.
    classes : tuple
        The class or the pair of classes that was selected.
    rows, seed : int or None, int
        The size and the seed of a sample or of a generated set.
    scaling : Scaling or None
        The scaling of the features.
    task : {"classification", "regression", "novelty"}
        What the labels are for.
    text_columns : tuple of TextColumn
        The columns that are one-hot encoded.
    drop_missing : bool
        Whether rows with missing values were dropped.
    open_ended : bool
        Whether `features` is only a lower bound, as it is for a LIBSVM model.
    precomputed : bool
        Whether X is a kernel matrix, with one column for each training row.
    kernel_columns, kernel_width : tuple of int, int or None
        The file's column for each training row, and the file's column count, unless all are used in order.
    is_index_base_assumed : bool
        Whether `index_base` is 1 only because the file never used the index 0.
    first_used_feature : int
        The first feature that had a value in the svmlight file.

    Examples
    --------
    >>> from svmqp.data import Layout, read
    >>> layout = read("iris", standardize=True).layout
    >>> Layout.from_dict(layout.to_dict()) == layout
    True
    """

    features: int
    feature_names: tuple[str, ...] | None = None
    label_name: str | None = None
    label_column: int | None = None
    dropped_columns: tuple[int, ...] = ()
    index_base: int | None = None
    labels: tuple[Label, ...] = ()
    classes: tuple[Label, ...] = ()
    rows: int | None = None
    seed: int = 0
    scaling: Scaling | None = None
    task: Task = "classification"
    text_columns: tuple[TextColumn, ...] = ()
    drop_missing: bool = False
    open_ended: bool = False
    precomputed: bool = False
    kernel_columns: tuple[int, ...] = ()
    kernel_width: int | None = None
    is_index_base_assumed: bool = False
    first_used_feature: int = 0

    @property
    def column_count(self) -> int:
        """The number of feature columns before one-hot encoding."""
        return self.features - sum(len(column.values) - 1 for column in self.text_columns)

    @property
    def column_names(self) -> tuple[str, ...] | None:
        """The names of the feature columns before one-hot encoding."""
        return self.feature_names and collapse_feature_names(self.feature_names, self.text_columns)

    @property
    def is_one_vs_rest(self) -> bool:
        """Whether one selected class is classified against all the others."""
        return len(self.classes) == 1 and self.task == "classification"

    def encode(self, X: Any) -> Any:
        """One-hot encode the text columns of a data frame or a list of rows, as in training.

        X is returned unchanged if the training data had no text columns, or if X is already encoded.
        """
        if not self.text_columns or self._is_encoded(X):
            return X
        return encode_rows(select_columns(X, self.column_names), self.text_columns, self.column_count)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as values that `json.dumps` accepts."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values["text_columns"] = [asdict(column) | {"values": list(column.values)} for column in self.text_columns]
        if self.scaling is not None:
            values["scaling"] = self.scaling.to_dict()
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Layout:
        """Invert `to_dict`. An absent field gets its default, since older model formats have fewer fields."""
        try:
            values = _convert_lists_to_tuples(values)
            text_columns = map(_convert_lists_to_tuples, values.get("text_columns", ()))
            values["text_columns"] = tuple(TextColumn(**column) for column in text_columns)
            if scaling := values.get("scaling"):
                values["scaling"] = Scaling.from_dict(scaling)
            layout = cls(**values)
            layout._validate()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"The layout of the model's data is damaged ({error}).") from error
        return layout

    def _is_encoded(self, X: Any) -> bool:
        if self.feature_names and get_column_names(X):
            return has_columns(X, self.feature_names)
        if sp.issparse(X):
            return True
        array = np.asarray(X)
        return array.dtype.kind in "biuf" and array.shape[-1:] == (self.features,)

    def _validate(self) -> None:
        if self.task not in TASKS:
            raise ValueError(f"{self.task!r} is not a task")
        positions = [column.position for column in self.text_columns]
        if positions != sorted(set(positions)) or any(each not in range(self.column_count) for each in positions):
            raise ValueError("text_columns has an invalid position")
        is_in_range = all(column in range(self.kernel_width or 0) for column in self.kernel_columns)
        if self.kernel_columns and not (is_in_range and len(self.kernel_columns) == self.features):
            raise ValueError("kernel_columns does not match features and kernel_width")


def _convert_lists_to_tuples(values: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}


class FormatKeywords(TypedDict, total=False):
    """The fields of `FormatOptions` that `read` and `read_like` accept as keywords."""

    encoding: str | None
    header: bool | None
    decimal: str | None
    sheet: str | None
    variables: str | None
    zero_based: bool | None
    drop_missing: bool


@dataclass(frozen=True)
class FormatOptions:
    """How to parse a file. None means that the parser detects the value. Each parser ignores the others' options."""

    encoding: str | None = None
    header: bool | None = None
    decimal: str | None = None
    sheet: str | None = None
    variables: str | None = None
    zero_based: bool | None = None
    drop_missing: bool = False
    precomputed: bool = False

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal is '.' or ',', not {self.decimal!r}.")


_MAX_CLASSES_SHOWN = 30


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """The result of `read` or `read_like`.

    Attributes
    ----------
    X : ndarray or CSR array of shape (n_rows, n_features)
        The features, encoded and scaled.
    y : ndarray of shape (n_rows,) or None
        The labels or targets, if the source has any.
    name : str
        The name of the source.
    layout : Layout
        How the data was read.
    notes : tuple of str
        What the reader left out or changed.
    row_indices : ndarray of shape (n_rows,) or None
        From `read_like`: each row's index in the source. Rows of empty cells count, and blank lines do not.
    ids : ndarray of shape (n_rows,) or None
        From `read_like` with `id_column`: the text of that column.

    Examples
    --------
    >>> import svmqp
    >>> svmqp.read("iris", classes="1,2").summary()
    "iris: 100 rows, 4 features; label 'target': 1 (50), 2 (50); left out 50 rows of other classes"
    """

    X: Matrix
    y: Any
    name: str
    layout: Layout
    notes: tuple[str, ...] = ()
    row_indices: Indices | None = None
    ids: Cells | None = None

    @property
    def task(self) -> Task:
        return self.layout.task

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        return self.layout.feature_names

    @property
    def label_name(self) -> str | None:
        return self.layout.label_name

    @property
    def scaling(self) -> Scaling | None:
        """The scaling that was applied to X."""
        return self.layout.scaling

    @property
    def index_base(self) -> int | None:
        return self.layout.index_base

    def summary(self) -> str:
        """Return one line that describes the size, the labels and the notes."""
        row_count, feature_count = self.X.shape
        size = f"{self.name}: {format_count(row_count, 'row')}, {format_count(feature_count, 'feature')}"
        return "; ".join([size, self._describe_labels(), *self.notes])

    def require_classes(self) -> None:
        """Raise InputError if the task is classification and there are fewer than two classes."""
        if self.task != "classification":
            return
        if self.y is None:
            raise InputError(f"{self.name} has no labels.")
        if (self.y == self.y[0]).all():
            raise InputError(
                f"{self.name} has only one class, {self.y[0]}, and classification needs two; "
                "for novelty detection, use --kind one-class."
            )

    def require_two_classes(self) -> None:
        """Raise InputError if the task is classification and there are not exactly two classes."""
        self.require_classes()
        if self.task == "classification" and len(classes := np.unique(self.y)) > 2:
            raise InputError(
                f"{self.name} has {len(classes):,} classes, {self._format_class_counts()}: pick one against the "
                f"rest with --classes {classes[0]}, or a pair with --classes {classes[0]},{classes[1]}."
            )

    def _describe_labels(self) -> str:
        if self.y is None:
            return "no labels"
        noun = "target" if self.task == "regression" else "label"
        if self.label_name is not None:
            subject = f"{noun} {self.label_name!r}"
        elif self.layout.label_column is not None:
            subject = f"{noun} in column {self.layout.label_column + 1}"
        else:
            subject = f"{noun}s"
        if self.task == "regression":
            return f"{subject}: from {self.y.min():.6g} to {self.y.max():.6g}, with mean {self.y.mean():.6g}"
        if self.task == "novelty":
            subject += " (not learnt)"
        return f"{subject}: {self._format_class_counts()}"

    def _format_class_counts(self) -> str:
        counts = zip(*np.unique(self.y, return_counts=True), strict=True)
        return format_list([f"{label} ({count:,})" for label, count in counts], _MAX_CLASSES_SHOWN)

    def __repr__(self) -> str:
        return f"<Dataset {self.summary()}>"


@dataclass(frozen=True, eq=False)
class ParsedData:
    """The common form of every source: a feature matrix, and labels that are not yet interpreted."""

    source: str
    X: Matrix
    labels: Cells | None
    layout: Layout
    locate_label: Callable[[int], str] | None = None
    notes: tuple[str, ...] = ()
    decimal: str = "."
    label_column_location: str | None = None  # set if the labels are a column that --label can change
    row_indices: Indices | None = None  # each row's index in the source, if rows may have been skipped
    ids: Cells | None = None

    def describe_location(self, row: int) -> str:
        """Return the location of a row's label, for error messages."""
        return self.locate_label(row) if self.locate_label else f"{self.source}, row {row + 1}"

    @classmethod
    def from_sparse(cls, source: str, matrix: Any, labels: Cells | None, options: FormatOptions) -> ParsedData:
        """Validate a sparse matrix from a file."""
        table.ROWS.check(matrix.shape[0], source)
        table.FEATURES.check(matrix.shape[1], source)
        table.VALUES.check(matrix.nnz, source)
        if matrix.format != "coo":  # COO validates its indices on construction
            matrix.check_format()  # invalid indices would make SciPy's loops read out of bounds
        X = sp.csr_array(matrix, dtype=np.float64)
        rows = np.arange(X.shape[0])
        if options.drop_missing:
            is_incomplete = np.isnan(abs(X) @ np.ones(X.shape[1]))
            if labels is not None:
                is_incomplete |= find_missing(labels)
                labels = labels[~is_incomplete]
            rows = rows[~is_incomplete]
            X = X[rows]
        if not X.shape[0]:
            raise InputError(f"{source} has no complete rows of data.")

        def locate_row(row: int) -> str:
            return f"{source}, row {rows[row] + 1}"

        if not (is_finite := np.isfinite(X.data)).all():
            location = locate_row(int(np.searchsorted(X.indptr, is_finite.argmin(), "right")) - 1)
            raise InputError(f"{location}: a value is missing or infinite; correct it, or use --drop-missing.")
        X.indices = X.indices.astype(np.int32)
        X.indptr = X.indptr.astype(np.int32)
        notes = describe_dropped_rows(matrix.shape[0] - len(rows))
        return cls(source, X, labels, Layout(X.shape[1]), locate_row, notes, row_indices=rows)


def describe_dropped_rows(row_count: int) -> tuple[str, ...]:
    """Return the note on rows with missing values, or no note if `row_count` is 0."""
    return (f"left out {format_count(row_count, 'row')} with missing values",) if row_count else ()
