import math

import numpy as np
import pytest

import svmqp
from svmqp import InputError, Results
from svmqp.experiment import store
from svmqp.experiment.store import OutputDirectory

X = np.array([[0.0, 0], [-1, 1], [2, 0], [3, 1]])


@pytest.fixture(scope="module")
def comparison():
    """The labels sort the other way as text. The boundary is x = 1, and the margin is 1."""
    return svmqp.compare(svmqp.Problem(X, [9, 9, 10, 10], C=math.inf), ["primal", "dual"])


def test_a_comparison_round_trips_through_the_store(comparison, tmp_path):
    original = Results.from_comparison(comparison, title="Four points")
    original.save(tmp_path)
    opened = Results.open(tmp_path)
    (case,) = opened.cases
    assert (opened.title, opened.agree, opened.runs) == ("Four points", True, original.runs)
    assert (case.problem, case.pairs) == (original.cases[0].problem, comparison.pairs)
    assert case.comparison.solutions["dual"].predict(X).tolist() == ["9", "9", "10", "10"]


def test_the_frame_has_a_row_for_each_run(comparison):
    frame = Results.from_comparison(comparison).to_frame()
    assert frame[["backend", "status", "C"]].to_numpy().tolist() == [
        ["primal", "optimal", math.inf],
        ["dual", "optimal", math.inf],
    ]
    assert frame["margin"].tolist() == pytest.approx([1, 1], rel=1e-5)


def test_a_damaged_run_is_missing_not_fatal(comparison, tmp_path):
    Results.from_comparison(comparison).save(tmp_path)
    damaged = next(tmp_path.glob(".svmqp/runs/*"))
    original = damaged.read_bytes()
    for content in (
        b"",
        original[: len(original) // 2],
        bytes(len(original)),
        original.replace(b"optimal", b"optimax"),
    ):
        damaged.write_bytes(content)
        opened = Results.open(tmp_path)
        assert (opened.cases, opened.missing, opened.agree) == ((), 2, False)


def test_a_newer_format_is_rejected(comparison, tmp_path, monkeypatch):
    results = Results.from_comparison(comparison)
    with monkeypatch.context() as future:
        future.setattr(store, "FORMAT_VERSION", 99)
        results.save(tmp_path)
    for action in (results.save, Results.open):
        with pytest.raises(InputError, match="format 99"):
            action(tmp_path)


def test_open_rejects_a_directory_without_results(tmp_path):
    with pytest.raises(InputError, match="holds no results"):
        Results.open(tmp_path)


def test_only_unedited_generated_files_are_overwritten(tmp_path):
    directory = OutputDirectory(tmp_path)
    for text in ("first", "second"):
        directory.replace_report({"report.md": text})
    assert (tmp_path / "report.md").read_text() == "second"
    (tmp_path / "report.md").write_text("edited")
    with pytest.raises(InputError, match="edited"):
        directory.replace_report({"report.md": "third"})
    assert (tmp_path / "report.md").read_text() == "edited"


def test_only_generated_tables_are_deleted(tmp_path):
    directory = OutputDirectory(tmp_path)
    directory.replace_report({"tables/old.tex": "", "tables/new.tex": ""})
    (tmp_path / "tables/external.tex").touch()
    directory.replace_report({"tables/new.tex": ""})
    assert sorted(path.stem for path in (tmp_path / "tables").iterdir()) == ["external", "new"]
    with pytest.raises(InputError, match=r"external\.tex was not written by svmqp"):
        directory.replace_report({"report.md": "", "tables/external.tex": "ours"})
    assert not (tmp_path / "report.md").exists()


@pytest.mark.parametrize("name", ["results.csv", "report.html", "figures"])
def test_a_study_does_not_start_if_it_would_overwrite_a_user_file(study, name):
    study.out.mkdir()
    (study.out / name).write_text("mine")
    with pytest.raises(InputError, match=name):
        svmqp.run(study.write("backends = [LOGGED]\n[[problems]]\ndata = 'moons'"), study.out)
    assert (study.read_solves(), (study.out / name).read_text()) == ([], "mine")
