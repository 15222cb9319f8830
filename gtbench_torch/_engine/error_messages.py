"""Error messages for the invalid input values that back ends report as error codes."""

from __future__ import annotations

import math

from .._errors import LABEL_CONFIG, Message, Option
from .._ops.encode.types import Source, get_error_value, unpack_error_code
from .._ops.viterbi.types import NO_ROLE, ScoreErrorCode
from .flags import FLAG_ERROR_CODE, describe_invalid_flag
from .shapes import MAX_DECODED_CLASSES

#: A lower value that is not negative is more likely a label of another scheme, which must not be hidden.
_MIN_PADDING_LABEL = 64


def describe_error_code(error_code: int) -> str:
    """Return the error message for `error_code`, which packs an input's identity and its invalid value."""
    value = get_error_value(error_code)
    value_text = f"{value:.0f}" if value.is_integer() and abs(value) < 1e14 else f"{value:.7g}"
    if error_code >= FLAG_ERROR_CODE:
        return describe_invalid_flag("reverse", value_text)
    source, _ = unpack_error_code(error_code)
    name = Option(source.name.lower())
    if source is Source.ONE_HOT:
        return Message(
            "{target} is not one-hot at a scored position; each needs a single 1, or all zeros to go unscored"
        )
    if source is Source.MASK:
        return f"mask holds {value_text}; it must be True or 1 where a position is scored, else False or 0"
    if math.isnan(value):
        return Message("{} holds NaN at a scored position; remove the NaN, or exclude the position with mask", name)
    if source is Source.PREDS and (value in list(ScoreErrorCode) or NO_ROLE - value in range(MAX_DECODED_CLASSES)):
        return describe_score_error(int(value), "preds")
    if source is Source.PREDS and value == math.inf:
        return Message(
            "{preds} holds probabilities (for those, pass {merge_roles}), or else the label inf",
            merge_roles="probabilities",
        )
    if source is Source.PREDS and value == -math.inf:
        return Message(
            "{preds} holds a negative probability (for logits, pass {merge_roles}), or else the label -inf",
            merge_roles="logits",
        )
    if not value.is_integer():
        return Message(
            "{} holds {}, which is not a whole label id; pass ids, or scores with an axis for the classes",
            name,
            value_text,
        )
    if source is Source.TARGET and abs(value) >= 1e14:  # an error code keeps too few digits to quote it
        return Message(
            "{target} holds about {}, which has no role. If it is a negative value that an unsigned type has wrapped, "
            "cast the target with .long(); or else leave such positions out with mask",
            value_text,
        )
    if source is Source.TARGET and 0 <= value < _MIN_PADDING_LABEL:
        return Message(
            "{target} holds {}, which has no role; check that {} fits the data, and give it one there. Only if it "
            "marks padding does it belong in {ignore_index}",
            value_text,
            LABEL_CONFIG,
        )
    if source is Source.TARGET:
        return Message(
            "{target} holds {}, which has no role; pass {ignore_index}={}, or give it one in {}",
            value_text,
            value_text,
            LABEL_CONFIG,
        )
    return Message(
        "{preds} holds {} (as a label or the best channel), which has no role; give it one in {}",
        value_text,
        LABEL_CONFIG,
    )


def describe_score_error(error_code: int, name: str) -> str:
    """Return the error message for a decoder's error code about the scores in the argument `name`."""
    if error_code <= NO_ROLE:
        return Message(
            "{} holds {} as the best channel, which has no role; use the model's own preset, or give it one in {}",
            name,
            NO_ROLE - error_code,
            LABEL_CONFIG,
        )
    if error_code == ScoreErrorCode.PROBABILITIES:
        hint = Option("take_probabilities", wording="make it with probabilities=True")
        return Message("{} holds probabilities, but the decoder takes logits; {}", name, hint)
    return Message(
        "{} holds NaN at a scored position, or with {probabilities} a value outside 0 to 1 (for logits, leave "
        "that option out); correct the value, or exclude the position with mask",
        name,
        probabilities=True,
    )
