"""``gtbench score``. Files of arrays are scored here, and annotations in ``score_annotations``."""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
from pathlib import Path
from typing import Any

from .._errors import extract_message
from .arguments import DECODING_FLAGS
from .files import Archive, check_inputs, check_result_files, open_arrays
from .options import (
    check_flags_unset,
    check_scoring_options,
    has_annotation_inputs,
    parse_label_config,
    parse_method_paths,
    parse_scoring_options,
)
from .score_annotations import score_annotations
from .scoreboard import Scoreboard
from .terminal import UserError, format_with_flags


def run_score(args: argparse.Namespace) -> None:
    """Run ``gtbench score`` on annotations or on arrays, according to the input files."""
    (score_annotations if has_annotation_inputs(args) else _score_arrays)(args)


def _score_arrays(args: argparse.Namespace) -> None:
    """Score each ``.npy`` or ``.npz`` file of ``--pred`` against ``--target``, and output the results."""
    methods = parse_method_paths(args)
    options = parse_scoring_options(args)
    files = [args.target, *methods.values()]
    check_flags_unset(args, ("sequences", "regions", "genome", *DECODING_FLAGS), "needs an annotation as the --target")
    if args.labels is None and args.preset is None:
        raise UserError("arrays need --labels or --preset, to say what their ids mean")
    if args.rename:
        raise UserError("--rename is for annotation files; arrays are paired by key")
    config = parse_label_config(args)
    check_scoring_options(config, options)
    check_inputs(files)
    check_result_files(args, methods, files)

    with contextlib.ExitStack() as stack:
        # Every file is opened first, so that an invalid one fails before any scoring.
        arrays = {path: stack.enter_context(open_arrays(path)) for path in files}
        for path in methods.values():
            if isinstance(arrays[path], Archive) != isinstance(arrays[args.target], Archive):
                raise UserError(f"{path}: cannot be paired with {args.target}; give .npz files only, or .npy only")

        options["reverse"] = _parse_reverse_flag(args.reverse, arrays[args.target], args.target)
        scoreboard = Scoreboard(args)
        for name, path in methods.items():
            try:
                scoreboard.score_arrays(name, arrays[path], arrays[args.target], config, **options)
            except ValueError as error:
                raise _make_file_error(error, preds=path, target=args.target) from error
    scoreboard.publish_results()


def _parse_reverse_flag(pattern: str | None, target: Any, path: Path) -> bool | list[bool]:
    """Return the ``reverse`` argument of `evaluate`: which keys of `target` match `pattern`, or one bool for all."""
    if pattern in (None, "*"):
        return pattern is not None
    flags = [fnmatch.fnmatchcase(key, str(pattern)) for key in target] if isinstance(target, Archive) else []
    if not any(flags):
        raise UserError(f"--reverse: no key of {path} matches {pattern!r}")
    return flags


def _make_file_error(error: ValueError, **files: Path) -> UserError:
    """Convert `error` to a `UserError`, prefixed with those of `files` whose argument name it mentions."""
    option_names = {option.name for option in extract_message(error).options}
    invalid_paths = [str(path) for argument, path in files.items() if argument in option_names]
    message = format_with_flags(error)
    return UserError(f"{' and '.join(invalid_paths)}: {message}" if invalid_paths else message)
