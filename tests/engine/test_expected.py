"""Every back end reproduces the expected values, on real predictions and on generated rows."""

import json

import oracle
import pytest
from helpers import SMALL_CASES, assert_contains, load_case

from gtbench_torch import LabelConfig, evaluate

CASES = [*SMALL_CASES, "real_augustus", "real_segmentnt", "real_tiberius"]
GENE_CASES = ["genes_augustus", "genes_score", "genes_segmentnt", "genes_skip", "genes_tiberius"]

pytestmark = pytest.mark.filterwarnings("ignore:.*malformed")


def evaluate_case(engine, case):
    config = LabelConfig(**case.label_config)
    options = {"backend": engine.backend, "device": engine.device, **case.options}
    return evaluate(case.preds, case.target, config, metrics=case.metrics, **options).to_dict()


def test_all_expected_cases_are_listed(shared):
    present = [path.name.removesuffix(".json.gz") for path in (shared / "expected").glob("*.json.gz")]
    assert sorted(present) == sorted(CASES + GENE_CASES)


@pytest.mark.parametrize("name", CASES + GENE_CASES)
def test_complete_case_matches_expected_values(shared, engine, name):
    case = load_case(shared, name)
    result = evaluate_case(engine, case)
    assert_contains(result, case.expected)
    assert json.loads(json.dumps(result, allow_nan=False)) == result


@pytest.mark.parametrize(
    ("name", "rows"),
    [("splice_infer_introns", 8), ("utr_cds", 8), ("genes_skip", 8), ("genes_score", 8), ("real_segmentnt", 3)],
)
def test_first_rows(shared, engine, name, rows):
    """Totals are known for whole cases only. The reference, which reproduces those, gives them for a part."""
    case = load_case(shared, name)
    case = case._replace(preds=case.preds[:rows], target=case.target[:rows])
    preds, target = ([row.tolist() for row in track] for track in (case.preds, case.target))
    with engine.override_tile_sizes(group=16):
        result = evaluate_case(engine, case)
    assert_contains(result, oracle.evaluate(preds, target, case.label_config, case.metrics, **case.options))
