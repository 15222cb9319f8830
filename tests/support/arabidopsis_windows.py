"""A real validation epoch: a network's scores on both strands of 200 kb of Arabidopsis, against BRAKER's genes."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks.data import NETWORK_CONFIG
from gtbench_torch import Decoder, GeneStructureMetrics, Report, Stitched

LENGTH = 16_384
STRIDE = 12_288
#: The positions of each contig in row 0 of the arrays. Row 1 is the reverse complement of row 0.
_CONTIGS = {"X7": range(125_100), "X8": range(125_100, 200_000)}


def make_real_epoch(
    directory: Path, backend: str, device: str, batch_size: int = 32
) -> tuple[Callable[[], Report], list[dict[str, Any]]]:
    """Return a function that decodes, stitches and scores one epoch, and its batches, which are on `device`.

    `directory` contains ``scores.npz`` and ``braker.gtf.gz``.
    """
    batches = list(DataLoader(load_real_windows(directory, LENGTH, STRIDE), batch_size))
    for batch in batches:
        batch |= {name: batch[name].to(device) for name in ("preds", "target", "dna")}
    inner_metric = GeneStructureMetrics(NETWORK_CONFIG, decoder=Decoder(NETWORK_CONFIG), backend=backend)
    metric = Stitched(inner_metric, reference=directory / "braker.gtf.gz").to(device)

    def run_epoch() -> Report:
        metric.reset()
        for batch in batches:
            metric.update(**batch)
        return metric.report()

    return run_epoch, batches


def load_real_windows(directory: Path, window_length: int | None = None, stride: int = 1) -> list[dict[str, Any]]:
    """Return the arguments of ``Stitched.update`` for each window of ``scores.npz`` in `directory`.

    A contig's last window is shifted to end with the contig. Without `window_length`, each contig is one window.
    """
    with np.load(directory / "scores.npz") as file:
        scores, target, dna = (torch.from_numpy(file[name]) for name in ("log_probs", "targets", "dna"))
    tracks = {"preds": scores, "target": target.long(), "dna": dna}
    windows = []
    for name, span in _CONTIGS.items():
        length = window_length or len(span)
        starts = *range(0, len(span) - length, stride), len(span) - length
        for index, start in enumerate(starts):
            for row, offset in enumerate((span[start], dna.shape[1] - span[start] - length)):
                metadata = {"ids": name, "starts": start + row * (length - 1), "flipped": row == 1}
                metadata |= {"n_windows": len(starts), "window_index": index}
                windows.append(metadata | {key: track[row, offset : offset + length] for key, track in tracks.items()})
    return windows
