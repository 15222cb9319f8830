"""The padding of ``DistributedSampler`` in row metrics. Threads simulate the ranks."""

import dataclasses
import io
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import pickle_round_trip
from simulated_cuda import simulated_cuda
from subjects import CONFIG, NAMES, PREDS, TARGET, build_subject, to_floats
from torch.nn.functional import one_hot, pad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DistributedSampler, default_collate
from torchmetrics import MetricCollection

from gtbench_torch import Decoder, GeneMatch, GeneStructureMetrics, LabelConfig, RegionDiscovery, Stitched
from gtbench_torch.lightning._callback import make_fresh_metric
from gtbench_torch.metrics._sampler_padding import ID_SAMPLE_SIZE, PADDING_WARNING

pytestmark = pytest.mark.filterwarnings("ignore:.*hold several genes")

ROWS = [{"preds": PREDS[20 - index], "target": TARGET[20 - index], "ids": index} for index in range(21)]
BACKGROUND = torch.zeros(60, dtype=torch.int64)


@pytest.fixture(autouse=True)
def enable_tracking(monkeypatch):
    monkeypatch.setattr("gtbench_torch.metrics._metric.is_distributed_run", lambda: True)


def run_threads(rank_count, function):
    """Return the results of ``function(rank, sync_options)`` on each rank, and the number of ranks that warned."""
    barrier = threading.Barrier(rank_count, timeout=60)
    tensors = [None] * rank_count

    def run_rank(rank):
        def gather_tensors(tensor, group):
            tensors[rank] = tensor
            barrier.wait()
            gathered = list(tensors)
            barrier.wait()
            return gathered

        try:
            return function(rank, {"dist_sync_fn": gather_tensors, "distributed_available_fn": lambda: True})
        except BaseException:
            barrier.abort()
            raise

    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(rank_count) as pool:
        warnings.simplefilter("always")
        results = list(pool.map(run_rank, range(rank_count)))
    return results, sum(str(warning.message) == PADDING_WARNING for warning in caught)


def make_batches(rows, rank_count=1, rank=0, shuffle=False, batch_size=3):
    shard = [rows[index] for index in DistributedSampler(rows, rank_count, rank, shuffle)]
    return [default_collate(shard[start : start + batch_size]) for start in range(0, len(shard), batch_size)]


def update_metric(metric, batches):
    for batch in batches:
        metric.update(**batch)
    return metric


def get_results(metric):
    """Return the scalars, the counts and the sorted records."""
    report = metric.report()
    records = []
    if report.records is not None:
        records = sorted(map(repr, zip(*report.per_sequence.values(), strict=True)))
        records.append(
            {name: [len(column) for column in table.values()] for name, table in report.records.tables.items()}
        )
    return to_floats(metric.compute()), report._state.tolist(), records


def assert_matches_single_process(rows, make_metric, rank_count=2, **loader_options):
    expected = get_results(update_metric(make_metric(), make_batches(rows)))

    def run_rank(rank, sync_options):
        batches = make_batches(rows, rank_count, rank, **loader_options)
        return get_results(update_metric(make_metric(**sync_options), batches))

    assert run_threads(rank_count, run_rank) == ([expected] * rank_count, 0)


def count_rows(rows, rank_count=2):
    """Return the number of rows that the ranks count together, and whether they warn."""

    def run_rank(rank, sync_options):
        metric = update_metric(RegionDiscovery(CONFIG, **sync_options), make_batches(rows, rank_count, rank))
        return metric.report().n_sequences

    counts, warning_count = run_threads(rank_count, run_rank)
    return counts[0], warning_count > 0


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("row_count", "rank_count"), [(7, 2), (8, 2), (1, 2), (13, 4), (10, 4), (1, 4), (2, 5), (3, 4)]
)
def test_padding_with_ids_counts_once(row_count, rank_count, shuffle):
    def make_metric(**sync_options):
        return RegionDiscovery(CONFIG, details=True, **sync_options)

    assert_matches_single_process(ROWS[:row_count], make_metric, rank_count, shuffle=shuffle)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "Stitched"])
def test_every_row_metric_subtracts_padding(name):
    assert_matches_single_process(ROWS[:7], lambda **sync_options: build_subject(name, **sync_options))


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("details", [False, True])
def test_padding_is_subtracted_with_decoder_mask_and_two_strands(backend, details):
    config = LabelConfig(background_label=0, exon_label=1, intron_label=2)
    config = dataclasses.replace(config, reverse_strand=LabelConfig(background_label=0, exon_label=3, intron_label=4))
    gene = [0, 0, 0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 1, 1, 0, 0]
    generator = torch.Generator().manual_seed(0)
    target = torch.tensor(gene * 3)
    rows = [
        {
            "preds": 2 * one_hot(target, 5) + torch.randn(48, 5, generator=generator),
            "target": target,
            "mask": torch.arange(48) != 15 + index,
            "ids": f"locus{index}",
            "reverse": index == 1,
            "dna": "CCCCCCGTCCAGCCCC" * 3,
        }
        for index in range(7)
    ]
    options = {"decoder": Decoder(config, min_intron=5), "details": details, "backend": backend}
    assert_matches_single_process(rows, lambda **sync: GeneStructureMetrics(config, "all", **options, **sync), 3)


def test_report_with_details_has_no_record_of_padding():
    expected = update_metric(
        build_subject("GeneStructureMetrics", details=True), make_batches(ROWS[0:7:2] + ROWS[1:7:2])
    )

    def run_rank(rank, sync_options):
        metric = build_subject("GeneStructureMetrics", details=True, **sync_options)
        update_metric(metric, make_batches(ROWS[:7], 2, rank, batch_size=2))
        metric.update(PREDS[:0], TARGET[:0])
        return metric.report()

    for report in run_threads(2, run_rank)[0]:
        assert report.to_dict() == expected.report().to_dict()
        assert dict(report.errors()) == dict(expected.report().errors())


def test_forward_sync_clone_and_repeated_compute_subtract_padding_once():
    partial, complete = (
        get_results(update_metric(GeneMatch(CONFIG, details=True), make_batches(ROWS[:stop]))) for stop in (6, 7)
    )

    def run_rank(rank, sync_options):
        metric = GeneMatch(CONFIG, details=True, **sync_options)
        first_batch, last_batch = make_batches(ROWS[:7], 2, rank)
        metric(**first_batch)
        results = [get_results(metric)]
        metric(**last_batch)
        with pytest.raises(ValueError, match="ids has 2 entries"):
            metric(**last_batch | {"ids": [1, 2]})
        for tensor in (*first_batch.values(), *last_batch.values()):
            tensor.zero_()
        results.append(get_results(metric))
        with metric.sync_context(sync_options["dist_sync_fn"]):
            results += [get_results(metric), get_results(pickle_round_trip(merge_metric(metric)))]
        results += [get_results(metric), get_results(metric.clone())]
        metric.reset()
        return results, metric.report().n_sequences

    def merge_metric(metric):
        total = GeneMatch(CONFIG, details=True)
        total.merge_state(metric)  # which validates the records against the counts
        return total

    assert run_threads(2, run_rank) == ([([partial, *[complete] * 5], 0)] * 2, 0)


@pytest.mark.parametrize("details", [False, True])
def test_all_members_of_compute_group_subtract_padding(details):
    def make_collection(**sync_options):
        keys = "gene_f1", "gene_precision"
        return MetricCollection({key: GeneMatch(CONFIG, key=[key], details=details, **sync_options) for key in keys})

    def run_rank(rank, sync_options, rank_count=2):
        collection = make_collection(**sync_options)
        update_metric(collection, make_batches(ROWS[:7], rank_count, rank, batch_size=1))
        assert len(collection.compute_groups) == 1
        return [get_results(metric) for metric in collection.values()], to_floats(collection.compute())

    assert run_threads(2, run_rank) == ([run_rank(0, {}, rank_count=1)] * 2, 0)


def test_padding_is_detected_across_batch_lengths_and_different_predictions():
    def run_rank(rank, sync_options):
        metric = RegionDiscovery(CONFIG, ignore_index=-100, **sync_options)
        for index in DistributedSampler(ROWS[:3], 2, rank, shuffle=False):
            preds = BACKGROUND if (rank, index) == (1, 0) else ROWS[index]["preds"]
            metric.update(pad(preds, (rank, rank)), pad(ROWS[index]["target"], (rank, rank), value=-100), ids=index)
        return get_results(metric)

    expected = get_results(update_metric(RegionDiscovery(CONFIG, ignore_index=-100), make_batches(ROWS[:3])))
    assert run_threads(2, run_rank) == ([expected] * 2, 0)


def replace_ends(rows, **values):
    return [rows[0] | values, *rows[1:-1], rows[-1] | values]


WINDOWS = [row | {"ids": "chr1"} for row in ROWS[:8]]
WITHOUT_IDS = [{"preds": row["preds"], "target": row["target"]} for row in ROWS[:8]]
EMPTY = {"preds": BACKGROUND, "target": BACKGROUND}
STRANDS = [row | {"ids": index // 2, "reverse": index % 2 == 1} for index, row in enumerate(ROWS[:8])]
#: The rows, and the row count and warning flag that two ranks give.
CASES = {
    "windows": (WINDOWS, 8, False),
    "padded windows": (WINDOWS[:7], 7, False),
    "background windows at both ends": (replace_ends(WINDOWS, **EMPTY), 8, False),
    "shared id inside a rank": (
        replace_ends([*ROWS[:2], WINDOWS[2], *ROWS[3:8]], **EMPTY, ids="chr1"),
        8,
        False,
    ),
    "two background windows": ([WINDOWS[0] | EMPTY, WINDOWS[1] | {"target": BACKGROUND}], 2, False),
    "identical windows": ([WINDOWS[0]] * 8, 8, False),
    "other strand": ([ROWS[0] | {"reverse": False}, ROWS[0] | {"reverse": True}], 2, False),
    "other mask": ([ROWS[0] | {"mask": torch.arange(60) < stop} for stop in (60, 50)], 2, False),
    "other id": (replace_ends(ROWS[:8], target=TARGET[0]), 8, False),
    "padded background row": ([ROWS[0] | EMPTY, *ROWS[1:7]], 7, False),
    "padded background strand": ([STRANDS[0] | EMPTY, *STRANDS[1:7]], 7, False),
    "no ids, padded": (WITHOUT_IDS[:7], 8, True),
    "no ids, one row": (WITHOUT_IDS[:1], 2, True),
    "no ids, not padded": (WITHOUT_IDS, 8, False),
    "no ids, background at both ends": (replace_ends(WITHOUT_IDS, **EMPTY), 8, False),
    "no ids, different false genes": (replace_ends(WITHOUT_IDS, target=BACKGROUND), 8, False),
    "no ids, padded false genes": ([WITHOUT_IDS[0] | {"target": BACKGROUND}, *WITHOUT_IDS[1:7]], 8, True),
    "no ids, identical rows": ([WITHOUT_IDS[0]] * 8, 8, False),
}


@pytest.mark.parametrize("case", CASES)
def test_row_count_and_warning(case):
    rows, expected_count, expects_warning = CASES[case]
    assert count_rows(rows) == (expected_count, expects_warning)


def test_repeat_outside_sampler_pattern_is_counted():
    assert count_rows([*ROWS[:5], ROWS[1]], rank_count=3) == (6, False)

    def run_rank(rank, sync_options):
        rows = [ROWS[2], ROWS[3], ROWS[0]] if rank else ROWS[:2]
        return update_metric(RegionDiscovery(CONFIG, **sync_options), make_batches(rows)).report().n_sequences

    assert run_threads(2, run_rank) == ([5, 5], 0)


def test_checkpoint_and_pickle_hold_no_rows():
    metric = update_metric(RegionDiscovery(CONFIG), make_batches(ROWS))
    metric.persistent(True)
    file = io.BytesIO()
    torch.save(metric.state_dict(), file)
    file.seek(0)
    state = torch.load(file, weights_only=True)
    assert [vars(tensor) for tensor in state.values()] == [{}]
    assert metric._boundary_rows is not None
    assert pickle_round_trip(metric)._boundary_rows is None
    metric.load_state_dict(state)
    assert metric._boundary_rows is None


def test_single_process_callback_and_stitched_copy_no_rows(monkeypatch):
    batch = default_collate(ROWS)
    assert (
        update_metric(make_fresh_metric(RegionDiscovery(CONFIG), torch.device("cpu")), [batch])._boundary_rows is None
    )
    assert update_metric(Stitched(RegionDiscovery(CONFIG)), [batch | {"starts": [0] * 21}])._boundary_rows is None
    monkeypatch.undo()
    assert update_metric(RegionDiscovery(CONFIG), [batch])._boundary_rows is None


def test_retained_memory_is_bounded():
    rows = update_metric(RegionDiscovery(CONFIG), [default_collate(ROWS)] * 20)._boundary_rows
    assert sum(len(keys.ids) for keys in rows.initial_keys) < ID_SAMPLE_SIZE + len(ROWS)
    assert {row.inputs.preds.untyped_storage().nbytes() for row in (rows.first_row, rows.last_row)} == {PREDS[0].nbytes}


@pytest.mark.skipif(torch.cuda.is_available(), reason="simulated tables would stay in the caches of real devices")
def test_tracking_adds_no_device_synchronization(monkeypatch):
    def list_waits():
        metric = RegionDiscovery(CONFIG, backend="torch").to("cuda:0")
        batch = {name: value.to("cuda:0") for name, value in default_collate(STRANDS).items()}
        metric.update(**batch)
        metric.reset()
        cuda.waits.clear()
        update_metric(metric, [batch, batch | {"ids": list(batch["ids"].unbind())}])
        return list(cuda.waits), metric._boundary_rows is not None

    with simulated_cuda() as cuda:
        waits, is_tracked = list_waits()
        monkeypatch.undo()
        assert is_tracked
        assert list_waits() == (waits, False)


def test_tracking_adds_one_copy_for_each_argument(monkeypatch):
    def count_operations():
        operations = []

        class OperationRecorder(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                operations.append(func)
                return func(*args, **(kwargs or {}))

        metric = update_metric(RegionDiscovery(CONFIG, backend="numba"), [batch])
        with OperationRecorder():
            metric.update(**batch)
        return sum(not operation.is_view for operation in operations)

    batch = default_collate(STRANDS)
    operation_count = count_operations()
    monkeypatch.undo()
    assert operation_count == count_operations() + len(batch)
