"""What a run's key does, and does not, depend on."""

import shutil

import pytest

from svmqp import Experiment, InputError
from svmqp.experiment import provenance
from svmqp.experiment.grid import expand_grid
from svmqp.experiment.plan import Plan

POINTS = "x,y,class\n0,0,a\n1,0,a\n3,3,b\n4,3,b\n"
STUDY = "backends = ['plugins:Hangs']\n[[problems]]\ndata = 'points.csv'\n"


@pytest.fixture(autouse=True)
def _write_points(study):
    (study.directory / "points.csv").write_text(POINTS)


def get_key(study, text=STUDY):
    (case,) = Plan(Experiment.read(study.write(text))).cases
    (job,) = case.jobs.values()
    return job.key


def test_key_ignores_labels_paths_and_report_options(study):
    before = get_key(study)
    shutil.copy(study.directory / "points.csv", study.directory / "copy.csv")
    (study.directory / "unrelated.py").write_text("")
    relabelled = STUDY.replace("'plugins:Hangs'", "{name = 'plugins:Hangs', label = 'other'}")
    assert (
        get_key(study, "accuracies = 0.1\n" + relabelled.replace("points", "copy") + "[[figures]]\nname = 'a'")
        == before
    )


def test_key_depends_on_every_parameter(study):
    settings = [
        "tol = 1e-3\n",
        "time_limit = 5\n",
        "repeats = 2\n",
        "threads = 2\n",
        "trace = false\n",
        "polish = false\n",
    ]
    parameters = ["C = 2", "kernel = 'rbf'", "kernel = 'rbf'\ngamma = 7", "standardize = true", "drop = ['x']"]
    parameters += [
        "kind = 'nu-svc'",
        "kind = 'nu-svc'\nnu = 0.4",
        "intercept = false",
        "test = 0.5",
        "scale_to = [0, 1]",
    ]
    settings += ["metrics = 'plugins:raises'\n", "metrics = 'plugins:count_rows'\n"]
    texts = [STUDY, *(each + STUDY for each in settings), *(STUDY + each for each in parameters)]
    texts += [STUDY.replace("'plugins:Hangs'", f"{{name = 'plugins:Hangs', options = {{n = {n}}}}}") for n in (1, 2)]
    assert len({get_key(study, text) for text in texts}) == len(texts)


def test_key_depends_on_the_data(study):
    before = get_key(study)
    (study.directory / "points.csv").write_text(POINTS.replace("4,3", "5,3"))
    assert get_key(study) != before


def test_key_depends_on_package_versions(study, monkeypatch):
    before = get_key(study)
    monkeypatch.setattr(provenance, "get_version", lambda package: "99")
    assert get_key(study) != before


@pytest.mark.parametrize("name", ["plugins:Hangs", "dual:plugins:Engine"])
def test_key_depends_on_a_plugin_and_its_imports(study, name):
    text = STUDY.replace("plugins:Hangs", name)
    keys = [get_key(study, text)]
    (study.directory / "tools").mkdir()
    for file, source in [
        ("plugins.py", "from tools import step"),
        ("tools/step.py", "A = 1"),
        ("tools/step.py", "A = 2"),
    ]:
        (study.directory / file).write_text(source)
        keys.append(get_key(study, text))
    assert len(set(keys)) == 4
    assert Plan(Experiment.read(study.file)).setup.files.keys() == {"plugins.py", "tools/step.py"}


def test_key_depends_on_a_plugin_on_sys_path(study, monkeypatch, tmp_path_factory):
    other_directory = tmp_path_factory.mktemp("other_directory")
    monkeypatch.syspath_prepend(other_directory)
    keys = set()
    for source in ("A = 1", "A = 2"):
        (other_directory / "external.py").write_text(source)
        keys.add(get_key(study, STUDY.replace("plugins", "external")))
    assert len(keys) == 2


def test_data_directory_can_be_overridden(study, tmp_path_factory):
    other_directory = tmp_path_factory.mktemp("data")
    (other_directory / "points.csv").write_text(POINTS + "9,9,b\n")
    (case,) = Plan(Experiment.read(study.write(STUDY)), other_directory).cases
    assert (case.entry.problem.data, case.entry.problem.rows) == ("points.csv", 5)


def test_data_that_changes_during_a_study_is_detected(study):
    plan = Plan(Experiment.read(study.write(STUDY + "[[problems]]\ndata = 'moons'")))
    (study.directory / "points.csv").write_text(POINTS.replace("4,3", "5,3"))
    with pytest.raises(InputError, match="changed while the study ran"):
        plan.rebuild_problem(plan.cases[0])


def test_key_depends_on_the_files_of_a_command(study):
    script = study.directory / "solver.py"
    command = f"['python', '{script}', '{{problem}}', '{{solution}}']"
    text = STUDY.replace("'plugins:Hangs'", f"{{name = 'dual:command', options = {{command = [{command}]}}}}")
    keys = set()
    for source in ("A = 1", "A = 2"):
        script.write_text(source)
        keys.add(get_key(study, text))
    assert len(keys) == 2


def test_a_problem_is_named_by_its_key_or_else_its_unique_stem():
    tables = [
        {"data": ["a/heart.csv", "b/heart.csv", "c/splice.svm.gz", "moons"]},
        {"data": "d.csv", "name": "Statlog"},
    ]
    problems, _ = expand_grid(Experiment(problems=tables))
    assert [problem.name for problem in problems] == ["a/heart.csv", "b/heart.csv", "splice", "moons", "Statlog"]
