"""The saved form of a report: its settings, counters and records, from which all results follow.

It is one JSON document. Each large array in it is an object with its ``shape``, its little-endian ``dtype`` and its
bytes in ``base64``, as parsing numbers one by one would take most of the time and the memory.
"""

from __future__ import annotations

import base64
import gzip
import hashlib
import io
import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._compat.reports import migrate_report_content
from .._engine.family import Columns
from .._engine.layout import NOT_COUNTED, SEQUENCES_SLOT, StateLayout, layout_from_dict
from .._engine.records import Records
from .._files import write_atomically
from ..data._annotation import Annotation
from .gene_names import deserialize_reference, serialize_reference

FORMAT = "gtbench_torch.Report"
VERSION = 2
#: The fields of `StoredReport` that are saved unless they are 0.
_OPTIONAL_COUNTS = "missing_window_count", "masked_gene_count"
#: The limit on the JSON in a gzipped report.
MAX_DECOMPRESSED_BYTES = 512 << 20
#: The types in which an array may be saved, the smallest first.
_DTYPES = "<i1", "<i2", "<i4", "<i8"


class _SizeLimitError(ValueError):
    """A gzipped report exceeds `MAX_DECOMPRESSED_BYTES`."""


class StoredReport(NamedTuple):
    """The arguments of `Report`."""

    layout: StateLayout
    state: np.ndarray
    records: Records | None
    zero_division: float
    update_called: bool
    reference: Annotation | None
    unknown_length: str | None
    missing_window_count: int
    masked_gene_count: int
    confidence_table: Columns | None


def save_report(path: Path, stored: StoredReport) -> None:
    """Write `stored` atomically to `path` as versioned JSON with a checksum, gzipped if the suffix is ``.gz``."""
    content = _serialize_report(stored)
    document = {"format": FORMAT, "version": VERSION, "sha256": _compute_checksum(content), "content": content}
    text = json.dumps(document).encode()
    if path.suffix == ".gz" and len(text) > MAX_DECOMPRESSED_BYTES:
        raise ValueError(
            f"{path}: the report has {len(text):,} bytes of JSON, over the limit of {MAX_DECOMPRESSED_BYTES:,} for a "
            "gzipped report; save it under a name that does not end in .gz"
        )
    write_atomically(path, gzip.compress(text, 1, mtime=0) if path.suffix == ".gz" else text + b"\n")


def load_report(path: Path) -> StoredReport:
    """Read the file that `save` wrote at `path`. Raise `ValueError` if it is damaged or its version is too new."""
    try:
        document = json.loads(_decompress_report(path) if path.suffix == ".gz" else path.read_bytes())
    except _SizeLimitError:
        raise
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error, RecursionError) as error:
        expected = "gzipped JSON" if path.suffix == ".gz" else "JSON (a compressed report's name ends in .gz)"
        raise ValueError(f"{path} is damaged, or is not {expected}: {error}") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(
            f"{path} was not written by Report.save or --save; the output of to_dict() and --json cannot be loaded"
        )
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(f"{path} has format version {version}, but this release reads up to {VERSION}; upgrade it")
    content = document.get("content")
    checksum = document.get("sha256")
    if version not in (1, VERSION) or not isinstance(content, dict) or checksum != _compute_checksum(content):
        raise ValueError(f"{path} is damaged: its content does not match its version and checksum")
    try:
        return _deserialize_report(_decode_arrays(content) if version == VERSION else migrate_report_content(content))
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"{path} uses a family or option that this release lacks ({error}); upgrade it, or for a Family of "
            "your own, import its module first"
        ) from error


def _decompress_report(path: Path) -> bytes:
    """Decompress the file at `path`, unless the result exceeds `MAX_DECOMPRESSED_BYTES`."""
    compressed = path.read_bytes()
    # `seek` discards what it decompresses, so the size is checked in constant memory.
    if gzip.GzipFile(fileobj=io.BytesIO(compressed)).seek(MAX_DECOMPRESSED_BYTES + 1) > MAX_DECOMPRESSED_BYTES:
        raise _SizeLimitError(
            f"{path} decompresses to over {MAX_DECOMPRESSED_BYTES:,} bytes, the limit for a gzipped report; if you "
            "trust the file, decompress it with gunzip and load the result"
        )
    return gzip.decompress(compressed)


def _serialize_report(stored: StoredReport) -> dict[str, Any]:
    """Convert `stored` to the JSON content of a saved report."""
    n_sequences = int(stored.state[SEQUENCES_SLOT])
    content: dict[str, Any] = {
        "settings": stored.layout.settings.to_dict(),
        "zero_division": repr(stored.zero_division),  # as text, since JSON has no NaN
        "n_sequences": n_sequences,
        "counts": {
            family: {name: values.tolist() for name, values in counters.items()}
            for family, counters in stored.layout.counts(stored.state).items()
        },
    }
    if stored.update_called and not n_sequences:
        content["was_fed"] = True
    if stored.records is not None:
        content |= {"ids": stored.records.ids, "tables": stored.records.tables}
    if stored.reference is not None:
        content["reference"] = serialize_reference(stored.reference)
    if stored.confidence_table is not None:
        content["confidence_table"] = stored.confidence_table
    if stored.unknown_length is not None:
        content["unknown_length"] = stored.unknown_length
    content |= {name: count for name in _OPTIONAL_COUNTS if (count := getattr(stored, name))}
    return _encode_arrays(content)


def _deserialize_report(content: Any) -> StoredReport:
    """Convert the `content` of a saved report, with its arrays decoded, to the arguments of `Report`."""
    layout = layout_from_dict(content["settings"])
    state = layout.make_empty_state()
    state[SEQUENCES_SLOT] = content["n_sequences"]
    for family, slots in layout.totals.items():
        if family not in content["counts"]:
            state[slots.first] = NOT_COUNTED
            continue
        stored = content["counts"][family]
        if {name: np.shape(count) for name, count in stored.items()} != slots.shapes:
            raise TypeError(f"the counters of {family} have changed")
        slots.select_slots(state)[:] = np.concatenate([np.ravel(stored[name]) for name in slots.shapes])
    return StoredReport(
        layout,
        state,
        records=Records(content["ids"], content["tables"]) if layout.settings.details else None,
        zero_division=float(content["zero_division"]),
        update_called="was_fed" in content,
        reference=deserialize_reference(content["reference"]) if "reference" in content else None,
        unknown_length=content.get("unknown_length"),
        missing_window_count=content.get("missing_window_count", 0),
        masked_gene_count=content.get("masked_gene_count", 0),
        confidence_table=content.get("confidence_table"),
    )


def _encode_arrays(value: Any) -> Any:
    """Return `value` with each integer array in its nested dicts encoded, in the smallest of `_DTYPES` that fits."""
    if isinstance(value, dict):
        return {name: _encode_arrays(item) for name, item in value.items()}
    if not isinstance(value, np.ndarray):
        return value
    magnitude = max(int(value.max(initial=0)), ~int(value.min(initial=0)))
    dtype = next(dtype for dtype in _DTYPES if magnitude <= np.iinfo(dtype).max)
    return {"shape": value.shape, "dtype": dtype, "base64": base64.b64encode(value.astype(dtype).tobytes()).decode()}


def _decode_arrays(value: Any) -> Any:
    """Return `value` with each array that `_encode_arrays` encoded as an int64 array."""
    if not isinstance(value, dict):
        return value
    if not isinstance(value.get("base64"), str):
        return {name: _decode_arrays(item) for name, item in value.items()}
    return np.frombuffer(base64.b64decode(value["base64"]), value["dtype"]).astype(np.int64).reshape(value["shape"])


def _compute_checksum(content: Any) -> str:
    """Return the SHA-256 of the values in `content`, which does not depend on the file's indentation or line ends."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
