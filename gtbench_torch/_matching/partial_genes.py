"""Extend partial predicted transcripts to the boundary of the scored region, as the labels that they came from were.

A transcript ends with an exon. So an annotation omits the intron by which a gene leaves its region, and a gene of which
the region holds only a UTR appears non-coding. Both are restored by an exon that lies outside the region.
"""

from __future__ import annotations

import numpy as np

from .._engine.coordinates import swap_by_strand
from ..data._chains import Chains, GenomicIntervals, merge_into_chain
from ..data._transcripts import TranscriptTable
from .coverage import find_outermost_rows

#: The distance of the added exon's outer end from the region: its one base, and the two bases of a splice site.
EXTENSION_LENGTH = 3


def shift_table(table: TranscriptTable, offset: int) -> TranscriptTable:
    """Return `table` with `offset` added to every coordinate."""
    return table.replace_columns(Chains(table.chains.sizes, table.chains.starts + offset, table.chains.ends + offset))


def extend_partial_transcripts(table: TranscriptTable, regions: GenomicIntervals) -> TranscriptTable:
    """Return `table` with the outermost transcripts of `regions` continued past each boundary at which they are cut.

    No region may start before `EXTENSION_LENGTH`.
    """
    outermost = find_outermost_rows(regions, table)
    is_cut = np.array(swap_by_strand(table["cut_at_start"], table["cut_at_end"], table.is_minus))
    distances = np.full(is_cut.shape, np.inf)
    for side, ((rows, indices), ends) in enumerate(zip(outermost, table.get_extents(), strict=True)):
        distances[side, rows] = np.abs(ends[rows] - (regions.starts, regions.ends)[side][indices])
    # `is_cut` describes the CDS. A transcript that is partial without either is cut in a UTR: the nearer of two.
    utr_distances = np.where(np.array(table.get_extents()) != np.array(table.get_extents("cds")), distances, np.inf)
    is_cut_in_utr = table.is_partial & np.isfinite(utr_distances) & (utr_distances <= utr_distances[::-1])
    is_extended = np.where(is_cut.any(0), is_cut & np.isfinite(distances), is_cut_in_utr)

    rows = np.flatnonzero(is_extended.any(0))
    chains = []
    for row, transcript in zip(rows.tolist(), table.take(rows).rows, strict=True):
        exons = list(transcript.exons)
        cds = list(transcript.cds)
        for side in np.flatnonzero(is_extended[:, row]).tolist():
            distance = int(distances[side, row])
            gap = distance + EXTENSION_LENGTH - 1 if distance else 0
            start = transcript.exons[-1][1] + gap if side else transcript.exons[0][0] - gap - 1
            exons.append((start, start + 1))
            # One coding base is enough to make the exons of a non-coding transcript a UTR.
            if is_cut[side, row] and (transcript.cds or not cds):
                cds.append((start, start + 1))
        chains += [merge_into_chain(exons), merge_into_chain(cds)]
    columns = {name: table[name].copy() for name in ("exons", "cds")}
    for offset, column in enumerate(columns.values()):
        column[rows] = len(table.chains.sizes) + 2 * np.arange(len(rows)) + offset
    return table.replace_columns(Chains.concatenate_chains([table.chains, Chains.from_tuples(chains)]), **columns)
