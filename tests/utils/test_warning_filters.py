import sys
import threading
import warnings

import numpy as np
import pytest
import scipy.sparse as sp

import svmqp
from svmqp.backends.qp.engines import get_engine
from svmqp.utils.warning_filters import ignore_warnings


def test_only_matching_warnings_of_the_current_thread_are_ignored(recwarn):
    warnings.simplefilter("always")
    with ignore_warnings(UserWarning, "outer"), ignore_warnings(message="inner"):
        for message in ("outer", "inner", "different message"):
            warnings.warn(message, stacklevel=1)
        thread = threading.Thread(target=warnings.warn, args=["outer, on another thread"])
        thread.start()
        thread.join()
    warnings.warn("outer, after the block", stacklevel=1)
    messages = [str(warning.message) for warning in recwarn]
    assert messages == ["different message", "outer, on another thread", "outer, after the block"]


def test_filters_set_inside_the_block_take_effect():
    with ignore_warnings(DeprecationWarning), warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        warnings.warn("raised", stacklevel=1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("backend", ["dual:clarabel", "dual:osqp", "libsvm", "liblinear"])
def test_solve_neither_warns_nor_replaces_filters_or_stdout(backend):
    problem = svmqp.Problem(*svmqp.load("overlap", rows=40), intercept=backend != "liblinear")
    options = {"max_iter": 1}
    svmqp.solve(problem, backend, options=options)  # importing a library may add filters
    expected_filters = list(warnings.filters)
    expected_stdout = sys.stdout
    changes = []

    def check_state(frame, *_):
        # Libraries set filters briefly inside their own calls, so only svmqp's frames are checked.
        is_changed = sys.stdout is not expected_stdout or warnings.filters != expected_filters
        if is_changed and frame.f_globals["__name__"].startswith("svmqp."):
            changes.append(frame.f_code.co_qualname)

    sys.setprofile(lambda frame, event, _: event == "call" and check_state(frame.f_back))
    try:
        solution = svmqp.solve(problem, backend, options=options)
    finally:
        sys.setprofile(None)
    assert solution.status == "inaccurate", solution.message
    assert changes == []


def test_osqp_prints_nothing_when_no_constraint_is_active(capfd):
    no_rows = sp.csc_matrix((0, 1))
    qp = svmqp.QP(np.eye(1), -np.ones(1), no_rows, np.zeros(0), no_rows, np.zeros(0), np.zeros(1), np.full(1, 5.0))
    assert get_engine("osqp").solver(qp, {})(1e-6).x == pytest.approx([1], abs=1e-5)
    assert capfd.readouterr().out == ""
