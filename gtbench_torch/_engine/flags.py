"""Validate ``reverse`` and ``flipped``, on the host or on a GPU without synchronizing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._ops.devices import copy_from_host
from .._ops.encode.types import ERROR_VALUE_BITS, Source
from .rows import check_length, to_row_values

#: The lowest error code for an invalid flag. Its source value follows those of `Source`.
FLAG_ERROR_CODE = (max(Source) + 1) << ERROR_VALUE_BITS


def describe_invalid_flag(name: str, value_text: str) -> str:
    return f"{name} holds {value_text}; give True for a row of the minus strand, else False"


def convert_reverse_flags(reverse: Any, rows: int, device: torch.device, name: str = "reverse") -> Tensor | None:
    """Return ``reverse`` as uint8 ``[rows]`` on ``device``. A single True or False holds for all rows.

    All but a bool tensor is read on the host, to be checked.
    """
    if reverse is None or reverse is False:
        return None
    if reverse is True:  # made on the device, so that a CUDA graph can capture it
        return torch.ones(rows, dtype=torch.uint8, device=device)
    if isinstance(reverse, Tensor) and reverse.dtype is torch.bool:
        reverse = reverse if reverse.dim() else reverse.expand(rows)
        check_length(name, reverse, rows)
    else:
        is_scalar = getattr(reverse, "ndim", 1) == 0
        flags = to_row_values(name, reverse, 1) * rows if is_scalar else to_row_values(name, reverse, rows)
        for flag in flags:
            if flag not in (False, True):  # strands written as -1 and 1, or "-" and "+", would all count as True
                raise ValueError(describe_invalid_flag(name, repr(flag)))
        reverse = torch.tensor([bool(flag) for flag in flags], dtype=torch.bool, device="cpu")
    return copy_from_host(reverse, device).to(device).contiguous().view(torch.uint8)


def get_unvalidated_gpu_flags(reverse: Any) -> Tensor | None:
    """Return `reverse` as float64 if `convert_reverse_flags` would synchronize with a GPU to validate it, else None."""
    if isinstance(reverse, list | tuple) and reverse and all(_is_on_gpu(flag) and not flag.dim() for flag in reverse):
        return torch.stack(list(reverse)).detach().double()
    if _is_on_gpu(reverse) and reverse.dtype is not torch.bool and reverse.numel():
        return reverse.detach().double()
    return None


def _is_on_gpu(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cuda and not value.is_complex()


def validate_flags_on_gpu(gpu_flags: Tensor) -> tuple[Tensor, Tensor]:
    """Return `gpu_flags` as bools, and an error code that is 0 if all are 0 or 1, without synchronizing."""
    flags = gpu_flags != 0
    top_bits = gpu_flags.view(torch.int64) >> (64 - ERROR_VALUE_BITS) & (1 << ERROR_VALUE_BITS) - 1
    return flags, torch.where(flags & (gpu_flags != 1), top_bits | FLAG_ERROR_CODE, 0).max()
