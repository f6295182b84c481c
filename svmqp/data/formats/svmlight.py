"""The sparse format of SVMlight and LIBSVM: `label index:value index:value ... # comment`.

numpy parses the numbers. scikit-learn's reader is slow to import, and does not report the line of an error.
"""

import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from svmqp.data import kernel_matrix, table
from svmqp.data.dataset import FormatOptions, Layout, ParsedData, describe_dropped_rows
from svmqp.data.formats.files import check_text_size, read_lines
from svmqp.data.table import TEXT, is_missing, is_number
from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import quote_value

_LABEL_AND_QID = re.compile(r"(?:([^\s:]++)(?:\s+|$))?(?:qid:\S+\s*)?")
_PAIRS = re.compile(r"(?:[0-9]++:[^\s:]++\s*+)*+")
_ROW_START = re.compile(r"(?:(?:[^\s,;:]++|[\d,]++)\s++)?(?:qid|[-+]?\d++):[^\s,;:]*+(?:\s|$)")
# LIBSVM allows a space after a colon, and a plus sign before an index.
_OPTIONAL_CHARACTERS = re.compile(r"(?<=:)\s++(?![^\s:]*+:)|(?<!\S)\+(?=\d++:)")
# scikit-learn writes one of these in the second line, if it is given a comment.
_INDEX_BASE_COMMENTS = {"# Column indices are zero-based": True, "# Column indices are one-based": False}
_MAX_LINES_TO_SEARCH = 10_000
_DETECTION_SAMPLE_LINES = 100
_CHARACTERS_PER_BLOCK = 2**20


class SparseLine(NamedTuple):
    number: int
    label: str
    pairs: str


def is_svmlight_file(path: Path, options: FormatOptions) -> bool:
    """Detect the format by the suffix, or else by the majority of the first lines."""
    if {suffix.lower() for suffix in path.suffixes[-2:]} & {".svm", ".svmlight", ".libsvm"}:
        return True
    lines = (text for _, text in islice(_read_content_lines(path, options), _MAX_LINES_TO_SEARCH))
    # A line with only a label is also valid delimited text, so it does not count.
    sample = list(islice((text for text in lines if not is_number(text)), _DETECTION_SAMPLE_LINES))
    return 2 * sum(_ROW_START.match(text) is not None for text in sample) > len(sample)


def read_svmlight(path: Path, options: FormatOptions, training_layout: Layout | None) -> ParsedData:
    """Parse the file, and convert its indices to columns from 0."""
    check_text_size(path)
    data = _parse_file(path, options)
    zero_based = _read_index_base_comment(path, options) if options.zero_based is None else options.zero_based
    if options.precomputed:
        return kernel_matrix.convert_svmlight_kernel(data, zero_based, training_layout)
    if training_layout is None and zero_based is None:
        kernel_matrix.reject_kernel_as_features(data.X, path.name)

    indices = data.X.indices
    if training_layout is None:
        index_base = int(indices.all() if zero_based is None else not zero_based)
    else:
        index_base = _select_test_index_base(data, zero_based, training_layout)
    if index_base == 1 and not indices.all():
        location = data.describe_location(int(np.searchsorted(data.X.indptr, indices.argmin(), "right")) - 1)
        raise InputError(f"{location}: this row has the index 0, so the file is zero-based; use --zero-based.")
    indices -= index_base
    feature_count = max(int(indices.max(initial=-1)) + 1, training_layout.features if training_layout else 0)
    if feature_count == 0:
        raise InputError(f"{path.name} has labels but no features.")
    layout = Layout(
        feature_count,
        index_base=index_base,
        is_index_base_assumed=zero_based is None and index_base == 1,
        first_used_feature=int(indices.min()) if len(indices) else 0,
    )
    X = sp.csr_array((data.X.data, indices, data.X.indptr), shape=(data.X.shape[0], feature_count))
    X.eliminate_zeros()
    return replace(data, X=X, layout=layout)


def parse_pairs(lines: Sequence[SparseLine], source: str) -> tuple[Indices, Floats]:
    """Return the indices and values of all the lines. They are validated together, and singly only after a failure."""
    text = " ".join(line.pairs for line in lines if line.pairs)
    if not text:
        return np.empty(0, np.int32), np.empty(0)
    numbers = _parse_finite_numbers(text.replace(":", " ")) if _PAIRS.fullmatch(text) else None
    if numbers is not None:
        indices = numbers[::2]
        rows = np.repeat(np.arange(len(lines)), [line.pairs.count(":") for line in lines])
        is_increasing = (np.diff(indices) > 0) | (np.diff(rows) > 0)
        if is_increasing.all() and indices.max() <= table.FEATURES.maximum:
            return indices.astype(np.int32), numbers[1::2].copy()
    errors = (f"{source}, line {line.number}: {reason}." for line in lines for reason in _find_pair_errors(line.pairs))
    raise InputError(next(errors))


def _parse_file(path: Path, options: FormatOptions) -> ParsedData:
    """Return the data with the indices as they are written, so that column 0 is empty in a one-based file."""
    line_numbers = array("i")
    indptr = array("i", [0])
    labels = []
    is_complete: list[bool] = []
    index_blocks = []
    value_blocks = []
    for block in _read_blocks(path, options):
        if options.drop_missing:
            block_mask = [not _has_missing_value(line) for line in block]
            is_complete += block_mask
            block = list(compress(block, block_mask))
        for line_number, label, pairs in block:
            line_numbers.append(line_number)
            labels.append(label)
            indptr.append(indptr[-1] + pairs.count(":"))
        table.VALUES.check(indptr[-1], path.name)
        indices, values = parse_pairs(block, path.name)
        index_blocks.append(indices)
        value_blocks.append(values)
    dropped_count = is_complete.count(False)
    if not labels:
        raise InputError(f"{path.name} has no {'complete rows' if dropped_count else 'rows'} of data.")

    indices = np.concatenate(index_blocks)
    shape = (len(labels), int(indices.max(initial=0)) + 1)
    return ParsedData(
        path.name,
        sp.csr_array((np.concatenate(value_blocks), indices, np.array(indptr, dtype=np.int32)), shape),
        np.array(labels, dtype=TEXT),
        Layout(shape[1]),
        locate_label=lambda row: f"{path.name}, line {line_numbers[row]}",
        notes=describe_dropped_rows(dropped_count),
        row_indices=np.flatnonzero(is_complete) if options.drop_missing else None,
    )


def _read_content_lines(path: Path, options: FormatOptions) -> Iterator[tuple[int, str]]:
    for line_number, line in enumerate(read_lines(path, options.encoding), 1):
        if text := line.partition("#")[0].strip():
            yield line_number, text


def _read_blocks(path: Path, options: FormatOptions) -> Iterator[list[SparseLine]]:
    """Yield enough lines at a time to amortize a call to numpy."""
    block = []
    size = 0
    for line_number, text in _read_content_lines(path, options):
        prefix = _LABEL_AND_QID.match(text)
        assert prefix is not None  # every part of the pattern is optional
        label = prefix[1] or ""
        if "," in label:
            raise InputError(
                f"{path.name}, line {line_number}: {quote_value(label)} gives a row several labels; "
                "svmqp takes one for each row."
            )
        pairs = text[prefix.end() :]
        if ": " in pairs or ":\t" in pairs or "+" in pairs:
            pairs = _OPTIONAL_CHARACTERS.sub("", pairs)
        if options.precomputed and pairs.startswith("0:?"):  # the serial number of a test row in LIBSVM's manual
            pairs = "0:0" + pairs[3:]
        block.append(SparseLine(line_number, label, pairs))
        size += len(text)
        if size >= _CHARACTERS_PER_BLOCK:
            yield block
            block = []
            size = 0
    yield block


def _has_missing_value(line: SparseLine) -> bool:
    """An absent label does not count, since a file of new data needs none."""
    values = [pair.partition(":")[2] for pair in line.pairs.split() if ":" in pair]
    return any(map(is_missing, [line.label, *values] if line.label else values))


def _parse_finite_numbers(text: str) -> Floats | None:
    try:
        numbers = np.loadtxt([text], ndmin=1)
    except ValueError:
        return None
    return numbers if np.isfinite(numbers).all() else None


def _find_pair_errors(pairs: str) -> Iterator[str]:
    previous_index = -1.0
    for pair in pairs.split():
        index, colon, value = pair.partition(":")
        if not (colon and index.isascii() and index.isdecimal()):
            yield f"{quote_value(pair)} is not of the form index:value, with an index of 0 or more"
        elif is_missing(value):
            yield f"the value of {quote_value(pair)} is missing; fill it in, or use --drop-missing"
        elif _parse_finite_numbers(value) is None:
            yield f"the value of {quote_value(pair)} is not a finite number in decimal notation"
        elif float(index) > table.FEATURES.maximum:
            yield f"the index of {quote_value(pair)} exceeds the limit of {table.FEATURES.maximum:,} features"
        elif float(index) <= previous_index:
            yield f"{quote_value(pair)} follows index {previous_index:.0f}, but a row's indices must increase"
        else:
            previous_index = float(index)


def _read_index_base_comment(path: Path, options: FormatOptions) -> bool | None:
    """Return `zero_based` if the file declares it."""
    for line in islice(read_lines(path, options.encoding), 2):
        if line.strip() in _INDEX_BASE_COMMENTS:
            return _INDEX_BASE_COMMENTS[line.strip()]
    return None


def _select_test_index_base(data: ParsedData, zero_based: bool | None, training_layout: Layout) -> int:
    """Return the index base of a file of new data, or raise InputError if it may be off by one column."""
    indices = data.X.indices
    if not len(indices):
        return 1
    lowest = int(indices.min())
    highest = int(indices.max())
    feature_count = training_layout.features
    training_base = training_layout.index_base

    if training_layout.is_index_base_assumed and (zero_based or lowest == 0) and highest == feature_count:
        raise InputError(
            f"{data.source} is zero-based and ends at the same index as the training file, which was read as "
            "one-based because it never used the index 0; train again with --zero-based, or with --no-zero-based "
            "if the training file is one-based."
        )
    if zero_based is not None:
        return int(not zero_based)

    if training_base is None:  # the model was trained on a table or an array, so only the extremes show the base
        if lowest == 0 or highest == feature_count:
            return int(lowest != 0)
        reason = f"has neither the index 0 nor {feature_count:,} as its last, so it may count the features from 0 or 1"
    else:
        # The file counts as the training file did, unless only the other base keeps it within the training indices.
        def is_in_training_range(base: int) -> bool:
            return training_layout.first_used_feature <= lowest - base and highest - base < feature_count

        if lowest == 0 or is_in_training_range(training_base) or not is_in_training_range(1 - training_base):
            return training_base
        reason = (
            f"seems to count features from {1 - training_base}, as its indices run from {lowest:,} to {highest:,}, "
            f"but the model counts from {training_base}"
        )
    raise InputError(f"{data.source} {reason}; say which with --zero-based or --no-zero-based.")
