"""Machine-level operations that Numba lacks, written in LLVM IR. None checks bounds.

Plain Numba either cannot express them or is measurably slower. The docstrings say by how much.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

#: The number of values that `find_block_changes` and `find_block_nonzeros` read: one for each bit of a uint64.
BLOCK = 64
#: The number of values that `find_vector_argmax` reads.
LANES = 16
_CACHE_LINE = 64
_PREFETCH_BYTES = 4096


# Helpers for code that writes LLVM


def _emit_prefetch(builder: Any, pointer: Any, byte_count: int) -> None:
    """Emit prefetches for a sequential loop that currently reads `byte_count` bytes at `pointer`.

    The hardware prefetcher stops at each 4 kB page boundary. Without this, an update on labels takes a third longer.
    """
    int8 = ir.IntType(8)
    int32 = ir.IntType(32)
    for line_offset in range(0, byte_count, _CACHE_LINE):
        prefetch = builder.module.declare_intrinsic(
            "llvm.prefetch",
            [int8.as_pointer()],
            ir.FunctionType(ir.VoidType(), [int8.as_pointer(), int32, int32, int32]),
        )
        prefetch_address = builder.gep(
            builder.bitcast(pointer, int8.as_pointer()), [int32(_PREFETCH_BYTES + line_offset)]
        )
        # For reading, into every cache level, as data. A prefetch past the array's end is harmless.
        builder.call(prefetch, [prefetch_address, int32(0), int32(3), int32(1)])


def emit_shuffle(builder: Any, pair: Sequence[Any], lanes: list[int]) -> Any:
    """Emit a vector of the elements at the indices `lanes` in the concatenation of the two vectors in `pair`."""
    return builder.shuffle_vector(*pair, ir.VectorType(ir.IntType(32), len(lanes))(lanes))


def emit_broadcast(builder: Any, value: Any, vector_type: Any) -> Any:
    """Emit a vector of `vector_type` with the integer `value`, truncated, in every lane."""
    inserted = builder.insert_element(
        vector_type(ir.Undefined), builder.trunc(value, vector_type.element), ir.IntType(32)(0)
    )
    return emit_shuffle(builder, (inserted, inserted), [0] * vector_type.count)


def _emit_element_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def _emit_vector_load(builder: Any, pointer: Any, vector: Any) -> Any:
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)


# Memory by address


@intrinsic
def copy_bytes(_typing: Any, _destination: Any, _source: Any, _byte_count: Any) -> Any:
    """Copy `_byte_count` bytes from the address `_source` to the address `_destination`, like C's `memcpy`."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        cgutils.raw_memcpy(builder, *(builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2]), args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def cast_to_pointer(_typing: Any, _address: Any, element_type: Any) -> Any:
    """Return `_address` as a pointer to values of `element_type`, which is indexed like an array.

    Unlike an array it has no reference count, which would cost more than a short loop.
    """
    pointer_type = types.CPointer(element_type.dtype)

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(pointer_type))

    return pointer_type(types.int64, element_type), generate


@numba.njit(inline="always")
def load_integer(address: int, width: int, index: int) -> int:
    """Return element `index` of the array of signed `width`-byte integers at `address`."""
    if width == 8:
        return cast_to_pointer(address, np.int64)[index]
    if width == 1:
        return cast_to_pointer(address, np.int8)[index]
    return cast_to_pointer(address, np.int32)[index] if width == 4 else cast_to_pointer(address, np.int16)[index]


@intrinsic
def load_scalar(_typing: Any, values: Any, _index: Any) -> Any:
    """Return `values[_index]` for a pointer to integers, by a scalar load. A vector gather is often slower."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.gep(args[0], [args[1]]), "unordered", values.dtype.bitwidth // 8)

    return values.dtype(values, types.int64), generate


# Reading a block at a time


@intrinsic
def find_block_changes(_typing: Any, values: Any, _start: Any) -> Any:
    """Return a uint64 whose bit k is set if `values[_start + k]` differs bitwise from the preceding value.

    A plain loop takes a sixteenth longer on real labels, and 50% longer on noise.
    """

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.IntType(values.dtype.bitwidth), BLOCK)
        pointer = _emit_element_pointer(context, builder, values, *args)
        current, previous = (
            _emit_vector_load(builder, builder.gep(pointer, [args[1].type(offset)]), vector) for offset in (0, -1)
        )
        _emit_prefetch(builder, pointer, BLOCK * values.dtype.bitwidth // 8)
        return builder.bitcast(builder.icmp_unsigned("!=", current, previous), ir.IntType(BLOCK))

    return types.uint64(values, types.int64), generate


@intrinsic
def find_vector_argmax(_typing: Any, values: Any, _start: Any, _count: Any, _infinity: Any) -> Any:
    """Return the argmax of the `_count` floats from `values[_start]` on, or `_count` if one is NaN. The first tie wins.

    `values` and `_infinity` are the bit patterns of floats, as integers. `LANES` values are always read. With plain
    loops, an update on class-last scores takes three times as long.
    """

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        array, start, count, infinity = args
        width = values.dtype.bitwidth
        vector = ir.VectorType(ir.IntType(width), LANES)
        sign_bit = 1 << width - 1
        pointer = _emit_element_pointer(context, builder, values, array, start)
        _emit_prefetch(builder, pointer, LANES * width // 8)
        bits = _emit_vector_load(builder, pointer, vector)

        # A negative number ranks as minus its magnitude, so -0 equals 0. A NaN of either sign ranks above infinity.
        magnitude = builder.and_(bits, vector(sign_bit - 1))
        is_negative = builder.icmp_unsigned(
            "<=", builder.xor(bits, vector(-sign_bit)), emit_broadcast(builder, infinity, vector)
        )
        rank = builder.select(is_negative, builder.sub(vector(0), magnitude), magnitude)
        is_in_range = builder.icmp_signed("<", vector(list(range(LANES))), emit_broadcast(builder, count, vector))
        rank = builder.select(is_in_range, rank, vector(-sign_bit))

        name = f"llvm.vector.reduce.smax.v{LANES}i{width}"
        signature = ir.FunctionType(vector.element, [vector])
        max_rank = builder.sext(builder.call(builder.module.declare_intrinsic(name, (), signature), [rank]), count.type)
        is_max = builder.bitcast(
            builder.icmp_signed("==", rank, emit_broadcast(builder, max_rank, vector)), ir.IntType(LANES)
        )
        lane = builder.zext(builder.cttz(is_max, ir.IntType(1)(1)), count.type)
        return builder.select(builder.icmp_signed(">", max_rank, infinity), count, lane)

    return types.int64(values, types.int64, types.int64, types.int64), generate


@intrinsic
def _find_full_block_nonzeros(_typing: Any, values: Any, _start: Any) -> Any:
    """Return a uint64 whose bit k is set if `values[_start + k] != 0`, for a pointer to integers."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        vector = ir.VectorType(context.get_data_type(values.dtype), BLOCK)
        block = _emit_vector_load(builder, builder.gep(args[0], [args[1]]), vector)
        return builder.bitcast(builder.icmp_unsigned("!=", block, vector(0)), ir.IntType(BLOCK))

    return types.uint64(values, types.int64), generate


@numba.njit(inline="always")
def find_block_nonzeros(values: Any, start: int, stop: int) -> np.uint64:
    """Return a uint64 whose bit k is set if `values[start + k] != 0` and `start + k < stop`.

    Iterating over its bits needs no branch that depends on a single value.
    """
    return _find_full_block_nonzeros(values, start) & ~np.uint64(0) >> np.uint64(max(start + BLOCK - stop, 0))


@intrinsic
def find_lowest_set_bit(_typing: Any, _bits: Any) -> Any:
    """Return the index of the lowest set bit of `_bits`."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.uint64), generate
