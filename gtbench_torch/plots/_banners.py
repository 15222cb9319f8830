"""The parts of a figure that span its width, so that they cover no data: legends and headings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.text import Text

from ._size import OUTER_MARGIN, FigureSize
from ._text import LARGE_FONT_SIZE, NORMAL_FONT_SIZE, PLAIN_TEXT_STYLE, TEXT_COLOR
from ._text_metrics import measure_text_height, measure_text_width, wrap_text

#: In font sizes: the width of a legend's handle, its distance from the label, and the distance between columns.
_HANDLE_LENGTH = 1.6
_HANDLE_PAD = 0.5
_COLUMN_SPACING = 1.5
#: The width reserved for these three in each entry, in inches before scaling.
_ENTRY_MARGIN = 0.6


class Banner(NamedTuple):
    """A centered legend or heading, and its height in inches."""

    artist: Legend | Text
    height: float

    def set_top(self, y: float) -> None:
        """Move the top edge to `y`, a fraction of the figure's height."""
        if isinstance(self.artist, Legend):
            self.artist.set_bbox_to_anchor((0.5, y))
        else:
            self.artist.set_y(y)


def make_heading(figure: Figure, size: FigureSize, text: str) -> Banner:
    """Add `text` to `figure` as its title, wrapped to the width of `size`."""
    font_size = LARGE_FONT_SIZE * size.scale
    text = wrap_text(text, size.width - 2 * OUTER_MARGIN * size.scale, font_size)
    artist = figure.suptitle(text, fontsize=font_size, color=TEXT_COLOR, **PLAIN_TEXT_STYLE)
    return Banner(artist, measure_text_height([text], font_size) + 0.12 * size.scale)


def make_legend(figure: Figure, size: FigureSize, handles: Sequence[Artist], labels: Sequence[str]) -> Banner:
    """Add a legend of `handles` and `labels` to `figure`, in as few rows as the width of `size` allows."""
    font_size = NORMAL_FONT_SIZE * size.scale
    max_width = size.width - 2 * OUTER_MARGIN * size.scale
    handle_width = (_HANDLE_LENGTH + _HANDLE_PAD) * font_size / 72
    labels = [wrap_text(label, max_width - handle_width, font_size) for label in labels]
    entry_widths = [measure_text_width([label], font_size) + _ENTRY_MARGIN * size.scale for label in labels]
    # The last column needs no spacing after it. The default size has room to spare.
    max_row_width = max_width + (0 if size.is_default else _COLUMN_SPACING * font_size / 72)
    for row_count in range(1, len(labels) + 1):
        column_count = math.ceil(len(labels) / row_count)
        if sum(max(entry_widths[column::column_count]) for column in range(column_count)) <= max_row_width:
            break
    # Matplotlib fills the legend in column-major order; reorder the entries to row-major.
    order = sorted(range(len(labels)), key=lambda index: index % column_count)
    # The labels are set afterwards, as a legend may drop those that start with an underscore.
    legend = figure.legend(
        [handles[index] for index in order],
        ["-"] * len(labels),
        loc="upper center",
        ncols=column_count,
        frameon=False,
        fontsize=font_size,
        markerscale=size.scale,
        borderpad=0,
        borderaxespad=0,
        handlelength=_HANDLE_LENGTH,
        handletextpad=_HANDLE_PAD,
        columnspacing=_COLUMN_SPACING,
        labelspacing=0.5,
    )
    for text, index in zip(legend.get_texts(), order, strict=True):
        text.set(text=labels[index], color=TEXT_COLOR, **PLAIN_TEXT_STYLE)
    wrapped_height = sum(label.count("\n") for label in labels) * 1.1 * measure_text_height(["-"], font_size)
    return Banner(legend, (0.24 * row_count + 0.04) * size.scale + wrapped_height)
