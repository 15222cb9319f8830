"""Find the genes that are correct in only one of two reports."""

from __future__ import annotations

from collections import Counter, defaultdict

import numpy as np

from .._engine.families.gene_match import GenesFamily
from .._engine.omitted_genes import add_omitted_genes
from ..data._annotation import Annotation
from ..data._transcripts import TranscriptTable, group_isoforms_by_gene
from .gene_names import find_nearest_rows, get_gene_ids
from .pairing import cache_by_pair
from .report import Report

#: A gene's sequence, start and end, and whether it is on the minus strand.
_GeneLocation = tuple[str, int, int, bool]


@cache_by_pair
def find_changed_genes(a: Report, b: Report) -> tuple[tuple[str, ...] | None, tuple[str, ...] | None]:
    """Return the names of the genes that are correct only in `a`, and of those only in `b`, in genome order.

    The reports must be on the same data. Both results are None unless both reports have GENE_MATCH.
    """
    if any(GenesFamily.name not in report.family_scores for report in (a, b)):
        return None, None
    locations_a, sequences_a = _locate_correct_genes(a)
    locations_b, sequences_b = _locate_correct_genes(b)
    sequence_order = {
        name: index for index, name in enumerate(dict.fromkeys(map(str, [*a.sequence_ids, *b.sequence_ids])))
    }
    # Most genes have the same location in both reports, and need no name.
    sides = [
        sorted(difference.elements(), key=lambda location: (sequence_order[location[0]], location))
        for difference in (locations_a - locations_b, locations_b - locations_a)
    ]

    # One reference names the genes of both reports, because two references may use different ids.
    naming_report = b if a.reference is None else a
    if (reference := naming_report.reference) is None:
        return tuple(map(_format_location, sides[0])), tuple(map(_format_location, sides[1]))
    rows_by_side = [
        _find_reference_rows(reference, naming_report.label_config.evaluation_scope, report, side, sequences)
        for report, side, sequences in zip((a, b), sides, (sequences_a, sequences_b), strict=True)
    ]
    # Each report selects its nearest isoforms, so one gene may be correct in both with different extents.
    shared_rows = _find_shared_gene_rows(reference.table, *(rows[rows >= 0] for rows in rows_by_side))
    only_in_a, only_in_b = (
        tuple(
            gene_id or _format_location(location)
            for location, row, gene_id in zip(side, rows.tolist(), get_gene_ids(reference, rows), strict=True)
            if row not in shared_rows
        )
        for side, rows in zip(sides, rows_by_side, strict=True)
    )
    return only_in_a, only_in_b


def _locate_correct_genes(report: Report) -> tuple[Counter[_GeneLocation], dict[_GeneLocation, int]]:
    """Return the locations of the correct genes of `report`, and the index of the sequence of each."""
    columns = report.require_family_scores(GenesFamily.name).family.gene_columns(
        report.require_details("compare")[GenesFamily.name]
    )
    columns = add_omitted_genes(columns, report.require_records("compare"))
    sequence, start, end = (columns[key][columns["correct"]] for key in ("sequence", "start", "end"))
    coordinates = report.locate_genes(sequence, start, end)
    locations = list(
        zip(map(str, coordinates["id"]), coordinates["start"], coordinates["end"], coordinates["reverse"], strict=True)
    )
    return Counter(locations), dict(zip(locations, sequence.tolist(), strict=True))


def _find_reference_rows(
    reference: Annotation,
    scope: str,
    report: Report,
    locations: list[_GeneLocation],
    sequences: dict[_GeneLocation, int],
) -> np.ndarray:
    """Return the nearest row of `reference` for each of `locations`, which lie on the `sequences` of `report`."""
    columns = np.array([(sequences[location], *location[1:3]) for location in locations], dtype=np.int64)
    return find_nearest_rows(reference, scope, report.require_records("compare"), *columns.reshape(-1, 3).T)


def _find_shared_gene_rows(table: TranscriptTable, rows_a: np.ndarray, rows_b: np.ndarray) -> set[int]:
    """Return the rows of `table` of the genes that have an isoform among both `rows_a` and `rows_b`.

    One ``gene_id`` at two loci counts as two genes.
    """
    gene_ids = table["gene_id"]
    if not (shared_gene_ids := set(gene_ids[rows_a]) & set(gene_ids[rows_b])):
        return set()
    rows = np.flatnonzero([gene_id in shared_gene_ids for gene_id in gene_ids.tolist()])
    transcripts = table.take(rows).rows
    row_by_identity = dict(zip(map(id, transcripts), rows.tolist(), strict=True))
    by_sequence = defaultdict(list)
    for transcript in transcripts:
        by_sequence[transcript.sequence].append(transcript)
    genes = (
        {row_by_identity[id(isoform)] for isoform in isoforms}
        for sequence_transcripts in by_sequence.values()
        for isoforms in group_isoforms_by_gene(sequence_transcripts)
    )
    sides = set(rows_a.tolist()), set(rows_b.tolist())
    return set().union(*(gene for gene in genes if all(gene & side for side in sides)))


def _format_location(location: _GeneLocation) -> str:
    """Format `location` for a genome browser: 1-based, with an inclusive end."""
    sequence, start, end, reverse = location
    return f"{sequence}:{start + 1}-{end}({'-' if reverse else '+'})"
