"""Decode segments on the CPU, with the vector code and the traceback that decode rows.

Threads divide a segment into ranges and run them speculatively. Each starts from the background, and records its score
vector after every stride. The start of each range is then run again from the exact vector, until that equals a recorded
one. In the traceback, each thread takes a speculative final state from the stride after its range, and the range is
traced again if that state was wrong.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from ..._limits import LIMITS
from ..numba_compile import kernel
from ..threads import map_ranges
from . import numba_steps
from .numba import (
    CACHE_LINE_BYTES,
    GAP_FORMAT,
    SECOND_UNKNOWN,
    RowView,
    ScoreView,
    find_best_final_state,
    get_buffer_addresses,
    get_flat_grammar,
    initialize_path_scores,
    load_path_score,
    store_path_score,
    trace_best_path,
)
from .numba_steps import ACCEPTOR_LAST, DONOR_FIRST, EXON, INSIDE, INTRON_MIN_LENGTH, call_steps
from .segments import (
    CLASS_PART_COUNT,
    GAP_BITS,
    LABEL_BITS,
    NEGATIVE_INFINITY,
    SEQUENCE_START,
    SHARED_PART_COUNT,
    Segment,
    get_delay_line_start,
    get_exponentials,
)
from .types import Grammar


class _NumbaBackpointers(NamedTuple):
    segment: Segment
    backpointer_bits: np.ndarray
    #: Where each sequence of the segment ends, with the segment's end last.
    sequence_ends: np.ndarray
    #: The best path's state there, as `trace_best_path` takes it. An intron's second base is relative to the end.
    final_states: np.ndarray


def run_forward(segment: Segment, initial_scores: Tensor) -> tuple[Tensor, _NumbaBackpointers]:
    """Return the score vector after `segment`, starting from `initial_scores`, and the backpointers."""
    gaps = segment.gaps.numpy()
    bases = segment.bases.numpy()
    grammar = segment.grammar
    sequence_ends = np.append(np.flatnonzero(bases[1:-1] >= SEQUENCE_START) + 1, len(gaps))
    final_states = np.empty((len(sequence_ends), 4), np.int64)
    backpointer_bits = np.empty(len(gaps) * _get_backpointer_bytes(grammar), np.uint8)
    stride = max(LIMITS.checkpoint_stride, grammar.min_intron_interior)
    stride_count = -(-len(gaps) // stride)
    checkpoints = np.empty((stride_count, len(initial_scores)), np.int64)
    arguments = (
        gaps,
        bases,
        *_get_compiled_steps(grammar),
        backpointer_bits,
        sequence_ends,
        final_states,
        checkpoints,
        stride,
    )

    def run_range(first: int, stop: int) -> tuple[int, int]:
        vector = initial_scores.numpy().copy()
        if first:
            vector[0] = 0
            vector[1:] = NEGATIVE_INFINITY
        _run_strides(*arguments, first, stop, vector, False)
        return first, stop

    for first, stop in map_ranges(run_range, stride_count, stride_count // LIMITS.min_strides_per_thread)[1:]:
        _run_strides(*arguments, first, stop, checkpoints[first - 1].copy(), True)
    return torch.from_numpy(checkpoints[-1].copy()), _NumbaBackpointers(
        segment, backpointer_bits, sequence_ends, final_states
    )


def run_traceback(backpointers: _NumbaBackpointers, final_state: Tensor, labels: Tensor) -> Tensor:
    """Write the best path that ends in `final_state` to `labels`, and return its initial state."""
    segment, backpointer_bits, sequence_ends, final_states = backpointers
    gaps = segment.gaps.numpy()
    bases = segment.bases.numpy()
    grammar = segment.grammar
    if bases[-1] < SEQUENCE_START:
        final_states[-1] = _unpack_state(grammar, int(final_state))
    scores = ScoreView(gaps.ctypes.data, gaps.size, GAP_FORMAT, 1, 0, grammar.classes)
    tables = get_flat_grammar(grammar, 64)._replace(min_cds=0)
    trace_range = functools.partial(_trace_range, scores, tables, backpointer_bits, sequence_ends, final_states)
    length = len(gaps)
    output = labels.numpy()
    traced_ranges = {}

    def trace_speculatively(start: int, stop: int) -> None:
        speculative_state = EXON, 0, 0, SECOND_UNKNOWN
        if stop < length:
            speculative_state = trace_range(
                stop,
                min(stop + LIMITS.checkpoint_stride, length),
                speculative_state,
                np.empty(LIMITS.checkpoint_stride, np.uint8),
            )
        traced_ranges[stop] = start, speculative_state, trace_range(start, stop, speculative_state, output[start:])

    map_ranges(trace_speculatively, length, length // (LIMITS.checkpoint_stride * LIMITS.min_strides_per_thread))
    stop, _, state = traced_ranges[length]
    while stop:
        start, speculative_state, initial_state = traced_ranges[stop]
        stop, state = (
            start,
            initial_state if speculative_state == state else trace_range(start, stop, state, output[start:]),
        )
    return torch.tensor(0 if bases[0] >= SEQUENCE_START else _pack_state(grammar, *state), device="cpu")


def find_runs(segment: Segment, labels: Tensor, roles: Tensor) -> Tensor:
    """Return int64 ``[3, runs]``: the start and both confidence words of each run of ``roles[labels]``."""
    tensors = segment.gaps, segment.bases, labels, roles, get_exponentials(labels.device)
    return torch.from_numpy(_find_runs(*(tensor.numpy() for tensor in tensors)))


def propagate(segment: Segment, vectors: Tensor) -> None:
    """Advance each row of `vectors` over `segment`, in place."""
    backpointer_bits = np.empty(LIMITS.checkpoint_stride * _get_backpointer_bytes(segment.grammar), np.uint8)
    steps = _get_compiled_steps(segment.grammar)
    _propagate(
        segment.gaps.numpy(), segment.bases.numpy(), *steps, backpointer_bits, LIMITS.checkpoint_stride, vectors.numpy()
    )


def _get_backpointer_bytes(grammar: Grammar) -> int:
    """Return the size of one position's backpointers for `grammar`."""
    return numba_steps.get_plane_count(grammar) * numba_steps.get_lane_count(grammar) // 8


def _get_compiled_steps(grammar: Grammar) -> tuple[object, ...]:
    """Return the addresses of the step for 32-bit and 64-bit path scores, and the tables of both."""
    addresses = [numba_steps.compile_steps(grammar, bits, reads_gaps=True).address for bits in (32, 64)]
    return *addresses, get_flat_grammar(grammar, 32), get_flat_grammar(grammar, 64)


def _unpack_state(grammar: Grammar, state: int) -> tuple[int, int, int, int]:
    """Return the vector, donor class, automaton state and second base's position of the score vector index `state`."""
    automaton_state = state % grammar.automaton_size
    if (line_index := state - get_delay_line_start(grammar)) >= 0:
        slot, donor_class = divmod(line_index // grammar.automaton_size, len(grammar.donors))
        return INTRON_MIN_LENGTH, donor_class, automaton_state, slot - grammar.min_intron_interior
    if (part := state // grammar.automaton_size) < SHARED_PART_COUNT:
        return part, 0, automaton_state, SECOND_UNKNOWN
    donor_class, class_part = divmod(part - SHARED_PART_COUNT, CLASS_PART_COUNT)
    return DONOR_FIRST + class_part, donor_class, automaton_state, SECOND_UNKNOWN


def _pack_state(grammar: Grammar, vector: int, donor_class: int, automaton_state: int, second_position: int) -> int:
    """Return the score vector index of a state. It is the inverse of `_unpack_state`."""
    if second_position != SECOND_UNKNOWN:
        line_part = (second_position + grammar.min_intron_interior) * len(grammar.donors) + donor_class
        return get_delay_line_start(grammar) + line_part * grammar.automaton_size + automaton_state
    part = (
        vector if vector <= ACCEPTOR_LAST else SHARED_PART_COUNT + CLASS_PART_COUNT * donor_class + vector - DONOR_FIRST
    )
    return part * grammar.automaton_size + automaton_state


@kernel
def _run_strides(
    gaps, bases, steps_32, steps_64, tables_32, tables_64, backpointer_bits, sequence_ends, final_states,
    checkpoints, stride, first, stop, vector, stops_at_match,
):  # fmt: skip
    """Advance `vector` over the strides from `first` to `stop`, and write it to `checkpoints` after each.

    With `stops_at_match`, return as soon as it equals the checkpoint that is there already.
    """
    buffer = _allocate_buffer(tables_64)
    backpointer_bytes = tables_64.plane_count * tables_64.width // 8
    sequence = 0
    for index in range(first, stop):
        position = index * stride
        stride_end = min((index + 1) * stride, len(gaps))
        while position < stride_end:
            while sequence_ends[sequence] <= position:
                sequence += 1
            end = min(stride_end, sequence_ends[sequence])
            state = _advance_vector(
                gaps[position:end], bases[position:], steps_32, steps_64, tables_32, tables_64,
                backpointer_bits[position * backpointer_bytes :], buffer, vector,
            )  # fmt: skip
            if bases[end] >= SEQUENCE_START:
                for field in range(4):
                    final_states[sequence, field] = state[field]
            position = end

        best = _find_best_score(vector)
        is_match = stops_at_match
        for state_index in range(len(vector)):
            if vector[state_index] != NEGATIVE_INFINITY:
                vector[state_index] -= best
            is_match &= vector[state_index] == checkpoints[index, state_index]
            checkpoints[index, state_index] = vector[state_index]
        if is_match:
            return


@kernel
def _propagate(gaps, bases, steps_32, steps_64, tables_32, tables_64, backpointer_bits, stride, vectors):
    """Advance each row of `vectors` over `gaps`, `stride` positions at a time. `backpointer_bits` is scratch memory."""
    buffer = _allocate_buffer(tables_64)
    for row in range(len(vectors)):
        for start in range(0, len(gaps), stride):
            _advance_vector(
                gaps[start : start + stride], bases[start:], steps_32, steps_64, tables_32, tables_64,
                backpointer_bits, buffer, vectors[row],
            )  # fmt: skip


@numba.njit(forceinline=True)
def _allocate_buffer(tables):
    """Return a buffer for the carried vectors and the delay line, in 64 bits."""
    part_count = DONOR_FIRST + (CLASS_PART_COUNT + tables.min_intron_interior) * len(tables.donors)
    return np.empty(8 * part_count * tables.width + CACHE_LINE_BYTES, np.uint8)


@numba.njit(forceinline=True)
def _find_best_score(vector):
    best = NEGATIVE_INFINITY
    for score in vector:
        best = max(best, score)
    return best


@kernel
def _advance_vector(gaps, bases, steps_32, steps_64, tables_32, tables_64, backpointer_bits, buffer, vector):
    """Advance `vector` over `gaps`, which lie in one sequence. If it ends there, return its best final state."""
    length = len(gaps)
    is_start = bases[0] >= SEQUENCE_START
    best = _find_best_score(vector)
    score_range = 0
    for score in vector:
        score_range = score_range if is_start or score == NEGATIVE_INFINITY else max(score_range, best - score)
    fits_int32 = score_range + length * tables_64.largest_step < 2**29
    steps, tables = (steps_32, tables_32) if fits_int32 else (steps_64, tables_64)
    automaton_size = len(tables.coding)
    donor_class_count = len(tables.donors)
    min_intron_interior = tables.min_intron_interior
    width = tables.width
    score_bytes = tables.score_bytes
    carried, delay_line = get_buffer_addresses(buffer, width, donor_class_count, score_bytes)
    line_part = SHARED_PART_COUNT + CLASS_PART_COUNT * donor_class_count
    part_count = line_part + min_intron_interior * donor_class_count

    # The step's layout has one more vector, `INSIDE`, and pads each vector to `width`.
    if is_start:
        initialize_path_scores(tables, buffer, min_intron_interior, bases[0] - SEQUENCE_START)
    else:
        for automaton_state in range(width):
            store_path_score(carried, score_bytes, INSIDE * width + automaton_state, 0)
        for part in range(part_count):
            for automaton_state in range(width):
                score = (
                    vector[part * automaton_size + automaton_state]
                    if automaton_state < automaton_size
                    else NEGATIVE_INFINITY
                )
                path_score = tables.negative_infinity if score == NEGATIVE_INFINITY else score - best
                store_path_score(carried, score_bytes, (part + (part >= INSIDE)) * width + automaton_state, path_score)

    position = 0
    while position < length:
        is_first_position = is_start and position == 0  # which has no penalty
        count = 1 if is_first_position else length - position
        penalty_factor = np.int64(not is_first_position)
        arguments = (
            np.int64(gaps.ctypes.data) + 2 * position * tables.classes, np.int64(bases.ctypes.data) + position,
            np.int64(count), carried, delay_line, position % min_intron_interior, min_intron_interior,
            np.int64(backpointer_bits.ctypes.data) + position * tables.plane_count * (width // 8),
            np.int64(tables.bias.ctypes.data),
            penalty_factor * tables.gene_penalty, penalty_factor * tables.intron_penalty,
        )  # fmt: skip
        call_steps(steps, arguments)
        position += count

    if bases[length] >= SEQUENCE_START:
        final_vector, donor_class, automaton_state, second_position = find_best_final_state(
            min_intron_interior + length, tables, buffer
        )
        for state in range(len(vector)):
            vector[state] = NEGATIVE_INFINITY if state else 0
        return (
            final_vector,
            donor_class,
            automaton_state,
            second_position if second_position == SECOND_UNKNOWN else second_position - min_intron_interior - length,
        )

    for part in range(part_count):
        source = part + (part >= INSIDE)
        if part >= line_part:  # the delay line is a ring buffer
            source = (
                line_part
                + 1
                + (part - line_part + length * donor_class_count) % (min_intron_interior * donor_class_count)
            )
        lacks_inside = part >= line_part or (
            source >= DONOR_FIRST and (source - INTRON_MIN_LENGTH) % CLASS_PART_COUNT == 0
        )
        for automaton_state in range(automaton_size):
            path_score = load_path_score(carried, score_bytes, source * width + automaton_state)
            if lacks_inside:
                path_score += load_path_score(carried, score_bytes, INSIDE * width + automaton_state)
            vector[part * automaton_size + automaton_state] = (
                NEGATIVE_INFINITY if path_score < tables.negative_infinity // 2 else path_score + best
            )
    return np.int64(EXON), np.int64(0), np.int64(0), np.int64(SECOND_UNKNOWN)


@kernel
def _trace_range(scores, tables, backpointer_bits, sequence_ends, final_states, start, stop, state, labels):
    """Write `labels` for the positions from `start` to `stop`, and return the state before them.

    The path has `state` before `stop`, unless a sequence ends there. The position of an intron's second base is
    relative to that of its state.
    """
    backpointer_bytes = tables.plane_count * tables.width // 8
    index = len(sequence_ends) - 1
    while stop > start:
        while index and sequence_ends[index - 1] >= stop:
            index -= 1
        vector, donor_class, automaton_state, second_position = state
        if sequence_ends[index] == stop:
            vector, donor_class, automaton_state, second_position = final_states[index]
        first = max(sequence_ends[index - 1], start) if index else start
        range_scores = ScoreView(
            scores.address, scores.size, scores.score_format, scores.class_stride, first * scores.step, scores.step
        )
        second_offset = second_position if second_position == SECOND_UNKNOWN else second_position + stop - first
        state = trace_best_path(
            range_scores, stop - first, tables, backpointer_bits[first * backpointer_bytes :],
            RowView(labels, first - start, 1), (vector, donor_class, automaton_state, second_offset),
        )  # fmt: skip
        stop = first
    return state


@kernel
def _find_runs(gaps, bases, labels, roles, exponentials):
    """Return the result of `find_runs` for these arrays. `exponentials` is indexed by gap."""
    starts = np.empty(len(labels) + 1, np.int64)
    run_count = 0
    previous_role = np.int64(-1)
    for position in range(len(labels)):
        role = np.int64(roles[labels[position]])
        if role != previous_role or bases[position] >= SEQUENCE_START:
            starts[run_count] = position
            previous_role = role
            run_count += 1
    starts[run_count] = len(labels)
    runs = np.empty((3, run_count), np.int64)
    for run in range(run_count):
        runs[0, run] = starts[run]
        for side in range(2):
            position = starts[run + side] - side
            denominator = 0
            for gap in gaps[position]:
                denominator += exponentials[gap]
            label = np.int64(labels[position])
            runs[1 + side, run] = (denominator << LABEL_BITS | label) << GAP_BITS | gaps[position, label]
    return runs
