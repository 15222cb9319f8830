"""What several test files need: back ends, ranks, awkward tensors, expected cases and a comparison of results."""

from __future__ import annotations

import contextlib
import functools
import gzip
import io
import json
import math
import multiprocessing
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

SIGNED = [torch.int64, torch.int32, torch.int16, torch.int8]
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
LAYOUTS = ["contiguous", "transposed", "stepped", "window"]

#: The expected cases on generated rows. They are small enough for plain loops.
SMALL_CASES = ["splice", "splice_infer_introns", "utr_cds", "utr_transcript_exon"]


class Engine(NamedTuple):
    """A back end on a device."""

    backend: str
    device: str

    @property
    def name(self) -> str:
        return f"{self.backend}-{self.device}"

    @property
    def simulated(self) -> bool:
        """Whether the kernels run in `gpu_simulator`. It is slow, as compiling for it is, and gets less to do."""
        return self == ("triton", "cpu")

    @property
    def defers_errors(self) -> bool:
        """Whether a bad value is raised by ``compute``, and not by ``update``."""
        return self.device == "cuda" or self.simulated

    def running(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which this back end runs on this device."""
        if not self.simulated:
            return contextlib.nullcontext()
        from gpu_simulator import simulated_gpu

        return simulated_gpu(sectors=False)

    def override_tile_sizes(self, **sizes: int) -> contextlib.AbstractContextManager[Any]:
        """Return a context that overrides Triton's tile `sizes`, without recompiling."""
        if self.backend != "triton":
            return contextlib.nullcontext()
        from gtbench_torch._ops import triton_launch

        return mock.patch.object(triton_launch, "TILING", triton_launch.TILING._replace(**sizes))


ENGINES = [
    *(Engine(backend, "cpu") for backend in ("torch", "numba", "triton")),
    *(Engine(backend, "cuda") for backend in ("torch", "triton")),
]


@contextlib.contextmanager
def shrink_limits(segment_length: int = 37, **limits: int) -> Iterator[None]:
    """Decode small sequences in segments, by several threads, from files, and during the epoch."""
    from gtbench_torch._limits import LIMITS

    defaults = {
        "segment_length": segment_length,
        "checkpoint_stride": max(segment_length // 5, 1),
        "min_strides_per_thread": 1,
        "lookahead_length": 5,
        "min_proof_radius": 24,
        "max_proof_radius": 200,
        "min_cut_interval_length": 0,
        "early_decoding_length": 0,
        "resident_bytes": 0,
        "min_spill_file_bytes": 1 << 14,
    }
    with (
        mock.patch.multiple(LIMITS, **defaults | limits),
        mock.patch.object(torch, "get_num_threads", return_value=3),
    ):
        yield


def run_ranks(function: Callable[..., None], ranks: int, *arguments: Any) -> None:
    """Call ``function(rank, *arguments)`` in a new process for each rank. Each imports this package anew."""
    # They are forked from a process that has imported the libraries, which takes longer than most ranks' work.
    multiprocessing.set_forkserver_preload(["torch", "torchmetrics", "numba", "pytest"])
    torch.multiprocessing.start_processes(function, arguments, ranks, start_method="forkserver")


def make_strided_view(tensor: Tensor, layout: str) -> Tensor:
    """Return a copy of `tensor` with the strides of `layout`. The gaps in its storage hold an invalid label."""
    if layout == "contiguous":
        return tensor.contiguous()
    if layout == "transposed":
        axes = tuple(reversed(range(tensor.dim())))
        return tensor.permute(axes).contiguous().permute(axes)
    if layout == "stepped":
        shape = [2 * size for size in tensor.shape]
        slices = [slice(1, None, 2)] * tensor.dim()
    else:
        shape = [size + 3 for size in tensor.shape]
        slices = [slice(1, -2)] * tensor.dim()
    return torch.full(shape, 99, device=tensor.device).to(tensor.dtype)[tuple(slices)].copy_(tensor)


class DeviceWaits(TorchDispatchMode):
    """Lists the operations that would make the host wait, were the tensors on a GPU.

    ``tolist`` and ``numpy`` bypass the dispatcher on the CPU, so they are watched separately.
    """

    _WAITING = frozenset(
        {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "equal", "allclose", "bincount"}
        | {"_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"}
    )

    def __init__(self) -> None:
        super().__init__()
        self.operation_names: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        by_mask = name in ("index", "index_put", "index_put_") and any(
            index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]
        )
        if name in self._WAITING or by_mask:
            self.operation_names.append(name)
        return func(*args, **(kwargs or {}))

    @classmethod
    @contextlib.contextmanager
    def watch(cls) -> Iterator[list[str]]:
        """Yield a list that collects the names of the synchronizing operations."""
        mode = cls()

        def patch_method(name: str) -> Any:
            method = getattr(Tensor, name)

            def record_call(self: Tensor, *args: Any, **kwargs: Any) -> Any:
                mode.operation_names.append(name)
                return method(self, *args, **kwargs)

            return mock.patch.object(Tensor, name, record_call)

        with patch_method("tolist"), patch_method("numpy"), mode:
            yield mode.operation_names


class Case(NamedTuple):
    """One file of expected values, with its input as 1-D rows."""

    preds: list[np.ndarray]
    target: list[np.ndarray]
    label_config: dict[str, Any]
    metrics: list[str]
    options: dict[str, Any]
    expected: dict[str, Any]


@functools.cache
def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as file:
        return dict(file)


def load_case(shared: Path, name: str) -> Case:
    with gzip.open(shared / "expected" / f"{name}.json.gz") as file:
        case = json.load(file)
    inputs = case.pop("inputs")
    if "padded" in inputs:
        with np.load(shared / inputs["padded"]) as arrays:
            preds = list(arrays["preds"])
            target = list(arrays["target"])
    else:
        predicted = _load_arrays(shared / inputs["preds"])
        truth = _load_arrays(shared / inputs["target"])
        preds = [predicted[key].copy() for key in truth]
        target = [truth[key].copy() for key in truth]
    return Case(preds, target, *(case[field] for field in Case._fields[2:]))


def drop_keys(result: Any, *endings: str) -> Any:
    """Return `result` without the keys, at any depth, that end in one of `endings`."""
    if not isinstance(result, dict):
        return result
    return {key: drop_keys(value, *endings) for key, value in result.items() if not key.endswith(endings)}


def assert_contains(actual: Any, expected: Any, path: str = "result") -> None:
    """Assert that `actual` contains `expected`: floats to 1e-6 (relative above 1), standard errors to 15%."""
    if isinstance(expected, dict):
        assert isinstance(actual, dict), f"{path} is {actual!r}, not a dict"
        for key, value in expected.items():
            assert key in actual, f"{path} lacks {key!r}"
            assert_contains(actual[key], value, f"{path}[{key!r}]")
    elif isinstance(expected, list):
        assert isinstance(actual, list), f"{path} is {actual!r}, not a list"
        assert len(actual) == len(expected), f"{path} has {len(actual)} items, not {len(expected)}"
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert type(actual) in (int, float), f"{path} is {actual!r}, not {expected!r}"
        tolerance = 0.15 * expected + 1e-12 if path.endswith("_stderr']") else 1e-6 * max(1.0, abs(expected))
        both_nan = math.isnan(actual) and math.isnan(expected)
        assert both_nan or abs(actual - expected) <= tolerance, f"{path} is {actual!r}, not {expected!r}"
    else:
        assert (type(actual), actual) == (type(expected), expected), f"{path} is {actual!r}, not {expected!r}"


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert not (module.startswith("gtbench_torch") and "._" in f"{module}.{name}"), (module, name)
        return super().find_class(module, name)


def pickle_round_trip(value):
    """Return `value` after a pickle round trip, which must name no private module."""
    return PublicOnly(io.BytesIO(pickle.dumps(value))).load()
