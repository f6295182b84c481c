"""Models from the real svm-train, and models for the real svm-predict."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import dump_svmlight_file, make_blobs
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import svmqp

KERNELS = {"linear": "-t 0", "poly": "-t 1 -d 2 -r 1 -g 0.1", "rbf": "-t 2"}


def write_data(labels, zero_based=False):
    """train.svm, whose labels first appear in the order given, and test.svm. Returns their rows."""
    y = np.resize(labels, 120)
    centres = make_blobs(len(labels), 3, center_box=(-1, 1), random_state=1)[0]
    random = np.random.default_rng(0)
    X = np.resize(centres, (120, 3)) + random.normal(size=(120, 3))
    new = random.normal(scale=2, size=(600, 3))
    dump_svmlight_file(X, y, "train.svm", zero_based=zero_based)
    dump_svmlight_file(new, np.resize(labels, 600), "test.svm", zero_based=zero_based)
    return X, y, new


def run_svm_predict(run_libsvm, data, model):
    run_libsvm(f"svm-predict {data} {model} predicted")
    return np.loadtxt("predicted").astype(int)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("labels", [(1, -1), (-1, 1), (0, 5), (5, 0), (7, 2, 9, 4)], ids=str)
def test_svm_train_model_verifies_and_predicts_as_svm_predict(run, run_libsvm, kernel, labels):
    write_data(labels)
    log = run_libsvm(f"svm-train {KERNELS[kernel]} -c 2 -e 1e-7 train.svm model")
    outcome = run("verify train.svm model --C 2 --tol 1e-5 --json")
    answer = json.loads(outcome.out)
    optima = [-float(value) for value in re.findall(r"obj = (\S+),", log)]
    assert outcome.status == 0
    assert [pair["dual"] for pair in answer.get("pairs", [answer])] == pytest.approx(optima, rel=1e-5)
    predictions = json.loads(run("predict model test.svm --json").out)["predictions"]
    assert_array_equal(predictions, run_svm_predict(run_libsvm, "test.svm", "model"))


def test_unseen_features_predict_as_in_svm_predict(run, run_libsvm):
    *_, new = write_data((1, -1))
    run_libsvm("svm-train train.svm model")
    for rows in (np.hstack([new, new[:, ::-1]]), new[:, :2]):
        dump_svmlight_file(rows, np.ones(len(rows)), "other.svm", zero_based=False)
        assert_array_equal(
            np.int_(run("predict model other.svm").out.split()), run_svm_predict(run_libsvm, "other.svm", "model")
        )


def test_worst_rows_add_up_to_the_gap(run, run_libsvm):
    write_data((1, -1))
    run_libsvm("svm-train -e 1 train.svm model")
    outcome = run("verify train.svm model --C 1 --worst 120 --json")
    answer = json.loads(outcome.out)
    sizes = [row["size"] for row in answer["worst_rows"]]
    assert outcome.status == 1
    assert sizes == sorted(sizes, reverse=True)
    assert sum(sizes) == pytest.approx(answer["primal"] - answer["dual"], rel=1e-5)


def test_verify_takes_C_and_class_weights(run, run_libsvm):
    write_data((1, -1), zero_based=True)
    run_libsvm("svm-train -c 0.1 -w-1 3 -e 1e-7 train.svm model")
    assert "end at 0.1 in one class and at 0.3 in another" in run("verify train.svm model").err
    assert json.loads(run("verify train.svm model --weight -1=3 --json").out)["inferred"] == {"C": 0.1}
    assert "A multiplier is 0.3, so" in run("verify train.svm model --C 0.1").out
    assert run("verify train.svm model --C 0.1 --weight -1=3 --tol 1e-5").status == 0
    assert "a label and a number of 0 or more" in run("verify train.svm model --C 2 --weight 3").err
    outcome = run("verify test.svm model --C 2")
    assert outcome.status == 2
    assert "not trained on this data" in outcome.err


@pytest.mark.filterwarnings("error:The last line")
def test_load_model_rejects_truncated_file(run_libsvm):
    write_data((1, -1))
    run_libsvm("svm-train train.svm model")
    content = Path("model").read_bytes()
    for length in [*range(0, 200, 3), *range(len(content) - 90, len(content) - 1)]:
        Path("cut").write_bytes(content[:length])
        with pytest.raises((svmqp.InputError, UserWarning), match="cut off"):
            svmqp.load_model("cut")


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("labels", [(1, -1), (0, 5), (7, 2, 9, 4)], ids=str)
def test_svm_predict_gives_our_predictions(run_libsvm, kernel, labels):
    X, y, new = write_data(labels)
    model = svmqp.SVC(kernel=kernel, coef0=1).fit(X, y)
    svmqp.export_libsvm(model, "model")
    assert_array_equal(run_svm_predict(run_libsvm, "test.svm", "model"), model.predict(new))
    assert svmqp.audit("model", X, y, C=1).gap < 1e-5


def test_zero_decision_value_predicts_as_svm_predict(run_libsvm):
    Path("train.svm").write_text("1 1:1\n2 1:-1\n")
    run_libsvm("svm-train -t 0 train.svm model")
    Path("zero.svm").write_text("1 1:0\n")
    svmqp.export_libsvm(model := svmqp.load_model("model"), "again")
    assert (
        run_svm_predict(run_libsvm, "zero.svm", "model")
        == run_svm_predict(run_libsvm, "zero.svm", "again")
        == model.predict([[0]])
    )


@pytest.mark.parametrize("zero_based", [False, True])
def test_standardized_linear_model_takes_the_users_own_file(run, run_libsvm, zero_based):
    write_data((1, -1), zero_based)
    run("solve train.svm --standardize --save ours")
    assert run("export ours model --data test.svm").status == 0
    ours = np.int_(run("predict ours test.svm").out.split())
    assert_array_equal(run_svm_predict(run_libsvm, "test.svm", "model"), ours)
    assert_array_equal(run_svm_predict(run_libsvm, "model.input", "model"), ours)


def test_export_scales_rows_and_maps_text_labels(run_libsvm):
    X, y, new = write_data((0, 1, 2))
    model = make_pipeline(StandardScaler(), svmqp.SVC()).fit(10 * X + 5, np.array(["red", "green", "blue"])[y])
    with pytest.raises(svmqp.InputError, match="scales its input"):
        svmqp.export_libsvm(model, "model")
    with pytest.warns(UserWarning, match="0 for 'blue', 1 for 'green', 2 for 'red'"):
        labels = svmqp.export_libsvm(model, "model", 10 * new + 5, model.predict(10 * new + 5))
    assert [labels[each] for each in run_svm_predict(run_libsvm, "model.input", "model")] == list(
        model.predict(10 * new + 5)
    )
    assert "(600/600)" in run_libsvm("svm-predict model.input model predicted")


def test_breaking_ties_is_rejected():
    with pytest.raises(svmqp.InputError, match="ties"):
        svmqp.export_libsvm(svmqp.SVC(break_ties=True).fit(np.eye(3), [0, 1, 2]), "model")
