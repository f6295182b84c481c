import gzip
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from svmqp.data import read, table
from svmqp.utils.errors import InputError


@pytest.mark.parametrize("limit", ["ROWS", "VALUES", "UNCOMPRESSED_BYTES"])
@pytest.mark.parametrize("name", ["tidy.csv.gz", "loose.csv", "data.svm.gz", "data.npz", "data.parquet"])
def test_every_format_enforces_the_limits(tmp_path, monkeypatch, name, limit):
    X = np.random.default_rng(0).integers(9, size=(9000, 2))
    path = tmp_path / name
    if name == "data.npz":
        np.savez_compressed(path, X=X, y=X[:, 0])
    elif name == "data.parquet":
        pq.write_table(pa.table({"a": X[:, 0], "y": X[:, 1]}), path)
    elif name == "loose.csv":
        path.write_text("1  0\n" * 9000)
    else:
        path.write_bytes(gzip.compress((b"1 1:1\n" if "svm" in name else b"1,0\n") * 9000))
    assert len(read(path).y) == 9000
    monkeypatch.setattr(getattr(table, limit), "maximum", 5000)
    with pytest.raises(InputError, match=f"{name} exceeds the limit of 5,000 {getattr(table, limit).unit}"):
        read(path)


def test_line_length_limit_is_enforced(write_file, monkeypatch):
    monkeypatch.setattr(table.LINE_LENGTH, "maximum", 5000)
    with pytest.raises(InputError, match="characters in a line"):
        read(write_file("1,0\n" + "1," * 9000))


def test_column_limit_is_enforced(write_file, monkeypatch):
    monkeypatch.setattr(table.COLUMNS, "maximum", 3)
    with pytest.raises(InputError, match="limit of 3 columns"):
        read(write_file("1,2,3,4\n"))


def test_oversized_synthetic_set_is_rejected_before_allocation():
    with pytest.raises(InputError, match="limit of 500,000,000 values"):
        read("gaussians", rows=10_000_000, features=1000)


def test_largest_index_costs_no_memory(write_file):
    path = write_file(f"1 {table.FEATURES.maximum}:1\n-1 1:1\n", "data.svm")
    tracemalloc.start()
    X = read(path).X
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert X.shape == (2, table.FEATURES.maximum)
    assert peak < 2**22  # one float64 for each feature would be 2**28
