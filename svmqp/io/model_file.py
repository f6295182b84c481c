"""svmqp's model file: a zip of one JSON header and .npy arrays. docs/models.md specifies the format.

One certificate is a JSON record. A multiclass model has one for each pair of classes, which may be 500,000, so their
numbers are the rows of one array, and each distinct combination of their other fields is stored once, as a template.
"""

import io
import json
import math
import textwrap
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import scipy.sparse as sp

from svmqp.certificate.enclosure import UNBOUNDED, Enclosure
from svmqp.certificate.result import Certificate, CertificateSet, MulticlassCertificate, combine_certificates
from svmqp.data import Layout, Scaling
from svmqp.data import table as limits
from svmqp.kernels.functions import Precomputed, create_kernel
from svmqp.models import calibration
from svmqp.models.builder import validate_model
from svmqp.models.model import ARRAY_FIELDS, Model
from svmqp.models.multiclass import Scheme, from_libsvm_coef
from svmqp.utils.arrays import Floats, Matrix
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import escape_control_characters, to_json_value

PAIR_TABLE_NAME = "pair_certificates"

_ENCLOSURE_FIELDS = tuple(field.name for field in fields(Enclosure))
_COLUMNS = (
    *("negative_class", "positive_class", "template", "gap", "primal", "dual", "w_norm", "rounding"),
    *("b_interval_low", "b_interval_high", *_ENCLOSURE_FIELDS),
)
"""The KKT residuals follow these columns. A class is an index in `classes`, or −1 for the rest."""
_ENCLOSURE_START = len(_COLUMNS) - len(_ENCLOSURE_FIELDS)


class _Template(NamedTuple):
    assumptions: Sequence[str]
    notes: Sequence[str]
    is_convex: bool
    has_enclosure: bool


def encode_certificate(certificate: Certificate, classes: np.ndarray | None) -> tuple[dict[str, Any], Floats | None]:
    """Return the header's record, and the table of pairs if there are several."""
    if not isinstance(certificate, MulticlassCertificate) or classes is None:
        return certificate.to_dict(), None
    codes = {None: -1} | {label: code for code, label in enumerate(classes.tolist())}
    get_enclosure_values = attrgetter(*_ENCLOSURE_FIELDS)
    templates: dict[_Template, int] = {}
    table = np.empty((len(certificate.pairs), len(_COLUMNS) + len(certificate.kkt)))
    for index, ((negative, positive), pair) in enumerate(certificate.pairs.items()):
        template = _Template(pair.assumptions, pair.notes, pair.is_convex, pair.enclosure is not None)
        table[index] = (
            *(codes[negative], codes[positive], templates.setdefault(template, len(templates))),
            *(pair.gap, pair.primal, pair.dual, pair.w_norm, pair.rounding, *pair.b_interval),
            *get_enclosure_values(pair.enclosure or UNBOUNDED),
            *map(pair.kkt.__getitem__, certificate.kkt),
        )
    summary = Certificate(**{field.name: getattr(certificate, field.name) for field in fields(Certificate)})
    return summary.to_dict() | {"pair_templates": [template._asdict() for template in templates]}, table


def decode_certificate(record: dict[str, Any], table: Floats | None, classes: np.ndarray | None) -> Certificate:
    """Invert `encode_certificate`."""
    if "pairs" in record:  # formats 1 and 2 have a record for each pair
        labels = np.array([pair["classes"] for pair in record["pairs"]], object)
        members = [_parse_record(pair) for pair in record["pairs"]]
        return combine_certificates(CertificateSet.from_certificates(members), labels)
    summary = _parse_record(record)
    if table is None or classes is None:
        return summary
    templates = [_Template(**template) for template in record["pair_templates"]]
    if table.shape[1:] != (len(_COLUMNS) + len(summary.kkt),) or not np.isin(table[:, 2], range(len(templates))).all():
        raise ValueError(f"{PAIR_TABLE_NAME} does not match its certificate")
    labels = np.array([*classes.tolist(), None], object)[table[:, :2].astype(int)]
    pairs = _StoredCertificates(table, templates, tuple(summary.kkt))
    gaps = table[:, _COLUMNS.index("gap")]
    return combine_certificates(CertificateSet(pairs, gaps, summary.kkt, summary.assumptions), labels)


@dataclass(frozen=True, eq=False)
class _StoredCertificates(Sequence[Certificate]):
    """Builds each certificate from its row when it is accessed, so that loading a model does not."""

    table: Floats
    templates: Sequence[_Template]
    kkt_names: Sequence[str]

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: Any) -> Any:
        values = self.table[index].tolist()
        row = dict(zip(_COLUMNS[:_ENCLOSURE_START], values, strict=False))
        template = self.templates[int(row["template"])]
        return Certificate(
            primal=row["primal"],
            dual=row["dual"],
            kkt=dict(zip(self.kkt_names, values[len(_COLUMNS) :], strict=True)),
            b_interval=(row["b_interval_low"], row["b_interval_high"]),
            w_norm=row["w_norm"],
            rounding=row["rounding"],
            assumptions=tuple(map(str, template.assumptions)),
            notes=tuple(map(str, template.notes)),
            enclosure=Enclosure(*values[_ENCLOSURE_START : len(_COLUMNS)]) if template.has_enclosure else None,
            is_convex=bool(template.is_convex),
        )


def _parse_record(record: dict[str, Any]) -> Certificate:
    """Invert `Certificate.to_dict`."""
    b_low, b_high = record["b_interval"]
    return Certificate(
        primal=_parse_float(record["primal"]),
        dual=_parse_float(record["dual"], -math.inf),
        w_norm=_parse_float(record["w_norm"]),
        rounding=_parse_float(record["rounding"]),
        kkt={name: _parse_float(residual) for name, residual in record["kkt"].items()},
        b_interval=(_parse_float(b_low, -math.inf), _parse_float(b_high)),
        assumptions=tuple(map(str, record["assumptions"])),
        notes=tuple(map(str, record.get("notes", ()))),
        enclosure=_parse_enclosure(record["enclosure"]) if record.get("enclosure") else None,
        is_convex=bool(record.get("is_convex", True)),
    )


def _parse_enclosure(record: dict[str, Any]) -> Enclosure:
    return Enclosure(
        radius=_parse_float(record["radius"]),
        b_low=_parse_float(record["b_low"], -math.inf),
        b_high=_parse_float(record["b_high"]),
        scale_low=_parse_float(record["scale_low"], 0.0),
        scale_high=_parse_float(record["scale_high"]),
    )


def _parse_float(value: float | None, null_value: float = math.inf) -> float:
    """JSON has no infinity, so it is written as null."""
    return null_value if value is None else float(value)


FORMAT_VERSION = 3
CALLABLE_KERNEL_ERROR = (
    "A kernel that is a Python function cannot be saved, because a model file holds no code. "
    "Train on its matrix with the precomputed kernel instead."
)

_HEADER_NAME = "svmqp-model.json"
_SCALAR_FIELD_TYPES = {
    "scheme": Scheme,
    "zero_is_positive": bool,
    "break_ties": bool,
    "kind": str,
    "parameters": dict,
    "C": float,
    "intercept": bool,
    "intercept_scaling": float,
    "training_rows": int,
    "balances_classes": bool,
}
_CSR_ARRAYS = ("data", "indices", "indptr")
_FIRST_NAME_OFFSET = 30  # where a zip file has its first member's name, which identifies even a truncated model
_MEMBER_COUNT_FIELD = slice(-12, -10)  # in the last record of a zip file that has no comment
_CHECKSUM_LENGTH = 8  # the zip comment, which ends the file, is the hexadecimal CRC-32 of every byte before it
_MAX_REASON_LENGTH = 120

type _Arrays = dict[str, np.ndarray]


def is_svmqp_model(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(_FIRST_NAME_OFFSET + len(_HEADER_NAME))[_FIRST_NAME_OFFSET:] == _HEADER_NAME.encode()


def write_model(model: Model, file: BinaryIO) -> None:
    """Write the model in the current format."""
    model = model.strip_row_data()
    header = _build_header(model)
    arrays = _collect_arrays(model)
    if model.certificate is not None:
        header["certificate"], pair_table = encode_certificate(model.certificate, model.classes)
        if pair_table is not None:
            arrays[PAIR_TABLE_NAME] = pair_table
    # default=str is for a user-defined kind, whose parameters may have any type.
    members = {_HEADER_NAME: json.dumps(to_json_value(header), allow_nan=False, default=str).encode()}
    for name, array in arrays.items():
        buffer = io.BytesIO()
        np.save(buffer, array, allow_pickle=False)
        members[f"{name}.npy"] = buffer.getvalue()
    write_archive(members, file)


def write_archive(members: dict[str, bytes], file: BinaryIO) -> None:
    """Write a zip file whose comment is its checksum."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = bytes(_CHECKSUM_LENGTH)
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED if name == _HEADER_NAME else None)
    body = buffer.getbuffer()[:-_CHECKSUM_LENGTH]
    file.write(body)
    file.write(_compute_checksum(body))


def read_model(path: Path) -> Model:
    """Read a model of any format up to the current one."""
    limits.UNCOMPRESSED_BYTES.check(path.stat().st_size, path.name)
    content = path.read_bytes()
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            limits.UNCOMPRESSED_BYTES.check(sum(member.file_size for member in archive.infolist()), "its size")
            header = json.loads(archive.read(_HEADER_NAME))
            if header["version"] <= FORMAT_VERSION:
                _check_integrity(content, archive, header["version"])
                names = [name for name in archive.namelist() if name != _HEADER_NAME]
                arrays = {name.removesuffix(".npy"): _parse_array(name, archive.read(name)) for name in names}
                return _parse_model(header, arrays)
    except MemoryError:
        raise
    except Exception as error:  # zipfile, the decompressors and numpy raise many types on corrupt input
        reason = textwrap.shorten(str(error).rstrip("."), _MAX_REASON_LENGTH) or type(error).__name__
        message = f"{path.name} is cut off or damaged ({escape_control_characters(reason)}); save it again."
        raise InputError(message) from error
    raise InputError(
        f"{path.name} has format version {header['version']}, from a newer svmqp; "
        f"this one reads up to {FORMAT_VERSION}. Upgrade svmqp."
    )


def _build_header(model: Model) -> dict[str, Any]:
    if model.classes is not None:
        are_plain = all(isinstance(label, int | float | str) for label in to_json_value(model.classes))
        if not are_plain or model.classes.dtype.kind == "M":
            raise InputError("Only numbers and text can be saved as labels; train on y.astype(str).")
    scaling = model.layout.scaling
    return {
        "version": FORMAT_VERSION,
        "kernel": {"name": model.kernel.name, **model.kernel.parameters},
        "classes": model.classes,
        **{name: getattr(model, name) for name in _SCALAR_FIELD_TYPES},
        "C": "inf" if math.inf == model.C else model.C,
        "layout": replace(model.layout, scaling=None).to_dict(),
        "drops_unlisted_columns": scaling is not None and math.isinf(scaling.default_scale),
        "certificate": None,
    }


def _collect_arrays(model: Model) -> _Arrays:
    arrays: _Arrays = dict(model.calibration)
    if (scaling := model.layout.scaling) is not None:
        # Only the columns that differ from the default are listed, since most hashed features are never used.
        columns = np.flatnonzero((scaling.mean != 0) | (scaling.scale != scaling.default_scale))
        arrays |= {"scaled_columns": columns, "means": scaling.mean[columns], "scales": scaling.scale[columns]}
    for name in ARRAY_FIELDS:
        array = getattr(model, name)
        if sp.issparse(array):
            arrays |= {f"{name}_{part}": np.asarray(getattr(array, part)) for part in (*_CSR_ARRAYS, "shape")}
        elif array is not None:
            arrays[name] = array
    return arrays


def _compute_checksum(body: memoryview) -> bytes:
    return b"%08x" % zlib.crc32(body)


def _check_integrity(content: bytes, archive: zipfile.ZipFile, version: int) -> None:
    """Detect damage to the zip directory, which the CRC of each member does not cover."""
    if version >= 3:
        if _compute_checksum(memoryview(content)[:-_CHECKSUM_LENGTH]) != content[-_CHECKSUM_LENGTH:]:
            raise ValueError("its checksum does not match")
    elif int.from_bytes(content[_MEMBER_COUNT_FIELD], "little") != len(archive.infolist()):
        raise ValueError("its zip directory is incomplete")


def _parse_array(name: str, content: bytes) -> np.ndarray:
    array = np.load(io.BytesIO(content), allow_pickle=False)
    may_be_infinite = name == f"{PAIR_TABLE_NAME}.npy"  # a bound may be
    if array.dtype.kind not in "if" or not (may_be_infinite or np.isfinite(array).all()):
        raise ValueError(f"{name} holds something other than finite numbers")
    return array.astype(float if array.dtype.kind == "f" else array.dtype.newbyteorder("="), copy=False)


def _parse_model(header: dict[str, Any], arrays: _Arrays) -> Model:
    layout = Layout.from_dict(header["layout"])
    limits.FEATURES.check(layout.features, "its width")
    if "scaled_columns" in arrays:  # version 1 has the scaling in its layout
        layout = replace(layout, scaling=_parse_scaling(header, arrays, layout.features))

    fields: dict[str, Any] = {"layout": layout}
    fields |= {name: arrays[name] for name in ARRAY_FIELDS if name in arrays and name not in ("coef", "beta")}
    for name in ("support_vectors", "coef", "beta", "w"):
        if f"{name}_shape" in arrays:
            fields[name] = _parse_csr(arrays, f"{name}_", tuple(arrays[f"{name}_shape"].tolist()))
    if header["version"] == 1:
        fields |= _parse_version_1_fields(arrays, layout, header["kernel"]["name"])
    fields |= {name: cast(header[name]) for name, cast in _SCALAR_FIELD_TYPES.items() if header.get(name) is not None}
    classes = header["classes"] and np.array(header["classes"])
    if header["certificate"]:
        fields["certificate"] = decode_certificate(header["certificate"], arrays.get(PAIR_TABLE_NAME), classes)
    model = Model(
        kernel=create_kernel(**header["kernel"]),
        classes=classes,
        calibration={name: arrays[name] for name in calibration.PARAMETER_NAMES if name in arrays},
        **fields,
    )
    validate_model(model)
    return model


def _parse_scaling(header: dict[str, Any], arrays: _Arrays, feature_count: int) -> Scaling:
    default_scale = math.inf if header.get("drops_unlisted_columns") else 1.0
    mean = np.zeros(feature_count)
    scale = np.full(feature_count, default_scale)
    mean[arrays["scaled_columns"]] = arrays["means"]
    scale[arrays["scaled_columns"]] = arrays["scales"]
    return Scaling(mean, scale, default_scale)


def _parse_version_1_fields(arrays: _Arrays, layout: Layout, kernel_name: str) -> dict[str, Any]:
    """Version 1 held only classifiers, with the coefficients and α in LIBSVM's layout."""
    counts = arrays["counts"]
    class_count = len(counts)
    vectors = arrays.get("vectors")
    if vectors is None:
        vectors = _parse_csr(arrays, "", (len(arrays["indptr"]) - 1, layout.features))
    fields = {
        "support_vectors": vectors,
        "coef": from_libsvm_coef(arrays["coef"], counts),
        "layout": replace(layout, open_ended="support" not in arrays, precomputed=kernel_name == Precomputed.name),
        "scheme": Scheme.from_class_count(class_count),
        "zero_is_positive": class_count > 2,
    }
    if "alpha" in arrays:
        is_second = np.arange(class_count - 1)[:, None] < np.repeat(np.arange(class_count), counts)
        fields["beta"] = from_libsvm_coef(np.where(is_second, 1, -1) * arrays["alpha"], counts)
    return fields


def _parse_csr(arrays: _Arrays, prefix: str, shape: tuple[int, ...]) -> Matrix:
    matrix = sp.csr_array(tuple(arrays[prefix + name] for name in _CSR_ARRAYS), shape, dtype=float)
    matrix.check_format(full_check=True)  # compiled loops trust these indices
    return matrix
