"""Windows give the result of the whole sequence."""

import contextlib
import pickle
import random

import genome_cases
import numpy as np
import pytest
import torch
from helpers import load_case, run_ranks

from gtbench_torch import GeneStructureMetrics, LabelConfig, RegionDiscovery, Stitched, evaluate
from gtbench_torch._engine import stitching
from gtbench_torch._limits import LIMITS

CONFIG = LabelConfig(background_label=0, exon_label=1, intron_label=2)
BOTH_STRANDS = LabelConfig(
    background_label=0,
    exon_label=1,
    intron_label=2,
    reverse_strand=LabelConfig(background_label=0, exon_label=3, intron_label=4),
)
OPTIONS = {"metrics": "all", "ignore_index": -1, "details": True, "unit": "gene"}


def make_random_windows(rng, labels):
    """Return overlapping windows with different predictions and masked runs. No two have equal coordinates."""

    def make_track(length, values):
        return [value for _ in range(length) for value in [rng.choice(values)] * rng.randint(1, 4)][:length]

    coordinates = {
        (rng.choice([3, "a", "b"]), rng.random() < 0.4, rng.randrange(30), rng.randint(1, 16)) for _ in range(25)
    }
    coordinates = rng.sample(sorted(coordinates, key=str), len(coordinates))
    genome = make_track(50, labels)
    windows = []
    for name, reverse, start, length in coordinates:
        masked_flags = make_track(length, [True] + [False] * 2 * len(labels))
        target = [-1 if is_masked else genome[x] for x, is_masked in enumerate(masked_flags, start)]
        windows.append((name, reverse, start, make_track(length, labels), target))
    return windows


def stitch_naively(windows):
    """Stitch `windows` one position at a time. Return one row for each track, in the order of the report."""
    rows = {(name, reverse): np.full((2, 50), -1) for name in (3, "a", "b") for reverse in (False, True)}
    for track, row in rows.items():
        for x in range(50):
            candidates = [
                (abs(x + 0.5 - start - len(target) / 2), start, len(target), preds[x - start], target[x - start])
                for name, reverse, start, preds, target in windows
                if (name, reverse) == track and 0 <= x - start < len(target) and target[x - start] != -1
            ]
            if candidates:
                row[:, x] = min(candidates)[3:]
    return rows


@pytest.mark.parametrize("seed", range(60))
def test_the_nearest_window_gives_each_position(seed):
    rng = random.Random(seed)
    LIMITS.stitching_batch_run_count = rng.choice([1, 30, 1000])
    config, labels = rng.choice([(CONFIG, range(3)), (BOTH_STRANDS, range(5))])
    options = {**OPTIONS, "infer_introns": rng.random() < 0.2, "backend": rng.choice(["torch", "numba"])}
    windows = make_random_windows(rng, labels)
    metric = Stitched(GeneStructureMetrics(config, **options))
    for name, reverse, start, preds, target in windows + windows[:3]:
        metric.update(torch.tensor(preds), torch.tensor(target), ids=name, starts=start, reverse=reverse)

    rows = stitch_naively(windows)
    ids, reverse = zip(*rows, strict=True)
    expected = evaluate(*np.stack(list(rows.values()), axis=1), config, ids=ids, reverse=reverse, **options)
    report = metric.report()
    assert report.to_dict() == expected.to_dict()
    np.testing.assert_equal((report.per_sequence, report.per_gene), (expected.per_sequence, expected.per_gene))


@pytest.mark.parametrize("seed", range(30))
def test_chunked_stitching_gives_the_same_counts(seed):
    rng = random.Random(seed)
    config, labels = rng.choice([(CONFIG, range(3)), (BOTH_STRANDS, range(5))])
    metric = Stitched(GeneStructureMetrics(config, metrics="all", ignore_index=-1))
    windows = make_random_windows(rng, labels)
    repeats = [(*window[:3], window[3][::-1], window[4]) for window in windows[:5]]
    for name, reverse, start, preds, target in windows + repeats:
        metric.update(torch.tensor(preds), torch.tensor(target), ids=name, starts=start, reverse=reverse)

    expected = metric.report().to_dict()
    LIMITS.stitching_batch_run_count = rng.choice([1, 30, 1000])
    LIMITS.max_unchunked_run_count = rng.choice([0, 30])
    LIMITS.stitching_chunk_run_count = rng.choice([1, 5, 20, 400])
    np.testing.assert_equal(metric.report().to_dict(), expected)


@pytest.mark.parametrize("seed", range(100))
def test_windows_that_disagree_on_the_target_are_rejected(seed):
    rng = random.Random(seed)
    LIMITS.max_unchunked_run_count = rng.choice([0, 1000])
    LIMITS.stitching_chunk_run_count = rng.choice([1, 5, 400])
    config, labels = rng.choice([(CONFIG, range(3)), (BOTH_STRANDS, range(5))])
    genome = [label for _ in range(50) for label in [rng.choice(labels)] * rng.randint(1, 4)]
    metric = Stitched(RegionDiscovery(config, ignore_index=-1, backend="torch"))
    labels_by_position = {}
    for name, reverse, start, preds, original_target in make_random_windows(rng, labels):
        target = [
            -1 if original_label == -1 else rng.choice(labels) if rng.random() < 0.01 else genome[x]
            for x, original_label in enumerate(original_target, start)
        ]
        metric.update(torch.tensor(preds), torch.tensor(target), ids=name, starts=start, reverse=reverse)
        for x, label in enumerate(target, start):
            labels_by_position.setdefault((name, reverse, x), set()).add(label)
    conflicting_ids = sorted(
        {key[0] for key, position_labels in labels_by_position.items() if len(position_labels - {-1}) > 1}, key=str
    )
    for get_results in (metric.compute, metric.report, metric.predictions):
        message = conflicting_ids and f"windows of {conflicting_ids[0]!r} give one position different targets"
        with pytest.raises(ValueError, match=message) if conflicting_ids else contextlib.nullcontext():
            get_results()


def test_repeats_that_disagree_count_once_whatever_their_order():
    target = torch.tensor([0, 1, 1, 0])
    rows = torch.tensor([[0, 1, 1, 0], [0, 0, 1, 0], [0, 0, 0, 0]])
    results = []
    for order in ([0, 1, 2], [2, 0, 1], [1, 2, 0]):
        metric = Stitched(RegionDiscovery(CONFIG))
        metric.update(rows[order], target.expand(3, 4), ids=[1] * 3, starts=[5] * 3)
        results.append(metric.report().to_dict())
    assert results[0] == results[1] == results[2]
    assert results[0]["n_sequences"] == 1


def test_each_back_end_stitches(engine):
    row = torch.tensor([0, 1, 2, 2, 1, 0, 1, 0], device=engine.device)
    metric = Stitched(RegionDiscovery(CONFIG, backend=engine.backend)).to(engine.device)
    metric.update(row.view(2, 4), row.view(2, 4), ids=torch.tensor([7, 7]), starts=torch.tensor([2**35, 2**35 + 4]))
    assert (metric.tp.tolist(), metric.tp.device.type, metric.report().n_sequences) == ([3] * 4, engine.device, 1)


@pytest.mark.parametrize(
    ("coordinates", "message"),
    [
        ({"ids": None, "starts": [0]}, "Stitched needs ids"),
        ({"ids": ["a"], "starts": [0.5]}, "each of starts must be an integer"),
        ({"ids": ["a"], "starts": [0, 4]}, "starts has 2 entries"),
        ({"ids": ["a"], "starts": [2**70]}, "the limit is"),
    ],
)
def test_invalid_ids_and_starts_are_rejected(coordinates, message):
    with pytest.raises(ValueError, match=message):
        Stitched(RegionDiscovery(CONFIG)).update(torch.ones(1, 4), torch.ones(1, 4), **coordinates)


@pytest.mark.parametrize("max_unchunked_run_count", [0, 100])
def test_sequence_over_length_limit_is_rejected(monkeypatch, max_unchunked_run_count):
    LIMITS.max_unchunked_run_count = max_unchunked_run_count
    LIMITS.stitching_chunk_run_count = 1
    monkeypatch.setattr(stitching, "MAX_LENGTH", 7)
    metric = Stitched(RegionDiscovery(CONFIG))
    metric.update(torch.ones(2, 4), torch.ones(2, 4), ids="chr1", starts=[0, 4])
    with pytest.raises(ValueError, match="'chr1' has 8 positions without a hole"):
        metric.compute()


def evaluate_shuffled_windows(preds, target, config, size, step, window_slice=slice(None)):
    starts = torch.arange(0, len(target), step)
    starts = starts[torch.randperm(len(starts), generator=torch.Generator().manual_seed(0))][window_slice]
    preds, target = (torch.nn.functional.pad(t, (0, size), value=-1).unfold(0, size, 1) for t in (preds, target))
    metric = Stitched(GeneStructureMetrics(config, **OPTIONS, terminal_tolerance=3))
    for batch in starts.split(32):
        metric.update(preds[batch], target[batch], ids=[0] * len(batch), starts=batch)
    return metric.report()


@pytest.fixture(scope="module")
def concatenated_case(shared):
    case = load_case(shared, "real_tiberius")
    preds, target = (torch.from_numpy(np.concatenate(rows).astype(np.int8)) for rows in (case.preds, case.target))
    config = LabelConfig(**case.label_config)
    return (preds, target, config), evaluate(preds, target, config, **OPTIONS, terminal_tolerance=3)


@pytest.mark.parametrize(("size", "step"), [(2000, 2000), (9999, 9999), (8192, 4096)])
def test_real_data_in_shuffled_windows(concatenated_case, size, step):
    data, expected = concatenated_case
    report = evaluate_shuffled_windows(*data, size, step)
    assert (report.to_dict(), report.per_gene) == (expected.to_dict(), expected.per_gene)
    assert expected.to_dict()["GENE_MATCH"]["gene"]["tp"] > 300


def run_rank(rank, data, expected, directory, shared):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{directory}/store", world_size=2, rank=rank)
    assert evaluate_shuffled_windows(*data, 9999, 5000, slice(rank, None, 2)).to_dict() == expected
    for case in genome_cases.load_genome_cases(shared, "sites"):
        genome_cases.check_sites_case(shared, case, slice(rank, None, 2))
    for case in genome_cases.load_genome_cases(shared, "reference"):
        metric = genome_cases.check_reference_case(shared, case, part=slice(rank, None, 2))
        (directory / f"{rank}.pickle").write_bytes(pickle.dumps(metric.predictions().transcripts))
    torch.distributed.destroy_process_group()


def test_real_data_on_two_ranks(concatenated_case, tmp_path, shared):
    """Also check the cases of shared/expected/sites.json and reference.json, and the last case's predicted genes."""
    data, expected = concatenated_case
    run_ranks(run_rank, 2, data, expected.to_dict(), tmp_path, shared)
    single_process_genes = genome_cases.check_reference_case(
        shared, genome_cases.load_genome_cases(shared, "reference")[-1]
    ).predictions()
    assert len(single_process_genes) > 100
    for rank in range(2):
        assert pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) == single_process_genes.transcripts


def test_one_numpy_integer_names_all_rows():
    rows = torch.tensor([[0, 1], [1, 0]])
    metric = Stitched(GeneStructureMetrics(CONFIG, details=True))
    metric.update(rows, rows, ids=np.int64(7), starts=[0, 2])
    assert metric.report().per_sequence["id"] == [7]
