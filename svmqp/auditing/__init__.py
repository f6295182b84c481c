"""Audits: certificates for models that any tool has already trained."""

from svmqp.auditing.auditor import audit

__all__ = ["audit"]
