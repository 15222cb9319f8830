"""`RecordStore`: the list of records that TorchMetrics sees as a state of `Stitched`."""

from __future__ import annotations

import dataclasses
from collections import UserList
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..._ops.devices import get_run_device
from .._flat_state import reduce_for_process
from .._sync import Communicator
from .records import PendingScores, Record, SiteSamples, WindowRuns
from .score_buffer import ScoreBuffer, move_scores, release_pages
from .serialization import serialize_record, serialize_state


class RecordStore(UserList[Record]):
    """The records of a metric. Unlike a ``list``, ``MetricCollection`` does not compare its items as tensors.

    A pickle holds it in serialized form.
    """

    def serialize(self) -> list[Tensor]:
        return serialize_state(self.data)

    def __deepcopy__(self, _memo: object) -> Self:
        return type(self)(self.data)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.serialize(),)


class KeptScoreStore(RecordStore):
    """The records of a metric with ``keep_scores``. ``MetricCollection`` shares only states of one type."""


ForkingPickler.register(RecordStore, reduce_for_process)
ForkingPickler.register(KeptScoreStore, reduce_for_process)


def store_records(records: Iterable[Record], buffer: ScoreBuffer) -> list[Record]:
    """Return `records`, with their scores stored in `buffer`."""
    return [buffer.store(record) if isinstance(record, PendingScores) else record for record in records]


def move_records(records: Iterable[Record], device: torch.device) -> list[Record]:
    """Return `records` with nothing left on another device than `device` or the CPU."""
    moved: list[Record] = []
    for record in records:
        if isinstance(record, PendingScores):
            record = move_scores(record, get_run_device(device))
        elif isinstance(record, WindowRuns) and record.statistics is not None and not record.statistics.is_cpu:
            record = dataclasses.replace(record, statistics=record.statistics.cpu())
        elif isinstance(record, SiteSamples) and not record.samples.is_cpu:
            record = dataclasses.replace(record, samples=record.samples.cpu())
        moved.append(record)
    return moved


def stream_scores(records: Sequence[PendingScores], communicator: Communicator | None) -> Iterator[np.ndarray]:
    """Yield the serialized `records` of all ranks, one of each rank at a time. Every rank must take all."""
    counts = (
        [len(records)] if communicator is None else [count for (count,) in communicator.gather_integers([len(records)])]
    )
    for index in range(max(counts)):
        serialized = list(map(serialize_record, records[index : index + 1]))
        yield from (
            part.numpy()
            for part in (serialized if communicator is None else communicator.gather_packed_records(serialized))
        )
        release_pages()
