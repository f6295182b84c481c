"""Two classes, with ν in place of C (Schölkopf, Smola, Williamson and Bartlett, Neural Computation 12, 2000)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from svmqp.problems.kinds.base import Kind, Reading, Variable, build_hinge_bounds, build_hinge_conditions, validate_nu
from svmqp.utils.arrays import Floats
from svmqp.utils.errors import InputError
from svmqp.utils.summation import UNIT_ROUNDOFF


@dataclass(frozen=True)
class NuSVC(Kind):
    """min ½‖w‖² − ν ρ Σ c + Σ c max(0, ρ − y f), over ρ too. The two classes have the intercepts b − ρ and b + ρ."""

    nu: float = 0.5
    name = "nu-svc"
    has_C = False
    conditions = build_hinge_conditions("Σ α y φ(x)", "Σ α y = 0", "y f − ρ + ξ", stationary_nu="Σ α = ν Σ C")

    def __post_init__(self) -> None:
        object.__setattr__(self, "nu", validate_nu(self.nu))

    def variables(self, y: Floats, costs: Floats) -> list[Variable]:
        return [Variable(0, *build_hinge_bounds(y, costs), group=y < 0)]

    def totals(self, cost: Any) -> list[Any]:
        return [self.nu * cost / 2, -self.nu * cost / 2]

    def read(self, intercepts: Floats) -> Reading:
        """As in LIBSVM, the model is divided by ρ, which puts its margins at ±1."""
        positive, negative = intercepts.tolist()
        rho = (negative - positive) / 2
        return Reading((positive + negative) / 2, {"rho": rho}, rho if rho > 0 else 1.0)

    def bound_divisor(self, intercept_bounds: Floats) -> tuple[float, float]:
        (min_positive, max_positive), (min_negative, max_negative) = intercept_bounds.tolist()
        return (min_negative - max_positive) / 2, (max_negative - min_positive) / 2

    def check(self, y: Floats, costs: Floats) -> None:
        """Each class must supply half of Σ α."""
        max_nu = 2 * min(costs[y > 0].sum(), costs[y < 0].sum()) / costs.sum()
        if self.nu > max_nu * (1 + 8 * UNIT_ROUNDOFF):
            digits = 10 ** (5 - math.floor(math.log10(max_nu)))
            rounded_down = math.floor(max_nu * (1 + 4 * UNIT_ROUNDOFF) * digits) / digits
            measure = "rows" if np.ptp(costs) == 0 else "total weight (sample_weight times class_weight)"
            raise InputError(
                f"nu = {self.nu:g} is infeasible for these classes: it can be at most twice the smaller class's "
                f"fraction of the {measure}, which is {rounded_down:g}."
            )
