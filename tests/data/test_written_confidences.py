"""Confidences in a `Transcript`, and in the score column of GFF3 and GTF."""

import pickle
from pathlib import Path

import pytest
from commands import run_gffread

from gtbench_torch import Annotation, read_annotation
from gtbench_torch._limits import LIMITS
from gtbench_torch.data import Transcript

EXONS = ((0, 10), (20, 30), (40, 50))
CDS = ((2, 10), (20, 27))
WITHOUT_CONFIDENCE = Transcript("g", "+", EXONS, CDS, "g", "c")
WITH_CONFIDENCE = WITHOUT_CONFIDENCE._replace(confidence=0.123456789, exon_confidences=(0.25, 1.0, 1.5e-7))
TRANSCRIPTS = [
    WITH_CONFIDENCE,
    Transcript("g", "+", EXONS[::2], (), "better", "c", confidence=0.5, exon_confidences=(0.0, 0.75)),
    Transcript("g", "+", EXONS[:2], CDS, "none", "c"),
    Transcript("g", "-", EXONS, CDS, "minus", "d", confidence=0.0),
]


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def get_confidences(annotation):
    return [(transcript.confidence, transcript.exon_confidences) for transcript in annotation.transcripts]


def test_confidences_do_not_affect_equality_hash_or_order():
    assert (
        WITH_CONFIDENCE == WITHOUT_CONFIDENCE
        and len({WITH_CONFIDENCE, WITHOUT_CONFIDENCE}) == 1
        and WITH_CONFIDENCE <= WITHOUT_CONFIDENCE <= WITH_CONFIDENCE
    )
    assert not (
        WITH_CONFIDENCE != WITHOUT_CONFIDENCE
        or WITH_CONFIDENCE < WITHOUT_CONFIDENCE
        or WITH_CONFIDENCE > WITHOUT_CONFIDENCE
    )
    assert WITH_CONFIDENCE != WITH_CONFIDENCE._replace(cut_at_end=True) > WITH_CONFIDENCE
    copy = pickle.loads(pickle.dumps(Annotation.from_transcripts("made", [WITH_CONFIDENCE, WITHOUT_CONFIDENCE])))
    assert get_confidences(copy) == [(WITH_CONFIDENCE.confidence, WITH_CONFIDENCE.exon_confidences), (None, ())]


@pytest.mark.parametrize("name", ["out.gff3", "out.gtf"])
@pytest.mark.parametrize("block_length", [1, 1 << 20])
def test_confidences_round_trip_through_the_score_column(name, block_length):
    LIMITS.annotation_block_length = block_length
    Annotation.from_transcripts("made", [WITH_CONFIDENCE._replace(id="t"), *TRANSCRIPTS[1:]]).write(name)
    rows = [line.split("\t") for line in Path(name).read_text().splitlines() if "\t" in line]
    assert [row[5] for row in rows[:2]] == ["0.5", "0.123457"]
    child_rows = [row for row in rows[2:] if '"t"' in row[8] or row[8] == "Parent=t"]
    assert {(int(row[3]) // 20, row[5]) for row in child_rows} == {(0, "0.25"), (1, "1"), (2, "1.5e-07")}
    assert {row[5] for row in rows if "none" in row[8]} == {"."}
    expected = [(0.123457, (0.25, 1.0, 1.5e-7)), (0.5, (0.0, 0.75)), (None, ()), (0.0, ())]
    assert get_confidences(read_annotation(name)) == expected
    assert run_gffread(name).stdout.count("\texon\t") == 10


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("gtbench_torch", "AUGUSTUS", (None, ())),
        ("\t0.25\t", "\thigh\t", (0.123457, ())),
        ("\t0.123457\t", "\t900\t", (None, WITH_CONFIDENCE.exon_confidences)),
        ("\n", "\r\n", (0.123457, WITH_CONFIDENCE.exon_confidences)),
    ],
)
def test_other_score_values_are_not_read_as_confidences(old, new, expected):
    Annotation.from_transcripts("made", [WITH_CONFIDENCE]).write("out.gtf")
    Path("out.gtf").write_bytes(Path("out.gtf").read_text().replace(old, new).encode())
    assert get_confidences(read_annotation("out.gtf")) == [expected]
