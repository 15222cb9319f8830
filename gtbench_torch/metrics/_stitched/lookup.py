"""With ``keep_scores``: read the scores at some positions, from the nearest window of any rank."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..._engine.arrays import expand_ranges, intersect_intervals
from ..._engine.coordinates import to_genome_intervals
from ..._engine.family import Columns
from ..._engine.records import RUNS, SEQUENCES, Records
from ..._labels import LabelConfig, build_codes_by_id, get_strand_configs
from ..._ops.runs import get_pred_code, get_run_start, get_target_code
from ..._ops.viterbi.types import SCALE
from ...data._chains import merge_sorted_intervals
from ...data._transcripts import SequenceStrand
from .._sync import Communicator
from .exchange import ScoreExchange
from .records import PendingScores, Record, WindowRuns, select_records
from .scheduler import gather_records
from .score_reader import ScoreReader
from .validation import find_unkept_ids
from .window_index import WindowIndex


class _Probabilities(NamedTuple):
    """The softmax at those requested positions of a strand that were scored."""

    indices: np.ndarray  # into the requested positions
    values: np.ndarray  # [indices, classes]
    track: int  # 1 where the strand is read with the ids of ``reverse_strand``, and else 0


class ScoreLookup:
    """A metric's kept scores as they were at one moment. With a communicator, every rank must make the same calls."""

    def __init__(self, records: Sequence[Record], config: LabelConfig, communicator: Communicator | None) -> None:
        self._records = records
        self._config = config
        self._communicator = communicator
        self._source: tuple[WindowIndex, ScoreReader] | None = None

    def release(self) -> None:
        """Release the scores, so that they are freed although a report still holds this."""
        self._records = []
        self._source = None

    def read_classes(self, sequence: object, start: int, end: int, is_minus: bool) -> np.ndarray | None:
        """Return float32 ``[end - start, classes]`` probabilities, NaN where unscored; None if all are unscored."""
        probabilities = self._read({(key := (str(sequence), is_minus)): np.arange(start, end)}).get(key)
        return None if probabilities is None else _scatter_rows(probabilities, probabilities.values, end - start)

    def read_roles(self, sequence: object, positions: np.ndarray, is_minus: bool) -> np.ndarray | None:
        """Return probabilities as `read_classes` does, for ascending `positions`, with a column for each role."""
        probabilities = self._read({(key := (str(sequence), is_minus)): positions}).get(key)
        return (
            None
            if probabilities is None
            else _scatter_rows(probabilities, self._sum_by_role(probabilities), len(positions))
        )

    def read_discordant_sites(self, records: Records) -> Columns:
        """Return a table of the run boundaries in `records` at which the tracks differ, with each track's probability.

        That is the geometric mean, over the two bases beside the boundary, of the probability of the track's role.
        """
        sequences = records.tables[SEQUENCES]
        runs = records.tables[RUNS]["packed"]
        differs = get_target_code(runs) != get_pred_code(runs)
        changes = np.flatnonzero((differs | np.roll(differs, 1)) & (get_run_start(runs) > 0))
        sequence = np.cumsum(sequences[RUNS]).searchsorted(changes, side="right")
        position = get_run_start(runs[changes])
        start, end, reverse = (sequences[column][sequence, None] for column in ("start", "end", "reverse"))
        as_read = position[:, None] + [-1, 0]
        bases, _ = to_genome_intervals(as_read, as_read + 1, start, end, reverse)

        keys = zip(map(str, records.get_sequence_ids()), (sequences["reverse"] != 0).tolist(), strict=True)
        bounds = sequence.searchsorted(np.arange(len(sequences[RUNS]) + 1))
        parts = defaultdict(list)
        for key, first, stop in zip(keys, bounds, bounds[1:], strict=False):
            parts[key].append(np.arange(first, stop))
        strands = {key: np.concatenate(indices) for key, indices in parts.items()}
        requested = {key: np.unique(bases[sites]) for key, sites in strands.items()}
        table = {name: np.full(len(changes), np.nan) for name in ("target", "pred")}
        for key, probabilities in self._read(requested).items():
            sites = strands[key]
            roles = _scatter_rows(probabilities, self._sum_by_role(probabilities), len(requested[key]))
            rows = requested[key].searchsorted(bases[sites])
            sides = np.column_stack([runs[changes[sites] - 1], runs[changes[sites]]])
            for name, codes in (("target", get_target_code(sides)), ("pred", get_pred_code(sides))):
                table[name][sites] = np.sqrt(roles[rows, codes - 1].astype(np.float64).prod(1))
        return {"sequence": sequence, "position": position} | {
            name: column.view(np.int64) for name, column in table.items()
        }

    def _sum_by_role(self, probabilities: _Probabilities) -> np.ndarray:
        roles = np.zeros((len(probabilities.indices), len(self._config.label_names)))
        for label, codes in build_codes_by_id(self._config).items():
            if label < probabilities.values.shape[1]:
                roles[:, codes[probabilities.track] - 1] += probabilities.values[:, label]
        return roles

    def _read(self, requested: Mapping[SequenceStrand, np.ndarray]) -> dict[SequenceStrand, _Probabilities]:
        """Return the probabilities of each strand that was scored at any of its rising `requested` positions."""
        if self._source is None:
            gathered = gather_records(self._records, self._communicator)
            if find_unkept_ids(gathered):
                return {}
            index = WindowIndex(select_records(gathered, WindowRuns))
            exchange = ScoreExchange(select_records(self._records, PendingScores), self._communicator)
            self._source = index, ScoreReader(index, exchange, reads_all_ranks=True)
        index, reader = self._source
        results = {}
        sequence_indices = {str(name): sequence_index for sequence_index, name in enumerate(index.ids)}
        for (name, is_minus), positions in requested.items():
            for track in range(len(get_strand_configs(self._config))) if name in sequence_indices else ():
                strand = 2 * sequence_indices[name] + (is_minus ^ track)
                indices, gaps = _read_positions(index, reader, strand, positions)
                if len(indices):
                    values = np.exp(gaps / -SCALE)
                    results[name, is_minus] = _Probabilities(indices, values / values.sum(1, keepdims=True), track)
        return results


def _read_positions(
    index: WindowIndex, reader: ScoreReader, strand: int, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of those `positions` of a `strand` that have scores, and their gaps on the host."""
    is_on_strand = index.strand == strand
    if not is_on_strand.any():
        return positions[:0], positions[:0]
    low = index.windows.start[is_on_strand].min()
    high = index.windows.end[is_on_strand].max()
    indices = np.flatnonzero((low <= positions) & (positions < high))[:: -1 if strand & 1 else 1]
    starts, ends = index.to_global(np.array(strand), positions[indices], positions[indices] + 1)
    *_, scored_starts, scored_ends = intersect_intervals(*merge_sorted_intervals(starts, ends), *reader.assignments[1:])
    if not len(scored_starts):
        return positions[:0], positions[:0]
    _, scored = expand_ranges(scored_starts, scored_ends - scored_starts)
    rows = scored.searchsorted(starts).clip(max=len(scored) - 1)
    gaps, _ = reader.read(scored_starts, scored_ends, torch.device("cpu"))
    return indices[scored[rows] == starts], gaps.numpy()[rows[scored[rows] == starts]]


def _scatter_rows(probabilities: _Probabilities, values: np.ndarray, row_count: int) -> np.ndarray:
    """Return a row for each requested position: its `values`, or NaN."""
    rows = np.full((row_count, values.shape[1]), np.nan, dtype=np.float32)
    rows[probabilities.indices] = values
    return rows
