"""What was stored under an earlier default, or from input that is now rejected, reproduces its stored results.

Commit b3eaaee wrote ``stored/1/defaults.gz``, by running this file. It is never written again.
"""

import functools
import gzip
import json
import pickle
import tempfile
from pathlib import Path

import pytest
import torch
from helpers import assert_contains
from torch.nn.functional import one_hot

from gtbench_torch import Annotation, Decoder, GeneMatch, GeneStructureMetrics, LabelConfig, Report, Stitched

FIXTURE_PATH = Path(__file__).parents[1] / "stored/1/defaults.gz"
CODING = LabelConfig(background_label=0, cds_label=1, intron_label=2)
EXONS = LabelConfig(background_label=0, exon_label=1, intron_label=2)
WITH_UTRS = LabelConfig(background_label=0, cds_label=1, intron_label=2, utr_label=3)
GENES = torch.tensor([[0, 3, 1, 1, 2, 2, 2, 2, 2, 1, 3, 0] * 20])
ROW = GENES % 3
WINDOW_LOCATION = {"ids": "a", "starts": [0]}


def make_cases(**without_dna):
    """Return, by name, a metric as either release builds it, its batch, and the pattern of the current error."""
    plus, minus = (Annotation.from_labels(GENES[0], WITH_UTRS, sequence="a", strand=strand) for strand in "+-")
    labels = {"preds": ROW, "target": ROW}
    scores = {"preds": 5.0 * one_hot(ROW), "target": ROW}
    preds = torch.cat([ROW[:, :120], ROW[:, 120:] * 0], 1)
    decoder_without_dna = Decoder(EXONS, min_intron=5, **without_dna)
    decoder_with_dna = Decoder(EXONS, min_intron=5)
    bend = torch.tensor([[8, 0, 2, 0, 8, 4, 6, 4, 8]])
    return {
        "unit": (
            Stitched(GeneStructureMetrics(CODING, details=True)),
            labels | WINDOW_LOCATION | {"preds": preds},
            None,
        ),
        "UTRs": (Stitched(GeneMatch(CODING, details=True), plus), labels | WINDOW_LOCATION, None),
        "two strands": (
            GeneStructureMetrics(LabelConfig.preset("bend"), "all"), {"preds": bend.roll(1), "target": bend}, None,
        ),
        "no DNA": (Stitched(GeneStructureMetrics(EXONS, decoder=decoder_without_dna)), scores | WINDOW_LOCATION, None),
        "wrong DNA": (GeneMatch(EXONS, decoder=decoder_with_dna), scores | {"dna": ROW * 0}, "wrong DNA"),
        "no strand": (Stitched(GeneMatch(WITH_UTRS), minus), {"preds": GENES} | WINDOW_LOCATION, "came with no strand"),
        "disputed": (
            Stitched(GeneMatch(CODING)),
            {"preds": ROW.repeat(2, 1), "target": ROW.repeat(2, 1), "ids": "a", "starts": [0, 1]},
            "different targets",
        ),
    }  # fmt: skip


def collect_results(metric):
    values = {key: float(value) for key, value in metric.compute().items()}
    return json.loads(json.dumps({"compute": values, "tp": metric.tp.tolist(), "report": metric.report().to_dict()}))


@functools.cache
def read_fixtures():
    return pickle.loads(gzip.decompress(FIXTURE_PATH.read_bytes()))


def make_current_case(name):
    metric, batch, error_pattern = make_cases(use_dna=False)[name]
    metric.persistent(True)
    return metric, batch, error_pattern


pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
parametrize_cases = pytest.mark.parametrize("name", list(make_cases()))


@parametrize_cases
def test_states_pickles_and_reports_reproduce_stored_results(name, tmp_path):
    fixture = read_fixtures()[name]
    loaded, merged, reloaded = (make_current_case(name)[0] for _ in range(3))
    loaded.load_state_dict(dict(fixture["state"]))
    merged.merge_state(dict(fixture["state"]))
    reloaded.load_state_dict(loaded.state_dict())
    for metric in (loaded, merged, reloaded, loaded.clone(), pickle.loads(fixture["pickle"])):
        assert_contains(collect_results(metric), fixture["results"])
    (tmp_path / "stored.json").write_bytes(fixture["report"])
    loaded.report().save(tmp_path / "resaved.json")
    for file in ("stored.json", "resaved.json"):
        assert_contains(json.loads(json.dumps(Report.load(tmp_path / file).to_dict())), fixture["results"]["report"])


@parametrize_cases
@pytest.mark.parametrize("state", ["state", "empty state"])
def test_current_defaults_apply_after_reset_or_empty_state(name, state):
    metric, batch, error_pattern = make_current_case(name)
    fresh = make_current_case(name)[0]
    metric.load_state_dict(dict(read_fixtures()[name][state]))
    if state == "state":
        metric.reset()
    metric.update(**batch)
    fresh.update(**batch)
    if error_pattern:
        with pytest.raises(ValueError, match=error_pattern):
            metric.compute()
    else:
        assert collect_results(metric) == collect_results(fresh) != read_fixtures()[name]["results"]


@pytest.mark.parametrize("name", ["wrong DNA", "no strand", "disputed"])
def test_pickle_of_empty_metric_rejects_invalid_input(name):
    metric = pickle.loads(read_fixtures()[name]["empty pickle"])
    _, batch, error_pattern = make_current_case(name)
    metric.update(**batch)
    with pytest.raises(ValueError, match=error_pattern):
        metric.compute()


def test_explicit_unit_must_match_unit_of_merged_state():
    metric, other = (Stitched(GeneStructureMetrics(CODING, details=True, unit=unit)) for unit in ("gene", "sequence"))
    with pytest.raises(ValueError, match="other labels, families or options"):
        metric.merge_state(dict(read_fixtures()["unit"]["state"]))
    other.update(**make_current_case("unit")[1])
    with pytest.raises(ValueError, match="other labels, families or options"):
        make_current_case("unit")[0].merge_state(other)


def _make_fixture(metric, batch):
    metric.persistent(True)
    empty = {"empty state": metric.clone().state_dict(), "empty pickle": pickle.dumps(metric)}
    metric.update(**batch)
    with tempfile.TemporaryDirectory() as directory:
        metric.report().save(path := Path(directory, "report.json"))
        report = path.read_bytes()
    state = metric.state_dict()
    return empty | {
        "state": state,
        "pickle": pickle.dumps(metric),
        "report": report,
        "results": collect_results(metric),
    }


if __name__ == "__main__" and not FIXTURE_PATH.exists():
    fixtures = {name: _make_fixture(metric, batch) for name, (metric, batch, _) in make_cases().items()}
    FIXTURE_PATH.write_bytes(gzip.compress(pickle.dumps(fixtures), mtime=0))
