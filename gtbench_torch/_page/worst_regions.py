"""Select the regions whose tracks the HTML report shows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from .._engine.rows import RowId
from .._errors import escape_unprintable
from .._report import Report
from .._report.gene_names import find_overlapping_gene_ids
from .._report.tracks import SequenceRuns, add_plot_margin, get_sequence_runs

#: A row with more genes or more bases than this is not drawn whole, as its exons could not be made out.
_MAX_GENES = 3
_MAX_LENGTH = 200_000
_KEYS = ("perfect_boundary_hit_recall", "perfect_boundary_hit_precision")


class TrackRegion(NamedTuple):
    """An interval of one strand. The fields are in the order of the arguments of ``plot_tracks``."""

    id: RowId
    start: int
    end: int
    reverse: bool


def select_worst_regions(reports: Mapping[str, Report], count: int) -> dict[TrackRegion, list[str]]:
    """Return the `count` worst regions of each of `reports`, with a sentence for every method that selected them."""
    reasons_by_region: dict[TrackRegion, list[str]] = {}
    for name, report in reports.items():
        genes = dict(_select_worst_genes(report, count)) if _has_rows_with_many_genes(report) else {}
        for region, reason in (genes or _select_worst_sequences(report, count)).items():
            reasons_by_region.setdefault(_crop_region(region, reports), []).append(
                f"Among the worst for {name}: {reason}."
            )
    return reasons_by_region


def format_region_title(region: TrackRegion, reports: Mapping[str, Report]) -> str:
    """Return the heading of the figure of `region`. If `reports` have a reference, it starts with the gene ids."""
    strand_suffix = ", reverse strand" if region.reverse else ""
    location = f"{escape_unprintable(str(region.id))}: {region.start:,} to {region.end:,}{strand_suffix}"
    report = next(iter(reports.values()))
    reference = report.reference
    scope = report.label_config.evaluation_scope
    genes = [] if reference is None else find_overlapping_gene_ids(reference, scope, *region)
    if not genes:
        return f"Sequence {location}"
    suffix = f" and {len(genes) - _MAX_GENES:,} more" if len(genes) > _MAX_GENES else ""
    return f"{', '.join(map(escape_unprintable, genes[:_MAX_GENES]))}{suffix} on {location}"


def _crop_region(region: TrackRegion, reports: Mapping[str, Report]) -> TrackRegion:
    """Return `region` without the flanks in which no track of `reports` has a gene, which can be most of a row."""
    edges = []
    for report in reports.values():
        if region.id not in report.sequence_ids:
            continue
        background = report.label_names.index("NONCODING")
        for runs in get_sequence_runs(report, region.id):
            is_genic = (runs.target != background) | (runs.pred != background)
            is_visible = is_genic & (runs.end > region.start) & (runs.start < region.end)
            if runs.reverse == region.reverse and is_visible.any():
                edges += [int(runs.start[is_visible][0]), int(runs.end[is_visible][-1])]
    low, high = add_plot_margin(min(edges, default=region.start), max(edges, default=region.end))
    return region._replace(start=max(low, region.start), end=min(high, region.end))


def _has_rows_with_many_genes(report: Report) -> bool:
    """Return whether any row of `report` has more than `_MAX_GENES` genes."""
    scores = report.family_scores.get("GENE_MATCH")
    if scores is None or scores.details is None:
        return False
    genes = scores.family.gene_columns(scores.details)
    return int(np.bincount(genes["sequence"]).max(initial=0)) > _MAX_GENES


def _select_worst_genes(report: Report, count: int) -> Iterator[tuple[TrackRegion, str]]:
    """Yield the region and the reason for each incorrect gene among the `count` worst of `report`."""
    columns = report.worst(count, by="gene")
    for values in zip(*columns.values(), strict=True):
        gene = dict(zip(columns, values, strict=True))
        if not gene["correct"]:
            runs = _find_row(report, gene["id"], gene["start"], gene["reverse"])
            exact = f"{gene['exact_exons']:,} of its {gene['exon_count']:,} exons exact"
            name = "a gene" if gene.get("gene_id") is None else f"the gene {escape_unprintable(gene['gene_id'])},"
            reason = f"{name} with the outcome “{gene['outcome'].replace('_', ' ')}”, and {exact}"
            yield _make_padded_region(gene["id"], runs, gene["start"], gene["end"]), reason


def _select_worst_sequences(report: Report, count: int) -> dict[TrackRegion, str]:
    """Return the `count` worst regions, alternately by recall and by precision, each with the reason.

    By F1 alone, rows with no gene and one stray exon would outrank the mispredicted genes.
    """
    keys = [key for key in _KEYS if key in report.scalars] or [report.default_ranking_key]
    selected: dict[TrackRegion, str] = {}
    for rank in itertools.zip_longest(*(_select_worst_by_key(report, count, key) for key in keys)):
        for region, reason in filter(None, rank):
            selected.setdefault(region, reason)
    return dict(itertools.islice(selected.items(), count))


def _select_worst_by_key(report: Report, count: int, key: str) -> Iterator[tuple[TrackRegion, str]]:
    """Yield a region and a reason for each of the `count` worst rows by `key`. Crop large rows to the longest error."""
    columns = report.worst(count, by=key)
    for name, start, end, reverse, value in zip(
        *(columns[field] for field in (*TrackRegion._fields, key)), strict=True
    ):
        runs = _find_row(report, name, start, reverse)
        mismatch_indices = np.flatnonzero(runs.target != runs.pred)
        if not len(mismatch_indices):
            continue
        genes = _find_gene_intervals(runs, report.label_names.index("NONCODING"))
        if len(genes) <= _MAX_GENES and end - start <= _MAX_LENGTH:
            yield TrackRegion(name, start, end, reverse), f"{key} is {value:.3f}"
            continue
        longest = mismatch_indices[np.argmax((runs.end - runs.start)[mismatch_indices])]
        low = int(runs.start[longest])
        high = int(runs.end[longest])
        within = (gene for gene in genes if gene[0] <= low < gene[1])
        low, high = next(within, (low, min(high, low + _MAX_LENGTH)))
        yield (
            _make_padded_region(name, runs, low, high),
            f"{key} is {value:.3f} in the whole row; this is its longest error",
        )


def _find_row(report: Report, name: RowId, position: int, reverse: bool) -> SequenceRuns:
    """Return the runs of the row of the sequence `name` that contains `position` on the strand `reverse`."""
    rows = get_sequence_runs(report, name)
    return next(runs for runs in rows if runs.reverse == reverse and runs.start[0] <= position < runs.end[-1])


def _find_gene_intervals(runs: SequenceRuns, background: int) -> list[tuple[int, int]]:
    """Return the start and end of each maximal interval of ``runs.target`` without the label `background`."""
    steps = np.diff((runs.target != background).astype(np.int8), prepend=0, append=0)
    return list(zip(runs.start[steps[:-1] == 1].tolist(), runs.end[steps[1:] == -1].tolist(), strict=True))


def _make_padded_region(name: RowId, runs: SequenceRuns, start: int, end: int) -> TrackRegion:
    """Return the region from `start` to `end` with a margin, clipped to the row `runs`."""
    low, high = add_plot_margin(start, end)
    return TrackRegion(name, max(low, int(runs.start[0])), min(high, int(runs.end[-1])), runs.reverse)
