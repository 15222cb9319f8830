"""States and pickles of `Stitched` that were stored in mid-epoch, with scores that are not decoded yet.

Commit 8c47423 wrote ``stored/pending_scores/cases.xz``, of state version 2, with Python 3.12, torch 2.4 and NumPy 1.26.
Running this file writes the fixture of the current version if it is missing; none is ever written again.
Each case has the state, the pickle, the reference as GFF3, the batches that
complete the epoch, and the results of an uninterrupted epoch. The tests use the public interface only.
"""

import contextlib
import functools
import io
import json
import lzma
import pickle
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers import assert_contains, pickle_round_trip, shrink_limits
from torch.utils.data import default_collate

import gtbench_torch as gt
from gtbench_torch import simulate

#: LZMA, because the cases share most of their scores, at distances beyond the window of gzip.
STORED = Path(__file__).parents[1] / "stored"
FIXTURE_PATHS = {2: STORED / "pending_scores/cases.xz", 3: STORED / "3/pending_scores.xz"}
WINDOW_LENGTH = 1_000
BATCH_SIZE = 3


class Case(NamedTuple):
    """The options of a metric, and the form of its windows."""

    has_reference: bool = True
    has_target: bool = True
    keep_scores: bool = False
    preset: str | None = None
    #: Minus-strand rows are passed with ``reverse=True`` instead of ``flipped=True``.
    uses_reverse: bool = False
    #: The windows are shuffled, and their masks have gaps.
    is_shuffled: bool = False
    #: The plus strand of chr1 is decoded before the state is stored.
    has_decoded_strand: bool = False
    reference_has_stop_codons: bool = True


CASES = {
    "reference_and_target": Case(),
    "reference_only": Case(has_target=False),
    "target_only": Case(has_reference=False),
    "predictions_only": Case(has_reference=False, has_target=False),
    "keep_scores": Case(keep_scores=True),
    "reverse_rows": Case(uses_reverse=True),
    "two_strands_in_one_track": Case(preset="bend"),
    "shuffled_with_mask_gaps": Case(is_shuffled=True),
    "decoded_strand": Case(has_decoded_strand=True),
    "decoded_strand_reference_only": Case(has_decoded_strand=True, has_target=False),
    "decoded_strand_target_only": Case(has_decoded_strand=True, has_reference=False),
    "reference_without_stop_codons": Case(reference_has_stop_codons=False, has_target=False),
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def get_label_config(case):
    return gt.LabelConfig.preset(case.preset) if case.preset else simulate.CONFIG


def make_decoder(case, gene_penalty=2.0):
    return gt.Decoder(get_label_config(case), min_intron=30, gene_penalty=gene_penalty)


def make_metric(case, reference_path):
    suite = gt.GeneStructureMetrics(get_label_config(case), decoder=make_decoder(case), details=True)
    reference = gt.read_annotation(reference_path) if case.has_reference else None
    return gt.Stitched(suite, reference, keep_scores=case.keep_scores)


def update_metric(metric, batches):
    for batch in batches:
        metric.update(**batch)
    return metric


def collect_results(metric, case):
    """Return the transcripts with their confidences, and the scalars if ``case`` has any, as JSON data."""
    results = {"transcripts": [transcript._asdict() for transcript in metric.predictions().transcripts]}
    if case.has_reference or case.has_target:
        results["scalars"] = {key: float(value) for key, value in metric.compute().items()}
    if case.keep_scores:
        transcripts = metric.predictions(decoder=make_decoder(case, gene_penalty=380.0)).transcripts
        results["transcripts_of_other_decoder"] = [transcript._asdict() for transcript in transcripts]
        results["probabilities"] = metric.probabilities("chr1", 2_740, 2_760, "-").tolist()
    return json.loads(json.dumps(results))


@functools.cache
def read_fixtures(version):
    return pickle.loads(lzma.decompress(FIXTURE_PATHS[version].read_bytes()))


def deserialize_tensors(data):
    return torch.load(io.BytesIO(data), weights_only=True)


def load_metric(version, name, source, directory):
    """Return the stored metric of the case ``name``. ``source`` is "state", "pickle" or "pickle_round_trip"."""
    fixture = read_fixtures(version)[name]
    if source != "state":
        metric = pickle.loads(fixture["pickle"])
        return pickle_round_trip(metric) if source == "pickle_round_trip" else metric
    (reference_path := directory / "genes.gff3").write_text(fixture["reference"])
    metric = make_metric(CASES[name], reference_path)
    metric.load_state_dict(deserialize_tensors(fixture["state"]))
    return metric


@pytest.mark.parametrize("source", ["state", "pickle", "pickle_round_trip"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("version", FIXTURE_PATHS)
def test_a_resumed_epoch_with_repeated_windows_gives_the_stored_results(version, name, source, tmp_path):
    fixture = read_fixtures(version)[name]
    metric = load_metric(version, name, source, tmp_path)
    update_metric(metric, deserialize_tensors(fixture["repeated_batches"]))
    update_metric(metric, deserialize_tensors(fixture["remaining_batches"]))
    assert_contains(collect_results(metric, CASES[name]), fixture["expected"])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("version", FIXTURE_PATHS)
def test_a_resumed_epoch_without_repeated_windows_gives_the_stored_results(version, name, tmp_path):
    fixture = read_fixtures(version)[name]
    metric = load_metric(version, name, "state", tmp_path)
    update_metric(metric, deserialize_tensors(fixture["remaining_batches"]))
    assert_contains(collect_results(metric, CASES[name]), fixture["expected"])


# The functions below write the fixture.


def simulate_strand(gene_count, seed):
    """Return the labels and the DNA of ``gene_count`` short genes, in reading direction."""
    rng = np.random.default_rng(seed)
    runs = []
    for _ in range(gene_count):
        runs += [(simulate.BACKGROUND, rng.integers(100, 200)), (simulate.EXON, 3 * rng.integers(15, 30) + 1)]
        for remainder in (0, 2):
            runs += [(simulate.INTRON, rng.integers(60, 120)), (simulate.EXON, 3 * rng.integers(15, 30) + remainder)]
    labels = np.repeat(*np.array([*runs, (simulate.BACKGROUND, 100)]).T).astype(np.uint8)
    return labels, simulate.simulate_dna(labels, seed)


def write_genome(directory, has_stop_codons):
    """Write genome.fa and genes.gff3. Each sequence has genes on the plus strand, then genes on the minus strand.

    Each gene has a second isoform without its middle exon.
    """
    fasta_lines = []
    gff_lines = []
    for seed, (name, gene_count) in enumerate({"chr1": 4, "chr2": 1}.items()):
        plus_labels, plus_dna = simulate_strand(gene_count, 2 * seed)
        minus_labels, minus_dna = simulate_strand(gene_count, 2 * seed + 1)
        dna = np.concatenate([plus_dna, 3 - minus_dna[::-1]])
        labels = np.zeros((2, len(dna)), dtype=np.uint8)
        labels[0, : len(plus_labels)] = plus_labels
        labels[1, len(plus_labels) :] = minus_labels[::-1]
        fasta_lines += [f">{name}", "".join(np.array(list("ACGT"))[dna])]
        for index, gene in enumerate(gt.Annotation.from_labels({name: labels}, simulate.CONFIG).transcripts):
            gene_id = f"{name}.g{index}"
            cds = [list(interval) for interval in gene.cds]
            if not has_stop_codons and gene.strand == "+":
                cds[-1][1] -= 3
            elif not has_stop_codons:
                cds[0][0] += 3
            for transcript_id, intervals in ((f"{gene_id}.a", cds), (f"{gene_id}.b", cds[::2])):
                rows = [("mRNA", cds[0][0], cds[-1][1], f"ID={transcript_id};Parent={gene_id}")]
                rows += [("CDS", start, end, f"Parent={transcript_id}") for start, end in intervals]
                for kind, start, end, attributes in rows:
                    gff_lines.append(f"{name}\t.\t{kind}\t{start + 1}\t{end}\t.\t{gene.strand}\t.\t{attributes}")
    (directory / "genome.fa").write_text("\n".join(fasta_lines) + "\n")
    (directory / "genes.gff3").write_text("\n".join(gff_lines) + "\n")


def make_windows(case, directory):
    """Return the items of `GenomeWindows` with scores. Overlapping windows have independent noise."""
    config = get_label_config(case)
    rng = np.random.default_rng(0)
    paths = (directory / "genome.fa", directory / "genes.gff3")
    strands = "+" if config.reverse_strand else "+-"
    windows = list(gt.GenomeWindows(*paths, config, length=WINDOW_LENGTH, strands=strands))
    assert not all(window["mask"].all() for window in windows), "no window is padded"
    for window in windows:
        scores = rng.standard_normal((WINDOW_LENGTH, 9 if case.preset == "bend" else 3))
        scores[np.arange(WINDOW_LENGTH), window["target"].numpy()] += 3.0 if case.preset else 1.0
        window["preds"] = torch.from_numpy(scores).half()
        if case.is_shuffled:
            # The first gap is in every window that covers it. Another window may fill the second.
            positions = window["starts"] + torch.arange(WINDOW_LENGTH) * (-1 if window["flipped"] else 1)
            window["mask"] &= (positions < 1_300) | (positions >= 1_340)
            gap_start = rng.integers(WINDOW_LENGTH - 20)
            window["mask"][gap_start : gap_start + 20] = False
        if case.uses_reverse:
            window["reverse"] = window.pop("flipped")
            if window["reverse"]:
                window |= {key: window[key].flip(0) for key in ("preds", "target", "mask", "dna")}
                window["dna"] = torch.where(window["dna"] < 4, 3 - window["dna"], window["dna"])
                window["starts"] -= WINDOW_LENGTH - 1
        if not case.has_target:
            del window["target"]
    return [windows[index] for index in rng.permutation(len(windows))] if case.is_shuffled else windows


def make_batches(windows):
    return [default_collate(windows[start : start + BATCH_SIZE]) for start in range(0, len(windows), BATCH_SIZE)]


def serialize_tensors(data):
    torch.save(data, buffer := io.BytesIO())
    return buffer.getvalue()


def make_fixture(case, directory):
    write_genome(directory, case.reference_has_stop_codons)
    windows = make_windows(case, directory)
    reference_path = directory / "genes.gff3"
    # In order, these are all plus-strand windows of chr1 and half of its minus-strand windows.
    stored_count = len(windows) // 2 if case.preset or case.is_shuffled else 3 * windows[0]["n_windows"] // 2
    with shrink_limits(2_000, min_proof_radius=200, early_decoding_length=0 if case.has_decoded_strand else 10**9):
        metric = update_metric(make_metric(case, reference_path), make_batches(windows[:stored_count]))
    kinds = {type(record).__name__ for record in metric._records}
    assert "PendingScores" in kinds and ("DecodedStrands" in kinds) == case.has_decoded_strand
    metric.persistent(True)
    return {
        "reference": reference_path.read_text(),
        "state": serialize_tensors(metric.state_dict()),
        "pickle": pickle.dumps(metric),
        # With `has_decoded_strand`, the first is a window of the decoded strand, and the second of the pending one.
        "repeated_batches": serialize_tensors(make_batches([windows[1], windows[stored_count - 1]])),
        "remaining_batches": serialize_tensors(make_batches(windows[stored_count:])),
        "expected": collect_results(update_metric(make_metric(case, reference_path), make_batches(windows)), case),
    }


def write_fixtures():
    fixtures = {}
    for name, case in CASES.items():
        # A pickle contains the path of its reference, which is relative this way.
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            fixtures[name] = make_fixture(case, Path())
    with FIXTURE_PATHS[max(FIXTURE_PATHS)].open("xb") as file:
        file.write(lzma.compress(pickle.dumps(fixtures)))


if __name__ == "__main__":
    write_fixtures()
