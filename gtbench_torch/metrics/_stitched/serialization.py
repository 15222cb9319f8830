"""Convert records to self-describing int64 tensors and back, for checkpoints, pickles, collectives and spill files.

The names of tables and columns are a stored format: the columns are the fields of the tables in `records`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..._compat.window_records import upgrade_window_records
from ..._engine.layout import SEQUENCES_SLOT, StateLayout
from ..._engine.records import Records
from ..._engine.stored import check_count, make_record_error
from ..._ops.quantize.types import get_position_bytes
from ...decode._pieces import DecodedPieces, PieceRuns, Pieces
from .records import (
    DecodedStrands,
    PendingScores,
    PieceStrands,
    Record,
    ReferenceBases,
    SampledBases,
    ScoreIntervals,
    SiteSamples,
    WindowRuns,
    Windows,
    WindowSegments,
)

_MANIFEST = "manifest"


def serialize_record(record: Record) -> Tensor:
    """Return `record` as an int64 tensor on the CPU."""
    match record:
        case WindowRuns():
            tables = {"windows": record.windows._asdict(), "segments": record.segments._asdict()}
            tables["runs"] = {"packed": record.runs}
            if record.statistics is not None:
                tables["statistics"] = {"values": record.statistics.cpu().numpy().view(np.int64)}
        case PendingScores(mapped=Tensor() as mapped):
            check_mapped_record(mapped)
            return mapped
        case PendingScores():
            data = np.zeros(-(-len(record.data) // 8), dtype=np.int64)
            torch.from_numpy(data).view(torch.uint8)[: len(record.data)].copy_(record.data)
            shape = np.array([record.length, record.class_count])
            tables = {"intervals": record.intervals._asdict(), "scores": {"shape": shape, "data": data}}
        case DecodedStrands(decoded=(pieces, runs, coding_bases)):
            runs = runs._replace(first_nll=runs.first_nll.view(np.int64), last_nll=runs.last_nll.view(np.int64))
            tables = {"strands": record.strands._asdict(), "decoded_pieces": pieces._asdict()}
            tables |= {"piece_runs": runs._asdict(), "coding_bases": {"base": coding_bases}}
        case ReferenceBases():
            tables = {"reference_bases": record.bases._asdict()}
        case SiteSamples():
            tables = {"sampled_rows": {"sequence": record.sequence, "is_minus": record.is_minus}}
            tables["site_samples"] = {"words": record.samples.cpu().numpy().view(np.int64)}
    return Records(list(record.ids), tables).pack()


def deserialize_records(tensors: Sequence[Tensor]) -> list[Record]:
    """Undo `serialize_record`, for `tensors` that may each hold several records. Scores stay views of them."""
    return [_read_record(part) for part in Records.unpack(tensors) if _MANIFEST not in part.tables]


def serialize_state(records: Sequence[Record]) -> list[Tensor]:
    """Return all `records` of a state, after a manifest from which a lost one shows."""
    if not records:
        return []
    manifest = Records([], {_MANIFEST: {"record_count": np.array([len(records)])}})
    return [manifest.pack(), *map(serialize_record, records)]


def deserialize_state(state: Tensor, parts: list[Records], layout: StateLayout) -> Iterator[Record]:
    """Yield the records of a stored `state` of any version from its `parts`, and raise if any is damaged or lost."""
    manifests = [part for part in parts if _MANIFEST in part.tables]
    current_parts: Iterable[Records] = [part for part in parts if _MANIFEST not in part.tables]
    if manifests:
        record_count = sum(int(np.sum(part.tables[_MANIFEST].get("record_count", 0))) for part in manifests)
        check_count("records", record_count, len(parts) - len(manifests))
    else:
        current_parts = upgrade_window_records(state, parts, layout)
    window_count = 0
    for part in current_parts:
        try:
            record = _read_record(part)
        except (KeyError, TypeError, ValueError) as error:
            raise make_record_error(str(error)) from error
        window_count += len(record.windows.start) if isinstance(record, WindowRuns) else 0
        yield record
    check_count("windows", int(state[SEQUENCES_SLOT]), window_count)


def check_mapped_record(mapped: Tensor) -> None:
    """Raise if the file of a spilled record has been emptied. A record starts with the length of its header."""
    if not mapped.numpy()[0]:
        raise ValueError(
            "the scores of this metric were dropped by the process that this one was forked from; pass the metric by "
            "pickling it, or reset() it there only when this process is done"
        )


def _read_record(part: Records) -> Record:
    ids = [name for name in part.ids if name is not None]
    tables = part.tables
    if "segments" in tables:
        segments = WindowSegments(**tables["segments"])
        runs = tables["runs"]["packed"]
        if segments.run_count.sum() != len(runs):
            raise ValueError("it lacks runs")
        statistics = torch.from_numpy(tables["statistics"]["values"].view(np.int32)) if "statistics" in tables else None
        windows = Windows(**{"genetic_code": np.zeros_like(tables["windows"]["start"])} | tables["windows"])
        return WindowRuns(ids, windows, segments, runs, statistics)
    if "scores" in tables:
        length, class_count = tables["scores"]["shape"].tolist()
        size = length * get_position_bytes(class_count)
        if len(tables["scores"]["data"]) != -(-size // 8):
            raise ValueError("it lacks scores")
        intervals = ScoreIntervals(**{name: column.copy() for name, column in tables["intervals"].items()})
        return PendingScores(
            ids, intervals, class_count, torch.from_numpy(tables["scores"]["data"].view(np.uint8)[:size])
        )
    if "strands" in tables:
        pieces = Pieces(**tables["decoded_pieces"])
        stored = PieceRuns(**tables["piece_runs"])
        if pieces.run_count.sum() != len(stored.start):
            raise ValueError("it lacks runs")
        piece_runs = stored._replace(
            role=stored.role.astype(np.uint8),
            first_nll=stored.first_nll.view(np.float64),
            last_nll=stored.last_nll.view(np.float64),
        )
        decoded = DecodedPieces(pieces, piece_runs, tables["coding_bases"]["base"].astype(np.uint8))
        return DecodedStrands(ids, PieceStrands(**tables["strands"]), decoded)
    if "site_samples" in tables:
        samples = torch.from_numpy(tables["site_samples"]["words"].view(np.int32).copy())
        return SiteSamples(ids, **tables["sampled_rows"], samples=samples)
    return ReferenceBases(ids, SampledBases(**tables["reference_bases"]))
