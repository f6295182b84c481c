"""How the results were measured: the definitions, each solver's version and settings, the machine and the data."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from svmqp.report.document import Block, Bullets, Fold, Heading
from svmqp.report.formatting import MISSING_CELL, format_tolerance, join_distinct
from svmqp.report.study import FAILURE_PENALTY, Study
from svmqp.utils.tables import Table

_MAX_DATA_SETS = 20
_POLISHING_LABELS = {True: "on", False: "off", None: MISSING_CELL}


def report_method(study: Study, has_rankings: bool = True) -> Iterator[Block]:
    """Yield what a reader needs to repeat the study. Without `has_rankings`, the mean is not defined."""
    if not study.cases:
        return
    yield Heading("Method and provenance")
    yield Bullets([*_describe_measures(study, has_rankings), *_describe_environment(study)], name="method")
    rows = []
    settings = []
    for backend, runs in study.runs_by_backend.items():
        rows.append(
            [
                backend,
                join_distinct(run.method for run in runs),
                join_distinct(run.solver_version or MISSING_CELL for run in runs),
                join_distinct(_POLISHING_LABELS[run.is_polished] for run in runs),
                _format_settings([run.options for run in runs]) or MISSING_CELL,
            ]
        )
        if text := _format_settings([run.settings for run in runs]):
            settings.append(f"{backend}: {text}")
    header = ["label", "method", "version", "svmqp's\npolishing", "options\ngiven"]
    yield Table("Backends", header, rows, text_columns=5, name="backends")
    if settings:
        yield Heading("Every setting in effect", 3)
        yield "Defaults are included. A tolerance is “tightened” if svmqp lowers it until the gap closes."
        yield Bullets(settings, name="settings")
    if len(study.cases) > 1:
        yield Fold("Data", [Bullets(_describe_data_sets(study), name="data")])


def describe_machine(machine: Mapping[str, Any]) -> str:
    """Return the processor, core count, memory and system of a run's machine."""
    memory = f"{machine['memory'] / 2**30:.0f} GiB"
    return f"{machine['processor']} ({machine['cores']} cores, {memory}, {machine['system']})"


def format_time_limit(time_limit: float | None) -> str:
    """Format a time limit in seconds, which may be absent or infinite."""
    return "none" if time_limit in (None, math.inf) else f"{time_limit:g} s"


def _describe_measures(study: Study, has_rankings: bool) -> Iterator[str]:
    runs = study.results.runs
    yield (
        "No solver's own status is trusted. The primal bound is the objective of the model that it returned, and the "
        "dual bound is the dual objective of its multipliers, made feasible. The gap is (primal − dual) / |primal|, "
        f"and a run is optimal when that is at most {join_distinct(map(format_tolerance, study.by_tol))}."
    )
    if study.has_solver_clock:
        timing = (
            "Solver seconds are a backend's own work, with its set-up and any polishing, until its gap first reaches "
            "the tolerance. Certification seconds are what svmqp spent on evaluating its unpolished candidates. "
            "Neither covers importing or compiling."
        )
    else:
        timing = "Seconds cover preparing, solving and certifying, but never importing or compiling."
        if all(run.format > 1 for run in runs):
            timing += " They end when the gap first reaches the tolerance."
    yield timing
    if (repeat_count := max(len(run.timings) for run in runs)) > 1:
        interleaving = ", which were interleaved across the backends" if study.has_solver_clock else ""
        is_lower_median = study.has_solver_clock and any(len(run.timings) % 2 == 0 for run in runs)
        median = "lower median" if is_lower_median else "median"
        yield (
            f"Each time is the {median} of up to {repeat_count} repeats{interleaving}. Their spread is longest / "
            "shortest − 1, in geometric mean over the problems."
        )
    else:
        yield "Each time was measured once, so small differences are not significant."
    if any(run.seeded_label for run in runs):
        yield "For a backend with several seeds, counts of runs cover every seed, and times are the median seed's."
    if any(run.adjustments for run in runs):
        yield "Where svmqp completed or polished an answer, the column adjustments in results.csv says how."
    if has_rankings and len(study.cases) > 1 and any(benchmark.ranking for benchmark in study.benchmarks):
        penalty = "its time limit"
        if any(run.time_limit in (None, math.inf) for run in runs):
            penalty += f" or, with none, {FAILURE_PENALTY} times the slowest run"
        yield (
            "The shifted geometric mean of times t is exp(mean(log(t + s))) − s, with "
            f"s = {study.results.shift:g} seconds. A run that is not certified counts as {penalty}. Rankings omit "
            "backends at their own default tolerances, and problems that were solved before any backend ran, such as "
            "infeasible ones."
        )


def _describe_environment(study: Study) -> Iterator[str]:
    runs = study.results.runs
    sentences = [
        f"Time limit: {join_distinct(format_time_limit(run.time_limit) for run in runs)}.",
        f"Threads: {join_distinct(str(run.threads or 'all cores') for run in runs)}.",
    ]
    if peak_memory := max(run.peak_memory or 0 for run in runs):
        sentences.append(f"Peak memory of any worker: {peak_memory / 2**20:,.0f} MiB.")
    yield " ".join(sentences)
    if machines := [describe_machine(run.machine) for run in runs if run.machine]:
        yield f"Machine: {join_distinct(machines)}."
    if versions := dict.fromkeys(f"{name} {version}" for run in runs for name, version in run.versions.items()):
        yield f"Versions: {', '.join(versions)}."


def _describe_data_sets(study: Study) -> list[str]:
    summaries: dict[str, dict[str, None]] = defaultdict(dict)
    for case in study.cases:
        summaries[case.problem.data][case.problem.data_summary or case.problem.description] = None
    lines = []
    for first, *others in summaries.values():
        lines.append(f"{first} (the first of {len(others) + 1:,} variants)" if others else first)
    if len(lines) > _MAX_DATA_SETS:
        return [*lines[:_MAX_DATA_SETS], f"and {len(lines) - _MAX_DATA_SETS:,} more, which results.csv names"]
    return lines


def _format_settings(settings_by_run: Sequence[Mapping[str, Any]]) -> str:
    """Format each setting with the distinct values that it had in the runs."""
    values = defaultdict(list)
    for settings in settings_by_run:
        for name, value in settings.items():
            values[name].append(str(value))
    return ", ".join(f"{name} = {join_distinct(texts)}" for name, texts in values.items())
