"""Conversions between strands, and from runs on the global axis to the coordinates of the input rows.

*Genome* coordinates rise from left to right on both strands. *Offsets* count from the 5′ end of a region, in reading
direction. *Mirrored* coordinates are negated on the minus strand, so they rise in reading direction without a region.
Intervals are half-open in all three. Arguments broadcast, and ``is_minus`` may hold bools, or 0 and 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._ops.runs import get_run_start, is_scored, shift_run_groups
from .records import RUNS, SEQUENCES, Records
from .rows import RowId


def get_direction(is_minus: Any) -> np.ndarray:
    """Return the step in genome coordinates from a base to the next in reading direction: 1 or -1."""
    return np.where(is_minus, -1, 1)


def swap_by_strand(left: Any, right: Any, is_minus: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of the `left` and `right` sides as those of the 5′ and 3′ sides. It is its own inverse."""
    return np.where(is_minus, right, left), np.where(is_minus, left, right)


def mirror_intervals(starts: np.ndarray, ends: np.ndarray, is_mirrored: Any) -> tuple[np.ndarray, np.ndarray]:
    """Convert genome intervals to mirrored ones where `is_mirrored`. It is its own inverse."""
    return np.where(is_mirrored, -ends, starts), np.where(is_mirrored, -starts, ends)


def to_offset_intervals(
    starts: Any, ends: Any, region_starts: Any, region_ends: Any, is_minus: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Convert genome intervals to offsets in their regions.

    >>> np.array(to_offset_intervals(110, 130, 100, 200, [False, True])).T.tolist()
    [[10, 30], [70, 90]]
    """
    return (
        np.where(is_minus, region_ends - ends, starts - region_starts),
        np.where(is_minus, region_ends - starts, ends - region_starts),
    )


def to_genome_intervals(
    start_offsets: Any, end_offsets: Any, region_starts: Any, region_ends: Any, is_minus: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Convert intervals of offsets in their regions to genome intervals. It inverts `to_offset_intervals`.

    >>> np.array(to_genome_intervals(10, 30, 100, 200, [False, True])).T.tolist()
    [[110, 130], [170, 190]]
    """
    return (
        np.where(is_minus, region_ends - end_offsets, region_starts + start_offsets),
        np.where(is_minus, region_ends - start_offsets, region_starts + end_offsets),
    )


def to_genome_boundaries(offsets: Any, region_starts: Any, region_ends: Any, is_minus: Any) -> np.ndarray:
    """Convert the `offsets` of boundaries between bases to genome coordinates. They descend on the minus strand."""
    return np.where(is_minus, region_ends - offsets, region_starts + offsets)


class Rows(NamedTuple):
    """The location of each input row on the global axis of the runs. The arrays have one entry per row and strand."""

    ids: Sequence[RowId | None]
    row: np.ndarray  # an index into ids
    axis_start: np.ndarray
    start: np.ndarray  # in the user's coordinates, as is the end
    end: np.ndarray
    reverse: np.ndarray

    @classmethod
    def from_batch(
        cls,
        ids: Sequence[RowId | None],
        length: int,
        strands: int,
        reverse: np.ndarray | None,
        starts: np.ndarray | None,
    ) -> Rows:
        """Return the layout of a batch that has `strands` tracks of `length` positions for each of `ids`.

        `reverse` flags the rows on the minus strand, and `starts` has their start coordinates. None means all 0.
        """
        row, strand = np.divmod(np.arange(len(ids) * strands), strands)
        start = np.zeros_like(row) if starts is None else starts[row]
        is_reversed = strand if reverse is None else strand ^ reverse[row]
        return cls(ids, row, np.arange(len(row)) * length, start, start + length, is_reversed)


def split_runs_by_sequence(packed: np.ndarray, rows: Rows) -> Records:
    """Split the `packed` runs into sequences, and locate those in `rows`.

    The returned runs start at offsets from their sequence's start, in reading direction.
    """
    is_scored_run = is_scored(packed)
    first, stop = np.flatnonzero(np.diff(is_scored_run, prepend=False)).reshape(-1, 2).T
    global_starts = get_run_start(packed[first])
    global_ends = get_run_start(packed[stop])
    row_index = np.searchsorted(rows.axis_start, global_starts, side="right") - 1
    offsets = global_starts - rows.axis_start[row_index]
    reverse = rows.reverse[row_index]
    start, end = to_genome_intervals(
        offsets, offsets + global_ends - global_starts, rows.start[row_index], rows.end[row_index], reverse
    )
    sequences = {
        "row": rows.row[row_index],
        "start": start,
        "end": end,
        "reverse": reverse,
        RUNS: stop - first,
    }
    runs = shift_run_groups(packed[is_scored_run], -global_starts, stop - first)
    return Records(rows.ids, {SEQUENCES: sequences, RUNS: {"packed": runs}})
