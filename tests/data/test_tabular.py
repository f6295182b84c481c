import csv
import json

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.svm import SVC

import svmqp
from svmqp.data import Layout, load, read, read_like
from svmqp.utils.errors import InputError

ORDER = ["region", "age", "member", "size", "income", "bought"]


@pytest.fixture
def frame(make_table):
    return make_table(region=["north", "south, far", "Öst"], member=[True, False], size=["S", "M"])[ORDER]


def encode_with_pandas(frame, names):
    return pd.get_dummies(frame, prefix_sep="=")[list(names)].to_numpy(float)


def test_one_table_gives_one_result_in_every_format(frame, save_frame, suffix):
    data = read(save_frame(frame, suffix), label="bought")
    regions = ("region=north", "region=south, far", "region=Öst")
    assert data.feature_names == (*regions, "age", "member", "size=M", "size=S", "income")
    np.testing.assert_array_equal(data.X, encode_with_pandas(frame, data.feature_names))
    assert (data.y.tolist(), data.y.dtype) == (frame.bought.tolist(), np.int64)
    assert data.notes == ("one-hot encoded columns region (north, 'south, far', Öst), size (M, S)",)


def test_new_data_is_encoded_as_the_training_data_was(frame, save_frame, write_file):
    data = read(save_frame(frame), label="bought")
    layout = Layout.from_dict(json.loads(json.dumps(data.layout.to_dict())))
    assert layout == data.layout
    one = frame[:1]
    expected = data.X[:1]
    np.testing.assert_array_equal(read_like(save_frame(one[ORDER[::-1]]), layout).X, expected)
    np.testing.assert_array_equal(read_like(write_file(frame.to_csv(index=False, header=False)), layout).X, data.X)
    for rows in (one[ORDER[::-1]], one[ORDER[:-1]].to_numpy().tolist(), expected):
        np.testing.assert_array_equal(layout.encode(rows), expected)


def test_unseen_value_is_named(frame, save_frame):
    layout = read(save_frame(frame), label="bought").layout
    new = frame[:3].assign(size=["S", "M", "XL"])
    with pytest.raises(InputError, match=r"line 4, column 4 \('size'\).*never had the value 'XL', only M, S"):
        read_like(save_frame(new), layout)
    with pytest.raises(InputError, match=r"row 3, column 'size'.*never had the value 'XL'"):
        layout.encode(new)
    with pytest.raises(InputError, match=r"row 2, column 'size'.*missing"):
        layout.encode(new.assign(size=["S", None, "M"]))
    with pytest.raises(InputError, match=r"lacks columns.*'size'"):
        layout.encode(new.drop(columns="size"))


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
def test_table_of_only_text_is_one_hot_encoded(make_table, write_file, header, separator):
    frame = make_table(cap=["x", "b", "f"], smell=["foul", "sweet"], edible=["e", "p"])[["edible", "cap", "smell"]]
    data = read(write_file(frame.to_csv(index=False, header=header, sep=separator)), label=1)
    np.testing.assert_array_equal(data.X, pd.get_dummies(frame[["cap", "smell"]]).to_numpy(float))
    assert data.y.tolist() == frame.edible.tolist()


def test_categories_may_be_numbers_and_words(make_table, save_frame, suffix):
    frame = make_table(doors=["2", "3", "4", "5more"])
    data = read(save_frame(frame, suffix), label="bought")
    assert data.feature_names[2:] == ("doors=2", "doors=3", "doors=4", "doors=5more")
    np.testing.assert_array_equal(data.X, encode_with_pandas(frame, data.feature_names))
    np.testing.assert_array_equal(
        read_like(save_frame(frame[frame.doors == "3"], suffix), data.layout).X[0, 2:], [0, 1, 0, 0]
    )


def test_names_are_not_categories(make_table, save_frame):
    with pytest.raises(InputError, match=r"40 different values.*--drop 'name'"):
        read(save_frame(make_table().assign(name=[f"customer {row}" for row in range(40)])), label="bought")


def test_rows_with_missing_values_are_dropped_and_counted(frame, save_frame, suffix):
    frame = frame.astype({"bought": float, "member": object}).assign(unused=np.nan)
    for row, column in enumerate(["income", "region", "bought", "member"]):
        frame.loc[2 * row, column] = None
    path = save_frame(frame, suffix)
    options = {"label": "bought", "drop": "unused"}
    with pytest.raises(InputError, match=r"missing.*--drop-missing"):
        read(path, **options)
    data = read(path, drop_missing=True, **options)
    complete = frame.drop(columns="unused").dropna().infer_objects()
    np.testing.assert_array_equal(data.X, encode_with_pandas(complete, data.feature_names))
    assert data.y.tolist() == complete.bought.tolist()
    assert "left out 4 rows with missing values" in data.summary()
    np.testing.assert_array_equal(read_like(path, data.layout, training_rows=True).X, data.X)
    with pytest.raises(InputError, match="missing"):  # or predictions would not line up with the file's rows
        read_like(path, data.layout)


def test_svmlight_rows_with_missing_values_are_dropped(write_file):
    data = read(write_file("1 1:2\n-1 1:nan\n? 1:3\n-1 1:? 2:1\n-1 2:4\n", "data.svm"), drop_missing=True)
    assert (data.X.toarray().tolist(), data.notes) == ([[2, 0], [0, 4]], ("left out 3 rows with missing values",))


def test_error_below_dropped_row_has_correct_line_number(write_file):
    with pytest.raises(InputError, match=r"line 4.*text among numbers"):
        read(write_file("1,2,a\n?,3,b\n4,5,a\nx,6,b\n7,8,b\n"), drop_missing=True)


@pytest.mark.parametrize("name", ["Unnamed: 0", "Unnamed: 0.1", "X", "X.1", "...1", "index", "level_0", "rownames"])
def test_old_row_numbers_are_dropped(make_table, save_frame, suffix, name):
    frame = make_table()
    data = read(save_frame(frame.sample(frac=1, random_state=0).reset_index(names=name), suffix))
    assert data.feature_names == ("age", "income")
    assert f"left out old row numbers in column {name}" in data.summary()


@pytest.mark.parametrize(
    "format_frame",
    [
        lambda frame: frame.to_csv(),
        lambda frame: frame.set_axis([*range(20), *range(20)]).to_csv(),
        lambda frame: frame.set_axis([f"Mazda RX{row}" for row in range(40)]).to_csv(),
        lambda frame: frame.set_axis(range(1, 41)).to_csv(sep=" ", index_label=False),
        lambda frame: frame.set_axis(map(str, range(1, 41))).to_csv(
            sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC
        ),
        lambda frame: frame.set_axis(range(3), axis=1).to_csv(),
        lambda frame: frame.assign(**{"Unnamed: 3": None}).to_csv(),
    ],
    ids=["pandas", "joined", "R's names", "write.table", "with quotes", "numbered columns", "empty column"],
)
def test_index_without_a_name_is_dropped(make_table, write_file, format_frame):
    frame = make_table()
    path = write_file(format_frame(make_table()))
    data = read(path)
    assert (data.X.tolist(), data.y.tolist()) == (frame.iloc[:, :2].to_numpy().tolist(), frame.bought.tolist())
    assert "old row numbers" in data.summary()
    np.testing.assert_array_equal(read_like(path, Layout(2, labels=(0, 1))).X, data.X)


@pytest.mark.parametrize("columns", [{"X": range(40), "Y": range(40)}, {"index": np.arange(40) % 7}])
def test_feature_named_like_an_index_is_kept(make_table, save_frame, columns):
    frame = pd.DataFrame(columns).join(make_table())
    np.testing.assert_array_equal(load(save_frame(frame))[0], frame.iloc[:, :-1])


def test_saved_model_encodes_and_scales_a_data_frame(frame, save_frame, tmp_path):
    data = read(save_frame(frame), label="bought", scale_to=(-1, 1))
    svmqp.save_model(svmqp.SVC(tol=1e-9).fit(data.X, data.y), tmp_path / "shop.model", data)
    reference = make_pipeline(MinMaxScaler((-1, 1)), SVC(tol=1e-9)).fit(
        encode_with_pandas(frame, data.feature_names), frame.bought
    )
    np.testing.assert_allclose(
        svmqp.load_model(tmp_path / "shop.model").decision_function(frame[ORDER[::-1]]),
        reference.decision_function(encode_with_pandas(frame, data.feature_names)),
        atol=1e-4,
    )


SHUFFLED = np.random.default_rng(0).permutation(40)


@pytest.mark.parametrize("name", ["id", "ID", "patient_id", "PassengerId", "Sample ID", "uuid"])
@pytest.mark.parametrize("values", [1000 + 7 * SHUFFLED, [f"P{row}" for row in SHUFFLED]], ids=["integers", "text"])
def test_named_id_is_dropped(make_table, save_frame, name, values):
    data = read(save_frame(pd.DataFrame({name: values}).join(make_table())))
    assert (data.feature_names, data.notes) == (("age", "income"), (f"left out ids in column {name}",))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Nr", 7 * SHUFFLED),
        ("customerid", 7 * SHUFFLED),
        ("store_id", SHUFFLED % 8),
        ("a", SHUFFLED),
        ("a", range(0, 80, 2)),
    ],
)
def test_possible_id_requires_drop_or_keep(make_table, save_frame, name, values):
    path = save_frame(pd.DataFrame({name: values}).join(make_table()))
    with pytest.raises(InputError, match=f"looks like an id.*--drop '{name}'.*--keep '{name}'"):
        read(path)
    assert read(path, drop=name).feature_names == ("age", "income")
    assert read(path, keep=name).feature_names == (name, "age", "income")


def test_id_with_missing_value_is_dropped(make_table, save_frame):
    frame = pd.DataFrame({"id": [None, *range(39)]}).join(make_table())
    assert read(save_frame(frame)).X.shape == (40, 2)


def test_long_numbers_in_first_unnamed_column_are_a_possible_id(make_table, write_file):
    frame = pd.DataFrame({"code": 842302 + 91 * SHUFFLED}).join(make_table())
    with pytest.raises(InputError, match=r"column 1: .*looks like an id"):
        read(write_file(frame.to_csv(header=False, index=False)))


@pytest.mark.parametrize(
    ("name", "values"), [("acid", SHUFFLED / 7), ("Id", SHUFFLED / 7), ("salary", 99991 * SHUFFLED)]
)
def test_measurement_is_not_an_id(make_table, save_frame, name, values):
    assert read(save_frame(pd.DataFrame({name: values}).join(make_table()))).feature_names[0] == name
