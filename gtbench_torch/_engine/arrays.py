"""Tables whose columns are the fields of a named tuple, arithmetic on half-open intervals of int64, and a hash."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class TrackRuns(NamedTuple):
    """One track as unpacked runs: ``values[i]`` holds from ``starts[i]`` to the next start. The last has no end.

    The values are role codes or label ids. `merge_track_runs` packs the role codes of two tracks into one table.
    """

    starts: np.ndarray
    values: np.ndarray


def take_rows[Table: tuple[Any, ...]](table: Table, rows: np.ndarray | slice) -> Table:
    """Return the `rows` of `table`, given as indices, a mask or a slice."""
    return type(table)(*(column[rows] for column in table))


def concatenate_tables[Table: tuple[Any, ...]](tables: Sequence[Table]) -> Table:
    """Return the rows of one or more `tables` in order."""
    return tables[0] if len(tables) == 1 else type(tables[0])(*map(np.concatenate, zip(*tables, strict=True)))


def rank_distinct_rows(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a rank for each row of `columns` that equal rows share, and the index of the first row of each rank.

    The ranks rise with the first column, then with the second, and so on.
    """
    order = np.lexsort(columns[::-1])
    is_new = np.zeros(len(order), dtype=bool)
    is_new[:1] = True
    for column in columns:
        values = column[order]
        is_new[1:] |= values[1:] != values[:-1]
    ranks = np.empty_like(order)
    ranks[order] = np.cumsum(is_new) - 1
    return ranks, order[is_new]


def sort_distinct(values: np.ndarray) -> np.ndarray:
    """Return the distinct `values`, sorted. `np.unique` hashes them from NumPy 2.3 on, which is many times slower."""
    values = np.sort(values)
    return np.delete(values, np.flatnonzero(values[1:] == values[:-1]))


def concatenate_ranges(firsts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the values of each ``range(firsts[i], firsts[i] + sizes[i])`` in one array."""
    return np.arange(sizes.sum()) + np.repeat(firsts - (np.cumsum(sizes) - sizes), sizes)


def expand_ranges(firsts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index ``i`` of the range for each value of `concatenate_ranges`, and those values."""
    return np.repeat(np.arange(len(firsts)), sizes), concatenate_ranges(firsts, sizes)


def intersect_intervals(
    starts: np.ndarray, ends: np.ndarray, sorted_starts: np.ndarray, sorted_ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Intersect non-empty intervals with sorted, disjoint ones.

    Returns:
        For each overlap, in the order of `starts`: its index in `starts`, its index in `sorted_starts`, its start, and
        its end.
    """
    firsts = sorted_ends.searchsorted(starts, side="right")
    left, right = expand_ranges(firsts, sorted_starts.searchsorted(ends) - firsts)
    return left, right, np.maximum(starts[left], sorted_starts[right]), np.minimum(ends[left], sorted_ends[right])


def count_overlaps(
    starts: np.ndarray, ends: np.ndarray, sorted_starts: np.ndarray, sorted_ends: np.ndarray
) -> np.ndarray:
    """Return how many other intervals overlap each interval. Their starts and ends are sorted separately."""
    return sorted_starts.searchsorted(ends) - sorted_ends.searchsorted(starts, side="right")


def lay_out_groups(groups: np.ndarray, starts: np.ndarray, ends: np.ndarray, group_count: int) -> np.ndarray:
    """Return an offset for each group that places its intervals after those of the group before, 4 or more apart."""
    lows = np.zeros(group_count, dtype=np.int64)
    highs = np.zeros(group_count, dtype=np.int64)
    lows[groups] = highs[groups] = starts
    np.minimum.at(lows, groups, starts)
    np.maximum.at(highs, groups, ends)
    return np.cumsum(highs - lows + 4) - highs


def hash_splitmix64(bits: np.ndarray) -> np.ndarray:
    """Hash the uint64 array `bits` with the finaliser of SplitMix64, which maps 0 to 0."""
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)
