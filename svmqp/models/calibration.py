"""Probability calibration: fitting Platt's sigmoids, and mapping decision values to class probabilities.

A calibration is a mapping of named arrays, which a model file stores under the same names. No certificate covers it.

References
----------
Lin, Lin and Weng, "A note on Platt's probabilistic outputs for support vector machines" (2007).
Wu, Lin and Weng, "Probability estimates for multi-class classification by pairwise coupling" (2004).
"""

from collections.abc import Mapping
from enum import Enum

import numpy as np
from scipy.special import expit, softmax

from svmqp.models.multiclass import Scheme, compute_class_scores, get_class_pairs
from svmqp.utils.arrays import Floats, Indices, Mask

type Calibration = Mapping[str, Floats]

LIBSVM_PARAMETERS = ("probA", "probB", "prob_density_marks")
"""What `svm-train -b 1` adds to a model. A regression has only probA, the scale of its Laplace noise."""

_MIN_PAIRWISE_PROBABILITY = 1e-7  # LIBSVM's
_COUPLING_TOLERANCE = 0.005  # LIBSVM's, before it is divided by the class count
_DENSITY_MARK_COUNT = 10
_MAX_NEWTON_ITERATIONS = 100
_MAX_STEP_HALVINGS = 40
_NEWTON_DECREMENT_TOLERANCE = 1e-10
_HESSIAN_RIDGE = 1e-12
_ARMIJO_FRACTION = 1e-4


class CalibrationMethod(Enum):
    """Each value names the method's arrays."""

    PAIRWISE_SIGMOID = ("probA", "probB")
    """LIBSVM's and svmqp's: P(first class | pair) = 1 / (1 + exp(−A f + B)), and then pairwise coupling."""
    DENSITY_MARKS = ("prob_density_marks",)
    """LIBSVM's one-class method: the bin of f among ten quantiles."""
    SIGMOID = ("sigmoid_slopes", "sigmoid_offsets")
    """scikit-learn's: 1 / (1 + exp(slope · score + offset)) for each class, normalized."""
    ISOTONIC = ("isotonic_scores", "isotonic_probabilities", "isotonic_counts")
    """scikit-learn's: a piecewise linear function for each class, normalized. The knots are concatenated."""
    TEMPERATURE = ("inverse_temperature",)
    """scikit-learn's: the softmax of the scaled scores."""

    @classmethod
    def from_calibration(cls, calibration: Calibration) -> CalibrationMethod | None:
        """Return the method, or None if the calibration gives no class probabilities."""
        return next((method for method in cls if set(method.value) == calibration.keys()), None)

    @property
    def is_from_sklearn(self) -> bool:
        return self.value[0] not in LIBSVM_PARAMETERS


PARAMETER_NAMES = tuple(name for method in CalibrationMethod for name in method.value)


def compute_probabilities(calibration: Calibration, values: Floats, scheme: Scheme, class_count: int) -> Floats:
    """Map decision values, subproblems × rows, to probabilities, classes × rows."""
    method = CalibrationMethod.from_calibration(calibration)
    assert method is not None
    parameters = [calibration[name] for name in method.value]
    if method == CalibrationMethod.PAIRWISE_SIGMOID:
        slopes, offsets = parameters
        pairwise = expit(slopes[:, None] * values - offsets[:, None])
        pairwise = pairwise.clip(_MIN_PAIRWISE_PROBABILITY, 1 - _MIN_PAIRWISE_PROBABILITY)
        return np.vstack([pairwise, 1 - pairwise]) if class_count == 2 else _couple_pairwise(pairwise, class_count)
    if method == CalibrationMethod.DENSITY_MARKS:
        inlier = (np.searchsorted(parameters[0], values[0], "right") / _DENSITY_MARK_COUNT).clip(0.001, 0.999)
        return np.array([1 - inlier, inlier])

    scores = compute_class_scores(values, class_count) if scheme == Scheme.ONE_VS_ONE else values
    if method == CalibrationMethod.TEMPERATURE:
        return softmax(parameters[0] * (np.vstack([-scores, scores]) if class_count == 2 else scores), axis=0)
    if method == CalibrationMethod.SIGMOID:
        slopes, offsets = parameters
        probabilities = expit(-(slopes[:, None] * scores + offsets[:, None]))
    else:
        probabilities = _interpolate_isotonic(scores, *parameters)
    if class_count == 2:
        return np.vstack([1 - probabilities, probabilities])
    totals = probabilities.sum(axis=0)
    return np.divide(probabilities, totals, out=np.full_like(probabilities, 1 / class_count), where=totals > 0)


def validate_calibration(calibration: Calibration, scheme: Scheme, class_count: int, subproblem_count: int) -> None:
    """Raise ValueError if the arrays do not match the model. `class_count` is 0 unless it is a classifier."""
    method = CalibrationMethod.from_calibration(calibration)
    score_count = 1 if scheme == Scheme.SINGLE else class_count
    match method:
        case None if calibration.keys() <= {"probA"}:
            return
        case CalibrationMethod.PAIRWISE_SIGMOID if class_count and scheme != Scheme.ONE_VS_REST:
            lengths = [subproblem_count, subproblem_count]
        case CalibrationMethod.DENSITY_MARKS if not class_count:
            lengths = [_DENSITY_MARK_COUNT]
        case CalibrationMethod.SIGMOID if class_count:
            lengths = [score_count, score_count]
        case CalibrationMethod.TEMPERATURE if class_count:
            lengths = [1]
        case CalibrationMethod.ISOTONIC if class_count and calibration["isotonic_counts"].min() >= 1:
            knot_count = int(calibration["isotonic_counts"].sum())
            lengths = [knot_count, knot_count, score_count]
        case _:
            raise ValueError(f"its calibration ({', '.join(calibration)}) does not match its classes")
    for name, length in zip(method.value, lengths, strict=True):
        if calibration[name].shape != (length,) or not np.isfinite(calibration[name]).all():
            raise ValueError(f"{name} must be {length:,} finite numbers")


def fit_pairwise_sigmoids(values: Floats, pairs: Indices, is_second: Mask) -> Calibration:
    """Fit Platt's sigmoid for every pair of classes, by maximum likelihood on smoothed targets.

    Each entry is one out-of-fold decision value, the index of its pair, and whether its row has the second class.
    """
    sizes = np.bincount(pairs)
    second_counts = np.bincount(pairs, is_second)
    first_counts = sizes - second_counts
    targets = np.where(is_second, 1 - 1 / (second_counts + 2)[pairs], 1 / (first_counts + 2)[pairs])

    # Standardized values keep the Hessians well conditioned at any C.
    means = np.bincount(pairs, values) / sizes
    deviations = np.sqrt(np.bincount(pairs, (values - means[pairs]) ** 2) / sizes)
    deviations[deviations <= np.finfo(float).eps * sizes * np.abs(means)] = np.inf  # a constant has no slope
    slopes, offsets = _fit_logistic_regressions((values - means[pairs]) / deviations[pairs], targets, pairs)
    slopes /= deviations
    # P(second) = expit(slope · f + offset), and LIBSVM writes P(first) = expit(A f − B).
    return {"probA": -slopes, "probB": offsets - slopes * means}


def _fit_logistic_regressions(x: Floats, targets: Floats, groups: Indices) -> tuple[Floats, Floats]:
    """Return the slope and the offset for each group, by Newton's method with backtracking on all groups at once."""

    def compute_losses(parameters: Floats) -> Floats:
        logits = parameters[0, groups] * x + parameters[1, groups]
        return np.bincount(groups, np.logaddexp(0, logits) - targets * logits)

    parameters = np.zeros((2, groups.max() + 1))
    losses = compute_losses(parameters)
    for _ in range(_MAX_NEWTON_ITERATIONS):
        probabilities = expit(parameters[0, groups] * x + parameters[1, groups])
        residuals = probabilities - targets
        curvatures = probabilities * (1 - probabilities)
        gradient = np.array([np.bincount(groups, residuals * x), np.bincount(groups, residuals)])
        h11 = np.bincount(groups, curvatures * x * x) + _HESSIAN_RIDGE
        h12 = np.bincount(groups, curvatures * x)
        h22 = np.bincount(groups, curvatures) + _HESSIAN_RIDGE
        steps = np.array([h12 * gradient[1] - h22 * gradient[0], h12 * gradient[0] - h11 * gradient[1]])
        steps /= h11 * h22 - h12**2
        decrements = -(gradient * steps).sum(axis=0)
        is_active = decrements > _NEWTON_DECREMENT_TOLERANCE * losses
        if not is_active.any():
            break
        step_sizes = is_active.astype(float)
        for _ in range(_MAX_STEP_HALVINGS):
            new_losses = compute_losses(parameters + step_sizes * steps)
            is_rejected = new_losses > losses - _ARMIJO_FRACTION * step_sizes * decrements
            if not is_rejected.any():
                break
            step_sizes[is_rejected] /= 2
        parameters += step_sizes * steps
        losses = new_losses
    return parameters[0], parameters[1]


def _couple_pairwise(pairwise: Floats, class_count: int) -> Floats:
    """Minimize pᵀQp subject to Σ p = 1 for each row, with LIBSVM's iteration and stopping rule.

    `pairwise` is P(first class | pair), pairs × rows. An exact solve would differ from svm-predict by about 1e-3.
    """
    first, second = get_class_pairs(class_count)
    row_count = pairwise.shape[1]
    r = np.zeros((class_count, class_count, row_count))  # r[i, j] is P(i | i or j)
    r[first, second] = pairwise
    r[second, first] = 1 - pairwise
    Q = -r * r.transpose(1, 0, 2)
    Q[np.diag_indices(class_count)] = np.square(r).sum(axis=0)

    p = np.full((class_count, row_count), 1 / class_count)
    for _ in range(max(100, class_count)):
        Qp = np.einsum("ijr,jr->ir", Q, p)
        pQp = (p * Qp).sum(axis=0)
        is_active = np.abs(Qp - pQp).max(axis=0) >= _COUPLING_TOLERANCE / class_count
        if not is_active.any():
            break
        for i in range(class_count):
            step = np.where(is_active, (pQp - Qp[i]) / Q[i, i], 0)
            p[i] += step
            p /= 1 + step
            pQp = (pQp + step * (step * Q[i, i] + 2 * Qp[i])) / (1 + step) ** 2
            Qp = (Qp + step * Q[i]) / (1 + step)
    return p


def _interpolate_isotonic(scores: Floats, knots: Floats, probabilities: Floats, knot_counts: Floats) -> Floats:
    boundaries = np.cumsum(knot_counts[:-1], dtype=int)
    curves = zip(scores, np.split(knots, boundaries), np.split(probabilities, boundaries), strict=True)
    return np.array([np.interp(*curve) for curve in curves])
