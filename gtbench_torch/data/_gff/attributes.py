"""Parse the GFF3 and GTF attributes that link rows (``ID``, ``Parent``) or hold their metadata."""

from __future__ import annotations

import re
import string
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import arrow

LINK_KEYS = ("id", "parent", "transcript_id", "gene_id", "geneid", "protein_id", "derives_from")
#: The metadata keys. The last two are flags, which need no value.
METADATA_KEYS = (
    "biotype", "transcript_biotype", "transcript_type", "gene_biotype", "gene_type", "locus_type", "tag", "part",
    "partial", "start_range", "end_range", "cds_start_nf", "cds_end_nf", "exception", "transl_table", "transl_except",
    "pseudogene", "pseudo", "trans_splicing",
)  # fmt: skip
KEYS = LINK_KEYS + METADATA_KEYS
_ID, _PARENT, _TRANSCRIPT, _FIRST_FLAG = map(KEYS.index, ("id", "parent", "transcript_id", "pseudo"))
#: The keys whose repeats are joined into a list.
_LIST_KEYS = tuple(map(KEYS.index, ("parent", "tag", "transl_except")))
#: ``[2, KEYS]``: the first two bytes of each key in its standard case.
_STANDARD_PREFIXES = np.array(
    [list({"id": "ID", "parent": "Pa", "derives_from": "De"}.get(key, key[:2]).encode()) for key in KEYS]
).T
#: The index in `KEYS`, by the last five bits of a key's first and last letter and its length. No two share all three.
_KEY_INDEX_TABLE = np.zeros((32, 32, 32), dtype=np.int8)
_KEY_INDEX_TABLE[tuple(np.array([(ord(key[0]), ord(key[-1]), len(key)) for key in KEYS]).T % 32)] = range(len(KEYS))

# Arrow's \s lacks the rarer spaces, such as the no-break space of a spreadsheet.
_SPACES = r"\s\v\x1c-\x1f\x85\pZ"
_SPACE = f"[{_SPACES}]"
_WORD = f'[^{_SPACES}=;"]'
_KNOWN_KEY = f'^(?i:{"|".join(KEYS)})([{_SPACES}="]|$)'
_OPEN_QUOTE = f'^{_WORD}*{_SPACE}*"[^"]*$'
_BARE_NAME = f'^{_SPACE}*"?{_WORD}+"?;?{_SPACE}*$'
_GTF_PREFIX = '(?:[^"=]|"[^"]*")*?'
#: Each matches up to the end of a row with a comment, and captures the text to keep. In GTF, a comment starts outside
#: quotes, after an attribute or between spaces. GFF3 allows "#" in values, so no "=" may follow there.
_COMMENTS = (
    f'^({_GTF_PREFIX}(?:;|"[^"]*")){_SPACE}*#.*',
    f"^({_GTF_PREFIX}){_SPACE}#{_SPACE}.*",
    f'^([^"]*?){_SPACE}#{_SPACE}[^=]*$',
    f'(){_SPACE}#{_SPACE}[^="]*$',
)
#: Within the quotes of "value", a semicolon is text.
_ONE_ATTRIBUTE = re.compile(r'\s*+[^\s=;"]*+\s*+"[^"]*+"[^;]*+|[^;]++')


class AttributeValues(NamedTuple):
    """The value of each of `KEYS` in each row of a block."""

    #: Not yet unescaped. Only a flag's value may be empty.
    values: pa.Array
    #: ``[KEYS, rows]``: indices into ``values``, and -1 where a row has none.
    indices: np.ndarray


def parse_attributes(attributes: pa.Array) -> AttributeValues:
    """Return the values of `KEYS` in each row of the column `attributes`.

    The last value of a repeated key is used, except that `_LIST_KEYS` keep all values. One of `LINK_KEYS` in another
    case, such as ``parent``, is used only in a row that lacks the standard key. A bare name is a ``transcript_id``.

    >>> values, indices = parse_attributes(arrow.from_strings(['note "a; gene_id b"; gene_id "g;1";transcript_id t1']))
    >>> {key: values[index].as_py() for key, (index,) in zip(KEYS, indices) if index >= 0}
    {'transcript_id': 't1', 'gene_id': 'g;1'}
    """
    if len(commented_rows := np.flatnonzero(arrow.has_character(attributes, "#"))):
        texts = arrow.take_items(attributes, commented_rows)
        for pattern in _COMMENTS:
            texts = pc.replace_substring_regex(texts, pattern, r"\1")
        attributes = arrow.replace_items(attributes, commented_rows, texts)
    parsed, split_quote_rows = _parse_with_separator(";", attributes)
    if len(split_quote_rows):
        texts = arrow.take_items(attributes, split_quote_rows).to_pylist()
        reparsed, _ = _parse_with_separator(
            "\n", arrow.from_strings("\n".join(_ONE_ATTRIBUTE.findall(text)) for text in texts)
        )
        parsed.indices[:, split_quote_rows] = np.where(reparsed.indices < 0, -1, reparsed.indices + len(parsed.values))
        parsed = parsed._replace(values=pa.concat_arrays([parsed.values, reparsed.values]))
    if len(unlinked_rows := np.flatnonzero(parsed.indices[: len(LINK_KEYS)].max(axis=0) < 0)):
        texts = arrow.take_items(attributes, unlinked_rows)
        names = pc.utf8_trim(pc.utf8_trim_whitespace(texts), '";')
        bare_name_rows = np.flatnonzero(arrow.match_regex(texts, _BARE_NAME) & ~arrow.match_regex(names, r"^\.$"))
        parsed = _set_values(
            parsed, _TRANSCRIPT, unlinked_rows[bare_name_rows], arrow.take_items(names, bare_name_rows)
        )
    return parsed


def _parse_with_separator(separator: str, attributes: pa.Array) -> tuple[AttributeValues, np.ndarray]:
    """Parse `attributes` by splitting at `separator`. Also return the rows in which a split falls inside quotes.

    Rows repeat most attributes, so each distinct one is parsed once.
    """
    tokens, offsets = arrow.split_strings(attributes, separator)
    tokens, token_indices = arrow.encode_dictionary(tokens)
    tokens = pc.utf8_ltrim_whitespace(tokens)
    row = np.repeat(np.arange(len(attributes)), np.diff(offsets))
    quoted = np.flatnonzero(arrow.has_character(tokens, '"'))
    is_open = np.zeros(len(tokens), dtype=bool)
    is_open[quoted] = arrow.match_regex(arrow.take_items(tokens, quoted), _OPEN_QUOTE)

    known_tokens = np.flatnonzero(arrow.match_regex(tokens, _KNOWN_KEY))
    key_of_value, values, is_variant, has_equals_sign = _parse_keys_and_values(arrow.take_items(tokens, known_tokens))
    value_of_token = np.full(len(tokens), -1)
    is_valid = (arrow.get_byte_lengths(values) > 0) | (key_of_value >= _FIRST_FLAG)
    is_valid &= ~is_variant | has_equals_sign | ((key_of_value != _ID) & (key_of_value != _PARENT))  # GTF has neither
    value_of_token[known_tokens] = np.where(is_valid, np.arange(len(known_tokens)), -1)

    value = value_of_token[token_indices]
    tokens_with_value = np.flatnonzero(value >= 0)
    value = value[tokens_with_value]
    value_row = row[tokens_with_value]
    key = key_of_value[value]
    if is_variant.any():
        has_standard_key = np.zeros((len(KEYS), len(attributes)), dtype=bool)
        has_standard_key[key[~is_variant[value]], value_row[~is_variant[value]]] = True
        is_used = ~(is_variant[value] & has_standard_key[key, value_row] & (key < len(LINK_KEYS)))
        value = value[is_used]
        value_row = value_row[is_used]
        key = key[is_used]
    parsed = AttributeValues(values, np.full((len(KEYS), len(attributes)), -1, dtype=np.int32))
    parsed.indices[key, value_row] = value
    for list_key in _LIST_KEYS:
        if len(list_items := np.flatnonzero(key == list_key)):
            parsed = _join_repeated_values(parsed, list_key, value_row[list_items], value[list_items])
    return parsed, np.flatnonzero(np.bincount(row[is_open[token_indices]]))


def _parse_keys_and_values(tokens: pa.Array) -> tuple[np.ndarray, pa.Array, np.ndarray, np.ndarray]:
    """Return each attribute's index in `KEYS`, its value, and flags for a nonstandard case and for an equals sign.

    A value follows its key as =value, as "value", or as a plain word. A pattern with groups is five times slower.
    """
    remainder = pc.ascii_ltrim(tokens, f"{string.ascii_letters}_")
    lengths = arrow.get_byte_lengths(tokens) - arrow.get_byte_lengths(remainder)
    prefixes = np.array([arrow.get_bytes_at(tokens, 0), arrow.get_bytes_at(tokens, 1)])
    keys = _KEY_INDEX_TABLE[prefixes[0] % 32, arrow.get_bytes_at(tokens, lengths - 1) % 32, lengths]
    remainder = pc.utf8_ltrim_whitespace(remainder)
    has_equals_sign = pc.starts_with(remainder, "=")
    values = pc.if_else(has_equals_sign, pc.utf8_replace_slice(remainder, 0, 1, ""), remainder)
    values = pc.utf8_trim(pc.utf8_trim_whitespace(values), '"')
    if (is_quoted := arrow.to_numpy(pc.starts_with(remainder, '"'))).any():
        quote_fields, offsets = arrow.split_strings(remainder, '"', max_splits=2)
        value_indices = np.where(
            is_quoted & (np.diff(offsets) == 3), len(values) + offsets[:-1] + 1, np.arange(len(values))
        )
        values = arrow.take_items(pa.concat_arrays([values, quote_fields]), value_indices)
    return keys, values, (prefixes != _STANDARD_PREFIXES[:, keys]).any(axis=0), arrow.to_numpy(has_equals_sign)


def _join_repeated_values(parsed: AttributeValues, key: int, row: np.ndarray, value: np.ndarray) -> AttributeValues:
    """Return `parsed` with each row's repeats of `key` joined: ``Parent=a;Parent=b`` becomes ``Parent=a,b``."""
    firsts = np.flatnonzero(np.diff(row, prepend=-1))
    if len(firsts) == len(row):
        return parsed
    lists = pa.LargeListArray.from_arrays(
        arrow.from_numpy(np.append(firsts, len(row))), arrow.take_items(parsed.values, value)
    )
    joined, indices = arrow.encode_dictionary(pc.binary_join(lists, arrow.from_strings([","])[0]))
    parsed.indices[key, row[firsts]] = len(parsed.values) + indices
    return parsed._replace(values=pa.concat_arrays([parsed.values, joined]))


def _set_values(parsed: AttributeValues, key: int, rows: np.ndarray, values: pa.Array) -> AttributeValues:
    """Return `parsed` with `values` as the values of `key` in `rows`. It modifies ``parsed.indices`` in place."""
    parsed.indices[key, rows] = len(parsed.values) + np.arange(len(rows))
    return parsed._replace(values=pa.concat_arrays([parsed.values, values]))
