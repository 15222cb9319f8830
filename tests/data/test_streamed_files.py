"""Files that are written in chunks: their independence of the chunk size, interruptions, and progress bars."""

import gzip
import itertools
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import read_proteins

from gtbench_torch import Annotation, read_annotation
from gtbench_torch._files import write_blocks_atomically
from gtbench_torch._limits import LIMITS
from gtbench_torch.data import Transcript

#: A gene of the protein MKP at 2 to 14 on the plus strand, and one of MFG at 16 to 28 on the minus strand.
DNA = "CC" + "ATGAAACCCTAA" + "CC" + "TTACCCAAACAT" + "CC"
PLUS = Transcript("g", "+", ((0, 15),), ((2, 14),), "t", "a", confidence=0.25, exon_confidences=(0.5,))
MINUS = Transcript("h", "-", ((15, 30),), ((16, 28),), "u", "a", cut_at_end=True)
TRANSCRIPTS = [
    PLUS,
    MINUS,
    PLUS._replace(exons=((0, 5), (8, 20)), cds=(), confidence=0.75, exon_confidences=(0.125, 1.0)),
    MINUS._replace(id="v", sequence="b"),
    PLUS._replace(sequence="b", exon_confidences=(0.375,)),
]


@pytest.fixture
def annotation(tmp_path, monkeypatch):
    """An annotation with interleaved genes, repeated IDs, and a second sequence that is circular."""
    monkeypatch.chdir(tmp_path)
    Path("genome.fa").write_text(f">a\n{DNA}\n>b\n{DNA}\n")
    annotation = Annotation.from_transcripts("made", TRANSCRIPTS)
    table = annotation.table
    return annotation.copy_with(table=table.replace_columns(on_circle=table["sequence"] == 1))


def write_file(annotation, name):
    """Write the proteins of `annotation` if `name` is that of a protein file, and else the annotation itself."""
    if ".faa" in name:
        annotation.write_proteins(name, "genome.fa")
    else:
        annotation.write(name)


@pytest.mark.parametrize("name", ["out.gff3", "out.gtf", "out.faa"])
@pytest.mark.parametrize("interval_count", [1, 3, 5])
def test_the_content_does_not_depend_on_the_chunk_size(annotation, name, interval_count):
    write_file(annotation, name)
    expected = Path(name).read_bytes()
    LIMITS.written_chunk_interval_count = interval_count
    write_file(annotation, name)
    write_file(annotation, f"{name}.gz")
    assert Path(name).read_bytes() == gzip.decompress(Path(f"{name}.gz").read_bytes()) == expected


def test_region_and_gene_rows_precede_their_transcripts(annotation):
    annotation.write("out.gff3")
    rows = [line.split("\t") for line in Path("out.gff3").read_text().splitlines()[1:]]
    assert [" ".join([row[0], *row[2:6], row[8]]) for row in rows if not row[8].startswith("Parent")] == [
        "a gene 1 20 0.75 ID=g",
        "a mRNA 1 15 0.25 ID=t;Parent=g",
        "a transcript 1 20 0.75 ID=t.2;Parent=g",
        "a gene 16 30 . ID=h",
        "a mRNA 16 30 . ID=u;Parent=h;partial=true;start_range=.,16",
        "b biological_region 1 30 . Is_circular=true",
        "b mRNA 16 30 . ID=v;gene_id=h;partial=true;start_range=.,16",
        "b mRNA 1 15 0.25 ID=t.3;gene_id=g",
    ]


def test_proteins_keep_their_order_across_genetic_codes(annotation):
    table = annotation.table.replace_columns(genetic_code=np.array([0, 6, 0, 0, 11]))
    write_file(annotation.copy_with(table=table), "out.faa")
    assert list(read_proteins("out.faa").values()) == ["MKP", "MFGQ", "MFG", "MKP"]


@pytest.mark.parametrize("name", ["out.gff3", "out.gtf.gz", "out.faa"])
def test_an_interrupt_after_the_first_chunk_leaves_the_old_file(annotation, monkeypatch, name):
    iterate_chunks = type(annotation.table).iterate_chunks

    def interrupt_after_first_chunk(table, rows):
        yield next(iterate_chunks(table, rows))
        raise KeyboardInterrupt

    monkeypatch.setattr(type(annotation.table), "iterate_chunks", interrupt_after_first_chunk)
    LIMITS.written_chunk_interval_count = 1
    Path(name).write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_file(annotation, name)
    assert Path(name).read_text() == "old"
    assert {path.name for path in Path().iterdir()} == {"genome.fa", name}


def test_a_failed_write_to_a_pipe_is_no_valid_gzip_stream(tmp_path):
    def generate_blocks():
        yield b"first"
        raise KeyboardInterrupt

    os.mkfifo(path := tmp_path / "out.gtf.gz")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with pytest.raises(KeyboardInterrupt):
            write_blocks_atomically(path, generate_blocks())
        with pytest.raises(EOFError):
            gzip.decompress(reader.read())


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_reads_and_writes_show_a_bar_on_a_terminal_only(annotation, monkeypatch, capsys, is_terminal):
    monkeypatch.setattr("tqdm.std.time", itertools.count(0, 60).__next__)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    LIMITS.written_chunk_interval_count = 1
    write_file(annotation, "out.gtf")
    write_file(annotation, "out.faa")
    read_annotation("out.gtf")
    expected = [
        *(("writing out.gtf", f"{count}/5") for count in range(1, 6)),
        *(("writing out.faa", f"{count}/4") for count in range(1, 5)),
        ("reading out.gtf", "1/1"),
    ]
    stderr = capsys.readouterr().err
    assert re.findall(r"\r([^:\r]+):[^\r]* (\d+/\d+) ", stderr) == (expected if is_terminal else [])
    assert bool(stderr) == is_terminal
