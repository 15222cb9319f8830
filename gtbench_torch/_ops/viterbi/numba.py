"""Decode on the CPU: a forward pass through the grammar's vector code, and a traceback in a scalar loop.

Scores and path scores are read by address, and their types are run-time arguments, so Numba compiles each kernel once.
"""

from __future__ import annotations

import functools
import weakref
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from ..numba_compile import get_flat_view, kernel
from ..numba_intrinsics import cast_to_pointer
from ..threads import map_ranges
from . import numba_steps
from .numba_steps import (
    ACCEPTOR_FIRST,
    ACCEPTOR_LAST,
    DONOR_FIRST,
    EXON,
    EXON_BEFORE_DONOR,
    EXON_IS_SPLICED,
    FIRST_SOURCE_PLANE,
    INSIDE,
    INTRON_MIN_LENGTH,
    call_steps,
)
from .types import ANY_BASE, FLOOR, SCALE, SUM_TOLERANCE, UNKNOWN_BASE, BaseKind, Grammar, ScoreErrorCode, ViterbiInputs

BLOCK_LENGTH = 1024
CACHE_LINE_BYTES = 64
#: A few milliseconds of work. For less, starting a thread beside busy data loaders takes longer than it saves.
_POSITIONS_PER_THREAD = 1 << 17
_DONOR, _SECOND, _INSIDE, _SECOND_LAST, _ACCEPTOR = (int(kind) for kind in BaseKind if kind >= BaseKind.DONOR)
_INTRON_ANY_LENGTH = -1  # not stored: the maximum of `INTRON_MIN_LENGTH` and the delay line
_FINAL_VECTORS = np.array([EXON, EXON_BEFORE_DONOR, DONOR_FIRST, _INTRON_ANY_LENGTH, ACCEPTOR_FIRST, ACCEPTOR_LAST])
_SCORE_DTYPES = torch.float32, torch.float64, torch.float16, torch.bfloat16
_FLOAT32, _FLOAT64, _FLOAT16, _BFLOAT16, GAP_FORMAT = range(len(_SCORE_DTYPES) + 1)
#: The position of an intron's second base until the traceback has determined it.
SECOND_UNKNOWN = -(1 << 62)
HAS_LOGIT = 1
HAS_FRACTION = 2


class _FlatGrammar(NamedTuple):
    """The tables and sizes of a `Grammar`, as a tuple that Numba accepts."""

    sources: np.ndarray
    ids: np.ndarray
    allows_intron: np.ndarray
    coding: np.ndarray
    donors: np.ndarray
    acceptors: np.ndarray
    bias: np.ndarray
    classes: int
    vector_length: int
    width: int
    plane_count: int
    min_intron_interior: int
    min_cds: int
    gene_penalty: int
    intron_penalty: int
    largest_step: int
    background: int
    score_bytes: int
    negative_infinity: int


class RowView(NamedTuple):
    """One row in reading direction: position t is ``values[first + t * step]``."""

    values: np.ndarray
    first: int
    step: int


class ScoreView(NamedTuple):
    """A row of scores in reading direction, like a `RowView`. The batch has `size` scores at `address`."""

    address: int
    size: int
    score_format: int
    class_stride: int
    first: int
    step: int


#: The cache of `get_flat_grammar`, by grammar and by the bit width of the path scores.
_flat_grammars: weakref.WeakKeyDictionary[Grammar, dict[int, _FlatGrammar]] = weakref.WeakKeyDictionary()


def viterbi(inputs: ViterbiInputs, labels: Tensor) -> None:
    """Write the best legal labelling of `inputs` to `labels` ``[B, L]``."""
    scores, dna, mask, reverse, grammar = inputs
    row_count, length, class_count = scores.shape
    batch = flatten_scores(scores)
    row_stride = scores.stride(0)
    flat_mask = _flatten_bytes(mask)
    if classify_scores(batch, row_stride, length, row_count, class_count, *flat_mask) == HAS_FRACTION:
        labels.fill_(ScoreErrorCode.PROBABILITIES)
        return
    bit_width = 32 if length * grammar.largest_step < 2**29 else 64
    is_reversed = np.zeros(row_count, np.uint8) if reverse is None else reverse.numpy()
    decode = functools.partial(
        _decode_rows, batch, row_stride, length, *flatten_dna(dna), *flat_mask, is_reversed,
        numba_steps.compile_steps(grammar, bit_width).address, get_flat_grammar(grammar, bit_width), labels.numpy(),
    )  # fmt: skip
    if not all(map_ranges(decode, row_count, thread_count=row_count * length // _POSITIONS_PER_THREAD)):
        labels.fill_(ScoreErrorCode.NAN)


def flatten_scores(scores: Tensor) -> ScoreView:
    """Return a view of row 0 of `scores` ``[B, L, C]``. It holds an address, so the tensor must outlive it."""
    values = get_flat_view(scores.view(torch.int16) if scores.dtype.itemsize == 2 else scores)
    _, step, class_stride = scores.stride()
    return ScoreView(values.ctypes.data, len(values), _SCORE_DTYPES.index(scores.dtype), class_stride, 0, step)


def flatten_dna(dna: Tensor | None) -> tuple[np.ndarray, int, int]:
    """Return the uint8 values and strides of `dna` of any integer type, so that one compiled loop reads all types."""
    if dna is not None and dna.dtype is not torch.uint8:
        dna = torch.from_numpy(_clamp_bases(get_flat_view(dna), *dna.stride(), *dna.shape))
    return _flatten_bytes(dna)


def _flatten_bytes(track: Tensor | None) -> tuple[np.ndarray, int, int]:
    """Return the values and the two strides of a uint8 `track` ``[B, L]``. The values of None are empty."""
    return (np.zeros(0, np.uint8), 0, 0) if track is None else (get_flat_view(track), track.stride(0), track.stride(1))


def get_flat_grammar(grammar: Grammar, bit_width: int) -> _FlatGrammar:
    """Return the tables of `grammar` for path scores of `bit_width` bits."""
    if bit_width not in (cache := _flat_grammars.setdefault(grammar, {})):
        vector_length = numba_steps.get_vector_length(grammar.classes)
        cache[bit_width] = _FlatGrammar(
            grammar.sources, grammar.ids, grammar.possible[BaseKind.BEFORE].copy(), grammar.coding, grammar.donors,
            grammar.acceptors, np.pad(grammar.bias, (0, vector_length - grammar.classes)), grammar.classes,
            vector_length, numba_steps.get_lane_count(grammar), numba_steps.get_plane_count(grammar),
            grammar.min_intron_interior, grammar.min_cds,
            grammar.gene_penalty, grammar.intron_penalty, grammar.largest_step, grammar.background, bit_width // 8,
            numba_steps.get_negative_infinity(bit_width),
        )  # fmt: skip
    return cache[bit_width]


@numba.njit(forceinline=True)
def _bitcast_to_float(bits):
    """Reinterpret the 32 `bits` as a float32."""
    return np.uint32(bits).view(np.float32)


@numba.njit(forceinline=True)
def _load_score(address, score_format, index):
    """Return score `index` at `address` as float32. Numba has no 16-bit floats, so their bits are converted."""
    if score_format == _FLOAT32:
        return cast_to_pointer(address, np.float32)[index]
    if score_format == _FLOAT64:
        return np.float32(cast_to_pointer(address, np.float64)[index])
    bits = np.uint32(cast_to_pointer(address, np.uint16)[index])
    if score_format == GAP_FORMAT:
        return np.float32(bits) * np.float32(-1 / SCALE)
    if score_format == _BFLOAT16:
        return _bitcast_to_float(bits << 16)
    magnitude = bits & 0x7FFF
    value = _bitcast_to_float(magnitude << 13) * np.float32(2.0**112)
    value = _bitcast_to_float(magnitude << 13 | 0x7F800000) if magnitude >= 0x7C00 else value
    return -value if bits >> 15 else value


@numba.njit(forceinline=True)
def load_path_score(address, score_bytes, index):
    """Return path score `index` of the array of `score_bytes`-byte integers at `address`."""
    return (
        cast_to_pointer(address, np.int64)[index]
        if score_bytes == 8
        else np.int64(cast_to_pointer(address, np.int32)[index])
    )


@numba.njit(forceinline=True)
def store_path_score(address, score_bytes, index, path_score):
    """Write `path_score` to entry `index` of the array of `score_bytes`-byte integers at `address`."""
    if score_bytes == 8:
        cast_to_pointer(address, np.int64)[index] = path_score
    else:
        cast_to_pointer(address, np.int32)[index] = path_score


@kernel
def _clamp_bases(dna, row_stride, step, row_count, length):
    """Return the flat `dna` as uint8 ``[row_count, length]``, with `UNKNOWN_BASE` for values outside 0 to 3."""
    bases = np.empty((row_count, length), dtype=np.uint8)
    for row in range(row_count):
        row_dna = dna[row * row_stride :]
        for t in range(length):
            bases[row, t] = min(np.uint64(row_dna[np.uint64(t * step)]), np.uint64(UNKNOWN_BASE))
    return bases


@kernel
def classify_scores(scores, row_stride, length, row_count, class_count, mask, mask_row_stride, mask_step):
    """Return `HAS_LOGIT` if an unmasked position holds NaN or no probabilities, and else `HAS_FRACTION` or 0."""
    has_fraction = False
    for row in range(row_count):
        for t in range(length):
            if len(mask) and not mask[row * mask_row_stride + t * mask_step]:
                continue
            score_sum = np.float32(0)
            is_fractional = False
            for channel in range(class_count):
                index = scores.first + row * row_stride + t * scores.step + channel * scores.class_stride
                score = _load_score(scores.address, scores.score_format, index)
                if not score >= 0:
                    return HAS_LOGIT
                score_sum += score
                is_fractional |= score != 0 and score != 1
            if score_sum - 1 > SUM_TOLERANCE:
                return HAS_LOGIT
            has_fraction |= is_fractional and bool(1 - score_sum <= SUM_TOLERANCE)
    return HAS_FRACTION if has_fraction else 0


@kernel
def _decode_rows(
    batch, row_stride, length, dna, dna_row_stride, dna_step, mask, mask_row_stride, mask_step, reverse, steps, tables,
    labels, first_row, stop_row,
):  # fmt: skip
    """Write `labels` for each unmasked interval of rows `first_row` to `stop_row`. Return False if a score is NaN."""
    width = tables.width
    donor_class_count = len(tables.donors)
    backpointers = np.empty(length * tables.plane_count * (width // 8), dtype=np.uint8)
    vector_count = DONOR_FIRST + (3 + min(tables.min_intron_interior, length)) * donor_class_count
    buffer = np.empty(vector_count * width * tables.score_bytes + CACHE_LINE_BYTES, dtype=np.uint8)
    block = np.zeros(BLOCK_LENGTH * tables.classes + tables.vector_length, np.float32)
    bases = np.empty(BLOCK_LENGTH + 1, np.uint8)
    for row in range(first_row, stop_row):
        is_reversed = reverse[row] != 0
        start = 0
        while start < length:
            stop = length
            if len(mask):
                while start < length and not mask[row * mask_row_stride + start * mask_step]:
                    labels[row, start] = tables.background
                    start += 1
                stop = start
                while stop < length and mask[row * mask_row_stride + stop * mask_step]:
                    stop += 1
            if start < stop:
                column = stop - 1 if is_reversed else start
                direction = -1 if is_reversed else 1
                size = stop - start
                first_score = row * row_stride + column * batch.step
                scores = ScoreView(
                    batch.address,
                    batch.size,
                    batch.score_format,
                    batch.class_stride,
                    first_score,
                    direction * batch.step,
                )
                row_dna = RowView(dna, row * dna_row_stride + column * dna_step, direction * dna_step)
                if not _run_forward(
                    scores, row_dna, is_reversed, size, steps, tables, buffer, block, bases, backpointers
                ):
                    return False
                trace_best_path(
                    scores,
                    size,
                    tables,
                    backpointers,
                    RowView(labels[row], column, direction),
                    find_best_final_state(size, tables, buffer),
                )
            start = stop
    return True


@numba.njit(forceinline=True)
def get_buffer_addresses(buffer, width, donor_class_count, score_bytes):
    """Return the cache-line-aligned addresses of the carried vectors and of the delay line in `buffer`."""
    carried = (np.int64(buffer.ctypes.data) + CACHE_LINE_BYTES - 1) & -CACHE_LINE_BYTES
    return carried, carried + (DONOR_FIRST + 3 * donor_class_count) * width * score_bytes


@numba.njit(forceinline=True)
def read_bases(row_dna, is_reversed, first, count, size, bases):
    """Copy ``count + 1`` bases of `row_dna` from position `first` to `bases`, complemented if `is_reversed`.

    Positions from `size` on, and all positions without DNA, get `ANY_BASE`.
    """
    available_count = min(count + 1, size - first) if len(row_dna.values) else 0
    offset = row_dna.first + first * row_dna.step
    complement_mask = np.uint8(3 * is_reversed)
    if row_dna.step == 1:  # a separate loop, so that LLVM vectorizes it
        dense = row_dna.values[offset : offset + available_count]
        for t in range(available_count):
            bases[t] = dense[t] ^ complement_mask if dense[t] < UNKNOWN_BASE else UNKNOWN_BASE
    else:
        for t in range(available_count):
            base = row_dna.values[np.uint64(offset + t * row_dna.step)]
            bases[t] = base ^ complement_mask if base < UNKNOWN_BASE else UNKNOWN_BASE
    for t in range(available_count, count + 1):
        bases[t] = ANY_BASE


@numba.njit(forceinline=True)
def _convert_scores(source, score_format, first, count, block):
    """Convert `count` scores of `source`, from index `first`, to float32 at the address `block`."""
    for index in range(count):
        cast_to_pointer(block, np.float32)[index] = _load_score(source, score_format, first + index)


@numba.njit(forceinline=True)
def initialize_path_scores(tables, buffer, size, first_base):
    """Set the carried vectors and the delay line in `buffer` to their values before a sequence of `size` positions."""
    width = tables.width
    donor_class_count = len(tables.donors)
    score_bytes = tables.score_bytes
    negative_infinity = tables.negative_infinity
    carried, delay_line = get_buffer_addresses(buffer, width, donor_class_count, score_bytes)
    for index in range(min(tables.min_intron_interior, size) * donor_class_count * width):
        store_path_score(delay_line, score_bytes, index, negative_infinity)
    for part in range(DONOR_FIRST + 3 * donor_class_count):
        donor_class = (part - DONOR_FIRST) // 3
        kind = part if part < DONOR_FIRST else DONOR_FIRST + (part - DONOR_FIRST) % 3
        motifs = tables.donors if kind == DONOR_FIRST else tables.acceptors
        matches_motif = kind not in (DONOR_FIRST, ACCEPTOR_FIRST) or motifs[donor_class, ANY_BASE, first_base]
        for automaton_state in range(width):
            is_reachable = kind in (EXON, INSIDE) or (
                matches_motif and automaton_state < len(tables.allows_intron) and tables.allows_intron[automaton_state]
            )
            store_path_score(
                carried, score_bytes, part * width + automaton_state, 0 if is_reachable else negative_infinity
            )


@kernel
def load_dense_scores(scores, start, count, class_count, vector_length, block):
    """Return the address of `count` positions of `scores` from `start` as dense float32, copied to `block` if needed.

    At least `vector_length` values can be read at each position.
    """
    source = scores.address
    score_format = scores.score_format
    first = scores.first + start * scores.step
    is_dense = scores.step == class_count and scores.class_stride == 1
    if score_format == _FLOAT32 and is_dense and first + (count - 1) * class_count + vector_length <= scores.size:
        return source + 4 * first
    address = np.int64(block.ctypes.data)
    if is_dense and score_format == _FLOAT16:  # a constant format lets LLVM vectorize the loop
        _convert_scores(source, np.int64(_FLOAT16), first, count * class_count, address)
    elif is_dense and score_format == _BFLOAT16:
        _convert_scores(source, np.int64(_BFLOAT16), first, count * class_count, address)
    else:
        for channel in range(class_count):
            for t in range(count):
                index = first + t * scores.step + channel * scores.class_stride
                block[np.uint64(t * class_count + channel)] = _load_score(source, score_format, index)
    return address


@kernel
def _run_forward(scores, row_dna, is_reversed, size, steps, tables, buffer, block, bases, backpointers):
    """Run the compiled `steps` over one sequence in blocks, and fill `backpointers`. Return False if a score is NaN."""
    width = tables.width
    start = 0
    carried, delay_line = get_buffer_addresses(buffer, width, len(tables.donors), tables.score_bytes)
    read_bases(row_dna, is_reversed, 0, 0, size, bases)
    initialize_path_scores(tables, buffer, size, bases[0])
    while start < size:
        count = min(BLOCK_LENGTH, size - start) if start else 1
        read_bases(row_dna, is_reversed, start, count, size, bases)
        address = load_dense_scores(scores, start, count, tables.classes, tables.vector_length, block)
        penalty_factor = np.int64(start > 0)
        arguments = (
            address, np.int64(bases.ctypes.data), np.int64(count), carried, delay_line,
            start % tables.min_intron_interior, tables.min_intron_interior,
            np.int64(backpointers.ctypes.data) + start * tables.plane_count * (width // 8),
            np.int64(tables.bias.ctypes.data),
            penalty_factor * tables.gene_penalty, penalty_factor * tables.intron_penalty,
        )  # fmt: skip
        if call_steps(steps, arguments):
            return False
        start += count
    return True


@kernel
def find_best_final_state(size, tables, buffer):
    """Return the final state with the best path score in `buffer`, for a sequence of `size` positions.

    Returns:
        The vector, the donor class, the automaton state, and the position of an intron's second base or
            `SECOND_UNKNOWN`.
    """
    width = tables.width
    donor_class_count = len(tables.donors)
    score_bytes = tables.score_bytes
    carried, delay_line = get_buffer_addresses(buffer, width, donor_class_count, score_bytes)
    best = load_path_score(carried, score_bytes, 0)
    best_state = (np.int64(EXON), np.int64(0), np.int64(0), np.int64(SECOND_UNKNOWN))
    for vector in _FINAL_VECTORS:
        for donor_class in range(1 if vector in (EXON, EXON_BEFORE_DONOR, ACCEPTOR_LAST) else donor_class_count):
            for automaton_state in range(len(tables.coding)):
                path_score = load_path_score(
                    carried,
                    score_bytes,
                    ((INTRON_MIN_LENGTH if vector == _INTRON_ANY_LENGTH else vector) + 3 * donor_class) * width
                    + automaton_state,
                )
                second_position = SECOND_UNKNOWN
                if vector == _INTRON_ANY_LENGTH:
                    for t in range(max(size - tables.min_intron_interior, 0), size):
                        delayed_score = load_path_score(
                            delay_line,
                            score_bytes,
                            (t % tables.min_intron_interior * donor_class_count + donor_class) * width
                            + automaton_state,
                        )
                        if delayed_score > path_score:
                            path_score = delayed_score
                            second_position = t
                    path_score += load_path_score(carried, score_bytes, INSIDE * width + automaton_state)
                if path_score > best:
                    best = path_score
                    best_state = (
                        np.int64(INTRON_MIN_LENGTH if vector == _INTRON_ANY_LENGTH else vector),
                        np.int64(donor_class),
                        np.int64(automaton_state),
                        np.int64(second_position),
                    )
    return best_state


@numba.njit(forceinline=True)
def _find_best_id(scores, score_format, t, class_count, ids, bias):
    """Return the first of `ids` with the best score at position `t`. `bias` is an address, or 0 for no bias."""
    first = scores.first + t * scores.step
    max_score = np.float32(-np.inf)
    for channel in range(class_count):
        max_score = max(max_score, _load_score(scores.address, score_format, first + channel * scores.class_stride))
    best = np.float32(-np.inf)
    label = 0
    for candidate in ids:
        difference = _load_score(scores.address, score_format, first + candidate * scores.class_stride) - max_score
        score = np.rint(max(difference, np.float32(-FLOOR)) * np.float32(SCALE)) if difference < 0 else np.float32(0)
        if bias:
            score += np.float32(cast_to_pointer(bias, np.int32)[candidate])  # which is exact
        if score > best:
            best = score
            label = candidate
    return label


@kernel
def trace_best_path(scores, size, tables, backpointers, output, final_state):
    """Follow `backpointers` from `final_state`, write `size` labels to `output`, and return the initial state.

    States are tuples as `find_best_final_state` returns them.
    """
    sources = tables.sources
    ids = tables.ids
    coding = tables.coding
    labels = output.values
    bias = np.int64(tables.bias.ctypes.data) * tables.bias.any()
    source_plane_count = len(sources) - 1
    donor_class_count = len(tables.donors)
    plane_bytes = tables.width // 8
    position_bytes = tables.plane_count * plane_bytes
    min_length_plane = FIRST_SOURCE_PLANE + 2 * source_plane_count

    def read_bit(t, plane, automaton_state):
        """Return the backpointer bit of `automaton_state` in `plane` at position `t`."""
        return (
            backpointers[np.uint64(t * position_bytes + plane * plane_bytes + (automaton_state >> 3))]
            >> (automaton_state & 7)
            & 1
        )

    def read_argmax(t, first_plane, count, automaton_state):
        """Return the argmax that `count` planes from `first_plane` encode: the last set plane, from 1, or 0."""
        argmax = 0
        for k in range(count):
            argmax = k + 1 if read_bit(t, first_plane + k, automaton_state) else argmax
        return argmax

    vector, donor_class, automaton_state, second_position = final_state
    t = size - 1
    gene_stop = size
    coding_length = 0
    while t >= 0:
        stop = t + 1
        labelled_state = automaton_state
        if vector == EXON and automaton_state == 0:
            if coding_length < tables.min_cds and gene_stop < size:
                for position in range(stop, gene_stop):
                    labels[output.first + position * output.step] = tables.background
            while t > 0 and not read_argmax(t, FIRST_SOURCE_PLANE, source_plane_count, 0):
                t -= 1
            kind = 0
            automaton_state = sources[read_argmax(t, FIRST_SOURCE_PLANE, source_plane_count, 0), 0]
            gene_stop = t
            coding_length = 0
        elif vector in (EXON, EXON_BEFORE_DONOR):
            spliced = read_bit(t, EXON_IS_SPLICED + vector, automaton_state)
            kind = 2 * vector + spliced
            coding_length += coding[np.uint64(automaton_state)]
            source = read_argmax(
                t, FIRST_SOURCE_PLANE + spliced * source_plane_count, source_plane_count, automaton_state
            )
            automaton_state = sources[np.uint64(source), np.uint64(automaton_state)]
            vector = ACCEPTOR_LAST if spliced else EXON
        elif vector == ACCEPTOR_LAST:
            kind = _ACCEPTOR
            vector = ACCEPTOR_FIRST
            donor_class = read_argmax(t, min_length_plane + donor_class_count, donor_class_count - 1, automaton_state)
        elif vector == ACCEPTOR_FIRST:
            kind = _SECOND_LAST
            vector = INTRON_MIN_LENGTH
        elif vector == DONOR_FIRST:
            kind = _DONOR
            vector = EXON_BEFORE_DONOR
            donor_class = 0
        elif t == second_position:
            kind = _SECOND
            vector = DONOR_FIRST
            second_position = SECOND_UNKNOWN
        else:
            if second_position == SECOND_UNKNOWN:
                while t >= 0 and not read_bit(t, min_length_plane + donor_class, automaton_state):
                    t -= 1
                second_position = t - tables.min_intron_interior if t >= 0 else SECOND_UNKNOWN
            kind = _INSIDE
            t = max(second_position + 1, 0)
        kind_index = np.uint64(kind)
        state_index = np.uint64(labelled_state)  # unsigned, to omit the checks for negative indices
        first_id = ids[kind_index, state_index, 0]
        if first_id == ids[kind_index, state_index, np.uint64(ids.shape[2] - 1)]:
            labels[np.uint64(output.first + t * output.step)] = (
                first_id  # most runs have one position, and need no loop
            )
            for position in range(t + 1, stop):
                labels[np.uint64(output.first + position * output.step)] = first_id
        else:
            candidates = ids[kind_index, state_index]
            for position in range(t, stop):
                if scores.score_format == _FLOAT32 and not bias:  # constants, so that the loop has no branch on them
                    label = _find_best_id(scores, np.int64(_FLOAT32), position, tables.classes, candidates, np.int64(0))
                else:
                    label = _find_best_id(scores, scores.score_format, position, tables.classes, candidates, bias)
                labels[np.uint64(output.first + position * output.step)] = label
        t -= 1
    return vector, donor_class, automaton_state, second_position
