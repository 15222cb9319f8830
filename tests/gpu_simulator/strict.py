"""Raise an error for any diagnostic of Triton, MLIR, LLVM or ptxas while a kernel compiles."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import triton

from .errors import CompilerWarning

_RUN_KERNEL = triton.JITFunction.run
_RUN_PROGRAM = subprocess.run


def strict_compilation() -> contextlib.AbstractContextManager:
    return mock.patch.object(triton.JITFunction, "run", _run_kernel)


def _run_kernel(kernel, *arguments, **options):
    if not (options.get("warmup") or triton.runtime.driver.active.execute):  # these launches are only timed
        return _RUN_KERNEL(kernel, *arguments, **options)
    with (
        warnings.catch_warnings(record=True) as caught_warnings,
        _capture_stderr() as stderr_lines,
        mock.patch.object(subprocess, "run", _run_program),
    ):
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)  # of any object that is collected meanwhile
        compiled = _RUN_KERNEL(kernel, *arguments, **options)
    if messages := [*(str(warning.message) for warning in caught_warnings), *stderr_lines]:
        raise CompilerWarning("\n".join([f"compiling {kernel.__name__} warned:", *messages]))
    return compiled


def _run_program(command, *arguments, **options):
    """Run `command`. Make the warnings of ptxas errors, because Triton deletes its log unless it fails."""
    if Path(command[0]).name.startswith("ptxas") and "-o" in command:
        command = [*command, "--warning-as-error"]
    return _RUN_PROGRAM(command, *arguments, **options)


@contextlib.contextmanager
def _capture_stderr() -> Iterator[list[str]]:
    """Yield a list that, on exit, holds the lines written to file descriptor 2. They are also forwarded."""
    lines = []
    saved_stderr = os.dup(2)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(saved_stderr, 2)
            os.close(saved_stderr)
            file.seek(0)
            os.write(2, text := file.read())
            lines += text.decode(errors="replace").splitlines()
