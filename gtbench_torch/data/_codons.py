"""The terminal codons of a table's CDS: locate them, check them against the DNA, and append one."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping

import numpy as np

from .._consistency.signals import match_words
from .._engine.coordinates import to_offset_intervals
from .._ops.viterbi.types import UNKNOWN_BASE
from ..decode._genetic_codes import STANDARD_STOPS
from ._chains import Chain, Chains
from ._genome import Genome, encode_letters
from ._transcripts import COLUMNS, TranscriptTable

CODON_LENGTH = 3
_START_CODONS = ("ATG",)
#: The codons with which genes of some organism are known to start.
_POSSIBLE_START_CODONS = ("ATG", "CTG", "GTG", "TTG", "ACG", "ATA", "ATC", "ATT")


# Checks against the DNA


def repair_cds(table: TranscriptTable, genome: Genome, stop_codons: Collection[str]) -> TranscriptTable:
    """Return `table` with missing stop codons added and first phases corrected by `genome`; itself if unchanged."""
    rows, positions = locate_stop_probes(table)
    short_rows = rows[lacks_stop(read_bases(table, rows, positions, genome), stop_codons)]
    repaired = append_next_codon(table, short_rows, genome.lengths)

    phases = table["phase"].copy()
    phases[_select_complete_orfs(repaired, np.flatnonzero(phases), genome, stop_codons)] = 0
    # If the file's phase is retained, a stop codon in another frame is a coincidence.
    if not (is_in_frame := (table.count_bases("cds")[short_rows] - phases[short_rows]) % CODON_LENGTH == 0).all():
        repaired = append_next_codon(table, short_rows[is_in_frame], genome.lengths)
    if (phases != table["phase"]).any():
        repaired = repaired.replace_columns(phase=phases)
    return repaired


def locate_stop_probes(table: TranscriptTable) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that could lack a stop codon, and the ``[n, 6]`` coordinates of their last and next codons.

    The coordinates are in reading order, and may lie outside the sequence. The next codon follows the exons up to their
    end.
    """
    rows = np.flatnonzero(could_lack_stop(table))
    return rows, np.hstack([_locate_terminal_codon(table, rows, at_start=False), _locate_next_codon(table, rows)])


def locate_start_codons(table: TranscriptTable) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of `table` that claim a start codon, and its ``[n, 3]`` coordinates in reading order."""
    rows = np.flatnonzero((table.count_bases("cds") >= CODON_LENGTH) & (table["phase"] == 0) & ~table["cut_at_start"])
    return rows, _locate_terminal_codon(table, rows, at_start=True)


def mark_incomplete_ends(table: TranscriptTable, genome: Genome, stop_codons: Collection[str]) -> TranscriptTable:
    """Return `table` with each CDS end marked as partial at which `genome` has no start codon, or no stop codon."""
    start_rows, start_coordinates = locate_start_codons(table)
    stop_rows, stop_coordinates = locate_stop_probes(table)
    columns = {}
    for column, rows, coordinates, usual_codons, possible_codons in (
        ("cut_at_start", start_rows, start_coordinates, _START_CODONS, _POSSIBLE_START_CODONS),
        ("cut_at_end", stop_rows, stop_coordinates[:, :CODON_LENGTH], stop_codons, stop_codons),
    ):
        codons = read_bases(table, rows, coordinates, genome)
        is_match, is_known = match_words(codons, possible_codons)
        if 2 * is_codon_in(codons, usual_codons).sum() >= is_known.sum():  # otherwise the DNA is mismatched
            columns[column] = table[column].copy()
            columns[column][rows[is_known & ~is_match]] = True
    return table.replace_columns(**columns)


def lacks_stop(bases: np.ndarray, stop_codons: Collection[str] = STANDARD_STOPS) -> np.ndarray:
    """Return whether each row's next codon, but not its last one, is among `stop_codons`.

    `bases` is ``[n, 6]``: the bases at `locate_stop_probes`, as read on each strand.
    The result is all False if under half of the known rows have a stop codon at either position, since the
    DNA does not match the annotation then.
    """
    last_codons = bases[:, :CODON_LENGTH]
    next_codons = bases[:, CODON_LENGTH:]
    is_known = (last_codons < UNKNOWN_BASE).all(axis=1)
    has_stop = is_codon_in(last_codons, stop_codons)
    is_short = is_known & ~has_stop & is_codon_in(next_codons, stop_codons)
    is_decidable = has_stop | (is_known & (next_codons < UNKNOWN_BASE).all(axis=1))
    return is_short & (2 * np.count_nonzero(has_stop | is_short) >= np.count_nonzero(is_decidable))


def could_lack_stop(table: TranscriptTable) -> np.ndarray:
    """Return whether each row has a CDS of complete codons, by its phase or by phase 0, and a complete 3′ end."""
    cds_lengths = table.count_bases("cds")
    return (
        (cds_lengths >= CODON_LENGTH)
        & ((cds_lengths % CODON_LENGTH == 0) | (cds_lengths % CODON_LENGTH == table["phase"]))
        & ~table["cut_at_end"]
    )


def _select_complete_orfs(
    table: TranscriptTable, rows: np.ndarray, genome: Genome, stop_codons: Collection[str]
) -> np.ndarray:
    """Return the `rows` whose CDS, read in phase 0, begins with a start codon and ends with its only stop codon."""
    cds_lengths = table.count_bases("cds")[rows]
    rows = rows[(cds_lengths > CODON_LENGTH) & (cds_lengths % CODON_LENGTH == 0)]
    rows = rows[
        is_codon_in(read_bases(table, rows, _locate_terminal_codon(table, rows, at_start=True), genome), _START_CODONS)
    ]

    @functools.cache  # isoforms often have the same CDS
    def is_open_frame(sequence: int, is_minus: bool, is_circular: bool, cds: Chain) -> bool:
        name = table.sequence_names[sequence]
        if cds[-1][1] > genome.lengths[name] * (1 + is_circular):
            return False
        is_stop = is_codon_in(genome.read_spliced_bases(name, cds, is_minus).reshape(-1, CODON_LENGTH), stop_codons)
        return bool(is_stop[-1] and not is_stop[:-1].any())

    columns = (column[rows].tolist() for column in (table["sequence"], table.is_minus, table["on_circle"]))
    return rows[
        np.fromiter(map(is_open_frame, *columns, table.chains.take(table["cds"][rows]).to_tuples()), dtype=bool)
    ]


def read_bases(table: TranscriptTable, rows: np.ndarray, positions: np.ndarray, genome: Genome) -> np.ndarray:
    """Return the ``[n, k]`` bases at `positions[i]` on the strand of `rows[i]`. Those outside `genome` are unknown."""
    lengths = _get_sequence_lengths(table, rows, genome.lengths, 0)[:, None]
    positions = np.where(table["on_circle"][rows, None], positions % np.maximum(lengths, 1), positions)
    is_inside = (positions >= 0) & (positions < lengths)
    sequences = np.broadcast_to(table["sequence"][rows, None], positions.shape)
    bases = np.full(positions.shape, UNKNOWN_BASE, dtype=np.uint8)
    bases[is_inside] = genome.gather_bases(table.sequence_names, sequences[is_inside], positions[is_inside])
    return np.where(table.is_minus[rows, None] & (bases < UNKNOWN_BASE), 3 - bases, bases)


def is_codon_in(codons: np.ndarray, words: Collection[str]) -> np.ndarray:
    """Return whether each of the ``[n, 3]`` `codons` is in `words`."""
    return build_codon_lookup(words)[tuple(codons.T)]


def build_codon_lookup(words: Collection[str]) -> np.ndarray:
    """Return ``[first base, second base, third base]``: whether that codon is among `words`."""
    is_word = np.zeros((UNKNOWN_BASE + 1,) * CODON_LENGTH, dtype=bool)
    for word in words:
        is_word[tuple(encode_letters(word.encode()))] = True
    return is_word


# Positions along transcripts


def _get_sequence_lengths(
    table: TranscriptTable, rows: np.ndarray, lengths: Mapping[str, int], default: int
) -> np.ndarray:
    """Return the sequence length for each of `rows`; `default` if it is not in `lengths`."""
    return np.array([lengths.get(name, default) for name in table.sequence_names], np.int64)[table["sequence"][rows]]


def locate_cds_ends(table: TranscriptTable, rows: np.ndarray, at_start: bool) -> np.ndarray:
    """Return the coordinate of the 5′ coding base of each of `rows` if `at_start`, and else of its 3′ one."""
    chains = table.chains
    cds = table["cds"][rows]
    stops = np.cumsum(chains.sizes)[cds]
    is_right = table.is_minus[rows] == at_start
    return np.where(is_right, chains.ends[stops - 1] - 1, chains.starts[stops - chains.sizes[cds]])


def _locate_terminal_codon(table: TranscriptTable, rows: np.ndarray, at_start: bool) -> np.ndarray:
    """Return the ``[n, 3]`` coordinates, 5′→3′, of each row's first coding bases if `at_start`, else its last."""
    outermost = locate_cds_ends(table, rows, at_start)
    inner_positions = _step_along_chains(
        table.chains, table["cds"][rows], outermost, table.is_minus[rows] == at_start, CODON_LENGTH - 1
    )
    return np.column_stack([outermost, *inner_positions][:: 1 if at_start else -1])


def _locate_next_codon(table: TranscriptTable, rows: np.ndarray) -> np.ndarray:
    """Return the ``[n, 3]`` coordinates of the three bases after the CDS of each of `rows`, in reading order."""
    last = locate_cds_ends(table, rows, at_start=False)
    return np.column_stack(
        _step_along_chains(table.chains, table["exons"][rows], last, table.is_minus[rows], CODON_LENGTH)
    )


def _step_along_chains(
    chains: Chains, chain_indices: np.ndarray, positions: np.ndarray, is_leftward: np.ndarray, step_count: int
) -> list[np.ndarray]:
    """Advance `positions` one base at a time, and return the ``[n]`` positions after each of `step_count` steps.

    Position i follows the chain `chain_indices[i]`, to the left if `is_leftward[i]`. It skips the chain's gaps, and
    continues linearly past its end.
    """
    first = chains.first_indices[chain_indices]
    last = first + chains.sizes[chain_indices] - 1
    index = first  # becomes the last interval that starts at or before the position, by bisection
    for bit in reversed(range(int((last - first).max(initial=0)).bit_length())):
        candidate = np.minimum(index + (1 << bit), last)
        index = np.where(chains.starts[candidate] <= positions, candidate, index)

    direction = np.where(is_leftward, -1, 1)
    final_index = np.where(is_leftward, first, last)
    path = []
    for _ in range(step_count):
        crossing = np.flatnonzero(
            (positions == np.where(is_leftward, chains.starts[index], chains.ends[index] - 1)) & (index != final_index)
        )
        positions = positions + direction
        index = index.copy()
        index[crossing] += direction[crossing]
        positions[crossing] = np.where(
            is_leftward[crossing], chains.ends[index[crossing]] - 1, chains.starts[index[crossing]]
        )
        path.append(positions)
    return path


# Extending chains


def append_next_codon(table: TranscriptTable, rows: np.ndarray, lengths: Mapping[str, int]) -> TranscriptTable:
    """Return `table` with the next codon appended to the CDS of `rows`. `lengths` has the known sequence lengths."""
    if not len(rows):
        return table
    codons = _locate_next_codon(table, rows)
    length = _get_sequence_lengths(table, rows, lengths, 0)
    # Across the origin of a circular sequence, coordinates exceed its length and are never negative.
    if (crosses_origin := table["on_circle"][rows] & (codons[:, -1] < 0)).any():
        for column in ("exons", "cds"):
            shifted = table.chains.take(table[column][rows[crosses_origin]]).shift_chains(length[crosses_origin])
            table = _replace_chains(table, column, rows[crosses_origin], shifted)
        codons[crosses_origin] += length[crosses_origin, None]
    is_in_bounds = (codons[:, -1] >= 0) & ((codons[:, -1] < length) | (length == 0) | table["on_circle"][rows])
    rows = rows[is_in_bounds]
    codons = codons[is_in_bounds]

    is_minus = table.is_minus[rows]
    (starts, ends) = (side[rows] for side in table.get_extents())
    _, end_offsets = to_offset_intervals(codons[:, -1], codons[:, -1] + 1, starts, ends, is_minus)
    overhang = end_offsets - (ends - starts)
    exons = table.chains.take(table["exons"][rows[overhang > 0]])
    _extend_chains(exons, is_minus[overhang > 0], overhang[overhang > 0])
    cds = table.chains.take(table["cds"][rows])
    for positions in codons.T:
        cds = _append_base(cds, is_minus, positions)
    table = _replace_chains(_replace_chains(table, "exons", rows[overhang > 0], exons), "cds", rows, cds)
    return table.take(np.arange(len(table)))  # `take` drops the replaced chains


def _extend_chains(chains: Chains, is_leftward: np.ndarray, base_counts: np.ndarray) -> None:
    """Extend chain i by `base_counts[i]`, in place: on the left if `is_leftward[i]`, and else on the right."""
    first_indices = chains.first_indices
    chains.starts[first_indices[is_leftward]] -= base_counts[is_leftward]
    chains.ends[(first_indices + chains.sizes - 1)[~is_leftward]] += base_counts[~is_leftward]


def _append_base(chains: Chains, is_leftward: np.ndarray, positions: np.ndarray) -> Chains:
    """Return `chains` with the base `positions[i]` added past the left or right end of chain i. Mutates `chains`."""
    starts, ends = chains.extents
    is_new_interval = positions != np.where(is_leftward, starts - 1, ends)
    _extend_chains(chains, is_leftward, (~is_new_interval).astype(np.int64))
    insert_indices = (chains.first_indices + chains.sizes * ~is_leftward)[is_new_interval]
    new_starts = positions[is_new_interval]
    return Chains(
        chains.sizes + is_new_interval,
        np.insert(chains.starts, insert_indices, new_starts),
        np.insert(chains.ends, insert_indices, new_starts + 1),
    )


def _replace_chains(table: TranscriptTable, column: str, rows: np.ndarray, chains: Chains) -> TranscriptTable:
    """Return `table` with `chains[i]` in `column` of `rows[i]`. Other rows retain their shared chains."""
    chain_indices = table[column].copy()
    chain_indices[rows] = len(table.chains.sizes) + np.arange(len(rows))
    columns = {name: table[name] for name in COLUMNS} | {column: chain_indices}
    return TranscriptTable(table.sequence_names, Chains.concatenate_chains([table.chains, chains]), columns)
