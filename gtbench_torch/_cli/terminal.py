"""Terminal output of the commands: errors, warnings and notes in terms of flags, escaped lines, and progress."""

from __future__ import annotations

import contextlib
import shlex
import sys
import warnings
from collections.abc import Iterator
from typing import TextIO

from .._errors import Option, escape_unprintable, extract_message
from .._labels import Role
from ..decode._rules import RULE_NAMES

#: The field of a `LabelConfig` for each role of ``--labels``.
ROLES = {role.value.removesuffix("_label"): role.value for role in Role}


def format_flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


#: The library's options whose flags have the same name.
_SAME_NAME_OPTIONS = (
    "backend", "class_dim", "ignore_index", "infer_introns", "intron_chain", "merge_roles", "metrics", "probabilities",
    "genome", "regions", "rename", "reverse", "sequences", "stop_codon", "terminal_tolerance", "truncated", "unit",
    *RULE_NAMES,
)  # fmt: skip
_FLAGS = {option: format_flag(option) for option in _SAME_NAME_OPTIONS} | {
    "device": "change --device",
    "evaluation_scope": "--scope",
    "label_config": "--labels",
    "take_probabilities": "pass --probabilities",
}


class UserError(Exception):
    """A mistake in the flags or the files, which ends the command with one line on stderr and status 2.

    It is no ValueError, so that one raised while the library reads a file passes through unchanged.
    """


@contextlib.contextmanager
def convert_value_errors(*location: str) -> Iterator[None]:
    """Convert a ValueError in the block to a `UserError`, prefixed with `location`: a flag or a file."""
    try:
        yield
    except ValueError as error:
        raise UserError(": ".join([*location, format_with_flags(error)])) from error


def format_with_flags(message: object) -> str:
    """Format `message`, an error, warning or note, with its options spelled as flags and as roles of ``--labels``.

    >>> from gtbench_torch._errors import Message
    >>> format_with_flags(Message("{!r} holds -100; pass {ignore_index}", "ignore_index", ignore_index=-100))
    "'ignore_index' holds -100; pass --ignore-index=-100"
    """
    return "".join(
        _format_cli_option(part) if isinstance(part, Option) else part for part in extract_message(message).parts
    )


def _format_cli_option(option: Option) -> str:
    """Return `option` as it is written on the command line."""
    if option.name in ROLES.values():
        role = option.name.removesuffix("_label")
        return f"ids for the role {role}" if option.missing else role
    flag = _FLAGS.get(option.name)
    value = option.value
    if flag is None:
        return str(option)
    if value is None or value is True:
        return flag
    if value is False:
        return f"--no-{flag.removeprefix('--')}"
    if isinstance(value, dict):
        return f"{flag} {shlex.quote(','.join(f'{old}={new}' for old, new in value.items()))}"
    return f"{flag}={value}"


def print_lines(*lines: str, file: TextIO | None = None) -> None:
    """Print `lines` to `file` (default: stdout), with control characters escaped, as names are untrusted."""
    file = file or sys.stdout
    encoding = file.encoding or "utf-8"
    print(
        "\n".join(map(escape_unprintable, lines)).encode(encoding, "backslashreplace").decode(encoding),
        file=file,
        flush=True,
    )


@contextlib.contextmanager
def print_warnings(*subject: str) -> Iterator[None]:
    """Print each distinct warning of the block as one line on stderr, prefixed with `subject`.

    Python would show it with a line of our source, and for the first subject only.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for message in dict.fromkeys(format_with_flags(warning.message) for warning in caught):
        print_lines(": ".join(["gtbench: warning", *subject, message]), file=sys.stderr)
