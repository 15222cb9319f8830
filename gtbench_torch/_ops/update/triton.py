"""Update on a GPU, in bounded memory and with as few synchronizations as that allows.

The host does not know a batch's run count. It allocates one run for each position, or else a full partition, and the
kernels count nothing if the runs exceed that capacity. Only then is the batch counted again, a few rows at a time.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..._limits import LIMITS
from ..count.columns import Program
from ..count.partitions import count_in_partitions
from ..count.triton import count, get_compiled_program
from ..encode.triton import compute_position_codes
from ..encode.triton_runs import Changes, find_changes, write_runs
from ..encode.types import Batch
from ..runs import make_masked_run, pack_run
from ..triton_launch import get_current_queue


def update(batch: Batch, program: Program, state: Tensor, error_slot: int) -> bool:
    compiled_program = get_compiled_program(program)
    row_count, length = batch.target.shape[:2]
    with torch.cuda.device_of(state):  # Triton launches on the current device
        queue = get_current_queue()
        changes = find_changes(queue, compute_position_codes(queue, batch, state, error_slot))
        strand_row_count = changes.codes.shape[0]
        run_count_bound = strand_row_count * (length + 1)
        capacity = compiled_program.get_run_capacity(strand_row_count)
        if run_count_bound <= capacity:
            compiled_program.launch(queue, write_runs(queue, changes, run_count_bound), strand_row_count, state)
            return True
        chunk_run_counts = None
        if row_count * length <= LIMITS.max_asynchronous_length:
            batch_run_count = write_runs(queue, changes, 0)
        else:
            # Launch before synchronizing, so that the device does not idle if the runs fit, as those of real genes do.
            compiled_program.launch(queue, write_runs(queue, changes, capacity), strand_row_count, state)
            chunk_run_counts = changes.counts.tolist()
            batch_run_count = None
            if sum(chunk_run_counts) <= capacity:
                return sum(chunk_run_counts) > 0
        increments = torch.zeros_like(state)
        for start, stop, run_count_bound in _partition_rows(changes, chunk_run_counts, length, capacity):
            if run_count_bound <= capacity or chunk_run_counts is None:
                partition_changes = find_changes(queue, changes.codes[start:stop])
                compiled_program.launch(
                    queue,
                    write_runs(queue, partition_changes, run_count_bound, batch_run_count),
                    stop - start,
                    increments,
                )
            else:
                count_in_partitions(count, program, _copy_runs_to_host(changes.codes[start, :length]), increments)
        with torch.inference_mode():  # `state` may be an inference tensor
            state += increments
    return True


def _partition_rows(
    changes: Changes, chunk_run_counts: list[int] | None, length: int, capacity: int
) -> Iterator[tuple[int, int, int]]:
    """Yield `(start, stop, run_count_bound)` for consecutive ranges of the rows in `changes`.

    Only the bound of a single row can exceed `capacity`. Without `chunk_run_counts`, the bound is one run for each of a
    row's `length` positions and one for its separator.
    """
    row_count, row_stride = changes.codes.shape
    cumulative_counts = None if chunk_run_counts is None else [0, *itertools.accumulate(chunk_run_counts)]

    def get_run_count_bound(start: int, stop: int) -> int:
        run_count_bound = (stop - start) * (length + 1)
        if cumulative_counts is None:
            return run_count_bound
        return min(
            run_count_bound,
            cumulative_counts[-(-stop * row_stride // changes.chunk_length)]
            - cumulative_counts[start * row_stride // changes.chunk_length],
        )

    start = 0
    while start < row_count:
        stop = start + max(
            bisect.bisect(range(start + 1, row_count + 1), capacity, key=functools.partial(get_run_count_bound, start)),
            1,
        )
        yield start, stop, get_run_count_bound(start, stop)
        start = stop


def _copy_runs_to_host(codes: Tensor) -> Iterator[np.ndarray]:
    """Yield the runs of one row of `codes` in chunks on the host, and then its separator run."""
    previous_code = -1
    for start in range(0, len(codes), LIMITS.device_copy_chunk_size):
        chunk = codes[start : start + LIMITS.device_copy_chunk_size].cpu().numpy()
        (starts,) = np.diff(chunk.astype(np.int16), prepend=previous_code).nonzero()
        yield pack_run(start + starts, chunk[starts])
        previous_code = int(chunk[-1])
    yield np.array([make_masked_run(len(codes))])
