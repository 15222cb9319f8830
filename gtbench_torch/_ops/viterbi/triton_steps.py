"""The Viterbi recurrence in Triton, with one thread for each automaton state.

A *score vector* is ``[parts, automaton_size]`` path scores, in the layout that `segments` describes. Between two
sequences, only its background state is reachable.

Path scores may be multiplied by ``origin_scale``, a power of two. The bits below it then hold the path's *origin*: the
index of its state in the run's initial score vector. They are carried along, and affect no comparison.
"""

# Triton builds tuples by adding to them.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from . import types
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
    SHARED_PARTS,
    START_FLAG,
    VECTOR_SHIFT,
)
from .types import BaseKind

_ANY_BASE = tl.constexpr(types.ANY_BASE)
_KIND_COUNT = tl.constexpr(len(BaseKind))
_PLAIN, _AFTER, _BEFORE, _BETWEEN, _DONOR, _SECOND, _INSIDE, _SECOND_LAST, _ACCEPTOR = (
    tl.constexpr(kind.value) for kind in BaseKind
)


@triton.jit
def make_negative_infinity(like):
    """Return the path score of an unreachable state, with the shape and type of `like`.

    It stays below all reachable scores whatever a run adds to it, and the sum of two does not overflow.
    """
    return tl.full(like.shape, -(1 << 61) if like.dtype == tl.int64 else -(1 << 29), like.dtype)


@triton.jit
def is_reachable(path_score):
    """Return whether `path_score` is that of a reachable state."""
    return path_score > make_negative_infinity(path_score) // 2


@triton.jit
def mask_scores(condition, path_score):
    """Return `path_score` where `condition` holds, and else negative infinity."""
    return tl.where(condition, path_score, make_negative_infinity(path_score))


@triton.jit
def _select_higher(earlier, later, origin_scale):
    """Return the larger of `earlier` and `later` without regard to origins, and whether `later` is strictly larger."""
    is_greater = later > earlier | origin_scale - 1
    return tl.where(is_greater, later, earlier), is_greater


@triton.jit
def _select_best_source(path_scores, sources, allowed, base, penalties, origin_scale):
    """Return the best of `path_scores` among the `sources` that are allowed on `base`, and that source's index."""
    for k in tl.static_range(len(sources)):
        term = tl.gather(path_scores, sources[k], 0)
        if penalties is not None:
            term -= penalties[k]
        term = mask_scores(allowed[k] >> base & 1 != 0, term)
        if k == 0:
            best = term
            best_source = tl.zeros(term.shape, tl.int32)
        else:
            best, is_greater = _select_higher(best, term, origin_scale)
            best_source = tl.where(is_greater, k, best_source)
    return best, best_source


@triton.jit
def _make_start_vectors(zero, code, emission_indices, motifs, intron_penalty):
    """Return the carried vectors before a sequence whose first position has `code`. `zero` holds the origin."""
    intron_scores = mask_scores(emission_indices[_BEFORE] >= 0, zero)
    pair = _ANY_BASE + 8 * (code & 7)
    vectors = (zero, intron_scores + intron_penalty, intron_scores)  # cancels the penalty at the first position
    for donor_class in tl.static_range(len(motifs) // 2):
        is_donor = motifs[2 * donor_class] >> pair & 1 != 0
        is_acceptor = motifs[2 * donor_class + 1] >> pair & 1 != 0
        vectors += (mask_scores(is_donor, intron_scores), intron_scores, mask_scores(is_acceptor, intron_scores))
    return vectors


@triton.jit
def _make_background_vectors(zero, automaton_state, VECTOR_COUNT: tl.constexpr):
    """Return the carried vectors between two sequences: `zero` for the background, and else negative infinity."""
    vectors = (mask_scores(automaton_state == 0, zero),)
    for _ in tl.static_range(1, VECTOR_COUNT):
        vectors += (make_negative_infinity(zero),)
    return vectors


@triton.jit
def _run_step(
    before, inside, position_emissions, code, delay_line, automaton_size, is_active, emission_indices, sources, allowed,
    penalties, motifs, intron_penalty, origin_scale, SOURCE_BITS: tl.constexpr, WORD_TYPE: tl.constexpr,
):  # fmt: skip
    """Advance the vectors `before` by one position. Return them, the updated `inside`, and the backpointer word.

    ``intron_min_length`` and the delay line are stored minus `inside`, the running sum of that kind's scores, so a step
    adds to neither.
    """
    DONOR_CLASSES: tl.constexpr = len(motifs) // 2
    delayed = ()
    applied_penalties = ()
    emission = ()
    for donor_class in tl.static_range(DONOR_CLASSES):
        delayed += (
            tl.load(delay_line + donor_class * automaton_size, mask=is_active, other=make_negative_infinity(inside)),
        )
    for k in tl.static_range(len(penalties)):
        applied_penalties += (tl.where(code & START_FLAG != 0, 0, penalties[k]),)
    for kind in tl.static_range(_KIND_COUNT):
        emission += (
            tl.gather(position_emissions, tl.maximum(emission_indices[kind], 0), 0).to(inside.dtype) * origin_scale,
        )

    plain, plain_k = _select_best_source(before[0], sources, allowed, code & 7, applied_penalties, origin_scale)
    spliced, spliced_k = _select_best_source(before[2], sources, allowed, code & 7, None, origin_scale)
    exon, exon_spliced = _select_higher(
        plain + emission[_PLAIN], mask_scores(emission_indices[_AFTER] >= 0, spliced + emission[_AFTER]), origin_scale
    )
    exon_before_donor, before_donor_spliced = _select_higher(
        mask_scores(emission_indices[_BEFORE] >= 0, plain + emission[_BEFORE]),
        mask_scores(emission_indices[_BETWEEN] >= 0, spliced + emission[_BETWEEN]),
        origin_scale,
    )
    word = tl.where(exon_spliced, 1, 0) | tl.where(before_donor_spliced, 2, 0)
    word = (word | plain_k << 2 | spliced_k << 2 + SOURCE_BITS).to(WORD_TYPE)

    next_inside = inside + emission[_INSIDE]
    next_donor_first = before[1] + emission[_DONOR] - intron_penalty
    introns = ()
    acceptor_last = before[SHARED_PARTS + 2]
    best_donor_class = tl.zeros(word.shape, WORD_TYPE)
    for donor_class in tl.static_range(DONOR_CLASSES):
        donor_first = before[3 * donor_class + 3]
        intron_min_length = before[3 * donor_class + 4]
        acceptor_first = before[3 * donor_class + 5]
        tl.store(
            delay_line + donor_class * automaton_size, donor_first + emission[_SECOND] - next_inside, mask=is_active
        )
        next_min_length, is_from_delay_line = _select_higher(intron_min_length, delayed[donor_class], origin_scale)
        word |= is_from_delay_line.to(WORD_TYPE) << 2 + 2 * SOURCE_BITS + donor_class
        introns += (
            mask_scores(motifs[2 * donor_class] >> (code & 63) & 1 != 0, next_donor_first),
            next_min_length,
            mask_scores(
                motifs[2 * donor_class + 1] >> (code & 63) & 1 != 0, intron_min_length + inside + emission[_SECOND_LAST]
            ),
        )
        if donor_class > 0:
            acceptor_last, is_greater = _select_higher(acceptor_last, acceptor_first, origin_scale)
            best_donor_class = tl.where(is_greater, donor_class, best_donor_class)
    word |= best_donor_class << 2 + 2 * SOURCE_BITS + DONOR_CLASSES
    vectors = (exon, exon_before_donor, acceptor_last + emission[_ACCEPTOR])
    vectors += introns
    return vectors, next_inside, word


@triton.jit
def _get_slot(age, slot, min_intron_interior):
    """Return the delay line's slot for the entry of this `age`. The entry at `slot` was written last, and has age 1."""
    return tl.where(age > slot + 1, slot + min_intron_interior, slot) + 1 - age


@triton.jit
def _select_better_state(best, state, path_score, candidate, origin_scale):
    """Return the better of (`best`, `state`) and (`path_score`, `candidate`). The lower packed state wins a tie."""
    is_greater = (path_score | origin_scale - 1) + (candidate < state).to(tl.int64) > best | origin_scale - 1
    return tl.where(is_greater, path_score, best), tl.where(is_greater, candidate, state)


@triton.jit
def _find_final_state(
    vectors,
    inside,
    delay_line,
    slot,
    filled_count,
    min_intron_interior,
    automaton_size,
    origin_scale,
    DONOR_CLASSES: tl.constexpr,
):
    """Return the best packed state at a sequence's end, and its origin. `filled_count` delay line slots are in use."""
    automaton_state = tl.arange(0, inside.shape[0])
    state_bits = automaton_state << AUTOMATON_SHIFT
    best = vectors[0]
    state = state_bits + (EXON << VECTOR_SHIFT)
    best, state = _select_better_state(
        best, state, vectors[1], state_bits + (EXON_BEFORE_DONOR << VECTOR_SHIFT), origin_scale
    )
    best, state = _select_better_state(
        best, state, vectors[2], state_bits + (ACCEPTOR_LAST << VECTOR_SHIFT), origin_scale
    )
    for donor_class in tl.static_range(DONOR_CLASSES):
        class_bits = state_bits + (donor_class << CLASS_SHIFT)
        path_score = vectors[3 * donor_class + 4]
        best_age = tl.zeros(automaton_state.shape, tl.int32)
        age = filled_count
        while age > 0:
            pointer = (
                delay_line + (_get_slot(age, slot, min_intron_interior) * DONOR_CLASSES + donor_class) * automaton_size
            )
            path_score, is_greater = _select_higher(
                path_score,
                tl.load(pointer, mask=automaton_state < automaton_size, other=make_negative_infinity(path_score)),
                origin_scale,
            )
            best_age = tl.where(is_greater, age, best_age)
            age -= 1
        best, state = _select_better_state(
            best, state, vectors[3 * donor_class + 3], class_bits + (DONOR_FIRST << VECTOR_SHIFT), origin_scale
        )
        best, state = _select_better_state(
            best, state, path_score + inside, class_bits + (INTRON_ANY_LENGTH << VECTOR_SHIFT) + best_age, origin_scale
        )
        best, state = _select_better_state(
            best, state, vectors[3 * donor_class + 5], class_bits + (ACCEPTOR_FIRST << VECTOR_SHIFT), origin_scale
        )
    winner = tl.min(tl.where(best | origin_scale - 1 == tl.max(best | origin_scale - 1), state, (1 << 31) - 1))
    return winner, tl.max(tl.where(state == winner, best & origin_scale - 1, 0))


@triton.jit
def run_recurrence(
    score_vectors, vector_count, first, count, emission_scores, emission_count, codes, state_table, motif_table,
    automaton_size, min_intron_interior, origin_scale, backpointers, final_states,
    WIDTH: tl.constexpr, SOURCE_COUNT: tl.constexpr, DONOR_CLASSES: tl.constexpr, SOURCE_BITS: tl.constexpr,
):  # fmt: skip
    """Advance `vector_count` `score_vectors`, which fit one warp, over `count` positions from `first`, in place.

    Unless the row ends there, `count` is a multiple of `min_intron_interior`. `backpointers` and `final_states` may be
    None.
    """
    VECTOR_COUNT: tl.constexpr = SHARED_PARTS + CLASS_PARTS * DONOR_CLASSES
    SCORE_TYPE: tl.constexpr = score_vectors.dtype.element_ty
    WORD_TYPE: tl.constexpr = tl.int64 if 2 * (SOURCE_BITS + DONOR_CLASSES) > 28 else tl.int32
    thread = tl.arange(0, WIDTH)
    automaton_state = thread % automaton_size
    is_active = thread < vector_count * automaton_size
    score_vector = (
        score_vectors
        + thread // automaton_size * (VECTOR_COUNT + min_intron_interior * DONOR_CLASSES) * automaton_size
        + automaton_state
    )

    column = state_table + automaton_state
    emission_indices = ()
    sources = ()
    allowed = ()
    penalties = ()
    motifs = ()
    for kind in tl.static_range(_KIND_COUNT):
        emission_indices += (tl.load(column + kind * automaton_size, mask=is_active, other=-1),)
    for k in tl.static_range(SOURCE_COUNT):
        sources += (
            tl.load(column + (_KIND_COUNT + k) * automaton_size, mask=is_active, other=0) + thread - automaton_state,
        )
        allowed += (tl.load(column + (_KIND_COUNT + SOURCE_COUNT + k) * automaton_size, mask=is_active, other=0),)
        penalties += (
            tl.load(column + (_KIND_COUNT + 2 * SOURCE_COUNT + k) * automaton_size).to(SCORE_TYPE) * origin_scale,
        )
    intron_penalty = tl.load(column + (_KIND_COUNT + 3 * SOURCE_COUNT) * automaton_size).to(SCORE_TYPE) * origin_scale
    for side in tl.static_range(2 * DONOR_CLASSES):
        motifs += (tl.load(motif_table + side),)

    tl.debug_barrier()
    vectors = ()
    inside = tl.zeros([WIDTH], SCORE_TYPE)
    origin = tl.zeros([WIDTH], SCORE_TYPE)
    for part in tl.static_range(VECTOR_COUNT):
        vectors += (
            tl.load(score_vector + part * automaton_size, mask=is_active, other=make_negative_infinity(inside)),
        )
    delay_line = score_vector + VECTOR_COUNT * automaton_size
    slot = min_intron_interior * 0
    sequence_start = -min_intron_interior
    scores = emission_scores + first * emission_count + thread
    next_code = tl.load(codes + first, mask=count > 0)
    next_scores = tl.load(scores, mask=(thread < emission_count) & (count > 0))
    for t in range(count):
        code = next_code.to(tl.int32)
        position_emissions = next_scores.to(tl.int32)
        scores += emission_count  # prefetch: the next position's loads overlap with this step
        next_code = tl.load(codes + first + t + 1, mask=t + 1 < count)
        next_scores = tl.load(scores, mask=(thread < emission_count) & (t + 1 < count))
        if code & START_FLAG:
            vectors = _make_start_vectors(origin, code, emission_indices, motifs, intron_penalty)
            inside = tl.zeros([WIDTH], SCORE_TYPE)
            sequence_start = t
        if code != MASKED_CODE:
            vectors, inside, word = _run_step(
                vectors, inside, position_emissions, code, delay_line + slot * DONOR_CLASSES * automaton_size,
                automaton_size, is_active,
                emission_indices, sources, allowed, penalties, motifs, intron_penalty, origin_scale, SOURCE_BITS,
                WORD_TYPE,
            )  # fmt: skip
            if backpointers is not None:
                tl.store(backpointers + (first + t) * automaton_size + automaton_state, word, mask=is_active)
        if code & END_FLAG:
            tl.debug_barrier()
            filled_count = tl.minimum(t + 1 - sequence_start, min_intron_interior)
            if backpointers is not None:
                state, origin_state = _find_final_state(
                    vectors,
                    inside,
                    delay_line,
                    slot,
                    filled_count,
                    min_intron_interior,
                    automaton_size,
                    origin_scale,
                    DONOR_CLASSES,
                )
                tl.store(final_states + first + t, state)
                origin = tl.zeros([WIDTH], SCORE_TYPE) + origin_state  # later sequences inherit this origin
            for age in range(1, filled_count + 1):
                for donor_class in tl.static_range(DONOR_CLASSES):
                    tl.store(
                        delay_line
                        + (_get_slot(age, slot, min_intron_interior) * DONOR_CLASSES + donor_class) * automaton_size,
                        make_negative_infinity(inside),
                        is_active,
                    )
            vectors = _make_background_vectors(origin, automaton_state, VECTOR_COUNT)
            tl.debug_barrier()
        slot = tl.where(slot + 1 == min_intron_interior, 0, slot + 1)

    tl.debug_barrier()
    for part in tl.static_range(VECTOR_COUNT):
        tl.store(score_vector + part * automaton_size, vectors[part], mask=is_active)
    for donor_class in tl.static_range(DONOR_CLASSES):
        tl.store(
            score_vector + (3 * donor_class + 4) * automaton_size, vectors[3 * donor_class + 4] + inside, mask=is_active
        )
    for offset in range(0, min_intron_interior * DONOR_CLASSES * automaton_size, automaton_size):
        tl.store(delay_line + offset, tl.load(delay_line + offset, mask=is_active) + inside, mask=is_active)
    tl.debug_barrier()
