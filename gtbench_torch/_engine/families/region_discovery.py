"""Exon matching at four levels of strictness."""

from __future__ import annotations

from typing import Any

from ..counters import Counters
from ..family import Family, Scores
from ..ratios import Counts, Hits
from ..tables import Tables
from . import notes

TIERS = ("neighborhood_hit", "internal_hit", "full_coverage_hit", "perfect_boundary_hit")


class RegionsFamily(Family):
    name = "REGION_DISCOVERY"
    headline = (
        "neighborhood_hit_f1",
        "perfect_boundary_hit_precision",
        "perfect_boundary_hit_recall",
        "perfect_boundary_hit_f1",
    )

    def count(self, tables: Tables, counters: Counters) -> None:
        pairs = tables.overlaps
        matched = tables.matched
        counters.add("gt", tables.gt.sections.opens)
        counters.add("pred", tables.pred.sections.opens)
        counters.add("neighborhood_hit", matched)
        counters.add("internal_hit", matched & (pairs.start_offset >= 0) & (pairs.end_offset <= 0))
        counters.add("full_coverage_hit", matched & (pairs.start_offset <= 0) & (pairs.end_offset >= 0))
        counters.add("perfect_boundary_hit", pairs.equal)

    def tiers(self, counts: Counts) -> dict[str, Hits]:
        return {tier: Hits.among(counts[tier], counts["pred"], counts["gt"]) for tier in TIERS}

    def results(self, scores: Scores) -> dict[str, Any]:
        return {self.name: scores.tier_results(macro=True)}

    def notes(self, counts: Counts) -> dict[str, str | None]:
        return {
            "no exons": notes.describe_missing_exons(int(counts["gt"])),
            "fragments": notes.describe_fragmentation(int(counts["pred"]), int(counts["gt"]), "exons"),
        }
