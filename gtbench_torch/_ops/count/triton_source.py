"""Generate the source of the Triton kernels that run a program.

The runs are split into groups of complete sequences, and one block processes each group in all kernels, so no block
needs another's results. Only scans, selections and sorts are stored; every other column is computed where it is used.
Independent scans form a *level* and share a launch. A final launch adds to the totals.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from .columns import BITWISE, COMPARISONS, Column, ColumnTable, Program
from .widths import find_narrow_columns, fits_32_bits

_STORED = ("cumsum", "cummax", "select", "sort")
_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "//", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
#: A larger histogram is updated in the totals directly: clearing its copies costs too much, and its cells are seldom
#: contended.
_MAX_COPIED_CELL_COUNT = 1024

_PROLOGUE = """
def {name}(
    runs, sequence_counts, headers, scratch, copies, slots, totals,
    pair_count: tl.int64, min_group_size: tl.int32, PTX: tl.constexpr,
):
    block = tl.program_id(0)
    header = headers + block * {header_size}
"""
_FIND_GROUP = """\
    start, size0 = find_block_group(runs + 1, tl.maximum(tl.load(runs), 0).to(tl.int32), min_group_size)
    tl.store(header, start)
    tl.store(header + 1, size0)
"""
_LOAD_GROUP = """\
    start, size0 = tl.load(header), tl.load(header + 1)
"""
_ENTER_GROUP = """\
    if size0 == 0:
        return
    runs += 1 + start
    pair_offset = (start // 2 + block).to(tl.int64)
    lane = tl.arange(0, TILE)
"""


class KernelSource:
    """The source text of a program's kernels, and the layout of their scratch memory.

    A block's *header* is the index of its first run, and then the row count of each table. A stored column takes a
    fixed number of bytes for each pair of runs. The rows of block b, whose first run is r, begin at pair `r // 2 + b`.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.narrow = find_narrow_columns(program)
        self.header_size = 1 + len(program.tables)
        self.kernels: list[str] = []
        self.text = ""
        #: For each stored column: the bytes per pair of runs that the preceding columns take.
        self.offsets: dict[Column, int] = {}
        self.pair_bytes = 0
        #: The slot in the totals of each cell that a block keeps copies of.
        self.slots: list[int] = []

        level: dict[Column, int] = {}
        stored: dict[int, list[Column]] = defaultdict(list)
        for step in program.steps:
            # A selection iterates over its parent table, so it does not depend on the source of its result table.
            dependencies = step.inputs if step.op == "select" else (*step.inputs, step.table.source)
            level[step] = max(level.get(column, 0) for column in dependencies) + (step.op in _STORED)
            if step.op in _STORED:
                stored[level[step]].append(step)
        outputs = [column for column in dict.fromkeys(program.outputs) if column.op not in _STORED]
        for column in (*(step for step in program.steps if step.op in _STORED), *outputs):
            self.offsets[column] = self.pair_bytes
            self.pair_bytes += self.get_byte_width(column) * self.get_rows_per_pair(column.table)
        for level_index in sorted(stored):
            self._write_level(level_index, stored[level_index])
        self._write_totals(outputs)

    def get_byte_width(self, column: Column) -> int:
        return 4 if column in self.narrow else 8

    def get_triton_dtype(self, column: Column) -> str:
        return f"tl.int{8 * self.get_byte_width(column)}"

    @staticmethod
    def get_rows_per_pair(table: ColumnTable) -> int:
        """Return the maximum number of rows that `table` has for each pair of runs."""
        return 1 if table.sparse else 2

    def _write_level(self, level_index: int, columns: list[Column]) -> None:
        """Generate the kernel of level `level_index`, which computes the stored `columns`."""
        kernel = _KernelText(self)
        for table in dict.fromkeys(column.inputs[0].table for column in columns):
            loop = _LoopText(kernel, table)
            table_columns = [column for column in columns if column.inputs[0].table is table]
            flag_scans = [
                column for column in table_columns if column.op in ("cumsum", "select") and column.inputs[0].is_flag
            ]
            loop.count_flags(flag_scans)
            for column in table_columns:
                if column.op == "sort":
                    loop.store(column, loop.emit_integer(column.inputs[0], self.get_triton_dtype(column)))
                    loop.after.append(f"sort_in_place({kernel.get_column_pointer(column)}, {kernel.size(table)})")
                elif column not in set(flag_scans):
                    loop.scan(column)
            kernel.lines += loop.lines()
        self._add_kernel(f"scan_{level_index}", kernel)

    def _write_totals(self, outputs: list[Column]) -> None:
        """Generate the final kernel, which adds to the totals and stores `outputs`."""
        additions = [step for step in self.program.steps if step.op in ("sum", "histogram")]
        copy_offsets: dict[Column, int] = {}
        first_cells: dict[tuple[object, int], int] = {}
        for step in additions:
            offset = step.args[-1]
            if isinstance(offset, int) and 0 < step.cells <= _MAX_COPIED_CELL_COUNT:
                copy_offsets[step] = first_cells.setdefault((offset, step.cells), len(self.slots))
                if copy_offsets[step] == len(self.slots):
                    self.slots += range(offset, offset + step.cells)
        kernel = _KernelText(self)
        cell_count = len(self.slots)
        if cell_count:
            kernel.lines += [f"copies += block * COPY_COUNT * {cell_count}", f"clear_copies(copies, {cell_count})"]
            kernel.lines.append(f"thread_copy = copies + lane % COPY_COUNT * {cell_count}")
        for table in dict.fromkeys(column.table for column in (*additions, *outputs)):
            loop = _LoopText(kernel, table)
            for step in additions:
                if step.table is table and step.op == "sum":
                    loop.add_sum(step)
                elif step.table is table:
                    loop.add_histogram(step, f"thread_copy + {copy_offsets[step]}" if step in copy_offsets else None)
            for column in outputs:
                if column.table is table:
                    loop.store(column, loop.emit_integer(column, self.get_triton_dtype(column)))
            kernel.lines += loop.lines()
        if cell_count:
            kernel.lines.append(f"add_copies(copies, slots, totals, {cell_count})")
        self._add_kernel("add_totals", kernel)

    def _add_kernel(self, name: str, kernel: _KernelText) -> None:
        """Append the function `name`, with the common prologue and the body of `kernel`, to `text`."""
        self.text += _PROLOGUE.format(name=name, header_size=self.header_size)
        self.text += (_LOAD_GROUP if self.kernels else _FIND_GROUP) + _ENTER_GROUP
        self.text += "".join(f"    {line}\n" for line in (*kernel.scalars.values(), *kernel.lines))
        self.kernels.append(name)


class _KernelText:
    """The lines of one kernel, and the sizes and pointers that it sets up first."""

    def __init__(self, source: KernelSource) -> None:
        self.source = source
        self.scalars: dict[str, str] = {}
        self.lines: list[str] = []
        self._names = 0

    def make_variable_name(self) -> str:
        self._names += 1
        return f"t{self._names}"

    def _define_scalar(self, name: str, expression: str) -> str:
        """Define the variable `name` as `expression` at the top of the kernel, and return `name`."""
        self.scalars[name] = f"{name} = {expression}"
        return name

    def get_size_pointer(self, table: ColumnTable) -> str:
        return f"header + {1 + self.source.program.tables[table]}"

    def size(self, table: ColumnTable) -> str:
        """Return the variable that holds the block's row count of `table`."""
        table_index = self.source.program.tables[table]
        return (
            self._define_scalar(f"size{table_index}", f"tl.load({self.get_size_pointer(table)})")
            if table_index
            else "size0"
        )

    def earlier_sequences(self) -> str:
        return self._define_scalar("sequences", "tl.load(sequence_counts + start)")

    def get_column_pointer(self, column: Column) -> str:
        """Return the variable that points to the block's first row of the stored `column`."""
        source = self.source
        offset = self.source.offsets[column]
        base_pointer = f"(scratch + {offset} * pair_count).to(tl.pointer_type({source.get_triton_dtype(column)}))"
        return self._define_scalar(
            f"column{offset}", f"{base_pointer} + pair_offset * {source.get_rows_per_pair(column.table)}"
        )


class _LoopText:
    """The source of the loop in which a block iterates over its rows of one table."""

    def __init__(self, kernel: _KernelText, table: ColumnTable) -> None:
        self.kernel = kernel
        self.table = table
        self.get_triton_dtype = kernel.source.get_triton_dtype
        self.before: list[str] = []
        self.body: list[str] = []
        self.after: list[str] = []
        self._names: dict[str, str] = {}
        self._values: dict[tuple[Column, str], str] = {}

    def lines(self) -> list[str]:
        size = self.kernel.size(self.table)
        body = ["row = first + lane", f"live = row < {size}", *self.body, "first += TILE"]
        return [*self.before, "first = 0", f"while first < {size}:", *(f"    {line}" for line in body), *self.after]

    def emit_assignment(self, expression: str) -> str:
        """Return a variable that holds `expression`, and emit its assignment at the first use."""
        if expression not in self._names:
            self._names[expression] = self.kernel.make_variable_name()
            self.body.append(f"{self._names[expression]} = {expression}")
        return self._names[expression]

    def declare_carry(self, shape: str, dtype: str) -> str:
        """Return a new variable of `shape` and `dtype` that starts at 0 and is carried between tiles."""
        name = self.kernel.make_variable_name()
        self.before.append(f"{name} = tl.zeros({shape}, {dtype})")
        return name

    def store(self, column: Column, value: str, row: str = "row", mask: str = "live") -> None:
        self.body.append(f"tl.store({self.kernel.get_column_pointer(column)} + {row}, {value}, mask={mask})")

    def count_flags(self, columns: Iterable[Column]) -> None:
        """Emit `columns`, which are selections and running sums of flags. Four flags share a scan, one in each byte."""
        by_flag: dict[Column, list[Column]] = defaultdict(list)
        for column in columns:
            by_flag[column.inputs[0]].append(column)
        flags = list(by_flag)
        for packed_flags in (flags[first : first + 4] for first in range(0, len(flags), 4)):
            word = self.emit_assignment(
                " | ".join(f"{self.emit_masked(flag)} << {8 * byte}" for byte, flag in enumerate(packed_flags))
            )
            running = self.emit_assignment(f"tl.cumsum({word}, 0)")
            total = self.emit_assignment(f"tl.sum({word})")
            for byte, flag in enumerate(packed_flags):
                carry = self.declare_carry("[]", "tl.int32")
                count = self.emit_assignment(f"{carry} + ({running} >> {8 * byte} & 255)")
                self.body.append(f"{carry} += {total} >> {8 * byte} & 255")
                for column in by_flag[flag]:
                    if column.op == "cumsum":
                        self.store(column, count)
                        continue
                    self.store(column, "row", row=f"({count} - 1)", mask=f"{self.emit_masked(flag)} != 0")
                    if column is column.table.source:
                        self.after.append(f"tl.store({self.kernel.get_size_pointer(column.table)}, {carry})")

    def scan(self, column: Column) -> None:
        """Emit the running sum or running maximum `column`."""
        carry = self.declare_carry("[]", self.get_triton_dtype(column))
        tile = self.emit_masked(column.inputs[0], self.get_triton_dtype(column))
        if column.op == "cummax":
            self.store(column, f"tl.maximum({carry}, tl.associative_scan({tile}, 0, combine_maximum))")
            self.body.append(f"{carry} = tl.maximum({carry}, tl.max({tile}))")
        else:
            self.store(column, f"{carry} + tl.cumsum({tile}, 0)")
            self.body.append(f"{carry} += tl.sum({tile})")

    def add_sum(self, step: Column) -> None:
        """Emit the addition of the sum `step` to the totals."""
        dtype = "tl.int32" if step.inputs[0].is_flag else "tl.int64"
        partial_sums = self.declare_carry("[TILE]", dtype)
        total = self.kernel.make_variable_name()
        self.body.append(f"{partial_sums} += {self.emit_masked(step.inputs[0], dtype)}")
        self.after.append(f"{total} = tl.sum({partial_sums}).to(tl.int64)")
        self.after.append(f'tl.atomic_add(totals + {step.args[-1]}, {total}, mask={total} != 0, sem="relaxed")')

    def add_histogram(self, step: Column, copy: str | None) -> None:
        """Emit the addition of the histogram `step` to the cells at the pointer `copy`, or else to the totals."""
        weight = self.emit_masked(step.inputs[0], "tl.int64")
        index = step.inputs[1]
        cell = f"{copy or f'totals + {step.args[-1]}'} + {self.emit_integer(index, self.get_triton_dtype(index))}"
        self.body.append(f"add_to_cells({cell}, {weight}, PTX)")

    def emit_masked(self, column: Column, dtype: str = "tl.int32") -> str:
        """Return a variable that holds `column` as `dtype`, with 0 past the table's end."""
        if column.is_flag:
            return self.emit_assignment(f"(live & {self.value(column, 'row')}).to({dtype})")
        return self.emit_assignment(f"tl.where(live, {self.emit_integer(column, dtype)}, 0)")

    def emit_integer(self, column: Column | int, dtype: str, row: str = "row") -> str:
        """Return a variable that holds `column`, or a constant, at `row` as an integer of `dtype`."""
        if isinstance(column, int):
            return self.emit_assignment(f"tl.full([TILE], {column}, {dtype})")
        value = self.value(column, row)
        return (
            self.emit_assignment(f"{value}.to({dtype})")
            if column.is_flag or self.get_triton_dtype(column) != dtype
            else value
        )

    def value(self, column: Column, row: str) -> str:
        """Return the variable that holds `column` at `row`. Outside its table the value is undefined."""
        if (column, row) not in self._values:
            self._values[column, row] = self._compute(column, row)
        return self._values[column, row]

    def _emit_bounds_check(self, table: ColumnTable, row: str) -> str:
        """Return a variable that is true where `row` is within `table`."""
        if row == "row" and table is self.table:
            return "live"
        return self.emit_assignment(f"{row}.to(tl.uint32) < {self.kernel.size(table)}.to(tl.uint32)")

    def _compute(self, column: Column, row: str) -> str:
        """Emit the code that computes `column` at `row`, and return its variable."""
        op = column.op
        args = column.args
        dtype = self.get_triton_dtype(column)
        if op == "runs" or op in _STORED:
            pointer = "runs" if op == "runs" else self.kernel.get_column_pointer(column)
            return self.emit_assignment(f"load_row({pointer}, {row}, {self.kernel.size(column.table)}, PTX)")
        if op == "index":
            return row
        if op == "full":
            return self.emit_integer(args[0], dtype)
        if op == "earlier":
            return self.emit_assignment(f"tl.zeros([TILE], tl.int32) + {self.kernel.earlier_sequences()}")
        first_input = column.inputs[0]
        if op in ("gather", "shift", "flip"):
            source_row = self._emit_source_row(column, row)
            value = self.value(first_input, source_row)
            if first_input.op == "runs" or first_input.op in _STORED:  # the load was masked already
                return value
            is_in_bounds = self._emit_bounds_check(first_input.table, source_row)
            return self.emit_assignment(
                f"{is_in_bounds} & {value}" if column.is_flag else f"tl.where({is_in_bounds}, {value}, 0)"
            )
        if op == "not":
            return self.emit_assignment(
                f"{self.value(first_input, row)} ^ True"
            )  # Triton 3.3's interpreter has no ~ for flags
        operands = args[1:] if op == "where" else args
        narrow = self.kernel.source.narrow
        is_wide = column not in narrow or not all(
            operand in narrow if isinstance(operand, Column) else fits_32_bits(operand) for operand in args
        )
        if op in ("shl", "shr") and not (isinstance(args[1], int) and args[1] < 32):
            is_wide = True  # a shift by a word's width or more is undefined
        operand_dtype = "tl.int64" if is_wide else "tl.int32"
        as_flags = column.is_flag and op in (*BITWISE, "where")
        a, b = (
            self.value(operand, row)
            if as_flags and isinstance(operand, Column)
            else self.emit_integer(operand, operand_dtype, row)
            for operand in operands
        )
        if op == "where":
            result = f"tl.where({self.value(first_input, row)}, {a}, {b})"
        else:
            result = f"({a} {_INFIX[op]} {b})" if op in _INFIX else f"tl.{op}imum({a}, {b})"
        return self.emit_assignment(
            result if as_flags or op in COMPARISONS or operand_dtype == dtype else f"{result}.to({dtype})"
        )

    def _emit_source_row(self, column: Column, row: str) -> str:
        """Return the int32 variable of the row that `column`, a gather, shift or flip, reads for `row`."""
        if column.op == "flip":
            return self.emit_assignment(f"{self.kernel.size(column.table)} - 1 - {row}")
        if column.op == "shift":
            return self.emit_assignment(f"{row} + {column.args[1]}")
        rows = column.inputs[1]
        source_row = self.emit_integer(rows, self.get_triton_dtype(rows), row)
        if rows in self.kernel.source.narrow:
            return source_row
        return self.emit_assignment(f"tl.where({source_row}.to(tl.uint64) < 2**31 - 1, {source_row}, -1).to(tl.int32)")
