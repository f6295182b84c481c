"""Regression that finds its own tube (Schölkopf, Smola, Williamson and Bartlett, Neural Computation 12, 2000)."""

from dataclasses import dataclass
from typing import Any

from svmqp.problems.kinds.base import Kind, Reading, Variable, build_hinge_conditions, validate_nu
from svmqp.utils.arrays import Floats


@dataclass(frozen=True)
class NuSVR(Kind):
    """min ½‖w‖² + ν ε Σ c + Σ c max(0, |y − f| − ε), over ε too. The two sides have the intercepts b + ε and b − ε."""

    nu: float = 0.5
    name = "nu-svr"
    task = "regression"
    conditions = build_hinge_conditions("Σ β φ(x)", "Σ β = 0", "ε + ξ ∓ (y − f)", stationary_nu="Σ α = ν Σ C")

    def __post_init__(self) -> None:
        object.__setattr__(self, "nu", validate_nu(self.nu))

    def variables(self, y: Floats, costs: Floats) -> list[Variable]:
        return [Variable(y, 0, costs, group=0), Variable(y, -costs, 0, group=1)]

    def totals(self, cost: Any) -> list[Any]:
        return [self.nu * cost / 2, -self.nu * cost / 2]

    def read(self, intercepts: Floats) -> Reading:
        above, below = intercepts.tolist()
        # With ν ≤ 1, a negative ε never costs less than ε = 0.
        return Reading((above + below) / 2, {"epsilon": max(above - below, 0.0) / 2})
