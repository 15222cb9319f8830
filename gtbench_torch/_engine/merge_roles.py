"""``merge_roles``: pick the role whose ids are together the most probable."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from .._ops.viterbi.types import SUM_TOLERANCE


def select_best_role(
    scores: Tensor, scored: Tensor, codes_by_id: Mapping[int, tuple[int, ...]], are_logits: bool
) -> Tensor:
    """Return the first id of the most probable role at each position of `scores` ``[B, L, C]``.

    Invalid scores give a sentinel, which is reported at scored positions: NaN; -inf for a negative probability; or
    inf, where logits turn out to be probabilities.
    """
    scores = scores if scores.dtype is torch.float64 else scores.float()
    if are_logits:
        has_probabilities = _are_probabilities(scores, scored)
        # No need to normalise. An infinite maximum must not turn into NaN.
        max_scores = scores.amax(dim=2, keepdim=True)
        scores = (scores - max_scores).masked_fill_(scores == max_scores, 0).exp_()
    roles: dict[object, list[int]] = {}
    for channel in range(scores.shape[2]):
        roles.setdefault(codes_by_id.get(channel, channel), []).append(channel)

    best = scores.new_full(scores.shape[:2], -math.inf)
    labels = torch.zeros_like(best)
    for channels in roles.values():
        # Added in a fixed order, so that near ties fall alike on every device.
        total = functools.reduce(torch.add, (scores[:, :, channel] for channel in channels))
        labels.masked_fill_(total > best, channels[0])
        best = torch.maximum(best, total)
    if are_logits:
        labels.masked_fill_(has_probabilities, math.inf)
    else:
        labels.masked_fill_(scores.amin(dim=2) < 0, -math.inf)
    return labels.masked_fill_(best.isnan(), math.nan)


def _are_probabilities(scores: Tensor, scored: Tensor) -> Tensor:
    """Return whether `scores` are probabilities by the decoder's rule, without synchronizing.

    Exact one-hot scores give False, since both interpretations agree on them.
    """
    total = scores.sum(2)
    is_in_range = (scores.amin(2) >= 0) & (total - 1 <= SUM_TOLERANCE)
    is_normalized = (scores.amax(2).frac() != 0) & (total - 1 >= -SUM_TOLERANCE)
    return (is_in_range | ~scored).all() & (is_normalized & scored).any()


def compute_scored_mask(target: Tensor, mask: Tensor | None, ignore_index: int | None) -> Tensor:
    """Return the scored positions as bool ``[B, L]``, for a `target` of labels or a one-hot one."""
    if target.dim() == 3:
        scored = (target != 0).any(2)
    else:
        scored = torch.ones_like(target, dtype=torch.bool) if ignore_index is None else target != ignore_index
    return scored if mask is None else scored & (mask != 0)
