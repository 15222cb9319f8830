"""The `Counters` object, in which a family declares its counters and lists."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from .._ops.count.columns import Column

if TYPE_CHECKING:  # it needs torch, and the ratios do not
    from .tables import Tables

#: Sums of ratios are kept as integers in units of 1 / ONE, so that they depend on no order.
FRACTION_BITS = 30
ONE = 1 << FRACTION_BITS
#: Suffix of the counter of rows whose index into another counter was out of range.
OUT_OF_RANGE = ".out_of_range"


class Counter(NamedTuple):
    shape: tuple[int, ...]
    coarse: bool
    #: Each addition: a weight, and a flat index unless the counter is a single number.
    additions: list[tuple[Column, Column | None]]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def sequence_shape(self) -> tuple[int, ...]:
        return (1,) * len(self.shape) if self.coarse else self.shape


class Counters:
    """What `Family.count` adds to. With ``guarded``, masked runs and invalid indices add nothing."""

    def __init__(self, tables: Tables, guarded: bool = False) -> None:
        self._tables = tables
        self._guarded = guarded
        self.counters: dict[str, Counter] = {}
        self.lists: dict[str, tuple[Column, dict[str, Column]]] = {}

    def add(self, name: str, weight: Column, *axes: tuple[Column, int], coarse: bool = False) -> None:
        """Add each row's ``weight`` to a counter, at the cell that ``axes`` (an index and a size each) name.

        With ``details`` each sequence gets a copy of the counter, or if ``coarse`` of its sum alone.
        """
        if self._guarded:
            weight = self._guard_weight(name, weight, axes)
        cell = None
        for index, size in axes:
            cell = index if cell is None else cell * size + index
        self.declare_counter(name, tuple(size for _, size in axes), coarse).append((weight, cell))

    def declare_counter(self, name: str, shape: tuple[int, ...], coarse: bool) -> list[tuple[Column, Column | None]]:
        """Declare the counter `name` with `shape` if it is new, and return its mutable list of additions."""
        counter = self.counters.setdefault(name, Counter(shape, coarse, []))
        if counter.shape != shape:
            raise ValueError(f"the counter {name!r} is given the shapes {counter.shape} and {shape}")
        return counter.additions

    def _guard_weight(self, name: str, weight: Column, axes: Sequence[tuple[Column, int]]) -> Column:
        """Return `weight` zeroed at masked runs and out-of-range indices, and count the latter under `OUT_OF_RANGE`."""
        if not all(isinstance(column, Column) for column in (weight, *(index for index, _ in axes))):
            raise ValueError(f"the weight and each index of the counter {name!r} must be columns of the tables")
        if not all(isinstance(size, int) and size > 0 for _, size in axes):
            raise ValueError(f"each axis of the counter {name!r} needs a size of 1 or more")
        weight = self._exclude_masked_runs(weight)
        if not axes:
            return weight
        is_in_range = functools.reduce(Column.__and__, ((index >= 0) & (index < size) for index, size in axes))
        self.declare_counter(name + OUT_OF_RANGE, (), False).append(((weight != 0) > is_in_range, None))
        return weight * is_in_range

    def _exclude_masked_runs(self, column: Column) -> Column:
        """Return `column` zeroed at masked runs, if the counters are guarded."""
        # The number of masked runs depends on the batching, and they belong to no sequence.
        if not self._guarded:
            return column
        scored = self._tables.is_scored(column.table)
        return column & scored if column.is_flag else column * scored

    def add_distribution(self, name: str, present: Column, whole: Column, fraction: Column | None = None) -> None:
        """Count the moments of ``whole + fraction / ONE``. With a fraction, neither may be negative."""
        whole = whole * present
        self.add(f"{name}.count", present)
        self.add(f"{name}.whole", whole)
        self.add(f"{name}.magnitude", abs(whole))
        products = {"whole_square": whole * whole}
        if fraction is not None:
            fraction = fraction * present
            self.add(f"{name}.fraction", fraction)
            products |= {"cross": whole * fraction, "fraction_square": fraction * fraction}
        for part, product in products.items():  # in two halves, whose sums cannot overflow
            self.add(f"{name}.{part}.high", product >> FRACTION_BITS)
            self.add(f"{name}.{part}.low", product & ONE - 1)

    def record(self, name: str, keep: Column, **columns: Column) -> None:
        """With ``details``, list the rows that have ``keep``. Each gets its ``sequence`` as well."""
        self.lists[name] = (
            self._exclude_masked_runs(keep),
            {"sequence": self._tables.sequence_in_batch(keep.table), **columns},
        )

    def in_sequence(self, position: Column) -> Column:
        """Return `position` relative to the start of its sequence, in the reading direction."""
        return position - self._tables.sequences.start[self._tables.sequence_of(position.table)]


def reserve_counter(counters: Counters, name: str, *shape: int, coarse: bool = True) -> None:
    """Declare the counter `name` with `shape`, for values that are added outside the counting program."""
    counters.declare_counter(name, shape, coarse)


def compute_fixed_point_ratio(numerator: Column, denominator: Column) -> Column:
    """Return `numerator` / `denominator`, both below 2**32, rounded to units of 1 / ONE. 0 / 0 is 0."""
    return ((numerator << FRACTION_BITS) + (denominator >> 1)) // denominator
