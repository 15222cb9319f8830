"""Find the exact boundary in each sample of `sample_sites`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._engine.arrays import take_rows
from .._ops.viterbi.types import UNKNOWN_BASE
from . import sampling
from .sampling import HEADER_LENGTH, ID_COUNT, STRIDE

#: A boundary has this many positions on each side, so the first one after it has this index.
RADIUS = STRIDE
_CODON_LENGTH = 3
#: Scores whose kind changes more often from stride to stride are an untrained model's, and their confidence means
#: nothing. A genome as dense as that of Arabidopsis has 0.02.
_MAX_CHANGE_RATE = 0.06


class Boundaries(NamedTuple):
    """Samples, or the positions around a boundary in them, in reading direction."""

    # [boundaries]
    sample: np.ndarray
    #: Of the boundary, as the number of the row's positions to its left. A reversed sample's is negated.
    column: np.ndarray
    track: np.ndarray
    is_target: np.ndarray
    # [boundaries, positions]
    ids: np.ndarray
    bases: np.ndarray  # any value above 3 is unknown
    kinds: np.ndarray
    has_confident_id: np.ndarray
    has_confident_kind: np.ndarray
    repeats_scores: np.ndarray
    is_scored: np.ndarray


def unpack_samples(samples: np.ndarray) -> Boundaries:
    """Unpack the rows of `samples` into their fields, for all `SAMPLE_LENGTH` positions."""
    words = samples[:, HEADER_LENGTH:]
    is_reversed = samples[:, sampling.IS_REVERSED] != 0
    bases = (words >> sampling.BASE_SHIFT) % ID_COUNT
    flags = sampling.CONFIDENT_ID, sampling.CONFIDENT_KIND, sampling.REPEATS_SCORES, sampling.IS_SCORED
    is_noise = samples[:, sampling.CHANGE_COUNT] > _MAX_CHANGE_RATE * samples[:, sampling.PAIR_COUNT]
    words = np.where(is_noise[:, None], words & ~(1 << sampling.CONFIDENT_ID | 1 << sampling.CONFIDENT_KIND), words)
    return Boundaries(
        np.arange(len(samples)),
        np.where(is_reversed, -1 - samples[:, sampling.COLUMN], samples[:, sampling.COLUMN]),
        samples[:, sampling.TRACK],
        samples[:, sampling.IS_TARGET] != 0,
        words % ID_COUNT,
        np.where(is_reversed[:, None] & (bases < UNKNOWN_BASE), 3 - bases, bases),
        words >> sampling.KIND_SHIFT & 3,
        *(words >> flag & 1 != 0 for flag in flags),
    )


def find_kind_boundaries(samples: Boundaries) -> Boundaries:
    """Return the boundaries between two runs of one kind each."""
    candidates = _list_candidates(samples, samples.kinds)
    left, right = np.hsplit(candidates.kinds, 2)
    return _drop_token_boundaries(take_rows(candidates, _is_constant(left) & _is_constant(right)))


def find_id_boundaries(samples: Boundaries) -> Boundaries:
    """Return the boundaries between a run of one id and a run of codons. This holds whatever the ids mean."""
    candidates = _list_candidates(samples, samples.ids)
    left, right = np.hsplit(candidates.ids, 2)
    is_boundary = _is_constant(left) & _is_periodic(right[:, _CODON_LENGTH:])
    is_boundary |= _is_constant(right) & _is_periodic(left[:, :-_CODON_LENGTH])
    is_boundary &= (left[:, :_CODON_LENGTH] != right[:, -_CODON_LENGTH:]).any(1)  # or else it is noise within a run
    return _drop_token_boundaries(take_rows(candidates, is_boundary))


def _list_candidates(samples: Boundaries, values: np.ndarray) -> Boundaries:
    """Return each change of `values` in the middle third of `samples` that has only scored positions around it."""
    rows, offsets = np.nonzero(values[:, RADIUS + 1 : -RADIUS] != values[:, RADIUS : -RADIUS - 1])
    indices = rows[:, None], offsets[:, None] + 1 + np.arange(2 * RADIUS)
    candidates = Boundaries(*(field[rows] if field.ndim == 1 else field[indices] for field in samples))
    candidates = candidates._replace(column=np.abs(candidates.column + offsets + 1 + RADIUS))
    return take_rows(candidates, candidates.is_scored.all(1))


def _drop_token_boundaries(boundaries: Boundaries) -> Boundaries:
    """Drop the `boundaries` of a model with one output for each token of several bases, as they are not exact."""
    repeat_counts = boundaries.repeats_scores.sum(1)
    # Scores that were made from labels repeat too, but they change only where the id does.
    is_in_run = boundaries.ids[:, 1:] == boundaries.ids[:, :-1]
    changes_in_run = (is_in_run & ~boundaries.repeats_scores[:, 1:]).any(1)
    boundaries = take_rows(boundaries, ~(changes_in_run & (repeat_counts >= RADIUS)))
    columns = boundaries.column[~boundaries.is_target]
    is_on_grid = np.gcd.reduce(columns - columns[:1]) > 1
    return take_rows(boundaries, boundaries.is_target) if is_on_grid else boundaries


def _is_constant(values: np.ndarray) -> np.ndarray:
    return (values == values[:, :1]).all(1)


def _is_periodic(values: np.ndarray) -> np.ndarray:
    return (values[:, _CODON_LENGTH:] == values[:, :-_CODON_LENGTH]).all(1)
