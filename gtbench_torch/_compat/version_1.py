"""The reference and the epoch that give a `Stitched` state of version 1 the results that it had."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from .._engine.coordinates import Rows
from .._engine.levels import Tolerance
from .._engine.records import SEQUENCES, Records
from .._labels import LabelConfig
from .._matching.omitted_genes import GeneSet
from .._matching.reference import Reference
from .._warning_categories import AnnotationWarning
from ..data._annotation import Annotation
from ..data._predictions import PredictedGenes
from ..metrics._pipeline import Pipeline
from ..metrics._stitched.epoch import Epoch
from ..metrics._stitched.records import Record, ReferenceBases, Truth
from .annotations import find_legacy_tables


class LegacyReference(Reference):
    """A reference for the levels only. They compare complete transcripts, even parts that the labels cannot hold."""

    def _prepare_annotations(self) -> tuple[Annotation, Annotation]:
        return self.annotation, self.annotation

    def replace_targets(
        self, runs: np.ndarray, rows: Rows, genes: PredictedGenes, tolerance: Tolerance, found: np.ndarray | None
    ) -> tuple[np.ndarray, GeneSet]:
        """Return `runs` unchanged, and no omitted genes: the families score the windows' targets."""
        no_indices = np.zeros(0, dtype=np.int64)
        return runs, GeneSet(self.isoforms, no_indices, no_indices)


def generate_legacy_references(annotation: Annotation, config: LabelConfig) -> Iterator[LegacyReference]:
    """Yield each reference that release b3eaaee may have made of the source of `annotation`, the most likely first."""
    for table in find_legacy_tables(annotation) or [annotation.table]:
        yield LegacyReference(annotation.copy_with(table=table), config)


def select_legacy_reference(reference: Reference) -> LegacyReference:
    """Return the most likely legacy form of `reference`, with a warning if it is uncertain."""
    annotation = reference.annotation
    if len(find_legacy_tables(annotation)) != 1:
        warnings.warn(
            f"the loaded state has version 1, and it is unknown which pseudogenes and trans-spliced transcripts of "
            f"{annotation.source} its reference had, so its levels may differ from the stored ones; pass as reference= "
            "the path of a file with exactly its transcripts, or call reset()",
            AnnotationWarning,
            stacklevel=2,
        )
    return next(generate_legacy_references(annotation, reference.config))


class LegacyEpoch(Epoch):
    """An epoch that scores the windows' targets, and whose windows may have been decoded one by one."""

    def __init__(self, pipeline: Pipeline, state: Tensor, records: Sequence[Record]) -> None:
        super().__init__(pipeline, state, [record for record in records if not isinstance(record, ReferenceBases)])

    @property
    def _is_target_replaced(self) -> bool:
        return False

    def count(self, device: torch.device) -> tuple[Tensor, list[Records]]:
        if (self.index.windows.truth == Truth.REFERENCE).any():
            raise ValueError(
                "a loaded state of version 1 scores the windows' targets; pass target=, or reset() it first"
            )
        totals, parts = super().count(device)
        if (stage := self.pipeline.settings.decoding) is not None:
            label_spans = [record.to_spans() for record in self._windows if not record.windows.class_count.any()]
            self.pipeline.layout.counters(totals, stage)["bare_joins"].fill_(_count_abutting_windows(label_spans))
        return totals, parts


def _count_abutting_windows(parts: list[Records]) -> int:
    """Count the positions at which two windows in `parts` are adjacent and no other window spans both."""
    spans_by_strand = collections.defaultdict(list)
    for part in parts:
        columns = (part.tables[SEQUENCES][name].tolist() for name in ("row", "row_reversed", "reverse", "start", "end"))
        for row, row_reversed, reverse, start, end in zip(*columns, strict=True):
            if reverse == row_reversed:  # a track's second strand has the same joins
                spans_by_strand[part.ids[row], reverse].append((start, end))
    join_count = 0
    for spans in spans_by_strand.values():
        starts, ends = np.array(sorted(spans)).T
        join_count += int((np.maximum.accumulate(ends)[:-1] == starts[1:]).sum())
    return join_count
