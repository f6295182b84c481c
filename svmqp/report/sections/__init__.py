"""The sections of a study's report. Each yields nothing if the study has no data for it."""

from collections.abc import Callable, Iterable

from svmqp.report.document import Block
from svmqp.report.sections.accuracy import report_agreement, report_bounds, report_claims, report_kkt, report_outcomes
from svmqp.report.sections.convergence import report_convergence, report_requested_figures
from svmqp.report.sections.method import report_method
from svmqp.report.sections.quality import report_scores, report_suboptimality
from svmqp.report.sections.speed import report_speed, report_work
from svmqp.report.sections.summary import report_description, report_problems, report_verdict
from svmqp.report.sections.trends import report_boundaries, report_path_in_C, report_scaling
from svmqp.report.study import Study

type Section = Callable[[Study], Iterable[Block]]

SECTIONS: tuple[Section, ...] = (
    report_description,
    report_problems,
    report_bounds,
    report_agreement,
    report_verdict,
    report_requested_figures,
    report_outcomes,
    report_convergence,
    report_speed,
    report_suboptimality,
    report_scores,
    report_claims,
    report_kkt,
    report_boundaries,
    report_path_in_C,
    report_scaling,
    report_work,
    report_method,
)
"""The default sections, in order."""
