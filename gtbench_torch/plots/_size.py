"""Validate the ``figsize`` argument, and derive the font scale and the resolution from it."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import numpy as np

#: The width in inches for which the figures state their lengths and font sizes.
DEFAULT_WIDTH = 12.0
#: The margin around a figure's content, in inches before scaling.
OUTER_MARGIN = 0.12
_MIN_WIDTH = 3.0
_MAX_LENGTH = 50.0
#: The widths of one column and of a page of a journal, and the default.
_REFERENCE_WIDTHS = (3.5, 7.0, DEFAULT_WIDTH)


class FigureTooSmallError(ValueError):
    """A figure's content does not fit in ``figsize``."""


class FigureSize(NamedTuple):
    """A figure's size in inches. If ``height`` is None, it follows from the content."""

    width: float
    height: float | None
    is_default: bool = False

    @property
    def dpi(self) -> int:
        return 100 if self.is_default else 200

    @property
    def scale(self) -> float:
        """The factor for font sizes, markers and margins. At its minimum, the smallest font has 6 points."""
        return float(np.interp(self.width, _REFERENCE_WIDTHS, (0.71, 0.76, 1)))

    @property
    def table_height_scale(self) -> float:
        """The factor for the height of a panel with labelled rows."""
        return float(np.interp(self.width, _REFERENCE_WIDTHS, (0.6, 0.7, 1)))

    @property
    def plot_height_scale(self) -> float:
        """The factor for the height of a panel with a numeric y axis."""
        return float(np.interp(self.width, _REFERENCE_WIDTHS, (0.44, 0.6, 1)))


def parse_figure_size(figsize: object) -> FigureSize:
    """Return the size that `figsize` requests.

    Raises:
        ValueError: `figsize` is not None, a width or a (width, height), or a length is out of range.
    """
    if figsize is None:
        return FigureSize(DEFAULT_WIDTH, None, is_default=True)
    values = figsize.tolist() if isinstance(figsize, np.ndarray) else figsize
    lengths: list[Any] = list(values) if isinstance(values, tuple | list) and len(values) == 2 else [values]
    if not all(isinstance(length, numbers.Real) and not isinstance(length, bool) for length in lengths):
        raise ValueError(f"figsize must be a width, a (width, height) in inches, or None, not {figsize!r}")
    if not all(0 < length <= _MAX_LENGTH for length in lengths):
        raise ValueError(f"figsize is in inches, and must be above 0 and at most {_MAX_LENGTH:g}, not {figsize!r}")
    if lengths[0] < _MIN_WIDTH:
        raise ValueError(f"figsize={figsize!r} is too narrow; the width must be at least {_MIN_WIDTH:g} inches")
    return FigureSize(float(lengths[0]), float(lengths[1]) if len(lengths) == 2 else None)
