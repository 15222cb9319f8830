"""`Stitched` decodes `GenomeWindows` incrementally on the metric's device, with the genes of one decoder call."""

import contextlib
import pickle
import random
import statistics
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import run_ranks, shrink_limits
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated_cuda import SimulatedCuda, simulated_cuda, simulated_launches, simulated_nccl
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, DistributedSampler
from window_cases import CONFIG, TWO_STRANDS, feed_items, list_genes, make_chromosome

from gtbench_torch import GeneMatch, LabelConfig, Report, Stitched, simulate
from gtbench_torch._consistency.sampling import SamplingSchedule
from gtbench_torch.distributed import EvalSampler
from gtbench_torch.metrics._stitched.records import PendingScores, select_records

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error:.*back end cannot run")

SCHEMES = [(CONFIG, 3), (LabelConfig.preset("tiberius"), 15), (LabelConfig.preset("helixer"), 4), (TWO_STRANDS, 5)]
GPU = torch.device("cuda:0")
with_simulated_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="simulated tables would stay in real caches")


def count_pending_positions(metric):
    records = select_records(metric._records, PendingScores)
    return sum(int((record.intervals.end - record.intervals.start).sum()) for record in records)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("genomes")


@settings(max_examples=60)
@given(
    seed=st.integers(0, 1000),
    scheme=st.sampled_from(SCHEMES),
    window=st.sampled_from([(64, 32), (100, 100), (90, 33), (400, 200)]),
    batch_size=st.sampled_from([2, 7]),
    order=st.sampled_from(["forward", "backward", "shuffled", "blocks swapped"]),
    segment_length=st.sampled_from([29, 200, 5000]),
    lookahead_length=st.sampled_from([1, 50]),
    options=st.sampled_from([{}, {"use_dna": False}, {"gene_penalty": 3, "min_intron": 30}]),
)
def test_tiny_segments_give_the_genes_of_one_call(
    directory, seed, scheme, window, batch_size, order, segment_length, lookahead_length, options
):
    chromosome = make_chromosome(directory, seed, 2000, *scheme, long_length=300, **options)
    items = chromosome.make_items(*window)
    items = {
        "forward": items,
        "backward": items[::-1],
        "shuffled": random.Random(seed).sample(items, len(items)),
        "blocks swapped": items[len(items) // 4 :] + items[: len(items) // 4],
    }[order]
    expected = feed_items(chromosome.make_metric(), items, 1000).predictions()
    with shrink_limits(segment_length, lookahead_length=lookahead_length, early_decoding_length=300):
        actual = feed_items(chromosome.make_metric(), items + items[:1], batch_size).predictions()
    assert list_genes(actual) == list_genes(chromosome.decode_whole()) != []
    assert list(map(tuple, actual.transcripts)) == list(map(tuple, expected.transcripts))  # with phase and confidence


@pytest.mark.parametrize("length", [20_000, 80_000])
@pytest.mark.parametrize("scheme", SCHEMES[1::2])
def test_pending_scores_do_not_grow_with_the_chromosome(directory, length, scheme):
    chromosome = make_chromosome(directory, 1, length, *scheme)
    metric = chromosome.make_metric()
    max_pending = 0
    with (
        shrink_limits(
            2000, early_decoding_length=2000, min_proof_radius=256, max_proof_radius=1000, resident_bytes=10**9
        ),
    ):
        for batch in DataLoader(chromosome.make_items(200), 5):
            metric.update(**batch)
            max_pending = max(max_pending, count_pending_positions(metric))
        assert list_genes(metric.predictions()) == list_genes(chromosome.decode_whole())
    assert max_pending < 7000


def test_margins_do_not_keep_their_batches(directory):
    chromosome = make_chromosome(directory, 1, 60_000, *SCHEMES[1])
    regions = [[("chr1", start, start + 12_000)] for start in range(100, 48_000, 15_000)]
    items = [item for region in regions for item in chromosome.make_items(200, regions=region)]
    with shrink_limits(2000, min_proof_radius=512, max_proof_radius=1000):
        metric = feed_items(chromosome.make_metric(), items, 119)  # a batch for each region and strand
        assert count_pending_positions(metric) < 12_000 + 7 * 4000  # the last batch, and margins
        assert list_genes(metric.predictions()) == list_genes(
            chromosome.decode_whole([region for (region,) in regions])
        )


def test_epoch_of_many_segments_gives_the_counts_of_the_cpu(engine, directory):
    length = 900 if engine.simulated or engine.backend == "torch" else 30_000
    chromosome = make_chromosome(directory, 1, length, *SCHEMES[1], long_length=60)
    items = chromosome.make_items(length // 9)
    reference = chromosome.decode_whole().filter(lambda gene: gene.exons[0][0] % 3)
    expected = feed_items(chromosome.make_metric(reference, backend="numba"), items).report()
    metric = chromosome.make_metric(reference, backend=engine.backend).to(engine.device)
    limits = {"early_decoding_length": length // 2, "min_proof_radius": 100, "resident_bytes": 31 * length // 2}
    with shrink_limits(length // 4, **limits):
        assert count_pending_positions(feed_items(metric, items)) < 2 * length
        assert metric.report().to_dict() == expected.to_dict()
    assert 0 < expected.scalars["locus_f1"] < 1


# The host and the device


class HostTraffic(SimulatedCuda):
    """Also counts the bytes that are copied to the host."""

    host_bytes = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        source = args[1] if func.__name__ == "copy_" else args[0] if args else None
        is_on_gpu = isinstance(source, torch.Tensor) and hasattr(source.untyped_storage(), "simulated_device")
        result = super().__torch_function__(func, types, args, kwargs)
        is_on_host = not (isinstance(result, torch.Tensor) and hasattr(result.untyped_storage(), "simulated_device"))
        if is_on_gpu and is_on_host and func.__name__ in ("cpu", "to", "tolist", "item", "copy_"):
            self.host_bytes += source.nbytes
        return result


class OperationCounter(TorchDispatchMode):
    """Counts the tensor operations that are no views and no allocations, outside the simulator."""

    count = 0
    is_paused = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not (self.is_paused or func.is_view or "empty" in func.__name__)
        return func(*args, **(kwargs or {}))


@with_simulated_cuda
def test_scores_stay_on_the_gpu(tmp_path):
    """The kernels' simulator is too slow for so many positions, so here the torch back end decodes."""
    track = simulate.simulate_genome(120_000)
    chromosome = make_chromosome(tmp_path, 0, 10, min_intron=20)
    chromosome.dna = torch.from_numpy(simulate.simulate_dna(track))
    scores = simulate.simulate_scores(track)
    chromosome.path.write_text(">chr1\n" + "".join("ACGT"[base] for base in chromosome.dna.tolist()))
    chromosome.scores = {"+": torch.from_numpy(scores)}
    items = chromosome.make_items(8192)
    reference = chromosome.decode_whole()
    with (
        mock.patch("simulated_cuda.SimulatedCuda", HostTraffic),
        simulated_cuda() as cuda,
        shrink_limits(
            40_000, early_decoding_length=40_000, min_proof_radius=500, max_proof_radius=500, resident_bytes=10**9
        ),
    ):
        metric = chromosome.make_metric(reference, backend="torch").to(GPU)
        feed_items(metric, items)
        assert {record.data.device for record in select_records(metric._records, PendingScores)} == {GPU}
        assert count_pending_positions(metric) < 60_000
        assert metric.compute()["locus_f1"] == 1
    assert 0 < cuda.host_bytes < 0.5 * len(track)


@with_simulated_cuda
@pytest.mark.parametrize("has_reference", [False, True])
def test_update_synchronizes_once_and_launches_few_kernels(directory, has_reference, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(SamplingSchedule, "INITIAL_POSITIONS", 4 * 400)  # one batch, as at the usual sizes
    chromosome = make_chromosome(directory, 1, 3000, *SCHEMES[1])
    items = [item | {"target": torch.zeros(400, dtype=torch.int64)} for item in chromosome.make_items(400)]
    wait_counts = []
    operation_counts = []
    with simulated_cuda() as cuda, simulated_launches(cuda) as gpu:
        metric = chromosome.make_metric(chromosome.decode_whole() if has_reference else None, backend="triton").to(GPU)
        for batch in DataLoader(items, 4):
            batch = {key: value.to(GPU) if key != "ids" else value for key, value in batch.items()}
            cuda.waits.clear()
            launch_count = len(gpu.launches)
            with OperationCounter() as operations, pause_in_simulator(operations):
                metric.update(**batch)
            wait_counts.append(len(cuda.waits))
            operation_counts.append(operations.count + len(gpu.launches) - launch_count)
    assert statistics.median(wait_counts) == 1
    assert statistics.median(operation_counts) <= 15


@contextlib.contextmanager
def pause_in_simulator(counter):
    """Exclude the simulator's launches, and its poisoning of new tensors, from `counter`."""
    from gtbench_torch._ops.triton_launch import Kernel

    def pause(function):
        def call(*arguments, **keywords):
            with mock.patch.object(counter, "is_paused", True):
                return function(*arguments, **keywords)

        return call

    with mock.patch.object(Kernel, "__call__", pause(Kernel.__call__)), mock.patch("torch.empty", pause(torch.empty)):
        yield


# Ranks

RANK_COUNT = 3


def run_rank(rank, directory):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", init_method=(directory / "rendezvous").as_uri(), rank=rank, world_size=RANK_COUNT)
    (directory := directory / str(rank)).mkdir()
    results = {}
    for seed in range(8):
        # With two strands, rank 1 begins in the plus strand's run of N. With one, rank 2 does.
        chromosome = make_chromosome(directory, seed, 6000, *SCHEMES[seed % 4], long_length=2400 if seed > 3 else 500)
        items = chromosome.make_items(100)
        for sampler in (EvalSampler(items), DistributedSampler(items)):
            with shrink_limits(700, early_decoding_length=600):
                metric = feed_items(chromosome.make_metric(), [items[index] for index in sampler])
                results[seed, type(sampler).__name__] = list_genes(metric.predictions())

    chromosome = make_chromosome(directory, 1, 60_000, *SCHEMES[1])
    items = chromosome.make_items(200)
    device = torch.device("cuda", rank)
    for sampler in (EvalSampler(items), DistributedSampler(items, shuffle=False)):
        with (
            shrink_limits(8000, early_decoding_length=8000, min_proof_radius=256, max_proof_radius=1000),
            mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange,
        ):
            metric = feed_items(chromosome.make_metric(), [items[index] for index in sampler], 16)
            assert list_genes(metric.predictions()) == list_genes(chromosome.decode_whole())
        results[type(sampler).__name__] = [len(call.args[0]) for call in exchange.call_args_list]

    chromosome = make_chromosome(directory, 1, 500, long_length=20)
    items = chromosome.make_items(100)[rank::RANK_COUNT]
    if not torch.cuda.is_available():
        with simulated_cuda() as cuda, simulated_nccl(cuda, device):
            metric = feed_items(chromosome.make_metric(backend="torch").to(device), items)
            assert list_genes(metric.predictions()) == list_genes(chromosome.decode_whole())
    metric = feed_items(chromosome.make_metric(keep_scores=rank == 0), items)
    assert list_genes(metric.predictions()) == list_genes(chromosome.decode_whole())
    items[0]["dna"] = (items[0]["dna"] + (rank == 1)) % 4
    with pytest.raises(ValueError, match="windows of 'chr1' give one position different bases"):
        feed_items(chromosome.make_metric(), items).predictions()
    (directory / "results").write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def rank_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    run_ranks(run_rank, RANK_COUNT, directory)
    return [pickle.loads((directory / str(rank) / "results").read_bytes()) for rank in range(RANK_COUNT)]


@pytest.mark.parametrize("sampler", ["EvalSampler", "DistributedSampler"])
@pytest.mark.parametrize("seed", range(8))
def test_ranks_give_the_genes_of_one_call_also_from_inside_an_intron_or_a_gap(rank_results, directory, seed, sampler):
    chromosome = make_chromosome(directory, seed, 6000, *SCHEMES[seed % 4], long_length=2400 if seed > 3 else 500)
    assert [results[seed, sampler] for results in rank_results] == [list_genes(chromosome.decode_whole())] * RANK_COUNT


def test_only_margins_are_sent_between_blocks(rank_results):
    received_bytes = sum(sum(results["EvalSampler"]) for results in rank_results)
    assert 0 < received_bytes < 0.03 * 2 * 60_000 * 31


def test_interleaved_scores_are_sent_once_by_segment(rank_results):
    sizes = np.array([results["DistributedSampler"] for results in rank_results])
    assert 0.5 * 2 * 60_000 * 31 < sizes.sum() < 0.9 * 2 * 60_000 * 31
    assert sizes.max() < 8000 * 31


# What windows declare


@pytest.fixture(params=[300, 10**8], ids=["early", "at the end"])
def any_size(request):
    with shrink_limits(500, early_decoding_length=request.param):
        yield


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(
    "datasets",
    [
        [[(0, 1500)], [(1500, 3000)]],
        [[(1700, 2900)], [(100, 1300)]],
        [[(0, 700), (2000, 2600)], [(900, 1800)], [(2600, 3000)]],
    ],
    ids=["touching", "apart", "interleaved"],
)
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_concatenated_regions_of_one_chromosome_equal_one_call(directory, datasets, is_shuffled):
    chromosome = make_chromosome(directory, 3)
    datasets = [[("chr1", *region) for region in regions] for regions in datasets]
    items = [item for regions in datasets for item in chromosome.make_items(100, regions=regions)]
    with warnings.catch_warnings(action="error"):  # no window is missing
        genes = feed_items(
            chromosome.make_metric(), random.Random(0).sample(items, len(items)) if is_shuffled else items
        )
        genes = genes.predictions()
    assert list_genes(genes) == list_genes(chromosome.decode_whole([region for part in datasets for region in part]))


@pytest.mark.usefixtures("any_size")
def test_overlapping_regions_are_rejected_at_any_size_unless_n_windows_is_omitted(directory):
    chromosome = make_chromosome(directory, 3)
    items = [
        item for start in (0, 1230) for item in chromosome.make_items(100, regions=[("chr1", start, start + 1770)])
    ]
    with pytest.raises(ValueError, match="other windows overlap or touch them.*leave n_windows out"):
        feed_items(chromosome.make_metric(), items).predictions()
    undeclared = [{key: value for key, value in item.items() if key != "n_windows"} for item in items]
    assert list_genes(feed_items(chromosome.make_metric(), undeclared).predictions()) == list_genes(
        chromosome.decode_whole()
    )


@pytest.mark.usefixtures("any_size")
def test_window_index_must_increase_with_the_coordinates(directory):
    chromosome = make_chromosome(directory, 3)
    items = chromosome.make_items(100)
    with pytest.raises(ValueError, match="window_index holds 59, but must be from 0 to below n_windows, 59"):
        feed_items(chromosome.make_metric(), [items[0] | {"window_index": 59}])
    items[20]["window_index"] = 40
    items[40]["window_index"] = 20
    with pytest.raises(ValueError, match="window_index does not rise"):
        feed_items(chromosome.make_metric(), items).predictions()


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(
    "change",
    [
        lambda scores: scores + torch.randn(scores.shape, generator=torch.Generator().manual_seed(0)),
        lambda scores: scores.roll(1, 0),
        lambda scores: 2 * scores,
    ],
    ids=["noise", "shift", "scale"],
)
def test_second_pass_with_other_scores_is_rejected(directory, change):
    chromosome = make_chromosome(directory, 3)
    metric = feed_items(chromosome.make_metric(), items := chromosome.make_items(100))
    feed_items(metric, [item | {"preds": change(item["preds"])} for item in items])
    with pytest.raises(ValueError, match="is repeated with other scores.*reset"):
        metric.predictions()


def test_second_pass_that_moves_one_confident_boundary_is_rejected(directory):
    chromosome = make_chromosome(directory, 3)
    labels = torch.zeros(2, 16_384, dtype=torch.int64)
    labels[0, 100:400] = 1
    labels[1, 100:403] = 1
    metric = chromosome.make_metric()
    metric.update(8 * torch.eye(3)[labels], dna=torch.zeros_like(labels), ids="chr1", starts=[0, 0])
    with pytest.raises(ValueError, match="is repeated with other scores"):
        metric.predictions()


@pytest.mark.usefixtures("any_size")
def test_repeats_that_differ_by_rounding_count_once(directory):
    chromosome = make_chromosome(directory, 3)
    metric = feed_items(chromosome.make_metric(), items := chromosome.make_items(100))
    feed_items(metric, [item | {"preds": (item["preds"] + 20).bfloat16()} for item in items], 7)
    assert list_genes(metric.predictions()) == list_genes(chromosome.decode_whole())


def test_second_pass_without_a_decoder_is_rejected_and_padding_is_not():
    target = simulate.simulate_genome(400_000)
    passes = [torch.from_numpy(simulate.flicker(target, seed, 0.001)).view(100, -1) for seed in range(2)]
    target = torch.from_numpy(target).view(100, -1)
    metric = Stitched(GeneMatch(CONFIG))
    metric.update(passes[0], target, ids="chr1", starts=range(0, 400_000, 4000))
    metric.update(passes[1][:1], target[:1], ids="chr1", starts=[0])
    assert metric.report().n_sequences == 1
    metric.update(passes[1], target, ids="chr1", starts=range(0, 400_000, 4000))
    with pytest.raises(ValueError, match="is repeated with other predictions"):
        metric.compute()


def test_second_pass_without_a_decoder_is_rejected_where_few_genes_differ():
    target = torch.from_numpy(simulate.simulate_genome(400_000)).view(100, -1)
    second_pass = torch.cat([target[:10].roll(3, 1), target[10:]])
    metric = Stitched(GeneMatch(CONFIG))
    for preds in (target, second_pass):
        metric.update(preds, target, ids="chr1", starts=range(0, 400_000, 4000))
    with pytest.raises(ValueError, match="is repeated with other predictions"):
        metric.compute()


@pytest.mark.usefixtures("any_size")
def test_missing_windows_are_counted_in_the_report_and_in_one_warning(directory, tmp_path):
    chromosome = make_chromosome(directory, 3)
    metric = chromosome.make_metric(chromosome.decode_whole())
    items = chromosome.make_items(100)
    for batch in DataLoader(items, 16, drop_last=True):
        metric.update(**batch)
    with warnings.catch_warnings(record=True, action="always") as caught:
        metric.compute()
        metric.report().save(tmp_path / "report.json")
        metric.predictions()
    message = f"{len(items) % 16} of the windows that n_windows announces did not come"
    assert sum(message in str(warning.message) for warning in caught) == 1
    for report in (metric.report(), pickle.loads(pickle.dumps(metric.report())), Report.load(tmp_path / "report.json")):
        assert any(note.startswith(message) for note in report.notes)
    feed_items(metric, items[-16:])
    assert not any("did not come" in note for note in metric.report().notes)
