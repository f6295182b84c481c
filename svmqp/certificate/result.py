"""Candidates, and the certificates of one problem and of many."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from svmqp.certificate.bounds import compute_relative_gap
from svmqp.certificate.enclosure import Enclosure
from svmqp.certificate.kkt import name_residuals
from svmqp.problems.kinds import Kind
from svmqp.utils.arrays import Floats

MAX_RELATIVE_W_ERROR = 0.1
"""w counts as converged once the optimal w is proved to lie within this fraction of ‖w‖."""
INDEFINITE_NOTE = "The kernel is not positive semi-definite, so the optimum has no bounds and may lie elsewhere."


@dataclass(frozen=True, eq=False)
class Candidate:
    """An answer that a backend proposes: multipliers, a model, or both. What it omits is derived from the rest.

    Parameters
    ----------
    alpha : ndarray, optional
        The multipliers without their signs, one for each variable of the standard form. Give this or `beta`.
    w : ndarray, optional
        The model, for the linear kernel.
    coef : ndarray, optional
        The model, for any kernel: one coefficient for each row.
    b : float or ndarray, optional
        The intercept, or one for each group of the standard form. By default, the best for the model.
    slack, mu : ndarray, optional
        The backend's own ξ and μ, for the KKT residuals.
    claim : str, default=""
        The solver's own status. It is reported, and decides nothing.
    claims_optimal : bool, optional
        Whether that status means optimal.
    verbatim : bool, default=False
        Return exactly this answer, even if a sparser one could be certified.
    beta : ndarray, optional
        The signed multipliers, one for each variable of the standard form.
    outputs : ndarray, optional
        w·φ(x) for each row, from a backend whose w is on explicit features. That w must meet the tolerance too.
    norm2 : float, optional
        ‖w‖² of the w that `outputs` describes.
    claim_tolerance : float, optional
        The solver's own tolerance for `claims_optimal`, or infinity if it is unknown. By default, the solve's `tol`.

    Examples
    --------
    >>> import svmqp
    >>> class Constant(svmqp.Backend):
    ...     def candidates(self, task):
    ...         yield svmqp.Candidate(alpha=[0.5, 0.5])
    >>> print(svmqp.solve(svmqp.Problem([[-1], [1]], [0, 1]), Constant()).status)
    optimal
    """

    alpha: Floats | None = None
    w: Floats | None = None
    coef: Floats | None = None
    b: Any = None
    slack: Floats | None = None
    mu: Floats | None = None
    claim: str = ""
    claims_optimal: bool | None = None
    verbatim: bool = False
    beta: Floats | None = None
    outputs: Floats | None = None
    norm2: float | None = None
    claim_tolerance: float | None = None


def compute_relative_radius(primal: float, dual: float, norm: float) -> float:
    """Bound ‖w − w*‖ / ‖w‖. The primal is 1-strongly convex in w, so ‖w − w*‖ ≤ √(2 (primal − dual))."""
    if primal <= dual:
        return 0.0
    return math.sqrt(2 * (primal - dual)) / norm if norm > 0 else math.inf


@dataclass(frozen=True)
class Certificate:
    """A proof that dual ≤ optimum ≤ primal, with the residual of each optimality condition.

    Attributes
    ----------
    primal : float
        An upper bound on the objective of the model, and so on the optimum.
    dual : float
        A lower bound on the optimum.
    kkt : mapping of str to float
        The dimensionless residual of each KKT condition.
    b_interval : tuple of float
        The smallest and the largest b that are optimal for this w.
    w_norm : float
        ‖w‖.
    rounding : float
        The part of primal − dual that is an allowance for rounding error.
    assumptions : tuple of str
        What was not checked about the kernel.
    notes : tuple of str
        Where a bound is not for the answer as given: the multipliers were infeasible, or the model was scaled.
    enclosure : Enclosure or None
        How far the optimum's decision function can be from the model's, for `compute_decision_bounds`.
    is_convex : bool
        False for an indefinite kernel. `gap` then measures complementarity, and `primal` and `dual` bound nothing.

    Examples
    --------
    >>> import svmqp
    >>> certificate = svmqp.solve(svmqp.Problem([[-1], [1]], [0, 1])).certificate
    >>> certificate.dual <= 0.5 <= certificate.primal
    True
    """

    primal: float
    dual: float
    kkt: Mapping[str, float]
    b_interval: tuple[float, float]
    w_norm: float
    rounding: float
    assumptions: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    enclosure: Enclosure | None = field(default=None, repr=False)
    is_convex: bool = True

    @property
    def gap(self) -> float:
        """The relative duality gap, ``(primal − dual) / abs(primal)``."""
        return compute_relative_gap(self.primal, self.dual)

    @property
    def w_radius(self) -> float:
        """A bound on the distance from the model's w to the optimal w, as a fraction of ‖w‖."""
        return compute_relative_radius(self.primal, self.dual, self.w_norm) if self.is_convex else math.inf

    def to_dict(self) -> dict[str, Any]:
        """Convert the certificate to plain values.

        Returns
        -------
        dict
            The attributes, with `gap` and `w_radius`.
        """
        return asdict(Certificate(**get_certificate_fields(self))) | {"gap": self.gap, "w_radius": self.w_radius}

    def __str__(self) -> str:
        worst = max(self.kkt, key=self.kkt.__getitem__)
        if self.is_convex:
            summary = f"{self.dual:.10g} ≤ optimum ≤ {self.primal:.10g}: a gap of {self.gap:.1e}."
        else:
            summary = f"The complementarity gap is {self.gap:.1e}. {INDEFINITE_NOTE}"
        summary += f" The largest KKT residual is {worst}, {self.kkt[worst]:.1e}."
        return " ".join([*self.notes, summary, *self.assumptions])


class NegativeGapError(RuntimeError):
    """The lower bound exceeds the upper bound, which weak duality rules out."""


def build_certificate(
    kind: Kind,
    is_hard: bool,
    has_intercept: bool,
    assumptions: tuple[str, ...],
    *,
    primal: float,
    dual: float,
    rounding: float,
    w_norm: float,
    b_interval: tuple[float, float],
    divisor: float,
    residuals: Floats,
    enclosure: Enclosure | None = None,
    is_convex: bool = True,
) -> Certificate:
    """Build a certificate. `b_interval` is not yet divided by `divisor`, and `residuals` follows `KKT_NAMES`."""
    if primal < dual:
        raise NegativeGapError(
            f"dual={dual!r} exceeds primal={primal!r}, so either the kernel is not positive semi-definite "
            "or this is an internal error in svmqp."
        )
    named_residuals = name_residuals(residuals, kind.conditions, is_hard, has_intercept)
    low, high = b_interval
    b_interval = low / divisor, high / divisor
    return Certificate(
        primal,
        dual,
        named_residuals,
        b_interval,
        w_norm,
        rounding,
        assumptions,
        enclosure=enclosure,
        is_convex=is_convex,
    )


type LabelPair = tuple[Any, Any]
"""The labels of a subproblem's −1 and +1. None stands for all the other classes."""


def describe_pair(labels: LabelPair) -> str:
    """Return text such as "'cat' against 'dog'", or "'cat' against the rest"."""
    negative, positive = labels
    return f"{positive!r} against the rest" if negative is None else f"{negative!r} against {positive!r}"


@dataclass(frozen=True, eq=False)
class CertificateSet:
    """The certificates of several subproblems, with their summary."""

    members: Sequence[Certificate]
    """This may build each certificate on first access."""
    gaps: Floats
    worst_kkt: Mapping[str, float]
    assumptions: tuple[str, ...]

    @classmethod
    def from_certificates(cls, members: Sequence[Certificate]) -> CertificateSet:
        worst_kkt = {name: max(member.kkt[name] for member in members) for name in members[0].kkt}
        assumptions = tuple(dict.fromkeys(text for member in members for text in member.assumptions))
        return cls(members, np.array([member.gap for member in members]), worst_kkt, assumptions)

    @property
    def worst_index(self) -> int:
        """The index of the largest gap."""
        return int(self.gaps.argmax())


@dataclass(frozen=True, kw_only=True)
class MulticlassCertificate(Certificate):
    """The certificate of the subproblem with the largest gap, with each KKT residual's maximum over all subproblems.

    Attributes
    ----------
    worst_pair : tuple
        The labels of the subproblem with the largest gap. The first is None for one class against the rest.
    pairs : mapping of tuple to Certificate
        The certificate of each subproblem, by its labels.

    Examples
    --------
    >>> import svmqp
    >>> list(svmqp.SVC().fit([[0], [1], [2]], ["a", "b", "c"]).certificate_.pairs)
    [('a', 'b'), ('a', 'c'), ('b', 'c')]
    """

    worst_pair: LabelPair
    pairs: Mapping[LabelPair, Certificate] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Convert the certificate to plain values.

        Returns
        -------
        dict
            The keys of `Certificate.to_dict`, with "worst_pair" and "pairs".
        """
        pairs = [{"classes": labels, **certificate.to_dict()} for labels, certificate in self.pairs.items()]
        return super().to_dict() | {"worst_pair": self.worst_pair, "pairs": pairs}

    def __str__(self) -> str:
        noun = "problems" if self.worst_pair[0] is None else "pairs"
        note = f"The worst of {len(self.pairs):,} {noun} is {describe_pair(self.worst_pair)}."
        return Certificate.__str__(replace(self, notes=(*self.notes, note)))


def get_certificate_fields(certificate: Certificate) -> dict[str, Any]:
    """Return the values of the fields that the base class defines."""
    return {each.name: getattr(certificate, each.name) for each in fields(Certificate)}


def combine_certificates(certificates: CertificateSet, labels: np.ndarray) -> Certificate:
    """Return one certificate for all subproblems. `labels` has a `LabelPair` in each row."""
    worst = certificates.members[certificates.worst_index]
    if len(certificates.members) == 1:
        return worst
    summary = replace(worst, kkt=certificates.worst_kkt, assumptions=certificates.assumptions)
    negative, positive = labels[certificates.worst_index].tolist()
    pairs = _CertificatesByLabels(labels, certificates.members)
    return MulticlassCertificate(**get_certificate_fields(summary), worst_pair=(negative, positive), pairs=pairs)


class _CertificatesByLabels(Mapping[LabelPair, Certificate]):
    """A view that does no work for each subproblem until it is read."""

    def __init__(self, labels: np.ndarray, certificates: Sequence[Certificate]) -> None:
        self._labels = labels
        self._certificates = certificates

    def __len__(self) -> int:
        return len(self._labels)

    def __iter__(self) -> Iterator[LabelPair]:
        return iter(self._indices)

    def __getitem__(self, labels: LabelPair) -> Certificate:
        return self._certificates[self._indices[labels]]

    def __repr__(self) -> str:
        return repr(dict(self))

    @cached_property
    def _indices(self) -> dict[LabelPair, int]:
        return {(negative, positive): index for index, (negative, positive) in enumerate(self._labels.tolist())}
