"""`WindowIndex`: the windows of many records in one table, with all their strands end to end on one axis."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import numpy as np

from ..._engine.arrays import (
    concatenate_tables,
    count_overlaps,
    lay_out_groups,
    rank_distinct_rows,
    take_rows,
)
from ..._engine.coordinates import mirror_intervals
from ..._engine.rows import RowId
from ...data._chains import merge_sorted_intervals, sort_endpoints
from .records import REPLACES_WINDOWS, WindowRuns, Windows, WindowSegments, enumerate_ids, renumber_sequences


class WindowIndex:
    """The windows of `records` in the order of their arrival, or only those of `selected_ids`.

    A *strand* is numbered ``2 * sequence + is_minus``. A *global position* is a reading coordinate plus its strand's
    offset.

    Attributes:
        ids: what the column ``sequence`` indexes, and `numbers` is its inverse.
        segments: those of the first track.
    """

    def __init__(self, records: Sequence[WindowRuns], selected_ids: Collection[RowId] | None = None) -> None:
        self.sequence_indices = enumerate_ids(record.ids for record in records)
        if selected_ids is not None:
            self.sequence_indices = enumerate_ids([[name for name in self.sequence_indices if name in selected_ids]])
        self.ids = list(self.sequence_indices)
        windows, segments = concatenate_windows(records, self.sequence_indices)
        is_selected = windows.sequence >= 0
        is_kept = is_selected[segments.window] & (segments.is_reverse == windows.is_minus[segments.window])
        self.segments = take_rows(segments._replace(window=(is_selected.cumsum() - 1)[segments.window]), is_kept)
        self.windows = windows = take_rows(windows, is_selected)
        self.strand = 2 * windows.sequence + windows.is_minus
        if (is_replaced := windows.window_count == REPLACES_WINDOWS).any():
            counts = np.where(np.isin(self.strand, self.strand[is_replaced]), 0, windows.window_count)
            self.windows = windows._replace(window_count=counts)

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """For each strand, the global position of its reading coordinate 0."""
        starts, ends = mirror_intervals(self.windows.start, self.windows.end, self.windows.is_minus)
        return lay_out_groups(self.strand, starts, ends, 2 * len(self.ids))

    @functools.cached_property
    def first_arrivals(self) -> np.ndarray:
        """For each window, the first one with the same strand, coordinates and mask: itself, unless it is a repeat."""
        windows = self.windows
        segments = self.segments
        mask_checksums = np.zeros_like(windows.start)
        mixed = (segments.start * 0x2545F4914F6CDD1D + segments.end) * 0x5851F42D4C957F2D
        np.add.at(mask_checksums, segments.window, mixed ^ mixed >> 29)
        distinct_indices, firsts = rank_distinct_rows(self.strand, windows.start, windows.end, mask_checksums)
        return firsts[distinct_indices]

    @functools.cached_property
    def segment_ids(self) -> np.ndarray:
        """For each segment, a number that it shares with equal segments of windows that have the same coordinates."""
        window, starts, ends = self.segments[:3]
        window_columns = self.strand[window], self.windows.start[window], self.windows.end[window]
        return rank_distinct_rows(*window_columns, starts, ends)[0]

    @functools.cached_property
    def distinct_segments(self) -> tuple[np.ndarray, np.ndarray]:
        """The global starts and ends of the segments, without repeats, each sorted on its own."""
        window, starts, ends = take_rows(self.segments, rank_distinct_rows(self.segment_ids)[1])[:3]
        return sort_endpoints(*self.to_global(self.strand[window], starts, ends))

    @functools.cached_property
    def covered_regions(self) -> tuple[np.ndarray, np.ndarray]:
        """The global starts and ends of the maximal scored intervals."""
        return merge_sorted_intervals(*self.distinct_segments)

    def to_global(self, strands: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the global starts and ends of intervals in the genome's coordinates."""
        starts, ends = mirror_intervals(starts, ends, strands & 1)
        return starts + self.offsets[strands], ends + self.offsets[strands]

    def to_genome(self, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Undo `to_global` for intervals inside windows. Return their strands, starts and ends."""
        window_starts, strands = self._strand_starts
        strands = strands[window_starts.searchsorted(starts, side="right") - 1]
        return strands, *mirror_intervals(starts - self.offsets[strands], ends - self.offsets[strands], strands & 1)

    def count_segments(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return how many distinct segments overlap each global interval."""
        return count_overlaps(starts, ends, *self.distinct_segments)

    def get_class_count(self) -> int:
        """Return the number of classes of the windows' scores, or 0 if none has scores. Raise if they differ."""
        has_scores = self.windows.class_count > 0
        counts = self.windows.class_count[has_scores]
        if (counts != counts[:1]).any():
            other = np.argmax(counts != counts[0])
            name = self.ids[self.windows.sequence[has_scores][other]]
            raise ValueError(
                f"windows have different numbers of classes: {counts[0]}, and {counts[other]} on {name!r}; use one "
                "model"
            )
        return int(counts[0]) if len(counts) else 0

    def count_missing_windows(self) -> int:
        """Return how many windows ``n_windows`` announces beyond the distinct ones that have come."""
        windows = self.windows
        strand_count = 2 * len(self.ids)
        if not windows.window_count.any():
            return 0
        _, groups = rank_distinct_rows(self.strand, windows.group, windows.window_count)
        announced = np.bincount(self.strand[groups], windows.window_count[groups], strand_count)
        is_first = self.first_arrivals == np.arange(len(self.strand))
        return int((announced - np.bincount(self.strand[is_first], minlength=strand_count)).clip(0).sum())

    @functools.cached_property
    def _strand_starts(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted global starts of the windows, and the strand of each."""
        starts, _ = self.to_global(self.strand, self.windows.start, self.windows.end)
        return np.sort(starts), np.sort(self.strand)


def concatenate_windows(
    records: Sequence[WindowRuns], sequence_indices: dict[RowId, int]
) -> tuple[Windows, WindowSegments]:
    """Return the windows and the segments of all `records`, with ids numbered by `sequence_indices`, or else -1."""
    empty = np.zeros(0, dtype=np.int64)
    windows = concatenate_tables([Windows(*[empty] * len(Windows._fields)), *(record.windows for record in records)])
    segments = concatenate_tables([WindowSegments(*[empty] * 5), *(record.segments for record in records)])
    sizes = [(len(record.ids), len(record.windows.start), len(record.segments.start)) for record in records]
    id_counts, window_counts, segment_counts = np.array(sizes, dtype=np.int64).reshape(-1, 3).T
    sequence = windows.sequence + (id_counts.cumsum() - id_counts).repeat(window_counts)
    sequence = renumber_sequences(sequence_indices, [name for record in records for name in record.ids], sequence)
    window = segments.window + (window_counts.cumsum() - window_counts).repeat(segment_counts)
    return windows._replace(sequence=sequence), segments._replace(window=window)
