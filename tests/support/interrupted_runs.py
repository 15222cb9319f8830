"""A fit that is stopped in its second epoch's validation, and resumed. Its first rows are the best predicted."""

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from subjects import CONFIG, PREDS, TARGET
from torch.utils.data import DataLoader

from gtbench_torch import RegionDiscovery
from gtbench_torch.lightning import GeneStructureCallback

KEY = "perfect_boundary_hit_f1"
ROWS = [{"preds": preds, "target": target} for preds, target in zip(PREDS, TARGET, strict=True)]
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class InterruptCallback(lightning.Callback):
    """Stops in ``hook``, at the third batch if it has one. SIGTERM takes effect between two batches."""

    def __init__(self, hook, path):
        self.hook = hook
        self.path = path

    def stop(self, hook, trainer, batch_idx=2):
        if (hook, batch_idx, trainer.current_epoch) == (self.hook, 2, 1):
            if hook == "sigterm":
                trainer._signal_connector.received_sigterm = True
            else:
                raise InterruptedError

    def on_validation_epoch_start(self, trainer, pl_module):
        self.stop("epoch_start", trainer)

    def on_validation_batch_start(self, trainer, pl_module, batch, batch_idx, dataloader_idx=0):
        self.stop("sigterm", trainer, batch_idx)

    def on_validation_batch_end(self, trainer, pl_module, outputs, batch, batch_idx, dataloader_idx=0):
        self.stop("batch_end", trainer, batch_idx)

    def on_exception(self, trainer, pl_module, exception):
        trainer.save_checkpoint(self.path)


class Model(lightning.LightningModule):
    """Notes what a monitor would read after each validation."""

    def __init__(self, monitor, stop=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.monitor = monitor
        self.stop = stop
        self.seen = []

    def training_step(self, batch):
        return self.weight.sum()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max")
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": self.monitor}}

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        if self.stop:
            self.stop.stop("step", self.trainer, batch_idx)
        return batch

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.seen.append([self.current_epoch, self.trainer.callback_metrics[self.monitor].item()])


class Data(lightning.LightningDataModule):
    def __init__(self, make_loaders):
        super().__init__()
        self.loaders = make_loaders()

    def train_dataloader(self):
        return DataLoader(range(4))

    def val_dataloader(self):
        return self.loaders

    def state_dict(self):
        return self.loaders.state_dict() if hasattr(self.loaders, "state_dict") else {}

    def load_state_dict(self, state):
        if state:
            self.loaders.load_state_dict(state)


def make_loader():
    return DataLoader(ROWS, batch_size=2)


def make_scoring_callback():
    return GeneStructureCallback(RegionDiscovery(CONFIG))


def interrupt_and_resume(
    directory, hook, loaders=make_loader, monitor=f"val/{KEY}", model=Model, callback=make_scoring_callback, **options
):
    """The epoch and score of each validation after the interruption, and the best score of each monitor."""

    def fit(stop=None, path=None):
        best = ModelCheckpoint(directory, monitor=monitor, mode="max")
        early = EarlyStopping(monitor, 0, 99, mode="max")
        callbacks = [callback(), best, early, *([stop] if stop else [])]
        run = lightning.Trainer(max_epochs=3, callbacks=callbacks, **QUIET, **options)
        module = model(monitor, stop)
        run.fit(module, datamodule=Data(loaders), ckpt_path=path)
        plateau = run.lr_scheduler_configs[0].scheduler
        return module.seen, [best.best_model_score.item(), early.best_score.item(), plateau.best]

    try:
        fit(InterruptCallback(hook, f"{directory}/stopped.ckpt"))
    except (InterruptedError, SystemExit):
        return fit(path=f"{directory}/stopped.ckpt")
    raise AssertionError("the run was not stopped")
