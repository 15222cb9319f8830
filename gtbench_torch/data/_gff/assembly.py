"""Assemble the child features of one group into one or more transcripts."""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .._chains import (
    Chain,
    Interval,
    clip_chain,
    contains_interval,
    count_chain_bases,
    get_chain_gaps,
    merge_into_chain,
)
from .kinds import CDS, CODON, EXON, STOP, UTR


class ChildFeature(NamedTuple):
    """An exon, UTR, CDS or stop-codon row. ``origin`` is its ``Derives_from``."""

    start: int
    end: int
    kind: int
    strand: str
    id: str = ""
    protein: str = ""
    origin: str = ""
    phase: int = 0
    metadata_index: int = 0

    @property
    def span(self) -> Interval:
        return self[:2]


def find_gap_midpoints(spans: Iterable[Interval]) -> list[float]:
    """Return the midpoint of each gap between `spans`."""
    borders = []
    max_end = 0
    for start, end in sorted(spans):
        if 0 < max_end <= start:
            borders.append((max_end + start) / 2)
        max_end = max(max_end, end)
    return borders


def partition_by_start(children: list[ChildFeature], borders: list[float]) -> list[list[ChildFeature]]:
    """Partition `children` by their starts at the sorted `borders`. Empty partitions are omitted."""
    if not borders:
        return [children]
    groups: dict[int, list[ChildFeature]] = defaultdict(list)
    for child in children:
        groups[bisect.bisect(borders, child.start)].append(child)
    return list(groups.values())


def assemble_group(
    children: list[ChildFeature], strand: str
) -> Iterator[tuple[Chain, Chain, int, str, bool, list[ChildFeature]]]:
    """Yield the transcripts that `children` form: several for an operon, a polyprotein, or a repeated ID.

    Yields:
        The exons, the CDS, its phase, its gene ID if the CDS has a separate one, whether its stop codon is complete,
            and the child features that are specific to it.
    """
    coding = [child for child in children if child.kind == CDS]
    stops = [child.span for child in children if child.kind == STOP]
    structure = _ExonStructure(children)
    if groups := _split_coding_sequences(_remove_duplicate_rows(coding), structure, strand):
        stops = sorted(set(stops))
        origins = {child.origin for child in coding}
        for subset in groups:
            exons, cds, has_complete_stop = structure.build_chains(
                subset, _select_terminal_stops(subset, stops, strand)
            )
            yield (
                exons,
                cds,
                _get_initial_phase(subset, strand),
                subset[0].origin if len(origins) > 1 else "",
                has_complete_stop,
                subset,
            )
    elif borders := _find_borders_after_stops(stops, coding, strand):
        for subset in partition_by_start(children, borders):
            yield from assemble_group(subset, strand)
    else:
        exons, cds, has_complete_stop = structure.build_chains(coding, stops)
        yield (
            exons,
            cds if coding else (),
            _get_initial_phase(coding, strand),
            "",
            has_complete_stop or not coding,
            children,
        )


def infer_cds_from_codons(
    children: list[ChildFeature], start_codons: list[Interval], strand: str
) -> list[ChildFeature]:
    """Return CDS rows for `children` that have none: the exons from the start codon to the stop codon.

    The list is empty unless there is one codon of each kind. `start_codons` has the group's sorted start-codon rows.
    """
    exons = merge_into_chain(child.span for child in children if child.kind == EXON)
    if not exons:
        return []
    start_codon = merge_into_chain(
        start_codons[bisect.bisect(start_codons, exons[0][:1]) : bisect.bisect(start_codons, exons[-1][1:])]
    )
    stop_codon = merge_into_chain(child.span for child in children if child.kind == STOP)
    left, right = (start_codon, stop_codon) if strand == "+" else (stop_codon, start_codon)
    if not start_codon or not stop_codon or left[-1][1] > right[0][0]:
        return []
    # A codon may be split over rows, or be one row across an intron. A stop codon may lie just beyond the exons.
    if any(
        len(codon) > 1 and count_chain_bases(codon) > CODON for codon in (start_codon, stop_codon)
    ) or not clip_chain(exons, *start_codon[0]):
        return []
    return [ChildFeature(*run, CDS, strand) for run in clip_chain(exons, left[0][0], right[-1][1])]


def find_repeated_bases(children: list[ChildFeature], cds: Chain) -> Chain:
    """Return the intervals of ``cds`` in which consecutive CDS rows of ``children`` overlap, as at a -1 frameshift.

    A row within another repeats that row. So does one with another ID that overlaps by more than a codon.
    """
    coding = _remove_duplicate_rows([child for child in children if child.kind == CDS])
    rows: list[ChildFeature] = []
    for child in sorted(coding, key=lambda child: (child.start, -child.end, child.id)):
        if not rows or child.end > rows[-1].end:
            rows.append(child)
    return tuple(
        (right.start, left.end)
        for left, right in itertools.pairwise(rows)
        if right.start < left.end
        and (left.id == right.id or left.end - right.start <= CODON)
        and contains_interval(cds, right.start - 1, left.end + 1)
    )


def _remove_duplicate_rows(coding: list[ChildFeature]) -> list[ChildFeature]:
    """Return `coding` without the unnamed rows that start or end within a named row, which duplicate its exon."""

    def is_named(child: ChildFeature) -> bool:
        return bool(child.id or child.protein or child.origin)

    def is_within(position: int) -> bool:
        return contains_interval(named, position, position + 1)

    named = merge_into_chain(child.span for child in coding if is_named(child))
    return [child for child in coding if is_named(child) or not (is_within(child.start) or is_within(child.end - 1))]


def _group_by_field(coding: list[ChildFeature], field: str) -> list[list[ChildFeature]]:
    """Return the rows of `coding` grouped by their value of `field`."""
    groups: dict[object, list[ChildFeature]] = defaultdict(list)
    for child in coding:
        groups[getattr(child, field)].append(child)
    return list(groups.values())


def _split_coding_sequences(
    coding: list[ChildFeature], structure: _ExonStructure, strand: str
) -> list[list[ChildFeature]]:
    """Split the CDS rows `coding` into separate coding sequences by their attributes. Return [] if there is one."""
    for field in ("protein", "origin"):
        if len({getattr(child, field) for child in coding} - {""}) > 1:
            return _group_by_field(coding, field)

    # Many files give each row a unique ID, so IDs separate coding sequences only where no intron explains the rows.
    if len({child.id for child in coding}) < 2:
        return []
    if _are_separate_features(features := _group_by_field(coding, "id"), strand):
        return features
    ordered = sorted(coding)
    segments = [ordered[:1]]
    has_overlap = False
    for left, right in itertools.pairwise(ordered):
        if left.end - right.start > CODON:  # a frameshift repeats or skips up to a codon
            is_break = left.id != right.id and left.span != right.span
            has_overlap |= is_break
        else:
            is_apart = right.start - left.end > CODON
            is_break = is_apart and left.id != right.id and structure.has_utr_in(left.end, right.start)
        if is_break:
            segments.append([])
        segments[-1].append(right)
    if len(segments) == 1:
        return []
    if has_overlap and any(len({child.span for child in feature}) > 1 for feature in features):
        return features
    for segment in segments:
        chain = merge_into_chain(child.span for child in segment)
        if count_chain_bases(chain) % CODON or _get_initial_phase(segment, strand) or (has_overlap and len(chain) > 1):
            return []
    return segments


def _are_separate_features(features: list[list[ChildFeature]], strand: str) -> bool:
    """Return whether ``features``, the CDS rows grouped by ID, are one coding sequence each.

    An ID on several rows shows that IDs name features. That suffices if all are spliced, or all are complete codons.
    """
    spans = [{child.span for child in feature} for feature in features]
    if not all(feature[0].id for feature in features) or all(len(distinct) == 1 for distinct in spans):
        return False
    return all(len(distinct) > 1 for distinct in spans) or not any(
        count_chain_bases(distinct) % CODON or _get_initial_phase(feature, strand)
        for feature, distinct in zip(features, spans, strict=True)
    )


def _select_terminal_stops(coding: list[ChildFeature], stops: list[Interval], strand: str) -> list[Interval]:
    """Return those of the sorted, distinct `stops` that lie at the 3′ end of the CDS rows `coding`."""
    end = max(child.end for child in coding) if strand == "+" else min(coding).start
    index = bisect.bisect(stops, (end + 1,))
    return [stop for stop in stops[max(index - CODON - 1, 0) : index] if end <= stop[1]]


def _find_borders_after_stops(stop_rows: list[Interval], coding: list[ChildFeature], strand: str) -> list[float]:
    """Return the borders between genes that share an ID. Each of several complete codons in `stop_rows` ends a gene."""
    if len(stop_rows) < 2 or not coding:
        return []
    stops = {stop for stop in stop_rows if stop[1] - stop[0] == CODON}
    if len(stops) < 2:
        return []
    side = strand == "+"
    ends = {stop[side] for stop in stops}
    return [
        sum(gap) / 2
        for gap in get_chain_gaps(merge_into_chain([*stops, *(child.span for child in coding)]))
        if gap[not side] in ends
    ]


def _get_initial_phase(coding: list[ChildFeature], strand: str) -> int:
    """Return the phase of the 5′ row of `coding`. Of duplicate rows the highest is used, as a missing phase is 0."""
    if not coding:
        return 0
    return max((-child.start if strand == "+" else child.end, child.phase) for child in coding)[1]


class _ExonStructure:
    """The exon and UTR rows of one group. Its transcripts share one exon chain if they lie within it."""

    def __init__(self, children: list[ChildFeature]) -> None:
        self._rows = merge_into_chain([child.span for child in children if child.kind == EXON])
        self._ends = dict(self._rows)  # most CDS rows are complete exons, which saves a search
        utrs = [child.span for child in children if child.kind == UTR]
        self._exons = self._add_rows(self._rows, utrs)[0] if utrs else self._rows

    @functools.cached_property
    def _introns(self) -> Chain:
        return get_chain_gaps(self._rows)

    def has_utr_in(self, start: int, end: int) -> bool:
        """Return whether exon rows extend into the gap from `start` to `end` from both sides."""
        return end not in self._ends and all(
            contains_interval(self._rows, position - 1, position + 1) for position in (start, end)
        )

    def _add_rows(self, exons: Chain, rows: list[Interval]) -> tuple[Chain, list[Interval]]:
        """Return `exons` with `rows` added, and `rows` without the introns that they span."""
        if not exons:
            return merge_into_chain(rows), rows
        if all(contains_interval(self._rows, *row) for row in rows if self._ends.get(row[0]) != row[1]):
            return exons, rows
        rows = _remove_spanned_introns(rows, self._introns)
        return _extend_chain(exons, rows), rows

    def build_chains(self, coding: list[ChildFeature], stops: list[Interval]) -> tuple[Chain, Chain, bool]:
        """Return the exons, the CDS of `coding` and `stops`, and whether all bases of the stop codon were located."""
        exons, cds = self._add_rows(self._exons, [child.span for child in coding])
        has_complete_stop = True
        if stops:
            short = [stop for stop in stops if stop[1] - stop[0] <= CODON]
            exons = _extend_chain(exons, short)
            cds = cds + short
            # Split over two exons, and written as one row across the intron.
            for start, end in merge_into_chain(stop for stop in stops if stop[1] - stop[0] > CODON):
                overlapping = exons[max(bisect.bisect(exons, (start,)) - 1, 0) : bisect.bisect(exons, (end,))]
                runs = clip_chain(overlapping, start, end)
                has_complete_stop &= count_chain_bases(runs) >= CODON
                cds += runs
        return exons, merge_into_chain(cds), has_complete_stop


def _extend_chain(chain: Chain, rows: list[Interval]) -> Chain:
    """Return the union of `chain` and `rows`. Only the intervals within the range of the new rows are merged again."""
    new = [row for row in rows if not contains_interval(chain, *row)]
    if not new:
        return chain
    low = max(bisect.bisect(chain, min(new)[:1]) - 1, 0)
    high = bisect.bisect(chain, (max(end for _, end in new) + 1,))
    return chain[:low] + merge_into_chain([*chain[low:high], *new]) + chain[high:]


def _remove_spanned_introns(rows: list[Interval], introns: Chain) -> list[Interval]:
    """Return `rows` without the `introns` that they span. Such a row gives an extent, and does not fill the intron."""
    runs = []
    processed_count = 0
    for start, end in sorted(rows):
        first = bisect.bisect(introns, (start + 1,))
        last = bisect.bisect_left(introns, end, key=operator.itemgetter(1)) - 1
        if first > last:
            runs.append((start, end))
        else:
            runs += (start, introns[first][0]), (introns[last][1], end)
            runs += get_chain_gaps(
                introns[max(first, processed_count) : last + 1]
            )  # an earlier row gave the exons before this index
            processed_count = max(processed_count, last)
    return runs
