"""Encode a batch with Triton: one code for each position, and from those the runs."""

import weakref

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runs import get_pred_code, get_target_code, make_pair_code
from ..runs.triton import INVALID_CODES, ROW_END
from ..triton_launch import THREADS, Kernel, Queue, get_current_queue
from . import types
from .triton_channels import compute_channel_indices, widen_floats
from .triton_runs import find_changes, get_padded_length, write_runs
from .types import Batch, BoundedRuns, Codebook, Source

_TILE = tl.constexpr(4096)
_STEP = tl.constexpr(1024)
_THREADS = tl.constexpr(THREADS)
_NO_CHANNEL = tl.constexpr(types.NO_CHANNEL)
_ALL_ZERO = tl.constexpr(types.ALL_ZERO)
_VALUE_BITS = tl.constexpr(types.ERROR_VALUE_BITS)
_MASK, _TARGET, _PREDS, _ONE_HOT = (tl.constexpr(int(source)) for source in Source)
_INVALID_MASK, _INVALID_PREDS, _INVALID_TARGET = (tl.constexpr(code) for code in INVALID_CODES)
#: Up to this many ids, one table holds the code of each (target, pred) pair.
_MAX_PAIRED_ID_COUNT = 63

_lookups: weakref.WeakKeyDictionary[Codebook, dict[torch.device, Tensor]] = weakref.WeakKeyDictionary()


def encode(batch: Batch, state: Tensor, error_slot: int, capacity: int | None = None) -> Tensor | BoundedRuns:
    with torch.cuda.device_of(state):  # Triton launches on the current device
        queue = get_current_queue()
        changes = find_changes(queue, compute_position_codes(queue, batch, state, error_slot))
        buffer = write_runs(queue, changes, max(int(changes.counts.sum()), 0) if capacity is None else capacity)
    runs = BoundedRuns(buffer, batch.target.shape[1], changes.codes.shape[1])
    return runs.remove_padding(buffer[1:]) if capacity is None else runs


def compute_position_codes(queue: Queue | None, batch: Batch, state: Tensor, error_slot: int) -> Tensor:
    """Return the pair code of each position of `batch`, in the layout that `find_changes` takes.

    There is a row for each strand, in reading direction. An invalid value writes its error code to `state[error_slot]`.
    """
    preds, target, mask, reverse, codebook = batch
    from_scores = preds.dim() == 3
    from_one_hot = target.dim() == 3
    ignored_label = batch.ignored_label
    if from_scores:
        preds = compute_channel_indices(queue, preds, one_hot=False)
    if from_one_hot:
        target = compute_channel_indices(queue, target, one_hot=True, ignore_index=batch.ignore_index)
    row_count, length = target.shape
    device = state.device
    row_count = row_count * codebook.strand_count
    row_stride = get_padded_length(length)
    codes = torch.empty(row_count, row_stride, dtype=torch.uint8, device=device)
    tile_count = -(-length // _TILE.value)
    id_count = codebook.table.shape[2]
    is_paired = id_count <= _MAX_PAIRED_ID_COUNT
    constants = codebook.strand_count, is_paired, ignored_label, from_scores, from_one_hot
    variant = preds.dtype, target.dtype, mask is not None and mask.dtype, reverse is None, constants
    mask_row_stride, mask_step = (0, 0) if mask is None else mask.stride()
    _encode(
        queue, variant, row_count * tile_count,
        preds=preds, pred_row_stride=preds.stride(0), pred_step=preds.stride(1),
        target=target, target_row_stride=target.stride(0), target_step=target.stride(1),
        mask=mask, mask_row_stride=mask_row_stride, mask_step=mask_step,
        reverse=reverse, lookup=_get_lookup_table(codebook, device), id_count=id_count,
        codes=codes, length=length, row_stride=row_stride, tile_count=tile_count, state=state, error_slot=error_slot,
        STRAND_COUNT=codebook.strand_count, IS_PAIRED=is_paired, IGNORED_LABEL=ignored_label,
        FROM_SCORES=from_scores, FROM_ONE_HOT=from_one_hot,
    )  # fmt: skip
    return codes


def _get_lookup_table(codebook: Codebook, device: torch.device) -> Tensor:
    """Return the uint8 lookup table of `codebook` on `device`.

    It holds the code at `[strand, target, pred]`. With more than `_MAX_PAIRED_ID_COUNT` ids, it instead holds one byte
    at each `[strand, track, id]`, and the code is the OR of both tracks' bytes. One extra id represents all unknown
    ones.
    """
    copies = _lookups.setdefault(codebook, {})
    if device not in copies:
        target, preds = np.pad(codebook.table[1:], ((0, 0), (0, 0), (0, 1)), constant_values=types.UNKNOWN)
        target = np.where(target == types.UNKNOWN, _INVALID_TARGET.value, make_pair_code(get_target_code(target), 0))
        preds = np.where(preds == types.UNKNOWN, _INVALID_PREDS.value, make_pair_code(0, get_pred_code(preds)))
        is_paired = codebook.table.shape[2] <= _MAX_PAIRED_ID_COUNT
        table = target[:, :, None] | preds[:, None, :] if is_paired else np.stack([target, preds], axis=1)
        copies[device] = torch.from_numpy(table.astype(np.uint8)).to(device)
    return copies[device]


@triton.jit
def _clamp_labels(labels, id_count):
    """Return `labels`, with `id_count` in place of each value that is not an integer in `range(id_count)`."""
    if labels.dtype.is_floating():
        integers = labels.to(tl.int32)
        labels = tl.where(integers.to(labels.dtype) == labels, integers, -1)
    BITS: tl.constexpr = labels.dtype.primitive_bitwidth
    if BITS == 64:
        return tl.minimum(labels.to(tl.uint64), id_count.to(tl.uint64))
    else:
        return tl.minimum(labels.to(tl.int32).to(tl.uint32), id_count.to(tl.uint32))


@triton.jit
def _look_up_codes(
    pred_label, target_label, mask_label, lookup, id_count, IS_PAIRED: tl.constexpr, IGNORED_LABEL: tl.constexpr
):
    """Return each position's pair code from `lookup`: 0 if it is not scored, one of `INVALID_CODES` if invalid."""
    if IS_PAIRED:
        code = tl.load(
            lookup + (_clamp_labels(target_label, id_count) * (id_count + 1) + _clamp_labels(pred_label, id_count))
        )
    else:
        code = tl.load(lookup + _clamp_labels(target_label, id_count)) | tl.load(
            lookup + id_count + 1 + _clamp_labels(pred_label, id_count)
        )
    if IGNORED_LABEL is not None:
        code = tl.where(target_label == IGNORED_LABEL, 0, code)
    if mask_label is not None:
        code = tl.where(mask_label == 1, code, tl.where(mask_label == 0, 0, _INVALID_MASK).to(tl.uint8))
    return code


@triton.jit
def _pack_error_code(values, SOURCE: tl.constexpr):
    """Return the error code of each of `values` in the input `SOURCE`, like `pack_error_code`."""
    top_bits = values.to(tl.float64).to(tl.uint64, bitcast=True) >> 64 - _VALUE_BITS
    return top_bits.to(tl.int64) | SOURCE << _VALUE_BITS


@triton.jit
def _select_error_codes(
    code, pred_label, target_label, mask_label, FROM_SCORES: tl.constexpr, FROM_ONE_HOT: tl.constexpr
):
    """Return the error code of the input that `code` marks as invalid, or 0 where `code` is valid."""
    preds_error = _pack_error_code(pred_label, _PREDS)
    target_error = _pack_error_code(target_label, _TARGET)
    if FROM_SCORES:
        nan = tl.full(pred_label.shape, float("nan"), tl.float64)
        preds_error = tl.where(pred_label == _NO_CHANNEL, _pack_error_code(nan, _PREDS), preds_error)
    if FROM_ONE_HOT:
        target_error = tl.where(target_label == _NO_CHANNEL, _ONE_HOT << _VALUE_BITS, target_error)
    error_code = tl.where(code == _INVALID_TARGET, target_error, tl.where(code == _INVALID_PREDS, preds_error, 0))
    if mask_label is not None:
        error_code = tl.where(code == _INVALID_MASK, _pack_error_code(mask_label, _MASK), error_code)
    return error_code


@Kernel
def _encode(
    preds, pred_row_stride: tl.int64, pred_step: tl.int64,
    target, target_row_stride: tl.int64, target_step: tl.int64,
    mask, mask_row_stride: tl.int64, mask_step: tl.int64, reverse, lookup, id_count: tl.int32,
    codes, length: tl.int64, row_stride: tl.int64, tile_count: tl.int32, state, error_slot: tl.int32,
    STRAND_COUNT: tl.constexpr, IS_PAIRED: tl.constexpr, IGNORED_LABEL: tl.constexpr,
    FROM_SCORES: tl.constexpr, FROM_ONE_HOT: tl.constexpr,
):  # fmt: skip
    """Write to `codes` the pair codes of one tile of one strand, and `ROW_END` after the row's last tile.

    Each `*_step` is the stride between positions. An invalid value writes its error code to `state[error_slot]`.
    """
    strand_row = (tl.program_id(0) // tile_count).to(tl.int64)
    tile_start = (tl.program_id(0) % tile_count).to(tl.int64) * _TILE
    row = strand_row // STRAND_COUNT
    strand = strand_row % STRAND_COUNT
    is_reversed = strand
    if reverse is not None:
        is_reversed ^= tl.load(reverse + row)
    column = tl.where(is_reversed != 0, length - 1 - tile_start, tile_start)
    direction = 1 - 2 * is_reversed
    preds += row * pred_row_stride + column * pred_step
    target += row * target_row_stride + column * target_step
    pred_step = pred_step * direction
    target_step = target_step * direction
    if mask is not None:
        mask += row * mask_row_stride + column * mask_step
        mask_step *= direction
    lookup += strand * (id_count + 1 if IS_PAIRED else 2) * (id_count + 1)
    codes += strand_row * row_stride + tile_start
    tile_length = tl.minimum(length - tile_start, _TILE).to(tl.int32)

    lane = tl.arange(0, _THREADS)
    max_code = tl.zeros([_THREADS], tl.uint8)
    next_preds = preds + lane * pred_step
    next_target = target + lane * target_step
    if mask is not None:
        next_mask = mask + lane * mask_step
    processed_count = 0
    while processed_count < tile_length:
        # All loads come first, so that they are in flight together.
        predictions = ()
        targets = ()
        masks = ()
        remaining_count = tile_length - processed_count - lane
        for part in tl.static_range(_STEP // _THREADS):
            is_in_bounds = remaining_count > part * _THREADS
            predictions += (tl.load(next_preds, mask=is_in_bounds),)
            targets += (tl.load(next_target, mask=is_in_bounds),)
            next_preds += _THREADS * pred_step
            next_target += _THREADS * target_step
            if mask is not None:
                masks += (tl.load(next_mask, mask=is_in_bounds),)
                next_mask += _THREADS * mask_step
        step_codes = ()
        for part in tl.static_range(_STEP // _THREADS):
            mask_label = None if mask is None else widen_floats(masks[part])
            code = _look_up_codes(
                widen_floats(predictions[part]),
                widen_floats(targets[part]),
                mask_label,
                lookup,
                id_count,
                IS_PAIRED,
                IGNORED_LABEL,
            )
            step_codes += (code,)
            max_code = tl.maximum(max_code, code)  # a thread past the row's end may cause a false positive
        for part in tl.static_range(_STEP // _THREADS):
            tl.store(
                codes + processed_count + lane + part * _THREADS,
                step_codes[part],
                mask=remaining_count > part * _THREADS,
            )
        processed_count += _STEP
    if tile_start + tile_length == length:
        tl.store(codes + tile_length + lane, ROW_END, mask=lane < row_stride - length)

    if tl.max(max_code.to(tl.int32)) >= _INVALID_MASK:
        error_code = tl.zeros([_THREADS], tl.int64)
        while processed_count > 0:
            processed_count -= _THREADS
            index = processed_count + lane
            pred_label = widen_floats(tl.load(preds + index * pred_step, mask=index < tile_length))
            target_label = widen_floats(tl.load(target + index * target_step, mask=index < tile_length))
            mask_value = (
                None if mask is None else widen_floats(tl.load(mask + index * mask_step, mask=index < tile_length))
            )
            code = _look_up_codes(pred_label, target_label, mask_value, lookup, id_count, IS_PAIRED, IGNORED_LABEL)
            error_codes = _select_error_codes(code, pred_label, target_label, mask_value, FROM_SCORES, FROM_ONE_HOT)
            error_code = tl.maximum(error_code, tl.where(index < tile_length, error_codes, 0))
        tl.atomic_max(state + error_slot, tl.max(error_code), sem="relaxed")
