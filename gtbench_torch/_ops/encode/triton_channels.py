"""Convert scores and one-hot targets to channel indices.

Each block checks whether its tile is dense and aligned, and if so uses vector loads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..triton_launch import THREADS, Kernel, Queue, supports_inline_ptx
from . import types

_TILE = tl.constexpr(2048)
_THREADS = tl.constexpr(THREADS)
_MAX_UNROLLED_CLASS_COUNT = 32  # classes
_NO_CHANNEL = tl.constexpr(types.NO_CHANNEL)
_ALL_ZERO = tl.constexpr(types.ALL_ZERO)
_LOAD_2_WORDS = tl.constexpr("ld.global.nc.v2.b32 {$0, $1}, [$2 + $3];")
_LOAD_4_WORDS = tl.constexpr("ld.global.nc.v4.b32 {$0, $1, $2, $3}, [$4 + $5];")
#: The first maximum wins, and a NaN propagates. In plain Triton, LLVM would pack the flags into words, which doubles
#: the instructions.
_COMPARISON = tl.constexpr("{ .reg .pred p; setp.gt.f32 p, $4, $2; selp.b32 $1, $5, $3, p; max.NaN.f32 $0, $2, $4; }")


def compute_channel_indices(
    queue: Queue | None, values: Tensor, one_hot: bool, ignore_index: int | None = None
) -> Tensor:
    """Return the argmax of `values` `[B, L, C]`, or with `one_hot` the index of the 1, as a tensor `[B, L]`."""
    row_count, length, class_count = values.shape
    row_stride, step, class_stride = values.stride()
    channels = torch.empty(
        row_count, length, dtype=torch.int8 if class_count <= 128 else torch.int32, device=values.device
    )
    if row_stride == length * step:  # as one row, only the two ends of the batch are unaligned
        row_count, length = 1, row_count * length
    tile_count = -(-length // _TILE.value)
    use_vectors = (
        supports_inline_ptx(queue)
        and not one_hot
        and values.element_size() < 8
        and class_count <= _MAX_UNROLLED_CLASS_COUNT
    )
    constants = class_count, one_hot, ignore_index, use_vectors
    _find_channels(
        queue, (values.dtype, constants), row_count * tile_count,
        values=values, channels=channels, row_stride=row_stride, step=step, class_stride=class_stride,
        length=length, tile_count=tile_count,
        CLASS_COUNT=class_count, ONE_HOT=one_hot, IGNORE_INDEX=ignore_index, USE_VECTORS=use_vectors,
    )  # fmt: skip
    return channels


@triton.jit
def widen_floats(values):
    """Return `values` as float32 if they are 16-bit floats, or else unchanged."""
    if (values.dtype == tl.float16) | (values.dtype == tl.bfloat16):
        values = values.to(tl.float32)
    return values


@triton.jit
def _load_vector(pointers, OFFSET: tl.constexpr, COUNT: tl.constexpr):
    """Return a tuple of `COUNT` adjacent scores, from one aligned load of 8 or 16 bytes at `OFFSET` bytes past
    `pointers`.

    Each is the bit pattern of a float32, as an int32: older Triton versions would spend an instruction on the bitcast.
    """
    WORD_COUNT: tl.constexpr = COUNT * pointers.dtype.element_ty.primitive_bitwidth // 32
    operands = [pointers, tl.full([], OFFSET, tl.int32)]
    if WORD_COUNT == 2:
        words = tl.inline_asm_elementwise(_LOAD_2_WORDS, "=r,=r,l,n", operands, (tl.int32,) * 2, True, 1)
    else:
        words = tl.inline_asm_elementwise(_LOAD_4_WORDS, "=r,=r,=r,=r,l,n", operands, (tl.int32,) * 4, True, 1)
    scores = ()
    for part in tl.static_range(COUNT):
        word = words[part * WORD_COUNT // COUNT]
        if pointers.dtype.element_ty.is_fp16():
            score = (word >> part % 2 * 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
            score = score.to(tl.int32, bitcast=True)
        elif pointers.dtype.element_ty.is_bf16():
            score = word << 16 if part % 2 == 0 else word & -65536
        else:
            score = word
        scores += (score,)
    return scores


@triton.jit
def _write_dense_argmax(scores, channels, class_stride, size, CLASS_COUNT: tl.constexpr, CLASS_LAST: tl.constexpr):
    """Write to `channels` the argmax of `size` positions of the dense, aligned `scores`.

    A thread takes the adjacent positions that fill `CLASS_COUNT` vectors: of 16 bytes with `CLASS_LAST`, or else of 8.
    """
    VECTOR_LENGTH: tl.constexpr = (128 if CLASS_LAST else 64) // scores.dtype.element_ty.primitive_bitwidth
    STEP: tl.constexpr = CLASS_COUNT if CLASS_LAST else 1
    processed_count = 0
    while processed_count < size:
        # Surplus threads repeat the work of the last one.
        index = tl.minimum(processed_count + tl.arange(0, _THREADS) * VECTOR_LENGTH, size - VECTOR_LENGTH)
        loaded = ()
        pointers = scores + index * STEP
        for position in tl.static_range(VECTOR_LENGTH):
            # Load only the vectors that this position needs, or registers spill.
            for vector in tl.static_range(
                tl.constexpr(len(loaded)) // VECTOR_LENGTH,
                ((position + 1) * CLASS_COUNT + VECTOR_LENGTH - 1) // VECTOR_LENGTH if CLASS_LAST else CLASS_COUNT,
            ):
                loaded += _load_vector(pointers, 16 * vector if CLASS_LAST else 0, VECTOR_LENGTH)
                if not CLASS_LAST:
                    pointers += class_stride
            best = loaded[position * STEP]
            argmax = tl.zeros([_THREADS], tl.int32)
            for channel in tl.static_range(1, CLASS_COUNT):
                score = loaded[position * STEP + channel * (1 if CLASS_LAST else VECTOR_LENGTH)]
                operands = [best, argmax, score, tl.full([], channel, tl.int32)]
                best, argmax = tl.inline_asm_elementwise(
                    _COMPARISON, "=r,=r,r,r,r,n", operands, (tl.int32,) * 2, True, 1
                )
            best_score = best.to(tl.float32, bitcast=True)
            tl.store(channels + index + position, tl.where(best_score != best_score, _NO_CHANNEL, argmax))
        processed_count += _THREADS * VECTOR_LENGTH


@triton.jit
def _find_argmax_channel(scores, class_stride, is_in_bounds, CLASS_COUNT: tl.constexpr):
    """Return the argmax over `CLASS_COUNT` classes at the pointers `scores`, or `NO_CHANNEL` where one is NaN."""
    best = widen_floats(tl.load(scores, mask=is_in_bounds))
    argmax = tl.zeros(is_in_bounds.shape, tl.int32)
    has_nan = best != best
    for channel in range(1, CLASS_COUNT):
        scores += class_stride
        score = widen_floats(tl.load(scores, mask=is_in_bounds))
        best, argmax = tl.where(score > best, score, best), tl.where(score > best, channel, argmax)
        has_nan |= score != score
    return tl.where(has_nan, _NO_CHANNEL, argmax)


@triton.jit
def _find_hot_channel(one_hot, class_stride, is_in_bounds, CLASS_COUNT: tl.constexpr, IGNORE_INDEX: tl.constexpr):
    """Return the index of the 1 at the pointers `one_hot`, `ALL_ZERO` or `NO_CHANNEL`. `IGNORE_INDEX` counts as 0."""
    hot_index = tl.full(is_in_bounds.shape, _ALL_ZERO, tl.int32)
    for channel in range(CLASS_COUNT):
        value = widen_floats(tl.load(one_hot, mask=is_in_bounds))
        is_zero = value == 0
        if IGNORE_INDEX is not None:
            is_zero |= (value == IGNORE_INDEX) & (value != 1)
        hot_index = tl.where(
            is_zero, hot_index, tl.where((value == 1) & (hot_index == _ALL_ZERO), channel, _NO_CHANNEL)
        )
        one_hot += class_stride
    return hot_index


@Kernel
def _find_channels(
    values, channels, row_stride: tl.int64, step: tl.int64, class_stride: tl.int64,
    length: tl.int64, tile_count: tl.int32,
    CLASS_COUNT: tl.constexpr, ONE_HOT: tl.constexpr, IGNORE_INDEX: tl.constexpr, USE_VECTORS: tl.constexpr,
):  # fmt: skip
    """Write to `channels` the argmax or hot channel of one tile of `values`. `step` is the stride between positions."""
    row = (tl.program_id(0) // tile_count).to(tl.int64)
    start = (tl.program_id(0) % tile_count).to(tl.int64) * _TILE
    values += row * row_stride
    channels += row * length
    BITS: tl.constexpr = values.dtype.element_ty.primitive_bitwidth
    BYTES: tl.constexpr = BITS // 8
    stop = tl.minimum(start + _TILE, length)
    # In a dense row, the number of positions before its first vector, and the number in vectors.
    head_length = length
    vectorized_length = length * 0
    if USE_VECTORS:
        class_last = (class_stride == 1) & (step == CLASS_COUNT)
        vector_length = tl.where(class_last, 16 // BYTES, 8 // BYTES)
        misalignment = (values.to(tl.int64).to(tl.int32) & 15) // BYTES
        # An odd number is its own inverse modulo 8, so a vector starts at this position, if at any.
        aligned_start = tl.where(class_last, -misalignment * CLASS_COUNT, -misalignment) & vector_length - 1
        class_first = (step == 1) & (class_stride & vector_length - 1 == 0)
        if (length > 16) & tl.where(
            class_last, misalignment + aligned_start * CLASS_COUNT & vector_length - 1 == 0, class_first
        ):
            head_length = aligned_start.to(tl.int64)
            vectorized_length = length - aligned_start & -vector_length
            size = tl.minimum(vectorized_length - start, _TILE).to(tl.int32)
            if class_last:
                _write_dense_argmax(
                    values + (head_length + start) * CLASS_COUNT,
                    channels + head_length + start,
                    1,
                    size,
                    CLASS_COUNT,
                    True,
                )
            else:
                _write_dense_argmax(
                    values + head_length + start, channels + head_length + start, class_stride, size, CLASS_COUNT, False
                )
            stop = tl.where(start == 0, length - vectorized_length, 0)  # the first block takes both unaligned ends
    while start < stop:
        index = start + tl.arange(0, _THREADS)
        is_in_bounds = index < stop
        index = tl.where(index < head_length, index, index + vectorized_length)
        if ONE_HOT:
            channel = _find_hot_channel(values + index * step, class_stride, is_in_bounds, CLASS_COUNT, IGNORE_INDEX)
        else:
            channel = _find_argmax_channel(values + index * step, class_stride, is_in_bounds, CLASS_COUNT)
        tl.store(channels + index, channel, mask=is_in_bounds)
        start += _THREADS
