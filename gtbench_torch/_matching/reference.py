"""`Reference`: an annotation that is indexed once, to score the predictions of every epoch."""

from __future__ import annotations

import functools
import hashlib
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from .._engine.arrays import TrackRuns, concatenate_ranges
from .._engine.coordinates import Rows, swap_by_strand, to_offset_intervals
from .._engine.levels import LEVELS, Tolerance
from .._engine.stages import LevelCounts
from .._labels import LabelConfig, Role, get_role_code, get_role_ids
from .._ops.runs import get_pred_code, get_run_start, is_masked_run, merge_track_runs
from ..data._annotation import Annotation
from ..data._cds_repair import append_stop_codons
from ..data._chains import (
    OVERLAP_ONLY_GAP,
    Chains,
    GenomicIntervals,
    IntervalArrays,
    merge_sorted_intervals,
    overlaps_any,
    sort_endpoints,
)
from ..data._isoforms import SPLICE_SITE_LENGTH
from ..data._names import match_similar_names
from ..data._predictions import PredictedChains, PredictedGenes
from ..data._reference_sites import ReferenceSites
from ..data._transcripts import SequenceStrand, TranscriptTable
from .circular import get_circular_lengths, unroll_sequences
from .levels import LevelItems, count_levels
from .nearest import TrueIsoforms
from .omitted_genes import GeneSet


class Reference:
    """The true transcripts for the six levels and the families.

    It is immutable, so the copies of a metric share one instance and its caches.

    Attributes:
        annotation: the input annotation, unchanged.
        unrolled: with both parts of each gene that crosses the origin of a circular sequence.
        compared: reduced to what the labels can represent, so that perfect labels get perfect scores.
        names: the annotation's sequence names.
    """

    def __init__(self, annotation: Annotation, config: LabelConfig) -> None:
        self.annotation = annotation
        self.config = config
        self.names = frozenset(annotation.sequence_names)
        self.unrolled, self.compared = self._prepare_annotations()
        self._chains = _find_distinct_chains(self.compared.table, config.evaluation_scope)
        #: The last result of `_project_to_regions` for each group of sequences, by the group's first strand.
        self._projection_cache: dict[SequenceStrand, _ProjectedReference] = {}
        self._repaired_cache: tuple[np.ndarray, Reference] | None = None

    def _prepare_annotations(self) -> tuple[Annotation, Annotation]:
        """Return the values of `unrolled` and `compared`."""
        unrolled = unroll_sequences(self.annotation, get_circular_lengths(self.annotation))
        return unrolled, reduce_to_labels(unrolled, self.config)

    def __deepcopy__(self, _memo: object) -> Reference:
        return self

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the annotation's sections. States store it, so its algorithm must never change."""
        if self.compared is self.annotation:
            return _compute_fingerprint(self._chains)
        return _compute_fingerprint(_find_distinct_chains(self.annotation.table, self.config.evaluation_scope))

    def check_names(self, scored: set[str], with_genes: set[str], is_epoch_complete: bool) -> None:
        """Raise ValueError if the annotation spells one of the `scored` ids differently, or lacks one of `with_genes`.

        If `is_epoch_complete`, it must also have at least one scored id. The first batches may have no genes.
        """
        unnamed = sorted(scored - self.names, key=lambda name: (name not in with_genes, name))
        unused = [name for name in self.annotation.sequence_names if name not in scored]
        aliases = match_similar_names(unused, unnamed) if unnamed else {}
        has_no_common_id = bool(scored) and not scored & self.names
        if aliases or with_genes - self.names or (has_no_common_id and is_epoch_complete):
            aliases = aliases or dict.fromkeys(unused[:1], unnamed[0])
            raise ValueError(
                f"{self.annotation.source} names {'none' if has_no_common_id else 'only some'} of the ids, and lacks "
                f"{next(iter(aliases.values()), unnamed[0])!r}; if they are of one assembly, map the names, say with "
                f"annotation.renamed({dict(list(aliases.items())[:5])})"
            )

    def count_on_minus(self, name: str, starts: np.ndarray, ends: np.ndarray) -> int:
        """Return the number of minus-strand transcripts of the sequence `name` that overlap any of the intervals."""
        chains = self._chains.get((name, True))
        return 0 if chains is None else int(overlaps_any(chains.extents, sort_endpoints(starts, ends)).sum())

    def is_inside_cluster(self, name: str, is_minus: bool, positions: np.ndarray) -> np.ndarray:
        """Return whether each of `positions` is strictly inside a gene cluster of the strand (`name`, `is_minus`)."""
        global_positions = self.isoforms.axis.get_strand_offsets([name], np.array([is_minus])).to_global_positions(
            positions
        )
        return overlaps_any((global_positions, global_positions), self.isoforms.clusters)

    @functools.cached_property
    def isoforms(self) -> TrueIsoforms:
        return TrueIsoforms(self.unrolled.table, self.config)

    @functools.cached_property
    def sites(self) -> ReferenceSites:
        return ReferenceSites(self.annotation.table, self.config)

    def add_stop_codons(self, rows: np.ndarray) -> Reference:
        """Return a reference with a stop codon added to the transcripts `rows`. The last result is cached."""
        if not len(rows):
            return self
        if self._repaired_cache is None or not np.array_equal(self._repaired_cache[0], rows):
            self._repaired_cache = rows, Reference(append_stop_codons(self.annotation, rows), self.config)
        return self._repaired_cache[1]

    def replace_targets(
        self, runs: np.ndarray, rows: Rows, genes: PredictedGenes, tolerance: Tolerance, is_matched: np.ndarray | None
    ) -> tuple[np.ndarray, GeneSet]:
        """Return `runs` with the isoforms nearest to their `genes` as the target, and the genes that it omits."""
        track, omitted = self.isoforms.build_nearest_track(genes, tolerance, is_matched)
        codes = get_pred_code(runs).astype(np.uint8)
        changes = np.flatnonzero(np.diff(codes, prepend=np.uint8(0)).astype(bool) & (codes != 0))
        pred = _widen_splice_sites(TrackRuns(get_run_start(runs.take(changes)), codes.take(changes)), self.config)
        return merge_track_runs(self.isoforms.extract_row_runs(track, rows), pred, runs[is_masked_run(codes)]), omitted

    def count(self, predicted: PredictedChains, stage: LevelCounts) -> np.ndarray:
        """Return the level counts ``[regions, LEVELS, 4]`` for each region that `predicted` covers."""
        true = self._project_to_regions(predicted.covered)
        items = LevelItems(_select_scored_chains(predicted, true, stage).chains)
        return count_levels(items, true.items, predicted.covered.global_starts, stage.terminal_tolerance)

    def count_by_locus(self, predicted: PredictedChains, stage: LevelCounts) -> dict[str, np.ndarray]:
        """Return a table with the flattened level ``counts`` of each cluster of overlapping transcripts.

        ``sequence`` is the index of its region in `predicted`, and ``start`` and ``end`` are offsets in reading
        direction.
        """
        true = self._project_to_regions(predicted.covered)
        covered = predicted.covered
        chains = _select_scored_chains(predicted, true, stage).chains
        starts, ends = merge_sorted_intervals(
            *sort_endpoints(*map(np.append, chains.extents, true.contained)), OVERLAP_ONLY_GAP
        )
        region = np.searchsorted(covered.global_starts, starts, side="right") - 1
        low = covered.global_starts[region]
        high = low + covered.lengths[region]
        counts = count_levels(LevelItems(chains), true.items, starts, stage.terminal_tolerance)
        start_offsets, end_offsets = to_offset_intervals(starts, ends, low, high, covered.reverse[region])
        return {
            "sequence": region,
            "start": start_offsets,
            "end": end_offsets,
            "counts": counts.reshape(len(starts), 4 * len(LEVELS)),
        }

    def count_by_confidence(self, predicted: PredictedChains, stage: LevelCounts) -> dict[str, np.ndarray]:
        """Return the columns ``confidence``, ``right`` (matched) and ``found`` (loci) of scored `predicted` genes."""
        true = self._project_to_regions(predicted.covered)
        _, chains, _, confidence = _select_scored_chains(predicted, true, stage)
        assert confidence is not None
        is_correct, locus_counts = true.items.match_by_confidence(chains, confidence, stage.terminal_tolerance)
        return {"confidence": confidence.view(np.int64), "right": is_correct.astype(np.int64), "found": locus_counts}

    def _project_to_regions(self, covered: GenomicIntervals) -> _ProjectedReference:
        """Return the reference on the global axis of the `covered` regions. The result is cached for the next epoch."""
        key = covered.names, *(column.tobytes() for column in covered[1:])
        strands = list(zip(covered.names, covered.reverse.tolist(), strict=True))
        if (cached := self._projection_cache.get(strands[0])) and cached.key == key:
            return cached
        regions_by_strand = defaultdict(list)
        for region, strand in enumerate(strands):
            regions_by_strand[strand].append(region)
        empty = np.zeros(0, dtype=np.int64)
        contained_chains = []
        truncated_extents = [(empty, empty)]
        edges = covered.global_starts
        for strand, region_indices in regions_by_strand.items():
            self._projection_cache.pop(strand, None)
            order = np.array(region_indices)[np.argsort(covered.starts[region_indices])]
            starts = covered.starts[order]
            ends = covered.ends[order]
            if (starts[1:] < ends[:-1]).any():
                raise ValueError(f"{strand[0]!r} is scored twice on one strand; with reverse_strand, reverse no row")
            if strand in self._chains:
                contained, truncated = _split_by_containment(
                    self._chains[strand], starts, ends, shifts=edges[order] - starts
                )
                contained_chains.append(contained)
                truncated_extents.append(truncated)
        chains = Chains.concatenate_chains(contained_chains)
        low, high = map(np.concatenate, zip(*truncated_extents, strict=True))
        projection = _ProjectedReference(
            key, LevelItems(chains), sort_endpoints(*chains.extents), sort_endpoints(low, high)
        )
        self._projection_cache[strands[0]] = projection
        return projection


class _ProjectedReference(NamedTuple):
    """The reference's transcripts on the global axis of some regions. Extents are sorted as by `sort_endpoints`."""

    #: The cache key, which identifies the regions.
    key: tuple[Any, ...]
    #: The level items and the extents of the transcripts that are contained in one region.
    items: LevelItems
    contained: IntervalArrays
    #: The extents of the other transcripts, clipped to each region that they overlap.
    truncated: IntervalArrays


def _widen_splice_sites(track: TrackRuns, config: LabelConfig) -> TrackRuns:
    """Return the predicted `track` with two bases for each one-base donor and acceptor, as the true track has.

    A reference does not say how many bases a model marks, so that width must not make a site wrong.
    """
    if config.splice_donor_label is None or config.intron_label is None:
        return track
    donor, intron, acceptor = (
        get_role_code(config, role) for role in (Role.SPLICE_DONOR, Role.INTRON, Role.SPLICE_ACCEPTOR)
    )
    starts, codes = track
    lengths = np.diff(starts, append=starts[-1:])
    introns = 1 + np.flatnonzero((codes[:-2] == donor) & (codes[1:-1] == intron) & (codes[2:] == acceptor))
    introns = introns[lengths[introns] > SPLICE_SITE_LENGTH]
    starts = starts.copy()
    starts[introns] += lengths[introns - 1] == 1
    starts[introns + 1] -= lengths[introns + 1] == 1
    return TrackRuns(starts, codes)


def _select_scored_chains(predicted: PredictedChains, true: _ProjectedReference, stage: LevelCounts) -> PredictedChains:
    """Return the chains of `predicted` that are scored.

    Unless ``stage.truncated == "score"``, a chain at an edge or on a truncated true gene must overlap a contained one.
    """
    if stage.truncated == "score" or not (len(true.truncated[0]) or predicted.touches_boundary.any()):
        return predicted
    extents = predicted.chains.extents
    may_be_truncated = predicted.touches_boundary | overlaps_any(extents, true.truncated)
    is_kept = overlaps_any(extents, true.contained) | ~may_be_truncated
    confidence = None if predicted.confidence is None else predicted.confidence[is_kept]
    return PredictedChains(
        predicted.covered, predicted.chains.select_chains(is_kept), predicted.touches_boundary[is_kept], confidence
    )


def _split_by_containment(
    chains: Chains, starts: np.ndarray, ends: np.ndarray, shifts: np.ndarray
) -> tuple[Chains, IntervalArrays]:
    """Return the `chains` contained in one of the sorted regions `starts` to `ends`, and the others' clipped extents.

    Both are moved to the global axis by their region's entry of `shifts`.
    """
    low, high = chains.extents
    first = np.searchsorted(ends, low, side="right")
    stop = np.searchsorted(starts, high)
    first_region = first.clip(max=len(starts) - 1)
    is_contained = (starts[first_region] <= low) & (high <= ends[first_region])
    region_counts = np.maximum(stop - first, 0) * ~is_contained
    region = concatenate_ranges(first, region_counts)
    clipped_starts = np.maximum(low.repeat(region_counts), starts[region]) + shifts[region]
    clipped_ends = np.minimum(high.repeat(region_counts), ends[region]) + shifts[region]
    return chains.select_chains(is_contained).shift_chains(shifts[first_region[is_contained]]), (
        clipped_starts,
        clipped_ends,
    )


def _find_distinct_chains(table: TranscriptTable, scope: str) -> dict[SequenceStrand, Chains]:
    """Return the sorted, distinct chains of sections in `scope` for each strand of `table` that has any."""
    chain = table.get_chain_indices(scope)
    used, inverse = np.unique(chain, return_inverse=True)
    ranks = table.chains.take(used).compute_ranks()[inverse]
    strands = table.group_by_strand(np.flatnonzero(table.has_sections(scope)))
    distinct = [chain[rows[np.unique(ranks[rows], return_index=True)[1]]] for rows in strands.values()]
    chains = table.chains.take(np.concatenate([chain[:0], *distinct]))
    return dict(zip(strands, chains.split([len(strand_chains) for strand_chains in distinct]), strict=True))


def _compute_fingerprint(chains: dict[SequenceStrand, Chains]) -> str:
    """Return a 14-digit hexadecimal hash of `chains` and their strands."""
    digest = hashlib.sha256()
    for name, is_minus in sorted(chains):
        digest.update(f"{name}{'+-'[is_minus]}".encode())
        for column in chains[name, is_minus]:
            digest.update(column.tobytes())
    return digest.hexdigest()[:14]


def reduce_to_labels(annotation: Annotation, config: LabelConfig) -> Annotation:
    """Return what the labels of `config` can represent of `annotation` in their scope."""
    # Exon ids hold any transcript, and the "cds" scope sees nothing but the CDS.
    is_reduced = config.cds_label is not None and config.evaluation_scope != "cds"
    return _reduce_to_coding_labels(annotation, config) if is_reduced else annotation


def _reduce_to_coding_labels(annotation: Annotation, config: LabelConfig) -> Annotation:
    """Return the coding transcripts of `annotation`, with only those UTRs for which `config` has a label id."""
    sides = Role.FIVE_PRIME_UTR, Role.THREE_PRIME_UTR
    has_ids = [bool(get_role_ids(config, role) + get_role_ids(config, Role.UTR)) for role in sides]
    coding = annotation.table.take(annotation.table.has_sections("cds"))
    exons, cds = (coding.chains.take(coding[column]) for column in ("exons", "cds"))
    has_left, has_right = swap_by_strand(has_ids[0], has_ids[1], coding.is_minus)
    cds_starts, cds_ends = cds.extents
    left = exons.clip_chains(np.where(has_left, 0, cds_starts), cds_starts)
    right = exons.clip_chains(cds_ends, np.where(has_right, exons.extents[1], cds_ends))
    return annotation.copy_with(table=coding.replace_sections(Chains.join_chains([left, cds, right]), cds))
