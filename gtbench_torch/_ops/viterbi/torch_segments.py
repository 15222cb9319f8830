"""Decode segments with the tensor operations that decode rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .segments import (
    CLASS_PART_COUNT,
    GAP_BITS,
    LABEL_BITS,
    SEQUENCE_START,
    SHARED_PART_COUNT,
    Segment,
    get_delay_line_start,
    get_exponentials,
    get_state_count,
    make_unit_vector,
)
from .torch import ChunkedPaths
from .torch_steps import CONTINUES_SEQUENCE, STARTS_SEQUENCE, Chunks, Stepper
from .types import Grammar, ViterbiInputs


class _TorchBackpointers(NamedTuple):
    paths: ChunkedPaths
    #: Among the sequences of `paths`, those that cross the segment's start and its end, or None.
    first_index: int | None
    last_index: int | None
    sequence_count: int


def run_forward(segment: Segment, initial_scores: Tensor) -> tuple[Tensor, _TorchBackpointers]:
    """Return the score vector after `segment`, starting from `initial_scores`, and the backpointers."""
    device = segment.gaps.device
    length = len(segment.gaps)
    is_start = segment.bases >= SEQUENCE_START
    starts = torch.cat([is_start.new_ones(1), is_start[1:-1]]).nonzero()[:, 0]
    lengths = starts.diff(append=starts.new_full((1,), length))
    previous = torch.where(is_start[starts], STARTS_SEQUENCE, CONTINUES_SEQUENCE)
    order = lengths.argsort(descending=True, stable=True)
    sequences = Chunks(torch.zeros_like(starts), starts, torch.ones_like(starts), lengths, previous).take(order)
    paths = ChunkedPaths(_make_stepper(segment, initial_scores), sequences)

    first_index = None if is_start[0] else int(order.argmin())
    last_index = None if is_start[-1] else int(order.argmax())
    if last_index is None:
        final_scores = make_unit_vector(segment.grammar, 0, device)
    else:
        final_scores = paths.compute_final_scores(last_index)[_get_state_order(segment.grammar, device).argsort()]
    return final_scores, _TorchBackpointers(paths, first_index, last_index, len(starts))


def run_traceback(backpointers: _TorchBackpointers, final_state: Tensor, labels: Tensor) -> Tensor:
    """Write the best path that ends in `final_state` to `labels`, and return its initial state."""
    paths, first_index, last_index, sequence_count = backpointers
    state_order = _get_state_order(paths.stepper.inputs.grammar, labels.device)
    final_states = state_order.new_full((sequence_count,), -1)
    if last_index is not None:
        final_states[last_index] = state_order.argsort()[final_state]
    initial_states = paths.run_traceback(final_states, labels[None], None)
    return state_order.new_zeros(()) if first_index is None else state_order[initial_states[first_index]]


def find_runs(segment: Segment, labels: Tensor, roles: Tensor) -> Tensor:
    """Return int64 ``[3, runs]``: the start and both confidence words of each run of ``roles[labels]``."""
    length = len(labels)
    position_roles = roles.index_select(0, labels.int())
    is_first = segment.bases[:length] >= SEQUENCE_START
    is_first[1:].logical_or_(position_roles[1:] != position_roles[:-1])
    is_first[:1].fill_(True)
    firsts = is_first.nonzero()[:, 0]
    positions = torch.cat([firsts, (firsts.roll(-1) - 1) % length])  # of each run's first base, and of its last
    ids = labels.index_select(0, positions).long()
    gaps = segment.gaps.index_select(0, positions).long()
    denominators = get_exponentials(labels.device).take(gaps).sum(1)
    words = (denominators << LABEL_BITS | ids) << GAP_BITS | gaps.gather(1, ids[:, None])[:, 0]
    return torch.cat([firsts, words]).view(3, -1)


def propagate(segment: Segment, vectors: Tensor) -> None:
    """Advance each row of `vectors` over `segment`, in place."""
    stepper = _make_stepper(segment, None)
    length = len(segment.gaps)
    state_order = _get_state_order(segment.grammar, vectors.device)
    chunks = Chunks(*(vectors.new_full((len(vectors),), value) for value in (0, 0, 1, length, CONTINUES_SEQUENCE)))
    vectors[:, state_order] = stepper.advance(chunks, length, stepper.import_scores(vectors[:, state_order]))


def _make_stepper(segment: Segment, initial_scores: Tensor | None) -> Stepper:
    """Return a `Stepper` for `segment`, with `initial_scores` converted to its state order."""
    gaps, bases, grammar, history_length = segment
    if initial_scores is not None:
        initial_scores = initial_scores[_get_state_order(grammar, gaps.device)]
    inputs = ViterbiInputs(gaps[None], bases[None], None, None, grammar)
    return Stepper(inputs, max(history_length + len(gaps), grammar.min_intron_interior), initial_scores)


def _get_state_order(grammar: Grammar, device: torch.device) -> Tensor:
    """Return the index in a score vector of each state of a `Stepper`, which groups its parts by kind, not by class."""
    states = np.arange(get_state_count(grammar))
    by_class = states[SHARED_PART_COUNT * grammar.automaton_size : get_delay_line_start(grammar)]
    by_class[:] = by_class.reshape(-1, CLASS_PART_COUNT, grammar.automaton_size).swapaxes(0, 1).flatten()
    return torch.from_numpy(states).to(device)
