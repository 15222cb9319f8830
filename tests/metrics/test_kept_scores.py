"""Confidence, and what `Stitched` does with ``keep_scores``.

Reads shared/data/arabidopsis/scores.npz and braker.gtf.gz.
"""

import gc
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from arabidopsis_windows import load_real_windows
from helpers import run_ranks, shrink_limits
from predicting import CONFIG, make_windows
from test_whole_sequences import SCHEMES, get_counts_and_genes, make_random_case
from torch.utils.data import DataLoader

from benchmarks.data import NETWORK_CONFIG
from gtbench_torch import (
    Decoder,
    GeneMatch,
    GeneStructureMetrics,
    Report,
    Stitched,
    evaluate,
    read_annotation,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:::lightning")

GRID = {"gene_penalty": [0, 20], "intron_penalty": np.array([0.0, 3.0])}


def make_metric_with_scores(case, windows=None):
    metric = GeneStructureMetrics(case.decoder.label_config, "all", decoder=case.decoder, class_dim=-1, details=True)
    return case.feed_windows(Stitched(metric, keep_scores=True), windows)


def compute_quantized_softmax(scores):
    """Return the softmax of `scores` after the decoder's quantization to integers."""
    return ((scores - scores.amax(1, keepdim=True)).clamp(min=-32).mul(256).round().double() / 256).softmax(1)


def run_real_epoch(shared, decoder=None, window_slice=slice(None), **options):
    metric = GeneStructureMetrics(NETWORK_CONFIG, decoder=decoder or Decoder(NETWORK_CONFIG), details=True, **options)
    metric = Stitched(metric, shared / "data/arabidopsis/braker.gtf.gz", keep_scores=decoder is None)
    for batch in DataLoader(load_real_windows(shared / "data/arabidopsis", 16_384, 8_192)[window_slice], 8):
        metric.update(**batch)
    return metric


@pytest.fixture(scope="module")
def epoch(shared):
    return run_real_epoch(shared)


@pytest.mark.parametrize("seed", range(25))
def test_confidence_is_the_geometric_mean_beside_the_sites(seed):
    case = make_random_case(seed)
    rng = random.Random(seed)
    config = case.decoder.label_config
    with shrink_limits(segment_length=rng.choice([1, 7, 500])):
        genes = case.feed_windows(case.make_metric()).predictions().transcripts
    assert genes
    for gene in genes:
        tracks = case.stitched_tracks[gene.sequence, gene.strand == "-" and not config.reverse_strand]
        labels = case.decoder(
            tracks["preds"][None],
            tracks["dna"][None],
            tracks["mask"][None],
            gene.strand == "-" and not config.reverse_strand,
        )
        labels = labels[int(gene.strand == "-"), 0] if config.reverse_strand else labels[0]
        log_probabilities = dict(
            enumerate(compute_quantized_softmax(tracks["preds"]).log().gather(1, labels[:, None])[:, 0].tolist())
        )

        def compute_geometric_mean(*exons):
            adjacent_positions = [
                x
                for exon in exons
                for site in exon
                for x in (site - 1, site)
                if x in log_probabilities and tracks["mask"][x]  # noqa: B023
            ]
            return pytest.approx(np.exp(np.mean([log_probabilities[x] for x in adjacent_positions])))  # noqa: B023

        assert gene.confidence == compute_geometric_mean(*(gene.sections(config.evaluation_scope) or gene.exons))
        assert list(gene.exon_confidences) == [compute_geometric_mean(exon) for exon in gene.exons]


def test_confidence_ranks_correct_genes_first(shared, epoch):
    true_genes = {
        (transcript.sequence, transcript.strand, transcript.cds)
        for transcript in read_annotation(shared / "data/arabidopsis/braker.gtf.gz").transcripts
    }
    genes = epoch.predictions().transcripts
    correct_confidences, incorrect_confidences = (
        [
            transcript.confidence
            for transcript in genes
            if ((transcript.sequence, transcript.strand, transcript.cds) in true_genes) == is_correct
        ]
        for is_correct in (1, 0)
    )
    assert np.greater.outer(correct_confidences, incorrect_confidences).mean() >= 0.85


@pytest.mark.parametrize("tolerance", [0, "any"])
def test_each_point_of_the_curve_is_the_score_of_the_genes_above_it(shared, tolerance, tmp_path):
    metric = run_real_epoch(shared, Decoder(NETWORK_CONFIG), terminal_tolerance=tolerance)
    metric.report().save(tmp_path / "report.json")
    report = Report.load(tmp_path / "report.json")
    genes = metric.predictions()
    curve = report.precision_recall()
    reference = read_annotation(shared / "data/arabidopsis/braker.gtf.gz")
    assert (curve["locus_precision"][-1], curve["locus_recall"][-1]) == tuple(map(report.scalars.get, list(curve)[1:]))
    options = {"regions": [("X7", 0, 125_100), ("X8", 0, 74_900)], "terminal_tolerance": tolerance, "details": False}
    for min_confidence, precision, recall in list(zip(*curve.values(), strict=True))[::6]:
        confident_genes = genes.filter(lambda transcript: transcript.confidence >= min_confidence)  # noqa: B023
        scores = evaluate(confident_genes, reference, **options).scalars
        assert (precision, recall) == (scores["locus_precision"], scores["locus_recall"])
    with pytest.raises(ValueError, match="needs Stitched with a decoder"):
        evaluate(genes, reference).precision_recall()


def get_probabilities_and_errors(metric, case):
    """Return the probabilities of all strands of `case`, and the error table of `metric`."""
    strands = [
        (name, side)
        for name, minus in case.stitched_tracks
        for side in ("+-" if case.decoder.label_config.reverse_strand else "+-"[minus])
    ]
    return {key: metric.probabilities(key[0], -2, 402, key[1]) for key in strands}, metric.report().errors()


@pytest.mark.parametrize("seed", range(15))
def test_probabilities_are_those_of_the_nearest_windows(seed):
    case = make_random_case(seed)
    config = case.decoder.label_config
    with shrink_limits():
        probabilities, errors = get_probabilities_and_errors(make_metric_with_scores(case), case)
    for (name, strand), rows in probabilities.items():
        tracks = case.stitched_tracks[name, strand == "-" and not config.reverse_strand]
        expected = torch.full_like(rows, torch.nan)
        expected[2 : 2 + len(tracks["mask"])][tracks["mask"]] = compute_quantized_softmax(tracks["preds"]).float()[
            tracks["mask"]
        ]
        torch.testing.assert_close(rows, expected, equal_nan=True)

    def get_role_ids(strand, label):
        strand_config = config.reverse_strand if strand == "-" and config.reverse_strand else config
        roles = [
            np.atleast_1d(ids).tolist()
            for key, ids in vars(strand_config).items()
            if key.endswith("_label") and ids is not None
        ]
        others = sorted(set(range(SCHEMES[seed % 5][1])) - {label_id for ids in roles[1:] for label_id in ids})
        return next(ids for ids in [*roles[1:], others] if label in ids)

    for name, strand, kind, true, probability in zip(
        *map(errors.get, ("sequence", "strand", "kind", "true", "true_probability")), strict=True
    ):
        if true is None or kind.endswith("gene"):
            assert probability is None
            continue
        target = case.stitched_tracks[name, strand == "-" and not config.reverse_strand]["target"]
        sides = [
            probabilities[name, strand][2 + x, get_role_ids(strand, int(target[x]))].sum() for x in (true - 1, true)
        ]
        assert probability == pytest.approx(float(sides[0] * sides[1]) ** 0.5, rel=1e-4, abs=1e-15)


def test_error_probabilities_separate_network_errors_from_decoder_errors(epoch, tmp_path):
    epoch.report().save(tmp_path / "report.json")
    errors = Report.load(tmp_path / "report.json").errors()
    assert errors == epoch.report().errors()
    for side in ("true", "predicted"):
        for kind, position, probability in zip(
            errors["kind"], errors[side], errors[f"{side}_probability"], strict=True
        ):
            assert (probability is None) if position is None or kind.endswith("gene") else 0 < probability < 1
    missed = [probability for probability in errors["true_probability"] if probability is not None]
    assert min(missed) < 0.2 and max(missed) > 0.6


def test_tuned_decoder_matches_a_new_run(shared, epoch, capsys):
    before = epoch.report().to_dict()
    tuning = epoch.tune(GRID)
    assert "4/4" in capsys.readouterr().err
    assert tuning.trials["gene_penalty"] == [0, 0, 20, 20] and tuning.trials["intron_penalty"] == [0, 3, 0, 3]
    assert tuning.trials["value"][0] == before["scalars"]["locus_f1"] < tuning.value == max(tuning.trials["value"])
    fresh = run_real_epoch(shared, pickle.loads(pickle.dumps(tuning)).decoder)
    assert fresh.compute()["locus_f1"] == tuning.value
    assert repr(epoch.report(decoder=tuning.decoder).to_dict()) == repr(fresh.report().to_dict())
    assert list(map(tuple, epoch.predictions(decoder=tuning.decoder).transcripts)) == list(
        map(tuple, fresh.predictions().transcripts)
    )
    assert repr(epoch.report().to_dict()) == repr(before)
    lowest = epoch.tune(GRID, "gene_invented_rate", progress=False)
    assert lowest.value == min(lowest.trials["value"]) < max(lowest.trials["value"]) and not capsys.readouterr().err


def test_dna_check_stays_that_of_the_default_decoder(epoch):
    values = epoch.tune({"splice_motifs": [("AT-AC",), ("GT-AG", "GC-AG")]}, progress=False).trials["value"]
    assert values[0] < values[1] == epoch.compute()["locus_f1"]


def run_rank(rank, directory, shared):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(directory / "rendezvous").as_uri(), rank=rank, world_size=2)
    metric = run_real_epoch(shared, window_slice=slice(rank, None, 2))
    tuning = metric.tune(GRID, progress=False)
    rank_results = {"trials": tuning.trials, "errors": metric.report(decoder=tuning.decoder).errors()}
    for seed in range(5):
        case = make_random_case(seed)
        with shrink_limits():
            rank_results[seed] = get_probabilities_and_errors(
                make_metric_with_scores(case, case.windows[rank::2] if seed else case.windows * rank), case
            )
    with pytest.raises(ValueError, match="different decoders"):
        metric.report(decoder=Decoder(NETWORK_CONFIG, gene_penalty=rank))
    (directory / str(rank)).write_bytes(pickle.dumps(rank_results))
    dist.destroy_process_group()


def test_two_ranks_match_single_process(shared, epoch, tmp_path):
    run_ranks(run_rank, 2, tmp_path, shared)
    tuning = epoch.tune(GRID, progress=False)
    for rank in range(2):
        rank_results = pickle.loads((tmp_path / str(rank)).read_bytes())
        assert (
            rank_results["trials"] == tuning.trials
            and rank_results["errors"] == epoch.report(decoder=tuning.decoder).errors()
        )
        for seed in range(5):
            probabilities, errors = get_probabilities_and_errors(
                make_metric_with_scores(case := make_random_case(seed)), case
            )
            torch.testing.assert_close(rank_results[seed][0], probabilities, equal_nan=True, atol=0, rtol=0)
            assert rank_results[seed][1] == errors


def test_copies_retain_scores():
    case = make_random_case(3)
    other = case.decoder.replace_options(gene_penalty=7)
    with shrink_limits():
        metric = make_metric_with_scores(case)
        metric.persistent(True)
        loaded = make_metric_with_scores(case, [])
        loaded.load_state_dict(metric.state_dict())
        expected = (
            case.feed_windows(Stitched(GeneStructureMetrics(other.label_config, decoder=other)))
            .predictions()
            .transcripts
        )
        for metric_copy in (metric.clone(), pickle.loads(pickle.dumps(metric)), loaded):
            assert metric_copy.predictions(decoder=other).transcripts == expected
        assert get_counts_and_genes(metric) == get_counts_and_genes(case.feed_windows(case.make_metric()))


def test_reset_frees_scores_immediately_despite_trials_and_reports():
    metric = make_metric_with_scores(make_random_case(3))
    record = weakref.ref(metric._records[1])
    gc.disable()
    try:
        report = metric.report(decoder=metric.tune({"gene_penalty": [1]}, "label_accuracy", progress=False).decoder)
        assert report.role_probability_lookup("a", np.arange(400), False) is not None
        metric.reset()
        assert record() is None
    finally:
        gc.enable()
    assert report.role_probability_lookup("a", np.arange(400), False) is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda metric: Stitched(CONFIG).tune(GRID), "keep_scores=True"),
        (lambda metric: Stitched(CONFIG).report(decoder=Decoder(CONFIG)), "keep_scores=True"),
        (lambda metric: Stitched(CONFIG).probabilities("chr1", 0, 9, "+"), "keep_scores=True"),
        (lambda metric: Stitched(GeneMatch(CONFIG), keep_scores=True), "needs a metric with a decoder"),
        (lambda metric: metric.tune(GRID), "needs a reference"),
        (lambda metric: metric.tune({}, "gene_f1"), "takes a dict"),
        (lambda metric: metric.tune({"gene_penalty": 5}, "gene_f1"), "list of values for 'gene_penalty'"),
        (lambda metric: metric.tune({"gene_penalty": np.array(5)}, "gene_f1"), "list of values for 'gene_penalty'"),
        (lambda metric: metric.probabilities(torch.tensor(7), 0, 9, "+"), "no position of 7 "),
        (lambda metric: metric.tune({"penalty": [5]}, "gene_f1"), "penalty"),
        (lambda metric: metric.tune({"min_intron": [20, 2]}, "gene_f1"), "min_intron must be"),
        (lambda metric: metric.tune({"probabilities": [True]}, "gene_f1"), "must have its probabilities="),
        (lambda metric: metric.tune({"min_cds": [10**6]}, "gene_precision"), "undefined with each"),
        (lambda metric: metric.report(decoder=Decoder(NETWORK_CONFIG)), "other roles"),
        (lambda metric: metric.probabilities("chr2", 0, 9, "+"), "no position of 'chr2'"),
        (lambda metric: metric.probabilities("chr1", 9, 9, "+"), "from 1 to"),
    ],
)
def test_invalid_calls_are_rejected(call, message):
    metric = Stitched(CONFIG, keep_scores=True)
    metric.update(**next(iter(DataLoader(make_windows("chr1"), 100))))
    with pytest.raises(ValueError, match=message):
        call(metric)


def test_other_decoder_is_rejected_for_merged_sequences_without_scores():
    metric = Stitched(CONFIG, keep_scores=True)
    other = Stitched(CONFIG)
    other.update(**next(iter(DataLoader(make_windows("chr1"), 100))))
    other.compute()
    other.drop_scores()
    metric.merge_state(other)
    with pytest.raises(ValueError, match="have no scores"):
        metric.report(decoder=Decoder(CONFIG, gene_penalty=1))
