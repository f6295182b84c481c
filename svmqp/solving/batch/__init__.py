"""Compiled batches, which solve and certify many small subproblems without returning to Python for each."""

from svmqp.solving.batch.base import Batch
from svmqp.solving.batch.selection import select_batch_class

__all__ = ["Batch", "select_batch_class"]
