"""Decoded pieces of sequences, as runs of one role, and their assembly into complete sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._engine.arrays import concatenate_tables, expand_ranges, take_rows
from .._labels import Role, get_role_code
from .._ops.viterbi.types import UNKNOWN_BASE
from ._confidence import compute_gene_confidences, index_genes
from ._decoder import Decoder

#: A *boundary* is this value at an end of a sequence. Elsewhere it is ``8 * state + base``, with the best path's state
#: between two positions and the base of the second.
SEQUENCE_BOUNDARY = -1
NO_PHASE = -1


class Pieces(NamedTuple):
    """Decoded intervals in reading direction. Each field has one int64 for each piece."""

    start: np.ndarray
    end: np.ndarray
    initial_boundary: np.ndarray
    final_boundary: np.ndarray
    run_count: np.ndarray
    base_count: np.ndarray


class PieceRuns(NamedTuple):
    """The runs of one role in some pieces, before short genes are removed."""

    start: np.ndarray  # from the start of its piece
    role: np.ndarray  # as `get_role_code` gives it
    phase: np.ndarray  # of its first id, or `NO_PHASE`
    #: The negative log-probability of the decoded id at its first base, and at its last.
    first_nll: np.ndarray
    last_nll: np.ndarray


class DecodedPieces(NamedTuple):
    """Pieces with their runs, and with the coding bases of those that have no background, where the ids lack phases."""

    pieces: Pieces
    runs: PieceRuns
    coding_bases: np.ndarray

    def take(self, indices: np.ndarray) -> DecodedPieces:
        """Return the pieces at `indices`."""
        pieces = take_rows(self.pieces, indices)
        _, runs = expand_ranges((self.pieces.run_count.cumsum() - self.pieces.run_count)[indices], pieces.run_count)
        _, bases = expand_ranges((self.pieces.base_count.cumsum() - self.pieces.base_count)[indices], pieces.base_count)
        return DecodedPieces(pieces, take_rows(self.runs, runs), self.coding_bases[bases])

    def shift(self, offsets: np.ndarray) -> DecodedPieces:
        """Return the pieces with `offsets` added to their positions."""
        start = self.pieces.start + offsets
        end = self.pieces.end + offsets
        return self._replace(pieces=self.pieces._replace(start=start, end=end))


class DecodedSequence(NamedTuple):
    """A sequence's runs of one role, in reading direction."""

    starts: np.ndarray
    codes: np.ndarray  # as `get_role_code` gives them
    #: For a gene that extends past both ends, whose frame the roles do not determine: the bases before its first
    #: complete codon.
    phase: int
    #: For each start and then the end: the summed negative log-probabilities of the decoded ids beside it.
    boundary_nll: np.ndarray
    #: For each run, the confidence of its gene.
    gene_confidences: np.ndarray


def concatenate_pieces(parts: Sequence[DecodedPieces]) -> DecodedPieces:
    """Return the pieces of all `parts` in order. There may be none."""
    integers, floats, codes = (np.zeros(0, dtype) for dtype in (np.int64, np.float64, np.uint8))
    empty = DecodedPieces(Pieces(*[integers] * 6), PieceRuns(integers, codes, integers, floats, floats), codes)
    pieces, runs, coding_bases = zip(empty, *parts, strict=True)
    return DecodedPieces(concatenate_tables(pieces), concatenate_tables(runs), np.concatenate(coding_bases))


def assemble_sequences(
    decoder: Decoder, decoded: DecodedPieces, starts: np.ndarray, ends: np.ndarray
) -> list[DecodedSequence]:
    """Join the `decoded` pieces that cover each sequence from `starts` to `ends`.

    It applies ``min_cds`` and ``min_confidence``. The sequences are sorted and disjoint. The pieces may come in any
    order, and may overlap.
    """
    if not len(starts):
        return []
    decoded = decoded.take(np.lexsort((-decoded.pieces.end, decoded.pieces.start)))
    runs, run_ends, base_offsets = _remove_overlaps(decoder, decoded)
    is_first = np.zeros(len(run_ends), dtype=bool)
    is_first[runs.start.searchsorted(starts)] = True
    lengths = run_ends - runs.start
    roles = _remove_short_genes(decoder, runs.role, lengths, is_first)
    confidences = compute_gene_confidences(decoder.label_config, roles, is_first, runs.first_nll, runs.last_nll)
    background = np.uint8(get_role_code(decoder.label_config, Role.NONCODING))
    roles = np.where(confidences < decoder.rules.min_confidence, background, roles)

    is_new = is_first | (roles != np.roll(roles, 1))
    firsts = np.flatnonzero(is_new)
    lasts = np.flatnonzero(np.roll(is_new, -1))
    merged = take_rows(runs._replace(role=roles), firsts)._replace(last_nll=runs.last_nll[lasts])
    bounds = np.append(merged.start.searchsorted(starts), len(firsts)).tolist()
    sequences = []
    for start, end, first, stop in zip(starts.tolist(), ends.tolist(), bounds, bounds[1:], strict=False):
        sequence_runs = take_rows(merged, slice(first, stop))
        phase = 0
        # A gene beside background has a start or a stop codon, which gives its frame.
        if decoder.label_config.cds_label is not None and sequence_runs.role.min() > 1:
            unmerged = slice(firsts[first], lasts[stop - 1] + 1)
            is_coding = (roles[unmerged] == get_role_code(decoder.label_config, Role.CDS)) & (
                base_offsets[unmerged] >= 0
            )
            _, base_indices = expand_ranges(base_offsets[unmerged][is_coding], lengths[unmerged][is_coding])
            phase = _find_phase(decoder, sequence_runs, end, decoded.coding_bases[base_indices])
        boundary_nll = np.append(sequence_runs.first_nll, 0)
        boundary_nll[1:] += sequence_runs.last_nll
        run_confidences = confidences[firsts[first:stop]]
        sequences.append(
            DecodedSequence(sequence_runs.start - start, sequence_runs.role, phase, boundary_nll, run_confidences)
        )
    return sequences


def _remove_overlaps(decoder: Decoder, decoded: DecodedPieces) -> tuple[PieceRuns, np.ndarray, np.ndarray]:
    """Clip the runs of sorted pieces to what no earlier piece covers.

    Returns:
        The runs with absolute starts; their ends; and where each one's bases begin in ``coding_bases``, or -1.
    """
    pieces, runs, _ = decoded
    starts = runs.start + pieces.start.repeat(pieces.run_count)
    ends = np.roll(starts, -1)
    ends[pieces.run_count.cumsum() - 1] = pieces.end
    has_bases = (pieces.base_count > 0).repeat(pieces.run_count)
    if has_bases.any():
        has_bases &= runs.role == get_role_code(decoder.label_config, Role.CDS)
    covered_ends = np.maximum.accumulate(np.append(pieces.start[0], pieces.end[:-1]))
    starts_clipped = np.maximum(starts, covered_ends.repeat(pieces.run_count))
    base_offsets = np.where(has_bases, np.cumsum((ends - starts) * has_bases) - (ends - starts_clipped), -1)
    is_kept = starts_clipped < ends
    return take_rows(runs._replace(start=starts_clipped), is_kept), ends[is_kept], base_offsets[is_kept]


def _remove_short_genes(decoder: Decoder, roles: np.ndarray, lengths: np.ndarray, is_first: np.ndarray) -> np.ndarray:
    """Return `roles` with background for each gene that has under ``min_cds`` coding bases and touches no end."""
    config = decoder.label_config
    if config.cds_label is None:
        return roles
    background = get_role_code(config, Role.NONCODING)
    is_in_gene, genes = index_genes(config, roles, is_first)
    coding_lengths = np.bincount(genes, lengths * (roles == get_role_code(config, Role.CDS)))
    touches_end = np.bincount(genes, is_in_gene & (is_first | np.roll(is_first, -1))) > 0
    is_short = (coding_lengths < decoder.settings["min_cds"]) & ~touches_end
    return np.where(is_short[genes], np.uint8(background), roles)


def _find_phase(decoder: Decoder, runs: PieceRuns, end: int, coding_bases: np.ndarray) -> int:
    """Return the phase of a gene whose `runs` fill a sequence up to `end`: by its ids, or else by its DNA."""
    coding_lengths = np.diff(runs.start, append=end) * (runs.role == get_role_code(decoder.label_config, Role.CDS))
    if len(phased := np.flatnonzero(runs.phase != NO_PHASE)):
        return int(coding_lengths[: phased[0]].sum() - runs.phase[phased[0]]) % 3
    return _find_open_frame(decoder, coding_bases) if len(coding_bases) else 0


def _find_open_frame(decoder: Decoder, bases: np.ndarray) -> int:
    """Return the phase in which the coding `bases` have no stop codon before their end.

    The ids hold no phase, so all such frames have the same path score. One with a start or a stop codon is preferred.
    """
    digits = str.maketrans("ACGT", "0123")
    start_codons, stop_codons = (
        [int(codon.translate(digits), UNKNOWN_BASE + 1) for codon in decoder.settings[option]]
        for option in ("start_codons", "stop_codons")
    )
    priorities = []
    for phase in range(3):
        triplets = bases[phase : phase + (len(bases) - phase) // 3 * 3].reshape(-1, 3)
        codons = triplets @ (np.uint8(UNKNOWN_BASE + 1) ** np.array([2, 1, 0], dtype=np.uint8))
        is_stop = np.isin(codons, stop_codons)
        is_last = phase + 3 * np.arange(1, len(codons) + 1) == len(bases)
        has_start = phase == 0 and np.isin(codons[:1], start_codons).any()
        priorities.append((not (is_stop & ~is_last).any(), int(has_start) + int((is_stop & is_last).any())))
    return priorities.index(max(priorities))
