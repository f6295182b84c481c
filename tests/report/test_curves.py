from dataclasses import replace

import pandas as pd
import pytest
from matplotlib.figure import Figure

import svmqp
from svmqp.experiment.records import FigureSpec, ReportOptions
from svmqp.report import sections
from svmqp.report.curves import build_curve, compute_points, draw_chart
from svmqp.report.document import Bullets, list_pictures
from svmqp.report.figures import build_figure
from svmqp.report.sections.convergence import build_bounds_picture
from svmqp.report.study import Study
from svmqp.solving.solution import TracePoint
from svmqp.utils.tables import Table


def make_trace(*primals, dual=0.0, seconds_per_step=1.0):
    return tuple(
        TracePoint(seconds_per_step * step, primal, dual, {"passes": 10 * step}, {"test_accuracy": 1 / primal})
        for step, primal in enumerate(primals, 1)
    )


def make_certified_run(seconds, **fields):
    """Return the fields of a run whose gap is 0.5 at half of `seconds`, and 0 at `seconds`."""
    return {"solver_timings": (seconds,), "trace": make_trace(2, 1, dual=1, seconds_per_step=seconds / 2), **fields}


def get_columns(traces, x, y, columns=None):
    curve = build_curve([compute_points(trace, 1, []) for trace in traces], x, y, [])
    return [[point[column] for point in curve] for column in columns or (x, y)]


def test_curve_follows_best_model_so_far():
    traces = [make_trace(4, 2, 8, 1.25)]
    assert get_columns(traces, "seconds", "gap") == [[1, 2, 3, 4], [1, 1, 1, 1]]
    assert get_columns(traces, "passes", "suboptimality") == [[10, 20, 30, 40], [0.75, 0.5, 0.5, 0.2]]
    assert get_columns(traces, "suboptimality", "test_accuracy") == [[0.75, 0.5, 0.5, 0.2], [0.25, 0.5, 0.5, 0.8]]
    assert get_columns(traces, "epochs", "gap") == [[], []]


def test_seeds_give_median_and_band():
    traces = [make_trace(4, 2), make_trace(5, 4, seconds_per_step=1.5), make_trace(10, 1.25)]
    columns = ("seconds", "suboptimality", "suboptimality_min", "suboptimality_max")
    assert get_columns(traces, "seconds", "suboptimality", columns) == [
        [1, 1.5, 2, 3],
        [0.9, 0.8, 0.5, 0.5],
        [0.75, 0.75, 0.2, 0.2],
        [1, 0.9, 0.8, 0.75],
    ]


def test_subsampling_keeps_first_point_at_each_threshold():
    trace = [TracePoint(step, 1.0, 1 - 0.9995 / step) for step in range(1, 5001)]
    points = compute_points(trace, 1.0, [1e-3])
    assert len(points) < 160
    assert next(point["seconds"] for point in points if point["gap"] <= 1e-3) == 1000


def test_curves_reach_each_tolerance_at_the_time_in_the_tables(make_results, tmp_path):
    seeds = {f"s{seconds}": make_certified_run(seconds, seeded_label="seeded") for seconds in (1.0, 2.0, 30.0, 90.0)}
    problems = [{"a": make_certified_run(5.0), **seeds}, {"a": make_certified_run(3.0), **seeds}]
    results = make_results(*problems, parameters=[{"tol": 1e-6}, {"tol": 1e-3}])
    svmqp.write_report(results, tmp_path, [])
    curves = pd.read_csv(tmp_path / "curves.csv")
    for tol in (1e-6, 1e-3):
        part = Study(results).by_tol[tol]
        crossings = curves[(curves.tol == tol) & (curves.gap <= tol)].groupby("backend").solver_seconds.min()
        assert crossings.to_dict() == pytest.approx(part.benchmarks[0].shifted_means)
    assert curves.query("backend == 'a'").solver_seconds.tolist() == [2.5, 5, 1.5, 3]


def test_problems_share_one_figure_with_one_legend_and_csv_has_its_points(make_results, tmp_path):
    results = make_results(*[{"a": make_certified_run(1.0 + k), "b": make_certified_run(9.0)} for k in range(5)])
    (grid,) = list_pictures(sections.report_convergence(Study(results)))
    figure = build_figure(grid)
    assert [ax.get_title() for ax in figure.axes] == [f"set{index}" for index in range(5)]
    assert [ax.get_legend() for ax in figure.axes] == [None] * 5
    assert [[text.get_text() for text in legend.texts] for legend in figure.legends] == [["a", "b", "tolerance"]]

    svmqp.write_report(results, tmp_path, [])
    drawn_points = [
        [ax.get_title(), line.get_label(), x, y]
        for ax in figure.axes
        for line in ax.lines[:2]
        for x, y in line.get_xydata()
    ]
    curves = pd.read_csv(tmp_path / "curves.csv")
    assert curves[["problem", "backend", "solver_seconds", "gap"]].to_numpy().tolist() == drawn_points


def test_repeated_figure_is_written_once(make_results, tmp_path):
    results = make_results({"a": make_certified_run(1.0)})
    results = replace(results, focus=ReportOptions(figures=[FigureSpec("mine", "seconds", "gap")]))
    svmqp.write_report(results, tmp_path, [sections.report_requested_figures, sections.report_convergence])
    names = {path.stem for path in tmp_path.glob("figures/*")}
    assert "mine" in names
    assert "gaps" not in names


def test_bounds_on_negative_optimum_are_in_view(make_results):
    study = Study(make_results({"a": {"trace": (TracePoint(1, 500, -900), TracePoint(2, -2, -2))}}))
    build_bounds_picture(study, study.cases[0]).draw(ax := Figure().subplots())
    assert ax.get_ylim() == pytest.approx((-4.1, 1))


def test_figure_spec_selects_problems_backends_and_axes(make_results):
    results = make_results(*[{name: {"trace": make_trace(4, 2)} for name in "abc"}] * 3)
    spec = FigureSpec("mine", "passes", "gap", [{"data": "set1"}], ["c", "a"])
    options = ReportOptions(figures=[spec, replace(spec, y="profile"), replace(spec, x="epochs")])
    blocks = list(sections.report_requested_figures(Study(replace(results, focus=options))))
    contents = []
    for picture in list_pictures(blocks):
        picture.draw(ax := Figure().subplots())
        contents.append((picture.title, ax.get_xlabel(), [text.get_text() for text in ax.get_legend().texts]))
    assert contents == [
        ("set1", "passes", ["c", "a", "tolerance"]),
        ("To a certified gap of 1e-06", "solver seconds over the fastest", ["c", "a"]),
    ]
    assert "both epochs and gap. The traces have seconds, gap, suboptimality, passes and test_accuracy." in blocks[-2]


def test_one_run_gives_times_to_several_suboptimalities(make_results, comparison):
    def make_run(*primals, **keywords):
        trace = make_trace(*primals, **keywords)
        seconds, primal, dual = trace[-1]
        certificate = replace(comparison.solutions["smo"].certificate, primal=primal, dual=dual)
        return {
            "trace": trace,
            "certificate": certificate,
            "solver_timings": (seconds,),
            "scores": {"test_accuracy": 1.0},
        }

    runs = {"quick": make_run(2, 1.05, 1.02), "exact": make_run(2, 1.5, 1, dual=1, seconds_per_step=2)}
    study = Study(replace(make_results(runs, runs), focus=ReportOptions(accuracies=[1e-1, 1e-3])))
    blocks = list(sections.report_suboptimality(study))
    table, findings = (next(block for block in blocks if isinstance(block, kind)) for kind in (Table, Bullets))
    assert table.rows == [["quick", "2 (2)", "– (0)"], ["exact", "6 (2)", "6 (2)"]]
    assert "of 1e-01 is quick, at 2 solver seconds. Next is exact, at 3.0× that." in findings.items[0]
    assert "Of 2 problems, it was missed by quick on 2." in findings.items[1]

    ranges = next(block for block in sections.report_scores(study) if isinstance(block, Table))
    assert ranges.rows[0] == ["set0", "0.952–1.000", "1.000", "1.000", "1.000", "1.000"]


def test_slower_earlier_point_of_restarting_solver_is_marked_off_the_line(make_results):
    trace = (TracePoint(1, 1, 0.5), TracePoint(9, 1, 0.75), TracePoint(4, 1, 0.875))
    study = Study(make_results({"a": {"trace": trace}}))
    draw_chart(ax := Figure().subplots(), study.build_chart(study.cases[0], "seconds", "gap"), study.palette)
    assert ax.lines[0].get_xydata().tolist() == [[1, 0.5], [4, 0.25], [4, 0.125]]
    assert ax.lines[1].get_xydata().tolist() == [[9, 0.25]]


def test_curve_that_starts_far_below_tolerance_is_in_view(make_results):
    study = Study(make_results({"a": make_certified_run(1.0), "b": {"trace": (TracePoint(1, 1, 1 - 1e-13),)}}))
    draw_chart(ax := Figure().subplots(), study.build_chart(study.cases[0], "seconds", "gap"), study.palette)
    assert 1e-15 < ax.get_ylim()[0] < 0.9e-13


def test_indefinite_problem_has_no_bounds_or_suboptimality_figure():
    problem = svmqp.Problem(*svmqp.load("moons", rows=30), kernel="sigmoid")
    study = Study(svmqp.Results.from_comparison(svmqp.compare(problem, ["smo"], trace=True)))
    assert [picture.name for picture in list_pictures(sections.report_convergence(study))] == ["gaps"]
