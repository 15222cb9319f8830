"""Gene segments, CDS features, nested RNAs and translation rules, as real references state them."""

import pickle
from pathlib import Path

import pytest
from commands import read_proteins

from gtbench_torch import Annotation, Decoder, GenomeWindows, LabelConfig, read_annotation
from gtbench_torch._limits import LIMITS

REFERENCES = Path(__file__).parents[1] / "cases/references"
TIBERIUS = LabelConfig.preset("tiberius")
CDS_CONFIG = LabelConfig(background_label=0, cds_label=1, intron_label=2)


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_rows(rows, letters="", strand="+"):
    """Read ``type start end attributes`` rows between bars. For the minus strand, mirror them and ``letters``."""
    text = ""
    for row in rows.split("|"):
        kind, start, end, attributes = row.split(" ", 3)
        if strand == "-" and letters:
            start, end = len(letters) + 1 - int(end), len(letters) + 1 - int(start)
        text += f"s\t.\t{kind}\t{start}\t{end}\t.\t{strand}\t0\t{attributes}\n"
    if strand == "-":
        letters = letters[::-1].translate(str.maketrans("ACGTacgt", "TGCAtgca"))
    Path("genome.fa").write_text(f">s\n{letters}\n")
    Path("genes.gff3").write_text(text)
    return read_annotation("genes.gff3")


def make_copies(annotation):
    """Return ``annotation`` and its copies through both formats, a pickle, ``filter`` and ``renamed``."""
    copies = [annotation, pickle.loads(pickle.dumps(annotation)), annotation.filter(lambda _: True)]
    name = annotation.sequence_names[0]
    copies.append(annotation.renamed({name: "other"}).renamed({"other": name}))
    for path in ("copy.gff3", "copy.gtf"):
        annotation.write(path)
        copies.append(read_annotation(path))
    return copies


def translate_cds(annotation, fasta="genome.fa", **options):
    annotation.write_proteins("out.faa", fasta, **options)
    return read_proteins("out.faa")


def test_a_v_segment_is_partial_and_has_no_stop_label():
    annotation = read_annotation(REFERENCES / "gene_segment_ends/genes.gff3")
    assert [transcript.id for transcript in annotation.transcripts if not transcript.partial] == ["rna-1"]
    stop_label = next(label for label, mark in TIBERIUS.marks.items() if mark == "stop")
    codons = []
    for window in GenomeWindows(REFERENCES / "gene_segment_ends/genome.fa", annotation, TIBERIUS, length=4096):
        dna = "".join("ACGTN"[base] for base in window["dna"].tolist())
        codons += [dna[index - 2 : index + 1] for index in (window["target"] == stop_label).nonzero()[:, 0].tolist()]
    assert codons == ["TAA"]


@pytest.mark.parametrize(
    ("letter", "strand", "expected"),
    [("V", "+", (False, True)), ("V", "-", (False, True)), ("D", "+", (True, True)), ("J", "-", (True, True)),
     ("C", "+", (True, False)), ("C", "-", (True, False))],
)  # fmt: skip
def test_gene_segments_are_partial_at_their_missing_ends(letter, strand, expected):
    refseq_biotype = "C_region" if letter == "C" else f"{letter}_segment"
    styles = [
        f"{letter}_gene_segment 1 9 ID=a|CDS 1 9 Parent=a;exception=rearrangement required for product",
        f"gene 11 19 ID=g;gene_biotype={refseq_biotype}|CDS 11 19 Parent=g",
        f"mRNA 21 29 ID=b;biotype=IG_{letter}_gene|CDS 21 29 Parent=b",
        f'CDS 31 39 gene_id "h"; transcript_id "c"; transcript_biotype "TR_{letter}_gene";',
    ]
    for annotation in make_copies(read_rows("|".join(styles), strand=strand)):
        assert [(transcript.cut_at_start, transcript.cut_at_end) for transcript in annotation.transcripts] == [
            expected
        ] * 4


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("mRNA 1 9 ID=t|CDS 1 9 Parent=t;exception=rearrangement required for product", True),
        ("SO:0000470 1 9 ID=t|CDS 1 9 Parent=t", True),
        ("VD_gene_segment 1 9 ID=t;biotype=IG_D_gene|CDS 1 9 Parent=t", True),
        ("gene 1 9 ID=g;biotype=IG_C_gene|mRNA 1 9 ID=t;Parent=g;biotype=protein_coding|CDS 1 9 Parent=t", False),
        ("gene 1 9 ID=g;biotype=IG_C_gene|lnc_RNA 1 9 ID=t;Parent=g|exon 1 9 Parent=t", False),
    ],
)
def test_other_gene_segment_notations_set_partial_flags(rows, expected):
    (transcript,) = read_rows(rows).transcripts
    assert (transcript.partial, transcript.cut_at_start, transcript.cut_at_end) == (expected,) * 3


@pytest.mark.parametrize("block_size", [1, 1 << 20])
def test_cds_features_with_distinct_ids_are_separate(block_size):
    LIMITS.annotation_block_length = block_size
    annotation = read_annotation(REFERENCES / "disjoint_cds_ids_fused/genes.gff3")
    expected = [((60, 109), (149, 196)), ((256, 300), (340, 384), (424, 465))]
    assert sorted(transcript.cds for transcript in annotation.transcripts) == expected


@pytest.mark.parametrize(
    ("ids", "last_end", "expected"),
    [("aabb", 69, 2), ("aabb", 70, 2), ("aaab", 69, 2), ("aaab", 70, 1), ("abcd", 69, 1)],
)
def test_cds_ids_separate_features_only_if_one_is_shared(ids, last_end, expected):
    spans = "1 9", "21 29", "41 49", f"61 {last_end}"
    rows = (f"CDS {span} ID={name};Parent=g" for span, name in zip(spans, ids, strict=True))
    assert len(read_rows("|".join(rows))) == expected


def test_a_nested_rna_inherits_the_biotype_of_its_gene():
    for annotation in make_copies(read_annotation(REFERENCES / "nested_rna_biotype/genes.gff3")):
        biotypes = {transcript.id: transcript.biotype for transcript in annotation.transcripts}
        assert biotypes == {"rna-pre1": "miRNA", "rna-m1": "miRNA"}


def test_a_cycle_of_parents_terminates():
    annotation = read_rows("mRNA 1 9 ID=a;Parent=b|mRNA 1 9 ID=b;Parent=a;biotype=x|exon 1 9 Parent=a")
    assert [transcript.biotype for transcript in annotation.transcripts] == ["x"]


@pytest.mark.parametrize("case", ["overlapping_cds_rows", "organelle_genetic_code", "selenocysteine_protein"])
def test_proteins_follow_the_annotation_in_every_copy(case):
    original = read_annotation(REFERENCES / case / "genes.gff3")
    for annotation in make_copies(original):
        assert annotation.transcripts == original.transcripts
        assert translate_cds(annotation, REFERENCES / case / "genome.fa") == read_proteins(
            REFERENCES / case / "expected.faa"
        )


@pytest.mark.parametrize("strand", "+-")
@pytest.mark.parametrize(
    ("letters", "rows", "expected"),
    [
        ("ATGAAAGGTAAccc", "CDS 1 6 Parent=t|CDS 6 11 Parent=t", "MKR"),
        ("ATGAAAGGtaaccc", "CDS 1 6 Parent=t|CDS 6 8 Parent=t", "MKR"),
        ("ATGAAACCGGTTTAA", "CDS 1 9 ID=c;Parent=t|CDS 6 14 ID=c;Parent=t", "MKPTGL"),
        ("ATGAAAGGTAAccc", "CDS 1 6 Parent=t|CDS 1 6 Parent=t|CDS 4 6 Parent=t", "MK"),
        ("ATGTGATGGTAAcc", "CDS 1 12 Parent=t|Selenocysteine 4 6 Parent=t", "MUW"),
        ("ATGTccGATGGTAAc", "CDS 1 4 Parent=t|CDS 7 14 Parent=t|Selenocysteine 4 4 t|Selenocysteine 7 8 t", "MUW"),
        ("ATGTGATGGTAAcc", "CDS 1 6 Parent=t|stop_codon_redefined_as_selenocysteine 4 6 Parent=CDS:u", "M"),
        ("ATGTGATGGagaccc", "CDS 1 9 Parent=t;transl_table=2", "MWW"),
    ],
)
def test_translation_applies_frameshifts_and_selenocysteine_rows(letters, rows, expected, strand):
    for annotation in make_copies(read_rows(rows, letters, strand)):
        assert translate_cds(annotation) == {"t": expected}


@pytest.mark.parametrize(
    ("strand", "exceptions"),
    [
        ("+", "(pos:1..3%2Caa:Met),(pos:join(4%2C7..8)%2Caa:Sec),(pos:9..11%2Caa:Pyl),(pos:15..16%2Caa:TERM)"),
        ("-", "(pos:complement(14..16)%2Caa:Met),(pos:complement(join(9..10%2C13))%2Caa:Sec);"
         "transl_except=(pos:complement(6..8)%2Caa:Pyl),(pos:complement(1..2)%2Caa:TERM)"),
    ],
)  # fmt: skip
def test_translation_applies_transl_except(strand, exceptions):
    rows = f"CDS 1 4 Parent=t;transl_except={exceptions}|CDS 7 16 Parent=t"
    for annotation in make_copies(read_rows(rows, "ACGTccGATAGTGGTA", strand)):
        assert translate_cds(annotation) == {"t": "MUOW"}


def test_a_frameshift_in_a_pseudogene_writes_no_cds():
    for annotation in make_copies(read_rows("CDS 1 6 Parent=t;pseudo=true|CDS 6 11 Parent=t")):
        assert [transcript.cds for transcript in annotation.transcripts] == [()]


def test_genetic_code_applies_to_rows_that_state_none():
    rows = "CDS 1 12 Parent=a;transl_table=2|CDS 1 12 Parent=b|CDS 1 12 Parent=c;transl_table=11"
    annotation = read_rows(rows, "ATGTGATAACCC")
    assert translate_cds(annotation) == {"a": "MW*P", "b": "M**P", "c": "M**P"}
    assert translate_cds(annotation, genetic_code=6) == {"a": "MW*P", "b": "M*QP", "c": "M**P"}
    assert translate_cds(annotation.filter(lambda transcript: transcript.id == "c"), genetic_code=1) == {"c": "M**P"}
    with pytest.raises(ValueError, match=r"genetic_code=6 contradicts .* 2 or 11; omit genetic_code"):
        translate_cds(annotation.filter(lambda transcript: transcript.id != "b"), genetic_code=6)
    with pytest.raises(ValueError, match="transl_table=7 of 't' is no NCBI table"):
        translate_cds(read_rows("CDS 1 3 Parent=t;transl_table=7", "ATG"))


@pytest.mark.parametrize(
    ("decoder_options", "options", "letters", "expected"),
    [
        ({"genetic_code": 6}, {}, "ATGTAATGA", "MQ"),
        ({"use_dna": False}, {"genetic_code": 6}, "ATGTAATGA", "MQ"),
        ({"start_codons": ["ACG"], "stop_codons": ["AGA"]}, {}, "ACGTAAAGA", "MX"),
    ],
)
def test_decoded_genes_are_translated_by_their_decoder(decoder_options, options, letters, expected):
    Path("genome.fa").write_text(f">s\nC{letters}C\n")
    table = Annotation.from_labels({"s": [0, *[1] * 9, 0]}, CDS_CONFIG).table
    genes = Annotation.from_predictions("genes", [table], decoder=Decoder(CDS_CONFIG, **decoder_options))
    copies = make_copies(genes)
    for annotation in copies[:-2] if "stop_codons" in decoder_options else copies:  # files state no codons
        assert list(translate_cds(annotation, **options).values()) == [expected]
