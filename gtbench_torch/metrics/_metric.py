"""The base classes of all metrics: they pass batches to the pipeline, and compute results from the state."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, overload

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from .._compat import metrics as earlier_pickles
from .._engine.confidence_curve import CONFIDENCE_KEYS, REFERENCE_KEYS
from .._engine.records import Records
from .._labels import LabelConfig
from .._report import Report
from .._report.headline import select_headline_keys
from ..decode._dna import Dna
from ._flat_state import FlatState
from ._options import Key, MetricOptions
from ._pipeline import Arguments, Pipeline
from ._plot import plot_scalars
from ._sampler_padding import PADDING_WARNING, gather_without_padding, track_batch
from ._site_samples import RowSampler, check_row_samples, copy_to_host
from ._sync import Communicator, is_distributed_run
from ._warnings import WarnOnce


class ScoringMetric(FlatState, Generic[Key]):  # noqa: UP046 (a type parameter has no default in Python 3.12)
    """Turns a state into results. Subclasses say how a batch gets into the state, in `_add_batch`."""

    def __init__(self, pipeline: Pipeline, options: MetricOptions, **sync: Any) -> None:
        super().__init__(pipeline, **sync)
        self._options = options
        self._warnings = WarnOnce()
        keys = () if options.key is None else self._keys
        directions = {key in REFERENCE_KEYS or self._layout.check_key(key).higher_is_better for key in keys}
        self._higher_is_better = directions.pop() if len(directions) == 1 else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle holds these three as plain data, and a copy shares them.
        state = earlier_pickles.migrate_metric_attributes(state, self._keeps_windows)
        if isinstance(state["_pipeline"], dict):
            pipeline = Pipeline.from_dict(state["_pipeline"])
            options = MetricOptions(**state["_options"])
            state = {**state, "_pipeline": pipeline, "_options": options, "_warnings": WarnOnce()}
        super().__setstate__(state)

    @property
    def higher_is_better(self) -> bool | None:  # type: ignore[override]
        return self._higher_is_better

    @property
    def label_config(self) -> LabelConfig:
        return self._options.label_config

    # From a batch to the state

    def _add_batch(self, state: Tensor, *arguments: Any) -> list[Any]:
        """Add to ``state`` a batch, given as the arguments of ``update``, and return its records."""
        raise NotImplementedError

    def _update(self, *arguments: Any) -> None:
        self._update_atomically(lambda: self._add_batch(self._state, *arguments))

    def _should_defer_errors(self, state: Tensor) -> bool:
        """Return whether errors are deferred to `compute`, so that no GPU is synchronized and no rank raises alone."""
        return not state.is_cpu or self._pipeline.get_backend(state).is_asynchronous or is_distributed_run()

    @overload
    def forward(
        self: ScoringMetric[None] | ScoringMetric[list[str]], *args: Any, **kwargs: Any
    ) -> dict[str, Tensor]: ...
    @overload
    def forward(self: ScoringMetric[str], *args: Any, **kwargs: Any) -> Tensor: ...
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Update, and return what ``compute()`` would give for this batch alone, with no sync."""
        return exclude_from_compilation(self._forward)(*args, **kwargs)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        """Count one batch into a new state, merge that into the metric, and return the batch's scalars."""
        if self._is_synced:
            raise ValueError("the metric is synced; call unsync() before the next batch")
        arguments = self._update_signature.bind(*args, **kwargs)
        arguments.apply_defaults()
        state = self._pipeline.empty_state(self._state.device)
        records = self._add_batch(state, *arguments.arguments.values())
        # One rank must not raise alone. All will, at `compute`.
        pipeline = dataclasses.replace(self._pipeline, validates_input=not is_distributed_run())
        report = self._compute_report(pipeline, state.cpu(), records, with_details=False, is_complete=False)
        values = self._forward_cache = self._extract_scalars(report)
        self._merge(state, records)
        return values

    # From the state to results

    @overload
    def compute(self: ScoringMetric[None] | ScoringMetric[list[str]]) -> dict[str, Tensor]: ...
    @overload
    def compute(self: ScoringMetric[str]) -> Tensor: ...
    def compute(self) -> Any:
        """A flat dict of 0-d float64 tensors over all ranks, or the one that ``key`` names. Every rank must call it.

        If the scores look like an artefact of the data, the first rank warns of that, once.
        """
        report = self._compute_synced_report(with_details=False)
        values = self._extract_scalars(report)
        self._warnings.emit_warnings(report.warnings_with_notes, self.process_group)
        return values

    def report(self) -> Report:
        """All results over all ranks, as plain data on the CPU. Every rank must call it."""
        report = self._compute_synced_report(with_details=True)
        self._warnings.emit_warnings(report.report_warnings, self.process_group)
        return report

    def report_with_diagnostics(self) -> Report:
        """Return ``report()``, but emit the warnings of ``compute()``, for callers that do not show the notes."""
        report = self._compute_synced_report(with_details=True)
        self._warnings.emit_warnings(report.warnings_with_notes, self.process_group)
        return report

    def validate_partial_results(self) -> None:
        """Raise any error of ``compute()`` that an incomplete epoch already shows. Every rank must call this."""
        self._extract_scalars(self._compute_synced_report(with_details=False, is_complete=False))

    def _compute_synced_report(self, with_details: bool, is_complete: bool = True) -> Report:
        """Return the report over all ranks. They have the same state, so an error is raised on all of them."""
        state, records = self._gather_state(with_records=with_details)
        return self._compute_report(self._result_pipeline, state, records, with_details, is_complete)

    def _compute_report(
        self, pipeline: Pipeline, state: Tensor, records: list[Any], with_details: bool, is_complete: bool
    ) -> Report:
        """Return the report of `state` and `records`. Unless `is_complete`, more batches are expected."""
        if pipeline.validates_input:
            pipeline.check_dna(state)
        return self._make_report(
            pipeline, state, pipeline.join_records(Records.unpack(records)) if with_details else None
        )

    def _make_report(
        self, pipeline: Pipeline, totals: Tensor, details: Records | None, **report_options: Any
    ) -> Report:
        """Return a `Report` of a copy of `totals`, after validating them against the layout of `pipeline`."""
        zero_division = self._options.zero_division
        report = Report(
            pipeline.layout, totals.numpy().copy(), details, zero_division, self.update_called, **report_options
        )
        pipeline.layout.check(report.family_counts)
        return report

    def _count_locally(self) -> tuple[Pipeline, Tensor]:
        """Return this rank's totals, and the pipeline whose layout they have."""
        return self._pipeline, self._state

    @property
    def _keys(self) -> list[str]:
        """The keys of the scalars that ``compute()`` returns."""
        key = self._options.key
        return (
            list(self._layout.compute_empty_scalars())
            if key is None
            else list(key)
            if isinstance(key, tuple)
            else [key]
        )

    @property
    def keys_by_name(self) -> dict[str, str]:
        """For each result of ``compute()``, the key of its scalar."""
        self._check_keys()
        return {self._options.prefix + key: key for key in self._keys}

    def _check_keys(self) -> None:
        """Raise for a key that needs a reference. It is valid only in a metric that `Stitched` wraps."""
        for key in set(self._keys) - self._layout.compute_empty_scalars().keys():
            if key in CONFIDENCE_KEYS and self._pipeline.decoder is None:
                raise ValueError(f"key={key!r} needs the confidences of decoded genes; give the metric a decoder")
            raise ValueError(f"key={key!r} needs a reference; wrap the metric in Stitched(metric, reference=...)")

    def _extract_scalars(self, report: Report) -> Any:
        """Return the selected scalars of `report` as float64 tensors: one for a string ``key``, else a dict."""
        scalars = report.scalars
        keys = list(scalars) if self._options.key is None else self._keys
        if not scalars.keys() >= set(keys):
            self._check_keys()
        device = "cpu" if self.device.type == "mps" else self.device  # which has no float64
        values = torch.tensor([scalars[key] for key in keys], dtype=torch.float64, device=device)
        if isinstance(self._options.key, str):
            return values[0]
        return {self._options.prefix + key: value for key, value in zip(keys, values.unbind(), strict=True)}

    @property
    def tiers(self) -> tuple[str, ...]:
        """The names of the entries of ``tp``, ``fp`` and ``fn``."""
        layout = self._layout
        return tuple(layout.tiers(layout.counts(layout.make_empty_state())))

    @property
    def tp(self) -> Tensor:
        """This rank's true positives, one for each of ``tiers``."""
        return self._get_tier_counts("tp")

    @property
    def fp(self) -> Tensor:
        return self._get_tier_counts("fp")

    @property
    def fn(self) -> Tensor:
        return self._get_tier_counts("fn")

    def _get_tier_counts(self, name: str) -> Tensor:
        """Return this rank's count `name` (``tp``, ``fp`` or ``fn``) for each of ``tiers``."""
        pipeline, totals = self._count_locally()
        tiers = pipeline.layout.tiers(pipeline.layout.counts(totals.to(self.device)))
        if not tiers:
            raise AttributeError(name)
        return torch.stack([getattr(hits, name) for hits in tiers.values()])

    def plot(self: ScoringMetric[Any], val: Any = None, ax: Axes | None = None) -> tuple[Figure, Axes]:
        """Bars for a result of ``compute()`` (by default the current one), or lines for a list of them.

        Of several families only the main scalars are drawn. ``gtbench_torch.plots`` has the full figures.
        """
        val = self.compute() if val is None else val
        series = val if isinstance(val, Sequence) or (isinstance(val, Tensor) and val.dim()) else [val]
        only_key = self._keys[0] if self._options.key else "value"
        results = [result if isinstance(result, Mapping) else {only_key: result} for result in series]
        if not results:
            raise ValueError("val is empty; pass results of compute()")
        families = [family for family in self._layout.families if family is not self._layout.settings.decoding]
        headlines = (self._options.prefix + key for key in select_headline_keys([self._layout], self._keys))
        main_keys = [key for key in headlines if key in results[0]]
        return plot_scalars(results, main_keys if main_keys and len(families) > 1 else list(results[0]), ax)


class RowMetric(ScoringMetric[Key]):
    """A metric that scores each row as it arrives. `GeneStructureMetrics` describes the options."""

    #: False where the caller removes the padding of ``DistributedSampler`` itself.
    _detects_padding = True

    def update(
        self,
        preds: Tensor,
        target: Tensor,
        mask: Tensor | None = None,
        ids: Any = None,
        reverse: Any = None,
        dna: Dna | None = None,
    ) -> None:
        """Count a batch. After an error the totals are as they were.

        Args:
            preds: labels shaped like the target, or scores ``[B, C, L]`` or ``[B, L, C]``.
            target: labels ``[B, L]`` or ``[L]``; with ``class_dim``, also one-hot like the scores.
            mask: True or 1 where a position is scored.
            ids: an integer or a string for each row, to name it in the records. On several ranks, a row that
                ``DistributedSampler`` repeats counts once if it has an id.
            reverse: True for each row that is to be read from right to left.
            dna: the bases of each row, as for `Decoder`. Only a metric with a decoder reads them.
        """
        exclude_from_compilation(self._update)(preds, target, mask, ids, reverse, dna)

    def _add_batch(self, state: Tensor, *arguments: Any) -> list[Tensor]:
        pipeline = self._pipeline
        inputs = Arguments(*arguments)
        batch = pipeline.check_batch(state, inputs, may_synchronize=pipeline.settings.details)
        rows = self._boundary_rows
        if tracks_rows := self._detects_padding and is_distributed_run() and not self._is_synced:
            rows = track_batch(rows, batch, batch.ids or inputs.ids, len(self._records))
        records = pipeline.update(state, batch, self._should_defer_errors(state))
        if pipeline.decoder is not None:
            samples = self._sampler.sample_if_due(pipeline.decoder, batch)
            if state is not self._state and not is_distributed_run():  # `forward` returns this batch's results
                check_row_samples(pipeline.decoder, copy_to_host(samples))
            self._sampler.samples.extend(samples)
        if tracks_rows:
            self._set_boundary_rows(rows)
        return [] if records is None else [records.pack()]

    @functools.cached_property
    def _sampler(self) -> RowSampler:
        return RowSampler()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_sampler"}

    def reset(self) -> None:
        super().reset()
        vars(self).pop("_sampler", None)

    def _gather_state(self, with_records: bool) -> tuple[Tensor, list[Any]]:
        state, records = super()._gather_state(with_records)
        if self._pipeline.decoder is not None:
            with self._lock:
                samples = copy_to_host(self._sampler.samples)
            if (communicator := self._make_communicator()) is not None:
                samples = [batch for rank_samples in communicator.gather_objects(samples) for batch in rank_samples]
            check_row_samples(self._pipeline.decoder, samples)
        return state, records

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            rows = self._boundary_rows
            try:
                return super()._forward(*args, **kwargs)
            except BaseException:  # the batch was not merged into the state
                self._set_boundary_rows(rows)
                raise

    def _combine_rank_states(
        self, state: Tensor, records: Any, communicator: Communicator | None
    ) -> tuple[Tensor, list[Tensor]]:
        if communicator is None:
            return state.cpu(), records or []
        state, records, has_ambiguous_padding = gather_without_padding(
            self._counts_name, state, records, communicator, self._pipeline, self._boundary_rows
        )
        if has_ambiguous_padding:
            self._warnings.emit_warnings({"sampler padding": PADDING_WARNING}, communicator.group)
        return state, records


def exclude_from_compilation(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return `method` excluded from ``torch.compile``. As a decorator, ``disable`` would slow the import by 1 s."""
    return torch.compiler.disable(method) if torch.compiler.is_compiling() else method
