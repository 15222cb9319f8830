"""Turn the text of one PTX kernel into a list of instructions."""

from __future__ import annotations

import re
from typing import NamedTuple

from .errors import Unsupported

_ENTRY = re.compile(r"\.entry\s+(\w+)\((.*?)\)(.*?)\{(.*?)^\}\s*(?:\n\s*\.(?:file|section)|\Z)", re.S | re.M)


class Address(NamedTuple):
    base: str | int
    offset: int


#: A register or symbol, the bits of a constant, an address, or a vector of the first two.
Operand = str | int | Address | list


class Instruction(NamedTuple):
    opcode: str
    operands: list[Operand]
    guard: str | None  # a predicate register, perhaps after "!"
    text: str  # with its location in the Python source, for messages


class Kernel(NamedTuple):
    name: str
    parameters: list[tuple[str, str]]  # name and type
    threads: int
    register_types: dict[str, str]
    instructions: list[Instruction]
    labels: dict[str, int]


def parse_kernel(ptx: str) -> Kernel:
    header = _ENTRY.search(re.sub(r"//.*", "", ptx))
    if header is None or re.search(r"^\s*(\.\w+\s+)*\.func\b", ptx, re.M):
        raise Unsupported("the PTX must hold one kernel and no other function")
    name, parameters, directives, body = header.groups()
    files = {file_id: path.rsplit("/", 1)[-1] for file_id, path in re.findall(r'\.file\s+(\d+)\s+"(.*?)"', ptx)}
    threads = int(re.search(r"\.(?:req|max)ntid\s+(\d+)", directives)[1])
    types_and_names = re.findall(r"\.param\s+\.(\w+)[^,]*\s(\w+)", parameters)
    kernel = Kernel(name, [pair[::-1] for pair in types_and_names], threads, {}, [], {})

    source_location = ""
    scopes = [{}]
    scope_count = 0
    for statement in re.sub(r"(\.loc\s.*|(?<![$\w:.])[$\w]+:(?!:))", r"\1;", body).split(";"):
        braces, statement = re.fullmatch(r"([{} ]*)(.*)", " ".join(statement.split())).groups()
        for brace in braces.replace(" ", ""):
            scopes = [*scopes, dict(scopes[-1])] if brace == "{" else scopes[:-1]
            scope_count += brace == "{"
        if statement.startswith(".loc"):
            _, file, line, *_ = statement.split()
            source_location = f"{files.get(file, '?')}:{line}"
        elif statement.startswith(".reg"):
            kind, names = re.fullmatch(r"\.reg ?\.(\w+) (.*)", statement).groups()
            for name, count in re.findall(r"([%$\w]+)(?:<(\d+)>)?", names):
                for register in [f"{name}{index}" for index in range(int(count))] if count else [name]:
                    if len(scopes) > 1:  # inline assembly redeclares the same names
                        scopes[-1][register] = f"{register}#{scope_count}"
                    kernel.register_types[scopes[-1].get(register, register)] = kind
        elif statement.endswith(":"):
            if statement[:-1] in kernel.labels:
                raise Unsupported(f"two labels named {statement[:-1]}")
            kernel.labels[statement[:-1]] = len(kernel.instructions)
        elif statement and not statement.startswith(".pragma"):
            guard, opcode, operand_text = re.fullmatch(r"(?:@(\S+) )?(\S+) ?(.*)", statement).groups()
            operands = _parse_operands(_rename_registers(operand_text, scopes[-1]))
            guard = guard and _rename_registers(guard, scopes[-1])
            kernel.instructions.append(Instruction(opcode, operands, guard, f"`{statement}` ({source_location})"))
    return kernel


def _rename_registers(text: str, names: dict[str, str]) -> str:
    return re.sub(r"[%$\w]+", lambda word: names.get(word[0], word[0]), text) if names else text


def _parse_operands(text: str) -> list[Operand]:
    return [_parse_operand(part) for part in re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", text)]


def _parse_operand(text: str) -> Operand:
    if text[0] == "{":
        return _parse_operands(text[1:-1])
    if text[0] == "[":
        base, _, offset = text[1:-1].replace(" ", "").partition("+")
        return Address(_parse_operand(base), int(offset or "0", 0))
    if re.fullmatch(r"0[fd][0-9A-Fa-f]+", text):
        return int(text[2:], 16)
    return int(text.rstrip("U"), 0) if re.fullmatch(r"-?(0x[0-9A-Fa-f]+|\d+)U?", text) else text
