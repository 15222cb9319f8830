"""The exceptions of back ends, the detection of transient errors, and the failure messages for the user."""

from __future__ import annotations

import re

import torch

from .count.columns import Program

_OUT_OF_MEMORY_PATTERN = re.compile(r"out of memory|can't allocate memory", re.IGNORECASE)
_MAX_CAUSE_LENGTH = 300


class BackendError(ValueError):
    """An explicitly requested back end cannot run. The input is not the cause."""


class CompilerVersionError(ImportError):
    """The installed compiler is older than the kernels need."""


class KernelMismatchError(Exception):
    """A compiled kernel's result differs from the reference in its first-use check."""

    def __init__(self, program: Program | None) -> None:
        super().__init__("its counts on a test batch differ from those of the torch back end")
        #: `program` if it has a custom family, which is a more likely cause than the compiler; or else None.
        self.custom_program = program if program is not None and program.custom_family_names else None


def find_wrapped_interrupt(error: BaseException | None) -> BaseException | None:
    """Return the interrupt, such as `KeyboardInterrupt`, that `error` wraps, or None.

    Numba wraps it in a `SystemError` if the signal arrives while a kernel returns.
    """
    while isinstance(error, SystemError):
        error = error.__cause__ or error.__context__
        if error is not None and not isinstance(error, Exception):
            return error
    return None


def is_transient(error: Exception, device_type: str) -> bool:
    """Return whether `error` would occur in any back end: out of memory, or during the capture of a CUDA graph."""
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or _OUT_OF_MEMORY_PATTERN.search(str(error)):
        return True
    return device_type == "cuda" and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def describe_backend_failure(name: str, error: Exception) -> str:
    """Return the cause of `error` in the back end `name` and a hint, as two sentences without the final full stop."""
    text = " ".join(str(error).split()).rstrip(".")
    cause = text if isinstance(error, KernelMismatchError | ImportError) else f"{type(error).__name__}: {text}"
    if len(cause) > _MAX_CAUSE_LENGTH:
        cause = f"{cause[: _MAX_CAUSE_LENGTH // 2]} ... {cause[-_MAX_CAUSE_LENGTH // 2 :]}"
    return f"{cause}. {_get_failure_hint(name, error, text)}"


def _get_failure_hint(name: str, error: Exception, text: str) -> str:
    """Return advice on how to fix `error`, whose message is `text`, in the back end `name`."""
    if isinstance(error, CompilerVersionError):
        return f"Upgrade torch, which brings a newer {name}"
    if isinstance(error, ImportError) and "numpy" in text.lower():
        return f"Upgrade {name}, or install a NumPy that it supports"
    if isinstance(error, ImportError):
        return "Install triton (the 'cuda' extra of gtbench_torch)" if name == "triton" else f"Install {name}"
    if re.search(r"C compiler|Python\.h|\b(gcc|clang|cc)\b", text):
        return "Install a C compiler and Python's headers, or name the compiler in the variable CC"
    if isinstance(error, OSError | EOFError) or "pickle" in text:
        return f"Set {name.upper()}_CACHE_DIR to an empty directory with free space"
    if isinstance(error, KernelMismatchError) and error.custom_program is not None:
        families = ", ".join(error.custom_program.custom_family_names)
        return f"Check that no Family of your own ({families}) counts by absolute position or across sequences"
    return f"Reinstall or upgrade {name}, report this if it persists"
