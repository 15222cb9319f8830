"""The rules for single scores, as tensor operations: their quantization, and the detection of invalid ones."""

from __future__ import annotations

from torch import Tensor

from .types import FLOOR, SCALE, SUM_TOLERANCE, ScoreErrorCode

_CHUNK_LENGTH = 1 << 19


def quantize_scores(scores: Tensor) -> Tensor:
    """Return the int32 quantized values of float32 `scores`, whose last axis holds the classes."""
    differences = (scores - scores.amax(-1, keepdim=True)).nan_to_num_(0.0)  # infinity minus itself
    return differences.clamp_(min=-FLOOR).mul_(SCALE).round_().int()


def classify_positions(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return whether each row of `scores` cannot hold probabilities, and whether it holds fractions that sum to 1."""
    totals = scores.sum(1)
    is_logit = (scores < 0).any(1) | ~(totals - 1 <= SUM_TOLERANCE)
    is_fraction = ((scores != 0) & (scores != 1)).any(1) & (1 - totals <= SUM_TOLERANCE)
    return is_logit, is_fraction


def find_invalid_scores(scores: Tensor, is_scored: Tensor) -> ScoreErrorCode | None:
    """Return the error code of `scores` ``[B, L, C]`` at the positions of `is_scored` ``[B, L]``, or None if valid."""
    has_logit = has_fraction = False
    chunk_length = max(_CHUNK_LENGTH // len(scores), 1)
    for chunk, mask in zip(scores.split(chunk_length, 1), is_scored.split(chunk_length, 1), strict=True):
        if (chunk.amax(2).isnan() & mask).any():
            return ScoreErrorCode.NAN
        if not has_logit:
            is_logit, is_fraction = classify_positions(chunk[mask].float())
            has_logit = bool(is_logit.any())
            has_fraction |= not has_logit and bool(is_fraction.any())
    return ScoreErrorCode.PROBABILITIES if has_fraction and not has_logit else None
