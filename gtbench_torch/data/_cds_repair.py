"""Repair a CDS that lacks its stop codon or has a wrong first phase, using the DNA or another annotation."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from .._engine.arrays import concatenate_ranges, hash_splitmix64
from .._engine.coordinates import get_direction, swap_by_strand
from .._labels import LabelConfig
from ..decode._genetic_codes import STANDARD_STOPS
from ._annotation import Annotation
from ._chains import Chains
from ._codons import CODON_LENGTH, append_next_codon, could_lack_stop, is_codon_in, locate_cds_ends, repair_cds
from ._genome import Genome
from ._isoforms import Isoforms
from ._transcripts import TranscriptTable

#: The minimum number of CDS pairs, equal except for their 3′ ends, to infer that a file lacks its stop codons.
_MIN_PAIR_COUNT = 20
#: The initial sample has the 5′ ends that are multiples of this. It is prime, as synthetic coordinates tend to be
#: round.
_SAMPLE_STEP = 61
#: If over half of all pairs are short, the probability that under a quarter of this many are is below 1e-12.
_MIN_SAMPLE_PAIR_COUNT = 200
_CDS_LABELS = LabelConfig(background_label=0, cds_label=1)


# Repair from the DNA


def repair_with_genome(
    annotation: Annotation, genome: Genome, stop_codons: Collection[str] = STANDARD_STOPS
) -> Annotation:
    """Return `annotation` with stop codons added and first phases corrected by `genome`; itself if unchanged."""
    table = repair_cds(annotation.table, genome, stop_codons)
    return annotation if table is annotation.table else annotation.copy_with(table=table)


def append_stop_codons(annotation: Annotation, rows: np.ndarray) -> Annotation:
    """Return `annotation` with the next codon appended to the CDS of `rows`, and to their exons if those end there.

    A row is unchanged if that codon is known to lie outside its sequence.
    """
    table = append_next_codon(annotation.table, rows, annotation.sequence_lengths)
    return annotation if table is annotation.table else annotation.copy_with(table=table)


def drop_isoforms_with_inner_stops(
    table: TranscriptTable, genome: Genome, stop_codons: Collection[str]
) -> TranscriptTable:
    """Return `table` without the isoforms that come before each gene's longest one that has no inner stop codon."""
    isoforms = Isoforms(table, _CDS_LABELS)
    has_multiple_isoforms = np.diff(isoforms.gene_offsets) > 1
    firsts, stops = isoforms.gene_offsets[:-1][has_multiple_isoforms], isoforms.gene_offsets[1:][has_multiple_isoforms]
    chain_firsts = table.chains.first_indices
    skipped_counts = np.zeros_like(firsts)
    genes = np.arange(len(firsts))
    while len(genes):  # each pass tests the next isoform of the genes whose earlier ones all have an inner stop
        rows = isoforms.rows[firsts[genes] + skipped_counts[genes]]
        cds = table.chains.take(table["cds"][rows], chain_firsts)
        genes = genes[_has_inner_stop(table, rows, cds, genome, stop_codons)]
        skipped_counts[genes] += 1
        genes = genes[firsts[genes] + skipped_counts[genes] < stops[genes]]
    skipped_counts[firsts + skipped_counts == stops] = 0
    dropped_rows = isoforms.rows[concatenate_ranges(firsts, skipped_counts)]
    return table.take(np.delete(np.arange(len(table)), dropped_rows)) if len(dropped_rows) else table


def _has_inner_stop(
    table: TranscriptTable, rows: np.ndarray, cds: Chains, genome: Genome, stop_codons: Collection[str]
) -> np.ndarray:
    """Return whether the `cds` of each of `rows` has one of `stop_codons` in frame, before its last base."""
    names = [table.sequence_names[index] for index in table["sequence"][rows].tolist()]
    spliced = genome.iterate_spliced_bases(names, cds.to_tuples(), (table["strand"][rows] == "-").tolist())
    inner_bases = [
        bases[phase : phase + max(len(bases) - phase - 1, 0) // CODON_LENGTH * CODON_LENGTH]
        for bases, phase in zip(spliced, table["phase"][rows].tolist(), strict=True)
    ]
    stop_indices = np.flatnonzero(is_codon_in(np.concatenate(inner_bases).reshape(-1, CODON_LENGTH), stop_codons))
    codon_offsets = np.cumsum([0, *map(len, inner_bases)]) // CODON_LENGTH
    return np.diff(stop_indices.searchsorted(codon_offsets)) > 0


# Repair from another annotation


class _CdsComparison(NamedTuple):
    """The comparison of the CDS of some `rows` of one annotation with those of another."""

    rows: np.ndarray
    #: Whether the other file has the same CDS; and else, whether it has the one that is a codon longer.
    is_equal: np.ndarray
    is_short: np.ndarray
    #: The number of distinct CDS that the other file has except for the 3′ end, and of the short ones among them.
    paired_count: int
    short_count: int


def reconcile_stop_codons(preds: Annotation, target: Annotation) -> tuple[Annotation, Annotation, str | None]:
    """Add stop codons to whichever of `preds` and `target` lacks them in comparison with the other.

    Returns:
        Both annotations, and the text of a warning, or None if neither changed.
    """
    annotations = [preds, target]
    tables = [preds.table, target.table]
    coding_rows = [np.flatnonzero(table.has_sections("cds")) for table in tables]
    starts = [locate_cds_ends(table, rows, at_start=True) for table, rows in zip(tables, coding_rows, strict=True)]

    # A pair shares its 5′ end, so a sample of those ends is a sample of the pairs. It suffices for most large files.
    sample = _compare_cds(
        tables, [rows[cds_starts % _SAMPLE_STEP == 0] for rows, cds_starts in zip(coding_rows, starts, strict=True)]
    )
    if all(
        pairs.paired_count >= _MIN_SAMPLE_PAIR_COUNT and 4 * pairs.short_count < pairs.paired_count for pairs in sample
    ):
        return preds, target, None

    candidates = [coding_rows[side][_is_possible_member(starts[side], starts[1 - side])] for side in (0, 1)]
    for side, pairs in enumerate(_compare_cds(tables, candidates)):
        if pairs.paired_count >= _MIN_PAIR_COUNT and 2 * pairs.short_count > pairs.paired_count:
            needs_stop = could_lack_stop(tables[side])
            needs_stop[pairs.rows[pairs.is_short]] = True
            needs_stop[pairs.rows[pairs.is_equal]] = False
            annotations[side] = append_stop_codons(annotations[side], np.flatnonzero(needs_stop))
            warning = (
                f"{annotations[side].source} lacks its stop codons: of {pairs.paired_count:,} coding sequences that "
                f"are otherwise equal in {annotations[1 - side].source}, {pairs.short_count:,} end exactly 3 bases "
                "short. They were added"
            )
            return annotations[0], annotations[1], warning
    return preds, target, None


def _is_possible_member(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return whether each of `values` may be in `others`, with a few false positives. Much faster than `np.isin`."""
    is_occupied = np.zeros(1 << (16 * len(others)).bit_length(), dtype=bool)
    is_occupied[others & (len(is_occupied) - 1)] = True
    return is_occupied[values & (len(is_occupied) - 1)]


def _compare_cds(tables: list[TranscriptTable], selected_rows: list[np.ndarray]) -> list[_CdsComparison]:
    """Compare the `selected_rows` of each of two `tables` with those of the other. A partial end is never short."""
    hashes = [_hash_cds(table, rows) for table, rows in zip(tables, selected_rows, strict=True)]
    comparisons = []
    for table, rows, (prefix_hashes, cds_hashes, extended_hashes), (other_prefix_hashes, other_cds_hashes, _) in zip(
        tables, selected_rows, hashes, hashes[::-1], strict=True
    ):
        is_paired = np.isin(prefix_hashes, other_prefix_hashes) & ~table["cut_at_end"][rows]
        is_equal = np.isin(cds_hashes, other_cds_hashes)
        is_short = is_paired & ~is_equal & np.isin(extended_hashes, other_cds_hashes)
        comparisons.append(
            _CdsComparison(
                rows, is_equal, is_short, *(len(np.unique(cds_hashes[mask])) for mask in (is_paired, is_short))
            )
        )
    return comparisons


def _hash_cds(table: TranscriptTable, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return three hashes of each row's CDS, sequence and strand: without its 3′ end, complete, and a codon longer."""
    cds = table.chains.take(table["cds"][rows])
    is_minus = table["strand"][rows] == "-"
    name_hashes = np.fromiter(map(hash, table.sequence_names), np.int64)[table["sequence"][rows]]
    cds_hashes = np.add.reduceat(
        _hash_integers(cds.starts) + _hash_integers(cds.ends), cds.first_indices
    ) + _hash_integers(name_hashes ^ is_minus)
    _, end = swap_by_strand(*cds.extents, is_minus)
    prefix_hashes = cds_hashes - _hash_integers(end)
    return prefix_hashes, cds_hashes, prefix_hashes + _hash_integers(end + CODON_LENGTH * get_direction(is_minus))


def _hash_integers(values: np.ndarray) -> np.ndarray:
    """Return a hash of each of `values`. The hash of 0 is not 0."""
    return hash_splitmix64(~values.astype(np.uint64))
