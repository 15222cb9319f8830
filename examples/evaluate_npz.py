"""Score predicted labels on several ranks. Both .npz files hold one 1-D array for each sequence, under the same keys.

torchrun --standalone --nproc-per-node 2 -m examples.evaluate_npz truth.npz preds.npz --json scores.json
"""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from gtbench_torch import GeneStructureMetrics, LabelConfig
from gtbench_torch.distributed import EvalSampler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", type=Path)
    parser.add_argument("preds", type=Path)
    parser.add_argument("--labels", type=int, nargs=3, default=[0, 1, 2], metavar=("BACKGROUND", "EXON", "INTRON"))
    parser.add_argument("--json", type=Path, help="write the full report to this file")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this program with torchrun")

    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):  # NCCL needs a GPU for each rank
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl")
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")

    background, exon, intron = args.labels
    config = LabelConfig(background_label=background, exon_label=exon, intron_label=intron)
    metric = GeneStructureMetrics(config, details=True).to(device)
    with np.load(args.target) as target, np.load(args.preds) as preds:
        names = target.files
        if unpaired := set(names) ^ set(preds.files):
            parser.error(f"only one of target and preds has the key {min(unpaired)!r}")
        for index in EvalSampler(names):  # this rank's indices; a DataLoader takes it as sampler=
            name = names[index]
            rows = (torch.as_tensor(file[name], device=device) for file in (preds, target))
            metric.update(*rows, ids=[name])

    report = metric.report()  # on every rank, as it syncs
    if dist.get_rank() == 0:
        print(report)
        if args.json:
            args.json.write_text(json.dumps(report.to_dict()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
