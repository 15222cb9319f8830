"""Detect whether two ranks, or the workers of one loader, yielded the same rows."""

from __future__ import annotations

import hashlib
import numbers
from collections import Counter
from typing import Any

import torch

from .._engine.rows import to_row_values, validate_row_ids
from ..metrics._metric import ScoringMetric
from ..metrics._stitched import Stitched


class Fingerprint:
    """An order-independent digest of row ids and targets. It excludes padding, and predictions, which may be random."""

    def __init__(self) -> None:
        self._rows: Counter[tuple[Any, ...]] = Counter()
        #: Whether a row was seen that a metric would count twice.
        self.counts_repeats = False
        #: Whether a row had an id or more than one label. Rows without either are often alike.
        self.telling = False

    def add(self, group: str, metric: ScoringMetric[Any], arguments: dict[str, Any]) -> None:
        """Record the rows in `arguments`, after a successful update of `metric`."""
        if isinstance(metric, Stitched):
            starts = torch.as_tensor(arguments["starts"], device="cpu").view(-1).tolist()
            ids = arguments["ids"]
            is_scalar_id = isinstance(ids, str | numbers.Integral)
            ids = [ids] * len(starts) if is_scalar_id else to_row_values("ids", ids, len(starts))
            self._rows.update((group, str(name), start) for name, start in zip(ids, starts, strict=True))
            return
        pipeline = metric._pipeline
        _, target, mask = pipeline.arrange_inputs(arguments["preds"], arguments["target"], arguments.get("mask"))
        labels = target.float().argmax(-1) if target.dim() == 3 else target.long()
        scored = torch.ones_like(labels, dtype=torch.bool) if mask is None else mask.to(labels.device) != 0
        if pipeline.settings.ignore_index is not None:
            scored &= labels != pipeline.settings.ignore_index
        weights = torch.arange(1, labels.shape[1] + 1, device=labels.device) * 0x2545F4914F6CDD1D
        weights = (weights ^ (weights >> 29)) * 0x5851F42D4C957F2D
        row_hashes = ((labels + 1) * scored * weights).sum(1).tolist()
        ids = validate_row_ids(arguments["ids"], len(row_hashes)) if "ids" in arguments else [None] * len(row_hashes)
        self._rows.update((group, name, row_hash) for name, row_hash in zip(ids, row_hashes, strict=True))
        self.counts_repeats = True
        if not self.telling:
            changes = (labels[:, 1:] != labels[:, :-1]) & scored[:, 1:] & scored[:, :-1]
            self.telling = "ids" in arguments or bool(changes.any())

    def compute_digest(self) -> str:
        return hashlib.sha256("\n".join(sorted(map(repr, self._rows.items()))).encode()).hexdigest()

    def are_all_rows_repeated(self, factor: int) -> bool:
        """Return whether `factor` exceeds 1 and divides the occurrence count of every row."""
        return factor > 1 and all(count % factor == 0 for count in self._rows.values())
