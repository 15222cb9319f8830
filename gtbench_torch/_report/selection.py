"""Rank and group the sequences and genes of a report, for its ``worst`` and ``breakdown``."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from .._engine.ratios import Ratio

Groups = Mapping[Any, Hashable] | Callable[[Any], Hashable]
#: Columns by name, as ``pandas.DataFrame`` takes them.
Frame = dict[str, list[Any]]


def select_worst_genes(genes: Frame, k: int) -> Frame:
    """Return the `k` worst rows of `genes` (``Report.per_gene``): wrong genes first, then by share of exact exons."""
    exon_counts, exact_exon_counts, is_correct = (
        np.array(genes[name]) for name in ("exon_count", "exact_exons", "correct")
    )
    order = np.lexsort((-exon_counts, exact_exon_counts / exon_counts, is_correct))
    return {name: [column[row] for row in order[:k]] for name, column in genes.items()}


def select_worst_rows(ratio: Ratio, higher_is_better: bool | None, k: int) -> np.ndarray:
    """Return the indices of the `k` worst defined values of `ratio`. If `higher_is_better` is None, 0 is best."""
    values = ratio.values()
    sort_keys = -abs(values) if higher_is_better is None else values if higher_is_better else -values
    # Ties go to the larger denominator. NaN sorts last.
    return np.lexsort((-ratio.n, sort_keys))[: min(k, int((~np.isnan(values)).sum()))]


def assign_group_indices(ids: Sequence[Any], groups: Groups) -> tuple[list[Hashable], np.ndarray]:
    """Return the distinct groups of `ids` in order of appearance, and the index of each id's group."""
    if not callable(groups) and not hasattr(groups, "keys"):  # a pandas Series has them too
        raise ValueError(f"groups must be a mapping or a function from ids to groups, not a {type(groups).__name__}")
    index_by_group: dict[Hashable, int] = {}
    group_indices = []
    for name in ids:
        try:
            group = groups(name) if callable(groups) else groups[name]
        except KeyError:
            raise ValueError(f"the id {name!r} has no group; every id needs one") from None
        group_indices.append(index_by_group.setdefault(group, len(index_by_group)))
    return list(index_by_group), np.array(group_indices, dtype=np.int64)


def sum_rows_by_group(rows: np.ndarray, group_indices: np.ndarray, group_count: int) -> np.ndarray:
    """Sum `rows` ``[sequences, counters]`` by `group_indices`, giving ``[group_count, counters]``."""
    sums = np.zeros((group_count, rows.shape[1]), dtype=np.int64)
    np.add.at(sums, group_indices, rows)
    return sums
