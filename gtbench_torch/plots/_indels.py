"""The figures of indels: how often bases are inserted into exons or deleted from them, and how many."""

from __future__ import annotations

import numpy as np
from matplotlib.figure import Figure

from ._charts import compute_dot_row_height, draw_box_plots, draw_dot_panels
from ._figure_builder import FigureBuilder
from ._methods import Reports, divide_or_nan, make_methods
from ._panel import set_panel_labels
from ._scales import draw_empty_message, draw_row_notes, set_length_axis, set_row_axis
from ._text import format_compact, format_sample_sizes

_EXON_TYPE_LABELS = {
    "five_prime_terminal_exon": "5′ terminal exons",
    "internal_exon": "Internal exons",
    "three_prime_terminal_exon": "3′ terminal exons",
    "single_exon_gene": "Single-exon genes",
}
_BUCKET_LABELS = {
    "5_prime_extensions": "5′ extension",
    "3_prime_extensions": "3′ extension",
    "joined": "Exons joined",
    "whole_insertions": "Whole insertion",
    "5_prime_deletions": "5′ deletion",
    "3_prime_deletions": "3′ deletion",
    "split": "Exon split",
    "whole_deletions": "Whole deletion",
}


def plot_indel_rates(reports: Reports, *, figsize: float | tuple[float, float] | None = None) -> Figure:
    """How often exon sequence is added or lost, by the kind of error and the type of exon. The scale is logarithmic,
    and further left is better. An inserted exon has the type that it has in the prediction, so stray exons between
    genes count under single-exon genes, and a rate can pass 100. Joins all count as internal.
    """
    methods = make_methods(reports, "plot_indel_rates", "INDEL")
    results = [method.results for method in methods]
    counts = np.array(
        [
            [[method_results["counts"][kind][bucket] for bucket in _BUCKET_LABELS] for kind in _EXON_TYPE_LABELS]
            for method_results in results
        ]
    )
    exon_counts = np.array(
        [[method_results["exon_opportunities"][kind] for kind in _EXON_TYPE_LABELS] for method_results in results]
    )
    labels = list(_BUCKET_LABELS.values())
    builder = FigureBuilder(figsize)
    builder.add_method_legend(methods, marker=True)
    panels = builder.add_row(
        len(labels) * compute_dot_row_height(methods), (1,) * 4, min_width=1.15, shares_y=True, above=0.6
    )
    rates = divide_or_nan(100 * counts, exon_counts[..., None])
    # A join counts as internal, whichever exons it joins.
    rates[:, [kind != "internal_exon" for kind in _EXON_TYPE_LABELS], list(_BUCKET_LABELS).index("joined")] = np.nan
    draw_dot_panels(panels, methods, labels, rates)
    for ax, title, type_counts in zip(panels, _EXON_TYPE_LABELS.values(), exon_counts.T, strict=True):
        set_panel_labels(ax, f"{title}\n{format_sample_sizes(type_counts)}", "Per 100 GT exons (log)")
        if not type_counts.any():
            draw_empty_message(ax, "No such GT exons")
    return builder.build_figure()


def plot_indel_lengths(reports: Reports, *, figsize: float | tuple[float, float] | None = None) -> Figure:
    """How long the added and lost intervals of exon are: the median, the quartiles, and the 5th and 95th percentiles.
    A few bases point to a misplaced boundary or to flicker, and hundreds to a wrong structure.

    Needs ``details=True``.
    """
    methods = make_methods(reports, "plot_indel_lengths", "INDEL", details=True)
    by_type = [method.results["by_boundary"] for method in methods]
    samples = [
        [np.concatenate([lengths_by_type[kind][bucket] for kind in _EXON_TYPE_LABELS]) for lengths_by_type in by_type]
        for bucket in _BUCKET_LABELS
    ]
    max_length = max(lengths.max(initial=1) for bucket in samples for lengths in bucket)
    notes = [
        [f"n = {format_compact(len(lengths)) if len(lengths) > 9999 else f'{len(lengths):,}'}" for lengths in bucket]
        for bucket in samples
    ]
    builder = FigureBuilder(figsize)
    panels = builder.add_row(
        0.4 + 0.27 * len(methods), (1,) * len(_BUCKET_LABELS), min_width=0.7, max_column_count=4, shares_y=True
    )
    for panel_index, (ax, title) in enumerate(zip(panels, _BUCKET_LABELS.values(), strict=True)):
        draw_box_plots(ax, methods, samples[panel_index])
        set_length_axis(ax, max_length)
        set_row_axis(ax, [method.name for method in methods])
        draw_row_notes(ax, notes[panel_index])
        set_panel_labels(ax, title, "Length (bp)")
    return builder.build_figure()
