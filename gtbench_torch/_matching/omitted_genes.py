"""The genes that a track omits because they overlap or touch another, and their comparison as chains."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._engine.arrays import concatenate_ranges, hash_splitmix64
from .._engine.levels import Tolerance
from .._engine.tables import STOP_CODON
from ..data._chains import Chains, GenomicIntervals, overlaps_any, sort_endpoints
from ..data._isoforms import Isoforms
from .levels import compute_interval_keys, find_connected_components, match_chains


class ClippedIsoforms(NamedTuple):
    """The sections that isoforms have in each covered region, on the axis of those regions. No chain is empty."""

    chains: Chains
    region: np.ndarray
    #: Consecutive indices from 0, one for each pair of a gene and a region.
    gene: np.ndarray
    #: Whether the region contains all sections of the isoform.
    is_contained: np.ndarray

    def reduce_any(self, flags: np.ndarray) -> np.ndarray:
        """Return for each gene whether any of its chains has its entry of `flags` set."""
        return np.bincount(self.gene, flags) > 0

    def select_chains(self, priority: np.ndarray) -> np.ndarray:
        """Return for each gene the index of its chain with the highest `priority`, the first on a tie."""
        order = np.lexsort((-priority.astype(np.int64), self.gene))
        return order[np.diff(self.gene[order], prepend=-1) > 0]


class GeneSet(NamedTuple):
    """Some genes of `source`: the `indices` of all their isoforms, and for each a `gene` index."""

    source: Isoforms
    indices: np.ndarray
    gene: np.ndarray
    #: What was added to the coordinates of `source`.
    offset: int = 0

    def clip_to_regions(self, covered: GenomicIntervals) -> ClippedIsoforms:
        """Return a chain for each pair of an isoform and a region of `covered` in which it has a section."""
        covered = covered._replace(starts=covered.starts + self.offset, ends=covered.ends + self.offset)
        strands = self.source.axis.get_strand_offsets(covered.names, covered.reverse)
        lows = strands.to_global_positions(covered.starts)
        highs = strands.to_global_positions(covered.ends)
        order = np.lexsort((highs, lows))
        first = highs[order].searchsorted(self.source.starts[self.indices], side="right")
        region_counts = lows[order].searchsorted(self.source.ends[self.indices]) - first
        region = order[concatenate_ranges(first, region_counts)]
        complete = self.source.get_sections(self.indices.repeat(region_counts))
        chains = complete.clip_chains(lows[region], highs[region])
        is_contained = chains.base_counts == complete.base_counts
        has_sections = chains.sizes > 0
        chains = chains.shift_chains((covered.global_starts - covered.starts - strands.origin)[region]).select_chains(
            has_sections
        )
        gene = np.unique((self.gene.repeat(region_counts) * len(order) + region)[has_sections], return_inverse=True)[1]
        return ClippedIsoforms(chains, region[has_sections], gene, is_contained[has_sections])


class GeneOutcomes(NamedTuple):
    """One chain for each omitted gene that counts, with its `region`, and its `outcome`."""

    chains: Chains
    region: np.ndarray
    #: ``"correct"``, ``"missed"`` or ``"truncated"`` for a true gene, and ``"invented"`` for a predicted one.
    outcome: np.ndarray
    #: How many sections of a true gene were predicted exactly.
    exact_exons: np.ndarray


def find_omitted_genes(source: Isoforms, selected: np.ndarray, tracked: np.ndarray) -> GeneSet:
    """Return the genes whose `selected` isoform is not among the `tracked` ones. Both are indices into `source`.

    Isoforms with equal sections are of one gene, and so are transcripts without a gene id that share a site.
    """
    omitted = np.setdiff1d(selected, tracked, assume_unique=True)
    extents = sort_endpoints(source.starts[omitted], source.ends[omitted])
    neighbours = tracked[overlaps_any((source.starts[tracked], source.ends[tracked]), extents)]
    nodes = np.append(neighbours, omitted)
    chains = source.get_sections(nodes)
    node_of_section = np.arange(len(nodes)).repeat(chains.sizes)
    lacks_gene_id = source.lacks_gene_id[nodes][node_of_section]
    links = [
        (
            np.arange(len(nodes)),
            np.add.reduceat(hash_splitmix64(compute_interval_keys(chains.starts, chains.ends)), chains.first_indices),
        )
    ]
    links += [(node_of_section[lacks_gene_id], sites[lacks_gene_id]) for sites in (chains.starts, chains.ends)]
    left = []
    right = []
    for node, keys in links:
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        left.append(node)
        right.append(node[first[inverse]])
    roots = find_connected_components(np.concatenate(left), np.concatenate(right), len(nodes))[len(neighbours) :]
    is_distinct = roots >= len(neighbours)
    genes = source.gene_offsets.searchsorted(omitted[is_distinct], side="right") - 1
    isoform_counts = source.gene_offsets[genes + 1] - source.gene_offsets[genes]
    return GeneSet(
        source,
        concatenate_ranges(source.gene_offsets[genes], isoform_counts),
        roots[is_distinct].repeat(isoform_counts),
    )


class GeneComparator(NamedTuple):
    """Compares omitted genes within the `covered` regions, by the options of `GeneMatch`."""

    covered: GenomicIntervals
    tolerance: Tolerance
    accepts_either_stop_codon: bool
    skips_truncated: bool

    def classify_true_genes(self, omitted: GeneSet, predicted: Chains, omitted_predictions: Chains) -> GeneOutcomes:
        """Return the outcomes of the `omitted` true genes, given all `predicted` isoforms.

        A gene is correct if it matches one of `omitted_predictions`. One that only matches another predicted isoform
        does not count, as the track has counted that isoform's gene.
        """
        true = omitted.clip_to_regions(self.covered)
        if len(true.gene):
            predicted = predicted.select_chains(overlaps_any(predicted.extents, sort_endpoints(*true.chains.extents)))
        else:
            predicted = true.chains
        is_scored = true.is_contained | (not self.skips_truncated)
        is_correct = self._match_chains(omitted_predictions, true)[1] & is_scored
        is_matched = self._match_chains(predicted, true)[1]
        selected = true.select_chains(4 * is_correct + 2 * is_matched + is_scored)
        conditions = [is_correct[selected], ~is_scored[selected], ~is_matched[selected]]
        outcome = np.select(conditions, ["correct", "truncated", "missed"], "")
        selected = selected[outcome != ""]
        outcome = outcome[outcome != ""]
        chains = true.chains.take(selected)
        is_exact = np.isin(
            compute_interval_keys(chains.starts, chains.ends), compute_interval_keys(predicted.starts, predicted.ends)
        )
        exact_exons = np.add.reduceat(is_exact, chains.first_indices, dtype=np.int64)
        return GeneOutcomes(chains, true.region[selected], outcome, exact_exons)

    def find_invented_genes(self, omitted: ClippedIsoforms, reference: Isoforms) -> GeneOutcomes:
        """Return those `omitted` predicted genes that match no isoform of `reference`, unless skipped as truncated."""
        indices = np.arange(len(reference.rows))
        true = GeneSet(reference, indices, indices).clip_to_regions(self.covered)
        is_scored = np.ones(len(omitted.gene), dtype=bool)
        if self.skips_truncated:
            overlaps_contained, overlaps_truncated = (
                overlaps_any(omitted.chains.extents, sort_endpoints(*true.chains.select_chains(flags).extents))
                for flags in (true.is_contained, ~true.is_contained)
            )
            is_scored = overlaps_contained | (omitted.is_contained & ~overlaps_truncated)
        is_false = ~omitted.reduce_any(self._match_chains(omitted.chains, true)[0])
        selected = omitted.select_chains(is_scored)
        selected = selected[is_false & is_scored[selected]]
        outcome = np.full(len(selected), "invented")
        return GeneOutcomes(omitted.chains.take(selected), omitted.region[selected], outcome, np.zeros_like(selected))

    def _match_chains(self, predicted: Chains, true: ClippedIsoforms) -> tuple[np.ndarray, np.ndarray]:
        """Return for each `predicted` chain, and for each `true` one, whether it matches any of the other side."""
        is_correct, is_matched = match_chains(predicted, true.chains, self.tolerance)
        for shift in (-STOP_CODON, STOP_CODON) if self.accepts_either_stop_codon else ():
            (sizes, starts, ends) = true.chains
            is_minus = self.covered.reverse[true.region]
            starts = starts.copy()
            ends = ends.copy()
            starts[true.chains.first_indices[is_minus]] += shift
            ends[np.cumsum(sizes)[~is_minus] - 1] += shift
            shifted = match_chains(predicted, Chains(sizes, starts, ends), 0)
            is_correct = is_correct | shifted[0]
            is_matched = is_matched | shifted[1]
        return is_correct, is_matched
