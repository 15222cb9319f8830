"""Genes that a track omits because they overlap or touch another: their counts, their rows, and their statistics."""

import random

import pytest
from torch import tensor

from gtbench_torch import (
    Annotation,
    GeneMatch,
    GeneStructureMetrics,
    LabelConfig,
    Report,
    Stitched,
    Transcript,
    compare,
    evaluate,
)
from gtbench_torch._limits import LIMITS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CONFIG = LabelConfig(background_label=0, cds_label=1, intron_label=2, evaluation_scope="cds")
LENGTH = 600
HOST = ((10, 70), (200, 260))
NESTED = ((100, 115), (130, 145))
ISOLATED = ((400, 430),)
OMITTED = {"nested": NESTED, "overlapping": ((250, 280),), "touching": ((260, 290),)}


def make_annotation(strand="+", has_gene_ids=True, **genes):
    """Return an annotation of the sequence "c". A keyword ``gene_1`` is an isoform of the gene ``gene``."""
    transcripts = [
        Transcript(name.partition("_")[0] if has_gene_ids else f"{name}.t", strand, cds, cds, f"{name}.t", "c")
        for name, cds in genes.items()
    ]
    return Annotation.from_transcripts("test", transcripts, "c").copy_with(lengths={"c": LENGTH})


def update_stitched(preds, reference, details=True, **options):
    metric = Stitched(GeneStructureMetrics(CONFIG, details=details, **options), reference)
    tracks = preds.tracks(CONFIG)
    for strand in "+-":
        metric.update(tracks.labels("c", 0, LENGTH, strand)[None], ids="c", starts=0, reverse=strand == "-")
    return metric


def get_gene_counts(report):
    """Return the true positives, false positives and false negatives, and the invented and missed genes."""
    results = report.to_dict()["GENE_MATCH"]
    return *(results["gene"][key] for key in ("tp", "fp", "fn")), results["invented"], results["missed"]


def get_error_rows(report):
    return list(zip(*report.errors().values(), strict=True))


@pytest.mark.parametrize("strand", "+-")
@pytest.mark.parametrize("cds", OMITTED.values(), ids=OMITTED)
def test_omitted_false_gene_is_invented(strand, cds):
    report = evaluate(make_annotation(strand, host=HOST, false=cds), make_annotation(strand, host=HOST))
    assert get_gene_counts(report) == (1, 1, 0, 1, 0)
    assert (report.scalars["gene_precision"], report.scalars["gene_f1"]) == pytest.approx((1 / 2, 2 / 3))
    start = cds[0][0]
    end = cds[-1][1]
    five_prime_end = start if strand == "+" else end
    assert get_error_rows(report) == [("c", strand, None, "invented_gene", None, five_prime_end, start, end)]
    assert 0.5 in report.per_sequence["gene_precision"]


@pytest.mark.parametrize("strand", "+-")
@pytest.mark.parametrize("cds", OMITTED.values(), ids=OMITTED)
def test_omitted_true_gene_is_missed_by_model_and_baseline(strand, cds):
    reference = make_annotation(strand, host=HOST, second=cds)
    metric = update_stitched(make_annotation(strand, host=HOST), reference, metrics="all")
    start = cds[0][0]
    end = cds[-1][1]
    five_prime_end = start if strand == "+" else end
    for report in (metric.report(), evaluate(metric.predictions(), reference)):
        assert get_gene_counts(report) == (1, 0, 1, 0, 1)
        assert get_error_rows(report) == [("c", strand, "second", "missed_gene", five_prime_end, None, start, end)]
        outcomes = dict(zip(report.per_gene["gene_id"], report.per_gene["outcome"], strict=True))
        assert outcomes == {"host": "correct", "second": "missed"}
        assert report.worst(1, by="gene")["gene_id"] == ["second"]
        assert report.breakdown("length")["gene_recall"] == [0.5]


def test_omitted_correct_gene_counts_and_is_named_by_compare():
    reference = make_annotation(host=HOST, nested=NESTED, isolated=ISOLATED)
    perfect = evaluate(reference, reference)
    model = update_stitched(make_annotation(host=HOST, isolated=ISOLATED), reference).report()
    assert get_gene_counts(perfect) == (3, 0, 0, 0, 0) and not get_error_rows(perfect)
    assert perfect.per_gene["exact_exons"] == perfect.per_gene["exon_count"] == [2, 2, 1]
    comparison = compare(perfect, model, "gene_recall")
    assert (comparison.only_in_a, comparison.only_in_b) == (("nested",), ())
    assert (comparison.difference, comparison.low, comparison.high) == pytest.approx((1 / 3, 0, 0.5))


def test_host_is_omitted_where_only_nested_gene_is_predicted():
    reference = make_annotation(host=HOST, nested=NESTED)
    report = update_stitched(make_annotation(nested=NESTED), reference).report()
    assert get_gene_counts(report) == (1, 0, 1, 0, 1) and report.errors()["gene_id"] == ["host"]


@pytest.mark.parametrize("has_gene_ids", [True, False])
def test_isoforms_and_duplicates_count_once(has_gene_ids):
    isoforms = {"host": HOST, "host_2": ((10, 70), (210, 260)), "duplicate": HOST}
    all_genes = make_annotation("+", has_gene_ids, **isoforms, nested=NESTED, nested_2=((100, 115), (133, 145)))
    host = make_annotation(host=HOST)
    assert get_gene_counts(evaluate(all_genes, host)) == (1, 1, 0, 1, 0)
    assert get_gene_counts(evaluate(host, all_genes)) == (1, 0, 1, 0, 1)
    assert get_gene_counts(evaluate(all_genes, all_genes)) == (2, 0, 0, 0, 0)


@pytest.mark.parametrize("strand", "+-")
@pytest.mark.parametrize(
    ("options", "correct_strands"),
    [({}, ""), ({"terminal_tolerance": 3}, "+-"), ({"stop_codon": "either"}, "+")],
)
def test_omitted_gene_follows_end_options(strand, options, correct_strands):
    preds = make_annotation(strand, host=HOST, nested=((100, 115), (130, 142)))
    report = evaluate(preds, make_annotation(strand, host=HOST, nested=NESTED), **options)
    assert get_gene_counts(report) == ((2, 0, 0, 0, 0) if strand in correct_strands else (1, 1, 1, 1, 1))


@pytest.mark.parametrize(("truncated", "count"), [("skip", 0), ("score", 1)])
def test_omitted_gene_at_region_end_follows_truncated_option(truncated, count):
    both = make_annotation(host=HOST, second=((250, 280),))
    host = make_annotation(host=HOST)
    options = {"regions": [("c", 0, 270)], "truncated": truncated}
    assert get_gene_counts(evaluate(both, host, **options)) == (1, 1, 0, 1, 0)  # it overlaps a complete true gene
    assert get_gene_counts(evaluate(both, both, **options)) == (1 + count, 0, 0, 0, 0)
    report = evaluate(host, both, **options)
    assert get_gene_counts(report) == (1, 0, count, 0, count)
    assert report.to_dict()["GENE_MATCH"]["truncated"] == 1 - count


def test_errors_list_omitted_genes_without_gene_match():
    report = evaluate(make_annotation(host=HOST, false=NESTED), make_annotation(host=HOST), metrics=["SITES"])
    assert report.errors()["kind"] == ["invented_gene"]


def test_omitted_genes_count_without_details_and_in_parts():
    reference = make_annotation(host=HOST, nested=NESTED, isolated=ISOLATED)
    LIMITS.max_single_pass_run_count = 0
    metric = Stitched(GeneMatch(CONFIG), reference)
    labels = reference.tracks(CONFIG).labels("c", 0, LENGTH, "+")
    metric.update(labels.reshape(3, -1), ids=["c"] * 3, starts=tensor([0, 200, 400]), flipped=False)
    assert float(metric.compute()["gene_recall"]) == pytest.approx(2 / 3)


@pytest.mark.parametrize("seed", range(4))
def test_random_overlapping_genes_all_count_in_every_view(seed, tmp_path):
    LIMITS.annotation_batch_locus_count = 2
    rng = random.Random(seed)
    genes = {}
    for index, low in enumerate(rng.choices([1, 100, 200, 300, 400, 500], k=24)):
        sites = sorted(rng.sample(range(low, low + 90), rng.choice([2, 4])))
        genes[f"gene{index}"] = tuple(zip(sites[::2], sites[1::2], strict=True))
    predicted, true = (dict(rng.sample(list(genes.items()), 16)) for _ in range(2))
    preds, reference = (make_annotation("+-"[seed % 2], **side) for side in (predicted, true))
    evaluate(preds, reference).save(tmp_path / "report.json")
    baseline = Report.load(tmp_path / "report.json")
    correct_count = len(predicted.keys() & true.keys())
    assert get_gene_counts(baseline)[:3] == (correct_count, 16 - correct_count, 16 - correct_count)
    for report in (baseline, update_stitched(preds, reference).report()):
        tp, _, fn, invented, missed = get_gene_counts(report)
        kinds = report.errors()["kind"]
        assert (kinds.count("invented_gene"), kinds.count("missed_gene")) == (invented, missed)
        assert (sum(report.per_gene["correct"]), len(report.per_gene["correct"]), tp + fn) == (tp, 16, 16)
        assert report.breakdown(lambda _: "all")["gene_f1"] == [report.scalars["gene_f1"]]
        assert (
            report.compute_row_ratios(report.resampling_units.rows.sum(0))["gene_f1"].value(0)
            == report.scalars["gene_f1"]
        )
