"""Each preset on tensors of its model's layout, against the same genes as plain roles."""

import math

import pytest
import torch
import torch.nn.functional as F
from generated import generate_label_rows

from gtbench_torch import GeneStructureMetrics, LabelConfig, evaluate, segmentnt_track

CODING = {"background_label": 0, "cds_label": 1, "intron_label": 2, "evaluation_scope": "cds"}
#: The plain configuration of the same roles, and the model's ids for each plain id.
SCHEMES = {
    "helixer": ({**CODING, "utr_label": 3}, [[0], [2], [3], [1]]),
    "tiberius": (CODING, [[0], range(4, 15), range(1, 4)]),
    "annevo": (CODING, [[0], [1, 2, 3], [4]]),
    "genecad": (
        {**CODING, "five_prime_utr_label": 3, "three_prime_utr_label": 4},
        [[0], range(9, 13), range(1, 5), range(5, 9), range(13, 17)],
    ),
}


def generate_role_tensors(plain):
    preds, target, _ = generate_label_rows(3, plain, 6, 80, has_masked_runs=False)
    scored = torch.arange(80) < torch.tensor([80, 70, 80, 33, 80, 1])[:, None]
    return torch.tensor(preds), torch.tensor(target), scored


def to_label_ids(track, ids):
    """The id changes at every base, as codon positions do."""
    return torch.tensor([[ids[role][i % len(ids[role])] for i, role in enumerate(row)] for row in track.tolist()])


def compute_results(engine, config, preds, target, mask=None, reverse=None, **options):
    metric = GeneStructureMetrics(config, backend=engine.backend, **options).to(engine.device)
    mask = None if mask is None else mask.to(engine.device)
    metric.update(preds.to(engine.device), target.to(engine.device), mask, reverse=reverse)
    return metric.report().to_dict()


def compute_plain_results(plain, preds, target, mask, **options):
    return evaluate(preds, target, LabelConfig(**plain), mask=mask, details=False, **options).to_dict()


@pytest.mark.parametrize(("preset", "classes"), [("helixer", 4), ("tiberius", 15), ("tiberius", 7), ("annevo", 5)])
def test_one_hot_targets_with_zeros_in_the_padding(engine, preset, classes):
    if engine.simulated and preset != "tiberius":
        pytest.skip("too much to compile")
    plain, ids = SCHEMES[preset]
    ids = [[label for label in role if label < classes] for role in ids]
    preds, target, scored = generate_role_tensors(plain)
    weights = torch.ones(6, 80)
    weights[0, 20:25] = 0
    scores = F.one_hot(to_label_ids(preds, ids), classes).float().softmax(-1)
    one_hot = (F.one_hot(to_label_ids(target, ids), classes) * scored[..., None]).to(torch.int8)
    actual = compute_results(engine, LabelConfig.preset(preset), scores, one_hot, weights, class_dim=-1)
    assert actual == compute_plain_results(plain, preds, target, scored & (weights > 0))


@pytest.mark.parametrize("kind", ["logits", "probabilities"])
def test_genecad_sums_a_roles_probabilities(engine, kind):
    if engine.simulated:
        pytest.skip("too much to compile, and torch sums the roles for every back end")
    plain, ids = SCHEMES["genecad"]
    preds, target, scored = generate_role_tensors(plain)
    # Background has the best single channel everywhere, but the predicted role's four channels outweigh it.
    probabilities = torch.full((6, 80, 17), 0.01)
    probabilities[..., 0] = 0.3
    for role in range(1, 5):
        probabilities[..., list(ids[role])] += 0.13 * (preds == role)[..., None]
    probabilities[~scored] = math.nan
    scores = (probabilities.log() + 500 if kind == "logits" else probabilities.bfloat16()).transpose(1, 2)
    labels = to_label_ids(target, ids).masked_fill(~scored, -1)
    actual = compute_results(engine, LabelConfig.preset("genecad"), scores, labels, ignore_index=-1, merge_roles=kind)
    assert (
        actual
        == compute_plain_results(plain, preds, target, scored)
        != compute_plain_results(plain, preds * 0, target, scored)
    )


def test_merge_roles_reports_nan_and_takes_infinity():
    config = LabelConfig.preset("annevo")
    target = torch.tensor([[0, 1, 0]])
    logits = F.one_hot(target, 5).float().masked_fill(F.one_hot(target, 5) == 1, math.inf)
    assert evaluate(logits, target, config, merge_roles="logits").scalars["gene_f1"] == 1
    with pytest.raises(ValueError, match="negative probability"):
        evaluate(logits - 1, target, config, merge_roles="probabilities")
    logits[0, 1, 4] = math.nan
    with pytest.raises(ValueError, match="preds holds NaN"):
        evaluate(logits, target, config, merge_roles="logits")


def test_bend_scores_each_row_as_two_strands(engine):
    plain = {"background_label": 0, "exon_label": 1, "intron_label": 2}
    preds, target, scored = generate_role_tensors(plain)
    forward = torch.arange(80) < 40
    tracks = []
    strands = []
    for track in (preds, target):
        tracks.append(
            torch.where(forward, to_label_ids(track, [[8], [0], [1, 2, 3]]), to_label_ids(track, [[8], [4], [5, 6, 7]]))
        )
        strands.append(torch.cat([track * forward, (track * ~forward).flip(1)]))
    scores = F.one_hot(tracks[0], 9).float()
    labels = tracks[1].masked_fill(~scored, -100)
    actual = compute_results(engine, LabelConfig.preset("bend"), scores, labels, ignore_index=-100)
    assert actual == compute_plain_results(plain, *strands, torch.cat([scored, scored.flip(1)]))


def test_scopes_of_presets():
    assert LabelConfig.preset("helixer").evaluation_scope == "cds"
    assert LabelConfig.preset("helixer", "transcript_exon").evaluation_scope == "transcript_exon"
    with pytest.raises(ValueError, match="needs cds_label"):
        LabelConfig.preset("bend", "cds")
    with pytest.raises(ValueError, match="'helixer'"):
        LabelConfig.preset("helix")


FEATURES = ["3UTR", "lncRNA", "intron", "splice_acceptor", "exon", "5UTR", "splice_donor"]
BASES = [[], ["exon", "5UTR"], ["exon", "intron"], ["intron", "splice_donor"], ["intron", "lncRNA"], ["3UTR"]]
PRESENT = torch.tensor([[[0.8 if feature in base else 0.4 for feature in FEATURES] for base in BASES]])


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        ({"exon_label": 1}, {}, [0, 1, 1, 2, 2, 1]),
        ({"exon_label": 1}, {"precedence": ["intron", "exon"]}, [0, 1, 2, 2, 2, 0]),
        ({"exon_label": 1}, {"threshold": 0.9}, [0] * 6),
        ({"cds_label": 1}, {}, [0, 0, 1, 2, 2, 0]),
        ({"cds_label": 1, "utr_label": 3, "splice_donor_label": 4, "splice_acceptor_label": 5}, {}, [0, 3, 1, 4, 2, 3]),
    ],
)
def test_segmentnt(labels, options, expected):
    config = LabelConfig(background_label=0, intron_label=2, **labels)
    for probabilities in (PRESENT, torch.stack([1 - PRESENT, PRESENT], dim=-1)):
        assert segmentnt_track(probabilities, FEATURES, config, **options).tolist() == [expected]


@pytest.mark.parametrize(
    ("probabilities", "features", "message"),
    [
        (PRESENT.logit(), FEATURES, "softmax"),
        (PRESENT, FEATURES[1:], "F = 6"),
        (PRESENT[..., 1:], FEATURES[1:], "lacks '3UTR'"),
    ],
)
def test_segmentnt_errors(probabilities, features, message):
    with pytest.raises(ValueError, match=message):
        segmentnt_track(probabilities, features, LabelConfig.preset("helixer"))
