"""Fine targets, `GenomeWindows`, and annotations that are filtered, made from labels and written.

Reads data/genomes/fly_2L, and every GFF3 and GTF file under data/.
"""

import dataclasses
import gzip
import itertools
import pickle
import random
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from gtbench_torch import Annotation, Decoder, GenomeWindows, LabelConfig, compare_annotations, read_annotation
from gtbench_torch._labels import PRESETS
from gtbench_torch._limits import LIMITS

TIBERIUS = LabelConfig.preset("tiberius")
CDS_CONFIG = LabelConfig(background_label=0, cds_label=1, intron_label=2)
SPLICED_CONFIG = LabelConfig(
    background_label=0,
    cds_label=(1, 2, 3, 4, 5),
    intron_label=(6, 7, 8),
    five_prime_utr_label=(9, 10),
    three_prime_utr_label=(11, 12),
    splice_donor_label=13,
    splice_acceptor_label=14,
    phases={1: 0, 2: 1, 3: 2, 6: 0, 7: 1, 8: 2},
    marks={4: "stop", 5: "start", 10: "before_intron", 12: "after_intron"},
)


def write_and_read_rows(directory, rows):
    """Write `rows` as GFF3 in `directory`, and return the annotation read from that file.

    Each row is (sequence, type, zero-based start, end, strand, phase, attributes).
    """
    path = directory / "genes.gff3"
    path.write_text("".join(f"{n}\t.\t{k}\t{a + 1}\t{b}\t.\t{s}\t{p}\t{text}\n" for n, k, a, b, s, p, text in rows))
    return read_annotation(path)


def generate_rows(gene_count=60):
    """Yield rows of `gene_count` genes on both strands, with every phase, 1-base exons, and spliced or no UTRs."""
    rng = random.Random(0)
    cursor = 0
    for gene in range(gene_count):
        exons = []
        strand = rng.choice("+-")
        parent = f"Parent=t{gene}"
        for _ in range(rng.randint(1, 4)):
            start = cursor + rng.randint(5, 9)
            cursor = start + rng.choice([1, 2, 7, 8, 9])
            exons.append((start, cursor))
            yield "c", "exon", start, cursor, strand, ".", parent
        positions = [position for exon in exons for position in range(*exon)]
        utr_lengths = [rng.randint(0, len(positions) // 3) * rng.randint(0, 1) for _ in "lr"]
        cds_start = positions[utr_lengths[0]]
        cds_end = positions[-1 - utr_lengths[1]] + 1
        phase = rng.choice([0, 0, 1, 2])
        for start, end in exons:
            if start < cds_end and end > cds_start:
                yield "c", "CDS", max(start, cds_start), min(end, cds_end), strand, phase, parent


def get_label_ids(config, *fields):
    values = (getattr(config, f"{field}_label") for field in fields)
    return sorted(i for value in values if value is not None for i in np.atleast_1d(value).tolist())


def compute_expected_fine_labels(transcript, config):
    """Return a dict of the fine label of `config` at each position of `transcript`."""
    direction = 1 if transcript.strand == "+" else -1
    coding = [p for part in transcript.cds for p in range(*part)][::direction]
    roles = {}
    for p in [p for part in transcript.exons for p in range(*part)][::direction]:
        utr = "five_prime_utr" if (p - coding[0]) * direction < 0 else "three_prime_utr"
        role_names = ["exon"] if config.exon_label is not None else ["cds"] if p in coding else [utr, "utr"]
        if get_label_ids(config, *role_names):
            roles[p] = role_names
    span = range(min(roles), max(roles) + 1)
    labels = {}
    for p in span:
        upstream_cds_length = sum((p - q) * direction > 0 for q in coding)
        phase = (upstream_cds_length - transcript.phase) % 3 if min(coding) <= p <= max(coding) else None
        marks = []
        if p in roles:
            ids = get_label_ids(config, *roles[p])
            marks += ["start"] * (transcript.phase == 0 and p in coding[:3])
            marks += ["stop"] * ((len(coding) - transcript.phase) % 3 == 0 and p in coding[-3:])
            marks += ["before_intron"] * (p + direction in span and p + direction not in roles)
            marks += ["after_intron"] * (p - direction in span and p - direction not in roles)
        else:
            ids = get_label_ids(config, "intron")
            if p - direction in roles or p - 2 * direction in roles:
                ids = get_label_ids(config, "splice_donor") or ids
            if p + direction in roles or p + 2 * direction in roles:
                ids = get_label_ids(config, "splice_acceptor") or ids
        ids = [i for i in ids if phase is None or (config.phases or {}).get(i, phase) == phase]
        labels[p] = next(i for mark in [*marks, None] for i in ids if (config.marks or {}).get(i) == mark)
    return labels


def apply_scheme_tags(labels, name, strand):
    """Convert `labels` from each role's first id to GeneCAD's tags or BEND's sites, if `name` is such a preset."""
    direction = 1 if strand == "+" else -1
    tags = {}
    for p, label in labels.items():
        is_run_start, is_run_end = (labels.get(p + step) != label for step in (-direction, direction))
        if name == "genecad":
            tags[p] = label + "BILU".index(
                "U" if is_run_start and is_run_end else "B" if is_run_start else "L" if is_run_end else "I"
            )
        elif name == "bend":
            tags[p] = {1: 1 if is_run_start else 3 if is_run_end else 2, 5: 6}.get(label, label)
    return labels | tags


@pytest.mark.parametrize("name", [*PRESETS, "spliced"])
def test_fine_labels_match_the_oracle(name, tmp_path):
    config = SPLICED_CONFIG if name == "spliced" else LabelConfig.preset(name)
    annotation = write_and_read_rows(tmp_path, generate_rows())
    tracks = annotation.tracks(config, fine=True)
    length = annotation.transcripts[-1].exons[-1][1] + 5
    assert {(transcript.strand, transcript.phase) for transcript in annotation.transcripts} == set(
        itertools.product("+-", range(3))
    )
    for strand in [None] if config.reverse_strand else "+-":
        expected = [get_label_ids(config, "background")[0]] * length
        for transcript in annotation.filter(
            lambda transcript, strand=strand: strand in (None, transcript.strand)
        ).transcripts:
            strand_config = config.reverse_strand if config.reverse_strand and transcript.strand == "-" else config
            for position, label in apply_scheme_tags(
                compute_expected_fine_labels(transcript, strand_config), name, transcript.strand
            ).items():
                expected[position] = label
        for start, end in [(0, length), (1, length - 1), (302, 900), *((p, p + p % 5) for p in range(100))]:
            assert tracks.labels("c", start, end, strand).tolist() == expected[start:end]


@pytest.mark.parametrize(
    ("name", "strands", "expected"),
    [
        ("genecad", "+-", [[0, 5, 7, 9, 10, 11, 1, 2, 2, 3, 12, 16, *[0] * 11], [0, 9, 11, 1, 2, 3, 12, *[0] * 16]]),
        ("bend", "+", [[8, 0, 0, 0, 0, 0, 1, 2, 2, 3, 0, 0, 8, 8, 8, 8, 4, 6, 6, 6, 4, 4, 8]]),
    ],
)
def test_targets_have_scheme_tags_with_any_copy_of_the_preset(fasta, name, strands, expected):
    spans = [("exon", 1, 6, "+"), ("exon", 10, 12, "+"), ("CDS", 3, 6, "+"), ("CDS", 10, 11, "+")]
    spans += [("CDS", 16, 17, "-"), ("CDS", 20, 22, "-")]
    annotation = write_and_read_rows(fasta.parent, [("one", *span, 0, f"Parent={span[3]}") for span in spans])
    preset = LabelConfig.preset(name)
    rescoped = dataclasses.replace(preset, evaluation_scope="transcript_exon")
    for config in (preset, rescoped, LabelConfig.preset(name, "transcript_exon"), pickle.loads(pickle.dumps(preset))):
        windows = GenomeWindows(fasta, annotation, config, length=23, sequences=["one"], strands=strands)
        assert [item["target"].tolist() for item in windows] == expected


#: The grammar violations of the fly's target transcripts, by transcript id.
EXPECTED_VIOLATIONS = {"FBtr0334797": ["an intron in the start codon"]}


def find_grammar_violations(transcript, letters):
    """Return the rules of the default grammar that the CDS of `transcript` violates, using only the DNA `letters`."""

    def extract_dna(parts):
        text = "".join(letters[start:end] for start, end in parts)
        return text if transcript.strand == "+" else text[::-1].translate(str.maketrans("ACGT", "TGCA"))

    introns = [extract_dna([(left[1], right[0])]) for left, right in itertools.pairwise(transcript.cds)]
    motifs = {f"{intron[:2]}-{intron[-2:]}" for intron in introns} - {"GT-AG", "GC-AG"}
    violations = [f"an intron with {motif}" for motif in sorted(motifs)]
    violations += ["an inner stop codon"] * bool(
        {"TAA", "TAG", "TGA"} & set(re.findall("...", extract_dna(transcript.cds))[:-1])
    )
    first_exon = transcript.cds[0 if transcript.strand == "+" else -1]
    return violations + ["an intron in the start codon"] * (first_exon[1] - first_exon[0] < 3)


@pytest.mark.parametrize("preset", ["tiberius", "annevo15", "ntv3"])
def test_fly_targets_decode_to_themselves(shared, preset):
    directory = shared / "data/genomes/fly_2L"
    config = LabelConfig.preset(preset)
    reference = read_annotation(directory / "flybase.gff3.gz")
    letters = "".join(gzip.decompress((directory / "genome.fa.gz").read_bytes()).decode().split("\n")[1:]).upper()
    assert "FBtr0329895" in {
        transcript.id for transcript in reference.longest_isoforms().transcripts
    }  # a stop codon read-through
    legal = reference.filter(
        lambda transcript: (
            not transcript.cds or "an inner stop codon" not in find_grammar_violations(transcript, letters)
        )
    )
    by_cds = {(transcript.strand, transcript.cds): transcript for transcript in legal.longest_isoforms().transcripts}
    violations_by_id = {}
    gene_count = 0
    for item in GenomeWindows(directory / "genome.fa.gz", reference, config, length=len(letters)):
        scores = torch.zeros(len(letters), 15).scatter_(1, item["target"][:, None], 10.0)
        differs = Decoder(config)(scores, item["dna"]) != item["target"]
        target = item["target"]
        strand = "-" if item["flipped"] else "+"
        differs, target = (differs.flip(0), target.flip(0)) if item["flipped"] else (differs, target)
        for gene in Annotation.from_labels(target, config, strand=strand).transcripts:
            source_transcript = by_cds[strand, gene.cds]
            gene_count = gene_count + 1
            gene_differs = differs[gene.cds[0][0] : gene.cds[-1][1]]
            assert bool(gene_differs.any()) == bool(find_grammar_violations(source_transcript, letters)), (
                source_transcript.id
            )
            if gene_differs.any():
                violations_by_id[source_transcript.id] = find_grammar_violations(source_transcript, letters)
                differs[gene.cds[0][0] - 100 : gene.cds[-1][1] + 100] = False  # the nearest legal gene may be longer
        assert not differs.any()
    assert gene_count == 123 - reference.tracks(config).left_out["overlapping_genes"] > 110
    assert violations_by_id == EXPECTED_VIOLATIONS


DNA = {"one": "ACGTTgcaNRyACCGGTTAACgt", "empty": "", "two": "GGcAT"}


def make_fasta_bytes(width=7, line_end="\n", description=""):
    lines = (
        line
        for name, letters in DNA.items()
        for line in [f">{name}{description}", *re.findall(f".{{1,{width}}}", letters)]
    )
    return "".join(line + line_end for line in lines).encode()


def convert_tensors_to_lists(items):
    return [{key: value.tolist() if torch.is_tensor(value) else value for key, value in item.items()} for item in items]


def compute_expected_windows(length, stride, track=None):
    items = []
    for (name, letters), flipped in itertools.product(DNA.items(), (False, True)):
        first_index = len(items)
        for start in range(0, len(letters), stride):
            end = min(start + length, len(letters))
            direction = -1 if flipped else 1
            dna = [
                ("TGCA" if flipped else "ACGT").find(letter) % 5 for letter in letters[start:end].upper()[::direction]
            ]
            padding = length - len(dna)
            item = {"dna": dna + [4] * padding, "mask": [True] * len(dna) + [False] * padding}
            if track:
                item["target"] = track.get((name, flipped), [0] * end)[start:end][::direction] + [0] * padding
            items.append(item | {"ids": name, "starts": end - 1 if flipped else start, "flipped": flipped})
            if end == len(letters):
                break
        items[first_index:] = [
            item | {"n_windows": len(items) - first_index, "window_index": index, "window_group": 0, "genetic_code": 1}
            for index, item in enumerate(items[first_index:])
        ]
    return items


@pytest.fixture
def fasta(tmp_path):
    (tmp_path / "genome.fa").write_bytes(make_fasta_bytes())
    return tmp_path / "genome.fa"


@pytest.mark.parametrize(("length", "stride"), [(8, None), (8, 8), (5, 3), (1, None), (23, None), (40, 1)])
def test_windows_match_the_oracle(fasta, length, stride):
    rows = [("one", "CDS", 1, 7, "+", 0, "Parent=a"), ("one", "CDS", 17, 23, "-", 0, "Parent=b")]
    annotation = write_and_read_rows(fasta.parent, rows)
    gene = [7, 5, 6, 4, 5, 14]
    track = {("one", False): [0, *gene] + [0] * 16, ("one", True): [0] * 17 + gene[::-1]}
    windows = GenomeWindows(fasta, annotation, TIBERIUS, length=length, stride=stride)
    assert convert_tensors_to_lists(windows) == compute_expected_windows(length, stride or max(length // 2, 1), track)
    assert [windows[-1][key].dtype for key in ("dna", "target", "mask")] == [torch.uint8, torch.int64, torch.bool]


FORMS = {
    "unwrapped": make_fasta_bytes(width=99),
    "crlf": make_fasta_bytes(line_end="\r\n"),
    "cr": make_fasta_bytes(line_end="\r"),
    "blank lines": b"\n" + make_fasta_bytes(line_end=" \n\n"),
    "no last newline": make_fasta_bytes()[:-1],
    "uneven lines": make_fasta_bytes().replace(b"ACGTT", b"AC\nGTT"),
    "descriptions": make_fasta_bytes(description="\tlen=5 5'>3' caf").replace(b"caf", b"caf\xe9"),
    "U for T": make_fasta_bytes().replace(b"T", b"U").replace(b"Cgt", b"Cgu").replace(b"\ngt", b"\ngu"),
    "bom": b"\xef\xbb\xbf" + make_fasta_bytes(),
    "gzip": gzip.compress(make_fasta_bytes(), mtime=0),
    "members, as of bgzip": b"".join(map(gzip.compress, (make_fasta_bytes()[:9], make_fasta_bytes()[9:], b""))),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_file_gives_the_same_windows(fasta, form):
    fasta.write_bytes(FORMS[form])
    for chunk in [1 << 16, *range(2, 42)]:
        LIMITS.fasta_chunk_length = chunk
        assert convert_tensors_to_lists(GenomeWindows(fasta, None, CDS_CONFIG, length=8)) == compute_expected_windows(
            8, 4
        )
    assert list(fasta.parent.iterdir()) == [fasta], "nothing is written beside it, as its directory may be read-only"


def test_sequences_strands_and_one_hot_options_are_applied(fasta):
    windows = GenomeWindows(
        fasta, None, CDS_CONFIG, length=6, stride=6, sequences=["two", "one"], strands="-", one_hot=True
    )
    assert [(item["ids"], item["starts"]) for item in windows] == [("two", 4), *(("one", p) for p in (5, 11, 17, 22))]
    assert windows[0]["dna"][:, :5].argmax(1).tolist() == [0, 3, 2, 1, 1, 4]
    assert windows[0]["dna"][:, 5].tolist() == [0, 0, 1, 0, 0, 0]
    assert len(GenomeWindows(fasta, None, CDS_CONFIG, length=6, sequences=["empty"])) == 0


@pytest.mark.filterwarnings("ignore:.*(multi-threaded|worker processes)")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_share_the_file(fasta, context):
    annotation = write_and_read_rows(fasta.parent, [("one", "CDS", 1, 7, "+", 0, "Parent=a")])
    windows = GenomeWindows(fasta, annotation, TIBERIUS, length=4)
    expected = convert_tensors_to_lists(windows)
    loader = DataLoader(windows, None, num_workers=2 if context == "fork" else 1, multiprocessing_context=context)
    assert convert_tensors_to_lists(loader) == expected == convert_tensors_to_lists(windows)


def test_pickle_works_after_its_dataset_is_deleted_and_leaves_no_copy(fasta, monkeypatch):
    (temp_directory := fasta.parent / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temp_directory))
    serialized = pickle.dumps(GenomeWindows(fasta, None, CDS_CONFIG, length=8))
    assert convert_tensors_to_lists(pickle.loads(serialized)) == compute_expected_windows(8, 4)
    assert not list(temp_directory.iterdir())


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", {}, "holds no sequence"),
        (b"ACGT\n", {}, "does not start with a FASTA header"),
        (">one\nACGT".encode("utf-16"), {}, "does not start with a FASTA header"),
        (b">\nACGT\n", {}, "header with no name"),
        (b">one\nAC\n>one b\nGT\n", {}, "two sequences named 'one'"),
        (b">one\nMKLE\n", {}, "'L', which is no IUPAC code"),
        (gzip.compress(make_fasta_bytes(), mtime=0)[:-9], {}, "truncated or damaged"),
        (b">one\nACGT\n", {}, "reaches base 7 of 'one', past its end at 4"),
        (b">one\n", {}, "past its end at 0"),
        (b">other\nACGT\n", {}, "no sequence name in common"),
        (make_fasta_bytes(), {"sequences": ["three"]}, "'three'"),
        (make_fasta_bytes(), {"stride": 9}, "stride <= length"),
        (make_fasta_bytes(), {"strands": "both"}, "strands must be one of"),
    ],
)
def test_invalid_input_raises_a_specific_error(fasta, content, options, message):
    fasta.write_bytes(content)
    annotation = write_and_read_rows(fasta.parent, [("one", "CDS", 1, 7, "+", 0, "Parent=a")])
    with pytest.raises(ValueError, match=message):
        GenomeWindows(fasta, annotation, CDS_CONFIG, length=8, **options)


def test_partial_name_mismatch_is_rejected_and_suggested_fixes_work():
    directory = Path(__file__).parents[1] / "cases/names_differ_in_part"
    annotation = read_annotation(directory / "genes.gff3")
    names = {"ZZ0001": "ZZ0001.1", "ZZ0002": "ZZ0002.1"}

    def get_window_ids_with_genes(annotation, **options):
        windows = GenomeWindows(directory / "genome.fa", annotation, CDS_CONFIG, length=500, **options)
        return [item["ids"] for item in windows if item["target"].any()]

    with pytest.raises(ValueError, match=rf"2 of 3 transcripts.*renamed\({names}\).*annotation.filter"):
        get_window_ids_with_genes(annotation)
    assert get_window_ids_with_genes(annotation.renamed(names)) == ["chr1", "ZZ0001.1", "ZZ0002.1"]
    assert get_window_ids_with_genes(annotation.filter(lambda transcript: transcript.sequence == "chr1")) == ["chr1"]
    assert get_window_ids_with_genes(annotation, sequences=["chr1"]) == ["chr1"]


def test_ten_percent_on_unknown_sequences_is_rejected_if_a_sequence_has_no_rows(fasta):
    def make_windows(known_count, *extra_rows):
        rows = [("one", "CDS", 1, 7, "+", 0, f"Parent=t{index}") for index in range(known_count)]
        annotation = write_and_read_rows(
            fasta.parent, [*rows, ("other", "CDS", 1, 4, "+", 0, "Parent=lost"), *extra_rows]
        )
        return GenomeWindows(fasta, annotation, CDS_CONFIG, length=30)

    with pytest.raises(ValueError, match="1 of 10 transcripts .* such as 'other', while no row is on 'two'"):
        make_windows(9)
    assert len(make_windows(10)) == len(make_windows(1, ("two", "region", 0, 5, ".", ".", "ID=two"))) == 4


def test_longest_isoforms_and_filter_select_transcripts(tmp_path):
    spans = {"long_exon": (0, 90, 10, 19), "long_cds": (0, 40, 10, 31), "longest": (0, 50, 10, 31)}
    rows = []
    for name, (start, end, cds_start, cds_end) in spans.items():
        rows += [("c", "mRNA", start, end, "+", ".", f"ID={name};Parent=g")]
        rows += [
            ("c", "exon", start, end, "+", ".", f"Parent={name}"),
            ("c", "CDS", cds_start, cds_end, "+", 0, f"Parent={name}"),
        ]
    annotation = write_and_read_rows(tmp_path, [*rows, ("d", "exon", 5, 9, "-", ".", "Parent=rna")])
    first, second = annotation.longest_isoforms().transcripts
    assert (first.sequence, first.strand, first.id, first.gene_id) == ("c", "+", "longest", "g")
    assert (first.exons, first.cds, second.id) == (((0, 50),), ((10, 31),), "rna")
    assert (len(annotation.filter(lambda transcript: transcript.cds)), len(annotation)) == (3, 4)


@pytest.mark.parametrize("name", ["helixer", "genecad", "spliced"])
def test_from_labels_inverts_tracks(name, tmp_path):
    config = SPLICED_CONFIG if name == "spliced" else LabelConfig.preset(name)
    annotation = write_and_read_rows(tmp_path, generate_rows())
    rows = [annotation.tracks(config, fine=True).labels("c", 2, 5000, strand) for strand in "+-"]
    for labels in ({"c": torch.stack(rows)}, {("c", "+"): rows[0].numpy(), ("c", "-"): rows[1].tolist()}):
        restored = Annotation.from_labels(labels, config, start=2)
        assert [transcript[1:4] for transcript in restored.transcripts] == [
            transcript[1:4] for transcript in annotation.transcripts
        ]


@pytest.mark.parametrize("strand", "+-")
def test_gene_partial_at_both_ends_takes_its_phase_from_the_labels(strand):
    labels = [5, 6, 4, 5, 6, 4][:: 1 if strand == "+" else -1]
    (transcript,) = Annotation.from_labels(labels, TIBERIUS, strand=strand).transcripts
    assert (transcript.phase, transcript.partial) == (2, True)
    with pytest.raises(ValueError, match="hold 99, which has no role"):
        Annotation.from_labels([0, 99], TIBERIUS, strand=strand)


def test_real_annotations_round_trip(shared, tmp_path):
    paths = sorted(path for path in (shared / "data").rglob("*") if {".gtf", ".gff3"} & set(path.suffixes))
    assert len(paths) >= 15
    for path in paths:
        with warnings.catch_warnings(action="ignore"):
            annotation = read_annotation(path)
        for name in ("out.gff3", "out.gtf.gz"):
            annotation.write(tmp_path / name)
            assert sorted(read_annotation(tmp_path / name).transcripts) == sorted(annotation.transcripts), (path, name)


@pytest.mark.parametrize("name", ["out.gff3.gz", "out.GTF"])
def test_ids_with_special_characters_round_trip(name, tmp_path):
    ids = ["a%3Bb", "a%3Db", "a%2Cb", "a b", "a%2541", "a %23 b", "%20a%20", "gène", "a&b", "a'b", "a|b:c", "."]
    rows = []
    for index, transcript_id in enumerate(ids):
        sequence = ["c", "%23c", "c%20d", "%3Ec", "c%2541", "track"][index % 6]
        rows += [
            (
                sequence,
                "mRNA",
                10 * index,
                10 * index + 6,
                "-",
                ".",
                f"ID={transcript_id};Parent={transcript_id}g{transcript_id};partial=true",
            )
        ]
        rows += [(sequence, "CDS", 10 * index, 10 * index + 6, "-", index % 3, f"Parent={transcript_id}")]
    annotation = write_and_read_rows(tmp_path, rows)
    assert {"a;b", "a%41", " a "} < {transcript.id for transcript in annotation.transcripts}
    annotation.write(tmp_path / name)
    assert read_annotation(tmp_path / name).transcripts == annotation.transcripts


def test_duplicate_id_gets_a_numeric_suffix(tmp_path):
    annotation = write_and_read_rows(tmp_path, [(name, "CDS", 0, 9, "+", 0, "Parent=t") for name in "ab"])
    annotation.write(tmp_path / "out.gff3")
    restored = read_annotation(tmp_path / "out.gff3").transcripts
    assert [transcript.id for transcript in restored] == ["t", "t.2"]
    assert [transcript._replace(id="t") for transcript in restored] == annotation.transcripts


@pytest.mark.parametrize("name", ["none.gff3", "none.gtf.gz"])
def test_empty_prediction_file_is_valid_as_preds_but_not_as_target(name, tmp_path):
    config = LabelConfig.preset("helixer")
    path = tmp_path / name
    target, empty_prediction = (Annotation.from_labels({"c": [0, label, label, label, 0]}, config) for label in (2, 0))
    empty_prediction.write(path)
    with pytest.warns(UserWarning, match="predicts no gene, so the true ones all count as missed$"):
        levels = compare_annotations(path, target)
    assert levels == compare_annotations(empty_prediction, target)
    assert (levels["base"]["fn"], levels["locus"]["fn"], levels["locus"]["fp"]) == (3, 1, 0)
    with pytest.raises(ValueError, match=r"none.* has no exon or CDS rows"):
        compare_annotations(target, path)
    with pytest.raises(ValueError, match=r"none.* has no exon or CDS rows"):
        read_annotation(path).tracks(config)
    for text in ("", "##gff-version 3\n"):
        path.write_text(text)
        with pytest.raises(ValueError, match=r"none.* has no exon or CDS rows"):
            compare_annotations(path, target)


def test_rejected_write_preserves_the_existing_file(tmp_path):
    annotation = write_and_read_rows(tmp_path, [("c", "CDS", 0, 9, "+", 0, "Parent=a%22b")])
    for name, message in [("out.gtf", "GTF cannot hold the id"), ("out.txt", "must end in")]:
        (tmp_path / name).write_text("old")
        with pytest.raises(ValueError, match=message):
            annotation.write(tmp_path / name)
        assert (tmp_path / name).read_text() == "old"
