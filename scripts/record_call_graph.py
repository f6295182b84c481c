"""Record which compiled functions svmqp calls with which argument types, into svmqp/utils/numba/call_graph.json.

Run it after changing the signature of a compiled function. It compiles everything from an empty cache, which takes
about a minute. New compiled code needs a workload here that reaches it.
"""

import contextlib
import math
import os
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import scipy.sparse as sp
from sklearn.model_selection import LeaveOneOut

import svmqp

COMMANDS = (
    "compare wdbc --standardize --backends primal,dual,smo,dual:osqp",
    "compare moons --kernel rbf",
    "solve digits --kernel rbf --save digits.model",
    "predict digits.model digits",
    "tune sinc --kind svr",
    "solve gaussians --rows 5000",
    "verify digits digits.model",
    "explain separable --rows 6",
)


def run_workloads():
    """Reach every compiled function, the commonest first. On a first run, other cores compile ahead in this order."""
    run_commands()
    for is_sparse in (False, True):
        for workload in (fit_multiclass, solve_linear, solve_with_kernels, search_grid, solve_large, check_answers):
            workload(is_sparse)


def run_commands():
    from svmqp.cli import app

    with TemporaryDirectory() as directory, contextlib.chdir(directory):
        for command in COMMANDS:
            if status := app(command.split(), standalone_mode=False):
                raise RuntimeError(f"svmqp {command} ended with status {status}")


def generate_data(is_sparse, row_count=60, feature_count=5, class_count=2):
    """Return rows with overlapping classes, and their labels. Sparse rows have about five values each."""
    rng = np.random.default_rng(0)
    y = np.arange(row_count) % class_count
    if is_sparse:
        X = sp.random_array((row_count, 40 * feature_count), density=1 / 40, rng=rng, format="csr")
        return sp.hstack([X, sp.csr_array(rng.normal(y)[:, None])], format="csr"), y
    X = rng.normal(size=(row_count, feature_count))
    X[:, 0] += y
    return X, y


def solve_linear(is_sparse):
    for shape in ((200, 5), (30, 60)):
        X, y = generate_data(is_sparse, *shape)
        for kind in ("svc", "squared-svc", "svr", "nu-svr"):
            for backend in ("auto", "newton", "coordinate", "interior", "smo", "primal", "dual"):
                svmqp.solve(svmqp.Problem(X, y, kind=kind), backend).decision_function(X)
        svmqp.solve(svmqp.Problem(X, y, math.inf))
        svmqp.solve(svmqp.Problem(X, y), tol=1e-15).compute_decision_bounds(X)  # needs extended precision
    X, y = generate_data(is_sparse, 200, 5)
    svmqp.solve(svmqp.Problem(X * 1e4, y), "smo")  # K would cancel, so the face is factored from the features


def solve_with_kernels(is_sparse):
    X, y = generate_data(is_sparse)
    for kernel in ("rbf", "poly", "sigmoid"):
        for kind in ("svc", "svr", "nu-svr"):
            problem = svmqp.Problem(X, y, kernel=kernel, kind=kind)
            for trace in (False, True):
                svmqp.solve(problem, trace=trace).decision_function(X)
    for kernel in ("rbf", "poly"):
        problem = svmqp.Problem(X, y, kernel=kernel)
        svmqp.compare(problem)
        svmqp.solve(problem, time_limit=60)
        svmqp.solve_path(problem, [1, 10])
        svmqp.solve(problem, tol=1e-15).compute_decision_bounds(X)
    svmqp.solve(svmqp.Problem(X, y, kernel=svmqp.RBF(1e-4)))  # K − 1 is computed
    K = svmqp.RBF(0.5)(X, X)
    svmqp.solve(svmqp.Problem(K, y, kernel="precomputed")).decision_function(K)
    svmqp.solve(svmqp.Problem(X, y, kernel=lambda A, B: svmqp.RBF(0.5)(A, B))).decision_function(X)


def solve_large(is_sparse):
    """Reach the kernel cache, float32 kernel values, large faces and a nearly diagonal K."""
    X, y = generate_data(is_sparse, 4000, 20)
    for kernel in (svmqp.RBF(0.1), svmqp.RBF(20.0), svmqp.Linear()):
        svmqp.solve(svmqp.Problem(X, y, kernel=kernel)).predict(X)
    svmqp.solve(svmqp.Problem(*generate_data(is_sparse, 600, 200), kernel="rbf"))  # long rows are cached in float32
    wide_problem = svmqp.Problem(*generate_data(is_sparse, 4000, 500), C=100, kind="squared-svc")
    svmqp.solve(wide_problem, "newton")  # its Hessian is updated on all threads
    for dimension, gamma in (
        (11, 0.1),
        (13, 0.33),
    ):  # every multiplier is free, and the second face is too large to factor
        corners = np.array(list(product([-1.0, 1.0], repeat=dimension)))
        targets = np.random.default_rng(0).normal(size=len(corners))
        svmqp.solve(svmqp.Problem(corners, targets, C=1000, kernel=svmqp.RBF(gamma), kind="svr", epsilon=0.01))
    X, y = generate_data(is_sparse, 3000, 40, class_count=3)  # enough work to decide labels in float32
    svmqp.SVC().fit(X, y).predict(X)


def fit_multiclass(is_sparse):
    for class_count, feature_count in product((2, 4), (5, 50)):  # few features select Newton's method
        X, y = generate_data(is_sparse, 120, feature_count, class_count)
        for estimator in (svmqp.SVC(), svmqp.SVC(kernel="linear"), svmqp.LinearSVC()):
            with TemporaryDirectory() as directory:
                path = Path(directory, "model")
                svmqp.save_model(estimator.fit(X, y), path)
                svmqp.load_model(path).predict(X)
            estimator.decision_function(X)
    if is_sparse:
        svmqp.LinearSVC().fit(*generate_data(is_sparse, 120, 50))  # so many columns select coordinate descent


def search_grid(is_sparse):
    grid = {"C": [1, 10], "gamma": [0.01, 0.1, 1]}
    for feature_count in (5, 100):  # long rows share their inner products between kernels
        X, y = generate_data(is_sparse, 90, feature_count, class_count=3)
        for estimator in (svmqp.SVC(), svmqp.SVR()):
            svmqp.GridSearchCV(estimator, grid, cv=3).fit(X, y)
    svmqp.GridSearchCV(svmqp.SVC(gamma=0.1), {"C": [1, 10]}, cv=LeaveOneOut()).fit(*generate_data(is_sparse))


def check_answers(is_sparse):
    from svmqp.auditing.auditor import ModelAuditor

    X, y = generate_data(is_sparse, 6)
    for kernel in ("linear", "rbf"):
        problem = svmqp.Problem(X, y, kernel=kernel)
        solution = svmqp.solve(problem, "platt")
        svmqp.certify(problem, alpha=solution.alpha)
        svmqp.certify(problem, coef=solution.coef)  # recovers the multipliers
        ModelAuditor(solution.model, X, y).build_result(tol=1e-6, worst_row_count=1)  # as `svmqp verify` does
        str(svmqp.explain(problem))
    rows = [*range(6), 0]  # a duplicate row and two intercepts reach further parts of the certificate
    svmqp.audit(svmqp.solve(svmqp.Problem(X[rows], y[rows], kernel="rbf", kind="nu-svr")).model, X[rows], y[rows])


def record_call_graph():
    """Run the workloads, and return the call graph of what they compile. The disk cache must be empty."""
    from svmqp.utils.numba.call_graph import CompileUnit
    from svmqp.utils.numba.dispatcher import Dispatcher

    graph = {}
    callee_stack = [[]]

    def wrap_method(method, is_entry):
        def record_call(dispatcher, argument_types):
            unit = CompileUnit.from_call(dispatcher.py_func, argument_types, is_entry)
            if unit.argument_types != tuple(argument_types):
                raise ValueError(f"the argument types of {unit} do not decode to {argument_types}")
            callee_stack.append([])
            try:
                result = method(dispatcher, argument_types)
            finally:
                callees = callee_stack.pop()
            graph.setdefault(unit, list(dict.fromkeys(callees)))
            callee_stack[-1].append(unit)
            return result

        return record_call

    Dispatcher.lower_function = wrap_method(Dispatcher.lower_function, is_entry=False)
    Dispatcher.compile_entry = wrap_method(Dispatcher.compile_entry, is_entry=True)
    run_workloads()
    return graph


if __name__ == "__main__":
    with TemporaryDirectory() as cache_directory:
        os.environ |= {"NUMBA_CACHE_DIR": cache_directory, "XDG_CACHE_HOME": cache_directory, "OMP_NUM_THREADS": "1"}
        from svmqp.utils.numba.call_graph import save_call_graph

        save_call_graph(record_call_graph())
