"""Fit the numbers inside a panel to its final size.

Each function is one of ``Panel.text_fitters`` once its leading arguments are bound. `width` and `height` are the
panel's, in inches.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.text import Annotation, Text
from matplotlib.transforms import Bbox

from ._panel import Panel, get_font_size
from ._text_metrics import measure_text_width, wrap_text

#: The minimum distance between adjacent numbers, in inches.
_GAP = 0.02


def _convert_to_inches(ax: Panel, x_length: float, width: float) -> float:
    """Convert `x_length`, in the data units of a linear x axis, to inches."""
    return x_length / float(np.ptp(ax.get_xlim())) * width


def fit_bar_labels(ax: Panel, labels: Sequence[Text], bar_spacing: float, width: float, height: float) -> None:
    """Rotate `labels` if they are wider than `bar_spacing`, or else hide them, and extend the y axis to hold them."""
    font_size = get_font_size(labels[0])
    max_width = _convert_to_inches(ax, bar_spacing, width)
    text_width = measure_text_width((label.get_text() for label in labels), font_size)
    is_rotated = text_width + _GAP > max_width
    is_visible = 1.05 * font_size / 72 <= max_width
    for label in labels:
        label.set(rotation=90 * is_rotated, visible=is_visible)
    label_height = text_width if is_rotated and is_visible else font_size / 72
    top = max(label.get_position()[1] for label in labels)
    ax.set_ylim(0, max(top / (1 - label_height / height), 1.05))


def fit_segment_labels(
    ax: Panel, labels: Sequence[Text], segment_widths: Sequence[float], width: float, height: float
) -> None:
    """Hide each of `labels` that is wider than its entry in `segment_widths`."""
    for label, segment_width in zip(labels, segment_widths, strict=True):
        text_width = measure_text_width([label.get_text()], get_font_size(label))
        label.set_visible(text_width + _GAP <= _convert_to_inches(ax, segment_width, width))


def fit_cell_labels(
    ax: Panel, labels: Sequence[Text], alternatives: Sequence[Sequence[str]], width: float, height: float
) -> None:
    """Give `labels` the first list of texts in `alternatives` that fits in cells one unit wide, or else hide them."""
    max_width = _convert_to_inches(ax, 1, width) - _GAP
    font_size = get_font_size(labels[0])
    texts = next((texts for texts in alternatives if measure_text_width(texts, font_size) <= max_width), None)
    for index, label in enumerate(labels):
        label.set(text=texts[index] if texts else "")


def fit_point_labels(ax: Panel, labels: Sequence[Annotation], width: float, height: float) -> None:
    """Move each of `labels` left of its point if it would leave the panel, and hide it if it covers another."""
    boxes: list[Bbox] = []
    xs, ys = np.reshape([label.xy for label in labels], (-1, 2)).T
    for label, x, y in zip(labels, ax.to_fractions("x", xs) * width, ax.to_fractions("y", ys) * height, strict=True):
        font_size = get_font_size(label)
        text_width = measure_text_width([label.get_text()], font_size)
        x_offset, y_offset = label.xyann
        left = x + x_offset / 72
        if left + text_width > width:
            label.xyann = -x_offset, y_offset
            label.set_horizontalalignment("right")
            left = x - x_offset / 72 - text_width
        box = Bbox.from_bounds(left, y, text_width, 1.05 * font_size / 72)
        if left < 0 or box.count_overlaps(boxes):
            label.set_visible(False)
        else:
            boxes.append(box)


def fit_message(message: Text, width: float, height: float) -> None:
    """Wrap `message` to the panel."""
    message.set_text(wrap_text(message.get_text(), width - 0.1, get_font_size(message)))
