"""The arguments and the statistics of `quantize`."""

from __future__ import annotations

import enum
import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..viterbi.types import SCALE

#: The destination of a part that is not stored.
NO_DESTINATION = -1
#: Gaps are clipped to this value for `Statistic.NEAR_SIGNATURE`.
NEAR_GAP = 4 * SCALE
#: A gap below this value can change that signature by rounding.
UNCERTAIN_GAP = 5 * SCALE
SIGNATURE_LENGTH = 4
WEIGHT_PERIOD = 1 << 16


class Statistic(enum.IntEnum):
    """The columns of the statistics. Of the first four, only whether a value is 0 is defined.

    The weight of a position is ``get_weights()[window_offset % WEIGHT_PERIOD]``. The sign of class ``c`` there is -1 if
    bit ``c % 32`` of the weight is set, and else 1. Class ``c`` adds to entry ``c % SIGNATURE_LENGTH`` of a signature.
    """

    NAN = 0  # positions with a NaN score; the other columns of such a row are undefined
    LOGIT = 1  # positions with a negative score, or with a sum above 1
    FRACTION = 2  # positions whose scores are fractions that sum to 1; undefined unless `LOGIT` is 0
    DNA_MISMATCH = 3  # positions that are not stored, and whose base differs from that of the partner
    DNA_CHECKSUM = 4  # the sum of ``(base + 1) * weight``
    UNCERTAIN = 5  # the number of gaps above 0 and below `UNCERTAIN_GAP`
    SCORE_ERROR = 6  # left at 0, for an error code of the caller
    NEAR_SIGNATURE = 8  # the sums of ``sign * min(gap, NEAR_GAP)``
    SIGNATURE = 12  # the sums of ``sign * gap``


STATISTIC_COUNT = 16


class Parts(NamedTuple):
    """Non-empty intervals of a batch's rows. Each field has one int64 for each part."""

    row: np.ndarray
    column: np.ndarray  # of the position that is read first
    direction: np.ndarray  # 1, or -1 to read the reverse complement
    length: np.ndarray
    window_offset: np.ndarray  # the positions of the row that precede the part in reading direction
    destination: np.ndarray  # the part's first position in ``data``, or `NO_DESTINATION`
    #: For a part without a destination: where another row holds the same positions.
    partner_row: np.ndarray
    partner_column: np.ndarray
    partner_direction: np.ndarray


class QuantizeInputs(NamedTuple):
    """Validated input with at least one part. The tensors may have any strides."""

    scores: Tensor  # float16, bfloat16, float32 or float64 [B, L, C]; read as float32
    dna: Tensor | None  # [B, L] of uint8 or a signed integer type; None stores `ANY_BASE`
    parts: Parts


def get_position_bytes(class_count: int) -> int:
    """Return the size of one position's gaps and base in ``data``."""
    return 2 * class_count + 1


def split_data(data: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    """Return views of the int16 gaps ``[positions, class_count]`` and the uint8 bases ``[positions]`` in `data`."""
    position_count = len(data) // get_position_bytes(class_count)
    gaps, bases = data.split([len(data) - position_count, position_count])
    return gaps.view(torch.int16).view(position_count, class_count), bases


def split_parts(parts: Parts, max_length: int) -> Parts:
    """Return `parts` with each one divided into parts of at most `max_length` positions."""
    if parts.length.max() <= max_length:
        return parts
    counts = -(-parts.length // max_length)
    parts = Parts(*(column.repeat(counts) for column in parts))
    skipped = (np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)) * max_length
    return parts._replace(
        column=parts.column + parts.direction * skipped,
        length=np.minimum(parts.length - skipped, max_length),
        window_offset=parts.window_offset + skipped,
        destination=np.where(parts.destination == NO_DESTINATION, NO_DESTINATION, parts.destination + skipped),
        partner_column=parts.partner_column + parts.partner_direction * skipped,
    )


@functools.cache
def get_weights() -> np.ndarray:
    """Return two periods of pseudo-random int32 weights. Checkpoints hold sums of them, so they must never change."""
    weights = (np.arange(2 * WEIGHT_PERIOD, dtype=np.uint32) % WEIGHT_PERIOD + 1) * np.uint32(0x9E3779B1)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        weights = (weights ^ weights >> 15) * np.uint32(multiplier)
    return (weights ^ weights >> 16).view(np.int32)
