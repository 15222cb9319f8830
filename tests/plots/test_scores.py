"""The figures of a network's scores: probabilities under the tracks, and precision against recall."""

import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import run_ranks
from matplotlib.colors import to_hex
from numpy.testing import assert_allclose
from test_plots import UNUSUAL_NAMES, assert_nothing_is_cut_off_or_covered, get_drawn_exons, get_texts

from gtbench_torch import Annotation, Decoder, GeneStructureMetrics, Stitched, evaluate, plots, simulate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CONFIG = simulate.CONFIG
TRACK_LABELS = ("P(noncoding)", "P(CDS)", "P(intron)")
TARGET = np.concatenate(simulate.simulate_loci(36, gene_free=0))
DNA = simulate.simulate_dna(TARGET)
SCORES = simulate.simulate_scores(simulate.skip_and_invent(TARGET))
PROBABILITIES = torch.from_numpy(SCORES).softmax(1).numpy()
REFERENCE = Annotation.from_labels({"c": TARGET}, CONFIG)


def update_metric(*intervals, metric=None, minus=False):
    """Update `metric` with a window for each of `intervals`. With `minus`, mirror them onto the minus strand."""
    metric = Stitched(CONFIG, keep_scores=True) if metric is None else metric
    for start, end in intervals:
        preds, target, dna = (torch.from_numpy(track[None, start:end]) for track in (SCORES, TARGET, DNA))
        metric.update(
            preds, target, dna=dna, ids="c", starts=[len(TARGET) - 1 - start if minus else start], flipped=[minus]
        )
    return metric


@pytest.fixture(scope="module")
def genome_metric():
    return update_metric((0, len(TARGET)), metric=Stitched(CONFIG, REFERENCE, keep_scores=True))


def find_collections(ax, label):
    return [collection for collection in ax.collections if collection.get_label() == label]


def read_drawn_probabilities(ax, positions, prefix=""):
    """Return the drawn probabilities ``[position, role]``, measured between each track's lines for 0 and 1."""
    zeros, ones = ([text.xy[1] for text in ax.texts if text.get_text() == digit] for digit in "01")
    values = np.full((len(positions), len(TRACK_LABELS)), np.nan)
    for role, (label, zero, one) in enumerate(zip(TRACK_LABELS, zeros, ones, strict=True)):
        for path in find_collections(ax, prefix + label)[0].get_paths():
            x, y = path.vertices.T
            for row, position in enumerate(np.add(positions, 0.5)):
                if len(crossing := y[1:][(x[:-1] < position) != (x[1:] < position)]):
                    values[row, role] = (zero - crossing.min()) / (zero - one)
    return values


@pytest.mark.parametrize("minus", [False, True])
def test_probabilities_are_drawn_per_base_except_in_masked_runs(minus):
    figure = plots.plot_tracks(update_metric((0, 3000), (3100, 6000), minus=minus).report(), "c")
    (ax,) = figure.axes
    bases = np.r_[0, 2990:3110, 1:6000:47, 5999]
    expected = np.where(((bases >= 3000) & (bases < 3100))[:, None], np.nan, PROBABILITIES[bases])
    assert_allclose(read_drawn_probabilities(ax, len(TARGET) - 1 - bases if minus else bases), expected, atol=0.003)
    true_intervals = [
        (path.vertices[:, 0].min(), path.vertices[:, 0].max())
        for path in find_collections(ax, "true P(CDS)")[0].get_paths()
    ]
    assert true_intervals == get_drawn_exons(ax)[0] and "Highest P" not in get_texts(figure)
    assert_nothing_is_cut_off_or_covered(figure)


def test_wide_range_shows_mean_and_maximum_of_each_bin(genome_metric):
    figure = plots.plot_tracks(genome_metric, "c", 1000, 51_000)
    bins = PROBABILITIES[1000:51_000].reshape(-1, 50, 3)[::9]
    positions = np.arange(1000, 51_000, 50)[::9]
    assert_allclose(read_drawn_probabilities(figure.axes[0], positions), bins.mean(1), atol=0.003)
    assert_allclose(read_drawn_probabilities(figure.axes[0], positions, "highest "), bins.max(1), atol=0.003)
    assert "Mean P in 50 bp" in get_texts(figure)


def test_long_range_is_sampled_and_labelled_as_sampled(genome_metric):
    report = genome_metric.report()
    request_sizes = []
    lookup = report.role_probability_lookup
    size = -(-len(TARGET) // 1000)
    report.role_probability_lookup = lambda *arguments: request_sizes.append(len(arguments[1])) or lookup(*arguments)
    figure = plots.plot_tracks(report, "c")
    assert sum(request_sizes) == 200_000 < len(TARGET) and f"Mean P in {size} bp, sampled" in get_texts(figure)
    means = PROBABILITIES[: 900 * size].reshape(-1, size, 3).mean(1)
    assert_allclose(read_drawn_probabilities(figure.axes[0], np.arange(0, 900, 9) * size), means[::9], atol=0.04)
    assert sum(len(path.vertices) for path in find_collections(figure.axes[0], "P(CDS)")[0].get_paths()) < 5000


def test_only_methods_with_scores_have_probability_tracks():
    with_scores = update_metric((0, 6000))
    without_scores = update_metric((0, 6000), metric=Stitched(CONFIG))
    report = with_scores.report()
    figure = plots.plot_tracks(
        {"plain": without_scores, UNUSUAL_NAMES[1]: with_scores, "report": without_scores.report()}, "c"
    )
    (ax,) = figure.axes
    (probability_track,) = find_collections(ax, "P(CDS)")
    rows = ax.get_yticks()
    assert to_hex(probability_track.get_facecolor()[0]) == to_hex(find_collections(ax, "exon")[2].get_facecolor()[0])
    assert rows[2] < probability_track.get_paths()[0].vertices[:, 1].min() < rows[3]
    assert_nothing_is_cut_off_or_covered(figure)
    with_scores.reset()
    assert plots.plot_tracks(report, "c")._repr_png_() == plots.plot_tracks(without_scores.report(), "c")._repr_png_()


def test_masked_range_has_no_probability_tracks():
    assert "P(CDS)" not in get_texts(plots.plot_tracks(update_metric((0, 3000), (3100, 6000)), "c", 3010, 3090))


def _render_images(rank, world_size):
    """Return PNG images of two ranges. Rank 1 has no window of the minus strand."""
    metric = update_metric(*[(0, 4000), (3000, len(TARGET))][rank::world_size])
    update_metric(*[(len(TARGET) - 6000, len(TARGET))][rank::world_size], metric=metric, minus=True)
    return [plots.plot_tracks({"a": metric}, "c", 0, end)._repr_png_() for end in (6000, None)]


def _render_on_rank(rank, directory):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(directory / "rendezvous").as_uri(), rank=rank, world_size=2)
    (directory / str(rank)).write_bytes(pickle.dumps(_render_images(rank, 2)))
    dist.destroy_process_group()


def test_two_ranks_draw_same_image_as_one(tmp_path):
    run_ranks(_render_on_rank, 2, tmp_path)
    assert [pickle.loads((tmp_path / str(rank)).read_bytes()) for rank in range(2)] == [_render_images(0, 1)] * 2


@pytest.fixture(scope="module")
def baseline():
    return evaluate(Annotation.from_labels({"c": simulate.shift_boundaries(TARGET)}, CONFIG), REFERENCE)


def get_line_points(ax, label):
    return [line.get_xydata() for line in ax.lines if line.get_label() == label]


def test_precision_recall_curve_and_thresholds_match_report(genome_metric, baseline):
    reports = {UNUSUAL_NAMES[0]: baseline, UNUSUAL_NAMES[1]: genome_metric.report()}
    figure = plots.plot_all(reports)["precision_recall"]
    (ax,) = figure.axes
    curve = genome_metric.report().precision_recall()
    points = [[[report.scalars["locus_recall"], report.scalars["locus_precision"]]] for report in reports.values()]
    assert_allclose(get_line_points(ax, "all genes"), points)
    assert_allclose(get_line_points(ax, "curve"), [np.c_[curve["locus_recall"], curve["locus_precision"]]])
    assert 2 <= len(ax.texts) <= 5
    for text in ax.texts:
        threshold = float(text.get_text().removeprefix("≥"))
        genes = genome_metric.predictions().filter(lambda transcript: transcript.confidence >= threshold)  # noqa: B023
        scores = evaluate(genes, REFERENCE, details=False).scalars
        assert_allclose(text.xy, (scores["locus_recall"], scores["locus_precision"]))
    assert f"{UNUSUAL_NAMES[1]} (n = {len(genome_metric.predictions().transcripts)}, F1" in " ".join(get_texts(figure))
    assert "(n = 36)" in ax.get_xlabel()


@pytest.mark.filterwarnings("error")
def test_precision_recall_draws_eight_curves_or_no_genes(genome_metric):
    assert_nothing_is_cut_off_or_covered(
        plots.plot_precision_recall(dict.fromkeys(UNUSUAL_NAMES, genome_metric.report()))
    )
    figure = plots.plot_precision_recall(genome_metric.report(decoder=Decoder(CONFIG, min_cds=10**6)))
    assert "No predicted genes" in get_texts(figure) and not any("nan" in text for text in get_texts(figure))


def test_precision_recall_needs_no_details(genome_metric):
    without_details = Stitched(GeneStructureMetrics(CONFIG, decoder=Decoder(CONFIG)), REFERENCE)
    figure = plots.plot_precision_recall(update_metric((0, len(TARGET)), metric=without_details).report())
    curve = genome_metric.report().precision_recall()
    assert_allclose(get_line_points(figure.axes[0], "curve"), [np.c_[curve["locus_recall"], curve["locus_precision"]]])


def test_precision_recall_requires_confidence_and_reference(genome_metric, baseline):
    with pytest.raises(ValueError, match="needs a report whose genes have a confidence"):
        plots.plot_precision_recall(baseline)
    with pytest.raises(ValueError, match="locus level, which the report of 'b' lacks"):
        plots.plot_precision_recall({"a": genome_metric.report(), "b": update_metric((0, 6000)).report()})
