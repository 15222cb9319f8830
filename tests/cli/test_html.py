"""The HTML report, and the function and the flag that write it."""

import base64
import json
import os
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from pages import read_page

from gtbench_torch import Annotation, GeneStructureMetrics, Report, Stitched, evaluate, plots, table, write_html
from gtbench_torch._cli import main
from gtbench_torch._page.key_descriptions import KEY_DESCRIPTIONS
from gtbench_torch._page.worst_regions import TrackRegion, select_worst_regions
from gtbench_torch.simulate import CONFIG, predict_rows, simulate_loci

GENE = [0] * 500 + [1] * 30 + [2] * 60 + [1] * 30 + [0] * 500
LONG_END = [0] * 500 + [1] * 30 + [2] * 60 + [1] * 33 + [0] * 497
NAMES = ["<b>a</b> & $x^$", '_"><img src=x>']
ID = "</h3><i>$\\id$"
SCORE = "score --target truth.npz --labels background=0,exon=1,intron=2 --backend torch"


def compute_report(preds, target, **options):
    return evaluate(preds, target, CONFIG, backend="torch", **options)


def write_inputs(directory):
    np.savez(directory / "truth.npz", **{ID: GENE, "b": GENE, "c": GENE})
    np.savez(directory / "mine.npz", **{ID: LONG_END, "b": LONG_END, "c": GENE})


@pytest.fixture
def files(tmp_path, monkeypatch):
    write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write_and_read(tmp_path):
    """Calls `write_html`, and returns the parsed page."""

    def write_and_read(reports, **options):
        write_html(reports, str(tmp_path / "page.html"), **options)
        return read_page(tmp_path / "page.html")

    return write_and_read


@pytest.fixture
def no_figures(monkeypatch):
    """Skips drawing, which is slow."""
    monkeypatch.setattr(plots, "plot_all", lambda reports: {})
    monkeypatch.setattr("gtbench_torch._page.page.select_worst_regions", lambda reports, count: {})


@pytest.fixture(scope="module")
def page_and_results(tmp_path_factory):
    """The page and the JSON of one run with the default families, and awkward names."""
    directory = tmp_path_factory.mktemp("page")
    write_inputs(directory)
    # A method's name ends at the first "=", so the second one comes from its file.
    (directory / f"{NAMES[1]}.npz").write_bytes((directory / "truth.npz").read_bytes())
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        preds = ["--pred", f"{NAMES[0]}=mine.npz", f"{NAMES[1]}.npz"]
        assert main([*SCORE.split(), *preds, "--html", "out.html", "--json", "out.json"]) == 0
    return read_page(directory / "out.html"), json.loads((directory / "out.json").read_text())


def test_the_page_is_self_contained(page_and_results):
    page, _ = page_and_results
    assert not {tag for tag, _ in page.elements} & {"script", "link", "iframe", "object"}
    anchors = {f"#{attributes['id']}" for _, attributes in page.elements if "id" in attributes}
    assert {attributes["href"] for _, attributes in page.elements if "href" in attributes} == anchors
    for image in page.images:
        assert base64.b64decode(image["src"].removeprefix("data:image/png;base64,")).startswith(b"\x89PNG")


def test_names_and_ids_are_text(page_and_results):
    page, _ = page_and_results
    assert all(name in page.texts for name in NAMES)
    assert f"Sequence {ID}: 300 to 823" in page.texts
    assert all(", ".join(NAMES) in image["alt"] for image in page.images)


def test_the_page_holds_every_scalar_of_the_default_families(page_and_results):
    page, results = page_and_results
    scalars = results[NAMES[0]]["scalars"]
    assert "gene_f1" in scalars and "nucleotide_f1" not in scalars
    rows = page.tables[1]
    first_cells = {key.removesuffix("\xa0↓"): cells[0] for key, cells in rows.items()}
    assert all(first_cells[key].startswith((f"{value:.3f}", "n/a")) for key, value in scalars.items())
    assert rows["gene_missed_rate\xa0↓"][0].startswith("0.000")
    assert rows["gene_recall"][0] == "0.333 [0.000, 1.000] of 3"


def test_notes_name_flags(page_and_results):
    assert "--terminal-tolerance=3" in page_and_results[0].text


def test_each_figure_has_a_caption(page_and_results):
    page, _ = page_and_results
    assert len(page.images) == sum(tag == "figcaption" for tag, _ in page.elements) > 8
    assert plots.plot_region_discovery.__doc__.split(maxsplit=1)[0] in page.text.partition("Region discovery")[2][:20]


def test_intervals_are_about_two_standard_errors_to_each_side():
    target = simulate_loci(200)
    report = compute_report(predict_rows("shifted", target), target)
    bounds = report.compute_confidence_intervals()
    errors = report.standard_errors
    for key in ("perfect_boundary_hit_f1", "gene_f1", "intron_chain_match_rate"):
        low, high = bounds[key]
        assert low < report.scalars[key] < high
        assert high - low == pytest.approx(2 * 1.96 * errors[key], rel=0.1)


def test_no_interval_is_given_where_there_is_none(write_and_read, no_figures):
    tables = write_and_read(compute_report(LONG_END, GENE)).tables
    assert {"[" in cell for rows in tables for cells in rows.values() for cell in cells} == {False}
    assert write_and_read(compute_report([[0, 1, 0]] * 2, [[0] * 3] * 2)).tables[0]["gene_recall"] == ["n/a of 0"]


def test_a_flawless_method_has_no_worst_sequences_and_notes_follow_the_scores(write_and_read):
    text = write_and_read(compute_report([GENE] * 2, [GENE] * 2, metrics=["REGION_DISCOVERY"])).text
    assert "No sequence was ranked as wrong" in text
    assert text.index("Each cell") < text.index("None of the checks")


def make_annotation(labels):
    return Annotation.from_labels({"chr1": labels}, CONFIG)


def score_annotation(labels, **options):
    options = {"evaluation_scope": CONFIG.evaluation_scope, "backend": "torch"} | options
    return evaluate(make_annotation(labels), make_annotation(GENE * 2), **options)


def test_the_first_table_has_the_headline_keys_with_descriptions_and_the_levels_follow(write_and_read, no_figures):
    for report, table_count in [(compute_report([LONG_END], [GENE]), 2), (score_annotation(GENE + LONG_END), 3)]:
        page = write_and_read(report)
        assert len(page.tables) == table_count
        assert [key.removesuffix("\xa0↓") for key in page.tables[0]] == ["Score", *report.headline_keys]
        assert all(KEY_DESCRIPTIONS[key] in page.texts for key in report.headline_keys)
    assert page.tables[-1]["locus"][0].startswith("0.500 / 0.500 / 0.500")


def test_bars_have_the_values_of_the_scores(write_and_read, no_figures):
    report = compute_report([GENE, LONG_END, LONG_END, LONG_END], [GENE] * 4)
    elements = write_and_read(report).elements
    styles = [attributes["style"] for _, attributes in elements if attributes.get("class") == "bar"]
    expected = [f"--value: {report.ratios[key].value(0):.3f}" for key in report.headline_keys]
    assert styles[: len(expected)] == expected


def test_the_title_is_text(write_and_read, no_figures):
    report = compute_report([GENE], [GENE])
    title = "</title><script>a & b</script>"
    page = write_and_read(report, title=title)
    assert page.texts.count(title) == 2
    assert "script" not in {tag for tag, _ in page.elements}
    assert write_and_read(report).texts.count("Gene structure report") == 2


def test_notes_and_footnotes_name_python_options(write_and_read, no_figures):
    text = write_and_read(compute_report([LONG_END] * 2, [GENE] * 2)).text
    assert "terminal_tolerance=3" in text and "--terminal-tolerance" not in text
    unsized = make_annotation(GENE).copy_with(lengths={})
    text = write_and_read(evaluate(unsized, unsized, evaluation_scope=CONFIG.evaluation_scope, backend="torch")).text
    assert "need a genome= that holds every gene" in text


def compute_metric_report(details, stitched=False):
    metric = GeneStructureMetrics(CONFIG, ["GENE_MATCH"], details=details, backend="torch")
    preds = torch.tensor([GENE, LONG_END])
    if stitched:
        metric = Stitched(metric, reference=make_annotation(GENE * 2))
        metric.update(preds, ids="chr1", starts=[0, len(GENE)])
    else:
        metric.update(preds, torch.tensor([GENE, GENE]))
    return metric.report()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("stitched", [False, True])
@pytest.mark.parametrize("details", [False, True])
def test_loaded_reports_of_metrics_have_tracks_only_with_details(write_and_read, tmp_path, details, stitched):
    compute_metric_report(details, stitched).save(tmp_path / "report.json")
    page = write_and_read(Report.load(tmp_path / "report.json"))
    assert page.tables[0]["locus_f1" if stitched else "gene_f1"][0].startswith("0.500")
    assert any("the gene models" in image["alt"] for image in page.images) == details
    assert ("Made without details=True: Prediction." in page.text) != details


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_one_report_without_details_leaves_the_others_their_intervals(write_and_read):
    page = write_and_read({"with": compute_metric_report(True), "without": compute_metric_report(False)})
    assert page.tables[0]["gene_recall"] == ["0.500 [0.000, 1.000] of 2", "0.500 of 2"]
    assert "Made without details=True: without." in page.text


@pytest.mark.parametrize(
    ("target", "options"), [([GENE] * 2, {}), ([LONG_END], {}), ([GENE], {"stop_codon": "either"})]
)
def test_incomparable_reports_are_rejected_as_by_table(tmp_path, target, options):
    reports = {"a": compute_report([GENE], [GENE]), "b": compute_report(target, target, **options)}
    with pytest.raises(ValueError) as expected:
        table(reports)
    with pytest.raises(ValueError, match=re.escape(str(expected.value))):
        write_html(reports, tmp_path / "page.html")
    assert not list(tmp_path.iterdir())


def test_exactly_the_keys_that_table_rejects_are_marked_and_listed(write_and_read, no_figures):
    reports = {
        name: score_annotation(GENE * 2, regions=[("chr1", 0, end)], metrics="all")
        for name, end in [("short", 2_000), ("long", 2_200)]
    }
    rejected_keys = []
    for key in reports["short"].ratios:
        try:
            table(reports, key)
        except ValueError:
            rejected_keys.append(key)
    assert "label_accuracy" in rejected_keys
    page = write_and_read(reports)
    assert page.texts.count("not comparable between the methods") == len(rejected_keys)
    assert f"different meanings: {', '.join(rejected_keys)}." in page.text


def test_invalid_arguments_are_rejected(tmp_path):
    report = compute_report([GENE], [GENE])
    for reports, title, message in [
        ({}, None, "a Report for each method"),
        ([report], None, "not list"),
        ({"a": report.to_dict()}, None, "'a' is a dict"),
        ({1: report, "1": report}, None, "shown alike"),
        (report, 7, "title must be a string"),
    ]:
        with pytest.raises(ValueError, match=message):
            write_html(reports, tmp_path / "page.html", title=title)


def test_a_failed_write_leaves_the_old_page(tmp_path, no_figures, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "page.html").write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space left"):
        write_html(compute_report([GENE], [GENE]), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_region_is_cropped_to_the_genes_of_all_methods():
    stray = np.array(GENE)
    stray[900:910] = 1
    reports = {"long": compute_report([LONG_END], [GENE]), "stray": compute_report([stray], [GENE])}
    assert list(select_worst_regions(reports, count=1)) == [TrackRegion(0, 300, 1_110, False)]


def test_a_sequence_that_is_worst_for_two_methods_is_drawn_once():
    report = compute_report([GENE, LONG_END], [GENE, GENE])
    reasons = [f"Among the worst for {name}: perfect_boundary_hit_recall is 0.500." for name in "ab"]
    assert select_worst_regions({"a": report, "b": report}, count=2) == {TrackRegion(1, 300, 823, False): reasons}


def test_false_positive_exons_do_not_outrank_a_mispredicted_gene():
    report = compute_report([GENE] * 5 + [LONG_END], [[0] * len(GENE)] * 5 + [GENE])
    assert [region.id for region in select_worst_regions({"m": report}, count=2)] == [5, 0]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("metrics", [None, ["REGION_DISCOVERY"]])
def test_of_a_chromosome_only_the_wrong_gene_is_drawn(metrics, reverse):
    report = compute_report([GENE * 5 + LONG_END + GENE * 4], [GENE * 10], metrics=metrics, reverse=reverse)
    [region] = select_worst_regions({"m": report}, count=3)
    assert 5 * len(GENE) < region.start < 5 * len(GENE) + 500
    assert 5 * len(GENE) + 623 < region.end < 6 * len(GENE)
    assert region.reverse == reverse


def test_of_a_long_row_without_genes_only_the_error_is_drawn():
    target = np.zeros(300_000, np.uint8)
    preds = target.copy()
    preds[1_000:1_100] = 1
    assert list(select_worst_regions({"m": compute_report(preds, target)}, count=3)) == [
        TrackRegion(0, 800, 1_300, False)
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--html absent/out.html", "absent/out.html: cannot write it"),
        ("--html .", "cannot write it"),
        ("--html mine.npz", "is also an input"),
        ("--html out --json ./out", "named by both --json and --html"),
        ("--html link --json out", "named by both --json and --html"),
    ],
)
def test_a_bad_path_is_refused_before_the_work(files, flags, message, capsys, monkeypatch):
    monkeypatch.setattr("gtbench_torch._cli.scoreboard.evaluate", None)
    os.symlink("out", "link")
    assert main(shlex.split(f"{SCORE} --pred mine.npz {flags}")) == 2
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["link", "mine.npz", "truth.npz"]


def test_an_interrupted_run_leaves_the_old_page(files, monkeypatch):
    def interrupt(reports):
        raise KeyboardInterrupt

    monkeypatch.setattr(plots, "plot_all", interrupt)
    Path("out.html").write_text("old")
    assert main(shlex.split(f"{SCORE} --pred mine.npz --html out.html")) == 130
    assert Path("out.html").read_text() == "old"


def test_a_name_with_bytes_that_are_not_text_is_shown_escaped(files):
    flags = ["--pred", "caf\udce9=mine.npz", "--metrics", "region_discovery", "--html", "out.html"]
    assert main([*SCORE.split(), *flags]) == 0
    assert "caf\\udce9" in read_page("out.html").texts
