"""Add the genes that the true or the predicted track omits to the counters and the records of GENE_MATCH."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from .._engine.coordinates import to_offset_intervals
from .._engine.families.gene_match import GenesFamily
from .._engine.layout import StateLayout
from .._engine.omitted_genes import OMITTED_GENE_COUNTS, OMITTED_GENES
from .._engine.records import SEQUENCES, Records
from ..data._chains import Chains
from ..data._predictions import PredictedChains
from .omitted_genes import GeneComparator, GeneSet


def count_omitted_genes(
    layout: StateLayout,
    predicted: PredictedChains,
    omitted_true: GeneSet,
    omitted_predicted: GeneSet | None,
    counts: Tensor,
    details: Records | None,
) -> None:
    """Add the omitted genes in the regions that `predicted` covers to `counts` and to any `details`."""
    settings = layout.settings
    covered = predicted.covered
    family = next((family for family in layout.families if isinstance(family, GenesFamily)), None)
    options = family or settings.levels  # `Report.errors` lists genes without the family too
    assert options is not None
    comparator = GeneComparator(
        covered, options.terminal_tolerance, settings.stop_codon == "either", options.truncated == "skip"
    )
    outcomes = []
    omitted_chains = Chains.from_tuples([])
    if omitted_predicted is not None and len((clipped := omitted_predicted.clip_to_regions(covered)).gene):
        outcomes.append(comparator.find_invented_genes(clipped, omitted_true.source))
        omitted_chains = clipped.chains
    outcomes.append(comparator.classify_true_genes(omitted_true, predicted.chains, omitted_chains))
    chains = Chains.concatenate_chains([part.chains for part in outcomes])
    region, outcome, exact_exons = map(np.concatenate, zip(*(part[1:] for part in outcomes), strict=True))
    gene_counts = np.column_stack([np.isin(outcome, names) for names in OMITTED_GENE_COUNTS.values()]).astype(np.int64)

    counter_count = len(OMITTED_GENE_COUNTS)
    if family is not None:
        totals = layout.totals[family.name].select_slots(counts)[:counter_count]
        totals.add_(torch.from_numpy(gene_counts.sum(0)).to(counts.device))
    if details is None:
        return
    if family is not None:
        by_sequence = layout.per_sequence[family.name].select_slots(details.tables[SEQUENCES]["counts"])
        np.add.at(by_sequence[:, :counter_count], region, gene_counts)
    region_starts = covered.global_starts[region]
    region_ends = region_starts + covered.lengths[region]
    starts, ends = to_offset_intervals(*chains.extents, region_starts, region_ends, covered.reverse[region])
    details.tables[OMITTED_GENES] = {
        "sequence": region,
        "start": starts,
        "end": ends,
        "counts": gene_counts,
        "exon_count": chains.sizes,
        "exact_exons": exact_exons,
    }
