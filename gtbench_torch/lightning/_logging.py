"""Log an epoch's scalars and figures to Lightning's monitors and loggers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from .._report import Report
from ..plots import plot_all
from ._packages import PACKAGES, Trainer

# All ranks hold the same values. The first two flags together say so: no averaging, and no warning.
_FLAGS = {"sync_dist": True, "rank_zero_only": True, "add_dataloader_idx": False}


def log_scalars(module: Any, scalars: Mapping[str, float]) -> None:
    """Log values that are final and the same on all ranks, from a hook at the end of an epoch."""
    try:
        module.log_dict(scalars, **_FLAGS)
    except Exception as error:  # each of Lightning's two packages has a class of its own for it
        if "should not contain information about `dataloader_idx`" not in str(error):
            raise
        # Older Lightning (2.5.1, for one) has no public way to log for one of several loaders at the end of an epoch.
        for name, value in scalars.items():
            tensor = torch.tensor(value, device=module.device)
            module.trainer._results.log(module._current_fx_name, name, tensor, **_FLAGS)
        # As `log` does. Otherwise the module's next `log` in this hook would reset these values.
        module.trainer._logger_connector._current_fx = module._current_fx_name


def remove_logged_values(trainer: Trainer, names: list[str]) -> None:
    """Remove `names` from ``trainer.callback_metrics``, so that monitors do not read stale values."""
    logged = trainer.callback_metrics
    for name in names:
        logged.pop(name, None)


def check_loggers(trainer: Any) -> None:
    if (
        not _find_loggers(trainer, "TensorBoardLogger") + _find_loggers(trainer, "WandbLogger")
        and not trainer.fast_dev_run
    ):
        raise ValueError("figures_every_n_epochs needs a TensorBoardLogger or a WandbLogger in the Trainer")


def send_figures(trainer: Any, period: int, report: Report, prefix: str, suffix: str) -> None:
    """Log the figures of `report` from rank 0. During ``fit``, log only every `period` epochs."""
    if not trainer.is_global_zero or (trainer.state.fn == "fit" and (trainer.current_epoch + 1) % period):
        return
    tensorboard_loggers = _find_loggers(trainer, "TensorBoardLogger")
    wandb_loggers = _find_loggers(trainer, "WandbLogger")
    for name, figure in plot_all(report).items():
        for logger in tensorboard_loggers:
            logger.experiment.add_figure(prefix + name + suffix, figure, trainer.global_step, close=False)
        for logger in wandb_loggers:
            logger.log_image(prefix + name + suffix, [figure], trainer.global_step)


def _find_loggers(trainer: Any, class_name: str) -> list[Any]:
    classes = tuple(getattr(package.loggers, class_name) for package in PACKAGES)
    return [logger for logger in trainer.loggers if isinstance(logger, classes)]
