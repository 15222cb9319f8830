"""Windows, partitions and pages give the same counts as the single-pass path, in bounded memory."""

import random
import tracemalloc

import numpy as np
import pytest
import torch
from generated import IGNORE_INDEX, LABEL_CONFIGS, generate_label_rows

from gtbench_torch import GeneStructureMetrics, LabelConfig, Stitched
from gtbench_torch._limits import LIMITS
from gtbench_torch._ops.backends import load_backend
from gtbench_torch._ops.count import numba as numba_count
from gtbench_torch._ops.count import paged
from gtbench_torch._ops.encode.types import Batch

PLAIN = LabelConfig(**LABEL_CONFIGS["plain"])
BOTH_STRANDS = LabelConfig(
    **LABEL_CONFIGS["plain"], reverse_strand=LabelConfig(background_label=0, exon_label=3, intron_label=4)
)


def get_state_values(metric):
    (state,) = metric.metric_state.values()
    return state.tolist()


def set_size_limits(window_length, partition_run_count, page_run_count):
    LIMITS.host_chunk_length = window_length
    LIMITS.partition_run_count = partition_run_count
    LIMITS.max_fused_run_count = partition_run_count
    LIMITS.page_run_count = page_run_count


def generate_case(seed):
    rng = random.Random(seed)
    labels = rng.choice(list(LABEL_CONFIGS.values()))
    options = {"metrics": "all", "ignore_index": IGNORE_INDEX, "infer_introns": rng.random() < 0.3}
    options |= {"unit": rng.choice(["gene", "sequence"]), "truncated": rng.choice(["skip", "score"])}
    return (
        rng,
        LabelConfig(**labels),
        options,
        [torch.tensor(track) for track in generate_label_rows(seed, labels, 4, 60)],
    )


def encode_tracks(pipeline, *tracks):
    labels = Batch(*pipeline.arrange_inputs(*tracks), None, pipeline.layout.codebook)
    return pipeline.encode(pipeline.empty_state("cpu"), labels, defer_errors=False)


@pytest.mark.parametrize("seed", range(12))
def test_pages_give_the_totals_and_outputs_of_any_program(seed):
    rng, config, options, tracks = generate_case(seed)
    LIMITS.page_run_count = rng.choice([2, 7, 30])
    pipeline = GeneStructureMetrics(config, **options, details=True, backend="torch")._pipeline
    runs = encode_tracks(pipeline, *tracks)
    expected = torch.zeros(pipeline.layout.size + len(runs) * pipeline.layout.width, dtype=torch.int64)
    outputs = load_backend("torch").count(pipeline.layout.program, torch.from_numpy(runs), expected)
    table = paged.Pages()
    totals = np.zeros(len(expected), dtype=np.int64)
    table.extend(runs)
    np.testing.assert_equal(paged.count(pipeline.layout.program, table, totals), outputs)
    np.testing.assert_equal(totals, expected.numpy())


@pytest.mark.parametrize("seed", range(16))
def test_windows_and_partitions_do_not_change_the_counts(seed):
    rng, config, options, tracks = generate_case(seed)
    if seed % 4 == 0:
        config = BOTH_STRANDS
        tracks = [*torch.randint(5, (2, 4, 30), generator=torch.Generator().manual_seed(seed))]
        tracks.append(tracks[0].roll(1) + tracks[1].roll(2) > 0)
    reverse = [rng.random() < 0.5 for _ in range(4)] if seed % 3 else None
    single_pass, partitioned = (
        GeneStructureMetrics(config, **options, backend=rng.choice(["numba", "torch"])) for _ in range(2)
    )
    single_pass.update(*tracks, reverse=reverse)
    set_size_limits(rng.choice([2, 14, 130]), rng.choice([8, 20, 50]), rng.choice([5, 16]))
    partitioned.update(*tracks, reverse=reverse)
    assert get_state_values(partitioned) == get_state_values(single_pass)


@pytest.mark.parametrize("seed", range(6))
def test_numba_under_a_memory_limit_counts_correctly_or_adds_nothing(seed):
    _, config, options, tracks = generate_case(seed)
    pipeline = GeneStructureMetrics(config, **options, backend="numba")._pipeline
    expected = pipeline.empty_state("cpu")
    totals = pipeline.empty_state("cpu")
    runs = torch.from_numpy(encode_tracks(pipeline, *(track.repeat(20, 3) for track in tracks)))
    numba_count.count(pipeline.layout.program, runs, expected)
    LIMITS.min_compact_run_count = 0
    max_bytes = 100_000
    while numba_count.count_with_memory_limit(pipeline.layout.program, runs, totals, max_bytes) is None:
        max_bytes += 50_000
    assert max_bytes > 100_000
    assert totals.tolist() == expected.tolist()


@pytest.mark.parametrize(("max_run_count", "max_bytes"), [(2500, 10**8), (10**6, 10**8), (10**6, 10**5)])
def test_a_large_batch_counts_once_whether_or_not_it_fits_at_once(max_run_count, max_bytes):
    preds, target = torch.randint(3, (2, 2, 3000), generator=torch.Generator().manual_seed(0))
    single_pass, partitioned = (GeneStructureMetrics(PLAIN, backend="numba") for _ in range(2))
    single_pass.update(preds, target)
    LIMITS.host_chunk_length = 1000
    LIMITS.partition_run_count = 2000
    LIMITS.max_fused_run_count = max_run_count
    LIMITS.max_fused_bytes = max_bytes
    partitioned.update(preds, target)
    assert get_state_values(partitioned) == get_state_values(single_pass)


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_an_invalid_value_in_the_last_window_adds_nothing(backend):
    set_size_limits(16, 8, 8)
    metric = GeneStructureMetrics(PLAIN, backend=backend)
    before = get_state_values(metric)
    target = torch.arange(60).view(2, 30) % 3
    preds = target.clone()
    preds[-1, -1] = 7
    with pytest.raises(ValueError, match="preds holds 7"):
        metric.update(preds, target)
    assert get_state_values(metric) == before


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stitched", [False, True])
def test_a_noisy_row_stays_within_the_scratch_memory_limit(stitched):
    length = 1_400_000
    preds, target = torch.randint(3, (2, length), dtype=torch.int8, generator=torch.Generator().manual_seed(0))
    metric = GeneStructureMetrics(PLAIN, backend="numba")
    metric.update(preds[:99], target[:99])  # compiles
    metric.reset()
    if stitched:
        metric = Stitched(metric)
        metric.update(preds, target, ids=0, starts=0)
    tracemalloc.start()
    try:
        if not stitched:
            metric.update(preds, target)
        report = metric.report()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert report.n_sequences == 1
    assert peak <= 2 * length + 256e6
