"""The input formats of `evaluate`, and the counts in its `Report`."""

import json
import math
import pickle
import random

import numpy as np
import pandas as pd
import pytest
import torch

from gtbench_torch import GeneStructureMetrics, LabelConfig, evaluate
from gtbench_torch._limits import LIMITS

CONFIG = LabelConfig(background_label=0, exon_label=1, intron_label=2)
_random = np.random.default_rng(0)
TARGET = [_random.integers(3, size=n).repeat(3) for n in _random.integers(1, 20, size=40)]
PREDS = [np.where(_random.random(len(row)) < 0.1, 1, row) for row in TARGET]


def pad_rows(rows, value):
    return np.array([np.pad(row, (0, 60 - len(row)), constant_values=value) for row in rows])


@pytest.fixture(scope="module")
def row_by_row():
    metric = GeneStructureMetrics(CONFIG, details=True)
    for preds, target in zip(PREDS, TARGET, strict=True):
        metric.update(torch.from_numpy(preds), torch.from_numpy(target))
    return metric.report().to_dict()


def make_read_only(array):
    array.flags.writeable = False
    return array


FORMS = {
    "lists of arrays": (PREDS, TARGET, {}),
    "nested lists": ([row.tolist() for row in PREDS], tuple(row.tolist() for row in TARGET), {}),
    "mixed types": ([row.astype([">i4", "u2", "f4"][i % 3]) for i, row in enumerate(PREDS)], TARGET, {}),
    "scores": ([np.eye(3)[row] for row in PREDS], TARGET, {"class_dim": -1}),
    "one-hot rows": (PREDS, [np.eye(3)[row].T for row in TARGET], {"class_dim": 1}),
    "a Series and a view": (pd.Series(PREDS, index=range(40, 0, -1)), dict(enumerate(TARGET)).values(), {}),
    "mappings in two orders": (dict(reversed(list(enumerate(PREDS)))), dict(enumerate(TARGET)), {}),
    "ignore_index": (torch.from_numpy(pad_rows(PREDS, 9)), make_read_only(pad_rows(TARGET, -1)), {"ignore_index": -1}),
    "mask": (pad_rows(PREDS, 9), pad_rows(TARGET, 9), {"mask": pad_rows(TARGET, 9) != 9}),
    "masks of rows": (list(pad_rows(PREDS, 9)), pad_rows(TARGET, 9), {"mask": list(pad_rows(TARGET, 9) != 9)}),
    "negative strides": ([row[::-1].copy()[::-1] for row in PREDS], TARGET, {}),
}


@pytest.mark.parametrize("batch_values", [50, 400, 1 << 21])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_and_batch_size_gives_one_result(form, batch_values, row_by_row):
    LIMITS.batch_value_count = batch_values
    preds, target, options = FORMS[form]
    calls = []
    report = evaluate(preds, target, CONFIG, progress=lambda *call: calls.append(call), **options)
    assert report.to_dict() == row_by_row
    assert report.per_sequence["id"] == list(range(40))
    assert calls[-1] == (40, 40)


def test_ids_and_strands_by_key():
    rows = {"a": [0, 1], "b": [1]}
    table = evaluate(rows, rows, CONFIG, ids={"b": b"B", "a": "A"}, reverse={"b": True, "a": False}).per_sequence
    assert (table["id"], table["end"], table["reverse"]) == (["A", "B"], [2, 1], [False, True])


def test_an_open_npz_names_its_sequences(tmp_path, row_by_row):
    for name, rows in (("preds", PREDS), ("target", TARGET)):
        np.savez(tmp_path / name, **{f"{i:02}": row for i, row in enumerate(rows)})
    with np.load(tmp_path / "preds.npz") as preds, np.load(tmp_path / "target.npz") as target:
        report = evaluate(preds, target, CONFIG)
    assert report.to_dict() == row_by_row
    assert report.per_sequence["id"][:2] == ["00", "01"]


@pytest.mark.parametrize(
    ("preds", "target", "message"),
    [
        ({"a": [0]}, {"a": [0], "b": [1]}, "preds lacks the key 'b'"),
        ({"a": [0], "b": [1], "c": [1]}, {"a": [0]}, "target lacks the key 'b' and 1 more"),
        ({"a": [0], "b": [1, 1]}, {"a": [0], "b": [1]}, r"sequence 'b': preds has the shape \[2\]"),
        ({"a": [0], "b": [1], "c": [7]}, {"a": [0], "b": [1], "c": [1]}, "sequence 'c': preds holds 7"),
        ({"a": ["E"]}, {"a": [1]}, "sequence 'a': preds has the type <U1"),
        ({"a": [[1], [1]]}, {"a": [[1], [1]]}, "must be one row; for a one-hot target give class_dim"),
        ("preds.npz", "target.npz", "preds is a file name"),
        ([[0], [1]], [[0]], "preds has 2, target has 1"),
        ([[0]], {"a": [0]}, "pass mappings only"),
        (np.ma.masked_equal([0, 1], 1), [0, 1], "masked array"),
    ],
)
def test_errors_name_the_sequence(preds, target, message):
    with pytest.raises(ValueError, match=message):
        evaluate(preds, target, CONFIG)


@pytest.mark.parametrize("empty_input", [[], {}, [[]], np.zeros((0, 5)), np.zeros((3, 0))])
def test_empty_input_gives_zero_scalars(empty_input):
    report = evaluate(empty_input, empty_input, CONFIG, metrics="all")
    assert report.n_sequences == 0
    assert set(report.scalars.values()) == {0}
    assert "n/a" in repr(report)
    json.dumps(report.to_dict(), allow_nan=False)


def test_per_sequence_lists_each_interval_between_masked_runs():
    target = np.array([[-1, 1, 1, -1, 0, 1], [-1] * 6, [0] * 6])
    report = evaluate(target.clip(0), target, CONFIG, ignore_index=-1, ids=["x", "y", 7])
    frame = pd.DataFrame(report.per_sequence)
    assert frame[["id", "start", "end"]].values.tolist() == [["x", 1, 3], ["x", 4, 6], [7, 0, 6]]
    assert frame["perfect_boundary_hit_recall"][:2].tolist() == [1, 1]
    assert math.isnan(frame["perfect_boundary_hit_recall"][2])


def test_standard_errors_ignore_order_and_preserve_global_rng_state():
    def get_rng_states():
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))  # noqa: NPY002

    before = get_rng_states()
    errors = evaluate(PREDS, TARGET, CONFIG).standard_errors
    assert errors == evaluate(PREDS[::-1], TARGET[::-1], CONFIG).standard_errors
    assert get_rng_states() == before
    rate = evaluate(PREDS, TARGET, CONFIG).to_dict()["STRUCTURAL_COHERENCE"]["exon_chain"]
    binomial = math.sqrt(rate["match_rate"] * (1 - rate["match_rate"]) / (rate["tp"] + rate["fn"]))
    assert errors["exon_chain_match_rate"] == rate["f1_stderr"] == pytest.approx(binomial, rel=0.15)


def test_per_sequence_error_suggests_details_option():
    report = evaluate(PREDS, TARGET, CONFIG, details=False)
    assert "f1_stderr" not in report.to_dict()["REGION_DISCOVERY"]["internal_hit"]
    with pytest.raises(ValueError, match="details=True"):
        _ = report.per_sequence


def test_a_report_pickles():
    report = evaluate(PREDS, TARGET, CONFIG)
    assert pickle.loads(pickle.dumps(report)).to_dict() == report.to_dict()


def test_malformed_junctions_warn_once_when_results_are_computed(recwarn):
    config = LabelConfig(
        background_label=0, exon_label=1, intron_label=2, splice_donor_label=3, splice_acceptor_label=4
    )
    well_formed = torch.tensor([1, 3, 2, 4, 1])
    malformed = torch.tensor([1, 3, 0, 4, 1])
    metric = GeneStructureMetrics(config)
    metric.update(well_formed, well_formed)
    metric.report()
    metric(malformed, well_formed)
    assert not recwarn.list
    metric.compute()
    metric.report()
    (warning,) = recwarn.list
    assert "0 donor or acceptor runs in the target and 2 in the predictions" in str(warning.message)
