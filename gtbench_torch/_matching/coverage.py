"""The covered regions on which two annotations are scored: complete sequences, or intervals of them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._engine.coordinates import get_direction
from .._errors import make_value_error
from ..data._annotation import Annotation
from ..data._axis import find_overlaps, flag_contained_rows
from ..data._chains import (
    GenomicIntervals,
    IntervalArrays,
    expand_to_both_strands,
    merge_sorted_intervals,
    sort_endpoints,
)
from ..data._genome import Genome
from ..data._names import parse_sequence_names
from ..data._predictions import PredictedChains
from ..data._reference_sites import check_against_genome, count_masked_genes
from ..data._regions import Regions, read_regions
from ..data._transcripts import TranscriptTable
from .circular import find_circular_sequences
from .compare import Source, get_renamed_lengths, prepare_annotation_pair


class Coverage(NamedTuple):
    """Two annotations with the same sequences, and the regions to score."""

    preds: Annotation
    target: Annotation
    #: Sorted by name and strand, and then from left to right.
    regions: GenomicIntervals
    #: A sequence whose length is unknown, if there is one. Then each ends just after its last gene.
    unknown_length: str | None
    #: The target's genes in the covered regions that lie on unknown bases of the genome.
    masked_gene_count: int


def resolve_coverage(
    preds: Source,
    target: Source,
    scope: str,
    sequences: Sequence[str] | None,
    regions: Regions | None,
    rename: Mapping[str, str] | None,
    genome: Genome | None,
    stop_codons: Collection[str],
    track_scope: str,
) -> Coverage:
    """Return the annotations and the regions that the arguments of `evaluate` select.

    A sequence of unknown length extends past all its sections in `track_scope`.
    """
    selected_names = None if sequences is None else parse_sequence_names(sequences)
    intervals = None if regions is None else read_regions(regions)
    if intervals is not None and not (
        selected_names := [name for name in intervals if selected_names is None or name in selected_names]
    ):
        raise make_value_error("{regions} has none on the {sequences}")
    preds, target = prepare_annotation_pair(
        preds,
        target,
        scope,
        rename,
        selected_names,
        genome,
        stop_codons,
        "sequences" if intervals is None else "regions",
    )
    genome_lengths = {} if genome is None else get_renamed_lengths(genome, rename)
    lengths = _resolve_lengths(preds, target, genome_lengths)
    names = selected_names or list(dict.fromkeys([*target.sequence_names, *preds.sequence_names, *lengths]))
    if genome is not None and not (names := [name for name in names if name in genome_lengths]):
        raise make_value_error("{genome} has none of the sequences to score")
    circular = {name: lengths[name] for name in find_circular_sequences(preds, target) if name in lengths}
    preds, target = (
        annotation.copy_with(
            table=annotation.table.select_sequences(names), lengths=annotation.sequence_lengths | circular
        )
        for annotation in (preds, target)
    )

    unknown = None
    if intervals is None:
        if unknown := next((name for name in names if name not in lengths), None):
            table = TranscriptTable.concatenate_tables([preds.table, target.table])
            lengths = table.compute_max_by_sequence(
                table.get_extents(track_scope)[1] + 1
            )  # one base more closes the last gene
        intervals = {name: (np.zeros(1, np.int64), np.array([lengths[name]])) for name in names if lengths.get(name)}
    for name in intervals.keys() & genome_lengths.keys() & set(names) if regions is not None else ():
        if (end := int(intervals[name][1][-1])) > genome_lengths[name]:
            raise make_value_error(
                "{regions} reaches base {:,} of {!r}, past its end at {:,}", end, name, genome_lengths[name]
            )
    covered = expand_to_both_strands({name: intervals[name] for name in names if name in intervals})
    masked_gene_count = 0
    if genome is not None:
        old_names = {new: old for old, new in (rename or {}).items() if old in genome.lengths}
        scored = target.table.take(flag_contained_rows(covered, target.table, scope))
        scored = scored.rename_sequences([old_names.get(name, name) for name in names])
        check_against_genome(scored, target.source, genome, stop_codons)
        masked_gene_count = count_masked_genes(scored, scope, genome)
    return Coverage(preds, target, covered, unknown, masked_gene_count)


def _resolve_lengths(preds: Annotation, target: Annotation, genome_lengths: Mapping[str, int]) -> dict[str, int]:
    """Return the sequence lengths, from `genome_lengths`, else `target`, else `preds`.

    A length that genes exceed is dropped. Raises ValueError if a gene starts beyond its sequence's end in the genome.
    """
    lengths = {**preds.sequence_lengths, **target.sequence_lengths, **genome_lengths}
    for annotation in (target, preds) if lengths else ():
        last_starts, last_ends = map(annotation.table.compute_max_by_sequence, annotation.table.get_extents())
        circular = find_circular_sequences(annotation, target)
        for name in last_starts:
            if name in genome_lengths and last_starts[name] >= genome_lengths[name]:
                length = genome_lengths[name]
                cause = f"{annotation.source} has genes beyond the end of {name!r}, which is {length:,} bases long"
                raise make_value_error("{} in {genome}; give the assembly that was annotated", cause)
            # The file described a part of the sequence.
            if name in lengths and last_ends[name] > lengths[name] * (1 + (name in circular)):
                del lengths[name]
    return lengths


def split_between_genes(regions: GenomicIntervals, tables: Iterable[TranscriptTable], scope: str) -> GenomicIntervals:
    """Split `regions` midway between the transcripts of `tables`, and order the parts of each in reading direction.

    Each split has background on both sides.
    """
    edges = regions.global_starts
    lengths = regions.lengths
    occupied = [find_overlaps(regions, table, scope)[2] for table in tables]
    starts, ends = merge_sorted_intervals(*sort_endpoints(*map(np.concatenate, zip(*occupied, strict=True))), gap=1)
    is_inner = np.diff(edges.searchsorted(starts, side="right")) == 0
    lows = np.sort(np.append(edges, (ends[:-1] + starts[1:])[is_inner] // 2))
    region_index = edges.searchsorted(lows, side="right") - 1
    highs = np.minimum(np.append(lows[1:], np.iinfo(np.int64).max)[: len(lows)], (edges + lengths)[region_index])
    shifts = (regions.starts - edges)[region_index]
    loci = regions.take(region_index)._replace(starts=lows + shifts, ends=highs + shifts)
    return loci.take(np.lexsort((lows * get_direction(loci.reverse), region_index)))


def clip_predicted_chains(
    regions: GenomicIntervals, table: TranscriptTable, scope: str, extents: IntervalArrays
) -> PredictedChains:
    """Return the sections of `table` as a model would predict them: clipped to `regions`, from left to right.

    `extents` has each row's extent in the label track, which decides whether it touches an end of its region.
    """
    rows, region_index, (starts, ends) = find_overlaps(regions, table, scope)
    order = np.argsort(starts, kind="stable")
    rows, region_index, starts, ends = (column[order] for column in (rows, region_index, starts, ends))
    lows = regions.global_starts[region_index]
    chains = table.chains.take(table.get_chain_indices(scope)[rows]).shift_chains(lows - regions.starts[region_index])
    chains = chains.clip_chains(starts, ends)
    at_edge = (extents[0][rows] <= regions.starts[region_index]) | (extents[1][rows] >= regions.ends[region_index])
    has_sections = chains.sizes > 0
    return PredictedChains(regions, chains.select_chains(has_sections), at_edge[has_sections])


def find_outermost_rows(regions: GenomicIntervals, table: TranscriptTable) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return, for the left and the right side, the rows that are outermost in a region, and that region's index.

    A row that is not contained in its region is omitted.
    """
    rows, region_index, (starts, ends) = find_overlaps(regions, table, "transcript_exon")
    lows, highs = table.get_extents()
    is_contained = ends - starts == (highs - lows)[rows]
    sides = []
    for order in (np.argsort(starts, kind="stable"), np.argsort(-ends, kind="stable")):
        firsts = order[np.unique(region_index[order], return_index=True)[1]]
        firsts = firsts[is_contained[firsts]]
        sides.append((rows[firsts], region_index[firsts]))
    return sides
