"""An annotation that is scored in a model's labels, or on a genome that lacks some of its sequences.

Reads shared/data/genomes/fly_2L.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from genome_cases import load_fly_data

from gtbench_torch import GeneStructureMetrics, GenomeWindows, LabelConfig, Stitched, evaluate, read_annotation, table
from gtbench_torch._cli import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CASES = Path(__file__).parents[1] / "cases"
ALTERNATE_LOCI = CASES / "references/alternate_loci_missed"
CONFIGS = {
    "UTR, CDS scope": LabelConfig.preset("helixer"),
    "UTR, exon scope": LabelConfig.preset("helixer", "transcript_exon"),
    "both strands": LabelConfig.preset("bend"),
    "5' UTR and splice sites": LabelConfig(
        background_label=0,
        cds_label=1,
        intron_label=2,
        five_prime_utr_label=3,
        splice_donor_label=4,
        splice_acceptor_label=5,
        evaluation_scope="transcript_exon",
    ),
}


def score_tracks(preds, reference, config, regions):
    metric = Stitched(GeneStructureMetrics(config, "all", details=True, backend="torch"), reference)
    tracks = preds.tracks(config)
    for name, start, end in regions:
        for strand in [None] if config.reverse_strand else "+-":
            metric.update(tracks.labels(name, start, end, strand)[None], ids=name, starts=start, reverse=strand == "-")
    return metric


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@pytest.mark.parametrize("source", ["flybase.gff3.gz", "augustus.gtf.gz"])
def test_written_predictions_give_the_scalars_of_their_metric(shared, tmp_path, config, source):
    reference = load_fly_data(shared, "flybase.gff3.gz")
    preds = load_fly_data(shared, source)
    # These boundaries fall in introns, CDS and UTRs.
    regions = [("2L", 0, 70_000), ("2L", 100_000, 274_000), ("2L", 300_000, 610_000)]
    metric = score_tracks(preds, reference, config, regions)
    metric.predictions().write(tmp_path / "genes.gff3")
    baseline = evaluate(tmp_path / "genes.gff3", reference, config, regions=regions, metrics="all")
    assert baseline.scalars == metric.report().scalars


@pytest.mark.parametrize(("scope", "key"), [("cds", "perfect_boundary_hit_recall"), ("transcript_exon", "locus_f1")])
def test_a_baseline_needs_the_labels_of_a_model_with_utrs(shared, scope, key):
    reference = load_fly_data(shared, "flybase.gff3.gz")
    config = LabelConfig.preset("helixer", scope)
    metric = score_tracks(reference, reference, config, [("2L", 0, 1_000_000)])
    model = metric.report()
    preds = metric.predictions()
    default = evaluate(preds, reference, evaluation_scope=scope)
    assert default.scalars[key] < model.scalars[key]
    with pytest.raises(ValueError, match=r"evaluate\(annotation, reference, label_config\)"):
        table({"model": model, "baseline": default}, key)
    _, model_row, baseline_row = table({"a": model, "b": evaluate(preds, reference, config)}).to_csv().splitlines()
    assert model_row[1:] == baseline_row[1:]


def test_baseline_is_not_penalized_for_transcripts_that_labels_cannot_encode(shared):
    reference = load_fly_data(shared, "flybase.gff3.gz")
    coding = reference.filter(lambda transcript: transcript.cds)
    for preds in (reference, coding):
        report = evaluate(preds, reference, LabelConfig.preset("helixer"), evaluation_scope="transcript_exon")
        assert report.label_config.evaluation_scope == "transcript_exon" and report.scalars["transcript_f1"] == 1


def test_the_command_scores_all_methods_in_the_labels_of_the_scores(tmp_path):
    config = LabelConfig.preset("tiberius", "transcript_exon")
    genome = ALTERNATE_LOCI / "genome.fa"
    preds = ALTERNATE_LOCI / "predicted.gff3"
    target = tmp_path / "reference.gff3"
    target.write_text(preds.read_text() + "chr6\t.\texon\t2\t9\t.\t-\t.\tParent=noncoding\n")
    windows = GenomeWindows(genome, preds, config, length=4096)
    scores = {
        "chr6" + "+-"[item["flipped"]]: 9 * torch.eye(15)[item["target"][item["mask"]]].numpy() for item in windows
    }
    np.savez(tmp_path / "model.npz", **scores)
    flags = f"--target {target} --pred {tmp_path}/model.npz {preds} --genome {genome} --json {tmp_path}/out.json"
    assert main(f"score {flags} --preset tiberius --scope transcript_exon".split()) == 0
    results = json.loads((tmp_path / "out.json").read_text())
    assert results["predicted"]["scalars"] == evaluate(preds, target, config, genome=genome).scalars
    assert results["predicted"]["scalars"]["locus_recall"] == 1
    assert results["model"]["label_names"] == config.label_names


@pytest.mark.parametrize("scaffold", ["", ">unplaced\nACGTACGT\n"])
def test_a_sequence_that_the_genome_lacks_is_not_scored(tmp_path, capsys, scaffold):
    preds = ALTERNATE_LOCI / "predicted.gff3"
    target = ALTERNATE_LOCI / "reference.gff3"
    genome = tmp_path / "genome.fa"
    genome.write_text((ALTERNATE_LOCI / "genome.fa").read_text() + scaffold)
    assert evaluate(preds, target).scalars["locus_recall"] == 12 / 13
    for options in ({}, {"sequences": read_annotation(target).sequence_names}):
        scalars = evaluate(preds, target, genome=genome, metrics="all", **options).scalars
        assert scalars["locus_recall"] == scalars["label_accuracy"] == 1
    with pytest.raises(ValueError, match="genome .*chr6_ZZ000250v1_alt"):
        evaluate(preds, target, genome=genome, sequences=["chr6_ZZ000250v1_alt"])
    assert main(f"score --target {target} --pred {preds} --genome {genome}".split()) == 0
    output = capsys.readouterr().out
    assert "'chr6_ZZ000250v1_alt', are not in --genome" in output and "count as missed" not in output


@pytest.mark.parametrize(("name", "preds"), [("6_ZZ000250v1_alt", "predicted.gff3"), ("other", "reference.gff3")])
def test_sequence_with_different_name_in_genome_is_rejected(tmp_path, name, preds):
    (tmp_path / "genome.fa").write_text((ALTERNATE_LOCI / "genome.fa").read_text() + f">{name}\nACGTACGT\n")
    with pytest.raises(ValueError, match=f"lacks the sequence 'chr6_ZZ000250v1_alt' .* and has '{name}'"):
        evaluate(ALTERNATE_LOCI / preds, ALTERNATE_LOCI / "reference.gff3", genome=tmp_path / "genome.fa")
