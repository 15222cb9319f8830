"""`plot_precision_recall`: locus precision and recall as a function of a confidence threshold."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from matplotlib.text import Annotation

from ._figure_builder import FigureBuilder
from ._methods import Method, MissingPlotDataError, Reports, make_methods
from ._panel import Panel, set_panel_labels
from ._scales import draw_empty_message, set_percent_axis
from ._text import SMALL_FONT_SIZE, TEXT_COLOR, format_percent, format_sample_sizes
from ._value_labels import fit_point_labels

#: The thresholds that may get a label, the roundest first.
_THRESHOLDS = (
    *(tenth / 10 for tenth in (9, 5, 7, 3, 8, 6, 4, 2, 1)),
    *(0.95, 0.99, 0.999, 0.9999, 0.01, 0.001),
    *(hundredth / 100 for hundredth in (*range(85, 0, -10), 98, 97, 93)),
)
#: The maximum number of threshold labels on one curve, and on all curves.
_MAX_LABELS_PER_CURVE = 5
_MAX_LABEL_COUNT = 8
#: The minimum distance between labelled points, in recall and in precision.
_MIN_LABEL_DISTANCE = (0.07, 0.06)


def plot_precision_recall(reports: Reports, *, figsize: float | tuple[float, float] | None = None) -> Figure:
    """Locus precision against recall, as genes below a confidence are left out. A large marker is a method with all its
    genes, and a label such as "≥ 0.9" is a threshold. A curve that rises to the left means that the confident genes are
    the right ones. A method without a confidence is a point alone.

    All reports need a reference, and one must be that of a `Stitched` with a decoder and ``details=True``.
    """
    methods = make_methods(reports, "plot_precision_recall", levels=True)
    curve_methods = [method for method in methods if method.report.has_confidence]
    if not curve_methods:
        raise MissingPlotDataError(
            "plot_precision_recall needs a report whose genes have a confidence; score with Stitched and a decoder, a "
            "reference and details=True"
        )
    builder = FigureBuilder(figsize)
    builder.add_legend(
        [
            Line2D([], [], **_get_point_style(method), linestyle="-" if method.report.has_confidence else "none")
            for method in methods
        ],
        [
            f"{method.name} (n = {method.get_sample_size('locus_precision'):,}, F1 "
            f"{format_percent(method.get_scalar('locus_f1'))})"
            for method in methods
        ],
    )
    (ax,) = builder.add_row(4.8)
    occupied_points = [(method.get_scalar("locus_recall"), method.get_scalar("locus_precision")) for method in methods]
    for method, point in zip(methods, occupied_points, strict=True):
        ax.plot(*point, **_get_point_style(method), linestyle="none", zorder=4, label="all genes")
    if np.isnan(occupied_points).any(axis=1).all():
        draw_empty_message(
            ax,
            "No predicted genes"
            if any(method.get_sample_size("locus_recall") for method in methods)
            else "No GT genes",
        )
    max_label_count = min(_MAX_LABELS_PER_CURVE, max(_MAX_LABEL_COUNT // len(curve_methods), 1))
    # Decoders of the same scores share much of their curve, so each is drawn thinner than the one beneath it.
    for method, line_width in zip(curve_methods, np.linspace(1.6, 3.6, len(curve_methods))[::-1], strict=True):
        _draw_curve(ax, method, line_width, occupied_points, max_label_count)
    threshold_labels = [text for text in ax.texts if isinstance(text, Annotation)]
    ax.text_fitters.append(functools.partial(fit_point_labels, ax, threshold_labels))
    set_percent_axis(ax, "x", 1.015, -0.015)
    set_percent_axis(ax, "y", 1.06, -0.03)
    gt_count_label = format_sample_sizes(method.get_sample_size("locus_recall") for method in methods)
    set_panel_labels(
        ax, "Loci by confidence", f"Recall: share of GT loci ({gt_count_label})", "Precision: share of predicted loci"
    )
    return builder.build_figure()


def _get_point_style(method: Method) -> dict[str, Any]:
    """Return the line style of `method`'s point, as matplotlib keyword arguments."""
    return {"color": method.color, "marker": method.marker, "markersize": 10, "markeredgecolor": "white"}


def _draw_curve(
    ax: Panel, method: Method, line_width: float, occupied_points: list[tuple[float, float]], max_label_count: int
) -> None:
    """Draw `method`'s precision-recall curve, and label up to `max_label_count` thresholds.

    A threshold is skipped if it is too close to one of `occupied_points`, to which each labelled point is appended.
    """
    columns = method.report.precision_recall()
    confidence, recall, precision = (
        np.array(columns[key]) for key in ("confidence", "locus_recall", "locus_precision")
    )
    ax.plot(recall, precision, color=method.color, linewidth=line_width, label="curve")
    max_point_count = len(occupied_points) + max_label_count
    text_outline = [withStroke(linewidth=2.5, foreground="white")]
    for threshold in _THRESHOLDS:
        row = np.count_nonzero(confidence >= threshold) - 1
        if row < 0 or not recall[row] > 0 or len(occupied_points) == max_point_count:
            continue
        point = recall[row], precision[row]
        if not (abs(np.subtract(occupied_points, point)) < _MIN_LABEL_DISTANCE).all(axis=1).any():
            occupied_points.append(point)
            ax.plot(*point, marker=method.marker, markersize=6, color=method.color, markerfacecolor="white", zorder=3)
            style: dict[str, Any] = {
                "fontsize": SMALL_FONT_SIZE,
                "color": TEXT_COLOR,
                "path_effects": text_outline,
                "zorder": 5,
            }
            ax.annotate(f"≥ {threshold:g}", point, (6, 4), textcoords="offset points", **style)
