"""Train the small gene finder on a genome, keep the checkpoint with the best locus_f1, and write its genes as GFF3."""

from __future__ import annotations

import argparse
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from gtbench_torch import GenomeWindows, LabelConfig, Stitched, read_annotation
from gtbench_torch.distributed import EvalSampler
from gtbench_torch.lightning import GeneStructureCallback

from .model import GeneFinder
from .train import PrintScores

CONFIG = LabelConfig.preset("tiberius")
MONITOR = "val/locus_f1"
#: Background; introns and exons, which share their bases among three phases; the rare bases at an exon's ends.
CLASS_WEIGHTS = torch.tensor([1.0] + [3.0] * 6 + [30.0] * 8)


class GenomeGeneFinder(GeneFinder):
    def training_step(self, batch: dict) -> Tensor:
        losses = F.cross_entropy(self(batch["dna"]), batch["target"], CLASS_WEIGHTS.to(self.device), reduction="none")
        return losses[batch["mask"]].mean()

    def validation_step(self, batch: dict) -> dict:
        return {"preds": self(batch["dna"]), **batch}


class PrintGenomeScores(PrintScores):
    KEYS = ("val/base_f1", "val/exon_f1", MONITOR)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fasta", type=Path, required=True)
    parser.add_argument("--annotation", type=Path, required=True, help="GTF or GFF3")
    parser.add_argument("--held-out", nargs="+", required=True, metavar="CONTIG", help="the contigs to validate on")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--out", type=Path, default=".", help="the directory for predicted.gff3 and lightning_logs/")
    args = parser.parse_args()
    try:
        reference = read_annotation(args.annotation)
        validation_windows = GenomeWindows(args.fasta, reference, CONFIG, length=16_384, sequences=args.held_out)
        training_contigs = [name for name in reference.sequence_names if name not in args.held_out]
        if not training_contigs:
            parser.error("--held-out leaves no annotated contig to train on")
        training_windows = GenomeWindows(
            args.fasta, reference, CONFIG, length=256, stride=256, sequences=training_contigs
        )
    except (OSError, ValueError) as error:
        parser.error(str(error))

    L.seed_everything(0, verbose=False)
    torch.set_num_threads(1)  # the network is too small to gain from more
    score_callback = GeneStructureCallback(Stitched(CONFIG, reference=reference))
    trainer = L.Trainer(
        accelerator=args.accelerator,
        devices=args.devices,
        max_epochs=args.epochs,
        callbacks=[score_callback, ModelCheckpoint(monitor=MONITOR, mode="max"), PrintGenomeScores()],
        logger=CSVLogger(args.out),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = GenomeGeneFinder(classes=len(CLASS_WEIGHTS))
    # Each rank gets one block of windows, so it can decode most strands by itself and drop their scores.
    validation_loader = DataLoader(validation_windows, batch_size=4, sampler=EvalSampler(validation_windows))
    trainer.print(f"Training on the {len(training_contigs):,} other contigs that the annotation names")
    trainer.fit(model, DataLoader(training_windows, batch_size=16, shuffle=True), validation_loader)

    trainer.validate(model, validation_loader, ckpt_path="best", verbose=False)
    genes = score_callback.predictions()  # on every rank, as it syncs
    path = args.out / "predicted.gff3"
    if trainer.is_global_zero:
        genes.write(path)
        print(f"\nThe best checkpoint, {trainer.ckpt_path}:\n{score_callback.report}")
        print(f"\nIts {len(genes):,} genes are in {path}")


if __name__ == "__main__":
    main()
