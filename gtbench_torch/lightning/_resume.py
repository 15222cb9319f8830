"""Make a resumed run evaluate complete epochs. Only this module depends on Lightning's progress format."""

from __future__ import annotations

import collections
import itertools
import math
from typing import Any

from .._public import public
from ._packages import Callback, CombinedLoader, LightningModule, Trainer

_PROGRESS = "epoch_loop.val_loop.batch_progress"


@public("gtbench_torch.lightning")
class WholeEpochs(Callback):
    """Makes a run that is resumed from a checkpoint evaluate whole epochs. `GeneStructureCallback` includes it.

    A validation that the checkpoint interrupted is run again, and a stateful loader starts at its first batch.
    """

    _is_validating = False
    _is_first_epoch = True

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_validating = False
        self._is_first_epoch = True

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._is_validating:
            _mark_validation_unfinished(checkpoint)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        _reset_batch_progress(checkpoint)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_validating = trainer.state.fn == "fit" and not trainer.sanity_checking
        self._rewind_if_resumed(trainer, trainer.val_dataloaders, trainer.num_val_batches)

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._rewind_if_resumed(trainer, trainer.test_dataloaders, trainer.num_test_batches)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_validating = False

    def _rewind_if_resumed(self, trainer: Trainer, loaders: Any, batch_counts: list[int | float]) -> None:
        # Not told by `on_load_checkpoint`, which older Lightning calls only in `fit`.
        if self._is_first_epoch and trainer.ckpt_path is not None:
            _rewind_loaders(trainer, CombinedLoader(loaders).flattened, batch_counts)
        self._is_first_epoch = False


def _mark_validation_unfinished(checkpoint: dict[str, Any]) -> None:
    """Mark a validation step as running in `checkpoint`. Otherwise Lightning skips the validation on resume."""
    if (progress := _get_validation_progress(checkpoint)) is not None:
        completed_count = progress["total"]["completed"]
        progress["total"].update(ready=completed_count + 1, started=completed_count + 1, processed=completed_count)


def _reset_batch_progress(checkpoint: dict[str, Any]) -> None:
    """Zero the validation batch counters in `checkpoint`, which would end the restarted validation early."""
    if (progress := _get_validation_progress(checkpoint)) is not None:
        progress["current"] = dict.fromkeys(progress["current"], 0)


def _rewind_loaders(trainer: Any, loaders: list[Any], batch_counts: list[int | float]) -> None:
    """Exhaust each stateful loader in `loaders`, whose position may have been restored, so that a new epoch starts."""
    stateful = [(loader, count) for loader, count in zip(loaders, batch_counts, strict=True) if _is_stateful(loader)]
    for loader, count in stateful:
        collections.deque(itertools.islice(loader, None if math.isinf(count) else int(count)), maxlen=0)
    if stateful:
        iter(trainer._active_loop._data_fetcher)  # it had opened the first loader before any hook was called


def _get_validation_progress(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    progress: dict[str, Any] | None = checkpoint.get("loops", {}).get("fit_loop", {}).get(_PROGRESS)
    return progress  # a checkpoint of the weights alone has none


def _is_stateful(loader: Any) -> bool:
    parts = (getattr(loader, name, None) for name in ("dataset", "sampler", "batch_sampler"))
    return any(hasattr(part, "load_state_dict") for part in (loader, *parts))
