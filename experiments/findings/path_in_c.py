"""How the margin, the slacks and the support vectors move with C."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from findings import check_claim, get_run, get_solution
from svmqp.experiment import Case, Run
from svmqp.report.document import Block, Gallery, Heading
from svmqp.report.formatting import format_quantity
from svmqp.report.sections import (
    report_agreement,
    report_bounds,
    report_description,
    report_method,
    report_problems,
    report_verdict,
)
from svmqp.report.sections.trends import BOUNDARY_CAPTION, PATH_CAPTION, build_boundary_picture, build_path_pictures
from svmqp.report.study import Study
from svmqp.solving.solution import Status
from svmqp.utils.tables import Table

_BACKEND = "smo"
_DRAWN_C_VALUES = (0.01, 0.1, 1, math.inf)
_RELATIVE_TOLERANCE = 1e-3
"""Two margins or slacks count as equal within this fraction, which is more than the gap leaves open."""


def report_separable(study: Study) -> Iterator[Block]:
    path = _get_path(study, "separable")
    alpha = get_solution(path[-1], _BACKEND).alpha
    assert alpha is not None
    hard_margin_C = _find_hard_margin_C(path)
    yield Heading("Separable data: the path ends at the hard margin")
    yield _describe_trade_off(path)
    yield check_claim(
        f"The limit is reached at a finite C. The hard margin's largest multiplier is {format_quantity(alpha.max())}, "
        "so for any C above that the box α ≤ C holds nothing back. On this grid the margin equals the hard margin's "
        f"from C = {hard_margin_C:g} on, with no slack.",
        hard_margin_C == min(case.problem.C for case in path if alpha.max() < case.problem.C),
        all(get_run(case, _BACKEND).bounded == 0 for case in path if hard_margin_C <= case.problem.C),
    )
    yield Gallery(build_path_pictures(study, path), PATH_CAPTION)
    pictures = [build_boundary_picture(study, case, _BACKEND) for case in path if case.problem.C in _DRAWN_C_VALUES]
    yield Gallery(pictures, BOUNDARY_CAPTION)
    yield _build_table(path)


def report_inseparable(study: Study) -> Iterator[Block]:
    path = _get_path(study, "overlap")
    *_, before, last = _get_soft_runs(path)
    yield Heading("Inseparable data: the slack never goes")
    yield _describe_trade_off(path)
    yield check_claim(
        f"The hard margin is proved infeasible. The slack stops falling at {format_quantity(last.slack_total)}, and "
        "after that a larger C only raises the objective.",
        path[-1].runs[0].status == Status.INFEASIBLE,
        math.isclose(before.slack_total or 0, last.slack_total or 0, rel_tol=_RELATIVE_TOLERANCE),
    )
    yield Gallery(build_path_pictures(study, path), PATH_CAPTION)


def report_kernel_path(study: Study) -> Iterator[Block]:
    path = _get_path(study, "wdbc")
    hard = get_run(path[-1], _BACKEND)
    yield Heading("Real data with an RBF kernel")
    yield _describe_trade_off(path)
    yield check_claim(
        "An RBF kernel separates any distinct rows, so here too there is a hard margin, "
        f"{format_quantity(hard.margin)}, and on this grid the path is at it from C = {_find_hard_margin_C(path):g} "
        "on.",
        hard.status == Status.OPTIMAL,
        _find_hard_margin_C(path) < math.inf,
    )
    yield Gallery(build_path_pictures(study, path), PATH_CAPTION)


def _get_path(study: Study, data: str) -> list[Case]:
    return next(series for series in study.find_series("C") if series[0].problem.data == data)


def _get_soft_runs(path: Sequence[Case]) -> list[Run]:
    return [get_run(case, _BACKEND) for case in path[:-1]]


def _describe_trade_off(path: Sequence[Case]) -> str:
    runs = _get_soft_runs(path)
    rows = path[0].problem.rows
    margins = [run.margin or 0 for run in runs]
    slacks = [run.slack_total or 0 for run in runs]
    fractions = [(run.support_vectors or 0) / rows for run in runs]
    return check_claim(
        f"From C = {path[0].problem.C:g} to {path[-2].problem.C:g}, the margin narrows from "
        f"{format_quantity(margins[0])} to {format_quantity(margins[-1])} and the total slack falls from "
        f"{slacks[0]:.1f} to {slacks[-1]:.1f}; neither ever rises. The support vectors go from {fractions[0]:.0%} of "
        f"the {rows} rows to {fractions[-1]:.0%}.",
        all(run.status == Status.OPTIMAL for run in runs),
        all(later <= earlier * (1 + _RELATIVE_TOLERANCE) for earlier, later in pairwise(margins)),
        all(later <= earlier * (1 + _RELATIVE_TOLERANCE) + 1e-6 for earlier, later in pairwise(slacks)),
    )


def _find_hard_margin_C(path: Sequence[Case]) -> float:
    """Return the smallest C at which the margin is the hard margin's."""
    margins = {case.problem.C: get_run(case, _BACKEND).margin or 0 for case in path}
    return min(
        C for C, margin in margins.items() if math.isclose(margin, margins[math.inf], rel_tol=_RELATIVE_TOLERANCE)
    )


def _build_table(path: Sequence[Case]) -> Table:
    rows = [
        [f"{case.problem.C:g}", f"{run.margin:.4f}", f"{run.slack_total:.3f}", str(run.free), str(run.bounded)]
        for case in path
        for run in [get_run(case, _BACKEND)]
    ]
    return Table("", ["C", "margin", "total slack", "SV, α < C", "SV, α = C"], rows)


SECTIONS = (
    report_description,
    report_problems,
    report_bounds,
    report_agreement,
    report_verdict,
    report_separable,
    report_inseparable,
    report_kernel_path,
    report_method,
)
