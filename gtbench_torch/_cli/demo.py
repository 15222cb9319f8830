"""``gtbench demo``: from a simulated genome and a model's scores to the table for a paper."""

from __future__ import annotations

import argparse

import numpy as np
import torch

from .. import simulate
from .._report import Report
from ..data import Annotation
from ..decode import Decoder
from ..metrics._annotations import CONFIGS
from ..metrics._evaluate import evaluate
from ..metrics._options import BackendName
from ..simulate import Track
from .files import check_result_files
from .scoreboard import Scoreboard
from .terminal import print_lines, print_warnings

#: The labels of the simulated tracks, in the scope in which annotations are scored.
_CONFIG = CONFIGS["cds"]
_SEQUENCE = "chr1"
_GENE_COUNT = 60
_WINDOW_LENGTH = 1 << 15
_BASELINES = {"shifted": simulate.shift_boundaries, "skipping": simulate.skip_and_invent}
_METHODS = {
    "argmax": "a model's noisy scores, with the best label at each base",
    "decoded": "the same scores, stitched from windows and decoded into legal genes",
    "shifted": "a baseline's annotation, with some boundaries a few bases off",
    "skipping": "a baseline's annotation, which skips some exons and invents others",
}
_KEYS = {
    "locus_f1": "genes that are wholly right: the number for a paper",
    "exon_f1": "exons with both ends exact: how near the misses are",
    "base_f1": "coding bases: can be high where no gene is right",
}


def run_demo(args: argparse.Namespace) -> None:
    """Simulate a genome and predictions, score them, and print the table."""
    check_result_files(args, _METHODS)
    scoreboard = Scoreboard(args)
    target, dna = simulate_demo_genome()
    scores = simulate_model_scores(target)
    print_lines(
        f"A simulated genome of {len(dna) / 1e6:.1f} Mb with {_GENE_COUNT} genes, "
        f"and a model that labels {np.mean(scores.argmax(-1) == target):.1%} of its bases right.",
        "",
        *(f"  {name:<9} {text}" for name, text in _METHODS.items()),
        "",
        *(f"  {key:<9} {text}" for key, text in _KEYS.items()),
        "",
    )
    with print_warnings():
        for name, report in compute_demo_reports(target, dna, scores, scoreboard.device, scoreboard.backend).items():
            scoreboard.add_report(name, report)
    scoreboard.publish_table(list(_KEYS))


def simulate_demo_genome() -> tuple[Track, Track]:
    """Return the labels ``[2, L]`` of the plus and minus strand, each with half of the genes, and the DNA ``[L]``."""
    plus, minus = (np.concatenate(simulate.simulate_loci(_GENE_COUNT // 2, seed, gene_free=0)) for seed in (0, 1))
    target = np.stack([np.pad(plus, (0, len(minus))), np.pad(minus[::-1], (len(plus), 0))])
    return target, np.concatenate([simulate.simulate_dna(plus), 3 - simulate.simulate_dna(minus)[::-1]])


def simulate_model_scores(target: Track) -> np.ndarray:
    """Return logits ``[2, L, 3]`` for `target`, with noise at every position and a few wrong exons."""
    predicted_labels = simulate.skip_and_invent(target.ravel(), seed=1, rate=0.03)
    return simulate.simulate_scores(predicted_labels, margin=3.8).reshape(*target.shape, -1)


def compute_demo_reports(
    target: Track, dna: Track, scores: np.ndarray, device: torch.device | str = "cpu", backend: BackendName = "auto"
) -> dict[str, Report]:
    """Return a report against `target` for each method: `scores` without and with a decoder, and two baselines."""
    # These bring TorchMetrics, whose import would cost the other commands seconds.
    from ..metrics._classes import GeneStructureMetrics
    from ..metrics._stitched import Stitched

    reference = Annotation.from_labels({_SEQUENCE: target}, _CONFIG)
    logits = torch.from_numpy(scores).to(device)
    bases = torch.from_numpy(dna).to(device).expand(2, -1)
    reports = {}
    for name, decoder in {"argmax": None, "decoded": Decoder(_CONFIG)}.items():
        row_metric = GeneStructureMetrics(_CONFIG, metrics="all", decoder=decoder, details=True, backend=backend)
        metric = Stitched(row_metric, reference=reference).to(device)
        for start in range(0, len(dna), _WINDOW_LENGTH // 2):
            window = np.s_[:, start : start + _WINDOW_LENGTH]
            metric.update(
                logits[window], dna=bases[window], ids=[_SEQUENCE] * 2, starts=[start] * 2, reverse=[False, True]
            )
        reports[name] = metric.report()
    regions = [(_SEQUENCE, 0, len(dna))]
    for seed, (name, predict) in enumerate(_BASELINES.items(), start=2):
        genes = Annotation.from_labels({_SEQUENCE: predict(target.ravel(), seed).reshape(target.shape)}, _CONFIG)
        reports[name] = evaluate(genes, reference, regions=regions, metrics="all", device=device, backend=backend)
    return reports
