"""Converting a column of cells to class labels or regression targets, and selecting rows by class."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from svmqp.data.dataset import Dataset, Label, ParsedData
from svmqp.data.table import (
    MAX_FIXED_WIDTH,
    TEXT,
    Cells,
    FactorizedText,
    LabelMatcher,
    are_integers,
    find_first_invalid,
    find_similar_spellings,
    is_missing,
    is_mostly_text,
    is_number,
    looks_numeric,
    normalize_text,
    parse_decimal,
    parse_float,
    parse_numbers,
    select_canonical_spellings,
)
from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import format_count, format_list, quote_value

_MAX_EXACT_INTEGER = 2**53
_MAX_UNCHECKED_CLASS_COUNT = 20


def parse_targets(cells: Cells, data: ParsedData) -> Floats:
    """Return the cells as regression targets."""
    parse = partial(parse_numbers, decimal=data.decimal)
    row = find_first_invalid(cells, parse)
    if row is None:
        return np.array(parse(cells), dtype=np.float64)
    cell = str(cells[row])
    if is_missing(cell):
        reason = f"the target is missing ({quote_value(cell)}); fill it in, or use --drop-missing"
    elif looks_numeric(cell):
        reason = f"the target {quote_value(cell)} is not a plain, finite number with the decimal mark {data.decimal!r}"
    else:
        reason = f"the target {quote_value(cell)} is text, and a regression needs numbers; correct it, or see --label"
    raise InputError(f"{data.describe_location(row)}: {reason}.")


def parse_classes(cells: Cells, data: ParsedData, *, exact: bool) -> tuple[NDArray[Any], tuple[str, ...]]:
    """Return each row's class, and notes on spellings. Unless `exact`, a probable typo raises InputError."""
    if cells.dtype != TEXT and np.isfinite(cells).all():
        return _cast_to_integers(cells, data), ()
    texts, counts = _count_spellings(cells, data)
    if (numbers := _parse_numeric_labels(list(counts), data.decimal)) is not None:
        return _map_labels(texts, dict(zip(counts, numbers.tolist(), strict=True))), ()
    if exact:
        return _map_labels(texts, {text: normalize_text(text) for text in counts}), ()
    _reject_text_among_numbers(texts, counts, data)
    canonical = select_canonical_spellings(counts)
    merged = [
        f"{quote_value(text)} as {quote_value(canonical[text])}"
        for text in counts
        if normalize_text(text) != canonical[text]
    ]
    notes = (f"read {format_list(merged)}",) if merged else ()
    return _map_labels(texts, canonical), notes + _check_similar_labels(texts, canonical, data)


def match_classes(cells: Cells, data: ParsedData, known_labels: Sequence[Label]) -> NDArray[Any]:
    """Return each row's class in a model's spelling, such as "yes" for "YES". An unknown label is kept."""
    texts, counts = _count_spellings(cells, data)
    numbers = _parse_numeric_labels(list(counts), data.decimal)
    own_labels = map(normalize_text, counts) if numbers is None else numbers.tolist()
    matcher = LabelMatcher(known_labels)
    labels: dict[str, Label] = {}
    for text, own_label in zip(counts, own_labels, strict=True):
        match = matcher.find(text)
        labels[text] = own_label if match is None else match
    return _map_labels(texts, labels)


def are_continuous(numbers: Cells) -> bool:
    """Return whether the numbers have fractions, or many distinct values of which over a tenth occur only once."""
    values, counts = np.unique(numbers, return_counts=True)
    if not are_integers(values):
        return len(values) > 2
    return _MAX_UNCHECKED_CLASS_COUNT < len(values) < 10 * int(np.sum(counts == 1))


def validate_classes(y: NDArray[Any], location: str, *, allow_rare_classes: bool) -> NDArray[Any]:
    """Return the distinct labels, or raise InputError if they are measurements or identifiers."""
    classes = np.unique(y)
    is_numeric = y.dtype.kind in "iuf"
    has_too_many = len(classes) > max(_MAX_UNCHECKED_CLASS_COUNT, len(y) / 2)
    if y.dtype.kind == "f" and len(classes) > 2:
        reason = "are continuous; use --kind svr to predict them, or name the column of classes with --label"
    elif has_too_many and not is_numeric:
        reason = "are identifiers, not classes; name the column of classes with --label, or --drop this one"
    elif has_too_many:
        reason = "are identifiers or measurements; use --kind svr, or name the column of classes with --label"
    elif is_numeric and not allow_rare_classes and are_continuous(y):
        reason = "look like measurements; use --kind svr to predict them, or --exact-labels if each is a class"
    else:
        return classes
    examples = format_list([quote_value(label) for label in classes[:3]])
    raise InputError(f"{location}: the labels ({len(classes):,} distinct values, such as {examples}) {reason}.")


def _count_spellings(cells: Cells, data: ParsedData) -> tuple[FactorizedText, Counter[str]]:
    """Return the cells as strings, with the count of each. A missing label raises InputError."""
    texts = FactorizedText.from_texts(cells.astype(TEXT, copy=False).tolist())
    counts = texts.count_values()
    for text in counts:
        if is_missing(text) or (cells.dtype.kind == "f" and not is_number(text)):
            location = data.describe_location(texts.find_first_row(text))
            raise InputError(
                f"{location}: the label is missing ({quote_value(text)}); fill it in, or use --drop-missing."
            )
    return texts, counts


def _map_labels(texts: FactorizedText, labels: Mapping[str, Label]) -> NDArray[Any]:
    """Return the array of labels[text] for each text."""
    is_long = any(isinstance(label, str) and len(label) > MAX_FIXED_WIDTH for label in labels.values())
    classes = [labels[text] for text in texts.values]
    return (np.array(list(map(str, classes)), object) if is_long else np.array(classes))[texts.codes]


def _reject_text_among_numbers(texts: FactorizedText, counts: Counter[str], data: ParsedData) -> None:
    outlier = next((text for text in counts if counts[text] == 1 and not _is_finite_number(text)), None)
    if outlier is not None and not is_mostly_text(list(counts.elements())):
        location = data.describe_location(texts.find_first_row(outlier))
        raise InputError(
            f"{location}: the label {quote_value(outlier)} is text among numbers; "
            "correct it, or use --exact-labels if it is a class."
        )


def _check_similar_labels(texts: FactorizedText, canonical: Mapping[str, str], data: ParsedData) -> tuple[str, ...]:
    """Raise InputError for a probable typo, and return a note on other labels that resemble each other."""
    merged = FactorizedText.from_texts([canonical[text] for text in texts.values])
    labels = merged._replace(codes=merged.codes[texts.codes])
    counts = labels.count_values()
    pairs = []
    for rare, frequent, is_typo in find_similar_spellings(counts):
        if is_typo:
            raise InputError(
                f"{data.describe_location(labels.find_first_row(rare))}: the label {quote_value(rare)} "
                f"({counts[rare]:,} of the rows) looks like a typo for {quote_value(frequent)} ({counts[frequent]:,}); "
                "correct it, or use --exact-labels if it is a class."
            )
        pairs.append(f"{quote_value(rare)} and {quote_value(frequent)}")
    return (f"kept as different classes: {format_list(pairs)}",) if pairs else ()


def _parse_numeric_labels(spellings: list[str], decimal: str) -> NDArray[Any] | None:
    """Return the labels as numbers, or None if that would merge two codes, such as 01 and 1, or 1.1 and 1.10."""
    if not all(_is_finite_number(text) and (decimal == "," or "," not in text) for text in spellings):
        return None
    values = list(map(parse_decimal, spellings))
    is_integral = all(value == value.to_integral_value() for value in values)
    if is_integral and max(map(abs, values)) >= 2**63:
        return None
    numbers = np.array([int(value) if is_integral else float(value) for value in values])
    spellings_by_number = defaultdict(set)
    for text, number in zip(spellings, numbers.tolist(), strict=True):
        spellings_by_number[number].add(text.lstrip("+"))
    for number, texts in spellings_by_number.items():
        is_zero_padded = any(text[0] == "0" and text[1:2].isdecimal() for text in texts)
        if len(texts) > 1 and (is_zero_padded or number % 1):
            return None
    return numbers


def _is_finite_number(text: str) -> bool:
    return is_number(text) and np.isfinite(parse_float(text))


def _cast_to_integers(numbers: Cells, data: ParsedData) -> Cells:
    """Return floating-point labels as int64 if they are all integers, and otherwise unchanged."""
    if numbers.dtype.kind != "f" or not are_integers(numbers):
        return numbers
    if (is_inexact := abs(numbers) >= _MAX_EXACT_INTEGER).any():
        raise InputError(
            f"{data.describe_location(int(is_inexact.argmax()))}: this label has more digits than a floating-point "
            "number keeps, so two classes may have become one; store the labels as integers or as text."
        )
    return numbers.astype(np.int64)


def find_classes(requested: Label | Sequence[Label], labels: Sequence[Label], source: str) -> tuple[Label, ...]:
    """Return the one or two of `labels` that `requested` names. It is a label, a sequence of labels, or "A,B"."""
    matcher = LabelMatcher(labels)
    if isinstance(requested, str) and matcher.find(requested) is None:
        requested = requested.split(",")
    names = np.atleast_1d(np.array(requested, dtype=object)).tolist()
    classes = []
    for name in names:
        if (label := matcher.find(name)) is None:
            raise InputError(f"{source} has no class {quote_value(name)}; its classes are {format_list(labels)}.")
        classes.append(label)
    if len(classes) not in (1, 2) or len(set(classes)) < len(classes):
        raise InputError(f"--classes takes one class or two different ones, not {quote_value(format_list(names))}.")
    return tuple(classes)


def relabel_one_vs_rest(data: Dataset) -> Dataset:
    """Label the rows "A" and "(not A)" if the layout selects one class A. "A" sorts last, so it is +1."""
    if data.y is None or not data.layout.is_one_vs_rest:
        return data
    selected = data.layout.classes[0]
    name = str(selected)
    rest_name = f"(not {name})"
    if rest_name > name:  # the name starts with a character that sorts before "("
        rest_name = " " + rest_name
    return replace(data, y=np.where(data.y == selected, name, rest_name))


def select_training_rows(data: Dataset) -> tuple[Dataset, Indices]:
    """Keep the rows of the selected classes, and then the sample. Return that data, and its indices in `data`."""
    layout = data.layout
    rows = np.arange(data.X.shape[0])
    notes = list(data.notes)
    if data.y is not None and layout.classes and not layout.is_one_vs_rest:
        rows = np.flatnonzero(np.logical_or.reduce([data.y == label for label in layout.classes]))
        if other_count := len(data.y) - len(rows):
            notes.append(f"left out {format_count(other_count, 'row')} of other classes")
    if layout.rows is not None and layout.rows > len(rows):
        notes.append(f"fewer rows than the {layout.rows:,} asked for")
    elif layout.rows is not None and layout.rows < len(rows):
        notes.append(f"sampled from {len(rows):,} rows with seed {layout.seed}")
        rows = np.sort(np.random.default_rng(layout.seed).permutation(rows)[: layout.rows])
    if len(rows) < data.X.shape[0]:
        data = replace(
            data,
            X=data.X[rows],
            y=None if data.y is None else data.y[rows],
            row_indices=None if data.row_indices is None else data.row_indices[rows],
            ids=None if data.ids is None else data.ids[rows],
        )
    return replace(data, notes=tuple(notes)), rows
