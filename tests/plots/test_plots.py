"""The figures show the report's values. The tests read them back from the matplotlib artists."""

from __future__ import annotations

import inspect
import io

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.text import Annotation, Text
from numpy.testing import assert_allclose, assert_array_equal

from gtbench_torch import GeneStructureMetrics, LabelConfig, evaluate, plots, simulate
from gtbench_torch.plots._text import format_compact, format_number

CONFIG = LabelConfig(background_label=0, cds_label=1, intron_label=2, evaluation_scope="cds")
SPLICED = LabelConfig(background_label=0, exon_label=1, intron_label=2, splice_donor_label=3, splice_acceptor_label=4)
UNUSUAL_NAMES = ["_hidden", r"$\no$ <b>&", "run/" * 30 + "a", "run/" * 15 + "x/" + "run/" * 15 + "a", *"efgh"]


def make_report(preds, target, config=CONFIG, **options):
    return evaluate(preds, target, config, **{"metrics": "all", **options})


def parse_track(text):
    return [int(label) for label in text]


@pytest.fixture(scope="module")
def loci():
    return simulate.simulate_loci(60)


@pytest.fixture(scope="module")
def reports(loci):
    return {name: make_report(simulate.predict_rows(name, loci), loci) for name in simulate.PREDICTORS}


@pytest.fixture(scope="module")
def results(reports):
    return [report.to_dict() for report in reports.values()]


@pytest.fixture(scope="module")
def figures(reports):
    return plots.plot_all(reports)


def get_scalars(reports, keys):
    return np.array([[report.scalars[key] for key in keys] for report in reports.values()])


def get_bar_heights(ax):
    return np.array([[bar.get_height() for bar in bars] for bars in ax.containers])


def get_bar_widths(ax):
    """Return the widths of the horizontal bars, as ``[method, part]``."""
    return np.array([[bar.get_width() for bar in bars] for bars in ax.containers]).T


def normalize_counts(counts):
    counts = np.array(counts)
    return counts / counts.sum(-1, keepdims=True)


def get_texts(artist):
    return [text.get_text() for text in artist.findobj(Text)]


def get_medians(ax):
    return {int(row): value for value, row in ax.collections[2].get_offsets()} if ax.collections else {}


def assert_cumulative(line, sample):
    x, y = line.get_xydata()[1:].T
    assert_array_equal(x, np.unique(sample))
    assert_allclose(y, [np.mean(np.array(sample) <= value) for value in x])


def assert_nothing_is_cut_off_or_covered(figure):
    renderer = FigureCanvasAgg(figure).get_renderer()
    panels = [ax.get_tightbbox(renderer) for ax in figure.axes]
    legends = [legend.get_window_extent(renderer) for legend in figure.legends]
    for box in panels + legends:
        assert figure.bbox.padded(1).contains(*box.min) and figure.bbox.padded(1).contains(*box.max)
    assert not any(legend.overlaps(panel) for legend in legends for panel in panels)


def test_region_discovery(reports, figures):
    tiers = ("neighborhood_hit", "internal_hit", "full_coverage_hit", "perfect_boundary_hit")
    errors = [report.standard_errors for report in reports.values()]
    for ax, measure in zip(figures["region_discovery"].axes, ("precision", "recall"), strict=True):
        keys = [f"{tier}_{measure}" for tier in tiers]
        assert_allclose([line.get_ydata() for line in ax.lines], get_scalars(reports, keys))
        drawn_errors = [[np.ptp(segment[:, 1]) / 2 for segment in bars.get_segments()] for bars in ax.collections[::2]]
        assert_allclose(drawn_errors, [[method_errors[key] for key in keys] for method_errors in errors], atol=1e-12)


def test_gene_outcomes(reports, figures):
    stacked, gt_ax, pred_ax = figures["gene_outcomes"].axes
    order = ("correct", "wrong_ends", "wrong_introns", "split", "fused", "missed")
    counts = [[report.per_gene["outcome"].count(name) for name in order] for report in reports.values()]
    assert_allclose(get_bar_widths(stacked), normalize_counts(counts), atol=1e-12)
    assert_allclose(
        get_bar_heights(gt_ax), get_scalars(reports, ["gene_recall", "gene_missed_rate", "gene_split_rate"])
    )
    keys = ["gene_precision", "gene_invented_rate", "gene_fused_rate"]
    assert_allclose(get_bar_heights(pred_ax), get_scalars(reports, keys))


def test_sites(reports, figures):
    for ax, measure in zip(figures["sites"].axes, ("precision", "recall"), strict=True):
        keys = [f"{site}_site_{measure}" for site in ("start", "end", "donor", "acceptor")]
        assert_allclose(get_bar_heights(ax), get_scalars(reports, keys))


def test_match_rates(reports, figures):
    *chains, overall = figures["chain_match"].axes
    for ax, chain in zip(chains, ("intron_chain", "exon_chain_multi"), strict=True):
        keys = [f"{chain}{tier}_match_rate" for tier in ("", "_subset", "_superset")]
        assert_allclose(get_bar_heights(ax), get_scalars(reports, keys))
    assert_allclose(get_bar_heights(overall), get_scalars(reports, ["exon_chain_match_rate"]))
    assert_allclose(
        get_bar_widths(figures["single_exon_match"].axes[0]), get_scalars(reports, ["exon_chain_single_match_rate"])
    )


def test_chain_match_without_an_intron_chain():
    report = make_report([[0, 1, 0]], [[0, 1, 0]], metrics=["STRUCTURAL_COHERENCE"], intron_chain=False)
    assert len(plots.plot_chain_match(report).axes) == 2


def test_transcript_classes(results, figures):
    counts = [list(result["STRUCTURAL_COHERENCE"]["transcript_match_distribution"].values()) for result in results]
    assert_allclose(get_bar_widths(figures["transcript_classes"].axes[0]), normalize_counts(counts), atol=1e-12)


def test_boundary_shifts(reports, results, figures):
    figure = figures["boundary_shifts"]
    classes, sizes, signed, internal, terminal = figure.axes
    eligible = get_scalars(reports, ["boundary_shift_eligible_rate"])[:, 0]
    assert_allclose([bar.get_width() for bar in classes.containers[-1]], eligible[eligible > 0])
    assert ["⚠" in text.get_text() for text in terminal.texts] == (eligible < 0.25).tolist() == [False, False, True]

    records = results[0]["STRUCTURAL_COHERENCE"]["boundary_shift_offsets"]
    offsets = np.array([record["offset"] for record in records])
    assert_cumulative(sizes.lines[0], abs(offsets))
    note = f"n = {len(offsets)}, median {np.median(abs(offsets)):g} bp, {np.mean(abs(offsets) <= 2):.1%} ≤ 2 bp"
    assert f"shifted ({note})" in get_texts(figure)
    density, edges, _ = signed.patches[0].get_data()
    assert_allclose(density * np.diff(edges), np.histogram(offsets, edges)[0] / len(offsets))
    for ax, position in ((internal, "internal"), (terminal, "terminal")):
        assert get_medians(ax)[0] == np.median([abs(r["offset"]) for r in records if r["position"] == position])


def test_boundary_shifts_title_states_clipped_fraction():
    target = parse_track("0" + "1" * 5 + "0" * 500)
    preds = [
        parse_track("0" + "1" * (5 + extra_length) + "0" * (500 - extra_length)) for extra_length in [1] * 199 + [400]
    ]
    signed = plots.plot_boundary_shifts(make_report(preds, [target] * 200)).axes[2]
    assert "0.5% clipped" in signed.get_title("left")
    assert signed.get_xlim()[1] < 400


def test_segment_count_delta(reports, figures):
    (ax,) = figures["segment_count_delta"].axes
    mean, spread = get_scalars(reports, ["segment_count_delta_mean", "segment_count_delta_std"]).T
    assert_allclose([line.get_xdata()[0] for line in ax.lines], [*mean, 0])
    assert_allclose(
        [segment[:, 0] for segment in ax.collections[0].get_segments()], np.c_[mean - spread, mean + spread]
    )


def test_exon_recovery():
    target = parse_track("012121210")
    preds = [
        target,
        parse_track("012121000"),
        parse_track("010000000"),
        parse_track("011121210"),
        parse_track("000000000"),
    ]
    recall, precision, false_exons = plots.plot_exon_recovery(make_report(preds, [target] * 5)).axes
    assert_allclose(get_bar_heights(recall) * 5, [[1, 1, 1, 1, 0, 1]])
    assert_allclose(get_bar_heights(precision) * 5, [[1, 0, 0, 1, 0, 3]])
    assert_allclose(get_bar_heights(false_exons) * 5, [[4, 1, 0, 0, 0, 0]])


def test_splice_sites(reports):
    target = parse_track("0132241110")
    donor_only = parse_track("0132224110")
    neither = parse_track("0111111110")
    report = make_report([target, donor_only, donor_only, neither], [target] * 4, SPLICED)
    figure = plots.plot_splice_sites(report)
    outcomes, donors, acceptors = figure.axes
    assert_allclose(outcomes.collections[0].get_array(), [[0.25, 0.5], [0, 0.25]])
    assert_allclose(get_bar_heights(donors), [[1, 3 / 4]])
    assert_allclose(get_bar_heights(acceptors), [[1 / 3, 1 / 4]])
    assert_nothing_is_cut_off_or_covered(figure)
    assert plots.plot_splice_sites(reports) is None


def test_iou_and_landscapes(results, figures):
    panels = figures["boundary_landscapes"].axes
    for index, result in enumerate(result["BOUNDARY_EXACTNESS"] for result in results):
        assert_cumulative(figures["iou"].axes[0].lines[index], result["iou_scores"])
        bias = np.array(result["fuzzy_metrics"]["bias_matrix"])
        assert_allclose(panels[index].collections[0].get_array().filled(0), bias / bias.sum())
        assert_allclose(panels[3 + index].collections[0].get_array(), result["fuzzy_metrics"]["reliability_matrix"])


def test_indels(results, figures):
    for index, result in enumerate(result["INDEL"] for result in results):
        for ax, (kind, counts) in zip(figures["indel_rates"].axes, result["counts"].items(), strict=True):
            rates = [100 * count / result["exon_opportunities"][kind] for count in counts.values()]
            assert_allclose(np.nan_to_num(ax.lines[index].get_xdata()), rates)
        for ax, bucket in zip(figures["indel_lengths"].axes, result["counts"]["internal_exon"], strict=True):
            lengths = [length for by_bucket in result["by_boundary"].values() for length in by_bucket[bucket]]
            assert get_medians(ax).get(index) == (np.median(lengths) if lengths else None)


def test_phase_drift(reports, results, figures):
    frames, _, in_frame = figures["phase_drift"].axes
    assert_allclose(
        get_bar_widths(frames), normalize_counts([result["PHASE_DRIFT"]["gt_frame_counts"] for result in results])
    )
    assert_allclose(get_bar_widths(in_frame), get_scalars(reports, ["boundary_indel_in_frame_rate"]))

    pairs = [("1110", "1110")] + [("0000", "1110")] * 2 + [("1000", "1110")] * 3 + [("1110", "1111")] * 4
    report = make_report([parse_track(pred) for pred, _ in pairs], [parse_track(target) for _, target in pairs])
    assert_allclose(get_bar_widths(plots.plot_phase_drift(report).axes[1]), [[0.1, 0.2, 0.3, 0.4]])


def test_lengths_and_positions(results, figures):
    target, *preds = figures["section_lengths"].axes[0].lines
    for index, result in enumerate(result["DIAGNOSTIC_DEPTH"] for result in results):
        assert_cumulative(target, result["gt_segment_lengths"])
        assert_cumulative(preds[index], result["pred_segment_lengths"])
        for ax, kind in zip(figures["position_bias"].axes, ("fn", "fp"), strict=True):
            pooled = np.reshape(result[f"position_bias_histogram_{kind}"], (20, 5)).sum(1)
            assert_allclose(ax.lines[index].get_ydata(), normalize_counts(pooled))


def test_confusion_and_transition_matrices(reports, results, figures):
    for ax, result in zip(figures["confusion_matrix"].axes, results, strict=True):
        assert_allclose(
            ax.collections[0].get_array(), normalize_counts(result["NUCLEOTIDE_CLASSIFICATION"]["confusion_matrix"])
        )
    for ax, report in zip(figures["transition_matrices"].axes, reports.values(), strict=True):
        changes = [label.get_text().replace("\n", " ") for label in ax.get_yticklabels()]
        assert changes == ["noncoding → CDS", "CDS → noncoding", "CDS → intron", "intron → CDS"]
        counts = report.transition_failures.numpy()[[0, 1, 1, 2], [1, 0, 2, 1]]
        assert_allclose(ax.collections[0].get_array(), normalize_counts(counts))
        cell_texts = [text for text in ax.texts if not isinstance(text, Annotation)]
        assert [int(text.get_text().split()[-1]) for text in cell_texts] == counts.ravel().tolist()


def get_row_notes(ax):
    return [text.get_text().replace("\n", " ") for text in ax.texts if isinstance(text, Annotation)]


@pytest.mark.parametrize("reverse", [False, True])
def test_transition_matrices_state_the_kept_share_of_each_transition(reverse):
    target = parse_track("0112110")
    preds = [target, parse_track("0110000"), parse_track("0000000"), parse_track("0000000")]
    preds, targets = ([row[::-1] if reverse else row for row in rows] for rows in (preds, [target] * 4))
    figure = plots.plot_transition_matrices(make_report(preds, targets, reverse=[reverse] * 4))
    assert get_row_notes(figure.axes[0]) == [f"{share} of 4 kept" for share in ("100%", "25.0%", "50.0%", "25.0%")]
    assert "only the GT changes where the prediction was right one base before" in figure.get_suptitle()


def test_transition_matrices_show_a_transition_that_is_never_kept():
    # The last run of the first row and the first run of the second row form no transition.
    report = make_report([parse_track("0000"), parse_track("0000")], [parse_track("0121"), parse_track("0110")])
    (ax,) = plots.plot_transition_matrices(report).axes
    assert get_row_notes(ax) == ["100% of 2 kept", "0% of 1 kept", "0% of 1 kept", "0% of 1 kept"]


@pytest.mark.parametrize("options", [{"details": False}, {"infer_introns": True}])
def test_transition_matrices_state_the_overall_count_if_records_cannot_give_the_totals(options):
    report = make_report([parse_track("00000")], [parse_track("01010")], **options)
    (ax,) = plots.plot_transition_matrices(report).axes
    assert f"({1 if 'infer_introns' in options else 2} of 4 GT changes kept)" in ax.get_xlabel()
    assert get_row_notes(ax) == []


def test_reports_with_other_roles_are_aligned_by_name():
    exons = LabelConfig(background_label=0, exon_label=1, intron_label=2)
    rows = [parse_track("01210")]
    figure = plots.plot_confusion_matrix({"cds": make_report(rows, rows), "exon": make_report(rows, rows, exons)})
    diagonals = [ax.collections[0].get_array().filled(0).diagonal().tolist() for ax in figure.axes]
    assert diagonals == [[1, 0, 1, 1], [1, 1, 0, 1]]


@pytest.mark.parametrize("normalize", [True, False])
def test_false_transitions(reports, normalize):
    panels = plots.plot_false_transitions(reports, normalize=normalize).axes
    for ax, kind in zip(panels, ("late_catchup", "premature", "spurious"), strict=True):
        for line, report in zip(ax.lines, reports.values(), strict=True):
            assert_allclose(np.nan_to_num(line.get_xdata()), report.transitions(kind, normalize).values.sum(1).ravel())


def get_drawn_exons(ax):
    return [
        [(path.vertices[:, 0].min(), path.vertices[:, 0].max()) for path in boxes.get_paths()]
        for boxes in ax.collections
        if boxes.get_label() == "exon"
    ]


def get_marker_positions(ax):
    return [line.get_xdata().tolist() for line in ax.lines]


@pytest.mark.parametrize("reverse", [False, True])
def test_tracks_are_in_the_coordinates_of_the_row(reverse):
    report = make_report({"$x^$": parse_track("0112221100")}, {"$x^$": parse_track("0112211100")}, reverse=[reverse])
    figure = plots.plot_tracks(report, "$x^$")
    (ax,) = figure.axes
    assert get_drawn_exons(ax) == [[(1, 3), (5, 8)], [(1, 3), (6, 8)]]
    assert get_marker_positions(ax) == [[6], [5]]
    assert ax.get_xlim() == (0, 10)
    assert_nothing_is_cut_off_or_covered(figure)

    (ax,) = plots.plot_tracks(report, "$x^$", -5, 4, reverse).axes
    assert (get_drawn_exons(ax), get_marker_positions(ax), ax.get_xlim()) == ([[(1, 3)], [(1, 3)]], [[], []], (0, 4))


def test_tracks_of_both_strands():
    report = make_report([parse_track("8008844488")], [parse_track("8008844888")], LabelConfig.preset("bend"))
    forward, backward = plots.plot_tracks(report, 0).axes
    assert (get_marker_positions(forward), get_marker_positions(backward)) == ([[], []], [[8], [7]])
    (reverse_ax,) = plots.plot_tracks(report, 0, reverse=True).axes
    assert get_drawn_exons(reverse_ax) == [[(5, 7)], [(5, 8)]]


def test_tracks_show_masked_runs_and_differing_targets():
    row = parse_track("01111110")
    mask = [[True] * 3 + [False] * 2 + [True] * 3]
    figure = plots.plot_tracks({"masked": make_report([row], [row], mask=mask), "whole": make_report([row], [row])}, 0)
    assert get_drawn_exons(figure.axes[0]) == [[(1, 3), (5, 7)]] * 2 + [[(1, 7)]] * 2
    assert "Not scored" in get_texts(figure)


def test_tracks_show_each_distinct_target_in_the_range_once():
    short, long = parse_track("0110001100"), parse_track("0110001110")
    reports = {name: make_report([short], [target]) for name, target in {"a": short, "b": long, "c": short}.items()}
    (ax,) = plots.plot_tracks(reports, 0).axes
    assert [label.get_text() for label in ax.get_yticklabels()] == ["Ground truth 1", "a", "c", "Ground truth 2", "b"]
    assert [exons[-1] for exons in get_drawn_exons(ax)] == [(6, 8), (6, 8), (6, 8), (6, 9), (6, 8)]
    assert [note for note in get_row_notes(ax) if note] == [
        "0 wrong 0 missed vs. truth 1",
        "0 wrong 0 missed vs. truth 1",
        "1 wrong 1 missed vs. truth 2",
    ]

    (ax,) = plots.plot_tracks(reports, 0, 0, 5).axes
    assert [label.get_text() for label in ax.get_yticklabels()] == ["Ground truth", "a", "b", "c"]


def test_tracks_of_the_worst_gene(reports):
    worst = reports["shifted"].worst(1, by="gene")
    (ax,) = plots.plot_tracks(reports, *(worst[name][0] for name in ("id", "start", "end", "reverse"))).axes
    assert len(get_drawn_exons(ax)[0]) == worst["exon_count"][0]


def test_tracks_of_a_noisy_chromosome_have_few_shapes():
    target = simulate.simulate_genome(3_000_000)
    report = make_report([simulate.flicker(target, rate=0.02)], [target], metrics=["REGION_DISCOVERY"])
    (ax,) = plots.plot_tracks(report, 0).axes
    assert max(len(boxes.get_paths()) for boxes in ax.collections) <= 4001
    assert max(map(len, get_marker_positions(ax))) <= 4001
    assert int(ax.texts[1].get_text().split()[0].replace(",", "")) > 40_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("nobody",), "no sequence has the id 'nobody'"),
        ((0, 50, 20), "holds none of the sequence"),
        ((0, 10**9), "holds none of the sequence"),
        ((0, 0.5), "start must be an integer"),
        ((0, None, None, True), "not scored with reverse=True"),
    ],
)
def test_tracks_reject_invalid_arguments(reports, arguments, message):
    with pytest.raises(ValueError, match=message):
        plots.plot_tracks(reports, *arguments)


def test_plot_all_returns_every_applicable_figure(figures):
    names = {name.removeprefix("plot_") for name in plots.__all__}
    assert names - set(figures) == {"all", "tracks", "splice_sites", "precision_recall"}
    assert all(inspect.getdoc(getattr(plots, f"plot_{name}")) for name in names)


def test_landscapes_name_their_units(figures):
    assert all("(bp)" in ax.get_xlabel() and "(bp)" in ax.get_ylabel() for ax in figures["boundary_landscapes"].axes)


def test_missing_details_and_families(loci, figures):
    report = make_report(simulate.predict_rows("shifted", loci), loci, details=False)
    omitted_names = set(figures) - set(plots.plot_all(report))
    assert omitted_names == {"boundary_shifts", "exon_recovery", "iou", "indel_lengths", "section_lengths"}
    for name in omitted_names:
        with pytest.raises(ValueError, match=f"plot_{name} needs .* details=True"):
            getattr(plots, f"plot_{name}")(report)
    with pytest.raises(ValueError, match="details=True"):
        plots.plot_tracks(report, 0)

    mixed = {"all": report, "few": make_report(loci, loci, metrics=["REGION_DISCOVERY"])}
    assert list(plots.plot_all(mixed)) == ["region_discovery"]
    with pytest.raises(ValueError, match="needs INDEL, which the report of 'few' lacks"):
        plots.plot_indel_rates(mixed)


@pytest.mark.parametrize("invalid_reports", [{}, [], None, {"a": {"gene_f1": 1.0}}])
def test_plot_all_rejects_values_other_than_reports(invalid_reports):
    with pytest.raises(ValueError, match="Report"):
        plots.plot_all(invalid_reports)


def test_method_has_same_color_in_all_figures(figures):
    colors = [to_hex(line.get_color()) for line in figures["region_discovery"].axes[0].lines]
    assert len(set(colors)) == 3
    assert [to_hex(bars[0].get_facecolor()) for bars in figures["chain_match"].axes[0].containers] == colors
    assert [to_hex(line.get_color()) for line in figures["indel_rates"].axes[0].lines] == colors
    assert [to_hex(ax.spines["top"].get_edgecolor()) for ax in figures["confusion_matrix"].axes] == colors


@pytest.mark.filterwarnings("error")
def test_layout_fits_eight_methods_with_unusual_names(reports):
    reports_by_name = dict(zip(UNUSUAL_NAMES, [*reports.values()] * 3, strict=False))
    for figure in [*plots.plot_all(reports_by_name).values(), plots.plot_tracks(reports_by_name, 1)]:
        assert_nothing_is_cut_off_or_covered(figure)
        assert all(any(text.startswith(name) for text in get_texts(figure)) for name in UNUSUAL_NAMES[:2])
    assert len({text.get_text() for text in plots.plot_chain_match(reports_by_name).legends[0].get_texts()}) == 8


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [[parse_track("0111222111000")], []], ids=["no errors", "nothing to score"])
def test_empty_figures(rows):
    settings = dict(matplotlib.rcParams)
    registered = pyplot.get_fignums()
    figures = plots.plot_all(make_report(rows, rows, zero_division=1.0))
    assert "false_transitions" not in figures
    for figure in figures.values():
        assert_nothing_is_cut_off_or_covered(figure)
        assert not any("nan" in text for text in get_texts(figure))
    assert "n/a  (n = 0)" in get_texts(figures["single_exon_match"])
    assert (dict(matplotlib.rcParams), pyplot.get_fignums()) == (settings, registered)


def test_a_figure_shows_in_a_notebook_without_pyplot(figures):
    assert pyplot.imread(io.BytesIO(figures["iou"]._repr_png_())).shape[1] == 1200


def test_a_legend_of_two_rows_reads_in_the_order_of_the_bar(figures):
    figure = figures["transcript_classes"]
    figure.draw_without_rendering()
    (legend,) = figure.legends
    corners = [handle.get_window_extent().min for handle in legend.legend_handles]
    top = max(y for _, y in corners)
    order = sorted(range(len(corners)), key=lambda index: (corners[index][1] < top - 10, corners[index][0]))
    assert [legend.texts[index].get_text() for index in order[:3]] == ["Exact", "Internal shift", "Terminal shift"]
    colors = [legend.legend_handles[index].get_facecolor() for index in order]
    assert colors == [bars[0].get_facecolor() for bars in figure.axes[0].containers]


def test_shortened_names_keep_their_distinct_part(reports):
    rates = ("lr=0.001", "lr=0.003")
    runs = {f"runs/2024-05-01_{rate}_bs=32/checkpoints/epoch=12-step=48000.ckpt": reports["shifted"] for rate in rates}
    labels = plots.plot_transcript_classes(runs).axes[0].get_yticklabels()
    assert [label.get_text() for label in labels] == [f"…{rate}…" for rate in rates]


def test_only_exact_numbers_drop_trailing_zeros():
    values = (0, 3, 0.5, 0.604, -2.97, 15.5, 19.98, 1234.4)
    assert list(map(format_number, values)) == ["0", "3", "0.5", "0.60", "−3.0", "15.5", "20.0", "1,234"]
    assert list(map(format_compact, (0.001, 10_000, 5_970_000))) == ["0.001", "10k", "6.0M"]


def test_a_rate_with_one_miss_is_not_written_as_100():
    report = make_report(
        [parse_track("000" + "010" * 2999)], [parse_track("010" * 3000)], metrics=["GENE_MATCH"], details=False
    )
    assert [text.get_text() for text in plots.plot_gene_outcomes(report).axes[0].texts] == [">99.9", "<0.1", "0"]


def test_empty_track_is_labelled_no_gene():
    (ax,) = plots.plot_tracks(make_report([parse_track("00000")], [parse_track("01110")]), 0).axes
    assert [text.xy[1] for text in ax.texts if text.get_text() == "no gene"] == [1]


@pytest.mark.parametrize("steps", [1, 2])
def test_metric_plot_scales_rates_independently_of_lengths(steps):
    metric = GeneStructureMetrics(CONFIG, "all")
    figure, ax = metric.plot([{"gene_f1": 0.0, "length_emd_mean": 260.0}] * steps)
    figure.draw_without_rendering()
    zero, one = (ax.transData - ax.transAxes).transform([(0, 0), (1, 1)])[:, steps - 1]
    pyplot.close(figure)
    assert one - zero > 0.5


def test_metric_plot_rate_axis_spans_zero_to_one():
    figure, ax = GeneStructureMetrics(CONFIG).plot({"gene_f1": 0.04})
    pyplot.close(figure)
    assert ax.get_xlim()[0] == 0 and ax.get_xlim()[1] >= 1
