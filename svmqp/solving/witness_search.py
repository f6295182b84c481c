"""Searching for a witness that no margin exists.

For a hard margin, non-negative least squares finds the nearest points of the two convex hulls on a subset of the rows.
If they coincide, that is the witness. If not, the direction between them selects the rows to add. The ν kinds have
reduced convex hulls, whose points involve many rows, so their search corrects the backend's multipliers, or else solves
one linear program.
"""

import numpy as np
import scipy.sparse as sp
from scipy.optimize import linprog, nnls

from svmqp.certificate.infeasibility import Witness, build_hull_form, check_witness
from svmqp.kernels.functions import (
    Linear,
    Polynomial,
    compute_cholesky_features,
    compute_monomial_features,
    count_monomials,
)
from svmqp.kernels.gram import Gram
from svmqp.problems.presolve import find_first_equal_rows
from svmqp.problems.standard_form import StandardForm
from svmqp.utils.arrays import Floats, Indices, Matrix, as_readonly, get_stored_values, to_dense
from svmqp.utils.matrix_ops import compute_column_norms, drop_empty_columns
from svmqp.utils.parallel.deadline import Deadline

_MAX_ITERATIONS = 60
_MAX_MONOMIAL_VALUES = 5_000_000
"""For each class."""
_MAX_DENSE_VALUES = 30_000_000
_MAX_LP_VALUES = 3_000_000
_PROJECTION_STEPS = 3
_MAX_PROJECTION_OPERATIONS = 1e11
_SECONDS_PER_OPERATION = 2e-9
_LARGE_BOUND = 1e300
"""Replaces an infinite bound, so that sums and ratios of bounds are finite."""


def find_witness(
    form: StandardForm, gram: Gram, deadline: Deadline, max_rows: int, priorities: Floats | None
) -> Witness | None:
    """Return a checked witness, or None if none is found among `max_rows` rows. High `priorities` are tried first."""
    if form.width > 1:
        return None
    witness = _search_duplicate_rows(form, gram)
    if witness is not None or gram.kernel.is_strictly_positive_definite:
        return witness
    if priorities is None:
        priorities = np.random.default_rng(0).random(len(gram))
    if isinstance(gram.kernel, Polynomial):
        return _search_monomials(form, gram, gram.kernel, deadline, max_rows, priorities)
    if form.is_hard:
        return _search_nearest_points(form, gram, deadline, max_rows, priorities)
    if not gram.kernel.is_linear and len(gram) > max_rows:
        return None
    if witness := check_witness(form, gram, form.signs * priorities):  # the backend's β is often a witness already
        return witness
    features = gram.X if gram.kernel.is_linear else _compute_features(gram, np.arange(len(gram)))
    return _search_reduced_hulls(form, gram, features, deadline, form.signs * priorities)


def _search_duplicate_rows(form: StandardForm, gram: Gram) -> Witness | None:
    """Look for a row that occurs in both classes. It cancels itself under any kernel."""
    signs = form.signs
    first_rows = find_first_equal_rows(gram.raw, np.zeros(len(gram)))
    conflicts = np.flatnonzero(signs[first_rows] != signs)
    if not conflicts.size:
        return None
    positive_capacity = np.bincount(first_rows, np.minimum(np.abs(form.hi), _LARGE_BOUND))[first_rows]
    negative_capacity = np.bincount(first_rows, np.minimum(np.abs(form.lo), _LARGE_BOUND))[first_rows]
    overlap = np.minimum(positive_capacity, negative_capacity)
    if form.is_hard:  # one conflict is enough
        overlap[first_rows != first_rows[conflicts[0]]] = 0
    capacity = np.where(signs > 0, positive_capacity, negative_capacity)
    beta = signs * overlap / capacity * np.minimum(form.hi - form.lo, _LARGE_BOUND)
    return check_witness(form, gram, beta / np.abs(beta).max())


def _search_monomials(
    form: StandardForm, gram: Gram, kernel: Polynomial, deadline: Deadline, max_rows: int, priorities: Floats
) -> Witness | None:
    """Search on explicit monomial features. In the kernel's values, rounding error would hide the small monomials."""
    X, _ = drop_empty_columns(gram.raw)
    if not X.shape[1] or (feature_count := count_monomials(kernel, X.shape[1])) > max_rows:
        return None
    rows = _select_smallest(-priorities, form.signs, _MAX_MONOMIAL_VALUES // feature_count)
    targets, lo, hi, ridge, groups = (as_readonly(field[rows]) for field in form[:5])
    subset_form = StandardForm(targets, lo, hi, ridge, groups, form.totals, 1)
    subset_gram = Gram(Linear(), compute_monomial_features(kernel, to_dense(X[rows])), form.is_balanced)
    witness = find_witness(subset_form, subset_gram, deadline, max_rows, priorities[rows])
    if witness is None:
        return None
    return Witness(np.bincount(rows, witness.weights, len(gram)).astype(float), witness.distance)


def _search_nearest_points(
    form: StandardForm, gram: Gram, deadline: Deadline, max_rows: int, priorities: Floats
) -> Witness | None:
    """Alternate between finding the hulls' nearest points on some rows, and adding the rows of least margin."""
    signs = form.signs
    is_linear = gram.kernel.is_linear
    has_intercept = len(form.totals) > 0
    margins = -priorities
    rows = np.empty(0, int)
    operation_budget = max_rows**3  # on wide separable data, each iteration makes little progress
    for _ in range(_MAX_ITERATIONS):
        entering_rows = np.setdiff1d(_select_smallest(margins, signs, max_rows // 6), rows)
        rows = np.union1d(rows, entering_rows)
        operations = len(rows) ** 2 * min(len(rows), gram.X.shape[1] if is_linear else len(gram))
        operation_budget -= operations
        if not entering_rows.size or len(rows) > max_rows or operation_budget < 0:
            break
        if _SECONDS_PER_OPERATION * operations > deadline.remaining:
            break
        if is_linear and len(rows) * len(drop_empty_columns(gram.X[rows])[1]) > _MAX_DENSE_VALUES:
            break
        weights, outputs = _find_nearest_points(signs[rows], gram, rows, has_intercept)
        if witness := check_witness(form, gram, signs * weights):
            return witness
        margins = signs * outputs
        rows = np.flatnonzero(weights)
        separation = margins[signs > 0].min() + margins[signs < 0].min() if has_intercept else margins.min()
        if separation > 0:
            break
    return None


def _find_nearest_points(signs: Floats, gram: Gram, rows: Indices, has_intercept: bool) -> tuple[Floats, Floats]:
    """Return the weights on `rows` that bring the class means closest, and all outputs along their difference."""
    is_linear = gram.kernel.is_linear
    if is_linear:
        X, used_columns = drop_empty_columns(gram.X[rows])
        features = to_dense(X)
        scale = compute_column_norms(features) / np.sqrt(
            len(rows)
        )  # separability does not depend on the columns' units
    else:
        features = _compute_features(gram, rows)
        scale = features.std(axis=0).max(initial=0) or 1.0
    if has_intercept:
        features = features - features.mean(axis=0)
    features = features / scale
    class_indicators = [signs > 0, signs < 0] if has_intercept else [signs != 0]
    system = np.vstack([features.T * signs, *class_indicators])
    rhs = np.append(np.zeros(features.shape[1]), np.ones(len(class_indicators)))
    solution = _solve_nonnegative(system, rhs)

    weights = np.zeros(len(gram))
    weights[rows] = np.maximum(solution, 0)
    coef = solution * signs
    if is_linear:
        w = np.zeros(gram.X.shape[1])
        w[used_columns] = features.T @ coef / scale
        return weights, gram.X @ w
    all_coef = np.zeros(len(gram))
    all_coef[rows] = coef - coef.mean() if has_intercept else coef
    return weights, gram.multiply(all_coef)


def _solve_nonnegative(system: Floats, rhs: Floats) -> Floats:
    """Solve non-negative least squares, with one step of iterative refinement on the positive entries."""
    try:
        solution = nnls(system, rhs, maxiter=20 * system.shape[1])[0]
    except RuntimeError:  # it cycled because of rounding, so these rows are inconclusive
        solution = np.ones(system.shape[1])
    is_positive = solution > 1e-13
    if is_positive.any():
        solution[~is_positive] = 0
        solution[is_positive] += np.linalg.lstsq(system[:, is_positive], rhs - system @ solution)[0]
    return solution


def _search_reduced_hulls(
    form: StandardForm, gram: Gram, features: Matrix, deadline: Deadline, start: Floats
) -> Witness | None:
    """Look for a feasible β with Σ β φ(x) = 0, first near `start`, and then by a linear program."""
    features = drop_empty_columns(features)[0]
    value_count = get_stored_values(features).size
    if value_count > _MAX_DENSE_VALUES or deadline.remaining <= 0:
        return None
    hulls = build_hull_form(form)
    unit = float(np.mean(hulls.hi - hulls.lo))
    scaled_features = sp.diags_array(np.sqrt(len(gram)) / compute_column_norms(features)) @ sp.csr_array(features.T)
    group_indicators = sp.csr_array(form.groups == np.arange(len(form.totals))[:, None], dtype=float)
    system = sp.vstack([scaled_features, group_indicators], "csc")
    rhs = np.append(np.zeros(features.shape[1]), hulls.totals / unit)
    lo = hulls.lo / unit
    hi = hulls.hi / unit
    beta = _project_inside_box(system, rhs, lo, hi, start / np.abs(form.totals).max() / unit)
    if (witness := check_witness(form, gram, beta)) or value_count > _MAX_LP_VALUES:
        return witness
    options = {"time_limit": max(deadline.remaining, 0)}
    beta = linprog(np.zeros(len(gram)), A_eq=system, b_eq=rhs, bounds=np.column_stack([lo, hi]), options=options).x
    return None if beta is None else check_witness(form, gram, _project_inside_box(system, rhs, lo, hi, beta))


def _project_inside_box(system: Matrix, rhs: Floats, lo: Floats, hi: Floats, beta: Floats) -> Floats:
    """Move β towards system @ β = rhs by affine scaling (Dikin, 1967), in which entries near a bound move little."""
    beta = np.clip(beta, lo, hi)
    for _ in range(_PROJECTION_STEPS):
        free = np.flatnonzero((beta > lo) & (beta < hi))
        if len(free) * len(rhs) * min(len(free), len(rhs)) > _MAX_PROJECTION_OPERATIONS:
            break
        scales = np.sqrt(np.minimum(beta - lo, hi - beta)[free])
        beta[free] += scales * np.linalg.lstsq(system[:, free].toarray() * scales, rhs - system @ beta)[0]
        beta = np.clip(beta, lo, hi)
    return beta


def _select_smallest(values: Floats, signs: Floats, count_per_class: int) -> Indices:
    order = np.argsort(values)
    return np.concatenate([order[signs[order] == sign][:count_per_class] for sign in (-1, 1)])


def _compute_features(gram: Gram, rows: Indices) -> Floats:
    """Return explicit features that reproduce K on `rows`. A conditionally definite K is centred on its first row."""
    K = gram.block(rows)
    return compute_cholesky_features(K - K[0] - K[:, :1] + K[0, 0] if gram.is_conditional else K)
