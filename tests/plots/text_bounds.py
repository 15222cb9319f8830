"""Check the bounds of the texts that a figure draws."""

import functools
import itertools
from unittest import mock

from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.text import Text


@functools.cache
def _get_renderer(dpi):
    """Return a renderer of one pixel. It is shared, because matplotlib caches text metrics by renderer."""
    return RendererAgg(1, 1, dpi)


def collect_drawn_texts(figure):
    """Return each text that `figure` draws, with its bounds in pixels."""
    texts = []

    def record_text(text, renderer):
        if text.get_visible() and text.get_text().strip():
            texts.append((text, text.get_window_extent(renderer)))

    # Glyphs are not rasterized, which would take most of the time.
    with mock.patch.object(Text, "draw", record_text):
        figure.draw(_get_renderer(figure.dpi))
    return texts


def find_text_defects(figure):
    """Return a description of each text of `figure` that is under 6 points, leaves the canvas or overlaps another."""
    texts = collect_drawn_texts(figure)
    assert texts
    canvas = figure.bbox.padded(0.5)
    defects = [f"{text.get_text()!r} is too small" for text, _ in texts if text.get_fontsize() < 6]
    defects += [
        f"{text.get_text()!r} leaves the canvas"
        for text, box in texts
        if not (canvas.contains(*box.min) and canvas.contains(*box.max))
    ]
    extents = [(text.get_text(), *box.extents.tolist()) for text, box in texts]
    return defects + [
        f"{name!r} overlaps {other_name!r}"
        for (name, left, bottom, right, top), (other_name, *other) in itertools.combinations(extents, 2)
        if left < other[2] and other[0] < right and bottom < other[3] and other[1] < top
    ]
