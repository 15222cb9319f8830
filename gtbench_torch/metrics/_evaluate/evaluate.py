"""`evaluate`: from arrays, or from two annotations, to a report."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._engine.levels import Tolerance
from ..._engine.records import Records
from ..._errors import Option, check_choice, make_value_error
from ..._labels import LabelConfig, Scope, check_config, resolve_reference_scope
from ..._matching.circular import has_gene_across_origin
from ..._matching.coverage import resolve_coverage
from ..._ops.failures import BackendError
from ..._report import Report
from ..._warning_categories import DiagnosticWarning
from ...data import Annotation
from ...data._genome import Genome
from ...data._regions import Regions
from ...decode import Decoder
from ...decode._decoder import select_decoder_dna
from ...decode._genetic_codes import STANDARD_CODE, lookup_stop_codons
from .._annotations import CONFIGS, score_annotations
from .._configure import MetricNames, build_pipeline
from .._options import BackendName, ClassDim, ScoreKind, StopCodon, Truncated, Unit, validate_zero_division
from .._pipeline import Arguments, Pipeline
from .._site_samples import RowSampler, check_row_samples, copy_to_host
from .batches import iterate_batches, slice_block
from .inputs import RowBlock, make_row_blocks, make_row_error

_MPS_UNSUPPORTED_DTYPES = (torch.float64, torch.uint16, torch.uint32, torch.uint64)


def evaluate(
    preds: Any,
    target: Any,
    label_config: LabelConfig | None = None,
    *,
    metrics: MetricNames = None,
    mask: Any = None,
    ids: Any = None,
    reverse: Any = None,
    dna: Any = None,
    device: torch.device | str | None = None,
    progress: Callable[[int, int], None] | None = None,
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
    details: bool = True,
    backend: BackendName = "auto",
    zero_division: float = 0.0,
    evaluation_scope: Scope | None = None,
    sequences: Sequence[str] | None = None,
    regions: Regions | None = None,
    rename: Mapping[str, str] | None = None,
    genome: str | os.PathLike[str] | None = None,
    genetic_code: int = 1,
) -> Report:
    """Score a data set in bounded memory, or one annotation against another; with details, and on this process alone.

    Two annotations, or their GFF3 or GTF files, need no ``label_config``. Their report has the six levels on all
    isoforms and the families gene by gene, and goes beside that of a `Stitched` in `table` and `compare`. With
    the model's ``label_config``, both are scored in what those labels can hold, exactly as `Stitched` scores the model.

    Args:
        preds, target, mask: tensors or arrays as for ``update``; lists of rows of any lengths; or mappings of
            rows (an open ``.npz`` too), which are paired by key and named by it.
        ids, reverse: one for each row, in the target's order. Beside mappings they may be mappings.
        dna: for a decoder, in any of the forms of ``target``, with rows as `Decoder` takes them: strings too.
        device: where to count; by default where the target is.
        progress: called after each batch with the rows done and the rows in all.
        evaluation_scope: for annotations, as are the next five: ``"cds"`` or ``"transcript_exon"``. The default is
            the scope that `Stitched` uses for ``label_config``, or else ``"cds"``.
        sequences, regions: score these alone. Regions are a BED file, or zero-based ``(name, start, end)``.
        rename: new names for sequences of ``preds`` and ``genome``, such as ``{"1": "chr1"}``.
        genome: a FASTA file. It shows where a CDS lacks its stop codon, and how long the sequences are. A
            sequence that it lacks is not scored.
        genetic_code: the number of the NCBI table that gives those stop codons.

    The other options are those of `GeneStructureMetrics`.

    >>> config = LabelConfig(background_label=0, exon_label=1, intron_label=2)
    >>> report = evaluate({"a": [0, 1, 1, 0], "b": [0, 0]}, {"a": [0, 1, 1, 0], "b": [0, 1]}, config)
    >>> report.scalars["exon_chain_match_rate"], report.per_sequence["transcript_match_class"]
    (0.5, ['exact', 'missed'])
    """
    options: dict[str, Any] = {
        "metrics": metrics, "backend": backend, "intron_chain": intron_chain, "unit": unit, "truncated": truncated,
        "terminal_tolerance": terminal_tolerance, "stop_codon": stop_codon, "details": details,
    }  # fmt: skip
    array_options: dict[str, Any] = {
        "decoder": decoder, "ignore_index": ignore_index, "class_dim": class_dim, "merge_roles": merge_roles,
        "infer_introns": infer_introns,
    }  # fmt: skip
    zero_division = validate_zero_division(zero_division)
    stop_codons = lookup_stop_codons(genetic_code)
    if genetic_code != STANDARD_CODE and genome is None:
        raise make_value_error("{genetic_code} is only for reading a {genome}; a decoder has its own")
    if _are_annotations(preds, target):
        _reject_arguments("arrays", mask=mask, ids=ids, reverse=reverse, dna=dna, **array_options)
        check_choice("unit", unit, (None, "gene"))
        check_choice("truncated", truncated, ("skip", "score"))
        config = _resolve_annotation_config(label_config, evaluation_scope)
        fasta = genome if genome is None or isinstance(genome, Genome) else Genome(genome)
        scope = config.evaluation_scope
        as_model = label_config is not None
        track_scope = "transcript_exon" if as_model else scope  # a model's labels may have UTRs in either scope
        coverage = resolve_coverage(preds, target, scope, sequences, regions, rename, fasta, stop_codons, track_scope)
        if as_model and len(coverage.target):
            coverage.target.require_labelled_transcripts(config)
        # As in `compare_annotations`, the end of a sequence truncates no gene. For `Stitched` it does.
        may_truncate_genes = as_model or regions is not None or has_gene_across_origin(coverage.target)
        options |= {"unit": "gene", "truncated": truncated if may_truncate_genes else "score"}
        return _validate_and_warn(
            score_annotations(coverage, config, as_model, device or "cpu", zero_division, **options)
        )

    _reject_arguments(
        "annotations",
        evaluation_scope=evaluation_scope,
        sequences=sequences,
        regions=regions,
        rename=rename,
        genome=genome,
    )
    if label_config is None:
        raise ValueError("arrays need a label_config, to say what their ids mean")
    pipeline = build_pipeline(label_config, **options, **array_options)
    inputs = {
        "preds": preds,
        "target": target,
        "mask": mask,
        "dna": None if decoder is None else select_decoder_dna(decoder, dna),
    }
    row_count, row_blocks = make_row_blocks(pipeline, inputs, ids, reverse)
    state = None
    parts = []
    processed_count = 0
    sampler = RowSampler()
    for batch in iterate_batches(row_blocks):
        if state is None:
            state = pipeline.empty_state(batch.inputs.target.device if device is None else device)
        if (records := _add_block(pipeline, state, batch, sampler)) is not None:
            parts.append(records)
        processed_count += len(batch.ids)
        if progress is not None:
            progress(processed_count, row_count)
    totals = pipeline.empty_state("cpu") if state is None else state.cpu()
    report = Report(pipeline.layout, totals.numpy(), pipeline.join_records(parts), zero_division, processed_count > 0)
    check_row_samples(pipeline.decoder, copy_to_host(sampler.samples))
    pipeline.check_dna(totals)
    return _validate_and_warn(report)


def _resolve_annotation_config(label_config: LabelConfig | None, scope: Scope | None) -> LabelConfig:
    """Return the labels in which two annotations are scored. A given `scope` overrides that of `label_config`."""
    check_choice("evaluation_scope", scope, (None, *CONFIGS))
    if label_config is None:
        return CONFIGS[scope or "cds"]
    config = resolve_reference_scope(check_config(label_config))
    return dataclasses.replace(config, evaluation_scope=scope or config.evaluation_scope)


def _are_annotations(preds: Any, target: Any) -> bool:
    """Return whether `preds` and `target` are both annotations. A ``.npy`` or ``.npz`` path is none."""
    is_annotation = [
        Path(argument).suffix.lower() not in (".npy", ".npz")
        if isinstance(argument, str | os.PathLike)
        else isinstance(argument, Annotation)
        for argument in (preds, target)
    ]
    if any(is_annotation) and not all(is_annotation):
        raise ValueError(
            "an annotation or a path cannot be paired with arrays; give two annotations, or score a model with "
            "Stitched(label_config, reference=annotation)"
        )
    return all(is_annotation)


def _reject_arguments(input_kind: str, **arguments: Any) -> None:
    """Raise if any of `arguments`, which apply only to `input_kind`, is neither None nor False."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise make_value_error("{} is only for {}; leave it out", Option(name), input_kind)


def _validate_and_warn(report: Report) -> Report:
    """Validate the counts of `report`, emit its warnings, and return it."""
    report.layout.check(report.family_counts)
    for text in report.report_warnings.values():
        warnings.warn(text, DiagnosticWarning, stacklevel=3)
    return report


def _add_block(pipeline: Pipeline, state: Tensor, batch: RowBlock, sampler: RowSampler) -> Records | None:
    """Add `batch` to `state` and `sampler`, and return its records. An error names the invalid row."""
    on_host = state.is_mps and any(
        tensor is not None and tensor.dtype in _MPS_UNSUPPORTED_DTYPES for tensor in batch.inputs
    )
    device = torch.device("cpu") if on_host else state.device
    preds, target, mask, bases = (
        None if tensor is None else tensor.to(device) for tensor in (*batch.inputs, batch.bases)
    )
    reverse = batch.reverse if any(batch.reverse) else None
    arguments = Arguments(preds, target, mask, batch.ids, reverse, bases, is_arranged=True)
    try:
        checked = pipeline.check_batch(state, arguments, may_synchronize=pipeline.settings.details)
        sampler.samples.extend(sampler.sample_if_due(pipeline.decoder, checked))
        return pipeline.update(state, checked, defer_errors=False)
    except BackendError:  # not caused by a row
        raise
    except ValueError as error:
        if len(batch.ids) == 1:
            raise make_row_error(batch.ids[0], error) from None
        half = len(batch.ids) // 2  # bisect the batch to find the invalid row
        _add_block(pipeline, state, slice_block(batch, 0, half), sampler)
        _add_block(pipeline, state, slice_block(batch, half, len(batch.ids)), sampler)
        raise
