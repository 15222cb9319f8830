"""Check a state and its records as they come from a checkpoint or another metric. Damage is a ValueError."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .layout import SEQUENCES_SLOT, STATE_VERSION, VERSION_SLOT, StateLayout
from .records import RUNS, SEQUENCES, Records

_DAMAGED = "the state is damaged"


def unpack_stored_state(state: Any, records: Any, layout: StateLayout) -> tuple[Tensor, list[Records]]:
    """Validate the types, version and size of `state` and `records`. Return a copy of `state` and the `Records`."""
    is_valid = isinstance(records, list | tuple) and all(
        isinstance(part, Tensor) and part.dtype is torch.int64 and part.dim() == 1 for part in (state, *records)
    )
    if is_valid and len(state) and not 1 <= (version := int(state[VERSION_SLOT])) <= STATE_VERSION:
        raise ValueError(f"the state has layout {version}, but this release reads {STATE_VERSION}; upgrade it")
    if not is_valid or len(state) != layout.size:
        raise ValueError(f"{_DAMAGED}: it must be {layout.size} int64 values")
    if not all(map(len, records)):
        raise ValueError(f"{_DAMAGED}: a record is empty")
    try:
        return state.clone(), list(Records.unpack(records))
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise make_record_error(str(error)) from error


def check_details(state: Tensor, parts: list[Records], layout: StateLayout) -> None:
    """Raise unless the records have the tables of `layout`, and all the sequences that `state` has counted."""
    columns = {SEQUENCES: {"row", "start", "end", "reverse", RUNS, "counts"}, RUNS: {"packed"}}
    columns |= {table: set(names) for table, names in layout.lists.items()}
    for part in parts:
        if {table: set(names) for table, names in part.tables.items()} != columns:
            raise make_record_error("it has other tables")
        if part.tables[SEQUENCES][RUNS].sum() != len(part.tables[RUNS]["packed"]):
            raise make_record_error("it lacks runs")
    check_count("sequences", int(state[SEQUENCES_SLOT]), sum(len(part.tables[SEQUENCES]["row"]) for part in parts))


def check_count(noun: str, expected: int, actual: int) -> None:
    """Raise unless a state that has counted `expected` items, named by `noun`, holds records of `actual`."""
    if actual != expected:
        raise ValueError(f"{_DAMAGED}: it has counted {expected:,} {noun}, but has records of {actual:,}")


def make_record_error(cause: str) -> ValueError:
    return ValueError(f"{_DAMAGED}: a record is cut short or overwritten ({cause})")
