"""Decide which intervals of the pending scores to decode, and on which rank.

During an epoch, a rank decodes those of its scores that are final, between cuts or the ends of sequences. When results
are asked for, the margins and all else that is left are shared out among the ranks.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..._engine.arrays import concatenate_tables, intersect_intervals, take_rows
from ..._engine.coordinates import mirror_intervals
from ..._limits import LIMITS
from ...data._chains import merge_sorted_intervals, sort_endpoints
from ...decode._intervals import BoundedIntervals, IntervalDecoder
from ...decode._pieces import SEQUENCE_BOUNDARY, DecodedPieces, concatenate_pieces
from .._pipeline import Pipeline
from .exchange import ScoreExchange
from .final_intervals import OPEN_BOUNDARY, find_final_intervals
from .genetic_code import apply_genetic_code
from .records import (
    UNCHECKED,
    DecodedStrands,
    PendingScores,
    PieceStrands,
    Record,
    remove_unused_ids,
    renumber_sequences,
    select_records,
)
from .reference_bases import BaseIntervals, sample_bases
from .score_buffer import ScoreBuffer
from .score_reader import ScoreReader
from .window_index import WindowIndex

_MAX_POSITION = 1 << 62

#: An id, a strand, a track, and an interval of that strand in which no cut was proved.
FailedInterval = tuple[object, ...]


def decode_final_intervals(
    pipeline: Pipeline,
    index: WindowIndex,
    records: Sequence[Record],
    exchange: ScoreExchange,
    device: torch.device,
    failed_intervals: set[FailedInterval],
) -> list[Record]:
    """Return new records for the scores of this rank that are final, and that `records` have not decoded yet.

    Intervals without a cut are added to `failed_intervals`, and are not tried again.
    """
    final_intervals = find_final_intervals(index)
    if not len(final_intervals.start):
        return []
    decoding = _Decoding(pipeline, index, ScoreReader(index, exchange, False, checks_dna=True), device)
    for track, decoder in enumerate(decoding.decoders):
        pieces = collect_pieces(index, records, track)[0]
        intervals = _subtract_pieces(index, _mirror(final_intervals, track), pieces, track)
        is_closed = (intervals.initial_boundary != OPEN_BOUNDARY) & (intervals.final_boundary != OPEN_BOUNDARY)
        for row in np.flatnonzero(~is_closed & (intervals.end - intervals.start >= LIMITS.min_cut_interval_length)):
            strand, start, end = index.to_genome(*mirror_intervals(intervals.start[row], intervals.end[row], track))
            key = index.ids[strand >> 1], int(strand & 1), track, int(start), int(end)
            is_closed[row] = key not in failed_intervals and _close_interval(decoder, intervals, row)
            failed_intervals.update(() if is_closed[row] else [key])
        decoding.decode(take_rows(intervals, is_closed), track)
    return decoding.new_records


def decode_remaining(
    pipeline: Pipeline, index: WindowIndex, records: Sequence[Record], exchange: ScoreExchange, device: torch.device
) -> list[Record]:
    """Return new records for this rank's share of all that `records` have not decoded. Every rank must call this.

    `index` and `records` are those of all ranks. An error on one rank is raised on all.
    """
    starts, ends = index.covered_regions
    regions = BoundedIntervals(starts, ends, *np.full((2, len(starts)), SEQUENCE_BOUNDARY))
    remaining = []
    for track in range(pipeline.layout.codebook.strand_count):
        pieces, segment_counts = collect_pieces(index, records, track)
        _check_pieces(index, pieces, segment_counts, track)
        remaining.append(_subtract_pieces(index, _mirror(regions, track), pieces, track))
    if not any(len(intervals.start) for intervals in remaining):
        return []

    reader = ScoreReader(index, exchange, True, checks_dna=pipeline.validates_input)
    with serve_other_ranks(exchange):
        decoding = _Decoding(pipeline, index, reader, device)
        for track, intervals in enumerate(remaining):
            if exchange.communicator is not None:
                owners = _choose_owners(reader, *mirror_intervals(intervals.start, intervals.end, track))
                intervals = take_rows(intervals, owners == exchange.rank)
            decoding.decode(intervals, track)
    return decoding.new_records


@contextlib.contextmanager
def serve_other_ranks(exchange: ScoreExchange) -> Iterator[None]:
    """After the block, serve until all ranks are done, and then raise on all the first error that any of them had."""
    if exchange.communicator is None:
        yield
        return
    local_error = None
    try:
        yield
    except (ValueError, OSError) as error:
        local_error = error
    exchange.serve_until_done()
    if errors := [error for error in exchange.communicator.gather_objects(local_error) if error is not None]:
        raise errors[0]


def collect_pieces(index: WindowIndex, records: Sequence[Record], track: int) -> tuple[DecodedPieces, np.ndarray]:
    """Return the pieces of one `track` on the strands of `index`, in global positions, and their ``segment_count``."""
    parts = []
    segment_counts = [np.zeros(0, dtype=np.int64)]
    for record in select_records(records, DecodedStrands):
        if index.sequence_indices.keys().isdisjoint(record.ids):
            continue
        sequence = renumber_sequences(index.sequence_indices, record.ids, record.strands.sequence)
        rows = np.flatnonzero((sequence >= 0) & (record.strands.track == track))
        offsets = index.offsets[2 * sequence[rows] + record.strands.is_minus[rows]]
        decoded = record.decoded if len(rows) == len(sequence) else record.decoded.take(rows)
        parts.append(decoded.shift(-offsets if track else offsets))
        segment_counts.append(record.strands.segment_count[rows])
    return concatenate_pieces(parts), np.concatenate(segment_counts)


def drop_decoded_scores(
    index: WindowIndex, records: Sequence[Record], track_count: int, buffer: ScoreBuffer
) -> list[Record]:
    """Return `records` without the scores that are decoded. A record that is mostly decoded shrinks to the rest."""
    undecoded = []
    for track in range(track_count):
        pieces = collect_pieces(index, records, track)[0].pieces
        undecoded.append(mirror_intervals(*_find_undecoded(pieces.start, pieces.end), track))
    needed = merge_sorted_intervals(*sort_endpoints(*np.concatenate(undecoded, axis=1)))

    pending = select_records(records, PendingScores)
    intervals = concatenate_tables([record.intervals for record in pending])
    sequences = [
        renumber_sequences(index.sequence_indices, record.ids, record.intervals.sequence) for record in pending
    ]
    offsets = index.offsets[2 * np.concatenate(sequences) + intervals.is_minus]
    rows, _, starts, ends = intersect_intervals(intervals.start + offsets, intervals.end + offsets, *needed)
    starts = starts - offsets[rows]
    ends = ends - offsets[rows]
    intervals = take_rows(intervals, rows)
    intervals = intervals._replace(start=starts, end=ends, offset=intervals.offset + starts - intervals.start)
    bounds = rows.searchsorted(np.cumsum([0, *map(len, sequences)])).tolist()
    needed_lengths = np.diff(np.append(0, np.cumsum(ends - starts))[bounds]).tolist()

    replacements: dict[Record, list[Record]] = {}
    for record, length, first, stop in zip(pending, needed_lengths, bounds, bounds[1:], strict=False):
        if 2 * length <= record.length:
            rest = take_rows(intervals, slice(first, stop))
            replacements[record] = [buffer.store(record.select(rest))] if length else []
    return [kept for record in records for kept in replacements.get(record, [record])]


class _Decoding:
    """Decodes global intervals from `reader`, and collects the `new_records`."""

    def __init__(self, pipeline: Pipeline, index: WindowIndex, reader: ScoreReader, device: torch.device) -> None:
        pipeline = apply_genetic_code(pipeline, index.windows)
        assert pipeline.decoder is not None
        self._index = index
        self.new_records: list[Record] = []
        # Bound to no method of this object, which would then outlive its last use until a garbage collection.
        read_scores = functools.partial(_read_and_sample, pipeline, index, reader, device, self.new_records)
        self.decoders = [
            IntervalDecoder(pipeline.decoder, read_scores, reader.class_count, track, pipeline.backend_name, device)
            for track in range(pipeline.layout.codebook.strand_count)
        ]

    def decode(self, intervals: BoundedIntervals, track: int) -> None:
        if not len(intervals.start):
            return
        index = self._index
        decoded = self.decoders[track].decode(intervals)
        starts, ends = mirror_intervals(decoded.pieces.start, decoded.pieces.end, track)
        strands, _, _ = index.to_genome(starts, ends)
        ids, sequence = remove_unused_ids(index.ids, strands >> 1)
        table = PieceStrands(
            sequence, strands & 1, np.full_like(strands, track), index.count_segments(starts - 1, ends + 1)
        )
        decoded = decoded.shift(index.offsets[strands] if track else -index.offsets[strands])
        self.new_records.append(DecodedStrands(ids, table, decoded))


def _read_and_sample(
    pipeline: Pipeline,
    index: WindowIndex,
    reader: ScoreReader,
    device: torch.device,
    new_records: list[Record],
    starts: np.ndarray,
    ends: np.ndarray,
) -> tuple[Tensor, Tensor]:
    """Read global intervals, and append their bases at the reference's sites to `new_records`."""
    gaps, bases = reader.read(starts, ends, device)
    decoder = pipeline.input_decoder or pipeline.decoder
    if pipeline.reference is not None and decoder is not None and decoder.use_dna:
        strands, genome_starts, genome_ends = index.to_genome(starts, ends)
        is_minus = strands & 1
        lengths = ends - starts
        first_indices = np.where(is_minus, lengths.cumsum() - 1, lengths.cumsum() - lengths)
        for track in range(pipeline.layout.codebook.strand_count):
            intervals = BaseIntervals(
                strands >> 1, is_minus ^ track, genome_starts, genome_ends, first_indices, 1 - 2 * is_minus
            )
            new_records += sample_bases(pipeline.reference, index.ids, intervals, bases)
    return gaps, bases


def _mirror(intervals: BoundedIntervals, track: int) -> BoundedIntervals:
    """Return global `intervals` as `track` reads them."""
    start, end, initial_boundary, final_boundary = take_rows(intervals, slice(None, None, -1))
    return BoundedIntervals(-end, -start, final_boundary, initial_boundary) if track else intervals


def _find_undecoded(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the complement of the pieces from `starts` to `ends`."""
    starts, ends = merge_sorted_intervals(*sort_endpoints(starts, ends))
    return np.append(-_MAX_POSITION, ends), np.append(starts, _MAX_POSITION)


def _subtract_pieces(
    index: WindowIndex, intervals: BoundedIntervals, decoded: DecodedPieces, track: int
) -> BoundedIntervals:
    """Return the parts of `intervals` that `decoded` does not cover. Beside a piece, they have its boundary."""
    pieces = decoded.pieces
    rows, _, starts, ends = intersect_intervals(
        intervals.start, intervals.end, *_find_undecoded(pieces.start, pieces.end)
    )
    result = BoundedIntervals(starts, ends, intervals.initial_boundary[rows], intervals.final_boundary[rows])
    for positions, boundaries, piece_positions, piece_boundaries in (
        (starts, result.initial_boundary, pieces.end, pieces.final_boundary),
        (ends, result.final_boundary, pieces.start, pieces.initial_boundary),
    ):
        _, touching, neighbours = np.intersect1d(positions, piece_positions, return_indices=True)
        boundaries[touching] = piece_boundaries[neighbours]
        if (is_extended := boundaries[touching] == SEQUENCE_BOUNDARY).any():
            row = touching[is_extended.argmax()]
            raise _make_late_window_error(index, *mirror_intervals(starts[row], ends[row], track))
    return result


def _check_pieces(index: WindowIndex, decoded: DecodedPieces, segment_counts: np.ndarray, track: int) -> None:
    """Raise if new windows have come for a piece since it was decoded, as they can after ``sync()`` or a merge."""
    starts, ends = mirror_intervals(decoded.pieces.start, decoded.pieces.end, track)
    is_stale = (segment_counts != UNCHECKED) & (index.count_segments(starts - 1, ends + 1) != segment_counts)
    if is_stale.any():
        raise _make_late_window_error(index, starts[is_stale.argmax()], ends[is_stale.argmax()])


def _make_late_window_error(index: WindowIndex, start: np.ndarray, end: np.ndarray) -> ValueError:
    strand, _, _ = index.to_genome(start, end)
    return ValueError(
        f"{index.ids[strand >> 1]!r} was decoded as a whole, and then got other windows; give each genome its "
        "own ids, and call reset() between epochs"
    )


def _close_interval(decoder: IntervalDecoder, intervals: BoundedIntervals, row: np.intp) -> bool:
    """Move each open end of one `row` of `intervals` inwards to a cut, and return whether that was possible."""
    for positions, boundaries in (
        (intervals.start, intervals.initial_boundary),
        (intervals.end, intervals.final_boundary),
    ):
        if boundaries[row] == OPEN_BOUNDARY:
            cut = decoder.find_cut(int(intervals.start[row]), int(intervals.end[row]), positions is intervals.start)
            if cut is None:
                return False
            positions[row], boundaries[row] = cut
    return True


def _choose_owners(reader: ScoreReader, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the rank that is to decode each global interval: the least loaded of those that hold much of it."""
    rows, assigned, part_starts, part_ends = intersect_intervals(starts, ends, *reader.assignments[1:])
    bounds = rows.searchsorted(np.arange(len(starts) + 1))
    owners = np.zeros(len(starts), dtype=np.int64)
    loads = np.zeros(reader.ranks.max(initial=0) + 1)
    for row in np.argsort(starts - ends, kind="stable").tolist():
        parts = slice(bounds[row], bounds[row + 1])
        local_lengths = np.bincount(reader.ranks[assigned[parts]], part_ends[parts] - part_starts[parts], len(loads))
        # Receiving a position costs about as much as decoding it.
        owners[row] = np.where(2 * local_lengths >= local_lengths.max(), loads - local_lengths, np.inf).argmin()
        loads[owners[row]] += ends[row] - starts[row]
    return owners
