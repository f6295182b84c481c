"""Where the primal, the dual and SMO each win."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from svmqp.experiment import Case
from svmqp.report.document import Block, Bullets, Gallery, Heading
from svmqp.report.formatting import TIE_RATIO, format_ratio, join_words
from svmqp.report.sections import (
    report_bounds,
    report_description,
    report_method,
    report_problems,
    report_speed,
    report_verdict,
)
from svmqp.report.sections.trends import SCALING_CAPTION, build_scaling_picture
from svmqp.report.study import Study, is_certified
from svmqp.utils.tables import Table

_SYMBOLS = {"rows": "n", "features": "d"}
_WHAT_IS_SOLVED = {
    ("rows", "linear", 1): (
        "More rows, linear kernel",
        "The primal has a variable for each feature and a slack for each row. With d < n the dual is posed with w as "
        "a variable too, so neither forms an n × n matrix.",
    ),
    ("rows", "linear", 1000): (
        "More rows, linear kernel, C = 1000",
        "The same data with a large C. The multipliers have much further to travel, and the kernel matrix has rank "
        "only d, which is hard on a method that moves a few at a time. The QPs' engine moves them all at once.",
    ),
    ("features", "linear", 1): (
        "More features, linear kernel",
        "The primal grows with d. Once d passes n, the dual is a problem in the n × n kernel matrix, and d enters only "
        "in making that matrix and in the certificate.",
    ),
    ("rows", "rbf", 1): (
        "More rows, RBF kernel",
        "The dual is dense, n × n. The primal must first factor that matrix to get explicit features, up to n of "
        "them. SMO computes only the kernel values that it needs.",
    ),
}


def report_growth(study: Study) -> Iterator[Block]:
    for (axis, kernel, C), (title, explanation) in _WHAT_IS_SOLVED.items():
        series = next(
            each for each in study.find_series(axis) if (each[0].problem.kernel, each[0].problem.C) == (kernel, C)
        )
        yield Heading(title)
        yield explanation
        yield Bullets(
            [
                f"Fastest: {_describe_fastest(series, axis, study.results.backends)}.",
                f"Of the two QPs: {_describe_fastest(series, axis, ['primal', 'dual'])}.",
            ]
        )
        yield Gallery([build_scaling_picture(study, series, axis)], SCALING_CAPTION)
        yield _build_slope_table(series, axis)


def _describe_fastest(series: Sequence[Case], axis: str, backends: Sequence[str]) -> str:
    def describe_winner(case: Case) -> str:
        runs = [run for run in case.runs if run.backend in backends and is_certified(run)]
        leaders = [
            run.backend for run in runs if run.solver_seconds < TIE_RATIO * min(each.solver_seconds for each in runs)
        ]
        return f"{join_words(leaders)} tied" if len(leaders) > 1 else join_words(leaders or ["none"])

    ranges = []
    for backend, cases in groupby(series, describe_winner):
        sizes = [f"{getattr(case.problem, axis):,}" for case in cases]
        ranges.append(f"{backend} at {_SYMBOLS[axis]} = {' to '.join(dict.fromkeys([sizes[0], sizes[-1]]))}")
    return "; ".join(ranges)


def _build_slope_table(series: Sequence[Case], axis: str) -> Table:
    """Over the three largest sizes that a backend certified, where fixed costs matter least."""
    letter = _SYMBOLS[axis]
    rows = []
    for runs in zip(*(case.runs for case in series), strict=True):
        certified = [(case, run) for case, run in zip(series, runs, strict=True) if is_certified(run)]
        (small, quick), (large, slow) = (
            (getattr(case.problem, axis), run.solver_seconds) for case, run in certified[-3::2]
        )
        power = math.log(slow / quick) / math.log(large / small)
        rows.append([runs[0].backend, f"{small:,} to {large:,}", format_ratio(slow / quick), f"{power:z.1f}"])
    header = ["backend", f"as {letter} goes from", "time grows", f"power of {letter}"]
    return Table("Growth over the last three sizes that each backend certified", header, rows)


SECTIONS = (
    report_description,
    report_problems,
    report_bounds,
    report_verdict,
    report_growth,
    report_speed,
    report_method,
)
