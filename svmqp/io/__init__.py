"""Saving, loading and exporting models and problems."""

from svmqp.io.api import load_model, save_model
from svmqp.io.libsvm_export import export_libsvm
from svmqp.io.qp_export import export_qp

__all__ = ["export_libsvm", "export_qp", "load_model", "save_model"]
