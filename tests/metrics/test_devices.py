"""Each public path on a simulated ``cuda:1`` that is not the current device gives the results of the CPU."""

import copy
import datetime
import io
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import run_ranks
from simulated_cuda import CPU, assign_storage_device, simulated_cuda, simulated_launches, simulated_nccl
from subjects import CONFIG, NAMES, PREDS, TARGET, build_subject, make_subject_batch, make_updated_subject, to_floats
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection

import gtbench_torch
from gtbench_torch import Annotation, Decoder, GeneStructureMetrics, LabelConfig, Stitched, evaluate, simulate
from gtbench_torch._cli import main
from gtbench_torch._limits import LIMITS
from gtbench_torch.distributed import EvalSampler
from gtbench_torch.lightning._fingerprint import Fingerprint
from gtbench_torch.metrics import _sync

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="simulated tables would stay in the caches of real devices"),
    pytest.mark.filterwarnings("ignore:::lightning"),
]
GPU = torch.device("cuda:1")

# The labels, options and types are those of test_decoded_metrics.py, so that both need the same kernels.
EXONS = LabelConfig(background_label=0, exon_label=1, intron_label=2)
GENE = [0, 0, 0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 1, 1, 0, 0]
GENE_DNA = "CCCCCCGTCCAGCCCC"
GENES = torch.tensor([GENE * 2] * 2)
DNA = torch.tensor([["ACGT".index(letter) for letter in GENE_DNA * 2]] * 2)
SCORES = 2 * torch.eye(3)[GENES] + torch.randn(2, 32, 3, generator=torch.Generator().manual_seed(0))
MASK = torch.arange(32) < torch.tensor([[32], [20]])


@pytest.fixture
def cuda():
    with simulated_cuda() as simulation:
        yield simulation


@pytest.fixture(params=["torch", "triton"])
def backend(request, cuda):
    if request.param == "torch":
        yield "torch"
        return
    pytest.importorskip("triton")
    with simulated_launches(cuda) as gpu:
        yield "triton"
    assert gpu.launches


def move_to_device(device, values):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), values)


def format_results(metric):
    """Return the results of `metric` as a string, in which NaN equals NaN."""
    genes = metric.predictions().transcripts if isinstance(metric, Stitched) else None
    return repr((to_floats(metric.compute()), metric.report().to_dict(), genes))


def run_validation(metric, device):
    """Validate on `device`. Return the module's metric, which is back on the CPU, and a callback's results."""
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

    from gtbench_torch.lightning import GeneStructureCallback

    class Accelerator(lightning.pytorch.accelerators.CPUAccelerator):
        def setup_device(self, device):
            """Accept any `device`."""

    class Parallel(DDPStrategy):
        root_device = device

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.metric = metric.clone()

        def validation_step(self, inputs):
            assert inputs["preds"].device == device
            self.metric.update(**inputs)
            return inputs

    ranks = 1
    strategy = SingleDeviceStrategy(device, Accelerator())
    if dist.is_initialized():
        ranks = dist.get_world_size()
        strategy = Parallel(Accelerator(), cluster_environment=TorchElasticEnvironment())
    callback = GeneStructureCallback(metric)
    model = Model()
    trainer_options = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    trainer = lightning.Trainer(strategy=strategy, devices=ranks, callbacks=[callback], **trainer_options)
    rows = [make_subject_batch("Stitched", first, first + 7) for first in (0, 7, 14)]
    logged = trainer.validate(model, DataLoader(rows, None, sampler=EvalSampler(rows)), verbose=False)
    assert model.metric.device == CPU
    return model.metric, repr((logged, callback.report.to_dict(), callback.predictions().transcripts))


class TestSimulatedCuda:
    @pytest.mark.parametrize("other", ["cpu", "cuda:0"])
    @pytest.mark.parametrize(
        "mix",
        [
            lambda local, other_tensor: local + other_tensor,
            lambda local, other_tensor: torch.cat([local[1:], other_tensor]),
            lambda local, other_tensor: torch.stack([local.sum(), other_tensor.sum()]),
            lambda local, other_tensor: other_tensor[local],
            lambda local, other_tensor: other_tensor[0].add_(local[0]),
            lambda local, other_tensor: local.clone().__setitem__(local, other_tensor),
        ],
    )
    def test_devices_do_not_mix(self, cuda, mix, other):
        mix(torch.arange(2, device=GPU), torch.arange(2).to(GPU))
        with pytest.raises(RuntimeError, match="same device"):
            mix(torch.arange(2, device=GPU), torch.arange(2).to(other))

    def test_host_scalars_and_indices_do_not_synchronize_but_reads_do(self, cuda):
        values = torch.arange(3, device=GPU)[torch.tensor([2, 0])] * torch.tensor(2)
        assert (values.device, cuda.waits) == (GPU, [])
        assert (values.tolist(), values.cpu().numpy().sum(), cuda.waits) == ([4, 0], 4, ["tolist", "cpu"])
        for read in (torch.Tensor.numpy, np.asarray):
            with pytest.raises(TypeError, match="can't convert cuda:1"):
                read(values)

    def test_factories_follow_the_default_device(self, cuda):
        cuda.default = GPU
        host = torch.from_numpy(np.zeros(1))
        assert [tensor.device for tensor in (torch.zeros(1), torch.as_tensor(host), host)] == [GPU, GPU, CPU]

    def test_a_launch_on_another_device_is_rejected(self, cuda):
        pytest.importorskip("triton")
        metric = build_subject("RegionDiscovery", backend="triton").to(GPU)
        no_device_guard = mock.patch.object(torch.cuda, "device_of", lambda _: torch.no_grad())
        with simulated_launches(cuda), no_device_guard, pytest.raises(ValueError, match="on cuda:0 got pointers to"):
            metric.update(**move_to_device(GPU, make_subject_batch("RegionDiscovery")))

    @pytest.mark.parametrize("device", ["cpu", "cuda:0"])
    def test_nccl_accepts_only_the_gpu_of_the_rank(self, cuda, device):
        tensor = torch.zeros(1, device=device)
        with simulated_nccl(cuda, GPU), pytest.raises(RuntimeError, match=f"got a tensor on {device}"):
            dist.all_gather([tensor], tensor)


def make_decoding_metric(backend, device, **options):
    decoder = Decoder(EXONS, min_intron=5)
    return GeneStructureMetrics(EXONS, decoder=decoder, ignore_index=-100, backend=backend, **options).to(device)


def run_metric_with_decoder(backend, device):
    metric = make_decoding_metric(backend, device)
    batch = metric(SCORES.to(device), GENES.to(device), dna=DNA.to(device))
    assert {value.device for value in (*batch.values(), metric.tp)} == {device}
    return to_floats(batch), metric.tp.tolist(), format_results(metric)


def run_decoder(backend, device):
    labels = Decoder(EXONS, min_intron=5, backend=backend)(*move_to_device(device, (SCORES, DNA, MASK)))
    assert labels.device == device
    return labels.tolist()


def run_stitched(backend, device):
    reference = Annotation.from_labels({"a": torch.tensor(GENE * 3, device=device)}, EXONS, start=0)
    metric = Stitched(make_decoding_metric(backend, device), reference)
    metric.update(SCORES.to(device), ids="a", starts=torch.tensor([0, 16], device=device), dna=DNA.to(device))
    return format_results(metric)


def run_evaluate(backend, device):
    options = {"backend": backend, "details": False}
    preds = SCORES.argmax(2)
    target = GENES
    return [
        evaluate(preds.numpy(), target.numpy(), EXONS, device=device, **options).to_dict(),
        evaluate(list(preds.to(device)), list(target.to(device)), EXONS, **options).to_dict(),
    ]


def run_with_details(backend, device):
    report = evaluate(
        *move_to_device(device, (PREDS, TARGET)),
        CONFIG,
        metrics="all",
        infer_introns=True,
        stop_codon="either",
        backend=backend,
    )
    metric = Stitched(build_subject("GeneMatch", backend=backend, details=True, infer_introns=True)).to(device)
    metric.update(**move_to_device(device, make_subject_batch("Stitched")))
    return report.to_dict(), dict(report.errors()), report.worst(), format_results(metric)


def run_with_other_score_formats(backend, device):
    metric = build_subject("NucleotideClassification", class_dim=-1, merge_roles="logits", backend=backend).to(device)
    metric.update(*move_to_device(device, (SCORES, torch.nn.functional.one_hot(GENES), MASK)), reverse=True)
    decoder = Decoder(EXONS, min_intron=5, probabilities=True, backend=backend)
    return format_results(metric), decoder(SCORES.softmax(2).to(device), [GENE_DNA * 2] * 2).tolist()


def run_data_functions(_backend, device):
    probabilities = SCORES[0, :, 1:].sigmoid().to(device)
    features = ["exon", "intron"]
    tracks = [
        gtbench_torch.multilabel_track(
            probabilities, features, EXONS, threshold=torch.tensor([0.7, 0.6], device=device)
        ),
        gtbench_torch.segmentnt_track(probabilities, features, EXONS, precedence=features),
    ]
    scores, _ = gtbench_torch.convert_multilabel_scores(probabilities, ["exon", "start_codon"])
    assert [track.device for track in (*tracks, scores)] == [device] * 3
    start, end = torch.tensor([5, 30], device=device)
    genes = Annotation.from_labels({("a", "+"): tracks[0], ("a", "-"): GENE}, EXONS, start=start)
    return tracks[1].tolist(), genes.transcripts, genes.tracks(EXONS).labels("a", start, end, "+").tolist()


def run_in_lightning(backend, device):
    metric, callback_results = run_validation(build_subject("Stitched", backend=backend), device)
    return format_results(metric), callback_results


ALL_BACKEND_SCENARIOS = [run_metric_with_decoder, run_decoder, run_stitched, run_evaluate]
TORCH_SCENARIOS = [run_with_details, run_with_other_score_formats, run_data_functions, run_in_lightning]


class TestScenarios:
    @pytest.mark.parametrize("scenario", ALL_BACKEND_SCENARIOS)
    def test_on_each_back_end(self, backend, scenario):
        assert repr(scenario(backend, GPU)) == repr(scenario("torch", CPU))

    @pytest.mark.parametrize("scenario", TORCH_SCENARIOS)
    def test_on_the_torch_back_end(self, cuda, scenario):
        assert repr(scenario("torch", GPU)) == repr(scenario("torch", CPU))

    @pytest.mark.parametrize("scenario", ALL_BACKEND_SCENARIOS + TORCH_SCENARIOS)
    def test_with_another_gpu_as_the_default_device(self, cuda, scenario):
        expected = repr(scenario("torch", CPU))
        cuda.default = torch.device("cuda:2")
        assert repr(scenario("torch", GPU)) == expected

    def test_cpu_metric_does_not_use_the_default_gpu(self, cuda):
        reference = Annotation.from_labels({"a": TARGET[0]}, CONFIG)
        metric = Stitched(build_subject("GeneMatch", backend="torch", details=True, infer_introns=True), reference)
        window = {"preds": PREDS[:1], "ids": "a", "starts": [0], "flipped": False}
        cuda.default = GPU
        metric.update(**window)
        Fingerprint().add("", metric, window)
        assert metric.report().errors() and metric.predictions().transcripts
        assert cuda.waits == []

    def test_a_metric_starts_on_the_default_device(self, cuda):
        cuda.default = GPU
        metric = build_subject("Stitched", backend="torch")
        metric.update(**move_to_device(GPU, make_subject_batch("Stitched")))
        actual = format_results(metric)
        cuda.default = CPU
        assert (metric.device, actual) == (GPU, format_results(make_updated_subject("Stitched", backend="torch")))

    @pytest.mark.parametrize("output", ["decode --scores run.npz -o out.gff3", "score --pred run.npz --json out.json"])
    def test_the_command_line(self, cuda, output, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        track = simulate.simulate_genome(9000)
        first = np.flatnonzero(track)[0] - 10
        track = track[first : first + 300]
        (tmp_path / "genome.fa").write_text(">a\n" + "".join("ACGT"[base] for base in simulate.simulate_dna(track)))
        np.savez("run.npz", **{f"a{strand}": simulate.simulate_scores(track) for strand in "+-"})
        Annotation.from_labels({"a": track}, CONFIG).write("truth.gff3")
        flags = f"{output} --genome genome.fa --labels background=0,cds=1,intron=2 --backend torch".split()
        flags += ["--target", "truth.gff3"] * output.startswith("score")
        written = []
        for device in ("cpu", "cuda:1"):
            assert cuda.waits == []
            assert main([*flags, "--device", device]) == 0
            written.append((tmp_path / output.split()[-1]).read_text())
        assert written[0] == written[1] and "nonzero" in cuda.waits


FLAGS = {
    "0 and 1": torch.tensor([0, 1]),
    "bytes": torch.tensor([1, 0], dtype=torch.uint8),
    "floats": torch.tensor([0.0, 1.0], requires_grad=True),
    "stepped": torch.tensor([False, False, True])[::2],
    "one bool": torch.tensor(True),
    "one number": torch.tensor(1),
    "a list of tensors": list(torch.tensor([0, 1])),
}


class TestArguments:
    """Preds and target are on the GPU. All else may be there too, or on the CPU."""

    def make_updated_metric(self, device, backend="torch", **arguments):
        metric = GeneStructureMetrics(EXONS, backend=backend).to(device)
        metric.update(*move_to_device(device, (SCORES.argmax(2), GENES)), **arguments)
        return metric

    @pytest.mark.parametrize("argument_device", [CPU, GPU], ids=str)
    @pytest.mark.parametrize("form", FLAGS)
    def test_flags_in_any_form(self, cuda, form, argument_device):
        def compute_results(device, flags):
            preds, target = move_to_device(device, (SCORES.argmax(2), GENES))
            metric = Stitched(gtbench_torch.GeneMatch(EXONS, backend="torch")).to(device)
            metric.update(preds, target, ids=["a", "b"], starts=[40, 40], flipped=flags)
            metric.update(preds, target, ids=["c", "d"], starts=[0, 0], reverse=flags)
            return (
                format_results(metric),
                format_results(self.make_updated_metric(device, reverse=flags)),
                repr(evaluate(preds, target, EXONS, reverse=flags, backend="torch").to_dict()),
                Decoder(EXONS, min_intron=5, backend="torch")(SCORES.to(device), DNA, reverse=flags).tolist(),
            )

        assert compute_results(GPU, move_to_device(argument_device, FLAGS[form])) == compute_results(CPU, FLAGS[form])

    def test_flags_and_ids_cause_no_synchronization(self, cuda):
        pytest.importorskip("triton")
        with simulated_launches(cuda):
            metric = self.make_updated_metric(GPU, "triton", reverse=True)
            tracks = move_to_device(GPU, (SCORES.argmax(2), GENES))
            metric.update(*tracks, reverse=torch.arange(2, device=GPU))  # the first use of each kernel is checked
            for flags in (*FLAGS.values(), *move_to_device(GPU, list(FLAGS.values()))):
                metric.reset()
                ids = torch.arange(2, device=GPU)
                cuda.waits.clear()
                metric.update(*tracks, ids=ids, reverse=flags)
                assert cuda.waits == []
                assert format_results(metric) == format_results(
                    self.make_updated_metric(CPU, reverse=move_to_device(CPU, flags))
                )

    @pytest.mark.parametrize("flags", [[1, -1], [2, 0], [0.0, 0.5], [1.0, torch.nan], 256], ids=str)
    def test_invalid_flag_gives_the_cpu_message_and_counts_nothing(self, cuda, flags):
        with pytest.raises(ValueError, match="reverse holds") as on_cpu:
            self.make_updated_metric(CPU, reverse=torch.tensor(flags))
        metric = self.make_updated_metric(GPU)
        flags = torch.tensor(flags, device=GPU)
        tracks = move_to_device(GPU, (GENES, GENES))
        metric.update(*tracks, reverse=flags)
        assert metric.tp.tolist() == self.make_updated_metric(CPU).tp.tolist()
        metric.update(*tracks, reverse=torch.tensor([0, 1], device=GPU))
        for call in (
            metric.compute,
            lambda: build_subject("GeneMatch", details=True).to(GPU).update(*tracks, reverse=flags),
            lambda: build_subject("Stitched").to(GPU).update(*tracks, ids="a", starts=[0, 9], reverse=flags),
            lambda: Decoder(EXONS)(SCORES.to(GPU), reverse=flags),
        ):
            with pytest.raises(ValueError) as on_gpu:
                call()
            assert str(on_gpu.value).startswith(str(on_cpu.value))

    def test_rejected_batch_leaves_no_deferred_flag_error(self, cuda):
        metric = self.make_updated_metric(GPU)
        with pytest.raises(ValueError, match="reverse has 3 entries for 2 rows"):
            metric.update(*move_to_device(GPU, (GENES, GENES)), reverse=torch.tensor([0, 1, 2], device=GPU))
        assert format_results(metric) == format_results(self.make_updated_metric(CPU))

    @pytest.mark.parametrize("argument_device", [CPU, GPU], ids=str)
    def test_mask_dna_ids_and_starts(self, cuda, argument_device):
        def compute_results(device, argument_device):
            inputs = move_to_device(argument_device, {"mask": MASK, "dna": DNA, "ids": torch.tensor([7, 3])})
            inputs |= move_to_device(device, {"preds": SCORES, "target": GENES})
            row_metric = make_decoding_metric("torch", device, details=True)
            stitched_metric = Stitched(row_metric)
            fingerprint = Fingerprint()
            for metric, extra_arguments in (
                (row_metric, {}),
                (stitched_metric, {"starts": torch.tensor([5, 0], device=argument_device)}),
            ):
                metric.update(**inputs, **extra_arguments)
                fingerprint.add("", metric, inputs | extra_arguments)
            decoder = Decoder(EXONS, min_intron=5, backend="torch")
            return (
                format_results(row_metric), format_results(stitched_metric), fingerprint.compute_digest(),
                decoder(inputs["preds"], inputs["dna"], inputs["mask"]).tolist(),
                repr(evaluate(label_config=EXONS, decoder=decoder, backend="torch", **inputs).to_dict()),
                repr(evaluate(*[list(GENES[0].to(argument_device))] * 2, EXONS, backend="torch").to_dict()),
            )  # fmt: skip

        assert compute_results(GPU, argument_device) == compute_results(CPU, CPU)

    def test_host_mask_and_dna_cause_no_synchronization(self, cuda):
        pytest.importorskip("triton")
        metric = make_decoding_metric("triton", GPU)
        tracks = move_to_device(GPU, (SCORES, GENES))
        with simulated_launches(cuda):
            for _ in range(2):  # the first update runs the kernel check
                cuda.waits.clear()
                metric.update(*tracks, mask=MASK, dna=DNA)
        assert cuda.waits == []

    @pytest.mark.parametrize(("name", "argument_device"), [("target", "cpu"), ("mask", "cuda:0"), ("dna", "cuda:0")])
    def test_error_names_the_argument_on_another_device(self, cuda, name, argument_device):
        inputs = move_to_device(GPU, {"preds": SCORES, "target": GENES, "mask": MASK, "dna": DNA})
        with pytest.raises(ValueError, match=f"{name} is on {argument_device}, but the .* on cuda:1"):
            make_decoding_metric("torch", GPU).update(**inputs | {name: inputs[name].to(argument_device)})


def save_and_load(value, device):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, map_location=lambda storage, _: assign_storage_device(storage, device), weights_only=False)


def find_pickled_devices(value):
    devices = set()

    class Pickler(pickle.Pickler):
        def persistent_id(self, part):
            if isinstance(part, torch.Tensor):
                devices.add(part.device)

    Pickler(io.BytesIO()).dump(value)
    return devices


@pytest.mark.usefixtures("cuda")
class TestSaving:
    def make_used_metric(self, name, **options):
        metric = build_subject(name, backend="torch", details=True, **options).to(GPU)
        metric(**move_to_device(GPU, make_subject_batch(name, 0, 7)))
        return metric

    def assert_resumes_on_device(self, metric, name, device):
        """Assert that `metric`, which has counted seven rows, is on `device` and can count the remaining rows there."""
        assert {metric.device, *(value.device for value in metric.compute().values())} == {torch.device(device)}
        metric.update(**move_to_device(device, make_subject_batch(name, 7)))
        assert (
            format_results(metric)
            == format_results(metric.cpu())
            == format_results(make_updated_subject(name, backend="torch", details=True))
        )
        assert find_pickled_devices(metric) == {CPU}

    @pytest.mark.parametrize(("name", "device"), [*((name, "cpu") for name in NAMES), ("Stitched", "cuda:0")])
    def test_pickled_metric_follows_map_location(self, name, device):
        self.assert_resumes_on_device(save_and_load(self.make_used_metric(name), device), name, device)

    def test_collection_members_follow_map_location(self):
        collection = MetricCollection(
            {name: build_subject("Sites", backend="torch", details=True) for name in "ab"}
        ).to(GPU)
        collection.update(**move_to_device(GPU, make_subject_batch("Sites", 0, 7)))
        self.assert_resumes_on_device(save_and_load(collection, CPU)["b"], "Sites", CPU)

    @pytest.mark.parametrize("duplicate", [lambda metric: metric, copy.copy, copy.deepcopy, Stitched.clone])
    def test_a_copy_stays_on_the_device(self, duplicate):
        self.assert_resumes_on_device(duplicate(self.make_used_metric("Stitched")), "Stitched", GPU)

    @pytest.mark.parametrize(("map_location", "device"), [("cpu", "cuda:1"), ("cuda:0", "cuda:1"), ("cuda:1", "cpu")])
    def test_a_state_dict_loads_from_any_device(self, map_location, device):
        saved = self.make_used_metric("Stitched")
        metric = build_subject("Stitched", backend="torch", details=True).to(device)
        saved.persistent(True)
        metric.load_state_dict(save_and_load(saved.state_dict(), map_location))
        self.assert_resumes_on_device(metric, "Stitched", device)

    def test_a_synced_metric_that_has_moved_does_not_move_back(self):
        metric = self.make_used_metric("Sites")
        metric.sync(lambda tensor, group: [tensor, tensor], distributed_available=lambda: True)
        metric.cpu().unsync()
        self.assert_resumes_on_device(metric, "Sites", CPU)

    def test_callback_metrics_follow_map_location(self):
        from gtbench_torch.lightning import GeneStructureCallback

        callback = save_and_load(GeneStructureCallback(self.make_used_metric("Stitched")), CPU)
        self.assert_resumes_on_device(callback._templates[""], "Stitched", CPU)


def generate_sync_cases(cuda, rank, rank_device, mixed_group, nccl_group):
    """Yield a description and a metric for each sync configuration under NCCL."""

    def make_shard_metric(device, rows=((0, 5), (5, 21)), **options):
        return make_updated_subject("Stitched", *rows[rank], backend="torch", **options).to(device)

    yield "on its GPU, which is not the current one", make_shard_metric(rank_device)
    yield "in a group of its own", make_shard_metric(rank_device, process_group=nccl_group)
    yield "with nothing on one rank", make_shard_metric(rank_device, [(0, 21), (0, 0)])
    yield "on the CPU, in a group with Gloo too", make_shard_metric(CPU, process_group=mixed_group)
    yield "on any GPU, in a group with Gloo too", make_shard_metric("cuda:0", process_group=mixed_group)
    with mock.patch.object(cuda, "current", rank_device):
        yield "on the CPU", make_shard_metric(CPU)
        yield "on the CPU, with a gather of its own", make_shard_metric(CPU, dist_sync_fn=_sync.all_gather)
    nccl_group.bound_device_id = rank_device
    yield "on the CPU, in a bound group", make_shard_metric(CPU, process_group=nccl_group)
    yield "on another rank's GPU, in a bound group", make_shard_metric("cuda:0", process_group=nccl_group)


def run_rank(rank, directory):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/store", datetime.timedelta(seconds=60), 2, rank)
    rank_device = torch.device("cuda", rank)
    mixed_group = dist.new_group()
    nccl_group = dist.new_group()
    rank_results = {"syncs": {}}
    with simulated_cuda() as cuda, simulated_nccl(cuda, rank_device, {mixed_group: "cpu:gloo,cuda:nccl"}) as sent:
        for description, metric in generate_sync_cases(cuda, rank, rank_device, mixed_group, nccl_group):
            direct_results = format_results(metric)
            with metric.sync_context():
                merged = build_subject("Stitched", backend="torch", sync_on_compute=False)
                merged.merge_state(metric)
            rank_results["syncs"][description] = direct_results, format_results(merged)

        metric = make_updated_subject("GeneMatch", *[(0, 2), (2, 21)][rank], backend="torch", details=True).to(
            rank_device
        )
        sent.clear()
        with mock.patch.object(LIMITS, "collective_chunk_bytes", 1000), torch.inference_mode():
            metric.sync()
        records = metric.metric_state[metric._records_name]
        rank_results["slices"] = (
            [tensor.nbytes for tensor in sent],
            {part.device for part in records},
            format_results(metric),
        )

        environment = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": 2, "MASTER_PORT": 0}
        with mock.patch.dict("os.environ", {name: str(value) for name, value in environment.items()}):
            metric, callback_results = run_validation(build_subject("Stitched", backend="torch"), rank_device)
        cuda.current = rank_device  # as Lightning's accelerator for CUDA leaves it
        rank_results["lightning"] = format_results(metric), callback_results
    (directory / f"{rank}.pickle").write_bytes(pickle.dumps(rank_results))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    run_ranks(run_rank, 2, directory)
    return [pickle.loads((directory / f"{rank}.pickle").read_bytes()) for rank in range(2)]


class TestUnderNccl:
    def test_a_metric_syncs_from_any_device(self, ranks):
        expected = format_results(make_updated_subject("Stitched", backend="torch"))
        for rank_results in ranks:
            assert len(rank_results["syncs"]) == 9
            assert [
                description for description, actual in rank_results["syncs"].items() if actual != (expected, expected)
            ] == []

    def test_records_are_sent_in_bounded_chunks_and_stored_on_the_host(self, ranks):
        assert ranks[0]["slices"] == ranks[1]["slices"]
        sizes, devices, actual = ranks[0]["slices"]
        assert 2 * max(sizes) <= 1000 < sum(sizes) / 4
        assert (devices, actual) == (
            {CPU},
            format_results(make_updated_subject("GeneMatch", backend="torch", details=True)),
        )

    def test_results_are_available_after_lightning_moves_the_module_to_the_cpu(self, ranks):
        metric, callback_results = run_validation(build_subject("Stitched", backend="torch"), CPU)
        assert [rank_results["lightning"] for rank_results in ranks] == [(format_results(metric), callback_results)] * 2
