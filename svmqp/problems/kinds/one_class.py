"""Novelty detection (Schölkopf, Platt, Shawe-Taylor, Smola and Williamson, Neural Computation 13, 2001)."""

from dataclasses import dataclass
from typing import Any

from svmqp.problems.kinds.base import Kind, Variable, build_hinge_conditions, validate_nu
from svmqp.utils.arrays import Floats


@dataclass(frozen=True)
class OneClass(Kind):
    """min ½‖w‖² + ν b Σ c + Σ c max(0, −f). It separates the rows from the origin, and f < 0 marks an outlier."""

    nu: float = 0.5
    name = "one-class"
    task = "novelty"
    has_C = False
    conditions = build_hinge_conditions("Σ α φ(x)", "Σ α = ν Σ C", "f + ξ")

    def __post_init__(self) -> None:
        object.__setattr__(self, "nu", validate_nu(self.nu))

    def variables(self, y: Floats, costs: Floats) -> list[Variable]:
        return [Variable(0, 0, costs)]

    def totals(self, cost: Any) -> list[Any]:
        return [self.nu * cost]
