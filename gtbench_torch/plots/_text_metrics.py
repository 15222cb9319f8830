"""Measure and wrap text without rendering it. Lengths are in inches, and font sizes in points."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

from matplotlib.font_manager import FontProperties, findfont
from matplotlib.textpath import text_to_path

#: The distance between lines, as a multiple of the font size.
_LINE_SPACING = 1.25
#: A line breaks after a space or a separator, but not within "n = 5", "≤ 2 bp", "3′ ← 5′" or a short range.
_BREAK = re.compile(r"(?<=[ /\\_…-])(?<![=≤←] )(?![ =⚠←…]|bp)|(?<=–)(?=[\d,]{3})")


@functools.lru_cache(maxsize=4096)
def _measure_character(character: str, font_path: str) -> float:
    """Return the advance of `character` at a font size of 1. `font_path` identifies the default font in the cache."""
    font = FontProperties(size=100)
    enclosed_width, delimiter_width = (
        text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] for text in (f"|{character}|", "||")
    )
    # Hinting makes drawn text a little wider than its outline.
    return 1.04 * (enclosed_width - delimiter_width) / 100 / 72


def _measure_line(line: str, font_size: float, font_path: str) -> float:
    return font_size * sum(_measure_character(character, font_path) for character in line.rstrip(" "))


def measure_text_width(texts: Iterable[str], font_size: float) -> float:
    """Return the width of the widest line in `texts`."""
    font_path = findfont(FontProperties())
    return max((_measure_line(line, font_size, font_path) for text in texts for line in text.splitlines()), default=0.0)


def measure_text_height(texts: Iterable[str], font_size: float) -> float:
    """Return the height of the one of `texts` that has the most lines."""
    return max((len(text.splitlines()) for text in texts), default=0) * _LINE_SPACING * font_size / 72


def measure_longest_word(texts: Iterable[str], font_size: float) -> float:
    """Return the smallest width to which `wrap_text` wraps `texts` without splitting a word."""
    return measure_text_width((word for text in texts for word in _BREAK.split(text)), font_size)


def wrap_text(text: str, max_width: float, font_size: float) -> str:
    """Insert line breaks in `text` so that no line exceeds `max_width`.

    A break before a final parenthesis is preferred. A word is split only if it exceeds `max_width` by itself.
    """
    font_path = findfont(FontProperties())

    def is_within_width(line: str) -> bool:
        return _measure_line(line, font_size, font_path) <= max_width + 1e-9

    lines = []
    for paragraph in text.splitlines():
        head, _, note = paragraph.rpartition(" (")
        if not is_within_width(paragraph) and head and is_within_width(head) and is_within_width(f"({note}"):
            lines += [head.rstrip(" "), f"({note}"]
            continue
        line = ""
        for word in [paragraph] if is_within_width(paragraph) else _BREAK.split(paragraph):
            for part in [word] if is_within_width(word) else word:
                if line and not is_within_width(line + part):
                    lines.append(line.rstrip(" "))
                    line = ""
                line += part
        lines.append(line)
    return "\n".join(lines)
