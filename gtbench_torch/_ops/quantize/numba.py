"""Quantize on the CPU. LLVM compiles the loop over positions to vector code for each number of classes."""

from __future__ import annotations

import functools

import numpy as np
import torch
from llvmlite import ir
from torch import Tensor

from ..numba_compile import kernel
from ..numba_intrinsics import emit_broadcast
from ..threads import estimate_thread_count, map_ranges
from ..viterbi import numba_steps
from ..viterbi.numba import (
    BLOCK_LENGTH,
    HAS_FRACTION,
    HAS_LOGIT,
    RowView,
    ScoreView,
    classify_scores,
    flatten_dna,
    flatten_scores,
    load_dense_scores,
    read_bases,
)
from ..viterbi.numba_steps import CompiledSteps, call_steps
from .types import (
    NEAR_GAP,
    NO_DESTINATION,
    SIGNATURE_LENGTH,
    STATISTIC_COUNT,
    UNCERTAIN_GAP,
    WEIGHT_PERIOD,
    QuantizeInputs,
    Statistic,
    get_weights,
    split_parts,
)

#: Longer parts are divided, so that threads can share them.
_MAX_PART_LENGTH = 1 << 16
_NAN, _LOGIT, _FRACTION, _DNA_MISMATCH, _DNA_CHECKSUM, _UNCERTAIN, _, _NEAR_SIGNATURE, _SIGNATURE = map(int, Statistic)
_INT16 = ir.IntType(16)
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)


def quantize(inputs: QuantizeInputs, data: Tensor) -> Tensor:
    """Write the parts of `inputs` to `data`, and return the int32 statistics ``[rows, STATISTIC_COUNT]``."""
    row_count, _, class_count = inputs.scores.shape
    parts = np.column_stack(split_parts(inputs.parts, _MAX_PART_LENGTH))
    quantize_parts = functools.partial(
        _quantize_parts,
        flatten_scores(inputs.scores),
        inputs.scores.stride(0),
        *flatten_dna(inputs.dna),
        row_count,
        class_count,
        numba_steps.get_vector_length(class_count),
        _compile_quantizer(class_count).address,
        get_weights(),
        data.numpy(),
    )
    thread_count = estimate_thread_count(4 * class_count * int(inputs.parts.length.sum()))
    sums = map_ranges(lambda first, stop: quantize_parts(parts[first:stop]), len(parts), thread_count)
    return torch.from_numpy(sum(sums[1:], sums[0]).astype(np.int32))


@kernel
def _quantize_parts(
    batch, row_stride, dna, dna_row_stride, dna_step, row_count, class_count, vector_length, quantizer, weights, data,
    parts,
):  # fmt: skip
    """Write each row of `parts` to `data`, and return the int64 statistics of these parts."""
    statistics = np.zeros((row_count, STATISTIC_COUNT), np.int64)
    first_base = len(data) - len(data) // (2 * class_count + 1)
    score_block = np.zeros(BLOCK_LENGTH * class_count + vector_length, np.float32)
    discarded_gaps = np.empty(BLOCK_LENGTH * class_count, np.int16)
    bases = np.empty(BLOCK_LENGTH + 1, np.uint8)
    partner_bases = np.empty(BLOCK_LENGTH + 1, np.uint8)
    class_sums = np.empty((3, vector_length), np.int32)
    no_mask = np.zeros(0, np.uint8)
    unused = np.int64(0)

    for index in range(len(parts)):
        row, column, direction, length, window_offset, destination = parts[index, :6]
        partner_row, partner_column, partner_direction = parts[index, 6:]
        first_score = row * row_stride + column * batch.step
        scores = ScoreView(
            batch.address, batch.size, batch.score_format, batch.class_stride, first_score, direction * batch.step
        )
        row_dna = RowView(dna, row * dna_row_stride + column * dna_step, direction * dna_step)
        partner = RowView(dna, partner_row * dna_row_stride + partner_column * dna_step, partner_direction * dna_step)
        flags = classify_scores(scores, unused, length, np.int64(1), class_count, no_mask, unused, unused)
        statistics[row, _LOGIT] += flags == HAS_LOGIT
        statistics[row, _FRACTION] += flags == HAS_FRACTION

        for start in range(0, length, BLOCK_LENGTH):
            count = min(BLOCK_LENGTH, length - start)
            block_weights = weights[(window_offset + start) % WEIGHT_PERIOD :]
            gap_address = np.int64(discarded_gaps.ctypes.data)
            read_bases(row_dna, direction < 0, start, count, length, bases)
            if destination == NO_DESTINATION:
                read_bases(partner, partner_direction < 0, start, count, length, partner_bases)
                differences = np.uint8(0)
                for position in range(count):
                    differences |= bases[position] ^ partner_bases[position]
                statistics[row, _DNA_MISMATCH] += differences != 0
            else:
                gap_address = np.int64(data.ctypes.data) + 2 * class_count * (destination + start)
                stored_bases = data[first_base + destination + start :]
                for position in range(count):
                    stored_bases[position] = bases[position]
            checksum = 0
            for position in range(count):
                checksum += (np.int64(bases[position]) + 1) * block_weights[position]
            statistics[row, _DNA_CHECKSUM] += checksum

            arguments = (
                load_dense_scores(scores, start, count, class_count, vector_length, score_block), gap_address,
                np.int64(count), np.int64(block_weights.ctypes.data), np.int64(class_sums.ctypes.data),
                unused, unused, unused, unused, unused, unused,
            )  # fmt: skip
            statistics[row, _NAN] += call_steps(quantizer, arguments)
            for channel in range(class_count):
                statistics[row, _UNCERTAIN] += class_sums[0, channel]
                statistics[row, _NEAR_SIGNATURE + channel % SIGNATURE_LENGTH] += class_sums[1, channel]
                statistics[row, _SIGNATURE + channel % SIGNATURE_LENGTH] += class_sums[2, channel]
    return statistics


@functools.cache
def _compile_quantizer(class_count: int) -> CompiledSteps:
    """Compile a function of ``scores, gaps, count, weights, class_sums`` that returns whether a score was NaN.

    It reads ``count`` positions of dense float32 ``scores``, and writes their ``gaps``. The three int32 rows of
    ``class_sums`` receive each class's share of the uncertain gaps, the near signature and the signature.
    """
    function = numba_steps.make_function()
    entry, loop, exit_block = (function.append_basic_block() for _ in range(3))
    builder = ir.IRBuilder(entry)
    scores, gap_address, count, weights, class_sums, *_ = function.args
    vector = ir.VectorType(_INT32, numba_steps.get_vector_length(class_count))
    builder.branch(loop)

    builder.position_at_end(loop)
    initial_values = [_INT64(0), ir.VectorType(ir.IntType(1), vector.count)(False), vector(0), vector(0), vector(0)]
    variables = [builder.phi(value.type) for value in initial_values]
    position, had_nan, uncertain_count, near_signature, signature = variables
    rounded, is_nan = numba_steps.emit_rounded_scores(builder, class_count, scores, position)
    gaps = builder.sub(vector(numba_steps.ROUNDER_BITS), rounded)
    stored = builder.trunc(gaps, ir.VectorType(_INT16, vector.count))
    stored = builder.shuffle_vector(stored, stored, ir.VectorType(_INT32, class_count)(list(range(class_count))))
    pointer = numba_steps.emit_pointer(builder, gap_address, builder.mul(position, _INT64(class_count)), _INT16)
    builder.store(stored, builder.bitcast(pointer, stored.type.as_pointer()), align=1)

    weight = emit_broadcast(builder, builder.load(numba_steps.emit_pointer(builder, weights, position, _INT32)), vector)
    sign_bits = vector([int(np.uint32(1 << lane % 32).view(np.int32)) for lane in range(vector.count)])
    is_negative = builder.icmp_signed("!=", builder.and_(weight, sign_bits), vector(0))
    near_gaps = builder.select(builder.icmp_signed("<", gaps, vector(NEAR_GAP)), gaps, vector(NEAR_GAP))
    is_uncertain = builder.icmp_unsigned("<", builder.sub(gaps, vector(1)), vector(UNCERTAIN_GAP - 1))
    next_values = [
        builder.add(position, _INT64(1)),
        builder.or_(had_nan, is_nan),
        builder.add(uncertain_count, builder.zext(is_uncertain, vector)),
        builder.add(near_signature, builder.select(is_negative, builder.neg(near_gaps), near_gaps)),
        builder.add(signature, builder.select(is_negative, builder.neg(gaps), gaps)),
    ]
    for variable, initial_value, next_value in zip(variables, initial_values, next_values, strict=True):
        variable.add_incoming(initial_value, entry)
        variable.add_incoming(next_value, loop)
    builder.cbranch(builder.icmp_signed("<", next_values[0], count), loop, exit_block)

    builder.position_at_end(exit_block)
    for index, sums in enumerate(next_values[2:]):
        builder.store(sums, numba_steps.emit_pointer(builder, class_sums, _INT64(index), vector), align=1)
    builder.ret(numba_steps.emit_any(builder, next_values[1]))
    return numba_steps.compile_module(function.module)
