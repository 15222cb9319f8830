"""The simulator generates plausible genes, and each predictor makes only its documented type of error."""

import itertools
import re

import numpy as np
import pytest

from gtbench_torch.simulate import (
    BACKGROUND,
    EXON,
    INTRON,
    PREDICTORS,
    flicker,
    predict_rows,
    shift_boundaries,
    simulate_genome,
    simulate_loci,
    skip_and_invent,
)

LETTERS = bytes.maketrans(bytes([BACKGROUND, EXON, INTRON]), b".Ei")
GENE = r"E+(?:i+E+)*"


def format_track(track):
    return track.tobytes().translate(LETTERS).decode()


def find_exons(track):
    return [match.span() for match in re.finditer("E+", format_track(track))]


@pytest.fixture(scope="module")
def genome():
    return simulate_genome(2_000_000, seed=1)


def test_locus_contains_at_most_one_gene_of_complete_codons():
    loci = [format_track(row) for row in simulate_loci(300)]
    assert len(loci) == 300
    assert all(re.fullmatch(rf"\.+(?:{GENE}\.+)?", locus) for locus in loci)
    assert all(locus.count("E") % 3 == 0 for locus in loci)


def test_loci_are_varied_and_of_realistic_size():
    loci = simulate_loci(500)
    counts = np.array([len(find_exons(row)) for row in loci])
    assert 0.1 < np.mean(counts == 0) < 0.3
    assert 0.05 < np.mean(counts == 1) < 0.2
    assert counts.max() > 15
    lengths = [end - start for row in loci for start, end in find_exons(row)]
    assert 100 < np.median(lengths) < 160


@pytest.mark.parametrize(("gene_free", "expected_gene_count"), [(0, 20), (1, 0)])
def test_share_of_gene_free_loci(gene_free, expected_gene_count):
    assert sum(EXON in row for row in simulate_loci(20, gene_free=gene_free)) == expected_gene_count


def test_no_loci_and_one_locus():
    assert simulate_loci(0) == []
    assert predict_rows("shifted", []) == []
    assert len(predict_rows("shifted", simulate_loci(1))) == 1


def test_genome_contains_many_complete_genes(genome):
    *genes, _maybe_cut = re.findall(r"[^.]+", format_track(genome))
    assert 200 < len(genes) < 320
    assert all(re.fullmatch(GENE, gene) and gene.count("E") % 3 == 0 for gene in genes)


@pytest.mark.parametrize("length", [0, 1, 2, 7_999, 100_000])
def test_tracks_have_requested_length(length):
    target = simulate_genome(length)
    for track in (target, *(predict(target, 0) for predict in PREDICTORS.values())):
        assert (track.shape, track.dtype) == ((length,), np.uint8)


@pytest.mark.parametrize("name", ["loci", "genome", *PREDICTORS])
def test_result_depends_only_on_seed(name, genome):
    def simulate_track(seed):
        if name == "loci":
            return np.concatenate(simulate_loci(20, seed))
        return simulate_genome(100_000, seed) if name == "genome" else PREDICTORS[name](genome, seed)

    target = genome.copy()
    global_state = str(np.random.get_state())  # noqa: NPY002
    assert np.array_equal(simulate_track(3), simulate_track(3))
    assert not np.array_equal(simulate_track(3), simulate_track(4))
    assert str(np.random.get_state()) == global_state  # noqa: NPY002
    assert np.array_equal(genome, target)


def test_shifted_exons_overlap_their_originals(genome):
    pairs = list(zip(find_exons(genome), find_exons(shift_boundaries(genome)), strict=True))
    assert all(max(true[0], pred[0]) < min(true[1], pred[1]) for true, pred in pairs)
    assert 0.15 < np.mean([true != pred for true, pred in pairs]) < 0.3


def test_skip_and_invent_changes_only_entire_exons(genome):
    preds = skip_and_invent(genome)
    true = set(find_exons(genome))
    predicted = set(find_exons(preds))
    skipped = true - predicted
    invented = predicted - true
    assert 0.03 < len(skipped) / len(true) < 0.12
    assert 0.02 < len(invented) / len(true) < 0.08
    assert all((preds[start:end] == INTRON).all() for start, end in skipped)
    assert not any(EXON in genome[start:end] for start, end in invented)


def test_flicker_has_high_base_accuracy_but_fragments_exons(genome):
    preds = flicker(genome)
    assert 0.998 < np.mean(preds == genome) < 0.9995
    assert len(find_exons(preds)) > 1.5 * len(find_exons(genome))
    assert set(np.unique(preds)) == {BACKGROUND, EXON, INTRON}


def test_predicted_rows_align_with_target_rows():
    target = simulate_loci(30)
    for name, seed in itertools.product(PREDICTORS, (0, 1)):
        preds = predict_rows(name, target, seed)
        assert all(np.mean(row == target_row) > 0.8 for row, target_row in zip(preds, target, strict=True))
