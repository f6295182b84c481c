import sys
from dataclasses import replace

import numpy as np
import osqp
import pytest
import scipy.sparse as sp
import scs

import svmqp
from svmqp.backends.qp.engines import get_engine, list_engine_names
from svmqp.backends.qp.engines.cvxpy import SOLVER_SPECS
from svmqp.backends.qp.program import QP

PROBLEM = svmqp.Problem(*svmqp.load("overlap", rows=40))
ALWAYS_INSTALLED = ["piqp", "osqp", "cvxpy-piqp", "cvxpy-osqp", "clarabel", "scs", "highs"]


@pytest.mark.parametrize("engine", list_engine_names())
def test_unknown_option_is_bad_input(engine):
    with pytest.raises(svmqp.InputError, match="max_itres"):
        svmqp.solve(PROBLEM, f"dual:{engine}", options={"max_itres": 5})


@pytest.mark.parametrize("value", ["many", -1])
@pytest.mark.parametrize("engine", ALWAYS_INSTALLED)
def test_invalid_option_value_is_bad_input(engine, value):
    option = {"scs": "max_iters", "highs": "qp_iteration_limit"}.get(engine, "max_iter")
    with pytest.raises(svmqp.InputError, match=option):
        svmqp.solve(PROBLEM, f"dual:{engine}", options={option: value})


def test_low_iteration_limit_is_inaccurate_not_bad_input():
    assert svmqp.solve(PROBLEM, "dual:clarabel", options={"max_iter": 1, "tighten": False}).status == "inaccurate"


def test_tolerance_none_uses_engine_defaults():
    """Each engine is also called directly, with no setting at all, on min ½ xᵀPx + q·x subject to G x ≥ h."""
    random = np.random.default_rng(0)
    root = random.normal(size=(12, 12))
    q = random.normal(size=12)
    h = random.normal(size=9)
    P = sp.csc_matrix(root @ root.T)
    G = sp.csc_matrix(random.normal(size=(9, 12)))
    qp = QP(P, q, sp.csc_array((0, 12)), np.zeros(0), G, h, np.full(12, -np.inf), np.full(12, np.inf))
    direct = osqp.OSQP()
    direct.setup(P, q, G, h, np.full(9, np.inf), verbose=False)
    by_osqp = direct.solve(raise_error=True).x
    by_scs = scs.solve({"P": sp.triu(P, format="csc"), "c": q, "A": -G, "b": -h}, {"l": 9}, verbose=False)["x"]
    for engine, expected in [("osqp", by_osqp), ("cvxpy-osqp", by_osqp), ("scs", by_scs)]:
        solve = get_engine(engine).solver(qp, {})
        assert solve(None).x == pytest.approx(expected, abs=1e-10)
        assert solve(1e-9).x != pytest.approx(expected, abs=1e-8)


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
def test_sigint_caught_by_engine_is_reraised(run_script):
    script = """
        import os, signal, threading
        import svmqp

        signal.signal(signal.SIGINT, signal.default_int_handler)
        problem = svmqp.Problem(*svmqp.load("overlap", rows=100), C=1e3)
        for engine, limit in [("osqp", "max_iter"), ("cvxpy-osqp", "max_iter"), ("scs", "max_iters")]:
            svmqp.solve(problem, f"dual:{engine}", options={limit: 1})
            endless = {limit: 10**9, "eps_abs": 1e-300, "eps_rel": 1e-300}
            try:
                threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
                svmqp.solve(problem, f"dual:{engine}", options=endless)
            except KeyboardInterrupt:
                print("stopped", engine)
    """
    assert run_script(script).stdout.count("stopped ") == 3


def test_mosek_is_given_only_the_tolerances_of_its_conic_method():
    user_parameters = {"MSK_DPAR_INTPNT_CO_TOL_PFEAS": 0.5, "MSK_IPAR_NUM_THREADS": 1}
    keywords = SOLVER_SPECS["mosek"].build_keywords(1e-9, {"mosek_params": user_parameters})
    tolerances = {f"MSK_DPAR_INTPNT_CO_TOL_{name}": 1e-9 for name in ("DFEAS", "REL_GAP", "MU_RED")}
    assert keywords == {"accept_unknown": True, "mosek_params": tolerances | user_parameters}
    assert SOLVER_SPECS["mosek"].build_keywords(None, {}) == {}


def test_an_engine_without_multipliers_is_refused_with_the_reason():
    with pytest.raises(svmqp.InputError, match="scip gives no multipliers"):
        svmqp.solve(PROBLEM, "dual:scip")


@pytest.mark.parametrize("backend", ["primal:cvxopt", "dual:cvxopt"])
def test_cvxopt_is_optimal_with_trace(backend):
    pytest.importorskip("cvxopt")
    X, y = svmqp.load("separable", standardize=True)
    assert svmqp.solve(svmqp.Problem(X[::3], y[::3], np.inf), backend, trace=True).status == "optimal"


@pytest.mark.parametrize(("engine", "option"), [("piqp", "max_iter"), ("osqp", "max_iter"), ("scs", "max_iters")])
def test_engine_iterations_are_counted(engine, option):
    assert svmqp.solve(PROBLEM, f"dual:{engine}", options={option: 3, "tighten": False}).counters == {"iterations": 3}


@pytest.mark.parametrize("engine", ["qpalm", "moreau", "daqp", "proxqp", "cplex", "xpress", "copt"])
def test_optional_engine_is_tightened(engine):
    if engine not in list_engine_names():
        pytest.skip(f"{engine} is not installed")
    solution = svmqp.solve(PROBLEM, f"dual:{engine}", tol=1e-8)
    assert solution.status == "optimal"
    assert solution.claim_tolerance <= 1e-8


@pytest.mark.parametrize("resumes", [False, True])
def test_iterations_accumulate_only_if_engine_resumes(resumes):
    tolerances = []

    class CountingEngine(svmqp.Engine):
        def solver(self, qp, options):
            solve = get_engine("piqp").solver(qp, options)

            def solve_in_five_iterations(tolerance):
                tolerances.append(tolerance)
                return replace(solve(tolerance), iterations=5)

            return solve_in_five_iterations

    CountingEngine.resumes = resumes
    solution = svmqp.solve(PROBLEM, "dual", options={"engine": CountingEngine()}, trace=True)
    assert len(tolerances) > 1
    assert solution.counters == {"iterations": 5 * len(tolerances) if resumes else 5}
