"""Read the target and the predicted track of a report's sequences from its records."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._engine.coordinates import to_genome_boundaries
from .._engine.records import RUNS, SEQUENCES
from .._engine.rows import RowId
from .._ops.runs import get_pred_code, get_run_start, get_target_code, pack_run
from .report import Report


class SequenceRuns(NamedTuple):
    """One sequence's runs from left to right, in its row's coordinates. The input roles index ``label_names``."""

    start: np.ndarray
    end: np.ndarray
    target: np.ndarray
    pred: np.ndarray
    reverse: bool


def get_sequence_runs(report: Report, name: RowId) -> list[SequenceRuns]:
    """Return the runs of each sequence of `report` whose id is `name`. A run ends wherever either track changes."""
    report.require_records("plot_tracks")
    sequences = report.get_record_table(SEQUENCES)
    runs = report.get_record_table(RUNS)["packed"]
    stops = np.cumsum(sequences[RUNS])
    sequence_runs = []
    for row in (row for row, sequence_id in enumerate(report.sequence_ids) if sequence_id == name):
        packed = runs[stops[row] - sequences[RUNS][row] : stops[row]]
        sequence_start, sequence_end, reverse = (int(sequences[column][row]) for column in ("start", "end", "reverse"))
        boundaries = to_genome_boundaries(
            np.append(get_run_start(packed), sequence_end - sequence_start), sequence_start, sequence_end, reverse
        )
        if reverse:
            boundaries = boundaries[::-1]
            packed = packed[::-1]
        roles = get_target_code(packed) - 1, get_pred_code(packed) - 1
        sequence_runs.append(SequenceRuns(boundaries[:-1], boundaries[1:], *roles, bool(reverse)))
    if not sequence_runs:
        if report.reference is not None and name in report.reference.table["gene_id"].tolist():
            raise ValueError(f"{name!r} is a gene and no sequence; pass gene={name!r}")
        example_ids = ", ".join(map(repr, list(dict.fromkeys(report.sequence_ids))[:3]))
        raise ValueError(f"no sequence has the id {name!r}; ids here look like {example_ids}")
    return sequence_runs


def add_plot_margin(start: int, end: int) -> tuple[int, int]:
    """Return the interval in which to plot a gene: [`start`, `end`) with a margin on each side."""
    margin = max((end - start) // 10, 200)
    return start - margin, end + margin


def compute_target_fingerprints(report: Report) -> np.ndarray:
    """Return a hash of the target's roles for each sequence of `report`."""
    run_counts = report.get_record_table(SEQUENCES)[RUNS]
    packed = report.get_record_table(RUNS)["packed"]
    start = get_run_start(packed)
    role = get_target_code(packed)
    packed_roles = pack_run(start, role)
    is_change = (np.diff(role, prepend=0) != 0) | (start == 0)
    return np.add.reduceat(packed_roles * packed_roles * packed_roles * is_change, np.cumsum(run_counts) - run_counts)
