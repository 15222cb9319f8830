"""Atomicity of updates under threads and Ctrl-C, and the cost of very large inputs."""

import signal
import sys
import threading
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from subjects import CONFIG, PREDS, TARGET, build_subject, make_subject_batch, make_updated_subject

from gtbench_torch import GeneStructureMetrics, LabelConfig, Stitched

NAME = "GeneStructureMetrics"


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("details", [False, True])
def test_threads_lose_no_batch(backend, details):
    metric = build_subject(NAME, metrics=None, details=details, backend=backend)
    previous_interval = sys.getswitchinterval()

    def repeat_call(call):
        for _ in range(15):
            call(PREDS, TARGET)

    threads = [
        threading.Thread(target=repeat_call, args=[call]) for call in (metric, metric, metric.update, metric.update)
    ]
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(previous_interval)
    assert torch.equal(metric.tp, 60 * make_updated_subject(NAME, metrics=None).tp)
    assert metric.report().n_sequences == 60 * 21
    assert not details or len(metric.report().per_sequence["id"]) == 60 * 21


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
@pytest.mark.parametrize("name", [NAME, "Stitched"])
@pytest.mark.parametrize("call", ["update", "forward"])
def test_ctrl_c_keeps_counts_and_records_consistent(name, call):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals go to the main thread")
    metric = make_updated_subject(name, metrics=None, details=True)
    arguments = make_subject_batch(name)
    interrupt_count = 0
    metric.persistent(True)
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with warnings.catch_warnings(action="error"):  # so that a back end's fallback warning fails the test
            for delay in np.random.default_rng(0).uniform(1e-5, 2e-3, 150):
                try:
                    signal.setitimer(signal.ITIMER_REAL, delay)
                    getattr(metric, call)(**arguments)
                    signal.setitimer(signal.ITIMER_REAL, 0)
                except KeyboardInterrupt:
                    interrupt_count += 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
    assert interrupt_count
    build_subject(name, metrics=None, details=True).load_state_dict(metric.state_dict())  # which checks the records
    report = metric.report()
    assert len(report.per_sequence["id"]) == report.n_sequences


def test_deep_overlap_costs_linear_work_in_window_count(monkeypatch):
    track = torch.arange(12_000) // 3000 % 2
    windows = track.unfold(0, 6000, 1)
    sorted_rows = 0
    metric = Stitched(GeneStructureMetrics(CONFIG))
    row_metric = GeneStructureMetrics(CONFIG, unit="gene")
    metric.update(windows, windows, ids="chr1", starts=range(len(windows)))
    row_metric.update(track, track)
    lexsort = np.lexsort

    def count_and_lexsort(keys):
        nonlocal sorted_rows
        sorted_rows += len(keys[0])
        return lexsort(keys)

    monkeypatch.setattr(np, "lexsort", count_and_lexsort)
    assert metric.report().to_dict() == row_metric.report().to_dict()
    assert sorted_rows < 20 * len(windows)


def test_huge_id_range_is_rejected_without_allocation():
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="holds 65536"):
            LabelConfig(background_label=0, exon_label=range(1, 25_000_000))
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("value", "dtype", "hint", "wrong_hint"),
    [
        (2**64 - 100, torch.uint64, "cast the target with .long()", "ignore_index="),
        (4, torch.int64, "check that the LabelConfig fits the data", "ignore_index=4"),
        (255, torch.uint8, "pass ignore_index=255", "about"),
    ],
)
def test_hint_for_unknown_target_depends_on_the_value(value, dtype, hint, wrong_hint):
    with pytest.raises(ValueError, match="target holds") as error:
        build_subject(NAME).update(torch.zeros(2, dtype=torch.int64), torch.tensor([0, value], dtype=dtype))
    assert hint in str(error.value) and wrong_hint not in str(error.value)


def test_a_list_of_keys_gives_those_keys():
    keys = ["gene_f1", "spurious_per_kb"]
    all_results = make_updated_subject(NAME).compute()
    metric = make_updated_subject(NAME, key=keys, prefix="val/")
    assert metric.compute() == {f"val/{key}": all_results[key] for key in keys}
    assert (metric.higher_is_better, build_subject(NAME, key=keys[:1]).higher_is_better) == (None, True)
    for invalid_keys in ([], ["gene_f1", "gene_f2"]):
        with pytest.raises(ValueError, match="empty list|'gene_f2' is not a result"):
            build_subject(NAME, key=invalid_keys)
