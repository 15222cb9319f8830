"""Exact matching of start, end, donor and acceptor sites."""

from __future__ import annotations

from typing import Any

from ..counters import Counters
from ..family import Family, Scores
from ..ratios import Counts, Hits
from ..tables import SITES, Tables


class SitesFamily(Family):
    name = "SITES"
    headline = tuple(f"{site}_site_f1" for site in SITES)

    def count(self, tables: Tables, counters: Counters) -> None:
        for site in SITES:
            true = tables.gt.site(site)
            predicted = tables.pred.site(site)
            counters.add(f"{site}.gt", true)
            counters.add(f"{site}.pred", predicted)
            counters.add(f"{site}.both", true & predicted)

    def tiers(self, counts: Counts) -> dict[str, Hits]:
        return {f"{site}_site": Hits.among(*(counts[f"{site}.{n}"] for n in ("both", "pred", "gt"))) for site in SITES}

    def results(self, scores: Scores) -> dict[str, Any]:
        tiers = scores.tier_results(macro=False)
        return {self.name: {site: tiers[f"{site}_site"] for site in SITES}}
