"""Prove the best path's state at a position from the scores around it, for any scores beyond them.

The recurrence only adds and takes maxima. So the true score vector at a position is a max-plus combination of the
vectors that the unit vectors of an earlier position lead to. Suppose that, for each of these, the paths through one
state beat all others strictly, in every state some positions later. Then every best path passes through that state,
and the positions on either side of this *cut* can be decoded independently, with the same tie-breaking.
"""

from __future__ import annotations

import itertools

import numpy as np
import torch
from torch import Tensor

from .._ops.backends import Backend
from .._ops.devices import copy_from_host
from .._ops.viterbi.segments import (
    NEGATIVE_INFINITY,
    SEQUENCE_START,
    Segment,
    SegmentInputs,
    get_state_count,
    make_unit_vector,
    normalize_scores,
)
from .._ops.viterbi.types import BaseKind

#: Equal vectors are merged this many positions after the delay line has emptied. Most are equal at the first.
_MERGE_POSITIONS = (48, 512)


def prove_cut(backend: Backend, segment: Segment, position: int) -> int | None:
    """Return the state of every best path before `position` of `segment`, or None if `segment` does not determine it.

    `segment` must lie inside one sequence, after its first position.
    """
    grammar = segment.grammar
    device = segment.gaps.device
    states = torch.arange(get_state_count(grammar), device=device)
    # Vectors other than ``exon`` are reachable only in the automaton states that allow an intron.
    is_possible = np.tile(grammar.possible[BaseKind.BEFORE], len(states) // grammar.automaton_size)
    is_possible[: grammar.automaton_size] = True
    basis_states = copy_from_host(torch.from_numpy(np.flatnonzero(is_possible)), device)
    vectors = torch.where(basis_states[:, None] == states, 0, NEGATIVE_INFINITY)
    stops = [stop for offset in _MERGE_POSITIONS if (stop := grammar.min_intron_interior + offset) < position]
    for start, stop in itertools.pairwise([0, *stops, position]):
        backend.propagate(segment.slice(start, stop), vectors)
        vectors = _remove_duplicates(normalize_scores(vectors))

    after_cut = segment.slice(position, len(segment.gaps))
    as_sequence_end = after_cut._replace(bases=after_cut.bases.clone())
    as_sequence_end.bases[-1:].fill_(SEQUENCE_START)
    labels = torch.empty(len(after_cut.gaps), dtype=torch.uint8, device=device)
    inputs = SegmentInputs(as_sequence_end, vectors.amax(0), 0, roles=labels.new_zeros(grammar.classes))
    state = int(backend.decode_segment(inputs, labels).initial_state)

    # The largest amount by which each state's path score can exceed that of `state`.
    margins = torch.where(vectors > NEGATIVE_INFINITY, vectors - vectors[:, state, None], NEGATIVE_INFINITY).amax(0)
    if bool((vectors[:, state] == NEGATIVE_INFINITY).any()):
        return None
    other_states = torch.where(states == state, NEGATIVE_INFINITY, margins)
    final_scores = torch.stack([make_unit_vector(grammar, state, device), other_states])
    backend.propagate(after_cut, final_scores)
    through_state, through_others = final_scores
    return state if bool(((through_state > through_others) | (through_others == NEGATIVE_INFINITY)).all()) else None


def _remove_duplicates(vectors: Tensor) -> Tensor:
    """Return the rows of `vectors` that have a reachable state, without duplicates unless row hashes collide."""
    weights = torch.arange(1, vectors.shape[1] + 1, device=vectors.device)
    vectors = vectors[((vectors % 1_000_003) * weights).sum(1).argsort()]  # equal rows become neighbours
    is_kept = vectors.amax(1) > NEGATIVE_INFINITY
    is_kept[1:] &= (vectors[1:] != vectors[:-1]).any(1)
    return vectors[is_kept]
