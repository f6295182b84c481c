"""The result of `svmqp tune`: as text, as JSON, and as a report."""

import math
import os
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np

from svmqp.model_selection.grid import CVResults
from svmqp.models.model import Model
from svmqp.report.document import Block, Fold, Heading
from svmqp.report.formatting import MISSING_CELL, join_words
from svmqp.report.predictions import PredictionReport
from svmqp.utils.formatting import format_as_csv, to_json_value
from svmqp.utils.tables import Table, TextBlock, format_scientific

_TERMINAL_TABLE_ROWS = 5
_REPORT_TABLE_ROWS = 10
_COLLAPSED_TABLE_ROWS = 200


class StopReason(StrEnum):
    """Why a search ended before its grid was done. The values are those of the JSON key `stopped_by`."""

    INTERRUPT = "Ctrl-C"
    TIME_LIMIT = "The time limit"


@dataclass(frozen=True, eq=False)
class TuningResult:
    """The scores of a search, its final model, and that model's score on any test set."""

    cv_results: CVResults
    metric_name: str
    tol: float
    method: str
    """Sentences that state what was searched, and how."""
    stopped_by: StopReason | None = None
    skipped_count: int = 0
    """The number of default settings that screening removed from the grid."""
    model: Model | None = None
    """The best candidate, trained on all the rows that were tuned on."""
    test_score: float | None = None
    test: PredictionReport | None = None

    @property
    def meets_tol(self) -> bool:
        """Whether there is a best candidate, and every fit has a gap of at most `tol`."""
        model_meets_tol = self._model_gap is None or self._model_gap <= self.tol
        return bool(self.cv_results.best_indices) and not self._uncertified_count and model_meets_tol

    def build_text_blocks(self) -> list[TextBlock]:
        """Return what the command prints."""
        tables = [self._build_table(_TERMINAL_TABLE_ROWS)] if self.cv_results.best_indices else []
        return [*self._summarize_search(), *tables, *self._describe_test()]

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object of the command."""
        results = self.cv_results
        records = self._build_records()
        best_indices = results.best_indices
        return {
            "best": records[best_indices[0]] if best_indices else None,
            "metric": self.metric_name,
            "folds": results.scores.shape[1],
            "folds_compared": len(results.compared_folds),
            "tied": len(best_indices),
            "edges": results.points[best_indices[0]].find_edges() if best_indices else {},
            "stopped_by": self.stopped_by and self.stopped_by.value,
            "skipped": self.skipped_count,
            "certified": self.meets_tol and not results.nonconvex_count,
            "gap": self._model_gap,
            "test": self.test and {"score": self.test_score, **self.test.values},
            "grid": records,
        }

    def write_report(self, data_name: str, data_summary: str, directory: str | os.PathLike[str]) -> Path:
        """Write the report, with every candidate in results.csv, and return the path of its HTML page."""
        from svmqp.report.heat_map import build_score_galleries
        from svmqp.report.writing import write_document  # these two load matplotlib

        blocks: list[Block] = [*self._summarize_search()]
        if self.cv_results.best_indices:
            galleries = build_score_galleries(self.cv_results, self.metric_name)
            blocks += [Heading("The grid"), *galleries, self._build_table(_REPORT_TABLE_ROWS)]
            if len(self.cv_results.ranking) > _REPORT_TABLE_ROWS:
                blocks.append(Fold("More settings", [self._build_table(_COLLAPSED_TABLE_ROWS, "more-settings")]))
        if self.test:
            blocks += [Heading("The test set"), *self._describe_test()]
        blocks += [Heading("Method"), data_summary, self.method]
        records = to_json_value(self._build_records())
        for record in records:
            record |= {f"fold_{number}": score for number, score in enumerate(record.pop("scores"), 1)}
        return write_document(
            f"Tuning on {data_name}", blocks, directory, extra={"results.csv": format_as_csv(records)}
        )

    @property
    def _model_gap(self) -> float | None:
        return None if self.model is None or self.model.certificate is None else self.model.certificate.gap

    @property
    def _uncertified_count(self) -> int:
        return int(np.count_nonzero(self.cv_results.gaps > self.tol))

    def _build_records(self) -> list[dict[str, Any]]:
        """Return a record for each candidate. All have the same keys, even if their kernels differ."""
        results = self.cv_results
        defaults = dict.fromkeys(["C", "gamma", *(name for grid in results.grids for name in grid.axes)])
        max_gaps = results.max_gaps
        return [
            {
                **defaults,
                **point.parameters,
                "kernel": point.grid.kernel.name,
                "score": results.means[index],
                "std": results.standard_deviations[index],
                "scores": results.scores[index],
                "max_gap": max_gaps[index],
                "error": results.errors.get(index),
            }
            for index, point in enumerate(results.points)
        ]

    def _summarize_search(self) -> list[str]:
        results = self.cv_results
        paragraphs = [self._describe_stop()] if self.stopped_by else []
        if results.best_indices:
            paragraphs += [self._describe_best(), *self._describe_edges(), self._describe_certificates()]
        else:
            paragraphs.append("No setting has a score.")
        if self.skipped_count:
            paragraphs.append(
                f"{self.skipped_count:,} default settings were skipped, because their nu leaves a margin that is too "
                "small to certify. To search them anyway, give --nu."
            )
        if results.errors:
            index, reason = next(iter(results.errors.items()))
            paragraphs.append(
                f"{len(results.errors):,} of the {len(results.points):,} settings failed, and were left out. "
                f"The first is {describe_candidate(results, index)}: {reason}"
            )
        return paragraphs

    def _describe_stop(self) -> str:
        is_done = self.cv_results.is_done
        compared_count = len(self.cv_results.compared_folds)
        text = f"{self.stopped_by} stopped the search after {int(is_done.sum()):,} of {is_done.size:,} fits."
        if 0 < compared_count < is_done.shape[1]:
            text += f" No setting had all {is_done.shape[1]} folds, so the scores are means of {compared_count}."
        return text

    def _describe_best(self) -> str:
        results = self.cv_results
        best_indices = results.best_indices
        best = best_indices[0]
        subject = "The best setting so far" if self.stopped_by else "The best setting"
        text = (
            f"{subject} is {describe_candidate(results, best)}. Its cross-validated {self.metric_name} is "
            f"{_format_score(results.means[best])}, with a standard deviation of "
            f"{results.standard_deviations[best]:.2g} between folds."
        )
        if len(best_indices) > 1:
            text += f" It is the simplest of {len(best_indices):,} settings with this score."
        return text

    def _describe_edges(self) -> list[str]:
        edges = self.cv_results.points[self.cv_results.best_indices[0]].find_edges()
        if not edges:
            return []
        ends = join_words(f"the {end} {name}" for name, end in edges.items())
        return [f"It lies on the edge of the grid, at {ends}. A wider range of {join_words(edges)} may score better."]

    def _describe_certificates(self) -> str:
        results = self.cv_results
        fit_count = int(np.count_nonzero(~np.isnan(results.gaps)))
        if self._uncertified_count:
            text = f"{self._uncertified_count:,} of {fit_count:,} fits are NOT certified to {self.tol:g}"
        elif results.nonconvex_count:
            text = f"All {fit_count:,} fits converged"
        else:
            text = f"All {fit_count:,} fits are certified"
        text += f": the largest gap is {format_scientific(np.nanmax(results.gaps))}."
        if results.nonconvex_count:
            text += (
                f" The kernel is indefinite in {results.nonconvex_count:,} of them, "
                "which are stationary points and not proved optimal."
            )
        if self.model is None or (certificate := self.model.certificate) is None:
            return text
        status = "certified" if certificate.is_convex else "stationary"
        if not certificate.gap <= self.tol:
            status = f"NOT {status}"
        return (
            f"{text} The final model has {self.model.coef.shape[1]:,} support vectors, and is {status} with a gap of "
            f"{format_scientific(certificate.gap)}."
        )

    def _build_table(self, max_rows: int, name: str = "settings") -> Table:
        results = self.cv_results
        ranking = results.ranking
        columns = list(dict.fromkeys(each for grid in results.grids for each in grid.varying_parameters))
        if len(results.grids) > 1:
            columns.insert(0, "kernel")
        columns = columns or list(results.grids[0].axes)
        records = self._build_records()
        rows = [
            [
                *(_format_value(record[column]) for column in columns),
                _format_score(record["score"]),
                f"{record['std']:.2g}",
                format_scientific(record["max_gap"]),
            ]
            for record in (records[index] for index in ranking[:max_rows])
        ]
        title = (
            f"The best {max_rows} of {len(ranking):,} settings"
            if len(ranking) > max_rows
            else "The settings, best first"
        )
        return Table(title, [*columns, self.metric_name, "std", "max gap"], rows, 0, name=name)

    def _describe_test(self) -> list[TextBlock]:
        if self.test is None or self.test_score is None:
            return []
        summary, *tables = self.test.blocks
        text = f"The held-out rows took no part in the search or in training. {summary}"
        if self.metric_name not in ("accuracy", "r2"):  # the summary states those
            text += f" Their {self.metric_name} is {_format_score(self.test_score)}."
        return [text, *tables]


def describe_candidate(results: CVResults, index: int) -> str:
    """Return the candidate's parameters as a phrase. The kernel is among them if the search has several."""
    point = results.points[index]
    parameters = {"kernel": point.grid.kernel.name} if len(results.grids) > 1 else {}
    parameters |= point.parameters
    return (
        join_words(f"{name} = {_format_value(value)}" for name, value in parameters.items())
        if parameters
        else "the only one"
    )


def _format_value(value: Any) -> str:
    if value is None:
        return MISSING_CELL
    return f"{value:g}" if isinstance(value, float) else str(value)


def _format_score(score: float) -> str:
    if math.isnan(score):
        return MISSING_CELL
    return f"{score:.4f}" if 0.01 <= abs(score) < 100 else f"{score:.5g}"
