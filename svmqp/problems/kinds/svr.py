"""Regression with a tube (Smola and Schölkopf, Statistics and Computing 14, 2004)."""

from dataclasses import dataclass

from svmqp.problems.kinds.base import Kind, Variable, build_hinge_conditions, validate_epsilon
from svmqp.utils.arrays import Floats


@dataclass(frozen=True)
class SVR(Kind):
    """min ½‖w‖² + Σ c max(0, |y − f| − ε). A row has one variable for each side of the tube, and β = α⁺ − α⁻."""

    epsilon: float = 0.1
    name = "svr"
    task = "regression"
    conditions = build_hinge_conditions("Σ β φ(x)", "Σ β = 0", "ε + ξ ∓ (y − f)")

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", validate_epsilon(self.epsilon))

    def variables(self, y: Floats, costs: Floats) -> list[Variable]:
        return [Variable(y - self.epsilon, 0, costs), Variable(y + self.epsilon, -costs, 0)]
