"""Pickles of a report, and of the objects that it returns, reference only public paths."""

import pytest
import torch
from helpers import pickle_round_trip

import gtbench_torch as gt

GFF = "".join(
    f'chr1\t.\t{kind}\t{start}\t{end}\t.\t+\t0\tgene_id "g{start // 20}"; transcript_id "t{start // 20}";\n'
    for start, end in ((4, 9), (24, 29))
    for kind in ("exon", "CDS")
)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    (path := tmp_path_factory.mktemp("reference") / "genes.gtf").write_text(GFF)
    config = gt.LabelConfig(background_label=0, cds_label=1, intron_label=2, evaluation_scope="cds")
    inner = gt.GeneStructureMetrics(config, "all", details=True, backend="torch")
    metric = gt.Stitched(inner, reference=gt.read_annotation(path))
    target = torch.tensor([([0] * 3 + [1] * 6 + [0] * 11) * 2])
    metric.update(target * (torch.arange(40) < 20), target, ids=["chr1"], starts=[0], reverse=False)
    return metric.report()


def test_pickled_report_preserves_results_and_gene_ids(report):
    restored_report = pickle_round_trip(report)
    assert repr(restored_report.to_dict()) == repr(report.to_dict())
    assert restored_report.per_gene["gene_id"] == ["g0", "g1"]


def test_tables_errors_transitions_and_comparisons_round_trip_through_pickle(report):
    table = gt.table({"mine": report})
    assert pickle_round_trip(table).to_csv() == table.to_csv()
    assert pickle_round_trip(report.errors()).to_bed() == report.errors().to_bed() != ""
    for value in (table, report.transitions("spurious"), gt.compare(report, report, "gene_recall")):
        assert repr(pickle_round_trip(value)) == repr(value)
