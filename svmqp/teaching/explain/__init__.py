"""A worked example: one problem, with every step from its primal to its answer written out."""

from svmqp.teaching.explain.explanation import Explanation, explain

__all__ = ["Explanation", "explain"]
