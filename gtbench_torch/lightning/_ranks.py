"""Coordinate the ranks so that each row is counted once."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch.utils.data import DistributedSampler, IterableDataset

from ..metrics._metric import ScoringMetric
from ..metrics._sync import Communicator, is_distributed_run
from ._feed import Feed
from ._fingerprint import Fingerprint

T = TypeVar("T")

_SHARDING_WRAPPERS = ("FSDPModule", "FullyShardedDataParallel")  # by name, as they move between releases of torch
_SHARDING_HINT = (
    "share the rows by trainer.distributed_sampler_kwargs, as in EvalSampler(data, **those), or leave it to "
    "Lightning's own sampler"
)
_IDS_HINT = "If the rows differ and only their targets are alike, return 'ids' too"


class Outcome(NamedTuple):
    """The state of a `Feed` on one rank at the end of an epoch."""

    fed: set[str]
    skipped: int
    returned: set[str]
    #: Why the epoch has no score.
    error: Exception | None
    digest: str | None
    #: Whether equal digests mean rows that are counted twice.
    may_count_duplicates: bool
    workers_repeat: bool


class Ranks:
    """The ranks of one epoch. Those that run parts of one model, as under tensor parallelism, hold the same rows."""

    def __init__(self, trainer: Any, feeds: list[Feed], batches: list[int | float]) -> None:
        self._feeds = feeds
        self._batches = list(batches)
        self._device = trainer.strategy.root_device
        self._joined = get_distributed_rank(trainer) is not None
        self._rank = dist.get_rank() if self._joined else 0
        sampler_kwargs = trainer.distributed_sampler_kwargs if self._joined else {"num_replicas": 1, "rank": 0}
        local_shard = sampler_kwargs["num_replicas"], sampler_kwargs["rank"]
        shards = [_get_sampler_shard(feed.sampler) for feed in feeds]
        #: For each rank, the index of its model replica.
        self._models, shards_by_rank, all_batches = zip(
            *self._gather_objects((local_shard[1], shards, list(batches))), strict=True
        )

        for left_rank, right_rank in self._list_rank_pairs(same_model=True):
            if shards_by_rank[left_rank] != shards_by_rank[right_rank]:
                raise ValueError(
                    f"{_describe_model_parallel_ranks(left_rank, right_rank)}, "
                    f"but their samplers give them different rows; {_SHARDING_HINT}"
                )
        if any(counts != all_batches[0] for counts in all_batches) and _is_sharded(trainer.strategy):
            raise ValueError(
                f"the ranks have unequal numbers of batches, {list(all_batches)}, but a sharded model needs all ranks "
                "in every step; use Lightning's own sampler and no EvalSampler: the callback drops its repeats"
            )
        for index, feed in enumerate(feeds):
            is_disjoint = all(
                rank_shards[index] == (local_shard[0], model)
                for model, rank_shards in zip(self._models, shards_by_rank, strict=True)
            )
            if (self._joined and not is_disjoint) or _count_stream_workers(feed.loader) > 1:
                feed.fingerprint = Fingerprint()

    def add(self, feed: Feed, outputs: Any, batch_index: int, strategy: Any) -> None:
        """Add `outputs` to `feed`. A distributed run defers errors until the epoch ends, to avoid a deadlock."""
        feed_batch(feed, outputs, batch_index, self._rank if self._joined else None)
        if batch_index == 0:
            self._check_first_batch(feed, strategy)

    def _check_first_batch(self, feed: Feed, strategy: Any) -> None:
        """Raise ValueError if tensor-parallel ranks got different rows. Unequal streams would hang before the epoch
        ends.
        """
        mesh = getattr(strategy, "device_mesh", None)
        if feed.fingerprint is None or mesh is None or len(set(self._models)) == len(self._models):
            return
        group = mesh["tensor_parallel"].get_group()
        if len(set(self._gather_objects(feed.fingerprint.compute_digest(), group))) > 1:
            ranks = dist.get_process_group_ranks(group)
            raise ValueError(f"ranks {ranks} run parts of one model, but got different rows; {_SHARDING_HINT}")

    def gather_outcomes(self, is_partial: bool) -> list[list[Outcome]]:
        """Return each feed's outcome per model replica, or raise any rank's error. `is_partial` allows an incomplete
        epoch.
        """
        local_outcomes = [
            _make_feed_outcome(feed, batch_count, is_partial)
            for feed, batch_count in zip(self._feeds, self._batches, strict=True)
        ]
        gathered = self._gather_objects(
            list(zip(local_outcomes, map(self._get_feed_sync_ranks, self._feeds), strict=True))
        )
        result = []
        for index, feed in enumerate(self._feeds):
            rank_outcomes, partners = zip(*(feeds[index] for feeds in gathered), strict=True)
            if errors := [outcome.error for outcome in rank_outcomes if outcome.error is not None]:
                raise errors[0]
            if any(outcome.workers_repeat for outcome in rank_outcomes):
                raise ValueError(
                    f"each of the {_count_stream_workers(feed.loader)} workers of loader {index} gave the same rows; "
                    f"shard the IterableDataset by get_worker_info(), or use one worker. {_IDS_HINT}"
                )
            for left_rank, right_rank in self._list_rank_pairs(same_model=True):
                if rank_outcomes[left_rank].digest != rank_outcomes[right_rank].digest:
                    raise ValueError(
                        f"{_describe_model_parallel_ranks(left_rank, right_rank)}, but got different "
                        f"rows; {_SHARDING_HINT}"
                    )
            for left_rank, right_rank in self._list_rank_pairs(same_model=False):
                if (
                    rank_outcomes[left_rank].may_count_duplicates
                    and rank_outcomes[left_rank].digest == rank_outcomes[right_rank].digest
                    and right_rank in partners[left_rank]
                ):
                    raise ValueError(
                        f"ranks {left_rank} and {right_rank} got the same rows from loader {index}, "
                        "which would count twice; "
                        f"shard an IterableDataset by rank, and give any other data set an EvalSampler. {_IDS_HINT}"
                    )
            result.append([rank_outcomes[self._models.index(model)] for model in dict.fromkeys(self._models)])
        return result

    def is_redundant_rank(self, metric: ScoringMetric[Any]) -> bool:
        """Return whether a lower rank contributes this rank's rows to the sync of `metric`."""
        return any(
            rank < self._rank and self._models[rank] == self._models[self._rank]
            for rank in self._get_sync_ranks(metric)
        )

    def _get_sync_ranks(self, metric: ScoringMetric[Any]) -> list[int]:
        if not self._joined or not metric.sync_on_compute:
            return [self._rank]
        return dist.get_process_group_ranks(metric.process_group or dist.group.WORLD)  # type: ignore[arg-type]

    def _get_feed_sync_ranks(self, feed: Feed) -> set[int]:
        return {rank for metric in feed.metrics.values() for rank in self._get_sync_ranks(metric)}

    def _list_rank_pairs(self, same_model: bool) -> list[tuple[int, int]]:
        pairs = itertools.combinations(range(len(self._models)), 2)
        return [
            (left_rank, right_rank)
            for left_rank, right_rank in pairs
            if (self._models[left_rank] == self._models[right_rank]) == same_model
        ]

    def _gather_objects(self, value: T, group: Any = None) -> list[T]:
        return Communicator(group, self._device).gather_objects(value) if self._joined else [value]


def get_distributed_rank(trainer: Any) -> int | None:
    """Return this process's rank, or None if `trainer` is not distributed."""
    return dist.get_rank() if trainer.world_size > 1 and is_distributed_run() else None


def feed_batch(feed: Feed, outputs: Any, batch_index: int, rank: int | None) -> None:
    """Add `outputs` to `feed`. If `rank` is not None, store a ValueError or OSError for all ranks to raise later."""
    try:
        if feed.fault is None:
            feed.add(outputs, batch_index)
    except (ValueError, OSError) as error:
        if rank is None:
            raise
        if isinstance(error, OSError) and error.errno is not None:
            feed.fault = type(error)(error.errno, f"on rank {rank}: {error.strerror}", error.filename)
        else:
            feed.fault = (OSError if isinstance(error, OSError) else ValueError)(f"on rank {rank}: {error}")


def _describe_model_parallel_ranks(left_rank: int, right_rank: int) -> str:
    return f"ranks {left_rank} and {right_rank} run parts of one model"


def _get_sampler_shard(sampler: Any) -> tuple[int, int] | None:
    return (sampler.num_replicas, sampler.rank) if isinstance(sampler, DistributedSampler) else None


def _count_stream_workers(loader: Any) -> int:
    return getattr(loader, "num_workers", 0) if isinstance(getattr(loader, "dataset", None), IterableDataset) else 0


def _is_sharded(strategy: Any) -> bool:
    classes = {base.__name__ for module in strategy.model.modules() for base in type(module).__mro__}
    return getattr(strategy, "zero_stage_3", False) or not classes.isdisjoint(_SHARDING_WRAPPERS)


def _make_feed_outcome(feed: Feed, expected_batch_count: int | float, is_partial: bool) -> Outcome:
    """Return the `Outcome` of `feed`, with an error if its epoch ended early."""
    error = feed.fault
    if error is None and not is_partial and feed.has_exact_length and feed.batches_done < expected_batch_count:
        error = ValueError(
            f"a loader's epoch ended after {feed.batches_done} of its {expected_batch_count} batches, "
            "and an incomplete epoch is not scored; to score fewer, "
            "use the Trainer's limit_val_batches or limit_test_batches"
        )
    common_fields = feed.fed, feed.skipped, feed.returned, error
    if (fingerprint := feed.fingerprint) is None:
        return Outcome(*common_fields, None, False, False)
    may_count_duplicates = fingerprint.counts_repeats and (fingerprint.telling or not is_partial)
    return Outcome(
        *common_fields,
        fingerprint.compute_digest(),
        may_count_duplicates,
        may_count_duplicates and fingerprint.are_all_rows_repeated(_count_stream_workers(feed.loader)),
    )
