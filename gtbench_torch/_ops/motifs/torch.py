"""Count the target's splice motifs with tensor operations."""

from __future__ import annotations

import torch
from torch import Tensor

from ..viterbi.types import UNKNOWN_BASE
from .types import ALPHABET_SIZE, MATCH, MIN_INTRON_LENGTH, UNDECIDED, MotifInputs

_MASKED = 2


def motifs(inputs: MotifInputs, counts: Tensor) -> Tensor | None:
    """Return the mask of scored positions of `inputs`, or None, and add its intron and motif counts to `counts`."""
    with torch.inference_mode():  # the counts may have been made in it
        labels, is_scored = _read_labels_and_mask(inputs)
        if inputs.dna is not None:
            for strand in range(len(inputs.splice_tables.intronic)):
                counts += _count_motifs(inputs, inputs.dna, labels, is_scored, strand).to(counts.device)
        return is_scored


def _read_labels_and_mask(inputs: MotifInputs) -> tuple[Tensor, Tensor | None]:
    """Return the int64 labels ``[B, L]`` of `inputs`, and the uint8 mask of scored positions or None."""
    conditions = [] if inputs.mask is None else [inputs.mask == 1]
    if inputs.target.dim() == 3:
        any_hot, labels = (inputs.target == 1).view(torch.uint8).max(dim=2)
        conditions.append(any_hot != 0)
    else:
        labels = inputs.target.long()
        if inputs.ignore_index is not None:
            conditions.append(labels != inputs.ignore_index)
    if not conditions:
        return labels, None
    return labels, (conditions[0] & conditions[-1]).view(torch.uint8)


def _count_motifs(inputs: MotifInputs, dna: Tensor, labels: Tensor, is_scored: Tensor | None, strand: int) -> Tensor:
    """Return the number of introns of `strand` in `labels`, and the number that have a splice motif in `dna`."""
    intronic, motif_matches = inputs.splice_tables.get_device_tables(labels.device)
    kinds = intronic[strand][labels.clamp(-1, intronic.shape[1] - 1)]
    if is_scored is not None:
        kinds.masked_fill_(is_scored == 0, _MASKED)
    # Each change lies between `column` and the next column. An intron lies between two consecutive changes.
    row, column = (kinds[:, 1:] != kinds[:, :-1]).nonzero().unbind(1)
    left = kinds[row, column]
    right = kinds[row, column + 1]
    is_intron = (left[:-1] == 0) & (right[:-1] == 1) & (right[1:] == 0) & (row[:-1] == row[1:])
    is_intron &= column[1:] - column[:-1] >= MIN_INTRON_LENGTH
    row = row[1:][is_intron]
    first = column[:-1][is_intron] + 1
    last = column[1:][is_intron]
    ends = torch.zeros_like(row)
    for position in (first, first + 1, last - 1, last):
        base = dna[row, position].long()
        ends = ends * ALPHABET_SIZE + base.clamp(max=UNKNOWN_BASE).masked_fill_(base < 0, UNKNOWN_BASE)
    is_reversed = strand if inputs.reverse is None else inputs.reverse[row].long() ^ strand
    matches = motif_matches[is_reversed, ends]
    return torch.stack([(matches != UNDECIDED).sum(), (matches == MATCH).sum()])
