"""The results of an audit: the certificate that `audit` returns, and the report of `svmqp verify`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from svmqp.auditing.training_data import extract_model
from svmqp.certificate.intercepts import find_intercepts_with_mean
from svmqp.certificate.result import Certificate, LabelPair, MulticlassCertificate, get_certificate_fields
from svmqp.models.decision_bounds import DecisionBounds, LabelSummary
from svmqp.models.model import Model
from svmqp.problems.problem import Problem
from svmqp.problems.standard_form import compute_loss_slopes
from svmqp.utils.arrays import Floats, Mask
from svmqp.utils.tables import Table, TextBlock, format_as_text, format_scientific

_SIGNIFICANT_DIFFERENCE = 1e-4
"""A relative difference that neither rounding nor a scaled model explains."""
_COLUMN_HEADINGS = {
    "classification": {"label": "label", "classes": "against", "alpha": "α", "cost": "C", "margin": "y f(x)"},
    "regression": {"label": "target", "alpha": "β", "cost": "C", "margin": "y − f(x)"},
    "novelty": {"alpha": "α", "cost": "weight", "margin": "f(x)"},
}
"""For each task, the fields of a `Violation` that it has."""
_REGRESSION_JSON_KEYS = {"label": "target", "alpha": "beta", "margin": "residual"}


@dataclass(frozen=True, kw_only=True)
class AuditCertificate(Certificate):
    """The certificate of an audited model, which also bounds the optimum's predictions on new rows."""

    certified_model: Model = field(repr=False, compare=False)
    source: Any = field(repr=False, compare=False)
    """The model as it was given, which preprocesses new rows."""

    def compute_decision_bounds(self, X: Any, diagonal: Any = None) -> tuple[Floats, Floats]:
        """Bound the exact optimum's decision values on the rows X, in the audited model's own layout."""
        bounds = self._create_bounds(X, diagonal)
        if isinstance(self.source, Model):
            return bounds.bound_scores()
        from svmqp.io.sklearn import has_pairwise_scores  # imports scikit-learn

        return bounds.bound_scores(has_pairwise_scores(self.source))

    def find_certified_labels(self, X: Any, diagonal: Any = None) -> Mask:
        """Return whether the audited model's label for each row of X is proved to be the exact optimum's."""
        return self._create_bounds(X, diagonal).find_certified_labels()

    def _create_bounds(self, X: Any, diagonal: Any) -> DecisionBounds:
        model = self.certified_model
        _, X = extract_model(model if model.kernel.is_precomputed else self.source, X)
        return DecisionBounds(model, X, diagonal)


@dataclass(frozen=True, kw_only=True)
class MulticlassAuditCertificate(AuditCertificate, MulticlassCertificate):
    """The certificate of an audited model that has more than two classes."""


def build_audit_certificate(model: Model, source: Any) -> AuditCertificate:
    """Return the certificate of `model`, extended to bound predictions."""
    certificate = model.certificate
    assert certificate is not None
    values = get_certificate_fields(certificate)
    values.update(certified_model=model, source=source)
    if isinstance(certificate, MulticlassCertificate):
        return MulticlassAuditCertificate(**values, worst_pair=certificate.worst_pair, pairs=certificate.pairs)
    return AuditCertificate(**values)


class Violation(NamedTuple):
    """How far one row of one subproblem is from meeting the KKT conditions."""

    size: float
    """The row's part of primal − dual."""
    row: int
    label: Any
    """Its class, or its target."""
    classes: LabelPair | None
    alpha: float
    """β in a regression."""
    cost: float
    margin: float
    """y f, which is f for one class. In a regression it is the residual y − f."""


def compute_gap_by_row(problem: Problem, beta: Floats, f: Floats) -> Floats:
    """Return loss(r) − (β r − ½ d β²), summed over each row's variables. For a feasible β these add up to the gap.

    For the hinge loss and m = y f, that is α (m − 1 + ξ) + (C − α) ξ. A term is negative only where β is beyond its
    bound, and then its absolute value counts.
    """
    form = problem.form
    shifts = find_intercepts_with_mean(form, f, np.zeros(len(f)), 0.0)  # f includes b, but not ρ or a tube's width
    r = form.targets - form.repeat_by_variable(f) - shifts[form.groups]
    if problem.is_hard:  # a margin below 1 is repaired by scaling w, which costs Σ α per unit
        surplus = -form.signs * r
        return np.abs(beta) * np.maximum(surplus, 0) + np.abs(beta).sum() * np.maximum(-surplus, 0)
    variables = form.split_coef(beta)
    slopes = compute_loss_slopes(form, r)
    return form.sum_by_row(np.abs((slopes - variables) * (r - form.ridge * (slopes + variables) / 2)))


@dataclass(frozen=True)
class AuditResult:
    """What `svmqp verify` reports about a model."""

    model: Model
    certificate: Certificate
    worst_rows: list[Violation]
    tol: float
    conditions: Mapping[str, str]
    """The formula of each KKT condition."""
    inferred: Mapping[str, float]
    """The parameters that were inferred from the multipliers, because neither the file nor the user gave them."""
    labels: LabelSummary | None
    """Which of the training rows' labels are certified. None for a regression."""

    @property
    def is_certified(self) -> bool:
        return self.certificate.gap <= self.tol

    @property
    def message(self) -> str:
        gap = self.certificate.gap
        if self.is_certified:
            return f"Certified: the gap is {gap:.1e}."
        return f"Not certified: the gap is {gap:.1e}, and tol is {self.tol:.1e}. {self._describe_likely_cause()}"

    def to_dict(self) -> dict[str, Any]:
        """Convert the report to plain values. Rows count from 1, as they do in the text."""
        keys = _REGRESSION_JSON_KEYS if self.model.task == "regression" else {}
        rows = [
            {"size": violation.size, "row": violation.row + 1}
            | {keys.get(name, name): getattr(violation, name) for name in _COLUMN_HEADINGS[self.model.task]}
            for violation in self.worst_rows
        ]
        return {
            "certified": self.is_certified,
            "tol": self.tol,
            "message": self.message,
            "kind": self.model.kind,
            "inferred": self.inferred,
            **self.certificate.to_dict(),
            **({} if self.labels is None else self.labels.to_dict()),
            "worst_rows": rows,
        }

    def __str__(self) -> str:
        residuals = [
            [name, self.conditions[name], format_scientific(value)] for name, value in self.certificate.kkt.items()
        ]
        blocks: list[TextBlock] = [f"Model: {self.model}", str(self.certificate)]
        blocks.append(Table("KKT residuals (0 is exact)", ["name", "condition", "residual"], residuals, 2))
        if self.worst_rows:
            blocks.append(self._build_violation_table())
        if self.labels is not None:
            blocks.append(str(self.labels))
        return format_as_text([*blocks, self.message])

    def _build_violation_table(self) -> Table:
        headings = _COLUMN_HEADINGS[self.model.task]
        rows = [
            [str(each.row + 1), *(_format_cell(each, name) for name in headings), format_scientific(each.size)]
            for each in self.worst_rows
        ]
        header = ["row", *headings.values(), "part of\nprimal − dual"]
        text_column_count = 3 if "classes" in headings else 1
        return Table("The rows that violate the most, counting from 1", header, rows, text_column_count)

    def _describe_likely_cause(self) -> str:
        model = self.model
        if model.certificate is not None:
            saved_gap = model.certificate.gap
            if self.certificate.gap > saved_gap + _SIGNIFICANT_DIFFERENCE:
                return f"The gap was {saved_gap:.1e} when it was saved, so the model was not trained on this very data."
            return "Solve it again with a smaller tol, or with more time."
        if model.C is not None and model.row_weights is None and model.kind in ("svc", "svr", "nu-svr"):
            weights = 1 if model.class_weights is None else model.class_weights[model.support_codes[model.coef.indices]]
            max_multiplier = (np.abs(model.coef.data) / weights).max(initial=0)
            if max_multiplier > model.C * (1 + _SIGNIFICANT_DIFFERENCE):
                return (
                    f"A multiplier is {max_multiplier:.6g}, so the model was trained with a larger C, or with weights."
                )
        names = " or ".join(model.parameters if model.C is None else ["C", *model.parameters])
        return f"The solver stopped early, or the model was trained with another {names} or without some of these rows."


def _format_cell(violation: Violation, name: str) -> str:
    value = getattr(violation, name)
    if name == "classes":
        other_class = value[0] if violation.label == value[1] else value[1]
        return "the rest" if other_class is None else str(other_class)
    return f"{value:.6g}" if isinstance(value, float) else str(value)
