"""Collect the genes of ``trainer.predict``, from the windows that its step returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..metrics._stitched import Stitched
from ..metrics._sync import Communicator
from ._feed import Feed, Metrics, list_named_loaders
from ._ranks import feed_batch, get_distributed_rank

#: A step that lacks one of these is not meant for the callback.
WINDOW_KEYS = ("preds", "ids", "starts")


class PredictEpoch:
    """One call of ``trainer.predict`` on one rank. All loaders feed the same ``metrics``, which must be fresh."""

    def __init__(self, trainer: Any, metrics: Metrics) -> None:
        self._rank = get_distributed_rank(trainer)
        self._device = trainer.strategy.root_device
        self._stitched = {group: metric for group, metric in metrics.items() if isinstance(metric, Stitched)}
        for metric in self._stitched.values():
            metric._only_predicts = True
        loaders = trainer.predict_dataloaders
        # Repeated windows add nothing, so the feeds need not know the loaders' samplers.
        names = [name for name, _ in list_named_loaders([] if loaders is None else loaders)]
        self.feeds = [_WindowFeed(metrics, None, name, "predict_step") for name in names]

    def add(self, outputs: Any, batch_index: int, loader_index: int) -> None:
        if isinstance(outputs, Mapping) and all(outputs.get(key) is not None for key in WINDOW_KEYS):
            feed_batch(self.feeds[loader_index], outputs, batch_index, self._rank)

    def finish(self) -> dict[str, Stitched[Any]]:
        """Decode the pending scores, and return the metrics that got rows on any rank. Every rank must call it."""
        local_outcomes = [(feed.fed, feed.fault) for feed in self.feeds]
        by_rank = (
            [local_outcomes] if self._rank is None else Communicator(None, self._device).gather_objects(local_outcomes)
        )
        all_outcomes = [outcome for outcomes in by_rank for outcome in outcomes]
        if errors := [error for _, error in all_outcomes if error is not None]:
            raise errors[0]
        with_rows = {
            group: metric for group, metric in self._stitched.items() if any(group in fed for fed, _ in all_outcomes)
        }
        for metric in with_rows.values():
            metric.predictions()
            metric.drop_scores()
        return with_rows


class _WindowFeed(Feed):
    """A `Feed` that ignores targets, and the rows of groups whose metric is not `Stitched`."""

    _needs_truth = False

    def _extract_arguments(self, group: str, outputs: Any) -> dict[str, Any]:
        if not isinstance(self.metrics[group], Stitched):
            return {}
        return super()._extract_arguments(
            group, {key: outputs[key] for key in outputs if key not in ("target", "targets")}
        )
