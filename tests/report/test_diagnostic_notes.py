"""Diagnostic notes for scores near 0.

Reads shared/data/bend_genes, shared/data/arabidopsis, shared/data/human and shared/data/genomes.
"""

import pickle

import numpy as np
import pytest
import torch
from genome_cases import BEND, FLY, load_bend_rows

from gtbench_torch import GeneStructureMetrics, LabelConfig, Report, Stitched, evaluate, read_annotation
from gtbench_torch._report.diagnostics import diagnose_input_errors

TIBERIUS = LabelConfig.preset("tiberius")


def get_diagnosis(report, use_records=True, families=None):
    """Return the diagnostic note of `report` from the counts of `families` only, and its records if `use_records`."""
    counts = {name: report.family_counts[name] for name in families or report.family_counts}
    return diagnose_input_errors(report.label_config, counts, report.records if use_records else None)["cause"]


def assert_no_diagnosis(report):
    assert get_diagnosis(report) is get_diagnosis(report, use_records=False) is None
    assert [get_diagnosis(report, False, [name]) for name in report.family_counts] == [None] * len(report.family_counts)


def evaluate_with_torch(preds, target, config, **options):
    return evaluate(preds, target, config, backend="torch", **options)


@pytest.fixture(scope="module")
def plant_tracks(shared):
    with np.load(shared / "data/arabidopsis/scores.npz") as file:
        return file["log_probs"].argmax(-1), file["targets"].astype(np.int64)


@pytest.fixture(scope="module")
def human_tracks(shared):
    preds = load_bend_rows(shared, "augustus")
    target = load_bend_rows(shared, "ground_truth")
    names = list(target)[:120]
    return [preds[name] for name in names], [target[name] for name in names]


@pytest.mark.parametrize("details", [False, True])
def test_inverted_mask_is_diagnosed(details, tmp_path):
    target = torch.tensor([[0, 1, 2, 1, 0, -100]])
    metric = GeneStructureMetrics(FLY, ignore_index=-100, details=details, backend="torch")
    stitched = Stitched(metric)
    assert metric.report().notes == stitched.report().notes == []
    metric.update(target.clamp(min=0), target, mask=target == -100)
    stitched.update(target.clamp(min=0), target, mask=target == -100, ids="a", starts=[0])
    metric.report().save(tmp_path / "report.json")
    for report in (
        Report.load(tmp_path / "report.json"),
        pickle.loads(pickle.dumps(stitched.report())),
        evaluate_with_torch(target.clamp(min=0), target, FLY, mask=target == -100, ignore_index=-100, details=details),
    ):
        assert ["mask is inverted" in note for note in report.notes] == [True]
    metric.reset()
    assert metric.report().notes == []
    padded = evaluate_with_torch(target.clamp(min=0), target.clamp(min=0), FLY, mask=target == -100, details=details)
    assert ["mask is inverted" in note for note in padded.notes] == [True]


@pytest.mark.parametrize("shift", [1, -1, 3])
def test_shifted_predictions_are_diagnosed(human_tracks, shift):
    report = evaluate_with_torch([np.roll(row, shift) for row in human_tracks[0]], human_tracks[1], BEND)
    assert any("off by one base" in note for note in report.notes)
    assert (
        get_diagnosis(report, False, ["REGION_DISCOVERY"])
        == get_diagnosis(report, True, ["GENE_MATCH"])
        == get_diagnosis(report)
    )
    assert "shifted by a base" in get_diagnosis(report, False, ["GENE_MATCH"])


def test_shift_is_diagnosed_in_raw_scores_and_in_a_single_gene(plant_tracks):
    assert "off by one base" in get_diagnosis(
        evaluate_with_torch(np.roll(plant_tracks[0], 1, axis=1), plant_tracks[1], TIBERIUS)
    )
    gene = np.repeat([0, 1, 2, 1, 2, 1, 0], 9)
    assert "off by one base" in get_diagnosis(evaluate_with_torch([np.roll(gene, 1)], [gene], FLY))


def test_reversed_minus_strand_is_diagnosed(human_tracks, plant_tracks):
    report = evaluate_with_torch([row[::-1] for row in human_tracks[0]], human_tracks[1], BEND)
    assert any("only when read backwards" in note for note in report.notes)
    assert "not flipped back" in get_diagnosis(report, use_records=False)
    for preds in plant_tracks:  # the plus strand is correctly oriented
        assert "only when read backwards" in get_diagnosis(
            evaluate_with_torch([preds[0], preds[1, ::-1]], list(plant_tracks[1]), TIBERIUS)
        )


@pytest.mark.parametrize("preset", ["tiberius", "annevo15"])
@pytest.mark.parametrize("model", ["tiberius5", "annevo"])
def test_five_channels_with_a_fifteen_class_config_are_diagnosed(shared, model, preset):
    annotation = read_annotation(shared / "data/human/augustus.gtf")
    name = annotation.sequence_names[0]
    end = max(transcript.exons[-1][1] for transcript in annotation.transcripts)
    preds, target = (
        torch.stack([tracks.labels(name, 0, end + 9, strand) for strand in "+-"])
        for tracks in (annotation.tracks(LabelConfig.preset(ids), fine=True) for ids in (model, preset))
    )
    scores = torch.eye(5)[preds.long()]
    report = evaluate_with_torch(scores, target, LabelConfig.preset(preset), reverse=[False, True])
    if (model, preset) == ("annevo", "annevo15"):  # the first five ids have the same roles in both
        assert report.scalars["gene_f1"] == 1 and get_diagnosis(report) is None
    else:
        assert "5 channels" in get_diagnosis(report) == get_diagnosis(report, use_records=False)
        assert not any("decoder" in note for note in report.notes)


def test_real_scores_get_no_diagnosis(shared, plant_tracks):
    assert_no_diagnosis(evaluate_with_torch(*plant_tracks, TIBERIUS))
    target = load_bend_rows(shared, "ground_truth")
    for method in ("augustus", "segmentnt", "tiberius"):
        assert_no_diagnosis(evaluate_with_torch(load_bend_rows(shared, method), target, BEND))
    helixer = LabelConfig.preset("helixer")
    genes = read_annotation(shared / "data/genomes/helixer_rice/helixerpost.gff3")
    with np.load(shared / "data/genomes/helixer_rice/scores.npz") as file:
        rice = file["classes"].argmax(-1)
    plus, minus = (genes.tracks(helixer).labels(genes.sequence_names[0], 0, rice.shape[1], strand) for strand in "+-")
    assert_no_diagnosis(evaluate_with_torch(rice, torch.stack([plus, minus.flip(0)]), helixer))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "files",
    [
        ("arabidopsis/augustus.gtf.gz", "arabidopsis/braker.gtf.gz"),
        ("arabidopsis/genemark.gtf.gz", "arabidopsis/braker.gtf.gz"),
        ("human/augustus.gtf", "human/refseq.gtf"),
        ("genomes/fly_2L/augustus.gtf.gz", "genomes/fly_2L/flybase.gff3.gz"),
    ],
)
def test_real_annotations_get_no_diagnosis(shared, files):
    assert_no_diagnosis(evaluate(*(shared / "data" / name for name in files)))
