"""What each study found, as sections of its report. Numbers are computed, and every other claim is checked."""

from collections.abc import Iterable

from svmqp.experiment import Case, Run
from svmqp.solving.solution import Solution


class UnsupportedClaimError(AssertionError):
    """The results no longer support a sentence of the report, so the report is not written."""


def check_claim(sentence: str, *conditions: object) -> str:
    if not all(conditions):
        raise UnsupportedClaimError(f"The results do not support this: {sentence}")
    return sentence


def get_run(case: Case, backend: str) -> Run:
    return next(run for run in case.runs if run.backend == backend)


def get_solution(case: Case, backend: str) -> Solution:
    """Only a problem in the plane keeps whole solutions."""
    assert case.comparison is not None
    return case.comparison.solutions[backend]


def filter_cases(cases: Iterable[Case], backend: str) -> list[Case]:
    return [case for case in cases if any(run.backend == backend for run in case.runs)]


def format_span(values: Iterable[float], template: str) -> str:
    """Format the minimum and the maximum, with a template such as "{:.0%}"."""
    values = list(values)
    return " to ".join(dict.fromkeys([template.format(min(values)), template.format(max(values))]))
