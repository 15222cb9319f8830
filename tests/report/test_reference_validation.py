"""Misuse of ``Stitched(reference=...)`` that would silently give wrong scores if it were not rejected."""

import warnings

import pytest
import torch

from gtbench_torch import GeneMatch, LabelConfig, Report, Stitched, compare, read_annotation

CONFIG = LabelConfig(background_label=0, cds_label=1, intron_label=2)
GENES = [("c", 2, 8, "+"), ("c", 12, 18, "+"), ("c", 22, 28, "-")]


@pytest.fixture
def make_stitched(tmp_path):
    def build_metric(genes=GENES, name="t"):
        rows = (
            f"{sequence}\t.\tCDS\t{start + 1}\t{end}\t.\t{strand}\t0\tParent={name}{index}\n"
            for index, (sequence, start, end, strand) in enumerate(genes)
        )
        (path := tmp_path / "genes.gff3").write_text("".join(rows))
        return Stitched(GeneMatch(CONFIG, details=True), reference=read_annotation(path))

    return build_metric


def make_track(*genes):
    labels = torch.zeros(1, 30, dtype=torch.int64)
    for start, end in genes:
        labels[0, start:end] = 1
    return labels


PLUS = make_track((2, 8), (12, 18))
MINUS = make_track((22, 28)).flip(1)


def test_minus_strand_windows_without_a_strand_flag_are_rejected(make_stitched):
    metric = make_stitched()
    metric.update(torch.cat([PLUS, MINUS]), ids="c", starts=[0, 29])
    metric.update(PLUS, ids="d", starts=[0], reverse=True)  # the flags of "d" do not apply to "c"
    for get_results in (metric.compute, metric.report, metric.predictions):
        with pytest.raises(ValueError, match="'c' came with no strand.* has 1 minus-strand transcript.*flipped="):
            get_results()


@pytest.mark.parametrize(
    "batches",
    [
        [(MINUS, 29, {"flipped": True}), (PLUS, 0, {})],
        [(MINUS.flip(1), 0, {"reverse": True}), (PLUS, 0, {})],
        [(PLUS, 0, {"flipped": False})],
        [(PLUS[:, :22], 0, {})],
    ],
    ids=["flipped", "reverse", "plus alone is meant", "no minus gene there"],
)
def test_windows_with_an_unambiguous_strand_are_accepted(make_stitched, batches):
    metric = make_stitched()
    for preds, start, flags in batches:
        metric.update(preds, ids="c", starts=[start], **flags)
    with warnings.catch_warnings(action="error"):
        assert metric.compute()["locus_f1"] == 1


def update_and_report(metric):
    metric.update(PLUS, PLUS, ids="c", starts=[0], flipped=False)
    return metric.report()


def test_levels_against_two_references_are_not_compared(make_stitched, tmp_path):
    update_and_report(make_stitched([*GENES, ("c", 12, 15, "+")])).save(tmp_path / "saved.json")
    baseline = update_and_report(make_stitched())
    with_isoform = Report.load(tmp_path / "saved.json")
    with pytest.raises(ValueError, match=r"different references.* 'c' from 12 to 15 \(\+\) is only in that of b"):
        compare(baseline, with_isoform, "transcript_recall")
    assert compare(baseline, with_isoform, "gene_f1").difference == 0  # gene_f1 depends only on the target


def test_references_may_differ_in_names_and_in_what_was_not_scored(make_stitched):
    other = make_stitched([*GENES, ("d", 2, 8, "+"), ("c", 40, 46, "+")], name="other")
    assert compare(update_and_report(make_stitched()), update_and_report(other), "transcript_recall").difference == 0
