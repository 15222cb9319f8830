"""Families as a lab would write them: in one file, with public imports only."""

from dataclasses import dataclass

from gtbench_torch import Family, GeneMatch, Hits, Ratio
from gtbench_torch.metrics import where


@dataclass(frozen=True)
class ShortExons(Family):
    name = "SHORT_EXONS"

    longest: int = 6

    def count(self, tables, counters):
        true = tables.gt.sections
        predicted = tables.pred.sections
        pairs = tables.overlaps
        counters.add("true", true.length <= self.longest)
        counters.add("predicted", predicted.length <= self.longest)
        counters.add("found", pairs.equal & (pairs.length <= self.longest))
        counters.add("lengths", true.length > 0, (where(true.length > 7, 7, true.length), 8))
        counters.add("positions", tables.length)  # by run, so masked runs must be left out
        counters.record("exons", true.length <= self.longest, start=counters.in_sequence(true.start))

    def tiers(self, counts):
        return {"short_exon": Hits.among(counts["found"], counts["predicted"], counts["true"])}

    def scalars(self, counts):
        return {**super().scalars(counts), "long_exon_rate": Ratio(counts["lengths"][..., 7], counts["positions"])}

    def results(self, scores):
        results = super().results(scores)
        if scores.details is not None:
            results[self.name]["starts"] = scores.details.lists["exons"]["start"].tolist()
        return results


@dataclass(frozen=True)
class Misplaced(Family):
    """Gives a matrix the row ``length + shift`` and a fixed column, between two counters that must stay as they are."""

    name = "MISPLACED"

    shift: int = 0
    column: int = 0

    def count(self, tables, counters):
        length = tables.gt.sections.length
        counters.add("before", length < 0)
        counters.add("matrix", length > 0, (length + self.shift, 3), (length * 0 + self.column, 2))
        counters.add("after", length < 0)

    def scalars(self, counts):
        return {"misplaced": Ratio(counts["before"] + counts["after"], counts["matrix"].sum((-1, -2)))}


class OwnGeneMatch(GeneMatch):
    """A lab's subclass of a metric. A stored pickle names it, so it must stay in this module."""
