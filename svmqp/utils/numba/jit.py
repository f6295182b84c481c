"""svmqp's numba decorators."""

from collections.abc import Callable
from typing import Any, cast

from svmqp.utils.numba.dispatcher import Dispatcher

# Sums may be reordered, so that they vectorise. Infinities keep their meaning: a hard margin's costs are infinite.
_FAST_MATH = {"contract", "reassoc", "nsz", "arcp"}


def jit[Function: Callable[..., Any]](function: Function, fast_math: set[str] = _FAST_MATH, **options: Any) -> Function:
    """Compile on first use, release the GIL, and keep the IR and the machine code on disk."""
    return cast(Function, Dispatcher(function, options | {"fastmath": fast_math}))


def jit_strict_order[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile without reassociation, for arithmetic whose accuracy depends on its order."""
    return jit(function, {"contract"})


def jit_force_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a small step of a hot loop for LLVM to inline. An ordinary call copies every field of its arrays."""
    return jit(function, forceinline=True)


def jit_inner_step[Function: Callable[..., Any]](function: Function) -> Function:
    """`jit_force_inline` without reassociation."""
    return jit(function, {"contract"}, forceinline=True)
