"""File parsers. Each imports its third-party library only when a file needs it."""

from pathlib import Path

from svmqp.data import table
from svmqp.data.dataset import FormatOptions, Layout, ParsedData
from svmqp.data.formats.arff import read_arff
from svmqp.data.formats.arrays import read_matlab, read_npz
from svmqp.data.formats.delimited import read_delimited
from svmqp.data.formats.files import is_compressed
from svmqp.data.formats.parquet import read_parquet
from svmqp.data.formats.svmlight import is_svmlight_file, read_svmlight
from svmqp.data.formats.xlsx import read_xlsx
from svmqp.data.table import Table
from svmqp.utils.errors import InputError

_UNSUPPORTED = {".xls", ".xlsb", ".ods", ".numbers", ".zip", ".json", ".npy", ".pkl", ".pickle", ".rds", ".rdata"}


def read_file(path: Path, options: FormatOptions, training_layout: Layout | None) -> Table | ParsedData:
    """Parse a file for training, or else for a model whose data had `training_layout`."""
    size = path.stat().st_size
    suffix = path.suffix.lower()
    table.UNCOMPRESSED_BYTES.check(size, path.name)
    if size == 0:
        raise InputError(f"{path.name} is empty.")
    if suffix in _UNSUPPORTED:
        raise InputError(f"{path.name}: svmqp reads no {suffix} files; save it as CSV, xlsx, Parquet, npz or svmlight.")
    if suffix in (".parquet", ".pq"):
        return read_parquet(path)
    if suffix in (".xlsx", ".xlsm"):
        return read_xlsx(path, options)
    if suffix == ".npz":
        return read_npz(path, options)
    if suffix == ".mat":
        return read_matlab(path, options)
    if (path.with_suffix("") if is_compressed(path) else path).suffix.lower() == ".arff":
        return read_arff(path, options)
    if is_svmlight_file(path, options):
        return read_svmlight(path, options, training_layout)
    return read_delimited(path, options)
