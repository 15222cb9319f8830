"""Format rows for a terminal, a notebook, CSV, LaTeX, Markdown and BED. Names are escaped in every format."""

from __future__ import annotations

import csv
import functools
import io
import itertools
import re
import string
import unicodedata
import zlib
from collections.abc import Iterable, Sequence
from urllib.parse import quote

import jinja2

from .._errors import escape_unprintable

#: Where a spreadsheet would start a formula. In many locales it also starts a cell after a semicolon.
_FORMULA_START = re.compile(r'(?:^|(?<=;))(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "#$%&_{}"},
        # At the start of a row, these would be read as arguments of the line break or rule before it.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        '"': r"\texttt{\char34}",  # the default text font has no straight double quote
    }
)
#: Characters that start markup, a link, an emoji or a formula. An underscore within a word does not.
_MARKDOWN_SPECIAL_CHARACTERS = re.compile(r"[\\`*\[\]{}<>&|~^$:@#]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", re.IGNORECASE)
_NOTEBOOK_TABLE = jinja2.Environment(autoescape=True, finalize=escape_unprintable).from_string(
    "{% if title %}<p><b>{{ title }}</b></p>{% endif %}"
    # Without these classes, a notebook would typeset what lies between two dollar signs.
    '<div class="tex2jax_ignore mathjax_ignore"><table>'
    "<thead><tr>{% for text in header %}<th>{{ text }}</th>{% endfor %}</tr></thead>"
    "<tbody>{% for row in body %}"
    "<tr>{% for text in row[:name_count] %}<th>{{ text }}</th>{% endfor %}"
    "{% for text in row[name_count:] %}<td>{{ text }}</td>{% endfor %}</tr>"
    "{% endfor %}</tbody>"
    "</table>{% for footnote in footnotes %}<p>{{ footnote }}</p>{% endfor %}</div>"
)

_BED_MAX_FIELD_LENGTH = 255
#: BED parsers skip lines with these prefixes.
_BED_HEADER = re.compile(r"^(?=#|track|browser).", re.IGNORECASE)
_BED_SAFE_CHARACTERS = re.sub(r"""["'<>&\\]""", "", string.punctuation)


def format_csv(rows: Iterable[Sequence[str | float | None]]) -> str:
    """Format `rows` as CSV. Numbers are not escaped, even negative ones, and None becomes an empty cell."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [_FORMULA_START.sub("'", escape_unprintable(cell)) if isinstance(cell, str) else cell for cell in row]
        for row in rows
    )
    return text.getvalue()


def format_latex_table(rows: Sequence[Sequence[str]], name_count: int = 1) -> str:
    """Format `rows` as a LaTeX ``tabular`` with the rules of booktabs.

    The first row and the first `name_count` columns hold names, and the other cells numbers. A rule separates blocks,
    which are rows that share all names but the last.
    """

    def escape_name(text: str) -> str:
        return re.sub(
            r"([-,])(?=\1)", r"\1{}", escape_unprintable(text).translate(_LATEX_ESCAPES)
        )  # "--" and ",," are ligatures

    def format_row(names: Sequence[str], numbers: Sequence[str] = ()) -> str:
        return " & ".join([*map(escape_name, names), *(cell.replace("-", "$-$") for cell in numbers)]) + r" \\"

    opening = rf"\begin{{tabular}}{{{'l' * name_count}{'r' * (len(rows[0]) - name_count)}}}"
    lines = [opening, r"\toprule", format_row(rows[0])]
    for _, block in itertools.groupby(rows[1:], lambda row: row[: name_count - 1]):
        lines += [r"\midrule", *(format_row(row[:name_count], row[name_count:]) for row in block)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def format_markdown_table(rows: Sequence[Sequence[str]], name_count: int = 1) -> str:
    """Format `rows` as a pipe table. The first row and `name_count` columns hold names, the other cells numbers."""

    def escape_name(text: str) -> str:
        # Character references, as dialects differ in what a backslash escapes.
        return _MARKDOWN_SPECIAL_CHARACTERS.sub(lambda character: f"&#{ord(character[0])};", escape_unprintable(text))

    body = ([*map(escape_name, row[:name_count]), *row[name_count:]] for row in rows[1:])
    lines = [list(map(escape_name, rows[0])), [":--"] * name_count + ["--:"] * (len(rows[0]) - name_count), *body]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def format_html_table(
    rows: list[list[str]], title: str = "", footnotes: Iterable[str] = (), name_count: int = 1
) -> str:
    """Format `rows` as HTML, followed by the `footnotes`. The first row and `name_count` columns are headers."""
    return _NOTEBOOK_TABLE.render(
        title=title, header=rows[0], body=rows[1:], footnotes=footnotes, name_count=name_count
    )


def format_text_table(rows: list[list[str]], name_count: int = 1) -> str:
    """Format `rows` for a terminal, with the first `name_count` columns left-aligned and the others right-aligned."""
    rows = [list(map(escape_unprintable, row)) for row in rows]
    widths = [max(map(_get_display_width, column)) for column in zip(*rows, strict=True)]

    def format_row(row: list[str]) -> str:
        paddings = [" " * (width - _get_display_width(text)) for text, width in zip(row, widths, strict=True)]
        names = map(str.__add__, row[:name_count], paddings)
        return "  ".join([*names, *map(str.__add__, paddings[name_count:], row[name_count:])])

    return "\n".join(map(format_row, rows))


def _get_display_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    return sum(
        0 if unicodedata.combining(char) else 2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text
    )


def format_bed(features: Iterable[tuple[object, int, int, str, str]]) -> str:
    """Format `features` (sequence, start, end, name, strand) as BED6, sorted as indexers require."""
    escape_field = functools.cache(_escape_bed_field)
    rows = []
    for sequence, start, end, name, strand in features:
        if start < 0:
            raise ValueError(
                f"BED has no negative positions, but {sequence!r} has the position {start}; check starts and flipped"
            )
        rows.append((escape_field(str(sequence)), start, end, escape_field(name), 0, strand))
    return "".join("\t".join(map(str, row)) + "\n" for row in sorted(rows))


def _escape_bed_field(name: str) -> str:
    """Escape `name` so that every BED parser reads it as one field.

    Spaces, quotes, markup and all but printable ASCII are percent-encoded. Truncated names stay distinct.
    """
    text = _BED_HEADER.sub(
        lambda match: f"%{ord(match[0]):02X}", quote(name, safe=_BED_SAFE_CHARACTERS, errors="backslashreplace")
    )
    if len(text) > _BED_MAX_FIELD_LENGTH:
        return f"{text[: _BED_MAX_FIELD_LENGTH - 9]}~{zlib.crc32(text.encode()):08x}"
    return text or "."
