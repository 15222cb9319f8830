"""The file formats of annotations, and the choice between them.

A format is a module beside `_gff` with a reader that gives an `AnnotationFile`, and a writer that turns a
`TranscriptTable` into blocks of bytes. Register its suffixes in `_WRITERS`, and choose its reader in
`read_file`. No other code depends on the format.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from .._files import write_blocks_atomically
from .._progress import show_progress
from ._transcripts import AnnotationFile, TranscriptTable

_Progress = Callable[[int, int], None]


def _format_gff(table: TranscriptTable, lengths: dict[str, int], progress: _Progress, is_gtf: bool) -> Iterable[bytes]:
    from ._gff.write import format_blocks  # deferred, so that Arrow is imported only to read or write a file

    return format_blocks(table, lengths, progress, is_gtf=is_gtf)


#: The writer for each file suffix, before any ``.gz``.
_WRITERS: dict[str, Callable[[TranscriptTable, dict[str, int], _Progress], Iterable[bytes]]] = {
    ".gff3": functools.partial(_format_gff, is_gtf=False),
    ".gff": functools.partial(_format_gff, is_gtf=False),
    ".gtf": functools.partial(_format_gff, is_gtf=True),
}
#: The pattern by which the commands recognize an annotation file.
ANNOTATION_SUFFIX = re.compile(rf"({'|'.join(map(re.escape, _WRITERS))})(\.gz)?$", re.IGNORECASE)


def read_file(path: Path) -> AnnotationFile:
    """Read the annotation file `path`. One reader parses GFF3 and GTF regardless of the name, which may be a pipe's."""
    from ._gff.read import read_gff  # deferred, so that Arrow is imported only to read or write a file

    with show_progress(f"reading {path.name}", "MB") as progress:
        return read_gff(path, progress)


def write_file(table: TranscriptTable, lengths: dict[str, int], path: Path) -> None:
    """Write `table` and the sequence `lengths` atomically, in the format that the suffix of `path` selects."""
    name = path.name.lower()
    format_blocks = next(
        (writer for suffix, writer in _WRITERS.items() if name.endswith((suffix, f"{suffix}.gz"))), None
    )
    if format_blocks is None:
        *others, last = _WRITERS
        suffixes = f"{', '.join(others)} or {last}"
        raise ValueError(f"{path}: the name must end in {suffixes}, with or without .gz, to select the format")
    with show_progress(f"writing {path.name}", "transcripts") as progress:
        write_blocks_atomically(path, format_blocks(table, lengths, progress))
