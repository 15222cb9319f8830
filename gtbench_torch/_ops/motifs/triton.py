"""Count the target's splice motifs in one launch. From each intron end in its tile, a block searches for the start."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..encode.triton_channels import widen_floats
from ..triton_launch import Kernel, get_current_queue
from ..viterbi.types import UNKNOWN_BASE
from .types import ALPHABET_SIZE, MATCH, MIN_INTRON_LENGTH, UNDECIDED, MotifInputs

_TILE_LENGTH = tl.constexpr(512)
_MASKED = tl.constexpr(2)
_UNDECIDED = tl.constexpr(UNDECIDED)
_MATCH = tl.constexpr(MATCH)
_UNKNOWN_BASE = tl.constexpr(UNKNOWN_BASE)
_ALPHABET_SIZE = tl.constexpr(ALPHABET_SIZE)
_MIN_INTRON_LENGTH = tl.constexpr(MIN_INTRON_LENGTH)


def motifs(inputs: MotifInputs, counts: Tensor) -> Tensor | None:
    """Return the mask of scored positions of `inputs`, or None, and add its intron and motif counts to `counts`."""
    target, mask, ignore_index, dna, reverse, splice_tables = inputs
    (row_count, length) = target.shape[:2]
    is_one_hot = target.dim() == 3
    is_scored = (
        None if inputs.is_fully_scored else torch.empty(row_count, length, dtype=torch.uint8, device=target.device)
    )
    intronic, motif_matches = splice_tables.get_device_tables(target.device)
    tile_count = -(-length // _TILE_LENGTH.value)
    constants = len(intronic), is_one_hot, ignore_index
    variant = target.dtype, mask is not None and mask.dtype, dna is not None and dna.dtype, reverse is None, constants
    with torch.cuda.device_of(target):  # Triton launches on the current device
        _count_motifs(
            get_current_queue(),
            variant,
            row_count * tile_count,
            target=target,
            target_row_stride=target.stride(0),
            target_step=target.stride(1),
            channel_step=target.stride(2) if is_one_hot else 0,
            channel_count=target.shape[2] if is_one_hot else 0,
            mask=mask,
            mask_row_stride=0 if mask is None else mask.stride(0),
            mask_step=0 if mask is None else mask.stride(1),
            dna=dna,
            dna_row_stride=0 if dna is None else dna.stride(0),
            dna_step=0 if dna is None else dna.stride(1),
            reverse=reverse,
            intronic=intronic,
            id_count=intronic.shape[1],
            motif_matches=motif_matches,
            is_scored=is_scored,
            counts=counts,
            length=length,
            tile_count=tile_count,
            STRANDS=len(intronic),
            ONE_HOT=is_one_hot,
            IGNORE_INDEX=ignore_index,
        )
    return is_scored


@triton.jit
def _classify_positions(positions, row, intronic, ONE_HOT: tl.constexpr, IGNORE_INDEX: tl.constexpr, mask):
    """Return 1 at intronic `positions` of `row`, `_MASKED` at those that are masked or outside it, and else 0."""
    target, target_step, channel_step, channel_count, mask_step, length, id_count = row
    is_inside = (positions >= 0) & (positions < length)
    if ONE_HOT:
        label = tl.full(positions.shape, -1, tl.int64)
        for channel in range(channel_count):
            is_hot = (
                widen_floats(tl.load(target + positions * target_step + channel * channel_step, mask=is_inside)) == 1
            )
            label = tl.where(is_hot & (label < 0), channel, label)
        is_scored = is_inside & (label >= 0)
    else:
        label = widen_floats(tl.load(target + positions * target_step, mask=is_inside)).to(tl.int64)
        is_scored = is_inside
        if IGNORE_INDEX is not None:
            is_scored &= label != IGNORE_INDEX
    if mask is not None:
        is_scored &= widen_floats(tl.load(mask + positions * mask_step, mask=is_inside)) == 1
    kind = tl.load(intronic + label, mask=is_scored & (label >= 0) & (label < id_count), other=0)
    return tl.where(is_scored, kind.to(tl.int32), _MASKED)


@triton.jit
def _load_base(pointer):
    """Load the base at `pointer`, with the unknown base for values outside 0 to 3."""
    base = tl.load(pointer).to(tl.int64)
    return tl.where((base >= 0) & (base < _UNKNOWN_BASE), base, _UNKNOWN_BASE)


@Kernel
def _count_motifs(
    target, target_row_stride: tl.int64, target_step: tl.int64, channel_step: tl.int64, channel_count: tl.int32,
    mask, mask_row_stride: tl.int64, mask_step: tl.int64, dna, dna_row_stride: tl.int64, dna_step: tl.int64,
    reverse, intronic, id_count: tl.int32, motif_matches, is_scored, counts, length: tl.int64, tile_count: tl.int32,
    STRANDS: tl.constexpr, ONE_HOT: tl.constexpr, IGNORE_INDEX: tl.constexpr,
):  # fmt: skip
    """Write one tile of `is_scored`, and add the introns that end in the tile, and their motifs, to `counts`."""
    row_index = (tl.program_id(0) // tile_count).to(tl.int64)
    start = (tl.program_id(0) % tile_count).to(tl.int64) * _TILE_LENGTH
    row = target + row_index * target_row_stride, target_step, channel_step, channel_count, mask_step, length, id_count
    if mask is not None:
        mask += row_index * mask_row_stride
    lane = tl.arange(0, _TILE_LENGTH)
    for strand in range(STRANDS):
        strand_intronic = intronic + strand * id_count
        kinds = _classify_positions(start + lane, row, strand_intronic, ONE_HOT, IGNORE_INDEX, mask)
        if is_scored is not None:
            is_written = (start + lane < length) & (strand == 0)
            tl.store(is_scored + row_index * length + start + lane, (kinds != _MASKED).to(tl.uint8), mask=is_written)
        if dna is not None:
            is_reversed = strand
            if reverse is not None:
                is_reversed ^= tl.load(reverse + row_index).to(tl.int32)
            is_intron_end = (kinds == 1) & (
                _classify_positions(start + lane + 1, row, strand_intronic, ONE_HOT, IGNORE_INDEX, mask) == 0
            )
            end = tl.min(tl.where(is_intron_end, lane, _TILE_LENGTH))
            while end < _TILE_LENGTH:
                # The nearest non-intronic position to the left: twice its lane, plus 1 if it is masked.
                tile_start = start
                boundary = tl.max(tl.where((kinds != 1) & (lane < end), 2 * lane + kinds // _MASKED, -1))
                while boundary < 0:
                    tile_start -= _TILE_LENGTH
                    earlier_kinds = _classify_positions(
                        tile_start + lane, row, strand_intronic, ONE_HOT, IGNORE_INDEX, mask
                    )
                    boundary = tl.max(tl.where(earlier_kinds != 1, 2 * lane + earlier_kinds // _MASKED, -1))
                first = tile_start + boundary // 2 + 1
                last = start + end
                if (boundary % 2 == 0) & (last - first + 1 >= _MIN_INTRON_LENGTH):
                    left = dna + row_index * dna_row_stride + first * dna_step
                    right = dna + row_index * dna_row_stride + last * dna_step
                    ends = (is_reversed * _ALPHABET_SIZE + _load_base(left)) * _ALPHABET_SIZE + _load_base(
                        left + dna_step
                    )
                    ends = (ends * _ALPHABET_SIZE + _load_base(right - dna_step)) * _ALPHABET_SIZE + _load_base(right)
                    match = tl.load(motif_matches + ends).to(tl.int32)
                    tl.atomic_add(counts, (match != _UNDECIDED).to(tl.int64), sem="relaxed")
                    tl.atomic_add(counts + 1, (match == _MATCH).to(tl.int64), sem="relaxed")
                end = tl.min(tl.where(is_intron_end & (lane > end), lane, _TILE_LENGTH))
