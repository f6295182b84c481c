"""A table of cells from any file format: its size limits, the meaning of its text, and its conversion to a matrix."""

import itertools
import re
import unicodedata
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import quote_value


@dataclass
class Limit:
    maximum: int
    unit: str

    def check(self, amount: int, source: object) -> None:
        if amount > self.maximum:
            raise InputError(f"{source} exceeds the limit of {self.maximum:,} {self.unit}.")


ROWS = Limit(20_000_000, "rows")
FEATURES = Limit(2**25, "features")
COLUMNS = Limit(1_000_000, "columns")
VALUES = Limit(500_000_000, "values")
UNCOMPRESSED_BYTES = Limit(2**32, "bytes, uncompressed")
LINE_LENGTH = Limit(2**25, "characters in a line")


def check_table_size(row_count: int, column_count: int, source: object) -> None:
    ROWS.check(row_count, source)
    COLUMNS.check(column_count, source)
    VALUES.check(row_count * column_count, source)


UNICODE_MINUS = "\N{MINUS SIGN}"
# "none" and "-" are not listed, because both are common class names.
MISSING_VALUES = {"", "?", "na", "n/a", "nan", "null", "<na>", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?"}
BOOLEAN_VALUES = {"false": 0.0, "true": 1.0}

_NUMBER = re.compile(r"[-+−]?(?:\d+(?:\.\d*|,\d+)?|[.,]\d+)(?:[eE][-+−]?\d{1,9})?")
_GROUPED_NUMBER = re.compile(r"[-+−]?\d{1,3}(?:[,.'’\s]\d{3})+(?:[.,]\d+)?")
_AMOUNT = re.compile(r"[-+−(]?[$€£¥] ?[-−]?\d[\d,. ]*\)?|[-+−]?\d[\d,.\s]*[-$€£¥%]|\(\d[\d,.]*\)")
_INFINITY = re.compile(r"[-+−]?inf(?:inity)?", re.IGNORECASE)
# Three letters, or two different ones. One letter, or a doubled letter as in the genotypes AA and Aa, is a code.
_WORD = re.compile(r"[^\W\d_]{3}|([^\W\d_])(?!\1)[^\W\d_]")
_TRAILING_PUNCTUATION = ".,;:!?'\"’”"
_MIN_FREQUENCY_RATIO_OF_TYPO = 10
_MAX_TYPO_COUNT = 2
_MAX_SPELLINGS_TO_COMPARE = 200


def is_number(cell: str) -> bool:
    """Return whether the cell is a number, with a decimal point or a decimal comma."""
    return _NUMBER.fullmatch(cell) is not None


def looks_numeric(cell: str) -> bool:
    """Return whether the cell is meant as a number, including unsupported forms: 1,234.5, $5, 5%, (5) and inf."""
    return any(pattern.fullmatch(cell) for pattern in (_NUMBER, _GROUPED_NUMBER, _AMOUNT, _INFINITY))


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING_VALUES


def is_text(cell: str) -> bool:
    return not looks_numeric(cell) and not is_missing(cell)


def is_mostly_text(cells: Sequence[str]) -> bool:
    """Return whether the cells are a text column, and not a numeric column with a few invalid values."""
    return not all(map(_NUMBER.fullmatch, cells)) and sum(map(is_text, cells)) > sum(map(looks_numeric, cells))


def has_several_numbers(cell: str) -> bool:
    """Return whether the cell holds numbers that another delimiter separates, as in "1.5 2.5"."""
    return not looks_numeric(cell) and sum(map(is_number, re.split(r"[\s;|]+", cell))) > 1


def parse_float(number: str) -> float:
    return float(number.replace(",", ".").replace(UNICODE_MINUS, "-"))


def parse_decimal(number: str) -> Decimal:
    """Parse exactly. A float could round two labels of more than 15 digits to the same value."""
    return Decimal(number.replace(",", ".").replace(UNICODE_MINUS, "-"))


def normalize_text(text: str) -> str:
    """Remove invisible differences: repeated white space, and the composition of accents."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def normalize_name(text: str) -> str:
    """Return the form in which names are compared: case-folded, NFKC-normalized and without white space."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


class LabelMatcher[Known]:
    """Maps another spelling to a known label: "YES" to "yes", or "+1.0" to 1."""

    def __init__(self, known_labels: Iterable[Known]) -> None:
        self._by_text = {normalize_text(str(label)): label for label in known_labels}
        self._by_key: dict[Hashable, list[Known]] = defaultdict(list)
        for text, label in self._by_text.items():
            self._by_key[_compute_match_key(text)].append(label)

    def find(self, label: object) -> Known | None:
        """Return the matching known label, or None if there is no unique match."""
        text = normalize_text(str(label))
        if text in self._by_text:
            return self._by_text[text]
        matches = self._by_key.get(_compute_match_key(text), [])
        return matches[0] if len(matches) == 1 else None


def select_canonical_spellings(counts: Counter[str]) -> dict[str, str]:
    """Map each spelling to the most frequent spelling of the same word.

    Words are case-insensitive, so "Yes" is "yes". Codes are not, so "a" differs from "A", and "AaBb" from "AABB".
    """
    groups = defaultdict(list)
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        groups[normalize_text(text).lower()].append(text)
    canonical: dict[str, str] = {}
    for key, group in groups.items():
        is_word = _WORD.search(key) and all(_has_regular_case(normalize_text(text)) for text in group)
        canonical |= {text: normalize_text(group[0] if is_word else text) for text in group}
    return canonical


class SimilarSpelling(NamedTuple):
    rare: str
    frequent: str
    is_typo: bool


def find_similar_spellings(counts: Counter[str]) -> Iterator[SimilarSpelling]:
    """Yield each spelling that resembles a more frequent one."""
    most_frequent: dict[Hashable, str] = {}
    for text, count in counts.most_common():
        min_frequent_count = _MIN_FREQUENCY_RATIO_OF_TYPO * count
        frequent = most_frequent.setdefault(_compute_match_key(text.rstrip(_TRAILING_PUNCTUATION)), text)
        if frequent != text:
            differs_by_punctuation = _compute_match_key(text) != _compute_match_key(frequent)
            yield SimilarSpelling(text, frequent, counts[frequent] >= min_frequent_count or differs_by_punctuation)
        elif count <= _MAX_TYPO_COUNT and len(counts) <= _MAX_SPELLINGS_TO_COMPARE:
            for other in counts:
                if counts[other] >= min_frequent_count and _is_typo(text, other):
                    yield SimilarSpelling(text, other, is_typo=True)
                    break


def _compute_match_key(text: str) -> Hashable:
    return parse_decimal(text) if is_number(text) and "," not in text else normalize_name(text)


def _has_regular_case(text: str) -> bool:
    return all(word in (word.lower(), word.upper(), word.capitalize()) for word in re.findall(r"[^\W\d_]+", text))


def _is_typo(text: str, other: str) -> bool:
    """Compare only words of four or more letters, so that "grade A" is not a typo for "grade B"."""
    words, other_words = (" ".join(re.findall(r"[^\W\d_]{4,}", each.lower())) for each in (text, other))
    if words == other_words or abs(len(words) - len(other_words)) > 1:
        return False
    return bool(get_close_matches(words, [other_words], n=1, cutoff=0.8))


TEXT = np.dtypes.StringDType()
type Cells = NDArray[Any]  # numbers, or TEXT, which may still hold numbers as strings
type Block = Sequence[Cells]  # consecutive rows, as one array for each column

MAX_FIXED_WIDTH = 64
"""Fixed-width strings are the fastest to index and sort, but one long cell would set the width of every row."""
MIXED_DELIMITERS = "holds several numbers, so the file mixes delimiters; use the same delimiter between all columns"
_MAX_MIXED_CATEGORIES = 10
_CELLS_PER_BLOCK = 2**17
_MIN_BLOCK_ROWS = 32


class FactorizedText(NamedTuple):
    """A column of text as its distinct values, in the order of their first rows, and each row's index among them."""

    values: list[str]
    codes: Indices

    @classmethod
    def from_texts(cls, texts: Sequence[str]) -> FactorizedText:
        code_by_text: defaultdict[str, int] = defaultdict(itertools.count().__next__)
        codes = np.fromiter(map(code_by_text.__getitem__, texts), np.intp, len(texts))
        return cls(list(code_by_text), codes)

    def count_values(self) -> Counter[str]:
        return Counter(dict(zip(self.values, np.bincount(self.codes).tolist(), strict=True)))

    def find_first_row(self, value: str) -> int:
        return int(np.argmax(self.codes == self.values.index(value)))


def compute_block_row_count(column_count: int) -> int:
    return max(_MIN_BLOCK_ROWS, _CELLS_PER_BLOCK // column_count)


@dataclass(frozen=True)
class Table:
    """Cells in the blocks in which they were parsed, so that each block fits the CPU cache when it is transposed."""

    source: str
    names: tuple[str, ...] | None
    blocks: Sequence[Block]
    describe_row: Callable[[int], str] = lambda row: f"row {row + 1}"
    decimal: str = "."
    label_column: int | None = None  # set if the source declares it
    has_labels: bool = True  # False if the source declares that it has none
    notes: tuple[str, ...] = ()
    row_indices: Indices | None = None  # each row's index in the source, if the parser skipped rows of empty cells
    read_raw_text: Callable[[int], Cells] | None = None  # the original text of a column that was parsed as numbers
    column_errors: Mapping[int, str] = field(default_factory=dict)  # why a column can only be dropped
    _factorized_columns: dict[int, FactorizedText] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if not self.blocks or not self.column_count or not self.row_count:
            raise InputError(f"{self.source} has no rows of data.")

    @property
    def column_count(self) -> int:
        return len(self.blocks[0])

    @property
    def row_count(self) -> int:
        return sum(len(block[0]) for block in self.blocks)

    @property
    def declares_roles(self) -> bool:
        """Whether the source itself separates the features from the labels."""
        return self.label_column is not None or not self.has_labels

    def get_name(self, column: int) -> str:
        """Return what identifies the column in --label or --drop: its name, or else its number from 1."""
        return (self.names[column] if self.names else "") or str(column + 1)

    def describe_location(self, column: int, row: int | None = None) -> str:
        line = "" if row is None else f", {self.describe_row(row)}"
        name = f" ({quote_value(self.names[column])})" if self.names and self.names[column] else ""
        return f"{self.source}{line}, column {column + 1}{name}"

    def check_readable(self, columns: Iterable[int]) -> None:
        """Raise InputError if the parser could not read one of these columns."""
        for column in sorted(self.column_errors.keys() & columns):
            advice = f"or use --drop {quote_value(self.get_name(column))}"
            raise InputError(f"{self.describe_location(column)}: {self.column_errors[column]}, {advice}.")

    def is_text_column(self, column: int) -> bool:
        """Return whether the column holds text, including True and False, and not numbers with a few invalid values.

        A few categories that mix numbers and frequent text, such as 2, 3, 4 and "5 or more", count as text.
        """
        text_blocks = (block[column] for block in self.blocks if block[column].dtype == TEXT)
        if all(parse_numbers(cells, self.decimal) is not None for cells in text_blocks):
            return False
        counts = self.factorize_text(column).count_values()
        text_count = sum(count for cell, count in counts.items() if is_text(cell))
        present_count = sum(count for cell, count in counts.items() if not is_missing(cell))
        is_mixed_category = len(counts) <= _MAX_MIXED_CATEGORIES and text_count >= max(3, present_count / 20)
        return 2 * text_count > present_count or is_mixed_category

    def get_cells(self, column: int, *, raw: bool = False) -> Cells:
        """Return the whole column. Only the `raw` text distinguishes 7 from 007, or two numbers of 20 digits."""
        parts = [block[column] for block in self.blocks]
        has_text = any(part.dtype == TEXT for part in parts)
        has_floats = any(part.dtype.kind == "f" for part in parts)
        if self.read_raw_text and has_floats and (raw or has_text):
            return self.read_raw_text(column)
        return np.concatenate([part.astype(TEXT, copy=False) for part in parts] if has_text else parts)

    def factorize_text(self, column: int) -> FactorizedText:
        """Return the column's raw text. Several rules examine a text column, so each is factorized once."""
        if column not in self._factorized_columns:
            texts = self.get_cells(column, raw=True).astype(TEXT, copy=False).tolist()
            self._factorized_columns[column] = FactorizedText.from_texts(texts)
        return self._factorized_columns[column]

    def find_distinct_values(self, column: int) -> tuple[Cells, int]:
        """Return the column's distinct values that are not missing, and the number of rows that have one."""
        if any(block[column].dtype == TEXT for block in self.blocks):
            counts = self.factorize_text(column).count_values()
            present = [text for text in counts if not is_missing(text)]
            return np.array(present, TEXT), sum(counts[text] for text in present)
        numbers = self.get_cells(column)
        numbers = numbers[~find_missing(numbers)]
        return np.unique(numbers), len(numbers)

    def find_missing(self, column: int) -> NDArray[np.bool_]:
        return np.concatenate([find_missing(block[column]) for block in self.blocks])

    def filter_rows(self, mask: NDArray[np.bool_]) -> Table:
        """Return the table of the rows where `mask` is True. Messages still give the line numbers of the source."""
        block_masks = np.split(mask, np.cumsum([len(block[0]) for block in self.blocks[:-1]], dtype=int))
        blocks = [
            [cells[block_mask] for cells in block]
            for block, block_mask in zip(self.blocks, block_masks, strict=True)
            if block_mask.any()
        ]
        rows = np.flatnonzero(mask)
        describe_row = self.describe_row
        read_raw_text = self.read_raw_text
        return replace(
            self,
            blocks=blocks,
            row_indices=rows if self.row_indices is None else self.row_indices[rows],
            describe_row=lambda row: describe_row(int(rows[row])),
            read_raw_text=None if read_raw_text is None else lambda column: read_raw_text(column)[mask],
        )

    def to_matrix(self, columns: Sequence[int]) -> Floats:
        """Return these columns as finite numbers, or raise InputError for the first cell that is not one."""
        X = np.empty((self.row_count, len(columns)))
        if not columns:
            return X
        start = 0
        for block in self.blocks:
            rows = X[start : start + len(block[0])]
            parsed = [values for column in columns if (values := self._parse_feature(block[column])) is not None]
            if len(parsed) == len(columns):
                rows[:] = np.array(parsed).T
            if len(parsed) < len(columns) or not np.isfinite(rows).all():
                raise self._build_cell_error(block, columns, start)
            start += len(rows)
        return X

    def _parse_feature(self, cells: Cells) -> Cells | None:
        if (numbers := parse_numbers(cells, self.decimal)) is not None:
            return numbers
        values = [BOOLEAN_VALUES.get(cell.lower()) for cell in cells.tolist()]
        return None if None in values else np.array(values)

    def _build_cell_error(self, block: Block, columns: Sequence[int], start: int) -> InputError:
        """Describe the first invalid cell of a block that begins at row `start`."""
        invalid = [(find_first_invalid(block[column], self._parse_feature), column) for column in columns]
        row, column = min((row, column) for row, column in invalid if row is not None)
        cell = str(self.get_cells(column, raw=True)[start + row])
        drop = f"--drop {quote_value(self.get_name(column))}"
        row_cells = [str(block[each][row]) for each in columns]
        if has_several_numbers(cell):
            reason = f"{quote_value(cell)} {MIXED_DELIMITERS}"
        elif len(row_cells) > 1 and any(map(is_text, row_cells)) and not any(map(is_number, row_cells)):
            reason = (
                f"{quote_value(cell)} is in a row with no numbers; delete it if it holds units, headings or a comment"
            )
        elif is_missing(cell):
            reason = f"the value is missing ({quote_value(cell)}); fill it in, or use --drop-missing or {drop}"
        elif parse_numbers(block[column][row : row + 1], self.decimal) is not None:
            reason = f"{quote_value(cell)} is not a finite number; correct it, or use {drop}"
        elif looks_numeric(cell):
            reason = (
                f"{quote_value(cell)} is not a number with the decimal mark {self.decimal!r}; "
                "remove any thousands separators, brackets, and currency or percent signs, or set --decimal"
            )
        else:
            reason = (
                f"{quote_value(cell)} is text among numbers; correct it, delete the row if it is not "
                f"data, or use {drop}"
            )
        return InputError(f"{self.describe_location(column, start + row)}: {reason}.")


def parse_numbers(cells: Cells, decimal: str) -> Cells | None:
    """Return the cells as numbers, or None if any cell is not a number."""
    if cells.dtype != TEXT:
        return cells
    texts = cells.tolist()
    joined = "".join(texts)
    # Python would parse 2020_01 as 202001. With decimal commas, 1.234 may mean 1234.
    if "_" in joined or (decimal == "," and "." in joined):
        return None
    if decimal == "," or UNICODE_MINUS in joined:
        texts = [text.replace(decimal, ".").replace(UNICODE_MINUS, "-") for text in texts]
    try:
        return np.array(texts, dtype=np.float64)
    except ValueError:
        return None


def are_integers(numbers: Cells) -> bool:
    return numbers.dtype.kind != "f" or bool((numbers == np.rint(numbers)).all())


def find_first_invalid(cells: Cells, parse: Callable[[Cells], Cells | None]) -> int | None:
    """Return the first row that `parse` does not convert to a finite number, found by bisection."""

    def has_invalid_cell(last_row: int) -> bool:
        numbers = parse(cells[: last_row + 1])
        return numbers is None or not np.isfinite(numbers).all()

    return bisect_left(range(len(cells)), True, key=has_invalid_cell) if has_invalid_cell(len(cells)) else None


def find_missing(cells: Cells) -> NDArray[np.bool_]:
    """Return the mask of missing values."""
    if cells.dtype != TEXT:
        return np.isnan(cells)
    texts = cells.tolist()
    markers = set(filter(is_missing, set(texts)))
    return np.array([text in markers for text in texts], bool) if markers else np.zeros(len(texts), bool)
