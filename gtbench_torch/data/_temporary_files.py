"""Temporary files that are unlinked once written, so that the system frees them with their last descriptor."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import socket
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

if sys.platform != "win32":
    import fcntl

_NO_SPACE_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_PREFIX = "gtbench-unpacking-"
#: A file that has a name and was not modified for this long was left by a killed process.
_ORPHAN_AGE_SECONDS = 3600


class TemporaryDirectoryError(OSError):
    """An error caused by the temporary directory, not by the file that was being read."""


@contextlib.contextmanager
def open_shared_temporary_file(key: str, purpose: str) -> Iterator[IO[bytes]]:
    """Yield the file for ``key`` under an exclusive lock. It stays open after the block, which unlinks it.

    The user's processes on this host that arrive before then get the same file, one at a time. It may hold the partial
    output of one that was killed.
    """
    try:
        # Unlinking a file on NFS invalidates the descriptors of other hosts, so each host has its own.
        digest = hashlib.sha256(f"{socket.gethostname()} {key}".encode()).hexdigest()[:32]
        path = Path(tempfile.gettempdir(), _PREFIX + digest)
        _remove_orphans(path.parent)
        shared = _open_locked(path)
        file = shared or tempfile.TemporaryFile()  # noqa: SIM115
    except OSError as error:
        raise make_temp_directory_error(error, purpose) from None
    try:
        yield file
        if shared:
            fcntl.flock(file, fcntl.LOCK_UN)
    except BaseException as error:
        with contextlib.suppress(OSError):  # closing retries the failed write
            file.close()
        if isinstance(error, OSError) and error.errno in _NO_SPACE_ERRNOS:
            raise make_temp_directory_error(error, purpose) from None
        raise
    finally:
        with contextlib.suppress(OSError):  # already unlinked, or another user's
            path.unlink()


def make_temp_directory_error(error: OSError, purpose: str) -> TemporaryDirectoryError:
    """Return `error` as a failure of the temporary directory to store the file that `purpose` describes."""
    directory = f"the temporary directory {tempfile.tempdir or ''}".rstrip()
    problem = "is full: it has no space for" if error.errno in _NO_SPACE_ERRNOS else "cannot take"
    return TemporaryDirectoryError(
        error.errno, f"{directory} {problem} {purpose} ({error.strerror}); set TMPDIR to a directory with free space"
    )


def _open_locked(path: Path) -> IO[bytes] | None:
    """Open or create ``path``, and wait for its lock. Return None if it is not private, or cannot be locked."""
    if sys.platform == "win32":
        return None
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        file = stack.enter_context(open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b"))
        status = os.fstat(file.fileno())
        if status.st_uid == os.geteuid() and status.st_mode == stat.S_IFREG | 0o600 and status.st_nlink <= 1:
            fcntl.flock(file, fcntl.LOCK_EX)
            stack.pop_all()
            return file
    return None


def _remove_orphans(directory: Path) -> None:
    """Delete the temporary files that killed processes left in `directory`."""
    for path in directory.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # already unlinked, or another user's
            if time.time() - path.lstat().st_mtime > _ORPHAN_AGE_SECONDS:
                path.unlink()
