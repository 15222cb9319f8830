"""Predicted genes: convert runs of labels, or complete tracks, to transcripts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._engine.coordinates import Rows, split_runs_by_sequence, swap_by_strand, to_genome_intervals
from .._engine.records import RUNS, SEQUENCES, Records
from .._engine.shapes import arrange_inputs
from .._labels import EXONIC_ROLES, LabelConfig, Role, build_codes_by_id, get_roles, get_scope_roles
from .._ops.backends import choose_backend
from .._ops.encode.types import Batch, Codebook, unpack_error_code
from .._ops.runs import get_pred_code, get_run_start
from ..decode._pieces import DecodedSequence
from ._chains import Chains, GenomicIntervals, IntervalArrays
from ._confidence import SiteConfidence
from ._transcripts import TranscriptTable


class PredictedChains(NamedTuple):
    """The sections of predicted transcripts, on the global axis of the covered regions. No chain is empty."""

    covered: GenomicIntervals
    chains: Chains
    #: Whether each chain touches an end of its region, and so may be partial.
    touches_boundary: np.ndarray
    #: The confidence of each chain, if they are decoded genes and a report requires it.
    confidence: np.ndarray | None = None


class PredictedGenes:
    """The genes in a table of runs: each maximal interval of predicted roles other than background.

    Attributes:
        covered: the scored regions. The genes lie on their global axis, from left to right.
        region_indices: the index of each gene's region in `covered`.
        touches_left_boundary, touches_right_boundary: whether each gene touches that end, and so may be partial.
    """

    def __init__(self, located: Records, config: LabelConfig) -> None:
        table = located.tables[SEQUENCES]
        runs = located.tables[RUNS]["packed"]
        names = [str(name) for name in located.get_sequence_ids()]
        self.covered = GenomicIntervals(names, table["reverse"] != 0, table["start"], table["end"])
        self._scope_roles = get_scope_roles(config)
        self._roles = get_roles(config)
        self._codes = get_pred_code(runs).astype(np.uint8)
        #: Each run's start in its region's reading direction, and the index of the run after each region's last.
        self._run_starts = get_run_start(runs)
        self._stops = np.cumsum(table[RUNS])
        starts, self._ends = self._find_role_intervals(set(self._roles) - {Role.NONCODING})
        self._chains: dict[frozenset[Role], Chains] = {}
        global_starts = self.covered.global_starts
        self.region_indices = np.searchsorted(global_starts, starts, side="right") - 1
        self.touches_left_boundary = starts == global_starts[self.region_indices]
        self.touches_right_boundary = self._ends == (global_starts + self.covered.lengths)[self.region_indices]

    def _find_role_intervals(self, roles: Iterable[Role]) -> IntervalArrays:
        """Return the maximal intervals of `roles` on the global axis, from left to right."""
        has_role = np.array([False, *(role in set(roles) for role in self._roles)]).take(self._codes)
        previous_has_role = np.roll(has_role, 1)
        next_has_role = np.roll(has_role, -1)
        previous_has_role[self._stops % max(len(has_role), 1)] = next_has_role[self._stops - 1] = False
        first = np.flatnonzero(has_role > previous_has_role)
        last = np.flatnonzero(has_role > next_has_role)
        sizes = np.diff(np.searchsorted(first, self._stops), prepend=0)
        covered = self.covered
        region_columns = covered.reverse, covered.global_starts, covered.lengths, self._stops
        reverse, global_start, length, stop = (column.repeat(sizes) for column in region_columns)
        start = self._run_starts.take(first)
        end = np.where(last + 1 == stop, length, self._run_starts.take(last + 1, mode="clip"))
        starts, ends = to_genome_intervals(start, end, global_start, global_start + length, reverse)
        return np.sort(starts, kind="stable"), np.sort(ends, kind="stable")

    def get_role_chains(self, roles: Iterable[Role]) -> Chains:
        """Return each gene's intervals of `roles` on the global axis. A chain may be empty."""
        if (roles := frozenset(roles)) not in self._chains:
            starts, ends = self._find_role_intervals(roles)
            self._chains[roles] = Chains(np.diff(np.searchsorted(starts, self._ends), prepend=0), starts, ends)
        return self._chains[roles]

    def get_sections(self) -> PredictedChains:
        """Return the sections in the evaluation scope of the genes that have any, which the levels compare."""
        chains = self.get_role_chains(self._scope_roles)
        has_sections = chains.sizes > 0
        touches_boundary = self.touches_left_boundary | self.touches_right_boundary
        return PredictedChains(
            self.covered, chains._replace(sizes=chains.sizes[has_sections]), touches_boundary[has_sections]
        )

    def compute_confidences(self, chains: Chains, decoded: Sequence[DecodedSequence | None]) -> np.ndarray:
        """Return the confidence of each of `chains`: these genes' sections, whose 3′ ends may have been shifted."""
        sections = self.get_sections().chains
        gene_indices = sections.extents[0].searchsorted(sum(chains.extents) // 2, side="right") - 1
        return SiteConfidence(self.covered, decoded).get_gene_confidences(sections.extents[0][gene_indices.clip(0)])

    def to_table(self, decoded: Sequence[DecodedSequence | None] | None = None) -> TranscriptTable:
        """Return a transcript for each gene that has an exon, in its sequence's coordinates.

        `decoded` has the decoder's result for each covered region, which adds a phase and confidences to the roles.
        """
        covered = self.covered
        decoded = decoded or [None] * len(covered.names)
        initial_phases = np.array([0 if sequence is None else sequence.phase for sequence in decoded], dtype=np.int64)[
            self.region_indices
        ]
        shifts = (covered.starts - covered.global_starts)[self.region_indices]
        exons, cds = (self.get_role_chains(roles).shift_chains(shifts) for roles in (EXONIC_ROLES, (Role.CDS,)))
        (starts, ends) = exons.extents
        (cds_starts, cds_ends) = cds.extents
        names = [covered.names[index] for index in self.region_indices.tolist()]
        is_minus = covered.reverse[self.region_indices]
        if (starts < 0).any():
            raise ValueError(f"a gene on {names[np.argmax(starts < 0)]!r} starts before 0; check starts and flipped")

        cut_at_start, cut_at_end = swap_by_strand(self.touches_left_boundary, self.touches_right_boundary, is_minus)
        # A UTR shows that the CDS ends within the region. Where it has its stop codon, that gives its phase.
        lacks_start, lacks_stop = swap_by_strand(
            self.touches_left_boundary & (cds_starts == starts),
            self.touches_right_boundary & (cds_ends == ends),
            is_minus,
        )
        # Ids derive from the location, so they do not depend on the other predictions.
        locations = zip(names, starts.tolist(), is_minus.tolist(), strict=True)
        gene_ids = [f"{name}_{start + 1}_{'minus' if minus else 'plus'}" for name, start, minus in locations]
        sequence_indices = {name: index for index, name in enumerate(dict.fromkeys(covered.names))}
        return TranscriptTable.from_arrays(
            list(sequence_indices),
            exons,
            cds,
            sequence=[sequence_indices[name] for name in names],
            strand=np.where(is_minus, "-", "+"),
            id=[f"{gene_id}.t1" for gene_id in gene_ids],
            gene_id=gene_ids,
            phase=np.where(lacks_stop, initial_phases, cds.base_counts % 3) * lacks_start,
            cut_at_start=cut_at_start,
            cut_at_end=cut_at_end,
            **(self._build_confidence_columns(SiteConfidence(covered, decoded)) if any(decoded) else {}),
        ).take(exons.sizes > 0)

    def _build_confidence_columns(self, sites: SiteConfidence) -> dict[str, Any]:
        """Return the ``confidence`` and ``exon_confidences`` columns, computed from `sites`."""
        exons = self.get_role_chains(EXONIC_ROLES)
        gene_confidences = sites.get_gene_confidences(self._ends - 1)
        exon_confidences = sites.compute_interval_confidences(exons).tolist()
        first_indices = exons.first_indices.tolist()
        sizes = (exons.sizes * ~np.isnan(gene_confidences)).tolist()
        by_gene = [
            tuple(exon_confidences[first : first + size]) for first, size in zip(first_indices, sizes, strict=True)
        ]
        return {"confidence": gene_confidences, "exon_confidences": by_gene}


def extract_transcripts(name: str, labels: Any, config: LabelConfig, strand: str, start: int) -> TranscriptTable:
    """Return the genes of sequence `name`. `labels` is ``[L]``, or ``[2, L]`` for plus and minus, left to right."""
    track = torch.as_tensor(np.array(labels) if isinstance(labels, np.ndarray) else labels, device="cpu").detach()
    if track.dim() == 2 and len(track) == 2:
        tables = []
        for row, row_strand in zip(track, "+-", strict=True):
            table = extract_transcripts(name, row, config, "+" if config.reverse_strand else row_strand, start)
            tables.append(table.take(table["strand"] == row_strand))
        return TranscriptTable.concatenate_tables(tables)
    if track.dim() != 1:
        raise ValueError(f"the labels of {name!r} have the shape {list(track.shape)}, but must be [L] or [2, L]")
    if not len(track):
        return TranscriptTable.from_transcripts([], [name])
    codebook = Codebook(build_codes_by_id(config), None)
    error_code = torch.zeros(1, dtype=torch.int64, device="cpu")
    reverse = torch.tensor([strand == "-"], dtype=torch.uint8, device="cpu")
    preds = arrange_inputs(track, track, None, None, 0, one_row=True).preds
    runs = choose_backend("torch", "cpu").encode(Batch(preds, preds, None, reverse, codebook), error_code, 0).numpy()
    if not len(runs):
        raise ValueError(
            f"the labels of {name!r} hold {unpack_error_code(int(error_code))[1]:g}, which has no role in {config}"
        )
    rows = Rows.from_batch([name], len(track), codebook.strand_count, reverse.numpy(), np.array([start]))
    return _set_phases_from_labels(
        PredictedGenes(split_runs_by_sequence(runs, rows), config).to_table(), track, start, config
    )


def _set_phases_from_labels(
    table: TranscriptTable, track: torch.Tensor, start: int, config: LabelConfig
) -> TranscriptTable:
    """Return `table` with each partial gene's phase taken from the id in `track` of its first coding base.

    Roles alone may not determine the phase. `start` is the coordinate of the first position of `track`.
    """
    phases = table["phase"].copy()
    (cds_starts, cds_ends) = table.get_extents("cds")
    for row in np.flatnonzero(table.is_partial & table.has_sections("cds")):
        is_minus = table["strand"][row] == "-"
        strand_config = config.reverse_strand if is_minus and config.reverse_strand else config
        phase_by_label = strand_config.phases or {}
        first_label = int(track[(cds_ends[row] - 1 if is_minus else cds_starts[row]) - start])
        if first_label in phase_by_label:
            phases[row] = -phase_by_label[first_label] % 3
    return table.replace_columns(phase=phases)
