"""Gene intervals, their filtering by truncation, and their matching."""

from __future__ import annotations

from .._labels import Role, get_role_code
from .._ops.count.columns import Column
from .intervals import Intervals, Overlaps
from .matching import greedy_match
from .tables import Tables, Track

#: What can be done with a gene that touches the edge of its sequence.
TRUNCATED = ("skip", "score")


class Genes(Intervals):
    """The intervals of one track that are not background. Only those with a section are genes."""

    def __init__(self, tables: Tables, track: Track) -> None:
        super().__init__(track.code > get_role_code(tables.config, Role.NONCODING), tables.start)
        self.sections = track.sections.within(self)
        self.is_gene = self.sections.size > 0
        self.extent_start = track.sections.start[self.sections.first]
        self.extent_end = track.sections.end[self.sections.last]
        before, after = self.flanks(tables.scored)
        self.at_edge = ~(before & after)


class GenePairs:
    """Both tracks' genes. Columns named ``gt_*`` and ``pred_*`` are by gene, the others by pair."""

    def __init__(self, tables: Tables, truncated: str) -> None:
        skip_truncated = truncated == "skip"
        self.gt, self.pred = gt, pred = Genes(tables, tables.gt), Genes(tables, tables.pred)
        # Extents overlap only where their intervals do, so those overlaps are the candidates.
        self.pairs = pairs = Overlaps(gt, pred, tables.start)
        gt_start = gt.extent_start[pairs.gt]
        gt_end = gt.extent_end[pairs.gt]
        pred_start = pred.extent_start[pairs.pred]
        pred_end = pred.extent_end[pairs.pred]
        self.start_offset = pred_start - gt_start
        self.end_offset = pred_end - gt_end
        overlap_length = gt_end.min(pred_end) - gt_start.max(pred_start)
        overlapping = (overlap_length > 0) & gt.is_gene[pairs.gt] & pred.is_gene[pairs.pred]

        self.gt_kept = gt.is_gene > gt.at_edge if skip_truncated else gt.is_gene
        self.gt_truncated = gt.is_gene > self.gt_kept
        # A prediction that overlaps a kept gene is itself kept.
        kept = overlapping & self.gt_kept[pairs.gt]
        self.gt_overlapped = pairs.of_gt.sum(kept)
        self.pred_overlapped = pairs.of_pred.sum(kept)
        self.pred_kept = pred.is_gene
        if skip_truncated:
            may_be_truncated = pred.at_edge | (pairs.of_pred.sum(overlapping) > 0)
            self.pred_kept &= (self.pred_overlapped > 0) | ~may_be_truncated

        self.matched = greedy_match(pairs, overlap_length * kept)
        self.section_pairs = tables.overlaps.within(pairs)
        exons = gt.sections.size[pairs.gt]
        self.same_introns = (exons == pred.sections.size[pairs.pred]) & (
            tables.overlaps.shared_gaps(self.section_pairs) == exons - 1
        )

    @property
    def gt_pair(self) -> Column:
        """For each GT gene, its matched pair, or -1."""
        return self.pairs.of_gt.sum((self.pairs.table.index + 1) * self.matched) - 1
