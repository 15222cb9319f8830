"""The callback's values reach monitors, schedulers, loggers and what ``validate`` returns."""

import csv
import importlib
from pathlib import Path

import pytest
import torch
from subjects import CONFIG, PREDS, TARGET
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, TensorDataset

from gtbench_torch import GeneStructureMetrics, RegionDiscovery, evaluate
from gtbench_torch.lightning import GeneStructureCallback

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")
PACKAGES = ["lightning.pytorch", "pytorch_lightning"]
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
KEY = "val/perfect_boundary_hit_f1"


def make_loader(stop=21):
    return DataLoader(TensorDataset(PREDS[:stop], TARGET[:stop]), batch_size=7)


def make_model(lightning, monitor=KEY):
    class Model(lightning.LightningModule):
        """Perfect in its second epoch alone, and with values of its own in the same hooks."""

        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            return self.weight.sum()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": monitor}}

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("step_value", float(batch_idx), on_step=True, on_epoch=True, prog_bar=True)
            return {"preds": batch[self.current_epoch == 1], "target": batch[1]}

        test_step = validation_step

        def on_validation_epoch_end(self):
            if (score := self.trainer.callback_metrics.get(monitor)) is not None:
                self.log("shown", score, prog_bar=True)

    return Model()


@pytest.mark.parametrize(
    ("package", "has_multiple_loaders", "options"),
    [
        (PACKAGES[0], False, {"precision": "bf16-true"}),
        (PACKAGES[0], True, {"val_check_interval": 1}),
        (PACKAGES[1], True, {"precision": "64-true"}),
    ],
)
def test_monitors_and_loggers_get_each_epochs_value(package, has_multiple_loaders, options, tmp_path):
    lightning = importlib.import_module(package)
    loaders, monitor = (
        ([make_loader(), make_loader(7)], f"{KEY}/dataloader_idx_0") if has_multiple_loaders else (make_loader(), KEY)
    )
    best = lightning.callbacks.ModelCheckpoint(tmp_path, monitor=monitor, mode="max")
    stopping = lightning.callbacks.EarlyStopping(monitor, patience=3, mode="max")
    table = lightning.loggers.CSVLogger(tmp_path)
    board = lightning.loggers.TensorBoardLogger(tmp_path, "board")
    callback = GeneStructureCallback(GeneStructureMetrics(CONFIG))
    model = make_model(lightning, monitor)
    run = lightning.Trainer(
        max_epochs=9, callbacks=[best, stopping, callback], logger=[table, board], **QUIET, **options
    )
    run.fit(model, make_loader(14), loaders)

    imperfect = pytest.approx(evaluate(PREDS, TARGET, CONFIG).scalars["perfect_boundary_hit_f1"])
    assert (best.best_model_score, "epoch=1" in best.best_model_path) == (1, True)
    assert 1 < stopping.stopped_epoch < 8
    assert run.optimizers[0].param_groups[0]["lr"] < 0.1
    assert run.progress_bar_metrics["shown"] == imperfect
    drawn = [event.value for event in EventAccumulator(board.log_dir).Reload().Scalars(monitor)]
    with Path(table.log_dir, "metrics.csv").open() as file:
        written = [float(row[monitor]) for row in csv.DictReader(file) if row[monitor]]
    assert written == pytest.approx(drawn)
    assert (written[0], max(written), written[-1]) == (imperfect, 1, imperfect)
    assert run.validate(model, loaders, verbose=False)[0][monitor] == imperfect


@pytest.fixture
def lightning():
    return importlib.import_module(PACKAGES[0])


def make_trainer(lightning, **options):
    callbacks = [GeneStructureCallback(RegionDiscovery(CONFIG))]
    return lightning.Trainer(callbacks=callbacks, logger=False, enable_checkpointing=False, **QUIET, **options)


def test_module_that_overrides_log_sees_each_key(lightning):
    class OnTheBar(type(make_model(lightning))):
        def log(self, name, value, **options):
            super().log(name, value, **options | {"prog_bar": True})

    run = make_trainer(lightning)
    before = run.validate(make_model(lightning), make_loader(), verbose=False)
    assert KEY not in run.progress_bar_metrics
    run = make_trainer(lightning)
    assert run.validate(OnTheBar(), make_loader(), verbose=False) == before
    assert run.progress_bar_metrics[KEY] == before[0][KEY]


def test_duplicate_logged_name_raises(lightning):
    model = make_model(lightning)
    model.on_validation_epoch_end = lambda: model.log(KEY, 0.0)
    with pytest.raises(lightning.utilities.exceptions.MisconfigurationException, match="twice"):
        make_trainer(lightning).validate(model, make_loader())


def test_barebones_logs_nothing(lightning):
    with pytest.warns(UserWarning, match="barebones"):
        assert make_trainer(lightning, barebones=True).validate(
            make_model(lightning), make_loader(), verbose=False
        ) == [{}]
