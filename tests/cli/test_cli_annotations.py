"""``gtbench score`` on annotation files.

Reads data/arabidopsis.
"""

import json
import shlex
from pathlib import Path

import pytest

from gtbench_torch import Annotation, LabelConfig, compare_annotations, evaluate, read_annotation
from gtbench_torch._cli import main

#: One gene at position 1, and one on the minus strand that ends a contig of two gigabases.
GENES = [("a", "+", 1, 9), ("a", "+", 20, 28), ("b", "-", 2_000_000_001, 2_000_000_009)]


def write_annotation(name, genes, sequence="chr1"):
    rows = (
        f"{sequence}\t.\tCDS\t{start}\t{end}\t.\t{strand}\t0\tParent={gene}\n" for gene, strand, start, end in genes
    )
    Path(name).write_text("".join(rows))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_annotation("truth.gff3", GENES)


def run_score(flags):
    return main(shlex.split(f"score --target truth.gff3 --json out.json {flags}"))


def test_genes_at_the_ends_of_a_contig_are_not_truncated(capsys):
    write_annotation("a<b>.GTF", [*GENES[:2], ("b", "-", 2_000_000_002, 2_000_000_009), ("c", ".", 50, 60)])
    assert run_score("--pred 'a<b>.GTF' --html out.html") == 0
    out, err = capsys.readouterr()
    results = json.loads(Path("out.json").read_text())["a<b>"]
    assert (results["GENE_MATCH"]["truncated"], results["scalars"]["gene_f1"]) == (0, 0.5)
    assert results["STRUCTURAL_COHERENCE"]["boundary_shift_offsets"] == [{"offset": -1, "position": "terminal"}]
    assert "1 transcript(s) with no strand" in err
    for text in (out, Path("out.html").read_text()):
        assert "0.667 / 0.667 / 0.667" in text
    assert "a<b>" not in Path("out.html").read_text()


@pytest.mark.parametrize(("tolerance", "f1"), [("3", 0.5), ("any", 1.0)])
def test_the_tolerance_is_a_number_or_any(tolerance, f1):
    write_annotation("mine.gtf", [GENES[0], ("a", "+", 20, 928), GENES[2]])
    assert run_score(f"--pred mine.gtf --terminal-tolerance {tolerance}") == 0
    assert json.loads(Path("out.json").read_text())["mine"]["scalars"]["gene_f1"] == f1


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize(("end", "f1"), [(1_600_000_000, 1.0), (1_599_999_999, 0.0), (200_000_000, 0.0)])
def test_overlap_fractions_of_a_huge_single_exon_do_not_overflow(backend, end, f1):
    pytest.importorskip(backend)
    write_annotation("truth.gff3", [("a", "+", 1, 2_000_000_000)])
    write_annotation("mine.gtf", [("a", "+", 1, end)])
    assert run_score(f"--pred mine.gtf --terminal-tolerance any --metrics gene_match --backend {backend}") == 0
    assert json.loads(Path("out.json").read_text())["mine"]["scalars"]["gene_f1"] == f1


def test_methods_that_cover_different_contigs_share_a_page(capsys):
    write_annotation("mine.gtf", GENES[:2], sequence="scaffold")
    Path("mine.gtf").write_text(Path("mine.gtf").read_text() + Path("truth.gff3").read_text())
    write_annotation("other.gtf", GENES[:2], sequence="chr2")
    Path("truth.gff3").write_text(Path("truth.gff3").read_text() + Path("other.gtf").read_text())
    assert run_score("--pred mine.gtf other.gtf --html out.html") == 0
    assert "other.gtf: 1 sequence(s) of the target, such as 'chr1', are not in this file" in capsys.readouterr().out
    assert "Sequence scaffold" in Path("out.html").read_text()


@pytest.mark.parametrize("flags", ["--html out.html", "--sequences chr1"])
def test_a_written_prediction_of_no_genes_misses_them_all(flags):
    Annotation.from_labels({"chr1": [0, 0]}, LabelConfig.preset("helixer")).write("none.gff3")
    assert run_score(f"--pred none.gff3 {flags}") == 0
    results = json.loads(Path("out.json").read_text())["none"]
    assert results["GENE_MATCH"]["missed"] == results["annotation_levels"]["locus"]["fn"] == 2


SMALL = [("a", "+", 11, 19), ("a", "+", 30, 38), ("b", "+", 61, 69), ("c", "-", 92, 100)]


def write_small_files(header=""):
    write_annotation("truth.gff3", SMALL)
    Path("truth.gff3").write_text(header + Path("truth.gff3").read_text())
    write_annotation("mine.gtf", [*SMALL[1:], ("d", "+", 80, 85)])
    Path("genome.fa").write_text(f">chr1\n{'A' * 100}\n>bare\n{'C' * 50}\n")


def flatten_results(results, key_path=()):
    if not isinstance(results, dict):
        return {key_path: results}
    return {
        key: leaf for name, value in results.items() for key, leaf in flatten_results(value, (*key_path, name)).items()
    }


def compute_results(flags):
    assert run_score(f"{flags} --metrics all") == 0
    return json.loads(Path("out.json").read_text())


@pytest.mark.parametrize(
    ("header", "flags", "lengths"),
    [
        ("##sequence-region chr1 1 100\n##sequence-region bare 1 50\n", "", {"chr1": 100, "bare": 50}),
        ("chr1\t.\tchromosome\t1\t120\t.\t.\t.\tID=1\n", "", {"chr1": 120}),
        ("##sequence-region chr1 1 999\n", "--genome genome.fa", {"chr1": 100, "bare": 50}),
        ("", "--genome genome.fa --sequences chr1", {"chr1": 100}),
        ("", "--genome genome.fa --sequences chr1,bare", {"chr1": 100, "bare": 50}),
    ],
)
def test_background_is_counted_on_the_true_lengths(header, flags, lengths):
    write_small_files(header)
    results = compute_results(f"--pred mine.gtf {flags}")["mine"]
    config = LabelConfig(background_label=0, cds_label=1, intron_label=2, evaluation_scope="cds")
    rows = (
        [tracks.labels(name, 0, end, strand, missing_ok=True) for name, end in lengths.items() for strand in "+-"]
        for tracks in (read_annotation(file).tracks(config) for file in ("mine.gtf", "truth.gff3"))
    )
    expected = evaluate(*rows, config, metrics="all", reverse=[False, True] * len(lengths), backend="torch").to_dict()
    for key in ("label_accuracy", "label_mcc", "nucleotide_mcc", "spurious_per_kb", "late_catchup_per_kb"):
        assert results["scalars"][key] == expected["scalars"][key]
    assert results["false_transitions"] == expected["false_transitions"]
    assert sum(map(sum, results["NUCLEOTIDE_CLASSIFICATION"]["confusion_matrix"])) == 2 * sum(lengths.values())


def test_just_the_scores_that_depend_on_an_unknown_length_are_left_out(capsys):
    def with_length(length):
        write_small_files(f"##sequence-region chr1 1 {length}\n")
        return flatten_results(compute_results("--pred mine.gtf"))

    short, long, unknown = map(with_length, (200, 900, 50))  # genes lie beyond 50
    assert unknown == {key: long[key] for key in unknown} == {key: short[key] for key in unknown}
    assert {key[-1] for key in long.keys() - unknown.keys()} == {
        "label_accuracy", "label_mcc", "nucleotide_mcc", "mcc", "tn", "confusion_matrix",
        "late_catchup_per_kb", "premature_per_kb", "spurious_per_kb", "NONCODING", "CDS", "INTRON",
    }  # fmt: skip
    out = capsys.readouterr().out
    assert out.count("Scores that count background are left out") == 1
    # The levels are printed once, from the locus down.
    assert [line.split()[0] for line in out.splitlines()[1:3]] == ["locus", "transcript"] and "locus_f1" not in out


def test_methods_are_scored_independently_and_the_page_omits_directories(tmp_path):
    write_small_files()
    directory = tmp_path / "private"
    directory.mkdir()
    for name, rows in [("truth.gff3", "chr2\t.\tCDS\t1\t9\t.\t+\t0\tParent=x\n"), ("mine.gtf", "")]:
        (directory / name).write_text(Path(name).read_text() + rows + "chr1\t.\tCDS\t1\t9\t.\t.\t0\tParent=y\n")
    Path("sized.gtf").write_text(
        "##sequence-region chr1 1 500\n##sequence-region chr2 1 9\n" + Path("mine.gtf").read_text()
    )
    flags = f"--target {directory}/truth.gff3 --pred"
    both = compute_results(f"{flags} {directory}/mine.gtf sized.gtf --html out.html --csv out.csv")
    assert both == compute_results(f"{flags} {directory}/mine.gtf") | compute_results(f"{flags} sized.gtf")
    assert ["label_accuracy" in value["scalars"] for value in both.values()] == [False, True]
    assert "label_accuracy" in Path("out.csv").read_text()
    page = Path("out.html").read_text()
    assert "truth.gff3: 1 transcript(s)" in page and "mine.gtf: 1 sequence(s)" in page
    assert "private" not in page and tmp_path.name not in page
    assert "Confusion matrix" not in page and "False transitions" in page


def test_a_genome_that_names_a_sequence_otherwise_is_refused(capsys):
    write_small_files("##sequence-region chr1 1 100\n")
    Path("genome.fa").write_text(f">1\n{'A' * 100}\n")
    assert run_score("--pred mine.gtf --genome genome.fa") == 2
    assert "--rename 1=chr1" in capsys.readouterr().err


@pytest.mark.parametrize(("rename", "warnings"), [("1=chr1", 0), ("1=chr1,2=chr2", 1)])
def test_a_name_that_only_the_genome_has_is_renamed_without_a_warning(capsys, rename, warnings):
    write_small_files()
    Path("genome.fa").write_text(f">1\n{'A' * 100}\n")
    assert (
        "label_accuracy" in compute_results(f"--pred mine.gtf --genome genome.fa --rename {rename}")["mine"]["scalars"]
    )
    err = capsys.readouterr().err
    assert err.count("\n") == err.count("1 name(s) to rename, such as '2'") == warnings


@pytest.mark.parametrize(
    ("flags", "flag"),
    [
        ("--metrics exons", "--metrics"),
        ("--terminal-tolerance -1", "--terminal-tolerance"),
        ("--terminal-tolerance all", "--terminal-tolerance"),
        ("--metrics phase_drift --scope transcript_exon", "--scope=cds"),
        ("--device gpu", "--device"),
    ],
)
def test_a_mistake_in_the_flags_is_refused_before_a_file_is_read(capsys, flags, flag):
    Path("damaged.gtf.gz").write_bytes(b"\x1f\x8b")
    assert run_score(f"--target damaged.gtf.gz --pred damaged.gtf.gz {flags}") == 2
    assert flag in capsys.readouterr().err


def test_the_genome_of_another_assembly_is_refused(capsys):
    write_small_files()
    Path("genome.fa").write_text(f">chr1\n{'A' * 50}\n")
    assert run_score("--pred mine.gtf --genome genome.fa") == 2
    assert "truth.gff3 has genes beyond the end of 'chr1'" in capsys.readouterr().err


def test_the_offered_renaming_works(capsys):
    write_annotation("mine.gtf", GENES, sequence="1")
    assert run_score("--pred mine.gtf") == 2
    assert capsys.readouterr().err.endswith("--rename 1=chr1\n")
    assert run_score("--pred mine.gtf --rename 1=chr1") == 0
    assert json.loads(Path("out.json").read_text())["mine"]["scalars"]["gene_f1"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--pred absent.gtf", "absent.gtf: there is no such file"),
        ("--pred .", "is not FILE"),
        ("--pred x.npz", "cannot be paired"),
        ("--pred truth.gff3 --ignore-index 0", "--ignore-index is for .npz"),
        ("--pred truth.gff3 --rename chr1", "is not OLD=NEW"),
        ("--pred exons.gtf", "exons.gtf has no CDS rows; to use its exons, pass --scope=transcript_exon"),
    ],
)
def test_invalid_input_prints_one_error_line(capsys, flags, message):
    Path("exons.gtf").write_text(Path("truth.gff3").read_text().replace("CDS", "exon"))
    assert run_score(flags) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("scope", ["cds", "transcript_exon"])
def test_levels_of_real_files_match_compare_annotations(shared, scope):
    target, preds = (shared / "data/arabidopsis" / f"{name}.gtf.gz" for name in ("augustus", "genemark"))
    assert run_score(f"--target {target} --pred {preds} {target} --scope {scope} --metrics all") == 0
    results = json.loads(Path("out.json").read_text())
    assert results["genemark"]["annotation_levels"] == compare_annotations(preds, target, scope)
    assert results["augustus"]["scalars"]["gene_f1"] == 1 > results["genemark"]["scalars"]["gene_f1"]
