"""GFF3, GTF and BED text: key case, comments, quoted cells, and the limits on lines and compression."""

import csv
import gzip
import tracemalloc
from pathlib import Path

import pytest

from gtbench_torch import _files, read_annotation
from gtbench_torch.data._regions import read_regions

ROW = "c\tx\tCDS\t1\t9\t.\t+\t0\t"


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_bed(path):
    return {name: list(zip(*sides, strict=True)) for name, sides in read_regions(path).items()}


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ("Parent=t;parent=x", "t"),
        ("PARENT=x;Parent=t", "t"),
        ("parent=t", "t"),
        ("ID=c;parent=t", "t"),
        ("ID=t;id=x", "t"),
        ("id=t", "t"),
        ('transcript_id "t"; parent "x"; id "y"; Transcript_id "z";', "t"),
        ('transcript_id "t"; # renamed; transcript_id "old"', "t"),
        ('transcript_id "t";#score=1; transcript_id "old"', "t"),
        ('transcript_id "t" #a; transcript_id "old" # b', "t"),
        ('transcript_id t # was "old"', "t"),
        ('note "a # b"; transcript_id "t; # 1"; # "c"', "t; # 1"),
        ("note #1; transcript_id t", "t"),
        ('Parent=t # was "old"', "t"),
        ('Note=5" # long;Parent=t # a comment', "t"),
    ],
)
def test_only_the_standard_attribute_names_the_transcript(attributes, expected):
    Path("genes").write_text(f"{ROW}{attributes}\n")
    assert [transcript.id for transcript in read_annotation("genes").transcripts] == [expected]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL])
@pytest.mark.parametrize("name", ["genes.gff3", "genes.gtf"])
def test_quoted_cells_in_an_annotation_are_parsed(name, quoting):
    annotation = read_annotation(Path(__file__).parents[1] / "cases/references/gene_segment_ends/genes.gff3")
    annotation.write(name)
    lines = ["##sequence-region chr22 1 600", '# a "comment"', "", *Path(name).read_text().splitlines()]
    rows = [[int(cell) if cell.isdigit() else cell for cell in (line + "\t" * 8).split("\t")[:9]] for line in lines]
    with Path(name).open("w", newline="") as file:
        csv.writer(file, "excel-tab", quoting=quoting).writerows(rows)
    saved = read_annotation(name)
    assert (saved.transcripts, saved.sequence_lengths) == (annotation.transcripts, {"chr22": 600})


def test_bed_reader_parses_quoted_cells_and_skips_empty_regions():
    Path("a.bed").write_text('"track name=""a"""\n"# a, b"\n""\t""\n"c"\t"0"\t"5"\n"c"\t7\t7\nd\t0\t0\n"c" 8 9 "a b"\n')
    assert read_bed("a.bed") == {"c": [(0, 5), (8, 9)]}
    Path("a.bed").write_text("c\t7\t7\n")
    with pytest.raises(ValueError, match="has none with a length above 0"):
        read_bed("a.bed")


@pytest.mark.parametrize("read_file", [read_annotation, read_bed])
def test_gibibyte_line_is_rejected_in_bounded_memory(read_file):
    Path("large.gz").write_bytes(gzip.compress(b"A" * 2**20) * 1024)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="starts with 'AAA.* exceeds the limit of 4,194,304 characters"):
            read_file("large.gz")
        assert tracemalloc.get_traced_memory()[1] < 50 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("read_file", [read_annotation, read_bed])
@pytest.mark.parametrize("line", [b"\n", b"# comment\n"])
def test_high_compression_ratio_is_rejected(read_file, line, monkeypatch):
    monkeypatch.setattr(_files, "COMPRESSION_ALLOWANCE", 2**20)
    Path("large.gz").write_bytes(gzip.compress(line * (2**20 // len(line))) * 4)
    with pytest.raises(ValueError, match="compression ratio limit of 200"):
        read_file("large.gz")


def test_the_line_limit_is_exact_and_exempts_a_fasta_section():
    row = f"{ROW}Parent=t;Note=".ljust(_files.MAX_LINE_LENGTH, "a")
    text = f"{row}\n##FASTA\n>c\n{'A' * 3 * _files.MAX_LINE_LENGTH}\n{ROW}Parent=u\n"
    Path("genes").write_text(text)
    assert [transcript.id for transcript in read_annotation("genes").transcripts] == ["t", "u"]
    Path("genes").write_text(f"{text}c\tx\n")
    with pytest.raises(ValueError, match="line 6: there are 2"):
        read_annotation("genes")
    Path("genes").write_text(f"{row}a\n")
    with pytest.raises(ValueError, match="exceeds the limit"):
        read_annotation("genes")
