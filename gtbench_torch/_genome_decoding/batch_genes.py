"""Decode a batch of a genome's scores. The genes equal those of one call of the decoder on each array."""

from __future__ import annotations

import functools

import numpy as np
import torch
from torch import Tensor

from .._engine.coordinates import mirror_intervals
from .._engine.error_messages import describe_score_error
from .._engine.records import RUNS, SEQUENCES, Records
from .._engine.shapes import arrange_scores
from .._labels import get_strand_configs
from .._ops.devices import get_run_device
from .._ops.quantize.types import Parts, Statistic, split_data
from .._ops.runs import make_pair_code, pack_run
from .._ops.viterbi.torch_scores import find_invalid_scores
from .._ops.viterbi.types import SUM_TOLERANCE
from ..data._predictions import PredictedGenes
from ..data._transcripts import TranscriptTable
from ..decode import Decoder
from ..decode._intervals import BoundedIntervals, IntervalDecoder
from ..decode._pieces import SEQUENCE_BOUNDARY, DecodedSequence, assemble_sequences
from ..decode._quantization import find_score_error, quantize_parts
from .score_batches import ScoreBatch, add_key_to_errors


def decode_score_batch(batch: ScoreBatch, decoder: Decoder, device: torch.device) -> TranscriptTable:
    """Return the genes of all arrays of `batch`. Invalid scores raise a ValueError that names their key."""
    if len(batch.keys) > 1:
        try:
            return _decode_transcripts(batch, decoder, device)
        except ValueError:  # decode each array separately, to find the invalid one
            single_batches = map(batch.select_array, range(len(batch.keys)))
            return TranscriptTable.concatenate_tables(
                [decode_score_batch(single, decoder, device) for single in single_batches]
            )
    with add_key_to_errors(batch.keys[0]):
        return _decode_transcripts(batch, decoder, device)


def _decode_transcripts(batch: ScoreBatch, decoder: Decoder, device: torch.device) -> TranscriptTable:
    """Decode all arrays of `batch` together on `device`, and return their transcripts."""
    class_count = batch.scores.shape[1]
    device = get_run_device(device)
    arrange_scores(torch.from_numpy(batch.scores), None, (), -1, class_count)  # for its limits on the shape
    if not decoder.settings["probabilities"]:
        _check_not_probabilities(batch)
    read_scores = functools.partial(_quantize_intervals, batch, decoder, device)
    by_track = []
    for track in range(len(get_strand_configs(decoder.label_config))):
        order = slice(None, None, -1 if track else 1)
        starts, ends = mirror_intervals(batch.bounds[:-1][order], batch.bounds[1:][order], track)
        intervals = BoundedIntervals(starts, ends, *np.full((2, len(starts)), SEQUENCE_BOUNDARY))
        pieces = IntervalDecoder(decoder, read_scores, class_count, track, "auto", device).decode(intervals)
        by_track.append(assemble_sequences(decoder, pieces, starts, ends)[order])
    decoded = [sequence for tracks in zip(*by_track, strict=True) for sequence in tracks]
    return PredictedGenes(_build_run_records(batch, decoded), decoder.label_config).to_table(decoded)


def _check_not_probabilities(batch: ScoreBatch) -> None:
    """Raise a ValueError if an array of `batch` holds probabilities. Only those whose first row may are scanned."""
    first_rows = batch.scores[batch.bounds[:-1]]
    may_be_probabilities = ((first_rows >= 0) & (first_rows <= 1 + SUM_TOLERANCE)).all(1)
    for index in np.flatnonzero(may_be_probabilities).tolist():
        scores = torch.from_numpy(batch.select_array(index).scores[None])
        is_scored = scores.new_ones((), dtype=torch.bool).expand(scores.shape[:2])
        if (error_code := find_invalid_scores(scores, is_scored)) is not None:
            raise ValueError(describe_score_error(error_code, "scores"))


def _quantize_intervals(
    batch: ScoreBatch, decoder: Decoder, device: torch.device, starts: np.ndarray, ends: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Return the gaps and the bases of the positions from `starts` to `ends` of `batch`, on `device`."""
    scores, dna = (
        torch.from_numpy(track[None, starts[0] : ends[-1]]).to(device) for track in (batch.scores, batch.dna)
    )
    lengths = ends - starts
    zeros = np.zeros_like(starts)
    parts = Parts(zeros, starts - starts[0], zeros + 1, lengths, zeros, lengths.cumsum() - lengths, zeros, zeros, zeros)
    data, device_statistics = quantize_parts(decoder, scores, dna, parts, "auto")
    statistics = device_statistics.cpu().numpy()
    # A part of an array of logits may look like probabilities, as where a gap is filled with 1 / classes.
    statistics[:, Statistic.FRACTION] = 0
    if error := find_score_error(statistics):
        raise ValueError(describe_score_error(error, "scores"))
    return split_data(data, scores.shape[2])


def _build_run_records(batch: ScoreBatch, decoded: list[DecodedSequence]) -> Records:
    """Return the runs of `decoded`, which has an entry per array of `batch` and strand, with their coordinates."""
    row, strand = np.divmod(np.arange(len(decoded)), len(decoded) // len(batch.keys))
    sequences = {
        "row": row,
        "start": np.zeros_like(row),
        "end": np.diff(batch.bounds)[row],
        "reverse": strand ^ np.array([key[-1] == "-" for key in batch.keys])[row],
        RUNS: np.array([len(sequence.starts) for sequence in decoded]),
    }
    starts = np.concatenate([sequence.starts for sequence in decoded])
    codes = np.concatenate([sequence.codes for sequence in decoded])
    runs = {"packed": pack_run(starts, make_pair_code(codes, codes))}
    return Records([key[:-1] for key in batch.keys], {SEQUENCES: sequences, RUNS: runs})
