"""Two classes, with the hinge loss (Cortes and Vapnik, Machine Learning 20, 1995)."""

from dataclasses import dataclass

from svmqp.problems.kinds.base import Kind, Variable, build_hinge_bounds, build_hinge_conditions
from svmqp.utils.arrays import Floats


@dataclass(frozen=True)
class SVC(Kind):
    """min ½‖w‖² + Σ c max(0, 1 − y f), where β = y α. With C = ∞ it is the hard margin."""

    name = "svc"
    conditions = build_hinge_conditions("Σ α y φ(x)", "Σ α y = 0", "y f − 1 + ξ")

    def variables(self, y: Floats, costs: Floats) -> list[Variable]:
        return [Variable(y, *build_hinge_bounds(y, costs))]
