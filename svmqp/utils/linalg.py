"""LAPACK's Cholesky factorisation for compiled code.

numba's own Cholesky raises an exception where a caller needs to retry, so SciPy's routines are bound directly.
"""

from typing import Any

import numpy as np
import scipy
from llvmlite import binding
from numba import types
from numba.extending import get_cython_function_address

from svmqp.utils.arrays import Floats
from svmqp.utils.numba.jit import jit


def get_routine_address(library: str, name: str) -> int:
    """Return the address of a routine of SciPy's "blas" or "lapack"."""
    return int(get_cython_function_address(f"scipy.linalg.cython_{library}", name))


def _bind_routine(library: str, name: str, argument_count: int) -> Any:
    """Bind a SciPy routine by symbol and not by address, so that callers can be cached on disk."""
    binding.add_symbol(f"svmqp_{name}", get_routine_address(library, name))
    return types.ExternalFunction(f"svmqp_{name}", types.void(*[types.voidptr] * argument_count))


_IS_ILP64 = bool(scipy.show_config(mode="dicts")["Build Dependencies"]["blas"]["cython blas ilp64"])
BlasInt = np.int64 if _IS_ILP64 else np.int32
"""The integer type that this build of SciPy's BLAS and LAPACK takes."""
_dpotrf = _bind_routine("lapack", "dpotrf", 5)
_dtrsv = _bind_routine("blas", "dtrsv", 8)
_dsyrk = _bind_routine("blas", "dsyrk", 10)
# Fortran sees a C-ordered array as its transpose, so its lower triangle is the array's upper triangle.
_LOWER = ord("L")
_NO = ord("N")
_TRANSPOSE = ord("T")


@jit
def factor_cholesky(M: Floats, size: int) -> bool:
    """Overwrite the upper triangle of M[:size, :size] with R, where RᵀR = M. Return whether M is positive definite."""
    uplo = np.empty(1, np.uint8)
    uplo[0] = _LOWER
    integers = np.empty(3, BlasInt)
    integers[0] = size  # n
    integers[1] = M.shape[1]  # lda
    integers[2] = 0  # info
    _dpotrf(uplo.ctypes, integers.ctypes, M.ctypes, integers[1:].ctypes, integers[2:].ctypes)
    return integers[2] == 0


@jit
def solve_cholesky(R: Floats, vector: Floats) -> None:
    """Overwrite `vector` with (RᵀR)⁻¹ vector, for an upper triangular Cholesky factor R."""
    flags = np.empty(3, np.uint8)
    flags[0] = _LOWER
    flags[1] = _NO
    flags[2] = _TRANSPOSE
    integers = np.empty(3, BlasInt)
    integers[0] = vector.size
    integers[1] = R.shape[1]
    integers[2] = 1
    uplo = flags.ctypes
    no = flags[1:].ctypes
    n = integers.ctypes
    lda = integers[1:].ctypes
    incx = integers[2:].ctypes
    _dtrsv(uplo, no, no, n, R.ctypes, lda, vector.ctypes, incx)
    _dtrsv(uplo, flags[2:].ctypes, no, n, R.ctypes, lda, vector.ctypes, incx)


@jit
def add_rank_k_update(A: Floats, row_count: int, alpha: float, M: Floats) -> None:
    """Add alpha · A[:row_count]ᵀ A[:row_count] to the upper triangle of M."""
    flags = np.empty(2, np.uint8)
    flags[0] = _LOWER
    flags[1] = _NO
    integers = np.empty(2, BlasInt)
    integers[0] = M.shape[0]
    integers[1] = row_count
    scalars = np.empty(2)
    scalars[0] = alpha
    scalars[1] = 1.0  # beta
    n = integers.ctypes
    k = integers[1:].ctypes
    _dsyrk(flags.ctypes, flags[1:].ctypes, n, k, scalars.ctypes, A.ctypes, n, scalars[1:].ctypes, M.ctypes, n)
