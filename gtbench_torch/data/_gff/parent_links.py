"""Resolve the attributes of one block: the parent ID of each child feature, and the ID of each parent feature."""

from __future__ import annotations

from collections.abc import Iterable
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import arrow, attributes
from .feature_metadata import MetadataIndex
from .kinds import CDS, POSITIONAL_CDS, START, STOP
from .lines import STRANDS, Block

_LOCATION_FIELDS = [("start", "i8"), ("end", "i8"), ("sequence", "i4"), ("kind", "i1"), ("strand", "i1")]
#: A child feature or start codon, once for each parent. ``name`` is the parent's ID, and ``gene`` the ``gene_id`` of a
#: row with no ``Parent``. A row that names no parent is ``parentless``, and its ``name`` is its ``ID``.
CHILD_ROW = np.dtype([
    *_LOCATION_FIELDS, ("phase", "i1"), ("parentless", "?"), ("parents_before", "i4"), ("metadata", "i4"),
    ("name", "i4"), ("gene", "i4"), ("protein", "i4"), ("origin", "i4"), ("id", "i4"),
])  # fmt: skip
#: ``is_piece`` marks a feature of several rows. In both tables, ``metadata`` is an index into the file's
#: `FeatureMetadata`.
PARENT_ROW = np.dtype([*_LOCATION_FIELDS, ("is_piece", "?"), ("metadata", "i4"), ("name", "i4"), ("gene", "i4")])


class ParentLinks:
    """Converts one block into tables of child and parent features, whose names are indices into `texts`.

    GFF3 escapes its values, and GTF does not.
    """

    def __init__(self, block: Block, metadata_index: MetadataIndex) -> None:
        self._block = block
        self.texts = arrow.StringPool()
        self._values, indices = parsed = attributes.parse_attributes(block.attributes)
        self._metadata_indices = metadata_index.index_rows(block, parsed)
        self._indices = dict(zip(attributes.KEYS, indices, strict=True))
        # The index -1 selects the empty name.
        self._raw = np.append(self.texts.add(self._values), 0)
        self._unescaped = self._unescape_texts(self._values, self._raw.copy())

    def _unescape_texts(self, texts: pa.Array, text_indices: np.ndarray) -> np.ndarray:
        """Add the unescaped form of each escaped string in `texts` to the pool. Update and return `text_indices`."""
        if len(escaped := np.flatnonzero(arrow.has_character(texts, "%"))):
            text_indices[escaped] = self.texts.add(
                arrow.from_strings(map(unquote, arrow.take_items(texts, escaped).to_pylist()))
            )
        return text_indices

    def _get_raw_values(self, *keys: str) -> np.ndarray:
        """Return for each row the text index of the raw value of the first of `keys` that it has, or 0."""
        return self._raw[self._find_first_value(*keys)]

    def _get_unescaped_values(self, *keys: str) -> np.ndarray:
        """Return for each row the text index of the unescaped value of the first of `keys` that it has, or 0."""
        return self._unescaped[self._find_first_value(*keys)]

    def _find_first_value(self, key: str, *others: str) -> np.ndarray:
        """Return for each row the value index of the first of `key` and `others` that it has, or -1."""
        value_indices = self._indices[key].astype(np.int64)
        return np.where(value_indices < 0, self._find_first_value(*others), value_indices) if others else value_indices

    def build_child_table(self, parents_before: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Build the table of child features and start codons, with one entry for each parent.

        Args:
            parents_before: the number of parent features in earlier blocks.

        Returns:
            The table, the block row of each entry, and the block rows of the child features with no parent and no ID.
        """
        block = self._block
        feature_id = self._get_unescaped_values("id")
        has_parent = self._indices["parent"] >= 0
        parents, first, count = self._split_parent_lists()
        name = np.where(has_parent, 0, self._get_raw_values("transcript_id", "gene_id"))
        parentless = (block.kind <= STOP) & (count == 0) & (name == 0)
        name = np.where(parentless, feature_id, name)
        repeats = np.where(block.kind <= START, count + (name > 0), 0)
        row = np.repeat(np.arange(len(name)), repeats)
        parent_rank = np.arange(len(row)) - (np.cumsum(repeats) - repeats)[row]
        table = _build_table(
            CHILD_ROW, block, row,
            phase=block.phase,
            metadata=self._metadata_indices,
            parentless=parentless,
            parents_before=parents_before + np.cumsum(block.kind > START),
            gene=np.where(has_parent, 0, self._get_raw_values("gene_id")),
            kind=np.where(block.kind == POSITIONAL_CDS, CDS, block.kind),
            # These may repeat the CDS rows, so their IDs must not separate coding sequences.
            id=np.where((block.kind == POSITIONAL_CDS) & ~parentless, 0, feature_id),
            protein=self._get_raw_values("protein_id"),
            origin=self._get_unescaped_values("derives_from"),
        )  # fmt: skip
        table["name"] = np.where(count[row] > 0, parents[first[row] + parent_rank], name[row])
        return table, row, np.flatnonzero(parentless & (name == 0))

    def _split_parent_lists(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the text indices of all names in ``Parent`` lists, and each row's offset into them and count."""
        value_indices = self._indices["parent"]
        lists = np.flatnonzero(np.bincount(value_indices + 1)[1:])
        texts, offsets = arrow.split_strings(arrow.take_items(self._values, lists), ",")
        texts = pc.utf8_trim_whitespace(texts)
        named = np.flatnonzero(arrow.get_byte_lengths(texts))
        text_indices = self._unescape_texts(texts, self.texts.add(texts))[named]
        offsets = np.searchsorted(named, offsets)
        first, count = np.zeros((2, len(self._values) + 1), dtype=np.int64)
        first[lists] = offsets[:-1]
        count[lists] = np.diff(offsets)
        return np.append(text_indices, 0), first[value_indices], count[value_indices]

    def build_parent_table(self, sequences: Iterable[str]) -> np.ndarray:
        """Return the table of transcript, gene and protein rows. `sequences` has the sequence names in index order."""
        feature_id = self._get_unescaped_values("id")
        parent = self._get_unescaped_values("parent")
        gene = np.where(
            feature_id > 0, self._get_unescaped_values("gene_id", "geneid"), self._get_raw_values("gene_id", "geneid")
        )
        rows = np.flatnonzero(self._block.kind > START)
        name = np.where(feature_id > 0, feature_id, self._get_raw_values("transcript_id", "gene_id"))
        if len(nameless := rows[name[rows] == 0]):
            name[nameless] = self.texts.add(_make_location_names(self._block.select_rows(nameless), list(sequences)))
        return _build_table(
            PARENT_ROW, self._block, rows,
            metadata=self._metadata_indices,
            is_piece=self._indices["part"] >= 0,
            name=name,
            gene=np.where(parent > 0, parent, gene),
        )  # fmt: skip


def _make_location_names(block: Block, sequences: list[str]) -> pa.Array:
    """Return a name from the coordinates of each row of `block`, so that rows without an ID stay distinct."""
    locations = zip(
        *(column.tolist() for column in (block.sequence, block.start, block.end, block.strand)), strict=True
    )
    return arrow.from_strings(
        f"{sequences[index]}:{start + 1}-{end}({STRANDS[strand]})" for index, start, end, strand in locations
    )


def _build_table(fields: np.dtype, block: Block, rows: np.ndarray, **columns: np.ndarray) -> np.ndarray:
    """Return the `rows` of the location columns of `block` and of `columns`, as an array with the dtype `fields`."""
    table = np.empty(len(rows), fields)
    for name, column in ({name: getattr(block, name) for name, _ in _LOCATION_FIELDS} | columns).items():
        table[name] = column[rows]
    return table
