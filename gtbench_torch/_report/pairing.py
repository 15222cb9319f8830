"""Pair the sequences and the resampling units of two comparable reports, for `compare`."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from .._engine.coordinates import to_offset_intervals
from .._engine.loci import ScoredRecords, count_by_locus, find_locus_starts
from .._engine.records import SEQUENCES
from .._engine.statistics import Units, make_sequence_units
from .report import Report
from .selection import Groups, assign_group_indices, sum_rows_by_group
from .tracks import compute_target_fingerprints

#: A sequence's id, start and end, and whether it is reversed.
_SequenceKey = tuple[Any, ...]


def cache_by_pair[Result](function: Callable[[Report, Report], Result]) -> Callable[[Report, Report], Result]:
    """Cache the result of `function` while both its reports exist. That result must refer to neither."""
    results: WeakKeyDictionary[Report, WeakKeyDictionary[Report, Result]] = WeakKeyDictionary()

    @functools.wraps(function)
    def get_result(a: Report, b: Report) -> Result:
        results_of_a = results.setdefault(a, WeakKeyDictionary())
        if b not in results_of_a:
            results_of_a[b] = function(a, b)
        return results_of_a[b]

    return get_result


class PairedReports:
    """The sequences and the loci of two comparable reports, in corresponding order. It refers to neither `Report`."""

    def __init__(self, a: Report, b: Report) -> None:
        self._has_same_sequences = have_equal_sequences(a, b)
        has_references = a.reference is not None and b.reference is not None
        self._pair = (
            _pair_by_sequence(a, b) if self._has_same_sequences or not has_references else align_on_genome(a, b)
        )
        # Numbered rows may hold the same data in another order, which is comparable but cannot be paired.
        if not has_references and (sequence_key := _find_target_mismatch(a, b, self._pair[1])) is not None:
            raise make_sequence_error(sequence_key, "has another target in each")
        self._locus_starts = find_locus_starts(*self._pair)

    def count_by_locus(self, family_name: str) -> list[Units] | None:
        """Return both reports' loci with the counters of `family_name`, or None if their sequences are the units."""
        if self._locus_starts is None:
            return None
        return [count_by_locus(scored, self._locus_starts, family_name) for scored in self._pair]

    def get_sequence_units(self, key: str) -> list[Units]:
        """Return both reports' sequences as units. Raise, naming the scalar `key`, if their sequences differ."""
        if not self._has_same_sequences:
            raise ValueError(
                f"{key} is about whole sequences, and the reports cut theirs differently; compare another key"
            )
        return [scored.get_sequence_units() for scored in self._pair]


def group_sequences(reports: Sequence[Report], groups: Groups) -> list[Units]:
    """Return the `groups` of the sequences of two `reports` as resampling units, in the same order."""
    a, b = reports
    group_names, group_indices = assign_group_indices([*a.sequence_ids, *b.sequence_ids], groups)
    return [
        make_sequence_units(
            sum_rows_by_group(report.get_record_table(SEQUENCES)["counts"], indices, len(group_names)), indices
        )
        for report, indices in zip((a, b), np.split(group_indices, [a.n_sequences]), strict=True)
    ]


def get_sequence_keys(report: Report) -> list[_SequenceKey]:
    """Return the id, start, end and direction of each sequence of `report`."""
    columns = (report.get_record_table(SEQUENCES)[name].tolist() for name in ("start", "end", "reverse"))
    return list(zip(report.sequence_ids, *columns, strict=True))


def _to_scored(report: Report, order: list[int] | None = None, offsets: np.ndarray | None = None) -> ScoredRecords:
    """Return the records of `report` as `ScoredRecords`, with its sequences in `order` and at the global `offsets`."""
    assert report.records is not None
    return ScoredRecords(report.layout, report.records, order or range(len(report.sequence_ids)), offsets)


@cache_by_pair
def have_equal_sequences(a: Report, b: Report) -> bool:
    """Return whether `a` and `b` have the same sequences with the same coordinates, in any order."""
    return a.n_sequences == b.n_sequences and Counter(get_sequence_keys(a)) == Counter(get_sequence_keys(b))


def make_sequence_error(key: _SequenceKey, cause: str, names: tuple[str, str] = ("a", "b")) -> ValueError:
    """Return the error for the sequence `key`, in which the reports `names` differ."""
    return ValueError(
        f"{names[0]} and {names[1]} are on different sequences: {key[0]!r} from {key[1]} to {key[2]} {cause}"
    )


def _pair_by_sequence(a: Report, b: Report) -> tuple[ScoredRecords, ScoredRecords]:
    """Return the records of `a` and `b`, with the sequences of `b` reordered to match those of `a`."""
    keys_a = get_sequence_keys(a)
    keys_b = get_sequence_keys(b)
    if keys_a == keys_b:
        return _to_scored(a), _to_scored(b)
    row_by_key = {key: row for row, key in enumerate(keys_b)}
    if unpaired_keys := sorted(row_by_key.keys() ^ set(keys_a), key=str):
        raise make_sequence_error(unpaired_keys[0], f"is only in {'b' if unpaired_keys[0] in row_by_key else 'a'}")
    if not len(row_by_key) == len(keys_a) == len(keys_b):
        raise ValueError(
            "several sequences share an id and a start, so they cannot be paired; give each row its own id"
        )
    return _to_scored(a), _to_scored(b, [row_by_key[key] for key in keys_a])


def _find_target_mismatch(a: Report, b: Report, scored_b: ScoredRecords) -> _SequenceKey | None:
    """Return the key of a sequence whose target differs between `a` and `b`, or None.

    Targets with different roles are not compared. Row numbers alone do not show that two sequences differ.
    """
    if a.label_names != b.label_names:
        return None
    differing = np.flatnonzero(compute_target_fingerprints(a) != compute_target_fingerprints(b)[scored_b.order])
    return get_sequence_keys(a)[differing[0]] if len(differing) else None


def align_on_genome(a: Report, b: Report) -> tuple[ScoredRecords, ScoredRecords]:
    """Return the records of `a` and `b` on one global axis, which has each strand in reading direction."""
    keys = [*get_sequence_keys(a), *get_sequence_keys(b)]
    index_by_strand: dict[tuple[str, int], int] = {}
    strand_indices = np.array(
        [index_by_strand.setdefault((str(key[0]), key[3]), len(index_by_strand)) for key in keys], dtype=np.int64
    )
    start, end, reverse = np.array([key[1:] for key in keys], dtype=np.int64).T
    strand_starts = np.full(len(index_by_strand), start.max())
    strand_ends = np.full(len(index_by_strand), end.min())
    np.minimum.at(strand_starts, strand_indices, start)
    np.maximum.at(strand_ends, strand_indices, end)
    offsets = (np.cumsum(strand_ends - strand_starts + 1) - (strand_ends - strand_starts + 1))[strand_indices]
    offsets += to_offset_intervals(start, end, strand_starts[strand_indices], strand_ends[strand_indices], reverse)[0]
    sides = slice(a.n_sequences), slice(a.n_sequences, None)
    return _to_scored(a, offsets=offsets[sides[0]]), _to_scored(b, offsets=offsets[sides[1]])
