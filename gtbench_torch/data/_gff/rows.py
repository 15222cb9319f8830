"""Read a file into integer tables, in which each row has the indices of the IDs that link it to others."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from . import arrow
from .feature_metadata import FeatureMetadata, MetadataIndex
from .kinds import PROTEIN, SELENOCYSTEINE, START, STOP
from .lines import BlockReader, make_row_error
from .parent_links import CHILD_ROW, PARENT_ROW, ParentLinks

_NAMES = ("name", "gene", "protein", "origin")
#: A confidence, and the index of its child or parent feature.
_SCORE = np.dtype([("row", "i8"), ("score", "f8")])


class FileRows(NamedTuple):
    """All rows of a file, in file order, as structured arrays with the fields of `CHILD_ROW` and `PARENT_ROW`."""

    children: np.ndarray
    start_codons: np.ndarray
    selenocysteines: np.ndarray
    parents: np.ndarray
    #: The distinct strings that the tables' name columns index. The first is empty.
    names: pa.Array
    #: The strings that the ``id`` column indexes. They are many and seldom compared, so duplicates are kept.
    ids: pa.Array
    sequences: list[str]
    #: The number of child features that are skipped because they have no parent and no ID.
    unlinked_count: int
    #: Whether the file declares that it has no transcripts.
    is_declared_empty: bool
    #: The length of each sequence for which the file gives one.
    lengths: dict[str, int]
    #: The indices of the circular sequences.
    circular_indices: list[int]
    #: The distinct metadata that the tables' ``metadata`` column indexes. The first is empty.
    metadata: list[FeatureMetadata]
    #: The confidences of those child and parent features that have one, with the fields of `_SCORE`.
    child_scores: np.ndarray
    parent_scores: np.ndarray


def read_rows(path: Path, progress: Callable[[int, int], None] | None = None) -> FileRows:
    """Read the file at `path` in blocks, and retain only those strings of each block that its rows use."""
    reader = BlockReader(path)
    names = arrow.StringPool()
    ids = arrow.StringPool()
    children, start_codons, selenocysteines, parents = (bytearray() for _ in range(4))  # which grow in place
    child_scores = bytearray()
    parent_scores = bytearray()
    unlinked_count = 0
    metadata_index = MetadataIndex()
    first_error = None
    for block in reader.read_blocks(progress):
        if not len(feature_rows := np.flatnonzero(block.kind <= PROTEIN)):
            continue
        if len(feature_rows) < len(block.kind):
            block = block.select_rows(feature_rows)
        links = ParentLinks(block, metadata_index)
        (block_children, rows, unlinked_rows) = links.build_child_table(len(parents) // PARENT_ROW.itemsize)
        block_parents = links.build_parent_table(reader.sequences)
        texts = links.texts.to_array()
        _move_to_pool(_get_name_columns(block_children) + _get_name_columns(block_parents), texts, names)
        _move_to_pool([block_children["id"]], texts, ids)
        if block.score is not None:
            child_scores += _pack_scores(
                block.score[rows[block_children["kind"] <= STOP]], len(children) // CHILD_ROW.itemsize
            )
            parent_scores += _pack_scores(block.score[block.kind > START], len(parents) // PARENT_ROW.itemsize)
        children += block_children.compress(block_children["kind"] <= STOP).tobytes()
        start_codons += block_children.compress(block_children["kind"] == START).tobytes()
        selenocysteines += block_children.compress(block_children["kind"] == SELENOCYSTEINE).tobytes()
        parents += block_parents.tobytes()
        unlinked_count += len(unlinked_rows)
        if len(unlinked_rows) and first_error is None:
            feature_type = block.type[unlinked_rows[0]].as_py().strip().lower()
            cause = f"this {feature_type} row has no Parent, ID, transcript_id or gene_id"
            first_error = make_row_error(path, block.line[unlinked_rows[0]], cause)
    if first_error and not children:
        raise first_error
    texts, new_indices = arrow.encode_dictionary(names.to_array())
    tables = (
        np.frombuffer(children, CHILD_ROW),
        np.frombuffer(start_codons, CHILD_ROW),
        np.frombuffer(selenocysteines, CHILD_ROW),
        np.frombuffer(parents, PARENT_ROW),
    )
    for table in tables:
        for column in _get_name_columns(table):
            column[:] = new_indices[column]
    sequences = list(reader.sequences)
    lengths = reader.lengths.get_valid_lengths(reader.sequences, reader.circular_indices)
    return FileRows(
        *tables,
        texts,
        ids.to_array(),
        sequences,
        unlinked_count,
        reader.is_declared_empty,
        lengths,
        list(reader.circular_indices),
        list(metadata_index.indices),
        np.frombuffer(child_scores, _SCORE),
        np.frombuffer(parent_scores, _SCORE),
    )


def _pack_scores(scores: np.ndarray, first_row: int) -> bytes:
    """Return the `scores` that are not NaN as bytes of `_SCORE` records, with rows counted from `first_row`."""
    scored_rows = np.flatnonzero(~np.isnan(scores))
    return np.rec.fromarrays([first_row + scored_rows, scores[scored_rows]], dtype=_SCORE).tobytes()


def _get_name_columns(table: np.ndarray) -> list[np.ndarray]:
    return [table[name] for name in _NAMES if name in (table.dtype.names or ())]


def _move_to_pool(columns: list[np.ndarray], texts: pa.Array, pool: arrow.StringPool) -> None:
    """Add the `texts` that `columns` index to `pool`, and rewrite `columns` in place as indices into `pool`."""
    new_indices = np.zeros(len(texts), dtype=np.int32)
    for column in columns:
        new_indices[column] = 1
    used = np.flatnonzero(new_indices)
    distinct, indices = arrow.encode_dictionary(arrow.take_items(texts, used))
    new_indices[used] = pool.add(distinct)[indices]
    for column in columns:
        column[:] = new_indices[column]
