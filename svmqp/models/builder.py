"""Building a `Model` from a solver's result, and validating one that comes from a file."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from svmqp.data.dataset import Layout, Task
from svmqp.kernels.functions import Kernel
from svmqp.models.calibration import validate_calibration
from svmqp.models.model import Model
from svmqp.models.multiclass import Scheme
from svmqp.problems.kinds import KINDS
from svmqp.utils.arrays import Floats, Indices, Matrix, select_index_dtype, to_dense

_MAX_DENSITY_OF_SPARSE_W = 0.1
_KINDS_OF_FORMAT_2 = ("svc", "squared-svc", "nu-svc", "svr", "nu-svr", "one-class")
"""An older file may use the name of a later built-in kind for a user's own kind, which has other parameters."""


class CSRArrays(NamedTuple):
    """The arrays of a CSR matrix. Constructing SciPy's class is a noticeable part of a tiny fit."""

    data: Floats
    indices: Indices
    indptr: Indices


def build_model(
    X: Matrix,
    kernel: Kernel,
    coef: CSRArrays,
    beta: CSRArrays,
    b: Floats,
    w: Matrix | None = None,
    *,
    task: Task = "classification",
    classes: np.ndarray | None = None,
    codes: Indices | None = None,
    feature_names: tuple[str, ...] | None = None,
    label_name: str | None = None,
    keeps_vectors: bool = True,
    row_weights: Floats | None = None,
    class_weights: Floats | None = None,
    **other_fields: Any,
) -> Model:
    """Build the model of several subproblems on the rows of X, keeping only the support vectors.

    `coef` and `beta` are subproblems × rows, and may be the same object. `w` is subproblems × features.
    `codes` is each row's index in `classes`. Without `keeps_vectors`, the model holds no row of X and needs `w`.
    """
    row_count, feature_count = X.shape
    is_support = np.zeros(row_count, bool)
    for matrix in (coef,) if beta is coef else (coef, beta):
        is_support[matrix.indices[matrix.data != 0]] = True
    support = np.flatnonzero(is_support)
    counts = None
    if classes is not None and codes is not None:
        support = support[np.argsort(codes[support], kind="stable")]
        counts = np.bincount(codes[support], minlength=len(classes))
    support_coef = _index_by_support(coef, support, row_count)
    labels = () if classes is None else tuple(classes.tolist())
    layout = Layout(
        feature_count, feature_names, label_name, labels=labels, task=task, precomputed=kernel.is_precomputed
    )
    row_weights, class_weights = _compress_weights(row_weights, class_weights, classes, codes)
    return Model(
        kernel=kernel,
        support_vectors=X[support] if keeps_vectors and not kernel.is_precomputed else np.empty((0, feature_count)),
        coef=support_coef,
        beta=support_coef if beta is coef else _index_by_support(beta, support, row_count),
        b=np.array(b, float),
        w=None if w is None else select_weight_storage(w, sp.issparse(X)),
        classes=classes,
        counts=counts,
        support=support,
        training_rows=row_count,
        row_weights=row_weights,
        class_weights=class_weights,
        layout=layout,
        **other_fields,
    )


def select_weight_storage(w: Matrix, rows_are_sparse: bool) -> Matrix:
    """Return w as CSR if it and the rows are sparse, and otherwise in Fortran order, in which sparse rows read it."""
    nonzero_count = w.nnz if sp.issparse(w) else np.count_nonzero(w)
    is_sparse = rows_are_sparse and nonzero_count < _MAX_DENSITY_OF_SPARSE_W * w.shape[0] * w.shape[1]
    return sp.csr_array(w) if is_sparse else np.asfortranarray(to_dense(w))


def validate_model(model: Model) -> None:
    """Raise ValueError if the fields are inconsistent. Compiled loops trust them, so a loaded model is checked."""
    _validate_classes(model)
    if model.kind in _KINDS_OF_FORMAT_2:
        kind = KINDS[model.kind]
        if kind.task != model.task or model.parameters.keys() - kind().parameters.keys():
            raise ValueError("its kind does not match its task or its parameters")
    if isinstance(model.kernel.parameters.get("gamma"), str):
        raise ValueError("its gamma is not a number")

    if model.scheme == Scheme.ONE_VS_REST:
        subproblem_count = model.class_count
    else:
        subproblem_count = max(1, model.class_count * (model.class_count - 1) // 2)
    _validate_shapes(model, subproblem_count)
    validate_calibration(model.calibration, model.scheme, model.class_count, subproblem_count)

    scaling = model.layout.scaling
    if scaling and not (np.isfinite(scaling.mean).all() and (np.abs(scaling.scale) > 0).all()):
        raise ValueError("its scaling has a mean that is not finite, or a scale of 0")
    support = model.support
    if support is not None or model.kernel.is_precomputed:
        row_count = model.layout.features if model.kernel.is_precomputed else model.training_rows or 0
        if support is None or support.dtype.kind != "i" or not ((support >= 0) & (support < row_count)).all():
            raise ValueError("its support vectors are not rows of its training data")


def _validate_classes(model: Model) -> None:
    classes = model.classes
    counts = model.counts
    if (model.task == "classification") != (classes is not None):
        raise ValueError("its classes do not match its task")
    if (model.scheme == Scheme.SINGLE) != (model.class_count in (0, 2)):
        raise ValueError("its scheme does not match its classes")
    if classes is None:
        return
    if classes.dtype.kind not in "biufU" or not len(classes) or np.unique(classes).shape != classes.shape:
        raise ValueError("its labels are not distinct numbers or strings")
    if counts is None or counts.dtype.kind != "i" or counts.min() < 0 or counts.sum() != model.coef.shape[1]:
        raise ValueError("its counts of support vectors do not match its coefficients")


def _validate_shapes(model: Model, subproblem_count: int) -> None:
    feature_count = model.layout.features
    vector_count = model.coef.shape[1]
    scaling = model.layout.scaling
    omits_vectors = model.kernel.is_precomputed or (model.w is not None and model.support_vectors.shape[0] == 0)
    expected_shapes = {
        "counts of support vectors": (model.counts, (model.class_count,)),
        "support vectors": (model.support_vectors, (0 if omits_vectors else vector_count, feature_count)),
        "support indices": (model.support, (vector_count,)),
        "coefficients": (model.coef, (subproblem_count, vector_count)),
        "multipliers": (model.beta, (subproblem_count, vector_count)),
        "intercepts": (model.b, (subproblem_count,)),
        "linear weights": (model.w, (subproblem_count, feature_count)),
        "row weights": (model.row_weights, (model.training_rows,)),
        "class weights": (model.class_weights, (model.class_count,)),
        "feature names": (model.feature_names, (feature_count,)),
        "means": (scaling and scaling.mean, (feature_count,)),
        "scales": (scaling and scaling.scale, (feature_count,)),
    }
    for name, (array, shape) in expected_shapes.items():
        if array is not None and np.shape(array) != shape:
            raise ValueError(f"its {name} have the shape {np.shape(array)}, not {shape}")


def _compress_weights(
    row_weights: Floats | None, class_weights: Floats | None, classes: np.ndarray | None, codes: Indices | None
) -> tuple[Floats | None, Floats | None]:
    """Return equivalent (row_weights, class_weights), with row_weights=None if each class has a single weight."""
    if row_weights is None:
        return None, class_weights
    if classes is None or codes is None or class_weights is not None:
        return None if (row_weights == 1).all() else row_weights, class_weights
    weight_of_class = np.zeros(len(classes))
    weight_of_class[codes] = row_weights
    if np.array_equal(weight_of_class[codes], row_weights):
        return None, weight_of_class
    return row_weights, None


def _index_by_support(table: CSRArrays, support: Indices, row_count: int) -> Matrix:
    """Return the nonzeros of a table with a column for each training row, with a column for each of `support`."""
    new_indices = np.zeros(row_count, np.int32)
    new_indices[support] = np.arange(len(support))
    nonzeros = table.data.nonzero()[0]
    indptr = nonzeros.searchsorted(table.indptr).astype(select_index_dtype(len(nonzeros)))
    arrays = table.data[nonzeros], new_indices[table.indices[nonzeros]], indptr
    selected = sp.csr_array(arrays, (len(indptr) - 1, len(support)))
    selected.sort_indices()
    return selected
