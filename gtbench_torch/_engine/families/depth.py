"""Exon length distributions, and the relative positions of errors along a gene."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._ops.count.columns import Column
from ..counters import FRACTION_BITS, Counters
from ..family import Family, Scores
from ..intervals import Intervals
from ..ratios import Counts, Distribution, Ratio
from ..tables import Tables

_BIN_COUNT = 100
_LENGTH_BITS = 31


class DepthFamily(Family):
    name = "DIAGNOSTIC_DEPTH"
    headline = ("length_emd_mean",)

    def count(self, tables: Tables, counters: Counters) -> None:
        for name, sections in (("gt", tables.gt.sections), ("pred", tables.pred.sections)):
            counters.add(name, sections.opens)
            counters.add(f"{name}_bases", sections.length)
            counters.record(name, sections.length > 0, length=sections.length)
        _count_length_distance(tables, counters)
        _count_positions(tables, counters, "fn", tables.deletions)
        _count_positions(tables, counters, "fp", tables.insertions)

    def scalars(self, counts: Counts) -> dict[str, Ratio]:
        return {
            **{f"{t}_section_length_mean": Ratio(counts[f"{t}_bases"], counts[t], None) for t in ("gt", "pred")},
            "length_emd_mean": Distribution(counts, "emd").mean(higher_is_better=False),
        }

    def results(self, scores: Scores) -> dict[str, Any]:
        results: dict[str, Any] = {
            f"position_bias_histogram_{kind}": _compute_position_histogram(scores.counts, kind) for kind in ("fn", "fp")
        }
        distances = None
        if scores.details is not None:
            results |= {f"{t}_segment_lengths": scores.details.lists[t]["length"].tolist() for t in ("gt", "pred")}
            distances = self.scalars(scores.details.per_sequence)["length_emd_mean"].values()
            distances = distances[~np.isnan(distances)]
        results["length_emd"] = Distribution(scores.counts, "emd").summary(scores.zero_division, distances)
        return {self.name: results}


def _count_length_distance(tables: Tables, counters: Counters) -> None:
    """Count each sequence's Wasserstein-1 distance of exon lengths: the area between the two quantile functions.

    With n and m lengths, put the quantiles on a grid of n * m steps. Every strip on which both functions are constant
    starts where a length of one track does.
    """
    tracks = tables.gt.sections, tables.pred.sections
    ranges = [sections.within(tables.sequences) for sections in tracks]
    sequence_indices = [tables.sequence_of(sections.table) for sections in tracks]
    # Sorted by sequence first, so each sequence keeps its rows.
    lengths = [
        (sequence_index << _LENGTH_BITS | sections.length).sort() & (1 << _LENGTH_BITS) - 1
        for sequence_index, sections in zip(sequence_indices, tracks, strict=True)
    ]

    def sum_strip_areas(this: int, other: int, with_shared_starts: bool) -> Column:
        this_range = ranges[this].at(sequence_indices[this])
        other_range = ranges[other].at(sequence_indices[this])
        start = (tracks[this].table.index - this_range.first) * other_range.size
        rank = start // this_range.size
        width = (start + other_range.size).min((rank + 1) * this_range.size) - start
        area = abs(lengths[this] - lengths[other][other_range.first + rank]) * width
        return ranges[this].sum(area if with_shared_starts else area * (rank * this_range.size != start))

    area = sum_strip_areas(0, 1, True) + sum_strip_areas(1, 0, False)
    n = ranges[0].size
    m = ranges[1].size
    remainder = area % (n * m)
    # Divided by n and then by m, as the rest times 2**30 need not fit.
    fraction = ((remainder // n << FRACTION_BITS) + (remainder % n << FRACTION_BITS) // n) // m
    counters.add_distribution("emd", n.min(m) > 0, area // (n * m), fraction)


def _count_positions(tables: Tables, counters: Counters, kind: str, errors: Intervals) -> None:
    """Add the intervals `errors` to the position histogram `kind`, each as a difference of two prefix counts.

    The bases before x fill all bins below x's, and part of that one. With n = 100q + r, a full bin holds q bases, or
    one more as r decides; `_compute_position_histogram` adds those up.
    """
    gt = tables.gt.sections
    gt_range = gt.within(tables.sequences).at(tables.sequence_of(errors.table))
    first = gt.start[gt_range.first]
    span = (gt.end[gt_range.last] - first) * (gt_range.size > 0)
    for position, sign in ((errors.start, -1), (errors.end, 1)):
        x = (position - first).max(0).min(span)
        bin_index = x * _BIN_COUNT // span
        axis = bin_index, _BIN_COUNT + 1
        counters.add(
            f"{kind}.partial", (x - (bin_index * span + _BIN_COUNT - 1) // _BIN_COUNT) * sign, axis, coarse=True
        )
        counters.add(f"{kind}.quotient", span // _BIN_COUNT * sign, axis, coarse=True)
        counters.add(f"{kind}.remainder", (span > 0) * sign, (span % _BIN_COUNT, _BIN_COUNT), axis, coarse=True)


def _compute_position_histogram(counts: Counts, kind: str) -> list[int]:
    """Return the position histogram `kind` from the counters of `_count_positions`."""

    def sum_higher_bins(values: np.ndarray) -> np.ndarray:
        return values[..., :0:-1].cumsum(-1)[..., ::-1]

    extra_bases = np.diff(-(-np.outer(np.arange(_BIN_COUNT), np.arange(_BIN_COUNT + 1)) // _BIN_COUNT))
    full = sum_higher_bins(counts[f"{kind}.quotient"]) + (
        sum_higher_bins(counts[f"{kind}.remainder"]) * extra_bases
    ).sum(0)
    return (counts[f"{kind}.partial"][:_BIN_COUNT] + full).tolist()
