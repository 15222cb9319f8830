"""Edge cases of annotation files, each with its expected transcripts."""

import contextlib
import gzip
import json
import random
import sys
from pathlib import Path

import pytest

from gtbench_torch import LabelConfig, compare_annotations, read_annotation
from gtbench_torch.data._gff.kinds import classify_feature_type

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

EDGE_CASE_DIRECTORY = Path(__file__).parents[1] / "annotation_faults"
EXPECTED = json.loads((EDGE_CASE_DIRECTORY / "expected.json").read_text())


@pytest.fixture
def read(tmp_path):
    """Return a function that reads ``type start end strand attributes`` rows, separated by ``|``."""

    def read(text):
        rows = (row.strip().split(" ", 4) for row in text.split("|"))
        (tmp_path / "a.gff").write_text("".join("c\tx\t{}\t{}\t{}\t.\t{}\t0\t{}\n".format(*row) for row in rows))
        return read_annotation(tmp_path / "a.gff")

    return read


def format_chains(annotation, field="cds"):
    """Format the `field` intervals of each transcript of `annotation` in one-based, inclusive coordinates."""
    chains = sorted(getattr(transcript, field) for transcript in annotation.transcripts)
    return " ".join(",".join(f"{start + 1}-{end}" for start, end in chain) or "none" for chain in chains)


@pytest.mark.parametrize("name", EXPECTED)
def test_edge_case_file_yields_expected_transcripts(name):
    with pytest.warns(UserWarning, match="hints") if name == "hint_rows.gtf" else contextlib.nullcontext():
        annotation = read_annotation(EDGE_CASE_DIRECTORY / name)
    actual = [
        {"sequence": transcript.sequence, "strand": transcript.strand}
        | {field: [[start + 1, end] for start, end in getattr(transcript, field)] for field in ("exons", "cds")}
        for transcript in annotation.transcripts
    ]
    assert actual == EXPECTED[name]["transcripts"]


def test_predicted_locus_spanning_two_true_loci_is_one_true_positive():
    case = EXPECTED["locus_precision.gtf"]
    locus = compare_annotations(EDGE_CASE_DIRECTORY / "locus_precision.gtf", EDGE_CASE_DIRECTORY / case["target"])[
        "locus"
    ]
    assert (locus["precision"], locus["recall"]) == (case["locus_precision"], 1)


def test_rows_without_identifiers_are_skipped_with_a_warning(read):
    with pytest.warns(UserWarning, match=r"3 exon, CDS, UTR or stop_codon row\(s\).* left out"):
        annotation = read("mRNA 1 90 + ID=t|exon 1 90 + src=E|CDS 1 30 + grp=p;src=P|UTR 1 9 . .|CDS 1 9 + Parent=t")
    assert format_chains(annotation, "exons") == "1-9"


def test_coordinates_are_validated_only_in_rows_that_contribute_bases(read):
    assert format_chains(read("region 0 99 . .|intron 30 29 + t|start_codon 3 1 + t|CDS 1 9 + t")) == "1-9"
    assert (
        format_chains(read("mRNA 9 1 - ID=t|mRNA 28 20 - ID=t|CDS 1 9 - Parent=t|CDS 20 28 - Parent=t")) == "1-9 20-28"
    )
    with pytest.warns(UserWarning, match="left out 1 transcript"):
        assert not len(read("tRNA 90 20 + ID=t"))


@pytest.mark.parametrize(
    "fasta_section", ["##FASTA\n>c\n{}", ">c\ta b\n{}\ufeff##gff-version 3\n", "##FASTA\n>c\n{}\ufeff"]
)
@pytest.mark.parametrize("line_count", [1, 40_000])
def test_rows_after_a_fasta_section_are_read_with_correct_line_numbers(tmp_path, fasta_section, line_count):
    row = "c\tx\tCDS\t{}\t{}\t.\t+\t0\tParent={}\n".format
    path = tmp_path / "a.gff.gz"
    text = row(1, 9, "a") + fasta_section.format("ACGT\n" * line_count) + row(20, 28, "b")
    path.write_bytes(gzip.compress(text.encode()))
    annotation = read_annotation(path)
    assert (format_chains(annotation), annotation.sequence_names) == ("1-9 20-28", ["c"])
    path.write_bytes((text + row(9, 1, "c")).encode())
    with pytest.raises(ValueError, match=f"line {len(text.splitlines()) + 1}: the end 1 is before"):
        read_annotation(path)


def test_fasta_file_is_rejected(tmp_path):
    (path := tmp_path / "a.gff").write_text("\n>chr1\tdescription\nACGT\n>chr2\nAC\n")
    with pytest.raises(ValueError, match=r"a\.gff: this is a FASTA file"):
        read_annotation(path)
    path.write_text("##gff-version 3\n##FASTA\n>chr1\nACGT\n")  # a run that found no gene
    assert not len(read_annotation(path))


def format_cds_rows(*spans, attribute_suffix=";Parent=t"):
    """Return one CDS row for each of `spans`, with a distinct ID followed by `attribute_suffix`."""
    return "|".join(f"CDS {span} + ID=c{index}{attribute_suffix}" for index, span in enumerate(spans))


EXONS = "exon 1 30 + Parent=t|exon 61 90 + Parent=t|"


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        # An ID for each row, and rows that overlap.
        (format_cds_rows("1 30", "61 90", "79 99"), "1-30,61-99"),
        (format_cds_rows("1 30", "61 90", "67 78", "121 150"), "1-30,61-90,121-150"),
        (format_cds_rows("1 31", "22 62"), "1-62"),
        (format_cds_rows("1 90", "31 90"), "1-90 31-90"),
        # Several coding sequences on one transcript.
        ("CDS 1 9 + Parent=t;Derives_from=a|CDS 20 22 + Parent=t;Derives_from=a|CDS 31 39 + Parent=t;Derives_from=b",
         "1-9,20-22 31-39"),
        (EXONS + format_cds_rows("1 9", "21 30", "61 62", "70 90"), "1-9 21-30,61-62 70-90"),
        (EXONS + format_cds_rows("1 9", "11 30", "61 90"), "1-9,11-30,61-90"),
        (EXONS + format_cds_rows("1 10", "21 30", "61 70"), "1-10,21-30,61-70"),
        (EXONS + format_cds_rows("1 30", "61 90"), "1-30,61-90"),
        # No Parent.
        (format_cds_rows("4 30", "61 69", attribute_suffix="") + "|" + EXONS + "mRNA 1 90 + ID=t", "4-30,61-69"),
        ("gene 1 90 + ID=g|" + format_cds_rows("4 30", "61 69", attribute_suffix=""), "4-30,61-69"),
        ("mRNA 1 90 + ID=t|exon 1 30 + ID=a|exon 61 90 + ID=b|CDS 4 30 + ID=c|stop_codon 61 63 + ID=s", "4-30,61-63"),
        ("mRNA 1 90 + ID=t|" + EXONS + "CDS 4 30 + Parent=t|CDS 61 69 + ID=c", "4-30,61-69"),
        ("mRNA 1 90 + ID=t|CDS 1 9 + ID=a|CDS 61 90 + ID=b|mRNA 1 90 + ID=u|CDS 1 30 + ID=c|CDS 61 90 + ID=d",
         "1-9,61-90 1-30,61-90"),
        ("mRNA 1 90 - ID=t|CDS 1 90 - Parent=t|" + format_cds_rows("4 30", "100 108", attribute_suffix=""),
         "1-90 4-30 100-108"),
        # Codons and no CDS.
        (EXONS + "start_codon 4 6 + Parent=t|stop_codon 67 69 + Parent=t", "4-30,61-69"),
        (EXONS.replace("+", "-") + "stop_codon 4 6 - Parent=t|start_codon 67 69 - Parent=t", "4-30,61-69"),
        (EXONS + "start_codon 29 30 + Parent=t|start_codon 61 61 + Parent=t|stop_codon 91 93 + Parent=t",
         "29-30,61-93"),
    ],
)  # fmt: skip
def test_cds_rows_are_assembled_into_complete_coding_sequences(read, rows, expected):
    assert format_chains(read(rows)) == expected


def test_polycistron_products_are_separate_genes():
    annotation = read_annotation(EDGE_CASE_DIRECTORY / "polycistron_fused.gff3")
    assert [transcript.gene_id for transcript in annotation.transcripts] == ["opA", "opB"]
    assert not any(annotation.tracks(LabelConfig(background_label=0, cds_label=1)).left_out.values())


@pytest.mark.parametrize(
    ("rows", "expected", "message"),
    [
        (EXONS + "stop_codon 67 69 + Parent=t", "none", "count as non-coding"),
        (EXONS + "stop_codon 4 6 + Parent=t|start_codon 67 69 + Parent=t", "none", "count as non-coding"),
        (EXONS + "start_codon 1 3 + t|stop_codon 7 9 + t|stop_codon 67 69 + t", "none", "count as non-coding"),
        ("CDS 1 6 + t|stop_codon 7 9 + t|stop_codon 67 69 + t", "none 1-9", "count as non-coding"),
        ("mRNA 1 90 + ID=t|" + EXONS + "CDS 40 48 + ID=a", "none 40-48", "fit no single one"),
        (format_cds_rows("1 10", "21 31", attribute_suffix=""), "1-10 21-31", "fit no single one"),
    ],
)
def test_unassignable_rows_emit_a_warning(read, rows, expected, message):
    with pytest.warns(UserWarning, match=message):
        assert format_chains(read(rows)) == expected


@pytest.mark.parametrize("seed", range(20))
def test_cds_rows_across_introns_match_a_set_based_oracle(read, seed):
    rng = random.Random(seed)
    exons = [(start, start + 4) for start in range(11, 100, 10)]
    spans = [sorted(rng.sample(range(1, 110), 2)) for _ in range(rng.randint(1, 4))]
    expected = set()
    for first, last in spans:
        crossed = {x for _, end in exons[:-1] if first <= end and end + 5 < last for x in range(end + 1, end + 6)}
        expected |= set(range(first, last + 1)) - crossed
    rows = [f"{kind} {a} {b} + t" for kind, intervals in (("exon", exons), ("CDS", spans)) for a, b in intervals]
    (transcript,) = read("|".join(rows)).transcripts
    assert {x + 1 for start, end in transcript.cds for x in range(start, end)} == expected


def test_a_rename_that_matches_nothing_warns(read):
    annotation = read("CDS 1 9 + t")
    with pytest.warns(UserWarning, match=r"1 name\(s\) to rename, such as 'chr1', match no sequence.*\['c'\]"):
        compare_annotations(annotation, annotation, rename={"chr1": "c"})
    with pytest.warns(UserWarning, match="such as 'd'"):
        assert annotation.renamed({"c": "chr1", "d": "chr2"}).sequence_names == ["chr1"]
    assert annotation.renamed({"c": "chr1"}).sequence_names == ["chr1"]


@pytest.mark.parametrize(
    "row_template",
    [
        "exon {0} {2} + Parent=t|CDS {0} {1} + Parent=t;protein_id=p{0}",
        "UTR {0} {2} + Parent=t|CDS {0} {1} + Parent=t;protein_id=p{0}|stop_codon {0} {1} + Parent=t",
        "exon {0} {2} + t|CDS {0} 99999 + t",
        "exon {0} {2} + t|CDS {0} {2} + t|stop_codon {1} {1} + t",
        "mRNA 1 99999 + ID=t{0}|CDS {0} {1} + ID=c{0}",
    ],
)
def test_traced_event_count_is_linear_in_row_count(read, row_template):
    def count_trace_events(repeat_count):
        text = "|".join(row_template.format(start, start + 2, start + 5) for start in range(1, 10 * repeat_count, 10))
        event_count = 0

        def on_trace_event(*_):
            nonlocal event_count
            event_count += 1
            return on_trace_event

        previous_trace = sys.gettrace()
        sys.settrace(on_trace_event)
        try:
            read(text)
        finally:
            sys.settrace(previous_trace)
        return event_count

    assert count_trace_events(400) < 4.5 * count_trace_events(100)


def test_transcripts_of_one_parent_share_one_exon_tuple(read):
    rows = (
        f"exon {start} {start + 5} + Parent=t|CDS {start} {start + 2} + Parent=t;protein_id=p{start}"
        for start in (1, 11, 21)
    )
    annotation = read("|".join(rows))
    assert (len(annotation), len({id(transcript.exons) for transcript in annotation.transcripts})) == (3, 1)


def test_long_note_with_many_hash_signs_is_parsed(read):
    note = " #" * 500_000  # takes hours if the parser scans from each hash sign to the line end
    assert format_chains(read(f"CDS 1 9 + Note={note};Parent=t # a comment|CDS 20 28 + Parent=t")) == "1-9,20-28"


READING_CASE_DIRECTORY = Path(__file__).parents[1] / "cases" / "reading"


@pytest.mark.parametrize(
    ("name", "gene_ids", "expected"),
    [
        ("coding_rows_twice", {"v"}, "5003-5230,6051-6200"),
        ("types_as_accessions", {"g"}, "101-220,601-900 101-250,601-900"),
    ],
)
def test_duplicate_rows_and_accession_types_are_read(name, gene_ids, expected):
    annotation = read_annotation(READING_CASE_DIRECTORY / f"{name}.gff3")
    assert ({transcript.gene_id for transcript in annotation.transcripts}, format_chains(annotation)) == (
        gene_ids,
        expected,
    )


def test_accession_is_equivalent_to_its_type_name(read):
    accessions = {
        "exon": 147, "noncoding_exon": 198, "pseudogenic_exon": 507, "UTR": 203, "five_prime_UTR": 204,
        "three_prime_UTR": 205, "CDS": 316, "start_codon": 318, "stop_codon": 319, "mRNA": 234, "transcript": 673,
        "primary_transcript": 185, "polycistronic_mRNA": 634, "V_gene_segment": 466, "tRNA": 253, "tmRNA": 584,
        "lnc_RNA": 1877, "gene": 704, "pseudogene": 336, "ncRNA_gene": 1263, "gene_with_recoded_mRNA": 693,
        "polypeptide": 104, "chromosome": 340, "intron": 188,
    }  # fmt: skip
    assert {name: classify_feature_type(f"SO:{accession:07}") for name, accession in accessions.items()} == {
        n: classify_feature_type(n) for n in accessions
    }
    assert (
        format_chains(read("SO:0000316 1 9 + Parent=t|SO:0000319 10 12 + Parent=t|SO:0000205 13 20 + Parent=t"))
        == "1-12"
    )


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("single 1 93 + ID=s;Parent=t|CDS 1 90 + ID=c;Parent=t", "1-93"),
        ("CDS 1 93 + Parent=t|CDS 1 90 + ID=c;Parent=t", "1-93"),
        (
            "initial 1 30 + ID=i;Parent=t|terminal 61 93 + ID=e;Parent=t|" + format_cds_rows("1 30", "61 90"),
            "1-30,61-93",
        ),
        ("CDS 1 9 + Parent=t;protein_id=a|CDS 31 39 + Parent=t;protein_id=b|single 1 9 + Parent=t", "1-9 31-39"),
        ("tRNA 1 70 + ID=t|tRNA 1 70 + ID=t", "none"),
    ],
)
def test_duplicate_row_adds_no_transcript(read, rows, expected):
    assert format_chains(read(rows)) == expected


def test_duplicate_row_without_a_phase_preserves_the_phase(tmp_path):
    (tmp_path / "a").write_text("c\tx\tinitial\t1\t11\t.\t+\t.\tParent=t\nc\tx\tCDS\t1\t11\t.\t+\t2\tID=c;Parent=t\n")
    assert [transcript.phase for transcript in read_annotation(tmp_path / "a").transcripts] == [2]


def test_genes_without_an_id_are_not_merged(read):
    annotation = read("gene 1 90 + .|CDS 1 90 + ID=a|gene 31 120 - ID=|CDS 31 60 - ID=b|CDS 91 120 - ID=c")
    assert [transcript.gene_id for transcript in annotation.transcripts] == ["c:1-90(+)", "c:31-120(-)"]
    assert format_chains(annotation) == "1-90 31-60,91-120"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("##sequence-region c 1 500|##sequence-region   d%3Be 1 70", {"c": 500, "d;e": 70}),
        ("c x chromosome 1 500 . . . ID=c|c x contig 1 200 . . . ID=a", {"c": 500}),
        ("c x region 1 500 . + .|d x SO:0000340 1 70 . + .", {"c": 500, "d": 70}),
        ("##sequence-region c 11 500|##sequence-region d|c x region 2 500 . + . .", {}),
        ("##sequence-region c 1 50", {}),
        ("c x region 1 200 . + . .|c x region 201 500 . + . .", {}),
    ],
)
def test_sequence_length_is_read_only_from_regions_that_span_the_sequence(tmp_path, lines, expected):
    rows = [line if line[0] == "#" else line.replace(" ", "\t") for line in f"{lines}|c x CDS 61 90 . + 0 t".split("|")]
    (tmp_path / "a").write_text("\n".join(rows))
    assert read_annotation(tmp_path / "a").sequence_lengths == expected
