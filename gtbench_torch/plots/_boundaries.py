"""The figures of boundaries: their shifts, the precision and recall of sites, and the overlap of exons."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from .._engine.tables import SITES
from ._charts import (
    add_count_matrices,
    compute_bar_panel_width,
    compute_panel_height,
    draw_box_plots,
    draw_cumulative_distribution,
    draw_grouped_rates,
    set_method_titles,
)
from ._color_bar import ColorBar
from ._figure_builder import FigureBuilder
from ._genes import add_transcript_class_bars
from ._methods import Method, Reports, divide_or_nan, make_methods
from ._panel import Panel, set_panel_labels
from ._scales import (
    draw_empty_message,
    draw_row_notes,
    set_length_axis,
    set_percent_axis,
    set_row_axis,
    set_signed_log_axis,
    set_ticks,
)
from ._size import DEFAULT_WIDTH
from ._text import SMALL_FONT_SIZE, TEXT_COLOR, format_number, format_percent, format_sample_sizes

_SMALL_SHIFT_BP = 2
_ELIGIBLE_RATE_KEY = "boundary_shift_eligible_rate"
_MIN_ELIGIBLE_RATE = 0.25
_NO_SHIFTS_MESSAGE = "No shifted boundaries"

_MAX_LANDSCAPE_OFFSET = 10
_MAX_COLUMN_COUNT = 4
#: The margins beside a landscape for its labels and for a color bar, in inches.
_LABEL_MARGIN = 0.85
_COLOR_BAR_MARGIN = 1.1


def plot_boundary_shifts(reports: Reports, *, figsize: float | tuple[float, float] | None = None) -> Figure:
    """How far off the wrong boundaries are, in the transcripts whose exons are all found (outlined in a). The other
    panels describe those eligible transcripts alone, so they say little about a method marked ⚠ (under 25%
    eligible). Boxes show the median, the quartiles, and the 5th and 95th percentiles.

    Needs ``details=True``.
    """
    methods = make_methods(reports, "plot_boundary_shifts", "STRUCTURAL_COHERENCE", details=True)
    offsets, is_terminal = zip(*map(_get_shift_offsets, methods), strict=True)
    sizes = [abs(method_offsets) for method_offsets in offsets]
    max_size = max(method_sizes.max(initial=1) for method_sizes in sizes)
    builder = FigureBuilder(figsize)
    add_transcript_class_bars(
        builder, methods, "a  Transcript classes, with the eligible ones outlined", mark_eligible=True
    )

    notes = [
        f"n = {len(method_sizes):,}{_format_eligibility_warning(method)}, "
        f"median {format_number(float(np.median(method_sizes)))} bp, "
        f"{format_percent(np.mean(method_sizes <= _SMALL_SHIFT_BP))} ≤ {_SMALL_SHIFT_BP} bp"
        if len(method_sizes)
        else "no shifts"
        for method, method_sizes in zip(methods, sizes, strict=True)
    ]
    builder.add_method_legend(methods, notes)
    left, right = builder.add_row(2.6, (1, 1))
    for method, method_sizes in zip(methods, sizes, strict=True):
        draw_cumulative_distribution(left, method_sizes, color=method.color)
    left.axvline(_SMALL_SHIFT_BP, color=TEXT_COLOR, linestyle=":", linewidth=1.2)
    set_length_axis(left, max_size)
    set_percent_axis(left, "y", 1.03)
    set_panel_labels(left, "b  Size of the shifts", "|Offset| (bp)", "Cumulative share of shifts")
    _draw_shift_densities(right, methods, offsets)
    if not any(map(len, sizes)):
        draw_empty_message(left, _NO_SHIFTS_MESSAGE)
        draw_empty_message(right, _NO_SHIFTS_MESSAGE)

    _add_shift_box_plots(builder, methods, sizes, is_terminal, max_size)
    return builder.build_figure()


def _format_eligibility_warning(method: Method) -> str:
    """Return a warning sign if the eligible rate of `method` is under `_MIN_ELIGIBLE_RATE`."""
    eligible_rate = method.get_scalar(_ELIGIBLE_RATE_KEY)
    return " ⚠" if eligible_rate < _MIN_ELIGIBLE_RATE else ""


def _get_shift_offsets(method: Method) -> tuple[np.ndarray, np.ndarray]:
    """Return the nonzero boundary offsets of `method`, and whether each boundary is terminal."""
    shifts = method.get_records("shifts")
    offsets = np.append(shifts["start"], shifts["end"])
    is_terminal = np.append(shifts["first"], shifts["last"])
    return offsets[offsets != 0], is_terminal[offsets != 0] != 0


def _draw_shift_densities(ax: Panel, methods: Sequence[Method], offsets: Sequence[np.ndarray]) -> None:
    """Draw the density of each method's signed `offsets`, clipped to about the central 98% of all offsets."""
    pooled = np.concatenate(offsets)
    low = -10
    high = 10
    if len(pooled):
        low = min(low, np.quantile(pooled, 0.01, method="lower"))
        high = max(high, np.quantile(pooled, 0.99, method="higher"))
    # Bins are one base wide near 0 and then double, so that narrow and wide distributions are both readable.
    positive_edges = np.append(np.arange(6), 5 * 2 ** np.arange(1, 30)) + 0.5
    edges = np.unique(np.clip(np.append(-positive_edges, positive_edges), low - 0.5, high + 0.5))
    densities = np.array(
        [
            np.histogram(method_offsets, edges)[0] / np.diff(edges) / max(len(method_offsets), 1)
            for method_offsets in offsets
        ]
    )
    for method, density in zip(methods, densities, strict=True):
        ax.stairs(density if density.any() else density * np.nan, edges, baseline=None, color=method.color, lw=1.6)
    set_signed_log_axis(ax, edges[0], edges[-1], linear=3)
    # On a linear axis, the peak of a stop codon, or of a method with one shift, would flatten all else.
    ax.set_ylim(1e-4, 1)  # else an older matplotlib autoscales, and warns if there is no data
    ax.set_yscale("log")
    set_ticks(ax, "y", (1e-4, 1e-3, 1e-2, 0.1, 1), ("0.01%", "0.1%", "1%", "10%", "100%"), grid=True)
    ax.set_ylim(max(densities[densities > 0].min(initial=0.01) / 2, 3e-5), 1.3)
    clipped_fraction = np.count_nonzero((pooled < low) | (pooled > high)) / max(len(pooled), 1)
    title = f"c  Direction of the shifts ({format_percent(clipped_fraction)} clipped)"
    set_panel_labels(ax, title, "Predicted − GT (bp, log beyond ±3; 5′ is to the left)", "Share of shifts per bp (log)")


def _add_shift_box_plots(
    builder: FigureBuilder,
    methods: Sequence[Method],
    sizes: Sequence[np.ndarray],
    is_terminal: Sequence[np.ndarray],
    max_size: int,
) -> None:
    """Add box plots of each method's shift `sizes`, for internal and for terminal boundaries, up to `max_size`."""
    samples = [
        [method_sizes[flags == selected_flag] for method_sizes, flags in zip(sizes, is_terminal, strict=True)]
        for selected_flag in (False, True)
    ]
    internal_notes, terminal_notes = ([f"n = {len(sample):,}" for sample in panel_samples] for panel_samples in samples)
    for row, method in enumerate(methods):
        eligible_rate = method.get_scalar(_ELIGIBLE_RATE_KEY)
        if not np.isnan(eligible_rate):
            terminal_notes[row] += f"\n{format_percent(eligible_rate)} eligible{_format_eligibility_warning(method)}"
    panels = builder.add_row(
        compute_panel_height(methods) + 0.05 * len(methods),
        (1, 1),
        min_width=1.2,
        shares_y=True,
    )
    titles = "d  Internal boundaries", "Terminal boundaries"
    for ax, title, panel_samples, notes in zip(panels, titles, samples, (internal_notes, terminal_notes), strict=True):
        draw_box_plots(ax, methods, panel_samples)
        set_length_axis(ax, max_size)
        set_row_axis(ax, [method.name for method in methods])
        draw_row_notes(ax, notes)
        set_panel_labels(ax, title, "|Offset| (bp)")


def plot_sites(reports: Reports, *, figsize: float | tuple[float, float] | None = None) -> Figure:
    """Precision and recall (± standard error) of the positions where genes start and end, and of donors and acceptors.
    If ends alone are poor, one track may lack the stop codon.

    The standard errors need ``details=True``, and are left out otherwise.
    """
    methods = make_methods(reports, "plot_sites", "SITES")
    builder = FigureBuilder(figsize)
    builder.add_method_legend(methods)
    for measure, population in (("precision", "predicted"), ("recall", "GT")):
        (ax,) = builder.add_row(2.0, below=0.6)
        keys = {site.capitalize(): f"{site}_site_{measure}" for site in SITES}
        draw_grouped_rates(
            ax,
            methods,
            {
                f"{name}\n{format_sample_sizes(method.get_sample_size(key) for method in methods)}": key
                for name, key in keys.items()
            },
        )
        set_panel_labels(ax, f"Site {measure}", y=f"Share of {population} sites")
    return builder.build_figure()


def plot_splice_sites(reports: Reports, *, figsize: float | tuple[float, float] | None = None) -> Figure | None:
    """Which halves of each true splice junction are exact, and the precision and recall of each half (± standard
    error). Weight off the diagonal means that one kind of site is found without its partner.

    None without splice labels. A method that has none is left out.
    """
    methods = [
        method
        for method in make_methods(reports, "plot_splice_sites", "STRUCTURAL_COHERENCE")
        if method.has_scalar("donor_recall")
    ]
    if not methods:
        return None
    counts = np.array([method.counts["junctions"][::-1, ::-1] for method in methods])
    shares = divide_or_nan(counts, counts.sum((1, 2), keepdims=True))
    builder = FigureBuilder(figsize)
    add_count_matrices(
        builder, methods, counts, shares, ("Donor", ("right", "wrong")), ("Acceptor", ("right", "wrong"))
    )
    builder.add_method_legend(methods)
    for ax, site in zip(
        builder.add_row(2.5, (1, 1), min_width=compute_bar_panel_width(methods, 2), below=0.6),
        ("donor", "acceptor"),
        strict=True,
    ):
        keys = {"Precision": f"{site}_precision", "Recall": f"{site}_recall"}
        draw_grouped_rates(
            ax,
            methods,
            {
                f"{name}\n{format_sample_sizes(method.get_sample_size(key) for method in methods)}": key
                for name, key in keys.items()
            },
        )
        set_panel_labels(ax, f"{site.capitalize()}s", y="Share of sites")
    return builder.build_figure()


def plot_iou(reports: Reports, *, figsize: float | tuple[float, float] | None = None) -> Figure:
    """The share of matched exon pairs whose overlap, as intersection over union, is at most a given value. The lower
    a curve stays the better, and its last step, at 1, is the share of exact pairs.

    Needs ``details=True``.
    """
    methods = make_methods(reports, "plot_iou", "BOUNDARY_EXACTNESS", details=True)
    key = "boundary_iou_mean"
    builder = FigureBuilder(figsize)
    builder.add_method_legend(
        methods,
        [
            f"mean {method.get_scalar(key):.3f}, n = {method.get_sample_size(key):,}"
            if method.get_sample_size(key)
            else "n = 0"
            for method in methods
        ],
    )
    panels = builder.add_row(3.2, (2, 1), min_width=1.8)
    for ax, title, start, step in zip(
        panels, ("Overlap of matched exons", "Near 1"), (0, 0.9), (0.2, 0.02), strict=True
    ):
        for method in methods:
            pairs = method.get_records("pairs")
            draw_cumulative_distribution(ax, pairs["overlap"] / pairs["union"], color=method.color)
        tick_positions = np.arange(6) * step + start
        set_ticks(ax, "x", tick_positions.tolist(), [format_number(position) for position in tick_positions], grid=True)
        ax.set_xlim(start, 1 + step / 10)
        set_percent_axis(ax, "y", 1.03, -0.02)
        set_panel_labels(ax, title, "Intersection over union", "Cumulative share of pairs")
        if not any(method.get_sample_size(key) for method in methods):
            draw_empty_message(ax, "No matched exons")
    return builder.build_figure()


def plot_boundary_landscapes(reports: Reports, *, figsize: float | tuple[float, float] | None = None) -> Figure:
    """First, where the two ends of matched exons fall, as predicted − GT with 3′ positive: a spot off the centre is a
    systematic offset, and the rim holds all that is 10 bp or more off. Then the percentage of true exons that is found
    when each end may be off by so many bases.
    """
    methods = make_methods(reports, "plot_boundary_landscapes", "BOUNDARY_EXACTNESS")
    builder = FigureBuilder(figsize)
    row_count = -(-len(methods) // _MAX_COLUMN_COUNT)
    column_count = -(-len(methods) // row_count)
    side_inches = min((DEFAULT_WIDTH - _COLOR_BAR_MARGIN - 0.3) / column_count - _LABEL_MARGIN, 3.2)
    add_tiles = functools.partial(
        builder.add_row,
        side_inches,
        min_width=1.0,
        max_width=side_inches,
        max_column_count=column_count,
        is_square=True,
        below=0.85,
    )
    if len(methods) == 1:
        bias_axes, reliability_axes = ([ax] for ax in add_tiles((1, 1), min_width=1.6, max_column_count=2))
    else:
        bias_axes, reliability_axes = (
            add_tiles((1,) * len(methods), shares_y=not builder.size.is_default) for _ in range(2)
        )
    for method, bias_ax, reliability_ax in zip(methods, bias_axes, reliability_axes, strict=True):
        bias_image = _draw_bias_landscape(bias_ax, method)
        reliability_image = _draw_reliability_landscape(reliability_ax, method)
    set_method_titles(builder, bias_axes, methods, side_inches)
    set_method_titles(builder, reliability_axes, methods, side_inches)
    bias_bar = ColorBar(bias_image, "Share of matched exons", (1e-4, 1e-3, 1e-2, 0.1, 1))
    reliability_bar = ColorBar(reliability_image, "Share of GT exons found", (0, 0.25, 0.5, 0.75, 1))
    for bias_ax, reliability_ax in zip(bias_axes, reliability_axes, strict=True):
        bias_ax.color_bar, reliability_ax.color_bar = bias_bar, reliability_bar
    return builder.build_figure()


def _draw_bias_landscape(ax: Panel, method: Method) -> ScalarMappable:
    """Draw the joint distribution of the 5′ and 3′ offsets of `method`'s matched exons, and return the image."""
    counts = method.counts["bias"]
    shares = np.where(counts > 0, divide_or_nan(counts, counts.sum()), np.nan)
    image = _draw_landscape(ax, shares, -_MAX_LANDSCAPE_OFFSET, LogNorm(1e-4, 1), "magma_r")
    for direction in ("x", "y"):
        set_ticks(
            ax,
            direction,
            range(-_MAX_LANDSCAPE_OFFSET, _MAX_LANDSCAPE_OFFSET + 1, 5),
            ("≤−10", "−5", "0", "+5", "≥+10"),
        )
    set_panel_labels(ax, x=f"3′ offset (bp)\nn = {counts.sum():,} matched", y="5′ offset (bp)")
    return image


def _draw_reliability_landscape(ax: Panel, method: Method) -> ScalarMappable:
    """Draw `method`'s exon recall for each pair of 5′ and 3′ tolerances, and return the image."""
    cumulative_counts = method.counts["errors"][:-1, :-1].cumsum(0).cumsum(1)
    shares = divide_or_nan(cumulative_counts, method.counts["gt"])
    image = _draw_landscape(ax, shares, 0, Normalize(0, 1), "viridis")
    if method.counts["gt"]:
        # A gain of a few percent is not visible from the color alone.
        for row in range(0, _MAX_LANDSCAPE_OFFSET + 1, 5):
            for column, x, align in (
                (0, -0.3, "left"),
                (5, 5, "center"),
                (_MAX_LANDSCAPE_OFFSET, _MAX_LANDSCAPE_OFFSET + 0.3, "right"),
            ):
                color = "white" if shares[row, column] < 0.6 else "black"
                text = f"{100 * shares[row, column]:.0f}"
                ax.text(x, row, text, ha=align, va="center", fontsize=SMALL_FONT_SIZE - 1, color=color)
    for direction in ("x", "y"):
        set_ticks(ax, direction, (0, 5, 10), ("0", "5", "10"))
    set_panel_labels(ax, x=f"3′ tolerance (bp)\nn = {int(method.counts['gt']):,} GT exons", y="5′ tolerance (bp)")
    return image


def _draw_landscape(
    ax: Panel, shares: np.ndarray, min_offset: int, norm: Normalize, colormap_name: str
) -> ScalarMappable:
    """Draw the square matrix `shares` on axes from `min_offset` to `_MAX_LANDSCAPE_OFFSET`; return the image."""
    edges = np.arange(min_offset, _MAX_LANDSCAPE_OFFSET + 2) - 0.5
    image = ax.pcolormesh(edges, edges, shares, norm=norm, cmap=colormaps[colormap_name].with_extremes(bad="#F5F5F5"))
    if np.isnan(shares).all():
        draw_empty_message(ax, "Nothing to score")
    return image
