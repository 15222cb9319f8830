"""Copy the positions around a batch's clearest boundaries. All shapes are fixed, so no device is waited for."""

from __future__ import annotations

import enum
import functools
from collections import Counter
from collections.abc import Hashable, Iterable

import numpy as np
import torch
from torch import Tensor

from .._labels import EXONIC_ROLES, LabelConfig, Role, get_role_ids, get_strand_configs
from .._ops.devices import copy_from_host
from .._ops.viterbi.types import UNKNOWN_BASE

#: Boundaries are sought at every `STRIDE`-th position. It is a multiple of 3, so that the phase of a CDS is constant.
STRIDE = 12
#: The positions of a sample. Its boundary lies in the middle third.
SAMPLE_LENGTH = 3 * STRIDE + 1
#: An id or a kind with this probability is confident.
MIN_PROBABILITY = 0.75
#: A sample is a row of int32: these columns, and then one word for each position in reading direction.
#: `PAIR_COUNT` is that of the batch's confident neighbours at the stride, and `CHANGE_COUNT` of those that differ.
ROW, COLUMN, TRACK, IS_REVERSED, IS_TARGET, PAIR_COUNT, CHANGE_COUNT, HEADER_LENGTH = range(8)
#: The lowest bit of each field of a word, above the id. A base that is not from 0 to 4 keeps its low bits.
BASE_SHIFT = 8
KIND_SHIFT = 16
CONFIDENT_ID = 18
CONFIDENT_KIND = 19
REPEATS_SCORES = 20
IS_SCORED = 21
ID_COUNT = 1 << BASE_SHIFT

_POSITIONS_PER_SAMPLE = 2048
_MIN_SAMPLE_COUNT = 4
_MAX_SAMPLE_COUNT = 256
_MAX_SEARCHED_POSITIONS = 1 << 20


class RoleKind(enum.IntEnum):
    """The groups of roles between which the DNA has a signal."""

    BACKGROUND = 0
    EXON = 1  # outside a CDS
    CDS = 2
    INTRON = 3


class SamplingSchedule:
    """Chooses the batches to sample: the first `INITIAL_POSITIONS` of each group, and then one position in `PERIOD`."""

    INITIAL_POSITIONS = 1 << 19
    PERIOD = 32
    #: A smaller batch costs as much time as one of this size.
    MIN_BATCH_POSITIONS = 1 << 13

    def __init__(self) -> None:
        self._spent_positions: Counter[Hashable] = Counter()

    def is_due(self, groups: Iterable[Hashable], position_count: int) -> bool:
        """Count a batch of `position_count` positions that has rows of `groups`, and return whether to sample it."""
        groups = set(groups)
        is_due = any(self._spent_positions[group] < self.INITIAL_POSITIONS for group in groups)
        cost = min(max(position_count, self.MIN_BATCH_POSITIONS), _MAX_SEARCHED_POSITIONS) * is_due
        for group in groups:
            self._spent_positions[group] += (cost - position_count // self.PERIOD) // len(groups)
        return is_due


@functools.cache
def get_kinds(config: LabelConfig, track: int) -> np.ndarray:
    """Return the `RoleKind` of each id below `ID_COUNT`, on one `track` of `config`."""
    kind_by_role = dict.fromkeys(EXONIC_ROLES, RoleKind.EXON) | {Role.CDS: RoleKind.CDS}
    kind_by_role |= dict.fromkeys((Role.INTRON, Role.SPLICE_DONOR, Role.SPLICE_ACCEPTOR), RoleKind.INTRON)
    kinds = np.zeros(ID_COUNT, dtype=np.int64)
    for role, kind in kind_by_role.items():
        kinds[[label for label in get_role_ids(get_strand_configs(config)[track], role) if label < ID_COUNT]] = kind
    return kinds


def sample_sites(
    config: LabelConfig,
    scores: Tensor,
    are_probabilities: bool,
    bases: Tensor | None,
    target: Tensor | None = None,
    mask: Tensor | None = None,
    reverse: Tensor | None = None,
) -> Tensor:
    """Return int32 samples ``[samples, HEADER_LENGTH + SAMPLE_LENGTH]`` on the device of `scores`.

    Args:
        scores: ``[B, L, C]``.
        bases, target, mask: ``[B, L]``. The `target` is sampled only if `config` has phases or marks.
        reverse: uint8 ``[B]``; 1 for a row that is read as its reverse complement.
    """
    row_count, length, class_count = scores.shape
    device = scores.device
    # Of long rows the middle is searched, as the ends of a chromosome have few genes.
    searched_length = min(length, max(_MAX_SEARCHED_POSITIONS // row_count, 8 * STRIDE))
    first_column = (length - searched_length) // 2
    columns = slice(first_column, first_column + searched_length, STRIDE)
    pair_count = (searched_length - 1) // STRIDE
    if not pair_count or not row_count:
        return torch.zeros(0, HEADER_LENGTH + SAMPLE_LENGTH, dtype=torch.int32, device=device)
    sample_count = min(max(row_count * searched_length // _POSITIONS_PER_SAMPLE, _MIN_SAMPLE_COUNT), _MAX_SAMPLE_COUNT)
    sample_count = min(sample_count, row_count * pair_count)
    offsets = torch.arange(SAMPLE_LENGTH, device=device) - SAMPLE_LENGTH // 2

    def select_samples(kinds: Tensor, priorities: Tensor, track: int, is_target: bool) -> tuple[Tensor, ...]:
        """Return the headers, rows, columns and scored flags of the samples where the strided `kinds` change."""
        priorities = priorities if mask is None else priorities * (mask[:, columns] == 1)
        pair_priorities = torch.minimum(priorities[:, 1:], priorities[:, :-1])
        changes = pair_priorities * (kinds[:, 1:] != kinds[:, :-1])
        counts = [(values >= MIN_PROBABILITY).sum().expand(sample_count) for values in (pair_priorities, changes)]
        pairs = changes.flatten().topk(sample_count, sorted=False).indices
        rows = pairs // pair_count
        centres = pairs % pair_count * STRIDE + (first_column + STRIDE // 2)
        is_reversed = (torch.zeros_like(rows) if reverse is None else reverse[rows].long()) ^ track
        sample_columns = centres[:, None] + (1 - 2 * is_reversed[:, None]) * offsets
        clamped_columns = sample_columns.clamp(0, length - 1)
        is_scored = sample_columns == clamped_columns
        if mask is not None:
            is_scored &= mask[rows[:, None], clamped_columns] == 1
        constants = torch.full_like(rows, track), is_reversed, torch.full_like(rows, is_target), *counts
        return torch.stack([rows, sample_columns[:, 0], *constants], 1), rows[:, None], clamped_columns, is_scored

    samples = []
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        strided = _to_probabilities(scores[:, columns], are_probabilities)
        for track, strand_config in enumerate(get_strand_configs(config)):
            kind_by_id = copy_from_host(torch.from_numpy(get_kinds(config, track)), device)
            is_of_kind = (kind_by_id[:class_count, None] == torch.arange(len(RoleKind), device=device)).float()
            priorities, kinds = (strided @ is_of_kind).nan_to_num(0.0).max(-1)
            headers, rows, sample_columns, is_scored = select_samples(kinds, priorities, track, is_target=False)
            words = _encode_scores(scores[rows, sample_columns], are_probabilities, is_of_kind)
            sampled_bases = UNKNOWN_BASE if bases is None else _encode_bases(bases[rows, sample_columns].long())
            samples.append(
                torch.cat([headers, words + (sampled_bases << BASE_SHIFT) + is_scored * (1 << IS_SCORED)], 1)
            )

            if target is not None and target.dim() == 2 and (strand_config.phases or strand_config.marks):
                kinds = kind_by_id[target[:, columns].long() % ID_COUNT]
                headers, rows, sample_columns, is_scored = select_samples(kinds, torch.ones_like(kinds), track, True)
                ids = target[rows, sample_columns].long()
                is_scored &= (ids >= 0) & (ids < class_count)
                words = ids % ID_COUNT + (UNKNOWN_BASE << BASE_SHIFT) + (1 << CONFIDENT_ID)
                samples.append(torch.cat([headers, words + is_scored * (1 << IS_SCORED)], 1))
    return torch.cat(samples).int()


def _to_probabilities(scores: Tensor, are_probabilities: bool) -> Tensor:
    return scores.float() if are_probabilities else scores.float().softmax(-1)


def _encode_scores(scores: Tensor, are_probabilities: bool, is_of_kind: Tensor) -> Tensor:
    """Return the fields that the sampled `scores` ``[samples, SAMPLE_LENGTH, C]`` give each word."""
    probabilities = _to_probabilities(scores, are_probabilities)
    id_probabilities, ids = probabilities.max(-1)
    kind_probabilities, kinds = (probabilities @ is_of_kind).max(-1)
    words = ids + (kinds << KIND_SHIFT) + (id_probabilities >= MIN_PROBABILITY) * (1 << CONFIDENT_ID)
    words += (kind_probabilities >= MIN_PROBABILITY) * (1 << CONFIDENT_KIND)
    return words + (scores == scores.roll(1, 1)).all(-1) * (1 << REPEATS_SCORES)


def _encode_bases(bases: Tensor) -> Tensor:
    """Return `bases` in 8 bits. Unknown values stay unknown, and nearby ones stay distinct."""
    return torch.where((bases >= 0) & (bases < ID_COUNT), bases, bases % (ID_COUNT // 2) + ID_COUNT // 2)
