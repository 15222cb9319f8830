"""What is specific to Numba's `encode`: blocks, tiles, and the ranges that are split among threads."""

import itertools
import math
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import FLOATS, SIGNED, UNSIGNED

from gtbench_torch._limits import LIMITS
from gtbench_torch._ops import threads
from gtbench_torch._ops.backends import load_backend
from gtbench_torch._ops.encode.types import Batch, Codebook, Source, unpack_error_code

TWO_STRANDS = Codebook({0: [1, 2], 1: [2, 1], 2: [2, 1]}, 3)
ONE_STRAND = Codebook({0: [1], 1: [2], 2: [2]}, 3)


def encode_with_backend(backend, preds, target, mask=None, codebook=ONE_STRAND):
    state = torch.zeros(1, dtype=torch.int64)
    runs = load_backend(backend).encode(Batch(preds, target, mask, None, codebook), state, 0)
    return runs.tolist(), repr(unpack_error_code(state.item())) if state.item() else None


def check_against_torch(*batch, **options):
    actual = encode_with_backend("numba", *batch, **options)
    assert actual == encode_with_backend("torch", *batch, **options)
    return actual


def make_random_tracks(row_count, length, seed=0, run_lengths=(1, 3, 7)):
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randint(values, (row_count, length // run_length + 1), generator=generator).repeat_interleave(
            run_length, 1
        )[:, :length]
        for values, run_length in zip((3, 4, 2), run_lengths, strict=True)
    ]


@pytest.fixture
def use_threads(monkeypatch):
    """Return a function that sets the thread count for a batch of any size."""

    def set_thread_count(thread_count):
        LIMITS.bytes_per_thread = 1
        monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)

    return set_thread_count


def test_runs_do_not_depend_on_where_ranges_end(use_threads):
    for row_count, length, codebook in itertools.product((1, 4), range(1, 16), (ONE_STRAND, TWO_STRANDS)):
        batch = make_random_tracks(row_count, length, seed=length)
        expected = encode_with_backend("torch", *batch, codebook)
        for thread_count in 2, 3, 5, 8, 120:  # the last has a range for each position
            use_threads(thread_count)
            assert encode_with_backend("numba", *batch, codebook) == expected


@pytest.mark.parametrize("dtype", SIGNED + UNSIGNED + FLOATS, ids=str)
def test_a_change_is_detected_at_every_index_near_the_buffer_end(dtype):
    for length in 63, 64, 65, 66, 129, 130:
        steps = torch.arange(length) >= torch.arange(length)[:, None]
        expected = encode_with_backend("torch", steps.long(), steps.long().flip(0))
        assert encode_with_backend("numba", steps.to(dtype), steps.flip(0).to(dtype)) == expected
        for row in steps[[1, -2, -1], None]:
            assert encode_with_backend("numba", row.to(dtype), row.to(dtype)) == encode_with_backend(
                "torch", row.long(), row.long()
            )


@pytest.mark.parametrize(("dtype", "label"), [(torch.uint8, 200), (torch.uint16, 40_000), (torch.uint32, 2**31 + 5)])
def test_an_unsigned_label_with_its_top_bit_set(dtype, label):
    target = torch.tensor([[0, label, 0]]).to(dtype)
    runs, _ = check_against_torch(torch.zeros(1, 3), target, codebook=Codebook({0: [1], 1: [2]}, label))
    assert len(runs) == 4


def test_minus_zero_is_the_label_zero():
    runs, _ = check_against_torch(torch.tensor([[0.0, -0.0] * 70]), torch.tensor([[-0.0, 0.0] * 70]))
    assert len(runs) == 2


@pytest.mark.parametrize("thread_count", [1, 2, 13])
def test_the_first_invalid_value_of_the_first_track_is_reported_for_any_thread_count(use_threads, thread_count):
    use_threads(thread_count)
    preds, target, mask = torch.zeros(3, 2, 50, dtype=torch.int64)
    mask += 1
    for track, source, position in (preds, Source.PREDS, 0), (target, Source.TARGET, 20), (mask, Source.MASK, 40):
        track[0, position] = 7
        track[1, position] = 8
        assert check_against_torch(preds, target, mask) == ([], repr((source, 7.0)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("class_count", [2, 15, 16, 17, 33, 128, 129])
def test_argmax_in_every_layout(dtype, class_count, use_threads):
    use_threads(class_count % 3 + 1)
    generator = torch.Generator().manual_seed(class_count)
    codebook = Codebook({label: [label % 13 + 1] for label in range(class_count)}, -100)
    values = torch.tensor([-math.inf, -2, -1e-7, -0.0, 0, 1e-7, 1, math.inf], dtype=dtype)
    for length in 1, 17, 63, 64, 65, 200:
        # An upper bound for each position, so that every value is the maximum somewhere, and often in a tie.
        upper_bound = torch.randint(1, len(values) + 1, (3, length, 1), generator=generator)
        scores = values[(torch.rand(3, length, class_count, generator=generator) * upper_bound).long()]
        scores[1, -1, -1] = 1
        scores[1, -1, :-1] = 0
        target = torch.zeros(3, length, dtype=torch.int64)
        target[0, : length // 3] = target[0, length // 2] = target[2, length // 2 + 1 :] = -100
        scores[target < 0] = math.nan
        expected = encode_with_backend(
            "torch", scores.nan_to_num(0, math.inf, -math.inf).argmax(2), target, None, codebook
        )
        beside_nan = torch.stack([scores, torch.full_like(scores, math.nan)], dim=3)
        padded = torch.nn.functional.pad(scores, (1, 1), value=math.nan)
        classes_first = scores.mT.clone(memory_format=torch.contiguous_format).mT
        for view in scores.clone(), classes_first, beside_nan[..., 0], padded[..., 1:-1]:
            assert encode_with_backend("numba", view, target, None, codebook) == expected
            view[1, length // 2, -1] = -math.nan if length % 2 else math.nan
            assert encode_with_backend("numba", view, target, None, codebook) == ([], repr((Source.PREDS, math.nan)))


def test_channels_are_merged_only_if_both_strands_agree_and_they_have_a_role():
    codebook = Codebook({0: [1, 1], 1: [1, 2], 2: [2, 2], 3: [1, 2], 6: [1, 1]}, None)
    target = torch.zeros(1, 5)
    runs, _ = check_against_torch(torch.eye(8)[None, [6, 0, 1, 3, 2]], target, codebook=codebook)
    assert len(runs) == 6
    for channel in 4, 5, 7:
        assert check_against_torch(torch.eye(8)[None, [channel] * 5], target, codebook=codebook)[1] == repr(
            (Source.PREDS, float(channel))
        )


def test_broadcast_scores_match_torch():
    scores = torch.randn(2, 100, 3, generator=torch.Generator().manual_seed(0))
    target = make_random_tracks(2, 100)[1]
    for view in scores[:1], scores[:, :1], scores[:, :, :1]:
        check_against_torch(view.expand(2, 100, 3), target)


@pytest.mark.parametrize("thread_count", [2, 7])
def test_multithreaded_runs_match_torch(thread_count, use_threads):
    use_threads(thread_count)
    preds, target, mask = make_random_tracks(5, 30_001, thread_count, (3, 50, 700))
    scores = torch.eye(3)[preds]
    for inputs in (preds, target), (scores, target), (scores.mT.contiguous().mT, torch.eye(4, 3)[target]):
        assert check_against_torch(*inputs, mask, codebook=TWO_STRANDS)[0]


def test_only_a_large_batch_starts_a_thread(monkeypatch):
    threads._get_thread_pool.cache_clear()
    started = []
    start = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: (started.append(thread), start(thread)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    labels = torch.zeros(64, 1 << 15, dtype=torch.int64)
    encode_with_backend("numba", labels[:8], labels[:8])
    assert not started
    encode_with_backend("numba", labels, labels)
    assert len(started) == 1


def test_encode_works_if_no_thread_can_be_started(use_threads, monkeypatch):
    def fail_to_start(_thread):
        raise RuntimeError("can't start new thread")

    use_threads(3)
    threads._get_thread_pool.cache_clear()
    monkeypatch.setattr(threading.Thread, "start", fail_to_start)
    assert check_against_torch(*make_random_tracks(2, 100))[0]


def test_the_caller_runs_the_ranges_that_no_thread_has_started(use_threads, monkeypatch):
    use_threads(3)
    with ThreadPoolExecutor(1) as busy_pool:
        monkeypatch.setattr(threads, "_get_thread_pool", lambda: busy_pool)
        busy_pool.submit((release := threading.Event()).wait, 60)
        actual = threads.map_ranges(lambda *bounds: (*bounds, threading.get_ident()), 6, 3)
        release.set()
    assert actual == [(range_start, range_start + 2, threading.get_ident()) for range_start in (0, 2, 4)]


def test_an_interrupt_waits_for_a_running_range(use_threads):
    started = threading.Event()
    finished = []

    def work(range_start, _stop):
        if not range_start:
            assert started.wait(60)
            raise KeyboardInterrupt
        started.set()
        time.sleep(0.05)
        finished.append(range_start)

    use_threads(2)
    with pytest.raises(KeyboardInterrupt):
        threads.map_ranges(work, 2, 2)
    assert finished == [1]


def test_concurrent_callers_get_correct_runs(use_threads):
    use_threads(3)
    batches = [make_random_tracks(3, 20_000, seed, (9, 50, 700)) for seed in range(3)]
    runs_by_caller = {}

    def encode_repeatedly(index):
        runs_by_caller[index] = [encode_with_backend("numba", *batches[index]) for _ in range(10)]

    callers = [threading.Thread(target=encode_repeatedly, args=[index]) for index in range(3)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert runs_by_caller == {index: [encode_with_backend("torch", *batch)] * 10 for index, batch in enumerate(batches)}


FORK_AND_EXIT = """
import atexit, os, sys, threading, numpy as np, torch
from gtbench_torch._ops.encode.types import Batch, Codebook
from gtbench_torch._ops.encode.numba import encode

torch.get_num_threads = lambda: 2
def read():
    labels = torch.from_numpy(np.arange(1 << 21)[None] >> 10 & 1)
    return len(encode(Batch(labels, labels, None, None, Codebook({0: [1], 1: [2]}, None)), labels[0, :1], 0))

assert read() == 2049
if not os.fork():
    sys.exit((read(), threading.active_count()) != (2049, 2))  # the child starts a new pool thread
assert os.wait()[1] == 0
atexit.register(lambda: print(read()))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_large_batch_is_read_after_a_fork_and_at_exit():
    assert subprocess.check_output([sys.executable, "-c", FORK_AND_EXIT], text=True, timeout=300) == "2049\n"
