"""The bulk path: vectorized assembly of *plain* transcripts, which equal the union of their rows.

The row path (`feature_groups` and `assembly`) gives the same result one row at a time. A group to which any of its
special cases might apply is deferred to it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ..._limits import LIMITS
from .._chains import Chains, merge_sorted_intervals
from .._transcripts import TranscriptTable
from . import arrow
from .keys import FeatureKeys
from .kinds import CDS, CODON, EXON, STOP
from .lines import MAX_COORDINATE, STRANDS
from .rows import FileRows

#: A global position has the group's index above this many bits, and the coordinate below.
_COORDINATE_BITS = MAX_COORDINATE.bit_length()
_COORDINATE_MASK = (1 << _COORDINATE_BITS) - 1


def assemble_plain_transcripts(rows: FileRows, keys: FeatureKeys) -> Iterator[tuple[np.ndarray, TranscriptTable]]:
    """Yield the keys and the table of the plain transcripts in `rows`, in batches.

    Flags the other groups in ``keys.is_deferred``.
    """
    order = np.flatnonzero(~(keys.is_deferred | keys.is_protein)[keys.child_keys])
    order = order[np.argsort(keys.child_keys[order], kind="stable")]
    sorted_keys = keys.child_keys[order]
    batch_offsets = sorted(
        {*np.searchsorted(sorted_keys, sorted_keys[:: LIMITS.annotation_chunk_row_count]).tolist(), len(sorted_keys)}
    )
    for low, high in itertools.pairwise(batch_offsets):
        batch = _GroupBatch(rows.children.take(order[low:high]), sorted_keys[low:high])
        is_plain = batch.is_plain() & ~batch.has_several_cds_features(rows.ids)
        keys.is_deferred[batch.keys[~is_plain]] = True
        plain_keys = batch.keys[is_plain]
        exons, cds = (batch.build_chains(kind).select_chains(is_plain) for kind in (EXON, CDS))
        table = TranscriptTable.from_arrays(
            rows.sequences,
            exons,
            cds,
            sequence=keys.sequence[plain_keys],
            strand=np.where(batch.is_minus[is_plain], "-", "+"),
            id=arrow.to_list(rows.names, keys.name[plain_keys]),
            gene_id=arrow.to_list(rows.names, keys.gene[plain_keys]),
            phase=batch.get_initial_phases()[is_plain],
        )
        yield plain_keys, table


class _GroupBatch:
    """All child features of some groups, sorted by group and start."""

    def __init__(self, children: np.ndarray, key: np.ndarray) -> None:
        is_first = np.diff(key, prepend=-1) != 0
        self.keys = key[is_first]
        self._group = np.cumsum(is_first, dtype=np.int64) - 1
        self._children = children = children.take(
            np.argsort(self._group << _COORDINATE_BITS | children["start"], kind="stable")
        )
        self._start = self._group << _COORDINATE_BITS | children["start"]
        self._end = self._group << _COORDINATE_BITS | children["end"]
        self._kind = children["kind"].copy()
        self.is_minus = self._reduce_any(children["strand"] == STRANDS.index("-"))

    def _count_by_group(self, groups: np.ndarray) -> np.ndarray:
        """Return how often each group occurs in `groups`."""
        return np.bincount(groups, minlength=len(self.keys))

    def _reduce_any(self, flags: np.ndarray) -> np.ndarray:
        """Return whether each group has a child feature whose entry in `flags` is set."""
        return self._count_by_group(self._group[flags]) > 0

    def _merge_intervals(self, flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return merge_sorted_intervals(self._start[flags], self._end[flags])

    def is_plain(self) -> np.ndarray:
        """Return whether each group has one strand, one gene and at most one CDS, which agrees with any exon rows."""
        children = self._children
        group = self._group
        kind = self._kind
        start = self._start
        end = self._end
        is_irregular = np.zeros(len(children), dtype=bool)
        is_irregular[1:] = (group[1:] == group[:-1]) & (children["gene"][1:] != children["gene"][:-1])

        exon_starts, exon_ends = (np.append(-1, side) for side in self._merge_intervals(kind == EXON))
        exon = np.searchsorted(exon_starts, start, side="right") - 1
        has_exons = self._reduce_any(kind == EXON)[group]
        is_irregular |= has_exons & (kind != STOP) & (end > exon_ends[exon])

        coding = np.flatnonzero(kind == CDS)
        is_same_group = group[coding[1:]] == group[coding[:-1]]
        left = coding[:-1][is_same_group]
        right = coding[1:][is_same_group]
        is_irregular[right] |= (start[right] < end[left]) | (
            has_exons[right] & (start[right] != exon_starts[exon[right]])
        )
        for product in (children["protein"], children["origin"]):
            is_irregular[right] |= product[right] != product[left]

        is_irregular |= (kind == STOP) & ((end - start > CODON) | ~self._reduce_any(kind == CDS)[group])
        has_one_stop = self._count_by_group(group[(kind == STOP) & (end - start == CODON)]) <= 1
        return (
            ~self._reduce_any(is_irregular)
            & has_one_stop
            & (self._reduce_any(children["strand"] == STRANDS.index("+")) != self.is_minus)
        )

    def has_several_cds_features(self, ids: pa.Array) -> np.ndarray:
        """Return whether each group's CDS rows have several IDs, of which one is on several rows.

        ``ids`` is `FileRows.ids`, in which equal strings may have different indices.
        """
        is_coding = self._kind == CDS
        group = self._group[is_coding]
        (_, id_index) = arrow.encode_dictionary(arrow.take_items(ids, self._children["id"][is_coding]))
        pairs, _ = arrow.encode_dictionary(arrow.from_numpy(group << 32 | id_index))
        id_count = self._count_by_group(arrow.to_numpy(pairs) >> 32)
        return (id_count > 1) & (id_count < self._count_by_group(group))

    def get_initial_phases(self) -> np.ndarray:
        """Return the phase of each group's CDS row at the 5′ end, or 0 without one."""
        coding = np.flatnonzero(self._kind == CDS)
        sizes = self._count_by_group(self._group[coding])
        first = np.cumsum(sizes) - np.where(self.is_minus, 1, sizes)
        return np.append(self._children["phase"][coding], 0)[np.where(sizes > 0, first, -1)]

    def build_chains(self, lowest_kind: int) -> Chains:
        """Return for each group the union of its child features whose kind is at least `lowest_kind`."""
        starts, ends = self._merge_intervals(self._kind >= lowest_kind)
        return Chains(
            self._count_by_group(starts >> _COORDINATE_BITS), starts & _COORDINATE_MASK, ends & _COORDINATE_MASK
        )
