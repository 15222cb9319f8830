"""Check, read and write the files that flags name. Each failure becomes a one-line `UserError`."""

from __future__ import annotations

import argparse
import contextlib
import errno
import io
import itertools
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from .._files import create_temporary_sibling, is_stream, write_atomically
from ..data._temporary_files import TemporaryDirectoryError
from .terminal import UserError

_NPY_MAGIC = np.lib.format.MAGIC_PREFIX
_ZIP_MAGIC = b"PK"
#: The header that ``numpy.savez`` gives a float matrix in C order.
_FLOAT_MATRIX_HEADER = re.compile(
    re.escape(_NPY_MAGIC) + rb"\x01\x00..\{'descr': '(?P<type>[<>]f[248])', 'fortran_order': False, "
    rb"'shape': \((?P<rows>\d+), (?P<columns>\d+)\), \} *\n",
    re.DOTALL,
)
_MAX_SMALL_ARRAY_BYTES = 1 << 20
_MAX_FILE_NAME_BYTES = 255
_SAVED_REPORT_SUFFIX = ".json.gz"


def check_inputs(paths: Iterable[Path]) -> None:
    """Check that each file can be read, without opening it, as a pipe can be read only once."""
    for path in paths:
        with convert_read_errors(path):
            if stat.S_ISDIR(path.stat().st_mode):
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
            if not os.access(path, os.R_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def check_outputs(outputs: Mapping[str, Path | None], inputs: Collection[Path] = ()) -> None:
    """Check that the paths in `outputs` (by flag; None if unset) are writable, distinct, and not in `inputs`."""
    paths_by_flag = {flag: path for flag, path in outputs.items() if path is not None}
    for path in paths_by_flag.values():
        _check_writable(path, inputs)
    for (flag, path), (other_flag, other) in itertools.combinations(paths_by_flag.items(), 2):
        if path.samefile(other) if path.exists() and other.exists() else path.resolve() == other.resolve():
            raise UserError(f"{other}: is named by both {flag} and {other_flag}; give each its own file")


def check_result_files(args: argparse.Namespace, methods: Collection[str], inputs: Collection[Path] = ()) -> None:
    """Apply `check_outputs` to ``--json``, ``--csv``, ``--html``, and the file of each of `methods` in ``--save``."""
    outputs = {"--json": args.json, "--csv": args.csv, "--html": args.html}
    if args.save is not None:
        _check_file_names(methods)
        if os.path.isdir(args.save):
            outputs |= {f"--save for {name!r}": get_saved_report_path(args.save, name) for name in methods}
        elif os.path.lexists(args.save):
            raise UserError(f"{args.save}: is not a directory, which --save needs")
        else:
            outputs["--save"] = args.save  # a directory can be created wherever a file can
    check_outputs(outputs, inputs)


def get_saved_report_path(directory: Path, method: str) -> Path:
    """Return the path to which ``--save`` `directory` writes the report of `method`."""
    return directory / (method + _SAVED_REPORT_SUFFIX)


def _check_file_names(methods: Collection[str]) -> None:
    """Raise a `UserError` unless `methods` give valid and distinct file names, also on case-insensitive systems."""
    hint = "rename it with NAME=FILE"
    methods_by_casefold: dict[str, str] = {}
    for name in methods:
        file_name = name + _SAVED_REPORT_SUFFIX
        if Path(file_name).name != file_name or len(file_name.encode()) > _MAX_FILE_NAME_BYTES:
            raise UserError(f"--save: the method {name!r} is not a valid file name; {hint}")
        if (other := methods_by_casefold.setdefault(name.casefold(), name)) != name:
            raise UserError(f"--save: the method {name!r} differs from {other!r} only in case; {hint}")


def _check_writable(path: Path, inputs: Collection[Path]) -> None:
    """Raise a `UserError` if `write_text` could not write `path`, or would overwrite one of `inputs`."""
    with convert_write_errors(path):
        if path.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if path.exists():
            if any(file.exists() and path.samefile(file) for file in inputs):
                raise UserError(f"{path}: is also an input; write the results to another file")
            if not os.access(path, os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        if not is_stream(path):
            with create_temporary_sibling(path):
                pass


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically. Raise a `UserError` on failure."""
    with convert_write_errors(path):
        write_atomically(path, text.encode(errors="backslashreplace"))


@contextlib.contextmanager
def convert_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError in the block to a `UserError` that says that `path` cannot be written."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{path}: cannot write it: {error.strerror or error}") from error


@contextlib.contextmanager
def convert_read_errors(path: Path) -> Iterator[None]:
    """Convert an OSError in the block to a `UserError` that says that `path` cannot be read."""
    try:
        yield
    except TemporaryDirectoryError as error:
        raise UserError(error.strerror) from error
    except OSError as error:
        raise UserError(f"{path}: cannot read it: {error.strerror or error}") from error


class Archive(Mapping[str, np.ndarray]):
    """An ``.npz`` file whose arrays are read on demand, with errors that name the file and the key."""

    def __init__(self, path: Path, file: NpzFile) -> None:
        assert file.zip is not None
        self._path = path
        self._file = file
        self._zip = file.zip
        self._keys = dict.fromkeys(file.files)
        self._members = {member.filename: member for member in file.zip.infolist()}

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in self:
            raise KeyError(key)
        location = f"{self._path}: key {key!r}"
        with _convert_array_errors(location):
            array = self._read_small_array(key)
            return _validate_numeric_array(self._file[key] if array is None else array, location)

    def _read_small_array(self, key: str) -> np.ndarray | None:
        """Return the array `key` if it is small, else None. A float matrix bypasses NumPy's slow header parser."""
        member = self._members.get(f"{key}.npy")
        if member is None or member.file_size > _MAX_SMALL_ARRAY_BYTES:
            return None
        content = self._zip.read(member)
        if (header := _FLOAT_MATRIX_HEADER.match(content)) is None:
            return (
                np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
                if content.startswith(_NPY_MAGIC)
                else None
            )
        values = np.frombuffer(content, header["type"].decode(), offset=header.end())
        return values.reshape(int(header["rows"]), int(header["columns"])).copy()  # torch warns of read-only arrays

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[np.ndarray | Archive]:
    """Yield the array of an ``.npy`` file or the `Archive` of an ``.npz`` file, by the magic bytes of `path`.

    Nothing is ever unpickled, as that can run code.
    """
    with contextlib.ExitStack() as stack:
        with _convert_array_errors(str(path)):
            arrays = _load_arrays(path, stack)
        yield arrays


def _load_arrays(path: Path, stack: contextlib.ExitStack) -> np.ndarray | Archive:
    """Open `path` as an ``.npy`` or ``.npz`` file, and register its handles with `stack`."""
    file = stack.enter_context(path.open("rb"))
    magic = file.read(len(_NPY_MAGIC))
    if not magic:
        raise UserError(f"{path}: the file is empty")
    if magic == _NPY_MAGIC:
        # Mapped, so that a large file need not fit in memory; copy-on-write, as torch warns of read-only arrays.
        array = _validate_numeric_array(np.asarray(np.load(path, mmap_mode="c")), str(path))
        if array.size == 0:
            raise UserError(f"{path}: the array is empty")
        return array
    if not magic.startswith(_ZIP_MAGIC):
        raise UserError(f"{path}: not an .npy or .npz file; write it with numpy.save or numpy.savez")
    archive = Archive(path, stack.enter_context(NpzFile(file, allow_pickle=False)))
    if not archive:
        raise UserError(f"{path}: the file holds no arrays")
    return archive


def _validate_numeric_array(array: object, location: str) -> np.ndarray:
    """Return `array` if it is a real-valued NumPy array. Otherwise raise a `UserError` prefixed with `location`."""
    if not isinstance(array, np.ndarray):
        raise UserError(f"{location}: not a NumPy array; write the file with numpy.savez")
    if array.dtype.kind not in "biuf":
        raise UserError(f"{location}: holds values of type {array.dtype}, but labels and scores are real numbers")
    return array


@contextlib.contextmanager
def _convert_array_errors(location: str) -> Iterator[None]:
    """Convert any error from loading an array in the block to a `UserError` prefixed with `location`."""
    try:
        yield
    except UserError:
        raise
    except (OSError, MemoryError) as error:
        raise UserError(f"{location}: cannot read it: {getattr(error, 'strerror', None) or error}") from error
    except Exception as error:  # For damaged bytes, zipfile, zlib and NumPy's header parser raise many types.
        if isinstance(error, ValueError) and "object" in str(error).lower() and "header" not in str(error).lower():
            raise UserError(
                f"{location}: holds pickled Python objects, which are unsafe to load; "
                "save rows of differing lengths as one array each, with numpy.savez(path, *rows)"
            ) from error
        raise UserError(f"{location}: the file is damaged or cut short ({error})") from error
