import numpy as np
import pandas as pd
import pytest

from svmqp.data import load, read, read_like
from svmqp.utils.errors import InputError


@pytest.fixture
def write_labels(write_file):
    return lambda labels: write_file("y;a\n" + "".join(f"{label};{row}.5\n" for row, label in enumerate(labels)))


@pytest.mark.parametrize(
    "pair",
    [
        (2**53, 2**53 + 1),
        (10**30, 10**30 + 1),
        ("0.1", "0.10000000000000000001"),
        ("01", "1"),
        ("1.1", "1.10"),
        ("A", "a"),
        ("AABB", "AaBb"),
        ("x2", "x²"),
        ("Masse", "Maße"),
        ("A+", "A-"),
        ("C", "C++"),
    ],
    ids=str,
)
def test_distinct_labels_never_merge(write_labels, pair):
    data = read(write_labels(pair * 10), label="y")
    assert list(map(str, data.y)) == list(map(str, pair * 10))
    assert list(map(str, read_like(write_labels(pair[::-1]), data.layout).y)) == list(map(str, pair[::-1]))
    assert load(write_labels(pair * 10), label="y", classes=pair[1])[1].tolist()[:2] == [
        f"(not {pair[1]})",
        str(pair[1]),
    ]


def test_long_integer_labels_stay_distinct_in_svmlight_and_parquet(save_frame, write_file):
    labels = [2**53, 2**53 + 1] * 2
    frame = pd.DataFrame({"a": [0.5, 1, 2, 3], "y": pd.array(labels, "Int64")})
    assert load(write_file("".join(f"{label} 1:1\n" for label in labels), "a.svm"))[1].tolist() == labels
    frame.loc[4] = [4, None]
    assert load(save_frame(frame, "parquet"), drop_missing=True)[1].tolist() == labels
    with pytest.raises(InputError, match="more digits"):
        load(save_frame(pd.DataFrame({"a": [0.5, 1, 2, 3], "y": np.array(labels, float)}), "parquet"))


@pytest.mark.parametrize("misspelling", ["malignant.", "malignnat", "malig nant", "MaliGnant"])
def test_rare_misspelling_is_rejected_unless_labels_are_exact(write_labels, misspelling):
    path = write_labels(["benign", "malignant"] * 20 + [misspelling])
    with pytest.raises(InputError, match=f"line 42.*'{misspelling}'.*typo for 'malignant'.*--exact-labels"):
        read(path)
    assert set(load(path, exact_labels=True)[1]) == {"benign", "malignant", misspelling}


def test_full_stop_is_a_typo_however_often_it_occurs(write_labels):
    with pytest.raises(InputError, match="typo"):
        read(write_labels([">50K", "<=50K", ">50K.", "<=50K."] * 5))


def test_code_in_another_case_is_a_typo_if_rare_and_is_noted_otherwise(write_labels):
    with pytest.raises(InputError, match=r"'m'.*typo for 'M'"):
        read(write_labels(["M", "B"] * 20 + ["m"]))
    assert "kept as different classes: 'm' and 'M'" in read(write_labels(["M", "B", "m"] * 5)).summary()


def test_word_in_another_case_is_the_same_class_unless_labels_are_exact(write_labels):
    path = write_labels(["polish", "no", "Polish ", "NO", "polish", "no"])
    assert set(load(path)[1]) == {"polish", "no"}
    assert set(load(path, exact_labels=True, label="y")[1]) == {"polish", "no", "Polish", "NO"}


@pytest.mark.parametrize(
    ("common", "rare"), [("type 1", "type 2"), ("grade A", "grade B"), ("male", "female"), ("normal", "abnormal")]
)
def test_rare_class_is_not_a_typo(write_labels, common, rare):
    assert set(load(write_labels([common] * 30 + [rare]))[1]) == {common, rare}


def test_many_classes_are_read(write_labels):
    assert len(read(write_labels(list(range(150)) * 3), label="y", task="classification").layout.labels) == 150


@pytest.mark.parametrize(("word", "variant"), [("ja", "Ja "), ("sí", "SÍ"), ("да", "Да"), ("ok", "OK")])
def test_two_letter_word_is_case_insensitive(write_labels, word, variant):
    assert set(load(write_labels(["no", word] * 20 + [variant] * 3))[1]) == {"no", word}


def test_genotypes_stay_distinct(write_labels):
    assert set(load(write_labels(["AA", "Aa", "aa"] * 9))[1]) == {"AA", "Aa", "aa"}
