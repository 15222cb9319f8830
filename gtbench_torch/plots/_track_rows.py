"""The rows of ``plot_tracks``: each distinct target, followed by the predictions that were scored against it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._report.tracks import SequenceRuns
from ._gene_models import GENE_MODEL_PARTS, RoleRuns
from ._methods import Method

_TARGET_COLOR = "#333333"


class TrackRow(NamedTuple):
    label: str
    color: str
    track: RoleRuns
    #: None in the row of a target.
    target: RoleRuns | None
    method: Method | None = None
    #: The 1-based number of ``target``, if the panel has several.
    target_number: int | None = None


def make_prediction_rows(methods: Sequence[Method], runs_by_method: Sequence[Sequence[SequenceRuns]]) -> list[TrackRow]:
    """Return a row for each of `methods` that has runs in `runs_by_method`."""
    rows = []
    for method, sequences in zip(methods, runs_by_method, strict=True):
        if not sequences:
            continue
        start, end, *roles = (np.concatenate([runs[column] for runs in sequences]) for column in range(4))
        order = np.argsort(start, kind="stable")
        target, pred = (RoleRuns(start[order], end[order], role[order], method.report.label_config) for role in roles)
        rows.append(TrackRow(method.name, method.color, pred, target, method))
    return rows


def insert_target_rows(predictions: Sequence[TrackRow], low: int, high: int) -> list[TrackRow]:
    """Group `predictions` by their target's gene models from `low` to `high`, with a row for it above each group."""
    groups: dict[tuple[bytes, ...], list[tuple[RoleRuns, TrackRow]]] = {}
    for row in predictions:
        assert row.target is not None
        parts = (
            _clip_intervals(row.target.get_role_intervals(roles), low, high) for roles, _ in GENE_MODEL_PARTS.values()
        )
        groups.setdefault(tuple(part.tobytes() for part in parts), []).append((row.target, row))
    rows = []
    for ordinal, group in enumerate(groups.values(), 1):
        number = ordinal if len(groups) > 1 else None
        # Equal gene models may differ in their masks. The target that was scored at the most positions stands for all.
        target = max(
            (target for target, _ in group),
            key=lambda target: np.diff(target.get_scored_intervals().clip(low, high), axis=0).sum(),
        )
        rows.append(TrackRow(f"Ground truth {number}" if number else "Ground truth", _TARGET_COLOR, target, None))
        rows += [row._replace(target_number=number) for _, row in group]
    return rows


def _clip_intervals(intervals: np.ndarray, low: int, high: int) -> np.ndarray:
    """Return the nonempty parts of `intervals` (``[2, n]`` starts and ends) from `low` to `high`."""
    clipped = intervals.clip(low, high).astype(np.int64)
    return clipped[:, clipped[0] < clipped[1]]
