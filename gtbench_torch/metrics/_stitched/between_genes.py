"""Cut long stitched sequences between genes, so that an ``argmax`` full of fragments is compared in bounded memory.

The levels of the parts add up to those of the whole, as no true or predicted gene comes near a cut.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..._engine.coordinates import Rows
from ..._engine.records import Records
from ..._engine.stitching import join_windows
from ..._labels import Role, get_role_code
from ..._ops.count.partitions import merge_split_runs
from ..._ops.runs import get_run_code, get_run_start, make_masked_run, make_pair_code, pack_run, shift_runs
from .._pipeline import Pipeline


def split_between_genes(pipeline: Pipeline, windows: list[Records]) -> Iterator[tuple[np.ndarray, Rows, int]]:
    """Yield the runs and rows of each part of `windows`, and 1 if its first row continues the last part, else 0."""
    pending = _PendingRuns()
    for joined in join_windows(windows, pipeline.validates_input, split_strands=True):
        strand_key = int(joined.segments["strand_key"][0])
        if not pending.is_continued_by(strand_key, joined.rows):
            yield from pending.take_all()
        pending.add(strand_key, joined.runs, joined.rows)
        if (tail_length := _find_tail(pipeline, joined.runs, joined.rows)) is not None:
            yield pending.take_all_but(tail_length)
    yield from pending.take_all()


def _find_tail(pipeline: Pipeline, runs: np.ndarray, rows: Rows) -> int | None:
    """Return the distance from the last valid cut to the end of the last of `rows`, or None if it has no cut."""
    settings = pipeline.settings
    reference = pipeline.reference
    assert reference is not None
    row_runs = runs[runs > make_masked_run(rows.axis_start[-1])]
    background = get_role_code(settings.config, Role.NONCODING)
    margin = 4 if settings.stop_codon == "either" else 1  # that option may move a gene's end by 3
    starts = get_run_start(row_runs)
    is_intergenic = (get_run_code(row_runs[:-1]) == make_pair_code(background, background)) & (
        np.diff(starts) >= 2 * margin
    )
    tail_lengths = starts[-1] - starts[:-1][is_intergenic] - margin
    cut_positions = rows.start[-1] + tail_lengths if rows.reverse[-1] else rows.end[-1] - tail_lengths
    tail_lengths = tail_lengths[
        ~reference.is_inside_cluster(str(rows.ids[rows.row[-1]]), bool(rows.reverse[-1]), cut_positions)
    ]
    return int(tail_lengths[-1]) if len(tail_lengths) and not settings.infer_introns else None


class _PendingRuns:
    """Runs and rows that have not been yielded yet. The runs lie on one axis, without their last separator run."""

    def __init__(self) -> None:
        self._runs: list[np.ndarray] = []
        #: For each row: its id, its start on the axis, its start, its end, and whether it is reversed.
        self._rows: list[list] = []
        self._size = self._is_continued = 0
        self._strand_key = -1

    def is_continued_by(self, strand_key: int, rows: Rows) -> bool:
        """Return whether the first of `rows`, on the strand `strand_key`, continues the last pending row."""
        if not self._rows or strand_key != self._strand_key:
            return False
        *_, start, end, reverse = self._rows[-1]
        return bool(rows.end[0] == start if reverse else rows.start[0] == end)

    def add(self, strand_key: int, runs: np.ndarray, rows: Rows) -> None:
        """Append `runs` and `rows`. If rows are pending, the first of `rows` extends the last of them."""
        columns = rows.axis_start + self._size, rows.start, rows.end, rows.reverse
        new_rows = [[rows.ids[row], *values] for row, *values in zip(rows.row, *columns, strict=True)]
        if self._rows:
            _, _, start, end, _ = new_rows.pop(0)
            self._rows[-1][2:4] = min(self._rows[-1][2], start), max(self._rows[-1][3], end)
        self._rows += new_rows
        self._runs.append(shift_runs(runs[:-1], self._size))
        self._size = self._size + int(get_run_start(runs[-1]))
        self._strand_key = strand_key

    def take_all(self) -> Iterator[tuple[np.ndarray, Rows, int]]:
        if self._rows:
            yield self.take_all_but(0)

    def take_all_but(self, tail_length: int) -> tuple[np.ndarray, Rows, int]:
        """Remove and return all pending positions but the last `tail_length`, as a part of `split_between_genes`."""
        runs = np.concatenate(list(merge_split_runs(self._runs)))
        rows = self._rows
        cut = self._size - tail_length
        name, _, start, end, reverse = rows[-1]
        cut_position = start + tail_length if reverse else end - tail_length
        rows[-1][2:4] = (cut_position, end) if reverse else (start, cut_position)
        stop = int(np.searchsorted(runs, make_masked_run(cut)))
        is_continued = self._is_continued
        self._runs = []
        self._rows = []
        self._size = tail_length
        self._is_continued = int(tail_length > 0)
        if tail_length:  # the cut lies within a run
            self._runs = [np.append(pack_run(0, get_run_code(runs[stop - 1])), shift_runs(runs[stop:], -cut))]
            self._rows = [[name, 0, *((start, cut_position) if reverse else (cut_position, end)), reverse]]
        names, *columns = zip(*rows, strict=True)
        return (
            np.append(runs[:stop], make_masked_run(cut)),
            Rows(names, np.arange(len(rows)), *map(np.array, columns)),
            is_continued,
        )
