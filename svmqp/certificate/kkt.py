"""The Karush–Kuhn–Tucker conditions, each as a dimensionless residual.

They are written as for two classes. Each variable is oriented so that α ≥ 0 is its distance from its nearer bound, C is
the width of its box, and its margin deficit corresponds to 1 − y f.
"""

from collections.abc import Mapping

import numpy as np

from svmqp.certificate.bounds import ModelEvaluation
from svmqp.problems.standard_form import StandardForm, compute_equality_residual
from svmqp.utils.arrays import Floats
from svmqp.utils.numba.jit import jit

KKT_NAMES = (
    "stationary_w",
    "stationary_b",
    "stationary_nu",
    "margin_feasible",
    "alpha_nonnegative",
    "margin_complementary",
    "stationary_slack",
    "slack_nonnegative",
    "mu_nonnegative",
    "slack_complementary",
)
"""The order of `compute_kkt_residuals`. A kind's `conditions` give the formula of each."""
_SLACK_CONDITIONS = KKT_NAMES[-4:]


def name_residuals(
    residuals: Floats, conditions: Mapping[str, str], is_hard: bool, has_intercept: bool
) -> dict[str, float]:
    """Return the residuals of the conditions that the problem has, by name."""
    absent = set(_SLACK_CONDITIONS) if is_hard else set()
    if not has_intercept:
        absent.add("stationary_b")
    named = zip(KKT_NAMES, residuals.tolist(), strict=True)
    return {name: value for name, value in named if name in conditions and name not in absent}


@jit
def compute_kkt_residuals(
    form: StandardForm,
    beta: Floats,
    model: ModelEvaluation,
    intercepts: Floats,
    row_norms: Floats,
    given_slack: Floats,
    given_mu: Floats,
    w_mismatch: float,
    objective: float,
) -> Floats:
    """Return the residuals in the order of `KKT_NAMES`. `w_mismatch` is ‖w − Σ β φ(x)‖.

    If `given_slack` is empty, ξ is the hinge. If `given_mu` is empty, μ is C − α.
    """
    margin_scale = _compute_margin_scale(form, intercepts)
    l1_norm = weighted_l1_norm = max_alpha = 0.0
    margin_violation = alpha_violation = margin_complementarity = 0.0
    slack_stationarity = slack_violation = mu_violation = slack_complementarity = 0.0
    for k in range(beta.size):
        cost = form.hi[k] - form.lo[k]
        if cost == 0:
            continue
        row = k // form.width
        residual = form.targets[k] - model.outputs[row] - intercepts[form.groups[k]] - form.ridge[k] * beta[k]
        is_positive = form.hi[k] >= -form.lo[k]
        alpha = beta[k] - form.lo[k] if is_positive else form.hi[k] - beta[k]
        deficit = residual if is_positive else -residual
        slack = 0.0
        if cost < np.inf:
            slack = given_slack[k] if given_slack.size else max(deficit, 0.0)
            mu = given_mu[k] if given_mu.size else cost - alpha
            if given_mu.size:
                slack_stationarity = max(slack_stationarity, abs(cost - alpha - mu) / cost)
            slack_violation = max(slack_violation, -slack / margin_scale)
            mu_violation = max(mu_violation, -mu / cost)
            slack_complementarity += abs(mu * slack)
        if alpha < np.inf:
            max_alpha = max(max_alpha, abs(alpha))
            alpha_violation = max(alpha_violation, -alpha)
        l1_norm += abs(beta[k])
        weighted_l1_norm += abs(beta[k]) * row_norms[row]
        margin_violation = max(margin_violation, (deficit - slack) / (margin_scale + abs(slack)))
        margin_complementarity += abs((alpha if alpha < np.inf else beta[k]) * (slack - deficit))
    residual_sum = residual_difference = 0.0
    for group in range(form.totals.size):
        equality_residual = compute_equality_residual(beta, form.groups, group, form.totals[group])
        residual_sum += equality_residual
        residual_difference = equality_residual - residual_difference

    residuals = np.empty(len(KKT_NAMES))
    residuals[0] = _normalize(w_mismatch, np.sqrt(max(model.squared_norm, 0.0)) + weighted_l1_norm)
    residuals[1] = _normalize(abs(residual_sum), l1_norm)
    residuals[2] = _normalize(abs(residual_difference), l1_norm)
    residuals[3] = margin_violation
    residuals[4] = _normalize(alpha_violation, max_alpha)
    residuals[5] = _normalize(margin_complementarity, objective)
    residuals[6] = slack_stationarity
    residuals[7] = slack_violation
    residuals[8] = mu_violation
    residuals[9] = _normalize(slack_complementarity, objective)
    return residuals


@jit
def _compute_margin_scale(form: StandardForm, intercepts: Floats) -> float:
    """Return half the range of the targets, which is 1 for two classes. If they are all equal, return |b|."""
    min_target = np.inf
    max_target = -np.inf
    for k in range(form.targets.size):
        if form.lo[k] < form.hi[k]:
            min_target = min(min_target, form.targets[k])
            max_target = max(max_target, form.targets[k])
    if max_target > min_target:
        return (max_target - min_target) / 2
    max_intercept = max(abs(intercepts[0]), abs(intercepts[-1]))
    return max_intercept if max_intercept > 0 else 1.0


@jit
def _normalize(residual: float, scale: float) -> float:
    if residual == 0:
        return 0.0
    return residual / scale if scale > 0 else np.inf
