import io
import json
import pickle
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse as sp
from helpers import compute_outputs, save_and_load
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.datasets import load_iris, load_wine, make_blobs
from sklearn.decomposition import PCA
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

import svmqp

X, Y = load_iris(return_X_y=True)
VERSION_1, VERSION_2, VERSION_3 = (Path(__file__).with_name(f"version{number}.svmqp") for number in (1, 2, 3))


def write_with_member(name, content):
    """The fixture with one member replaced."""
    with zipfile.ZipFile(VERSION_1) as old, zipfile.ZipFile("model", "w") as new:
        for member in old.namelist():
            new.writestr(member, content if member == name else old.read(member))


def encode_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("rows", "kernel"),
    [(X, "linear"), (X, "rbf"), (sp.csr_array(X), svmqp.Polynomial(2, 0.1, 1)), (rbf_kernel(X), "precomputed")],
)
def test_solution_round_trips(rows, kernel):
    solution = svmqp.solve(svmqp.Problem(rows, np.where(Y == 1, "да", "no"), kernel=kernel))
    model = save_and_load(solution)
    assert_allclose(model.decision_function(rows), solution.decision_function(rows), atol=1e-10)
    assert_array_equal(model.predict(rows), solution.predict(rows))
    assert model.certificate == solution.certificate


def test_hard_margin_round_trips():
    model = save_and_load(svmqp.solve(svmqp.Problem(X, Y == 0, C=np.inf)))
    assert np.isinf(model.C)
    assert model.classes.tolist() == [False, True]
    assert svmqp.audit("model", X, Y == 0).gap <= 1e-6


@pytest.mark.parametrize("svc", [svmqp.SVC, svm.SVC])
@pytest.mark.parametrize("scaler", [StandardScaler(), StandardScaler(with_mean=False), "passthrough"])
@pytest.mark.parametrize("classes", [2, 3])
def test_best_pipeline_of_search_round_trips(svc, scaler, classes):
    frame, y = load_wine(return_X_y=True, as_frame=True)
    search = GridSearchCV(make_pipeline(scaler, svc()), {"svc__C": [0.5, 2]}, cv=2).fit(frame, y % classes)
    model = save_and_load(search)
    shuffled = frame[frame.columns[::-1]]
    assert_allclose(model.decision_function(shuffled), search.decision_function(frame), atol=1e-9)
    assert_array_equal(model.predict(shuffled), search.predict(frame))
    assert model.certificate == getattr(search.best_estimator_[-1], "certificate_", None)


@pytest.mark.parametrize(
    "scalers",
    [
        [MinMaxScaler((-1, 1))],
        [MaxAbsScaler()],
        [RobustScaler(unit_variance=True)],
        [RobustScaler(with_centering=False), RobustScaler(with_scaling=False)],
        [MaxAbsScaler(), StandardScaler(), MinMaxScaler((2, 5))],
    ],
    ids=str,
)
def test_affine_scalers_are_built_in(scalers):
    rows = np.c_[X, np.full(len(X), 7)]
    pipeline = make_pipeline(*scalers, svm.SVC(kernel="poly")).fit(rows, Y)
    assert_allclose(
        save_and_load(pipeline).decision_function(2 * rows), pipeline.decision_function(2 * rows), atol=1e-8
    )


@pytest.mark.parametrize("library", [svmqp, svm], ids=["ours", "scikit-learn"])
@pytest.mark.parametrize("name", ["NuSVC", "SVR", "NuSVR", "OneClassSVM", "LinearSVC"])
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_matrix])
def test_every_kind_round_trips(library, name, convert):
    fitted = getattr(library, name)().fit(convert(X), Y)
    new = convert(X + 0.05)
    model = save_and_load(fitted)
    assert_allclose(model.predict(new), fitted.predict(new), atol=1e-9)
    assert_allclose(model.decision_function(new), compute_outputs(fitted, new), atol=1e-9)
    assert model.certificate == getattr(fitted, "certificate_", None)
    unpickled = pickle.loads(pickle.dumps(fitted))
    assert svmqp.audit("model", convert(X), Y).gap == pytest.approx(
        svmqp.audit(unpickled, convert(X), Y).gap, abs=1e-12
    )


@pytest.mark.parametrize("library", [svmqp, svm], ids=["ours", "scikit-learn"])
def test_saved_model_breaks_ties_as_the_original(library):
    for fitted in (library.SVC(kernel="linear"), library.LinearSVC(fit_intercept=False)):
        fitted.fit([[-1], [1]], ["a", "b"])
        assert fitted.decision_function([[0]]) == 0
        assert save_and_load(fitted).predict([[0]]) == fitted.predict([[0]])
    rows, y = make_blobs(100, centers=4, cluster_std=2, random_state=27)
    grid = np.random.default_rng(0).uniform(-15, 15, (9000, 2))
    fitted = library.SVC(kernel="linear").fit(rows, y)
    first = save_and_load(fitted).predict(grid)
    assert_array_equal(first, fitted.predict(grid))
    assert_array_equal(save_and_load(fitted.set_params(break_ties=True)).predict(grid), fitted.predict(grid))
    assert (first != fitted.predict(grid)).any()


@pytest.mark.parametrize("fitted", [svmqp.SVC(kernel="linear"), svmqp.LinearSVC(), svm.LinearSVC()], ids=repr)
def test_file_size_is_independent_of_empty_columns(fitted):
    y = np.arange(80) % 4
    columns = np.random.default_rng(0).integers(2**18, size=1600)
    rows = sp.csr_matrix((np.full(1600, 2.0), (np.arange(80).repeat(20), columns)), (80, 2**18))
    pipeline = make_pipeline(MaxAbsScaler(), fitted).fit(rows, y)
    assert_array_equal(save_and_load(pipeline).predict(rows), pipeline.predict(rows))
    svmqp.export_libsvm(pipeline, "exported")
    assert max(path.stat().st_size for path in Path().iterdir()) < 200_000


@pytest.mark.filterwarnings("ignore:.*probability.*deprecated:FutureWarning")
def test_intelex_probabilities_are_dropped_with_a_warning():
    fitted = pytest.importorskip("sklearnex.svm").SVC(probability=True).fit(X, Y)
    with pytest.warns(UserWarning, match="saved without probabilities"):
        assert not save_and_load(fitted).calibration


def test_notes_and_infinite_interval_round_trip():
    solution = svmqp.solve(svmqp.Problem(X, Y == 1))
    noted = replace(svmqp.certify(solution.problem, 2 * solution.alpha), b_interval=(-np.inf, 1.0))
    assert noted.notes
    assert save_and_load(replace(solution.model, certificate=noted)).certificate == noted


def test_version_3_file_opens():
    """It is `svmqp solve` on every fifth row of iris, with a constant column `year` before the label, and with the
    options `--kernel rbf --gamma 0.25 --standardize --probability`."""
    frame, y = load_iris(return_X_y=True, as_frame=True)
    reference = make_pipeline(StandardScaler(), svm.SVC(gamma=0.25, tol=1e-9)).fit(frame[::5], y[::5])
    model = svmqp.load_model(VERSION_3)
    rows = frame.assign(year=2030)
    assert_allclose(model.decision_function(rows), reference.decision_function(frame), atol=1e-3)
    assert list(model.certificate.pairs) == [(0, 1), (0, 2), (1, 2)]
    assert max(model.certificate.gap, svmqp.audit(model, rows[::5], y[::5]).gap) <= 1e-6
    assert model.find_certified_labels(rows).all()


def test_version_3_probabilities_match_svm_predict(run_libsvm):
    model = svmqp.load_model(VERSION_3)
    rows = np.c_[X, np.full(len(X), 2030)]
    svmqp.export_libsvm(model, "model", rows)
    run_libsvm("svm-predict -b 1 model.input model expected")
    assert_allclose(model.predict_proba(rows), np.loadtxt("expected", skiprows=1)[:, 1:], atol=1e-6)


def test_version_2_file_opens():
    """It holds make_pipeline(MinMaxScaler(), svmqp.NuSVR(nu=0.4, C=2)), fitted on every fifth row of iris."""
    frame, y = load_iris(return_X_y=True, as_frame=True)
    reference = make_pipeline(MinMaxScaler(), svm.NuSVR(nu=0.4, C=2, tol=1e-9)).fit(frame[::5], y[::5])
    model = svmqp.load_model(VERSION_2)
    assert_allclose(model.predict(frame), reference.predict(frame), atol=1e-3)
    assert (model.kind, model.parameters, model.C, model.feature_names) == ("nu-svr", {"nu": 0.4}, 2, tuple(frame))
    assert max(model.certificate.gap, svmqp.audit(model, frame[::5], y[::5]).gap) <= 1e-6


def test_version_1_file_opens():
    """It holds make_pipeline(StandardScaler(), svmqp.SVC(C=2)), fitted on every fifth row of iris."""
    frame, y = load_iris(return_X_y=True, as_frame=True)
    reference = make_pipeline(StandardScaler(), svm.SVC(C=2, tol=1e-9)).fit(frame[::5], y[::5])
    model = svmqp.load_model(VERSION_1)
    assert_allclose(model.decision_function(frame), reference.decision_function(frame), atol=1e-3)
    assert model.feature_names == tuple(frame.columns)
    assert max(model.certificate.gap, svmqp.audit(model, frame[::5], y[::5]).gap) <= 1e-6


@pytest.mark.parametrize(
    ("build_model", "reason"),
    [
        (lambda: svmqp.SVC(kernel=rbf_kernel).fit(X, Y), "Python function cannot be saved"),
        (lambda: svmqp.solve(svmqp.Problem(X, Y == 0, kernel=rbf_kernel)), "Python function cannot be saved"),
        (lambda: make_pipeline(StandardScaler(), PCA(2), svmqp.SVC()).fit(X, Y), "but not PCA"),
        (lambda: svmqp.solve(svmqp.Problem(X, Y == 1, C=np.inf)), "status is infeasible"),
        (lambda: svmqp.solve(svmqp.Problem(X, np.where(Y, b"a", b"b"))), "Only numbers and text"),
        (lambda: make_pipeline(MinMaxScaler(clip=True), svm.SVC()).fit(X, Y), "clip=True, which is not affine"),
        (lambda: make_pipeline(StandardScaler(), svm.SVC().fit(X, Y)), "StandardScaler has not been fitted"),
        (svmqp.SVC, "not been fitted"),
    ],
)
def test_failed_save_keeps_the_existing_file(build_model, reason):
    Path("model").write_bytes(VERSION_1.read_bytes())
    with pytest.raises(svmqp.InputError, match=reason):
        svmqp.save_model(build_model(), "model")
    assert [path.read_bytes() for path in Path().iterdir()] == [VERSION_1.read_bytes()]


def test_rows_of_another_width_are_rejected():
    with pytest.raises(svmqp.InputError, match="5 columns, but the model was trained on 4"):
        svmqp.load_model(VERSION_1).predict(np.column_stack([X, Y]))


def test_load_model_rejects_truncated_file():
    content = VERSION_1.read_bytes()
    for length in range(0, len(content), 97):
        Path("model").write_bytes(content[:length])
        with pytest.raises(svmqp.InputError, match="cut off"):
            svmqp.load_model("model")


@pytest.mark.parametrize(
    ("member", "content", "reason"),
    [
        ("svmqp-model.json", json.dumps({"version": 4}), "format version 4, from a newer svmqp"),
        ("svmqp-model.json", json.dumps({"version": 1}), "damaged"),
        ("b.npy", encode_npy(np.array([{}], object)), "damaged.*allow_pickle=False"),
        ("b.npy", encode_npy(np.zeros(2)), "damaged.*intercepts have the shape"),
        ("b.npy", encode_npy(np.full(3, np.nan)), "damaged.*finite"),
    ],
    ids=["newer", "no layout", "pickle", "shape", "nan"],
)
def test_load_model_rejects_invalid_member(member, content, reason):
    write_with_member(member, content)
    with pytest.raises(svmqp.InputError, match=reason):
        svmqp.load_model("model")


def test_predicting_does_not_load_scikit_learn():
    np.savetxt("rows.csv", X[:2], delimiter=",")
    script = "import sys, svmqp.cli; svmqp.cli.app(standalone_mode=False); print('sklearn' in sys.modules)"
    command = [sys.executable, "-c", script, "predict", VERSION_1, "rows.csv"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.split() == ["0", "0", "False"]


@pytest.mark.parametrize("version", [2, 3])
def test_flipped_bit_is_never_misread(version):
    model = svmqp.load_model(VERSION_2)
    svmqp.save_model(model, "model")
    content = (VERSION_2 if version == 2 else Path("model")).read_bytes()
    random = np.random.default_rng(0)
    directory_offset = content.index(b"PK\1\2")
    for offset in [*random.integers(directory_offset, size=200), *range(directory_offset, len(content), 3)]:
        corrupt = bytearray(content)
        corrupt[offset] ^= 1 << random.integers(8)
        Path("model").write_bytes(corrupt)
        try:
            loaded = svmqp.load_model("model")
        except svmqp.InputError:
            continue
        assert version == 2  # it has no checksum over unused fields, such as timestamps
        assert_array_equal(loaded.predict(X), model.predict(X))


@pytest.mark.parametrize(
    "estimator",
    [svmqp.LinearSVC(), svmqp.SVC(class_weight={0: 3}), svmqp.SVC(kernel="linear"), svmqp.SVR(kernel="linear")],
    ids=repr,
)
def test_stored_size_does_not_grow_with_row_count(estimator):
    rows, y = make_blobs(4000, centers=[[0, 0], [9, 9]], cluster_std=0.1, random_state=0)
    if isinstance(estimator, svmqp.LinearSVC):  # it needs only w, however many rows are support vectors
        y[::3] = 1
    svmqp.save_model(estimator.fit(rows, y), "model")
    assert max(Path("model").stat().st_size, len(pickle.dumps(estimator))) < 12_000


def test_saved_class_weights_are_audited():
    svmqp.save_model(svmqp.SVC(class_weight={0: 0.1, 2: 5}).fit(X, Y), "model")
    assert svmqp.audit("model", X, Y).gap <= 1e-6


def test_model_arrays_are_read_only():
    model = save_and_load(svmqp.SVC(kernel="linear").fit(X, Y))
    for each in (model, pickle.loads(pickle.dumps(model))):
        for array in (each.w, each.b, each.coef.data, each.support_vectors):
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 0


@pytest.mark.parametrize("convert", [pa.Table.from_pandas, pa.RecordBatch.from_pandas])
def test_arrow_columns_are_matched_by_name(convert):
    frame, y = load_wine(return_X_y=True, as_frame=True)
    pipeline = make_pipeline(StandardScaler(), svm.SVC()).fit(frame, y)
    model = save_and_load(pipeline)
    reordered = frame[frame.columns[::-1]]
    assert_array_equal(model.predict(convert(reordered.assign(note="unused"))), pipeline.predict(frame))
    with pytest.raises(svmqp.InputError, match=r"lacks columns.*'ash'"):
        model.predict(convert(reordered.drop(columns="ash")))
    assert svmqp.Problem(convert(frame), y == 0).feature_names == tuple(frame.columns)


@pytest.mark.parametrize(("minus", "plus"), [("-", "+"), ("−", "+"), ("-ve", "+ve")])
def test_plus_is_the_positive_class(minus, plus):
    model = save_and_load(svmqp.solve(svmqp.Problem([[-1], [1]], [minus, plus])))
    assert model.decision_function([[2]]) > 0
    assert model.predict([[-2], [2]]).tolist() == [minus, plus]
