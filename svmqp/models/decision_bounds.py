"""Intervals that contain the exact optimum's decision values, and the labels that they prove."""

from collections.abc import Iterator
from dataclasses import astuple
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import scipy.sparse as sp

from svmqp.certificate.enclosure import UNBOUNDED
from svmqp.certificate.result import Certificate, MulticlassCertificate
from svmqp.kernels.functions import Kernel
from svmqp.kernels.gram import Gram
from svmqp.kernels.rounding import count_row_terms
from svmqp.models.multiclass import Scheme, get_class_pairs, select_classes
from svmqp.problems import validation
from svmqp.utils.arrays import Floats, Indices, Mask, Matrix, to_dense
from svmqp.utils.errors import InputError
from svmqp.utils.matrix_ops import compute_squared_row_norms
from svmqp.utils.summation import GAMMA_1

_VALUES_PER_CHUNK = 2**21
_TOLERANCES = tuple(float(f"1e-{exponent}") for exponent in range(1, 14))
"""The last is about the smallest gap that float64 can certify."""
_MAX_ERROR_PER_FEATURE = 3 * 1024
"""Units of roundoff in one kernel value, per stored feature and per degree. The RBF kernel's is the largest."""


class CertifiedModel(Protocol):
    """The part of `Model` that the bounds read."""

    @property
    def kernel(self) -> Kernel: ...
    @property
    def support_vectors(self) -> Matrix: ...
    @property
    def support(self) -> Indices | None: ...
    @property
    def coef(self) -> Matrix: ...
    @property
    def w(self) -> Matrix | None: ...
    @property
    def b(self) -> Floats: ...
    @property
    def intercept_scaling(self) -> float | None: ...
    @property
    def scheme(self) -> Scheme: ...
    @property
    def classes(self) -> np.ndarray | None: ...
    @property
    def zero_is_positive(self) -> bool: ...
    @property
    def break_ties(self) -> bool: ...
    @property
    def certificate(self) -> Certificate | None: ...
    @property
    def task(self) -> str: ...
    @property
    def predicts_most_probable(self) -> bool: ...

    def compute_decision_values(self, X: Matrix) -> Floats: ...

    def with_feature_count(self, feature_count: int) -> Self: ...


class Intervals(NamedTuple):
    """A model's own values, and bounds on the optimum's. Each has a row for each subproblem."""

    values: Floats
    lower: Floats
    upper: Floats


class LabelSummary(NamedTuple):
    """How many predicted labels are proved to be the exact optimum's."""

    is_certified: Mask
    """One for each row."""
    deciding_tol: float | None
    """An estimate of the tol that would decide the other rows. None if there are none, or if no tol would."""

    def __str__(self) -> str:
        row_count = len(self.is_certified)
        if self.is_certified.all():
            return f"All {row_count:,} labels are proved to be the exact optimum's."
        count = f"{self.is_certified.sum():,} of {row_count:,} labels are proved to be the exact optimum's."
        if self.deciding_tol is None:
            return f"{count} Some of the others are too near the boundary for any tol to decide."
        return f"{count} A tol of about {self.deciding_tol:.0e} would decide the rest."

    def to_dict(self) -> dict[str, Any]:
        return {"certified_labels": int(self.is_certified.sum()), "deciding_tol": self.deciding_tol}


class DecisionBounds:
    """The bounds of one model on prepared rows X. `diagonal` is k(x, x) for each row, with a precomputed kernel."""

    def __init__(self, model: CertifiedModel, X: Matrix, diagonal: Any = None) -> None:
        certificates = _get_certificates(model)
        self._model = model.with_feature_count(X.shape[1])
        self._X = X
        self._row_norms = _compute_row_norms(model, X, diagonal)
        self._gaps = np.array([each.gap for each in certificates])[:, None]
        enclosures = [astuple(each.enclosure or UNBOUNDED) for each in certificates]
        self._enclosures = np.array(enclosures).T[:, :, None]

    def bound_values(self) -> tuple[Floats, Floats]:
        """Return bounds with the layout of `Model.compute_decision_values`."""
        chunks = list(self._generate_intervals())
        return np.hstack([each.lower for each in chunks]).T, np.hstack([each.upper for each in chunks]).T

    def bound_scores(self, is_pairwise: bool = False) -> tuple[Floats, Floats]:
        """Return bounds with the layout of `Model.decision_function`, or of scikit-learn's "ovo" if `is_pairwise`."""
        if self._model.scheme != Scheme.ONE_VS_ONE:
            lower, upper = self.bound_values()
            return (lower[:, 0], upper[:, 0]) if self._model.scheme == Scheme.SINGLE else (lower, upper)
        if is_pairwise:
            lower, upper = self.bound_values()
            return -upper, -lower  # scikit-learn's value is positive for the first class of a pair
        lower, upper = np.concatenate([self._bound_class_scores(each, True) for each in self._generate_intervals()], 2)
        return lower.T, upper.T

    def find_certified_labels(self) -> Mask:
        """Return whether the model's label for each row is proved to be the optimum's."""
        return np.concatenate([self._check_labels(intervals) for intervals in self._generate_intervals()])

    def summarize_labels(self) -> LabelSummary:
        """Count the certified labels, and estimate the tol for the rest: an interval's width scales with √gap."""
        masks = []
        tolerances = list(_TOLERANCES)
        for intervals in self._generate_intervals():
            is_certified = self._check_labels(intervals)
            masks.append(is_certified)
            undecided = Intervals(*(array[:, ~is_certified] for array in intervals))
            while tolerances and not self._check_labels(self._shrink(undecided, tolerances[0])).all():
                del tolerances[0]
        is_certified = np.concatenate(masks)
        return LabelSummary(is_certified, tolerances[0] if tolerances and not is_certified.all() else None)

    def _generate_intervals(self) -> Iterator[Intervals]:
        chunk_size = max(1, _VALUES_PER_CHUNK // len(self._gaps))
        for start in range(0, max(self._X.shape[0], 1), chunk_size):
            yield self._compute_intervals(slice(start, start + chunk_size))

    @np.errstate(invalid="ignore", over="ignore")
    def _compute_intervals(self, rows: slice) -> Intervals:
        X = self._X[rows]
        row_norms = self._row_norms[rows]
        radius, b_low, b_high, scale_low, scale_high = self._enclosures
        values = self._model.compute_decision_values(X).T
        errors = radius * row_norms + self._bound_prediction_errors(X, row_norms)
        errors += 8 * GAMMA_1 * (np.abs(values) + np.abs(self._model.b)[:, None])
        lower = values + b_low - errors
        upper = values + b_high + errors
        lower *= np.where(lower < 0, scale_high, scale_low)
        upper *= np.where(upper > 0, scale_high, scale_low)
        return Intervals(values, np.where(np.isnan(lower), -np.inf, lower), np.where(np.isnan(upper), np.inf, upper))

    def _bound_prediction_errors(self, X: Matrix, row_norms: Floats) -> Floats:
        """Bound the rounding error of w·φ(x) as the model computes it, in any order of summation."""
        model = self._model
        vector_count = model.coef.shape[1]
        if model.kernel.is_precomputed:
            return (vector_count + 1) * GAMMA_1 * to_dense(abs(model.coef) @ abs(X[:, model.support]).T)
        term_count = count_row_terms(X).max(initial=0)
        if model.w is not None:
            return (term_count + 1) * GAMMA_1 * np.outer(np.sqrt(compute_squared_row_norms(model.w)), row_norms)
        term_count = max(term_count, count_row_terms(model.support_vectors).max(initial=0))
        value_error = _MAX_ERROR_PER_FEATURE * (term_count + 8) * model.kernel.parameters.get("degree", 1)
        return (2 * vector_count + value_error) * GAMMA_1 * np.outer(self._weighted_l1_norms, row_norms)

    @cached_property
    def _weighted_l1_norms(self) -> Floats:
        model = self._model
        return abs(model.coef) @ _compute_row_norms(model, model.support_vectors, None)

    def _check_labels(self, intervals: Intervals) -> Mask:
        model = self._model
        if model.task == "regression":
            raise InputError("A regression predicts numbers and not labels; use compute_decision_bounds.")
        if model.predicts_most_probable:
            raise InputError("This model's labels come from its calibrated probabilities, which no certificate covers.")
        class_count = 0 if model.classes is None else len(model.classes)
        values = np.ascontiguousarray(intervals.values)
        predicted = select_classes(values, model.scheme, class_count, model.zero_is_positive, model.break_ties)
        if model.scheme == Scheme.SINGLE:
            return np.where(predicted == 1, intervals.lower[0] > 0, intervals.upper[0] < 0)
        lower = intervals.lower
        upper = intervals.upper
        if model.scheme == Scheme.ONE_VS_ONE:
            lower, upper = self._bound_class_scores(intervals, model.break_ties)
        return _is_strict_maximum(predicted, lower, upper)

    def _bound_class_scores(self, intervals: Intervals, uses_values: bool) -> Floats:
        """Bound each class's votes plus its tie-breaker: its decision values, or else its index among the classes."""
        as_first, as_second = self._pair_incidence
        lower = np.clip(intervals.lower, -1e200, 1e200)
        upper = np.clip(intervals.upper, -1e200, 1e200)
        min_votes = as_second @ (lower > 0) + as_first @ (upper < 0)
        max_votes = as_second @ (upper >= 0) + as_first @ (lower <= 0)
        votes = np.array([min_votes, max_votes])
        if not uses_values:
            return votes - np.linspace(0, 0.5, len(min_votes))[:, None]
        sums = np.array([as_second @ lower - as_first @ upper, as_second @ upper - as_first @ lower])
        rounding = 4 * GAMMA_1 * len(min_votes) * np.array([-1, 1])[:, None, None]
        return votes + sums / (3 * (1 + np.abs(sums))) + rounding

    @cached_property
    def _pair_incidence(self) -> tuple[Matrix, Matrix]:
        """Two matrices, classes × pairs, that mark each pair's first class and its second."""
        class_count = len(np.asarray(self._model.classes))
        identity = sp.eye_array(class_count, format="csc")
        first, second = get_class_pairs(class_count)
        return identity[:, first], identity[:, second]

    @np.errstate(invalid="ignore", divide="ignore")
    def _shrink(self, intervals: Intervals, tol: float) -> Intervals:
        """Estimate the intervals that a gap of `tol` would give."""
        values, lower, upper = intervals
        factors = np.sqrt(np.minimum(tol / self._gaps, 1))
        return Intervals(values, values - factors * (values - lower), values + factors * (upper - values))


def _is_strict_maximum(predicted: Indices, lower: Floats, upper: Floats) -> Mask:
    """Return whether each column's predicted class scores above every other class."""
    is_predicted = np.arange(len(lower))[:, None] == predicted
    return ((lower[predicted, np.arange(len(predicted))] > upper) | is_predicted).all(axis=0)


def _get_certificates(model: CertifiedModel) -> list[Certificate]:
    """Return the certificate of each subproblem. One that had no rows is constant, so any certificate holds for it."""
    certificate = model.certificate
    if certificate is None:
        raise InputError(
            "The model has no certificate, so its predictions have no bounds; "
            "svmqp.audit(model, X, y) on its training data gives one that has compute_decision_bounds."
        )
    if certificate.enclosure is None:
        raise InputError(
            "The model's certificate does not bound its predictions, because its kernel is not positive semi-definite "
            "or because svmqp 0.2 saved it; in the second case, use svmqp.audit(model, X, y) on its training data."
        )
    if model.scheme == Scheme.SINGLE:
        return [certificate]
    classes = np.asarray(model.classes).tolist()
    by_labels = certificate.pairs if isinstance(certificate, MulticlassCertificate) else {}
    if model.scheme == Scheme.ONE_VS_REST:
        return [by_labels.get((None, label), certificate) for label in classes]
    return [
        by_labels.get((classes[i], classes[j]), certificate)
        for i, j in zip(*get_class_pairs(len(classes)), strict=True)
    ]


def _compute_row_norms(model: CertifiedModel, X: Matrix, diagonal: Any) -> Floats:
    """Return ‖φ(x)‖ for each row of X."""
    if model.kernel.is_precomputed:
        if diagonal is None:
            raise InputError(
                "With a precomputed kernel, the bounds need k(x, x) for each row of X; pass it as diagonal."
            )
        return np.sqrt(np.abs(validation.validate_vector(diagonal, X.shape[0], "diagonal")))
    if diagonal is not None:
        raise InputError(f"diagonal is only for a precomputed kernel, and the model's kernel is {model.kernel.name}.")
    row_norms = Gram(model.kernel, X).row_norms if X.shape[0] else np.empty(0)
    return np.hypot(row_norms, model.intercept_scaling or 0)  # a penalised intercept is one more feature
