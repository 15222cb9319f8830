"""Convert the values of flags to the library's arguments, and validate them."""

from __future__ import annotations

import argparse
import dataclasses
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from .._errors import escape_unprintable
from .._labels import MAX_LABEL, LabelConfig, Preset, Role, Scope, config_from_dict
from ..data._formats import ANNOTATION_SUFFIX
from ..metrics._configure import build_pipeline
from .arguments import DECODER_OPTIONS
from .terminal import ROLES, UserError, convert_value_errors, format_flag


def parse_method_paths(args: argparse.Namespace) -> dict[str, Path]:
    """Return the path of each method by its name, from the values of ``--pred``."""
    return parse_named_paths(args.pred, "--pred")


def parse_named_paths(values: Iterable[str], argument_name: str) -> dict[str, Path]:
    """Parse the ``[NAME=]FILE`` `values` into paths by method name. Errors start with `argument_name`."""
    methods: dict[str, Path] = {}
    for text in values:
        name, equals, file = text.partition("=")
        # Paths such as runs/lr=0.1/preds.npz hold an "=" too.
        if not equals or os.path.exists(text) or (os.sep in name and not os.path.exists(file)):
            name = Path(ANNOTATION_SUFFIX.sub(".gff", text.removesuffix(".gz"))).stem
            file = text
        if not name or not file:
            raise UserError(f"{argument_name}: {text!r} is not FILE or NAME=FILE")
        # A file's name may hold control characters and bytes that are not text, which no font can draw.
        name = escape_unprintable(name)
        if name in methods:
            raise UserError(
                f"{argument_name}: {methods[name]} and {file} are both named {name!r}; rename one with NAME=FILE"
            )
        # The shell leaves a "~" after "NAME=" alone.
        methods[name] = Path(os.path.expanduser(file))
    return methods


def parse_scoring_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments of ``evaluate`` that the flags in `args` set."""
    options = {"ignore_index": args.ignore_index, "class_dim": args.class_dim, "infer_introns": args.infer_introns}
    for name in ("merge_roles", "unit", "truncated", "terminal_tolerance", "stop_codon"):
        if getattr(args, name) is not None:
            options[name] = getattr(args, name)
    if args.no_intron_chain:
        options["intron_chain"] = False
    if args.metrics:
        families = ",".join(args.metrics).upper().replace("-", "_").replace(",", " ").split()
        options["metrics"] = "all" if families == ["ALL"] else families
    return options


def check_scoring_options(config: LabelConfig, options: dict[str, Any]) -> None:
    """Validate `options` against `config` before any file is read. Raise a `UserError` if they are invalid."""
    with convert_value_errors():
        build_pipeline(config, **options)


def check_flags_unset(args: argparse.Namespace, names: Iterable[str], reason: str) -> None:
    """Raise a `UserError`, with `reason` after the flag, for the first of `names` that is set in `args`."""
    for name in names:
        if getattr(args, name) is not None and getattr(args, name) is not False:
            raise UserError(f"{format_flag(name)} {reason}")


def has_annotation_inputs(args: argparse.Namespace) -> bool:
    """Return whether the input files of ``score`` are annotations, and not arrays."""
    if any(ANNOTATION_SUFFIX.search(path.name) for path in (args.target, *parse_method_paths(args).values())):
        return True
    # A pipe has no file suffix, but arrays always require --labels or --preset.
    return args.labels is None and args.preset is None and args.target.suffix[:3] != ".np"


def get_score_paths(args: argparse.Namespace) -> list[Path]:
    """Return the ``.npz`` paths of ``--pred``, which hold scores to decode if the target is an annotation."""
    return [path for path in parse_method_paths(args).values() if path.suffix.lower() == ".npz"]


def parse_decoder_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `Decoder` that the flags in `args` set."""
    options = {name: getattr(args, name) for name in DECODER_OPTIONS if getattr(args, name) is not None}
    return options if args.bias is None else options | {"bias": _parse_bias(args.bias)}


def _parse_bias(pairs: list[str]) -> dict[str, float]:
    """Parse the ``ROLE=LOGITS`` `pairs` of ``--bias``. A role is spelled as in ``label_names`` or ``--labels``."""
    bias = {}
    for pair in pairs:
        name, _, logits = pair.partition("=")
        role = Role(ROLES[name.lower()]).name if name.lower() in ROLES else name.upper()
        if role in bias:
            raise UserError(f"--bias names {name!r} twice")
        try:
            bias[role] = float(logits)
        except ValueError:
            raise UserError(f"--bias: {pair!r} is not ROLE=LOGITS; write, say, background=0.5,cds=-1") from None
    return bias


def parse_rename_flag(args: argparse.Namespace) -> dict[str, str]:
    """Parse ``--rename`` into a mapping from old to new sequence names."""
    pairs = [item.strip().partition("=") for item in (args.rename or "").split(",") if item.strip()]
    if not all(old and new for old, _, new in pairs):
        raise UserError(f"--rename: {args.rename!r} is not OLD=NEW,...; write, say, 1=chr1,2=chr2")
    return {old: new for old, _, new in pairs}


def parse_label_config(args: argparse.Namespace) -> LabelConfig:
    """Return the `LabelConfig` of ``--labels`` or ``--preset``, with any ``--phases`` and ``--marks``."""
    config = parse_labels(args.labels, args.scope) if args.preset is None else _load_preset(args.preset, args.scope)
    for field in ("phases", "marks"):
        if (pairs := getattr(args, field)) is not None:
            if not all(re.fullmatch(r"\d{1,9}=\w{1,20}", pair, re.ASCII) for pair in pairs):
                raise UserError(f"--{field}: write each as ID=VALUE, as in {'4=0' if field == 'phases' else '7=start'}")
            values_by_id: Any = {
                int(i): int(value) if value.isdigit() else value for i, value in (pair.split("=") for pair in pairs)
            }
            with convert_value_errors(f"--{field}"):
                config = dataclasses.replace(config, **{field: values_by_id})
    return config


def _load_preset(name: Preset, scope: Scope | None) -> LabelConfig:
    with convert_value_errors(f"--preset={name}"):
        return LabelConfig.preset(name, scope)


def parse_labels(text: str, scope: Scope | None = None) -> LabelConfig:
    """Parse `text`, the value of ``--labels``. An id or a range with no role belongs to the preceding role.

    >>> config = parse_labels("background=0,intron=1,2,cds=3-5")
    >>> config.intron_label, config.cds_label
    ((1, 2), (3, 4, 5))
    """
    ids: dict[str, list[int]] = {}
    role = None
    for item in filter(None, map(str.strip, text.split(","))):
        name, equals, value = item.rpartition("=")
        if equals:
            role = name.strip().lower().removesuffix("_label")
        if role is None:
            raise UserError(f"--labels: {item!r} is not ROLE=ID; write, say, background=1,exon=2,intron=3")
        if role not in ROLES:
            raise UserError(f"--labels: {role!r} is not a role; choose from {', '.join(ROLES)}")
        ids.setdefault(ROLES[role], []).extend(_parse_id_range(role, value))
    if ROLES["background"] not in ids:
        raise UserError("--labels: give the background's id too, as in background=0")
    with convert_value_errors("--labels"):
        return config_from_dict(ids | {"evaluation_scope": scope} if scope else ids)


def _parse_id_range(role: str, text: str) -> range:
    """Parse `text`, an id or an inclusive range such as ``4-14``. An error names `role`."""
    if match := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", text.strip()):
        first = int(match[1])
        last = int(match[2] or match[1])
        if first <= last <= MAX_LABEL:
            return range(first, last + 1)
    raise UserError(f"--labels: {role} has {text!r}, but needs an id from 0 to {MAX_LABEL:,} or a range such as 4-14")


def validate_device_flag(name: str) -> torch.device:
    """Return the device `name`, after allocating a tensor on it. Raise a `UserError` if that fails."""
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UserError(f"--device: {name!r} is not a device; write, say, cpu, cuda or cuda:1") from error
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on the kind of device
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise UserError(f"--device: {name} cannot be used here ({reason}); pass --device=cpu") from error
    return device
