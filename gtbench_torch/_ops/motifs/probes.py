"""The first-use check of `motifs`: short and long introns, masked runs and unknown bases."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from .types import MotifInputs


def get_configuration(inputs: MotifInputs, counts: Tensor) -> Hashable:
    """Return the properties of `inputs` and `counts` that select the kernel."""
    dtypes = (
        None if track is None else track.dtype for track in (inputs.target, inputs.mask, inputs.dna, inputs.reverse)
    )
    return counts.get_device(), inputs.splice_tables, inputs.target.shape[2:], inputs.ignore_index, *dtypes


def run_probes(
    motifs: Callable[[MotifInputs, Tensor], Tensor | None], device: torch.device, inputs: MotifInputs, _counts: Tensor
) -> list[np.ndarray]:
    """Return the mask and the counts of `motifs` on `device` for a small batch with the types of `inputs`."""
    generator = np.random.default_rng(0)
    intronic = inputs.splice_tables.intronic
    ids = [kinds.argmax() for strand_intronic in intronic for kinds in (strand_intronic, 1 - strand_intronic)]
    lengths = [*generator.integers(2, 9, 21), 2, 5, 5, 600, *generator.integers(2, 9, 20)]
    target = np.stack([np.resize(np.roll(ids, shift), len(lengths)).repeat(lengths) for shift in (0, 2)])
    dna = generator.choice(5, target.shape, p=[0.24, 0.24, 0.24, 0.24, 0.04])
    motif_bases = np.array(np.unravel_index(inputs.splice_tables.motif_matches.argmax(1), [5] * 4)).T
    for run_index, end in enumerate(np.cumsum(lengths)):
        if run_index % 3 and (length := lengths[run_index]) >= 4:
            dna[:, [end - length, end - length + 1, end - 2, end - 1]] = motif_bases
    is_scored, is_labelled = np.ones((2, *target.shape), dtype=bool)
    is_scored[0, 30] = False
    is_labelled[1, 50:53] = False
    if inputs.target.dim() == 3:
        target = (target[..., None] == np.arange(inputs.target.shape[2])) & is_labelled[..., None]
    elif inputs.ignore_index is not None:
        target[~is_labelled] = inputs.ignore_index

    def convert_like(values: np.ndarray, template: Tensor | None) -> Tensor | None:
        return None if template is None else torch.from_numpy(values).to(template.dtype).to(device)

    probe = inputs._replace(
        target=torch.from_numpy(target).to(inputs.target.dtype).to(device),
        mask=convert_like(is_scored, inputs.mask),
        dna=convert_like(dna, inputs.dna),
        reverse=convert_like(np.arange(2), inputs.reverse),
    )
    counts = torch.zeros(2, dtype=torch.int64, device=device)
    return [tensor.cpu().numpy() for tensor in (motifs(probe, counts), counts) if tensor is not None]
