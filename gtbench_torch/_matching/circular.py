"""Genes across the origin of a circular sequence, as they appear between coordinate 0 and the sequence's length."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from .._engine.coordinates import swap_by_strand
from .._engine.levels import Tolerance
from ..data._annotation import Annotation
from ..data._chains import Chains
from ..data._isoforms import Isoforms
from ..data._predictions import PredictedChains
from ..data._transcripts import TranscriptTable
from .levels import match_chains
from .omitted_genes import GeneSet


def find_circular_sequences(*annotations: Annotation) -> set[str]:
    """Return the names of the sequences that any of `annotations` calls circular."""
    tables = (annotation.table for annotation in annotations)
    return {
        table.sequence_names[index] for table in tables for index in np.unique(table["sequence"][table["on_circle"]])
    }


def get_circular_lengths(annotation: Annotation) -> dict[str, int]:
    """Return the length of each sequence that `annotation` calls circular, and whose length it has."""
    return {
        name: annotation.sequence_lengths[name]
        for name in find_circular_sequences(annotation) & annotation.sequence_lengths.keys()
    }


def has_gene_across_origin(annotation: Annotation) -> bool:
    """Return whether a transcript of `annotation` crosses the origin of a circular sequence of known length."""
    return bool(_find_crossed_sequences(annotation.table, get_circular_lengths(annotation)).any())


def unroll_sequences(annotation: Annotation, lengths: Mapping[str, int]) -> Annotation:
    """Return `annotation` with two more copies of each sequence of `lengths` that has a transcript across its origin.

    The copies are shifted by minus and plus the length. So such a transcript has both parts within the sequence, and
    each competes with the same genes as in the targets of `GenomeWindows`. Without one, return `annotation` itself.
    """
    if not lengths:
        return annotation
    table = annotation.table
    row_lengths = _get_row_lengths(table, lengths)
    is_unrolled = _find_crossed_sequences(table, lengths)
    rows = is_unrolled[table["sequence"]]
    if not rows.any():
        return annotation
    circular = table.take(rows)
    shifts = row_lengths[rows]
    return annotation.copy_with(
        table=TranscriptTable.concatenate_tables([table, circular.shift_rows(-shifts), circular.shift_rows(shifts)])
    )


def unroll_predictions(preds: Annotation, target: Annotation) -> TranscriptTable:
    """Return the table of `preds` to compare with the unrolled `target`.

    A model's gene that crosses the origin in an intron is two partial transcripts, neither of which has that intron.
    Each gains a section beyond the origin, so that its track has the intron.
    """
    lengths = get_circular_lengths(preds) | get_circular_lengths(target)
    table = unroll_sequences(preds, lengths).table
    is_crossed = _find_crossed_sequences(target.table, lengths)
    crossed = {name: lengths[name] for name in np.array(target.sequence_names, dtype=object)[is_crossed]}
    if not crossed:
        return table
    (starts, ends) = table.get_extents()
    row_lengths = _get_row_lengths(table, crossed)
    is_left_cut, is_right_cut = swap_by_strand(table["cut_at_start"], table["cut_at_end"], table.is_minus)
    sections = [table.chains.take(table[column]).to_tuples() for column in ("exons", "cds")]
    for (name, is_minus), rows in table.group_by_strand(np.flatnonzero(row_lengths > 0)).items():
        length = crossed[name]
        first = rows[starts[rows].argmin()]
        last = rows[ends[rows].argmax()]
        crossing = target.table.find_overlapping("transcript_exon", name, length - 1, length + 1, is_minus)
        true_starts, true_ends = (side[crossing] for side in target.table.get_extents())
        for chains in sections:
            if is_left_cut[first] and chains[first] and 0 < starts[first] < true_ends.max(initial=0) - length:
                chains[first] = ((-2, -1), *chains[first])
            if is_right_cut[last] and chains[last] and true_starts.min(initial=length) < ends[last] < length:
                chains[last] = (*chains[last], (length + 1, length + 2))
    return table.replace_sections(*map(Chains.from_tuples, sections))


def remove_origin_fragments(
    predicted: PredictedChains, unrolled: Annotation, isoforms: Isoforms, tolerance: Tolerance
) -> PredictedChains:
    """Return `predicted` without the chains that match a part of one of the `isoforms` of `unrolled` across an origin.

    The levels do not count that isoform, so such a chain would be false wherever it overlaps another transcript.
    """
    table = unrolled.table
    (starts, ends) = table.get_extents()
    lengths = _get_row_lengths(table, get_circular_lengths(unrolled))
    is_crossing = ((starts < 0) & (ends > 0)) | ((starts < lengths) & (ends > lengths))
    indices = np.flatnonzero(is_crossing[isoforms.rows])
    true = GeneSet(isoforms, indices, indices).clip_to_regions(predicted.covered)
    is_kept = ~(
        predicted.touches_boundary
        & match_chains(predicted.chains, true.chains.select_chains(~true.is_contained), tolerance)[0]
    )
    confidence = None if predicted.confidence is None else predicted.confidence[is_kept]
    return PredictedChains(
        predicted.covered, predicted.chains.select_chains(is_kept), predicted.touches_boundary[is_kept], confidence
    )


def _get_row_lengths(table: TranscriptTable, lengths: Mapping[str, int]) -> np.ndarray:
    """Return for each row of `table` its sequence's entry of `lengths`, or 0."""
    return np.array([lengths.get(name, 0) for name in table.sequence_names], dtype=np.int64)[table["sequence"]]


def _find_crossed_sequences(table: TranscriptTable, lengths: Mapping[str, int]) -> np.ndarray:
    """Return for each sequence of `table` whether a transcript ends past its entry of `lengths`."""
    row_lengths = _get_row_lengths(table, lengths)
    is_crossing = (row_lengths > 0) & (table.get_extents()[1] > row_lengths)
    return np.bincount(table["sequence"][is_crossing], minlength=len(table.sequence_names)) > 0
