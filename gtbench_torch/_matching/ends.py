"""Match intervals by the distance between their ends. No search enumerates pairs, however many overlap."""

from __future__ import annotations

import functools

import numpy as np

from .._engine.levels import PREDICTED_TENTHS, TRUE_TENTHS, Tolerance
from ..data._chains import OVERLAP_ONLY_GAP, merge_sorted_intervals

#: The group of single exons.
SINGLE = 0


class GroupedIntervals:
    """Intervals, each in a group, such as the extents with equal introns. Only intervals of one group can match."""

    def __init__(self, groups: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
        self.groups = groups
        self.starts = starts
        self.ends = ends

    def select_intervals(self, flags: np.ndarray) -> GroupedIntervals:
        return GroupedIntervals(self.groups[flags], self.starts[flags], self.ends[flags])

    def match_intervals(self, others: GroupedIntervals, tolerance: Tolerance, is_true: bool) -> np.ndarray:
        """Return whether each interval matches any of `others`. `is_true` means that `self` is from the reference."""
        if not len(self.groups) or not len(others.groups):
            return np.zeros(len(self.groups), dtype=bool)
        if tolerance == "any":
            has_match = np.isin(self.groups, others.groups)
            single = self.groups == SINGLE
            if has_match[single].any():
                min_tenths = (TRUE_TENTHS, PREDICTED_TENTHS) if is_true else (PREDICTED_TENTHS, TRUE_TENTHS)
                has_match[single] = others._singles.has_min_overlap(self.starts[single], self.ends[single], *min_tenths)
            return has_match
        starts = self.starts - tolerance, np.minimum(self.starts + tolerance, self.ends - 1)
        min_end = np.maximum(self.ends - tolerance, self.starts + 1)
        return others._by_start.has_point(self.groups, starts, self.ends + tolerance, min_end)

    @functools.cached_property
    def _by_start(self) -> _PointIndex:
        return _PointIndex(self.groups, self.starts, self.ends, self.ends)

    @functools.cached_property
    def _singles(self) -> _SingleExonIndex:
        single = self.groups == SINGLE
        return _SingleExonIndex(self.starts[single], self.ends[single])


class _SingleExonIndex:
    """Single exons, grouped into clusters of overlapping ones, and sorted by length within each cluster."""

    def __init__(self, starts: np.ndarray, ends: np.ndarray) -> None:
        order = np.argsort(starts)
        self._starts = starts[order]
        self._ends = ends[order]
        self._cluster_starts = merge_sorted_intervals(self._starts, self._ends, OVERLAP_ONLY_GAP)[0]
        self._points: dict[int, tuple[_PointIndex, _PointIndex]] = {}

    def has_min_overlap(
        self, starts: np.ndarray, ends: np.ndarray, interval_tenths: int, exon_tenths: int
    ) -> np.ndarray:
        """Return whether each interval from `starts` to `ends` has the minimum overlap with some exon.

        The overlap must cover `interval_tenths` / 10 of the interval and `exon_tenths` / 10 of the exon.
        """
        if exon_tenths not in self._points:
            low = self._starts
            high = self._ends
            groups = self._find_cluster(low)
            min_overlap = _scale_by_tenths(high - low, exon_tenths)
            self._points[exon_tenths] = (
                _PointIndex(groups, high - low, low, high),
                _PointIndex(groups, high - low, low + min_overlap, high - min_overlap),
            )
        exons, cores = self._points[exon_tenths]
        groups = self._find_cluster(starts + (ends - starts) // 2)  # an overlap of over half has the midpoint
        min_overlap = _scale_by_tenths(ends - starts, interval_tenths)
        # Up to `break_even_length`, an exon requires no more overlap than the interval does. Longer ones require more.
        break_even_length = 10 * min_overlap // exon_tenths
        max_length = 10 * (ends - starts) // exon_tenths
        matches_short = exons.has_point(
            groups, (min_overlap, break_even_length), ends - min_overlap, starts + min_overlap
        )
        return matches_short | cores.has_point(groups, (break_even_length + 1, max_length), ends, starts)

    def _find_cluster(self, positions: np.ndarray) -> np.ndarray:
        """Return the number of clusters that start at or before each of `positions`."""
        return self._cluster_starts.searchsorted(positions, side="right")


def _scale_by_tenths(lengths: np.ndarray, tenths: int) -> np.ndarray:
    """Return `tenths` / 10 of each of `lengths`, rounded up."""
    return -(-tenths * lengths // 10)


class _PointIndex:
    """A range index of one or more (group, key, x, y) points. Values are stored as ranks: two fit in an int64."""

    def __init__(self, groups: np.ndarray, keys: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
        self._base = len(groups) + 1
        self._groups, group_ranks = np.unique(groups, return_inverse=True)
        self._keys, key_ranks = np.unique(keys, return_inverse=True)
        codes = group_ranks * self._base + key_ranks
        order = np.argsort(codes)
        self._codes = codes[order]
        self._x, self._x_ranks = np.unique(x[order], return_inverse=True)
        self._y, self._y_ranks = (self._x, self._x_ranks) if y is x else np.unique(y[order], return_inverse=True)

    def has_point(
        self, groups: np.ndarray, keys: tuple[np.ndarray, np.ndarray], max_x: np.ndarray, min_y: np.ndarray
    ) -> np.ndarray:
        """Return for each query whether its group has a point with a key in `keys`, x <= `max_x` and y >= `min_y`.

        `keys` has the inclusive lower and upper bounds.
        """
        ranks = self._groups.searchsorted(groups)
        low = self._codes.searchsorted(ranks * self._base + self._keys.searchsorted(keys[0]))
        high = self._codes.searchsorted(ranks * self._base + self._keys.searchsorted(keys[1], side="right"))
        high[self._groups.take(ranks, mode="clip") != groups] = 0
        return self._has_point_in_slices(
            low, high, self._x.searchsorted(max_x, side="right"), self._y.searchsorted(min_y)
        )

    def _has_point_in_slices(
        self, low: np.ndarray, high: np.ndarray, x_stop: np.ndarray, min_y: np.ndarray
    ) -> np.ndarray:
        """Return whether each slice `low`:`high` has a point with x rank < `x_stop` and y rank >= `min_y`.

        As in a segment tree, a slice consists of at most two blocks of each size 1, 2, 4, … Each block is sorted by x,
        and has the running maximum of y.
        """
        has_match = np.zeros(len(low), dtype=bool)
        blocks = order = np.arange(len(self._codes))
        while len(pending := np.flatnonzero((low < high) & ~has_match)):
            block_offsets = blocks * self._base
            order = order[np.argsort(block_offsets + self._x_ranks[order], kind="stable")]
            x = block_offsets + self._x_ranks[order]
            max_y = np.maximum.accumulate(block_offsets + self._y_ranks[order])
            for edge, block_step in ((low, 0), (high, -1)):
                queries = pending[edge[pending] % 2 == 1]
                block_offset = (edge[queries] + block_step) * self._base
                last = x.searchsorted(block_offset + x_stop[queries]) - 1
                has_match[queries] |= (last >= 0) & (max_y[last] >= block_offset + min_y[queries])
            low = (low + 1) // 2
            high = high // 2
            blocks = blocks // 2
        return has_match
