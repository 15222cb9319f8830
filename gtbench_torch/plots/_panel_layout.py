"""Fit a panel's titles, ticks and notes to its size, and measure the margins that they need.

Lengths are in inches. Nothing is rendered, and only `PanelLayout.apply` changes the panel.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.axis import Axis

from ._panel import Direction, Panel, get_font_size, get_tick_pad
from ._size import FigureSize
from ._text import LARGE_FONT_SIZE, MIN_FONT_SIZE, NORMAL_FONT_SIZE, SMALL_FONT_SIZE
from ._text_metrics import measure_longest_word, measure_text_height, measure_text_width, wrap_text

#: Row labels and notes are wrapped to these fractions of the figure's width.
MAX_ROW_LABEL_FRACTION = 0.28
_MAX_NOTE_FRACTION = 0.26
#: The distance of a note from its panel, and the minimum distance between adjacent labels.
_NOTE_OFFSET = 6 / 72
_LABEL_GAP = 0.05
#: Category labels are wrapped if they do not fit at this fraction of their font size.
_MIN_FONT_FRACTION = 0.9
#: The minimum height of a panel with a numeric y axis.
_MIN_PLOT_HEIGHT = 0.7


class _Ticks:
    """The major ticks within the limits of one axis of `panel`, and the style of their labels."""

    def __init__(self, panel: Panel, direction: Direction) -> None:
        self.axis: Axis = panel.xaxis if direction == "x" else panel.yaxis
        self.is_categorical = direction in panel.categories
        positions = np.asarray(self.axis.get_majorticklocs() if panel.axison else [])
        labels = panel.categories.get(direction) or self.axis.get_major_formatter().format_ticks(positions.tolist())
        fractions = panel.to_fractions(direction, positions)
        indices = np.flatnonzero(abs(fractions - 0.5) < 0.5 + 1e-9)
        self.positions = positions[indices]
        self.fractions = fractions[indices]
        self.labels = [labels[index] for index in indices.tolist()]
        tick = self.axis.majorTicks[0]
        self.font_size = get_font_size(tick.label1)
        self.offset = (get_tick_pad(tick) + tick.get_tick_padding()) / 72
        #: The smallest distance between ticks, as a fraction of the axis.
        self.spacing = float(abs(np.diff(self.fractions)).min(initial=1))

    def thin(self, extents: Sequence[float], axis_length: float) -> None:
        """Keep every nth tick, counted from 0 if that is one, so that labels with `extents` do not overlap."""
        count = len(self.labels)
        origin = int((self.positions == 0).argmax()) if count else 0
        for stride in range(1, count + 1):
            indices = np.arange(origin % stride, count, stride)
            sizes = np.take(extents, indices)
            if (abs(np.diff(self.fractions[indices])) * axis_length >= (sizes[1:] + sizes[:-1]) / 2 + _LABEL_GAP).all():
                if stride > 1:
                    self.axis.set_ticks(self.positions[indices], [self.labels[index] for index in indices])
                return


class PanelLayout:
    """The layout of the texts around `panel`, in a figure of `size`."""

    def __init__(self, panel: Panel, size: FigureSize) -> None:
        self.panel = panel
        self._scale = size.scale
        self._label_font_size = NORMAL_FONT_SIZE * size.scale
        self._x_ticks = _Ticks(panel, "x")
        self._y_ticks = y_ticks = _Ticks(panel, "y")
        max_label_width = MAX_ROW_LABEL_FRACTION * size.width
        self._are_row_labels_reduced = measure_text_width(y_ticks.labels, y_ticks.font_size) > max_label_width
        if self._are_row_labels_reduced:
            y_ticks.font_size = SMALL_FONT_SIZE * size.scale
            y_ticks.labels = [wrap_text(label, max_label_width, y_ticks.font_size) for label in y_ticks.labels]
        self._note_font_size = SMALL_FONT_SIZE * size.scale
        self._notes = [
            wrap_text(note.get_text(), _MAX_NOTE_FRACTION * size.width, self._note_font_size)
            for note in panel.right_notes
        ]

    @property
    def has_rows(self) -> bool:
        return self._y_ticks.is_categorical

    def measure_min_width(self) -> float:
        """Return the width below which the categories of the x axis cannot be horizontal."""
        ticks = self._x_ticks
        if not ticks.is_categorical:
            return 0
        return (measure_longest_word(ticks.labels, MIN_FONT_SIZE) + _LABEL_GAP) / ticks.spacing

    def measure_min_height(self) -> float:
        """Return the height below which the labels or the notes of rows overlap, or a word of the y label is cut."""
        ticks = self._y_ticks
        label_height = measure_longest_word([self.panel.headings["y"]], self._label_font_size)
        if not ticks.is_categorical:
            return max(_MIN_PLOT_HEIGHT, label_height)
        row_height = max(
            measure_text_height(ticks.labels, ticks.font_size), measure_text_height(self._notes, self._note_font_size)
        )
        return max((row_height + 0.015) / ticks.spacing, label_height)

    def measure_left_margin(self, height: float, shows_y_labels: bool) -> float:
        overhang = self._measure_x_overhang(0)
        if not shows_y_labels:
            return overhang
        ticks = self._y_ticks
        notes = [note.get_text() for note in self.panel.left_notes]
        margin = max(
            measure_text_width(ticks.labels, ticks.font_size) + ticks.offset,
            measure_text_width(notes, self._note_font_size) + _NOTE_OFFSET if notes else 0,
        )
        return max(margin + self._measure_axis_label(self._wrap_y_label(height)), overhang)

    def measure_right_margin(self) -> float:
        notes_width = measure_text_width(self._notes, self._note_font_size)
        return max(notes_width + _NOTE_OFFSET if notes_width else 0, self._measure_x_overhang(-1))

    def measure_top_margin(self, title_width: float) -> float:
        # The title's last baseline is 9 points above the panel, so its descent needs no margin.
        return measure_text_height([self._wrap_title(title_width)], LARGE_FONT_SIZE * self._scale) + 0.09 * self._scale

    def measure_bottom_margin(self, width: float, label_width: float) -> float:
        labels, font_size, is_rotated = self._fit_x_labels(width)
        ticks_height = (measure_text_width if is_rotated else measure_text_height)(labels, font_size)
        label_height = self._measure_axis_label(self._wrap_x_label(label_width))
        return self._x_ticks.offset + ticks_height + label_height + 0.14 * self._scale

    def apply(self, width: float, height: float, title_width: float, label_width: float, shows_y_labels: bool) -> None:
        """Fit the texts to a panel of `width` and `height`. Its title and x label wrap at the other widths."""
        panel, x_ticks, y_ticks = self.panel, self._x_ticks, self._y_ticks
        headings = {
            "title": self._wrap_title(title_width),
            "x": self._wrap_x_label(label_width),
            "y": self._wrap_y_label(height) if shows_y_labels else "",
        }
        for name, text in headings.items():
            if text:
                panel.show_heading(name, text, self._scale)
        for note, text in zip(panel.right_notes, self._notes, strict=True):
            note.set_text(text)

        if x_ticks.is_categorical:
            labels, font_size, is_rotated = self._fit_x_labels(width)
            if (labels, font_size, is_rotated) != (x_ticks.labels, x_ticks.font_size, False):
                panel.set_xticklabels(labels, fontsize=font_size, rotation=90 * is_rotated)
        else:
            x_ticks.thin([measure_text_width([label], x_ticks.font_size) for label in x_ticks.labels], width)
        if not y_ticks.is_categorical:
            y_ticks.thin([y_ticks.font_size / 72] * len(y_ticks.labels), height)
        elif self._are_row_labels_reduced:
            panel.set_yticklabels(y_ticks.labels, fontsize=y_ticks.font_size)
        if not shows_y_labels:
            if y_ticks.is_categorical:
                panel.set_yticks([])
            else:
                panel.tick_params(labelleft=False)
        while panel.text_fitters:
            panel.text_fitters.pop()(width, height)

    def _fit_x_labels(self, width: float) -> tuple[list[str], float, bool]:
        """Return the x tick labels for a panel of `width`, their font size, and whether they are rotated."""
        ticks = self._x_ticks
        if not ticks.is_categorical:
            return ticks.labels, ticks.font_size, False
        max_width = ticks.spacing * width - _LABEL_GAP
        # The font sizes at which the longest line, and the longest word, fill max_width.
        line_font_size, word_font_size = (
            min(max_width / measure(ticks.labels, 1), ticks.font_size)
            for measure in (measure_text_width, measure_longest_word)
        )
        if line_font_size >= max(_MIN_FONT_FRACTION * ticks.font_size, MIN_FONT_SIZE):
            return ticks.labels, line_font_size, False
        if word_font_size < MIN_FONT_SIZE:
            return ticks.labels, ticks.font_size, True
        return [wrap_text(label, max_width, word_font_size) for label in ticks.labels], word_font_size, False

    def _measure_x_overhang(self, index: int) -> float:
        """Return an upper bound of how far the first (`index` 0) or last (-1) x tick label extends beyond the panel."""
        ticks = self._x_ticks
        if ticks.is_categorical or not ticks.labels:
            return 0
        return measure_text_width([ticks.labels[index]], ticks.font_size) / 2

    def _measure_axis_label(self, label: str) -> float:
        return measure_text_height([label], self._label_font_size) + 4 / 72 * self._scale if label else 0

    def _wrap_title(self, max_width: float) -> str:
        return wrap_text(self.panel.headings["title"], max_width, LARGE_FONT_SIZE * self._scale)

    def _wrap_x_label(self, max_width: float) -> str:
        return wrap_text(self.panel.headings["x"], max_width, self._label_font_size)

    def _wrap_y_label(self, height: float) -> str:
        return wrap_text(self.panel.headings["y"], height + 0.2 * self._scale, self._label_font_size)
