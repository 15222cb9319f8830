"""A small genome in windows, and the genes that a decoder finds in its whole sequences."""

import functools

import lightning
import torch

from gtbench_torch import Annotation, Decoder, simulate
from gtbench_torch.metrics._stitched.records import PendingScores, select_records

CONFIG = simulate.CONFIG
LENGTH = 400
STRIDE = 200


@functools.cache
def simulate_sequence(name):
    """The labels, DNA and scores of ``chr1``, ``chr2`` and so on. Its one gene is longer than a window."""
    track = simulate.simulate_loci(1, seed=int(name[3:]), gene_free=0)[0]
    return [torch.from_numpy(array) for array in (track, simulate.simulate_dna(track), simulate.simulate_scores(track))]


def make_windows(*names, **extra):
    rows = []
    for name in names:
        target, dna, preds = simulate_sequence(name)
        starts = [*range(0, len(target) - LENGTH, STRIDE), len(target) - LENGTH]
        for start in starts:
            tracks = {"preds": preds, "target": target, "dna": dna}
            metadata = {"ids": name, "starts": start, "flipped": False, "n_windows": len(starts)}
            rows.append({key: track[start : start + LENGTH] for key, track in tracks.items()} | metadata | extra)
    return rows


def list_transcripts(annotation):
    """As plain data, which JSON leaves as it is."""
    return sorted([gene.sequence, gene.strand, [list(part) for part in gene.cds]] for gene in annotation.transcripts)


def decode_full_sequences(*names):
    labels = {
        name: Decoder(CONFIG)(simulate_sequence(name)[2][None], simulate_sequence(name)[1][None])[0] for name in names
    }
    genes = list_transcripts(Annotation.from_labels(labels, CONFIG))
    assert {name for name, _, cds in genes if cds[-1][1] - cds[0][0] > LENGTH} == set(names)
    return genes


def find_pending_ids(metric):
    return {name for record in select_records(metric._records, PendingScores) for name in record.ids}


def has_pending_scores(metric):
    return bool(find_pending_ids(metric))


class PassThroughModule(lightning.LightningModule):
    """Every step returns its batch."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return batch

    validation_step = test_step = predict_step
