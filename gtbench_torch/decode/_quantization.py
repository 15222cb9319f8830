"""Quantize parts of a batch as a decoder reads them, and find invalid scores from the statistics."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from .._ops.backends import choose_backend
from .._ops.devices import allocate_bytes, copy_from_host, get_run_device
from .._ops.quantize.types import NO_DESTINATION, Parts, QuantizeInputs, Statistic, get_position_bytes
from .._ops.viterbi.types import ScoreErrorCode
from ._decoder import (
    Decoder,
    convert_to_logits,
    find_channels_without_role,
    get_decoder_backend,
    get_grammars,
    mark_channels_without_role,
)


def quantize_parts(
    decoder: Decoder, scores: Tensor, bases: Tensor | None, parts: Parts, backend_name: str
) -> tuple[Tensor, Tensor]:
    """Return the data and the statistics of `quantize` for `parts` of validated `scores`. It does not synchronize."""
    device = get_run_device(scores.device)
    class_count = scores.shape[2]
    get_grammars(decoder, class_count)  # which raises if no id fits some base
    if device != scores.device:
        scores = scores.to(device)
        bases = None if bases is None else bases.to(device)
    length = int(parts.length[parts.destination != NO_DESTINATION].sum())
    data = allocate_bytes(length * get_position_bytes(class_count), device)
    backend = choose_backend(get_decoder_backend(decoder, backend_name), device.type)
    statistics = backend.quantize(QuantizeInputs(convert_to_logits(decoder, scores), bases, parts), data)
    if find_channels_without_role(decoder, scores):
        labels = scores.new_zeros(scores.shape[:2], dtype=torch.int64)
        mark_channels_without_role(decoder, scores, copy_from_host(_make_mask(parts, scores.shape), device), labels)
        statistics[:, Statistic.SCORE_ERROR] = labels.amin(1)
    return data, statistics


def find_score_error(statistics: np.ndarray) -> int:
    """Return the `ScoreErrorCode` or the `NO_ROLE` code for the `statistics` of one batch, or 0 if it is valid."""
    is_present = statistics.any(0)
    if is_present[Statistic.NAN]:
        return ScoreErrorCode.NAN
    if is_present[Statistic.FRACTION] and not is_present[Statistic.LOGIT]:
        return ScoreErrorCode.PROBABILITIES
    return int(statistics[:, Statistic.SCORE_ERROR].min()) if is_present[Statistic.SCORE_ERROR] else 0


def _make_mask(parts: Parts, shape: torch.Size) -> Tensor:
    """Return uint8 ``[B, L]`` on the CPU, with 1 at the positions of `parts`."""
    changes = np.zeros((shape[0], shape[1] + 1), dtype=np.int8)
    first_columns = np.minimum(parts.column, parts.column + parts.direction * (parts.length - 1))
    changes[parts.row, first_columns] += 1
    changes[parts.row, first_columns + parts.length] -= 1
    return torch.from_numpy(changes.cumsum(1, dtype=np.int8).view(np.uint8)[:, :-1])
