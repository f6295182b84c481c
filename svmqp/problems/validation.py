"""Validation of user input. Each function returns clean values, or raises an InputError that names the cause."""

import math
from collections.abc import Mapping, Sequence
from copy import copy as shallow_copy
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import scipy.sparse as sp

from svmqp.problems.standard_form import StandardForm
from svmqp.utils.arrays import Floats, Matrix, get_column_names
from svmqp.utils.errors import InputError
from svmqp.utils.matrix_ops import has_finite_sum

_MAX_MAGNITUDE = 1e120


def validate_features(X: Any, copy: bool = False) -> Matrix:
    """Return X in float64, as a C-ordered array or a canonical CSR array, with every value finite."""
    names = get_column_names(X)
    if np.dtype(X.dtype if isinstance(X, np.ndarray) or sp.issparse(X) else float).kind == "c":
        raise InputError("X holds complex numbers; features must be real.")
    if np.ma.isMaskedArray(X):
        X = np.ma.filled(X.astype(float), np.nan)
    if sp.issparse(X):
        _check_sparse_indices(X)
        is_canonical = X.format == "csr" and X.has_canonical_format
        X = sp.csr_array(X, dtype=float, copy=copy or not is_canonical)
        X.has_canonical_format = is_canonical
        X.sum_duplicates()
        if copy:
            X.eliminate_zeros()
    else:
        try:
            X = np.array(X, dtype=float, order="C", copy=copy or None)
        except (TypeError, ValueError) as error:
            raise InputError(f"X must be a table of numbers, but {_describe_text_column(X, names) or error}.") from None
    if X.ndim != 2:
        raise InputError(f"X must have two dimensions, rows and features, but its shape is {X.shape}.")
    if X.shape[1] == 0:
        raise InputError("X has no features.")
    if not has_finite_sum(X):
        _check_finite(X, names)
    return X


def _check_sparse_indices(X: Matrix) -> None:
    """SciPy checks indices only on request, and compiled loops would write out of bounds."""
    if X.format in ("csr", "csc"):
        try:
            shallow_copy(X).check_format(full_check=True)
        except ValueError as error:
            raise InputError(f"X is not a valid sparse matrix: {error}.") from None


def _describe_text_column(X: Any, names: Sequence[str] | None) -> str | None:
    for name in names or ():
        try:
            np.asarray(X[name], dtype=float)
        except TypeError, ValueError:
            return f"column {name!r} holds text or missing values"
    return None


def _check_finite(X: Matrix, names: Sequence[str] | None) -> None:
    entries = sp.coo_array(X)
    invalid = np.flatnonzero(~np.isfinite(entries.data))
    if invalid.size:
        row = entries.row[invalid[0]]
        column = entries.col[invalid[0]]
        description = "NaN" if np.isnan(entries.data[invalid[0]]) else "an infinite value"
        raise InputError(
            f"X holds {description} in row {row + 1}, column {repr(names[column]) if names else column + 1}."
        )


def validate_targets(
    task: str, y: Any, row_count: int, is_multiclass: bool = False
) -> tuple[np.ndarray | None, np.ndarray]:
    """Return the classes, if the task has any, and y as a kind takes it. With `is_multiclass`, y is a class index."""
    if task == "novelty":
        if y is not None:
            raise InputError("Novelty detection learns from the rows alone; pass None for y.")
        if row_count == 0:
            raise InputError("X has no rows.")
        return None, np.ones(row_count)
    if y is None:
        raise InputError("y is missing; only the kind 'one-class' does without it.")
    labels = np.asarray(y)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise InputError(f"y must hold one label for each row, but its shape is {labels.shape}.")
    if len(labels) != row_count:
        raise InputError(f"X has {row_count} rows but y has {len(labels)} labels; their lengths must be equal.")
    return (
        _encode_classes(labels, is_multiclass)
        if task == "classification"
        else (None, _validate_regression_targets(labels))
    )


def _validate_regression_targets(labels: np.ndarray) -> Floats:
    if not len(labels):
        raise InputError("X has no rows.")
    if labels.dtype.kind not in "biuf":
        for row, label in enumerate(labels.tolist(), 1):
            if not isinstance(label, Real | Decimal):
                raise InputError(f"A regression's targets must be numbers, but y holds {label!r} in row {row}.")
    return validate_vector(labels, len(labels), "y")


def _encode_classes(labels: np.ndarray, is_multiclass: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the classes in sorted order, except that "+" follows "-", and each row's sign or class index."""
    try:
        if (labels != labels).any():
            raise InputError(f"y holds NaN in row {np.argmax(labels != labels) + 1}.")
        classes = np.unique(labels)
    except TypeError:
        raise InputError("y has missing labels, or labels of types that cannot be sorted together.") from None
    if len(classes) < 2:
        found = f"only the class {classes.tolist()[0]!r}" if len(classes) else "no rows"
        raise InputError(f"y has {found}; an SVM needs two classes.")
    if len(classes) > 2 and classes.dtype.kind == "f" and (classes % 1).any():
        raise InputError(
            f"y has {len(classes):,} different numbers, which look like a continuous target and not like classes; "
            "for regression use kind='svr' (--kind svr)."
        )
    if _is_sign_pair(classes):
        return classes[::-1].copy(), np.where(labels == classes[0], 1, 0 if is_multiclass else -1.0)
    if is_multiclass:
        return classes, np.searchsorted(classes, labels)
    if len(classes) > 2:
        first, second = classes.tolist()[:2]
        raise InputError(
            f"y has {len(classes)} classes, and a Problem takes two: pick one against the rest with y == {first!r}, "
            f"or a pair with svmqp.load(..., classes=[{first!r}, {second!r}]), or use svmqp.SVC."
        )
    return classes, np.where(labels == classes[1], 1.0, -1.0)


def _is_sign_pair(sorted_classes: np.ndarray) -> bool:
    """Return whether the classes are a pair such as "+" and "-", whose sort order would make "+" the negative one."""
    if len(sorted_classes) != 2 or not isinstance(sorted_classes[0], str):
        return False
    return sorted_classes[0].startswith("+") and sorted_classes[1].startswith(("-", "−", "–"))


def validate_vector(values: Any, length: int, name: str, per: str = "row") -> Floats:
    """Return a copy of `values` as `length` finite numbers."""
    try:
        values = np.array(values, dtype=float)
    except TypeError, ValueError:
        raise InputError(f"{name} must hold numbers.") from None
    if values.shape != (length,):
        raise InputError(f"{name} must hold one number for each {per} ({length}), but its shape is {values.shape}.")
    if not (is_valid := np.abs(values) < _MAX_MAGNITUDE).all():
        raise InputError(f"{name} holds NaN or a value beyond {_MAX_MAGNITUDE:g}, for {per} {is_valid.argmin() + 1}.")
    return values


def validate_sample_weight(sample_weight: Any, row_count: int) -> Floats:
    weights = (
        np.ones(row_count) if sample_weight is None else validate_vector(sample_weight, row_count, "sample_weight")
    )
    if weights.min() < 0:
        raise InputError(f"sample_weight is negative in row {weights.argmin() + 1}; weights must be 0 or more.")
    return weights


def compute_row_weights(sample_weight: Any, class_weight: Any, classes: np.ndarray | None, y: Floats) -> Floats:
    """Return each row's sample weight times its class's weight."""
    weights = validate_sample_weight(sample_weight, len(y))
    if classes is None:
        if class_weight is not None:
            raise InputError("class_weight is for classification only; use sample_weight.")
        if not weights.any():
            raise InputError("Every row has weight zero, which leaves nothing to learn from.")
        return weights
    codes = np.maximum(y, 0)
    members = {label: codes == code for code, label in enumerate(classes.tolist())}
    if isinstance(class_weight, Mapping):
        for label, weight in class_weight.items():
            if label not in members:
                raise InputError(f"class_weight names {label!r}, but the classes are {list(members)}.")
            if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
                raise InputError(f"The weight of class {label!r} must be a finite number, 0 or more, not {weight!r}.")
            weights[members[label]] *= float(weight)
    elif class_weight is not None and not (isinstance(class_weight, str) and class_weight == "balanced"):
        raise InputError(f"class_weight must be 'balanced' or a mapping from label to weight, not {class_weight!r}.")
    total = weights.sum()
    for label, rows in members.items():
        if len(classes) == 2 and not weights[rows].any():
            raise InputError(f"Every row of class {label!r} has weight zero, which leaves one class.")
        if class_weight == "balanced" and weights[rows].any():
            weights[rows] *= total / (len(classes) * weights[rows].sum())
    return weights


def validate_standard_form(form: StandardForm, kind: str) -> None:
    """Reject a user's kind whose form the solvers and the bounds do not cover."""
    rules = {
        "its targets and totals must be finite": np.isfinite(form.targets).all() and np.isfinite(form.totals).all(),
        "each variable needs lo ≤ 0 ≤ hi": ((form.lo <= 0) & (form.hi >= 0)).all(),
        "a ridge must be finite, and 0 or more": ((form.ridge >= 0) & (form.ridge < math.inf)).all(),
        "a variable with an infinite bound needs a ridge": (np.isfinite(form.hi - form.lo) | (form.ridge > 0)).all(),
        "two infinite bounds must be given as plain numbers": not (np.isinf(form.lo) & np.isinf(form.hi)).any(),
        "it needs one or two groups, numbered from 0, each with a total": len(form.totals) in (1, 2)
        and set(form.groups.tolist()) == set(range(len(form.totals))),
        "the totals of two groups must add up to zero": len(form.totals) != 2 or form.is_balanced,
    }
    for rule, holds in rules.items():
        if not holds:
            raise InputError(f"The kind {kind} does not define a standard form: {rule}.")
    min_totals = np.bincount(form.groups, form.lo) * (1 + 1e-15)
    max_totals = np.bincount(form.groups, form.hi) * (1 + 1e-15)
    if not ((min_totals <= form.totals) & (form.totals <= max_totals)).all():
        raise InputError(f"The kind {kind} has a total that its variables' bounds cannot reach.")


def validate_positive(value: Any, name: str) -> float:
    if isinstance(value, bool) or not (isinstance(value, Real) and float(value) > 0):
        raise InputError(f"{name} must be a positive number, not {value!r}.")
    return float(value)
