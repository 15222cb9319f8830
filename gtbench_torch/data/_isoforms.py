"""`Isoforms`: select at most one transcript per position, as a track requires, and convert the selection to roles."""

from __future__ import annotations

import bisect
import functools
from typing import NamedTuple

import numpy as np

from .._engine.arrays import TrackRuns, concatenate_ranges, rank_distinct_rows, take_rows
from .._engine.coordinates import Rows, get_direction, mirror_intervals, swap_by_strand
from .._labels import LabelConfig, Role, get_role_code, get_roles
from ._axis import StrandAxis
from ._chains import OVERLAP_ONLY_GAP, Chains, merge_sorted_intervals
from ._transcripts import TranscriptTable

#: The length of a donor's GT, and of an acceptor's AG.
SPLICE_SITE_LENGTH = 2


class IsoformSelection(NamedTuple):
    """The indices of selected isoforms, with the global extent of each one's labels."""

    isoforms: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def take(self, indices: np.ndarray) -> IsoformSelection:
        """Return the entries at `indices`, which may be a boolean mask."""
        return IsoformSelection(*(column[indices] for column in self))


class Isoforms:
    """The transcripts that `config` can represent, sorted by gene from left to right, and in each gene longest first.

    The *longest* has the longest CDS, and then the longest exons, whatever the order of the file. Transcripts that
    share a gene id but do not overlap are different genes.

    Args:
        merge_strands: both strands of a sequence share one track.

    Attributes:
        rows: each isoform's row in ``table``.
        starts, ends: the extent of each one's labels on ``axis``. Without an id for a UTR, it ends with the CDS there.
        gene_offsets: the index of each gene's first isoform, and then the isoform count.
        clusters: the extents of the groups of genes that overlap or touch. No selection depends on two of them.
    """

    def __init__(self, table: TranscriptTable, config: LabelConfig, merge_strands: bool = False) -> None:
        self.table = table
        self.config = config
        self.axis = StrandAxis(table, merge_strands)
        self._has_cds = config.exon_label is None
        self._chain_first_indices = table.chains.first_indices
        self._codes = {role: get_role_code(config, role) for role in get_roles(config)}
        rows = np.flatnonzero(table.has_sections("cds" if self._has_cds else "transcript_exon"))
        (starts, ends) = table.get_extents()
        (cds_starts, cds_ends) = table.get_extents("cds")
        genes = _assign_gene_indices(table, rows)
        if self._has_cds:
            left, right = self._get_utr_codes(table.is_minus)
            starts = np.where(left, starts, cds_starts)
            ends = np.where(right, ends, cds_ends)
        starts = (starts + self.axis.row_origins)[rows]
        ends = (ends + self.axis.row_origins)[rows]

        gene_starts = np.full(genes.max(initial=-1) + 1, np.iinfo(np.int64).max)
        np.minimum.at(gene_starts, genes, starts)
        ranks = rank_by_length(table, rows)
        order = np.lexsort((ranks, genes, gene_starts[genes]))
        self.rows = rows[order]
        self.starts = starts[order]
        self.ends = ends[order]
        self._ranks = ranks[order]
        self.gene_offsets = np.flatnonzero(np.diff(genes[order], prepend=-1, append=-2))[: len(gene_starts) + 1]
        first_indices = self.gene_offsets[:-1]
        self._gene_starts = gene_starts[genes[order][first_indices]]
        self.clusters = merge_sorted_intervals(self._gene_starts, np.maximum.reduceat(self.ends, first_indices))

    # Selection

    def find_genes_in_range(self, start: int, end: int) -> slice:
        """Return the slice of the genes of all clusters that overlap the global range from `start` to `end`."""
        starts = np.append(self.clusters[0], np.iinfo(np.int64).max)
        first = self.clusters[1].searchsorted(start, side="right")
        stop = self.clusters[0].searchsorted(end)
        return slice(*self._gene_starts.searchsorted(starts[[first, max(first, stop)]]).tolist())

    def select_longest(self) -> IsoformSelection:
        """Select the longest isoform of each gene."""
        return self._make_selection(self.gene_offsets[:-1])

    def select_by_priority(self, genes: slice, priorities: np.ndarray) -> IsoformSelection:
        """Select for each of `genes` the isoform with the highest priority, and on a tie the longest.

        `priorities` has one entry for each isoform of `genes`.
        """
        offsets = self.gene_offsets[genes.start : genes.stop + 1]
        first_indices = offsets[:-1] - offsets[0]
        best_indices = np.flatnonzero(
            priorities == np.maximum.reduceat(priorities, first_indices).repeat(np.diff(offsets))
        )
        return self._make_selection(best_indices[best_indices.searchsorted(first_indices)] + offsets[0])

    def _make_selection(self, isoforms: np.ndarray) -> IsoformSelection:
        """Return the selection of `isoforms` with their full extents."""
        return IsoformSelection(isoforms, self.starts[isoforms], self.ends[isoforms])

    def resolve_overlaps(self, selection: IsoformSelection, priorities: np.ndarray | None = None) -> IsoformSelection:
        """Return the isoforms of `selection` that fit in one track, from left to right.

        Among those that overlap or touch, the higher integer in `priorities` takes precedence, and then the longer
        isoform.
        """
        order = np.argsort(selection.starts, kind="stable")
        selection = selection.take(order)
        ranks = self._ranks[selection.isoforms] - (
            0 if priorities is None else len(self.rows) * priorities[order].astype(np.int64)
        )
        # Retain each cluster's top-ranked isoform and exclude those that touch it, so that few remain for the loop.
        cluster_starts = np.flatnonzero(_is_cluster_start(selection.starts, selection.ends))
        sizes = np.diff(cluster_starts, append=len(ranks))
        is_retained = ranks == np.minimum.reduceat(ranks, cluster_starts).repeat(sizes)
        is_disjoint = (selection.starts > selection.ends[is_retained].repeat(sizes)) | (
            selection.ends < selection.starts[is_retained].repeat(sizes)
        )
        candidates = np.flatnonzero(is_disjoint)
        candidates = candidates[np.argsort(ranks[candidates])]
        occupied_bounds: list[int] = []  # start, end, start, end, ...
        for candidate, start, end in zip(
            *(column.tolist() for column in (candidates, *selection.take(candidates)[1:])), strict=True
        ):
            index = bisect.bisect_left(occupied_bounds, start)
            if not index % 2 and (index == len(occupied_bounds) or occupied_bounds[index] > end):
                occupied_bounds[index:index] = (start, end)
                is_retained[candidate] = True
        return selection.take(is_retained)

    # Role tracks

    def get_global_chains(self, isoforms: np.ndarray, scope: str) -> Chains:
        """Return the sections in `scope` of `isoforms`, in global positions."""
        rows = self.rows[isoforms]
        return self.table.chains.take(
            self.table.get_chain_indices(scope)[rows], self._chain_first_indices
        ).shift_chains(self.axis.row_origins[rows])

    def get_sections(self, isoforms: np.ndarray) -> Chains:
        """Return the sections that the labels give these `isoforms` in the evaluation scope, on the axis."""
        if not self._scores_exons:
            return self.get_global_chains(isoforms, "cds")
        return self.get_global_chains(isoforms, "transcript_exon").clip_chains(
            self.starts[isoforms], self.ends[isoforms]
        )

    @property
    def _scores_exons(self) -> bool:
        return not self._has_cds or (self.has_utrs and self.config.evaluation_scope != "cds")

    @functools.cached_property
    def lacks_gene_id(self) -> np.ndarray:
        """Whether each isoform's gene id is its transcript id, as in UCSC's files."""
        return (self.table["gene_id"] == self.table["id"])[self.rows]

    @functools.cached_property
    def has_utrs(self) -> bool:
        return self._has_cds and bool(np.any(self._get_utr_codes(np.zeros(1, dtype=bool))))

    def _get_utr_codes(self, is_minus: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the role codes of the left and the right UTR for each of `is_minus`; 0 for a UTR without an id."""
        utr_roles = Role.FIVE_PRIME_UTR, Role.THREE_PRIME_UTR
        five_prime, three_prime = (self._codes.get(role, self._codes.get(Role.UTR, 0)) for role in utr_roles)
        return swap_by_strand(five_prime, three_prime, is_minus)

    def build_role_track(self, selection: IsoformSelection) -> TrackRuns:
        """Return the role codes of the disjoint isoforms of `selection` as runs on `axis`. The first starts at 0."""
        is_minus = self.table["strand"][self.rows[selection.isoforms]] == "-"
        (sizes, starts, ends), codes = self._split_exons_by_role(selection, is_minus)
        background = self._codes[Role.NONCODING]
        gap_codes = np.full(len(starts), self._codes.get(Role.INTRON, background), dtype=np.uint8)
        last_indices = np.cumsum(sizes) - 1
        gap_codes[last_indices] = background
        columns = [(starts, codes), (ends, gap_codes)]
        if Role.SPLICE_DONOR in self._codes:
            gap_ends = np.roll(starts, -1)
            gap_ends[last_indices] = ends[last_indices]
            site_lengths = np.minimum((gap_ends - ends) // 2, SPLICE_SITE_LENGTH)
            site_codes = np.array([self._codes[Role.SPLICE_DONOR], self._codes[Role.SPLICE_ACCEPTOR]], dtype=np.uint8)
            left_codes, right_codes = (site_codes[side.repeat(sizes).astype(np.intp)] for side in (is_minus, ~is_minus))
            right_codes[last_indices] = background
            columns[1:] = (ends, left_codes), (ends + site_lengths, gap_codes), (gap_ends - site_lengths, right_codes)
        run_starts = np.zeros(1 + len(columns) * len(starts), dtype=np.int64)
        background_code = np.uint8(background)
        track = TrackRuns(run_starts, np.full(len(run_starts), background_code))
        for offset, (column_starts, column_codes) in enumerate(columns, start=1):
            track.starts[offset :: len(columns)] = column_starts
            track.values[offset :: len(columns)] = column_codes
        has_length = np.append(run_starts[1:] > run_starts[:-1], True)
        return track if has_length.all() else take_rows(track, has_length)

    def _split_exons_by_role(self, selection: IsoformSelection, is_minus: np.ndarray) -> tuple[Chains, np.ndarray]:
        """Return the exons of each isoform of `selection`, split at the CDS ends, and the role code of each part."""
        # Within the CDS, the CDS's gaps apply, including one that the exon rows lack, as at a frameshift.
        core = self.get_global_chains(selection.isoforms, "cds" if self._has_cds else "transcript_exon")
        codes = np.full(len(core.starts), self._codes[Role.CDS if self._has_cds else Role.EXON], dtype=np.uint8)
        if not self.has_utrs:
            return core, codes
        exons = self.get_global_chains(selection.isoforms, "transcript_exon")
        (cds_starts, cds_ends) = core.extents
        utrs = exons.clip_chains(selection.starts, cds_starts), exons.clip_chains(cds_ends, selection.ends)
        utr_codes = (
            side_codes.repeat(utr.sizes) for side_codes, utr in zip(self._get_utr_codes(is_minus), utrs, strict=True)
        )
        _, starts, ends = Chains.concatenate_chains([core, *utrs])
        order = np.argsort(starts, kind="stable")
        parts = Chains(core.sizes + utrs[0].sizes + utrs[1].sizes, starts[order], ends[order])
        return parts, np.concatenate([codes, *utr_codes])[order]

    def extract_row_runs(self, track: TrackRuns, rows: Rows) -> TrackRuns:
        """Return the runs of `track` in `rows`, on their axis and in their reading direction."""
        offsets = self.axis.get_strand_offsets([rows.ids[row] for row in rows.row.tolist()], rows.reverse)
        first = track.starts.searchsorted(offsets.to_global_positions(rows.start), side="right") - 1
        sizes = np.maximum(track.starts.searchsorted(offsets.to_global_positions(rows.end)) - first, 1)
        # A reversed row takes its runs from the last to the first, and each of them starts at its right end.
        directions = get_direction(rows.reverse)
        run_directions = directions.repeat(sizes)
        first_read, _ = swap_by_strand(first, first + sizes - 1, rows.reverse)
        runs = concatenate_ranges(first_read * directions, sizes) * run_directions
        mirrored_starts, _ = mirror_intervals(rows.start + offsets.origin, rows.end + offsets.origin, rows.reverse)
        shifts = rows.axis_start - mirrored_starts
        starts = track.starts.take(runs + (run_directions < 0), mode="clip") * run_directions + shifts.repeat(sizes)
        starts[np.cumsum(sizes) - sizes] = rows.axis_start
        return TrackRuns(starts, track.values.take(runs))


def is_longest(table: TranscriptTable) -> np.ndarray:
    """Return whether each row of `table` is the longest isoform of its gene, independently of any labels."""
    rows = np.arange(len(table))
    genes = _assign_gene_indices(table, rows)
    order = np.lexsort((rank_by_length(table, rows), genes))
    return np.isin(rows, order[np.diff(genes[order], prepend=-1) > 0])


def is_isolated(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return whether each interval overlaps and touches no other. `starts` must be sorted."""
    is_first = _is_cluster_start(starts, ends)
    return is_first & np.roll(is_first, -1)


def _is_cluster_start(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return whether each interval overlaps and touches no earlier one. `starts` must be sorted."""
    return starts > np.append(-1, np.maximum.accumulate(ends))[:-1]


def _assign_gene_indices(table: TranscriptTable, rows: np.ndarray) -> np.ndarray:
    """Return a gene index from 0 for each of `rows`. Overlapping rows with one gene id on one strand share it."""
    index_by_id: dict[str, int] = {}
    ids = np.array([index_by_id.setdefault(name, len(index_by_id)) for name in table["gene_id"][rows]], dtype=np.int64)
    axis = StrandAxis(table)
    starts, ends = ((side + axis.row_origins)[rows] for side in table.get_extents())
    # Ranks replace the positions, so that a separate range for each gene id cannot overflow.
    endpoints = np.unique(np.append(starts, ends), return_inverse=True)[1].reshape(2, -1) + 2 * len(rows) * ids
    starts, ends = endpoints[:, np.argsort(endpoints[0])]
    gene_starts, _ = merge_sorted_intervals(starts, ends, OVERLAP_ONLY_GAP)
    return gene_starts.searchsorted(endpoints[0], side="right") - 1


def rank_by_length(table: TranscriptTable, rows: np.ndarray) -> np.ndarray:
    """Return the rank of each of `rows` in the order of `get_length_sort_key`, with 0 for the longest."""
    length_ranks, _ = rank_distinct_rows(*(-table.count_bases(scope)[rows] for scope in ("cds", "transcript_exon")))
    # Comparing chains is slow, and only needed among rows of equal lengths.
    is_tied = np.bincount(length_ranks)[length_ranks] > 1
    tied = table.take(rows[is_tied])
    chain_ranks = tied.chains.compute_ranks()
    tie_ranks = np.zeros(len(rows), dtype=np.int64)
    tie_ranks[is_tied] = np.argsort(np.lexsort((tied.is_minus, chain_ranks[tied["exons"]], chain_ranks[tied["cds"]])))
    return np.argsort(np.argsort(length_ranks * len(rows) + tie_ranks))
