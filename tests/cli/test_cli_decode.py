"""``gtbench decode``, and ``gtbench score`` on scores. gffread judges what is written.

Reads data/genomes/fly_2L and data/arabidopsis/scores.npz.
"""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import read_proteins, run_gffread, run_gtbench

from gtbench_torch import Annotation, Decoder, LabelConfig, _progress, compare_annotations, read_annotation, simulate
from gtbench_torch._genome_decoding.score_batches import BATCH_POSITIONS

GENE = "ATG" + "GCT" * 20 + "GNT" + "TAA"
LETTERS = "CCCCC" + GENE + "CCCCC" + GENE[::-1].translate(str.maketrans("ACGT", "TGCA")) + "CCC"
LABELS = "--labels background=0,cds=1,intron=2"
NETWORK_LABELS = "--preset tiberius --phases 1=0,2=1,3=2,4=0,5=1,6=2,7=0,8=0,9=1,10=2,11=0,12=1,13=2,14=2"
DECODE = "decode --scores run.npz --genome genome.fa -o out.gff3"
SCORE = "score --target truth.gff3 --pred run.npz --json out.json"


def make_gene_scores(start):
    labels = np.zeros(len(LETTERS), dtype=int)
    labels[start : start + len(GENE)] = 1
    return 10 * np.eye(3, dtype=np.float32)[labels]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        _progress, "_PROGRESS_DELAY_SECONDS", 3600
    )  # a first use may compile, which would show progress
    Path("genome.fa").write_text(f">a first\n{LETTERS}\n>b\n{LETTERS}\n")
    np.savez("run.npz", **{"a+": make_gene_scores(5), "a-": make_gene_scores(3)})
    genes = [(name, *gene) for name in "ab" for gene in [(6, 74, "+"), (80, 148, "-")]]
    Path("truth.gff3").write_text("".join(f"{n}\t.\tCDS\t{a}\t{b}\t.\t{s}\t0\tParent={n}{a}\n" for n, a, b, s in genes))


def read_output_genes():
    return [
        (transcript.sequence, transcript.strand, *transcript.exons)
        for transcript in read_annotation("out.gff3").transcripts
    ]


@pytest.mark.parametrize("form", ["logits", "probabilities", "classes first", "big-endian"])
def test_both_strands_are_decoded_and_translated(form, capsys):
    change = {"probabilities": lambda x: x / 10, "classes first": np.transpose, "big-endian": lambda x: x.astype(">f2")}
    np.savez(
        "run.npz", **{key: change.get(form, np.array)(make_gene_scores(start)) for key, start in [("a+", 5), ("a-", 3)]}
    )
    assert run_gtbench(f"{DECODE} {LABELS} --proteins out.faa {'--probabilities' * (form == 'probabilities')}") == 0
    assert read_output_genes() == [("a", "+", (5, 74)), ("a", "-", (79, 148))]
    assert read_proteins("out.faa") == dict.fromkeys(["a_6_plus.t1", "a_80_minus.t1"], f"M{'A' * 20}X")
    assert capsys.readouterr().out == "out.gff3: 2 genes (0 partial) on 1 sequences\n"


@pytest.mark.parametrize("direction", [1, -1])
def test_a_minus_strand_in_the_order_of_the_genome_is_refused(direction, capsys):
    track = simulate.simulate_genome(30_000)
    Path("genome.fa").write_text(">a\n" + "".join("TGCA"[base] for base in simulate.simulate_dna(track)[::-1]))
    scores = 8 * np.eye(3, dtype=np.float32)[track]
    np.savez("run.npz", **{"a+": scores[:1].repeat(len(track), 0), "a-": scores[::direction]})
    assert run_gtbench(f"{DECODE} {LABELS}") == (2 if direction == -1 else 0)
    assert ("when turned round" in capsys.readouterr().err) == (direction == -1) != Path("out.gff3").exists()


@pytest.mark.parametrize("corruption", [None, "shifted", "other DNA", "strands swapped", "plus turned", "minus turned"])
def test_real_scores_are_refused_on_wrong_dna_alone(shared, corruption, capsys):
    real = np.load(shared / "data/arabidopsis/scores.npz")
    (plus, minus) = real["log_probs"]
    dna = real["dna"][0]
    dna = {"shifted": np.roll(dna, 1), "other DNA": np.roll(dna, 50_000)}.get(corruption, dna)
    corrupted_scores = {
        "strands swapped": (minus, plus),
        "plus turned": (plus[::-1], minus),
        "minus turned": (plus, minus[::-1]),
    }
    np.savez("run.npz", **dict(zip(("a+", "a-"), corrupted_scores.get(corruption, (plus, minus)), strict=True)))
    Path("genome.fa").write_text(">a\n" + "".join("ACGTN"[base] for base in dna))
    assert run_gtbench(f"{DECODE} {NETWORK_LABELS} --proteins out.faa") == (2 if corruption else 0)
    out, err = capsys.readouterr()
    if corruption:
        causes = {"minus turned": "turned round", "plus turned": "fit when read backwards"}
        assert causes.get(corruption, "do not fit genome.fa") in err
        assert not list(Path().glob("out.*"))
    else:
        assert (out.split(" genes")[0], err) == ("out.gff3: 68", "")


def test_min_confidence_keeps_exactly_the_genes_with_that_confidence_or_more(capsys):
    track = simulate.simulate_genome(100_000)
    write_genome({"a": simulate.simulate_dna(track)})
    scores = simulate.simulate_scores(track, margin=2)
    np.savez("run.npz", **{"a+": scores, "a-": 10 * np.eye(3, dtype=np.float32)[np.zeros_like(track)]})
    assert run_gtbench(f"{DECODE} {LABELS}") == 0
    genes = read_annotation("out.gff3").transcripts
    # The file has rounded confidences, so the threshold lies between two of them.
    confidences = sorted({gene.confidence for gene in genes})
    threshold = np.mean(confidences[len(confidences) // 2 :][:2])
    expected = [gene for gene in genes if gene.confidence >= threshold]
    assert 0 < len(expected) < len(genes)

    Path("out.gff3").rename("truth.gff3")
    assert run_gtbench(f"{DECODE} {LABELS} --min-confidence {threshold}") == 0
    assert list(read_annotation("out.gff3").transcripts) == expected
    assert run_gtbench(f"{SCORE} {LABELS} --genome genome.fa --min-confidence {threshold}") == 0
    scalars = json.loads(Path("out.json").read_text())["run"]["scalars"]
    assert (scalars["locus_precision"], scalars["locus_recall"]) == (1, pytest.approx(len(expected) / len(genes)))
    assert run_gtbench(f"{DECODE} {LABELS} --min-confidence 1.5") == 2
    assert "--min-confidence must be" in capsys.readouterr().err


def test_random_scores_pass_the_dna_checks(capsys):
    generator = np.random.default_rng(0)
    Path("genome.fa").write_text(">a\n" + "".join(generator.choice(list("ACGT"), 20_000)))
    np.savez("run.npz", **{key: 5 * generator.normal(size=(20_000, 3)) for key in ("a+", "a-")})
    assert (run_gtbench(f"{DECODE} {LABELS}"), capsys.readouterr().err) == (0, "")


def test_labels_that_hold_both_strands_need_one_array():
    labels = np.full(len(LETTERS), 8)
    labels[5:74] = 0
    labels[79:148] = 4
    np.savez("run.npz", **{"a+": 10.0 * np.eye(9)[labels]})
    assert run_gtbench(f"{DECODE} --preset bend") == 0
    assert read_output_genes() == [("a", "+", (5, 74)), ("a", "-", (79, 148))]
    assert run_gtbench(f"{SCORE} --genome genome.fa --preset bend --sequences a --scope transcript_exon") == 0
    assert json.loads(Path("out.json").read_text())["run"]["scalars"]["gene_f1"] == 1


def test_a_gene_cut_at_both_ends_keeps_its_frame():
    case = Path(__file__).parents[1] / "cases/open_gene_frame"
    (expected,) = json.loads((case / "expected.json").read_text())["right"]["genes"]
    inputs = f"--scores {case}/scores.npz --genome {case}/genome.fa"
    assert run_gtbench(f"decode {inputs} --preset helixer -o out.gff3 --proteins out.faa") == 0
    (actual,) = read_annotation("out.gff3").transcripts
    (protein,) = read_proteins("out.faa").values()
    cds = [[start + 1, end] for start, end in actual.cds]
    assert expected == {
        "sequence": actual.sequence,
        "strand": actual.strand,
        "cds": cds,
        "phase": actual.phase,
        "protein": protein,
    }


def write_genome(dna_by_name):
    letters = {name: "".join("ACGTN"[base] for base in dna) for name, dna in dna_by_name.items()}
    Path("genome.fa").write_text("".join(f">{name}\n{sequence}\n" for name, sequence in letters.items()))


@pytest.mark.parametrize(
    ("preset", "flags", "longest"),
    [
        ("tiberius", "", BATCH_POSITIONS + 9),
        ("bend", "", BATCH_POSITIONS + 9),
        ("tiberius", "--probabilities", 40_000),
        ("bend", "--backend torch", 900),
    ],
)
def test_the_genes_are_those_of_one_call_on_each_array(preset, flags, longest):
    """Whole numbers as scores give ties. The arrays differ in length, type and order of axes."""
    generator = np.random.default_rng(0)
    config = LabelConfig.preset(preset)
    classes, strands = (9, "+") if preset == "bend" else (15, "+-")
    lengths = [300, 0, 1, 2, classes, longest, *generator.integers(20, 900, 20)]
    genome = {f"c{n}": generator.choice(5, length, p=[0.24] * 4 + [0.04]) for n, length in enumerate(lengths)}
    write_genome(genome)
    decoder = Decoder(config, min_cds=9, class_dim=-1, probabilities=flags == "--probabilities")
    arrays = {}
    tracks = {}
    for index, (name, dna) in enumerate(genome.items()):
        for strand in strands:
            scores = generator.integers(-4, 1, (len(dna), classes)).astype(np.float32)
            scores = 2**scores / 16 if flags == "--probabilities" else scores
            bases = dna if strand == "+" else np.array([3, 2, 1, 0, 4])[dna[::-1]]
            labels = decoder(torch.from_numpy(scores), torch.from_numpy(bases))
            tracks[name if preset == "bend" else (name, strand)] = labels if strand == "+" else labels.flip(0)
            stored = scores.astype(["<f4", ">f2", "<f8"][index % 3])
            arrays[name + strand] = stored.T if index % 4 == 1 else stored
    np.savez("run.npz", **arrays)
    assert run_gtbench(f"{DECODE} --preset {preset} --class-dim=-1 --min-cds 9 {flags}") == 0
    Annotation.from_labels(tracks, config).write("right.gff3")
    actual, expected = (sorted(read_annotation(name).transcripts) for name in ("out.gff3", "right.gff3"))
    assert actual == expected
    assert len(actual) > 20


@pytest.mark.parametrize("length", [200, BATCH_POSITIONS + 200])
@pytest.mark.parametrize(
    ("corruption", "cause"), [("NaN", "NaN"), ("shares", "pass --probabilities"), ("channel", "3 as the best channel")]
)
def test_bad_scores_among_good_ones_are_named_by_their_key(corruption, cause, length, capsys):
    lengths = {"a": 100, "b": length, "c": 100}
    write_genome({name: [1] * size for name, size in lengths.items()})
    arrays = {name + strand: np.tile([5.0, -1, -1, -1], (size, 1)) for name, size in lengths.items() for strand in "+-"}
    rows = slice(None) if corruption == "shares" else -1
    arrays["b-"][rows] = {"NaN": [0, np.nan, 0, 0], "shares": [0.7, 0.1, 0.1, 0.1], "channel": [0, 0, 0, 9]}[corruption]
    np.savez("run.npz", **arrays)
    assert run_gtbench(f"{DECODE} {LABELS}") == 2
    error = capsys.readouterr().err
    assert "run.npz: key 'b-': " in error
    assert cause in error


def test_logits_may_look_like_probabilities_in_a_long_gap():
    gap = BATCH_POSITIONS + 20_000
    Path("genome.fa").write_text(f">a\n{'N' * gap}{LETTERS}\n")
    filler = np.tile(np.float32([0.5, 0.25, 0.25]), (gap, 1))
    np.savez(
        "run.npz", **{"a+": np.vstack([filler, make_gene_scores(5)]), "a-": np.vstack([make_gene_scores(3), filler])}
    )
    assert run_gtbench(f"{DECODE} {LABELS}") == 0
    assert read_output_genes() == [("a", "+", (gap + 5, gap + 74)), ("a", "-", (gap + 79, gap + 148))]


@pytest.mark.parametrize(
    ("corruption", "cause"), [(None, ""), ("shifted", "on the plus strand"), ("turned", "turned round")]
)
def test_short_contigs_show_wrong_dna_together(shared, corruption, cause, capsys):
    real = np.load(shared / "data/arabidopsis/scores.npz")
    (plus, minus) = real["log_probs"]
    dna = np.roll(real["dna"][0], int(corruption == "shifted"))
    parts = {f"c{start}": slice(start, start + 1000) for start in range(0, len(dna), 1000)}
    write_genome({name: dna[part] for name, part in parts.items()})
    arrays = {f"{name}-": minus[::-1][part][:: 1 if corruption == "turned" else -1] for name, part in parts.items()}
    np.savez("run.npz", **arrays, **{f"{name}+": plus[part] for name, part in parts.items()})
    assert run_gtbench(f"{DECODE} {NETWORK_LABELS}") == (2 if corruption else 0)
    assert cause in capsys.readouterr().err
    if not corruption:
        assert run_gtbench(f"{DECODE} --preset tiberius") == 2
        assert "contradict the roles, phases or marks" in capsys.readouterr().err


def test_a_missing_strand_is_rejected_unless_flags_exclude_it(capsys):
    np.savez("run.npz", **{"a+": make_gene_scores(5), "a-": make_gene_scores(3), "b-": make_gene_scores(3)})
    for command in (DECODE, f"{SCORE} --genome genome.fa"):
        assert run_gtbench(f"{command} {LABELS}") == 2
        assert "lacks 1 strand(s), such as 'b+'" in capsys.readouterr().err
    assert not list(Path().glob("out.*"))
    assert run_gtbench(f"{DECODE} {LABELS} --sequences b --strand -") == 0
    assert read_output_genes() == [("b", "-", (79, 148))]
    assert run_gtbench(f"{DECODE} {LABELS} --sequences a --min-cds 70") == 0
    assert Path("out.gff3").read_text() == "##gff-version 3\n# gtbench_torch: no transcripts\n"


@pytest.mark.parametrize(("flags", "recall"), [("", 0.5), ("--sequences a", 1.0), ("--sequences b --rename a=b", 1.0)])
def test_scores_are_scored_beside_annotations(flags, recall, capsys):
    assert run_gtbench(f"{DECODE} {LABELS}") == 0
    assert run_gtbench(f"{SCORE} --pred out.gff3 --genome genome.fa {LABELS} {flags}") == 0
    results = json.loads(Path("out.json").read_text())
    assert results["run"] == results["out"]
    assert results["run"]["annotation_levels"]["locus"]["recall"] == results["run"]["scalars"]["gene_recall"] == recall
    assert ("name them in --sequences" in capsys.readouterr().err) == (not flags)


def test_scores_of_other_sequences_are_not_decoded():
    np.savez("run.npz", **{"a+": make_gene_scores(5), "a-": make_gene_scores(3), "b+": np.zeros(1)})
    assert run_gtbench(f"{SCORE} --genome genome.fa {LABELS} --sequences a") == 0
    assert json.loads(Path("out.json").read_text())["run"]["scalars"]["gene_f1"] == 1


@pytest.mark.parametrize(("choice", "f1"), [("exact", 0), ("either", 1)])
def test_a_reference_without_stop_codons(choice, f1):
    Path("truth.gff3").write_text(
        Path("truth.gff3").read_text().replace("\t74\t", "\t71\t").replace("\t80\t", "\t83\t")
    )
    assert run_gtbench(f"{SCORE} --genome genome.fa {LABELS} --sequences a --stop-codon {choice}") == 0
    assert json.loads(Path("out.json").read_text())["run"]["scalars"]["gene_f1"] == f1


@pytest.mark.parametrize(
    ("flags", "arrays", "cause"),
    [
        (DECODE, None, "--labels or --preset"),
        (f"{DECODE} {LABELS} -o out.txt", None, "must end in .gff3"),
        (f"{DECODE} {LABELS} -o nowhere/out.gtf", None, "cannot write it"),
        (f"{DECODE} {LABELS} --proteins genome.fa", None, "is also an input"),
        (f"{DECODE} {LABELS} --genome absent.fa", None, "absent.fa: cannot read it"),
        (f"{DECODE} {LABELS} --genome absent.fa --proteins truth.gff3", None, "absent.fa: cannot read it"),
        (f"{DECODE} {LABELS} --scores absent.npz --proteins truth.gff3", None, "absent.npz: cannot read it"),
        (f"{DECODE} {LABELS} --genome truth.gff3", None, "FASTA header"),
        (f"{DECODE} {LABELS} --sequences z", None, "'z'"),
        (f"{DECODE} {LABELS} --min-intron 2", None, "--min-intron"),
        (f"{DECODE} {LABELS} --splice-motifs GTAG", None, "--splice-motifs"),
        (f"{DECODE} {LABELS} --stop-codons TA", None, "--stop-codons"),
        (f"{DECODE} {LABELS} --gene-penalty nan", None, "--gene-penalty"),
        (f"{DECODE} {LABELS} --phases 1=5", None, "--phases"),
        (f"{DECODE} {LABELS} --marks 1", None, "ID=VALUE"),
        (f"{DECODE} {LABELS} --device nonsense", None, "nonsense"),
        (f"{DECODE} {LABELS} --backend triton", None, "triton"),
        (f"{DECODE} --preset tiberius", None, "'a+'"),
        (f"{DECODE} --preset bend", None, "hold both strands"),
        (f"{DECODE} --preset bend --strand +", None, "--strand does not apply"),
        (f"{DECODE} --preset bend --proteins out.faa", None, "role cds"),
        (f"{DECODE} {LABELS}", {"a": make_gene_scores(5)}, "'chr1+'"),
        (f"{DECODE} {LABELS}", {"chra+": make_gene_scores(5)}, "no sequence 'chra'"),
        (f"{DECODE} {LABELS}", {"a+": make_gene_scores(5)[1:]}, "a row for each base of 'a'"),
        (f"{DECODE} {LABELS}", {"a+": make_gene_scores(5).argmax(1)}, "needs float scores"),
        (f"{DECODE} {LABELS}", {"a+": make_gene_scores(5) * np.nan}, "NaN"),
        (f"{DECODE} {LABELS}", {"a+": (make_gene_scores(5) + 1) / 13}, "logits; pass --probabilities"),
        (f"{DECODE} {LABELS} --probabilities", None, "--probabilities"),
        (f"{SCORE} {LABELS}", None, "give --genome"),
        (f"{SCORE} --genome genome.fa", None, "--labels or --preset"),
        (f"{SCORE} {LABELS} --genome absent.fa --json genome.fa", None, "absent.fa: cannot read it"),
        (f"{SCORE} {LABELS} --genome genome.fa --sequences z", None, "none of --sequences"),
        (f"{SCORE} {LABELS} --genome genome.fa --sequences a,z", None, "'z'"),
        (f"{SCORE} {LABELS} --genome genome.fa --reverse", None, "--reverse does not apply"),
        (f"score --target run.npz --pred run.npz {LABELS} --genome genome.fa", None, "an annotation as the --target"),
    ],
)
def test_invalid_input_prints_one_error_line(flags, arrays, cause, capsys):
    if arrays:
        np.savez("run.npz", **arrays, **{f"{key[:-1]}-": make_gene_scores(3) for key in arrays})
    assert run_gtbench(flags) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err
    assert not Path("out.gff3").exists()


@pytest.mark.parametrize("name", ["out.gff3", "out.gtf"])
def test_gffread_needs_no_repair_and_gives_the_same_proteins(shared, name):
    """The piece of the fly starts and ends inside genes, so it has partial ones."""
    directory = shared / "data/genomes/fly_2L"
    config = LabelConfig.preset("tiberius")
    letters = "".join(gzip.decompress((directory / "genome.fa.gz").read_bytes()).decode().split("\n")[1:])
    reference = read_annotation(directory / "flybase.gff3.gz").filter(lambda transcript: transcript.cds)
    reference.write(name)
    Path("repaired.gff3").write_text(run_gffread(f"-E -F {name}").stdout)
    assert "warning" not in run_gffread(f"-E {name}").stderr.lower()

    def cds_rows(path):
        rows = (line.split("\t") for line in Path(path).read_text().splitlines())
        return sorted(row[3:8] for row in rows if row[2:3] == ["CDS"])

    reference.write("whole.gff3")  # with the stop codon in the CDS, as gffread writes it
    assert cds_rows("repaired.gff3") == cds_rows("whole.gff3")  # gffread works out the phases after the first anew
    assert {row[-1] for row in cds_rows(name)} == set("012")
    assert all(level["f1"] == 1 for level in compare_annotations("repaired.gff3", reference).values())

    genes = read_annotation(directory / "augustus.gtf.gz")
    plus, minus = ([transcript for transcript in genes.transcripts if transcript.strand == strand] for strand in "+-")
    start = plus[1].cds[0][0] + 4
    end = minus[12].cds[-1][1] - 5
    Path("genome.fa").write_text(f">2L\n{letters[start:end]}\n")
    rows = [genes.tracks(config, fine=True).labels("2L", start, end, strand).numpy() for strand in "+-"]
    confident = 10 * np.eye(15, dtype=np.float16)
    np.savez("run.npz", **{"2L+": confident[rows[0]], "2L-": confident[rows[1][::-1]]})
    assert run_gtbench(f"{DECODE} -o {name} --preset tiberius --proteins out.faa") == 0
    actual = read_annotation(name).transcripts
    assert {(transcript.strand, transcript.phase) for transcript in actual if transcript.partial} == {
        ("+", 2),
        ("-", 1),
    }
    run_gffread(f"-g genome.fa -y gffread.faa {name}")
    assert read_proteins("out.faa") == read_proteins("gffread.faa")
    assert len(read_proteins("out.faa")) == len(actual) > 15
