"""Converting a fitted estimator to a `Model`: an SVM, alone or inside a pipeline, a search or a calibration."""

import warnings
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn import svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

from svmqp.certificate.result import LabelPair, MulticlassCertificate
from svmqp.data import Layout, Scaling
from svmqp.estimators import base
from svmqp.estimators.base import BaseSVM
from svmqp.estimators.kernel_base import build_estimator_kernel, get_sklearn_sign, is_callable_kernel
from svmqp.io.model_file import CALLABLE_KERNEL_ERROR
from svmqp.kernels.functions import Linear
from svmqp.model_selection import sklearn_compat
from svmqp.models.builder import select_weight_storage
from svmqp.models.calibration import Calibration
from svmqp.models.model import Model
from svmqp.models.multiclass import Scheme, from_libsvm_coef
from svmqp.problems import validation
from svmqp.problems.kinds import KINDS
from svmqp.utils.arrays import Floats, Matrix, select_columns, to_dense
from svmqp.utils.errors import InputError

_KIND_BY_CLASS = {
    svm.SVC: "svc",
    svm.NuSVC: "nu-svc",
    svm.SVR: "svr",
    svm.NuSVR: "nu-svr",
    svm.OneClassSVM: "one-class",
}
_KIND_BY_LOSS = {
    "hinge": "svc",
    "squared_hinge": "squared-svc",
    "epsilon_insensitive": "svr",
    "squared_epsilon_insensitive": "squared-svr",
}
# Each scaler as x → (x − mean) / scale. The lookup is by exact type, because a subclass may transform differently.
_MEAN_AND_SCALE_BY_CLASS = {
    StandardScaler: lambda step: (step.mean_ if step.with_mean else 0, step.scale_ if step.with_std else 1),
    RobustScaler: lambda step: (step.center_ if step.with_centering else 0, step.scale_ if step.with_scaling else 1),
    MinMaxScaler: lambda step: (-np.float64(step.min_) / step.scale_, 1 / np.float64(step.scale_)),
    MaxAbsScaler: lambda step: (0, step.scale_),
}


class _Steps(NamedTuple):
    """A composite estimator, flattened."""

    transformers: list[Any]
    estimator: Any
    calibrator: CalibratedClassifierCV | None = None


def extract_model(source: Any) -> Model:
    """Return the model with its scalers and its calibration built in."""
    transformers, estimator, calibrator = _flatten_steps(source)
    model = _decode_classes(_convert_estimator(estimator), calibrator)
    if _get_kernel_function(estimator) is not None:
        raise InputError(CALLABLE_KERNEL_ERROR)
    if calibrator is not None:
        model = replace(model, calibration=_convert_calibration(calibrator, estimator))
    elif hasattr(estimator, "predict_proba") and not model.calibration:
        message = "The model is saved without probabilities, because intelex does not expose its calibration."
        warnings.warn(message, stacklevel=4)
    return _attach_scalers(model, transformers)


def extract_model_and_input(source: Any, X: Any) -> tuple[Model, Matrix]:
    """Return the model, and X as its SVM received it. The steps themselves transform X, so the rounding is the same."""
    transformers, estimator, calibrator = _flatten_steps(source)
    model = _decode_classes(_convert_estimator(estimator), calibrator)
    for step in transformers:
        X = step.transform(select_columns(X, base.get_feature_names(step)))
    if (kernel_function := _get_kernel_function(estimator)) is not None:
        return model, model.prepare_features(kernel_function(X, X))
    X = model.prepare_features(X)
    with suppress(InputError):  # if the steps are affine, the scaling tells an audit how large their rounding can be
        model = _attach_scalers(model, transformers)
    return model, X


def has_pairwise_scores(source: Any) -> bool:
    """Return whether the SVM inside `source` has ``decision_function_shape="ovo"``."""
    return getattr(_flatten_steps(source).estimator, "decision_function_shape", None) == "ovo"


def _flatten_steps(source: Any) -> _Steps:
    if isinstance(source, Pipeline):
        parts = [_flatten_steps(step) for _, step in source.steps if step not in (None, "passthrough")]
        if not parts:
            return _Steps([], None)
        earlier_steps = [step for part in parts[:-1] for step in (*part.transformers, part.estimator)]
        return parts[-1]._replace(transformers=earlier_steps + parts[-1].transformers)
    if isinstance(source, FrozenEstimator):
        return _flatten_steps(source.estimator)
    if isinstance(source, CalibratedClassifierCV):
        return _flatten_calibrator(source)
    if hasattr(source, "best_estimator_"):
        return _flatten_steps(source.best_estimator_)
    if hasattr(source, "refit"):
        raise InputError("The search has no best model; fit it, with refit=True.")
    return _Steps([], source)


def _flatten_calibrator(calibrator: CalibratedClassifierCV) -> _Steps:
    if not hasattr(calibrator, "calibrated_classifiers_"):
        raise InputError("The CalibratedClassifierCV has not been fitted; call fit first.")
    if (model_count := len(calibrator.calibrated_classifiers_)) > 1:
        raise InputError(
            f"This CalibratedClassifierCV averages {model_count} SVMs, and svmqp takes one; fit it with ensemble=False."
        )
    steps = _flatten_steps(calibrator.calibrated_classifiers_[0].estimator)
    if steps.calibrator is not None or hasattr(steps.estimator, "predict_proba"):
        raise InputError("This CalibratedClassifierCV wraps an SVM that has probabilities already; calibrate it once.")
    return steps._replace(calibrator=calibrator)


def _decode_classes(model: Model, calibrator: CalibratedClassifierCV | None) -> Model:
    """Return the model with the calibrator's labels. Temperature scaling fits its SVM on the labels' indices."""
    if calibrator is None or np.array_equal(calibrator.classes_, np.asarray(model.classes)):
        return model
    classes = calibrator.classes_
    if calibrator.method != "temperature" or not np.array_equal(np.asarray(model.classes), np.arange(len(classes))):
        raise InputError("The CalibratedClassifierCV was fitted on other classes than its SVM.")
    labels = {None: None} | dict(enumerate(classes.tolist()))

    def decode_pair(pair: LabelPair) -> LabelPair:
        return labels[pair[0]], labels[pair[1]]

    certificate = model.certificate
    if isinstance(certificate, MulticlassCertificate):
        pairs = {decode_pair(pair): each for pair, each in certificate.pairs.items()}
        certificate = replace(certificate, worst_pair=decode_pair(certificate.worst_pair), pairs=pairs)
    return replace(model, classes=classes, certificate=certificate)


def _convert_calibration(calibrator: CalibratedClassifierCV, estimator: Any) -> Calibration:
    if len(estimator.classes_) > 2 and getattr(estimator, "decision_function_shape", "ovr") != "ovr":
        raise InputError("CalibratedClassifierCV needs a score for each class; use decision_function_shape='ovr'.")
    classifier = calibrator.calibrated_classifiers_[0]
    curves = classifier.calibrators
    parameters: dict[str, Any]
    match classifier.method:
        case "sigmoid":
            parameters = {
                "sigmoid_slopes": [curve.a_ for curve in curves],
                "sigmoid_offsets": [curve.b_ for curve in curves],
            }
        case "isotonic":
            parameters = {
                "isotonic_scores": np.concatenate([curve.X_thresholds_ for curve in curves]),
                "isotonic_probabilities": np.concatenate([curve.y_thresholds_ for curve in curves]),
                "isotonic_counts": [len(curve.X_thresholds_) for curve in curves],
            }
        case "temperature":
            parameters = {"inverse_temperature": [curves[0].beta_]}
        case method:
            raise InputError(f"svmqp cannot save the calibration method {method!r}; use method='sigmoid'.")
    return {name: np.array(values, float) for name, values in parameters.items()}


def _convert_estimator(estimator: Any) -> Model:
    name = type(estimator).__name__
    if not isinstance(estimator, (BaseSVM, svm.LinearSVC, svm.LinearSVR, *_KIND_BY_CLASS)):
        raise InputError(
            "The model must be a Solution, a loaded model, a fitted SVM such as SVC, or a fitted pipeline or search "
            f"that ends in one, not a {name}."
        )
    if not hasattr(estimator, "intercept_"):
        raise InputError(f"The {name} has not been fitted; call fit first.")
    if isinstance(estimator, BaseSVM):
        model = estimator.model_
    elif isinstance(estimator, svm.LinearSVC | svm.LinearSVR):
        model = _convert_liblinear(estimator)
    else:
        model = _convert_libsvm(estimator)
    return replace(model, break_ties=bool(getattr(estimator, "break_ties", False)))


def _convert_libsvm(estimator: Any) -> Model:
    kind = next(kind for svm_class, kind in _KIND_BY_CLASS.items() if isinstance(estimator, svm_class))
    kernel = build_estimator_kernel(estimator, sklearn_compat.get_fitted_gamma(estimator))
    row_count = int(estimator.shape_fit_[0])
    vectors = np.empty((0, row_count)) if kernel.is_precomputed else _extract_support_vectors(estimator)
    sign = get_sklearn_sign(getattr(estimator, "classes_", None))
    sv_coef = sign * np.array(to_dense(estimator.dual_coef_), float)
    # intelex calibrates with a model of its own, and fills Platt's coefficients with zeros.
    has_platt_coefficients = not sklearn_compat.is_solved_by_onedal(estimator)
    model = Model(
        kernel=kernel,
        support_vectors=vectors,
        coef=sp.csr_array(sv_coef[:1]),
        b=sign * np.array(to_dense(estimator.intercept_), float).ravel(),
        training_rows=row_count,
        support=np.array(estimator.support_, int),
        calibration=sklearn_compat.get_platt_coefficients(estimator) if has_platt_coefficients else {},
        **_extract_common_fields(estimator, kind, vectors.shape[1], kernel.is_precomputed),
    )
    return model if model.classes is None else _attach_class_pairs(model, sv_coef, estimator)


def _attach_class_pairs(model: Model, sv_coef: Floats, estimator: Any) -> Model:
    counts = np.array(estimator.n_support_, int)
    if len(counts) != len(estimator.classes_) or len(sv_coef) != len(counts) - 1:
        raise InputError("This SVC lost a class whose weights were all zero, so its classes_ do not match its model.")
    if len(counts) == 2:  # intelex does not group the vectors by class, but the signs of the coefficients show it
        order = np.argsort(sv_coef[0] > 0, kind="stable")
        sv_coef = sv_coef[:, order]
        vectors = model.support_vectors[order] if model.support_vectors.shape[0] else model.support_vectors
        model = replace(model, support=np.asarray(model.support)[order], support_vectors=vectors)
    # LIBSVM ignores the class weights of a NuSVC, and intelex's own solver multiplies the sample weights by them.
    uses_class_weights = model.kind == "svc" or sklearn_compat.is_solved_by_onedal(estimator)
    return replace(
        model,
        coef=from_libsvm_coef(sv_coef, counts),
        scheme=Scheme.from_class_count(len(counts)),
        counts=counts,
        zero_is_positive=True,
        class_weights=np.array(estimator.class_weight_, float) if uses_class_weights else None,
    )


def _extract_support_vectors(estimator: Any) -> Matrix:
    vectors = estimator.support_vectors_
    shape = (len(estimator.support_), estimator.shape_fit_[1])
    if not shape[0]:
        return np.empty(shape)
    if sp.issparse(vectors):  # intelex's matrix ends at the last column that it uses
        vectors = sp.csr_array((vectors.data, vectors.indices, vectors.indptr), shape)
    return validation.validate_features(vectors)


def _convert_liblinear(estimator: Any) -> Model:
    """LIBLINEAR returns only w. Its intercept is the penalized weight of a further, constant feature."""
    if getattr(estimator, "penalty", "l2") != "l2":
        raise InputError("The L1 penalty (penalty='l1') is not an SVM that svmqp can certify or save.")
    if getattr(estimator, "multi_class", "ovr") != "ovr":
        raise InputError("The Crammer-Singer problem is not one that svmqp can certify or save; use multi_class='ovr'.")
    if estimator.loss not in _KIND_BY_LOSS:
        raise InputError(f"The loss {estimator.loss!r} is not one that svmqp can certify or save.")
    coef = estimator.coef_ if sp.issparse(estimator.coef_) else np.atleast_2d(estimator.coef_)
    w = validation.validate_features(coef, copy=True)
    subproblem_count, feature_count = w.shape
    model = Model(
        kernel=Linear(),
        support_vectors=np.empty((0, feature_count)),
        coef=sp.csr_array((subproblem_count, 0)),
        b=np.full(subproblem_count, estimator.intercept_, float),
        w=select_weight_storage(w, rows_are_sparse=True),
        scheme=Scheme.SINGLE if subproblem_count == 1 else Scheme.ONE_VS_REST,
        intercept=False,
        intercept_scaling=float(estimator.intercept_scaling) if estimator.fit_intercept else None,
        **_extract_common_fields(estimator, _KIND_BY_LOSS[estimator.loss], feature_count, is_precomputed=False),
    )
    if model.classes is None:
        return model
    codes = np.arange(model.class_count)
    is_balanced = estimator.class_weight == "balanced"
    weights = None if is_balanced else base.compute_class_weights(estimator.class_weight, model.classes, codes)
    return replace(model, counts=np.zeros_like(codes), class_weights=weights, balances_classes=is_balanced)


def _extract_common_fields(estimator: Any, kind_name: str, feature_count: int, is_precomputed: bool) -> dict[str, Any]:
    kind = KINDS[kind_name]
    classes = getattr(estimator, "classes_", None)
    labels = () if classes is None else tuple(classes.tolist())
    names = base.get_feature_names(estimator)
    return {
        "kind": kind_name,
        "parameters": {name: float(getattr(estimator, name)) for name in kind().parameters},
        "C": float(estimator.C) if kind.has_C else None,
        "classes": classes,
        "layout": Layout(feature_count, names, labels=labels, task=kind.task, precomputed=is_precomputed),
    }


def _get_kernel_function(estimator: Any) -> Any:
    """svmqp's estimators keep the function that they were fitted with, even if `kernel` has changed since."""
    kernel = getattr(estimator, "_function", getattr(estimator, "kernel", None))
    return kernel if is_callable_kernel(kernel) else None


def _attach_scalers(model: Model, scalers: list[Any]) -> Model:
    if not scalers:
        return model
    scaling = reduce(_compose_scalings, map(_convert_scaler, scalers))
    return replace(
        model, layout=replace(model.layout, feature_names=base.get_feature_names(scalers[0]), scaling=scaling)
    )


def _convert_scaler(step: Any) -> Scaling:
    name = type(step).__name__
    advice = "Pass the SVM alone, and transform new data yourself."
    if type(step) not in _MEAN_AND_SCALE_BY_CLASS:
        *others, last = (scaler.__name__ for scaler in _MEAN_AND_SCALE_BY_CLASS)
        raise InputError(f"A model file can hold {', '.join(others)} and {last}, but not {name}. {advice}")
    if getattr(step, "clip", False):
        raise InputError(f"A model file can hold a {name}, but not with clip=True, which is not affine. {advice}")
    if not hasattr(step, "n_features_in_"):
        raise InputError(f"The {name} has not been fitted; call fit on the whole pipeline.")
    mean, scale = _MEAN_AND_SCALE_BY_CLASS[type(step)](step)
    return Scaling(np.full(step.n_features_in_, mean, float), np.full(step.n_features_in_, scale, float))


def _compose_scalings(first: Scaling, second: Scaling) -> Scaling:
    """Use ((x − m₁) / s₁ − m₂) / s₂ = (x − (m₁ + m₂ s₁)) / (s₁ s₂)."""
    return Scaling(first.mean + second.mean * first.scale, first.scale * second.scale)
