"""A Numba type for a vector of sixteen float32 values, and the intrinsics that operate on it.

LLVM's loop vectoriser does not keep a tile of accumulators in registers, so the distance loop uses explicit vectors.
LLVM maps each vector to the target's registers: one for AVX-512, two for AVX2 or four for NEON.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir  # type: ignore[import-untyped]
from numba import extending, types

LANES = 16
# Only AVX-512 has enough registers for sixteen vector accumulators.
HAS_AVX512 = bool(binding.get_host_cpu_features().get("avx512f"))
intrinsic: Callable[..., Callable[..., Any]] = extending.intrinsic
_LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _VectorType(types.Type):
    pass


_vector_type = _VectorType("Float32Vector")
_PrimitiveModel: Any = extending.models.PrimitiveModel
extending.register_model(_VectorType)(lambda manager, numba_type: _PrimitiveModel(manager, numba_type, _LLVM_VECTOR))


def _emit_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), _LLVM_VECTOR.as_pointer())


def _emit_broadcast(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(_LLVM_VECTOR(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), LANES)(None))


def _emit_multiply_add(builder: Any, left: Any, right: Any, total: Any) -> Any:
    function = builder.module.declare_intrinsic(
        f"llvm.fmuladd.v{LANES}f32", fnty=ir.FunctionType(_LLVM_VECTOR, [_LLVM_VECTOR] * 3)
    )
    return builder.call(function, [left, right, total])


@intrinsic
def make_zero_vector(_: Any) -> Any:
    """Return a vector with 0 in every lane."""
    return _vector_type(), lambda *_: _LLVM_VECTOR(None)


@intrinsic
def hide_from_optimizer(_: Any, integer: Any) -> Any:
    """Return `integer` through an optimisation barrier, so that LLVM cannot unroll a loop and spill registers."""

    def emit_code(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        llvm_type = arguments[0].type
        return builder.asm(ir.FunctionType(llvm_type, [llvm_type]), "", "=r,0", arguments, side_effect=False)

    return integer(integer), emit_code


@intrinsic
def load_vector(_: Any, array: Any, offset: Any) -> Any:
    """Return the vector at a flat `offset` of a contiguous float32 `array`."""

    def emit_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(_emit_pointer(context, builder, array, *arguments), align=4)

    return _vector_type(array, types.intp), emit_code


@intrinsic
def store_vector(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` at a flat `offset` of a contiguous float32 `array`."""

    def emit_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        builder.store(arguments[2], _emit_pointer(context, builder, array, *arguments[:2]), align=4)

    return types.void(array, types.intp, _vector_type), emit_code


@intrinsic
def add_product(_: Any, total: Any, vector: Any, scalar: Any) -> Any:
    """Return `total + vector * scalar`."""

    def emit_code(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        return _emit_multiply_add(builder, arguments[1], _emit_broadcast(builder, arguments[2]), arguments[0])

    return _vector_type(_vector_type, _vector_type, types.float32), emit_code


@intrinsic
def add_squared_difference(_: Any, total: Any, vector: Any, scalar: Any) -> Any:
    """Return `total + (vector - scalar) ** 2`."""

    def emit_code(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        difference = builder.fsub(arguments[1], _emit_broadcast(builder, arguments[2]))
        return _emit_multiply_add(builder, difference, difference, arguments[0])

    return _vector_type(_vector_type, _vector_type, types.float32), emit_code
