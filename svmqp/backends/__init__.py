"""The solvers. Each proposes candidates, and none certifies its own."""

from svmqp.backends.registry import describe_backends, get_backend, get_backend_paths

__all__ = ["describe_backends", "get_backend", "get_backend_paths"]
