"""The disk cache of this package's Numba kernels. Other code that uses Numba keeps Numba's own cache.

``cache=True`` is unsuitable: it checks only a kernel's own source file, it ignores a read-only directory, and processes
that save different signatures at once can leave its index pointing at the wrong machine code. Here each signature has
one file, which is replaced atomically, so there is no index and no lock. The file starts with a checksum of the sources
and of its payload, so a stale or corrupt file is a cache miss, and the next save overwrites it.
"""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import caching, compiler, serialize, sigutils
from numba.misc.appdirs import AppDirs

from .._files import write_atomically
from .._version import __version__

_CHECKSUM_SIZE = hashlib.sha256().digest_size


def hash_sources(directory: Path) -> bytes:
    """Return a digest of the Python files under ``directory``, and of the versions that kernels are compiled with."""
    digest = hashlib.sha256(f"{__version__} {numba.__version__} {np.__version__}".encode())
    for path in sorted(directory.rglob("[!.]*.py")):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()


#: Kernels use functions and constants from `_ops` only.
_SOURCE_DIGEST = hash_sources(Path(__file__).parent)


class KernelCache(caching.NullCache):
    """The cache of one kernel. It loads from any of its directories, and saves to the first that is writable."""

    def __init__(self, function: Callable[..., Any]) -> None:
        source_path = Path(inspect.getfile(function))
        self._prefix = f"{source_path.stem}.{function.__name__}"
        # The order is Numba's. Installations that share a root must not overwrite each other's files.
        subdirectory = f"gtbench_torch-{_hash_text(str(source_path.parent))}"
        self._directories = [
            *([Path(numba.config.CACHE_DIR, subdirectory)] if numba.config.CACHE_DIR else []),
            source_path.with_name("__pycache__"),
            Path(AppDirs("numba", appauthor=False).user_cache_dir, subdirectory),
        ]

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return the compile result for ``signature``, or None if no directory has a valid file."""
        target_context.refresh()
        for path in self._get_paths(signature, target_context.codegen()):
            try:
                content = path.read_bytes()
            except OSError:
                continue
            checksum = content[:_CHECKSUM_SIZE]
            payload = content[_CHECKSUM_SIZE:]
            if checksum == _compute_checksum(path, payload):
                return compiler.CompileResult._rebuild(target_context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        """Save the compile result ``result``, unless no directory is writable."""
        if result.library.has_dynamic_globals:  # addresses that are valid in this process only
            return
        payload = serialize.dumps(result._reduce())
        for path in self._get_paths(signature, result.codegen):
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, _compute_checksum(path, payload) + payload)
                return

    def _get_paths(self, signature: Any, codegen: Any) -> list[Path]:
        """Return the file for ``signature``, this CPU model and this Python in each directory."""
        argument_types = [str(argument_type) for argument_type in sigutils.normalize_signature(signature)[0]]
        python_abi = sys.implementation.cache_tag, getattr(sys, "abiflags", "")
        key = _hash_text(repr((argument_types, codegen.magic_tuple(), python_abi)))
        return [directory / f"{self._prefix}-{key}.nbc" for directory in self._directories]


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:24]


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(_SOURCE_DIGEST + path.name.encode() + payload).digest()
