"""Many chains in the order of translation, as arrays. `_reading_frame` has the functions for a single CDS."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._engine.arrays import expand_ranges
from .._engine.coordinates import to_genome_intervals
from ._chains import Chains
from ._reading_frame import split_at_repeats
from ._transcripts import TranscriptTable


def split_cds_at_repeats(table: TranscriptTable) -> Chains:
    """Return the result of `split_at_repeats` for the CDS of each row of `table`."""
    rows = np.flatnonzero(table["repeated_bases"].astype(bool))
    split_cds = map(split_at_repeats, table.chains.take(table["cds"][rows]).to_tuples(), table["repeated_bases"][rows])
    chain_indices = table["cds"].copy()
    chain_indices[rows] = len(table.chains.sizes) + np.arange(len(rows))
    return Chains.concatenate_chains([table.chains, Chains.from_tuples(list(split_cds))]).take(chain_indices)


class SplicedIntervals(NamedTuple):
    """The intervals of many chains, chain by chain, and within each from 5′ to 3′.

    >>> intervals = SplicedIntervals.from_chains(Chains.from_tuples([((0, 4), (10, 12))]), np.array([True]))
    >>> clipped = intervals.clip_to_offsets(np.array([1]), np.array([3]))
    >>> clipped.starts.tolist(), clipped.ends.tolist(), clipped.offsets.tolist()
    ([10, 3], [11, 4], [1, 2])
    """

    chain_indices: np.ndarray
    is_minus: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    #: The number of bases of the chain on the 5′ side of each interval.
    offsets: np.ndarray

    @classmethod
    def from_chains(cls, chains: Chains, is_minus: np.ndarray) -> SplicedIntervals:
        """Return the intervals of `chains`. `is_minus` has the strand of each chain."""
        chain_indices, ranks = expand_ranges(np.zeros_like(chains.sizes), chains.sizes)
        is_minus = is_minus[chain_indices]
        first_indices = chains.first_indices[chain_indices]
        order = first_indices + np.where(is_minus, chains.sizes[chain_indices] - 1 - ranks, ranks)
        starts, ends = chains.starts[order], chains.ends[order]
        offsets = np.cumsum(ends - starts) - (ends - starts)
        return cls(chain_indices, is_minus, starts, ends, offsets - offsets[first_indices])

    def clip_to_offsets(self, firsts: np.ndarray, stops: np.ndarray) -> SplicedIntervals:
        """Return the bases of each chain i from `firsts[i]` to `stops[i]`, half-open offsets from its 5′ end."""
        lows = np.maximum(firsts[self.chain_indices] - self.offsets, 0)
        highs = np.minimum(stops[self.chain_indices] - self.offsets, self.ends - self.starts)
        nonempty = np.flatnonzero(lows < highs)
        chain_indices, is_minus, starts, ends, offsets, lows, highs = (
            column[nonempty] for column in (*self, lows, highs)
        )
        starts, ends = to_genome_intervals(lows, highs, starts, ends, is_minus)
        return SplicedIntervals(chain_indices, is_minus, starts, ends, offsets + lows)
