"""`ReferenceSites`: the bases that show whether an annotation matches a genome, and which stop codons it lacks."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from .._consistency.annotation import AnnotationSites, SiteBases, check_annotation_sites, check_genetic_code
from .._consistency.signals import match_words
from .._engine.arrays import expand_ranges, rank_distinct_rows, sort_distinct
from .._engine.coordinates import get_direction
from .._labels import LabelConfig
from .._ops.motifs.types import MIN_INTRON_LENGTH
from .._ops.viterbi.types import UNKNOWN_BASE
from ._axis import StrandAxis
from ._codons import (
    CODON_LENGTH,
    could_lack_stop,
    lacks_stop,
    locate_cds_ends,
    locate_start_codons,
    locate_stop_probes,
    read_bases,
)
from ._genome import Genome
from ._transcripts import TranscriptTable

#: The base of a site that no window has scored.
_UNSCORED_BASE = UNKNOWN_BASE + 1
#: The transcripts of each strand that are checked against a FASTA file, or for their genetic code.
_SAMPLE_SIZE = 64
#: The genetic code is checked on this many codons before the last, of at most this many CDS.
_INNER_CODON_COUNT = 32
_MAX_INNER_CDS_COUNT = 1024


class _SiteCoordinates(NamedTuple):
    """Some rows of a table, and ``[rows, bases]`` coordinates of each in reading order."""

    rows: np.ndarray
    coordinates: np.ndarray


class ReferenceSites:
    """The signals, the ends and some inner codons of a table's transcripts.

    It supports DNA that arrives in windows and is never available in full.
    """

    def __init__(self, table: TranscriptTable, config: LabelConfig) -> None:
        self.axis = StrandAxis(table)
        self._table = table
        scope = "cds" if config.exon_label is None else "transcript_exon"
        self._has_introns = config.intron_label is not None
        introns, start_codons, stop_codons = _locate_signals(table, scope)
        sites = {
            "introns": introns,
            "start_codons": start_codons,
            "stop_codons": stop_codons,
            "stop_probes": _SiteCoordinates(*locate_stop_probes(table)),
            "ends": _locate_ends(table, scope),
            "inner_codons": _locate_inner_codons(table),
        }
        positions = {
            name: coordinates + self.axis.row_origins[rows, None] for name, (rows, coordinates) in sites.items()
        }
        self._positions = sort_distinct(np.concatenate([values.ravel() for values in positions.values()]))
        self._rows = {name: rows for name, (rows, _) in sites.items()}
        self._indices = {name: self._positions.searchsorted(values) for name, values in positions.items()}

    def find_within(
        self, names: Sequence[object], is_minus: np.ndarray, starts: np.ndarray, ends: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the interval's index and the coordinate of each site in the intervals from `starts` to `ends`."""
        strands = self.axis.get_strand_offsets(names, is_minus)
        first, stop = (self._positions.searchsorted(strands.to_global_positions(side)) for side in (starts, ends))
        intervals, indices = expand_ranges(first, stop - first)
        return intervals, self._positions[indices] - strands.origin[intervals]

    def collect_bases(self, positions: np.ndarray, bases: np.ndarray) -> np.ndarray:
        """Return the base of each site, from `bases` at `positions` of the axis, each as its strand reads it."""
        indices = self._positions.searchsorted(positions)
        is_site = np.append(self._positions, -1)[indices] == positions
        site_bases = np.full(len(self._positions), _UNSCORED_BASE, dtype=np.uint8)
        np.minimum.at(site_bases, indices[is_site], bases[is_site].astype(np.uint8))  # independent of order
        return site_bases

    def find_missing_stop_codons(self, site_bases: np.ndarray, stop_codons: Collection[str]) -> np.ndarray:
        """Return the rows of the table whose CDS ends just before one of `stop_codons`."""
        bases = site_bases[self._indices["stop_probes"]].clip(max=UNKNOWN_BASE)
        return self._rows["stop_probes"][lacks_stop(bases, stop_codons)]

    def count_splice_motifs(self, site_bases: np.ndarray, motifs: Collection[str]) -> tuple[int, int]:
        """Return at how many scored introns the DNA is known, and how many of those have one of `motifs`."""
        is_match, is_known = match_words(self._select_scored(site_bases, "introns")[1], motifs)
        return (int(is_known.sum()), int(is_match.sum())) if self._has_introns else (0, 0)

    def check_signals(
        self, site_bases: np.ndarray, source: str, stop_codons: Collection[str], splice_motifs: Collection[str]
    ) -> None:
        """Raise unless the scored `site_bases` fit the annotation from `source`."""
        selected = (self._select_scored(site_bases, name) for name in AnnotationSites._fields)
        sites = AnnotationSites(*(SiteBases(bases, _get_strands(self._table)[rows]) for rows, bases in selected))
        names = f"the reference {source}", "dna"
        check_annotation_sites(sites, self._table.sequence_names, names, stop_codons, splice_motifs)

    def check_genetic_code(self, site_bases: np.ndarray, source: str, stop_codons: Collection[str]) -> None:
        """Raise if many scored CDS of the annotation from `source` have one of `stop_codons` inside."""
        codons = self._select_scored(site_bases, "inner_codons")[1].reshape(-1, _INNER_CODON_COUNT, CODON_LENGTH)
        check_genetic_code(codons, source, stop_codons)

    def count_masked_genes(self, site_bases: np.ndarray) -> int:
        """Return the number of scored genes that lie on unknown bases."""
        return _count_masked_genes(self._table, *self._select_scored(site_bases, "ends"))

    def _select_scored(self, site_bases: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows and the bases of those sites of the kind `name` of which all bases were scored."""
        bases = site_bases[self._indices[name]]
        is_scored = (bases != _UNSCORED_BASE).all(1)
        return self._rows[name][is_scored], bases[is_scored]


def check_against_genome(table: TranscriptTable, source: str, genome: Genome, stop_codons: Collection[str]) -> None:
    """Raise unless `genome` has the signals of a sample of the annotation `table`, which is from `source`."""
    table = table.take(_sample_rows(table, np.arange(len(table))))
    signals = (
        SiteBases(read_bases(table, rows, coordinates, genome), _get_strands(table)[rows])
        for rows, coordinates in _locate_signals(table, "transcript_exon")
    )
    check_annotation_sites(AnnotationSites(*signals), table.sequence_names, (source, str(genome.path)), stop_codons)


def drop_masked_transcripts(table: TranscriptTable, scope: str, genome: Genome) -> TranscriptTable:
    """Return `table` without the transcripts whose sections in `scope` both start and end on N in `genome`."""
    rows, coordinates = _locate_ends(table, scope)
    is_kept = np.ones(len(table), dtype=bool)
    is_kept[rows] = (read_bases(table, rows, coordinates, genome) != UNKNOWN_BASE).any(1)
    return table if is_kept.all() else table.take(is_kept)


def count_masked_genes(table: TranscriptTable, scope: str, genome: Genome) -> int:
    """Return the number of genes of `table` that lie on unknown bases of `genome`."""
    rows, coordinates = _locate_ends(table, scope)
    return _count_masked_genes(table, rows, read_bases(table, rows, coordinates, genome))


def _count_masked_genes(table: TranscriptTable, rows: np.ndarray, end_bases: np.ndarray) -> int:
    """Count the genes of which each isoform among `rows` has an unknown base among its `end_bases`."""
    is_masked = (end_bases == UNKNOWN_BASE).any(1)
    if not is_masked.any() or (end_bases == UNKNOWN_BASE).all():  # the latter is no DNA at all
        return 0
    masked, unmasked = (
        set(zip(table["gene_id"][selected], _get_strands(table)[selected].tolist(), strict=True))
        for selected in (rows[is_masked], rows[~is_masked])
    )
    return len(masked - unmasked)


def _get_strands(table: TranscriptTable) -> np.ndarray:
    """Return each row's strand index: twice its sequence index, plus 1 on the minus strand."""
    return 2 * table["sequence"] + table.is_minus


def _sample_rows(table: TranscriptTable, rows: np.ndarray) -> np.ndarray:
    """Return at most `_SAMPLE_SIZE` evenly spaced `rows` of each strand."""
    strands = _get_strands(table)[rows]
    order = np.argsort(strands, kind="stable")
    counts = np.bincount(strands)
    strands, ranks = expand_ranges(np.zeros_like(counts), counts)
    return np.sort(rows[order[ranks % -(-counts[strands] // _SAMPLE_SIZE) == 0]])


def _locate_signals(table: TranscriptTable, scope: str) -> list[_SiteCoordinates]:
    """Return the distinct sites for each field of `AnnotationSites`. The introns are those of `scope`."""
    sizes, starts, ends = table.chains.take(table.get_chain_indices(scope))
    rows = np.arange(len(sizes)).repeat(sizes)
    is_intron = (rows[:-1] == rows[1:]) & (starts[1:] - ends[:-1] >= MIN_INTRON_LENGTH)
    starts, ends, rows = ends[:-1][is_intron], starts[1:][is_intron], rows[1:][is_intron]
    coordinates = np.column_stack([starts, starts + 1, ends - 2, ends - 1])
    introns = rows, np.where(table.is_minus[rows, None], coordinates[:, ::-1], coordinates)

    sites = []
    for rows, coordinates in (introns, locate_start_codons(table), locate_stop_probes(table)):
        _, distinct = rank_distinct_rows(_get_strands(table)[rows], coordinates[:, 0], coordinates[:, -1])
        sites.append(_SiteCoordinates(rows[distinct], coordinates[distinct]))
    return sites


def _locate_ends(table: TranscriptTable, scope: str) -> _SiteCoordinates:
    """Return the two outer bases of each transcript's sections in `scope`."""
    rows = np.flatnonzero(table.has_sections(scope))
    (starts, ends) = table.get_extents(scope)
    return _SiteCoordinates(rows, np.column_stack([starts, ends - 1])[rows])


def _locate_inner_codons(table: TranscriptTable) -> _SiteCoordinates:
    """Return the codons before the last one, for a sample of the CDS whose last exon holds them all."""
    chains = table.chains
    length = (_INNER_CODON_COUNT + 1) * CODON_LENGTH
    rows = np.flatnonzero(could_lack_stop(table) & (table.count_bases("cds") % CODON_LENGTH == table["phase"]))
    cds = table["cds"][rows]
    last_exons = chains.first_indices[cds] + (chains.sizes[cds] - 1) * ~table.is_minus[rows]
    rows = _sample_rows(table, rows[(chains.ends - chains.starts)[last_exons] >= length])
    rows = rows[:: 1 + len(rows) // _MAX_INNER_CDS_COUNT]
    directions = get_direction(table.is_minus[rows])[:, None]
    return _SiteCoordinates(
        rows,
        locate_cds_ends(table, rows, at_start=False)[:, None] + directions * np.arange(1 - length, 1 - CODON_LENGTH),
    )
