"""The inputs that ``update`` accepts, and its error messages for other inputs."""

import math

import pytest
import torch
import torch.nn.functional as F

from gtbench_torch import EvalMetrics, GeneStructureMetrics, LabelConfig, RegionDiscovery, StructuralCoherence

CONFIG = LabelConfig(background_label=0, exon_label=1, intron_label=2)
TARGET = torch.tensor([[0, 1, 1, 2, 1, 0], [0, 0, 1, 1, 0, 0]])
PREDS = torch.tensor([[0, 1, 2, 2, 1, 0], [0, 0, 1, 1, 0, 1]])
SCORES = F.one_hot(PREDS).float()


def compute_results(preds, target, mask=None, **options):
    metric = GeneStructureMetrics(CONFIG, **options)
    metric.update(preds, target, mask)
    return metric.report().to_dict()


def replace_element(tensor, value, dtype=None):
    tensor = tensor.to(dtype or tensor.dtype, copy=True)
    tensor[1, 3] = value
    return tensor


@pytest.mark.parametrize(
    ("preds", "target", "class_dim"),
    [
        (SCORES, TARGET, None),
        (SCORES.transpose(1, 2), TARGET, None),
        (SCORES.transpose(1, 2), TARGET, 1),
        (SCORES.transpose(1, 2), TARGET, -2),
        (SCORES.clone().requires_grad_(), TARGET.double(), -1),
        (SCORES.to(torch.float8_e4m3fn), TARGET, 2),
        (SCORES, F.one_hot(TARGET).bool(), -1),
        (SCORES.transpose(1, 2), F.one_hot(TARGET).transpose(1, 2), 1),
        (PREDS, F.one_hot(TARGET), 2),
        (PREDS.float(), TARGET, -1),
    ],
)
def test_every_layout_gives_the_counts_of_labels(preds, target, class_dim):
    assert compute_results(preds, target, class_dim=class_dim) == compute_results(PREDS, TARGET)


@pytest.mark.parametrize(
    ("preds", "target", "class_dim"),
    [
        (PREDS[0], TARGET[0], None),
        (SCORES[0], TARGET[0], None),
        (SCORES[0].T, TARGET[0], 1),
        (SCORES[0], F.one_hot(TARGET[0]), -1),
        (SCORES[0], F.one_hot(TARGET[0]), 1),
        (PREDS[0], F.one_hot(TARGET[0]).T, 1),
    ],
)
def test_one_row_needs_no_batch_axis(preds, target, class_dim):
    assert compute_results(preds, target, class_dim=class_dim) == compute_results(PREDS[:1], TARGET[:1])


def test_one_row_of_fewer_classes_than_the_labels_name():
    row = F.one_hot(torch.tensor([0, 0, 4, 5, 6, 1, 1, 4, 5, 6, 0, 0]), 7).float()
    assert GeneStructureMetrics(LabelConfig.preset("tiberius"), class_dim=-1)(row, row)["gene_f1"] == 1
    with pytest.raises(ValueError, match="add the batch axis"):
        GeneStructureMetrics(LabelConfig.preset("tiberius"), class_dim=1).update(row.T, row.T)


def test_square_scores_need_class_dim():
    scores = F.one_hot(torch.tensor([[1, 1, 0]]), 3).float()
    target = torch.tensor([[1, 1, 0]])
    with pytest.raises(ValueError, match="give class_dim"):
        compute_results(scores, target)
    assert compute_results(scores, target, class_dim=2)["scalars"]["perfect_boundary_hit_f1"] == 1
    assert compute_results(scores, target, class_dim=1)["scalars"]["perfect_boundary_hit_f1"] == 0


BAD_CALLS = {
    "must be a tensor, not ndarray": (PREDS.numpy(), TARGET),
    r"preds has the shape \[2, 5\] and target \[2, 6\]": (PREDS[:, :5], TARGET),
    r"preds has the shape \[1, 6, 3\]": (SCORES[:1], TARGET),
    "for a one-hot target, give class_dim": (SCORES, SCORES),
    "class axis but the type torch.int64": (F.one_hot(PREDS), TARGET),
    "class axis of size 1": (SCORES[..., :1], TARGET),
    "the type torch.complex64": (PREDS.to(torch.complex64), TARGET),
    "sparse or nested": (PREDS.to_sparse(), TARGET),
    "preds is on meta": (PREDS.to("meta"), TARGET),
    r"mask has the shape \[6\]": (PREDS, TARGET, torch.ones(6)),
    "ids has 1 entries for 2 rows": (PREDS, TARGET, None, ["a"]),
    "an id that is not a string must be an integer": (PREDS, TARGET, None, [0.5, 1.5]),
    "reverse is a dict": (PREDS, TARGET, None, None, {0: True, 1: False}),
    "reverse holds -1": (PREDS, TARGET, None, None, [1, -1]),
    "reverse has 3 entries": (PREDS, TARGET, None, None, torch.ones(3, dtype=torch.bool)),
}
BAD_VALUES = {
    "target holds -100, which has no role; pass ignore_index=-100": (PREDS, replace_element(TARGET, -100)),
    "target holds 1.5, which is not a whole label": (PREDS, replace_element(TARGET, 1.5, torch.float32)),
    "target holds NaN": (PREDS, replace_element(TARGET, math.nan, torch.float64)),
    "preds holds 1099511627777": (replace_element(PREDS, 2**40 + 1), TARGET),
    "preds holds NaN at a scored position": (replace_element(SCORES, math.nan), TARGET),
    r"preds holds 3 \(as a label or the best channel\)": (F.one_hot(replace_element(PREDS, 3)).float(), TARGET),
    "mask holds 2": (PREDS, TARGET, replace_element(torch.ones_like(TARGET), 2)),
}


@pytest.mark.parametrize("message", [*BAD_CALLS, *BAD_VALUES])
@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_invalid_input_names_its_cause_and_preserves_the_counts(message, backend):
    metric = GeneStructureMetrics(CONFIG, details=True, backend=backend)
    metric.update(PREDS, TARGET)
    before = metric.report().to_dict()
    for call in (metric.update, metric):
        with pytest.raises(ValueError, match=message):
            call(*{**BAD_CALLS, **BAD_VALUES}[message])
    assert metric.report().to_dict() == before
    assert metric.update_count == 1


@pytest.mark.parametrize("message", list(BAD_VALUES)[::3])
def test_a_bad_value_is_raised_by_update_on_the_cpu_and_by_compute_on_a_gpu(engine, message):
    metric = RegionDiscovery(CONFIG, backend=engine.backend).to(engine.device)
    batch = [track.to(engine.device) for track in BAD_VALUES[message]]
    if engine.defers_errors:
        metric.update(*batch)
    with pytest.raises(ValueError, match=message):
        metric.compute() if engine.defers_errors else metric.update(*batch)
    assert not metric.tp.any()


def test_uint8_156_is_not_minus_100():
    with pytest.raises(ValueError, match="target holds 156"):
        compute_results(PREDS, replace_element(TARGET, 156, torch.uint8), ignore_index=-100)


def test_row_over_length_limit_is_rejected_before_reading():
    row = torch.zeros(1, dtype=torch.uint8).expand(2**31)
    with pytest.raises(ValueError, match="limit is 2,147,483,647"):
        compute_results(row, row)


def test_a_chromosome_of_a_gigabase_fits():
    row = torch.zeros(2**30 + 5, dtype=torch.uint8)
    row[1:-1] = 1
    row[2**29] = 2
    results = compute_results(row, row, backend="numba")
    assert results["false_transitions"]["stable_position_counts"]["EXON"] == 2**30
    assert results["scalars"]["intron_chain_match_rate"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ignore_index": 1}, "also a label id"),
        ({"ignore_index": 2**63}, "64 bits"),
        ({"class_dim": 0}, "class_dim must be one of"),
        ({"backend": "cupy"}, "backend must be one of"),
        ({"key": "f1"}, "choose from neighborhood_hit_precision"),
        ({"metrics": ["REGIONS"]}, "holds 'REGIONS'"),
        ({"metrics": []}, "is empty"),
        ({"details": "no"}, "details must be one of"),
        ({"zero_division": "warn"}, "must be a number"),
        ({"ignore_idx": -100}, "ignore_idx"),
        ({"dist_sync_on_step": True}, "not offered"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        GeneStructureMetrics(CONFIG, **options)


def test_a_back_end_that_cannot_run_on_the_device_is_an_error():
    metric = RegionDiscovery(CONFIG, backend="numba").to("meta")
    with pytest.raises(ValueError, match="cannot run on the meta device"):
        metric.update(PREDS.to("meta"), TARGET.to("meta"))


def test_introns_need_their_label():
    config = LabelConfig(background_label=0, exon_label=1)
    for metric_class in (GeneStructureMetrics, StructuralCoherence):
        with pytest.raises(ValueError, match="intron_chain=False"):
            metric_class(config)
        assert "intron_chain" not in metric_class(config, intron_chain=False).tiers
    assert GeneStructureMetrics(config, [EvalMetrics.REGION_DISCOVERY]).tiers[0] == "neighborhood_hit"
    with pytest.raises(ValueError, match="infer_introns=True needs an intron_label"):
        RegionDiscovery(config, infer_introns=True)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "either exon_label, or cds_label"),
        ({"exon_label": 1, "cds_label": 2}, "either exon_label, or cds_label"),
        ({"exon_label": 1, "utr_label": 2}, "UTR labels go with cds_label"),
        ({"exon_label": [1, 0]}, "id 0 has two roles"),
        ({"exon_label": 1, "splice_donor_label": 2}, "together"),
        ({"exon_label": 1, "evaluation_scope": "cds"}, "needs cds_label"),
        ({"exon_label": 65_536}, "from 0 to 65,535"),
        ({"exon_label": -1}, "from 0 to 65,535"),
        ({"exon_label": 1.0}, "must be an integer"),
        ({"exon_label": []}, "empty list"),
    ],
)
def test_invalid_label_configs_are_rejected(fields, message):
    with pytest.raises(ValueError, match=message):
        LabelConfig(background_label=0, **fields)


def test_label_configs_are_hashable_and_immutable():
    equal_config = LabelConfig(background_label=[0], exon_label=torch.tensor(1), intron_label=(2, 2))
    assert {CONFIG: 1}[equal_config] == 1
    with pytest.raises(AttributeError):
        equal_config.exon_label = 3
