"""The ``gtbench`` command. ``arguments`` defines the flags, and each subcommand has a module of its name.

A command checks its flags and paths first, so that invalid ones fail before any slow work.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from . import decode, demo, report, score
from .arguments import build_parser
from .terminal import UserError, print_lines, print_warnings

_COMMANDS = {"demo": demo.run_demo, "score": score.run_score, "report": report.run_report, "decode": decode.run_decode}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    try:
        args = build_parser().parse_args(argv)
        with print_warnings():
            _COMMANDS[args.command](args)
        sys.stdout.flush()
    except UserError as error:
        print_lines(f"gtbench: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. Python flushes stdout again at exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
