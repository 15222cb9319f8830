"""Simulated genes, and predictors with known error types, for testing the metrics.

A track is a 1-D uint8 array with the ids of ``CONFIG``. Each function's result depends only on its arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ._errors import check_choice
from ._labels import LabelConfig

__all__ = [
    "CONFIG",
    "PREDICTORS",
    "flicker",
    "predict_rows",
    "shift_boundaries",
    "simulate_dna",
    "simulate_genome",
    "simulate_loci",
    "simulate_scores",
    "skip_and_invent",
]

Track = NDArray[np.uint8]
Ints = NDArray[np.int64]

BACKGROUND = 0
EXON = 1
INTRON = 2
#: The labels of all simulated tracks.
CONFIG = LabelConfig(background_label=BACKGROUND, cds_label=EXON, intron_label=INTRON)

# Log-normal lengths as (median, sigma, minimum), near those of a compact animal genome.
_EXON_LENGTH = (125, 0.6, 12)
_SINGLE_EXON_LENGTH = (900, 0.5, 150)
_INTRON_LENGTH = (450, 0.9, 60)
_SPACER_LENGTH = (3_000, 0.7, 400)
_SINGLE_EXON_FRACTION = 0.12
_MEAN_FURTHER_EXONS = 5


def simulate_loci(count: int, seed: int = 0, gene_free: float = 0.2) -> list[Track]:
    """Return `count` tracks of varying lengths. About a fraction `gene_free` contain no gene, and the others one."""
    rng = np.random.default_rng(seed)
    labels, lengths, spacer_indices = _simulate_gene_runs(rng, count)
    is_gene_free = np.append(rng.random(count) < gene_free, False)
    labels[np.repeat(is_gene_free, np.diff(spacer_indices, append=len(labels)))] = BACKGROUND
    split_indices = np.cumsum(lengths)[spacer_indices] - lengths[spacer_indices] // 2
    return np.split(np.repeat(labels, lengths), split_indices)[1:-1]


def simulate_genome(length: int, seed: int = 0) -> Track:
    """Return a track of `length` bases with a gene about every 8 kb. Its end may truncate a gene."""
    rng = np.random.default_rng(seed)
    labels = np.empty(0, np.uint8)
    lengths = np.empty(0, np.int64)
    while (remaining_length := length - int(lengths.sum())) > 0:
        new_labels, new_lengths, _ = _simulate_gene_runs(rng, remaining_length // 8_000 + 1)
        labels = np.append(labels, new_labels)
        lengths = np.append(lengths, new_lengths)
    return _expand_runs(labels, np.minimum(np.cumsum(lengths), length))


def simulate_dna(target: Track, seed: int = 0) -> Track:
    """Return bases from 0 to 3 (A, C, G, T) that make the genes of `target` valid: ATG to TAA, with GT-AG introns."""
    a, c, g, t = range(4)
    dna = np.random.default_rng(seed).integers(4, size=len(target), dtype=np.uint8)
    labels, starts, ends = _encode_runs(target)
    has_splice_sites = (labels == INTRON) & (ends - starts >= 4)
    dna[starts[has_splice_sites]] = g
    dna[starts[has_splice_sites] + 1] = t
    dna[ends[has_splice_sites] - 2] = a
    dna[ends[has_splice_sites] - 1] = g
    coding_positions = np.flatnonzero(target == EXON)
    codons = coding_positions[: len(coding_positions) // 3 * 3].reshape(
        -1, 3
    )  # only a truncated last gene has a partial codon
    dna[codons[np.isin(dna[codons] @ [16, 4, 1], [48, 50, 56]), 0]] = c  # TAA, TAG and TGA
    padded_target = np.pad(target, 1, constant_values=INTRON)
    dna[codons[padded_target[codons[:, 0]] == BACKGROUND]] = a, t, g
    dna[codons[padded_target[codons[:, 2] + 2] == BACKGROUND]] = t, a, a
    return dna


def simulate_scores(target: Track, seed: int = 0, margin: float = 3.0) -> NDArray[np.float32]:
    """Return logits ``[L, 3]`` of a per-base classifier: normal noise, plus `margin` at the label in `target`."""
    scores = np.random.default_rng(seed).standard_normal((len(target), 3), dtype=np.float32)
    scores[np.arange(len(target)), target] += margin
    return scores


def shift_boundaries(target: Track, seed: int = 0, rate: float = 0.12) -> Track:
    """Return `target` with about a fraction `rate` of its boundaries shifted by a few bases. No exon is lost."""
    rng = np.random.default_rng(seed)
    labels, starts, ends = _encode_runs(target)
    lengths = ends - starts
    # A boundary moves by less than half of either adjacent run, so no run vanishes.
    max_offsets = (np.minimum(lengths[:-1], lengths[1:]) - 1) // 2
    offsets = np.minimum(rng.geometric(1 / 6, len(max_offsets)), max_offsets) * rng.choice([-1, 1], len(max_offsets))
    ends[:-1] += offsets * (rng.random(len(max_offsets)) < rate)
    return _expand_runs(labels, ends)


def skip_and_invent(target: Track, seed: int = 0, rate: float = 0.1) -> Track:
    """Return `target` without about a fraction `rate` of its internal exons, and with false exons added.

    The remaining exons keep their exact boundaries.
    """
    rng = np.random.default_rng(seed)
    labels, starts, ends = _encode_runs(target)
    is_between_introns = np.zeros(len(labels), bool)
    is_between_introns[1:-1] = (labels[:-2] == INTRON) & (labels[2:] == INTRON)
    is_skipped = (labels == EXON) & is_between_introns & (rng.random(len(labels)) < rate)

    # Each run is split in three, with a false exon (usually of length 0) in the middle.
    false_exon_lengths = _draw_lengths(rng, _EXON_LENGTH, len(labels))
    remaining_lengths = ends - starts - false_exon_lengths
    false_exon_lengths *= (labels != EXON) & (remaining_lengths >= 2) & (rng.random(len(labels)) < rate / 2)
    false_exon_starts = starts + rng.integers(1, np.maximum(remaining_lengths, 2))
    labels[is_skipped] = INTRON
    return _expand_runs(
        np.stack([labels, np.full_like(labels, EXON), labels], axis=1).ravel(),
        np.stack([false_exon_starts, false_exon_starts + false_exon_lengths, ends], axis=1).ravel(),
    )


def flicker(target: Track, seed: int = 0, rate: float = 0.001) -> Track:
    """Return `target` with about a fraction `rate` of its bases relabelled, like a classifier without a decoder."""
    rng = np.random.default_rng(seed)
    preds = target.copy()
    positions = rng.choice(len(target), rng.binomial(len(target), rate), replace=False)
    preds[positions] = (preds[positions] + rng.integers(1, 3, len(positions))) % 3
    return preds


Predictor = Literal["shifted", "skipping", "flickering"]
#: By name, a function from a target and a seed to a prediction.
PREDICTORS: dict[Predictor, Callable[[Track, int], Track]] = {
    "shifted": shift_boundaries,
    "skipping": skip_and_invent,
    "flickering": flicker,
}


def predict_rows(name: Predictor, rows: Sequence[Track], seed: int = 0) -> list[Track]:
    """Return the prediction of ``PREDICTORS[name]`` for each track in `rows`."""
    check_choice("name", name, PREDICTORS)
    if len(rows) == 0:
        return []
    preds = PREDICTORS[name](np.concatenate(rows), seed)
    return np.split(preds, np.cumsum([len(row) for row in rows[:-1]], dtype=np.int64))


def _simulate_gene_runs(rng: np.random.Generator, count: int) -> tuple[Track, Ints, Ints]:
    """Return the run labels and run lengths of `count` genes between spacers, and the indices of the spacers."""
    is_single_exon = rng.random(count) < _SINGLE_EXON_FRACTION
    exon_counts = np.where(is_single_exon, 1, 1 + rng.geometric(1 / _MEAN_FURTHER_EXONS, count))
    first_exons = np.cumsum(exon_counts) - exon_counts
    exon_lengths = _draw_lengths(rng, _EXON_LENGTH, int(exon_counts.sum()))
    exon_lengths[first_exons[is_single_exon]] = _draw_lengths(rng, _SINGLE_EXON_LENGTH, int(is_single_exon.sum()))
    exon_lengths[first_exons] += (
        -np.add.reduceat(exon_lengths, first_exons) % 3
    )  # rounds each CDS up to a multiple of 3

    # Odd runs are exons. An even run is a spacer before a first exon and at the end, else an intron.
    lengths = _draw_lengths(rng, _INTRON_LENGTH, 2 * len(exon_lengths) + 1)
    labels = np.full(len(lengths), INTRON, np.uint8)
    labels[1::2] = EXON
    lengths[1::2] = exon_lengths
    spacer_indices = 2 * np.append(first_exons, len(exon_lengths))
    labels[spacer_indices] = BACKGROUND
    lengths[spacer_indices] = _draw_lengths(rng, _SPACER_LENGTH, count + 1)
    return labels, lengths, spacer_indices


def _draw_lengths(rng: np.random.Generator, distribution: tuple[int, float, int], count: int) -> Ints:
    """Draw `count` log-normal lengths from `distribution`: (median, sigma, minimum)."""
    median, sigma, minimum = distribution
    return np.maximum(rng.lognormal(np.log(median), sigma, count).astype(np.int64), minimum)


def _encode_runs(track: Track) -> tuple[Track, Ints, Ints]:
    """Return the label, the start and the end of each run in `track`."""
    is_start = np.ones(len(track), bool)
    is_start[1:] = track[1:] != track[:-1]
    edges = np.append(np.flatnonzero(is_start), len(track))
    return track[edges[:-1]], edges[:-1], edges[1:].copy()


def _expand_runs(labels: Track, ends: Ints) -> Track:
    """Expand the runs with `labels` and `ends` to a track."""
    return np.repeat(labels, np.diff(ends, prepend=0))
