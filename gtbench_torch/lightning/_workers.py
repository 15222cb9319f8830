"""Bring results from a worker of ``ddp_spawn`` or ``ddp_fork`` back to the process that started it.

Lightning has no hook for that, but it pickles the worker's ``trainer.state`` and unpickles it in the main process.
So the worker puts a `_Delivery` on that state, whose unpickling hands the results to the original callback. It holds
only a path, as Lightning waits for the workers to end before it reads their pipe, which a report could fill.
"""

from __future__ import annotations

import itertools
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

#: This process's receivers, by their `id`.
_receivers: weakref.WeakValueDictionary[int, ReceivesFromWorkers] = weakref.WeakValueDictionary()


class ReceivesFromWorkers:
    """A base class for an object whose copy in a worker can `_send_to_original` what that should `_receive`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        _receivers[id(self)] = self
        self.__dict__["_made_in"] = os.getpid()
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = self.__dict__ | {"_copy_of": id(self)}
        del state["_made_in"]
        return state

    def _receive(self, contents: Iterator[Any]) -> None:
        raise NotImplementedError

    def _send_to_original(self, trainer: Any, contents: Iterable[Any]) -> None:
        """Send the items one by one, as all of them may not fit in memory."""
        is_forked = self.__dict__["_made_in"] != os.getpid()  # a fork keeps each object's id
        if (original := id(self) if is_forked else self.__dict__.get("_copy_of")) is None:
            return  # made in the worker, by configure_callbacks
        with tempfile.NamedTemporaryFile(prefix="gtbench-", delete=False) as file:
            for item in contents:
                pickle.dump(item, file)
        setattr(trainer.state, f"gtbench_delivery_{original}", _Delivery(original, file.name))


def is_worker(trainer: Any) -> bool:
    """Whether this process ends with the call of ``fit``, ``validate``, ``test`` or ``predict``."""
    return hasattr(trainer.strategy.launcher, "get_extra_results")


class _Delivery:
    """A file of results for a receiver. Unpickling it calls `_deliver`."""

    def __init__(self, receiver: int, path: str) -> None:
        self._receiver = receiver
        self._path = path

    def __deepcopy__(self, memo: Any) -> Self:  # Lightning copies the state before it sends it
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, (self._receiver, self._path)


def _deliver(receiver: int, path: str) -> None:
    """Pass the pickled items in `path` to the receiver whose `id` is `receiver`, and delete the file."""
    try:
        with Path(path).open("rb") as file:
            if (original := _receivers.get(receiver)) is not None:
                original._receive(pickle.load(file) for _ in itertools.count())
    finally:
        Path(path).unlink()
