"""Update with compiled loops.

The vector machine needs far less memory for each run than `torch`, so it tries to count several partitions at once.
That keeps a chromosome off the paged path, which takes six times as long.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..._limits import LIMITS
from ..count.columns import Program
from ..count.numba import count, count_with_memory_limit
from ..count.partitions import count_in_partitions, merge_split_runs
from ..encode.numba import encode
from ..encode.types import Batch
from .host import update_on_host


def update(batch: Batch, program: Program, state: Tensor, error_slot: int) -> bool:
    return update_on_host(encode, count, _count_chunks, batch, program, state, error_slot)


def _count_chunks(program: Program, chunks: Iterator[np.ndarray], totals: Tensor) -> None:
    """Add the counts of `program` on `chunks` to `totals`: at once if the memory limit allows, or else in partitions.

    There is one attempt for each batch. The process may retain memory that the paged path has freed, so a later attempt
    would add to it.
    """
    buffered_chunks = []
    run_count = 0
    for chunk in chunks:
        buffered_chunks.append(chunk)
        run_count += len(chunk)
        if run_count > LIMITS.max_fused_run_count:
            break
    else:
        buffered_chunks = [np.concatenate(list(merge_split_runs(buffered_chunks)))]
        if (
            count_with_memory_limit(program, torch.from_numpy(buffered_chunks[0]), totals, LIMITS.max_fused_bytes)
            is not None
        ):
            return
    count_in_partitions(count, program, itertools.chain(buffered_chunks, chunks), totals)
