"""Find the scores that no later window can change, from what the windows declare.

A *group* is the windows of one strand that share ``window_group`` and ``n_windows``. Its windows rise in both start and
end with ``window_index``. So once those from ``i`` to ``j`` have come, it has no more between the end of ``i`` and the
start of ``j``. Windows outside the group must neither overlap nor touch what it scores there. Only beyond its outermost
scored positions may another group go on, and not even there for group 0, which is the whole strand.

These intervals only grow as windows come. So whether windows break the rules does not depend on their order, or on
whether any scores were decoded early.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._engine.arrays import count_overlaps, intersect_intervals, lay_out_groups, rank_distinct_rows, take_rows
from ...data._chains import merge_sorted_intervals, sort_endpoints
from ...decode._intervals import BoundedIntervals
from ...decode._pieces import SEQUENCE_BOUNDARY
from .window_index import WindowIndex

#: The boundary of an interval at an end where its sequence may go on.
OPEN_BOUNDARY = -2

_HINT = "give each genome its own ids, call reset() between epochs, or leave n_windows out"


class _Members(NamedTuple):
    """The distinct windows of all groups, sorted by group and coordinates."""

    window: np.ndarray  # into the index
    group: np.ndarray
    window_index: np.ndarray  # or -1


def find_final_intervals(index: WindowIndex) -> BoundedIntervals:
    """Return the scored global intervals whose windows have all come. Raise if windows break what they declare."""
    windows = index.windows
    group_of_window, first_windows = rank_distinct_rows(index.strand, windows.group, windows.window_count)
    members = _find_members(index, group_of_window)

    # Each group gets its own part of an axis, in the genome's direction.
    offsets = lay_out_groups(group_of_window, windows.start, windows.end, len(first_windows))
    segment_groups = group_of_window[index.segments.window]
    _, distinct = rank_distinct_rows(segment_groups, index.segment_ids)
    segments = take_rows(index.segments, distinct)
    segment_groups = segment_groups[distinct]
    scored = sort_endpoints(segments.start + offsets[segment_groups], segments.end + offsets[segment_groups])
    region_starts, region_ends = merge_sorted_intervals(*scored)

    # The limits of what each group declares.
    group_starts = np.full(len(offsets), np.iinfo(np.int64).max // 2)
    group_ends = np.full(len(offsets), np.iinfo(np.int64).min // 2)
    np.minimum.at(group_starts, segment_groups, segments.start)
    np.maximum.at(group_ends, segment_groups, segments.end)
    is_entire_strand = windows.group[first_windows] == 0
    group_starts = group_starts - is_entire_strand
    group_ends = group_ends + is_entire_strand

    # The range of each series of consecutive windows.
    is_first = (np.diff(members.group, prepend=-1) != 0) | (np.diff(members.window_index, prepend=-1) != 1)
    is_first |= members.window_index == 0
    firsts = take_rows(members, is_first)
    lasts = take_rows(members, np.roll(is_first, -1))
    groups = firsts.group
    is_last_of_group = lasts.window_index == windows.window_count[lasts.window] - 1
    range_starts = np.where(
        firsts.window_index == 0, group_starts[groups], np.maximum(windows.end[firsts.window], group_starts[groups])
    )
    range_ends = np.where(
        is_last_of_group, group_ends[groups], np.minimum(windows.start[lasts.window], group_ends[groups])
    )
    is_valid = (firsts.window_index >= 0) & (range_starts < range_ends)
    groups = groups[is_valid]
    range_starts = range_starts[is_valid] + offsets[groups]
    range_ends = range_ends[is_valid] + offsets[groups]

    ranges, _, starts, ends = intersect_intervals(range_starts, range_ends, region_starts, region_ends)
    is_start_closed = starts > range_starts[ranges]
    is_end_closed = ends < range_ends[ranges]
    member_counts = count_overlaps(starts - is_start_closed, ends + is_end_closed, *scored)
    strands = index.strand[first_windows[groups[ranges]]]
    starts = starts - offsets[groups[ranges]]
    ends = ends - offsets[groups[ranges]]
    declared = index.to_global(strands, starts - is_start_closed, ends + is_end_closed)
    if (has_conflict := index.count_segments(*declared) > member_counts).any():
        conflict = has_conflict.argmax()
        raise ValueError(
            f"{index.ids[strands[conflict] >> 1]!r} has all its n_windows between {starts[conflict]:,} and "
            f"{ends[conflict]:,}, but other windows overlap or touch them; put such regions into one GenomeWindows, "
            f"{_HINT}"
        )

    boundaries = np.where([is_start_closed, is_end_closed], SEQUENCE_BOUNDARY, OPEN_BOUNDARY)
    intervals = BoundedIntervals(
        *index.to_global(strands, starts, ends), *np.where(strands & 1, boundaries[::-1], boundaries)
    )
    return take_rows(intervals, np.argsort(intervals.start))


def _find_members(index: WindowIndex, group_of_window: np.ndarray) -> _Members:
    """Return the windows that declare ``n_windows``. Those of a complete group all get their index."""
    windows = index.windows
    declared = np.flatnonzero(index.windows.window_count > 0)
    member_indices, firsts = rank_distinct_rows(group_of_window[declared], index.first_arrivals[declared])
    declared_indices = windows.window_index[declared]
    indices = np.full(len(firsts), -1)
    np.maximum.at(indices, member_indices, declared_indices)
    members = _Members(declared[firsts], group_of_window[declared[firsts]], indices)
    order = np.lexsort((indices, windows.end[members.window], windows.start[members.window], members.group))
    members = take_rows(members, order)
    indices = indices[order]
    member_indices = order.argsort()[member_indices]

    sizes = np.bincount(members.group)
    ranks = np.arange(len(firsts)) - (sizes.cumsum() - sizes)[members.group]
    missing_counts = windows.window_count[members.window] - sizes[members.group]
    if (missing_counts < 0).any():
        member = missing_counts.argmin()
        raise ValueError(
            f"{index.ids[windows.sequence[members.window[member]]]!r} has {sizes[members.group[member]]:,} windows on "
            f"one strand, but n_windows is {windows.window_count[members.window[member]]:,}; pass window_group too, "
            f"{_HINT}"
        )

    # A window's index exceeds its rank by the windows that are missing before it, a number that cannot fall.
    has_index = indices >= 0
    skipped_counts = (indices - ranks)[has_index]
    indexed = take_rows(members, has_index)
    is_invalid = np.zeros(len(firsts), dtype=bool)
    is_invalid[has_index] = (skipped_counts < 0) | (skipped_counts > missing_counts[has_index])
    is_invalid[np.flatnonzero(has_index)[1:]] |= (np.diff(indexed.group) == 0) & (np.diff(skipped_counts) < 0)
    is_invalid[member_indices[(declared_indices >= 0) & (declared_indices != indices[member_indices])]] = True
    is_in_indexed_group = np.isin(members.group[1:], indexed.group) & (np.diff(members.group) == 0)
    is_invalid[1:] |= is_in_indexed_group & (np.diff(windows.end[members.window]) < 0)
    if is_invalid.any():
        window = members.window[is_invalid.argmax()]
        raise ValueError(
            f"window_index does not rise with the coordinates of {index.ids[windows.sequence[window]]!r}, "
            f"near {windows.start[window]:,}; number them from the lowest on either strand, or leave window_index "
            "out. Give each genome its own ids"
        )
    return members._replace(window_index=np.where(missing_counts == 0, ranks, indices))
