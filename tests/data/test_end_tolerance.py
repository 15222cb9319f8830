"""``terminal_tolerance`` at the six levels and in `GeneMatch`, against gffcompare's counts and the oracle."""

import random
import tracemalloc

import numpy as np
import pytest
from oracle import levels
from oracle.gene_match import is_match

from gtbench_torch import GeneMatch, LabelConfig, compare_annotations, evaluate, read_annotation
from gtbench_torch._engine.levels import compute_level_ratios
from gtbench_torch._engine.statistics import compute_wilson_interval
from gtbench_torch._matching.levels import LevelItems, count_levels, match_chains
from gtbench_torch.data._chains import Chains

TOLERANCES = (0, 3, 100, "any")
FLY_PATHS = "genomes/fly_2L/augustus.gtf.gz", "genomes/fly_2L/flybase.gff3.gz"
HUMAN_PATHS = "human/augustus.gtf", "human/refseq.gtf"
ARABIDOPSIS_PATHS = "arabidopsis/genemark.gtf.gz", "arabidopsis/braker.gtf.gz"
CONFIG = LabelConfig(background_label=0, exon_label=1, intron_label=2)


def write_and_read_chains(path, chains):
    rows = [
        f'1\t.\tCDS\t{start + 1}\t{end}\t.\t+\t0\ttranscript_id "t{index}";\n'
        for index, chain in enumerate(chains)
        for start, end in chain
    ]
    path.write_text("".join(rows))
    return read_annotation(path)


def generate_chains(rng, count, scale):
    """Return `count` random exon chains, with coordinates proportional to `scale`.

    Many share introns, or overlap as single exons. An internal exon of one can be a terminal exon of another.
    """
    chains = []
    for _ in range(count):
        introns = [(site * scale, (site + 2) * scale) for site in (20, 25, 30) if rng.random() < 0.25]
        if introns:
            start = introns[0][0] - rng.randint(1, 9 * scale)
            end = introns[-1][1] + rng.randint(1, 9 * scale)
        else:
            start = rng.randrange(40 * scale)
            end = start + rng.randint(1, rng.choice([4, 25]) * scale)
        edges = [start, *(edge for intron in introns for edge in intron), end]
        chains.append(tuple(zip(edges[::2], edges[1::2], strict=True)))
    return chains


# gffcompare 0.12.10's "Matching loci" with --no-merge, given the sections in scope as exons. It drops a reference
# isoform that lies inside another with the same introns; where that changes its number, we drop that one too.
@pytest.mark.parametrize(
    ("files", "scope", "dropped_id", "expected_counts"),
    [
        (FLY_PATHS, "cds", None, [60, 61, 64, 65]),
        (FLY_PATHS, "transcript_exon", "FBtr0334794", [0, 0, 28, 49]),
        (ARABIDOPSIS_PATHS, "cds", "g229.t2", [154, 155, 160, 162]),
        (HUMAN_PATHS, "cds", None, [3, 3, 3, 4]),
        (HUMAN_PATHS, "transcript_exon", None, [0, 0, 3, 5]),
    ],
)
def test_matching_locus_counts_equal_gffcompare(shared, files, scope, dropped_id, expected_counts):
    preds, target = (read_annotation(shared / "data" / name) for name in files)
    target = target.filter(lambda transcript: transcript.id != dropped_id)
    actual = [
        compare_annotations(preds, target, scope, terminal_tolerance=tolerance)["locus"]["tp"]
        for tolerance in TOLERANCES
    ]
    assert actual == expected_counts


@pytest.mark.filterwarnings("ignore:.*stop codon")
@pytest.mark.parametrize("seed", range(30))
def test_all_levels_match_the_oracle(tmp_path, seed):
    rng = random.Random(seed)
    scale = rng.choice([1, 1, 30])
    predicted, true = (generate_chains(rng, rng.choice([1, 5, 40]), scale) for _ in range(2))
    files = (
        write_and_read_chains(tmp_path / "preds.gtf", predicted),
        write_and_read_chains(tmp_path / "target.gtf", true),
    )
    for tolerance in (0, 1, 3, 100, 2**31 - 1, "any"):
        scores = compare_annotations(*files, terminal_tolerance=tolerance)
        for level, expected in levels.compute_level_scores(
            [levels.count_level_matches(predicted, true, tolerance)]
        ).items():
            assert scores[level] == pytest.approx(expected), (level, tolerance)


@pytest.mark.parametrize("tolerance", [1, *TOLERANCES])
def test_matches_and_counts_per_partition_equal_the_oracle(tolerance):
    rng = random.Random(0)
    for _ in range(10):
        # The gaps between partitions are below the larger tolerances, and the last offset exceeds 32 bits.
        offsets = np.array([0, 66, 132, 2**50])
        partitions = [[generate_chains(rng, rng.choice([0, 2, 25]), 1) for _ in offsets] for _ in range(2)]
        predicted, true = (
            [
                tuple((a + offset, b + offset) for a, b in chain)
                for chains, offset in zip(side, offsets.tolist(), strict=True)
                for chain in chains
            ]
            for side in partitions
        )
        rng.shuffle(predicted)
        is_predicted_matched, is_true_matched = match_chains(
            Chains.from_tuples(predicted), Chains.from_tuples(true), tolerance
        )
        assert is_predicted_matched.tolist() == [any(is_match(g, p, tolerance) for g in true) for p in predicted]
        assert is_true_matched.tolist() == [any(is_match(g, p, tolerance) for p in predicted) for g in true]
        counts = count_levels(
            LevelItems(Chains.from_tuples(predicted)), LevelItems(Chains.from_tuples(true)), offsets, tolerance
        )
        expected = [levels.count_level_matches(*sides, tolerance) for sides in zip(*partitions, strict=True)]
        assert counts.tolist() == [
            [list(partition_counts[level]) for level in levels.LEVELS] for partition_counts in expected
        ]


@pytest.mark.parametrize(
    ("predicted", "matches"),
    [((10, 90), True), ((10, 89), False), ((10, 152), True), ((10, 153), False), ((30, 144), True), ((30, 145), False)],
)
def test_single_exons_share_80_percent_of_the_true_and_70_of_the_predicted(tmp_path, engine, predicted, matches):
    if engine.simulated:
        pytest.skip("too much to compile")
    files = (
        write_and_read_chains(tmp_path / "preds.gtf", [[predicted]]),
        write_and_read_chains(tmp_path / "target.gtf", [[(10, 110)]]),
    )
    assert compare_annotations(*files, terminal_tolerance="any")["locus"]["tp"] == matches
    preds, target = ([int(start <= x < end) for x in range(200)] for start, end in (predicted, (10, 110)))
    report = evaluate(preds, target, CONFIG, terminal_tolerance="any", backend=engine.backend, device=engine.device)
    assert report.scalars["gene_f1"] == matches


@pytest.mark.parametrize("exon_count", [1, 2])
@pytest.mark.parametrize("tolerance", [3, 10**6, "any"])
def test_locus_with_many_isoforms_needs_no_pairwise_memory(exon_count, tolerance):
    def make_isoforms(shift):
        outer = [(2 * index + shift, 200_000 + 7 * index + shift) for index in range(20_000)]
        return Chains.from_tuples([[(a, b)] if exon_count == 1 else [(a, 50_000), (50_100, b)] for a, b in outer])

    predicted = LevelItems(make_isoforms(0))
    true = LevelItems(make_isoforms(1))
    tracemalloc.start()
    try:
        counts = count_levels(predicted, true, np.zeros(1, dtype=np.int64), tolerance)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert counts[0, -2:].tolist() == [[20_000] * 4, [1] * 4]
    assert peak < 40e6  # a bit for each pair would be 50 MB


def test_perfect_f1_has_wilson_interval_with_unequal_counts():
    for true_count, predicted_count in ((1, 49), (49, 1), (3, 7), (1_000_003, 999_983)):
        f1 = compute_level_ratios(np.array([true_count, true_count, predicted_count, predicted_count]))["f1"]
        interval_width = 1.959964**2 / (true_count + predicted_count + 1.959964**2)
        assert compute_wilson_interval("exon_f1", f1) == pytest.approx((1 - interval_width, 1), rel=1e-4)


@pytest.mark.parametrize("value", [-1, 2**31, 1.5, True, None, "3", "all"])
def test_invalid_tolerance_is_rejected_before_any_file_is_read(value):
    with pytest.raises(ValueError, match="terminal_tolerance"):
        compare_annotations("absent.gtf", "absent.gtf", terminal_tolerance=value)
    with pytest.raises(ValueError, match="terminal_tolerance"):
        GeneMatch(CONFIG, terminal_tolerance=value)
