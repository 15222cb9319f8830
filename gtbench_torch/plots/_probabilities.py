"""Draw the network's probabilities in ``plot_tracks``: one track for each role, under a method's genes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from .._engine.rows import RowId
from .._labels import get_roles
from .._report import Report
from ._gene_models import RoleRuns, draw_intervals
from ._methods import Method
from ._panel import Panel
from ._text import MUTED_COLOR, PLAIN_TEXT_STYLE, ROLE_NAMES, SMALL_FONT_SIZE, TEXT_COLOR

#: The opacity of a probability or a mean, and that of a bin's highest.
MEAN_ALPHA = 0.8
MAXIMUM_ALPHA = 0.2
#: A range up to this long is drawn base by base, and a longer one in bins.
_MAX_UNBINNED_LENGTH = 20_000
_BIN_COUNT = 1_000
#: If a range has more scored bases than this, a sample of this size is read.
_MAX_SAMPLE_SIZE = 200_000
#: In rows: the distance between probability tracks, the height of P = 1, and that of the true role's bar.
_TRACK_SPACING = 0.8
_TRACK_HEIGHT = 0.56
_TRUE_ROLE_HEIGHT = 0.05


@runtime_checkable
class KeepsScores(Protocol):
    """A `Stitched`, which this layer may not import."""

    def report_with_scores(self) -> Report: ...


Scored = Report | KeepsScores | Mapping[str, Report | KeepsScores]


def convert_to_reports(reports: Any) -> Any:
    """Return `reports` with each metric replaced by its report, recursively in a mapping."""
    if isinstance(reports, Mapping):
        return {name: convert_to_reports(value) for name, value in reports.items()}
    return reports.report_with_scores() if isinstance(reports, KeepsScores) else reports


class ProbabilityTracks(NamedTuple):
    """The probabilities ``[bin, role]`` in the bins between ``edges``. They are NaN in bins without scores."""

    labels: list[str]
    color: str
    edges: np.ndarray
    mean: np.ndarray
    #: None where each bin is one base.
    maximum: np.ndarray | None
    is_sample: bool

    @property
    def height(self) -> float:
        """The total height, in rows of tracks."""
        return _TRACK_SPACING * len(self.labels) + 0.1

    def draw(self, ax: Panel, top: float, target: RoleRuns) -> None:
        """Draw each role's probability from y = `top` down, under a bar where `target` has that role."""
        x = np.repeat(self.edges, 2)[1:-1]
        margin_style: dict[str, Any] = {
            "xycoords": ax.get_yaxis_transform(),
            "textcoords": "offset points",
            **PLAIN_TEXT_STYLE,
        }
        margin_style |= {"va": "center", "color": MUTED_COLOR}
        for column, (role, name) in enumerate(zip(get_roles(target.config), self.labels, strict=True)):
            baseline = top + _TRACK_SPACING * (column + 1)
            draw_intervals(
                ax,
                baseline - _TRACK_HEIGHT - _TRUE_ROLE_HEIGHT,
                target.get_role_intervals([role]),
                _TRUE_ROLE_HEIGHT,
                color=TEXT_COLOR,
                label=f"true {name}",
            )
            ax.hlines([baseline, baseline - _TRACK_HEIGHT], x[0], x[-1], color="#BBBBBB", linewidth=0.5)
            for values, alpha, label in (
                (self.maximum, MAXIMUM_ALPHA, f"highest {name}"),
                (self.mean, MEAN_ALPHA, name),
            ):
                if values is not None:
                    y = baseline - _TRACK_HEIGHT * np.repeat(values[:, column], 2)
                    # The outline keeps a peak of one base visible.
                    outline = 0.5 if self.maximum is None else 0
                    ax.fill_between(x, baseline, y, color=self.color, alpha=alpha, linewidth=outline, label=label)
            annotation = ax.annotate(
                name, (0, baseline - _TRACK_HEIGHT / 2), (-6, 0), ha="right", fontsize=SMALL_FONT_SIZE, **margin_style
            )
            ax.left_notes.append(annotation)
            for text, height, offset_points in (("0", baseline, 3), ("1", baseline - _TRACK_HEIGHT, -3)):
                ax.annotate(text, (1, height), (4, offset_points), fontsize=SMALL_FONT_SIZE - 2, **margin_style)


def read_probability_tracks(
    method: Method, region: tuple[RowId, int, int, bool], track: RoleRuns
) -> ProbabilityTracks | None:
    """Return `method`'s probabilities at the scored positions of `track` in `region`: (id, start, end, reverse).

    Returns None if the report has no scores there. With several ranks, all must make the same calls.
    """
    report = method.report
    (id, low, high, reverse) = region
    if report.role_probability_lookup is None:
        return None
    start, end = track.get_scored_intervals().clip(low, high)
    positions = _sample_positions(start, end)
    if not len(positions) or (probabilities := report.role_probability_lookup(id, positions, reverse)) is None:
        return None
    bin_size = 1 if high - low <= _MAX_UNBINNED_LENGTH else -(-(high - low) // _BIN_COUNT)
    edges = np.append(np.arange(low, high, bin_size), high)
    bins, bin_offsets, counts = np.unique((positions - low) // bin_size, return_index=True, return_counts=True)
    mean, highest = np.full((2, len(edges) - 1, probabilities.shape[1]), np.nan)
    mean[bins] = np.add.reduceat(probabilities, bin_offsets) / counts[:, None]
    highest[bins] = np.maximum.reduceat(probabilities, bin_offsets)
    labels = [f"P({ROLE_NAMES[role]})" for role in report.label_names]
    return ProbabilityTracks(
        labels, method.color, edges, mean, None if bin_size == 1 else highest, len(positions) < (end - start).sum()
    )


def _sample_positions(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return all positions of the intervals from `start` to `end`, or a stratified sample of `_MAX_SAMPLE_SIZE`."""
    cumulative_lengths = np.cumsum(end - start)
    count = min(int(cumulative_lengths[-1]), _MAX_SAMPLE_SIZE)
    bounds = np.arange(count + 1) * cumulative_lengths[-1] // max(count, 1)
    # Random, because a fixed stride could alias with codons or repeats. The fixed seed makes all ranks agree.
    offsets = np.random.default_rng(0).integers(bounds[:-1], bounds[1:])
    return offsets + (end - cumulative_lengths)[cumulative_lengths.searchsorted(offsets, side="right")]
