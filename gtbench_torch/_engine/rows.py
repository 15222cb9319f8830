"""Check the arguments that hold one value for each row."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from typing import Any

import numpy as np
from torch import Tensor

from .._errors import validate_integer

RowId = int | str


def check_length(name: str, values: Any, rows: int) -> None:
    """Raise ValueError unless `values` has `rows` entries. No value is read, so a GPU is not synchronized."""
    if isinstance(values, Mapping | Set):
        raise ValueError(
            f"{name} is a {type(values).__name__}; give a list with one entry for each row, in their order"
        )
    if isinstance(values, Tensor | np.ndarray):
        if values.ndim > 1:
            raise ValueError(f"{name} has the shape {list(values.shape)}; give one value for each row")
        value_count = len(values) if values.ndim else 1
    else:
        value_count = len(values) if isinstance(values, Sized) and not isinstance(values, str | bytes) else 1
    if value_count != rows:
        raise ValueError(f"{name} has {value_count} entries for {rows} rows; give one for each row")


def to_row_values(name: str, values: Any, rows: int) -> list[Any]:
    """Return `values`, the argument `name`, as a list, and validate that it has `rows` entries."""
    values = list(values) if isinstance(values, Iterator) else values
    check_length(name, values, rows)
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str | bytes) else [values]


def validate_row_ids(ids: Any, rows: int) -> list[RowId]:
    """Return `ids` as a list of `rows` strings or integers."""
    names = (name.decode() if isinstance(name, bytes) else name for name in to_row_values("ids", ids, rows))  # HDF5
    return [
        str(name) if isinstance(name, str) else validate_integer("an id that is not a string", name) for name in names
    ]
