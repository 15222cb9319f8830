"""Aggregate the `FeatureMetadata` of single rows into that of each transcript, for both reading paths."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from ..._engine.coordinates import swap_by_strand
from .._chains import Chains
from .._transcripts import TranscriptTable
from .keys import FeatureKeys
from .kinds import CDS, GENE, PROTEIN, STOP
from .lines import STRANDS
from .rows import FileRows

#: A row of the file that has metadata for the transcript at the index ``transcript``.
METADATA_ROW = np.dtype([("transcript", "i4"), ("metadata", "i4"), ("kind", "i1"), ("start", "i8"), ("end", "i8")])
#: The most levels above a transcript that are searched for its gene. It ends a cycle of parents.
_MAX_NESTING_DEPTH = 8


class TranscriptMetadata(NamedTuple):
    """The table with its biotypes, tags and partial ends, and flags for its pseudogenes and trans-spliced rows."""

    table: TranscriptTable
    is_pseudo: np.ndarray
    is_trans_spliced: np.ndarray


def select_metadata_rows(features: np.ndarray, transcript_indices: np.ndarray) -> np.ndarray:
    """Return the rows of `features` that have metadata and whose entry in `transcript_indices` is not -1."""
    indices = np.flatnonzero((transcript_indices >= 0) & (features["metadata"] > 0))
    selected = np.empty(len(indices), METADATA_ROW)
    selected["transcript"] = transcript_indices[indices]
    for name in ("metadata", "kind", "start", "end"):
        selected[name] = features[name][indices]
    return selected


def add_transcript_metadata(
    table: TranscriptTable, row_keys: np.ndarray, child_rows: np.ndarray, rows: FileRows, keys: FeatureKeys
) -> TranscriptMetadata:
    """Return `table` with each transcript's metadata, and flag the pseudogenes and the trans-spliced transcripts.

    `row_keys` has the key of each row of `table`, and `child_rows` the child features that have metadata.
    """
    metadata = _MetadataColumns(rows)
    parent, *ancestors = (
        _AggregatedMetadata(level_rows, metadata, table)
        for level_rows in _select_ancestor_rows(table, row_keys, rows, keys)
    )
    children, cds, non_cds = (
        _AggregatedMetadata(subset, metadata, table)
        for subset in (child_rows, *(child_rows[(child_rows["kind"] == CDS) == flag] for flag in (True, False)))
    )
    # The gene's row also covers other isoforms, so its ends, tags and splicing do not apply to this one.
    transcript_biotype = _coalesce_columns(parent.get_longest("biotype"), children.get_longest("biotype"))
    inherited = (ancestor.get_longest(field) for ancestor in ancestors for field in ("gene_biotype", "biotype"))
    biotype = _coalesce_columns(
        transcript_biotype, parent.get_longest("gene_biotype"), children.get_longest("gene_biotype"), *inherited
    )
    is_pseudo = _has_flag_in_any("is_pseudo", parent, *ancestors, children)
    is_pseudo |= _has_flag_in_any("is_polymorphic", parent, *ancestors, children) & (
        transcript_biotype != "protein_coding"
    )
    is_trans_spliced = (
        _has_flag_in_any("is_trans_spliced", parent, children) | _has_swapped_parts(rows, keys, metadata)[row_keys]
    )

    is_coding = table.has_sections("cds") & ~is_pseudo
    exon_ranges = np.logical_or.reduce([source.find_open_ends("transcript_exon") for source in (parent, non_cds)])
    cds_ranges = cds.find_open_ends("cds")
    lacks_cds_end = np.array([_has_flag_in_any(name, parent, children) for name in ("no_cds_start", "no_cds_end")])
    lacks_cds_end |= _find_segment_cuts([parent, children, *ancestors], transcript_biotype) & is_coding
    has_explicit_end = (
        _has_flag_in_any("open_left", parent, children)
        | _has_flag_in_any("open_right", parent, children)
        | lacks_cds_end.any(0)
    )
    partial = has_explicit_end | _has_flag_in_any("is_partial", parent, children)

    cut = cds_ranges | lacks_cds_end
    if (cds_is_cut := cds.has_flag("is_partial")).any() or (partial & ~has_explicit_end).any():
        # If no row specifies the partial end of the CDS, each end without evidence of completeness is partial.
        is_undetermined = ~cut.any(0) & ~cds.has_flag("is_complete") & ~_flag_codon_rows(rows, keys)[:, row_keys]
        cut |= is_undetermined & np.where(
            has_explicit_end, exon_ranges & cds_is_cut, partial & (cds_is_cut | ~table.has_utrs())
        )
    exons_cut = exon_ranges | cds_ranges | lacks_cds_end
    cut_at_start, cut_at_end = np.where(is_coding, cut, exons_cut | (partial & ~exons_cut.any(0)))

    tags = _coalesce_columns(parent.get_longest("tags"), children.get_longest("tags"))
    table = table.replace_columns(
        biotype=biotype,
        tags=tags,
        partial=partial,
        cut_at_start=cut_at_start,
        cut_at_end=cut_at_end,
        genetic_code=_coalesce_columns(cds.get_maximum("genetic_code"), parent.get_maximum("genetic_code")),
        translation_exceptions=cds.get_union("translation_exceptions"),
    )
    return TranscriptMetadata(table, is_pseudo, is_trans_spliced)


def _find_segment_cuts(sources: list[_AggregatedMetadata], transcript_biotype: np.ndarray) -> np.ndarray:
    """Return ``[2, rows]`` flags: whether each transcript is a gene segment with no start codon, and no stop codon.

    After V(D)J recombination, the start codon is the V segment's and the stop codon is the C segment's.
    """
    segment_class = _coalesce_columns(*(source.get_longest("segment_class") for source in sources))
    is_segment = (segment_class.astype(bool) & (transcript_biotype != "protein_coding")) | _has_flag_in_any(
        "is_rearranged", *sources
    )
    return is_segment & np.array([segment_class != "V", segment_class != "C"])


def flag_trans_spliced_keys(rows: FileRows, keys: FeatureKeys) -> np.ndarray:
    """Return for each of `keys` whether any of its rows is marked as trans-spliced, even if it yields no transcript."""
    is_marked = _MetadataColumns(rows)["is_trans_spliced"]
    is_trans_spliced = np.zeros(len(keys.name), dtype=bool)
    is_trans_spliced[keys.child_keys[is_marked[rows.children["metadata"]]]] = is_trans_spliced[
        keys.parent_keys[is_marked[rows.parents["metadata"]]]
    ] = True
    return is_trans_spliced


def remove_cds(table: TranscriptTable, is_selected: np.ndarray) -> TranscriptTable:
    """Return `table` without the CDS and phase of the rows that are flagged in `is_selected`."""
    chains = Chains.concatenate_chains([table.chains, Chains.from_tuples([()])])
    return table.replace_columns(
        chains,
        cds=np.where(is_selected, len(table.chains.sizes), table["cds"]),
        phase=np.where(is_selected, 0, table["phase"]),
    )


class _MetadataColumns(dict[str, np.ndarray]):
    """Each field of a file's `FeatureMetadata`, as an array that the ``metadata`` column indexes."""

    def __init__(self, rows: FileRows) -> None:
        for name, values in zip(rows.metadata[0]._fields, zip(*rows.metadata, strict=True), strict=True):
            self[name] = np.fromiter(values, type(values[0]) if isinstance(values[0], int) else object)


class _AggregatedMetadata:
    """Aggregates the metadata of `metadata_rows` for each transcript of `table`."""

    def __init__(self, metadata_rows: np.ndarray, metadata: _MetadataColumns, table: TranscriptTable) -> None:
        self._metadata_rows = metadata_rows
        self._columns = metadata
        self._table = table

    def _select_rows_with(self, flag: str) -> np.ndarray:
        """Return the metadata rows in which the field `flag` is true or not empty."""
        is_set = self._columns[flag].astype(bool)
        return self._metadata_rows[is_set[self._metadata_rows["metadata"]] if is_set.any() else slice(0)]

    def _reduce_any(self, metadata_rows: np.ndarray) -> np.ndarray:
        return np.bincount(metadata_rows["transcript"], minlength=len(self._table)) > 0

    def has_flag(self, flag: str) -> np.ndarray:
        """Return whether each transcript has a row in which `flag` is set."""
        return self._reduce_any(self._select_rows_with(flag))

    def get_longest(self, field: str) -> np.ndarray:
        """Return each transcript's longest value of `field`, which does not depend on the order of the rows."""
        values = self._columns[field]
        order = np.array(sorted(range(len(values)), key=lambda index: (len(values[index]), values[index])))
        rank = np.zeros(len(self._table), dtype=np.int64)
        if len(values[order[-1]]):
            np.maximum.at(rank, self._metadata_rows["transcript"], np.argsort(order)[self._metadata_rows["metadata"]])
        return values[order[rank]]

    def get_maximum(self, field: str) -> np.ndarray:
        """Return each transcript's highest value of the integer ``field``, or 0."""
        rows = self._select_rows_with(field)
        maximum = np.zeros(len(self._table), dtype=np.int64)
        np.maximum.at(maximum, rows["transcript"], self._columns[field][rows["metadata"]])
        return maximum

    def get_union(self, field: str) -> np.ndarray:
        """Return each transcript's distinct items of the tuple ``field``, as a sorted tuple."""
        items: dict[int, set[Any]] = defaultdict(set)
        for row, metadata_index in set(self._select_rows_with(field)[["transcript", "metadata"]].tolist()):
            items[row].update(self._columns[field][metadata_index])
        unions = self._columns[field][:1].repeat(len(self._table))
        for row, distinct in items.items():
            unions[row] = tuple(sorted(distinct))
        return unions

    def find_open_ends(self, scope: str) -> np.ndarray:
        """Return ``[2, rows]`` flags: whether the sections in `scope` are open at the 5′ end, and at the 3′ end.

        A row with an open end inside the transcript sets neither.
        """
        (starts, ends) = self._table.get_extents(scope)
        left = self._select_rows_with("open_left")
        right = self._select_rows_with("open_right")
        left = left[left["start"] <= starts[left["transcript"]]]
        right = right[right["end"] >= ends[right["transcript"]]]
        return np.array(swap_by_strand(self._reduce_any(left), self._reduce_any(right), self._table.is_minus))


def _has_flag_in_any(flag: str, *sources: _AggregatedMetadata) -> np.ndarray:
    """Return whether `flag` is set for each transcript in any of `sources`."""
    return np.logical_or.reduce([source.has_flag(flag) for source in sources])


def _coalesce_columns(*columns: np.ndarray) -> np.ndarray:
    """Return for each row the first value in `columns` that is not empty."""
    return functools.reduce(lambda first, second: np.where(first.astype(bool), first, second), columns)


def _select_ancestor_rows(
    table: TranscriptTable, row_keys: np.ndarray, rows: FileRows, keys: FeatureKeys
) -> list[np.ndarray]:
    """Return the metadata rows of the transcripts of `table`, of their genes, and of each ancestor level above.

    A gene row with child features counts as a transcript row. A transcript row that is another's parent counts as its
    gene row.
    """
    parents = rows.parents
    ends = table.get_extents()[1]
    is_gene = parents["kind"] == GENE

    def find_nearest_parent(candidates: np.ndarray, requested_keys: np.ndarray) -> np.ndarray:
        """Return the index of the candidate parent feature with each of `requested_keys`, or -1.

        Among several, it is the last that starts before the transcript ends.
        """
        candidates = np.flatnonzero(candidates)
        # Keys and coordinates together need over 64 bits, and complex numbers sort as pairs.
        sort_keys = keys.parent_keys[candidates] + 1j * parents["start"][candidates]
        order = np.argsort(sort_keys, kind="stable")
        candidates, candidate_keys = (
            np.append(candidates[order], -1),
            np.append(keys.parent_keys[candidates[order]], -1),
        )
        after = np.searchsorted(sort_keys[order], requested_keys + 1j * ends)
        index = np.where(candidate_keys[after - 1] == requested_keys, after - 1, after)
        return np.where(candidate_keys[index] == requested_keys, candidates[index], -1)

    def select_level_rows(requested_keys: np.ndarray, is_preferred: np.ndarray, is_fallback: np.ndarray) -> np.ndarray:
        index = find_nearest_parent(is_preferred, requested_keys)
        index = np.where(index < 0, find_nearest_parent(is_fallback, requested_keys), index)
        return select_metadata_rows(parents[index[index >= 0]], np.flatnonzero(index >= 0))

    is_transcript = ~is_gene & (parents["kind"] != PROTEIN)
    ancestor = keys.gene_keys[row_keys]
    levels = [select_level_rows(row_keys, is_transcript, is_gene), select_level_rows(ancestor, is_gene, is_transcript)]
    # A mature miRNA is a child of its precursor, and only the precursor is a child of the gene.
    while len(levels) <= _MAX_NESTING_DEPTH and (keys.gene_keys[ancestor] != ancestor).any():
        ancestor = keys.gene_keys[ancestor]
        levels.append(select_level_rows(ancestor, is_gene, is_transcript))
    return levels


def _has_swapped_parts(rows: FileRows, keys: FeatureKeys, metadata: _MetadataColumns) -> np.ndarray:
    """Return for each key whether the ``part`` attributes of its rows of one kind are out of strand order."""
    is_swapped = np.zeros(len(keys.name), dtype=bool)
    for table, key in (
        ((rows.children, keys.child_keys), (rows.parents, keys.parent_keys)) if metadata["part"].any() else ()
    ):
        has_part_number = (metadata["part"][table["metadata"]] > 0) & (table["strand"] <= STRANDS.index("-"))
        table = table[has_part_number]
        key = key[has_part_number]
        product = table["protein"] if "protein" in table.dtype.fields else np.zeros_like(key)
        groups = np.array([key, table["kind"], product])
        part = metadata["part"][table["metadata"]]
        position = np.where(table["strand"] == STRANDS.index("-"), -table["end"], table["start"])
        order = np.lexsort((position, part, *groups))
        is_descending = (np.diff(position[order]) < 0) & ~np.diff(groups[:, order]).any(axis=0)
        is_swapped[key[order[1:][is_descending]]] = True
    return is_swapped


def _flag_codon_rows(rows: FileRows, keys: FeatureKeys) -> np.ndarray:
    """Return ``[2, keys]`` flags: whether each of `keys` has a start-codon row, and a stop-codon row."""
    has_stop = np.bincount(keys.child_keys[rows.children["kind"] == STOP], minlength=len(keys.name)) > 0
    return np.array([keys.is_used_by(rows.start_codons), has_stop])
