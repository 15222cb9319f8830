"""The bases of a CDS in the order of translation, in which a frameshift repeats some."""

from __future__ import annotations

import bisect
import itertools

from ._chains import Chain, contains_interval


def split_at_repeats(cds: Chain, repeated_bases: Chain) -> Chain:
    """Return the intervals to concatenate for translation: ``cds``, split to overlap in each of ``repeated_bases``.

    >>> split_at_repeats(((0, 8), (20, 23)), ((5, 6),))
    ((0, 6), (5, 8), (20, 23))
    """
    if not (repeats := [interval for interval in repeated_bases if contains_interval(cds, *interval)]):
        return cds
    starts, ends = zip(*cds, *repeats, strict=True)
    return tuple(zip(sorted(starts), sorted(ends), strict=True))


def find_codon_indices(intervals: Chain, strand: str, phase: int, codons: list[Chain]) -> list[int | None]:
    """Return the index of each of ``codons`` in the translation of ``intervals``; None if no codon starts there.

    >>> find_codon_indices(((0, 4), (10, 15)), "+", 0, [((3, 4), (10, 12)), ((10, 13),)])
    [1, None]
    """
    if strand == "-":
        intervals = _mirror_chain(intervals)
        codons = [_mirror_chain(codon) for codon in codons]
    offsets = list(itertools.accumulate((end - start for start, end in intervals), initial=-phase))

    def find_index(position: int) -> int | None:
        last = bisect.bisect(intervals, (position + 1,)) - 1
        for index in range(max(last - 1, 0), last + 1):  # a repeated base lies in two intervals
            start, end = intervals[index]
            if position < end and (offset := offsets[index] + position - start) % 3 == 0:
                return offset // 3
        return None

    return [find_index(codon[0][0]) for codon in codons]


def _mirror_chain(chain: Chain) -> Chain:
    """Return ``chain`` with negated coordinates, so that the minus strand reads from left to right."""
    return tuple((-end, -start) for start, end in reversed(chain))
