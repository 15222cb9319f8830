"""Figures drawn from reports.

Each function takes one `Report`, or a dict of them by method name, and returns a matplotlib ``Figure`` that is not
registered with pyplot. A method's color depends on its index in the dict.

``figsize`` is in inches: a width of 3 or more, from which the height follows, or a (width, height). By default a figure
is 12 inches wide. Panels, labels and legends are rearranged to fit, with text of at least 6 points, and numbers that do
not fit on their bars are omitted. A size that cannot hold the figure raises a ValueError.
"""

from ._all import plot_all
from ._bases import plot_confusion_matrix, plot_false_transitions, plot_transition_matrices
from ._boundaries import plot_boundary_landscapes, plot_boundary_shifts, plot_iou, plot_sites, plot_splice_sites
from ._confidence import plot_precision_recall
from ._exons import plot_position_bias, plot_region_discovery, plot_section_lengths
from ._genes import (
    plot_chain_match,
    plot_exon_recovery,
    plot_gene_outcomes,
    plot_phase_drift,
    plot_segment_count_delta,
    plot_single_exon_match,
    plot_transcript_classes,
)
from ._indels import plot_indel_lengths, plot_indel_rates
from ._tracks import plot_tracks

__all__ = [
    "plot_all",
    "plot_boundary_landscapes",
    "plot_boundary_shifts",
    "plot_chain_match",
    "plot_confusion_matrix",
    "plot_exon_recovery",
    "plot_false_transitions",
    "plot_gene_outcomes",
    "plot_indel_lengths",
    "plot_indel_rates",
    "plot_iou",
    "plot_phase_drift",
    "plot_position_bias",
    "plot_precision_recall",
    "plot_region_discovery",
    "plot_section_lengths",
    "plot_segment_count_delta",
    "plot_single_exon_match",
    "plot_sites",
    "plot_splice_sites",
    "plot_tracks",
    "plot_transcript_classes",
    "plot_transition_matrices",
]
