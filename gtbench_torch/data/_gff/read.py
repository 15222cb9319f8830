"""Run the reader's steps, from a path to a table of transcripts in file order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._transcripts import AnnotationFile, Transcript, TranscriptTable
from .assembly import ChildFeature, assemble_group, find_repeated_bases, infer_cds_from_codons
from .bulk import assemble_plain_transcripts
from .confidences import add_file_confidences
from .feature_groups import FeatureGroups
from .keys import FeatureKeys
from .kinds import CDS, STOP
from .rows import FileRows, read_rows
from .selenocysteines import add_selenocysteines
from .transcript_metadata import (
    METADATA_ROW,
    add_transcript_metadata,
    flag_trans_spliced_keys,
    remove_cds,
    select_metadata_rows,
)

_SKIP_REASONS = {
    "no_strand": "with no strand",
    "two_strands": "on two strands",
    "no_exons": "with no exon or CDS row",
    "trans_spliced": "that are trans-spliced",
}
_WARNING_TEXTS = {
    "short_stop": "transcript(s) have a stop_codon row across an intron that no other row places, so their CDS lacks "
    "part of it",
    "no_cds": "transcript(s) have a stop_codon row, but neither CDS rows nor one start codon before it in their exon "
    "rows, so they count as non-coding",
    "no_owner": "exon, CDS, UTR or stop_codon row(s), such as a gene finder's hints, have no Parent, ID, transcript_id "
    "or gene_id, and are left out",
    "no_host": "ID(s) with no Parent seem to be pieces of transcripts, but fit no single one, so each counts as a "
    "transcript of its own",
}


def read_gff(path: Path, progress: Callable[[int, int], None]) -> AnnotationFile:
    """Read the GFF3 or GTF file at `path`, plain or gzipped. `progress` is that of `read_text_blocks`."""
    rows = read_rows(path, progress)
    if rows.is_declared_empty and not rows.sequences:
        return AnnotationFile(TranscriptTable.from_transcripts([]), {}, {}, [], is_declared_empty=True)
    table, order, is_coding_pseudogene, is_trans_spliced, causes = assemble_transcripts(rows)
    if is_coding_pseudogene.any():
        table = remove_cds(table, is_coding_pseudogene)
    if len(rows.selenocysteines):
        table = add_selenocysteines(table, rows)
    table = table.take(order[~is_trans_spliced[order]])
    skipped_counts = {cause: causes[cause] for cause in (*_SKIP_REASONS, "pseudogenes")}
    return AnnotationFile(table, rows.lengths, skipped_counts, _format_warnings(causes), is_declared_empty=False)


class AssembledTranscripts(NamedTuple):
    """Every transcript that the rows of a file form, with flags for each row of `table`."""

    table: TranscriptTable
    #: The indices that sort `table` into the file's order.
    order: np.ndarray
    #: A pseudogene that has CDS rows and is not trans-spliced.
    is_coding_pseudogene: np.ndarray
    is_trans_spliced: np.ndarray
    #: The counts of skipped and of ambiguous items, by cause.
    causes: Counter[str]


def assemble_transcripts(rows: FileRows) -> AssembledTranscripts:
    """Group `rows` into transcripts, and flag the pseudogenes and the trans-spliced ones."""
    keys = FeatureKeys(rows)
    plain = list(assemble_plain_transcripts(rows, keys))  # first, as it defers further groups

    groups = FeatureGroups(rows, keys)
    causes = Counter(no_owner=rows.unlinked_count, no_host=groups.unresolved_id_count)
    deferred = list(_assemble_deferred_transcripts(groups, flag_trans_spliced_keys(rows, keys), causes))
    row_keys = np.concatenate(
        [*(batch_keys for batch_keys, _ in plain), np.array([entry.key for entry in deferred], dtype=np.int64)]
    )
    repeated_bases = np.fromiter(
        (find_repeated_bases(entry.children, entry.transcript.cds) for entry in deferred), object
    )
    special_table = TranscriptTable.from_transcripts([entry.transcript for entry in deferred])
    tables = [*(table for _, table in plain), special_table.replace_columns(repeated_bases=repeated_bases)]
    table = TranscriptTable.concatenate_tables(tables, rows.sequences)
    table = table.replace_columns(on_circle=np.isin(table["sequence"], rows.circular_indices))
    if len(rows.child_scores) or len(rows.parent_scores):
        table = add_file_confidences(table, row_keys, rows, keys)
    order = np.lexsort((np.minimum(row_keys, keys.group_count), table["sequence"]))  # those without children come last
    loses_cds = is_trans_spliced = np.zeros(len(table), dtype=bool)
    if len(rows.metadata) > 1:
        table, is_pseudo, is_trans_spliced = add_transcript_metadata(
            table, row_keys, _select_child_metadata_rows(rows, keys, row_keys, deferred), rows, keys
        )
        loses_cds = is_pseudo & table.has_sections("cds") & ~is_trans_spliced
        causes.update(pseudogenes=int(loses_cds.sum()), trans_spliced=len(set(row_keys[is_trans_spliced].tolist())))
    return AssembledTranscripts(table, order, loses_cds, is_trans_spliced, causes)


class _DeferredTranscript(NamedTuple):
    """A transcript of the row path, with its key in `FeatureKeys` and its child features."""

    key: int
    transcript: Transcript
    children: list[ChildFeature]


def _assemble_deferred_transcripts(
    groups: FeatureGroups, is_trans_spliced: np.ndarray, causes: Counter[str]
) -> Iterator[_DeferredTranscript]:
    """Yield the transcripts of the deferred `groups`. Count the skipped and the ambiguous ones in `causes`."""
    for sequence, name, gene, children in groups.iterate_transcripts():
        strands = {child.strand for child in children} & {"+", "-"}
        kinds = {child.kind for child in children}
        key = groups.key_indices[sequence, name]
        if kinds <= {STOP}:
            causes["no_exons"] += 1
        elif len(strands) != 1:
            causes["trans_spliced" if is_trans_spliced[key] else "two_strands" if strands else "no_strand"] += 1
        else:
            (strand,) = strands
            if STOP in kinds and CDS not in kinds:
                children += infer_cds_from_codons(children, groups.start_codons.get((sequence, name), []), strand)
            for exons, cds, phase, cds_gene, has_complete_stop, subset in assemble_group(children, strand):
                yield _DeferredTranscript(
                    key, Transcript(cds_gene or gene, strand, exons, cds, name, sequence, phase), subset
                )
                causes["short_stop"] += not has_complete_stop
                causes["no_cds"] += not cds and STOP in kinds


def _select_child_metadata_rows(
    rows: FileRows, keys: FeatureKeys, row_keys: np.ndarray, deferred: list[_DeferredTranscript]
) -> np.ndarray:
    """Return the child metadata rows of the transcripts with `row_keys`, of which the `deferred` ones come last."""
    plain_count = len(row_keys) - len(deferred)
    index_of_key = np.full(len(keys.name), -1)
    index_of_key[row_keys[:plain_count]] = np.arange(plain_count)
    deferred_rows = [
        (index, child.metadata_index, child.kind, *child.span)
        for index, entry in enumerate(deferred, plain_count)
        for child in entry.children
        if child.metadata_index
    ]
    return np.concatenate(
        [select_metadata_rows(rows.children, index_of_key[keys.child_keys]), np.array(deferred_rows, METADATA_ROW)]
    )


def _format_warnings(causes: Counter[str]) -> list[str]:
    """Return the warning messages for the nonzero counts in `causes`."""
    skipped = [
        f"{causes[cause]:,} transcript(s) {description}"
        for cause, description in _SKIP_REASONS.items()
        if causes[cause]
    ]
    messages = [f"{causes[cause]:,} {description}" for cause, description in _WARNING_TEXTS.items() if causes[cause]]
    return [f"left out {', '.join(skipped)}", *messages] if skipped else messages
