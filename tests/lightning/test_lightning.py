"""The callback and the documented recipes, under a real Trainer."""

import importlib
import os
import pickle
import subprocess
import sys
import warnings

import lightning
import pytest
import torch
from either_lightning import check_callback
from helpers import load_case
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from subjects import (
    CONFIG,
    NAMES,
    PREDS,
    TARGET,
    build_subject,
    find_discriminating_key,
    make_update_arguments,
    make_updated_subject,
    to_floats,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

from gtbench_torch import GeneStructureMetrics, LabelConfig, RegionDiscovery, Stitched, evaluate
from gtbench_torch.distributed import EvalSampler
from gtbench_torch.lightning import GeneStructureCallback

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")
PACKAGES = ["lightning.pytorch", "pytorch_lightning"]
ROWS = TensorDataset(PREDS, TARGET, torch.arange(21))


def make_trainer(**options):
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    return lightning.Trainer(**{"accelerator": "cpu", "max_epochs": 1, **quiet, **options})


def make_loader(rows=ROWS, **options):
    return DataLoader(rows, **{"batch_size": 4, **options})


class Echo(lightning.LightningModule):
    """Predicts what its batches say."""

    def __init__(self, name=None):
        super().__init__()
        self.name = name
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        preds, target, ids = batch
        return (
            make_update_arguments(self.name, preds, target, ids.tolist())
            if self.name
            else {"preds": preds, "target": target}
        )

    test_step = validation_step


@pytest.mark.parametrize("name", NAMES)
def test_the_callback_keeps_stages_loaders_and_epochs_apart(name):
    callback = GeneStructureCallback(build_subject(name))
    model = Echo(name)
    run = make_trainer(callbacks=[callback], max_epochs=2, precision="bf16-true")
    loaders = [make_loader(), make_loader(torch.utils.data.Subset(ROWS, range(7)))]
    run.validate(model, loaders, verbose=False)
    run.fit(model, make_loader(), loaders)
    expected = [make_updated_subject(name).report(), make_updated_subject(name, 0, 7).report()]
    assert to_floats(run.callback_metrics) == pytest.approx(
        {f"val/{key}/dataloader_idx_{i}": value for i in (0, 1) for key, value in expected[i].scalars.items()}
    )
    assert callback.reports["val/dataloader_idx_0"].to_dict() == expected[0].to_dict()
    (logged,) = run.test(model, loaders[1], verbose=False)
    assert logged == pytest.approx({f"test/{key}": value for key, value in expected[1].scalars.items()})
    assert callback.report is callback.reports["test"]


@pytest.mark.parametrize("name", NAMES)
def test_a_module_can_log_the_metric_itself(name, tmp_path):
    key = find_discriminating_key(name)

    class Logging(Echo):
        def validation_step(self, batch, batch_idx):
            if not self.trainer.sanity_checking:
                for metric in (self.one, self.every):
                    metric.update(**super().validation_step(batch, batch_idx))
                self.log("one", self.one)

        def on_validation_epoch_end(self):
            self.log_dict(self.every.compute())
            self.every.reset()

    model = Logging(name)
    checkpoint = ModelCheckpoint(tmp_path, monitor="one")
    model.one = build_subject(name, key=key)
    model.every = build_subject(name)
    run = make_trainer(callbacks=[checkpoint], enable_checkpointing=True, max_epochs=2)
    run.validate(model, make_loader(), verbose=False)  # leaves states that were made in inference mode
    run.fit(model, make_loader(), make_loader())
    expected = to_floats(make_updated_subject(name).compute())
    assert to_floats(run.callback_metrics) == pytest.approx({**expected, "one": expected[key]})
    assert float(checkpoint.best_model_score) == pytest.approx(expected[key])


@pytest.mark.parametrize("package", PACKAGES)
def test_either_packages_trainer_takes_the_callback(package, tmp_path):
    check_callback(package, tmp_path)


@pytest.mark.parametrize(("package", "absent"), [PACKAGES, PACKAGES[::-1]])
def test_either_package_is_enough(package, absent, tmp_path):
    program = (
        f"import sys; sys.modules[{absent.partition('.')[0]!r}] = None;"
        f"import either_lightning; either_lightning.check_callback({package!r}, {str(tmp_path)!r})"
    )
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True
    )


def test_without_either_package_the_error_names_the_extra(monkeypatch):
    for name in PACKAGES:
        monkeypatch.setitem(sys.modules, name, None)
    for name in [name for name in sys.modules if name.startswith("gtbench_torch.lightning")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match="needs lightning or pytorch_lightning: install the 'lightning' extra"):
        importlib.import_module("gtbench_torch.lightning")


def test_a_subclass_with_a_state_keeps_the_key_that_checkpoints_hold():
    class Counting(GeneStructureCallback):
        def state_dict(self):
            return {"epochs": 1}

    assert Counting(RegionDiscovery(CONFIG)).state_key == Counting.__qualname__


class BestInSecondEpoch(Echo):
    def validation_step(self, batch, batch_idx):
        return {"preds": batch[self.current_epoch == 1], "target": batch[1]}


def test_scores_arrive_in_time_for_checkpoints_and_early_stopping(tmp_path):
    monitor = {"monitor": "val/x_perfect_boundary_hit_f1", "mode": "max"}
    callback = GeneStructureCallback(GeneStructureMetrics(CONFIG, key="perfect_boundary_hit_f1", prefix="x_"))
    checkpoint = ModelCheckpoint(tmp_path, **monitor)
    stopping = EarlyStopping(patience=1, **monitor)
    run = make_trainer(callbacks=[stopping, checkpoint, callback], enable_checkpointing=True, max_epochs=9)
    run.fit(BestInSecondEpoch(), make_loader(), make_loader())
    assert ("epoch=1" in checkpoint.best_model_path, stopping.stopped_epoch) == (True, 2)
    assert list(run.callback_metrics) == [monitor["monitor"]]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (PREDS, "validation_step must return a dict with 'preds', 'target' .* returned Tensor"),
        ({"logits": PREDS, "target": TARGET}, r"returned the keys \['logits', 'target'\]"),
        ({"preds": PREDS, "target": TARGET, "masks": TARGET > 0}, "call it 'mask'"),
        ({"preds": PREDS, "target": TARGET, "attention_mask": TARGET > 0}, "call it 'mask'"),
    ],
)
def test_a_wrong_return_value_is_an_error(returned, message):
    class Wrong(Echo):
        def validation_step(self, batch, batch_idx):
            return returned

    with pytest.raises(ValueError, match=message):
        make_trainer(callbacks=[GeneStructureCallback(GeneStructureMetrics(CONFIG))]).validate(Wrong(), make_loader())


def test_two_callbacks_need_distinct_logged_names():
    class Windows(Echo):
        def validation_step(self, batch, batch_idx):
            return {"preds": batch[0], "target": batch[1], "ids": [0] * len(batch[2]), "starts": batch[2] * 1000}

    def validate(*metrics):
        return make_trainer(callbacks=list(map(GeneStructureCallback, metrics))).validate(
            Windows(), make_loader(), verbose=False
        )

    with pytest.raises(ValueError, match=r"two callbacks log .* prefix="):
        validate(RegionDiscovery(CONFIG), Stitched(GeneStructureMetrics(CONFIG)))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*'starts'")
        (logged,) = validate(RegionDiscovery(CONFIG), Stitched(RegionDiscovery(CONFIG, prefix="whole/")))
        assert {"val/neighborhood_hit_f1", "val/whole/neighborhood_hit_f1"} <= logged.keys()
        with pytest.raises(UserWarning, match="returned 'starts', but each window is scored alone"):
            validate(RegionDiscovery(CONFIG))


@pytest.mark.parametrize("batch_size", [None, 1, 2, 4, 50])
@pytest.mark.parametrize("shuffle", [False, True])
def test_each_ranks_repeats_are_dropped(batch_size, shuffle):
    callback = GeneStructureCallback(GeneStructureMetrics(CONFIG, details=True))
    scored = []
    for rank in range(4):
        rows = make_loader(batch_size=batch_size, sampler=DistributedSampler(ROWS, 4, rank, shuffle))
        make_trainer(callbacks=[callback]).validate(Echo(), rows, verbose=False)
        scored += callback.report.per_sequence["id"]
    assert sorted(scored) == list(range(21))


def test_loaders_that_run_side_by_side_are_an_error():
    class First(Echo):
        def validation_step(self, batch, batch_idx):
            return super().validation_step(batch[0], batch_idx)

    loaders = lightning.pytorch.utilities.CombinedLoader([make_loader(), make_loader()], "max_size_cycle")
    with pytest.raises(ValueError, match="'sequential' mode"):
        make_trainer(callbacks=[GeneStructureCallback(RegionDiscovery(CONFIG))]).validate(First(), loaders)


def test_unidentifiable_sampler_padding_raises():
    class Bucketed(BatchSampler):
        pass

    class BothStrands(Echo):
        def validation_step(self, batch, batch_idx):
            return {"preds": batch[0].repeat(2, 1), "target": batch[1].repeat(2, 1)}

    sampler = DistributedSampler(ROWS, 2, 0)
    bucketed = DataLoader(ROWS, batch_sampler=Bucketed(sampler, 4, False))
    for model, rows in ((Echo(), bucketed), (BothStrands(), make_loader(sampler=sampler))):
        with pytest.raises(ValueError, match="EvalSampler"):
            make_trainer(callbacks=[GeneStructureCallback(GeneStructureMetrics(CONFIG))]).validate(model, rows)


@pytest.mark.parametrize("package", PACKAGES)
def test_figures_reach_tensorboard_and_wandb_every_second_epoch(package, tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    loggers = importlib.import_module(package).loggers
    board = loggers.TensorBoardLogger(tmp_path)
    wandb = loggers.WandbLogger(save_dir=tmp_path, offline=True)
    callback = GeneStructureCallback(RegionDiscovery(CONFIG), figures_every_n_epochs=2)
    try:
        make_trainer(callbacks=[callback], logger=[board, wandb], max_epochs=5).fit(
            Echo(), make_loader(), make_loader()
        )
    finally:
        wandb.experiment.finish()
    events = EventAccumulator(board.log_dir, {"images": 0}).Reload()
    assert events.Tags()["images"] == ["val/region_discovery"]
    assert [image.step for image in events.Images("val/region_discovery")] == [12, 24]
    assert len(list(tmp_path.glob("wandb/offline-run-*/files/media/images/val/region_discovery*.png"))) == 2


def test_figures_without_a_logger_for_them_are_an_error():
    callback = GeneStructureCallback(RegionDiscovery(CONFIG), figures_every_n_epochs=1)
    with pytest.raises(ValueError, match="needs a TensorBoardLogger or a WandbLogger"):
        make_trainer(callbacks=[callback]).validate(Echo(), make_loader())


class SavesReports(GeneStructureCallback):
    def __init__(self, metric, output_directory):
        super().__init__(metric)
        self.output_directory = output_directory

    def on_fit_start(self, trainer, pl_module):
        warnings.filterwarnings("error", message=".*sync_dist=True")

    def on_fit_end(self, trainer, pl_module):
        seen = self.reports, to_floats(trainer.callback_metrics)
        (self.output_directory / f"{trainer.global_rank}.pickle").write_bytes(pickle.dumps(seen))


def pad_samples(samples):
    preds, target = ([torch.from_numpy(sample[i]).long() for sample in samples] for i in (0, 1))
    padded = (torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100) for rows in (preds, target))
    return *padded, None


def test_two_devices_give_the_counts_of_one_process_on_real_data(shared, tmp_path):
    case = load_case(shared, "real_tiberius")
    preds, target = ([row.astype("uint8") for row in rows[:-1]] for rows in (case.preds, case.target))
    config = LabelConfig(**case.label_config)
    rows = list(zip(preds, target, strict=True))
    callback = SavesReports(GeneStructureMetrics(config, ignore_index=-100, details=True), tmp_path)
    stopping = EarlyStopping("val/perfect_boundary_hit_f1/dataloader_idx_0", mode="max")
    loaders = [
        make_loader(rows, batch_size=32, collate_fn=pad_samples, sampler=sampler)
        for sampler in (None, EvalSampler(rows))
    ]
    make_trainer(callbacks=[callback, stopping], strategy="ddp_spawn", devices=2).fit(Echo(), make_loader(), loaders)

    expected = evaluate(preds, target, config)
    assert callback.report.to_dict() == expected.to_dict()  # in the process that started the ranks
    for rank in range(2):
        reports, logged = pickle.loads((tmp_path / f"{rank}.pickle").read_bytes())
        default, exact = reports.values()
        assert exact.to_dict() == expected.to_dict()
        assert (default.n_sequences, sorted(default.per_sequence["id"])) == (1193, list(range(1193)))
        assert (default.scalars, default.standard_errors) == (expected.scalars, expected.standard_errors)
        assert default.to_dict()["REGION_DISCOVERY"] == expected.to_dict()["REGION_DISCOVERY"]
        assert default.to_dict()["false_transitions"] == expected.to_dict()["false_transitions"]
        assert logged[stopping.monitor] == pytest.approx(expected.scalars["perfect_boundary_hit_f1"])
