"""The quality of each backend's models, whether or not it proved it: by the objective, and on held-out rows."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from svmqp.certificate.bounds import compute_relative_gap
from svmqp.experiment import Case, Run
from svmqp.report.document import Block, Bullets, Fold, Gallery, Heading
from svmqp.report.formatting import (
    MISSING_CELL,
    describe_runner_up,
    embolden_minimum,
    format_gap,
    format_quantity,
    format_tolerance,
    join_words,
    truncate_table,
)
from svmqp.report.sections.convergence import combine_panels
from svmqp.report.sections.speed import PROFILE_CAPTION, build_profile_picture, describe_marks
from svmqp.report.study import BenchmarkMatrix, Study, build_benchmarks, group_by_backend
from svmqp.utils.formatting import format_count
from svmqp.utils.tables import Table

_SCORE_LEVELS = (1e-1, 1e-2, 1e-3, 1e-4)
"""The suboptimalities at which scores are compared with that of the best model."""
_SCORE_SIGNS = {"test_accuracy": -1, "test_rmse": 1}
"""The factor that makes the best score the minimum. It is unknown for a user's metric."""
_MAX_UNFOLDED_PROBLEMS = 20


def report_suboptimality(study: Study) -> Iterator[Block]:
    """Yield the times to each suboptimality. Without traces, they would repeat the section on speed."""
    results = study.results
    if len(study.cases) == 1 or not (results.focus.accuracies or any(len(run.trace) > 1 for run in results.runs)):
        return

    def get_seconds(level: float, case: Case, run: Run) -> float | None:
        return run.seconds_to(level, results.lower_bound(case))

    rankings = {}
    for level in results.accuracies:
        benchmarks = build_benchmarks(study.distinct_problems, results.shift, partial(get_seconds, level))
        if benchmarks and benchmarks[0].ranking:
            rankings[level] = benchmarks[0].ranking
    if not rankings:
        return
    yield Heading("Time to a good model")
    source = "the runs at the tightest tolerance" if len(study.by_tol) > 1 else "the same runs"
    yield (
        "A method may have a good model before it can prove so. Here each model is ranked by its suboptimality, which "
        f"is its gap to the best lower bound that any backend proved for that problem. The times are from {source}, "
        "and are at most those to a certified gap of the same size in those runs."
    )
    yield Bullets([_describe_ranking(study, *item) for item in rankings.items()], name="suboptimality")
    yield _build_time_table(study, rankings)
    yield from describe_marks(study)
    panels = [
        build_profile_picture(study, ranking, "", f"To a suboptimality of {format_tolerance(level)}")
        for level, ranking in rankings.items()
    ]
    yield Gallery([combine_panels("model-profiles", "Performance profiles", panels)], PROFILE_CAPTION)

    def get_suboptimality(case: Case, run: Run) -> float | None:
        return run.suboptimality(results.lower_bound(case))

    title = "The suboptimality of the final model"
    table = _build_problem_table(
        study, study.distinct_problems, title, "suboptimality", get_suboptimality, format_gap, 1
    )
    yield Fold("Problem by problem", [table])


def report_scores(study: Study) -> Iterator[Block]:
    """Yield each score of the final models, and its range within each suboptimality."""
    names = list(dict.fromkeys(name for run in study.results.runs for name in run.scores))
    if names:
        yield Heading("Scores")
    for name in names:
        cases = [case for case in study.distinct_problems if any(name in run.scores for run in case.runs)]
        title = f"The {name.replace('_', ' ')} of each final model"
        table = _build_problem_table(
            study, cases, title, name, partial(_get_score, name), _format_score, _SCORE_SIGNS.get(name)
        )
        blocks = [*_describe_score_ranges(study, cases, name), table]
        yield from blocks if name == names[0] and len(cases) <= _MAX_UNFOLDED_PROBLEMS else [Fold(title, blocks)]


def _build_problem_table(
    study: Study,
    cases: Sequence[Case],
    title: str,
    name: str,
    get_value: Callable[[Case, Run], float | None],
    format_value: Callable[[float], str],
    sign: int | None,
) -> Table:
    """Return the median over seeds for each problem and backend. The minimum of `sign` times the value is bold."""
    backends = list(group_by_backend(run for case in cases for run in case.runs))
    rows = []
    for case in cases:
        seeds = group_by_backend(case.runs)
        medians = []
        for backend in backends:
            values = [value for run in seeds.get(backend, ()) if (value := get_value(case, run)) is not None]
            medians.append(statistics.median(values) if values else None)
        cells = [MISSING_CELL if median is None else format_value(median) for median in medians]
        if sign is not None:
            cells = embolden_minimum(cells, [None if median is None else sign * median for median in medians])
        rows.append([study.get_name(case, omitted_keys=["tol"]), *cells])
    return truncate_table(Table(title, ["problem", *backends], rows, name=name))


def _describe_ranking(study: Study, level: float, ranking: BenchmarkMatrix) -> str:
    means = [(backend, mean) for backend, mean in ranking.shifted_means.items() if ranking.solved_counts[backend]]
    goal = f"a suboptimality of {format_tolerance(level)}"
    if not means:
        return f"No model is proved to have {goal}."
    fastest, seconds = means[0]
    sentences = [f"Fastest to {goal} is {fastest}, at {format_quantity(seconds)} {study.time_label}."]
    sentences += [describe_runner_up(backend, mean / seconds) for backend, mean in means[1:2]]
    total = len(ranking.cases)
    if misses := [f"{name} on {total - count:,}" for name, count in ranking.solved_counts.items() if count < total]:
        sentences.append(f"Of {format_count(total, 'problem')}, it was missed by {join_words(misses)}.")
    return " ".join(sentences)


def _build_time_table(study: Study, rankings: Mapping[float, BenchmarkMatrix]) -> Table:
    first = next(iter(rankings.values()))
    columns = [list(map(study.mark_self_timed, first.backends))]
    for ranking in rankings.values():
        counts = list(ranking.solved_counts.values())
        means = [ranking.shifted_means[name] if count else None for name, count in ranking.solved_counts.items()]
        cells = [f"{format_quantity(mean)} ({count:,})" for mean, count in zip(means, counts, strict=True)]
        columns.append(embolden_minimum(cells, means))
    title = (
        f"{study.time_label.capitalize()} to each suboptimality: the shifted geometric mean with misses counted, and "
        f"in brackets on how many of the {len(first.cases):,} problems it was reached"
    )
    rows = [list(row) for row in zip(*columns, strict=True)]
    return Table(title, ["backend", *map(format_tolerance, rankings)], rows, name="time-to-suboptimality")


def _describe_score_ranges(study: Study, cases: Sequence[Case], name: str) -> Iterator[Block]:
    """Every model on any trace counts, so the ranges are the worst case over the backends."""
    rows = []
    max_differences = dict.fromkeys(_SCORE_LEVELS, 0.0)
    for case in cases:
        lower_bound = study.results.lower_bound(case)
        points = [point for run in case.runs for point in run.trace if name in point.scores]
        models = sorted((compute_relative_gap(point.primal, lower_bound), point.scores[name]) for point in points)
        if not models or models[0][0] > min(_SCORE_LEVELS):
            continue
        best_score = models[0][1]
        cells = []
        for level in _SCORE_LEVELS:
            scores = [score for suboptimality, score in models if suboptimality <= level]
            max_differences[level] = max(max_differences[level], best_score - min(scores), max(scores) - best_score)
            cells.append("–".join(dict.fromkeys(map(_format_score, (min(scores), max(scores))))))
        rows.append([study.get_name(case, omitted_keys=["tol"]), *cells, _format_score(best_score)])
    if not rows:
        return
    label = name.replace("_", " ")
    phrases = [f"{difference:.2g} within {format_tolerance(level)}" for level, difference in max_differences.items()]
    phrases[0] = phrases[0].replace("within", "within a suboptimality of")
    sentence = (
        f"Over all problems and backends, a model's {label} differed from the best model's by at most "
        f"{join_words(phrases)}."
    )
    yield Bullets([sentence], name=name)
    title = f"The range of the {label} within each suboptimality"
    header = ["problem", *map(format_tolerance, _SCORE_LEVELS), "best"]
    yield truncate_table(Table(title, header, rows, name=f"{name}-by-suboptimality"))


def _get_score(name: str, case: Case, run: Run) -> float | None:
    return run.scores.get(name)


def _format_score(value: float) -> str:
    return f"{value:.3f}" if 0.1 <= abs(value) < 10 else f"{value:.4g}"
