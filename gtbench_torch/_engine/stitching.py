"""Stitch the runs of windows into the runs of complete sequences. No step iterates over single positions.

A *segment* is an interval of one window without masked runs. A *strand key* identifies one sequence id in one
direction. Coordinates rise in reading direction: those of a reversed strand are negated.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._limits import LIMITS
from .._ops.runs import (
    get_run_code,
    get_run_start,
    get_target_code,
    make_masked_run,
    make_wildcard_run,
    pack_run,
    shift_run_groups,
    shift_runs,
)
from .arrays import expand_ranges
from .coordinates import Rows, get_direction, mirror_intervals, swap_by_strand
from .family import Columns
from .records import RUNS, SEQUENCES, Records
from .shapes import MAX_LENGTH


class Assignments(NamedTuple):
    """Disjoint intervals from left to right, each with the index of the window segment that it is taken from."""

    segment: np.ndarray
    start: np.ndarray
    end: np.ndarray


class JoinedWindows(NamedTuple):
    """Stitched sequences, and the window segments that they were built from."""

    runs: np.ndarray
    rows: Rows
    #: The columns of the window segments, including ``strand_key``.
    segments: Columns
    #: For each sequence, whether the rows of its windows are of the minus strand.
    is_row_reversed: np.ndarray


class _SegmentGroup(NamedTuple):
    """Window segments sorted by strand key, each with its runs and its rank from `_rank_segments`."""

    segments: Columns
    runs: list[np.ndarray]
    rank: np.ndarray


def generate_stitched_runs(parts: list[Records], must_agree: bool) -> Iterator[np.ndarray]:
    """Yield one table of runs for all windows in `parts`, in chunks of bounded size that may end inside a sequence.

    With `must_agree`, raise ValueError if overlapping windows have different targets.
    """
    global_offset = length = 0
    last_end = None
    for packed, rows, segments, _ in join_windows(parts, must_agree, split_strands=True):
        strand_key = int(segments["strand_key"][0])
        starts, ends = mirror_intervals(rows.start, rows.end, rows.reverse[0])
        if last_end == (strand_key, starts[0]):
            _check_length(rows.ids[rows.row[0]], length := length + int(rows.end[0] - rows.start[0]))
        else:
            length = int(rows.end[0] - rows.start[0])
            if last_end is not None:
                yield np.array([make_masked_run(global_offset)], dtype=np.int64)
        if len(rows.row) > 1:
            length = int(rows.end[-1] - rows.start[-1])
        last_end = strand_key, ends[-1]
        packed = shift_runs(packed, global_offset)
        global_offset = get_run_start(int(packed[-1]))
        yield packed[:-1]  # defer the separator run: the next chunk may continue this sequence
    if last_end is not None:
        yield np.array([make_masked_run(global_offset)], dtype=np.int64)


def generate_stitched_rows(parts: list[Records], must_agree: bool) -> Iterator[tuple[np.ndarray, Rows]]:
    """Yield the stitched runs and the rows of the windows in `parts`, for a few complete strands at a time."""
    return ((joined.runs, joined.rows) for joined in join_windows(parts, must_agree, split_strands=False))


def join_windows(parts: list[Records], must_agree: bool, split_strands: bool) -> Iterator[JoinedWindows]:
    """Stitch the windows in `parts`, and yield a few strands at a time, sorted by id regardless of arrival order.

    Args:
        must_agree: raise ValueError if overlapping windows have different targets.
        split_strands: yield a strand with many runs in several chunks.
    """
    if not parts:
        return
    ids = sorted({name for part in parts for name in part.ids}, key=lambda name: (isinstance(name, str), name))
    index_by_id = {name: index for index, name in enumerate(ids)}
    segments = Records.join([Records(part.ids, {SEQUENCES: part.tables[SEQUENCES]}) for part in parts]).tables[
        SEQUENCES
    ]
    segments["id"] = np.array([index_by_id[name] for part in parts for name in part.ids], dtype=np.int64)[
        segments["row"]
    ]
    segments["strand_key"] = (
        4 * segments["id"] + 2 * segments["row_reversed"] + (segments["reverse"] ^ segments["row_reversed"])
    )
    # Views, as one more copy of all runs would double the memory.
    runs = [
        part.tables[RUNS]["packed"][first:stop]
        for part in parts
        for first, stop in itertools.pairwise([0, *np.cumsum(part.tables[SEQUENCES][RUNS]).tolist()])
    ]

    order = np.argsort(segments["strand_key"], kind="stable")
    strand_firsts = np.flatnonzero(np.diff(segments["strand_key"][order], prepend=-1))
    preceding_run_counts = (np.cumsum(segments[RUNS][order]) - segments[RUNS][order])[strand_firsts]
    batch_firsts = strand_firsts[
        np.flatnonzero(np.diff(preceding_run_counts // LIMITS.stitching_batch_run_count, prepend=-1))
    ]
    for batch_indices in np.split(order, batch_firsts)[1:]:
        batch_segments = {name: column[batch_indices] for name, column in segments.items()}
        batch_runs = [runs[segment] for segment in batch_indices.tolist()]
        batch = _SegmentGroup(batch_segments, batch_runs, _rank_segments(batch_segments, batch_runs))
        for chunk in (
            _split_into_chunks(batch)
            if split_strands and batch_segments[RUNS].sum() > LIMITS.max_unchunked_run_count
            else [batch]
        ):
            joined, has_target_conflict = _stitch_segments(*chunk)
            rows = joined.rows
            if must_agree and has_target_conflict.any():
                name, start, end = (chunk.segments[column][has_target_conflict][0] for column in ("id", "start", "end"))
                raise ValueError(
                    f"windows of {ids[name]!r} give one position different targets, between {start:,} and {end:,}; "
                    "check starts, give each genome its own ids, and pass flipped= or reverse= for the minus strand"
                )
            id_indices, row = np.unique(rows.row, return_inverse=True)
            rows = rows._replace(ids=[ids[index] for index in id_indices.tolist()], row=row)
            longest = np.argmax(rows.end - rows.start)
            _check_length(rows.ids[row[longest]], int(rows.end[longest] - rows.start[longest]))
            yield joined._replace(rows=rows)


def _check_length(name: object, length: int) -> None:
    """Raise ValueError if the `length` of the sequence `name` exceeds `MAX_LENGTH`."""
    if length > MAX_LENGTH:
        raise ValueError(
            f"{name!r} has {length:,} positions without a hole (a masked run), but the limit is {MAX_LENGTH:,}"
        )


def _split_into_chunks(group: _SegmentGroup) -> Iterator[_SegmentGroup]:
    """Split each strand of `group`, in reading direction, into chunks whose segments have a bounded number of runs."""
    segments = group.segments
    start, end = mirror_intervals(segments["start"], segments["end"], segments["reverse"])
    stride = max(LIMITS.stitching_chunk_run_count >> 7, 1)
    for indices in np.split(np.arange(len(start)), np.flatnonzero(np.diff(segments["strand_key"])) + 1):
        # A sample of the runs estimates their distribution.
        sample_counts = -(-segments[RUNS][indices] // stride)
        sample_segment, sample_index = expand_ranges(np.zeros_like(indices), sample_counts)
        sampled = (
            get_run_start(np.concatenate([group.runs[segment][::stride] for segment in indices]))
            + start[indices][sample_segment]
        )
        order = np.argsort(sampled)
        weight = np.minimum(segments[RUNS][indices][sample_segment] - sample_index * stride, stride)[order]
        chunk_starts = np.unique(
            sampled[order][np.diff(np.cumsum(weight) // LIMITS.stitching_chunk_run_count, prepend=-1) != 0]
        )
        for low, high in itertools.pairwise([*chunk_starts, end[indices].max()]):
            overlapping = indices[(start[indices] < high) & (end[indices] > low)]
            yield _clip_segments(
                group, overlapping, np.maximum(low - start[overlapping], 0), np.maximum(end[overlapping] - high, 0)
            )


def _clip_segments(
    group: _SegmentGroup, indices: np.ndarray, start_trim: np.ndarray, end_trim: np.ndarray
) -> _SegmentGroup:
    """Return the segments of `group` at `indices`, less `start_trim` and `end_trim` positions in reading direction."""
    segments = {name: column[indices] for name, column in group.segments.items()}
    runs = [group.runs[segment] for segment in indices.tolist()]
    stop = segments["end"] - segments["start"] - end_trim
    for segment in np.flatnonzero(start_trim | end_trim).tolist():
        after, last = np.searchsorted(
            runs[segment], [make_masked_run(start_trim[segment] + 1), make_masked_run(stop[segment])]
        )
        runs[segment] = shift_runs(runs[segment][after - 1 : last], -start_trim[segment])
        runs[segment][0] = pack_run(0, get_run_code(runs[segment][0]))
        segments[RUNS][segment] = len(runs[segment])
    left, right = swap_by_strand(start_trim, end_trim, segments["reverse"])
    segments["start"] += left
    segments["end"] -= right
    return _SegmentGroup(segments, runs, group.rank[indices])


def _stitch_segments(segments: Columns, runs: list[np.ndarray], rank: np.ndarray) -> tuple[JoinedWindows, np.ndarray]:
    """Stitch `segments` and their `runs` into sequences. `rank` breaks ties.

    Returns:
        The sequences, whose ``rows.row`` is still the index of the id; and whether each segment has a target conflict.
    """
    length = segments["end"] - segments["start"]
    start, _ = mirror_intervals(segments["start"], segments["end"], segments["reverse"])
    # Concatenate the strands on one axis, each followed by a gap.
    strand_firsts = np.flatnonzero(np.diff(segments["strand_key"], prepend=-1))
    low = np.minimum.reduceat(start, strand_firsts)
    high = np.maximum.reduceat(start + length, strand_firsts)
    shift = np.repeat(np.cumsum(high - low + 1) - high, np.diff(strand_firsts, append=len(start)))
    start = start + shift
    doubled_centre = (
        get_direction(segments["reverse"]) * (segments["window_start"] + segments["window_end"]) + 2 * shift
    )
    assigned = assign_positions(start, start + length, doubled_centre, rank)

    starts_sequence = assigned.start != np.concatenate([[-1], assigned.end[:-1]])
    first_interval = np.flatnonzero(starts_sequence)
    first_segment = assigned.segment[first_interval]
    sequence_start = assigned.start[first_interval] - shift[first_segment]
    sequence_end = assigned.end[np.append(first_interval[1:], len(assigned.end)) - 1] - shift[first_segment]
    interval_length = assigned.end - assigned.start
    global_start = np.cumsum(interval_length) - interval_length  # separator runs have length 0

    # Find the runs in each assigned interval, by one search over all concatenated segments.
    segment_offset = np.cumsum(length) - length
    source = shift_run_groups(np.concatenate(runs), segment_offset, segments[RUNS])
    source_start = segment_offset[assigned.segment] + assigned.start - start[assigned.segment]
    first = np.searchsorted(source, make_wildcard_run(source_start), side="right") - 1
    run_counts = np.searchsorted(source, make_masked_run(source_start + interval_length)) - first
    interval, index = expand_ranges(first, run_counts)
    code = get_run_code(source[index])
    position = np.maximum(get_run_start(source[index]) - source_start[interval], 0) + global_start[interval]

    has_target_conflict = np.zeros(len(start), dtype=bool)
    if interval_length.sum() < length.sum():  # else no windows overlap
        candidates = shift_run_groups(source, start - segment_offset, segments[RUNS])
        stitched = pack_run(position + (assigned.start - global_start)[interval], code)
        has_target_conflict = _find_target_conflicts(candidates, segments[RUNS], start + length, stitched)

    first_run = (np.cumsum(run_counts) - run_counts)[first_interval]
    is_new = np.diff(code, prepend=0) != 0
    is_new[first_run] = True
    stops = np.append(np.cumsum(is_new)[first_run[1:]] - 1, is_new.sum())
    separators = make_masked_run(global_start[first_interval] + sequence_end - sequence_start)
    packed = np.insert(pack_run(position, code)[is_new], stops, separators)
    reverse = segments["reverse"][first_segment]
    rows = Rows(
        [],
        segments["id"][first_segment],
        global_start[first_interval],
        *mirror_intervals(sequence_start, sequence_end, reverse),
        reverse,
    )
    return JoinedWindows(packed, rows, segments, segments["row_reversed"][first_segment]), has_target_conflict


def _find_target_conflicts(
    candidates: np.ndarray, sizes: np.ndarray, segment_end: np.ndarray, stitched: np.ndarray
) -> np.ndarray:
    """Return whether each segment's target differs from that of `stitched` at any position.

    Segment ``i`` has ``sizes[i]`` consecutive runs of `candidates`, and ends at ``segment_end[i]``.
    """
    runs = stitched[np.diff(get_target_code(stitched), prepend=-1) != 0]
    run = np.searchsorted(runs, make_wildcard_run(get_run_start(candidates)), side="right") - 1
    end = np.roll(get_run_start(candidates), -1)
    end[np.cumsum(sizes) - 1] = segment_end
    run_end = np.append(get_run_start(runs[1:]), segment_end.max())
    differs = (get_target_code(runs)[run] != get_target_code(candidates)) | (run_end[run] < end)
    return np.logical_or.reduceat(differs, np.cumsum(sizes) - sizes)


def _rank_segments(segments: Columns, runs: list[np.ndarray]) -> np.ndarray:
    """Return each segment's rank for ties: earlier windows first, and duplicates by their `runs`, not arrival order."""
    keys = (
        segments["end"],
        segments["start"],
        segments["window_end"],
        segments["window_start"],
        segments["strand_key"],
    )
    order = np.lexsort(keys)
    repeats = np.flatnonzero((np.diff(np.stack(keys)[:, order]) == 0).all(0))
    for group in np.split(repeats, np.flatnonzero(np.diff(repeats) > 1) + 1) if len(repeats) else ():
        duplicates = slice(group[0], group[-1] + 2)
        order[duplicates] = sorted(
            order[duplicates], key=lambda segment: functools.cmp_to_key(_compare_bytes)(runs[segment])
        )
    return np.argsort(order)


def _compare_bytes(left: np.ndarray, right: np.ndarray) -> int:
    """Return -1, 0 or 1 by the byte order of `left` and `right`, without a full copy of either."""
    for first in range(0, max(len(left), len(right)), LIMITS.stitching_chunk_run_count):
        left_bytes, right_bytes = (
            runs[first : first + LIMITS.stitching_chunk_run_count].tobytes() for runs in (left, right)
        )
        if left_bytes != right_bytes:
            return -1 if left_bytes < right_bytes else 1
    return 0


def assign_positions(start: np.ndarray, end: np.ndarray, doubled_centre: np.ndarray, rank: np.ndarray) -> Assignments:
    """Assign each covered position to the segment whose window's centre is nearest, and on a tie the lowest `rank`.

    Segments run from `start` to `end`. `doubled_centre` is the sum of the start and end of each one's window.
    """
    # A cell lies between consecutive edges and contains no centre, so it has one candidate on each side.
    middle = np.clip(doubled_centre // 2, start, end)
    edges = np.unique(np.concatenate([start, middle, end]))
    first, centre_cell, stop = (np.searchsorted(edges, positions) for positions in (start, middle, end))
    sides = []
    for low, high, priority in ((centre_cell, stop, doubled_centre), (first, centre_cell, -doubled_centre)):
        order = np.lexsort((-rank, priority))
        best = _find_last_covering_range(low[order], high[order], len(edges))
        sides.append((order[best[best >= 0]], np.flatnonzero(best >= 0)))
    segment, cell = map(np.concatenate, zip(*sides, strict=True))
    segment, low, high = _assign_cells(segment, cell, edges, doubled_centre, rank)
    is_first = np.append(True, segment[1:] != segment[:-1])
    return Assignments(segment[is_first], low[is_first], high[np.roll(is_first, -1)])


def _find_last_covering_range(first: np.ndarray, stop: np.ndarray, cell_count: int) -> np.ndarray:
    """Return for each cell the index of the last range from `first` to `stop` that contains it, or -1.

    As in a sparse table, each range is the union of two blocks whose size is a power of two.
    """
    last = np.full(cell_count, -1)
    level = np.frexp(stop - first)[1] - 1
    for power in range(int(level.max()), -1, -1):
        size = 1 << power
        last[size:] = np.maximum(last[size:], last[:-size])  # propagate each block to its two halves
        range_indices = np.flatnonzero(level == power)
        np.maximum.at(last, first[range_indices], range_indices)
        np.maximum.at(last, stop[range_indices] - size, range_indices)
    return last


def _assign_cells(
    segment: np.ndarray, cell: np.ndarray, edges: np.ndarray, doubled_centre: np.ndarray, rank: np.ndarray
) -> Assignments:
    """Divide each cell among its candidates, the (`segment`, `cell`) pairs, by the nearest window centre."""
    order = np.lexsort((rank[segment], doubled_centre[segment], cell))
    segment = segment[order]
    cell = cell[order]
    distinct = (np.diff(cell, prepend=-1) != 0) | (np.diff(doubled_centre[segment], prepend=0) != 0)
    segment = segment[distinct]
    cell = cell[distinct]

    # Position x has its centre at x + 1/2, so it lies midway between two windows when 4x + 2 is this sum.
    midway = doubled_centre[segment[:-1]] + doubled_centre[segment[1:]]
    border = (midway + 1 + (rank[segment[:-1]] < rank[segment[1:]])) // 4
    is_same_cell = cell[:-1] == cell[1:]
    low = edges[cell]
    high = edges[cell + 1]
    low[1:] = np.where(is_same_cell, np.maximum(low[1:], border), low[1:])
    high[:-1] = np.where(is_same_cell, np.minimum(high[:-1], border), high[:-1])
    return Assignments(segment[low < high], low[low < high], high[low < high])
