"""Decode intervals of any lengths in segments, on any back end and device, with the labels of one call of the decoder.

Short sequences share a segment. A long interval carries its score vector from segment to segment. Each segment's final
state is taken speculatively from a lookahead, so that its backpointers can be freed immediately. The exact states then
follow from the last segment to the first, and a segment whose speculative state was wrong is decoded again.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._engine.arrays import take_rows
from .._labels import Role, build_codes_by_id, get_role_code, get_role_ids, get_strand_configs
from .._limits import LIMITS
from .._ops.backends import choose_backend
from .._ops.devices import concatenate_bytes, copy_from_host
from .._ops.viterbi.segments import (
    GAP_BITS,
    LABEL_BITS,
    SEQUENCE_START,
    Segment,
    SegmentInputs,
    get_state_count,
    make_unit_vector,
)
from .._ops.viterbi.types import ANY_BASE, UNKNOWN_BASE
from ._confidence import compute_nll
from ._cuts import prove_cut
from ._decoder import Decoder, get_decoder_backend, get_grammars
from ._pieces import NO_PHASE, SEQUENCE_BOUNDARY, DecodedPieces, PieceRuns, Pieces, concatenate_pieces

#: Given the starts and ends of sorted, disjoint intervals: their int16 gaps ``[N, C]`` and uint8 bases ``[N]``, end to
#: end on the decoding device.
ReadScores = Callable[[np.ndarray, np.ndarray], tuple[Tensor, Tensor]]


class BoundedIntervals(NamedTuple):
    """Sorted, disjoint intervals in reading direction. Their boundaries are those of `Pieces`."""

    start: np.ndarray
    end: np.ndarray
    initial_boundary: np.ndarray
    final_boundary: np.ndarray


class _DecodedSegment(NamedTuple):
    initial_scores: Tensor
    piece: DecodedPieces


class IntervalDecoder:
    """Decodes the scores that `read_scores` gives, by the rules of `decoder`.

    Args:
        track: 1 for the ids of ``reverse_strand``, and else 0. Track 1 reads the reverse complement of the scores, so
            its positions are those of `read_scores`, negated.
        backend_name: used where the decoder's back end is "auto".
    """

    def __init__(
        self,
        decoder: Decoder,
        read_scores: ReadScores,
        class_count: int,
        track: int,
        backend_name: str,
        device: torch.device,
    ) -> None:
        self._read_scores = read_scores
        self._track = track
        self._device = device
        self._uses_dna = decoder.use_dna
        self._grammar = get_grammars(decoder, class_count)[track]
        self._backend = choose_backend(get_decoder_backend(decoder, backend_name), device.type)
        segment_length = LIMITS.segment_length
        if device.type == "cpu":
            segment_length = min(segment_length, LIMITS.thread_segment_length * torch.get_num_threads())
        self._segment_length = LIMITS.scale_length(segment_length, class_count)

        config = get_strand_configs(decoder.label_config)[track]
        self._roles = np.zeros(1 << LABEL_BITS, np.uint8)
        self._phases = np.full(1 << LABEL_BITS, NO_PHASE)
        for label, codes in build_codes_by_id(decoder.label_config).items():
            if label < class_count:
                self._roles[label] = codes[track]
                self._phases[label] = (config.phases or {}).get(label, NO_PHASE)
        self._device_roles = copy_from_host(torch.from_numpy(self._roles), device)
        self._background = get_role_code(decoder.label_config, Role.NONCODING)
        coding_ids = [label for label in get_role_ids(config, Role.CDS) if label < class_count]
        #: The role whose bases determine the reading frame if its ids have no phases, or None.
        self._unphased_role = None
        if self._uses_dna and (self._phases[coding_ids] == NO_PHASE).any():
            self._unphased_role = get_role_code(decoder.label_config, Role.CDS)

    def decode(self, intervals: BoundedIntervals) -> DecodedPieces:
        """Return pieces that cover `intervals`."""
        is_sequence = (intervals.initial_boundary == SEQUENCE_BOUNDARY) & (
            intervals.final_boundary == SEQUENCE_BOUNDARY
        )
        is_short = is_sequence & (intervals.end - intervals.start <= self._segment_length)
        pieces = list(map(self._decode_sequences, self._group_sequences(take_rows(intervals, is_short))))
        for interval in np.column_stack(intervals)[~is_short].tolist():
            pieces += self._decode_interval(*interval)
        return concatenate_pieces(pieces)

    def find_cut(self, start: int, end: int, is_near_start: bool) -> tuple[int, int] | None:
        """Return the position and the boundary of a cut near one end of an interval, or None if none was proved.

        Only the scores from `start` to `end` are read, and the sequence may go on to either side.
        """
        if get_state_count(self._grammar) > LIMITS.max_proof_state_count:
            return None
        distance = LIMITS.min_proof_radius
        while distance + (radius := min(distance, LIMITS.max_proof_radius)) + 2 <= end - start:
            position = start + distance + 1 if is_near_start else end - distance - 1
            gaps, bases = self._read_intervals(np.array([position - radius]), np.array([position + radius + 1]))
            state = prove_cut(self._backend, Segment(gaps[:-1], bases, self._grammar), radius)
            if state is not None:
                return position, state * SEQUENCE_START + int(bases[radius])
            distance *= 3
        return None

    def _group_sequences(self, sequences: BoundedIntervals) -> Iterator[BoundedIntervals]:
        """Yield as many consecutive `sequences` at a time as fit a segment."""
        offsets = np.append(0, np.cumsum(sequences.end - sequences.start))
        first = 0
        while first < len(sequences.start):
            stop = int(offsets.searchsorted(offsets[first] + self._segment_length, side="right")) - 1
            yield take_rows(sequences, slice(first, stop))
            first = stop

    def _decode_sequences(self, sequences: BoundedIntervals) -> DecodedPieces:
        """Decode complete `sequences` together, in one segment."""
        gaps, bases = self._read_intervals(sequences.start, sequences.end)
        lengths = sequences.end - sequences.start
        bases = concatenate_bytes([bases, bases.new_full((1,), SEQUENCE_START)])
        bases[copy_from_host(torch.from_numpy(np.cumsum(lengths) - lengths), self._device)] += SEQUENCE_START
        segment = Segment(gaps, bases, self._grammar)
        scores = make_unit_vector(self._grammar, 0, self._device)
        result = self._backend.decode_segment(
            SegmentInputs(segment, scores, 0, self._device_roles), bases.new_empty(len(gaps))
        )
        return self._make_pieces(sequences, bases, result.runs)

    def _decode_interval(self, start: int, end: int, initial_boundary: int, final_boundary: int) -> list[DecodedPieces]:
        """Decode from `start` to `end` between the two boundaries, and return one piece for each segment."""

        def decode_segment(first: int, stop: int, scores: Tensor, boundary: int | None) -> tuple[DecodedPieces, Tensor]:
            """Decode from `first` to `stop`, where the path has `boundary`; for None, it is speculative."""
            read_stop = stop
            if boundary is None:
                read_stop = min(stop + max(LIMITS.lookahead_length, 1), end)
                boundary = final_boundary if read_stop == end else SEQUENCE_BOUNDARY
            final_state, next_base = (0, SEQUENCE_START) if boundary < 0 else divmod(boundary, SEQUENCE_START)
            gaps, bases = self._read_intervals(np.array([first]), np.array([read_stop]))
            bases = concatenate_bytes([bases, bases.new_full((1,), next_base)])
            starts_sequence = first == start and initial_boundary == SEQUENCE_BOUNDARY
            if starts_sequence:
                bases[:1] += SEQUENCE_START
            segment = Segment(gaps, bases, self._grammar, first - start)
            labels = bases.new_empty(stop - first)
            result = self._backend.decode_segment(
                SegmentInputs(segment, scores, final_state, self._device_roles), labels
            )

            states = torch.stack([result.initial_state.long(), result.final_state.long()])
            edges = (states * SEQUENCE_START + bases[:: len(labels)][:2]).tolist()
            edges[0] = SEQUENCE_BOUNDARY if starts_sequence else edges[0]
            edges[1] = final_boundary if stop == end else edges[1]
            interval = BoundedIntervals(*np.array([[first], [stop], [edges[0]], [edges[1]]]))
            return self._make_pieces(interval, bases, result.runs), result.final_scores

        segment_count = -(-(end - start) // self._segment_length)
        edges = [start + (end - start) * index // segment_count for index in range(segment_count + 1)]
        scores = make_unit_vector(self._grammar, max(initial_boundary, 0) // SEQUENCE_START, self._device)
        segments = []
        for first, stop in itertools.pairwise(edges):
            piece, final_scores = decode_segment(first, stop, scores, final_boundary if stop == end else None)
            segments.append(_DecodedSegment(scores, piece))
            scores = final_scores

        pieces = [segments[-1].piece]
        for index in reversed(range(segment_count - 1)):
            (scores, piece) = segments[index]
            boundary = int(pieces[-1].pieces.initial_boundary[0])
            if piece.pieces.final_boundary[0] != boundary:
                piece, _ = decode_segment(edges[index], edges[index + 1], scores, boundary)
            pieces.append(piece)
        return pieces[::-1]

    def _read_intervals(self, starts: np.ndarray, ends: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the gaps and bases from `starts` to `ends`, as this track and decoder read them."""
        if self._track:
            gaps, bases = self._read_scores(-ends[::-1], -starts[::-1])
            gaps = gaps.flip(0)
            bases = torch.where(bases < UNKNOWN_BASE, 3 - bases, bases).flip(0)
        else:
            gaps, bases = self._read_scores(starts, ends)
        return gaps, bases if self._uses_dna else torch.full_like(bases, ANY_BASE)

    def _make_pieces(self, intervals: BoundedIntervals, bases: Tensor, segment_runs: Tensor) -> DecodedPieces:
        """Return `intervals` as pieces. They lie end to end in a segment that has these `bases` and `segment_runs`."""
        offsets, *confidence_words = segment_runs.cpu().numpy()
        first_nll, last_nll = (
            compute_nll(words & (1 << GAP_BITS) - 1, words >> GAP_BITS + LABEL_BITS) for words in confidence_words
        )
        first_ids = confidence_words[0] >> GAP_BITS & (1 << LABEL_BITS) - 1
        lengths = intervals.end - intervals.start
        piece_offsets = np.cumsum(lengths) - lengths
        first_runs = offsets.searchsorted(piece_offsets)
        run_counts = np.diff(first_runs, append=len(offsets))
        runs = PieceRuns(
            offsets - piece_offsets.repeat(run_counts),
            self._roles[first_ids],
            self._phases[first_ids],
            first_nll,
            last_nll,
        )

        base_counts = np.zeros_like(lengths)
        coding_bases = np.zeros(0, np.uint8)
        lacks_background = ~np.logical_or.reduceat(runs.role == self._background, first_runs)
        if self._unphased_role is not None and lacks_background.any():
            is_kept = (runs.role == self._unphased_role) & lacks_background.repeat(run_counts)
            run_lengths = np.diff(offsets, append=lengths.sum())
            base_counts = np.add.reduceat(run_lengths * is_kept, first_runs)
            mask = copy_from_host(torch.from_numpy(is_kept.repeat(run_lengths)), self._device)
            coding_bases = bases[: len(mask)][mask].cpu().numpy() % SEQUENCE_START
        return DecodedPieces(Pieces(*intervals, run_counts, base_counts), runs, coding_bases)
