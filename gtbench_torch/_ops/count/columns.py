"""The language in which every count is written: lazy integer columns over tables.

An expression such as `(start == start.previous()).cumsum()` computes nothing. It adds a node to a graph that each back
end evaluates, so a count is defined once and the results agree. Equal expressions are one node, and a node that no
counter needs is never evaluated.

All values are int64. Comparisons give flags, which count as 0 and 1. Reading outside a table gives 0.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

_serials = itertools.count()

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
BITWISE = ("and", "or", "xor")
ARITHMETIC = ("add", "sub", "mul", "div", "shl", "shr", "min", "max")


class ColumnTable:
    """A table whose row count is known only when a batch arrives.

    The root table holds the batch's runs. Each other table is a selection of its parent's rows, whose indices are in
    its `source` column.
    """

    source: Column

    def __init__(self, parent: ColumnTable | None = None, sparse: bool = False) -> None:
        self.parent = parent
        # At most every second run gives a row, which halves the buffers that a GPU must allocate.
        self.sparse: bool = sparse or (parent is not None and parent.sparse)
        self._columns: dict[tuple[object, ...], Column] = {}
        self._selections: dict[int, ColumnTable] = {}
        if parent is None:
            self.source = self.column("runs")

    def column(self, op: str, *args: Column | int, is_flag: bool = False) -> Column:
        """Return the node that applies `op` to `args` in this table. Equal expressions give the same node."""
        args = tuple(arg if isinstance(arg, Column) else _validate_constant(arg) for arg in args)
        if op in ("shl", "shr") and isinstance(args[1], int) and args[1] not in range(64):
            raise ValueError(f"a column shifts by 0 to 63 bits, not {args[1]}")
        key = (op, *((arg.serial,) if isinstance(arg, Column) else arg for arg in args))
        if key not in self._columns:
            self._columns[key] = Column(self, op, args, is_flag)
        return self._columns[key]

    @property
    def index(self) -> Column:
        return self.column("index")

    @property
    def earlier_sequences(self) -> Column:
        """The number of sequences before the current runs: 0, unless the back end has split them into groups."""
        return self.column("earlier", 0)

    def full(self, value: Column | int) -> Column:
        """Return a constant column for an integer `value`. A column is returned unchanged."""
        return value if isinstance(value, Column) else self.column("full", value)


def _validate_constant(value: Any) -> int:
    """Return `value` as an int. Raise `ValueError` unless it is an integer that fits int64."""
    if not hasattr(value, "__index__") or not -(2**63) <= operator.index(value) < 2**63:
        raise ValueError(f"columns hold 64-bit integers, not {value!r}; for a >= 0.8 * b, write 5 * a >= 4 * b")
    return int(operator.index(value))


class Column:
    """One integer for each row of ``table``."""

    #: For a histogram: its number of cells, or 0 if that depends on the batch.
    cells = 0

    def __init__(self, table: ColumnTable, op: str, args: Sequence[Column | int], is_flag: bool) -> None:
        self.table = table
        self.op = op
        self.args = args
        self.is_flag = is_flag
        self.serial = next(_serials)

    def __hash__(self) -> int:
        return self.serial

    def __bool__(self) -> bool:
        raise TypeError("a column has no truth value; use &, |, ~ and where()")

    @property
    def inputs(self) -> list[Column]:
        return [arg for arg in self.args if isinstance(arg, Column)]

    def _get_common_table(self, *others: Column | int) -> ColumnTable:
        """Return this column's table. Raise `TypeError` if a column in `others` belongs to another one."""
        if any(isinstance(other, Column) and other.table is not self.table for other in others):
            raise TypeError("columns of two tables meet only through indexing: column[rows]")
        return self.table

    def _apply_binary(self, op: str, other: Column | int) -> Column:
        both_flags = self.is_flag and isinstance(other, Column) and other.is_flag
        return self._get_common_table(other).column(
            op, self, other, is_flag=op in COMPARISONS or (op in BITWISE and both_flags)
        )

    # fmt: off
    def __add__(self, other: Column | int) -> Column: return self._apply_binary("add", other)
    def __sub__(self, other: Column | int) -> Column: return self._apply_binary("sub", other)
    def __mul__(self, other: Column | int) -> Column: return self._apply_binary("mul", other)
    def __and__(self, other: Column | int) -> Column: return self._apply_binary("and", other)
    def __or__(self, other: Column | int) -> Column: return self._apply_binary("or", other)
    def __xor__(self, other: Column | int) -> Column: return self._apply_binary("xor", other)
    def __lshift__(self, other: Column | int) -> Column: return self._apply_binary("shl", other)
    def __rshift__(self, other: Column | int) -> Column: return self._apply_binary("shr", other)
    def __lt__(self, other: Column | int) -> Column: return self._apply_binary("lt", other)
    def __le__(self, other: Column | int) -> Column: return self._apply_binary("le", other)
    def __gt__(self, other: Column | int) -> Column: return self._apply_binary("gt", other)
    def __ge__(self, other: Column | int) -> Column: return self._apply_binary("ge", other)
    def __eq__(self, other: Column | int) -> Column: return self._apply_binary("eq", other)  # type: ignore[override]
    def __ne__(self, other: Column | int) -> Column: return self._apply_binary("ne", other)  # type: ignore[override]
    def __rsub__(self, other: int) -> Column: return self.table.full(other) - self
    def __radd__(self, other: int) -> Column: return self + other
    def __rmul__(self, other: int) -> Column: return self * other
    def __neg__(self) -> Column: return 0 - self
    def __abs__(self) -> Column: return self.max(0 - self)
    def min(self, other: Column | int) -> Column: return self._apply_binary("min", other)
    def max(self, other: Column | int) -> Column: return self._apply_binary("max", other)
    # fmt: on

    def __floordiv__(self, other: Column | int) -> Column:
        """Return `max(self, 0) // max(other, 1)`: back ends round negative values differently, and none may trap."""
        return self.max(0)._apply_binary("div", self._clamp_divisor(other))

    def __mod__(self, other: Column | int) -> Column:
        """Return `self % max(other, 1)` as in Python: never negative."""
        divisor = self._clamp_divisor(other)
        magnitude = abs(self)
        remainder = magnitude - magnitude // other * divisor
        return where((self < 0) & (remainder != 0), divisor - remainder, remainder)

    @staticmethod
    def _clamp_divisor(other: Column | int) -> Column | int:
        return other.max(1) if isinstance(other, Column) else max(_validate_constant(other), 1)

    def __invert__(self) -> Column:
        if not self.is_flag:
            raise TypeError("~ takes a flag; compare first")
        return self.table.column("not", self, is_flag=True)

    def __getitem__(self, rows: Column) -> Column:
        """Return this column's values at the indices `rows`, as a column of the table of `rows`."""
        return rows.table.column("gather", self, rows, is_flag=self.is_flag)

    def previous(self, steps: int = 1) -> Column:
        """Return the value `steps` rows before each row, or 0 outside the table."""
        return self.next(-steps)

    def next(self, steps: int = 1) -> Column:
        """Return the value `steps` rows after each row, or 0 outside the table."""
        return self.table.column("shift", self, steps, is_flag=self.is_flag)

    def flip(self) -> Column:
        """Return the values in reverse row order."""
        return self.table.column("flip", self, is_flag=self.is_flag)

    def cumsum(self) -> Column:
        """Return the inclusive running sum. It wraps around on overflow, so differences stay exact."""
        return self.table.column("cumsum", self)

    def cummax(self) -> Column:
        """Return the inclusive running maximum. The values must not be negative."""
        return self.table.column("cummax", self)

    def sort(self) -> Column:
        """Return the values in ascending order."""
        return self.table.column("sort", self)

    def sum_between(self, first: Column, stop: Column) -> Column:
        """Return the sum over the rows from `first` (inclusive) to `stop` (exclusive)."""
        running_sum = self.cumsum()
        return running_sum[stop - 1] - running_sum[first - 1]

    def select(self, sparse: bool = False) -> ColumnTable:
        """Return the table of the rows in which this flag is set. `sparse` promises that no two are adjacent."""
        if self.serial not in self.table._selections:
            table = self.table._selections[self.serial] = ColumnTable(self.table, sparse)
            table.source = self.rows_as(table)
        return self.table._selections[self.serial]

    def rows_as(self, table: ColumnTable) -> Column:
        """Return the indices of the rows in which this flag is set, as a column of `table`, which must have as many
        rows.
        """
        if not self.is_flag:
            raise TypeError("rows are selected by a flag; compare first")
        return table.column("select", self)


def where(condition: Column, then: Column | int, otherwise: Column | int) -> Column:
    """Return `then` in the rows in which the flag `condition` is set, and `otherwise` in the others."""
    table = condition._get_common_table(then, otherwise)
    then = table.full(then)
    otherwise = table.full(otherwise)
    return table.column("where", condition, then, otherwise, is_flag=then.is_flag and otherwise.is_flag)


def add_to_totals(offset: int, weight: Column, index: Column | None = None, cells: int = 0) -> Column:
    """Return the step `totals[offset + index] += weight`. Where `weight` is 0, `index` may have any value."""
    if index is None:
        return weight.table.column("sum", weight, offset)
    histogram = weight._get_common_table(index).column("histogram", weight, index, offset)
    histogram.cells = cells
    return histogram


class Program:
    """The graph that a back end runs on a batch: `additions` to the totals, and `outputs` to return.

    No total may depend on rows of two sequences, because a back end may split the runs at any masked run.
    """

    def __init__(
        self,
        additions: Iterable[Column],
        outputs: Sequence[Column] = (),
        role_codes: Sequence[int] = (1, 2),
        sequence_width: int = 0,
        custom_family_names: Sequence[str] = (),
    ) -> None:
        self.outputs = outputs
        #: The names of the program's custom families, which may violate the rule above.
        self.custom_family_names = custom_family_names
        #: For building a probe batch: the expected role codes, and the extra totals that each sequence needs.
        self.role_codes = role_codes
        self.sequence_width = sequence_width
        #: All required columns in topological order: each after its inputs and its table's source.
        self.steps: list[Column] = []
        visited: set[Column] = set()

        def visit(column: Column) -> None:
            if column not in visited:
                visited.add(column)
                for dependency in (column.table.source, *column.inputs):
                    visit(dependency)
                self.steps.append(column)

        for column in (*additions, *outputs):
            visit(column)
        self.tables = {table: index for index, table in enumerate(dict.fromkeys(c.table for c in self.steps))}
