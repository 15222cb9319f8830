"""`plot_tracks`: the figure of one sequence, with the target and each prediction as gene models."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from .._engine.rows import RowId
from .._errors import check_choice, escape_unprintable, validate_integer
from .._report.tracks import get_sequence_runs
from ._figure_builder import FigureBuilder
from ._gene_models import (
    GENE_MODEL_PARTS,
    ISOFORM_COLOR,
    MAX_ID_INCHES,
    MIN_VISIBLE_FRACTION,
    ReferenceRows,
    RoleRuns,
    draw_intervals,
)
from ._isoforms import find_gene_region
from ._methods import make_methods
from ._panel import Panel, set_panel_labels
from ._probabilities import (
    MAXIMUM_ALPHA,
    MEAN_ALPHA,
    ProbabilityTracks,
    Scored,
    convert_to_reports,
    read_probability_tracks,
)
from ._scales import draw_row_notes, set_row_axis
from ._text import LARGE_FONT_SIZE, MUTED_COLOR, SMALL_FONT_SIZE, TEXT_COLOR, shorten_name
from ._track_rows import TrackRow, insert_target_rows, make_prediction_rows

#: The maximum width of a gene's or an isoform's id, as a fraction of the figure's.
_MAX_ID_FRACTION = 0.22
_UNSCORED_COLOR = "#EBEBEB"
#: The height of a row, in inches.
_ROW_INCHES = 0.55
_NOTE_STYLE: dict[str, Any] = {"fontsize": SMALL_FONT_SIZE, "color": MUTED_COLOR, "fontstyle": "italic"}
_WRONG_BOUNDARY_STYLE: dict[str, Any] = {
    "linestyle": "none",
    "marker": "v",
    "markersize": 5.5,
    "color": "#C1121F",
    "mew": 0,
}
_MISSED_BOUNDARY_STYLE: dict[str, Any] = {
    "linestyle": "none",
    "marker": "^",
    "markersize": 5,
    "color": TEXT_COLOR,
    "mfc": "white",
}
#: A row with more boundary errors than this gets no guide lines through its probabilities.
_MAX_GUIDE_LINE_COUNT = 20
#: The positions of the wrong boundaries, and of the missed ones.
_BoundaryErrors = tuple[np.ndarray, np.ndarray]


def plot_tracks(
    reports: Scored,
    id: RowId | None = None,
    start: int | None = None,
    end: int | None = None,
    reverse: bool | None = None,
    *,
    gene: str | None = None,
    figsize: float | tuple[float, float] | None = None,
) -> Figure:
    """The truth and each prediction as gene models, with boxes for exons, thinner for UTRs, and lines for introns. A
    red mark is a predicted boundary that is wrong, and a hollow one a true boundary that was missed. With a reference,
    genes are named and their other isoforms are grey; "+2" means two more with the same exons in scope. A truth that
    several methods share is drawn once; truths that differ in the range are numbered, each above its methods.

    With ``keep_scores``, each role's probability lies under a method's genes. A black rule shows where the truth has
    that role. If the probabilities follow the truth and the genes do not, the decoder overrode the network. A range of
    over 20,000 bases is drawn in bins, and of over 200,000 scored bases a sample is read.

    The columns of ``report.worst()`` fit the arguments. Needs ``details=True``.

    Args:
        reports: a `Stitched` may be passed instead of its report. This is required to draw the probabilities of
            several ranks, and every rank must then make the same call.
        id: the row's id.
        start, end: the range to show, in the row's coordinates; by default all that was scored.
        reverse: the strand, where the row was scored on both; by default both are shown.
        gene: the id of a gene of the reference, instead of the four arguments above.
        figsize: the width, or the (width, height), in inches.
    """
    methods = make_methods(convert_to_reports(reports), "plot_tracks", details=True)
    check_choice("reverse", reverse, (None, False, True))
    start, end = (
        value if value is None else validate_integer(name, value) for name, value in (("start", start), ("end", end))
    )
    if gene is not None:
        id, start, end, reverse = find_gene_region([method.report for method in methods], gene, id, start, end, reverse)
    if id is None:
        raise ValueError("plot_tracks needs the id of a sequence, or with a reference gene=")
    # Between annotation files, a contig is scored only for the methods that have a gene on it, or whose target has.
    methods = [method for method in methods if id in method.report.sequence_ids] or methods
    runs_by_method = [get_sequence_runs(method.report, id) for method in methods]
    strands = sorted({runs.reverse for method_runs in runs_by_method for runs in method_runs})
    if reverse is not None:
        if reverse not in strands:
            raise ValueError(f"{id!r} was not scored with reverse={reverse}; leave reverse out")
        strands = [bool(reverse)]
    predictions_by_strand = [
        make_prediction_rows(
            methods, [[runs for runs in method_runs if runs.reverse == strand] for method_runs in runs_by_method]
        )
        for strand in strands
    ]
    tracks = [row.track for rows in predictions_by_strand for row in rows]
    low, high = _clip_range(
        min(int(track.start.min()) for track in tracks), max(int(track.end.max()) for track in tracks), start, end
    )
    rows_by_strand = [insert_target_rows(rows, low, high) for rows in predictions_by_strand]

    builder = FigureBuilder(figsize)
    max_id_inches = min(MAX_ID_INCHES, _MAX_ID_FRACTION * builder.size.width / builder.size.scale)
    reference_report = next(
        (method.report for method in methods if method.report.reference is not None), methods[0].report
    )
    reference_rows = [
        ReferenceRows(
            reference_report,
            (id, low, high, strand),
            [row.track for row in rows if row.target is None],
            gene,
            max_id_inches,
        )
        for strand, rows in zip(strands, rows_by_strand, strict=True)
    ]
    boundary_errors = [[_find_boundary_errors(row, low, high) for row in rows] for rows in rows_by_strand]
    notes = [
        list(map(_format_note, rows, errors)) for rows, errors in zip(rows_by_strand, boundary_errors, strict=True)
    ]
    probabilities = [
        [
            read_probability_tracks(row.method, (id, low, high, strand), row.track) if row.method else None
            for row in rows
        ]
        for strand, rows in zip(strands, rows_by_strand, strict=True)
    ]
    probability_tracks = [track for group in probabilities for track in group if track is not None]
    axis_inches = builder.estimate_panel_width(
        [row.label for rows in rows_by_strand for row in rows],
        [label for genes in reference_rows for label in genes.labels]
        + [label for track in probability_tracks for label in track.labels],
        [note for group in (*notes, *(genes.notes for genes in reference_rows)) for note in group],
    )

    _add_legend(
        builder,
        any(genes.labels for genes in reference_rows),
        any(_find_unscored_intervals(track, low, high).size for track in tracks),
        probability_tracks,
    )
    for strand, rows, strand_errors, strand_notes, strand_probabilities, genes in zip(
        strands, rows_by_strand, boundary_errors, notes, probabilities, reference_rows, strict=True
    ):
        reference_height = genes.compute_height(axis_inches)
        *row_positions, rows_height = itertools.accumulate(
            (1 + (track.height if track else 0) for track in strand_probabilities), initial=0.0
        )
        (ax,) = builder.add_row(_ROW_INCHES * (rows_height + reference_height), min_height_fraction=0.8, above=0.3)
        _set_position_axis(ax, low, high)
        set_row_axis(ax, [row.label for row in rows], positions=row_positions)
        ax.set_ylim(rows_height - 0.5, -0.5 - reference_height)
        draw_row_notes(ax, strand_notes, row_positions)
        for y, row, errors, row_probabilities in zip(
            row_positions, rows, strand_errors, strand_probabilities, strict=True
        ):
            _draw_row(ax, y, row, errors, low, high)
            if row_probabilities is not None:
                _draw_probabilities(ax, y, row, errors, row_probabilities)
            if row.target is None and y:
                ax.hlines(y - 0.5, low, high, color=MUTED_COLOR, linewidth=0.6)
        genes.draw(ax, axis_inches, rows[0].track.config)
        set_panel_labels(ax, _format_title(id, gene, strand, genes.hidden_isoform_count), "Position (bp)")
    return builder.build_figure()


def _add_legend(
    builder: FigureBuilder, has_isoforms: bool, has_masked_runs: bool, probability_tracks: Sequence[ProbabilityTracks]
) -> None:
    """Add the legend of the boundary markers, and of the optional elements that the figure contains."""
    handles: dict[str, Artist] = {
        "Wrong boundary": Line2D([], [], **_WRONG_BOUNDARY_STYLE),
        "Missed boundary": Line2D([], [], **_MISSED_BOUNDARY_STYLE),
    }
    if has_isoforms:
        handles["Other isoform"] = Patch(facecolor=ISOFORM_COLOR)
    if has_masked_runs:
        handles["Not scored"] = Patch(facecolor=_UNSCORED_COLOR)
    if probability_tracks:
        handles["True role"] = Line2D([], [], color=TEXT_COLOR, linewidth=2.5)
    if probability_tracks and probability_tracks[0].maximum is not None:
        bin_label = f"{probability_tracks[0].edges[1] - probability_tracks[0].edges[0]:,} bp" + ", sampled" * any(
            track.is_sample for track in probability_tracks
        )
        handles[f"Mean P in {bin_label}"] = Patch(facecolor=probability_tracks[0].color, alpha=MEAN_ALPHA)
        handles["Highest P"] = Patch(facecolor=probability_tracks[0].color, alpha=MAXIMUM_ALPHA)
    builder.add_legend(list(handles.values()), list(handles))


def _set_position_axis(ax: Panel, low: int, high: int) -> None:
    """Set the x axis to the positions from `low` to `high`, with integer ticks."""
    ax.set_xlim(low, high)
    ax.spines["left"].set_visible(False)
    ax.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=(1, 2, 5, 10)))
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def _format_title(id: RowId, gene: str | None, reverse: bool, hidden_isoform_count: int) -> str:
    """Return the title of one strand's panel, which mentions the `hidden_isoform_count` if it is not 0."""
    name = shorten_name(escape_unprintable(id), 5, LARGE_FONT_SIZE) if isinstance(id, str) else f"Sequence {id}"
    if gene is not None:
        name = f"{shorten_name(escape_unprintable(gene), MAX_ID_INCHES, LARGE_FONT_SIZE)} on {name}"
    direction = "reverse strand, 3′ ← 5′" if reverse else "5′ → 3′"
    suffix = (
        f"; {hidden_isoform_count:,} other isoform{'s' * (hidden_isoform_count > 1)} not drawn"
        if hidden_isoform_count
        else ""
    )
    return f"{name}  ({direction}{suffix})"


def _clip_range(scored_start: int, scored_end: int, start: int | None, end: int | None) -> tuple[int, int]:
    """Return the range from `start` to `end`, clipped to the scored range, which is also the default.

    Raises:
        ValueError: the two ranges do not overlap.
    """
    low = scored_start if start is None else start
    high = scored_end if end is None else end
    if max(low, scored_start) >= min(high, scored_end):
        raise ValueError(
            f"the range from start={low} to end={high} holds none of the sequence, {scored_start} to {scored_end}"
        )
    return max(low, scored_start), min(high, scored_end)


def _find_boundary_errors(row: TrackRow, low: int, high: int) -> _BoundaryErrors | None:
    """Return the wrong and the missed boundaries of `row` from `low` to `high`, or None for a target's row.

    A start matches only a start, and an end only an end.
    """
    if row.target is None:
        return None

    def find_unmatched(sections: np.ndarray, other_sections: np.ndarray) -> np.ndarray:
        positions = np.concatenate(
            [
                np.setdiff1d(boundaries, other_boundaries, assume_unique=True)
                for boundaries, other_boundaries in zip(sections, other_sections, strict=True)
            ]
        )
        return np.sort(positions[(low <= positions) & (positions <= high)])

    pred = row.track.get_sections()
    target = row.target.get_sections()
    return find_unmatched(pred, target), find_unmatched(target, pred)


def _format_note(row: TrackRow, errors: _BoundaryErrors | None) -> str:
    """Return the counts of `errors`, and the number of the target of `row` if there are several."""
    if errors is None:
        return ""
    note = f"{len(errors[0]):,} wrong\n{len(errors[1]):,} missed"
    return f"{note}\nvs. truth {row.target_number}" if row.target_number else note


def _draw_row(ax: Panel, row_y: float, row: TrackRow, errors: _BoundaryErrors | None, low: int, high: int) -> None:
    """Draw the gene models and the masked runs of `row` at `row_y`, and mark its boundary `errors`."""
    masked_intervals = _find_unscored_intervals(row.track, low, high)
    draw_intervals(ax, row_y, masked_intervals, 1, color=_UNSCORED_COLOR, linewidth=0)
    initial_collection_count = len(ax.collections)
    for name, (roles, height) in GENE_MODEL_PARTS.items():
        draw_intervals(ax, row_y, row.track.get_role_intervals(roles), height, color=row.color, label=name)
    if len(ax.collections) == initial_collection_count and np.diff(masked_intervals, axis=0).sum() < high - low:
        ax.annotate("no gene", (low, row_y), (6, 0), textcoords="offset points", va="center", **_NOTE_STYLE)
    for positions, y, style in zip(
        errors or (), (row_y - 0.3, row_y + 0.3), (_WRONG_BOUNDARY_STYLE, _MISSED_BOUNDARY_STYLE), strict=False
    ):
        _, distinct_indices = np.unique((positions - low) // ((high - low) * MIN_VISIBLE_FRACTION), return_index=True)
        ax.plot(positions[distinct_indices], np.full(len(distinct_indices), y), clip_on=False, in_layout=False, **style)


def _draw_probabilities(
    ax: Panel, row_y: float, row: TrackRow, errors: _BoundaryErrors | None, probabilities: ProbabilityTracks
) -> None:
    """Draw `probabilities` under the row at `row_y`, and a guide line through them at each of `errors`."""
    assert row.target is not None and errors is not None
    top = row_y + 0.4
    masked_intervals = _find_unscored_intervals(row.track, *probabilities.edges[[0, -1]])
    draw_intervals(
        ax,
        row_y + 0.5 + probabilities.height / 2,
        masked_intervals,
        probabilities.height,
        color=_UNSCORED_COLOR,
        linewidth=0,
    )
    probabilities.draw(ax, top, row.target)
    if sum(map(len, errors)) <= _MAX_GUIDE_LINE_COUNT:
        for positions, style in zip(errors, (_WRONG_BOUNDARY_STYLE, _MISSED_BOUNDARY_STYLE), strict=True):
            ax.vlines(
                positions, top, top + probabilities.height, color=style["color"], linewidth=0.7, linestyle=(0, (3, 2))
            )


def _find_unscored_intervals(track: RoleRuns, low: int, high: int) -> np.ndarray:
    """Return the intervals from `low` to `high` that `track` does not cover, as ``[2, n]`` starts and ends."""
    start, end = track.get_scored_intervals()
    gaps = np.stack([np.append(low, end), np.append(start, high)]).clip(low, high)
    return gaps[:, gaps[0] < gaps[1]]
