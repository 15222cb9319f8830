"""Read plain or gzipped text files, and write files atomically."""

from __future__ import annotations

import contextlib
import gzip
import io
import math
import os
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

#: A comment that tells a prediction of no genes from a file that is empty by mistake.
NO_TRANSCRIPTS = "# gtbench_torch: no transcripts\n"
#: Limits of `read_text_blocks`, in characters. Annotations compress about 30-fold, and gzip's maximum is 1,032-fold.
MAX_LINE_LENGTH = 1 << 22
MAX_COMPRESSION_RATIO = 200
COMPRESSION_ALLOWANCE = 1 << 25


@contextlib.contextmanager
def open_text_file(path: Path) -> Iterator[TextIO]:
    """Open `path` as text. Gzip is detected from the content, not the name."""
    with path.open("rb") as file, _decode_file(file, path) as text:
        yield text


@contextlib.contextmanager
def _decode_file(file: io.BufferedReader[Any], path: Path) -> Iterator[TextIO]:
    """Decompress and decode ``file``. ``path`` is for the error message."""
    stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    try:
        # Descriptions in other encodings are common, and are never looked at.
        yield io.TextIOWrapper(stream, encoding="utf-8-sig", errors="backslashreplace")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path}: the gzip file is truncated or damaged ({error}); fetch or write it again") from None


class _CountingFile(io.FileIO):
    """A file that counts the bytes read from it, since a pipe has no ``tell``."""

    byte_count = 0

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer) or 0
        self.byte_count += size
        return size


def read_text_blocks(
    path: Path,
    block_size: int,
    can_skip_line: Callable[[str], bool] = lambda _: False,
    progress: Callable[[int, int], None] | None = None,
) -> Iterator[str]:
    """Yield a plain or gzipped file as blocks of whole lines, of about ``block_size`` characters each.

    Args:
        can_skip_line: called with the prefix of a line above `MAX_LINE_LENGTH`, after all earlier lines were consumed.
            If it returns True, that line is yielded as an empty one.
        progress: called for each block with the megabytes read and the size of the file, which is 0 for a pipe.

    Raises:
        ValueError: for any other such line, and for a file that exceeds `MAX_COMPRESSION_RATIO`.
    """
    with io.BufferedReader(raw := _CountingFile(os.fspath(path))) as file, _decode_file(file, path) as stream:
        character_count = 0
        file_size = os.fstat(raw.fileno()).st_size

        def check_ratio(text: str) -> str:
            nonlocal character_count
            character_count += len(text)
            if character_count > COMPRESSION_ALLOWANCE + MAX_COMPRESSION_RATIO * raw.byte_count:
                raise ValueError(
                    f"{path}: {raw.byte_count:,} bytes of gzip expand to {character_count:,} characters, above the "
                    f"compression ratio limit of {MAX_COMPRESSION_RATIO}; if the file is valid, decompress it first"
                )
            return text

        while block := check_ratio(stream.read(block_size)):
            line_start = block.rfind("\n") + 1
            block += check_ratio(stream.readline(MAX_LINE_LENGTH + 1 - (len(block) - line_start)))
            if progress:
                progress(math.ceil(raw.byte_count / 1e6), math.ceil(file_size / 1e6))
            if block.endswith("\n") or len(block) - line_start <= MAX_LINE_LENGTH:
                yield block
                continue
            yield block[:line_start]
            if not can_skip_line(prefix := block[line_start:]):
                raise ValueError(
                    f"{path}: the line that starts with {prefix[:40]!r} exceeds the limit of {MAX_LINE_LENGTH:,} "
                    "characters; each row must be a line of its own"
                )
            while (remainder := check_ratio(stream.readline(MAX_LINE_LENGTH))) and not remainder.endswith("\n"):
                pass
            yield "\n"


def write_blocks_atomically(path: Path, blocks: Iterable[bytes]) -> None:
    """Stream `blocks` to `path` atomically, gzipped if the name ends in ``.gz``."""
    with _open_atomically(path) as file:
        if path.name.lower().endswith(".gz"):
            # `GzipFile` writes its trailer also after an exception, so a pipe's reader would accept truncated content.
            compressor = zlib.compressobj(6, wbits=16 + zlib.MAX_WBITS)
            file.writelines(map(compressor.compress, blocks))
            file.write(compressor.flush())
        else:
            file.writelines(blocks)


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, keeping its mode. A pipe or a device is written directly."""
    with _open_atomically(path) as file:
        file.write(content)


@contextlib.contextmanager
def _open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path`, with its mode, unless an exception occurs. A stream is opened directly."""
    if is_stream(path):
        with path.open("wb") as file:
            yield file
        return
    with create_temporary_sibling(path) as temporary_path:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(os.path.realpath(path))


def is_stream(path: Path) -> bool:
    """Return whether `path` exists and is not a regular file, such as a pipe, which must not be replaced."""
    return path.exists() and not path.is_file()


@contextlib.contextmanager
def create_temporary_sibling(path: Path) -> Iterator[Path]:
    """Yield a temporary file in the directory of the resolved `path`; a rename is atomic only within a file system."""
    temporary_path = Path(os.path.realpath(path)).with_name(f".gtbench-{secrets.token_hex(6)}.tmp")
    try:
        temporary_path.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        yield temporary_path
    finally:
        temporary_path.unlink(missing_ok=True)
