"""Format transcripts as GFF3 or GTF, a chunk at a time: join the columns of `written_rows` and their attributes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa

from ..._engine.arrays import concatenate_tables, lay_out_groups, take_rows
from ..._files import NO_TRANSCRIPTS
from .._transcripts import TranscriptTable
from .._unique_ids import assign_unique_ids
from . import arrow
from .escapes import check_gtf_ids, escape_sequence_name
from .written_attributes import AttributeFormatter, terminate_attributes
from .written_rows import (
    GENE,
    GFF3_TYPES,
    GTF_TYPES,
    MRNA,
    TRANSCRIPT,
    Genes,
    Rows,
    build_child_rows,
    build_region_rows,
    group_by_gene,
    make_rows,
)

#: The second column of each written row.
SOURCE = "gtbench_torch"
_STRANDS = arrow.from_strings("+-")
#: Indexed by the phase, or by `NO_PHASE`.
_PHASES = arrow.from_strings("012.")


def format_blocks(
    table: TranscriptTable, lengths: dict[str, int], progress: Callable[[int, int], None], *, is_gtf: bool
) -> Iterator[bytes]:
    """Yield the file for `table` in blocks: GTF 2.2 with the stop codon in separate rows, or GFF3 with it in the CDS.

    `lengths` gives the extent of circular sequences. `progress` gets the number of finished transcripts and the total.
    """
    table = assign_unique_ids(table)
    order, genes = group_by_gene(table, is_gtf)
    if is_gtf:
        check_gtf_ids(np.column_stack([table["gene_id"], table["id"]])[order].flat)
    else:
        yield b"##gff-version 3\n"
    if not len(table):
        yield NO_TRANSCRIPTS.encode()
    regions = build_region_rows(table, order, lengths)
    prefixes = arrow.from_strings(f"{escape_sequence_name(name, is_gtf)}\t{SOURCE}" for name in table.sequence_names)
    for span, chunk in table.iterate_chunks(order):
        chunk_regions = take_rows(regions, (span.start <= regions.transcript) & (regions.transcript < span.stop))
        chunk_regions = chunk_regions._replace(transcript=chunk_regions.transcript - span.start)
        yield _format_chunk(chunk, take_rows(genes, span), chunk_regions, prefixes, is_gtf)
        progress(span.stop, len(table))


def _format_chunk(table: TranscriptTable, genes: Genes, regions: Rows, prefixes: pa.Array, is_gtf: bool) -> bytes:
    """Return the lines for `table`. `prefixes` has the first two columns for each sequence."""
    firsts = np.flatnonzero(genes.is_first & genes.has_row)
    gene_rows = make_rows(firsts, GENE, genes.start[firsts], genes.end[firsts])
    kinds = np.where(table.has_sections("cds") & (not is_gtf), MRNA, TRANSCRIPT)
    transcripts = make_rows(np.arange(len(table)), kinds, *table.get_extents())
    children = build_child_rows(table, is_gtf)

    # Each row above the children has its own score and attributes. The children share theirs, by index.
    parents = concatenate_tables([regions, gene_rows, transcripts])
    formatter = AttributeFormatter(table, genes, is_gtf)
    child_attributes, attribute_indices = formatter.format_children(children)
    attributes = terminate_attributes(
        itertools.chain(
            formatter.format_regions(regions),
            formatter.format_genes(gene_rows),
            formatter.format_transcripts(transcripts),
            child_attributes,
        )
    )
    confidences = np.concatenate([np.full(len(regions.kind), np.nan), genes.confidence[firsts], table["confidence"]])
    child_scores, score_indices = _format_child_scores(table, children)
    scores = pa.concat_arrays([_format_parent_scores(confidences), child_scores])

    rows = concatenate_tables([parents, children])
    order = np.argsort(rows.transcript, kind="stable")
    rows = take_rows(rows, order)
    parent_indices = np.arange(len(parents.kind))
    attribute_indices, score_indices = (
        np.append(parent_indices, len(parent_indices) + indices)[order]
        for indices in (attribute_indices, score_indices)
    )
    return arrow.join_columns(
        [
            arrow.take_items(prefixes, table["sequence"][rows.transcript]),
            arrow.take_items(arrow.from_strings(GTF_TYPES if is_gtf else GFF3_TYPES), rows.kind),
            arrow.format_integers(rows.start + 1),
            arrow.format_integers(rows.end),
            arrow.take_items(scores, score_indices),
            arrow.take_items(_STRANDS, table.is_minus.astype(np.int8)[rows.transcript]),
            arrow.take_items(_PHASES, rows.phase),
            arrow.take_items(arrow.from_strings(attributes), attribute_indices),
        ],
        "\t",
    )


def _format_parent_scores(confidences: np.ndarray) -> pa.Array:
    """Return the sixth column for each of `confidences`. NaN stands for no score."""
    has_score = ~np.isnan(confidences)
    return arrow.take_items(_format_scores(confidences[has_score].tolist()), np.cumsum(has_score) * has_score)


def _format_child_scores(table: TranscriptTable, rows: Rows) -> tuple[pa.Array, np.ndarray]:
    """Return the exons' score texts, and an index into them for the exon in which each of the child `rows` starts."""
    has_scores = table["exon_confidences"].astype(bool)
    exons = table.chains.take(table["exons"][has_scores])
    transcripts = np.flatnonzero(has_scores).repeat(exons.sizes)
    offsets = lay_out_groups(transcripts, exons.starts, exons.ends, len(table))
    indices = (exons.starts + offsets[transcripts]).searchsorted(rows.start + offsets[rows.transcript], side="right")
    texts = _format_scores(itertools.chain.from_iterable(table["exon_confidences"]))
    return texts, indices * has_scores[rows.transcript]


def _format_scores(scores: Iterable[float]) -> pa.Array:
    """Return the text for no score, followed by that of each of `scores`."""
    return arrow.from_strings([".", *(f"{score:.6g}" for score in scores)])
