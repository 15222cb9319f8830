"""The decorator that compiles and caches a Numba kernel, and a flat view of a tensor for a kernel to read."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core.compiler import Compiler
from numba.extending import register_jitable
from torch import Tensor

from . import runs
from .numba_cache import KernelCache

_NOTICE = "gtbench_torch: Numba is compiling kernels for their first use, which takes some seconds."
_has_printed_notice = False

# Make these Python functions callable from kernels.
for _function in (runs.get_run_start, runs.get_run_code, runs.is_masked_run, runs.pack_run, runs.make_masked_run):
    register_jitable(_function)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` at its first call, and cache the machine code on disk if a cache directory is writable."""
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", pipeline_class=_CompilerWithNotice)
    dispatcher._cache = KernelCache(function)
    return dispatcher


def get_flat_view(tensor: Tensor) -> np.ndarray:
    """Return the memory that the strided `tensor` spans as a 1-D array, so that one kernel serves all layouts."""
    if tensor.is_contiguous():
        return tensor.numpy().reshape(-1)
    element_count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((element_count,), (1,)).numpy()


class _CompilerWithNotice(Compiler):
    """Numba's compiler, which prints `_NOTICE` before the first compilation. A cached kernel does not invoke it."""

    def define_pipelines(self) -> Any:
        global _has_printed_notice
        if not _has_printed_notice:  # Numba holds a lock while it compiles, so no two threads are here
            _has_printed_notice = True
            # Not a warning, which `-W error` would raise. A closed or missing stderr must not cause a failure.
            with contextlib.suppress(OSError, ValueError, AttributeError):
                sys.stderr.write(f"{_NOTICE}\n")
                sys.stderr.flush()
        return super().define_pipelines()
