"""The callback with a decoder under Stitched: trainer.predict, and how long scores are kept."""

import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from predicting import (
    CONFIG,
    PassThroughModule,
    decode_full_sequences,
    find_pending_ids,
    has_pending_scores,
    list_transcripts,
    make_windows,
    simulate_sequence,
)
from test_lightning import make_trainer
from torch.utils.data import DataLoader

from gtbench_torch import Annotation, GeneMatch, GenomeWindows, Stitched
from gtbench_torch._limits import LIMITS
from gtbench_torch.lightning import GeneStructureCallback
from gtbench_torch.metrics._stitched import score_buffer

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")


def make_loader(rows):
    return DataLoader(rows, batch_size=5)


def make_reference(name):
    return Annotation.from_labels({name: simulate_sequence(name)[0]}, CONFIG)


def predict(metric, loaders):
    callback = GeneStructureCallback(metric)
    run = make_trainer(callbacks=[callback])
    run.predict(PassThroughModule(), loaders, return_predictions=False)
    assert (run.callback_metrics, callback.reports, callback.report) == ({}, {}, None)
    return callback


def test_predict_annotates_a_genome_that_has_no_annotation(tmp_path):
    _, dna, scores = simulate_sequence("chr1")
    (tmp_path / "new.fa").write_text(">chr1\n" + "".join("ACGT"[base] for base in dna))
    new = GenomeWindows(tmp_path / "new.fa", None, CONFIG, length=512, strands="+")

    class Stored(PassThroughModule):
        def predict_step(self, batch):
            return {"preds": scores[(batch["starts"][:, None] + torch.arange(512)) * batch["mask"]], **batch}

    callback = GeneStructureCallback(Stitched(CONFIG))
    make_trainer(callbacks=[callback]).predict(Stored(), make_loader(new), return_predictions=False)
    assert list_transcripts(callback.predictions()) == decode_full_sequences("chr1")


def test_predict_joins_all_loaders_and_ignores_target_and_reference():
    rows = make_windows("chr1", "chr2", target="not labels", targets=0)
    callback = predict(
        Stitched(CONFIG, reference=make_reference("chr3")), [make_loader(rows[::2]), make_loader(rows[1::2])]
    )
    for each in (callback, pickle.loads(pickle.dumps(callback))):
        assert list_transcripts(each.predictions()) == decode_full_sequences("chr1", "chr2")


def test_predict_splits_groups_and_skips_row_metrics():
    metrics = {"ath": Stitched(CONFIG), "osa": Stitched(CONFIG), "zma": GeneMatch(CONFIG), "sly": Stitched(CONFIG)}
    mixed = make_windows("chr2", groups="osa") + make_windows("chr3", groups="zma") + make_windows("chr3", groups="ath")
    callback = predict(
        metrics, {"ath": make_loader(make_windows("chr1")), "mixed": make_loader(mixed[::2] + mixed[1::2])}
    )
    assert list_transcripts(callback.predictions("ath")) == decode_full_sequences("chr1", "chr3")
    assert list_transcripts(callback.predictions("osa")) == decode_full_sequences("chr2")
    with pytest.raises(ValueError, match=r"or trainer\.predict\(\) with a predict_step that returns"):
        callback.predictions("sly")


def test_the_genes_are_those_of_the_last_epoch_with_windows():
    callback = GeneStructureCallback({"ath": Stitched(CONFIG, reference=make_reference("chr1"))})
    run = make_trainer(callbacks=[callback])
    held_out = {"ath": make_loader(make_windows("chr1"))}
    (before,) = run.validate(PassThroughModule(), held_out, verbose=False)
    for other in (torch.ones(2), {"preds": 1, "ids": 1}, {"preds": 1, "ids": 1, "starts": None}):
        assert (
            len(
                run.predict(
                    PassThroughModule(), DataLoader([other] * 2, batch_size=None, collate_fn=lambda sample: sample)
                )
            )
            == 2
        )
        assert list_transcripts(callback.predictions("ath")) == decode_full_sequences("chr1")
    for name in ("chr2", "chr3"):
        run.predict(PassThroughModule(), {"ath": make_loader(make_windows(name))}, return_predictions=False)
        assert list_transcripts(callback.predictions("ath")) == decode_full_sequences(name)
    assert run.validate(PassThroughModule(), held_out, verbose=False) == [before]
    assert list_transcripts(callback.predictions("ath")) == decode_full_sequences("chr1")


def test_predict_leaves_a_metric_of_rows_alone(monkeypatch):
    """The step returns the misspelt key "masks", which would raise if a batch were dispatched to the metric."""
    update = mock.Mock()
    monkeypatch.setattr(GeneMatch, "update", update)
    callback = GeneStructureCallback(GeneMatch(CONFIG))
    rows = make_windows("chr1", masks=0)
    run = make_trainer(callbacks=[callback])
    outputs = run.predict(PassThroughModule(), make_loader(rows))
    assert torch.cat([output["starts"] for output in outputs]).tolist() == [row["starts"] for row in rows]
    update.assert_not_called()
    assert (run.callback_metrics, callback.reports, callback.report) == ({}, {}, None)
    with pytest.raises(ValueError, match="only a Stitched metric keeps the predicted genes"):
        callback.predictions()


@pytest.mark.parametrize(
    ("extra", "message"), [({"masks": 0}, "predict_step returned 'masks'"), ({"ids": "chr1"}, "different bases")]
)
def test_predict_rejects_invalid_windows(extra, message):
    with pytest.raises(ValueError, match=message):
        predict(Stitched(CONFIG), make_loader(make_windows("chr1", "chr2", **extra)))


@pytest.fixture
def open_files(monkeypatch):
    """Sends all scores to files, and counts the new ones that are open, with no help from the garbage collector."""
    monkeypatch.setattr(LIMITS, "resident_bytes", 0)
    earlier = list(score_buffer._files)
    gc.disable()
    yield lambda: len(score_buffer._files) - len(earlier)
    gc.enable()


def test_no_scores_are_held_between_epochs(open_files):
    open_file_counts = []

    class Watches(PassThroughModule):
        def on_train_epoch_start(self):
            open_file_counts.append(("train", open_files()))

        def on_validation_batch_start(self, batch, batch_idx, dataloader_idx=0):
            if (batch_idx, dataloader_idx) == (1, 0):
                open_file_counts.append(("val", open_files()))

    callback = GeneStructureCallback(Stitched(CONFIG))
    loaders = [make_loader(make_windows(name)) for name in ("chr1", "chr2")]
    run = make_trainer(callbacks=[callback], max_epochs=2)
    run.fit(Watches(), make_loader([0]), loaders)
    assert open_file_counts == [("val", 1), ("train", 0), ("val", 1), ("train", 0), ("val", 1)]
    for stage, names in ((run.test, ["chr2"]), (run.predict, ["chr1", "chr2"])):
        stage(PassThroughModule(), loaders)
        assert (open_files(), list_transcripts(callback.predictions())) == (0, decode_full_sequences(*names))


@pytest.mark.parametrize("stage", ["validate", "predict"])
def test_an_epoch_that_fails_frees_its_scores(open_files, stage):
    rows = make_windows("chr1")[:5] + make_windows("chr1", masks=0)[5:10]
    run = make_trainer(callbacks=[GeneStructureCallback(Stitched(CONFIG))])
    with pytest.raises(ValueError, match="call it 'mask'"):
        getattr(run, stage)(PassThroughModule(), make_loader(rows))
    assert open_files() == 0


@pytest.mark.parametrize("stage", ["validate", "predict"])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_strand_is_decoded_once_it_has_its_n_windows(monkeypatch, stage, grouped):
    monkeypatch.setattr(LIMITS, "early_decoding_length", 0)
    update = Stitched._update
    pending_ids = []

    def watched(self, *arguments):
        update(self, *arguments)
        pending_ids.append(find_pending_ids(self))

    monkeypatch.setattr(Stitched, "_update", watched)
    rows = make_windows("chr1", "chr2")
    metric = Stitched(CONFIG)
    if grouped:  # every batch has rows of both
        metric = dict.fromkeys(("ath", "osa"), metric)
        rows = [row | {"groups": group} for row in rows for group in metric]
    callback = GeneStructureCallback(metric)
    getattr(make_trainer(callbacks=[callback]), stage)(PassThroughModule(), make_loader(rows))
    assert (pending_ids[0], pending_ids[-1]) == ({"chr1"}, {"chr2"})
    assert list_transcripts(callback.predictions("osa" if grouped else None)) == decode_full_sequences("chr1", "chr2")


def test_the_main_process_gets_the_decoded_genes_after_ddp_spawn():
    callback = GeneStructureCallback(
        {"ath": Stitched(CONFIG, reference=make_reference("chr1")), "osa": Stitched(CONFIG)}
    )
    run = make_trainer(callbacks=[callback], strategy="ddp_spawn", devices=2)
    run.predict(
        PassThroughModule(),
        {"ath": make_loader(make_windows("chr2", "chr3")), "osa": make_loader(make_windows("chr1"))},
    )
    assert list_transcripts(callback.predictions("ath")) == decode_full_sequences("chr2", "chr3")
    assert list_transcripts(callback.predictions("osa")) == decode_full_sequences("chr1")
    assert not any(map(has_pending_scores, callback._stitched.values()))


def test_the_callback_hands_over_its_last_epoch_and_frees_the_one_before():
    callback = GeneStructureCallback(Stitched(CONFIG, make_reference("chr1"), keep_scores=True))
    run = make_trainer(callbacks=[callback])
    rows = make_loader(make_windows("chr1"))
    run.validate(PassThroughModule(), rows, verbose=False)
    first = weakref.ref(callback.last_metric()._records[1])
    report = callback.report
    gc.disable()
    try:
        run.validate(PassThroughModule(), rows, verbose=False)
    finally:
        gc.enable()
    assert first() is None and report.errors() == callback.report.errors()
    assert callback.last_metric().tune({"gene_penalty": [0]}).value == callback.report.scalars["locus_f1"]
