"""SIMD vectors for compiled code, as numba intrinsics.

LLVM vectorises one loop at a time, and stores and reloads between two loops. A value of `SIMDType` stays in registers
through a whole formula. In an operation on vectors, every argument but the first may be a scalar.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model

_, _, _CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()
SIMD_BYTES = 256 if "+avx512f" in _CPU_FEATURES else 128
"""Four AVX-512 or AVX2 registers. Fewer leave the CPU too little independent work, and more spill to memory."""
_FLAGS = ["contract"]
_INT32 = ir.IntType(32)

EXP2_ERROR = 5.0
"""The relative error of `simd_exp2_minus` in float64, in units of roundoff, with or without fused multiply-add.

The tests derive it from `EXP2_FLOAT64_COEFFICIENTS` in exact arithmetic.
"""
EXP2_FLOAT64_COEFFICIENTS = (
    4.455818030913187e-10,
    7.072586214560617e-09,
    1.0178057086967839e-07,
    1.3215442586429442e-06,
    1.5252733841558445e-05,
    0.00015403530441738844,
    0.0013333558146406467,
    0.009618129107606887,
    0.055504108664821625,
    0.24022650695910097,
    0.6931471805599453,
)
"""(2^r − 1) / r on |r| ≤ ½, highest degree first: the Taylor series after Chebyshev economisation."""
EXP2_FLOAT32_ERROR = 16.0
"""`EXP2_ERROR` for float32 with no shift. Horner's rule and the polynomial's own error need under half of it."""
_EXP2_FLOAT32_COEFFICIENTS = (
    0.00015461447461298115,
    0.0013390867351353243,
    0.009618056669891503,
    0.05550357104253052,
    0.2402265092234271,
    0.6931471880293425,
)
_EXP2_FORMATS: dict[str, tuple[Any, tuple[float, ...], int]] = {
    "float": (np.float32, _EXP2_FLOAT32_COEFFICIENTS, -60),
    "double": (np.float64, EXP2_FLOAT64_COEFFICIENTS, -400),
}
"""For each LLVM type: its dtype, its coefficients, and a minimum x that keeps later products from being subnormal."""


class SIMDType(types.Type):
    def __init__(self, dtype: Any, byte_count: int) -> None:
        self.dtype = dtype
        self.count = 8 * byte_count // dtype.bitwidth
        super().__init__(f"SIMD({self.count} x {dtype})")


@register_model(SIMDType)
class _SIMDModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: SIMDType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.count))


def _build_broadcast(context: Any, builder: Any, vector_type: SIMDType, value_type: Any, value: Any) -> Any:
    """Return `value` as a vector. A scalar is copied to every lane."""
    if isinstance(value_type, SIMDType):
        return value
    zeros = context.get_value_type(vector_type)(None)
    vector = builder.insert_element(zeros, context.cast(builder, value, value_type, vector_type.dtype), _INT32(0))
    return builder.shuffle_vector(vector, zeros, ir.VectorType(_INT32, vector_type.count)(None))


def _type_operation(build: Callable[..., Any], *argument_types: Any, result_type: Any = None) -> Any:
    """Return the signature and the code generator of an intrinsic whose code is `build(builder, *vectors)`."""
    vector_type = argument_types[0]

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        arguments = zip(argument_types, values, strict=True)
        return build(builder, *(_build_broadcast(context, builder, vector_type, *each) for each in arguments))

    return (result_type or vector_type)(*argument_types), generate


def _build_element_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def _type_lane_count(_: Any, array: Any) -> Any:
    count = SIMDType(array.dtype, SIMD_BYTES).count
    return types.int64(array), lambda context, *_: context.get_constant(types.int64, count)


def _type_pointer(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _build_element_pointer(context, builder, array, *values)

    return types.CPointer(array.dtype)(array, types.int64), generate


def _type_load(array: Any, byte_count: int) -> Any:
    vector_type = SIMDType(array.dtype, byte_count)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer = _build_element_pointer(context, builder, array, *values)
        return builder.load(builder.bitcast(pointer, context.get_value_type(vector_type).as_pointer()), align=4)

    return vector_type(array, types.int64), generate


def _type_store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        pointer = _build_element_pointer(context, builder, array, *values[:2])
        builder.store(values[2], builder.bitcast(pointer, values[2].type.as_pointer()), align=4)

    return (types.void(array, types.int64, vector), generate) if vector.dtype == array.dtype else None


def _type_broadcast(array: Any, scalar: Any, byte_count: int) -> Any:
    vector_type = SIMDType(array.dtype, byte_count)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _build_broadcast(context, builder, vector_type, scalar, values[1])

    return vector_type(array, scalar), generate


def _type_prefetch(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        pointer = builder.bitcast(_build_element_pointer(context, builder, array, *values), ir.IntType(8).as_pointer())
        arguments = [pointer, _INT32(0), _INT32(3), _INT32(1)]  # for reading, with high locality, into the data cache
        signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature), arguments)

    return types.void(array, types.uint64), generate


def _type_scalar_fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    signature = types.float64(types.float64, types.float64, types.float64)
    return signature, lambda context, builder, _, values: builder.fma(*values)


def _build_add(builder: Any, a: Any, b: Any) -> Any:
    return builder.fadd(a, b, flags=_FLAGS)


def _build_multiply(builder: Any, a: Any, b: Any) -> Any:
    return builder.fmul(a, b, flags=_FLAGS)


def _build_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _build_add(builder, _build_multiply(builder, a, b), c)


def _build_abs(builder: Any, a: Any) -> Any:
    name = f"llvm.fabs.v{a.type.count}{a.type.element.intrinsic_name}"
    return builder.call(builder.module.declare_intrinsic(name, fnty=ir.FunctionType(a.type, [a.type])), [a])


def _build_sum(builder: Any, a: Any) -> Any:
    while half := a.type.count // 2:
        index_type = ir.VectorType(_INT32, half)
        low = builder.shuffle_vector(a, a, index_type(list(range(half))))
        high = builder.shuffle_vector(a, a, index_type(list(range(half, 2 * half))))
        a = builder.fadd(low, high)
    return builder.extract_element(a, _INT32(0))


def _build_any_not_less(builder: Any, a: Any, b: Any) -> Any:
    bits = builder.bitcast(builder.fcmp_unordered(">=", a, b), ir.IntType(a.type.count))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


def _build_exp2(builder: Any, x: Any, shift: Any) -> Any:
    """Split x exactly into an integer, which is written into the exponent bits, and a remainder for a polynomial.

    numba's exp does not vectorise, and numpy's is ten times slower where it underflows, as a Gaussian often does.
    """
    dtype, coefficients, min_exponent = _EXP2_FORMATS[str(x.type.element)]
    limits = np.finfo(dtype)
    integer_type = ir.VectorType(ir.IntType(limits.bits), x.type.count)
    x = builder.select(builder.fcmp_ordered(">", x, x.type(min_exponent)), x, x.type(min_exponent))
    # Adding this rounds x to an integer, and leaves that integer plus the exponent's bias in the lowest bits.
    magic = x.type(1.5 * 2.0**limits.nmant + (limits.maxexp - 1))
    rounded = builder.fadd(x, magic)
    remainder = builder.fsub(x, builder.fsub(rounded, magic))
    power = builder.bitcast(builder.shl(builder.bitcast(rounded, integer_type), integer_type(limits.nmant)), x.type)
    total = x.type(float(dtype(coefficients[0])))
    for coefficient in coefficients[1:]:
        total = _build_fma(builder, total, remainder, x.type(float(dtype(coefficient))))
    return _build_fma(builder, builder.fmul(power, remainder), total, builder.fsub(power, shift))


get_lane_count: Any = intrinsic(_type_lane_count)
"""The lanes of a vector in the dtype of an array. Unlike `itemsize`, it is a constant to the compiler."""
get_pointer: Any = intrinsic(_type_pointer)
"""The pointer to a flat index of a contiguous array. Unlike a slice, it is indexed with no checks."""
simd_load: Any = intrinsic(lambda _, array, index: _type_load(array, SIMD_BYTES))
"""Load the vector that starts at a flat index of a contiguous array, with no bounds check."""
simd_load_half: Any = intrinsic(lambda _, array, index: _type_load(array, SIMD_BYTES // 2))
simd_store: Any = intrinsic(_type_store)
simd_broadcast: Any = intrinsic(lambda _, array, scalar: _type_broadcast(array, scalar, SIMD_BYTES))
"""Copy a scalar to every lane, in the dtype of an array."""
simd_broadcast_half: Any = intrinsic(lambda _, array, scalar: _type_broadcast(array, scalar, SIMD_BYTES // 2))
prefetch: Any = intrinsic(_type_prefetch)
"""Request the cache line at a flat index, which may lie past the end of the array."""
simd_add: Any = intrinsic(lambda _, a, b: _type_operation(_build_add, a, b))
simd_multiply: Any = intrinsic(lambda _, a, b: _type_operation(_build_multiply, a, b))
simd_fma: Any = intrinsic(lambda _, a, b, c: _type_operation(_build_fma, a, b, c))
"""a · b + c, fused if the CPU has such an instruction."""
simd_abs: Any = intrinsic(lambda _, a: _type_operation(_build_abs, a))
simd_sum: Any = intrinsic(lambda _, a: _type_operation(_build_sum, a, result_type=a.dtype))
"""The pairwise sum of the lanes."""
simd_any_not_less: Any = intrinsic(
    lambda _, a, b: _type_operation(_build_any_not_less, a, b, result_type=types.boolean)
)
"""Whether any lane of a is at least b, or is NaN."""
simd_exp2_minus: Any = intrinsic(lambda _, x, shift: _type_operation(_build_exp2, x, shift))
"""2^x − shift, for an x that is at most about 0. With a shift of 1, small results keep their relative accuracy."""
scalar_fma: Any = intrinsic(_type_scalar_fma)
"""a · b + c on float64 scalars, always rounded once. LLVM calls the C library if the CPU has no such instruction."""
