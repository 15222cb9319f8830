"""The records of a `Stitched` state. They never change, so copies of a metric share them.

In each table, the column ``sequence`` indexes the record's ``ids``. *Reading coordinates* rise in the direction in
which a row is read: they are the genome's on the plus strand, and those negated on the minus strand.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from ..._engine.records import RUNS, SEQUENCES, Records
from ..._engine.rows import RowId
from ..._ops.devices import concatenate_bytes
from ..._ops.quantize.types import get_position_bytes
from ...decode._pieces import DecodedPieces

#: `Windows.window_count` of a migrated window that stands for all windows of a decoded sequence.
REPLACES_WINDOWS = -1
#: `PieceStrands.segment_count` of that sequence's piece.
UNCHECKED = -1


class Truth(enum.IntEnum):
    """What a window is scored against."""

    NONE = 0
    REFERENCE = 1  # alone; the target in its runs is background
    TARGET = 2


class Windows(NamedTuple):
    """The rows that `Stitched.update` was given. Each field has one int64 for each."""

    sequence: np.ndarray
    is_minus: np.ndarray
    start: np.ndarray  # the lowest coordinate, padding included
    end: np.ndarray
    has_strand: np.ndarray  # whether ``flipped`` or ``reverse`` was given
    truth: np.ndarray
    window_count: np.ndarray  # ``n_windows``, or 0
    window_index: np.ndarray  # or -1
    group: np.ndarray
    class_count: np.ndarray  # of its scores; 0 if its runs hold its predictions, and -1 if that is not known
    keeps_scores: np.ndarray  # whether its metric had ``keep_scores``
    genetic_code: np.ndarray  # or 0


class WindowSegments(NamedTuple):
    """The maximal scored intervals of some windows, once for each strand that their labels hold."""

    window: np.ndarray
    start: np.ndarray
    end: np.ndarray
    is_reverse: np.ndarray
    run_count: np.ndarray


class ScoreIntervals(NamedTuple):
    """The intervals whose scores a `PendingScores` holds, in reading coordinates."""

    sequence: np.ndarray
    is_minus: np.ndarray
    start: np.ndarray
    end: np.ndarray
    #: Of its window and its segment, in the genome's coordinates. They decide which interval gives a position.
    window_start: np.ndarray
    window_end: np.ndarray
    segment_start: np.ndarray
    segment_end: np.ndarray
    offset: np.ndarray  # of its first position, among the record's


class PieceStrands(NamedTuple):
    """Where the pieces of a `DecodedStrands` lie."""

    sequence: np.ndarray
    is_minus: np.ndarray  # of the rows
    track: np.ndarray  # 1 for the ids of ``reverse_strand``, whose coordinates are the rows' negated
    #: The distinct window segments that overlapped or touched the piece when it was decoded.
    segment_count: np.ndarray


class SampledBases(NamedTuple):
    """Bases at sites of the reference, each as its strand reads it."""

    sequence: np.ndarray
    is_minus: np.ndarray
    position: np.ndarray
    base: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """The base of all records."""

    ids: Sequence[RowId]

    def __deepcopy__(self, _memo: object) -> Self:
        return self


@dataclasses.dataclass(frozen=True, eq=False)
class WindowRuns(Record):
    """Some windows, with the runs of each segment. With a decoder, the runs hold only the target."""

    windows: Windows
    segments: WindowSegments
    runs: np.ndarray
    #: With a decoder: the `quantize` statistics of each window, on any device.
    statistics: Tensor | None = None

    def to_spans(self) -> Records:
        """Return the segments and runs in the form that `join_windows` takes."""
        window = self.segments.window
        spans = {
            "row": self.windows.sequence[window],
            "start": self.segments.start,
            "end": self.segments.end,
            "reverse": self.segments.is_reverse,
            RUNS: self.segments.run_count,
            "row_reversed": self.windows.is_minus[window],
            "window_start": self.windows.start[window],
            "window_end": self.windows.end[window],
        }
        return Records(self.ids, {SEQUENCES: spans, RUNS: {"packed": self.runs}})


@dataclasses.dataclass(frozen=True, eq=False)
class PendingScores(Record):
    """The quantized scores and the DNA of one batch, until they are decoded."""

    intervals: ScoreIntervals
    class_count: int
    data: Tensor  # as `quantize` writes it
    #: If the record has spilled: its serialized form, mapped from a file. `data` is a view of it.
    mapped: Tensor | None = None

    @property
    def length(self) -> int:
        """The number of positions in `data`."""
        return len(self.data) // get_position_bytes(self.class_count)

    def select(self, intervals: ScoreIntervals) -> PendingScores:
        """Return a copy that holds only `intervals`, whose offsets are among this record's positions."""
        lengths = intervals.end - intervals.start
        gap_bytes = 2 * self.class_count
        ranges = list(zip(intervals.offset.tolist(), (intervals.offset + lengths).tolist(), strict=True))
        gaps, bases = self.data.split([self.length * gap_bytes, self.length])
        parts = [gaps[start * gap_bytes : end * gap_bytes] for start, end in ranges]
        data = concatenate_bytes(parts + [bases[start:end] for start, end in ranges])
        ids, sequence = remove_unused_ids(self.ids, intervals.sequence)
        intervals = intervals._replace(sequence=sequence, offset=lengths.cumsum() - lengths)
        return PendingScores(ids, intervals, self.class_count, data)


@dataclasses.dataclass(frozen=True, eq=False)
class DecodedStrands(Record):
    """Decoded pieces of strands, in the reading coordinates of their tracks."""

    strands: PieceStrands
    decoded: DecodedPieces


@dataclasses.dataclass(frozen=True, eq=False)
class ReferenceBases(Record):
    """The DNA that some windows showed at the reference's sites."""

    bases: SampledBases


@dataclasses.dataclass(frozen=True, eq=False)
class SiteSamples(Record):
    """The samples that `sample_sites` took of one batch, on any device; and the strand of each of its rows."""

    sequence: np.ndarray
    is_minus: np.ndarray
    samples: Tensor


def select_records[Kind: Record](records: Iterable[Record], kind: type[Kind]) -> list[Kind]:
    """Return the `records` of one `kind`, in order."""
    return [record for record in records if isinstance(record, kind)]


def exclude_scores(records: Iterable[Record]) -> list[Record]:
    """Return `records` without the `PendingScores`."""
    return [record for record in records if not isinstance(record, PendingScores)]


def enumerate_ids(id_lists: Iterable[Sequence[RowId]]) -> dict[RowId, int]:
    """Return an index for each id in `id_lists`, in order of first appearance."""
    return {name: index for index, name in enumerate(dict.fromkeys(name for ids in id_lists for name in ids))}


def remove_unused_ids(ids: Sequence[RowId], sequence: np.ndarray) -> tuple[list[RowId], np.ndarray]:
    """Return those `ids` that `sequence` indexes, and `sequence` as indices into them."""
    used_indices, sequence = np.unique(sequence, return_inverse=True)
    return [ids[index] for index in used_indices.tolist()], sequence


def renumber_sequences(sequence_indices: dict[RowId, int], ids: Sequence[RowId], sequence: np.ndarray) -> np.ndarray:
    """Return the entry of `sequence_indices` for each ``ids[sequence]``, or -1 where it has none."""
    return np.array([sequence_indices.get(name, -1) for name in ids], dtype=np.int64)[sequence]
