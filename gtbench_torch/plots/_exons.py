"""The exon-level figures: precision and recall, lengths, and the positions of errors."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ._charts import draw_cumulative_distribution
from ._figure_builder import FigureBuilder
from ._methods import MissingPlotDataError, Reports, make_methods, normalize_rows
from ._panel import set_panel_labels
from ._scales import draw_empty_message, set_categories, set_length_axis, set_percent_axis
from ._text import MUTED_COLOR, SMALL_FONT_SIZE, format_number, format_sample_sizes

_TIERS = {
    "Any overlap\n(neighborhood)": "neighborhood_hit",
    "Within GT\n(internal)": "internal_hit",
    "Covers GT\n(full coverage)": "full_coverage_hit",
    "Both ends exact\n(perfect boundary)": "perfect_boundary_hit",
}

#: The 100 counted bins are pooled into this many, because single exons are visible at full resolution.
_POSITION_BINS = 20


def plot_region_discovery(reports: Reports, *, figsize: float | tuple[float, float] | None = None) -> Figure:
    """Exon precision and recall (± standard error), from any overlap to exact ends. A steep fall means that exons are
    found but their ends are wrong: too short if "within" is above "covers", and too long if it is below.

    The standard errors need ``details=True``, and are left out otherwise.
    """
    methods = make_methods(reports, "plot_region_discovery", "REGION_DISCOVERY")
    builder = FigureBuilder(figsize)
    builder.add_method_legend(methods, [f"{int(method.counts['pred']):,} exons" for method in methods], marker=True)
    panels = builder.add_row(3.5, (1, 1), below=0.6)
    for ax, measure, track, population in zip(
        panels, ("precision", "recall"), ("pred", "gt"), ("predicted", "GT"), strict=True
    ):
        keys = [f"{tier}_{measure}" for tier in _TIERS.values()]
        for method_index, method in enumerate(methods):
            x = np.arange(len(keys)) + (method_index - (len(methods) - 1) / 2) * min(0.05, 0.4 / len(methods))
            values, errors = np.array([(method.get_scalar(key), method.get_standard_error(key)) for key in keys]).T
            ax.plot(x, values, color=method.color, marker=method.marker, markersize=4, linewidth=1.4)
            ax.vlines(x, values - errors, values + errors, color=method.color, linewidth=1.3)
            caps = np.tile(x, 2)
            ax.hlines(np.append(values - errors, values + errors), caps - 0.04, caps + 0.04, color=method.color, lw=1)
        exon_counts = [int(method.counts[track]) for method in methods]
        if not any(exon_counts):
            draw_empty_message(ax, f"No {population} exons")
        set_categories(ax, "x", list(_TIERS))
        ax.tick_params(axis="x", labelsize=SMALL_FONT_SIZE)
        ax.set_xlim(-0.4, len(keys) - 0.6)
        set_percent_axis(ax, "y", 1.03, -0.03)
        set_panel_labels(ax, f"Exon {measure} ({format_sample_sizes(exon_counts)})", y=f"Share of {population} exons")
    return builder.build_figure()


def plot_section_lengths(reports: Reports, *, figsize: float | tuple[float, float] | None = None) -> Figure:
    """The lengths of the predicted exons against those of the true ones; a curve left of the truth's means exons that
    are too short or in fragments. EMD is the mean distance between a sequence's two sets of lengths.

    Needs ``details=True``.
    """
    methods = make_methods(reports, "plot_section_lengths", "DIAGNOSTIC_DEPTH", details=True)
    targets = [np.sort(method.get_records("gt")["length"]) for method in methods]
    curves: list[tuple[str, np.ndarray, dict[str, Any]]]
    if all(np.array_equal(target, targets[0]) for target in targets):
        curves = [(f"GT (n = {len(targets[0]):,})", targets[0], {"color": "#C4C4C4", "linewidth": 6})]
    else:
        curves = [
            (f"GT of {method.name} (n = {len(target):,})", target, {"color": method.color, "linestyle": ":"})
            for method, target in zip(methods, targets, strict=True)
        ]
    for method in methods:
        lengths = method.get_records("pred")["length"]
        distance = method.get_scalar("length_emd_mean")
        note = "" if np.isnan(distance) else f", EMD {format_number(distance)} bp"
        curves.append((f"{method.name} (n = {len(lengths):,}{note})", lengths, {"color": method.color}))
    builder = FigureBuilder(figsize)
    handles = [Line2D([], [], **{"linewidth": 2.5, **style}) for *_, style in curves]
    builder.add_legend(handles, [label for label, *_ in curves])
    (ax,) = builder.add_row(3.2)
    for _, lengths, style in curves:
        draw_cumulative_distribution(ax, lengths, **style)
    if not any(len(lengths) for _, lengths, _ in curves):
        draw_empty_message(ax, "No exons")
    set_length_axis(ax, max(lengths.max(initial=1) for _, lengths, _ in curves))
    set_percent_axis(ax, "y", 1.03, -0.02)
    set_panel_labels(ax, "Exon lengths", "Length (bp)", "Cumulative share of exons")
    return builder.build_figure()


def plot_position_bias(reports: Reports, *, figsize: float | tuple[float, float] | None = None) -> Figure:
    """Where the missed and the falsely added exon bases lie, from the start of a sequence's first true exon to the end
    of its last; false bases outside that span are left out. This is a position in the gene only if each sequence holds
    one. The dotted line is an even spread, but both ends are always exon, so missed bases gather there.
    """
    methods = make_methods(reports, "plot_position_bias", "DIAGNOSTIC_DEPTH")
    settings = [method.report.layout.settings for method in methods]
    if any(
        method_settings.unit == "gene" or (method_settings.unit is None and method_settings.levels is not None)
        for method_settings in settings
    ):
        raise MissingPlotDataError(
            "plot_position_bias needs sequences that are one gene each, and these are contigs or loci cut from them "
            "(the unit is the gene). Positions are relative to the contig; use plot_sites or report.errors()"
        )
    results = [method.results for method in methods]
    counts = np.array(
        [[method_results[f"position_bias_histogram_{kind}"] for method_results in results] for kind in ("fn", "fp")]
    )
    counts = counts.reshape(2, len(methods), _POSITION_BINS, -1).sum(-1)
    shares = normalize_rows(counts)
    builder = FigureBuilder(figsize)
    builder.add_method_legend(methods, [f"{fn:,} missed, {fp:,} false" for fn, fp in counts.sum(-1).T], marker=True)
    for ax, kind, panel in zip(builder.add_row(3.2, (1, 1)), ("missed", "false"), shares, strict=True):
        for method, method_shares in zip(methods, panel, strict=True):
            x = (np.arange(_POSITION_BINS) + 0.5) / _POSITION_BINS
            ax.plot(
                x, method_shares, color=method.color, marker=method.marker, markersize=4, linewidth=1.5, clip_on=False
            )
        ax.axhline(1 / _POSITION_BINS, color=MUTED_COLOR, linestyle=":", linewidth=1.2, zorder=1)
        ax.set_ylim(0, 1.08 * max(np.nan_to_num(shares).max(), 2 / _POSITION_BINS))
        ax.yaxis.set_major_locator(MaxNLocator(5, steps=(1, 2, 5, 10)))
        ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        set_percent_axis(ax, "x")
        y_label = f"Share of {kind} bases per {1 / _POSITION_BINS:.0%} bin"
        set_panel_labels(
            ax, f"{kind.capitalize()} bases", "Position between a sequence's first and last GT exon", y_label
        )
        if np.isnan(panel).all():
            draw_empty_message(ax, f"No {kind} bases")
    return builder.build_figure()
