"""Public values among the hyperparameters of a LightningModule."""

import lightning
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from subjects import CONFIG, PREDS, TARGET

from gtbench_torch import Annotation, Decoder, evaluate

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Model(lightning.LightningModule):
    def __init__(self, decoder, reference, baseline):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        return self.weight * batch.sum()

    def test_step(self, batch):
        self.log("weight", self.weight)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def test_the_best_checkpoint_loads_with_weights_only(tmp_path):
    reference = Annotation.from_labels({"chr1": TARGET[15]}, CONFIG)
    baseline = evaluate(PREDS[15:], TARGET[15:], CONFIG, backend="torch")
    model = Model(Decoder(CONFIG, min_intron=7), reference, baseline)
    loader = torch.utils.data.DataLoader([1.0])
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=CSVLogger(tmp_path), enable_progress_bar=False)
    trainer.fit(model, loader)
    assert trainer.test(model, loader, ckpt_path="best", verbose=False) == [{"weight": 0.5}]
    loaded = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)["hyper_parameters"]
    assert loaded["decoder"].settings == model.hparams.decoder.settings
    assert loaded["reference"].transcripts == reference.transcripts
    assert repr(loaded["baseline"]) == repr(baseline)
