import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes

from svmqp.data import load, read, read_like
from svmqp.utils.errors import InputError


@pytest.mark.parametrize("values", [[True, False], ["Male", "Female"], ["n", "s", "e", "w"]])
def test_two_columns_that_could_be_the_label_are_both_named(make_table, save_frame, suffix, values):
    frame = make_table(member=values)
    with pytest.raises(InputError, match=r"could be 'member' or 'bought'.*--label"):
        read(save_frame(frame, suffix))
    assert load(save_frame(frame, suffix), label="bought")[1].tolist() == frame.bought.tolist()
    assert load(save_frame(frame, suffix), label="member")[1].tolist() == frame.member.astype(str).tolist()


ROWS = np.arange(60)
COLUMNS = {
    "id": ROWS**2,
    "size": np.sqrt(ROWS),
    "price": np.log1p(ROWS),
    "sex": np.where(ROWS % 2, "m", "f"),
    "kind": np.where(ROWS % 3, "cat", "dog"),
    "alive": ROWS % 2,
    "children": ROWS % 5,
    "rings": np.minimum(ROWS, 25),
    "site": ["Leeds"] * 60,
    "zero": 0 * ROWS,
    **dict.fromkeys(("diagnosis", "HeartDisease", "f1", "f2", "f3"), ROWS % 2),
    "x": np.sin(ROWS),
    "y": np.cos(ROWS),
    **dict.fromkeys(("label", "class"), ROWS // 30),
}


@pytest.fixture
def write_columns(save_frame):
    return lambda names: save_frame(pd.DataFrame({name: COLUMNS[name] for name in names.split()}))


@pytest.mark.parametrize(
    ("names", "task", "label"),
    [
        ("size alive", None, "alive"),
        ("alive size kind", None, "kind"),
        ("size site alive", None, "alive"),
        ("size price", None, "price"),
        ("kind size x", None, "kind"),
        ("id kind size x", "classification", "kind"),
        ("kind x y", None, "kind"),
        ("sex size class", None, "class"),
        ("size label price", None, "label"),
        ("class size zero", None, "class"),
        ("kind size price", "regression", "price"),
        ("size price id", "regression", "price"),
        ("f1 f2 f3", None, "f3"),
        ("sex size children", "regression", "children"),
        ("x y", "regression", "y"),
        ("x y", "novelty", None),
        ("size alive price", "novelty", None),
        ("size price class", "novelty", "class"),
        ("label size price", "novelty", "label"),
    ],
)
def test_unambiguous_label_is_detected(write_columns, names, task, label):
    assert read(write_columns(names), task=task).label_name == label


@pytest.mark.parametrize(
    ("names", "task", "message"),
    [
        ("sex size kind", None, "'sex' or 'kind'"),
        ("sex size rings", "classification", "'sex' or 'rings'"),
        ("sex size price", "classification", "'sex' or 'price'.*--kind svr"),
        ("id sex size x", None, "'sex' or 'x'"),
        ("kind size price", None, "'kind' or 'price'"),
        ("class size price", "classification", "'class' or 'price'"),
        ("size sex price", "classification", "'sex' or 'price'.*--kind svr"),
        ("alive size sex", None, "'alive' or 'sex'"),
        ("alive size children", None, "'alive' or 'children'"),
        ("children size price", None, "'children' or 'price'"),
        ("diagnosis size alive", None, "'diagnosis' or 'alive'"),
        ("id HeartDisease size alive", None, "'HeartDisease' or 'alive'"),
        ("size diagnosis alive", None, "'diagnosis' or 'alive'"),
        ("alive f1 f2 f3", None, "'alive' or 'f3'"),
        ("size f1 f2 f3", "regression", "'size' or 'f3'"),
        ("price size children", "regression", "'price' or 'children'"),
        ("label size alive", None, "'label' or 'alive'"),
        ("size class price", None, "'class' or 'price'"),
        ("size price", "classification", "continuous; use --kind svr"),
        ("y x", "regression", "'y' or 'x'"),
        ("size price kind", "regression", "holds text.*--label price"),
        ("size price alive", "novelty", "'alive' could be a label or a feature.*--label none"),
        ("size kind price", "novelty", "'kind' could be a label or a feature"),
        ("size price zero", "novelty", "'zero' could be a label or a feature"),
    ],
)
def test_ambiguous_label_is_an_error(write_columns, names, task, message):
    with pytest.raises(InputError, match=message):
        read(write_columns(names), task=task)


def test_novelty_uses_every_column_or_excludes_the_label(write_columns, write_file):
    path = write_columns("size price alive")
    everything = read(path, task="novelty", label="none")
    excluded = read(path, task="novelty", label="alive")
    assert (everything.X.shape, everything.y, excluded.X.shape) == ((60, 3), None, (60, 2))
    assert "label 'alive' (not learnt)" in excluded.summary()
    assert read_like(write_file("1,2,0\n"), everything.layout).X.tolist() == [[1, 2, 0]]
    assert read_like(write_file("1,2,0\n"), excluded.layout).X.tolist() == [[1, 2]]
    with pytest.raises(InputError, match="has no labels"):
        read(path, label="none")


def test_novelty_learns_the_rows_of_the_chosen_class():
    data = read("iris", task="novelty", classes=1)
    np.testing.assert_array_equal(data.X, load("iris")[0][50:100])
    assert len(read_like("iris", data.layout).y) == 150
    assert len(read_like("iris", data.layout, training_rows=True).y) == 50


def test_targets_are_floats_and_never_classes(write_columns, write_file):
    data = read(write_columns("size children"), task="regression")
    assert (data.y.dtype, data.layout.labels) == (np.float64, ())
    assert data.summary().endswith("target 'children': from 0 to 4, with mean 2")
    assert read_like(write_file("size,children\n1,2.5\n"), data.layout).y.tolist() == [2.5]
    with pytest.raises(InputError, match="no classes"):
        read("sinc", task="regression", classes=1)


@pytest.mark.parametrize(("cell", "message"), [("NA", "missing"), ("high", "is text"), ("inf", "finite")])
def test_bad_target_is_named(write_file, cell, message):
    with pytest.raises(InputError, match=f"line 3, column 2.*{message}"):
        read(write_file(f"a,b\n1,0.5\n2,{cell}\n3,0.7\n4,0.8\n"), task="regression")


def test_bundled_regression_sets_have_expected_values():
    for actual, reference in zip(load("progression"), load_diabetes(return_X_y=True, scaled=False), strict=True):
        np.testing.assert_array_equal(actual, reference)
    X, y = load("sinc", rows=5000)
    assert np.std(y - np.sinc(X[:, 0])) == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize("name", ["progression", "sinc"])
def test_regression_set_under_classification_suggests_svr(name):
    assert read(name).task == "regression"
    with pytest.raises(InputError, match="--kind svr"):
        read(name, task="classification")
