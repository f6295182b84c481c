import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController, threadpool_limits

import svmqp
from svmqp.utils.matrix_ops import multiply_rows
from svmqp.utils.parallel import threads
from svmqp.utils.parallel.threads import BlasController, blas_controller

# SCS ships a single-threaded OpenBLAS.
LIBRARIES = [
    each for each in blas_controller.process_setting.libraries if getattr(each, "threading_layer", "") != "disabled"
]
TIMEOUT_SECONDS = 60
needs_openblas = pytest.mark.skipif(not LIBRARIES, reason="this BLAS has no setting for the whole process")


def get_blas_thread_count():
    (count,) = {library.get_num_threads() for library in LIBRARIES}
    return count


def run_on_other_thread(function, *arguments, **options):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments, **options).result()


@pytest.fixture(autouse=True)
def set_user_blas_limit():
    with threadpool_limits(3, "blas"):
        yield


@needs_openblas
def test_small_linear_prediction_does_not_wake_blas_threads():
    thread_counts = []

    class RecordingArray(np.ndarray):
        def __matmul__(self, other):
            thread_counts.append(get_blas_thread_count())
            return super().__matmul__(other)

    multiply_rows(np.ones((200, 100)).view(RecordingArray), np.ones((100, 45)))
    assert thread_counts == [1]


@needs_openblas
def test_innermost_limit_applies_on_any_thread():
    def record_nested_limits():
        seen = []
        with threads.limit_threads(2):
            seen.append(get_blas_thread_count())
            with threads.serial_blas:
                with threads.limit_threads(2):
                    seen.append(get_blas_thread_count())
                seen.append(get_blas_thread_count())
        return [*seen, get_blas_thread_count()]

    assert record_nested_limits() == run_on_other_thread(record_nested_limits) == [2, 2, 1, 3]


@needs_openblas
def test_last_thread_restores_user_setting():
    with ThreadPoolExecutor(1) as other:
        with threads.limit_threads(2):
            other.submit(threads.serial_blas.__enter__).result()
            assert get_blas_thread_count() == 1
        assert get_blas_thread_count() == 1
        other.submit(threads.serial_blas.__exit__).result()
        assert get_blas_thread_count() == 3
        other.submit(ThreadpoolController().limit, limits=2, user_api="blas").result()
        assert get_blas_thread_count() == 2, "svmqp kept control of OpenBLAS"


@needs_openblas
def test_user_change_during_limit_is_kept():
    with threads.serial_blas:
        threadpool_limits(2, "blas")
    assert get_blas_thread_count() == 2


@needs_openblas
def test_parallel_map_uses_serial_blas():
    def get_thread_counts(_):
        return get_blas_thread_count(), threads.get_thread_count()

    with threads.limit_threads(2):
        assert threads.parallel_map(get_thread_counts, range(4)) == [(1, 1)] * 4


def test_per_thread_setting_is_restored_on_each_thread():
    class MKL(threading.local):
        internal_api = "mkl"
        count = 8

        def get_num_threads(self):
            return self.count

        def set_num_threads(self, count):
            self.count = count

    mkl = MKL()
    control = BlasController([mkl])
    with ThreadPoolExecutor(1) as other:
        control.add_request(2)
        other.submit(control.add_request, 1).result()
        assert (mkl.count, other.submit(mkl.get_num_threads).result()) == (2, 1)
        control.remove_request(2)
        other.submit(control.remove_request, 1).result()
        assert (mkl.count, other.submit(mkl.get_num_threads).result()) == (8, 8)


def test_solve_on_other_thread_is_bitwise_identical():
    random = np.random.default_rng(0)
    problem = svmqp.Problem(random.normal(size=(900, 30)), random.integers(2, size=900), kernel="rbf")
    here = svmqp.solve(problem, threads=1)
    assert np.array_equal(here.alpha, run_on_other_thread(svmqp.solve, problem, threads=1).alpha)


def wait_for_cancellation(ended):
    try:
        for _ in range(100 * TIMEOUT_SECONDS):
            threads.parallel_map(time.sleep, [0.005, 0.005])
    except threads.Cancelled:
        ended.append("cancelled")
        raise


@pytest.mark.parametrize("fails_in_caller", [True, False])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_error_in_one_item_cancels_others_and_is_raised(error, fails_in_caller):
    barrier = threading.Barrier(2)
    caller = threading.current_thread()
    ended = []

    def process_item(_):
        barrier.wait(TIMEOUT_SECONDS)
        if (threading.current_thread() is caller) == fails_in_caller:
            raise error
        wait_for_cancellation(ended)

    with threads.limit_threads(2), pytest.raises(error):
        threads.parallel_map(process_item, range(10))
    assert ended == ["cancelled"]
    threads.check_cancelled()


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="it sends a POSIX signal")
def test_sigint_while_waiting_cancels_other_threads(run_script):
    run_script("""
        import signal, threading, time
        from svmqp.utils.parallel import threads

        signal.signal(signal.SIGINT, signal.default_int_handler)
        barrier, main = threading.Barrier(2), threading.main_thread()

        def item(_):
            barrier.wait()
            if threading.current_thread() is not main:
                time.sleep(0.2)
                signal.pthread_kill(main.ident, signal.SIGINT)
                while True:
                    threads.check_cancelled()

        try:
            with threads.limit_threads(2):
                threads.parallel_map(item, range(2))
        except KeyboardInterrupt:
            raise SystemExit(0)
        raise SystemExit(1)
    """)


def test_parallel_map_works_after_the_main_thread_exits(run_script):
    script = """
        import threading
        from svmqp.utils.parallel import threads

        def run_after_main_thread():
            threading.main_thread().join()
            with threads.limit_threads(2):
                print(threads.parallel_map(abs, [-1, -2, -3]))

        threading.Thread(target=run_after_main_thread).start()
    """
    assert run_script(script).stdout.strip() == "[1, 2, 3]"
