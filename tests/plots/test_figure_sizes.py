"""`figsize` sets a figure's size, and the figure's texts stay readable at the widths of a paper."""

import inspect
import io
import re

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from text_bounds import collect_drawn_texts, find_text_defects

from gtbench_torch import Annotation, LabelConfig, Stitched, evaluate, plots, simulate

pytestmark = pytest.mark.filterwarnings("ignore::gtbench_torch.DiagnosticWarning")

METHOD_NAMES = ["AUGUSTUS 3.5 (human parameters)", r"$\no$ <b>&", "_a", "runs/lr=0.001/epoch=12-step=48000.ckpt"]
CONFIG = LabelConfig(background_label=0, cds_label=1, intron_label=2, evaluation_scope="cds")
SPLICED = LabelConfig(background_label=0, exon_label=1, intron_label=2, splice_donor_label=3, splice_acceptor_label=4)
FIGURE_NAMES = [name for name in plots.__all__ if name != "plot_all"]


@pytest.fixture(scope="module")
def locus_reports():
    loci = simulate.simulate_loci(30)
    reports = [evaluate(simulate.predict_rows(name, loci), loci, CONFIG, metrics="all") for name in simulate.PREDICTORS]
    return [*reports, reports[0]]


@pytest.fixture(scope="module")
def special_reports():
    """Four reports for each figure that needs a reference, scores or splice labels, by the function's name."""
    target = np.concatenate(simulate.simulate_loci(8, gene_free=0))
    reference = Annotation.from_labels({"c": target}, simulate.CONFIG)
    metric = Stitched(simulate.CONFIG, reference, keep_scores=True)
    tracks = simulate.simulate_scores(simulate.skip_and_invent(target)), target, simulate.simulate_dna(target)
    preds, labels, dna = (torch.from_numpy(track[None]) for track in tracks)
    metric.update(preds, labels, dna=dna, ids="c", starts=[0])
    baseline = evaluate(Annotation.from_labels({"c": simulate.shift_boundaries(target)}, simulate.CONFIG), reference)
    row = [0, 1, 3, 2, 2, 4, 1, 1, 0]
    spliced = evaluate([row, row, [0, 1, 3, 2, 2, 2, 4, 1, 0]], [row] * 3, SPLICED, metrics="all")
    return {
        "plot_tracks": [metric, baseline] * 2,
        "plot_precision_recall": [metric.report(), baseline] * 2,
        "plot_splice_sites": [spliced] * 4,
    }


@pytest.mark.parametrize("method_count", [1, 4])
@pytest.mark.parametrize("width", [3.5, 7])
@pytest.mark.parametrize("name", FIGURE_NAMES)
def test_texts_fit_the_requested_width(locus_reports, special_reports, name, width, method_count):
    reports = dict(zip(METHOD_NAMES[:method_count], special_reports.get(name, locus_reports), strict=False))
    arguments = {"id": "c", "end": 40_000} if name == "plot_tracks" else {}
    figure = getattr(plots, name)(reports, figsize=width, **arguments)
    assert figure.get_figwidth() == width
    assert find_text_defects(figure) == []


def test_text_defects_are_found(locus_reports):
    figure = plots.plot_single_exon_match(locus_reports[0], figsize=3.5)
    figure.text(0.999, 0, "a", fontsize=5)
    figure.text(0.999, 0, "b")
    expected = ["'a' is too small", "'a' leaves the canvas", "'b' leaves the canvas", "'a' overlaps 'b'"]
    assert find_text_defects(figure) == expected


@pytest.mark.parametrize("figsize", [None, 3.375, (3.5, 2.5), (7, 9), [7, 2], np.array([7.0, 2.0])])
def test_saved_files_have_the_requested_size(locus_reports, figsize):
    figure = plots.plot_transcript_classes(locus_reports[0], figsize=figsize)
    size = figure.get_size_inches()
    expected = np.atleast_1d(12 if figsize is None else figsize).tolist()
    assert size[: len(expected)].tolist() == expected
    png, svg = io.BytesIO(), io.StringIO()
    figure.savefig(png)
    figure.savefig(svg, format="svg")
    assert imread(io.BytesIO(png.getvalue())).shape[1::-1] == pytest.approx(size * figure.dpi)
    points = re.search(r'width="([\d.]+)pt" height="([\d.]+)pt"', svg.getvalue()).groups()
    assert list(map(float, points)) == pytest.approx(72 * size)


def test_panels_are_rearranged_at_a_narrow_width(locus_reports):
    for width, column_count in ((7, 2), (3.5, 1)):
        panels = plots.plot_iou(locus_reports[0], figsize=width).axes
        assert len({ax.get_position().x0 for ax in panels}) == column_count


def test_panels_that_share_tick_labels_have_equal_limits():
    # The intron chain matches and the exon chain does not, so only the first panel has a label above 100%.
    report = evaluate([[0, 1, 2, 1, 1, 0]], [[0, 1, 2, 1, 0, 0]], CONFIG, metrics=["STRUCTURAL_COHERENCE"])
    (limits,) = {ax.get_ylim() for ax in plots.plot_chain_match(report, figsize=7).axes}
    assert limits[1] > 1.05


def test_gene_outcomes_name_every_outcome_at_a_narrow_width(locus_reports):
    figure = plots.plot_gene_outcomes(locus_reports[0], figsize=3.5)
    texts = {text.get_text() for text, _ in collect_drawn_texts(figure)}
    assert texts >= {"Correct", "Wrong ends", "Wrong introns", "Split", "Fused", "Missed", "Invented"}


@pytest.mark.parametrize("plot", [plots.plot_gene_outcomes, plots.plot_transition_matrices])
def test_error_for_a_small_height_names_a_sufficient_one(locus_reports, plot):
    reports = dict(zip(METHOD_NAMES[:2], locus_reports, strict=False))
    with pytest.raises(ValueError, match=r"figsize=\(3.5, 1\) is too short") as error:
        plot(reports, figsize=(3.5, 1))
    min_height = float(re.search(r"at least ([\d.]+) inches", str(error.value))[1])
    figure = plot(reports, figsize=(3.5, min_height))
    assert figure.get_size_inches().tolist() == [3.5, min_height]
    assert find_text_defects(figure) == []


@pytest.mark.parametrize(
    ("figsize", "message"),
    [
        *((value, "must be a width, a") for value in ("7", True, (7,), (7, 3, 1), (7, None))),
        *((value, "must be above 0 and at most 50") for value in (0, -7, 1200, np.nan, np.inf, (7, 0))),
        (2, "the width must be at least 3 inches"),
        ((7, 0.5), "plot_gene_outcomes: figsize=.* is too short"),
    ],
)
def test_invalid_sizes_are_rejected(locus_reports, figsize, message):
    with pytest.raises(ValueError, match=message):
        plots.plot_all(locus_reports[0], figsize=figsize)


def test_plot_all_passes_figsize_to_each_figure():
    report = evaluate([[0, 1, 0]], [[0, 1, 1]], simulate.CONFIG, metrics=["REGION_DISCOVERY", "SITES"])
    figures = plots.plot_all(report, figsize=(7, 5))
    assert [figure.get_size_inches().tolist() for figure in figures.values()] == [[7, 5]] * 2


def test_figsize_is_keyword_only():
    kinds = {inspect.signature(getattr(plots, name)).parameters["figsize"].kind for name in plots.__all__}
    assert kinds == {inspect.Parameter.KEYWORD_ONLY}
