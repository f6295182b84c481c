"""What each engine claims at its defaults, against what is true."""

import math
import statistics
from collections.abc import Iterator, Sequence

from findings import check_claim, get_run
from svmqp.experiment import Case, Run
from svmqp.report.document import Block, Gallery, Heading
from svmqp.report.formatting import format_gap, format_ratio
from svmqp.report.sections import (
    report_bounds,
    report_description,
    report_kkt,
    report_method,
    report_problems,
    report_verdict,
)
from svmqp.report.sections.accuracy import CLAIMS_CAPTION, build_claims_picture
from svmqp.report.sections.speed import tabulate_problems
from svmqp.report.study import Study, is_certified
from svmqp.utils.tables import Table

_CONTROL = "PIQP tightened"


def report_engine_claims(study: Study) -> Iterator[Block]:
    groups = {
        title: [case for case in study.cases if case.problem.settings["standardize"] is is_standardized]
        for title, is_standardized in (("Standardized features", True), ("Features as they come", False))
    }
    yield Heading("Claimed against true")
    yield check_claim(
        f"“{_CONTROL}” is the control: as svmqp's dual backend does by default, it tightens the engine, and so closes "
        "the gap on every problem. No engine promises this gap at its defaults. The tables show how much its word "
        "leaves open.",
        all(is_certified(run) for run in study.runs_by_backend[_CONTROL]),
    )
    parts = {title: study.select_cases(cases) for title, cases in groups.items()}
    yield Gallery([build_claims_picture(part, title) for title, part in parts.items()], CLAIMS_CAPTION)
    header = ["engine", "said solved", "of those, certified", "their median gap", "their worst gap", "worst model"]
    for title, part in parts.items():
        rows = [[backend, *_summarize_claims(part.cases, backend)] for backend in part.runs_by_backend]
        yield Table(f"{title}: {len(part.cases)} problems", header, rows)
    yield (
        "A gap can be open because the model is poor, or only because the multipliers fail to prove it good. “Worst "
        "model” tells these apart: it is how far the objective of a model called solved lies above the optimum, as a "
        f"fraction of the optimum. {_describe_worst_claim(study)}"
    )


def report_each_problem(study: Study) -> Iterator[Block]:
    yield Heading("Problem by problem")
    yield from tabulate_problems(study, study.benchmarks[0])


def _summarize_claims(cases: Sequence[Case], backend: str) -> list[str]:
    claimed = {case: run for case in cases if (run := get_run(case, backend)).claims_optimal}
    gaps = [_get_gap(run) for run in claimed.values()]
    excesses = [_compute_excess(*pair) for pair in claimed.items()]
    measures = [statistics.median(gaps), max(gaps), max(excesses)] if claimed else [None] * 3
    return [str(len(claimed)), str(sum(map(is_certified, claimed.values()))), *map(format_gap, measures)]


def _describe_worst_claim(study: Study) -> str:
    claims = ((case, run) for case in study.cases for run in case.runs if run.claims_optimal)
    case, run = max(claims, key=lambda pair: _compute_excess(*pair))
    return (
        f"The worst of all is {run.backend}'s on {study.get_name(case)}: it said “{run.claim}” of a model whose "
        f"objective is {format_ratio(1 + _compute_excess(case, run))} the optimum."
    )


def _compute_excess(case: Case, run: Run) -> float:
    """Return an upper bound on the relative excess of a run's objective, from the control's dual bound."""
    control = get_run(case, _CONTROL).certificate
    assert control is not None
    return math.inf if run.certificate is None else run.certificate.primal / control.dual - 1


def _get_gap(run: Run) -> float:
    return math.inf if run.gap is None else run.gap


SECTIONS = (
    report_description,
    report_problems,
    report_bounds,
    report_verdict,
    report_engine_claims,
    report_kkt,
    report_each_problem,
    report_method,
)
