"""Quantize a batch's scores on their device. Those that a nearer window of the batch supersedes are only checked."""

from __future__ import annotations

import dataclasses

import numpy as np

from ..._engine.arrays import take_rows
from ..._engine.coordinates import mirror_intervals
from ..._ops.quantize.types import NO_DESTINATION, Parts
from ...decode._quantization import quantize_parts
from .._pipeline import CheckedBatch, Pipeline
from .records import PendingScores, ScoreIntervals, WindowRuns


def quantize_windows(
    pipeline: Pipeline, batch: CheckedBatch, record: WindowRuns, is_reverse: np.ndarray
) -> tuple[WindowRuns, PendingScores]:
    """Return `record` with its statistics, and its scores. `is_reverse` flags the rows that are read right to left."""
    assert pipeline.decoder is not None
    scores = batch.inputs.preds
    parts, intervals = _plan_parts(record, is_reverse, scores.shape[1])
    data, statistics = quantize_parts(pipeline.decoder, scores, batch.bases, parts, pipeline.backend_name)
    pending = PendingScores(record.ids, intervals, scores.shape[2], data)
    return dataclasses.replace(record, statistics=statistics), pending


def _plan_parts(record: WindowRuns, is_reverse: np.ndarray, length: int) -> tuple[Parts, ScoreIntervals]:
    """Divide each segment into a head that the window before supersedes, a retained part, and such a tail.

    The retained parts are stored in reading order. Later windows can only supersede more.
    """
    windows = record.windows
    segments = record.segments
    is_first_track = segments.is_reverse == windows.is_minus[segments.window]
    row = segments.window[is_first_track]
    # In reading coordinates.
    start, end = mirror_intervals(segments.start[is_first_track], segments.end[is_first_track], windows.is_minus[row])
    window_origins, _ = mirror_intervals(windows.start, windows.end, windows.is_minus)
    strand = (2 * windows.sequence + windows.is_minus)[row]
    order = np.lexsort((start, window_origins[row], strand))
    row = row[order]
    start = start[order]
    end = end[order]
    strand = strand[order]
    origin = window_origins[row]

    # Position x has its centre at x + 1/2, so it lies midway between two windows when 4x + 2 is `midpoint`.
    low = np.maximum(start[:-1], start[1:])
    high = np.minimum(end[:-1], end[1:])
    is_overlap = (low < high) & (strand[:-1] == strand[1:]) & (origin[:-1] != origin[1:])
    midpoint = 2 * (origin[:-1] + origin[1:] + length)
    edges = np.array([start, start, end, end])  # [4, segments]
    np.copyto(
        edges[1, 1:], np.maximum(np.minimum((midpoint + 1) // 4, high), low), where=is_overlap & (low == start[1:])
    )
    np.copyto(
        edges[2, :-1], np.minimum(np.maximum((midpoint + 2) // 4, low), high), where=is_overlap & (high == end[:-1])
    )
    np.maximum(edges[1], edges[2], out=edges[2])

    lengths = edges[1:] - edges[:-1]
    offsets = lengths[1].cumsum() - lengths[1]
    kind, segment = lengths.nonzero()  # 0 for a head, 1 for a retained part, 2 for a tail
    rows = row[np.array([segment, segment + kind - 1])]  # [2, parts]: the part's row, and its partner's
    window_offsets = edges[kind, segment] - window_origins[rows]
    directions = 1 - 2 * is_reverse[rows]
    columns = is_reverse[rows] * (length - 1) + directions * window_offsets
    parts = Parts(
        row=rows[0],
        column=columns[0],
        direction=directions[0],
        length=lengths[kind, segment],
        window_offset=window_offsets[0],
        destination=np.where(kind == 1, offsets[segment], NO_DESTINATION),
        partner_row=rows[1],
        partner_column=columns[1],
        partner_direction=directions[1],
    )
    is_minus = windows.is_minus[row]
    sources = windows.start[row], windows.end[row], *mirror_intervals(start, end, is_minus)
    intervals = ScoreIntervals(windows.sequence[row], is_minus, edges[1], edges[2], *sources, offsets)
    return parts, intervals if lengths[1].all() else take_rows(intervals, lengths[1] > 0)
