"""Robust regression with the Huber loss (Huber, Annals of Mathematical Statistics 35, 1964)."""

import math
from dataclasses import dataclass

from svmqp.problems.kinds.base import Kind, Variable, is_number
from svmqp.utils.arrays import Floats
from svmqp.utils.errors import InputError


@dataclass(frozen=True)
class Huber(Kind):
    """min ½‖w‖² + Σ c h(y − f), where h(r) is ½ r² for |r| ≤ δ, and δ (|r| − ½ δ) beyond."""

    delta: float = 1.0
    name = "huber"
    task = "regression"

    def __post_init__(self) -> None:
        if not (is_number(self.delta) and 0 < self.delta < math.inf):
            raise InputError(f"delta must be a finite, positive number, not {self.delta!r}.")
        object.__setattr__(self, "delta", float(self.delta))

    def variables(self, y: Floats, costs: Floats) -> list[Variable]:
        return [Variable(y, -self.delta * costs, self.delta * costs, ridge=1 / costs)]
