"""Look up the true genes at a genomic interval.

For this a report holds an `Annotation` with the reference transcripts that overlap the scored regions. Intervals are
compared with the transcripts' extents in the ``scope`` of the report's labels.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .._engine.records import SEQUENCES, Records
from .._engine.rows import RowId
from ..data._annotation import Annotation
from ..data._chains import Chains
from ..data._isoforms import rank_by_length
from ..data._transcripts import Transcript, TranscriptTable

_SOURCE = "the reference"
_NO_PAIRS = np.zeros((2, 0), dtype=np.int64)


def select_scored_transcripts(reference: Annotation, scope: str, records: Records) -> Annotation:
    """Return the transcripts of `reference` that overlap a sequence in `records`, which keeps a report small."""
    table = reference.table
    sequences = records.tables[SEQUENCES]
    queries = np.arange(len(sequences["start"])), sequences["start"], sequences["end"]
    sequence, rows = np.hstack([_NO_PAIRS, *_generate_overlapping_pairs(table, scope, records, *queries)])
    rows = rows[np.argsort(sequence, kind="stable")]
    first_indices = np.sort(np.unique(rows, return_index=True)[1])
    names = list(dict.fromkeys(map(str, records.get_sequence_ids())))
    return Annotation(_SOURCE, table.take(rows[first_indices]).select_sequences(names))


def _generate_overlapping_pairs(
    table: TranscriptTable, scope: str, records: Records, sequence: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield ``[2, pairs]``: the index of an interval, and a row of `table` that overlaps it, from left to right.

    Each interval is on the strand of its `sequence` of `records`, and all its pairs are in one chunk.
    """
    names, name_indices = np.unique(np.array(list(map(str, records.get_sequence_ids())), object), return_inverse=True)
    strands = (2 * name_indices + (records.tables[SEQUENCES]["reverse"] != 0))[sequence]
    order = np.argsort(strands, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(strands[order], prepend=-1)))[1:]:
        name_index, is_minus = divmod(int(strands[members[0]]), 2)
        strand_rows, index = table.get_strand_index(scope, names[name_index], bool(is_minus))
        for member_indices, row_indices in index.find_overlapping_pairs(starts[members], ends[members]):
            yield np.stack([members[member_indices], strand_rows[row_indices]])


def serialize_reference(reference: Annotation) -> dict[str, Any]:
    """Return the columns of `reference` that a saved report stores, as integer arrays and lists of strings."""
    table = reference.table
    return {
        "sequence_names": table.sequence_names,
        "chains": table.chains._asdict(),
        "is_minus": table.is_minus.astype(np.int64),
        "columns": {name: table[name] for name in ("sequence", "exons", "cds")}
        | {name: table[name].tolist() for name in ("gene_id", "id", "biotype")},
    }


def deserialize_reference(stored: Mapping[str, Any]) -> Annotation:
    """Return the reference whose columns `serialize_reference` returned as `stored`."""
    columns = stored["columns"] | {"strand": np.where(stored["is_minus"], "-", "+")}
    return Annotation(_SOURCE, TranscriptTable(stored["sequence_names"], Chains(**stored["chains"]), columns))


def find_overlapping_transcripts(
    reference: Annotation, scope: str, sequence: RowId, start: int, end: int, reverse: bool
) -> list[Transcript]:
    """Return the transcripts that overlap [`start`, `end`) on one strand of `sequence`, from left to right."""
    table = reference.table
    return table.take(table.find_overlapping(scope, str(sequence), start, end, bool(reverse))).rows


def find_overlapping_gene_ids(
    reference: Annotation, scope: str, sequence: RowId, start: int, end: int, reverse: bool
) -> list[str]:
    """Return the ids of the genes that overlap [`start`, `end`) on one strand of `sequence`, from left to right."""
    transcripts = find_overlapping_transcripts(reference, scope, sequence, start, end, reverse)
    return list(dict.fromkeys(transcript.gene_id for transcript in transcripts))


def get_gene_ids(reference: Annotation, rows: np.ndarray) -> list[str | None]:
    """Return the gene id of each of `rows` of `reference`, and None for the row -1."""
    return np.append(reference.table["gene_id"], np.array([None]))[rows].tolist()


def find_nearest_rows(
    reference: Annotation, scope: str, records: Records, sequence: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """Return for each interval the row of `reference` whose extent has the highest Jaccard index with it, or -1.

    Extents are clipped to the scored sequence. A tie goes to the isoform that a label track would hold.

    Args:
        sequence: the index of each interval's sequence in `records`.
        starts, ends: the intervals' genome coordinates.
    """
    table = reference.table
    sequences = records.tables[SEQUENCES]
    extent_starts, extent_ends = table.get_extents(scope)
    max_jaccard = np.full(len(sequence), -np.inf)
    best_pairs = [_NO_PAIRS]
    for pairs in _generate_overlapping_pairs(table, scope, records, sequence, starts, ends):
        queries, rows = pairs
        lows = np.maximum(extent_starts[rows], sequences["start"][sequence[queries]]), starts[queries]
        highs = np.minimum(extent_ends[rows], sequences["end"][sequence[queries]]), ends[queries]
        jaccard = (np.minimum(*highs) - np.maximum(*lows)) / (np.maximum(*highs) - np.minimum(*lows))
        np.maximum.at(max_jaccard, queries, jaccard)
        best_pairs.append(pairs[:, jaccard == max_jaccard[queries]])
    queries, rows = np.hstack(best_pairs)
    distinct_rows, inverse = np.unique(rows, return_inverse=True)
    by_gene_id = np.argsort(table["gene_id"][distinct_rows], kind="stable")  # which decides between equal isoforms
    ranks = rank_by_length(table.take(distinct_rows), by_gene_id)[np.argsort(by_gene_id)]
    order = np.lexsort((ranks[inverse], queries))
    firsts = order[np.diff(queries[order], prepend=-1) > 0]
    nearest_rows = np.full(len(sequence), -1)
    nearest_rows[queries[firsts]] = rows[firsts]
    return nearest_rows
