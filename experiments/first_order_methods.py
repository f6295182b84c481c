"""Two first-order methods for the linear soft-margin SVM, and a metric, as plug-ins for first_order.toml.

Both count `passes` over the rows, so that their curves can be compared whatever the language and the machine.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy.sparse.linalg import svds

import svmqp

_GROWTH = 1.15
"""Certifying takes time too, so a method yields a candidate only when its passes have grown by this factor."""


class SoftLinear(svmqp.Backend):
    linear_only = True

    def refusal(self, problem: svmqp.Problem) -> str | None:
        return f"{self.name} needs a finite C." if problem.is_hard else super().refusal(problem)


class AcceleratedGradient(SoftLinear):
    """Accelerated projected gradient on the dual, max y·β − ½‖Xᵀβ‖² with β = y α in its box and Σ β = 0.

    FISTA (Beck and Teboulle, SIAM J. Imaging Sciences 2, 2009) is restarted when its momentum opposes the gradient
    (O'Donoghue and Candès, Foundations of Computational Mathematics 15, 2015).
    """

    name = "apg"

    def __init__(self, max_passes: int = 20_000) -> None:
        self.max_passes = max_passes

    def candidates(self, task: svmqp.Task) -> Iterator[svmqp.Candidate]:
        X = task.problem.X
        y = task.problem.y
        costs = task.problem.costs
        lo = np.where(y > 0, 0, -costs)
        hi = np.where(y > 0, costs, 0)
        lipschitz = svds(X, k=1, return_singular_vectors=False, rng=0)[0] ** 2
        beta = extrapolated = np.zeros(len(y))
        t = 1.0
        next_yield = 1.0
        for passes in range(1, self.max_passes + 1):
            previous = beta
            beta = _project_onto_constraints(extrapolated + (y - X @ (X.T @ extrapolated)) / lipschitz, lo, hi)
            if (beta - extrapolated) @ (beta - previous) < 0:
                t = 1.0
            t, previous_t = (1 + math.sqrt(1 + 4 * t * t)) / 2, t
            extrapolated = beta + (previous_t - 1) / t * (beta - previous)
            if passes >= next_yield or passes == self.max_passes:
                next_yield = passes * _GROWTH
                task.counters.update(passes=passes, iterations=passes)
                yield svmqp.Candidate(alpha=beta * y)


class Pegasos(SoftLinear):
    """Stochastic subgradient steps on the primal, with no multipliers.

    It is from Shalev-Shwartz, Singer, Srebro and Cotter (Mathematical Programming 127, 2011), on batches drawn without
    replacement. Their method has no intercept, so b is set to the best one for w before each pass.
    """

    def __init__(self, seed: int = 0, batches: int = 16, max_passes: int = 300) -> None:
        self.seed = seed
        self.batches = batches
        self.max_passes = max_passes

    def candidates(self, task: svmqp.Task) -> Iterator[svmqp.Candidate]:
        X = task.problem.X
        y = task.problem.y
        costs = task.problem.costs
        rng = np.random.default_rng(self.seed)
        w = np.zeros(X.shape[1])
        t = 0
        next_yield = 1.0
        radius = math.sqrt(costs.sum())  # the optimal w lies in this ball
        for passes in range(1, self.max_passes + 1):
            b = _compute_best_intercept(X @ w, y, costs)
            for rows in np.array_split(rng.permutation(len(y)), self.batches):
                t += 1
                batch = X[rows]
                labels = y[rows]
                loss_subgradient = batch.T @ (costs[rows] * labels * (labels * (batch @ w + b) < 1))
                w = w + (self.batches * loss_subgradient - w) / t
                w *= radius / max(radius, math.sqrt(w @ w))
            if passes >= next_yield or passes == self.max_passes:
                next_yield = passes * _GROWTH
                task.counters.update(passes=passes, iterations=t)
                yield svmqp.Candidate(w=w)


def balanced_accuracy(model: svmqp.Model, X: np.ndarray, y: np.ndarray) -> float:
    """The mean over the classes of the fraction of their rows that the model predicts correctly."""
    is_correct = model.predict(X) == y
    return float(np.mean([is_correct[y == label].mean() for label in np.unique(y)]))


def _project_onto_constraints(point: np.ndarray, lo: np.ndarray, hi: np.ndarray) -> np.ndarray:
    """The nearest β in the box with Σ β = 0 is clip(point − shift). The sum is linear between its breakpoints."""
    breakpoints = np.concatenate([point - hi, point - lo])
    order = breakpoints.argsort()
    breakpoints = breakpoints[order]
    free = np.cumsum(np.where(order < len(point), 1, -1))
    sums = hi.sum() - np.concatenate([[0], np.cumsum(free[:-1] * np.diff(breakpoints))])
    return np.clip(point - np.interp(0, -sums, breakpoints), lo, hi)


def _compute_best_intercept(outputs: np.ndarray, y: np.ndarray, costs: np.ndarray) -> float:
    """The loss has a breakpoint at b = y − w·x for each row, where its slope rises by that row's cost."""
    breakpoints = y - outputs
    order = breakpoints.argsort()
    return float(breakpoints[order[np.searchsorted(np.cumsum(costs[order]), costs[y > 0].sum())]])
