"""Convert scores and one-hot targets to channel indices, which then serve as labels.

Values are read as integer bit patterns, so that one loop also serves float16 and bfloat16.
"""

from __future__ import annotations

import functools

import numpy as np
import torch
from torch import Tensor

from ..numba_compile import get_flat_view, kernel
from ..numba_intrinsics import LANES, find_vector_argmax
from ..threads import estimate_thread_count, map_ranges
from .types import ALL_ZERO, NO_CHANNEL, UNKNOWN, Codebook, Source

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
#: The number of positions in a tile. Their temporary arrays must fit the L1 cache.
_TILE = 1024


def compute_argmax_channels(scores: Tensor, codebook: Codebook) -> np.ndarray:
    """Return the argmax of `scores` `[B, L, C]` as a flat array, with `NO_CHANNEL` where a score is NaN.

    Channels with the same codes in `codebook` all map to the first of them, so that fewer label changes need a lookup.
    """
    _, length, class_count = scores.shape
    values = _get_flat_bits(scores)
    canonical_channels = _get_canonical_channels(codebook, class_count)
    infinity = _get_bit_pattern(np.inf, scores.dtype)
    channels = _allocate_channels(scores)
    convert_range = functools.partial(
        _write_argmax_channels, values, scores.stride(), length, canonical_channels, infinity, channels
    )
    map_ranges(convert_range, len(channels), estimate_thread_count(scores.nbytes))
    return channels


def compute_hot_channels(one_hot: Tensor, ignore_index: int | None) -> np.ndarray:
    """Return the index of the 1 at each position of `one_hot` `[B, L, C]`, as a flat array.

    `ignore_index` counts as 0. A position with only zeros gives `ALL_ZERO`, and an invalid one gives `NO_CHANNEL`.
    """
    _, length, class_count = one_hot.shape
    dtype = one_hot.dtype
    values = _get_flat_bits(one_hot)
    channels = _allocate_channels(one_hot)
    zero_patterns = (
        _get_bit_pattern(-0.0, dtype) if dtype.is_floating_point else 0,
        _get_bit_pattern(ignore_index or 0, dtype),
    )
    convert_range = functools.partial(
        _write_hot_channels,
        values,
        one_hot.stride(),
        length,
        class_count,
        _get_bit_pattern(1, dtype),
        *zero_patterns,
        channels,
    )
    map_ranges(convert_range, len(channels), estimate_thread_count(one_hot.nbytes))
    return channels


def _allocate_channels(tensor: Tensor) -> np.ndarray:
    """Return an uninitialized array for one channel index at each position of `tensor` `[B, L, C]`."""
    row_count, length, class_count = tensor.shape
    return np.empty(row_count * length, dtype=np.int8 if class_count <= 128 else np.int32)


@functools.lru_cache(maxsize=64)
def _get_canonical_channels(codebook: Codebook, class_count: int) -> np.ndarray:
    """Return, for each of `class_count` channels, the first channel with the same codes in `codebook`.

    A channel without a role keeps its index, which the error code reports. A final extra entry holds `NO_CHANNEL`.
    """
    canonical_channels = np.array([*range(class_count), NO_CHANNEL], dtype=np.int32)
    first_channel_by_codes: dict[tuple[int, ...], int] = {}
    for channel, codes in enumerate(codebook.table[Source.PREDS - 1, :, :class_count].T.tolist()):
        if UNKNOWN not in codes:
            canonical_channels[channel] = first_channel_by_codes.setdefault(tuple(codes), channel)
    return canonical_channels


def _get_flat_bits(tensor: Tensor) -> np.ndarray:
    return get_flat_view(tensor.view(_INTEGER_OF_SIZE[tensor.dtype.itemsize]))


@functools.cache
def _get_bit_pattern(value: float, dtype: torch.dtype) -> int:
    """Return the bit pattern of `value` in `dtype`, as a signed integer."""
    return int(torch.tensor(value, dtype=dtype, device="cpu").view(_INTEGER_OF_SIZE[dtype.itemsize]))


@kernel
def _write_argmax_channels(
    values: np.ndarray,
    strides: tuple[int, int, int],
    length: int,
    canonical_channels: np.ndarray,
    infinity: int,
    channels: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Fill `channels[start:stop]` with the entry of `canonical_channels` for each argmax of `values`, tile by tile."""
    row_stride, position_stride, class_stride = strides
    class_count = len(canonical_channels) - 1
    while start < stop:
        row, column = divmod(start, length)
        size = min(_TILE, stop - start, length - column)
        tile = values[row * row_stride + column * position_stride :]
        tile_channels = channels[start : start + size]
        # The vector load reads past a position's last class, so the tensor must extend that far.
        if class_stride == 1 and class_count <= LANES and (size - 1) * position_stride + LANES <= len(tile):
            for k in range(size):
                tile_channels[k] = canonical_channels[
                    np.uint64(find_vector_argmax(tile, k * position_stride, class_count, infinity))
                ]
        else:
            _write_strided_argmax(tile, position_stride, class_stride, canonical_channels, infinity, tile_channels)
        start += size


@kernel
def _write_strided_argmax(
    tile: np.ndarray,
    position_stride: int,
    class_stride: int,
    canonical_channels: np.ndarray,
    infinity: int,
    tile_channels: np.ndarray,
) -> None:
    """Write each argmax of `tile` to `tile_channels`, for any strides. Vectorized over the positions of each class."""
    size = len(tile_channels)
    magnitude_bits = np.iinfo(tile.dtype).max
    as_bits = tile.dtype.type
    gathered = np.empty(size, tile.dtype)
    best_ranks = np.empty(size, tile.dtype)
    best_indices = np.empty(size, np.int32)
    for k in range(size):
        best_ranks[k] = -magnitude_bits
        best_indices[k] = 0
    for channel in range(len(canonical_channels) - 1):
        scores = tile[channel * class_stride :]
        if position_stride != 1:
            for k in range(size):
                gathered[k] = scores[np.uint64(k * position_stride)]
            scores = gathered
        for k in range(size):
            # A negative number ranks as minus its magnitude, so -0 equals 0. A NaN of either sign ranks above infinity.
            magnitude = as_bits(scores[k] & magnitude_bits)
            rank = as_bits(-magnitude if (scores[k] < 0) & (magnitude <= as_bits(infinity)) else magnitude)
            best_indices[k] = max(best_indices[k], np.int32(channel if rank > best_ranks[k] else 0))
            best_ranks[k] = max(rank, best_ranks[k])
    for k in range(size):
        tile_channels[k] = NO_CHANNEL if best_ranks[k] > infinity else canonical_channels[np.uint64(best_indices[k])]


@kernel
def _write_hot_channels(
    values: np.ndarray,
    strides: tuple[int, int, int],
    length: int,
    class_count: int,
    one: int,
    minus_zero: int,
    ignored: int,
    channels: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Fill `channels[start:stop]` with the hot channel of each position of `values`; see `compute_hot_channels`.

    `one`, `minus_zero` and `ignored` are bit patterns. The last two count as 0.
    """
    row_stride, position_stride, class_stride = strides
    for row in range(start // length, (stop - 1) // length + 1):
        for column in range(max(start - row * length, 0), min(stop - row * length, length)):
            offset = row * row_stride + column * position_stride
            one_count = zero_count = hot_channel = 0
            for channel in range(class_count):
                value = values[np.uint64(offset + channel * class_stride)]
                one_count += value == one
                zero_count += (value != one) & ((value == 0) | (value == minus_zero) | (value == ignored))
                hot_channel += channel * (value == one)
            is_valid = one_count <= 1 and one_count + zero_count == class_count
            channels[row * length + column] = (hot_channel if one_count else ALL_ZERO) if is_valid else NO_CHANNEL
