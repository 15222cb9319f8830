"""`evaluate` on two annotations, beside `Stitched`; and references that lack their stop codons.

Reads shared/data/genomes/fly_2L, and the GTF files of shared/data/arabidopsis and shared/data/human.
"""

import itertools
import pickle
import random
from pathlib import Path

import pytest
import torch
from genome_cases import FLY, load_fly_data
from helpers import assert_contains
from torch.utils.data import DataLoader

from gtbench_torch import (
    Annotation,
    Decoder,
    GeneMatch,
    GeneStructureMetrics,
    GenomeWindows,
    LabelConfig,
    Report,
    Stitched,
    Transcript,
    compare,
    compare_annotations,
    evaluate,
    plots,
    read_annotation,
    table,
)
from gtbench_torch._cli import main
from gtbench_torch._limits import LIMITS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CASES = Path(__file__).parents[1] / "cases"
LENGTH = 400
TIBERIUS = LabelConfig.preset("tiberius")
PER_SEQUENCE_KEYS = "phase_in_frame_rate", "phase_skipped_rate", "length_emd_mean"


def make_annotation(transcripts, names="ab", length=None):
    annotation = Annotation.from_transcripts("made", transcripts, names)
    return annotation.copy_with(lengths=dict.fromkeys(names, length)) if length else annotation


def generate_transcripts(rng):
    """Yield random transcripts of genes that may overlap. Isoforms share some of their boundaries."""
    for name, strand, left in itertools.product("ab", "+-", range(1, LENGTH - 50, 35)):
        ends = sorted(rng.sample(range(left, left + 45), 8))
        for isoform in range(rng.randint(0, 3)):
            sites = sorted(rng.sample(ends, rng.choice([2, 4, 4, 6])))
            cds = tuple(zip(sites[::2], sites[1::2], strict=True))
            gene = f"{name}{strand}{left}"
            yield Transcript(gene, strand, cds, cds, f"{gene}.{isoform}", name)


def make_stitched_report(preds, reference, regions, **options):
    """Return the report of a model that predicts the longest isoforms of `preds` in `regions`."""
    metric = Stitched(GeneStructureMetrics(FLY, details=True, **options), reference)
    tracks = preds.tracks(FLY)
    for (name, start, end), strand in itertools.product(regions, "+-"):
        metric.update(tracks.labels(name, start, end, strand)[None], ids=name, starts=start, reverse=strand == "-")
    return metric.report()


def get_sorted_rows(columns):
    return sorted(zip(*columns.values(), strict=True), key=str)


@pytest.mark.parametrize("seed", range(24))
def test_annotation_report_matches_stitched_tracks(seed):
    rng = random.Random(seed)
    LIMITS.annotation_batch_locus_count = rng.choice([3, 1000])
    transcripts = list(generate_transcripts(rng))
    reference = make_annotation([transcript for transcript in transcripts if rng.random() < 0.8], length=LENGTH)
    tracks = make_annotation([transcript for transcript in transcripts if rng.random() < 0.6]).tracks(FLY)
    preds = Annotation.from_labels(
        {key: tracks.labels(key[0], 0, LENGTH, key[1]) for key in itertools.product("ab", "+-")}, FLY
    )
    cuts = sorted(rng.sample(range(LENGTH), 4))
    regions = [("a", *cuts[:2]), ("a", *cuts[2:]), ("b", cuts[0], cuts[3])] if seed % 3 else None
    options = {
        "metrics": "all",
        "terminal_tolerance": [0, 3, "any", 0][seed % 4],
        "truncated": ["skip", "score"][seed % 2],
    }
    options["stop_codon"] = "either" if seed >= 16 else "exact"

    actual = evaluate(preds, reference, regions=regions, **options)
    expected = make_stitched_report(preds, reference, regions or [(name, 0, LENGTH) for name in "ab"], **options)
    assert_contains(
        actual.scalars, {key: value for key, value in expected.scalars.items() if key not in PER_SEQUENCE_KEYS}
    )
    assert get_sorted_rows(actual.per_gene) == get_sorted_rows(expected.per_gene) and get_sorted_rows(
        actual.errors()
    ) == get_sorted_rows(expected.errors())
    for key in ("locus_f1", "gene_f1", "nucleotide_f1"):
        result = compare(actual, expected, key)
        assert (result.difference, result.low, result.high) == pytest.approx((0, 0, 0)) or actual.scalars[key] in (0, 1)


@pytest.mark.parametrize("seed", range(12))
def test_annotation_levels_include_all_isoforms(seed):
    rng = random.Random(seed)
    transcripts = list(generate_transcripts(rng))
    tolerance = [0, 3, "any"][seed % 3]
    preds, target = (
        make_annotation([transcript for transcript in transcripts if rng.random() < 0.6]) for _ in range(2)
    )
    options = {"terminal_tolerance": tolerance, "sequences": ["b"] if seed % 2 else None}
    assert evaluate(preds, target, **options).to_dict()["annotation_levels"] == compare_annotations(
        preds, target, **options
    )


@pytest.mark.parametrize(
    "files",
    [
        ("genomes/fly_2L/augustus.gtf.gz", "genomes/fly_2L/flybase.gff3.gz"),
        ("arabidopsis/braker.gtf.gz", "arabidopsis/augustus.gtf.gz"),
        ("human/augustus.gtf", "human/refseq.gtf"),
    ],
)
@pytest.mark.parametrize("tolerance", [0, 100])
def test_real_gene_is_correct_if_any_isoform_matches(shared, files, tolerance):
    preds, target = (shared / "data" / name for name in files)
    report, levels = (call(preds, target, terminal_tolerance=tolerance) for call in (evaluate, compare_annotations))
    assert report.to_dict()["annotation_levels"] == levels
    assert sum(report.per_gene["correct"]) == levels["locus"]["tp"] > 0
    correct_gene_ids = set(itertools.compress(report.per_gene["gene_id"], report.per_gene["correct"]))
    assert tolerance or not correct_gene_ids & set(report.errors()["gene_id"])


@pytest.mark.parametrize("preset", ["tiberius", "helixer"])
def test_random_isoform_of_each_human_gene_is_correct(shared, preset):
    reference = read_annotation(shared / "data/human/refseq.gtf")
    config = LabelConfig.preset(preset)
    rng = random.Random(0)
    coding = [transcript for transcript in reference.transcripts if transcript.cds]
    selected = []
    for transcript in rng.sample(coding, len(coding)):  # the file names no genes
        selected += [transcript] * all(
            transcript.exons[-1][1] < t.exons[0][0] or t.exons[-1][1] < transcript.exons[0][0] for t in selected
        )
    tracks = reference.filter(selected.__contains__).tracks(config)
    assert any(
        transcript.cds != other.cds and transcript.cds[-1] == other.cds[-1]
        for transcript in selected
        for other in coding
    )
    metric = Stitched(GeneStructureMetrics(config, details=True), reference)
    for name, strand in itertools.product(reference.sequence_names, "+-"):
        exon_chains = [transcript.exons for transcript in reference.transcripts if transcript.sequence == name]
        start = min(exons[0][0] for exons in exon_chains) - 1
        end = max(exons[-1][1] for exons in exon_chains) + 1
        metric.update(
            tracks.labels(name, start, end, strand)[None].byte(), ids=name, starts=start, reverse=strand == "-"
        )
    report = metric.report()
    assert report.scalars["gene_precision"] == report.scalars["perfect_boundary_hit_precision"] == 1
    assert set(report.errors()["kind"]) <= {
        "missed_gene",
        "missed_start",
        "missed_end",
        "missed_donor",
        "missed_acceptor",
    }


def test_model_is_compared_with_two_baselines(shared, tmp_path):
    reference = load_fly_data(shared, "flybase.gff3.gz")
    augustus = load_fly_data(shared, "augustus.gtf.gz")
    model = make_stitched_report(
        augustus.filter(lambda transcript: len(transcript.cds) < 4), reference, [("2L", 0, 1_000_000)]
    )
    reports = {"model": model, "AUGUSTUS": evaluate(augustus, reference), "FlyBase": evaluate(reference, reference)}
    assert sum(reports["AUGUSTUS"].per_gene["correct"]) == 60
    cells = table(reports, ["exon_f1", "locus_f1", "gene_f1"]).to_csv().splitlines()[1:]
    assert all(float(low) <= float(value) <= float(high) for row in cells for value, low, high in [row.split(",")[5:8]])
    for a, b in itertools.combinations(reports.values(), 2):
        result = compare(a, b, "locus_f1")
        assert result.low < result.difference == a.scalars["locus_f1"] - b.scalars["locus_f1"] < result.high
    assert result.high < 0
    plots.plot_tracks(reports, gene=reports["AUGUSTUS"].worst(1, by="gene")["gene_id"][0]).draw_without_rendering()

    reports["AUGUSTUS"].save(tmp_path / "report.json")
    for loaded in (Report.load(tmp_path / "report.json"), pickle.loads(pickle.dumps(reports["AUGUSTUS"]))):
        assert repr(loaded.to_dict()) == repr(reports["AUGUSTUS"].to_dict())


def test_compare_rejects_reports_of_different_regions():
    reference = make_annotation(generate_transcripts(random.Random(0)), length=LENGTH)
    full_report = evaluate(reference, reference, metrics="all")
    partial_report = make_stitched_report(reference, reference, [("a", 0, LENGTH), ("b", 0, 200)], metrics="all")
    with pytest.raises(ValueError, match="'b' from .* has genes in a where the other was not scored"):
        compare(full_report, partial_report, "gene_f1")
    with pytest.raises(ValueError, match="different references"):
        compare(full_report, evaluate(reference, reference.longest_isoforms()), "locus_f1")
    with pytest.raises(ValueError, match="about whole sequences"):
        compare(
            full_report,
            make_stitched_report(reference, reference, [(n, 0, LENGTH) for n in "ab"], metrics="all"),
            PER_SEQUENCE_KEYS[2],
        )


def test_empty_predictions_are_accepted_and_empty_reference_is_rejected():
    genes = make_annotation(generate_transcripts(random.Random(0)))
    empty_annotation = genes.filter(lambda transcript: "MANE_Select" in transcript.tags)
    assert evaluate(empty_annotation, genes).scalars["gene_missed_rate"] == 1
    with pytest.raises(ValueError, match=r"filter\(\) has left no transcript of made"):
        evaluate(genes, empty_annotation)


def test_compare_rejects_different_terminal_tolerances():
    genes = make_annotation(generate_transcripts(random.Random(0)))
    reports = {str(tolerance): evaluate(genes, genes, terminal_tolerance=tolerance) for tolerance in (0, "any")}
    with pytest.raises(ValueError, match="terminal_tolerance of 0 and of 'any'"):
        compare(*reports.values(), "locus_f1")
    with pytest.raises(ValueError, match="terminal_tolerance of 0 and of 'any'"):
        table(reports)


def test_correct_gene_with_nested_gene_is_not_missed(shared):
    reference = load_fly_data(shared, "flybase.gff3.gz").filter(
        lambda transcript: transcript.gene_id in ("FBgn0031245", "FBgn0025686")
    )
    report = evaluate(reference.filter(lambda transcript: transcript.id in ("FBtr0113009", "FBtr0078134")), reference)
    assert report.scalars["locus_f1"] == report.scalars["gene_f1"] == 1 and not report.errors()["kind"]


@pytest.mark.parametrize("start", range(2_000, 1_000_000, 94_100))
def test_reference_matches_itself_in_any_region(shared, start):
    reference = load_fly_data(shared, "flybase.gff3.gz")
    report = evaluate(reference, reference, regions=[("2L", start, start + 30_000), ("2L", 82_000, 112_000)])
    assert report.scalars["gene_f1"] == report.scalars["locus_recall"] == 1 and not report.errors()["kind"]


def test_scores_that_count_background_need_the_lengths(tmp_path):
    genes = list(generate_transcripts(random.Random(0)))
    unknown, known = (
        evaluate(make_annotation(genes[::2]), make_annotation(genes, length=length), metrics="all")
        for length in (None, LENGTH)
    )
    unknown.save(tmp_path / "report.json")
    for report in (unknown, Report.load(tmp_path / "report.json"), pickle.loads(pickle.dumps(unknown))):
        views = report.scalars, report.standard_errors, report.per_sequence, report.breakdown(str)
        assert not any("label_accuracy" in view for view in views) and "label_accuracy" in known.scalars
        calls = (
            lambda report: report.worst(by="nucleotide_mcc"),
            lambda report: report.transitions("spurious", normalize=True),
            lambda report: compare(report, known, "label_mcc"),
        )
        for call in calls:
            with pytest.raises(ValueError, match="the length of 'a' is not known; pass genome="):
                call(report)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"label_config": "tiberius"}, "label_config must be a LabelConfig"),
        ({"infer_introns": True}, "infer_introns is only for arrays"),
        ({"unit": "sequence"}, "unit"),
        ({"preds": [[0, 1]]}, "cannot be paired with arrays"),
        ({"preds": [[0]], "target": [[0]]}, "arrays need a label_config"),
        ({"preds": [[0]], "target": [[0]], "label_config": FLY, "sequences": ["a"]}, "only for annotations"),
        ({"regions": [("c", 0, 9)]}, "regions holds 'c'"),
        ({"regions": [("a", 0, 9)], "sequences": ["b"]}, "regions has none on the sequences"),
        ({"evaluation_scope": "exon"}, "evaluation_scope"),
    ],
)
def test_evaluate_rejects_invalid_arguments(arguments, message):
    genes = make_annotation(generate_transcripts(random.Random(0)))
    with pytest.raises(ValueError, match=message):
        evaluate(**{"preds": genes, "target": genes} | arguments)


def test_score_command_matches_evaluate(shared, tmp_path, capsys):
    preds, target = (shared / "data/genomes/fly_2L" / name for name in ("augustus.gtf.gz", "flybase.gff3.gz"))
    (tmp_path / "part.bed").write_text("2L\t100000\t600000\n")
    flags = f"--target {target} --pred {preds} --regions {tmp_path}/part.bed --terminal-tolerance any"
    assert main(f"score {flags} --csv {tmp_path}/out.csv".split()) == 0
    report = evaluate(preds, target, regions=[("2L", 100_000, 600_000)], terminal_tolerance="any")
    assert (tmp_path / "out.csv").read_text() == table({"augustus": report}, report.scalars.keys()).to_csv()
    assert repr(table({"": report}, "locus_f1")).splitlines()[1].strip() in capsys.readouterr().out


def run_perfect_epoch(metric, case, length, with_target):
    windows = GenomeWindows(CASES / case / "genome.fa", CASES / case / "genes.gff3", TIBERIUS, length=length)
    for batch in DataLoader(windows, 7, shuffle=True, generator=torch.Generator().manual_seed(0)):
        batch["preds"] = 9.0 * torch.eye(15)[batch["target"]]
        metric.update(**batch | ({} if with_target else {"target": None}))
    return metric


@pytest.mark.parametrize("decoder", [Decoder(TIBERIUS), None])
@pytest.mark.parametrize("length", [100, 2500])
def test_window_dna_restores_missing_reference_stop_codons(decoder, length):
    reference = read_annotation(CASES / "stop_outside_cds/genes.gff3")
    metric = Stitched(GeneMatch(TIBERIUS, decoder=decoder, details=True, class_dim=2), reference)
    run_perfect_epoch(metric, "stop_outside_cds", length, with_target=length == 100).persistent(True)
    loaded = metric.clone()
    loaded.reset()
    loaded.load_state_dict(metric.state_dict())
    for candidate in (metric, loaded):
        assert (
            candidate.compute()["locus_f1"] == candidate.compute()["gene_f1"] == 1
            and not candidate.report().errors()["kind"]
        )

    genes = metric.predictions()
    with pytest.warns(UserWarning, match="lacks its stop codons"):
        baseline = evaluate(genes, reference)
    assert baseline.scalars["locus_f1"] == 1 and compare(metric.report(), baseline, "locus_f1").difference == 0
    gene_subset = genes.filter(lambda transcript: transcript.cds[0][0] < 2000)  # too few for the files to show it
    assert evaluate(gene_subset, reference).scalars["locus_precision"] == 0
    assert evaluate(gene_subset, reference, stop_codon="either").scalars["locus_precision"] == 1
    assert evaluate(gene_subset, reference, genome=CASES / "stop_outside_cds/genome.fa").scalars["locus_precision"] == 1


@pytest.mark.parametrize("kind", ["flipped", "reverse", "one track"])
def test_a_real_reference_without_stop_codons_gives_the_same_scores(shared, kind):
    def remove_stop_codon(transcript):
        (start, end) = transcript.cds[-1 if transcript.strand == "+" else 0]
        is_plus = transcript.strand == "+"
        if end - start <= 3:
            return transcript
        return transcript._replace(
            cds=(*transcript.cds[:-1], (start, end - 3)) if is_plus else ((start + 3, end), *transcript.cds[1:])
        )

    reference = load_fly_data(shared, "flybase.gff3.gz")
    fasta = shared / "data/genomes/fly_2L/genome.fa.gz"
    without_stop_codons = make_annotation(
        [remove_stop_codon(transcript) if transcript.cds else transcript for transcript in reference.transcripts],
        ["2L"],
    )
    minus = LabelConfig(background_label=0, cds_label=3, intron_label=4)
    config = LabelConfig(background_label=0, cds_label=1, intron_label=2, evaluation_scope="cds", reverse_strand=minus)
    config, strands = (config, "+") if kind == "one track" else (FLY, "+-")
    windows = GenomeWindows(fasta, load_fly_data(shared, "augustus.gtf.gz"), config, length=50_000, strands=strands)
    metrics = [Stitched(GeneMatch(config), annotation) for annotation in (reference, without_stop_codons)]
    for item, metric in itertools.product(windows, metrics):
        item = item | {"preds": item["target"], "target": None}
        if kind == "reverse" and item["flipped"]:
            item |= {name: item[name].flip(0) for name in ("preds", "mask")} | {"dna": (item["dna"] ^ 3).flip(0)}
            item |= {"flipped": False, "reverse": True, "starts": item["starts"] - 49_999}
        metric.update(**item | {name: item[name][None] for name in ("preds", "mask", "dna")})
    assert metrics[0].report().scalars == metrics[1].report().scalars and metrics[0].compute()["locus_f1"] > 0.4


def test_a_flipped_row_with_both_strands_gets_its_target_from_the_reference(shared):
    config = LabelConfig.preset("bend")
    reference = load_fly_data(shared, "flybase.gff3.gz")
    (row,) = GenomeWindows(
        shared / "data/genomes/fly_2L/genome.fa.gz",
        reference,
        config,
        length=300_000,
        strands="+",
        regions=[("2L", 0, 300_000)],
    )
    other_strand = torch.tensor([4, 6, 6, 6, 0, 2, 2, 2, 8])
    reports = []
    flipped = {"target": other_strand[row["target"]].flip(0), "dna": (row["dna"] ^ 3).flip(0), "starts": 299_999}
    for window in (row | {"flipped": False}, flipped | {"flipped": True}):
        metric = Stitched(config, reference)
        scores = 9.0 * torch.eye(9)[window["target"]][None]
        metric.update(scores, dna=window["dna"][None], ids="2L", starts=window["starts"], flipped=window["flipped"])
        reports.append(metric.report().to_dict()["annotation_levels"])
    assert reports[0] == reports[1] and reports[0]["locus"]["tp"] > 10
