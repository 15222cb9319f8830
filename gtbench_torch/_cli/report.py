"""``gtbench report``: the tables and the page of ``score``, from saved reports."""

from __future__ import annotations

import argparse
from pathlib import Path

from .._page.summary import Summary, check_comparability
from .._report import Report
from .files import check_inputs, check_outputs, convert_read_errors
from .options import parse_named_paths
from .scoreboard import print_summary, write_html_file
from .terminal import convert_value_errors, format_with_flags, print_warnings


def run_report(args: argparse.Namespace) -> None:
    """Load the saved reports, write any ``--html``, and print the tables and notes."""
    paths = parse_named_paths(args.reports, "report")
    check_inputs(paths.values())
    check_outputs({"--html": args.html}, paths.values())
    reports = {name: _load_report(path) for name, path in paths.items()}
    with convert_value_errors():
        check_comparability(reports)
    summary = Summary(reports, format_with_flags)
    if args.html is not None:
        write_html_file(summary, args.html)
    print_summary(summary)


def _load_report(path: Path) -> Report:
    with convert_value_errors(), convert_read_errors(path), print_warnings(str(path)):
        return Report.load(path)
