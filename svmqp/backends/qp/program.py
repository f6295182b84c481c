"""A quadratic programme, its solution, and the interface of a QP engine. Nothing here is specific to SVMs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from svmqp.backends.progress import SolverTimer
from svmqp.utils.arrays import Floats, Matrix
from svmqp.utils.errors import InputError, is_system_error
from svmqp.utils.imports import describe_distribution
from svmqp.utils.parallel.deadline import Deadline


@dataclass(frozen=True, eq=False)
class QP:
    """The problem: minimise ½ xᵀPx + q·x subject to A x = b, G x ≥ h and lower ≤ x ≤ upper.

    Attributes
    ----------
    P : ndarray or CSC matrix of shape (n, n)
        Symmetric and positive semi-definite.
    q : ndarray of shape (n,)
        The linear term.
    A, G : CSC matrix with n columns
        The equality and inequality constraints. Either may have no rows.
    b, h : ndarray
        Their right-hand sides.
    lower, upper : ndarray of shape (n,)
        The bounds on x, which may be infinite.

    Examples
    --------
    >>> import numpy as np, scipy.sparse as sp, svmqp
    >>> no_rows, empty = sp.csc_matrix((0, 1)), np.zeros(0)
    >>> qp = svmqp.QP(np.eye(1), -np.ones(1), no_rows, empty, no_rows, empty, np.zeros(1), np.full(1, np.inf))
    >>> qp.P.shape
    (1, 1)
    """

    P: Matrix
    q: Floats
    A: Matrix
    b: Floats
    G: Matrix
    h: Floats
    lower: Floats
    upper: Floats


@dataclass(frozen=True, eq=False)
class QPResult:
    """The result of one call to an engine.

    The multipliers are signed so that P x + q + Aᵀ equality − Gᵀ inequality − bound = 0. An engine that has no
    multipliers passes None for all three.

    Attributes
    ----------
    x : ndarray
        The solution.
    equality : ndarray or None
        The multipliers of A x = b.
    inequality : ndarray or None
        The non-negative multipliers of G x ≥ h.
    bound : ndarray or None
        Positive where a lower bound is active, and negative where an upper bound is.
    claim : str
        The engine's own status.
    claims_optimal : bool or None
        Whether that status reports success. None if the engine reports no status.
    iterations : int, optional
        The iteration count of this call alone.
    tolerance : float, optional
        The loosest tolerance in effect, if it can differ from the one that svmqp passed.
    solver_seconds : float, optional
        The solver's own time for this call. It replaces the wall time, and is marked as self-reported.

    Examples
    --------
    >>> import numpy as np, svmqp
    >>> svmqp.QPResult(np.ones(2), None, None, None, "solved", True).claims_optimal
    True
    """

    x: Floats
    equality: Floats | None
    inequality: Floats | None
    bound: Floats | None
    claim: str
    claims_optimal: bool | None
    iterations: int | None = None
    tolerance: float | None = None
    solver_seconds: float | None = None


class EngineError(RuntimeError):
    """An engine raises this when it has no solution to return. The message gives the cause.

    Examples
    --------
    >>> import svmqp
    >>> str(svmqp.EngineError("the factorisation failed"))
    'the factorisation failed'
    """


class Engine(ABC):
    """The base class of a QP solver, which serves the backends `primal` and `dual`.

    Attributes
    ----------
    resumes : bool, default=False
        Whether each call continues from the previous one. Loose tolerances then cost little, and are tried first.
    headroom : float, default=1000
        The ratio of the target gap to the engine tolerance that usually achieves it.

    Examples
    --------
    >>> import svmqp
    >>> class Unfinished(svmqp.Engine):
    ...     def solver(self, qp, options):
    ...         raise svmqp.EngineError("not implemented")
    >>> problem = svmqp.Problem([[0.0], [1.0]], [0, 1])
    >>> print(svmqp.solve(problem, "dual", options={"engine": Unfinished}).status)
    failed
    """

    resumes = False
    headroom = 1000.0

    @property
    def name(self) -> str:
        """The name in results and reports."""
        return type(self).__name__.lower()

    @abstractmethod
    def solver(self, qp: QP, options: Mapping[str, Any]) -> Callable[[float | None], QPResult]:
        """Set up a solver for one QP.

        Parameters
        ----------
        qp : QP
            The problem.
        options : mapping
            The user's settings for the engine, which override all others.

        Returns
        -------
        callable
            Solves `qp` to a tolerance, or at the engine's defaults for None. It is called with decreasing tolerances,
            and returns a `QPResult` or raises `EngineError`.
        """

    def get_settings(self, options: Mapping[str, Any], tighten: bool) -> dict[str, Any]:
        """Return every setting in effect. The default implementation knows only `options`.

        Parameters
        ----------
        options : mapping
            The user's settings for the engine.
        tighten : bool
            False if the engine runs once at its own defaults.

        Returns
        -------
        dict
            The value of each setting. A tolerance that svmqp varies has the value "tightened".
        """
        return dict(options)

    def get_version(self) -> str:
        """Return the solver's name and version.

        Returns
        -------
        str
            By default, the distribution that provides the class, or "" if there is none.
        """
        return describe_distribution(type(self).__module__)

    def accepts_tolerance(self, options: Mapping[str, Any]) -> bool:
        """Return whether the tolerance affects the solve. If not, svmqp solves each QP only once.

        Parameters
        ----------
        options : mapping
            The user's settings for the engine.

        Returns
        -------
        bool
            True by default.
        """
        return True

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Raise `InputError` for invalid options. The default implementation solves a QP in one variable.

        Parameters
        ----------
        options : mapping
            The user's settings for the engine.
        """
        row = sp.csc_matrix(np.ones((1, 1)))
        qp = QP(row, np.zeros(1), row[:0], np.zeros(0), row, np.ones(1), np.zeros(1), np.full(1, np.inf))
        try:
            self.solver(qp, options)(None)
        except Exception as error:  # any other error is reported by the solves that meet it
            if isinstance(error, InputError) or is_system_error(error):
                raise

    def _bind_clocks(self, deadline: Deadline, timer: SolverTimer) -> Engine:
        """Return the engine to use for one solve. An engine that stops at `deadline` or pauses `timer` overrides it."""
        return self


def read_attributes(settings: object) -> dict[str, Any]:
    """Return the public scalar attributes of a solver's settings object, with enum members as their names."""
    values = {name: getattr(settings, name) for name in dir(settings) if not name.startswith("_")}
    values = {name: getattr(value, "name", value) for name, value in values.items() if not callable(value)}
    return {name: value for name, value in values.items() if isinstance(value, int | float | str)}
