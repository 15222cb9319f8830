"""Time the metrics against gene-calling-benchmark (the peer). The exit status is 1 if their results differ."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import math
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from gtbench_torch import EvalMetrics, GeneStructureMetrics, LabelConfig, simulate

from .data import CORE_FAMILIES, DATA_DIRECTORY, IGNORE_INDEX
from .machine import describe_machine, list_backends_and_devices
from .timing import measure_min_seconds, parse_positive_int

BATCH_SIZE = 32
REAL_PREDICTORS = ("augustus", "segmentnt", "tiberius")
FAMILY_SETS = {
    "core": CORE_FAMILIES,
    "all": [member.name for member in EvalMetrics if member.name not in ("GENE_MATCH", "SITES")],
}
#: For a key of the peer's results, the path that replaces it in ``Report.to_dict()``.
_RENAMED_KEYS = {"exact_match_rate": ("exon_chain", "match_rate")}
_ROW_FORMAT = "{:<22}{:<10}{:<14}{:>9}{:>9}{:>10}  {}"


@dataclasses.dataclass(frozen=True)
class Case:
    """One predictor's rows and their targets. `labels` holds the keyword arguments of `LabelConfig`."""

    name: str
    labels: dict[str, Any]
    preds: list[np.ndarray]
    target: list[np.ndarray]

    def to_cds_labels(self) -> Case:
        """Return the same genes with CDS labels, for phase drift. The peer then requires UTR ids, in role order."""
        background, cds, intron = (2 * label for label in self.labels.values())
        labels = {"background_label": background, "five_prime_utr_label": cds - 1, "cds_label": cds}
        labels |= {"three_prime_utr_label": cds + 1, "intron_label": intron}
        preds, target = ([2 * row for row in rows] for rows in (self.preds, self.target))
        return dataclasses.replace(self, labels={**labels, "evaluation_scope": "cds"}, preds=preds, target=target)

    def make_batches(self, device: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Return int64 (preds, target) batches on `device`, each padded to its longest row."""

        def pad_rows(rows: list[np.ndarray]) -> torch.Tensor:
            tensors = [torch.from_numpy(row).long() for row in rows]
            return pad_sequence(tensors, batch_first=True, padding_value=IGNORE_INDEX).to(device)

        slices = (slice(start, start + BATCH_SIZE) for start in range(0, len(self.target), BATCH_SIZE))
        return [(pad_rows(self.preds[rows]), pad_rows(self.target[rows])) for rows in slices]


def load_real_cases(directory: Path) -> list[Case]:
    """Load the human loci of the BEND gene-finding task from `directory`, with each of `REAL_PREDICTORS`."""
    with np.load(directory / "ground_truth.npz") as file:
        target = {key: row.astype(np.uint8) for key, row in file.items()}
    labels = {"background_label": 1, "exon_label": 2, "intron_label": 3}
    cases = []
    for name in REAL_PREDICTORS:
        with np.load(directory / f"{name}.npz") as file:
            preds = [file[key].astype(np.uint8) for key in target]
        cases.append(Case(name, labels, preds, list(target.values())))
    return cases


def simulate_cases(locus_count: int) -> list[Case]:
    target = simulate.simulate_loci(locus_count)
    labels = {"background_label": simulate.BACKGROUND, "exon_label": simulate.EXON, "intron_label": simulate.INTRON}
    return [
        Case(f"simulated {name}", labels, simulate.predict_rows(name, target, seed), target)
        for seed, name in enumerate(simulate.PREDICTORS, start=1)
    ]


def run_peer(python: str, case: Case, families: list[str], repeats: int) -> dict[str, Any]:
    """Run `peer_worker` on `case` under the interpreter `python`. Return its seconds, results and versions."""
    with tempfile.TemporaryDirectory() as directory:
        np.savez(
            Path(directory, "rows.npz"),
            target=np.concatenate(case.target),
            preds=np.concatenate(case.preds),
            split_indices=np.cumsum([len(row) for row in case.target])[:-1],
        )
        job = {"labels": case.labels, "families": families, "repeats": repeats}
        Path(directory, "job.json").write_text(json.dumps(job))
        command = [python, "-m", "benchmarks.peer_worker", directory]
        process = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"gene-calling-benchmark failed under {python}:\n{process.stderr}")
        return json.loads(Path(directory, "output.json").read_text())


def run_metric(
    case: Case, families: list[str], backend: str, device: str, repeats: int, peer_results: dict[str, Any]
) -> tuple[float, list[str]]:
    """Return the seconds for all updates and one ``compute()``, and a message for each difference to `peer_results`."""
    batches = case.make_batches(device)
    options = {"metrics": families, "ignore_index": IGNORE_INDEX, "backend": backend}
    timed_metric = GeneStructureMetrics(LabelConfig(**case.labels), **options).to(device)
    detailed_metric = GeneStructureMetrics(LabelConfig(**case.labels), details=True, **options).to(device)

    def run_epoch(metric: GeneStructureMetrics) -> dict[str, torch.Tensor]:
        metric.reset()
        for preds, target in batches:
            metric.update(preds, target)
        return metric.compute()

    synchronize = torch.get_device_module(device).synchronize
    (seconds,) = measure_min_seconds(lambda: run_epoch(timed_metric), repeats=repeats, synchronize=synchronize)

    # The peer's lists and macro averages require details=True, so `timed_metric` is checked via `detailed_metric`.
    scalars = run_epoch(detailed_metric)
    differences = find_differences(peer_results, detailed_metric.report().to_dict(), case.labels)
    differences += [
        f"{key}: changes with details=True" for key, value in timed_metric.compute().items() if value != scalars[key]
    ]
    return seconds, differences


def find_differences(peer_results: dict[str, Any], results: dict[str, Any], labels: dict[str, Any]) -> list[str]:
    """Return a message for each value of `peer_results` that is missing or different in `results`.

    Standard errors are skipped, because they come from another random stream. The peer's transition tensors are
    keyed by label id, and align with `results` only if the ids in `labels` increase in the order of the roles.
    """
    ids = sorted(label for field, label in labels.items() if field.endswith("_label"))
    renamed_keys = {str(label): (role,) for label, role in zip(ids, results["label_names"], strict=True)}
    renamed_keys |= _RENAMED_KEYS
    results = _normalize_results(results)
    differences = []
    for path, expected in _iterate_leaves(_normalize_results(peer_results)):
        if path[0] == "metadata" or path[-1].endswith("_stderr"):
            continue
        actual: Any = results
        for key in (key for peer_key in path for key in renamed_keys.get(peer_key, (peer_key,))):
            actual = actual.get(key) if isinstance(actual, dict) else None
        if not _is_close(expected, actual):
            differences.append(f"{'/'.join(path)}: peer {expected!r:.60}, gtbench_torch {actual!r:.60}")
    return differences


def _normalize_results(results: dict[str, Any]) -> dict[str, Any]:
    """Reduce the values in `results` whose definitions differ deliberately to the statistics that must still agree."""
    if "DIAGNOSTIC_DEPTH" not in results:
        return results
    depth = dict(results["DIAGNOSTIC_DEPTH"])
    # The peer counts a sequence without sections in one track as a distance of 0, which changes no sum.
    emd = depth["length_emd"]
    depth["length_emd"] = {
        "sum": emd["count"] * emd["mean"],
        "squares": emd["count"] * emd["rmse"] ** 2,
        "max": emd["max"],
    }
    # The peer's bins have floating-point edges.
    for key in ("position_bias_histogram_fn", "position_bias_histogram_fp"):
        depth[key] = sum(depth[key])
    return {**results, "DIAGNOSTIC_DEPTH": depth}


def _iterate_leaves(tree: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _iterate_leaves(value, (*path, key))
        else:
            yield (*path, key), value


def _is_close(expected: Any, actual: Any) -> bool:
    if isinstance(expected, list):
        return isinstance(actual, list) and len(expected) == len(actual) and all(map(_is_close, expected, actual))
    if isinstance(expected, float) and isinstance(actual, int | float):
        return math.isclose(expected, actual, rel_tol=1e-6, abs_tol=1e-6)
    return expected == actual


def find_interpreter(name: str) -> str:
    if (python := shutil.which(name)) is None:
        raise argparse.ArgumentTypeError(f"{name} is not an executable; 'make bench' installs the peer")
    # Not resolved: a virtual environment's Python is a symbolic link to one that lacks its packages.
    return str(Path(python).absolute())


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peer", description=__doc__)
    parser.add_argument(
        "--peer-python", type=find_interpreter, required=True, help="a Python that has gene-calling-benchmark 0.1.0"
    )
    parser.add_argument(
        "--data",
        type=Path,
        help="the directory of ground_truth.npz and the real predictions (default: $GTBENCH_SHARED/data/bend_genes)",
    )
    parser.add_argument("--loci", type=int, default=1_000, help="simulated loci, or 0 for none (default: 1000)")
    parser.add_argument("--repeats", type=parse_positive_int, default=5, help="timed runs; the shortest is printed")
    args = parser.parse_args()
    if args.loci < 0:
        parser.error(f"--loci must be at least 0, not {args.loci}")
    if args.data is not None and not (args.data / "ground_truth.npz").is_file():
        parser.error(f"--data {args.data} contains no ground_truth.npz")
    return args


def main() -> int:
    args = _parse_arguments()
    print(describe_machine())
    directory = args.data or DATA_DIRECTORY / "bend_genes"
    cases = load_real_cases(directory) if directory.is_dir() else []
    if not cases:
        print(f"Skipped the real data: {directory} does not exist. Set --data or GTBENCH_SHARED.")
    cases += simulate_cases(args.loci) if args.loci else []
    if not cases:
        sys.exit("Nothing to time: there is no real data, and --loci is 0.")

    print(f"Padded int64 batches of {BATCH_SIZE}; the shortest of {args.repeats} warm runs.\n")
    print(_ROW_FORMAT.format("case", "families", "back end", "peer ms", "ms", "speed-up", "results"))
    failures = []
    for exon_case, (family_set, families) in itertools.product(cases, FAMILY_SETS.items()):
        case = exon_case.to_cds_labels() if "PHASE_DRIFT" in families else exon_case
        peer = run_peer(args.peer_python, case, families, args.repeats)
        for backend, device in list_backends_and_devices():
            seconds, differences = run_metric(case, families, backend, device, args.repeats, peer["results"])
            failures += [f"{case.name}, {backend} on {device}: {message}" for message in differences]
            figures = f"{peer['seconds'] * 1e3:.1f}", f"{seconds * 1e3:.1f}", f"{peer['seconds'] / seconds:.1f}x"
            status = "DIFFER" if differences else "agree"
            print(_ROW_FORMAT.format(case.name, family_set, f"{backend}, {device}", *figures, status), flush=True)
    print(f"\nPeer: {peer['versions']}")
    for message in failures:
        print(message, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
