"""The hold-out split, which `svmqp tune` and experiments share."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import train_test_split

import svmqp
from svmqp.model_selection.splits import split_holdout

LABELS = np.repeat(["a", "b", "c"], [20, 9, 4])


@pytest.mark.parametrize("labels", [None, LABELS], ids=["unstratified", "stratified"])
def test_holdout_matches_train_test_split(labels):
    expected = train_test_split(np.arange(33), test_size=0.3, random_state=7, stratify=labels)
    for actual_rows, expected_rows in zip(split_holdout(33, labels, 0.3, seed=7), expected, strict=True):
        assert_array_equal(actual_rows, np.sort(expected_rows))


def test_only_row_of_a_class_stays_in_the_training_set():
    train, test = split_holdout(34, np.append(LABELS, "d"), 0.5, seed=0)
    assert 33 in train
    assert sorted([*train, *test]) == list(range(34))


def test_test_set_smaller_than_the_class_count_is_refused():
    with pytest.raises(svmqp.InputError, match=r"holds out 2 of 33 rows.*at least 3 rows"):
        split_holdout(33, LABELS, 0.05, seed=0)
