"""Assign an integer key to each ID of a file, and flag the groups whose parent features require the row path."""

from __future__ import annotations

import numpy as np
import pyarrow.compute as pc

from . import arrow
from .kinds import EXON, GENE, NONCODING_RNA, PROTEIN, TRANSCRIPT
from .rows import FileRows


class FeatureKeys:
    """An integer key for each (sequence, name) pair. The first `group_count` keys have child features, in file order.

    Attributes:
        child_keys, parent_keys: the key of each child feature and of each parent feature.
        gene_keys: the key of each key's gene.
        gene: the index of the name of each key's gene.
        is_parent: whether another parent feature names the key as its parent.
        is_protein: whether the key has a protein row and no transcript row.
        is_deferred: whether the key is deferred to the row path.
    """

    def __init__(self, rows: FileRows) -> None:
        children = rows.children
        parents = rows.parents
        self.child_keys, pairs = self._encode_pairs(_pack_sequence_and_name(children, "name"))
        self.group_count = len(pairs)
        child_gene = np.zeros(self.group_count, dtype=np.int64)
        child_gene[self.child_keys] = children["gene"]
        gene_pairs = np.where(child_gene > 0, pairs >> 32 << 32 | child_gene, pairs)
        all_keys, pairs = self._encode_pairs(
            np.concatenate(
                [pairs, gene_pairs, _pack_sequence_and_name(parents, "name"), _pack_sequence_and_name(parents, "gene")]
            )
        )
        _, gene_key, self.parent_keys, named_key = np.split(
            all_keys, np.cumsum([self.group_count, self.group_count, len(parents)])
        )
        self.sequence = pairs >> 32
        self.name = pairs & 0xFFFFFFFF

        def count_parents(*kinds: int) -> np.ndarray:
            return np.bincount(self.parent_keys[np.isin(parents["kind"], kinds)], minlength=len(pairs))

        linked_rows = np.flatnonzero((parents["kind"] != PROTEIN) & (parents["gene"] > 0))
        parent = np.arange(len(pairs))
        parent[self.parent_keys[linked_rows]] = named_key[linked_rows]
        self.gene_keys = np.append(
            np.where(child_gene > 0, gene_key, parent[: self.group_count]), parent[self.group_count :]
        )
        self.gene = self.name[self.gene_keys]
        self.is_parent = np.zeros(len(pairs), dtype=bool)
        self.is_parent[parent[parent != np.arange(len(pairs))]] = True

        transcript_counts = count_parents(TRANSCRIPT, NONCODING_RNA)
        gene_counts = count_parents(GENE)
        has_children = np.arange(len(pairs)) < self.group_count
        # Repeated IDs, and transcript rows without child features.
        self.is_deferred = (transcript_counts > has_children) | (gene_counts > 1)
        self.is_deferred[: self.group_count] |= gene_counts[gene_key] > 1
        self.is_protein = (count_parents(PROTEIN) > 0) & (transcript_counts == 0)
        self._defer_parent_inference(rows, is_orphan=has_children & (transcript_counts + gene_counts == 0))

    def is_used_by(self, table: np.ndarray) -> np.ndarray:
        """Return for each key whether any row of `table` has it."""
        return np.isin(self.sequence << 32 | self.name, _pack_sequence_and_name(table, "name"))

    @staticmethod
    def _encode_pairs(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return an index for each of `pairs` that equal ones share, and the distinct pairs."""
        distinct, indices = arrow.encode_dictionary(arrow.from_numpy(pairs))
        return indices, arrow.to_numpy(distinct)

    def _defer_parent_inference(self, rows: FileRows, is_orphan: np.ndarray) -> None:
        """Defer each sequence with a child feature whose parent is missing or an exon: it may join any transcript."""
        children = rows.children
        needs_parent = children["parentless"].copy()
        if is_orphan.any():
            orphans = arrow.take_items(rows.names, self.name[is_orphan])
            needs_parent |= arrow.to_numpy(pc.is_in(rows.ids, orphans))[children["id"]] & (children["kind"] == EXON)
        self.is_deferred |= np.isin(self.sequence, children["sequence"][needs_parent])
        # The row before a parentless child feature is a candidate parent, even if it is on another sequence.
        parents = np.flatnonzero(rows.parents["kind"] != PROTEIN)
        preceding = np.searchsorted(parents, children["parents_before"][children["parentless"]]) - 1
        self.is_deferred[self.parent_keys[parents[preceding[preceding >= 0]]]] = True


def _pack_sequence_and_name(table: np.ndarray, name: str) -> np.ndarray:
    """Return the sequence index and the column `name` of each row of `table`, packed into one int64."""
    return table["sequence"].astype(np.int64) << 32 | table[name]
