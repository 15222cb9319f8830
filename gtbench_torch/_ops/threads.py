"""Split a kernel's work among threads, because one thread cannot saturate the memory bandwidth."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from .._limits import LIMITS


def estimate_thread_count(byte_count: int) -> int:
    """Return the useful number of threads for a memory-bound kernel that reads `byte_count` bytes."""
    return byte_count // LIMITS.bytes_per_thread


def map_ranges[Result](function: Callable[[int, int], Result], item_count: int, thread_count: int) -> list[Result]:
    """Call `function(start, stop)` on equal ranges that cover `range(item_count)`, and return the results in order.

    `function` should spend its time in a kernel, which releases the GIL. `thread_count` is the useful number of
    threads, including the caller. At most `torch.get_num_threads()` are used.
    """
    thread_count = min(thread_count, torch.get_num_threads(), item_count)
    if thread_count < 2:
        return [function(0, item_count)]
    ranges = list(
        itertools.pairwise(item_count * thread_index // thread_count for thread_index in range(thread_count + 1))
    )
    futures: dict[tuple[int, int], Future[Result]] = {}
    pool = _get_thread_pool()
    try:
        try:
            for bounds in ranges[1:]:
                futures[bounds] = pool.submit(function, *bounds)
        except RuntimeError:  # the thread limit is reached, or Python is shutting down
            _get_thread_pool.cache_clear()
            pool.shutdown(cancel_futures=True)  # the failed submit still queued its range, which must not run later
        # The caller runs each range that no thread has started, so it never waits for a thread without a core.
        return [
            futures[bounds].result() if bounds in futures and not futures[bounds].cancel() else function(*bounds)
            for bounds in ranges
        ]
    except BaseException:  # such as Ctrl-C; no thread may keep using memory that the caller is about to free
        wait([future for future in futures.values() if not future.cancel()])
        raise


@functools.cache
def _get_thread_pool() -> ThreadPoolExecutor:
    """Return the shared thread pool. Its threads start on demand, and sleep between jobs."""
    return ThreadPoolExecutor(thread_name_prefix="gtbench")


if hasattr(os, "register_at_fork"):  # a forked process has none of its parent's threads
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)
