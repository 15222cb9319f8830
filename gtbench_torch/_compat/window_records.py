"""Convert the records of a `Stitched` state of version 1 or 2 to the current format.

Those versions have four kinds: windows of labels, windows with pending scores, decoded sequences, and reference bases.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from .._engine.layout import SEQUENCES_SLOT, StateLayout
from .._engine.records import RUNS, SEQUENCES, Records
from .._engine.stored import check_count, make_record_error
from .._labels import Role, get_role_code
from .._ops.runs import get_pred_code, get_run_start, get_target_code, make_pair_code, pack_run
from .._ops.viterbi.types import ANY_BASE, UNKNOWN_BASE
from .state_version import is_version_1

_SPAN_COLUMNS = {"row", "start", "end", "reverse", RUNS, "row_reversed", "window_start", "window_end", "strand_given"}
_CHECKSUM_TABLES = {"sources": {"row", "minus", "fingerprint"}}
#: The additional tables of each record kind.
_TABLES_BY_RECORD_KIND: tuple[dict[str, set[str]], ...] = (
    {},
    _CHECKSUM_TABLES | {"windows": {"minus", "start", "of"}, "scores": {"shape", "kept", "values"}},
    _CHECKSUM_TABLES | {"frames": {"phase"}},
    {"bases": {"row", "minus", "position", "base"}},
)
#: A stored score is a uint16 with the gap in its low bits. The top bits of the first two classes hold the base.
_GAP_BITS = 14
#: Values of the current columns ``truth``, ``window_count`` and ``segment_count``, and a sequence's boundary.
_NO_TRUTH = 0
_TARGET = 2
_REPLACES_WINDOWS = -1
_UNCHECKED = -1
_SEQUENCE_BOUNDARY = -1


def upgrade_window_records(state: Tensor, parts: list[Records], layout: StateLayout) -> Iterator[Records]:
    """Validate `parts`, yield them in the current format, and finally store the window count in `state`."""
    _validate_records(state, parts)
    window_count = 0
    for part in parts:
        if (bases := part.tables.get("bases")) is not None:
            columns = {"sequence": "row", "is_minus": "minus", "position": "position", "base": "base"}
            yield Records(part.ids, {"reference_bases": {new: bases[old] for new, old in columns.items()}})
            continue
        yield (windows := _convert_windows(part, layout))
        window_count += len(windows.tables["windows"]["start"])
        if "scores" in part.tables and part.tables["scores"]["shape"][0]:
            yield _convert_scores(part, layout)
        if "frames" in part.tables:
            yield _convert_sequences(part)
    state[SEQUENCES_SLOT] = window_count


def _validate_records(state: Tensor, parts: list[Records]) -> None:
    """Raise if `parts` lack the tables of a known record kind, or disagree with the sequence count in `state`."""
    span_count = 0
    for part in parts:
        spans = part.tables.get(SEQUENCES, {})
        if is_version_1(state):
            spans.setdefault("strand_given", np.ones_like(spans.get("row", ())))
        tables = {name: set(table) for name, table in part.tables.items() if name not in ("no_target", "surprises")}
        if tables not in [{SEQUENCES: _SPAN_COLUMNS, RUNS: {"packed"}} | kind for kind in _TABLES_BY_RECORD_KIND]:
            raise make_record_error("it has other tables")
        if spans[RUNS].sum() != len(part.tables[RUNS]["packed"]):
            raise make_record_error("it lacks runs")
        span_count += len(part.tables.get("sources", spans)["row"])
    if state[SEQUENCES_SLOT] or not is_version_1(state):  # the first release did not count its windows
        check_count("sequences", int(state[SEQUENCES_SLOT]), span_count)


def _convert_windows(part: Records, layout: StateLayout) -> Records:
    """Return a window for each span of `part`. A decoded sequence becomes one window that replaces its windows."""
    spans = part.tables[SEQUENCES]
    runs = part.tables[RUNS]["packed"]
    zeros = np.zeros_like(spans["row"])
    class_count = 0
    if "scores" in part.tables:
        class_count = part.tables["scores"]["shape"][1]
    if is_decoded := "frames" in part.tables:
        class_count = -1
        runs = pack_run(
            get_run_start(runs),
            make_pair_code(get_target_code(runs), get_role_code(layout.settings.config, Role.NONCODING)),
        )
    windows = {
        "sequence": spans["row"],
        "is_minus": spans["row_reversed"],
        "start": spans["window_start"],
        "end": spans["window_end"],
        "has_strand": spans["strand_given"],
        "truth": zeros + (_NO_TRUTH if "no_target" in part.tables else _TARGET),
        "window_count": zeros + _REPLACES_WINDOWS * is_decoded,
        "window_index": zeros - 1,
        "group": zeros,
        "class_count": zeros + class_count,
        "keeps_scores": zeros + (not is_decoded),
    }
    segments = {"window": np.arange(len(zeros)), "start": spans["start"], "end": spans["end"]}
    segments |= {"is_reverse": spans["reverse"], "run_count": spans[RUNS]}
    return Records(part.ids, {"windows": windows, "segments": segments, "runs": {"packed": runs}})


def _convert_scores(part: Records, layout: StateLayout) -> Records:
    """Convert the pending scores in `part`, which have the bases in their top bits, to the current record."""
    assert layout.settings.decoding is not None
    spans = part.tables[SEQUENCES]
    scores = part.tables["scores"]
    length, class_count = scores["shape"].tolist()
    values = scores["values"].view(np.uint16)[: length * class_count].reshape(length, class_count)
    bases = np.where(values[:, 1] >> 15, UNKNOWN_BASE, values[:, 0] >> _GAP_BITS).astype(np.uint8)
    if not layout.settings.decoding.options.get("use_dna", True):
        bases[:] = ANY_BASE
    gaps = values & (1 << _GAP_BITS) - 1
    data = np.concatenate([gaps.view(np.uint8).ravel(), bases, np.zeros(-(gaps.nbytes + length) % 8, np.uint8)])

    offsets, skipped, sizes = scores["kept"].T
    starts = np.where(spans["reverse"], -spans["end"], spans["start"]) + skipped
    intervals = {"sequence": spans["row"], "is_minus": spans["reverse"], "start": starts, "end": starts + sizes}
    intervals |= {"window_start": spans["window_start"], "window_end": spans["window_end"]}
    intervals |= {"segment_start": spans["start"], "segment_end": spans["end"], "offset": offsets}
    is_kept = (spans["reverse"] == spans["row_reversed"]) & (sizes > 0)
    intervals = {name: column[is_kept] for name, column in intervals.items()}
    return Records(
        part.ids, {"intervals": intervals, "scores": {"shape": scores["shape"], "data": data.view(np.int64)}}
    )


def _convert_sequences(part: Records) -> Records:
    """Return one decoded interval for each sequence of `part`. Its first run's phase reproduces the stored phase."""
    spans = part.tables[SEQUENCES]
    packed = part.tables[RUNS]["packed"]
    zeros = np.zeros_like(spans["row"])
    sequences = np.arange(len(zeros)).repeat(spans[RUNS])
    is_new = (np.diff(get_pred_code(packed), prepend=0) != 0) | (get_run_start(packed) == 0)
    packed = packed[is_new]
    run_counts = np.bincount(sequences[is_new], minlength=len(zeros))
    last_runs = run_counts.cumsum() - 1
    phases = np.full(len(packed), -1)
    phases[last_runs + 1 - run_counts] = -part.tables["frames"]["phase"] % 3

    # Each stored value is the sum over both sides of a boundary, and a sequence has one more for its end.
    first_nll = np.full(len(packed), np.nan)
    last_nll = np.zeros(len(packed))
    if "surprises" in part.tables:
        boundary_nll = part.tables["surprises"]["surprise"].view(np.float64)
        ends = (run_counts + 1).cumsum() - 1
        first_nll = np.delete(boundary_nll, ends)
        last_nll[last_runs] = boundary_nll[ends]
    starts = np.where(spans["reverse"], -spans["end"], spans["start"])
    tables = {
        "strands": {
            "sequence": spans["row"],
            "is_minus": spans["row_reversed"],
            "track": spans["reverse"] ^ spans["row_reversed"],
            "segment_count": zeros + _UNCHECKED,
        },
        "decoded_pieces": {
            "start": starts,
            "end": starts + spans["end"] - spans["start"],
            "initial_boundary": zeros + _SEQUENCE_BOUNDARY,
            "final_boundary": zeros + _SEQUENCE_BOUNDARY,
            "run_count": run_counts,
            "base_count": zeros,
        },
        "piece_runs": {
            "start": get_run_start(packed),
            "role": get_pred_code(packed),
            "phase": phases,
            "first_nll": first_nll.view(np.int64),
            "last_nll": last_nll.view(np.int64),
        },
        "coding_bases": {"base": zeros[:0]},
    }
    return Records(part.ids, tables)
