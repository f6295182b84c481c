import json
from importlib.metadata import version

import numpy as np
import osqp
import pytest

import svmqp
from svmqp.backends import get_backend
from svmqp.backends.qp.engines.cvxpy import SOLVER_SPECS

PROBLEM = svmqp.Problem(*svmqp.load("overlap", rows=40))


class Plugin(svmqp.Backend):
    def __init__(self, step=0.5, momentum=0.9):
        self.step = step

    def candidates(self, task):
        yield svmqp.Candidate()


@pytest.mark.parametrize(
    ("name", "distribution"),
    [
        ("smo", "svmqp"),
        ("newton", "svmqp"),
        ("dual", "piqp"),
        ("dual:osqp", "osqp"),
        ("dual:cvxpy-osqp", "osqp"),
        ("primal:clarabel", "clarabel"),
        ("dual:highs", "highspy"),
        ("dual:scs", "scs"),
        ("libsvm", "scikit-learn"),
        ("liblinear", "scikit-learn"),
    ],
)
def test_backend_reports_version_and_strict_json_settings(name, distribution):
    backend = get_backend(name)
    assert backend.get_version().startswith(f"{distribution} {version(distribution)}")
    settings = backend.get_settings()
    assert json.loads(json.dumps(settings, allow_nan=False)) == settings


@pytest.mark.parametrize("options", [{}, {"tighten": False}, {"polishing": False, "eps_abs": 1e-4, "sigma": 1e-5}])
@pytest.mark.parametrize("name", ["dual:osqp", "dual:cvxpy-osqp"])
def test_reported_osqp_settings_are_those_in_effect(name, options, monkeypatch):
    solvers = []
    solve = osqp.OSQP.solve
    monkeypatch.setattr(osqp.OSQP, "solve", lambda self, **keywords: solvers.append(self) or solve(self, **keywords))
    svmqp.solve(PROBLEM, name, options=options)
    reported = get_backend(name, options).get_settings()
    fixed = {key: value for key, value in reported.items() if key != "tighten" and not isinstance(value, str)}
    assert "polishing" in fixed
    assert fixed == {key: getattr(solvers[0].settings, key) for key in fixed}


def test_listed_scs_defaults_are_the_solvers_own():
    options = {"tighten": False}
    implicit = svmqp.solve(PROBLEM, "dual:scs", options=options)
    explicit = svmqp.solve(PROBLEM, "dual:scs", options=options | SOLVER_SPECS["scs"].read_defaults())
    np.testing.assert_array_equal(implicit.alpha, explicit.alpha)


def test_plugin_settings_include_defaults_only_if_they_are_known_to_apply():
    assert get_backend(Plugin, {"step": 2}).get_settings() == {"step": 2, "momentum": 0.9}
    assert Plugin(3, momentum=0).get_settings() == {"step": 3}


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [("dual:osqp", {}, 1e-3), ("dual:scs", {}, 1e-4), ("libsvm", {}, 1e-3), ("dual:osqp", {"eps_rel": 0.1}, 0.1)],
)
def test_claim_records_the_tolerance_in_effect(name, options, expected):
    solution = svmqp.solve(PROBLEM, name, options={"tighten": False} | options)
    assert solution.claims_optimal
    assert solution.claim_tolerance == expected
