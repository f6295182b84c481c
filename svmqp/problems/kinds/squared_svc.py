"""Two classes, with the squared hinge loss, which is LIBLINEAR's default (Fan and others, JMLR 9, 2008)."""

import math
from dataclasses import dataclass

from svmqp.problems.kinds.base import Kind, Variable, build_hinge_bounds
from svmqp.utils.arrays import Floats


@dataclass(frozen=True)
class SquaredSVC(Kind):
    """min ½‖w‖² + Σ c max(0, 1 − y f)². The maximum of β r − ½ d β² is r² / 2d, so the ridge d is 1 / 2c."""

    name = "squared-svc"
    conditions = {  # noqa: RUF012  # a class variable of Kind
        "stationary_w": "w = Σ α y φ(x)",
        "stationary_b": "Σ α y = 0",
        "margin_feasible": "y f − 1 + α/2C ≥ 0",
        "alpha_nonnegative": "α ≥ 0",
        "margin_complementary": "α (y f − 1 + α/2C) = 0",
    }

    def variables(self, y: Floats, costs: Floats) -> list[Variable]:
        return [Variable(y, *build_hinge_bounds(y, math.inf), ridge=0.5 / costs)]
