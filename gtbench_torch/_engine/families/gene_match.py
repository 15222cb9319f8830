"""Gene-level matching, for any number of genes in a window."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from ..._errors import check_choice
from ..._ops.count.columns import Column, where
from ..counters import Counters
from ..family import Columns, Details, Family, Scores
from ..genes import TRUNCATED, GenePairs
from ..levels import PREDICTED_TENTHS, TRUE_TENTHS, Tolerance, validate_tolerance
from ..ratios import Counts, Hits, Ratio
from ..tables import Tables
from . import notes

#: The outcomes of a GT gene. The first that applies is used.
OUTCOMES = ("correct", "missed", "split", "fused", "wrong_ends", "wrong_introns")


@dataclasses.dataclass(frozen=True)
class GenesFamily(Family):
    name = "GENE_MATCH"
    headline = ("gene_precision", "gene_recall", "gene_f1", "gene_truncated_rate")

    terminal_tolerance: Tolerance = 0
    truncated: str = "skip"

    def __post_init__(self) -> None:
        check_choice("truncated", self.truncated, TRUNCATED)
        object.__setattr__(self, "terminal_tolerance", validate_tolerance(self.terminal_tolerance))

    def _are_ends_within_tolerance(self, genes: GenePairs) -> Column:
        """Flag the pairs in `genes`, assumed to share their introns, whose outer ends satisfy `terminal_tolerance`."""
        if self.terminal_tolerance != "any":
            return abs(genes.start_offset).max(abs(genes.end_offset)) <= self.terminal_tolerance
        # Lengths are below 2**31, so ten times one fits in a column.
        true = (genes.gt.extent_end - genes.gt.extent_start)[genes.pairs.gt]
        predicted = true + genes.end_offset - genes.start_offset
        shared = true + genes.end_offset.min(0) - genes.start_offset.max(0)
        has_min_overlap = (10 * shared >= TRUE_TENTHS * true) & (10 * shared >= PREDICTED_TENTHS * predicted)
        return (genes.gt.sections.size[genes.pairs.gt] > 1) | has_min_overlap

    def count(self, tables: Tables, counters: Counters) -> None:
        genes = GenePairs(tables, self.truncated)
        same_introns = genes.matched & genes.same_introns
        correct = same_introns & self._are_ends_within_tolerance(genes)
        missed = genes.gt_overlapped == 0
        split = genes.gt_overlapped > 1
        fusing = genes.pred_overlapped > 1
        # `OMITTED_GENE_COUNTS` relies on the order of the first six counters.
        counters.add("gt", genes.gt_kept)
        counters.add("pred", genes.pred_kept)
        counters.add("correct", correct)
        counters.add("truncated", genes.gt_truncated)
        counters.add("missed", genes.gt_kept & missed)
        counters.add("invented", genes.pred_kept & (genes.pred_overlapped == 0))
        counters.add("split", split)
        counters.add("fused", fusing)
        notes.count_gene_ends(counters, same_introns & (genes.start_offset == 0), genes.end_offset)

        pair = genes.gt_pair
        # A gene that overlaps one prediction and has no partner lost it to a neighbour.
        fused = (pair < 0) | fusing[genes.pairs.pred][pair]
        outcome = pair.table.full(len(OUTCOMES) - 1)
        for index, condition in reversed(list(enumerate((correct[pair], missed, split, fused, same_introns[pair])))):
            outcome = where(condition, index, outcome)
        counters.record(
            "genes",
            genes.gt_kept,
            start=counters.in_sequence(genes.gt.extent_start),
            end=counters.in_sequence(genes.gt.extent_end),
            exon_count=genes.gt.sections.size,
            exact_exons=tables.overlaps.within(genes.gt).sum(tables.overlaps.equal),
            outcome=outcome,
        )

    def tiers(self, counts: Counts) -> dict[str, Hits]:
        return {"gene": Hits.among(counts["correct"], counts["pred"], counts["gt"])}

    def scalars(self, counts: Counts) -> dict[str, Ratio]:
        track_by_error = {"missed": "gt", "split": "gt", "invented": "pred", "fused": "pred"}
        return {
            **super().scalars(counts),
            **{
                f"gene_{error_kind}_rate": Ratio(counts[error_kind], counts[track], False)
                for error_kind, track in track_by_error.items()
            },
            "gene_truncated_rate": Ratio(counts["truncated"], counts["truncated"] + counts["gt"], False),
        }

    def results(self, scores: Scores) -> dict[str, Any]:
        error_counts = {
            name: int(scores.counts[name]) for name in ("truncated", "missed", "invented", "split", "fused")
        }
        return {self.name: {**error_counts, **scores.tier_results(macro=False)}}

    def notes(self, counts: Counts) -> dict[str, str | None]:
        return {
            "no exons": notes.describe_missing_exons(int(counts["gt"] + counts["truncated"])),
            "fragments": notes.describe_fragmentation(
                int(counts["pred"]), int(counts["gt"] + counts["truncated"]), "genes"
            ),
            "stop codon": notes.describe_stop_codon_mismatch(counts),
            "truncation": notes.describe_truncation(int(counts["truncated"]), int(counts["gt"])),
        }

    def gene_columns(self, details: Details) -> Columns:
        genes = details.lists["genes"]
        return {
            **genes,
            "outcome": np.array(OUTCOMES, dtype=object)[genes["outcome"]],
            "correct": genes["outcome"] == OUTCOMES.index("correct"),
        }
