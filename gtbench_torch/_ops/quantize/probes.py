"""The first-use check of `quantize`: stored and checked parts in both directions, with ties and unknown bases."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from .types import NO_DESTINATION, WEIGHT_PERIOD, Parts, QuantizeInputs, Statistic, get_position_bytes

_LENGTH = 150


def get_configuration(inputs: QuantizeInputs, data: Tensor) -> Hashable:
    """Return the properties of `inputs` and `data` that select the kernel."""
    scores, dna, _ = inputs
    return data.get_device(), scores.dtype, scores.shape[2], dna is not None and dna.dtype


def run_probes(
    quantize: Callable[[QuantizeInputs, Tensor], Tensor], device: torch.device, inputs: QuantizeInputs, _data: Tensor
) -> list[np.ndarray]:
    """Return what `quantize` gives on `device` for a small batch with the types of `inputs`."""
    generator = np.random.default_rng(0)
    class_count = inputs.scores.shape[2]
    scores = generator.integers(-320, 32, (4, _LENGTH, class_count)) / 8
    scores[2] = np.eye(class_count)[0] / 2 + np.eye(class_count)[1] / 2  # probabilities
    scores[3, 5, 1] = np.nan
    dna = torch.from_numpy(generator.integers(0, 6, (4, _LENGTH)))
    parts = [
        (0, 3, 1, 140, 3, 70, 0, 0, 1),
        (1, _LENGTH - 1, -1, 70, WEIGHT_PERIOD - 9, 0, 0, 0, 1),
        (1, 79, -1, 80, 70, NO_DESTINATION, 0, 9, 1),
        (2, 0, 1, 9, 0, NO_DESTINATION, 2, 0, 1),
        (3, 0, 1, 9, 0, NO_DESTINATION, 3, 0, 1),
    ]
    probe = QuantizeInputs(
        torch.from_numpy(scores).to(device, inputs.scores.dtype),
        None if inputs.dna is None else dna.to(device, inputs.dna.dtype),
        Parts(*np.array(parts).T),
    )
    data = torch.empty(210 * get_position_bytes(class_count), dtype=torch.uint8, device=device)
    statistics = quantize(probe, data).cpu().numpy()
    flags = statistics[:, : Statistic.DNA_CHECKSUM] != 0
    flags[:, Statistic.FRACTION] &= ~flags[:, Statistic.LOGIT]
    return [data.cpu().numpy(), flags[:3], flags[3, Statistic.NAN], statistics[:3, Statistic.DNA_CHECKSUM :]]
