"""The primal and dual QPs on general-purpose engines. They use none of svmqp's own solvers."""

from svmqp.backends.qp.backend import Dual, Primal
from svmqp.backends.qp.program import QP, Engine, EngineError, QPResult

__all__ = ["QP", "Dual", "Engine", "EngineError", "Primal", "QPResult"]
