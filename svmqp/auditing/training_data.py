"""Reconstructing what a model was trained on: its labels, weights and support rows, and the parameters it omits."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from svmqp.data import Layout, Scaling
from svmqp.data.labels import find_classes
from svmqp.models.model import Model
from svmqp.models.multiclass import Scheme, get_class_pairs
from svmqp.problems import validation
from svmqp.problems.kinds import Kind
from svmqp.problems.presolve import find_first_equal_rows
from svmqp.solving.training_set import encode_labels
from svmqp.utils.arrays import Floats, Indices, Matrix, to_dense
from svmqp.utils.errors import InputError
from svmqp.utils.matrix_ops import compute_column_norms

_EQUALITY_TOLERANCE = 1e-9
_PARAMETER_TOLERANCE = 1.5e-7
"""How far a parameter may be from its command-line value. Some builds of svm-train read options as float32."""
_MIN_COUNT_AT_BOUND = 3
"""Two multipliers can be equal just because Σ β = 0. More are equal only at a bound."""
_SVM_TRAIN_OPTIONS = {"C": ("-c", 1), "nu": ("-n", 0.5), "epsilon": ("-p", 0.1)}
"""Each parameter's option and its default."""


def infer_parameters(model: Model, kind: Kind, rows: TrainingRows, support: Indices) -> tuple[Model, dict[str, float]]:
    """Return the model with all its parameters, and those that were inferred. InputError names one that cannot be."""
    inferred: dict[str, float] = {}
    multipliers = np.abs(model.coef.data) / rows.weights[support][model.coef.indices]  # each is at most C
    if kind.has_C and model.C is None:
        inferred["C"] = _infer_C(model, multipliers)
        model = replace(model, C=inferred["C"])
    for name in kind.parameters.keys() - model.parameters.keys():  # LIBSVM's kinds have at most one
        if name not in _SVM_TRAIN_OPTIONS:
            raise InputError(f"The kind {kind.name} has the parameter {name}, which the model does not record.")
        if not multipliers.size:
            raise _build_missing_error(name)
        inferred[name] = (
            _infer_epsilon(model, rows, support) if name == "epsilon" else _infer_nu(model, rows, multipliers)
        )
        model = replace(model, parameters={name: inferred[name]})
    return model, inferred


def _build_missing_error(name: str, hint: str = "") -> InputError:
    option, default = _SVM_TRAIN_OPTIONS[name]
    return InputError(
        f"A LIBSVM model does not record {name}, and this one does not show it: give --{name} ({name}= in Python) "
        f"as svm-train's {option} was, which is {default} by default.{hint}"
    )


def _find_active_bound(multipliers: Floats) -> float:
    """Return the largest multiplier if it lies on a bound, and otherwise NaN."""
    largest = float(multipliers.max(initial=0))
    count = np.count_nonzero(multipliers >= largest * (1 - _EQUALITY_TOLERANCE))
    return largest if count >= _MIN_COUNT_AT_BOUND else math.nan


def _infer_C(model: Model, multipliers: Floats) -> float:
    """C is the bound on which the largest multipliers lie."""
    if not multipliers.size:
        raise _build_missing_error("C")
    codes = np.zeros(len(multipliers), int) if model.classes is None else model.support_codes[model.coef.indices]
    min_bound = np.nanmin([math.inf, *(_find_active_bound(multipliers[codes == code]) for code in np.unique(codes))])
    largest = float(multipliers.max())
    if min_bound < largest * (1 - _PARAMETER_TOLERANCE):
        evidence = f"Its multipliers end at {min_bound:.6g} in one class and at {largest:.6g} in another"
        raise _build_missing_error("C", f" {evidence}, so give each -w too, with --weight.")
    if math.isnan(_find_active_bound(multipliers)):
        raise _build_missing_error("C", f" Its largest multiplier is {largest:.6g}, and C is at least that.")
    return _find_shortest_decimal(largest * (1 - _PARAMETER_TOLERANCE), largest * (1 + _PARAMETER_TOLERANCE))


def _infer_nu(model: Model, rows: TrainingRows, multipliers: Floats) -> float:
    """ν follows from Σ |β| = ν Σ c."""
    if model.classes is None:
        total_costs = (model.C or 1) * rows.weights.sum()
    else:  # a pair's coefficients are β / ρ, so those of its margin errors lie on the bound 1 / ρ
        class_weights = np.bincount(rows.y, rows.weights, len(model.classes))
        first, second = get_class_pairs(len(class_weights))
        bounds = np.array([_find_active_bound(pair) for pair in np.split(multipliers, model.coef.indptr[1:-1])])
        total_costs = bounds * (class_weights[first] + class_weights[second])
    if np.isnan(total_costs).all():
        raise _build_missing_error("nu")
    nu = float(np.nanmin(abs(model.coef).sum(axis=1) / total_costs))
    if nu > 1 + _PARAMETER_TOLERANCE:
        raise _build_missing_error("nu", " Its multipliers add up to more than these rows and this C allow.")
    return _find_shortest_decimal(nu * (1 - _PARAMETER_TOLERANCE), nu * (1 + _PARAMETER_TOLERANCE))


def _infer_epsilon(model: Model, rows: TrainingRows, support: Indices) -> float:
    """No support vector lies inside the tube, and no row whose multiplier is below its bound lies outside it."""
    residuals = rows.y - model.compute_scores(rows.X)
    beta = np.zeros(len(rows.y))
    beta[support] = model.coef.toarray()[0]
    is_below_bound = np.abs(beta) < (model.C or 1) * rows.weights * (1 - _PARAMETER_TOLERANCE)
    low = float(np.abs(residuals[is_below_bound]).max(initial=0))
    high = float((np.sign(beta) * residuals)[beta != 0].min())
    # Free support vectors make the two equal, and then they overlap by about the solver's tolerance.
    overlap = max(low - high, 0)
    epsilon = _find_shortest_decimal(min(low, high) - overlap, max(low, high) + overlap)
    if overlap > max(epsilon / 10, np.std(rows.y) / 100):  # a wrong guess would be blamed on the solver
        raise _build_missing_error("epsilon")
    return epsilon


def _find_shortest_decimal(low: float, high: float) -> float:
    """Return the non-negative number in [low, high] that has the fewest digits."""
    if low <= 0:
        return 0.0
    midpoint = (low + high) / 2
    min_digits = -math.floor(math.log10(high))
    candidates = (float(round(midpoint, digits)) for digits in range(min_digits, min_digits + 17))
    return next((value for value in candidates if low <= value <= high), float(midpoint))


_PROJECTION_COUNT = 6
_RELATIVE_TOLERANCE = 1e-5
"""Relative to a value or to its column's typical magnitude. It covers float32, and svm-scale's six digits."""


class TrainingRows(NamedTuple):
    """The data fields of a `TrainingSet`."""

    X: Matrix
    y: np.ndarray
    weights: Floats
    own_class_weights: Floats | None = None


def extract_model(source: Any, X: Any) -> tuple[Model, Matrix]:
    """Return the `Model` of an estimator or a model, and X as that model receives it."""
    if isinstance(source, Model):
        return source, source.prepare_features(X)
    from svmqp.io.sklearn import extract_model_and_input  # imports scikit-learn

    return extract_model_and_input(source, X)


def build_mismatch_error(evidence: str) -> InputError:
    return InputError(f"The model was not trained on this data: {evidence}.")


def build_training_rows(model: Model, X: Matrix, y: Any, sample_weight: Any) -> TrainingRows:
    """Validate the data against the model, and encode its labels and weights as they were in training."""
    row_count = X.shape[0]
    if y is None and model.task != "novelty":
        noun = "targets" if model.task == "regression" else "labels"
        raise InputError(f"The data has no {noun} that the model knows of; name their column with --label, or pass y.")
    if model.task != "novelty" and np.shape(y) not in ((row_count,), (row_count, 1)):
        raise InputError(f"y must hold one label for each of {row_count:,} rows, but its shape is {np.shape(y)}.")
    if model.training_rows not in (None, row_count):
        raise build_mismatch_error(f"it had {model.training_rows:,} rows, and here are {row_count:,}")
    if model.classes is None:
        _, targets = validation.validate_targets(model.task, None if model.task == "novelty" else y, row_count)
        return TrainingRows(X, targets, _resolve_weights(model, np.zeros(row_count, int), sample_weight))

    labels = np.asarray(y).ravel()
    codes = encode_labels(model.classes, labels)
    if (codes < 0).any():
        raise build_mismatch_error(f"it has no class {labels[codes < 0].tolist()[0]!r}")
    weights = _resolve_weights(model, codes, sample_weight)
    is_present = np.isin(np.arange(len(model.classes)), codes)
    if model.row_weights is None and not is_present.all():
        raise build_mismatch_error(f"no row has its class {model.classes[~is_present].tolist()[0]!r}")
    class_weights = np.ones(len(model.classes)) if model.class_weights is None else model.class_weights
    if model.balances_classes:
        from svmqp.estimators.base import compute_class_weights  # imports scikit-learn

        class_weights = compute_class_weights("balanced", model.classes, codes, weights)
    if model.scheme == Scheme.ONE_VS_REST:
        return TrainingRows(X, codes, weights, class_weights)
    return TrainingRows(X, codes, weights * class_weights[codes])


def with_class_weights(model: Model, class_weight: Mapping[Any, float]) -> Model:
    """Return the model with the weights of svm-train's -w, which its files omit. A label may be given as text."""
    if model.row_weights is not None or model.class_weights is not None or model.balances_classes:
        raise InputError("This model remembers its own weights; --weight is for a model from svm-train.")
    if model.classes is None or model.kind != "svc":
        raise InputError(f"svm-train ignores -w for the kind {model.kind}; leave out --weight.")
    weights = dict.fromkeys(model.classes.tolist(), 1.0)
    for label, weight in class_weight.items():
        if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
            raise InputError(f"The weight of class {label!r} must be a number of 0 or more, not {weight!r}.")
        weights[find_classes([label], list(weights), "The model")[0]] = weight
    return replace(model, class_weights=np.array(list(weights.values()), float))


def _resolve_weights(model: Model, codes: Indices, sample_weight: Any) -> Floats:
    """Return the model's stored weights, which `sample_weight` must match up to a class weight; or else the latter."""
    given = validation.validate_sample_weight(sample_weight, len(codes))
    if model.row_weights is None:
        return given
    if sample_weight is not None:
        for code in np.unique(codes):
            stored_in_class = model.row_weights[codes == code]
            given_in_class = given[codes == code]
            if not np.allclose(stored_in_class * given_in_class.sum(), given_in_class * stored_in_class.sum(), atol=0):
                raise build_mismatch_error("it had other sample weights, which it remembers")
    return model.row_weights


def match_support_vectors(model: Model, rows: TrainingRows) -> Indices:
    """Return a distinct training row for each support vector, with the same values and the same class."""
    vector_count = model.coef.shape[1]
    if not vector_count:
        return np.arange(0)
    vector_codes = np.zeros(vector_count, int) if model.classes is None else model.support_codes
    row_codes = np.zeros(len(rows.y), int) if model.classes is None else rows.y
    if model.kernel.is_precomputed or not model.support_vectors.shape[0]:  # the model stores only row indices
        assert model.support is not None
        if not np.array_equal(row_codes[model.support], vector_codes):
            raise build_mismatch_error("the rows that it names as support vectors have other labels, or another order")
        return model.support

    weighted_rows = np.flatnonzero(rows.weights > 0)
    guesses = [] if model.support is None else [model.support]
    if guesses and guesses[0].max() < len(weighted_rows) < len(rows.y) and model.row_weights is None:
        guesses.insert(0, weighted_rows[guesses[0]])  # scikit-learn's support_ does not count rows of weight zero
    row_points, vector_points, tolerances = _project_rows(rows.X, model.support_vectors, model.layout.scaling)
    for guess in guesses:
        is_close = np.abs(row_points[guess] - vector_points) <= tolerances
        if np.array_equal(row_codes[guess], vector_codes) and is_close.all():
            return guess

    support = np.full(vector_count, -1)
    for code in np.unique(vector_codes):
        in_class = vector_codes == code
        class_rows = weighted_rows[row_codes[weighted_rows] == code]
        matches = _match_points(row_points[class_rows], vector_points[in_class], tolerances[in_class])
        support[in_class] = np.append(class_rows, -1)[matches]
    if missing_count := np.count_nonzero(support < 0):
        raise build_mismatch_error(
            f"{missing_count:,} of its {vector_count:,} support vectors are not among the rows"
            f"{'' if model.classes is None else ' of their class'}; "
            "give the rows that it was trained on, scaled as they were then"
        )
    return _reorder_by_target(support, to_dense(model.coef)[0], rows) if model.task == "regression" else support


def map_to_kernel_file(model: Model, layout: Layout) -> Model:
    """Convert the support of svm-train's precomputed-kernel model from columns of the training file to its rows."""
    row_by_column = {column: row for row, column in enumerate(layout.kernel_columns or range(layout.features))}
    support = np.array([row_by_column.get(column, -1) for column in np.asarray(model.support).tolist()], int)
    if (support < 0).any():
        raise build_mismatch_error("a row that it names as a support vector is not there")
    model_layout = replace(model.layout, features=layout.features)
    return replace(model, support=support, support_vectors=np.empty((0, layout.features)), layout=model_layout)


def _project_rows(X: Matrix, vectors: Matrix, scaling: Scaling | None) -> tuple[Floats, Floats, Floats]:
    """Return random projections of the rows and of the vectors, and how far rounding may have moved the latter."""
    column_norms = compute_column_norms(X) + compute_column_norms(vectors)
    # After centring, a small value can have the rounding error of its column's typical magnitude, or of its old mean.
    min_errors = _RELATIVE_TOLERANCE * column_norms / (2 * np.sqrt(X.shape[0]))
    if scaling is not None:
        min_errors[: len(scaling.mean)] += np.finfo(np.float32).eps * np.abs(scaling.mean / scaling.scale)
    columns = np.flatnonzero(column_norms)
    if sp.issparse(X) and len(columns) < len(column_norms):  # millions of empty columns need no directions
        X = X[:, columns]
        vectors = vectors[:, columns]
        column_norms = column_norms[columns]
        min_errors = min_errors[columns]
    directions = np.random.default_rng(0).uniform(-1, 1, (len(column_norms), _PROJECTION_COUNT))
    directions /= np.where(column_norms > 0, column_norms, 1)[:, None]
    is_stored = vectors != 0 if sp.issparse(vectors) else np.ones((1, len(min_errors)))
    variances = (vectors * vectors) @ (_RELATIVE_TOLERANCE * directions) ** 2
    variances = variances + is_stored @ (min_errors[:, None] * directions) ** 2
    return X @ directions, vectors @ directions, 3 * np.sqrt(variances)


def _match_points(rows: Floats, vectors: Floats, tolerances: Floats) -> Indices:
    """Return, for each vector, the nearest unmatched row within its tolerances, or −1."""
    order = np.argsort(rows[:, 0], kind="stable")
    starts = np.searchsorted(rows[order, 0], vectors[:, 0] - tolerances[:, 0], "left")
    stops = np.searchsorted(rows[order, 0], vectors[:, 0] + tolerances[:, 0], "right")
    is_unmatched = np.ones(len(rows), bool)
    matches = np.full(len(vectors), -1)
    first_equal = find_first_equal_rows(np.ascontiguousarray(vectors), np.zeros(len(vectors), int))
    grouped = np.argsort(first_equal, kind="stable")
    for duplicates in np.split(grouped, np.flatnonzero(np.diff(first_equal[grouped])) + 1):
        k = duplicates[0]
        nearby = order[starts[k] : stops[k]]
        nearby = nearby[is_unmatched[nearby] & (np.abs(rows[nearby] - vectors[k]) <= tolerances[k]).all(axis=1)]
        nearest = nearby[np.argsort(np.abs(rows[nearby] - vectors[k]).sum(axis=1), kind="stable")[: len(duplicates)]]
        matches[duplicates[: len(nearest)]] = nearest
        is_unmatched[nearest] = False
    return matches


def _reorder_by_target(support: Indices, coef: Floats, rows: TrainingRows) -> Indices:
    """Permute the matches among equal rows with different targets, so that β increases with the target."""
    first_equal = find_first_equal_rows(rows.X, rows.weights > 0)
    beta = np.zeros(len(first_equal))
    beta[support] = coef
    permutation = np.empty_like(first_equal)
    permutation[np.lexsort((beta, first_equal))] = np.lexsort((rows.y, first_equal))
    return permutation[support]
