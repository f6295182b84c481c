"""`audit`: the certificate of a trained model on its training data."""

import heapq
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from svmqp.auditing.result import AuditCertificate, AuditResult, Violation, build_audit_certificate, compute_gap_by_row
from svmqp.auditing.training_data import (
    build_mismatch_error,
    build_training_rows,
    extract_model,
    infer_parameters,
    match_support_vectors,
    with_class_weights,
)
from svmqp.certificate.api import certify, infer_divisor
from svmqp.certificate.result import Certificate, CertificateSet, combine_certificates, describe_pair
from svmqp.io import load_model
from svmqp.models.decision_bounds import DecisionBounds, LabelSummary
from svmqp.models.model import Model
from svmqp.problems.kinds import KINDS, as_kind
from svmqp.problems.problem import Problem
from svmqp.solving.solution import Solution
from svmqp.solving.training_set import TrainingSet
from svmqp.utils.arrays import Floats, Indices, Matrix, to_dense
from svmqp.utils.errors import InputError


def audit(
    model: Any,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    C: float | None = None,
    nu: float | None = None,
    epsilon: float | None = None,
    class_weight: Mapping[Any, float] | None = None,
    kind: Any = None,
) -> AuditCertificate:
    """Compute the duality gap and the KKT residuals of a trained model. Nothing is solved or improved.

    Parameters
    ----------
    model : estimator, Solution, Model or path
        A fitted SVM of scikit-learn, intelex or svmqp; a pipeline or a search that ends in one; or a model file.
    X : array-like, sparse matrix or data frame
        The training rows, as the model takes them.
    y : array-like, optional
        Their labels or targets. A one-class model needs none.
    sample_weight : array-like, optional
        The weights with which the model was fitted. svmqp's models store theirs, except for a saved or pickled
        `LinearSVC` or `LinearSVR`.
    C, nu, epsilon : float, optional
        The values of svm-train's -c, -n and -p, which its files omit. A value that is not given is inferred from the
        multipliers where that is possible, and the certificate's `notes` say so.
    class_weight : mapping, optional
        The values of svm-train's -w, by label.
    kind : Kind, optional
        The kind of a saved model, if you defined that kind yourself.

    Returns
    -------
    Certificate
        It also has `compute_decision_bounds` and `find_certified_labels`, as `Model` does. With more than two classes
        it is that of the subproblem with the largest gap, and its `pairs` has them all.

    Examples
    --------
    >>> import svmqp
    >>> from sklearn.svm import SVC
    >>> X, y = [[0], [1], [3], [4]], [0, 0, 1, 1]
    >>> certificate = svmqp.audit(SVC(kernel="linear").fit(X, y), X, y)
    >>> certificate.gap < 1e-3
    True
    >>> certificate.find_certified_labels([[-1], [2], [5]])
    array([ True, False,  True])
    """
    if isinstance(model, str | os.PathLike):
        model = load_model(model)
    elif isinstance(model, Solution):
        kind = model.problem.kind if kind is None else kind
        model = model.model
    source = model
    model, X = extract_model(source, X)
    auditor = ModelAuditor(
        model, X, y, sample_weight, C=C, nu=nu, epsilon=epsilon, class_weight=class_weight, kind=kind
    )
    return build_audit_certificate(auditor.build_certified_model(), source)


class ModelAuditor:
    """A model with its training data. X is from `Model.prepare_features`, and the other arguments are `audit`'s.

    The constructor raises InputError if the model was not trained on this data.
    """

    def __init__(
        self,
        model: Model,
        X: Matrix,
        y: Any = None,
        sample_weight: Any = None,
        *,
        C: float | None = None,
        nu: float | None = None,
        epsilon: float | None = None,
        class_weight: Mapping[Any, float] | None = None,
        kind: Any = None,
    ) -> None:
        if kind is None and model.kind not in KINDS:  # the name came from a file, so it is never imported
            raise InputError(f"The model is of a kind that you defined, {model.kind!r}; pass it to audit as kind=.")
        if model.classes is not None and len(model.classes) == 1:
            raise InputError("The model was trained on one class alone, so it solved no problem and has no gap.")
        kind = as_kind(model.kind if kind is None else kind, nu=nu, epsilon=epsilon)
        model = _override_parameters(model.with_feature_count(X.shape[1]), C, nu=nu, epsilon=epsilon)
        if class_weight:
            model = with_class_weights(model, class_weight)

        rows = build_training_rows(model, X, y, sample_weight)
        self._support = match_support_vectors(model, rows)
        is_weighted = model.row_weights is not None and np.ptp(model.row_weights) > 0
        if is_weighted and not np.array_equal(self._support, np.asarray(model.support)):
            raise InputError("The model was trained with weights, so its rows must come in the order that they had.")
        if not rows.weights[self._support].all():
            raise build_mismatch_error("one of its support vectors has weight zero")
        self._model, self._inferred = infer_parameters(model, kind, rows, self._support)
        self._training_set = TrainingSet(
            **rows._asdict(),
            classes=model.classes,
            kernel=model.kernel,
            kind=as_kind(kind, **self._model.parameters),
            C=self._model.C,
            intercept=model.intercept,
            intercept_scaling=model.intercept_scaling,
            keeps_empty_columns=True,
        )

    def build_result(self, tol: float, worst_row_count: int) -> AuditResult:
        """Build the report of `svmqp verify`."""
        certified_model = self.build_certified_model()
        assert certified_model.certificate is not None
        return AuditResult(
            self._model,
            certified_model.certificate,
            self._find_worst_rows(worst_row_count),
            tol,
            self._training_set.kind.conditions,
            self._inferred,
            self._summarize_labels(certified_model),
        )

    def build_certified_model(self) -> Model:
        """Return the model as it is evaluated, with its new certificate.

        A file may have rounded the support vectors, so those of a kernel model are replaced by the training rows.
        """
        model = replace(self._model, certificate=self._compute_certificate())
        if model.kernel.is_precomputed or model.w is not None:
            return model
        if model.kernel.is_linear:
            return replace(model, w=model.coef @ model.support_vectors)
        return replace(model, support_vectors=self._training_set.X[self._support])

    def _compute_certificate(self) -> Certificate:
        members = self._training_set.map_subproblems(self._certify_subproblem)
        labels = self._training_set.pair_labels
        certificate = combine_certificates(CertificateSet.from_certificates(members), labels)
        notes = list(certificate.notes)
        noted_indices = [index for index, member in enumerate(members) if member.notes]
        if len(members) > 1 and noted_indices:  # violated constraints are reported even if another gap is larger
            index = max(noted_indices, key=lambda index: members[index].gap)
            first_note, *other_notes = members[index].notes
            notes = [f"For {describe_pair(tuple(labels[index]))}: {first_note}", *other_notes]
            if len(noted_indices) > 1:
                notes.append(f"{len(noted_indices):,} of the {len(members):,} problems have such notes.")
        if self._inferred:
            values = " and ".join(f"{name} = {value:.10g}" for name, value in self._inferred.items())
            notes.append(f"The model is evaluated at {values}, which its file omits and its multipliers suggest.")
        return replace(certificate, notes=tuple(notes))

    def _certify_subproblem(self, index: int) -> Certificate:
        model = self._model
        problem, rows = self._training_set.build_subproblem(index)
        pair_index = self._training_set.subproblems.pair_indices[index]
        beta = self._get_multipliers(index, problem, rows) if self._support.size else None
        b = model.b[pair_index]
        if not model.kernel.is_linear:
            coef = self._scatter_to_rows(model.coef, index, rows)
            return certify(problem, coef=coef, b=b, beta=beta, row_numbers=rows + 1)
        w = to_dense(model.coef[[pair_index]] @ model.support_vectors if model.w is None else model.w[[pair_index]])[0]
        if model.intercept_scaling is not None:
            w = np.append(w, b / model.intercept_scaling)
            b = 0.0
        return certify(problem, w=w, b=b, beta=beta, row_numbers=rows + 1)

    def _summarize_labels(self, model: Model) -> LabelSummary | None:
        """Count the certified labels of the training rows, if the model has labels that a certificate covers."""
        assert model.certificate is not None
        if model.task == "regression" or model.predicts_most_probable or model.certificate.enclosure is None:
            return None
        X = self._training_set.X
        return DecisionBounds(model, X, X.diagonal() if model.kernel.is_precomputed else None).summarize_labels()

    def _find_worst_rows(self, count: int) -> list[Violation]:
        """Return the rows that contribute most to the gap, largest first. A model without multipliers has none."""
        if not (count and self._support.size):
            return []
        values = self._model.compute_decision_values(self._training_set.X)
        violations = (
            violation
            for index, pair_index in enumerate(self._training_set.subproblems.pair_indices)
            for violation in self._find_violations(index, values[:, pair_index], count)
        )
        return heapq.nlargest(count, violations, key=lambda violation: violation.size)

    def _find_violations(self, index: int, values: Floats, count: int) -> list[Violation]:
        training_set = self._training_set
        problem, rows = training_set.build_subproblem(index)
        beta = self._get_multipliers(index, problem, rows)
        f = values[rows]
        divisor = infer_divisor(problem.form, self._scatter_to_rows(self._model.coef, index, rows))
        sizes = compute_gap_by_row(problem, beta, divisor * f)
        is_regression = problem.kind.task == "regression"
        alpha = beta if is_regression else problem.y * beta + 0.0  # adding 0.0 turns −0.0 into 0.0
        margins = problem.y - f if is_regression else problem.y * f
        label_pair = None if training_set.classes is None else tuple(training_set.pair_labels[index])
        labels = problem.y if training_set.classes is None else training_set.classes[training_set.y[rows]]
        costs = problem.costs
        return [
            Violation(sizes[k], int(rows[k]), labels.item(k), label_pair, alpha[k], costs[k], margins[k])
            for k in np.argsort(-sizes)[:count]
            if sizes[k] > 0
        ]

    def _get_multipliers(self, index: int, problem: Problem, rows: Indices) -> Floats:
        if self._model.beta is not None:
            return self._scatter_to_rows(self._model.beta, index, rows)
        coef = self._scatter_to_rows(self._model.coef, index, rows)
        return coef * infer_divisor(problem.form, coef)

    def _scatter_to_rows(self, table: Matrix, index: int, rows: Indices) -> Floats:
        """Return a subproblem's entries of a table with the layout of `Model.coef`, one for each of its rows."""
        pair_index = self._training_set.subproblems.pair_indices[index]
        entries = slice(*table.indptr[pair_index : pair_index + 2])
        values = np.zeros(len(self._training_set.y))
        values[self._support[table.indices[entries]]] = table.data[entries]
        return values[rows]


def _override_parameters(model: Model, C: float | None, **parameters: float | None) -> Model:
    """Apply the parameters that the user gave. If any differs, the model's own certificate is for another problem."""
    merged = {**model.parameters, **{name: value for name, value in parameters.items() if value is not None}}
    if C in (None, model.C) and merged == model.parameters:
        return model
    return replace(model, C=model.C if C is None else C, parameters=merged, certificate=None)
