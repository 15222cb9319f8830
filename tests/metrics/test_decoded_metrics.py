"""Metrics with a decoder. Reads shared/data/arabidopsis/scores.npz and shared/data/bend_genes."""

import contextlib
import dataclasses
import itertools
import pickle
import re
from types import SimpleNamespace

import lightning
import numpy as np
import pytest
import torch
from helpers import DeviceWaits, make_strided_view
from torch.nn.functional import one_hot
from torch.utils.data import DataLoader, DistributedSampler

import gtbench_torch
from gtbench_torch import (
    Decoder,
    GeneMatch,
    GeneStructureMetrics,
    LabelConfig,
    RegionDiscovery,
    Report,
    Stitched,
    evaluate,
)
from gtbench_torch._ops.backends import choose_backend
from gtbench_torch._ops.motifs.types import MotifInputs, SpliceTables
from gtbench_torch.lightning import GeneStructureCallback
from gtbench_torch.metrics._metric import RowMetric

CONFIG = LabelConfig(background_label=0, exon_label=1, intron_label=2)
MINUS = LabelConfig(background_label=0, exon_label=3, intron_label=4)
BOTH_STRANDS = dataclasses.replace(CONFIG, reverse_strand=MINUS)
DECODER = Decoder(CONFIG, min_intron=5)
DECODER_WITHOUT_DNA = Decoder(CONFIG, min_intron=5, use_dna=False)

GENE = [0, 0, 0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 1, 1, 0, 0]
GENE_DNA = "CCCCCCGTCCAGCCCC"
DNA_STRINGS = [GENE_DNA * 8] * 4
TARGET = torch.tensor([GENE * 8] * 4)
DNA = torch.tensor([["ACGT".index(letter) for letter in text] for text in DNA_STRINGS])
SCORES = 2 * one_hot(TARGET, 3) + torch.randn(4, 128, 3, generator=torch.Generator().manual_seed(0))
MASK = torch.ones(4, 128, dtype=torch.bool)
MASK[0, 40:42] = MASK[3, 100:] = False


def format_results(report):
    """Return `report` as a string, in which NaN equals NaN, without its decoder settings and notes."""
    return repr({key: value for key, value in report.to_dict().items() if key not in ("decoder", "notes")})


def update_metric(metric, *args, **kwargs):
    metric.update(*args, **kwargs)
    return metric


def evaluate_decoded_labels(mask=None, reverse=None, dna=DNA, **options):
    labels = (DECODER_WITHOUT_DNA if dna is None else DECODER)(SCORES, dna, mask, reverse)
    assert not torch.equal(labels, SCORES.argmax(2))
    return format_results(
        update_metric(GeneStructureMetrics(CONFIG, **options), labels, TARGET, mask, reverse=reverse).report()
    )


def get_motif_counts(metric):
    return metric.report().family_counts["decoder"]["motifs"].tolist()


def find_notes(report, words):
    return [note for note in report.notes if words in note]


@pytest.fixture(scope="module")
def network(shared):
    with np.load(shared / "data/arabidopsis/scores.npz") as arrays:
        scores, target, dna = (torch.from_numpy(arrays[name]) for name in ("log_probs", "targets", "dna"))
    phases = dict(enumerate((0, 1, 2, 0, 1, 2, 0, 0, 1, 2, 0, 1, 2, 2), start=1))
    config = dataclasses.replace(LabelConfig.preset("tiberius"), phases=phases)
    return SimpleNamespace(scores=scores, target=target, dna=dna, config=config)


def test_a_real_network_has_genes_only_once_it_is_decoded(network):
    raw, decoded = (
        evaluate(network.scores, network.target, network.config, dna=network.dna, decoder=decoder, truncated="score")
        for decoder in (None, Decoder(network.config))
    )
    assert [report.family_counts["GENE_MATCH"]["pred"] for report in (raw, decoded)] == [995, 68]
    assert (round(raw.scalars["gene_f1"], 3), round(decoded.scalars["gene_f1"], 2)) == (0.002, 0.28)
    (note,) = find_notes(raw, "decoder=")
    assert "995 genes where the target has 53" in note
    assert find_notes(decoded, "decoder") == []
    assert find_notes(
        update_metric(RegionDiscovery(network.config), network.scores, network.target).report(), "decoder="
    )


def test_wrong_dna_is_rejected(network):
    for dna in (network.dna.roll(1, 1), network.dna.flip(0), torch.tensor([1, 0, 3, 2])[network.dna.long()]):
        for scores, message in ((network.scores, "the scores do not fit dna"), (0 * network.scores, "wrong DNA")):
            metric = update_metric(
                GeneMatch(network.config, decoder=Decoder(network.config)), scores, network.target, dna=dna
            )
            with pytest.raises(ValueError, match=message):
                metric.report()


@pytest.mark.parametrize("tool", ["augustus", "tiberius"])
def test_decoded_predictions_get_no_decoder_note(shared, tool):
    directory = shared / "data/bend_genes"
    with np.load(directory / f"{tool}.npz") as preds, np.load(directory / "ground_truth.npz") as target:
        preds = dict(preds)
        target = dict(target)
    for family in ("GENE_MATCH", "REGION_DISCOVERY"):
        report = evaluate(preds, target, LabelConfig.preset("bend"), metrics=family, details=False)
        assert find_notes(report, "decoder=") == []


def test_fragment_note_is_omitted_with_a_decoder():
    target = torch.zeros(1, 400, dtype=torch.int64)
    target[0, 5:9] = 1
    scores = 9.0 * one_hot(torch.arange(400)[None] % 2, 3)
    reports = [
        update_metric(GeneMatch(CONFIG, decoder=decoder), scores, target).report()
        for decoder in (None, DECODER_WITHOUT_DNA)
    ]
    assert format_results(reports[0]) == format_results(reports[1])
    assert [len(find_notes(report, "fragments")) for report in reports] == [1, 0]


@pytest.mark.parametrize(
    ("introns", "bad_donors", "bad_acceptors", "expects_error"),
    [(20, 6, 5, True), (20, 5, 5, False), (19, 10, 9, False)],
)
def test_dna_error_needs_twenty_introns_and_fewer_than_half_with_a_motif(
    introns, bad_donors, bad_acceptors, expects_error
):
    genes = [GENE_DNA.replace("GT", "CT")] * bad_donors + [GENE_DNA.replace("AG", "NC")] * bad_acceptors
    genes += [GENE_DNA.replace("GT", "GC")] * (introns - len(genes))
    target = torch.tensor([GENE] * introns)
    metric = update_metric(GeneMatch(CONFIG, decoder=DECODER), 5.0 * one_hot(target, 3), target, dna=genes)
    with (
        pytest.raises(ValueError, match="Only 9 of the target's 20 introns")
        if expects_error
        else contextlib.nullcontext()
    ):
        assert metric.report().notes == []


def count_motifs_naively(target, scored, dna, reverse, intronic_ids):
    has_motif = []
    for row, (strand, ids) in itertools.product(range(len(target)), enumerate(intronic_ids)):
        kinds = [label in ids if is_scored else None for label, is_scored in zip(target[row], scored[row], strict=True)]
        bases = ["ACGT"[base] if 0 <= base < 4 else "N" for base in dna[row]]
        if reverse[row] != strand:
            kinds = kinds[::-1]
            bases = ["TGCAN"["ACGTN".index(base)] for base in bases[::-1]]
        for kind, group in itertools.groupby(range(len(kinds)), kinds.__getitem__):
            positions = list(group)
            if (
                kind
                and len(positions) >= 4
                and positions[0]
                and kinds[positions[0] - 1] is False
                and kinds[positions[-1] + 1 :][:1] == [False]
            ):
                ends = "".join(bases[i] for i in (*positions[:2], *positions[-2:]))
                if "N" not in ends or not re.search(ends.replace("N", "[ACGT]"), "GTAG ATAC"):
                    has_motif.append(ends in ("GTAG", "ATAC"))
    return [len(has_motif), sum(has_motif)]


@pytest.mark.parametrize("is_one_hot", [False, True], ids=["labels", "one-hot"])
def test_motif_counts_match_naive_count(engine, is_one_hot):
    random = np.random.default_rng(1)
    intronic_ids = [(2, 5), (4,)]
    lengths = [*random.integers(1, 12, 40), 3, 1100, 3, *random.integers(1, 12, 20)]
    labels = random.integers(0, 6, (3, len(lengths)))
    labels[:, 40:43] = [[1, 2, 1], [3, 4, 3], [1, 2, 1]]
    target = labels.repeat(lengths, 1)
    ends = np.cumsum(lengths)
    target[0, 400:600:2] = 5  # one intron of two ids
    target[1, 400:700] = np.arange(300) % 2  # and an interval of two other ids that contains a short intron
    target[1, 590:599] = 2
    dna = random.integers(-1, 6, target.shape)
    motifs = np.array([[2, 3, 0, 2], [1, 3, 0, 1], [0, 3, 0, 1], [2, 3, 0, 3]])  # the motifs, read in either direction
    for end, length in zip(ends[3:], lengths[3:], strict=True):
        dna[:, np.clip([end - length, end - length + 1, end - 2, end - 1], 0, ends[-1] - 1)] = random.choice(motifs, 3)
    mask = np.ones(target.shape, dtype=bool)
    ignored = np.zeros(target.shape, dtype=bool)
    mask[:, ends[5:30:6]] = mask[2, 700:900] = False
    ignored[:, ends[7:30:6] - 1] = True
    expected = count_motifs_naively(target.tolist(), (mask & ~ignored).tolist(), dna.tolist(), [0, 1, 0], intronic_ids)
    assert 0 < expected[1] < expected[0]

    target_input = (
        (np.eye(6, dtype=np.float32)[target] * ~ignored[..., None]) if is_one_hot else np.where(ignored, -100, target)
    )
    target_input, mask_input, bases = (
        make_strided_view(torch.tensor(x, device=engine.device), "window") for x in (target_input, 1 * mask, dna)
    )
    reverse = torch.tensor([0, 1, 0], dtype=torch.uint8, device=engine.device)
    job = MotifInputs(
        target_input,
        mask_input,
        None if is_one_hot else -100,
        bases,
        reverse,
        SpliceTables(intronic_ids, ["GT-AG", "AT-AC"]),
    )
    counts = torch.ones(2, dtype=torch.int64, device=engine.device)
    scored = choose_backend(engine.backend, engine.device).motifs(job, counts)
    assert (counts - 1).tolist() == expected
    assert scored.tolist() == (mask & ~ignored).tolist()


def test_a_metric_scores_what_its_decoder_gives_and_rejects_bad_scores(engine):
    def make_metric_and_batch(decoder):
        metric = GeneStructureMetrics(CONFIG, decoder=decoder, ignore_index=-100, backend=engine.backend)
        batch = {"preds": SCORES, "target": TARGET.masked_fill(~MASK, -100), "dna": DNA}
        return metric.to(engine.device), {name: tensor.to(engine.device, copy=True) for name, tensor in batch.items()}

    metric, batch = make_metric_and_batch(DECODER)
    batch["preds"][0, 40] = torch.nan  # which is not scored
    assert format_results(update_metric(metric, **batch).report()) == evaluate_decoded_labels(MASK)
    assert get_motif_counts(metric) == [29, 29]

    if engine.simulated:
        from gpu_simulator import simulated_gpu

        launches = []
        for decoder in (None, DECODER):
            warmed_up_metric = update_metric(make_metric_and_batch(decoder)[0], **batch)
            with simulated_gpu() as gpu, DeviceWaits.watch() as waits:
                warmed_up_metric.update(**batch)
            assert waits == []
            launches.append(len(gpu.launches))
        assert 0 < launches[0] < launches[1] <= launches[0] + 8

    before = metric.tp
    batch["preds"][1, 7, 1] = torch.nan
    with pytest.raises(ValueError, match="preds holds NaN at a scored position, or with probabilities=True"):
        update_metric(metric, **batch).compute()
    assert torch.equal(metric.tp, before)
    if not engine.defers_errors:
        assert get_motif_counts(metric) == [29, 29]


@pytest.mark.parametrize("details", [False, True])
@pytest.mark.parametrize("dna", [DNA, None], ids=["DNA", "no DNA"])
def test_all_masking_methods_agree_with_reversed_rows(details, dna):
    reverse = [False, True, False, True]
    expected = evaluate_decoded_labels(MASK, reverse, dna, details=details)
    one_hot_target = (one_hot(TARGET, 3) * MASK[..., None]).bfloat16()
    decoder = DECODER_WITHOUT_DNA if dna is None else DECODER
    for options, arguments in (
        ({"decoder": decoder}, (SCORES.mT, TARGET, MASK.long())),
        ({"decoder": decoder, "ignore_index": 9}, (SCORES, TARGET.masked_fill(~MASK, 9).half())),
        ({"decoder": Decoder(CONFIG, **decoder.settings, class_dim=1)}, (SCORES.mT, one_hot_target.mT)),
    ):
        metric = GeneStructureMetrics(CONFIG, details=details, **options)
        metric(*arguments, reverse=reverse, dna=dna)
        assert format_results(metric.report()) == expected
        assert get_motif_counts(metric) == ([0, 0] if dna is None else [29, 15])


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_both_strands_are_scored_where_their_genes_overlap(backend):
    target = torch.cat([TARGET[:2], torch.tensor([0, 3, 4])[TARGET[2:].flip(1)]])
    dna = torch.cat([DNA[:2], 3 - DNA[2:].flip(1)])
    scores = 2 * one_hot(target, 5) + torch.randn(4, 128, 5, generator=torch.Generator().manual_seed(1))
    scores[0, 3:6, 1] = scores[0, 3:6, 3] = 9  # a tie, which both strands may decode as exon
    decoder = Decoder(BOTH_STRANDS, min_intron=5, gene_penalty=-0.5)
    plus, minus = decoder(scores, dna)
    assert ((plus == 1) & (minus == 3)).any()
    expected = GeneStructureMetrics(CONFIG)
    expected.update(torch.tensor([0, 1, 2, 0, 0])[plus], torch.tensor([0, 1, 2, 0, 0])[target])
    expected.update(torch.tensor([0, 0, 0, 1, 2])[minus], torch.tensor([0, 0, 0, 1, 2])[target], reverse=True)
    metric = update_metric(
        GeneStructureMetrics(BOTH_STRANDS, decoder=decoder, backend=backend), scores, target, dna=dna
    )
    assert format_results(metric.report()) == format_results(expected.report())
    assert get_motif_counts(metric) == [32, 32]
    with pytest.raises(ValueError, match="preds holds probabilities"):
        metric.update(scores.softmax(2), target, dna=dna)
    with pytest.raises(ValueError, match="target holds 7, which has no role"):
        metric.update(scores, target + 7 * (target == 0), dna=dna)
    assert get_motif_counts(metric) == [32, 32]


def test_every_metric_class_takes_a_decoder():
    public = (getattr(gtbench_torch, name) for name in gtbench_torch.__all__)
    classes = [
        metric_class for metric_class in public if isinstance(metric_class, type) and RowMetric in metric_class.mro()
    ]
    config = LabelConfig(background_label=0, cds_label=1, intron_label=2, evaluation_scope="cds")
    decoder = Decoder(config, min_intron=5, min_cds=0, use_dna=False)
    assert len(classes) >= 10
    for metric_class in classes:
        metric = update_metric(metric_class(config, decoder=decoder), SCORES, TARGET)
        plain = update_metric(metric_class(config), decoder(SCORES), TARGET)
        assert format_results(metric.report()) == format_results(plain.report())


@pytest.mark.parametrize("step", [64, 32])
def test_stitched_counts_the_motifs_of_each_window_and_needs_no_overlap(step):
    starts = list(range(0, 65, step))
    scores, target, dna = (torch.stack([x[0, start : start + 64] for start in starts]) for x in (SCORES, TARGET, DNA))
    metric, plain = (Stitched(GeneStructureMetrics(CONFIG, decoder=decoder)) for decoder in (DECODER, None))
    for name in ("a", "b", "c"):
        metric.update(scores, target, ids=name, starts=starts, dna=dna)
        plain.update(DECODER(SCORES[:1, :128], DNA[:1, :128]), TARGET[:1, :128], ids=name, starts=[0])
    assert format_results(metric.report()) == format_results(plain.report())
    assert get_motif_counts(metric) == [12 * len(starts)] * 2
    assert find_notes(metric.report(), "overlap") == []


def test_evaluate_takes_dna_in_every_form(tmp_path):
    expected = evaluate_decoded_labels(details=True)
    for dna in (DNA, DNA.numpy(), one_hot(DNA, 4).float(), DNA_STRINGS, np.array(DNA_STRINGS), list(DNA), DNA.tolist()):
        assert format_results(evaluate(SCORES, TARGET, CONFIG, decoder=DECODER, dna=dna)) == expected

    def make_ragged_rows(batch):
        return {name: row[:length] for name, row, length in zip("abcd", batch, (128, 71, 90, 9), strict=True)}

    labels = {
        name: DECODER(scores, make_ragged_rows(DNA_STRINGS)[name]) for name, scores in make_ragged_rows(SCORES).items()
    }
    expected = format_results(evaluate(labels, make_ragged_rows(TARGET), CONFIG))
    np.savez(tmp_path / "dna.npz", **make_ragged_rows(DNA_STRINGS))
    with np.load(tmp_path / "dna.npz") as stored:
        for dna in (make_ragged_rows(DNA_STRINGS), make_ragged_rows(DNA), stored):
            assert (
                format_results(
                    evaluate(make_ragged_rows(SCORES), make_ragged_rows(TARGET), CONFIG, decoder=DECODER, dna=dna)
                )
                == expected
            )
    with pytest.raises(ValueError, match="sequence 'b': dna has 3 bases"):
        evaluate(
            make_ragged_rows(SCORES),
            make_ragged_rows(TARGET),
            CONFIG,
            decoder=DECODER,
            dna=make_ragged_rows(DNA_STRINGS) | {"b": "ACG"},
        )
    with pytest.raises(ValueError, match="sequence 2: preds holds NaN"):
        evaluate(SCORES.index_fill(0, torch.tensor(2), torch.nan), TARGET, CONFIG, decoder=DECODER, dna=DNA)


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("batch_size", [1, 2])
def test_the_callback_passes_dna_on_and_drops_repeats(batch_size):
    class Model(lightning.LightningModule):
        def validation_step(self, batch):
            return batch

    samples = [{"preds": SCORES[row], "target": TARGET[row], "dna": DNA_STRINGS[row]} for row in range(3)]
    sampler = DistributedSampler(samples, num_replicas=2, rank=1, shuffle=False)  # row 1, and row 0 as a repeat
    callback = GeneStructureCallback(GeneStructureMetrics(CONFIG, decoder=DECODER))
    trainer = lightning.Trainer(
        accelerator="cpu", callbacks=[callback], logger=False, enable_progress_bar=False, enable_checkpointing=False
    )
    trainer.validate(Model(), DataLoader(samples, batch_size, sampler=sampler), verbose=False)
    expected = update_metric(GeneStructureMetrics(CONFIG, decoder=DECODER), SCORES[1:2], TARGET[1:2], dna=DNA[1:2])
    assert callback.report.to_dict() == expected.report().to_dict()
    assert callback.report.family_counts["decoder"]["motifs"].tolist() == [8, 8]


def test_the_decoder_and_its_counts_survive_storage(tmp_path):
    def make_metric(decoder=DECODER):
        metric = GeneStructureMetrics(CONFIG, "all", decoder=decoder, details=True)
        metric.persistent(True)
        return metric

    metric = update_metric(make_metric(), SCORES, TARGET, dna=DNA)
    loaded = make_metric(Decoder(CONFIG, min_intron=5))
    loaded.load_state_dict(metric.state_dict())
    copies = [loaded, pickle.loads(pickle.dumps(metric)), metric.clone()]
    report, *others = (
        update_metric(candidate, SCORES, TARGET, dna=DNA.roll(2, 1)).report() for candidate in (metric, *copies)
    )
    report.save(tmp_path / "report.json")
    for other in (*others, Report.load(tmp_path / "report.json"), pickle.loads(pickle.dumps(report))):
        assert repr(other.to_dict()) == repr(report.to_dict())
    assert report.family_counts["decoder"]["motifs"].tolist() == [64, 32]
    assert report.decoder == report.to_dict()["decoder"]
    assert Decoder(CONFIG, **report.decoder).settings == DECODER.settings
    assert "Decoder: min_intron=5, min_cds=60" in str(report)
    assert make_metric(None).report().decoder is None
    for decoder in (None, Decoder(CONFIG), DECODER_WITHOUT_DNA):
        with pytest.raises(ValueError, match="other labels, families or options"):
            make_metric(decoder).load_state_dict(metric.state_dict())


def test_phases_belong_to_the_metric_that_was_given_them():
    plain = LabelConfig(background_label=0, cds_label=[1, 2, 7])
    phased = dataclasses.replace(plain, phases={1: 0, 2: 1, 7: 2})
    first = GeneMatch(phased)
    second = GeneMatch(plain)
    assert [metric.label_config.phases for metric in (first, Stitched(first).clone(), second)] == [
        phased.phases
    ] * 2 + [None]
    assert second.report().label_config.phases is None
    assert first.metric_state.keys() == second.metric_state.keys()


def test_dna_without_a_decoder_is_ignored():
    expected = format_results(evaluate(SCORES, TARGET, CONFIG, details=False))
    assert format_results(update_metric(GeneStructureMetrics(CONFIG), SCORES, TARGET, dna=["AC"]).report()) == expected
    assert format_results(evaluate(SCORES, TARGET, CONFIG, details=False, dna={"other": "AC"})) == expected


def test_invalid_arguments_raise_and_count_nothing():
    for options, message in (
        ({"decoder": DECODER, "merge_roles": "logits"}, "merge_roles cannot go with a decoder"),
        ({"decoder": Decoder(MINUS)}, "the decoder gives the ids other roles"),
        ({"decoder": True}, "decoder must be a Decoder"),
    ):
        with pytest.raises(ValueError, match=message):
            GeneMatch(CONFIG, **options)
    metric = GeneMatch(CONFIG, decoder=DECODER)
    for arguments, dna, message in (
        ((TARGET, TARGET), DNA, "preds holds labels, but a decoder needs scores"),
        ((SCORES, TARGET), None, "got no dna"),
        ((SCORES, TARGET), DNA[:, 1:], "dna has the shape"),
        ((SCORES.softmax(2), TARGET), DNA, "make it with probabilities=True"),
        ((SCORES, TARGET, MASK + 1), DNA, "mask holds 2"),
        ((SCORES, TARGET - 1), DNA, "target holds -1"),
        ((torch.zeros(4, 128, 300), TARGET), DNA, "preds has 300 classes"),
    ):
        with pytest.raises(ValueError, match=message):
            metric.update(*arguments, dna=dna)
    assert (metric.report().n_sequences, get_motif_counts(metric)) == (0, [0, 0])
