"""Analyze a kernel once, so that no analysis is repeated for each executed instruction."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .instructions import decode_opcode
from .parse import Address, Instruction, Kernel, Operand

EXITS = ("ret", "exit")
BARRIERS = ("bar.sync", "barrier.sync")
_BRANCHES = ("bra", "bra.uni")
_CONTROL = (*_BRANCHES, *EXITS, *BARRIERS)


class Step(NamedTuple):
    handler: Callable
    arguments: tuple
    guard: str | None
    text: str
    last_uses: list[str]  # temporaries that are dead afterwards; dropping them keeps the rest in the CPU cache


class BasicBlock(NamedTuple):
    """A sequence of instructions with one entry and one exit."""

    steps: list[Step]
    control: Instruction | None  # the branch, exit or barrier at its end
    stop: int


class Code(NamedTuple):
    kernel: Kernel
    basic_blocks: dict[int, BasicBlock]  # by their first instruction
    temporaries: set[str]  # registers that are local to one basic block, so inactive threads need not preserve them
    ranks: dict[int, float]  # see `_rank_basic_blocks`


def prepare_code(kernel: Kernel) -> Code:
    """Split `kernel` into basic blocks. Raise `Unsupported` for any unknown instruction, even an unreachable one."""
    code = kernel.instructions
    targets = (kernel.labels[instruction.operands[0]] for instruction in code if instruction.opcode in _BRANCHES)
    starts = {0, *targets, *(index + 1 for index, instruction in enumerate(code) if instruction.opcode in _CONTROL)}
    starts = sorted(starts - {len(code)})
    spans = list(zip(starts, [*starts[1:], len(code)], strict=True))

    read_registers = set()
    live_in = set()
    last_use = {}
    for first, stop in spans:
        defined = set()
        for index in range(first, stop):
            outputs, inputs = _get_outputs_and_inputs(code[index])
            read_registers.update(inputs)
            live_in.update(name for name in inputs + (outputs if code[index].guard else []) if name not in defined)
            if code[index].opcode in _CONTROL:
                live_in.update(inputs)
            defined.update(outputs)
            last_use.update({(first, name): index for name in inputs + outputs})
    temporaries = kernel.register_types.keys() - live_in
    dropped = defaultdict(list)
    for (_, name), index in last_use.items():
        if name in temporaries:
            dropped[index].append(name)

    def make_step(index: int) -> Step:
        opcode, operands, guard, text = code[index]
        handler, modifiers = decode_opcode(opcode)
        if opcode.startswith("atom.") and operands[0] not in read_registers:
            operands = ["_", *operands[1:]]
        return Step(handler, (*modifiers, *operands), guard, text, dropped[index])

    basic_blocks = {}
    for first, stop in spans:
        control = code[stop - 1] if code[stop - 1].opcode in _CONTROL else None
        basic_blocks[first] = BasicBlock(
            [make_step(index) for index in range(first, stop - bool(control))], control, stop
        )
    return Code(kernel, basic_blocks, temporaries, _rank_basic_blocks(kernel, basic_blocks))


def _rank_basic_blocks(kernel: Kernel, basic_blocks: dict[int, BasicBlock]) -> dict[int, float]:
    """Return an execution order of `basic_blocks` in which diverged threads reconverge early, for any code layout.

    Each basic block ranks after its predecessors. A loop's back edge, with the key ``~header``, ranks after its body.
    """
    successors = {}
    predecessors = defaultdict(list)
    for first, (_, control, stop) in basic_blocks.items():
        falls_through = control is None or control.guard or control.opcode in BARRIERS
        jumps = [kernel.labels[control.operands[0]]] if control and control.opcode in _BRANCHES else []
        successors[first] = [index for index in jumps + [stop] * bool(falls_through) if index in basic_blocks]
        for index in successors[first]:
            predecessors[index].append(first)

    def rank_in_reverse_postorder(depths: Counter) -> dict[int, float]:
        visited = {0}
        finished = []
        stack = [0]
        while stack:
            if unvisited := [index for index in successors[stack[-1]] if index not in visited]:
                stack.append(min(unvisited, key=depths.__getitem__))  # so a loop's exit comes after its body
                visited.add(stack[-1])
            else:
                finished.append(stack.pop())
        return {index: rank for rank, index in enumerate(reversed(finished))}

    ranks = rank_in_reverse_postorder(Counter())
    bodies = {}
    for header, rank in ranks.items():
        if worklist := [index for index in predecessors[header] if ranks.get(index, -1) >= rank]:
            body = bodies[header] = {header}
            while worklist:
                if (index := worklist.pop()) in ranks and index not in body:
                    body.add(index)
                    worklist += predecessors[index]
    ranks = rank_in_reverse_postorder(Counter(index for body in bodies.values() for index in body))
    return ranks | {~header: max(map(ranks.get, body)) + 1 / (2 + ranks[header]) for header, body in bodies.items()}


def _get_outputs_and_inputs(instruction: Instruction) -> tuple[list[str], list[str]]:
    opcode, operands, guard, _ = instruction
    has_output = bool(operands) and not isinstance(operands[0], Address) and not opcode.startswith(("bar", "bra"))
    return list(_iter_register_names(operands[:has_output])), list(
        _iter_register_names([*operands[has_output:], guard])
    )


def _iter_register_names(operand: Operand | None) -> Iterator[str]:
    if isinstance(operand, str):
        yield from operand.lstrip("!").split("|")
    elif isinstance(operand, list | Address):
        for element in operand:
            yield from _iter_register_names(element)
