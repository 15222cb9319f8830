"""All outcomes of a gene in the main scores, the confusion matrix of roles, and breakdowns by the genes' properties."""

import numpy as np
import pytest

from gtbench_torch import LabelConfig, Report, compare, evaluate, table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CONFIG = LabelConfig(background_label=0, exon_label=1, intron_label=2)
GENE = [0, 1, 1, 2, 2, 2, 1, 1, 0, 0, 0]
PREDICTIONS = {
    "correct": GENE,
    "missed": [0] * 11,
    "split": [0, 1, 1, 0, 0, 0, 1, 1, 0, 0, 0],
    "wrong_ends": [0, 0, 1, 2, 2, 2, 1, 1, 0, 0, 0],
    "wrong_introns": [0, 1, 1, 1, 2, 2, 1, 1, 0, 0, 0],
    "invented": [0, 1, 1, 2, 2, 2, 1, 1, 0, 1, 0],
}
#: Each gene's id, biotype, strand, DNA, and whether it is predicted.
GENES = [
    ("a1", "protein_coding", "+", "ATATATATAT", True),
    ("a2", "protein_coding", "-", "gcgcgcATAT", False),
    ("b1", "lncRNA", "+", "GCGNNNNNAT", True),
    ("b2", "lncRNA", "+", "NNNNNNNNNN", False),
    ("b3", "lncRNA", "-", "ATATATATAT", False),
]


def score_outcomes(**counts):
    rows = [PREDICTIONS[outcome] for outcome, count in counts.items() for _ in range(count)]
    return evaluate(rows, [GENE] * len(rows), CONFIG, metrics="all")


def test_printed_report_and_table_show_each_outcome():
    report = score_outcomes(correct=4, missed=2, split=20, wrong_ends=6, wrong_introns=3, invented=5)
    expected = {"missed": 2 / 40, "split": 20 / 40, "fused": 0, "wrong_ends": 6 / 40, "wrong_introns": 3 / 40}
    expected["invented"] = 5 / 63
    printed = dict(line.split()[:2] for line in repr(report).splitlines() if line.startswith("gene_"))
    row = dict(zip(*(line.split(",") for line in table({"it": report}).to_csv().splitlines()), strict=True))
    for outcome, rate in expected.items():
        key = f"gene_{outcome}_rate"
        assert printed[key] == f"{rate:.3f}"
        assert float(row[f"{key}_low"]) <= float(row[key]) == rate < float(row[f"{key}_high"])


def test_listed_outcomes_are_resampled_like_counted_ones():
    report = score_outcomes(correct=200, missed=100, wrong_ends=100)
    bounds = report.compute_confidence_intervals()
    assert bounds["gene_wrong_ends_rate"] == pytest.approx(bounds["gene_missed_rate"], abs=0.008)
    shuffled = score_outcomes(wrong_ends=100, missed=100, correct=200)
    assert shuffled.compute_confidence_intervals() == bounds
    result = compare(
        report, score_outcomes(correct=200, missed=100, wrong_introns=4, wrong_ends=96), "gene_wrong_ends_rate"
    )
    assert result.difference == pytest.approx(0.01) and 0 <= result.low < result.high < 0.025


def test_confusion_matrix_is_indexed_by_role():
    report = score_outcomes(split=2, wrong_introns=1)
    matrix = report.confusion_matrix()
    assert (matrix["INTRON", "NONCODING"], matrix["INTRON", "EXON"], matrix["EXON", "INTRON"]) == (6, 1, 0)
    assert report.confusion_matrix(normalize=True)["INTRON"].values.sum() == pytest.approx(1)
    assert "GT \\ predicted" in repr(matrix)
    with pytest.raises(ValueError, match="no NUCLEOTIDE_CLASSIFICATION"):
        evaluate([GENE], [GENE], CONFIG, metrics=["GENE_MATCH"]).confusion_matrix()


@pytest.fixture(scope="module")
def annotation_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("genes")
    for name in ("reference", "predicted"):
        (directory / f"{name}.gtf").write_text(
            "".join(
                f"chr1\t.\texon\t{20 * index + 11}\t{20 * index + 20}\t.\t{strand}\t.\t"
                f'gene_id "{gene_id}"; transcript_id "{gene_id}.1"; gene_biotype "{biotype}";\n'
                for index, (gene_id, biotype, strand, _, is_predicted) in enumerate(GENES)
                if is_predicted or name == "reference"
            )
        )
    return evaluate(directory / "predicted.gtf", directory / "reference.gtf", evaluation_scope="transcript_exon")


def get_recalls(columns):
    return list(zip(next(iter(columns.values())), columns["n_genes"], columns["gene_recall"], strict=True))


def test_breakdown_by_biotype_and_strand(annotation_report, tmp_path):
    annotation_report.save(tmp_path / "report.json")
    for report in (annotation_report, Report.load(tmp_path / "report.json")):
        assert get_recalls(report.breakdown("biotype")) == [("protein_coding", 2, 1 / 2), ("lncRNA", 3, 1 / 3)]
        assert get_recalls(report.breakdown("strand")) == [("+", 3, 2 / 3), ("-", 2, 0)]
    with pytest.raises(ValueError, match="needs a report with a reference"):
        score_outcomes(correct=1).breakdown("biotype")


def test_breakdown_by_gc_content(annotation_report, tmp_path):
    letters = "".join("C" * 10 + gene[3] for gene in GENES)
    (tmp_path / "genome.fa").write_text(f">chr1\n{letters}\n")
    for genome in ({"chr1": letters}, {"chr1": letters.encode()}, tmp_path / "genome.fa"):
        columns = annotation_report.breakdown("gc_content", genome=genome)
        assert get_recalls(columns) == [("0–30%", 2, 0.5), ("60–65%", 2, 0.5), ("unknown", 1, 0)]
    assert annotation_report.breakdown("gc_content", [50], genome=genome)["gc_content"][:2] == ["0–50%", "50–100%"]
    for genome, message in [(None, "needs the DNA"), ({"chr2": letters}, "lacks"), ({"chr1": letters[:95]}, "lacks")]:
        with pytest.raises(ValueError, match=message):
            annotation_report.breakdown("gc_content", genome=genome)


def test_breakdown_by_gene_ids(annotation_report):
    by_prefix = annotation_report.breakdown(gene_groups=lambda gene_id: gene_id[0])
    assert get_recalls(by_prefix) == [("a", 2, 1 / 2), ("b", 3, 1 / 3)]
    groups = {"a1": "kinase", "b1": "kinase", "unscored": "other"}
    for columns in (annotation_report.breakdown(groups), annotation_report.breakdown(gene_groups=groups)):
        assert get_recalls(columns) == [("kinase", 2, 1), (None, 3, 0)]
    assert np.array(annotation_report.breakdown({"chr1": "autosome"})["gene_recall"]) == 2 / 5
    for options, message in [({}, "either by="), ({"gene_groups": {"A1": 0}}, "no id of a scored gene; .* 'a1'")]:
        with pytest.raises(ValueError, match=message):
            annotation_report.breakdown(**options)
