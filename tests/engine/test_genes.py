"""Gene records, strands, and the notes on the data."""

import numpy as np
import pandas as pd
import pytest
from helpers import load_case

from gtbench_torch import LabelConfig, evaluate

CONFIG = LabelConfig(background_label=0, exon_label=1, intron_label=2, splice_donor_label=3, splice_acceptor_label=4)
pytestmark = pytest.mark.filterwarnings("ignore:.*malformed")


def evaluate_tracks(preds, target, **options):
    rows = ([[".EiDA".index(letter) for letter in row] for row in track.split()] for track in (preds, target))
    return evaluate(*rows, CONFIG, **options)


def test_per_gene_reports_each_outcome():
    target = "EE.EiE..EE..EiiiE.E.EE.EiE..EiiE.."
    preds_ = "EE.EiE......E...E.EiEE.EiEE.EEiE.."
    frame = pd.DataFrame(evaluate_tracks(preds_, target, ids=["x"], unit="gene").per_gene)
    assert frame["outcome"].tolist() == ["correct", "missed", "split", "fused", "fused", "wrong_ends", "wrong_introns"]
    first = frame.iloc[0]
    assert first[["id", "start", "end", "exon_count", "exact_exons", "correct"]].tolist() == ["x", 3, 6, 2, 2, True]
    assert frame["transcript_match_class"].tolist()[:2] == ["exact", "missed"]
    assert frame["boundary_shift_total"].tolist() == [0, 0, 0, 0, 0, 1, 1]
    with pytest.raises(ValueError, match="per_gene needs GENE_MATCH"):
        _ = evaluate_tracks(preds_, target, metrics=["STRUCTURAL_COHERENCE"]).per_gene


def test_reversed_row_is_scored_5_to_3_with_input_coordinates():
    preds = "..EEAiDEE.."
    target = "...EAiDEE.."
    report = evaluate_tracks(preds, target, reverse=True)
    assert report.to_dict() == evaluate_tracks(preds[::-1], target[::-1]).to_dict()
    coherence = report.to_dict()["STRUCTURAL_COHERENCE"]
    assert coherence["boundary_shift_offsets"] == [{"offset": 1, "position": "terminal"}]
    assert coherence["splice_site_results"]["both_correct"] == 1
    report = evaluate_tracks(preds + "...", target + "...", reverse=True, mask=[np.arange(14) > 0])
    assert [report.per_gene[name] for name in ("start", "end", "reverse")] == [[3], [9], [True]]
    assert [report.per_sequence[name] for name in ("start", "end")] == [[1], [14]]


@pytest.mark.parametrize(
    ("preds", "target", "expected_text", "suggested_options"),
    [
        (".EDAEEEE.", ".EDAE....", "exactly 3 bases off (1 of 1)", {"stop_codon": "either"}),
        (".E.EDAE.", ".E.EDAE.", "hold several genes", {"unit": "gene"}),
        ("E. .E .E.", "E. .E .E.", "Most genes are truncated by the edge of a row (2 of 3)", {"truncated": "score"}),
        (".EAiDE.", ".EAiDE.", "junctions are malformed (2 of 2", {"reverse": True}),
    ],
)
def test_each_note_appears_alone_and_its_advice_removes_it(preds, target, expected_text, suggested_options):
    (note,) = evaluate_tracks(preds, target, details=False).notes
    assert expected_text in note
    assert all(option in note for option in suggested_options)
    assert evaluate_tracks(preds, target, **suggested_options).notes == []


@pytest.mark.parametrize("family", ["REGION_DISCOVERY", "GENE_MATCH"])
def test_a_target_without_exons_gets_a_note(family):
    (note,) = evaluate_tracks(".E.", ".i.", metrics=[family]).notes
    assert "holds no exon" in note
    assert evaluate_tracks("...", ".E.", metrics=[family]).notes == []
    (note,) = evaluate_tracks(".E.", ".E.", metrics=[family], mask=[[False] * 3]).notes
    assert note.startswith("No position was scored")


def test_stop_codon_note_on_real_predictions(shared):
    case = load_case(shared, "real_tiberius")
    exact, tolerant = (
        evaluate(case.preds, case.target, LabelConfig(**case.label_config), terminal_tolerance=bases)
        for bases in (0, 3)
    )
    assert [report.to_dict()["GENE_MATCH"]["gene"]["tp"] for report in (exact, tolerant)] == [35, 325]
    assert ["stop codon" in note for note in exact.notes] == [True]
    assert tolerant.notes == exact.notes  # the other families still suffer
    assert evaluate(case.preds, case.target, LabelConfig(**case.label_config), stop_codon="either").notes == []


@pytest.mark.parametrize("option", [{"terminal_tolerance": -1}, {"truncated": "drop"}, {"unit": "genes"}])
def test_invalid_options_raise(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        evaluate_tracks("E", "E", **option)
