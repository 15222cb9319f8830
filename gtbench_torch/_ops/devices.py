"""The device on which the `torch` back end processes runs, and the allocation, concatenation and transfer of bytes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .threads import estimate_thread_count, map_ranges

_CPU = torch.device("cpu")


def get_run_device(device: torch.device) -> torch.device:
    """Return `device` if it supports all int64 arithmetic, or else the CPU.

    Apple's MPS lacks shifts and running maxima in some versions of torch. Runs are few, so the transfer is small.
    """
    return device if device.type == "cuda" else _CPU


def copy_from_host(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU `tensor` to `device` without synchronizing. Return a tensor of any other device unchanged."""
    if not tensor.is_cpu or device.type == "cpu":
        return tensor
    # The device reads pinned memory asynchronously, and by then the caller may have overwritten it.
    return (tensor.clone() if tensor.is_pinned() else tensor).to(device, non_blocking=True)


def allocate_bytes(size: int, device: torch.device) -> Tensor:
    """Return `size` uninitialized uint8 on `device`. NumPy requests huge pages, which avoids most page faults."""
    if device.type == "cpu" and size:
        return torch.from_numpy(np.empty(size, dtype=np.uint8))
    return torch.empty(size, dtype=torch.uint8, device=device)


def concatenate_bytes(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate the uint8 `parts`, which are on one device.

    On the CPU this avoids `torch.cat`, whose threads would busy-wait and compete with this package's thread pool.
    """
    if not parts[0].is_cpu:
        return torch.cat(list(parts))
    arrays = [part.numpy() for part in parts]
    offsets = np.cumsum([0, *map(len, arrays)])
    concatenated = np.empty(offsets[-1], dtype=np.uint8)

    def copy_range(start: int, stop: int) -> None:
        for array, offset in zip(arrays, offsets.tolist(), strict=False):
            part = array[max(start - offset, 0) : max(stop - offset, 0)]
            concatenated[max(start, offset) :][: len(part)] = part

    map_ranges(copy_range, len(concatenated), estimate_thread_count(2 * len(concatenated)))
    return torch.from_numpy(concatenated)
