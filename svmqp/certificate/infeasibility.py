"""Proof that no margin exists: multipliers that are feasible, or a feasible direction, whose w is zero.

For a hard margin that is a point in the convex hulls of both classes. For a ν kind, the hulls are reduced ones (Crisp
and Burges, NIPS 1999).
"""

import math
from dataclasses import dataclass

import numpy as np

from svmqp.certificate.bounds import build_kernel_evaluation
from svmqp.kernels import double_double
from svmqp.kernels.gram import Gram
from svmqp.problems.presolve import find_first_equal_rows
from svmqp.problems.standard_form import StandardForm, restore_feasibility
from svmqp.utils.arrays import Floats, Indices, as_readonly, to_dense
from svmqp.utils.summation import GAMMA_1, UNIT_ROUNDOFF, compute_binned_sums

_MAX_RELATIVE_TOLERANCE = 1e-13
"""The tolerance on δ², relative to the squared distances between rows, however large the kernel's values are."""


@dataclass(frozen=True, eq=False)
class Witness:
    """Weights on the rows that prove that no margin exists."""

    weights: Floats
    """One for each variable, non-negative, and summing to 1 on each side."""
    distance: float
    """δ, between the two sides' weighted means in feature space, or between the one side's and the origin."""


def build_hull_form(form: StandardForm) -> StandardForm:
    """Return the form whose feasible β are points of the two hulls, with a total of ±1 for each side."""
    if not form.is_hard:
        total = np.abs(form.totals).max()
        return form._replace(
            lo=as_readonly(form.lo / total), hi=as_readonly(form.hi / total), totals=as_readonly(form.totals / total)
        )
    box = {"lo": as_readonly(np.maximum(form.lo, -1)), "hi": as_readonly(np.minimum(form.hi, 1))}
    if not len(form.totals):  # with no intercept, the mean of all the signed rows must be the origin
        return form._replace(**box)
    sides = {"groups": as_readonly((form.signs < 0).astype(np.int64)), "totals": as_readonly(np.array([1.0, -1.0]))}
    return form._replace(**box, **sides)


def check_witness(form: StandardForm, gram: Gram, beta: Floats) -> Witness | None:
    """Return the witness that `beta` defines, or None if its w is not zero to within rounding."""
    hulls = build_hull_form(form)
    weights = np.maximum(beta * form.signs, 0)
    sums = np.bincount(hulls.groups, weights, len(hulls.totals))
    if not sums.all():
        return None
    beta = restore_feasibility(hulls, form.signs * weights / sums[hulls.groups], False)
    coef = form.sum_by_row(beta)
    rows = np.flatnonzero(coef)
    check_distance = _check_linear_distance if gram.kernel.is_linear else _check_kernel_distance
    distance = check_distance(gram, rows, coef[rows])
    return None if distance is None else Witness(np.abs(beta), distance)


def _check_linear_distance(gram: Gram, rows: Indices, coef: Floats) -> float | None:
    """Return δ if it counts as zero. Each feature has its own tolerance, so a large column hides no small margin."""
    X = gram.X[rows]
    sums = np.zeros((2, X.shape[1]))
    double_double.add_matvec(X, coef, sums, is_transposed=True)
    distances = np.abs(sums[0] + sums[1])
    max_values = to_dense(abs(X).max(axis=0)).ravel()
    # Centring rounded each value once.
    errors = (GAMMA_1 + double_double.bound_sum_error(len(rows))) * float(np.abs(coef).sum()) * max_values
    is_zero = (distances + errors <= 8 * _compute_tolerance(len(rows)) * max_values).all()
    return float(np.linalg.norm(distances)) if is_zero else None


def _check_kernel_distance(gram: Gram, rows: Indices, coef: Floats) -> float | None:
    """Return a bound on δ if it counts as zero."""
    first_equal_rows = find_first_equal_rows(gram.raw[rows], np.zeros(len(rows)))
    if (np.abs(compute_binned_sums(coef, first_equal_rows, len(rows))) <= 8 * _compute_tolerance(len(rows))).all():
        return 0.0
    # Under RBF, distinct rows are independent. A polynomial is checked on its monomials, as a linear problem.
    if gram.kernel.has_formula:
        return None
    evaluation = build_kernel_evaluation(coef, *gram.compute_extended_matvec(rows, coef))
    max_squared_norm = max(evaluation.squared_norm, 0) + evaluation.squared_norm_error
    tolerance = _compute_tolerance(len(rows)) * float(np.abs(coef) @ gram.row_norms[rows]) ** 2
    K = gram.block(rows)
    squared_radius = float((K.diagonal() - 2 * K[0] + K[0, 0]).max())
    return (
        math.sqrt(max_squared_norm + tolerance)
        if max_squared_norm <= tolerance <= _MAX_RELATIVE_TOLERANCE * squared_radius
        else None
    )


def _compute_tolerance(row_count: int) -> float:
    """Return the relative distance that counts as zero, which is what float64 weights on these rows can reach.

    It defines "no margin", and is not an error bound: the distance is evaluated with its own worst-case bound.
    """
    return UNIT_ROUNDOFF * (2 + math.sqrt(row_count))
