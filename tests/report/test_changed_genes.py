"""The genes that `compare` lists, and the keys that summary tables show."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch

from gtbench_torch import Annotation, GeneStructureMetrics, Stitched, compare, evaluate, plots, simulate, table
from gtbench_torch.data import Transcript

CONFIG = dataclasses.replace(simulate.CONFIG, evaluation_scope="cds")


def make_transcript(name, start, end, strand="+", sequence="chr2"):
    cds = (start, start + 30), (start + 60, end)
    return Transcript(name, strand, cds, cds, f"{name}.{start}.{end}", sequence)


TRUE_TRANSCRIPTS = {
    "short": make_transcript("two isoforms", 100, 220),
    "long": make_transcript("two isoforms", 100, 280),
    "minus": make_transcript("minus", 400, 520, "-"),
    "first copy": make_transcript("copy", 700, 820),
    "second copy": make_transcript("copy", 1000, 1120),
    "left": make_transcript("left", 1300, 1450),
    "right": make_transcript("right", 1420, 1600),  # overlaps "left", so a track contains only one of them
    "other sequence": make_transcript("copy", 700, 820, sequence="chr1"),
}
REFERENCE = Annotation.from_transcripts("true", TRUE_TRANSCRIPTS.values())


def score_annotation(*names, reference=REFERENCE):
    return evaluate(
        Annotation.from_transcripts("predicted", [TRUE_TRANSCRIPTS[name] for name in names], ["chr2", "chr1"]),
        reference,
    )


def score_windows(*names):
    predicted = Annotation.from_transcripts("predicted", [TRUE_TRANSCRIPTS[name] for name in names], ["chr2", "chr1"])
    metric = Stitched(GeneStructureMetrics(CONFIG, metrics="all", details=True), reference=REFERENCE)
    for sequence in ("chr2", "chr1"):
        labels = torch.zeros(2, 2000, dtype=torch.long)
        for transcript in (transcript for transcript in predicted.transcripts if transcript.sequence == sequence):
            labels[int(transcript.strand == "-"), transcript.cds[0][0] : transcript.cds[1][1]] = 1
            labels[int(transcript.strand == "-"), transcript.cds[0][1] : transcript.cds[1][0]] = 2
        metric.update(labels, ids=[sequence] * 2, starts=[0, 0], reverse=[False, True])
    return metric.report()


@pytest.mark.parametrize("score", [score_annotation, score_windows])
@pytest.mark.parametrize(
    ("names_a", "names_b", "only_in_a", "only_in_b"),
    [
        (["short", "minus"], ["long"], ("minus",), ()),
        (["first copy"], ["second copy"], ("copy",), ("copy",)),
        (["first copy", "second copy"], ["second copy", "other sequence"], ("copy",), ("copy",)),
        (["left"], ["right"], ("left",), ("right",)),
        (["right", "first copy", "minus", "long"], ["first copy"], ("two isoforms", "minus", "right"), ()),
    ],
)
def test_genes_are_paired_by_name_and_position(score, names_a, names_b, only_in_a, only_in_b):
    a = score(*names_a)
    b = score_annotation(*names_b)
    a_to_b = compare(a, b, "locus_recall")
    b_to_a = compare(b, a, "gene_recall")
    assert (a_to_b.only_in_a, a_to_b.only_in_b) == (b_to_a.only_in_b, b_to_a.only_in_a) == (only_in_a, only_in_b)


def test_references_may_use_different_gene_ids():
    renamed = Annotation.from_transcripts(
        "true", [transcript._replace(gene_id=transcript.gene_id.upper()) for transcript in TRUE_TRANSCRIPTS.values()]
    )
    result = compare(score_annotation("short"), score_annotation("long", "minus", reference=renamed), "locus_f1")
    assert (result.only_in_a, result.only_in_b) == ((), ("minus",))


def test_genes_without_a_reference_are_named_by_position_and_repr_is_short():
    target = simulate.simulate_loci(300)
    options = {"reverse": np.arange(300) % 2 == 1, "label_config": CONFIG}
    a, b = (evaluate(simulate.predict_rows(name, target), target, **options) for name in ("shifted", "skipping"))
    result = compare(a, b, "perfect_boundary_hit_f1")
    genes = a.per_gene
    locations = zip(genes["id"], genes["start"], genes["end"], genes["reverse"], strict=True)
    names = np.array([f"{name}:{start + 1}-{end}({'+-'[reverse]})" for name, start, end, reverse in locations])
    is_correct_in_a = np.array(genes["correct"])
    is_correct_in_b = np.array(b.per_gene["correct"])
    assert (result.only_in_a, result.only_in_b) == (
        tuple(names[is_correct_in_a & ~is_correct_in_b]),
        tuple(names[is_correct_in_b & ~is_correct_in_a]),
    )
    assert len(repr(result)) < 400 and f"and {len(result.only_in_b) - 3} more" in repr(result)
    assert pickle.loads(pickle.dumps(result)) == result

    exons = evaluate(target, target, metrics=["REGION_DISCOVERY"], **options)
    without_genes = compare(a, exons, "perfect_boundary_hit_f1")
    assert without_genes.only_in_a is None and without_genes.only_in_b is None
    del vars(result)["only_in_a"], vars(result)["only_in_b"]  # as an earlier release pickled it
    assert "only_in_b=None" in repr(pickle.loads(pickle.dumps(result)))


def get_displayed_keys(report):
    return [line.split()[0] for line in repr(report).splitlines()[2:] if line.split()[0] in report.ratios]


def test_summary_tables_start_with_the_recommended_keys():
    rows = simulate.simulate_loci(3)
    by_sequence, by_gene = (evaluate(rows, rows, CONFIG, metrics="all", unit=unit) for unit in ("sequence", "gene"))
    with_reference = [score_windows("short"), score_annotation("short")]
    gene_error_keys = {
        f"gene_{error}_rate" for error in ("missed", "invented", "split", "fused", "wrong_ends", "wrong_introns")
    }
    assert [get_displayed_keys(report)[0] for report in (by_sequence, by_gene, *with_reference)] == ["gene_f1"] * 2 + [
        "locus_f1"
    ] * 2
    assert {"transcript_missed_rate", *gene_error_keys} < set(get_displayed_keys(by_sequence))
    for report in (by_gene, *with_reference):
        assert gene_error_keys < set(get_displayed_keys(report)) and len(get_displayed_keys(report)) <= 16
        assert "transcript_missed_rate" in report.scalars.keys() - get_displayed_keys(report)
        assert repr(table({"it": report})).splitlines()[0].split()[1:] == get_displayed_keys(report)
    mixed = repr(table({"genome": {"it": with_reference[0]}, "rows": {"it": by_sequence}})).splitlines()[0].split()[2:]
    assert mixed[0] == "gene_f1" and "transcript_missed_rate" not in mixed
    assert "indel_whole_deletions_rate" in get_displayed_keys(
        evaluate(rows, rows, CONFIG, metrics=["GENE_MATCH", "INDEL"])
    )


def test_position_bias_is_not_plotted_for_contigs():
    metric = Stitched(GeneStructureMetrics(CONFIG, metrics=["DIAGNOSTIC_DEPTH"], details=True), reference=REFERENCE)
    metric.update(torch.tensor([[0, 1, 1, 1, 0] * 400]), ids=["chr2"], starts=[0], flipped=False)
    assert list(plots.plot_all(metric.report())) == ["section_lengths"]
    with pytest.raises(ValueError, match="contigs or loci"):
        plots.plot_position_bias(score_windows("short"))


def test_an_unknown_tuple_id_is_named_in_the_error_of_a_report_with_a_reference():
    with pytest.raises(ValueError, match=r"no sequence has the id \('a', 'b', 'c', 'd', 'e'\)"):
        plots.plot_tracks(score_annotation("short"), tuple("abcde"))
