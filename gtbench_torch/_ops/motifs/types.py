"""The argument types and constants of `motifs`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..viterbi.types import UNKNOWN_BASE

MIN_INTRON_LENGTH = 4
ALPHABET_SIZE = UNKNOWN_BASE + 1
#: The values of `SpliceTables.motif_matches`. `UNDECIDED` is a motif with some bases replaced by unknown ones.
MISMATCH, UNDECIDED, MATCH = range(3)


class SpliceTables:
    """Lookup tables of the intronic ids of each strand, and of the splice motifs.

    Attributes:
        intronic: uint8 ``[strand, id]``. The last id stands for all others, and is 0.
        motif_matches: uint8 ``[is_reversed, ends]``, where the digits of ``ends``, to the base `ALPHABET_SIZE`, are an
            intron's two leftmost and two rightmost bases in column order.
        get_device_tables: returns cached copies of both on a device.
    """

    def __init__(self, intronic_ids: Sequence[Collection[int]], motifs: Collection[str]) -> None:
        max_id = max(itertools.chain([0], *intronic_ids))
        self.intronic = np.array([np.isin(np.arange(max_id + 2), list(ids)) for ids in intronic_ids], dtype=np.uint8)
        motif_matches = np.zeros((2, *[ALPHABET_SIZE] * 4), dtype=np.uint8)
        for motif in motifs:
            bases = np.array(["ACGT".index(letter) for letter in motif.replace("-", "")])
            for table, read_bases in zip(motif_matches, (bases, 3 - bases[::-1]), strict=True):
                compatible = np.ix_(*([base, UNKNOWN_BASE] for base in read_bases))
                table[compatible] = np.maximum(table[compatible], UNDECIDED)
                table[*read_bases] = MATCH
        self.motif_matches = motif_matches.reshape(2, -1)
        self.get_device_tables = functools.cache(self._copy_to)

    def _copy_to(self, device: torch.device) -> tuple[Tensor, ...]:
        return tuple(
            torch.from_numpy(table).to(device, non_blocking=True) for table in (self.intronic, self.motif_matches)
        )


class MotifInputs(NamedTuple):
    """The validated, non-empty arguments of `motifs`. The tensors may have any strides."""

    target: Tensor  # labels [B, L] or one-hot [B, L, C]
    mask: Tensor | None  # [B, L]; 1 where a position is scored
    ignore_index: int | None  # a label that the target's type can hold
    dna: Tensor | None  # as for `viterbi`
    reverse: Tensor | None  # uint8 [B], contiguous
    splice_tables: SpliceTables

    @property
    def is_fully_scored(self) -> bool:
        """Whether no position can be masked: there is no mask, no `ignore_index` and no one-hot target."""
        return self.mask is None and self.ignore_index is None and self.target.dim() == 2
