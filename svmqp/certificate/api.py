"""`certify`: the certificate of an answer from any source."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from svmqp.certificate.bounds import compute_min_margin
from svmqp.certificate.certifier import CertifiedBounds, Certifier
from svmqp.certificate.recovery import recover_multipliers
from svmqp.certificate.result import Candidate, Certificate
from svmqp.problems.presolve import PresolvedProblem
from svmqp.problems.problem import Problem, require_convex, require_problem
from svmqp.problems.standard_form import StandardForm
from svmqp.problems.validation import validate_vector
from svmqp.utils.arrays import Floats
from svmqp.utils.errors import InputError

_REFERENCE_TOL = 1e-6
"""It decides whether extended precision is worthwhile, since the caller sets no tolerance."""
_MIN_REPORTED_ERROR = 1.5e-7
"""A smaller relative violation or scale change gets no note, because other solvers may hold C or ν in float32."""


def certify(
    problem: Problem,
    alpha: Any = None,
    w: Any = None,
    coef: Any = None,
    b: Any = None,
    *,
    beta: Any = None,
    row_numbers: Any = None,
) -> Certificate:
    """Bound the optimum from multipliers, from a model, or from both. The answer is evaluated as it is given.

    Parameters
    ----------
    problem : Problem
        The problem that the answer is for.
    alpha : array-like of shape (n_rows,), optional
        The multipliers without their signs. A regression needs `beta` instead.
    w : array-like of shape (n_features,), optional
        The model of the linear kernel. By default, the model is w = Σ β φ(x).
    coef : array-like of shape (n_rows,), optional
        The model of any kernel. For the linear kernel, the model that is evaluated is ``w = X.T @ coef``.
    b : float, optional
        The intercept. By default, the best for the model.
    beta : array-like of shape (n_rows,), optional
        The signed multipliers. By default they are `coef`, or are fitted to `w`.
    row_numbers : array-like of shape (n_rows,), optional
        The number by which the notes refer to each row. By default, rows count from 1.

    Returns
    -------
    Certificate
        The bounds and the KKT residuals.

    Examples
    --------
    >>> import svmqp
    >>> problem = svmqp.Problem([[-1], [1]], [0, 1])
    >>> svmqp.certify(problem, alpha=[0.5, 0.5]).gap < 1e-12
    True
    >>> round(svmqp.certify(problem, alpha=[0.25, 0.25]).gap, 3)
    0.667
    """
    require_problem(problem)
    require_convex(problem, "certify an answer")
    _validate_argument_combination(problem, alpha, w, coef, beta)
    if coef is not None:
        coef = validate_vector(coef, problem.rows, "coef")
        if coef[problem.weights == 0].any():
            raise InputError("coef must be zero on rows of weight zero, which are not part of the problem.")
    if w is not None:
        w = validate_vector(w, problem.features, "w", per="feature")
    if b is not None:
        b = validate_vector(np.ravel(b), 1, "b", per="model")[0]
        if b and not problem.intercept:
            raise InputError(f"The problem has no intercept, so b must be 0, not {b:g}.")

    presolved = PresolvedProblem(problem)
    form = problem.kind.build_standard_form(problem.y - presolved.offset, problem.costs, problem.intercept)
    multipliers = _build_multipliers(problem, form, alpha, beta, coef)
    merged_multipliers = None if multipliers is None else _merge_multipliers(presolved, form, multipliers)
    weights = _build_weights(presolved, form, w, coef, multipliers)
    certifier = Certifier(presolved, _REFERENCE_TOL, is_b_centred=False)

    def compute_bounds(scale: float) -> CertifiedBounds:
        scaled_b = None if b is None else scale * b
        if problem.is_linear:
            return certifier(Candidate(beta=merged_multipliers, w=scale * weights, b=scaled_b))
        return certifier(Candidate(beta=merged_multipliers, coef=scale * weights, b=scaled_b))

    scale = 1.0
    bounds = compute_bounds(scale)
    if (w is not None or coef is not None) and problem.kind.divides_model(bounds.upper.intercepts):
        # The model does not record its divisor. At scale s its objective is ½ s² ‖w‖² + s · linear_term.
        squared_norm = bounds.upper.evaluation.squared_norm
        linear_term = bounds.primal - squared_norm / 2
        if linear_term < 0 < squared_norm:
            scale = -linear_term / squared_norm
            bounds = compute_bounds(scale)
    if multipliers is None:
        bounds = bounds._replace(lower=recover_multipliers(certifier, bounds))
        return certifier.issue_certificate(bounds, model_scale=scale)
    certificate = certifier.issue_certificate(bounds, (form, multipliers), scale)
    notes = _describe_infeasibility(problem, form, multipliers, certificate, row_numbers)
    return replace(certificate, notes=notes + _describe_margin_scaling(presolved, bounds))


def infer_divisor(form: StandardForm, coef: Floats) -> float:
    """Return the ρ by which a nu-svc model was divided, from Σ α = ν Σ c. It is 1 for the other kinds."""
    is_divided = form.is_homogeneous and form.is_balanced and coef.any()
    return float(np.abs(form.totals).sum() / np.abs(coef).sum()) if is_divided else 1.0


def _validate_argument_combination(problem: Problem, alpha: Any, w: Any, coef: Any, beta: Any) -> None:
    if alpha is None and beta is None and w is None and coef is None:
        raise InputError("There is nothing to certify: pass multipliers (alpha or beta), a model (w or coef), or both.")
    if w is not None and not problem.is_linear:
        raise InputError("w is a model for the linear kernel only; pass coef for any other.")
    if w is not None and coef is not None:
        raise InputError("Pass the model as w or as coef, not both.")
    if alpha is not None and beta is not None:
        raise InputError("Pass the multipliers as alpha or as beta, not both.")
    if alpha is not None and problem.kind.task == "regression":
        raise InputError("A regression's multipliers have signs; pass them as beta, not as alpha.")


def _build_multipliers(
    problem: Problem, form: StandardForm, alpha: Any, beta: Any, coef: Floats | None
) -> Floats | None:
    """Return β for each variable of the user's own rows, or None if only w was given."""
    if alpha is not None:
        return validate_vector(alpha, problem.rows, "alpha") * problem.y
    if beta is not None:
        return form.split_coef(validate_vector(beta, problem.rows, "beta"))
    return None if coef is None else form.split_coef(coef * infer_divisor(form, coef))


def _merge_multipliers(presolved: PresolvedProblem, form: StandardForm, multipliers: Floats) -> Floats:
    """Clip the multipliers to their bounds, and sum them over equal rows."""
    clipped = np.clip(multipliers, form.lo, form.hi).reshape(-1, form.width)
    return np.column_stack([presolved.sum_duplicates(column) for column in clipped.T]).ravel()


def _build_weights(
    presolved: PresolvedProblem, form: StandardForm, w: Floats | None, coef: Floats | None, multipliers: Floats | None
) -> Floats:
    """Return the model for the presolved problem: w for the linear kernel, and coef for any other."""
    if w is not None:
        return w
    if coef is not None:
        return presolved.original.X.T @ coef if presolved.is_linear else presolved.sum_duplicates(coef)
    assert multipliers is not None
    merged_coef = presolved.sum_duplicates(form.sum_by_row(multipliers))
    return presolved.X.T @ merged_coef if presolved.is_linear else merged_coef


def _describe_infeasibility(
    problem: Problem, form: StandardForm, beta: Floats, certificate: Certificate, row_numbers: Any
) -> tuple[str, ...]:
    """Return a note if the multipliers violate their own constraints."""
    violations = []
    distances = np.where(form.lo < form.hi, np.maximum(form.lo - beta, beta - form.hi), 0)
    if distances.max() > _MIN_REPORTED_ERROR * np.abs(beta).max():
        k = int(distances.argmax())
        row = k // form.width
        is_regression = problem.kind.task == "regression"
        value = beta[k] if is_regression else beta[k] * problem.y[row]
        if value < 0 and not is_regression:
            violation = "is negative"
        else:
            violation = f"is beyond its bound {abs(np.clip(beta[k], form.lo[k], form.hi[k])):g}"
        row_number = row + 1 if row_numbers is None else row_numbers[row]
        violations.append(f"in row {row_number}, {'β' if is_regression else 'α'} = {value:g} {violation}")
    for name in ("stationary_b", "stationary_nu"):
        if certificate.kkt.get(name, 0) > _MIN_REPORTED_ERROR:
            violations.append(f"{problem.kind.conditions[name]} does not hold")
    if not violations:
        return ()
    return (
        f"The multipliers are not feasible: {', and '.join(violations)}. The lower bound is for them made feasible.",
    )


def _describe_margin_scaling(presolved: PresolvedProblem, bounds: CertifiedBounds) -> tuple[str, ...]:
    """Return a note if a hard margin's upper bound is for a multiple of the model."""
    if not (presolved.is_hard and bounds.primal < math.inf):
        return ()
    margin, _ = compute_min_margin(presolved.form, bounds.upper.evaluation, bounds.upper.intercepts[0])
    if abs(margin - 1) <= _MIN_REPORTED_ERROR:
        return ()
    return (f"The model's least y f(x) is {margin:.6g}, so the upper bound is for the model divided by that.",)
