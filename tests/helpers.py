"""Functions and kinds that tests in several directories share."""

import math
import time
from dataclasses import dataclass

import numpy as np
import psutil

import svmqp

TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Median(svmqp.Kind):
    name = "median"
    task = "regression"

    def variables(self, y, costs):
        return [svmqp.Variable(y, -costs, costs)]


@dataclass(frozen=True)
class LeastSquares(svmqp.Kind):
    name = "least-squares"
    task = "regression"

    def variables(self, y, costs):
        return [svmqp.Variable(y, -math.inf, math.inf, ridge=0.5 / costs)]


def make_regression(row_count, feature_count):
    """Return X, y and sample weights."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, feature_count))
    return X, np.sin(X.sum(axis=1)) + 0.3 * rng.normal(size=row_count), rng.uniform(0.5, 2, row_count)


def compute_outputs(estimator, X):
    """Return the decision function, or the predictions of a regressor."""
    return getattr(estimator, "decision_function", estimator.predict)(X)


def get_model_fields(solution, factor=1.0):
    """Return `factor` times the solution's model, as the keyword that `certify` and `Candidate` take."""
    return {"w": factor * solution.w} if solution.problem.is_linear else {"coef": factor * solution.coef}


def save_and_load(model):
    """Save `model` to the file "model" in the working directory, and load it again."""
    svmqp.save_model(model, "model")
    return svmqp.load_model("model")


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"The condition is still false after {TIMEOUT_SECONDS} s."
        time.sleep(0.02)


def wait_for_exit(process_id):
    def has_exited():
        try:
            return psutil.Process(process_id).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_exited)
