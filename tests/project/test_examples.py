"""Each example, run as a program."""

import csv
import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from gtbench_torch import (
    GeneMatch,
    GenomeWindows,
    LabelConfig,
    Stitched,
    compare_annotations,
    evaluate,
    read_annotation,
)

ROOT = Path(__file__).resolve().parents[2]
EPOCHS = 3
pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*found in sys.modules")

# Like `python -m`, but on the loopback address. By default, torch's rendezvous store listens on every interface; it
# reuses a multi-tenant store that its process already has on that port.
LOOPBACK_LAUNCHER = """
import os, runpy, socket, sys
from gtbench_torch import GeneStructureMetrics  # once, for all ranks that are forked
from torch.distributed import TCPStore

listener = socket.create_server(("127.0.0.1", 0))
host, port = listener.getsockname()
store = TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port), PET_MASTER_ADDR=host, PET_MASTER_PORT=str(port))
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


def run_module(*arguments: object) -> str:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with subprocess.Popen(
        [sys.executable, "-c", LOOPBACK_LAUNCHER, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=600)
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)  # the other ranks too
            raise
    assert process.returncode == 0, output
    return output


@pytest.fixture
def run_in_process(monkeypatch, capsys):
    """Return a function like `run_module` that runs in this process, to save the time of the imports."""

    def run(module: str, *arguments: object) -> str:
        monkeypatch.setattr(sys, "argv", [module, *map(str, arguments)])
        runpy.run_module(module, run_name="__main__")
        return capsys.readouterr().out

    thread_count = torch.get_num_threads()
    with mock.patch.dict(os.environ), torch.random.fork_rng(devices=[]):  # Lightning leaves its seed in both
        yield run
    torch.set_num_threads(thread_count)


def read_logged_epochs(directory: Path) -> list[dict[str, float]]:
    (log,) = directory.rglob("metrics.csv")
    return [{key: float(value) for key, value in row.items()} for row in csv.DictReader(log.read_text().splitlines())]


@pytest.mark.parametrize("devices", [1, 2])
def test_training_learns_genes_and_keeps_the_best_epoch(devices: int, tmp_path: Path, run_in_process) -> None:
    pytest.importorskip("lightning")
    from examples.dna import CONFIG
    from examples.model import MONITOR, GeneFinder, make_validation_loader

    run = run_in_process if devices == 1 else run_module
    output = run("examples.train", "--epochs", EPOCHS, "--devices", devices, "--out", tmp_path)

    epochs = read_logged_epochs(tmp_path)
    assert [row["epoch"] for row in epochs] == list(range(EPOCHS))
    first = epochs[0]
    best = max(epochs, key=lambda row: row[MONITOR])
    assert first["val/token_accuracy"] > 0.8  # most bases are right long before the structures are
    assert first[MONITOR] < 0.3 < best[MONITOR]

    (path,) = tmp_path.rglob("*.ckpt")
    assert path.name.startswith(f"epoch={best['epoch']:.0f}-")
    assert output.count(str(path)) == 1

    # The saved weights, scored in one process, give what was logged.
    model = GeneFinder.load_from_checkpoint(path, map_location="cpu").eval()
    loader = make_validation_loader()
    with torch.no_grad():
        logits = torch.cat([model(bases) for bases, _ in loader])
    scalars = evaluate(logits, loader.dataset.tensors[1], CONFIG).scalars
    assert {key: best[f"val/{key}"] for key in scalars} == pytest.approx(scalars, rel=1e-6)


def test_the_callback_gives_the_genes_of_the_last_finished_epoch():
    lightning = pytest.importorskip("lightning")
    from gtbench_torch.lightning import GeneStructureCallback

    class Echo(lightning.LightningModule):
        def validation_step(self, batch):
            return {"preds": batch, "target": torch.zeros_like(batch), "ids": "chr1", "starts": [100]}

    metric = GeneMatch(LabelConfig(background_label=0, cds_label=1, intron_label=2))
    with pytest.raises(ValueError, match="wrap the metric in Stitched"):
        GeneStructureCallback(metric).predictions()
    scores = GeneStructureCallback(Stitched(metric))
    with pytest.raises(ValueError, match="no validation or test epoch has ended"):
        scores.predictions()
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[scores], logger=False, enable_progress_bar=False)
    for row, cds in ([0, 1, 2, 1, 0], ((101, 102), (103, 104))), ([0, 0, 1, 1, 0], ((102, 104),)):
        trainer.validate(Echo(), DataLoader(torch.tensor([row])), verbose=False)
        assert [(gene.sequence, gene.cds) for gene in scores.predictions().transcripts] == [("chr1", cds)]


@pytest.fixture(scope="module")
def tiberius(shared: Path, tmp_path_factory: pytest.TempPathFactory) -> tuple[list[Path], dict]:
    """The target and prediction files truncated to 61 rows, and their report from one process."""
    paths = [tmp_path_factory.mktemp("data") / name for name in ("ground_truth.npz", "tiberius.npz")]
    with np.load(shared / "data/bend_genes/ground_truth.npz") as file:
        names = file.files[:61]
    assert len(names) % 2 and len(names) % 3
    for path in paths:
        with np.load(shared / "data/bend_genes" / path.name) as file:
            np.savez(path, **{name: file[name].astype(np.uint8) for name in names})
    with np.load(paths[0]) as target, np.load(paths[1]) as preds:
        report = evaluate(preds, target, LabelConfig(background_label=1, exon_label=2, intron_label=3))
    assert report.n_sequences == len(names)
    return paths, json.loads(json.dumps(report.to_dict()))


@pytest.mark.parametrize("ranks", [2, 3])
def test_torchrun_gives_the_report_of_one_process(
    ranks: int, tiberius: tuple[list[Path], dict], tmp_path: Path
) -> None:
    paths, expected = tiberius
    scores = tmp_path / "scores.json"
    torchrun = ["torch.distributed.run", "--nproc-per-node", ranks, "--start-method", "fork", "--run-path"]
    run_module(*torchrun, "examples/evaluate_npz.py", *paths, "--labels", 1, 2, 3, "--json", scores)
    assert json.loads(scores.read_text()) == expected


def test_training_on_a_real_genome_writes_the_genes_of_the_best_epoch(shared, tmp_path, run_in_process):
    pytest.importorskip("lightning")
    fasta = shared / "data/arabidopsis/genome.fa.gz"
    reference = tmp_path / "reference.gtf"
    braker = read_annotation(shared / "data/arabidopsis/braker.gtf.gz")
    braker.filter(lambda gene: gene.sequence in ("X1", "X2", "X7", "X8")).write(reference)  # two contigs to train on
    files = ["--fasta", fasta, "--annotation", reference, "--out", tmp_path]
    held_out = ["X7", "X8"]
    output = run_in_process("examples.train_genome", *files, "--held-out", *held_out, "--epochs", 2)
    assert "Report on 4 sequences" in output  # two contigs, two strands

    *epochs, final = read_logged_epochs(tmp_path)
    best = max(epochs, key=lambda row: row["val/locus_f1"])
    (path,) = tmp_path.rglob("*.ckpt")
    assert path.name.startswith(f"epoch={best['epoch']:.0f}-")
    assert final["val/base_f1"] == best["val/base_f1"]

    genes = read_annotation(tmp_path / "predicted.gff3")
    assert genes.sequence_names == held_out
    for level, scores in compare_annotations(genes, reference, sequences=held_out).items():
        assert scores["recall"] == pytest.approx(best[f"val/{level}_recall"], rel=1e-6)
    assert best["val/exon_recall"] > 0

    # A network that ignores the DNA, or targets that do not line up with it, would give 0.
    config = LabelConfig.preset("tiberius")
    windows = (
        GenomeWindows(fasta, annotation, config, length=2**16, stride=2**16, sequences=held_out)
        for annotation in (genes, reference)
    )
    preds, target = ([row["target"][row["mask"]] for row in dataset] for dataset in windows)
    assert evaluate(preds, target, config, metrics="NUCLEOTIDE_CLASSIFICATION").scalars["nucleotide_mcc"] > 0.2
