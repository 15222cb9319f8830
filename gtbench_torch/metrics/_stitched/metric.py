"""`Stitched`: keep the runs of each window, and count when results are asked for."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, Self, Unpack

import torch
from torch import Tensor

from ..._compat import states as earlier_states
from ..._engine.confidence_curve import REFERENCE_KEYS
from ..._engine.family_names import SHORT_FORM_FAMILIES, EvalMetrics
from ..._engine.gene_scalars import OUTCOME_BY_KEY
from ..._engine.layout import ERROR_CODE_SLOT, StateLayout, get_state_layout
from ..._engine.records import CONFIDENCE, DISCORDANT_SITES, Records, join_confidence_tables
from ..._engine.rows import validate_row_ids
from ..._engine.shapes import MAX_LENGTH
from ..._engine.stages import LevelCounts
from ..._errors import check_choice, validate_integer
from ..._labels import LabelConfig, resolve_reference_scope
from ..._matching.reference import Reference
from ..._public import public
from ..._report import Report
from ..._report.diagnostics import describe_missing_windows
from ...data import Annotation, read_annotation
from ...decode import Decoder
from ...decode._decoder import DecoderOptions
from ...decode._dna import Dna
from ...decode._genetic_codes import STANDARD_CODE
from .._classes import GeneStructureMetrics
from .._configure import make_decoding_stage
from .._flat_state import raise_deferred_error
from .._metric import RowMetric, ScoringMetric, exclude_from_compilation
from .._options import Key
from .._pipeline import Pipeline
from .._sync import Communicator, gather_states
from .._warnings import is_first_rank
from .batch import WindowArguments, read_batch
from .epoch import Epoch, create_epoch
from .genetic_code import apply_genetic_code, find_genetic_code
from .lookup import ScoreLookup
from .record_store import KeptScoreStore, RecordStore, move_records, store_records, stream_scores
from .records import PendingScores, Record, WindowRuns, exclude_scores, select_records
from .scheduler import DecodeScheduler, decode_epoch, gather_records, gather_state
from .serialization import deserialize_records, deserialize_state, serialize_record
from .tuning import DecoderSearch, Tuning, expand_grid
from .validation import check_scores_are_kept
from .window_index import WindowIndex

_SYNC_OPTIONS = ("process_group", "dist_sync_fn", "distributed_available_fn", "sync_on_compute")


@public()
class Stitched(ScoringMetric[Key]):
    """Scores each id as one row, from windows that arrive in any order, batch and rank.

    Of the windows that score a position, the one whose centre is nearest gives it, the earlier on a tie.

    With a decoder it joins the windows' scores, and decodes each covered stretch as one sequence, on the metric's
    device. Pending scores beyond 640 MiB spill to ``TMPDIR``. With neither a target nor a reference, it gives
    `predictions` alone.

    Args:
        metric: lends its configuration and options, and is not itself updated. Its ``unit`` is ``"gene"`` here, unless
            it was given. A `LabelConfig` stands for a `GeneStructureMetrics` with its `Decoder`, ``details=True``, and
            NUCLEOTIDE_CLASSIFICATION and SITES beside the default families.
        reference: an annotation, or its file. It adds the precision, recall and F1 of the six levels of
            `compare_annotations`, such as ``locus_f1``, against all isoforms that lie within the scored stretches.
            It is also the truth for the families, with the isoform of each gene that is nearest to the prediction.
            With a decoder, it adds ``locus_best_f1`` and ``locus_average_precision``, over all confidence thresholds.
            Labels with CDS ids are then scored in the ``"cds"`` scope, unless they were given one.
        keep_scores: keep all scores until ``reset()``, for `tune`, `probabilities` and other decoders. ``errors()`` and
            ``plot_tracks`` then show the network's probabilities.
        decoder_options: beside a `LabelConfig`, any options of `Decoder`, such as ``probabilities=True``.

    >>> import torch
    >>> from gtbench_torch import GeneMatch, LabelConfig
    >>> metric = Stitched(GeneMatch(LabelConfig(background_label=0, exon_label=1, intron_label=2), key="gene_f1"))
    >>> windows = torch.tensor([[2, 1, 0], [0, 1, 2]])
    >>> metric.update(windows, windows, ids=["chr1", "chr1"], starts=[3, 0])
    >>> float(metric.compute())
    1.0
    """

    _keeps_windows = True
    #: Set for ``trainer.predict``, whose genome need not be that of the reference.
    _only_predicts = False
    _keeps_scores = False

    def __init__(
        self,
        metric: RowMetric[Key] | LabelConfig,
        reference: Annotation | str | os.PathLike[str] | None = None,
        *,
        keep_scores: bool = False,
        **decoder_options: Unpack[DecoderOptions],
    ) -> None:
        check_choice("keep_scores", keep_scores, (False, True))
        if isinstance(metric, LabelConfig):
            decoder = Decoder(metric, **decoder_options)
            metric = GeneStructureMetrics(
                metric, SHORT_FORM_FAMILIES, decoder=decoder, details=True, backend=decoder.backend_name
            )
        elif decoder_options:
            raise ValueError(
                f"Stitched takes {next(iter(decoder_options))}= only beside a LabelConfig; beside a metric, pass the "
                "options of a decoder as decoder=Decoder(...) to that metric"
            )
        if not isinstance(metric, RowMetric):
            kind = type(metric).__name__
            raise ValueError(f"Stitched takes one of gtbench_torch's other metrics, or a LabelConfig, not {kind}")
        if keep_scores and metric._pipeline.decoder is None:
            raise ValueError("keep_scores needs a metric with a decoder, as only that one joins the windows' scores")
        settings = metric._pipeline.settings
        options = metric._options
        indexed_reference = None
        if not options.is_unit_given:  # a chromosome is no transcript
            settings = settings.replace_family_options(EvalMetrics.STRUCTURAL_COHERENCE, unit="gene")
        if reference is not None:
            if not isinstance(reference, Annotation | str | os.PathLike):
                raise ValueError(f"reference must be an Annotation or a path, not {type(reference).__name__}")
            annotation = reference if isinstance(reference, Annotation) else read_annotation(reference)
            annotation.require_labelled_transcripts(metric.label_config)
            options = dataclasses.replace(options, label_config=resolve_reference_scope(metric.label_config))
            indexed_reference = Reference(annotation, options.label_config)
            stage = LevelCounts(indexed_reference.fingerprint, options.truncated, options.terminal_tolerance)
            settings = dataclasses.replace(settings, config=options.label_config, levels=stage)
        pipeline = dataclasses.replace(metric._pipeline, layout=get_state_layout(settings), reference=indexed_reference)
        super().__init__(pipeline, options, **{name: getattr(metric, name) for name in _SYNC_OPTIONS})
        self._keeps_scores = bool(keep_scores)
        self._records = []
        self._scheduler = DecodeScheduler(decodes_early=not keep_scores)
        #: The lookups that reports refer to.
        self._lookups: weakref.WeakSet[ScoreLookup] = weakref.WeakSet()
        self._check_keys()
        self.to(metric.device)

    def __getstate__(self) -> dict[str, Any]:
        transient = "_scheduler", "_lookups"
        return {name: value for name, value in super().__getstate__().items() if name not in transient}

    def __setstate__(self, state: dict[str, Any]) -> None:
        scheduler = DecodeScheduler(decodes_early=not state.get("_keeps_scores"))
        super().__setstate__({**state, "_scheduler": scheduler, "_lookups": weakref.WeakSet()})

    def reset(self) -> None:
        super().reset()
        self._scheduler = DecodeScheduler(decodes_early=not self._keeps_scores)
        self._release_score_lookups()

    def _release_score_lookups(self) -> None:
        for lookup in list(self._lookups):
            lookup.release()

    @property
    def _is_unit_default(self) -> bool:
        return not self._options.is_unit_given

    def update(
        self,
        preds: Tensor,
        target: Tensor | None = None,
        *,
        ids: Any,
        starts: Any,
        mask: Tensor | None = None,
        reverse: Any = None,
        dna: Dna | None = None,
        flipped: Any = None,
        n_windows: Any = None,
        window_index: Any = None,
        window_group: Any = None,
        genetic_code: Any = None,
    ) -> None:
        """Keep a batch of windows. The other arguments are those of any metric's ``update``.

        Args:
            target: if it is left out, it comes from any reference. Scores then need their batch axis.
            ids: the name of each row's sequence, or one name for all rows.
            starts: the coordinate of each row's first position.
            flipped: True for each row that holds the minus strand as its reverse complement, so that its
                coordinates count down.
            n_windows: how many windows each row's sequence has on its strand. A strand that has them all is decoded
                during the epoch, which frees its scores. It must then get no other windows.
            window_index: which of those `n_windows` each row is, from 0 for the lowest coordinates on either strand.
                With it, a strand is decoded while its windows come, so that its length costs no memory.
            window_group: where `n_windows` counts the windows of only a part of the strand, a number other than 0 that
                those windows share. Other groups may touch its two outer ends, but none of its other windows.
            genetic_code: the number of the NCBI table of each row, or of all. A decoder with the standard one takes it.
        """
        row_arguments = flipped, n_windows, window_index, window_group, genetic_code
        exclude_from_compilation(self._update)(preds, target, ids, starts, mask, reverse, dna, *row_arguments)

    def report(self, *, decoder: Decoder | None = None) -> Report:
        """All results over all ranks, as plain data on the CPU. Every rank must call it.

        With ``keep_scores``, they may be those of another ``decoder``.
        """
        if decoder is None:
            return super().report()
        report = self._make_synced_report(*self._decode_kept_scores(decoder), with_details=True, is_complete=True)
        self._warnings.emit_warnings(report.report_warnings, self.process_group)
        return report

    def predictions(self, *, decoder: Decoder | None = None) -> Annotation:
        """The predicted genes of all ranks, with their confidence if they were decoded. Every rank must call it.

        With ``keep_scores``, they may be those of another ``decoder``.
        """
        epoch = create_epoch(*(self._decode_epoch() if decoder is None else self._decode_kept_scores(decoder)))
        if epoch.pipeline.validates_input:
            epoch.validate(is_complete=False)
        tables = list(epoch.predict_transcripts())
        predictions = Annotation.from_predictions("the predictions", tables, decoder=epoch.pipeline.decoder)
        self._warnings.emit_warnings(describe_missing_windows(epoch.index.count_missing_windows()), self.process_group)
        return predictions

    def tune(
        self, grid: Mapping[str, Iterable[Any]] | None = None, key: str = "locus_f1", *, progress: bool = True
    ) -> Tuning:
        """Decode the kept scores with other settings, and give the best. Every rank must call it.

        The metric keeps its own decoder. Tune on validation data, and report on other data.

        Args:
            grid: a list of values for each option of `Decoder` to try, as in ``{"gene_penalty": [0, 20, 60]}``. The
                other options stay as the metric's decoder has them. By default it searches ``min_confidence``, both
                penalties and the background's ``bias``, in 30 decodings. ``min_confidence`` takes no decoding.
            key: the scalar that decides.
            progress: show a bar, on the first rank.
        """
        decoder = self._require_kept_scores("tune")
        settings = None if grid is None else expand_grid(grid)
        if key in REFERENCE_KEYS and self._pipeline.reference is None:
            raise ValueError(f"{key} needs a reference; give Stitched one, or tune for key='gene_f1'")
        # The keys of OUTCOME_BY_KEY have no counters. They share the family and `higher_is_better` of gene_missed_rate.
        higher_is_better = self._layout.check_key(
            "gene_missed_rate" if key in (*OUTCOME_BY_KEY,) else key
        ).higher_is_better
        if higher_is_better is None:
            raise ValueError(f"{key} is no better for being higher or lower; tune for another key")

        def decode(candidate: Decoder) -> Callable[[float], Report]:
            pipeline, state, records = self._decode_kept_scores(candidate, is_trial=True)

            def make_report(min_confidence: float) -> Report:
                decoder = candidate.replace_options(min_confidence=min_confidence)
                return self._count_epoch(dataclasses.replace(pipeline, decoder=decoder), state, records, True, True)[0]

            return make_report

        windows = WindowIndex(
            select_records(gather_records(self._records, self._make_communicator()), WindowRuns)
        ).windows
        if "genetic_code" in (grid or ()) and (code := find_genetic_code(windows)) != STANDARD_CODE:
            raise ValueError(f"the windows have genetic_code={code}, so tune cannot search for another")
        decoder = apply_genetic_code(self._pipeline, windows).decoder or decoder
        shows_progress = progress and is_first_rank(self.process_group)
        search = DecoderSearch(decoder, key, higher_is_better, decode, shows_progress)
        return search.search_defaults() if settings is None else search.search_grid(settings)

    def probabilities(self, sequence: str | int, start: int, end: int, strand: Literal["+", "-"]) -> Tensor:
        """The softmax of the kept scores, as float32 ``[end - start, classes]``. Every rank must call it.

        The rows run from left to right on either strand, each from its nearest window. They are NaN where nothing was
        scored.
        """
        self._require_kept_scores("probabilities")
        check_choice("strand", strand, ("+", "-"))
        (sequence,) = validate_row_ids([sequence], 1)
        start = validate_integer("start", start)
        end = validate_integer("end", end)
        if not 0 < end - start <= MAX_LENGTH:
            raise ValueError(f"probabilities needs from 1 to {MAX_LENGTH:,} positions, not those from {start} to {end}")
        check_scores_are_kept(gather_records(self._records, self._make_communicator()))
        if (values := self._make_lookup().read_classes(sequence, start, end, strand == "-")) is None:
            raise ValueError(f"no position of {sequence!r} from {start:,} to {end:,} was scored on the strand {strand}")
        return torch.from_numpy(values)

    # Update: validate, encode, quantize, store

    def _update(self, *arguments: Any) -> None:
        with self._lock:
            self._decode_early()
            super()._update(*arguments)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self._decode_early()
        return super()._forward(*args, **kwargs)

    def _decode_early(self) -> None:
        if self._scheduler.is_due:
            self._scheduler.decode_early(self._pipeline, self._records, self.device)

    def _add_batch(self, state: Tensor, *arguments: Any) -> list[Record]:
        pipeline = self._get_input_pipeline(self._pipeline)
        batch = WindowArguments(*arguments)
        batch = batch._replace(target=None) if self._only_predicts else batch
        buffer = self._scheduler.buffer
        schedule = self._scheduler.sampling_schedule
        records = read_batch(
            pipeline, state, batch, buffer, schedule, self._keeps_scores, self._should_defer_errors(state)
        )
        self._scheduler.register_batch(records)
        return records

    def _get_input_pipeline(self, pipeline: Pipeline) -> Pipeline:
        return dataclasses.replace(pipeline, reference=None) if self._only_predicts else pipeline

    # Compute: exchange, decode, gather runs, match, count

    def _combine_rank_states(
        self, state: Tensor, records: Any, communicator: Communicator | None
    ) -> tuple[Tensor, list[Record]]:
        if self._pipeline.decoder is None:
            if communicator is None:
                return state.to("cpu", copy=True), list(records)
            state, serialized = gather_states(
                self._counts_name, state, list(map(serialize_record, records)), communicator
            )
            return state, deserialize_records(serialized)
        pipeline = self._get_input_pipeline(self._result_pipeline)
        return self._scheduler.decode_all(pipeline, self._counts_name, state, records, communicator)

    def _decode_epoch(self) -> tuple[Pipeline, Tensor, list[Record]]:
        """Return the pipeline, the state and the decoded records of all ranks. Every rank must call this."""
        with self._lock:
            state, records = self._combine_rank_states(self._state, self._records, self._make_communicator())
        raise_deferred_error(state)
        self._accept_synced_state(state)
        return self._result_pipeline, state, records

    def _compute_synced_report(self, with_details: bool, is_complete: bool = True) -> Report:
        return self._make_synced_report(*self._decode_epoch(), with_details, is_complete)

    def _make_synced_report(
        self, pipeline: Pipeline, state: Tensor, records: list[Record], with_details: bool, is_complete: bool
    ) -> Report:
        """Return the report of `state` and `records`, with the probabilities of any kept scores."""
        report = self._compute_report(pipeline, state, records, with_details, is_complete)
        if self._keeps_scores and report.records is not None:
            lookup = self._make_lookup()
            report.records.tables[DISCORDANT_SITES] = lookup.read_discordant_sites(report.records)
            if self._make_communicator() is None:  # or a figure on one rank would wait for the others
                report.role_probability_lookup = lookup.read_roles
        return report

    def _compute_report(
        self, pipeline: Pipeline, state: Tensor, records: list[Record], with_details: bool, is_complete: bool
    ) -> Report:
        report, reference = self._count_epoch(pipeline, state, records, with_details, is_complete)
        return report.attach_reference(reference.compared) if with_details and reference is not None else report

    def _count_epoch(
        self, pipeline: Pipeline, state: Tensor, records: list[Record], with_details: bool, is_complete: bool
    ) -> tuple[Report, Reference | None]:
        """Return the report of `state` and `records`, without names of genes; and the reference that was scored."""
        epoch = self._make_local_epoch(pipeline, state, records)
        if pipeline.validates_input:
            epoch.validate(is_complete)
        totals, parts = epoch.count(self.device)
        missing_count = epoch.index.count_missing_windows() if is_complete else 0
        details = pipeline.join_records(parts) if with_details else None
        has_table = details is not None and CONFIDENCE in details.tables
        report = self._make_report(
            epoch.pipeline,
            totals,
            details,
            missing_window_count=missing_count,
            masked_gene_count=epoch.count_masked_genes(),
            confidence_table=join_confidence_tables(parts)
            if pipeline.settings.has_confidence and not has_table
            else None,
        )
        return report, epoch.pipeline.reference

    def _count_locally(self) -> tuple[Pipeline, Tensor]:
        pipeline = self._result_pipeline
        epoch = self._make_local_epoch(pipeline, self._state.cpu(), list(self._records))
        return pipeline, epoch.count(self.device)[0]

    def _make_local_epoch(self, pipeline: Pipeline, state: Tensor, records: list[Record]) -> Epoch:
        """Return the epoch of `records`. Those of one batch, or of this rank alone, may have yet to be decoded."""
        if select_records(records, PendingScores):
            decoded = exclude_scores(records)
            if gather_state(self._counts_name, state, records, None)[ERROR_CODE_SLOT]:  # which `compute` raises for
                return create_epoch(pipeline, state, [])
            records = decoded + decode_epoch(pipeline, decoded, records, None, self.device, checks_declarations=False)
        return create_epoch(pipeline, state, records)

    def drop_scores(self) -> None:
        """Replace the pending scores by this rank's decoded genes. Call it directly after computing results."""
        with self._lock:
            if not self._keeps_scores:
                self._records = exclude_scores(self._records) + self._scheduler.get_local_records()
                self._scheduler = DecodeScheduler(decodes_early=True)

    # Kept scores

    def _require_kept_scores(self, needed_by: str) -> Decoder:
        """Return the metric's decoder. Raise, naming the feature `needed_by`, if the scores are not kept."""
        if not self._keeps_scores or self._pipeline.decoder is None:
            raise ValueError(f"{needed_by} needs the scores of the epoch; make Stitched with keep_scores=True")
        return self._pipeline.decoder

    def _decode_kept_scores(self, decoder: Decoder, is_trial: bool = False) -> tuple[Pipeline, Tensor, list[Record]]:
        """Decode as `_decode_epoch` does, with another `decoder`. A trial's pipeline has details."""
        default = self._require_kept_scores("another decoder")
        stage = make_decoding_stage(decoder, self._pipeline.settings.config, None)
        if decoder.takes_probabilities != default.takes_probabilities or decoder.use_dna > default.use_dna:
            raise ValueError(
                "the scores were kept as the metric's own decoder read them, so another must have its probabilities=, "
                "and can use the DNA only if that one did"
            )
        if (communicator := self._make_communicator()) is not None and len(
            set(communicator.gather_objects(stage.settings))
        ) > 1:
            raise ValueError("the ranks were given different decoders; give all the same")
        with self._lock:
            state = self._state.clone()
            records = list(self._records)
        raise_deferred_error(state := gather_state(self._counts_name, state, records, communicator))
        gathered = gather_records(records, communicator)
        check_scores_are_kept(gathered)
        self._accept_synced_state(state)
        # Trials share one layout, as each new one takes a while to prepare.
        changes: dict[str, Any] = {"details": True} if is_trial else {"decoding": stage}
        layout = get_state_layout(dataclasses.replace(self._result_pipeline.settings, **changes))
        pipeline = dataclasses.replace(self._result_pipeline, layout=layout, decoder=decoder, input_decoder=default)
        decoded = decode_epoch(pipeline, gathered, records, communicator, self.device, checks_declarations=False)
        return pipeline, state, gathered + gather_records(decoded, communicator)

    def _make_lookup(self) -> ScoreLookup:
        with self._lock:
            self._lookups.add(lookup := ScoreLookup(list(self._records), self.label_config, self._make_communicator()))
        return lookup

    def report_with_scores(self) -> Report:
        """Return ``report()`` for a figure that all ranks draw together, so that it may read scores collectively."""
        report = self.report()
        report.role_probability_lookup = self._make_lookup().read_roles if self._keeps_scores else None
        return report

    # The state, for TorchMetrics and for other processes

    def _make_record_list(self, records: Iterable[Any]) -> RecordStore:
        records = list(records)
        if records and isinstance(records[0], Tensor):  # of ``metric_state``
            records = store_records(deserialize_records(records), self._scheduler.buffer)
        return (KeptScoreStore if self._keeps_scores else RecordStore)(records)

    def _restore(self, state: Tensor, parts: list[Records], stored: StateLayout) -> tuple[Tensor, list[Record]]:
        records = store_records(deserialize_state(state, parts, stored), self._scheduler.buffer)
        return earlier_states.migrate_state(state, [], stored, self._layout, is_stitched=True), records

    def _apply(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Self:
        previous_device = self.device
        super()._apply(fn, *args, **kwargs)
        if self.device != previous_device:
            self._records = move_records(self._records, self.device)
        return self

    def export_state(self) -> Iterator[Any]:
        """Yield the state of all ranks in parts, for `import_state` in another process. Every rank must take all."""
        communicator = self._make_communicator()
        records = list(self._records)
        yield gather_state(self._counts_name, self._state, records, communicator)
        yield from (serialize_record(record).numpy() for record in gather_records(records, communicator))
        yield from stream_scores(select_records(records, PendingScores), communicator)
        yield None

    def import_state(self, parts: Iterator[Any]) -> None:
        state = next(parts)
        records = []
        while (part := next(parts)) is not None:
            records += store_records(deserialize_records([torch.from_numpy(part)]), self._scheduler.buffer)
        self._merge(state, records)
        self._accept_synced_state(state)
