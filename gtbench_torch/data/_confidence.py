"""Look up the confidences of decoded genes and exons by their positions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._engine.coordinates import to_genome_boundaries
from ..decode._pieces import DecodedSequence
from ._chains import Chains, GenomicIntervals


class SiteConfidence:
    """The sites of decoded regions, on their global axis. A region that was not decoded gives NaN."""

    def __init__(self, covered: GenomicIntervals, decoded: Sequence[DecodedSequence | None]) -> None:
        positions = [np.full(1, -1)]
        nlls = [np.full(1, np.nan)]
        base_counts = [np.ones(1)]
        gene_confidences = [np.full(1, np.nan)]  # of the run to the right of each position
        for sequence, global_start, length, is_reverse in zip(
            decoded, covered.global_starts, covered.lengths, covered.reverse, strict=True
        ):
            if sequence is not None and len(sequence.boundary_nll):
                boundaries = np.append(sequence.starts, length)
                direction = -1 if is_reverse else 1
                positions.append(
                    to_genome_boundaries(boundaries, global_start, global_start + length, is_reverse)[::direction]
                )
                nlls.append(sequence.boundary_nll[::direction])
                base_counts.append(2.0 - (boundaries == 0) - (boundaries == length))  # 1 at a region's ends
                gene_confidences.append(np.append(sequence.gene_confidences[::direction], np.nan))
        self._positions = np.concatenate(positions)
        self._boundary_nlls = np.concatenate(nlls)
        self._base_counts = np.concatenate(base_counts)
        self._gene_confidences = np.concatenate(gene_confidences)

    def compute_interval_confidences(self, chains: Chains) -> np.ndarray:
        """Return the confidence of each interval of `chains`, over its two sites. It is NaN for an unknown site."""
        sites = np.stack([chains.starts, chains.ends])
        indices = self._positions.searchsorted(sites, side="right") - 1
        indices[self._positions[indices] != sites] = 0
        return np.exp(-self._boundary_nlls[indices].sum(0) / self._base_counts[indices].sum(0))

    def get_gene_confidences(self, positions: np.ndarray) -> np.ndarray:
        """Return the confidence of the gene that holds the base at each of `positions`."""
        return self._gene_confidences[self._positions.searchsorted(positions, side="right") - 1]
