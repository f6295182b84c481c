"""The primal and the dual of the standard form as QPs, and the conversion of an engine's result to a candidate.

Each variable is β = base + sign · α with 0 ≤ α ≤ C, where base is its bound nearer to zero. The QP's variables are
α / alpha_scale, outputs / output_scale, and w · column_scale / output_scale. Scales of 1 give the textbook QP.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from svmqp.backends.qp.program import QP, QPResult
from svmqp.certificate.certifier import Certifier
from svmqp.certificate.recovery import recover_multipliers
from svmqp.certificate.result import Candidate
from svmqp.kernels.functions import compute_cholesky_features
from svmqp.kernels.storage import to_csr
from svmqp.problems.presolve import PresolvedProblem
from svmqp.problems.problem import Problem
from svmqp.problems.standard_form import StandardForm
from svmqp.utils.arrays import Floats, Matrix, get_stored_values
from svmqp.utils.matrix_ops import compute_column_norms, drop_empty_columns


def build_primal_qp(
    form: StandardForm, features: Matrix, column_scales: Floats, costs: Floats, alpha_scale: float, output_scale: float
) -> QP:
    """Build min ½‖w‖² + Σ total · b + Σ base · (t − f) + Σ C ξ subject to sign · (f − t) + ξ ≥ 0 and ξ ≥ 0.

    The variables are (w, b, ξ). A hard margin has no ξ. A ridge d adds a free variable η to each constraint, at a cost
    of η² / 2d.
    """
    bases = compute_bases(form)
    n = len(costs)
    group_count = len(form.totals)
    free_count = len(column_scales) + group_count
    slack_count = n if np.isfinite(costs[costs > 0]).all() else 0
    ridge_count = n if form.ridge.any() else 0
    G = build_margin_matrix(form, features, column_scales).tocsc()
    for count in (slack_count, ridge_count):
        G = stack_columns(G, build_diagonal(np.ones(count), n))
    variable_count = G.shape[1]
    w_curvatures = output_scale / (alpha_scale * column_scales**2)
    ridge_curvatures = np.divide(output_scale / alpha_scale, form.ridge, out=np.zeros(n), where=form.ridge > 0)
    curvatures = np.concatenate([w_curvatures, np.zeros(group_count + slack_count), ridge_curvatures[:ridge_count]])
    w_costs = -(features.T @ form.sum_by_row(bases)) / column_scales / alpha_scale
    b_costs = compute_remaining_totals(form, bases) / alpha_scale
    return QP(
        P=build_diagonal(curvatures, variable_count),
        q=np.concatenate([w_costs, b_costs, costs[:slack_count], np.zeros(ridge_count)]),
        A=build_empty_matrix(variable_count),
        b=np.zeros(0),
        G=G,
        h=form.signs * (form.targets - form.ridge * bases) / output_scale,
        lower=np.concatenate([np.full(free_count, -np.inf), np.zeros(slack_count), np.full(ridge_count, -np.inf)]),
        upper=np.full(variable_count, np.inf),
    )


def build_dual_qp(form: StandardForm, K: Floats, costs: Floats, alpha_scale: float, output_scale: float) -> QP:
    """Build min ½ βᵀKβ + ½ Σ d β² − t·β subject to each group's total and 0 ≤ α ≤ C, in α. K is overwritten."""
    signs = form.signs
    bases = compute_bases(form)
    n = len(costs)
    residuals = form.targets - form.ridge * bases - form.repeat_by_variable(K @ form.sum_by_row(bases))
    P = K if form.width == 1 else K[np.ix_(form.rows, form.rows)]
    P.flat[:: n + 1] += form.ridge
    P *= alpha_scale / output_scale * signs
    P *= signs[:, None]
    return QP(
        P=P,
        q=-signs * residuals / output_scale,
        A=sp.csc_matrix(signs * (form.groups == np.arange(len(form.totals))[:, None])),
        b=compute_remaining_totals(form, bases) / alpha_scale,
        G=build_empty_matrix(n),
        h=np.zeros(0),
        lower=np.zeros(n),
        upper=costs,
    )


def compute_bases(form: StandardForm) -> Floats:
    """Return each variable's bound that is nearer to zero."""
    return np.where(form.signs > 0, form.lo, form.hi)


def compute_remaining_totals(form: StandardForm, bases: Floats) -> Floats:
    """Return each group's total minus the sum of its bases."""
    return form.totals - np.bincount(form.groups, bases)[: len(form.totals)]


# The following build sparse matrices from their arrays. On a small problem, SciPy's stacking is slower than the engine.
def build_margin_matrix(form: StandardForm, features: Matrix, column_scales: Floats) -> Matrix:
    """Return a CSR matrix with the row sign · [features / column_scales, indicator of the group] for each variable."""
    X = to_csr(features)
    if form.width > 1:
        X = X[form.rows]
    n, d = X.shape
    data = X.data * np.repeat(form.signs, np.diff(X.indptr)) / column_scales[X.indices]
    indices = X.indices
    indptr = X.indptr
    if len(form.totals):
        data = np.insert(data, indptr[1:], form.signs)
        indices = np.insert(indices, indptr[1:], d + form.groups)
        indptr = indptr + np.arange(n + 1, dtype=indptr.dtype)
    return sp.csr_matrix((data, indices, indptr), (n, d + len(form.totals)))


def build_diagonal(entries: Floats, row_count: int) -> Matrix:
    """Return a CSC matrix with one column for each entry."""
    indices = np.flatnonzero(entries).astype(np.int32)
    indptr = np.searchsorted(indices, np.arange(len(entries) + 1)).astype(np.int32)
    return sp.csc_matrix((entries[indices], indices, indptr), (row_count, len(entries)))


def build_empty_matrix(column_count: int) -> Matrix:
    """Return a CSC matrix with no rows."""
    return build_diagonal(np.zeros(column_count), 0)


def stack_columns(left: Matrix, right: Matrix) -> Matrix:
    """Concatenate two CSC matrices horizontally."""
    indptr = np.append(left.indptr, left.nnz + right.indptr[1:])
    arrays = np.append(left.data, right.data), np.append(left.indices, right.indices), indptr
    return sp.csc_matrix(arrays, (left.shape[0], left.shape[1] + right.shape[1]))


_MAX_SCALED_COST = 1e6
"""The cap on C / alpha_scale. A bound that α never approaches affects only the conditioning."""
_MAX_ROWS_FOR_SPARSE_GRAM = 10_000
_RECOVERY_TOLERANCE = 1e-9


def estimate_output_scale(problem: PresolvedProblem) -> float:
    """Return the mean magnitude of the targets, or if they are all zero, that of a random feasible model's outputs."""
    form = problem.form
    if form.is_homogeneous:
        beta_norm = np.sqrt(np.abs(form.totals).sum() * problem.costs.mean())
        return float(beta_norm * np.mean(problem.gram.row_norms**2)) or 1.0
    return float(np.abs(form.targets).mean()) or 1.0


class Formulation(ABC):
    """A QP for one problem, scaled so that its variables are near 1, where engines work best."""

    def __init__(self, problem: PresolvedProblem) -> None:
        self.problem = problem
        self.form = problem.form
        self.bases = compute_bases(self.form)
        self.costs = self.form.hi - self.form.lo
        self.output_scale = estimate_output_scale(problem)

    @abstractmethod
    def estimate_bytes(self) -> float:
        """Return the memory for the matrices, and for an engine's copies and factors of them."""

    @abstractmethod
    def build_qp(self, alpha_scale: float) -> QP: ...

    @abstractmethod
    def read_candidate(self, result: QPResult, alpha_scale: float) -> Candidate:
        """Unscale a result. What would come from missing multipliers is left for the certifier to derive."""

    @cached_property
    def _nonempty_columns(self) -> tuple[Matrix, np.ndarray]:
        """X without its empty columns, and the indices of the remaining ones."""
        return drop_empty_columns(self.problem.X)

    @cached_property
    def _kernel_offsets(self) -> Floats:
        """Subtracting these from the rows and columns of K makes it semi-definite, and keeps βᵀKβ where Σ β = 0."""
        gram = self.problem.gram
        return gram.first_row - gram.first_row[0] / 2 if gram.is_conditional else np.zeros(len(gram))

    def _compute_kernel_matrix(self) -> Floats:
        K = self.problem.gram.block()
        return K - self._kernel_offsets - self._kernel_offsets[:, None] if self.problem.gram.is_conditional else K

    def _estimate_linear_bytes(self) -> float:
        X = self.problem.X
        return 200 * self.form.width * (get_stored_values(X).size + 10 * X.shape[0]) + 24 * min(X.shape) ** 2

    def _scale_costs(self, alpha_scale: float) -> Floats:
        return np.where(self.costs < np.inf, np.minimum(self.costs / alpha_scale, _MAX_SCALED_COST), np.inf)

    def _compute_column_scales(self, features: Matrix, alpha_scale: float) -> Floats:
        """Return the scale of each weight that makes its column, or else its curvature, about 1."""
        min_scale = np.sqrt(self.output_scale / alpha_scale)
        if self.problem.is_hard:  # w depends only on the nearest rows, so the column norms are irrelevant
            return np.full(features.shape[1], min_scale)
        return np.maximum(compute_column_norms(features) / np.sqrt(len(self.problem)), min_scale)

    def _restore_empty_columns(self, w: Floats) -> Floats:
        full_w = np.zeros(self.problem.X.shape[1])
        full_w[self._nonempty_columns[1]] = w
        return full_w

    def _unscale_intercepts(self, scaled_b: Floats, beta: Floats | None) -> Floats:
        if not len(scaled_b):
            return np.zeros(1)
        b = self.output_scale * scaled_b
        return b if beta is None else b - self._kernel_offsets @ self.form.sum_by_row(beta)


class PrimalForm(Formulation):
    """The primal QP. Its features are X for the linear kernel, and otherwise a pivoted Cholesky factor of K."""

    def estimate_bytes(self) -> float:
        if self.problem.is_linear:
            return self._estimate_linear_bytes()
        return 200 * self.form.width * len(self.problem) ** 2

    def build_qp(self, alpha_scale: float) -> QP:
        column_scales = self._compute_column_scales(self._features, alpha_scale)
        costs = self._scale_costs(alpha_scale)
        return build_primal_qp(self.form, self._features, column_scales, costs, alpha_scale, self.output_scale)

    def read_candidate(self, result: QPResult, alpha_scale: float) -> Candidate:
        """α are the multipliers of the margin constraints, and μ those of ξ ≥ 0."""
        form = self.form
        d = self._features.shape[1]
        scaled_w, scaled_b, scaled_slack = np.split(result.x, [d, d + len(form.totals)])
        w = self.output_scale * scaled_w / self._compute_column_scales(self._features, alpha_scale)
        beta = slack = mu = None
        if result.inequality is not None:
            beta = self.bases + form.signs * (alpha_scale * result.inequality)
        elif not self.problem.is_linear:
            beta = self._recover_multipliers(w)
        if (self.costs < np.inf).all() and not form.ridge.any():
            slack = self.output_scale * scaled_slack
            if result.bound is not None:
                capped_costs = self.costs - alpha_scale * self._scale_costs(alpha_scale)
                mu = alpha_scale * result.bound[-len(slack) :] + capped_costs
        candidate = Candidate(beta=beta, b=self._unscale_intercepts(scaled_b, beta), slack=slack, mu=mu)
        if self.problem.is_linear:
            return replace(candidate, w=self._restore_empty_columns(w))
        assert beta is not None
        outputs = self._features @ w + self._kernel_offsets @ form.sum_by_row(beta)
        return replace(candidate, outputs=outputs, norm2=float(w @ w))

    @cached_property
    def _features(self) -> Matrix:
        if self.problem.is_linear:
            return self._nonempty_columns[0]
        return compute_cholesky_features(self._compute_kernel_matrix())

    def _recover_multipliers(self, w: Floats) -> Floats:
        """Fit β to w, as the certifier does for a linear model, on the equivalent linear problem in the features."""
        original = self.problem.original
        linear_problem = Problem(
            self._features,
            None if original.kind.task == "novelty" else self.problem.y,
            original.C if original.kind.has_C else None,
            sample_weight=self.problem.sum_duplicates(original.weights),
            kind=original.kind,
            intercept=original.intercept,
        )
        presolved = PresolvedProblem(linear_problem)
        certifier = Certifier(presolved, _RECOVERY_TOLERANCE)
        with np.errstate(all="ignore"):
            beta = recover_multipliers(certifier, certifier(Candidate(w=w))).beta
        if len(presolved) == len(self.problem):
            return beta
        return self.form.split_coef(presolved.postsolve(presolved.form.sum_by_row(beta), None)[0])


class DualForm(Formulation):
    """The dual QP.

    For the linear kernel with d < n, w = Σ β x joins the variables and the quadratic term is ½‖w‖², so no n × n matrix
    is formed.
    """

    def estimate_bytes(self) -> float:
        return self._estimate_linear_bytes() if self._has_w_variables else 100 * len(self.costs) ** 2

    def build_qp(self, alpha_scale: float) -> QP:
        form = self.form
        costs = self._scale_costs(alpha_scale)
        if not self._has_w_variables:
            return build_dual_qp(form, self._compute_kernel_matrix(), costs, alpha_scale, self.output_scale)
        X = self._nonempty_columns[0]
        n = len(costs)
        d = X.shape[1]
        column_scales = self._compute_column_scales(X, alpha_scale)
        root_ratio = np.sqrt(alpha_scale / self.output_scale)
        # The extra variables are w / √(alpha_scale · output_scale). The rows of A are Σ β x = w, and then the totals.
        w_columns = build_diagonal(-1 / (root_ratio * column_scales), d + len(form.totals))
        w_rhs = -(X.T @ form.sum_by_row(self.bases)) / column_scales
        return QP(
            P=build_diagonal(np.append(root_ratio**2 * form.ridge, np.ones(d)), n + d),
            q=np.append(-form.signs * (form.targets - form.ridge * self.bases) / self.output_scale, np.zeros(d)),
            A=stack_columns(build_margin_matrix(form, X, column_scales).T, w_columns),
            b=np.append(w_rhs, compute_remaining_totals(form, self.bases)) / alpha_scale,
            G=build_empty_matrix(n + d),
            h=np.zeros(0),
            lower=np.append(np.zeros(n), np.full(d, -np.inf)),
            upper=np.append(costs, np.full(d, np.inf)),
        )

    def read_candidate(self, result: QPResult, alpha_scale: float) -> Candidate:
        """b are the multipliers of the totals, w those of Σ β x = w, and ξ those of α ≤ C."""
        n = len(self.costs)
        beta = self.bases + self.form.signs * (alpha_scale * result.x[:n])
        w = slack = None
        if result.equality is None or result.bound is None:
            if self._has_w_variables:
                w = self._restore_empty_columns(np.sqrt(alpha_scale * self.output_scale) * result.x[n:])
            return Candidate(beta=beta, w=w)
        scaled_w, scaled_b = np.split(result.equality, [len(result.equality) - len(self.form.totals)])
        if self._has_w_variables:
            column_scales = self._compute_column_scales(self._nonempty_columns[0], alpha_scale)
            w = self._restore_empty_columns(self.output_scale * scaled_w / column_scales)
        if not self.problem.is_hard:
            slack = self.output_scale * np.maximum(-result.bound[:n], 0)
        return Candidate(beta=beta, w=w, b=self._unscale_intercepts(scaled_b, beta), slack=slack)

    @cached_property
    def _has_w_variables(self) -> bool:
        problem = self.problem
        if not problem.is_linear:
            return False
        is_gram_too_large = sp.issparse(problem.X) and len(problem) > _MAX_ROWS_FOR_SPARSE_GRAM
        return is_gram_too_large or self._nonempty_columns[0].shape[1] < len(problem)
