"""``Report.errors()``, its BED output, and lookup of genes by id.

Reads the two annotations in shared/data/genomes/fly_2L, and shared/data/bend_genes.
"""

import pickle
import random
import re
from collections import Counter

import pandas as pd
import pytest
import torch
from generated import generate_label_rows
from genome_cases import BEND, FLY, feed_case_windows, load_bend_rows, load_fly_data
from oracle.sites import CHANGES, align_stop_codons, find_site_positions
from oracle.tracks import Scheme, fill_introns

from gtbench_torch import (
    GeneStructureMetrics,
    LabelConfig,
    Report,
    Stitched,
    evaluate,
    plots,
    read_annotation,
    write_html,
)
from gtbench_torch._cli import main

FAMILIES = ["SITES", "GENE_MATCH"]
OPTIONS = {"metrics": FAMILIES, "backend": "torch"}
SITES = tuple(CHANGES.values())
TRUE_LABELS = "011222110001110000000"
PREDICTED_LABELS = "011122110000000011200"
MARKUP_GENE_ID = "$x^$ <b>\t\x1b"
#: The sequence, gene, transcript, strand and zero-based CDS.
ISOFORMS = [
    ("chr1", "abc", "abc.long", "+", [(10, 20), (30, 40), (50, 60)]),
    ("chr1", "abc", "abc.skips", "+", [(10, 20), (50, 60)]),
    ("chr1", "abc", "abc.twin", "+", [(10, 20), (50, 60)]),
    ("chr1", "nested", "nested.1", "+", [(22, 28)]),
    ("chr1", "$x^$%20<b>%09%1B", "$y^$.1", "-", [(12, 24), (70, 82)]),
    ("chr1", "$x^$%20<b>%09%1B", "$y^$.2", "-", [(70, 82)]),
    ("chr1", "twice", "twice.1", "+", [(70, 76)]),
    ("chr1", "twice", "twice.2", "+", [(85, 91)]),
    ("chr2", "elsewhere", "elsewhere.1", "+", [(10, 19)]),
]


def parse_labels(text):
    return [int(label) for label in text]


def select_rows(columns, *names):
    return list(zip(*(columns[name] for name in names or columns), strict=True))


def assert_errors_match_counts(report):
    errors = report.errors()
    results = report.to_dict()
    kinds = Counter(errors["kind"])
    false_negative_counts = Counter(
        kind.partition("_")[2] for kind, position in select_rows(errors, "kind", "true") if position is not None
    )
    for site in SITES:
        assert (kinds[f"wrong_{site}"], false_negative_counts[site]) == (
            results["SITES"][site]["fp"],
            results["SITES"][site]["fn"],
        )
    genes = results["GENE_MATCH"]
    assert (kinds["missed_gene"], kinds["invented_gene"]) == (genes["missed"], genes["invented"])
    missed = [row[:3] for row in select_rows(report.per_gene, "id", "start", "end", "outcome") if row[3] == "missed"]
    listed = [row[:3] for row in select_rows(errors, "sequence", "start", "end", "kind") if row[3] == "missed_gene"]
    assert Counter(listed) == Counter(missed)
    return kinds


def test_errors_lists_each_error_kind():
    errors = evaluate({"c": parse_labels(PREDICTED_LABELS)}, {"c": parse_labels(TRUE_LABELS)}, FLY, **OPTIONS).errors()
    assert list(pd.DataFrame(errors)) == ["sequence", "strand", "gene_id", "kind", "true", "predicted", "start", "end"]
    assert set(select_rows(errors, "sequence", "strand", "gene_id")) == {("c", "+", None)}
    assert select_rows(errors, "kind", "true", "predicted", "start", "end") == [
        ("wrong_donor", 3, 4, 3, 4),
        ("missed_start", 11, None, 11, 12),
        ("missed_gene", 11, None, 11, 14),
        ("missed_end", 14, None, 13, 14),
        ("wrong_start", None, 16, 16, 17),
        ("invented_gene", None, 16, 16, 18),
        ("wrong_donor", None, 18, 17, 18),
    ]


@pytest.mark.parametrize("flipped", [False, True])
def test_windows_on_the_minus_strand_are_in_genome_coordinates(flipped):
    metric = Stitched(GeneStructureMetrics(FLY, details=True, **OPTIONS))
    for start, stop in ((9, 21), (0, 12)):
        tracks = [torch.tensor([parse_labels(text[start:stop])]) for text in (PREDICTED_LABELS, TRUE_LABELS)]
        if flipped:
            metric.update(*tracks, ids="c", starts=[1020 - start], flipped=[True])
        else:
            metric.update(*(track.flip(1) for track in tracks), ids="c", starts=[1021 - stop], reverse=[True])
    errors = metric.report().errors()
    assert errors.to_bed().splitlines() == [
        "c\t1003\t1004\twrong_donor\t0\t-",
        "c\t1003\t1005\tinvented_gene\t0\t-",
        "c\t1004\t1005\twrong_start\t0\t-",
        "c\t1007\t1008\tmissed_end\t0\t-",
        "c\t1007\t1010\tmissed_gene\t0\t-",
        "c\t1009\t1010\tmissed_start\t0\t-",
        "c\t1017\t1018\twrong_donor\t0\t-",
    ]
    assert errors["true"] == [None, None, None, 1007, 1010, 1010, 1018]
    assert errors["predicted"] == [1003, 1005, 1005, None, None, None, 1017]


@pytest.mark.parametrize("options", [{}, {"infer_introns": True, "truncated": "score"}, {"stop_codon": "either"}])
@pytest.mark.parametrize("scope", ["cds", "transcript_exon"])
def test_site_error_positions_match_the_oracle(scope, options):
    fields = {"background_label": 0, "cds_label": 1, "intron_label": 2, "utr_label": 3, "evaluation_scope": scope}
    scheme = Scheme(fields)
    batch = generate_label_rows(3, fields, 80, 60, has_masked_runs=False)
    flags = random.Random(0).choices([False, True], k=80)
    expected = {"true": [], "predicted": []}
    for row, reverse in enumerate(flags):
        gt, pred = (
            [scheme.role_of[n] for n in track[row]][:: -1 if reverse else 1] for track in (batch.target, batch.preds)
        )
        gt, pred = map(fill_introns, (gt, pred)) if "infer_introns" in options else (gt, pred)
        pred = align_stop_codons(gt, pred, scheme) if "stop_codon" in options else pred
        for column, (roles, other_roles) in (("true", (gt, pred)), ("predicted", (pred, gt))):
            for site in SITES:
                unmatched = find_site_positions(roles, scheme, site) - find_site_positions(other_roles, scheme, site)
                expected[column] += [
                    (row, "+-"[reverse], site, 60 - position if reverse else position) for position in unmatched
                ]
    tracks = (torch.tensor(batch.preds), torch.tensor(batch.target))
    config = LabelConfig(**fields)
    report = evaluate(*tracks, config, reverse=flags, **OPTIONS, **options)
    for column, expected_rows in expected.items():
        actual_rows = select_rows(report.errors(), "sequence", "strand", "kind", column)
        actual_rows = [(*row[:2], row[2].partition("_")[2], row[3]) for row in actual_rows if row[3] is not None]
        assert sorted(row for row in actual_rows if row[2] != "gene") == sorted(expected_rows)
    assert len(assert_errors_match_counts(report)) == 10
    mask = torch.rand(80, 60, generator=torch.Generator().manual_seed(0)) > 0.04
    assert_errors_match_counts(evaluate(*tracks, config, mask=mask, reverse=flags, **OPTIONS, **options))


def test_errors_is_empty_for_perfect_predictions_and_requires_details():
    metric = GeneStructureMetrics(FLY, details=True, **OPTIONS)
    assert not any(metric.report().errors().values())
    metric.update(*[torch.tensor(parse_labels(TRUE_LABELS))] * 2)
    assert metric.report().errors().to_bed() == ""
    with pytest.raises(ValueError, match="errors needs the records"):
        GeneStructureMetrics(FLY, **OPTIONS).report().errors()


def test_bed_is_valid_for_any_sequence_name(tmp_path):
    names = ["chr1", "a b\tc\nd", "#1", "track1", "browser", "", "é\udc80", '"<i>', "x" * 300, "x" * 301]
    tracks = (torch.tensor([parse_labels(text)] * len(names)) for text in (PREDICTED_LABELS, TRUE_LABELS))
    text = evaluate(*tracks, FLY, ids=names, **OPTIONS).errors().to_bed(tmp_path / "errors.bed")
    assert (tmp_path / "errors.bed").read_text("ascii") == text
    for line in text.splitlines():
        assert re.fullmatch(r"(?!#|track|browser)[!#-;=?-~]{1,255}\t\d+\t\d+\t\w+\t0\t\+", line)
    sequences = Counter(line.split()[0] for line in text.splitlines())
    assert (list(sequences.values()), sequences["chr1"]) == ([7] * len(names), 7)

    metric = Stitched(GeneStructureMetrics(FLY, details=True, **OPTIONS))
    metric.update(
        torch.tensor([parse_labels(PREDICTED_LABELS)]), torch.tensor([parse_labels(TRUE_LABELS)]), ids="c", starts=[-5]
    )
    with pytest.raises(ValueError, match="no negative positions"):
        metric.report().errors().to_bed()


def test_errors_of_a_real_gene_finder_agree_with_the_counts(shared):
    report = evaluate(load_bend_rows(shared, "augustus"), load_bend_rows(shared, "ground_truth"), BEND, **OPTIONS)
    assert assert_errors_match_counts(report).total() > 100


def test_real_genome_errors_are_at_sites_of_the_reported_genes(shared):
    reference = load_fly_data(shared, "flybase.gff3.gz")
    predicted = load_fly_data(shared, "augustus.gtf.gz")
    tracks = predicted.tracks(FLY)
    windows = []
    for start in range(100_000, 900_000, 15_000):
        windows.append(("2L", start, False, [tracks.labels("2L", start, start + 16_000, "+").numpy()]))
        windows.append(("2L", start + 15_999, True, [tracks.labels("2L", start, start + 16_000, "-").numpy()[::-1]]))
    metric = Stitched(GeneStructureMetrics(FLY, details=True, **OPTIONS), reference=reference)
    feed_case_windows(metric, windows, slice(None), 16_000)
    report = metric.report()
    assert assert_errors_match_counts(report).total() > 100

    def iterate_sites(annotation):
        for transcript in (transcript for transcript in annotation.transcripts if transcript.cds):
            edges = [edge for exon in transcript.cds for edge in exon][:: 1 if transcript.strand == "+" else -1]
            kinds = ["start", *["donor", "acceptor"] * (len(transcript.cds) - 1), "end"]
            yield from ((transcript.gene_id, transcript.strand, *site) for site in zip(kinds, edges, strict=True))

    true_sites = set(iterate_sites(reference))
    predicted_sites = {site[1:] for site in iterate_sites(predicted)}
    for gene, strand, kind, true_position, predicted_position in select_rows(
        report.errors(), "gene_id", "strand", "kind", "true", "predicted"
    ):
        site = kind.partition("_")[2].replace("gene", "start")
        assert true_position is None or (gene, strand, site, true_position) in true_sites
        assert predicted_position is None or (strand, site, predicted_position) in predicted_sites
    isoforms = {
        (transcript.gene_id, transcript.cds[0][0], transcript.cds[-1][1])
        for transcript in reference.transcripts
        if transcript.cds
    }
    assert set(select_rows(report.per_gene, "gene_id", "start", "end")) <= isoforms


def write_isoforms(path, isoforms):
    lines = []
    for sequence, gene, name, strand, cds in isoforms:
        lines.append((sequence, "mRNA", cds[0][0] + 1, cds[-1][1], strand, f"ID={name};Parent={gene}"))
        lines += [(sequence, "CDS", start + 1, end, strand, f"Parent={name}") for start, end in cds]
    path.write_text("".join("{}\t.\t{}\t{}\t{}\t.\t{}\t0\t{}\n".format(*line) for line in lines))
    return path


@pytest.fixture(scope="module")
def report_with_gene_ids(tmp_path_factory):
    """Return a report that predicts only "abc", with a wrong acceptor, and a false positive gene at position 2."""
    reference = read_annotation(write_isoforms(tmp_path_factory.mktemp("named") / "genes.gff3", ISOFORMS))
    metric = Stitched(GeneStructureMetrics(FLY, details=True, **OPTIONS), reference=reference)
    preds = torch.zeros(2, 100, dtype=torch.int64)
    preds[0, 2:5] = 1
    preds[0, 10:60] = 1
    preds[0, 20:32] = 2
    preds[0, 40:50] = 2
    metric.update(preds, ids="chr1", starts=[0, 99], flipped=[False, True])
    return metric.report()


def test_gene_ids_are_saved_and_pickled(report_with_gene_ids, tmp_path):
    report_with_gene_ids.save(tmp_path / "report.json")
    assert "elsewhere" not in (tmp_path / "report.json").read_text()
    for report in (
        report_with_gene_ids,
        Report.load(tmp_path / "report.json"),
        pickle.loads(pickle.dumps(report_with_gene_ids)),
    ):
        expected = [("abc", 10), ("nested", 22), ("twice", 70), ("twice", 85), (MARKUP_GENE_ID, 12)]
        assert select_rows(report.per_gene, "gene_id", "start") == expected
        assert report.worst(1, by="gene")["gene_id"] == [MARKUP_GENE_ID]
        assert sorted(report.worst(by="gene_recall")["gene_ids"]) == [[MARKUP_GENE_ID], ["abc", "nested", "twice"]]
        assert report.breakdown("exon_count")["n_genes"] == [3, 1, 1]
        errors = select_rows(report.errors(), "gene_id", "kind", "start")
        assert {(None, "invented_gene", 2), ("abc", "wrong_acceptor", 30), (MARKUP_GENE_ID, "missed_gene", 12)} < set(
            errors
        )
        assert "chr1\t12\t82\tmissed_gene:$x^$%20%3Cb%3E%09%1B\t0\t-\n" in report.errors().to_bed()
        assert get_plotted_isoforms_and_texts(plots.plot_tracks(report, gene="abc"))[0] == [
            [(10, 20), (50, 60)],
            [(22, 28)],
        ]


def get_plotted_isoforms_and_texts(figure):
    """Return the exon intervals of each alternative isoform in `figure`, and the set of its texts."""
    (ax,) = figure.axes
    isoforms = [boxes.get_paths() for boxes in ax.collections if boxes.get_label() == "isoform exon"]
    exons = [[(path.vertices[:, 0].min(), path.vertices[:, 0].max()) for path in paths] for paths in isoforms]
    return exons, {text.get_text() for text in ax.texts} | {ax.get_title("left")}


def test_nested_gene_label_is_on_a_separate_line(report_with_gene_ids):
    (ax,) = plots.plot_tracks(report_with_gene_ids, "chr1", reverse=False).axes
    heights = {text.get_text(): text.get_position()[1] for text in ax.texts if text.get_ha() == "center"}
    assert heights["abc"] == heights["twice"] != heights["nested"]


def test_plot_tracks_selects_a_gene_by_id(report_with_gene_ids):
    assert get_plotted_isoforms_and_texts(plots.plot_tracks(report_with_gene_ids, gene="abc"))[1] >= {
        "abc",
        "abc.skips +1",
        "abc on chr1  (5′ → 3′)",
    }
    figure = plots.plot_tracks({"a": report_with_gene_ids, "b": report_with_gene_ids}, gene=MARKUP_GENE_ID)
    figure.draw_without_rendering()  # which fails on "$x^$" as a formula
    exons, texts = get_plotted_isoforms_and_texts(figure)
    assert exons == [[(70, 82)]]
    assert texts >= {r"$x^$ <b>\t\x1b", "$y^$.2"}
    assert plots.plot_tracks(report_with_gene_ids, gene="twice", start=80).axes[0].get_xlim() == (80, 100)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs the id of a sequence"),
        ({"id": "abc"}, "pass gene='abc'"),
        ({"gene": "abd"}, r"nearest are \['abc'"),
        ({"gene": "elsewhere"}, "no gene in what was scored"),
        ({"gene": "abc.long"}, "an isoform of 'abc'"),
        ({"gene": "twice"}, "70, 76.* and .*85, 91.*choose one"),
        ({"gene": "abc", "reverse": True}, "leave out"),
    ],
)
def test_plot_tracks_rejects_invalid_gene_arguments(report_with_gene_ids, arguments, message):
    with pytest.raises(ValueError, match=message):
        plots.plot_tracks(report_with_gene_ids, **arguments)


def test_gene_lookup_by_id_requires_a_reference():
    with pytest.raises(ValueError, match="reference="):
        plots.plot_tracks(
            evaluate([parse_labels(TRUE_LABELS)], [parse_labels(TRUE_LABELS)], FLY, **OPTIONS), gene="abc"
        )


def test_html_pages_escape_gene_ids(report_with_gene_ids, tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "plot_all", lambda _reports: {})  # slow, and tested with the other figures
    wrong_isoform = (*ISOFORMS[0][:4], [(10, 20), (32, 40), (50, 60)])
    files = (
        write_isoforms(tmp_path / "true.gff3", ISOFORMS[:6]),
        write_isoforms(tmp_path / "pred.gff3", [wrong_isoform]),
    )
    flags = f"score --target {files[0]} --pred {files[1]} --html {tmp_path / 'page.html'} --backend torch"
    assert main(flags.split()) == 0
    write_html({"model": report_with_gene_ids}, tmp_path / "model.html")
    for page in ((tmp_path / name).read_text("utf-8") for name in ("page.html", "model.html")):
        assert r"<h3>$x^$ &lt;b&gt;\t\x1b on chr1: " in page
        assert "<h3>abc, nested" in page
        assert "\x1b" not in page
