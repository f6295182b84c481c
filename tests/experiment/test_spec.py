import math

import pytest

import svmqp
from svmqp import Experiment, InputError
from svmqp.experiment.grid import expand_grid

MOONS = "[[problems]]\ndata = 'moons'\nrows = 30\n"


def test_every_list_is_an_axis_and_a_kernel_takes_only_its_own_parameters():
    table = {"data": "moons", "seed": range(2), "kernel": ["Linear", "RBF"], "gamma": [1, "scale"], "C": [1, "inf"]}
    points, configs = expand_grid(Experiment(problems=table, tol=[1e-3, 1e-6]))
    assert len(points) == 2 * (1 + 2) * 2 * 2
    assert {point.kernel for point in points} == {svmqp.Linear(), svmqp.RBF(1), svmqp.RBF("scale")}
    assert {point.C for point in points} == {1, math.inf}
    assert [config.label for config in configs] == ["primal", "dual", "smo"]


def test_a_kind_takes_only_its_own_parameters():
    table = {"data": "moons", "kind": ["SVC", "nu-svc", "nu-svr"], "nu": [0.1, 0.2], "C": [1, 10]}
    points, _ = expand_grid(Experiment(problems=table))
    assert {(point.kind.name, point.kind.parameters.get("nu"), point.C) for point in points} == {
        *(("svc", None, C) for C in (1, 10)),
        *(("nu-svc", nu, None) for nu in (0.1, 0.2)),
        *(("nu-svr", nu, C) for nu in (0.1, 0.2) for C in (1, 10)),
    }


def test_every_parameter_of_a_built_in_kind_is_an_axis():
    table = {"data": "sinc", "kind": ["quantile", "huber"], "tau": [0.1, 0.9], "delta": 2}
    problems, _ = expand_grid(Experiment(problems=table))
    assert [problem.kind.parameters for problem in problems] == [{"tau": 0.1}, {"tau": 0.9}, {"delta": 2}]


def test_labels_distinguish_options_and_only_plugin_names_keep_their_case():
    backends = [
        "Dual:OSQP",
        "Mine:Solver",
        "PRIMAL:Mine:Engine",
        {"name": "smo", "options": {"cache_mb": [1, 2]}},
        {"name": "dual", "label": "raw", "options": {"tighten": False}},
    ]
    _, configs = expand_grid(Experiment(backends=backends, problems={"data": "moons"}))
    labels = ["dual:osqp", "Mine:Solver", "primal:Mine:Engine", "smo (cache_mb=1)", "smo (cache_mb=2)", "raw"]
    assert [config.label for config in configs] == labels
    assert configs[-1].options == {"tighten": False}


def test_tables_that_share_a_problem_merge_their_backends():
    tables = [{"data": "moons"}, {"data": "moons", "backends": "libsvm", "repeats": 5}]
    (point,), _ = expand_grid(Experiment(backends="smo", problems=tables))
    assert {label: budget.repeats for label, budget in point.budgets.items()} == {"smo": 1, "libsvm": 5}


def test_toml_with_bom_and_crlf_is_read(study):
    study.file.write_bytes("\ufefftitle = 'Größe'\r\n[[problems]]\r\ndata = 'moons'\r\nC = inf\r\n".encode())
    experiment = Experiment.read(study.file)
    assert (experiment.title, experiment.problems[0].C, experiment.folder) == ("Größe", [math.inf], study.directory)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time_limt = 3\n" + MOONS, "'time_limt': did you mean 'time_limit'"),
        (MOONS + MOONS + "kernal = 'rbf'", "problems 2: Unknown key 'kernal': did you mean 'kernel'"),
        ("backends = [{name = 'smo', option = {}}]\n" + MOONS, "did you mean 'options'"),
        ("title = 'none'", "problems: this key is required"),
        (MOONS + "C = [1, -2]", "problems 1, C: .* greater than 0, not -2"),
        (MOONS + "C = nan", "problems 1, C"),
        (MOONS + "C = true", "problems 1, C"),
        (MOONS + "C = []", "the list is empty"),
        ("tol = 2\n" + MOONS, "tol: .* less than 1"),
        ("repeats = 0\n" + MOONS, "repeats"),
        ("threads = 100000\n" + MOONS, "only .* cores"),
        (MOONS + "kernel = 'rbff'", "did you mean 'rbf'"),
        (MOONS + "gamma = 2", "no kernel among linear"),
        (MOONS + "kernel = 'rbf'\ngamma = -1", "gamma must be a positive number"),
        (MOONS + "[[problems]]\ndata = 'absent.csv'", "no file .*absent.csv"),
        (MOONS + "[[problems]]\ndata = 'iris'", "3 classes"),
        ("backends = [{name = 'smo', label = 'dual'}, 'dual']\n" + MOONS, "Two different backends are called 'dual'"),
        (MOONS + f"seed = {list(range(1000))}\nC = {list(range(1, 1001))}", "3,000,000 runs, and the limit"),
        ('[[problems]]\ndata = "C:\\data\\x.csv"', "not valid TOML.*line 2"),
        ("backends = [{name = 'dual:osqp', options = {bogus = 1}}]\n" + MOONS, "bogus"),
        (MOONS + "kind = 'svm'", "did you mean 'sv[cr]'"),
        (MOONS + "tau = 0.5", "No kind among svc has the parameter tau"),
        (MOONS + "nu = 0.5", "nu is given, but no kind among svc"),
        (MOONS + "kind = 'one-class'\nC = 2", "C is given, but no kind among one-class"),
        (MOONS + "kind = 'svr'\nepsilon = -1", "epsilon"),
        (MOONS + "test = 30", "fraction of the rows, between 0 and 1, or a file, not 30"),
        (MOONS + "test = 0.001", "0.001 holds out .* of 30 rows"),
        (MOONS + "test = 'absent.csv'", "test file.*no file"),
        ("metrics = ['f1']\n" + MOONS, "'module:function', not 'f1'"),
        ("metrics = ['plugins:absent']\n" + MOONS, "Unknown metric 'plugins:absent'"),
        (MOONS + "[[figures]]\nname = 'a'\nbackends = 'smoo'", "figure a: .*did you mean 'smo'"),
        (MOONS + "[[figures]]\nname = 'a'\nproblems = {C = 2}", "with C = 2, and the study has none"),
        ("trace = false\n" + MOONS + "[[figures]]\nname = 'a'", "a would be empty, because .* trace = true"),
        ("backends = 'smo'\n" + MOONS + "[[figures]]\nname = 'a'\ny = 'profile'", "a profile needs two backends"),
        (
            MOONS + MOONS + "C = 2\nbackends = 'libsvm'\n[[figures]]\nname = 'a'\nbackends = 'smo'\nproblems = {C = 2}",
            "none of its backends runs",
        ),
        ("backends = 'plugins:Converges'\n" + MOONS + "[[figures]]\nname = 'a'\nx = 'step'", "did you mean 'steps'"),
        ("backends = 'dual'\n" + MOONS + "[[figures]]\nname = 'a'\ny = 'test_accuracy'", "a would be empty"),
        (MOONS + "name = ['a', 'b']", "one entry for each data set"),
        ("shift = -1\n" + MOONS, "shift"),
        ("backends = ['dual', 'smoo']\n" + MOONS, "did you mean 'smo'"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(study, text, message):
    with pytest.raises(InputError, match=message):
        svmqp.run(study.write(text), study.out)
    assert not study.out.exists()
