"""Exporting a model for svm-predict.

LIBSVM's format has only support vectors, class pairs and integer labels. It has no w, scaling or text columns.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from svmqp.io.api import convert_to_model
from svmqp.io.libsvm import KIND_BY_SVM_TYPE, swap_classes
from svmqp.kernels.functions import Polynomial
from svmqp.models.model import Model
from svmqp.models.multiclass import Scheme, get_class_pairs, to_libsvm_coef
from svmqp.problems import validation
from svmqp.solving.training_set import encode_labels
from svmqp.utils.arrays import Indices, Matrix, to_dense
from svmqp.utils.errors import InputError
from svmqp.utils.files import PathLike, resolve_output_path, write_atomically

_SVM_TYPE_BY_KIND = {kind: svm_type for svm_type, kind in KIND_BY_SVM_TYPE.items()}
_SVM_TYPE_BY_TASK = {"classification": "c_svc", "regression": "epsilon_svr", "novelty": "one_class"}
"""For the kinds that LIBSVM lacks. All of its types for one task predict in the same way."""
_MAX_LABEL = 2**31 - 1
_SMALLEST_NORMAL = np.finfo(float).smallest_normal


class ExportResult(NamedTuple):
    labels: dict[int, Any]
    """The user's label for each of LIBSVM's integers."""
    cautions: list[str]
    """How the exported model differs from the original."""


def export_libsvm(
    model: Any, path: PathLike, X: Any = None, y: Any = None, *, overwrite: bool = False
) -> dict[int, Any]:
    """Write a model for LIBSVM's svm-predict.

    Parameters
    ----------
    model : Solution, Model or fitted estimator
        Anything that `save_model` takes.
    path : str or path-like
        The file to write.
    X : array-like, sparse matrix or data frame, optional
        Rows to predict. They are written to `path` + ".input", encoded and scaled as the exported model needs them.
        A model that scales its input requires X, unless its kernel is linear.
    y : array-like of shape (n_rows,), optional
        The true labels or targets of those rows.
    overwrite : bool, default=False
        Replace existing files.

    Returns
    -------
    dict
        The original label for each integer that svm-predict writes. It is empty unless the model is a classifier.

    Examples
    --------
    >>> import svmqp
    >>> svmqp.export_libsvm(svmqp.SVC().fit([[-1], [1]], [3, 7]), "tiny.libsvm", overwrite=True)
    {3: 3, 7: 7}
    """
    converted = convert_to_model(model)
    if y is not None and np.shape(y) != np.shape(X)[:1]:
        raise InputError("y must hold one label for each row of X.")
    result = write_libsvm_files(converted, path, None if X is None else converted.prepare_features(X), y, overwrite)
    for caution in result.cautions:
        warnings.warn(caution, stacklevel=2)
    return result.labels


def write_libsvm_files(
    model: Model, path: PathLike, X: Matrix | None, y: Any, overwrite: bool, inputs: Sequence[PathLike] = ()
) -> ExportResult:
    """Write the model, and the prepared rows X if there are any. The files in `inputs` are never replaced."""
    _check_exportable(model, has_rows=X is not None)
    integer_labels = None if model.classes is None else _select_integer_labels(model.classes)
    calibration = {} if model.predicts_most_probable else model.calibration
    exported = replace(_absorb_scaling(model), classes=integer_labels, calibration=calibration)
    lines_by_path = {resolve_output_path(path, overwrite, inputs): _format_model(exported)}
    if X is not None:
        if model.layout.scaling is not None and model.kernel.is_linear:
            X = model.layout.scaling.invert(X)
        row_labels = _convert_row_labels(model, integer_labels, y, X.shape[0])
        lines_by_path[resolve_output_path(get_input_path(path), overwrite, inputs)] = _format_rows(model, row_labels, X)
    for output_path, lines in lines_by_path.items():
        with write_atomically(output_path) as file:
            file.writelines(line.encode() for line in lines)

    labels = {}
    if integer_labels is not None and model.classes is not None:
        labels = dict(zip(integer_labels.tolist(), model.classes.tolist(), strict=True))
    return ExportResult(labels, _list_cautions(model, labels, has_rows=X is not None))


def get_input_path(path: PathLike) -> Path:
    """Return the file for the rows that accompany an exported model."""
    return Path(f"{Path(path)}.input")


def _check_exportable(model: Model, has_rows: bool) -> None:
    if model.break_ties and model.scheme == Scheme.ONE_VS_ONE:
        raise InputError("svm-predict cannot break ties as this model does; fit it with break_ties=False.")
    if not (model.layout.scaling is None or model.kernel.is_linear or has_rows):
        raise InputError(
            f"This model scales its input, which a LIBSVM model with the {model.kernel.name} kernel "
            "cannot do. Give the rows to predict with --data (X in Python), and they are written scaled, beside it."
        )


def _list_cautions(model: Model, labels: dict[int, Any], has_rows: bool) -> list[str]:
    cautions = []
    if any(integer != label for integer, label in labels.items()):
        mapping = ", ".join(f"{integer} for {label!r}" for integer, label in labels.items())
        cautions.append(f"LIBSVM's labels are integers, so svm-predict will write {mapping}.")
    if model.layout.text_columns and not has_rows:
        cautions.append(
            "The exported model needs its text columns one-hot encoded, which svm-predict cannot do. "
            "Give the rows to predict with --data (X in Python), and they are written encoded, beside it."
        )
    if model.predicts_most_probable:
        cautions.append(
            "LIBSVM cannot express the calibration of CalibratedClassifierCV, "
            "so svm-predict gives the SVM's own labels and no probabilities."
        )
    return cautions


def _select_integer_labels(classes: np.ndarray) -> np.ndarray:
    """Return the labels themselves if LIBSVM can hold them all, and otherwise their indices."""
    labels = classes.tolist()
    if all(isinstance(label, int | float) and abs(label) <= _MAX_LABEL and label % 1 == 0 for label in labels):
        return np.array(labels, int)
    return np.arange(len(labels))


def _convert_row_labels(model: Model, integer_labels: np.ndarray | None, y: Any, row_count: int) -> np.ndarray:
    """Return the label that starts each row. An absent or unknown label becomes one that is never predicted."""
    if model.task == "regression":
        return np.zeros(row_count) if y is None else validation.validate_vector(y, row_count, "y")
    classes = model.classes
    if classes is None or integer_labels is None:
        classes = integer_labels = np.array([-1, 1])
    unused_label = min(set(range(len(classes) + 1)) - set(integer_labels.tolist()))
    codes = np.full(row_count, -1) if y is None else encode_labels(classes, np.asarray(y))
    return np.append(integer_labels, unused_label)[codes]


def _absorb_scaling(model: Model) -> Model:
    """Fold the scaling into a linear model: w·(x − mean) / scale = (w / scale)·x − (w / scale)·mean."""
    scaling = model.layout.scaling
    if scaling is None or not model.kernel.is_linear:
        return model
    inverse_scale = sp.diags_array(1 / scaling.scale)
    if model.w is None:
        vectors = model.support_vectors @ inverse_scale
        return replace(model, support_vectors=vectors, b=model.b - model.coef @ (vectors @ scaling.mean))
    w = model.w @ inverse_scale
    return replace(model, w=w, b=model.b - w @ scaling.mean)


def _convert_to_one_vs_one(model: Model) -> Model:
    """Give each pair the difference of its two classes' f. The class with the largest f then wins all its pairs."""
    class_count = len(model.b)
    first, second = get_class_pairs(class_count)
    pairwise = replace(model, scheme=Scheme.ONE_VS_ONE, zero_is_positive=False, b=model.b[second] - model.b[first])
    if class_count == 1:
        return replace(pairwise, coef=model.coef[:0])
    identity = sp.eye_array(class_count, format="csr")
    coef = identity[second] - identity[first]
    return _replace_support_vectors(pairwise, model.compute_linear_weights(), coef, np.arange(class_count))


def _convert_weights_to_vectors(model: Model) -> Model:
    """Make each w its subproblem's only support vector, since Σ β x is not exactly w and can cancel badly."""
    if model.w is None:
        return model
    identity = sp.eye_array(len(model.b), format="csr")
    if model.classes is None:
        return _replace_support_vectors(model, model.w, identity, None)
    first_classes, _ = get_class_pairs(model.class_count)
    # The file gives each vector a coefficient for every other class. With many classes and few features it is far
    # smaller if each class has the unit vectors, and the coefficients are the entries of w.
    w = sp.coo_array(model.w)
    keys, columns = np.unique(first_classes[w.row] * model.features + w.col, return_inverse=True)
    vector_count = len(keys)
    if not 0 < 2 * vector_count < len(first_classes):
        return _replace_support_vectors(model, model.w, identity, first_classes)
    codes, features = np.divmod(keys, model.features)
    shape = (vector_count, model.features)
    unit_vectors = sp.csr_array((np.ones(vector_count), features, np.arange(vector_count + 1)), shape)
    coef = sp.csr_array((w.data, (w.row, columns)), (w.shape[0], vector_count))
    return _replace_support_vectors(model, unit_vectors, coef, codes)


def _replace_support_vectors(model: Model, vectors: Matrix, coef: Matrix, codes: Indices | None) -> Model:
    """`codes` is the class index of each vector."""
    counts = None if codes is None else np.bincount(codes, minlength=model.class_count)
    return replace(model, support_vectors=vectors, coef=coef, counts=counts, w=None, beta=None, support=None)


def _convert_tie_rule(model: Model) -> Model:
    """Return an equivalent classifier in which f = 0 goes to the second class of a pair, as in LIBSVM."""
    if model.zero_is_positive:
        return model
    if model.scheme == Scheme.SINGLE:
        return swap_classes(model)
    # The class order also breaks tied votes, so it must stay. s + b > 0 exactly when s + (the next float below b) ≥ 0.
    return replace(model, b=np.minimum(np.nextafter(model.b, -np.inf), model.b - _SMALLEST_NORMAL))


def _format_model(model: Model) -> Iterator[str]:
    """Yield the lines of a model whose labels are integers. Every number keeps all its digits."""
    model = _convert_to_one_vs_one(model) if model.scheme == Scheme.ONE_VS_REST else _convert_weights_to_vectors(model)
    if model.classes is not None:
        model = _convert_tie_rule(model)
    header: dict[str, list[Any]] = {
        "svm_type": [_SVM_TYPE_BY_KIND.get(model.kind, _SVM_TYPE_BY_TASK[model.task])],
        "kernel_type": ["polynomial" if isinstance(model.kernel, Polynomial) else model.kernel.name],
        **{name: [value] for name, value in model.kernel.parameters.items()},
        "nr_class": [model.class_count or 2],
        "total_sv": [model.coef.shape[1]],
    }
    if model.classes is None or model.counts is None:
        sv_coef = to_dense(model.coef)
        header["rho"] = (0.0 - model.b).tolist()  # unlike −b, this never gives −0.0
    else:
        sv_coef = -to_libsvm_coef(model.coef, model.counts)
        header |= {"rho": model.b.tolist(), "label": model.classes.tolist(), "nr_sv": model.counts.tolist()}
    header |= {name: values.tolist() for name, values in model.calibration.items()}
    for keyword, values in header.items():
        yield " ".join(map(str, [keyword, *values])) + "\n"
    yield "SV\n"
    if model.kernel.is_precomputed:
        serial_numbers = _get_kernel_columns(model)[model.support] + 1
        yield from _format_sparse_lines(sv_coef.T, serial_numbers[:, None], 0)
    else:
        yield from _format_sparse_lines(sv_coef.T, model.support_vectors, _get_index_base(model))


def _format_rows(model: Model, labels: np.ndarray, X: Matrix) -> Iterator[str]:
    """Yield the lines of an input file for svm-predict."""
    if not model.kernel.is_precomputed:
        yield from _format_sparse_lines(labels[:, None], X, _get_index_base(model))
        return
    # LIBSVM finds a kernel value by its position, so zeros must be written too.
    columns = _get_kernel_columns(model)
    values = np.zeros(columns.max() + 1)
    for serial_number, (label, row) in enumerate(zip(_flush_subnormals(labels).tolist(), to_dense(X), strict=True), 1):
        values[columns] = _flush_subnormals(row[: len(columns)])
        pairs = (f"{index}:{value}" for index, value in enumerate(values.tolist(), 1))
        yield " ".join([f"{label} 0:{serial_number}", *pairs]) + "\n"


def _format_sparse_lines(prefixes: np.ndarray, X: Matrix, index_base: int) -> Iterator[str]:
    """Yield, for each row, its numbers in `prefixes` and then index:value for each non-zero value."""
    X = sp.csr_array(X).sorted_indices()
    X.data = _flush_subnormals(X.data)
    X.eliminate_zeros()
    for prefix, start, stop in zip(_flush_subnormals(prefixes), X.indptr[:-1], X.indptr[1:], strict=True):
        entries = zip((X.indices[start:stop] + index_base).tolist(), X.data[start:stop].tolist(), strict=True)
        words = [*(str(number or 0) for number in prefix.tolist()), *(f"{index}:{value}" for index, value in entries)]
        yield " ".join(words) + "\n"


def _flush_subnormals(values: np.ndarray) -> np.ndarray:
    """Replace subnormal numbers by 0, because svm-predict treats strtod's underflow as a format error."""
    return np.where(np.abs(values) < _SMALLEST_NORMAL, 0, values)


def _get_index_base(model: Model) -> int:
    return 1 if model.layout.index_base is None else model.layout.index_base


def _get_kernel_columns(model: Model) -> Indices:
    """Return each training row's column in the user's kernel file."""
    return np.array(model.layout.kernel_columns or range(model.features))
