"""Selenocysteine rows, which Ensembl and GENCODE write instead of ``transl_except``."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from .._chains import Chain, count_chain_bases
from .._reading_frame import find_codon_indices, split_at_repeats
from .._transcripts import TranscriptTable
from .kinds import CODON
from .lines import STRANDS
from .rows import FileRows


def add_selenocysteines(table: TranscriptTable, rows: FileRows) -> TranscriptTable:
    """Return ``table`` with a translation exception in each CDS that has a selenocysteine row as an inner codon.

    Rows are matched by their coordinates, since their parent may be the transcript or its CDS.
    """
    codons_by_row: dict[int, list[Chain]] = defaultdict(list)
    for sequence, strand, start, end in set(rows.selenocysteines[["sequence", "strand", "start", "end"]].tolist()):
        for row in table.find_overlapping("cds", rows.sequences[sequence], start, end, STRANDS[strand] == "-").tolist():
            codons_by_row[row].append(((start, end),))
    exceptions = table["translation_exceptions"].copy()
    transcripts = table.take(np.array(list(codons_by_row), dtype=np.int64)).rows
    for (row, codons), transcript in zip(codons_by_row.items(), transcripts, strict=True):
        intervals = split_at_repeats(transcript.cds, table["repeated_bases"][row])
        # An isoform may use the same TGA as its stop codon.
        inner_count = (count_chain_bases(intervals) - transcript.phase) // CODON - (not transcript.cut_at_end)
        indices = find_codon_indices(intervals, transcript.strand, transcript.phase, codons)
        inner = (codon for codon, index in zip(codons, indices, strict=True) if index in range(inner_count))
        exceptions[row] = tuple(sorted({*exceptions[row], *((codon, "U") for codon in inner)}))
    return table.replace_columns(translation_exceptions=exceptions)
