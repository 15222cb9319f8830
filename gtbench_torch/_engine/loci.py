"""Counters per locus, which the bootstrap resamples if there are few sequences.

A locus ends in background that all tracks share. The families recount complete sequences from their runs, and each
addition goes to the locus in which it occurs. So no locus boundary truncates a gene, and the loci sum to the totals.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from .._labels import Role, get_role_code
from .._limits import LIMITS
from .._ops.backends import choose_report_backend
from .._ops.count.columns import Column, ColumnTable, Program, add_to_totals
from .._ops.runs import get_run_code, get_run_start, make_masked_run, make_pair_code, shift_run_groups
from .counters import Counters
from .family import is_built_in
from .layout import StateLayout
from .records import RUNS, SEQUENCES, Records
from .statistics import Units, make_sequence_units
from .tables import Tables

#: With at least this many sequences, the bootstrap resamples sequences instead of loci.
MIN_RESAMPLED_SEQUENCES = 20
#: Above this count, as with the fragments of an untrained model, adjacent loci are merged.
_MAX_LOCUS_COUNT = 1 << 16
#: A run's locus index is stored above these bits, which suffice for the starts of 32 sequences of any length.
_RUN_BITS = 44


def get_locus_table_name(family: str) -> str:
    """Return the name of the table in which a `family` that is counted on the host keeps counts by interval.

    The table has the family's first counters. No locus boundary may fall inside one of its intervals.
    """
    return f"{family}.loci"


class ScoredRecords(NamedTuple):
    """One report's records, and the ``order`` in which its sequences pair up with those of any other."""

    layout: StateLayout
    records: Records
    order: Sequence[int]
    #: Replaces ``order`` if the reports are split into different sequences: each one's start on a shared global axis.
    global_starts: np.ndarray | None = None

    @property
    def lengths(self) -> np.ndarray:
        return self.records.tables[SEQUENCES]["end"] - self.records.tables[SEQUENCES]["start"]

    @property
    def offsets(self) -> np.ndarray:
        """The global start of each sequence, if they are concatenated in `order` with a gap after each."""
        if self.global_starts is not None:
            return self.global_starts
        padded_lengths = self.lengths[self.order] + 1
        return (np.cumsum(padded_lengths) - padded_lengths)[np.argsort(self.order)]

    def get_sequence_units(self) -> Units:
        """Return the counters of each sequence, in `order`, as resampling units."""
        return make_sequence_units(self.records.tables[SEQUENCES]["counts"][self.order], np.argsort(self.order))

    def get_global_runs(self) -> np.ndarray:
        """Return the packed runs, shifted to their global positions."""
        return shift_run_groups(self.records.tables[RUNS]["packed"], self.offsets, self.records.tables[SEQUENCES][RUNS])


def build_resampling_units(report: ScoredRecords) -> Units:
    """Return the resampling units of `report`: its loci, or else its sequences."""
    starts = find_locus_starts(report)
    return report.get_sequence_units() if starts is None else count_by_locus(report, starts)


def find_locus_starts(*reports: ScoredRecords) -> np.ndarray | None:
    """Return the global starts of the loci that all `reports` share, or None if their sequences are to be resampled."""
    first = reports[0]
    if first.global_starts is not None:  # the reports have different sequences
        edges = np.zeros(1, dtype=np.int64)
        return np.union1d(edges, _find_locus_boundaries(reports, edges))
    # With inferred introns, no background lies between a sequence's exons.
    if 0 < len(first.order) < MIN_RESAMPLED_SEQUENCES and not any(
        report.layout.settings.infer_introns for report in reports
    ):
        edges = np.sort(first.offsets)
        if len(boundaries := _find_locus_boundaries(reports, edges)):
            return np.union1d(edges, boundaries)
    return None


def _find_locus_boundaries(reports: Sequence[ScoredRecords], edges: np.ndarray) -> np.ndarray:
    """Return the global start of each locus of `reports` but a sequence's first, which starts at one of `edges`.

    From `_MAX_LOCUS_COUNT` loci on, only every k-th start is returned, which merges adjacent loci.
    """
    intervals = [interval for report in reports for interval in find_occupied_intervals(report)]
    starts, ends = (np.sort(np.concatenate(side)) for side in zip(*intervals, strict=True))
    locus_starts = starts[starts > np.append(-1, ends[:-1])]
    rank = (
        np.arange(len(locus_starts))
        - np.searchsorted(locus_starts, edges)[np.searchsorted(edges, locus_starts, side="right") - 1]
    )
    return locus_starts[(rank > 0) & (rank % (len(locus_starts) // _MAX_LOCUS_COUNT + 1) == 0)]


def find_occupied_intervals(report: ScoredRecords) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return pairs of global starts and ends that together cover all but the background of `report`."""
    runs = report.get_global_runs()
    background = get_role_code(report.layout.settings.config, Role.NONCODING)
    starts = get_run_start(runs)
    is_occupied = get_run_code(runs) != make_pair_code(background, background)
    ends = np.roll(starts, -1)
    ends[np.cumsum(report.records.tables[SEQUENCES][RUNS]) - 1] = report.offsets + report.lengths
    intervals = [(starts[is_occupied], ends[is_occupied])]
    for family in report.layout.families:
        if table := report.records.tables.get(get_locus_table_name(family.name)):
            offsets = report.offsets[table["sequence"]]
            intervals.append((offsets + table["start"], offsets + table["end"]))
    return intervals


def count_by_locus(report: ScoredRecords, starts: np.ndarray, family_name: str | None = None) -> Units:
    """Return the counters of `report` for the loci that begin at the global positions `starts`.

    With a `family_name`, the program counts that family alone, and the others' counters may be unknown.
    """

    def find_locus(positions: np.ndarray) -> np.ndarray:
        return np.searchsorted(starts, positions, side="right") - 1

    def locate(sequence: np.ndarray, start: np.ndarray) -> np.ndarray:
        return find_locus(offsets[sequence] + start)

    layout = report.layout
    offsets = report.offsets
    sequences = report.records.tables[SEQUENCES]
    program, is_per_sequence = _build_locus_program(layout, family_name)
    stops = np.cumsum(sequences[RUNS])
    runs = np.insert(report.get_global_runs(), stops, make_masked_run(offsets + report.lengths))
    stops += np.arange(1, len(stops) + 1)
    totals = torch.zeros(len(starts) * layout.width, dtype=torch.int64, device="cpu")
    chunks = np.split(runs, stops[:-1][np.diff(stops // LIMITS.locus_chunk_run_count) > 0])
    for chunk in chunks if program.steps else ():  # `LevelCounts` has no program steps
        choose_report_backend(len(runs)).count(
            program, torch.from_numpy(chunk | find_locus(get_run_start(chunk)) << _RUN_BITS), totals
        )
    rows = totals.numpy().reshape(len(starts), layout.width)
    for name, slots in layout.per_sequence.items():
        if table := report.records.tables.get(get_locus_table_name(name)):
            first_counters = slots.select_slots(rows)[:, : table["counts"].shape[1]]
            np.add.at(first_counters, locate(table["sequence"], table["start"]), table["counts"])

    # A per-sequence counter applies to a locus only if no sequence has target genes in several loci.
    background = get_role_code(layout.settings.config, Role.NONCODING)
    gene_locus_starts = starts[
        np.unique(find_locus(get_run_start(runs[get_run_code(runs) >= make_pair_code(background + 1, 0)])))
    ]
    is_multi_gene = (np.diff(np.searchsorted(np.sort(offsets), gene_locus_starts, side="right")) == 0).any()
    rows[:, is_per_sequence] = 0
    np.add.at(rows, np.ix_(find_locus(offsets), is_per_sequence), sequences["counts"][:, is_per_sequence])
    is_unknown = (is_per_sequence & is_multi_gene) | (rows.sum(0) != sequences["counts"].sum(0))
    return Units(rows, is_unknown, locate)


@functools.cache
def _build_locus_program(layout: StateLayout, family_name: str | None) -> tuple[Program, np.ndarray]:
    """Return the program that counts into one row per locus, and flags for the per-sequence counters of `layout`."""
    settings = layout.settings
    tagged = ColumnTable().source
    tables = Tables(settings.config, settings.infer_introns, settings.stop_codon, tagged & (1 << _RUN_BITS) - 1)

    def get_locus_column(table: ColumnTable) -> Column:
        return tagged >> _RUN_BITS if table.parent is None else get_locus_column(table.parent)[table.source]

    additions: list[Column] = []
    is_per_sequence = np.zeros(layout.width, dtype=bool)
    for family in (family for family in layout.families if family_name in (None, family.name)):
        counters = Counters(tables, guarded=not is_built_in(type(family)))
        slots = layout.per_sequence[family.name]
        family.count(tables, counters)
        for name, counter in counters.counters.items():
            offset = slots.first + slots.offsets[name]
            steps = []
            for weight, cell in counter.additions:
                row = get_locus_column(weight.table) * layout.width
                steps.append(add_to_totals(offset, weight, row if cell is None or counter.coarse else row + cell))
            if tables.sequences.table in Program(steps).tables:
                is_per_sequence[offset : offset + (1 if counter.coarse else counter.size)] = True
            else:
                additions += steps
    return Program(additions), is_per_sequence
