"""CUDA devices for a machine that has none. Tensors stay in host memory, and their storage says where they would be.

As in CUDA, these raise: operands on different devices, NumPy on a device's memory, a kernel's pointer to another
device than the current one, and under NCCL a tensor that is not on the rank's own GPU. There are no streams.
"""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")

#: These follow the default device.
_FACTORIES = {"tensor", "as_tensor", "asarray", "zeros", "ones", "empty", "full", "arange", "eye", "linspace"}
_FACTORIES |= {"empty_strided", "scalar_tensor", "rand", "randn", "randint", "randperm"}
#: These take tensors of any devices, or only name a device.
_UNCHECKED = {"copy_", "set_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to", "device"}
#: These read values, so the host waits for the device.
_READING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "masked_select", "equal"}


def assign_storage_device(storage, device):
    """Mark `storage` as being on `device`. With `device` bound, this is a ``map_location`` for ``torch.load``."""
    storage.simulated_device = torch.device(device)
    return storage


def _get_simulated_device(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "simulated_device", tensor.device)


def _find_tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _assign_result_device(result, device):
    for tensor in _find_tensors(result) if device.type == "cuda" else ():
        assign_storage_device(tensor.untyped_storage(), device)
    return result


def _find_common_device(name, args, kwargs):
    """Return the device of the operation `name`. A CPU tensor may be a scalar or an index, but not a GPU's output."""
    tensors = _find_tensors(args, kwargs)
    if name == "__setitem__" and not any(index.dim() for index in _find_tensors(args[1])):
        return _get_simulated_device(args[0])  # a copy into a view
    if name in ("__getitem__", "__setitem__"):
        indices = [index for index in _find_tensors(args[1]) if _get_simulated_device(index) != CPU]
        tensors = [args[0], *indices, *_find_tensors(args[2:])]
    in_place = name.startswith(("__i", "__setitem")) or (name.endswith("_") and not name.endswith("__"))
    devices = {
        _get_simulated_device(tensor)
        for tensor in tensors
        if tensor.dim() or _get_simulated_device(tensor) != CPU or name == "stack" or (in_place and tensor is args[0])
    }
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {sorted(map(str, devices))}")
    return devices.pop() if devices else CPU


class SimulatedCuda(TorchFunctionMode):
    """Its ``current`` GPU and ``default`` device may be set. ``waits`` names the reads and the blocking copies."""

    def __init__(self):
        super().__init__()
        self.current = torch.device("cuda:0")
        self.default = CPU
        self.waits = []

    def resolve_device(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return self.current if device == torch.device("cuda") else device

    @contextlib.contextmanager
    def device_of(self, tensor):
        with mock.patch.object(self, "current", tensor.device if tensor.is_cuda else self.current):
            yield

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        kwargs = kwargs or {}
        if name == "__get__":
            device = _get_simulated_device(args[0])
            answers = {"device": device, "is_cuda": device.type == "cuda", "is_cpu": device == CPU}
            return answers[func.__self__.__name__] if func.__self__.__name__ in answers else func(*args)
        if name == "get_device":
            return -1 if (index := _get_simulated_device(args[0]).index) is None else index
        if name == "__deepcopy__":
            return _assign_result_device(args[0].detach().clone(), _get_simulated_device(args[0]))
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        if name == "copy_" and _get_simulated_device(args[0]) != _get_simulated_device(args[1]):
            self.waits.append(name)
        if name in _UNCHECKED:
            return func(*args, **kwargs)
        if name in _FACTORIES and kwargs.get("device") is None and self.default != CPU:
            kwargs = {**kwargs, "device": self.default}
        if kwargs.get("device") is not None:
            return self._make(func, args, kwargs)
        device = _find_common_device(name, args, kwargs)
        if device.type == "cuda" and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {device} device type tensor to numpy")
        if device.type == "cuda" and name in _READING:
            self.waits.append(name)
        return _assign_result_device(func(*args, **kwargs), device)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        if name != "to":
            device = (*args, name)[0]
            dtype = None
            non_blocking = False
        elif args and isinstance(args[0], Tensor):
            device = _get_simulated_device(args[0])
            dtype = args[0].dtype
            non_blocking = False
        else:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        device = _get_simulated_device(tensor) if device is None else self.resolve_device(device)
        moves = device != _get_simulated_device(tensor)
        if moves and not non_blocking:
            self.waits.append(name)
        return _assign_result_device(tensor.to(dtype or tensor.dtype, copy=copy or moves), device)

    def _make(self, func, args, kwargs):
        device = self.resolve_device(kwargs["device"])
        tensor = func(*args, **{**kwargs, "device": CPU if device.type == "cuda" else device})
        if (
            func.__name__ in ("tensor", "as_tensor", "asarray", "new_tensor")
            and _get_simulated_device(tensor) != device
        ):
            self.waits.append(func.__name__)
            tensor = tensor.clone()  # it may share the memory that it was made from
        return _assign_result_device(tensor, device)


@contextlib.contextmanager
def simulated_cuda():
    """Within this, there are any number of GPUs, and ``cuda:0`` is the current one."""
    cuda = SimulatedCuda()
    with (
        mock.patch.multiple(torch.cuda, device_of=cuda.device_of, is_current_stream_capturing=lambda: False),
        mock.patch.object(torch, "get_default_device", lambda: cuda.default),
        cuda,
    ):
        yield cuda


@contextlib.contextmanager
def simulated_launches(cuda):
    """Triton's kernels run in `gpu_simulator`, and only on memory of the current GPU."""
    from gpu_simulator import simulated_gpu

    from gtbench_torch._ops.triton_launch import Kernel

    launch = Kernel.__call__

    def launch_checked(kernel, /, *arguments, **keywords):
        if others := {_get_simulated_device(tensor) for tensor in _find_tensors((*arguments, *keywords.values()))} - {
            cuda.current
        }:
            raise RuntimeError(f"a kernel on {cuda.current} got pointers to {sorted(map(str, others))}")
        with torch._C.DisableTorchFunction():
            launch(kernel, *arguments, **keywords)

    with simulated_gpu(sectors=False) as gpu, mock.patch.object(Kernel, "__call__", launch_checked):
        yield gpu


@contextlib.contextmanager
def simulated_nccl(cuda, local_device, configs=None):
    """Gloo's groups say that they are NCCL's, and take only tensors on this rank's GPU, ``local_device``.

    ``configs`` gives some groups other back ends, such as ``"cpu:gloo,cuda:nccl"``. It yields the tensors sent.
    """
    sent = []
    gather = dist.all_gather
    gather_object = dist.all_gather_object
    exchange = dist.all_to_all_single

    def get_backend_config(group=None):
        return (configs or {}).get(group, "cuda:nccl")

    def check(device, group):
        if device != local_device and not (device == CPU and "cpu:" in get_backend_config(group)):
            raise RuntimeError(f"NCCL on the rank of {local_device} got a tensor on {device}")

    def all_gather(outputs, tensor, group=None):
        for each in (tensor, *outputs):
            check(each.device, group)
        sent.append(tensor)
        gather(outputs, tensor, group)

    def all_to_all_single(output, tensor, output_sizes, input_sizes, group=None):
        for each in (tensor, output):
            check(each.device, group)
        sent.append(tensor)
        exchange(output, tensor, output_sizes, input_sizes, group)

    def all_gather_object(outputs, value, group=None):
        check(CPU if "cpu:" in get_backend_config(group) else cuda.current, group)
        gather_object(outputs, value, group)

    with mock.patch.multiple(
        dist,
        get_backend_config=get_backend_config,
        all_gather=all_gather,
        all_gather_object=all_gather_object,
        all_to_all_single=all_to_all_single,
    ):
        yield sent
