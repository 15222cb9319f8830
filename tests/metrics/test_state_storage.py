"""How the records of a metric are freed, sent to other processes, shared in collections, and stored."""

import gc
import multiprocessing.reduction
import os
import pickle
import sys
import weakref

import pytest
import torch
from helpers import shrink_limits
from subjects import build_subject, make_updated_subject
from torchmetrics import MetricCollection
from window_cases import feed_items, list_genes, make_chromosome

from gtbench_torch import GeneMatch, Stitched

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def chromosome(tmp_path_factory):
    return make_chromosome(tmp_path_factory.mktemp("genome"), 3)


@pytest.mark.parametrize("keep_scores", [False, True])
@pytest.mark.parametrize("duplicate", [lambda metric: metric, lambda metric: metric.clone()], ids=["new", "clone"])
def test_dropped_metric_frees_its_scores_without_the_garbage_collector(chromosome, keep_scores, duplicate):
    metric = duplicate(chromosome.make_metric(chromosome.decode_whole(), keep_scores, details=True))
    feed_items(metric, chromosome.make_items(100)).compute()  # compiling leaves reference cycles through its frames
    metric.reset()
    gc.disable()
    try:
        feed_items(metric, chromosome.make_items(100)).compute()
        metric.predictions()
        records = [weakref.ref(record) for record in metric._records]
        del metric
        assert [record() for record in records] == [None] * len(records) != []
    finally:
        gc.enable()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["scores", "labels", "details"])
def test_pickling_for_another_process_opens_no_file_descriptor_per_record(chromosome, kind):
    if kind == "scores":
        metric = feed_items(chromosome.make_metric(chromosome.decode_whole()), chromosome.make_items(20), 2)
    else:
        metric = build_subject("Stitched") if kind == "labels" else build_subject("GeneMatch", details=True)
        for index in range(300):
            arguments = {"ids": index, "starts": [0]} if kind == "labels" else {}
            metric.update(torch.ones(1, 9), torch.ones(1, 9), **arguments)
    descriptor_count = len(os.listdir("/proc/self/fd"))
    pickled = multiprocessing.reduction.ForkingPickler.dumps(metric)
    assert len(os.listdir("/proc/self/fd")) - descriptor_count < 10
    assert repr(pickle.loads(pickled).report().to_dict()) == repr(metric.report().to_dict())


@pytest.mark.parametrize("order", [(False, True), (True, False)])
def test_collection_does_not_fuse_metrics_that_differ_in_keep_scores(chromosome, order):
    reference = chromosome.decode_whole()
    metrics = {
        name: chromosome.make_metric(reference, keep_scores, prefix=name)
        for name, keep_scores in zip("ab", order, strict=True)
    }
    collection = MetricCollection(metrics)
    with shrink_limits(500):
        for batch in torch.utils.data.DataLoader(chromosome.make_items(100), 8):
            collection.update(**batch)
    assert len(collection.compute_groups) == 2
    metric_with_scores = collection["ab"[order.index(True)]]
    assert list_genes(metric_with_scores.predictions(decoder=chromosome.decoder)) == list_genes(reference)


@pytest.mark.parametrize("has_decoder", [False, True])
def test_state_without_one_of_its_records_is_rejected(chromosome, has_decoder):
    reference = chromosome.decode_whole()
    metric = (
        chromosome.make_metric(reference)
        if has_decoder
        else Stitched(GeneMatch(chromosome.decoder.label_config), reference)
    )
    feed_items(metric, chromosome.make_items(1500), 3).persistent(True)
    (counts_name, counts), (records_name, records) = metric.state_dict().items()
    assert len(records) > 4
    for missing_index in range(len(records)):
        with pytest.raises(ValueError, match="the state is damaged"):
            metric.load_state_dict(
                {counts_name: counts, records_name: records[:missing_index] + records[missing_index + 1 :]}
            )
    with pytest.raises(ValueError, match="the state is damaged"):
        metric.load_state_dict({counts_name: counts, records_name: ()})


@pytest.mark.parametrize("kind", ["details", "pending scores"])
def test_distributed_checkpoint_restores_the_records(chromosome, kind, tmp_path):
    import torch.distributed.checkpoint as checkpoint

    if kind == "details":
        saved = make_updated_subject("GeneMatch", details=True)
        loaded = build_subject("GeneMatch", details=True)
    else:
        saved, loaded = (chromosome.make_metric(chromosome.decode_whole(), details=True) for _ in range(2))
        feed_items(saved, chromosome.make_items(100))
    modules = [torch.nn.ModuleDict({"metric": metric}) for metric in (saved, loaded)]
    for metric in (saved, loaded):
        metric.persistent(True)
    checkpoint.save(modules[0].state_dict(), checkpoint_id=tmp_path)
    checkpoint.load(state := modules[1].state_dict(), checkpoint_id=tmp_path)
    modules[1].load_state_dict(state)
    assert repr(loaded.report().to_dict()) == repr(saved.report().to_dict())
    assert repr(loaded.report().per_gene) == repr(saved.report().per_gene)


def test_metric_state_can_be_assigned_to_another_metric(chromosome):
    source = feed_items(chromosome.make_metric(), chromosome.make_items(100))
    destination = chromosome.make_metric()
    for name, value in source.metric_state.items():
        setattr(destination, name, value)
    assert list_genes(destination.predictions()) == list_genes(chromosome.decode_whole())


@pytest.mark.parametrize("early_decoding_length", [0, 10**8])
def test_merged_scores_that_were_not_kept_are_rejected_at_any_size(chromosome, early_decoding_length):
    metric = chromosome.make_metric(keep_scores=True)
    with shrink_limits(500, early_decoding_length=early_decoding_length):
        metric.merge_state(feed_items(chromosome.make_metric(), chromosome.make_items(100)))
    for call in (
        lambda: metric.predictions(decoder=chromosome.decoder),
        lambda: metric.probabilities("chr1", 0, 9, "+"),
    ):
        with pytest.raises(ValueError, match="have no scores"):
            call()
    assert list_genes(metric.predictions()) == list_genes(chromosome.decode_whole())
