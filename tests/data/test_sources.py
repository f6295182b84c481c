import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn import datasets
from sklearn.utils import Bunch

from svmqp.data import is_file_source, load, read
from svmqp.utils.errors import InputError

GENERATED = ["separable", "overlap", "moons", "circles", "gaussians"]


def test_bundled_sets_match_sklearn():
    X, y = load("WDBC")
    expected = datasets.load_breast_cancer()
    np.testing.assert_array_equal(X, expected.data)
    np.testing.assert_array_equal(y, expected.target)
    assert [load(name)[0].shape for name in ("digits", "wine", "iris")] == [(1797, 64), (178, 13), (150, 4)]


@pytest.mark.parametrize("name", GENERATED)
def test_generated_sets_follow_their_seed_and_size(name):
    X, y = load(name, rows=50, seed=1)
    assert len(X) == 50
    assert np.unique(y, return_counts=True)[1].tolist() == [25, 25]
    assert np.array_equal(X, load(name, rows=50, seed=1)[0])
    assert not np.array_equal(X, load(name, rows=50, seed=2)[0])


def test_separable_has_a_margin():
    X, y = load("separable", rows=5000)
    assert (y * X.sum(axis=1) / np.sqrt(2)).min() >= 0.5


@pytest.mark.parametrize("features", [1, 30])
def test_gaussians_overlap_equally_in_any_dimension(features):
    X, y = load("gaussians", rows=20_000, features=features)
    assert np.mean(np.sign(X.sum(axis=1)) != y) == pytest.approx(0.1056, abs=0.01)


def test_gaussians_are_made_and_scaled_without_a_copy():
    tracemalloc.start()
    X, _ = load("gaussians", rows=100_000, features=50, standardize=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.25 * X.nbytes


def test_many_classes_are_kept_until_two_are_required():
    data = read("iris")
    assert data.summary() == "iris: 150 rows, 4 features; label 'target': 0 (50), 1 (50), 2 (50)"
    with pytest.raises(InputError, match=r"3 classes, 0 \(50\), 1 \(50\), 2 \(50\).*--classes 0,1"):
        data.require_two_classes()


@pytest.mark.parametrize("chosen", ["A", "zebra", "-1", "$5", "!", "猫", "a,b"])
def test_chosen_class_sorts_last(write_file, chosen):
    data = read(write_file(f"1;{chosen}\n2;m\n3;n\n4;{chosen}\n5;m\n6;n\n"), classes=chosen)
    data.require_two_classes()
    assert np.unique(data.y)[-1] == chosen
    assert (data.y == chosen).tolist() == [True, False, False, True, False, False]


@pytest.mark.parametrize("pair", ["2, 1", (1, 2), ["1.0", "+2"], np.array([1, 2])])
def test_pair_keeps_its_rows_and_labels(pair):
    X, y = load("iris", classes=pair)
    np.testing.assert_array_equal(X, load("iris")[0][50:])
    assert y.tolist() == [1] * 50 + [2] * 50


def test_sample_keeps_rows_whole_and_in_order(write_file):
    path = write_file("".join(f"{row},{row % 2}\n" for row in range(100)))
    X, y = load(path, rows=30, seed=3)
    assert len(y) == 30
    assert (np.diff(X[:, 0]) > 0).all()
    assert (X[:, 0] % 2 == y).all()
    assert not np.array_equal(X, load(path, rows=30, seed=4)[0])
    assert "fewer rows than the 500 asked for" in read(path, rows=500).summary()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("wdcb", {}, "no file 'wdcb'.*wdbc, digits"),
        (".", {}, "directory"),
        (np.eye(2), {}, "bundled name or a path"),
        ("iris", {"classes": "7"}, "no class '7'; its classes are 0, 1, 2"),
        ("iris", {"classes": "0,1,2"}, "one class or two"),
        ("iris", {"classes": "1,1"}, "two different"),
        ("moons", {"features": 5}, "sizes only gaussians"),
        ("moons", {"rows": 0}, "--rows must be"),
        ("moons", {"seed": -1}, "--seed must be"),
    ],
)
def test_invalid_argument_is_rejected(source, options, message):
    with pytest.raises(InputError, match=message):
        read(source, **options)


def test_is_file_source_distinguishes_paths_from_names():
    assert [is_file_source(name) for name in ("wine", "openml:61", "./wine", "wine.csv")] == [False, False, True, True]


def test_openml_frames_are_read_as_tables(monkeypatch):
    frame = pd.DataFrame({"y": pd.Categorical(["1", "2"]), "a": [0.5, 2], "colour": pd.Categorical(["red", "blue"])})
    requests = []

    def fetch_openml(name=None, data_id=None):
        requests.append((name, data_id))
        return Bunch(frame=frame, data=frame[["a", "colour"]], target_names=["y"])

    monkeypatch.setattr(datasets, "fetch_openml", fetch_openml)
    X, y = load("openml:Pets", drop="colour")
    assert (X.tolist(), y.tolist()) == ([[0.5], [2]], [1, 2])
    assert load("openml:61")[0].tolist() == [[0.5, 0, 1], [2, 1, 0]]
    assert requests == [("Pets", None), (None, 61)]


def test_sparse_openml_sets_stay_sparse(monkeypatch):
    bunch = Bunch(data=sp.csr_matrix(np.eye(2)), target=np.array(["-1", "1"], dtype=object), target_names=["class"])
    monkeypatch.setattr(datasets, "fetch_openml", lambda name: bunch)
    X, y = load("openml:text")
    assert (X.toarray().tolist(), y.tolist()) == ([[1, 0], [0, 1]], [-1, 1])


def test_openml_network_error_is_an_input_error(monkeypatch):
    def fetch_openml(name):
        raise OSError("no route to host")

    monkeypatch.setattr(datasets, "fetch_openml", fetch_openml)
    with pytest.raises(InputError, match=r"openml:iris could not be fetched \(no route to host\)"):
        read("openml:iris")


def test_small_text_files_import_nothing_slow(write_file):
    script = "import sys, svmqp.data; [svmqp.data.read(path) for path in sys.argv[1:]]; print(*sys.modules)"
    paths = [write_file('Title\na,n,y\n1,"u\nv",0,\n\n2,w, 1\n'), write_file("0 1:1\n1 1:2\n", "data.svm")]
    modules = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True, check=True).stdout
    assert not {"sklearn", "pandas", "openpyxl", "numba", "matplotlib"} & set(modules.split())


def test_layout_can_be_imported_without_any_parser():
    script = "import sys, svmqp.data.dataset; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"sklearn", "pandas", "pyarrow", "openpyxl", "arff"} & set(modules.split())
