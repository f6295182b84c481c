"""Reading LIBSVM's model file: keywords with their values, the word `SV`, and a line for each support vector."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from svmqp.data import Layout
from svmqp.data.formats.files import read_lines
from svmqp.data.formats.svmlight import SparseLine, parse_pairs
from svmqp.data.table import is_number
from svmqp.kernels.functions import Kernel, create_kernel
from svmqp.models.builder import validate_model
from svmqp.models.calibration import LIBSVM_PARAMETERS
from svmqp.models.model import Model
from svmqp.models.multiclass import Scheme, from_libsvm_coef
from svmqp.problems.kinds import KINDS
from svmqp.utils.arrays import Floats, Matrix
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import quote_value

KIND_BY_SVM_TYPE = {
    "c_svc": "svc",
    "nu_svc": "nu-svc",
    "one_class": "one-class",
    "epsilon_svr": "svr",
    "nu_svr": "nu-svr",
}
_KERNEL_KEYWORDS = {"rbf": ("gamma",), "polynomial": ("degree", "gamma", "coef0"), "sigmoid": ("gamma", "coef0")}
_KEYWORDS = {"svm_type", "kernel_type", "nr_class", "total_sv", "rho", "label", "nr_sv"}
_KEYWORDS |= {*_KERNEL_KEYWORDS["polynomial"], *LIBSVM_PARAMETERS}
_DETECTION_BYTES = 2**20

type _Header = dict[str, list[str]]
type _Line = tuple[int, str]  # the line number and the text
type _Fields = dict[str, Any]  # keywords of Model


def is_libsvm_model(path: Path) -> bool:
    """Return whether the file starts with LIBSVM's keywords, which may come in any order."""
    with path.open("rb") as file:
        words = file.read(_DETECTION_BYTES).decode("utf-8-sig", "replace").split()
    return "svm_type" in words and words[0] in _KEYWORDS


def read_libsvm_model(path: Path, zero_based: bool | None) -> Model:
    """Read a model from svm-train, or raise InputError."""
    try:
        return _parse_model(path, zero_based)
    except InputError:
        raise
    except (ArithmeticError, LookupError, ValueError) as error:
        reason = f"it has no {error.args[0]} line" if isinstance(error, KeyError) else error
        raise InputError(f"{path.name} is cut off or damaged ({reason}).") from error


def swap_classes(model: Model) -> Model:
    """Return the equivalent binary model with the classes in the opposite order, and f negated."""
    assert model.classes is not None
    assert model.counts is not None
    return replace(
        model,
        classes=model.classes[::-1],
        counts=model.counts[::-1],
        support_vectors=model.support_vectors[::-1],
        support=None if model.support is None else model.support[::-1],
        coef=-model.coef[:, ::-1],
        b=-model.b,
        zero_is_positive=not model.zero_is_positive,
        # P(first class) = 1 / (1 + exp(−A f + B)). Taking the complement and negating f changes only the sign of B.
        calibration={name: -values if name == "probB" else values for name, values in model.calibration.items()},
    )


def _parse_model(path: Path, zero_based: bool | None) -> Model:
    lines = ((number, line) for number, line in enumerate(read_lines(path, None), 1) if line.strip())
    header = _parse_header(lines, path.name)
    body = list(lines)
    svm_type = header["svm_type"][0]
    if svm_type not in KIND_BY_SVM_TYPE:
        raise InputError(f"{path.name} has the svm_type {quote_value(svm_type)}, which is none of LIBSVM's.")
    kind = KINDS[KIND_BY_SVM_TYPE[svm_type]]
    kernel = _parse_kernel(header, path.name)
    if len(body) != int(header["total_sv"][0]):
        raise ValueError(f"total_sv is {header['total_sv'][0]}, and it has {len(body)} support vectors")
    if body and not body[-1][1].endswith("\n"):
        _check_unterminated_line(body, kernel.is_precomputed, path.name)

    classes = np.array(header["label"], int) if kind.task == "classification" else None
    sv_coef, vectors = _parse_support_vectors(body, 1 if classes is None else len(classes) - 1, path.name)
    rho = np.array(header["rho"], float)
    if svm_type == "c_svc":
        # A class weight of 0 gives its pairs no support vectors and an infinite rho, of which only the sign matters.
        rho = np.where(np.isinf(rho), np.sign(rho), rho)
    if not (np.isfinite(sv_coef).all() and np.isfinite(rho).all()):
        cause = ", as svm-train writes when nu is too small to leave a margin" if svm_type == "nu_svc" else ""
        raise InputError(f"{path.name} is not a usable model: some of its coefficients are inf or nan{cause}.")

    fields = _convert_serial_numbers(vectors) if kernel.is_precomputed else _convert_vectors(vectors, zero_based, path)
    # LIBSVM's decision value is Σ coef k − rho, and is positive for the first class of a pair.
    if classes is None:
        fields |= {"coef": sp.csr_array(sv_coef), "b": -rho}
        labels = (-1, 1) if kind.task == "novelty" else ()
    else:
        fields |= _convert_pairs(sv_coef, rho, classes, np.array(header["nr_sv"], int))
        labels = tuple(classes.tolist())
    fields["layout"] = replace(fields["layout"], task=kind.task, labels=labels, open_ended=True)
    calibration = {name: np.array(header[name], float) for name in LIBSVM_PARAMETERS if header.get(name)}
    if not all(np.isfinite(values).all() for values in calibration.values()):  # -b 1 with a class weight of 0
        calibration = {}
    model = Model(kernel=kernel, kind=kind.name, calibration=calibration, **fields)
    validate_model(model)
    return _restore_linear_weights(swap_classes(model) if model.class_count == 2 else model)


def _parse_header(lines: Iterator[_Line], source: str) -> _Header:
    """Consume the lines up to SV. LIBSVM reads word by word, so line breaks between keywords and values are free."""
    header: _Header = {}
    keyword = ""
    for line_number, line in lines:
        for word in line.split():
            if word == "SV":
                return header
            if word in _KEYWORDS:
                keyword = word
                header[keyword] = []
            elif is_number(word) or word.lstrip("+-").startswith(("nan", "inf")) or not header[keyword]:
                header[keyword].append(word)
            elif line.endswith("\n"):
                raise InputError(
                    f"{source}, line {line_number}: {quote_value(word)} is not a keyword of LIBSVM's models."
                )
    raise KeyError("SV")


def _parse_kernel(header: _Header, source: str) -> Kernel:
    name = header["kernel_type"][0]
    parameters: dict[str, Any] = {key: float(header[key][0]) for key in _KERNEL_KEYWORDS.get(name, ())}
    try:
        return create_kernel(name, **parameters)
    except InputError as error:
        raise InputError(f"{source} has a kernel that svmqp cannot use. {error}") from None


def _parse_support_vectors(body: list[_Line], coef_count: int, source: str) -> tuple[Floats, Matrix]:
    """Return LIBSVM's `sv_coef`, and the vectors with their indices as they are written."""
    coefficients = []
    lines = []
    for line_number, line in body:
        words = line.split(maxsplit=coef_count)
        if len(words) < coef_count or ":" in words[coef_count - 1]:
            raise ValueError(f"line {line_number} does not start with its {coef_count} coefficients")
        coefficients.append(words[:coef_count])
        lines.append(SparseLine(line_number, "", "".join(words[coef_count:]).strip()))
    sv_coef = np.array(coefficients, float).reshape(len(body), coef_count).T
    indices, values = parse_pairs(lines, source)
    indptr = np.cumsum([0, *(line.pairs.count(":") for line in lines)], dtype=np.int32)
    return sv_coef, sp.csr_array((values, indices, indptr), (len(lines), int(indices.max(initial=1)) + 1))


def _check_unterminated_line(body: list[_Line], is_precomputed: bool, source: str) -> None:
    """Accept a last line without a newline, which an editor may have removed, only if it reaches the last feature."""
    last_pairs = [line.split()[-1].partition(":") for _, line in body]
    last_indices = [int(index) if is_number(value) else -1 for index, _, value in last_pairs]
    if is_precomputed or last_indices[-1] < max(0, *last_indices) or len(body) == 1:
        raise InputError(f"{source} may be cut off, since its last line has no newline; if it is whole, add one.")
    if not body[-1][1][-1].isspace():
        warnings.warn(f"The last line of {source} has no newline, so its last number may be cut off.", stacklevel=5)


def _convert_vectors(vectors: Matrix, zero_based: bool | None, path: Path) -> _Fields:
    uses_index_0 = not vectors.indices.all()
    if uses_index_0 and zero_based is False:
        raise InputError(f"{path.name} uses the index 0, so it does not count features from 1.")
    index_base = 0 if uses_index_0 or zero_based else 1
    first_used_feature = int(vectors.indices.min()) - index_base if vectors.nnz else 0
    layout = Layout(vectors.shape[1] - index_base, index_base=index_base, first_used_feature=first_used_feature)
    return {"support_vectors": vectors[:, index_base:], "layout": layout}


def _convert_serial_numbers(vectors: Matrix) -> _Fields:
    """With a precomputed kernel, a support vector is only `0:i`, the number of its column in the kernel matrix."""
    numbers = vectors[:, :1].toarray().ravel()
    if ((numbers < 1) | (numbers % 1 != 0) | (numbers >= 2**31)).any():
        raise ValueError("its kernel is precomputed, and a support vector is not 0:i with the number i of a row")
    layout = Layout(int(numbers.max(initial=1)), index_base=1, precomputed=True)
    return {"support_vectors": np.empty((0, layout.features)), "support": numbers.astype(int) - 1, "layout": layout}


def _convert_pairs(sv_coef: Floats, rho: Floats, classes: np.ndarray, counts: np.ndarray) -> _Fields:
    fields = {"classes": classes, "counts": counts, "zero_is_positive": True}
    if len(classes) == 1:  # svm-train saw one label, and its model always predicts that
        return fields | {"coef": sp.csr_array((1, 0)), "b": np.ones(1), "scheme": Scheme.ONE_VS_REST}
    scheme = Scheme.from_class_count(len(classes))
    return fields | {"coef": from_libsvm_coef(-sv_coef, counts), "b": rho, "scheme": scheme}


def _restore_linear_weights(model: Model) -> Model:
    """An exported linear model has w as each subproblem's only support vector, which is not a training row."""
    coef = model.coef
    if not (model.kernel.is_linear and (np.diff(coef.indptr) == 1).all() and (np.abs(coef.data) == 1).all()):
        return model
    counts = None if model.counts is None else np.zeros_like(model.counts)
    w = model.compute_linear_weights()
    return replace(model, counts=counts, support_vectors=model.support_vectors[:0], coef=coef[:, :0], w=w)
