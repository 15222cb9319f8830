"""`Decoder`: the best legal labelling of each row."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

import torch
from torch import Tensor

from .._engine.error_messages import describe_score_error
from .._engine.flags import convert_reverse_flags
from .._engine.shapes import arrange_scores
from .._errors import check_choice
from .._labels import LabelConfig, Role, build_codes_by_id, check_config, get_role_ids, get_roles, get_strand_configs
from .._ops.backends import BACKENDS, choose_backend, load_backend
from .._ops.viterbi.types import NO_ROLE, Grammar, ViterbiInputs
from .._public import public
from ._confidence import find_unconfident_genes
from ._dna import Dna, convert_dna, infer_row_lengths
from ._grammar import build_grammar
from ._rules import Rules, validate_rules

_LOGARITHM_CHUNK_SIZE = 1 << 24
#: The largest accepted probability, which allows for rounding to bfloat16.
_MAX_PROBABILITY = 1.02


class DecoderOptions(TypedDict, total=False):
    """The options of `Decoder`."""

    min_intron: int
    min_cds: int
    min_confidence: float
    gene_penalty: float
    intron_penalty: float
    bias: Mapping[str, float] | None
    splice_motifs: Sequence[str]
    genetic_code: int
    start_codons: Sequence[str]
    stop_codons: Sequence[str] | None
    split_start_codon: bool
    use_dna: bool
    probabilities: bool
    class_dim: Literal[1, 2, -2, -1] | None
    backend: Literal["auto", "torch", "numba", "triton"]


@public()
class Decoder:
    """Turns scores into the legal labelling with the highest total score: exactly, with no beam and no window.

    Args:
        label_config: the role of each id, with its ``phases`` and ``marks``.
        min_intron: the shortest intron, at least 5.
        min_cds: a gene with fewer coding bases becomes background afterwards, unless it touches an end of its sequence.
        min_confidence: so does any gene with a lower confidence, from 0 to 1. Above 0, decoding a batch of rows
            synchronizes a GPU.
        gene_penalty, intron_penalty: what each gene and each intron costs, in the unit of the logits.
        bias: logits to add to each id of a role, by the names in ``label_names``, as in ``{"NONCODING": 0.5}``.
        splice_motifs: an intron's first two and last two bases.
        genetic_code: the number of an NCBI table. It gives the stop codons, unless they are named.
        start_codons, stop_codons: both are inside the CDS.
        split_start_codon: let an intron lie within the start codon.
        use_dna: if False, ``dna`` is not needed and not read: a labelling is legal if some DNA would make it so.
        probabilities: the scores are probabilities, and not logits or their logarithms.
        class_dim: the class axis of the scores, where neither ``dna`` nor ``mask`` nor the ids show it.
        backend: as for the metrics. All give the same labels, ties included.

    >>> config = LabelConfig(background_label=0, exon_label=1, intron_label=2)
    >>> scores = 3.0 * torch.eye(3)[[0, 1, 1, 2, 2, 0, 2, 2, 2, 1, 0]]  # its argmax breaks the intron
    >>> Decoder(config, min_intron=5)(scores[None], ["CCCGTCCAGCC"])
    tensor([[0, 1, 1, 2, 2, 2, 2, 2, 2, 1, 0]])
    """

    def __init__(
        self,
        label_config: LabelConfig,
        *,
        min_intron: int = 20,
        min_cds: int = 60,
        min_confidence: float = 0.0,
        gene_penalty: float = 0.0,
        intron_penalty: float = 0.0,
        bias: Mapping[str, float] | None = None,
        splice_motifs: Sequence[str] = ("GT-AG", "GC-AG"),
        genetic_code: int = 1,
        start_codons: Sequence[str] = ("ATG",),
        stop_codons: Sequence[str] | None = None,
        split_start_codon: bool = False,
        use_dna: bool = True,
        probabilities: bool = False,
        class_dim: Literal[1, 2, -2, -1] | None = None,
        backend: Literal["auto", "torch", "numba", "triton"] = "auto",
    ) -> None:
        check_config(label_config)
        check_choice("use_dna", use_dna, (False, True))
        check_choice("probabilities", probabilities, (False, True))
        check_choice("class_dim", class_dim, (None, 1, 2, -2, -1))
        check_choice("backend", backend, BACKENDS)
        if backend != "auto":
            load_backend(backend)
        self.rules = validate_rules(
            label_config.label_names, min_intron=min_intron, min_cds=min_cds, gene_penalty=gene_penalty,
            intron_penalty=intron_penalty, bias=bias, splice_motifs=splice_motifs, genetic_code=genetic_code,
            start_codons=start_codons, stop_codons=stop_codons, split_start_codon=split_start_codon,
            min_confidence=min_confidence,
        )  # fmt: skip
        self.has_explicit_stop_codons = stop_codons is not None
        self._config = label_config
        self.use_dna = bool(use_dna)
        self.takes_probabilities = bool(probabilities)
        self._class_dim = class_dim
        self.backend_name = backend
        self._label_ids = frozenset(build_codes_by_id(label_config))
        self._grammars: dict[int, list[Grammar]] = {}  # by the number of classes
        get_grammars(self, max(self._label_ids) + 1)  # raises now if no id fits some base

    @property
    def label_config(self) -> LabelConfig:
        return self._config

    @property
    def class_dim(self) -> Literal[1, 2, -2, -1] | None:
        return self._class_dim

    @property
    def settings(self) -> dict[str, Any]:
        """The options that decide the labels, with the ``stop_codons`` in force.

        ``bias``, ``genetic_code``, ``min_confidence``, ``split_start_codon`` and ``use_dna`` are among them only if not
        at their defaults.
        """
        settings = {**self.rules.settings, "probabilities": self.takes_probabilities}
        return settings if self.use_dna else {**settings, "use_dna": False}

    def __repr__(self) -> str:
        return f"Decoder({', '.join(f'{name}={value!r}' for name, value in self.settings.items())})"

    def __getstate__(self) -> dict[str, Any]:
        return {"label_config": self._config, "options": self._get_options()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, state["label_config"], **state["options"])

    def _get_options(self) -> dict[str, Any]:
        """Return the keyword arguments that reconstruct this decoder."""
        return vars(self.rules) | {
            "stop_codons": self.rules.stop_codons if self.has_explicit_stop_codons else None,
            "bias": dict(self.rules.bias) or None,
            "use_dna": self.use_dna,
            "probabilities": self.takes_probabilities,
            "class_dim": self._class_dim,
            "backend": self.backend_name,
        }

    def replace_options(self, /, **changes: Unpack[DecoderOptions]) -> Decoder:
        """Return a copy of this decoder with the options in `changes`. Default stop codons follow ``genetic_code``."""
        options = self._get_options()
        if unknown := [name for name in changes if name not in options]:
            raise ValueError(f"a decoder has no option {unknown[0]!r}; choose from {', '.join(options)}")
        options.update(changes)
        return type(self)(self._config, **options)

    def __call__(
        self,
        scores: Tensor,
        dna: Dna | None = None,
        mask: Tensor | None = None,
        reverse: Tensor | Sequence[bool] | bool | None = None,
    ) -> Tensor:
        """Return int64 ids ``[B, L]`` on the scores' device; with ``reverse_strand``, ``[2, B, L]``.

        On a GPU it synchronizes, to raise an error for invalid values. Within a metric's ``update`` it does not.

        Args:
            scores: ``[B, L, C]`` or ``[B, C, L]``, or one row without the first axis, of any float type.
            dna: integers ``[B, L]`` with A, C, G, T as 0 to 3; or one-hot ``[B, L, 4 or more]``; or a string for each
                row. It is needed unless the decoder has ``use_dna=False``.
            mask: True or 1 where a position is decoded. The others become background, and end a sequence.
            reverse: True for each row that is to be decoded as its reverse complement.
        """
        is_single_row = isinstance(scores, Tensor) and scores.dim() == 2
        min_class_count = max(self._label_ids) + 1
        scores, mask = arrange_scores(scores, mask, infer_row_lengths(dna), self._class_dim, min_class_count)
        is_reversed = convert_reverse_flags(reverse, len(scores), scores.device)
        dna = select_decoder_dna(self, dna) if scores.numel() else None
        bases = None if dna is None else convert_dna(dna, scores.shape[0], scores.shape[1], scores.device)
        labels = decode_batch(self, scores, bases, mask, is_reversed, self.backend_name)
        if labels.numel() and (min_label := int(labels.min())) < 0:
            raise ValueError(describe_score_error(min_label, "scores"))
        labels = labels[:, 0] if is_single_row else labels
        return labels[0] if len(labels) == 1 else labels


def select_decoder_dna(decoder: Decoder, dna: Any) -> Any:
    """Return `dna`, or None if `decoder` has ``use_dna=False``.

    Raises:
        ValueError: if `decoder` needs DNA and `dna` is None.
    """
    if dna is None and decoder.use_dna:
        raise ValueError(
            "the decoder got no dna, without which its genes are far worse; pass each row's bases as dna= (in "
            "Lightning, return them as 'dna'), or make it with Decoder(..., use_dna=False)"
        )
    return dna if decoder.use_dna else None


def get_grammars(decoder: Decoder, class_count: int) -> list[Grammar]:
    """Return the cached grammar of each strand of `decoder`, for scores of `class_count` channels."""
    if class_count not in decoder._grammars:
        config = decoder._config
        # Equal configurations may differ in these, so the cache key needs them too.
        phases_and_marks = repr([(strand.phases, strand.marks) for strand in get_strand_configs(config)])
        rules = dataclasses.replace(decoder.rules, min_confidence=0.0)  # which is applied afterwards
        decoder._grammars[class_count] = _build_grammars(config, phases_and_marks, rules, class_count)
    return decoder._grammars[class_count]


@functools.lru_cache(maxsize=64)  # copies of a metric share the grammars, and their device tables
def _build_grammars(config: LabelConfig, _phases_and_marks: str, rules: Rules, class_count: int) -> list[Grammar]:
    """Build the grammar of each strand of `config`. `_phases_and_marks` is only part of the cache key."""
    grammars = []
    for strand in get_strand_configs(config):
        strand_ids = {label for role in get_roles(strand) for label in get_role_ids(strand, role)}
        background_ids = (*get_role_ids(strand, Role.NONCODING), *(build_codes_by_id(config).keys() - strand_ids))
        grammars.append(build_grammar(strand, rules, class_count, background_ids))
    return grammars


def decode_batch(
    decoder: Decoder,
    scores: Tensor,
    bases: Tensor | None,
    mask: Tensor | None,
    reverse: Tensor | None,
    backend_name: str,
) -> Tensor:
    """Return labels ``[strands, B, L]`` for validated `scores` ``[B, L, C]``. Only ``min_confidence`` synchronizes.

    If `scores` are invalid, the labels contain a `ScoreErrorCode` or a `NO_ROLE` code. `backend_name` is used if the
    back end of `decoder` is "auto".
    """
    grammars = get_grammars(decoder, scores.shape[2])
    labels = torch.empty(len(grammars), *scores.shape[:2], dtype=torch.int64, device=scores.device)
    if not labels.numel():
        return labels
    logits = convert_to_logits(decoder, scores)
    for strand, grammar in enumerate(grammars):
        if strand:
            reverse = scores.new_ones(len(scores), dtype=torch.uint8) if reverse is None else reverse ^ 1
        backend = choose_backend(get_decoder_backend(decoder, backend_name), scores.device.type)
        backend.viterbi(ViterbiInputs(logits, bases, mask, reverse, grammar), labels[strand])
        if min_confidence := decoder.rules.min_confidence:
            is_dropped = find_unconfident_genes(decoder._config, strand, min_confidence, logits, mask, labels[strand])
            labels[strand].masked_fill_(is_dropped, grammar.background)
    mark_channels_without_role(decoder, scores, mask, labels[0])
    return labels


def get_decoder_backend(decoder: Decoder, default_name: str) -> str:
    """Return the name of the back end of `decoder`, or `default_name` if that is "auto"."""
    return default_name if decoder.backend_name == "auto" else decoder.backend_name


def convert_to_logits(decoder: Decoder, scores: Tensor) -> Tensor:
    """Return the logarithms of `scores` if `decoder` takes probabilities, and else `scores`."""
    return _compute_logarithms(scores) if decoder.takes_probabilities else scores


def find_channels_without_role(decoder: Decoder, scores: Tensor) -> set[int]:
    """Return the channels of `scores` ``[B, L, C]`` that have no role in the labels of `decoder`."""
    return set(range(scores.shape[2])) - decoder._label_ids


def mark_channels_without_role(decoder: Decoder, scores: Tensor, mask: Tensor | None, labels: Tensor) -> None:
    """Write ``NO_ROLE - channel`` to `labels` at each unmasked position whose best channel has no role.

    The grammar ignores these channels, so nothing else would detect a label configuration that does not match `scores`.
    """
    if not (channels := find_channels_without_role(decoder, scores)):
        return
    best_channels = scores.argmax(2)
    runs = itertools.groupby(range(scores.shape[2]), channels.__contains__)
    is_invalid = torch.zeros_like(best_channels, dtype=torch.bool)
    # Comparing with ranges needs no lookup table on the device.
    for channel_range in (list(run) for lacks_role, run in runs if lacks_role):
        is_invalid |= (best_channels >= channel_range[0]) & (best_channels <= channel_range[-1])
    is_invalid &= labels >= 0 if mask is None else (labels >= 0) & (mask != 0)
    labels.copy_(torch.where(is_invalid, NO_ROLE - best_channels, labels))


def _compute_logarithms(probabilities: Tensor) -> Tensor:
    """Return the float32 logarithms of `probabilities`, with NaN for values that are no probability.

    They are computed in float64, since devices round a float32 logarithm differently.
    """
    compute_dtype = torch.float32 if probabilities.device.type == "mps" else torch.float64
    result = torch.empty(probabilities.shape, dtype=torch.float32, device=probabilities.device)
    chunk_length = max(_LOGARITHM_CHUNK_SIZE // (probabilities.shape[0] * probabilities.shape[2]), 1)
    for chunk, destination in zip(probabilities.split(chunk_length, 1), result.split(chunk_length, 1), strict=True):
        destination.copy_(chunk.float().to(compute_dtype).log()).masked_fill_(chunk > _MAX_PROBABILITY, torch.nan)
    return result
