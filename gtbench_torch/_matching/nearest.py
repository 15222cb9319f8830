"""Build the true track for a prediction from the isoform of each gene that is nearest to the prediction."""

from __future__ import annotations

import functools

import numpy as np

from .._engine.arrays import TrackRuns
from .._engine.levels import Tolerance
from .._labels import EXONIC_ROLES, get_scope_roles
from ..data._chains import Chains, IntervalArrays, sort_endpoints
from ..data._isoforms import Isoforms, IsoformSelection, is_isolated
from ..data._predictions import PredictedGenes
from .levels import match_chains
from .omitted_genes import GeneSet, find_omitted_genes

#: An isoform's priority is its F1 of sites, and at least these values if it matches or equals a predicted gene.
_MATCH_PRIORITY = 2
_EQUAL_PRIORITY = 4
#: The fixed-point scale of priorities, which is fine enough to distinguish any two F1 values.
_PRIORITY_SCALE = 1 << 24


class TrueIsoforms(Isoforms):
    """A reference's isoforms, ready to be compared with predictions."""

    def build_nearest_track(
        self, genes: PredictedGenes, tolerance: Tolerance, is_matched: np.ndarray | None = None
    ) -> tuple[TrackRuns, GeneSet]:
        """Return the true track in the regions that `genes` cover, and the true genes that the track omits.

        Each gene uses an isoform that equals a predicted gene; else one that matches within `tolerance`; else the one
        with the highest F1 of sites against the predicted genes that overlap it. Among overlapping genes, one that
        equals or matches a prediction has priority.

        `is_matched` flags the rows that any predicted transcript matches, including transcripts that `genes` omits. A
        gene that only such a transcript matches is omitted too.
        """
        covered = genes.covered
        strand_offsets = self.axis.get_strand_offsets(covered.names, covered.reverse)
        scored = sort_endpoints(
            strand_offsets.to_global_positions(covered.starts), strand_offsets.to_global_positions(covered.ends)
        )
        gene_range = self.find_genes_in_range(scored[0][0], scored[1][-1])
        isoforms = slice(*self.gene_offsets[[gene_range.start, gene_range.stop]].tolist())

        def to_global(chains: Chains) -> Chains:
            global_chains = strand_offsets.to_global_chains(
                chains, genes.region_indices, covered.global_starts - covered.starts
            )
            return global_chains._replace(sizes=global_chains.sizes[global_chains.sizes > 0])

        predicted = to_global(genes.get_role_chains(get_scope_roles(self.config)))
        priorities = self._sections.compute_f1(predicted, isoforms, scored)
        is_equal = priorities == 1
        if tolerance:
            priorities += _MATCH_PRIORITY * match_chains(predicted, self._sections.get_chains(isoforms), tolerance)[1]
        priorities[is_equal] = _EQUAL_PRIORITY
        if ignores_utrs := self.has_utrs and self.config.evaluation_scope == "cds":
            # The UTRs only decide among isoforms that have the predicted CDS.
            exons = to_global(genes.get_role_chains(EXONIC_ROLES))
            priorities += is_equal * self._exons.compute_f1(exons, isoforms, scored)

        selected = self.select_by_priority(gene_range, priorities)
        candidates = selected.isoforms
        priorities = np.minimum(priorities[selected.isoforms - isoforms.start], _EQUAL_PRIORITY)
        if is_matched is not None:
            firsts = self.gene_offsets[gene_range] - isoforms.start
            is_retained = (priorities >= _MATCH_PRIORITY) | ~np.logical_or.reduceat(
                is_matched[self.rows[isoforms]], firsts
            )
            selected = selected.take(is_retained)
            priorities = priorities[is_retained]
        if ignores_utrs:
            self._shorten_utrs(selected, np.flatnonzero(priorities == _EQUAL_PRIORITY), exons)
        # Transcripts without a gene id compete as isoforms do, by their F1.
        priorities = np.where(
            self.lacks_gene_id[selected.isoforms], priorities, priorities // _MATCH_PRIORITY * _MATCH_PRIORITY
        )
        tracked = self.resolve_overlaps(selected, priorities * _PRIORITY_SCALE)
        return self.build_role_track(tracked), find_omitted_genes(self, candidates, tracked.isoforms)

    def _shorten_utrs(self, selected: IsoformSelection, correct: np.ndarray, predicted: Chains) -> None:
        """Trim the overlapping UTRs of `selected` at the indices `correct` to the `predicted` extents, in place."""
        correct = correct[np.argsort(selected.starts[correct], kind="stable")]
        correct = correct[~is_isolated(selected.starts[correct], selected.ends[correct])]
        starts, ends = map(np.sort, predicted.extents)
        partner = starts.searchsorted(self._sections.extents[0][selected.isoforms[correct]], side="right") - 1
        selected.starts[correct] = np.maximum(selected.starts[correct], starts[partner])
        selected.ends[correct] = np.minimum(selected.ends[correct], ends[partner])

    @functools.cached_property
    def _sections(self) -> _SiteIndex:
        if self._scores_exons:
            return self._exons
        return _SiteIndex(self.get_global_chains(np.arange(len(self.rows)), "cds"))

    @functools.cached_property
    def _exons(self) -> _SiteIndex:
        return _SiteIndex(
            self.get_global_chains(np.arange(len(self.rows)), "transcript_exon").clip_chains(self.starts, self.ends)
        )


class _SiteIndex:
    """The start and end sites of non-empty chains. Isoforms share most sites, so each distinct one is searched once."""

    def __init__(self, chains: Chains) -> None:
        self.extents = chains.extents
        self._keys, self._key_indices = np.unique(_compute_site_keys(chains), return_inverse=True)
        #: The index of each chain's first site, followed by the total site count.
        self._firsts = 2 * np.append(0, np.cumsum(chains.sizes))

    def get_chains(self, chain_range: slice) -> Chains:
        """Return the chains in `chain_range`, rebuilt from their site keys."""
        firsts = self._firsts[chain_range.start : chain_range.stop + 1]
        positions = self._keys[self._key_indices[firsts[0] : firsts[-1]]] >> 2
        return Chains(np.diff(firsts) // 2, positions[::2].copy(), positions[1::2].copy())

    def compute_f1(self, predicted: Chains, chain_range: slice, scored: IntervalArrays) -> np.ndarray:
        """Return the site F1 of each chain in `chain_range` against the `predicted` chains that overlap it.

        Only sites within the `scored` intervals count. The `predicted` chains must not overlap each other.
        """
        firsts = self._firsts[chain_range.start : chain_range.stop + 1]
        starts, ends = (side[chain_range] for side in self.extents)
        if not len(starts):
            return np.zeros(0)
        key_range = slice(*self._keys.searchsorted([starts.min() << 2, ends.max() + 1 << 2]))
        keys = self._keys[key_range]
        weights = np.empty(len(self._keys), dtype=np.int32)

        def count_sites(flags: np.ndarray) -> np.ndarray:
            weights[key_range] = flags
            return np.add.reduceat(
                weights.take(self._key_indices[firsts[0] : firsts[-1]]), firsts[:-1] - firsts[0], dtype=np.int32
            )

        shared = count_sites(_is_in_sorted(keys, _compute_site_keys(predicted)))
        is_scored = np.zeros(len(keys), dtype=bool)
        for first, stop in zip(keys.searchsorted(scored[0] << 2), keys.searchsorted(scored[1] + 1 << 2), strict=True):
            is_scored[first:stop] = True
        sizes = np.diff(firsts) if is_scored.all() else count_sites(is_scored)

        order = np.argsort((extents := predicted.extents)[0], kind="stable")
        cumulative_sites = 2 * np.append(0, np.cumsum(predicted.sizes[order]))
        first = extents[1][order].searchsorted(starts, side="right")
        stop = extents[0][order].searchsorted(ends)
        return 2 * shared / np.maximum(sizes + cumulative_sites[stop] - cumulative_sites[first], 1)


def _compute_site_keys(chains: Chains) -> np.ndarray:
    """Return a key for both ends of each interval of `chains`: ``position << 2 | is_start << 1 | is_outer_end``."""
    keys = np.empty(2 * len(chains.starts), dtype=np.int64)
    keys[::2] = chains.starts << 2 | 2
    keys[1::2] = chains.ends << 2
    stops = 2 * np.cumsum(chains.sizes)
    keys[np.append(stops - 2 * chains.sizes, stops - 1)] |= 1
    return keys


def _is_in_sorted(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return whether each of the sorted, distinct `keys` is in `others`. A stable sort merges the two in one pass."""
    merged = np.sort(np.concatenate([keys << 1, others << 1 | 1]), kind="stable")
    return np.append(np.diff(merged) == 1, False).compress(merged & 1 == 0)
