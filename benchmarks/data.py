"""The settings and the real data that the benchmarks share."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

import numpy as np
import torch

from gtbench_torch import LabelConfig

DATA_DIRECTORY = Path(os.environ.get("GTBENCH_SHARED", "../shared")) / "data"
NETWORK_SCORES_PATH = DATA_DIRECTORY / "arabidopsis" / "scores.npz"
CORE_FAMILIES = ["REGION_DISCOVERY", "STRUCTURAL_COHERENCE", "STATE_TRANSITIONS"]
IGNORE_INDEX = -100
CLASS_COUNT = 15
#: The labels of the network behind `NETWORK_SCORES_PATH`: Tiberius's roles and marks, with different phases.
NETWORK_CONFIG = dataclasses.replace(
    LabelConfig.preset("tiberius"), phases=dict(enumerate((0, 1, 2, 0, 1, 2, 0, 0, 1, 2, 0, 1, 2, 2), start=1))
)


def load_network_scores(row_count: int, length: int) -> dict[str, torch.Tensor]:
    """Load a small network's scores on 400 kb of Arabidopsis, repeated to fill `row_count` rows of `length`.

    Returns:
        The arguments of ``update``: float32 ``preds`` ``[row_count, length, 15]``, int64 ``target`` and uint8 ``dna``.
    """
    with np.load(NETWORK_SCORES_PATH) as file:
        scores, target, dna = (
            torch.from_numpy(np.resize(file[name], (row_count, length, *file[name].shape[2:])))
            for name in ("log_probs", "targets", "dna")
        )
    return {"preds": scores.float(), "target": target.long(), "dna": dna}
