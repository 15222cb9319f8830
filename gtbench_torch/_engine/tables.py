"""The tables of one batch."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Literal

import numpy as np
import torch

from .._labels import EXONIC_ROLES, LabelConfig, Role, get_role_code, get_roles, get_scope_roles
from .._ops.backends import load_backend
from .._ops.count.columns import Column, ColumnTable, Program, where
from .._ops.runs import get_pred_code, get_run_start, get_target_code, make_pair_code, pack_run
from .intervals import Intervals, Overlaps
from .matching import greedy_match

StopCodon = Literal["exact", "either"]
STOP_CODON = 3
#: Each site is a change between two kinds of position.
SITES = {
    "start": ("other", "exon"),
    "end": ("exon", "other"),
    "donor": ("exon", "intron"),
    "acceptor": ("intron", "exon"),
}


class Track:
    """The target or the prediction. ``code`` is each run's role as ``get_role_code`` numbers it."""

    def __init__(self, code: Column, start: Column, config: LabelConfig) -> None:
        self.code = code
        self._start = start
        self._config = config
        self.in_scope = self.has(*get_scope_roles(config))
        self.sections = Intervals(self.in_scope, start)

    def has(self, *roles: Role | str) -> Column:
        """Flag the runs that have one of `roles`. Names are those of ``LabelConfig.label_names``."""
        names = self._config.label_names
        if unknown := [role for role in roles if isinstance(role, str) and role not in names]:
            raise ValueError(f"the labels have no role {unknown[0]!r}; choose from {', '.join(names)}")
        return _has_role(self.code, [Role[role] if isinstance(role, str) else role for role in roles], self._config)

    def site(self, name: str) -> Column:
        """Flag the runs that start at the site `name`: ``"start"``, ``"end"``, ``"donor"`` or ``"acceptor"``."""
        intron = self.code < 0
        for role in (Role.INTRON, Role.SPLICE_DONOR, Role.SPLICE_ACCEPTOR):
            intron |= self.has(role) if role in get_roles(self._config) else intron
        kinds = {"exon": self.in_scope, "intron": intron, "other": (self.code != 0) > (self.in_scope | intron)}
        before, after = SITES[name]
        return kinds[before].previous() & kinds[after]

    def with_role(self, role: Role | str) -> Intervals:
        return Intervals(self.has(role), self._start)


class Tables:
    """What `Family.count` counts: a batch's runs, and the intervals that they form.

    Positions lie on one axis for the whole batch. After ``infer_introns``, neighbouring runs may be alike
    in both tracks.
    """

    def __init__(
        self, config: LabelConfig, infer_introns: bool, stop_codon: StopCodon = "exact", runs: Column | None = None
    ) -> None:
        self.config = config
        #: Whether neighbouring runs may be alike in both tracks.
        self.is_relabelled = infer_introns or stop_codon == "either"
        packed = ColumnTable().source if runs is None else runs
        #: By run: its first position.
        self.start = get_run_start(packed)
        codes = [get_target_code(packed), get_pred_code(packed)]
        #: By run: it is not masked.
        self.scored = codes[0] != 0
        #: The length of each run that is scored. Undefined for a masked run.
        self.length = self.start.next() - self.start
        if infer_introns:
            codes = [self._infer_intron_codes(code) for code in codes]
        if stop_codon == "either":
            codes[1] = where(self._flag_discordant_stop_codons(codes), *codes)
        #: Each has ``sections`` and ``with_role(name)``, and by run the flags ``in_scope`` and ``has(*names)``.
        self.gt, self.pred = (Track(code, self.start, config) for code in codes)
        #: The `Intervals` of scored runs.
        self.sequences = self.intervals(self.scored)
        #: `Intervals` that also have ``gt``, ``pred``, ``equal``, ``start_offset`` and ``end_offset``.
        self.overlaps = Overlaps(self.gt.sections, self.pred.sections, self.start)

    def intervals(self, flag: Column) -> Intervals:
        """Return the maximal intervals of runs that have `flag`, which masked runs must not have."""
        return Intervals(flag, self.start)

    @functools.cached_property
    def matched(self) -> Column:
        """For each overlap, whether greedy matching accepts its pair of sections."""
        return greedy_match(self.overlaps, self.overlaps.length)

    @functools.cached_property
    def insertions(self) -> Intervals:
        """In scope in the prediction alone."""
        return self.intervals(self.pred.in_scope > self.gt.in_scope)

    @functools.cached_property
    def deletions(self) -> Intervals:
        """In scope in the target alone."""
        return self.intervals(self.gt.in_scope > self.pred.in_scope)

    def sequence_of(self, table: ColumnTable) -> Column:
        """Return the sequence index of each row of `table`."""
        if table.parent is None:
            return self.sequences.opens.cumsum() - 1
        return self.sequence_of(table.parent)[table.source]

    def is_scored(self, table: ColumnTable) -> Column:
        """Flag the rows of `table` whose source run is not masked."""
        return self.scored if table.parent is None else self.is_scored(table.parent)[table.source]

    def sequence_in_batch(self, table: ColumnTable) -> Column:
        """Like `sequence_of`, but numbered across all groups of a batch, and so no row of ``sequences``."""
        return self.sequence_of(table) + table.earlier_sequences

    def _flag_discordant_stop_codons(self, codes: list[Column]) -> Column:
        """Flags the runs of three bases by which one track's exon ends after the other's."""
        tracks = [Track(code, self.start, self.config) for code in codes]
        flags = []
        for short, long in (tracks, tracks[::-1]):
            between = long.in_scope > short.in_scope
            opens = short.site("end") & long.in_scope.previous()
            closes = long.site("end") > short.in_scope
            for runs in range(1, STOP_CODON + 1):  # both ends are changes, so the codon is one to three whole runs
                opens &= between.next(runs - 1)
                is_codon = opens & closes.next(runs) & (self.start.next(runs) - self.start == STOP_CODON)
                flags += [is_codon.previous(steps) for steps in range(runs)]
        # Through a scan, which a GPU stores. It would otherwise work all this out wherever a role is read.
        running = functools.reduce(Column.__or__, flags).cumsum()
        return running != running.previous()

    def _infer_intron_codes(self, code: Column) -> Column:
        """Return `code` with background between two exons of a sequence relabelled as intron."""

        def is_after_exon(exonic: Column, is_masked: Column) -> Column:
            latest = (((code.table.index << 1) + exonic) * (exonic | is_masked)).cummax()
            return (latest & 1) == 1

        exonic = _has_role(code, EXONIC_ROLES, self.config)
        is_masked = ~self.scored
        between = is_after_exon(exonic, is_masked) & is_after_exon(exonic.flip(), is_masked.flip()).flip()
        return where(
            between & (code == get_role_code(self.config, Role.NONCODING)),
            get_role_code(self.config, Role.INTRON),
            code,
        )


def relabel_predicted_runs(
    runs: np.ndarray, config: LabelConfig, infer_introns: bool, stop_codon: StopCodon
) -> np.ndarray:
    """Return `runs` with the predicted roles after applying `infer_introns` and `stop_codon`."""
    if not infer_introns and stop_codon == "exact":
        return runs
    program = _build_relabelling_program(config, infer_introns, stop_codon)
    totals = torch.zeros(0, dtype=torch.int64, device="cpu")
    (codes,) = load_backend("torch").count(program, torch.from_numpy(runs), totals)
    return pack_run(get_run_start(runs), make_pair_code(get_target_code(runs), codes))


@functools.cache
def _build_relabelling_program(config: LabelConfig, infer_introns: bool, stop_codon: StopCodon) -> Program:
    return Program([], [Tables(config, infer_introns, stop_codon).pred.code])


def _has_role(code: Column, roles: Iterable[Role], config: LabelConfig) -> Column:
    codes = [get_role_code(config, role) for role in roles if role in get_roles(config)]
    return functools.reduce(Column.__or__, (code == expected_code for expected_code in codes))
