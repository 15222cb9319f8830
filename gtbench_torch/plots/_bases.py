"""The base-level figures: role transitions between adjacent positions, and the confusion matrix of roles."""

from __future__ import annotations

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from .._engine.families.transitions import FALSE_TRANSITIONS
from ._charts import add_count_matrices, compute_dot_row_height, draw_dot_panels
from ._figure_builder import FigureBuilder
from ._methods import (
    MissingPlotDataError,
    Reports,
    align_counter_to_roles,
    collect_role_names,
    divide_or_nan,
    make_methods,
    normalize_rows,
)
from ._panel import set_panel_labels
from ._scales import draw_empty_message, draw_row_notes
from ._text import MUTED_COLOR, ROLE_NAMES, format_percent, format_sample_sizes
from ._true_transitions import count_true_transitions


def plot_transition_matrices(reports: Reports, *, figsize: float | tuple[float, float] | None = None) -> Figure:
    """What the prediction does where the truth changes its role, keeping only the changes at which the two agreed just
    before. The percentages are therefore not recall: the label of a row, or of the x axis, says how many of all true
    changes are kept. The outlined cell of each row is right, and the column of the role that was left holds the
    changes that came late or never.

    There is a block of rows for each GT source role. Changes and roles that no method has are left out. The total of
    each row needs ``details=True``.
    """
    methods = make_methods(reports, "plot_transition_matrices", "STATE_TRANSITIONS")
    roles = collect_role_names(methods)
    role_names = [ROLE_NAMES[role] for role in roles]
    failures = np.array([align_counter_to_roles(method, "failures", roles) for method in methods])
    builder = FigureBuilder(figsize)
    if not failures.any():
        (ax,) = builder.add_row(1, below=0.2)
        ax.set_axis_off()
        set_panel_labels(ax, "Transitions")
        draw_empty_message(ax, "No GT change starts from a role that the prediction shares")
        return builder.build_figure()
    totals = [count_true_transitions(method, roles) for method in methods]
    sources, targets = np.nonzero(failures.sum((0, 3)) + sum(total for total in totals if total is not None))
    used_roles = np.union1d(np.union1d(sources, targets), np.flatnonzero(failures.sum((0, 1, 2))))
    counts = failures[:, sources, targets][..., used_roles]
    changes = [f"{role_names[source]} →\n{role_names[target]}" for source, target in zip(sources, targets, strict=True)]
    rows = ("GT change", changes)
    columns = ("Predicted next role", [role_names[role] for role in used_roles])
    builder.add_heading("Not recall: keeps only the GT changes where the prediction was right one base before")
    panels = add_count_matrices(builder, methods, counts, normalize_rows(counts), rows, columns)
    for ax, method, method_counts, total in zip(panels, methods, counts, totals, strict=True):
        kept_count, change_count = int(method_counts.sum()), int(method.counts["changes"])
        if total is None:
            set_panel_labels(ax, x=f"{columns[0]}\n({kept_count:,} of {change_count:,} GT changes kept)")
        else:
            draw_row_notes(ax, list(map(_format_kept_share, method_counts.sum(1), total[sources, targets])))
        ax.hlines(np.flatnonzero(np.diff(sources)) + 0.5, -0.5, len(used_roles) - 0.5, color=MUTED_COLOR, linewidth=0.8)
        for row, target in enumerate(map(used_roles.tolist().index, targets)):
            for color, line_width in (("white", 3.2), ("black", 1.4)):  # visible on any shade
                ax.add_patch(
                    Rectangle((target - 0.48, row - 0.46), 0.96, 0.92, fill=False, ec=color, lw=line_width, zorder=2)
                )
    return builder.build_figure()


def _format_kept_share(kept_count: int, total: int) -> str:
    return f"{format_percent(kept_count / total)} of\n{total:,} kept" if total else ""


def plot_false_transitions(
    reports: Reports, normalize: bool = True, *, figsize: float | tuple[float, float] | None = None
) -> Figure | None:
    """Where the prediction changes its role and the truth does not, on a logarithmic scale. Late and premature changes
    are real boundaries at a wrong position; spurious ones have no counterpart. A change that cannot occur has no mark.

    None if no method has any.

    Args:
        normalize: per 1,000 stable positions of the GT role, or else counts.
    """
    methods = make_methods(reports, "plot_false_transitions", "STATE_TRANSITIONS")
    roles = collect_role_names(methods)
    role_names = [ROLE_NAMES[role] for role in roles]
    # [method, kind, GT role, role entered]
    counts = np.array(
        [[align_counter_to_roles(method, kind, roles).sum(1) for kind in FALSE_TRANSITIONS] for method in methods]
    )
    gt_roles, entered_roles = np.nonzero(counts.sum((0, 1)))
    if not len(gt_roles):
        return None
    # A late change can only enter the GT role, and a premature one only leave it.
    is_possible = np.stack([gt_roles == entered_roles, gt_roles != entered_roles, np.ones(len(gt_roles), bool)])
    values = np.where(is_possible, counts[:, :, gt_roles, entered_roles], np.nan)
    labels = [
        f"In GT {role_names[role]}, enters {role_names[entered_role]}"
        for role, entered_role in zip(gt_roles, entered_roles, strict=True)
    ]
    first_rows = np.flatnonzero(np.diff(gt_roles, prepend=-1))
    # A report on sequences of unknown length has no rates.
    normalize = normalize and all(method.has_scalar("spurious_per_kb") for method in methods)
    if normalize:
        stable = np.array([align_counter_to_roles(method, "stable", roles) for method in methods])[:, gt_roles]
        values = divide_or_nan(1000 * values, stable[:, None])
        for row in first_rows:
            labels[row] += f"\n({format_sample_sizes(stable[:, row])})"
    builder = FigureBuilder(figsize)
    builder.add_method_legend(methods, marker=True)
    height = len(labels) * max(compute_dot_row_height(methods), 0.4)
    panels = builder.add_row(height, (1, 1, 1), min_width=1.15, shares_y=True)
    draw_dot_panels(panels, methods, labels, values)
    for ax, title in zip(panels, ("Late", "Premature", "Spurious"), strict=True):
        ax.hlines(first_rows[1:] - 0.5, 0, 1, transform=ax.get_yaxis_transform(), color=MUTED_COLOR, linewidth=0.8)
        set_panel_labels(ax, f"{title} changes", "Per 1,000 stable positions (log)" if normalize else "Count (log)")
    return builder.build_figure()


def plot_confusion_matrix(reports: Reports, *, figsize: float | tuple[float, float] | None = None) -> Figure:
    """What the bases of each true role are predicted as, in shares of the row and in bases. The diagonal is right, and
    a dark cell elsewhere is a common confusion.
    """
    methods = make_methods(reports, "plot_confusion_matrix", "NUCLEOTIDE_CLASSIFICATION")
    if not all(method.has_scalar("nucleotide_mcc") for method in methods):
        raise MissingPlotDataError("plot_confusion_matrix counts background, so it needs the lengths of the sequences")
    roles = collect_role_names(methods)
    counts = np.array([align_counter_to_roles(method, "roles", roles) for method in methods])
    names = [ROLE_NAMES[role] for role in roles]
    builder = FigureBuilder(figsize)
    add_count_matrices(builder, methods, counts, normalize_rows(counts), ("GT role", names), ("Predicted role", names))
    return builder.build_figure()
