"""Vectorized counts of the six levels. All sequences and strands are concatenated on one global axis."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from .._engine.arrays import hash_splitmix64
from .._engine.levels import ANY_EXON_TOLERANCE, LEVELS, MATCHED_PREDICTED, MATCHED_TRUE, PREDICTED, TRUE, Tolerance
from ..data._chains import OVERLAP_ONLY_GAP, Chains, intersect_sorted_intervals, merge_sorted_intervals
from .ends import SINGLE, GroupedIntervals

_LENGTH_BITS = 22


class _KeySet(NamedTuple):
    """The distinct items of one level, sorted by key, with the global position of each."""

    keys: np.ndarray
    positions: np.ndarray

    @classmethod
    def from_keys(cls, keys: np.ndarray, positions: np.ndarray) -> _KeySet:
        """Return the sorted, distinct `keys`, each with its entry of `positions`."""
        if (keys[1:] > keys[:-1]).all():  # as the intervals of a track are
            return cls(keys, positions)
        order = np.argsort(keys)
        keys = keys[order]
        is_new = np.append(True, keys[1:] != keys[:-1])[: len(keys)]
        return cls(keys[is_new], positions[order[is_new]])

    def intersect_keys(self, other: _KeySet) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices in `self` and in `other` of their common keys. A stable sort merges them in one pass."""
        keys = np.concatenate([self.keys, other.keys])
        order = np.argsort(keys, kind="stable")
        keys = keys.take(order)
        pairs = np.flatnonzero(keys[1:] == keys[:-1])
        left_indices = order.take(pairs)
        return left_indices, pairs - left_indices  # the keys before a pair come from the two sets


class LevelItems:
    """The items of each level for some transcripts, which are given as non-empty chains.

    An interval is identified by its key, and a chain by the sum of its keys' 64-bit hashes. Among a million items on
    each side, the chance of one false match is below one in ten million.
    """

    def __init__(self, chains: Chains) -> None:
        sizes, starts, ends = chains
        firsts = chains.first_indices
        exons = compute_interval_keys(starts, ends)
        has_intron, introns = _compute_intron_keys(chains, firsts)
        transcripts = _KeySet.from_keys(np.add.reduceat(hash_splitmix64(exons), firsts), np.arange(len(sizes)))
        intron_chains = np.add.reduceat(hash_splitmix64(introns), firsts)
        self._chains = chains
        self._intron_chains = intron_chains
        self._distinct = transcripts.positions
        self.sets = {
            "exon": _KeySet.from_keys(exons, starts),
            "intron": _KeySet.from_keys(introns[has_intron], starts[has_intron]),
            "intron_chain": _KeySet.from_keys(intron_chains[sizes > 1], starts[firsts[sizes > 1]]),
            "transcript": transcripts._replace(positions=starts[firsts[transcripts.positions]]),
        }
        if (starts[1:] >= ends[:-1]).all():  # as in a track: each transcript is a locus
            self.covered = (starts, ends)
            self.loci = firsts[transcripts.positions]
            return
        order = np.argsort(starts, kind="stable")
        #: The intervals that overlapping exons cover.
        self.covered = merge_sorted_intervals(starts[order], ends[order], OVERLAP_ONLY_GAP)
        block = np.searchsorted(self.covered[0], starts, side="right") - 1
        roots = find_connected_components(
            block[np.flatnonzero(has_intron) - 1], block[has_intron], len(self.covered[0])
        )
        #: For each distinct transcript, the first covered interval of its locus.
        self.loci = roots[block[firsts[transcripts.positions]]]

    @functools.cached_property
    def item_positions(self) -> list[tuple[np.ndarray, np.ndarray | None]]:
        """For each level, the sorted positions of its items; for the base level also the base count before each."""
        starts, ends = self.covered
        positions = [
            *(_sort_positions(items.positions) for items in self.sets.values()),
            self.find_locus_starts(slice(None)),
        ]
        return [
            (starts, np.append(0, np.cumsum(ends - starts))),
            *((level_positions, None) for level_positions in positions),
        ]

    @functools.cached_property
    def _tolerant_intervals(self) -> dict[str, tuple[GroupedIntervals, np.ndarray]]:
        """For each level with a tolerance: the intervals to match, and each one's item index in the level's set."""
        (sizes, starts, ends) = self._chains
        firsts = self._chains.first_indices
        lasts = firsts + sizes - 1
        singles = firsts[sizes == 1]
        outer = np.concatenate([firsts, lasts, singles])
        # First exons must agree in their ends, last ones in their starts, and single ones in neither.
        groups = np.concatenate([ends[firsts], ~starts[lasts], np.full(len(singles), SINGLE)])
        exons = GroupedIntervals(groups, starts[outer], ends[outer])
        extents = (column[self._distinct] for column in (self._intron_chains, starts[firsts], ends[lasts]))
        return {
            "exon": (exons, self.sets["exon"].keys.searchsorted(compute_interval_keys(exons.starts, exons.ends))),
            "transcript": (GroupedIntervals(*extents), np.arange(len(self._distinct))),
        }

    def match_within_tolerance(
        self, other: LevelItems, level: str, equal: np.ndarray, tolerance: Tolerance, is_true: bool
    ) -> np.ndarray:
        """Return the indices of the items of `level` that match any of `other` within `tolerance`.

        `equal` has the indices of the exact matches. `is_true` means that `self` is from the reference.
        """
        if len(equal) == len(self.sets[level].keys):
            return equal
        tolerance = ANY_EXON_TOLERANCE if (level, tolerance) == ("exon", "any") else tolerance
        matches = np.zeros(len(self.sets[level].keys), dtype=bool)
        matches[equal] = True
        ends, items = self._tolerant_intervals[level]
        is_unmatched = ~matches[items]
        matches[
            items[is_unmatched][
                ends.select_intervals(is_unmatched).match_intervals(
                    other._tolerant_intervals[level][0], tolerance, is_true
                )
            ]
        ] = True
        return np.flatnonzero(matches)

    def match_by_confidence(
        self, predicted: Chains, confidence: np.ndarray, tolerance: Tolerance
    ) -> tuple[np.ndarray, np.ndarray]:
        """Match the `predicted` genes, which are sorted by position, with these true transcripts.

        Returns:
            For each gene, whether it matches; and the number of loci whose match of highest `confidence` it is.
        """
        true = self._chains.take(self._distinct)
        is_correct, is_matched = match_chains(predicted, true, tolerance)
        correct_indices = np.flatnonzero(is_correct)
        matched = true.select_chains(is_matched)
        loci = self.loci[is_matched]
        (starts, ends) = (side[correct_indices] for side in predicted.extents)
        (lows, highs) = matched.extents
        # A match spans the first intron. A single exon's lies at its middle, or else just after that.
        anchors = np.where(matched.sizes > 1, matched.ends[matched.first_indices], (lows + highs) // 2)
        partners = np.maximum(starts.searchsorted(anchors, side="right") - 1, 0)
        partners = correct_indices[partners + (ends[partners] <= lows)]
        order = np.lexsort((-confidence[partners], loci))
        return is_correct, np.bincount(partners[order][np.diff(loci[order], prepend=-1) > 0], minlength=len(is_correct))

    def find_locus_starts(self, transcripts: np.ndarray | slice) -> np.ndarray:
        """Return the sorted global starts of the loci of `transcripts`, which index the distinct transcripts."""
        return self.covered[0][np.flatnonzero(np.bincount(self.loci[transcripts]) > 0)]


def count_levels(predicted: LevelItems, true: LevelItems, edges: np.ndarray, tolerance: Tolerance = 0) -> np.ndarray:
    """Return the counts ``[partitions, LEVELS, 4]`` of `predicted` against `true`.

    The partitions of the global axis start at `edges`. No chain may cross an edge.
    """

    def count_by_partition(positions: np.ndarray, cumulative_weights: np.ndarray | None = None) -> np.ndarray:
        """Count the sorted `positions` in each partition, or sum their weights if `cumulative_weights` is given."""
        borders = positions.searchsorted(limits)
        return np.diff(borders if cumulative_weights is None else cumulative_weights[borders])

    limits = np.append(edges, np.iinfo(np.int64).max)
    counts = np.zeros((len(edges), len(LEVELS), 4), dtype=np.int64)
    starts, ends = intersect_sorted_intervals(true.covered, predicted.covered)
    counts[:, 0, MATCHED_TRUE] = count_by_partition(starts, np.append(0, np.cumsum(ends - starts)))
    shared = {level: items.intersect_keys(true.sets[level]) for level, items in predicted.sets.items()}
    for level, (indices, _) in shared.items():
        counts[:, LEVELS.index(level), MATCHED_TRUE] = count_by_partition(
            _sort_positions(predicted.sets[level].positions.take(indices))
        )
    counts[:, :, MATCHED_PREDICTED] = counts[:, :, MATCHED_TRUE]
    sides = (predicted, true, MATCHED_PREDICTED, PREDICTED), (true, predicted, MATCHED_TRUE, TRUE)
    for side, (side_items, other, matched_column, total_column) in enumerate(sides):
        counts[:, :, total_column] = np.column_stack(
            [count_by_partition(*tally) for tally in side_items.item_positions]
        )
        matches = {level: indices[side] for level, indices in shared.items()}
        for level in ("exon", "transcript") if tolerance != 0 else ():
            matches[level] = side_items.match_within_tolerance(
                other, level, matches[level], tolerance, is_true=matched_column == MATCHED_TRUE
            )
            counts[:, LEVELS.index(level), matched_column] = count_by_partition(
                _sort_positions(side_items.sets[level].positions.take(matches[level]))
            )
        counts[:, -1, matched_column] = count_by_partition(side_items.find_locus_starts(matches["transcript"]))
    return counts


def match_chains(predicted: Chains, true: Chains, tolerance: Tolerance) -> tuple[np.ndarray, np.ndarray]:
    """Return for each chain of `predicted`, and of `true`, whether it matches any of the other. None may be empty."""
    predicted_extents = _group_extents_by_introns(predicted)
    true_extents = _group_extents_by_introns(true)
    return predicted_extents.match_intervals(true_extents, tolerance, is_true=False), true_extents.match_intervals(
        predicted_extents, tolerance, is_true=True
    )


def _group_extents_by_introns(chains: Chains) -> GroupedIntervals:
    """Return the extents of `chains`, grouped by the hash of their introns. Single exons have the group `SINGLE`."""
    firsts = chains.first_indices
    return GroupedIntervals(
        np.add.reduceat(hash_splitmix64(_compute_intron_keys(chains, firsts)[1]), firsts), *chains.extents
    )


def _compute_intron_keys(chains: Chains, firsts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return for each interval of `chains` whether an intron precedes it, and that intron's key or 0."""
    has_intron = np.ones(len(chains.starts), dtype=bool)
    has_intron[firsts] = False
    return has_intron, compute_interval_keys(np.roll(chains.ends, 1) * has_intron, chains.starts * has_intron)


def _sort_positions(positions: np.ndarray) -> np.ndarray:
    """Return `positions` sorted. Those of intervals are sorted already, and those of chains are in hash order."""
    return positions if (positions[1:] >= positions[:-1]).all() else np.sort(positions)


def compute_interval_keys(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return a uint64 key per interval: its start and length packed, which keeps their order, or a hash on overflow."""
    starts, lengths = starts.view(np.uint64), (ends - starts).view(np.uint64)
    keys = starts << np.uint64(_LENGTH_BITS) | lengths
    if len(large := np.flatnonzero((lengths >= 1 << _LENGTH_BITS) | (starts >= 1 << 64 - _LENGTH_BITS))):
        keys[large] = hash_splitmix64(hash_splitmix64(starts[large] + np.uint64(0x9E3779B97F4A7C15)) + lengths[large])
    return keys


def find_connected_components(left: np.ndarray, right: np.ndarray, node_count: int) -> np.ndarray:
    """Return for each node the lowest node of its connected component, given the edges from `left` to `right`."""
    roots = np.arange(node_count)
    while len(left):
        np.minimum.at(roots, np.maximum(left, right), np.minimum(left, right))
        while not np.array_equal(grandparents := roots[roots], roots):
            roots = grandparents
        is_unmerged = roots[left] != roots[right]
        left = roots[left[is_unmerged]]
        right = roots[right[is_unmerged]]
    return roots
