"""`convert_multilabel_scores`, through the decoder. Reads data/arabidopsis and data/genomes/fly_2L."""

import math

import pytest
import torch
from arabidopsis_windows import load_real_windows
from torch.nn.functional import pad

from benchmarks.data import NETWORK_CONFIG
from gtbench_torch import (
    Annotation,
    Decoder,
    GenomeWindows,
    LabelConfig,
    Stitched,
    convert_multilabel_scores,
    read_annotation,
    simulate,
)

# A sequence that ends inside an intron has a donor without an acceptor.
pytestmark = pytest.mark.filterwarnings("ignore:malformed splice junctions")

SPLICE_SITES = ["splice_donor", "splice_acceptor"]
CODONS = ["start_codon", "stop_codon"]
ALL_FEATURES = ["cds", "intron", *SPLICE_SITES, *CODONS]
#: For each site: its width in the wide convention, and the direction from its outer base to the others.
SITE_EXTENTS = {"splice_donor": (2, 1), "splice_acceptor": (2, -1), "start_codon": (3, 1), "stop_codon": (3, -1)}
each_convention = pytest.mark.parametrize("is_wide", [False, True], ids=["outer base", "all bases"])


def shift_values(values, offset):
    return pad(values, (offset, -offset))


def stack_features(values_by_name, features, is_wide):
    """Return ``[L, F]`` from `values_by_name`, which has each site at its outer base."""
    channels = []
    for name in features:
        width, step = SITE_EXTENTS[name] if is_wide and name in SITE_EXTENTS else (1, 0)
        channels.append(sum(shift_values(values_by_name[name], step * index) for index in range(width)))
    return torch.stack(channels, -1).clamp(0, 1)


def derive_features(track):
    """Return each feature as 0 or 1, for a `track` with the ids of ``simulate.CONFIG``."""
    background, cds, intron = ((track == label).float() for label in range(3))
    return {
        "cds": cds,
        "exon": cds,
        "intron": intron,
        "splice_donor": intron * shift_values(cds, 1),
        "splice_acceptor": intron * shift_values(cds, -1),
        "start_codon": cds * shift_values(background, 1),
        "stop_codon": cds * shift_values(background, -1),
    }


def add_noise(is_present, margin, deviation):
    noise = torch.randn(is_present.shape, generator=torch.Generator().manual_seed(0))
    return (margin * (2 * is_present - 1) + deviation * noise).sigmoid()


def get_config(features, **options):
    return convert_multilabel_scores(torch.empty(0, len(features)), features, **options)[1]


def decode_roles(probabilities, features, dna=None, reverse=False, site_weight=1.0):
    """Return the decoded track with the ids of ``simulate.CONFIG``, for features without UTRs."""
    scores, config = convert_multilabel_scores(probabilities, features, site_weight)
    labels = Decoder(config, use_dna=dna is not None, class_dim=-1)(scores, dna, reverse=reverse)
    return torch.where(labels == 0, 0, torch.where(torch.isin(labels, torch.tensor(config.cds_label)), 1, 2))


@pytest.fixture(scope="module")
def genome():
    """A track of 60 genes, its DNA and its annotation."""
    track = torch.cat([torch.from_numpy(locus) for locus in simulate.simulate_loci(60, gene_free=0)]).long()
    dna = torch.from_numpy(simulate.simulate_dna(track.numpy()))
    return track, dna, Annotation.from_labels({"chr1": track}, simulate.CONFIG)


def score_genome(genome, probabilities, features, dna_offset=0, **options):
    _, dna, reference = genome
    metric = Stitched(get_config(features), reference)
    scores, _ = convert_multilabel_scores(probabilities, features, **options)
    metric.update(scores[None], dna=dna.roll(dna_offset)[None], ids="chr1", starts=[0])
    return float(metric.compute()["locus_f1"])


# Real scores


@pytest.fixture(scope="module")
def score_arabidopsis(shared):
    windows = load_real_windows(shared / "data/arabidopsis", 16_384, 12_288)
    reference = read_annotation(shared / "data/arabidopsis/braker.gtf.gz")

    def score_windows(config, convert_scores):
        metric = Stitched(config, reference)
        for window in windows:
            scores = convert_scores(window["preds"].float())[None]
            keywords = {key: [window[key]] for key in ("ids", "starts", "flipped")}
            metric.update(scores, dna=window["dna"][None], **keywords)
        return float(metric.compute()["locus_f1"])

    return score_windows


@pytest.fixture(scope="module")
def softmax_f1(score_arabidopsis):
    return score_arabidopsis(NETWORK_CONFIG, torch.clone)


@each_convention
@pytest.mark.parametrize(
    "features",
    [
        *(["cds", "intron", *sites] for sites in ([], SPLICE_SITES, CODONS, SPLICE_SITES + CODONS)),
        *(["exon", "intron", *sites] for sites in ([], SPLICE_SITES)),
        *(["exon", "intron", "5UTR", "3UTR", *sites] for sites in ([], SPLICE_SITES, SPLICE_SITES + CODONS)),
    ],
    ids="+".join,
)
def test_real_features_decode_like_their_softmax(score_arabidopsis, softmax_f1, features, is_wide):
    def convert_scores(log_probabilities):
        classes = log_probabilities.softmax(-1).T
        values_by_name = {
            **dict.fromkeys(("cds", "exon"), classes[4:].sum(0)),
            **dict.fromkeys(("5UTR", "3UTR"), torch.zeros_like(classes[0])),
            "intron": classes[1:4].sum(0),
            "splice_donor": shift_values(classes[8:11].sum(0), 1),
            "splice_acceptor": shift_values(classes[11:14].sum(0), -1),
            "start_codon": classes[7],
            "stop_codon": classes[14],
        }
        return convert_multilabel_scores(stack_features(values_by_name, features, is_wide), features)[0]

    assert softmax_f1 > 0.25
    assert score_arabidopsis(get_config(features), convert_scores) == pytest.approx(softmax_f1, abs=0.02)


@pytest.mark.parametrize(
    "features",
    [
        ["exon", "intron", "5UTR+", "3UTR+", *SPLICE_SITES],
        ["exon", "cds", "intron"],
        ["exon", "intron", *CODONS],
        ["exon", "intron", "start_codon"],
        ["exon", "intron", "5UTR+"],
    ],
    ids="+".join,
)
def test_features_of_genome_windows_give_the_fly_genes_with_utrs(shared, features):
    directory = shared / "data/genomes/fly_2L"
    reference = read_annotation(directory / "flybase.gff3.gz")
    config = get_config(["exon", "intron", "5UTR", "3UTR", *SPLICE_SITES, *CODONS])
    ids_by_name = {
        "exon": [1, 3, 4, 7, 8], "cds": [1, 7, 8], "intron": [2, 5, 6], "5UTR+": [3], "3UTR+": [4],
        "splice_donor": [5], "splice_acceptor": [6], "start_codon": [7], "stop_codon": [8],
    }  # fmt: skip
    metric = Stitched(get_config(features), reference)
    for window in torch.utils.data.DataLoader(
        GenomeWindows(directory / "genome.fa.gz", reference, config, length=2**17)
    ):
        target = window.pop("target")
        is_present = torch.stack([torch.isin(target, torch.tensor(ids_by_name[name])) for name in features], -1)
        metric.update(convert_multilabel_scores(is_present.float(), features)[0], **window)
    assert metric.compute()["locus_f1"] > 0.8


# Simulated genes


@each_convention
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_probabilities_of_0_and_1_give_the_genes_and_pass_the_input_checks(genome, dtype, is_wide):
    probabilities = stack_features(derive_features(genome[0]), ALL_FEATURES, is_wide).to(dtype)
    scores, _ = convert_multilabel_scores(probabilities, ALL_FEATURES)
    assert scores.dtype == torch.float32
    assert scores.isfinite().all()
    assert score_genome(genome, probabilities, ALL_FEATURES) == 1


@each_convention
@pytest.mark.parametrize("site", [None, *SITE_EXTENTS])
@pytest.mark.parametrize("regions", [["cds", "intron"], ["exon", "intron"]], ids="+".join)
def test_any_one_site_feature_gives_the_genes(genome, regions, site, is_wide):
    features = regions + [site] * (site is not None)
    probabilities = 0.02 + 0.96 * stack_features(derive_features(genome[0]), features, is_wide)
    assert score_genome(genome, probabilities, features) == 1


@each_convention
def test_sites_improve_noisy_features(genome, is_wide):
    is_present = stack_features(derive_features(genome[0]), ALL_FEATURES, is_wide)
    probabilities = torch.cat([add_noise(is_present[:, :2], 1.0, 1.0), add_noise(is_present[:, 2:], 5.0, 1.5)], -1)
    with_sites, without_sites = (score_genome(genome, probabilities, ALL_FEATURES, site_weight=w) for w in (1, 0))
    assert without_sites == score_genome(genome, probabilities[:, :2], ALL_FEATURES[:2])
    assert with_sites > max(0.9, without_sites + 0.1)


@each_convention
def test_sites_locate_introns_without_an_intron_feature(genome, is_wide):
    features = ["cds", *SPLICE_SITES]
    assert score_genome(genome, stack_features(derive_features(genome[0]), features, is_wide), features) == 1


def test_input_checks_accept_many_three_base_codons():
    lengths = torch.randint(100, 1_000, (201,), generator=torch.Generator().manual_seed(0))
    track = (torch.arange(201) % 2).repeat_interleave(3 * lengths + (torch.arange(201) + 1) % 2)
    dna = torch.from_numpy(simulate.simulate_dna(track.numpy()))
    genome = track, dna, Annotation.from_labels({"chr1": track}, simulate.CONFIG)
    probabilities = add_noise(stack_features(derive_features(track), ALL_FEATURES, is_wide=True), 5.0, 0.5)
    assert score_genome(genome, probabilities, ALL_FEATURES) == 1


def test_input_checks_still_reject_shifted_dna(genome):
    probabilities = stack_features(derive_features(genome[0]), ALL_FEATURES, is_wide=True)
    with pytest.raises(ValueError, match="rows are shifted"):
        score_genome(genome, probabilities, ALL_FEATURES, dna_offset=1)


@each_convention
@pytest.mark.parametrize("reverse", [False, True])
def test_sites_alone_determine_the_boundaries_without_dna(reverse, is_wide):
    track = torch.tensor([0, 1, 2, 1, 0]).repeat_interleave(torch.tensor([30, 61, 50, 62, 30]))
    values_by_name = derive_features(track)
    for boundary in (track.diff().nonzero() + 1).flatten().tolist():
        for name in ("cds", "intron"):
            values_by_name[name][boundary - 7 : boundary + 7] = 0.5
    probabilities = 0.05 + 0.9 * stack_features(values_by_name, ALL_FEATURES, is_wide)
    track, probabilities = (track.flip(0), probabilities.flip(0)) if reverse else (track, probabilities)
    assert torch.equal(decode_roles(probabilities, ALL_FEATURES, reverse=reverse), track)
    assert not torch.equal(decode_roles(probabilities, ALL_FEATURES, reverse=reverse, site_weight=0), track)


@each_convention
def test_window_edges_inside_sites_change_no_gene(genome, is_wide):
    track, dna, _ = genome
    probabilities = add_noise(stack_features(derive_features(track), ALL_FEATURES, is_wide), 3.0, 2.0)
    edges = [int(boundary) + index % 5 - 1 for index, boundary in enumerate(track.diff().nonzero()[:100])]
    genes = []
    for starts in ([0], [0, *edges]):
        metric = Stitched(get_config(ALL_FEATURES), class_dim=-1)
        for start, end in zip(starts, [*starts[1:], len(track)], strict=True):
            scores, _ = convert_multilabel_scores(probabilities[None, start:end], ALL_FEATURES)
            metric.update(scores, dna=dna[None, start:end], ids="chr1", starts=[start])
        genes.append([transcript.cds for transcript in metric.predictions().transcripts])
    assert len(genes[0]) >= 60
    assert genes[0] == genes[1]


# Scores and configurations


def test_scores_are_the_normalized_likelihood_of_independent_features():
    features = ["exon", "intron", "5UTR", "3UTR", *SPLICE_SITES, *CODONS]
    classes = [[], [0], [1], [0, 2], [0, 3], [1, 4], [1, 5], [0, 6], [0, 7]]
    probabilities = torch.rand(50, 1, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    weights = torch.tensor([1.0] * 4 + [0.5] * 4)
    is_present = torch.tensor([[index in indices for index in range(8)] for indices in classes])
    likelihoods = (torch.where(is_present, probabilities, 1 - probabilities) ** weights).prod(-1)
    scores, _ = convert_multilabel_scores(probabilities, features, 0.5)
    torch.testing.assert_close(scores[:, 0].exp(), (likelihoods / likelihoods.sum(-1, keepdim=True)).float())


@pytest.mark.parametrize(
    ("features", "fields"),
    [
        (["CDS"], {}),
        (["lncRNA", "exon"], {"utr_label": 3}),
        (["cds", "utr"], {"utr_label": 3}),
        (["cds", "3UTR"], {"three_prime_utr_label": 3}),
        (["exon", "5UTR-"], {"five_prime_utr_label": 3, "three_prime_utr_label": 4}),
        (["cds", "splice_acceptor"], {"splice_donor_label": 3, "splice_acceptor_label": 4}),
        (["Stop_Codon", "cds"], {"cds_label": [1, 3], "phases": {3: 2}, "marks": {3: "stop"}}),
    ],
)
def test_configuration_follows_the_features(features, fields):
    expected = LabelConfig(**{"background_label": 0, "cds_label": 1, "intron_label": 2} | fields)
    assert repr(get_config(features)) == repr(expected)
    assert repr(convert_multilabel_scores(torch.ones(2, 5, len(features)), features[::-1], 0)[1]) == repr(expected)


def test_only_a_utr_with_the_features_of_cds_gets_the_prior():
    scores, _ = convert_multilabel_scores(torch.tensor([[0.9, 0.5]]), ["exon", "5UTR"])
    torch.testing.assert_close(scores[0, 3:] - scores[0, 1], torch.tensor([0, math.log(61 / 64) / 3]))
    scores, _ = convert_multilabel_scores(torch.tensor([[0.9]]), ["exon"])
    assert float(scores[0, 3] - scores[0, 1]) == pytest.approx(math.log(0.5), abs=1e-6)


def test_utr_features_of_either_strand_count():
    features = ["exon", "5UTR+", "5UTR-", "3UTR+", "3UTR-"]
    probabilities = 0.1 + 0.8 * torch.eye(5)
    probabilities[:, 0] = 0.9
    assert convert_multilabel_scores(probabilities, features)[0].argmax(-1).tolist() == [1, 3, 3, 4, 4]


def test_roles_select_and_rename_features():
    probabilities = torch.rand(2, 9, 4, generator=torch.Generator().manual_seed(0))
    roles = {"atg": "start_codon", "exon": "cds", "gap": "intron"}
    actual = convert_multilabel_scores(probabilities, ["exon", "gap", "atg", "5UTR"], roles=roles)
    expected = convert_multilabel_scores(probabilities[..., :3], ["cds", "intron", "start_codon"])
    torch.testing.assert_close(actual[0], expected[0])
    assert repr(actual[1]) == repr(expected[1])


def test_background_feature_counts_only_where_it_is_present():
    probabilities = torch.tensor([[0.9, 1.0], [0.9, 0.0], [0.1, 0.0]])
    scores, _ = convert_multilabel_scores(
        probabilities, ["cds", "repeat"], roles={"cds": "cds", "repeat": "background"}
    )
    assert scores[0].argmax() == 0
    torch.testing.assert_close(scores[1:], convert_multilabel_scores(probabilities[1:, :1], ["cds"])[0])


@pytest.mark.parametrize("shape", [(0,), (1,), (2,), (0, 7), (3, 0), (2, 3, 7)])
def test_both_input_forms_give_the_same_scores_for_any_shape(shape):
    present = torch.rand(*shape, 6, generator=torch.Generator().manual_seed(0))
    original = present.clone()
    scores, _ = convert_multilabel_scores(present, ALL_FEATURES)
    assert scores.shape == (*shape, 7)
    assert torch.equal(present, original)
    with torch.autocast("cpu"):
        paired_scores, _ = convert_multilabel_scores(torch.stack([1 - present, present], -1), ALL_FEATURES)
    torch.testing.assert_close(paired_scores, scores)


def test_uncertain_features_are_not_mistaken_for_class_probabilities():
    assert decode_roles(torch.tensor([[0.55, 0.6]] * 40), ["cds", "intron"]).tolist() == [2] * 40


def test_output_of_a_model_in_training_mode_is_accepted():
    logits = torch.ones(5, 6, requires_grad=True)
    convert_multilabel_scores(logits.sigmoid(), ALL_FEATURES)[0][:, 0].sum().backward()
    assert (logits.grad[:, 0] < 0).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"probabilities": torch.tensor([[2.0, -1.0]])}, r"logits\.sigmoid\(\)"),
        ({"probabilities": torch.tensor([[0.5, math.nan]])}, "NaN"),
        ({"probabilities": torch.zeros(2, 5)}, r"shape \[2, 5\]"),
        ({"probabilities": [[0.5, 0.5]]}, "must be a tensor"),
        ({"features": ["cds", "cds"]}, "each channel"),
        ({"features": ["coding", "intron"]}, "roles={'intron': 'intron', 'coding': 'cds'}"),
        ({"roles": {}}, "role 'exon' or 'cds'"),
        ({"roles": {"exon": "cds"}}, "each key of roles"),
        ({"roles": {"cds": "start"}}, "start_codon"),
        *(({"site_weight": value}, "site_weight must be") for value in (-1, math.nan, math.inf, "1", None, True)),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        convert_multilabel_scores(**{"probabilities": torch.zeros(3, 2), "features": ["cds", "intron"]} | arguments)


@pytest.mark.parametrize("is_minus", [False, True])
def test_one_base_splice_features_match_the_sites_of_a_reference(is_minus):
    track = torch.from_numpy(simulate.simulate_genome(20_000))
    is_intron = track == simulate.INTRON
    is_present = [track == simulate.EXON, is_intron, is_intron > is_intron.roll(1), is_intron > is_intron.roll(-1)]
    scores, config = convert_multilabel_scores(
        torch.stack(is_present, -1)[None].float(), ["cds", "intron", *SPLICE_SITES]
    )
    labels = {("chr1", "-"): track.flip(0)} if is_minus else {"chr1": track}
    metric = Stitched(config, Annotation.from_labels(labels, simulate.CONFIG))
    dna = torch.from_numpy(simulate.simulate_dna(track.numpy()))[None]
    metric.update(scores, dna=dna, ids="chr1", starts=[is_minus * (len(track) - 1)], flipped=is_minus)
    values = metric.compute()
    assert [values[f"{site}_{rate}"] for site in ("donor", "acceptor") for rate in ("precision", "recall")] == [1] * 4
