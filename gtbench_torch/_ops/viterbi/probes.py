"""The first-use check of `viterbi`: a small batch with masked runs, ties, unknown bases and short genes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from .types import ViterbiInputs

#: `min_intron_interior` is a run-time value, and a larger one would leave these rows without introns and chunks.
MAX_PROBE_INTRON_INTERIOR = 75


def get_configuration(inputs: ViterbiInputs, labels: Tensor) -> Hashable:
    """Return the properties of `inputs` and `labels` that select the kernels."""
    scores, dna, mask, reverse, grammar = inputs
    return labels.get_device(), grammar, scores.dtype, dna is not None and dna.dtype, mask is None, reverse is None


def run_probes(
    viterbi: Callable[[ViterbiInputs, Tensor], None], device: torch.device, inputs: ViterbiInputs, _labels: Tensor
) -> list[np.ndarray]:
    """Return the labels that `viterbi` writes on `device` for a small batch with the types of `inputs`."""
    generator = np.random.default_rng(0)
    shape = (2, 300)
    levels = generator.integers(-6, 1, (shape[0], shape[1] // 6, inputs.grammar.classes)).repeat(6, 1)
    scores = torch.from_numpy(levels + generator.integers(-2, 1, levels.shape)).to(device, inputs.scores.dtype)
    dna = torch.from_numpy(generator.choice(5, shape, p=[0.3, 0.08, 0.3, 0.3, 0.02]))
    mask = torch.from_numpy(generator.random(shape) > 0.01)
    probe = ViterbiInputs(
        scores,
        None if inputs.dna is None else dna.to(device, inputs.dna.dtype),
        None if inputs.mask is None else mask.to(device, torch.uint8),
        None if inputs.reverse is None else torch.tensor([0, 1], dtype=torch.uint8, device=device),
        dataclasses.replace(
            inputs.grammar, min_intron_interior=min(inputs.grammar.min_intron_interior, MAX_PROBE_INTRON_INTERIOR)
        ),
    )
    labels = torch.empty(shape, dtype=torch.int64, device=device)
    viterbi(probe, labels)
    return [labels.cpu().numpy()]
