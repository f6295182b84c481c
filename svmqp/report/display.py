"""Solutions, comparisons and multiclass fits as text tables, for a terminal, a notebook or a report."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from svmqp.certificate.result import INDEFINITE_NOTE, Certificate, describe_pair
from svmqp.models.model import Model
from svmqp.problems.problem import Problem
from svmqp.solving.compare import Comparison, Pair
from svmqp.solving.fit_result import FitResult
from svmqp.solving.messages import list_remarks
from svmqp.solving.solution import Solution, Status, compute_error_bounds
from svmqp.solving.training_set import TrainingSet
from svmqp.utils.formatting import format_certified_digits, format_vector
from svmqp.utils.tables import Table, TextBlock, format_as_text, format_scientific

_MAX_FEATURES_SHOWN = 10
_MAX_PAIRS_SHOWN = 15
_GREEK_LETTERS = {"rho": "ρ", "epsilon": "ε"}
_BOUNDARY_NAMES = {"classification": "the margin", "regression": "the tube's edge", "novelty": "the boundary"}

_GAP_REMARKS = {None: "", True: ", within the gaps", False: ", beyond the gaps"}


def build_solution_blocks(solution: Solution) -> list[TextBlock]:
    solutions = {solution.backend: solution}
    overview = _build_overview(solution.problem, solutions)
    return [*overview, *_describe_model(solution), *_describe_adjustments(solutions), solution.message]


def build_comparison_blocks(comparison: Comparison) -> list[TextBlock]:
    solutions = comparison.solutions
    blocks = _build_overview(comparison.problem, solutions)
    if comparison.pairs:
        blocks.append(build_pair_table(comparison.pairs))
    if certificates := _get_certificates(solutions):
        best_label = min(certificates, key=lambda label: certificates[label].gap)
        blocks += _describe_model(solutions[best_label])
    remarks = {label: _format_remarks(solution) for label, solution in solutions.items()}
    return [*blocks, *_describe_adjustments(solutions), *_group_by_text(remarks), comparison.verdict]


def build_pair_table(pairs: Sequence[Pair]) -> Table:
    header = ["pair", "agree", "‖w₁ − w₂‖", "allowed", "|b₁ − b₂|", "α\ndiffers", "predictions\ndiffer"]
    rows = [
        [
            f"{pair.first}, {pair.second}",
            "yes" if pair.agree else "no",
            *map(format_scientific, (pair.distance, pair.allowed, pair.b_difference, pair.alpha_difference)),
            f"{pair.differing_predictions:,}{_GAP_REMARKS[pair.differences_within_gaps]}",
        ]
        for pair in pairs
    ]
    return Table("Agreement: two solutions must be no further apart than their gaps allow", header, rows, 2)


def _get_certificates(solutions: Mapping[str, Solution]) -> dict[str, Certificate]:
    return {label: solution.certificate for label, solution in solutions.items() if solution.certificate is not None}


def _build_overview(problem: Problem, solutions: Mapping[str, Solution]) -> list[TextBlock]:
    certificates = _get_certificates(solutions)
    notes = _group_by_text({label: " ".join(certificate.notes) for label, certificate in certificates.items()})
    header = ["backend", "status", "primal", "dual", "gap", "support\nvectors", "solver\nseconds"]
    rows = [_format_result_row(label, solution) for label, solution in solutions.items()]
    blocks: list[TextBlock] = [f"Problem: {problem}", *notes, Table("", header, rows, 2)]
    if certificates:
        blocks.append(_build_kkt_table(problem, certificates))
    return blocks


def _format_result_row(label: str, solution: Solution) -> list[str]:
    name = solution.method if solution.method.startswith(label.lower()) else f"{label} ({solution.method})"
    seconds = "" if solution.solver_seconds is None else f"{solution.solver_seconds:.3f}"
    certificate = solution.certificate
    if certificate is None:
        return [name, str(solution.status), "", "", "", "", seconds]
    bounds = f"{certificate.primal:.9g}", f"{certificate.dual:.9g}", format_scientific(certificate.gap)
    return [name, str(solution.status), *bounds, f"{len(solution.support):,}", seconds]


def _build_kkt_table(problem: Problem, certificates: Mapping[str, Certificate]) -> Table:
    """Build a table with a column for each backend. An engine's name gets its own line, so that five columns fit."""
    rows = [
        [name, problem.kind.conditions[name], *(format_scientific(each.kkt[name]) for each in certificates.values())]
        for name in next(iter(certificates.values())).kkt
    ]
    header = ["name", "condition", *(label.replace(":", ":\n", 1) for label in certificates)]
    return Table("KKT residuals: how far each condition is from holding (0 is exact)", header, rows, 2)


def _describe_model(solution: Solution) -> list[str]:
    """Describe the optimum to the digits that this solution's gap proves, and count its support vectors."""
    certificate = solution.certificate
    if certificate is None or certificate.primal == math.inf:
        return []
    support = _describe_support(solution)
    values = ", ".join(_list_certified_values(solution, certificate)) if certificate.is_convex else ""
    if not values:
        return [support]
    if values.startswith("margin"):  # a symbol keeps its case
        values = f"M{values[1:]}"
    return [f"{values}. Only digits that the gap proves are shown.\n{support}"]


def _list_certified_values(solution: Solution, certificate: Certificate) -> list[str]:
    problem = solution.problem
    low, high = certificate.b_interval
    undivided_errors = compute_error_bounds(solution)
    undivided_b = solution.divisor * max(abs(low), abs(high))
    errors = undivided_errors.divide_by(solution.divisor, certificate.w_norm, undivided_b)
    norm = certificate.w_norm / solution.divisor
    values = []
    if problem.classes is not None and norm > 2 * errors.w:
        values.append(f"margin {format_certified_digits(1 / norm, errors.w / norm / (norm - errors.w))}")
    if problem.intercept and errors.intercept < math.inf:
        values.append(_format_intercept(solution.b, low, high, errors.intercept, float(abs(problem.y).max())))
    if solution.w is not None and problem.features <= _MAX_FEATURES_SHOWN and errors.w < math.inf:
        values.append(f"w = {format_vector(solution.w, errors.w)}")
    for name, value in solution.found.items():
        digits = format_certified_digits(value, undivided_errors.intercept, norm)
        values.append(f"{_GREEK_LETTERS.get(name, name)} = {digits}")
    return values


def _format_intercept(b: float | None, low: float, high: float, error: float, scale: float) -> str:
    """`error` applies to each end of the interval, so one that is wider than twice that is proved not to be a point."""
    if not high - low > 2 * error + 1e-9 * scale:
        return f"b = {format_certified_digits((low + high) / 2, error + (high - low) / 2, scale)}"
    interval = " to ".join(format_certified_digits(end, error, scale) for end in (low, high))
    return f"b = {format_certified_digits(b, error, scale)} (any b from {interval} is as good)"


def _describe_support(solution: Solution) -> str:
    problem = solution.problem
    support_count = len(solution.support)
    bounded_count = len(solution.bounded)
    text = f"Support vectors: {support_count:,} of {problem.rows:,} rows"
    if not bounded_count:
        return f"{text}."
    free = f"{support_count - bounded_count:,} free (on {_BOUNDARY_NAMES[problem.kind.task]})"
    bound = "C" if problem.kind.has_C else "its limit"
    return f"{text}, {free} and {bounded_count:,} bounded (α = {bound})."


def _describe_adjustments(solutions: Mapping[str, Solution]) -> list[str]:
    sentences = {
        label: f"svmqp {'; '.join(solution.adjustments)}."
        for label, solution in solutions.items()
        if solution.adjustments
    }
    return ["\n".join(f"For {line}" for line in _group_by_text(sentences))] if sentences else []


def _format_remarks(solution: Solution) -> str:
    """Return what the solution's message adds to its row of the table."""
    if solution.status != Status.OPTIMAL or solution.certificate is None:
        return solution.message
    return " ".join(list_remarks(solution.problem, solution.certificate, solution.methods))


def _group_by_text(text_by_label: Mapping[str, str]) -> list[str]:
    """Return one line for each distinct non-empty text, prefixed by the labels of all backends that have it."""
    labels_by_text: dict[str, list[str]] = {}
    for label, text in text_by_label.items():
        labels_by_text.setdefault(text, []).append(label)
    return [f"{', '.join(labels)}: {text}" for text, labels in labels_by_text.items() if text]


@dataclass(frozen=True, eq=False)
class SolutionSummary:
    """The output of `svmqp solve` for a single problem."""

    solution: Solution

    @property
    def model(self) -> Model | None:
        return None if self.solution.certificate is None else self.solution.model

    @property
    def is_successful(self) -> bool:
        """Whether the solution meets `tol`, or the problem is proved infeasible."""
        return self.solution.status.meets_tol or self.solution.status == Status.INFEASIBLE

    def to_text(self) -> str:
        return str(self.solution)

    def to_dict(self) -> dict[str, Any]:
        return Comparison(self.solution.problem, {self.solution.backend: self.solution}).to_dict()


@dataclass(frozen=True, eq=False)
class MulticlassSummary:
    """The output of `svmqp solve` for more than two classes, with the interface of `SolutionSummary`."""

    training_set: TrainingSet
    result: FitResult
    model: Model
    backend: str
    tol: float
    seconds: float

    @property
    def is_successful(self) -> bool:
        return bool((self.result.certificates.gaps <= self.tol).all())

    @property
    def verdict(self) -> str:
        gaps = self.result.certificates.gaps
        worst_index = self.result.certificates.worst_index
        worst = f"The widest gap is {format_scientific(gaps[worst_index])}, for {self._describe_pair(worst_index)}."
        if not self.is_successful:
            uncertified_count = np.count_nonzero(~(gaps <= self.tol))
            reason = self.result.messages[worst_index]
            return f"{uncertified_count:,} of {len(gaps):,} pairs are NOT certified. {worst} {reason}"
        if self.training_set.definiteness.is_indefinite:
            return f"All {len(gaps):,} pairs of classes are stationary to {self.tol:g}. {worst} {INDEFINITE_NOTE}"
        return f"All {len(gaps):,} pairs of classes are certified to {self.tol:g}. {worst}"

    def to_text(self) -> str:
        certificates = self.result.certificates
        title = "One problem for each pair of classes"
        indices = list(range(len(certificates.gaps)))
        if len(indices) > _MAX_PAIRS_SHOWN:
            title = f"The {_MAX_PAIRS_SHOWN} pairs with the widest gaps"
            indices = np.argsort(-certificates.gaps, kind="stable")[:_MAX_PAIRS_SHOWN].tolist()
        table = Table(title, ["pair", "primal", "dual", "gap", "support vectors"], list(map(self._format_row, indices)))
        heading = f"Model: {self.model}. {self.backend} took {self.seconds:.3g} s."
        return format_as_text([heading, table, " ".join([self.verdict, *certificates.assumptions])])

    def to_dict(self) -> dict[str, Any]:
        """Return the same layout as for two classes. The bounds are those of the pair with the widest gap."""
        model = self.model
        assert model.certificate is not None
        subproblem, _ = self.training_set.build_subproblem(0)
        dimensions = {"rows": len(self.training_set.y), "features": model.features, "classes": model.classes}
        solution = {
            "backend": self.backend,
            "status": str(self.result.statuses.get(self.result.certificates.worst_index, Status.OPTIMAL)),
            "tol": self.tol,
            "seconds": self.seconds,
            "support_vectors": model.coef.shape[1],
            **model.certificate.to_dict(),
        }
        return {
            "problem": subproblem.to_dict() | dimensions,
            "solutions": [solution],
            "pairs": [],
            "agree": self.is_successful,
            "verdict": self.verdict,
        }

    def _describe_pair(self, index: int) -> str:
        return describe_pair(tuple(self.training_set.pair_labels[index]))

    def _format_row(self, index: int) -> list[str]:
        certificate = self.result.certificates.members[index]
        support_count = np.count_nonzero(self.result.coef[self.training_set.subproblems.get_slice(index)])
        bounds = f"{certificate.primal:.10g}", f"{certificate.dual:.10g}", format_scientific(certificate.gap)
        return [self._describe_pair(index), *bounds, f"{support_count:,}"]
