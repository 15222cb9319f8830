"""`ScoreReader`: join pending scores on the global axis, each position from the window whose centre is nearest."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..._engine.arrays import concatenate_tables, intersect_intervals
from ..._engine.stitching import Assignments, assign_positions
from ..._ops.quantize.types import get_position_bytes
from .exchange import ByteRanges, ScoreExchange
from .records import ScoreIntervals, renumber_sequences
from .validation import make_dna_error
from .window_index import WindowIndex


class ScoreReader:
    """Reads the scores that `exchange` serves, on the axis of `index`. Of repeated windows, the first to come is read.

    Args:
        reads_all_ranks: if False, only this rank's scores are read. If True, every rank must make a reader.
        checks_dna: raise where overlapping windows differ in their DNA.

    Attributes:
        assignments: the global intervals that have scores, and `ranks` holds the rank that has each.
    """

    def __init__(
        self, index: WindowIndex, exchange: ScoreExchange, reads_all_ranks: bool, checks_dna: bool = False
    ) -> None:
        self._index = index
        self._exchange = exchange
        self.class_count = index.get_class_count()
        local = [(record.ids, record.intervals, len(record.data)) for record in exchange.records]
        by_rank = {exchange.rank: local}
        if reads_all_ranks and exchange.communicator is not None:
            by_rank = dict(enumerate(exchange.communicator.gather_objects(local)))

        tables = [ScoreIntervals(*np.zeros((len(ScoreIntervals._fields), 0), dtype=np.int64))]
        sources = [(0, 0, 0)]
        for rank, records in by_rank.items():
            for record_index, (ids, table, size) in enumerate(records):
                tables.append(table._replace(sequence=renumber_sequences(index.sequence_indices, ids, table.sequence)))
                sources.append((rank, record_index, size - size // get_position_bytes(self.class_count)))
        intervals = concatenate_tables(tables)
        #: For each interval: its rank, its record, and the first byte of that record's bases.
        self._sources = np.array(sources).repeat([len(table.start) for table in tables], axis=0)
        offsets = index.offsets[2 * intervals.sequence + intervals.is_minus]
        starts = intervals.start + offsets
        ends = intervals.end + offsets
        #: For each interval, its record's position that stands for the global position 0.
        self._origins = intervals.offset - starts

        self.assignments = Assignments(starts, starts, ends)
        if len(starts):
            doubled_centres = (1 - 2 * intervals.is_minus) * (
                intervals.window_start + intervals.window_end
            ) + 2 * offsets
            tie_breakers = intervals.segment_end, intervals.segment_start, intervals.window_end, intervals.window_start
            priorities = np.lexsort(tie_breakers).argsort()
            self.assignments = assign_positions(starts, ends, doubled_centres, priorities)
        self.ranks = self._sources[self.assignments.segment, 0]
        self._overlaps = _find_overlaps(starts * checks_dna, ends * checks_dna)
        self._max_overlap_ends = np.maximum.accumulate(self._overlaps[3])

    def read(self, starts: np.ndarray, ends: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return on `device` the gaps and the bases of sorted, disjoint global intervals, end to end."""
        _, assigned, part_starts, part_ends = intersect_intervals(starts, ends, *self.assignments[1:])
        length = int((ends - starts).sum())
        if (part_ends - part_starts).sum() != length:
            raise ValueError("scores that were decoded and dropped are needed again; call reset() between epochs")
        parts = self.assignments.segment[assigned], part_starts, part_ends

        nearby = slice(
            self._max_overlap_ends.searchsorted(starts[0], "right"), self._overlaps[2].searchsorted(ends[-1])
        )
        earlier, later, *overlaps = (column[nearby] for column in self._overlaps)
        pairs, _, overlap_starts, overlap_ends = intersect_intervals(overlaps[0], overlaps[1], starts, ends)
        ranges = [self._locate_bytes(*parts, are_bases=False), self._locate_bytes(*parts, are_bases=True)]
        ranges += [self._locate_bytes(side[pairs], overlap_starts, overlap_ends, True) for side in (earlier, later)]
        overlap_lengths = overlap_ends - overlap_starts
        sizes = [2 * self.class_count * length, length, *[int(overlap_lengths.sum())] * 2]
        gaps, bases, earlier_bases, later_bases = self._exchange.fetch(concatenate_tables(ranges), device).split(sizes)

        if len(pairs) and not torch.equal(earlier_bases, later_bases):
            pair = overlap_lengths.cumsum().searchsorted(int((earlier_bases != later_bases).nonzero()[0]), side="right")
            strand, start, end = self._index.to_genome(overlap_starts[pair], overlap_ends[pair])
            raise make_dna_error(self._index.ids[strand >> 1], int(start), int(end))
        return gaps.view(torch.int16).view(length, self.class_count), bases

    def _locate_bytes(self, intervals: np.ndarray, starts: np.ndarray, ends: np.ndarray, are_bases: bool) -> ByteRanges:
        """Return where the gaps or the bases from `starts` to `ends` of each of `intervals` lie."""
        ranks, records, first_bases = self._sources[intervals].T
        first_byte, position_bytes = (first_bases, 1) if are_bases else (0, 2 * self.class_count)
        origins = first_byte + self._origins[intervals] * position_bytes
        return ByteRanges(ranks, records, origins + starts * position_bytes, origins + ends * position_bytes)


def _find_overlaps(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, ...]:
    """Pair each interval with the earlier one that reaches furthest, where they overlap.

    Returns:
        The index of the earlier and of the later interval, and the overlap's start and end, sorted by the start.
    """
    order = np.argsort(starts, kind="stable")
    starts = starts[order]
    ends = ends[order]
    max_ends = np.maximum.accumulate(ends)
    furthest = np.maximum.accumulate(np.where(ends == max_ends, np.arange(len(ends)), 0))
    is_overlap = starts[1:] < max_ends[:-1]
    columns = order[furthest[:-1]], order[1:], starts[1:], np.minimum(ends[1:], max_ends[:-1])
    return tuple(column[is_overlap] for column in columns)
