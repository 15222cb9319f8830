"""Lightning comes under two names, and the Trainer of one knows none of the other's classes."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["PACKAGES", "Callback", "CombinedLoader", "LightningModule", "Trainer"]


def _import_lightning_packages() -> list[ModuleType]:
    """Return the installed Lightning packages, or raise ImportError if there is none."""
    packages = []
    errors = []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            packages.append(importlib.import_module(name))
        except ImportError as error:
            errors.append(str(error))
    if not packages:
        raise ImportError(
            "gtbench_torch.lightning needs lightning or pytorch_lightning: install the 'lightning' extra "
            f"({'; '.join(errors)})"
        )
    return packages


PACKAGES = _import_lightning_packages()

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.utilities import CombinedLoader
else:
    LightningModule = PACKAGES[0].LightningModule
    Trainer = PACKAGES[0].Trainer
    CombinedLoader = PACKAGES[0].utilities.CombinedLoader

    class Callback(*(package.Callback for package in PACKAGES)):
        """A callback that the Trainer of either package takes."""

        @property
        def state_key(self) -> str:
            # One package may take the other's empty state_dict for a state, and then refuses two callbacks of one key.
            has_state = type(self).state_dict is not Callback.state_dict
            return super().state_key if has_state else f"{super().state_key}_{id(self)}"
