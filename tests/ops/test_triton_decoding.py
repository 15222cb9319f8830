"""The decoder's GPU kernels match Numba across chunks, run equally fast on any genome, and never synchronize."""

import json

import numpy as np
import pytest
import torch
from decoder_instructions import count_serial_instructions, make_long_interval_row
from gpu_simulator import simulated_gpu
from helpers import DeviceWaits, Engine
from torch.utils._python_dispatch import TorchDispatchMode

from gtbench_torch import Decoder, LabelConfig
from gtbench_torch._ops import triton_launch
from gtbench_torch._ops.backends import load_backend
from gtbench_torch._ops.viterbi import probes
from gtbench_torch._ops.viterbi import triton as kernels
from gtbench_torch._ops.viterbi.types import ScoreErrorCode, ViterbiInputs
from gtbench_torch.decode._decoder import get_grammars

TIBERIUS = LabelConfig.preset("tiberius")
SPLICE_SITES = LabelConfig(
    background_label=(0, 5), exon_label=1, intron_label=2, splice_donor_label=3, splice_acceptor_label=4
)


@pytest.fixture
def gpu():
    with simulated_gpu(sectors=False) as simulator:
        yield simulator


@pytest.fixture(params=[pytest.param("cpu", id="simulated"), pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    with Engine("triton", request.param).running():
        yield request.param


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(triton_launch, "TILING", triton_launch.TILING._replace(chunk=12))


def make_inputs(config=TIBERIUS, class_count=15, shape=(8, 150), masked_fraction=0.01, **options):
    """Return inputs with integer scores that often tie, and favour one class in short runs. Odd rows are reversed."""
    generator = np.random.default_rng(0)
    (row_count, length) = shape
    levels = generator.integers(-6, 1, (row_count, length // 7 + 1, class_count)).repeat(7, 1)[:, :length]
    levels[..., 0] += 1
    scores = torch.from_numpy(levels + generator.integers(-2, 1, levels.shape)).float()
    words = generator.choice(["ATG", "GT", "AG", "TAA", "AT", "AC", "C", "N", "CAT", "CT", "TTA"], (row_count, length))
    dna = torch.tensor([["ACGTN".index(base) for base in "".join(row)[:length]] for row in words], dtype=torch.uint8)
    mask = torch.from_numpy(generator.random(shape) >= masked_fraction).to(torch.uint8)
    grammar = get_grammars(Decoder(config, **{"min_intron": 7, "min_cds": 0, **options}), class_count)[0]
    return ViterbiInputs(scores, dna, mask, (torch.arange(row_count) % 2).to(torch.uint8), grammar)


def run_viterbi(inputs, backend="triton"):
    labels = torch.empty(inputs.scores.shape[:2], dtype=torch.int64, device=inputs.scores.device)
    load_backend(backend).viterbi(inputs, labels)
    return labels


def assert_matches_numba(inputs, device="cpu"):
    """Assert that Triton on `device` and Numba give the same labels for `inputs`, and return them."""
    labels = run_viterbi(
        ViterbiInputs(*(track if track is None else track.to(device) for track in inputs[:4]), inputs.grammar)
    ).cpu()
    np.testing.assert_array_equal(labels, run_viterbi(inputs, "numba"))
    return labels


@pytest.mark.usefixtures("short_chunks")
class TestAcrossChunks:
    @pytest.mark.parametrize(
        "options",
        [
            pytest.param({}, marks=pytest.mark.any_triton),
            pytest.param({"min_intron": 5, "masked_fraction": 0.3, "gene_penalty": -2}, marks=pytest.mark.any_triton),
            {"min_intron": 24, "gene_penalty": 1.5, "intron_penalty": -6},
            {"min_intron": 9, "gene_penalty": -10_000, "intron_penalty": -10_000},
            {"min_intron": 1000, "shape": (8, 40)},
            pytest.param({"splice_motifs": ("GT-AG", "AT-AC"), "intron_penalty": -1}, marks=pytest.mark.any_triton),
            {"config": SPLICE_SITES, "class_count": 6, "intron_penalty": 0.5},
            {"config": SPLICE_SITES, "class_count": 6, "shape": (4, 90), "bias": {"INTRON": 1, "SPLICE_DONOR": -0.5}},
            {"shape": (4, 90), "split_start_codon": True, "bias": {"CDS": 10_000, "INTRON": 10_000, "NONCODING": -1}},
        ],
        ids=[
            "ties",
            "many masked runs",
            "long minimum intron",
            "huge penalties",
            "minimum intron longer than the row",
            "two donor classes",
            "sites",
            "bias",
            "huge bias and split starts",
        ],
    )
    def test_labels_match_numba(self, options, device):
        # The expected ids include introns.
        assert {0, 2, 3, 4} <= set(assert_matches_numba(make_inputs(**options), device).unique().tolist())

    def test_short_genes_are_removed(self, device):
        options = {"gene_penalty": -8, "shape": (40, 150)}
        assert (
            assert_matches_numba(make_inputs(min_cds=18, **options), device)
            != run_viterbi(make_inputs(**options), "numba")
        ).sum() > 50

    def test_an_intron_keeps_its_phase_through_unknown_bases(self, device):
        """The row has more chunks than one block traces."""
        inputs = make_inputs(shape=(1, 1700), masked_fraction=0)
        inputs.dna[:, 1400:1650] = 4
        inputs.scores[:, 1400:1650, 1:4] = 9
        assert assert_matches_numba(inputs, device)[0, 1400:1650].unique().tolist() in ([1], [2], [3])

    @pytest.mark.any_triton
    def test_chunks_not_spanned_by_basis_vectors_run_sequentially(self, device, monkeypatch):
        """With so short a warm-up, the basis is often incomplete. Padding precedes, separates and follows sequences."""
        original_kernel = kernels.scan_transfer_matrices
        coefficients = []
        inputs = make_inputs(masked_fraction=0)
        monkeypatch.setattr(
            kernels,
            "scan_transfer_matrices",
            lambda *launch, **arguments: (
                original_kernel(*launch, **arguments),
                coefficients.append(arguments["all_coefficients"]),
            ),
        )
        inputs.mask[0, :40] = 0
        inputs.mask[1, 48:96] = 0
        inputs.mask[2, 100:] = 0
        inputs.mask[3] = 0
        assert_matches_numba(inputs, device)
        is_combination = (coefficients[0] > -(2**60)).any(1)
        assert min(is_combination.sum(), (~is_combination).sum()) > 10

    def test_strided_bfloat16_scores_without_dna_or_mask_match_numba(self, device):
        inputs = make_inputs(shape=(3, 60))
        inputs.scores[:, ::9, 2:9] = -torch.inf
        inputs.scores[:, 5] = -torch.inf
        inputs.scores[:, 7, 4] = torch.inf
        assert_matches_numba(
            ViterbiInputs((inputs.scores / 3).bfloat16().mT.contiguous().mT[:, 1:], None, None, None, inputs.grammar),
            device,
        )

    def test_invalid_scores_give_error_codes_only_if_unmasked(self, device):
        inputs = make_inputs(shape=(6, 24), masked_fraction=0)
        logits = inputs.scores
        inputs = inputs._replace(scores=inputs.scores.softmax(2))
        inputs.mask[5, 20] = 0
        inputs.scores[5, 20, 3] = torch.nan
        assert (assert_matches_numba(inputs, device) == ScoreErrorCode.PROBABILITIES).all()
        inputs.scores[5, 21] = logits[5, 21]
        assert (assert_matches_numba(inputs, device) >= 0).all()
        inputs.mask[5, 20] = 1
        assert (assert_matches_numba(inputs, device) == ScoreErrorCode.NAN).all()


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.any_triton
def test_decoding_takes_eight_launches_and_no_synchronization(gpu):
    inputs = make_inputs(shape=(2, 30))
    assert_matches_numba(inputs)
    assert len(gpu.launches) == 8
    assert [launch.name for launch in gpu.launches if launch.spill_bytes] == []
    gpu.execute = False  # otherwise the simulator fills new tensors with arbitrary values
    with DeviceWaits.watch() as waits, OperationRecorder() as operations:
        run_viterbi(inputs)
    assert (waits, operations.names) == ([], {"empty"})


def test_changing_sizes_strides_and_rules_does_not_recompile(gpu):
    gpu.execute = False
    run_viterbi(make_inputs(shape=(1, 3000)))
    run_viterbi(make_inputs(bias={"CDS": 1}))
    gpu.compiled.clear()
    run_viterbi(make_inputs(bias={"NONCODING": -2.5, "INTRON": 4}))
    run_viterbi(make_inputs(shape=(1, 1), min_intron=5, gene_penalty=1 / 256))
    inputs = make_inputs(shape=(3, 4096), min_intron=20, min_cds=1, intron_penalty=16)
    run_viterbi(ViterbiInputs(*(track[1:, 3::2] for track in inputs[:3]), inputs.reverse[1:], inputs.grammar))
    assert gpu.compiled == []
    run_viterbi(inputs._replace(dna=inputs.dna.to(torch.int16), mask=None))
    assert gpu.compiled == ["read_scores"]  # so the list does grow


@pytest.mark.parametrize("preset", ["tiberius", "helixer"])
def test_long_introns_and_runs_of_n_add_no_sequential_instructions(gpu, preset):
    """Running one chunk sequentially would add 40%."""
    background = count_serial_instructions(gpu, *make_long_interval_row(preset, "background", 8000))
    assert count_serial_instructions(gpu, *make_long_interval_row(preset, "intron", 8000)) < 1.1 * background
    assert count_serial_instructions(gpu, *make_long_interval_row(preset, "N", 8000)) < 1.1 * background


def test_row_is_one_chunk_if_path_scores_leave_no_bits_for_origins():
    default, extreme = (make_inputs(gene_penalty=penalty, intron_penalty=penalty).grammar for penalty in (0, 10_000))
    assert kernels._plan_chunks(1, 2**31, default).chunk_length < 2000
    plan = kernels._plan_chunks(1, 2**31, extreme)
    assert (plan.chunk_length, plan.origin_scale, plan.path_type) == (2**31, 1, torch.int64)


def test_very_long_chunks_store_gene_indices_in_int64(gpu, monkeypatch):
    assert kernels._plan_chunks(1, 2_200_000, make_inputs(min_intron=100_000).grammar).path_type is torch.int64
    monkeypatch.setattr(kernels, "_MAX_CHUNK_LENGTH_32", 0)
    assert assert_matches_numba(make_inputs(shape=(4, 60), min_cds=18, gene_penalty=-8)).any()


@pytest.mark.parametrize("min_intron", [20, 60, 70, 1000])
def test_first_use_check_spans_chunks_with_the_kernels_of_a_large_batch(min_intron):
    inputs = make_inputs(min_intron=min_intron)
    plans = []

    def record_plan(probe, _labels):
        plans.append(kernels._plan_chunks(*probe.scores.shape[:2], probe.grammar))

    (labels,) = probes.run_probes(record_plan, torch.device("cpu"), inputs, None)
    assert labels.shape[1] > 2 * plans[0].chunk_length
    assert plans[0].basis_type is kernels._plan_chunks(32, 500_004, inputs.grammar).basis_type


def test_the_kernels_compile_for_sm_80():
    with simulated_gpu(capability=80) as gpu:
        assert_matches_numba(make_inputs(shape=(2, 30)))
    assert [launch.name for launch in gpu.launches if launch.spill_bytes] == []


def load_real_inputs(shared, case, max_length):
    """Return the slices of `case`, truncated to `max_length`, as one row with a masked position after each."""
    labels = dict(case["label_config"])
    for option in labels.keys() & {"phases", "marks"}:
        labels[option] = {int(label): value for label, value in labels[option].items()}
    data = np.load(shared / "data/arabidopsis/scores.npz")
    scores, dna = (torch.from_numpy(data[name]).flatten(0, 1) for name in ("log_probs", "dna"))
    length = len(dna) // 2
    slices = (range(row * length + start, row * length + end)[:max_length] for row, start, end, _ in case["totals"])
    positions = torch.tensor([t for positions_of_slice in slices for t in (*positions_of_slice, -1)])
    grammar = get_grammars(Decoder(LabelConfig(**labels), **case["options"]), 15)[0]
    mask = (positions >= 0).to(torch.uint8)
    return ViterbiInputs(
        scores[positions][None], dna[positions][None] if case["with_dna"] else None, mask[None], None, grammar
    )


@pytest.mark.parametrize(
    ("device", "case_index"),
    [("cpu", 0), *(pytest.param("cuda", index, marks=pytest.mark.cuda) for index in range(8))],
    indirect=["device"],
)
def test_real_network_scores_match_numba(shared, device, case_index):
    """Reads expected/decoding.json and data/arabidopsis/scores.npz.

    The simulator's log of both complete rows takes 10 GB. test_real_epoch.py decodes all their scores, in batches.
    """
    case = json.loads((shared / "expected/decoding.json").read_text())[case_index]
    inputs = load_real_inputs(shared, case, max_length=None if device == "cuda" else 25_000)
    assert len(assert_matches_numba(inputs, device).unique()) == (13 if case_index == 5 else 15)
