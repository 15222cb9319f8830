"""`TranscriptTable`, the columns in which transcripts are stored, and `Transcript`, the view of one of its rows."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._engine.coordinates import swap_by_strand
from .._limits import LIMITS
from .._public import public
from ._chains import Chain, Chains, IntervalArrays, IntervalIndex, count_chain_bases

#: A sequence's name, and whether the strand is minus.
SequenceStrand = tuple[str, bool]
#: The intervals of a codon, and the one-letter code of the amino acid that replaces its translation; "*" for a stop.
TranslationException = tuple[Chain, str]

#: Each column's type, and its value where a source or an older pickle does not give it. To add a column, add it here.
#: If users are to see it, give `Transcript` a field of the same name.
COLUMNS: dict[str, tuple[Any, Any]] = {
    "sequence": (np.int64, 0),  # an index into the table's `sequence_names`
    "strand": ("U1", "+"),
    "exons": (np.int64, 0),  # an index into the table's `chains`
    "cds": (np.int64, 0),  # likewise; a non-coding transcript has an empty chain
    "id": (object, ""),
    "gene_id": (object, ""),
    "phase": (np.int8, 0),
    "biotype": (object, ""),
    "tags": (object, ()),
    "partial": (bool, False),  # read it as `is_partial`, since a cut end implies it
    # Whether it may be partial at its 5′ end, and at its 3′ end. A source that does not specify the end sets both.
    "cut_at_start": (bool, False),
    "cut_at_end": (bool, False),
    "on_circle": (bool, False),  # its sequence is circular, so it may extend past the end
    "confidence": (np.float64, np.nan),  # NaN stands for None
    "exon_confidences": (object, ()),
    "genetic_code": (np.int16, 0),  # the number of an NCBI table; 0 if the source states none
    "translation_exceptions": (object, ()),  # a tuple of `TranslationException`
    "repeated_bases": (object, ()),  # the intervals of the CDS that a frameshift reads twice, from left to right
    "decoder_codons": (object, ()),  # of a decoded gene: the start codons, and the stop codons if they were named
}


@public()
class Transcript(NamedTuple):
    """One isoform. ``exons`` and ``cds`` are zero-based, half-open pairs from left to right.

    The CDS includes the stop codon. ``phase`` is GFF's, of its 5′ end: the bases before the first complete codon.
    ``partial`` says that the transcript is known to be truncated at either end, if only in a UTR. ``cut_at_start`` and
    ``cut_at_end`` say that its CDS lacks its 5′ or its 3′ end; without a CDS, that its exons do. ``biotype`` is the
    file's type for the transcript, or else for its gene. ``tags``, such as ``MANE_Select``, have ``_`` for a space.

    A decoded transcript has a ``confidence`` from 0 to 1, and one for each of its ``exons`` in ``exon_confidences``.
    They depend on the model, so comparisons and hashes ignore them.
    """

    gene_id: str
    strand: str
    exons: Chain
    cds: Chain
    id: str = ""
    sequence: str = ""
    phase: int = 0
    partial: bool = False
    biotype: str = ""
    tags: tuple[str, ...] = ()
    cut_at_start: bool = False
    cut_at_end: bool = False
    confidence: float | None = None
    exon_confidences: tuple[float, ...] = ()

    def __eq__(self, other: Any) -> bool:
        return self[:-2] == _strip_confidences(other)

    def __ne__(self, other: Any) -> bool:
        return self[:-2] != _strip_confidences(other)

    def __lt__(self, other: Any) -> bool:
        return self[:-2] < _strip_confidences(other)

    def __le__(self, other: Any) -> bool:
        return self[:-2] <= _strip_confidences(other)

    def __gt__(self, other: Any) -> bool:
        return self[:-2] > _strip_confidences(other)

    def __ge__(self, other: Any) -> bool:
        return self[:-2] >= _strip_confidences(other)

    def __hash__(self) -> int:
        return hash(self[:-2])

    def sections(self, scope: str) -> Chain:
        """Return the CDS if `scope` is ``"cds"``, and otherwise the exons."""
        return self.cds if scope == "cds" else self.exons


def _strip_confidences(other: Any) -> Any:
    """Return `other` without its confidence fields if it is a `Transcript`, and otherwise unchanged."""
    return other[:-2] if isinstance(other, Transcript) else other


def get_length_sort_key(transcript: Transcript) -> tuple[object, ...]:
    """Return a sort key for `transcript`: the longest CDS first, then the longest exons, regardless of file order."""
    return (
        -count_chain_bases(transcript.cds),
        -count_chain_bases(transcript.exons),
        transcript.cds,
        transcript.exons,
        transcript.strand,
    )


def group_isoforms_by_gene(transcripts: Iterable[Transcript]) -> Iterator[list[Transcript]]:
    """Yield the isoforms of each gene among `transcripts` of one sequence. One gene id at two loci is two genes."""
    group: list[Transcript] = []
    max_end = 0
    for isoform in sorted(transcripts, key=lambda transcript: transcript[:3]):
        if group and (isoform[:2] != group[0][:2] or isoform.exons[0][0] >= max_end):
            yield group
            group = []
            max_end = 0
        group.append(isoform)
        max_end = max(max_end, isoform.exons[-1][1])
    if group:
        yield group


class TranscriptTable:
    """Transcripts as one array for each of `COLUMNS`, which ``table[name]`` gives. A table is immutable.

    Attributes:
        sequence_names: may include sequences without a transcript.
        chains: the exons and the CDS of all rows. Rows can share a chain, so the thousands of products that an operon
            may have do not each repeat its exons.
    """

    def __init__(self, sequence_names: list[str], chains: Chains, columns: Mapping[str, Any]) -> None:
        self.sequence_names = sequence_names
        self.chains = chains
        size = len(columns["sequence"])
        self._columns = {
            name: _make_column(columns[name], dtype) if name in columns else _make_column([default], dtype).repeat(size)
            for name, (dtype, default) in COLUMNS.items()
        }
        #: By scope, and then by sequence and strand: the rows, and an index of their extents for overlap queries.
        self._indexes: dict[str, dict[SequenceStrand, tuple[np.ndarray, IntervalIndex]]] = {}

    # Constructors

    @classmethod
    def from_arrays(cls, sequence_names: list[str], exons: Chains, cds: Chains, **columns: Any) -> TranscriptTable:
        """Build a table from the arrays `columns`. `exons` and `cds` have one chain for each row."""
        rows = np.arange(len(exons.sizes))
        return cls(
            sequence_names, Chains.concatenate_chains([exons, cds]), columns | {"exons": rows, "cds": len(rows) + rows}
        )

    @classmethod
    def from_transcripts(cls, transcripts: Sequence[Transcript], sequence_names: Iterable[str] = ()) -> TranscriptTable:
        """Build a table from `transcripts`. `sequence_names` precede the names of their sequences."""
        columns = {
            name: [transcript[index] for transcript in transcripts] for index, name in enumerate(Transcript._fields)
        }
        columns["confidence"] = [np.nan if confidence is None else confidence for confidence in columns["confidence"]]
        sequence_indices = _index_distinct_keys([*sequence_names, *columns["sequence"]])
        columns["sequence"] = [sequence_indices[name] for name in columns["sequence"]]
        # Shared chains are detected by identity, as hashing them would take as long as duplicating them.
        chains: dict[int, Any] = {id(chain): chain for chain in (*columns["exons"], *columns["cds"])}
        chain_indices = _index_distinct_keys(chains)
        columns |= {name: [chain_indices[id(chain)] for chain in columns[name]] for name in ("exons", "cds")}
        return cls(list(sequence_indices), Chains.from_tuples(list(chains.values())), columns)

    @classmethod
    def concatenate_tables(
        cls, tables: Sequence[TranscriptTable], sequence_names: Iterable[str] = ()
    ) -> TranscriptTable:
        """Concatenate the rows of `tables`, in order. `sequence_names` precede the names of their sequences."""
        if not tables:
            return cls.from_transcripts([], sequence_names)
        # The parts of one file share a list of names, which may be long.
        name_lists = {id(table.sequence_names): table.sequence_names for table in tables}
        sequence_indices = _index_distinct_keys(itertools.chain(sequence_names, *name_lists.values()))
        index_maps = {
            key: np.array([sequence_indices[name] for name in names], dtype=np.int64)
            for key, names in name_lists.items()
        }
        parts = []
        chain_offset = 0
        for table in tables:
            chains = {name: table[name] + chain_offset for name in ("exons", "cds")}
            parts.append(
                table._columns | chains | {"sequence": index_maps[id(table.sequence_names)][table["sequence"]]}
            )
            chain_offset += len(table.chains.sizes)
        columns = {name: np.concatenate([part[name] for part in parts]) for name in COLUMNS}
        return cls(list(sequence_indices), Chains.concatenate_chains([table.chains for table in tables]), columns)

    def to_state(self) -> dict[str, Any]:
        """Return the table as built-in types and arrays, for a pickle."""
        return {"sequence_names": self.sequence_names, "chains": tuple(self.chains), "columns": self._columns}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> TranscriptTable:
        """Rebuild a table from the result of `to_state`."""
        return cls(state["sequence_names"], Chains(*state["chains"]), state["columns"])

    # Modified copies

    def take(self, rows: np.ndarray) -> TranscriptTable:
        """Return the table of `rows`, indices or a mask, with all sequence names and only the chains that they use."""
        columns = {name: column[rows] for name, column in self._columns.items()}
        is_used = np.zeros(len(self.chains.sizes), dtype=bool)
        is_used[columns["exons"]] = is_used[columns["cds"]] = True
        if is_used.all():
            return TranscriptTable(self.sequence_names, self.chains, columns)
        new_indices = np.cumsum(is_used) - 1
        columns |= {name: new_indices[columns[name]] for name in ("exons", "cds")}
        return TranscriptTable(self.sequence_names, self.chains.select_chains(is_used), columns)

    def iterate_chunks(self, rows: np.ndarray) -> Iterator[tuple[slice, TranscriptTable]]:
        """Yield consecutive slices of the indices `rows`, each with its table, which has a bounded number of intervals.

        Unlike with `take`, the time for a chunk does not depend on the size of this table.
        """
        first_indices = self.chains.first_indices
        interval_counts = self.chains.sizes[self["exons"][rows]] + self.chains.sizes[self["cds"][rows]]
        chunk_indices = np.cumsum(interval_counts) // LIMITS.written_chunk_interval_count
        offsets = [*np.flatnonzero(np.diff(chunk_indices, prepend=-1)).tolist(), len(rows)]
        for span in itertools.starmap(slice, itertools.pairwise(offsets)):
            columns = {name: column[rows[span]] for name, column in self._columns.items()}
            exons, cds = (self.chains.take(columns.pop(name), first_indices) for name in ("exons", "cds"))
            yield span, TranscriptTable.from_arrays(self.sequence_names, exons, cds, **columns)

    def replace_columns(self, chains: Chains | None = None, /, **columns: np.ndarray) -> TranscriptTable:
        """Return a copy with `columns` replaced, and also `chains` unless it is None."""
        return TranscriptTable(self.sequence_names, self.chains if chains is None else chains, self._columns | columns)

    def restrict_cuts_to_cds(self) -> TranscriptTable:
        """Return a copy whose cut flags refer to the CDS. A transcript that is cut in a UTR stays partial."""
        cut_at_start, cut_at_end = np.array([self["cut_at_start"], self["cut_at_end"]]) & ~self.has_utrs()
        return self.replace_columns(partial=self.is_partial, cut_at_start=cut_at_start, cut_at_end=cut_at_end)

    def replace_sections(self, exons: Chains, cds: Chains) -> TranscriptTable:
        """Return a copy with the chains `exons` and `cds`, one of each per row, and no exon confidences."""
        replaced = "exons", "cds", "exon_confidences"
        others = {name: column for name, column in self._columns.items() if name not in replaced}
        return TranscriptTable.from_arrays(self.sequence_names, exons, cds, **others)

    def shift_rows(self, shifts: np.ndarray) -> TranscriptTable:
        """Return the table with each row's entry of `shifts` added to its coordinates, and no exon confidences."""
        return self.replace_sections(
            *(self.chains.take(self[column]).shift_chains(shifts) for column in ("exons", "cds"))
        )

    def rename_sequences(self, sequence_names: list[str]) -> TranscriptTable:
        """Return a copy in which sequence i is named `sequence_names[i]`."""
        return TranscriptTable(sequence_names, self.chains, self._columns)

    def select_sequences(self, sequence_names: list[str]) -> TranscriptTable:
        """Return the table of exactly `sequence_names`, which may include new names. Other rows are dropped."""
        if sequence_names == self.sequence_names:
            return self
        sequence_indices = _index_distinct_keys(sequence_names)
        sequence = np.array([sequence_indices.get(name, -1) for name in self.sequence_names], dtype=np.int64)[
            self["sequence"]
        ]
        return self.replace_columns(sequence=sequence).take(sequence >= 0).rename_sequences(sequence_names)

    def sort_by_sequence(self) -> TranscriptTable:
        """Return the table with its rows stably sorted by sequence index."""
        sequence = self["sequence"]
        return self if (sequence[1:] >= sequence[:-1]).all() else self.take(np.argsort(sequence, kind="stable"))

    # Columns

    def __len__(self) -> int:
        return len(self["sequence"])

    def __getitem__(self, column: str) -> np.ndarray:
        return self._columns[column]

    @property
    def is_minus(self) -> np.ndarray:
        return self["strand"] == "-"

    @property
    def is_partial(self) -> np.ndarray:
        return self["partial"] | self["cut_at_start"] | self["cut_at_end"]

    def has_utrs(self) -> np.ndarray:
        """Return ``[2, rows]``: whether each row has a 5′ UTR, and a 3′ UTR."""
        left, right = (np.array(self.get_extents()) != np.array(self.get_extents("cds"))) & self.has_sections("cds")
        return np.array(swap_by_strand(left, right, self.is_minus))

    def get_chain_indices(self, scope: str) -> np.ndarray:
        """Return the index in `chains` of each row's *sections*: the CDS if `scope` is ``"cds"``, else the exons."""
        return self["cds" if scope == "cds" else "exons"]

    def has_sections(self, scope: str) -> np.ndarray:
        """Return whether each row has any sections in `scope`."""
        return self.chains.sizes[self.get_chain_indices(scope)] > 0

    def get_extents(self, scope: str = "transcript_exon") -> IntervalArrays:
        """Return the first start and the last end of each row's sections in `scope`."""
        starts, ends = self._chain_extents
        return starts[self.get_chain_indices(scope)], ends[self.get_chain_indices(scope)]

    def count_bases(self, scope: str) -> np.ndarray:
        """Return the total length of each row's sections in `scope`."""
        return self._chain_base_counts[self.get_chain_indices(scope)]

    @functools.cached_property
    def _chain_extents(self) -> IntervalArrays:
        return self.chains.extents

    @functools.cached_property
    def _chain_base_counts(self) -> np.ndarray:
        return self.chains.base_counts

    # By sequence and strand

    def count_by_sequence(self) -> dict[str, int]:
        """Return the number of transcripts by sequence name."""
        counts = np.bincount(self["sequence"], minlength=len(self.sequence_names))
        return dict(zip(self.sequence_names, counts.tolist(), strict=True))

    def compute_max_by_sequence(self, values: np.ndarray) -> dict[str, int]:
        """Return the maximum of the rows' non-negative `values` for each sequence that has transcripts."""
        maxima = np.full(len(self.sequence_names), -1)
        np.maximum.at(maxima, self["sequence"], values)
        return {name: value for name, value in zip(self.sequence_names, maxima.tolist(), strict=True) if value >= 0}

    def group_by_strand(self, rows: np.ndarray) -> dict[SequenceStrand, np.ndarray]:
        """Group the indices `rows` by ``(sequence name, is_minus)``, preserving their order."""
        strands = (2 * self["sequence"] + self.is_minus)[rows]
        order = np.argsort(strands, kind="stable")
        distinct, first_indices = np.unique(strands[order], return_index=True)
        keys = [(self.sequence_names[strand // 2], bool(strand % 2)) for strand in distinct.tolist()]
        return dict(zip(keys, np.split(rows[order], first_indices)[1:], strict=True))

    def find_overlapping(self, scope: str, sequence: str, start: int, end: int, is_minus: bool) -> np.ndarray:
        """Return the rows on one strand whose extents in `scope` overlap `start` to `end`, from left to right."""
        rows, index = self.get_strand_index(scope, sequence, is_minus)
        return rows[index.find_overlapping(start, end)]

    def get_strand_index(self, scope: str, sequence: str, is_minus: bool) -> tuple[np.ndarray, IntervalIndex]:
        """Return the rows on one strand that have sections in `scope`, and the cached index of their extents."""
        if scope not in self._indexes:
            (starts, ends) = self.get_extents(scope)
            groups = self.group_by_strand(np.flatnonzero(self.has_sections(scope)))
            self._indexes[scope] = {
                key: (group, IntervalIndex(starts[group], ends[group])) for key, group in groups.items()
            }
        no_rows = np.zeros(0, dtype=np.int64)
        return self._indexes[scope].get((sequence, is_minus)) or (no_rows, IntervalIndex(no_rows, no_rows))

    # Rows

    @functools.cached_property
    def rows(self) -> list[Transcript]:
        """Each row as a `Transcript`. They take far more time and memory than the columns, and are made on demand."""
        chains = self.chains.to_tuples()
        fields = {name: self[name].tolist() for name in Transcript._fields if name in COLUMNS}
        fields |= {name: [chains[index] for index in fields[name]] for name in ("exons", "cds")}
        fields["sequence"] = [self.sequence_names[index] for index in fields["sequence"]]
        fields["partial"] = self.is_partial.tolist()
        fields["confidence"] = np.where(np.isnan(self["confidence"]), np.array(None), self["confidence"]).tolist()
        return list(map(Transcript, *(fields[name] for name in Transcript._fields)))


class AnnotationFile(NamedTuple):
    """The result of reading an annotation file of any format."""

    table: TranscriptTable
    #: The lengths that the file states, also of sequences without rows.
    lengths: dict[str, int]
    #: The numbers of transcripts that are not in the table, by cause.
    left_out: dict[str, int]
    #: A warning message for each kind of row that was skipped or is ambiguous.
    warnings: list[str]
    #: Whether the file declares itself a prediction of no genes. Any other file without transcripts is invalid.
    is_declared_empty: bool


def _make_column(values: Any, dtype: Any) -> np.ndarray:
    """Return `values` as a 1-D array of `dtype`. `np.asarray` would give tuples a second dimension."""
    return values.astype(dtype, copy=False) if isinstance(values, np.ndarray) else np.fromiter(values, dtype)


def _index_distinct_keys(keys: Iterable[Any]) -> dict[Any, int]:
    """Map each distinct one of `keys` to its index in order of first occurrence."""
    return {key: index for index, key in enumerate(dict.fromkeys(keys))}
