"""`ScoreExchange`: fetch bytes of pending scores from the ranks that hold them.

Each `fetch` is one round of collectives, in which a rank also serves the others. A rank decodes at most one segment
between two rounds, so none waits longer than that for another. A rank that has finished goes on serving.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._engine.arrays import take_rows
from ..._ops.devices import concatenate_bytes
from .._sync import Communicator
from .records import PendingScores
from .score_buffer import release_pages
from .serialization import check_mapped_record


class ByteRanges(NamedTuple):
    """Ranges of `PendingScores.data`. Each field has one int64 for each."""

    rank: np.ndarray
    record: np.ndarray  # among that rank's
    start: np.ndarray
    end: np.ndarray


class ScoreExchange:
    """Serves this rank's `records`. With a `communicator`, every rank must make one.

    Each must then call `serve_until_done` last.
    """

    def __init__(self, records: Sequence[PendingScores], communicator: Communicator | None) -> None:
        self.records = records
        self.communicator = communicator
        self.rank = 0 if communicator is None else communicator.get_rank()

    def fetch(self, ranges: ByteRanges, device: torch.device) -> Tensor:
        """Return the bytes of one or more `ranges` end to end, on `device`."""
        ranges = _merge_adjacent(ranges)
        is_remote = ranges.rank != self.rank
        local_slices = self._slice_records(take_rows(ranges, ~is_remote))
        received = self._run_round(take_rows(ranges, is_remote)) or []

        slices: dict[int, Tensor] = dict(zip(np.flatnonzero(~is_remote).tolist(), local_slices, strict=True))
        for rank, data in enumerate(received):
            if len(indices := np.flatnonzero(is_remote & (ranges.rank == rank))):
                sizes = (ranges.end - ranges.start)[indices].tolist()
                slices |= zip(indices.tolist(), data.to(device).split(sizes), strict=True)
        data = _concatenate([slices[index] for index in range(len(slices))], device)
        release_pages()
        return data

    def serve_until_done(self) -> None:
        """Serve the other ranks until none of them fetches any more."""
        while self._run_round(None) is not None:
            pass

    def _run_round(self, request: ByteRanges | None) -> list[Tensor] | None:
        """Return the bytes of `request` that each rank holds, or None if no rank has a request."""
        requests = [request] if self.communicator is None else self.communicator.gather_objects(request)
        if all(ranges is None for ranges in requests):
            return None
        if self.communicator is None or not any(ranges is not None and len(ranges.rank) for ranges in requests):
            return []
        sizes = np.zeros((len(requests), len(requests)), dtype=np.int64)  # by sender and receiver
        slices = []
        for receiver, ranges in enumerate(requests):
            if ranges is not None:
                np.add.at(sizes[:, receiver], ranges.rank, ranges.end - ranges.start)
                slices += self._slice_records(take_rows(ranges, ranges.rank == self.rank))
        received = self.communicator.exchange_bytes(_concatenate(slices, self.communicator.device), sizes, self.rank)
        release_pages()
        return received

    def _slice_records(self, ranges: ByteRanges) -> list[Tensor]:
        for record in set(ranges.record.tolist()):
            if (mapped := self.records[record].mapped) is not None:
                check_mapped_record(mapped)
        return [self.records[record].data[start:end] for _, record, start, end in np.column_stack(ranges).tolist()]


def _merge_adjacent(ranges: ByteRanges) -> ByteRanges:
    is_first = np.ones(len(ranges.rank), dtype=bool)
    is_first[1:] = (np.diff(ranges.rank) != 0) | (np.diff(ranges.record) != 0) | (ranges.start[1:] != ranges.end[:-1])
    return take_rows(ranges, is_first)._replace(end=ranges.end[np.roll(is_first, -1)])


def _concatenate(slices: list[Tensor], device: torch.device) -> Tensor:
    """Return uint8 `slices` of any devices end to end on `device`, with one copy from each other device."""
    if not slices:
        return torch.empty(0, dtype=torch.uint8, device=device)
    devices = [part.device for part in slices]
    for source in set(devices) - {device}:
        indices = [index for index, other in enumerate(devices) if other == source]
        moved = concatenate_bytes([slices[index] for index in indices]).to(device)
        if len(indices) == len(slices):
            return moved
        for index, part in zip(indices, moved.split([len(slices[index]) for index in indices]), strict=True):
            slices[index] = part
    return concatenate_bytes(slices)
