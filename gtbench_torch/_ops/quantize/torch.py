"""Quantize with tensor operations, on any device."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..viterbi.torch_scores import classify_positions, quantize_scores
from ..viterbi.types import ANY_BASE, UNKNOWN_BASE
from .types import (
    NEAR_GAP,
    NO_DESTINATION,
    SIGNATURE_LENGTH,
    STATISTIC_COUNT,
    UNCERTAIN_GAP,
    WEIGHT_PERIOD,
    Parts,
    QuantizeInputs,
    Statistic,
    get_weights,
    split_data,
    split_parts,
)

#: About this many scores are quantized together.
_CHUNK_SIZE = 1 << 21


def quantize(inputs: QuantizeInputs, data: Tensor) -> Tensor:
    """Write the parts of `inputs` to `data`, and return the int32 statistics ``[rows, STATISTIC_COUNT]``."""
    row_count, _, class_count = inputs.scores.shape
    chunk_length = max(_CHUNK_SIZE // class_count, 1)
    parts = split_parts(inputs.parts, chunk_length)
    statistics = torch.zeros(row_count, STATISTIC_COUNT, dtype=torch.int64, device=data.device)
    chunk_indices = (parts.length.cumsum() - parts.length) // chunk_length
    for chunk in np.split(np.stack(parts), np.flatnonzero(np.diff(chunk_indices)) + 1, axis=1):
        _quantize_chunk(inputs._replace(parts=Parts(*chunk)), data, statistics)
    return statistics.int()


def _quantize_chunk(inputs: QuantizeInputs, data: Tensor, statistics: Tensor) -> None:
    """Write the parts of `inputs` to `data`, and add their sums to `statistics`."""
    scores, dna, parts = inputs
    class_count = scores.shape[2]
    device = data.device

    def expand(first_values: np.ndarray, strides: np.ndarray | int = 0) -> Tensor:
        """Return ``first_values[part] + strides[part] * i`` for position ``i`` of each part."""
        strides = np.broadcast_to(strides, first_values.shape)
        origins = first_values - strides * (parts.length.cumsum() - parts.length)
        values = origins.repeat(parts.length) + strides.repeat(parts.length) * np.arange(parts.length.sum())
        return torch.from_numpy(values).to(device)

    rows = expand(parts.row)
    columns = expand(parts.column, parts.direction)
    is_stored = expand(parts.destination) != NO_DESTINATION
    weights = torch.from_numpy(get_weights()).to(device)[expand(parts.window_offset, 1) % WEIGHT_PERIOD].long()
    position_scores = scores[rows, columns].float()  # [positions, classes]
    gaps = -quantize_scores(position_scores)
    values = statistics.new_zeros(len(rows), STATISTIC_COUNT)

    bases = torch.full_like(rows, ANY_BASE)
    if dna is not None:
        bases = _read_bases(dna, rows, columns, expand(parts.direction))
        is_checked = parts.destination == NO_DESTINATION
        partner_bases = _read_bases(
            dna,
            expand(parts.partner_row * is_checked),
            expand(parts.partner_column * is_checked, parts.partner_direction * is_checked),
            expand(parts.partner_direction),
        )
        values[:, Statistic.DNA_MISMATCH] = (bases != partner_bases) & ~is_stored

    values[:, Statistic.NAN] = position_scores.isnan().any(1)
    values[:, Statistic.LOGIT], values[:, Statistic.FRACTION] = classify_positions(position_scores)
    values[:, Statistic.DNA_CHECKSUM] = (bases + 1) * weights
    values[:, Statistic.UNCERTAIN] = ((gaps > 0) & (gaps < UNCERTAIN_GAP)).sum(1)
    classes = torch.arange(class_count, device=device)
    signs = 1 - 2 * (weights[:, None] >> classes % 32 & 1)
    values.index_add_(1, Statistic.NEAR_SIGNATURE + classes % SIGNATURE_LENGTH, signs * gaps.clamp(max=NEAR_GAP))
    values.index_add_(1, Statistic.SIGNATURE + classes % SIGNATURE_LENGTH, signs * gaps)
    statistics.index_add_(0, rows, values)

    stored_gaps, stored_bases = split_data(data, class_count)
    destinations = expand(parts.destination, 1)[is_stored]
    stored_gaps[destinations] = gaps[is_stored].short()
    stored_bases[destinations] = bases[is_stored].byte()


def _read_bases(dna: Tensor, rows: Tensor, columns: Tensor, directions: Tensor) -> Tensor:
    """Return the bases of `dna` at `rows` and `columns`, complemented where `directions` is negative."""
    bases = dna[rows, columns].long()
    return torch.where(directions < 0, 3 - bases, bases).masked_fill_((bases < 0) | (bases > 3), UNKNOWN_BASE)
