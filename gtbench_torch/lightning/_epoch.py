"""Name the results of an epoch: one for each loader, or for each group."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..metrics._metric import ScoringMetric
from ._feed import UNNAMED, Feed
from ._ranks import Outcome


class EpochResult(NamedTuple):
    """A metric at the end of an epoch. Its keys are logged as ``{key_prefix}/{key}{suffix}``."""

    group: str
    metric: ScoringMetric[Any]
    key_prefix: str
    suffix: str
    #: On any rank.
    has_rows: bool
    has_batches: bool


def build_epoch_results(stage: str, feeds: list[Feed], outcomes: list[list[Outcome]]) -> list[EpochResult]:
    """Return one result per loader or group of `feeds`, in the same order on all ranks."""
    if feeds and UNNAMED not in feeds[0].metrics:
        fed = {group for loader_outcomes in outcomes for outcome in loader_outcomes for group in outcome.fed}
        metrics = feeds[0].metrics  # which all feeds share
        return [EpochResult(group, metrics[group], f"{stage}/{group}", "", group in fed, True) for group in metrics]
    results = []
    for index, (feed, loader_outcomes) in enumerate(zip(feeds, outcomes, strict=True)):
        suffix = f"/dataloader_idx_{index}" if len(feeds) > 1 else ""
        has_rows = any(outcome.fed for outcome in loader_outcomes)
        has_batches = has_rows or any(outcome.skipped for outcome in loader_outcomes)
        results.append(EpochResult(UNNAMED, feed.metrics[UNNAMED], stage, suffix, has_rows, has_batches))
    return results
