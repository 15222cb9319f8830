"""The Viterbi recurrence and its traceback as tensor operations, for many chunks at once.

A chunk's *score vector* is a flat row of path scores: ``exon``, ``exon_before_donor`` and ``acceptor_last``;
``donor_first``, ``intron_min_length`` and ``acceptor_first`` for each donor class; and the delay line, from its oldest
``donor_second`` on, each plus the ``e[INSIDE]`` since. A *state* is an index into it.

During a run, an int64 holds three bit fields, so that one maximum selects all three. From the highest bits down: the
path score; the term's precedence, which breaks ties and is the backpointer; and the path's *origin*, its initial state.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .segments import NEGATIVE_INFINITY, SEQUENCE_START
from .torch_scores import quantize_scores
from .types import ANY_BASE, UNKNOWN_BASE, BaseKind, Grammar, ViterbiInputs

_EXON, _EXON_BEFORE_DONOR, _ACCEPTOR_LAST, _DONOR_FIRST = range(4)
#: Added for a forbidden transition. A value receives it at most four times before it is clamped.
_FORBIDDEN_SCORE = -(1 << 60)
_POSITIONS_PER_BLOCK = 1 << 12
#: Values of `Chunks.previous`: the chunk starts a sequence, or continues one from the stepper's initial scores.
STARTS_SEQUENCE = -1
CONTINUES_SEQUENCE = -2


class Chunks(NamedTuple):
    """Intervals of sequences, in reading direction. Each field has one int64 for each chunk."""

    row: Tensor
    column: Tensor  # of the first position
    direction: Tensor  # 1, or -1 in a reversed row
    remaining_length: Tensor  # positions from the first to the end of the sequence
    previous: Tensor  # the index of the preceding chunk, or a negative value

    def take(self, index: Tensor | slice) -> Chunks:
        return Chunks(*(field[index] for field in self))


class Stepper:
    """Runs the recurrence over chunks of `inputs`, whose longest sequence has `max_length` positions.

    For a segment, `inputs` holds its gaps and bases as one row, and `initial_scores` has the path scores before it.
    """

    def __init__(self, inputs: ViterbiInputs, max_length: int, initial_scores: Tensor | None = None) -> None:
        self.inputs = inputs
        grammar = inputs.grammar
        self._is_segment = inputs.scores.dtype is torch.int16
        # No path leaves a delay line that is longer than the longest sequence.
        self.min_intron_interior = min(grammar.min_intron_interior, max_length)
        self._automaton_size = automaton_size = grammar.automaton_size
        self._donor_class_count = donor_class_count = len(grammar.donors)
        self._delay_line_part = _DONOR_FIRST + 3 * donor_class_count
        self._state_count = (self._delay_line_part + self.min_intron_interior * donor_class_count) * automaton_size
        self._backpointer_bits = max(len(grammar.sources) - 1, donor_class_count - 1).bit_length() + 1
        self._origin_bits = self._state_count.bit_length()
        self._bias = self._to_tensor(grammar.bias).int() if grammar.bias.any() else None
        max_score_drop = max_length * grammar.largest_step
        self.can_follow_origins = max_score_drop << self._backpointer_bits + self._origin_bits < -_FORBIDDEN_SCORE // 32
        self._origin_bits *= self.can_follow_origins
        self._negative_infinity = _FORBIDDEN_SCORE >> self._backpointer_bits + self._origin_bits
        #: The score of a state with no known path. It is still advanced, to compute the gain of a path through it.
        self.unknown_score = self._negative_infinity // 2

        floor_scores = np.full((self._state_count // automaton_size, automaton_size), self._negative_infinity)
        is_persistent = grammar.allowed[UNKNOWN_BASE].any(0)  # in a run of N, other states would outscore these
        floor_scores[_EXON, is_persistent] = self.unknown_score
        floor_scores[_DONOR_FIRST + donor_class_count : _DONOR_FIRST + 2 * donor_class_count] = self.unknown_score
        self._floor_scores = self._to_tensor(floor_scores.ravel())
        self.speculative_scores = self._floor_scores.clone()
        self.speculative_scores[0] = 0
        is_reachable = np.ones((ANY_BASE + 1, self._delay_line_part, automaton_size), dtype=bool)
        is_reachable[:, _EXON_BEFORE_DONOR:] = grammar.possible[BaseKind.BEFORE]
        is_reachable[:, _DONOR_FIRST : _DONOR_FIRST + donor_class_count] &= grammar.donors[:, ANY_BASE].T[:, :, None]
        is_reachable[:, _DONOR_FIRST + 2 * donor_class_count :] &= grammar.acceptors[:, ANY_BASE].T[:, :, None]
        self._sequence_start_scores = self._to_tensor(
            np.where(is_reachable, 0, self._negative_infinity).reshape(ANY_BASE + 1, -1)
        )
        self._initial_scores = None if initial_scores is None else self.import_scores(initial_scores)
        self._traceback_tables = [
            self._to_tensor(table)
            for table in _build_traceback_tables(grammar, self.min_intron_interior, self._backpointer_bits)
        ]

    def get_initial_scores(self, chunks: Chunks, final_scores: Tensor) -> Tensor:
        """Return the score vector before each of `chunks`, given the `final_scores` of all inner chunks."""
        score_vectors = final_scores.new_full((len(chunks.row), self._state_count), self._negative_infinity)
        score_vectors[:, : self._delay_line_part * self._automaton_size] = self._sequence_start_scores[
            self._read_bases(chunks, 0, 1)[0]
        ]
        has_previous = chunks.previous >= 0
        score_vectors[has_previous] = final_scores[chunks.previous[has_previous]]
        if self._initial_scores is not None:
            score_vectors[chunks.previous == CONTINUES_SEQUENCE] = self._initial_scores
        return score_vectors

    def import_scores(self, scores: Tensor) -> Tensor:
        """Return `scores` with `NEGATIVE_INFINITY` replaced by this stepper's value for an unreachable state."""
        return scores.clamp(min=self._negative_infinity)

    def advance(self, chunks: Chunks, step_count: int, initial_scores: Tensor) -> Tensor:
        """Return the score vectors after `chunks`, from `initial_scores`. `NEGATIVE_INFINITY` is unreachable."""
        final_scores = (
            self._run_steps(chunks, step_count, initial_scores << self._backpointer_bits, 0, None)
            >> self._backpointer_bits
        )
        return final_scores.masked_fill_(final_scores < self.unknown_score // 2, NEGATIVE_INFINITY)

    def normalize_scores(self, score_vectors: Tensor) -> Tensor:
        """Shift each row of `score_vectors` to a maximum of 0 in place, so that those with the same paths are equal."""
        is_unreachable = score_vectors < self.unknown_score // 2
        return torch.where(
            is_unreachable,
            self._floor_scores,
            score_vectors.sub_(score_vectors.amax(1, keepdim=True)),
            out=score_vectors,
        )

    def compute_transfer(self, chunks: Chunks, step_count: int, initial_scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return, for each state after `chunks`, its best path's origin in `initial_scores` and its score gain."""
        shift = self._backpointer_bits + self._origin_bits
        states = torch.arange(self._state_count, device=initial_scores.device)
        final_scores = self._run_steps(chunks, step_count, initial_scores << shift | states, self._origin_bits, None)
        origins = final_scores & (1 << self._origin_bits) - 1
        path_scores = final_scores >> shift
        return origins, (path_scores - initial_scores.gather(1, origins)).masked_fill_(
            path_scores < self._negative_infinity * 3 // 4, self._negative_infinity
        )

    def run_traceback(
        self, chunks: Chunks, step_count: int, initial_scores: Tensor, final_states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run `chunks` from `initial_scores`, and trace back from `final_states`. The longest chunk must come first.

        A final state of -1 stands for the best final state of a sequence.

        Returns:
            - ``kind * automaton_size + automaton_state`` of each position, ``[step_count, chunks]``.
            - Each path's initial state.
        """
        backpointers = initial_scores.new_empty(
            (step_count, len(initial_scores), _DONOR_FIRST + self._donor_class_count, self._automaton_size),
            dtype=torch.uint8,
        )
        final_scores = self._run_steps(chunks, step_count, initial_scores << self._backpointer_bits, 0, backpointers)
        backpointer_indices, predecessors, nodes, terminal_states = self._traceback_tables
        state = torch.where(
            final_states < 0, terminal_states[final_scores[:, terminal_states].argmax(1)], final_states
        )[:, None]
        backpointers &= (1 << self._backpointer_bits) - 1
        transitions = []
        remaining_length = chunks.remaining_length[:, None]
        min_length = int(chunks.remaining_length.min())
        for step, step_backpointers in reversed(list(enumerate(backpointers.flatten(2)))):
            transitions.append(
                torch.add(
                    step_backpointers.gather(1, backpointer_indices.take(state)),
                    state,
                    alpha=1 << self._backpointer_bits,
                )
            )
            previous_state = predecessors.take(transitions[-1])
            state = previous_state if step < min_length else torch.where(remaining_length > step, previous_state, state)
        return nodes.take(torch.stack(transitions[::-1]))[:, :, 0], state[:, 0]

    def get_quantized_scores(self, row: Tensor, column: Tensor) -> Tensor:
        """Return the quantized scores at `row` and `column`, including the bias."""
        scores = self.inputs.scores[row, column]
        quantized = -scores.int() if self._is_segment else quantize_scores(scores.float())
        return quantized if self._bias is None else quantized.add_(self._bias)

    def _run_steps(
        self,
        chunks: Chunks,
        step_count: int,
        initial_scores: Tensor,
        precedence_shift: int,
        backpointers: Tensor | None,
    ) -> Tensor:
        """Return the score vectors after `chunks`, from `initial_scores`, and fill `backpointers` unless it is None.

        `precedence_shift` is the lowest bit of the precedence field.
        """
        chunk_count = len(initial_scores)
        automaton_size = self._automaton_size
        donor_class_count = self._donor_class_count
        parts = initial_scores.view(chunk_count, -1, automaton_size)
        final_scores = torch.empty_like(initial_scores).view(chunk_count, -1, automaton_size)
        exon, exon_before_donor, acceptor_last, donor_first, intron_min_length, acceptor_first, *delay_line = (
            parts.split([1, 1, 1] + [donor_class_count] * (3 + self.min_intron_interior), 1)
        )
        sources = self._to_tensor(self.inputs.grammar.sources[:, None] + np.array([[0], [automaton_size]])).view(1, -1)
        sources = sources.expand(chunk_count, -1)
        precedence_mask = self._to_tensor(~((1 << self._backpointer_bits) - 1 << precedence_shift))
        self_loop_precedence = self._to_tensor(1 << precedence_shift)
        lengths, length_counts = (
            values.tolist()
            for values in chunks.remaining_length.clamp(max=step_count).unique_consecutive(return_counts=True)
        )
        for step, terms in enumerate(self._iterate_terms(chunks, step_count, precedence_shift)):
            transition, exonic, donor, second, inside, second_last, acceptor = terms
            incoming = (
                torch.cat([exon, acceptor_last], 2)
                .view(chunk_count, -1)
                .gather(1, sources)
                .view_as(transition)
                .add_(transition)
            )
            exons = torch.maximum(*(incoming.amax(1) + exonic).unbind(1))
            acceptor_last = acceptor_first + acceptor
            acceptor_last = acceptor_last.amax(1, keepdim=True) if donor_class_count > 1 else acceptor_last
            acceptor_first = intron_min_length + second_last
            intron_min_length = torch.maximum(
                intron_min_length + self_loop_precedence, delay_line[step % self.min_intron_interior]
            )
            delay_line[step % self.min_intron_interior] = donor_first + second
            donor_first = exon_before_donor + donor
            if backpointers is not None:
                backpointers[step] = torch.cat([exons, acceptor_last, intron_min_length], 1)
            exon, exon_before_donor = exons.bitwise_and_(precedence_mask).clamp_(min=_FORBIDDEN_SCORE).chunk(2, 1)
            acceptor_last &= precedence_mask
            intron_min_length &= precedence_mask
            if step + 1 == lengths[-1]:
                finished = slice(sum(length_counts[:-1]), sum(length_counts))
                oldest = lengths.pop() % self.min_intron_interior
                intron_scores = [
                    vector[finished] + inside[finished]
                    for vector in (intron_min_length, *delay_line[oldest:], *delay_line[:oldest])
                ]
                vectors = (
                    exon[finished],
                    exon_before_donor[finished],
                    acceptor_last[finished],
                    donor_first[finished],
                    intron_scores[0],
                    acceptor_first[finished],
                    *intron_scores[1:],
                )
                final_scores[finished] = torch.cat(vectors, 1)
                length_counts.pop()
        return final_scores.view(chunk_count, -1)

    def _iterate_terms(self, chunks: Chunks, step_count: int, precedence_shift: int) -> Iterator[tuple[Tensor, ...]]:
        """Yield the terms that each step adds to the path scores of `chunks`.

        ``intron_min_length`` and the delay line are stored minus ``inside``, the running sum of that kind's scores.
        """
        grammar = self.inputs.grammar
        automaton_size = self._automaton_size
        shift = precedence_shift + self._backpointer_bits
        max_precedence = (1 << self._backpointer_bits - 1) - 1

        # Axes: whether the penalty applies, base, k, plain or spliced, exon or exon_before_donor, automaton state.
        transitions = np.where(
            grammar.allowed,
            max_precedence - np.arange(len(grammar.sources))[:, None] << precedence_shift,
            _FORBIDDEN_SCORE,
        )
        transitions = np.tile(transitions[:, :, None, None], (2, 1, 1, 2, 1, 1))
        transitions[1, :, :, 0, 0, 1:] -= (grammar.sources[:, 1:] == 0) * (grammar.gene_penalty << shift)
        transitions[:, :, :, 0] += max_precedence + 1 << precedence_shift
        transition_table = self._to_tensor(transitions).flatten(0, 1)
        kinds = [
            BaseKind.PLAIN,
            BaseKind.BEFORE,
            BaseKind.AFTER,
            BaseKind.BETWEEN,
            *range(BaseKind.DONOR, len(BaseKind)),
        ]
        id_sets, set_indices = np.unique(
            grammar.ids[kinds].reshape(len(BaseKind) * automaton_size, -1), axis=0, return_inverse=True
        )
        set_indices = set_indices.reshape(len(BaseKind), automaton_size)
        set_indices[:4][~grammar.possible[kinds[:4]]] = len(id_sets)  # introns are masked through `exon_before_donor`
        ids = self._to_tensor(id_sets.T)
        device_set_indices = self._to_tensor(set_indices)
        donors, acceptors = (
            self._to_tensor(np.where(motifs, 0, _FORBIDDEN_SCORE).reshape(self._donor_class_count, -1).T[:, :, None])
            for motifs in (grammar.donors, grammar.acceptors)
        )
        precedence = self._to_tensor(max_precedence - np.arange(self._donor_class_count)[:, None] << precedence_shift)

        inside = chunks.row.new_zeros((1, len(chunks.row), 1, automaton_size))
        block_length = max(_POSITIONS_PER_BLOCK // len(chunks.row), 1)
        for start in range(0, step_count, block_length):
            stop = min(start + block_length, step_count)
            scores = self.get_quantized_scores(chunks.row, self._get_columns(chunks, start, stop))
            best = scores.gather(2, ids.flatten().expand(*scores.shape[:2], -1)).unflatten(2, ids.shape).amax(2)
            best = torch.nn.functional.pad(best.long() << shift, (0, 1), value=_FORBIDDEN_SCORE)
            gains = best.gather(2, device_set_indices.flatten().expand(*best.shape[:2], -1)).unflatten(
                2, device_set_indices.shape
            )
            exonic, donor, second, interior, second_last, acceptor = gains.split([4, 1, 1, 1, 1, 1], 2)
            bases = self._read_bases(chunks, start, stop + 1)
            pairs = bases[:-1] * (ANY_BASE + 1) + bases[1:]
            has_penalty = ((self._make_step_indices(start, stop) > 0) | (chunks.previous != STARTS_SEQUENCE)).long()
            inside = interior.cumsum(0).add_(inside[-1:])
            yield from zip(
                torch.embedding(transition_table.flatten(1), has_penalty * (ANY_BASE + 1) + bases[:-1]).unflatten(
                    2, transition_table.shape[1:]
                ),
                exonic.unflatten(2, (2, 2)),
                donor + (donors[pairs] - has_penalty[:, :, None, None] * (grammar.intron_penalty << shift)),
                second - inside,
                inside,
                (inside - interior).add_(second_last) + acceptors[pairs],
                acceptor + precedence,
                strict=True,
            )

    def _read_bases(self, chunks: Chunks, start: int, stop: int) -> Tensor:
        """Return the bases of `chunks` at steps `start` to `stop`, ``[steps, chunks]``; `ANY_BASE` past the end."""
        if self.inputs.dna is None:
            return chunks.row.new_full((stop - start, len(chunks.row)), ANY_BASE)
        if self._is_segment:
            steps = torch.minimum(self._make_step_indices(start, stop), chunks.remaining_length)
            bases = self.inputs.dna[0, chunks.column + steps].long()
            is_past_end = (steps == chunks.remaining_length) & (bases >= SEQUENCE_START)
            return (bases % SEQUENCE_START).masked_fill_(is_past_end, ANY_BASE)
        raw_bases = self.inputs.dna[chunks.row, self._get_columns(chunks, start, stop)].long()
        bases = torch.where(chunks.direction < 0, 3 - raw_bases, raw_bases).masked_fill_(
            (raw_bases < 0) | (raw_bases > 3), UNKNOWN_BASE
        )
        return bases.masked_fill_(self._make_step_indices(start, stop) >= chunks.remaining_length, ANY_BASE)

    def _get_columns(self, chunks: Chunks, start: int, stop: int) -> Tensor:
        """Return the columns of `chunks` at steps `start` to `stop`. Past its end, a sequence repeats its last."""
        return chunks.column + chunks.direction * torch.minimum(
            self._make_step_indices(start, stop), chunks.remaining_length - 1
        )

    def _make_step_indices(self, start: int, stop: int) -> Tensor:
        """Return the step indices from `start` to `stop` as a column vector."""
        return torch.arange(start, stop, device=self.inputs.scores.device)[:, None]

    def _to_tensor(self, table: np.ndarray | int) -> Tensor:
        """Return `table` as an int64 tensor on the scores' device."""
        return torch.from_numpy(np.array(table, dtype=np.int64, order="C")).to(self.inputs.scores.device)


def _build_traceback_tables(
    grammar: Grammar, min_intron_interior: int, backpointer_bits: int
) -> tuple[np.ndarray, ...]:
    """Return the traceback tables of `grammar`, for backpointers of `backpointer_bits` bits.

    Returns:
        - By state, the index of its backpointer.
        - By state and backpointer, the previous state.
        - By state and backpointer, ``kind * automaton_size + automaton_state``.
        - The states in which a sequence may end, in tie-breaking order.
    """
    automaton_size = grammar.automaton_size
    donor_class_count = len(grammar.donors)
    max_precedence = (1 << backpointer_bits - 1) - 1
    states = np.arange((_DONOR_FIRST + (3 + min_intron_interior) * donor_class_count) * automaton_size).reshape(
        -1, automaton_size
    )
    exon, exon_before_donor, acceptor_last = states[:_DONOR_FIRST]
    donor_first, intron_min_length, acceptor_first = states[
        _DONOR_FIRST : _DONOR_FIRST + 3 * donor_class_count
    ].reshape(3, donor_class_count, automaton_size)
    delay_line = states[_DONOR_FIRST + 3 * donor_class_count :].reshape(
        min_intron_interior, donor_class_count, automaton_size
    )
    backpointer_indices = np.zeros(states.size, dtype=np.int64)
    backpointer_indices[: _DONOR_FIRST * automaton_size] = states[:_DONOR_FIRST].ravel()
    backpointer_indices[intron_min_length] = donor_first
    predecessors, kinds = np.zeros((2, states.size, 1 << backpointer_bits), dtype=np.int64)
    for part, previous_part, kind in (
        (donor_first, exon_before_donor, BaseKind.DONOR), (delay_line[-1], donor_first, BaseKind.SECOND),
        (delay_line[:-1], delay_line[1:], BaseKind.INSIDE),
        (intron_min_length, delay_line[0], BaseKind.INSIDE), (acceptor_first, intron_min_length, BaseKind.SECOND_LAST),
    ):  # fmt: skip
        predecessors[part] = previous_part[..., None]
        kinds[part] = kind
    predecessors[intron_min_length, 1] = intron_min_length
    kinds[acceptor_last] = BaseKind.ACCEPTOR
    for donor_class in range(donor_class_count):
        predecessors[acceptor_last, max_precedence - donor_class] = acceptor_first[donor_class]
    for k, sources in enumerate(grammar.sources):
        for part, plain, spliced in (
            (exon, BaseKind.PLAIN, BaseKind.AFTER),
            (exon_before_donor, BaseKind.BEFORE, BaseKind.BETWEEN),
        ):
            predecessors[part, 2 * max_precedence + 1 - k] = exon[sources]
            kinds[part, 2 * max_precedence + 1 - k] = plain
            predecessors[part, max_precedence - k] = acceptor_last[sources]
            kinds[part, max_precedence - k] = spliced
    intron_any_length = np.moveaxis(np.concatenate([intron_min_length[None], delay_line]), 0, -1)
    terminal_states = np.concatenate(
        [
            part.ravel()
            for part in (exon, exon_before_donor, donor_first, intron_any_length, acceptor_first, acceptor_last)
        ]
    )
    return (
        backpointer_indices,
        predecessors,
        kinds * automaton_size + states.reshape(-1, 1) % automaton_size,
        terminal_states,
    )
