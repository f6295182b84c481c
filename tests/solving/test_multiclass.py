"""How the subproblems of one model share the cores."""

import numpy as np
import pytest

import svmqp
from svmqp.solving import multiclass
from svmqp.solving.training_set import TrainingSet


@pytest.mark.parametrize(("available_bytes", "is_concurrent"), [(2**40, True), (1000, False)])
def test_subproblems_are_solved_concurrently_only_if_their_caches_fit(available_bytes, is_concurrent, monkeypatch):
    monkeypatch.setattr(multiclass, "MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(multiclass, "get_available_bytes", lambda: available_bytes)
    monkeypatch.setattr(multiclass, "select_batch_class", lambda *_: None)
    permissions = []
    map_subproblems = TrainingSet.map_subproblems

    def record_permission(training_set, function, is_thread_safe, indices):
        permissions.append(is_thread_safe)
        return map_subproblems(training_set, function, is_thread_safe, indices)

    monkeypatch.setattr(TrainingSet, "map_subproblems", record_permission)
    estimator = svmqp.SVC().fit(np.random.default_rng(0).normal(size=(90, 3)), np.arange(90) % 3)
    assert estimator.certificate_.gap <= 1e-6
    assert permissions == [is_concurrent]
