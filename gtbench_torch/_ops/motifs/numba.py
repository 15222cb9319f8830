"""Count the target's splice motifs in one compiled loop, which skips uniform blocks of positions."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..numba_compile import kernel
from ..viterbi.types import UNKNOWN_BASE
from .types import ALPHABET_SIZE, MATCH, MIN_INTRON_LENGTH, UNDECIDED, MotifInputs

_BLOCK_LENGTH = 64
_MASKED = 2
_INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_NUMBA_DTYPES = (*_INTEGER_DTYPES, torch.float32, torch.float64)


def motifs(inputs: MotifInputs, counts: Tensor) -> Tensor | None:
    """Return the mask of scored positions of `inputs`, or None, and add its intron and motif counts to `counts`."""
    labels, is_scored = _read_labels_and_mask(inputs)
    if inputs.dna is not None:
        reverse = np.zeros(len(labels), dtype=np.uint8) if inputs.reverse is None else inputs.reverse.numpy()
        counts.numpy()[:] += _count_motifs(
            labels,
            is_scored,
            inputs.dna.numpy(),
            reverse,
            inputs.splice_tables.intronic,
            inputs.splice_tables.motif_matches,
        )
    return None if is_scored is None else torch.from_numpy(is_scored)


def _read_labels_and_mask(inputs: MotifInputs) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the integer labels ``[B, L]`` of `inputs`, and the uint8 mask of scored positions or None."""
    target = inputs.target
    mask = inputs.mask
    ignore_index = inputs.ignore_index
    if target.dim() == 3:
        labels = _find_hot_channels((target if target.dtype in _NUMBA_DTYPES else target.float()).numpy())
        ignore_index = -1
    else:
        labels = (target if target.dtype in _INTEGER_DTYPES else target.long()).numpy()
    # NumPy compares several times as fast as torch.
    is_scored = None if mask is None else mask.numpy() == 1 if mask.dtype in _NUMBA_DTYPES else (mask == 1).numpy()
    if ignore_index is not None:
        is_kept = labels != ignore_index
        is_scored = is_kept if is_scored is None else is_kept & is_scored
    return labels, None if is_scored is None else is_scored.view(np.uint8)


@kernel
def _find_hot_channels(one_hot):
    """Return a channel of `one_hot` that holds 1 at each position, or -1. The previous channel is tested first."""
    row_count, length, channel_count = one_hot.shape
    labels = np.empty((row_count, length), dtype=np.int32)
    hot_channel = 0
    for row in range(row_count):
        for position in range(length):
            if hot_channel < 0 or one_hot[row, position, hot_channel] != 1:
                hot_channel = channel_count - 1
                while hot_channel >= 0 and one_hot[row, position, hot_channel] != 1:
                    hot_channel -= 1
            labels[row, position] = hot_channel
    return labels


@kernel
def _classify_position(labels, is_scored, row, position, intronic):
    """Return 1 if `position` of `row` is intronic, `_MASKED` if it is not scored, and else 0."""
    kind = intronic[min(np.uint64(np.int64(labels[row, position])), np.uint64(len(intronic) - 1))]
    if is_scored is not None and not is_scored[row, position]:
        return np.uint8(_MASKED)
    return kind


@kernel
def _is_uniform_block(kind, labels, is_scored, row, start, intronic, min_id, max_id):
    """Return True only if all positions of the block at `start` have `kind`. False is inconclusive.

    All intronic ids lie from `min_id` to `max_id`.
    """
    if _classify_position(labels, is_scored, row, start, intronic) != kind:
        return False
    first = np.uint64(start)
    differs = False
    if is_scored is not None:
        for offset in range(np.uint64(_BLOCK_LENGTH)):
            differs |= is_scored[row, first + offset] != is_scored[row, first]
        if differs or kind == _MASKED:
            return not differs
    may_be_intron = False
    for offset in range(np.uint64(_BLOCK_LENGTH)):
        label = labels[row, first + offset]
        differs |= label != labels[row, first]
        may_be_intron |= (label >= min_id) & (label <= max_id)
    return not (differs and may_be_intron)


@kernel
def _count_motifs(labels, is_scored, dna, reverse, intronic, motif_matches):
    """Return the number of introns in `labels`, and the number of those that have a splice motif in `dna`."""
    row_count, length = labels.shape
    intron_count = motif_count = 0
    for strand in range(len(intronic)):
        strand_intronic = intronic[strand]
        min_id = strand_intronic.argmax()
        max_id = len(strand_intronic) - 1 - strand_intronic[::-1].argmax()
        for row in range(row_count):
            previous_kind = np.uint8(_MASKED)
            intron_start = -1
            for start in range(0, length, _BLOCK_LENGTH):
                if start + _BLOCK_LENGTH <= length and _is_uniform_block(
                    previous_kind, labels, is_scored, row, start, strand_intronic, min_id, max_id
                ):
                    continue
                for position in range(start, min(start + _BLOCK_LENGTH, length)):
                    kind = _classify_position(labels, is_scored, row, np.uint64(position), strand_intronic)
                    if kind == previous_kind:
                        continue
                    if kind == 0 and intron_start >= 0 and position - intron_start >= MIN_INTRON_LENGTH:
                        ends = 0
                        for column in (intron_start, intron_start + 1, position - 2, position - 1):
                            base = int(dna[row, column])
                            ends = ends * ALPHABET_SIZE + (base if 0 <= base < UNKNOWN_BASE else UNKNOWN_BASE)
                        match = motif_matches[reverse[row] ^ strand, ends]
                        intron_count += match != UNDECIDED
                        motif_count += match == MATCH
                    previous_kind, intron_start = kind, position if kind == 1 and previous_kind == 0 else -1
    return intron_count, motif_count
