"""Validate a FASTA file in one pass, and index the offset of each sequence: in the file, or in a copy."""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, TextIO

from .._files import open_text_file
from .._limits import LIMITS
from .._progress import show_progress

_MAX_HEADER_LENGTH = 1 << 20
_MAX_NAME_LENGTH = 1024
_HEADER = re.compile(r"^[ \t\ufeff]*>(.*)\n?", re.MULTILINE)
_PLAIN_HEADER = re.compile(rb">([^\r\n]*)\r?\n")
_WHITESPACE = b" \t\n\r\f\v"
#: A table for `bytes.translate`, which maps bytes twice as fast as it deletes them.
_IS_VALID_LETTER = bytes(byte in b"ACGTUNRYKMSWBDHVXacgtunrykmswbdhvx-.*" for byte in range(256))
#: A copy starts with the offset of its index, in this many bytes. They are written last, so 0 means incomplete.
_INDEX_OFFSET_BYTES = 8
_MEGABYTE = 1_000_000


class FastaRecord(NamedTuple):
    """The location of one sequence in a file, with its length and checksum.

    From `offset` on, each line has `line_bases` bases in `line_bytes` bytes; both are 0 for a single line.
    `invalid_letter` is its first letter that is not a base, if any.
    """

    offset: int
    length: int = 0
    checksum: int = 0
    invalid_letter: str = ""
    line_bases: int = 0
    line_bytes: int = 0

    def append_letters(self, letters: bytes) -> FastaRecord:
        """Return the record updated for `letters` appended to its sequence."""
        invalid_index = letters.translate(_IS_VALID_LETTER).find(False)
        invalid_letter = self.invalid_letter or (chr(letters[invalid_index]) if invalid_index >= 0 else "")
        return self._replace(
            length=self.length + len(letters),
            checksum=zlib.crc32(letters, self.checksum),
            invalid_letter=invalid_letter,
        )


#: By the name of each sequence, in the file's order.
Index = dict[str, FastaRecord]
SerializedIndex = Mapping[str, Sequence[Any]]


def serialize_index(index: Index) -> SerializedIndex:
    """Return `index` as built-in types, for a pickle."""
    return {name: tuple(record) for name, record in index.items()}


def deserialize_index(index: SerializedIndex) -> Index:
    """Rebuild an index from the result of `serialize_index`, or from its JSON form."""
    return {name: FastaRecord(*fields) for name, fields in index.items()}


def build_index_in_place(path: Path) -> Index | None:
    """Return the index of `path` itself; None unless it is uncompressed, uniformly wrapped and valid."""
    # pyfaidx's indexer checks no letters, and holds an unwrapped chromosome in memory.
    index: Index = {}
    with (
        io.BufferedReader(io.FileIO(path), LIMITS.fasta_chunk_length) as file,
        _show_file_progress("indexing", path) as report_offset,
    ):
        while line := file.readline(_MAX_HEADER_LENGTH):
            header = _PLAIN_HEADER.fullmatch(line)
            name = _parse_sequence_name(header[1].decode(errors="backslashreplace")) if header else ""
            if not 0 < len(name) <= _MAX_NAME_LENGTH or name in index:
                return None
            if (record := _scan_uniform_record(file, report_offset)) is None:
                return None
            index[name] = record
    return index or None


@contextlib.contextmanager
def _show_file_progress(action: str, path: Path) -> Iterator[Callable[[int], None]]:
    """Show the progress of `action` on `path`, and yield a callback that takes the number of bytes processed."""
    total = path.stat().st_size // _MEGABYTE if path.is_file() else 0
    with show_progress(f"{action} {path.name}", "MB") as advance:
        yield lambda byte_count: advance(byte_count // _MEGABYTE, total)


def _scan_uniform_record(
    file: io.BufferedReader[io.FileIO], report_offset: Callable[[int], None]
) -> FastaRecord | None:
    """Read `file` up to the next header, and return the record; None if its letters or line lengths are irregular."""
    record = FastaRecord(file.tell())
    chunk_offset = 0
    last_byte = b"\n"
    while chunk := file.read(len(file.peek().partition(b">")[0])):
        letters = chunk.replace(b"\n", b"").replace(b"\r", b"")
        record = record.append_letters(letters)
        if not record.line_bytes and len(letters) < len(chunk):
            end = min(offset for offset in map(chunk.find, b"\r\n") if offset >= 0)
            record = record._replace(
                line_bases=chunk_offset + end, line_bytes=chunk_offset + end + 1 + chunk.startswith(b"\r", end)
            )
        if record.invalid_letter or (
            letters and record.line_bytes and not _has_uniform_lines(chunk.rstrip(), chunk_offset, record)
        ):
            return None
        chunk_offset = chunk_offset + len(chunk)
        last_byte = chunk[-1:]
        report_offset(record.offset + chunk_offset)
    return record if last_byte == b"\n" or not file.peek() else None


def _has_uniform_lines(text: bytes, chunk_offset: int, record: FastaRecord) -> bool:
    """Return whether all lines of `record` up to the end of `text` have the same length.

    `text` starts `chunk_offset` bytes into the sequence, and ends with a base.
    """
    if not record.line_bases:
        return False
    line_count, column = divmod(record.length - 1, record.line_bases)
    line_ends = (
        text[(offset - chunk_offset) % record.line_bytes :: record.line_bytes]
        for offset in range(record.line_bases, record.line_bytes)
    )
    return chunk_offset + len(text) - 1 == line_count * record.line_bytes + column and not b"".join(line_ends).strip()


def read_copy_index(copy: IO[bytes]) -> Index | None:
    """Return the index stored in `copy`; None unless `write_copy` has completed it."""
    copy.seek(0)
    if not (index_offset := int.from_bytes(copy.read(_INDEX_OFFSET_BYTES))):
        return None
    copy.seek(index_offset)
    return deserialize_index(json.load(copy))


def write_copy(path: Path, copy: IO[bytes]) -> Index:
    """Write the letters of `path` to `copy` without headers or whitespace, then their index, and return the index."""
    index: Index = {}
    name = ""
    copy.truncate(0)
    copy.seek(_INDEX_OFFSET_BYTES)
    is_seekable = path.is_file()
    with open_text_file(path) as text, _show_file_progress("unpacking", path) as report_offset:
        for header, letters in _read_chunks(text):
            if header is not None:
                if len(header) >= _MAX_HEADER_LENGTH:
                    raise ValueError(f"{path} has a header line of {_MAX_HEADER_LENGTH:,} characters or more")
                if len(name := _parse_sequence_name(header)) > _MAX_NAME_LENGTH:
                    raise ValueError(
                        f"{path} has a sequence name of over {_MAX_NAME_LENGTH:,} characters: {name[:40]!r}..."
                    )
                if not name or name in index:
                    problem = f"two sequences named {name!r}" if name else "a header with no name"
                    raise ValueError(f"{path} has {problem}")
                index[name] = FastaRecord(copy.tell())
            if letters and not index:
                raise ValueError(
                    f"{path} does not start with a FASTA header such as '>chr1'; it is read plain or gzipped"
                )
            if letters:
                index[name] = index[name].append_letters(letters)
                copy.write(letters)
            report_offset(os.lseek(text.fileno(), 0, os.SEEK_CUR) if is_seekable else copy.tell())
    if not index:
        raise ValueError(f"{path} holds no sequence")
    index_offset = copy.tell()
    copy.write(json.dumps(index).encode())
    copy.seek(0)
    copy.write(index_offset.to_bytes(_INDEX_OFFSET_BYTES))
    copy.flush()
    return index


def _parse_sequence_name(header: str) -> str:
    """Return the first word of `header`, or an empty string."""
    return "".join(header.split()[:1])


def _read_chunks(text: TextIO) -> Iterator[tuple[str | None, bytes]]:
    """Yield ``(header, letters)`` for each chunk of `text`. The header is None unless a sequence starts there."""
    while chunk := text.read(LIMITS.fasta_chunk_length):
        if ">" in chunk[chunk.rfind("\n") + 1 :]:
            chunk += text.readline(_MAX_HEADER_LENGTH)
        parts = [None, *(_HEADER.split(chunk) if ">" in chunk else [chunk])]
        for header, letters in zip(parts[::2], parts[1::2], strict=True):
            yield header, (letters or "").encode().translate(None, _WHITESPACE)
