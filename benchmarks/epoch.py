"""Measure a validation epoch of `Stitched` with a decoder and a reference, on a real network's repeated scores."""

from __future__ import annotations

import argparse
import multiprocessing
import random
import sys
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from gtbench_torch import Annotation, Decoder, Stitched

from .data import CLASS_COUNT, NETWORK_CONFIG, NETWORK_SCORES_PATH, load_network_scores
from .machine import add_device_argument, check_reports_equal, describe_machine
from .memory import ExtraMemory, measure_temporary_file_bytes
from .timing import measure_min_seconds, parse_positive_int, print_ratio

WINDOW_LENGTH = 16_384
STRIDE = 8_192
BATCH_SIZE = 32
#: The real scores repeat after this many positions.
_PERIOD = 48 * STRIDE


class Genome:
    """`strand_count` strands of `length` positions, alternately plus and minus, in the windows of `GenomeWindows`."""

    def __init__(self, strand_count: int, length: int, dtype: str = "float32", device: str = "cpu") -> None:
        tracks = {key: rows[0] for key, rows in load_network_scores(1, _PERIOD).items()}
        tracks["preds"] = tracks["preds"].to(getattr(torch, dtype))
        self._tracks = {key: torch.cat([track, track[:WINDOW_LENGTH]]).to(device) for key, track in tracks.items()}
        self._device = device
        self._strand_count = strand_count
        self.window_count = length // STRIDE - 1

    def make_batches(self, shuffle: bool = False) -> Iterator[dict[str, Any]]:
        """Yield the arguments of each ``Stitched.update``, with every tensor on the device, as under Lightning."""
        windows = [(strand, index) for strand in range(self._strand_count) for index in range(self.window_count)]
        if shuffle:
            windows = random.Random(0).sample(windows, len(windows))
        for batch_start in range(0, len(windows), BATCH_SIZE):
            strands, indices = torch.tensor(
                windows[batch_start : batch_start + BATCH_SIZE], device=self._device
            ).T.contiguous()
            flipped = strands % 2 == 1
            offsets = (torch.where(flipped, self.window_count - 1 - indices, indices) * STRIDE % _PERIOD).tolist()
            batch = {
                key: torch.stack([track[offset : offset + WINDOW_LENGTH] for offset in offsets])
                for key, track in self._tracks.items()
            }
            yield batch | {
                "mask": torch.ones_like(batch["dna"], dtype=torch.bool),
                "ids": [f"chr{strand // 2}" for strand in strands.tolist()],
                "starts": indices * STRIDE + flipped * (WINDOW_LENGTH - 1),
                "flipped": flipped,
                "n_windows": torch.full_like(indices, self.window_count),
                "window_index": indices,
                "window_group": torch.zeros_like(indices),
            }

    def make_reference(self) -> Annotation:
        """Return the target's genes on all strands."""
        length = (self.window_count + 1) * STRIDE
        track = self._tracks["target"][:_PERIOD].byte().cpu().repeat(-(-length // _PERIOD))[:length]
        tracks = {
            (f"chr{strand // 2}", "+-"[strand % 2]): track.flip(0) if strand % 2 else track
            for strand in range(self._strand_count)
        }
        return Annotation.from_labels(tracks, NETWORK_CONFIG)


class GeneFinder(nn.Module):
    """An untrained network of Tiberius's size. Its forward pass is the baseline for an epoch on a GPU."""

    def __init__(self, width: int = 128, pooling: int = 9, hidden_size: int = 372) -> None:
        super().__init__()
        self.pooling = pooling
        self.embedding = nn.Embedding.from_pretrained(torch.eye(5))
        shapes = (5, 3), (width, 9), (width, 9)
        self.convolutions = nn.ModuleList(nn.Conv1d(inputs, width, size, padding="same") for inputs, size in shapes)
        self.projection = nn.Linear(pooling * width, 2 * hidden_size)
        self.lstm = nn.LSTM(2 * hidden_size, hidden_size, num_layers=2, batch_first=True, bidirectional=True)
        self.classifier = nn.Linear(2 * hidden_size, pooling * CLASS_COUNT)

    def forward(self, dna: Tensor) -> Tensor:
        row_count, length = dna.shape
        features = self.embedding(nn.functional.pad(dna.long(), (0, -length % self.pooling))).mT
        for convolution in self.convolutions:
            features = convolution(features).relu()
        hidden, _ = self.lstm(self.projection(features.mT.unflatten(1, (-1, self.pooling)).flatten(2)))
        return self.classifier(hidden).reshape(row_count, -1, CLASS_COUNT)[:, :length]


def make_metric(reference: Annotation, device: str = "cpu", keep_scores: bool = False) -> Stitched[None]:
    return Stitched(NETWORK_CONFIG, reference=reference, keep_scores=keep_scores).to(device)


def run_epoch(metric: Stitched[None], batches: Iterable[dict[str, Any]]) -> None:
    metric.reset()
    for batch in batches:
        metric.update(**batch)
    metric.compute()


def run_argmax(batches: Iterable[dict[str, Any]]) -> None:
    for batch in batches:
        batch["preds"].argmax(2)


def time_epoch(case: str, length: int, args: argparse.Namespace) -> None:
    """Print the time of an epoch on strands of `length` positions, against the argmax of its batches.

    On a GPU, also print its ratio to a network's forward pass, and check the result against the CPU's.
    """
    genome = Genome(args.strands, length, args.dtype, args.device)
    reference = genome.make_reference()
    metric = make_metric(reference, args.device)
    batches = list(genome.make_batches(args.shuffle))
    options = {"repeats": args.repeats, "synchronize": torch.get_device_module(args.device).synchronize}
    seconds, argmax_seconds = measure_min_seconds(
        lambda: run_epoch(metric, batches), lambda: run_argmax(batches), **options
    )
    print_ratio(case, seconds, "argmax", argmax_seconds)
    if args.device != "cpu":
        network = GeneFinder().to(args.device, torch.bfloat16).eval()
        with torch.inference_mode():
            (forward_seconds,) = measure_min_seconds(lambda: network(batches[0]["dna"]), **options)
        print_ratio(case, seconds, "the forward pass", len(batches) * forward_seconds)
        cpu_metric = make_metric(reference)
        run_epoch(cpu_metric, Genome(args.strands, length, args.dtype).make_batches(args.shuffle))
        check_reports_equal(case, metric.report(), cpu_metric.report())


def time_tuning(case: str, length: int, args: argparse.Namespace) -> None:
    """Print the time of ``tune`` with 20 settings, against one ``predictions(decoder=...)``."""
    genome = Genome(args.strands, length, args.dtype, args.device)
    metric = make_metric(genome.make_reference(), args.device, keep_scores=True)
    run_epoch(metric, genome.make_batches(args.shuffle))
    grid = {"gene_penalty": [0, 5, 20, 40, 60], "intron_penalty": [0, 1, 2, 4]}
    decoder = Decoder(NETWORK_CONFIG, gene_penalty=1)
    seconds, decoding_seconds = measure_min_seconds(
        lambda: metric.tune(grid, progress=False),
        lambda: metric.predictions(decoder=decoder),
        repeats=args.repeats,
        synchronize=torch.get_device_module(args.device).synchronize,
    )
    print_ratio(f"{case}, tune with 20 settings", seconds, "one decoding", decoding_seconds)


def measure_memory(case: str, length: int, args: argparse.Namespace) -> None:
    """Print an epoch's peak memory and disk space, from a new process, which has no freed memory to reuse."""
    reference = Genome(args.strands, length).make_reference()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(f"{case}: {pool.submit(_describe_epoch_memory, length, reference, args).result()}", flush=True)


def _describe_epoch_memory(length: int, reference: Annotation, args: argparse.Namespace) -> str:
    """Run an epoch whose batches are created on demand, and describe its peak usage beyond that at its start."""
    warnings.simplefilter("ignore")
    warmup_genome = Genome(1, min(length, 5_000_000), args.dtype, args.device)
    run_epoch(make_metric(reference, args.device), warmup_genome.make_batches())
    genome = Genome(args.strands, length, args.dtype, args.device)
    metric = make_metric(reference, args.device)
    if args.device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        initial_gpu_bytes = torch.cuda.memory_allocated()
    memory = ExtraMemory()
    disk_bytes = 0
    for batch in genome.make_batches(args.shuffle):
        metric.update(**batch)
        disk_bytes = max(disk_bytes, measure_temporary_file_bytes())
    metric.compute()
    description = f"{memory.get_peak_megabytes():,.0f} MB of extra host memory"
    if args.device != "cpu":
        description += f", {(torch.cuda.max_memory_allocated() - initial_gpu_bytes) / 1e6:,.0f} MB of GPU memory"
    score_count = CLASS_COUNT * WINDOW_LENGTH * args.strands * genome.window_count
    return f"{description}, {disk_bytes / score_count:.2g} bytes of disk for each score"


def main() -> None:
    measurements = {"time": time_epoch, "memory": measure_memory, "tune": time_tuning}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.epoch", description=__doc__)
    add_device_argument(parser)
    parser.add_argument("--measure", nargs="+", choices=list(measurements), default=["time"])
    parser.add_argument("--strands", type=parse_positive_int, default=2, help="two for each chromosome")
    parser.add_argument("--megabases", type=float, nargs="+", default=[2, 20], help="the strand length of each case")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32", help="of the scores")
    parser.add_argument("--shuffle", action="store_true", help="pass the windows in random order")
    parser.add_argument("--repeats", type=parse_positive_int, default=3, help="timed runs; the shortest is printed")
    args = parser.parse_args()
    if min(args.megabases) * 1e6 < WINDOW_LENGTH:
        parser.error(f"--megabases must be at least {WINDOW_LENGTH / 1e6:g}, the length of one window")
    if not NETWORK_SCORES_PATH.is_file():
        sys.exit(f"{NETWORK_SCORES_PATH} does not exist. Set GTBENCH_SHARED to the directory that contains data/.")
    warnings.simplefilter("ignore")  # compute() warns about the repeated scores
    print(describe_machine(), end="\n\n", flush=True)
    for megabases in args.megabases:
        case = f"{args.strands} × {megabases:g} Mb in {args.dtype}{', shuffled' if args.shuffle else ''}"
        for name in args.measure:
            measurements[name](case, round(megabases * 1e6), args)


if __name__ == "__main__":
    main()
