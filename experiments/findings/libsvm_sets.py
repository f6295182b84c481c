"""svmqp's certified answer beside the faster peer's uncertified one."""

from collections.abc import Iterator

from findings import check_claim, get_run
from svmqp.report.document import Block, Heading
from svmqp.report.formatting import format_ratio
from svmqp.report.sections import (
    report_bounds,
    report_claims,
    report_description,
    report_method,
    report_problems,
    report_speed,
    report_verdict,
)
from svmqp.report.study import Study, compute_geometric_mean
from svmqp.solving.solution import Status

_PEERS = ("intelex", "LIBSVM")


def report_speedup(study: Study) -> Iterator[Block]:
    ours = [get_run(case, "svmqp") for case in study.cases]
    ratios = {
        case.problem.name: min(get_run(case, peer).solver_seconds for peer in _PEERS) / run.solver_seconds
        for case, run in zip(study.cases, ours, strict=True)
    }
    least = min(ratios, key=ratios.__getitem__)
    most = max(ratios, key=ratios.__getitem__)
    total_ratios = [
        min(get_run(case, peer).solver_seconds for peer in _PEERS) / run.seconds
        for case, run in zip(study.cases, ours, strict=True)
    ]
    yield Heading("Against the faster peer")
    yield check_claim(
        f"svmqp certified all {len(ours)} problems. On each, take whichever peer stopped sooner: its solver time is "
        f"{format_ratio(compute_geometric_mean(list(ratios.values())))} svmqp's in geometric mean, from "
        f"{format_ratio(ratios[least])} on {least} to {format_ratio(ratios[most])} on {most}. If svmqp's "
        "certification is charged to it, and the peers' is not, the geometric mean is "
        f"{format_ratio(compute_geometric_mean(total_ratios))}.",
        *(run.status == Status.OPTIMAL for run in ours),
    )


SECTIONS = (
    report_description,
    report_problems,
    report_bounds,
    report_verdict,
    report_speedup,
    report_speed,
    report_claims,
    report_method,
)
