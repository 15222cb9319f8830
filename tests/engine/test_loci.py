"""Standard errors and comparisons by locus, where sequences are few.

Reads shared/data/arabidopsis/scores.npz and the two annotations in shared/data/genomes/fly_2L.
"""

import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from genome_cases import FLY, load_fly_data

from gtbench_torch import GeneStructureMetrics, LabelConfig, Report, Stitched, compare, evaluate, table
from gtbench_torch._engine import loci
from gtbench_torch._engine.records import SEQUENCES
from gtbench_torch._limits import LIMITS
from gtbench_torch.plots._methods import make_methods

GENE = [0, 1, 1, 1, 2, 1, 1, 1]
WRONG = [0, 1, 1, 2, 2, 1, 1, 1]
NOTHING = [0] * 8
BY_GENE = {"metrics": "all", "unit": "gene", "backend": "torch"}


def make_chromosome_track(genes):
    return np.append(genes, 0)  # neighbours are one base apart


def evaluate_tracks(preds, target=None, **options):
    target = target or [[GENE] * len(row) for row in preds]
    return evaluate(
        list(map(make_chromosome_track, preds)),
        list(map(make_chromosome_track, target)),
        FLY,
        backend="torch",
        **options,
    )


def compute_binomial_error(hits, total):
    return math.sqrt(hits * (total - hits) / total**3)


def assert_loci_sum_to_the_totals(report):
    rows, unknown, _ = report.resampling_units
    assert np.array_equal(rows.sum(0)[~unknown], report.get_record_table(SEQUENCES)["counts"].sum(0)[~unknown])
    summed = report.compute_row_ratios(np.where(unknown, np.nan, rows.sum(0)))
    unavailable_keys = {key for key, ratio in summed.items() if np.isnan(ratio.numerator + ratio.denominator)}
    assert all(summed[key].value(0) == pytest.approx(report.scalars[key]) for key in summed.keys() - unavailable_keys)
    return unavailable_keys


@pytest.fixture(scope="module")
def two_chromosome_report():
    """18 of 53 genes are right, and both chromosomes have nearly the same share."""
    return evaluate_tracks([[GENE] * 9 + [WRONG] * 17, [GENE] * 9 + [WRONG] * 18], metrics="all")


def test_two_chromosomes_have_the_binomial_error_everywhere(two_chromosome_report, tmp_path):
    error = two_chromosome_report.standard_errors["gene_recall"]
    assert error == pytest.approx(compute_binomial_error(18, 53), rel=0.1)
    assert two_chromosome_report.to_dict()["GENE_MATCH"]["gene"]["recall_stderr"] == error
    assert make_methods(two_chromosome_report, "a figure", "GENE_MATCH")[0].get_standard_error("gene_recall") == error
    low, high = two_chromosome_report.compute_confidence_intervals()["gene_recall"]
    assert high - low == pytest.approx(2 * 1.96 * error, rel=0.1)
    assert f"{low:.3f}" in table({"two": two_chromosome_report}, ["gene_recall"]).to_markdown()
    two_chromosome_report.save(tmp_path / "two.json")
    assert Report.load(tmp_path / "two.json").to_dict() == two_chromosome_report.to_dict()


def test_what_is_counted_once_for_a_chromosome_resamples_chromosomes(two_chromosome_report):
    unavailable_keys = assert_loci_sum_to_the_totals(two_chromosome_report)
    assert unavailable_keys >= {"exon_chain_match_rate", "phase_in_frame_rate"}
    assert not any(key.startswith(("gene_", "nucleotide_", "indel_")) or "_site_" in key for key in unavailable_keys)
    half = evaluate_tracks([[GENE] * 3, [GENE, WRONG, GENE]] * 8)
    error = half.standard_errors["exon_chain_match_rate"]
    assert error == pytest.approx(compute_binomial_error(8, 16), rel=0.1)
    assert (
        make_methods(half, "a figure", "STRUCTURAL_COHERENCE")[0].get_standard_error("exon_chain_match_rate") == error
    )
    assert half.compute_confidence_intervals()["exon_chain_match_rate"] == pytest.approx((0.25, 0.75), abs=1 / 16)
    result = json.loads(json.dumps(half.to_dict(), allow_nan=False))
    assert result["STRUCTURAL_COHERENCE"]["exon_chain"]["recall_stderr"] == error
    better = compare(evaluate_tracks([[GENE] * 3] * 16), half, "exon_chain_match_rate")
    assert (better.low, better.high) == pytest.approx((0.25, 0.75), abs=1 / 16)
    assert "exon_chain_match_rate" not in evaluate_tracks([[GENE, WRONG]]).compute_confidence_intervals()
    by_gene = evaluate_tracks([[GENE] * 18 + [WRONG] * 35], unit="gene")
    assert by_gene.standard_errors["exon_chain_match_rate"] == pytest.approx(compute_binomial_error(18, 53), rel=0.1)


def test_rows_with_one_target_gene_keep_the_error_of_their_chains():
    report = evaluate_tracks([[GENE, NOTHING]] * 8 + [[GENE, GENE]] * 8, [[GENE, NOTHING]] * 16)
    assert len(report.resampling_units.rows) == 24
    assert report.standard_errors["exon_chain_match_rate"] == pytest.approx(compute_binomial_error(8, 16), rel=0.15)


@pytest.mark.parametrize(("rows", "units"), [(19, 38), (20, 20)])
def test_twenty_sequences_are_resampled_by_sequence(rows, units):
    assert len(evaluate_tracks([[GENE, WRONG]] * rows).resampling_units.rows) == units


def test_one_sequence_has_intervals_if_it_has_several_loci():
    assert evaluate_tracks([[GENE]]).compute_confidence_intervals() == {}
    assert evaluate_tracks([[GENE, WRONG]]).compute_confidence_intervals()["gene_recall"] == (0, 1)


@pytest.mark.parametrize("options", [{"stop_codon": "either"}, {"truncated": "score"}])
def test_the_loci_of_noise_sum_to_the_totals_in_any_order_and_grouping(options, monkeypatch):
    rng = np.random.default_rng(0)
    preds, target = rng.choice(3, (2, 3, 200), p=[0.6, 0.3, 0.1]).repeat(2, axis=2)
    inputs = [preds, target, rng.random(target.shape) > 0.005, np.array([True, False, True])]

    def report(preds, target, mask, reverse):
        return evaluate(preds, target, FLY, mask=mask, reverse=reverse, **BY_GENE, **options)

    full_report = report(*inputs)
    assert full_report.n_sequences < 20 < len(full_report.resampling_units.rows)
    assert assert_loci_sum_to_the_totals(full_report) == {
        "phase_in_frame_rate",
        "phase_skipped_rate",
        "length_emd_mean",
    }
    LIMITS.locus_chunk_run_count = 50
    np.testing.assert_equal(
        report(*(array[::-1].copy() for array in inputs)).standard_errors, full_report.standard_errors
    )
    monkeypatch.setattr(loci, "_MAX_LOCUS_COUNT", 20)
    joined = report(*inputs)
    assert len(joined.resampling_units.rows) <= 20 + joined.n_sequences
    assert len(assert_loci_sum_to_the_totals(joined)) == 3


def test_compare_pairs_loci_that_all_three_tracks_share():
    a = [GENE] * 30 + [WRONG] * 20
    b = [GENE] * 24 + [WRONG] * 26
    target = {"x": make_chromosome_track([GENE] * 50), "y": make_chromosome_track([GENE] * 10)}
    fused = np.where(np.arange(81) % 80 == 0, 0, 1)  # one prediction across all of y
    first = evaluate(
        {"x": make_chromosome_track(a), "y": make_chromosome_track([WRONG] * 10)}, target, FLY, backend="torch"
    )
    second = evaluate({"x": make_chromosome_track(b), "y": fused}, dict(reversed(target.items())), FLY, backend="torch")
    pair = first, second
    orders = zip(pair, ([0, 1], [1, 0]), strict=True)
    scored = [loci.ScoredRecords(report.layout, report.records, order) for report, order in orders]
    rows = [loci.count_by_locus(records, loci.find_locus_starts(*scored)).rows for records in scored]
    recalls = [report.compute_row_ratios(counts)["gene_recall"] for report, counts in zip(pair, rows, strict=True)]
    assert recalls[0].denominator.tolist() == recalls[1].denominator.tolist() == [1] * 50 + [10]
    assert np.flatnonzero(recalls[0].numerator != recalls[1].numerator).tolist() == [*range(24, 30)]
    result = compare(first, second, "gene_recall")
    assert result.difference == pytest.approx(0.1)
    assert result.high - result.low == pytest.approx(2 * 1.96 * compute_binomial_error(6, 60), rel=0.2)
    assert result.p_value < 0.01 < compare(first, second, "gene_recall", groups=str).p_value


def test_a_report_of_the_first_release_is_resampled_by_locus():
    report = Report.load(Path(__file__).parents[1] / "stored/1/details.json.gz")
    assert report.n_sequences < len(report.resampling_units.rows)
    assert assert_loci_sum_to_the_totals(report) == {"phase_in_frame_rate", "phase_skipped_rate", "length_emd_mean"}


def test_real_genes_on_two_strands(shared):
    with np.load(shared / "data/arabidopsis/scores.npz") as file:
        preds = file["log_probs"].argmax(-1)
        target = file["targets"]
    report = evaluate(preds, target, LabelConfig.preset("tiberius"), **BY_GENE)
    assert len(assert_loci_sum_to_the_totals(report)) == 3
    split = report.ratios["gene_split_rate"]
    assert report.standard_errors["gene_split_rate"] == pytest.approx(compute_binomial_error(*split[:2]), rel=0.15)


def test_the_levels_of_a_reference_have_errors_by_locus(shared):
    reference = load_fly_data(shared, "flybase.gff3.gz")

    def against_flybase(annotation):
        metric = Stitched(GeneStructureMetrics(FLY, ["GENE_MATCH"], details=True, backend="torch"), reference)
        tracks = annotation.tracks(FLY)
        preds = torch.stack([tracks.labels("2L", 0, 1_000_000, side) for side in "+-"])
        metric.update(preds, ids="2L", starts=[0, 0], reverse=[False, True])
        return pickle.loads(pickle.dumps(metric.report()))

    augustus = against_flybase(load_fly_data(shared, "augustus.gtf.gz"))
    self_report = against_flybase(reference)
    assert assert_loci_sum_to_the_totals(augustus) == set()
    by_locus = augustus.compute_row_ratios(augustus.resampling_units.rows)
    errors = augustus.standard_errors
    assert errors["locus_precision"] == pytest.approx(
        compute_binomial_error(*augustus.ratios["locus_precision"][:2]), rel=0.1
    )
    # A fused prediction misses several loci at once, so recall varies more than a binomial share.
    assert errors["locus_recall"] > compute_binomial_error(*augustus.ratios["locus_recall"][:2])
    for key in ("locus_recall", "transcript_recall", "exon_recall", "base_precision"):
        hits, total = by_locus[key][:2]
        assert errors[key] == pytest.approx(np.linalg.norm(hits - augustus.scalars[key] * total) / total.sum(), rel=0.1)
    # On both strands, a locus's isoforms lie where its gene does.
    assert (by_locus["locus_recall"].numerator >= by_locus["gene_recall"].numerator).all()
    assert np.array_equal(by_locus["locus_recall"].denominator > 0, by_locus["gene_recall"].denominator > 0)
    better = compare(self_report, augustus, "locus_f1")
    assert 0 < better.low < better.difference < better.high
    assert better.high - better.low == pytest.approx(2 * 1.96 * augustus.standard_errors["locus_f1"], rel=0.2)
