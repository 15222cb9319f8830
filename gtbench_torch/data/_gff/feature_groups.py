"""The row path: group the rows that the bulk path deferred by transcript, one row at a time."""

from __future__ import annotations

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from .._chains import Chain, Interval, contains_interval, count_chain_bases, merge_into_chain
from . import arrow
from .assembly import ChildFeature, find_gap_midpoints, partition_by_start
from .keys import FeatureKeys
from .kinds import CDS, EXON, GENE, NONCODING_RNA, PROTEIN
from .lines import MAX_COORDINATE, STRANDS
from .rows import FileRows

#: A sequence name and an ID. IDs are local to a sequence, because concatenated files repeat them.
Key = tuple[str, str]


class ParentFeature(NamedTuple):
    """A transcript or gene row."""

    key: Key
    start: int
    end: int
    strand: str
    kind: int


class FeatureGroups:
    """The rows of the groups that are flagged in ``keys.is_deferred``, grouped by transcript.

    Attributes:
        unresolved_id_count: the number of parentless IDs that appear to be transcript fragments with no unique parent.
    """

    def __init__(self, rows: FileRows, keys: FeatureKeys) -> None:
        self._rows = rows
        #: By parent ID, and then by the ``gene_id`` of GTF rows.
        self._children: dict[Key, dict[str, list[ChildFeature]]] = defaultdict(lambda: defaultdict(list))
        self._spans: dict[Key, list[Interval]] = defaultdict(list)
        self._gene_spans: dict[Key, list[Interval]] = defaultdict(list)
        self._genes: dict[Key, str] = {}
        #: The row of each non-coding RNA, which serves as its exon if it has no child features.
        self._rnas: dict[Key, list[ChildFeature]] = defaultdict(list)
        #: The IDs of child features without a parent, each with the preceding transcript or gene row.
        self._parentless: dict[Key, ParentFeature | None] = {}
        self.unresolved_id_count = 0

        deferred_keys = np.flatnonzero(keys.is_deferred)
        #: The integer key of each in `keys`.
        self.key_indices = dict(
            zip(
                self._decode_keys(keys.sequence[deferred_keys], keys.name[deferred_keys]),
                deferred_keys.tolist(),
                strict=True,
            )
        )
        self._ancestor_keys = {key for key, index in self.key_indices.items() if keys.is_parent[index]}
        self._proteins = {key for key, index in self.key_indices.items() if keys.is_protein[index]}
        deferred_parents = np.flatnonzero(keys.is_deferred[keys.parent_keys] & (rows.parents["kind"] != PROTEIN))
        self._parent_features = self._add_parent_features(rows.parents.take(deferred_parents))
        children = rows.children.compress(keys.is_deferred[keys.child_keys])
        self._add_child_features(children, np.searchsorted(deferred_parents, children["parents_before"]))
        self._reparent_exon_children()
        if self._parentless:
            self._infer_missing_parents()

    def _decode_keys(self, sequences: np.ndarray, names: np.ndarray) -> list[Key]:
        """Return a (sequence name, ID) pair for each pair of indices in `sequences` and `names`."""
        texts = arrow.to_list(self._rows.names, names)
        return [(self._rows.sequences[index], text) for index, text in zip(sequences.tolist(), texts, strict=True)]

    def _decode_columns(self, table: np.ndarray, *names: str) -> list[list]:
        """Return the key, start, end, kind and strand of each row of `table`, then its text columns `names`."""
        numbers = (table[column].tolist() for column in ("start", "end", "kind"))
        strands = [STRANDS[strand] for strand in table["strand"].tolist()]
        texts = (arrow.to_list(self._rows.ids if name == "id" else self._rows.names, table[name]) for name in names)
        return [self._decode_keys(table["sequence"], table["name"]), *numbers, strands, *texts]

    def _add_parent_features(self, table: np.ndarray) -> list[ParentFeature]:
        """Record the span and the gene of each parent feature in `table`, and return the features."""
        parents = []
        columns = *self._decode_columns(table, "gene"), table["is_piece"].tolist()
        for key, start, end, kind, strand, gene, is_piece in zip(*columns, strict=True):
            if kind == NONCODING_RNA and 0 <= start < end <= MAX_COORDINATE:
                self._rnas[key].append(ChildFeature(start, end, EXON, strand))
            if end <= start:  # start and end are swapped
                start, end = end - 1, start + 1
            parents.append(ParentFeature(key, start, end, strand, kind))
            spans = (self._gene_spans if kind == GENE else self._spans)[key]
            if not is_piece:  # the rows of a trans-spliced transcript belong together
                spans.append((start, end))
            if gene:
                self._genes[key] = gene
        return parents

    def _add_child_features(self, table: np.ndarray, parents_before: np.ndarray) -> None:
        """Add the child features in `table` to their groups. `parents_before` counts the parent rows before each."""
        keys, *columns, genes = self._decode_columns(table, "id", "protein", "origin", "gene")
        children = map(ChildFeature, *columns, table["phase"].tolist(), table["metadata"].tolist())
        for key, gene, child in zip(keys, genes, children, strict=True):
            self._children[key][gene].append(child)
        for row in np.flatnonzero(table["parentless"]).tolist():
            self._parentless.setdefault(
                keys[row], self._parent_features[parents_before[row] - 1] if parents_before[row] else None
            )

    @functools.cached_property
    def start_codons(self) -> dict[Key, list[Interval]]:
        """The sorted start-codon intervals of each group. Few files need them."""
        intervals = defaultdict(list)
        for key, start, end in sorted(zip(*self._decode_columns(self._rows.start_codons)[:3], strict=True)):
            if start < end:
                intervals[key].append((start, end))
        return intervals

    def _reparent_exon_children(self) -> None:
        """Move each CDS whose parent is an exon to the transcripts of that exon."""
        orphans = self._children.keys() - self._spans.keys() - self._gene_spans.keys()
        moved_keys = set()
        for (sequence, name), by_gene in self._children.items() if orphans else ():
            for children in by_gene.values():
                exons = {(sequence, child.id) for child in children if child.kind == EXON and child.id != name}
                for key in sorted(exons & orphans):
                    children += self._children[key].get("", ())
                    moved_keys.add(key)
        for key in moved_keys:
            del self._children[key]

    def _infer_missing_parents(self) -> None:
        """Move child features that have only an ID to a compatible transcript, or to a gene without transcripts."""
        finder = _ParentFinder(
            [parent for parent in self._parent_features if parent.key not in self._ancestor_keys], self._children
        )
        moves = []
        for key, preceding in self._parentless.items():
            children = [child for gene_children in self._children.get(key, {}).values() for child in gene_children]
            if (
                children
                and key not in self._spans
                and key not in self._gene_spans
                and all(child.id == key[1] for child in children)
            ):
                inferred_parent, is_enclosed = finder.find_parent(key[0], children, preceding)
                if inferred_parent:
                    moves.append((key, inferred_parent, children))
                elif (
                    is_enclosed
                    or any(child.kind != CDS for child in children)
                    or count_chain_bases(merge_into_chain(child.span for child in children)) % 3
                ):
                    self.unresolved_id_count += 1
        for key, inferred_parent, children in moves:
            del self._children[key]
            self._children[inferred_parent][""] += children

    def iterate_transcripts(self) -> Iterator[tuple[str, str, str, list[ChildFeature]]]:
        """Yield each transcript's sequence, ID, gene ID and child features, of which a transcript row may have none."""
        gene_borders = {key: find_gap_midpoints(spans) for key, spans in self._gene_spans.items() if len(spans) > 1}
        for key, by_gene in self._children.items():
            if key in self._proteins:
                continue
            sequence, name = key
            if len(by_gene) == 2 and "" in by_gene:  # some rows omit gene_id
                by_gene[max(by_gene)] += by_gene.pop("")
            transcript_borders = find_gap_midpoints(self._spans[key]) if key in self._spans else None
            for gene, children in by_gene.items():
                borders = (
                    gene_borders.get((sequence, gene or name), []) if transcript_borders is None else transcript_borders
                )
                for subset in partition_by_start(children, borders):
                    yield sequence, name, gene or self._genes.get(key, name), subset

        for key in self._spans:
            if key not in self._children and key not in self._ancestor_keys:
                for children in [[row] for row in dict.fromkeys(self._rnas.get(key, ()))] or [[]]:
                    yield *key, self._genes.get(key, key[1]), children


class _ParentFinder:
    """Infers the parent of rows without a ``Parent`` attribute from the transcript rows that contain them."""

    def __init__(self, parents: list[ParentFeature], children: Mapping[Key, Mapping[str, list[ChildFeature]]]) -> None:
        self._parent_features = set(parents)
        self._children = children
        self._exons_and_kinds: dict[Key, tuple[Chain, set[int]]] = {}
        #: By sequence and strand: each start, and the two rows up to it with the highest ends.
        self._max_end_parents: dict[tuple[str, str], list[tuple[int, list[ParentFeature]]]] = defaultdict(list)
        for parent in sorted(self._parent_features, key=lambda parent: parent.start):
            entries = self._max_end_parents[parent.key[0], parent.strand]
            entries.append(
                (
                    parent.start,
                    sorted([*(entries[-1][1] if entries else ()), parent], key=lambda parent: -parent.end)[:2],
                )
            )

    def find_parent(
        self, sequence: str, children: list[ChildFeature], preceding: ParentFeature | None
    ) -> tuple[Key | None, bool]:
        """Return the key of the inferred parent of `children` or None, and whether any parent feature contains them.

        The candidates are `preceding`, and then the containing row if there is only one. The first compatible one is
        used.
        """
        start = min(children).start
        end = max(child.end for child in children)
        strand = children[0].strand
        entries = self._max_end_parents.get((sequence, strand), [])
        index = bisect.bisect(entries, start, key=lambda entry: entry[0])
        containing = [parent for parent in entries[index - 1][1] if parent.end >= end] if index else []
        candidates = containing if len(containing) == 1 else []
        if preceding and preceding in self._parent_features and preceding.start <= start and end <= preceding.end:
            candidates = [preceding, *candidates]
        for key, _, _, parent_strand, kind in candidates:
            if (key[0], parent_strand) == (sequence, strand) and self._is_compatible(key, kind, children):
                return key, True
        return None, bool(containing)

    def _is_compatible(self, key: Key, kind: int, children: list[ChildFeature]) -> bool:
        """Return whether `children` lie in the exon rows of `key`; or, if it has none, whether it lacks their kinds."""
        if kind == NONCODING_RNA and any(child.kind != EXON for child in children):
            return False
        if key not in self._exons_and_kinds:
            existing = [child for rows in self._children.get(key, {}).values() for child in rows]
            self._exons_and_kinds[key] = (
                merge_into_chain(child.span for child in existing if child.kind == EXON),
                {child.kind for child in existing},
            )
        exons, kinds = self._exons_and_kinds[key]
        return all(contains_interval(exons, *child.span) if exons else child.kind not in kinds for child in children)
