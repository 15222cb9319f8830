"""Lay out a figure from top to bottom, in inches.

Margins are computed from text widths, because a layout engine would render each figure several times.
"""

from __future__ import annotations

import functools
import io
import math
from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from ._banners import Banner, make_heading, make_legend
from ._methods import Method
from ._panel import Panel
from ._panel_layout import MAX_ROW_LABEL_FRACTION
from ._rows import Line, Row, RowOptions
from ._size import OUTER_MARGIN, FigureTooSmallError, parse_figure_size
from ._text import NORMAL_FONT_SIZE, SMALL_FONT_SIZE
from ._text_metrics import measure_text_width

#: The panel heights that are tried for a given figure height, from the preferred ones (1) to the minimum (0).
_HEIGHT_FRACTIONS = (1, 0.75, 0.5, 0.25, 0)
#: A computed height is a multiple of this, which is exact in binary and a whole number of pixels.
_HEIGHT_STEP = 1 / 8


def _render_png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()


class FigureBuilder:
    """Builds a figure of `figsize`: add legends and rows of panels from top to bottom, then call `build_figure`.

    Callers give font sizes and lengths for the default width. `build_figure` adapts them to `figsize`.
    """

    def __init__(self, figsize: float | tuple[float, float] | None) -> None:
        self.size = parse_figure_size(figsize)
        self.figure = Figure(dpi=self.size.dpi, facecolor="white")
        # For notebooks that have not loaded pyplot. W&B would not recognize a subclass as a figure.
        self.figure._repr_png_ = functools.partial(_render_png, self.figure)  # type: ignore[attr-defined]
        self.figure.set_layout_engine("none")
        self._blocks: list[Banner | tuple[list[Panel], RowOptions]] = []

    def add_row(
        self,
        height: float,
        weights: Sequence[float] = (1,),
        *,
        min_width: float = 2.2,
        max_width: float = math.inf,
        max_column_count: int | None = None,
        min_height_fraction: float = 0,
        is_square: bool = False,
        shares_y: bool = False,
        above: float = 0.4,
        below: float = 0.65,
    ) -> list[Panel]:
        """Add a row of panels of `height` whose widths are proportional to `weights`. All lengths are in inches.

        Args:
            min_width, max_column_count: the row wraps onto further lines to keep its panels within these limits.
            max_width: the maximum width of a panel.
            min_height_fraction: the fraction of `height` that the texts inside a panel need.
            is_square: reduce the height to the panels' width.
            shares_y: label the y axis only in the first column.
            above, below: the minimum vertical margins at the default size. At any other, margins are as small as the
                labels allow.
        """
        panels = [Panel(self.figure) for _ in weights]
        for panel in panels:
            self.figure.add_axes(panel)
        options = RowOptions(
            height,
            weights,
            min_width,
            max_width,
            max_column_count,
            min_height_fraction,
            is_square,
            shares_y,
            above,
            below,
        )
        self._blocks.append((panels, options))
        return panels

    def estimate_panel_width(
        self, row_labels: Sequence[str], left_notes: Sequence[str], right_notes: Sequence[str]
    ) -> float:
        """Return a lower bound of the width of a single panel with these texts, in inches before scaling."""
        width = self.size.width / self.size.scale
        left = min(measure_text_width(row_labels, NORMAL_FONT_SIZE), MAX_ROW_LABEL_FRACTION * width)
        left = max(left, measure_text_width(left_notes, SMALL_FONT_SIZE))
        return width - left - measure_text_width(right_notes, SMALL_FONT_SIZE) - 3 * OUTER_MARGIN

    def add_heading(self, text: str) -> None:
        """Add `text` as the title of the whole figure."""
        self._blocks.append(make_heading(self.figure, self.size, text))

    def add_legend(self, handles: Sequence[Artist], labels: Sequence[str]) -> None:
        """Add a legend of `handles` and `labels` in a separate row, so that it covers no data."""
        self._blocks.append(make_legend(self.figure, self.size, handles, labels))

    def add_method_legend(self, methods: Sequence[Method], notes: Sequence[str] = (), marker: bool = False) -> None:
        """Add a legend of `methods`, as markers if `marker` or else patches, with `notes` in parentheses."""
        handles = [
            Line2D([], [], color=method.color, marker=method.marker, linestyle="none", markersize=7)
            if marker
            else Patch(facecolor=method.color)
            for method in methods
        ]
        names = [method.name for method in methods]
        self.add_legend(
            handles, [f"{name} ({note})" for name, note in zip(names, notes, strict=True)] if notes else names
        )

    def build_figure(self) -> Figure:
        """Set the figure's size, position all panels and legends, fit their texts, and return the figure.

        Raises:
            FigureTooSmallError: the content does not fit in ``figsize``.
        """
        width = self.size.width
        parts, content_height = self._arrange_parts()
        height = self.size.height or (content_height if self.size.is_default else _round_height_up(content_height))
        # The panels take up the remaining height.
        stretch = 1 + (height - content_height) / sum(part.height for part in parts if isinstance(part, Line))
        self.figure.set_size_inches(width, height)
        top = OUTER_MARGIN * self.size.scale
        for part in parts:
            if isinstance(part, Banner):
                part.set_top(1 - top / height)
                top += part.height
                continue
            panel_height = part.height * stretch
            top += part.above + panel_height
            for cell in part.cells:
                bounds = cell.left / width, 1 - top / height, cell.width / width, panel_height / height
                cell.layout.panel.set_position(bounds)
                cell.layout.apply(cell.width, panel_height, cell.title_width, cell.label_width, cell.shows_y_labels)
                if cell.color_bar is not None:
                    cell.color_bar.draw(cell.layout.panel, cell.width, panel_height, self.size.scale)
            if not all(cell.shows_y_labels for cell in part.cells):
                _unify_y_limits([cell.layout.panel for cell in part.cells])
            top += part.below
        return self.figure

    def _arrange_parts(self) -> tuple[list[Banner | Line], float]:
        """Return the banners and the lines of panels from top to bottom, and their total height."""
        blocks = [block if isinstance(block, Banner) else self._make_row(*block) for block in self._blocks]
        tables = [block for block in blocks if isinstance(block, Row) and block.is_single_table]
        for table in tables:
            table.left_margin = max(other.left_margin for other in tables)
            table.right_margin = max(other.right_margin for other in tables)
        for height_fraction in _HEIGHT_FRACTIONS:
            parts: list[Banner | Line] = []
            for block in blocks:
                parts += [block] if isinstance(block, Banner) else block.arrange(height_fraction)
            height = OUTER_MARGIN * self.size.scale + sum(
                part.height + (part.above + part.below if isinstance(part, Line) else 0) for part in parts
            )
            if self.size.height is None or height <= self.size.height:
                return parts, height
        raise FigureTooSmallError(
            f"figsize=({self.size.width:g}, {self.size.height:g}) is too short for this figure; at this width the "
            f"height must be at least {math.ceil(10 * height) / 10:g} inches, or pass the width alone"
        )

    def _make_row(self, panels: Sequence[Panel], options: RowOptions) -> Row:
        if self.size.scale != 1:
            for panel in panels:
                panel.scale_artists(self.size.scale)
        return Row(panels, options, self.size)


def _round_height_up(height: float) -> float:
    return math.ceil(height / _HEIGHT_STEP) * _HEIGHT_STEP


def _unify_y_limits(panels: Sequence[Panel]) -> None:
    """Give `panels`, which share their tick labels, the widest of their y limits. Fitting may have extended some."""
    limits = max((panel.get_ylim() for panel in panels), key=lambda limits: abs(limits[1] - limits[0]))
    for panel in panels:
        panel.set_ylim(limits)
