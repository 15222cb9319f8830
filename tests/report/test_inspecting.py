"""Ranking, breaking down, comparing and saving reports."""

import json
import math
import os

import numpy as np
import pytest
from helpers import load_case

from gtbench_torch import LabelConfig, Report, compare, evaluate, simulate
from gtbench_torch._report.tracks import get_sequence_runs

CONFIG = LabelConfig(background_label=0, cds_label=1, intron_label=2, evaluation_scope="cds")
TARGET = {f"locus<{i}>": row for i, row in enumerate(simulate.simulate_loci(60))}
PREDS = dict(zip(TARGET, simulate.predict_rows("skipping", list(TARGET.values())), strict=True))


@pytest.fixture(scope="module")
def report():
    return evaluate(PREDS, TARGET, CONFIG, metrics="all")


@pytest.mark.parametrize(("key", "sign"), [("perfect_boundary_hit_f1", 1), ("spurious_per_kb", -1)])
def test_worst_sorts_sequences_by_key(report, key, sign):
    values = dict(zip(TARGET, report.per_sequence[key], strict=True))
    worst = report.worst(1000, by=key)
    assert worst[key] == sorted((v for v in values.values() if not math.isnan(v)), key=lambda v: sign * v)
    assert worst[key] == [values[name] for name in worst["id"]]
    assert report.worst(3, by=key)["id"] == worst["id"][:3]


def test_worst_sorts_genes_by_exact_exon_fraction(report):
    worst = report.worst(1000, by="gene")
    fractions = np.divide(worst["exact_exons"], worst["exon_count"]).tolist()
    assert (fractions, worst["correct"]) == (sorted(fractions), sorted(report.per_gene["correct"]))
    assert fractions[0] < 1


def test_breakdown_groups_match_separate_evaluations(report):
    table = report.breakdown({name: len(name) for name in TARGET})
    assert (table["group"], table["n_sequences"]) == ([8, 9], [10, 50])
    first_ten = [list(track.values())[:10] for track in (PREDS, TARGET)]
    expected = evaluate(*first_ten, CONFIG, metrics="all", zero_division=math.nan).scalars
    assert {key: table[key][0] for key in expected} == pytest.approx(expected, nan_ok=True)
    with pytest.raises(ValueError, match="'locus<0>' has no group"):
        report.breakdown({})


def test_breakdown_bins_genes_by_exon_count_and_length(report):
    genes = report.per_gene
    table = report.breakdown("exon_count", bins=[2, 5])
    assert table["exon_count"] == ["1", "2–4", "5+"]
    middle = [
        is_correct
        for is_correct, exon_count in zip(genes["correct"], genes["exon_count"], strict=True)
        if 2 <= exon_count <= 4
    ]
    assert (table["n_genes"][1], table["gene_recall"][1]) == (len(middle), sum(middle) / len(middle))
    assert sum(report.breakdown("length")["n_genes"]) == len(genes["id"])
    assert evaluate([], [], CONFIG).breakdown("length")["n_genes"] == []


def test_transitions_are_indexed_by_role_name(report):
    counts = report.false_transitions["spurious"]
    stable = report.false_transitions["stable_position_counts"]
    assert report.transitions("spurious")["INTRON", "INTRON", "CDS"] == counts[2, 2, 1] > 0
    rate = report.transitions("spurious", normalize=True)["INTRON"]["INTRON", "CDS"]
    assert rate == pytest.approx(1000 * int(counts[2, 2, 1]) / int(stable[2]))
    fractions = report.transitions("transition_failures", normalize=True)
    assert float(fractions["INTRON", "CDS"].values.sum()) == pytest.approx(1)
    assert fractions._repr_html_().count("<table>") == 3
    assert f"{report.scalars['gene_f1']:.3f}" in report._repr_html_()
    with pytest.raises(ValueError, match="'NONCODING', 'CDS', 'INTRON', not 'EXON'"):
        fractions["EXON"]


@pytest.mark.parametrize("reverse", [False, True])
def test_stored_runs_reproduce_the_input_tracks(reverse):
    (runs,) = get_sequence_runs(evaluate(PREDS, TARGET, CONFIG, reverse=reverse), "locus<7>")
    for roles, track in ((runs.target, TARGET), (runs.pred, PREDS)):
        assert np.array_equal(roles.repeat(runs.end - runs.start), track["locus<7>"])


def test_compare_pairs_by_id_regardless_of_order_and_families(report):
    shuffled = evaluate(PREDS, dict(reversed(TARGET.items())), CONFIG)
    same = compare(report, shuffled, "gene_f1")
    assert (same.difference, same.low, same.high, same.p_value) == (0, 0, 0, 1)
    better = compare(evaluate(TARGET, TARGET, CONFIG), report, "gene_f1")
    assert 0 < better.low < better.difference == 1 - report.scalars["gene_f1"] < better.high
    assert better.p_value < 0.01


def test_compare_rejects_reports_that_cannot_be_paired(report):
    fewer = dict(list(TARGET.items())[1:])
    for other, options, message in [
        (evaluate(fewer, fewer, CONFIG), {}, "'locus<0>' from 0 to .* is only in a"),
        (evaluate(PREDS, PREDS, CONFIG), {}, "has another target"),
        (evaluate(PREDS, TARGET, CONFIG, details=False), {}, "details=True"),
        (evaluate(PREDS, TARGET, CONFIG, metrics=["INDEL"]), {}, "not a result"),
        (report, {"groups": lambda name: 0}, "several groups"),
    ]:
        with pytest.raises(ValueError, match=message):
            compare(report, other, "gene_f1", **options)


def test_tiberius_and_augustus_difference_has_the_expected_interval(shared):
    reports = []
    for name in ("real_tiberius", "real_augustus"):
        case = load_case(shared, name)
        with np.load(shared / "data/bend_genes/ground_truth.npz") as file:
            reports.append(
                evaluate(case.preds, case.target, LabelConfig(**case.label_config), metrics="all", ids=file.files)
            )
    for key, interval in (("perfect_boundary_hit_f1", (0.045, 0.091)), ("nucleotide_f1", (-0.017, 0.018))):
        result = compare(*reports, key, groups=lambda name: name.partition("_")[0])
        assert (result.low, result.high) == pytest.approx(interval, abs=0.003)


def format_report_contents(report):
    return repr(
        (
            report.to_dict(),
            report.per_sequence,
            report.per_gene,
            get_sequence_runs(report, "locus<3>"),
            report.label_config,
        )
    )


@pytest.mark.parametrize("name", ["report.json", "report.json.gz"])
def test_report_round_trips_through_save_and_load(tmp_path, name):
    config = LabelConfig(
        background_label=0, exon_label=1, intron_label=2,
        reverse_strand=LabelConfig(background_label=0, exon_label=[3, 5], intron_label=4),
    )  # fmt: skip
    report = evaluate(PREDS, TARGET, config, metrics="all", unit="gene", terminal_tolerance=3, zero_division=math.nan)
    report.save(tmp_path / name)
    assert format_report_contents(Report.load(str(tmp_path / name))) == format_report_contents(report)


@pytest.mark.parametrize("details", [False, True])
def test_an_empty_report_is_saved(tmp_path, details):
    report = evaluate([], [], CONFIG, metrics="all", details=details)
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json").to_dict() == report.to_dict()


def test_reformatted_file_loads_and_corrupt_file_is_rejected(report, tmp_path):
    path = tmp_path / "report.json"
    report.save(path)
    text = path.read_text()
    path.write_text(json.dumps(json.loads(text), indent=1), encoding="utf-8-sig", newline="\r\n")
    assert format_report_contents(Report.load(path)) == format_report_contents(report)
    for content, message in [
        (text[:-100], "damaged"),
        ("", "damaged"),
        (text.replace('"n_sequences": 60', '"n_sequences": 61'), "checksum"),
        (text.replace('"version": 2', '"version": 3'), "format version 3"),
        (json.dumps(report.to_dict()), "not written by Report.save"),
    ]:
        path.write_text(content)
        with pytest.raises(ValueError, match=message):
            Report.load(path)


def test_failed_save_preserves_the_existing_file(report, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "report.json").write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        report.save(tmp_path / "report.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
