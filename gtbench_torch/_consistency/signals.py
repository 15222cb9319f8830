"""Match bases against splice motifs and codons."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from .._ops.viterbi.types import UNKNOWN_BASE

COMMON_SPLICE_MOTIFS = ("GT-AG", "GC-AG")
COMMON_START_CODON = "ATG"
#: Fewer sites than this decide nothing. By chance, the DNA has the signal at about one site in ten.
MIN_SITE_COUNT = 20


class SignalMatches(NamedTuple):
    """For some sites: whether each has the signal, and whether its bases decide that."""

    is_match: np.ndarray
    is_known: np.ndarray


def match_words(bases: np.ndarray, words: Collection[str]) -> SignalMatches:
    """Compare each row of `bases` with `words`. A row that unknown bases alone keep from matching is not known."""
    expected = np.array([["ACGT".index(letter) for letter in word.replace("-", "")] for word in words])
    is_equal = bases[:, None] == expected
    is_match = is_equal.all(2).any(1)
    could_match = (is_equal | (bases[:, None] >= UNKNOWN_BASE)).all(2).any(1)
    return SignalMatches(is_match, is_match | ~could_match)
