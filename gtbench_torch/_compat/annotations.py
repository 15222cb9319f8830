"""Reconstruct an annotation as release b3eaaee read it: pseudogenes with their CDS, trans-spliced transcripts joined.

The source file is read again. An annotation does not record which calls of ``filter`` and ``longest_isoforms`` it
came from, so there may be several candidates. The fingerprint in a stored state identifies the right one.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..data._annotation import Annotation
from ..data._isoforms import is_longest
from ..data._transcripts import Transcript, TranscriptTable
from .data import LEGACY_TABLES


def find_legacy_tables(annotation: Annotation) -> list[TranscriptTable]:
    """Return the candidates for the legacy table of `annotation`, the most likely first; none without its file."""
    if not (annotation.left_out["pseudogenes"] or annotation.left_out["trans_spliced"]):
        return [annotation.table]
    if annotation not in LEGACY_TABLES and (tables := _read_legacy_tables(annotation)):
        LEGACY_TABLES[annotation] = tables
    return LEGACY_TABLES.get(annotation, [])


def _read_legacy_tables(annotation: Annotation) -> list[TranscriptTable]:
    from ..data._gff.read import assemble_transcripts  # imports Arrow
    from ..data._gff.rows import read_rows

    if not (path := Path(annotation.source)).is_file():
        return []
    try:
        table, order, is_pseudogene, is_trans_spliced, _ = assemble_transcripts(read_rows(path))
    except (OSError, ValueError):
        return []
    if len(table.sequence_names) != len(annotation.sequence_names):
        return []
    table = table.take(order).rename_sequences(annotation.sequence_names)  # `renamed` keeps their order
    is_pseudogene = is_pseudogene[order]
    is_trans_spliced = is_trans_spliced[order]

    kept_keys = {_make_key(transcript) for transcript in annotation.transcripts}
    keys = [
        _make_key(transcript._replace(cds=()) if loses_cds else transcript)
        for transcript, loses_cds in zip(table.rows, is_pseudogene, strict=True)
    ]
    if not kept_keys.issubset(keys):  # the file has changed
        return []
    is_kept = np.array([key in kept_keys for key in keys], dtype=bool) & ~is_trans_spliced
    is_changed = is_pseudogene | is_trans_spliced
    if annotation.is_filtered:
        masks = list(_generate_filter_results(table, is_kept, is_changed, is_trans_spliced))
        is_longest_in_file = is_longest(table)
        # `longest_isoforms` may have been called after `filter`, or before it.
        selections = masks + [_select_longest(table, mask) for mask in masks]
        selections += [mask & is_longest_in_file for mask in masks]
    else:
        selections = [np.ones(len(table), dtype=bool)] if (is_kept | is_trans_spliced).all() else []
        if is_longest(annotation.table).all():
            selections.append(is_longest(table))
    return [table.take(selection) for selection in {mask.tobytes(): mask for mask in selections}.values()]


def _make_key(transcript: Transcript) -> tuple[object, ...]:
    return transcript.sequence, transcript.gene_id, transcript.id, transcript.strand, transcript.exons, transcript.cds


def _select_longest(table: TranscriptTable, is_selected: np.ndarray) -> np.ndarray:
    """Return a mask of the longest isoform of each gene among the rows of `table` that are selected."""
    mask = is_selected.copy()
    mask[is_selected] = is_longest(table.take(is_selected))
    return mask


def _generate_filter_results(
    table: TranscriptTable, is_kept: np.ndarray, is_changed: np.ndarray, is_trans_spliced: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield masks of the rows of `table` that a predicate may have accepted, given that it now accepts `is_kept`.

    A row that `is_changed` now lacks its CDS or is left out, so the predicate's result for it has to be inferred.
    """
    is_unchanged_kept = is_kept & ~is_changed
    # Exclude a property's value if unchanged rows have it, and none of them was kept.
    is_plausible = is_changed.copy()
    is_spliced = table.chains.sizes[table["exons"]] > 1
    for values in (table["sequence"], table.is_minus, table.is_partial, table.has_sections("cds"), is_spliced):
        is_plausible &= np.isin(values, values[is_unchanged_kept]) | ~np.isin(values, values[~is_changed])
    cds_lengths = table.chains.base_counts[table["cds"]]
    is_long_enough = cds_lengths >= min(cds_lengths[is_unchanged_kept].tolist(), default=0)

    yield is_kept | (is_plausible & is_trans_spliced)  # the predicate does not read the CDS
    yield is_unchanged_kept | is_plausible
    yield is_unchanged_kept | (is_plausible & is_long_enough)
    yield is_kept | is_trans_spliced
    yield is_kept
    yield is_unchanged_kept | is_changed
    yield is_unchanged_kept
