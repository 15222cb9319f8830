"""The kinds of panel that figures are made of: bars, distributions, and matrices of counts."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.patches import Patch

from ._figure_builder import FigureBuilder
from ._methods import Method, normalize_rows
from ._panel import Panel, set_panel_labels
from ._scales import draw_row_notes, set_categories, set_percent_axis, set_row_axis, set_zero_log_axis
from ._size import DEFAULT_WIDTH
from ._text import (
    LARGE_FONT_SIZE,
    MUTED_COLOR,
    SMALL_FONT_SIZE,
    TEXT_COLOR,
    format_compact,
    format_number,
    format_percent,
    select_text_color,
    shorten_names,
)
from ._text_metrics import measure_text_width
from ._value_labels import fit_bar_labels, fit_cell_labels, fit_point_labels, fit_segment_labels

#: The share of its slot on the axis that a group of bars fills.
_BAR_GROUP_WIDTH = 0.84
#: The minimum fraction of a stacked bar at which a segment is labelled.
_MIN_LABELLED_FRACTION = 0.03

_MAX_STEP_COUNT = 2000
_MAX_LABELLED_METHOD_COUNT = 4

#: The minimum width and height of a matrix cell, in inches.
_MIN_CELL_SIZE = (0.74, 0.46)
_MATRIX_COLORMAP = LinearSegmentedColormap.from_list("shares", ["#F7F7F7", "#2F3E4E"]).with_extremes(bad="white")


def compute_panel_height(methods: Sequence[Method]) -> float:
    """Return the height in inches of a panel with one row for each of `methods`."""
    return 0.35 + 0.33 * len(methods)


def compute_bar_panel_width(methods: Sequence[Method], group_count: int) -> float:
    """Return the width in inches that `group_count` groups of bars need for their rotated values."""
    return (group_count + 0.1) * 0.13 / _compute_bar_spacing(methods)


def _compute_bar_spacing(methods: Sequence[Method]) -> float:
    return _BAR_GROUP_WIDTH / max(len(methods), 2)


def draw_grouped_bars(ax: Panel, methods: Sequence[Method], groups: Sequence[str], shares: np.ndarray) -> np.ndarray:
    """Draw `shares` (``[method, group]``) as grouped bars, and return their x positions in the same shape."""
    step = _compute_bar_spacing(methods)
    positions = np.arange(len(groups)) + (np.arange(len(methods))[:, None] - (len(methods) - 1) / 2) * step
    for method, x, heights in zip(methods, positions, shares, strict=True):
        ax.bar(x, np.nan_to_num(heights), 0.92 * step, color=method.color, linewidth=0)
    set_categories(ax, "x", groups)
    ax.tick_params(axis="x", length=0, pad=5)
    ax.set_xlim(-0.55, len(groups) - 0.45)
    set_percent_axis(ax, "y")
    return positions


def draw_grouped_rates(ax: Panel, methods: Sequence[Method], keys: Mapping[str, str]) -> None:
    """Draw a group of bars for each scalar in ``keys`` (by label), with standard errors and values in percent."""
    values = np.array([[method.get_scalar(key) for key in keys.values()] for method in methods])
    errors = np.array([[method.get_standard_error(key) for key in keys.values()] for method in methods])
    positions = draw_grouped_bars(ax, methods, list(keys), values)
    ax.vlines(positions.ravel(), (values - errors).ravel(), (values + errors).ravel(), color=TEXT_COLOR, linewidth=1)
    tops = np.minimum(np.nan_to_num(values) + np.nan_to_num(errors), 1) + 0.015
    style: dict[str, Any] = {"ha": "center", "va": "bottom", "fontsize": SMALL_FONT_SIZE - 1, "color": TEXT_COLOR}
    labels = [
        ax.text(x, top, format_percent(value).removesuffix("%"), **style)
        for x, top, value in zip(positions.flat, tops.flat, values.flat, strict=True)
    ]
    spacing = _compute_bar_spacing(methods) if len(methods) > 1 else 1
    ax.text_fitters.append(functools.partial(fit_bar_labels, ax, labels, spacing))


def add_rate_panel(builder: FigureBuilder, methods: Sequence[Method], key: str, title: str, x_label: str) -> Panel:
    """Add a panel with a horizontal bar of the scalar `key` for each of `methods`."""
    values, errors = (
        np.array([getter(method, key) for method in methods])
        for getter in (Method.get_scalar, Method.get_standard_error)
    )
    notes = [f"{format_percent(method.get_scalar(key))}  (n = {method.get_sample_size(key):,})" for method in methods]
    (ax,) = builder.add_row(compute_panel_height(methods))
    rows = range(len(methods))
    colors = [method.color for method in methods]
    ax.barh(rows, np.nan_to_num(values), 0.66, color=colors, linewidth=0)
    # A rate of 0 shows as a line, and so differs from one that is undefined.
    zeros = np.where(values == 0, 0, np.nan)
    ax.vlines(zeros, np.add(rows, -0.33), np.add(rows, 0.33), colors=colors, linewidth=3, clip_on=False, zorder=3)
    ax.hlines(rows, values - errors, values + errors, color=TEXT_COLOR, linewidth=1)
    _label_method_rows(ax, methods, notes, title, x_label)
    return ax


def add_stacked_bar_panel(
    builder: FigureBuilder,
    methods: Sequence[Method],
    counts: np.ndarray,
    parts: Mapping[str, str],
    title: str,
    x_label: str,
) -> Panel:
    """Add a legend of `parts` (colors by label), and stacked bars of the fractions of `counts` (``[method, part]``)."""
    builder.add_legend([Patch(facecolor=color) for color in parts.values()], list(parts))
    notes = [f"n = {total:,}" for total in counts.sum(1)]
    (ax,) = builder.add_row(compute_panel_height(methods), below=0.7)
    shares = np.nan_to_num(normalize_rows(counts))
    starts = shares.cumsum(1) - shares
    segment_widths = []
    for color, lefts, widths in zip(parts.values(), starts.T, shares.T, strict=True):
        ax.barh(range(len(methods)), widths, 0.72, left=lefts, color=color, linewidth=0)
        for row in np.flatnonzero(widths >= _MIN_LABELLED_FRACTION).tolist():
            middle = lefts[row] + widths[row] / 2
            text = _format_whole_percent(widths[row])
            ax.text(
                middle, row, text, ha="center", va="center", fontsize=SMALL_FONT_SIZE, color=select_text_color(color)
            )
            segment_widths.append(widths[row])
    ax.text_fitters.append(functools.partial(fit_segment_labels, ax, list(ax.texts), segment_widths))
    for row in np.flatnonzero(counts.sum(1) == 0).tolist():
        ax.text(0.01, row, "Nothing to score", va="center", fontsize=SMALL_FONT_SIZE, color=MUTED_COLOR)
    _label_method_rows(ax, methods, notes, title, x_label)
    return ax


def _label_method_rows(ax: Panel, methods: Sequence[Method], notes: Sequence[str], title: str, x_label: str) -> None:
    """Label a panel that has one row for each of `methods` and a percentage x axis."""
    set_row_axis(ax, [method.name for method in methods])
    draw_row_notes(ax, notes)
    set_percent_axis(ax, "x")
    set_panel_labels(ax, title, x_label)


def draw_cumulative_distribution(ax: Panel, sample: np.ndarray, **style: Any) -> None:
    """Draw the empirical cumulative distribution of `sample`, to within 1 / `_MAX_STEP_COUNT`."""
    values, repeats = np.unique(sample, return_counts=True)
    shares = repeats.cumsum() / max(len(sample), 1)
    is_step = np.diff(np.floor(shares * _MAX_STEP_COUNT), prepend=-1) > 0
    x = np.append(values[:1], values[is_step])
    y = np.append(np.zeros(min(len(values), 1)), shares[is_step])
    ax.plot(x, y, drawstyle="steps-post", **{"linewidth": 1.8, **style})


def draw_box_plots(ax: Panel, methods: Sequence[Method], samples: Sequence[np.ndarray]) -> None:
    """Draw a box plot of each method's entry in `samples`: median, quartiles, and 5th and 95th percentiles."""
    rows = [row for row, sample in enumerate(samples) if len(sample)]
    if not rows:
        return
    colors = [methods[row].color for row in rows]
    low, lower, median, upper, high = np.array([np.percentile(samples[row], (5, 25, 50, 75, 95)) for row in rows]).T
    ax.hlines(rows, low, high, colors=colors, linewidth=1.3)
    ax.hlines(rows, lower, upper, colors=colors, linewidth=9)
    ax.scatter(median, rows, s=30, facecolors="white", edgecolors=colors, linewidths=1.5, zorder=3)


def compute_dot_row_height(methods: Sequence[Method]) -> float:
    """Return the height in inches of one row of `draw_dot_panels`."""
    return 0.16 + len(methods) * (0.15 if len(methods) <= _MAX_LABELLED_METHOD_COUNT else 0.06)


def draw_dot_panels(
    panels: Sequence[Panel], methods: Sequence[Method], labels: Sequence[str], values: np.ndarray
) -> None:
    """Draw `values` (``[method, panel, row]``) as dots on one logarithmic scale, which keeps small values readable."""
    shows_values = len(methods) <= _MAX_LABELLED_METHOD_COUNT
    rows = np.arange(len(labels))
    for panel_index, ax in enumerate(panels):
        value_labels = []
        for method_index, (method, method_values) in enumerate(zip(methods, values[:, panel_index], strict=True)):
            y = rows + (method_index - (len(methods) - 1) / 2) * 0.8 / len(methods)
            ax.plot(method_values, y, linestyle="none", marker=method.marker, markersize=5.5, color=method.color)
            for row in np.flatnonzero(method_values > 0) if shows_values else ():
                point = (method_values[row], y[row])
                text = format_number(method_values[row])
                label = ax.annotate(
                    text,
                    point,
                    (6, 0),
                    textcoords="offset points",
                    va="center",
                    fontsize=SMALL_FONT_SIZE - 1,
                    color=TEXT_COLOR,
                )
                value_labels.append(label)
        ax.barh(rows[::2], 1, 1, transform=ax.get_yaxis_transform(), color="#F5F5F5", linewidth=0, zorder=0)
        set_zero_log_axis(
            ax, values, headroom=0.25 if shows_values else 0.05, max_tick_count=4 if len(panels) > 3 else 5
        )
        set_row_axis(ax, labels)
        ax.text_fitters.append(functools.partial(fit_point_labels, ax, value_labels))


def add_count_matrices(
    builder: FigureBuilder,
    methods: Sequence[Method],
    counts: np.ndarray,
    shares: np.ndarray,
    rows: tuple[str, Sequence[str]],
    columns: tuple[str, Sequence[str]],
) -> list[Panel]:
    """Add a heat map for each of `methods`, shaded by `shares` and annotated with `counts`, and return the axes.

    `counts` and `shares` are ``[method, row, column]``. `rows` and `columns` are each an axis title and its tick
    labels.
    """
    margin = measure_text_width(rows[1], SMALL_FONT_SIZE) + 0.6
    # Cells widen to fill a row of up to three panels, unless that would crowd them.
    cell_width = ((DEFAULT_WIDTH - 0.3) / min(len(methods), 3) - margin) / len(columns[1])
    width = float(np.clip(cell_width, _MIN_CELL_SIZE[0], 1.5)) * len(columns[1])
    height = max(_MIN_CELL_SIZE[1] * len(rows[1]), 1.5)
    panels = builder.add_row(
        height,
        (1,) * len(methods),
        min_width=0.6 * len(columns[1]),
        max_width=width,
        max_column_count=max(int((DEFAULT_WIDTH - 0.24) / (width + margin)), 1),
        min_height_fraction=0.38 * len(rows[1]) / height,
        shares_y=not builder.size.is_default,
    )
    for ax, method_counts, method_shares in zip(panels, counts, shares, strict=True):
        edges = (np.arange(cell_count + 1) - 0.5 for cell_count in method_counts.shape[::-1])
        ax.pcolormesh(*edges, method_shares, cmap=_MATRIX_COLORMAP, vmin=0, vmax=1, edgecolors="white", linewidth=1)
        for (row, column), count in np.ndenumerate(method_counts):
            color = select_text_color(_MATRIX_COLORMAP(method_shares[row, column])) if count else MUTED_COLOR
            ax.text(column, row, "", ha="center", va="center", fontsize=SMALL_FONT_SIZE, color=color)
        alternatives = _format_cells(method_counts, method_shares)
        ax.text_fitters.append(functools.partial(fit_cell_labels, ax, list(ax.texts), alternatives))
        set_categories(ax, "x", columns[1])
        set_categories(ax, "y", rows[1])
        ax.set_ylim(len(rows[1]) - 0.5, -0.5)
        ax.tick_params(length=0, labelsize=SMALL_FONT_SIZE)
        ax.spines[:].set_visible(False)
        set_panel_labels(ax, x=columns[0], y=rows[0])
    set_method_titles(builder, panels, methods, width)
    return panels


def _format_cells(counts: np.ndarray, shares: np.ndarray) -> list[list[str]]:
    """Return the cells' texts in three forms: `shares` with full `counts`, with rounded ones, and alone."""
    cells = list(zip(counts.flat, shares.flat, strict=True))
    return [
        [f"{format_percent(share)}\n{count:,}" if count else "0" for count, share in cells],
        [f"{format_percent(share)}\n{format_compact(count)}" if count else "0" for count, share in cells],
        [_format_whole_percent(share) if count else "0" for count, share in cells],
    ]


def _format_whole_percent(share: float) -> str:
    """Format `share` without decimals. Only exactly 0 and 1 are shown as 0% and 100%."""
    text = f"{share:.0%}"
    return text if share in (0, 1) else {"0%": "<1%", "100%": ">99%"}.get(text, text)


def set_method_titles(
    builder: FigureBuilder, panels: Sequence[Panel], methods: Sequence[Method], max_inches: float
) -> None:
    """Title each of `panels` with its method's name, over a line in its color.

    At the default size a name is shortened to `max_inches`. At any other, it is wrapped.
    """
    names = [method.name for method in methods]
    if builder.size.is_default:
        names = shorten_names(names, max_inches, LARGE_FONT_SIZE)
    for ax, method, name in zip(panels, methods, names, strict=True):
        set_panel_labels(ax, name)
        ax.spines["top"].set(visible=True, color=method.color, linewidth=3, capstyle="butt", position=("outward", 2))
