"""Transcripts as label tracks, which contain at most one transcript per position."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .._compat.data import migrate_track_attributes
from .._engine.arrays import TrackRuns
from .._engine.shapes import MAX_LENGTH
from .._errors import check_choice, validate_integer
from .._labels import LabelConfig, Role, get_role_ids, get_roles, get_strand_configs
from .._public import public
from ._chains import Chains
from ._isoforms import Isoforms, IsoformSelection
from ._names import match_similar_names
from ._phase_labels import TrackTranscripts, refine_track
from ._transcripts import TranscriptTable


@public("gtbench_torch.data")
class LabelTracks:
    """Each gene's isoform with the longest CDS, under one `LabelConfig`.

    Attributes:
        left_out: the numbers of other ``isoforms``; of ``overlapping_genes``, which overlap or touch one with a longer
            CDS in the same track; and of ``noncoding`` transcripts, where the labels are those of a CDS.
    """

    def __init__(self, table: TranscriptTable, config: LabelConfig, fine: bool = False) -> None:
        self._config = config
        self._names = dict.fromkeys(table.sequence_names)
        isoforms = Isoforms(table, config, merge_strands=config.reverse_strand is not None)
        selection = isoforms.resolve_overlaps(longest := isoforms.select_longest())
        self.left_out = {
            "isoforms": len(isoforms.rows) - len(longest.isoforms),
            "overlapping_genes": len(longest.isoforms) - len(selection.isoforms),
            "noncoding": len(table) - len(isoforms.rows),
        }
        track = isoforms.build_role_track(selection)
        if fine:
            run_starts, labels = refine_track(track, _get_track_transcripts(isoforms, selection), config)
        else:
            run_starts, labels = track.starts, _map_roles_to_labels(isoforms, selection, track)

        keys = list(itertools.product(self._names, self._strands))
        offsets = isoforms.axis.get_strand_offsets(
            [name for name, _ in keys], np.array([strand == "-" for _, strand in keys])
        )
        first_indices = run_starts.searchsorted(offsets.origin, side="right") - 1
        stop_indices = run_starts.searchsorted(offsets.upper_bound)
        self._runs = {
            key: TrackRuns(np.maximum(run_starts[first:stop] - origin, 0), labels[first:stop])
            for key, origin, first, stop in zip(
                keys, offsets.origin.tolist(), first_indices.tolist(), stop_indices.tolist(), strict=True
            )
        }

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_runs": {key: tuple(runs) for key, runs in self._runs.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrate_track_attributes(state)
        vars(self).update(state, _runs={key: TrackRuns(*runs) for key, runs in state["_runs"].items()})

    @property
    def label_config(self) -> LabelConfig:
        return self._config

    @property
    def sequence_names(self) -> list[str]:
        return list(self._names)

    @functools.cached_property
    def _strands(self) -> tuple[str | None, ...]:
        """The strand of each of a sequence's tracks. None stands for both in one."""
        return ("+", "-") if self._config.reverse_strand is None else (None,)

    def labels(
        self, sequence: str, start: int, end: int, strand: Literal["+", "-"] | None = None, *, missing_ok: bool = False
    ) -> Tensor:
        """Return the int64 labels of the zero-based, half-open window, from left to right on either strand.

        Args:
            strand: ``"+"`` or ``"-"``; None where the labels hold both strands in one track.
            missing_ok: return background, and raise no error, for a `sequence` that the annotation does not name.
        """
        check_choice("strand", strand, self._strands)
        start = validate_integer("start", start)
        end = validate_integer("end", end)
        if not 0 <= start <= end <= start + MAX_LENGTH:
            raise ValueError(f"a window needs 0 <= start <= end and at most {MAX_LENGTH:,} bases, not {start} to {end}")
        if sequence not in self._names and not missing_ok:
            similar_name = match_similar_names([str(sequence)], list(self._names)).get(str(sequence))
            hint = f"did you mean {similar_name!r}?" if similar_name else "if it has no genes, pass missing_ok=True"
            raise ValueError(f"the annotation has no sequence {sequence!r}; {hint}")
        run_starts, labels = self._get_track(sequence, strand)
        first = run_starts.searchsorted(start, side="right")
        stop = run_starts.searchsorted(end, side="right")
        lengths = np.diff(run_starts[first:stop], prepend=start, append=end)
        if labels.ndim == 1:
            return torch.from_numpy(labels[first - 1 : stop].repeat(lengths))
        flat_indices = np.arange(0, 3 * len(lengths), 3).repeat(lengths)
        for remainder in (1, 2):
            flat_indices[(remainder - start) % 3 :: 3] += remainder
        return torch.from_numpy(labels[first - 1 : stop].take(flat_indices))

    def _get_track(self, sequence: str, strand: str | None) -> TrackRuns:
        """Return the runs of `sequence` on `strand`. A sequence that the annotation does not name is background."""
        if (sequence, strand) in self._runs:
            return self._runs[sequence, strand]
        background = get_role_ids(self._config, Role.NONCODING)[0]
        return TrackRuns(np.zeros(1, dtype=np.int64), np.full(1, background, dtype=np.int64))


def _map_roles_to_labels(isoforms: Isoforms, selection: IsoformSelection, track: TrackRuns) -> np.ndarray:
    """Return the first id of the role of each run of `track`, on the strand of its gene in `selection`."""
    config = isoforms.config
    strands = get_strand_configs(isoforms.config)
    background = get_role_ids(config, Role.NONCODING)[0]
    ids = np.array(
        [
            [0, background, *(get_role_ids(strand_config, role)[0] for role in get_roles(config)[1:])]
            for strand_config in strands
        ]
    )
    is_minus = np.append(False, isoforms.table.is_minus[isoforms.rows[selection.isoforms]])
    return ids[is_minus[selection.starts.searchsorted(track.starts, side="right")] * (len(strands) - 1), track.values]


def _get_track_transcripts(isoforms: Isoforms, selection: IsoformSelection) -> TrackTranscripts:
    """Return the transcripts of `selection`, with the sections that the labels represent."""
    config = isoforms.config
    rows = isoforms.rows[selection.isoforms]
    scope = "transcript_exon" if isoforms.has_utrs or config.exon_label is not None else "cds"
    exons = isoforms.get_global_chains(selection.isoforms, scope).clip_chains(selection.starts, selection.ends)
    has_cds = config.cds_label is not None
    cds = isoforms.get_global_chains(selection.isoforms, "cds") if has_cds else Chains.from_tuples([()] * len(rows))
    return TrackTranscripts(isoforms.table.take(rows), selection.starts, isoforms.axis.row_origins[rows], exons, cds)
