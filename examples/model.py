"""A small gene finder, as a LightningModule."""

from __future__ import annotations

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from .dna import BASES, CONFIG, simulate_dataset

#: The score that selects the checkpoint. The simulated genes are simple enough for the argmax to predict exactly. Real
#: DNA needs a Decoder, as in train_genome.py.
MONITOR = "val/gene_f1"


class GeneFinder(L.LightningModule):
    """Dilated convolutions from bases ``[B, L]`` to logits ``[B, C, L]``. The receptive field is 71 bases."""

    def __init__(self, width: int = 32, learning_rate: float = 0.01, classes: int = len(CONFIG.label_names)) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.motifs = nn.Conv1d(len(BASES), width, 9, padding="same")
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(width, width, 3, padding=dilation, dilation=dilation), nn.BatchNorm1d(width), nn.ReLU()
            )
            for dilation in (1, 2, 4, 8, 16)
        )
        self.head = nn.Conv1d(width, classes, 1)

    def forward(self, bases: Tensor) -> Tensor:
        one_hot = bases[:, None] == torch.arange(len(BASES), device=bases.device)[:, None]  # all zero for an N
        features = self.motifs(one_hot.to(self.dtype)).relu()
        for block in self.blocks:
            features = features + block(features)
        return self.head(features)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        bases, labels = batch
        return F.cross_entropy(self(bases), labels)

    def validation_step(self, batch: list[Tensor]) -> dict[str, Tensor]:
        bases, labels = batch
        logits = self(bases)
        self.log("val/token_accuracy", (logits.max(1).indices == labels).float().mean(), sync_dist=True)
        return {"preds": logits, "target": labels}  # for GeneStructureCallback

    def configure_optimizers(self) -> dict:
        learning_rate = self.hparams.learning_rate
        optimizer = torch.optim.AdamW(self.parameters(), learning_rate)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, learning_rate, self.trainer.estimated_stepping_batches
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def make_training_loader(batch_size: int = 16) -> DataLoader:
    return DataLoader(simulate_dataset(1000, seed=0), batch_size, shuffle=True)


def make_validation_loader(batch_size: int = 64) -> DataLoader:
    # 501 sequences do not divide evenly among two devices. The callback drops the one that Lightning repeats.
    return DataLoader(simulate_dataset(501, seed=1), batch_size)
