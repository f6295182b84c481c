"""solve --save, predict and verify, on files as users have them."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics, svm
from sklearn.datasets import load_iris
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import svmqp

COLUMNS = ["a", "b", "c", "d"]


@pytest.fixture
def table():
    iris = load_iris(as_frame=True)
    table = iris.data.set_axis(COLUMNS, axis=1).assign(species=iris.target_names[iris.target])
    table.to_csv("iris.csv", index=False)
    return table


def predict_with_sklearn(table, y):
    model = make_pipeline(StandardScaler(), svm.SVC(tol=1e-9)).fit(table[COLUMNS], y)
    return model.predict(table[COLUMNS]).tolist()


def test_save_then_predict_by_name_with_and_without_labels(run, table):
    assert run("solve iris.csv --classes virginica --kernel rbf --standardize --save model").status == 0
    y = np.where(table.species == "virginica", "virginica", "(not virginica)")
    expected = predict_with_sklearn(table, y)
    table[COLUMNS[::-1]].assign(id=7).to_csv("new.csv", index=False)
    assert run("predict model new.csv").out.splitlines() == expected
    result = json.loads(run("predict model iris.csv --json").out)
    assert result.items() >= {"rows": 150, "accuracy": np.mean(y == expected), "unknown_labels": 0}.items()
    assert result["predictions"] == expected
    assert result["confusion_matrix"] == metrics.confusion_matrix(y, expected).tolist()
    table[["a", "b", "c"]].to_csv("narrow.csv", index=False)
    assert run("predict model narrow.csv")[::2] == (
        2,
        "svmqp: narrow.csv lacks columns that the model was trained on: 'd'.\n",
    )


def test_saved_multiclass_pipeline_predicts_and_verifies(run, table):
    svmqp.save_model(make_pipeline(StandardScaler(), svmqp.SVC()).fit(table[COLUMNS], table.species), "model")
    expected = predict_with_sklearn(table, table.species)
    assert f"{(table.species == expected).sum()} of 150 rows are right" in run("predict model iris.csv --out p.csv").out
    assert Path("p.csv").read_text().split() == ["prediction", *expected]
    outcome = run("verify iris.csv model --json")
    assert (outcome.status, len(json.loads(outcome.out)["pairs"])) == (0, 3)


def test_saved_scikit_learn_model_finds_its_labels(run, table):
    model = svm.SVC(tol=1e-9).fit(table[COLUMNS], table.species)
    svmqp.save_model(model, "model")
    assert json.loads(run("predict model iris.csv --json").out)["accuracy"] == model.score(
        table[COLUMNS], table.species
    )
    assert run("verify iris.csv model --tol 1e-4").status == 0


def test_json_counts_the_labels_that_the_model_lacks(run, table):
    run("solve iris.csv --classes setosa,virginica --save model")
    result = json.loads(run("predict model iris.csv --json").out)
    assert (result["unknown_labels"], result["accuracy"]) == (50, 100 / 150)


@pytest.mark.parametrize("classes", [2, 3])
def test_decision_values_match_scikit_learn_in_every_output(run, table, classes):
    model = svm.SVC().fit(
        table[COLUMNS], y := table.species.replace("setosa", "virginica" if classes == 2 else "setosa")
    )
    svmqp.save_model(model, "model")
    expected = pytest.approx(model.decision_function(table[COLUMNS]), abs=1e-9)
    assert (
        np.array(json.loads(run("predict model iris.csv --decision-values --json").out)["decision_values"]) == expected
    )
    lines = [line.split() for line in run("predict model iris.csv --decision-values").out.splitlines()]
    assert np.array(lines)[:, 1:].astype(float).squeeze() == expected
    assert "precision" in run("predict model iris.csv --decision-values --out p.csv --label species").out
    written = pd.read_csv("p.csv", index_col="prediction")
    assert written.to_numpy().squeeze() == expected
    assert list(written) == (
        ["decision_value"] if classes == 2 else [f"decision_value_{each}" for each in sorted(set(y))]
    )


def test_regression_predictions_and_metrics_match_scikit_learn(run, table):
    assert run("solve iris.csv --kind svr --label d --kernel rbf --standardize --save model").status == 0
    result = json.loads(run("predict model iris.csv --json").out)
    rows = pd.get_dummies(table.drop(columns="d"))
    expected = make_pipeline(StandardScaler(), svm.SVR(tol=1e-9)).fit(rows, table.d).predict(rows)
    assert result["predictions"] == pytest.approx(expected, abs=1e-2)
    assert result["r2"] == pytest.approx(metrics.r2_score(table.d, result["predictions"]))
    assert "mean absolute error" in run("predict model iris.csv").err
    assert run("verify iris.csv model").status == 0


def test_one_class_needs_no_labels(run, table):
    table[COLUMNS].to_csv("rows.csv", index=False)
    assert run("solve rows.csv --kind one-class --label none --nu 0.2 --kernel rbf --save model").status == 0
    assert run("verify rows.csv model").status == 0
    reference = svm.OneClassSVM(nu=0.2, tol=1e-9).fit(table[COLUMNS])
    result = json.loads(run("predict model iris.csv --decision-values --json").out)
    assert result["decision_values"] == pytest.approx(reference.decision_function(table[COLUMNS]), abs=2e-2)
    assert result["accuracy"] is None
    assert f"{result['predictions'].count(-1)} of 150 rows are outliers" in run("predict model rows.csv").err


def test_labels_stay_text(run):
    svmqp.save_model(svmqp.SVC().fit([[0], [1]], ["=1+1", "\x1b[2J"]), "model")
    np.savez("rows.npz", X=[[0.0], [1.0]])
    assert run("predict model rows.npz").out.split() == ["=1+1", r"\x1b[2J"]
    run("predict model rows.npz --out p.csv")
    assert Path("p.csv").read_text().split()[1] == "'=1+1"


@pytest.mark.parametrize("options", ["--standardize --balanced --rows 80", "--kernel rbf --C inf"])
def test_verify_takes_the_training_rows_again(run, table, options):
    solved = json.loads(run(f"solve iris.csv --classes versicolor,virginica {options} --save model --json").out)
    outcome = run("verify iris.csv model --json")
    assert outcome.status == 0
    before = solved["solutions"][0]
    after = json.loads(outcome.out)
    assert after["primal"] == pytest.approx(before["primal"], abs=before["rounding"] + after["rounding"])


def test_verify_names_a_row_that_was_changed(run, table):
    run("solve iris.csv --classes setosa --save model")
    table.loc[9, "species"] = "virginica"
    table.to_csv("changed.csv", index=False)
    outcome = run("verify changed.csv model --worst 1")
    assert outcome.status == 1
    assert "not trained on this very data" in outcome.out
    assert ["10", "(not", "setosa)", "setosa", "0", "1"] in [line.split()[:6] for line in outcome.out.splitlines()]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("solve iris.csv --classes setosa --save iris.csv", "is not an svmqp model"),
        ("solve iris.csv --classes setosa --save nowhere/model", "there is no directory nowhere"),
        ("predict model iris.csv --out iris.csv --overwrite", "one of this command's inputs"),
        ("predict model iris --out iris.csv", "exists already"),
        ("predict model iris.csv --out .", "not an ordinary file"),
        ("predict iris.csv iris.csv", "iris.csv is not a model"),
        ("predict iris.csv model", "in the other order"),
        ("verify model iris.csv", "in the other order"),
        ("predict model ~/iris.csv --out iris.csv --overwrite", "one of this command's inputs"),
        ("predict absent iris.csv", "no model file absent"),
        ("export model iris.csv", "exists already"),
        ("export model model --overwrite", "one of this command's inputs"),
        ("export model out --C 3", "add --as primal or dual"),
        ("export iris.csv out.txt --as dual --classes setosa", "ends in .mps, .npz or .mat"),
        ("verify iris.csv model --weight setosa=2", "remembers its own weights"),
    ],
)
def test_invalid_command_changes_no_file(run, table, monkeypatch, line, reason):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    run("solve iris.csv --classes setosa --save model")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    outcome = run(line)
    assert outcome.status == 2
    assert reason in outcome.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_infeasible_problem_saves_nothing(run, table):
    assert "no model to save" in run("solve iris.csv --classes versicolor --C inf --save model").err
    assert not Path("model").exists()


@pytest.mark.parametrize("header", ["key,a,b\n", ""], ids=["by name", "by position"])
def test_predictions_carry_row_numbers_and_ids(run, header):
    Path("train.csv").write_text("a,b,label\n1,2,-\n2,1,-\n8,9,+\n9,7,+\n")
    Path("new.csv").write_text(header + "007,1,2\n008,?,3\n009,8,9\n")
    run("solve train.csv --save model")
    assert run("predict model new.csv --id 1 --drop-missing --out out.csv").status == 0
    assert Path("out.csv").read_text().split() == ["row,id,prediction", "1,007,-", "3,009,+"]
    result = json.loads(run("predict model new.csv --id 1 --drop-missing --json").out)
    assert (result["row_numbers"], result["ids"]) == ([1, 3], ["007", "009"])


@pytest.mark.parametrize("text", ["b,a\n2,1\n9,8\n", "1:1 2:2\n1:8 2:9\n"], ids=["csv", "svmlight"])
def test_predict_reads_standard_input(run, monkeypatch, text):
    Path("train.csv").write_text("a,b,label\n1,2,low\n2,1,low\n8,9,high\n9,7,high\n")
    run("solve train.csv --save model")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert run("predict model -").out.split() == ["low", "high"]


def test_id_that_looks_like_a_formula_is_escaped(run):
    Path("train.csv").write_text("id,a,label\n=1+1,1,0\n@x,2,0\n-y,8,1\nz,9,1\n")
    run("solve train.csv --save model")
    run("predict model train.csv --id id --out out.csv")
    assert pd.read_csv("out.csv")["id"].tolist() == ["'=1+1", "'@x", "'-y", "z"]


def test_out_of_memory_gets_one_sentence(run, monkeypatch):
    monkeypatch.setattr("svmqp.data.read", lambda *_, **__: np.empty(2**60, np.uint8))
    outcome = run("solve iris")
    assert (outcome.status, outcome.err.count("\n")) == (2, 1)
    assert "Out of memory" in outcome.err
