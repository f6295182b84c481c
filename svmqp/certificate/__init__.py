"""Certificates: bounds on the optimum, KKT residuals, and witnesses of infeasibility."""

from svmqp.certificate.api import certify
from svmqp.certificate.result import Candidate, Certificate

__all__ = ["Candidate", "Certificate", "certify"]
