"""Translate a program of columns into code for the vector machine in `numba`, in two passes.

`_lower_program` converts the columns to loops of steps. A loop iterates over one table in blocks, and runs all of its
steps on each block. Each step works on integers of 1, 4 or 8 bytes, the fewest that hold its values, because a vector
holds eight times as many flags as int64 values.

`assemble` allocates the registers. Most hold one block, and so stay in the cache. A result is *stored* in full if a
later loop reads it.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .columns import COMPARISONS, Column, ColumnTable, Program
from .widths import WIDTHS, compute_column_widths, get_min_width


class Op(enum.IntEnum):
    """The opcodes of the machine. It distinguishes the three groups by their numeric ranges."""

    # fmt: off
    ADD, SUB, MUL, AND, OR, XOR, SHL, SHR, MIN, MAX, EQ, NE, LT, GT, GE, LE, WHERE, CONVERT, FULL = range(19)  # vectors
    GATHER, FLIP, CUMSUM, CUMMAX, INDEX, SELECT, SUM, HISTOGRAM, PREVIOUS, SHIFT, DIV = range(19, 30)
    ALLOCATE, SORT, OUTPUT, RUNS = range(30, 34)  # for a complete column at once
    EARLIER = FULL  # a program that uses it is never split into groups
    NOT = XOR
    # fmt: on


def _list_forms() -> Iterator[tuple[Op, int, int]]:
    """Yield `(op, width, result_width)` for each elementwise instruction that the machine implements."""
    for width in WIDTHS:
        yield from ((op, width, width) for op in (Op.ADD, Op.SUB, Op.MUL, Op.AND, Op.OR, Op.XOR))
        yield from ((op, width, width) for op in (Op.MIN, Op.MAX, Op.WHERE, Op.FULL))
        yield from ((Op[name.upper()], width, 1) for name in COMPARISONS)
        yield from ((Op.CONVERT, width, result_width) for result_width in WIDTHS if result_width != width)
    yield from ((op, 8, 8) for op in (Op.SHL, Op.SHR))


#: The index of each *form*: an elementwise opcode, the width of its operands, and the width of its result.
FORMS = {form: index for index, form in enumerate(_list_forms())}
#: These read other rows of their first input, which an earlier loop must have completed.
_ACROSS_ROWS = Op.GATHER, Op.SHIFT, Op.FLIP, Op.SORT
#: Register 0 means no operand. The others hold the runs and the totals.
NO_REGISTER, RUNS_REGISTER, TOTALS_REGISTER = range(3)


@dataclasses.dataclass(eq=False)
class Step:
    """One instruction before register allocation. `inputs` are the steps that produce its operands."""

    op: Op
    inputs: list[Step]
    constant: int
    #: The table of its result.
    table: ColumnTable
    #: The byte widths of its operands and of its result.
    width: int
    result_width: int


class TableLoop(NamedTuple):
    """One pass over `table`, and the `steps` that run on each block of its rows."""

    table: ColumnTable
    steps: list[Step]


class MachineCode(NamedTuple):
    """A program as the arrays that the machine reads."""

    #: Rows of: table, first instruction, stop.
    loops: np.ndarray
    #: Rows of: opcode, the other table that it refers to, result register, three input registers, constant, and the
    #: index in `FORMS` or else `Step.width`.
    instructions: np.ndarray
    #: Rows of: a register's byte width; and the same if it is stored, or 0 if it holds one block.
    registers: np.ndarray
    table_count: int


@functools.cache
def assemble_program(program: Program, max_run_count: int, is_compact: bool) -> MachineCode:
    """Return the machine code of `program` for up to `max_run_count` runs.

    With `is_compact`, for long columns, the code needs about half the memory: each stored column has a separate
    register, whose memory any table may reuse after its last read.
    """
    loops = _lower_program(program, max_run_count)
    loop_indices = {step: index for index, loop in enumerate(loops) for step in loop.steps}
    last_reader = {producer: step for step in loop_indices for producer in step.inputs if producer in loop_indices}
    stored = {producer for producer, step in last_reader.items() if loop_indices[producer] != loop_indices[step]}
    stored |= {step for step in loop_indices if step.op in (Op.SELECT, Op.SORT)}

    registers = [(0, 0), (8, 8), (0, 0)]
    register_by_step = {
        producer: RUNS_REGISTER for step in loop_indices for producer in step.inputs if producer.op is Op.RUNS
    }
    # By table and width. Block registers serve every table, under None.
    free_registers: dict[tuple[ColumnTable | None, int], list[int]] = defaultdict(list)
    instructions: list[list[int]] = []
    bounds = []
    for table, steps in loops:
        start = len(instructions)
        dead_steps = list[Step]()
        for step in steps:
            if step.op not in (Op.SUM, Op.HISTOGRAM, Op.OUTPUT):
                # A selection needs capacity for all rows of the table that it iterates over.
                pool = free_registers[table if step in stored else None, step.result_width]
                if not pool:
                    pool.append(len(registers))
                    registers.append((step.result_width, step.result_width * (step in stored)))
                    if step in stored:
                        # The constant is the first loop that may reuse the memory, or 0 for none.
                        live_range_end = loop_indices[last_reader.get(step, step)] + 1
                        is_halved = is_compact and step.op is Op.SELECT and step.table.sparse and not table.sparse
                        instructions.append(
                            [Op.ALLOCATE, is_halved, pool[0], *[NO_REGISTER] * 3, live_range_end * is_compact, 0]
                        )
                register_by_step[step] = pool.pop()
            other_table = program.tables[
                step.table if step.op is Op.SELECT or not step.inputs else step.inputs[0].table
            ]
            inputs = [register_by_step[producer] for producer in step.inputs] + [NO_REGISTER] * (3 - len(step.inputs))
            result = register_by_step.get(step, TOTALS_REGISTER)
            form = FORMS[step.op, step.width, step.result_width] if step.op <= Op.FULL else step.width
            instructions.append([step.op, other_table, result, *inputs, step.constant, form])
            # Freed only now: a step's result must not overlap its input.
            for producer in dict.fromkeys(step.inputs):
                if last_reader.get(producer) is step:
                    if producer in stored:
                        dead_steps.append(producer)  # later blocks still read it
                    else:
                        free_registers[None, producer.result_width].append(register_by_step[producer])
        for producer in () if is_compact else dead_steps:
            free_registers[producer.table, producer.result_width].append(register_by_step[producer])
        bounds.append([program.tables[table], start, len(instructions)])
    loop_rows = np.array(bounds, dtype=np.int64)
    instruction_rows = np.array(instructions, dtype=np.int64)
    return MachineCode(
        loop_rows.reshape(-1, 3), instruction_rows.reshape(-1, 8), np.array(registers), len(program.tables)
    )


def _lower_program(program: Program, max_run_count: int) -> list[TableLoop]:
    """Return the loops of `program` for up to `max_run_count` runs. The last ones emit the outputs."""
    column_widths = compute_column_widths(program, max_run_count)
    step_by_column = {
        column: Step(Op.RUNS, [], 0, column.table, 8, 8) for column in program.steps if column.op == "runs"
    }
    loops = [
        TableLoop(_get_iterated_table(columns[0]), _build_loop_steps(columns, column_widths, step_by_column))
        for columns in _schedule_loops(program)
    ]
    for step in map(step_by_column.__getitem__, program.outputs):
        loops.append(TableLoop(step.table, [Step(Op.OUTPUT, [step], 0, step.table, step.result_width, 8)]))
    return loops


def _get_iterated_table(column: Column) -> ColumnTable:
    """Return the table that is iterated to compute `column`: `column.table`, or for a selection its parent."""
    return column.inputs[0].table if column.op == "select" else column.table


def _get_opcode(column: Column) -> Op:
    """Return the opcode that computes `column`."""
    # The previous row is carried between blocks as in a scan, so its column need not be stored.
    return Op.PREVIOUS if column.op == "shift" and column.args[1] == -1 else Op[column.op.upper()]


def _get_dependencies(column: Column) -> list[tuple[Column, bool]]:
    """Return each column that `column` depends on, and whether it must be complete first."""
    across_rows = _get_opcode(column) in _ACROSS_ROWS
    dependencies = [
        (other, other.op == "select" or (across_rows and index == 0)) for index, other in enumerate(column.inputs)
    ]
    return [
        (other, needs_complete)
        for other, needs_complete in (*dependencies, (_get_iterated_table(column).source, True))
        if other.op != "runs"
    ]


def _schedule_loops(program: Program) -> list[list[Column]]:
    """Group the columns of `program` into loops, in execution order.

    Totals are scheduled as early as possible and other columns as late as possible, so that few outlive their loop.
    """
    columns = [column for column in program.steps if column.op != "runs"]
    phase: dict[Column, int] = {}
    for column in columns:
        phase[column] = max(
            (phase[other] + needs_complete for other, needs_complete in _get_dependencies(column)), default=0
        )
    latest_phase: dict[Column, int] = {}
    for column in reversed(columns):
        if column.op != "select":  # selections share their flags, and are stored anyway
            phase[column] = latest_phase.get(column, phase[column])
        for other, needs_complete in _get_dependencies(column):
            latest_phase[other] = min(latest_phase.get(other, phase[column]), phase[column] - needs_complete)
    loops = defaultdict(list)
    for column in columns:
        loops[phase[column], program.tables[_get_iterated_table(column)]].append(column)
    return [loops[key] for key in sorted(loops)]


def _build_loop_steps(
    columns: list[Column], column_widths: dict[Column, int], step_by_column: dict[Column, Step]
) -> list[Step]:
    """Return the steps of the loop that computes `columns`, and add each column's step to `step_by_column`."""
    steps: list[Step] = []
    converted: dict[tuple[Step, int], Step] = {}

    def convert_to_width(step: Step, width: int) -> Step:
        if step.result_width != width and (step, width) not in converted:
            converted[step, width] = Step(Op.CONVERT, [step], 0, step.table, step.result_width, width)
            steps.append(converted[step, width])
        return converted.get((step, width), step)

    @functools.cache
    def pad_runs(step: Step) -> Step:
        """Return `step`, or a padded copy of the runs: no step may read past the end of the caller's array."""
        if step.op is not Op.RUNS:
            return step
        steps.append(Step(Op.SHIFT, [step], 0, step.table, 8, 8))
        return steps[-1]

    for column in columns:
        op = _get_opcode(column)
        inputs = [step_by_column[other] for other in column.inputs]
        reads_across_rows = op in _ACROSS_ROWS
        inputs[reads_across_rows:] = map(pad_runs, inputs[reads_across_rows:])
        constant = next((arg for arg in column.args if isinstance(arg, int)), int(column.op == "not"))
        width, input_widths = _choose_widths(
            op, column_widths[column], [step.result_width for step in inputs], constant
        )
        result_width = 1 if column.op in COMPARISONS else 8 if op is Op.SORT else width
        step = Step(op, list(map(convert_to_width, inputs, input_widths)), constant, column.table, width, result_width)
        steps.append(step)
        is_final = op in (Op.SORT, Op.SUM, Op.HISTOGRAM)
        step_by_column[column] = step if is_final else convert_to_width(step, min(result_width, column_widths[column]))
    return steps


def _choose_widths(op: Op, result_width: int, input_widths: list[int], constant: int) -> tuple[int, list[int]]:
    """Return the width at which `op` works, and the width to which each input must be converted."""
    if op in (*_ACROSS_ROWS, Op.PREVIOUS, Op.SUM, Op.HISTOGRAM):
        return input_widths[0], [
            input_widths[0],
            *(max(index_width, 4) if op is Op.GATHER else index_width for index_width in input_widths[1:]),
        ]
    if op in (Op.WHERE, Op.SELECT):
        return result_width, [1, result_width, result_width][: len(input_widths)]
    if op in (Op.DIV, Op.SHL, Op.SHR):
        width = 8
    elif Op.MIN <= op <= Op.LE:
        width = max(*input_widths, get_min_width(constant, constant))
    else:  # the low bits of a sum or a product depend on no higher ones
        width = result_width
    return width, [width] * len(input_widths)
