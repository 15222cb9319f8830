"""Dispatch the rows that a step returns to their metrics, each row once."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from .._engine.rows import check_length, to_row_values
from ..distributed import EvalSampler
from ..metrics._metric import ScoringMetric
from ..metrics._stitched import Stitched
from ._fingerprint import Fingerprint
from ._packages import CombinedLoader

Metrics = Mapping[str, ScoringMetric[Any]]

#: The name of the metric of a callback that has only one.
UNNAMED = ""
_USE_EVAL_SAMPLER = "give the loader a gtbench_torch.distributed.EvalSampler, which makes no repeats"


class Feed:
    """One loader's epoch on one rank, without the sample that a ``DistributedSampler`` repeats on some ranks.

    ``name`` is the loader's key where the loaders are a dict. Several feeds may share their ``metrics``.
    """

    #: Whether a step must return a target for a metric that has no reference.
    _needs_truth = True

    def __init__(self, metrics: Metrics, loader: Any, name: Any, step: str) -> None:
        self.metrics = metrics
        self.loader = loader
        self._name = name
        self._step = step
        #: The outputs that `update` takes, by the group, the step's keys, and which of those were None.
        self._taken: dict[tuple[Any, ...], list[str]] = {}
        #: The names of the metrics that got rows, and the number of batches for which the step returned None.
        self.fed: set[str] = set()
        self.skipped = 0
        #: The keys that the step returned, and the first error that a batch raised.
        self.returned: set[str] = set()
        self.fault: Exception | None = None
        self.batches_done = 0
        #: Set if the sampler does not guarantee that the ranks get disjoint rows.
        self.fingerprint: Fingerprint | None = None

        batch_sampler = getattr(loader, "batch_sampler", None)
        sampler: Any = getattr(loader if batch_sampler is None else batch_sampler, "sampler", None)
        self.sampler = sampler
        in_order = batch_sampler is None or type(batch_sampler) is BatchSampler
        #: Whether the loader's length is exact. That of a stream or of a custom sampler may be an estimate.
        self.has_exact_length = in_order and (
            type(sampler) in (SequentialSampler, RandomSampler) or isinstance(sampler, DistributedSampler)
        )
        self._batch_size = batch_sampler.batch_size if batch_sampler is not None and in_order else 1
        self._samples: int | None = None
        self._indices: list[int] | None = None
        row_metrics = [metric for metric in metrics.values() if not isinstance(metric, Stitched)]
        # A metric's default row ids differ from the dataset indices if rows are split among ranks or groups.
        indexed_sampler_types = (
            (DistributedSampler,) if UNNAMED in metrics else (DistributedSampler, EvalSampler, SequentialSampler)
        )
        if (
            in_order
            and type(sampler) in indexed_sampler_types
            and any(metric._pipeline.settings.details for metric in row_metrics)
        ):
            self._indices = list(sampler)
        if row_metrics and isinstance(sampler, DistributedSampler) and not isinstance(sampler, EvalSampler):
            size = len(sampler.dataset)  # type: ignore[arg-type]
            if sampler.total_size > size:
                if not in_order:
                    raise ValueError(
                        f"{type(batch_sampler).__name__} hides which samples are repeats; {_USE_EVAL_SAMPLER}"
                    )
                # The padding samples come last.
                self._samples = len(sampler)
                self._own_samples = len(range(sampler.rank, size, sampler.num_replicas))

    def add(self, outputs: Any, batch_index: int) -> None:
        """Update each group's metric with its rows of `outputs`, or count the batch as skipped if that is None."""
        self.batches_done = batch_index + 1
        if outputs is None:
            self.skipped += 1
            return
        groups = self._resolve_groups(outputs)
        for group in (groups,) if isinstance(groups, str) else dict.fromkeys(groups):
            metric = self.metrics[group]
            arguments = self._extract_arguments(group, outputs)
            if not arguments:
                continue
            if self.fingerprint or self._samples is not None or self._indices or not isinstance(groups, str):
                arguments = self._select_group_rows(group, groups, arguments, batch_index * self._batch_size)
            if arguments:
                metric.update(**arguments)
                self.fed.add(group)
                if self.fingerprint:
                    self.fingerprint.add(group, metric, arguments)

    def _select_group_rows(
        self, group: str, groups: str | list[str], arguments: dict[str, Any], first_sample: int
    ) -> dict[str, Any]:
        """Return `arguments` for the non-padding rows of `group`, or an empty dict if there are none.

        `first_sample` is the index of the batch's first sample in this rank's epoch.
        """
        metric = self.metrics[group]
        row_count = _count_batch_rows(metric, arguments)
        rows = list(range(row_count))
        if not isinstance(groups, str):
            check_length("groups", groups, row_count)
            rows = [row for row in rows if groups[row] == group]
        if not isinstance(metric, Stitched):  # to which a repeated window adds nothing
            if len(indices := (self._indices or [])[first_sample : first_sample + self._batch_size]) == row_count:
                arguments = {"ids": indices, **arguments}
            unpadded_count = self._count_unpadded_rows(first_sample, row_count)
            rows = [row for row in rows if row < unpadded_count]
        if not rows:
            return {}
        if len(rows) == row_count:
            return arguments
        return {name: _select_argument_rows(name, value, rows, row_count) for name, value in arguments.items()}

    def _resolve_groups(self, outputs: Any) -> str | list[str]:
        """Return the group name for the batch `outputs`, or a list with one per row."""
        if UNNAMED in self.metrics or not isinstance(outputs, Mapping):  # a non-mapping raises in `_check_keys`
            return next(iter(self.metrics))
        known = f"the callback has metrics for {list(self.metrics)}"
        if (groups := outputs.get("groups")) is None:
            if self._name in self.metrics:
                return self._name
            loader = "a loader has no name" if self._name is None else f"a loader is named {self._name!r}"
            raise ValueError(
                f"{loader}, and {known}; give the loaders as a dict with those names, "
                f"or let {self._step} return 'groups', with one of them for each row"
            )
        if not isinstance(groups, str):
            groups = to_row_values("groups", groups, len(groups) if _is_per_row(groups) else 1)
        for group in [groups] if isinstance(groups, str) else groups:
            if not isinstance(group, str) or group not in self.metrics:
                raise ValueError(f"{self._step} returned the group {group!r}, but {known}")
        if not groups:
            check_length("groups", groups, len(outputs.get("preds", ())))
        return groups

    def _extract_arguments(self, group: str, outputs: Any) -> dict[str, Any]:
        """Return the entries of `outputs` that the ``update`` of `group` accepts."""
        output_mapping = outputs if isinstance(outputs, Mapping) else {}
        keys = group, *output_mapping, *[value is None for value in output_mapping.values()]
        if keys not in self._taken:
            self._taken[keys] = self._check_keys(group, outputs)
            self.returned.update(str(key) for key, value in output_mapping.items() if value is not None)
        arguments = {name: outputs[name] for name in self._taken[keys]}
        for name, value in arguments.items():
            if type(value) is not Tensor and hasattr(value, "full_tensor"):
                raise ValueError(f"{self._step} returned {name!r} as a DTensor; return its full_tensor()")
        return arguments

    def _check_keys(self, group: str, outputs: Any) -> list[str]:
        """Return the keys of `outputs` to pass to ``update``. Raise ValueError if one is missing or misspelled."""
        parameters = _get_update_parameters(type(self.metrics[group]))
        step = self._step
        required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
        if self._needs_truth and self.metrics[group]._pipeline.settings.levels is None and "target" not in required:
            required.insert(1, "target")
        if not isinstance(outputs, Mapping) or any(outputs.get(name) is None for name in required):
            actual = type(outputs).__name__
            if isinstance(outputs, Mapping):
                actual = f"the keys {[key for key, value in outputs.items() if value is not None]}"
            raise ValueError(
                f"{step} must return a dict with {', '.join(map(repr, required))} (and, if needed, "
                f"{', '.join(repr(name) for name in parameters if name not in required)}), but it returned {actual}"
            )
        for name, key in itertools.product([*parameters, *(() if group == UNNAMED else ("groups",))], outputs):
            if name not in outputs and key in (f"{name}s", name.removesuffix("s"), f"attention_{name}"):
                raise ValueError(f"{step} returned {key!r}, which would be ignored; call it {name!r}")
        return [name for name in parameters if outputs.get(name) is not None]

    def _count_unpadded_rows(self, first_sample: int, row_count: int) -> int:
        """Return how many of the `row_count` rows from sample `first_sample` precede the sampler's padding."""
        if self._samples is None:
            return row_count
        samples = min(self._batch_size, self._samples - first_sample)
        remaining_count = self._own_samples - first_sample
        if row_count != samples and samples > 1:
            raise ValueError(
                f"{self._step} returned {row_count} rows for {samples} samples, so repeats cannot be told; "
                f"{_USE_EVAL_SAMPLER}"
            )
        return row_count if remaining_count >= samples else remaining_count


def list_named_loaders(loaders: Any) -> list[tuple[Any, Any]]:
    """Return (dict key or None, loader) pairs for `loaders`, in the order of ``dataloader_idx``."""
    named = loaders.items() if isinstance(loaders, Mapping) else [(None, loaders)]
    return [(name, loader) for name, part in named for loader in CombinedLoader(part).flattened]


@functools.cache
def _get_update_parameters(metric_class: type[ScoringMetric[Any]]) -> dict[str, inspect.Parameter]:
    return dict(list(inspect.signature(metric_class.update).parameters.items())[1:])


def _count_batch_rows(metric: ScoringMetric[Any], arguments: dict[str, Any]) -> int:
    preds = arguments["preds"]
    if "target" in arguments:
        return len(metric._pipeline.arrange_inputs(preds, arguments["target"], None).target)
    return len(preds) if isinstance(preds, Tensor) and preds.dim() > 1 else 1


def _is_per_row(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0


def _select_argument_rows(name: str, value: Any, rows: list[int], row_count: int) -> Any:
    """Return the entries `rows` of the ``update`` argument `value`, which has `row_count` rows or is a scalar."""
    if not _is_per_row(value):
        return value
    if not isinstance(value, Tensor | np.ndarray):
        value = to_row_values(name, value, row_count)
        return [value[row] for row in rows]
    check_length(name, range(len(value)), row_count)
    if rows[-1] - rows[0] + 1 == len(rows):  # a view, as logits are large
        return value[rows[0] : rows[-1] + 1]
    return value[rows]
