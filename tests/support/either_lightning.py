"""One validation under either of Lightning's two packages. It imports only the one that it is given."""

import importlib

import pytest
import torch
from subjects import CONFIG, PREDS, TARGET, make_updated_subject, to_floats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, TensorDataset

from gtbench_torch import GeneMatch, RegionDiscovery
from gtbench_torch.lightning import GeneStructureCallback


def check_callback(package, directory):
    """Check a fit under `package` with two callbacks, a combined loader and figure logging."""
    lightning = importlib.import_module(package)

    class Echo(lightning.LightningModule):
        def training_step(self, batch):
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            return {"preds": batch[0], "target": batch[1]}

    model = Echo()
    model.weight = torch.nn.Parameter(torch.ones(1))
    loaders = [DataLoader(TensorDataset(PREDS[:stop], TARGET[:stop]), batch_size=4) for stop in (21, 7)]
    callbacks = [
        GeneStructureCallback(RegionDiscovery(CONFIG), figures_every_n_epochs=1),
        GeneStructureCallback(GeneMatch(CONFIG)),
    ]
    logger = lightning.loggers.TensorBoardLogger(directory)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, logger=logger, **quiet)
    trainer.fit(model, loaders[1], lightning.utilities.CombinedLoader(loaders, "sequential"))

    assert to_floats(trainer.callback_metrics) == pytest.approx(
        {
            f"val/{key}/dataloader_idx_{index}": value
            for index, stop in enumerate((21, 7))
            for name in ("RegionDiscovery", "GeneMatch")
            for key, value in to_floats(make_updated_subject(name, 0, stop).compute()).items()
        }
    )
    images = EventAccumulator(logger.log_dir).Reload().Tags()["images"]
    assert images == [f"val/region_discovery/dataloader_idx_{index}" for index in (0, 1)], images
