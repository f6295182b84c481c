"""Experiments: a grid of problems and backends, run in worker processes and kept in a store.

`spec` reads an experiment, `grid` expands it, and `plan` keys each run by a hash of its inputs. `runner` submits the
missing runs to an executor, where a `supervisor` enforces the limits on a `worker` process. `store` saves the
`records`, and `results` reads them back.
"""

from svmqp.experiment.records import Case, ProblemSummary, Run
from svmqp.experiment.results import Results
from svmqp.experiment.runner import run
from svmqp.experiment.spec import Experiment

__all__ = ["Case", "Experiment", "ProblemSummary", "Results", "Run", "run"]
