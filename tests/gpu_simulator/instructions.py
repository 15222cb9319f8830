"""Handlers of PTX instructions, vectorized over threads.

A handler's pattern must match the complete opcode, so an unknown modifier is an error too. A handler is called with the
running `Blocks`, the groups of its pattern, and the operands.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable

import numpy as np

from .errors import LaunchError, Unsupported

ALL_THREADS = slice(None)
_HANDLERS: list[tuple[re.Pattern, Callable]] = []
_TYPES = {
    "INT": "([bsu](?:8|16|32|64))",
    "FLOAT": "(f16|bf16|f32|f64)",
    "ANY": "([bsu](?:8|16|32|64)|b?f16|f32|f64|pred)",
}
_ORDERING = r"(?:\.(?:relaxed|acquire|release|acq_rel|cta|gpu|sys))*"
_HINTS = r"(?:\.(?:nc|ca|cg|cs|cv|wb|wt|L1::evict_\w+|L1::no_allocate|L2::\d+B))*"
_BYTE_POPCOUNTS = np.array([byte.bit_count() for byte in range(256)], np.uint8)
_BINARY_UFUNCS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "min": np.fmin, "max": np.fmax,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip


def register_handler(pattern: str) -> Callable:
    def register(function: Callable) -> Callable:
        _HANDLERS.append((re.compile(re.sub("INT|FLOAT|ANY", lambda word: _TYPES[word[0]], pattern)), function))
        return function

    return register


@functools.cache
def decode_opcode(opcode: str) -> tuple[Callable, tuple]:
    # Registers hold unsigned values, so the unsigned type avoids conversions where the sign does not matter.
    unsigned = re.sub(r"^(add|sub|m(?:ul|ad)\.lo|selp|setp\.(?:eq|ne))\.s(?=\d+$)", r"\1.u", opcode)
    for pattern, function in _HANDLERS:
        if match := pattern.fullmatch(unsigned):
            return function, match.groups()
    raise Unsupported(f"unknown instruction {opcode}")


@functools.cache
def get_bit_width(ptx_type: str) -> int:
    return 8 if ptx_type == "pred" else int(ptx_type.lstrip("bsuf"))


@register_handler(r"(?:mov|cvta\.to\.global|cvta\.global)\.ANY")
def execute_move(blocks, ptx_type, destination, source):
    if isinstance(source, list):
        part = f"b{get_bit_width(ptx_type) // len(source)}"
        blocks.put(
            destination,
            np.stack([blocks.get(register, part) for register in source], 1).view(f"u{get_bit_width(ptx_type) // 8}")[
                :, 0
            ],
            ptx_type,
        )
    elif isinstance(destination, list):
        part = f"b{get_bit_width(ptx_type) // len(destination)}"
        parts = (
            np.ascontiguousarray(blocks.get(source, ptx_type))
            .view(f"u{get_bit_width(part) // 8}")
            .reshape(-1, len(destination))
        )
        for register, values in zip(destination, parts.T, strict=True):
            blocks.put(register, values.copy(), part)
    else:
        ptx_type = ptx_type if ptx_type == "pred" else f"b{get_bit_width(ptx_type)}"
        blocks.put(destination, blocks.get(source, ptx_type), ptx_type)


@register_handler(r"(add|sub|min|max|and|or|xor)\.ANY")
@register_handler(r"(mul)\.lo\.INT")
@register_handler(r"(add|sub|mul)(?:\.rn)?\.FLOAT")
def execute_binary(blocks, op, ptx_type, destination, a, b):
    blocks.put(destination, _BINARY_UFUNCS[op](blocks.get(a, ptx_type), blocks.get(b, ptx_type)), ptx_type)


@register_handler(r"(min|max)\.NaN\.FLOAT")
def execute_min_max_nan(blocks, op, ptx_type, destination, a, b):
    blocks.put(
        destination,
        (np.minimum if op == "min" else np.maximum)(blocks.get(a, ptx_type), blocks.get(b, ptx_type)),
        ptx_type,
    )


@register_handler(r"(min|max)\.relu\.(s32)")
def execute_min_max_relu(blocks, op, ptx_type, destination, a, b):
    blocks.put(destination, _BINARY_UFUNCS[op](blocks.get(a, ptx_type), blocks.get(b, ptx_type)).clip(min=0), ptx_type)


@register_handler(r"(add|min|max)\.([su]16)x2")
def execute_packed_binary(blocks, op, ptx_type, destination, a, b):
    a, b = (np.ascontiguousarray(blocks.get(operand, "b32")).view(blocks.get(0, ptx_type).dtype) for operand in (a, b))
    blocks.put(destination, _BINARY_UFUNCS[op](a, b).view(np.uint32), "b32")


@register_handler(r"(min|max)(\.NaN)?\.(b?f16)x2")
def execute_packed_min_max(blocks, op, propagates_nan, ptx_type, destination, a, b):
    function = {"min": np.minimum, "max": np.maximum}[op] if propagates_nan else _BINARY_UFUNCS[op]
    a, b = (
        blocks.get(np.ascontiguousarray(blocks.get(operand, "b32")).view(np.uint16), ptx_type) for operand in (a, b)
    )
    result = function(a, b)
    halves = (result.view(np.uint32) >> 16).astype(np.uint16) if ptx_type == "bf16" else result.view(np.uint16)
    blocks.put(destination, np.where(np.isnan(result), np.uint16(0x7FFF), halves).view(np.uint32), "b32")


@register_handler(r"lop3\.b32")
def execute_lop3(blocks, destination, a, b, c, table):
    a, b, c = (blocks.get(operand, "b32") for operand in (a, b, c))
    result = blocks.get(0, "b32")
    for row in range(8):
        if table >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    blocks.put(destination, result, "b32")


@register_handler(r"(not|neg|abs)\.ANY")
def execute_unary(blocks, op, ptx_type, destination, a):
    blocks.put(
        destination, {"not": np.invert, "neg": np.negative, "abs": np.abs}[op](blocks.get(a, ptx_type)), ptx_type
    )


@register_handler(r"(?:mul|mad)\.(wide|hi)\.INT")
@register_handler(r"mad\.(lo)\.INT")
def execute_multiply(blocks, part, ptx_type, destination, a, b, addend=0):
    a = blocks.get(a, ptx_type)
    b = blocks.get(b, ptx_type)
    wide = f"{ptx_type[0]}{2 * get_bit_width(ptx_type)}"
    if part == "lo":
        product = a * b
    elif get_bit_width(ptx_type) == 64:
        product = (a.astype(object) * b.astype(object) >> 64).astype(a.dtype)
    else:
        product = a.astype(f"{a.dtype.kind}{2 * a.itemsize}") * b
        product, ptx_type = (
            (product, wide) if part == "wide" else ((product >> get_bit_width(ptx_type)).astype(a.dtype), ptx_type)
        )
    blocks.put(destination, product + blocks.get(addend, ptx_type), ptx_type)


@register_handler(r"(div|rem)\.INT")
def execute_divide(blocks, op, ptx_type, destination, a, b):
    a = blocks.get(a, ptx_type)
    b = blocks.get(b, ptx_type)
    remainder = np.fmod(a, b)  # PTX rounds towards zero; the result of division by zero is unspecified
    blocks.put(
        destination,
        np.where(b == 0, blocks.get(-1, ptx_type), remainder if op == "rem" else (a - remainder) // b),
        ptx_type,
    )


@register_handler(r"(shl|shr)\.INT")
def execute_shift(blocks, op, ptx_type, destination, a, shift_amount):
    a = blocks.get(a, ptx_type)
    if type(shift_amount) is int:
        shift_amount = min(shift_amount % 2**32, get_bit_width(ptx_type))  # NumPy shifts all bits out, as PTX does
    else:
        shift_amount = blocks.get(shift_amount, "u32")
        shift_amount = np.minimum(shift_amount, get_bit_width(ptx_type)).astype(a.dtype)
    blocks.put(destination, a << shift_amount if op == "shl" else a >> shift_amount, ptx_type)


@register_handler(r"shf\.(l|r)\.(wrap|clamp)\.b32")
def execute_funnel_shift(blocks, direction, mode, destination, low, high, shift_amount):
    shift_amount = (
        blocks.get(shift_amount, "u32") & 31 if mode == "wrap" else np.minimum(blocks.get(shift_amount, "u32"), 32)
    )
    concatenated = blocks.get(high, "u32").astype(np.uint64) << 32 | blocks.get(low, "u32")
    blocks.put(
        destination,
        (concatenated << shift_amount >> 32 if direction == "l" else concatenated >> shift_amount).astype(np.uint32),
        "b32",
    )


@register_handler(r"bfe\.([su](?:32|64))")
def extract_bits(blocks, ptx_type, destination, a, first_bit, length):
    a = blocks.get(a, ptx_type)
    first_bit, length = (
        np.minimum(blocks.get(x, "u32") & 255, get_bit_width(ptx_type)).astype(a.dtype) for x in (first_bit, length)
    )
    unused_bits = get_bit_width(ptx_type) - length
    blocks.put(destination, a >> first_bit << unused_bits >> unused_bits, ptx_type)


@register_handler(r"bfi\.(b32|b64)")
def insert_bits(blocks, ptx_type, destination, field, a, first_bit, length):
    field = blocks.get(field, ptx_type)
    a = blocks.get(a, ptx_type)
    first_bit, length = (
        np.minimum(blocks.get(x, "u32") & 255, get_bit_width(ptx_type)).astype(a.dtype) for x in (first_bit, length)
    )
    mask = ~(blocks.get(-1, ptx_type) << length) << first_bit
    blocks.put(destination, a & ~mask | field << first_bit & mask, ptx_type)


def _count_set_bits(a: np.ndarray) -> np.ndarray:
    return _BYTE_POPCOUNTS[np.ascontiguousarray(a).view(np.uint8)].reshape(len(a), -1).sum(1, dtype=np.uint32)


def _compute_bit_length(a: np.ndarray) -> np.ndarray:
    return _count_set_bits(functools.reduce(lambda x, shift_amount: x | x >> shift_amount, (1, 2, 4, 8, 16, 32), a))


@register_handler(r"(popc|clz)\.(b32|b64)")
def count_bits(blocks, op, ptx_type, destination, a):
    a = blocks.get(a, ptx_type)
    blocks.put(
        destination, _count_set_bits(a) if op == "popc" else get_bit_width(ptx_type) - _compute_bit_length(a), "u32"
    )


@register_handler(r"bfind(\.shiftamt)?\.([su](?:32|64))")
def find_highest_bit(blocks, as_shift, ptx_type, destination, a):
    a = blocks.get(a, ptx_type)
    length = _compute_bit_length(np.where(a < 0, ~a, a))
    blocks.put(
        destination,
        np.where(length == 0, blocks.get(-1, "u32"), get_bit_width(ptx_type) - length if as_shift else length - 1),
        "u32",
    )


@register_handler(r"brev\.(b32|b64)")
def reverse_bits(blocks, ptx_type, destination, a):
    a = np.ascontiguousarray(blocks.get(a, ptx_type))
    blocks.put(
        destination, np.packbits(np.unpackbits(a.view(np.uint8)), bitorder="little").view(a.dtype).byteswap(), ptx_type
    )


@register_handler(r"prmt\.b32")
def permute_bytes(blocks, destination, a, b, selector):
    if type(selector) is int and not selector & 0x8888:  # the usual case, which needs no 64-bit shifts
        words = (blocks.get(a, "u32"), blocks.get(b, "u32"))
        result = 0
        for byte_index in range(4):
            word, byte = divmod(selector >> 4 * byte_index & 7, 4)
            result = result | (words[word] >> 8 * byte & 255) << 8 * byte_index
        blocks.put(destination, result, "b32")
        return
    concatenated = blocks.get(b, "u32").astype(np.uint64) << 32 | blocks.get(a, "u32")
    selector = blocks.get(selector, "u32")
    result = 0
    for byte_index in range(4):
        nibble = selector >> 4 * byte_index
        byte = concatenated >> 8 * (nibble & 7) & 255
        result = result | np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * byte_index
    blocks.put(destination, result.astype(np.uint32), "b32")


@register_handler(r"setp\.(eq|ne|lt|le|gt|ge)(u?)(?:\.(and|or|xor))?\.ANY")
@register_handler(r"setp\.(nan|num)()(?:\.(and|or|xor))?\.FLOAT")
def execute_compare(blocks, op, or_unordered, boolean_op, ptx_type, destination, a, b, predicate=None):
    a = blocks.get(a, ptx_type)
    b = blocks.get(b, ptx_type)
    result = getattr(operator, op)(a, b) if op not in ("nan", "num") else op == "num"
    if "f" in ptx_type:
        result = np.where(np.isnan(a) | np.isnan(b), op == "nan" or bool(or_unordered), result)
    blocks.put(
        destination, _BINARY_UFUNCS[boolean_op](result, blocks.get(predicate, "pred")) if boolean_op else result, "pred"
    )


@register_handler(r"selp\.ANY")
def execute_select(blocks, ptx_type, destination, a, b, condition):
    blocks.put(
        destination, np.where(blocks.get(condition, "pred"), blocks.get(a, ptx_type), blocks.get(b, ptx_type)), ptx_type
    )


@register_handler(r"cvt\.INT\.INT")
@register_handler(r"cvt(?:\.rn)?\.FLOAT\.ANY")
def execute_convert(blocks, ptx_type, source_type, destination, a):
    blocks.put(destination, blocks.get(a, source_type).astype(blocks.get(0, ptx_type).dtype), ptx_type)


@register_handler(r"cvt\.rzi\.INT\.FLOAT")
def truncate_to_integer(blocks, ptx_type, source_type, destination, a):
    """Convert `a` with saturation. NaN becomes 0, or the sign bit alone if either type has 64 bits."""
    a = blocks.get(a, source_type).astype(np.float64)
    limits = np.iinfo(blocks.get(0, ptx_type).dtype)
    result = np.maximum(a, limits.min).astype(limits.dtype)
    result[a >= limits.max] = limits.max
    result[np.isnan(a)] = blocks.get(
        1 << get_bit_width(ptx_type) - 1 if "64" in ptx_type + source_type else 0, ptx_type
    )[0]
    blocks.put(destination, result, ptx_type)


@register_handler(r"cvt\.rzi\.(f32|f64)\.\1")
def truncate_float(blocks, ptx_type, destination, a):
    blocks.put(destination, np.trunc(blocks.get(a, ptx_type)), ptx_type)


@register_handler(r"shfl\.sync\.(up|down|bfly|idx)\.b32")
def execute_shuffle(blocks, mode, destination, a, b, control, member_mask):
    blocks.require_full_warps(member_mask)
    key = (mode, b, control)
    operand_arrays = (blocks.registers.get(b), blocks.registers.get(control))
    if key not in blocks.sources or any(map(operator.is_not, operand_arrays, blocks.sources[key][2])):
        lane = blocks.get("%laneid", "s32")
        b = blocks.get(b, "s32") & 31
        control = blocks.get(control, "s32")
        segment = control >> 8 & 31
        limit = lane & segment | control & 31 & ~segment
        source_lane = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": lane & segment | b & ~segment}[mode]
        valid = source_lane >= limit if mode == "up" else source_lane <= limit
        blocks.sources[key] = blocks.index - lane + np.where(valid, source_lane, lane), valid, operand_arrays
    (sources, valid, _) = blocks.sources[key]
    (destination, _, flag) = destination.partition("|")
    blocks.put(destination, blocks.get(a, "b32").take(sources), "b32")
    blocks.put(flag or "_", valid, "pred")


@register_handler(r"redux\.sync\.(add|min|max|and|or|xor)\.([bsu]32)")
def reduce_warp(blocks, op, ptx_type, destination, a, member_mask):
    blocks.require_full_warps(member_mask)
    a = blocks.get(a, ptx_type)
    blocks.put(destination, _BINARY_UFUNCS[op].reduce(a.reshape(-1, 32), 1, dtype=a.dtype).repeat(32), ptx_type)


@register_handler(r"vote\.sync\.ballot\.b32")
def execute_ballot(blocks, destination, a, member_mask):
    blocks.require_full_warps(member_mask)
    blocks.put(destination, np.packbits(blocks.get(a, "pred"), bitorder="little").view(np.uint32).repeat(32), "b32")


@register_handler(r"vote\.sync\.(any|all)\.pred")
def execute_vote(blocks, op, destination, a, member_mask):
    blocks.require_full_warps(member_mask)
    blocks.put(destination, getattr(np, op)(blocks.get(a, "pred").reshape(-1, 32), 1).repeat(32), "pred")


@register_handler(r"ld\.param\.ANY")
def load_parameter(blocks, ptx_type, destination, address):
    blocks.put(destination, blocks.get(blocks.arguments[address.base] >> 8 * address.offset, ptx_type), ptx_type)


@register_handler(rf"ld(?:\.volatile)?{_ORDERING}\.(global|shared)(?:::cta)?{_ORDERING}{_HINTS}(?:\.v[24])?\.ANY")
def execute_load(blocks, space, ptx_type, destination, address):
    destination = destination if isinstance(destination, list) else [destination]
    size = get_bit_width(ptx_type) // 8
    accessed_regions = blocks.access(space, "read", address, size * len(destination))
    cell_dtype = f"{'i' if ptx_type[0] == 's' else 'u'}{size}"
    accessed_regions = [
        (data.view(cell_dtype), threads, offsets >> size.bit_length() - 1)
        for data, threads, offsets in accessed_regions
    ]
    for part, register in enumerate(destination):
        values = np.zeros(len(blocks.index), cell_dtype) if accessed_regions[0][1] is not ALL_THREADS else None
        for cells, threads, cell_indices in accessed_regions:
            loaded_values = cells[part:].take(cell_indices)
            if values is None:
                values = loaded_values
            else:
                values[threads] = loaded_values
        blocks.put(register, values, f"b{8 * size}")


@register_handler(rf"st(?:\.volatile)?\.(global|shared)(?:::cta)?{_HINTS}(?:\.v[24])?\.ANY")
def execute_store(blocks, space, ptx_type, address, values):
    values = values if isinstance(values, list) else [values]
    size = get_bit_width(ptx_type) // 8
    for data, threads, offsets in blocks.access(space, "write", address, size * len(values)):
        cells = data.view(f"u{size}")
        cell_indices = offsets >> size.bit_length() - 1
        for part, operand in enumerate(values):
            cells[part:][cell_indices] = blocks.get(operand, f"b{8 * size}")[threads]


@register_handler(
    rf"(?:atom|red){_ORDERING}\.(global|shared){_ORDERING}\.(add|min|max|and|or|xor|exch|cas)\.([bsuf](?:32|64))"
)
def execute_atomic(blocks, space, op, ptx_type, *operands):
    destination, address, *values = operands if isinstance(operands[0], str) else ("_", *operands)
    values = [blocks.get(operand, ptx_type) for operand in values]
    old_values = np.zeros_like(values[0])
    for data, threads, offsets in blocks.access(space, "atomic", address, old_values.itemsize):
        cells = data.view(old_values.dtype)
        if destination == "_" and op in _BINARY_UFUNCS:  # nothing reads the old values
            _BINARY_UFUNCS[op].at(cells, offsets // old_values.itemsize, values[0][threads])
            continue
        for thread, cell_index in zip(blocks.index[threads], offsets // old_values.itemsize, strict=True):
            old = old_values[thread] = cells[cell_index]
            if op in _BINARY_UFUNCS:
                cells[cell_index] = _BINARY_UFUNCS[op](old, values[0][thread])
            elif op == "exch" or old == values[0][thread]:
                cells[cell_index] = values[-1][thread]
    blocks.put(destination, old_values, ptx_type)


@register_handler(r"(ld|st)matrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared\.b16")
def move_matrices(blocks, direction, transposed, *operands):
    """Load or store 8x8 matrices of 16-bit elements in shared memory.

    Lanes 8i to 8i + 7 give the row addresses of matrix i. Each lane holds two adjacent elements of each matrix.
    """
    registers, address = operands if direction == "ld" else operands[::-1]
    blocks.require_full_warps(-1)
    lane = blocks.get("%laneid", "s32")
    rows = blocks.get(address.base, "s32")
    for matrix_index, register in enumerate(registers):
        halves = np.zeros((len(lane), 2), np.uint16)
        if direction == "st":
            halves[:] = np.ascontiguousarray(blocks.get(register, "b32")).view(np.uint16).reshape(-1, 2)
        for half in range(2):
            row, column = (lane // 4, lane % 4 * 2 + half)[:: -1 if transposed else 1]
            element_address = address._replace(base=rows[blocks.index - lane + 8 * matrix_index + row] + 2 * column)
            for data, threads, offsets in blocks.access(
                "shared", "read" if direction == "ld" else "write", element_address, 2
            ):
                if direction == "ld":
                    halves[threads, half] = data.view(np.uint16)[offsets // 2]
                else:
                    data.view(np.uint16)[offsets // 2] = halves[threads, half]
        if direction == "ld":
            blocks.put(register, halves.view(np.uint32)[:, 0], "b32")


@register_handler(r"bar\.warp\.sync")
def execute_warp_barrier(blocks, member_mask):
    blocks.require_full_warps(member_mask)


@register_handler(r"trap")
def execute_trap(blocks):
    if blocks.active.any():
        raise LaunchError("the kernel trapped")
