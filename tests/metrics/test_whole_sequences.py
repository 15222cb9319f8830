"""With a decoder, `Stitched` gives the genes of one call of the decoder on the joined scores.

Reads shared/data/arabidopsis/scores.npz and braker.gtf.gz.
"""

import contextlib
import dataclasses
import errno
import gc
import io
import os
import pickle
import platform
import random
import resource
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from arabidopsis_windows import load_real_windows
from helpers import pickle_round_trip, run_ranks, shrink_limits
from torch.nn.functional import one_hot
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection

from benchmarks.data import NETWORK_CONFIG
from gtbench_torch import Annotation, Decoder, GeneStructureMetrics, LabelConfig, Stitched, simulate
from gtbench_torch.decode._intervals import IntervalDecoder

SCHEMES = [
    (LabelConfig.preset("tiberius"), 15),
    (LabelConfig.preset("helixer"), 4),
    (LabelConfig.preset("bend"), 9),
    (LabelConfig.preset("genecad"), 17),
    (simulate.CONFIG, 3),
]
#: Rich in start and stop codons and splice motifs.
DNA_FRAGMENTS = [[0, 3, 2], [3, 0, 0], [2, 3], [0, 2], [2, 1], [0], [1], [2], [3], [1, 1, 1], [4]]


@dataclasses.dataclass
class Case:
    """Windows with independent scores, and their expected stitched tracks by id and strand."""

    decoder: Decoder
    windows: list[dict]
    stitched_tracks: dict[tuple[str, bool], dict]

    def make_metric(self, decoder=True, **options):
        config = self.decoder.label_config
        options |= {"decoder": self.decoder if decoder else None, "class_dim": -1, "details": True}
        return Stitched(GeneStructureMetrics(config, "all", **options))

    def feed_windows(self, metric, windows=None, batch_size=3):
        for batch in DataLoader(self.windows if windows is None else windows, batch_size):
            metric.update(
                **{name: value.to(metric.device) if name in TRACK_KEYS else value for name, value in batch.items()}
            )
        return metric

    def make_expected_metric(self):
        """Return a metric that was updated with each sequence as one window."""
        metric = self.make_metric(decoder=False)
        for (name, is_minus), sequence_tracks in self.stitched_tracks.items():
            labels = self.decoder(
                sequence_tracks["preds"][None], sequence_tracks["dna"][None], sequence_tracks["mask"][None], is_minus
            )
            if labels.dim() == 2:
                metric.update(
                    labels,
                    sequence_tracks["target"][None],
                    mask=sequence_tracks["mask"][None],
                    ids=name,
                    starts=[0],
                    reverse=is_minus,
                )
                continue
            # The strands may overlap, which only a decoder's own metric can count.
            row_metric = GeneStructureMetrics(
                self.decoder.label_config, "all", decoder=self.decoder, class_dim=-1, unit="gene"
            )
            for tracks in self.stitched_tracks.values():
                row_metric.update(*(tracks[key][None] for key in ("preds", "target", "mask")), dna=tracks["dna"][None])
            return row_metric
        return metric


TRACK_KEYS = "preds", "target", "mask", "dna"


def make_random_case(seed, schemes=SCHEMES, max_length=400):
    rng = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    config, class_count = schemes[seed % len(schemes)]
    penalties = {"gene_penalty": rng.choice([0, 2, -1]), "intron_penalty": rng.choice([0, 1.5])}
    decoder = Decoder(
        config, min_intron=rng.choice([5, 9, 60]), min_cds=rng.choice([0, 12]), use_dna=rng.random() < 0.8,
        class_dim=-1, **penalties,
    )  # fmt: skip
    width = rng.choice([16, 50, 128])
    windows = []
    stitched_tracks = {}
    for name, is_minus in [("a", False), ("b", False), *[("a", True)] * (config.reverse_strand is None)]:
        length = rng.randint(1, max_length)
        dna = torch.tensor([base for _ in range(length) for base in rng.choice(DNA_FRAGMENTS)][:length])
        # Long runs of one dominant class make introns that cross many windows. Integer scores make ties.
        dominant_class = torch.tensor(
            [c for _ in range(length) for c in [rng.randrange(class_count)] * rng.choice([1, 9, 90])]
        )
        target = torch.full((length,), config.background_label if isinstance(config.background_label, int) else 0)
        target[length // 3 : length // 2] = dominant_class[0]
        nearest = {"preds": torch.zeros(length, class_count), "mask": torch.zeros(length, dtype=torch.bool)}
        distance = torch.full((length,), torch.inf)
        starts = range(0, length, rng.choice([width, width // 2, width // 4 + 1, width + 3]))
        for start in starts:
            size = min(width, length - start)
            positions = slice(start, start + size)
            preds = rng.choice([0, 3]) * one_hot(dominant_class[positions], class_count) - 4.0
            preds += torch.randn(size, class_count, generator=generator).round(
                decimals=rng.choice([0, 3])
            ) * rng.randint(0, 2)
            mask = torch.rand(size, generator=generator) >= rng.choice([0, 0, 0.05])
            window_distance = (
                (torch.arange(start, start + size) + 0.5 - start - width / 2).abs().masked_fill(~mask, torch.inf)
            )
            is_nearer = window_distance < distance[positions]  # the earlier window wins a tie
            nearest["preds"][positions][is_nearer], distance[positions] = (
                preds[is_nearer],
                torch.minimum(window_distance, distance[positions]),
            )
            nearest["mask"][positions] |= mask
            tracks = zip(TRACK_KEYS, (preds, target[positions], mask, dna[positions]), strict=True)
            window = {key: torch.cat([track, track.new_zeros(width - size, *track.shape[1:])]) for key, track in tracks}
            window |= {"ids": name, "starts": start, "reverse": is_minus, "flipped": False, "n_windows": len(starts)}
            windows += [flip_window(window) if is_minus and rng.random() < 0.5 else window]
            windows += [flip_window(window) if is_minus else window] * (rng.random() < 0.1)
        stitched_tracks[name, is_minus] = nearest | {"target": target, "dna": dna}
    if rng.random() < 0.6:
        rng.shuffle(windows)
    return Case(decoder, windows, stitched_tracks)


def flip_window(window):
    """Convert `window` from the ``reverse`` encoding to the ``flipped`` encoding."""
    flipped = window | {key: window[key].flip(0) for key in TRACK_KEYS} | {"reverse": False, "flipped": True}
    flipped["dna"] = torch.where(flipped["dna"] < 4, 3 - flipped["dna"], 4)
    return flipped | {"starts": window["starts"] + len(window["dna"]) - 1}


def get_counts_and_genes(metric):
    report = metric.report()
    genes = (
        [transcript._replace(phase=0) for transcript in metric.predictions().transcripts]
        if isinstance(metric, Stitched)
        else None
    )
    counts = {name: repr(family_counts) for name, family_counts in report.family_counts.items() if name != "decoder"}
    return counts, genes


def assert_matches_single_decoder_call(metric, case):
    (counts, genes) = get_counts_and_genes(metric)
    (expected_counts, expected_genes) = get_counts_and_genes(case.make_expected_metric())
    assert counts == expected_counts
    assert expected_genes is None or genes == expected_genes


pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("seed", range(60))
def test_any_windows_give_the_genes_of_one_call(seed):
    case = make_random_case(seed)
    rng = random.Random(seed)
    with shrink_limits(
        segment_length=rng.choice([1, 7, 37, 500]),
        lookahead_length=rng.choice([0, 5, 100]),
        resident_bytes=rng.choice([0, 10**8]),
        early_decoding_length=rng.choice([0, 10**8]),
    ):
        assert_matches_single_decoder_call(
            case.feed_windows(case.make_metric(), batch_size=rng.choice([1, 3, 50])), case
        )


@pytest.mark.parametrize("seed", range(10))
def test_stitched_matches_decoder_with_bias_and_custom_grammar(seed):
    case = make_random_case(seed)
    rng = random.Random(seed)
    bias = {role: rng.uniform(-1, 1) * (10_000 if seed == 5 else 1) for role in case.decoder.label_config.label_names}
    case.decoder = case.decoder.replace_options(
        bias=bias, **{"genetic_code": 2, "split_start_codon": True} if seed % 5 else {}
    )
    with shrink_limits(segment_length=150 if seed > 5 else 37):
        assert_matches_single_decoder_call(case.feed_windows(case.make_metric()), case)


@pytest.mark.parametrize("seed", range(2))
def test_every_back_end_gives_the_genes_of_numba(engine, seed):
    case = make_random_case(seed, SCHEMES[:1] if engine.simulated else SCHEMES[1:3], max_length=120)
    metric = Stitched(GeneStructureMetrics(case.decoder.label_config, decoder=case.decoder, backend=engine.backend))
    cpu_metric = Stitched(GeneStructureMetrics(case.decoder.label_config, decoder=case.decoder, backend="numba"))
    with shrink_limits(segment_length=64):
        genes = case.feed_windows(metric.to(engine.device), batch_size=50).predictions().transcripts
        assert genes == case.feed_windows(cpu_metric).predictions().transcripts


@pytest.mark.parametrize("first", [0, 2])
def test_path_with_large_score_deficit_can_still_be_optimal(first):
    """No gene can start or end in N, so path scores diverge beyond 32 bits and every speculative state is wrong."""
    dominant_class = torch.tensor([first] * 80_000 + [2 - first] * 81_000)
    preds = 40.0 * one_hot(dominant_class, 3)[None]
    dna = torch.full((1, 161_000), 4)
    decoder = Decoder(simulate.CONFIG)
    metric = Stitched(GeneStructureMetrics(simulate.CONFIG, "NUCLEOTIDE_CLASSIFICATION", decoder=decoder))
    with shrink_limits(segment_length=20_000):
        metric.update(preds, labels := decoder(preds, dna), dna=dna, ids="a", starts=[0])
        assert (metric.compute()["label_accuracy"], labels.unique().tolist()) == (1, [2 - first])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("form", ["classes first", "probabilities", "text"])
def test_scores_and_dna_may_have_any_form(dtype, form):
    track = simulate.simulate_genome(40_000)
    dna = torch.from_numpy(simulate.simulate_dna(track))
    preds = torch.from_numpy(simulate.simulate_scores(track, margin=2))
    preds = (preds.softmax(1) if form == "probabilities" else preds).to(dtype)
    decoder = Decoder(simulate.CONFIG, probabilities=form == "probabilities")
    rows = preds.view(4, -1, 3).mT.contiguous() if form == "classes first" else preds.view(4, -1, 3)
    bases = (
        ["".join("acgt"[base] for base in row) for row in dna.view(4, -1).tolist()]
        if form == "text"
        else dna.view(4, -1)
    )
    metric = Stitched(GeneStructureMetrics(simulate.CONFIG, decoder=decoder))
    metric.update(rows, dna=bases, ids="sequence", starts=range(0, 40_000, 10_000))
    expected = Annotation.from_labels(decoder(preds, dna), simulate.CONFIG).transcripts
    assert metric.predictions().transcripts == expected != []


def test_superseded_scores_are_validated_but_not_stored():
    metric = Stitched(SCHEMES[0][0])
    (batch,) = DataLoader(list(generate_contig_windows(1)), 7)
    metric.update(**batch)
    assert len(pickle.dumps(metric)) < 1.1 * 4096 * (15 * 2 + 1)  # two bytes for each class, and one for the base
    batch["preds"][3, 0, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        metric.update(**batch)


# Frames


@pytest.mark.parametrize("preset", ["helixer", "tiberius"])
@pytest.mark.parametrize("phase", range(3))
@pytest.mark.parametrize("flipped", [False, True])
def test_a_gene_that_is_cut_at_both_ends_keeps_its_frame(preset, phase, flipped):
    config = LabelConfig.preset(preset)
    text = ("CC" + "CTAACTGACTCC" * 5)[2 - phase :]  # each other frame has a stop codon
    letters = f"{text[:20]}GT{'C' * 30}AG{text[20:]}"
    if preset == "helixer":
        labels = [2] * 20 + [3] * 34 + [2] * (len(text) - 20)
    else:
        coding = [4 + (offset - phase) % 3 for offset in range(len(text))]
        labels = coding[:20] + [1 + (20 - phase) % 3] * 34 + coding[20:]
    metric = Stitched(config)
    preds = 9.0 * one_hot(torch.tensor([labels]), 4 if preset == "helixer" else 7)
    metric.update(preds, dna=[letters], ids="a", starts=[flipped * (len(letters) - 1)], flipped=flipped)
    (gene,) = metric.predictions().transcripts
    assert (gene.phase, gene.partial, len(gene.cds)) == (phase, True, 2)


# Errors


def test_windows_that_disagree_on_the_dna_are_rejected():
    metric = Stitched(simulate.CONFIG)
    preds = torch.randn(2, 8, 3, generator=torch.Generator().manual_seed(0))
    for dna, is_consistent in (
        (["ACGTACGN", "ACGNTTTT"], True),
        (["ACGTACGN", "ACGATTTT"], False),
        (["ACGTACGT", "CCGTTTTT"], False),
    ):
        metric.reset()
        metric.update(preds, dna=dna, ids="a", starts=[0, 4])
        with (
            contextlib.nullcontext()
            if is_consistent
            else pytest.raises(ValueError, match="'a' give one position different bases")
        ):
            metric.predictions()


@pytest.mark.parametrize("early_decoding_length", [0, 10**8])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"starts": [1]}, "'a' has 2 windows on one strand, but n_windows is 1"),
        ({"starts": [4], "n_windows": None}, "'a' has all its n_windows between 0 and 4, but other windows"),
        ({"dna": ["AAAA"]}, "'a' give one position different bases"),
        ({"mask": torch.tensor([[1, 1, 1, 0]])}, "'a' has 2 windows on one strand"),
        ({"target": torch.tensor([[0, 1, 0, 0]])}, "'a' give one position different targets"),
    ],
)
def test_other_windows_of_a_complete_strand_are_rejected_at_any_size(change, message, early_decoding_length):
    window = {
        "preds": -torch.ones(1, 4, 3),
        "target": torch.zeros(1, 4),
        "dna": ["ACGT"],
        "starts": [0],
        "n_windows": 1,
    }
    metric = Stitched(simulate.CONFIG)
    with shrink_limits(early_decoding_length=early_decoding_length):
        for name in "aba":
            metric.update(**window, ids=name)
        assert metric.report().n_sequences == 2
        metric.update(**window | change, ids="a")
        with pytest.raises(ValueError, match=message):
            metric.compute()


def test_invalid_scores_do_not_change_the_state():
    case = make_random_case(1)
    metric = case.feed_windows(case.make_metric())
    window = case.windows[0] | {"ids": "c"}
    for preds, cause in ((window["preds"] * torch.nan, "NaN"), (window["preds"].softmax(1), "holds probabilities")):
        with pytest.raises(ValueError, match=cause):
            case.feed_windows(metric, [window | {"preds": preds}])
    assert_matches_single_decoder_call(metric, case)


def test_without_a_target_there_are_predictions_and_no_scores():
    case = make_random_case(1)
    metric = case.make_metric()
    case.feed_windows(
        metric, [{key: value for key, value in window.items() if key != "target"} for window in case.windows]
    )
    assert metric.predictions().transcripts == case.feed_windows(case.make_metric()).predictions().transcripts != []
    for call in (metric.compute, metric.report, pickle_round_trip(metric).compute):
        with pytest.raises(ValueError, match="without a target, so there are predictions"):
            call()


# Storage


def measure_disk_bytes(collect=True):
    """Return the disk usage of this process's score files, each of which is open twice.

    `collect` runs the garbage collector first, which takes a second late in the suite.
    """
    if collect:
        gc.collect()
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    files = {link.stat().st_ino: link.stat() for link in links if os.readlink(link).endswith("(deleted)")}
    return sum(512 * status.st_blocks for status in files.values() if status.st_size >= 1 << 14)


requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def generate_contig_windows(contig_count, length=4096, width=1024, class_count=15):
    generator = torch.Generator().manual_seed(0)
    starts = range(0, length - width + 1, width // 2)
    for contig in range(contig_count):
        preds = torch.randn(length, class_count, generator=generator)
        dna = torch.randint(4, (length,), generator=generator)
        for start in starts:
            positions = slice(start, start + width)
            yield {
                "preds": preds[positions],
                "dna": dna[positions],
                "ids": contig,
                "starts": start,
                "n_windows": len(starts),
            }


@requires_linux
@pytest.mark.parametrize("has_window_count", [True, False])
def test_disk_holds_only_pending_scores_and_is_freed_by_reset(has_window_count):
    metric = Stitched(SCHEMES[0][0])
    before = measure_disk_bytes()
    max_bytes = 0
    windows = [window | {"n_windows": 7 * has_window_count} for window in generate_contig_windows(20)]
    with shrink_limits():
        for batch in DataLoader(windows, 1):
            metric.update(**batch)
            max_bytes = max(max_bytes, measure_disk_bytes(collect=False) - before)
        all_scores = len(windows) * 1024 * (15 * 2 + 1)
        assert (
            max_bytes < all_scores / 8 if has_window_count else all_scores <= max_bytes < 1.05 * all_scores
        )  # whole blocks of 4 kB
        assert len(metric.predictions().sequence_names) == 20
    metric.reset()
    assert measure_disk_bytes() == before


@requires_linux
def test_a_full_disk_is_named_and_the_batch_is_not_counted():
    case = make_random_case(0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    metric = case.feed_windows(case.make_metric(), case.windows[:3])
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with (
            shrink_limits(early_decoding_length=10**8),
            pytest.raises(OSError, match="is full: it has no space for the scores.*TMPDIR") as error,
        ):
            case.feed_windows(metric, [case.windows[3] | {"ids": "lost"}])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert error.value.errno == errno.EFBIG
    assert_matches_single_decoder_call(case.feed_windows(metric, case.windows[3:]), case)


@pytest.mark.parametrize("seed", range(3))
def test_partly_updated_metric_can_be_copied_stored_merged_and_computed(seed):
    case = make_random_case(seed)
    first = case.windows[: len(case.windows) // 2]
    second = case.windows[len(case.windows) // 2 :]
    with shrink_limits():
        metric = case.feed_windows(case.make_metric(), first)
        loaded = case.make_metric()
        merged = case.feed_windows(case.make_metric(), second)
        metric.compute()
        metric.persistent(True)
        torch.save(metric.state_dict(), file := io.BytesIO())
        loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        merged.merge_state(metric)
        for copy in (metric.clone(), pickle_round_trip(metric), loaded, metric):
            assert_matches_single_decoder_call(case.feed_windows(copy, second), case)
        metric.reset()
        assert_matches_single_decoder_call(merged, case)


def test_calling_the_metric_scores_that_batch_and_keeps_its_scores():
    case = make_random_case(1)
    metric = make_random_case(1).make_metric()
    for batch in DataLoader(case.windows, 5):
        values = metric(**batch)
    expected_metric = case.make_metric()
    expected_metric.update(**batch)
    assert repr(values) == repr(expected_metric.compute())
    assert_matches_single_decoder_call(metric, case)
    assert metric.tp.tolist() == case.make_expected_metric().tp.tolist()


# Ranks

RANK_COUNT = 3


def run_rank(rank, directory):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(directory / "rendezvous").as_uri(), rank=rank, world_size=RANK_COUNT)
    rank_results = {}
    for seed in range(9):
        case = make_random_case(seed)
        # Interleaved, contiguous, and with an idle rank. Each also repeats the first window, as sampler padding does.
        blocks = np.array_split(np.arange(len(case.windows)), RANK_COUNT)
        shardings = [
            case.windows[rank::RANK_COUNT],
            [case.windows[index] for index in blocks[rank]],
            case.windows[rank::2] * (rank < 2),
        ]
        with shrink_limits():
            metric = case.feed_windows(case.make_metric(), shardings[seed % 3] + case.windows[: rank < 2])
            rank_results[seed] = get_counts_and_genes(metric)
            with metric.sync_context():
                synced = case.make_metric(sync_on_compute=False)
                synced.merge_state(metric)
            rank_results[seed, "synced"] = get_counts_and_genes(synced)

    metric = Stitched(SCHEMES[0][0])
    with (
        shrink_limits(),
        mock.patch.object(IntervalDecoder, "decode", autospec=True, side_effect=IntervalDecoder.decode) as spy,
    ):
        for batch in DataLoader(list(generate_contig_windows(6))[rank::RANK_COUNT], 4):
            metric.update(**batch | {"n_windows": None})
        rank_results["genes"] = metric.predictions().transcripts, metric.predictions().transcripts
        rank_results["decoded"] = sum(len(call.args[1].start) for call in spy.call_args_list)
        if rank == 1:
            metric.update(-torch.ones(1, 9, 15), dna=["NNNNNNNNN"], ids=4, starts=[0])
        with pytest.raises(ValueError, match="windows of 4 give one position different bases"):
            metric.predictions()
    (directory / str(rank)).write_bytes(pickle.dumps(rank_results))
    dist.destroy_process_group()


def test_ranks_share_the_decoding_and_get_the_same_genes(tmp_path):
    run_ranks(run_rank, RANK_COUNT, tmp_path)
    expected_metric = Stitched(SCHEMES[0][0])
    expected_metric.update(**next(iter(DataLoader(list(generate_contig_windows(6)), 100))))
    for rank in range(RANK_COUNT):
        rank_results = pickle.loads((tmp_path / str(rank)).read_bytes())
        for seed in range(9):
            counts, genes = get_counts_and_genes(make_random_case(seed).make_expected_metric())
            assert rank_results[seed] == rank_results[seed, "synced"]
            assert rank_results[seed][0] == counts and genes in (None, rank_results[seed][1])
        assert rank_results["genes"] == (expected_metric.predictions().transcripts,) * 2
        assert rank_results["decoded"] == 2  # of 6, and once for both calls


# Real scores


@pytest.mark.parametrize(("length", "stride"), [(16_384, 8_192), (1_000, 1_000), (300, 200)])
def test_real_genes_are_those_of_one_call_and_are_legal_or_partial(shared, length, stride):
    directory = shared / "data/arabidopsis"
    decoder = Decoder(NETWORK_CONFIG)
    metric = Stitched(NETWORK_CONFIG, reference=directory / "braker.gtf.gz")
    decoded_strands = {}
    for batch in DataLoader(
        load_real_windows(directory, length, stride), 64, shuffle=True, generator=torch.Generator()
    ):
        metric.update(**batch)
    for sequence in load_real_windows(directory):
        labels = decoder(sequence["preds"], sequence["dna"])
        letters = "".join("ACGTN"[base] for base in sequence["dna"].tolist())
        decoded_strands[sequence["ids"], "+-"[sequence["flipped"]]] = (
            labels.flip(0) if sequence["flipped"] else labels,
            letters,
        )
    genes = metric.predictions().transcripts
    assert (
        genes
        == Annotation.from_labels({key: entry[0] for key, entry in decoded_strands.items()}, NETWORK_CONFIG).transcripts
    )
    assert sum(not gene.partial for gene in genes) > 60
    for gene in genes:
        letters = decoded_strands[gene.sequence, gene.strand][1]
        cds = gene.cds if gene.strand == "+" else [(len(letters) - b, len(letters) - a) for a, b in gene.cds[::-1]]
        coding = "".join(letters[start:end] for start, end in cds)[gene.phase :]
        stops = [offset for offset in range(0, len(coding), 3) if coding[offset : offset + 3] in ("TAA", "TAG", "TGA")]
        assert stops == [len(coding) - 3] or (gene.partial and not stops)
        assert gene.partial or coding.startswith("ATG")


_HEAP_FRAGMENTATION_SCRIPT = """
import torch
from benchmarks.memory import ExtraMemory
from gtbench_torch import GeneMatch, Stitched, simulate
metric, labels = Stitched(GeneMatch(simulate.CONFIG, backend="torch")), torch.zeros(1, 9)
memory = ExtraMemory()
kept = [b"x" * 100_000 for _ in range(4_000)][::-50]  # what lies between these is freed
before = memory.get_current_megabytes()
metric.update(labels, labels, ids="a", starts=[0])
print(before, memory.get_current_megabytes())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators do not retain freed heap memory")
def test_update_trims_fragmented_heap():
    before, after = subprocess.check_output(
        [sys.executable, "-c", _HEAP_FRAGMENTATION_SCRIPT], cwd=Path(__file__).parents[2]
    ).split()
    assert float(before) > 350 and float(after) < 100


@requires_linux
def test_calling_the_metric_decodes_finished_strands_too():
    metric = Stitched(SCHEMES[0][0])
    before = measure_disk_bytes()
    with shrink_limits():
        for batch in DataLoader(list(generate_contig_windows(10)), 7):
            metric(**batch, target=torch.zeros(7, 1024))
        assert measure_disk_bytes() - before < 3 * 4096 * 15 * 2


def test_the_members_of_a_collection_share_their_scores():
    case = make_random_case(1)
    keys = ("gene_f1", "gene_recall")
    collection = MetricCollection({key: case.make_metric(key=key) for key in keys})
    for batch in DataLoader(case.windows, 3):
        collection.update(**batch)
    for key in keys:
        assert_matches_single_decoder_call(collection[key], case)
    first, second = (list(collection[key]._records) for key in keys)
    assert first == second != []  # records compare by identity


@requires_linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_keeps_no_disk_after_reset_and_gets_no_wrong_genes():
    case = make_random_case(0)
    before = measure_disk_bytes()
    (read_fd, write_fd) = os.pipe()
    with shrink_limits(early_decoding_length=10**8):
        metric = case.feed_windows(case.make_metric())
    if (child := os.fork()) == 0:
        try:
            os.read(read_fd, 1)
            with pytest.raises(ValueError, match="dropped by the process that this one was forked from"):
                metric.predictions()
            os._exit(int(measure_disk_bytes() > before))
        finally:
            os._exit(2)
    metric.reset()
    os.write(write_fd, b".")
    assert os.waitpid(child, 0)[1] == 0


def test_interrupted_decoding_loses_no_scores():
    metric = Stitched(SCHEMES[0][0])
    metric.update(**next(iter(DataLoader(list(generate_contig_windows(40, 1024)), 40))))
    with mock.patch.object(IntervalDecoder, "decode", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        metric.predictions()
    assert len(metric.predictions().sequence_names) == 40


@pytest.mark.parametrize("seed", range(3))
def test_windows_with_equal_coordinates_and_different_masks_join_in_any_order(seed):
    """Flipped windows that are padded at a sequence's end have such coordinates."""
    generator = torch.Generator().manual_seed(seed)
    dna = torch.randint(4, (300,), generator=generator)
    mask = torch.arange(300) < torch.tensor([[300], [120]])
    preds = 3 * torch.randn(2, 300, 3, generator=generator)
    decoder = Decoder(simulate.CONFIG, min_intron=5, min_cds=0)
    labels = decoder(torch.cat([preds[1, :120], preds[0, 120:]]), dna)
    # The labels do not show the phase of a gene that is cut at both ends.
    expected = [
        transcript._replace(phase=0) for transcript in Annotation.from_labels(labels, simulate.CONFIG).transcripts
    ]
    for order in ([0, 1], [1, 0]):
        metric = Stitched(GeneStructureMetrics(simulate.CONFIG, decoder=decoder))
        metric.update(preds[order], dna=dna.expand(2, -1), mask=mask[order], ids="sequence", starts=[0, 0], n_windows=2)
        assert [transcript._replace(phase=0) for transcript in metric.predictions().transcripts] == expected != []
