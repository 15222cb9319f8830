"""Proteins, and the genetic code in windows, in scores and on the command line. gffread is the oracle for real
proteins.

Reads data/genomes/fly_2L.
"""

import csv
import gzip
import json
from pathlib import Path

import pytest
import torch
from commands import read_proteins, run_gffread, run_gtbench
from torch.utils.data import DataLoader

from gtbench_torch import (
    Annotation,
    Decoder,
    GeneStructureMetrics,
    GenomeWindows,
    LabelConfig,
    Stitched,
    evaluate,
    read_annotation,
)

TIBERIUS = LabelConfig.preset("tiberius")
CASES = Path(__file__).parents[1] / "cases"
CILIATE_FLAGS = f"--scores {CASES}/genetic_code/scores.npz --genome {CASES}/genetic_code/genome.fa --preset tiberius"


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_and_read_gene(letters, strand="+", phase=0, attributes="", name="genes.gff3"):
    """Write `letters` as a genome, and write and read the annotation `name`, whose CDS is the uppercase bases."""
    if strand == "-":
        letters = letters[::-1].translate(str.maketrans("ACGTacgt", "TGCAtgca"))
    Path("genome.fa").write_text(f">s\n{letters}\n")
    coding = [position for position, letter in enumerate(letters, 1) if letter.isupper()]
    Path(name).write_text(f"s\t.\tCDS\t{coding[0]}\t{coding[-1]}\t.\t{strand}\t{phase}\tParent=t{attributes}\n")
    return read_annotation(name)


def get_cds_records(annotation):
    return [
        {
            "sequence": transcript.sequence,
            "strand": transcript.strand,
            "cds": [[start + 1, end] for start, end in transcript.cds],
        }
        for transcript in annotation.transcripts
    ]


def read_csv_locus_f1():
    (row,) = csv.DictReader(Path("out.csv").read_text().splitlines())
    return float(row["locus_f1"])


def test_ciliate_gene_is_decoded_only_with_its_genetic_code():
    case = json.loads((CASES / "genetic_code/expected.json").read_text())
    (expected,) = case["right"]["genes"]
    assert (
        run_gtbench(f"decode {CILIATE_FLAGS} -o out.gff3 --proteins out.faa --genetic-code {case['genetic_code']}") == 0
    )
    assert list(read_proteins("out.faa").values()) == [expected.pop("protein")]
    assert get_cds_records(read_annotation("out.gff3")) == [expected]
    read_annotation("out.gff3").write_proteins("again.faa.gz", CASES / "genetic_code/genome.fa", case["genetic_code"])
    assert gzip.decompress(Path("again.faa.gz").read_bytes()) == Path("out.faa").read_bytes()
    assert run_gtbench(f"decode {CILIATE_FLAGS} -o out.gff3") == 0
    assert get_cds_records(read_annotation("out.gff3")) != [expected]


def test_split_start_codon_is_decoded_only_when_enabled():
    case = json.loads((CASES / "split_start_codon/expected.json").read_text())
    reference = read_annotation(CASES / "split_start_codon/genes.gff3")

    def score_perfect_prediction(**options):
        metric = Stitched(GeneStructureMetrics(TIBERIUS, decoder=Decoder(TIBERIUS, **options)), reference=reference)
        for batch in DataLoader(GenomeWindows(CASES / "split_start_codon/genome.fa", reference, TIBERIUS, length=200)):
            metric.update(10 * torch.eye(15)[batch["target"]], **batch)
        return {"genes": get_cds_records(metric.predictions()), "locus_f1": float(metric.compute()["locus_f1"])}

    assert score_perfect_prediction(**case["decoder"]) == case["right"]
    assert score_perfect_prediction()["locus_f1"] == 0


def test_command_line_flags_are_passed_to_the_decoder():
    assert run_gtbench(f"decode {CILIATE_FLAGS} -o right.gff3 --genetic-code 6") == 0
    command = (
        f"score --target right.gff3 {CILIATE_FLAGS.replace('--scores', '--pred')} --genetic-code 6 --split-start-codon"
    )
    for bias, f1 in [("cds=0.1,NONCODING=-0.1", 1), ("background=40", 0)]:
        assert run_gtbench(f"{command} --bias {bias} --csv out.csv") == 0
        assert read_csv_locus_f1() == f1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--bias cds", "--bias: 'cds' is not ROLE=LOGITS"),
        ("--bias cds=1,CDS=2", "twice"),
        ("--bias utr=1", "--bias names 'UTR', but the roles of these labels are NONCODING, CDS, INTRON"),
        ("--bias cds=nan", "--bias for CDS must be a number"),
        ("--genetic-code 7", "--genetic-code must be the number of an NCBI table (1, 2, 3, 4, 5, 6, 9,"),
        ("--genetic-code 27", "TGA can be a stop codon or an amino acid"),
    ],
)
def test_invalid_decoder_flags_are_rejected(flags, message, capsys):
    assert run_gtbench(f"decode {CILIATE_FLAGS} -o out.gff3 {flags}") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("strand", "+-")
@pytest.mark.parametrize(
    ("letters", "options", "genetic_code", "expected"),
    [
        ("cATGTGGTAAc", {}, 1, "MW"),
        ("cATGTGGtaac", {}, 1, "MW"),  # the stop codon is outside
        ("cATGTGGccc", {}, 1, "MW"),
        ("cATGTGANNATAAc", {}, 1, "M*X"),
        ("cCTGTGGTAAc", {}, 1, "MW"),
        ("cCCCTGGTAAc", {}, 1, "PW"),
        ("cCTGTGGTAAc", {"attributes": ";partial=true"}, 1, "LW"),
        ("CCCTGTGGTAAc", {"phase": 2}, 1, "LW"),
        ("cATGTGGTAAc", {"phase": 1}, 1, "MW"),  # the DNA shows that this phase is wrong
        ("cATGTGGCC", {}, 1, "MW"),
        ("cATTTGAATAAGAc", {}, 2, "MWM"),
        ("cATGTAATAGTGAc", {}, 6, "MQQ"),
        ("cATGTGATAATGAc", {}, 28, "MWQ"),
        ("cATGTGATAATGA", {"attributes": ";partial=true"}, 28, "MWQW"),
    ],
)
def test_write_proteins_translates_the_cds(letters, options, genetic_code, expected, strand):
    write_and_read_gene(letters, strand, **options).write_proteins("out.faa", "genome.fa", genetic_code=genetic_code)
    assert read_proteins("out.faa") == {"t": expected}


@pytest.mark.parametrize(("strand", "letters"), [("+", "GGTAAcccATGT"), ("-", "ACATcccTTACC")])
def test_protein_is_translated_across_a_circular_origin(strand, letters):
    Path("genome.fa").write_text(f">s\n{letters}\n")
    start = 9 if strand == "+" else 8
    rows = "s\t.\tregion\t1\t12\t.\t+\t.\tIs_circular=true\n"
    rows += f"s\t.\tCDS\t{start}\t{start + 8}\t.\t{strand}\t0\tParent=a b\n"
    Path("genes.gff3").write_text(rows)
    read_annotation("genes.gff3").write_proteins("out.faa", "genome.fa")
    assert read_proteins("out.faa") == {"a%20b": "MW"}


def test_real_proteins_match_gffread(shared):
    directory = shared / "data/genomes/fly_2L"
    Path("genome.fa").write_bytes(gzip.decompress((directory / "genome.fa.gz").read_bytes()))
    annotation = read_annotation(directory / "flybase.gff3.gz")
    annotation.write("genes.gff3")
    annotation.write_proteins("actual.faa", directory / "genome.fa.gz")
    run_gffread("-S -g genome.fa -y expected.faa genes.gff3")
    expected = {name: protein.removesuffix("*") for name, protein in read_proteins("expected.faa").items()}
    assert len(expected) > 100
    assert read_proteins("actual.faa") == expected


def test_failed_write_preserves_the_existing_protein_file():
    annotation = write_and_read_gene("cATGTGGTAAc")
    Path("out.faa").write_text("old")
    Path("short.fa").write_text(">s\ncATGTGGTA\n")
    exons = Annotation.from_labels({"s": [0, 1, 0]}, LabelConfig(background_label=0, exon_label=1))
    for genes, arguments, message in [
        (annotation.renamed({"s": "chrs"}), ["genome.fa"], "lacks 1 sequence.* 'chrs'"),
        (annotation, ["short.fa"], "reaches base 10 of 's', past its end at 9"),
        (annotation, ["genome.fa", 8], "genetic_code must be"),
        (exons, ["genome.fa"], "no CDS"),
    ]:
        with pytest.raises(ValueError, match=message):
            genes.write_proteins("out.faa", *arguments)
    assert Path("out.faa").read_text() == "old"
    annotation.filter(lambda _: False).write_proteins("out.faa", "genome.fa")
    assert Path("out.faa").read_text() == ""


#: A genetic code, a reference, and its CDS with the stop codon. With the standard code, each repair is wrong or absent.
REFERENCES = [(2, "cATGCCCAGAtaacc", "cATGCCCAGAtaacc"), (6, "cATGCCCTAAtgacc", "cATGCCCTAATGAcc")]


@pytest.mark.parametrize(("code", "letters", "expected"), REFERENCES)
def test_targets_are_repaired_with_the_stop_codons_of_the_genetic_code(code, letters, expected):
    def get_coding_mask(**options):
        (item,) = GenomeWindows(
            "genome.fa", write_and_read_gene(letters), TIBERIUS, length=len(letters), strands="+", **options
        )
        return (item["target"] > 0).tolist()

    assert get_coding_mask(genetic_code=code) == [letter.isupper() for letter in expected] != get_coding_mask()


@pytest.mark.parametrize(
    ("code", "target_letters", "predicted_letters"),
    [(2, "cATGCCCagataacc", "cATGCCCAGAtaacc"), (6, "cATGCCCTAAtgacc", "cATGCCCTAATGAcc")],
)
def test_scored_annotations_are_repaired_with_the_genetic_code(code, target_letters, predicted_letters, capsys):
    files = write_and_read_gene(predicted_letters, name="other.gff3"), write_and_read_gene(target_letters)
    assert evaluate(*files, genome="genome.fa", genetic_code=code).scalars["locus_f1"] == 1
    assert evaluate(*files, genome="genome.fa").scalars["locus_f1"] == 0
    command = f"score --target genes.gff3 --pred other.gff3 --genetic-code {code}"
    assert run_gtbench(f"{command} --genome genome.fa --csv out.csv") == 0
    assert read_csv_locus_f1() == 1
    assert run_gtbench(command) == 2
    assert "--genetic-code is only for reading a --genome" in capsys.readouterr().err
    with pytest.raises(ValueError, match="genetic_code is only for reading a genome"):
        evaluate(*files, genetic_code=code)
