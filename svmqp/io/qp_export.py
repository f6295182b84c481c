"""Exporting the textbook primal and dual as matrices or as an MPS file.

They are in the user's own rows and units, unlike the presolved and scaled QPs that the engines receive.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.io import savemat

from svmqp.backends.qp.formulations import build_dual_qp, build_primal_qp
from svmqp.backends.qp.mps import generate_mps
from svmqp.backends.qp.program import QP
from svmqp.kernels.functions import Linear, compute_cholesky_features
from svmqp.kernels.gram import Gram
from svmqp.problems.problem import Problem, require_convex
from svmqp.utils.arrays import Floats, Matrix
from svmqp.utils.errors import InputError, build_unknown_name_error
from svmqp.utils.files import PathLike, resolve_output_path, write_atomically
from svmqp.utils.resources import get_available_bytes

_MATRIX_COPY_COUNT = 3
_MAX_MAT_BYTES = 2**31


def export_qp(
    problem: Problem, path: PathLike | None = None, form: str = "dual", *, overwrite: bool = False
) -> dict[str, Matrix]:
    """Return the QP: minimise ½ xᵀPx + q·x subject to G x ≤ h, A x = b and lb ≤ x ≤ ub.

    Parameters
    ----------
    problem : Problem
        The SVM, of any kind.
    path : str or path, optional
        A file to write, which ends in .mps, .mat or .npz. The last stores a sparse G as G_data, G_indices, G_indptr
        and G_shape.
    form : {"dual", "primal"}, default="dual"
        In the dual, x is α and the optimum is minus the SVM's. In the primal, x is (w, b, ξ), and P and G are sparse.
    overwrite : bool, default=False
        Whether to replace an existing file.

    Returns
    -------
    dict
        The arrays "P", "q", "G", "h", "A", "b", "lb" and "ub".

    Examples
    --------
    >>> import svmqp
    >>> qp = svmqp.export_qp(svmqp.Problem([[1.0], [2.0]], [0, 1], C=10))
    >>> qp["P"].tolist(), qp["ub"].tolist()
    ([[1.0, -2.0], [-2.0, 4.0]], [10.0, 10.0])
    """
    if not isinstance(problem, Problem):
        raise InputError(f"export_qp takes a Problem, such as svmqp.Problem(X, y), not a {type(problem).__name__}.")
    require_convex(problem, "export a QP")
    if form not in _QP_BUILDERS:
        raise build_unknown_name_error("form", form, _QP_BUILDERS)
    if path is None:
        return _to_arrays(_QP_BUILDERS[form](problem))
    suffix = Path(path).suffix
    if suffix not in (".mps", ".npz", ".mat"):
        raise InputError(f"A QP is written to a file that ends in .mps, .npz or .mat, not to {path}.")
    target = resolve_output_path(path, overwrite)
    qp = _QP_BUILDERS[form](problem)
    arrays = _to_arrays(qp)
    with write_atomically(target) as file:
        if suffix == ".mps":
            file.writelines(text.encode("ascii") for text in generate_mps(qp))
        elif suffix == ".npz":
            np.savez(file, **dict(_generate_npz_entries(arrays)))
        elif max(array.size for array in arrays.values()) * 8 >= _MAX_MAT_BYTES:
            raise InputError("A .mat file holds no matrix of 2 GiB or more; write a .npz file.")
        else:
            savemat(file, arrays, oned_as="column")
    return arrays


def _generate_npz_entries(arrays: dict[str, Matrix]) -> Iterator[tuple[str, Any]]:
    """Store a sparse matrix as its CSC arrays, because the primal's dense matrices would need O(n²) memory."""
    for name, array in arrays.items():
        if sp.issparse(array):
            yield from ((f"{name}_{part}", getattr(array, part)) for part in ("data", "indices", "indptr", "shape"))
        else:
            yield name, array


def _build_primal(problem: Problem) -> QP:
    """With a kernel, the features are the columns of a pivoted Cholesky factor of K."""
    form = problem.form
    features = problem.X if problem.is_linear else compute_cholesky_features(_compute_kernel_matrix(problem))
    qp = build_primal_qp(form, features, np.ones(features.shape[1]), form.hi - form.lo, 1.0, 1.0)
    row_factors = np.where(form.lo < form.hi, 1.0, 0.0)  # the constraint of a row with zero weight becomes 0 ≤ 0
    return replace(qp, G=sp.csc_matrix(sp.diags_array(row_factors) @ qp.G), h=row_factors * qp.h)


def _build_dual(problem: Problem) -> QP:
    form = problem.form
    qp = build_dual_qp(form, _compute_kernel_matrix(problem), form.hi - form.lo, 1.0, 1.0)
    return replace(qp, G=qp.G.toarray())


_QP_BUILDERS = {"primal": _build_primal, "dual": _build_dual}


def _to_arrays(qp: QP) -> dict[str, Matrix]:
    return {
        "P": qp.P,
        "q": qp.q,
        "G": -qp.G,
        "h": -qp.h,
        "A": qp.A.toarray(),
        "b": qp.b,
        "lb": qp.lower,
        "ub": qp.upper,
    }


def _compute_kernel_matrix(problem: Problem) -> Floats:
    """Return K on the user's own rows, exactly symmetric and shifted to be semi-definite if necessary."""
    required_bytes = 8 * _MATRIX_COPY_COUNT * len(problem.form.targets) ** 2
    free_bytes = get_available_bytes()
    if required_bytes > free_bytes:
        raise InputError(
            f"This export needs about {required_bytes / 2**30:,.1f} GiB, and {free_bytes / 2**30:,.1f} GiB is free; "
            "export fewer rows, or a linear kernel's primal."
        )
    K = Linear()(problem.X, problem.X) if problem.is_linear else Gram(problem.kernel, problem.X).block()
    if problem.definiteness.is_conditional:  # moving the origin to the first row changes only b
        K = K - K[0] - K[:, :1] + K[0, 0]
    return (K + K.T) / 2
