"""How to choose j, what a wrong E_j does, and what the cache of errors saves."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from findings import check_claim, filter_cases, format_span, get_run
from findings.wrong_lines import report_wrong_lines
from svmqp.experiment import Case, Run
from svmqp.report.document import Block, Bullets, Gallery, Heading, Picture
from svmqp.report.formatting import format_gap, format_quantity, format_range, format_ratio
from svmqp.report.sections import report_description, report_method, report_problems
from svmqp.report.sections.convergence import build_chart_picture
from svmqp.report.study import Study, is_certified
from svmqp.utils.tables import Table

_CHOICES = ("random", "largest", "second order")
_FAULTS = ("stale choice", "stale step", "zeroed cache")


def report_summary(study: Study) -> Iterator[Block]:
    """The sections below check each of these claims in full."""
    cases = filter_cases(study.cases, "random")
    passes = _compute_ratios(cases, "random", "second order", "passes")
    saving = _compute_ratios(cases, "largest, no cache", "largest", "kernel_evaluations")
    yield Heading("Verdict")
    yield Bullets(
        [
            f"Choose j by the size of the step's gain. A random j needs {format_span(passes, '{:.0f}')} times the "
            "passes of the second-order choice. A stale E_j may guide the choice, but in the step itself it keeps "
            "the gap open.",
            "Cache the errors. Without the cache, choosing the largest |E_i − E_j| takes "
            f"{format_span(saving, '{:.0f}')} times the kernel evaluations.",
            "A line is wrong because the solve stopped early, or because b came from the last pair, and "
            "complementarity reveals both. If every residual is near zero, the line is right for that C.",
        ]
    )


def report_second_index(study: Study) -> Iterator[Block]:
    cases = filter_cases(study.cases, "random")
    yield Heading("How should j be chosen?")
    yield (
        "A step that no bound cuts short gains (E_i − E_j)² / 2η in the dual, where η = K_ii + K_jj − 2 K_ij is the "
        "squared distance between the two rows in feature space. “largest” takes the largest |E_i − E_j| among the "
        "rows that have room to move, and “second order” takes the largest such gain. “random” takes any other row."
    )
    yield Gallery(
        [_build_passes_picture(study, "The choice of j", cases[0], _CHOICES)],
        "The least gap so far, against passes over the rows.",
    )
    header = ["data", "j", "dual after one pass", "passes", "steps", "gap"]
    rows = [
        [
            case.problem.data,
            choice,
            f"{_compute_first_fraction(case, choice):.0%}",
            *_format_effort(get_run(case, choice)),
        ]
        for case in cases
        for choice in _CHOICES
    ]
    yield Table("With an RBF kernel and C = 1; the dual is given as a fraction of the optimum", header, rows, 2)
    fractions = {
        choice: format_span((_compute_first_fraction(case, choice) for case in cases), "{:.0%}") for choice in _CHOICES
    }
    yield (
        "At the start every α is 0, so every error is known without a kernel: E = −y. But |E_i − E_j| is then 2 for "
        "every row of the other class: “largest” faces a tie, and “second order” breaks it by taking the nearest "
        f"such row. After one pass the dual stands at {fractions['random']} of the optimum with a random j, "
        f"{fractions['largest']} with the largest, and {fractions['second order']} with the second-order choice."
    )
    steps_per_pass = [
        get_run(case, "random").counters["steps"] / get_run(case, "random").counters["passes"] for case in cases
    ]
    yield check_claim(
        "The choice matters most at the end, when few pairs can still gain and a random partner is seldom the right "
        f"one: it averages {format_span(steps_per_pass, '{:.1f}')} steps a pass. To close the gap, “largest” takes "
        f"{format_span(_compute_ratios(cases, 'largest', 'second order', 'steps'), '{:.1f}')} times the steps of "
        "“second order”.",
        min(_compute_ratios(cases, "random", "largest", "passes")) > 5,
        all(is_certified(get_run(case, choice)) for case in cases for choice in _CHOICES[1:]),
    )


def report_stale_errors(study: Study) -> Iterator[Block]:
    cases = filter_cases(study.cases, "stale step")
    choice, step, zeroed = ([get_run(case, fault) for case in cases] for fault in _FAULTS)
    yield Heading("What does a wrong or stale E_j do?", 3)
    yield "Each of these is “largest” with one fault. E_i is always computed afresh."
    yield Bullets(
        [
            check_claim(
                "“stale choice” picks j from errors that were stored when each row was last visited, and then "
                "recomputes E_j. Every step is still exact, so the dual never falls and the gap closes, in "
                f"{format_span(_compute_ratios(cases, 'stale choice', 'largest', 'steps'), '{:.1f}')} times the steps.",
                all(is_certified(run) and not _compute_decrease_fraction(run) for run in choice),
            ),
            check_claim(
                "“stale step” uses the stored E_j in the step too. The step is then no longer the best for its pair, "
                "and can lose ground: the dual fell in "
                f"{format_span(map(_compute_decrease_fraction, step), '{:.0%}')} of the passes, and the best gap was "
                f"{format_span((run.gap or 0 for run in step), '{:.1e}')}.",
                all(_compute_decrease_fraction(run) and not is_certified(run) for run in step),
            ),
            check_claim(
                "“zeroed cache” updates its errors faithfully, but starts them at 0 instead of −y. Every E_j stays "
                f"wrong by 1, and the best gap was {format_span((run.gap or 0 for run in zeroed), '{:.1e}')}.",
                not any(map(is_certified, zeroed)),
            ),
        ]
    )
    picture = _build_passes_picture(study, "Wrong errors", cases[0], ("largest", *_FAULTS))
    yield Gallery([picture], "The least gap so far. The faults that keep it open were stopped at their last mark.")


def report_cache(study: Study) -> Iterator[Block]:
    cases = filter_cases(study.cases, "random, no cache")
    yield Heading("Why cache the errors?")
    yield (
        "Computing one E takes a kernel evaluation for each support vector, and choosing j wisely needs all n of them. "
        "With a cache, looking is free, and a step costs two rows of the kernel matrix to bring every E up to date."
    )
    rows = []
    for case in cases:
        for choice in _CHOICES:
            cached = get_run(case, choice)
            uncached = get_run(case, f"{choice}, no cache")
            evaluations = [run.counters["kernel_evaluations"] for run in (cached, uncached)]
            rows.append(
                [
                    case.problem.data,
                    choice,
                    *_format_comparison(*evaluations),
                    *_format_comparison(cached.solver_seconds, uncached.solver_seconds),
                ]
            )
    header = [
        "data",
        "j",
        "kernel values, cached",
        "not cached",
        "ratio",
        "solver seconds, cached",
        "not cached",
        "ratio",
    ]
    yield Table("", header, rows, 2)
    counts = [r for each in _CHOICES for r in _compute_ratios(cases, f"{each}, no cache", each, "kernel_evaluations")]
    slowdowns = [
        get_run(c, f"{each}, no cache").solver_seconds / get_run(c, each).solver_seconds
        for c in cases
        for each in _CHOICES
    ]
    yield check_claim(
        f"Without the cache there are {format_range(counts, format_ratio)} the kernel evaluations, and a solve takes "
        f"{format_range(slowdowns, format_ratio)} as long. On problems this small, platt's Python loop takes time "
        "too, which no cache saves.",
        min(counts) > 1,
    )


def _compute_ratios(cases: Sequence[Case], backend: str, baseline: str, counter: str) -> list[float]:
    return [get_run(case, backend).counters[counter] / get_run(case, baseline).counters[counter] for case in cases]


def _compute_first_fraction(case: Case, backend: str) -> float:
    return get_run(case, backend).trace[0].dual / get_run(case, "second order").trace[-1].dual


def _compute_decrease_fraction(run: Run) -> float:
    """Return the fraction of passes after which the dual was lower, by more than rounding explains."""
    return sum(after.dual < before.dual * (1 - 1e-6) for before, after in pairwise(run.trace)) / len(run.trace)


def _format_effort(run: Run) -> list[str]:
    return [format_quantity(run.counters["passes"]), format_quantity(run.counters["steps"]), format_gap(run.gap)]


def _format_comparison(cached: float, uncached: float) -> list[str]:
    return [format_quantity(cached), format_quantity(uncached), format_ratio(uncached / cached)]


def _build_passes_picture(study: Study, title: str, case: Case, backends: Sequence[str]) -> Picture:
    picture = build_chart_picture(study, case, study.build_chart(case, "passes", "gap", backends))
    return replace(picture, name="passes", title=f"{title}: {case.problem.data}")


SECTIONS = (
    report_description,
    report_problems,
    report_summary,
    report_second_index,
    report_stale_errors,
    report_cache,
    report_wrong_lines,
    partial(report_method, has_rankings=False),
)
