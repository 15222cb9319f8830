"""Output of `Annotation.write`: GTF2.2 conventions, GFF3 escaping, and round trips.

Reads data/genomes/fly_2L.
"""

import gzip
import json
import pickle
import string
import warnings
from pathlib import Path

import pytest
from commands import read_proteins, run_gffread, run_gtbench

from gtbench_torch import Annotation, LabelConfig, read_annotation
from gtbench_torch.data import Transcript

CASES = Path(__file__).parents[1] / "cases"
CDS_CONFIG = LabelConfig(background_label=0, cds_label=1, intron_label=2)
EXONS = ((0, 10), (20, 30), (40, 50))


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_annotation(*transcripts):
    return Annotation.from_transcripts("made", transcripts)


def write_and_split_rows(annotation, name):
    """Write `annotation` to the file `name`, assert that it round-trips, and return the columns of each row."""
    annotation.write(name)
    assert sorted(read_annotation(name).transcripts) == sorted(annotation.transcripts)
    return [line.split("\t") for line in Path(name).read_text("utf-8").split("\n") if "\t" in line]


def format_coding_rows(annotation, name="out.gtf"):
    rows = (
        row for row in write_and_split_rows(annotation, name) if row[2] not in ("gene", "transcript", "mRNA", "exon")
    )
    return "|".join(f"{row[2]} {row[3]} {row[4]} {row[7]}" for row in rows)


@pytest.mark.parametrize(
    ("strand", "cds", "options", "expected"),
    [
        ("+", ((2, 10), (20, 27)), {},
         "5UTR 1 2 .|start_codon 3 5 0|CDS 3 10 0|CDS 21 24 1|stop_codon 25 27 0|3UTR 28 30 .|3UTR 41 50 ."),
        ("+", ((9, 10), (20, 30), (40, 41)), {},
         "5UTR 1 9 .|start_codon 10 10 0|CDS 10 10 0|start_codon 21 22 2|CDS 21 28 2|stop_codon 29 30 0|"
         "stop_codon 41 41 1|3UTR 42 50 ."),
        ("-", ((8, 10), (20, 30), (40, 43)), {},
         "3UTR 1 8 .|stop_codon 9 10 2|stop_codon 21 21 0|CDS 22 30 0|start_codon 41 43 0|CDS 41 43 0|5UTR 44 50 ."),
        ("+", ((21, 30), (40, 43)), {},
         "5UTR 1 10 .|5UTR 21 21 .|start_codon 22 24 0|CDS 22 30 0|stop_codon 41 43 0|3UTR 44 50 ."),
        ("+", EXONS, {"partial": True, "cut_at_start": True, "cut_at_end": True}, "CDS 1 10 0|CDS 21 30 2|CDS 41 50 1"),
        ("+", EXONS, {"phase": 1}, "CDS 1 10 1|CDS 21 30 0|CDS 41 50 2"),
        ("+", (*EXONS[:2], (40, 48)), {"phase": 1, "partial": True, "cut_at_start": True},
         "CDS 1 10 1|CDS 21 30 0|CDS 41 45 2|stop_codon 46 48 0|3UTR 49 50 ."),
    ],
)  # fmt: skip
def test_gtf_has_the_stop_codon_outside_the_cds(strand, cds, options, expected):
    annotation = make_annotation(Transcript("g", strand, EXONS, cds, "t", "c", **options))
    assert format_coding_rows(annotation) == expected
    assert "codon" not in format_coding_rows(annotation, "out.gff3")


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("01111110", ["start_codon", "stop_codon"]),
        ("1111110", ["stop_codon"]),
        ("221111110", ["stop_codon"]),
        ("0111111", ["start_codon"]),
        ("011111122", ["start_codon"]),
        ("111111", []),
    ],
)
@pytest.mark.parametrize("strand", "+-")
def test_predicted_gene_has_codon_rows_only_at_complete_ends(labels, expected, strand):
    annotation = Annotation.from_labels(
        list(map(int, labels))[:: 1 if strand == "+" else -1], CDS_CONFIG, strand=strand
    )
    changed = annotation.filter(lambda transcript: transcript.cds).longest_isoforms().renamed({"sequence": "chr1"})
    for variant in (annotation, changed, pickle.loads(pickle.dumps(annotation))):
        assert sorted(row[2] for row in write_and_split_rows(variant, "out.gtf") if "codon" in row[2]) == expected


def test_gffread_translates_both_formats_to_the_same_proteins(shared):
    directory = shared / "data/genomes/fly_2L"
    Path("genome.fa").write_bytes(gzip.decompress((directory / "genome.fa.gz").read_bytes()))
    dna = "".join(Path("genome.fa").read_text().split("\n")[1:]).upper()
    reference = read_annotation(directory / "flybase.gff3.gz").filter(lambda transcript: transcript.cds)
    for extension in ("gff3", "gtf"):
        reference.write(f"out.{extension}")
        run_gffread(f"-g genome.fa -y {extension}.faa out.{extension}")
    assert read_proteins("gtf.faa") == read_proteins("gff3.faa")
    stops = [row for row in write_and_split_rows(reference, "out.gtf") if row[2] == "stop_codon"]
    assert len(stops) == len(reference) == len(read_proteins("gtf.faa"))
    stop_codons = {row[6] + dna[int(row[3]) - 1 : int(row[4])] for row in stops}
    assert stop_codons == {"+TAA", "+TAG", "+TGA", "-TTA", "-CTA", "-TCA"}


def make_transcript(name, sequence="c", start=0):
    return Transcript(f"{name}g{name}", "+", ((start, start + 9),), ((start, start + 9),), name, sequence)


def test_gff3_escapes_exactly_the_reserved_characters():
    text = '#> "\t\x7f%;=&,~/(é.:^*$@!+_?-|'
    row = write_and_split_rows(make_annotation(make_transcript(text, text)), "out.gff3")[-1]
    assert row[0] == "%23%3E%20%22%09%7F%25%3B%3D%26%2C%7E%2F%28%C3%A9.:^*$@!+_?-|"
    assert row[8] == 'Parent=#> "%09%7F%25%3B%3D%26%2C~/(é.:^*$@!+_?-|'


@pytest.mark.parametrize("name", ["out.gff3", "out.gtf"])
def test_special_characters_round_trip_and_are_parsed_by_gffread(name):
    tokens = [*string.punctuation, " ", "\xa0", "\u2028", "é", "%3B", "%25", " # ", "; ", "ID=", "Parent=", "\t", "\n"]
    tokens = [token for token in tokens if name == "out.gff3" or token not in '"\t\n']
    names = [
        template.format(token, index) for index, token in enumerate(tokens) for template in ("{0}a{1}{0}", "b{1}{0}c")
    ]
    annotation = make_annotation(*(make_transcript(identifier, identifier) for identifier in names))
    assert len(write_and_split_rows(annotation, name)) == len(names) * (4 if name == "out.gff3" else 6)
    assert run_gffread(name).stdout.count("\tCDS\t") == len(names)


def test_gffread_reads_the_genes_of_a_sequence_with_a_semicolon():
    case = CASES / "semicolon_in_gtf_id"
    expected = json.loads((case / "expected.json").read_text())["right"]
    assert run_gtbench(f"decode --scores {case}/scores.npz --genome {case}/genome.fa --preset tiberius -o out.gtf") == 0
    (transcript,) = read_annotation("out.gtf").transcripts
    actual = {
        "sequence": transcript.sequence,
        "strand": transcript.strand,
        "cds": [[start + 1, end] for start, end in transcript.cds],
    }
    assert ([actual], transcript.id) == (expected["genes"], "Sc4_1;HRSCAF=12_151_plus.t1")
    Path("genome.fa").write_bytes((case / "genome.fa").read_bytes())
    run_gffread("-g genome.fa -y out.faa out.gtf")
    assert [len(protein) for protein in read_proteins("out.faa").values()] == [59] * expected["gffread_transcripts"]


@pytest.mark.parametrize("name", ["out.gff3", "out.gtf"])
@pytest.mark.parametrize(("case", "expected_count"), [("gene_without_id", 1), ("row_without_attributes", 2)])
def test_transcripts_without_an_id_round_trip(case, expected_count, name):
    with warnings.catch_warnings(action="ignore"):  # the warning about an mRNA with no exon
        annotation = read_annotation(CASES / "reading" / f"{case}.gff3")
    annotation.write(name)
    assert len(annotation) == expected_count
    assert sorted(read_annotation(name).transcripts) == sorted(annotation.transcripts)


@pytest.mark.parametrize("name", ["out.gff3", "out.gtf"])
def test_an_empty_id_is_never_written(name):
    make_annotation(*(make_transcript("", start=start)._replace(gene_id="") for start in (0, 20))).write(name)
    assert [(transcript.id, transcript.gene_id) for transcript in read_annotation(name).transcripts] == [
        ("unnamed", "unnamed"),
        ("unnamed.2", "unnamed.2"),
    ]
