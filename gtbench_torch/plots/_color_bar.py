"""`ColorBar`: the color scale of heat maps of shares. Lengths are in inches."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable

from ._text import SMALL_FONT_SIZE, TEXT_COLOR
from ._text_metrics import measure_text_height, measure_text_width, wrap_text

#: The bar's width, and its distance from the panel, before scaling.
_BAR_WIDTH = 0.12


@dataclasses.dataclass(eq=False)
class ColorBar:
    """A color bar for `image`, with `tick_values` shown as percentages. It is drawn once the layout is known."""

    image: ScalarMappable
    label: str
    tick_values: Sequence[float]

    def measure_margin(self, height: float, scale: float) -> float:
        """Return the margin that the bar needs to the right of a panel of `height`."""
        font_size = SMALL_FONT_SIZE * scale
        ticks_width = measure_text_width(self._format_ticks(), font_size)
        label_width = measure_text_height([wrap_text(self.label, height, font_size)], font_size)
        return (2 * _BAR_WIDTH + 0.14) * scale + ticks_width + label_width

    def draw(self, ax: Axes, width: float, height: float, scale: float) -> None:
        """Draw the bar to the right of `ax`, which has `width` and `height`."""
        font_size = SMALL_FONT_SIZE * scale
        fraction = _BAR_WIDTH * scale / width
        bar = ax.figure.colorbar(self.image, cax=ax.inset_axes((1 + fraction, 0, fraction, 1)))
        bar.minorticks_off()
        bar.set_ticks(self.tick_values, labels=self._format_ticks())
        bar.ax.tick_params(labelsize=font_size, labelcolor=TEXT_COLOR, length=2, pad=3 * scale)
        bar.set_label(
            wrap_text(self.label, height, font_size), fontsize=font_size, color=TEXT_COLOR, labelpad=4 * scale
        )

    def _format_ticks(self) -> list[str]:
        return [f"{100 * value:g}%" for value in self.tick_values]
