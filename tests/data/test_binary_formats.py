import re
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from svmqp.data import read, read_like
from svmqp.utils.errors import InputError

ROWS = [["width", "height", "kind"], [0.1, 2, "cat"], [-3, 4.25, "dog"]]
X = [[0.1, 2], [-3, 4.25]]
Y = ["cat", "dog"]


def write_workbook(directory, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(directory / "data.xlsx")
    return directory / "data.xlsx"


def write_parquet(directory, table):
    pq.write_table(table, directory / "data.parquet")
    return directory / "data.parquet"


@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        [["Pets"], [], *ROWS[:2], [], ROWS[2]],
        [[None, *row] for row in ROWS],
        [[f" {cell} " for cell in row] for row in ROWS],
    ],
    ids=["clean", "title and gaps", "margin", "numbers as text"],
)
def test_xlsx_variants_give_the_same_table(tmp_path, rows):
    data = read(write_workbook(tmp_path, notes=[["About these pets"]], pets=rows))
    assert (data.X.tolist(), data.y.tolist(), data.feature_names) == (X, Y, ("width", "height"))
    assert "sheet 'pets'" in data.summary()


def test_xlsx_with_two_tables_needs_a_sheet(tmp_path):
    path = write_workbook(tmp_path, old=[[1, 0], [2, 1]], new=ROWS)
    with pytest.raises(InputError, match="'old', 'new' with --sheet"):
        read(path)
    assert read(path, sheet="New").X.tolist() == X


def test_xlsx_with_decimal_commas_in_text_cells(tmp_path):
    assert read(write_workbook(tmp_path, pets=[*ROWS[:2], [-3, "4,25", "dog"]]), decimal=",").X.tolist() == X


@pytest.mark.parametrize(("row", "column"), [([1, None, "cat"], 2), ([1, "#DIV/0!", "cat"], 2), ([1, 2], 3)])
def test_xlsx_names_a_missing_cell(tmp_path, row, column):
    with pytest.raises(InputError, match=f"data.xlsx, row 4, column {column}.*missing"):
        read(write_workbook(tmp_path, pets=[*ROWS, row]))


def test_parquet_reads_dictionary_and_boolean_columns(tmp_path):
    table = pa.table({"kind": pa.array(Y).dictionary_encode(), "a": [0.1, -3], "b": [2, 4], "c": [True, False]})
    data = read(write_parquet(tmp_path, table), label="kind")
    assert (data.X.tolist(), data.y.tolist(), data.label_name) == ([[0.1, 2, 1], [-3, 4, 0]], Y, "kind")


def test_parquet_does_not_take_a_pandas_index_for_the_label(tmp_path):
    table = pa.table({"a": [0.5, 1.5], "y": [1, 0], "__index_level_0__": [7, 3]})
    metadata = {"pandas": '{"index_columns": ["__index_level_0__"], "columns": []}'}
    data = read(write_parquet(tmp_path, table.replace_schema_metadata(metadata)))
    assert (data.X.tolist(), data.y.tolist()) == ([[0.5], [1.5]], [1, 0])
    assert "pandas index" in data.summary()


@pytest.mark.parametrize(
    ("a", "y", "column"), [([1, None], [0, 1], 1), ([1, 2], [0, None], 2), ([1, 2], ["u", None], 2)]
)
def test_parquet_names_a_null(tmp_path, a, y, column):
    with pytest.raises(InputError, match=f"row 2, column {column}.*missing"):
        read(write_parquet(tmp_path, pa.table({"a": a, "y": y})))


def test_npz_reads_features_and_labels(tmp_path):
    np.savez_compressed(tmp_path / "train.npz", X=X, y=Y)
    np.savez(tmp_path / "test.npz", x=np.array([[1, 2]], dtype=np.uint8))
    train = read(tmp_path / "train.npz")
    test = read_like(tmp_path / "test.npz", train.layout)
    assert (train.X.tolist(), train.y.tolist()) == (X, Y)
    assert (test.X.tolist(), test.X.dtype, test.y) == ([[1, 2]], np.float64, None)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": X, "y": np.array(Y, dtype=object)}, "Python objects"),
        ({"train": X, "test": X, "target": Y}, "holds train, test, target.*--variables"),
        ({"X": X, "y": [1, 2, 3]}, "one label for each of 2 rows"),
        ({"X": [1, 2], "y": Y}, "must be a matrix"),
        ({"X": [[1, 2], [3, np.nan]], "y": Y}, "row 2, column 2.*missing"),
    ],
)
def test_npz_error_names_the_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "data.npz")


@pytest.mark.parametrize("name", ["data.xlsx", "data.parquet", "data.npz", "data.csv.gz"])
def test_content_that_does_not_match_suffix_is_rejected(write_file, name):
    with pytest.raises(InputError, match=f"{name} could not be read"):
        read(write_file("a,b\n1,0\n2,1\n", name))


def test_pickle_is_never_opened(write_file):
    with pytest.raises(InputError, match=r"reads no \.pkl files"):
        read(write_file(b"\x80\x04N.", "data.pkl"))


def test_parquet_structs_and_fixed_length_lists_are_expanded(tmp_path):
    sizes = [{"w": 0.1, "h": 2}, {"w": -3, "h": 4.25}, None]
    path = write_parquet(tmp_path, pa.table({"size": sizes, "v": [[1, 2], [3, 4], None], "label": [*Y, "cat"]}))
    data = read(path, drop_missing=True)
    assert data.feature_names == ("size.w", "size.h", "v[0]", "v[1]")
    assert data.X.tolist() == [[0.1, 2, 1, 2], [-3, 4.25, 3, 4]]
    assert read(path, drop="v", drop_missing=True).X.tolist() == X


def test_parquet_ragged_lists_must_be_dropped(tmp_path):
    path = write_parquet(tmp_path, pa.table({"a": [0.5, 1.5], "tags": [[1], [1, 2]], "label": Y}))
    with pytest.raises(InputError, match=r"column 2 \('tags'\).*nested values.*--drop 'tags'"):
        read(path)
    assert read(path, drop="tags").X.tolist() == [[0.5], [1.5]]


def insert_formula_results(path, results):
    """Fill in the saved result of each formula, which openpyxl leaves empty."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    results = iter(results)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(
                name, re.sub(rb"</f><v(?: ?/>|></v>)", lambda _: b"</f><v>%d</v>" % next(results), content)
            )
    return path


FORMULA_ROWS = [["a", "b", "label"], [0.5, "=A2*2", "cat"], [0, "=A3*2", "dog"]]


def test_xlsx_formula_gives_its_saved_result(tmp_path):
    path = insert_formula_results(write_workbook(tmp_path, pets=FORMULA_ROWS), [1, 0])
    assert read(path).X.tolist() == [[0.5, 1], [0, 0]]


@pytest.mark.parametrize("saves_zeros", [False, True], ids=["openpyxl", "XlsxWriter"])
def test_xlsx_uncalculated_formula_is_named(tmp_path, saves_zeros):
    path = write_workbook(tmp_path, pets=FORMULA_ROWS)
    if saves_zeros:
        insert_formula_results(path, [0, 0])
    with pytest.raises(InputError, match=r"column 2.*formula '=A2\*2' in row 2 has no saved result"):
        read(path, drop_missing=True)
    assert read(path, drop="b").X.tolist() == [[0.5], [0]]
