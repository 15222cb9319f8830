"""`DecodeScheduler`: when a metric's pending scores are decoded."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import MutableSequence, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._consistency.sampling import SamplingSchedule
from ..._engine.layout import ERROR_CODE_SLOT
from ..._limits import LIMITS
from ..._ops.devices import get_run_device
from .._pipeline import Pipeline
from .._sync import Communicator, gather_states
from .decoding import FailedInterval, decode_final_intervals, decode_remaining, drop_decoded_scores, serve_other_ranks
from .exchange import ScoreExchange
from .final_intervals import find_final_intervals
from .records import PendingScores, Record, WindowRuns, enumerate_ids, exclude_scores, select_records
from .score_buffer import ScoreBuffer
from .serialization import deserialize_records, serialize_record
from .validation import check_statistics, find_score_error_code, load_statistics
from .window_index import WindowIndex, concatenate_windows


class _Result(NamedTuple):
    """What `DecodeScheduler.decode_all` last gave, and for which records of this rank."""

    inputs: list[weakref.ref[Record]]
    group_key: Any
    local_records: list[Record]
    all_records: list[Record]


class DecodeScheduler:
    """One metric's bookkeeping, `buffer` and `sampling_schedule`. None of this is stored, unlike its records."""

    def __init__(self, decodes_early: bool) -> None:
        self._decodes_early = decodes_early
        self.buffer = ScoreBuffer()
        self.sampling_schedule = SamplingSchedule()
        self._last_result: _Result | None = None
        self._failed_intervals: set[FailedInterval] = set()
        #: The windows that have come for each incomplete group, repeats included.
        self._window_counts: Counter[tuple[Any, ...]] = Counter()
        #: The pending positions that the last attempt left, and those that have come since.
        self._old_length = self._new_length = 0
        self._new_records: weakref.WeakSet[WindowRuns] = weakref.WeakSet()
        self._has_complete_group = self._has_window_index = self.is_due = False

    def register_batch(self, records: Sequence[Record]) -> None:
        """Register one batch's `records`, and set `is_due` if an attempt to decode would be worth its cost."""
        match records:
            case [WindowRuns() as record, PendingScores() as scores, *_] if self._decodes_early:
                windows = record.windows
            case _:
                return
        self._new_records.add(record)
        self._new_length += scores.length
        groups = (
            column.tolist() for column in (windows.sequence, windows.is_minus, windows.group, windows.window_count)
        )
        for (sequence, *group), count in Counter(zip(*groups, strict=True)).items():
            key = record.ids[sequence], *group
            self._window_counts[key] += count
            self._has_complete_group |= 0 < group[-1] <= self._window_counts[key]
        self._has_window_index |= bool(windows.window_index[0] >= 0)
        # An attempt costs time for all that is pending. So where little gets final, they become rarer.
        may_be_final = self._has_complete_group or (self._has_window_index and 4 * self._new_length >= self._old_length)
        min_length = LIMITS.scale_length(LIMITS.early_decoding_length, scores.class_count)
        self.is_due = may_be_final and self._new_length >= min_length

    def decode_early(
        self,
        pipeline: Pipeline,
        records: MutableSequence[Record],
        device: torch.device,
        communicator: Communicator | None = None,
    ) -> None:
        """Decode and drop the final scores in `records`. With a `communicator`, every rank must call this."""
        exchange = ScoreExchange(select_records(records, PendingScores), communicator)
        updated = self._merge_new_windows(records)
        # Results raise the same error later, on all ranks.
        with serve_other_ranks(exchange), contextlib.suppress(ValueError):
            if ids := {name for record in exchange.records for name in record.ids}:
                windows = [record for record in select_records(updated, WindowRuns) if not ids.isdisjoint(record.ids)]
                index = WindowIndex(windows, ids)
                device = get_run_device(device)
                updated += decode_final_intervals(pipeline, index, updated, exchange, device, self._failed_intervals)
                updated = drop_decoded_scores(index, updated, pipeline.layout.codebook.strand_count, self.buffer)
        records[:] = updated
        self._old_length = sum(record.length for record in select_records(updated, PendingScores))
        self._new_length = 0
        self._has_complete_group = self._has_window_index = self.is_due = False

    def decode_all(
        self,
        pipeline: Pipeline,
        state_name: str,
        state: Tensor,
        records: MutableSequence[Record],
        communicator: Communicator | None,
    ) -> tuple[Tensor, list[Record]]:
        """Return the state and the decoded records of all ranks, on the CPU. Every rank must call this.

        Scores that are not final stay in `records`, as more windows may follow.
        """
        device = state.device
        state = gather_state(state_name, state, records, communicator)
        if state[ERROR_CODE_SLOT]:
            return state, gather_records(records, communicator)
        last = self._last_result
        group_key = communicator and communicator.group_key
        is_cached = last is not None and last.group_key == group_key and [ref() for ref in last.inputs] == list(records)
        any_decodes_early = self._decodes_early
        if communicator is not None:
            cached_flags, early_flags = zip(
                *communicator.gather_integers([is_cached, self._decodes_early]), strict=True
            )
            is_cached = all(cached_flags)
            any_decodes_early = any(early_flags)
        if last is not None and is_cached:
            return state, last.all_records

        if communicator is not None and any_decodes_early:  # so that only margins travel
            self.decode_early(pipeline, records if self._decodes_early else [], device, communicator)
        gathered = gather_records(records, communicator)
        local_records = decode_epoch(pipeline, gathered, records, communicator, device, any_decodes_early)
        all_records = gathered + gather_records(local_records, communicator)
        self._last_result = _Result(list(map(weakref.ref, records)), group_key, local_records, all_records)
        return state, all_records

    def get_local_records(self) -> list[Record]:
        """Return what this rank decoded in the last `decode_all`."""
        return [] if self._last_result is None else self._last_result.local_records

    def _merge_new_windows(self, records: Sequence[Record]) -> list[Record]:
        """Return `records` with the windows since the last attempt in one record, whose statistics are on the host."""
        new_records = [record for record in select_records(records, WindowRuns) if record in self._new_records]
        if not new_records:
            return list(records)
        sequence_indices = enumerate_ids(record.ids for record in new_records)
        statistics = np.concatenate([batch for batch in load_statistics(new_records) if batch is not None])
        runs = np.concatenate([record.runs for record in new_records])
        merged = WindowRuns(
            list(sequence_indices),
            *concatenate_windows(new_records, sequence_indices),
            runs,
            torch.from_numpy(statistics),
        )
        others = [record for record in records if record not in self._new_records]
        self._new_records.clear()
        return [*others, merged]


def gather_state(
    state_name: str, state: Tensor, records: Sequence[Record], communicator: Communicator | None
) -> Tensor:
    """Return the sum of all ranks' states on the CPU, with the error code of any invalid scores in `records`."""
    state = state.to("cpu", copy=True)
    state[ERROR_CODE_SLOT] = max(
        int(state[ERROR_CODE_SLOT]), find_score_error_code(load_statistics(select_records(records, WindowRuns)))
    )
    return state if communicator is None else gather_states(state_name, state, None, communicator)[0]


def gather_records(records: Sequence[Record], communicator: Communicator | None) -> list[Record]:
    """Return the `records` of all ranks in the order of the ranks, without their scores."""
    records = exclude_scores(records)
    return (
        records
        if communicator is None
        else deserialize_records(communicator.gather_packed_records(list(map(serialize_record, records))))
    )


def decode_epoch(
    pipeline: Pipeline,
    gathered: Sequence[Record],
    local_records: Sequence[Record],
    communicator: Communicator | None,
    device: torch.device,
    checks_declarations: bool,
) -> list[Record]:
    """Validate the `gathered` windows, and return new records for this rank's share of what is left to decode."""
    windows = [record for record in select_records(gathered, WindowRuns) if record.windows.class_count.any()]
    index = WindowIndex(windows)
    index.get_class_count()
    if pipeline.validates_input:
        check_statistics(index, windows)
    if checks_declarations:
        find_final_intervals(index)
    exchange = ScoreExchange(select_records(local_records, PendingScores), communicator)
    return decode_remaining(pipeline, index, gathered, exchange, get_run_device(device))
