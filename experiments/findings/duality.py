"""The bounds meet, whichever backend finds them."""

from collections.abc import Iterator

from findings import check_claim
from svmqp.experiment import Case
from svmqp.problems.kinds import KINDS
from svmqp.report.document import Block, Gallery, Heading
from svmqp.report.formatting import MISSING_CELL, format_gap, join_words
from svmqp.report.sections import (
    report_agreement,
    report_description,
    report_kkt,
    report_method,
    report_problems,
    report_verdict,
)
from svmqp.report.sections.convergence import BOUNDS_CAPTION, build_bounds_picture, build_chart_picture, describe_curves
from svmqp.report.sections.trends import build_boundary_gallery
from svmqp.report.study import Study
from svmqp.solving.solution import Status
from svmqp.utils.tables import Table


def report_worst_bounds(study: Study) -> Iterator[Block]:
    infeasible = [study.get_name(case) for case in study.cases if case.runs[0].status == Status.INFEASIBLE]
    yield Heading("The bounds meet")
    yield check_claim(
        "Each row takes the worst of all the backends: the lowest dual bound, the highest primal bound and the "
        "largest gap. So every backend's own interval lies inside the one shown, and so does the optimum.",
        study.results.agree,
    )
    header = ["problem", "dual bound", "primal bound", "gap", "support vectors"]
    yield Table("", header, [[study.get_name(case), *_format_worst_bounds(case)] for case in study.cases])
    yield check_claim(
        f"One problem has no optimum to meet at: {join_words(infeasible)}. No line separates its classes, so the "
        "primal is infeasible and the dual is unbounded. The proof is a witness, drawn below, from a search that "
        "runs before any backend.",
        len(infeasible) == 1,
    )
    negative = dict.fromkeys(
        case.problem.kind for case in study.cases if study.results.lower_bound(case) < 0 < len(case.pairs)
    )
    yield check_claim(
        f"The table covers all {len(KINDS)} kinds. Each poses the same standard form, so the same solvers and the same "
        f"certificate serve them all. The optimum is negative for {join_words(negative)}.",
        {case.problem.kind for case in study.cases} == KINDS.keys(),
    )
    shown = [case for case in study.cases if (case.problem.data, case.problem.kind) == ("wdbc", "svc")]
    pictures = [
        picture
        for case in shown
        for picture in (
            build_bounds_picture(study, case),
            build_chart_picture(study, case, study.build_chart(case, "seconds", "gap")),
        )
    ]
    yield Gallery(pictures, f"{BOUNDS_CAPTION} {describe_curves(shown)}")


def report_planar_problems(study: Study) -> Iterator[Block]:
    planar = [(case, "smo") for case in study.cases if case.comparison]
    yield Heading("In the plane")
    yield build_boundary_gallery(study, [each for each in planar if each[0].problem.kind == "svc"])
    yield Heading("The other kinds", 3)
    yield build_boundary_gallery(study, [each for each in planar if each[0].problem.kind != "svc"])


def _format_worst_bounds(case: Case) -> list[str]:
    certificates = [run.certificate for run in case.runs if run.certificate]
    if not certificates:
        return [MISSING_CELL, "infeasible", MISSING_CELL, MISSING_CELL]
    support = sorted({run.support_vectors or 0 for run in case.runs})
    return [
        f"{min(certificate.dual for certificate in certificates):.9g}",
        f"{max(certificate.primal for certificate in certificates):.9g}",
        format_gap(max(certificate.gap for certificate in certificates)),
        " to ".join(dict.fromkeys(map(str, [support[0], support[-1]]))),
    ]


SECTIONS = (
    report_description,
    report_problems,
    report_verdict,
    report_worst_bounds,
    report_planar_problems,
    report_kkt,
    report_agreement,
    report_method,
)
