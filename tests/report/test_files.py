import csv
import html
import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pandas as pd
import pytest
from markdown_it import MarkdownIt

import svmqp
from svmqp.report import sections
from svmqp.solving.solution import Status
from svmqp.utils.formatting import format_as_csv


def read_results_csv(directory):
    with (directory / "results.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_html_escapes_names(markup_report, markup):
    page = (markup_report / "report.html").read_text(encoding="utf-8")
    assert "<script>alert" not in page
    assert html.unescape(re.search("<h1>(.*)</h1>", page)[1]) == markup


def test_markdown_escapes_names(markup_report, markup):
    source = (markup_report / "report.md").read_text(encoding="utf-8")
    page = MarkdownIt().enable("table").render(source)
    assert not re.search("<(script|a|code|ol|b)[ >]", page)
    assert [html.unescape(text) for text in re.findall("<p>(.*)</p>", page)[:4]] == [
        markup,
        "1. one",
        "# two",
        "- three",
    ]
    assert f"{markup} (smo)" in map(html.unescape, re.findall("<td[^>]*>(.*)</td>", page))
    assert not re.search(r"(?<!\\)\$", source)  # which a code host would set as mathematics


def test_figures_escape_names(markup_report):
    def read_svg_texts(name):
        return {each.text for each in ElementTree.parse(markup_report / "figures" / name).iterfind(".//{*}text")}

    assert {"$x_{$", "<b>y</b>", "class $\\bad{$", "class _low"} <= read_svg_texts("boundary.svg")
    assert "_dual" in read_svg_texts("gaps.svg")


def test_csv_escapes_formulas_and_keeps_numbers(markup_report, markup):
    first = read_results_csv(markup_report)[0]
    assert first["data"] == first["backend"] == f"'{markup}"
    assert float(first["gap"]) <= 1e-6
    assert format_as_csv([{"b": -1.5, "label": "-a1", "note": " @sum"}]).splitlines()[1] == "-1.5,'-a1,' @sum"


def test_each_shown_figure_has_svg_and_pdf(markup_report):
    shown = re.findall(r"\]\(figures/(.*)\.svg\)", (markup_report / "report.md").read_text(encoding="utf-8"))
    assert {"bounds", "gaps", "suboptimality", "boundary"} <= set(shown)
    for name in shown:
        assert (markup_report / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    assert (markup_report / "report.html").read_text(encoding="utf-8").count('src="data:image/svg+xml') == len(shown)


def test_figures_have_column_width_and_legible_fonts(markup_report):
    paths = list(markup_report.glob("figures/*.pdf"))
    assert paths
    for path in paths:
        assert re.search(rb"/MediaBox \[ 0 0 234 ", path.read_bytes())  # 3.25 inches
        sizes = re.findall(r"font(?:-size)?: (?:\d+ )?([\d.]+)px", path.with_suffix(".svg").read_text(encoding="utf-8"))
        assert min(map(float, sizes)) >= 7


def test_large_study_has_truncated_tables_and_complete_csv(make_results, tmp_path):
    grid = [{"data": f"set{k % 25}", "rows": 10 ** (1 + k // 25 % 4), "C": 10.0 ** (k // 100)} for k in range(500)]
    crash = {"status": Status.FAILED, "certificate": None, "message": "It crashed."}
    runs = [{"a": 0.1 + k, "b": 1.0, "c": {"gap": 0.1, "claims_optimal": True}, "d": crash} for k in range(500)]
    page = svmqp.write_report(make_results(*runs, parameters=grid), tmp_path)
    assert len(read_results_csv(tmp_path)) == 2000
    assert page.stat().st_size < 1_000_000
    markdown = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert len(markdown.splitlines()) < 1000
    assert "100 of 500 rows" in markdown


def test_study_with_only_failed_runs_has_report(make_results, tmp_path):
    crash = {"status": Status.FAILED, "certificate": None, "message": "It crashed."}
    results = make_results(*[{"a": crash, "b": crash}] * 3, parameters=[{"rows": rows} for rows in (10, 20, 30)])
    assert "in 0 of 6 runs" in svmqp.write_report(results, tmp_path).read_text(encoding="utf-8")


def test_foreign_file_is_not_overwritten(make_results, tmp_path):
    (tmp_path / "report.md").write_text("mine")
    with pytest.raises(svmqp.InputError, match="not written by svmqp"):
        svmqp.write_report(make_results({"a": 1.0}), tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_stale_figures_are_removed(make_results, tmp_path):
    results = make_results({"a": 1.0, "b": 2.0}, {"a": 1.0, "b": 2.0})
    svmqp.write_report(results, tmp_path, [sections.report_agreement])
    assert sorted(path.name for path in (tmp_path / "figures").iterdir()) == ["agreement.pdf", "agreement.svg"]
    svmqp.write_report(results, tmp_path, [sections.report_verdict])
    assert not any((tmp_path / "figures").iterdir())


def test_report_command_reproduces_compare_report(tmp_path):
    def run_command(*arguments):
        return subprocess.run([sys.executable, "-m", "svmqp", *arguments], capture_output=True, text=True, cwd=tmp_path)

    printed = json.loads(run_command("compare", "moons", "--backends", "dual", "--report", "out", "--json").stdout)
    assert float(read_results_csv(tmp_path / "out")[0]["gap"]) == printed["solutions"][0]["gap"]
    assert 0 < float(read_results_csv(tmp_path / "out")[0]["seconds"]) <= printed["solutions"][0]["seconds"]
    page = tmp_path / "out" / "report.html"
    before = page.read_bytes()
    page.unlink()
    assert run_command("report", "out").returncode == 0
    assert page.read_bytes() == before

    rejected = run_command("report", "nowhere")
    assert rejected.returncode == 2
    assert "holds no results" in rejected.stderr


def test_printing_solution_does_not_import_matplotlib():
    code = "import sys, svmqp; str(svmqp.solve(svmqp.Problem([[0], [2]], [0, 1]))); print('matplotlib' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_results_csv_joins_curves_csv_at_time_of_tolerance(tmp_path):
    problems = [{"data": "overlap", "rows": 30, "C": [1, 10]}]
    experiment = svmqp.Experiment(backends=["dual", "libsvm"], tol=[1e-3, 1e-6], problems=problems)
    results = svmqp.run(experiment, tmp_path, report=False, progress=False)
    svmqp.write_report(results, tmp_path, sections=[])
    keys = ["problem", "tol", "backend"]
    measures = ["solver_seconds", "gap"]
    runs = pd.read_csv(tmp_path / "results.csv", index_col=keys).sort_index()
    crossings = pd.read_csv(tmp_path / "curves.csv").query("gap <= tol").groupby(keys).first()
    assert len(runs) == 8
    pd.testing.assert_frame_equal(crossings[measures], runs[measures])
    assert crossings["iterations"].tolist() == runs["count_iterations"].tolist()
