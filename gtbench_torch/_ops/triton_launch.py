"""The compilation and launch of this package's Triton kernels.

Only types and constants select a compiled kernel, so a new length, stride or alignment causes no compilation.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.runtime import driver

THREADS = 128


class Tiling(NamedTuple):
    """The sizes by which work is partitioned. These are run-time values, so tests can shrink them."""

    programs: int = 256  # the maximum number of blocks that search the codes for changes
    group: int = 512  # a block counts the sequences that start within at least this many runs
    partition_bytes: int = 250_000_000  # the memory for the runs that are counted at once, and their tables
    chunk: int = 1024  # the number of positions that one warp decodes


TILING = Tiling()


def _empty_kernel():
    pass


#: Derived from the result of `triton.jit`, because each version enables the interpreter differently.
_INTERPRETED = not isinstance(triton.jit(_empty_kernel), triton.JITFunction)


def runs_on(device_type: str) -> bool:
    """Return whether Triton can launch kernels on devices of `device_type`."""
    if device_type == "cuda":
        return True
    if _INTERPRETED:
        return device_type == "cpu"
    try:
        return driver.active.get_active_torch_device().type == device_type
    except RuntimeError:  # no GPU, so no driver
        return False


class Queue(NamedTuple):
    """The device and stream of launches. Looking them up once saves much of each launch's overhead."""

    device: Hashable
    stream: Any


def get_current_queue() -> Queue | None:
    """Return the current device and stream, or None under Triton's interpreter."""
    if _INTERPRETED:
        return None
    active_driver = driver.active
    device = active_driver.get_current_device()
    return Queue(device, active_driver.get_current_stream(device))


def supports_inline_ptx(queue: Queue | None) -> bool:
    """Return whether kernels on `queue` may use inline PTX: not interpreted, before sm_80 or on AMD's GPUs."""
    return queue is not None and _is_recent_nvidia(queue.device)


@functools.cache
def _is_recent_nvidia(current_device: Hashable) -> bool:
    target = driver.active.get_current_target()
    return target.backend == "cuda" and target.arch >= 80


def _hash_helpers(function: Any) -> None:
    """Compute the cache keys of the JIT functions that `function` calls, innermost first.

    Triton's key for a kernel depends on which helpers already have a key, and so on what the process ran before. With
    all of them computed, every process finds the kernel in the disk cache.
    """
    names = function.__code__.co_names
    referenced_objects = [function.__globals__.get(name) for name in names]
    referenced_objects += [
        vars(module).get(name) for module in referenced_objects if inspect.ismodule(module) for name in names
    ]
    for helper in referenced_objects:
        if isinstance(helper, triton.JITFunction) and helper.fn is not function:
            _hash_helpers(helper.fn)
            _ = helper.cache_key


class Kernel:
    """A decorator that replaces `triton.jit`. The kernel's integer parameters must be annotated with their types.

    With the default of 64 `registers`, enough blocks fit a multiprocessor to saturate the memory bandwidth.
    """

    def __init__(self, function: Callable[..., None], registers: int = 64, threads: int = THREADS) -> None:
        self._registers = registers
        self._warp_count = threads // 32
        parameters = inspect.signature(function).parameters
        self._parameter_names = tuple(parameters)
        runtime_names = [name for name, parameter in parameters.items() if "constexpr" not in str(parameter.annotation)]
        self._jit = triton.jit(function, do_not_specialize=runtime_names, do_not_specialize_on_alignment=runtime_names)
        self._compiled: dict[Hashable, Any] = {}

    @functools.cached_property
    def _keyed_jit(self) -> Any:
        """The JIT function, with a disk cache key that includes global constants. Triton omits them before 3.5."""
        _hash_helpers(self._jit.fn)
        key = self._jit.cache_key
        used_globals = self._jit.used_global_vals.items()
        constants = sorted(
            f"{name}={value!r}" for (name, _), (value, _) in used_globals if isinstance(value, tl.constexpr)
        )
        self._jit.hash = " ".join([key, *constants])
        return self._jit

    def _order_keywords(self, positional_count: int, keywords: dict[str, Any]) -> tuple[Any, ...]:
        """Return the values of `keywords` in the order of the parameters after the first `positional_count`."""
        names = self._parameter_names[positional_count:]
        if tuple(keywords) == names:  # the fast path
            return tuple(keywords.values())
        if keywords.keys() != set(names):
            mismatched_names = sorted(keywords.keys() ^ set(names))
            raise TypeError(f"kernel {self._jit.fn.__name__} has missing or unexpected arguments: {mismatched_names}")
        return tuple(keywords[name] for name in names)

    def __call__(
        self, queue: Queue | None, variant: Hashable, block_count: int, /, *arguments: Any, **keywords: Any
    ) -> None:
        """Launch `block_count` blocks of the kernel on `queue`.

        `variant` is the key of the compiled kernel: it must differ whenever the tensors' dtypes or the constants do.
        `arguments` and `keywords` together must give every parameter of the kernel, or else `TypeError` is raised.
        """
        if keywords:
            arguments += self._order_keywords(len(arguments), keywords)
        if queue is None:
            self._jit[(block_count,)](*arguments)
            return
        compiled = self._compiled.get((queue.device, variant))
        if compiled is None:
            register_limit = (
                {"maxnreg": self._registers} if driver.active.get_current_target().backend == "cuda" else {}
            )
            # Fused arithmetic would round differently from the other back ends, and Triton's default for it varies.
            compiled = self._keyed_jit.warmup(
                *arguments,
                grid=(1,),
                num_warps=self._warp_count,
                num_stages=1,
                enable_fp_fusion=False,
                **register_limit,
            )
            self._compiled[queue.device, variant] = compiled
        compiled[block_count, 1, 1](*arguments, stream=queue.stream)
