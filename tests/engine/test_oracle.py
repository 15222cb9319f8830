"""The plain-loop reference is itself checked, since the property tests rest on it."""

import oracle
import pytest
from helpers import SMALL_CASES, assert_contains, drop_keys, load_case
from oracle.structural_coherence import classify
from oracle.tracks import match_greedily


@pytest.mark.parametrize("name", [*SMALL_CASES, "genes_score", "genes_skip"])
def test_reference_gives_the_expected_values(shared, name):
    case = load_case(shared, name)
    preds, target = ([row.tolist() for row in rows] for rows in (case.preds, case.target))
    result = oracle.evaluate(preds, target, case.label_config, case.metrics, **case.options)
    expected = drop_keys(case.expected, "_stderr")
    assert_contains(result, expected)
    not_in_the_cases = ("mcc", "label_accuracy", "confusion_matrix")
    result.get("INDEL", {}).pop("counts", None)
    assert_contains(expected, drop_keys(result, *not_in_the_cases))


@pytest.mark.parametrize(
    ("pred", "expected"),
    [
        ([], "missed"),
        ([(10, 20), (30, 40), (50, 60)], "exact"),
        ([(10, 20), (28, 43), (50, 60)], "boundary_shift_internal"),
        ([(10, 24), (36, 45), (50, 60)], "boundary_shift_internal"),
        ([(10, 20), (30, 40), (50, 63)], "boundary_shift_terminal"),
        ([(10, 20), (50, 60)], "missing_segments"),
        ([(10, 20), (30, 40), (43, 46), (50, 60)], "extra_segments"),
        ([(10, 40), (50, 60)], "partial_overlap"),
        ([(15, 55)], "substitution"),
        ([(22, 28)], "no_overlap"),
    ],
)
def test_transcript_classes(pred, expected):
    assert classify([(10, 20), (30, 40), (50, 60)], pred) == expected


def test_matching_takes_the_longest_overlap_and_then_the_leftmost():
    assert match_greedily([(0, 3), (4, 9)], [(1, 7), (8, 9)]) == [((4, 9), (1, 7))]
    assert match_greedily([(0, 3), (4, 9)], [(1, 6), (8, 9)]) == [((0, 3), (1, 6)), ((4, 9), (8, 9))]


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ({}, {"a": 1}),
        ([1], [1, 2]),
        (1.0, 1),
        (True, 1),
        (None, 0.0),
        (0.5, 0.50001),
        (float("nan"), 0.0),
        ({"f1_stderr": 0.012}, {"f1_stderr": 0.01}),
    ],
)
def test_assert_contains_detects_differences(actual, expected):
    with pytest.raises(AssertionError):
        assert_contains(actual, expected)
