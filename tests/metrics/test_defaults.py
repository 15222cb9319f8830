"""Default settings give the right result, or an error that names the cause.

Reads shared/data/genomes/fly_2L, shared/data/human/refseq.gtf, and scores.npz and braker.gtf.gz in
shared/data/arabidopsis.
"""

import itertools
import pickle
import typing
import warnings

import numpy as np
import pytest
import torch
from genome_cases import FLY, load_fly_data
from helpers import run_ranks
from torch.nn.functional import one_hot
from torch.utils.data import DataLoader

from benchmarks.data import NETWORK_CONFIG
from gtbench_torch import (
    Annotation,
    Decoder,
    GeneMatch,
    GeneStructureMetrics,
    GenomeWindows,
    LabelConfig,
    NucleotideClassification,
    Stitched,
    StructuralCoherence,
    evaluate,
    read_annotation,
    simulate,
)
from gtbench_torch._labels import Preset, build_codes_by_id

CODING = LabelConfig(background_label=0, cds_label=1, intron_label=2)
GENECAD_ROLES = LabelConfig(
    background_label=0, intron_label=1, five_prime_utr_label=2, cds_label=3, three_prime_utr_label=4
)
CONFIGS = {
    **{name: LabelConfig.preset(name) for name in typing.get_args(Preset)},
    **{f"{name} by exons": LabelConfig.preset(name, "transcript_exon") for name in ("helixer", "tiberius", "genecad")},
    "coding": CODING,
    "genecad's roles": GENECAD_ROLES,
    "one UTR": LabelConfig(background_label=0, cds_label=1, intron_label=2, five_prime_utr_label=3),
    "exons": LabelConfig(background_label=0, exon_label=1, intron_label=2),
}


POSITION_SCALES = torch.where(torch.arange(300) == 5, 0.5, 1)[:, None]


def update_metric(metric, *args, **kwargs):
    metric.update(*args, **kwargs)
    return metric


def update_with_annotation(metric, annotation, config):
    """Update `metric` with the labels of `annotation`, from 9 bases before each sequence's genes to 9 after."""
    tracks = annotation.tracks(config, fine=True)
    for name in annotation.sequence_names:
        exons = [
            exon for transcript in annotation.transcripts if transcript.sequence == name for exon in transcript.exons
        ]
        start = max(min(exons)[0] - 9, 0)
        end = max(end for _, end in exons) + 9
        for strand in [None] if config.reverse_strand else "+-":
            metric.update(tracks.labels(name, start, end, strand), ids=name, starts=start, reverse=strand == "-")
    return metric


@pytest.fixture(scope="module", params=["genomes/fly_2L/flybase.gff3.gz", "human/refseq.gtf"])
def reference(request, shared):
    with warnings.catch_warnings(action="ignore"):
        return read_annotation(shared / "data" / request.param)


@pytest.fixture(scope="module")
def network(shared):
    with np.load(shared / "data/arabidopsis/scores.npz") as arrays:
        return [torch.from_numpy(arrays[name][:, :60_000]) for name in ("log_probs", "targets", "dna")]


# Correct results


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_perfect_model_has_locus_precision_1(reference, config):
    scores = update_with_annotation(Stitched(GeneMatch(config), reference=reference), reference, config).compute()
    assert scores["locus_precision"] == scores["exon_precision"] == 1
    # One track for both strands loses the genes that overlap on opposite ones.
    assert scores["locus_recall"] > (0.7 if config.reverse_strand else 0.9)


RECIPES = {
    "tiberius": (CONFIGS["tiberius"], {"min_cds": 200, "probabilities": True}),
    "annevo": (CONFIGS["annevo15"], {}),
    "helixer": (
        CONFIGS["helixer"],
        {"min_cds": 100, "min_intron": 50, "splice_motifs": ("GT-AG", "GC-AG", "AT-AC"), "probabilities": True},
    ),
    "genecad": (GENECAD_ROLES, {"use_dna": False}),
}


@pytest.mark.parametrize(("config", "options"), RECIPES.values(), ids=RECIPES)
def test_perfect_model_has_locus_precision_1_with_each_decoder_recipe(shared, config, options):
    """The reference has only genes that the decoder's grammar allows. No error or warning is raised."""
    decoder_settings = Decoder(config, **options).settings

    def is_allowed(transcript):
        introns = [right[0] - left[1] for left, right in itertools.pairwise(transcript.exons)]
        splits_start = transcript.cds and len(range(*transcript.cds[0 if transcript.strand == "+" else -1])) < 3
        reads_through_stop = transcript.id == "FBtr0329895"
        return (
            all(length >= decoder_settings["min_intron"] for length in introns)
            and not splits_start
            and not reads_through_stop
        )

    annotation = load_fly_data(shared, "flybase.gff3.gz").filter(is_allowed)
    windows = GenomeWindows(shared / "data/genomes/fly_2L/genome.fa.gz", annotation, config, length=1_000_000)
    metric = Stitched(GeneStructureMetrics(config, decoder=Decoder(config, **options)), reference=annotation)
    for batch in DataLoader(windows):
        logits = 8 * torch.eye(len(build_codes_by_id(config)))[batch["target"]]
        metric.update(logits.softmax(-1) if options.get("probabilities") else logits, **batch)
    with warnings.catch_warnings(action="error"):
        scores = metric.compute()
    assert scores["locus_precision"] == 1 and scores["locus_recall"] > 0.9


def test_stitched_unit_defaults_to_gene(shared):
    def compute_scalars(metric_class, **unit):
        metric = Stitched(
            metric_class(FLY, **unit), reference=load_fly_data(shared, "flybase.gff3.gz").longest_isoforms()
        )
        return update_with_annotation(metric, load_fly_data(shared, "augustus.gtf.gz"), FLY).report().scalars

    for metric_class in (GeneStructureMetrics, StructuralCoherence):
        assert compute_scalars(metric_class) == compute_scalars(metric_class, unit="gene")
        assert round(compute_scalars(metric_class)["intron_chain_match_rate"], 2) == 0.40
        assert compute_scalars(metric_class, unit="sequence")["intron_chain_match_rate"] == 0


def test_labels_with_both_strands_have_no_keys_that_count_a_base_twice():
    config = LabelConfig.preset("bend")
    row = torch.tensor([8, 0, 2, 0, 8, 4, 4, 8])
    report = evaluate(row.roll(1), row, config, metrics="all")
    assert "nucleotide_mcc" in report.scalars
    assert not {"label_accuracy", "label_mcc"} & {*report.scalars, *report.to_dict()["NUCLEOTIDE_CLASSIFICATION"]}
    with pytest.raises(ValueError, match="'label_accuracy' is not a result"):
        NucleotideClassification(config, key="label_accuracy")


def test_all_zero_one_hot_targets_are_masked():
    target = one_hot(torch.tensor([[0, 2, 2, 3, 2, 0, 0, 0]]), 4).float()
    target[:, 6:] = 0
    report = update_metric(GeneMatch(CONFIGS["helixer"], class_dim=-1, details=True), target + 0.1, target).report()
    assert (report.per_sequence["end"], report.scalars["gene_f1"]) == ([6], 1)


# Errors


def test_decoder_requires_dna_unless_use_dna_is_false(network):
    scores, target, dna = network
    decoder = Decoder(NETWORK_CONFIG)
    decoder_without_dna = Decoder(NETWORK_CONFIG, use_dna=False)
    for call in (
        lambda: decoder(scores),
        lambda: evaluate(scores, target, NETWORK_CONFIG, decoder=decoder),
        lambda: Stitched(GeneMatch(NETWORK_CONFIG, decoder=decoder)).update(scores, target, ids=[0, 1], starts=[0, 0]),
    ):
        with pytest.raises(ValueError, match="^the decoder got no dna.*use_dna=False"):
            call()
    assert torch.equal(pickle.loads(pickle.dumps(decoder_without_dna))(scores), decoder_without_dna(scores, dna))
    assert not torch.equal(decoder_without_dna(scores), decoder(scores, dna))
    assert (
        evaluate(scores, target, NETWORK_CONFIG, decoder=decoder_without_dna, dna=dna.roll(1)).decoder["use_dna"]
        is False
    )


def test_wrong_dna_is_rejected_by_every_result_until_reset(network):
    scores, target, dna = network
    row_metric = GeneMatch(NETWORK_CONFIG, decoder=Decoder(NETWORK_CONFIG))
    coordinates = {"ids": ["a", "b"], "starts": [0, 0]}
    metric = update_metric(Stitched(row_metric), scores, target, dna=dna.roll(1), **coordinates)
    for call in (
        metric.compute,
        metric.report,
        metric.predictions,
        metric.validate_partial_results,
        lambda: row_metric(scores, target, dna=dna.roll(1)),
        lambda: evaluate(scores, target, NETWORK_CONFIG, decoder=Decoder(NETWORK_CONFIG), dna=dna.roll(1)),
    ):
        with pytest.raises(ValueError, match="1 base.s. further 3′, so the rows are shifted"):
            call()
    metric.reset()
    assert update_metric(metric, scores, target, dna=dna, **coordinates).compute()["gene_f1"] > 0


def test_dna_that_is_wrong_on_the_better_strand_alone_is_rejected():
    target = torch.from_numpy(simulate.simulate_genome(300_000)).long().view(3, -1)
    dna = torch.from_numpy(simulate.simulate_dna(target.flatten().numpy())).view(3, -1)
    scores = 5.0 * one_hot(target)
    options = {"decoder": Decoder(CODING), "metrics": "GENE_MATCH", "details": False}
    assert evaluate(scores, target, CODING, dna=dna, **options).scalars["gene_f1"] == 1
    dna[0] = dna[0].roll(1)
    with pytest.raises(ValueError, match=r"Only 1\d\d of the target's (1[5-9]\d|2[01]\d) introns"):
        evaluate(0 * scores, target, CODING, dna=dna, **options)


def test_a_best_channel_with_no_role_is_rejected_where_it_is_scored(engine):
    config = LabelConfig(background_label=0, exon_label=1, intron_label=3)
    scores = torch.zeros(1, 40, 6, device=engine.device)
    mask = torch.ones(1, 40, device=engine.device).bool()
    scores[0, 7, 2] = 1
    scores[0, 9, 5] = 1
    mask[0, 7:10] = False
    decoder = Decoder(config, backend=engine.backend, use_dna=False)
    target = torch.zeros_like(mask).long()
    assert not decoder(scores, mask=mask).any()
    for position, channel in ((7, 2), (9, 5)):
        extended_mask = mask | (torch.arange(40, device=engine.device) == position)
        with pytest.raises(ValueError, match=f"scores holds {channel} as the best channel, which has no role"):
            decoder(scores, mask=extended_mask)
    metric = GeneMatch(config, decoder=decoder, backend=engine.backend).to(engine.device)
    with pytest.raises(ValueError, match="preds holds 5 as the best channel, which has no role"):
        update_metric(metric, scores, target, extended_mask).compute()


@pytest.mark.parametrize("preset", ["helixer", "bend"])
def test_fifteen_channels_are_rejected_under_another_preset(network, preset):
    config = CONFIGS[preset]
    with pytest.raises(ValueError, match="as the best channel, which has no role"):
        evaluate(network[0], torch.zeros_like(network[1]), config, decoder=Decoder(config), dna=network[2])


def test_probabilities_are_detected_despite_all_zero_positions(engine):
    probabilities = torch.randn(2, 30, 3, generator=torch.Generator().manual_seed(0)).softmax(2).to(engine.device)
    probabilities[0, 0] = probabilities[1, 20:] = 0
    options = {"backend": engine.backend, "use_dna": False}
    with pytest.raises(ValueError, match="make it with probabilities=True"):
        Decoder(simulate.CONFIG, **options)(probabilities)
    labels = Decoder(simulate.CONFIG, probabilities=True, **options)(probabilities)
    assert torch.equal(labels, Decoder(simulate.CONFIG, **options)(probabilities.log()))
    assert not Decoder(simulate.CONFIG, **options)(probabilities * 0).any()


@pytest.mark.parametrize(
    "perturb", [lambda p: p.round(decimals=2), lambda p: (p * 255).floor() / 255, lambda p: p * POSITION_SCALES]
)
def test_rounded_or_partly_scaled_probabilities_are_detected(engine, perturb):
    config = CONFIGS["tiberius"]
    probabilities = perturb(torch.randn(1, 300, 15, generator=torch.Generator().manual_seed(0)).softmax(2)).to(
        engine.device
    )
    decoder = Decoder(config, backend=engine.backend, use_dna=False)
    with pytest.raises(ValueError, match="make it with probabilities=True"):
        decoder(probabilities)
    assert decoder(probabilities / 2).shape == (1, 300)  # an untrained network's logits may all be small and positive


@pytest.mark.parametrize("masking_method", ["mask", "ignore_index"])
def test_merge_roles_detects_probabilities_with_any_padding(masking_method):
    probabilities = torch.rand(1, 30, 17, generator=torch.Generator().manual_seed(0)).softmax(2)
    target = torch.zeros(1, 30)
    probabilities[0, 25:] = target[0, 25:] = -100
    metric = GeneMatch(
        CONFIGS["genecad"], merge_roles="logits", ignore_index=None if masking_method == "mask" else -100
    )
    with pytest.raises(ValueError, match="preds holds probabilities"):
        metric.update(probabilities, target, mask=target >= 0 if masking_method == "mask" else None)


def test_merge_roles_logits_rejects_probabilities():
    logits = torch.randn(1, 30, 17, generator=torch.Generator().manual_seed(0))
    target = torch.zeros(1, 30)
    probabilities = logits.softmax(2)
    metric = GeneMatch(CONFIGS["genecad"], merge_roles="logits")
    probabilities[0, 20:] = 0
    with pytest.raises(ValueError, match="preds holds probabilities.*merge_roles='probabilities'"):
        metric.update(probabilities, target)
    for valid_scores in (logits, logits.abs(), one_hot(logits.argmax(2), 17).float()):
        metric.update(valid_scores, target)
    assert metric.report().n_sequences == 3


def test_first_batches_without_genes_need_no_name_in_the_reference():
    row = torch.tensor([0, 1, 1, 1, 0])
    background = torch.zeros(5)
    metric = Stitched(GeneMatch(CODING), reference=Annotation.from_labels({"chr1": row}, CODING))
    update_metric(metric, row, background, ids="unplaced", starts=0).validate_partial_results()
    with pytest.raises(ValueError, match="names none of the ids"):
        update_metric(metric, row, row, ids="NC_000001", starts=0).validate_partial_results()


def test_an_id_on_which_the_target_has_genes_must_be_in_the_reference():
    rows = torch.tensor([[0, 1, 1, 1, 0]] * 2)
    reference = Annotation.from_labels({"chr1": rows[0], "NC_002.1": rows[1]}, CODING)
    metric = update_metric(Stitched(GeneMatch(CODING), reference), rows, rows, ids=["chr1", "chr2"], starts=[0, 0])
    with pytest.raises(ValueError, match="names only some of the ids, and lacks 'chr2'.*'NC_002.1': 'chr2'"):
        metric.compute()


# Warnings

MULTI_GENE_TARGET = torch.tensor([[0, 1, 2, 1, 0, 1, 1, 0]])


def test_ambiguous_input_warns_once_for_a_metric_and_its_clones():
    target = torch.zeros(1, 400, dtype=torch.int64)
    target[:, :8] = MULTI_GENE_TARGET
    metric = GeneStructureMetrics(CODING)
    with warnings.catch_warnings(record=True, action="always") as caught:
        metric(torch.arange(400)[None] % 2, target)
        assert caught == []
        for candidate in (metric, metric.clone(), metric):
            candidate.compute()
        metric.reset()
        update_metric(metric, MULTI_GENE_TARGET, MULTI_GENE_TARGET).compute()
    (warning,) = caught
    assert (
        str(warning.message).splitlines()
        == update_metric(GeneStructureMetrics(CODING), torch.arange(400)[None] % 2, target).report().notes
    )
    assert "fragments" in str(warning.message) and "several genes" in str(warning.message)
    assert warning.filename == __file__


def test_phase_drift_across_genes_warns():
    target = torch.tensor([0, 1, 1, 1, 1, 1, 1, 0, 0] * 3)
    metric = Stitched(GeneStructureMetrics(FLY, "all"))
    with warnings.catch_warnings(action="error"):
        update_metric(metric, target, target, ids="a", starts=0).compute()
    with pytest.warns(UserWarning, match="a drift carries over"):
        update_metric(metric, target.index_fill(0, torch.tensor(7), 1), target, ids="b", starts=0).compute()


def run_rank(rank, directory):
    torch.distributed.init_process_group("gloo", f"file://{directory}/store", world_size=2, rank=rank)
    with warnings.catch_warnings(record=True, action="always") as caught:
        metric = GeneStructureMetrics(CODING, backend="torch")
        (update_metric(metric, MULTI_GENE_TARGET, MULTI_GENE_TARGET) if rank else metric).compute()
    assert len(caught) == (rank == 0)

    # Only rank 1 gets invalid input, and its call of the metric must not block rank 0.
    target = torch.tensor([[0, 1, 2, 2, 2, 2, 2, 1, 0]] * 20)
    reference = Annotation.from_labels(target[0], simulate.CONFIG, sequence="a", strand="-")
    decoded = GeneMatch(simulate.CONFIG, decoder=Decoder(simulate.CONFIG), backend="torch")
    row_metric = GeneMatch(simulate.CONFIG, backend="torch")
    conflicting_batch = {"preds": target[:2], "target": target[:2], "ids": "a", "starts": [0, 1]}
    for metric, batch, message in (
        (decoded, {"preds": 5.0 * one_hot(target), "target": target, "dna": target * 0}, "wrong DNA"),
        (Stitched(row_metric, reference), {"preds": target[0], "ids": "a", "starts": 0}, "came with no strand"),
        (Stitched(row_metric), conflicting_batch, "different targets"),
    ):
        if rank:
            metric(**batch)
        with pytest.raises(ValueError, match=message):
            metric.compute()
    torch.distributed.destroy_process_group()


def test_one_rank_warns_and_every_rank_raises(tmp_path):
    run_ranks(run_rank, 2, tmp_path)
