"""The cases of shared/expected/reference.json and sites.json, fed as shuffled windows.

Reads the two annotations in shared/data/genomes/fly_2L, and shared/data/bend_genes.
"""

import functools
import json
import random

import numpy as np
import torch
from helpers import assert_contains

from gtbench_torch import GeneStructureMetrics, LabelConfig, Sites, Stitched, read_annotation

BEND = LabelConfig(background_label=1, exon_label=2, intron_label=3)
FLY = LabelConfig(background_label=0, cds_label=1, intron_label=2, evaluation_scope="cds")
SITE_FAMILIES = ["SITES", "GENE_MATCH", "REGION_DISCOVERY"]


def load_genome_cases(shared, name):
    return json.loads((shared / "expected" / f"{name}.json").read_text())


@functools.cache
def load_bend_rows(shared, name):
    with np.load(shared / "data/bend_genes" / f"{name}.npz") as arrays:
        return dict(arrays)


@functools.cache
def load_fly_data(shared, name):
    return read_annotation(shared / "data/genomes/fly_2L" / name)


def feed_case_windows(metric, windows, part, size):
    """Update `metric` with the slice `part` of the shuffled `windows`, padded to `size`.

    Each window is an id, a start, whether it is flipped, and one or two tracks.
    """
    windows = random.Random(0).sample(windows, len(windows))[part]
    for first in range(0, len(windows), 256):
        ids, starts, flipped, tracks = zip(*windows[first : first + 256], strict=True)
        padded = np.zeros((len(tracks[0]), len(ids), size), dtype=np.int8)
        mask = np.arange(size) < np.array([len(window_tracks[0]) for window_tracks in tracks])[:, None]
        for row, window_tracks in enumerate(tracks):
            padded[:, row, : len(window_tracks[0])] = window_tracks
        *rows, mask = (torch.from_numpy(array).to(metric.device) for array in (*padded, mask))
        metric.update(*rows, ids=ids, starts=starts, flipped=flipped, mask=mask)


def check_reference_case(shared, case, backend="auto", device="cpu", part=slice(None)):
    tracks = load_fly_data(shared, "augustus.gtf.gz").tracks(FLY)
    windows = []
    for low, high in case["covered"]:
        for start in range(low, high, 12_000):
            end = min(start + 16_000, high)
            windows.append(("2L", start, False, [tracks.labels("2L", start, end, "+").numpy()]))
            windows.append(("2L", end - 1, True, [tracks.labels("2L", start, end, "-").numpy()[::-1]]))
    metric = Stitched(Sites(FLY, backend=backend), reference=load_fly_data(shared, "flybase.gff3.gz")).to(device)
    feed_case_windows(metric, windows, part, 16_000)
    assert_contains(metric.report().to_dict()["annotation_levels"], case["annotation_levels"])
    return metric


def check_sites_case(shared, case, part):
    preds = load_bend_rows(shared, case["method"])
    target = load_bend_rows(shared, "ground_truth")
    windows = [
        (name, start, False, [track[name][start : start + 4000] for track in (preds, target)])
        for name in target
        for start in range(0, len(target[name]), 3500)
    ]
    metric = Stitched(GeneStructureMetrics(BEND, SITE_FAMILIES, stop_codon=case["stop_codon"], details=True))
    feed_case_windows(metric, windows, part, 4000)
    assert_contains(metric.report().to_dict(), case["expected"])
