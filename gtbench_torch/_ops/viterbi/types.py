"""The argument types and constants of `viterbi`."""

from __future__ import annotations

import dataclasses
import enum
from typing import NamedTuple

import numpy as np
from torch import Tensor

#: Bases are A, C, G, T as 0 to 3, so that the complement is 3 minus the base, and these two.
UNKNOWN_BASE = 4
ANY_BASE = 5
#: A quantised score is ``round_half_even(max(x - max(x), -FLOOR) * SCALE)`` in float32, and 0 where x is the maximum.
SCALE = 256
FLOOR = 32
#: How far from 1 the sum of probabilities may be, after rounding to two decimals or to a byte.
SUM_TOLERANCE = 0.1


class BaseKind(enum.IntEnum):
    """The position of a base within its exon or intron."""

    PLAIN = 0
    AFTER = 1  # exonic, after an intron
    BEFORE = 2  # exonic, before an intron
    BETWEEN = 3  # exonic, between two introns
    DONOR = 4
    SECOND = 5
    INSIDE = 6
    SECOND_LAST = 7
    ACCEPTOR = 8


class ScoreErrorCode(enum.IntEnum):
    """Label values that report invalid scores. A metric detects them as unknown labels, without synchronization."""

    #: An unmasked position has a NaN score.
    NAN = -1_000_001
    #: No score is NaN, no unmasked position has a negative score or a sum above 1, and one has fractions that sum to 1.
    PROBABILITIES = -1_000_002


#: The label ``NO_ROLE - channel`` marks a position whose best channel has no role.
NO_ROLE = -2_000_000


@dataclasses.dataclass(frozen=True, eq=False)
class Grammar:
    """The legal labellings of one strand, for scores of `classes` channels. Automaton state 0 is the background."""

    classes: int
    sources: np.ndarray  # [K, automaton_size]: the predecessors of each automaton state
    allowed: np.ndarray  # bool [6, K, automaton_size]: the bases on which each transition is allowed
    ids: np.ndarray  # [BaseKind, automaton_size, n]: ascending, padded with the last id
    possible: np.ndarray  # bool [BaseKind, automaton_size]; row BEFORE marks the states that allow an intron
    coding: np.ndarray  # bool [automaton_size]
    donors: np.ndarray  # bool [donor classes, 6, 6]: indexed by an intron's first two bases
    acceptors: np.ndarray  # the same for its last two
    min_intron_interior: int  # the minimum intron length, minus the four bases of the splice sites
    min_cds: int
    gene_penalty: int
    intron_penalty: int
    bias: np.ndarray  # int32 [classes], none above 0: added to the quantised scores
    background: int

    @property
    def automaton_size(self) -> int:
        """The number of automaton states."""
        return self.sources.shape[1]

    @property
    def lowest_score(self) -> int:
        """The lowest score that an id can have at a position, including its bias."""
        return int(self.bias.min()) - SCALE * FLOOR

    @property
    def largest_step(self) -> int:
        """An upper bound on the change of a path score at one position."""
        return abs(self.gene_penalty) + abs(self.intron_penalty) - self.lowest_score


class ViterbiInputs(NamedTuple):
    """The validated, non-empty arguments of `viterbi`. The tensors may have any strides."""

    scores: Tensor  # float16, bfloat16, float32 or float64 [B, L, C]; read as float32
    dna: Tensor | None  # [B, L] of uint8 or a signed integer type; all but 0 to 3 is unknown
    mask: Tensor | None  # uint8 [B, L]; not 0 where a position is scored
    reverse: Tensor | None  # uint8 [B], contiguous: read the row as its reverse complement
    grammar: Grammar
