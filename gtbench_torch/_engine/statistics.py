"""The bootstrap over sequences or loci."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from .._progress import iterate_with_progress
from .arrays import rank_distinct_rows
from .ratios import Ratio

_SEED = 20_240_229
_RESAMPLE_CHUNK_SIZE = 1 << 22
_WEIGHT_CHUNK_SIZE = 1 << 17
RESAMPLES = 1000
#: The normal quantile of a 95% interval.
_Z = NormalDist().inv_cdf(0.975)
#: Words in the keys of scalars that are no rates.
_NON_RATE_WORDS = {"mean", "std", "mcc", "count"}


class Units(NamedTuple):
    """What is resampled: a row of counters for each sequence or locus."""

    rows: np.ndarray  # [units, W]
    #: For each counter, whether it cannot be divided among the units.
    unknown: np.ndarray
    #: From sequence indices and offsets within them to the indices of the units that hold those positions.
    locate: Callable[[np.ndarray, np.ndarray], np.ndarray]

    def columns(self, first: int, stop: int) -> Units:
        return Units(self.rows[:, first:stop], self.unknown[first:stop], self.locate)

    def find_unavailable_keys(self, compute_ratios: Callable[[np.ndarray], Mapping[str, Ratio]]) -> set[str]:
        """Return the keys of `compute_ratios` that depend on a counter that cannot be divided among units."""
        if not self.unknown.any():
            return set()
        return {key for key, ratio in compute_ratios(np.where(self.unknown, np.nan, 1.0)).items() if _is_unknown(ratio)}

    def resample_counters(self, resamples: int = RESAMPLES) -> np.ndarray:
        """Return `compute_bootstrap_sums` of the rows, with NaN for the unknown counters."""
        return np.where(self.unknown, np.nan, compute_bootstrap_sums(self.rows, resamples))


def make_sequence_units(rows: np.ndarray, unit_indices: np.ndarray) -> Units:
    """Return units of complete sequences, with the counters `rows`. Each sequence is in its one of `unit_indices`."""
    return Units(rows, np.zeros(rows.shape[1], dtype=bool), lambda sequence, _start: unit_indices[sequence])


def generate_unit_weights(unit_count: int, resamples: int, row_length: int) -> Iterator[np.ndarray]:
    """Yield how often each resample draws each unit, as ``[some resamples, unit_count]``.

    Each chunk has few enough resamples for arrays of `row_length` values each to stay in the cache.
    """
    generator = np.random.default_rng(_SEED)
    step = max(_WEIGHT_CHUNK_SIZE // max(unit_count, row_length, 1), 1)
    for size in _split_resamples(resamples, step):
        draws = generator.integers(unit_count or 1, size=(size, unit_count)) + unit_count * np.arange(size)[:, None]
        yield np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)


def compute_bootstrap_sums(rows: np.ndarray, resamples: int = RESAMPLES) -> np.ndarray:
    """Return column sums ``[resamples, W]`` of the rows ``[n, W]``, drawn with replacement.

    Equal rows are pooled and sorted first, so the result does not depend on their order.
    """
    if not len(rows):
        return np.zeros((resamples, rows.shape[1]))
    ranks, firsts = rank_distinct_rows(*rows.T)  # several times faster than `np.unique` over an axis
    distinct = rows[firsts].astype(np.float64)
    generator = np.random.default_rng(_SEED)
    step = max(_RESAMPLE_CHUNK_SIZE // len(distinct), 1)
    probabilities = np.bincount(ranks) / len(rows)
    return np.concatenate(
        [generator.multinomial(len(rows), probabilities, size) @ distinct for size in _split_resamples(resamples, step)]
    )


def _split_resamples(resamples: int, max_size: int) -> Iterator[int]:
    """Yield chunk sizes of at most `max_size` that sum to `resamples`, under a progress bar."""
    for drawn_count in iterate_with_progress(range(0, resamples, max_size), "resampling", "chunks"):
        yield min(max_size, resamples - drawn_count)


def compute_defined_mean(values: np.ndarray, if_empty: float) -> float:
    """Return the mean of the non-NaN `values`, or `if_empty` if there are none."""
    # Sorted, so that not even the last digit depends on the order of the sequences.
    defined = np.sort(values[~np.isnan(values)])
    return float(defined.mean()) if len(defined) else if_empty


def _is_unknown(resampled: Ratio) -> bool:
    return bool(np.isnan(resampled.numerator + resampled.denominator).any())


def compute_wilson_interval(key: str, ratio: Ratio) -> tuple[float, float] | None:
    """Return Wilson's 95% interval for a rate of exactly 0 or 1, on which all resamples agree; else None.

    An F1 of 1 on n things has the denominator 2n, which gives just the F1 of Wilson's bound for n of n.
    """
    max_rate = 1000.0 if key.endswith("_per_kb") else 1.0
    if _NON_RATE_WORDS.intersection(key.split("_")) or (value := ratio.value(np.nan)) not in (0, max_rate):
        return None
    interval_width = max_rate * _Z**2 / (float(ratio.n) + _Z**2)
    return (max_rate - interval_width, max_rate) if value else (0.0, interval_width)


def compute_standard_error(resampled: Ratio) -> float:
    """Return the standard deviation of the defined values of `resampled`, or NaN if a count is unknown."""
    if _is_unknown(resampled):
        return np.nan
    values = resampled.values()
    defined = values[~np.isnan(values)]
    return float(defined.std()) if len(defined) else 0.0
