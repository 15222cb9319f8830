"""Run a program on a small vector machine.

The machine is compiled once and serves every configuration. `numba_assemble` translates a program into its code. Each
instruction is a loop over a block of a column, and costs nanoseconds where a tensor operation costs microseconds.

Registers are accessed by address, because the width of their integers is known only at run time.
"""

from __future__ import annotations

import sys
from typing import Any

import numba
import numpy as np
from torch import Tensor

from ..._limits import LIMITS
from ..numba_compile import kernel
from ..numba_intrinsics import (
    BLOCK,
    cast_to_pointer,
    copy_bytes,
    find_block_nonzeros,
    find_lowest_set_bit,
    load_integer,
    load_scalar,
)
from ..runs import is_masked_run
from .columns import Program
from .numba_assemble import RUNS_REGISTER, TOTALS_REGISTER, Op, assemble_program
from .numba_vectors import run_vectors
from .widths import MAX_RUNS

#: Complete sequences are processed in groups of about this many runs, so that stored columns stay in the cache.
_GROUP_RUN_COUNT = 2048
#: The number of rows in a block.
_BLOCK_ROW_COUNT = 1024
#: The initial size of the register memory.
_INITIAL_MEMORY_BYTES = 1 << 21


def count(program: Program, runs: Tensor, totals: Tensor) -> list[np.ndarray]:
    outputs = count_with_memory_limit(program, runs, totals, sys.maxsize)
    assert outputs is not None
    return outputs


def count_with_memory_limit(program: Program, runs: Tensor, totals: Tensor, max_bytes: int) -> list[np.ndarray] | None:
    """Run `count` in at most `max_bytes` of memory. If that is too little, return None and leave `totals` unchanged."""
    packed_runs = runs.numpy()
    byte_count = _INITIAL_MEMORY_BYTES
    is_compact = False
    group_size = len(packed_runs) if program.outputs else _GROUP_RUN_COUNT
    max_run_count = MAX_RUNS if len(packed_runs) <= MAX_RUNS else 1 << 62
    code = assemble_program(program, max_run_count, is_compact)
    while True:  # a long sequence is retried with more memory
        # NumPy requests huge pages. With Numba's allocator, page faults took a third of a chromosome's time.
        word_count = min(byte_count, max_bytes) // 8
        overflow_run_count, outputs = _run_machine(
            *code, packed_runs, group_size, totals.numpy(), np.empty(word_count, dtype=np.int64)
        )
        if overflow_run_count < 0:
            return outputs
        if is_compact and byte_count >= max_bytes:
            return None
        is_compact = is_compact or byte_count >= max_bytes or overflow_run_count >= LIMITS.min_compact_run_count
        code = assemble_program(program, max_run_count, is_compact)
        byte_count = max(
            2 * byte_count,
            int(code.registers[:, 1].sum()) * overflow_run_count + 8 * (_BLOCK_ROW_COUNT + BLOCK) * len(code.registers),
        )


@kernel
def _run_machine(
    loops: np.ndarray,
    instructions: np.ndarray,
    registers: np.ndarray,
    table_count: int,
    runs: np.ndarray,
    group_size: int,
    totals: np.ndarray,
    memory: np.ndarray,
) -> tuple[int, list[np.ndarray]]:
    """Execute the `MachineCode` on `runs` and add the counts to `totals`. `memory` holds the registers.

    For each group of about `group_size` runs, each loop's instructions run on each block of that loop's table.

    Returns:
        -1 and the outputs. If the registers of a group exceed `memory`: its run count, with `totals` unchanged.
    """
    increments = np.zeros(len(totals), dtype=np.int64)
    table_row_counts = np.zeros(table_count, dtype=np.int64)  # in the current group
    addresses = np.zeros(len(registers), dtype=np.int64)
    carries = np.zeros(len(instructions), dtype=np.int64)  # each instruction's state between blocks
    allocations = np.zeros((len(registers), 3), dtype=np.int64)
    outputs = [increments for _ in range(0)]  # empty, but Numba can infer its type

    # Block registers come first, aligned to a cache line. Stored ones follow as the code allocates them.
    base_address = np.int64(memory.ctypes.data)
    addresses[TOTALS_REGISTER] = np.int64(increments.ctypes.data)
    block_word_count = -base_address % 64 // 8
    for register in range(TOTALS_REGISTER + 1, len(registers)):
        if not registers[register, 1]:
            addresses[register] = base_address + 8 * block_word_count
            block_word_count += _BLOCK_ROW_COUNT * registers[register, 0] // 8 + 8
    if block_word_count > len(memory):
        return 0, outputs

    start = 0
    while True:
        stop = min(start + group_size, len(runs))
        while stop < len(runs) and not is_masked_run(runs[stop - 1]):
            stop += 1
        table_row_counts[0] = stop - start
        addresses[RUNS_REGISTER] = np.int64(runs.ctypes.data) + 8 * start
        used_word_count = block_word_count
        for loop in range(len(loops)):
            row_count = table_row_counts[loops[loop, 0]]
            for row in range(0, max(row_count, 1), _BLOCK_ROW_COUNT):
                size = min(_BLOCK_ROW_COUNT, row_count - row)
                for instruction in range(loops[loop, 1], loops[loop, 2]):
                    # fmt: off
                    op = instructions[instruction, 0]
                    table = instructions[instruction, 1]
                    result_register = instructions[instruction, 2]
                    a_register = instructions[instruction, 3]
                    b_register = instructions[instruction, 4]
                    c_register = instructions[instruction, 5]
                    constant = instructions[instruction, 6]
                    form = instructions[instruction, 7]
                    # fmt: on
                    result = addresses[result_register] + row * registers[result_register, 1]
                    a = addresses[a_register] + row * registers[a_register, 1]
                    b = addresses[b_register] + row * registers[b_register, 1]
                    if op <= Op.FULL.value:
                        run_vectors(
                            form, size, result, a, b, addresses[c_register] + row * registers[c_register, 1], constant
                        )
                    elif op <= Op.HISTOGRAM.value:
                        result += 8 * constant  # the offset in the totals; 0 for the other instructions
                        block_arguments = (
                            op,
                            size,
                            row,
                            table_row_counts[table],
                            result,
                            a,
                            b,
                            registers[b_register, 0],
                            carries[instruction] if row else 0,
                        )
                        if form == 1:
                            carries[instruction] = _run_across_rows(np.int8, *block_arguments)
                        elif form == 4:
                            carries[instruction] = _run_across_rows(np.int32, *block_arguments)
                        else:
                            carries[instruction] = _run_across_rows(np.int64, *block_arguments)
                        # Only after the last block: an earlier selection may have created this table already.
                        if op == Op.SELECT.value and row + size == row_count:
                            table_row_counts[table] = carries[instruction]
                    elif op == Op.PREVIOUS.value:
                        carries[instruction] *= row > 0
                        _copy_previous_rows(size, result, a, form, np.int64(carries.ctypes.data) + 8 * instruction)
                    elif op == Op.SHIFT.value:
                        _shift_rows(size, row, table_row_counts[table], result, a, form, constant)
                    elif op == Op.DIV.value:
                        _divide_rows(size, result, a, b, constant)
                    elif row:  # the remaining instructions run once, on the complete column
                        continue
                    elif op == Op.ALLOCATE.value:
                        # Round up to cache lines and to blocks of rows, because steps run past the last row. `table` is
                        # 1 for a sparse selection, which needs half the rows, or else 0.
                        word_count = (
                            ((row_count + table >> table) // BLOCK + 1) * BLOCK * registers[result_register, 1] // 8
                        )
                        if constant:
                            used_word_count = _allocate_register(
                                allocations, result_register, word_count, block_word_count, loop, constant
                            )
                        addresses[result_register] = base_address + 8 * used_word_count
                        used_word_count += word_count
                        if used_word_count > len(memory):
                            return table_row_counts[0], outputs
                    elif op == Op.SORT.value:
                        _widen_to_int64(row_count, result, a, form)
                        _heapsort(row_count, result)
                    else:
                        outputs.append(np.empty(row_count, dtype=np.int64))
                        _widen_to_int64(row_count, np.int64(outputs[-1].ctypes.data), a, form)
        start = stop
        if start == len(runs):
            break
    for slot in range(len(totals)):
        totals[slot] += increments[slot]
    return -1, outputs


@kernel
def _allocate_register(
    allocations: np.ndarray, register: int, word_count: int, offset: int, loop: int, live_range_end: int
) -> int:
    """Allocate `word_count` words for `register` at the lowest free offset from `offset` on, and return that offset.

    `allocations` holds each register's start, stop and `live_range_end`. Memory is free if that end is at most `loop`.
    """
    other = 0
    while other < register:  # registers are numbered in the order of their first use
        if (
            allocations[other, 2] > loop
            and allocations[other, 0] < offset + word_count
            and offset < allocations[other, 1]
        ):
            offset = allocations[other, 1]
            other = 0
        else:
            other += 1
    allocations[register, 0] = offset
    allocations[register, 1] = offset + word_count
    allocations[register, 2] = live_range_end
    return offset


# The instructions that read across rows. Each processes one block, and an address is that of its first `row`.


@kernel
def _run_across_rows(
    dtype: Any,
    op: int,
    size: int,
    row: int,
    a_row_count: int,
    result_address: int,
    a_address: int,
    b_address: int,
    b_width: int,
    carry: int,
) -> int:
    """Run `op`, a gather, flip, scan, selection or total, on a block of `size` integers of `dtype`.

    A scan or a selection continues from `carry`, and returns the carry for the next block.
    """
    result = cast_to_pointer(result_address, dtype)
    a = cast_to_pointer(a_address, dtype)
    if op == Op.GATHER.value:
        if b_width == 4:
            _gather_rows(size, result, a, row, a_row_count, cast_to_pointer(b_address, np.int32))
        else:
            _gather_rows(size, result, a, row, a_row_count, cast_to_pointer(b_address, np.int64))
    elif op == Op.FLIP.value:
        for i in range(size):
            result[i] = a[a_row_count - 1 - 2 * row - i]
    elif op == Op.CUMSUM.value:
        for i in range(size):
            carry += a[i]
            result[i] = carry
    elif op == Op.CUMMAX.value:
        for i in range(size):
            carry = max(carry, a[i])
            result[i] = carry
    elif op == Op.INDEX.value:
        for i in range(size):
            result[i] = row + i
    elif op == Op.SELECT.value:
        for start in range(0, size, BLOCK):
            selected_bits = find_block_nonzeros(cast_to_pointer(a_address, np.int8), start, size)
            while selected_bits:
                result[carry - row] = row + start + find_lowest_set_bit(selected_bits)
                carry += 1
                selected_bits &= selected_bits - np.uint64(1)
    elif op == Op.SUM.value:
        total = 0
        for i in range(size):
            total += a[i]
        cast_to_pointer(result_address, np.int64)[0] += total
    else:
        bins = cast_to_pointer(result_address, np.int64)
        for start in range(0, size, BLOCK):
            nonzero_bits = find_block_nonzeros(a, start, size)
            while nonzero_bits:
                i = start + find_lowest_set_bit(nonzero_bits)
                bins[load_integer(b_address, b_width, i)] += a[i]
                nonzero_bits &= nonzero_bits - np.uint64(1)
    return carry


@numba.njit(inline="always")
def _gather_rows(size: int, result: Any, values: Any, row: int, row_count: int, indices: Any) -> None:
    """Write `values[indices[i]]` to `result[i]`, or 0 outside `range(row_count)`. `values` points at row `row`."""
    for i in range(size):
        source_row = np.int64(indices[i])
        result[i] = load_scalar(values, source_row - row) if np.uint64(source_row) < np.uint64(row_count) else 0


@kernel
def _shift_rows(
    size: int, row: int, row_count: int, result_address: int, values_address: int, width: int, steps: int
) -> None:
    """Copy to each of `size` rows from `row` on the value `steps` rows later, or 0 outside `range(row_count)`."""
    start = min(max(-row - steps, 0), size)
    stop = max(min(row_count - row - steps, size), start)
    copy_bytes(result_address + width * start, values_address + width * (start + steps), width * (stop - start))
    result = cast_to_pointer(result_address, np.int8)
    for i in range(width * start):
        result[i] = 0
    for i in range(width * stop, width * size):
        result[i] = 0


@kernel
def _copy_previous_rows(size: int, result_address: int, values_address: int, width: int, carry_address: int) -> None:
    """Shift `size` values down by one row. The first is read from `carry_address`, and the last is written there."""
    if size:
        copy_bytes(result_address, carry_address, width)
        copy_bytes(result_address + width, values_address, width * (size - 1))
        copy_bytes(carry_address, values_address + width * (size - 1), width)


@kernel
def _divide_rows(size: int, result_address: int, left_address: int, right_address: int, constant: int) -> None:
    """Floor-divide `size` int64 values by those at `right_address`, or by `constant` if that address is 0."""
    result = cast_to_pointer(result_address, np.int64)
    left = cast_to_pointer(left_address, np.int64)
    right = cast_to_pointer(right_address, np.int64)
    for i in range(size):
        result[i] = left[i] // (right[i] if right_address else constant)


@kernel
def _widen_to_int64(size: int, result_address: int, values_address: int, width: int) -> None:
    """Convert `size` integers of `width` bytes at `values_address` to int64 at `result_address`."""
    result = cast_to_pointer(result_address, np.int64)
    for i in range(size):
        result[i] = load_integer(values_address, width, i)


@kernel
def _heapsort(size: int, values_address: int) -> None:
    """Sort `size` int64 values at `values_address` in place, in O(n log n). Numba's sort compiles slowly."""
    values = cast_to_pointer(values_address, np.int64)
    heapify_index = size // 2
    end = size
    while end > 1:
        if heapify_index:
            heapify_index -= 1
        else:
            end -= 1
            values[0], values[end] = values[end], values[0]
        parent = heapify_index
        sifted_value = values[heapify_index]
        while 2 * parent + 1 < end:
            child = 2 * parent + 1
            child += child + 1 < end and values[child + 1] > values[child]
            if values[child] <= sifted_value:
                break
            values[parent] = values[child]
            parent = child
        values[parent] = sifted_value
