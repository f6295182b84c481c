"""PIQP, a proximal interior-point solver, called directly."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import piqp
import scipy.sparse as sp

from svmqp.backends.base import TIGHTENED
from svmqp.backends.qp.program import QP, Engine, QPResult, read_attributes
from svmqp.utils.arrays import Indices
from svmqp.utils.errors import InputError, build_unknown_name_error

PIQP_TOLERANCE_NAMES = ("eps_abs", "eps_rel", "eps_duality_gap_abs", "eps_duality_gap_rel")
_TIGHTENING_SETTINGS = {"max_iter": 150, "preconditioner_iter": 2}
"""The formulations are already scaled, so the default ten equilibration passes only take time."""
_MIN_MULTISTAGE_ROW_NNZ = 120
"""The non-zeros per row of G above which dense blocks beat PIQP's scalar sparse factorisation."""
_MIN_MULTISTAGE_DENSITY = 0.3


class PIQP(Engine):
    headroom = 10.0  # its stopping test includes the duality gap

    def get_settings(self, options: Mapping[str, Any], tighten: bool) -> dict[str, Any]:
        kkt_solver = "dense_cholesky for a dense P, else sparse_ldlt"
        overrides: dict[str, Any] = {}
        if tighten:
            kkt_solver += " (sparse_multistage first if G has a dense block)"
            overrides = _TIGHTENING_SETTINGS | dict.fromkeys(PIQP_TOLERANCE_NAMES, TIGHTENED)
        return {**read_piqp_defaults(), "kkt_solver": kkt_solver, **overrides, **options}

    def get_version(self) -> str:
        return f"piqp {piqp.__version__}"

    def solver(self, qp: QP, options: Mapping[str, Any]) -> Callable[[float | None], QPResult]:
        permutation = _find_arrow_permutation(qp)

        def solve(tolerance: float | None) -> QPResult:
            nonlocal permutation
            if tolerance is None:
                return _solve_qp(qp, options)
            settings = {**_TIGHTENING_SETTINGS, **dict.fromkeys(PIQP_TOLERANCE_NAMES, tolerance), **options}
            if permutation is None:
                return _solve_qp(qp, settings)
            first_result = _solve_multistage(qp, settings, permutation)
            permutation = None  # the multistage factorisation is faster but less accurate, so it is tried only once
            if first_result.claims_optimal:
                return first_result
            result = _solve_qp(qp, settings)
            return replace(result, iterations=(first_result.iterations or 0) + (result.iterations or 0))

        return solve


def read_piqp_defaults() -> dict[str, Any]:
    """Return the default settings of the installed PIQP's sparse solver."""
    return read_attributes(piqp.SparseSolver().settings)


def _solve_qp(qp: QP, settings: Mapping[str, Any]) -> QPResult:
    if sp.issparse(qp.P):
        solver = piqp.SparseSolver()
        P = qp.P
        A = qp.A
        G = qp.G
    else:
        solver = piqp.DenseSolver()
        P = qp.P.T
        A = qp.A.toarray("F")
        G = qp.G.toarray("F")
    for name, value in settings.items():
        if not hasattr(solver.settings, name):
            raise build_unknown_name_error("piqp option", name, read_piqp_defaults())
        try:
            setattr(solver.settings, name, value)
        except TypeError:
            raise InputError(f"piqp's option {name} cannot be {value!r}.") from None
    solver.setup(P, qp.q, A, qp.b, G, qp.h, np.full(len(qp.h), np.inf), qp.lower, qp.upper)
    status = solver.solve()
    if status == piqp.Status.PIQP_INVALID_SETTINGS:
        raise InputError(f"piqp refuses the value of an option among {', '.join(settings)}.")
    result = solver.result
    return QPResult(
        np.array(result.x),
        np.array(result.y),
        np.array(result.z_l),
        result.z_bl - result.z_bu,
        claim=status.name.removeprefix("PIQP_").lower().replace("_", " "),
        claims_optimal=status == piqp.Status.PIQP_SOLVED,
        iterations=result.info.iter,
        tolerance=max(getattr(solver.settings, name) for name in PIQP_TOLERANCE_NAMES),
    )


def _find_arrow_permutation(qp: QP) -> Indices | None:
    """If G is a dense block beside columns with one entry each, return the permutation that puts those first."""
    if len(qp.b) or not sp.issparse(qp.P) or qp.G.nnz < _MIN_MULTISTAGE_ROW_NNZ * len(qp.h):
        return None
    is_in_block = np.diff(qp.G.indptr) > 1
    block_width = is_in_block.sum()
    is_dense = qp.G.nnz > _MIN_MULTISTAGE_DENSITY * len(qp.h) * block_width
    return np.argsort(is_in_block, kind="stable") if is_dense and block_width <= len(qp.h) + 1 else None


def _solve_multistage(qp: QP, settings: Mapping[str, Any], permutation: Indices) -> QPResult:
    permuted = replace(
        qp,
        P=qp.P[permutation][:, permutation],
        q=qp.q[permutation],
        A=qp.A[:, permutation],
        G=qp.G[:, permutation],
        lower=qp.lower[permutation],
        upper=qp.upper[permutation],
    )
    result = _solve_qp(permuted, {"kkt_solver": piqp.KKTSolver.sparse_multistage, **settings})
    assert result.bound is not None
    inverse = np.argsort(permutation)
    return replace(result, x=result.x[inverse], bound=result.bound[inverse])
