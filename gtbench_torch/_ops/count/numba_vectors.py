"""The vector machine's elementwise instructions, written as LLVM vector operations.

Plain loops run about as fast, but there are some eighty of them, which triple the compile time. These have no scalar
tail: they continue to the next multiple of `LANES` rows, and every register is padded for that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..numba_intrinsics import emit_broadcast
from .numba_assemble import FORMS, Op

LANES = 32

_BUILDER_METHODS = {Op.ADD: "add", Op.SUB: "sub", Op.MUL: "mul", Op.AND: "and_", Op.OR: "or_", Op.XOR: "xor"}
_SHIFTS = {Op.SHL: "shl", Op.SHR: "ashr"}
_EXTREMES = {Op.MIN: "<", Op.MAX: ">"}
_COMPARISONS = {Op.EQ: "==", Op.NE: "!=", Op.LT: "<", Op.LE: "<=", Op.GT: ">", Op.GE: ">="}


def _make_vector_type(width: int) -> Any:
    return ir.VectorType(ir.IntType(8 * width), LANES)


def _emit_operation(
    builder: Any, op: Op, result_type: Any, a: Callable[..., Any], b: Callable[[], Any], c: Callable[[], Any]
) -> Any:
    """Emit `op` and return its vector of `result_type`. `a`, `b` and `c` emit the loads of the operands."""
    if name := (_BUILDER_METHODS | _SHIFTS).get(op):
        return getattr(builder, name)(a(), b())
    if op in _EXTREMES:
        return builder.select(builder.icmp_signed(_EXTREMES[op], left := a(), right := b()), left, right)
    if op in _COMPARISONS:
        return builder.zext(builder.icmp_signed(_COMPARISONS[op], a(), b()), result_type)
    if op is Op.WHERE:
        return builder.select(builder.icmp_signed("!=", a(1), _make_vector_type(1)(0)), b(), c())
    if op is Op.CONVERT:
        return (builder.sext if (value := a()).type.element.width < result_type.element.width else builder.trunc)(
            value, result_type
        )
    return b()


@intrinsic
def run_vectors(
    _typing: Any, _form_index: Any, _size: Any, _result_address: Any, _a: Any, _b: Any, _c: Any, _constant: Any
) -> Any:
    """Run form `_form_index` on `_size` rows of the operands at `_a`, `_b` and `_c`. If `_b` is 0, use `_constant`."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        form_index, size, result_address, a_address, b_address, c_address, constant = args
        int64 = size.type
        constant_vector = cgutils.alloca_once(builder, _make_vector_type(8))
        has_b_column = builder.icmp_signed("!=", b_address, int64(0))
        b_address = builder.select(has_b_column, b_address, builder.ptrtoint(constant_vector, int64))

        def emit_pointer(address: Any, row: Any, width: int) -> Any:
            return builder.inttoptr(
                builder.add(address, builder.mul(row, int64(width))), _make_vector_type(width).as_pointer()
            )

        def emit_loop(op: Op, width: int, result_width: int) -> None:
            builder.store(
                emit_broadcast(builder, constant, _make_vector_type(width)),
                builder.bitcast(constant_vector, _make_vector_type(width).as_pointer()),
            )
            with cgutils.for_range_slice(builder, int64(0), size, int64(LANES)) as (row, _):
                result = _emit_operation(
                    builder,
                    op,
                    _make_vector_type(result_width),
                    lambda width=width: builder.load(emit_pointer(a_address, row, width), align=1),
                    lambda: builder.load(
                        emit_pointer(b_address, builder.select(has_b_column, row, int64(0)), width), align=1
                    ),
                    lambda: builder.load(emit_pointer(c_address, row, width), align=1),
                )
                builder.store(result, emit_pointer(result_address, row, result_width), align=1)

        exit_block = builder.append_basic_block()
        switch = builder.switch(form_index, exit_block)
        for form, index in FORMS.items():
            switch.add_case(int64(index), case := builder.append_basic_block())
            builder.position_at_end(case)
            emit_loop(*form)
            builder.branch(exit_block)
        builder.position_at_end(exit_block)

    return types.void(*[types.int64] * 7), generate
