"""Run each chunk from its exact initial score vector, and find the best path's state at each chunk boundary."""

import functools

import triton.language as tl

from ..triton_launch import Kernel
from .triton_basis import write_initial_scores
from .triton_steps import mask_scores, run_recurrence


@functools.partial(Kernel, registers=255, threads=32)
def compute_backpointers(
    end_scores, all_coefficients, score_vectors, is_continued: tl.int32, basis_count: tl.int32, state_count: tl.int32,
    origin_scale: tl.int32, backpointers, final_states, length: tl.int64, chunk_length: tl.int64, chunk_count: tl.int64,
    emission_scores, emission_count: tl.int32, codes, state_table, motif_table, automaton_size: tl.int32,
    min_intron_interior: tl.int32,
    WIDTH: tl.constexpr, SOURCE_COUNT: tl.constexpr, DONOR_CLASSES: tl.constexpr, SOURCE_BITS: tl.constexpr,
):  # fmt: skip
    """Write one chunk's `backpointers`, and its final path scores with their origins to `score_vectors`."""
    chunk_index = tl.program_id(0).to(tl.int64)
    thread = tl.arange(0, WIDTH)
    row = chunk_index // chunk_count
    index_in_row = chunk_index % chunk_count
    previous_basis = (chunk_index - row - 1) * basis_count
    coefficient_count = tl.where(index_in_row > 0, basis_count, 0)
    coefficients = mask_scores(
        thread < coefficient_count,
        tl.load(all_coefficients + previous_basis + thread, mask=thread < coefficient_count, other=0),
    )
    write_initial_scores(
        score_vectors + chunk_index * state_count,
        (index_in_row > 0) | (is_continued != 0),
        coefficients,
        end_scores + previous_basis * state_count,
        coefficient_count,
        state_count,
        origin_scale,
    )
    run_recurrence(
        score_vectors + chunk_index * state_count, 1, row * length + index_in_row * chunk_length,
        tl.minimum(length - index_in_row * chunk_length, chunk_length).to(tl.int32),
        emission_scores, emission_count, codes, state_table, motif_table, automaton_size, min_intron_interior,
        origin_scale, backpointers, final_states, WIDTH, SOURCE_COUNT, DONOR_CLASSES, SOURCE_BITS,
    )  # fmt: skip


@functools.partial(Kernel, threads=32)
def find_boundary_states(
    score_vectors, state_count: tl.int32, origin_scale: tl.int32, chunk_count: tl.int64, final_state,
    line_start: tl.int32, line_rotation: tl.int32, boundary_states,
):  # fmt: skip
    """Write the best path's state after each chunk of one row to `boundary_states`, from the last chunk to the first.

    The origin of the path in a chunk is its state after the previous chunk. If `final_state` is None, the row ends with
    a sequence. The delay line of the last score vector is rotated by `line_rotation`.
    """
    first_chunk = tl.program_id(0).to(tl.int64) * chunk_count
    chunk_index = first_chunk + chunk_count - 1
    state = state_count * 0
    if final_state is not None:
        state = tl.load(final_state).to(tl.int32)
    tl.store(boundary_states + chunk_index, state)
    state = tl.where(
        state < line_start, state, line_start + (state - line_start + line_rotation) % (state_count - line_start)
    )
    while chunk_index > first_chunk:
        state = tl.load(score_vectors + chunk_index * state_count + state).to(tl.int32) & origin_scale - 1
        chunk_index -= 1
        tl.store(boundary_states + chunk_index, state)


@functools.partial(Kernel, registers=255, threads=32)
def propagate_vectors(
    vectors, vector_count: tl.int32, state_count: tl.int32, length: tl.int32,
    emission_scores, emission_count: tl.int32, codes, state_table, motif_table, automaton_size: tl.int32,
    min_intron_interior: tl.int32,
    WIDTH: tl.constexpr, SOURCE_COUNT: tl.constexpr, DONOR_CLASSES: tl.constexpr, SOURCE_BITS: tl.constexpr,
):  # fmt: skip
    """Advance one warp's rows of `vectors` over `length` positions, in place. Their delay lines end up rotated."""
    first = tl.program_id(0).to(tl.int64) * (WIDTH // automaton_size)
    run_recurrence(
        vectors + first * state_count, tl.minimum(vector_count - first, WIDTH // automaton_size).to(tl.int32),
        first * 0, length,
        emission_scores, emission_count, codes, state_table, motif_table, automaton_size, min_intron_interior,
        1, None, None, WIDTH, SOURCE_COUNT, DONOR_CLASSES, SOURCE_BITS,
    )  # fmt: skip
