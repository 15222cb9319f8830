"""``min_confidence``, the scalars over all confidence thresholds, and ``tune`` with and without a grid.

Reads shared/data/arabidopsis/scores.npz and braker.gtf.gz.
"""

import dataclasses
import math
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from arabidopsis_windows import load_real_windows
from test_whole_sequences import make_random_case
from torch.utils.data import DataLoader

from benchmarks.data import NETWORK_CONFIG
from gtbench_torch import (
    Annotation,
    Decoder,
    GeneMatch,
    GeneStructureMetrics,
    LabelConfig,
    Report,
    Stitched,
    compare,
    evaluate,
    simulate,
    table,
)
from gtbench_torch.metrics._stitched import metric as metric_module

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

KEYS = ["locus_best_f1", "locus_average_precision"]


def run_epoch(shared, metric=NETWORK_CONFIG, step=1, **options):
    metric = Stitched(metric, shared / "data/arabidopsis/braker.gtf.gz", **options)
    for batch in DataLoader(load_real_windows(shared / "data/arabidopsis", 16_384, 8_192)[::step], 8):
        metric.update(**batch)
    return metric


@pytest.fixture(scope="module")
def epoch(shared):
    return run_epoch(shared, keep_scores=True)


@pytest.fixture(scope="module")
def decoding_counter():
    with mock.patch.object(metric_module, "decode_epoch", wraps=metric_module.decode_epoch) as counter:
        yield counter


@pytest.mark.parametrize("seed", range(15))
def test_min_confidence_drops_the_same_genes_from_rows_and_sequences(seed):
    case = make_random_case(seed)
    genes = case.feed_windows(case.make_metric()).predictions().transcripts
    threshold = float(np.median([gene.confidence for gene in genes])) + 1e-9
    case = dataclasses.replace(case, decoder=case.decoder.replace_options(min_confidence=threshold))
    metric = case.feed_windows(case.make_metric())
    kept = metric.predictions().transcripts
    assert len(kept) < len(genes)
    assert list(map(tuple, kept)) == [tuple(gene) for gene in genes if gene.confidence >= threshold]
    assert metric.report().scalars == pytest.approx(case.make_expected_metric().report().scalars, nan_ok=True)


def test_min_confidence_applies_on_each_back_end(engine):
    track = simulate.simulate_genome(9_000)
    dna, logits = (torch.from_numpy(make(track))[None] for make in (simulate.simulate_dna, simulate.simulate_scores))
    metric = Stitched(simulate.CONFIG)
    metric.update(logits, dna=dna, ids="chr1", starts=[0])
    genes = metric.predictions().transcripts
    threshold = max(gene.confidence for gene in genes) - 1e-9
    decoder = Decoder(simulate.CONFIG, min_confidence=threshold, backend=engine.backend)
    with engine.running():
        labels = decoder(logits.to(engine.device), dna.to(engine.device))[0].cpu()
    (kept,) = Annotation.from_labels({"chr1": labels}, simulate.CONFIG).transcripts
    assert len(genes) > 1 and kept.exons == max(genes, key=lambda gene: gene.confidence).exons


def test_confidence_is_the_same_with_and_without_a_reference():
    case = make_random_case(1, [(LabelConfig(background_label=0, utr_label=1, cds_label=2, intron_label=3), 4)], 3000)
    genes = case.feed_windows(case.make_metric()).predictions()
    metric = Stitched(GeneMatch(case.decoder.label_config, decoder=case.decoder), genes)
    confidences = [gene.confidence for gene in case.feed_windows(metric).predictions().transcripts]
    assert any(gene.cds and gene.cds != gene.exons for gene in genes.transcripts)
    assert confidences == [gene.confidence for gene in genes.transcripts]


def test_invalid_scores_and_thresholds_are_rejected():
    for value in (-0.1, 1.5, math.nan, "0.5", True, None):
        with pytest.raises(ValueError, match="min_confidence must be a number from 0 to 1"):
            Decoder(simulate.CONFIG, min_confidence=value)
    decoder = Decoder(simulate.CONFIG, min_confidence=0.5, use_dna=False)
    scores = torch.randn(2, 50, 3, generator=torch.Generator().manual_seed(0))
    scores[1, 7] = math.nan
    with pytest.raises(ValueError, match="NaN"):
        decoder(scores)
    assert decoder(scores, mask=~scores[..., 0].isnan()).shape == (2, 50)
    assert not decoder(scores, mask=torch.zeros(2, 50, dtype=torch.bool)).any()
    assert pickle.loads(pickle.dumps(decoder)).settings["min_confidence"] == 0.5
    assert "min_confidence" not in Decoder(simulate.CONFIG).settings


def test_threshold_scalars_equal_those_of_filtered_predictions(shared, epoch):
    reference = shared / "data/arabidopsis/braker.gtf.gz"
    regions = [("X7", 0, 125_100), ("X8", 0, 74_900)]
    genes = epoch.predictions()
    levels = [
        evaluate(genes.filter(lambda gene: gene.confidence >= threshold), reference, NETWORK_CONFIG, regions=regions)  # noqa: B023
        for threshold in sorted({gene.confidence for gene in genes.transcripts}, reverse=True)
    ]
    f1, precision, recall = ([row.scalars[f"locus_{rate}"] for row in levels] for rate in ("f1", "precision", "recall"))
    values = epoch.compute()
    assert values["locus_best_f1"] == pytest.approx(max(f1)) and max(f1) > values["locus_f1"] + 0.1
    assert values["locus_average_precision"] == pytest.approx(np.diff(recall, prepend=0) @ precision)


def test_threshold_scalars_need_no_details_and_no_kept_scores(shared, epoch, tmp_path):
    expected = {key: epoch.report().scalars[key] for key in KEYS}
    metric = run_epoch(shared, GeneMatch(NETWORK_CONFIG, decoder=Decoder(NETWORK_CONFIG), key=KEYS))
    assert metric.compute() == expected and metric.higher_is_better
    metric.report().save(tmp_path / "report.json")
    for report in (Report.load(tmp_path / "report.json"), pickle.loads(pickle.dumps(metric.report()))):
        assert {key: report.scalars[key] for key in KEYS} == expected
        assert report.precision_recall() == epoch.report().precision_recall()
    metric.reset()
    assert metric.compute() == dict.fromkeys(KEYS, 0.0)
    assert run_epoch(shared, min_confidence=1.0).compute()["locus_best_f1"] == 0
    with pytest.raises(ValueError, match="give the metric a decoder"):
        run_epoch(shared, GeneMatch(NETWORK_CONFIG, key="locus_best_f1"))


def test_threshold_scalars_have_intervals_and_paired_tests(shared, epoch):
    report = epoch.report()
    rows = table({"model": report}, KEYS).to_csv()
    assert rows == table({"model": run_epoch(shared, step=-1).report()}, KEYS).to_csv()
    for value, low, high, _ in np.array(rows.splitlines()[1].split(",")[1:], dtype=float).reshape(2, 4):
        assert low < value < high and 0.15 < high - low < 0.35  # that of locus_f1 is 0.24 wide
    reference = shared / "data/arabidopsis/braker.gtf.gz"
    baseline = evaluate(reference, reference, regions=[("X7", 0, 125_100), ("X8", 0, 74_900)])
    assert table({"model": report, "baseline": baseline}, KEYS).to_markdown().count("n/a") == 2
    assert compare(report, report, "locus_best_f1").p_value == 1
    worse = epoch.report(decoder=Decoder(NETWORK_CONFIG, bias={"NONCODING": 4}))
    assert compare(report, worse, "locus_average_precision").low > 0
    with pytest.raises(ValueError, match="no value for a single sequence"):
        report.worst(by="locus_best_f1")


@pytest.mark.parametrize("key", ["locus_f1", "locus_precision", "exon_f1", "gene_f1", "locus_average_precision"])
def test_thresholds_of_a_grid_share_one_decoding(epoch, decoding_counter, key):
    grid = {"min_confidence": [0.35, 0.0], "gene_penalty": [0, 30]}
    decoding_counter.reset_mock()
    tuning = epoch.tune(grid, key, progress=False)
    assert decoding_counter.call_count == 2 and tuning.trials["min_confidence"] == [0.35, 0.35, 0, 0]
    settings = zip(*(tuning.trials[name] for name in grid), strict=True)
    decoders = [Decoder(NETWORK_CONFIG, **dict(zip(grid, setting, strict=True))) for setting in settings]
    assert tuning.trials["value"] == [epoch.report(decoder=decoder).scalars[key] for decoder in decoders]


@pytest.mark.parametrize("key", ["locus_f1", *KEYS, "gene_wrong_introns_rate", "label_mcc", "segment_count_delta_std"])
def test_cross_validation_of_a_single_setting_gives_its_value(epoch, key):
    tuning = epoch.tune({"gene_penalty": [0]}, key, progress=False)
    assert tuning.cross_validated_value == pytest.approx(tuning.value)
    assert tuning.value == epoch.report().ratios[key].value(math.nan) > 0


def test_outcomes_of_true_genes_sum_to_one(epoch):
    ratios = epoch.report(decoder=Decoder(NETWORK_CONFIG, gene_penalty=200, bias={"NONCODING": -3})).ratios
    rates = [
        ratios[f"gene_{name}_rate"].value(0) for name in ("in_fusion", "missed", "split", "wrong_ends", "wrong_introns")
    ]
    assert rates[0] > 0 and sum(rates) + ratios["gene_recall"].value(0) == pytest.approx(1)


def test_default_search_beats_the_best_threshold_within_30_decodings(shared, epoch, decoding_counter):
    decoding_counter.reset_mock()
    tuning = epoch.tune(progress=False)
    assert decoding_counter.call_count == len(tuning.trials["value"]) == 30
    assert all(len(set(map(str, tuning.trials[name]))) > 3 for name in ("bias", "gene_penalty", "intron_penalty"))
    values = epoch.compute()
    assert tuning.trials["value"][0] == values["locus_best_f1"] < tuning.value == max(tuning.trials["value"])
    assert values["locus_f1"] < tuning.cross_validated_value < tuning.value
    assert run_epoch(shared, **tuning.decoder.settings).compute()["locus_f1"] == tuning.value


@pytest.mark.parametrize("key", ["locus_f1", "gene_recall"])
def test_cross_validation_gives_no_credit_for_a_gain_in_one_block(key):
    """A bias finds the gene of the first block alone. The other blocks cannot tell, so that block is scored without."""
    locus = simulate.simulate_loci(1, gene_free=0)[0]
    track = np.tile(locus, 10)
    logits = 8.0 * torch.eye(3)[torch.from_numpy(track).long()] - 9
    logits[: len(locus), 0] = 0
    metric = Stitched(simulate.CONFIG, Annotation.from_labels({"chr1": track}, simulate.CONFIG), keep_scores=True)
    dna = torch.from_numpy(np.tile(simulate.simulate_dna(locus), 10))
    metric.update(logits[None], dna=dna[None], ids="chr1", starts=[0])
    tuning = metric.tune({"bias": [None, {"NONCODING": -2.0}]}, key, progress=False)
    assert tuning.value == 1 and tuning.cross_validated_value == tuning.trials["value"][0] < 1
    assert metric.tune({"bias": [{"NONCODING": -2.0}]}, key, progress=False).cross_validated_value == 1


def test_short_form_counts_sites_and_loads_a_state_without_them(shared, epoch):
    former_default = run_epoch(
        shared, GeneStructureMetrics(NETWORK_CONFIG, decoder=Decoder(NETWORK_CONFIG), details=True)
    )
    former_default.persistent(True)
    metric = Stitched(NETWORK_CONFIG, shared / "data/arabidopsis/braker.gtf.gz")
    metric.load_state_dict(former_default.state_dict())
    values = metric.compute()
    assert values == epoch.compute() and "acceptor_site_recall" in values.keys() - former_default.compute().keys()
