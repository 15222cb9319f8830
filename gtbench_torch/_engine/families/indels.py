"""Inserted and deleted exonic intervals, by exon type and anchoring."""

from __future__ import annotations

from typing import Any

from ..._labels import UTR_ROLES, Role
from ..._ops.count.columns import Column, where
from ..counters import Counters
from ..family import Family, Scores
from ..ratios import Counts, Ratio
from ..tables import Tables, Track

_NEITHER, _RIGHT, _LEFT, _BOTH = range(4)
#: By the flanks that are outer.
_TYPES = {
    _LEFT: "five_prime_terminal_exon",
    _NEITHER: "internal_exon",
    _RIGHT: "three_prime_terminal_exon",
    _BOTH: "single_exon_gene",
}
#: By the sides that are anchored.
_BUCKETS = {
    "insertions": {
        _RIGHT: "5_prime_extensions",
        _LEFT: "3_prime_extensions",
        _BOTH: "joined",
        _NEITHER: "whole_insertions",
    },
    "deletions": {_RIGHT: "5_prime_deletions", _LEFT: "3_prime_deletions", _BOTH: "split", _NEITHER: "whole_deletions"},
}


def _classify_exons(tables: Tables, track: Track) -> Column:
    """Return the `_EXON_TYPE_LABELS` key of each section of `track`, from whether its gene continues on each side."""
    left, right = track.sections.flanks(tables.scored > track.has(Role.NONCODING, *UTR_ROLES))
    return ~left * _LEFT + ~right * _RIGHT


class IndelsFamily(Family):
    name = "INDEL"
    headline = ("indel_whole_insertions_rate", "indel_whole_deletions_rate")

    def count(self, tables: Tables, counters: Counters) -> None:
        gt = tables.gt.sections
        pred = tables.pred.sections
        gt_type = _classify_exons(tables, tables.gt)
        pred_type = _classify_exons(tables, tables.pred)
        counters.add("gt", gt.length > 0, (gt_type, 4))
        counters.add("pred", pred.opens)
        for kind, intervals in (("insertions", tables.insertions), ("deletions", tables.deletions)):
            left, right = intervals.flanks(tables.overlaps.flag)
            if kind == "deletions":
                exon_type = gt_type[gt.holding(intervals)]
            else:
                # The last GT section to have started is the one that an extension is anchored in.
                extended = gt_type[gt.at(intervals.runs.last + right)]
                inserted_type = pred_type[pred.holding(intervals)]
                exon_type = where(left & right, _NEITHER, where(left | right, extended, inserted_type))
            anchors = left * _LEFT + right * _RIGHT
            counters.add(kind, intervals.length > 0, (exon_type, 4), (anchors, 4))
            counters.record(kind, intervals.length > 0, exon_type=exon_type, anchors=anchors, length=intervals.length)

    def scalars(self, counts: Counts) -> dict[str, Ratio]:
        return {
            f"indel_{bucket}_rate": Ratio(counts[kind][..., anchors].sum(-1), counts["gt"].sum(-1), False)
            for kind, buckets in _BUCKETS.items()
            for anchors, bucket in buckets.items()
        }

    def results(self, scores: Scores) -> dict[str, Any]:
        counts = scores.counts
        details = scores.details
        bucket_counts: dict[str, dict[str, int]] = {name: {} for name in _TYPES.values()}
        lengths: dict[str, dict[str, list[int]]] = {name: {} for name in _TYPES.values()}
        for flanks, name in _TYPES.items():
            for kind, buckets in _BUCKETS.items():
                for anchors, bucket in buckets.items():
                    bucket_counts[name][bucket] = int(counts[kind][flanks, anchors])
                    if details is not None:
                        indels = details.lists[kind]
                        is_selected = (indels["exon_type"] == flanks) & (indels["anchors"] == anchors)
                        lengths[name][bucket] = indels["length"][is_selected].tolist()
        results = {
            "counts": bucket_counts,
            "exon_opportunities": {name: int(counts["gt"][flanks]) for flanks, name in _TYPES.items()},
            "n_gt_segments": int(counts["gt"].sum()),
            "n_pred_segments": int(counts["pred"]),
        }
        return {self.name: results if details is None else {**results, "by_boundary": lengths}}
