"""Synchronization across Gloo ranks. Three processes run every scenario once, and the tests check their results."""

import datetime
import pickle

import pytest
import torch
import torch.distributed as dist
from helpers import run_ranks
from subjects import CONFIG, NAMES, PREDS, build_subject, make_subject_batch, make_updated_subject, to_floats

from gtbench_torch import LabelConfig, evaluate
from gtbench_torch.distributed import EvalSampler

#: The ranks of a group, and the boundaries of their shards. In the second entry, the shard of rank 1 is empty.
SHARDINGS = [((0, 1, 2), (0, 3, 14, 21)), ((0, 1, 2), (0, 8, 8, 21)), ((1, 2), (0, 1, 21)), ((2,), (0, 21))]


def get_error_message(call):
    try:
        call()
    except ValueError as error:
        return str(error)


def count_collectives(call):
    before = dist.group.WORLD._get_sequence_number_for_group()
    call()
    return dist.group.WORLD._get_sequence_number_for_group() - before


def run_scenarios(rank, name, groups):
    for ranks, boundaries in SHARDINGS:
        for details in (False, True) if rank in ranks else ():
            metric = build_subject(name, details=details, process_group=groups[ranks]).clone()
            first, stop = boundaries[ranks.index(rank) :][:2]
            if stop > first:
                metric.update(**make_subject_batch(name, first, stop))
            metric.compute()  # must not modify the local state
            yield (boundaries, details), (to_floats(metric.compute()), metric.report().to_dict())

    shard = 7 * rank, 7 * rank + 7
    metric = make_updated_subject(name, *shard, details=True)
    yield "collectives", (count_collectives(metric.compute), count_collectives(metric.report))
    with metric.sync_context():
        yield "synced", metric.report().to_dict()
    yield "forward", to_floats(metric(**make_subject_batch(name, *shard))) if rank == 0 else None
    yield "local", to_floats(make_updated_subject(name, *shard, sync_on_compute=False).compute())

    if rank == 1:
        metric.update(**{**make_subject_batch(name), "preds": PREDS * 0 + 9})
    yield "deferred error", [get_error_message(metric.compute), get_error_message(metric.report)]
    metric.reset()
    metric.update(**make_subject_batch(name, *shard))
    with torch.inference_mode():
        yield "recovered", to_floats(metric.compute())

    config_with_utr = LabelConfig(background_label=0, cds_label=1, intron_label=2, utr_label=3, evaluation_scope="cds")
    yield "mismatch", get_error_message(build_subject(name, config_with_utr if rank == 2 else CONFIG).compute)


def run_rank(rank, directory):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/store", datetime.timedelta(seconds=120), 3, rank)
    groups = {ranks: dist.new_group(ranks) for ranks in dict(SHARDINGS)}
    rank_results = {name: dict(run_scenarios(rank, name, groups)) for name in NAMES}
    metric = build_subject("RegionDiscovery")
    rank_results["mixed calls"] = get_error_message(metric.report if rank else metric.compute)
    rank_results["sampler"] = list(EvalSampler(range(20)))
    if rank == 0:
        rank_results["evaluate"] = evaluate(PREDS, PREDS, CONFIG).n_sequences
    (directory / f"{rank}.pickle").write_bytes(pickle.dumps(rank_results))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    run_ranks(run_rank, 3, directory)
    return [pickle.loads((directory / f"{rank}.pickle").read_bytes()) for rank in range(3)]


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


@pytest.mark.parametrize("details", [False, True])
def test_any_sharding_gives_the_results_of_one_process(ranks, name, details):
    single_process_metric = make_updated_subject(name, details=details)
    expected = to_floats(single_process_metric.compute()), single_process_metric.report().to_dict()
    for members, boundaries in SHARDINGS:
        for rank in members:
            assert ranks[rank][name][boundaries, details] == expected


def test_a_sync_is_two_collectives_and_one_more_for_records(ranks, name):
    assert ranks[0][name]["collectives"] == (3 if name == "Stitched" else 2, 3)


def test_sync_context_is_global_and_forward_is_local(ranks, name):
    assert ranks[1][name]["synced"] == make_updated_subject(name, details=True).report().to_dict()
    assert ranks[0][name]["forward"] == ranks[0][name]["local"] == to_floats(make_updated_subject(name, 0, 7).compute())


def test_invalid_input_on_one_rank_raises_on_all(ranks, name):
    for rank_results in ranks:
        assert all("preds holds 9" in message for message in rank_results[name]["deferred error"])
        assert rank_results[name]["recovered"] == to_floats(make_updated_subject(name).compute())
        assert "ranks [2] configure this metric unlike rank 0" in rank_results[name]["mismatch"]
        assert "all must make the same calls" in rank_results["mixed calls"]


def test_evaluate_and_the_sampler_under_ranks(ranks):
    assert ranks[0]["evaluate"] == 21
    assert [rank_results["sampler"] for rank_results in ranks] == [
        list(range(7)),
        list(range(7, 14)),
        list(range(14, 20)),
    ]


@pytest.mark.parametrize("size", [0, 1, 21])
def test_the_sampler_never_repeats(size):
    shards = [EvalSampler(range(size), 4, rank) for rank in range(4)]
    assert [index for shard in shards for index in shard] == list(EvalSampler(range(size))) == list(range(size))
    assert max(map(len, shards)) - min(map(len, shards)) <= 1
    with pytest.raises(ValueError, match="rank must be from 0 to 3"):
        EvalSampler(range(size), 4, 4)
