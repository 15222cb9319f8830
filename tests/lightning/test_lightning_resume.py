"""A run that is resumed in mid-validation logs the whole epoch's score, with the callback and by the manual."""

import re
from pathlib import Path

import lightning
import pytest
from interrupted_runs import KEY, QUIET, ROWS, Data, Model, interrupt_and_resume, make_loader, make_scoring_callback
from subjects import CONFIG, PREDS, TARGET, make_updated_subject
from torch.utils.data import DataLoader, IterableDataset

from gtbench_torch import GeneStructureMetrics
from gtbench_torch.lightning import WholeEpochs

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
PAGE = Path(__file__).resolve().parents[2] / "docs/training.md"


def compute_expected_score(stop=21):
    return pytest.approx(make_updated_subject("RegionDiscovery", 0, stop).report().scalars[KEY])


def compute_expected_history(epochs=(1, 2), stop=21):
    return [[epoch, compute_expected_score(stop)] for epoch in epochs], [compute_expected_score(stop)] * 3


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class StatefulLoader:
    """Once its state is loaded, it gives the rest of the epoch."""

    def __init__(self):
        self.batches = list(make_loader())
        self.position = 0
        self.start = 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.position = self.start
        self.start = 0
        while self.position < len(self):
            self.position += 1
            yield self.batches[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


@pytest.mark.parametrize("hook", ["epoch_start", "step", "batch_end", "sigterm"])
@pytest.mark.parametrize("loaders", [make_loader, StatefulLoader])
def test_an_interrupted_validation_is_run_again(hook, loaders, tmp_path):
    assert interrupt_and_resume(tmp_path, hook, loaders) == compute_expected_history()


@pytest.mark.parametrize(
    ("options", "epochs", "stop"),
    [
        ({"val_check_interval": 2}, (1, 1, 2, 2), 21),
        ({"limit_val_batches": 4}, (1, 2), 8),
        ({"loaders": lambda: [make_loader(), make_loader()], "monitor": f"val/{KEY}/dataloader_idx_1"}, (1, 2), 21),
        ({"loaders": lambda: DataLoader(Stream(), batch_size=2)}, (1, 2), 21),
    ],
)
def test_interrupted_validation_reruns_with_other_schedules_and_loaders(options, epochs, stop, tmp_path):
    assert interrupt_and_resume(tmp_path, "step", **options) == compute_expected_history(epochs, stop)


def test_a_finished_validation_is_not_taken_for_an_interrupted_one(tmp_path):
    def validated_epochs(callbacks, path=None):
        model = Model(f"val/{KEY}")
        lightning.Trainer(max_epochs=2, callbacks=callbacks, **QUIET).fit(
            model, datamodule=Data(make_loader), ckpt_path=path
        )
        return [epoch for epoch, _ in model.seen]

    every = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    assert validated_epochs([make_scoring_callback(), every]) == [0, 1]
    unused = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, save_top_k=0)
    assert validated_epochs([make_scoring_callback(), unused], tmp_path / "epoch=0.ckpt") == [1]


def test_validate_starts_a_restored_loader_anew(tmp_path):
    interrupt_and_resume(tmp_path, "step", StatefulLoader)
    run = lightning.Trainer(callbacks=[make_scoring_callback()], enable_checkpointing=False, **QUIET)
    path = tmp_path / "stopped.ckpt"
    data = Data(StatefulLoader)
    assert (
        run.validate(Model(f"val/{KEY}"), datamodule=data, ckpt_path=path, verbose=False)[0][f"val/{KEY}"]
        == compute_expected_score()
    )


def test_incomplete_epoch_raises():
    class Ends(Model):
        def validation_step(self, batch, batch_idx):
            if batch_idx == 3:
                raise StopIteration
            return batch

    run = lightning.Trainer(callbacks=[callback := make_scoring_callback()], enable_checkpointing=False, **QUIET)
    with pytest.raises(ValueError, match=r"ended after 3 of its 11 batches.*limit_val_batches"):
        run.validate(Ends(f"val/{KEY}"), make_loader())
    assert (callback.reports, run.callback_metrics) == ({}, {})


@pytest.mark.parametrize(("recipe", "monitor"), [(0, f"val/all/{KEY}"), (1, "val/exon_f1")])
def test_the_recipes_without_the_callback_resume_too(recipe, monitor, tmp_path):
    class MyModule(Model):
        def __init__(self):
            super().__init__(monitor)

        def forward(self, bases):
            return bases

    section = PAGE.read_text("utf-8").partition("### Without the callback")[2].partition("\n## ")[0]
    rows = list(zip(PREDS, TARGET, strict=True))
    names = {"MyModule": MyModule, "config": CONFIG, "val_sets": {"all": rows}, "val_set": rows, "L": lightning}
    names["GeneStructureMetrics"] = GeneStructureMetrics
    for code in re.findall(r"```python\n(.*?)```", section, re.DOTALL)[: recipe + 1]:
        exec(code, names)

    def model(*_):
        module = names["Model"]()
        for metric in module.modules():
            if isinstance(metric, GeneStructureMetrics):
                metric.persistent(True)  # so the checkpoint holds the counts of a part
        return module

    assert any(isinstance(callback, WholeEpochs) for callback in names["trainer"].callbacks)
    loaders = model().val_dataloader
    assert (
        interrupt_and_resume(tmp_path, "batch_end", loaders, monitor, model, WholeEpochs) == compute_expected_history()
    )
