"""`StrandAxis`: global positions, with which one array operation covers all sequences and strands of an annotation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._engine.arrays import intersect_intervals
from ._chains import Chains, GenomicIntervals, IntervalArrays
from ._transcripts import TranscriptTable

#: The padding on either side of a strand's transcripts, in bases, which may contain a stop codon.
_MARGIN = 4


class StrandOffsets(NamedTuple):
    """For each of some strands, the global position of its coordinate 0, and the bounds of its global range."""

    origin: np.ndarray
    lower_bound: np.ndarray
    upper_bound: np.ndarray

    def to_global_positions(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the global position of `coordinates[i]` on strand i, clamped to that strand's bounds."""
        return np.clip(coordinates + self.origin, self.lower_bound, self.upper_bound)

    def to_global_chains(self, chains: Chains, strand_indices: np.ndarray, origins: np.ndarray) -> Chains:
        """Return `chains` in global positions, clamped to the bounds of their strands.

        Chain i lies on the strand `strand_indices[i]`. In `chains`, coordinate 0 of strand j is at `origins[j]`.
        """
        sizes, starts, ends = chains.shift_chains((self.origin - origins)[strand_indices])
        lower_bounds, upper_bounds = (
            limit[strand_indices].repeat(sizes) for limit in (self.lower_bound, self.upper_bound)
        )
        return Chains(
            sizes,
            np.clip(starts, lower_bounds, upper_bounds, out=starts),
            np.clip(ends, lower_bounds, upper_bounds, out=ends),
        )


class StrandAxis:
    """A global axis that concatenates the strands of a table's sequences, sorted by name, each from left to right.

    Args:
        merge_strands: both strands of a sequence share one range, as in a track that contains both.

    Attributes:
        row_origins: for each row of the table, the global position of coordinate 0 of its strand.
    """

    def __init__(self, table: TranscriptTable, merge_strands: bool = False) -> None:
        self._sequence_indices = {name: index for index, name in enumerate(sorted(table.sequence_names))}
        self._merge_strands = merge_strands
        sequence_indices = np.array([self._sequence_indices[name] for name in table.sequence_names], dtype=np.int64)
        strands = 2 * sequence_indices[table["sequence"]] + (table.is_minus & (not merge_strands))
        self._max_end = np.zeros(
            2 * len(self._sequence_indices) + 2, dtype=np.int64
        )  # the last two are for any other name
        self._min_start = np.zeros_like(self._max_end)  # negative on an unrolled circular sequence
        starts, ends = table.get_extents()
        np.maximum.at(self._max_end, strands, ends)
        np.minimum.at(self._min_start, strands, starts)
        self._origins = np.cumsum(self._max_end - self._min_start + 2 * _MARGIN + 1) - self._max_end - _MARGIN
        self.row_origins = self._origins[strands]

    def get_strand_offsets(self, sequence_names: Sequence[object], is_minus: np.ndarray) -> StrandOffsets:
        """Return the global offset and bounds of each (`sequence_names[i]`, `is_minus[i]`) strand."""
        sequence_indices = np.array(
            [self._sequence_indices.get(str(name), len(self._sequence_indices)) for name in sequence_names],
            dtype=np.int64,
        )
        strands = 2 * sequence_indices + ((is_minus != 0) & (not self._merge_strands))
        origins = self._origins[strands]
        return StrandOffsets(
            origins, origins + self._min_start[strands] - _MARGIN, origins + self._max_end[strands] + _MARGIN
        )


def flag_contained_rows(regions: GenomicIntervals, table: TranscriptTable, scope: str) -> np.ndarray:
    """Return whether the sections in `scope` of each row of `table` are contained in one of `regions`."""
    rows, _, (starts, ends) = find_overlaps(regions, table, scope)
    is_contained = np.zeros(len(table), dtype=bool)
    (row_starts, row_ends) = table.get_extents(scope)
    is_contained[rows] = ends - starts == (row_ends - row_starts)[rows]
    return is_contained


def find_overlaps(
    regions: GenomicIntervals, table: TranscriptTable, scope: str
) -> tuple[np.ndarray, np.ndarray, IntervalArrays]:
    """Find each pair of a row of `table` and one of `regions` that the row's extent in `scope` overlaps.

    Returns:
        The row index, the region index and the intersection of each pair, on the global axis of `regions`.
    """
    axis = StrandAxis(table)
    rows = np.flatnonzero(table.has_sections(scope))
    offsets = axis.get_strand_offsets(regions.names, regions.reverse)
    region_starts = offsets.to_global_positions(regions.starts)
    region_ends = offsets.to_global_positions(regions.ends)
    starts, ends = ((side + axis.row_origins)[rows] for side in table.get_extents(scope))
    order = np.lexsort((region_ends, region_starts))
    row_indices, ranks, shared_starts, shared_ends = intersect_intervals(
        starts, ends, region_starts[order], region_ends[order]
    )
    region_indices = order[ranks]
    shifts = (regions.global_starts - regions.starts - offsets.origin)[region_indices]
    return rows[row_indices], region_indices, (shared_starts + shifts, shared_ends + shifts)
