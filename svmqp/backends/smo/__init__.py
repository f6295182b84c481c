"""Two-level sequential minimal optimisation: a working set is selected, and its subproblem is solved in compiled code.

A face is the set of points at which the same variables are free, which means strictly between their bounds. An active
variable is one that shrinking has not removed.
"""

from svmqp.backends.smo.backend import SMO

__all__ = ["SMO"]
