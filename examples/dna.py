"""Simulated DNA with one small gene in each sequence: ATG, GC-rich codons, a stop codon, and GT..AG introns."""

from __future__ import annotations

import itertools
import random

import torch
from torch.utils.data import TensorDataset

from gtbench_torch import LabelConfig

BASES = "ACGT"
BACKGROUND, CDS, INTRON = range(3)
CONFIG = LabelConfig(background_label=BACKGROUND, cds_label=CDS, intron_label=INTRON)
LENGTH = 192

STOPS = ["TAA", "TAG", "TGA"]
CODONS = [codon for codon in map("".join, itertools.product(BASES, repeat=3)) if codon not in STOPS]
CODON_WEIGHTS = [5 ** sum(base in "CG" for base in codon) for codon in CODONS]
BASE_WEIGHTS = {BACKGROUND: [3, 2, 2, 3], INTRON: [2, 1, 1, 6]}


def simulate_dataset(count: int, seed: int) -> TensorDataset:
    """Return `count` pairs of bases (indices into ``BASES``) and labels, each of ``LENGTH`` positions."""
    rng = random.Random(seed)
    bases = []
    labels = []
    for _ in range(count):
        parts = _simulate_locus(rng)
        bases.append([BASES.index(base) for _, text in parts for base in text])
        labels.append([label for label, text in parts for _ in text])
    return TensorDataset(torch.tensor(bases), torch.tensor(labels))


def _simulate_locus(rng: random.Random) -> list[tuple[int, str]]:
    """Return the label and the bases of each part of one random sequence."""

    def draw_noncoding(label: int, length: int) -> str:
        return "".join(rng.choices(BASES, BASE_WEIGHTS[label], k=length))

    exon_count = rng.randint(1, 3)
    coding = "ATG" + "".join(rng.choices(CODONS, CODON_WEIGHTS, k=exon_count * rng.randint(8, 12))) + rng.choice(STOPS)
    # An intron may split a codon.
    exon_boundaries = [
        0,
        *(len(coding) * i // exon_count + rng.randint(-5, 5) for i in range(1, exon_count)),
        len(coding),
    ]
    gene = []
    for start, end in itertools.pairwise(exon_boundaries):
        if start:
            gene.append((INTRON, "GTAAG" + draw_noncoding(INTRON, rng.randint(10, 20)) + "CAG"))
        gene.append((CDS, coding[start:end]))

    flank_length = LENGTH - sum(len(text) for _, text in gene)
    upstream_length = rng.randint(10, flank_length - 10)
    upstream = draw_noncoding(BACKGROUND, upstream_length - 3) + "ACC"  # a Kozak motif
    return [(BACKGROUND, upstream), *gene, (BACKGROUND, draw_noncoding(BACKGROUND, flank_length - upstream_length))]
