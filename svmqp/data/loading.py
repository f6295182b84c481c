"""The entry points: `read` and `load` for training data, and `read_like` for a trained model's input."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from svmqp.data import kernel_matrix
from svmqp.data.columns import Column, ColumnIndex, Columns
from svmqp.data.dataset import TASKS, Dataset, FormatKeywords, FormatOptions, Label, Layout, ParsedData, Task
from svmqp.data.labels import (
    are_continuous,
    find_classes,
    match_classes,
    parse_classes,
    parse_targets,
    relabel_one_vs_rest,
    select_training_rows,
    validate_classes,
)
from svmqp.data.preprocessing import Range, Scaling, parse_range
from svmqp.data.sources import Source, open_source
from svmqp.data.table import Table, find_missing, is_text, parse_numbers
from svmqp.data.tabular import assign_roles, match_roles, parse_table
from svmqp.utils.arrays import Matrix
from svmqp.utils.errors import InputError, build_unknown_name_error
from svmqp.utils.formatting import format_count


def read(
    source: Source,
    *,
    task: Task | None = None,
    label: Column | None = None,
    drop: Columns = (),
    keep: Columns = (),
    classes: Label | Sequence[Label] | None = None,
    exact_labels: bool = False,
    standardize: bool = False,
    scale_to: str | Sequence[float] | None = None,
    precomputed: bool = False,
    rows: int | None = None,
    seed: int = 0,
    features: int | None = None,
    **format_options: Unpack[FormatKeywords],
) -> Dataset:
    """Read a data set to train on.

    Parameters
    ----------
    source : str or path-like
        The name of a bundled set, ``openml:NAME``, or the path of a file.
    task : {"classification", "regression", "novelty"}, optional
        By default it is regression if the labels are continuous, and classification otherwise.
    label : str or int, optional
        The label column, by name or by number from 1, or "none". It is required if the label is ambiguous.
    drop : str, int or sequence of them, optional
        Columns to leave out.
    keep : str, int or sequence of them, optional
        Columns to use even though they look like ids or row numbers.
    classes : label or pair of labels, optional
        One class, which becomes +1 against the rest, or a pair to keep. For novelty, the classes to learn from.
    exact_labels : bool, default=False
        Treat every distinct label as a class, even a probable typo.
    standardize : bool, default=False
        Scale each feature to mean 0 and variance 1.
    scale_to : str or pair of floats, optional
        Scale each feature to this range instead, such as (-1, 1).
    precomputed : bool, default=False
        The source holds a kernel matrix, so selecting rows also selects their columns.
    rows : int, optional
        The size of a generated set, or of a random sample of another source.
    seed : int, default=0
        The seed of the generated set or the sample.
    features : int, optional
        The number of features of ``gaussians``.
    **format_options
        ``drop_missing=True`` leaves out the rows that have a missing value. `encoding`, `header`, `decimal`,
        `sheet`, `variables` and `zero_based` describe a file whose format is ambiguous.

    Returns
    -------
    Dataset
        The features `X`, the labels `y`, and the `layout` that `save_model` stores.

    Raises
    ------
    InputError
        If the data is invalid or ambiguous. The message gives the location and the option that resolves it.

    Examples
    --------
    >>> import svmqp
    >>> data = svmqp.read("wine", classes="0,2", standardize=True)
    >>> data.X.shape, data.feature_names[0]
    ((107, 13), 'alcohol')
    """
    options = FormatOptions(precomputed=precomputed, **format_options)
    feature_range = None if scale_to is None else parse_range(scale_to)
    _validate_counts(rows=rows, features=features, seed=seed)
    _validate_scaling(bool(standardize), feature_range, options)
    task = _validate_task(task, has_classes=classes is not None)

    parsed = open_source(source, options, None, rows=rows, features=features, seed=seed)
    if isinstance(parsed, Table):
        roles = assign_roles(parsed, task, label=label, drop=drop, keep=keep, is_kernel=precomputed)
        if precomputed:
            roles = kernel_matrix.drop_serial_numbers(parsed, roles)
        parsed = parse_table(parsed, roles, None, drop_missing=options.drop_missing, raw_labels=task != "regression")
    else:
        _reject_column_options(parsed, label=label, drop=drop or None, keep=keep or None)
    if features not in (None, parsed.X.shape[1]):
        feature_count = format_count(parsed.X.shape[1], "feature")
        raise InputError(f"{parsed.source} has {feature_count}; --features sizes only gaussians.")

    data = _build_training_dataset(parsed, task or _infer_task(parsed, exact_labels), exact_labels, classes)
    del parsed  # frees the rows that are not selected
    layout = replace(
        data.layout,
        rows=rows and int(rows),
        seed=int(seed),
        drop_missing=bool(options.drop_missing),
        precomputed=bool(precomputed),
    )
    data = _select_rows(replace(data, layout=layout))
    return _scale_features(data, feature_range) if standardize or feature_range else data


def load(source: Source, **options: Any) -> tuple[Matrix, NDArray[Any]]:
    """Read a data set, and return only its features and labels.

    Parameters
    ----------
    source : str or path-like
        The name of a bundled set, ``openml:NAME``, or the path of a file.
    **options
        The keywords of `read`.

    Returns
    -------
    X : ndarray or CSR array of shape (n_rows, n_features)
    y : ndarray of shape (n_rows,)

    Examples
    --------
    >>> import svmqp
    >>> X, y = svmqp.load("moons", rows=50)
    >>> X.shape, y.shape
    ((50, 2), (50,))
    """
    data = read(source, **options)
    return data.X, data.y


def read_like(
    source: Source,
    layout: Layout,
    *,
    label: Column | None = None,
    drop: Columns = (),
    id_column: Column | None = None,
    training_rows: bool = False,
    **format_options: Unpack[FormatKeywords],
) -> Dataset:
    """Read data for a trained model, with the model's features in the model's order, encoded and scaled.

    Parameters
    ----------
    source : str or path-like
        The name of a bundled set, ``openml:NAME``, or the path of a file.
    layout : Layout
        How the training data was read.
    label : str or int, optional
        The label column, or "none", if `layout` cannot identify it.
    drop : str, int or sequence of them, optional
        Columns to leave out of a table that is matched by position.
    id_column : str or int, optional
        A column whose text is returned in `Dataset.ids`.
    training_rows : bool, default=False
        Keep only the rows that training kept: the complete rows, the selected classes and the sample.
    **format_options
        As for `read`.

    Returns
    -------
    Dataset
        Its `y` is None if there are no labels. Features beyond those of an svmlight or LIBSVM model remain as further
        columns, since they change the distances of an RBF kernel.

    Examples
    --------
    >>> from svmqp.data import read, read_like
    >>> training = read("iris", rows=40, standardize=True)
    >>> read_like("iris", training.layout).X.shape
    (150, 4)
    """
    options = FormatOptions(precomputed=layout.precomputed, **format_options)
    if training_rows and layout.drop_missing:
        options = replace(options, drop_missing=True)
    parsed = open_source(source, options, layout, rows=layout.rows, features=layout.features, seed=layout.seed)
    if isinstance(parsed, Table):
        id_index = None if id_column is None else ColumnIndex(parsed).resolve(id_column)
        roles = replace(match_roles(parsed, layout, label=label, drop=drop, id_column=id_index), copied_id=id_index)
        raw_labels = layout.task != "regression"
        parsed = parse_table(parsed, roles, layout, drop_missing=options.drop_missing, raw_labels=raw_labels)
    else:
        _reject_column_options(parsed, label=label, drop=drop or None, id=id_column)

    data = relabel_one_vs_rest(_build_test_dataset(_match_feature_count(parsed, layout), layout))
    row_indices = np.arange(data.X.shape[0]) if parsed.row_indices is None else parsed.row_indices
    data = replace(data, row_indices=row_indices, ids=parsed.ids)
    if training_rows:
        data, _ = select_training_rows(data)
    if layout.scaling is None:
        return data
    return replace(
        data, X=layout.scaling.apply_in_place(data.X), notes=(*data.notes, "scaled as the training data was")
    )


def _validate_counts(**counts: int | None) -> None:
    for option, value in counts.items():
        minimum = 0 if option == "seed" else 1
        if value is not None and (not isinstance(value, Integral) or value < minimum):
            raise InputError(f"--{option} must be a whole number, {minimum} or more, not {value!r}.")


def _validate_scaling(standardize: bool, feature_range: Range | None, options: FormatOptions) -> None:
    if standardize and feature_range:
        raise InputError("--standardize and --scale-to are two ways to scale; give only one of them.")
    if options.precomputed and (standardize or feature_range):
        raise InputError("A kernel matrix cannot be scaled column by column; leave out --standardize and --scale-to.")
    if options.precomputed and options.drop_missing:
        raise InputError("A missing value in a kernel matrix belongs to two rows, so --drop-missing cannot be used.")


def _validate_task(task: Task | None, has_classes: bool) -> Task | None:
    """Return the task, which selecting classes implies if it was not given."""
    if task not in (None, *TASKS):
        raise build_unknown_name_error("task", task, TASKS)
    if has_classes and task == "regression":
        raise InputError("A regression has no classes; leave out --classes.")
    return "classification" if task is None and has_classes else task


def _reject_column_options(data: ParsedData, **options: Columns | None) -> None:
    for option, value in options.items():
        if value is not None:
            raise InputError(f"{data.source} is not a table, so it has no columns for --{option} to name.")


def _infer_task(data: ParsedData, exact_labels: bool) -> Task:
    if data.labels is None or exact_labels:
        return "classification"
    if is_text(str(data.labels[0])):
        return "classification"
    numbers = parse_numbers(data.labels[~find_missing(data.labels)], data.decimal)
    return "regression" if numbers is not None and are_continuous(numbers) else "classification"


def _build_training_dataset(
    data: ParsedData, task: Task, exact_labels: bool, classes: Label | Sequence[Label] | None
) -> Dataset:
    cells = data.labels
    layout = replace(data.layout, task=task)
    notes: tuple[str, ...]
    uses_labels = task != "novelty" or classes is not None
    if not uses_labels and (cells is None or find_missing(cells).any()):
        notes = ("left out the label column, which has missing values",) if data.label_column_location else ()
        return Dataset(data.X, None, data.source, layout, data.notes + notes)
    if cells is None:
        raise InputError(f"{data.source} has no labels, which only --kind one-class can do without.")
    if task == "regression":
        return Dataset(data.X, parse_targets(cells, data), data.source, layout, data.notes)
    y, notes = parse_classes(cells, data, exact=exact_labels or not uses_labels)
    if uses_labels:
        location = data.label_column_location or data.source
        labels = tuple(validate_classes(y, location, allow_rare_classes=exact_labels or classes is not None).tolist())
        selected = () if classes is None else find_classes(classes, labels, data.source)
        layout = replace(layout, labels=labels, classes=selected)
    return Dataset(data.X, y, data.source, layout, data.notes + notes)


def _select_rows(data: Dataset) -> Dataset:
    selected, rows = select_training_rows(relabel_one_vs_rest(data))
    if not data.layout.precomputed:
        return selected
    return kernel_matrix.select_training_kernel(selected, kernel_matrix.find_kernel_columns(data)[rows])


def _scale_features(data: Dataset, feature_range: Range | None) -> Dataset:
    scaling = Scaling.fit(data.X, feature_range)
    note = "standardized" if feature_range is None else "scaled to [{:g}, {:g}]".format(*feature_range)
    layout = replace(data.layout, scaling=scaling)
    return replace(data, X=scaling.apply_in_place(data.X), layout=layout, notes=(*data.notes, note))


def _match_feature_count(data: ParsedData, training_layout: Layout) -> ParsedData:
    if training_layout.precomputed:
        X = kernel_matrix.select_test_kernel(data, training_layout)
        layout = replace(data.layout, features=X.shape[1], feature_names=training_layout.feature_names)
        return replace(data, X=X, layout=layout)
    actual = data.X.shape[1]
    expected = training_layout.features
    if actual > expected and (training_layout.open_ended or data.layout.index_base is not None):
        note = f"{format_count(actual - expected, 'feature')} beyond those of the training data"
        return replace(data, notes=(*data.notes, note))
    if actual != expected:
        raise InputError(f"{data.source} has {format_count(actual, 'feature')}, but the model takes {expected:,}.")
    return data


def _build_test_dataset(data: ParsedData, training_layout: Layout) -> Dataset:
    inherited = ("task", "classes", "rows", "seed", "scaling", "precomputed")
    layout = replace(data.layout, **{name: getattr(training_layout, name) for name in inherited})
    unlabelled = Dataset(data.X, None, data.source, layout, data.notes)
    if data.labels is None:
        return unlabelled
    missing_mask = find_missing(data.labels)
    if missing_mask.all() or (layout.task == "novelty" and missing_mask.any()):
        return unlabelled
    if layout.task == "regression":
        return replace(unlabelled, y=parse_targets(data.labels, data))
    return replace(unlabelled, y=match_classes(data.labels, data, training_layout.labels))
