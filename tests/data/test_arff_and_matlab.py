import gzip

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.io import savemat

from svmqp.data import read, read_like
from svmqp.utils.arrays import to_dense
from svmqp.utils.errors import InputError

ARFF = """% Pets
@RELATION pets
@ATTRIBUTE\t'tail length'\tREAL
@attribute legs integer [0, 4]
@attribute seen date "yyyy-MM-dd"
@attribute class {cat, 'big dog'}

@DATA
0.5, 2.5, 2020-01-01, cat
% a remark
{1 4, 2 2020-01-02, 3 'big dog'}
{0 7, 2 2020-01-03}
"""


@pytest.mark.parametrize("name", ["pets.arff", "pets.ARFF.gz"])
def test_arff_reads_dense_and_sparse_rows(write_file, name):
    data = read(write_file(gzip.compress(ARFF.encode()) if name.endswith("gz") else ARFF, name), drop="seen")
    assert (data.X.tolist(), data.y.tolist()) == ([[0.5, 2.5], [0, 4], [7, 0]], ["cat", "big dog", "cat"])
    assert data.feature_names == ("tail length", "legs")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.5,", "?,", r"line 9, column 1 \('tail length'\).*missing"),
        ("0.5,", "long,", "line 9.*text for a numeric attribute"),
        ("0.5,", "5,1,", "line 9.*one value for each attribute"),
        ("01, cat", "01, cow", "line 9.*does not list"),
        ("REAL", "relational", "line 3.*must be numeric"),
        ("01, cat", "01, cat, {2}", "line 9.*instance weight '2'"),
        ("{0 7,", "{9 7,", "line 12.*index '9'"),
        ("@DATA", "", "expected @relation"),
    ],
)
def test_arff_error_gives_the_line(write_file, old, new, message):
    with pytest.raises(InputError, match=message):
        read(write_file(ARFF.replace(old, new), "pets.arff"), drop="seen")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (", ", " "),
        (", ", "\t"),
        ("01, cat", "01, cat,"),
        ("01, cat", "01, cat % a comment"),
        ("01, cat", '01, "cat", {1}'),
        ("class {", "class{"),
        ("@DATA", "  @data % rows"),
    ],
)
def test_arff_accepts_weka_syntax(write_file, old, new):
    data = read(write_file(ARFF.replace(old, new), "pets.arff"), drop="seen")
    assert (data.X.tolist(), data.y.tolist()) == ([[0.5, 2.5], [0, 4], [7, 0]], ["cat", "big dog", "cat"])


X = np.array([[0.5, 2], [0, 4], [7, 0]])
Y = np.array([1, 0, 1])


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        ({"X": X, "y": Y[:, None], "Xval": X[:2], "yval": Y[:2]}, {}),
        ({"fea": sp.csc_array(X), "gnd": Y, "C": 1.0}, {}),
        ({"X": X.T, "y": Y}, {}),
        ({"data": np.column_stack([X, Y])}, {}),
        ({"A": -X, "a": 1 - Y, "B": X, "b": Y}, {"variables": "B, b"}),
        ({"s": {"X": X, "y": Y, "name": "trial"}}, {}),
        ({"s": {"train": {"X": X, "y": Y}, "test": {"X": -X, "y": Y}}}, {"variables": "s.train.X,s.train.y"}),
        ({"s": np.array(list(zip(X, Y, strict=True)), [("features", object), ("label", object)])}, {}),
        ({"X": X.astype(object), "y": Y}, {}),
    ],
    ids=["X and y", "sparse", "transposed", "one matrix", "named", "struct", "nested", "struct array", "cell array"],
)
def test_matlab_variants_give_the_same_data(tmp_path, arrays, options):
    savemat(tmp_path / "data.mat", arrays)
    data = read(tmp_path / "data.mat", **options)
    assert (to_dense(data.X).tolist(), data.y.tolist()) == (X.tolist(), Y.tolist())


def test_matlab_reads_cell_labels_and_unlabelled_data(tmp_path):
    savemat(tmp_path / "data.mat", {"meas": X, "species": np.array(["cat", "goat", "cat"], object)[:, None]})
    savemat(tmp_path / "new.mat", {"Xtest": X[:1]})
    data = read(tmp_path / "data.mat")
    new = read_like(tmp_path / "new.mat", data.layout)
    assert (data.y.tolist(), new.X.tolist(), new.y) == (["cat", "goat", "cat"], [[0.5, 2]], None)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"A": X, "a": Y, "b": Y}, {}, "holds A, a, b.*--variables"),
        ({"X": X, "y": Y}, {"variables": "X,z"}, "holds X, y; --variables"),
        ({"a": {"X": X, "y": Y}, "b": {"X": X, "y": Y}}, {}, "holds a.X, a.y, b.X, b.y.*struct.*--variables"),
        ({"X": np.array([[1.0, "a"], [2, [3, 4]], [5, 6]], object), "y": Y}, {}, "not a cell array"),
        ({"X": sp.csc_array(X * [1, np.nan]), "y": Y}, {}, "row 1.*missing"),
    ],
)
def test_matlab_error_names_the_cause(tmp_path, arrays, options, message):
    savemat(tmp_path / "data.mat", arrays)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "data.mat", **options)


@pytest.mark.parametrize("content", [b"MATLAB 7.3".ljust(124) + b"\0\2IM" + bytes(99), b"# Created by Octave\n" * 20])
def test_matlab_rejects_unsupported_versions(write_file, content):
    with pytest.raises(InputError, match="-v7"):
        read(write_file(content, "data.mat"))
