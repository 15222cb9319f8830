"""Train a small gene finder on simulated DNA, and keep the checkpoint with the best gene structures."""

from __future__ import annotations

import argparse

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from gtbench_torch import GeneStructureMetrics
from gtbench_torch.lightning import GeneStructureCallback

from .dna import CONFIG
from .model import MONITOR, GeneFinder, make_training_loader, make_validation_loader


class PrintScores(L.Callback):
    """Prints a line for each epoch."""

    KEYS = ("val/token_accuracy", "val/perfect_boundary_hit_f1", MONITOR)

    def on_train_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        scores = (f"{key} {trainer.callback_metrics[key]:.3f}" for key in self.KEYS)
        trainer.print(f"epoch {trainer.current_epoch:2}", *scores, sep="   ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--devices", type=int, default=1, help="GPUs, or processes on the CPU")
    parser.add_argument("--accelerator", default="cpu", help="cpu (the default) or gpu")
    parser.add_argument("--out", default=".", help="the parent directory of lightning_logs/")
    args = parser.parse_args()

    L.seed_everything(0, verbose=False)
    torch.set_num_threads(1)  # the network is too small to gain from more
    # No decoder, to show what the network itself learns of structure. On real DNA, use one: see train_genome.py.
    score_callback = GeneStructureCallback(GeneStructureMetrics(CONFIG))
    checkpoint = ModelCheckpoint(monitor=MONITOR, mode="max")
    trainer = L.Trainer(
        accelerator=args.accelerator,
        devices=args.devices,
        max_epochs=args.epochs,
        callbacks=[score_callback, checkpoint, PrintScores()],
        logger=CSVLogger(args.out),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(GeneFinder(), make_training_loader(batch_size=max(16 // args.devices, 1)), make_validation_loader())

    trainer.print(f"\nThe last epoch:\n{score_callback.report}")
    trainer.print(f"\nBest {MONITOR}: {checkpoint.best_model_score:.3f}, in {checkpoint.best_model_path}")


if __name__ == "__main__":
    main()
