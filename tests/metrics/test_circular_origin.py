"""Scores and errors of a gene across the origin of a circular sequence."""

from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from gtbench_torch import (
    Decoder,
    GeneStructureMetrics,
    GenomeWindows,
    LabelConfig,
    Report,
    Stitched,
    compare,
    evaluate,
    read_annotation,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CASE = Path(__file__).parents[1] / "cases" / "circular_origin"
CONFIG = LabelConfig.preset("tiberius")
INTRON = "GT" + "C" * 56 + "AG"
DNA = "C" * 20 + "ATG" + "GCC" * 19 + INTRON + "GCC" * 20 + INTRON + "GCC" * 19 + "TAA"
DNA += "C" * 20 + "ATG" + "GCC" * 38 + "TAA" + "C" * 20
GENES = {"spliced": [(20, 80), (140, 200), (260, 320)], "single": [(340, 460)]}


def write_rotated_genome(directory, origin, strand, genes=GENES):
    """Write `DNA` and `genes` on `strand`, with the position `origin` of `DNA` as the origin. Return both paths."""
    length = len(DNA)
    dna = DNA[origin:] + DNA[:origin]
    lines = [f"c\t.\tregion\t1\t{length}\t.\t+\t.\tID=c;Is_circular=true"]
    for name, cds in genes.items():
        cds = [(start - origin, end - origin) for start, end in cds]
        if strand == "-":
            cds = [(length - end, length - start) for start, end in cds[::-1]]
        shift = cds[0][0] % length - cds[0][0]
        lines += [f"c\t.\tCDS\t{start + shift + 1}\t{end + shift}\t.\t{strand}\t0\tParent={name}" for start, end in cds]
    dna = dna if strand == "+" else dna[::-1].translate(str.maketrans("ACGT", "TGCA"))
    (directory / "genome.fa").write_text(f">c\n{dna}\n")
    (directory / "genes.gff3").write_text("\n".join(lines) + "\n")
    return directory / "genome.fa", directory / "genes.gff3"


def update_with_targets(fasta, annotation, reference, uses_decoder):
    decoder = Decoder(CONFIG) if uses_decoder else None
    metric = Stitched(GeneStructureMetrics(CONFIG, metrics="all", decoder=decoder, details=True), reference)
    for batch in DataLoader(GenomeWindows(fasta, annotation, CONFIG, length=256), batch_size=16):
        metric.update(20 * torch.eye(15)[batch["target"]], **batch)
    return metric


def assert_perfect_reports(fasta, path, uses_decoder, directory):
    reference = read_annotation(path)
    metric = update_with_targets(fasta, reference, reference, uses_decoder)
    metric.predictions().write(directory / "predicted.gff3")
    model = metric.report()
    baselines = [evaluate(preds, reference, metrics="all") for preds in (reference, directory / "predicted.gff3")]
    baselines.append(evaluate(directory / "predicted.gff3", reference, CONFIG, metrics="all"))
    for report in (model, *baselines):
        assert report.errors()["kind"] == []
        keys = "locus_f1", "exon_f1", "gene_f1", "start_site_f1", "end_site_f1", "nucleotide_f1", "label_accuracy"
        assert {key: report.scalars[key] for key in keys} == dict.fromkeys(keys, 1)
        assert report.to_dict()["annotation_levels"] == model.to_dict()["annotation_levels"]
    assert compare(baselines[0], model, "gene_f1").difference == 0


@pytest.mark.parametrize("uses_decoder", [False, True])
def test_perfect_model_has_no_errors_on_stored_case(uses_decoder, tmp_path):
    assert_perfect_reports(CASE / "genome.fa", CASE / "genes.gff3", uses_decoder, tmp_path)


@pytest.mark.parametrize("strand", "+-")
@pytest.mark.parametrize(
    ("origin", "uses_decoder"),
    [(21, True), (50, False), (80, False), (81, True), (110, True), (200, False), (400, True)],
)
def test_perfect_model_has_no_errors_at_any_origin(origin, uses_decoder, strand, tmp_path):
    assert_perfect_reports(*write_rotated_genome(tmp_path, origin, strand), uses_decoder, tmp_path)


@pytest.mark.parametrize("strand", "+-")
def test_missed_gene_across_origin_has_named_sites_in_both_parts(strand, tmp_path):
    reference = read_annotation(write_rotated_genome(tmp_path, 110, strand)[1])
    reference.write(tmp_path / "copy.gff3")
    fasta, annotation = write_rotated_genome(tmp_path, 110, strand, {"single": GENES["single"]})
    update_with_targets(fasta, annotation, read_annotation(tmp_path / "copy.gff3"), False).report().save(tmp_path / "r")
    for report in (Report.load(tmp_path / "r"), evaluate(annotation, reference)):
        errors = report.errors()
        sites = ["acceptor", "acceptor", "donor", "donor", "end", "start"]
        assert sorted(errors["kind"]) == [f"missed_{site}" for site in sites]
        assert set(errors["gene_id"]) == {"spliced"} and max(errors["end"]) <= len(DNA)


@pytest.mark.parametrize("strand", "+-")
def test_gene_across_origin_is_not_false_where_it_overlaps_another(strand, tmp_path):
    fasta, path = write_rotated_genome(tmp_path, 110, strand, GENES | {"overlapping": [(310, 334)]})
    report = evaluate(path, path)
    assert (report.scalars["locus_f1"], report.scalars["gene_f1"], report.errors()["kind"]) == (1, 1, [])
    metric = update_with_targets(fasta, path, read_annotation(path), uses_decoder=True)
    for report in (metric.report(), evaluate(metric.predictions(), path)):
        assert (report.scalars["locus_precision"], report.scalars["gene_precision"]) == (1, 1)
        assert (report.errors()["kind"], report.errors()["gene_id"]) == (["missed_gene"], ["overlapping"])
