"""Convert the accepted forms of DNA to one integer for each base."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._ops.devices import copy_from_host
from .._ops.viterbi.types import UNKNOWN_BASE

Dna = Tensor | Sequence[str] | str

_BASES = {"A": 0, "C": 1, "G": 2, "T": 3, "U": 3}
#: For ``bytes.translate``.
BASE_OF_LETTER = bytes(_BASES.get(chr(byte).upper(), UNKNOWN_BASE) for byte in range(256))
_NATIVE_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def convert_dna(dna: Any, row_count: int, length: int, device: torch.device) -> Tensor:
    """Return `dna` as ``[row_count, length]`` of uint8 or a signed type, in which values outside 0 to 3 are unknown.

    Raises:
        ValueError: if `dna` has the wrong type or shape, or cannot be moved to `device`.
    """
    if isinstance(dna, str | bytes | list | tuple):
        return copy_from_host(_from_text([dna] if isinstance(dna, str | bytes) else dna, row_count, length), device)
    if not isinstance(dna, Tensor):
        raise ValueError(f"dna must be a tensor or a list of strings, not {type(dna).__name__}")
    dna = copy_from_host(dna, device)
    if dna.device != device:
        raise ValueError(f"dna is on {dna.device}, but the scores are on {device}; move it with .to(device)")
    shape = list(dna.shape)
    if row_count == 1 and shape[:2] != [1, length]:
        dna = dna[None]
    if dna.shape == (row_count, length):
        if dna.dtype.is_floating_point or dna.dtype is torch.bool or dna.dtype.is_complex:
            raise ValueError(
                f"dna has the type {dna.dtype}; pass integers, with A, C, G, T as 0 to 3, or one-hot bases"
            )
        return dna if dna.dtype in _NATIVE_DTYPES else dna.long()
    if dna.dim() != 3 or dna.shape[:2] != (row_count, length) or dna.shape[2] < 4:
        raise ValueError(
            f"dna has the shape {shape}, but must be [{row_count}, {length}] like the scores' positions, or one-hot "
            "with 4 or more channels last"
        )
    # Some tools write an unknown base as a quarter in each channel.
    is_hot = (dna[:, :, : UNKNOWN_BASE + 1] > 0.5).view(torch.uint8)
    return is_hot.argmax(2).masked_fill_(is_hot.sum(2) != 1, UNKNOWN_BASE).to(torch.uint8)


def _from_text(texts: Sequence[Any], row_count: int, length: int) -> Tensor:
    """Return `texts`, one string of `length` letters for each row, as uint8 ``[row_count, length]``."""
    if len(texts) != row_count:
        raise ValueError(f"dna has {len(texts)} strings for {row_count} rows; give one for each row")
    bases = np.empty((row_count, length), dtype=np.uint8)
    for row, text in enumerate(texts):
        if not isinstance(text, str | bytes):
            raise ValueError(f"dna holds a {type(text).__name__}; pass one tensor, or a string for each row")
        if len(text) != length:
            raise ValueError(f"dna has {len(text):,} bases in row {row}, but the scores have {length:,}; pad it with N")
        letters = text.encode("ascii", "replace") if isinstance(text, str) else text
        bases[row] = np.frombuffer(letters.translate(BASE_OF_LETTER), dtype=np.uint8)
    return torch.from_numpy(bases)


def infer_row_lengths(dna: Any) -> tuple[int, ...]:
    """Return the row lengths that the shape of `dna` is compatible with."""
    if isinstance(dna, Tensor) and dna.dim():
        return (dna.shape[1],) if dna.dim() == 3 else tuple(dna.shape)[-1:] + tuple(dna.shape)[:-1] * (len(dna) > 1)
    first = dna[0] if isinstance(dna, list | tuple) and dna else dna
    return (len(first),) if isinstance(first, str | bytes) else ()
