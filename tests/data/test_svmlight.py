import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.datasets import dump_svmlight_file

from svmqp.data import Layout, read, read_like
from svmqp.data.formats import svmlight
from svmqp.utils.errors import InputError


@pytest.mark.parametrize(
    ("text", "base"),
    [
        ("+1 1:0.5 3:2\n-1\n-1 2:-4e1\n", 1),
        ("1 1: 0.5 +3:\t+2\n-1\n-1 2:-4e+1\n", 1),
        ("1 0:0.5 2:2\n-1\n-1 1:-40\n", 0),
        ("\ufeff# note\r\n1.0 qid:7 1:.5 \t 3:2 # 9:9\r\n\r\n-1 qid:7\r\n-1 qid:8 1:0 2:-40", 1),
    ],
)
def test_syntax_variants_give_the_same_data(write_file, text, base):
    data = read(write_file(text, "data.txt"))
    assert data.X.toarray().tolist() == [[0.5, 0, 2], [0, 0, 0], [0, -40, 0]]
    assert (data.y.tolist(), data.y.dtype, data.index_base) == ([1, -1, -1], np.int64, base)
    assert (data.X.format, data.X.indices.dtype, data.X.indptr.dtype) == ("csr", np.int32, np.int32)


def test_times_of_day_are_not_pairs(write_file):
    data = read(write_file("2024-01-01 12:30,5,a\n2024-01-01 12:45,6,b\n", "data.txt"), drop=1)
    assert data.X.tolist() == [[5], [6]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,2 1:1", "several labels"),
        ("1:1", "label is missing"),
        ("one 1:1", "text among numbers"),
        ("1 3:1 2:1", "'2:1' follows index 3"),
        ("1 2:1 2:1", "must increase"),
        ("1 2:?", "missing"),
        ("1 2:", "missing"),
        ("1 2:1e999", "not a finite number"),
        ("1 2:1,5", "not a finite number"),
        ("1 2:3:4", "not a finite number"),
        ("1 -2:1", "index:value"),
        ("1 2:1 7", "index:value"),
        ("1 2000000000:1", "limit of 33,554,432 features"),
        (f"1 {'9' * 5000}:1", "limit"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_row_error_gives_the_line(write_file, row, message):
    with pytest.raises(InputError, match=f"data.svm, line 4: .*{message}"):
        read(write_file(f"# comment\n1 1:1\n-1 2:1\n{row}\n", "data.svm"))


@pytest.mark.parametrize("seed", range(10))
def test_reads_what_scikit_learn_writes(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(svmlight, "_CHARACTERS_PER_BLOCK", 200)
    random = np.random.default_rng(seed)
    X = random.standard_normal((40, 9)) * (random.random((40, 9)) < 0.2)
    X[0] = 1
    y = random.integers(-1, 3, 40)
    dump_svmlight_file(sp.csr_matrix(X), y, str(tmp_path / "data"), zero_based=bool(seed % 2))
    data = read(tmp_path / "data")
    np.testing.assert_allclose(data.X.toarray(), X, rtol=1e-15)
    assert data.y.tolist() == y.tolist()


@pytest.mark.parametrize(
    ("base", "text", "expected"),
    [
        (1, "1 2:5", [0, 5, 0]),
        (0, "1 1:5", [0, 5, 0]),
        (1, "1", [0, 0, 0]),
        (1, "1 1:4 5:6", [4, 0, 0, 0, 6]),
    ],
)
def test_test_file_keeps_the_training_columns(write_file, base, text, expected):
    assert read_like(write_file(text, "test.svm"), Layout(3, index_base=base)).X.toarray().tolist() == [expected]


@pytest.mark.parametrize(("base", "text"), [(1, "1 0:4 2:5"), (0, "1 1:4 3:5")])
def test_test_file_with_other_index_base_requires_option(write_file, base, text):
    path = write_file(text, "test.svm")
    layout = Layout(3, index_base=base)
    with pytest.raises(InputError, match="--zero-based"):
        read_like(path, layout)
    assert read_like(path, layout, zero_based=base == 1).X.toarray().tolist() == [[4, 0, 5]]


def test_test_file_needs_no_labels(write_file):
    data = read_like(write_file("1:4 2:5\n3:6\n", "test.txt"), Layout(3, index_base=1))
    assert (data.X.toarray().tolist(), data.y) == ([[4, 5, 0], [0, 0, 6]], None)


def test_column_options_are_rejected(write_file):
    with pytest.raises(InputError, match="not a table"):
        read(write_file("1 1:1\n-1 2:1\n", "data.svm"), drop="1")


@pytest.mark.parametrize(("text", "expected"), [("1 0:4 1:5", [4, 5, 0]), ("1 1:4 3:5", [4, 0, 5]), ("1", [0, 0, 0])])
def test_extreme_index_decides_base_for_model_trained_on_array(write_file, text, expected):
    assert read_like(write_file(text, "test.svm"), Layout(3)).X.toarray().tolist() == [expected]


def test_ambiguous_base_for_model_trained_on_array_is_an_error(write_file):
    path = write_file("1 1:4 2:5", "test.svm")
    with pytest.raises(InputError, match="--zero-based or --no-zero-based"):
        read_like(path, Layout(3))
    assert read_like(path, Layout(3), zero_based=True).X.toarray().tolist() == [[0, 4, 5]]


def test_zero_based_file_without_index_0_is_detected_by_training_range(write_file):
    layout = read(write_file("1 2:4\n-1 3:5\n", "train.svm")).layout
    with pytest.raises(InputError, match="seems to count features from 0"):
        read_like(write_file("1 1:4\n-1 2:5\n", "test.svm"), layout)


@pytest.mark.parametrize("zero_based", [None, True])
def test_zero_based_training_file_without_index_0_must_be_retrained(write_file, zero_based):
    layout = read(write_file("1 1:4\n-1 2:5\n", "train.svm")).layout
    with pytest.raises(InputError, match="train again with --zero-based"):
        read_like(write_file("1 0:1 1:4 2:5\n", "test.svm"), layout, zero_based=zero_based)


def test_scikit_learn_comment_declares_index_base(tmp_path):
    X = np.array([[0, 4.0, 0], [0, 0, 5]])
    dump_svmlight_file(X, [0, 1], str(tmp_path / "data"), comment="digits")
    assert read(tmp_path / "data").X.toarray().tolist() == X.tolist()
