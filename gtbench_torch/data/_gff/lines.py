"""Parse a GFF3 or GTF file into blocks of validated columns."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._files import NO_TRANSCRIPTS, read_text_blocks
from ..._limits import LIMITS
from . import arrow
from .escapes import escape_attributes
from .kinds import REGION, SNAP, STOP, classify_feature_type, get_segment_index, is_pseudogenic
from .write import SOURCE

MAX_COORDINATE = 2**40
STRANDS = ("+", "-", ".", "?")
#: The biotypes that old GTF files of Ensembl have in their second column. The first stands for any other source.
SOURCES = (
    "", "protein_coding", "nonsense_mediated_decay", "non_stop_decay", "retained_intron", "processed_transcript",
    "lincRNA", "antisense", "sense_intronic", "sense_overlapping", "ncRNA", "miRNA", "misc_RNA", "rRNA", "snRNA",
    "snoRNA", "tRNA", "Mt_rRNA", "Mt_tRNA", "pseudogene", "polymorphic_pseudogene", "processed_pseudogene",
    "unprocessed_pseudogene", "unitary_pseudogene", "transcribed_processed_pseudogene",
    "transcribed_unprocessed_pseudogene", "IG_V_gene", "IG_D_gene", "IG_J_gene", "IG_C_gene", "TR_V_gene", "TR_D_gene",
    "TR_J_gene", "TR_C_gene",
)  # fmt: skip
_PHASES = {"1": 1, "2": 2}
_MAX_DIGITS = 18
_DIRECTIVE = re.compile(r"##sequence-region[ \t]+(\S+)[ \t]+1[ \t]+(\d{1,12})(?!\S)")
_DECIMAL = r"^([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?$"
_CIRCULAR = r'(?i)(^|;)\s*is_circular[\s="]+true\b'
#: An entire cell in quotes, with its inner quotes doubled, as spreadsheets save it.
_QUOTED_CELL = re.compile(r'"(?<![^\t\n]")((?:[^"\t\n]++|"")*+)"(?![^\t\n])')


class Block(NamedTuple):
    """The rows of about a megabyte of text, as columns.

    Coordinates are zero-based and half-open. Their order and range are validated for child features only.
    """

    line: np.ndarray
    #: An index into the `BlockReader`'s ``sequences``.
    sequence: np.ndarray
    kind: np.ndarray
    start: np.ndarray
    end: np.ndarray
    #: An index into `STRANDS`.
    strand: np.ndarray
    phase: np.ndarray
    #: An index into `SOURCES`.
    source: np.ndarray
    #: Whether its type is that of a pseudogene.
    is_pseudo: np.ndarray
    #: The index in `SEGMENT_CLASSES` of its type.
    segment: np.ndarray
    type: pa.Array
    attributes: pa.Array
    #: The confidence of each row that this package wrote, or NaN. None if no row has one.
    score: np.ndarray | None

    def select_rows(self, rows: np.ndarray) -> Block:
        """Return the block with only the `rows` at these indices."""
        columns = (
            column[rows] if isinstance(column, np.ndarray) else arrow.take_items(column, rows) for column in self[:-1]
        )
        return Block._make([*columns, None if self.score is None else self.score[rows]])


class BlockReader:
    """Reads a file as `Block`s. Its attributes are complete once the last has been read.

    Attributes:
        sequences: the index of each sequence name, in order of first occurrence.
        circular_indices: the indices of the sequences that a row which starts at 1 marks as circular.
        is_declared_empty: whether the file declares that it has no transcripts.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.sequences: dict[str, int] = {}
        self.lengths = _DeclaredLengths()
        self.circular_indices: set[int] = set()
        self.is_declared_empty = False
        self._in_fasta = self._has_bare_fasta = False

    def read_blocks(self, progress: Callable[[int, int], None] | None = None) -> Iterator[Block]:
        """Yield the rows of the file in blocks. Raise ValueError for a malformed row, or if the file has only FASTA.

        `progress` is that of `read_text_blocks`.
        """
        first_line = 1
        # A FASTA section may have an entire chromosome on one line.
        for text in read_text_blocks(
            self._path, LIMITS.annotation_block_length, lambda prefix: self._in_fasta and "\t" not in prefix, progress
        ):
            if not text or text.isspace() or (self._in_fasta and "\t" not in text and "#" not in text):
                first_line += text.count("\n")
                continue
            self.is_declared_empty |= first_line == 1 and text.endswith(NO_TRANSCRIPTS)
            text = text.replace("\ufeff", "")  # concatenated files have further byte order marks
            lines, fields, offsets = _split_cells(text)
            if (arrow.get_first_bytes(fields) == ord('"')).any():
                text = _QUOTED_CELL.sub(lambda match: match[1].replace('""', '"'), text)
                lines, fields, offsets = _split_cells(text)
            if "#" in text:
                self.lengths.add_directives(text)
            if len(rows := self._find_feature_lines(lines, has_tab=np.diff(offsets) > 1)):
                yield self._parse_block(lines, fields, offsets, rows, first_line, may_be_binary="\0" in text)
            first_line += len(lines) - 1
        if self._has_bare_fasta and not self.sequences:
            raise ValueError(f"{self._path}: this is a FASTA file, with sequences but no rows of GFF3 or GTF")

    def _find_feature_lines(self, lines: pa.Array, has_tab: np.ndarray) -> np.ndarray:
        """Return the indices of the `lines` that are feature rows, and not comments, browser settings or FASTA.

        In concatenated files, feature rows may follow a FASTA section.
        """
        first_bytes = arrow.get_first_bytes(lines)

        def has_prefix(prefix: str, ignore_case: bool = False) -> np.ndarray:
            if (flags := first_bytes == ord(prefix[0])).any():
                candidates = arrow.take_items(lines, np.flatnonzero(flags))
                flags[flags.copy()] = arrow.to_numpy(pc.starts_with(candidates, prefix, ignore_case=ignore_case))
            return flags

        is_header = first_bytes == ord(">")
        is_text = (arrow.get_byte_lengths(lines) > 0) & ~(
            is_header | (first_bytes == ord("#")) | has_prefix("track ") | has_prefix("browser ")
        )
        starts_fasta, ends_fasta = (
            is_header | has_prefix("##FASTA", ignore_case=True),
            (is_text & has_tab) | has_prefix("##gff-version"),
        )
        last_switch = np.maximum.accumulate(np.where(starts_fasta | ends_fasta, np.arange(1, len(lines) + 1), 0))
        in_fasta = np.append(self._in_fasta, starts_fasta)[np.append(0, last_switch)]  # before each line, and after all
        self._has_bare_fasta |= bool((is_header & ~in_fasta[:-1]).any())
        self._in_fasta = in_fasta[-1]
        return np.flatnonzero(is_text & ~in_fasta[1:])

    def _parse_block(
        self,
        lines: pa.Array,
        fields: pa.Array,
        offsets: np.ndarray,
        rows: np.ndarray,
        first_line: int,
        may_be_binary: bool,
    ) -> Block:
        """Parse and validate the `lines` at the indices `rows`. `offsets` has each line's first index into `fields`."""
        firsts = offsets[rows]
        field_counts = np.diff(offsets)[rows]
        fields = pa.concat_arrays([fields, arrow.from_strings([""])]) if field_counts.min() < 9 else fields

        def get_column(index: int) -> pa.Array:
            return arrow.take_items(fields, np.where(index < field_counts, firsts + index, len(fields) - 1))

        names = self.sequences
        sequence = arrow.map_distinct_strings(
            get_column(0), lambda name: names.setdefault(unquote(name.strip()), len(names))
        )
        types = get_column(2)
        by_type = arrow.map_distinct_strings(
            types, lambda text: (classify_feature_type(text), is_pseudogenic(text), get_segment_index(text))
        )
        kind, is_pseudo, segment = by_type.T.copy()
        start = _parse_integers(get_column(3))
        end = _parse_integers(get_column(4))
        strand = arrow.map_distinct_strings(
            get_column(6), lambda text: STRANDS.index(text.strip()) if text.strip() in STRANDS else -1
        )
        phase = arrow.map_distinct_strings(get_column(7), lambda text: _PHASES.get(text, 0))

        is_irregular = (
            (field_counts < 8) | (start < 1) | (end < start) | (end > MAX_COORDINATE) | (strand < 0) | (kind == SNAP)
        )
        if may_be_binary:
            is_irregular |= arrow.has_character(lines, "\0")[rows]
        irregular_rows = np.flatnonzero(is_irregular)
        for row, line in zip(
            irregular_rows.tolist(), arrow.take_items(lines, rows[irregular_rows]).to_pylist(), strict=True
        ):
            try:
                start[row], end[row] = (max(-(2**62), min(coordinate, 2**62)) for coordinate in _validate_row(line))
            except ValueError as error:
                raise make_row_error(self._path, first_line + rows[row], str(error)) from None
        self.lengths.add_rows(sequence, end, may_span=(kind == REGION) & (start == 1) & (end <= MAX_COORDINATE))
        source = arrow.map_distinct_strings(
            get_column(1), lambda text: SOURCES.index(text) if text in SOURCES else -(text == SOURCE)
        )
        package_rows = np.flatnonzero(source < 0)
        attributes = _escape_package_rows(get_column(8), package_rows)
        score = _parse_confidences(get_column(5), package_rows) if len(package_rows) else None
        if len(at_origin := np.flatnonzero(start == 1)):
            self.circular_indices.update(
                sequence[at_origin][arrow.match_regex(arrow.take_items(attributes, at_origin), _CIRCULAR)].tolist()
            )
        line_numbers = first_line + rows
        source = source.clip(0)
        return Block(
            line_numbers,
            sequence,
            kind,
            start - 1,
            end,
            strand,
            phase,
            source,
            is_pseudo,
            segment,
            types,
            attributes,
            score,
        )


class _DeclaredLengths:
    """The sequence lengths that a file declares, in ``##sequence-region`` lines and rows such as ``chromosome``.

    Either may describe a subregion, so a length is valid only if it starts at 1 and no row ends after it. On a circular
    sequence, a row may cross the origin.
    """

    def __init__(self) -> None:
        self._directives: dict[str, int] = {}
        #: ``[2, sequences]``: the maximum end of the rows that may span the sequence, and of all rows.
        self._ends = np.zeros((2, 0), dtype=np.int64)

    def add_directives(self, text: str) -> None:
        for name, end in _DIRECTIVE.findall(text):
            self._directives[unquote(name)] = max(int(end), self._directives.get(unquote(name), 0))

    def add_rows(self, sequence: np.ndarray, end: np.ndarray, may_span: np.ndarray) -> None:
        self._ends = np.pad(self._ends, [(0, 0), (0, max(sequence.max() + 1 - self._ends.shape[1], 0))])
        np.maximum.at(self._ends[0], sequence[may_span], end[may_span])
        np.maximum.at(self._ends[1], sequence, end)

    def get_valid_lengths(self, names: Iterable[str], circular_indices: set[int]) -> dict[str, int]:
        """Return the valid lengths by name, also for sequences without rows. `names` is in sequence index order."""
        lengths = dict(self._directives)
        for index, (name, declared, max_end) in enumerate(zip(names, *self._ends.tolist(), strict=True)):
            length = max(declared, lengths.get(name, 0))
            lengths[name] = length if length * (1 + (index in circular_indices)) >= max_end else 0
        return {name: length for name, length in lengths.items() if length}


def _split_cells(text: str) -> tuple[pa.Array, pa.Array, np.ndarray]:
    """Return the trimmed lines of ``text``, their cells (at most 9 each), and each line's offset into the cells."""
    lines = pc.utf8_trim_whitespace(arrow.split_strings(arrow.from_strings([text]), "\n")[0])
    return lines, *arrow.split_strings(lines, "\t", max_splits=8)


def _escape_package_rows(attributes: pa.Array, package_rows: np.ndarray) -> pa.Array:
    """Return `attributes` with the `package_rows`, which `Annotation.write` made, escaped to parse verbatim."""
    rows = package_rows[arrow.match_regex(arrow.take_items(attributes, package_rows), "%|^(ID|Parent)=.*[^!$-~]")]
    if not len(rows):
        return attributes
    escaped = arrow.from_strings(map(escape_attributes, arrow.take_items(attributes, rows).to_pylist()))
    return arrow.replace_items(attributes, rows, escaped)


def _parse_confidences(column: pa.Array, package_rows: np.ndarray) -> np.ndarray | None:
    """Return the scores in `column` of the `package_rows` that are from 0 to 1, and NaN elsewhere.

    Other programs' scores are not confidences. Returns None if all `package_rows` have the score ``.``.
    """
    package_rows = package_rows[
        (arrow.get_byte_lengths(column)[package_rows] != 1) | (arrow.get_first_bytes(column)[package_rows] != ord("."))
    ]
    if not len(package_rows):
        return None
    package_rows = package_rows[arrow.match_regex(arrow.take_items(column, package_rows), _DECIMAL)]
    scores = np.full(len(column), np.nan)
    scores[package_rows] = arrow.to_numpy(arrow.take_items(column, package_rows).cast(pa.float64()))
    return np.where(scores <= 1, scores, np.nan)


def make_row_error(path: Path, line: int, cause: str) -> ValueError:
    """Return the ValueError for the malformed row at `line` of `path`."""
    return ValueError(f"{path}, line {line}: {cause}")


def _parse_integers(column: pa.Array) -> np.ndarray:
    """Return `column` as int64, with 0 for any cell that is not 1 to `_MAX_DIGITS` decimal digits."""
    is_decimal = arrow.to_numpy(pc.ascii_is_decimal(column)) & (arrow.get_byte_lengths(column) <= _MAX_DIGITS)
    numbers = np.zeros(len(column), dtype=np.int64)
    decimals = column if is_decimal.all() else arrow.take_items(column, np.flatnonzero(is_decimal))
    numbers[is_decimal] = arrow.to_numpy(decimals.cast(pa.int64()))
    return numbers


def _validate_row(line: str) -> tuple[int, int]:
    """Return the one-based start and end in `line`. Raise ValueError if the row is malformed."""
    if "\0" in line:
        raise ValueError("this is not UTF-8 text; GFF3 and GTF are read plain or gzipped")
    fields = line.split("\t", 8)
    if len(fields) < 8:
        if len(line.split()) >= 8:
            raise ValueError("the columns are separated by spaces, but GFF3 and GTF need tabs")
        raise ValueError(f"there are {len(fields)} tab-separated columns, but GFF3 and GTF, plain or gzipped, have 9")
    kind = classify_feature_type(fields[2])
    start_text = fields[3]
    end_text = fields[4]
    strand = fields[6].strip()
    try:
        start = int(start_text)
        end = int(end_text)
    except ValueError:
        raise ValueError(f"the start and end must be whole numbers, not {start_text!r} and {end_text!r}") from None
    if end < start and kind <= STOP:
        raise ValueError(f"the end {end} is before the start {start}")
    if (start < 1 or end > MAX_COORDINATE) and kind <= STOP:
        raise ValueError(f"positions run from 1 to {MAX_COORDINATE:,}, but this row has {start} to {end}")
    if strand not in STRANDS:
        raise ValueError(f"the strand must be one of {' '.join(STRANDS)}, not {strand!r}")
    if kind == SNAP:
        raise ValueError("this is SNAP's own format; rename Einit, Exon, Eterm and Esngl to CDS")
    return start, end
