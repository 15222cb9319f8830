"""Encode a batch with tensor operations.

One comparison for each input finds the positions at which raw values change. Only those are looked up and validated.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..devices import get_run_device
from ..runs import make_pair_code, pack_run
from .types import ALL_ZERO, NO_CHANNEL, UNKNOWN, Batch, Source

# Few torch operations support these dtypes.
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


def encode(batch: Batch, state: Tensor, error_slot: int, _capacity: int | None = None) -> Tensor:
    # Inference mode skips autograd's bookkeeping, a large part of a small operation's cost.
    with torch.inference_mode():
        return _encode(batch, state, error_slot)


def _encode(batch: Batch, state: Tensor, error_slot: int) -> Tensor:
    """Return the runs of `batch`. For an invalid value, return none and write its error code to `state[error_slot]`."""
    tensors = _convert_to_labels(batch)
    length = batch.target.shape[1]
    device = get_run_device(batch.target.device)
    row, column = _find_change_positions(list(tensors.values()), device)
    is_separator = column == length
    start = row * length + column
    flat_indices = (start - is_separator.long()).to(batch.target.device)

    table = batch.codebook.get_device_table(device)
    code = ~is_separator * make_pair_code()
    for source, tensor in tensors.items():
        values = _gather_values(tensor, flat_indices, row, column).to(device)
        labels = values.long()
        clamped_labels = labels.clamp(0, table.shape[2] - 1)
        table_indices = (
            clamped_labels if batch.codebook.strand_count == 1 else clamped_labels + row % 2 * table.shape[2]
        )
        bits = table[source - 1].view(-1).index_select(0, table_indices).masked_fill_(clamped_labels != labels, UNKNOWN)
        if source is Source.TARGET and (ignored_label := batch.ignored_label) is not None:
            bits.masked_fill_(labels == ignored_label, 0)
        if values.is_floating_point():
            bits.masked_fill_(labels != values, UNKNOWN)
        is_invalid = (bits == UNKNOWN).logical_and_(code)
        if is_invalid.any():
            state[error_slot] = batch.make_error_code(
                source, _restore_unsigned_label(batch, source, values[is_invalid][0].item())
            )
            return row[:0]
        code &= bits

    keep = (code != code.roll(1)) | (column == 0) | is_separator
    return pack_run(start, code).masked_select(keep)


def _gather_values(tensor: Tensor, flat_indices: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """Return `tensor[row, column]`, with `column` clamped. A contiguous `tensor` is read at `flat_indices`."""
    if tensor.is_contiguous():
        return tensor.view(-1).index_select(0, flat_indices)
    return tensor[row.to(tensor.device), column.clamp(max=tensor.shape[1] - 1).to(tensor.device)]


def _find_change_positions(tensors: list[Tensor], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the row and column indices, on `device`, at which any of `tensors` `[B, L]` changes.

    Each row also has an entry for column 0, and one for column L, its separator run.
    """
    row_count, length = tensors[0].shape
    cell_count = row_count * (length + 1)
    flags = torch.empty(cell_count + -cell_count % 8, dtype=torch.bool, device=tensors[0].device)
    flags[cell_count:] = False
    grid = flags[:cell_count].view(row_count, length + 1)
    grid[:, ::length] = True
    changed = torch.ne(tensors[0][:, 1:], tensors[0][:, :-1], out=grid[:, 1:length])
    for tensor in tensors[1:]:
        changed |= tensor[:, 1:] != tensor[:, :-1]
    # Changes are rare, so first test eight flags at a time.
    words = flags.to(device).view(torch.int64)
    nonzero_words = words.nonzero().view(-1)
    flag_indices = words.index_select(0, nonzero_words).view(torch.bool).nonzero().view(-1)
    cell = (nonzero_words.index_select(0, flag_indices >> 3) << 3) + (flag_indices & 7)
    row = cell // (length + 1)
    return row, cell - row * (length + 1)


def _get_inputs_by_source(batch: Batch) -> dict[Source, Tensor]:
    """Return the mask, if any, the target and the predictions of `batch`, by source."""
    inputs = {Source.MASK: batch.mask, Source.TARGET: batch.target, Source.PREDS: batch.preds}
    return {source: tensor for source, tensor in inputs.items() if tensor is not None}


def _restore_unsigned_label(batch: Batch, source: Source, label: float) -> float:
    """Return `label` as the input `source` of `batch` holds it: undo the wraparound of a uint64 in int64."""
    tensor = _get_inputs_by_source(batch)[source]
    return label % 2**64 if tensor.dtype == torch.uint64 and tensor.dim() == 2 else label


def _convert_to_labels(batch: Batch) -> dict[Source, Tensor]:
    """Return the inputs of `batch` as labels, with a row for each strand, in reading direction."""
    tensors = {}
    for source, tensor in _get_inputs_by_source(batch).items():
        if tensor.dtype in _WIDE_UNSIGNED:
            tensor = tensor.long()
        if tensor.dim() == 3:
            tensor = (
                _find_hot_channel(tensor, batch.ignore_index)
                if source is Source.TARGET
                else _find_argmax_channel(tensor)
            )
        if batch.reverse is not None:
            tensor = torch.where(batch.reverse.bool()[:, None], tensor.flip(1), tensor)
        if batch.codebook.strand_count == 2:
            tensor = torch.stack([tensor, tensor.flip(1)], dim=1).flatten(0, 1)
        tensors[source] = tensor
    return tensors


def _find_argmax_channel(scores: Tensor) -> Tensor:
    """Return the argmax of `scores` `[B, L, C]`, with `NO_CHANNEL` where a score is NaN."""
    best, channel = scores.max(dim=2)
    return channel.masked_fill_(best.isnan(), NO_CHANNEL)


def _find_hot_channel(one_hot: Tensor, ignore_index: int | None) -> Tensor:
    """Return the index of each 1 in `one_hot` `[B, L, C]`, `ALL_ZERO` or `NO_CHANNEL`. `ignore_index` counts as 0."""
    is_one = one_hot == 1
    is_zero = one_hot == 0
    if ignore_index is not None:
        is_zero |= (one_hot == ignore_index) & ~is_one
    any_hot, channel = is_one.view(torch.uint8).max(dim=2)
    is_valid = (~is_zero).sum(dim=2) == any_hot
    return channel.masked_fill_(any_hot == 0, ALL_ZERO).masked_fill_(~is_valid, NO_CHANNEL)
