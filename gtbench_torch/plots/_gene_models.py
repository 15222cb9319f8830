"""Draw the gene models of ``plot_tracks``: those of a track, and above them those of a reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.collections import PolyCollection

from .._engine.rows import RowId
from .._errors import escape_unprintable
from .._labels import UTR_ROLES, LabelConfig, Role, get_roles, get_scope_roles
from .._report.gene_names import find_overlapping_transcripts
from .._report.report import Report
from ..data._chains import merge_sorted_intervals
from ._isoforms import compute_gene_extents, find_other_isoforms
from ._panel import Panel
from ._text import MUTED_COLOR, PLAIN_TEXT_STYLE, SMALL_FONT_SIZE, TEXT_COLOR, shorten_name
from ._text_metrics import measure_text_width

#: Features closer than this fraction of the x axis are merged, because a print cannot resolve them.
MIN_VISIBLE_FRACTION = 1 / 4000
#: The roles of each part of a gene model, and its height in rows.
GENE_MODEL_PARTS = {
    "intron": ((Role.INTRON,), 0.03),
    "splice site": ((Role.SPLICE_DONOR, Role.SPLICE_ACCEPTOR), 0.12),
    "UTR": (UTR_ROLES, 0.22),
    "exon": ((Role.EXON, Role.CDS), 0.4),
}

ISOFORM_COLOR = "#9A9A9A"
MAX_ID_INCHES = 2.0
#: A range with more than `_MAX_GENES` genes shows only the requested gene's isoforms.
_MAX_GENES = 8
_MAX_ISOFORMS = 16
_MAX_NAME_LINES = 4
#: The height of an isoform or of a line of names, in rows of tracks.
_LINE_HEIGHT = 0.42
_TEXT_STYLE: dict[str, Any] = {"va": "center", "fontsize": SMALL_FONT_SIZE, **PLAIN_TEXT_STYLE}


class RoleRuns(NamedTuple):
    """One track as runs of one role each, from left to right. ``role`` indexes the roles of ``config``."""

    start: np.ndarray
    end: np.ndarray
    role: np.ndarray
    config: LabelConfig

    def get_role_intervals(self, roles: Sequence[Role]) -> np.ndarray:
        """Return the maximal intervals that consist of `roles`, as ``[2, n]`` starts and ends."""
        is_selected = np.array([role in roles for role in get_roles(self.config)])[self.role]
        return np.stack(merge_sorted_intervals(self.start[is_selected], self.end[is_selected]))

    def get_sections(self) -> np.ndarray:
        """Return the sections in the evaluation scope, as ``[2, n]`` starts and ends."""
        return self.get_role_intervals(get_scope_roles(self.config))

    def get_scored_intervals(self) -> np.ndarray:
        """Return the maximal scored intervals, as ``[2, n]`` starts and ends."""
        return np.stack(merge_sorted_intervals(self.start, self.end))


def draw_intervals(ax: Panel, row: float, intervals: np.ndarray, height: float, **style: Any) -> None:
    """Draw `intervals` (``[2, n]`` starts and ends) as boxes of `height`, centered on y = `row`.

    The intervals are clipped to the x limits of `ax`, which must already be set.
    """
    low, high = ax.get_xlim()
    start, end = intervals[:, (intervals[1] > low) & (intervals[0] < high)].clip(low, high)
    start, end = merge_sorted_intervals(start, end, (high - low) * MIN_VISIBLE_FRACTION)
    if len(start):
        x = np.stack([start, start, end, end], axis=1)
        y = np.broadcast_to(row + height * np.array([-0.5, 0.5, 0.5, -0.5]), x.shape)
        corners: Any = np.stack([x, y], axis=2)
        # The outline keeps an exon of one base visible.
        ax.add_collection(PolyCollection(corners, **{"linewidth": 0.4, **style}), autolim=False)


class _GeneLabel(NamedTuple):
    """A gene's label. ``start`` and ``end`` bound the gene; ``left`` and ``right`` bound the gene and its text."""

    left: float
    right: float
    middle: float
    start: int
    end: int
    gene_id: str


class ReferenceRows:
    """The gene names and isoforms of a report's reference in `region`: (id, start, end, reverse).

    If there are too many to draw, only those of `gene` are shown. An isoform that one of `targets` shows is omitted.
    Ids are shortened to `max_id_inches`.
    """

    def __init__(
        self,
        report: Report,
        region: tuple[RowId, int, int, bool],
        targets: Sequence[RoleRuns],
        gene: str | None,
        max_id_inches: float,
    ) -> None:
        reference = report.reference
        scope = report.label_config.evaluation_scope
        transcripts = [] if reference is None else find_overlapping_transcripts(reference, scope, *region)
        self._low = region[1]
        self._high = region[2]
        self._gene = gene
        self._genes = compute_gene_extents(transcripts, scope)
        self._max_id_inches = max_id_inches
        isoforms, *isoforms_of_other_targets = (
            find_other_isoforms(transcripts, scope, target.get_sections(), target.get_scored_intervals())
            for target in targets
        )
        for other_isoforms in isoforms_of_other_targets:
            identities = {id(isoform.transcript) for isoform in other_isoforms}
            isoforms = [isoform for isoform in isoforms if id(isoform.transcript) in identities]
        isoforms.sort(key=lambda isoform: isoform.transcript.gene_id != gene)
        shows_all_genes = len(self._genes) <= _MAX_GENES
        self._isoforms = [isoform for isoform in isoforms if shows_all_genes or isoform.transcript.gene_id == gene][
            :_MAX_ISOFORMS
        ]
        #: The number of isoforms that are not drawn.
        self.hidden_isoform_count = len(isoforms) - len(self._isoforms)
        #: The label left of each isoform is its id. The note on its right is its gene's id, if there are several genes.
        self.labels = [
            self._shorten_id(transcript.id or transcript.gene_id) + (f" +{duplicate_count}" if duplicate_count else "")
            for transcript, duplicate_count in self._isoforms
        ]
        self.notes = (
            [self._shorten_id(transcript.gene_id) for transcript, _ in self._isoforms] if len(self._genes) > 1 else []
        )

    def compute_height(self, axis_inches: float) -> float:
        """Return the height of the names and isoforms above an axis `axis_inches` wide, in rows of tracks."""
        return _LINE_HEIGHT * (len(self._arrange_gene_labels(axis_inches)) + len(self._isoforms))

    def draw(self, ax: Panel, axis_inches: float, config: LabelConfig) -> None:
        """Draw the gene names, each over a line that spans its gene, and then the isoforms, above row 0 of `ax`."""
        top = -0.5 - self.compute_height(axis_inches)
        for line in self._arrange_gene_labels(axis_inches):
            for name in line:
                text = self._shorten_id(name.gene_id)
                ax.text(
                    name.middle,
                    top + 0.4 * _LINE_HEIGHT,
                    text,
                    ha="center",
                    color=TEXT_COLOR,
                    fontstyle="italic",
                    **_TEXT_STYLE,
                )
                draw_intervals(
                    ax,
                    top + 0.85 * _LINE_HEIGHT,
                    np.array([[name.start], [name.end]]),
                    0,
                    color=TEXT_COLOR,
                    linewidth=1.2,
                )
            top += _LINE_HEIGHT
        rows = [top + _LINE_HEIGHT * (index + 0.5) for index in range(len(self._isoforms))]
        margin_style: dict[str, Any] = {
            "xycoords": ax.get_yaxis_transform(),
            "textcoords": "offset points",
            "color": MUTED_COLOR,
        }
        for row, isoform, label in zip(rows, self._isoforms, self.labels, strict=True):
            for part, chain in isoform.get_model_parts(config).items():
                intervals = np.array(chain, dtype=np.int64).reshape(-1, 2).T
                draw_intervals(
                    ax, row, intervals, 0.6 * GENE_MODEL_PARTS[part][1], color=ISOFORM_COLOR, label=f"isoform {part}"
                )
            ax.left_notes.append(ax.annotate(label, (0, row), (-6, 0), ha="right", **margin_style, **_TEXT_STYLE))
        for row, note in zip(rows, self.notes, strict=False):
            ax.right_notes.append(
                ax.annotate(note, (1, row), (6, 0), fontstyle="italic", **margin_style, **_TEXT_STYLE)
            )

    def _arrange_gene_labels(self, axis_inches: float) -> list[list[_GeneLabel]]:
        """Distribute the gene labels over at most `_MAX_NAME_LINES` lines, without overlap.

        If they do not all fit, only the requested gene is labelled, because an unlabelled gene could be mistaken for
        its neighbor.
        """
        lines: list[list[_GeneLabel]] = []
        for start, end, transcript in self._genes:
            name = self._make_gene_label(start, end, transcript.gene_id, axis_inches)
            line = next((line for line in lines if line[-1].right <= name.left), None)
            if line is not None:
                line.append(name)
            elif len(lines) < _MAX_NAME_LINES:
                lines.append([name])
            else:
                requested_extents = [
                    (start, end) for start, end, transcript in self._genes if transcript.gene_id == self._gene
                ]
                return [
                    [self._make_gene_label(*extent, str(self._gene), axis_inches)]
                    for extent in requested_extents[:_MAX_NAME_LINES]
                ]
        return lines

    def _make_gene_label(self, start: int, end: int, gene_id: str, axis_inches: float) -> _GeneLabel:
        """Return the label of the gene from `start` to `end`, centered on its visible part and within the axis."""
        low = self._low
        high = self._high
        half_width = (
            (measure_text_width([self._shorten_id(gene_id)], SMALL_FONT_SIZE) + 0.1) / 2 * (high - low) / axis_inches
        )
        middle = min(max((max(start, low) + min(end, high)) / 2, low + half_width), high - half_width)
        return _GeneLabel(min(start, middle - half_width), max(end, middle + half_width), middle, start, end, gene_id)

    def _shorten_id(self, name: str) -> str:
        return shorten_name(escape_unprintable(name), self._max_id_inches, SMALL_FONT_SIZE)
