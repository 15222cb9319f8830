"""The percent-encoding of written names and values, from which the reader restores them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from urllib.parse import unquote

import numpy as np

#: What the GFF3 specification escapes, in the first column and in the ninth. It forbids escaping anything else.
_GFF3_NAME = re.compile(r"[^a-zA-Z0-9.:^*$@!+_?|-]")
_GFF3_VALUE = re.compile(r"[%;=&,\x00-\x1f\x7f]")
#: GTF has no escapes, so these are the fewest that keep a row readable. gffread rejects a semicolon in quotes.
_ESCAPE_PREFIX = "%(?=[0-9a-fA-F]{2})"
_GTF_NAME, _GTF_VALUE = re.compile(rf"{_ESCAPE_PREFIX}|[\s\x00-\x1f\x7f]|^[#>]"), re.compile(f"{_ESCAPE_PREFIX}|;")
_GTF_FORBIDDEN = re.compile(r'["\x00-\x1f]')
#: The reader undoes escapes in a biotype or tag in either format.
_GTF_WORD = re.compile(f"{_ESCAPE_PREFIX}|{_GTF_FORBIDDEN.pattern}")
#: The reader treats these as padding, quotes and comments, as in the GFF3 of other programs.
_READER_SYNTAX = re.compile(r'[\s"#]')


def escape_sequence_name(name: str, is_gtf: bool) -> str:
    """Return `name` as the first column."""
    return (_GTF_NAME if is_gtf else _GFF3_NAME).sub(_percent_encode, name)


def escape_value(value: str, is_gtf: bool) -> str:
    """Return `value` as the value of an attribute."""
    return (_GTF_VALUE if is_gtf else _GFF3_VALUE).sub(_percent_encode, value)


def escape_values(values: np.ndarray, is_gtf: bool) -> np.ndarray:
    """Return the result of `escape_value` for each string of the object array `values`, of which few need escapes."""
    if escape_value(joined := "".join(values), is_gtf) == joined:
        return values
    return np.fromiter((escape_value(value, is_gtf) for value in values), object)


def escape_word(word: str, is_gtf: bool) -> str:
    """Return the biotype or tag `word` as the value of an attribute."""
    return escape_value(_GTF_WORD.sub(_percent_encode, word) if is_gtf else word, is_gtf)


def check_gtf_ids(ids: Iterable[str]) -> None:
    """Raise a ValueError for the first of `ids` that has a quote or a control character."""
    if invalid_id := next(filter(_GTF_FORBIDDEN.search, ids), None):
        raise ValueError(f"GTF cannot hold the id {invalid_id!r}; write GFF3, which can escape any character")


def escape_attributes(attributes: str) -> str:
    """Return the ninth column `attributes` of a row that this package wrote, re-escaped so that it parses verbatim."""
    is_gff3 = attributes.startswith(("ID=", "Parent="))
    return _READER_SYNTAX.sub(_percent_encode, attributes) if is_gff3 else unquote(attributes)


def _percent_encode(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))
