"""Limit the heap fragmentation that a metric's records cause.

glibc allocates buffers of up to 32 MB on its heap. A small retained record then splits the free block of the last
batch, the next batch no longer fits there, and the process grows by a batch at each update: by gigabytes in an epoch.
"""

from __future__ import annotations

import ctypes
import mmap
import platform
from pathlib import Path

#: Free heap pages are returned to the system whenever the process has grown by this many bytes.
_MAX_GROWTH_BYTES = 1 << 28

_STATM_PATH = Path("/proc/self/statm")
_HAS_MALLOC_TRIM = platform.libc_ver()[0] == "glibc" and _STATM_PATH.exists()
_lowest_size = 0


def trim_heap() -> None:
    """Call ``malloc_trim`` if the process has grown by `_MAX_GROWTH_BYTES`. Use it after storing records.

    It changes no allocator setting, and frees nothing that is in use.
    """
    global _lowest_size
    if not _HAS_MALLOC_TRIM:
        return
    if (size := _read_private_bytes()) > _lowest_size + _MAX_GROWTH_BYTES:
        ctypes.CDLL(None).malloc_trim(0)
        _lowest_size = _read_private_bytes()
    else:
        _lowest_size = min(_lowest_size, size)


def _read_private_bytes() -> int:
    """Return the resident bytes of this process that no file backs."""
    _, resident, file_backed, *_ = map(int, _STATM_PATH.read_bytes().split())
    return (resident - file_backed) * mmap.PAGESIZE
