"""The decoder's options that define which genes are legal, and their validation."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from .._errors import Message, Option, check_choice, make_value_error, validate_integer
from ._genetic_codes import STANDARD_CODE, get_ambiguous_stop_codons, lookup_stop_codons

#: The largest magnitude of a penalty or a bias, so that path scores do not overflow.
_MAX_LOGITS = 10_000
_LENGTH_LIMITS = {"min_intron": (5, 100_000), "min_cds": (0, 2**31 - 1)}
_EXAMPLES = {"splice_motifs": "GT-AG", "start_codons": "ATG", "stop_codons": "TAA"}


@dataclasses.dataclass(frozen=True)
class Rules:
    """The options of `Decoder` that define which genes are legal, and their penalties."""

    min_intron: int
    min_cds: int
    gene_penalty: float
    intron_penalty: float
    splice_motifs: tuple[str, ...]
    start_codons: tuple[str, ...]
    stop_codons: tuple[str, ...]
    # Those with a default are in `settings` only where they differ from it, as stored settings lack them.
    bias: tuple[tuple[str, float], ...] = ()  # by role name, and without zeros
    genetic_code: int = STANDARD_CODE
    split_start_codon: bool = False
    min_confidence: float = 0.0

    @property
    def settings(self) -> dict[str, Any]:
        """The rules as keyword arguments of `Decoder`, ready for JSON."""
        settings = {
            field.name: value
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) != field.default
        }
        return settings | {"bias": dict(self.bias)} if self.bias else settings


RULE_NAMES = tuple(field.name for field in dataclasses.fields(Rules))


def validate_rules(roles: list[str], **options: Any) -> Rules:
    """Return validated `Rules` from `options`, which has a value for each field. `roles` are the labels' role names."""
    code = validate_integer("genetic_code", options["genetic_code"])
    stop_codons = lookup_stop_codons(code)
    if options["stop_codons"] is None:
        _check_unambiguous_stops(code)
        options["stop_codons"] = stop_codons
    check_choice("split_start_codon", options["split_start_codon"], (False, True))
    validated: dict[str, Any] = {
        **{
            name: _validate_length(name, validate_integer(name, options[name]), *limits)
            for name, limits in _LENGTH_LIMITS.items()
        },
        **{name: _validate_logits(Option(name), options[name]) for name in ("gene_penalty", "intron_penalty")},
        **{name: _validate_dna_patterns(name, options[name], example) for name, example in _EXAMPLES.items()},
        "min_confidence": _validate_confidence(options["min_confidence"]),
    }
    bias = _validate_bias(options["bias"], roles)
    return Rules(**validated, bias=bias, genetic_code=code, split_start_codon=bool(options["split_start_codon"]))


def _check_unambiguous_stops(code: int) -> None:
    """Raise `ValueError` if the genetic code `code` has a stop codon that can also encode an amino acid."""
    if codons := get_ambiguous_stop_codons(code):
        raise make_value_error(
            "with {genetic_code}, {} can be a stop codon or an amino acid, but the decoder ends a CDS at its first "
            "stop codon; to decode all the same, name those that are always to end it in {stop_codons}",
            " or ".join(codons),
            genetic_code=code,
        )


def _validate_bias(bias: Any, roles: list[str]) -> tuple[tuple[str, float], ...]:
    """Validate the option `bias` against `roles`, and return its non-zero entries in the order of `roles`."""
    if bias is None:
        return ()
    if not isinstance(bias, Mapping):
        raise make_value_error(
            "{bias} must be a dict from role names to logits, such as {}, not {!r}", {roles[0]: 0.5}, bias
        )
    if unknown := [role for role in bias if role not in roles]:
        raise make_value_error("{bias} names {!r}, but the roles of these labels are {}", unknown[0], ", ".join(roles))
    logits = {role: _validate_logits(Message("{bias} for {}", role), bias[role]) for role in roles if role in bias}
    return tuple((role, value) for role, value in logits.items() if value)


def _validate_length(name: str, length: int, minimum: int, maximum: int) -> int:
    """Return `length`, or raise `ValueError` for the option `name` if it is outside `minimum` to `maximum`."""
    if not minimum <= length <= maximum:
        raise make_value_error("{} must be from {} to {:,} bases, not {:,}", Option(name), minimum, maximum, length)
    return length


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, str | bool) and not getattr(value, "ndim", 0)


def _validate_confidence(value: Any) -> float:
    """Return `value` of ``min_confidence`` as a float, or raise `ValueError` if it is no probability."""
    if not _is_number(value) or not 0 <= value <= 1:
        raise make_value_error("{min_confidence} must be a number from 0 to 1, not {!r}", value)
    return float(value)


def _validate_logits(subject: Option | Message, value: Any) -> float:
    """Return `value` as a float, or raise `ValueError` for `subject` if it is no number or out of range."""
    if not _is_number(value) or not abs(value) <= _MAX_LOGITS:
        raise make_value_error(
            "{} must be a number from {:,} to {:,}, not {!r}", subject, -_MAX_LOGITS, _MAX_LOGITS, value
        )
    return float(value)


def _validate_dna_patterns(name: str, value: Any, example: str) -> tuple[str, ...]:
    """Return the distinct upper-case DNA strings in `value` of the option `name`. Each must be like `example`."""
    patterns = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    hyphen_mask = [letter == "-" for letter in example]
    for pattern in patterns:
        if (
            not isinstance(pattern, str)
            or set(pattern.upper()) - set("ACGT-")
            or [letter == "-" for letter in pattern] != hyphen_mask
        ):
            raise make_value_error(
                "{} holds {!r}; write each like {!r}, in A, C, G and T", Option(name), pattern, example
            )
    if not patterns:
        raise make_value_error("{} is empty; give at least one, such as {!r}", Option(name), example)
    return tuple(dict.fromkeys(pattern.upper() for pattern in patterns))
