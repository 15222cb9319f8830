"""A simulated chromosome in windows, as `GenomeWindows` gives them, and the genes of one call of the decoder."""

import dataclasses
import random

import numpy as np
import torch
from torch.utils.data import DataLoader

from gtbench_torch import Annotation, Decoder, GeneStructureMetrics, GenomeWindows, LabelConfig, Stitched, simulate

CONFIG = simulate.CONFIG
TWO_STRANDS = dataclasses.replace(CONFIG, reverse_strand=LabelConfig(background_label=0, cds_label=3, intron_label=4))
#: Rich in start codons, stop codons and splice motifs, on both strands.
_WORDS = ["ATG", "TAA", "GT", "AG", "GC", "CAT", "TTA", "AC", "CT", "A", "C", "G", "T"]


@dataclasses.dataclass
class Chromosome:
    """The sequence "chr1", whose FASTA file is at `path`. `scores` has those of each strand, from left to right."""

    path: object
    dna: torch.Tensor
    scores: dict
    decoder: Decoder

    def make_items(self, length, stride=None, **options):
        """Return the items of `GenomeWindows`, with their ``preds``."""
        strands = "".join(self.scores)
        items = []
        dataset = GenomeWindows(
            self.path, None, self.decoder.label_config, length=length, stride=stride, strands=strands, **options
        )
        for item in dataset:
            step = -1 if item["flipped"] else 1
            positions = (item["starts"] + step * torch.arange(length)).clamp(0, len(self.dna) - 1)
            items.append(item | {"preds": self.scores["+-"[item["flipped"]]][positions]})
        return items

    def make_metric(self, reference=None, keep_scores=False, **options):
        metric = GeneStructureMetrics(self.decoder.label_config, decoder=self.decoder, class_dim=-1, **options)
        return Stitched(metric, reference, keep_scores=keep_scores)

    def decode_whole(self, regions=None):
        """Return the genes of one call of the decoder on each strand, with only `regions` scored."""
        mask = torch.zeros(len(self.dna), dtype=torch.bool)
        for _, start, end in regions or [("chr1", 0, len(self.dna))]:
            mask[start:end] = True
        labels = [self.decoder(scores, self.dna, mask, reverse=strand == "-") for strand, scores in self.scores.items()]
        return Annotation.from_labels(
            {"chr1": labels[0] if len(labels) == 1 else torch.stack(labels)}, self.decoder.label_config
        )


def make_chromosome(directory, seed, length=3000, config=CONFIG, class_count=3, long_length=500, **options):
    """Return a chromosome with many genes. From its middle on lie a long intron and a run of N of `long_length`."""
    rng = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    letters = list("".join(rng.choices(_WORDS, k=length))[:length])
    intron, gap = (
        slice(middle - long_length // 2, middle + long_length // 2) for middle in (length // 2, length * 2 // 3)
    )
    letters[gap] = "N" * (gap.stop - gap.start)
    (path := directory / f"genome{seed}.fa").write_text(f">chr1\n{''.join(letters)}\n")
    scores = {}
    for strand in "+" if config.reverse_strand else "+-":
        best_classes = np.repeat(
            rng.choices([0, 0, *range(class_count)], k=length), rng.choices([5, 20, 40], k=length)
        )[:length]
        best_classes[intron] = np.atleast_1d(config.intron_label)[0]
        scores[strand] = 4 * torch.eye(class_count)[best_classes] + torch.randn(
            length, class_count, generator=generator
        )
        scores[strand][gap] *= seed % 2  # which makes all classes equal
    decoder = Decoder(config, **{"min_intron": 7, "min_cds": 12, "class_dim": -1} | options)
    return Chromosome(path, torch.tensor(["ACGTN".index(letter) for letter in letters]), scores, decoder)


def feed_items(metric, items, batch_size=4):
    """Update `metric` with all tensors on its device, as Lightning does."""
    for batch in DataLoader(items, batch_size):
        metric.update(**{key: value.to(metric.device) if key != "ids" else value for key, value in batch.items()})
    return metric


def list_genes(annotation):
    """Return the coordinates of the genes. Labels alone do not give the phase of one that is cut at both ends."""
    return sorted((gene.strand, gene.exons, gene.cds) for gene in annotation.transcripts)
