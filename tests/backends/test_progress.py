from svmqp.backends.progress import StallDetector


def count_iterations_until_stall(get_gap, get_dual, max_iterations=5000):
    detector = StallDetector()
    for iteration in range(1, max_iterations):
        detector.record_iteration(get_gap(iteration), get_dual(iteration))
        if detector.has_stalled(30, 1.0):
            return iteration
    return None


def test_rounding_drift_of_dual_is_a_stall():
    assert count_iterations_until_stall(lambda _: 1e-11, lambda iteration: 1 + 1e-11 * iteration) is not None


def test_increasing_dual_at_constant_gap_is_progress():
    assert count_iterations_until_stall(lambda _: 1.0, float) is None
