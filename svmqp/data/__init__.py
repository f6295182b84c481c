"""Reading data sets from files, bundled sets and OpenML."""

from svmqp.data.dataset import Dataset, Layout
from svmqp.data.loading import load, read, read_like
from svmqp.data.preprocessing import Scaling
from svmqp.data.sources import BUNDLED_NAMES, is_file_source

__all__ = ["BUNDLED_NAMES", "Dataset", "Layout", "Scaling", "is_file_source", "load", "read", "read_like"]
