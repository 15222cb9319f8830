"""Detect the rows that ``DistributedSampler`` repeats, and subtract them when the ranks' states are gathered.

The sampler gives all ranks the same row count. With a padding of ``n`` rows, the last rows of the last ``n`` ranks are
the first rows of the first ``n`` ranks, in that order. An update only copies rows; they are read during the sync.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._engine.layout import SEQUENCES_SLOT
from .._engine.merge_roles import compute_scored_mask
from .._engine.records import Records
from .._engine.rows import to_row_values
from .._engine.shapes import Inputs
from ._pipeline import CheckedBatch, Pipeline
from ._sync import Communicator, gather_records, gather_states, gather_vectors, sum_states

#: The number of rows at the start of a rank's epoch whose ids are checked for duplicates.
ID_SAMPLE_SIZE = 256
_NO_ID = 0

PADDING_WARNING = (
    "The last rows of the ranks repeat their first rows, as the padding of DistributedSampler (Lightning's default) "
    "does, and are counted twice. Give the loader sampler=gtbench_torch.distributed.EvalSampler(dataset), or pass "
    "update() a unique id for each row as ids."
)


class BatchKeys(NamedTuple):
    """Copies of the `ids` and `reverse` flags of one batch, on their original devices."""

    ids: Tensor | list[Any]
    reverse: Tensor | None

    def read_keys(self) -> list[int]:
        """Return a digest of each row's id and `reverse` flag, or `_NO_ID` for a row without an id."""
        ids = self.ids.tolist() if isinstance(self.ids, Tensor) else self.ids
        flags = [0] * len(ids) if self.reverse is None else self.reverse.tolist()
        return [
            _NO_ID if row_id is None else _compute_digest(f"{flag} {row_id}".encode())
            for row_id, flag in zip(ids, flags, strict=True)
        ]


@dataclasses.dataclass(frozen=True, eq=False)
class BoundaryRows:
    """Copies of the first and the last row that one rank has counted. It is immutable, and is not serialized."""

    row_count: int
    first_row: CheckedBatch
    last_row: CheckedBatch
    #: The keys of the batches that hold the first `ID_SAMPLE_SIZE` rows.
    initial_keys: tuple[BatchKeys, ...]
    last_keys: BatchKeys
    #: The index of the last batch's record in the metric's record list.
    record_index: int

    def __deepcopy__(self, _memo: object) -> BoundaryRows:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return set, ()  # a placeholder that loads under weights_only=True


class RowSignature(NamedTuple):
    """Digests of one row, which do not depend on the unscored positions before and after it."""

    key: int
    target_digest: int
    preds_digest: int
    #: Whether the scored positions have more than one label. Distinct rows with a single label are often equal.
    has_target_transition: int
    has_preds_transition: int

    @property
    def input_digests(self) -> tuple[int, int]:
        """The fields that a repeat must share with its original. Predictions may differ by rounding."""
        return self.key, self.target_digest


class RankSummary(NamedTuple):
    """The values that each rank sends with its state."""

    row_count: int
    has_duplicate_keys: int
    first_row: RowSignature
    last_row: RowSignature

    @classmethod
    def from_integers(cls, values: list[int]) -> RankSummary:
        stop = 2 + len(RowSignature._fields)
        return cls(values[0], values[1], RowSignature(*values[2:stop]), RowSignature(*values[stop:]))

    def to_integers(self) -> list[int]:
        return [self.row_count, self.has_duplicate_keys, *self.first_row, *self.last_row]


def track_batch(previous: BoundaryRows | None, batch: CheckedBatch, ids: Any, record_index: int) -> BoundaryRows | None:
    """Return `previous` extended by `batch`, whose rows have `ids`. It does not synchronize with a GPU."""
    target = batch.inputs.target
    if target.is_cuda and torch.cuda.is_current_stream_capturing():  # a graph's replays run no Python code
        return None
    if not (row_count := len(target)):
        return previous
    keys = BatchKeys(_copy_ids(ids, row_count), None if batch.reverse is None else batch.reverse.clone())
    last_row = _copy_row(batch, keys, row_count - 1)
    if previous is None:
        first_row = last_row if row_count == 1 else _copy_row(batch, keys, 0)
        return BoundaryRows(row_count, first_row, last_row, (keys,), keys, record_index)
    initial_keys = (*previous.initial_keys, keys) if previous.row_count < ID_SAMPLE_SIZE else previous.initial_keys
    return BoundaryRows(previous.row_count + row_count, previous.first_row, last_row, initial_keys, keys, record_index)


def _copy_ids(ids: Any, row_count: int) -> Tensor | list[Any]:
    if ids is None:
        return [None] * row_count
    if isinstance(ids, Tensor):
        return ids.detach().reshape(-1).clone()
    values = to_row_values("ids", ids, row_count)
    return torch.stack(values).reshape(-1) if all(isinstance(value, Tensor) for value in values) else values


def _copy_row(batch: CheckedBatch, keys: BatchKeys, index: int) -> CheckedBatch:
    row = slice(index, index + 1)
    preds, target, mask = batch.inputs
    inputs = Inputs(preds[row].clone(), target[row].clone(), None if mask is None else mask[row].clone())
    reverse = None if keys.reverse is None else keys.reverse[row]
    return CheckedBatch(inputs, None, reverse, None if batch.bases is None else batch.bases[row].clone(), None)


def gather_without_padding(
    name: str,
    state: Tensor,
    records: list[Tensor] | None,
    communicator: Communicator,
    pipeline: Pipeline,
    rows: BoundaryRows | None,
) -> tuple[Tensor, list[Tensor], bool]:
    """Return the result of `gather_states` without the padding that ids identify, and whether other padding is likely.

    The summary of `rows` is appended to `state`, so only a padding that is subtracted takes additional collectives.
    """
    state = state.cpu()
    summary = state.new_tensor(_summarize_rows(rows, pipeline.settings.ignore_index).to_integers())
    vectors, record_lengths = gather_vectors(name, torch.cat([state, summary]), records, communicator)
    summaries = [RankSummary.from_integers(vector[len(state) :].tolist()) for vector in vectors]
    padding_count, is_identified = find_padding(summaries)
    if not is_identified:
        total = sum_states([vector[: len(state)] for vector in vectors])
        return total, gather_records(records, record_lengths, communicator), padding_count > 0
    if communicator.get_rank() >= len(summaries) - padding_count:
        assert rows is not None
        state, records = _subtract_last_row(pipeline, rows, state, records)
    return *gather_states(name, state, records, communicator), False


def find_padding(summaries: Sequence[RankSummary]) -> tuple[int, bool]:
    """Return the number of ranks whose last row is probably padding, and whether the ids confirm it."""
    rank_count = len(summaries)
    row_count = summaries[0].row_count
    if not row_count or any(summary.row_count != row_count for summary in summaries):
        return 0, False
    first_rows = [summary.first_row for summary in summaries]
    last_rows = [summary.last_row for summary in summaries]
    # Descending, because a data set that is smaller than the padding is repeated several times.
    for padding_count in range(rank_count - 1, 0, -1):
        pairs = list(zip(first_rows[:padding_count], last_rows[-padding_count:], strict=True))
        if any(original.input_digests != repeat.input_digests for original, repeat in pairs):
            continue
        originals = last_rows[:-padding_count] + (first_rows if row_count > 1 else [])
        inputs = [row.input_digests for row in originals]
        # An input that also occurs outside the padding is no evidence.
        unique_pairs = [pair for pair in pairs if inputs.count(pair[0].input_digests) == 1]
        has_target_evidence = any(original.has_target_transition for original, _ in unique_pairs)
        equal_preds = [original for original, repeat in unique_pairs if original.preds_digest == repeat.preds_digest]
        has_unique_keys = (
            len({row.key for row in originals}) == len(originals)
            and not any(summary.has_duplicate_keys for summary in summaries)
            and (len(originals) > 1 or len(equal_preds) == padding_count)  # one row cannot show that keys are unique
        )
        if all(original.key != _NO_ID for original, _ in pairs) and (has_target_evidence or has_unique_keys):
            return padding_count, True
        if has_target_evidence or any(row.has_preds_transition for row in equal_preds):
            return padding_count, False
    return 0, False


def _summarize_rows(rows: BoundaryRows | None, ignore_index: int | None) -> RankSummary:
    if rows is None:
        no_row = RowSignature(_NO_ID, 0, 0, False, False)
        return RankSummary(0, False, no_row, no_row)
    keys = [key for batch_keys in rows.initial_keys for key in batch_keys.read_keys()]
    first_row = _compute_signature(rows.first_row, keys[0], ignore_index)
    last_row = _compute_signature(rows.last_row, rows.last_keys.read_keys()[-1], ignore_index)
    return RankSummary(rows.row_count, len(set(keys)) < len(keys), first_row, last_row)


def _compute_signature(row: CheckedBatch, key: int, ignore_index: int | None) -> RowSignature:
    preds, target, mask = row.inputs
    target = target if target.dim() == 3 else target.long()
    is_scored = compute_scored_mask(target, mask, ignore_index)[0].cpu().numpy()
    target_labels = _read_labels(target)[is_scored]
    preds_labels = _read_labels(preds)[is_scored]
    boundaries = np.flatnonzero(np.diff(is_scored, prepend=False, append=False))
    is_reversed = row.reverse is not None and bool(row.reverse)
    return RowSignature(
        key,
        _compute_digest(bytes([is_reversed]), np.diff(boundaries).tobytes(), target_labels.tobytes()),
        _compute_digest(preds_labels.tobytes()),
        bool(np.diff(target_labels).any()),
        bool(np.diff(preds_labels).any()),
    )


def _read_labels(values: Tensor) -> np.ndarray:
    """Return the labels of one row on the host, from labels ``[1, L]``, or scores or a one-hot target ``[1, L, C]``."""
    return (values.float().argmax(2) if values.dim() == 3 else values)[0].to(torch.int16).cpu().numpy()


def _compute_digest(*parts: bytes) -> int:
    return int.from_bytes(hashlib.sha256(b"".join(parts)).digest()[:8], signed=True)


def _subtract_last_row(
    pipeline: Pipeline, rows: BoundaryRows, state: Tensor, records: list[Tensor] | None
) -> tuple[Tensor, list[Tensor] | None]:
    """Count ``rows.last_row`` again, and return copies of `state` (on the CPU) and `records` without it."""
    row_state = pipeline.empty_state(rows.last_row.inputs.target.device)
    row_records = pipeline.update(row_state, rows.last_row, defer_errors=True)
    row_state[SEQUENCES_SLOT:].neg_()
    if records and row_records is not None:
        (batch_records,) = Records.unpack([records[rows.record_index]])
        # Each table is ordered by row, so the entries of the last row are at its end.
        for table, columns in batch_records.tables.items():
            for column, values in columns.items():
                columns[column] = values[: len(values) - len(row_records.tables[table][column])]
        records = list(records)
        records[rows.record_index] = Records(batch_records.ids[:-1], batch_records.tables).pack()
    return sum_states([state, row_state.cpu()]), records
