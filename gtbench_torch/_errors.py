"""Errors and notes, and the checks that any argument may need.

A message carries the options that it names as data, so that the command line can show its flags in their place.
"""

from __future__ import annotations

import contextlib
import operator
import string
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple


class Option(NamedTuple):
    """An argument that a message names, with the value that it quotes or advises, if any."""

    name: str
    value: Any = None
    #: What the library says in place of the name.
    wording: str | None = None
    #: The message says that the argument is needed, and was not given.
    missing: bool = False

    def __str__(self) -> str:
        return self.wording or (self.name if self.value is None else f"{self.name}={self.value!r}")


LABEL_CONFIG = Option("label_config", wording="the LabelConfig")


class Message(str):
    """Text that knows which of its ``parts`` are options. It is pickled, copied and saved as plain text.

    A named field of the template is an option, and a keyword gives its value. The other fields take ``values`` in turn.
    Those may be options or messages; any other value is only ever text.

    >>> message = Message("{} is no {target}; pass {unit}", "class_dim", unit="gene")
    >>> message, [option.name for option in message.options]
    ("class_dim is no target; pass unit='gene'", ['target', 'unit'])
    """

    parts: list[str | Option]

    def __new__(cls, template: str, /, *values: Any, **option_values: Any) -> Message:
        parts: list[str | Option] = []
        remaining_values = list(values)
        for text, field, spec, conversion in string.Formatter().parse(template):
            parts.append(text)
            if field is None:
                continue
            value = Option(field, option_values.get(field)) if field else remaining_values.pop(0)
            if isinstance(value, Message):
                parts += value.parts
            else:
                parts.append(value if isinstance(value, Option) else repr(value) if conversion else f"{value:{spec}}")
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = parts
        return message

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    @property
    def options(self) -> list[Option]:
        return [part for part in self.parts if isinstance(part, Option)]


def make_value_error(template: str, /, *values: Any, **option_values: Any) -> ValueError:
    """Return a ValueError whose argument is the `Message` built from `template` and the values."""
    return ValueError(Message(template, *values, **option_values))


def escape_unprintable(text: str) -> str:
    r"""Return `text` as one terminal-safe line, with control, format and undecodable characters escaped.

    >>> print(escape_unprintable("5′ \x1b[2J\n"))
    5′ \x1b[2J\n
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in text)


def extract_message(source: object) -> Message:
    """Return `source`, an exception, a warning or a note, as a `Message`."""
    if isinstance(source, Exception) and len(source.args) == 1 and isinstance(source.args[0], Message):
        return source.args[0]
    return Message("{}", source)


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Raise ValueError unless `value`, the argument `name`, is one of `choices`."""
    choices = list(choices)
    if value not in choices:
        raise make_value_error("{} must be one of {}, not {!r}", Option(name), ", ".join(map(repr, choices)), value)


def validate_integer(name: str, value: Any) -> int:
    """Return `value` as a Python int. NumPy and torch integers pass; floats and booleans raise ValueError."""
    if type(value) is int:  # fast path, since this runs for each row of a batch
        return value
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise make_value_error("{} must be an integer, not {!r}", Option(name), value)
