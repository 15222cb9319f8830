"""Count a table of runs of any size in bounded memory.

A *partition* is as many complete sequences as a back end may count at once. A larger sequence goes to `paged`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..._limits import LIMITS
from ..runs import get_run_code
from . import paged
from .columns import Program
from .paged import Pages

Count = Callable[[Program, Tensor, Tensor], list[np.ndarray]]


def count_in_partitions(
    count: Count, program: Program, chunks: Iterable[np.ndarray], totals: Tensor
) -> list[np.ndarray]:
    """Run `count` on the concatenated `chunks`, partition by partition. After an exception, `totals` is unchanged.

    A chunk may end within a sequence, and even within a run: the next chunk then starts with the same code. Chunks are
    buffered, so they must not share memory.

    Returns:
        The concatenated outputs of `program`. Row indices restart in each partition.
    """
    outputs = [[np.zeros(0, dtype=np.int64)] * len(program.outputs)]
    increments = torch.zeros_like(totals)
    for partition in _split_into_partitions(merge_split_runs(chunks)):
        if isinstance(partition, Pages):
            host_totals = np.zeros(len(totals), dtype=np.int64)
            outputs.append(paged.count(program, partition, host_totals))
            increments += torch.from_numpy(host_totals).to(increments.device)
        else:
            outputs.append(count(program, torch.from_numpy(partition), increments))
    joined_outputs = [np.concatenate(parts) for parts in zip(*outputs, strict=True)]
    with torch.inference_mode():  # `totals` may be an inference tensor
        totals += increments
    return joined_outputs


def merge_split_runs(chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield `chunks`, without each first run that only continues the last run of the preceding chunk."""
    last_code = 0
    for chunk in chunks:
        if len(chunk):
            is_continuation = last_code != 0 and get_run_code(chunk[0]) == last_code
            last_code = get_run_code(int(chunk[-1]))
            yield chunk[int(is_continuation) :]


def _split_into_partitions(chunks: Iterator[np.ndarray]) -> Iterator[np.ndarray | Pages]:
    """Regroup `chunks` into partitions of complete sequences. Yield `Pages` for a sequence that exceeds a partition."""
    buffered_chunks: list[np.ndarray] = []
    buffered_run_count = 0
    pages = Pages()
    while True:
        while buffered_run_count < LIMITS.partition_run_count and (chunk := next(chunks, None)) is not None:
            buffered_chunks.append(chunk)
            buffered_run_count += len(chunk)
        if not buffered_run_count:
            break
        excess_count = max(buffered_run_count - LIMITS.partition_run_count, 0)
        head, tail = (
            np.split(buffered_chunks.pop(), [-excess_count])
            if excess_count
            else (buffered_chunks.pop(), np.zeros(0, dtype=np.int64))
        )
        runs = np.concatenate([*buffered_chunks, head]) if buffered_chunks else head
        is_masked = runs.astype(np.uint8) == 0  # the low byte is the code
        if not is_masked.any():
            stop = len(runs)
            pages.extend(runs)
        elif pages:
            stop = int(is_masked.argmax()) + 1
            pages.extend(runs[:stop])
            yield pages
            pages = Pages()
        else:
            stop = int(np.flatnonzero(is_masked)[-1]) + 1
            yield runs[:stop]
        buffered_chunks = [part for part in (runs[stop:], tail) if len(part)]
        buffered_run_count = buffered_run_count - stop
    if pages:
        raise ValueError("the table of runs does not end in a separator run")
