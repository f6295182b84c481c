"""Three reasons why SMO's line looks wrong on separable data, and the KKT residuals of each."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from findings import check_claim, filter_cases, get_solution
from svmqp.certificate import Certificate
from svmqp.experiment import Case
from svmqp.report.document import Block, Gallery, Heading, Picture
from svmqp.report.figures import add_legend
from svmqp.report.formatting import format_gap, join_words
from svmqp.report.plots import plot_solution
from svmqp.report.scatter import draw_reference_boundary
from svmqp.report.sections.trends import BOUNDARY_CAPTION
from svmqp.report.study import Study
from svmqp.solving.solution import Solution, Status
from svmqp.utils.tables import Table

_MIN_VIOLATION = 1e-4
"""A larger residual is explained neither by rounding nor by the tolerance."""
_COMPLEMENTARITY = {"margin_complementary", "slack_complementary"}


def report_wrong_lines(study: Study) -> Iterator[Block]:
    stopped = max(filter_cases(study.cases, "idle passes"), key=_compute_angle)
    shifted = max(filter_cases(study.cases, "last pair"), key=_get_last_pair_gap)
    soft, hard = (case for case in study.cases if case.problem.data == "iris")
    yield Heading("Why is the line sometimes wrong on separable data?")
    yield from _describe_early_stop(study, stopped)
    yield from _describe_last_pair(study, shifted)
    yield from _describe_small_C(study, soft, hard)
    certificates = {
        "stopped early": _get_certificate(get_solution(stopped, "idle passes")),
        "b from the last pair": _get_certificate(get_solution(shifted, "last pair")),
        "small C": _get_certificate(get_solution(soft, "second order")),
    }
    yield Heading("The residuals of the three pictures", 3)
    conditions = soft.problem.conditions
    rows = [
        [name, text, *(format_gap(each.kkt[name]) for each in certificates.values())]
        for name, text in conditions.items()
    ]
    rows.append(["gap", "primal = dual", *(format_gap(certificate.gap) for certificate in certificates.values())])
    yield Table("", ["name", "condition", *certificates], rows, 2)
    violation_sets = [set(_list_violated_conditions(certificate)) for certificate in certificates.values()]
    yield check_claim(
        "Complementarity is what fails. SMO keeps α in its box and Σ α y at 0, and w, ξ and μ are derived from α and "
        "b, so the other conditions hold at every step, however wrong the line is. Where stationary_w is not 0, the "
        "best model and the best multipliers, which svmqp reports, came from different passes.",
        all(violations <= {*_COMPLEMENTARITY, "stationary_w"} for violations in violation_sets),
        all(violations & _COMPLEMENTARITY for violations in violation_sets[:2]),
    )


def _describe_early_stop(study: Study, worst: Case) -> Iterator[Block]:
    cases = filter_cases(study.cases, "idle passes")
    wrong = get_solution(worst, "idle passes")
    short = [case for case in cases if _get_certificate(get_solution(case, "idle passes")).gap > 0.01]
    yield Heading("It stopped after passes with no change", 3)
    yield check_claim(
        "Simplified SMO picks j at random, and stops after a few passes in a row that change nothing. But such a "
        "pass shows only that the partners were unlucky. With three such passes as the rule, it left a gap of over "
        f"1% on {len(short)} of {len(cases)} separable sets, with the line tilted by a median of "
        f"{np.median(list(map(_compute_angle, cases))):.1f}° and at worst {_compute_angle(worst):.0f}°. "
        f"{_describe_violations(wrong)} The fix is to stop on the gap.",
        short,
        all(get_solution(case, "second order").status == Status.OPTIMAL for case in cases),
        _list_violated_conditions(_get_certificate(wrong)),
    )
    title = f"Stopped early: worst of {len(cases)} sets, C = {worst.problem.C:g}"
    reference = get_solution(worst, "second order")
    yield Gallery([_build_picture(study, "stopped-early", title, wrong, reference, "optimum")], BOUNDARY_CAPTION)


def _describe_last_pair(study: Study, worst: Case) -> Iterator[Block]:
    cases = filter_cases(study.cases, "last pair")
    wrong = get_solution(worst, "last pair")
    right = get_solution(worst, "largest")
    short = [case for case in cases if get_solution(case, "last pair").status != Status.OPTIMAL]
    alike = [case for case in cases if case.problem.C == worst.problem.C]
    (low, high) = _get_certificate(right).b_interval
    large_C = max(case.problem.C for case in cases)
    yield Heading("It took b from the last pair", 3)
    yield check_claim(
        "Textbooks set b after each step from the pair alone. That is right if one of the two ends strictly inside "
        "its box. If both end at a bound, the rule takes a midpoint, which knows nothing of the other rows. With C = "
        f"{large_C:g} it did no harm on any of {len(cases) - len(alike)} sets. With C = {worst.problem.C:g} it kept "
        f"the gap open on {len(short)} of {len(alike)}. In the worst, α is optimal and no support vector is free, but "
        f"b = {wrong.b:.3f} lies outside the optimal interval from {low:.3f} to {high:.3f}. "
        f"{_describe_violations(wrong)} The fix is to compute b from all the rows, once α is known.",
        short,
        set(short) <= set(alike),
        math.isclose(_get_certificate(wrong).dual, _get_certificate(right).dual, rel_tol=1e-6),
        len(wrong.free) == 0,
        not low <= (wrong.b or 0) <= high,
        _list_violated_conditions(_get_certificate(wrong)),
    )
    title = f"Last pair's b: worst of {len(alike)} sets, C = {worst.problem.C:g}"
    caption = "w is the optimum's, so the line is parallel to the right one."
    yield Gallery([_build_picture(study, "last-pair", title, wrong, right, "optimum")], caption)


def _describe_small_C(study: Study, soft_case: Case, hard_case: Case) -> Iterator[Block]:
    soft = get_solution(soft_case, "second order")
    hard = get_solution(hard_case, "second order")
    errors = np.count_nonzero(soft.slacks > 1)
    C = soft.problem.C
    yield Heading("It is right, and C is small", 3)
    yield check_claim(
        f"A line separates Iris setosa from the other irises by their sepals. Yet with C = {C:g} the SVM puts "
        f"{errors} of the {soft.problem.rows} rows on the wrong side, because slack is so cheap that a wide margin is "
        "worth the errors. No residual reveals it: the largest is "
        f"{format_gap(max(_get_certificate(soft).kkt.values()))}, and the answer is certified. The fix is a larger "
        "C, or the hard margin.",
        errors > 0,
        soft.status == hard.status == Status.OPTIMAL,
        not _list_violated_conditions(_get_certificate(soft)),
    )
    picture = _build_picture(study, "small-c", f"The optimum at C = {C:g}", soft, hard, "hard margin")
    yield Gallery([picture], "The solver is right; the problem is not the one that was meant.")


def _get_certificate(solution: Solution) -> Certificate:
    assert solution.certificate is not None
    return solution.certificate


def _list_violated_conditions(certificate: Certificate) -> list[str]:
    return [name for name, value in certificate.kkt.items() if value > _MIN_VIOLATION]


def _describe_violations(solution: Solution) -> str:
    certificate = _get_certificate(solution)
    named = [f"{name} at {format_gap(certificate.kkt[name])}" for name in _list_violated_conditions(certificate)]
    return f"The residuals that reveal it: {join_words(named or ['none'])}."


def _compute_angle(case: Case) -> float:
    """Return the angle in degrees between the line that stopped early and the optimal one."""
    early, best = (complex(*np.asarray(get_solution(case, name).w)) for name in ("idle passes", "second order"))
    return abs(float(np.angle(early / best, deg=True)))


def _get_last_pair_gap(case: Case) -> float:
    return _get_certificate(get_solution(case, "last pair")).gap


def _build_picture(study: Study, name: str, title: str, solution: Solution, reference: Solution, label: str) -> Picture:
    return Picture(
        name, title, partial(_draw_comparison, solution, study.palette.get_colour(solution.backend), reference, label)
    )


def _draw_comparison(solution: Solution, colour: str, reference: Solution, label: str, ax: Axes) -> None:
    plot_solution(solution, ax, colour=colour)
    draw_reference_boundary(ax, reference, label)
    add_legend(ax)
