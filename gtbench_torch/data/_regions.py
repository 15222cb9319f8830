"""The argument `regions`: intervals of sequences, from a BED file or from triples."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from .._errors import Message, make_value_error, validate_integer
from .._files import read_text_blocks
from ._chains import Interval, IntervalArrays, merge_into_chain

#: The path of a BED file, or triples of a sequence's name, a start and an end. Both are zero-based and half-open.
Regions = str | os.PathLike[str] | Iterable[tuple[str, int, int]]
_BLOCK_SIZE = 1 << 20


def read_regions(regions: Regions) -> dict[str, IntervalArrays]:
    """Return the sorted `regions` of each sequence, with overlapping and adjacent ones merged. Names keep their order.

    >>> read_regions([("chr2", 5, 9), ("chr2", 0, 5), ("chr1", 3, 4)])
    {'chr2': (array([0]), array([9])), 'chr1': (array([3]), array([4]))}
    """
    is_file = isinstance(regions, str | os.PathLike)
    intervals_by_name: dict[str, set[Interval]] = {}
    for name, start, end in (
        _read_bed_regions(Path(regions)) if isinstance(regions, str | os.PathLike) else _parse_region_triples(regions)
    ):
        intervals_by_name.setdefault(name, set()).add((start, end))
    if not intervals_by_name:
        detail = f", but {regions} has none with a length above 0" if is_file else ""
        raise make_value_error("{regions} must hold at least one region{}", detail)
    merged = {
        name: np.array(merge_into_chain(intervals), dtype=np.int64) for name, intervals in intervals_by_name.items()
    }
    return {name: (intervals[:, 0], intervals[:, 1]) for name, intervals in merged.items()}


def _read_bed_regions(path: Path) -> Iterator[tuple[str, int, int]]:
    """Yield ``(name, start, end)`` for the rows of the BED file `path`. Duplicate lines may be skipped."""
    first_line_number = 1
    for block in read_text_blocks(path, _BLOCK_SIZE):
        lines = block.split("\n")
        for line in dict.fromkeys(lines):
            try:
                if region := _parse_bed_line(line):
                    yield region
            except ValueError as error:
                raise ValueError(f"{path}, line {first_line_number + lines.index(line)}: {error}") from None
        first_line_number += len(lines) - 1


def _parse_bed_line(line: str) -> tuple[str, int, int] | None:
    """Return the region of ``line``, or None for a header, a comment or a row of length 0, which BED allows."""
    fields = line.replace('"', "").split(maxsplit=3)  # spreadsheets quote cells
    if not fields or fields[0].startswith("#"):
        return None
    try:
        start, end = map(int, fields[1:3])
    except ValueError:
        if fields[0].lower() in ("track", "browser"):  # with coordinates, these are names of sequences
            return None
        raise ValueError(
            f"a BED row has a name, a start and an end, between tabs or spaces, not {line.strip()[:80]!r}"
        ) from None
    if 0 <= start == end:
        return None
    if problem := _describe_coordinate_error(start, end):
        raise ValueError(problem)
    return fields[0], start, end


def _parse_region_triples(regions: Iterable[tuple[str, int, int]]) -> Iterator[tuple[str, int, int]]:
    """Validate and yield each ``(name, start, end)`` of `regions`."""
    expected = Message("{regions} must be the path of a BED file or a list of (name, start, end) with whole numbers")
    if not isinstance(regions, Iterable):
        raise make_value_error("{}, not {!r}", expected, regions)
    for region in regions:
        try:
            name, start, end = region
            start = validate_integer("start", start)
            end = validate_integer("end", end)
        except (TypeError, ValueError):
            raise make_value_error("{}, but holds {!r}", expected, region) from None
        if problem := _describe_coordinate_error(start, end):
            raise make_value_error("{regions} holds {!r}: {}", region, problem)
        yield str(name), start, end


def _describe_coordinate_error(start: int, end: int) -> str | None:
    """Return an error message if `start` and `end` are not a valid region, and otherwise None."""
    if start < 0:
        return f"the start {start} is negative"
    if start >= end:
        return f"the start {start:,} is not before the end {end:,}; regions are zero-based and exclude their end"
    return f"the end {end:,} is beyond any sequence" if end.bit_length() > 62 else None
