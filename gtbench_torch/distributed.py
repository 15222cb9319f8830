"""Partition an evaluation set among ranks, without repeating a sample."""

from __future__ import annotations

from collections.abc import Iterator, Sized

import torch.distributed as dist
from torch.utils.data import DistributedSampler

__all__ = ["EvalSampler"]


class EvalSampler(DistributedSampler[int]):
    """Gives each rank one contiguous block of `dataset`, without the padding samples of ``DistributedSampler``.

    Ranks may get different numbers of batches, so a step must not sync, as a model under FSDP does. ``num_replicas``
    and ``rank`` default to those of the default process group at the time of use, or to a single process. Under tensor
    parallelism pass those of the data-parallel group, so that the shards of one model get the same rows.

    >>> [list(EvalSampler(range(5), num_replicas=2, rank=rank)) for rank in range(2)]
    [[0, 1, 2], [3, 4]]
    """

    # Being a DistributedSampler keeps Lightning from wrapping it in one. Nothing else is inherited.
    def __init__(self, dataset: Sized, num_replicas: int | None = None, rank: int | None = None) -> None:
        if (num_replicas is None) != (rank is None):
            raise ValueError("give num_replicas and rank together, or neither")
        if num_replicas is not None and rank not in range(num_replicas):
            raise ValueError(f"rank must be from 0 to {num_replicas - 1}, not {rank}")
        self.dataset = self._samples = dataset  # type: ignore[assignment]
        self.epoch = 0
        self.shuffle = False
        self.drop_last = False
        self._place = None if num_replicas is None or rank is None else (num_replicas, rank)

    def _get_world_size_and_rank(self) -> tuple[int, int]:
        """Return the world size and the rank: the constructor's, else the default process group's, else (1, 0)."""
        is_initialized = dist.is_available() and dist.is_initialized()
        return self._place or ((dist.get_world_size(), dist.get_rank()) if is_initialized else (1, 0))

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._get_world_size_and_rank()[0]

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._get_world_size_and_rank()[1]

    def _get_sample_indices(self) -> range:
        """Return this rank's sample indices. The block sizes of the ranks differ by at most 1."""
        world_size, rank = self._get_world_size_and_rank()
        block_size, remainder = divmod(len(self._samples), world_size)
        start = rank * block_size + min(rank, remainder)
        return range(start, start + block_size + (rank < remainder))

    def __iter__(self) -> Iterator[int]:
        return iter(self._get_sample_indices())

    def __len__(self) -> int:
        return len(self._get_sample_indices())
