"""How public classes are pickled: under their public paths, and for ``torch.load(weights_only=True)`` as plain data.

Checkpoints name `restore_value`, `restore_array` and `restore_object_array` by their paths in this module, so those
paths and their parameters are a stored format.
"""

from __future__ import annotations

import base64
import dataclasses
import importlib
import io
import operator
import sys
import typing
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

T = typing.TypeVar("T", bound=type)

#: The classes that `restore_value` may instantiate, with the module that exports each. Restoring one must have no side
#: effect, such as opening a file. `LabelConfig` and `EvalMetrics` need no encoding, and `_compat` allows them.
_VALUE_CLASS_MODULES = {
    "Annotation": "gtbench_torch",
    "Comparison": "gtbench_torch",
    "Decoder": "gtbench_torch",
    "Errors": "gtbench_torch",
    "Hits": "gtbench_torch",
    "LabelTracks": "gtbench_torch.data",
    "Ratio": "gtbench_torch",
    "Report": "gtbench_torch",
    "RoleTensor": "gtbench_torch",
    "Table": "gtbench_torch",
    "Transcript": "gtbench_torch",
    "Tuning": "gtbench_torch",
}
#: The only protocol that ``weights_only=True`` reads. `pickle`, `copy` and `multiprocessing` default to later ones.
_TORCH_SAVE_PROTOCOL = 2


def public(module: str = "gtbench_torch") -> Callable[[T], T]:
    """Return a decorator for a class that users may pickle. Pickles name it under `module`, which must export it.

    Its file can then move. Its pickled state must hold nothing but plain data, arrays, tensors and other such classes.
    To load under ``weights_only=True``, it must also be in `_VALUE_CLASS_MODULES`.
    """

    def decorate_class(cls: T) -> T:
        # Type hints and doctests are looked up through `__module__`, so they are resolved before it changes.
        if dataclasses.is_dataclass(cls) or issubclass(cls, tuple):
            cls.__annotations__ = typing.get_type_hints(cls, localns={cls.__name__: cls})
        vars(sys.modules[cls.__module__]).setdefault("__test__", {})[cls.__name__] = cls
        cls.__module__ = module
        if cls.__name__ in _VALUE_CLASS_MODULES:
            cls.__reduce_ex__ = _reduce_value  # type: ignore[method-assign, assignment]
        return cls

    return decorate_class


def restore_value(class_name: str, arguments: tuple[Any, ...], state: Any, items: dict[Any, Any]) -> Any:
    """Instantiate the class ``class_name`` as `pickle` would. ``items`` are those of a subclass of dict."""
    value_class = getattr(importlib.import_module(_VALUE_CLASS_MODULES[class_name]), class_name)
    value = value_class.__new__(value_class, *arguments)
    if items:
        value.update(items)
    if hasattr(value, "__setstate__"):
        value.__setstate__(state)
    elif state:
        vars(value).update(state)
    return value


def restore_array(npy_base64: str) -> np.ndarray:
    """Return the array whose ``.npy`` file is encoded in ``npy_base64``."""
    return np.lib.format.read_array(io.BytesIO(base64.b64decode(npy_base64)), allow_pickle=False)


def restore_object_array(elements: list[Any], shape: tuple[int, ...]) -> np.ndarray:
    """Return the array of dtype object that has ``elements`` in C order."""
    return np.fromiter(elements, object, len(elements)).reshape(shape)


torch.serialization.add_safe_globals([restore_value, restore_array, restore_object_array])


def _reduce_value(value: Any, protocol: int) -> Any:
    """Implement ``__reduce_ex__`` for the value classes: the default result, encoded if `protocol` is torch's."""
    reduced: Any = object.__reduce_ex__(value, protocol)
    value_class = type(value)
    if protocol != _TORCH_SAVE_PROTOCOL or _VALUE_CLASS_MODULES.get(value_class.__name__) != value_class.__module__:
        return reduced  # also for a user's subclass
    _, (_, *arguments), state, _, items = reduced
    return restore_value, _encode_value((value_class.__name__, tuple(arguments), state, dict(items or ())))


class _EncodedArray:
    """Unpickles as ``array``, with no global of NumPy's. A tensor would not do, since ``map_location`` moves it."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        if self._array.dtype == object:
            return restore_object_array, (_encode_value(self._array.ravel().tolist()), self._array.shape)
        np.save(file := io.BytesIO(), self._array, allow_pickle=False)
        return restore_array, (base64.b64encode(file.getbuffer()).decode(),)


def _encode_value(value: Any) -> Any:
    """Replace the arrays, NumPy scalars and subclasses of str in nested dicts, lists and tuples."""
    value_type = type(value)
    if value_type in (str, int, float):
        return value
    if value_type is dict:
        return {_encode_value(key): _encode_value(item) for key, item in value.items()}
    if value_type in (list, tuple):
        elements = value_type(map(_encode_value, value))
        return value if all(map(operator.is_, elements, value)) else elements  # a shared tuple is stored once
    if isinstance(value, np.ndarray):
        return _EncodedArray(value)
    if isinstance(value, np.generic):
        return value.item()
    return str(value) if isinstance(value, str) else value
