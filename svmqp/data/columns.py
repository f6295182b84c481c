"""The roles of a table's columns: looking them up by name, and detecting the label, row indices and ids.

In a file that is sorted by class, an index or an id would leak the label. If the label is ambiguous, InputError asks
for --label.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np

from svmqp.data.dataset import Task
from svmqp.data.preprocessing import is_categorical
from svmqp.data.table import Table, are_integers, normalize_name, parse_numbers
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import format_list, quote_value

type Column = str | int  # a name, or a number from 1
type Columns = Column | Sequence[Column]  # also "A,B"

MIN_ROWS_FOR_PATTERN = 10
"""In a shorter table, a pattern such as 1, 2, 3 or a row of totals may be a coincidence."""

# The names that pandas, R and Spark give to an unnamed index when they write it or read it back.
_INDEX_NAME = re.compile(r"unnamed: ?0(?:\.\d+)*|\.\.\.1|row[._]?names|__index_level_\d+__|_c0", re.IGNORECASE)
_POSSIBLE_INDEX_NAME = re.compile(r"index|level_0|X|X\.\d+|\.\.\.\d+")
_BLANK_NAME = re.compile(r"(?:unnamed: ?\d+)?", re.IGNORECASE)
_COORDINATE_NAME = re.compile(r"[txyz]|x_?\d+", re.IGNORECASE)
_ID_WORDS = {"id", "uid", "uuid", "guid", "identifier"}
_POSSIBLE_ID_NAME = re.compile(
    r".*(?:id|idx|no|nr|nbr|num|number|#|key|code|serial|ref|row|record|case|sample|observation|subject|patient|mrn"
    r"|participant|respondent|account|customer|client|user|member)\W*|index|obs",
    re.IGNORECASE,
)
_MIN_LONG_ID = 10_000
_MIN_DISTINCT_FRACTION_OF_ID = 0.9


class ColumnIndex:
    """Finds a column by its exact name, or else ignoring case, spaces and underscores."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._columns_by_key: dict[str, list[int]] = {}
        for column, name in enumerate(table.names or ()):
            if name:
                self._columns_by_key.setdefault(_compute_name_key(name), []).append(column)

    def find(self, name: str) -> int | None:
        """Return the index of the column with this name, or None."""
        similar = self._columns_by_key.get(_compute_name_key(name), [])
        matches = [column for column in similar if self._table.get_name(column) == name] or similar
        if len(matches) > 1:
            numbers = format_list([column + 1 for column in matches])
            raise InputError(f"{self._table.source} has several columns called {quote_value(name)}: numbers {numbers}.")
        return matches[0] if matches else None

    def resolve(self, column: Column) -> int:
        """Return the index of a column that the user gave by name or by number, or raise InputError."""
        table = self._table
        text = str(column).strip()
        if isinstance(column, str) and (index := self.find(text)) is not None:
            return index
        if text.isdecimal() and 1 <= int(text) <= table.column_count:
            return int(text) - 1
        names = f"one of {format_list(table.names)}, or " if table.names else ""
        raise InputError(
            f"{table.source} has no column {quote_value(text)}; give {names}a number from 1 to {table.column_count}."
        )

    def resolve_label(self, column: Column | None) -> int | None:
        """As `resolve`, but return None for None, and for "none" unless a column has that name."""
        if column is None or (normalize_name(str(column)) == "none" and self.find("none") is None):
            return None
        return self.resolve(column)

    def resolve_all(self, columns: Columns) -> set[int]:
        """Return the indices of a list of columns. The name of a nested column stands for all of its fields."""
        if isinstance(columns, str) and self.find(columns) is None:
            columns = [name for name in columns.split(",") if name.strip()]
        indices: set[int] = set()
        for column in [columns] if isinstance(columns, str | int) else columns or ():
            indices.update(self._find_nested_fields(column) or [self.resolve(column)])
        return indices

    def _find_nested_fields(self, column: Column) -> list[int]:
        if not isinstance(column, str) or self.find(column) is not None or column.strip().isdecimal():
            return []
        prefixes = (f"{column.strip()}.", f"{column.strip()}[")
        return [index for index, name in enumerate(self._table.names or ()) if name.startswith(prefixes)]


def split_name(name: str) -> list[str]:
    """Return the lower-case words of a name such as "patient_id" or "PassengerId"."""
    return [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def is_blank_column(table: Table, column: int) -> bool:
    """Return whether the column has no name and no values, as results from a delimiter at the end of each line."""
    return bool(table.names and _BLANK_NAME.fullmatch(table.names[column]) and table.find_missing(column).all())


def is_row_index(table: Table, column: int) -> bool:
    """Return whether the name and the values show an index that a program added when it saved the table."""
    if not table.names:
        return False
    name = table.names[column]
    has_index_name = bool(_INDEX_NAME.fullmatch(name)) or (column == 0 and not name)
    if not (has_index_name or _POSSIBLE_INDEX_NAME.fullmatch(name)):
        return False
    cells = table.get_cells(column)
    distinct_count = len(set(cells.tolist()))
    numbers = parse_numbers(cells, table.decimal)
    if numbers is None:  # R's row names may be text
        return has_index_name and distinct_count == len(cells)
    if not are_integers(numbers):
        return False
    if has_index_name:  # values repeat after concatenating tables, or after sampling with replacement
        return 2 * distinct_count > len(cells) or bool(2 * np.sum(np.diff(numbers) == 1) > len(cells))
    if distinct_count < max(len(cells), MIN_ROWS_FOR_PATTERN):
        return False
    # R gives the name X to an unnamed column, but X is also a coordinate.
    is_in_range = 0 <= numbers.min() <= numbers.max() <= 2 * len(cells)
    return name != "X" or (is_in_range and table.column_count > 2 and "Y" not in table.names)


def is_id(table: Table, column: int) -> bool:
    """Return whether the column is named as an id, and holds integers or text that are nearly all distinct."""
    return has_id_name(table, column) and has_distinct_discrete_values(table, column)


def is_possible_id(table: Table, column: int, *, is_first: bool) -> bool:
    """Return whether either the name or the values suggest an id, so that only the user can decide."""
    name = table.names[column] if table.names else ""
    if has_id_name(table, column):  # its values repeat, as a subject's id does with repeated measurements
        numbers = parse_numbers(table.get_cells(column), table.decimal)
        return numbers is None or are_integers(numbers[~np.isnan(numbers)])
    if table.declares_roles or table.row_count < MIN_ROWS_FOR_PATTERN or _COORDINATE_NAME.fullmatch(name):
        return False

    # Testing the first rows spares a wide table a pass over every column.
    head = parse_numbers(table.blocks[0][column][:MIN_ROWS_FOR_PATTERN], table.decimal)
    if head is None or not are_integers(head) or 2 * len(set(head.tolist())) <= len(head):
        return False
    has_suggestive_name = bool(_POSSIBLE_ID_NAME.fullmatch(name))
    if not (is_first or has_suggestive_name or (np.diff(head.astype(float)) == 1).all()):
        return False
    numbers = parse_numbers(table.get_cells(column), table.decimal)
    if numbers is None or not has_distinct_discrete_values(table, column):
        return False
    numbers = numbers.astype(float)
    is_increasing = bool((np.diff(numbers) > 0).all())
    is_shuffled_range = bool((np.diff(np.sort(numbers)) == 1).all())
    is_long_and_unnamed = not name and numbers.min() >= _MIN_LONG_ID
    return has_suggestive_name or is_increasing or is_shuffled_range or is_long_and_unnamed


def has_id_name(table: Table, column: int) -> bool:
    words = split_name(table.names[column]) if table.names else []
    return bool(words) and (words[0] in _ID_WORDS or words[-1] in _ID_WORDS)


def has_distinct_discrete_values(table: Table, column: int) -> bool:
    values, present_count = table.find_distinct_values(column)
    numbers = parse_numbers(values, table.decimal)
    is_discrete = numbers is None or are_integers(numbers)
    return is_discrete and len(values) > _MIN_DISTINCT_FRACTION_OF_ID * present_count


def _compute_name_key(name: str) -> str:
    return normalize_name(name).replace("_", "")


_CERTAIN_NAMES = {"label", "labels", "target"}
_LIKELY_NAMES = {*_CERTAIN_NAMES, "class", "outcome", "y"}  # these may also be a ticket's class, or a coordinate
_CLASS_WORDS = {*_LIKELY_NAMES, "diagnosis", "species", "variety", "cultivar", "kind", "category", "result"}
_POSSIBLE_CLASS_WORDS = _CLASS_WORDS | set(
    "approved attrition cancer churn classes condition decision default diagnose diagnostic died disease dx fraud "  # noqa: SIM905
    "grade group klasse malignant output prognosis response sick spam status survival survived type".split()
)
_TARGET_WORDS = {"price", "cost", "charges", "salary", "wage", "income", "sales", "revenue", "profit", "yield"}
_FEATURE_WORDS = {"sex", "gender", "race", "region", "city", "country", "color", "colour", "member", "embarked"}
_MAX_LIKELY_CLASS_COUNT = 10
_MIN_ROWS_FOR_UNNAMED_ID = 21


def detect_label_column(table: Table, columns: Sequence[int], task: Task | None) -> int | None:
    """Return the label among `columns`. It is None if the source has none, or if novelty detection needs none."""
    if table.declares_roles:
        return table.label_column
    detector = _LabelDetector(table, columns)
    if task == "regression":
        return detector.detect_target()
    if task == "novelty":
        return detector.detect_unused_label()
    return detector.detect_class_label(may_be_target=task is None)


class _LabelDetector:
    """The rules in docs/data.md. The last column is the default, and the first is the usual alternative."""

    def __init__(self, table: Table, columns: Sequence[int]) -> None:
        self._table = table
        self._count_classes = cache(self._count_classes_uncached)
        self._last = columns[-1]
        self._others = columns[:-1]
        self._first = columns[1] if len(columns) > 2 and self._is_identifier(columns[0]) else columns[0]
        self._text_columns = [column for column in self._others if table.is_text_column(column)]
        self._named_columns = [column for column in self._others if self._has_name(column, _LIKELY_NAMES)]
        is_coordinate = self._has_name(self._last, {"y"}) and any(self._has_name(each, {"x"}) for each in columns)
        self._is_last_named = self._has_name(self._last, _LIKELY_NAMES) and not is_coordinate
        self._is_last_text = table.is_text_column(self._last)

    def detect_class_label(self, may_be_target: bool) -> int:
        if self._is_last_named:
            return self._require_unambiguous(self._filter_certain(self._named_columns))
        candidates = {column for column in self._named_columns if self._count_classes(column)}
        candidates |= {column for column in self._text_columns if self._count_classes(column) > 1}
        class_count = self._count_classes(self._last)
        if class_count > 1 or (class_count and self._is_last_text):
            return self._choose_with_categorical_last(candidates)
        return self._choose_with_continuous_last(candidates, may_be_target)

    def detect_target(self) -> int:
        if self._is_last_named and not self._is_last_text:
            return self._last
        numeric = [column for column in self._others if column not in self._text_columns]
        candidates = [column for column in self._named_columns if column not in self._text_columns]
        if numeric and self._is_last_text:
            example = self._format_argument((candidates or numeric)[-1])
            raise InputError(
                f"{self._table.source}: the last column, {self._format_columns([self._last])}, holds text, and a "
                f"regression needs numbers; name the target with --label, such as --label {example}."
            )
        has_target_name = self._has_word(self._first, _TARGET_WORDS) and not self._has_word(self._last, _TARGET_WORDS)
        if self._first in numeric and (has_target_name or self._is_only_first_outside_series()):
            candidates.append(self._first)
        return self._require_unambiguous(candidates)

    def detect_unused_label(self) -> int | None:
        """A label must not become a feature, and a feature must not be lost, so only a name decides."""
        ends = (self._first, self._last)
        candidates = {column for column in ends if 0 < self._count_classes(column) <= _MAX_LIKELY_CLASS_COUNT}
        text_columns = [self._last, *self._text_columns] if self._is_last_text else self._text_columns
        candidates |= set(filter(self._count_classes, [*text_columns, *self._named_columns]))
        if not candidates or not self._others:
            return None
        if self._is_last_named and self._last in candidates:
            return self._last
        if len(certain := self._filter_certain(candidates)) == 1:
            return certain[0]
        raise InputError(
            f"{self._table.source}: {self._format_columns(sorted(candidates))} could be a label or a feature; exclude "
            f"a label with --label {self._format_argument(max(candidates))}, or use every column with --label none."
        )

    def _choose_with_categorical_last(self, candidates: set[int]) -> int:
        first = self._first
        last = self._last
        if first == last:
            return self._require_unambiguous(candidates)
        if self._has_word(last, _FEATURE_WORDS):
            is_last_doubtful = True
        else:
            is_last_doubtful = not self._is_last_text and self._count_classes(last) > 2
        if (candidates or is_last_doubtful) and self._count_classes(first) == 2:
            candidates.add(first)

        if not self._has_word(last, _CLASS_WORDS):
            suggested = [column for column in self._others if self._has_name(column, _CLASS_WORDS)]
            if self._has_word(first, _POSSIBLE_CLASS_WORDS) or self._is_only_first_outside_series():
                suggested.append(first)
            candidates |= {column for column in suggested if self._count_classes(column) > 1}
        return self._require_unambiguous(candidates)

    def _choose_with_continuous_last(self, candidates: set[int], may_be_target: bool) -> int:
        first = self._first
        if len(certain := self._filter_certain(candidates)) == 1:
            return certain[0]
        is_first_best = first in candidates and (candidates == {first} or first in self._named_columns)
        if is_first_best and self._do_names_favor_first():
            return first
        if first != self._last and 1 < self._count_classes(first) <= _MAX_LIKELY_CLASS_COUNT:
            candidates.add(first)
        if not candidates and self._text_columns == [first]:  # identifiers, or too few rows for a class to repeat
            if self._do_names_favor_first():
                return first
            candidates = {first}
        if may_be_target:
            candidates |= set(self._named_columns)
        return self._require_unambiguous(candidates, is_continuous=not self._count_classes(self._last))

    def _do_names_favor_first(self) -> bool:
        """Only the names distinguish a table such as diagnosis,radius,area from one such as sex,age,price."""
        if not self._table.names:
            return True
        return self._has_word(self._first, _CLASS_WORDS) and not self._has_word(self._last, _TARGET_WORDS)

    def _is_only_first_outside_series(self) -> bool:
        """Return whether the last column is in a numbered series and the first is not, as in sick,f1,f2,f3."""
        if not self._table.names or len(self._others) < 2:
            return False
        columns = (self._first, self._others[-1], self._last)
        first, previous, last = (re.sub(r"\d+", "\0", self._table.get_name(column)) for column in columns)
        return "\0" in last and first != previous == last

    def _require_unambiguous(self, candidates: Iterable[int], is_continuous: bool = False) -> int:
        """Return the last column, or raise InputError if there are other candidates."""
        columns = sorted(set(candidates))
        if not columns:
            return self._last
        example = f"--label {self._format_argument(self._last)}"
        if is_continuous:
            example = f"--label {self._format_argument(columns[0])}"
            example += f", or predict {self._format_columns([self._last])} with --kind svr"
        raise InputError(
            f"{self._table.source}: the label could be {self._format_columns([*columns, self._last])}; "
            f"say which with --label, such as {example}."
        )

    def _count_classes_uncached(self, column: int) -> int:
        """Return the number of classes in the column, or 0 if it has too many distinct values to be classes."""
        spellings, present_count = self._table.find_distinct_values(column)
        numbers = parse_numbers(spellings, self._table.decimal)
        if numbers is None:
            return len(spellings) if is_categorical(len(spellings), present_count) else 0
        values = np.unique(numbers)
        max_count = max(2, present_count / 2) if are_integers(values) else 2
        return len(values) if len(values) <= max_count else 0

    def _is_identifier(self, column: int) -> bool:
        table = self._table
        is_long_enough = table.row_count >= _MIN_ROWS_FOR_UNNAMED_ID
        return has_id_name(table, column) or (is_long_enough and has_distinct_discrete_values(table, column))

    def _filter_certain(self, columns: Iterable[int]) -> list[int]:
        return [column for column in columns if self._has_name(column, _CERTAIN_NAMES)]

    def _has_name(self, column: int, names: set[str]) -> bool:
        return normalize_name(self._table.get_name(column)) in names

    def _has_word(self, column: int, words: set[str]) -> bool:
        return not words.isdisjoint(split_name(self._table.get_name(column)))

    def _format_argument(self, column: int) -> str:
        name = self._table.get_name(column)
        return name if name.replace("_", "").isalnum() else quote_value(name)

    def _format_columns(self, columns: Sequence[int]) -> str:
        table = self._table
        *others, last = (quote_value(table.get_name(each)) if table.names else f"column {each + 1}" for each in columns)
        return f"{format_list(others)} or {last}" if others else last
