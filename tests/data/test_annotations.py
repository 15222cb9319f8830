"""Reading annotation files of various styles into transcripts, tracks and level counts."""

import gzip
import json
import random
from collections import defaultdict
from urllib.parse import quote

import numpy as np
import pytest
from gffutils.feature import feature_from_line
from hypothesis import given, settings
from hypothesis import strategies as st

from gtbench_torch import LabelConfig, compare_annotations, read_annotation

CDS_CONFIG = LabelConfig(background_label=0, cds_label=1, intron_label=2, evaluation_scope="cds")
ALL_ROLES_CONFIG = LabelConfig(
    background_label=0, cds_label=1, intron_label=2, five_prime_utr_label=3, three_prime_utr_label=4,
    splice_donor_label=5, splice_acceptor_label=6,
)  # fmt: skip


@pytest.fixture
def read(tmp_path):
    """Return a function that reads ``sequence type start end strand attributes`` rows, one on each line."""

    def read(text, name="a.gff"):
        rows = (line.strip().split(" ", 5) for line in text.strip().splitlines())
        lines = ["\t".join([row[0], "x", *row[1:4], ".", row[4], ".", row[5]]) for row in rows]
        (tmp_path / name).write_text("\n".join(lines))
        return read_annotation(tmp_path / name)

    return read


def get_structures(annotation):
    return sorted(
        (transcript.sequence, transcript.strand, transcript.exons, transcript.cds)
        for transcript in annotation.transcripts
    )


def expand_to_positions(chain):
    return [x for start, end in chain for x in range(start, end)]


def positions_to_chain(bases):
    bases = set(bases)
    starts, ends = (sorted(x + step for x in bases if x + 2 * step - 1 not in bases) for step in (0, 1))
    return tuple(zip(starts, ends, strict=True))


def generate_transcripts(rng, count, names=("01", "NA", "1", "a b")):
    transcripts = []
    for _ in range(count):
        edges = np.cumsum([rng.randrange(80), *(rng.randint(1, 7) for _ in range(2 * rng.randint(1, 4) - 1))]).tolist()
        exons = tuple(zip(edges[::2], edges[1::2], strict=True))
        coding = expand_to_positions(exons)[rng.randrange(3) :][: rng.randint(4, 20)]
        transcripts.append(
            (rng.choice(names), rng.choice("+-"), exons, positions_to_chain(coding) if len(coding) > 3 else ())
        )
    return transcripts


def format_in_random_styles(rng, transcripts, is_gff3):
    """Return the GFF3 or GTF lines of `transcripts`, shuffled, with a random style for each transcript."""
    lines = []
    for index, (name, strand, exons, cds) in enumerate(transcripts):
        coding = expand_to_positions(cds)[:: 1 if strand == "+" else -1]
        utrs = positions_to_chain(set(expand_to_positions(exons)) - set(coding))
        stop = positions_to_chain(coding[-3:])
        cds_without_stop = positions_to_chain(coding[:-3])
        parts = rng.choice(
            [{"CDS": cds}, {"CDS": cds, "stop_codon": stop}, {"CDS": cds_without_stop, "stop_codon": stop}]
        )
        parts |= rng.choice([{"exon": exons}, {"exon": cds, "five_prime_UTR": utrs}, {"UTR": utrs}])
        transcript_id = f"t;{index},%"
        if is_gff3:
            transcript_attributes = f"ID={quote(transcript_id)};Parent=g{index}"
            child_attributes = f"ID=same;Note=a%3B b; Parent={quote(transcript_id)}"
        else:
            child_attributes = (
                rng.choice(['note "x; gene_id y"; ', " ", ""])
                + f'gene_id "g{index}";transcript_id "{transcript_id}"; n=1;'
            )
            transcript_attributes = rng.choice([child_attributes, f"g{index}.t1"])
        rows = [("mRNA", (exons[0][0], exons[-1][1]), transcript_attributes)] * rng.randrange(2)
        rows += [(kind, interval, child_attributes) for kind, chain in parts.items() for interval in chain]
        for kind, (start, end), attributes in rows:
            kind = rng.choice([kind, kind.lower(), kind.upper()])
            lines.append(
                f"{quote(name) if is_gff3 else name}\tsrc\t{kind}\t{start + 1}\t{end}\t.\t{strand}\t.\t{attributes}"
            )
    lines += ["", "  ", "# a comment", "###"]
    rng.shuffle(lines)
    return lines + ["##FASTA", ">01", "ACGT"] * rng.randrange(2)


@pytest.mark.filterwarnings("ignore:.*with no exon or CDS row")  # a bare id that no other row has
@settings(max_examples=150)
@given(st.integers(0, 2**32), st.booleans(), st.sampled_from(["\n", "\r\n", "\r"]), st.booleans(), st.booleans())
def test_any_style_reads_as_the_same_transcripts(tmp_path_factory, seed, is_gff3, line_end, has_bom, is_compressed):
    rng = random.Random(seed)
    path = tmp_path_factory.getbasetemp() / "styled"
    transcripts = generate_transcripts(rng, rng.randint(1, 8))
    content = line_end.join(format_in_random_styles(rng, transcripts, is_gff3)).encode(
        "utf-8-sig" if has_bom else "utf-8"
    )
    path.write_bytes(gzip.compress(content) if is_compressed else content)
    assert get_structures(read_annotation(path)) == sorted(transcripts)


def test_rows_with_multiple_parents_or_none_are_grouped(read):
    annotation = read("""
        c CDS 1 3 + Parent=a,b,p
        c CDS 7 9 + Parent=a
        c protein 1 3 + ID=p
        c CDS 20 22 - ID=alone
        c CDS 30 32 - ID=alone
        c CDS 40 42 + bare
        c CDS 50 52 + gene_id "g"; transcript_id "";""")
    expected = [((0, 3),), ((0, 3), (6, 9)), ((39, 42),), ((49, 52),), ((19, 22), (29, 32))]
    assert [cds for *_, cds in get_structures(annotation)] == expected


def test_id_repeated_in_concatenated_outputs_yields_separate_transcripts(read):
    template = 'S transcript {0} {1} + g1.t1\nS CDS {0} {1} + transcript_id "g1.t1"; gene_id "g1";\n'
    annotation = read(
        "".join(
            template.format(start, start + 5).replace("S ", f"{name} ", 1).replace("\nS ", f"\n{name} ")
            for name, start in (("a", 1), ("a", 11), ("b", 1))
        )
    )
    assert [(name, cds) for name, _, _, cds in get_structures(annotation)] == [
        ("a", ((0, 6),)),
        ("a", ((10, 16),)),
        ("b", ((0, 6),)),
    ]
    assert not any(annotation.tracks(CDS_CONFIG).left_out.values())


def test_stop_codon_row_across_an_intron_is_split(read):
    annotation = read("c exon 1 8 + t\nc exon 20 30 + t\nc CDS 1 6 + t\nc stop_codon 7 20 + t")
    assert get_structures(annotation)[0][3] == ((0, 8), (19, 20))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        # Several products of one parent.
        ("CDS 1 9 + ID=a;Parent=g;protein_id=A|CDS 20 28 + ID=b;Parent=g;protein_id=B", "1-9 20-28"),
        ("CDS 1 9 + ID=a;Parent=t|CDS 4 9 + ID=b;Parent=t|CDS 20 22 + ID=a;Parent=t|CDS 20 22 + ID=b;Parent=t",
         "1-9,20-22 4-9,20-22"),
        ("CDS 4 9 - gene_id g; protein_id A|stop_codon 1 3 - gene_id g|CDS 20 28 - gene_id g; protein_id B",
         "1-9 20-28"),
        ("CDS 1 9 + ID=a;Parent=t|CDS 9 14 + ID=b;Parent=t|CDS 20 22 + ID=c;Parent=t", "1-14,20-22"),
        # Repeated ids.
        ("gene 1 9 + ID=g|gene 20 28 - ID=g|CDS 1 9 + Parent=g|CDS 20 28 - Parent=g", "1-9 20-28"),
        ("gene 1 9 + g|gene 20 28 + g|CDS 1 9 + gene_id g; transcript_id t|CDS 20 28 + gene_id g; transcript_id t",
         "1-9 20-28"),
        ("mRNA 1 9 + ID=t|mRNA 1 8 + ID=t|mRNA 20 28 + ID=t|CDS 1 9 + Parent=t|CDS 20 28 + Parent=t", "1-9 20-28"),
        ("CDS 1 3 + t|CDS 7 9 + t|stop_codon 10 12 + t|CDS 20 28 + t|stop_codon 26 28 + t", "1-3,7-12 20-28"),
        ("stop_codon 1 3 - t|CDS 4 9 - t|stop_codon 20 22 - t|CDS 23 25 - t|CDS 30 32 - t", "1-9 20-25,30-32"),
        ("mRNA 1 9 + ID=t;part=1|mRNA 20 28 + ID=t;part=2|CDS 1 9 + Parent=t|CDS 20 28 + Parent=t", "1-9,20-28"),
        # Other kinds of parent links.
        ("initial 1 9 + t|terminal 20 25 + t|stop_codon 26 28 + t", "1-9,20-28"),
        ("CDS 1 9 + gene_id g; transcript_id t|stop_codon 10 12 + transcript_id t", "1-12"),
        ("CDS 1 9 + Parent=t # first|CDS 20 28 + Parent=t", "1-9,20-28"),
        ("exon 1 9 + ID=a;Parent=t|exon 20 28 + ID=b;Parent=t|CDS 4 9 + Parent=a|CDS 20 22 + Parent=b", "4-9,20-22"),
        ("exon 1 9 + t|exon 20 28 + t|CDS 4 22 + t", "4-9,20-22"),
    ],
)  # fmt: skip
def test_coding_sequences_are_neither_merged_nor_split(read, rows, expected):
    actual = sorted(cds for *_, cds in get_structures(read("c " + rows.replace("|", "\nc "))))
    assert " ".join(",".join(f"{start + 1}-{end}" for start, end in cds) for cds in actual) == expected


def test_a_utr_row_across_an_intron_does_not_fill_it(read):
    annotation = read("c exon 3 9 + t\nc exon 20 28 + t\nc UTR 1 22 + t\nc CDS 23 28 + t")
    assert get_structures(annotation)[0][2] == ((0, 9), (19, 28))


def test_childless_rows_are_skipped_unless_noncoding_rna(read):
    with pytest.warns(UserWarning, match=r"left out 2 transcript\(s\) with no exon or CDS row"):
        annotation = read("c tRNA 1 9 + ID=a\nc mRNA 20 28 + ID=b\nc stop_codon 30 32 + Parent=c\nc gene 1 9 + ID=g")
    assert get_structures(annotation) == [("c", "+", ((0, 9),), ())]


def test_unassignable_stop_codon_emits_a_warning(read):
    with pytest.warns(UserWarning, match="1 transcript.* stop_codon row across an intron"):
        read("c CDS 1 6 + t\nc stop_codon 7 20 + t")


def test_isoforms_are_grouped_by_gffread_gene_id(read):
    annotation = read(
        "c mRNA 1 9 + ID=a;geneID=g\nc mRNA 1 6 + ID=b;geneID=g\nc CDS 1 9 + Parent=a\nc CDS 1 6 + Parent=b"
    )
    assert annotation.tracks(CDS_CONFIG).left_out["isoforms"] == 1


def test_transcripts_without_a_unique_strand_are_skipped_with_a_warning(read):
    with pytest.warns(UserWarning, match=r"2 transcript\(s\) with no strand, 1 transcript\(s\) on two strands$"):
        annotation = read("c CDS 1 3 . a\nc CDS 1 3 ? b\nc CDS 1 3 + c\nc CDS 7 9 - c\nc CDS 1 3 + d")
    assert (len(annotation), annotation.left_out) == (
        1,
        {"no_strand": 2, "two_strands": 1, "no_exons": 0, "trans_spliced": 0, "pseudogenes": 0},
    )


ROW = b"c\tx\tCDS\t5\t9\t.\t+\t0\tParent=t\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ROW + ROW.replace(b"\t", b" "), "line 2: the columns are separated by spaces"),
        (b"#\n\n" + ROW.replace(b"9", b"4"), "line 3: the end 4 is before the start 5"),
        (ROW.replace(b"5", b"0"), "positions run from 1"),
        (ROW.replace(b"9", b"1e3"), "whole numbers"),
        (ROW.replace(b"+", b"1"), "the strand must be"),
        (ROW.replace(b"Parent=t", b"."), "no Parent, ID, transcript_id or gene_id"),
        (ROW + ROW[:9], "line 2: there are 4 tab-separated columns"),
        (gzip.compress(ROW * 999)[:-12], "truncated"),
        (gzip.compress(ROW + b"##FASTA\n>c\n" + b"ACGT\n" * 99999)[:-12], "truncated"),
        (ROW.decode().encode("utf-16"), "not UTF-8"),
        (b"##gff-version 3\n", "no exon or CDS rows"),
        (ROW.replace(b"CDS", b"exon"), "no CDS rows; to use its exons, pass evaluation_scope='transcript_exon'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_raises_a_specific_error(tmp_path, content, message):
    (path := tmp_path / "bad.gff").write_bytes(content)
    with pytest.raises(ValueError, match=f"bad.gff.*{message}"):
        compare_annotations(path, path)


def test_sequence_name_mismatch_suggests_a_rename_mapping(read):
    preds = read("1 CDS 1 3 + t\nMT CDS 1 3 + t")
    target = read("chr1 CDS 1 3 + t\nchrM CDS 1 3 + t")
    with pytest.raises(ValueError, match=r"no sequence name in common.*rename=\{'1': 'chr1', 'MT': 'chrM'\}"):
        compare_annotations(preds, target)
    assert compare_annotations(preds, target, rename={"1": "chr1", "MT": "chrM"})["locus"]["tp"] == 2
    with pytest.raises(ValueError, match=r"name 1 sequence.* differently.*rename=\{'MT': 'chrM'\}"):
        compare_annotations(preds, target, rename={"1": "chr1"})
    with pytest.raises(ValueError, match="did you mean 'chr1'"):
        target.tracks(CDS_CONFIG).labels("1", 0, 5, "+")
    assert target.tracks(CDS_CONFIG).labels("chr9", 0, 2, "+", missing_ok=True).tolist() == [0, 0]


def test_partial_sequence_name_mismatch_is_rejected(read):
    def read_genes_on_sequences(*names):
        return read("\n".join(f"{name} CDS 1 3 + t" for name in names))

    with pytest.raises(ValueError, match=r"rename=\{'ZZ1': 'ZZ1.1'\}"):
        compare_annotations(read_genes_on_sequences("chr1", "ZZ1"), read_genes_on_sequences("chr1", "ZZ1.1"))
    preds = read_genes_on_sequences("chr1", "NC_2", "NC_3")
    target = read_genes_on_sequences("chr1", "chr2", "chr3")
    for sequences in (None, ["chr1", "chr2"]):
        with pytest.raises(ValueError, match=r"2 of its 3 transcripts .* 'NC_2', and no row on 'chr2'.* rename"):
            compare_annotations(preds, target, sequences=sequences)
    assert compare_annotations(preds, target, sequences=["chr1"])["locus"]["f1"] == 1
    assert compare_annotations(preds, read_genes_on_sequences("chr1"))["locus"]["fp"] == 2


def test_loci_are_linked_by_exons_and_not_by_extents(read):
    outer = "c CDS 1 5 + a\nc CDS 30 35 + a\n"
    nested = "c CDS 10 15 + b\n"
    linked = "c CDS 35 40 + c\n"
    levels = compare_annotations(
        read(outer + "c CDS 36 40 + d"), read(outer + nested + linked + outer.replace("a\n", "e\n"))
    )
    assert {level: (n["tp"], n["fp"], n["fn"]) for level, n in levels.items()} == {
        "base": (16, 0, 6), "exon": (2, 1, 2), "intron": (1, 0, 0), "intron_chain": (1, 0, 0),
        "transcript": (1, 1, 2), "locus": (1, 1, 1),
    }  # fmt: skip


def test_level_counts_match_stored_expectations(shared):
    for case in json.loads((shared / "expected/annotations.json").read_text()):
        levels = compare_annotations(shared / case["preds"], str(shared / case["target"]), case["evaluation_scope"])
        assert {level: {n: values[n] for n in ("tp", "fp", "fn")} for level, values in levels.items()} == case[
            "expected"
        ]


def read_cds_with_gffutils(path):
    positions_by_transcript = defaultdict(set)
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        for line in file:
            if line.count("\t") >= 8 and not line.startswith("#"):
                row = feature_from_line(line)
                parent_ids = row.attributes.get("Parent") or row.attributes.get("transcript_id") or []
                for parent_id in parent_ids if row.featuretype in ("CDS", "stop_codon") else ():
                    if not parent_id.endswith("-Protein"):
                        positions_by_transcript[row.seqid, row.strand, parent_id].update(range(row.start - 1, row.end))
    return sorted(
        (name, strand, positions_to_chain(bases)) for (name, strand, _), bases in positions_by_transcript.items()
    )


def test_real_files_match_gffutils_and_score_one_against_themselves(shared):
    paths = sorted(shared.glob("data/*/*.g[tf]f*"))
    assert len(paths) == 12
    for path in paths:
        annotation = read_annotation(path)
        coding = sorted((name, strand, cds) for name, strand, _, cds in get_structures(annotation) if cds)
        assert coding == read_cds_with_gffutils(path), path
        for scope in ("cds", "transcript_exon")[not coding :]:
            assert {level["f1"] for level in compare_annotations(path, annotation, scope).values()} == {1}, path


GENES = """
    c exon 2 3 - Parent=long
    c exon 6 9 - Parent=long
    c exon 15 18 - Parent=long
    c CDS 8 9 - Parent=long
    c CDS 15 17 - Parent=long
    c CDS 15 17 - Parent=short
    c mRNA 2 18 - ID=long;Parent=g
    c mRNA 15 17 - ID=short;Parent=g
    c CDS 11 13 - Parent=nested
    c exon 21 22 + Parent=rna"""


@pytest.mark.parametrize(
    ("config", "strand", "expected", "left_out"),
    [
        (CDS_CONFIG, "-", "0000000112222211100000", [1, 1, 1]),
        (ALL_ROLES_CONFIG, "-", "0446544116625511130000", [1, 1, 1]),
        (LabelConfig(background_label=0, exon_label=1), "+", "0000000000000000000011", [1, 1, 0]),
        (LabelConfig.preset("helixer"), "-", "0113311223333322210000", [1, 1, 1]),
        (LabelConfig.preset("bend"), None, "8445544445555544448800", [1, 1, 0]),
    ],
)
def test_tracks_hold_the_longest_isoform(read, config, strand, expected, left_out):
    tracks = read(GENES).tracks(config)
    assert list(tracks.left_out.values()) == left_out
    for start in range(23):
        for end in range(start, 23):
            assert "".join(map(str, tracks.labels("c", start, end, strand).tolist())) == expected[start:end]


def test_positional_exon_types_are_read_as_cds(read):
    rows = "c {} 1 9 + c_1\nc {} 20 31 + c_1\nc {} 50 91 + c_1\nc {} 200 208 - c_2"
    expected = get_structures(read(rows.format(*["CDS"] * 4)))
    assert get_structures(read(rows.format("First", "Internal", "Terminal", "Single"))) == expected
    with pytest.raises(ValueError, match=r"line 1.*SNAP's own format"):
        read(rows.format("Einit", "Exon", "Eterm", "Esngl"))
