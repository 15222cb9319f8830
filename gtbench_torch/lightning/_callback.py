"""`GeneStructureCallback`: feed each step's outputs to fresh metrics, and log their results at the epoch's end."""

from __future__ import annotations

import itertools
import statistics
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._compat import metrics as earlier_pickles
from .._errors import validate_integer
from .._public import public
from .._report import Report
from .._warning_categories import CallbackWarning
from ..data import Annotation
from ..metrics._metric import RowMetric, ScoringMetric
from ..metrics._stitched import Stitched
from ._epoch import EpochResult, build_epoch_results
from ._feed import UNNAMED, Feed, list_named_loaders
from ._logging import check_loggers, log_scalars, remove_logged_values, send_figures
from ._packages import LightningModule, Trainer
from ._predict import PredictEpoch
from ._ranks import Outcome, Ranks
from ._resume import WholeEpochs
from ._workers import ReceivesFromWorkers, is_worker

_MACRO = "macro"


@public("gtbench_torch.lightning")
class GeneStructureCallback(WholeEpochs, ReceivesFromWorkers):
    """Scores what ``validation_step`` and ``test_step`` return, and logs it under ``val/`` and ``test/``.

    A step returns ``{"preds": ..., "target": ...}``, and any further arguments of the metric's ``update``, or None to
    leave its batch out. ``metric`` is only a template: each stage and loader gets a fresh copy in each epoch.
    With ``figures_every_n_epochs``, rank 0 also sends every figure that applies to TensorBoard or Weights & Biases.

    A dict of metrics, such as ``{"ath": m1, "osa": m2}``, scores each row with the metric that the step's ``"groups"``
    names for it, or else with that of its loader's name. It logs ``val/ath/...``, and the mean as ``val/macro/...``.

    Under ``trainer.predict``, a `Stitched` metric takes the windows of a ``predict_step`` that returns a dict with
    ``"preds"``, ``"ids"`` and ``"starts"``, for `predictions`. It ignores targets and its reference, and logs nothing.

    Attributes:
        reports: the last `Report` of each stage and loader or group, under ``"val"``, ``"test/dataloader_idx_1"``,
            ``"val/ath"`` and so on.
        report: the last of them.
    """

    #: The topics of the emitted warnings, and the groups in the macro average of the current fit.
    _warned: frozenset[str] = frozenset()
    _fitted_groups: list[str] | None = None
    #: Whether the current ``trainer.predict`` has yet to decode its genes, and its epoch once that has started.
    _awaits_genes = False
    _predicting: PredictEpoch | None = None

    def __init__(
        self,
        metric: ScoringMetric[Any] | Mapping[str, ScoringMetric[Any]],
        *,
        figures_every_n_epochs: int | None = None,
    ) -> None:
        if (
            figures_every_n_epochs is not None
            and validate_integer("figures_every_n_epochs", figures_every_n_epochs) < 1
        ):
            raise ValueError(f"figures_every_n_epochs must be at least 1, or None, not {figures_every_n_epochs}")
        self._figure_period = figures_every_n_epochs
        self._templates = _validate_templates(metric)
        self._feeds: list[Feed] = []
        self._stitched: dict[str, Stitched[Any]] = {}
        self.reports: dict[str, Report] = {}
        self.report: Report | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(earlier_pickles.migrate_callback_attributes(state))

    @property
    def _report_keys_by_group(self) -> dict[str, dict[str, str]]:
        """For each group, what is logged, without stage, group and loader, and the report's key for each."""
        return {group: template.keys_by_name for group, template in self._templates.items()}

    def predictions(self, group: str | None = None) -> Annotation:
        """Return the predicted genes of the epoch and loader that gave ``report``. Every rank must call it.

        After ``trainer.predict`` on windows, they are those of all its loaders. With a dict of metrics, they are those
        of the last epoch of ``group``.
        """
        return self.last_metric(group).predictions()

    def last_metric(self, group: str | None = None) -> Stitched[Any]:
        """Return the `Stitched` metric of the last epoch of ``group``. With ``keep_scores`` it supports ``tune``."""
        name = UNNAMED if group is None else group
        if name not in self._templates:
            choice = "no group" if UNNAMED in self._templates else f"one of the groups {list(self._templates)}"
            raise ValueError(f"this callback takes {choice}, not {group!r}")
        if not isinstance(self._templates[name], Stitched):
            raise ValueError("only a Stitched metric keeps the predicted genes; wrap the metric in Stitched")
        if name not in self._stitched:
            raise ValueError(
                "no validation or test epoch has ended with such rows; call trainer.validate() first, or "
                "trainer.predict() with a predict_step that returns a dict with 'preds', 'ids' and 'starts'"
            )
        return self._stitched[name]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._fitted_groups = None
        self._awaits_genes = stage == "predict" and any(
            isinstance(template, Stitched) for template in self._templates.values()
        )
        if self._figure_period:
            check_loggers(trainer)
        for other in _get_scoring_callbacks(trainer):
            if other is not self and (duplicate_names := self._get_logged_names() & other._get_logged_names()):
                raise ValueError(
                    f"two callbacks log {min(duplicate_names)!r}, and Lightning would average them; "
                    "give one metric a prefix="
                )

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._awaits_genes:  # Lightning runs no epoch on a rank without a batch, and the others wait for this one
            self.on_predict_epoch_start(trainer, pl_module)
            self.on_predict_epoch_end(trainer, pl_module)
        if not is_worker(trainer):
            return
        header = self.reports, self.report, self._warned, list(self._stitched)
        contents = itertools.chain([header], *(metric.export_state() for metric in self._stitched.values()))
        if trainer.local_rank == 0:
            self._send_to_original(trainer, contents)
        for _ in contents:  # the other ranks take part in sending it
            pass

    def _receive(self, contents: Iterator[Any]) -> None:
        self.reports, self.report, self._warned, groups = next(contents)
        for group in groups:
            self._store_last_metric(group, metric := make_fresh_metric(self._templates[group], torch.device("cpu")))
            metric.import_state(contents)
            # It holds the windows of all ranks, and may be copied to the workers of a later call.
            metric.distributed_available_fn = _never

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_epoch_start(trainer, pl_module)
        self._start_epoch(trainer, trainer.val_dataloaders, trainer.num_val_batches, "validation_step")

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_test_epoch_start(trainer, pl_module)
        self._start_epoch(trainer, trainer.test_dataloaders, trainer.num_test_batches, "test_step")

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int | None = None,
    ) -> None:
        # The sanity check is scored to raise input errors early. Its result is discarded.
        self._dispatch_batch(trainer, outputs, batch_idx, dataloader_idx)

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int | None = None,
    ) -> None:
        self._dispatch_batch(trainer, outputs, batch_idx, dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish_epoch("val", trainer, pl_module)
        super().on_validation_epoch_end(trainer, pl_module)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish_epoch("test", trainer, pl_module)

    def on_predict_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._awaits_genes:
            self._predicting = PredictEpoch(trainer, self._make_epoch_metrics(trainer))

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._predicting is not None:
            self._predicting.add(outputs, batch_idx, dataloader_idx)

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._predicting is not None:
            for group, metric in self._predicting.finish().items():
                self._store_last_metric(group, metric)
        self._awaits_genes = False
        self._predicting = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Free the scores of the interrupted epoch, as the process may continue, for example in a notebook."""
        feeds = self._feeds + (self._predicting.feeds if self._predicting else [])
        self._feeds = []
        self._awaits_genes = False
        self._predicting = None
        self._free_scores(feeds)

    def _store_last_metric(self, group: str, metric: Stitched[Any]) -> None:
        """Store `metric` as the last one of `group`, and detach the previous metric's scores from its reports."""
        previous = self._stitched.get(group)
        self._stitched[group] = metric
        if previous is not None and previous is not metric and previous._keeps_scores:
            previous._release_score_lookups()

    def _free_scores(self, feeds: list[Feed]) -> None:
        """Reset the `Stitched` metrics of `feeds` that are not stored, as a traceback may still reference them."""
        for metric in (metric for feed in feeds for metric in feed.metrics.values()):
            if isinstance(metric, Stitched) and not any(metric is kept for kept in self._stitched.values()):
                metric.reset()

    def _make_epoch_metrics(self, trainer: Trainer) -> dict[str, ScoringMetric[Any]]:
        return {
            group: make_fresh_metric(metric, trainer.lightning_module.device)
            for group, metric in self._templates.items()
        }

    def _get_logged_names(self) -> set[str]:
        if UNNAMED in self._report_keys_by_group:
            return set(self._report_keys_by_group[UNNAMED])
        return {
            f"{prefix}/{name}"
            for group, names in self._report_keys_by_group.items()
            for name in names
            for prefix in (group, _MACRO)
        }

    def _start_epoch(self, trainer: Trainer, loaders: Any, batch_counts: list[int | float], step_name: str) -> None:
        """Create a `Feed` with fresh metrics for each of `loaders`. Groups share their metrics between loaders."""
        shared = None if UNNAMED in self._templates else self._make_epoch_metrics(trainer)
        self._feeds = [
            Feed(shared or self._make_epoch_metrics(trainer), loader, name, step_name)
            for name, loader in list_named_loaders(loaders)
        ]
        self._ranks = Ranks(trainer, self._feeds, batch_counts)

    def _dispatch_batch(self, trainer: Trainer, outputs: Any, batch_index: int, loader_index: int | None) -> None:
        if loader_index is None and len(self._feeds) > 1:
            raise ValueError(
                "the callback scores each loader apart; pass a list, or a CombinedLoader in 'sequential' mode"
            )
        self._ranks.add(self._feeds[loader_index or 0], outputs, batch_index, trainer.strategy)

    def _finish_epoch(self, stage: str, trainer: Trainer, module: LightningModule) -> None:
        feeds = self._feeds
        ranks = self._ranks
        self._feeds = []
        del self._ranks  # it holds the loaders, which may not pickle
        try:
            self._score_epoch(stage, trainer, module, feeds, ranks)
        finally:
            self._free_scores(feeds)

    def _score_epoch(
        self, stage: str, trainer: Trainer, module: LightningModule, feeds: list[Feed], ranks: Ranks
    ) -> None:
        """Synchronize the ranks, and log the result of each loader or group, and the macro average."""
        outcomes = ranks.gather_outcomes(is_partial=trainer.sanity_checking)
        results = build_epoch_results(stage, feeds, outcomes)
        for result in results:
            if ranks.is_redundant_rank(result.metric):
                result.metric.reset()
            if trainer.sanity_checking and result.has_rows:
                result.metric.validate_partial_results()
        self._warn_of_outputs(stage, trainer, outcomes)
        if trainer.sanity_checking:
            return
        groups = [result.group for result in results if result.has_rows and result.group != UNNAMED]
        if groups and trainer.state.fn == "fit":
            self._check_same_groups(groups)
        scores = []
        for result in results:
            if result.has_rows:
                scores.append(self._publish_result(module, result))
            else:
                self._clear_stale_result(stage, trainer, result)
        if UNNAMED in self._templates:
            return
        remove_logged_values(
            trainer, [f"{stage}/{_MACRO}/{name}" for names in self._report_keys_by_group.values() for name in names]
        )
        if scores:
            common = [name for name in scores[0] if all(name in values for values in scores)]
            means = {name: statistics.fmean(values[name] for values in scores) for name in common}
            log_scalars(module, {f"{stage}/{_MACRO}/{name}": mean for name, mean in means.items()})

    def _check_same_groups(self, groups: list[str]) -> None:
        self._fitted_groups = self._fitted_groups or groups
        if groups != self._fitted_groups:
            raise ValueError(
                f"this validation has rows of {groups}, and an earlier one of {self._fitted_groups}, so their means "
                f"in val/{_MACRO} cannot be compared; validate on the same groups each time, as unshuffled loaders do"
            )

    def _warn_of_outputs(self, stage: str, trainer: Trainer, outcomes: list[list[Outcome]]) -> None:
        """Warn about unused step outputs and skipped batches in `outcomes`."""
        returned = {key for loader_outcomes in outcomes for outcome in loader_outcomes for key in outcome.returned}
        templates = [item for callback in _get_scoring_callbacks(trainer) for item in callback._templates.items()]
        if "starts" in returned and not any(isinstance(template, Stitched) for _, template in templates):
            cause = "the step returned 'starts', but each window is scored alone"
            self._warn_once(trainer, "starts", f"{cause}; to join them, wrap the metric in Stitched")
        if "groups" in returned and all(group == UNNAMED for group, _ in templates):
            cause = "the step returned 'groups', but all rows are scored together"
            self._warn_once(trainer, "groups", f"{cause}; to part them, give the callback a dict of metrics")
        for index, loader_outcomes in enumerate(outcomes):
            skipped = sum(outcome.skipped for outcome in loader_outcomes)
            is_fed = any(outcome.fed for outcome in loader_outcomes)
            if skipped and not (is_fed and trainer.sanity_checking):  # a sanity check's count is partial
                description = f"{skipped} of the batches" if is_fed else "every batch"
                message = f"{stage}: the step returned None for {description} of loader {index}; not scored"
                self._warn_once(trainer, f"None {stage} {index} {is_fed}", message)

    def _warn_once(self, trainer: Trainer, topic: str, message: str) -> None:
        """Emit `message` on rank 0, once per `topic` for all callbacks of `trainer`."""
        if trainer.is_global_zero and not any(
            topic in callback._warned for callback in (self, *_get_scoring_callbacks(trainer))
        ):
            warnings.warn(message, CallbackWarning, stacklevel=1)
        self._warned |= {topic}

    def _clear_stale_result(self, stage: str, trainer: Trainer, result: EpochResult) -> None:
        """Remove the previous epoch's report and logged values for a `result` without rows."""
        name = result.key_prefix + result.suffix
        self.reports.pop(name, None)
        remove_logged_values(
            trainer, [f"{result.key_prefix}/{key}{result.suffix}" for key in self._report_keys_by_group[result.group]]
        )
        if result.group != UNNAMED:
            self._warn_once(trainer, name, f"{stage}: {result.group!r} got no rows, so {stage}/{_MACRO} leaves it out")
        elif not result.has_batches:
            self._warn_once(trainer, name, f"{name}: the loader gave no batch, so nothing is logged")

    def _publish_result(self, module: LightningModule, result: EpochResult) -> dict[str, float]:
        """Compute, store, log and plot the synchronized report of `result`, and return its logged scalars."""
        group = result.group
        metric = result.metric
        key_prefix = result.key_prefix
        suffix = result.suffix
        self.report = self.reports[key_prefix + suffix] = report = metric.report_with_diagnostics()
        if isinstance(metric, Stitched):
            metric.drop_scores()
            self._store_last_metric(group, metric)
        values = report.scalars
        scalars = {name: values[key] for name, key in self._report_keys_by_group[group].items()}
        log_scalars(module, {f"{key_prefix}/{name}{suffix}": value for name, value in scalars.items()})
        if self._figure_period:
            send_figures(module.trainer, self._figure_period, report, f"{key_prefix}/{metric._options.prefix}", suffix)
        return scalars


def _get_scoring_callbacks(trainer: Trainer) -> list[GeneStructureCallback]:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return [callback for callback in callbacks if isinstance(callback, GeneStructureCallback)]


def _validate_templates(metric: Any) -> dict[str, ScoringMetric[Any]]:
    """Return `metric` as a dict of templates by group, or raise ValueError for an invalid name or metric."""
    templates = dict(metric) if isinstance(metric, Mapping) else {UNNAMED: metric}
    if not templates:
        raise ValueError("the dict of metrics is empty; give one for each species or other group")
    for name, template in templates.items():
        if isinstance(metric, Mapping) and (not isinstance(name, str) or name in (UNNAMED, _MACRO)):
            raise ValueError(f"a metric cannot be named {name!r}; use a string that is not empty, and not {_MACRO!r}")
        if not isinstance(template, ScoringMetric):
            raise ValueError(f"metric must be one of gtbench_torch, not {type(template).__name__}")
        template._check_keys()
    return templates


def make_fresh_metric(template: ScoringMetric[Any], device: torch.device) -> Any:
    """Return a reset clone of `template` on `device`."""
    metric = template.clone()
    if metric.update_called:
        metric.reset()
    if isinstance(metric, RowMetric):
        metric._detects_padding = False  # `Feed` removes it, by the sampler's indices
    return metric if metric.device == device else metric.to(device)


def _never() -> bool:
    return False
