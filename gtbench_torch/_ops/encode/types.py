"""The input and output types of `encode`, and the error codes for invalid values."""

from __future__ import annotations

import copy
import enum
import functools
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..runs import get_run_start, make_pair_code, shift_runs

UNKNOWN = -1  # in the codebook: a label without a role

# The sentinels for a position at which scores or a one-hot target select no channel.
NO_CHANNEL = -1  # a NaN score, or a target that is not one-hot
ALL_ZERO = -2

# An error code is one int64, so that a kernel can record it with one atomic maximum: its source, and then the top bits
# of the invalid value as a float64.
ERROR_VALUE_BITS = 59


class Source(enum.IntEnum):
    """The input that holds an invalid value. The first three, minus 1, also index the codebook."""

    MASK = 1
    TARGET = 2
    PREDS = 3
    ONE_HOT = 4


def pack_error_code(source: int, value: float) -> int:
    """Return the error code for the invalid `value` in the input `source`."""
    (bits,) = struct.unpack("Q", struct.pack("d", value))
    return source << ERROR_VALUE_BITS | bits >> (64 - ERROR_VALUE_BITS)


def unpack_error_code(error_code: int) -> tuple[Source, float]:
    """Return the source and the invalid value of `error_code`."""
    return Source(error_code >> ERROR_VALUE_BITS), get_error_value(error_code)


def get_error_value(error_code: int) -> float:
    """Return the invalid value of `error_code`, without the low bits of its mantissa."""
    bits = error_code % (1 << ERROR_VALUE_BITS)
    return struct.unpack("d", struct.pack("Q", bits << (64 - ERROR_VALUE_BITS)))[0]


class Codebook:
    """The lookup table from labels to pair codes.

    A run's code is the AND of `table[source - 1, strand, label]` over mask, target and preds.
    """

    def __init__(self, codes_by_id: Mapping[int, Sequence[int]], ignore_index: int | None) -> None:
        self.strand_count = len(next(iter(codes_by_id.values())))
        self.table = np.full((3, self.strand_count, max(codes_by_id) + 1), UNKNOWN, dtype=np.int16)
        mask, target, preds = self.table
        mask[:, :2] = 0, make_pair_code()
        for label, codes in codes_by_id.items():
            target[:, label] = make_pair_code(target=np.array(codes))
            preds[:, label] = make_pair_code(pred=np.array(codes))
        self.ignore_index = ignore_index
        self._reset_caches()

    def _reset_caches(self) -> None:
        """Set `key` and the per-device cache of `table`. Call this after `table` changes."""
        #: Equal for equal codebooks, and fast to hash.
        self.key = f"{self.strand_count} {self.ignore_index} ".encode() + self.table.tobytes()
        self.get_device_table = functools.cache(self._copy_to)

    def make_paired_codebook(self, id_count: int) -> Codebook:
        """Return a codebook for preds that hold `first + id_count * second`, one label for each of two strands."""
        paired = copy.copy(self)
        padding_count = max(id_count * id_count - self.table.shape[2], 0)
        paired.table = np.pad(self.table, ((0, 0), (0, 0), (0, padding_count)), constant_values=UNKNOWN)
        first, second = self.table[-1, :, :id_count]
        codes = np.stack([np.tile(first, id_count), second.repeat(id_count)])
        paired.table[-1] = UNKNOWN
        paired.table[-1, :, : id_count * id_count] = np.where((codes == UNKNOWN).any(0), UNKNOWN, codes)
        paired._reset_caches()
        return paired

    def _copy_to(self, device: torch.device) -> Tensor:
        return torch.from_numpy(self.table).to(device, non_blocking=True)


class Batch(NamedTuple):
    """Validated, non-empty input, with any strides."""

    preds: Tensor  # labels [B, L] or scores [B, L, C]
    target: Tensor  # labels [B, L] or one-hot [B, L, C], where the ignore_index counts as 0
    mask: Tensor | None  # [B, L]
    reverse: Tensor | None  # uint8 [B], contiguous
    codebook: Codebook

    @property
    def ignore_index(self) -> int | None:
        """The codebook's `ignore_index` if the target's dtype can represent it. In uint8, -100 must not match 156."""
        return _keep_if_representable(self.codebook.ignore_index, self.target.dtype)

    @property
    def ignored_label(self) -> int | None:
        """The label that is not scored, after a one-hot target has been converted to channel indices."""
        return ALL_ZERO if self.target.dim() == 3 else self.ignore_index

    def make_error_code(self, source: Source, label: float) -> int:
        """Return the error code for the invalid `label` in `source`. `NO_CHANNEL` means NaN, or not one-hot."""
        if label == NO_CHANNEL and source is Source.PREDS and self.preds.dim() == 3:
            return pack_error_code(source, math.nan)
        if label == NO_CHANNEL and source is Source.TARGET and self.target.dim() == 3:
            return pack_error_code(Source.ONE_HOT, 0)
        return pack_error_code(source, label)


class BoundedRuns(NamedTuple):
    """The result of an asynchronous `encode` with a `capacity`, before the host knows the run count."""

    #: The run count, and then the runs. The count is 0 if they did not fit, and negative after an invalid value.
    buffer: Tensor
    row_length: int
    #: The distance between rows in the starts of these runs.
    padded_length: int

    def remove_padding(self, runs: Any) -> Any:
        """Return `runs` from `buffer` with their starts converted from rows of `padded_length` to `row_length`."""
        return shift_runs(runs, get_run_start(runs) // self.padded_length * (self.row_length - self.padded_length))


@functools.cache
def _keep_if_representable(value: int | None, dtype: torch.dtype) -> int | None:
    """Return `value` if `dtype` represents it exactly, or else None."""
    if value is None:
        return None
    if dtype.is_floating_point:
        return value if torch.tensor(float(value), dtype=dtype, device="cpu").item() == value else None
    return value if torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max else None
