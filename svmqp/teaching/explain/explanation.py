"""The worked example as a whole, as text, JSON and files."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from svmqp.problems.problem import Problem, require_problem
from svmqp.report.document import Block, Gallery, Heading, Picture, list_pictures
from svmqp.report.figures import render_figure
from svmqp.report.plots import can_draw_solution, draw_solution
from svmqp.report.render.html import render_html
from svmqp.report.render.text import render_text, to_plain_text
from svmqp.solving.solution import Solution
from svmqp.teaching.arithmetic import Arithmetic
from svmqp.teaching.explain.answer import Answer, describe_witness
from svmqp.teaching.explain.derivation import Derivation
from svmqp.teaching.explain.duality import build_optimal_pair, build_trial_pair, describe_duality
from svmqp.teaching.explain.notation import MAX_WRITTEN_ROWS, Notation
from svmqp.teaching.explain.smo_section import SMOSection
from svmqp.teaching.explain.smo_trace import SMOTrace
from svmqp.teaching.optimum import Optimum, compute_optimum, solve_tightly
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import to_json_value

_MAX_CERTIFIED_GAP = 1e-6
_WRITTEN_ROWS_OF_LARGE_PROBLEM = 7
_MAX_STEPS_IF_INFEASIBLE = 8
_TEXT_WIDTH = 100


def explain(problem: Problem, *, feature_names: Sequence[str] | None = None) -> Explanation:
    """Work through a problem as a textbook would.

    The result shows the primal, the Lagrangian, the dual, the answer, weak duality and the steps of SMO. Print it, or
    leave it last in a notebook's cell.

    Parameters
    ----------
    problem : Problem
        A problem of any kind. With more than 30 rows, only some rows and steps are written out.
    feature_names : sequence of str, optional
        Labels for the axes of the figures. The default is the problem's own names.

    Returns
    -------
    Explanation
        The worked example.

    Examples
    --------
    >>> import svmqp
    >>> explanation = svmqp.explain(svmqp.Problem([[0], [2]], ["no", "yes"]))
    >>> explanation.to_dict()["w"]
    [1.0]
    >>> "w₁ = 2 α₂" in str(explanation)
    True
    """
    require_problem(problem)
    return Explanation(solve_tightly(problem), feature_names)


class Explanation:
    """A worked example, as `explain` returns it. Every digit that it shows is correct.

    Parameters
    ----------
    solution : Solution
        An accurate solution, from which the exact optimum is derived.
    feature_names : sequence of str, optional
        Labels for the axes of the figures.

    Attributes
    ----------
    problem : Problem
        The problem that is explained.

    Examples
    --------
    >>> import svmqp
    >>> svmqp.explain(svmqp.Problem([[0], [2]], ["no", "yes"])).is_proved
    True
    """

    def __init__(self, solution: Solution, feature_names: Sequence[str] | None = None) -> None:
        problem = solution.problem
        optimum = compute_optimum(solution)
        if optimum is None and solution.witness is None:
            raise InputError(f"There is no answer to explain. {solution.message}")
        self.problem = problem
        self._solution = solution
        self._feature_names = feature_names
        self._optimum = optimum
        self._notation = Notation(problem, optimum)
        if optimum is None:
            self._arithmetic = Arithmetic(problem, in_fractions=max(problem.X.shape) <= MAX_WRITTEN_ROWS)
            trace = SMOTrace(problem, _MAX_STEPS_IF_INFEASIBLE)
        else:
            self._arithmetic = optimum.arithmetic
            trace = SMOTrace(problem)
        self._smo_section = SMOSection(trace, self._notation, has_optimum=optimum is not None)

    @property
    def is_proved(self) -> bool:
        """Whether the answer is exact, certified to a gap of 1e-6, or proved not to exist."""
        certificate = self._solution.certificate
        if self._optimum is None or certificate is None:
            return True
        return self._arithmetic.in_fractions or certificate.gap <= _MAX_CERTIFIED_GAP

    def to_dict(self) -> dict[str, Any]:
        """Return every row and every step as JSON values.

        Returns
        -------
        dict
            Rows count from 1. A missing or infinite value is None.
        """
        problem = self.problem
        optimum = self._optimum
        values: dict[str, Any] = {
            "problem": problem.to_dict(),
            "status": "infeasible",
            "w": None,
            "b": None,
            "rows": [],
        }
        if optimum is None:
            details = {"message": self._solution.message, "witness": self._solution.witness}
        else:
            details = self._build_optimum_record(optimum)
        K = self._arithmetic.gram.block() if problem.rows <= MAX_WRITTEN_ROWS else None
        return dict(to_json_value(values | details | {"kernel_matrix": K, "steps": self._smo_section.to_records()}))

    def write_report(self, folder: str | os.PathLike[str], name: str = "") -> Path:
        """Write report.html, report.md and example.tex, with figures/ and tables/.

        Parameters
        ----------
        folder : str or path-like
            The output directory. A file there that svmqp did not write is never replaced.
        name : str, optional
            The name of the data, for the title.

        Returns
        -------
        Path
            The path of report.html.
        """
        from svmqp.report.writing import write_document  # slow to import, and printing does not need it

        title = f"A worked example: {name}" if name else "A worked example"
        return write_document(title, self._blocks, folder, latex_name="example.tex")

    def __str__(self) -> str:
        return render_text(self._blocks, _TEXT_WIDTH)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return render_html(self._blocks, {each: render_figure(each).svg for each in list_pictures(self._blocks)})

    def _build_optimum_record(self, optimum: Optimum) -> dict[str, Any]:
        answer = Answer(optimum, self._notation)
        solution = self._build_solution(optimum)
        best = build_optimal_pair(optimum)
        trial = build_trial_pair(optimum)
        return {
            "status": "optimal" if self.is_proved else "inaccurate",
            "is_exact": optimum.arithmetic.is_exact,
            "w": solution.w,
            "b": solution.b,
            **optimum.reading.found,
            "margin": None if self.problem.classes is None else answer.margin,
            "b_interval": [float(end / optimum.divisor) for end in optimum.b_interval],
            "rows_whose_alpha_varies": optimum.optimal_set.varying_rows + 1,
            "primal": float(best.primal),
            "dual": float(best.dual),
            "trial": {"primal": float(trial.primal), "dual": float(trial.dual)},
            "rows": [
                {
                    "row": index + 1,
                    "alpha": float(abs(row.beta)),
                    "beta": float(row.beta),
                    "f": float(row.f),
                    "slack": float(row.slack),
                    "case": to_plain_text(row.kkt_case),
                }
                for index, row in enumerate(answer.rows)
            ],
        }

    @cached_property
    def _blocks(self) -> list[Block]:
        optimum = self._optimum
        notation = self._notation
        written_rows: np.ndarray
        if optimum is None:
            row_count = self.problem.rows if self.problem.rows <= MAX_WRITTEN_ROWS else _WRITTEN_ROWS_OF_LARGE_PROBLEM
            written_rows = np.sort(np.argsort(-np.asarray(self._solution.witness), kind="stable")[:row_count])
            result = [*describe_witness(self._solution, notation), *self._build_gallery(self._solution)]
            optimal_value = None
        else:
            answer = Answer(optimum, notation)
            written_rows = answer.select_rows(_WRITTEN_ROWS_OF_LARGE_PROBLEM)
            result = [
                *answer.describe_optimum(),
                *self._build_gallery(self._build_solution(optimum)),
                *answer.describe_recovery(),
                *describe_duality(optimum, notation, written_rows),
            ]
            optimal_value = float(build_optimal_pair(optimum).dual)
        warnings = [] if self.is_proved else [f"The answer below is not certified. {self._solution.message}"]
        return [
            Heading("The problem"),
            *warnings,
            *Derivation(self._arithmetic, notation, written_rows).build_blocks(),
            *result,
            *self._smo_section.build_blocks(),
            *self._smo_section.build_galleries(optimal_value, self._feature_names),
        ]

    def _build_gallery(self, solution: Solution) -> Iterator[Gallery]:
        if can_draw_solution(solution):
            # The table above the figure has each α, in the notation of the page.
            draw = partial(draw_solution, solution=solution, feature_names=self._feature_names, labels_alpha=False)
            yield Gallery([Picture("answer", "The optimum" if solution.witness is None else "The witness", draw)], "")

    def _build_solution(self, optimum: Optimum) -> Solution:
        """Return the optimum that the text gives, which differs from the solver's where α or b is not unique."""
        beta = optimum.coef.astype(float)
        divisor = optimum.divisor
        return replace(
            self._solution,
            beta=beta,
            w=None if optimum.w is None else (optimum.w / divisor).astype(float),
            coef=beta / float(divisor),
            b=float(optimum.b / divisor),
            found=optimum.reading.found,
            divisor=float(divisor),
        )
