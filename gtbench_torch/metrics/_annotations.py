"""`evaluate` for two annotations. It works on their runs, and never base by base."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .._engine.arrays import TrackRuns
from .._engine.coordinates import Rows
from .._engine.layout import get_state_layout
from .._engine.shapes import MAX_LENGTH
from .._engine.stages import LevelCounts
from .._labels import LabelConfig
from .._limits import LIMITS
from .._matching.circular import unroll_predictions
from .._matching.compare import match_transcript_rows
from .._matching.coverage import Coverage, clip_predicted_chains, split_between_genes
from .._matching.omitted_genes import GeneSet, find_omitted_genes
from .._matching.partial_genes import EXTENSION_LENGTH, extend_partial_transcripts, shift_table
from .._matching.reference import Reference, reduce_to_labels
from .._matching.stage import AllIsoforms, get_isoform_tolerance
from .._ops.runs import make_masked_run, merge_track_runs
from .._progress import iterate_with_progress
from .._report import Report
from ..data._axis import flag_contained_rows
from ..data._chains import GenomicIntervals, IntervalArrays
from ..data._isoforms import Isoforms
from ..data._predictions import PredictedChains
from ._configure import build_pipeline

#: By scope, the labels that annotations are scored in without a ``label_config``.
CONFIGS = {
    "cds": LabelConfig(background_label=0, cds_label=1, intron_label=2, evaluation_scope="cds"),
    "transcript_exon": LabelConfig(background_label=0, exon_label=1, intron_label=2),
}


def score_annotations(
    coverage: Coverage,
    config: LabelConfig,
    as_model: bool,
    device: torch.device | str,
    zero_division: float,
    **options: Any,
) -> Report:
    """Report the levels on all isoforms of both annotations, and the families on one isoform of each gene.

    Both annotations are reduced to what the labels of `config` can represent, as the reference of `Stitched` is.

    Args:
        as_model: score each region as one sequence, whose partial genes reach its ends, as `Stitched` does. Otherwise
            each is cut into sequences midway between genes, so that statistics by sequence are by locus.
    """
    if options["backend"] == "auto":  # with so few runs it is done before a compiled one has loaded
        options["backend"] = "torch"
    pipeline = build_pipeline(config, **options)
    reference = Reference(coverage.target, config)
    stage = LevelCounts(reference.fingerprint, options["truncated"], options["terminal_tolerance"])
    layout = get_state_layout(dataclasses.replace(pipeline.settings, levels=stage))
    pipeline = dataclasses.replace(pipeline, layout=layout, reference=reference)

    # The predictions are prepared with an offset, so that a gene can extend past the start of a sequence.
    scope = config.evaluation_scope
    offset = EXTENSION_LENGTH
    regions = _shift_intervals(coverage.regions, offset)
    preds = shift_table(unroll_predictions(coverage.preds, coverage.target), offset)
    target = shift_table(reference.compared.table, offset)
    if as_model:
        preds = reduce_to_labels(
            coverage.preds.copy_with(table=extend_partial_transcripts(preds, regions)), config
        ).table

    isoforms = Isoforms(preds, config)
    is_correct, is_recalled = match_transcript_rows(
        preds, target, scope, tolerance := get_isoform_tolerance(pipeline.settings)
    )
    is_equal = match_transcript_rows(preds, target, scope, 0)[0] if tolerance else is_correct
    is_contained = flag_contained_rows(regions, preds, scope)
    track, omitted = _build_predicted_track(isoforms, is_correct * (1 + is_equal + 2 * is_contained))
    omitted = omitted._replace(offset=offset)
    is_recalled &= flag_contained_rows(regions, target, scope)
    if reference.compared is not reference.unrolled:  # it has the coding rows only, and `is_recalled` indexes all
        is_coding = reference.unrolled.table.has_sections("cds")
        is_recalled = np.isin(np.arange(len(is_coding)), np.flatnonzero(is_coding)[is_recalled])
    loci = regions if as_model else split_between_genes(regions, (preds, target), scope)
    if loci.lengths.max(initial=0) > MAX_LENGTH:
        name = loci.names[loci.lengths.argmax()]
        kind = "region" if as_model else "locus"
        raise ValueError(f"a {kind} on {name!r} spans {loci.lengths.max():,} bases, but the limit is {MAX_LENGTH:,}")
    chains = clip_predicted_chains(loci, preds, scope, _get_track_extents(isoforms))
    state = pipeline.empty_state(device)
    parts = []
    for rows, predicted in _iterate_locus_batches(chains._replace(covered=_shift_intervals(loci, -offset))):
        no_target = TrackRuns(rows.axis_start, np.ones_like(rows.row))
        labels = isoforms.extract_row_runs(track, rows._replace(start=rows.start + offset, end=rows.end + offset))
        runs = merge_track_runs(no_target, labels, make_masked_run(rows.axis_start + rows.end - rows.start))
        counts, part = pipeline.count_against_reference(state, runs, rows, AllIsoforms(predicted, is_recalled, omitted))
        pipeline.add(state, counts)
        parts += [] if part is None else [part]
    totals = state.cpu().numpy()
    if transitions := layout.counts(totals).get("STATE_TRANSITIONS"):
        # Each cut took a step in which the target stays background.
        transitions["stable"][0] += len(loci.names) - len(coverage.regions.names)
    report = Report(
        layout,
        totals,
        pipeline.join_records(parts),
        zero_division,
        unknown_length=coverage.unknown_length,
        masked_gene_count=coverage.masked_gene_count,
    )
    return report.attach_reference(reference.compared)


def _shift_intervals(intervals: GenomicIntervals, offset: int) -> GenomicIntervals:
    return intervals._replace(starts=intervals.starts + offset, ends=intervals.ends + offset)


def _get_track_extents(isoforms: Isoforms) -> IntervalArrays:
    """Return the extent of each row's labels on its sequence. It is empty for a row that the labels cannot hold."""
    starts, ends = np.zeros((2, len(isoforms.table)), dtype=np.int64)
    origins = isoforms.axis.row_origins[isoforms.rows]
    starts[isoforms.rows] = isoforms.starts - origins
    ends[isoforms.rows] = isoforms.ends - origins
    return starts, ends


def _build_predicted_track(isoforms: Isoforms, priorities: np.ndarray) -> tuple[TrackRuns, GeneSet]:
    """Return a track of each gene's isoform of highest `priorities` (on a tie the longest), and the omitted genes."""
    priorities = priorities[isoforms.rows]
    chosen = isoforms.select_by_priority(slice(0, len(isoforms.gene_offsets) - 1), priorities)
    tracked = isoforms.resolve_overlaps(chosen, priorities[chosen.isoforms])
    return isoforms.build_role_track(tracked), find_omitted_genes(isoforms, chosen.isoforms, tracked.isoforms)


def _iterate_locus_batches(predicted: PredictedChains) -> Iterator[tuple[Rows, PredictedChains]]:
    """Yield batches of the loci of `predicted`: their rows, and their predictions on an axis that starts at 0."""
    loci = predicted.covered
    edges = predicted.covered.global_starts
    batch_starts = range(0, len(edges), LIMITS.annotation_batch_locus_count)
    bounds = np.append(predicted.chains.extents[0].searchsorted(edges[batch_starts]), len(predicted.touches_boundary))
    parts = zip(
        iterate_with_progress(batch_starts, "scoring", "batches"),
        predicted.chains.split(np.diff(bounds).tolist()),
        itertools.pairwise(bounds),
        strict=True,
    )
    for batch_start, chains, (chain_start, chain_stop) in parts:
        batch_loci = loci.take(
            np.arange(batch_start, min(batch_start + LIMITS.annotation_batch_locus_count, len(edges)))
        )
        name_indices = {name: index for index, name in enumerate(dict.fromkeys(batch_loci.names))}
        row = np.array([name_indices[name] for name in batch_loci.names])
        axis_start = np.cumsum(batch_loci.lengths) - batch_loci.lengths
        rows = Rows(
            list(name_indices), row, axis_start, batch_loci.starts, batch_loci.ends, batch_loci.reverse.astype(np.int64)
        )
        yield (
            rows,
            PredictedChains(
                batch_loci,
                chains.shift_chains(np.full(chain_stop - chain_start, -edges[batch_start])),
                predicted.touches_boundary[chain_start:chain_stop],
            ),
        )
