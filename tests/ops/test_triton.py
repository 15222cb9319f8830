"""The Triton back end's performance guarantees: few launches and compilations, no synchronization, bounded memory."""

import ast
import functools
import importlib
import os
import pkgutil
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import triton.language as tl
from gpu_simulator import simulated_gpu
from helpers import DeviceWaits, shrink_limits
from window_cases import feed_items, list_genes, make_chromosome

import gtbench_torch
from gtbench_torch import Decoder, GeneStructureMetrics, LabelConfig, _ops, simulate
from gtbench_torch._limits import LIMITS
from gtbench_torch._ops import triton_launch
from gtbench_torch._ops.count.triton import get_compiled_program

CONFIG = LabelConfig(background_label=0, exon_label=1, intron_label=2)


def make_random_labels(row_count, length, run_length=50, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, (row_count, length // run_length + 1), generator=generator).repeat_interleave(
        run_length, 1
    )[:, :length]


def compute_torch_report(preds, target, **options):
    metric = GeneStructureMetrics(CONFIG, backend="torch")
    metric.update(preds, target, **options)
    return metric.report().to_dict()


@pytest.fixture
def gpu():
    with simulated_gpu() as simulator:
        yield simulator


def make_warm_metric(gpu, preds, target):
    """Return a reset metric that has passed its first-use check for the dtypes of `preds` and `target`."""
    metric = GeneStructureMetrics(CONFIG, backend="triton")
    metric.update(preds[:1, :20], target[:1, :20])
    metric.reset()
    gpu.launches.clear()
    return metric


@pytest.mark.any_triton
def test_an_update_meets_its_resource_budget_and_does_not_synchronize(gpu):
    preds = make_random_labels(4, 16384, 300)
    target = make_random_labels(4, 16384, 700, seed=1)
    metric = make_warm_metric(gpu, preds, target)
    with DeviceWaits.watch() as waits:
        metric.update(preds, target)
    assert waits == []
    assert metric.report().to_dict() == compute_torch_report(preds, target)
    assert len(gpu.launches) == 7
    assert [launch.name for launch in gpu.launches if launch.spill_bytes] == []
    assert max(launch.registers for launch in gpu.launches[:3]) <= 64
    assert 32 * sum(launch.warp_instructions for launch in gpu.launches) <= 50 * target.numel()
    assert 32 * sum(launch.sectors_read for launch in gpu.launches) <= 2.5 * (preds.nbytes + target.nbytes)


@pytest.mark.any_triton
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("class_last", [True, False], ids=["class last", "class first"])
def test_scores_are_read_in_vectors_at_any_alignment(gpu, dtype, class_last):
    scores = torch.nn.functional.one_hot(make_random_labels(1, 24_584, 300), 15).to(dtype)
    scores = scores if class_last else scores.mT.contiguous().mT
    target = make_random_labels(1, 24_584, 700, seed=1)
    metric = make_warm_metric(gpu, scores, target)
    for start in (0, 3):
        metric.reset()
        gpu.launches.clear()
        metric.update(scores[:, start:], target[:, start:])
        assert metric.report().to_dict() == compute_torch_report(scores[:, start:], target[:, start:])
        reader = gpu.launches[0]
        assert (len(gpu.launches), reader.spill_bytes) == (8, 0)
        assert reader.registers <= 64
        assert 32 * reader.warp_instructions <= 90 * target.numel()
        assert reader.sectors_read <= 2.5 * reader.distinct_sectors_read


@pytest.mark.any_triton
def test_a_new_length_alignment_or_slice_compiles_nothing(gpu):
    tracks = make_random_labels(5, 1001)
    metric = make_warm_metric(gpu, tracks, tracks)
    gpu.compiled.clear()
    for view in (tracks[:1, :1], tracks[:1, :16], tracks[:, :1], tracks[1:, 1:], tracks[::2, 3::2], tracks[:, :64].T):
        metric.update(view, view)
    assert gpu.compiled == []
    metric.update(tracks.to(torch.uint16), tracks.to(torch.int8))
    assert gpu.compiled == ["_encode"]  # shows that compilations are recorded


def test_noise_causes_no_atomic_contention_on_one_sector(gpu):
    """Each row adds to separate histogram copies, so a batch of 32 rows has at most 32 more atomics."""
    preds = make_random_labels(2, 16384, 1)
    target = torch.zeros(2, 16384, dtype=torch.int64)
    metric = make_warm_metric(gpu, preds, target)
    metric.update(preds, target)
    assert metric.report().to_dict() == compute_torch_report(preds, target)
    assert 100 < max(launch.max_atomics_per_sector for launch in gpu.launches) <= 2500


@pytest.mark.parametrize("shape", [(32, 16384), (1, 2**21), (2**21, 1), (64, 500_004), (1, 100_000_000)], ids=str)
def test_scratch_memory_is_bounded(gpu, monkeypatch, shape):
    tracks = torch.zeros((), dtype=torch.int64).expand(shape)
    metric = make_warm_metric(gpu, tracks, tracks)
    live_bytes = {}
    peaks = []
    gpu.execute = False  # buffers are sized before any value is read
    empty = torch.empty

    def allocate_tracked(*arguments, **options):
        tensor = empty(*arguments, **options)
        live_bytes[id(tensor)] = tensor.nbytes
        weakref.finalize(tensor, live_bytes.pop, id(tensor))
        peaks.append(sum(live_bytes.values()))
        return tensor.zero_() if tensor.numel() < 1000 else tensor

    with monkeypatch.context() as patch, DeviceWaits.watch() as waits:
        patch.setattr(torch, "empty", allocate_tracked)
        metric.update(tracks, tracks)
    assert tracks.numel() < max(peaks) <= 2 * tracks.numel() + 256e6
    assert len(waits) == (tracks.numel() > 2**21)


class TestPartitions:
    """With a partition capacity of about 2,000 runs."""

    @pytest.fixture
    def metric(self, gpu, monkeypatch):
        metric = make_warm_metric(gpu, make_random_labels(1, 20), make_random_labels(1, 20))
        monkeypatch.setattr(triton_launch, "TILING", triton_launch.TILING._replace(partition_bytes=1_310_000))
        assert 1500 < get_compiled_program(metric._pipeline.layout.program).get_run_capacity(8) < 2500
        return metric

    @pytest.mark.parametrize(
        ("max_asynchronous_length", "run_length", "launch_count"), [(2**21, 1, 20), (100, 1, 20), (100, 40, 7)]
    )
    def test_partitioned_rows_match_torch_with_the_expected_launches(
        self, gpu, metric, max_asynchronous_length, run_length, launch_count
    ):
        LIMITS.max_asynchronous_length = max_asynchronous_length
        preds = make_random_labels(7, 700, run_length)
        target = make_random_labels(7, 700, seed=1)
        with DeviceWaits.watch() as waits:
            metric.update(preds, target)
        assert len(waits) == (max_asynchronous_length == 100)
        assert len(gpu.launches) == 7 if launch_count == 7 else len(gpu.launches) > launch_count
        assert metric.report().to_dict() == compute_torch_report(preds, target)

    @pytest.mark.parametrize("max_asynchronous_length", [2**21, 100])
    def test_an_invalid_value_in_the_last_partition_adds_nothing(self, metric, max_asynchronous_length):
        LIMITS.max_asynchronous_length = max_asynchronous_length
        preds = make_random_labels(7, 700, 1).clone()
        target = make_random_labels(7, 700, seed=1)
        preds[-1, -1] = 7
        metric.update(preds, target)
        assert not metric.tp.any() and not metric.fn.any()
        with pytest.raises(ValueError, match="preds holds 7"):
            metric.compute()

    def test_a_row_that_exceeds_a_partition_matches_torch(self, metric):
        LIMITS.max_asynchronous_length = 100
        LIMITS.device_copy_chunk_size = 999
        preds = make_random_labels(2, 4000, 1)
        target = make_random_labels(2, 4000, seed=1)
        metric.update(preds, target)
        assert metric.report().to_dict() == compute_torch_report(preds, target)


@pytest.mark.parametrize("capability", [pytest.param(75, marks=pytest.mark.any_triton), 80])
def test_the_kernels_compile_for_older_gpus(capability):
    scores = torch.eye(3)[make_random_labels(2, 5000)].bfloat16()
    target = make_random_labels(2, 5000, seed=1)
    with simulated_gpu(capability=capability) as gpu:
        metric = make_warm_metric(gpu, scores, target)
        metric.update(scores, target)
    assert metric.report().to_dict() == compute_torch_report(scores, target)
    assert [launch.name for launch in gpu.launches if launch.spill_bytes] == []


def list_package_kernels():
    """Return the names of the package's kernels, without the generated ones."""
    names = [module.name for module in pkgutil.walk_packages(_ops.__path__, f"{_ops.__name__}.")]
    modules = [importlib.import_module(name) for name in names if "triton" in name]
    kernels = [value for module in modules for value in vars(module).values() if type(value) is triton_launch.Kernel]
    return {kernel._jit.fn.__name__ for kernel in kernels}


@pytest.mark.any_triton
@pytest.mark.parametrize("value", [1.5, torch.inf])
def test_float_labels_must_be_integers(gpu, value):
    """LLVM's versions compile this check differently."""
    tracks = make_random_labels(2, 300).float()
    metric = make_warm_metric(gpu, tracks, tracks)
    metric.update(tracks, tracks.index_fill(1, torch.tensor(7), value))
    with pytest.raises(ValueError, match=f"target holds {value}"):
        metric.compute()


@pytest.mark.any_triton
def test_every_kernel_compiles_without_a_warning_and_agrees(gpu, tmp_path):
    """The simulator raises for a compiler's warning. A new kernel that this does not reach must be added to it."""
    genome = simulate.simulate_genome(6000, seed=1)
    tracks = simulate.simulate_scores(genome), genome, simulate.simulate_dna(genome)
    scores, target, dna = (torch.from_numpy(track).unflatten(0, (20, 300)) for track in tracks)
    mask = torch.arange(6000).view(20, 300) % 997 > 0
    reverse = torch.arange(20) % 7 == 0
    one_hot = torch.nn.functional.one_hot(target.long())
    reports = []
    for backend in ("triton", "torch"):
        for decoder in (Decoder(simulate.CONFIG), None):
            options = {"decoder": decoder, "details": True, "class_dim": 2, "backend": backend}
            metric = GeneStructureMetrics(simulate.CONFIG, ["DIAGNOSTIC_DEPTH"], **options)
            metric.update(scores.half(), one_hot, dna=dna if decoder else None, mask=mask, reverse=reverse)
            reports.append(metric.report().to_dict())
    assert reports[:2] == reports[2:]

    # The second half of a chromosome comes first, so its start needs a proved cut.
    chromosome = make_chromosome(tmp_path, 1, 600, simulate.CONFIG, 3, long_length=60)
    items = chromosome.make_items(100)
    genes = []
    with shrink_limits(300, early_decoding_length=200, min_proof_radius=60):
        for backend in ("triton", "numba"):
            metric = feed_items(chromosome.make_metric(backend=backend), items[3:] + items[:3], 8)
            genes.append(list_genes(metric.predictions()))
    assert genes[0] == genes[1] != []
    assert {"_encode", "_count_motifs"} < list_package_kernels() <= {launch.name for launch in gpu.launches}


_SIZE = tl.constexpr(32)


def _fill_with_ones(values):
    tl.store(values + tl.arange(0, _SIZE), 1)


@pytest.mark.any_triton
def test_a_changed_constant_does_not_get_the_old_kernel_from_the_disk_cache(gpu, monkeypatch):
    for size in (32, 64):
        monkeypatch.setitem(globals(), "_SIZE", tl.constexpr(size))
        values = torch.zeros(100, dtype=torch.int32)
        triton_launch.Kernel(_fill_with_ones)(triton_launch.get_current_queue(), None, 1, values)
        assert values.sum() == size


def _store_difference(output, minuend: tl.int32, subtrahend: tl.int32, SCALE: tl.constexpr):
    tl.store(output, (minuend - subtrahend) * SCALE)


@pytest.mark.any_triton
def test_a_kernel_takes_keyword_arguments_in_any_order(gpu):
    launch = functools.partial(triton_launch.Kernel(_store_difference), triton_launch.get_current_queue(), None, 1)
    outputs = torch.zeros(4, dtype=torch.int32)
    launch(output=outputs[0], minuend=5, subtrahend=4, SCALE=10)
    launch(SCALE=10, subtrahend=3, minuend=5, output=outputs[1])
    launch(outputs[2], 5, subtrahend=2, SCALE=10)
    launch(outputs[3], 5, 1, 10)
    assert outputs.tolist() == [10, 20, 30, 40]
    for keywords, name in [
        ({"subtrahend": 1}, "SCALE"),
        ({"subtrahend": 1, "SCALE": 10, "offset": 0}, "offset"),
        ({"minuend": 5, "subtrahend": 1, "SCALE": 10}, "minuend"),
    ]:
        with pytest.raises(TypeError, match=f"_store_difference has missing or unexpected arguments.*{name}"):
            launch(outputs[0], 5, **keywords)


_INTERPRETED = """
import torch, gtbench_torch as g
config, scores = g.LabelConfig(background_label=0, exon_label=1, intron_label=2), torch.randn(2, 40, 3)
results = []
for backend in ("triton", "torch"):
    metric = g.RegionDiscovery(config, backend=backend)
    metric.update(scores, scores.argmax(2).roll(1))
    results.append(metric.report().to_dict())
assert results[0] == results[1] and metric.tp.any()
"""


def test_the_kernels_without_ptx_match_torch_in_the_interpreter():
    """This is the form that AMD's GPUs and NVIDIA's before sm_80 get."""
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    process = subprocess.run([sys.executable, "-c", _INTERPRETED], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_nothing_private_is_imported_from_triton():
    imported = []
    for path in Path(gtbench_torch.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported += [module + alias.name for alias in node.names]
    from_triton = [name for name in imported if name.split(".")[0] == "triton"]
    assert "triton.language" in from_triton
    assert [name for name in from_triton if "._" in name] == []


def test_a_kernels_key_in_the_disk_cache_does_not_depend_on_what_ran_before():
    program = """if True:
        import gc, sys
        import gtbench_torch._ops.viterbi.triton
        from gtbench_torch._ops.triton_launch import Kernel

        kernels, keys = {each._jit.fn.__name__: each for each in gc.get_objects() if type(each) is Kernel}, {}
        for name in sorted(kernels)[:: int(sys.argv[1])]:
            keys[name] = kernels[name]._keyed_jit.cache_key
        print(sorted(keys.items()))
    """
    forwards, backwards = (subprocess.check_output([sys.executable, "-c", program, step]) for step in ("1", "-1"))
    assert forwards == backwards and b"read_scores" in forwards
