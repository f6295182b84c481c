import json

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics.pairwise import rbf_kernel

from svmqp.data import Layout, read, read_like
from svmqp.utils.errors import InputError

POINTS = np.random.default_rng(0).normal(size=(15, 2))
K = rbf_kernel(POINTS[:12])
K_NEW = rbf_kernel(POINTS[12:], POINTS[:12])
Y = np.arange(12) % 3


def format_libsvm_kernel(matrix, y, numbers):
    rows = (" ".join(f"{column}:{value}" for column, value in enumerate(row, 1)) for row in matrix.tolist())
    return "".join(f"{label} 0:{number} {row}\n" for label, number, row in zip(y, numbers, rows, strict=True))


@pytest.fixture(params=["libsvm", "from 0", "from 1", "csv", "named", "numbered", "npz"])
def save_kernel(request, tmp_path):
    def save_matrix(matrix, y, name):
        path = tmp_path / name
        numbers = np.arange(len(y)) + 1
        if request.param == "libsvm":
            path.write_text(format_libsvm_kernel(matrix, y, numbers if name == "train" else "?" * len(y)))
        elif request.param.startswith("from"):
            dump_svmlight_file(matrix, y, str(path), zero_based=request.param == "from 0")
        elif request.param == "npz":
            np.savez(path := path.with_suffix(".npz"), X=matrix, y=y)
        else:
            columns = [numbers, matrix, y] if request.param == "numbered" else [matrix, y]
            pd.DataFrame(np.column_stack(columns)).add_prefix("k").to_csv(
                path, index=False, header=request.param == "named"
            )
        return path

    return save_matrix


@pytest.mark.parametrize("options", [{}, {"classes": "0,2"}, {"rows": 7}, {"classes": "1,2", "rows": 5}], ids=str)
def test_selecting_rows_selects_their_columns(save_kernel, options):
    data = read(save_kernel(K, Y, "train"), precomputed=True, **options)
    rows = np.array(data.layout.kernel_columns or range(12))
    assert len(rows) == options.get("rows", 8 if options else 12)
    np.testing.assert_allclose(data.X, rbf_kernel(POINTS[rows]))
    assert data.y.tolist() == Y[rows].tolist()

    layout = Layout.from_dict(json.loads(json.dumps(data.layout.to_dict())))
    np.testing.assert_allclose(read_like(save_kernel(K_NEW, Y[:3], "test"), layout).X, K_NEW[:, rows])
    np.testing.assert_array_equal(read_like(save_kernel(K, Y, "train"), layout, training_rows=True).X, data.X)


def test_libsvms_rows_may_be_any_of_the_columns_in_any_order(write_file):
    rows = np.array([7, 2, 9, 0])
    data = read(write_file(format_libsvm_kernel(K[rows], Y[rows], rows + 1), "train"), precomputed=True)
    np.testing.assert_array_equal(data.X, K[np.ix_(rows, rows)])
    new = read_like(write_file(format_libsvm_kernel(K_NEW, Y[:3], [0, 0, 0]), "test"), data.layout)
    np.testing.assert_array_equal(new.X, K_NEW[:, rows])


def test_libsvm_model_needs_only_the_columns_up_to_its_last_vector(write_file):
    layout = Layout(9, index_base=1, precomputed=True, open_ended=True)
    np.testing.assert_array_equal(
        read_like(write_file(format_libsvm_kernel(K_NEW, Y[:3], "123")), layout).X, K_NEW[:, :9]
    )


@pytest.mark.parametrize(
    ("numbers", "width", "options", "message"),
    [
        (range(1, 13), 12, {}, "column 0 numbers the rows; use --kernel precomputed"),
        (range(2, 14), 12, {"precomputed": True}, "line 12.*from 1 to 12; this row has 13"),
        (range(1, 13), 11, {"precomputed": True}, "line 12.*from 1 to 11"),
        (range(1, 13), 12, {"precomputed": True, "standardize": True}, "cannot be scaled"),
    ],
)
def test_invalid_kernel_file_is_rejected(write_file, numbers, width, options, message):
    with pytest.raises(InputError, match=message):
        read(write_file(format_libsvm_kernel(K[:, :width], Y, numbers), "train"), **options)


def test_matrix_of_wrong_shape_is_rejected(write_file):
    with pytest.raises(InputError, match="150 rows and 4 columns"):
        read("iris", precomputed=True)
    layout = read(write_file(format_libsvm_kernel(K, Y, range(1, 13)), "train"), precomputed=True).layout
    with pytest.raises(InputError, match="each of the 12 training rows"):
        read_like(write_file(format_libsvm_kernel(K_NEW[:, :11], Y[:3], "123"), "test"), layout)
