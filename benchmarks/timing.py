"""Measure and print times. Imports only the standard library, because `peer_worker` runs in the peer's environment."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable


def measure_min_seconds(
    *functions: Callable[[], object], repeats: int, synchronize: Callable[[], object] = lambda: None
) -> list[float]:
    """Return the shortest wall time of each of `functions` over `repeats` rounds.

    Other load only adds time, so the minimum is the most stable statistic. The functions alternate, so that a change
    of load affects all of them. Each timed call follows an untimed one, which compiles kernels and fills CPU caches.

    Args:
        synchronize: blocks until the device has finished its queued work.
    """

    def time_warm_call(function: Callable[[], object]) -> float:
        function()
        synchronize()
        start = time.perf_counter()
        function()
        synchronize()
        return time.perf_counter() - start

    rounds = [[time_warm_call(function) for function in functions] for _ in range(repeats)]
    return [min(seconds) for seconds in zip(*rounds, strict=True)]


def print_ratio(case: str, seconds: float, baseline: str, baseline_seconds: float) -> None:
    """Print one line with the time of `case`, and its ratio to the time of `baseline`."""
    ratio = seconds / baseline_seconds
    print(f"{case}: {seconds * 1e3:,.2f} ms, {ratio:.3g}× {baseline} ({baseline_seconds * 1e3:,.2f} ms)", flush=True)


def parse_positive_int(text: str) -> int:
    """Convert the command-line argument `text` to an integer of at least 1."""
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {value}")
    return value
