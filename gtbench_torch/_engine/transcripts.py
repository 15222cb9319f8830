"""Transcripts: a GT list of sections beside a predicted one."""

from __future__ import annotations

from .._ops.count.columns import Column, where
from .genes import GenePairs
from .intervals import Intervals, Range
from .tables import Tables

#: From best to worst.
CLASSES = (
    "exact",
    "boundary_shift_internal",
    "boundary_shift_terminal",
    "missing_segments",
    "extra_segments",
    "partial_overlap",
    "substitution",
    "no_overlap",
    "missed",
)
#: The first classes, whose sections correspond one to one.
ELIGIBLE_CLASSES = 3


class Transcripts:
    """A row for each sequence, or with ``genes`` for each GT gene. Those that are not ``present`` count for nothing."""

    def __init__(self, tables: Tables, genes: GenePairs | None) -> None:
        self._overlaps = overlaps = tables.overlaps
        gt_sections = tables.gt.sections
        pred_sections = tables.pred.sections
        gt_units: Intervals = tables.sequences if genes is None else genes.gt
        pred_units: Intervals = tables.sequences if genes is None else genes.pred
        self.gt = gt_sections.within(gt_units)
        pred_by_unit = pred_sections.within(pred_units)
        if genes is None:
            self.present = self.gt.size > 0
            self.pred = pred_by_unit
            self.pairs = overlaps.within(gt_units)
        else:
            self.present = genes.gt_kept
            self.pairs = genes.section_pairs.at(genes.gt_pair)
            self.pred = pred_by_unit.at(genes.pairs.pred).at(genes.gt_pair)
        first_in_sequence = gt_units.within(tables.sequences).first[tables.sequence_of(gt_units.table)]
        self.earlier_in_sequence = Range(first_in_sequence, gt_units.table.index)
        self.shared = self.pairs.sum(overlaps.equal)
        self.shared_introns = overlaps.shared_gaps(self.pairs)
        self.start_offset = pred_sections.start[self.pred.first] - gt_sections.start[self.gt.first]
        self.end_offset = pred_sections.end[self.pred.last] - gt_sections.end[self.gt.last]

        #: By overlap: its transcript, and whether it joins the k-th section of one list to the k-th of the other.
        self.of_pair = gt_units.holding(overlaps)
        self._rank = overlaps.gt - self.gt.first[self.of_pair]
        self._in_step = self._rank == overlaps.pred - pred_by_unit.first[pred_units.holding(overlaps)]
        self.eligible = (
            self.present & (self.gt.size == self.pred.size) & (self.pairs.sum(self._in_step) == self.gt.size)
        )

    @property
    def match_class(self) -> Column:
        """How each transcript is right or wrong, as an index into `CLASSES`."""
        rules = {
            "missed": self.pred.size == 0,
            "exact": self.eligible & (self.shared == self.gt.size),
            "boundary_shift_internal": self.eligible & ((self.start_offset | self.end_offset) == 0),
            "boundary_shift_terminal": self.eligible,
            "missing_segments": self.shared == self.pred.size,
            "extra_segments": self.shared == self.gt.size,
            "partial_overlap": self.shared > 0,
            "substitution": self.pairs.size > 0,
        }
        class_index = self.present.table.full(CLASSES.index("no_overlap"))
        for name, condition in reversed(rules.items()):  # the first rule that holds decides
            class_index = where(condition, CLASSES.index(name), class_index)
        return class_index

    @property
    def counterparts(self) -> Column:
        """For each overlap, whether its two sections correspond in an eligible transcript."""
        eligible_pairs: Range = self.pairs.only_if(self.eligible).at(self.of_pair)
        index = self._overlaps.table.index
        return self._in_step & (index >= eligible_pairs.first) & (index < eligible_pairs.stop)

    @property
    def terminal(self) -> tuple[Column, Column]:
        """For each overlap, whether its GT section is the first of its transcript, and whether it is the last."""
        return self._rank == 0, self._overlaps.gt == self.gt.last[self.of_pair]
