"""The traceback in Triton, with one thread for each chunk.

A *separator* is a position outside genes. A gene's index in its chunk is the number of separators after it. Its *coding
length* in the chunk is clipped to ``min_cds``, and is ``min_cds`` if it touches an end of its sequence. ``path`` holds
the gene's index above the node, or -1 at a masked position.
"""

import functools

import triton
import triton.language as tl

from ..triton_launch import THREADS, Kernel
from .triton_scores import merge_error_flags
from .triton_tables import (
    ACCEPTOR_FIRST,
    ACCEPTOR_LAST,
    AUTOMATON_SHIFT,
    CLASS_PARTS,
    CLASS_SHIFT,
    DONOR_FIRST,
    END_FLAG,
    EXON,
    EXON_BEFORE_DONOR,
    INTRON_ANY_LENGTH,
    MASKED_CODE,
    NODE_BITS,
    SHARED_PARTS,
    START_FLAG,
    VECTOR_SHIFT,
)
from .types import BaseKind

_THREADS = tl.constexpr(THREADS)
_DONOR, _SECOND, _INSIDE, _SECOND_LAST, _ACCEPTOR = (
    tl.constexpr(kind.value) for kind in BaseKind if kind >= BaseKind.DONOR
)


@triton.jit
def _step_back(
    state,
    position,
    is_active,
    codes,
    backpointers,
    final_states,
    sources,
    automaton_size,
    source_bits,
    donor_class_count,
    min_intron_interior,
):
    """Trace back over `position`, after which the path has the packed `state`.

    Return the packed state before it, and the position's code, kind and automaton state.
    """
    code = tl.load(codes + position, mask=is_active, other=MASKED_CODE).to(tl.int32)
    state = tl.where(code >= END_FLAG, tl.load(final_states + position, mask=code >= END_FLAG).to(tl.int32), state)
    vector = state >> VECTOR_SHIFT
    donor_class = state >> CLASS_SHIFT & 15
    automaton_state = state >> AUTOMATON_SHIFT & 63
    age = state & (1 << AUTOMATON_SHIFT) - 1
    word = tl.load(backpointers + position * automaton_size + automaton_state, mask=code != MASKED_CODE, other=0)
    intron_bits = (word.to(tl.int64) >> 2 + 2 * source_bits).to(tl.int32)

    is_exonic = vector <= EXON_BEFORE_DONOR
    spliced = word.to(tl.int32) >> vector & 1
    k = word.to(tl.int32) >> 2 + spliced * source_bits & (1 << source_bits) - 1
    source = tl.load(sources + k * automaton_size + automaton_state, mask=is_active & is_exonic, other=0)
    kind = 2 * vector + spliced
    previous_state = tl.where(spliced != 0, ACCEPTOR_LAST, EXON) << VECTOR_SHIFT | source << AUTOMATON_SHIFT

    kind = tl.where(vector == DONOR_FIRST, _DONOR, kind)
    previous_state = tl.where(
        vector == DONOR_FIRST, automaton_state << AUTOMATON_SHIFT | EXON_BEFORE_DONOR << VECTOR_SHIFT, previous_state
    )
    previous_vector = state - (1 << VECTOR_SHIFT)  # an intron passes through its vectors in ascending order
    min_length_source = tl.where(intron_bits >> donor_class & 1 != 0, state + min_intron_interior, state)
    kind = tl.where(vector == INTRON_ANY_LENGTH, tl.where(age == 1, _SECOND, _INSIDE), kind)
    previous_state = tl.where(
        vector == INTRON_ANY_LENGTH,
        tl.where(age == 0, min_length_source, tl.where(age == 1, previous_vector, state) - 1),
        previous_state,
    )
    kind = tl.where(vector == ACCEPTOR_FIRST, _SECOND_LAST, tl.where(vector == ACCEPTOR_LAST, _ACCEPTOR, kind))
    previous_state = tl.where(vector == ACCEPTOR_FIRST, previous_vector, previous_state)
    previous_state = tl.where(
        vector == ACCEPTOR_LAST, previous_vector | intron_bits >> donor_class_count << CLASS_SHIFT, previous_state
    )
    previous_state = tl.where((code == MASKED_CODE) | (code & START_FLAG != 0), 0, previous_state)
    return tl.where(is_active, previous_state, state), code, kind, automaton_state


@triton.jit
def _get_packed_state(state_index, automaton_size, donor_class_count, min_intron_interior):
    """Return the packed state for `state_index`, an index into a score vector."""
    part = state_index // automaton_size
    carried_count = SHARED_PARTS + CLASS_PARTS * donor_class_count
    state = tl.where(part == 2, ACCEPTOR_LAST, part) << VECTOR_SHIFT
    class_part = part - SHARED_PARTS
    intron_state = DONOR_FIRST + class_part % CLASS_PARTS << VECTOR_SHIFT | class_part // CLASS_PARTS << CLASS_SHIFT
    line_part = part - carried_count
    delayed_state = (
        line_part % donor_class_count << CLASS_SHIFT
        | INTRON_ANY_LENGTH << VECTOR_SHIFT
        | min_intron_interior - line_part // donor_class_count
    )
    return (
        tl.where(part < SHARED_PARTS, state, tl.where(part < carried_count, intron_state, delayed_state))
        | state_index % automaton_size << AUTOMATON_SHIFT
    )


@triton.jit
def _get_state_index(state, automaton_size, donor_class_count, min_intron_interior):
    """Return the index of the packed `state` in a score vector. It is the inverse of `_get_packed_state`."""
    vector = state >> VECTOR_SHIFT
    donor_class = state >> CLASS_SHIFT & 15
    age = state & (1 << AUTOMATON_SHIFT) - 1
    part = SHARED_PARTS + CLASS_PARTS * donor_class + vector - DONOR_FIRST
    part = tl.where(
        age > 0, SHARED_PARTS + (CLASS_PARTS + min_intron_interior - age) * donor_class_count + donor_class, part
    )
    part = tl.where(vector <= EXON_BEFORE_DONOR, vector, tl.where(vector == ACCEPTOR_LAST, 2, part))
    return part * automaton_size + (state >> AUTOMATON_SHIFT & 63)


@functools.partial(Kernel, registers=128)
def trace_chunks(
    codes, backpointers, final_states, boundary_states, sources, coding, automaton_size: tl.int32,
    source_bits: tl.int32, donor_class_count: tl.int32,
    min_intron_interior: tl.int32, min_cds: tl.int32, row_count: tl.int64, length: tl.int64, chunk_length: tl.int64,
    chunk_count: tl.int64, separator_counts, path, coding_lengths, error_flags, tile_count: tl.int64,
):  # fmt: skip
    """Trace each of a block's chunks back from its entry of `boundary_states`, and replace that by its initial state.

    Write the chunk's `path`, the `coding_lengths` of its genes, and its entry of `separator_counts`.
    """
    chunk_index = tl.program_id(0).to(tl.int64) * _THREADS + tl.arange(0, _THREADS)
    row = chunk_index // chunk_count
    index_in_row = chunk_index % chunk_count
    first = row * length + index_in_row * chunk_length
    remaining_length = tl.where(row < row_count, length - index_in_row * chunk_length, 0)
    state = _get_packed_state(
        tl.load(boundary_states + chunk_index, mask=row < row_count, other=0),
        automaton_size,
        donor_class_count,
        min_intron_interior,
    )
    separator_count = tl.zeros([_THREADS], tl.int32)
    coding_length = tl.zeros([_THREADS], tl.int32)
    t = chunk_length - 1
    while t >= 0:
        state, code, kind, automaton_state = _step_back(
            state,
            first + t,
            t < remaining_length,
            codes,
            backpointers,
            final_states,
            sources,
            automaton_size,
            source_bits,
            donor_class_count,
            min_intron_interior,
        )
        word = separator_count.to(path.dtype.element_ty) << NODE_BITS | kind * automaton_size + automaton_state
        tl.store(path + first + t, tl.where(code == MASKED_CODE, -1, word), mask=t < remaining_length)
        is_separator = (t < remaining_length) & ((code == MASKED_CODE) | (automaton_state == 0))
        tl.store(coding_lengths + chunk_index * (chunk_length + 1) + separator_count, coding_length, mask=is_separator)
        is_coding = tl.load(coding + automaton_state, mask=(t < remaining_length) & (kind < _DONOR), other=0)
        coding_length = tl.where(
            code >= START_FLAG, min_cds, coding_length + tl.where(coding_length < min_cds, is_coding, 0)
        )
        separator_count = separator_count + is_separator.to(tl.int32)
        coding_length = tl.where(is_separator, 0, coding_length)
        t -= 1
    tl.store(coding_lengths + chunk_index * (chunk_length + 1) + separator_count, coding_length, mask=row < row_count)
    tl.store(separator_counts + chunk_index, separator_count, mask=row < row_count)
    tl.store(
        boundary_states + chunk_index,
        _get_state_index(state, automaton_size, donor_class_count, min_intron_interior),
        mask=row < row_count,
    )
    if tl.program_id(0) == 0:  # in this kernel, to save a launch
        merge_error_flags(error_flags, tile_count)
