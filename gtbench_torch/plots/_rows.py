"""Arrange a row of panels in as many columns as the figure's width allows. Lengths are in inches."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from ._color_bar import ColorBar
from ._panel import Panel
from ._panel_layout import PanelLayout
from ._size import OUTER_MARGIN, FigureSize, FigureTooSmallError

#: The distance between the margins of adjacent panels, before scaling.
_COLUMN_GAP = 0.16
#: A narrower panel is not readable.
_MIN_PANEL_WIDTH = 0.45


@dataclasses.dataclass(frozen=True)
class RowOptions:
    """The options of `FigureBuilder.add_row`. Lengths are for the default width, and are scaled with the fonts."""

    height: float
    weights: Sequence[float]
    min_width: float
    max_width: float
    max_column_count: int | None
    min_height_fraction: float
    is_square: bool
    shares_y: bool
    above: float
    below: float


class Cell(NamedTuple):
    """A panel's horizontal position, and the widths that its title and its x label may have."""

    layout: PanelLayout
    left: float
    width: float
    title_width: float
    label_width: float
    shows_y_labels: bool
    color_bar: ColorBar | None


class Line(NamedTuple):
    """Panels that lie side by side, with their height and the margins above and below them."""

    cells: list[Cell]
    above: float
    height: float
    below: float


class Row:
    """The `panels` of one call of `FigureBuilder.add_row`, after they have been drawn."""

    def __init__(self, panels: Sequence[Panel], options: RowOptions, size: FigureSize) -> None:
        self._layouts = [PanelLayout(panel, size) for panel in panels]
        self._options = options
        self._size = size
        #: The lower bounds of the outer margins.
        self.left_margin = self._layouts[0].measure_left_margin(math.inf, shows_y_labels=True)
        self.right_margin = self._layouts[-1].measure_right_margin()

    @property
    def is_single_table(self) -> bool:
        """Whether this is one panel with labelled rows, which is aligned with the figure's others of that kind."""
        return len(self._layouts) == 1 and self._layouts[0].has_rows and math.isinf(self._options.max_width)

    def arrange(self, height_fraction: float) -> list[Line]:
        """Return the lines of panels. `height_fraction` ranges from 0, the minimum height, to 1, the preferred one.

        Raises:
            FigureTooSmallError: even a single column is too narrow.
        """
        options, scale = self._options, self._size.scale
        count = len(self._layouts)
        max_column_count = min(options.max_column_count or count, count)
        # Only the column counts that fill the lines evenly.
        column_counts = {math.ceil(count / math.ceil(count / limit)) for limit in range(1, max_column_count + 1)}
        for column_count in sorted(column_counts, reverse=True):
            height = self._compute_height(height_fraction, options.height * scale)
            cells = self._make_cells(column_count, height)
            if options.is_square:
                # The second pass accounts for a y label that wraps at the reduced height.
                height = self._compute_height(height_fraction, cells[0].width)
                cells = self._make_cells(column_count, height)
            if all(cell.width >= max(options.min_width * scale, cell.layout.measure_min_width()) for cell in cells):
                break
        if (shortfall := _MIN_PANEL_WIDTH - cells[0].width) > 0:
            raise FigureTooSmallError(
                f"figsize is too narrow for the labels of this figure: the width is {self._size.width:g} inches, and "
                f"must be at least {math.ceil(10 * (self._size.width + shortfall)) / 10:g}"
            )
        return [self._make_line(cells[start : start + column_count], height) for start in range(0, count, column_count)]

    def _compute_height(self, height_fraction: float, square_width: float) -> float:
        options, size = self._options, self._size
        if options.is_square:
            preferred_height = square_width
        else:
            preferred_height = options.height * (
                size.table_height_scale if self._layouts[0].has_rows else size.plot_height_scale
            )
        min_height = max(
            options.min_height_fraction * options.height * size.scale,
            *(layout.measure_min_height() for layout in self._layouts),
        )
        return min_height + height_fraction * max(preferred_height - min_height, 0)

    def _make_cells(self, column_count: int, height: float) -> list[Cell]:
        """Return the cell of each panel, for `column_count` columns of panels of `height`."""
        options, size, layouts = self._options, self._size, self._layouts
        outer_margin, gap = OUTER_MARGIN * size.scale, _COLUMN_GAP * size.scale
        shows_y_labels = [column == 0 or not options.shares_y for column in range(column_count)]
        columns = [layouts[column::column_count] for column in range(column_count)]
        lefts = [
            max(layout.measure_left_margin(height, is_shown) for layout in column)
            for column, is_shown in zip(columns, shows_y_labels, strict=True)
        ]
        rights = [max(layout.measure_right_margin() for layout in column) for column in columns]
        lefts[0], rights[-1] = max(lefts[0], self.left_margin), max(rights[-1], self.right_margin)
        bars = [layout.panel.color_bar for layout in layouts]
        # A color bar is drawn once, after the last of its panels in the first line that has one.
        bar_indices = {
            max(
                index
                for index, other in enumerate(bars[: (bars.index(bar) // column_count + 1) * column_count])
                if other is bar
            ): bar
            for bar in bars
            if bar is not None
        }
        label_overhangs = list(map(min, lefts, rights))
        title_overhangs = rights.copy()
        for index, bar in bar_indices.items():
            rights[index % column_count] = max(rights[index % column_count], bar.measure_margin(height, size.scale))
        weights = options.weights if column_count == len(layouts) else [1] * column_count
        free_width = size.width - 2 * outer_margin - gap * (column_count - 1) - sum(lefts) - sum(rights)
        widths = [min(free_width * weight / sum(weights), options.max_width * size.scale) for weight in weights]
        # Panels at their maximum width are centered.
        position = outer_margin + (free_width - sum(widths)) / 2
        geometries = []
        for column, width in enumerate(widths):
            title_width, label_width = (
                width + title_overhangs[column],
                width + 2 * label_overhangs[column] + outer_margin,
            )
            geometries.append((position + lefts[column], width, title_width, label_width, shows_y_labels[column]))
            position += lefts[column] + width + rights[column] + gap
        return [
            Cell(layout, *geometries[index % column_count], bar_indices.get(index))
            for index, layout in enumerate(layouts)
        ]

    def _make_line(self, cells: list[Cell], height: float) -> Line:
        options = self._options
        above = max(cell.layout.measure_top_margin(cell.title_width) for cell in cells)
        below = max(cell.layout.measure_bottom_margin(cell.width, cell.label_width) for cell in cells)
        if self._size.is_default:
            above = max(above, options.above)
            # A square panel may be shorter than its row.
            below = max(below, options.below + max(options.height - height, 0))
        return Line(cells, above, height, below)
