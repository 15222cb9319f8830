"""Group rows into padded batches of bounded size, in input order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..._engine.shapes import Inputs
from ..._limits import LIMITS
from .inputs import RowBlock

#: With details each row costs some hundred counters, however short it is.
_MAX_BATCH_ROW_COUNT = 4096


def iterate_batches(blocks: Iterable[RowBlock]) -> Iterator[RowBlock]:
    """Yield `blocks` as batches of bounded size: single rows are padded and stacked, larger blocks are split."""
    pending: list[RowBlock] = []
    max_value_count = 0
    for block in blocks:
        value_count = max(block.inputs.preds[:1].numel(), block.inputs.target[:1].numel(), 1)
        if pending and (
            len(pending) >= _get_max_row_count(max(max_value_count, value_count))
            or _get_tensor_signature(block) != _get_tensor_signature(pending[0])
        ):
            yield _pad_and_stack_rows(pending)
            pending = []
            max_value_count = 0
        if len(block.ids) == 1:
            pending.append(block)
            max_value_count = max(max_value_count, value_count)
        else:
            step = _get_max_row_count(value_count)
            yield from (slice_block(block, start, start + step) for start in range(0, len(block.ids), step))
    if pending:
        yield _pad_and_stack_rows(pending)


def slice_block(block: RowBlock, start: int, stop: int) -> RowBlock:
    """Return the rows of `block` from `start` to `stop`."""
    preds, target, mask = block.inputs
    inputs = Inputs(preds[start:stop], target[start:stop], None if mask is None else mask[start:stop])
    bases = None if block.bases is None else block.bases[start:stop]
    return RowBlock(inputs, block.ids[start:stop], block.reverse[start:stop], bases)


def _get_max_row_count(value_count: int) -> int:
    """Return the maximum number of rows in a batch, for rows of `value_count` values."""
    return min(max(LIMITS.batch_value_count // value_count, 1), _MAX_BATCH_ROW_COUNT)


def _get_tensor_signature(block: RowBlock) -> list[object]:
    """Return the dtypes, devices and class axes of `block`. A batch needs equal ones: a cast could alter a label."""
    tensors = (*block.inputs, block.bases)
    return [tensor is not None and (tensor.dtype, tensor.device, tensor.shape[2:]) for tensor in tensors]


def _pad_and_stack_rows(rows: list[RowBlock]) -> RowBlock:
    """Return the single-row blocks `rows` as one block, padded at the end with masked positions."""
    if len(rows) == 1:
        return rows[0]
    lengths = [row.inputs.target.shape[1] for row in rows]

    def pad_and_stack(tensors: list[Tensor]) -> Tensor:
        batch = tensors[0].new_zeros(len(rows), max(lengths), *tensors[0].shape[2:])
        for index, tensor in enumerate(tensors):
            batch[index, : lengths[index]] = tensor[0]
        return batch

    preds = pad_and_stack([row.inputs.preds for row in rows])
    target = pad_and_stack([row.inputs.target for row in rows])
    ones = torch.ones(1, max(lengths), dtype=torch.uint8, device=target.device)
    masks = [ones[:, :n] if row.inputs.mask is None else row.inputs.mask for row, n in zip(rows, lengths, strict=True)]
    bases = [row.bases for row in rows if row.bases is not None]
    ids = [row.ids[0] for row in rows]
    reverse = [row.reverse[0] for row in rows]
    return RowBlock(Inputs(preds, target, pad_and_stack(masks)), ids, reverse, pad_and_stack(bases) if bases else None)
