"""The preset ``geneml``: its targets, and decoding its probabilities ``[B, 7, L]``."""

import numpy as np
import pytest
import torch
from commands import run_gtbench

from gtbench_torch import Decoder, GenomeWindows, LabelConfig, Stitched, read_annotation

CONFIG = LabelConfig.preset("geneml")
GENE = "CC" + "ATG" + "GCT" * 10 + "G" + "GT" + "C" * 20 + "AG" + "CT" + "GCT" * 10 + "TAA" + "CC"
GENE_IDS = [0, 0, 3, *[5] * 32, 2, *[6] * 24, 1, *[5] * 33, 4, 0, 0]
LETTERS = GENE + GENE[::-1].translate(str.maketrans("ACGT", "TGCA"))
#: The sequence is its own reverse complement, so both strands have these ids.
IDS = torch.tensor(GENE_IDS + [0] * len(GENE))
PROBABILITIES = (0.02 + 0.86 * torch.eye(7)[IDS]).T
EXPECTED_CDS = {"+": ((2, 36), (60, 95)), "-": ((99, 134), (158, 192))}


@pytest.fixture
def windows(tmp_path):
    (tmp_path / "genome.fa").write_text(f">a\n{LETTERS}\n")
    rows = [
        f"a\ttest\tCDS\t{start + 1}\t{end}\t.\t{strand}\t{0 if end - start == 34 else 2}\t"
        f'gene_id "g{strand}"; transcript_id "t{strand}";\n'
        for strand, cds in EXPECTED_CDS.items()
        for start, end in cds
    ]
    (tmp_path / "genes.gtf").write_text("".join(rows))
    return GenomeWindows(tmp_path / "genome.fa", tmp_path / "genes.gtf", CONFIG, length=len(LETTERS))


def test_targets_mark_one_base_of_each_site(windows):
    assert [window["target"].tolist() for window in windows] == [IDS.tolist()] * 2


def test_decoder_returns_the_ids():
    assert Decoder(CONFIG, probabilities=True)(PROBABILITIES[None], [LETTERS]).tolist() == [IDS.tolist()]


def test_stitched_finds_the_genes_of_both_strands(windows, tmp_path):
    metric = Stitched(CONFIG, tmp_path / "genes.gtf", probabilities=True)
    for batch in torch.utils.data.DataLoader(windows, batch_size=2):
        metric.update(PROBABILITIES.expand(2, -1, -1), **batch)
    assert metric.compute()["locus_f1"] == 1
    assert {gene.strand: gene.cds for gene in metric.predictions().transcripts} == EXPECTED_CDS


@pytest.mark.usefixtures("windows")
def test_command_line_accepts_the_preset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("run.npz", **{"a+": PROBABILITIES.T.numpy(), "a-": PROBABILITIES.T.numpy()})
    assert run_gtbench("decode --scores run.npz --genome genome.fa --preset geneml --probabilities -o out.gff3") == 0
    assert {gene.strand: gene.cds for gene in read_annotation("out.gff3").transcripts} == EXPECTED_CDS
