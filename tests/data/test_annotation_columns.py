"""Reader results do not depend on the block size, or on whether the bulk or the row-by-row code path runs."""

import copy
import os
import pickle
import random
import subprocess
import sys
import warnings

import pyarrow
import pytest

from gtbench_torch import Annotation, LabelConfig, compare_annotations, read_annotation
from gtbench_torch._limits import LIMITS
from gtbench_torch.data._gff import read

REAL_ANNOTATION_PATHS = (
    "annotation_styles/ensembl_celegans.gtf", "annotation_styles/flybase_multiparent.gff3",
    "annotation_styles/gencode_v19.gtf", "annotation_styles/refseq_ador.gff3.gz", "annotation_styles/tair6.gff3.gz",
    "arabidopsis/braker.gtf.gz", "genomes/fly_2L/flybase.gff3.gz", "human/augustus.gtf", "human/refseq.gtf",
)  # fmt: skip
METADATA_ATTRIBUTES = (
    "pseudo=true",
    "partial=true",
    "end_range=9,.",
    "tag=a;tag=cds_start_NF",
    "biotype=b",
    "trans_splicing",
)


def read_with_warnings(path):
    """Return the sequence names, transcripts, `left_out` counts and warning messages from reading `path`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        annotation = read_annotation(path)
    return annotation.sequence_names, annotation.transcripts, annotation.left_out, [str(w.message) for w in caught]


def read_row_by_row(path, monkeypatch):
    """Read `path` as `read_with_warnings` does, with the bulk code path disabled."""

    class AllSpecial(read.FeatureKeys):
        def __init__(self, rows):
            super().__init__(rows)
            self.is_deferred[:] = True

    with monkeypatch.context() as patch:
        patch.setattr(read, "FeatureKeys", AllSpecial)
        return read_with_warnings(path)


def generate_irregular_rows(rng, gene_count):
    """Return rows of `gene_count` random genes, some with defects that force the row-by-row code path."""

    def sample_rare_event():
        return rng.random() < 0.03

    is_gff3 = rng.random() < 0.6
    rows = []
    for gene_index in range(gene_count):
        sequence = f"c{gene_index // 3}"
        strand = rng.choice("+-")
        gene_start = rng.randrange(300)
        gene = f"g{gene_index - sample_rare_event()}"
        rows += [
            (
                sequence,
                "gene",
                gene_start + 1,
                gene_start + 99,
                strand,
                f"ID={gene}" if is_gff3 else f'gene_id "{gene}"',
            )
        ]
        for isoform in range(rng.randint(1, 3)):
            name = f"{gene}.{0 if sample_rare_event() else isoform}"
            edges = sorted(rng.sample(range(gene_start + 1, gene_start + 99), 6))
            exons = list(zip(edges[::2], edges[1::2], strict=True))[: rng.randint(1, 3)]
            cds_start = rng.randint(*exons[0])
            cds_end = exons[-1][1]
            transcript_attributes = (
                f"ID={name};Parent={gene}" if is_gff3 else f'gene_id "{gene}"; transcript_id "{name}"'
            )
            kind = "protein" if sample_rare_event() else rng.choice(["mRNA", "ncRNA"])
            rows += [
                (
                    sequence,
                    kind,
                    edges[0],
                    cds_end,
                    strand,
                    transcript_attributes + ";partial=true" * sample_rare_event(),
                )
            ] * rng.randrange(2)
            parts = [("exon", *exon) for exon in exons] * rng.randrange(2)
            parts += [("CDS", max(start, cds_start), end) for start, end in exons] * (rng.random() < 0.8)
            parts += [
                ("start_codon", cds_start, cds_start + 2),
                ("stop_codon", cds_end + 1, cds_end + 3),
            ] * rng.randrange(2)
            parts += [("UTR", edges[0], cds_start)] * rng.randrange(2)
            parts += [(rng.choice(["CDS", "stop_codon"]), edge, edge + 2) for edge in edges if sample_rare_event()]
            for part_index, (kind, start, end) in enumerate(parts):
                attributes = f"ID={name}:{part_index};Parent={name}" if is_gff3 else transcript_attributes
                if sample_rare_event():
                    invalid_attributes = (
                        f"ID={name}:{part_index}",
                        f"Parent={name}:0",
                        f'transcript_id "{name}"; gene_id "other"',
                    )
                    attributes = rng.choice(
                        [
                            *invalid_attributes,
                            f"{attributes};protein_id=p{part_index}",
                            f"{attributes};Derives_from=d{part_index}",
                        ]
                    )
                attributes += f";{rng.choice(METADATA_ATTRIBUTES)}" if sample_rare_event() else ""
                row_strand = rng.choice("+-.") if sample_rare_event() else strand
                rows.append(
                    (sequence, kind, start, end + rng.randint(1, 40) * sample_rare_event(), row_strand, attributes)
                )
    if rng.random() < 0.3:
        rng.shuffle(rows)
    return [
        f"{s}\tx\t{k}\t{a}\t{b}\t.\t{row_strand}\t{rng.randrange(3)}\t{attributes}\n"
        for s, k, a, b, row_strand, attributes in rows
    ]


@pytest.mark.parametrize("seed", range(12))
def test_bulk_path_matches_row_by_row_path(tmp_path, monkeypatch, seed):
    path = tmp_path / "genes.gff"
    path.write_text("".join(generate_irregular_rows(random.Random(seed), 400)))
    with pytest.warns(UserWarning), monkeypatch.context() as patch:
        total_count = len(read_annotation(path))
        patch.setattr(read, "_assemble_deferred_transcripts", lambda *_: ())
        bulk_count = len(read_annotation(path))
    assert min(bulk_count, total_count - bulk_count) > 100  # both code paths are covered
    assert read_with_warnings(path) == read_row_by_row(path, monkeypatch)


@pytest.mark.parametrize("seed", range(6))
def test_duplicate_rows_change_no_transcript(tmp_path, seed):
    rng = random.Random(seed)
    path = tmp_path / "genes.gff"
    rows = generate_irregular_rows(rng, 200)
    path.write_text("".join(rows))
    expected = read_with_warnings(path)
    path.write_text("".join(row * rng.randint(1, 2) for row in rows))
    assert read_with_warnings(path) == expected


@pytest.mark.filterwarnings("ignore:.*seem to be pieces")
@pytest.mark.parametrize(
    "rows, expected_count",
    [
        ("c exon 1 90 Parent=t|c CDS 1 9 ID=a;Parent=t|c CDS 31 39 ID=b;Parent=t", 2),
        ("c CDS 1 9 Parent=t;protein_id=a|c CDS 31 39 Parent=t;protein_id=b", 2),
        ("c CDS 1 9 Parent=t;Derives_from=a|c CDS 31 39 Parent=t;Derives_from=b", 2),
        ("c gene 1 9 g|c gene 31 39 g|c CDS 1 9 gene_id g;transcript_id t|c CDS 31 39 gene_id g;transcript_id t", 2),
        # The row before the CDS is on another sequence, so it cannot determine which mRNA is the parent.
        ("c mRNA 1 9 ID=a|c mRNA 1 9 ID=b|c exon 1 9 Parent=a,b|d mRNA 1 9 ID=t|d CDS 1 9 Parent=t|c CDS 1 9 ID=x", 4),
    ],
)
def test_irregular_feature_groups_are_split_into_transcripts(tmp_path, rows, expected_count):
    fields = (row.split(" ", 4) for row in rows.split("|"))
    (tmp_path / "a").write_text("".join("{}\tx\t{}\t{}\t{}\t.\t+\t0\t{}\n".format(*row) for row in fields))
    assert len(read_annotation(tmp_path / "a")) == expected_count


@pytest.mark.parametrize("name", REAL_ANNOTATION_PATHS)
def test_bulk_path_matches_row_by_row_path_on_real_files(shared, monkeypatch, name):
    path = shared / "data" / name
    assert read_with_warnings(path) == read_row_by_row(path, monkeypatch)


@pytest.mark.parametrize("block_length", [1, 300])
def test_result_is_independent_of_block_length(tmp_path, block_length):
    rng = random.Random(block_length)
    path = tmp_path / "genes.gff"
    ignored_lines = ["# a comment\n", "\n", "##FASTA\n>c\nACGT\nACGT\n", "c\tx\tregion\t1\t9\t.\t.\t.\n"]
    path.write_text(
        "".join(row + rng.choice(ignored_lines) * (rng.random() < 0.2) for row in generate_irregular_rows(rng, 9))
    )
    expected = read_with_warnings(path)
    LIMITS.annotation_block_length = block_length
    LIMITS.annotation_chunk_row_count = 5
    assert read_with_warnings(path) == expected
    with path.open("a") as file:
        file.write("c\tx\texon\t9\t1\t.\t+\t.\tt\n")
    with pytest.raises(ValueError, match=f"line {len(path.read_text().splitlines())}: the end 1 is before"):
        read_annotation(path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("scope", ["cds", "transcript_exon"])
def test_columnar_annotation_compares_and_pickles_like_its_transcripts(tmp_path, scope):
    rows = generate_irregular_rows(random.Random(1), 200)
    (tmp_path / "a").write_text("".join(rows))
    (tmp_path / "b").write_text("".join(row for index, row in enumerate(rows[::-1]) if index % 17))
    annotations = [read_annotation(tmp_path / name) for name in "ab"]
    levels = compare_annotations(*annotations, scope)
    assert 0 < levels["transcript"]["f1"] < 1
    copied = [copy.deepcopy(annotations[0]), pickle.loads(pickle.dumps(annotations[1]))]
    from_rows = [Annotation.from_transcripts("rows", annotation.transcripts) for annotation in annotations]
    for pair in (copied, from_rows):
        assert compare_annotations(*pair, scope) == levels
        assert [annotation.transcripts for annotation in pair] == [annotation.transcripts for annotation in annotations]


@pytest.mark.parametrize(
    "attributes, expected",
    [
        ('gene_id "g"; transcript_id "t"; note "a; gene_id b; c"', [("g", "t")]),  # no semicolon ends the row
        ('note "a; transcript_id b"; transcript_id "t;1"; gene_id "g"', [("g", "t;1")]),
        ('note "never closed; transcript_id t', [("t", "t")]),
        ('transcript_id\u00a0"t" ; GENE_ID = g # a remark', [("g", "t")]),
        ("Parent=a;Note=b;Parent= c%2Cd , ,e", [("a", "a"), ("c,d", "c,d"), ("e", "e")]),
        ('"t";', [("t", "t")]),
    ],
)
def test_attributes_are_parsed_into_gene_and_transcript_ids(tmp_path, attributes, expected):
    (tmp_path / "a").write_text(f"c\tx\tCDS\t1\t9\t.\t+\t0\t{attributes}\n", encoding="utf-8")
    assert [
        (transcript.gene_id, transcript.id) for transcript in read_annotation(tmp_path / "a").transcripts
    ] == expected


@pytest.mark.parametrize("start, expected", [(" 5", 4), ("+5", 4), ("0" * 30 + "5", 4), ("0x5", None), ("5.0", None)])
def test_coordinates_are_parsed_as_decimal_integers(tmp_path, start, expected):
    (tmp_path / "a").write_text(f"c\tx\tregion\t1\t{10**30}\t.\t+\t0\t.\nc\tx\tCDS\t{start}\t9\t.\t+\t0\tt\n")
    if expected is None:
        with pytest.raises(ValueError, match="line 2: the start and end must be whole numbers"):
            read_annotation(tmp_path / "a")
    else:
        assert read_annotation(tmp_path / "a").transcripts[0].cds == ((expected, 9),)


def test_comparing_files_imports_no_pandas(tmp_path):
    (tmp_path / "a").write_text("".join(generate_irregular_rows(random.Random(0), 50)))
    program = (
        "import sys; from gtbench_torch import compare_annotations as compare;"
        "print(compare(sys.argv[1], sys.argv[1])['exon']['f1'], {'pandas'} & set(sys.modules))"
    )
    process = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "a"], capture_output=True, text=True, check=True
    )
    assert process.stdout.split() == ["1.0", "set()"]


def test_reading_does_not_change_arrow_memory_pool(tmp_path, monkeypatch):
    monkeypatch.delattr(pyarrow, "set_memory_pool")
    (tmp_path / "a").write_text("c\tx\tCDS\t1\t9\t.\t+\t0\tt\n")
    assert len(read_annotation(tmp_path / "a")) == 1


def test_empty_prediction_is_read_from_a_pipe(tmp_path):
    config = LabelConfig.preset("helixer")
    Annotation.from_labels({"c": [0, 0]}, config).write(tmp_path / "none.gtf")
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, (tmp_path / "none.gtf").read_bytes())
    os.close(write_descriptor)
    with os.fdopen(read_descriptor), pytest.warns(UserWarning, match="predicts no gene"):
        levels = compare_annotations(
            f"/dev/fd/{read_descriptor}", Annotation.from_labels({"c": [0, 2, 2, 2, 0]}, config)
        )
    assert levels["base"]["fn"] == 3
