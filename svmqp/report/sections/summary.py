"""The opening of a report: what was solved, and the verdict in sentences."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from svmqp.experiment.records import ProblemSummary
from svmqp.report.document import Block, Bullets, Heading
from svmqp.report.formatting import (
    describe_runner_up,
    format_gap,
    format_objective,
    format_quantity,
    format_ratio,
    format_tolerance,
    join_words,
    truncate_table,
)
from svmqp.report.study import BenchmarkMatrix, Study, format_parameter, is_certified, uses_default_tolerances
from svmqp.solving.solution import Status
from svmqp.utils.formatting import format_count
from svmqp.utils.tables import Table

FORMAT_CAVEATS = {
    1: (
        "Runs of format 1, from svmqp 0.1, were measured differently. Their seconds include work after the gap had "
        "closed, their curves include certification, and svmqp polished every backend's answers."
    ),
    2: (
        "Runs of format 2, from svmqp 0.2, were measured differently. Their seconds include certification, and their "
        "curves come from separate solves, so the times of the curves differ from those of the tables."
    ),
}
_MIN_RELIABLE_SECONDS = 0.02
"""A shorter time needs repeats."""
_OWN_COLUMNS = ("data", "rows", "features", "kind", "kernel", "tol")
_MAX_LISTED_VALUES = 16


def report_description(study: Study) -> Iterator[Block]:
    """Yield the paragraphs of the study's own description."""
    yield from (paragraph for paragraph in study.results.description.split("\n\n") if paragraph.strip())


def report_problems(study: Study) -> Iterator[Block]:
    """Yield the name, size, kind, kernel and parameters of each problem."""
    if not study.cases:
        return
    problems = [case.problem for case in study.distinct_problems]
    rows = []
    for problem, parameters in _merge_problems(problems):
        size = f"{problem.rows:,} × {problem.features:,}"
        phrases = (_format_values(key, values) for key, values in parameters.items())
        rows.append([problem.name, size, problem.kind, problem.kernel, ", ".join(filter(None, phrases))])
    backends = join_words(study.runs_by_backend, max_count=_MAX_LISTED_VALUES)
    tolerances = join_words(map(format_tolerance, study.by_tol))
    yield Heading("What was solved")
    yield (
        f"The study has {format_count(len(problems), 'problem')}, to be solved to a gap of {tolerances} by {backends}."
    )
    header = ["problem", "rows × features", "kind", "kernel", "parameters"]
    yield truncate_table(Table("Problems", header, rows, text_columns=5, name="problems"))
    if len(problems) == 1 and problems[0].data_summary:
        yield f"Read from {problems[0].data_summary}."


def report_verdict(study: Study) -> Iterator[Block]:
    """Yield the findings at each tolerance."""
    caveats = list(_list_caveats(study))
    yield Heading("Verdict")
    if len(study.by_tol) <= 1:
        yield Bullets([*caveats, *_list_findings(study)] or ["There are no results."], name="verdict")
        return
    if caveats:
        yield Bullets(caveats)
    for tol, part in study.by_tol.items():
        yield Heading(f"At a gap of {format_tolerance(tol)}", 3)
        yield Bullets(_list_findings(part), name=f"verdict-{format_tolerance(tol)}")


def summarize_study(study: Study) -> list[str]:
    """Return a line for each tolerance, for a terminal: whose gaps closed, and whether the solutions agree."""
    return [" ".join([*_describe_statuses(part), *_describe_agreement(part)]) for part in study.by_tol.values()]


def _merge_problems(problems: list[ProblemSummary]) -> list[tuple[ProblemSummary, dict[str, list[Any]]]]:
    """Merge the problems that differ only in C or in their seed. Return each with the values of its parameters."""
    merged = []
    for problem in problems:
        parameters = {key: [value] for key, value in problem.parameters.items() if key not in _OWN_COLUMNS}
        merged.append((problem, parameters))
    for axis in ("C", "seed"):
        groups: dict[str, tuple[ProblemSummary, dict[str, list[Any]]]] = {}
        for problem, parameters in merged:
            columns = (problem.name, problem.data, problem.rows, problem.features, problem.kind, problem.kernel)
            key = repr([columns, axis in parameters, *(item for item in parameters.items() if item[0] != axis)])
            if key not in groups:
                groups[key] = (problem, parameters)
            elif axis in parameters:
                groups[key][1][axis] += parameters[axis]
        merged = list(groups.values())
    return merged


def _format_values(key: str, values: list[Any]) -> str:
    if len(values) == 1:
        return format_parameter(key, values[0])
    texts = ["∞" if value == math.inf else f"{value:g}" for value in values]
    if len(texts) > _MAX_LISTED_VALUES:
        return f"{key} ∈ {{{texts[0]}, {texts[1]}, …, {texts[-1]}}} ({len(texts):,} values)"
    return f"{key} ∈ {{{', '.join(texts)}}}"


def _list_findings(study: Study) -> list[str]:
    if not study.cases:
        return []
    describers = (_describe_statuses, _describe_duality, _describe_agreement, _describe_speed, _describe_claims)
    return [sentence for describe in describers for sentence in describe(study)]


def _list_caveats(study: Study) -> Iterator[str]:
    if study.results.missing:
        yield f"The study is unfinished, and lacks {format_count(study.results.missing, 'run')}."
    formats = {run.format for run in study.results.runs}
    yield from (caveat for version, caveat in FORMAT_CAVEATS.items() if version in formats)
    yield from study.results.score_faults


def _describe_statuses(study: Study) -> Iterator[str]:
    runs = study.results.runs
    tolerance = format_tolerance(study.cases[0].problem.tol)
    size = f"{format_count(len(study.runs_by_backend), 'backend')}, {format_count(len(study.cases), 'problem')}"
    statuses = Counter(run.status for run in runs)
    optimal_count = statuses[Status.OPTIMAL]
    infeasible_count = statuses[Status.INFEASIBLE]
    margin = "hard margin" if all(case.problem.has_C for case in study.cases) else "margin"
    all_runs = {1: "the one run", 2: "both runs"}.get(len(runs), f"all {len(runs):,} runs")
    if optimal_count == len(runs):
        yield f"The gap closed to {tolerance} in {all_runs} ({size})."
    elif infeasible_count == len(runs):
        yield f"It is proved in {all_runs} that no {margin} exists ({size})."
    else:
        proof = f" In {infeasible_count:,} more it is proved that no {margin} exists." if infeasible_count else ""
        if stationary_count := statuses[Status.STATIONARY]:
            proof += f" With an indefinite kernel, {format_count(stationary_count, 'run')} reached a stationary point."
        yield f"The gap closed to {tolerance} in {optimal_count:,} of {format_count(len(runs), 'run')} ({size}).{proof}"

    certified = []
    uncertified = []
    for backend, own_runs in study.runs_by_backend.items():
        if counts := Counter(str(run.status) for run in own_runs if not is_certified(run)):
            tallies = (status if len(own_runs) == 1 else f"{count:,} {status}" for status, count in counts.items())
            uncertified.append(f"{backend} ({', '.join(tallies)})")
        else:
            certified.append(backend)
    if uncertified:
        opening = f"Certified in every run: {join_words(certified)}. " if certified and len(study.cases) > 1 else ""
        yield f"{opening}Not certified: {join_words(uncertified)}."
    untightened = [name for name, own in study.runs_by_backend.items() if any(map(uses_default_tolerances, own))]
    if untightened:
        yield f"Left at their own default tolerances, and not tightened to this gap: {join_words(untightened)}."


def _describe_duality(study: Study) -> Iterator[str]:
    """Only a single problem has one optimal value to quote."""
    certificates = [run.certificate for run in study.results.runs if run.certificate and run.status == Status.OPTIMAL]
    if len(study.cases) == 1 and certificates:
        best = min(certificates, key=lambda certificate: certificate.gap)
        yield (
            f"As strong duality requires, the primal objective, {format_objective(best.primal)}, meets the dual "
            f"objective, {format_objective(best.dual)}, to a relative gap of {format_gap(best.gap)}."
        )


def _describe_agreement(study: Study) -> Iterator[str]:
    pairs = [(case, pair) for case in study.cases for pair in case.pairs]
    conflicts = [f"{pair.first} and {pair.second} on {study.get_name(case)}" for case, pair in pairs if not pair.agree]
    if conflicts:
        yield (
            f"Solutions differ by more than their gaps allow in {len(conflicts):,} of {len(pairs):,} pairs: "
            f"{join_words(conflicts, max_count=3)}."
        )
    elif pairs:
        problem_count = len(study.cases)
        solved_count = sum(any(map(is_certified, case.runs)) for case in study.cases)
        finding = "every pair of solutions is as close as its two gaps require"
        if all(case.agree for case in study.cases):
            yield f"The backends agree{' on every problem' if problem_count > 1 else ''}: {finding}."
        elif solved_count and problem_count > 1:
            yield f"There is a certified answer to {solved_count:,} of {problem_count:,} problems, and {finding}."
        else:
            yield f"{finding.capitalize()}, but full agreement needs every gap closed."


def _describe_speed(study: Study) -> Iterator[str]:
    if not study.benchmarks:
        return
    benchmark = study.benchmarks[0]
    scope = f" over {len(benchmark.cases):,} problems" if len(benchmark.cases) > 1 else ""
    if benchmark.ranking and benchmark.ranking.is_solved.any():
        yield _describe_fastest(study, benchmark.ranking, scope)
    ratios = benchmark.mean_ratios_to_first
    first = benchmark.backends[0]
    if len(ratios) > 1 and any(map(uses_default_tolerances, benchmark.cases[0].runs)):
        others = [
            f"{backend} {format_ratio(ratio)}{' (with timeouts)' if benchmark.has_timeout(backend) else ''}"
            for backend, ratio in ratios.items()
            if backend != first
        ]
        measure = f"{study.time_label.capitalize()} relative to {first}{', in geometric mean' if scope else ''}{scope}"
        yield (
            f"Quickest to stop, at whatever gap, is {min(ratios, key=ratios.__getitem__)}. {measure}: "
            f"{join_words(others)}."
        )
    if study.self_timed_backends:
        yield f"Timed by the solver itself, and not by svmqp: {join_words(study.self_timed_backends)}."


def _describe_fastest(study: Study, ranking: BenchmarkMatrix, scope: str) -> str:
    means = [(backend, mean) for backend, mean in ranking.shifted_means.items() if ranking.solved_counts[backend]]
    fastest, seconds = means[0]
    measure = f" (shifted geometric mean{scope}, with failures counted)" if scope else ""
    sentences = [
        f"Fastest to a certified answer is {fastest}, at {format_quantity(seconds)} {study.time_label}{measure}."
    ]
    sentences += [describe_runner_up(backend, mean / seconds) for backend, mean in means[1:2]]
    if seconds < _MIN_RELIABLE_SECONDS and all(len(run.timings) == 1 for run in ranking.cases[0].runs):
        sentences.append("Times this short are unreliable without repeats.")
    return " ".join(sentences)


def _describe_claims(study: Study) -> Iterator[str]:
    false_claims = []
    for backend, runs in study.runs_by_backend.items():
        if gaps := [math.inf if run.gap is None else run.gap for run in runs if run.is_false_claim]:
            false_claims.append(f"{backend} ({format_count(len(gaps), 'run')}, true gap up to {format_gap(max(gaps))})")
    if false_claims:
        yield f"Reported success without reaching the gap: {join_words(false_claims)}."
    elif any(run.claims_optimal for run in study.results.runs):
        yield "No solver claimed this tolerance without reaching it."
