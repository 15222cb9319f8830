"""The three back ends, their selection, and the fallback to `torch` when a compiled one fails."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import re
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._errors import Message, Option
from .._limits import LIMITS
from .._warning_categories import BackendWarning
from . import kernel_check
from .count.columns import Program
from .encode.types import Batch
from .failures import (
    BackendError,
    CompilerVersionError,
    KernelMismatchError,
    describe_backend_failure,
    find_wrapped_interrupt,
    is_transient,
)
from .motifs import types as motifs_contract
from .quantize.types import QuantizeInputs
from .viterbi import segments
from .viterbi.types import ViterbiInputs

BACKENDS = ("auto", "torch", "numba", "triton")
#: The back end that "auto" tries first, by device type.
COMPILED_BACKENDS = {"cpu": "numba", "cuda": "triton"}
_MIN_TRITON_VERSION = (3, 3)


class Backend(NamedTuple):
    """One implementation of each operation. Each operation's subpackage specifies it.

    An operation is atomic: it writes all of its results or none, and only to the last tensor among its arguments.
    """

    name: str
    encode: Callable[..., Any]
    count: Callable[[Program, Tensor, Tensor], list[np.ndarray]]  # type: ignore[assignment]
    update: Callable[[Batch, Program, Tensor, int], bool]
    viterbi: Callable[[ViterbiInputs, Tensor], None]
    motifs: Callable[[motifs_contract.MotifInputs, Tensor], Tensor | None]
    quantize: Callable[[QuantizeInputs, Tensor], Tensor]
    decode_segment: Callable[[segments.SegmentInputs, Tensor], segments.SegmentResult]
    propagate: Callable[[segments.Segment, Tensor], None]

    @property
    def is_asynchronous(self) -> bool:
        """Whether `update` returns before the batch is read, and so cannot report invalid input."""
        return self.name == "triton"

    def runs_on(self, device_type: str) -> bool:
        """Return whether this back end can run on devices of `device_type`."""
        if self.name == "triton":
            return _import_operation_module("triton_launch").runs_on(device_type)
        return self.name == "torch" or device_type == "cpu"


#: The results of `choose_backend`, by requested name and device type.
_chosen_backends: dict[tuple[str, str], Backend] = {}
#: The reason why "auto" has fallen back to `torch`, by device type.
_fallback_reasons: dict[str, str] = {}
#: The programs with a custom family that failed their first-use check. "auto" runs only these with `torch`.
_failed_programs: dict[Program, str] = {}


def choose_backend(name: str, device_type: str) -> Backend:
    """Return the back end `name`, or for "auto" the fastest one that works on `device_type`.

    If a compiled back end fails, "auto" warns once and continues with `torch`. An explicit `name` raises
    `BackendError`.
    """
    if (name, device_type) not in _chosen_backends:
        backend = _load_fastest_backend(device_type) if name == "auto" else load_backend(name)
        if name != "auto":
            _check_device(backend, device_type)
        if backend.name != "torch":
            guards = {
                operation_name: _GuardedOperation(backend, operation_name, device_type, allow_fallback=name == "auto")
                for operation_name in kernel_check.CHECKS
            }
            backend = Backend(backend.name, **guards)
        _chosen_backends.setdefault((name, device_type), backend)
    return _chosen_backends[name, device_type]


def choose_report_backend(run_count: int) -> Backend:
    """Return the back end that counts `run_count` runs of a report fastest on the CPU, including its load time."""
    return choose_backend("auto" if run_count >= LIMITS.min_compiled_run_count else "torch", "cpu")


def load_backend(name: str) -> Backend:
    """Return the back end `name` without first-use checks or fallback. Raise `BackendError` if its import fails."""
    try:
        return _import_backend(name)
    except Exception as error:
        raise _make_backend_error(name, error) from error


# Loading


@functools.cache
def _import_backend(name: str) -> Backend:
    """Import the operations of the back end `name`. Raise `CompilerVersionError` if Triton is too old."""
    if name == "triton":
        version = importlib.import_module(name).__version__
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _MIN_TRITON_VERSION:
            raise CompilerVersionError(f"Triton {version} is older than {'.'.join(map(str, _MIN_TRITON_VERSION))}")
    return Backend(
        name,
        encode=_import_operation_module(f"encode.{name}").encode,
        count=_import_operation_module(f"count.{name}").count,
        update=_import_operation_module(f"update.{name}").update,
        # Only a decoder needs these, so they are imported when they are called.
        viterbi=lambda *arguments: _import_operation_module(f"viterbi.{name}").viterbi(*arguments),
        motifs=lambda *arguments: _import_operation_module(f"motifs.{name}").motifs(*arguments),
        quantize=lambda *arguments: _import_operation_module(f"quantize.{name}").quantize(*arguments),
        decode_segment=lambda *arguments: segments.decode_segment(
            _import_operation_module(f"viterbi.{name}_segments"), *arguments
        ),
        propagate=lambda *arguments: _import_operation_module(f"viterbi.{name}_segments").propagate(*arguments),
    )


def _import_operation_module(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}")


def _load_fastest_backend(device_type: str) -> Backend:
    """Return the compiled back end for `device_type`, or `torch` if there is none or its import fails."""
    name = COMPILED_BACKENDS.get(device_type)
    if name is None:
        return load_backend("torch")
    try:
        # Triton is optional, so its absence is no failure. Numba is a dependency.
        if name == "triton" and importlib.util.find_spec(name) is None:
            return load_backend("torch")
        return _import_backend(name)
    except Exception as error:
        if is_transient(error, device_type):
            raise
        _fall_back_to_torch(name, device_type, error)
        return load_backend("torch")


def _check_device(backend: Backend, device_type: str) -> None:
    """Raise `BackendError` if `backend` cannot run on `device_type`."""
    if not backend.runs_on(device_type):
        cause = Message("{backend} cannot run on the {} device", device_type, backend=backend.name)
        device_hint = Option("device", wording="move the metric")
        raise BackendError(Message("{}; {}, or pass {backend}", cause, device_hint, backend="auto"))


# Failure handling


class _GuardedOperation:
    """One operation of a compiled back end, wrapped in its first-use check and its failure handling.

    A failure raises `BackendError`, unless `allow_fallback` is set: then `torch` runs the operation instead.
    """

    def __init__(self, backend: Backend, operation_name: str, device_type: str, allow_fallback: bool) -> None:
        self._backend = backend
        self._operation_name = operation_name
        self._device_type = device_type
        self._allow_fallback = allow_fallback
        self._compiled = getattr(backend, operation_name)
        self._reference = getattr(load_backend("torch"), operation_name)
        # Numba's code is tested on the processor type that runs it. A GPU's compiler and driver are not.
        self._needs_check = backend.name == "triton"

    def __call__(self, *arguments: Any) -> Any:
        if self._allow_fallback and self._has_fallen_back(arguments):
            return self._reference(*arguments)
        try:
            if self._needs_check:
                kernel_check.check_kernel_once(self._operation_name, self._compiled, self._reference, arguments)
            return self._compiled(*arguments)
        except Exception as error:
            if interrupt := find_wrapped_interrupt(error):
                raise interrupt from None
            if is_transient(error, self._device_type):
                raise
            if not self._allow_fallback:
                _check_device(self._backend, self._device_type)
                raise _make_backend_error(self._backend.name, error) from error
            failure = error.with_traceback(None)  # the traceback would keep the scratch memory alive

        # A dry run on a copy of the output. If it fails too, the input or the device is the cause: do not fall back.
        self._reference(*_copy_output_argument(arguments))
        _fall_back_to_torch(self._backend.name, self._device_type, failure)
        return self._reference(*arguments)

    def _has_fallen_back(self, arguments: tuple[Any, ...]) -> bool:
        if self._device_type in _fallback_reasons:  # the caller chose its back end before the failure
            return True
        return bool(_failed_programs) and kernel_check.find_program_argument(arguments) in _failed_programs


def _copy_output_argument(arguments: tuple[Any, ...]) -> list[Any]:
    """Return `arguments` with the last tensor, the operation's output, replaced by a clone."""
    output_index = max(index for index, argument in enumerate(arguments) if isinstance(argument, Tensor))
    return [argument.clone() if index == output_index else argument for index, argument in enumerate(arguments)]


def _fall_back_to_torch(name: str, device_type: str, error: Exception) -> None:
    """Switch "auto" from the back end `name` to `torch` because of `error`, and warn once.

    Call this before counting, so that a warning that is raised as an error leaves the totals unchanged.
    """
    reason = describe_backend_failure(name, error)
    if isinstance(error, KernelMismatchError) and error.custom_program is not None:
        is_first = _failed_programs.setdefault(error.custom_program, reason) is reason
        event = f"the {name} back end cannot run this metric, so the slower torch back end counts it"
    else:
        _chosen_backends["auto", device_type] = load_backend("torch")
        is_first = _fallback_reasons.setdefault(device_type, reason) is reason
        event = (
            f"the {name} back end cannot run, so the slower torch back end counts on the {device_type} device, "
            "with the same results"
        )
    if is_first:  # only one of several threads warns
        warnings.warn(_format_failure_message(event, reason), BackendWarning, stacklevel=2)


def _make_backend_error(name: str, error: Exception) -> BackendError:
    return BackendError(
        _format_failure_message(Message("{backend} cannot run", backend=name), describe_backend_failure(name, error))
    )


def _format_failure_message(event: str, reason: str) -> Message:
    return Message("{}: {}, or pass {backend}", event, reason, backend="torch")
