"""Count the GPU decoder's serial instructions in the simulator: the sum of each launch's longest warp."""

import numpy as np
import torch

from gtbench_torch import Annotation, Decoder, LabelConfig, simulate

#: The positions of a row outside its long interval.
FLANK_LENGTH = 1000


def make_long_interval_row(preset, content, length):
    """Return the config, confident scores and DNA of one row with an interval of `length` bases.

    `content` is "background", "intron", or "N" for unknown bases with equal scores.
    """
    config = LabelConfig.preset(preset)
    track = np.full(length + FLANK_LENGTH, simulate.BACKGROUND, np.uint8)
    if "intron" in content:
        track[400:-400] = simulate.EXON
        track[500:-500] = simulate.INTRON
        track[-400] = simulate.EXON  # makes the CDS length a multiple of 3
    target = Annotation.from_labels({"row": track}, simulate.CONFIG).tracks(config, fine=True)
    scores = torch.randn(len(track), {"tiberius": 15, "helixer": 4}[preset], generator=torch.Generator().manual_seed(0))
    scores[torch.arange(len(track)), target.labels("row", 0, len(track), "+").long()] += 6
    dna = torch.from_numpy(simulate.simulate_dna(track))
    if "N" in content:
        dna[510:-510] = 4
    if content == "N":
        scores[510:-510] = 0  # all paths keep the same score
    return config, scores[None], dna[None]


def count_serial_instructions(gpu, config, scores, dna):
    """Decode `scores` on the simulated `gpu`, check the labels against Numba's, and count the serial instructions."""
    decoder = Decoder(config, class_dim=-1, backend="triton")
    decoder(scores[:, :10], dna[:, :10])  # the first call also launches the kernel check
    gpu.launches.clear()
    labels = decoder(scores, dna)
    assert torch.equal(labels, Decoder(config, class_dim=-1, backend="numba")(scores, dna))
    return sum(launch.max_warp_instructions for launch in gpu.launches)
