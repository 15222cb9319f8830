"""The gene-level figures: outcomes, exon chains, and reading frames."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .._engine.transcripts import CLASSES, ELIGIBLE_CLASSES
from ._charts import (
    add_rate_panel,
    add_stacked_bar_panel,
    compute_bar_panel_width,
    compute_panel_height,
    draw_grouped_bars,
    draw_grouped_rates,
)
from ._figure_builder import FigureBuilder
from ._methods import Method, Reports, make_methods, normalize_rows
from ._panel import set_panel_labels
from ._scales import draw_empty_message, draw_row_notes, set_row_axis, set_signed_log_axis
from ._text import SMALL_FONT_SIZE, TEXT_COLOR, format_sample_sizes

#: From best to worst.
_OUTCOME_COLORS = {
    "correct": "#1B4F72",
    "wrong_ends": "#A9CCE3",
    "wrong_introns": "#FBE3B3",
    "split": "#EDA35F",
    "fused": "#B8452F",
    "missed": "#3B3B3B",
}
_GT_RATE_KEYS = {"Correct (recall)": "gene_recall", "Missed": "gene_missed_rate", "Split": "gene_split_rate"}
_PRED_RATE_KEYS = {
    "Correct (precision)": "gene_precision",
    "Invented": "gene_invented_rate",
    "Fused": "gene_fused_rate",
}

#: Each class's label and color: blue if every exon is matched, then increasingly dark warm colors.
_CLASS_STYLES = {
    "exact": ("Exact", "#1B4F72"),
    "boundary_shift_internal": ("Internal shift", "#5499C7"),
    "boundary_shift_terminal": ("Terminal shift", "#A9CCE3"),
    "missing_segments": ("Missing exons", "#FBE3B3"),
    "extra_segments": ("Extra exons", "#F3BC72"),
    "partial_overlap": ("Partial overlap", "#E08544"),
    "substitution": ("Substitution", "#B8452F"),
    "no_overlap": ("No overlap", "#7B1E28"),
    "missed": ("Missed", "#3B3B3B"),
}
_SHARE_BINS = ("0", "1–25", "26–50", "51–75", "76–99", "100")
#: The inclusive upper bound of each bin, by label.
_COUNT_BINS = {"0": 0, "1": 1, "2": 2, "3–5": 5, "6–10": 10, ">10": np.inf}

_FRAME_COLORS = {"In frame": "#1B4F72", "1 base ahead": "#F3BC72", "2 bases ahead": "#B8452F"}
_SEQUENCE_STATUS_COLORS = {
    "Scored": "#1B4F72",
    "No CDS in a track": "#D9D9D9",
    "Under 3 predicted CDS bases": "#999999",
    "GT CDS not whole codons": "#3B3B3B",
}


def plot_gene_outcomes(reports: Reports, *, figsize: float | tuple[float, float] | None = None) -> Figure:
    """What became of the ground-truth (GT) genes, and what the predicted genes are (± standard error). A gene is
    correct if its introns and both ends are; one with "wrong ends" has every intron right.

    The stacked bars and the standard errors need ``details=True``, and are left out otherwise.
    """
    methods = make_methods(reports, "plot_gene_outcomes", "GENE_MATCH")
    builder = FigureBuilder(figsize)
    details = [method.scores.details for method in methods if method.scores.details is not None]
    if len(details) == len(methods):
        outcomes = [method.report.gene_columns["outcome"] for method in methods]
        counts = np.array(
            [[np.count_nonzero(method_outcomes == name) for name in _OUTCOME_COLORS] for method_outcomes in outcomes]
        )
        parts = {name.replace("_", " ").capitalize(): color for name, color in _OUTCOME_COLORS.items()}
        add_stacked_bar_panel(builder, methods, counts, parts, "Outcome of each GT gene", "Share of GT genes")
    builder.add_method_legend(methods, [f"{int(method.counts['pred']):,} genes" for method in methods])
    panels = builder.add_row(2.5, (1, 1), min_width=compute_bar_panel_width(methods, 3), below=0.4)
    for ax, keys, track, population in zip(
        panels, (_GT_RATE_KEYS, _PRED_RATE_KEYS), ("gt", "pred"), ("GT", "predicted"), strict=True
    ):
        draw_grouped_rates(ax, methods, keys)
        count_label = format_sample_sizes(int(method.counts[track]) for method in methods)
        set_panel_labels(ax, f"Of the {population} genes ({count_label})", y=f"Share of {population} genes")
    return builder.build_figure()


def plot_chain_match(reports: Reports, *, figsize: float | tuple[float, float] | None = None) -> Figure:
    """The share of transcripts whose whole chain of introns or exons is right (± standard error). "Subset" forgives
    what the prediction leaves out, and "superset" what it adds.
    """
    methods = make_methods(reports, "plot_chain_match", "STRUCTURAL_COHERENCE")
    chains = {"Intron chain": "intron_chain", "Exon chain, multi-exon": "exon_chain_multi"}
    tiers = {"Strict": "", "Subset": "_subset", "Superset": "_superset"}
    panels = {
        title: {label: f"{chain}{tier}_match_rate" for label, tier in tiers.items()}
        for title, chain in chains.items()
        if any(method.has_scalar(f"{chain}_match_rate") for method in methods)
    }
    panels["All transcripts"] = {"Strict exon chain": "exon_chain_match_rate"}
    builder = FigureBuilder(figsize)
    builder.add_method_legend(methods)
    axes = builder.add_row(
        3.2,
        [len(keys) + 0.1 for keys in panels.values()],
        min_width=compute_bar_panel_width(methods, 1),
        shares_y=True,
        above=0.6,
        below=0.4,
    )
    for ax, (title, keys) in zip(axes, panels.items(), strict=True):
        draw_grouped_rates(ax, methods, keys)
        strict_key = next(iter(keys.values()))
        count_label = format_sample_sizes(
            method.get_sample_size(strict_key) for method in methods if method.has_scalar(strict_key)
        )
        set_panel_labels(ax, f"{title}\n{count_label}", y="Match rate")
    return builder.build_figure()


def plot_single_exon_match(reports: Reports, *, figsize: float | tuple[float, float] | None = None) -> Figure:
    """The share of single-exon transcripts that are predicted exactly (± standard error). They have no introns, so
    the intron chain says nothing about them.
    """
    methods = make_methods(reports, "plot_single_exon_match", "STRUCTURAL_COHERENCE")
    builder = FigureBuilder(figsize)
    add_rate_panel(builder, methods, "exon_chain_single_match_rate", "Single-exon transcripts", "Match rate")
    return builder.build_figure()


def plot_transcript_classes(reports: Reports, *, figsize: float | tuple[float, float] | None = None) -> Figure:
    """How each transcript was predicted, from best on the left to worst on the right. In the blue classes every exon
    is found and at most its ends are off; in the others the structure is wrong. Where transcripts are genes, a
    predicted gene stands for one true gene at most, so the others that it fuses count as missed here.
    """
    builder = FigureBuilder(figsize)
    add_transcript_class_bars(
        builder, make_methods(reports, "plot_transcript_classes", "STRUCTURAL_COHERENCE"), "Transcript classes"
    )
    return builder.build_figure()


def add_transcript_class_bars(
    builder: FigureBuilder, methods: Sequence[Method], title: str, mark_eligible: bool = False
) -> None:
    """Add a legend and a stacked bar of transcript classes for each of `methods`.

    With `mark_eligible`, outline the classes whose boundary shifts are measured.
    """
    counts = np.array([method.counts["classes"].sum(0) for method in methods])
    parts = {
        label + (" (eligible)" if mark_eligible and class_index < ELIGIBLE_CLASSES else ""): color
        for class_index, (label, color) in enumerate(_CLASS_STYLES[name] for name in CLASSES)
    }
    ax = add_stacked_bar_panel(builder, methods, counts, parts, title, "Share of GT transcripts")
    if mark_eligible:
        eligible = np.nan_to_num(normalize_rows(counts)[:, :ELIGIBLE_CLASSES].sum(1))
        rows = np.flatnonzero(eligible)
        ax.barh(rows, eligible[rows], 0.72, fill=False, edgecolor="black", linewidth=1.6, clip_on=False)


def plot_segment_count_delta(reports: Reports, *, figsize: float | tuple[float, float] | None = None) -> Figure:
    """Predicted minus true exons per transcript, as mean ± standard deviation. Right of the zero line a method splits
    or invents exons; left of it, it merges or misses them.
    """
    methods = make_methods(reports, "plot_segment_count_delta", "STRUCTURAL_COHERENCE")
    means, deviations = (
        np.array([method.get_scalar(f"segment_count_delta_{part}") for method in methods]) for part in ("mean", "std")
    )
    notes = [
        ("n/a" if np.isnan(mean) else f"{mean:+z.2f} ± {deviation:.2f}".replace("-", "−"))
        + f"  (n = {method.get_sample_size('segment_count_delta_mean'):,})"
        for method, mean, deviation in zip(methods, means, deviations, strict=True)
    ]
    builder = FigureBuilder(figsize)
    (ax,) = builder.add_row(compute_panel_height(methods))
    ax.hlines(
        range(len(methods)),
        means - deviations,
        means + deviations,
        colors=[method.color for method in methods],
        linewidth=2,
    )
    for row, method in enumerate(methods):
        ax.plot(means[row], row, marker=method.marker, markersize=9, color=method.color)
    ax.axvline(0, color=TEXT_COLOR, linewidth=1, zorder=1)
    x_limit = 1.2 * max(np.nan_to_num(abs(means) + deviations).max(), 1)
    x_label = "Predicted − GT exons per transcript"
    if x_limit > 10:
        set_signed_log_axis(ax, -x_limit, x_limit, linear=1)
        x_label += " (log scale beyond ±1)"
    else:
        ax.set_xlim(-x_limit, x_limit)
        ax.xaxis.set_major_locator(MaxNLocator(9, steps=(1, 2, 5, 10)))
        ax.xaxis.set_major_formatter(lambda value, _: "+" * bool(value > 0) + f"{value:g}".replace("-", "−"))
    set_row_axis(ax, [method.name for method in methods])
    draw_row_notes(ax, notes)
    set_panel_labels(ax, "Exon count, mean ± SD", x_label)
    return builder.build_figure()


def plot_exon_recovery(reports: Reports, *, figsize: float | tuple[float, float] | None = None) -> Figure:
    """Per transcript, the share of its exons that is found exactly, the share of the predicted exons that is exact,
    and the number that is not. A good method piles up at 100%, 100% and 0. A missed transcript is at 0 in all three.

    Needs ``details=True``.
    """
    methods = make_methods(reports, "plot_exon_recovery", "STRUCTURAL_COHERENCE", details=True)
    bins = []
    for method in methods:
        gt, pred, shared = (method.get_records("transcripts")[name] for name in ("gt", "pred", "shared"))
        false_exon_bins = np.searchsorted(list(_COUNT_BINS.values()), pred - shared)
        bins.append(
            [
                np.bincount(bin_indices, minlength=6)
                for bin_indices in (_compute_share_bins(shared, gt), _compute_share_bins(shared, pred), false_exon_bins)
            ]
        )
    counts = np.array(bins)
    builder = FigureBuilder(figsize)
    builder.add_method_legend(methods)
    panels = builder.add_row(3, (1, 1, 1), shares_y=True)
    panel_labels = (
        ("Exon recall", "GT exons found exactly (%)", _SHARE_BINS),
        ("Exon precision", "Predicted exons that are exact (%)", _SHARE_BINS),
        ("False exons", "Predicted exons that are not exact", tuple(_COUNT_BINS)),
    )
    y_label = f"Share of transcripts\n({format_sample_sizes(counts[:, 0].sum(1))})"
    for panel_index, (ax, (title, x_label, labels)) in enumerate(zip(panels, panel_labels, strict=True)):
        draw_grouped_bars(ax, methods, labels, normalize_rows(counts[:, panel_index]))
        ax.tick_params(axis="x", labelsize=SMALL_FONT_SIZE - 0.5)
        set_panel_labels(ax, title, x_label, y_label)
        if not counts.any():
            draw_empty_message(ax, "No GT transcripts")
    return builder.build_figure()


def _compute_share_bins(count: np.ndarray, total: np.ndarray) -> np.ndarray:
    """Return the index in `_SHARE_BINS` of each `count` / `total`: quarters, with separate bins for 0 and 1."""
    return -(-4 * count // np.maximum(total, 1)) + ((count == total) & (count > 0))


def plot_phase_drift(reports: Reports, *, figsize: float | tuple[float, float] | None = None) -> Figure:
    """The reading frame at the bases that both tracks call coding, and the sequences that this rests on; a shift
    carries on to the end of its sequence. Last, the share of misplaced exon ends that keep the frame (± standard
    error), where chance gives a third.
    """
    methods = make_methods(reports, "plot_phase_drift", "PHASE_DRIFT")
    frames = np.array([method.counts["frames"] for method in methods])
    status_counts = np.array(
        [np.roll(method.counts["fate"], 1) for method in methods]
    )  # scored sequences are counted last
    key = "boundary_indel_in_frame_rate"
    builder = FigureBuilder(figsize)
    add_stacked_bar_panel(
        builder, methods, frames, _FRAME_COLORS, "Reading frame", "Share of bases that are CDS in both tracks"
    )
    add_stacked_bar_panel(
        builder,
        methods,
        status_counts,
        _SEQUENCE_STATUS_COLORS,
        "Scored and skipped sequences",
        "Share of sequences",
    )
    x_label = "Share that are off by a multiple of 3 bp (dotted: chance)"
    ax = add_rate_panel(builder, methods, key, "Misplaced exon ends", x_label)
    ax.axvline(1 / 3, color=TEXT_COLOR, linestyle=":", linewidth=1.2)
    return builder.build_figure()
