"""Scores, targets, annotations and DNA that contradict each other, and settings that must reach the decoder.

Reads data/arabidopsis (scores.npz, genome.fa.gz and the three GTF files) and data/genomes/fly_2L.
"""

import copy
import dataclasses
import gzip
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import read_proteins
from torch.nn.functional import avg_pool1d, one_hot
from torch.utils.data import ConcatDataset, DataLoader

from gtbench_torch import (
    Annotation,
    Decoder,
    GeneMatch,
    GeneStructureMetrics,
    GenomeWindows,
    LabelConfig,
    Report,
    Stitched,
    evaluate,
    read_annotation,
    simulate,
)
from gtbench_torch._consistency.sampling import SamplingSchedule
from gtbench_torch._labels import PRESETS

CASES = Path(__file__).parents[1] / "cases/references"
TIBERIUS = LabelConfig.preset("tiberius")
NETWORK = dataclasses.replace(TIBERIUS, phases=dict(enumerate((0, 1, 2, 0, 1, 2, 0, 0, 1, 2, 0, 1, 2, 2), start=1)))
BOTH_STRANDS = {"ids": "chr5", "starts": [0, 199_999], "flipped": [False, True]}


@pytest.fixture(scope="module")
def network(shared):
    """A real network's scores, its targets and its DNA, on both strands."""
    with np.load(shared / "data/arabidopsis/scores.npz") as file:
        return tuple(torch.from_numpy(file[name]) for name in ("log_probs", "targets", "dna"))


@pytest.fixture(scope="module")
def fly(shared):
    """The path of the fly's genome, and its reference."""
    directory = shared / "data/genomes/fly_2L"
    return directory / "genome.fa.gz", read_annotation(directory / "flybase.gff3.gz")


def predict_genes(config, scores, dna, target=None, **options):
    metric = Stitched(config, **options)
    metric.update(scores, target, dna=dna, **BOTH_STRANDS)
    return metric.predictions()


def feed_targets(metric, windows, class_count=15, omitted_keys=()):
    """Update `metric` with the targets of `windows` as confident scores, and return it."""
    for batch in DataLoader(windows, batch_size=8):
        metric.update(8.0 * one_hot(batch["target"], class_count), **{k: batch[k] for k in batch.keys() - omitted_keys})
    return metric


def write_fasta(path, bases_by_name):
    path.write_text(
        "".join(f">{name}\n{''.join('ACGTN'[base] for base in bases)}\n" for name, bases in bases_by_name.items())
    )
    return path


# Scores against DNA

WRONG_DNA = {
    "shifted": (lambda dna: dna.roll(1, 1), r"1 base\(s\) further 3′"),
    "one strand shifted": (
        lambda dna: torch.stack([dna[0], dna[1].roll(-2)]),
        r"minus strand.* 2 base\(s\) further 5′",
    ),
    "CATG": (lambda dna: torch.tensor([1, 0, 3, 2, 4])[dna.long()], r"A, C, G, T are \[1, 0, 3, 2\]"),
    "token ids from 1": (lambda dna: dna + 1, r"A, C, G, T are \[1, 2, 3, 4\]"),
    "token ids from 7": (lambda dna: dna + 7, "token ids"),
    "other DNA": (lambda dna: dna.roll(50_000, 1), "the DNA that the model read"),
}


@pytest.mark.parametrize("case", WRONG_DNA)
def test_new_genome_with_wrong_dna_is_rejected(network, case):
    (scores, _, dna) = network
    (change_dna, message) = WRONG_DNA[case]
    with pytest.raises(ValueError, match=message):
        predict_genes(NETWORK, scores, change_dna(dna))


def test_shifted_dna_is_rejected_for_a_model_that_is_not_confident(network):
    scores, _, dna = network
    with pytest.raises(ValueError, match="rows are shifted"):
        predict_genes(NETWORK, 0.2 * scores, dna.roll(1, 1))


def test_reversed_rows_are_checked_in_their_reading_direction(network):
    scores, _, dna = network
    rows = {"ids": "chr5", "starts": [0], "reverse": True}
    metric = Stitched(NETWORK)
    metric.update(scores[1:].flip(1), dna=dna[:1], **rows)
    assert len(metric.predictions()) > 20
    metric.reset()
    metric.update(scores[1:].flip(1), dna=dna[:1].roll(1), **rows)
    with pytest.raises(ValueError, match=r"minus strand.* 1 base\(s\) further 5′"):
        metric.predictions()


def test_dna_error_survives_checkpoint_and_is_cleared_by_reset(network):
    scores, _, dna = network
    metric = Stitched(NETWORK)
    restored = Stitched(NETWORK)
    metric.persistent(True)
    metric.update(scores, dna=dna.roll(1, 1), **BOTH_STRANDS)
    restored.load_state_dict(metric.state_dict())
    with pytest.raises(ValueError, match="rows are shifted"):
        restored.predictions()
    restored.reset()
    restored.update(scores, dna=dna, **BOTH_STRANDS)
    assert len(restored.predictions()) == 68


def repeat_in_tokens(scores, token_lengths):
    token_indices = torch.arange(len(token_lengths)).repeat_interleave(token_lengths)[: scores.shape[1]]
    centres = (token_lengths.cumsum(0) - token_lengths // 2 - 1).clamp(max=scores.shape[1] - 1)
    return scores[:, centres[token_indices]]


def shift_boundaries(scores):
    """Shift each block of `scores` by up to 2 positions, and sum the probabilities of all phases."""
    positions = torch.arange(scores.shape[1])
    shifted = scores[:, (positions + positions // 500 % 5 - 2).clamp(0, len(positions) - 1)]
    by_role = [
        shifted[..., ids].logsumexp(-1, True).expand(-1, -1, len(ids)) for ids in ([0], [1, 2, 3], [*range(4, 15)])
    ]
    return torch.cat([(part - np.log(part.shape[-1])) for part in by_role], -1)


IMPERFECT_MODELS = {
    "untrained": lambda scores, noise: 10 * noise,
    "weak": lambda scores, noise: 0.3 * scores + noise,
    "smooth and untrained": lambda scores, noise: 60 * avg_pool1d(noise.mT, 31, 1, 15).mT,
    "untrained with a bias": lambda scores, noise: 100 * (noise + 2 * (torch.arange(15) == 0)),
    "imprecise": lambda scores, noise: shift_boundaries(scores),
    "6-mers": lambda scores, noise: repeat_in_tokens(scores, torch.full((40_000,), 6)),
    "6-mer labels": lambda scores, noise: (
        9.0 * one_hot(repeat_in_tokens(scores, torch.full((40_000,), 6)).argmax(-1), 15)
    ),
    "BPE tokens": lambda scores, noise: repeat_in_tokens(scores, 3 + torch.arange(50_000) ** 2 // 7 % 7),
}


@pytest.mark.parametrize("model", IMPERFECT_MODELS)
def test_imperfect_models_are_not_rejected(network, model):
    scores, target, dna = network
    noise = torch.randn(scores.shape, generator=torch.Generator().manual_seed(0))
    genes = predict_genes(NETWORK, IMPERFECT_MODELS[model](scores.float(), noise), dna, target)
    assert genes.sequence_names == ["chr5"]


def test_schedule_samples_the_start_of_each_strand_and_a_fraction_of_the_rest():
    schedule = SamplingSchedule()
    for strand in (0, 1):
        sampled = [index for index in range(100) if schedule.is_due([strand], 1 << 19)]
        assert sampled == [0, 1, 33, 65, 97]


# Scores and targets against the label configuration


@pytest.mark.parametrize("preset", ["tiberius", "ntv3", "annevo15"])
def test_preset_of_another_model_is_rejected(network, preset):
    scores, _, dna = network
    with pytest.raises(ValueError, match="the scores' confident ids contradict the roles, phases or marks"):
        predict_genes(LabelConfig.preset(preset), scores, dna)


def test_target_ids_show_the_wrong_preset_of_an_untrained_model(network):
    scores, target, dna = network
    with pytest.raises(ValueError, match="the target's ids contradict"):
        predict_genes(TIBERIUS, torch.zeros_like(scores), dna, target)


@pytest.mark.parametrize(
    ("trained", "configured_preset", "class_count"), [("annevo", "tiberius5", 5), ("ntv3", "tiberius", 15)]
)
def test_error_names_the_matching_preset(fly, trained, configured_preset, class_count):
    windows = GenomeWindows(*fly, LabelConfig.preset(trained), length=1 << 17, regions=[("2L", 0, 1 << 18)])
    metric = feed_targets(Stitched(LabelConfig.preset(configured_preset)), windows, class_count, {"target"})
    with pytest.raises(ValueError, match=f"They fit the preset '{trained}'"):
        metric.predictions()


def test_row_metric_and_evaluate_reject_the_preset_of_another_model(network):
    scores, target, dna = network
    metric = GeneMatch(TIBERIUS, decoder=Decoder(TIBERIUS))
    metric.update(scores, target, dna=dna)
    for get_results in (metric.compute, lambda: evaluate(scores, target, TIBERIUS, decoder=Decoder(TIBERIUS), dna=dna)):
        with pytest.raises(ValueError, match="confident ids contradict"):
            get_results()
    metric.reset()
    assert metric.compute()["gene_f1"] == 0


@pytest.mark.parametrize("preset", PRESETS)
def test_perfect_model_of_each_preset_is_not_rejected(fly, preset):
    config = LabelConfig.preset(preset)
    (genome, reference) = fly
    options = {"strands": "+" if config.reverse_strand else "+-", "regions": [("2L", 0, 1 << 18)]}
    windows = GenomeWindows(genome, reference, config, length=1 << 18, **options)
    class_count = 1 + int(max(item["target"].max() for item in windows))
    assert feed_targets(Stitched(config, reference), windows, class_count).report().scalars["locus_precision"] > 0.8


# Annotations against DNA


@pytest.mark.parametrize("name", ["augustus", "braker", "genemark"])
def test_real_annotations_fit_their_genome(shared, name):
    directory = shared / "data/arabidopsis"
    windows = GenomeWindows(directory / "genome.fa.gz", directory / f"{name}.gtf.gz", TIBERIUS, length=100_000)
    assert (windows[0]["target"] == 7).any()


@pytest.fixture(scope="module")
def other_assembly(fly, tmp_path_factory):
    """The fly's genome with one base inserted near its start."""
    header, *lines = gzip.decompress(fly[0].read_bytes()).decode().split("\n")
    path = tmp_path_factory.mktemp("assembly") / "genome.fa"
    path.write_text(f"{header}\nA{''.join(lines)}\n")
    return path


def test_annotation_of_another_assembly_is_rejected(fly, other_assembly):
    _, reference = fly
    for use_genome in (
        lambda: GenomeWindows(other_assembly, reference, TIBERIUS, length=1000),
        lambda: evaluate(reference, reference, genome=other_assembly),
        lambda: reference.write_proteins(other_assembly.with_suffix(".faa"), other_assembly),
    ):
        with pytest.raises(ValueError, match=r"flybase.gff3.gz does not fit .*genome.fa: only \d of \d+ introns"):
            use_genome()


def test_regions_of_another_assembly_are_rejected(fly, other_assembly):
    path = other_assembly.with_name("insertion.fa")
    text = other_assembly.read_text().replace("\nA", "\n", 1)
    path.write_text(text[:800_000] + "A" * 777 + text[800_000:])
    assert len(GenomeWindows(path, fly[1], TIBERIUS, length=1000, regions=[("2L", 0, 700_000)]))
    with pytest.raises(ValueError, match="does not fit"):
        GenomeWindows(path, fly[1], TIBERIUS, length=1000, regions=[("2L", 801_000, 1_000_000)])


@pytest.mark.parametrize("has_decoder", [False, True])
def test_reference_of_another_species_is_rejected(network, fly, has_decoder):
    scores, _, dna = network
    metric = Stitched(NETWORK if has_decoder else GeneMatch(NETWORK), fly[1].renamed({"2L": "chr5"}))
    metric.update(scores, dna=dna, **BOTH_STRANDS)
    with pytest.raises(ValueError, match=r"the reference .*flybase.gff3.gz does not fit dna.* assemblies or species"):
        metric.compute()


def test_one_sequence_of_another_assembly_is_rejected(tmp_path):
    track = simulate.simulate_genome(200_000)
    dna = simulate.simulate_dna(track)
    names = [f"chr{index}" for index in range(6)]
    genome = write_fasta(tmp_path / "genome.fa", {name: np.roll(dna, name == "chr4") for name in names})
    annotation = Annotation.from_labels(dict.fromkeys(names, track), simulate.CONFIG)
    with pytest.raises(ValueError, match="on 'chr4', only"):
        GenomeWindows(genome, annotation, TIBERIUS, length=1000)


def test_genes_on_unknown_bases_are_counted_and_not_rejected(tmp_path):
    genome = CASES / "hard_masked_introns/genome.fa"
    reference = read_annotation(CASES / "hard_masked_introns/genes.gff3")
    report = feed_targets(
        Stitched(TIBERIUS, reference), GenomeWindows(genome, reference, TIBERIUS, length=8192)
    ).report()
    assert [report.to_dict()["annotation_levels"]["locus"][name] for name in ("tp", "fp", "fn")] == [2, 0, 3]
    report.save(tmp_path / "report.json")
    restored = Report.load(tmp_path / "report.json"), pickle.loads(pickle.dumps(report))
    for candidate in (report, *restored, evaluate(reference, reference, genome=genome)):
        assert any(
            note.startswith("3 gene(s) of the reference start or end on unknown bases") for note in candidate.notes
        )


def test_target_introns_on_unknown_bases_are_no_evidence():
    track = simulate.simulate_genome(200_000)
    target = torch.from_numpy(track).long()[None]
    dna = torch.from_numpy(simulate.simulate_dna(track))[None]
    dna[:, :150_000] = 4
    metric = GeneMatch(simulate.CONFIG, decoder=Decoder(simulate.CONFIG), key="gene_recall")
    assert 0 < metric(5.0 * one_hot(target), target, dna=dna) < 0.5


def test_incomplete_cds_that_the_file_does_not_mark_has_no_stop_label():
    case = CASES / "unmarked_open_end"
    codons = []
    for item in GenomeWindows(case / "genome.fa", case / "genes.gff3", TIBERIUS, length=4096):
        letters = "".join("ACGTN"[base] for base in item["dna"].tolist())
        codons += [letters[index - 2 : index + 1] for index in (item["target"] == 14).nonzero()[:, 0].tolist()]
    assert len(codons) == 2
    assert set(codons) <= {"TAA", "TAG", "TGA"}


# Settings

UTR_LABELS = LabelConfig(background_label=0, utr_label=1, cds_label=2, intron_label=3)


def test_default_scope_is_cds_with_a_reference(fly):
    _, reference = fly
    copies = (
        dataclasses.replace(UTR_LABELS, phases=None),
        copy.deepcopy(UTR_LABELS),
        pickle.loads(pickle.dumps(UTR_LABELS)),
    )
    assert type(UTR_LABELS.evaluation_scope) is str
    for config in (UTR_LABELS, *copies, eval(repr(UTR_LABELS))):
        assert Stitched(config, reference).label_config == LabelConfig.preset("helixer")
        assert Stitched(GeneMatch(config), reference).report().label_config.evaluation_scope == "cds"
        assert Stitched(config).label_config.evaluation_scope == "transcript_exon"
        assert GeneStructureMetrics(config).label_config.evaluation_scope == "transcript_exon"
    explicit_config = dataclasses.replace(UTR_LABELS, evaluation_scope="transcript_exon")
    assert Stitched(explicit_config, reference).label_config.evaluation_scope == "transcript_exon"


def test_state_of_the_former_default_scope_loads(fly):
    genome, reference = fly
    windows = GenomeWindows(genome, reference, UTR_LABELS, length=1 << 16, regions=[("2L", 0, 1 << 16)])
    legacy_metric = Stitched(dataclasses.replace(UTR_LABELS, evaluation_scope="transcript_exon"), reference)
    legacy_metric.persistent(True)
    restored = Stitched(UTR_LABELS, reference)
    restored.load_state_dict(feed_targets(legacy_metric, windows, 4).state_dict())
    assert restored.report().to_dict() == feed_targets(Stitched(UTR_LABELS, reference), windows, 4).report().to_dict()


def test_stitched_with_label_config_accepts_decoder_options(network):
    scores, _, dna = network
    genes = predict_genes(NETWORK, scores.double().softmax(-1), dna, probabilities=True, gene_penalty=20)
    assert 0 < len(genes) == len(predict_genes(NETWORK, scores, dna, gene_penalty=20)) < 68
    with pytest.raises(ValueError, match="takes min_cds= only beside a LabelConfig"):
        Stitched(GeneMatch(NETWORK), min_cds=9)


@pytest.fixture(scope="module")
def ciliate(tmp_path_factory):
    """A genome in which TAA and TAG code for glutamine, and its annotation."""
    gene = ["ACGT".index(letter) for letter in "ATG" + "GCTTAATAGCAT" * 12 + "TGA"]
    genome = write_fasta(tmp_path_factory.mktemp("ciliate") / "genome.fa", {"chr1": ([1] * 50 + gene) * 12 + [1] * 50})
    return genome, Annotation.from_labels({"chr1": ([0] * 50 + [1] * len(gene)) * 12 + [0]}, simulate.CONFIG)


def test_genetic_code_of_the_windows_reaches_the_decoder_and_the_proteins(ciliate, tmp_path):
    genome, reference = ciliate
    windows = GenomeWindows(genome, reference, TIBERIUS, length=512, genetic_code=6)
    metric = feed_targets(Stitched(TIBERIUS, reference, keep_scores=True), windows)
    assert (metric.compute()["locus_f1"], metric.report().decoder["genetic_code"]) == (1, 6)
    assert metric.tune({"gene_penalty": [0]}, progress=False).decoder.settings["genetic_code"] == 6
    with pytest.raises(ValueError, match="tune cannot search for another"):
        metric.tune({"genetic_code": [1, 6]})
    metric.predictions().write_proteins(tmp_path / "genes.faa", genome)
    assert set(read_proteins(tmp_path / "genes.faa").values()) == {"M" + "AQQH" * 12}
    metric.predictions().write(tmp_path / "genes.gff3")
    assert GenomeWindows(genome, tmp_path / "genes.gff3", TIBERIUS, length=512)[0]["genetic_code"] == 6


def test_contradicting_genetic_codes_are_rejected(ciliate):
    genome, reference = ciliate
    windows = GenomeWindows(genome, reference, TIBERIUS, length=512, genetic_code=6)
    with pytest.raises(ValueError, match="12 of 12 sampled CDS .* have TAA or TAG inside"):
        feed_targets(Stitched(TIBERIUS, reference), windows, omitted_keys={"genetic_code"}).compute()
    with pytest.raises(ValueError, match="the windows have genetic_code=6, but the decoder has genetic_code=4"):
        feed_targets(Stitched(TIBERIUS, reference, genetic_code=4), windows).compute()
    strands = [
        GenomeWindows(genome, reference, TIBERIUS, length=512, strands=strand, genetic_code=code)
        for strand, code in (("+", 6), ("-", 1))
    ]
    with pytest.raises(ValueError, match=r"the genetic codes \[1, 6\]"):
        feed_targets(Stitched(TIBERIUS, reference), ConcatDataset(strands)).compute()
