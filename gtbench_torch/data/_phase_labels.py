"""The fine labels of a track: the lowest id that matches each base's phase and marks, or its tag."""

from __future__ import annotations

from typing import NamedTuple, get_args

import numpy as np

from .._engine.arrays import TrackRuns, sort_distinct
from .._engine.coordinates import get_direction, swap_by_strand
from .._labels import EXONIC_ROLES, LabelConfig, Mark, Role, find_matching_ids, get_role_ids, get_roles
from ._chains import Chains
from ._transcripts import TranscriptTable

#: Per-base flags besides the role and phase: a `Mark`, or that the base starts or ends its run, read 5′→3′.
_FLAGS = (*get_args(Mark), "first", "last")
#: The phase of a base that is neither coding nor in an intron between coding bases.
_NO_PHASE = 3


class TrackTranscripts(NamedTuple):
    """The transcripts of a track from left to right, with their global positions."""

    table: TranscriptTable
    starts: np.ndarray
    #: The global position of coordinate 0 of each one's sequence.
    origins: np.ndarray
    #: The exons and the CDS that the labels represent. Without an id for the CDS, its chains are empty.
    exons: Chains
    cds: Chains

    def find_genes(self, positions: np.ndarray) -> np.ndarray:
        """Return the index of the last gene that starts at or before each of `positions`; 0 if there is none."""
        return self.starts[1:].searchsorted(positions, side="right")


def refine_track(track: TrackRuns, genes: TrackTranscripts, config: LabelConfig) -> TrackRuns:
    """Convert the role codes of `track` to three fine ids for each run, by the coordinate on the sequence modulo 3."""
    if not len(genes.starts):
        return TrackRuns(track.starts, np.full((1, 3), get_role_ids(config, Role.NONCODING)[0], dtype=np.int64))
    strand_configs = config, config.reverse_strand or config
    flagged = _locate_marks(genes) if any(strand_config.marks for strand_config in strand_configs) else {}
    if any(map(_get_scheme_tags, strand_configs)):
        flagged |= _locate_run_ends(track, genes)
    flagged_bounds = (positions + step for positions in flagged.values() for step in (0, 1))
    starts = sort_distinct(np.concatenate([track.starts, *flagged_bounds]))
    flags = np.zeros(len(starts), dtype=np.uint8)
    for flag, positions in flagged.items():
        flags[starts.searchsorted(positions)] |= 1 << _FLAGS.index(flag)

    roles = get_roles(config)
    role_indices = track.values.repeat(np.diff(starts.searchsorted(track.starts), append=len(starts))) - 1
    gene_indices = genes.find_genes(starts)
    is_coding = np.array([role is Role.CDS for role in roles])[role_indices]
    phases = _compute_phases(starts, is_coding, genes, gene_indices)

    # The ids are selected once for each combination that occurs.
    shape = 2, len(roles), _NO_PHASE + 1, 1 << len(_FLAGS)
    keys = np.ravel_multi_index((genes.table.is_minus[gene_indices], role_indices, phases, flags), shape)
    ids = np.zeros((np.prod(shape), 3), dtype=np.int64)
    for key in keys[np.sort(np.unique(keys.astype(np.uint16), return_index=True)[1])]:
        is_minus, role_index, phase, bits = map(int, np.unravel_index(key, shape))
        role = roles[role_index]
        strand_config = config if role is Role.NONCODING else strand_configs[is_minus]
        flag_names = {flag for bit, flag in enumerate(_FLAGS) if bits >> bit & 1}
        step = (-1 if is_minus else 1) * (role is Role.CDS)
        ids[key] = [
            _select_label(strand_config, role, None if phase == _NO_PHASE else (phase + step * index) % 3, flag_names)
            for index in range(3)
        ]
    return TrackRuns(starts, ids.take(keys, axis=0))


def _select_label(config: LabelConfig, role: Role, phase: int | None, flags: set[str]) -> int:
    """Return the id for a base with this `role`, `phase` and `flags`. An id with a mark takes precedence."""
    scheme_tags = _get_scheme_tags(config)
    if tags := scheme_tags.get(role):
        if "first" in flags:
            return tags.single if "last" in flags else tags.first
        return tags.last if "last" in flags else tags.inner
    if scheme_tags or not (role in EXONIC_ROLES or (role is Role.INTRON and phase is not None)):
        return get_role_ids(config, role)[0]
    candidates = find_matching_ids(config, role, phase, flags)
    if not candidates:
        in_phase = "" if phase is None else f" in phase {phase}"
        raise ValueError(f"no id fits a base of the role {role.name}{in_phase}; check the phases and marks")
    mark_by_label = config.marks or {}
    order = [*get_args(Mark), None]
    return min(candidates, key=lambda label: order.index(mark_by_label.get(label)))


def _compute_phases(
    starts: np.ndarray, is_coding: np.ndarray, genes: TrackTranscripts, gene_indices: np.ndarray
) -> np.ndarray:
    """Return the phase of each run that begins at `starts`, in the gene `gene_indices`; `_NO_PHASE` outside a CDS.

    For a run that `is_coding`, it is the phase at the coordinates that are 0 modulo 3. For a run between two coding
    intervals, it is that of the next coding base, read 5′→3′.
    """
    lengths = np.diff(starts, append=starts[-1]) * is_coding
    cds_lengths = genes.cds.base_counts
    left_counts = np.cumsum(lengths) - lengths - (np.cumsum(cds_lengths) - cds_lengths)[gene_indices]
    right_counts = cds_lengths[gene_indices] - left_counts
    is_minus = genes.table.is_minus[gene_indices]
    offsets = np.where(is_minus, right_counts - is_coding, left_counts)
    offsets -= is_coding * get_direction(is_minus) * (starts - genes.origins[gene_indices])
    has_phase = is_coding | ((left_counts > 0) & (right_counts > 0))
    return np.where(has_phase, (offsets - genes.table["phase"][gene_indices]) % 3, _NO_PHASE)


def _locate_marks(genes: TrackTranscripts) -> dict[str, np.ndarray]:
    """Return the positions of each `Mark`: the bases of the start and stop codons, and those adjacent to an intron."""
    table = genes.table
    chains = Chains.concatenate_chains([genes.exons, genes.cds])
    chain_indices = np.arange(len(chains.sizes)).repeat(chains.sizes)
    gaps = np.flatnonzero(chain_indices[:-1] == chain_indices[1:])
    is_minus = np.tile(table.is_minus, 2)[chain_indices[gaps]]
    before_intron, after_intron = swap_by_strand(chains.ends[gaps] - 1, chains.starts[gaps + 1], is_minus)

    cds = genes.cds
    cds_lengths = cds.base_counts
    interval_stops = np.cumsum(cds.ends - cds.starts)

    def locate_terminal_codons(has_codon: np.ndarray, is_right: np.ndarray) -> np.ndarray:
        rows, depths = np.nonzero(has_codon[:, None] & (np.arange(3) < cds_lengths[:, None]))
        offsets = np.cumsum(cds_lengths)[rows] - np.where(is_right[rows], depths + 1, cds_lengths[rows] - depths)
        intervals = interval_stops.searchsorted(offsets, side="right")
        return cds.ends[intervals] - (interval_stops[intervals] - offsets)

    has_start = (table["phase"] == 0) & ~table["cut_at_start"]
    has_stop = ((cds_lengths - table["phase"]) % 3 == 0) & ~table["cut_at_end"]  # a CDS may end inside a codon
    return {
        "start": locate_terminal_codons(has_start, table.is_minus),
        "stop": locate_terminal_codons(has_stop, ~table.is_minus),
        "before_intron": before_intron,
        "after_intron": after_intron,
    }


def _locate_run_ends(track: TrackRuns, genes: TrackTranscripts) -> dict[str, np.ndarray]:
    """Return the positions of the ``first`` and the ``last`` base, read 5′→3′, of each bounded interval of one role."""
    bounds = track.starts[1:][track.values[1:] != track.values[:-1]]
    first, last = swap_by_strand(bounds[:-1], bounds[1:] - 1, genes.table.is_minus[genes.find_genes(bounds[:-1])])
    return {"first": first, "last": last}


# Schemes whose ids encode a base's position in its run: GeneCAD's BILUO tags, and BEND's splice sites


class Tags(NamedTuple):
    """A role's ids for a run's bases, read 5′→3′. `single` is for a run of one base."""

    first: int
    inner: int
    last: int
    single: int


_BEND = LabelConfig.preset("bend")
_SCHEMES: list[tuple[LabelConfig | None, dict[Role, Tags]]] = [
    (
        LabelConfig.preset("genecad"),
        {
            Role.INTRON: Tags(1, 2, 3, 4),
            Role.FIVE_PRIME_UTR: Tags(5, 6, 7, 8),
            Role.CDS: Tags(9, 10, 11, 12),
            Role.THREE_PRIME_UTR: Tags(13, 14, 15, 16),
        },
    ),
    # BEND documents neither how wide a site is, nor which of 5 and 7 is the donor. Ambiguous bases get the intron id.
    (_BEND, {Role.INTRON: Tags(1, 2, 3, 2)}),
    (_BEND.reverse_strand, {Role.INTRON: Tags(6, 6, 6, 6)}),
]


def _get_scheme_tags(config: LabelConfig) -> dict[Role, Tags]:
    """Return the tags by role for the one strand of `config`; empty if its scheme has none.

    A scheme is recognized by its ids, so any copy of a preset has its tags, unless it has phases or marks.
    """
    if not (config.phases or config.marks):
        for scheme, tags in _SCHEMES:
            if scheme and all(get_role_ids(config, role) == get_role_ids(scheme, role) for role in Role):
                return tags
    return {}


def get_unmarked_label(config: LabelConfig, role: Role) -> int:
    """Return the id for a base of which only `role` is known: the lowest without a mark or boundary tag, if any."""
    if tags := _get_scheme_tags(config).get(role):
        return tags.inner
    return min(get_role_ids(config, role), key=lambda label: label in (config.marks or {}))
