"""Measure this process's resident memory and temporary files, on Linux."""

import os
from pathlib import Path


def _read_status_megabytes(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6


class ExtraMemory:
    """Measures the resident memory in MB, relative to its value when the instance was created."""

    def __init__(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak, VmHWM
        self._initial_megabytes = _read_status_megabytes("VmRSS")

    def get_peak_megabytes(self) -> float:
        return _read_status_megabytes("VmHWM") - self._initial_megabytes

    def get_current_megabytes(self) -> float:
        return _read_status_megabytes("VmRSS") - self._initial_megabytes


def measure_temporary_file_bytes() -> int:
    """Return the disk space of the unlinked files that this process has open."""
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    files = {link.stat().st_ino: link.stat() for link in links if os.readlink(link).endswith("(deleted)")}
    return sum(512 * status.st_blocks for status in files.values())
