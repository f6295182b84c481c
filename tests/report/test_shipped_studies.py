import importlib
import re
from dataclasses import replace
from pathlib import Path

import pytest
from sklearn.svm import SVC

import svmqp
from svmqp.experiment.grid import expand_grid
from svmqp.report.study import Study

ROOT = Path(__file__).parents[2]


@pytest.fixture
def remake(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    module = importlib.import_module("remake")
    monkeypatch.setattr(module, "REPORTS", tmp_path / "reports")
    return module


def test_shipped_reports_match_their_grids_and_figures(remake):
    for study in remake.STUDIES | remake.STUDIES_WITH_EXTERNAL_DATA:
        experiment = svmqp.Experiment.read(ROOT / "experiments" / f"{study}.toml")
        directory = ROOT / "reports" / study
        report = (directory / "report.md").read_text(encoding="utf-8")
        assert report.startswith(f"# {experiment.title}\n")
        assert set(re.findall(r"\(figures/(.*)\)", report)) == {path.name for path in directory.glob("figures/*.svg")}
        runs = sum(len(point.budgets) for point in expand_grid(experiment)[0])
        assert len((directory / "results.csv").read_text(encoding="utf-8").splitlines()) == 1 + runs


def test_paper_section_compiles_from_shipped_report(typeset):
    source = (ROOT / "experiments" / "first_order.tex").read_text(encoding="utf-8")
    body = re.search(r"\\begin\{document\}(.*)\\end\{document\}", source, re.DOTALL)[1]
    assert "Fastest to a certified answer" in typeset(body, ROOT / "reports" / "first_order")


def test_first_order_methods_match_scikit_learn(remake):
    methods = importlib.import_module("first_order_methods")
    X, y = svmqp.load("gaussians", rows=200, features=5)
    problem = svmqp.Problem(X, y, C=0.05)
    best = SVC(kernel="linear", C=0.05, tol=1e-10).fit(X, y).coef_[0]
    assert svmqp.solve(problem, methods.AcceleratedGradient(), tol=1e-8).w == pytest.approx(best, abs=1e-3)
    assert svmqp.solve(problem, methods.Pegasos()).w == pytest.approx(best, abs=0.05)


def test_remake_writes_report_and_rejects_unsupported_claim(remake, tmp_path):
    remake.remake_report("path_in_c", tmp_path / "kept", None)
    published = {path.name for path in (remake.REPORTS / "path_in_c").iterdir()}
    assert published == {"report.md", "results.csv", "figures", "tables"}
    assert (tmp_path / "kept" / "report.html").exists()

    results = svmqp.Results.open(tmp_path / "kept")
    altered = replace(results.cases[0], runs=tuple(replace(run, margin=0.0) for run in results.cases[0].runs))
    with pytest.raises(AssertionError, match="do not support this: From C"):
        list(remake.path_in_c.report_separable(Study(replace(results, cases=(altered, *results.cases[1:])))))
