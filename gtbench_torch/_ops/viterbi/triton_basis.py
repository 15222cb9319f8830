"""Compute each chunk's initial score vector without running the chunks sequentially.

A step is max-plus linear. A *combination* of score vectors is their elementwise maximum after adding a *coefficient* to
each. If a score vector is a combination of others, it has the same coefficients after any number of steps.

A chunk's *basis vectors* start as unit vectors `warmup_length` positions before it, one for each state that a path can
stay in for long: the background, an exon's frames, and an intron in each automaton state. At the chunk's start, paths
from other states have converged with these, so the exact score vector is nearly always a combination of the basis
vectors. The same combination at the chunk's end is the next chunk's initial score vector. Every combination is verified
state by state. Where none exists, the chunk is run from its exact initial vector, so the result is exact for any input.

Score vectors are defined up to a constant, which changes no backpointer. A row's last chunk has no basis vectors.
"""

import functools

import triton
import triton.language as tl

from ..triton_launch import Kernel
from .triton_steps import is_reachable, make_negative_infinity, mask_scores, run_recurrence

_UNROLL_FACTOR = tl.constexpr(16)  # the number of loads in flight at once


@triton.jit
def _load_path_scores(pointers, mask):
    """Load the path scores at `pointers` as int64, with exactly negative infinity for masked and unreachable ones."""
    path_scores = tl.load(pointers, mask=mask, other=0)
    return mask_scores(mask & is_reachable(path_scores), path_scores.to(tl.int64))


@triton.jit
def _is_any_set(flags):
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def _combine_max_plus(coefficients, score_vectors, basis_count, state_count, state):
    """Return entries `state` of the max-plus combination of `basis_count` `score_vectors` with `coefficients`."""
    best = make_negative_infinity(coefficients)
    for group in range(0, basis_count, _UNROLL_FACTOR):
        for member in tl.static_range(_UNROLL_FACTOR):
            path_scores = _load_path_scores(
                score_vectors + state, (state < state_count) & (group + member < basis_count)
            )
            best = tl.maximum(best, path_scores + tl.gather(coefficients, state * 0 + group + member, 0))
            score_vectors += state_count
    return mask_scores(is_reachable(best), best)


@triton.jit
def _solve_coefficients(score_vector, basis_vectors, basis_count, state_count, WIDTH: tl.constexpr):
    """Express `score_vector` as a max-plus combination of the `basis_count` vectors at `basis_vectors`.

    Return the largest coefficients at which no basis vector exceeds `score_vector`, and whether their combination
    equals it.
    """
    thread = tl.arange(0, WIDTH)
    coefficients = make_negative_infinity(thread.to(tl.int64))
    basis_vector = basis_vectors
    for basis_index in range(basis_count):
        slack = -make_negative_infinity(coefficients)
        for first in range(0, state_count, WIDTH):
            state = first + thread
            target_scores = _load_path_scores(score_vector + state, state < state_count)
            basis_scores = _load_path_scores(basis_vector + state, state < state_count)
            slack = tl.where(is_reachable(basis_scores), tl.minimum(slack, target_scores - basis_scores), slack)
        coefficients = tl.where(thread == basis_index, tl.min(slack), coefficients)
        basis_vector += state_count
    # An unreachable basis vector has infinite slack.
    coefficients = mask_scores(is_reachable(coefficients) & is_reachable(-coefficients), coefficients)
    differs = thread < 0
    for first in range(0, state_count, WIDTH):
        state = first + thread
        combination = _combine_max_plus(coefficients, basis_vectors, basis_count, state_count, state)
        differs |= combination != _load_path_scores(score_vector + state, state < state_count)
    return coefficients, ~_is_any_set(differs)


@triton.jit
def _copy_values(source, destination, count, WIDTH: tl.constexpr):
    """Copy `count` values from `source` to `destination`."""
    for first in range(0, count, WIDTH):
        index = first + tl.arange(0, WIDTH)
        tl.store(destination + index, tl.load(source + index, mask=index < count), mask=index < count)


@triton.jit
def write_initial_scores(score_vector, may_be_stored, coefficients, end_scores, basis_count, state_count, origin_scale):
    """Write a chunk's initial `score_vector`: the previous chunk's `end_scores`, combined with `coefficients`.

    If all coefficients are negative infinity and `may_be_stored` is set, the values in `score_vector` are used. Each
    path score is multiplied by `origin_scale`, and gets its state as its origin.
    """
    is_stored = may_be_stored & ~_is_any_set(is_reachable(coefficients))
    for first in range(0, state_count, coefficients.shape[0]):
        state = first + tl.arange(0, coefficients.shape[0])
        path_scores = _load_path_scores(score_vector + state, is_stored & (state < state_count))
        path_scores = tl.maximum(
            path_scores, _combine_max_plus(coefficients, end_scores, basis_count, state_count, state)
        )
        tl.store(
            score_vector + state,
            mask_scores(is_reachable(path_scores), path_scores * origin_scale + (state & origin_scale - 1)),
            mask=state < state_count,
        )
    tl.debug_barrier()


@functools.partial(Kernel, registers=128, threads=32)
def propagate_basis_vectors(
    basis_states, start_scores, end_scores, basis_count: tl.int32, state_count: tl.int32, warmup_length: tl.int32,
    length: tl.int64, chunk_length: tl.int64, chunk_count: tl.int64,
    emission_scores, emission_count: tl.int32, codes, state_table, motif_table, automaton_size: tl.int32,
    min_intron_interior: tl.int32,
    WIDTH: tl.constexpr, SOURCE_COUNT: tl.constexpr, DONOR_CLASSES: tl.constexpr, SOURCE_BITS: tl.constexpr,
):  # fmt: skip
    """Run the recurrence over one chunk, once from each of one warp's `basis_states`.

    Each run begins `warmup_length` positions before the chunk. Write its score vector at the chunk's start to
    `start_scores`, and at the chunk's end to `end_scores`.
    """
    vectors_per_warp = WIDTH // automaton_size
    warp_count = tl.cdiv(basis_count, vectors_per_warp)
    chunk_index = (tl.program_id(0) // warp_count).to(tl.int64)
    first_basis = tl.program_id(0) % warp_count * vectors_per_warp
    row = chunk_index // (chunk_count - 1)
    index_in_row = chunk_index % (chunk_count - 1)
    vector_count = tl.minimum(vectors_per_warp, basis_count - first_basis)
    start_scores = start_scores + (chunk_index * basis_count + first_basis) * state_count
    end_scores = end_scores + (chunk_index * basis_count + first_basis) * state_count
    for first in range(0, vector_count * state_count, WIDTH):
        index = first + tl.arange(0, WIDTH)
        basis_state = tl.load(
            basis_states + first_basis + index // state_count, mask=index < vector_count * state_count
        )
        tl.store(
            end_scores + index,
            mask_scores(index % state_count == basis_state, tl.zeros([WIDTH], end_scores.dtype.element_ty)),
            mask=index < vector_count * state_count,
        )
    step_count = tl.where(index_in_row > 0, warmup_length, 0)
    position = row * length + index_in_row * chunk_length - step_count
    for stage in range(2):
        run_recurrence(
            end_scores, vector_count, position, step_count, emission_scores, emission_count, codes, state_table,
            motif_table, automaton_size, min_intron_interior,
            1, None, None, WIDTH, SOURCE_COUNT, DONOR_CLASSES, SOURCE_BITS,
        )  # fmt: skip
        if stage == 0:
            _copy_values(end_scores, start_scores, vector_count * state_count, WIDTH)
        position = position + step_count
        step_count = chunk_length.to(tl.int32)


@functools.partial(Kernel, registers=128, threads=32)
def compute_transfer_matrices(
    start_scores,
    end_scores,
    transfer_matrices,
    is_representable,
    basis_count: tl.int32,
    state_count: tl.int32,
    chunk_count: tl.int64,
    WIDTH: tl.constexpr,
):
    """Express one vector of `end_scores` as a combination of the next chunk's `start_scores`.

    Write the coefficients to a row of `transfer_matrices`, and whether they are exact to `is_representable`.
    """
    vector_index = tl.program_id(0).to(tl.int64)
    thread = tl.arange(0, WIDTH)
    next_chunk = vector_index // basis_count + 1
    if next_chunk % (chunk_count - 1) > 0:
        coefficients, is_exact = _solve_coefficients(
            end_scores + vector_index * state_count,
            start_scores + next_chunk * basis_count * state_count,
            basis_count,
            state_count,
            WIDTH,
        )
        tl.store(transfer_matrices + vector_index * basis_count + thread, coefficients, mask=thread < basis_count)
        tl.store(is_representable + vector_index, is_exact.to(tl.int32))


@functools.partial(Kernel, registers=255, threads=32)
def scan_transfer_matrices(
    start_scores, end_scores, transfer_matrices, is_representable, all_coefficients, score_vectors,
    is_continued: tl.int32, basis_count: tl.int32, state_count: tl.int32,
    length: tl.int64, chunk_length: tl.int64, chunk_count: tl.int64,
    emission_scores, emission_count: tl.int32, codes, state_table, motif_table, automaton_size: tl.int32,
    min_intron_interior: tl.int32,
    WIDTH: tl.constexpr, SOURCE_COUNT: tl.constexpr, DONOR_CLASSES: tl.constexpr, SOURCE_BITS: tl.constexpr,
):  # fmt: skip
    """Multiply one row's `transfer_matrices` in order, and write each chunk's coefficients to `all_coefficients`.

    A chunk whose initial score vector is no combination of its basis vectors is run directly, and gets coefficients of
    negative infinity. If the row `is_continued`, its first score vector holds the initial scores.
    """
    row = tl.program_id(0).to(tl.int64)
    thread = tl.arange(0, WIDTH)
    coefficients = mask_scores(thread == 0, tl.zeros([WIDTH], tl.int64))  # basis vector 0: the background
    basis_offset = row * (chunk_count - 1) * basis_count
    for index_in_row in range(chunk_count - 1):
        score_vector = score_vectors + (row * chunk_count + index_in_row) * state_count
        needs_run = (index_in_row == 0) & (is_continued != 0)
        if index_in_row > 0:
            previous_offset = basis_offset
            basis_offset = basis_offset + basis_count
            is_inexact = tl.load(is_representable + previous_offset + thread, mask=thread < basis_count, other=1) == 0
            next_coefficients = _combine_max_plus(
                coefficients, transfer_matrices + previous_offset * basis_count, basis_count, basis_count, thread
            )
            if _is_any_set(is_inexact & is_reachable(coefficients)) | ~_is_any_set(is_reachable(coefficients)):
                # The sum may be representable though one of its terms is not, as higher path scores dominate that term.
                write_initial_scores(
                    score_vector,
                    index_in_row > 0,
                    coefficients,
                    end_scores + previous_offset * state_count,
                    basis_count,
                    state_count,
                    1,
                )
                next_coefficients, is_exact = _solve_coefficients(
                    score_vector, start_scores + basis_offset * state_count, basis_count, state_count, WIDTH
                )
                needs_run = ~is_exact
            coefficients = next_coefficients
        if needs_run:
            coefficients = make_negative_infinity(coefficients)
            _copy_values(score_vector, score_vector + state_count, state_count, WIDTH)
            run_recurrence(
                score_vector + state_count, 1, row * length + index_in_row * chunk_length, chunk_length.to(tl.int32),
                emission_scores, emission_count, codes, state_table, motif_table, automaton_size, min_intron_interior,
                1, None, None, WIDTH, SOURCE_COUNT, DONOR_CLASSES, SOURCE_BITS,
            )  # fmt: skip
        tl.store(all_coefficients + basis_offset + thread, coefficients, mask=thread < basis_count)
