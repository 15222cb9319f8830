"""Which reports `table` and `compare` reject, and tables of several data sets."""

import csv
import io
import itertools
import pickle

import numpy as np
import pytest

from gtbench_torch import (
    Annotation,
    GeneStructureMetrics,
    LabelConfig,
    Stitched,
    Transcript,
    compare,
    evaluate,
    table,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

EXON_CONFIG = LabelConfig(background_label=0, exon_label=1, intron_label=2)
UTR_CONFIG = LabelConfig.preset("helixer")
CDS_CONFIG = LabelConfig.preset("tiberius")
GENE = [0, 1, 0]
NO_GENE = [0, 0, 0]


def make_annotation(shift=0, count=6):
    transcripts = []
    for name, start in itertools.product("ab", range(10 + shift, 100 * count, 100)):
        cds = (start + 10, start + 20), (start + 30, start + 41)
        exons = (start, start + 20), (start + 30, start + 50)
        transcripts.append(Transcript(f"{name}{start}", "+", exons, cds, f"{name}{start}.1", name))
    return Annotation.from_transcripts("genes", transcripts).copy_with(lengths={"a": 700, "b": 700})


REFERENCE = make_annotation()


def score_model(config=CDS_CONFIG, start=0, end=700, details=True, **options):
    metric = Stitched(GeneStructureMetrics(config, "all", details=details, backend="torch", **options), REFERENCE)
    for strand in "+-":
        labels = REFERENCE.tracks(config).labels("a", start, end, strand)
        metric.update(labels[None], ids="a", starts=start, reverse=strand == "-")
    return metric.report()


def score_baseline(reference=REFERENCE, **options):
    return evaluate(REFERENCE, reference, **{"sequences": ["a"], "metrics": "all"} | options)


def score_rows(found_count, missed_count, **options):
    preds = np.array([GENE] * found_count + [NO_GENE] * missed_count)
    return evaluate(preds, np.array([GENE] * len(preds)), EXON_CONFIG, backend="torch", **options)


def assert_rejected(a, b, key, message):
    with pytest.raises(ValueError, match=message):
        table({"a": a, "b": b}, key)
    with pytest.raises(ValueError, match=message):
        compare(a, b, key)


def read_rows(scores):
    return list(csv.DictReader(io.StringIO(scores.to_csv())))


@pytest.fixture(scope="module")
def model():
    return score_model()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"evaluation_scope": "transcript_exon"}, "evaluation_scope of 'cds' and of 'transcript_exon'"),
        ({"terminal_tolerance": 3}, "terminal_tolerance of 0 and of 3"),
        ({"stop_codon": "either"}, "stop_codon of 'exact' and of 'either'"),
        ({"reference": make_annotation(shift=1)}, "different references: a transcript on 'a' from 20 to 51"),
        ({"sequences": None}, "different sequences: 'b' from"),
        ({"sequences": ["b"]}, "different sequences: 'a' from"),
        ({"regions": [("a", 0, 300)]}, "has genes in '?a'? where the other was not scored"),
        ({"regions": [("a", 5, 700)], "truncated": "score"}, "truncated of 'skip' and of 'score'"),
    ],
)
def test_baseline_with_different_options_is_rejected(model, options, message):
    assert_rejected(model, score_baseline(**options), "locus_f1", message)


@pytest.mark.parametrize("details", [False, True])
def test_models_with_other_ids_and_baselines_are_accepted(model, details):
    default_scope = LabelConfig(background_label=2, cds_label=0, intron_label=1, evaluation_scope="transcript_exon")
    reports = {
        "tiberius": model,
        "annevo": score_model(LabelConfig.preset("annevo"), details=details),
        "only CDS": score_model(default_scope, details=details),
        "baseline": score_baseline(details=details),
        "with labels": score_baseline(label_config=CDS_CONFIG, details=details),
    }
    rows = read_rows(table(reports, ["locus_f1", "gene_f1", "label_accuracy"]))
    assert [(row["locus_f1"], row["gene_f1"], row["label_accuracy"]) for row in rows] == [("1.0",) * 3] * 5


def test_reports_without_details_are_checked_by_their_counts(model):
    for a, b, message in [
        (model, score_baseline(sequences=None, details=False), "6 and 12 true loci"),
        (score_model(details=False), score_baseline(make_annotation(count=5)), "6 and 5 true loci"),
        (score_rows(2, 2, details=False), score_rows(2, 3), "4 and 5 sequences"),
        (
            score_rows(1, 0, details=False),
            evaluate([GENE], [[1, 1, 0]], EXON_CONFIG),
            "0 and 1 steps within true exons",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            table({"a": a, "b": b}, "gene_f1")


def test_option_mismatch_rejects_only_the_affected_keys(model):
    with_utrs = score_model(UTR_CONFIG)
    baseline = score_baseline()
    for a, b, key, message, accepted_key in [
        (with_utrs, baseline, "gene_f1", r"evaluate\(annotation, reference, label_config\)", "locus_f1"),
        (with_utrs, score_model(LabelConfig.preset("genecad")), "label_accuracy", "have the roles", "gene_f1"),
        (model, baseline, "length_emd_mean", "about whole sequences", "gene_f1"),
        (model, score_model(start=5), "label_mcc", "1,400 and 1,390 positions", "gene_f1"),
        (score_rows(2, 2), score_rows(2, 2, terminal_tolerance=3), "gene_f1", "tolerance", "internal_hit_f1"),
        (score_rows(2, 2), score_rows(2, 2, truncated="score"), "gene_f1", "truncated", "exon_chain_match_rate"),
        (score_rows(2, 2), score_rows(2, 2, unit="gene"), "exon_chain_match_rate", "unit", "gene_f1"),
    ]:
        assert_rejected(a, b, key, message)
        assert compare(a, b, accepted_key).difference == 0
    assert_rejected(model, score_model(truncated="score"), "locus_f1", "truncated")


def test_default_keys_omit_those_that_depend_on_the_label_config():
    lines = repr(table({"model": score_model(UTR_CONFIG), "baseline": score_baseline()})).splitlines()
    assert lines[0].split() == ["method", "locus_f1", "locus_precision", "locus_recall", "exon_f1", "base_f1"]
    errors = "missed", "invented", "split", "fused", "in_fusion", "wrong_introns", "wrong_ends"
    assert lines[-1].endswith(f"different meanings: {', '.join(f'gene_{error}_rate' for error in errors)}.")


def test_rows_need_the_same_targets_in_any_order():
    rows = [GENE, [0, 1, 1, 0], [0, 0, 1, 0]]
    report, shuffled = (evaluate(labels, labels, EXON_CONFIG, backend="torch") for labels in (rows, rows[::-1]))
    assert [row["gene_f1"] for row in read_rows(table({"a": report, "b": shuffled}))] == ["1.0", "1.0"]
    assert_rejected(report, evaluate(rows, [GENE, rows[1], rows[1]], EXON_CONFIG), "gene_f1", "another target")
    named = (evaluate(rows, rows, EXON_CONFIG, ids=list(ids)) for ids in ("xyz", "xyw"))
    assert_rejected(*named, "gene_f1", "'z' from 0 to 4 is only in")


def test_the_macro_mean_resamples_data_sets_independently():
    fly = score_rows(120, 280)
    bee = score_rows(140, 60)
    for reports, mean, variance in [((fly, bee), 0.5, 0.21 / 400 + 0.21 / 200), ((fly, fly), 0.3, 2 * 0.21 / 400)]:
        row = read_rows(table({"fly": {"ours": reports[0]}, "bee": {"ours": reports[1]}}, "gene_recall"))[-1]
        assert (row["data_set"], row["method"], row["gene_recall_n"]) == ("macro mean", "ours", "2")
        margin = 1.96 * variance**0.5 / 2
        actual = [float(row[f"gene_recall{suffix}"]) for suffix in ("", "_low", "_high")]
        assert actual == pytest.approx([mean, mean - margin, mean + margin], abs=0.005)


def test_the_macro_mean_of_perfect_rates_has_an_interval():
    row = read_rows(table({name: {"ours": score_rows(20, 0)} for name in ("fly", "bee")}, "gene_recall"))[-1]
    assert (float(row["gene_recall_low"]), row["gene_recall_high"]) == (pytest.approx(1 - 0.161125 / 2**0.5), "1.0")


def test_data_sets_are_rendered_in_every_format():
    half_recall = score_rows(2, 2, details=False)
    zero_recall = score_rows(0, 2, details=False)
    reports = {"f_y": {"ours": half_recall, "other": half_recall}, "<b>": {"ours": zero_recall}}
    scores = pickle.loads(pickle.dumps(table(reports, {"gene_precision": "P", "gene_recall": "R"}, digits=2)))
    assert scores.to_csv().splitlines() == [
        "data_set,method,P,P_low,P_high,P_n,R,R_low,R_high,R_n",
        "f_y,ours,1.0,,,2,0.5,,,4",
        "f_y,other,1.0,,,2,0.5,,,4",
        "<b>,ours,,,,0,0.0,,,2",
        "macro mean,ours,,,,,0.25,,,2",
        "macro mean,other,,,,,,,,",
    ]
    assert scores.to_latex().splitlines()[:10] == [
        r"\begin{tabular}{llrr}",
        r"\toprule",
        r"data\_set & method & P & R \\",
        r"\midrule",
        r"f\_y & ours & 1.00 & 0.50 \\",
        r"f\_y & other & 1.00 & 0.50 \\",
        r"\midrule",
        r"\textless{}b\textgreater{} & ours & n/a & 0.00 \\",
        r"\midrule",
        r"macro mean & ours & n/a & 0.25 \\",
    ]
    assert scores.to_markdown().splitlines()[1::3] == [
        "| :-- | :-- | --: | --: |",
        "| &#60;b&#62; | ours | n/a | 0.00 |",
    ]
    assert "<tr><th>&lt;b&gt;</th><th>ours</th><td>n/a</td>" in scores._repr_html_()
    assert "\nmacro mean  ours     n/a  0.25\n" in repr(scores)
    assert "other has no macro mean, as it has no report for <b>." in repr(scores)


def test_invalid_data_sets_are_rejected():
    report = score_rows(2, 2)
    for reports, message in [
        ({"fly": {"a": report, "b": score_rows(2, 3)}}, "'a' of 'fly' and 'b' of 'fly' are on different sequences"),
        ({"fly": {"a": report}, "bee": report}, "data set 'bee' must be a dict"),
        ({"fly": {"a": report}, "bee": {}}, "data set 'bee' must be a dict"),
        ({"macro mean": {"a": report}}, "rename it"),
    ]:
        with pytest.raises(ValueError, match=message):
            table(reports)


def test_a_false_gene_on_a_contig_without_true_genes_is_comparable(tmp_path):
    def write_genes(name, *sequences):
        rows = (f"{sequence}\t.\tCDS\t11\t19\t.\t+\t0\tParent={sequence}.t\n" for sequence in sequences)
        headers = (f"##sequence-region {sequence} 1 100\n" for sequence in sequences)
        (tmp_path / name).write_text("".join(["##gff-version 3\n", *headers, *rows]))
        return tmp_path / name

    reference = write_genes("reference.gff3", "chr1", "chr2")
    exact = evaluate(reference, reference)
    eager = evaluate(write_genes("eager.gff3", "chr1", "chr2", "unplaced"), reference)
    rows = read_rows(table({"exact": exact, "eager": eager}, "locus_precision"))
    assert [float(row["locus_precision"]) for row in rows] == [1, 2 / 3]
    assert_rejected(evaluate(reference, reference, sequences=["chr1"]), eager, "locus_f1", "'chr2'.* was not scored")
