"""The rows of a written file, as integer columns: their types, coordinates, phases and order."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._engine.arrays import concatenate_tables, take_rows
from ..._engine.coordinates import swap_by_strand
from .._chains import Chains
from .._spliced_intervals import SplicedIntervals, split_cds_at_repeats
from .._transcripts import TranscriptTable
from .kinds import CODON

#: The types of rows. Of the rows of one transcript that follow its exons, those with equal starts are in this order.
REGION, BIOLOGICAL_REGION, GENE, MRNA, TRANSCRIPT, EXON, UTR5, START_CODON, CDS, STOP_CODON, UTR3 = range(11)
_PARENT_AND_EXON_TYPES = "region", "biological_region", "gene", "mRNA", "transcript", "exon"
GFF3_TYPES = *_PARENT_AND_EXON_TYPES, "five_prime_UTR", "start_codon", "CDS", "stop_codon", "three_prime_UTR"
GTF_TYPES = *_PARENT_AND_EXON_TYPES, "5UTR", "start_codon", "CDS", "stop_codon", "3UTR"
NO_PHASE = CODON


class Rows(NamedTuple):
    """Rows with zero-based, half-open coordinates."""

    #: An index into the table. A region or gene row belongs to the transcript that follows it.
    transcript: np.ndarray
    kind: np.ndarray
    start: np.ndarray
    end: np.ndarray
    phase: np.ndarray


def make_rows(
    transcripts: np.ndarray,
    kind: np.ndarray | int,
    starts: np.ndarray | int,
    ends: np.ndarray,
    phase: np.ndarray | int = NO_PHASE,
) -> Rows:
    """Return a row for each of `transcripts`. Scalar arguments are broadcast."""
    return Rows(*np.broadcast_arrays(transcripts, kind, starts, ends, phase))


class Genes(NamedTuple):
    """The columns of each transcript's gene."""

    #: Whether the transcript is the gene's first.
    is_first: np.ndarray
    has_row: np.ndarray
    start: np.ndarray
    end: np.ndarray
    confidence: np.ndarray


def group_by_gene(table: TranscriptTable, is_gtf: bool) -> tuple[np.ndarray, Genes]:
    """Return the indices that sort `table` by each gene's first occurrence, and the `Genes` in that order."""
    indices: dict[tuple[int, str, bool], int] = {}
    keys = zip(table["sequence"].tolist(), table["gene_id"], table.is_minus.tolist(), strict=True)
    gene_indices = np.fromiter((indices.setdefault(key, len(indices)) for key in keys), np.int64)
    order = np.argsort(gene_indices, kind="stable")
    is_first = np.diff(gene_indices[order], prepend=-1) > 0
    firsts = np.flatnonzero(is_first)

    has_row = np.ones(len(indices), dtype=bool)
    if not is_gtf:  # IDs are unique in GFF3. If a gene's ID is in use, its transcripts name it in a gene_id attribute.
        used_ids = set(table["id"])
        for index, (_, gene_id, _) in enumerate(indices):
            has_row[index] = gene_id not in used_ids
            used_ids.add(gene_id)
    starts, ends = table.get_extents()
    columns = (
        has_row,
        np.minimum.reduceat(starts[order], firsts),
        np.maximum.reduceat(ends[order], firsts),
        np.fmax.reduceat(table["confidence"][order], firsts),
    )
    return order, Genes(is_first, *(column[gene_indices[order]] for column in columns))


def build_region_rows(table: TranscriptTable, order: np.ndarray, lengths: dict[str, int]) -> Rows:
    """Return a row for each circular sequence of `table`, with an index into `order` as its transcript."""
    circular = table.take(table["on_circle"])
    max_ends = circular.compute_max_by_sequence(circular.get_extents()[1])
    sequences, first_indices = np.unique(table["sequence"][order], return_index=True)
    rows = [  # a row of the type "region" states the length
        (first, REGION if name in lengths else BIOLOGICAL_REGION, 0, lengths.get(name, max_ends[name]), NO_PHASE)
        for sequence, first in zip(sequences.tolist(), first_indices.tolist(), strict=True)
        if (name := table.sequence_names[sequence]) in max_ends
    ]
    return Rows(*np.array(rows, dtype=np.int64).reshape(-1, len(Rows._fields)).T)


def build_child_rows(table: TranscriptTable, is_gtf: bool) -> Rows:
    """Return the exon rows of all transcripts of `table`, and then all their other child rows, sorted by start."""
    exons = table.chains.take(table["exons"])
    starts, ends = exons.extents
    cds_starts, cds_ends = table.get_extents("cds")
    left_kinds, right_kinds = swap_by_strand(UTR5, UTR3, table.is_minus)
    rows = concatenate_tables(
        [
            _make_chain_rows(exons.clip_chains(starts, cds_starts), left_kinds),
            _make_chain_rows(exons.clip_chains(np.where(table.has_sections("cds"), cds_ends, ends), ends), right_kinds),
            *_build_coding_rows(table, is_gtf),
        ]
    )
    order = np.lexsort((rows.kind, rows.start))
    return concatenate_tables([_make_chain_rows(exons, np.full(len(table), EXON)), take_rows(rows, order)])


def _make_chain_rows(chains: Chains, kinds: np.ndarray) -> Rows:
    """Return a row for each interval of `chains`. Transcript i has chain i, and rows of the type `kinds[i]`."""
    transcripts = np.arange(len(kinds)).repeat(chains.sizes)
    return make_rows(transcripts, kinds[transcripts], chains.starts, chains.ends)


def _build_coding_rows(table: TranscriptTable, is_gtf: bool) -> list[Rows]:
    """Return the CDS rows of `table`, and for GTF the rows of the start and stop codons, each from 5′ to 3′."""
    cds = split_cds_at_repeats(table)
    lengths = cds.base_counts
    phases = table["phase"]
    zeros = np.zeros_like(lengths)
    ranges = {CDS: (zeros, lengths)}
    if is_gtf:
        has_start = ~table["cut_at_start"] & (phases == 0) & (lengths > CODON)
        has_stop = ~table["cut_at_end"] & ((lengths - phases) % CODON == 0) & (lengths - phases > CODON)
        cds_stops = lengths - CODON * (has_stop & ~_has_frameshift_at_last_codon(cds, table.is_minus))
        ranges = {START_CODON: (zeros, CODON * has_start), CDS: (zeros, cds_stops), STOP_CODON: (cds_stops, lengths)}
    intervals = SplicedIntervals.from_chains(cds, table.is_minus)
    rows = []
    for kind, (firsts, stops) in ranges.items():
        transcripts, _, starts, ends, offsets = intervals.clip_to_offsets(firsts, stops)
        rows.append(make_rows(transcripts, kind, starts, ends, (phases[transcripts] - offsets) % CODON))
    return rows


def _has_frameshift_at_last_codon(cds: Chains, is_minus: np.ndarray) -> np.ndarray:
    """Return whether the two 3′ intervals of each of `cds` overlap so late that CDS rows need the stop to show it."""
    has_frameshift = cds.sizes > 1
    left = (cds.first_indices + np.where(is_minus, 0, cds.sizes - 2))[has_frameshift]
    right = left + 1
    overhangs = np.where(
        is_minus[has_frameshift], cds.starts[right] - cds.starts[left], cds.ends[right] - cds.ends[left]
    )
    has_frameshift[cds.sizes > 1] = (cds.ends[left] > cds.starts[right]) & (overhangs <= CODON)
    return has_frameshift
