"""Convert one code for each position to the table of runs, in two launches. No block waits for another.

Codes are `uint8 [row_count, padded_length(length)]`. The padding holds `ROW_END`, so the search needs no row
boundaries. The starts of runs include the padding, which becomes the row's separator run.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import triton_launch
from ..runs.triton import ROW_END, flag_invalid_codes, pack_run
from ..triton_launch import THREADS, Kernel, Queue

_THREADS = tl.constexpr(THREADS)
_TILE = tl.constexpr(64 * THREADS)  # positions in one step of a block: 64 change bits for each thread
_MAX_PROGRAMS = tl.constexpr(256)
_INVALID_COUNT = tl.constexpr(-(1 << 48))  # a chunk's count that makes the total negative
_EACH_BYTE = tl.constexpr(0x0101010101010101)
_ROW_ENDS = tl.constexpr(ROW_END.value * _EACH_BYTE.value)


def get_padded_length(length: int) -> int:
    """Return the smallest multiple of 8 above `length`, which leaves space for at least one `ROW_END`."""
    return length // 8 * 8 + 8


class Changes(NamedTuple):
    """The positions at which runs start in `codes`."""

    codes: Tensor
    change_bits: Tensor  # one bit for each code, set where a run starts
    counts: Tensor  # the run count of each chunk; far below 0 if it holds an invalid value
    chunk_length: int  # positions


def find_changes(queue: Queue | None, codes: Tensor) -> Changes:
    """Mark and count the positions at which `codes` differs from its predecessor."""
    size = codes.numel()
    tile = _TILE.value
    tile_count = -(-size // tile)
    tiles_per_block = max(-(-tile_count // min(triton_launch.TILING.programs, _MAX_PROGRAMS.value)), 2)
    block_count = -(-tile_count // tiles_per_block)
    device = codes.device
    change_bits = torch.empty(tile_count * tile // 64, dtype=torch.int64, device=device)
    counts = torch.empty(block_count, dtype=torch.int64, device=device)
    _mark_changes(
        queue,
        None,
        block_count,
        codes=codes,
        change_bits=change_bits,
        counts=counts,
        word_count=size // 8,
        tile_count=tile_count,
        tiles_per_block=tiles_per_block,
    )
    return Changes(codes, change_bits, counts, tiles_per_block * tile)


def write_runs(queue: Queue | None, changes: Changes, capacity: int, batch_run_count: Tensor | None = None) -> Tensor:
    """Return an int64 buffer that holds the run count of `changes`, and then up to `capacity` runs.

    The count is 0 if the runs do not fit, and negative if a value is invalid. `batch_run_count` is this function's
    result for the batch that contains these rows: an invalid value anywhere in it suppresses these runs too.
    """
    codes, change_bits, counts, chunk_length = changes
    batch_run_count = counts if batch_run_count is None else batch_run_count
    runs = torch.empty(1 + capacity, dtype=torch.int64, device=codes.device)
    tile_count = change_bits.shape[0] * 64 // _TILE.value
    tiles_per_block = chunk_length // _TILE.value
    _write_runs(
        queue,
        None,
        counts.shape[0],
        codes=codes,
        change_bits=change_bits,
        counts=counts,
        batch_run_count=batch_run_count,
        runs=runs,
        capacity=capacity,
        tile_count=tile_count,
        tiles_per_block=tiles_per_block,
    )
    return runs


@Kernel
def _mark_changes(codes, change_bits, counts, word_count: tl.int64, tile_count: tl.int64, tiles_per_block: tl.int64):
    """Set a bit in `change_bits` at each run start in one chunk of `codes`, and store their number in `counts`.

    Eight codes are compared at a time, as the bytes of a word.
    """
    lane = tl.arange(0, _THREADS)
    start = tl.program_id(0) * tiles_per_block * (_TILE // 8)
    stop = tl.minimum(start + tiles_per_block * (_TILE // 8), tile_count * (_TILE // 8))
    word_pointers = codes.to(tl.pointer_type(tl.uint64)) + start + lane
    change_bits = change_bits.to(tl.pointer_type(tl.uint8)) + start + lane
    change_count = tl.zeros([_THREADS], tl.int64)
    invalid_flags = tl.zeros([_THREADS], tl.uint64)
    while start < stop:
        remaining_count = tl.minimum(word_count - start, _TILE).to(tl.int32) - lane
        loaded = ()  # first, so that all loads are in flight together
        for part in tl.static_range(8):
            is_in_bounds = remaining_count > part * _THREADS
            pointers = word_pointers + part * _THREADS
            has_previous = is_in_bounds & (start + lane > 0) if part == 0 else is_in_bounds
            loaded += (tl.load(pointers, is_in_bounds, _ROW_ENDS), tl.load(pointers - 1, has_previous, _ROW_ENDS))
        byte_counts = tl.zeros([_THREADS], tl.uint64)
        for part in tl.static_range(8):
            word = loaded[2 * part]
            differs = word ^ (word << 8 | loaded[2 * part + 1] >> 56)
            flags = ((differs & 0x7F * _EACH_BYTE) + 0x7F * _EACH_BYTE | differs) >> 7 & _EACH_BYTE
            byte_counts += flags
            invalid_flags |= flag_invalid_codes(word)
            gathered = flags * 0x0102040810204080 >> 56  # the flag of byte k becomes bit k
            tl.store(change_bits + part * _THREADS, gathered.to(tl.uint8))
        change_count += (byte_counts * _EACH_BYTE >> 56).to(tl.int64)
        start += _TILE // 8
        word_pointers += _TILE // 8
        change_bits += _TILE // 8
    is_invalid = tl.max(((invalid_flags >> 7 & _EACH_BYTE) != 0).to(tl.int32)) != 0
    tl.store(counts + tl.program_id(0), tl.where(is_invalid, _INVALID_COUNT, tl.sum(change_count)))


@triton.jit
def _count_set_bits(word):
    """Return the number of set bits in the uint64 `word`."""
    word -= word >> 1 & 0x55 * _EACH_BYTE
    word = (word & 0x33 * _EACH_BYTE) + (word >> 2 & 0x33 * _EACH_BYTE)
    return ((word + (word >> 4) & 0x0F * _EACH_BYTE) * _EACH_BYTE >> 56).to(tl.int32)


@Kernel
def _write_runs(
    codes,
    change_bits,
    counts,
    batch_run_count,
    runs,
    capacity: tl.int64,
    tile_count: tl.int64,
    tiles_per_block: tl.int64,
):
    """Write the runs of one chunk to `runs[1:]` if all fit `capacity`. Block 0 writes the run count to `runs[0]`."""
    block_indices = tl.arange(0, _MAX_PROGRAMS)
    chunk_run_counts = tl.load(counts + block_indices, mask=block_indices < tl.num_programs(0), other=0)
    total = tl.where(tl.load(batch_run_count) < 0, -1, tl.sum(chunk_run_counts))
    fits = (total > 0) & (total <= capacity)
    if tl.program_id(0) == 0:
        tl.store(runs, tl.where(total <= capacity, total, 0))
    if fits:
        destination = runs + 1 + tl.sum(tl.where(block_indices < tl.program_id(0), chunk_run_counts, 0))
        lane = tl.arange(0, _TILE // 64)
        tile = tl.program_id(0) * tiles_per_block
        stop = tl.minimum(tile + tiles_per_block, tile_count)
        while tile < stop:
            pending_bits = tl.load(change_bits + tile * (_TILE // 64) + lane).to(tl.uint64, bitcast=True)
            thread_run_count = _count_set_bits(pending_bits)
            output_index = tl.cumsum(thread_run_count, 0) - thread_run_count
            round_count = tl.max(thread_run_count)
            while round_count > 0:  # each thread writes its first pending run
                start = tile * _TILE + (lane * 64 + _count_set_bits((pending_bits ^ pending_bits - 1) >> 1))
                code = tl.load(codes + start, mask=pending_bits != 0)
                tl.store(
                    destination + output_index,
                    pack_run(start, tl.where(code == ROW_END, 0, code)),
                    mask=pending_bits != 0,
                )
                pending_bits &= pending_bits - 1
                output_index += 1
                round_count -= 1
            destination += tl.sum(thread_run_count)
            tile += 1
