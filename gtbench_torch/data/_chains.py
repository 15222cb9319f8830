"""Intervals and chains of them: one at a time as tuples, and many at once as arrays.

An *interval* is zero-based and half-open. A *chain* is a series of intervals from left to right that do not overlap,
such as a transcript's exons. Its *extent* is the interval from its first start to its last end.
"""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._engine.arrays import concatenate_ranges, count_overlaps, expand_ranges

Interval = tuple[int, int]
Chain = tuple[Interval, ...]
#: Many intervals, as an array of their starts and one of their ends.
IntervalArrays = tuple[np.ndarray, np.ndarray]

#: The `gap` with which `merge_sorted_intervals` merges overlapping intervals, but not adjacent ones.
OVERLAP_ONLY_GAP = -1
_PAIR_CHUNK_SIZE = 1 << 20


# One chain, as a tuple


def merge_into_chain(intervals: Iterable[Interval]) -> Chain:
    """Return the chain that covers the same bases as `intervals`. Overlapping and adjacent intervals are merged."""
    merged: list[Interval] = []
    for interval in sorted(intervals):
        if not merged or interval[0] > merged[-1][1]:
            merged.append(interval)
        elif interval[1] > merged[-1][1]:
            merged[-1] = merged[-1][0], interval[1]
    return tuple(merged)


def clip_chain(chain: Chain, start: int, end: int) -> Chain:
    """Return the part of `chain` between `start` and `end`."""
    if not chain or (start <= chain[0][0] and chain[-1][1] <= end):
        return chain
    return tuple([(max(low, start), min(high, end)) for low, high in chain if low < end and high > start])


def contains_interval(chain: Chain, start: int, end: int) -> bool:
    """Return whether one interval of `chain` contains the interval from `start` to `end`."""
    index = bisect.bisect(chain, (start + 1,))
    return index > 0 and chain[index - 1][1] >= end


def get_chain_gaps(chain: Chain) -> Chain:
    """Return the intervals between those of `chain`. The gaps of exons are the introns."""
    return tuple([(left[1], right[0]) for left, right in itertools.pairwise(chain)])


def count_chain_bases(chain: Iterable[Interval]) -> int:
    """Return the total length of the intervals of `chain`."""
    return -sum(itertools.starmap(operator.sub, chain))


# Many chains, as arrays


class Chains(NamedTuple):
    """Chains as three int64 arrays. Chain i has the next ``sizes[i]`` of the intervals, which may be none.

    >>> chains = Chains.from_tuples([((0, 2), (5, 9)), (), ((3, 4),)])
    >>> chains.sizes.tolist(), chains.starts.tolist(), chains.base_counts.tolist()
    ([2, 0, 1], [0, 5, 3], [6, 0, 1])
    >>> chains.take(np.array([2, 0])).to_tuples()
    [((3, 4),), ((0, 2), (5, 9))]
    """

    sizes: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def from_tuples(cls, chains: Sequence[Chain]) -> Chains:
        """Convert `chains` from tuples to arrays."""
        flat = itertools.chain.from_iterable(itertools.chain.from_iterable(chains))
        starts, ends = np.fromiter(flat, np.int64).reshape(-1, 2).T
        return cls(np.fromiter(map(len, chains), np.int64, len(chains)), starts, ends)

    @classmethod
    def concatenate_chains(cls, parts: Sequence[Chains]) -> Chains:
        """Concatenate the chains of all `parts`, in order."""
        return cls(*map(np.concatenate, zip(cls.from_tuples([]), *parts, strict=True)))

    @classmethod
    def join_chains(cls, parts: Sequence[Chains]) -> Chains:
        """Join the chains i of all `parts`, which lie from left to right, into one. Adjacent intervals are merged.

        >>> left, right = Chains.from_tuples([((0, 2),), ((9, 10),)]), Chains.from_tuples([((2, 4), (6, 9)), ()])
        >>> Chains.join_chains([left, right]).to_tuples()
        [((0, 4), (6, 9)), ((9, 10),)]
        """
        chain_count = len(parts[0].sizes)
        interleaved = np.arange(len(parts) * chain_count).reshape(len(parts), chain_count).T.ravel()
        sizes, starts, ends = cls.concatenate_chains(parts).take(interleaved)
        chain_indices = (interleaved % max(chain_count, 1)).repeat(sizes)
        is_first = np.ones(len(starts), dtype=bool)
        is_first[1:] = (starts[1:] > ends[:-1]) | (chain_indices[1:] != chain_indices[:-1])
        merged_sizes = np.bincount(chain_indices[is_first], minlength=chain_count)
        return cls(merged_sizes, starts[is_first], ends[np.roll(is_first, -1)])

    @property
    def first_indices(self) -> np.ndarray:
        """The index of each chain's first interval."""
        return np.cumsum(self.sizes) - self.sizes

    @property
    def extents(self) -> IntervalArrays:
        """The extent of each chain. That of an empty one is from 0 to 0."""
        if self.sizes.all():
            first_indices = self.first_indices
            return self.starts[first_indices], self.ends[first_indices + self.sizes - 1]
        starts, ends = np.zeros((2, len(self.sizes)), dtype=np.int64)
        is_nonempty = self.sizes > 0
        starts[is_nonempty], ends[is_nonempty] = self._replace(sizes=self.sizes[is_nonempty]).extents
        return starts, ends

    @property
    def base_counts(self) -> np.ndarray:
        """The sum of the intervals' lengths, for each chain."""
        cumulative_lengths = np.append(0, np.cumsum(self.ends - self.starts))
        first_indices = self.first_indices
        return cumulative_lengths[first_indices + self.sizes] - cumulative_lengths[first_indices]

    def select_chains(self, mask: np.ndarray) -> Chains:
        """Return the chains whose entry in the boolean `mask` is True."""
        interval_mask = np.repeat(mask, self.sizes)
        return Chains(self.sizes[mask], self.starts[interval_mask], self.ends[interval_mask])

    def take(self, indices: np.ndarray, first_indices: np.ndarray | None = None) -> Chains:
        """Return the chains at `indices`, which may repeat. Pass a cached `first_indices` to avoid recomputing it."""
        interval_indices = concatenate_ranges(
            (self.first_indices if first_indices is None else first_indices)[indices], sizes := self.sizes[indices]
        )
        return Chains(sizes, self.starts[interval_indices], self.ends[interval_indices])

    def split(self, counts: Sequence[int]) -> list[Chains]:
        """Split the chains into consecutive parts, of which part i has `counts[i]` chains."""
        chain_offsets = np.cumsum([0, *counts])
        interval_offsets = np.append(0, np.cumsum(self.sizes))[chain_offsets]
        bounds = zip(
            itertools.pairwise(chain_offsets.tolist()), itertools.pairwise(interval_offsets.tolist()), strict=True
        )
        return [
            Chains(self.sizes[first_chain:stop_chain], self.starts[first:stop], self.ends[first:stop])
            for (first_chain, stop_chain), (first, stop) in bounds
        ]

    def shift_chains(self, offsets: np.ndarray) -> Chains:
        """Return the chains with `offsets[i]` added to the coordinates of chain i."""
        shifts = np.repeat(offsets, self.sizes)
        return Chains(self.sizes, self.starts + shifts, self.ends + shifts)

    def clip_chains(self, starts: np.ndarray, ends: np.ndarray) -> Chains:
        """Return the part of each chain i between `starts[i]` and `ends[i]`."""
        clipped_starts = np.maximum(self.starts, starts.repeat(self.sizes))
        clipped_ends = np.minimum(self.ends, ends.repeat(self.sizes))
        is_nonempty = clipped_starts < clipped_ends
        sizes = np.diff(np.append(0, np.cumsum(is_nonempty))[np.cumsum(self.sizes)], prepend=0)
        return Chains(sizes, clipped_starts[is_nonempty], clipped_ends[is_nonempty])

    def to_tuples(self) -> list[Chain]:
        """Return each chain as a tuple of intervals."""
        # Isoforms and their CDS repeat most intervals. To save memory, equal intervals that are adjacent in `order`
        # share one tuple.
        order = np.argsort(self.starts + self.ends, kind="stable")
        starts = self.starts[order]
        ends = self.ends[order]
        is_new = (np.diff(starts, prepend=-1) != 0) | (np.diff(ends, prepend=-1) != 0)
        pairs = np.fromiter(zip(starts[is_new].tolist(), ends[is_new].tolist(), strict=True), dtype=object)
        indices = np.empty_like(order)
        indices[order] = np.cumsum(is_new) - 1
        intervals = tuple(pairs[indices].tolist())
        return [intervals[low:high] for low, high in itertools.pairwise([0, *np.cumsum(self.sizes).tolist()])]

    def compute_ranks(self) -> np.ndarray:
        """Return the dense rank of each chain in the order of their tuples. No start may be negative."""
        # Big-endian bytes compare like the integers that they encode, and are much faster to build than tuples.
        packed = np.column_stack([self.starts, self.ends]).astype(">i8").tobytes()
        keys = [packed[low:high] for low, high in itertools.pairwise([0, *np.cumsum(16 * self.sizes).tolist()])]
        # Unlike a set, a dict retains the order of the chains, which is often nearly sorted.
        rank_by_key = {key: rank for rank, key in enumerate(sorted(dict.fromkeys(keys)))}
        return np.fromiter(map(rank_by_key.__getitem__, keys), np.int64, len(keys))


# Many intervals, as arrays


def merge_sorted_intervals(starts: np.ndarray, ends: np.ndarray, gap: float = 0) -> IntervalArrays:
    """Merge the intervals that are at most `gap` apart. `starts` must be sorted."""
    max_ends = np.maximum.accumulate(ends)
    is_first = np.ones(len(starts), dtype=bool)
    is_first[1:] = starts[1:] - max_ends[:-1] > gap
    return starts[is_first], max_ends[np.roll(is_first, -1)]


def sort_endpoints(starts: np.ndarray, ends: np.ndarray) -> IntervalArrays:
    """Sort `starts` and `ends` independently. The intervals change, but the coverage depth of each base does not."""
    return np.sort(starts), np.sort(ends)


def overlaps_any(intervals: IntervalArrays, others: IntervalArrays) -> np.ndarray:
    """Return whether each of `intervals` overlaps any of `others`, which is a result of `sort_endpoints`."""
    return count_overlaps(*intervals, *others) > 0


def intersect_sorted_intervals(first: IntervalArrays, second: IntervalArrays) -> IntervalArrays:
    """Return the intervals that both `first` and `second` cover, from left to right, interspersed with empty ones.

    Each argument must be sorted and free of overlaps.
    """
    # A stable sort merges two sorted arrays in one pass. Then both cover a base only from a start to the end before it.
    starts, ends = (np.sort(np.append(*pair), kind="stable") for pair in zip(first, second, strict=True))
    return starts[1:], np.maximum(ends[:-1], starts[1:])


class IntervalIndex:
    """An index for overlap queries on intervals in any order."""

    def __init__(self, starts: np.ndarray, ends: np.ndarray) -> None:
        self._order = np.argsort(starts, kind="stable")
        self._starts = starts[self._order]
        self._ends = ends[self._order]
        self._max_ends = np.maximum.accumulate(self._ends)

    def find_overlapping(self, start: int, end: int) -> np.ndarray:
        """Return the indices of the intervals that overlap `start` to `end`, sorted by start."""
        candidates = slice(self._max_ends.searchsorted(start, side="right"), self._starts.searchsorted(end))
        return self._order[candidates][self._ends[candidates] > start]

    def find_overlapping_pairs(self, starts: np.ndarray, ends: np.ndarray) -> Iterator[IntervalArrays]:
        """Yield the index of a query from `starts` to `ends`, and of an interval that overlaps it, for all such pairs.

        They come in chunks of complete queries, so that one very long interval costs no memory.
        """
        firsts = self._max_ends.searchsorted(starts, side="right")
        sizes = (self._starts.searchsorted(ends) - firsts).clip(0)
        chunk_starts = np.flatnonzero(np.diff(sizes.cumsum() // _PAIR_CHUNK_SIZE)) + 1
        for queries in np.split(np.arange(len(starts)), chunk_starts):
            indices, candidates = expand_ranges(firsts[queries], sizes[queries])
            is_overlapping = self._ends[candidates] > starts[queries[indices]]
            yield queries[indices[is_overlapping]], self._order[candidates[is_overlapping]]


class GenomicIntervals(NamedTuple):
    """Intervals on named sequences and strands, with a *global axis* that concatenates them with a gap of 1 after each.

    On that axis, one array operation covers all sequences and strands.
    """

    names: list[str]
    reverse: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        return self.ends - self.starts

    @property
    def global_starts(self) -> np.ndarray:
        """The start of each interval on the global axis."""
        padded_lengths = self.lengths + 1
        return np.cumsum(padded_lengths) - padded_lengths

    def take(self, indices: np.ndarray) -> GenomicIntervals:
        """Return the intervals at `indices`, which may repeat."""
        names = [self.names[index] for index in indices.tolist()]
        return GenomicIntervals(names, self.reverse[indices], self.starts[indices], self.ends[indices])


def expand_to_both_strands(intervals: Mapping[str, IntervalArrays]) -> GenomicIntervals:
    """Return the `intervals` of each sequence, sorted by name, first on the plus and then on the minus strand."""
    strands = [(name, is_minus, *intervals[name]) for name in sorted(intervals) for is_minus in (False, True)]
    sizes = [len(strand[2]) for strand in strands]
    empty = np.zeros(0, dtype=np.int64)
    return GenomicIntervals(
        [strand[0] for strand in strands for _ in strand[2]],
        np.array([strand[1] for strand in strands], dtype=bool).repeat(sizes),
        *(np.concatenate([empty, *(strand[field] for strand in strands)]) for field in (2, 3)),
    )
