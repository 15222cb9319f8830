"""Fill new tensors with a poison pattern, which simulates stale data from a GPU's caching allocator."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable
from unittest import mock

import numpy as np
import torch

_ALLOCATORS = [
    *((torch, name) for name in ("empty", "empty_like", "empty_strided")),
    *((torch.Tensor, name) for name in ("new_empty", "new_empty_strided")),
]
_patches = contextlib.ExitStack()
# No byte is zero, and the length is prime, so that the pattern aligns with no tile size.
_POISON_PATTERN = np.random.default_rng(0).integers(1, 256, 4099, np.uint8)


def _wrap_allocator(allocate: Callable) -> Callable:
    @functools.wraps(allocate)
    def allocate_and_fill(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided and tensor.numel():
            # Write through the address, so that torch's dispatch and function modes record no operation.
            storage = tensor.untyped_storage()
            data = np.frombuffer((ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr()), np.uint8)
            repeat_count, remainder = divmod(len(data), len(_POISON_PATTERN))
            data[: len(data) - remainder].reshape(repeat_count, len(_POISON_PATTERN))[:] = _POISON_PATTERN
            data[len(data) - remainder :] = _POISON_PATTERN[:remainder]
        return tensor

    return allocate_and_fill


def set_poisoning(is_enabled: bool) -> None:
    """Patch torch's allocation functions to poison new tensors if `is_enabled`, or else restore them."""
    _patches.close()
    for owner, name in _ALLOCATORS if is_enabled else ():
        _patches.enter_context(mock.patch.object(owner, name, _wrap_allocator(getattr(owner, name))))
