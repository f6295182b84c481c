"""Quantile regression with the pinball loss (Takeuchi, Le, Sears and Smola, JMLR 7, 2006)."""

from dataclasses import dataclass

from svmqp.problems.kinds.base import Kind, Variable, is_number
from svmqp.utils.arrays import Floats
from svmqp.utils.errors import InputError


@dataclass(frozen=True)
class Quantile(Kind):
    """min ½‖w‖² + Σ c max(τ r, (τ − 1) r), where r = y − f. About a fraction τ of the targets lies below f."""

    tau: float = 0.5
    name = "quantile"
    task = "regression"

    def __post_init__(self) -> None:
        if not (is_number(self.tau) and 0 < self.tau < 1):
            raise InputError(f"tau is a quantile level, so it must be above 0 and below 1, not {self.tau!r}.")
        object.__setattr__(self, "tau", float(self.tau))

    def variables(self, y: Floats, costs: Floats) -> list[Variable]:
        return [Variable(y, (self.tau - 1) * costs, self.tau * costs)]
