"""Conversions between Arrow and NumPy. Arrow's built-in ones import pandas, which is slower than reading most files.

All string arrays have Arrow's large type, so that a file of any size fits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def to_numpy(array: pa.Array) -> np.ndarray:
    """Return a NumPy view of `array`, which holds numbers or bools and has no nulls."""
    if array.type == pa.bool_():
        return to_numpy(array.cast(pa.uint8())).view(bool)
    return np.frombuffer(array.buffers()[1] or b"", str(array.type), array.offset + len(array))[array.offset :]


def from_numpy(integers: np.ndarray) -> pa.Array:
    """Return `integers` as an Arrow array, without a copy if they are contiguous."""
    buffer = pa.py_buffer(np.ascontiguousarray(integers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(integers.dtype), len(integers), [None, buffer])


def from_strings(texts: Iterable[str]) -> pa.Array:
    """Return `texts` as an Arrow array of large strings. A lone surrogate becomes a backslash escape."""
    encoded = [text.encode("utf-8", "backslashreplace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return pa.LargeStringArray.from_buffers(len(encoded), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))


def format_integers(integers: np.ndarray) -> pa.Array:
    """Return `integers` as decimal strings."""
    return from_numpy(integers).cast(pa.large_string())


def join_columns(columns: list[pa.Array], separator: str) -> bytes:
    """Join the strings of each row of `columns` with `separator`, and return all rows concatenated."""
    content, offsets = _get_bytes_and_offsets(pc.binary_join_element_wise(*columns, from_strings([separator])[0]))
    return content[offsets[0] : offsets[-1]].tobytes()


def take_items(array: pa.Array, indices: np.ndarray) -> pa.Array:
    return array.take(from_numpy(indices))


def replace_items(array: pa.Array, indices: np.ndarray, items: pa.Array) -> pa.Array:
    """Return a copy of ``array`` with ``items`` at ``indices``."""
    sources = np.arange(len(array))
    sources[indices] = len(array) + np.arange(len(indices))
    return take_items(pa.concat_arrays([array, items]), sources)


def to_list(array: pa.Array, indices: np.ndarray) -> list[str]:
    """Return the strings of `array` at `indices`. Equal indices share one object."""
    unique_indices, indices = encode_dictionary(from_numpy(indices))
    return np.array(array.take(unique_indices).to_pylist(), dtype=object)[indices].tolist()


def _get_bytes_and_offsets(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the byte buffer of the string `array`, and its ``len(array) + 1`` offsets into that buffer."""
    _, offsets, content = array.buffers()
    return np.frombuffer(content, np.uint8), np.frombuffer(offsets, np.int64)[array.offset :][: len(array) + 1]


def get_byte_lengths(array: pa.Array) -> np.ndarray:
    """Return the length in bytes of each string of `array`."""
    return np.diff(_get_bytes_and_offsets(array)[1])


def get_first_bytes(array: pa.Array) -> np.ndarray:
    """Return the first byte of each string of `array`, or 0 for an empty string."""
    content, offsets = _get_bytes_and_offsets(array)
    return (
        content.take(offsets[:-1], mode="clip") * (offsets[1:] > offsets[:-1])
        if len(content)
        else get_byte_lengths(array)
    )


def get_bytes_at(array: pa.Array, index: int | np.ndarray) -> np.ndarray:
    """Return the byte at `index` (a scalar, or one per string) of each string of `array`. Bounds are not checked."""
    content, offsets = _get_bytes_and_offsets(array)
    return content[offsets[:-1] + index]


def has_character(array: pa.Array, character: str) -> np.ndarray:
    """Return whether each string of `array` contains `character`. It has a fast path for when none does."""
    if character.encode() not in array.buffers()[2].to_pybytes():
        return np.zeros(len(array), dtype=bool)
    return to_numpy(pc.match_substring(array, character))


def match_regex(array: pa.Array, pattern: str) -> np.ndarray:
    """Return whether each string of `array` contains a match of the regular expression `pattern`."""
    return to_numpy(pc.match_substring_regex(array, pattern))


def split_strings(array: pa.Array, separator: str, max_splits: int | None = None) -> tuple[pa.Array, np.ndarray]:
    """Split each string of `array` at `separator`. Return all substrings, and each string's offset into them."""
    # These are the largest buffers. Arrow's default pool would not share their memory with NumPy once they are freed.
    lists = pc.split_pattern(array, separator, max_splits=max_splits, memory_pool=pa.system_memory_pool())
    return lists.values, to_numpy(lists.offsets)


def encode_dictionary(array: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct values of `array` in order of first occurrence, and each item's index into them."""
    encoded = array.dictionary_encode()
    return encoded.dictionary, to_numpy(encoded.indices)


def map_distinct_strings(array: pa.Array, convert: Callable[[str], int | tuple[int, ...]]) -> np.ndarray:
    """Return the int32 value or row that `convert` gives each string of `array`, with one call per distinct string."""
    values, indices = encode_dictionary(array)
    return np.array([convert(value) for value in values.to_pylist()], dtype=np.int32).take(indices, axis=0)


class StringPool:
    """An append-only pool of strings, addressed by index. Duplicates are kept, and index 0 is the empty string."""

    def __init__(self) -> None:
        self._arrays = [from_strings([""])]
        self._count = 1

    def add(self, texts: pa.Array) -> np.ndarray:
        """Append `texts`, and return their indices."""
        self._arrays.append(texts)
        self._count += len(texts)
        return np.arange(self._count - len(texts), self._count)

    def to_array(self) -> pa.Array:
        """Return all strings as one array, in index order."""
        self._arrays = [pa.concat_arrays(self._arrays)]
        return self._arrays[0]
