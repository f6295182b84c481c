"""Assigning the columns of a table to features and label, and converting it to a feature matrix."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from svmqp.data import table as limits
from svmqp.data.columns import (
    MIN_ROWS_FOR_PATTERN,
    Column,
    ColumnIndex,
    Columns,
    detect_label_column,
    is_blank_column,
    is_id,
    is_possible_id,
    is_row_index,
)
from svmqp.data.dataset import Label, Layout, ParsedData, Task, describe_dropped_rows
from svmqp.data.preprocessing import TextColumn, expand_column_names, insert_encoded_columns, is_categorical
from svmqp.data.table import (
    BOOLEAN_VALUES,
    MIXED_DELIMITERS,
    TEXT,
    LabelMatcher,
    Table,
    has_several_numbers,
    is_missing,
    normalize_name,
    parse_numbers,
    select_canonical_spellings,
)
from svmqp.utils.arrays import Floats
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import format_count, format_list, quote_value


@dataclass(frozen=True)
class ColumnRoles:
    """Column indices. A column that is not listed is dropped."""

    features: Sequence[int]
    label: int | None
    row_indices: Sequence[int] = ()
    ids: Sequence[int] = ()
    copied_id: int | None = None  # the column whose text accompanies the predictions

    @classmethod
    def from_label(cls, label: int | None, columns: Sequence[int]) -> ColumnRoles:
        """Make a feature of every column except `label`."""
        return cls([column for column in columns if column != label], label)


def assign_roles(
    table: Table, task: Task | None, *, label: Column | None, drop: Columns, keep: Columns, is_kernel: bool
) -> ColumnRoles:
    """Return the roles of the columns of training data. The keywords are those of `read`."""
    index = ColumnIndex(table)
    label_column = index.resolve_label(label)
    protected = index.resolve_all(keep) | {each for each in (label_column, table.label_column) if each is not None}
    columns, row_indices = _find_data_columns(table, index.resolve_all(drop), protected)
    if is_kernel:  # its columns may be named after the ids of the rows
        protected |= set(columns)
    ids = [column for column in columns if column not in protected and is_id(table, column)]
    columns = [column for column in columns if column not in ids]
    table.check_readable(columns)
    if len(columns) < (1 if task == "novelty" else 2):
        count = format_count(len(columns), "column")
        raise InputError(f"{table.source} has {count} to use, and needs a label and a feature.")

    if label is None:
        label_column = detect_label_column(table, columns, task)
    roles = replace(ColumnRoles.from_label(label_column, columns), row_indices=row_indices, ids=ids)
    if not roles.features:
        raise InputError(f"{table.source} has no column left for the features.")
    _check_unique_names(table, roles)
    if len(roles.features) > 1:
        for column in roles.features:
            if column not in protected and is_possible_id(table, column, is_first=column == columns[0]):
                name = quote_value(table.get_name(column))
                raise InputError(
                    f"{table.describe_location(column)}: this column looks like an id, which can leak the label; "
                    f"use --drop {name} to leave it out, or --keep {name} to use it as a feature."
                )
    return roles


def match_roles(
    table: Table, layout: Layout, *, label: Column | None, drop: Columns, id_column: int | None
) -> ColumnRoles:
    """Return the model's columns in its order: by name if both sides have names, and otherwise by position."""
    index = ColumnIndex(table)
    label_column = index.resolve_label(label)
    dropped = index.resolve_all(drop)
    is_by_name = bool(table.names and layout.column_names)
    training_width = layout.column_count + len(layout.dropped_columns) + (layout.label_column is not None)
    has_training_columns = table.column_count == training_width and id_column in layout.dropped_columns
    if id_column is not None and not has_training_columns:
        dropped.add(id_column)
    columns, row_indices = _find_data_columns(table, dropped, set() if label_column is None else {label_column})

    if is_by_name:
        features = _find_named_features(table, index, layout.column_names or ())
        if label is None and layout.label_name is not None:
            label_column = index.find(layout.label_name)
        elif label is None:  # scikit-learn does not keep the name of y
            label_column = _find_column_of_labels(layout.labels, table, set(columns) - set(features))
        return ColumnRoles(features, None if label_column in features else label_column)

    ids = []
    if len(columns) > layout.column_count and not (layout.precomputed or layout.dropped_columns):
        ids = [column for column in columns if column != label_column and is_id(table, column)]
        columns = [column for column in columns if column not in ids]
    # A kernel matrix has a column for each row of the training file, or else for each row that was trained on.
    for feature_count in filter(None, [layout.kernel_width, layout.column_count]):
        if label is not None:
            roles = ColumnRoles.from_label(label_column, columns)
        elif table.declares_roles:
            roles = ColumnRoles.from_label(table.label_column, columns)
        elif len(columns) == table.column_count and (layout.label_column is not None or layout.dropped_columns):
            roles = _match_training_positions(table.column_count, feature_count, layout)
        else:
            roles = ColumnRoles.from_label(_find_extra_label(table, columns, feature_count, layout), columns)
        if len(roles.features) == feature_count or (layout.open_ended and len(roles.features) > feature_count):
            return replace(roles, row_indices=row_indices, ids=ids)
    raise InputError(
        f"{table.source} has {format_count(len(roles.features), 'column')} to use, but the model takes "
        f"{format_count(layout.kernel_width or layout.column_count, 'feature')}; "
        "say which are not features with --label and --drop."
    )


def _find_data_columns(table: Table, dropped: set[int], protected: set[int]) -> tuple[list[int], list[int]]:
    """Return the columns that may be features or the label, and the columns that are row indices."""
    columns = []
    row_indices = []
    for column in range(table.column_count):
        if column in dropped:
            continue
        if column in protected or column in table.column_errors:
            columns.append(column)
        elif is_row_index(table, column):
            row_indices.append(column)
        elif not is_blank_column(table, column):
            columns.append(column)
    return columns, row_indices


def _check_unique_names(table: Table, roles: ColumnRoles) -> None:
    if not table.names:
        return
    counts = Counter(table.names[column] for column in [*roles.features, roles.label] if column is not None)
    for column in roles.features:
        name = table.names[column]
        if not name or counts[name] > 1:
            reason = "shares its name with another" if name else "has no name"
            location = table.describe_location(column)
            raise InputError(f"{location}: this column {reason}; name it, or use --drop {column + 1}.")


def _find_named_features(table: Table, index: ColumnIndex, names: Sequence[str]) -> list[int]:
    matches = [index.find(name) for name in names]
    if absent := [quote_value(name) for name, column in zip(names, matches, strict=True) if column is None]:
        raise InputError(f"{table.source} lacks columns that the model was trained on: {format_list(absent)}.")
    columns = [column for column in matches if column is not None]
    if len(set(columns)) < len(columns):
        raise InputError(f"{table.source} has one column where the model has two whose names differ only by case.")
    return columns


def _match_training_positions(column_count: int, feature_count: int, layout: Layout) -> ColumnRoles:
    """Match a table that has all of the training table's columns, all but the label, or only the features."""
    label = layout.label_column
    training_width = feature_count + len(layout.dropped_columns) + (label is not None)
    features = sorted(set(range(training_width)) - {label, *layout.dropped_columns})
    if column_count == training_width:
        return ColumnRoles(features, label)
    # With exactly one dropped column, a table that is one column short may lack either that column or the label.
    if label is not None and column_count == training_width - 1 and len(layout.dropped_columns) != 1:
        return ColumnRoles([column - 1 if column > label else column for column in features], None)
    return ColumnRoles(range(column_count), None)


def _find_extra_label(table: Table, columns: Sequence[int], feature_count: int, layout: Layout) -> int | None:
    """Return the label column of a table that may have more than the model's `feature_count` columns."""
    extra_count = len(columns) - feature_count
    if extra_count < 1 or (extra_count > 1 and not layout.open_ended):
        return None
    if (label := _find_column_of_labels(layout.labels, table, {columns[0], columns[-1]})) is not None:
        return label
    if not layout.open_ended:
        return detect_label_column(table, columns, "classification" if layout.task == "novelty" else layout.task)
    last_values = parse_numbers(table.get_cells(columns[-1]), table.decimal)
    if last_values is not None and not last_values.any():
        return None  # a feature that is always zero changes no prediction
    if extra_count == 1:
        return detect_label_column(table, columns, None if layout.task == "novelty" else layout.task)
    raise InputError(
        f"{table.source} has {len(columns):,} columns, and the model's file shows only {layout.column_count:,} "
        "features; name the label column with --label, or use --label none if every column is a feature."
    )


def _find_column_of_labels(labels: Sequence[Label], table: Table, columns: Iterable[int]) -> int | None:
    """Return the one column that holds nothing but `labels`, or None if there is no unique one."""
    matcher = LabelMatcher(labels)
    matches = [
        column
        for column in columns
        if all(matcher.find(cell) is not None for cell in set(table.get_cells(column).tolist()))
    ]
    return matches[0] if len(matches) == 1 else None


_TOTAL_WORDS = {"total", "totals", "grandtotal", "sum", "mean", "average"}
_MAX_CATEGORIES = 100
_MAX_VALUES_SHOWN = 5


def parse_table(
    table: Table, roles: ColumnRoles, training_layout: Layout | None, *, drop_missing: bool, raw_labels: bool
) -> ParsedData:
    """Convert a table for training, or else for a model whose data had `training_layout`."""
    table.check_readable(roles.features)
    _reject_total_row(table, training_layout)
    if training_layout is not None and roles.label is not None and table.find_missing(roles.label).all():
        roles = replace(roles, label=None)
    notes = table.notes
    if drop_missing:
        is_complete = _find_complete_rows(table, roles)
        notes += describe_dropped_rows(int(np.count_nonzero(~is_complete)))
        if not is_complete.all():
            table = table.filter_rows(is_complete)

    if training_layout is None:
        text_columns = tuple(_detect_text_columns(table, roles.features))
    else:
        text_columns = training_layout.text_columns
    X = _build_matrix(table, roles.features, text_columns)
    labels = None if roles.label is None else table.get_cells(roles.label, raw=raw_labels)
    if _is_last_row_sum(X) and (labels is None or np.count_nonzero(labels == labels[-1]) == 1):
        raise InputError(f"{table.source}, {table.describe_row(len(X) - 1)}: this row totals the others; delete it.")

    ids = None if roles.copied_id is None else table.get_cells(roles.copied_id, raw=True).astype(TEXT)
    names = [table.get_name(column) for column in roles.features]
    label_name = table.names[roles.label] if table.names and roles.label is not None else None
    layout = Layout(
        features=X.shape[1],
        feature_names=expand_column_names(names, text_columns) if table.names else None,
        label_name=label_name or None,
        label_column=roles.label,
        dropped_columns=tuple(sorted(set(range(table.column_count)) - {roles.label, *roles.features})),
        text_columns=text_columns,
    )
    notes += tuple(_describe_columns(table, roles, layout))
    data = ParsedData(
        table.source, X, labels, layout, notes=notes, decimal=table.decimal, row_indices=table.row_indices, ids=ids
    )
    if roles.label is None:
        return data
    locate_label = partial(table.describe_location, roles.label)
    return replace(data, locate_label=locate_label, label_column_location=table.describe_location(roles.label))


def _find_complete_rows(table: Table, roles: ColumnRoles) -> NDArray[np.bool_]:
    is_complete = np.ones(table.row_count, bool)
    for column in roles.features if roles.label is None else [*roles.features, roles.label]:
        missing_mask = table.find_missing(column)
        if missing_mask.all():
            name = quote_value(table.get_name(column))
            raise InputError(f"{table.describe_location(column)}: every value is missing; use --drop {name}.")
        is_complete &= ~missing_mask
    if not is_complete.any():
        raise InputError(f"{table.source} has a missing value in every row; --drop the columns that lack the most.")
    return is_complete


def _detect_text_columns(table: Table, features: Sequence[int]) -> Iterator[TextColumn]:
    """Yield the features to one-hot encode. A column of True and False is read as 1 and 0 instead."""
    for position, column in enumerate(features):
        if not table.is_text_column(column):
            continue
        counts = table.factorize_text(column).count_values()
        counts = Counter({text: count for text, count in counts.items() if not is_missing(text)})
        if {text.lower() for text in counts} <= BOOLEAN_VALUES.keys():
            continue
        values = sorted(set(select_canonical_spellings(counts).values()))
        if len(values) <= _MAX_CATEGORIES and is_categorical(len(values), counts.total()):
            yield TextColumn(position, table.get_name(column), tuple(values))
            continue
        location = table.describe_location(column)
        advice = f"use --drop {quote_value(table.get_name(column))}"
        if has_several_numbers(values[0]):
            raise InputError(f"{location}: {quote_value(values[0])} {MIXED_DELIMITERS}, or {advice}.")
        raise InputError(
            f"{location}: this column holds text with {len(values):,} different values, such as "
            f"{quote_value(values[0])}, which are identifiers or too many to encode; {advice}."
        )


def _build_matrix(table: Table, features: Sequence[int], text_columns: Sequence[TextColumn]) -> Floats:
    feature_count = len(features) + sum(len(each.values) - 1 for each in text_columns)
    limits.check_table_size(table.row_count, feature_count, table.source)
    encoders = {features[each.position]: each for each in text_columns}
    numbers = table.to_matrix([column for column in features if column not in encoders])
    encoded = [
        encoder.encode(table.factorize_text(column), partial(table.describe_location, column))
        for column, encoder in encoders.items()
    ]
    return insert_encoded_columns(numbers, text_columns, encoded)


def _describe_columns(table: Table, roles: ColumnRoles, layout: Layout) -> Iterator[str]:
    """Yield notes on the columns that were dropped or encoded."""

    def format_columns(names: Sequence[str]) -> str:
        return f"{'column' if len(names) == 1 else 'columns'} {format_list(names)}"

    others = [column for column in layout.dropped_columns if column not in (*roles.row_indices, *roles.ids)]
    for prefix, columns in (("old row numbers in ", roles.row_indices), ("ids in ", roles.ids), ("", others)):
        if columns:
            yield f"left out {prefix}{format_columns([table.get_name(column) for column in columns])}"
    if layout.text_columns:
        yield f"one-hot encoded {format_columns([_describe_text_column(each) for each in layout.text_columns])}"


def _describe_text_column(column: TextColumn) -> str:
    values = [quote_value(value) if "," in value else value for value in column.values]
    return f"{column.name} ({format_list(values, _MAX_VALUES_SHOWN)})"


def _reject_total_row(table: Table, training_layout: Layout | None) -> None:
    """Reject a word such as "Total" that occurs only in the last row, unless it is a known class or category."""
    words = _TOTAL_WORDS
    if training_layout is not None:
        categories = [value for column in training_layout.text_columns for value in column.values]
        words = words - {normalize_name(str(value)) for value in (*training_layout.labels, *categories)}
    for column, cells in enumerate(table.blocks[-1]):
        is_total = cells.dtype == TEXT and normalize_name(cells[-1]).rstrip(":") in words
        if is_total and np.count_nonzero(table.get_cells(column) == cells[-1]) == 1:
            location = table.describe_location(column, table.row_count - 1)
            raise InputError(
                f"{location}: {quote_value(cells[-1])} marks a row of totals, which is not data; delete it."
            )


def _is_last_row_sum(X: Floats) -> bool:
    if len(X) < MIN_ROWS_FOR_PATTERN or not X[-1].any():
        return False
    return np.allclose(X[-1], X[:-1].sum(axis=0), rtol=1e-4, atol=0)
