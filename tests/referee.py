"""The objectives of every kind, from their textbook definitions, in 70 digits. It shares no code with svmqp."""

import decimal
from decimal import Decimal
from functools import wraps

import numpy as np
import scipy.sparse as sp

to_decimal = np.vectorize(lambda value: Decimal(float(value)), otypes=[object])


def with_high_precision(method):
    @wraps(method)
    def call_with_high_precision(*arguments, **keywords):
        with decimal.localcontext(prec=70, Emin=-(10**17)):
            return method(*arguments, **keywords)

    return call_with_high_precision


@with_high_precision
def compute_exact_kernel(kernel, X):
    """Return the matrix of a linear, RBF or polynomial kernel, as `Decimal` values."""
    X = X.toarray() if sp.issparse(X) else X
    X = to_decimal(X[:, X.any(axis=0)])
    if kernel.name == "rbf":
        return np.exp(-Decimal(kernel.gamma) * ((X[:, None] - X) ** 2).sum(axis=2))
    if kernel.name == "linear":
        return X @ X.T
    return (Decimal(kernel.gamma) * (X @ X.T) + Decimal(kernel.coef0)) ** kernel.degree


class Referee:
    """The kernel is taken among the distinct rows only, so a large problem of few distinct rows is quick."""

    @with_high_precision
    def __init__(self, problem):
        self.problem = problem
        self.name = problem.kind.name
        kernel = problem.kernel
        X = problem.X.toarray() if sp.issparse(problem.X) else problem.X
        points, first, self.point_indices = np.unique(X, axis=0, return_index=True, return_inverse=True)
        self.points = to_decimal(points)
        self.y = to_decimal(problem.y)
        self.costs = to_decimal(problem.weights) * (1 if problem.is_hard else Decimal(problem.C))
        names = ("epsilon", "nu", "tau", "delta")
        self.epsilon, nu, self.tau, self.delta = (Decimal(problem.kind.parameters.get(name, 0)) for name in names)
        self.nu_cost = nu * self.costs.sum()
        if kernel.name == "precomputed":
            self.K = to_decimal(X[np.ix_(first, first)])
        elif not problem.is_linear:
            self.K = compute_exact_kernel(kernel, points)

    @with_high_precision
    def compute_primal(self, b, w=None, coef=None):
        """The objective of this model. A hard margin's, or that of nu-svc, is taken at the model's best scale."""
        outputs, squared_norm = self._evaluate_coef(to_decimal(coef)) if w is None else self._evaluate_w(to_decimal(w))
        f = outputs + Decimal(b)
        y = self.y
        costs = self.costs
        if self.problem.is_hard:
            min_margin = (y * f)[costs > 0].min()
            return squared_norm / 2 / min_margin**2 if min_margin > 0 else Decimal("inf")
        match self.name:
            case "svc" | "squared-svc":
                loss = costs @ np.maximum(1 - y * f, 0) ** (1 if self.name == "svc" else 2)
            case "svr":
                loss = costs @ np.maximum(abs(y - f) - self.epsilon, 0)
            case "squared-svr":
                loss = costs @ np.maximum(abs(y - f) - self.epsilon, 0) ** 2
            case "quantile":
                loss = costs @ np.maximum(self.tau * (y - f), (self.tau - 1) * (y - f))
            case "huber":
                quadratic_part = np.minimum(abs(y - f), self.delta)
                loss = costs @ (quadratic_part * (abs(y - f) - quadratic_part / 2))
            case "nu-svr":
                loss = self._minimize_tail_cost(abs(y - f))
            case "one-class":
                loss = self.nu_cost * Decimal(b) + costs @ np.maximum(-f, 0)
            case "nu-svc":
                loss = self._minimize_tail_cost(-y * f)
                return -(loss**2) / (2 * squared_norm) if loss < 0 else Decimal(0)
        return squared_norm / 2 + loss

    @with_high_precision
    def compute_dual(self, beta, balanced=True):
        """The dual value of β, clipped to its box and, if `balanced`, scaled until its sums are exact."""
        y = self.y
        costs = self.costs
        is_regression = self.problem.kind.task == "regression"
        bounds = (
            costs * 10**200 if self.problem.is_hard or self.name.startswith("squared") else costs * (self.delta or 1)
        )
        lo, hi = ((self.tau - 1) * bounds, self.tau * bounds) if self.tau else (-bounds, bounds)
        beta = np.clip(to_decimal(beta), lo, hi) if is_regression else y * np.clip(y * to_decimal(beta), 0, bounds)
        if balanced and self.problem.intercept:
            sides = [beta > 0, beta < 0] if is_regression else [y > 0] if self.name == "one-class" else [y > 0, y < 0]
            total = min(abs(beta[side]).sum() for side in sides)
            if self.nu_cost:
                total = min(total, self.nu_cost / 2) if is_regression else self.nu_cost / len(sides)
            for side in sides:
                beta[side] = (np.sign(beta) if is_regression else y)[side] * _rescale_to_sum(
                    abs(beta[side]), bounds[side], total
                )
        value = -self._evaluate_coef(beta)[1] / 2
        if self.name not in ("one-class", "nu-svc"):
            value += y @ beta - self.epsilon * abs(beta).sum()
        if (self.name.startswith("squared") or self.delta) and not self.problem.is_hard:
            value -= (beta[costs > 0] ** 2 / ((2 if self.delta else 4) * costs[costs > 0])).sum()
        return value

    @with_high_precision
    def check(self, certificate, beta, b, w=None, coef=None):
        """Assert that both bounds hold for this answer with no tolerance, and return its exact gap."""
        primal = self.compute_primal(b, w, coef)
        dual = self.compute_dual(beta)
        assert Decimal(certificate.primal) >= primal, f"false upper bound {certificate.primal!r} < {primal:.17g}"
        # Which variables take up the rounding in Σ β is a free choice, so the bound may rest on another.
        max_dual = max(dual, self.compute_dual(beta, balanced=False))
        assert Decimal(certificate.dual) <= min(max_dual, primal), (
            f"false lower bound {certificate.dual!r} > {max_dual:.17g}"
        )
        return 0.0 if primal == dual else float((primal - dual) / abs(primal)) if 0 < abs(primal) < np.inf else np.inf

    def check_solution(self, solution):
        """Assert that the solution's bounds and status are valid."""
        gap = self.check(solution.certificate, solution.beta, solution.b, solution.w, solution.coef)
        assert solution.status != "optimal" or gap <= 1.01 * solution.tol, f"optimal, with a true gap of {gap:.1e}"

    @with_high_precision
    def check_witness(self, witness):
        """Assert that `witness` is a multiple of feasible multipliers whose w is zero relative to the row norms."""
        y = self.y
        weights = to_decimal(witness)
        sides = [y > 0, y < 0] if self.problem.intercept and self.name != "one-class" else [y != 0]
        assert witness.min() >= 0
        assert np.allclose([float(weights[side].sum()) for side in sides], 1, rtol=1e-12)
        if self.nu_cost:
            assert (weights * self.nu_cost / len(sides) <= self.costs * Decimal(1 + 1e-12)).all()
        max_squared_norm = (self.points**2).sum(axis=1).max() if self.problem.is_linear else abs(self.K).max()
        assert (
            self._evaluate_coef(y * weights)[1]
            <= Decimal(1e-14 if self.problem.kernel.name == "precomputed" else 1e-26) * max_squared_norm
        )

    def _evaluate_w(self, w):
        return (self.points @ w)[self.point_indices], w @ w

    def _evaluate_coef(self, coef):
        merged = np.full(len(self.points), Decimal(0))
        np.add.at(merged, self.point_indices, coef)
        if self.problem.is_linear:
            return self._evaluate_w(merged @ self.points)
        outputs = self.K @ merged
        return outputs[self.point_indices], merged @ outputs

    def _minimize_tail_cost(self, values):
        """The minimum, over t, of ν t Σ c + Σ c max(0, value − t)."""
        order = np.argsort(-values)
        t = values[order][min(np.searchsorted(np.cumsum(self.costs[order]), self.nu_cost), len(values) - 1)]
        return self.nu_cost * t + self.costs @ np.maximum(values - t, 0)


def _rescale_to_sum(alpha, bounds, total):
    if alpha.sum() >= total:
        return alpha * total / alpha.sum() if total else 0 * alpha
    headroom = bounds - alpha
    return alpha + headroom * min((total - alpha.sum()) / headroom.sum(), 1) if headroom.any() else alpha
