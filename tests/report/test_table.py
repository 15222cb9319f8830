"""`table` and ``--csv``, and the escaping of names in every output format."""

import csv
import html
import io
import json
import re
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from gtbench_torch import LabelConfig, _progress, compare, evaluate, read_annotation, table
from gtbench_torch._cli import main

CONFIG = LabelConfig(background_label=0, exon_label=1, intron_label=2)
GENE = [0, 1, 0]
NO_GENE = [0, 0, 0]
CONTROL_CHARACTERS = "a\x1b[31m\x07\r\n\t\x9b\u202e\u2028\udcffb"
ESCAPED_CONTROL_CHARACTERS = r"a\x1b[31m\x07\r\n\t\x9b\u202e\u2028\udcffb"
MARKUP_NAMES = [
    r"\textbf{x} 50% & $y^2$ #1_a~",
    "[1] *b* _c_ `d` a|b",
    "<b>x</b> &amp; [a](b)",
    "*a--b '\"",
    "=1+1",
    CONTROL_CHARACTERS,
]
ARRAY_SCORE_ARGUMENTS = [
    "score",
    "--target",
    "truth.npz",
    "--labels",
    "background=0,exon=1,intron=2",
    "--backend",
    "torch",
]


def make_report(found_count, missed_count, **options):
    preds = np.array([GENE] * found_count + [NO_GENE] * missed_count)
    return evaluate(preds, np.array([GENE] * len(preds)), CONFIG, backend="torch", **options)


@pytest.fixture(scope="module")
def report():
    return make_report(120, 280)


def parse_csv_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def has_control_characters(text):
    return any(unicodedata.category(c) in ("Cc", "Cf", "Cs", "Zl", "Zp") for c in text.replace("\n", ""))


def test_interval_of_a_proportion_matches_the_binomial_interval(report):
    (row,) = parse_csv_rows(table({"mine": report}, "gene_recall").to_csv())
    assert (row["method"], row["gene_recall"], row["gene_recall_n"]) == ("mine", "0.3", "400")
    margin = 1.96 * (0.3 * 0.7 / 400) ** 0.5
    bounds = float(row["gene_recall_low"]), float(row["gene_recall_high"])
    # This quantile of 1,000 resamples has a standard error of 0.002. A tolerance of three standard errors still
    # distinguishes a 95% interval from a 90% one.
    assert bounds == pytest.approx((0.3 - margin, 0.3 + margin), abs=0.006)
    assert bounds == tuple(np.quantile(report.compute_bootstrap_samples()["gene_recall"], [0.025, 0.975]))


def test_the_genes_of_one_chromosome_give_an_interval():
    target = GENE * 400
    preds = GENE * 120 + NO_GENE * 280
    (row,) = parse_csv_rows(
        table({"mine": evaluate([preds], [target], CONFIG, backend="torch")}, "gene_recall").to_csv()
    )
    assert (float(row["gene_recall_low"]), float(row["gene_recall_high"])) == pytest.approx((0.255, 0.345), abs=0.006)


def test_table_is_rendered_in_every_format(tmp_path):
    reports = {"all": make_report(30, 0), "none": make_report(0, 30, details=False, zero_division=1.0)}
    score_table = table(reports, {"gene_precision": "P", "gene_recall": "R"}, digits=1)
    low = reports["all"].compute_confidence_intervals()["gene_recall"][0]
    assert low == pytest.approx(0.886487)
    expected = {
        score_table.to_csv: "method,P,P_low,P_high,P_n,R,R_low,R_high,R_n\n"
        f"all,1.0,{low},1.0,30,1.0,{low},1.0,30\nnone,,,,0,0.0,,,30\n",
        score_table.to_markdown: "| method | P | R |\n| :-- | --: | --: |\n"
        "| all | 1.0 [0.9, 1.0] | 1.0 [0.9, 1.0] |\n| none | n/a | 0.0 |\n",
        score_table.to_latex: "\\begin{tabular}{lrr}\n\\toprule\nmethod & P & R \\\\\n\\midrule\n"
        "all & 1.0 [0.9, 1.0] & 1.0 [0.9, 1.0] \\\\\nnone & n/a & 0.0 \\\\\n\\bottomrule\n\\end{tabular}\n",
    }
    for write, text in expected.items():
        assert write() == write(str(tmp_path / "out")) == (tmp_path / "out").read_text("utf-8") == text
    assert repr(score_table).splitlines()[:3] == [
        "method               P               R",
        "all     1.0 [0.9, 1.0]  1.0 [0.9, 1.0]",
        "none               n/a             0.0",
    ]
    assert "<tr><th>none</th><td>n/a</td><td>0.0</td></tr>" in score_table._repr_html_()
    assert all("none has no intervals" in text for text in (repr(score_table), score_table._repr_html_()))


def test_resamples_with_an_undefined_score_are_skipped():
    # A third of the resamples lack the one predicted gene.
    assert "1.000 [0.207, 1.000]" in repr(table({"mine": make_report(1, 29)}, "gene_precision"))


def test_rate_of_0_or_1_has_the_wilson_interval():
    all_correct = make_report(20, 0, metrics="all")
    all_missed = make_report(0, 20, metrics="all")
    bounds = all_correct.compute_confidence_intervals()
    assert bounds["gene_recall"] == pytest.approx((0.838875, 1), abs=1e-6)
    assert (
        bounds["gene_missed_rate"]
        == all_missed.compute_confidence_intervals()["gene_recall"]
        == pytest.approx((0, 0.161125), abs=1e-6)
    )
    assert bounds["gene_f1"] == pytest.approx((2 * 0.838875 / 1.838875, 1), abs=1e-6)
    assert bounds["gt_section_length_mean"] == bounds["nucleotide_mcc"] == (1, 1)  # these are not rates
    assert bounds["segment_count_delta_mean"] == (0, 0)
    background_only = evaluate([[0] * 6] * 20, [[0] * 6] * 20, CONFIG, metrics="all", backend="torch")
    assert background_only.compute_confidence_intervals()["spurious_per_kb"] == pytest.approx(
        (0, 36.9935), abs=1e-4
    )  # 0 of 100 positions

    better, same = (compare(all_correct, other, "gene_recall") for other in (all_missed, all_correct))
    assert (better.low, better.high) == pytest.approx((1 - 0.161125 * 2**0.5, 1), abs=1e-6)
    assert (same.low, same.high) == pytest.approx((-0.161125, 0.161125), abs=1e-6)


def test_one_gene_gives_no_interval():
    score_table = table({"mine": make_report(1, 0)}, "gene_recall")
    assert "| mine | 1.000 |" in score_table.to_markdown()
    assert "too few sequences" in repr(score_table)


def test_negative_score_is_not_escaped():
    score_table = table({"-a": evaluate([[1, 0, 1]], [GENE], CONFIG, metrics="all", backend="torch")}, "nucleotide_mcc")
    assert score_table.to_csv().splitlines()[1].startswith("'-a,-1.0,")
    assert "-a & $-$1.000" in score_table.to_latex()


def test_default_keys_are_those_common_to_all_reports(report):
    score_table = table({"a": report, "b": make_report(200, 200, metrics=["GENE_MATCH"])})
    assert repr(score_table).splitlines()[0].split() == [
        "method", "gene_f1", "gene_precision", "gene_recall", "gene_missed_rate", "gene_invented_rate",
        "gene_split_rate", "gene_fused_rate", "gene_in_fusion_rate", "gene_wrong_introns_rate", "gene_wrong_ends_rate",
        "gene_truncated_rate",
    ]  # fmt: skip


def test_invalid_table_arguments_are_rejected(report):
    for reports, options, message in [
        (report, {}, "must be a dict"),
        ({}, {}, "must be a dict"),
        ({"a": report.scalars}, {}, "'a' is a dict"),
        ({1: report, "1": report}, {}, "shown alike"),
        ({"a": report}, {"keys": ["gene_f2"]}, "'a' has no 'gene_f2'; choose from .*gene_f1"),
        ({"a": report}, {"keys": []}, "no column"),
        ({"a": report}, {"digits": -1}, "digits"),
    ]:
        with pytest.raises(ValueError, match=message):
            table(reports, **options)


@pytest.fixture(scope="module")
def markup_table():
    """Return a table with markup in its method names and in a column heading."""
    return table(
        dict.fromkeys(MARKUP_NAMES, make_report(1, 1, details=False)),
        {"gene_recall": MARKUP_NAMES[0] + MARKUP_NAMES[2] + CONTROL_CHARACTERS},
    )


def test_no_output_contains_a_control_character(markup_table):
    for text in (
        repr(markup_table),
        markup_table._repr_html_(),
        markup_table.to_csv(),
        markup_table.to_latex(),
        markup_table.to_markdown(),
    ):
        assert not has_control_characters(text)
    assert len(markup_table.to_csv().splitlines()) == len(MARKUP_NAMES) + 1
    assert repr(markup_table).splitlines()[len(MARKUP_NAMES)].startswith(ESCAPED_CONTROL_CHARACTERS)


def test_wide_characters_preserve_column_alignment(report):
    _, wide, narrow = repr(table({"水稻": report, "rice": report}, "gene_f1")).splitlines()[:3]
    assert wide[2:] == narrow[4:]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *((name, f"'{name}") for name in ("=1+1", "+1", "-1", "@SUM(1)", " =1", "\uff1d1")),
        ("a;=1", "a;'=1"),
        ("\t=1", r"\t=1"),
        ('lr=0.1, "b"', 'lr=0.1, "b"'),
    ],
)
def test_csv_escapes_spreadsheet_formulas(report, name, cell):
    header, row = csv.reader(io.StringIO(table({name: report}, {"gene_f1": name}).to_csv()))
    assert header[1] == row[0] == cell


def test_markdown_and_html_escape_names(markup_table):
    expected = [*MARKUP_NAMES[:-1], ESCAPED_CONTROL_CHARACTERS]
    cells = [line.split("|")[1].strip() for line in markup_table.to_markdown().splitlines()[2:]]
    assert list(map(html.unescape, cells)) == expected
    assert not set("\\`*[]<>&$~") & set(re.sub(r"&#\d+;", "", markup_table.to_markdown()))
    assert "_c_" not in cells[1]
    assert list(map(html.unescape, re.findall("<tr><th>([^<]*)</th><td>", markup_table._repr_html_()))) == expected
    assert "<b>" not in markup_table._repr_html_()


def test_latex_escapes_names(markup_table):
    assert [line.rpartition(" & ")[0] for line in markup_table.to_latex().splitlines()[4:8]] == [
        r"\textbackslash{}textbf\{x\} 50\% \& \$y\textasciicircum{}2\$ \#1\_a\textasciitilde{}",
        r"{[}1{]} {*}b{*} \_c\_ \textasciigrave{}d\textasciigrave{} a\textbar{}b",
        r"\textless{}b\textgreater{}x\textless{}/b\textgreater{} \&amp; {[}a{]}(b)",
        r"{*}a-{}-b \textquotesingle{}\texttt{\char34}",
    ]
    assert r"\textbf" not in markup_table.to_latex()


@pytest.fixture
def array_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("truth.npz", **{f"{CONTROL_CHARACTERS[:-2]}{row}": GENE for row in range(30)})
    np.savez("mine.npz", **{f"{CONTROL_CHARACTERS[:-2]}{row}": GENE if row % 3 else NO_GENE for row in range(30)})


def test_csv_of_arrays_matches_json_and_escapes_names(array_files, capsys, monkeypatch):
    monkeypatch.setattr(_progress, "_PROGRESS_DELAY_SECONDS", 0)
    methods = ["--pred", f"{CONTROL_CHARACTERS}=mine.npz", "@best=truth.npz"]
    assert main([*ARRAY_SCORE_ARGUMENTS, *methods, "--csv", "out.csv", "--json", "out.json"]) == 0
    out, err = capsys.readouterr()
    assert not has_control_characters(out + err)
    assert ESCAPED_CONTROL_CHARACTERS in out
    assert ESCAPED_CONTROL_CHARACTERS in err
    model_row, best_row = parse_csv_rows(Path("out.csv").read_text("utf-8"))
    assert (model_row["method"], best_row["method"]) == (ESCAPED_CONTROL_CHARACTERS, "'@best")
    assert (
        float(model_row["gene_recall_low"])
        < float(model_row["gene_recall"])
        == 2 / 3
        < float(model_row["gene_recall_high"])
    )
    for key, value in json.loads(Path("out.json").read_text())[ESCAPED_CONTROL_CHARACTERS]["scalars"].items():
        assert float(model_row[key] or 0) == value


def test_csv_of_annotations_has_the_levels(array_files, capsys):
    rows = [f"chr1\t.\tCDS\t{start}\t{start + 8}\t.\t+\t0\tParent=g{start}\n" for start in (11, 101)]
    Path("truth.gff3").write_text("".join(rows))
    # The file name appears in a warning, a footnote and the tables.
    Path("a\x1b[2J.gff3").write_text(rows[0] + rows[1].replace("+", "."))
    assert main(["score", "--target=truth.gff3", "--pred", "a\x1b[2J.gff3", "--csv=out.csv", "--backend=torch"]) == 0
    for text in capsys.readouterr():
        assert r"a\x1b[2J.gff3" in text
        assert not has_control_characters(text)
    (row,) = parse_csv_rows(Path("out.csv").read_text("utf-8"))
    assert (row["locus_precision"], row["locus_recall"], row["gene_recall"]) == ("1.0", "0.5", "0.5")
    assert row["intron_f1"] == ""
    with pytest.warns(UserWarning, match="no strand"):
        assert repr(read_annotation("a\x1b[2J.gff3")).startswith(r"<Annotation of a\x1b[2J.gff3: ")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--csv", "truth.npz"], "is also an input"),
        (["--csv", "out", "--json", "out"], "both --json and --csv"),
        (["--csv", "\x1b[2J/out.csv"], r"\x1b[2J/out.csv: cannot write it"),
        (["--\x1b[2J"], r"unrecognized arguments: --\x1b[2J"),
    ],
)
def test_invalid_command_line_flags_are_rejected(array_files, capsys, flags, message):
    assert main([*ARRAY_SCORE_ARGUMENTS, "--pred", "mine.npz", *flags]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert message in err
