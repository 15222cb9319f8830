"""Encode a batch with one compiled loop.

The loop compares each label with its predecessor, a block at a time, and looks up only the positions at which a track
changes. `numba_channels` first converts scores and one-hot targets to labels.
"""

from __future__ import annotations

import functools

import numba
import numpy as np
import torch
from torch import Tensor

from ..._limits import LIMITS
from ..numba_compile import get_flat_view, kernel
from ..numba_intrinsics import BLOCK, find_block_changes, find_lowest_set_bit
from ..runs import get_run_code, get_run_start, make_masked_run, make_pair_code, pack_run
from ..threads import estimate_thread_count, map_ranges
from .numba_channels import compute_argmax_channels, compute_hot_channels
from .types import UNKNOWN, Batch, Source

_MASK = int(Source.MASK)
_TARGET = int(Source.TARGET)
_PREDS = int(Source.PREDS)
_NO_ERROR = _PREDS + 1
_WILDCARD_CODE = make_pair_code()
_CAPACITY_EXCEEDED = -1

#: One track's labels in flat memory, and the stride of its rows.
FlatLabels = tuple[np.ndarray, int]


def encode(batch: Batch, state: Tensor, error_slot: int) -> Tensor:
    preds, target, mask, reverse, codebook = batch
    row_count, length = target.shape[:2]
    tracks = {
        _TARGET: _flatten_labels(target)
        if target.dim() == 2
        else (compute_hot_channels(target, batch.ignore_index), length),
        _PREDS: _flatten_labels(preds) if preds.dim() == 2 else (compute_argmax_channels(preds, codebook), length),
    }
    if mask is not None:
        tracks[_MASK] = _flatten_labels(mask)

    position_count = row_count * codebook.strand_count * length
    total_bytes = position_count * sum(labels.itemsize for labels, _ in tracks.values())
    encode_range = functools.partial(_encode_range, tracks, codebook.table, batch.ignored_label, length)
    parts, errors = zip(*map_ranges(encode_range, position_count, estimate_thread_count(total_bytes)), strict=True)

    source, error_index = min(errors, key=lambda error: error[0])
    if source != _NO_ERROR:
        state.numpy()[error_slot] = batch.make_error_code(Source(source), tracks[source][0][error_index].item())
        return torch.from_numpy(np.zeros(0, dtype=np.int64))
    runs = parts[0] if len(parts) == 1 else np.concatenate(parts)
    if reverse is not None or codebook.strand_count == 2:
        reverse_flags = np.zeros(row_count, dtype=np.uint8) if reverse is None else reverse.numpy()
        runs = _orient_rows(runs, reverse_flags, codebook.strand_count, length)
    return torch.from_numpy(runs)


def _flatten_labels(labels: Tensor) -> FlatLabels:
    """Return the memory of `labels` `[B, L]` as a flat array with unit stride within a row, and the row stride."""
    if labels.dtype in (torch.float16, torch.bfloat16):  # which Numba cannot read
        labels = labels.float()
    if labels.stride(1) != 1:
        labels = labels.contiguous()
    return get_flat_view(labels), labels.stride(0)


def _encode_range(
    tracks: dict[int, FlatLabels], table: np.ndarray, ignored_label: int | None, length: int, start: int, stop: int
) -> tuple[np.ndarray, tuple[int, int]]:
    """Encode the global positions `start:stop` of `tracks`, whose rows have `length` positions.

    Returns:
        The runs that start there, and the source and flat index of the first invalid value.
    """
    # Inside a row, start one position early and drop the first run, which belongs to the preceding range.
    overlap = int(start % length > 0)
    labels = *tracks.get(_MASK, (None, 0)), *tracks[_TARGET], *tracks[_PREDS]
    capacity = LIMITS.initial_run_capacity + (stop - start) // 128
    while True:  # real tracks fit at the first attempt; noise is retried with a larger capacity
        runs = np.empty(min(capacity, stop - start + (stop - start) // length + 2 * BLOCK), dtype=np.int64)
        run_count, source, error_index = _find_runs(
            *labels, table, ignored_label is not None, ignored_label or 0, length, start - overlap, stop, runs
        )
        if run_count != _CAPACITY_EXCEEDED:
            return runs[overlap:run_count], (source, error_index)
        capacity *= 16


@kernel
def _find_runs(
    mask: np.ndarray | None,
    mask_stride: int,
    target: np.ndarray,
    target_stride: int,
    preds: np.ndarray,
    preds_stride: int,
    table: np.ndarray,
    has_ignored_label: bool,
    ignored_label: int,
    length: int,
    start: int,
    stop: int,
    runs: np.ndarray,
) -> tuple[int, int, int]:
    """Write the runs of the global positions `start:stop` to `runs`, reading every row from left to right.

    Returns:
        The run count or `_CAPACITY_EXCEEDED`, and then the source of an invalid value (or `_NO_ERROR`) and its index in
            that track. The mask takes precedence over the target, and the target over the predictions. Within a track,
            the first invalid value does.
    """
    _, strand_count, id_count = table.shape

    # A closure, because Numba would count references to an array argument, which costs more than the lookup.
    def apply_label(code: int, source: int, strand: int, label: float) -> int:
        """Return `code` ANDed with the codebook's bits for `label`, or `UNKNOWN` if `label` has no role."""
        is_id = 0 <= label < id_count and np.int64(label) == label
        bits = table[np.uint64(source - 1), np.uint64(strand), np.uint64(label)] if is_id else UNKNOWN
        return UNKNOWN if bits == UNKNOWN else code & bits

    run_count = 0
    error_source = _NO_ERROR
    error_index = 0
    for strand_row in range(start // length, (stop - 1) // length + 1):
        row, strand = divmod(strand_row, strand_count)
        mask_offset = row * mask_stride
        target_offset = row * target_stride
        preds_offset = row * preds_stride
        row_start = strand_row * length
        first_column = max(start - row_start, 0)
        stop_column = min(stop - row_start, length)
        last_code = UNKNOWN
        for block_start in range(first_column, stop_column, BLOCK):
            changes = _find_label_changes(target, target_offset + block_start) | np.uint64(block_start == first_column)
            if mask is not None:
                changes |= _find_label_changes(mask, mask_offset + block_start)
            if changes or last_code != 0:  # where nothing is scored, as in padding, the predictions are not read
                changes |= _find_label_changes(preds, preds_offset + block_start)
            if not changes:
                continue
            if run_count + BLOCK >= len(runs):
                return _CAPACITY_EXCEEDED, _NO_ERROR, 0

            while changes:
                column = block_start + find_lowest_set_bit(changes)
                changes &= changes - np.uint64(1)
                if column >= stop_column:
                    break
                # Each track ANDs its bits into `code`, and is read only while the position is still scored.
                code = _WILDCARD_CODE
                source = _MASK
                index = mask_offset + column
                if mask is not None:
                    code = apply_label(code, source, strand, mask[np.uint64(index)])
                if code > 0:
                    source = _TARGET
                    index = target_offset + column
                    label = target[np.uint64(index)]
                    code = (
                        0 if has_ignored_label and label == ignored_label else apply_label(code, source, strand, label)
                    )
                if code > 0:
                    source = _PREDS
                    index = preds_offset + column
                    code = apply_label(code, source, strand, preds[np.uint64(index)])
                if code == UNKNOWN and source < error_source:
                    error_source = source
                    error_index = index
                runs[np.uint64(run_count)] = pack_run(row_start + column, code)
                run_count += code != last_code  # several ids may share a role
                last_code = code
        if stop_column == length:
            runs[run_count] = make_masked_run(row_start + length)
            run_count += 1
    return run_count, error_source, error_index


@numba.njit(forceinline=True)
def _find_label_changes(labels: np.ndarray, start: int) -> np.uint64:
    """Return a uint64 whose bit k is set if `labels[start + k]` differs from its predecessor."""
    if 0 < start <= len(labels) - BLOCK:
        return find_block_changes(labels, start)
    changes = np.uint64(0)
    for index in range(max(start, 1), min(start + BLOCK, len(labels))):  # at either end of the memory
        changes |= np.uint64(labels[index] != labels[index - 1]) << np.uint64(index - start)
    return changes


@kernel
def _orient_rows(runs: np.ndarray, reverse: np.ndarray, strand_count: int, length: int) -> np.ndarray:
    """Return `runs` with each row of `length` positions in its reading direction.

    A row is reversed if its `reverse` flag is set or it is the second strand, but not if both hold.
    """
    oriented = runs.copy()
    first_index = 0
    for row in range(len(reverse) * strand_count):
        separator_index = first_index  # advances to the separator run that ends the row
        while get_run_start(runs[separator_index]) < (row + 1) * length:
            separator_index += 1
        if reverse[row // strand_count] != row % strand_count:
            for i in range(first_index, separator_index):
                start = (2 * row + 1) * length - get_run_start(runs[i + 1])
                oriented[first_index + separator_index - 1 - i] = pack_run(start, get_run_code(runs[i]))
        first_index = separator_index + 1
    return oriented
