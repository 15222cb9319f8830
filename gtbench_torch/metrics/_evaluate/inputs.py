"""Convert arrays, lists and mappings to one stream of named rows."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence, ValuesView
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._engine.flags import convert_reverse_flags
from ..._engine.rows import RowId, to_row_values, validate_row_ids
from ..._engine.shapes import Inputs
from ..._errors import Option, extract_message, make_value_error
from .._pipeline import Pipeline


class RowBlock(NamedTuple):
    """Rows of one length."""

    inputs: Inputs
    ids: list[RowId]
    reverse: list[bool]
    bases: Tensor | None = None


def make_row_blocks(
    pipeline: Pipeline, inputs: dict[str, Any], ids: Any, reverse: Any
) -> tuple[int, Iterator[RowBlock]]:
    """Return the row count and an iterator of blocks. `inputs` holds preds, target, mask and dna, loaded lazily."""
    target = inputs["target"]
    inputs = {
        name: _to_indexable(data) for name, data in inputs.items() if name in ("preds", "target") or data is not None
    }
    full_batch = None
    keys: Sequence[Any]
    if any(isinstance(data, Mapping) for data in inputs.values()):
        by_key = {
            name: argument for name, argument in (("ids", ids), ("reverse", reverse)) if isinstance(argument, Mapping)
        }
        keys = _get_common_keys(inputs | by_key)
        ids, reverse = (
            [argument[key] for key in keys] if isinstance(argument, Mapping) else argument
            for argument in (ids, reverse)
        )
    elif any(_is_list_of_rows(data) for data in inputs.values()):
        keys = range(_get_common_length(inputs))
    else:
        full_batch = pipeline.arrange_inputs(*_to_input_tensors(inputs))
        keys = range(len(full_batch.target))

    if ids is None and isinstance(target, Mapping):
        ids = [key if isinstance(key, int | np.integer) else str(key) for key in keys]
    names = validate_row_ids(keys if ids is None else ids, len(keys))
    flags = convert_reverse_flags(reverse, len(keys), torch.device("cpu"))
    is_reversed = [False] * len(keys) if flags is None else to_row_values("reverse", flags.bool(), len(keys))
    if full_batch is not None:
        return len(keys), iter(
            [RowBlock(full_batch, names, is_reversed, _encode_dna(pipeline, inputs.get("dna"), full_batch))]
        )

    def iterate_rows() -> Iterator[RowBlock]:
        for key, name, flag in zip(keys, names, is_reversed, strict=True):
            entries = {argument: data[key] for argument, data in inputs.items()}
            try:
                row = pipeline.arrange_inputs(*_to_input_tensors(entries), one_row=True)
                if len(row.target) != 1:
                    raise make_value_error(
                        "{target} has the shape {}, but must be one row; for a one-hot {target} give {class_dim}, "
                        "pass a padded batch as one array (an .npy file), and give two strand heads an entry each",
                        list(np.shape(entries["target"])),
                    )
                bases = _encode_dna(pipeline, entries.get("dna"), row)
            except ValueError as error:
                raise make_row_error(name, error) from None
            yield RowBlock(row, [name], [flag], bases)

    return len(keys), iterate_rows()


def make_row_error(name: RowId, error: ValueError) -> ValueError:
    """Return a `ValueError` with the message of `error`, prefixed by the row id `name`."""
    return make_value_error("sequence {!r}: {}", name, extract_message(error))


def _to_indexable(data: Any) -> Any:
    """Return `data` as a list if it is an object array, a pandas Series, a view or a generator."""
    is_stream = isinstance(data, Iterator | ValuesView)
    return list(data) if is_stream or (getattr(data, "dtype", None) == np.dtype(object) and data.ndim) else data


def _is_list_of_rows(data: Any) -> bool:
    return isinstance(data, list | tuple) and (not data or np.ndim(data[0]) > 0)


def _get_common_length(inputs: dict[str, Any]) -> int:
    """Return the row count of `inputs`. Raise if their lengths differ."""
    lengths = {name: len(data) if hasattr(data, "__len__") else 0 for name, data in inputs.items()}
    if len(set(lengths.values())) > 1:
        template = "the numbers of sequences differ: " + ", ".join("{} has {}" for _ in lengths)
        raise make_value_error(template, *(part for name, n in lengths.items() for part in (Option(name), n)))
    return lengths["target"]


def _get_common_keys(inputs: dict[str, Any]) -> list[Any]:
    """Return the keys of the target. Raise unless all `inputs` are mappings with those keys."""
    for name, data in inputs.items():
        if not isinstance(data, Mapping):
            raise make_value_error(
                "{} is a {} beside a mapping; to pair by key, pass mappings only", Option(name), type(data).__name__
            )
    keys = {name: dict.fromkeys(data) for name, data in inputs.items()}
    for name in inputs:
        for owner, other in (("target", name), (name, "target")):
            if missing_keys := [key for key in keys[owner] if key not in keys[other]]:
                suffix = f" and {len(missing_keys) - 1:,} more" if len(missing_keys) > 1 else ""
                raise make_value_error(
                    "{} lacks the key {!r}{}, which {} has", Option(other), missing_keys[0], suffix, Option(owner)
                )
    return list(keys["target"])


def _to_input_tensors(inputs: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor | None]:
    mask = _to_tensor("mask", inputs["mask"]) if "mask" in inputs else None
    return _to_tensor("preds", inputs["preds"]), _to_tensor("target", inputs["target"]), mask


def _encode_dna(pipeline: Pipeline, dna: Any, inputs: Inputs) -> Tensor | None:
    """Return `dna` (text or codes) as ``[B, L]`` like `inputs`, or None if no decoder reads it."""
    if isinstance(dna, np.ndarray) and dna.dtype.kind in "SU":
        dna = dna.tolist()
    first = dna[0] if isinstance(dna, list | tuple) and dna else dna
    if dna is not None and not isinstance(first, str | bytes):
        dna = _to_tensor("dna", dna).to(inputs.preds.device)
    return pipeline.encode_dna(dna, inputs)


def _to_tensor(name: str, data: Any) -> Tensor:
    """Return `data` as a tensor, without a copy where possible. Errors refer to the argument `name`."""
    if isinstance(data, Tensor):
        return data
    if isinstance(data, str | os.PathLike):
        raise make_value_error(
            "{} is a file name or text; pass arrays, such as those of numpy.load(path)", Option(name)
        )
    if np.ma.is_masked(data):
        raise make_value_error("{} is a masked array; pass its data, and mask=~array.mask", Option(name))
    if isinstance(data, list | tuple) and data and isinstance(data[0], Tensor):  # NumPy cannot read a device's memory
        data = [part.cpu() if isinstance(part, Tensor) else part for part in data]
    array = np.asarray(data)
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise make_value_error("{} has the type {}; pass integers or floats", Option(name), array.dtype)
    if not array.dtype.isnative or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings(action="ignore"):  # about read-only arrays, such as memory maps; none is written to
        return torch.from_numpy(array)
