"""Running a backend under the certificate, for one problem or for the subproblems of a multiclass model."""

from svmqp.solving.api import solve, solve_path

__all__ = ["solve", "solve_path"]
