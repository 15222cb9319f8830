"""The six levels that papers report, and their rates. `_matching` counts them."""

from __future__ import annotations

from typing import Any, Literal, TypedDict

import numpy as np

from .._errors import make_value_error, validate_integer
from .ratios import Ratio

LEVELS = ("base", "exon", "intron", "intron_chain", "transcript", "locus")
#: The columns of each level: matched true items, all true items, matched predicted items, all predicted items. The
#: first and third differ if one item matches several: a locus that bridges others, or any with a tolerance.
MATCHED_TRUE, TRUE, MATCHED_PREDICTED, PREDICTED = range(4)
#: The levels' keys in the result of ``compute()``.
LEVEL_KEYS = [f"{level}_{rate}" for level in LEVELS for rate in ("precision", "recall", "f1")]

#: The maximum error in bases of each outer end of a transcript.
Tolerance = int | Literal["any"]
#: With ``"any"``, the minimum overlap of two single exons, in tenths of the true and of the predicted one.
TRUE_TENTHS = 8
PREDICTED_TENTHS = 7
#: The tolerance in bases that ``"any"`` means at the exon level.
ANY_EXON_TOLERANCE = 100


def validate_tolerance(value: Any) -> Tolerance:
    """Validate `value` as a ``terminal_tolerance``, and return it as a Python int or ``"any"``."""
    if isinstance(value, str):
        if value != "any":
            raise make_value_error("{terminal_tolerance} must be an integer or 'any', not {!r}", value)
        return "any"
    bases = validate_integer("terminal_tolerance", value)
    if not 0 <= bases < 2**31:
        raise make_value_error("{terminal_tolerance} must be from 0 to 2**31 - 1 bases, or 'any', not {}", bases)
    return bases


class LevelScores(TypedDict):
    """The counts and rates of one level of `compare_annotations`."""

    tp: int
    fp: int
    fn: int
    precision: float
    recall: float
    f1: float


Levels = dict[str, LevelScores]


def compute_level_ratios(counts: np.ndarray) -> dict[str, Ratio]:
    """Return the precision, recall and F1 of one level from its `counts` of shape ``[..., 4]``."""
    matched_true, true, matched_predicted, predicted = (
        counts[..., column] for column in (MATCHED_TRUE, TRUE, MATCHED_PREDICTED, PREDICTED)
    )
    # The harmonic mean. If both matched counts are equal, it is 2 TP / (true + predicted).
    weight = np.where(matched_true == matched_predicted, 1.0, matched_true / np.maximum(matched_predicted, 1))
    f1 = Ratio(
        2 * matched_true * (matched_predicted > 0),
        np.where(matched_predicted > 0, weight * predicted, predicted) + true,
        basis=predicted + true,
    )
    return {"precision": Ratio(matched_predicted, predicted), "recall": Ratio(matched_true, true), "f1": f1}


def compute_level_scores(counts: np.ndarray, if_empty: float = 0.0) -> Levels:
    """Return each level's counts and rates from `counts` ``[LEVELS, 4]``. An undefined rate is `if_empty`."""
    levels = {}
    for level, level_counts in zip(LEVELS, counts, strict=True):
        precision, recall, f1 = (ratio.value(if_empty) for ratio in compute_level_ratios(level_counts).values())
        tp = int(level_counts[MATCHED_TRUE])
        fp = int(level_counts[PREDICTED] - level_counts[MATCHED_PREDICTED])
        fn = int(level_counts[TRUE] - level_counts[MATCHED_TRUE])
        levels[level] = LevelScores(tp=tp, fp=fp, fn=fn, precision=precision, recall=recall, f1=f1)
    return levels
