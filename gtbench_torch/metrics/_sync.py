"""Reduce the ranks' states. Every collective is issued here, on a device that the process group supports."""

from __future__ import annotations

import pickle
import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._engine.layout import ERROR_CODE_SLOT, NOT_COUNTED, VERSION_SLOT
from .._limits import LIMITS

T = TypeVar("T")
Gather = Callable[..., list[Tensor]]

_NO_RECORDS = -1


def is_distributed_run() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def all_gather(tensor: Tensor, group: Any = None) -> list[Tensor]:
    """Return each rank's `tensor`. Unlike TorchMetrics' gather, it has no barrier, and the shapes must agree."""
    gathered = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, tensor, group=group)
    return gathered


def select_collective_device(group: Any, compute_device: torch.device) -> torch.device:
    """Return the CPU if `group` supports it, or else this rank's GPU. The caller works on `compute_device`."""
    world = dist.group.WORLD if dist.is_available() else None
    group = world if group is None else group
    if world is None or not isinstance(group, dist.ProcessGroup):  # a `dist_sync_fn` with a transport of its own
        return compute_device
    device_types = [
        pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")
    ]  # "cpu:gloo,cuda:nccl"
    if "cpu" in device_types:
        return torch.device("cpu")
    # `compute_device` has priority over the current device, which is the first GPU on all ranks of a script that never
    # sets it. Lightning does set it, so it is the fallback once a module has moved back to the CPU.
    for device in (group.bound_device_id, world.bound_device_id, compute_device):
        if device is not None and device.type in device_types:
            return device
    return torch.device(device_types[0])


class Communicator:
    """Gathers 1-D tensors from any device to the CPU. All ranks of the group must make the same calls."""

    def __init__(self, group: Any, compute_device: torch.device, gather: Gather = all_gather) -> None:
        self.group = group
        self.device = select_collective_device(group, compute_device)
        self._gather = gather
        #: Equal for communicators among the same ranks.
        self.group_key = id(group), id(gather)

    def gather_integers(self, local_values: Sequence[int]) -> list[list[int]]:
        """Return each rank's `local_values`. All ranks must pass equally many."""
        with torch.inference_mode(False):  # Gloo cannot fill tensors that were made in inference mode
            sent = torch.tensor(local_values, dtype=torch.int64, device=self.device)
            return torch.stack(self._gather(sent, group=self.group)).tolist()

    def gather_tensors(self, local_tensor: Tensor, lengths: Sequence[int]) -> list[Tensor]:
        """Return each rank's `local_tensor`, sent in chunks. These depend only on `lengths`, so all ranks agree."""
        chunk_size = max(LIMITS.collective_chunk_bytes // (len(lengths) * local_tensor.element_size()), 1)
        max_length = max(lengths)
        with torch.inference_mode(False):
            outputs = [torch.empty(length, dtype=local_tensor.dtype, device="cpu") for length in lengths]
            for offset in range(0, max_length, chunk_size):
                sent = torch.zeros(min(chunk_size, max_length - offset), dtype=local_tensor.dtype, device=self.device)
                part = local_tensor[offset : offset + chunk_size]
                sent[: len(part)].copy_(part)
                for output, received in zip(outputs, self._gather(sent, group=self.group), strict=True):
                    destination = output[offset : offset + chunk_size]
                    destination.copy_(received[: len(destination)])
        return outputs

    def gather_packed_records(self, local_records: Sequence[Tensor]) -> list[Tensor]:
        """Return the `local_records` of each rank that has any, as one tensor per rank."""
        joined = torch.cat(list(local_records)) if local_records else torch.zeros(0, dtype=torch.int64, device="cpu")
        lengths = [length for (length,) in self.gather_integers([len(joined)])]
        return [part for part in self.gather_tensors(joined, lengths) if len(part)]

    def get_rank(self) -> int:
        """Return this rank's index among the others, which a ``dist_sync_fn`` does not tell."""
        if self._gather is all_gather:
            return dist.get_rank(self.group)
        token = uuid.uuid4().int >> 65
        return self.gather_integers([token]).index([token])

    def exchange_bytes(self, sent: Tensor, sizes: np.ndarray, rank: int) -> list[Tensor]:
        """Send each rank its part of uint8 `sent`, and return the part that each rank sends to this `rank`.

        `sizes` has the bytes by sender and receiver. A ``dist_sync_fn`` can only gather, so there all get all parts.
        """
        with torch.inference_mode(False):
            if self._gather is all_gather:
                received = torch.empty(int(sizes[:, rank].sum()), dtype=torch.uint8, device=self.device)
                dist.all_to_all_single(received, sent, sizes[:, rank].tolist(), sizes[rank].tolist(), self.group)
                return list(received.split(sizes[:, rank].tolist()))
            gathered = self.gather_tensors(sent, sizes.sum(1).tolist())
            return [data.split(row.tolist())[rank] for data, row in zip(gathered, sizes, strict=True)]

    def gather_objects(self, local_value: T) -> list[T]:
        """Return each rank's `local_value`.

        ``all_gather_object`` would send it on the current device, which may be another rank's GPU.
        """
        pickled = torch.frombuffer(bytearray(pickle.dumps(local_value)), dtype=torch.uint8)
        lengths = [length for (length,) in self.gather_integers([len(pickled)])]
        return [pickle.loads(part.numpy().tobytes()) for part in self.gather_tensors(pickled, lengths)]


def sum_states(states: list[Tensor]) -> Tensor:
    """Return the sum of `states`, with their oldest version and their highest error code."""
    stacked = torch.stack(states)
    total = stacked.sum(0).masked_fill_(stacked.amin(0) < NOT_COUNTED // 2, NOT_COUNTED)
    total[VERSION_SLOT] = stacked[:, VERSION_SLOT].amin(0)
    total[ERROR_CODE_SLOT] = stacked[:, ERROR_CODE_SLOT].max()
    return total


def gather_states(
    name: str, state: Tensor, records: list[Tensor] | None, communicator: Communicator
) -> tuple[Tensor, list[Tensor]]:
    """Return the sum of all ranks' `state`, and their `records` in rank order, on the CPU.

    ``name`` ends in a hex digest.
    """
    states, record_lengths = gather_vectors(name, state, records, communicator)
    return sum_states(states), gather_records(records, record_lengths, communicator)


def gather_vectors(
    name: str, vector: Tensor, records: list[Tensor] | None, communicator: Communicator
) -> tuple[list[Tensor], Sequence[int]]:
    """Check that the ranks agree on `name`, and return each rank's `vector` and the total length of its `records`."""
    length = _NO_RECORDS if records is None else sum(map(len, records))
    # The header has one size for all configurations, so that a mismatch is an error and not a hang.
    digests, lengths = zip(*communicator.gather_integers([int(name.rpartition("_")[2], 16), length]), strict=True)
    if len(set(digests)) > 1:
        mismatched_ranks = [rank for rank, digest in enumerate(digests) if digest != digests[0]]
        raise ValueError(
            f"ranks {mismatched_ranks} configure this metric unlike rank 0; give all the same labels and options"
        )
    if min(lengths) == _NO_RECORDS != max(lengths):
        raise ValueError("some ranks called compute() while others called report(); all must make the same calls")
    return communicator.gather_tensors(vector, [len(vector)] * len(lengths)), lengths


def gather_records(records: list[Tensor] | None, lengths: Sequence[int], communicator: Communicator) -> list[Tensor]:
    """Return the concatenated `records` of each rank that has any. `lengths` comes from `gather_vectors`."""
    if records is None:
        return []
    local = torch.cat([part.cpu() for part in records]) if records else torch.zeros(0, dtype=torch.int64, device="cpu")
    return [part for part in communicator.gather_tensors(local, lengths) if len(part)]  # a state holds no empty record
