"""Format names and numbers for display."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.typing import ColorType

from ._text_metrics import measure_text_width

TEXT_COLOR = "#222222"
MUTED_COLOR = "#666666"
#: In points. The other three are for the default width, and are scaled down with it, but never below this.
MIN_FONT_SIZE = 6.0
SMALL_FONT_SIZE = 9.5
NORMAL_FONT_SIZE = 11.0
LARGE_FONT_SIZE = 12.0
#: For every text, so that a ``$`` in a name starts no formula.
PLAIN_TEXT_STYLE: dict[str, Any] = {"parse_math": False, "usetex": False}

ROLE_NAMES = {
    "NONCODING": "noncoding",
    "EXON": "exon",
    "FIVE_PRIME_UTR": "5′ UTR",
    "CDS": "CDS",
    "THREE_PRIME_UTR": "3′ UTR",
    "UTR": "UTR",
    "INTRON": "intron",
    "SPLICE_DONOR": "donor",
    "SPLICE_ACCEPTOR": "acceptor",
}

_MAX_NAME_INCHES = 2.5
_SEPARATORS = " /\\_,-"
_WORD = re.compile(f"[^{re.escape(_SEPARATORS)}]+|.", re.DOTALL)


def shorten_name(name: object, max_inches: float, font_size: float = NORMAL_FONT_SIZE) -> str:
    """Return `name` as one line of at most `max_inches`.

    The middle is elided, because the names of runs and checkpoints differ at either end.
    """
    shortened = text = " ".join(
        str(name).encode(errors="replace").decode().split()
    )  # a file name may be invalid Unicode
    char_count = len(text)
    while (text_width := measure_text_width([shortened], font_size)) > max_inches and char_count > 2:
        char_count = max(min(char_count - 1, int(char_count * max_inches / text_width)), 2)
        shortened = f"{text[: char_count - char_count // 2]}…{text[-(char_count // 2) :]}"
    return shortened


def shorten_names(
    names: Iterable[object], max_inches: float = _MAX_NAME_INCHES, font_size: float = NORMAL_FONT_SIZE
) -> list[str]:
    """Shorten each of `names` to `max_inches`, keeping them distinct.

    Names that would collide are reduced to the part in which they differ, and numbered if they still collide.
    """
    full_names = list(map(str, names))
    shortened_names = [shorten_name(name, max_inches, font_size) for name in full_names]
    labels = []
    for name, shortened in zip(full_names, shortened_names, strict=True):
        colliding_names = {
            other
            for other, other_shortened in zip(full_names, shortened_names, strict=True)
            if other_shortened == shortened
        }
        labels.append(
            shortened
            if len(colliding_names) == 1
            else shorten_name(_extract_distinct_part(name, colliding_names), max_inches, font_size)
        )
    return [name if labels.count(name) == 1 else f"{name} ({ordinal})" for ordinal, name in enumerate(labels, 1)]


def _extract_distinct_part(name: str, colliding_names: Collection[str]) -> str:
    """Return `name` without the leading and trailing words common to `colliding_names`, unless none would remain."""
    words = _WORD.findall(name)
    word_lists = [_WORD.findall(other) for other in colliding_names]
    prefix_length = _count_common_prefix(word_lists)
    suffix_length = _count_common_prefix([distinct_part[prefix_length:][::-1] for distinct_part in word_lists])
    other_words = "".join(words[prefix_length : len(words) - suffix_length]).strip(_SEPARATORS)
    return "…" * bool(prefix_length) + other_words + "…" * bool(suffix_length) if other_words else name


def _count_common_prefix(word_lists: Iterable[list[str]]) -> int:
    """Return the length of the common prefix of `word_lists`."""
    return len(list(itertools.takewhile(lambda words: len(set(words)) == 1, zip(*word_lists, strict=False))))


def select_text_color(background: ColorType) -> str:
    """Return a text color that contrasts with `background`."""
    return TEXT_COLOR if np.dot(to_rgb(background), (0.299, 0.587, 0.114)) > 0.5 else "white"


def format_percent(share: float) -> str:
    """Format `share` as a percentage. Only exactly 0 and 1 are shown as 0% and 100%."""
    if np.isnan(share):
        return "n/a"
    if 0 < share < 0.0005:
        return "<0.1%"
    if 0.9995 <= share < 1:
        return ">99.9%"
    return f"{share:.0%}" if share in (0, 1) else f"{share:.1%}"


def format_number(value: float) -> str:
    """Format `value` with two significant digits, or three from 10 on. Only an exact value loses trailing zeros."""
    if np.isnan(value):
        return "n/a"
    decimals = 0 if abs(value) >= 100 or not value else max(1 - math.floor(math.log10(abs(value))), 1)
    text = f"{value:,.{decimals}f}"
    if decimals and math.isclose(value, round(value, decimals)):
        text = text.rstrip("0").rstrip(".")
    return text.replace("-", "−")


def format_compact(value: float) -> str:
    """Format `value` with a metric suffix, such as 950, 12k or 3.4M."""
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= unit:
            return format_number(value / unit) + suffix
    return format_number(value)


def format_sample_sizes(sizes: Iterable[int]) -> str:
    """Format the methods' sample `sizes` as "n = 5" if all are equal, or else as a range."""
    low, *_, high = sorted([*sizes] * 2)
    return f"n = {low:,}" if low == high else f"n = {low:,}–{high:,}"
