"""Quantize with one Triton launch. A block takes tiles of one part, with the classes along its threads."""

# Triton builds tuples by adding to them.
# mypy: disable-error-code="assignment, misc"

import functools

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from ..devices import copy_from_host
from ..triton_launch import Kernel, get_current_queue
from ..viterbi.triton_scores import load_base, quantize_score
from ..viterbi.types import ANY_BASE, SUM_TOLERANCE
from . import types
from .types import Parts, QuantizeInputs, Statistic, get_weights

#: The scores in one tile.
_TILE_SIZE = 1024
#: Parts are shared among blocks until there are about this many.
_BLOCK_COUNT = 2048
_FIELD_COUNT = tl.constexpr(len(Parts._fields))
_STATISTIC_COUNT = tl.constexpr(types.STATISTIC_COUNT)
_SIGNATURE_LENGTH = tl.constexpr(types.SIGNATURE_LENGTH)
_WEIGHT_PERIOD = tl.constexpr(types.WEIGHT_PERIOD)
_NEAR_GAP = tl.constexpr(types.NEAR_GAP)
_UNCERTAIN_GAP = tl.constexpr(types.UNCERTAIN_GAP)
_ANY_BASE = tl.constexpr(ANY_BASE)
_SUM_TOLERANCE = tl.constexpr(SUM_TOLERANCE)
_NAN, _LOGIT, _FRACTION, _DNA_MISMATCH, _DNA_CHECKSUM, _UNCERTAIN, _, _NEAR_SIGNATURE, _SIGNATURE = (
    tl.constexpr(statistic.value) for statistic in Statistic
)


def quantize(inputs: QuantizeInputs, data: Tensor) -> Tensor:
    """Write the parts of `inputs` to `data`, and return the int32 statistics ``[rows, STATISTIC_COUNT]``."""
    scores, dna, parts = inputs
    row_count, _, class_count = scores.shape
    class_width = 1 << (class_count - 1).bit_length()
    tile_length = _TILE_SIZE // class_width
    part_count = len(parts.row)
    blocks_per_part = min(-(-_BLOCK_COUNT // part_count), -(-int(parts.length.max()) // tile_length))
    first_base = len(data) - len(data) // types.get_position_bytes(class_count)
    table = copy_from_host(torch.from_numpy(np.concatenate(parts)), data.device)  # [fields, parts], flat
    statistics = torch.zeros(row_count, types.STATISTIC_COUNT, dtype=torch.int32, device=data.device)
    with torch.cuda.device_of(data):  # Triton launches on the current device
        _quantize_parts(
            get_current_queue(),
            (scores.dtype, dna is not None and dna.dtype, class_width),
            part_count * blocks_per_part,
            scores=scores,
            row_stride=scores.stride(0),
            position_stride=scores.stride(1),
            class_stride=scores.stride(2),
            class_count=class_count,
            dna=dna,
            dna_row_stride=0 if dna is None else dna.stride(0),
            dna_stride=0 if dna is None else dna.stride(1),
            table=table,
            part_count=part_count,
            blocks_per_part=blocks_per_part,
            weights=_get_device_weights(data.device),
            data=data,
            first_base=first_base,
            statistics=statistics,
            TILE_LENGTH=tile_length,
            CLASS_WIDTH=class_width,
        )
    return statistics


@functools.cache
def _get_device_weights(device: torch.device) -> Tensor:
    return torch.from_numpy(get_weights()).to(device)


@functools.partial(Kernel, registers=168)
def _quantize_parts(
    scores, row_stride: tl.int64, position_stride: tl.int64, class_stride: tl.int64, class_count: tl.int32,
    dna, dna_row_stride: tl.int64, dna_stride: tl.int64,
    table, part_count: tl.int32, blocks_per_part: tl.int32, weights, data, first_base: tl.int64, statistics,
    TILE_LENGTH: tl.constexpr, CLASS_WIDTH: tl.constexpr,
):  # fmt: skip
    """Quantize every `blocks_per_part`-th tile of one part, and add its sums to its row of `statistics`."""
    fields = ()
    for field in tl.static_range(_FIELD_COUNT):
        fields += (tl.load(table + field * part_count + tl.program_id(0) // blocks_per_part),)
    row = fields[0]
    column = fields[1]
    direction = fields[2]
    length = fields[3]
    window_offset = fields[4]
    destination = fields[5]
    partner_row = fields[6]
    partner_column = fields[7]
    partner_direction = fields[8]
    is_stored = destination >= 0
    gaps = data.to(tl.pointer_type(tl.int16))
    channel = tl.arange(0, CLASS_WIDTH)[None, :]
    is_class = channel < class_count

    # [TILE_LENGTH, 1]
    nan_count = tl.zeros([TILE_LENGTH, 1], tl.int32)
    logit_count = nan_count
    fraction_count = nan_count
    mismatch_count = nan_count
    checksum = nan_count
    # [TILE_LENGTH, CLASS_WIDTH]
    uncertain_count = tl.zeros([TILE_LENGTH, CLASS_WIDTH], tl.int32)
    near_signature = uncertain_count
    signature = uncertain_count

    start = (tl.program_id(0) % blocks_per_part).to(tl.int64) * TILE_LENGTH
    while start < length:
        offset = start + tl.arange(0, TILE_LENGTH)[:, None]
        is_inside = offset < length
        is_value = is_inside & is_class
        position = column + direction * offset
        pointers = scores + row * row_stride + position * position_stride + channel * class_stride
        values = tl.load(pointers, mask=is_value, other=0).to(tl.float32)
        weight = tl.load(weights + ((window_offset + offset) & _WEIGHT_PERIOD - 1))

        best = tl.max(tl.where(is_class, values, float("-inf")), 1)[:, None]
        gap = tl.where(is_value, -quantize_score(values, best).to(tl.int32), 0)
        tl.store(gaps + (destination + offset) * class_count + channel, gap.to(tl.int16), mask=is_value & is_stored)
        sign = 1 - 2 * (weight >> (channel & 31) & 1)
        uncertain_count += ((gap > 0) & (gap < _UNCERTAIN_GAP)).to(tl.int32)
        near_signature += sign * tl.minimum(gap, _NEAR_GAP)
        signature += sign * gap

        # One sum counts the NaN, negative and fractional scores of a position, in 10 bits each.
        kinds = tl.where(values != values, 1, 0) + tl.where(values < 0, 1 << 10, 0)
        kinds = tl.sum(kinds + tl.where((values != 0) & (values != 1), 1 << 20, 0), 1)[:, None]
        total = tl.sum(values, 1)[:, None]
        nan_count += (kinds & 1023 != 0).to(tl.int32)
        logit_count += tl.where(total - 1 <= _SUM_TOLERANCE, (kinds >> 10 & 1023 != 0).to(tl.int32), 1)
        fraction_count += ((kinds >> 20 != 0) & (1 - total <= _SUM_TOLERANCE)).to(tl.int32)

        base = tl.full([TILE_LENGTH, 1], _ANY_BASE, tl.int32)
        if dna is not None:
            is_checked = is_inside & (destination < 0)
            base = load_base(
                dna + row * dna_row_stride + position * dna_stride, is_inside, (direction < 0).to(tl.int32)
            )
            partner = dna + partner_row * dna_row_stride + (partner_column + partner_direction * offset) * dna_stride
            partner_base = load_base(partner, is_checked, (partner_direction < 0).to(tl.int32))
            mismatch_count += (is_checked & (base != partner_base)).to(tl.int32)
        tl.store(data + first_base + destination + offset, base.to(tl.uint8), mask=is_inside & is_stored)
        checksum += tl.where(is_inside, (base + 1) * weight, 0)
        start += blocks_per_part * TILE_LENGTH

    sums = statistics + row * _STATISTIC_COUNT
    tl.atomic_add(sums + _NAN, tl.sum(nan_count), sem="relaxed")
    tl.atomic_add(sums + _LOGIT, tl.sum(logit_count), sem="relaxed")
    tl.atomic_add(sums + _FRACTION, tl.sum(fraction_count), sem="relaxed")
    tl.atomic_add(sums + _DNA_MISMATCH, tl.sum(mismatch_count), sem="relaxed")
    tl.atomic_add(sums + _DNA_CHECKSUM, tl.sum(checksum), sem="relaxed")
    tl.atomic_add(sums + _UNCERTAIN, tl.sum(uncertain_count), sem="relaxed")
    entry = tl.arange(0, CLASS_WIDTH) % _SIGNATURE_LENGTH
    tl.atomic_add(sums + _NEAR_SIGNATURE + entry, tl.sum(near_signature, 0), sem="relaxed")
    tl.atomic_add(sums + _SIGNATURE + entry, tl.sum(signature, 0), sem="relaxed")
