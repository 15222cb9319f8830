"""The translations of transcripts, as a FASTA file."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._engine.arrays import take_rows
from .._engine.coordinates import to_offset_intervals
from .._errors import escape_unprintable
from .._files import write_blocks_atomically
from .._ops.viterbi.types import UNKNOWN_BASE
from .._progress import show_progress
from ..decode._genetic_codes import STANDARD_CODE, get_codon_table, lookup_stop_codons
from ._chains import merge_sorted_intervals, sort_endpoints
from ._codons import CODON_LENGTH, build_codon_lookup, repair_cds
from ._genome import Genome, encode_letters, reverse_complement
from ._names import match_similar_names
from ._reading_frame import find_codon_indices
from ._spliced_intervals import SplicedIntervals, split_cds_at_repeats
from ._transcripts import TranscriptTable
from ._unique_ids import assign_unique_ids

_FASTA_LINE_LENGTH = 60
_BASE_COUNT = UNKNOWN_BASE + 1
#: Intervals that are at most this many bases apart share a read.
_MAX_READ_GAP = 4096


class Translation:
    """The NCBI table `genetic_code`. `stop_codons` replace its stop codons, and `start_codons` add start codons.

    A codon with an unknown base is X, as is a stop codon of the table that is not among `stop_codons`.
    """

    def __init__(
        self, genetic_code: int, stop_codons: Collection[str] | None = None, start_codons: Collection[str] = ()
    ) -> None:
        table = get_codon_table(genetic_code)
        amino_acids = table.forward_table | dict.fromkeys(stop_codons or (), "*")
        if stop_codons is None:  # in a few tables, a stop codon is an amino acid except at the end
            amino_acids = dict.fromkeys(stop_codons := table.stop_codons, "*") | amino_acids
        self._letters = np.full((_BASE_COUNT,) * CODON_LENGTH, ord("X"), dtype=np.uint8)
        for codon, letter in amino_acids.items():
            self._letters[_encode_codon(codon)] = ord(letter)
        self._is_start = build_codon_lookup((*table.start_codons, *start_codons))
        self._is_stop = build_codon_lookup(stop_codons)

    def translate_table(self, table: TranscriptTable, genome: Genome) -> list[str]:
        """Translate the CDS of each row of `table`, without the last stop codon."""
        cds = split_cds_at_repeats(table)
        phases = table["phase"]
        codon_counts, remainders = np.divmod(np.maximum(cds.base_counts - phases, 0), CODON_LENGTH)
        intervals = SplicedIntervals.from_chains(cds, table.is_minus)
        intervals = intervals.clip_to_offsets(phases, phases + CODON_LENGTH * codon_counts)
        bases = _read_intervals(intervals, table, genome).reshape(-1, CODON_LENGTH)
        codons = (bases[:, 0] * _BASE_COUNT + bases[:, 1]) * _BASE_COUNT + bases[:, 2]  # flat indices of the lookups
        letters = self._letters.take(codons)

        ends = np.cumsum(codon_counts)
        starts = ends - codon_counts
        first_indices = starts[(codon_counts > 0) & ~table["cut_at_start"] & (phases == 0)]
        letters[first_indices[self._is_start.take(codons[first_indices])]] = ord("M")
        last_indices = ends[(codon_counts > 0) & ~table["cut_at_end"] & (remainders == 0)] - 1
        letters[last_indices[self._is_stop.take(codons[last_indices])]] = ord("*")
        rows = np.flatnonzero(table["translation_exceptions"].astype(bool))
        for row, chain in zip(rows, cds.take(rows).to_tuples(), strict=True):
            exceptions = table["translation_exceptions"][row]
            indices = find_codon_indices(
                chain, table["strand"][row], int(phases[row]), [codon for codon, _ in exceptions]
            )
            for index, (_, letter) in zip(indices, exceptions, strict=True):
                if index is not None and index < codon_counts[row]:  # polyadenylation may complete the stop codon
                    letters[starts[row] + index] = ord(letter)
        text = letters.tobytes().decode()
        return [text[start:end].removesuffix("*") for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def _read_intervals(intervals: SplicedIntervals, table: TranscriptTable, genome: Genome) -> np.ndarray:
    """Return the concatenated bases of `intervals`, each as its strand reads it. Chain i is of row i of `table`."""
    sequences = table["sequence"][intervals.chain_indices]
    offsets = [*np.flatnonzero(np.diff(sequences, prepend=-1)).tolist(), len(sequences)]
    parts: list[bytes] = []
    for first, stop in itertools.pairwise(offsets):
        _, is_minus, starts, ends, _ = take_rows(intervals, slice(first, stop))
        # Isoforms repeat most intervals, so each block of overlapping or nearby intervals is read once.
        block_starts, block_ends = merge_sorted_intervals(*sort_endpoints(starts, ends), _MAX_READ_GAP)
        blocks = tuple(zip(block_starts.tolist(), block_ends.tolist(), strict=True))
        bases = genome.read_spliced_bases(table.sequence_names[sequences[first]], blocks, is_minus=False)
        both_strands = bases.tobytes() + reverse_complement(bases).tobytes()
        shifts = (np.cumsum(block_ends - block_starts) - block_ends)[block_starts.searchsorted(starts, "right") - 1]
        lows, highs = to_offset_intervals(starts + shifts, ends + shifts, 0, len(both_strands), is_minus)
        parts += [both_strands[low:high] for low, high in zip(lows.tolist(), highs.tolist(), strict=True)]
    return np.frombuffer(b"".join(parts), np.uint8)


def _encode_codon(codon: str) -> tuple[int, ...]:
    """Return the base codes of the letters of `codon`."""
    return tuple(encode_letters(codon.encode()).tolist())


def open_coding_genome(table: TranscriptTable, source: str, fasta: Path) -> Genome:
    """Open the sequences of `fasta` on which `table` has a CDS. Raise a ValueError unless each CDS lies within one."""
    coding = table.take(table.has_sections("cds"))
    max_ends = coding.compute_max_by_sequence(coding.get_extents("cds")[1])
    is_circular = coding.compute_max_by_sequence(coding["on_circle"].astype(np.int64))
    genome = Genome(fasta, max_ends)
    if missing_names := [name for name in max_ends if name not in genome.lengths]:
        suggestions = dict(itertools.islice(match_similar_names(missing_names, genome.names).items(), 5))
        raise ValueError(
            f"{fasta} lacks {len(missing_names):,} sequence(s) on which {source} has a CDS, such as "
            f"{missing_names[0]!r}; map the names with annotation.renamed({suggestions or '...'}), or drop those "
            "genes with annotation.filter(...)"
        )
    for name, max_end in max_ends.items():
        if max_end > genome.lengths[name] * (1 + is_circular[name]):
            raise ValueError(
                f"a CDS of {source} reaches base {max_end:,} of {name!r}, past its end at {genome.lengths[name]:,} in "
                f"{fasta}; give the assembly that was annotated"
            )
    return genome


def write_proteins(table: TranscriptTable, path: Path, genome: Genome, genetic_code: int | None = None) -> None:
    """Write a record for each coding transcript, under the id that it has in a written annotation.

    ``genetic_code`` is for the rows that state none.
    """
    translations: list[Translation] = []
    translation_indices = np.zeros(len(table), dtype=np.int64)
    phases = table["phase"].copy()
    for (code, decoder_codons), rows in _group_by_translation(table, genetic_code).items():
        start_codons, stop_codons = decoder_codons or ((), ())
        translation_indices[rows] = len(translations)
        translations.append(Translation(code, stop_codons or None, start_codons))
        if not decoder_codons:  # a decoder's phases need no repair, and an added stop codon changes no protein
            phases[rows] = repair_cds(table.take(np.array(rows)), genome, lookup_stop_codons(code))["phase"]
    table = assign_unique_ids(table).replace_columns(phase=phases)
    coding_rows = np.flatnonzero(table.has_sections("cds"))

    def format_blocks(progress: Callable[[int, int], None]) -> Iterator[bytes]:
        for span, chunk in table.iterate_chunks(coding_rows):
            proteins = np.empty(len(chunk), dtype=object)
            indices = translation_indices[coding_rows[span]]
            for index in np.unique(indices):
                proteins[indices == index] = translations[index].translate_table(chunk.take(indices == index), genome)
            yield "".join(map(_format_record, chunk["id"], chunk.is_partial.tolist(), proteins)).encode()
            progress(span.stop, len(coding_rows))

    with show_progress(f"writing {path.name}", "proteins") as progress:
        write_blocks_atomically(path, format_blocks(progress))


def check_genetic_code(table: TranscriptTable, source: str, genetic_code: int | None) -> None:
    """Raise a ValueError for a code that is no NCBI table, and for a ``genetic_code`` that every CDS contradicts."""
    stated_codes = np.unique(table["genetic_code"][table.has_sections("cds")]).tolist()
    amino_acid_tables = []
    for code in filter(None, stated_codes):
        try:
            amino_acid_tables.append(get_codon_table(code).forward_table)
        except ValueError:
            transcript_id = table["id"][np.argmax(table["genetic_code"] == code)]
            raise ValueError(f"{source}: transl_table={code} of {transcript_id!r} is no NCBI table") from None
    if genetic_code is None:
        return
    if get_codon_table(genetic_code).forward_table not in amino_acid_tables and stated_codes and 0 not in stated_codes:
        raise ValueError(
            f"genetic_code={genetic_code} contradicts {source}, in which every CDS has the genetic code "
            f"{' or '.join(map(str, stated_codes))}; omit genetic_code"
        )


def _group_by_translation(table: TranscriptTable, genetic_code: int | None) -> dict[tuple[int, Any], list[int]]:
    """Return the indices of the coding rows, by their genetic code and their ``decoder_codons``."""
    groups = defaultdict(list)
    codes = table["genetic_code"].tolist()
    decoder_codons = table["decoder_codons"]
    for row in np.flatnonzero(table.has_sections("cds")).tolist():
        groups[codes[row] or genetic_code or STANDARD_CODE, decoder_codons[row]].append(row)
    return groups


def _format_record(transcript_id: str, is_partial: bool, protein: str) -> str:
    """Return the FASTA record of `protein` under `transcript_id`; an empty `protein` has none."""
    if not protein:
        return ""
    name = escape_unprintable(transcript_id).replace(" ", "%20")  # a FASTA name ends at a space
    lines = "\n".join(
        protein[offset : offset + _FASTA_LINE_LENGTH] for offset in range(0, len(protein), _FASTA_LINE_LENGTH)
    )
    return f">{name}{' partial' * is_partial}\n{lines}\n"
