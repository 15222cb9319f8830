"""The metric classes that score row by row: one for several families, and one for each built-in family.

Each constructor spells its options out, so that ``help`` and type checkers show them.
"""

from __future__ import annotations

from typing import Unpack

from .._engine.family_names import EvalMetrics
from .._engine.levels import Tolerance
from .._labels import LabelConfig
from .._public import public
from ..decode import Decoder
from ._configure import MetricNames, build_pipeline
from ._metric import RowMetric
from ._options import BackendName, ClassDim, Key, MetricOptions, ScoreKind, StopCodon, SyncOptions, Truncated, Unit


@public()
class GeneStructureMetrics(RowMetric[Key]):
    """Several families of metrics for the price of one reading of the input.

    Args:
        label_config: the role of each label id.
        metrics: members of `EvalMetrics` or their names, ``"all"`` for every one that the labels allow, and any
            `Family` of your own. By default, the first four members.
        intron_chain, unit: as for `StructuralCoherence`.
        terminal_tolerance, truncated: as for `GeneMatch`.
        ignore_index: the target value at positions that are not scored.
        class_dim: the class axis of scores, where two axes would fit. With it, the target may be one-hot.
        merge_roles: what the scores are; each role's probabilities are then summed before the maximum is taken.
        decoder: a `Decoder`, which turns the scores of each update into legal genes before they are scored.
        infer_introns: take the background between a sequence's exons for intron.
        stop_codon: ``"either"`` forgives a gene's end that is 3 bases off, as when one track lacks the stop codon.
        details: also keep records of each sequence. Without it the state has a fixed size.
        key: make ``compute()`` return this one scalar; or, given a list, a dict of those.
        prefix: goes before each key of ``compute()``.
        backend: ``"auto"`` is Triton on CUDA and Numba on the CPU where they work, and else ``"torch"``.
        zero_division: the value of a ratio whose denominator is empty.
        sync: the options of ``torchmetrics.Metric``, such as ``process_group`` and ``sync_on_compute``.

    >>> import torch
    >>> metric = GeneStructureMetrics(LabelConfig(background_label=0, exon_label=1, intron_label=2))
    >>> metric.update(torch.tensor([[0, 1, 2, 1, 1, 0]]), torch.tensor([[0, 1, 2, 1, 0, 0]]))
    >>> float(metric.compute()["perfect_boundary_hit_f1"])
    0.5
    """

    def __init__(
        self,
        label_config: LabelConfig,
        metrics: MetricNames = None,
        *,
        intron_chain: bool = True,
        unit: Unit | None = None,
        truncated: Truncated = "skip",
        terminal_tolerance: Tolerance = 0,
        ignore_index: int | None = None,
        class_dim: ClassDim | None = None,
        merge_roles: ScoreKind | None = None,
        decoder: Decoder | None = None,
        infer_introns: bool = False,
        stop_codon: StopCodon = "exact",
        details: bool = False,
        key: Key = None,  # type: ignore[assignment]
        prefix: str = "",
        backend: BackendName = "auto",
        zero_division: float = 0.0,
        **sync: Unpack[SyncOptions],
    ) -> None:
        pipeline = build_pipeline(
            label_config, metrics, backend, decoder,
            intron_chain=intron_chain, unit=unit, truncated=truncated, terminal_tolerance=terminal_tolerance,
            ignore_index=ignore_index, class_dim=class_dim,
            merge_roles=merge_roles, infer_introns=infer_introns, stop_codon=stop_codon, details=details,
        )  # fmt: skip
        is_unit_given = unit is not None
        options = MetricOptions(label_config, key, prefix, zero_division, truncated, is_unit_given, terminal_tolerance)
        super().__init__(pipeline, options, **sync)


class OneFamilyMetric(RowMetric[Key]):
    """The metric of a family that has no options of its own."""

    _family: EvalMetrics

    def __init__(
        self,
        label_config: LabelConfig,
        *,
        ignore_index: int | None = None,
        class_dim: ClassDim | None = None,
        merge_roles: ScoreKind | None = None,
        decoder: Decoder | None = None,
        infer_introns: bool = False,
        stop_codon: StopCodon = "exact",
        details: bool = False,
        key: Key = None,  # type: ignore[assignment]
        prefix: str = "",
        backend: BackendName = "auto",
        zero_division: float = 0.0,
        **sync: Unpack[SyncOptions],
    ) -> None:
        pipeline = build_pipeline(
            label_config, self._family, backend, decoder,
            ignore_index=ignore_index, class_dim=class_dim,
            merge_roles=merge_roles, infer_introns=infer_introns, stop_codon=stop_codon, details=details,
        )  # fmt: skip
        options = MetricOptions(label_config, key, prefix, zero_division)
        super().__init__(pipeline, options, **sync)


@public()
class RegionDiscovery(OneFamilyMetric[Key]):
    """Precision, recall and F1 of exons in four tiers, from any overlap to equal ends.

    >>> import torch
    >>> from gtbench_torch import LabelConfig
    >>> metric = RegionDiscovery(LabelConfig(background_label=0, exon_label=1))
    >>> metric.update(torch.tensor([0, 1, 1, 0, 1, 0, 0]), torch.tensor([0, 1, 1, 0, 1, 1, 0]))
    >>> dict(zip(metric.tiers, metric.tp.tolist()))
    {'neighborhood_hit': 2, 'internal_hit': 2, 'full_coverage_hit': 1, 'perfect_boundary_hit': 1}
    """

    _family = EvalMetrics.REGION_DISCOVERY


@public()
class StructuralCoherence(RowMetric[Key]):
    """Exon and intron chains, transcript classes, boundary shifts, exon recovery and splice sites.

    Args:
        intron_chain: also compare the sets of introns, which needs an ``intron_label``.
        unit: what a transcript is: each ``"sequence"``, or each GT ``"gene"`` with its partner, as in `GeneMatch`.
            By default it is the sequence, and under `Stitched` the gene.
        truncated: with ``unit="gene"``, ``"skip"`` or ``"score"`` the genes that touch the edge of a sequence.

    >>> import torch
    >>> from gtbench_torch import LabelConfig
    >>> metric = StructuralCoherence(LabelConfig(background_label=0, exon_label=1, intron_label=2))
    >>> scores = metric(torch.tensor([0, 1, 2, 2, 1, 1, 0]), torch.tensor([0, 1, 2, 2, 1, 0, 0]))
    >>> float(scores["intron_chain_match_rate"]), float(scores["exon_chain_match_rate"])
    (1.0, 0.0)
    """

    def __init__(
        self,
        label_config: LabelConfig,
        *,
        intron_chain: bool = True,
        unit: Unit | None = None,
        truncated: Truncated = "skip",
        ignore_index: int | None = None,
        class_dim: ClassDim | None = None,
        merge_roles: ScoreKind | None = None,
        decoder: Decoder | None = None,
        infer_introns: bool = False,
        stop_codon: StopCodon = "exact",
        details: bool = False,
        key: Key = None,  # type: ignore[assignment]
        prefix: str = "",
        backend: BackendName = "auto",
        zero_division: float = 0.0,
        **sync: Unpack[SyncOptions],
    ) -> None:
        pipeline = build_pipeline(
            label_config, EvalMetrics.STRUCTURAL_COHERENCE, backend, decoder,
            intron_chain=intron_chain, unit=unit, truncated=truncated,
            ignore_index=ignore_index, class_dim=class_dim,
            merge_roles=merge_roles, infer_introns=infer_introns, stop_codon=stop_codon, details=details,
        )  # fmt: skip
        options = MetricOptions(label_config, key, prefix, zero_division, truncated, is_unit_given=unit is not None)
        super().__init__(pipeline, options, **sync)


@public()
class TransitionAnalysis(OneFamilyMetric[Key]):
    """What the prediction does at each true change of role, and where it changes with no cause.

    >>> import torch
    >>> from gtbench_torch import LabelConfig
    >>> metric = TransitionAnalysis(LabelConfig(background_label=0, exon_label=1))
    >>> metric.update(torch.tensor([0, 0, 0, 1, 1, 0]), torch.tensor([0, 0, 1, 1, 1, 0]))
    >>> float(metric.compute()["on_site_transition_rate"])
    0.5
    >>> int(metric.report().false_transitions["late_catchup"].sum())
    1
    """

    _family = EvalMetrics.STATE_TRANSITIONS


@public()
class GeneMatch(RowMetric[Key]):
    """Precision, recall and F1 of whole genes, and the missed, invented, split and fused ones.

    Args:
        terminal_tolerance: how many bases each outer end of a gene may be off. Its introns must be exact. With
            ``"any"`` the ends are free, but single exons must share 80% of the true one and 70% of the predicted one.
        truncated: ``"skip"`` or ``"score"`` the genes that touch the edge of a sequence.

    >>> import torch
    >>> from gtbench_torch import LabelConfig
    >>> metric = GeneMatch(LabelConfig(background_label=0, exon_label=1, intron_label=2))
    >>> metric.update(torch.tensor([0, 1, 2, 1, 0, 0, 0, 1]), torch.tensor([0, 1, 2, 1, 0, 1, 0, 1]))
    >>> metric.tp.item(), metric.fp.item(), metric.fn.item()
    (1, 0, 1)
    """

    def __init__(
        self,
        label_config: LabelConfig,
        *,
        terminal_tolerance: Tolerance = 0,
        truncated: Truncated = "skip",
        ignore_index: int | None = None,
        class_dim: ClassDim | None = None,
        merge_roles: ScoreKind | None = None,
        decoder: Decoder | None = None,
        infer_introns: bool = False,
        stop_codon: StopCodon = "exact",
        details: bool = False,
        key: Key = None,  # type: ignore[assignment]
        prefix: str = "",
        backend: BackendName = "auto",
        zero_division: float = 0.0,
        **sync: Unpack[SyncOptions],
    ) -> None:
        pipeline = build_pipeline(
            label_config, EvalMetrics.GENE_MATCH, backend, decoder,
            terminal_tolerance=terminal_tolerance, truncated=truncated,
            ignore_index=ignore_index, class_dim=class_dim,
            merge_roles=merge_roles, infer_introns=infer_introns, stop_codon=stop_codon, details=details,
        )  # fmt: skip
        options = MetricOptions(
            label_config, key, prefix, zero_division, truncated, terminal_tolerance=terminal_tolerance
        )
        super().__init__(pipeline, options, **sync)


@public()
class NucleotideClassification(OneFamilyMetric[Key]):
    """Precision, recall, F1 and MCC of the bases in scope, and the confusion matrix of all roles.

    >>> import torch
    >>> from gtbench_torch import LabelConfig
    >>> metric = NucleotideClassification(LabelConfig(background_label=0, exon_label=1), key="nucleotide_recall")
    >>> float(metric(torch.tensor([0, 1, 0, 0]), torch.tensor([0, 1, 1, 0])))
    0.5
    """

    _family = EvalMetrics.NUCLEOTIDE_CLASSIFICATION


@public()
class BoundaryExactness(OneFamilyMetric[Key]):
    """IoU and the offsets of both ends, over the matched pairs of exons.

    >>> import torch
    >>> from gtbench_torch import LabelConfig
    >>> metric = BoundaryExactness(LabelConfig(background_label=0, exon_label=1), key="boundary_iou_mean")
    >>> float(metric(torch.tensor([0, 1, 1, 1, 0]), torch.tensor([0, 1, 1, 1, 1])))
    0.75
    """

    _family = EvalMetrics.BOUNDARY_EXACTNESS


@public()
class Indel(OneFamilyMetric[Key]):
    """Insertions and deletions of exon sequence, by their place and the type of their exon.

    >>> import torch
    >>> from gtbench_torch import LabelConfig
    >>> metric = Indel(LabelConfig(background_label=0, exon_label=1), key="indel_split_rate")
    >>> float(metric(torch.tensor([1, 0, 1, 0, 1]), torch.tensor([1, 1, 1, 0, 1])))
    0.5
    """

    _family = EvalMetrics.INDEL


@public()
class PhaseDrift(OneFamilyMetric[Key]):
    """The share of shared coding bases that are read in the right frame. It needs the ``cds`` scope.

    >>> import torch
    >>> from gtbench_torch import LabelConfig
    >>> config = LabelConfig(background_label=0, cds_label=1, evaluation_scope="cds")
    >>> metric = PhaseDrift(config, key="phase_in_frame_rate")
    >>> float(metric(torch.tensor([1, 1, 1, 1, 0, 1, 1, 1]), torch.tensor([1, 1, 1, 0, 0, 1, 1, 1])))
    0.5
    """

    _family = EvalMetrics.PHASE_DRIFT


@public()
class DiagnosticDepth(OneFamilyMetric[Key]):
    """The lengths of exons in both tracks, and the place of wrong bases along the gene.

    >>> import torch
    >>> from gtbench_torch import LabelConfig
    >>> metric = DiagnosticDepth(LabelConfig(background_label=0, exon_label=1), key="length_emd_mean")
    >>> float(metric(torch.tensor([1, 0, 1, 1, 0]), torch.tensor([1, 1, 1, 1, 0])))
    2.5
    """

    _family = EvalMetrics.DIAGNOSTIC_DEPTH


@public()
class Sites(OneFamilyMetric[Key]):
    """Precision, recall and F1 of the starts, ends, donors and acceptors of exons, each at its exact place.

    >>> import torch
    >>> from gtbench_torch import LabelConfig
    >>> metric = Sites(LabelConfig(background_label=0, exon_label=1, intron_label=2))
    >>> scores = metric(torch.tensor([0, 1, 2, 2, 1, 1, 0]), torch.tensor([0, 1, 2, 1, 1, 1, 0]))
    >>> float(scores["donor_site_f1"]), float(scores["acceptor_site_f1"])
    (1.0, 0.0)
    """

    _family = EvalMetrics.SITES
