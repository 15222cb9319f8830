"""Random access to a FASTA file: in place if possible, and otherwise through a temporary copy."""

from __future__ import annotations

import os
import secrets
import stat
import sys
import time
import weakref
from multiprocessing import context, reduction
from pathlib import Path
from typing import IO, Any

import pyfaidx

from . import _temporary_files
from ._fasta_index import (
    Index,
    SerializedIndex,
    build_index_in_place,
    deserialize_index,
    read_copy_index,
    serialize_index,
    write_copy,
)

#: Two writes within this interval may leave the same file timestamps.
_MTIME_RESOLUTION_SECONDS = 0.02
_OPEN_FILES: weakref.WeakValueDictionary[str, FastaFile] = weakref.WeakValueDictionary()
#: The exported handles of each worker being spawned, by version. Several data sets must not pass one handle twice.
_EXPORTED_HANDLES: weakref.WeakKeyDictionary[Any, dict[str, tuple[Any, ...]]] = weakref.WeakKeyDictionary()


class FastaFile:
    """One version of a file. A process opens each once, and its threads and forks can read at the same time."""

    def __init__(self, version: str, file: IO[bytes], index: Index, in_place: bool) -> None:
        self.version = version
        self.index = index
        self.in_place = in_place
        self._file = file
        self._reader: tuple[int, Any] | None = None
        weakref.finalize(self, file.close).atexit = False
        _OPEN_FILES[version] = self

    def read_letters(self, name: str, start: int, end: int) -> bytes:
        """Return the letters of sequence `name` from `start` to `end`, zero-based and half-open."""
        if self._reader is None or self._reader[0] != os.getpid():  # a fork may inherit a held lock
            self._reader = os.getpid(), self._create_reader()
        return self._reader[1].fetch(name, start + 1, end).encode()[: end - start]

    def _create_reader(self) -> Any:
        """Return a pyfaidx reader for the open file and its in-memory index."""
        # Given a path, pyfaidx would require an index on disk, and could not open an unlinked copy.
        reader = pyfaidx.Faidx(os.devnull, os.devnull, as_raw=True, strict_bounds=True, build_index=False)
        reader.file.close()
        reader.file = _PositionalReader(self._file)
        for name, record in self.index.items():
            line_bases, line_bytes = (
                (record.line_bases, record.line_bytes) if record.line_bytes else (record.length, record.length)
            )
            reader.index[name] = pyfaidx.IndexRecord(
                record.length, record.offset, line_bases, line_bytes, sys.maxsize, 0
            )
        return reader

    def export_handle(self) -> tuple[Any, ...] | None:
        """Return the arguments of `import_handle` that pass a copy's descriptor to a spawning worker; else None."""
        worker = context.get_spawning_popen()
        if worker is None or sys.platform == "win32" or self.in_place:
            return None
        if self.version not in (handles := _EXPORTED_HANDLES.setdefault(worker, {})):
            handles[self.version] = self.version, reduction.DupFd(self._file.fileno()), serialize_index(self.index)
        return handles[self.version]

    @classmethod
    def import_handle(cls, version: str, handle: Any, index: SerializedIndex) -> FastaFile:
        """Open, in the worker, the temporary copy that `FastaFile.export_handle` exported."""
        return _OPEN_FILES.get(version) or cls(
            version, open(handle.detach(), "rb"), deserialize_index(index), in_place=False
        )


class _PositionalReader:
    """A file reader with a private offset, since processes that inherit a descriptor share its offset."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offset = 0

    def seek(self, offset: int) -> None:
        self._offset = offset

    def read(self, size: int) -> bytes:
        if sys.platform == "win32":  # which has no pread, and no inherited handles either
            self._file.seek(self._offset)
            return self._file.read(size)
        data = b""
        while len(data) < size and (chunk := os.pread(self._file.fileno(), size - len(data), self._offset + len(data))):
            data += chunk
        return data

    def close(self) -> None:
        """Do nothing: the `FastaFile` closes the file."""


def get_file_version(path: Path) -> str | None:
    """Return a string that changes whenever `path` may have changed; None for a pipe or a missing file."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    if abs(time.time() - max(status.st_mtime, status.st_ctime)) < _MTIME_RESOLUTION_SECONDS:
        time.sleep(_MTIME_RESOLUTION_SECONDS)
    return f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def open_fasta(path: Path) -> FastaFile:
    """Open the current version of the FASTA file `path`."""
    if (version := get_file_version(path)) is None:
        return _open_temporary_copy(path, secrets.token_hex())
    return _OPEN_FILES.get(version) or reopen_fasta(path, version, build_index_in_place(path), may_read=True)


def reopen_fasta(path: Path, version: str, index: Index | None, may_read: bool) -> FastaFile:
    """Open a known `version` of `path`: in place if `index` is given, and otherwise through a temporary copy.

    If `may_read` is False, `path` no longer has that version, so it must already be open in this process.
    """
    if (file := _OPEN_FILES.get(version)) is not None:
        return file
    if not may_read:
        raise ValueError(f"{path} is gone, or was a pipe; restore the file, or create the data set again")
    if index is not None:
        return FastaFile(version, path.open("rb"), index, in_place=True)
    return _open_temporary_copy(path, version)


def _open_temporary_copy(path: Path, version: str) -> FastaFile:
    """Open the uncompressed temporary copy of this `version` of `path`, and write it first if it is incomplete."""
    with _temporary_files.open_shared_temporary_file(version, f"an unpacked copy of {path}") as copy:
        index = read_copy_index(copy) or write_copy(path, copy)
    return FastaFile(version, copy, index, in_place=False)
