"""`plot_all`, and the list of figures that it draws."""

from __future__ import annotations

from collections.abc import Callable

from matplotlib.figure import Figure

from .._progress import iterate_with_progress
from . import _bases, _boundaries, _confidence, _exons, _genes, _indels
from ._methods import MissingPlotDataError, Reports
from ._size import FigureTooSmallError, parse_figure_size

#: Ordered from the gene level to the base level.
_PLOT_FUNCTIONS: tuple[Callable[..., Figure | None], ...] = (
    _genes.plot_gene_outcomes,
    _confidence.plot_precision_recall,
    _exons.plot_region_discovery,
    _genes.plot_chain_match,
    _genes.plot_single_exon_match,
    _genes.plot_transcript_classes,
    _boundaries.plot_boundary_shifts,
    _genes.plot_segment_count_delta,
    _genes.plot_exon_recovery,
    _boundaries.plot_sites,
    _boundaries.plot_splice_sites,
    _boundaries.plot_iou,
    _boundaries.plot_boundary_landscapes,
    _indels.plot_indel_rates,
    _indels.plot_indel_lengths,
    _genes.plot_phase_drift,
    _exons.plot_section_lengths,
    _exons.plot_position_bias,
    _bases.plot_transition_matrices,
    _bases.plot_false_transitions,
    _bases.plot_confusion_matrix,
)


def plot_all(reports: Reports, *, figsize: float | tuple[float, float] | None = None) -> dict[str, Figure]:
    """Return every applicable figure in reading order, keyed by its function's name without ``plot_``.

    A figure is omitted if it is None, or if one of `reports` lacks the family or the details that it requires. The
    position bias is also omitted if the unit is the gene. `figsize` applies to each figure; a width alone suits
    them best, as their heights differ.

    >>> from gtbench_torch import LabelConfig, evaluate
    >>> config = LabelConfig(background_label=0, exon_label=1)
    >>> list(plot_all(evaluate([[0, 1, 0]], [[0, 1, 1]], config, metrics=["INDEL"])))
    ['indel_rates', 'indel_lengths']
    """
    parse_figure_size(figsize)  # also if no figure applies
    figures = {}
    for plot in iterate_with_progress(_PLOT_FUNCTIONS, "drawing", "figures"):
        try:
            figure = plot(reports, figsize=figsize)
        except MissingPlotDataError:
            continue
        except FigureTooSmallError as error:
            raise FigureTooSmallError(f"{plot.__name__}: {error}") from None
        if figure is not None:
            figures[plot.__name__.removeprefix("plot_")] = figure
    return figures
