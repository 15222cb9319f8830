"""Time the metrics on one batch: of scores against their argmax, and of labels against a confusion matrix."""

from __future__ import annotations

import argparse
import warnings

import torch
from torch import Tensor
from torchmetrics.classification import MulticlassConfusionMatrix

from gtbench_torch import Decoder, GeneStructureMetrics, LabelConfig, simulate

from .data import CLASS_COUNT, CORE_FAMILIES, IGNORE_INDEX, NETWORK_CONFIG, NETWORK_SCORES_PATH, load_network_scores
from .machine import add_device_argument, check_reports_equal, describe_machine, get_native_backend
from .timing import measure_min_seconds, parse_positive_int, print_ratio

TIBERIUS = LabelConfig.preset("tiberius")

Batch = dict[str, Tensor]


def simulate_labels(row_count: int, length: int) -> Batch:
    """Return int64 ``preds`` and ``target`` of ``simulate.CONFIG``. The prediction has shifted boundaries."""
    target = simulate.simulate_genome(row_count * length)
    tracks = {"preds": simulate.shift_boundaries(target), "target": target}
    return {key: torch.from_numpy(track).view(row_count, length).long() for key, track in tracks.items()}


def convert_to_scores(labels: Batch) -> Batch:
    """Convert `labels` to float32 scores ``[B, L, 15]`` and a target of `TIBERIUS`, whose coding ids cycle."""
    frame = torch.arange(labels["target"].shape[1]) % 3
    preds, target = (
        torch.where(labels[key] == simulate.EXON, 4 + frame, (labels[key] == simulate.INTRON).long())
        for key in ("preds", "target")
    )
    scores = torch.randn(*preds.shape, CLASS_COUNT, generator=torch.Generator().manual_seed(0))
    return {"preds": scores.scatter_(2, preds[..., None], 9.0), "target": target}


def time_batch(case: str, config: LabelConfig, cpu_batch: Batch, args: argparse.Namespace, class_dim: int = 2) -> None:
    """Print the time for each update with `cpu_batch` on ``args.device``, and check a GPU's result against the CPU's.

    A batch with ``dna`` is decoded and scored with the default families. Any other is scored with the core families,
    and the time includes ``compute()``.
    """
    is_decoded = "dna" in cpu_batch
    options = {"decoder": Decoder(config)} if is_decoded else {"metrics": CORE_FAMILIES, "ignore_index": IGNORE_INDEX}
    metric = GeneStructureMetrics(config, backend=get_native_backend(args.device), **options).to(args.device)
    batch = {key: tensor.to(args.device) for key, tensor in cpu_batch.items()}
    has_scores = batch["preds"].is_floating_point()
    confusion_matrix = MulticlassConfusionMatrix(len(config.label_names), validate_args=False).to(args.device)

    def run_metric() -> None:
        if not is_decoded:
            metric.reset()
        for _ in range(args.updates):
            metric.update(**batch)
        if not is_decoded:
            metric.compute()

    def run_baseline() -> None:
        for _ in range(args.updates):
            if has_scores:
                batch["preds"].argmax(class_dim)
            else:
                confusion_matrix.update(**batch)

    synchronize = torch.get_device_module(args.device).synchronize
    seconds, baseline_seconds = measure_min_seconds(
        run_metric, run_baseline, repeats=args.repeats, synchronize=synchronize
    )
    baseline = "argmax" if has_scores else "MulticlassConfusionMatrix"
    case = f"{case} {list(batch['preds'].shape)}"
    print_ratio(case, seconds / args.updates, baseline, baseline_seconds / args.updates)

    if args.device != "cpu":
        metric.reset()
        metric.update(**batch)
        cpu_metric = GeneStructureMetrics(config, backend="numba", **options)
        cpu_metric.update(**cpu_batch)
        check_reports_equal(case, metric.report(), cpu_metric.report())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.update", description=__doc__)
    add_device_argument(parser)
    parser.add_argument("--rows", type=parse_positive_int, default=32, help="rows in the batch")
    parser.add_argument("--length", type=parse_positive_int, default=16_384, help="positions in each row")
    parser.add_argument("--updates", type=parse_positive_int, default=1, help="updates in each timed run")
    parser.add_argument("--repeats", type=parse_positive_int, default=25, help="timed runs; the shortest is printed")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", category=UserWarning, module=__name__)  # compute() warns about the data
    print(describe_machine(), end="\n\n", flush=True)

    labels = simulate_labels(args.rows, args.length)
    batch = convert_to_scores(labels)
    time_batch("int64 labels", simulate.CONFIG, labels, args)
    time_batch("float32 scores", TIBERIUS, batch, args)
    time_batch("float32 scores", TIBERIUS, batch | {"preds": batch["preds"].mT.contiguous()}, args, class_dim=1)
    time_batch("bfloat16 scores", TIBERIUS, batch | {"preds": batch["preds"].bfloat16()}, args)
    if NETWORK_SCORES_PATH.is_file():
        time_batch("Decoded real scores", NETWORK_CONFIG, load_network_scores(args.rows, args.length), args)
    else:
        dna = simulate.simulate_dna(labels["target"].byte().ravel().numpy())
        time_batch(
            "Decoded simulated scores", TIBERIUS, batch | {"dna": torch.from_numpy(dna).view(args.rows, -1)}, args
        )


if __name__ == "__main__":
    main()
