"""`Panel`: an `Axes` that records what the layout needs to know about its content."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Tick
from matplotlib.collections import Collection, PathCollection
from matplotlib.figure import Figure
from matplotlib.text import Text

from ._color_bar import ColorBar
from ._text import (
    LARGE_FONT_SIZE,
    MIN_FONT_SIZE,
    NORMAL_FONT_SIZE,
    PLAIN_TEXT_STYLE,
    SMALL_FONT_SIZE,
    TEXT_COLOR,
)

Direction = Literal["x", "y"]


class Panel(Axes):
    """One panel of a figure. Its font sizes and lengths are those of the default width, until `scale_artists`."""

    def __init__(self, figure: Figure) -> None:
        super().__init__(figure, (0, 0, 1, 1), facecolor="white", axisbelow=True)
        self.spines[["top", "right"]].set_visible(False)
        self.spines[["left", "bottom"]].set_color("#888888")
        self.tick_params(labelsize=SMALL_FONT_SIZE + 0.5, color="#888888", labelcolor=TEXT_COLOR, length=3)
        self.grid(False)
        #: The title and the axis labels, before they are wrapped.
        self.headings = {"title": "", "x": "", "y": ""}
        #: The tick labels of each categorical axis. They are wrapped, while numeric ones are thinned.
        self.categories: dict[Direction, Sequence[str]] = {}
        #: The texts beside the rows, in the margins.
        self.left_notes: list[Text] = []
        self.right_notes: list[Text] = []
        #: Adjacent panels with the same color bar share it.
        self.color_bar: ColorBar | None = None
        #: Each adapts texts inside the panel to its final width and height in inches.
        self.text_fitters: list[Callable[[float, float], None]] = []

    def to_fractions(self, direction: Direction, values: Sequence[float] | np.ndarray) -> np.ndarray:
        """Convert the data coordinates `values` to fractions of the axis in `direction`."""
        axis = self.xaxis if direction == "x" else self.yaxis
        limits = self.get_xlim() if direction == "x" else self.get_ylim()
        scaled = axis.get_transform().transform(np.append(limits, values).astype(float))
        return (scaled[2:] - scaled[0]) / (scaled[1] - scaled[0])

    def scale_artists(self, scale: float) -> None:
        """Multiply the font sizes, line widths and marker sizes by `scale`."""
        for text in self.texts:
            text.set_fontsize(max(scale * get_font_size(text), MIN_FONT_SIZE))
        for axis in (self.xaxis, self.yaxis):
            tick = axis.majorTicks[0]
            axis.set_tick_params(labelsize=scale * get_font_size(tick.label1), pad=scale * get_tick_pad(tick))
        for line in self.lines:
            line.set_linewidth(scale * line.get_linewidth())
            line.set_markersize(scale * line.get_markersize())
        for patch in self.patches:
            patch.set_linewidth(scale * patch.get_linewidth())
        for collection in self.collections:
            _scale_collection(collection, scale)

    def show_heading(self, name: str, text: str, scale: float) -> None:
        """Show `text`, the wrapped form of ``headings[name]``."""
        if name == "title":
            # An explicit y keeps matplotlib from computing the title's position at each draw.
            self.set_title(
                text,
                loc="left",
                y=1,
                pad=9 * scale,
                fontsize=LARGE_FONT_SIZE * scale,
                color=TEXT_COLOR,
                **PLAIN_TEXT_STYLE,
            )
        else:
            axis = self.xaxis if name == "x" else self.yaxis
            axis.set_label_text(text, fontsize=NORMAL_FONT_SIZE * scale, color=TEXT_COLOR, **PLAIN_TEXT_STYLE)
            axis.labelpad = 4 * scale


def _scale_collection(collection: Collection, scale: float) -> None:
    collection.set_linewidth((scale * np.asarray(collection.get_linewidth())).tolist())
    if isinstance(collection, PathCollection):
        collection.set_sizes(scale**2 * collection.get_sizes())


def get_font_size(text: Text) -> float:
    return float(text.get_fontsize())


def get_tick_pad(tick: Tick) -> float:
    return tick.get_pad()  # type: ignore[func-returns-value, return-value]  # matplotlib's stub says None


def set_panel_labels(ax: Panel, title: str = "", x: str = "", y: str = "") -> None:
    """Set the `title` and the `x` and `y` axis labels of `ax`. Empty strings are skipped."""
    ax.headings |= {name: text for name, text in (("title", title), ("x", x), ("y", y)) if text}
