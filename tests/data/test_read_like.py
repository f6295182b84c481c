import json

import numpy as np
import pandas as pd
import pytest

from svmqp.data import Layout, read, read_like
from svmqp.utils.errors import InputError

TRAINING = "id,kind,a,b\n1,cat,0,10\n2,dog,2,30\n3,fox,0,10\n4,cat,2,30\n"


@pytest.fixture
def layout(write_file):
    return read(write_file(TRAINING, "train.csv"), drop="id", label="kind").layout


@pytest.mark.parametrize(
    ("text", "options", "labels"),
    [
        ("id,kind,a,b\n9,dog,5,6\n", {}, ["dog"]),
        ("B,extra,KIND,a\n6,x,DOG,5\n", {}, ["dog"]),
        ("b,a\n6,5\n", {}, None),
        ("a,b,kind\n5,6,?\n", {}, None),
        ("a,b,truth\n5,6,dog\n", {"label": "truth"}, ["dog"]),
        ("9,dog,5,6\n", {}, ["dog"]),
        ("5,6\n", {}, None),
        ("9,5,6\n", {"drop": 1}, None),
        ("dog,5,6\n", {"label": 1}, ["dog"]),
    ],
)
def test_columns_are_matched_by_name_or_position(write_file, layout, text, options, labels):
    data = read_like(write_file(text), layout, **options)
    assert data.X.tolist() == [[5, 6]]
    assert (None if data.y is None else data.y.tolist()) == labels


@pytest.mark.parametrize(
    ("text", "message"),
    [("a,c\n5,6\n", "lacks columns.*'b'"), ("9,5,6\n", "takes 2 features.*--drop"), ("a,b,b\n1,2,3\n", "several")],
)
def test_columns_are_never_guessed(write_file, layout, text, message):
    with pytest.raises(InputError, match=message):
        read_like(write_file(text), layout)


def test_layout_needs_only_a_feature_count(write_file):
    data = read_like(write_file("5,6,1\n7,8,0\n"), Layout(2))
    assert (data.X.tolist(), data.y.tolist()) == ([[5, 6], [7, 8]], [1, 0])


def test_layout_round_trips_through_json(write_file):
    trained = read(write_file(TRAINING), drop="id", label="kind", standardize=True, classes="Cat").layout
    restored = Layout.from_dict(json.loads(json.dumps(trained.to_dict())))
    assert restored == trained
    data = read_like(write_file("a,b,kind\n3,0,CAT\n1,20,owl\n"), restored)
    assert (data.X.tolist(), data.y.tolist()) == ([[2, -2], [0, 0]], ["cat", "(not cat)"])


def test_incomplete_layout_is_rejected():
    with pytest.raises(InputError, match="damaged"):
        Layout.from_dict({"feature_names": ["a"]})


def test_class_named_like_a_total_is_still_a_class(write_file):
    trained = read(write_file("1,average\n2,average\n3,good\n")).layout
    assert read_like(write_file("1,good\n2,average\n"), trained).y.tolist() == ["good", "average"]


@pytest.mark.parametrize(
    ("source", "options"),
    [("iris", {"classes": "0,2"}), ("wine", {"classes": 1, "drop": "ash"}), ("gaussians", {"features": 3})],
)
def test_training_rows_can_be_read_again(source, options):
    trained = read(source, rows=40, seed=5, standardize=True, **options)
    again = read_like(source, trained.layout, training_rows=True)
    np.testing.assert_array_equal(again.X, trained.X)
    np.testing.assert_array_equal(again.y, trained.y)


def test_prediction_keeps_every_row():
    assert len(read_like("iris", read("iris", classes="0,2", rows=40).layout).y) == 150


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("note,a,truth\nx,5,Dog\ny,6,cat\n", ["dog", "cat"]),
        ("note,a\nx,5\ndog,6\n", None),
        ("guess,a,truth\ncat,5,dog\ncat,6,cat\n", None),
    ],
)
def test_label_of_unknown_name_is_the_only_column_of_the_models_classes(write_file, text, labels):
    y = read_like(write_file(text), Layout(1, ("a",), labels=("cat", "dog"))).y
    assert (y if y is None else y.tolist()) == labels


def test_layout_of_the_first_format_has_the_defaults():
    stored = {"features": 1, "feature_names": ["a"], "labels": [0, 1], "scaling": {"mean": [1], "scale": [2]}}
    layout = Layout.from_dict(stored)
    assert (layout.task, layout.column_count, layout.column_names, layout.precomputed) == (
        "classification",
        1,
        ("a",),
        False,
    )


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"task": "ranking"},
        {"text_columns": [{"position": 1, "name": "a", "values": ["u", "v"]}]},
        {"kernel_columns": [0, 5], "kernel_width": 3},
    ],
)
def test_inconsistent_layout_is_rejected(invalid_fields):
    with pytest.raises(InputError, match="damaged"):
        Layout.from_dict({"features": 2} | invalid_fields)


@pytest.mark.parametrize(
    ("text", "options", "labels"),
    [
        ("p,q,r,label\n2,0,0,1\n-2,3,0,-1\n", {"label": "label"}, [1, -1]),
        ("2,0,0,1\n-2,3,0,-1\n", {}, [1, -1]),
        ("1,2,0,0\n-1,-2,3,0\n", {}, [1, -1]),
        ("2,0,0\n-2,3,0\n", {}, None),
        ("2,0,0\n-2,3,0\n", {"label": "none"}, None),
    ],
)
def test_table_may_be_wider_than_a_libsvm_models_vectors(write_file, text, options, labels):
    data = read_like(write_file(text), Layout(1, index_base=1, labels=(1, -1), open_ended=True), **options)
    assert (data.X.tolist(), data.y if labels is None else data.y.tolist()) == ([[2, 0, 0], [-2, 3, 0]], labels)


def test_wider_table_with_ambiguous_last_column_is_an_error(write_file):
    with pytest.raises(InputError, match="--label none"):
        read_like(write_file("2,0,7\n-2,3,1\n"), Layout(1, index_base=1, labels=(1, -1), open_ended=True))


def test_row_indices_and_ids_join_to_the_source_rows(save_frame, suffix):
    frame = pd.DataFrame({"key": [None, "a", "b", None, "c"], "x": [None, 1.5, None, None, 4.5]})
    data = read_like(save_frame(frame, suffix), Layout(1, ("x",)), id_column="key", drop_missing=True, header=True)
    assert (data.row_indices.tolist(), data.ids.tolist(), data.X.tolist()) == ([1, 4], ["a", "c"], [[1.5], [4.5]])


def test_row_indices_skip_incomplete_svmlight_rows(write_file):
    data = read_like(write_file("1 1:2\n1 1:?\n\n1 1:3\n", "test.svm"), Layout(1, index_base=1), drop_missing=True)
    assert data.row_indices.tolist() == [0, 2]
