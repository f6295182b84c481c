"""`svmqp tune` against the same search written with scikit-learn."""

import csv
import json

import numpy as np
import pytest
from sklearn import svm
from sklearn.datasets import make_classification, make_friedman1
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold, train_test_split
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import svmqp
from svmqp.model_selection.grid import CVResults, Grid, GridPoint
from svmqp.model_selection.jobs import Trial
from svmqp.problems.kinds import SVR, NuSVC

X, codes = make_classification(90, 4, n_informative=3, n_redundant=0, n_classes=3, weights=[0.5, 0.3], random_state=1)
X = X * [1, 100, 0.01, 5] + 7
y = np.array(["ash", "=<b>birch", "cedar"])[codes]


def write_csv(path, X, y):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([[*(f"x{k}" for k in range(X.shape[1])), "target"], *zip(*X.T, y, strict=True)])
    return path


@pytest.fixture
def csv_path(tmp_path):
    return write_csv(tmp_path / "trees.csv", X, y)


@pytest.fixture
def run_tune(run):
    def run_tune(data, line, *arguments):
        status, out, err = run(f"tune --json --tol 1e-10 {line}", *arguments, data)
        assert status == 0, err
        return json.loads(out, parse_constant=pytest.fail)

    return run_tune


def run_sklearn_search(scaler, estimator, X, y, cv, scoring=None, **grid):
    pipeline = Pipeline([("scale", scaler), ("svm", estimator.set_params(tol=1e-9))])
    grid = {f"svm__{name}": values for name, values in grid.items()}
    return GridSearchCV(pipeline, grid, cv=cv, scoring=scoring).fit(X, y)


def get_mean_scores(result):
    return [each["score"] for each in result["grid"]]


def test_default_grid_is_that_of_libsvm(run):
    status, out, err = run("tune moons --rows 30 --cv 2 --json")
    result = json.loads(out)
    assert (status, result["metric"], "220/220" in err) == (0, "accuracy", True)
    expected = [(2.0**C, 2.0**gamma) for C in range(-5, 16, 2) for gamma in range(-15, 4, 2)]
    assert [(each["C"], each["gamma"]) for each in result["grid"]] == expected
    assert max(each["max_gap"] for each in result["grid"]) <= 1e-6
    assert result["best"] == next(
        each for each in result["grid"] if each["score"] >= max(get_mean_scores(result)) - 1e-12
    )


@pytest.mark.parametrize(
    ("line", "scaler", "options"),
    [
        ("", MinMaxScaler((-1, 1)), {}),
        ("--standardize --balanced", StandardScaler(), {"class_weight": "balanced"}),
        ("--scale-to 0,1 --weight cedar=5", MinMaxScaler(), {"class_weight": {"cedar": 5}}),
        ("--no-scaling", "passthrough", {}),
    ],
)
def test_each_fold_fits_its_own_scaling_gamma_and_weights(run_tune, csv_path, line, scaler, options):
    result = run_tune(csv_path, f"--C 10^0:1 --gamma 0.5,scale --cv 3 --seed 4 --metric f1_macro {line}")
    folds = StratifiedKFold(3, shuffle=True, random_state=4)
    expected = run_sklearn_search(scaler, svm.SVC(**options), X, y, folds, "f1_macro", C=[1, 10], gamma=[0.5, "scale"])
    assert get_mean_scores(result) == pytest.approx(expected.cv_results_["mean_test_score"])


def test_holdout_rows_are_scored_by_the_saved_model_and_not_trained_on(run_tune, csv_path, tmp_path):
    result = run_tune(csv_path, "--C 1,30 --gamma 1 --cv 3 --test 0.3 --save", tmp_path / "model")
    train, test = map(np.sort, train_test_split(np.arange(90), test_size=0.3, random_state=0, stratify=y))
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    expected = run_sklearn_search(MinMaxScaler((-1, 1)), svm.SVC(gamma=1), X[train], y[train], folds, C=[1, 30])
    assert result["best"]["score"] == pytest.approx(expected.best_score_)
    assert result["test"]["score"] == result["test"]["accuracy"] == pytest.approx(expected.score(X[test], y[test]))
    assert np.array_equal(svmqp.load_model(tmp_path / "model").predict(X), expected.predict(X))
    assert svmqp.audit(tmp_path / "model", X, y).gap <= 1e-6, "the whole file must verify the model"


def test_regression_with_a_test_file_matches_sklearn(run_tune, tmp_path):
    X, y = make_friedman1(80, 5, random_state=0)
    files = write_csv(tmp_path / "train.csv", X[:50], y[:50]), write_csv(tmp_path / "test.csv", X[50:], y[50:])
    result = run_tune(files[0], "--kind svr --C 1,20 --gamma 0.2 --cv 2 --metric rmse --test", files[1])
    folds = KFold(2, shuffle=True, random_state=0)
    scoring = "neg_root_mean_squared_error"
    grid = {"C": [1, 20], "epsilon": [4 / 32, 4 / 8, 4 / 2]}  # the targets' spread is near 4
    expected = run_sklearn_search(MinMaxScaler((-1, 1)), svm.SVR(gamma=0.2), X[:50], y[:50], folds, scoring, **grid)
    assert get_mean_scores(result) == pytest.approx(expected.cv_results_["mean_test_score"], rel=1e-4)
    assert result["test"]["score"] == pytest.approx(expected.score(X[50:], y[50:]), rel=1e-4)


def test_precomputed_kernel_is_split_by_rows_and_columns(run_tune, tmp_path):
    K = rbf_kernel(StandardScaler().fit_transform(X))
    np.savez(tmp_path / "kernel.npz", X=K, y=codes)
    result = run_tune(tmp_path / "kernel.npz", "--kernel precomputed --C 1,10 --cv 2 --test 0.2")
    train, test = map(np.sort, train_test_split(np.arange(90), test_size=0.2, random_state=0, stratify=codes))
    folds = StratifiedKFold(2, shuffle=True, random_state=0)
    expected = GridSearchCV(svm.SVC(kernel="precomputed", tol=1e-9), {"C": [1, 10]}, cv=folds)
    expected.fit(K[np.ix_(train, train)], codes[train])
    assert get_mean_scores(result) == pytest.approx(expected.cv_results_["mean_test_score"])
    assert result["test"]["score"] == pytest.approx(expected.score(K[np.ix_(test, train)], codes[test]))


def test_report_states_failed_settings_and_grid_edges(run, csv_path, tmp_path):
    status, out, _ = run(
        "tune --kind nu-svc --nu 0.3,0.9 --gamma 1,2 --cv 2 --test 0.2 --report", tmp_path / "r", csv_path
    )
    page = (tmp_path / "r" / "report.html").read_text(encoding="utf-8")
    assert status == 0
    for text in (out, page):
        assert "2 of the 4 settings failed" in text
        assert "nu = 0.9 is infeasible" in text
        assert "on the edge of the grid" in text
    assert "=&lt;b&gt;birch" in page
    assert "<b>birch" not in page
    assert (tmp_path / "r" / "figures" / "heat-map.svg").exists()
    with (tmp_path / "r" / "results.csv").open(encoding="utf-8") as file:
        assert [bool(row["fold_2"]) for row in csv.DictReader(file)] == [True, True, False, False]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--cv 20", "The class 'cedar' has only 17 rows"),
        ("--cv many", "or loo for leave-one-out"),
        ("--kernel rbf,precomputed", "cannot be in a list"),
        ("--kernel linear,rbf --degree 2", "has no degree"),
        ("--kernel linear,rfb", "did you mean 'rbf'"),
        ("--parameter tau", "NAME=VALUE"),
        ("--cv 1", "at least 2 folds"),
        ("--C ,", "The grid is empty"),
        ("--C 2^3:1", "The grid is empty"),
        ("--C 2^0:1e9", "the limit is"),
        ("--C 2^0:99 --gamma 2^0:99:0.01", "the limit is"),
        ("--C 1..3", "powers such as"),
        ("--C 0,1", "C must be a positive number"),
        ("--metric acuracy", "did you mean 'accuracy'"),
        ("--metric r2", "is for regression"),
        ("--metric f1", "use f1_macro"),
        ("--kind one-class", "no labels to score"),
        ("--kind nu-svc --C 1", "no parameter C"),
        ("--kernel linear --gamma 1", "has no gamma"),
        ("--test 1.5", "between 0 and 1"),
        ("--test 0.01", "at least 3 rows"),
        ("--test missing.csv", "missing.csv"),
        ("--standardize --no-scaling", "only one of"),
        ("--weight oak=2", "no class 'oak'"),
        ("--tol 2", "tol"),
        ("--memory 0", "--memory"),
        ("--kind nu-svc --nu 0.99 --gamma 1", "Every setting failed"),
    ],
)
def test_bad_input_names_its_cause(run, csv_path, line, cause):
    status, out, err = run(f"tune --json {line}", csv_path)
    assert (status, out) == (2, "")
    assert cause in err.splitlines()[-1]


def test_training_file_is_refused_as_test_file(run, csv_path):
    assert "not held out" in run("tune --test", csv_path, csv_path).err


def test_default_nu_values_are_feasible_for_imbalanced_classes(run, csv_path):
    status, out, _ = run("tune --kind nu-svc --gamma 1 --cv 2 --json", csv_path)
    assert (status, [each["error"] for each in json.loads(out)["grid"]]) == (0, 8 * [None])


def build_cv_results(kind, axes, scores):
    """`scores` has a row of folds for each setting, with None for a fit that was not made."""
    trials = [
        Trial(index, fold, [score], 0.0, None)
        for index, row in enumerate(scores)
        for fold, score in enumerate(row)
        if score is not None
    ]
    return CVResults(list(Grid(kind, svmqp.RBF(), axes).generate_points()), len(scores[0]), trials)


def test_tie_selects_the_simplest_setting_despite_rounding():
    assert build_cv_results(SVR(), {"C": [1, 2]}, [[0.3, 0.2, 0.1], [0.1, 0.2, 0.3]]).best_indices == [0, 1]
    assert build_cv_results(SVR(), {"C": [1, 2], "epsilon": [0.1, 1]}, [[1]] * 4).best_indices == [1, 0, 3, 2]
    assert build_cv_results(NuSVC(), {"nu": [0.1, 0.5], "gamma": [1, 2]}, [[1]] * 4).best_indices == [2, 3, 0, 1]


def test_unfinished_search_compares_settings_on_the_same_folds():
    assert build_cv_results(SVR(), {"C": [1, 2]}, [[0.5, 0.5], [0.9, None]]).ranking == [0]
    assert build_cv_results(SVR(), {"C": [1, 2, 3]}, [[0.5, None], [0.6, None], [None, 0.9]]).ranking == [1, 0]
    assert build_cv_results(SVR(), {"C": [1]}, [[None, None]]).ranking == []


def test_domain_boundary_is_not_a_grid_edge():
    grid = Grid(SVR(), svmqp.RBF(), {"C": [1, 2, 4], "epsilon": [0, 1], "gamma": [1]})
    assert GridPoint(grid, {"C": 2, "epsilon": 0, "gamma": 1}).find_edges() == {}
    assert GridPoint(grid, {"C": 1, "epsilon": 1, "gamma": 1}).find_edges() == {"C": "smallest", "epsilon": "largest"}


def test_solve_accepts_multiclass_data_with_class_weights(run, csv_path, tmp_path):
    status, out, _ = run(
        "solve --kernel rbf --standardize --weight cedar=9 --tol 1e-10 --save", tmp_path / "m", csv_path
    )
    assert (status, "All 3 pairs of classes are certified" in out) == (0, True)
    expected = Pipeline([("scale", StandardScaler()), ("svm", svm.SVC(class_weight={"cedar": 9}, tol=1e-9))]).fit(X, y)
    assert svmqp.load_model(tmp_path / "m").decision_function(X) == pytest.approx(
        expected.decision_function(X), abs=1e-4
    )


def test_solve_reports_uncertified_pairs(run, csv_path):
    status, out, _ = run("solve --standardize --backend dual:osqp --option tighten=false --json", csv_path)
    result = json.loads(out)
    assert (status, result["agree"], result["problem"]["rows"]) == (1, False, 90)
    assert max(pair["gap"] for pair in result["solutions"][0]["pairs"]) == result["solutions"][0]["gap"] > 1e-6


def test_misspelt_label_is_refused(run, tmp_path):
    data = write_csv(tmp_path / "stray.csv", X, np.append(y[:-1], "cedar."))
    for command in ("solve", "tune"):
        status, _, err = run(command, data)
        assert (status, "'cedar.'" in err) == (2, True)


def test_default_nu_grid_skips_settings_without_a_certifiable_margin(run, tmp_path):
    X, y = make_classification(60, 2, n_redundant=0, class_sep=0.6, flip_y=0.2, random_state=0)
    arguments = "tune --kind nu-svc --gamma 0.01,0.1,2,30 --cv 3 --json", write_csv(tmp_path / "overlap.csv", X, y)
    status, out, _ = run(*arguments)
    result = json.loads(out)
    assert (status, result["skipped"] + len(result["grid"])) == (0, 32)
    assert 0 < result["skipped"] < 24
    assert all(each["error"] is None and each["max_gap"] <= 1e-6 for each in result["grid"])


def test_several_kernels_are_searched_with_their_own_parameters(run_tune, csv_path, tmp_path):
    result = run_tune(csv_path, "--kernel linear,RBF --C 1,10 --gamma 0.5,2 --cv 3 --report", tmp_path / "report")
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    searches = [
        run_sklearn_search(MinMaxScaler((-1, 1)), svm.SVC(kernel="linear"), X, y, folds, C=[1, 10]),
        run_sklearn_search(MinMaxScaler((-1, 1)), svm.SVC(), X, y, folds, C=[1, 10], gamma=[0.5, 2]),
    ]
    assert get_mean_scores(result) == pytest.approx(
        [score for each in searches for score in each.cv_results_["mean_test_score"]]
    )
    assert [(each["kernel"], each["gamma"]) for each in result["grid"][1:3]] == [("linear", None), ("rbf", 0.5)]
    assert {"scores-linear", "heat-map-rbf"} <= {path.stem for path in (tmp_path / "report" / "figures").iterdir()}


def test_kind_parameter_is_an_axis(run):
    status, out, _ = run(
        "tune sinc --rows 60 --kind quantile --parameter tau=0.05,0.5 --C 10 --gamma 8 --metric mae --json"
    )
    result = json.loads(out)
    assert (status, [each["tau"] for each in result["grid"]], result["best"]["tau"]) == (0, [0.05, 0.5], 0.5)


def test_sigmoid_fits_are_reported_as_stationary(run, csv_path):
    arguments = "tune --kernel sigmoid --C 1 --gamma 2 --cv 2", csv_path
    status, out, _ = run(*arguments)
    assert (status, "not proved optimal" in " ".join(out.split())) == (0, True)
    assert json.loads(run(*arguments, "--json").out)["certified"] is False
