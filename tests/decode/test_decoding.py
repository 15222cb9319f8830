"""`Decoder` returns the best legal labelling, and the same one on every back end."""

import copy
import dataclasses
import io
import json
import pickle
import re
import typing
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import make_strided_view
from oracle.decoding import Grammar, quantize_oracle_scores
from torch.nn.functional import one_hot
from torch.utils._python_dispatch import TorchDispatchMode

from gtbench_torch import LabelConfig
from gtbench_torch._labels import Preset
from gtbench_torch._limits import LIMITS
from gtbench_torch._ops.backends import load_backend
from gtbench_torch._ops.viterbi.types import ViterbiInputs
from gtbench_torch.decode import Decoder
from gtbench_torch.decode._decoder import get_grammars

PRESETS = typing.get_args(Preset)
TIBERIUS = LabelConfig.preset("tiberius")
HELIXER = LabelConfig.preset("helixer")
#: By name: a label configuration, and the number of channels of its scores.
SCHEMES = {
    **{name: (LabelConfig.preset(name), n) for name, n in zip(PRESETS, (9, 4, 15, 5, 17, 5, 15, 15, 7), strict=True)},
    "tiberius7": (TIBERIUS, 7),
    "sites": (
        LabelConfig(
            background_label=[0, 9], cds_label=1, five_prime_utr_label=2, three_prime_utr_label=3, utr_label=[4, 10],
            intron_label=[5, 8], splice_donor_label=6, splice_acceptor_label=7, phases={8: 1},
            marks={10: "after_intron"},
        ),
        11,
    ),
    "leader_only": (LabelConfig(background_label=3, cds_label=0, five_prime_utr_label=1, intron_label=2), 4),
    "no_introns": (LabelConfig(background_label=0, cds_label=1, three_prime_utr_label=2), 3),
    "marked_exons": (
        LabelConfig(
            background_label=0, exon_label=[1, 2, 3], intron_label=4, splice_donor_label=5, splice_acceptor_label=6,
            marks={2: "before_intron", 3: "after_intron"},
        ),
        7,
    ),
}  # fmt: skip
OTHER_CODE = {"splice_motifs": ("GT-AG", "AT-AC", "GC-AC"), "start_codons": ("ATG", "CTG"), "stop_codons": ("TGA",)}


def to_text(bases):
    return "".join(["ACGTN"[base] for base in bases.tolist()])


def make_oracle(config, class_count, **options):
    return Grammar(dataclasses.asdict(config), class_count, **options)


def decode_scores(config, backend, scores, dna=None, mask=None, reverse=None, device="cpu", **options):
    """Return the labels of a `Decoder` with `options` on `device`, moved to the CPU."""
    scores, dna, mask = (value.to(device) if torch.is_tensor(value) else value for value in (scores, dna, mask))
    labels = Decoder(config, backend=backend, class_dim=-1, use_dna=dna is not None, **options)(
        scores, dna, mask, reverse
    )
    assert (labels.dtype, labels.device) == (torch.int64, scores.device)
    return labels.cpu()


def run_viterbi(config, backend, scores, **options):
    """Call the back end directly, which accepts `scores` whose best channel has no role."""
    labels = torch.empty(scores.shape[:2], dtype=torch.int64)
    (grammar,) = get_grammars(Decoder(config, **options), scores.shape[2])
    load_backend(backend).viterbi(ViterbiInputs(scores, None, None, None, grammar), labels)
    return labels


def make_random_rows(seed, row_count, length, class_count):
    """Return integer scores with many ties, in runs that favour the same ids, and DNA rich in motifs and codons."""
    generator = np.random.default_rng(seed)
    run_indices = (
        generator.random(length) < generator.choice([0.003, 0.03, 0.2], length // 400 + 1).repeat(400)[:length]
    ).cumsum()
    scores = generator.integers(-3, 1, (row_count, run_indices[-1] + 1, class_count))[:, run_indices]
    scores += generator.integers(-1, 1, scores.shape)
    dna = generator.choice(5, (row_count, length), p=[0.3, 0.1, 0.29, 0.29, 0.02])
    return torch.tensor(scores, dtype=torch.float32), torch.tensor(dna, dtype=torch.uint8)


def make_random_mask(row_count, length):
    """Return a mask in which row 0 is unmasked, row 1 ends in very short sequences, and other rows have few gaps."""
    probability = np.full((row_count, length), 2 / length)
    probability[0] = 0
    probability[1, -40:] = 0.3
    return torch.tensor(np.random.default_rng(0).random((row_count, length)) >= probability)


def iterate_sequences(mask):
    """Yield the row and the slice of each run of True in `mask`."""
    for row, flags in enumerate(mask.tolist()):
        for match in re.finditer("1+", "".join(str(int(flag)) for flag in flags)):
            yield row, slice(*match.span())


def reverse_complement(dna):
    return torch.where(dna < 4, 3 - dna, dna).flip(-1)


class OperationCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


@pytest.fixture(params=["torch", "numba"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def arabidopsis(shared):
    with np.load(shared / "data/arabidopsis/scores.npz") as stored:
        return torch.tensor(stored["log_probs"]), torch.tensor(stored["dna"])


def load_expected_case(shared, case_index):
    cases = json.loads((shared / "expected/decoding.json").read_text())
    assert len(cases) == 8
    fields = cases[case_index]["label_config"]
    phases_and_marks = {
        name: {int(label): value for label, value in fields.get(name, {}).items()} for name in ("phases", "marks")
    }
    return LabelConfig(**fields | phases_and_marks), cases[case_index]


# Real scores


@pytest.mark.parametrize("case_index", range(8))
def test_legal_labellings_reach_expected_path_scores(shared, arabidopsis, case_index):
    """Reads expected/decoding.json and data/arabidopsis/scores.npz."""
    config, case = load_expected_case(shared, case_index)
    # All slices go into one row, with a position that is not scored after each.
    scores, dna = (
        torch.cat([piece for row, start, end, _ in case["totals"] for piece in (track[row, start:end], track[0, :1])])
        for track in arabidopsis
    )
    mask = torch.cat([torch.arange(end - start + 1) < end - start for _, start, end, _ in case["totals"]])[None]
    arguments = scores[None], dna[None] if case["with_dna"] else None, mask
    labels = decode_scores(config, "numba", *arguments, **case["options"])
    for device in ["cpu"] + ["cuda"] * torch.cuda.is_available():
        assert torch.equal(decode_scores(config, "torch", *arguments, device=device, **case["options"]), labels)

    reference = make_oracle(config, 15, **case["options"])
    integers = quantize_oracle_scores(scores.float().numpy())
    for (_, interval), (*_, expected_score) in zip(iterate_sequences(mask), case["totals"], strict=True):
        sequence_labels = labels[0, interval].tolist()
        assert reference.total(sequence_labels, integers[interval]) == expected_score
        assert reference.is_legal(sequence_labels, to_text(dna[interval]) if case["with_dna"] else None)


def test_helixer_scores_give_the_cds_of_helixerpost(shared, backend):
    """Reads data/genomes/helixer_rice."""
    directory = shared / "data/genomes/helixer_rice"
    with np.load(directory / "scores.npz") as stored:
        scores = torch.tensor(stored["classes"])
        dna = torch.tensor(stored["dna"])
    lines = [line.split("\t") for line in (directory / "helixerpost.gff3").read_text().splitlines() if line[0] != "#"]
    expected = [("+-".index(line[6]), slice(int(line[3]) - 1, int(line[4]))) for line in lines if line[2] == "CDS"]
    labels = decode_scores(HELIXER, backend, scores, dna, probabilities=True)
    assert list(iterate_sequences(labels == 2)) == expected
    assert len(expected) == 2


@pytest.mark.parametrize("kind", ["real", "run of N", "long intron"])
def test_torch_decodes_long_rows_in_parallel_chunks(shared, arabidopsis, kind):
    """Reads expected/decoding.json and data/arabidopsis/scores.npz. A step takes some twenty operations."""
    config, _ = load_expected_case(shared, 0)
    scores, dna = (track[:1, :60_000].clone() for track in arabidopsis)
    if kind == "run of N":
        dna[:, 5_000:55_000] = 4
    if kind == "long intron":
        scores[:, 5_000:55_000] = torch.tensor([-5, 0, 0, 0] + [-5] * 11)
    with OperationCounter() as operations:
        labels = decode_scores(config, "torch", scores, dna)
    assert operations.count < 60_000 * (2 if kind == "long intron" else 1)
    assert torch.equal(labels, decode_scores(config, "numba", scores, dna))


# Against the enumeration


@pytest.mark.parametrize(
    ("labels", "dna", "is_legal"),
    [
        ("0222222220", "CATGAATAAC", False),  # an incomplete codon
        ("02222220", "CATGTAAC", True),
        ("02222220", "CATGTNAC", False),
        ("02222222220", "CATGNAATAAC", True),
        ("02222222220", "CATGTGATAAC", False),
        ("0222233333220", "CATGTGTCAGAAC", True),
        ("022223333220", "CATGTGTAGAAC", False),  # a short intron
        ("0222233333220", "CATGTGTCACAAC", False),
        ("0223333322220", "CATGTCAGGTAAC", False),  # a split start codon
        ("0222233333222220", "CATGTGTCAGAATAAC", False),  # a split stop codon within
        ("0122222210", "CCATGTAACC", True),
        ("0110", "CCCC", False),
        ("011", "CCC", True),
        ("3220", "GAAC", True),
        ("3220", "CAAC", False),
        ("0222222222222", "CATGTAAATGTAA", False),  # genes that touch
        ("033", "CGT", False),
    ],
)
def test_oracle_classifies_gene_legality(labels, dna, is_legal):
    reference = make_oracle(HELIXER, 4, min_intron=5)
    assert reference.is_legal(list(map(int, labels)), dna) is is_legal
    shape = reference.shape(list(map(int, labels)))
    assert len(dna) > 8 or any(candidate == shape for candidate, _ in reference.enumerate(dna)) is is_legal


def make_short_dna(generator, code, length):
    """Return `length` bases of a gene with one intron, and with at most one base changed."""
    start, stop, motif = (generator.choice(code[name]) for name in ("start_codons", "stop_codons", "splice_motifs"))
    exons = "C" + start + generator.choice(["", "", "TAC", "TGA"]) + stop + "C"
    cut = generator.integers(1, len(exons))
    text = list("AG" + exons[:cut] + motif.replace("-", generator.choice(["A", "TG"])) + exons[cut:] + "GT")
    text[generator.integers(len(text))] = generator.choice(list("ACGTNN"))
    first = generator.integers(len(text) - length + 1)
    return "".join(text[first : first + length])


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("seed", range(5))
def test_short_rows_equal_the_enumeration(scheme, seed):
    """One enumeration is used for many rows. Most rows favour a random legal labelling, to cover rare ones."""
    (config, class_count) = SCHEMES[scheme]
    generator = np.random.default_rng([seed, *scheme.encode()])
    standard_code = {
        "splice_motifs": ("GT-AG", "GC-AG"),
        "start_codons": ("ATG",),
        "stop_codons": ("TAA", "TAG", "TGA"),
    }
    code = OTHER_CODE if seed == 1 else standard_code
    options = {"min_cds": 0, "min_intron": 5 + (seed == 2), **code}
    options |= {name: generator.choice([0, 1.3, -2]) for name in ("gene_penalty", "intron_penalty")}
    length = [(13, 11, int(generator.integers(1, 6)), 7, 10), (8, 8, 3, 7, 7)][config.cds_label is None][seed]
    dna = None if seed == 3 else make_short_dna(generator, code, length)
    if seed == 4:
        options |= {"split_start_codon": True, "bias": {role: generator.uniform(-2, 2) for role in config.label_names}}
        dna = generator.choice(["CAGTCAGTGT", "CATGTCAGGT", "CAGTGTAACC"])[:length]
    reference = make_oracle(config, class_count, **options)
    labellings = reference.enumerate(dna or "?" * length)

    scores = generator.integers(-3, 1, (60, length, class_count)) * generator.choice([1, 0.37, 20], (60, 1, 1))
    for row in scores[15:]:
        _, ids_by_position = labellings[generator.integers(len(labellings))]
        row[np.arange(length), [ids[generator.integers(len(ids))] for ids in ids_by_position]] += 3
    scores = scores.astype(np.float32)
    arguments = torch.tensor(scores), dna and [dna] * len(scores)
    labels = decode_scores(config, "numba", *arguments, **options)
    assert torch.equal(decode_scores(config, "torch", *arguments, **options), labels)
    rows = (labels[0] if config.reverse_strand else labels).tolist()
    integers = quantize_oracle_scores(scores)
    assert list(map(reference.total, rows, integers)) == reference.compute_best_totals(labellings, integers)
    assert all(reference.is_legal(row, dna) for row in rows)


# Long rows

LONG_CASES = [
    ("tiberius", True, {"min_intron": 5, "min_cds": 12, "intron_penalty": -1.5}),
    ("bend", True, {"gene_penalty": 2}),
    ("tiberius7", True, {"min_intron": 90, "gene_penalty": -3}),
    ("tiberius5", False, {"split_start_codon": True, "bias": {"CDS": 0.5}}),
    ("annevo", True, {"gene_penalty": 10_000, "intron_penalty": -10_000}),
    ("annevo15", True, {"min_intron": 100_000}),
    ("helixer", True, {"min_cds": 30, "intron_penalty": 2, **OTHER_CODE}),
    ("genecad", False, {"min_intron": 6}),
    ("sites", True, {"min_cds": 9}),
    ("sites", True, {"min_intron": 5, "split_start_codon": True, "bias": {"UTR": 1, "SPLICE_DONOR": -1, "CDS": 0.5}}),
    ("leader_only", True, {}),
    ("no_introns", True, {"min_cds": 0}),
    ("marked_exons", True, {"min_intron": 5, **OTHER_CODE}),
]


@pytest.mark.parametrize(("scheme", "with_dna", "options"), LONG_CASES, ids=[case[0] for case in LONG_CASES])
def test_back_ends_agree_on_long_rows(engine, scheme, with_dna, options):
    """The expected labels are Numba's for each sequence and strand separately, so this tests masks and reversal too."""
    if engine.simulated and scheme != "tiberius":
        pytest.skip("one configuration is enough for the slow simulator")
    (config, class_count) = SCHEMES[scheme]
    (row_count, length) = (2, 600) if engine.simulated else (4, 1_400)
    scores, dna = make_random_rows(len(scheme), row_count, length, class_count)
    dna[-1, 200:560] = 4
    mask = make_random_mask(row_count, length)
    reverse = [False, True, False, True][:row_count]
    labels = decode_scores(
        config, engine.backend, scores, dna if with_dna else None, mask, reverse, engine.device, **options
    )
    strands = [config, config.reverse_strand] if config.reverse_strand else [config]
    assert labels.shape == ((2, row_count, length) if config.reverse_strand else (row_count, length))

    for strand_index, (strand, strand_labels) in enumerate(
        zip(strands, labels.view(-1, row_count, length), strict=True)
    ):
        reference = make_oracle(strand, class_count, **options)
        assert (strand_labels[~mask] == reference.ids["background_label"][0]).all()
        strand_config = dataclasses.replace(strand, background_label=reference.background, reverse_strand=None)
        for row, interval in iterate_sequences(mask):
            actual = strand_labels[row, interval]
            values = scores[row, interval]
            bases = dna[row, interval]
            if reverse[row] != strand_index:
                actual = actual.flip(0)
                values = values.flip(0)
                bases = reverse_complement(bases)
            unfiltered = decode_scores(
                strand_config, "numba", values, bases if with_dna else None, **options | {"min_cds": 0}
            ).tolist()
            assert reference.is_legal(unfiltered, to_text(bases) if with_dna else None)
            assert actual.tolist() == reference.remove_short_genes(unfiltered)


@pytest.mark.parametrize(("chunk_length", "bits"), [(6, 60), (7, 60), (7, 34)])
def test_torch_matches_numba_at_any_chunk_boundary(chunk_length, bits):
    """Chunks and their batches are tiny. With 34 bits there are none for origins, as with huge rows and penalties."""
    scores, dna = make_random_rows(1, 3, 150, 15)
    arguments = scores, dna, make_random_mask(3, 150), [True, False, False]
    options = {"min_intron": 5, "min_cds": 9, "gene_penalty": 1, "intron_penalty": -1}
    with (
        mock.patch.multiple(LIMITS, min_torch_chunk_length=chunk_length, torch_batch_length=300),
        mock.patch("gtbench_torch._ops.viterbi.torch_steps._FORBIDDEN_SCORE", -(1 << bits)),
    ):
        assert torch.equal(
            decode_scores(TIBERIUS, "torch", *arguments, **options),
            decode_scores(TIBERIUS, "numba", *arguments, **options),
        )


def test_path_scores_may_exceed_32_bits(backend):
    """A channel without a role is best everywhere, so each position has a large gap. An exon is better at two."""
    scores = torch.tensor([-40.0, -40.0, 0.0]).repeat(1, 300_000, 1)
    exon_positions = [70_000, 299_990]
    scores[0, :, 0] += 8 + 1 / 256
    scores[0, exon_positions, 1] = -31
    labels = run_viterbi(LabelConfig(background_label=0, exon_label=1), backend, scores, gene_penalty=0.5)
    assert labels[0].nonzero()[:, 0].tolist() == exon_positions


def test_rows_depend_neither_on_their_batch_nor_on_threads():
    scores, dna = make_random_rows(2, 9, 45_000, 4)
    expected = torch.stack([decode_scores(HELIXER, "numba", *row) for row in zip(scores, dna, strict=True)])
    with mock.patch.object(torch, "get_num_threads", return_value=3):
        assert torch.equal(decode_scores(HELIXER, "numba", scores, dna), expected)
        scores[-1, -1, 0] = torch.nan
        with pytest.raises(ValueError, match="NaN"):
            decode_scores(HELIXER, "numba", scores, dna)


@pytest.mark.parametrize(("min_cds", "is_kept"), [(9, True), (10, False)])
def test_short_genes_are_removed_unless_at_a_sequence_end(backend, min_cds, is_kept):
    gene = [1, 2, 2, 2, 2, 3, 3, 3, 3, 3, 2, 2, 2, 2, 2, 1]
    text = "CATGCGTCAGCCTAAC"
    target = torch.tensor([[*gene, 0, *gene, 0, *gene, 0, 0, *gene, 0]])
    dna = [f"{text}C" * 3 + f"C{text}C"]
    mask = torch.arange(target.shape[1])[None] != 50
    labels = decode_scores(HELIXER, backend, 9.0 * one_hot(target), dna, mask, min_intron=5, min_cds=min_cds)
    inner = gene if is_kept else [0] * len(gene)
    assert labels.tolist() == [[*gene, 0, *inner, 0, *gene, 0, 0, *inner, 0]]


# Bias and genetic codes


def test_a_bias_is_added_after_the_floor(backend):
    config = LabelConfig(background_label=0, exon_label=1)
    scores = torch.tensor([[[0, -torch.inf]] * 3])
    assert decode_scores(config, backend, scores, bias={"EXON": 32}).tolist() == [[0, 0, 0]]
    assert decode_scores(config, backend, scores, bias={"EXON": 32.002}).tolist() == [[1, 1, 1]]


def test_maximum_bias_does_not_overflow_path_scores(backend):
    """Unknown bases contain no donor, so every path loses 20,000 logits at each position."""
    (config, class_count) = SCHEMES["marked_exons"]
    target = torch.tensor([0] * 1_000 + [1] * 1_000 + [0] * 1_000)
    bias = dict.fromkeys(config.label_names, -10_000) | {"SPLICE_DONOR": 10_000}
    assert torch.equal(
        decode_scores(config, backend, 30.0 * one_hot(target, class_count), "N" * 3_000, bias=bias), target
    )


def test_settings_omit_optional_rules_at_their_defaults():
    defaults = Decoder(TIBERIUS).settings
    assert not defaults.keys() & {"bias", "genetic_code", "split_start_codon"}
    assert Decoder(TIBERIUS, bias={"CDS": 0}, stop_codons=["TAA", "TAG", "TGA"]).settings == defaults
    options = {"bias": {"INTRON": np.float32(1), "CDS": 2}, "genetic_code": np.int64(6), "split_start_codon": True}
    settings = Decoder(TIBERIUS, **options).settings
    assert settings == defaults | options | {"stop_codons": ("TGA",)}
    assert Decoder(TIBERIUS, **json.loads(json.dumps(settings))).settings == settings


def test_a_derived_decoder_keeps_the_other_options():
    options = {"bias": {"CDS": 1}, "use_dna": False, "class_dim": 1, "split_start_codon": True}
    decoder = copy.deepcopy(Decoder(TIBERIUS, genetic_code=6, **options)).replace_options(genetic_code=2, min_cds=3)
    assert decoder.settings == Decoder(TIBERIUS, genetic_code=2, min_cds=3, **options).settings
    assert (decoder.settings["stop_codons"], decoder.class_dim) == (("TAA", "TAG", "AGA", "AGG"), 1)
    assert Decoder(TIBERIUS, stop_codons=["TAG"]).replace_options(genetic_code=28).settings["stop_codons"] == ("TAG",)
    with pytest.raises(ValueError, match="no option 'penalty'; choose from .*gene_penalty.*bias"):
        decoder.replace_options(penalty=1)


def test_changing_penalties_and_lengths_does_not_recompile():
    scores, dna = make_random_rows(9, 1, 200, 15)
    decode_scores(TIBERIUS, "numba", scores, dna)
    with mock.patch("gtbench_torch._ops.viterbi.numba_steps.compile_module", side_effect=AssertionError):
        decode_scores(TIBERIUS, "numba", scores, dna, bias={"CDS": 1}, gene_penalty=2, intron_penalty=3, min_intron=7)


# Forms of input


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_labels_do_not_depend_on_float_type_or_layout(backend, dtype):
    scores, dna = make_random_rows(3, 2, 70, 15)
    scores = (scores + torch.rand(scores.shape, generator=torch.Generator().manual_seed(0))).to(dtype)
    mask = make_random_mask(2, 70)
    options = {"min_intron": 5, "min_cds": 0}
    expected = decode_scores(TIBERIUS, "torch", scores.float(), dna, mask, [True, False], **options)
    decoder = Decoder(TIBERIUS, backend=backend, **options)
    for layout in ("contiguous", "transposed", "stepped", "padded"):
        assert torch.equal(
            decoder(*(make_strided_view(tensor, layout) for tensor in (scores, dna, mask)), [True, False]), expected
        )
    assert torch.equal(decoder(scores.mT.contiguous().requires_grad_(), dna, mask, [True, False]), expected)
    assert torch.equal(decoder(scores[1], dna[1], mask[1]), expected[1])


def test_all_dna_formats_give_the_same_labels(backend):
    scores, dna = make_random_rows(4, 2, 120, 4)
    dna[:, ::9] = 4
    decoder = Decoder(HELIXER, backend=backend, min_intron=5, min_cds=0)
    hot = one_hot(dna.long(), 6)
    expected = decoder(scores, dna, reverse=[False, True])
    texts = [to_text(row) for row in dna]
    assert not torch.equal(expected, decoder(scores, dna % 4, reverse=[False, True]))
    forms = [
        *(dna.long().masked_fill(dna == 4, other) for other in (-1, 5, 256, 2**32 + 1)),
        dna.to(torch.int8).masked_fill(dna == 4, -128),
        dna.masked_fill(dna == 4, 255),
        hot[:, :, :4].float(),
        hot[:, :, :5].bool(),
        hot.index_fill(2, torch.tensor(5), 1).half(),
        hot[:, :, :4] + 0.25 * hot[:, :, 4:5],
        texts,
        (texts[0].lower(), texts[1].replace("N", "é")),
    ]
    for form in forms:
        assert torch.equal(decoder(scores, form, reverse=[False, True]), expected)


def test_scores_are_rounded_half_to_even_and_floored(backend):
    """The first id wins a tie."""
    config = LabelConfig(background_label=[0, 1], exon_label=2)
    pairs = [(-0.5, 0), (-0.51, 0), (-2.5, -1.5), (-1.5, -1.49), (-9000, -8192), (-8192, -8191)]
    scores = torch.tensor([[[*pair, -1e6, 0] for pair in pairs]]) / 256
    assert run_viterbi(config, backend, scores, gene_penalty=1).tolist() == [[0, 1, 0, 1, 0, 1]]


def test_infinite_scores_are_clipped_to_the_floor(backend):
    scores, dna = make_random_rows(5, 2, 100, 4)
    finite = (scores - scores.amax(2, keepdim=True)).sign() * 50
    expected = decode_scores(HELIXER, backend, finite, dna, min_intron=5)
    for low, high in ((-torch.inf, 0), (0, torch.inf), (-torch.inf, torch.inf)):
        infinite = torch.where(finite < 0, low, high).half()
        assert torch.equal(decode_scores(HELIXER, backend, infinite, dna, min_intron=5), expected)
    all_infinite = torch.full_like(scores, -torch.inf)
    assert torch.equal(
        decode_scores(HELIXER, backend, all_infinite, dna), decode_scores(HELIXER, backend, scores * 0, dna)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_nan_is_an_error_only_where_it_is_scored(backend, dtype):
    scores, dna = make_random_rows(6, 2, 50, 4)
    scores = scores.to(dtype)
    mask = torch.arange(100).view(2, 50) != 70
    expected = decode_scores(HELIXER, backend, scores, dna, mask)
    scores[1, 20, 3] = torch.nan
    assert torch.equal(decode_scores(HELIXER, backend, scores, dna, mask), expected)
    with pytest.raises(ValueError, match="NaN at a scored position"):
        decode_scores(HELIXER, backend, scores, dna)


def test_probabilities_option_must_match_the_scores(backend):
    scores, dna = make_random_rows(7, 2, 80, 4)
    mask = make_random_mask(2, 80)
    probabilities = scores.softmax(2)
    probabilities[~mask] = -1
    expected = decode_scores(HELIXER, backend, scores, dna, mask)
    assert torch.equal(decode_scores(HELIXER, backend, scores.log_softmax(2), dna, mask), expected)
    assert torch.equal(decode_scores(HELIXER, backend, probabilities, dna, mask, probabilities=True), expected)
    for dtype in (torch.float32, torch.bfloat16):
        with pytest.raises(ValueError, match="make it with probabilities=True"):
            decode_scores(HELIXER, backend, probabilities.to(dtype), dna, mask)
    for logits in (scores, scores + 10):
        with pytest.raises(ValueError, match="outside 0 to 1"):
            decode_scores(HELIXER, backend, logits, dna, mask, probabilities=True)


def test_empty_and_fully_masked_inputs_are_accepted(backend):
    config = LabelConfig(background_label=[2, 3], exon_label=1)
    assert decode_scores(config, backend, torch.zeros(0, 7, 4)).shape == (0, 7)
    assert decode_scores(config, backend, torch.zeros(2, 0, 4), ["", ""], torch.zeros(2, 0)).shape == (2, 0)
    assert decode_scores(config, backend, torch.zeros(1, 3, 4), None, torch.zeros(1, 3)).tolist() == [[2, 2, 2]]


@pytest.mark.parametrize(
    ("shape", "dna", "class_dim", "expected"),
    [
        ((2, 30, 15), None, None, (2, 30)),
        ((2, 15, 30), None, None, (2, 30)),
        ((2, 7, 30), None, None, (2, 30)),
        ((2, 15, 7), ["A" * 15] * 2, None, (2, 15)),
        ((2, 15, 7), torch.zeros(2, 7, 4), None, (2, 7)),
        ((2, 7, 15), None, 1, (2, 15)),
        ((2, 15, 7), None, 2, (2, 15)),
        ((15, 30), "A" * 30, None, (30,)),
        ((15, 7), torch.zeros(15, 4), None, (15,)),
        ((7, 15), None, -2, (15,)),
        ((7, 15), "A" * 15, 1, (15,)),
        ((15, 7), None, 2, (15,)),
    ],
)
def test_class_axis_is_inferred_or_taken_from_class_dim(shape, dna, class_dim, expected):
    assert Decoder(TIBERIUS, class_dim=class_dim, use_dna=dna is not None)(torch.zeros(shape), dna).shape == expected


# Invalid input


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("min_intron", [4, 20.0, True, None, 10**6]),
        ("min_cds", [-1, "60"]),
        ("gene_penalty", [float("nan"), float("inf"), "1", None, 1e9, torch.zeros(2)]),
        ("intron_penalty", [float("-inf"), [1]]),
        ("splice_motifs", [(), ["GTAG"], ["GT-AN"], ["G-TAG"], None]),
        ("start_codons", [[], ["AUG"], ["AT"], [1]]),
        ("stop_codons", [(), "TAA,TAG"]),
        ("bias", [0.5, [("CDS", 1)], {"cds": 1}, {"UTR": 0}, {4: 1}, {"CDS": "1"}, {"CDS": np.nan}, {"CDS": -1e9}]),
        ("genetic_code", [0, 7, "1", 1.0, True, None, 27, 28, 31]),
        ("split_start_codon", ["no", None]),
        ("use_dna", ["no", None]),
        ("probabilities", ["yes", None]),
        ("class_dim", [0, 3]),
        ("backend", ["cuda"]),
    ],
)
def test_error_names_invalid_option(name, values):
    for value in values:
        with pytest.raises(ValueError, match=name):
            Decoder(TIBERIUS, **{name: value})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scores": torch.zeros(2, 30, dtype=torch.int64)}, "scores must be floats"),
        ({"scores": torch.zeros(30)}, "scores must be floats"),
        ({"scores": [[0.0]]}, "scores"),
        ({"scores": torch.zeros(2, 15, 15)}, "give class_dim"),
        ({"scores": torch.zeros(2, 30, 40)}, "give class_dim"),
        ({"scores": torch.zeros(2, 30, 6)}, "no id fits a base of the role CDS in phase 2.* 6 channels"),
        ({"dna": None}, "got no dna.*use_dna=False"),
        ({"dna": torch.zeros(2, 30)}, "dna has the type torch.float32"),
        ({"dna": torch.zeros(2, 29, dtype=torch.int64)}, r"dna has the shape \[2, 29\]"),
        ({"dna": torch.zeros(2, 30, 3)}, "4 or more channels"),
        ({"dna": torch.tensor(1)}, r"dna has the shape \[\]"),
        ({"dna": torch.zeros(2, 30, dtype=torch.int64, device="meta")}, "dna is on meta"),
        ({"dna": np.zeros((2, 30), dtype=int)}, "not ndarray"),
        ({"dna": ["A" * 30]}, "1 strings for 2 rows"),
        ({"dna": ["A" * 30, "A" * 29]}, "29 bases in row 1"),
        ({"dna": [[0] * 30] * 2}, "dna holds a list"),
        ({"mask": torch.ones(2, 29)}, r"mask is \[2, 29\]"),
        ({"mask": torch.full((2, 30), 0.5)}, "mask must be True or 1"),
        ({"reverse": [True]}, "reverse"),
    ],
)
def test_error_names_invalid_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        Decoder(TIBERIUS, use_dna="dna" in arguments)(**{"scores": torch.zeros(2, 30, 15)} | arguments)


@pytest.mark.parametrize(
    ("phases_and_marks", "message"),
    [
        ({"phases": {1: 0, 2: 1}}, "no id fits a base of the role CDS in phase 2"),
        ({"phases": {3: 0}}, "no id fits a base of the role INTRON in phase [12]"),
        ({"marks": {1: "start", 2: "stop"}}, "no id fits a base of the role CDS"),
        ({"phases": {0: 0}}, "phases names the id 0"),
        ({"phases": {1: 3}}, r"phases\[1\] must be one of"),
        ({"phases": [0, 1, 2]}, "phases must be a dict"),
        ({"marks": {3: "start"}}, "marks names the id 3"),
        ({"marks": {1: "begin"}}, r"marks\[1\] must be one of"),
    ],
)
def test_error_names_invalid_phases_and_marks(phases_and_marks, message):
    with pytest.raises(ValueError, match=message):
        Decoder(LabelConfig(background_label=0, cds_label=[1, 2], intron_label=3, **phases_and_marks))


def test_preset_name_is_rejected_as_label_config():
    with pytest.raises(ValueError, match="must be a LabelConfig, not str"):
        Decoder("tiberius")


# Phases and marks


def test_presets_have_the_phases_and_marks_of_their_tools(shared):
    """Reads label_schemes.md."""
    table = (shared / "label_schemes.md").read_text().split("## Phases and marks")[1]
    header, *rows = (
        [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines() if line.startswith("| ")
    )
    phases_and_marks = dict.fromkeys(PRESETS, (None, None))
    for name, *cells in rows:
        config = LabelConfig.preset(name)
        phases = {}
        marks = {}
        ids = {"Intron": [], "CDS": []}
        for column, cell in zip(header[1:], cells, strict=True):
            for label, phase in re.findall(r"(\d+)(?::(\d))?", cell):
                ids.get(column, ids["CDS"]).append(int(label))
                phases |= {int(label): int(phase)} if phase else {}
                marks |= {} if column in ids else {int(label): column}
        assert config == LabelConfig(
            background_label=0, intron_label=ids["Intron"], cds_label=ids["CDS"], evaluation_scope="cds"
        )
        phases_and_marks[name] = phases, marks or None
    del phases_and_marks["ntv3"]  # not in the table; tested with the paths of its HMM
    del phases_and_marks["geneml"]  # not in the table; tested in test_geneml.py
    assert {
        name: (LabelConfig.preset(name).phases, LabelConfig.preset(name).marks) for name in phases_and_marks
    } == phases_and_marks


@pytest.mark.parametrize(
    ("dna", "path"),
    [
        ("CATGCGTCAGCCCCCTAAC", [0, 13, 5, 6, 10, *[1] * 5, 8, 6, 4, 5, 6, 4, 5, 14, 0]),
        ("CATGCCGTCAGCCCCTAAC", [0, 13, 5, 6, 4, 11, *[2] * 5, 9, 4, 5, 6, 4, 5, 14, 0]),
        ("CATGCCCGTCAGCCCTAAC", [0, 13, 5, 6, 4, 5, 12, *[3] * 5, 7, 5, 6, 4, 5, 14, 0]),
    ],
)
def test_ntv3_hmm_paths_decode_to_themselves(dna, path):
    decoder = Decoder(LabelConfig.preset("ntv3"), min_intron=5, min_cds=0, class_dim=-1)
    assert decoder(9.0 * one_hot(torch.tensor(path), 15), dna).tolist() == path


def test_equal_configs_with_other_phases_decode_differently():
    plain = dataclasses.replace(TIBERIUS, phases=None, marks=None)
    assert plain == TIBERIUS
    assert hash(plain) == hash(TIBERIUS)
    scores = 9.0 * one_hot(torch.full((1, 30), 4), 15)
    assert (Decoder(plain, use_dna=False)(scores) == 4).all()
    assert not (Decoder(TIBERIUS, use_dna=False)(scores) == 4).all()


def test_copies_keep_phases_marks_and_options():
    file = io.BytesIO()
    torch.save({"labels": TIBERIUS}, file)
    file.seek(0)
    decoder = Decoder(TIBERIUS, min_intron=5, min_cds=0, gene_penalty=2, **OTHER_CODE)
    copies = pickle.loads(pickle.dumps(decoder)), copy.deepcopy(decoder)
    for config in (
        torch.load(file, weights_only=True)["labels"],
        *(decoder_copy.label_config for decoder_copy in copies),
    ):
        assert (config, config.phases, config.marks) == (TIBERIUS, TIBERIUS.phases, TIBERIUS.marks)
    scores, dna = make_random_rows(8, 2, 200, 15)
    for decoder_copy in copies:
        assert decoder_copy.settings == decoder.settings
        assert torch.equal(decoder_copy(scores, dna), decoder(scores, dna))
