"""Boundary errors of matched exons."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..counters import FRACTION_BITS, ONE, Counters, compute_fixed_point_ratio
from ..family import Family, Scores
from ..ratios import Counts, Distribution, Ratio
from ..tables import Tables

#: The largest absolute offset in the matrices, in bases.
_MAX_OFFSET = 10
_TOLERANCES = (2, _MAX_OFFSET)
_PER_SEQUENCE = ("first_sec_correct_3_prime_boundary", "last_sec_correct_5_prime_boundary")


class BoundariesFamily(Family):
    name = "BOUNDARY_EXACTNESS"
    headline = ("boundary_iou_mean", "boundary_recall_within_2bp")

    def count(self, tables: Tables, counters: Counters) -> None:
        pairs = tables.overlaps
        matched = tables.matched
        gt = tables.gt.sections
        pred = tables.pred.sections
        offsets = pairs.start_offset, pairs.end_offset
        start_error, end_error = map(abs, offsets)
        union = pairs.length + start_error + end_error
        iou = compute_fixed_point_ratio(pairs.length, union)
        counters.add("gt", gt.opens)
        counters.add_distribution("iou", matched, iou >> FRACTION_BITS, iou & ONE - 1)
        counters.record("pairs", matched, overlap=pairs.length, union=union)
        bias = ((offset.max(-_MAX_OFFSET).min(_MAX_OFFSET) + _MAX_OFFSET, 2 * _MAX_OFFSET + 1) for offset in offsets)
        counters.add("bias", matched, *bias, coarse=True)
        # The bias matrix clips offsets to `_MAX_OFFSET`; this one has an extra cell for larger errors.
        errors = ((error.min(_MAX_OFFSET + 1), _MAX_OFFSET + 2) for error in (start_error, end_error))
        counters.add("errors", matched, *errors, coarse=True)
        counters.add("wrong_ends", matched, ((start_error > 0) + (end_error > 0), 3))
        for bases in _TOLERANCES:
            counters.add(f"within_{bases}bp", matched & (start_error.max(end_error) <= bases))

        gt_range = gt.within(tables.sequences)
        terminal_flags = pred.closes[gt.runs.stop[gt_range.first]], pred.opens[gt.runs.first[gt_range.last]]
        for name, flag in zip(_PER_SEQUENCE, terminal_flags, strict=True):
            counters.add(name, flag & (gt_range.size > 0))

    def scalars(self, counts: Counts) -> dict[str, Ratio]:
        wrong_ends = counts["wrong_ends"]
        return {
            "boundary_iou_mean": Distribution(counts, "iou").mean(higher_is_better=True),
            **{f"boundary_recall_within_{n}bp": Ratio(counts[f"within_{n}bp"], counts["gt"]) for n in _TOLERANCES},
            "boundary_one_sided_fraction": Ratio(wrong_ends[..., 1], wrong_ends[..., 1:].sum(-1), None),
        }

    def results(self, scores: Scores) -> dict[str, Any]:
        counts = scores.counts
        results: dict[str, Any] = {}
        ious: np.ndarray | None = None
        if scores.details is not None:
            pairs = scores.details.lists["pairs"]
            ious = pairs["overlap"] / pairs["union"]
            results["iou_scores"] = ious.tolist()
            results |= {name: scores.details.per_sequence[name].tolist() for name in _PER_SEQUENCE}
        results["iou_stats"] = Distribution(counts, "iou").summary(scores.zero_division, ious)
        within = counts["errors"][:-1, :-1].cumsum(0).cumsum(1)
        total = int(counts["wrong_ends"].sum())
        results["fuzzy_metrics"] = {
            "max_range": _MAX_OFFSET,
            "bias_matrix": counts["bias"].tolist(),
            "reliability_matrix": [[scores.value(Ratio(cell, counts["gt"])) for cell in row] for row in within],
            "sidedness": {
                "total": total,
                **dict(zip(("exact", "one_sided", "two_sided"), counts["wrong_ends"].tolist(), strict=True)),
                "one_sided_fraction": scores.value(self.scalars(counts)["boundary_one_sided_fraction"]),
                "clipped_from_bias_matrix": total - int(within[-1, -1]),
            },
        }
        return {self.name: results}
