"""Biotypes, tags, partial ends, pseudogenes, trans-splicing and circular sequences, in each database's notation.

Reads data/annotation_styles.
"""

import json
import pickle
import warnings
from pathlib import Path

import pytest
import torch
from commands import run_gffread

from gtbench_torch import (
    Annotation,
    Decoder,
    GeneStructureMetrics,
    GenomeWindows,
    LabelConfig,
    Stitched,
    read_annotation,
)
from gtbench_torch._compat.annotations import find_legacy_tables
from gtbench_torch.data._gff import read as reader

CASES = Path(__file__).parents[1] / "cases"
TIBERIUS = LabelConfig.preset("tiberius")


@pytest.fixture(params=["bulk", "rows"])
def read(request, tmp_path, monkeypatch):
    """Return a reader of ``type start end attributes`` rows, for the bulk or the row-by-row code path.

    The reader also asserts that the transcripts round-trip through GFF3 and GTF, if `distinct_ids` is true.
    """

    class AllSpecial(reader.FeatureKeys):
        def __init__(self, rows):
            super().__init__(rows)
            self.is_deferred[:] = True

    if request.param == "rows":
        monkeypatch.setattr(reader, "FeatureKeys", AllSpecial)

    def read(text, strand="+", distinct_ids=True):
        rows = (row.strip().split(" ", 3) for row in text.split("|"))
        lines = (f"c\tx\t{kind}\t{start}\t{end}\t.\t{strand}\t0\t{rest}\n" for kind, start, end, rest in rows)
        (tmp_path / "in").write_text("".join(lines))
        annotation = read_annotation(tmp_path / "in")
        for name in ("out.gff3", "out.gtf") * distinct_ids:
            annotation.write(tmp_path / name)
            assert sorted(read_annotation(tmp_path / name).transcripts) == sorted(annotation.transcripts)
        return annotation

    return read


def format_gff3_rows(gene="", mrna="", exon="", first="", last="", utr_length=0):
    """Return the rows of one gene with two CDS rows, and UTRs of `utr_length` bases.

    `gene`, `mrna` and `exon` are extra attributes of those rows; `first` and `last` are those of the two CDS rows.
    """
    gene_start = 11 - utr_length
    gene_end = 49 + utr_length
    return (
        f"gene {gene_start} {gene_end} ID=g;{gene}|mRNA {gene_start} {gene_end} ID=t;Parent=g;{mrna}|"
        f"exon {gene_start} 19 Parent=t;{exon}|exon 41 {gene_end} Parent=t|"
        f"CDS 11 19 Parent=t;{first}|CDS 41 49 Parent=t;{last}"
    )


def format_gtf_rows(attributes, kinds="transcript exon CDS"):
    return "|".join(f'{kind} 11 19 gene_id "g"; transcript_id "t"; {attributes}' for kind in kinds.split())


@pytest.mark.parametrize(
    ("rows", "biotype", "tags"),
    [
        (format_gff3_rows(), "", ()),
        (format_gff3_rows("gene_biotype=protein_coding", "tag=MANE Select,RefSeq Select"), "protein_coding",
         ("MANE_Select", "RefSeq_Select")),
        (format_gff3_rows("biotype=protein_coding;tag=of_the_gene", "biotype=retained_intron"), "retained_intron", ()),
        (format_gff3_rows("biotype=protein_coding"), "protein_coding", ()),
        (format_gff3_rows("locus_type=transposable_element_gene"), "transposable_element_gene", ()),
        (format_gff3_rows(mrna="gene_type=a;transcript_type=b%3B%22%2541;Tag=x%3B%25,y;tag=x%3B%25"),
         'b;"%41', ("x;%", "y")),
        (format_gtf_rows('gene_type "a"; transcript_type "b"; tag "basic"; tag "MANE_Select";'),
         "b", ("basic", "MANE_Select")),
        (format_gtf_rows('note "a; tag b"; gene_biotype "a"; tag "MANE Select"; tag "c";', "CDS"),
         "a", ("MANE_Select", "c")),
        ('gene 11 19 gene_id "g"; transcript_id ""; gene_biotype "a";|' + format_gtf_rows(""), "a", ()),
    ],
)  # fmt: skip
def test_biotype_and_tags_are_parsed(read, rows, biotype, tags):
    (transcript,) = read(rows).transcripts
    assert (transcript.biotype, transcript.tags) == (biotype, tags)


@pytest.mark.parametrize(
    ("name", "biotypes", "tagged_count", "cut_at_start_ids"),
    [
        ("gencode_v19.gtf", {"processed_transcript", "transcribed_unprocessed_pseudogene"}, 1, []),
        ("refseq_annotation.gff3", {"protein_coding", "misc_RNA"}, 0, ["rna157470"]),
        ("ensembl_celegans.gtf", {"protein_coding", "snoRNA"}, 0, []),
        ("tair6.gff3.gz", {""}, 0, []),
    ],
)
def test_metadata_of_real_files_is_parsed(shared, name, biotypes, tagged_count, cut_at_start_ids):
    annotation = read_annotation(shared / "data/annotation_styles" / name)
    assert {transcript.biotype for transcript in annotation.transcripts} == biotypes
    assert len(annotation.filter(lambda transcript: "basic" in transcript.tags)) == tagged_count
    assert [transcript.id for transcript in annotation.transcripts if transcript.cut_at_start] == cut_at_start_ids
    assert not any(transcript.cut_at_end for transcript in annotation.transcripts)


PARTIAL_LEFT = "partial=true;start_range=.,11"
PARTIAL_RIGHT = "partial=true;end_range=49,."
PARTIAL_WITHOUT_RANGE = "partial=true"


@pytest.mark.parametrize(
    ("rows", "strand", "expected"),
    [
        (
            format_gff3_rows(PARTIAL_LEFT, PARTIAL_LEFT, PARTIAL_LEFT, PARTIAL_LEFT, PARTIAL_WITHOUT_RANGE),
            "+",
            "partial start",
        ),
        (
            format_gff3_rows(PARTIAL_LEFT, PARTIAL_LEFT, PARTIAL_LEFT, PARTIAL_LEFT, PARTIAL_WITHOUT_RANGE),
            "-",
            "partial end",
        ),
        (format_gff3_rows(last="end_range=49,."), "+", "partial end"),
        (format_gff3_rows(last=PARTIAL_RIGHT, utr_length=5), "-", "partial start"),
        (
            format_gff3_rows(mrna=PARTIAL_RIGHT, first=PARTIAL_WITHOUT_RANGE, last=PARTIAL_WITHOUT_RANGE),
            "+",
            "partial end",
        ),
        (format_gff3_rows(mrna=f"{PARTIAL_LEFT};{PARTIAL_RIGHT}", first=PARTIAL_LEFT), "+", "partial start"),
        (format_gff3_rows(gene=PARTIAL_LEFT), "+", ""),  # the attribute describes another isoform
        (format_gff3_rows(PARTIAL_LEFT, PARTIAL_LEFT, PARTIAL_LEFT), "+", "partial"),  # only the UTR is missing
        (
            format_gff3_rows(first="partial=true;end_range=19,.", last=PARTIAL_WITHOUT_RANGE),
            "+",
            "partial",
        ),  # an internal gap
        (format_gff3_rows(mrna=PARTIAL_WITHOUT_RANGE), "+", "partial start end"),
        (format_gff3_rows(mrna=PARTIAL_WITHOUT_RANGE, utr_length=5), "+", "partial"),
        (format_gff3_rows(first=PARTIAL_WITHOUT_RANGE, utr_length=5), "+", "partial start end"),
        (format_gff3_rows(mrna="tag=basic,cds_start_NF", utr_length=2), "-", "partial start"),
        (format_gtf_rows('tag "cds_end_NF"; tag "mRNA_end_NF";', "CDS"), "-", "partial end"),
        (format_gtf_rows('tag "mRNA_start_NF";'), "+", ""),
        (format_gtf_rows('partial "true";') + "|start_codon 11 13 transcript_id t", "+", "partial end"),
        (format_gtf_rows('partial "true";') + "|stop_codon 20 22 transcript_id t", "+", "partial start"),
        ("CDS 11 19 ID=1_1;partial=10", "-", "partial end"),
        ("CDS 11 19 ID=1_1;partial=00", "-", ""),
        (f"lnc_RNA 11 49 ID=t;{PARTIAL_RIGHT}", "-", "partial start"),
    ],
)
def test_partial_attributes_set_partial_end_flags(read, rows, strand, expected):
    (transcript,) = read(rows, strand).transcripts
    assert (transcript.partial, transcript.cut_at_start, transcript.cut_at_end) == tuple(
        keyword in expected for keyword in ("partial", "start", "end")
    )


@pytest.mark.parametrize(("labels", "expected_flags"), [("1222222", (False, True)), ("2222221", (True, False))])
def test_prediction_truncated_in_a_utr_is_not_partial_at_that_end(tmp_path, labels, expected_flags):
    annotation = Annotation.from_labels(list(map(int, labels)), LabelConfig.preset("helixer"))
    (transcript,) = annotation.transcripts
    assert (transcript.partial, transcript.cut_at_start, transcript.cut_at_end) == (True, *expected_flags)
    for name in ("out.gff3", "out.gtf"):
        annotation.write(tmp_path / name)
        assert read_annotation(tmp_path / name).transcripts == [transcript]
        assert run_gffread(str(tmp_path / name)).stdout.count("\tCDS\t") == 1


@pytest.mark.parametrize(
    "rows",
    [
        *(format_gff3_rows(**{row: "pseudo=true"}) for row in ("gene", "mrna", "exon", "last")),
        format_gff3_rows(first="pseudo"),
        format_gff3_rows(first="pseudogene=unitary"),
        format_gff3_rows("gene_biotype=transcribed_pseudogene"),
        format_gff3_rows("biotype=IG_V_pseudogene", "biotype=protein_coding"),
        format_gff3_rows("biotype=polymorphic_pseudogene", "biotype=polymorphic_pseudogene"),
        format_gff3_rows("biotype=polymorphic_pseudogene"),
        format_gff3_rows().replace("gene", "pseudogene"),
        format_gff3_rows().replace("gene", "SO:0000336"),
        format_gff3_rows().replace("mRNA", "pseudogenic_transcript"),
        format_gff3_rows().replace("exon", "pseudogenic_exon"),
        "pseudogene 11 49 ID=g|CDS 11 19 Parent=g|CDS 41 49 Parent=g",
        'gene 11 49 gene_id "g"; pseudo "true";|'
        + format_gtf_rows("", "CDS")
        + '|CDS 41 49 gene_id "g"; transcript_id "t";',
    ],
)
def test_a_pseudogene_is_not_coding(read, rows):
    with warnings.catch_warnings(action="error"):
        annotation = read(rows)
    (transcript,) = annotation.transcripts
    (legacy_transcript,) = find_legacy_tables(annotation)[0].rows
    assert (transcript.cds, annotation.left_out["pseudogenes"]) == ((), 1)
    assert transcript.exons == legacy_transcript.cds == ((10, 19), (40, 49))


@pytest.mark.parametrize(
    "rows",
    [
        format_gff3_rows("pseudo=false;Note=near a pseudogene"),
        format_gff3_rows("biotype=polymorphic_pseudogene", "biotype=protein_coding").replace(
            "gene 11", "pseudogene 11"
        ),
        format_gff3_rows() + "|pseudogenic_transcript 11 19 ID=other;Parent=g|exon 11 19 Parent=other",
        format_gff3_rows("exception=trans-splicing"),
        format_gff3_rows(first="part=1", last="part=2"),
    ],
)
def test_attributes_that_mark_no_pseudogene_preserve_the_cds(read, rows):
    annotation = read(rows)
    assert annotation.transcripts[0].cds == ((10, 19), (40, 49))
    assert not any(annotation.left_out.values())
    assert find_legacy_tables(annotation) == [annotation.table]


@pytest.mark.parametrize(
    "rows",
    [
        "CDS 1 9 Parent=t;protein_id=a|CDS 31 39 Parent=t;protein_id=b;pseudo=true|CDS 61 69 Parent=t;protein_id=c",
        "mRNA 1 9 ID=t|mRNA 31 39 ID=t;pseudo=true|mRNA 61 69 ID=t|"
        "CDS 1 9 Parent=t|CDS 31 39 Parent=t|CDS 61 69 Parent=t",
    ],
)
def test_pseudogene_does_not_affect_transcripts_with_the_same_id(read, rows):
    assert [transcript.cds for transcript in read(rows, distinct_ids=False).transcripts] == [((0, 9),), (), ((60, 69),)]


@pytest.mark.parametrize(
    ("rows", "strand"),
    [
        (format_gff3_rows(mrna="exception=trans-splicing"), "+"),
        (format_gff3_rows(first="exception=RNA editing%2C trans-splicing"), "+"),
        (format_gff3_rows(first="part=2", last="part=1"), "+"),
        (format_gff3_rows(first="part=1/2", last="part=2/2"), "-"),
        ("mRNA 41 49 ID=t;part=1|mRNA 11 19 ID=t;part=2|CDS 11 19 Parent=t|CDS 41 49 Parent=t", "+"),
    ],
)
def test_trans_spliced_transcript_is_skipped(read, rows, strand):
    with pytest.warns(UserWarning, match=r"left out 1 transcript\(s\) that are trans-spliced"):
        annotation = read(rows, strand)
    assert (len(annotation), annotation.left_out["trans_spliced"]) == (0, 1)
    assert [transcript.cds for transcript in find_legacy_tables(annotation)[0].rows] == [((10, 19), (40, 49))]


def test_trans_splicing_across_strands_is_counted_as_trans_spliced(tmp_path):
    rows = (
        f"c\tx\tCDS\t{start}\t{start + 8}\t.\t{strand}\t0\tParent=t;exception=trans-splicing\n"
        for start, strand in [(1, "+"), (31, "-")]
    )
    (tmp_path / "a").write_text("".join(rows))
    with pytest.warns(UserWarning, match="trans-spliced"):
        assert {cause for cause, count in read_annotation(tmp_path / "a").left_out.items() if count} == {
            "trans_spliced"
        }


@pytest.mark.filterwarnings("ignore:.*trans-spliced")
@pytest.mark.parametrize(
    "transform",
    [
        lambda annotation: annotation.renamed({"c": "d"}),
        lambda annotation: annotation.filter(lambda transcript: transcript.cds),
        lambda annotation: annotation.filter(lambda transcript: transcript.id not in ("a1", "b1")),
        lambda annotation: annotation.longest_isoforms(),
        lambda annotation: (
            annotation.longest_isoforms().filter(lambda transcript: transcript.id != "a1").longest_isoforms()
        ),
        lambda annotation: pickle.loads(pickle.dumps(annotation.renamed({"c": "d"}).longest_isoforms())),
    ],
)
def test_legacy_tables_follow_each_transformation(read, transform):
    rows = (
        "CDS 1 90 gene_id a;transcript_id a1;{0}|CDS 1 30 gene_id a;transcript_id a2|"
        "CDS 101 190 gene_id b;transcript_id b1;{1}|CDS 101 130 gene_id b;transcript_id b2|"
        "CDS 201 290 gene_id c;transcript_id c1;{0}|CDS 301 390 gene_id d;transcript_id d1"
    )
    marked = read(rows.format("pseudo true", "exception trans-splicing"))
    candidates = [sorted(table.rows) for table in find_legacy_tables(transform(marked))]
    assert sorted(transform(read(rows.format("", ""))).transcripts) in candidates
    assert [transcript.id for transcript in marked.longest_isoforms().transcripts] == ["a2", "b2", "c1", "d1"]
    assert len(marked.filter(lambda transcript: {known.id: True for known in marked.transcripts}[transcript.id])) == 5


def test_circular_flag_round_trips(read, tmp_path):
    assert not read("region 1 40 ID=c;Is_circular=false|" + format_gff3_rows()).table["on_circle"].any()
    annotation = read("region 1 40 ID=c;Is_circular=true|" + format_gff3_rows())
    for copy in (annotation, *(read_annotation(tmp_path / name) for name in ("out.gff3", "out.gtf"))):
        assert copy.table["on_circle"].tolist() == [True]
        assert run_gffread(copy.source).stdout.count("\tCDS\t") == 2


def load_case_window(name):
    """Return the annotation, the only plus-strand window and the expected results of the case `name`."""
    annotation = read_annotation(CASES / name / "genes.gff3")
    (window,) = GenomeWindows(CASES / name / "genome.fa", annotation, TIBERIUS, length=2_000, strands="+")
    return annotation, window, json.loads((CASES / name / "expected.json").read_text())["right"]


def get_cds_records(annotation):
    return [
        {
            "sequence": transcript.sequence,
            "strand": transcript.strand,
            "cds": [[start + 1, end] for start, end in transcript.cds],
        }
        for transcript in annotation.transcripts
    ]


def test_pseudogene_cds_is_background_in_targets_and_metrics():
    annotation, window, expected = load_case_window("pseudogene_cds")
    batch = torch.utils.data.default_collate([window])
    metric = Stitched(GeneStructureMetrics(TIBERIUS, decoder=Decoder(TIBERIUS), details=True), reference=annotation)
    metric.update(20.0 * torch.nn.functional.one_hot(batch["target"], 15), **batch)
    assert metric.compute()["locus_f1"] == expected["locus_f1"]
    assert get_cds_records(metric.predictions()) == expected["genes"]
    for start, end in expected["not_coding"][0]["cds"]:
        assert (window["target"][start - 1 : end] == TIBERIUS.background_label).all()


def test_partial_cds_ends_have_no_codon_marks():
    _, window, expected = load_case_window("partial_cds_marks")
    marks = [TIBERIUS.marks.get(label) for label in window["target"].tolist()]
    assert all(marks[site["position"] - 1] != site["mark"] for site in expected["no_mark"])
    assert (marks.count("start"), marks.count("stop")) == (1, 1)  # the complete ends


def test_trans_spliced_transcript_is_absent_from_targets():
    with pytest.warns(UserWarning, match="trans-spliced"):
        _, window, expected = load_case_window("trans_spliced_span")
    assert get_cds_records(Annotation.from_labels({"ctg1": window["target"]}, TIBERIUS)) == expected["coding"]
