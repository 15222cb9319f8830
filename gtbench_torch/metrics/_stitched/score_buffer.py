"""`ScoreBuffer`: pending scores stay on their device up to a budget, and further ones spill to files without a name.

A spilled record is mapped from its file, so its readers need not know. A file goes when its last record does, and the
system frees it however the process ends.
"""

from __future__ import annotations

import contextlib
import dataclasses
import mmap
import os
import tempfile
import threading
import weakref
from typing import IO

import numpy as np
import torch

from ..._limits import LIMITS
from ...data._temporary_files import make_temp_directory_error
from .records import PendingScores
from .serialization import deserialize_records, serialize_record

#: Of all metrics of this process.
_resident_bytes = 0
_resident_lock = threading.RLock()  # a finalizer may run while its thread holds it
_files: weakref.WeakSet[_MappedFile] = weakref.WeakSet()


class _MappedFile(mmap.mmap):
    """A sparse file, which is written to as a file, so that a full disk is an error and no crash."""

    file: IO[bytes]
    used_bytes: int
    owner_pid: int  # the process that may write to it


class ScoreBuffer:
    """Decides where one metric's pending scores lie. No other writes to its files, so they go with its records."""

    def __init__(self) -> None:
        self._last_file: weakref.ref[_MappedFile] | None = None

    def store(self, record: PendingScores) -> PendingScores:
        """Return `record` if it fits the budget, and else a copy that is mapped from a file."""
        if _resident_bytes + len(record.data) <= LIMITS.resident_bytes:
            return _count_as_resident(record)
        serialized = serialize_record(record).numpy()
        try:
            file = self._get_file(serialized.nbytes)
            offset = file.used_bytes
            unwritten = serialized.view(np.uint8).data
            file.file.seek(offset)
            while unwritten:
                unwritten = unwritten[file.file.write(unwritten) :]
        except OSError as error:
            raise make_temp_directory_error(error, "the scores that wait to be decoded") from None
        file.used_bytes += serialized.nbytes
        mapped = torch.from_numpy(np.frombuffer(file, np.int64, len(serialized), offset))
        (spilled,) = deserialize_records([mapped])
        assert isinstance(spilled, PendingScores)
        release_pages()  # reading the header may have mapped megabytes
        return dataclasses.replace(spilled, mapped=mapped)

    def _get_file(self, size: int) -> _MappedFile:
        """Return a file with `size` free bytes. Files grow with their number, as each takes a file descriptor."""
        last = None if self._last_file is None else self._last_file()
        if last is not None and last.owner_pid == os.getpid() and last.used_bytes + size <= len(last):
            return last
        size = max(size, LIMITS.min_spill_file_bytes, sum(map(len, list(_files))) // 16)
        with contextlib.ExitStack() as cleanup:
            file = cleanup.enter_context(tempfile.TemporaryFile(prefix="gtbench-scores-", buffering=0))
            file.truncate(size)
            mapped = _MappedFile(file.fileno(), size)
            cleanup.pop_all()
        weakref.finalize(mapped, _close_file, file, size, os.getpid()).atexit = False
        mapped.file = file
        mapped.used_bytes = 0
        mapped.owner_pid = os.getpid()
        _files.add(mapped)
        self._last_file = weakref.ref(mapped)
        return mapped


def move_scores(record: PendingScores, device: torch.device) -> PendingScores:
    """Return `record` on `device`. A spilled one stays in its file."""
    if record.mapped is not None or record.data.device == device:
        return record
    return _count_as_resident(dataclasses.replace(record, data=record.data.to(device)))


def release_pages() -> None:
    """Release the resident pages of all spill files. Their contents are unchanged."""
    for file in list(_files) if hasattr(mmap, "MADV_DONTNEED") else ():
        file.madvise(mmap.MADV_DONTNEED)


def _count_as_resident(record: PendingScores) -> PendingScores:
    _add_resident_bytes(len(record.data))
    weakref.finalize(record, _add_resident_bytes, -len(record.data)).atexit = False
    return record


def _add_resident_bytes(size: int) -> None:
    global _resident_bytes
    with _resident_lock:
        _resident_bytes += size


def _close_file(file: IO[bytes], size: int, owner_pid: int) -> None:
    """Close `file`. Its owner empties it first, as a loader's worker may have inherited it, and would keep it."""
    with file, contextlib.suppress(OSError):
        if owner_pid == os.getpid():
            file.truncate(0)
            file.truncate(size)  # so that a fork reads zeros, and does not crash
