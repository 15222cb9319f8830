"""A replacement for Triton's CUDA driver. Triton still binds, specializes, compiles and caches the kernels."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from .errors import Unsupported
from .machine import Launch, run_launch
from .memory import map_tensors
from .parse import parse_kernel
from .poison import set_poisoning
from .steps import prepare_code
from .strict import strict_compilation

_CPU = torch.device("cpu")
_MAX_SHARED_BYTES = 232_448
_FLOAT_FORMATS = {"fp16": "e", "fp32": "f", "fp64": "d"}
_NVIDIA_TOOL_DIRECTORY = Path(triton.__file__).parent / "backends/nvidia/bin"
#: From Triton 3.8 on, garbage collection unloads a kernel through the active driver, which may be another by then.
_RETAINED_KERNELS: list[triton.JITFunction] = []


class Simulator:
    """The driver. ``launches`` grows by one `Launch` for each kernel that ran.

    ``compiled`` grows by the name of each kernel that is new to the process: compiled, or read from Triton's cache.
    """

    def __init__(self, seed: int, capability: int, execute: bool, sectors: bool) -> None:
        self.launches: list[Launch] = []
        self.compiled: list[str] = []
        self.rng = np.random.default_rng(seed)
        self.utils = self
        self.sectors = sectors
        self.capability = capability
        self._device = f"simulated sm_{capability}"
        self._execute = execute

    @property
    def execute(self) -> bool:
        """Whether launches run and new buffers hold a poison pattern. It may be changed at any time."""
        return self._execute

    @execute.setter
    def execute(self, execute: bool) -> None:
        self._execute = execute
        _activate_driver(_get_active_driver())

    def get_active_torch_device(self) -> torch.device:
        return _CPU

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> str:
        return self._device  # Triton caches kernels by device, so these never mix with a real GPU's

    def get_current_stream(self, device: str) -> Simulator:
        return self  # a launcher outlives this driver, and finds the current one through its stream

    def get_device_properties(self, device: str) -> dict[str, int]:
        return {"max_shared_mem": _MAX_SHARED_BYTES, "multiprocessor_count": 132, "warpSize": 32}

    def load_binary(self, name: str, cubin: bytes, shared: int, device: str) -> tuple:
        """Return the module, function, register count, spilled word count and maximum thread count of `cubin`."""
        usage = _inspect_cubin(cubin, "cuobjdump", "-res-usage")
        registers, stack = (int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK"))
        if stack and not re.search(r"\b(STL|LDL)\b", _inspect_cubin(cubin, "nvdisasm")):
            stack = 0  # LLVM may leave a frame that no instruction uses
        binary_info = name, (registers, stack), registers, stack // 4, min(1024, 65536 // max(registers, 1) // 32 * 32)
        return binary_info[:4] if triton.__version__.startswith("3.3.") else binary_info

    def launcher_cls(self, source, metadata) -> Callable:
        if metadata.num_ctas != 1 or metadata.global_scratch_size:
            raise Unsupported("clusters and global scratch memory are not simulated")
        self.compiled.append(source.name)
        _RETAINED_KERNELS.append(source.fn)
        cache_manager = triton.runtime.cache.get_cache_manager(metadata.hash)
        ptx = Path(cache_manager.get_file(f"{source.name[:150]}.ptx")).read_text()
        get_code = functools.cache(
            lambda: prepare_code(parse_kernel(ptx))
        )  # lazy, so that compilation can be timed alone

        def launch(x, y, z, simulator, function, _packed, _launch_metadata, _enter_hook, _exit_hook, *values) -> None:
            if not simulator._execute:
                return
            code = get_code()
            kernel = code.kernel
            bound_arguments = [(*item, value) for item, value in zip(source.signature.items(), values, strict=True)]
            if any(isinstance(kind, tuple) for _, kind, _ in bound_arguments):
                raise Unsupported("tuples as arguments")
            tensors = {name: getattr(value, "base", value) for name, kind, value in bound_arguments if kind[0] == "*"}
            regions, addresses = map_tensors(tensors)
            words = [
                addresses.get(name) or _encode_scalar_argument(kind, value)
                for name, kind, value in bound_arguments
                if kind != "constexpr"
            ]
            # Triton appends pointers to scratch memory, which stay null.
            arguments = {name: words[i] if i < len(words) else 0 for i, (name, _) in enumerate(kernel.parameters)}
            counts = Launch(kernel.name, (x, y, z), kernel.threads, *function, metadata.shared)
            run_launch(code, arguments, regions, counts, simulator.rng, simulator.sectors)
            simulator.launches.append(counts)

        return launch


def _inspect_cubin(cubin: bytes, tool: str, *flags: str) -> str:
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output(
            [_NVIDIA_TOOL_DIRECTORY / tool, *flags, file.name], stderr=subprocess.STDOUT, text=True
        )


def _encode_scalar_argument(kind: str, value: float) -> int:
    if kind in _FLOAT_FORMATS:
        return int.from_bytes(struct.pack("<" + _FLOAT_FORMATS[kind], value), "little")
    if re.fullmatch(r"[iu]\d+", kind):
        return int(value)
    raise Unsupported(f"an argument of type {kind}")


def _activate_driver(driver: object) -> None:
    triton.runtime.driver.set_active(driver)
    set_poisoning(isinstance(driver, Simulator) and driver.execute)


def _get_active_driver() -> object:
    try:
        return triton.runtime.driver.active
    except RuntimeError:  # there is no GPU; given None, Triton looks for one again when it is next asked
        return None


@contextlib.contextmanager
def simulated_gpu(
    seed: int = 0, capability: int = 90, execute: bool = True, sectors: bool = True
) -> Iterator[Simulator]:
    """Run Triton's kernels on CPU tensors, and fill the results of ``torch.empty*`` with a poison pattern.

    Args:
        seed: Seed of the order of the blocks.
        capability: Compute capability to compile for.
        execute: If false, launches do nothing and are not listed, and nothing is poisoned. Only the host's work
            remains.
        sectors: If false, launches count no sectors, which is faster. All checks still run.
    """
    if os.environ.get("TRITON_INTERPRET", "0") != "0":
        raise Unsupported("TRITON_INTERPRET is set, so nothing would be compiled")
    previous_driver = _get_active_driver()
    simulator = Simulator(seed, capability, execute, sectors)
    _activate_driver(simulator)
    try:
        with strict_compilation():
            yield simulator
    finally:
        _activate_driver(previous_driver)
