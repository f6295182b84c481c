import bz2
import csv
import gzip
import io
import lzma
import re

import numpy as np
import pytest

from svmqp.data import read
from svmqp.data.formats import delimited, files
from svmqp.utils.errors import InputError

CLEAN = "width,height,kind\n1.5,2,cat\n-3,4.25,dog\n5,6000,cat\n"
X = [[1.5, 2], [-3, 4.25], [5, 6000]]
Y = ["cat", "dog", "cat"]
HEADER, BODY = CLEAN.split("\n", 1)

VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas and tabs": CLEAN.replace(",", "\t").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"').replace("4.25", '"4,25"'),
    "tabs": CLEAN.replace(",", "\t"),
    "runs of spaces": "  " + CLEAN.replace(",", "   ").replace("\n", " \n "),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN.strip(),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "rows of empty cells": CLEAN.replace("dog\n", "dog\n,,\n") + ",,\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator on one row": CLEAN.replace("dog", "dog,"),
    "empty first column": "".join(f",{line}\n" for line in CLEAN.split()),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "quotes and spaces": re.sub(r"[^,\n]+", r' "\g<0>" ', CLEAN),
    "title": "Pets of 2024\n\n" + CLEAN,
    "title from a spreadsheet": "Pets,,\nExported,2024,\n,,\n" + CLEAN,
    "title with more commas than the table": "Cats, dogs, their sizes, and more\n" + CLEAN,
    "comments": '# a "comment, with, commas\n' + CLEAN.replace("dog\n", "dog\n# another, 1, 2\n"),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "exponents and signs": CLEAN.replace("6000", "+6E3").replace("-3", "−3"),
    "label first": "kind,width,height\ncat,1.5,2\ndog,-3,4.25\ncat,5,6000\n",
}


@pytest.fixture(params=["one chunk", "many chunks"], autouse=True)
def _set_chunk_size(request, monkeypatch):
    if request.param == "many chunks":
        monkeypatch.setattr(delimited, "_CHARACTERS_PER_CHUNK", 100)
        monkeypatch.setattr(files, "_MIN_CHUNK_LINES", 1)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_reads_as_the_clean_file(write_file, variant):
    data = read(write_file(VARIANTS[variant]))
    assert data.X.tolist() == X
    assert data.y.tolist() == Y
    assert (data.feature_names, data.label_name) == (("width", "height"), "kind")


@pytest.mark.parametrize("start", ["", "\ufeff", "Pets\n", "# width,height,kind\n"])
def test_file_without_header_has_no_names(write_file, start):
    data = read(write_file(start + BODY))
    assert (data.X.tolist(), data.y.tolist(), data.feature_names) == (X, Y, None)


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("BZ2", bz2), ("xz", lzma)])
def test_compressed_file_is_read_and_truncation_is_detected(write_file, suffix, module):
    compressed = module.compress(CLEAN.encode())
    assert read(write_file(compressed, f"data.csv.{suffix}")).X.tolist() == X
    with pytest.raises(InputError, match="could not be read"):
        read(write_file(compressed[:-12], f"data.csv.{suffix}"))


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 3), ("utf-16", 1)])
def test_another_encoding_must_be_named(write_file, encoding, line):
    path = write_file(CLEAN.replace("dog", "chèvre").encode(encoding))
    with pytest.raises(InputError, match=f"line {line}: .*--encoding"):
        read(path)
    assert read(path, encoding=encoding).y[1] == "chèvre"
    with pytest.raises(InputError, match="unknown encoding"):
        read(path, encoding="nonsense")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("4.25", "?"), r"data.csv, line 3, column 2 \('height'\): the value is missing \('\?'\).*--drop"),
        ("\n\n" + CLEAN.replace("4.25", "NA"), "line 5, column 2.*missing"),
        (CLEAN.replace("4.25", ""), "line 3, column 2.*missing"),
        (CLEAN.replace("-3", "#N/A"), "line 3, column 1.*missing"),
        (BODY.replace("1.5", "?"), "line 1, column 1.*missing"),
        (CLEAN.replace("dog", ""), "line 3, column 3.*label is missing"),
        (CLEAN.replace("4.25", "tall"), "line 3, column 2.*'tall' is text among numbers"),
        (CLEAN.replace("4.25", "4_25"), "'4_25' is text among numbers"),
        (CLEAN.replace("4.25", "inf"), "line 3.*'inf' is not a finite number"),
        (CLEAN.replace("6000", '"6,000.0"'), "line 4.*thousands separators"),
        (VARIANTS["decimal commas"].replace("6000", "6.000"), "line 4.*'6.000'.*decimal mark ','"),
        ("a\tb\n1,234\t0\n2,500\t1\n", "line 2.*decimals or thousands.*--decimal"),
        (CLEAN.replace("-3,", ""), "line 3.*fills 2 columns, but the table has 3"),
        (CLEAN.replace("dog", "dog,7"), "line 3.*fills 4 columns"),
        ("1,cat\n" + BODY, "line 1.*fills 2 columns"),
        ("height,kind\n" + BODY, "line 1.*fills 2 columns"),
        (f"{HEADER}\ncm,cm,\n{BODY}", "line 2.*'cm'.*units"),
        (CLEAN + "3.5,6006.25,Total\n", "line 5.*row of totals"),
        ("a,b,y\n" + "1,2,0\n3,4,1\n" * 6 + "24,36,6\n", "line 14: this row totals the others"),
        (CLEAN.replace("-3", '"-3') + BODY, "line 3: a quotation mark"),
        (CLEAN.replace("dog", '"dog'), "line 3: a quotation mark"),
        ("a,y\n1,0\n2,1\n3,1e999\n", "line 4.*label"),
        (BODY.replace("1.5", "wide"), "line 1.*'wide'.*--header"),
        ("0,1,2\n5,6,1\n7,8,0\n", "line 1.*--header"),
        ("400,410,class\n" + "1,2,a\n3,4,b\n" * 10, "line 1.*'class'.*--header"),
        ("a,b\n1,0.5\n2,0.7\n3,0.9\n", "column 2.*continuous.*--label"),
        ("name,a,y\n" + "".join(f"P{row},1,{row % 2}\n" for row in range(30)), "column 1.*identifiers.*--drop"),
        ("a,y\n1,0\n2,1\n3,l\n4,0\n", "line 4.*'l' is text among numbers"),
        (",a,y\n0.5,5,1\n1,6,0\n", "column 1.*no name.*--drop 1"),
        ("a,b,y\n$5,1,0\n$6,2,1\n", "line 2.*currency"),
        ("a,a,y\n0,5,1\n1,6,0\n", "column 1.*shares its name"),
        ("1\n2\n", "1 column to use"),
        ("a,b\nc,d\n", "no numbers"),
        (HEADER, "no rows"),
        ("\n \n", "no rows"),
        ("", "is empty"),
    ],
)
def test_invalid_table_error_gives_location_and_cause(write_file, text, message):
    with pytest.raises(InputError, match=message):
        read(write_file(text), task="classification")


def test_header_and_decimal_options_resolve_ambiguity(write_file):
    numbered = write_file("0,1,2\n5,6,1\n7,8,0\n")
    assert read(numbered, header=True).X.tolist() == [[5, 6], [7, 8]]
    assert read(numbered, header=False).X.tolist() == [[0, 1], [5, 6], [7, 8]]
    assert read(write_file("a\tb\n1,234\t0\n2,500\t1\n"), decimal=",").X.tolist() == [[1.234], [2.5]]


@pytest.mark.parametrize(
    "options",
    [
        {"label": "y", "drop": "id,note"},
        {"label": " Y", "drop": ["ID", "note"]},
        {"label": 2, "drop": [1, 4]},
        {"label": "2", "drop": "1,4"},
    ],
)
def test_label_and_drop_take_names_or_numbers(write_file, options):
    data = read(write_file("id,y,a,note\n7,1.0,0.5,\n8,-1,0.25,\n9,+1,2,odd\n"), **options)
    assert (data.X.tolist(), data.y.tolist(), data.y.dtype) == ([[0.5], [0.25], [2]], [1, -1, 1], np.int64)
    assert data.summary() == "data.csv: 3 rows, 1 feature; label 'y': -1 (1), 1 (2); left out columns id, note"


def test_unknown_column_error_lists_the_columns(write_file):
    with pytest.raises(
        InputError, match="no column 'weight'; give one of width, height, kind, or a number from 1 to 3"
    ):
        read(write_file(CLEAN), label="weight")


def test_labels_that_differ_by_case_or_spaces_are_one_class(write_file):
    labels = ["Бурый мишка", "бурый  мишка ", "Бурый мишка", "cafe\u0301", "café", "CAFÉ"]
    data = read(write_file("".join(f"{row}\t{label}\n" for row, label in enumerate(labels))))
    assert data.y.tolist()[:3] == ["Бурый мишка"] * 3
    assert len(set(data.y)) == 2
    assert "'бурый  мишка' as 'Бурый мишка'" in data.summary()


def test_quoted_cell_may_span_lines(write_file):
    data = read(write_file('a,note,y\n1,"one line,\nand another",0\n2,plain,1\n'), drop="note")
    assert (data.X.tolist(), data.y.tolist()) == ([[1], [2]], [0, 1])


def test_numbers_inside_labels_do_not_split_them(write_file):
    data = read(write_file("1\t2\ttype 1\n3\t4\ttype 2\n"))
    assert (data.X.tolist(), data.y.tolist()) == ([[1, 2], [3, 4]], ["type 1", "type 2"])


def test_unicode_minus_is_parsed_as_a_sign(write_file):
    assert read(write_file("5,−1\n6,1\n")).y.tolist() == [-1, 1]


def test_last_row_that_happens_to_be_a_sum_is_data(write_file):
    assert read(write_file("0,0,0\n0,1,0\n1,0,0\n1,1,1\n")).y.tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("seed", range(40))
def test_random_tables_round_trip(write_file, seed):
    random = np.random.default_rng(seed)
    rows = random.integers(4, 90)
    width = random.integers(1, 6)
    values = random.standard_normal((rows, width)) * 10.0 ** random.integers(-30, 30, width)
    labels = np.resize([["no", "да"], [-1, 1], [2, 4]][seed % 3], rows).tolist()
    separator = str(random.choice([",", ", ", ";", "\t", " ", "   "]))
    decimal = "," if separator == ";" and random.random() < 0.5 else "."
    lines = [
        separator.join([*(repr(value).replace(".", decimal) for value in row), str(label)])
        for row, label in zip(values.tolist(), labels, strict=True)
    ]
    if random.random() < 0.5:
        lines[:0] = ["# made at random", "", separator.join("abcdef"[: width + 1])]
    if random.random() < 0.3:
        lines.insert(random.integers(len(lines)), " ")
    data = read(write_file(str(random.choice(["\n", "\r\n", "\r"])).join(lines)))
    np.testing.assert_array_equal(data.X, values)
    assert data.y.tolist() == labels
    assert data.X.flags.c_contiguous


@pytest.mark.parametrize(("row", "message"), [("1,nan,a", "column 2"), ("1,2,?", "column 3"), ("1,2", "fills 2")])
def test_error_in_later_chunk_has_correct_line_number(write_file, row, message):
    with pytest.raises(InputError, match=f"line 1803.*{message}"):
        read(write_file("Title\nu,v,w\n" + "1,2,a\n\n3,4,b\n" * 600 + row))


@pytest.mark.parametrize(
    "text",
    [
        '1.5   2\t"big cat"\n-3   4.25\t"big dog"\n5   6000\t"big cat"\n',
        "w   h\tkind\n1.5   2\tcat\n-3   4.25\tdog\n5   6000\tcat\n",
        "1.5\t2\tcat\n-3\t\t4.25\tdog\n5\t6000\t\tcat\n",
        "1.5\t2\tcat\n-3 4.25 dog\n5\t6000\tcat\n",
    ],
)
def test_mixed_white_space_is_one_delimiter(write_file, text):
    data = read(write_file(text))
    assert (data.X.tolist(), [label[-3:] for label in data.y]) == (X, Y)


def test_spaces_inside_tab_separated_cells_do_not_split_them(write_file):
    data = read(write_file("date\ta\ty\n2020 1 5\t0.5\t0\n2020 1 6\t1.5\t1\n"), drop="date")
    assert data.X.tolist() == [[0.5], [1.5]]
    with pytest.raises(InputError, match=r"line 2, column 2.*missing"):
        read(write_file("1\t2\t0\n3\t\t1\n4\t5\t0\n6\t7\t1\n"))


def test_mixed_delimiters_around_unquoted_phrases_are_named(write_file):
    with pytest.raises(InputError, match="mixes delimiters"):
        read(write_file("".join(f"{row}.5 2.5\t{('small van', 'car')[row % 2]}\n" for row in range(30))))


@pytest.mark.parametrize("seed", range(15))
def test_quoted_text_round_trips_through_csv_module(write_file, seed):
    random = np.random.default_rng(seed)
    separator = ",;\t"[seed % 3]
    file = io.StringIO()
    words = ["plain", f"one{separator}two", 'a "word" or 5"', "two\nlines", "é;,é"]
    rows = [[*random.integers(99, size=3).tolist(), str(random.choice(words)), row % 2] for row in range(60)]
    quoting = [csv.QUOTE_MINIMAL, csv.QUOTE_ALL][seed % 2]
    csv.writer(file, delimiter=separator, quoting=quoting).writerows([["a", "b", "c", "note", "label"], *rows])
    data = read(write_file(file.getvalue()), label="note")
    assert data.y.tolist() == [" ".join(row[3].split()) for row in rows]
    assert data.X.tolist() == [[*row[:3], row[4]] for row in rows]
    with pytest.raises(InputError, match=f"line {file.getvalue().count(chr(10)) + 1}: .*fills 1 column"):
        read(write_file(file.getvalue() + "7"))


def test_mostly_empty_last_column_can_be_dropped(write_file):
    data = read(write_file("a,y,remark\n1,0,\n2,1,odd\n3,0,\n4,1,\n"), drop="remark")
    assert (data.X.tolist(), data.y.tolist()) == ([[1], [2], [3], [4]], [0, 1, 0, 1])
