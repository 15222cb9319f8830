"""Saved reports of an epoch with a decoder and a reference, in each version of the format.

``stored/saved_reports/N`` holds version N, and is never written again. Commit 8c47423 wrote ``1``, and commit
531e22e ``1/confidences``, whose reports also have the genes' confidences. For a new version, run this file with its
number.
"""

import gzip
import json
import os
import sys
import tempfile
from pathlib import Path

import pytest
from compat.test_stored_genome import SIMULATION_CONFIG, update_metric, write_genome_files
from helpers import assert_contains

import gtbench_torch as gt
from gtbench_torch._report import storage

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "stored/saved_reports"
CASES = "totals", "details"


def collect_outputs(report, case, version):
    """Return the results of `report` that a saved report of `version` keeps, as JSON data."""
    outputs = {"scalars": report.scalars}
    if case == "details":
        outputs |= {"per_gene": report.per_gene, "errors": dict(report.errors())}
    if case == "details" and version > 1:
        outputs["by biotype"] = report.breakdown("biotype")
    return json.loads(json.dumps(outputs))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["1/confidences", *map(str, range(1, storage.VERSION + 1))])
def test_saved_report_reproduces_its_results_and_can_be_saved_again(name, case, tmp_path):
    version = int(name.partition("/")[0])
    path = FIXTURE_DIRECTORY / name / f"{case}.json.gz"
    assert json.loads(gzip.decompress(path.read_bytes()))["version"] == version
    expected = json.loads(gzip.decompress(path.with_name("results.gz").read_bytes()))[case]
    report = gt.Report.load(path)
    assert_contains(collect_outputs(report, case, version), expected)
    report.save(tmp_path / "report.json")
    assert_contains(collect_outputs(gt.Report.load(tmp_path / "report.json"), case, version), expected)


def write_fixtures(version):
    (directory := FIXTURE_DIRECTORY / str(version)).mkdir(parents=True)
    write_genome_files()
    reference = Path("genes.gff3")
    reference.write_text(reference.read_text().replace("ID=g1.", "biotype=protein_coding;ID=g1."))
    results = {}
    for case in CASES:
        decoder = gt.Decoder(SIMULATION_CONFIG)
        metric = gt.GeneStructureMetrics(SIMULATION_CONFIG, "all", decoder=decoder, details=case == "details")
        report = update_metric(gt.Stitched(metric, reference)).report()
        report.save(directory / f"{case}.json.gz")
        results[case] = collect_outputs(report, case, version)
    (directory / "results.gz").write_bytes(gzip.compress(json.dumps(results).encode(), mtime=0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        write_fixtures(int(sys.argv[1]))
