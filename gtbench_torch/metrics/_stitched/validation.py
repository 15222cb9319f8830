"""Reject invalid scores, input that does not fit the DNA, and repeated windows that differ."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from ..._consistency.sampling import ROW
from ..._consistency.scores import check_site_samples
from ..._engine.coordinates import mirror_intervals
from ..._engine.error_messages import describe_error_code
from ..._engine.rows import RowId
from ..._ops.encode.types import Source, pack_error_code
from ..._ops.quantize.types import SIGNATURE_LENGTH, STATISTIC_COUNT, Statistic
from ..._ops.runs import get_pred_code, get_run_start, pack_run
from ..._ops.viterbi.types import SCALE
from ...decode import Decoder
from ...decode._quantization import find_score_error
from .records import DecodedStrands, Record, SiteSamples, WindowRuns, select_records
from .window_index import WindowIndex

#: The root mean square difference, in logits, up to which two copies of a window count as equal. Rounding in bfloat16
#: gives about a tenth of it.
_ROUNDING_TOLERANCE = 0.5
#: Without a decoder, rounding moves a few predicted boundaries. A sampler's padding may differ in this many, and in
#: this share of the epoch's runs.
_MAX_PADDING_BOUNDARIES = 128
_MAX_PADDING_SHARE = 0.1
#: The same where most windows are repeated, which is no padding.
_MAX_SECOND_PASS_BOUNDARIES = 8


def load_statistics(records: Sequence[WindowRuns]) -> list[np.ndarray | None]:
    """Return a copy of each record's statistics on the host, with its batch's error code in `Statistic.SCORE_ERROR`."""
    indices_by_device = defaultdict(list)
    for index, record in enumerate(records):
        if record.statistics is not None:
            indices_by_device[record.statistics.device].append((index, record.statistics))
    loaded: list[np.ndarray | None] = [None] * len(records)
    for entries in indices_by_device.values():
        values = torch.cat([statistics for _, statistics in entries]).cpu().numpy()
        first = 0
        for index, statistics in entries:
            loaded[index] = batch = values[first : (first := first + len(statistics))]
            batch[:, Statistic.SCORE_ERROR] = find_score_error(batch)
    return loaded


def find_score_error_code(statistics: Sequence[np.ndarray | None]) -> int:
    """Return the state's error code for the invalid scores that loaded `statistics` show, or 0."""
    errors = {int(batch[0, Statistic.SCORE_ERROR]) for batch in statistics if batch is not None} - {0}
    return max((pack_error_code(Source.PREDS, error) for error in errors), default=0)


def raise_for_invalid_scores(records: Sequence[WindowRuns]) -> None:
    """Raise a `ValueError` if the statistics of `records` show invalid scores."""
    if error_code := find_score_error_code(load_statistics(records)):
        raise ValueError(describe_error_code(error_code))


def check_statistics(index: WindowIndex, records: Sequence[WindowRuns]) -> None:
    """Raise if windows of one batch differ in their DNA, or if a repeat differs from its first copy.

    `index` must be that of all `records`.
    """
    loaded = load_statistics(records)
    windows = index.windows
    sizes = [len(record.windows.start) for record in records]
    is_known = np.repeat([batch is not None for batch in loaded], sizes).astype(bool)
    statistics = np.zeros((sum(sizes), STATISTIC_COUNT), dtype=np.int32)
    statistics[is_known] = np.concatenate([statistics[:0], *(batch for batch in loaded if batch is not None)])

    def describe_window(window: np.intp) -> tuple[RowId, int, int]:
        return index.ids[windows.sequence[window]], int(windows.start[window]), int(windows.end[window])

    if (has_mismatch := statistics[:, Statistic.DNA_MISMATCH] != 0).any():
        raise make_dna_error(*describe_window(has_mismatch.argmax()))
    repeats = np.flatnonzero(
        (index.first_arrivals != np.arange(len(is_known))) & is_known & is_known[index.first_arrivals]
    )
    copies = statistics[repeats], statistics[index.first_arrivals[repeats]]
    differences = (copies[0] - copies[1]).astype(np.float64)
    if (has_other_dna := differences[:, Statistic.DNA_CHECKSUM] != 0).any():
        raise make_dna_error(*describe_window(repeats[has_other_dna.argmax()]))

    # A signature sums the scores with random signs, so its squared difference estimates the sum of theirs.
    scored_lengths = np.bincount(index.segments.window, index.segments.end - index.segments.start, len(is_known))
    score_counts = {
        Statistic.SIGNATURE: scored_lengths[repeats] * windows.class_count[repeats],
        Statistic.NEAR_SIGNATURE: np.maximum(*(copy[:, Statistic.UNCERTAIN] for copy in copies)) + SIGNATURE_LENGTH,
    }
    for column, score_count in score_counts.items():
        squares = np.square(differences[:, column : column + SIGNATURE_LENGTH] / SCALE).sum(1)
        if (is_different := squares > _ROUNDING_TOLERANCE**2 * score_count).any():
            raise _make_repeat_error(*describe_window(repeats[is_different.argmax()]), "scores")


def check_repeated_labels(index: WindowIndex, records: Sequence[WindowRuns]) -> None:
    """Raise if repeats of windows without a decoder differ in many boundaries. `index` must be that of `records`."""
    repeats = np.flatnonzero(index.first_arrivals != np.arange(len(index.strand)))
    if not len(repeats):
        return
    first_windows = np.cumsum([0, *(len(record.windows.start) for record in records)])

    def find_boundaries(window: np.intp) -> np.ndarray:
        """Return the coordinate and the new role of each change of the window's prediction."""
        record_index = int(first_windows.searchsorted(window, side="right")) - 1
        segments = records[record_index].segments
        runs = records[record_index].runs
        first, stop = segments.window.searchsorted(window - first_windows[record_index] + np.arange(2))
        runs = runs[segments.run_count[:first].sum() : segments.run_count[:stop].sum()]
        origins = mirror_intervals(segments.start, segments.end, segments.is_reverse)[0][first:stop]
        boundaries = pack_run(get_run_start(runs) + origins.repeat(segments.run_count[first:stop]), get_pred_code(runs))
        return boundaries[np.diff(get_pred_code(runs), prepend=0) != 0]

    limit = _MAX_PADDING_BOUNDARIES + _MAX_PADDING_SHARE * sum(len(record.runs) for record in records)
    if 2 * len(np.unique(index.first_arrivals[repeats])) > len(index.strand) - len(repeats):
        limit = _MAX_SECOND_PASS_BOUNDARIES
    moved_counts = (
        len(np.setxor1d(find_boundaries(row), find_boundaries(index.first_arrivals[row]))) for row in repeats
    )
    for window, total in zip(repeats, itertools.accumulate(moved_counts), strict=True):
        if total > limit:
            name = index.ids[index.windows.sequence[window]]
            windows = index.windows
            raise _make_repeat_error(name, int(windows.start[window]), int(windows.end[window]), "predictions")


def check_sampled_sites(decoder: Decoder, records: Sequence[SiteSamples]) -> None:
    """Raise if the samples of `records` show that the scores, the target, the DNA and `decoder` do not agree."""
    if not records:
        return
    samples = [record.samples.cpu().numpy() for record in records]
    names = []
    is_minus = []
    for record, batch_samples in zip(records, samples, strict=True):
        rows = batch_samples[:, ROW]
        names += [record.ids[sequence] for sequence in record.sequence[rows].tolist()]
        is_minus.append(record.is_minus[rows])
    check_site_samples(decoder, np.concatenate(samples), names, np.concatenate(is_minus))


def find_unkept_ids(records: Sequence[Record]) -> list[RowId]:
    """Return the ids whose scores were dropped, or could have been in a longer epoch."""
    ids = [name for record in select_records(records, DecodedStrands) for name in record.ids]
    for record in select_records(records, WindowRuns):
        ids += [
            record.ids[sequence_index]
            for sequence_index in record.windows.sequence[record.windows.keeps_scores == 0].tolist()
        ]
    return list(dict.fromkeys(ids))


def check_scores_are_kept(records: Sequence[Record]) -> None:
    """Raise if any sequence of `records` lacks its scores."""
    if ids := find_unkept_ids(records):
        raise ValueError(
            f"{len(ids):,} sequence(s), first {ids[0]!r}, were decoded by sync() or belong to a metric without "
            "keep_scores, and have no scores; use the scores before sync(), and merge only metrics that keep theirs"
        )


def make_dna_error(name: RowId, start: int, end: int) -> ValueError:
    return ValueError(
        f"windows of {name!r} give one position different bases, between {start:,} and {end:,}; check starts and dna, "
        "give each genome its own ids, and pass flipped= or reverse= for the minus strand"
    )


def _make_repeat_error(name: RowId, start: int, end: int, quantity: str) -> ValueError:
    return ValueError(
        f"the window of {name!r} from {start:,} to {end:,} is repeated with other {quantity}, which differ by more "
        "than rounding; call reset() between epochs, put the model in eval() mode, and give each genome its own ids"
    )
