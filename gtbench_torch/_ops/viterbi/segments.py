"""The two operations that decode long sequences in segments: ``decode_segment`` and ``propagate``.

A *score vector* holds all that later positions need of earlier ones: an int64 path score for each *state*, or
`NEGATIVE_INFINITY`. It is a flat ``[parts, automaton_size]``. The parts are ``exon``, ``exon_before_donor`` and
``acceptor_last``; ``donor_first``, ``intron_min_length`` and ``acceptor_first`` for each donor class; and the *delay
line*, which has each donor class's ``donor_second`` of the last ``min_intron_interior`` positions, oldest first.
Between two sequences the vector holds only state 0, the background.

Each back end's ``<back end>_segments.py`` defines four functions:

``run_forward(segment, initial_scores)``
    Run the recurrence from the score vector `initial_scores`. Return the final score vector, up to a constant, and the
    backpointers in a form of the back end's choice.
``run_traceback(backpointers, final_state, labels)``
    Write the uint8 ids of the best path that ends in `final_state`, and return its state before the first position.
    States are 0-d integer tensors on the segment's device. ``min_cds`` is not applied.
``find_runs(segment, labels, roles)``
    Return int64 ``[3, runs]`` for the maximal runs of ``roles[labels]`` within a sequence: each one's start, and the
    *confidence word* of its first position and of its last. From the lowest bit up, a word holds the gap of the label
    (`GAP_BITS`), the label (`LABEL_BITS`), and the softmax's denominator: the sum of `get_exponentials` at all gaps.
``propagate(segment, vectors)``
    Advance each row of `vectors` over a segment that lies inside one sequence, in place.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .types import FLOOR, SCALE, Grammar

#: Added to the base of a sequence's first position.
SEQUENCE_START = 8
NEGATIVE_INFINITY = -(1 << 61)
#: The parts of a score vector before those of the first donor class, and the parts of each class.
SHARED_PART_COUNT = 3
CLASS_PART_COUNT = 3
GAP_BITS = 14
LABEL_BITS = 8
FRACTION_BITS = 32


class Segment(NamedTuple):
    """Consecutive positions of one or more sequences, in reading direction. It is not empty."""

    gaps: Tensor  # int16 [N, C], contiguous: the quantized scores, negated
    #: uint8 [N + 1], contiguous. The last is that of the next position, or `SEQUENCE_START` if the sequence ends.
    bases: Tensor
    grammar: Grammar
    #: A bound on the positions that lead to the initial score vector, and so on the spread of its scores.
    history_length: int = 0

    def slice(self, start: int, stop: int) -> Segment:
        """Return the positions from `start` to `stop` as a segment."""
        return Segment(self.gaps[start:stop], self.bases[start : stop + 1], self.grammar, self.history_length + start)


class SegmentInputs(NamedTuple):
    """The arguments of `decode_segment`."""

    segment: Segment
    initial_scores: Tensor
    final_state: int  # after the segment's last position
    roles: Tensor  # uint8, by id


class SegmentResult(NamedTuple):
    """The results of `decode_segment` other than the labels. All are on the segment's device."""

    initial_state: Tensor
    #: After the last labelled position.
    final_state: Tensor
    final_scores: Tensor
    runs: Tensor


class SegmentKernels(Protocol):
    """A back end's module for segments."""

    def run_forward(self, segment: Segment, initial_scores: Tensor) -> tuple[Tensor, Any]: ...
    def run_traceback(self, backpointers: Any, final_state: Tensor, labels: Tensor) -> Tensor: ...
    def find_runs(self, segment: Segment, labels: Tensor, roles: Tensor) -> Tensor: ...


def decode_segment(kernels: SegmentKernels, inputs: SegmentInputs, labels: Tensor) -> SegmentResult:
    """Write the best path's ids at the first ``len(labels)`` positions. Any further positions are the lookahead."""
    segment = inputs.segment
    length = len(labels)
    final_scores, backpointers = kernels.run_forward(segment.slice(0, length), inputs.initial_scores)
    final_scores = normalize_scores(final_scores)
    final_state = torch.full((), inputs.final_state, dtype=torch.int32, device=labels.device)
    if (lookahead_length := len(segment.gaps) - length) > 0:
        _, lookahead_backpointers = kernels.run_forward(segment.slice(length, len(segment.gaps)), final_scores)
        final_state = kernels.run_traceback(lookahead_backpointers, final_state, labels.new_empty(lookahead_length))
    initial_state = kernels.run_traceback(backpointers, final_state, labels)
    del backpointers
    return SegmentResult(initial_state, final_state, final_scores, kernels.find_runs(segment, labels, inputs.roles))


@functools.cache
def get_exponentials(device: torch.device) -> Tensor:
    """Return ``exp(-gap / SCALE)`` for each gap. It is in fixed point, so that all devices give the same sums."""
    values = np.exp(-np.arange(SCALE * FLOOR + 1) / SCALE) * 2**FRACTION_BITS
    return torch.from_numpy(np.rint(values).astype(np.int64)).to(device)


def get_delay_line_start(grammar: Grammar) -> int:
    """Return the first state of the delay line."""
    return (SHARED_PART_COUNT + CLASS_PART_COUNT * len(grammar.donors)) * grammar.automaton_size


def get_state_count(grammar: Grammar) -> int:
    """Return the length of a score vector."""
    return get_delay_line_start(grammar) + grammar.min_intron_interior * len(grammar.donors) * grammar.automaton_size


def make_unit_vector(grammar: Grammar, state: int, device: torch.device) -> Tensor:
    """Return the score vector in which only `state` has a path."""
    return torch.where(torch.arange(get_state_count(grammar), device=device) == state, 0, NEGATIVE_INFINITY)


def normalize_scores(vectors: Tensor) -> Tensor:
    """Return `vectors` with the best score of each at 0, so that those which lead to the same paths are equal."""
    return torch.where(vectors > NEGATIVE_INFINITY, vectors - vectors.amax(-1, keepdim=True), NEGATIVE_INFINITY)
