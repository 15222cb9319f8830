"""Scalars that follow from a report's lists of genes, and not from its counters.

Each is a function of how often each listed item counts, so the bootstrap resamples it by weighting the items.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .arrays import hash_splitmix64
from .confidence_curve import ConfidenceCurve
from .families.gene_match import OUTCOMES, GenesFamily
from .levels import LEVELS, PREDICTED, TRUE
from .loci import get_locus_table_name
from .omitted_genes import select_omitted_genes
from .ratios import Ratio
from .records import CONFIDENCE, Records
from .stages import LevelCounts
from .statistics import RESAMPLES, Units, generate_unit_weights

#: The outcomes of a true gene that GENE_MATCH lists but has no counter for, by the key of their rate.
OUTCOME_BY_KEY = {
    "gene_in_fusion_rate": "fused",
    "gene_wrong_ends_rate": "wrong_ends",
    "gene_wrong_introns_rate": "wrong_introns",
}


class GeneScalars(NamedTuple):
    """Some items, and the scalars that follow from them."""

    #: Each item's sequence, and its offset from that sequence's 5′ end.
    sequence: np.ndarray
    start: np.ndarray
    #: An integer for each item, which depends on its content alone.
    signature: np.ndarray
    #: From weights ``[..., items]`` to ratios ``[...]``.
    compute_ratios: Callable[[np.ndarray], dict[str, Ratio]]

    def compute_totals(self) -> dict[str, Ratio]:
        """Return the ratios in which each item counts once."""
        return self.compute_ratios(np.ones(len(self.start), dtype=np.int64))


def build_outcome_scalars(records: Records) -> GeneScalars:
    """Return the rates of `OUTCOME_BY_KEY` among the true genes of `records`, which must have GENE_MATCH."""
    listed = records.tables[f"{GenesFamily.name}.genes"]
    omitted = select_omitted_genes(records, "gt")  # each is correct or missed
    outcomes = np.append(listed["outcome"], np.full(len(omitted["start"]), -1))
    has_outcomes = (outcomes == OUTCOMES.index(outcome) for outcome in OUTCOME_BY_KEY.values())
    flags = np.column_stack([*has_outcomes, np.ones(len(outcomes))])

    def compute_ratios(weights: np.ndarray) -> dict[str, Ratio]:
        *counts, gene_count = np.moveaxis(weights.astype(np.float64) @ flags, -1, 0)
        return {key: Ratio(count, gene_count, False) for key, count in zip(OUTCOME_BY_KEY, counts, strict=True)}

    sequence, start = (np.append(listed[name], omitted[name]) for name in ("sequence", "start"))
    return GeneScalars(sequence, start, outcomes, compute_ratios)


def locate_confidence_items(records: Records) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sequence and the start of each decoded gene of `records`, and then of each cluster of transcripts.

    The third result is each cluster's number of true loci. A gene has the location of its cluster.
    """
    clusters = records.tables[get_locus_table_name(LevelCounts.name)]
    counts = clusters["counts"].reshape(-1, len(LEVELS), 4)[:, LEVELS.index("locus")]
    sequence, start = (
        np.append(clusters[name].repeat(counts[:, PREDICTED]), clusters[name]) for name in ("sequence", "start")
    )
    return sequence, start, counts[:, TRUE]


def build_confidence_scalars(records: Records) -> GeneScalars:
    """Return the scalars over all confidence thresholds for `records`, which must have the table `CONFIDENCE`."""
    genes = records.tables[CONFIDENCE]
    curve = ConfidenceCurve(genes)
    sequence, start, true_counts = locate_confidence_items(records)

    def compute_ratios(weights: np.ndarray) -> dict[str, Ratio]:
        gene_weights, cluster_weights = np.split(weights, [len(genes["right"])], axis=-1)
        return curve.compute_ratios(cluster_weights @ true_counts, gene_weights)

    return GeneScalars(sequence, start, np.append(genes["confidence"] ^ genes["right"], true_counts), compute_ratios)


def resample_gene_scalars(
    reports: Sequence[tuple[GeneScalars, Units]], resamples: int = RESAMPLES
) -> list[dict[str, Ratio]]:
    """Return the ratios of each of `reports` in each resample. Their units are paired, and drawn together.

    The units are sorted by their content first, so the result does not depend on their order.
    """
    unit_indices = [units.locate(scalars.sequence, scalars.start) for scalars, units in reports]
    signatures = np.zeros((len(reports), len(reports[0][1].rows)), dtype=np.uint64)
    for row, indices, (scalars, _) in zip(signatures, unit_indices, reports, strict=True):
        np.add.at(row, indices, hash_splitmix64((scalars.signature + 2).astype(np.uint64)))
    ranks = np.argsort(np.lexsort(signatures))
    item_count = max(map(len, unit_indices))
    chunks = [
        [
            scalars.compute_ratios(weights[:, ranks[indices]])
            for (scalars, _), indices in zip(reports, unit_indices, strict=True)
        ]
        for weights in generate_unit_weights(len(ranks), resamples, item_count)
    ]
    return [_concatenate_ratios(report_chunks) for report_chunks in zip(*chunks, strict=True)]


def _concatenate_ratios(chunks: Sequence[dict[str, Ratio]]) -> dict[str, Ratio]:
    """Return the numerators and the denominators of all `chunks` of resamples, by key."""
    return {
        key: Ratio(
            np.concatenate([chunk[key].numerator for chunk in chunks]),
            np.concatenate([chunk[key].denominator for chunk in chunks]),
        )
        for key in chunks[0]
    }
