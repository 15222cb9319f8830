"""The integer width that each column needs. Narrow ones fill a CPU's vectors better, and halve a GPU's registers."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable

from .columns import Column, Program

#: The maximum number of runs that are counted at once.
MAX_RUNS = 1 << 28
#: The possible byte widths of a column's integers.
WIDTHS = 1, 4, 8

Bounds = tuple[int, int]
_INT64_BOUNDS: Bounds = -(2**63), 2**63 - 1
_CORNER_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": min,
    "max": max,
}
_SHIFTS: dict[str, Callable[[int, int], int]] = {"shl": operator.lshift, "shr": operator.rshift}


def compute_column_widths(program: Program, max_run_count: int = MAX_RUNS) -> dict[Column, int]:
    """Return the byte width that holds the values of each column of `program`, for up to `max_run_count` runs."""
    bounds: dict[Column, Bounds] = {}
    for step in program.steps:
        args = [bounds[arg] if isinstance(arg, Column) else (arg, arg) for arg in step.args]
        low, high = _compute_bounds(step, args, max_run_count)
        bounds[step] = (
            (low, high) if _INT64_BOUNDS[0] <= low <= high <= _INT64_BOUNDS[1] else _INT64_BOUNDS
        )  # it wraps around
    return {column: get_min_width(*column_bounds) for column, column_bounds in bounds.items()}


def get_min_width(low: int, high: int) -> int:
    """Return the smallest of `WIDTHS` whose signed integers hold `low` and `high`."""
    return next(width for width in WIDTHS if max(~low, high).bit_length() < 8 * width)


def find_narrow_columns(program: Program) -> set[Column]:
    """Return the columns of `program` whose values fit int32."""
    return {column for column, width in compute_column_widths(program).items() if width < 8}


def fits_32_bits(value: int) -> bool:
    return get_min_width(value, value) < 8


def _compute_bounds(step: Column, args: list[Bounds], max_run_count: int) -> Bounds:
    """Return the minimum and maximum of the column `step`, from the bounds `args` of its arguments."""
    op = step.op
    if step.is_flag:
        return 0, 1
    if op in ("index", "select", "earlier"):
        return 0, max_run_count
    if op in ("full", "flip", "sort"):
        return args[0]
    if op in ("gather", "shift", "cummax", "div"):  # a quotient is no greater than its dividend, and not negative
        return min(args[0][0], 0), max(args[0][1], 0)
    if op == "cumsum":
        return min(args[0][0], 0) * max_run_count, max(args[0][1], 0) * max_run_count
    if op == "where":
        return min(args[1][0], args[2][0]), max(args[1][1], args[2][1])
    if op in _CORNER_OPERATIONS or (op in _SHIFTS and 0 <= args[1][0] <= args[1][1] < 64):
        corners = list(itertools.starmap((_CORNER_OPERATIONS | _SHIFTS)[op], itertools.product(*args)))
        return min(corners), max(corners)
    if op == "and" and (limits := [high for low, high in args if low >= 0]):
        return 0, min(limits)
    if op in ("and", "or", "xor"):
        bits = max(max(~low, high, 0).bit_length() for low, high in args)
        return 0 if min(args)[0] >= 0 else -(1 << bits), (1 << bits) - 1
    return _INT64_BOUNDS
