"""`GenomeWindows` with ``regions``, from triples and from BED files."""

import gzip
import pickle
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from gtbench_torch import GenomeWindows, LabelConfig, Stitched, read_annotation

TIBERIUS = LabelConfig.preset("tiberius")
CASE = Path(__file__).parents[1] / "cases/wrong_first_phase"
BED = "two\t20\t23\none\t8\t15\none\t3\t8\none\t30\t40\none\t31\t33\n"
#: The (name, start, end) of each window of length 8 in the regions of BED, on one strand.
EXPECTED_WINDOWS = [("one", 3, 11), ("one", 7, 15), ("one", 30, 38), ("one", 34, 40), ("two", 20, 23)]


@pytest.fixture
def fasta(tmp_path):
    (tmp_path / "genome.fa").write_text("".join(f">{name}\n{'ACGT' * 10}\n" for name in ("one", "two", "track")))
    return tmp_path / "genome.fa"


def get_window_intervals(fasta, regions, **options):
    windows = GenomeWindows(fasta, None, TIBERIUS, length=8, regions=regions, strands="+", **options)
    return [(item["ids"], item["starts"], item["starts"] + int(item["mask"].sum())) for item in windows]


@pytest.mark.parametrize(
    "content",
    [
        BED.encode(),
        gzip.compress(BED.encode(), mtime=0),
        BED.replace("\n", "\r\n").encode("utf-8-sig"),
        BED.replace("\t", "  ").strip().encode(),
        ('browser position one:1-9\ntrack name="a b"\n# 1 2\n\n' + BED.replace("\n", "\ta name\t0\t-\n \n")).encode(),
    ],
)
def test_bed_file_is_read_in_any_encoding_and_layout(fasta, content):
    (bed := fasta.with_name("regions.bed")).write_bytes(content)
    assert get_window_intervals(fasta, bed) == get_window_intervals(fasta, str(bed)) == EXPECTED_WINDOWS


def test_a_sequence_may_be_named_track(fasta):
    (bed := fasta.with_name("regions.bed")).write_text("track\t0\t5\n")
    assert get_window_intervals(fasta, bed) == [("track", 0, 5)]


def test_regions_and_sequences_are_intersected(fasta):
    triples = [(name, int(start), int(end)) for name, start, end in map(str.split, BED.splitlines())]
    assert get_window_intervals(fasta, iter(triples)) == EXPECTED_WINDOWS
    assert get_window_intervals(fasta, triples, sequences=["track", "two"]) == EXPECTED_WINDOWS[-1:]
    assert (
        get_window_intervals(fasta, triples, sequences=["two", "one"]) == EXPECTED_WINDOWS[-1:] + EXPECTED_WINDOWS[:-1]
    )


def test_region_windows_match_the_full_sequence_and_are_padded():
    files = (CASE / "genome.fa", CASE / "genes.gff3", TIBERIUS)
    regions = [("ctg1", 200, 460), ("ctg1", 720, 750)]
    full_windows = list(GenomeWindows(*files, length=20_000))
    windows = pickle.loads(pickle.dumps(GenomeWindows(*files, length=128, stride=100, regions=regions)))
    expected = [(200, 128), (300, 128), (400, 60), (720, 30)]
    expected += [(start + size - 1, size) for start, size in expected]
    for item, (start, size) in zip(windows, expected, strict=True):
        assert (item["starts"], item["n_windows"]) == (start, 4)
        assert item["mask"].tolist() == [True] * size + [False] * (128 - size)
        full_window = full_windows[item["flipped"]]
        offset = abs(start - full_window["starts"])
        for key, padding in ("dna", 4), ("target", 0):
            assert item[key].tolist() == full_window[key][offset : offset + size].tolist() + [padding] * (128 - size)


def test_stitched_finds_the_genes_inside_the_regions():
    reference = read_annotation(CASE / "genes.gff3")
    regions = [("ctg1", 100, 680), ("ctg1", 960, 1250)]
    metric = Stitched(TIBERIUS, reference=reference)
    for batch in DataLoader(GenomeWindows(CASE / "genome.fa", reference, TIBERIUS, length=128, regions=regions), 5):
        metric.update(20 * torch.eye(15)[batch["target"]], **batch)
    assert [transcript.cds for transcript in metric.predictions().transcripts] == [
        reference.transcripts[index].cds for index in (0, 1, 3)
    ]


@pytest.mark.parametrize(
    ("regions", "message"),
    [
        ([], "at least one region"),
        ([("ONE", 0, 5)], "regions holds 'ONE', which is not in .*did you mean 'one'"),
        ([("one", 0, 41)], "regions reaches base 41 of 'one', past its end at 40"),
        ([("two", 0, 5)], "no region on any of the sequences"),
        ([("one", 5, 5)], "the start 5 is not before the end 5"),
        ([("one", -1, 5)], "negative"),
        ([("one", 0, 2**70)], "beyond any sequence"),
        ([("one", 0.5, 5)], "whole numbers"),
        (("one", 0, 5), r"a list of \(name, start, end\)"),
        ("# nothing\n", "regions.bed has none"),
        ("one\t0\t5\n\none\t9\t7\n", "line 3: the start 9 is not before the end 7"),
        ("one\t0\t5\none:7-9\n", "line 2: a BED row has a name, a start and an end"),
    ],
)
def test_invalid_regions_raise_a_specific_error(fasta, regions, message):
    if isinstance(text := regions, str):
        (regions := fasta.with_name("regions.bed")).write_text(text)
    with pytest.raises(ValueError, match=message):
        get_window_intervals(fasta, regions, sequences=["one"])
