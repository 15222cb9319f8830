"""The stage that compares complete sequences with a reference: it builds their true track, and counts the levels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._engine.coordinates import Rows, split_runs_by_sequence
from .._engine.family import Columns
from .._engine.layout import StateLayout
from .._engine.levels import Tolerance
from .._engine.loci import get_locus_table_name
from .._engine.records import SEQUENCES, Records
from .._engine.settings import Settings
from .._engine.tables import STOP_CODON, StopCodon, relabel_predicted_runs
from ..data._chains import Chains
from ..data._predictions import PredictedChains, PredictedGenes
from ..decode._pieces import DecodedSequence
from .circular import remove_origin_fragments
from .omitted_gene_counts import count_omitted_genes
from .omitted_genes import GeneSet
from .reference import Reference

#: By a covered region's sequence name, whether it is on the minus strand, and its start.
DecodedRegions = dict[tuple[str, bool, int], DecodedSequence]


class AllIsoforms(NamedTuple):
    """All isoforms of a predicted annotation, whose runs hold only one isoform at each position."""

    predicted: PredictedChains
    #: Whether each row of the reference matches a predicted isoform.
    is_matched: np.ndarray
    #: The predicted genes that the runs omit.
    omitted: GeneSet


class HostInputs(NamedTuple):
    """What is counted on the host, outside the program: the chains for the levels, and each track's omitted genes."""

    predicted: PredictedChains
    omitted_true: GeneSet
    omitted_predicted: GeneSet | None


def replace_true_track(
    settings: Settings, reference: Reference, runs: np.ndarray, rows: Rows, isoforms: AllIsoforms | None = None
) -> tuple[np.ndarray, PredictedGenes, HostInputs]:
    """Replace the target of `runs` by the isoforms of `reference` that are nearest to the prediction.

    Returns:
        The new runs, the predicted genes, and the input of `add_host_counts`.
    """
    genes = extract_predicted_genes(settings, runs, rows)
    is_matched = None if isoforms is None else isoforms.is_matched
    runs, omitted = reference.replace_targets(runs, rows, genes, get_isoform_tolerance(settings), is_matched)
    if settings.stop_codon == "exact":
        predicted = genes.get_sections() if isoforms is None else isoforms.predicted
    else:
        predicted = extract_predicted_genes(
            settings, runs, rows, "either"
        ).get_sections()  # their ends are the target's now
        if isoforms is not None:
            predicted = _shift_isoform_ends(isoforms.predicted, genes.get_sections().chains, predicted.chains)
    return runs, genes, HostInputs(predicted, omitted, None if isoforms is None else isoforms.omitted)


def get_decoded_sequences(genes: PredictedGenes, decoded: DecodedRegions) -> list[DecodedSequence | None]:
    """Return the entry of `decoded`, or None, for each region that `genes` cover."""
    names, reverse, starts, _ = genes.covered
    return [decoded.get(key) for key in zip(names, reverse.tolist(), starts.tolist(), strict=True)]


def get_isoform_tolerance(settings: Settings) -> Tolerance:
    """Return the terminal tolerance within which an isoform matches, widened for ``stop_codon="either"``."""
    assert settings.levels is not None
    tolerance = settings.levels.terminal_tolerance
    return max(tolerance, STOP_CODON) if settings.stop_codon == "either" and tolerance != "any" else tolerance


def _shift_isoform_ends(isoforms: PredictedChains, before: Chains, after: Chains) -> PredictedChains:
    """Shift each outer end of `isoforms` by a stop codon if that end moved so between `before` and `after`."""
    sizes, *sides = isoforms.chains
    for side, outer in enumerate((isoforms.chains.first_indices, np.cumsum(sizes) - 1)):
        old = before.extents[side]
        new = after.extents[side]
        ends = sides[side].copy()
        moved_ends = np.setdiff1d(old, new)
        for step in (STOP_CODON, -STOP_CODON):
            ends[outer] += step * np.isin(sides[side][outer], moved_ends[np.isin(moved_ends + step, new)])
        sides[side] = ends
    is_nonempty = sides[0] < sides[1]  # an isoform's last exon may be no longer than the codon
    starts, ends = (
        np.where(is_nonempty, shifted, original) for shifted, original in zip(sides, isoforms.chains[1:], strict=True)
    )
    return isoforms._replace(chains=Chains(sizes, starts, ends))


def add_host_counts(
    layout: StateLayout,
    reference: Reference,
    inputs: HostInputs,
    counts: Tensor,
    details: Records | None,
    continued_count: int = 0,
) -> Columns | None:
    """Write the level counts of `inputs` to `counts` and any `details`, and add the genes that the tracks omit.

    The first `continued_count` regions continue a sequence that has been counted already.

    Returns:
        The table `CONFIDENCE`, if the predicted genes have confidences.
    """
    stage = layout.settings.levels
    assert stage is not None
    predicted = inputs.predicted
    if reference.unrolled is not reference.annotation:
        predicted = remove_origin_fragments(predicted, reference.unrolled, reference.isoforms, stage.terminal_tolerance)
    levels = reference.count(predicted, stage)
    count_omitted_genes(layout, inputs.predicted, inputs.omitted_true, inputs.omitted_predicted, counts, details)
    unnamed = [
        index >= continued_count and name not in reference.names for index, name in enumerate(predicted.covered.names)
    ]
    by_sequence = np.column_stack([levels.reshape(len(levels), -1), unnamed])
    layout.totals[stage.name].select_slots(counts).copy_(torch.from_numpy(by_sequence.sum(0)))
    if details is not None:
        layout.per_sequence[stage.name].select_slots(details.tables[SEQUENCES]["counts"])[:] = by_sequence
        details.tables[get_locus_table_name(stage.name)] = reference.count_by_locus(predicted, stage)
    return None if predicted.confidence is None else reference.count_by_confidence(predicted, stage)


def extract_predicted_genes(
    settings: Settings, runs: np.ndarray, rows: Rows, stop_codon: StopCodon = "exact"
) -> PredictedGenes:
    """Return the predicted genes in `runs`, with introns and stop codons as the families count them."""
    counted = relabel_predicted_runs(runs, settings.config, settings.infer_introns, stop_codon)
    return PredictedGenes(split_runs_by_sequence(counted, rows), settings.config)
