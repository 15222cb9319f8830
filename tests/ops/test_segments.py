"""The operations for long sequences: every back end quantizes identically, and decodes segments as it decodes rows."""

import itertools

import numpy as np
import pytest
import torch

from gtbench_torch import Decoder, LabelConfig
from gtbench_torch._ops.backends import load_backend
from gtbench_torch._ops.quantize import probes
from gtbench_torch._ops.quantize.types import QuantizeInputs
from gtbench_torch._ops.viterbi.segments import (
    NEGATIVE_INFINITY,
    SEQUENCE_START,
    Segment,
    SegmentInputs,
    get_state_count,
    make_unit_vector,
    normalize_scores,
)
from gtbench_torch._ops.viterbi.types import SCALE, BaseKind
from gtbench_torch.decode._cuts import prove_cut
from gtbench_torch.decode._decoder import get_grammars

TIBERIUS = LabelConfig.preset("tiberius")
ROLES = torch.tensor([1] + [2] * 3 + [3] * 11, dtype=torch.uint8)
OPTIONS = {
    "default": {},
    "penalties": {"min_intron": 24, "gene_penalty": 1.5, "intron_penalty": -6},
    "two donor classes": {"splice_motifs": ("GT-AG", "AT-AC"), "intron_penalty": -1},
    "bias": {"bias": {"INTRON": 0.25, "NONCODING": 0.5}},
}


def make_sequence(length, seed=0, **options):
    """Return a decoder, integer scores that are full of ties, DNA that is rich in signals, and their segment."""
    generator = np.random.default_rng(seed)
    levels = generator.integers(-6, 1, (length // 7 + 1, 15)).repeat(7, 0)[:length]
    scores = torch.from_numpy(levels + generator.integers(-2, 1, levels.shape)).float()
    words = generator.choice(["ATG", "GT", "AG", "TAA", "AT", "AC", "C", "N"], length)
    dna = torch.tensor(["ACGTN".index(base) for base in "".join(words)[:length]], dtype=torch.uint8)
    decoder = Decoder(TIBERIUS, **{"min_intron": 7, "min_cds": 0, "backend": "numba", **options})
    gaps = ((scores.amax(1, keepdim=True) - scores) * SCALE).short()
    return decoder, scores, dna, Segment(gaps, torch.cat([dna, dna[:1]]), get_grammars(decoder, 15)[0])


def move_segment(segment, device):
    return segment._replace(gaps=segment.gaps.to(device), bases=segment.bases.to(device))


@pytest.mark.parametrize(
    ("dtype", "class_count", "dna_dtype"),
    [
        pytest.param(torch.float32, 15, torch.uint8, marks=pytest.mark.any_triton),
        (torch.bfloat16, 3, torch.int64),
        (torch.float16, 37, None),
        (torch.float64, 2, torch.uint8),
    ],
)
def test_quantize_matches_reference(engine, dtype, class_count, dna_dtype):
    dna = None if dna_dtype is None else torch.zeros(1, 1, dtype=dna_dtype)
    inputs = QuantizeInputs(torch.zeros(1, 1, class_count, dtype=dtype), dna, None)
    actual = probes.run_probes(load_backend(engine.backend).quantize, torch.device(engine.device), inputs, None)
    expected = probes.run_probes(load_backend("torch").quantize, torch.device("cpu"), inputs, None)
    np.testing.assert_equal(actual, expected)
    has_mismatch = dna is not None
    assert actual[1].tolist() == [[0, 1, 0, 0], [0, 1, 0, has_mismatch], [0, 0, 1, 0]] and actual[2]


@pytest.mark.parametrize("case", [pytest.param("default", marks=pytest.mark.any_triton), *list(OPTIONS)[1:]])
def test_segments_give_the_labels_of_rows(engine, case):
    """Three sequences lie end to end, and are cut at arbitrary positions, also at the end of one."""
    decoder, scores, dna, segment = make_sequence(260, **OPTIONS[case])
    expected = torch.cat([decoder(scores[part], dna[part]) for part in (slice(0, 3), slice(3, 90), slice(90, None))])
    segment.bases[[0, 3, 90]] += SEQUENCE_START
    segment.bases[-1] = SEQUENCE_START
    backend = load_backend(engine.backend)
    reference = load_backend("numba")
    edges = [0, 41, 90, 173, 174, 260]
    vector = make_unit_vector(segment.grammar, 0, "cpu")
    state = 0
    labels = []
    with engine.override_tile_sizes(chunk=12):
        for start, stop in itertools.pairwise(edges):
            inputs = SegmentInputs(segment.slice(start, 260), vector, 0, ROLES)
            on_device = SegmentInputs(
                move_segment(inputs.segment, engine.device), vector.to(engine.device), 0, ROLES.to(engine.device)
            )
            labels.append(torch.empty(stop - start, dtype=torch.uint8, device=engine.device))
            result = backend.decode_segment(on_device, labels[-1])
            expected_result = reference.decode_segment(inputs, torch.empty(stop - start, dtype=torch.uint8))
            assert [value.tolist() for value in result] == [value.tolist() for value in expected_result]
            assert int(result.initial_state) == state
            vector = result.final_scores.cpu()
            state = int(result.final_state)
    assert torch.cat(labels).tolist() == expected.tolist()
    assert {0, 2, 3, 4} <= set(expected.tolist())  # so there are introns


@pytest.mark.parametrize("case", [pytest.param("default", marks=pytest.mark.any_triton), "two donor classes"])
def test_propagate_is_max_plus_linear_and_matches_decoding(engine, case):
    *_, segment = make_sequence(23, **OPTIONS[case])
    state_count = get_state_count(segment.grammar)
    coefficients = torch.randint(-3000, 3000, (state_count,), generator=torch.Generator().manual_seed(0))
    unit_vectors = torch.where(torch.eye(state_count) > 0, 0, NEGATIVE_INFINITY)
    vectors = torch.cat([unit_vectors, coefficients[None]]).to(engine.device)
    load_backend(engine.backend).propagate(move_segment(segment, engine.device), vectors)
    basis = vectors[:-1].cpu()
    combined = vectors[-1].cpu()
    assert torch.where(basis > NEGATIVE_INFINITY, basis + coefficients[:, None], basis).amax(0).equal(combined)
    labels = torch.empty(23, dtype=torch.uint8)
    result = load_backend("numba").decode_segment(
        SegmentInputs(segment, coefficients, int(combined.argmax()), ROLES), labels
    )
    assert normalize_scores(combined).equal(result.final_scores)


@pytest.mark.parametrize("case", OPTIONS)
def test_proved_cut_holds_for_every_initial_and_final_state(case):
    backend = load_backend("numba")
    proved_count = 0
    generator = np.random.default_rng(0)
    for seed in range(40):
        radius = 30 + 10 * seed
        *_, segment = make_sequence(2 * radius, seed, **OPTIONS[case])
        if (state := prove_cut(backend, segment, radius)) is None:
            continue
        proved_count += 1
        automaton_size = segment.grammar.automaton_size
        allows_intron = segment.grammar.possible[BaseKind.BEFORE]
        states = range(get_state_count(segment.grammar))
        reachable_states = [
            index for index in states if index < automaton_size or allows_intron[index % automaton_size]
        ]
        for initial_state in generator.choice(reachable_states, 12).tolist():
            vector = make_unit_vector(segment.grammar, initial_state, "cpu")
            backend.propagate(segment, final_scores := vector.clone()[None])
            for final_state in (final_scores[0] > NEGATIVE_INFINITY).nonzero()[::3, 0].tolist():
                labels = torch.empty(radius, dtype=torch.uint8)
                assert (
                    backend.decode_segment(SegmentInputs(segment, vector, final_state, ROLES), labels).final_state
                    == state
                )
    assert 3 < proved_count < 40
