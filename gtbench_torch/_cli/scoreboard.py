"""The output of ``score``, ``demo`` and ``report``: each method's results, side by side, as text and in files."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .._engine.levels import LEVEL_KEYS
from .._labels import LabelConfig
from .._ops.backends import choose_backend
from .._page.page import write_page
from .._page.summary import LEVELS_HEADING, Summary
from .._progress import show_progress
from .._report import Report
from .._report.formats import format_text_table
from .._report.score_table import Score, Table, compute_table_scores, table
from ..metrics._evaluate import evaluate
from ..metrics._options import BackendName
from .files import convert_write_errors, get_saved_report_path, write_text
from .options import validate_device_flag
from .terminal import convert_value_errors, format_with_flags, print_lines, print_warnings


class Scoreboard:
    """Collects the reports of several methods, prints them side by side, and writes the files that the flags name.

    The constructor checks the device and the back end. With `few_runs`, as annotations have, "auto" is ``torch``, which
    finishes before a compiled back end has loaded.
    """

    def __init__(self, args: argparse.Namespace, few_runs: bool = False) -> None:
        self._json: Path | None = args.json
        self._html: Path | None = args.html
        self._csv: Path | None = args.csv
        self._save_directory: Path | None = args.save
        self.device = validate_device_flag(args.device)
        self.backend: BackendName = "torch" if few_runs and args.backend == "auto" else args.backend
        self._backends_used: dict[str, None] = {}
        with convert_value_errors(), print_warnings():
            choose_backend(self.backend, self.device.type)
        self._reports: dict[str, Report] = {}
        self._footnotes: dict[str, None] = {}

    def score_arrays(self, name: str, preds: Any, target: Any, config: LabelConfig, **options: Any) -> None:
        """Score the arrays `preds` against `target` with `evaluate`, and store the report under `name`."""
        with print_warnings(name), show_progress(name, "sequences", log_if_not_terminal=True) as progress:
            self._reports[name] = evaluate(
                preds, target, config, device=self.device, backend=self.backend, progress=progress, **options
            )
        self._record_backend()

    def add_report(self, name: str, report: Report) -> None:
        """Store `report` as the result of the method `name`."""
        self._reports[name] = report
        self._record_backend()

    def _record_backend(self) -> None:
        """Record the back end of the last evaluation. Under "auto", it may have fallen back to ``torch``."""
        self._backends_used[choose_backend(self.backend, self.device.type).name] = None

    def add_footnote(self, text: str) -> None:
        """Add the footnote `text` to the tables, unless it is already there."""
        self._footnotes[text] = None

    def publish_results(self) -> None:
        """Write the files, and print the tables and notes."""
        self._write_files()
        print_summary(self._build_summary())
        self._print_backend()

    def publish_table(self, keys: Iterable[str]) -> None:
        """Write the files, and print only the scores `keys` with their intervals."""
        self._write_files()
        print_lines(
            *format_text_table(table(self._reports, keys)._format_rows()).splitlines(),
            "In brackets: 95% intervals.",
            "",
        )
        self._print_backend()

    def _print_backend(self) -> None:
        print_lines(f"Back end: {', then '.join(self._backends_used)} on {self.device}")

    def _write_files(self) -> None:
        """Write the files that the flags name. Call it before printing, which fails if stdout is closed."""
        if self._save_directory is not None:
            self._save_reports(self._save_directory)
        if self._json is not None:
            results = {name: report.to_dict() for name, report in self._reports.items()}
            write_text(self._json, json.dumps(results) + "\n")
        if self._csv is not None:
            write_text(self._csv, self._build_csv_table().to_csv())
        if self._html is not None:
            write_html_file(self._build_summary(), self._html)

    def _save_reports(self, directory: Path) -> None:
        """Save each method's report in `directory`, which is created if it is missing."""
        with convert_write_errors(directory):
            directory.mkdir(exist_ok=True)
        for name, report in self._reports.items():
            path = get_saved_report_path(directory, name)
            with convert_value_errors(), convert_write_errors(path):
                report.save(path)

    def _build_summary(self) -> Summary:
        """Return the summary of the reports. They are never rejected, as they share the target and the flags."""
        return Summary(self._reports, format_with_flags, list(self._footnotes))

    def _build_csv_table(self) -> Table:
        """Return the table of ``--csv``: every scalar, with its interval."""
        rows: dict[str, dict[str, Score]] = {}
        for name, report in self._reports.items():
            rows[name] = dict(zip(report.scalars, compute_table_scores(report, report.scalars), strict=True))
        keys = max((list(row) for row in rows.values()), key=len)  # some may lack those that count background
        return Table({name: [row.get(key, Score(None)) for key in keys] for name, row in rows.items()}, keys)


def write_html_file(summary: Summary, path: Path) -> None:
    """Write the page of `summary` to `path`. Raise a `UserError` if the file cannot be written."""
    with print_warnings(str(path)), convert_write_errors(path):
        write_page(summary, path)


def print_summary(summary: Summary) -> None:
    """Print the levels, the footnotes, the other main scores and the notes of `summary`."""
    keys = [key for key in summary.select_main_keys() if key not in LEVEL_KEYS]
    lines = []
    if levels := summary.format_level_cells():
        rows = ([level, *(" ".join(filter(None, cell)) for cell in cells)] for level, cells in levels.items())
        lines += format_text_table([[LEVELS_HEADING, *summary.reports], *rows]).splitlines()
    if lines := [*lines, *summary.format_footnotes(keys)]:
        print_lines(*lines, "")
    if keys:
        print_lines(*format_text_table(_format_score_rows(summary.reports, keys)).splitlines(), "")
    for note, names in summary.group_methods_by_note().items():
        print_lines(f"Note ({', '.join(names)}): {note}", "")


def _format_score_rows(reports: Mapping[str, Report], keys: list[str]) -> list[list[str]]:
    """Return a header, and a row for each of `keys` with its value and denominator in each of `reports`."""
    rows = [["", *(text for name in reports for text in (name, "of"))]]
    for key in keys:
        rows.append([key, *(text for report in reports.values() for text in report.format_scalar_cells(key))])
    return rows
