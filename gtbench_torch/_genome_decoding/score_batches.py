"""A genome's arrays of scores in batches: many short ones end to end, or one long one."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .._engine.shapes import arrange_scores
from .._errors import extract_message, make_value_error
from .._labels import build_codes_by_id
from ..data._genome import Genome, reverse_complement
from ..decode import Decoder

#: The most positions in a batch of several arrays.
BATCH_POSITIONS = 1 << 18


class ScoreBatch(NamedTuple):
    """Arrays of one type and number of classes, end to end with their DNA. Each reads 5′→3′."""

    keys: list[str]
    #: Where each array starts, and where the last ends.
    bounds: np.ndarray
    scores: np.ndarray  # [positions, classes]
    dna: np.ndarray

    def select_array(self, index: int) -> ScoreBatch:
        """Return a batch of only the array at `index`."""
        start, stop = self.bounds[index : index + 2].tolist()
        return ScoreBatch(
            [self.keys[index]], np.array([0, stop - start]), self.scores[start:stop], self.dna[start:stop]
        )


@contextlib.contextmanager
def add_key_to_errors(key: str) -> Iterator[None]:
    """Prefix the message of a ValueError with `key`, and keep the options that the message names."""
    try:
        yield
    except ValueError as error:
        raise make_value_error("key {!r}: {}", key, extract_message(error)) from error


def split_keys_into_groups(keys: Sequence[str], lengths: Mapping[str, int]) -> Iterator[list[str]]:
    """Split `keys`, in order, into groups of at most `BATCH_POSITIONS` positions, or of one longer sequence."""
    group: list[str] = []
    positions = 0
    for key in keys:
        if group and positions + lengths[key[:-1]] > BATCH_POSITIONS:
            yield group
            group = []
            positions = 0
        group.append(key)
        positions += lengths[key[:-1]]
    if group:
        yield group


def read_batches(
    arrays: Mapping[str, np.ndarray], keys: list[str], genome: Genome, decoder: Decoder
) -> list[ScoreBatch]:
    """Read the non-empty arrays of `keys` into one batch per dtype and class count. A shape error names its key."""
    names = list(dict.fromkeys(key[:-1] for key in keys))
    bases = dict(zip(names, genome.read_sequences(names), strict=True))
    by_dtype_and_classes: dict[tuple[np.dtype, int], dict[str, np.ndarray]] = {}
    for key in keys:
        with add_key_to_errors(key):
            scores = _move_classes_last(arrays[key], key[:-1], genome.lengths[key[:-1]], decoder)
        if len(scores):
            by_dtype_and_classes.setdefault((scores.dtype, scores.shape[1]), {})[key] = scores
    return [_concatenate_arrays(group, bases) for group in by_dtype_and_classes.values()]


def _move_classes_last(array: np.ndarray, name: str, length: int, decoder: Decoder) -> np.ndarray:
    """Validate `array`, the scores of the sequence `name`, and return it as ``[length, classes]`` in native order."""
    if array.ndim != 2 or length not in array.shape or array.dtype.kind != "f" or array.itemsize > 8:
        actual = f"{array.dtype} {list(array.shape)}"
        raise ValueError(f"holds {actual}, but needs float scores [{length}, classes], a row for each base of {name!r}")
    if not array.dtype.isnative:
        array = array.byteswap(inplace=True).view(array.dtype.newbyteorder("="))
    if array.shape[0] != array.shape[1]:
        return array if len(array) == length else array.T
    channels = max(build_codes_by_id(decoder.label_config)) + 1
    return arrange_scores(torch.from_numpy(array), None, (length,), decoder.class_dim, channels)[0][0].numpy()


def _concatenate_arrays(arrays: Mapping[str, np.ndarray], bases: Mapping[str, np.ndarray]) -> ScoreBatch:
    """Concatenate `arrays` into a batch, with their DNA from `bases`, reverse-complemented for minus strands."""
    parts = list(arrays.values())
    dna = np.concatenate([reverse_complement(bases[key[:-1]]) if key[-1] == "-" else bases[key[:-1]] for key in arrays])
    bounds = np.array([0, *itertools.accumulate(map(len, parts))])
    scores = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return ScoreBatch(list(arrays), bounds, scores, dna)
