"""Regression with the squared ε-insensitive loss, as in LIBLINEAR (Ho and Lin, JMLR 13, 2012)."""

import math
from dataclasses import dataclass

from svmqp.problems.kinds.base import Kind, Variable, validate_epsilon
from svmqp.utils.arrays import Floats


@dataclass(frozen=True)
class SquaredSVR(Kind):
    """min ½‖w‖² + Σ c max(0, |y − f| − ε)². Each side of the tube has one variable, with the ridge 1 / 2c."""

    epsilon: float = 0.1
    name = "squared-svr"
    task = "regression"
    conditions = {  # noqa: RUF012  # a class variable of Kind
        "stationary_w": "w = Σ β φ(x)",
        "stationary_b": "Σ β = 0",
        "margin_feasible": "ε + α/2C ∓ (y − f) ≥ 0",
        "alpha_nonnegative": "α ≥ 0",
        "margin_complementary": "α (ε + α/2C ∓ (y − f)) = 0",
    }

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", validate_epsilon(self.epsilon))

    def variables(self, y: Floats, costs: Floats) -> list[Variable]:
        ridge = 0.5 / costs
        return [Variable(y - self.epsilon, 0, math.inf, ridge), Variable(y + self.epsilon, -math.inf, 0, ridge)]
