"""Select and describe the hardware that a benchmark runs on."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import sys
from pathlib import Path

import torch

from gtbench_torch import Report


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    """Add ``--device`` to `parser`. It accepts ``cuda`` only if torch has a CUDA device."""
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    parser.add_argument("--device", choices=devices, default="cpu", help="cuda requires a GPU that torch can use")


def get_native_backend(device: str) -> str:
    """Return the compiled back end of `device`. Unlike ``"auto"``, it never falls back to ``"torch"``."""
    return "numba" if device == "cpu" else "triton"


def check_reports_equal(case: str, gpu_report: Report, cpu_report: Report) -> None:
    """Exit with status 1 and a message that names `case` if `gpu_report` differs from `cpu_report`."""
    if gpu_report.to_dict() != cpu_report.to_dict():
        sys.exit(f"{case}: the GPU's report differs from the CPU's.")


def list_backends_and_devices() -> list[tuple[str, str]]:
    """Return each (back end, device) pair that is available on this machine."""
    pairs = [("numba", "cpu"), ("torch", "cpu")]
    if torch.cuda.is_available():
        pairs += [("triton", "cuda"), ("torch", "cuda")]
    return [(backend, device) for backend, device in pairs if importlib.util.find_spec(backend)]


def describe_machine() -> str:
    """Return the CPU, the GPU if there is one, and the library versions, on one line each."""
    lines = [f"CPU: {_get_processor_name()}, {os.cpu_count()} cores, {torch.get_num_threads()} torch threads"]
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        size = f"sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
        lines.append(f"GPU: {gpu.name}, {size}, CUDA {torch.version.cuda}")
    installed = filter(_get_package_version, ("torch", "torchmetrics", "numpy", "numba", "triton", "pytorch-triton"))
    lines.append(
        ", ".join(
            [f"Python {platform.python_version()}", *(f"{name} {_get_package_version(name)}" for name in installed)]
        )
    )
    return "\n".join(lines)


def _get_package_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _get_processor_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
