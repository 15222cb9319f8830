"""Models with a probability for each feature, or a head for each strand."""

import numpy as np
import pytest
import torch

from gtbench_torch import (
    Decoder,
    GeneStructureMetrics,
    LabelConfig,
    Stitched,
    evaluate,
    multilabel_track,
    segmentnt_track,
)

EXON_CONFIG = LabelConfig(background_label=0, exon_label=1, intron_label=2)
CDS = LabelConfig(background_label=0, cds_label=1, intron_label=2)
UTR_CONFIG = LabelConfig(
    background_label=0, cds_label=1, intron_label=2, five_prime_utr_label=3, three_prime_utr_label=4
)
SPLICED_CONFIG = LabelConfig(
    background_label=0, cds_label=1, intron_label=2, splice_donor_label=5, splice_acceptor_label=6
)
NTV3_FEATURES = ["lncRNA", "exon", "intron", "splice_donor", "splice_acceptor", "5UTR+", "5UTR-", "3UTR+", "3UTR-"]
SEGMENTNT_FEATURES = ["lncRNA", "exon", "intron", "splice_donor", "splice_acceptor", "5UTR", "3UTR"]


def make_probabilities(features, bases):
    """Return shape (len(`bases`), len(`features`)): 0.8 where the string of a base lists the feature, otherwise 0.2."""
    return torch.tensor([[0.8 if feature in base.split() else 0.2 for feature in features] for base in bases])


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (EXON_CONFIG, [0, 1, 1, 1, 2, 2, 1, 1]),
        (CDS, [0, 0, 0, 1, 2, 2, 0, 0]),
        (UTR_CONFIG, [0, 3, 3, 1, 2, 2, 4, 4]),
        (SPLICED_CONFIG, [0, 0, 0, 1, 5, 2, 0, 0]),
    ],
)
def test_ntv3_features_map_to_labels(config, expected):
    bases = ["lncRNA", "exon 5UTR+", "exon 5UTR-", "exon intron", "intron splice_donor", "intron"]
    probabilities = make_probabilities(NTV3_FEATURES, [*bases, "exon 3UTR+", "exon 3UTR-"])[None]
    for variant in (probabilities, torch.stack([1 - probabilities, probabilities], dim=-1), probabilities.bfloat16()):
        assert multilabel_track(variant, NTV3_FEATURES, config).tolist() == [expected]


@pytest.mark.parametrize("config", [EXON_CONFIG, CDS, UTR_CONFIG, SPLICED_CONFIG])
def test_segmentnt_gives_the_same_track_through_both_functions(config):
    probabilities = torch.rand(2, 300, len(SEGMENTNT_FEATURES), generator=torch.Generator().manual_seed(0))
    track = multilabel_track(probabilities, SEGMENTNT_FEATURES, config, threshold=0.7)
    assert torch.equal(track, segmentnt_track(probabilities, SEGMENTNT_FEATURES, config, threshold=0.7))
    assert len(track.unique()) == len(config.label_names)


def test_no_feature_is_required():
    assert multilabel_track(make_probabilities(["exon"], ["", "exon"]), ["exon"], SPLICED_CONFIG).tolist() == [0, 1]
    assert multilabel_track(make_probabilities(["intron"], ["", "intron"]), ["intron"], UTR_CONFIG).tolist() == [0, 2]


def test_exon_outside_a_cds_feature_is_noncoding():
    features = ["Exon", "CDS"]
    probabilities = make_probabilities(features, ["Exon", "Exon CDS", "CDS"])
    with_utr = LabelConfig(background_label=0, cds_label=1, utr_label=7)
    tracks = [multilabel_track(probabilities, features, config).tolist() for config in (EXON_CONFIG, CDS, with_utr)]
    assert tracks == [[1, 1, 1], [0, 1, 1], [7, 1, 1]]


def test_roles_choose_the_features_and_their_precedence():
    features = ["coding", "gap", "repeat", "exon"]
    probabilities = make_probabilities(features, ["coding gap", "coding repeat", "exon"])
    roles = {"repeat": "background", "gap": "intron", "coding": "cds"}
    assert multilabel_track(probabilities, features, CDS, roles=roles).tolist() == [2, 0, 0]
    assert multilabel_track(probabilities, features, CDS, roles=dict(reversed(roles.items()))).tolist() == [1, 1, 0]


@pytest.mark.parametrize("threshold", [{"exon": 0.25}, [0.5, 0.25], np.array([0.5, 0.25]), torch.tensor([0.5, 0.25])])
def test_thresholds_apply_per_feature(threshold):
    probabilities = torch.tensor([[0.5, 0.25], [0.4, 0.3], [0.6, 0.3], [0.6, 0.2]])
    assert multilabel_track(probabilities, ["intron", "exon"], EXON_CONFIG, threshold=threshold).tolist() == [
        0,
        1,
        1,
        2,
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": ["a", "b"]}, r"none of the features.*roles=\{'a': 'exon'\}"),
        ({"features": ["exon", "exon"]}, "a name of its own"),
        ({"features": ["exon"]}, "F = 1"),
        ({"probabilities": torch.full((3, 2), -1.0)}, "sigmoid"),
        ({"probabilities": torch.full((3, 2), torch.nan)}, "NaN"),
        ({"probabilities": np.zeros((3, 2))}, "must be a tensor"),
        ({"threshold": {"exons": 0.3}}, "each key of threshold.*not 'exons'"),
        ({"threshold": {"intron": 30}}, "not 30.0 for 'intron'"),
        ({"threshold": [0.1, 0.2, 0.3]}, "2 numbers"),
        ({"roles": {"CDS": "cds"}}, "each key of roles.*not 'CDS'"),
        ({"roles": {"exon": "coding"}}, "not 'coding'"),
        ({"roles": ["exon"]}, "must be a dict"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    default_arguments = {
        "probabilities": torch.zeros(3, 2),
        "features": ["exon", "intron"],
        "label_config": EXON_CONFIG,
    }
    with pytest.raises(ValueError, match=message):
        multilabel_track(**default_arguments | options)


def test_unknown_exon_feature_name_is_rejected():
    probabilities = torch.eye(2)
    features = ["coding", "intron"]
    with pytest.raises(ValueError, match=r"\['coding'\] would be.*roles={'coding': 'exon', 'intron': 'intron'}"):
        multilabel_track(probabilities, features, EXON_CONFIG)
    assert multilabel_track(
        probabilities, features, EXON_CONFIG, roles={"coding": "exon", "intron": "intron"}
    ).tolist() == [
        1,
        2,
    ]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LabelConfig.preset("genecad"), [10, 2, 6, 14]),
        (LabelConfig.preset("bend"), [0, 2, 0, 0]),
        (LabelConfig.preset("tiberius"), [4, 1, 0, 0]),
        (LabelConfig(background_label=0, cds_label=[1, 2], intron_label=3, marks={1: "start"}), [2, 3, 0, 0]),
    ],
)
def test_feature_maps_to_the_default_id_of_its_role(config, expected):
    assert multilabel_track(torch.eye(4), ["exon", "intron", "5UTR", "3UTR"], config).tolist() == expected


#: Two loci, each with a gene on both strands. The minus strand lies in the order of the plus strand.
STRAND_HEAD_TARGET = torch.tensor([[[0, 1, 1, 2, 2, 1, 0, 0], [0, 0, 1, 2, 1, 1, 0, 0]]] * 2)
STRAND_HEAD_PREDS = STRAND_HEAD_TARGET.clone()
STRAND_HEAD_PREDS[0, 1, 1] = 1  # the 3' end of a gene on the minus strand
SCORES = torch.nn.functional.one_hot(STRAND_HEAD_PREDS).float()
STRAND_HEAD_HINT = r"two strand heads.*\.flatten\(0, 1\).*reverse=\[False, True\] \* 2"


@pytest.mark.parametrize("class_dim", [None, -1, 1])
@pytest.mark.parametrize(
    ("preds", "target"),
    [
        (SCORES, STRAND_HEAD_TARGET),
        (SCORES, STRAND_HEAD_TARGET[:, 0]),
        (SCORES, SCORES),
        (SCORES.mT, STRAND_HEAD_TARGET),
        (STRAND_HEAD_PREDS, STRAND_HEAD_TARGET),
    ],
)
def test_two_strand_heads_raise_with_a_reshape_hint(preds, target, class_dim):
    with pytest.raises(ValueError, match=STRAND_HEAD_HINT):
        GeneStructureMetrics(EXON_CONFIG, class_dim=class_dim).update(preds, target)


def test_every_entry_point_raises_with_a_shape_hint():
    with pytest.raises(ValueError, match=STRAND_HEAD_HINT):
        evaluate(SCORES.numpy(), STRAND_HEAD_TARGET.numpy(), EXON_CONFIG)
    with pytest.raises(ValueError, match=STRAND_HEAD_HINT):
        Stitched(GeneStructureMetrics(EXON_CONFIG)).update(SCORES, STRAND_HEAD_TARGET, ids=["a", "b"], starts=[0, 0])
    with pytest.raises(ValueError, match=STRAND_HEAD_HINT):
        Decoder(EXON_CONFIG)(SCORES)
    with pytest.raises(ValueError, match="two strand heads an entry each"):
        evaluate(list(SCORES), list(STRAND_HEAD_TARGET), EXON_CONFIG)
    with pytest.raises(ValueError, match="multilabel_track"):
        evaluate(torch.zeros(2, 8, 14, 2), STRAND_HEAD_TARGET[:, 0], EXON_CONFIG)


def test_suggested_reshape_of_two_strand_heads_is_correct():
    def orient_strands(heads):
        return torch.cat([heads[:, 0], heads[:, 1].flip(-1)])

    options = {"metrics": "all", "backend": "torch"}
    expected = evaluate(
        orient_strands(STRAND_HEAD_PREDS), orient_strands(STRAND_HEAD_TARGET), EXON_CONFIG, **options
    ).scalars
    assert expected["gene_recall"] == 3 / 4
    preds = SCORES.flatten(0, 1)
    target = STRAND_HEAD_TARGET.flatten(0, 1)
    reverse = [False, True] * 2
    assert evaluate(preds, target, EXON_CONFIG, reverse=reverse, **options).scalars == expected
    assert evaluate(preds, target, EXON_CONFIG, **options).scalars != expected
    genome = Stitched(GeneStructureMetrics(EXON_CONFIG, **options))
    genome.update(preds, target, ids=["a", "a", "b", "b"], starts=[0] * 4, reverse=reverse)
    assert genome.report().scalars == expected


def test_real_segmentnt_labels_are_recovered_from_overlapping_features(shared):
    """The file holds labels and no scores, so each feature is rebuilt from them, with introns that run under exons."""
    with np.load(shared / "data" / "bend_genes" / "segmentnt.npz") as rows:
        labels = torch.from_numpy(np.concatenate([rows[key] for key in rows.files[:100]]))
    assert labels.unique().tolist() == [1, 2, 3]
    probabilities = torch.stack([0.9 * (labels > 1), 0.1 + 0.2 * (labels == 2)], dim=-1)
    config = LabelConfig(background_label=1, exon_label=2, intron_label=3)
    assert torch.equal(multilabel_track(probabilities, ["intron", "exon"], config, threshold={"exon": 0.2}), labels)
