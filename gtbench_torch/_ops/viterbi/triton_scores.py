"""The decoder's first and last kernels, which read the scores. Each thread processes one position."""

import triton
import triton.language as tl

from ..triton_launch import THREADS, Kernel
from . import segments, types
from .triton_tables import END_FLAG, MASKED_CODE, NODE_BITS, START_FLAG

_THREADS = tl.constexpr(THREADS)
_UNKNOWN_BASE = tl.constexpr(types.UNKNOWN_BASE)
_ANY_BASE = tl.constexpr(types.ANY_BASE)
_SEQUENCE_START = tl.constexpr(segments.SEQUENCE_START)
_SCORE_PER_GAP = tl.constexpr(-1 / types.SCALE)
_FLOOR = tl.constexpr(float(types.FLOOR))
_SUM_TOLERANCE = tl.constexpr(types.SUM_TOLERANCE)
#: Adding this rounds half to even, and leaves the integer in the low bits.
_ROUNDER = tl.constexpr(1.5 * 2**23 / types.SCALE)
_NAN = tl.constexpr(types.ScoreErrorCode.NAN.value)
_PROBABILITIES = tl.constexpr(types.ScoreErrorCode.PROBABILITIES.value)
#: The bits of ``error_flags``, which has a word for the batch and then one for each block of `read_scores`.
_HAS_NAN = tl.constexpr(1)
_HAS_LOGIT = tl.constexpr(2)
_HAS_FRACTION = tl.constexpr(4)


@triton.jit
def _bitwise_or(left, right):
    return left | right


@triton.jit
def merge_error_flags(error_flags, tile_count):
    """Write the bitwise OR of the `tile_count` blocks' words of `error_flags` to its first word."""
    flags = tl.zeros([_THREADS], tl.int32)
    thread = tl.arange(0, _THREADS)
    start = tile_count * 0
    while start < tile_count:
        flags |= tl.load(error_flags + 1 + start + thread, mask=start + thread < tile_count, other=0)
        start += _THREADS
    tl.store(error_flags, tl.reduce(flags, 0, _bitwise_or))


@triton.jit
def quantize_score(score, max_score):
    """Return ``score - max_score`` as a quantized int16."""
    difference = score - max_score
    difference = tl.where(difference < 0, tl.maximum(difference, -_FLOOR), 0.0)  # also for infinity minus infinity
    return (difference + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int16)


@triton.jit
def _load_score(pointer, mask):
    """Return a score as float32. An int16 is a gap, which gives a score that is quantized to the same gap."""
    value = tl.load(pointer, mask=mask, other=0)
    if value.dtype.is_floating():
        return value.to(tl.float32)
    else:
        return value.to(tl.float32) * _SCORE_PER_GAP


@triton.jit
def _write_emissions(
    score_pointer, class_stride, max_score, is_scored, is_inside, members, member_count, bias, destination
):
    """Write the best quantized score among each emission's `members`, for scores whose maximum is `max_score`."""
    best = tl.full([_THREADS], float("-inf"), tl.float32)
    for index in range(member_count):
        member = tl.load(members + index)
        score = _load_score(score_pointer + (member >> 1) * class_stride, is_scored)
        if bias is not None:  # without it, quantizing the best is enough. A float32 holds these sums exactly
            score = (quantize_score(score, max_score) + tl.load(bias + (member >> 1))).to(tl.float32)
        best = tl.maximum(best, score)
        if member & 1:
            tl.store(
                destination, quantize_score(best, max_score) if bias is None else best.to(tl.int32), mask=is_inside
            )
            best = tl.full([_THREADS], float("-inf"), tl.float32)
            destination += 1


@triton.jit
def load_base(dna, is_scored, is_reversed):
    """Load the base at `dna`, complemented if `is_reversed`. Where `is_scored` is False, return `ANY_BASE`."""
    base = tl.load(dna, mask=is_scored, other=0).to(tl.int64)
    oriented_base = tl.where((base >= 0) & (base < _UNKNOWN_BASE), base.to(tl.int32) ^ 3 * is_reversed, _UNKNOWN_BASE)
    return tl.where(is_scored, oriented_base, _ANY_BASE)


@Kernel
def read_scores(
    scores, row_stride: tl.int64, step: tl.int64, class_stride: tl.int64, class_count: tl.int32,
    dna, dna_row_stride: tl.int64, dna_step: tl.int64, mask, mask_row_stride: tl.int64, mask_step: tl.int64, reverse,
    row_count: tl.int64, length: tl.int64, members, member_count: tl.int32, bias, emission_count: tl.int32,
    emission_scores, codes, error_flags,
):  # fmt: skip
    """Write each position's `codes` and `emission_scores` in reading direction, and each block's `error_flags`."""
    index = tl.program_id(0).to(tl.int64) * _THREADS + tl.arange(0, _THREADS)
    row = index // length
    t = index - row * length
    is_inside = row < row_count
    is_reversed = tl.zeros([_THREADS], tl.int32)
    if reverse is not None:
        is_reversed = (tl.load(reverse + row, mask=is_inside, other=0) != 0).to(tl.int32)
    column = tl.where(is_reversed != 0, length - 1 - t, t)
    direction = 1 - 2 * is_reversed
    is_scored = is_inside
    has_before = is_inside & (t > 0)
    has_after = is_inside & (t < length - 1)
    if mask is not None:
        mask_pointer = mask + row * mask_row_stride + column * mask_step
        is_scored = tl.load(mask_pointer, mask=is_inside, other=0) != 0
        has_before = tl.load(mask_pointer - direction * mask_step, mask=has_before, other=0) != 0
        has_after = tl.load(mask_pointer + direction * mask_step, mask=has_after, other=0) != 0
    code = tl.where(has_before, 0, START_FLAG) + tl.where(has_after, 0, END_FLAG)
    if dna is None:
        code += 9 * _ANY_BASE
    else:
        dna_pointer = dna + row * dna_row_stride + column * dna_step
        code += load_base(dna_pointer, is_scored, is_reversed) + 8 * load_base(
            dna_pointer + direction * dna_step, has_after, is_reversed
        )
    tl.store(codes + index, tl.where(is_scored, code, MASKED_CODE), mask=is_inside)

    score_pointer = scores + row * row_stride + column * step
    max_score = tl.full([_THREADS], float("-inf"), tl.float32)
    score_sum = tl.zeros([_THREADS], tl.float32)
    flags = tl.zeros([_THREADS], tl.int32)
    for channel in range(class_count):
        score = tl.load(score_pointer + channel * class_stride, mask=is_scored, other=0).to(tl.float32)
        max_score = tl.maximum(max_score, score)
        score_sum = score_sum + score
        flags |= tl.where(score != score, _HAS_NAN, 0) | tl.where(score < 0, _HAS_LOGIT, 0)
        flags |= tl.where((score != 0) & (score != 1), _HAS_FRACTION, 0)
    flags |= tl.where(score_sum - 1 <= _SUM_TOLERANCE, 0, _HAS_LOGIT)
    flags &= tl.where(1 - score_sum <= _SUM_TOLERANCE, -1, _HAS_NAN | _HAS_LOGIT)
    tl.store(error_flags + 1 + tl.program_id(0), tl.reduce(tl.where(is_scored, flags, 0), 0, _bitwise_or))

    _write_emissions(
        score_pointer,
        class_stride,
        max_score,
        is_scored,
        is_inside,
        members,
        member_count,
        bias,
        emission_scores + index * emission_count,
    )


@Kernel
def read_gaps(
    gaps, class_count: tl.int32, bases, length: tl.int64, members, member_count: tl.int32, bias,
    emission_count: tl.int32, emission_scores, codes,
):  # fmt: skip
    """Write each position's `codes` and `emission_scores` for the `gaps` and `bases` of a segment."""
    position = tl.program_id(0).to(tl.int64) * _THREADS + tl.arange(0, _THREADS)
    is_inside = position < length
    base = tl.load(bases + position, mask=is_inside, other=0).to(tl.int32)
    next_base = tl.load(bases + position + 1, mask=is_inside, other=0).to(tl.int32)
    code = tl.where(base >= _SEQUENCE_START, base - _SEQUENCE_START + START_FLAG, base)
    code += tl.where(next_base >= _SEQUENCE_START, 8 * _ANY_BASE + END_FLAG, 8 * next_base)
    tl.store(codes + position, code, mask=is_inside)
    _write_emissions(
        gaps + position * class_count, 1, tl.zeros([_THREADS], tl.float32), is_inside, is_inside,
        members, member_count, bias, emission_scores + position * emission_count,
    )  # fmt: skip


@triton.jit
def _sum_neighbour_coding_lengths(
    separator_counts, coding_lengths, chunk_index, chunk_length, neighbour_count, min_cds, DIRECTION: tl.constexpr
):
    """Return the coding length, outside chunk `chunk_index`, of the gene that crosses its edge in `DIRECTION`.

    At most `neighbour_count` chunks are read, and the sum stops once it reaches `min_cds`.
    """
    coding_length = tl.zeros([], tl.int64)
    while (neighbour_count > 0) & (coding_length < min_cds):
        chunk_index += DIRECTION
        separator_count = tl.load(separator_counts + chunk_index)
        coding_length += tl.load(coding_lengths + chunk_index * (chunk_length + 1) + separator_count * (DIRECTION > 0))
        neighbour_count = tl.where(separator_count > 0, 0, neighbour_count - 1)
    return coding_length


@Kernel
def write_labels(
    scores, row_stride: tl.int64, step: tl.int64, class_stride: tl.int64, class_count: tl.int32, reverse,
    ids, ids_per_node: tl.int32, bias, min_cds: tl.int32, background: tl.int64,
    length: tl.int64, chunk_length: tl.int64, chunk_count: tl.int64, separator_counts, path, coding_lengths,
    error_flags, labels,
):  # fmt: skip
    """Write the best id of each node of one chunk's `path` to `labels`, in column order, and remove short genes."""
    chunk_index = tl.program_id(0).to(tl.int64)
    row = chunk_index // chunk_count
    index_in_row = chunk_index % chunk_count
    length_before = _sum_neighbour_coding_lengths(
        separator_counts, coding_lengths, chunk_index, chunk_length, index_in_row, min_cds, -1
    )
    length_after = _sum_neighbour_coding_lengths(
        separator_counts, coding_lengths, chunk_index, chunk_length, chunk_count - 1 - index_in_row, min_cds, 1
    )
    separator_count = tl.load(separator_counts + chunk_index)
    flags = tl.load(error_flags)
    error_code = tl.where(flags & _HAS_NAN != 0, _NAN, tl.where(flags == _HAS_FRACTION, _PROBABILITIES, 0))
    first = index_in_row * chunk_length
    stop = tl.minimum(first + chunk_length, length)
    while first < stop:
        t = first + tl.arange(0, _THREADS)
        column = t
        if reverse is not None:
            column = tl.where(tl.load(reverse + row) != 0, length - 1 - t, t)
        word = tl.load(path + row * length + t, mask=t < stop, other=-1)
        node = word & (1 << NODE_BITS) - 1
        gene = word >> NODE_BITS
        coding_length = tl.load(coding_lengths + chunk_index * (chunk_length + 1) + gene, mask=word >= 0, other=0)
        coding_length = (
            coding_length + tl.where(gene == 0, length_after, 0) + tl.where(gene == separator_count, length_before, 0)
        )
        is_kept = (word >= 0) & ((node == 0) | (coding_length >= min_cds))
        candidates = ids + node * ids_per_node
        label = tl.load(candidates, mask=is_kept, other=0)
        has_several_ids = label != tl.load(candidates + ids_per_node - 1, mask=is_kept, other=0)

        score_pointer = scores + row * row_stride + column * step
        max_score = tl.full([_THREADS], float("-inf"), tl.float32)
        for channel in range(class_count):
            max_score = tl.maximum(max_score, _load_score(score_pointer + channel * class_stride, has_several_ids))
        best = tl.full([_THREADS], -(1 << 15), tl.int16)
        if bias is not None:
            best = tl.full([_THREADS], -(1 << 30), tl.int32)
        for k in range(ids_per_node):
            candidate = tl.load(candidates + k, mask=has_several_ids, other=0)
            score = _load_score(score_pointer + candidate * class_stride, has_several_ids)
            quantized = quantize_score(score, max_score)
            if bias is not None:
                quantized += tl.load(bias + candidate, mask=has_several_ids, other=0)
            label = tl.where(has_several_ids & (quantized > best), candidate, label)
            best = tl.maximum(best, quantized)
        result = tl.where(error_code != 0, error_code, tl.where(is_kept, label, background))
        tl.store(labels + row * length + column, result, mask=t < stop)
        first += _THREADS
