"""Sample the windows' DNA at the reference's sites, to add missing stop codons and to notice wrong DNA."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._engine.rows import RowId
from ..._matching.reference import Reference
from ..._ops.devices import copy_from_host
from ..._ops.viterbi.types import UNKNOWN_BASE
from .records import ReferenceBases, SampledBases, WindowRuns, remove_unused_ids


class BaseIntervals(NamedTuple):
    """Intervals of strands in the genome's coordinates, and where a tensor holds their bases."""

    sequence: np.ndarray
    is_minus: np.ndarray
    start: np.ndarray
    end: np.ndarray
    #: The index of the base at ``start``. From there, the tensor holds the plus strand if ``step`` is 1, and the minus
    #: strand if it is -1.
    first_index: np.ndarray
    step: np.ndarray


def sample_bases(
    reference: Reference, ids: Sequence[RowId], intervals: BaseIntervals, bases: Tensor
) -> list[ReferenceBases]:
    """Return a record of the flat tensor `bases` at the reference's sites in `intervals`, if there are any."""
    names = [ids[sequence] for sequence in intervals.sequence.tolist()]
    rows, positions = reference.sites.find_within(names, intervals.is_minus, intervals.start, intervals.end)
    if not len(rows):
        return []
    indices = intervals.first_index[rows] + intervals.step[rows] * (positions - intervals.start[rows])
    values = bases.index_select(0, copy_from_host(torch.from_numpy(indices), bases.device)).cpu().numpy()
    is_minus = intervals.is_minus[rows] != 0
    is_known = (values >= 0) & (values < UNKNOWN_BASE)
    is_complemented = is_minus != (intervals.step[rows] < 0)
    values = np.where(is_known, np.where(is_complemented, 3 - values, values), UNKNOWN_BASE).astype(np.uint8)
    used_ids, sequence = remove_unused_ids(ids, intervals.sequence)
    sampled = SampledBases(sequence[rows].astype(np.int32), is_minus, positions, values)
    return [ReferenceBases(used_ids, sampled)]


def sample_batch_bases(
    reference: Reference, record: WindowRuns, is_reverse: np.ndarray, bases: Tensor
) -> list[ReferenceBases]:
    """As `sample_bases`, for the segments of one batch and its `bases` ``[B, L]``."""
    windows = record.windows
    (row, start, end, is_minus, _) = record.segments
    is_flipped = (windows.is_minus != is_reverse)[row]
    columns = np.where(is_flipped, windows.end[row] - 1 - start, start - windows.start[row])
    first_indices = row * bases.shape[1] + columns
    intervals = BaseIntervals(windows.sequence[row], is_minus, start, end, first_indices, 1 - 2 * is_flipped)
    return sample_bases(reference, record.ids, intervals, bases.reshape(-1))


def collect_site_bases(reference: Reference, records: Sequence[ReferenceBases]) -> np.ndarray:
    """Return the base that one or more `records` have at each site of `reference`."""
    positions = []
    for record in records:
        sequence, is_minus, position, _ = record.bases
        zeros = [
            reference.sites.axis.get_strand_offsets(record.ids, np.full(len(record.ids), side)).origin
            for side in (0, 1)
        ]
        positions.append(np.where(is_minus, zeros[1][sequence], zeros[0][sequence]) + position)
    bases = np.concatenate([record.bases.base for record in records])
    return reference.sites.collect_bases(np.concatenate(positions), bases)
