"""The first-use check: before a GPU kernel is used, it must equal the `torch` back end on small edge-case inputs."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .count.columns import Program
from .encode import torch as encode_torch
from .encode.probes import make_probe_batches
from .encode.types import Batch, Codebook
from .failures import KernelMismatchError
from .motifs import probes as motifs_probes
from .quantize import probes as quantize_probes
from .runs import is_masked_run
from .viterbi import probes as viterbi_probes
from .viterbi import segment_probes

_CPU = torch.device("cpu")


class FirstUseCheck(NamedTuple):
    """The two functions that check one operation without side effects."""

    #: Maps the operation's arguments to a key that identifies the compiled kernels. It runs at every call.
    configuration: Callable[..., Hashable]
    #: Maps an implementation, a device and the arguments to its results on probes of that configuration.
    results: Callable[..., list[np.ndarray]]


#: Each operation and configuration that has passed its check in this process.
_passed_checks: set[tuple[str, Hashable]] = set()


def check_kernel_once(
    operation_name: str, compiled: Callable[..., Any], reference: Callable[..., Any], arguments: tuple[Any, ...]
) -> None:
    """Compare the `compiled` and `reference` implementations of `operation_name`, once for each configuration.

    Raises:
        `KernelMismatchError`: If they differ on probes with the configuration of `arguments`.
        `RuntimeError`: If the check would have to run during the capture of a CUDA graph.
    """
    check = CHECKS[operation_name]
    if (key := (operation_name, check.configuration(*arguments))) in _passed_checks:
        return
    device = next(argument for argument in reversed(arguments) if isinstance(argument, Tensor)).device
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("run one update with such tensors before you capture it in a CUDA graph, and then reset()")
    actual = check.results(compiled, device, *arguments)
    expected = check.results(reference, _CPU, *arguments)
    if len(actual) != len(expected) or not all(map(np.array_equal, actual, expected)):
        raise KernelMismatchError(find_program_argument(arguments))
    _passed_checks.add(key)


def find_program_argument(arguments: tuple[Any, ...]) -> Program | None:
    """Return the `Program` in `arguments`, or None."""
    return next((argument for argument in arguments if isinstance(argument, Program)), None)


def _get_batch_configuration(batch: Batch, state: Tensor, *_run_time_values: int) -> Hashable:
    """Return the device of `state`, and the properties of `batch` that select a compiled kernel."""
    preds, target, mask, reverse, codebook = batch
    return (
        state.get_device(),
        codebook.key,
        preds.dtype,
        preds.ndim == 3 and preds.shape[2],
        target.dtype,
        target.ndim == 3 and target.shape[2],
        mask is not None and mask.dtype,
        reverse is None,
    )


def _make_device_probes(template: Batch, device: torch.device) -> list[Batch]:
    """Return probe batches on `device` with the dtypes and codebook of `template`."""
    # A copy to another device would make strided rows contiguous, so the probes are built on each device.
    preds, target, mask, reverse = (None if track is None else track[:0].to(device) for track in template[:4])
    assert preds is not None and target is not None
    return list(make_probe_batches(Batch(preds, target, mask, reverse, template.codebook)))


def _run_encode_probes(
    encode: Callable[..., Tensor], device: torch.device, batch: Batch, state: Tensor, error_slot: int, *_capacity: int
) -> list[np.ndarray]:
    """Return the runs that `encode` gives on `device` for each probe like `batch`, and the final state."""
    scratch = torch.zeros_like(state, device=device)
    return [
        *(encode(probe, scratch, error_slot).cpu().numpy() for probe in _make_device_probes(batch, device)),
        scratch.cpu().numpy(),
    ]


def _run_update_probes(
    update: Callable[..., bool], device: torch.device, batch: Batch, program: Program, state: Tensor, error_slot: int
) -> list[np.ndarray]:
    """Return the state after `update` has counted each probe like `batch` on `device`, starting from zeros."""
    scratch = torch.zeros_like(state, device=device)
    for probe in _make_device_probes(batch, device):
        update(probe, program, scratch, error_slot)
    return [scratch.cpu().numpy()]


def _run_count_probe(
    count: Callable[..., list[np.ndarray]], device: torch.device, program: Program, _runs: Tensor, totals: Tensor
) -> list[np.ndarray]:
    """Return the outputs and the totals of `count` for `program` on the runs of one probe."""
    labels = torch.zeros(1, 1, dtype=torch.int64, device=_CPU)
    codebook = Codebook({label: [code] for label, code in enumerate(program.role_codes)}, None)
    probe = next(make_probe_batches(Batch(labels, labels, labels, None, codebook)))
    runs = encode_torch.encode(probe, labels[0], 0).clone()
    masked_run_count = int(is_masked_run(runs).sum())  # each sequence ends in one
    scratch = torch.zeros(len(totals) + masked_run_count * program.sequence_width, dtype=torch.int64, device=device)
    return [*count(program, runs, scratch), scratch.cpu().numpy()]


#: The check of each operation of a back end.
CHECKS = {
    "encode": FirstUseCheck(_get_batch_configuration, _run_encode_probes),
    "count": FirstUseCheck(lambda program, _runs, totals: (program, totals.get_device()), _run_count_probe),
    "update": FirstUseCheck(
        lambda batch, program, state, _error_slot: (program, _get_batch_configuration(batch, state)), _run_update_probes
    ),
    "viterbi": FirstUseCheck(viterbi_probes.get_configuration, viterbi_probes.run_probes),
    "motifs": FirstUseCheck(motifs_probes.get_configuration, motifs_probes.run_probes),
    "quantize": FirstUseCheck(quantize_probes.get_configuration, quantize_probes.run_probes),
    "decode_segment": FirstUseCheck(segment_probes.get_configuration, segment_probes.run_decoding_probes),
    "propagate": FirstUseCheck(segment_probes.get_configuration, segment_probes.run_propagation_probes),
}
