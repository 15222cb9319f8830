"""The device functions that all generated counting kernels share."""

import triton
import triton.language as tl

from ..runs.triton import is_masked_run
from ..triton_launch import THREADS

#: A block takes one row of a table for each thread. The count of a flag in a tile must fit a byte.
TILE = tl.constexpr(THREADS)
#: The number of copies of a block's histograms. With noisy predictions, all threads would contend for one cell.
COPY_COUNT = tl.constexpr(8)
_ADDITION = tl.constexpr(
    "{ .reg .pred nonzero; setp.ne.b64 nonzero, $2, 0; @nonzero red.global.add.u64 [$1], $2; mov.b32 $0, 0; }"
)
_LOAD_32, _LOAD_64 = (
    tl.constexpr(
        f"{{ .reg .pred inside; .reg .b64 address; setp.lt.u32 inside, $2, $3; "
        f"mad.wide.u32 address, $2, {bits // 8}, $1; "
        f"mov.b{bits} $0, 0; @inside ld.global.b{bits} $0, [address]; }}"
    )
    for bits in (32, 64)
)
_SEARCH_TILE = tl.constexpr(2 * THREADS)


@triton.jit
def combine_maximum(a, b):
    return tl.maximum(a, b)


@triton.jit
def load_row(column, row, size, PTX: tl.constexpr):
    """Return `column[row]`, or 0 outside `range(size)`. An earlier launch must have written `column`."""
    if PTX:
        # Triton would search the entire kernel for the best layout of each load, which is most of the compile time.
        if column.dtype.element_ty == tl.int32:
            return tl.inline_asm_elementwise(_LOAD_32, "=r,l,r,r", [column, row, size], tl.int32, True, 1)
        else:
            return tl.inline_asm_elementwise(_LOAD_64, "=l,l,r,r", [column, row, size], tl.int64, True, 1)
    else:
        return tl.load(column + row, mask=(row >= 0) & (row < size), other=0)


@triton.jit
def add_to_cells(cells, weight, PTX: tl.constexpr):
    """Atomically add `weight` at the pointers `cells`. Where `weight` is 0, the pointer may be invalid."""
    if PTX:
        tl.inline_asm_elementwise(_ADDITION, "=r,l,l", [cells, weight], tl.int32, False, 1)
    else:
        tl.atomic_add(cells, weight, mask=weight != 0, sem="relaxed")


@triton.jit
def _find_next_boundary(runs, start, stop):
    """Return the first index from `start` on that is 0 or follows a masked run in `runs`, or else `stop`."""
    boundary = tl.where(start == 0, 0, stop)
    while start < boundary:
        row = start + tl.arange(0, _SEARCH_TILE)
        follows_masked_run = is_masked_run(tl.load(runs + row - 1, mask=row < stop, other=1))
        boundary = tl.min(tl.where(follows_masked_run, row, stop))
        start += _SEARCH_TILE
    return boundary


@triton.jit
def find_block_group(runs, run_count, min_group_size):
    """Return the first run and the run count of the sequences that start in this block's range of `runs`.

    The `run_count` runs are divided into equal ranges of at least `min_group_size`.
    """
    range_size = tl.maximum(min_group_size, tl.cdiv(run_count, tl.num_programs(0)))
    range_start = tl.minimum(tl.program_id(0).to(tl.int64) * range_size, run_count).to(tl.int32)
    range_stop = range_start + tl.minimum(range_size, run_count - range_start)
    start = _find_next_boundary(runs, range_start, range_stop)
    stop = start
    if start < range_stop:
        stop = _find_next_boundary(runs, range_stop, run_count)
    return start, stop - start


@triton.jit
def sort_in_place(values, size):
    """Sort `size` `values` with a bitonic network whose comparisons all ascend, which works for any `size`."""
    merge_size = 2
    while merge_size < 2 * size:
        distance = merge_size // 2
        while distance > 0:
            tl.debug_barrier()
            first = 0
            while 2 * first - (first & distance - 1) < size:
                pair = first + tl.arange(0, TILE)
                low = 2 * pair - (pair & distance - 1)
                high = low ^ tl.where(2 * distance == merge_size, merge_size - 1, distance)
                a = tl.load(values + low, mask=high < size)
                b = tl.load(values + high, mask=high < size)
                tl.store(values + low, b, mask=(high < size) & (b < a))
                tl.store(values + high, a, mask=(high < size) & (b < a))
                first += TILE
            distance //= 2
        merge_size *= 2


@triton.jit
def clear_copies(copies, CELL_COUNT: tl.constexpr):
    """Zero this block's histogram `copies`, each of which has `CELL_COUNT` cells."""
    for first in range(0, COPY_COUNT * CELL_COUNT, TILE):
        cell = first + tl.arange(0, TILE)
        tl.store(copies + cell, 0, mask=cell < COPY_COUNT * CELL_COUNT)
    tl.debug_barrier()


@triton.jit
def add_copies(copies, slots, totals, CELL_COUNT: tl.constexpr):
    """Add this block's histogram `copies` to `totals`. `slots` holds each cell's index in `totals`."""
    tl.debug_barrier()
    for first in range(0, CELL_COUNT, TILE):
        cell = first + tl.arange(0, TILE)
        total = tl.zeros([TILE], tl.int64)
        for copy in tl.static_range(COPY_COUNT):
            # Atomics execute in the L2 cache, which only a volatile load is guaranteed to read.
            total += tl.load(copies + copy * CELL_COUNT + cell, mask=cell < CELL_COUNT, other=0, volatile=True)
        slot = tl.load(slots + cell, mask=cell < CELL_COUNT, other=0)
        tl.atomic_add(totals + slot, total, mask=total != 0, sem="relaxed")
