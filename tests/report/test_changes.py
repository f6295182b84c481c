import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from svmqp import Results
from svmqp.report.changes import StudyChanges

MACHINE = {"processor": "Other", "cores": 64, "memory": 2**30, "system": "Linux"}


def make_timings(*timings, **fields):
    return {"solver_timings": timings, **fields}


def test_runs_are_matched_by_problem_and_label(run, make_results, tmp_path, typeset):
    before = {
        "a": make_timings(1, 2, 3),
        "b": make_timings(4, 5),
        "c": make_timings(1, 1.1),
        "d": make_timings(1),
        "e": make_timings(1),
        "old": make_timings(1),
    }
    after = {
        "e": make_timings(1, gap=0.5),
        "d": make_timings(9),
        "c": make_timings(3, 3.3),
        "b": make_timings(1, 2),
        "a": make_timings(2, 3, 4),
    }
    make_results(before, {"a": 1.0}).save(tmp_path / "before")
    make_results({"a": 1.0}, after, parameters=[{"data": "new_$"}, {"data": "set0"}]).save(tmp_path / "after")
    outcome = run("report", tmp_path / "before", tmp_path / "after", "--out", tmp_path / "out")
    assert (outcome.status, outcome.err) == (1, "")
    assert "5 runs. 2 more ran only before. 1 more ran only after." in outcome.out

    table = pd.read_csv(tmp_path / "out" / "results.csv", index_col="backend")
    assert table.verdict.tolist() == ["not comparable", "measured once", "slower", "faster", "level"]
    assert table.loc["a", ["ratio", "ratio_min", "ratio_max"]].tolist() == pytest.approx([1.5, 2 / 3, 4])
    assert "| set0 | e | optimal | inaccurate |" in (tmp_path / "out" / "report.md").read_text(encoding="utf-8")
    tables = "".join(rf"\input{{tables/{path.name}}}\par" for path in (tmp_path / "out" / "tables").iterdir())
    assert "0.667 to 4" in typeset(tables, tmp_path / "out")


def test_other_differences_produce_warnings(make_results):
    before = make_results({"a": 1.0})
    certificate = before.runs[0].certificate
    other_data = replace(certificate, primal=2 * certificate.primal, dual=2 * certificate.dual)
    for fields, warning, ratio in [
        ({"machine": MACHINE}, "The machines differ", 2),
        ({"threads": 7}, "The threads differ", 2),
        ({"format": 1}, "different formats", None),
        ({"certificate": other_data}, "the data has changed", None),
    ]:
        changes = StudyChanges(before, make_results({"a": make_timings(2, **fields)}))
        (text,) = changes.list_warnings()
        assert (warning in text, changes.matched[0].ratio) == (True, ratio)


def test_format_1_study_can_be_compared(run, tmp_path):
    old = shutil.copytree(Path(__file__).parents[1] / "experiment" / "version1", tmp_path / "old")
    outcome = run("report", old, old, "--out", tmp_path / "out")
    assert (outcome.status, "No status changed" in outcome.out) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("before absent --out out", "absent is not a directory"),
        ("before . --out out", "holds no results"),
        ("before relabelled --out out", "the first has the labels a, and the second b"),
        ("before tighter --out out", "tol is 1e-06 in the first, and 1e-09 in the second"),
        ("before before", "with --out"),
        ("before before --out tighter", "tighter holds a study"),
    ],
)
def test_mismatched_directories_are_rejected_and_unchanged(
    run, make_results, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    make_results({"a": 1.0}).save("before")
    make_results({"b": 1.0}).save("relabelled")
    make_results({"a": 1.0}, parameters=[{"data": "set0", "tol": 1e-9}]).save("tighter")
    files = sorted(tmp_path.rglob("*"))
    outcome = run(f"report {arguments}")
    assert (outcome.status, message in outcome.err) == (2, True)
    assert sorted(tmp_path.rglob("*")) == files
    assert len(Results.open("tighter").runs) == 1


def test_changed_option_is_compared_with_its_default(make_results):
    before = make_results({"a": make_timings(1, options={}, settings={"step": 10, "seed": 0})})
    after = make_results({"a": make_timings(1, options={"step": 1}, settings={"step": 1, "seed": 0})})
    assert "Options changed: a's step from 10 to 1." in StudyChanges(before, after).summarize()
