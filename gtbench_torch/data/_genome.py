"""`Genome`: random access to the DNA of a FASTA file of any size."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..decode._dna import BASE_OF_LETTER
from ._chains import Chain
from ._fasta_file import FastaFile, get_file_version, open_fasta, reopen_fasta
from ._fasta_index import deserialize_index, serialize_index

_COMPLEMENT = bytes([3, 2, 1, 0, *range(4, 256)])
#: Reading this many bases takes about as long as starting another read.
_READ_BLOCK_LENGTH = 8192


class Genome:
    """The requested sequences of a FASTA file, as they were at construction. Reading them after a change is an error.

    Attributes:
        lengths: the length of each requested sequence, in the file's order.
        names: the names of all sequences in the file.
    """

    def __init__(self, path: str | os.PathLike[str], requested_names: Collection[str] | None = None) -> None:
        self.path = Path(path).absolute()
        file = open_fasta(self.path)
        records = {
            name: record for name, record in file.index.items() if requested_names is None or name in requested_names
        }
        for name, record in records.items():
            if record.invalid_letter:
                raise ValueError(
                    f"{self.path}: the sequence {name!r} holds {record.invalid_letter!r}, "
                    "which is no IUPAC code of a base"
                )
        self.names = list(file.index)
        self.lengths = {name: record.length for name, record in records.items()}
        self._checksums = {name: record.checksum for name, record in records.items()}
        self._file: FastaFile | None = None
        self._set_file(file)

    def to_state(self) -> dict[str, Any]:
        """Return the genome as built-in types, for a pickle. The state contains no DNA."""
        file = self._file
        index = self._index
        return {
            "path": str(self.path),
            "names": self.names,
            "lengths": self.lengths,
            "checksums": self._checksums,
            "version": self._version,
            "index": None if index is None else serialize_index(index),
            "handover": file.export_handle() if file else None,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Genome:
        """Rebuild a genome from the result of `to_state`."""
        self = cls.__new__(cls)
        self.path = Path(state["path"])
        self.names = state["names"]
        self.lengths = state["lengths"]
        self._checksums = state["checksums"]
        self._version = state["version"]
        self._index = None if state["index"] is None else deserialize_index(state["index"])
        self._file = None if state["handover"] is None else FastaFile.import_handle(*state["handover"])
        # Open now, so that one copy serves the workers of all epochs. A checkpoint must load without the file, though.
        with contextlib.suppress(OSError, ValueError):
            self._get_current_file()
        return self

    def read_letters(self, name: str, start: int, end: int) -> bytes:
        """Return the letters of sequence `name` from `start` to `end`, in the file's upper and lower case."""
        return self._get_current_file().read_letters(name, start, end) if start < end else b""

    def read_bases(self, name: str, start: int, end: int) -> np.ndarray:
        """Return sequence `name` from `start` to `end` as uint8: A, C, G, T (or U) as 0 to 3, anything else as 4."""
        return encode_letters(self.read_letters(name, start, end))

    def read_spliced_bases(self, name: str, chain: Chain, is_minus: bool) -> np.ndarray:
        """Return the concatenated bases of `chain`, 5′→3′ on its strand. Positions past the end wrap around."""
        return next(self.iterate_spliced_bases([name], [chain], [is_minus]))

    def iterate_spliced_bases(
        self, names: Iterable[str], chains: Iterable[Chain], minus_flags: Iterable[bool]
    ) -> Iterator[np.ndarray]:
        """Yield `read_spliced_bases` for each of `chains`, with a single check that the file is unchanged."""
        file = self._get_current_file()
        for name, chain, is_minus in zip(names, chains, minus_flags, strict=True):
            length = self.lengths[name]
            parts = [(max(start - shift, 0), min(end - shift, length)) for start, end in chain for shift in (0, length)]
            letters = b"".join([file.read_letters(name, start, end) for start, end in parts if start < end])
            yield reverse_complement(encode_letters(letters)) if is_minus else encode_letters(letters)

    def gather_bases(self, names: Sequence[str], sequence_indices: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return the base at each of `positions`, in any order, on the sequence `names[sequence_indices[i]]`."""
        if not len(positions):
            return np.zeros(0, dtype=np.uint8)
        # Positions in one block of a sequence share a read, from the first of them to the last.
        sequence_stride = (int(positions.max()) // _READ_BLOCK_LENGTH + 1) * _READ_BLOCK_LENGTH
        distinct, inverse = np.unique(sequence_indices * sequence_stride + positions, return_inverse=True)
        sequence_indices, positions = np.divmod(distinct, sequence_stride)
        firsts = np.flatnonzero(np.diff(distinct // _READ_BLOCK_LENGTH, prepend=-1))
        stops = np.append(firsts[1:], len(distinct))
        offsets = positions - positions[firsts].repeat(stops - firsts)
        blocks = firsts, stops, sequence_indices[firsts], positions[firsts], positions[stops - 1] + 1
        file = self._get_current_file()
        letters = b"".join(
            np.frombuffer(file.read_letters(names[sequence], start, end), np.uint8)[offsets[first:stop]].tobytes()
            for first, stop, sequence, start, end in zip(*(column.tolist() for column in blocks), strict=True)
        )
        return encode_letters(letters)[inverse]

    def read_sequences(self, names: Iterable[str]) -> list[np.ndarray]:
        """Return all bases of each sequence in `names`, with a single check that the file is unchanged."""
        file = self._get_current_file()
        lengths = self.lengths
        return [encode_letters(file.read_letters(name, 0, lengths[name]) if lengths[name] else b"") for name in names]

    def _get_current_file(self) -> FastaFile:
        """Return the open file. If it was modified, raise a ValueError unless the requested sequences are unchanged."""
        version = get_file_version(self.path)
        if version in (None, self._version):  # an open file stays readable after deletion
            return self._file or self._set_file(
                reopen_fasta(self.path, self._version, self._index, version is not None)
            )
        file = open_fasta(self.path)
        for name, length in self.lengths.items():
            record = file.index.get(name)
            if (
                not record
                or record.invalid_letter
                or record.length != length
                or self._checksums.get(name) not in (None, record.checksum)
            ):
                raise ValueError(
                    f"{self.path} has changed since the data set was made: the sequence {name!r} "
                    f"{'differs' if record else 'is gone'}; restore the file, or create the data set again"
                )
        self._checksums = {name: file.index[name].checksum for name in self.lengths}
        return self._set_file(file)

    def _set_file(self, file: FastaFile) -> FastaFile:
        """Use `file` for reads, and return it. Its version and index are pickled, so workers need not reindex it."""
        self._file = file
        self._version = file.version
        self._index = file.index if file.in_place else None
        return file


def encode_letters(letters: bytes) -> np.ndarray:
    """Return `letters` as uint8 base codes: A, C, G, T (or U) as 0 to 3, anything else as 4."""
    return np.frombuffer(letters.translate(BASE_OF_LETTER), dtype=np.uint8)


def reverse_complement(bases: np.ndarray) -> np.ndarray:
    """Return the opposite strand of `bases`, read 5′→3′. Unknown bases stay unknown."""
    return np.frombuffer(bases[::-1].tobytes().translate(_COMPLEMENT), dtype=np.uint8)
