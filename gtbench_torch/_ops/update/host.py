"""The update that `torch` and `numba` share. It encodes a large batch in windows, to bound the memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from ..._limits import LIMITS
from ..count import partitions
from ..count.columns import Program
from ..encode.types import Batch
from ..runs import make_masked_run, shift_runs


class _InvalidWindowError(Exception):
    """A window has an invalid value, whose error code is in the state."""


def update_on_host(
    encode: Callable[[Batch, Tensor, int], Tensor],
    count: partitions.Count,
    count_chunks: Callable[[Program, Iterator[np.ndarray], Tensor], object],
    batch: Batch,
    program: Program,
    state: Tensor,
    error_slot: int,
) -> bool:
    """Encode `batch` and add the counts of `program` to `state`. Return False if `batch` has an invalid value.

    A small batch goes to `encode` and `count` at once. A large one is encoded in windows, whose runs go to
    `count_chunks`.
    """
    row_count, length = batch.target.shape[:2]
    # On other devices each window would need a synchronization, which costs more than the memory is worth.
    if row_count * (length + 1) * batch.codebook.strand_count > LIMITS.host_chunk_length and state.is_cpu:
        try:
            windows = _encode_windows(lambda window: encode(window, state, error_slot), batch)
            count_chunks(program, windows, state)
        except _InvalidWindowError:
            return False
        return True

    runs = encode(batch, state, error_slot)
    run_count = runs.shape[0]
    if run_count > LIMITS.partition_run_count:
        count_chunks(program, iter([runs.cpu().numpy()]), state)
    elif run_count:
        count(program, runs, state)
    return run_count > 0


def _encode_windows(encode: Callable[[Batch], Tensor], batch: Batch) -> Iterator[np.ndarray]:
    """Yield the runs of `batch` in chunks, one for each call of `encode`.

    Raises:
        `_InvalidWindowError`: If a window has an invalid value.
    """
    row_count, length = batch.target.shape[:2]
    strand_count = batch.codebook.strand_count

    def encode_window(row_slice: slice, column_slice: slice) -> np.ndarray:
        window = batch._replace(
            preds=batch.preds[row_slice, column_slice],
            target=batch.target[row_slice, column_slice],
            mask=None if batch.mask is None else batch.mask[row_slice, column_slice],
            reverse=None if batch.reverse is None else batch.reverse[row_slice],
        )
        if not len(runs := encode(window).numpy()):
            raise _InvalidWindowError
        return runs

    # Short rows are read several at a time.
    if rows_per_window := LIMITS.host_chunk_length // ((length + 1) * strand_count):
        for row in range(0, row_count, rows_per_window):
            yield shift_runs(encode_window(slice(row, row + rows_per_window), slice(None)), row * strand_count * length)
        return

    # A long row is encoded window by window in its reading direction, once for each strand.
    window_length = LIMITS.host_chunk_length // strand_count
    for strand_row in range(row_count * strand_count):
        row, strand = divmod(strand_row, strand_count)
        is_reversed = strand != (0 if batch.reverse is None else int(batch.reverse[row]))
        for processed_length in range(0, length, window_length):
            width = min(window_length, length - processed_length)
            start = length - processed_length - width if is_reversed else processed_length
            runs = encode_window(slice(row, row + 1), slice(start, start + width))
            # The window holds both strands, each followed by a separator run. Keep only the runs of `strand`.
            separator_index = int(np.searchsorted(runs, make_masked_run(width)))
            strand_runs = runs[separator_index + 1 : -1] if strand else runs[:separator_index]
            yield shift_runs(strand_runs, strand_row * length + processed_length - strand * width)
        yield np.array([make_masked_run((strand_row + 1) * length)], dtype=np.int64)
