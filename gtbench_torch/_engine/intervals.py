"""Maximal intervals of runs: sequences, sections, overlaps and genes are all of this kind."""

from __future__ import annotations

from typing import NamedTuple

from .._ops.count.columns import Column, where


class Range(NamedTuple):
    """For each row of one table, the rows of another from ``first`` up to ``stop``."""

    first: Column
    stop: Column

    @property
    def size(self) -> Column:
        return self.stop - self.first

    @property
    def last(self) -> Column:
        return self.stop - 1

    def sum(self, values: Column) -> Column:
        return values.sum_between(self.first, self.stop)

    def at(self, rows: Column) -> Range:
        """Return the ranges at the indices `rows`; empty for index -1."""
        return Range(self.first[rows], self.stop[rows])

    def only_if(self, flag: Column) -> Range:
        """Return the same ranges, made empty where `flag` is false."""
        return Range(self.first, where(flag, self.stop, self.first))


class Intervals:
    """A table with a row for each maximal interval of runs that have ``flag``, which masked runs must not have."""

    def __init__(self, flag: Column, run_start: Column) -> None:
        self.flag = flag
        #: By run: an interval starts here; an interval ended just before.
        self.opens = flag > flag.previous()
        self.closes = flag < flag.previous()
        self.table = self.opens.select(sparse=True)
        self.runs = Range(self.table.source, self.closes.rows_as(self.table))
        #: The first position, and the one after the last.
        self.start = run_start[self.runs.first]
        self.end = run_start[self.runs.stop]
        #: In positions.
        self.length = self.end - self.start
        self._opened = self.opens.cumsum()

    def at(self, run: Column) -> Column:
        """Return the index of the interval that contains `run`, or else of the last one before it."""
        return self._opened[run] - 1

    def within(self, outer: Intervals) -> Range:
        """Return, for each of `outer`, the range of intervals that start in it."""
        return Range(self._opened[outer.runs.first - 1], self._opened[outer.runs.last])

    def flanks(self, flag: Column) -> tuple[Column, Column]:
        """Return `flag` at the run before each interval, and at the run after it."""
        return flag[self.runs.first - 1], flag[self.runs.stop]

    def holding(self, inner: Intervals) -> Column:
        """Return, for each of `inner`, the index of the interval that it starts in."""
        return self.at(inner.runs.first)


class Overlaps(Intervals):
    """The overlapping pairs of a GT and a predicted interval, from left to right."""

    def __init__(self, gt: Intervals, pred: Intervals, run_start: Column) -> None:
        super().__init__(gt.flag & pred.flag, run_start)
        self.gt, self.pred = gt.holding(self), pred.holding(self)
        self.of_gt, self.of_pred = self.within(gt), self.within(pred)
        #: Predicted minus GT.
        self.start_offset = pred.start[self.pred] - gt.start[self.gt]
        self.end_offset = pred.end[self.pred] - gt.end[self.gt]
        self.equal = (self.start_offset | self.end_offset) == 0
        #: The gaps that follow the two intervals are equal too.
        self.same_gap = (self.end_offset == 0) & (gt.start[self.gt + 1] == pred.start[self.pred + 1])

    def shared_gaps(self, pairs: Range) -> Column:
        """Return the number of introns that two transcripts share, from the `pairs` of their sections."""
        return self.same_gap.sum_between(pairs.first, pairs.last.max(pairs.first))
