"""Run a program with one or two tensor operations for each step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..devices import get_run_device
from .columns import ARITHMETIC, Column, Program


def _pad_with_zeros(values: Tensor) -> Tensor:
    # A gather reads these zeros for rows outside the table.
    return torch.constant_pad_nd(values, (1, 1))


def _to_padded_rows(rows: Tensor, source: Tensor, one: Tensor) -> Tensor:
    """Return `rows` as indices into the result of `_pad_with_zeros`, for a table with the rows of `source`."""
    return rows.clamp(-1, source.shape[0]).add_(one)


def _shift_rows(values: Tensor, steps: int) -> Tensor:
    """Return the element `steps` rows after each of `values`, or 0 outside them."""
    if values.shape[0] <= abs(steps):
        return torch.zeros_like(values)
    return torch.constant_pad_nd(values, (-steps, steps))


def _add_histogram(totals: Tensor, weight: Tensor, index: Tensor, offset: int) -> None:
    # Where `weight` is 0, `index` may be out of range.
    totals.scatter_add_(0, (index + offset).clamp_(0, totals.shape[0] - 1), weight)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.floor_divide,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "min": torch.minimum,
    "max": torch.maximum,
    "eq": torch.eq,
    "ne": torch.ne,
    "lt": torch.lt,
    "le": torch.le,
    "gt": torch.gt,
    "ge": torch.ge,
    "not": torch.logical_not,
    "where": torch.where,
    "gather": lambda values, rows: values.index_select(0, rows),
    "shift": _shift_rows,
    "flip": lambda values: values.flip(0),
    "cumsum": lambda values: values.cumsum(0),
    "cummax": lambda values: values.cummax(0)[0],
    "sort": lambda values: values.sort()[0],
    "select": lambda flag: flag.nonzero().view(-1),
    "index": lambda source: torch.arange(source.shape[0], device=source.device),
    "full": torch.full_like,
    "earlier": torch.full_like,
    "sum": torch.sum,
    "histogram": _add_histogram,
}
_RUNS = 0
_TOTALS = 1


class _Script(NamedTuple):
    """A program as a list of calls on value slots, so that no batch has to traverse the graph."""

    slots: list[Any]
    #: The function, its argument slots, its result slot, and the slots to free afterwards.
    calls: list[tuple[Callable[..., Any], tuple[int, ...], int, list[int]]]
    sums: list[int]
    sum_offsets: Tensor
    outputs: list[int]


@functools.cache
def _build_script(program: Program, device: torch.device) -> _Script:
    """Translate `program` into a list of tensor operations, with its constants on `device`."""
    slots: list[Any] = [None, None]
    slot_by_column: dict[Column, int] = {}
    calls: dict[tuple[Callable[..., Any], tuple[int, ...]], int] = {}

    def add_slot(value: Any) -> int:
        slots.append(value)
        return len(slots) - 1

    def add_call(function: Callable[..., Any], *arguments: int) -> int:
        """Return the result slot of `function` on the slots `arguments`. Steps share their casts, pads and clamps."""
        if (function, arguments) not in calls:
            calls[function, arguments] = add_slot(None)
        return calls[function, arguments]

    def get_operand_slot(step: Column, arg: Column | int) -> int:
        if isinstance(arg, int):
            # A prebuilt tensor saves each call from wrapping a Python number.
            return add_slot(arg if step.op in ("shift", "full", "earlier") else torch.tensor(arg, device=device))
        needs_cast = arg.is_flag and step.op in (*ARITHMETIC, "histogram", "cummax", "sort")
        return add_call(Tensor.long, slot_by_column[arg]) if needs_cast else slot_by_column[arg]

    one = add_slot(torch.tensor(1, device=device))
    for step in program.steps:
        if step.op == "runs":
            slot_by_column[step] = _RUNS
            continue
        arguments = [get_operand_slot(step, arg) for arg in (step.inputs if step.op == "sum" else step.args)]
        if step.op in ("index", "full", "earlier"):
            arguments.insert(0, slot_by_column[step.table.source])
        elif step.op == "histogram":
            arguments.insert(0, _TOTALS)
        elif step.op == "gather":
            source = slot_by_column[step.inputs[0].table.source]
            arguments = [add_call(_pad_with_zeros, arguments[0]), add_call(_to_padded_rows, arguments[1], source, one)]
        slot_by_column[step] = add_call(_OPERATIONS[step.op], *arguments)

    sums = [step for step in program.steps if step.op == "sum"]
    retained_slots = {_TOTALS, *(slot_by_column[column] for column in (*sums, *program.outputs))}
    last_reader = {slot: result for (_, arguments), result in calls.items() for slot in arguments}
    return _Script(
        slots,
        [
            (
                function,
                arguments,
                result,
                [slot for slot in arguments if last_reader[slot] == result and slot not in retained_slots],
            )
            for (function, arguments), result in calls.items()
        ],
        [slot_by_column[step] for step in sums],
        torch.tensor([step.args[1] for step in sums], dtype=torch.int64, device=device),
        [slot_by_column[column] for column in program.outputs],
    )


def count(program: Program, runs: Tensor, totals: Tensor) -> list[np.ndarray]:
    # Inference mode skips autograd's bookkeeping, a large part of a small operation's cost.
    with torch.inference_mode():
        device = get_run_device(totals.device)
        script = _build_script(program, device)
        slots = script.slots.copy()
        slots[_RUNS] = runs.to(device)
        slots[_TOTALS] = torch.zeros_like(totals, device=device)
        for function, arguments, result, dead_slots in script.calls:
            slots[result] = function(*[slots[slot] for slot in arguments])
            for slot in dead_slots:
                slots[slot] = None
        if script.sums:
            slots[_TOTALS].scatter_add_(0, script.sum_offsets, torch.stack([slots[slot] for slot in script.sums]))
        outputs = [slots[slot].long().cpu().numpy() for slot in script.outputs]
        totals += slots[_TOTALS].to(totals.device)
    return outputs
