import math
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure

import svmqp
from svmqp.experiment import Results
from svmqp.experiment.records import ReportOptions
from svmqp.report import sections
from svmqp.report.document import Bold, Heading, flatten_blocks, list_pictures
from svmqp.report.sections.summary import summarize_study
from svmqp.report.study import BenchmarkMatrix, Study
from svmqp.solving.solution import Status, TracePoint
from svmqp.utils.tables import Table


def get_verdict(results):
    return " ".join(list(sections.report_verdict(Study(results)))[1].items)


def list_headings(results):
    blocks = [block for section in sections.SECTIONS for block in section(Study(results))]
    return [block.text for block in blocks if isinstance(block, Heading) and block.level == 2]


def make_untightened_run(seconds, gap):
    return {"solver_timings": (seconds,), "gap": gap, "options": {"tighten": False}, "claims_optimal": True}


def test_uncertified_run_counts_as_time_limit(make_results):
    benchmark = BenchmarkMatrix(
        make_results({"a": 0.99, "b": 0.09}, {"a": 3.99, "b": {"solver_timings": (0.1,), "gap": 0.5}}).cases, shift=0.01
    )
    assert benchmark.shifted_means == pytest.approx({"a": 1.99, "b": math.sqrt(0.1 * 100.01) - 0.01})
    assert benchmark.performance_ratios.tolist() == [[pytest.approx(11), 1], [1, math.inf]]


def test_profile_rises_from_win_fraction_to_solved_fraction(make_results):
    results = make_results(
        {"a": 1.0, "b": 2.0}, {"a": 8.0, "b": 2.0}, {"a": 1.0, "b": {"gap": 0.5}}, {"a": 1.0, "b": 3.0}
    )
    (picture,) = list_pictures(list(sections.report_speed(Study(results))))
    picture.draw(ax := Figure().subplots())
    heights = [np.interp([1, 1.5, 2.5, 3.5, 5], *line.get_data()).tolist() for line in ax.lines]
    assert heights == [[0.75, 0.75, 0.75, 0.75, 1], [0.25, 0.25, 0.5, 0.75, 0.75]]


def test_uncertified_run_without_limit_counts_as_ten_times_slowest(make_results):
    benchmark = BenchmarkMatrix(
        make_results({"a": 2.0, "b": {"solver_timings": (0.1,), "gap": 0.5, "time_limit": None}}).cases, shift=0.01
    )
    assert benchmark.shifted_means == pytest.approx({"a": 2, "b": 20})


def test_verdict_names_fastest_backend_and_false_claim(make_results):
    false_claim = {"solver_timings": (0.1,), "gap": 0.25, "claims_optimal": True, "claim_tolerance": 1e-6, "tol": 1e-6}
    text = get_verdict(make_results({"a": 2.0, "b": 1.0, "c": false_claim}, {"a": 2.0, "b": 1.0, "c": false_claim}))
    assert "closed to 1e-06 in 4 of 6 runs" in text
    assert "Not certified: c (2 inaccurate)." in text
    assert "Fastest to a certified answer is b, at 1 solver seconds" in text
    assert "Next is a, at 2.0× that." in text
    assert "without reaching the gap: c (2 runs, true gap up to 2.5e-01)" in text
    assert "The backends agree" not in text


def test_verdict_reports_disagreement(comparison):
    results = Results.from_comparison(comparison)
    assert "The backends agree" in get_verdict(results)
    case = results.cases[0]
    conflicting = replace(results, cases=(replace(case, pairs=(replace(case.pairs[0], distance=1.0),)),))
    assert "differ by more than their gaps allow in 1 of 1 pairs: dual and smo" in get_verdict(conflicting)
    assert "The backends agree" not in get_verdict(conflicting)


def test_verdict_reports_missing_runs():
    results = Results("Interrupted", "", (), missing=6)
    assert get_verdict(results) == "The study is unfinished, and lacks 6 runs."
    assert list_headings(results) == ["Verdict"]


def test_untightened_backend_has_ratios_but_no_rank(make_results):
    crash = {"status": Status.FAILED, "certificate": None, "options": {"tighten": False}}
    results = make_results(
        {"ours": 1.0, "peer": make_untightened_run(2.0, 1e-3)},
        {"ours": 1.0, "peer": make_untightened_run(8.0, 1e-2)},
        {"ours": 1.0, "peer": crash},
    )
    seconds, ratios, gaps = [block for block in sections.report_speed(Study(results)) if isinstance(block, Table)]
    assert [row[2] for row in seconds.rows] == ["2†", "8†", "failed"]
    assert [row[2] for row in ratios.rows] == ["2.0×†", "8.0×†", "–", "4.0× over 2"]
    assert [row[2] for row in gaps.rows] == ["1.0e-03", "1.0e-02", "–"]
    assert "Quickest to stop, at whatever gap, is ours" in get_verdict(results)
    assert "Fastest to a certified answer" not in get_verdict(results)


def test_times_are_compared_only_on_shared_problems(make_results):
    study = Study(make_results({"a": 1.0, "b": 2.0}, {"a": 1.0, "b": 2.0}, {"a": 50.0, "c": 0.1}))
    assert [benchmark.shifted_means for benchmark in study.benchmarks] == [
        pytest.approx({"a": 1, "b": 2}),
        pytest.approx({"c": 0.1, "a": 50}),
    ]


def test_presolved_problem_is_not_ranked():
    problem = svmqp.Problem([[0], [1], [2]], [0, 0.1, 0.2], kind="svr", epsilon=1)
    results = Results.from_comparison(svmqp.compare(problem, ["dual", "smo"]))
    assert (results.agree, Study(results).benchmarks) == (True, [])


def test_each_tolerance_has_own_verdict_and_profile(make_results, tmp_path):
    crash = {"status": Status.FAILED, "certificate": None}
    loose = {"a": 1.0, "b": 2.0, "c": crash}
    tight = {"a": 9.0, "b": 3.0, "c": crash}
    parameters = [{"data": data, "tol": tol} for data in "xy" for tol in (1e-6, 1e-3)]
    results = make_results(tight, loose, tight, loose, parameters=parameters)
    page = svmqp.write_report(results, tmp_path, [sections.report_verdict, sections.report_speed]).read_text(
        encoding="utf-8"
    )
    assert sorted(path.name for path in tmp_path.glob("figures/*.svg")) == ["profile-1e-03.svg", "profile-1e-06.svg"]
    assert "is a, at 1 solver seconds" in (tmp_path / "text/verdict-1e-03.tex").read_text()
    assert "is b, at 3 s" in (tmp_path / "text/verdict-1e-06.tex").read_text()
    assert "0 of " not in page
    lines = list(summarize_study(Study(results)))
    assert len(lines) == 2
    for line in lines:
        assert "Certified in every run: a and b. Not certified: c (2 failed)." in line
        assert "a certified answer to 2 of 2 problems" in line


def test_median_seed_ranks_uncertified_seed_last(make_results):
    seeds = {
        "s0": {"solver_timings": (1.0,)},
        "s1": {"solver_timings": (0.1,), "gap": 0.5},
        "s2": {"solver_timings": (3.0,)},
    }
    (benchmark,) = Study(
        make_results({name: run | {"seeded_label": "s"} for name, run in seeds.items()} | {"b": 2.0})
    ).benchmarks
    assert benchmark.shifted_means == pytest.approx({"b": 2, "s": 3})


def test_each_kind_has_its_own_conditions():
    X, y = svmqp.load("moons", rows=30)
    problems = [svmqp.Problem(X, y, kernel="rbf", kind=kind) for kind in ("svc", "nu-svc", "svr")]
    cases = [Results.from_comparison(svmqp.compare(problem, ["dual"])).cases[0] for problem in problems]
    study = Study(Results("Kinds", "", tuple(cases)))
    assert [study.get_name(case) for case in cases] == [
        "data, svc, C = 1",
        "data, nu-svc, ν = 0.5",
        "data, svr, C = 1, ε = 0.1",
    ]
    tables = [block for block in flatten_blocks(list(sections.report_kkt(study))) if isinstance(block, Table)]
    for problem, table in zip(problems, tables, strict=True):
        assert {name: condition for name, condition, _ in table.rows} == problem.kind.conditions


def test_only_sections_with_data_appear(make_results):
    opening = ["What was solved", "Bounds", "Agreement", "Verdict"]
    method = "Method and provenance"
    runs = [{"a": 1.0, "b": 2.0}] * 3
    assert list_headings(make_results(runs[0])) == [*opening, "KKT residuals", method]
    sizes = make_results(*runs, parameters=[{"rows": rows} for rows in (10, 100, 1000)])
    assert list_headings(sizes) == [*opening, "Outcomes", "Speed", "KKT residuals", "Time against size", method]
    path = make_results(*runs, parameters=[{"C": C} for C in (1.0, 10.0, math.inf)])
    assert list_headings(path) == [*opening, "Outcomes", "Speed", "KKT residuals", "The path in C", method]


def test_problem_name_has_distinguishing_parameters(make_results):
    parameters = [
        {"data": "a", "rows": 1000, "kernel": "rbf", "gamma": 0.3},
        {"data": "a", "rows": 2000, "kernel": "rbf", "gamma": 0.4},
        {"data": "b", "C": math.inf},
    ]
    study = Study(make_results(*[{"smo": 1.0}] * 3, parameters=parameters))
    names = ["a, 1,000 rows, rbf, C = 1", "a, 2,000 rows, rbf, C = 1", "b, linear, hard margin"]
    assert [study.get_name(case) for case in study.cases] == names
    study = Study(make_results(*[{"smo": 1.0}] * 2, parameters=[{"gamma": 0.5}, {"gamma": 2.0}]))
    assert [study.get_name(case) for case in study.cases] == ["data, γ = 0.5", "data, γ = 2"]


def test_one_certified_problem_shows_strong_duality(make_results):
    problem = svmqp.Problem([[4], [6]], ["no", "yes"], C=math.inf)
    text = get_verdict(Results.from_comparison(svmqp.compare(problem, ["smo"])))
    assert "As strong duality requires, the primal objective, 0.5, meets the dual objective, 0.5," in text
    assert "strong duality" not in get_verdict(make_results({"a": {"solver_timings": (0.1,), "gap": 0.5}}))


def test_boundary_axes_use_feature_names(tmp_path):
    (tmp_path / "exam.csv").write_text("hours,marks,passed\n1,20,no\n2,30,no\n6,70,yes\n7,60,yes\n")
    data = svmqp.read(tmp_path / "exam.csv")
    results = Results.from_comparison(svmqp.compare(svmqp.Problem(data.X, data.y), ["smo"]), data)
    (picture,) = list_pictures(list(sections.report_boundaries(Study(results))))
    ax = picture.draw(Figure().subplots())
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("hours", "marks")


def find_table(section, results, name):
    blocks = flatten_blocks(section(Study(results)))
    return next(block for block in blocks if isinstance(block, Table) and block.name == name)


def test_problem_table_has_size_kernel_and_merged_parameters(make_results):
    rbf = {"data": "heart", "rows": 2700, "kernel": "rbf", "gamma": 0.0625}
    parameters = [rbf | {"C": 3.5}, rbf | {"C": 3.5, "tol": 1e-3}, rbf | {"C": math.inf}, {"data": "other"}]
    table = find_table(sections.report_problems, make_results(*[{"a": 1.0}] * 4, parameters=parameters), "problems")
    assert table.rows == [
        ["heart", "2,700 × 2", "svc", "rbf", "C ∈ {3.5, ∞}, γ = 0.0625"],
        ["other", "40 × 2", "svc", "linear", "C = 1"],
    ]


def test_ranking_uses_solver_time_and_shows_certification_and_spread(make_results):
    quick = {"solver_timings": (1.0, 1.5, 1.2), "timings": (9.0, 9.5, 9.2), "is_self_timed": True}
    slow = {"solver_timings": (2.4, 2.4, 2.4), "timings": (2.5, 2.5, 2.5)}
    results = make_results(*[{"slow": slow, "quick": quick}] * 2)
    table = find_table(sections.report_speed, results, "speed")
    assert "ranked by solver seconds" in table.title
    assert table.rows == [
        ["quick§", "2", "2", "1.2", "1.0×", "50%", "8"],
        ["slow", "2", "0", "2.4", "2.0×", "0%", "0.1"],
    ]
    assert [cell for row in table.rows for cell in row if isinstance(cell, Bold)] == ["1.2"]
    assert find_table(sections.report_bounds, results, "runs").rows[1][-3:] == ["1.2§", "1 to 1.5", "8"]


def test_format_2_times_are_not_called_solver_seconds(make_results):
    results = make_results(*[{"a": {"format": 2}, "b": {"format": 2}}] * 2)
    table = find_table(sections.report_speed, results, "speed")
    assert "solver" not in " ".join([table.title, *table.header])
    assert "Their seconds include certification" in get_verdict(results)


def test_shift_sets_the_mean(make_results):
    results = make_results({"a": 1.0, "b": 2.0}, {"a": 7.0, "b": 2.0})
    (benchmark,) = Study(replace(results, focus=ReportOptions(shift=2.0))).benchmarks
    assert benchmark.shifted_means["a"] == pytest.approx(math.sqrt(3 * 9) - 2)


def test_uncertified_run_is_never_bold(make_results):
    results = make_results(*[{"a": 2.0, "b": {"solver_timings": (0.1,), "gap": 0.5}}] * 2)
    row = find_table(sections.report_speed, results, "seconds").rows[0]
    assert [cell for cell in row if isinstance(cell, Bold)] == ["2"]


def test_method_lists_versions_and_every_setting(make_results):
    fields = {"settings": {"polishing": True, "rho": 0.1}, "solver_version": "osqp 1.1", "is_polished": False}
    blocks = list(sections.report_method(Study(make_results({"a": fields}))))
    assert next(block for block in blocks if isinstance(block, Table)).rows[0][2:4] == ["osqp 1.1", "off"]
    assert blocks[-1].items == ["a: polishing = True, rho = 0.1"]


def test_boundaries_show_optimum_in_place_of_untightened_run(tmp_path):
    backends = [{"name": "dual:osqp", "label": "loose", "options": {"tighten": False}}, "smo"]
    experiment = svmqp.Experiment(backends=backends, problems=[{"data": "overlap", "rows": 40, "C": [1, 10]}])
    results = svmqp.run(experiment, tmp_path, report=False, progress=False)
    assert {run.status for run in results.runs if run.backend == "loose"} == {Status.INACCURATE}
    titles = [picture.title for picture in list_pictures(list(sections.report_boundaries(Study(results))))]
    assert titles == ["overlap, C = 1: smo, optimal", "overlap, C = 10: smo, optimal"]


def test_timeout_counts_as_exactly_its_time_limit(make_results):
    results = make_results({"a": 1.0, "b": {"solver_timings": (100.5,), "gap": 0.5}})
    assert Study(results).benchmarks[0].shifted_means["b"] == pytest.approx(100)


@pytest.mark.parametrize(("timings", "expected"), [((1, 2), "is the lower median"), ((1, 2, 3), "is the median")])
def test_method_names_the_median_that_is_used(make_results, timings, expected):
    _, bullets, *_ = sections.report_method(Study(make_results({"a": {"solver_timings": timings}})))
    assert expected in " ".join(bullets.items)


@pytest.mark.parametrize("last_seconds", [1.0, 2.0])
def test_bounds_say_if_curve_continues_past_reported_time(make_results, last_seconds):
    results = make_results({"a": {"solver_timings": (1.0,), "trace": (TracePoint(last_seconds, 1.0, 1.0),)}})
    paragraphs = [block for block in sections.report_bounds(Study(results)) if isinstance(block, str)]
    assert any("then continued" in paragraph for paragraph in paragraphs) == (last_seconds > 1)


def test_convergence_legend_marks_self_timed_backend(make_results):
    trace = (TracePoint(1.0, 1.0, 0.5),)
    results = make_results({"a": {"trace": trace, "is_self_timed": True}, "b": {"trace": trace}})
    for picture in list_pictures(list(sections.report_convergence(Study(results)))):
        ax = Figure().subplots()
        picture.draw(ax)
        assert {"a§", "b"} <= {line.get_label() for line in ax.lines}
