"""The ninth column of written rows.

The texts are object arrays, which ``+`` concatenates element by element. Each attribute starts with its separator,
which `terminate_attributes` removes from the first.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ..._engine.arrays import take_rows
from ..._engine.coordinates import swap_by_strand
from .._transcripts import TranscriptTable
from .escapes import escape_value, escape_values, escape_word
from .transl_except import format_exception
from .written_rows import CDS, Genes, Rows


class AttributeFormatter:
    """Formats the attributes of the rows for `table`, whose IDs must be unique."""

    def __init__(self, table: TranscriptTable, genes: Genes, is_gtf: bool) -> None:
        self._table = table
        self._genes = genes
        self._is_gtf = is_gtf
        self._ids = escape_values(table["id"], is_gtf)
        self._gene_ids = escape_values(table["gene_id"], is_gtf)
        self._links = (
            self._format_pair("gene_id", self._gene_ids) + self._format_pair("transcript_id", self._ids)
            if is_gtf
            else self._format_pair("Parent", self._ids)
        )

    def format_regions(self, rows: Rows) -> np.ndarray:
        """Return the attributes of each of the region `rows`."""
        return np.full(len(rows.transcript), self._format_pair("Is_circular", "true"), dtype=object)

    def format_genes(self, rows: Rows) -> np.ndarray:
        """Return the attributes of each of the gene `rows`."""
        return self._format_pair("gene_id" if self._is_gtf else "ID", self._gene_ids[rows.transcript])

    def format_transcripts(self, rows: Rows) -> np.ndarray:
        """Return the attributes of `rows`, which has the transcript row of each row of the table."""
        table = self._table
        texts = self._links
        if not self._is_gtf:
            gene_keys = np.where(self._genes.has_row, "Parent", "gene_id").astype(object)
            texts = self._format_pair("ID", self._ids) + self._format_pair(gene_keys, self._gene_ids)
        metadata = map(functools.cache(self._format_metadata), table["biotype"], table["tags"])
        texts = texts + np.fromiter(metadata, object)
        texts[table.is_partial] += self._format_pair("partial", "true")
        return texts + self._format_ranges(rows, "transcript_exon")

    def format_children(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return the attribute texts that the child `rows` share, and the index into them of each row."""
        table = self._table
        cds_suffixes = np.full(len(table), "", dtype=object)
        has_code = table["genetic_code"] != 0
        cds_suffixes[has_code] += self._format_pair("transl_table", _format_integers(table["genetic_code"][has_code]))
        for row in np.flatnonzero(table["translation_exceptions"].astype(bool)):
            texts = (format_exception(item, table["strand"][row]) for item in table["translation_exceptions"][row])
            values = [escape_value(text, self._is_gtf) for text in texts]
            cds_suffixes[row] += self._format_list("transl_except", values)
        is_cut = table["cut_at_start"] | table["cut_at_end"]
        cds_suffixes[is_cut] += self._format_pair("partial", "true")
        cds_suffixes[table.is_partial & ~is_cut] += self._format_pair("partial", "false")

        extended = np.flatnonzero((rows.kind == CDS) & cds_suffixes.astype(bool)[rows.transcript])
        cds_rows = take_rows(rows, extended)
        cds_texts = self._links[cds_rows.transcript] + cds_suffixes[cds_rows.transcript]
        indices = rows.transcript.copy()
        indices[extended] = len(table) + np.arange(len(extended))
        return np.concatenate([self._links, cds_texts + self._format_ranges(cds_rows, "cds")]), indices

    def _format_metadata(self, biotype: str, tags: tuple[str, ...]) -> str:
        """Return the attributes for `biotype` and `tags`, unless they are empty."""
        words = {"transcript_biotype" if self._is_gtf else "biotype": [biotype] if biotype else [], "tag": tags}
        return "".join(
            self._format_list(key, [escape_word(word, self._is_gtf) for word in values])
            for key, values in words.items()
            if values
        )

    def _format_ranges(self, rows: Rows, scope: str) -> np.ndarray:
        """Return RefSeq's ``start_range`` and ``end_range`` for each of `rows` that has a partial end of `scope`."""
        table = self._table
        is_left_cut, is_right_cut = swap_by_strand(table["cut_at_start"], table["cut_at_end"], table.is_minus)
        starts, ends = table.get_extents(scope)
        at_left = is_left_cut[rows.transcript] & (rows.start == starts[rows.transcript])
        at_right = is_right_cut[rows.transcript] & (rows.end == ends[rows.transcript])
        texts = np.full(len(rows.transcript), "", dtype=object)
        texts[at_left] += self._format_pair("start_range", ".," + _format_integers(rows.start[at_left] + 1))
        texts[at_right] += self._format_pair("end_range", _format_integers(rows.end[at_right]) + ",.")
        return texts

    def _format_list(self, key: str, values: list[str]) -> str:
        """Return the attribute `key` with the escaped `values`. GTF repeats the key for each."""
        return "".join(self._format_pair(key, value) for value in (values if self._is_gtf else [",".join(values)]))

    def _format_pair(self, key: Any, value: Any) -> Any:
        """Return the attribute `key` with the escaped `value`. Each is a string or an object array of strings."""
        return " " + key + ' "' + value + '";' if self._is_gtf else ";" + key + "=" + value


def terminate_attributes(texts: Iterable[str]) -> Iterator[str]:
    """Yield each of `texts` as the end of a line. A semicolon protects trailing whitespace, which readers strip."""
    return (f"{text[1:]};\n" if text[-1].isspace() else f"{text[1:]}\n" for text in texts)


def _format_integers(values: np.ndarray) -> np.ndarray:
    return np.fromiter(map(str, values.tolist()), object)
