"""Writing a QP in free MPS format, with the lower triangle of P in a QUADOBJ section."""

import math
from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp

from svmqp.backends.qp.program import QP
from svmqp.utils.arrays import Floats, Indices, Matrix


def generate_mps(qp: QP) -> Iterator[str]:
    """Yield the file in pieces of at most one section or one column. Numbers round-trip exactly.

    The variables are x1, x2, and so on. The constraints r1, r2, and so on are the rows of A, and then the rows of G.
    """
    yield "NAME svmqp\nROWS\n N  obj\n"
    senses = "E" * len(qp.b) + "G" * len(qp.h)
    yield "".join(f" {sense}  r{row}\n" for row, sense in enumerate(senses, start=1))

    yield "COLUMNS\n"
    constraints = sp.vstack([sp.csc_array(qp.A), sp.csc_array(qp.G)], format="csc")
    for column, cost in enumerate(qp.q.tolist()):
        yield f"    x{column + 1}  obj  {cost!r}\n"  # also when it is zero, because this line declares the variable
        yield _format_entries(f"x{column + 1}", "r", *_get_column(constraints, column))

    yield "RHS\n"
    rhs = np.concatenate([qp.b, qp.h])
    yield _format_entries("rhs", "r", np.arange(len(rhs)), rhs)

    yield "BOUNDS\n"
    for column, (lower, upper) in enumerate(zip(qp.lower.tolist(), qp.upper.tolist(), strict=True), start=1):
        yield _format_bounds(f"x{column}", lower, upper)

    yield "QUADOBJ\n"
    for column in range(len(qp.q)):
        rows, values = _get_column(qp.P, column)
        is_in_triangle = rows >= column
        yield _format_entries(f"x{column + 1}", "x", rows[is_in_triangle], values[is_in_triangle])
    yield "ENDATA\n"


def _get_column(matrix: Matrix, column: int) -> tuple[Indices, Floats]:
    """Return the row indices and the values in one column of a dense or CSC matrix."""
    if not sp.issparse(matrix):
        return np.arange(len(matrix)), matrix[:, column]
    span = slice(matrix.indptr[column], matrix.indptr[column + 1])
    return matrix.indices[span], matrix.data[span]


def _format_entries(column_name: str, row_prefix: str, rows: Indices, values: Floats) -> str:
    entries = zip(rows.tolist(), values.tolist(), strict=True)
    return "".join(f"    {column_name}  {row_prefix}{row + 1}  {value!r}\n" for row, value in entries if value != 0)


def _format_bounds(name: str, lower: float, upper: float) -> str:
    if lower == upper:
        return f" FX bound  {name}  {lower!r}\n"
    if lower == -math.inf and upper == math.inf:
        return f" FR bound  {name}\n"
    lower_line = f" MI bound  {name}\n" if lower == -math.inf else f" LO bound  {name}  {lower!r}\n"
    return lower_line if upper == math.inf else f"{lower_line} UP bound  {name}  {upper!r}\n"
