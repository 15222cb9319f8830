"""Runs the callback on several ranks, and prints what came of each case. Forking saves each rank its imports."""

import contextlib
import errno
import faulthandler
import json
import os
import socket
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import lightning
import predicting
import torch
from interrupted_runs import interrupt_and_resume
from lightning.pytorch.strategies import ModelParallelStrategy
from subjects import CONFIG, PREDS, TARGET
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, IterableDataset

from gtbench_torch import GeneStructureMetrics, RegionDiscovery, Stitched
from gtbench_torch.distributed import EvalSampler
from gtbench_torch.lightning import GeneStructureCallback
from gtbench_torch.metrics._stitched.score_buffer import ScoreBuffer

try:
    from torch.distributed.fsdp import fully_shard
except ImportError:
    from torch.distributed._composable.fsdp import fully_shard

#: The one row of "osa" is also the one that the default sampler repeats.
ROWS = [{"preds": PREDS[row], "target": TARGET[row], "groups": "ath" if row else "osa"} for row in range(7)]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Model(lightning.LightningModule):
    """Returns its batch, after a pass through layers that may be split or sharded."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Linear(4, 2))

    def configure_model(self):
        if self.device_mesh is None:
            return
        if (mesh := self.device_mesh["tensor_parallel"]).size() > 1:
            parallelize_module(self.layers, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
        else:
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)

    def training_step(self, batch):
        return self.layers(torch.ones(2)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.layers(torch.ones(1, 2)).sum().item()
        return None if "skip" in batch else batch


def make_loader(rows, **options):
    return DataLoader(rows, batch_size=3, **options)


def summarize_reports(callback):
    return {name: [report.n_sequences, report.scalars] for name, report in callback.reports.items()}


def validate(rows, metric=None, mesh=None, **options):
    callback = GeneStructureCallback(metric or RegionDiscovery(CONFIG))
    strategy = ModelParallelStrategy(*mesh) if mesh else "ddp"
    devices = mesh[0] * mesh[1] if mesh else 2
    options |= {"accelerator": "cpu", "devices": devices, "strategy": strategy, "inference_mode": not mesh}
    try:
        lightning.Trainer(callbacks=[callback], **QUIET, **options).validate(Model(), rows, verbose=False)
    except ValueError as error:
        return str(error)
    return summarize_reports(callback)


def get_logged_values(strategy):
    """What a validation returns and leaves for monitors."""
    callbacks = [GeneStructureCallback(RegionDiscovery(CONFIG))]
    run = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, callbacks=callbacks, **QUIET)
    returned = run.validate(Model(), [make_loader(ROWS), make_loader(ROWS[:3])], verbose=False)
    return [returned, {name: value.item() for name, value in run.callback_metrics.items()}]


def fit(rows, metric, **options):
    """The package's warnings in two epochs, or the error and the number of training steps before it."""
    callbacks = [GeneStructureCallback(metric)]
    run = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=2, callbacks=callbacks, **QUIET, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", module="lightning|torch")
        try:
            run.fit(Model(), make_loader(ROWS), rows)
        except ValueError as error:
            return [str(error), run.global_step]
    return [str(warning.message) for warning in caught]


def validate_without_callback(rows):
    """Return the logged recall, the counted rows and the warnings that name EvalSampler, under the default sampler."""

    class LoggingModel(Model):
        def validation_step(self, batch):
            self.metric(**batch)
            self.log("recall", self.metric)

        def on_validation_epoch_end(self):
            self.row_count = self.metric.report().n_sequences

    model = LoggingModel()
    model.metric = RegionDiscovery(CONFIG, key="perfect_boundary_hit_recall")
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **QUIET)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (logged_values,) = trainer.validate(model, make_loader(rows), verbose=False)
    return [logged_values["recall"], model.row_count, sum("EvalSampler" in str(warning.message) for warning in caught)]


def run_decoding_stage(stage, rows, strategy="ddp"):
    """The genes after an epoch, and whether any scores are left; or the error."""
    callback = GeneStructureCallback(Stitched(predicting.CONFIG))
    model = predicting.PassThroughModule()
    model.allow_zero_length_dataloader_with_multiple_devices = True
    run = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, callbacks=[callback], **QUIET)
    try:
        getattr(run, stage)(model, rows)
        return [
            predicting.list_transcripts(callback.predictions()),
            predicting.has_pending_scores(callback._stitched[""]),
        ]
    except (ValueError, OSError) as error:
        return f"{type(error).__name__}: {error}"


def run_decoder_cases(rank):
    rows = predicting.make_windows("chr1", "chr2", "chr3")
    cases = {}
    full = mock.patch.object(ScoreBuffer, "store", side_effect=OSError(errno.ENOSPC, "the disk is full"))
    for stage in ("validate", "predict"):
        cases[stage] = run_decoding_stage(stage, make_loader(rows))
        cases[f"{stage}, EvalSampler"] = run_decoding_stage(stage, make_loader(rows, sampler=EvalSampler(rows)))
        cases[f"{stage}, idle rank"] = run_decoding_stage(stage, make_loader(Stream([] if rank else rows)))
        with full if rank else contextlib.nullcontext():
            cases[f"{stage}, full disk"] = run_decoding_stage(stage, make_loader(rows))
    local_rows = [] if rank else rows
    return cases | {
        "predict, no epoch on one rank": run_decoding_stage(
            "predict", make_loader(local_rows, sampler=EvalSampler(local_rows, 1, 0))
        ),
        "predict, misspelt": run_decoding_stage(
            "predict", make_loader(Stream([rows[0] | {"masks": 0}] if rank else rows))
        ),
        "predict, no windows": run_decoding_stage("predict", make_loader(ROWS)),
    }


def run_two_rank_cases(rank, directory):
    species = {name: RegionDiscovery(CONFIG) for name in ("ath", "osa")}
    plain = [{"preds": row["preds"], "target": row["target"]} for row in ROWS]
    stitched = Stitched(RegionDiscovery(CONFIG))
    cases = {
        "logged": get_logged_values("ddp"),
        "no callback, ids": validate_without_callback([row | {"ids": index} for index, row in enumerate(plain)]),
        "no callback, no ids": validate_without_callback(plain),
        "groups": validate(make_loader(ROWS), species),
        "groups, EvalSampler": validate(make_loader(ROWS, sampler=EvalSampler(ROWS)), species),
        "named loaders": validate({"osa": make_loader(plain[:1]), "ath": make_loader(plain[1:])}, species),
        "sharded stream": validate(make_loader(Stream(ROWS[rank::2]))),
        "None on one rank": validate(make_loader(Stream([{"skip": 1}] if rank else ROWS))),
        "unknown group on one rank": validate(
            make_loader(Stream([{**ROWS[0], "groups": "zma"}] if rank else ROWS)), species
        ),
        "warnings": fit(make_loader(Stream([{**plain[0], "starts": 0}] if rank else plain)), RegionDiscovery(CONFIG)),
        "doubts": fit(make_loader(plain), GeneStructureMetrics(CONFIG)),
        "bad label": fit(make_loader(Stream([{**ROWS[0], "target": TARGET[0] + 7}] if rank else ROWS)), species),
        "bad label, idle rank": fit(
            make_loader(Stream([{**ROWS[0], "target": TARGET[0] + 7}] if rank else [])), species
        ),
        "windows disagree": fit(make_loader([{**row, "ids": "chr1", "starts": 0} for row in plain[:2]]), stitched),
        "resumed": interrupt_and_resume(directory, "step", devices=2, strategy="ddp"),
        "whole stream": validate(make_loader(Stream(ROWS[::-1] if rank else ROWS))),
        "no sampler": validate(make_loader(ROWS), use_distributed_sampler=False),
        "tensor": validate(make_loader(ROWS), mesh=(1, 2)),
        "tensor, sanity check": fit(
            make_loader(plain), GeneStructureMetrics(CONFIG), strategy=ModelParallelStrategy(1, 2)
        ),
        "tensor, stream": validate(make_loader(Stream(ROWS)), mesh=(1, 2)),
        "tensor, own EvalSampler": validate(make_loader(ROWS, sampler=EvalSampler(ROWS, 1, 0)), mesh=(1, 2)),
        "tensor, EvalSampler": validate(make_loader(ROWS, sampler=EvalSampler(ROWS)), mesh=(1, 2)),
        "tensor, sharded stream": validate(make_loader(Stream(ROWS[rank::2])), mesh=(1, 2)),
    }
    if torch.__version__ >= "2.6":  # before, FSDP2 needs a GPU
        cases["fsdp"] = validate(make_loader(ROWS), mesh=(2, 1))
        cases["fsdp, EvalSampler"] = validate(make_loader(ROWS, sampler=EvalSampler(ROWS)), mesh=(2, 1))
    return cases | run_decoder_cases(rank)


def run_four_rank_cases(rank, directory):
    return {"tensor and data": validate(make_loader(ROWS), mesh=(2, 2))}


def run_rank(rank, cases, size, port, directory):
    faulthandler.dump_traceback_later(120, exit=True)  # a rank that hangs ignores SIGTERM
    environment = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    os.environ.update({name: str(value) for name, value in environment.items()})
    Path(directory, str(rank)).write_text(json.dumps(cases(rank, directory)))
    torch.distributed.barrier()


def launch_ranks(cases, size):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.start_processes(run_rank, (cases, size, port, directory), size, start_method="fork")
        rank_results = [json.loads(Path(directory, str(rank)).read_text()) for rank in range(size)]
    return {name: [results[name] for results in rank_results] for name in rank_results[0]}


def run_fork_cases():
    windows = [{**row, "ids": f"chr{index}", "starts": 0} for index, row in enumerate(ROWS)]
    callback = GeneStructureCallback({name: Stitched(RegionDiscovery(CONFIG)) for name in ("ath", "osa")})
    run = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp_fork", max_epochs=1, callbacks=[callback], **QUIET
    )
    run.fit(Model(), make_loader(ROWS), make_loader(windows))
    first = summarize_reports(callback)
    run.validate(Model(), make_loader(windows[1:]), verbose=False)
    with tempfile.TemporaryDirectory() as directory:
        for name in ("ath", "osa"):
            callback.predictions(name).write(Path(directory, f"{name}.gff3"))
        genes = {path.stem: path.read_text() for path in Path(directory).iterdir()}
    decoded_result = run_decoding_stage(
        "validate", make_loader(predicting.make_windows("chr1", "chr2", "chr3")), "ddp_fork"
    )
    callback = GeneStructureCallback(Stitched(predicting.CONFIG, keep_scores=True))
    run = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp_fork", callbacks=[callback], **QUIET)
    run.validate(predicting.PassThroughModule(), make_loader(predicting.make_windows("chr1", "chr2")), verbose=False)
    tuned = callback.last_metric().tune({"gene_penalty": [0, 10_000]}, "gene_recall", progress=False).trials["value"]
    return {
        "fork, tuned": [tuned, callback.report.scalars["gene_recall"]],
        "fork": [first],
        "fork, genes": genes,
        "fork, logged": [get_logged_values("ddp_fork")],
        "validate, fork": [decoded_result],
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    RegionDiscovery(CONFIG).update(PREDS, TARGET)  # loads the kernels once for all ranks
    warm = Stitched(predicting.CONFIG)
    warm.update(**next(iter(make_loader(predicting.make_windows("chr1")))))
    warm.report()
    Path(sys.argv[1]).write_text(
        json.dumps(launch_ranks(run_two_rank_cases, 2) | launch_ranks(run_four_rank_cases, 4) | run_fork_cases())
    )
