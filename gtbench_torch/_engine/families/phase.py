"""Reading-frame agreement between prediction and target."""

from __future__ import annotations

from typing import Any

from ..._errors import Option, make_value_error
from ..._labels import LabelConfig
from ..._ops.count.columns import where
from ..counters import Counters
from ..family import Family, Scores
from ..ratios import Counts, Ratio
from ..tables import Tables

#: Why a sequence is skipped. The first reason that holds is counted.
_SKIPPED = ("n_skipped_no_overlap", "n_skipped_short", "n_skipped_non_divisible")
_SCORED = len(_SKIPPED)


class PhaseFamily(Family):
    name = "PHASE_DRIFT"
    headline = ("phase_in_frame_rate", "phase_skipped_rate")

    @classmethod
    def applies_to(cls, config: LabelConfig) -> bool:
        return config.evaluation_scope == "cds"

    def count(self, tables: Tables, counters: Counters) -> None:
        if not self.applies_to(self.config):
            raise make_value_error(
                "PHASE_DRIFT needs {} and {evaluation_scope}, since only coding bases have a reading frame",
                Option("cds_label", wording="a cds_label", missing=True),
                evaluation_scope="cds",
            )
        sequences = tables.sequences
        pairs = tables.overlaps
        gt_bases, pred_bases = (tables.length * track.in_scope for track in (tables.gt, tables.pred))
        gt = sequences.runs.sum(gt_bases)
        pred = sequences.runs.sum(pred_bases)
        skip_reason = where(gt.min(pred) == 0, 0, where(pred < 3, 1, where(gt % 3 != 0, 2, _SCORED)))
        counters.add("fate", sequences.length > 0, (skip_reason, _SCORED + 1))

        # The drift is constant along an overlap. Modulo 3, subtracting is adding twice.
        sequence_index = sequences.holding(pairs)
        preceding_runs = sequences.runs.first[sequence_index], pairs.runs.first
        drift = (pred_bases.sum_between(*preceding_runs) + gt_bases.sum_between(*preceding_runs) * 2) % 3
        counters.add("frames", pairs.length * (skip_reason[sequence_index] == _SCORED), (drift, 3))
        for intervals in (tables.insertions, tables.deletions):
            left, right = intervals.flanks(pairs.flag)
            counters.add("boundary_indel_total", left ^ right)
            counters.add("boundary_indel_in_frame", (left ^ right) & (intervals.length % 3 == 0))

    def scalars(self, counts: Counts) -> dict[str, Ratio]:
        return {
            "phase_in_frame_rate": Ratio(counts["frames"][..., 0], counts["frames"].sum(-1)),
            "phase_skipped_rate": Ratio(counts["fate"][..., :_SCORED].sum(-1), counts["fate"].sum(-1), False),
            "boundary_indel_in_frame_rate": Ratio(counts["boundary_indel_in_frame"], counts["boundary_indel_total"]),
        }

    def results(self, scores: Scores) -> dict[str, Any]:
        counts = scores.counts
        results = {
            **dict(zip(_SKIPPED, counts["fate"].tolist(), strict=False)),
            **{name: int(counts[name]) for name in ("boundary_indel_total", "boundary_indel_in_frame")},
            "gt_frame_counts": counts["frames"].tolist(),
        }
        return {self.name: results}
