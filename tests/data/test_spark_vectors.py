import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from svmqp.data import read
from svmqp.utils.errors import InputError

DENSE = {"type": 1, "size": None, "indices": None, "values": [0.5, 1.5, 2.5]}


def build_sparse_vector(size, indices, values):
    return {"type": 0, "size": size, "indices": indices, "values": values}


def write_vectors(directory, vectors):
    path = directory / "vectors.parquet"
    pq.write_table(pa.table({"features": vectors, "label": [row % 2 for row in range(len(vectors))]}), path)
    return path


def test_dense_and_sparse_vectors_are_expanded(tmp_path):
    vectors = [DENSE, build_sparse_vector(3, [0, 2], [4.5, 5.5]), build_sparse_vector(3, [], []), None]
    data = read(write_vectors(tmp_path, vectors), drop_missing=True)
    assert data.feature_names == ("features[0]", "features[1]", "features[2]")
    assert data.X.tolist() == [[0.5, 1.5, 2.5], [4.5, 0, 5.5], [0, 0, 0]]


@pytest.mark.parametrize(
    ("vector", "message"),
    [(build_sparse_vector(4, [0], [1.0]), "different lengths"), (build_sparse_vector(3, [3], [1.0]), "outside")],
)
def test_inconsistent_vectors_are_rejected(tmp_path, vector, message):
    with pytest.raises(InputError, match=message):
        read(write_vectors(tmp_path, [DENSE, vector]))
