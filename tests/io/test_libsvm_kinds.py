"""Every type of model that the real svm-train writes, and every kind exported for the real svm-predict."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import svmqp

RANDOM = np.random.default_rng(0)
X, X_TEST = (RANDOM.normal(size=(rows, 3)).round(3) + 1 for rows in (90, 200))
TARGETS = (np.sin(X[:, 0]) + X[:, 1] + RANDOM.normal(scale=0.3, size=90)).round(3)
MULTICLASS_LABELS = np.array([7, 2, 9])[np.digitize(TARGETS, np.quantile(TARGETS, [0.3, 0.7]))]
BINARY_LABELS = np.where(MULTICLASS_LABELS == 2, 1, -1)
TYPES = {
    "c_svc": ("-s 0 -c 3", MULTICLASS_LABELS, {"C": 3}),
    "nu_svc": ("-s 1 -n 0.45", MULTICLASS_LABELS, {"nu": 0.45}),
    "one_class": ("-s 2 -n 0.15", np.ones(90), {"nu": 0.15}),
    "epsilon_svr": ("-s 3 -c 0.7 -p 0.25", TARGETS, {"C": 0.7, "epsilon": 0.25}),
    "nu_svr": ("-s 4 -c 2 -n 0.35", TARGETS, {"C": 2, "nu": 0.35}),
}


def write_svmlight(name, rows, y=None):
    dump_svmlight_file(rows, np.ones(len(rows)) if y is None else y, name, zero_based=False)


def write_kernel(name, K, y, numbers):
    lines = (" ".join([f"{y[i]} 0:{i + 1}", *(f"{j}:{value}" for j, value in enumerate(K[i], 1))]) for i in numbers)
    Path(name).write_text("\n".join(lines) + "\n")


def run_svm_predict(run_libsvm, model="model", data="test.svm"):
    run_libsvm(f"svm-predict {data} {model} predicted")
    return np.loadtxt("predicted")


def run_json(run, line):
    outcome = run(f"{line} --json")
    assert outcome.status == 0, outcome
    return json.loads(outcome.out)


@pytest.mark.parametrize("kernel", ["-t 0", "-t 2"])
@pytest.mark.parametrize("name", TYPES)
def test_each_type_is_read_verified_and_written_back(run, run_libsvm, name, kernel):
    options, y, parameters = TYPES[name]
    write_svmlight("train.svm", X, y)
    write_svmlight("test.svm", X_TEST)
    log = run_libsvm(f"svm-train {options} {kernel} -e 1e-8 train.svm model")
    expected = run_svm_predict(run_libsvm)
    assert_allclose(run_json(run, "predict model test.svm")["predictions"], expected, atol=1e-9)

    given = run_json(run, "verify train.svm model --tol 1e-4 " + " ".join(f"--{k} {v}" for k, v in parameters.items()))
    if not name.startswith("nu"):  # for those, LIBSVM prints another number
        optima = [-float(value) for value in re.findall(r"obj = (\S+),", log)]
        assert [each["dual"] for each in given.get("pairs", [given])] == pytest.approx(optima, rel=1e-5)
    inferred = run_json(run, "verify train.svm model --tol 1e-4")
    assert (inferred["inferred"], inferred["gap"]) == (parameters, given["gap"])
    assert (given["inferred"], given["notes"]) == ({}, [])
    for key, value in parameters.items():
        assert svmqp.audit("model", X, y, **parameters | {key: 1.1 * value}).gap > 1e-4

    svmqp.save_model(svmqp.load_model("model"), "ours")
    assert run("export ours again").status == 0
    assert_allclose(run_svm_predict(run_libsvm, "again"), expected, atol=1e-12)
    assert Path("again").read_text().startswith(f"svm_type {name}\n")


@pytest.mark.parametrize("name", TYPES)
def test_worst_rows_add_up_to_the_gap(run, run_libsvm, name):
    options, y, parameters = TYPES[name]
    write_svmlight("train.svm", X, BINARY_LABELS if name.endswith("svc") else y)
    run_libsvm(f"svm-train {options} -e 0.1 train.svm model")
    line = "verify train.svm model --worst 90 " + " ".join(f"--{k} {v}" for k, v in parameters.items())
    result = json.loads(run(f"{line} --json").out)
    assert sum(row["size"] for row in result["worst_rows"]) == pytest.approx(
        result["primal"] - result["dual"], rel=0.05
    )
    assert run(line)[::2] == (1, "")


def test_audit_matches_duplicate_rows_by_target(run_libsvm):
    rows = np.tile(X[:6], (30, 1))
    y = np.random.default_rng(1).normal(size=180).round(3)
    write_svmlight("train.svm", rows, y)
    run_libsvm("svm-train -s 3 -p 0.5 -e 1e-8 train.svm model")
    assert svmqp.audit("model", rows[::-1], y[::-1], C=1, epsilon=0.5).gap < 1e-5


def test_verify_rejects_missing_and_inapplicable_parameters(run, run_libsvm):
    write_svmlight("train.svm", X, TARGETS)
    run_libsvm("svm-train -s 3 -p 9 train.svm model")  # the tube holds every target, so there are no vectors
    write_svmlight("test.svm", X_TEST)
    assert_allclose(run_json(run, "predict model test.svm")["predictions"], run_svm_predict(run_libsvm))
    assert "does not record C" in run("verify train.svm model").err
    assert "give --epsilon" in run("verify train.svm model --C 1").err
    assert run_json(run, "verify train.svm model --C 1 --epsilon 9")["gap"] == 0
    assert "has no parameter nu" in run("verify train.svm model --C 1 --nu 0.5").err
    assert "ignores -w" in run("verify train.svm model --C 1 --weight 1=2").err


@pytest.mark.parametrize(
    ("options", "y", "name"),
    [
        ("-s 0 -g 3 -c 1000", BINARY_LABELS, "C"),
        ("-s 1 -g 3 -n 0.001 -e 1e-9", BINARY_LABELS, "nu"),
        ("-s 3 -p 0.01 -e 0.3", TARGETS, "epsilon"),
    ],
    ids=["C", "nu", "epsilon"],
)
def test_unidentifiable_parameter_is_required(run_libsvm, options, y, name):
    write_svmlight("train.svm", X, y)
    run_libsvm(f"svm-train {options} train.svm model")
    with pytest.raises(svmqp.InputError, match=f"give --{name} "):
        svmqp.audit("model", X, y)


@pytest.mark.parametrize("name", ["c_svc", "nu_svc", "epsilon_svr"])
def test_precomputed_model_predicts_verifies_and_exports(run, run_libsvm, name):
    options, y, parameters = TYPES[name]
    y = BINARY_LABELS if name == "nu_svc" else y
    write_kernel("train.svm", rbf_kernel(X), y, np.random.default_rng(0).permutation(90)[:70])
    write_kernel("test.svm", rbf_kernel(X_TEST, X), np.ones(200), range(200))
    run_libsvm(f"svm-train {options} -t 4 -e 1e-8 train.svm model")
    expected = run_svm_predict(run_libsvm)
    assert_allclose(run_json(run, "predict model test.svm")["predictions"], expected, atol=1e-9)
    assert_allclose(svmqp.load_model("model").predict(rbf_kernel(X_TEST, X)), expected, atol=1e-9)
    assert run_json(run, "verify train.svm model --tol 1e-4")["inferred"] == parameters
    run("export model again --data test.svm")
    assert_allclose(run_svm_predict(run_libsvm, "again", "again.input"), expected, atol=1e-9)


def test_our_precomputed_model_takes_the_users_own_kernel_file(run, run_libsvm):
    write_kernel("train.svm", rbf_kernel(X), BINARY_LABELS, range(89, 20, -1))
    write_kernel("test.svm", rbf_kernel(X_TEST, X), np.ones(200), range(200))
    run("solve train.svm --kernel precomputed --save ours")
    run("export ours model --data test.svm")
    ours = run_json(run, "predict ours test.svm")["predictions"]
    assert_array_equal([run_svm_predict(run_libsvm), run_svm_predict(run_libsvm, data="model.input")], [ours, ours])


@pytest.mark.parametrize("y", [BINARY_LABELS, MULTICLASS_LABELS, TARGETS], ids=["two", "three", "targets"])
def test_svm_train_probabilities_match_svm_predict(run, run_libsvm, y):
    write_svmlight("train.svm", X, y)
    run_libsvm(f"svm-train -s {3 * (y is TARGETS)} -b 1 train.svm model")
    svmqp.save_model(svmqp.load_model("model"), "ours")
    run("export ours again")
    assert run_libsvm("svm-predict -b 1 train.svm model before") == run_libsvm("svm-predict -b 1 train.svm again after")
    if y is not TARGETS:
        before, after = (pd.read_csv(name, sep=" ").sort_index(axis=1) for name in ("before", "after"))
        assert_allclose(before, after, atol=1e-5)
        ours = run_json(run, "predict ours train.svm --probabilities")
        assert_allclose(ours["probabilities"], before[list(map(str, ours["probability_labels"]))], atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*probability.*deprecated:FutureWarning")
@pytest.mark.parametrize("y", [BINARY_LABELS, MULTICLASS_LABELS], ids=["two", "three"])
def test_scikit_learn_platt_probabilities_are_saved_and_exported(run_libsvm, y):
    fitted = svm.SVC(probability=True, random_state=0).fit(X, y)
    svmqp.save_model(fitted, "ours")
    # scikit-learn's LIBSVM runs the coupling iteration on two classes too, and stops it at an error of 0.0025.
    assert_allclose(
        svmqp.load_model("ours").predict_proba(X_TEST),
        fitted.predict_proba(X_TEST),
        atol=1e-2 if y is BINARY_LABELS else 1e-9,
    )
    svmqp.export_libsvm(svmqp.load_model("ours"), "model", X_TEST)
    run_libsvm("svm-predict -b 1 model.input model predicted")
    assert_allclose(np.loadtxt("predicted", skiprows=1)[:, 1:], fitted.predict_proba(X_TEST), atol=1e-2)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("name", ["NuSVC", "SVR", "NuSVR", "OneClassSVM"])
def test_svm_predict_agrees_with_each_of_our_estimators(run_libsvm, name, kernel):
    fitted = make_pipeline(MinMaxScaler(), getattr(svmqp, name)(kernel=kernel)).fit(X, MULTICLASS_LABELS)
    svmqp.export_libsvm(fitted, "model", X_TEST, fitted.predict(X_TEST))
    assert_allclose(run_svm_predict(run_libsvm, data="model.input"), fitted.predict(X_TEST), atol=1e-9)
    assert_allclose(np.loadtxt("model.input", usecols=0), fitted.predict(X_TEST))


@pytest.mark.parametrize("library", [svmqp, svm], ids=["ours", "scikit-learn"])
@pytest.mark.parametrize("y", [BINARY_LABELS, MULTICLASS_LABELS], ids=["two", "three"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_exported_one_vs_rest_breaks_ties_as_the_original(run_libsvm, library, y, fit_intercept):
    fitted = library.LinearSVC(fit_intercept=fit_intercept).fit(X - 1, y)
    rows = np.vstack([X_TEST - 1, np.zeros(3)])
    svmqp.export_libsvm(fitted, "model", rows)
    assert_array_equal(run_svm_predict(run_libsvm, data="model.input"), fitted.predict(rows))


@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_many_linear_classes_stay_small(run_libsvm):
    fitted = svm.SVC(kernel="linear").fit(X, np.arange(90) // 2)
    svmqp.save_model(fitted, "ours")
    svmqp.export_libsvm(replace(svmqp.load_model("ours"), w=-fitted.coef_), "model", X_TEST)
    assert_array_equal(run_svm_predict(run_libsvm, data="model.input"), fitted.predict(X_TEST))
    assert len(Path("model").read_text().splitlines()) < 45 * 3 + 10


def test_text_columns_are_encoded_for_svm_predict(run, run_libsvm):
    pd.DataFrame({"size": X[:, 0], "colour": np.where(X[:, 1] > 1, "red", "blue"), "y": BINARY_LABELS}).to_csv(
        "t.csv", index=False
    )
    run("solve t.csv --label y --kernel rbf --save ours")
    assert "one-hot" in run("export ours bare").out
    run("export ours model --data t.csv")
    assert_array_equal(
        run_svm_predict(run_libsvm, data="model.input"), run_json(run, "predict ours t.csv")["predictions"]
    )
