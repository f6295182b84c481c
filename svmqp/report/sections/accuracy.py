"""What is proved about the solutions: both bounds, their agreement, the statuses and the KKT residuals."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from svmqp.certificate.bounds import compute_relative_gap
from svmqp.experiment import Case, Run
from svmqp.report.curves import MIN_DRAWN_GAP
from svmqp.report.display import build_pair_table
from svmqp.report.document import Block, Bullets, Fold, Gallery, Heading, Picture
from svmqp.report.figures import FOREGROUND_COLOUR, REFERENCE_COLOUR, add_legend, set_category_labels, set_log_scale
from svmqp.report.formatting import (
    MISSING_CELL,
    format_gap,
    format_objective,
    format_tolerance,
    join_words,
    sample_evenly,
    truncate_table,
)
from svmqp.report.sections.speed import build_run_table, describe_marks
from svmqp.report.study import Study, group_by_backend, is_certified, is_convex, uses_default_tolerances
from svmqp.solving.compare import Pair
from svmqp.solving.solution import Status
from svmqp.utils.tables import Table

CLAIMS_CAPTION = (
    "A filled marker is an answer that its solver called solved, and a hollow one is any other; svmqp's own methods "
    "make no such claim. A filled marker to the right of the dotted line met its solver's own criterion, but not the "
    "study's tolerance. A gap over 1 is drawn at 1."
)
_MAX_MARKERS = 1500
_MAX_VECTOR_MARKERS = 400
_MAX_UNFOLDED_PROBLEMS = 30
_MAX_UNFOLDED_PAIRS = 10


def report_bounds(study: Study) -> Iterator[Block]:
    """Yield the primal bound, the dual bound and the gap of each problem and of each run."""
    if not study.cases:
        return
    yield Heading("Bounds")
    yield (
        "The optimum lies between the dual bound and the primal bound, which svmqp evaluates from each answer. The gap "
        "is (primal − dual) / |primal|."
    )
    if not all(map(is_convex, study.cases)):
        yield (
            "That does not hold for an indefinite kernel. There the gap measures only the KKT conditions, a run that "
            "meets the tolerance is stationary, and neither agreement nor speed is compared."
        )
    runs: list[Block] = [build_run_table(study), *describe_marks(study)]
    if any(map(_continues_past_tolerance, study.results.runs)):
        runs.append(
            "Solver seconds end where a curve first reaches the tolerance. Where the solve then continued, the bounds "
            "and the gap are those at the end of its curve."
        )
    if len(study.cases) == 1:
        yield from runs
        backends_by_message = defaultdict(list)
        for run in study.cases[0].runs:
            if run.status != Status.OPTIMAL:
                backends_by_message[run.message].append(run.backend)
        if backends_by_message:
            yield Bullets([f"{join_words(backends)}: {message}" for message, backends in backends_by_message.items()])
        return
    header = [
        "problem",
        "best\nprimal",
        "best\ndual",
        "their\ngap",
        "largest\ngap",
        "runs\ncertified",
        "pairs\nagreeing",
    ]
    rows = [[study.get_name(case), *_summarize_bounds(case)] for case in study.cases]
    table = truncate_table(Table("The best bounds of any backend", header, rows, name="bounds"))
    yield table if len(rows) <= _MAX_UNFOLDED_PROBLEMS else Fold("Problem by problem", [table])
    yield Fold("Run by run", runs)


def report_agreement(study: Study) -> Iterator[Block]:
    """Yield the distance between each two solutions, with the bound that their gaps imply."""
    pairs = [pair for case in study.cases for pair in case.pairs]
    if not pairs:
        return
    yield Heading("Agreement")
    yield (
        "An answer whose bounds lie g apart has its w within √(2g) of the optimal w. So two answers must satisfy "
        "‖w₁ − w₂‖ ≤ √(2g₁) + √(2g₂), which is the distance allowed. α need not be unique, so it is not a criterion."
    )
    fraction = max((pair.distance / pair.allowed for pair in pairs if pair.allowed), default=0)
    yield (
        f"Pairs that agree: {sum(pair.agree for pair in pairs):,} of {len(pairs):,}. No distance is more than "
        f"{max(np.ceil(100 * fraction), 1):.0f}% of the distance allowed."
    )
    if len(study.cases) == 1:
        table = truncate_table(build_pair_table(sorted(pairs, key=lambda pair: pair.agree)))
        yield table if len(pairs) <= _MAX_UNFOLDED_PAIRS else Fold("Pair by pair", [table])
    elif bounded_pairs := [pair for pair in pairs if math.isfinite(pair.allowed + pair.distance)]:
        picture = Picture("agreement", "Distance found and distance allowed", partial(_draw_distances, bounded_pairs))
        yield Fold("Pair by pair", [Gallery([picture], "A point for each pair of answers to one problem.")])


def report_outcomes(study: Study) -> Iterator[Block]:
    """Yield each backend's count of statuses, and the message of each run that missed the gap."""
    if len(study.cases) <= 1:
        return
    yield Heading("Outcomes")
    for tol, part in study.by_tol.items():
        name = f"outcomes-{format_tolerance(tol)}" if len(study.by_tol) > 1 else "outcomes"
        yield _build_status_table(part, f"At a gap of {format_tolerance(tol)}", name)
    rows = []
    for case in study.cases:
        for backend, seeds in group_by_backend(filter(_has_missed_gap, case.runs)).items():
            worst = max(seeds, key=lambda run: math.inf if run.gap is None else run.gap)
            label = worst.backend if len(seeds) == 1 else f"{backend} (worst of {len(seeds):,} seeds)"
            rows.append([study.get_name(case), label, str(worst.status), worst.message, format_gap(worst.gap)])
    if rows:
        table = Table("Uncertified runs", ["problem", "backend", "status", "message", "gap"], rows, 4, "shortfalls")
        yield Fold("Runs that aimed for the gap and missed it", [truncate_table(table)])


def report_kkt(study: Study) -> Iterator[Block]:
    """Yield a table of KKT residuals for each kind, because each has its own conditions."""
    cases_by_kind = defaultdict(list)
    for case in study.distinct_problems:
        cases_by_kind[case.problem.kind].append(case)
    tables = [_build_kkt_table(cases, is_titled=len(cases_by_kind) > 1) for cases in cases_by_kind.values()]
    if tables := [table for table in tables if table.rows]:
        yield Heading("KKT residuals")
        yield (
            "An answer is optimal exactly when it meets all of these conditions, where f is the model's value on a "
            "row, ξ the row's slack and μ the multiplier of ξ ≥ 0. Each residual is dimensionless, and 0 is exact."
        )
        yield from tables if len(study.cases) == 1 else [Fold("The largest residual on any problem", tables)]


def report_claims(study: Study) -> Iterator[Block]:
    """Yield the figure of true gaps, if any solver made a false claim or kept its default tolerances."""
    if len(study.cases) > 1 and any(run.is_false_claim or uses_default_tolerances(run) for run in study.results.runs):
        yield Heading("Claimed and true accuracy")
        yield Gallery([build_claims_picture(study, "The true gap of each answer")], CLAIMS_CAPTION)


def build_claims_picture(study: Study, title: str) -> Picture:
    """Return the figure of each backend's gaps, which marks those that its solver called solved."""
    return Picture("claims", title, partial(_draw_claims, study))


def _summarize_bounds(case: Case) -> list[str]:
    counts = [
        f"{sum(map(is_certified, case.runs)):,} of {len(case.runs):,}",
        f"{sum(pair.agree for pair in case.pairs):,} of {len(case.pairs):,}" if case.pairs else MISSING_CELL,
    ]
    certificates = [run.certificate for run in case.runs if run.certificate]
    if not certificates:
        is_infeasible = any(run.status == Status.INFEASIBLE for run in case.runs)
        return ["infeasible" if is_infeasible else MISSING_CELL, MISSING_CELL, MISSING_CELL, MISSING_CELL, *counts]
    gaps = [certificate.gap for certificate in certificates]
    if not is_convex(case):
        return [MISSING_CELL, MISSING_CELL, MISSING_CELL, format_gap(max(gaps)), *counts]
    primal = min(certificate.primal for certificate in certificates)
    dual = max(certificate.dual for certificate in certificates)
    bounds = [format_objective(primal), format_objective(dual), format_gap(compute_relative_gap(primal, dual))]
    return [*bounds, format_gap(max(gaps)), *counts]


def _build_status_table(study: Study, title: str, name: str) -> Table:
    present_statuses = {run.status for run in study.results.runs}
    statuses = [status for status in Status if status in present_statuses]
    rows = []
    for backend, runs in study.runs_by_backend.items():
        counts = Counter(run.status for run in runs)
        max_gap = max((run.gap for run in runs if run.gap is not None), default=None)
        rows.append([backend, f"{len(runs):,}", *(f"{counts[status]:,}" for status in statuses), format_gap(max_gap)])
    return Table(title, ["backend", "runs", *map(str, statuses), "largest gap"], rows, name=name)


def _has_missed_gap(run: Run) -> bool:
    if is_certified(run) or run.status == Status.STATIONARY:
        return False
    return not (uses_default_tolerances(run) and run.status == Status.INACCURATE)


def _build_kkt_table(cases: Sequence[Case], is_titled: bool) -> Table:
    runs_by_backend = group_by_backend(run for case in cases for run in case.runs if run.certificate)
    conditions = {name: formula for case in cases for name, formula in case.problem.conditions.items()}
    rows = []
    for name, formula in conditions.items():
        maxima = [
            max(
                (run.certificate.kkt[name] for run in runs if run.certificate and name in run.certificate.kkt),
                default=None,
            )
            for runs in runs_by_backend.values()
        ]
        if any(maximum is not None for maximum in maxima):
            rows.append([name, formula, *map(format_gap, maxima)])
    kind = cases[0].problem.kind
    header = ["name", "condition", *runs_by_backend]
    return Table(kind if is_titled else "", header, rows, 2, f"kkt-{kind}" if is_titled else "kkt")


def _draw_distances(pairs: Sequence[Pair], ax: Axes) -> None:
    for agrees, label, colour, marker in ((True, "agree", FOREGROUND_COLOUR, "."), (False, "disagree", "#D55E00", "x")):
        points = sample_evenly([(pair.allowed, pair.distance) for pair in pairs if pair.agree == agrees], _MAX_MARKERS)
        if points:
            x, y = np.maximum(points, MIN_DRAWN_GAP).T
            ax.plot(x, y, marker, color=colour, alpha=0.6, label=label, rasterized=len(points) > _MAX_VECTOR_MARKERS)
    allowed = np.maximum([pair.allowed for pair in pairs], MIN_DRAWN_GAP)
    diagonal = [allowed.min() / 2, allowed.max() * 2]
    ax.plot(diagonal, diagonal, color=REFERENCE_COLOUR, linestyle="dashed", label="the bound")
    ax.set(xlabel="allowed: √(2g₁) + √(2g₂)", ylabel="found: ‖w₁ − w₂‖")
    set_log_scale(ax, "x")
    set_log_scale(ax, "y")
    add_legend(ax)


def _draw_claims(study: Study, ax: Axes) -> None:
    for index, (backend, runs) in enumerate(study.runs_by_backend.items()):
        style = study.palette.get_line_style(backend, label="", markersize=4, linestyle="none", marker="o")
        for is_claimed in (False, True):
            gaps = [run.gap for run in runs if run.gap is not None and bool(run.claims_optimal) == is_claimed]
            gaps = sample_evenly(sorted(gaps), _MAX_MARKERS // 10)
            jitter = 0.2 * np.sin(2.4 * np.arange(len(gaps)))  # so that equal gaps do not hide each other
            ax.plot(
                np.clip(gaps, MIN_DRAWN_GAP, 1), index + jitter, fillstyle="full" if is_claimed else "none", **style
            )
    for tol in study.by_tol:
        ax.axvline(tol, color=FOREGROUND_COLOUR, linestyle="dotted", linewidth=1)
    set_category_labels(ax, list(study.runs_by_backend))
    ax.set(xlabel="certified relative gap", xlim=(MIN_DRAWN_GAP / 3, 3))
    set_log_scale(ax, "x")


def _continues_past_tolerance(run: Run) -> bool:
    """A study stops each solve at its tolerance, but `compare` goes on to refine the solution."""
    is_timed_to_tolerance = run.has_solver_clock and run.status == Status.OPTIMAL
    return is_timed_to_tolerance and any(point.seconds > run.solver_seconds for point in run.trace[-1:])
