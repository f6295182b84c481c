"""Search for inputs on which svmqp is slow, with random data, scalings, estimators, kernels and parameters.

python experiments/sweep.py [--seed N] [--draws N] [--min-rows N] [--max-rows N] [--data-dir DIR] [--csv FILE]

Each draw is fitted, and its rows are predicted, by svmqp's estimator and by the same estimator of scikit-learn and of
scikit-learn-intelex, if that is installed. All use their default tolerance and every core, and svmqp's fit must be
certified. A time is the minimum of two runs. A peer that times out is charged its timeout.
"""

import argparse
import csv
import importlib
import math
import statistics
import time
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sweep_draws import Draw, generate_draws

from svmqp.utils.parallel.workers import ResetTimeout, Worker, WorkerDiedError

MODULES = {"svmqp": "svmqp", "libsvm": "sklearn.svm", "intelex": "sklearnex.svm"}
MIN_PEER_TIMEOUT = 3.0
SVMQP_TIMEOUT = 60.0
NOTICEABLE_SECONDS = 0.1


def measure_fit(library: str, draw: Draw, timeout: float) -> Iterator[Any]:
    """Yield the seconds of each run, with its certified gap or its error message. This runs in a worker."""
    warnings.simplefilter("ignore")
    estimator_class = getattr(importlib.import_module(MODULES[library]), draw.estimator)
    X, y = draw.load_data()
    cache_option = {} if library == "svmqp" or draw.estimator == "LinearSVC" else {"cache_size": 2000}
    for _ in range(2):
        yield ResetTimeout(timeout)
        start = time.perf_counter()
        try:
            model = estimator_class(**draw.parameters, **cache_option).fit(X, y)
        except ValueError as error:
            yield math.nan, str(error)
            return
        model.predict(X)
        seconds = time.perf_counter() - start
        yield seconds, model.certificate_.gap if library == "svmqp" else None
        if seconds > 1 and library != "svmqp":  # a peer has no warm-up that would show at this duration
            return


def measure_in_worker(worker: Worker, library: str, draw: Draw, timeout: float) -> tuple[float, Any]:
    try:
        runs = worker.stream(measure_fit, library, draw, timeout)
        return min(run for run in runs if not isinstance(run, ResetTimeout))
    except TimeoutError, WorkerDiedError:
        return timeout, math.inf


def list_peers(draw: Draw) -> list[str]:
    has_intelex = find_spec("sklearnex") and draw.estimator not in ("OneClassSVM", "LinearSVC")
    return ["intelex", "libsvm"] if has_intelex else ["libsvm"]


def benchmark_draw(workers: dict[str, Worker], draw: Draw) -> dict[str, Any]:
    seconds, gap = measure_in_worker(workers["svmqp"], "svmqp", draw, SVMQP_TIMEOUT)
    row = {"draw": draw.number, "problem": str(draw), "svmqp": seconds, "gap": gap, "peer": math.nan, "stopped": False}
    if math.isnan(seconds):
        return row | {"ratio": math.nan}
    timeout = max(MIN_PEER_TIMEOUT, 2 * seconds)
    peer_seconds = timeout
    for library in list_peers(draw):  # the second peer runs only while it could still be the faster
        measured_seconds, _ = measure_in_worker(workers[library], library, draw, peer_seconds)
        peer_seconds = min(peer_seconds, measured_seconds)  # min ignores the NaN of a peer that raised
    return row | {"peer": peer_seconds, "stopped": peer_seconds == timeout, "ratio": peer_seconds / seconds}


def format_summary(rows: list[dict[str, Any]]) -> Iterator[str]:
    refused = [row for row in rows if math.isnan(row["svmqp"])]
    uncertified = [row for row in rows if row not in refused and not row["gap"] <= 1e-6]
    ranked = sorted((row for row in rows if row not in refused + uncertified), key=lambda row: row["ratio"])
    noticeable = [row for row in ranked if row["peer"] > NOTICEABLE_SECONDS]
    for name, subset in (("certified", ranked), (f"where the peer takes over {NOTICEABLE_SECONDS} s", noticeable)):
        if subset:
            mean = statistics.geometric_mean(row["ratio"] for row in subset)
            yield f"{len(subset)} draws {name}: geometric mean {mean:.1f}, minimum {subset[0]['ratio']:.2f}"
    yield f"{sum(row['stopped'] for row in ranked)} of those ratios are lower bounds, because every peer timed out"
    for name, subset in (("refused", refused), ("not certified", uncertified), ("worst ratios", ranked[:8])):
        if subset:
            yield f"{name}:"
            yield from map(format_row, subset)


def format_row(row: dict[str, Any]) -> str:
    outcome = row["gap"] if isinstance(row["gap"], str) else f"gap {row['gap']:.0e}"
    times = f"{row['svmqp']:.3f} s against {row['peer']:.3f}"
    return f"{row['draw']:4} {row['ratio']:7.2f}  {times}  {row['problem']}, {outcome}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--min-rows", type=int, default=100, help="The size of the smallest problems.")
    parser.add_argument("--max-rows", type=int, default=12_000, help="The size of the largest problems.")
    parser.add_argument("--data-dir", type=Path, metavar="DIR", help="Also draw from the *.svm.gz files here.")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="Write every draw here.")
    arguments = parser.parse_args()
    workers = {library: Worker() for library in MODULES}
    rows = []
    draws = generate_draws(arguments.seed, arguments.draws, arguments.min_rows, arguments.max_rows, arguments.data_dir)
    for draw in draws:
        rows.append(benchmark_draw(workers, draw))
        print(format_row(rows[-1]), flush=True)
    print("", *format_summary(rows), sep="\n")
    if arguments.csv:
        with arguments.csv.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])


if __name__ == "__main__":
    main()
