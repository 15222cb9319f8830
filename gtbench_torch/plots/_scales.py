"""The scales, ticks and labels of a panel's axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from ._panel import Direction, Panel
from ._text import MUTED_COLOR, NORMAL_FONT_SIZE, PLAIN_TEXT_STYLE, SMALL_FONT_SIZE, TEXT_COLOR, format_compact
from ._value_labels import fit_message


def set_ticks(
    ax: Axes, direction: Direction, positions: Sequence[float], labels: Sequence[str], grid: bool = False
) -> None:
    """Set the major ticks of one axis to `positions` and `labels`, and remove its minor ticks."""
    axis = ax.xaxis if direction == "x" else ax.yaxis
    axis.set_minor_locator(NullLocator())
    if grid:
        axis.grid(True, color="#E6E6E6", linewidth=0.8, linestyle="-")
    axis.set_ticks(positions, labels, **PLAIN_TEXT_STYLE)


def set_categories(ax: Panel, direction: Direction, labels: Sequence[str], positions: Sequence[float] = ()) -> None:
    """Label one axis with the categories `labels`, at 0, 1, … or at `positions`. The layout never omits one."""
    set_ticks(ax, direction, positions or range(len(labels)), labels)
    ax.categories[direction] = labels


def set_percent_axis(ax: Panel, direction: Direction, end: float = 1.0, start: float = 0.0) -> None:
    """Set one axis to range from `start` to `end`, with ticks from 0% to 100%."""
    set_ticks(ax, direction, (0, 0.25, 0.5, 0.75, 1), ("0%", "25%", "50%", "75%", "100%"), grid=True)
    ax.set(**{f"{direction}lim": (start, end)})


def set_length_axis(ax: Panel, max_length: float) -> None:
    """Set a logarithmic x axis from 1 to `max_length`."""
    max_length = max(max_length, 10)
    ax.set_xscale("log")
    positions = _select_powers_of_ten(0, math.floor(math.log10(max_length)), 6)
    if max_length < 100:  # two ticks would not show that the scale is logarithmic
        positions = [position for position in (1, 3, 10, 30) if position <= max_length]
    set_ticks(ax, "x", positions, [format_compact(position) for position in positions], grid=True)
    ax.set_xlim(0.8, max_length * 1.25)


def set_zero_log_axis(ax: Panel, values: np.ndarray, headroom: float, max_tick_count: int) -> None:
    """Set a logarithmic x axis that covers `values` and includes 0, with at most `max_tick_count` other ticks.

    `headroom` is the fraction of the range that is added on the right.
    """
    positive = values[values > 0]
    low, high = (math.log10(positive.min()), math.log10(positive.max())) if len(positive) else (0, 0)
    min_exponent = math.floor(low)
    max_exponent = high + headroom * (high - min_exponent + 1)
    ax.set_xscale("symlog", linthresh=10.0**min_exponent, linscale=max(0.9, (max_exponent - min_exponent) / 5))
    positions = [0, *_select_powers_of_ten(min_exponent, math.floor(max_exponent), max_tick_count)]
    labels = [
        f"{position:.0e}".replace("e-0", "e−") if 0 < position < 1e-4 else format_compact(position)
        for position in positions
    ]
    set_ticks(ax, "x", positions, labels, grid=True)
    ax.set_xlim(-0.25 * 10.0**min_exponent, 10.0**max_exponent)


def set_signed_log_axis(ax: Panel, low: float, high: float, linear: float) -> None:
    """Set an x axis from `low` to `high` that is linear within ±`linear`, and logarithmic beyond."""
    ax.set_xscale("symlog", linthresh=linear, linscale=0.6)
    min_exponent, max_exponent = (math.ceil(math.log10(size)) for size in (linear, max(-low, high, linear)))
    # On a long axis, the first decade would run into the tick of ``linear``.
    steps = {linear, *_select_powers_of_ten(min_exponent + (max_exponent - min_exponent > 2), max_exponent, 5)}
    positions = [position for position in sorted([0, *steps, *(-step for step in steps)]) if low <= position <= high]
    set_ticks(
        ax,
        "x",
        positions,
        [("+" if position > 0 else "") + format_compact(position) for position in positions],
        grid=True,
    )
    ax.set_xlim(low, high)


def set_row_axis(ax: Panel, labels: Sequence[str], positions: Sequence[float] = ()) -> None:
    """Set a y axis with one row for each of `labels`, from the top, at 0, 1, … or at `positions`."""
    set_categories(ax, "y", labels, positions)
    ax.tick_params(axis="y", length=0, labelsize=NORMAL_FONT_SIZE, pad=6)
    ax.set_ylim(len(labels) - 0.5, -0.5)


def draw_row_notes(ax: Panel, notes: Sequence[str], positions: Sequence[float] = ()) -> None:
    """Write `notes` to the right of the rows, which are at 0, 1, … or at `positions`."""
    for row, note in zip(positions or range(len(notes)), notes, strict=True):
        annotation = ax.annotate(
            note,
            (1, row),
            (6, 0),
            xycoords=ax.get_yaxis_transform(),
            textcoords="offset points",
            va="center",
            fontsize=SMALL_FONT_SIZE,
            color=TEXT_COLOR,
            **PLAIN_TEXT_STYLE,
        )
        ax.right_notes.append(annotation)


def draw_empty_message(ax: Panel, text: str) -> None:
    """Write `text`, the reason why the panel is empty, at the center of `ax`."""
    box = {"facecolor": "white", "edgecolor": "none"}
    message = ax.text(
        0.5,
        0.5,
        text,
        transform=ax.transAxes,
        ha="center",
        va="center",
        fontsize=NORMAL_FONT_SIZE,
        color=MUTED_COLOR,
        bbox=box,
    )
    ax.text_fitters.append(functools.partial(fit_message, message))


def _select_powers_of_ten(min_exponent: int, max_exponent: int, max_tick_count: int) -> list[float]:
    """Return at most `max_tick_count` evenly spaced powers of ten, from `min_exponent` up to `max_exponent`."""
    step = max(-(-(max_exponent + 1 - min_exponent) // max_tick_count), 1)
    return [10.0**power for power in range(min_exponent, max_exponent + 1, step)]
