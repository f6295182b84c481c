"""A conformance suite for backends, and the random problems that it uses. It needs pytest."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytest
import scipy.sparse as sp

from svmqp.backends import get_backend
from svmqp.backends.base import get_refusal_reason
from svmqp.kernels.functions import RBF, Kernel, Linear, Polynomial
from svmqp.problems.kinds import KINDS, Kind, as_kind
from svmqp.problems.problem import Problem
from svmqp.solving import solve
from svmqp.solving.compare import Comparison
from svmqp.solving.solution import Solution, Status
from svmqp.utils.arrays import Floats

_KERNELS = {"linear": Linear(), "rbf": RBF(0.5), "poly": Polynomial(2, 0.5, 1)}
_SEEDS = range(6)
_XOR_X = [[1.0, 1.0], [-1.0, -1.0], [1.0, -1.0], [-1.0, 1.0]]
_XOR_Y = [1, 1, -1, -1]
PROBLEM_VARIANTS = [(kind, True) for kind in KINDS] + [
    (kind, False) for kind in ("svc", "squared-svc", "svr", "squared-svr")
]
"""Each kind's name, and whether there is an intercept."""


def make_overlapping_classes(
    rows: int = 60, features: int = 3, seed: int = 0, apart: float = 0.8
) -> tuple[Floats, Floats]:
    """Return two Gaussian classes whose means are ±`apart` on the first feature.

    Values are multiples of 1/64, so that they can be shifted and scaled without rounding.
    """
    y = np.resize([1.0, -1.0], rows)
    X = np.random.default_rng(seed).normal(size=(rows, features))
    X[:, 0] += apart * y
    return np.round(64 * X) / 64, y


@dataclass(frozen=True)
class RandomCase:
    """A small problem of random size, scale, C and weights, often with repeated rows or a constant column."""

    X: Floats
    y: Floats
    C: float | None
    kernel: Kernel
    weights: Floats
    kind: Kind
    intercept: bool

    @classmethod
    def from_seed(cls, seed: int, kind: str = "svc", intercept: bool = True) -> RandomCase:
        """Draw a case. An odd seed has the linear kernel. The ν kinds always have a margin."""
        rng = np.random.default_rng(seed)
        X, y = make_overlapping_classes(int(rng.integers(4, 30)), int(rng.integers(1, 6)), seed)
        weights = rng.choice(np.array([0, 0.25, 1, 1, 8]), len(y))
        weights[:2] = 1
        if rng.random() < 0.5:
            X[-2:] = X[:2]
        if rng.random() < 0.3:
            X = np.column_stack([X, np.full(len(y), 3.0)])
        scale = 2.0 ** rng.integers(-6, 7)
        kernel = Linear() if seed % 2 else RBF(10.0 ** rng.uniform(-2, 1) / scale**2)
        C = 10.0 ** rng.uniform(-3, 2)
        parameter = rng.uniform(0.1, 0.9)
        if kind == "nu-svc":  # only a ν near its maximum keeps the classes' reduced hulls disjoint
            X[:, 0] += 2 * y
            parameter = (1 + parameter) * min(weights[y > 0].sum(), weights[y < 0].sum()) / weights.sum()
        elif kind == "one-class":
            X[:, 0] += 8
        case_kind = as_kind(kind, **dict.fromkeys(as_kind(kind).parameters, parameter))
        if case_kind.task == "regression":
            y = np.round(64 * (2 * np.sin(X[:, 0]) + y + rng.normal(size=len(y)) / 4)) / 64
        return cls(scale * X, y, C if case_kind.has_C else None, kernel, weights, case_kind, intercept)

    @property
    def problem(self) -> Problem:
        y = None if self.kind.task == "novelty" else self.y
        return Problem(self.X, y, self.C, self.kernel, self.weights, kind=self.kind, intercept=self.intercept)

    def build_equivalent_cases(self) -> dict[str, RandomCase]:
        """Return cases that have the same optimal value, by the name of the transformation."""
        X = self.X
        y = self.y
        weights = self.weights
        order = np.random.default_rng(0).permutation(len(y))
        repeated = np.append(np.arange(len(y)), 0)
        halved = np.where(repeated == 0, 0.5, 1) * weights[repeated]
        cases = {
            "rows permuted": replace(self, X=X[order], y=y[order], weights=weights[order]),
            "first row split in two": replace(self, X=X[repeated], y=y[repeated], weights=halved),
        }
        if self.kind.name != "quantile":  # its loss is not symmetric
            cases["labels swapped"] = replace(self, y=-y)
        if self.intercept and self.kind.task != "novelty":  # otherwise the origin is part of the problem
            cases["translated"] = replace(self, X=X + 4096)
        return cases


class BackendTests:
    """The tests that every backend must pass. Subclass it, and add a `backend` fixture.

    A test is skipped if the backend declares that it does not apply to the problem.

    Attributes
    ----------
    tol : float, default=1e-6
        The gap that the backend must reach on well-conditioned problems.

    Examples
    --------
    >>> import pytest
    >>> from svmqp.testing import BackendTests
    >>> class TestSMO(BackendTests):
    ...     @pytest.fixture
    ...     def backend(self):
    ...         return "smo"
    >>> TestSMO().test_solve_is_deterministic("smo")
    """

    tol = 1e-6

    def supports(self, backend: Any, problem: Problem) -> bool:
        """Return whether `backend` must solve `problem`. Override it to make an incorrect refusal fail."""
        return get_refusal_reason(get_backend(backend), problem) is None

    def solve(self, problem: Problem, backend: Any) -> Solution:
        solution = solve(problem, backend, self.tol)
        if not self.supports(backend, problem):
            assert solution.status == Status.FAILED
            pytest.skip(solution.message)
        assert solution.status != Status.FAILED, solution.message
        return solution

    def solve_to_optimal(self, problem: Problem, backend: Any) -> Solution:
        solution = self.solve(problem, backend)
        assert solution.status == Status.OPTIMAL, solution.message
        return solution

    @pytest.mark.parametrize(("C", "optimum", "w"), [(math.inf, 0.5, 1.0), (10, 0.5, 1.0), (0.25, 0.375, 0.5)])
    def test_two_points_match_closed_form(self, backend: Any, C: float, optimum: float, w: float) -> None:
        solution = self.solve_to_optimal(Problem([[4.0], [6.0]], ["no", "yes"], C), backend)
        assert solution.certificate is not None
        assert solution.certificate.dual <= optimum <= solution.certificate.primal
        assert solution.w == pytest.approx([w], abs=2 * math.sqrt(self.tol))
        assert solution.predict([[0.0], [9.0]]).tolist() == ["no", "yes"]

    @pytest.mark.parametrize("kernel", _KERNELS)
    @pytest.mark.parametrize(("C", "apart"), [(1.0, 0.8), (math.inf, 3.5)], ids=["soft", "hard"])
    def test_model_matches_libsvm(self, backend: Any, kernel: str, C: float, apart: float) -> None:
        from sklearn.svm import SVC

        X, y = make_overlapping_classes(apart=apart)
        solution = self.solve_to_optimal(Problem(X, y, C, _KERNELS[kernel]), backend)
        reference = SVC(C=min(C, 1e6), kernel=kernel, gamma=0.5, degree=2, coef0=1, tol=1e-9).fit(X, y)
        assert solution.decision_function(X) == pytest.approx(reference.decision_function(X), abs=30 * self.tol**0.5)
        assert len(solution.support) <= len(reference.support_) + 2

    def test_sparse_input_matches_dense_input(self, backend: Any) -> None:
        X, y = make_overlapping_classes(features=40)
        X[np.abs(X) < 1.4] = 0
        dense, sparse = (self.solve_to_optimal(Problem(rows, y), backend) for rows in (X, sp.csr_array(X)))
        assert Comparison(dense.problem, {"dense": dense, "sparse": sparse}).agree

    def test_xor_with_quadratic_kernel_matches_closed_form(self, backend: Any) -> None:
        """With k = (x·z + 1)², every α is 1/8, the objective is 1/4, and the decision function is x₁ x₂."""
        solution = self.solve_to_optimal(Problem(_XOR_X, _XOR_Y, math.inf, Polynomial(2, 1.0, 1)), backend)
        assert solution.certificate is not None
        assert solution.certificate.dual <= 0.25 <= solution.certificate.primal
        assert solution.alpha == pytest.approx([0.125] * 4, abs=2 * math.sqrt(self.tol))
        assert solution.decision_function([[0.5, -1.0]]) == pytest.approx([-0.5], abs=5 * math.sqrt(self.tol))

    def test_xor_with_linear_kernel_has_zero_weights(self, backend: Any) -> None:
        """No hyperplane helps, so w = 0, every α is C, and the objective is 4 C."""
        solution = self.solve_to_optimal(Problem(_XOR_X, _XOR_Y, 0.5), backend)
        assert solution.certificate is not None
        assert solution.certificate.dual <= 2 <= solution.certificate.primal
        assert solution.w == pytest.approx([0, 0], abs=2 * math.sqrt(self.tol))

    def test_solve_is_deterministic(self, backend: Any) -> None:
        first, second = (self.solve(Problem(*make_overlapping_classes()), backend) for _ in range(2))
        assert first.alpha is not None
        assert second.alpha is not None
        assert first.alpha.tolist() == second.alpha.tolist()

    @pytest.mark.parametrize("seed", _SEEDS)
    def test_bounds_agree_with_dual_qp_on_random_problem(self, backend: Any, seed: int) -> None:
        """The bounds must hold whether or not the backend converges."""
        _assert_agrees_with_dual_qp(self.solve(RandomCase.from_seed(seed).problem, backend))

    @pytest.mark.parametrize(("kind", "intercept"), PROBLEM_VARIANTS)
    def test_only_declared_kinds_are_solved(self, backend: Any, kind: str, intercept: bool) -> None:
        X, y = make_overlapping_classes(30, apart=1.5)
        targets = {"classification": y, "regression": X[:, 0] + np.sin(3 * X[:, 1]), "novelty": None}
        for kernel in (Linear(), RBF(0.5)):
            problem = Problem(X + 1, targets[as_kind(kind).task], kernel=kernel, kind=kind, intercept=intercept)
            if self.supports(backend, problem):
                _assert_agrees_with_dual_qp(self.solve_to_optimal(problem, backend))
            else:
                assert solve(problem, backend, self.tol).status == Status.FAILED

    @pytest.mark.parametrize("seed", _SEEDS)
    def test_equivalent_problems_have_overlapping_bounds(self, backend: Any, seed: int) -> None:
        case = RandomCase.from_seed(seed)
        original = self.solve(case.problem, backend).certificate
        assert original is not None
        for change, other in case.build_equivalent_cases().items():
            rewritten = self.solve(other.problem, backend).certificate
            assert rewritten is not None, change
            assert max(original.dual, rewritten.dual) <= min(original.primal, rewritten.primal), change


def _assert_agrees_with_dual_qp(solution: Solution) -> None:
    """Assert that every trace point obeys weak duality, and that w is within the radius that its gap implies."""
    reference = solve(solution.problem, "dual", 1e-9)
    assert reference.certificate is not None
    for point in solution.trace:
        assert point.dual <= reference.certificate.primal
        assert point.primal >= reference.certificate.dual
    (pair,) = Comparison(solution.problem, {"backend": solution, "reference": reference}).pairs
    assert pair.agree
