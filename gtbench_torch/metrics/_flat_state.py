"""A metric whose state is one flat int64 vector, and optionally a list of records."""

from __future__ import annotations

import copy
import re
import threading
import weakref
from collections.abc import Callable, Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from .._compat import states as earlier_states
from .._compat.state_version import is_version_1
from .._engine.error_messages import describe_error_code
from .._engine.layout import ERROR_CODE_SLOT, STATE_VERSION, VERSION_SLOT, StateLayout
from .._engine.records import Records
from .._engine.stored import check_details, unpack_stored_state
from ._heap import trim_heap
from ._pipeline import Pipeline
from ._sampler_padding import BoundaryRows
from ._sync import Communicator, all_gather, sum_states

_STATE_NAME = re.compile(r"(counts|records)_[0-9a-f]{14,15}")
#: The views of each state that `metric_state` returned.
_exported_views = WeakTensorKeyDictionary()


class RecordList(list[Tensor]):
    """A metric's packed records. They never change, so a deep copy shares them."""

    def serialize(self) -> list[Tensor]:
        return list(self)

    def __deepcopy__(self, _memo: object) -> RecordList:
        return RecordList(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.serialize(),)


def reduce_for_process(records: Any) -> tuple[Any, ...]:
    """Send `records` to another process as arrays. Each tensor would take a file descriptor."""
    return list, ([record.numpy() for record in records.serialize()],)


ForkingPickler.register(RecordList, reduce_for_process)


class FlatState(Metric):
    """Keeps a pipeline's state as TorchMetrics expects it: for resets, syncs, checkpoints, copies and devices.

    The states' names end in a digest of the configuration. That keeps ``MetricCollection`` from fusing metrics that
    differ, and checkpoints from crossing over. The vector keeps its address until the metric moves to another device,
    so a CUDA graph can capture an update. No result is cached, as that would let one rank skip a collective.
    """

    is_differentiable = False
    full_state_update = False
    #: Whether the records are windows, which are counted only when results are asked for.
    _keeps_windows = False
    #: Set by a row metric on several ranks. It describes the state, and is replaced whenever the state is.
    _boundary_rows: BoundaryRows | None = None
    #: Set on loading a state that needs another pipeline for its results, until `reset`.
    _loaded_pipeline: Pipeline | None = None

    def __init__(self, pipeline: Pipeline, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._break_reference_cycles()
        if self.dist_sync_on_step:
            raise ValueError("dist_sync_on_step is not offered: call update() in each step, and compute() to sync")
        self._pipeline = pipeline
        self._lock = threading.RLock()
        empty = pipeline.empty_state("cpu")
        digest = self._get_layout_digest(pipeline.layout)
        self._counts_name = f"counts_{digest}"
        self._records_name = f"records_{digest}" if self._keeps_windows or pipeline.settings.details else None
        self.add_state(self._counts_name, empty, dist_reduce_fx="sum")
        self.__dict__["_vector"] = empty.to(self.device, copy=True)
        if self._records_name:
            self.add_state(self._records_name, [], dist_reduce_fx="cat")

    @property
    def _layout(self) -> StateLayout:
        return self._pipeline.layout

    @property
    def _result_pipeline(self) -> Pipeline:
        """The pipeline that turns the state into results."""
        return self._loaded_pipeline or self._pipeline

    def _migrate_pipeline(self, state: Tensor) -> None:
        """Set `_loaded_pipeline` for a `state` that was loaded or merged."""
        self._loaded_pipeline = earlier_states.migrate_pipeline(self._pipeline, state, self._keeps_windows)

    def _accept_synced_state(self, state: Tensor) -> None:
        """Migrate if `state` includes one that only another rank, or another member of a collection, has loaded."""
        if self._loaded_pipeline is None and int(state[VERSION_SLOT]) != STATE_VERSION:
            self._migrate_pipeline(state)

    @property
    def _is_unit_default(self) -> bool:
        """Whether the unit is the gene only by the default of `Stitched`."""
        return False

    def _get_layout_digest(self, layout: StateLayout) -> str:
        return ("1" if self._keeps_windows else "") + layout.settings.digest

    def _break_reference_cycles(self) -> None:
        """Remove the bound methods that TorchMetrics stores, so that a metric's records are freed with it at once."""
        del self.__dict__["update"], self.__dict__["compute"]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = earlier_states.restore_legacy_reference(state)
        # A shallow copy must not share the vector.
        super().__setstate__({**state, "_vector": state["_vector"].clone(), "_lock": threading.RLock()})
        self._break_reference_cycles()
        self._set_boundary_rows(self._boundary_rows)
        # `torch.load` maps every tensor to its `map_location`, and leaves the device that TorchMetrics has noted.
        self._device = self._state.device
        default: Any = self._defaults[self._counts_name]
        if (not default.is_meta and is_version_1(default)) or not default.is_cpu:
            self._defaults = {**self._defaults, self._counts_name: self._pipeline.empty_state("cpu")}
        if self._records_name and type(records := self._records) is not list:  # a copy, and no pickle
            self._records = records
        elif not self._state.is_meta:
            tensors = [torch.from_numpy(part) if isinstance(part, np.ndarray) else part for part in self._records]
            stored = {self._counts_name: self._state, **({self._records_name: tensors} if self._records_name else {})}
            self._state, self._records = self._validate_states(stored)
            self._migrate_pipeline(self._state)

    @property
    def _state(self) -> Tensor:
        return self.__dict__["_vector"]

    @_state.setter
    def _state(self, state: Tensor) -> None:
        """Copy the values of `state`, from any device. Only `_apply` moves the vector."""
        vector = self.__dict__.get("_vector")
        if vector is None:
            self.__dict__["_vector"] = state.clone()
        elif vector is not state:
            with torch.inference_mode():  # the vector may be an inference tensor
                for view in _exported_views.pop(vector, {}).values():
                    view.set_(view.clone())  # type: ignore[call-overload]
                vector.copy_(state)

    @property
    def metric_state(self) -> dict[str, list[Tensor] | Tensor]:
        """The live states. Before ``reset()`` or the like overwrites them, the returned views become copies."""
        records = {self._records_name: self._records.serialize()} if self._records_name else {}
        return {self._counts_name: self._make_view(), **records}

    def _make_view(self) -> Tensor:
        """Return a view of the vector, registered so that it becomes a copy before the vector is overwritten."""
        view = self._state.detach()
        _exported_views.setdefault(self._state, weakref.WeakValueDictionary())[id(view)] = view
        return view

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        """The records are a tuple, which ``torch.distributed.checkpoint`` loads as one value of any length."""
        states = super().state_dict(*args, **kwargs)
        prefix = args[1] if len(args) > 1 else kwargs.get("prefix", "")
        if self._records_name and self._persistent[self._records_name]:
            states[prefix + self._records_name] = tuple(self._records.serialize())
        return states

    def __getattr__(self, name: str) -> Any:
        if name == self.__dict__.get("_counts_name"):  # wrappers such as Running keep it across a reset
            view = self._make_view()
            if self._boundary_rows is not None:  # a compute group passes only its states to its other members
                view.__dict__["_boundary_rows"] = self._boundary_rows
            return view
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        # TorchMetrics assigns states to reset, to unsync, and to share them within a collection. All become copies.
        if type(value) is list and name == self.__dict__.get("_records_name"):
            value = self._make_record_list(value)
        if name == self.__dict__.get("_counts_name"):
            name = "_state"
            self._set_boundary_rows(getattr(value, "_boundary_rows", None))
        super().__setattr__(name, value)

    def _set_boundary_rows(self, rows: object) -> None:
        """Store `rows`, or clear the attribute if `rows` is None or the placeholder from a pickle."""
        if isinstance(rows, BoundaryRows):
            self.__dict__["_boundary_rows"] = rows
        else:
            self.__dict__.pop("_boundary_rows", None)

    def unsync(self, should_unsync: bool = True) -> None:
        rows = self._boundary_rows
        super().unsync(should_unsync)
        self._set_boundary_rows(rows)

    @property
    def _records(self) -> Any:
        return self.__dict__[self._records_name] if self._records_name else []

    @_records.setter
    def _records(self, records: Iterable[Any]) -> None:
        if self._records_name:
            self.__dict__[self._records_name] = self._make_record_list(records)

    def _make_record_list(self, records: Iterable[Any]) -> Any:
        return RecordList(records)

    def reset(self) -> None:
        with self._lock:
            self._records = []  # TorchMetrics would empty the list, which a collection or a wrapper may hold too
            self.__dict__.pop("_loaded_pipeline", None)
            super().reset()

    def _update_atomically(self, apply_update: Callable[[], list[Any]]) -> None:
        """Under the lock, call `apply_update`, which adds to the vector, and append the records that it returns.

        Any exception, even `KeyboardInterrupt`, rolls both back. Most updates are one write, and need no rollback.
        """
        with self._lock:
            if not self._records_name and self._pipeline.decoder is None:
                apply_update()
                self._increment_update_count()
                return
            previous_state = self._state.clone()
            previous_record_count = len(self._records)
            rows = self._boundary_rows
            try:
                records = apply_update()
                self._records.extend(records)
                self._increment_update_count()
            except BaseException:
                del self._records[previous_record_count:]
                self._state = previous_state
                self._set_boundary_rows(rows)
                raise
            if records:
                trim_heap()

    def clone(self) -> Self:
        # A process group cannot be copied, and need not be. `__setstate__` copies the vector, and much faster.
        shared = self.process_group, self._state, self._defaults[self._counts_name]
        return copy.deepcopy(self, {id(part): part for part in shared})

    def _wrap_update(self, update: Callable[..., Any]) -> Callable[..., Any]:
        return update

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        return compute

    def _increment_update_count(self) -> None:
        self.__dict__["_update_count"] += 1  # Module.__setattr__ would cost a tenth of a small update

    def _merge(self, state: Tensor, records: list[Any]) -> None:
        """Add `state` and `records` to those of this metric, atomically."""

        def add_to_vector() -> list[Any]:
            self._records = list(self._records)  # a new list, as members of a collection may share theirs
            self._state = sum_states([self._state, state.to(self._state.device)])
            return records

        self._update_atomically(add_to_vector)

    def _gather_state(self, with_records: bool) -> tuple[Tensor, list[Any]]:
        """Return the state and records of all ranks, on the CPU. The local state is unchanged, even on an error."""
        with self._lock:
            state = self._state.clone()
            records = list(self._records)
            state, records = self._combine_rank_states(
                state, records if with_records else None, self._make_communicator()
            )
        raise_deferred_error(state)
        self._accept_synced_state(state)
        return state, records

    def _make_communicator(self) -> Communicator | None:
        """Return a `Communicator` for the process group, or None if results are not to be synchronized."""
        if self._to_sync and not self._is_synced and self.distributed_available_fn():
            return Communicator(self.process_group, self._state.device, self.dist_sync_fn or all_gather)
        return None

    def _sync_dist(self, dist_sync_fn: Callable[..., Any] = gather_all_tensors, process_group: Any = None) -> None:
        gather = all_gather if dist_sync_fn is gather_all_tensors else dist_sync_fn
        communicator = Communicator(process_group or self.process_group, self._state.device, gather)
        self._state, self._records = self._combine_rank_states(self._state, self._records, communicator)

    def _combine_rank_states(
        self, state: Tensor, records: Any, communicator: Communicator | None
    ) -> tuple[Tensor, list[Any]]:
        """Return `state` and `records` as results read them, on the CPU. With a `communicator`, those of all ranks."""
        raise NotImplementedError

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add the counts and records of a metric with the same configuration, or of its ``metric_state``."""
        states = incoming_state.metric_state if isinstance(incoming_state, Metric) else incoming_state
        if not isinstance(states, dict):
            raise ValueError(f"merge_state takes a metric or its metric_state, not {type(states).__name__}")
        self._merge(*self._validate_states(states))
        self._migrate_pipeline(self._state)

    def _validate_states(self, states: dict[str, Any]) -> tuple[Tensor, list[Any]]:
        """Validate `states` from a checkpoint or another metric, and return them in this metric's layout."""
        for stored_layout in earlier_states.generate_candidate_layouts(self._pipeline, states, self._is_unit_default):
            counts_name, records_name = (
                f"{kind}_{self._get_layout_digest(stored_layout)}" for kind in ("counts", "records")
            )
            if states.keys() == ({counts_name, records_name} if self._records_name else {counts_name}):
                return self._migrate_state(states[counts_name], states.get(records_name, []), stored_layout)
            if states.keys() == {counts_name}:
                raise ValueError(f"the state is damaged: it has {counts_name}, but lacks {records_name}")
        raise ValueError(
            f"the state {sorted(states)} is of a metric with other labels, families or options; "
            f"this {type(self).__name__} has {sorted(self._defaults)}"
        )

    def _migrate_state(self, state: Any, records: Any, stored: StateLayout) -> tuple[Tensor, list[Any]]:
        """Return `state` and `records` of the layout `stored`, migrated to the current version and layout."""
        state, parts = unpack_stored_state(state, records, stored)
        if not parts and not state[VERSION_SLOT + 1 :].any():  # as after reset(), so nothing earlier is left in it
            return self._pipeline.empty_state(state.device), []
        earlier_states.upgrade_version(state)
        earlier_states.identify_legacy_reference(self._pipeline, state, stored)
        return self._restore(state, parts, stored)

    def _restore(self, state: Tensor, parts: list[Records], stored: StateLayout) -> tuple[Tensor, list[Any]]:
        """Validate a `state` of the layout `stored` and its `parts`, and return them as this metric holds them."""
        if self._records_name:
            check_details(state, parts, stored)
        state = earlier_states.migrate_state(state, parts, stored, self._layout, is_stitched=False)
        return state, [part.pack() for part in parts]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        names = [key for key in state_dict if key.startswith(prefix) and _STATE_NAME.fullmatch(key[len(prefix) :])]
        if names:
            self._state, self._records = self._validate_states(
                {name[len(prefix) :]: state_dict.pop(name) for name in names}
            )
            self._migrate_pipeline(self._state)
            self._set_boundary_rows(None)
            self._increment_update_count()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _apply(self, fn: Callable[..., Any], *_args: Any, **_kwargs: Any) -> Self:
        """Follow a move to another device, and nothing else: no cast, and no garbage from ``to_empty``."""
        self._device = fn(torch.zeros(1, device=self.device)).device
        if self._device != self._state.device:
            vector = self._defaults[self._counts_name] if self._state.is_meta else self._state
            assert isinstance(vector, Tensor)
            self.__dict__["_vector"] = vector.to(self._device, copy=True)
            self._forward_cache = None  # or a pickle would still need the old device
        return self


def raise_deferred_error(state: Tensor) -> None:
    """Raise a `ValueError` if an update has recorded an error code in `state`."""
    if error_code := int(state[ERROR_CODE_SLOT]):
        raise ValueError(f"{describe_error_code(error_code)}. That batch was not counted; reset() clears this error")
