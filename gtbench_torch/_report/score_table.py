"""The table for a paper: methods as rows, and scores with their intervals."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._engine.confidence_curve import CONFIDENCE_KEYS
from .._engine.ratios import Ratio
from .._errors import escape_unprintable, validate_integer
from .._files import write_atomically
from .._progress import iterate_with_progress
from .._public import public
from .comparability import check_comparable, find_track_conflict
from .formats import format_csv, format_html_table, format_latex_table, format_markdown_table, format_text_table
from .headline import select_headline_keys
from .report import Report

#: The name of the last block, in a table of several data sets.
_MACRO_MEAN = "macro mean"

#: A method, or a data set and a method.
RowName = str | tuple[str, str]


class Score(NamedTuple):
    """A scalar, the ends of its 95% interval, and its denominator. What is undefined or unknown is None."""

    value: float | None
    low: float | None = None
    high: float | None = None
    n: int | None = None


@public()
class Table:
    """Methods as rows and scores as columns, as `table` gives them. Print it, or show it in a notebook.

    Each ``to_`` method returns the text. Given a ``path``, it also writes it there atomically, as UTF-8.
    """

    def __init__(
        self,
        rows: Mapping[str, Sequence[Score]] | Mapping[RowName, Sequence[Score]],
        headings: Sequence[str],
        digits: int = 3,
        remarks: Sequence[str] = (),
    ) -> None:
        self._rows = rows
        self._headings = headings
        self._digits = digits
        self._remarks = remarks

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rows": {name: list(map(tuple, scores)) for name, scores in self._rows.items()}}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored)
        self._rows = {name: [Score(*score) for score in scores] for name, scores in stored["_rows"].items()}

    def __repr__(self) -> str:
        return "\n".join(
            [format_text_table(self._format_rows(), len(self._name_headings)), *map(escape_unprintable, self._remarks)]
        )

    def _repr_html_(self) -> str:
        return format_html_table(self._format_rows(), footnotes=self._remarks, name_count=len(self._name_headings))

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return unrounded CSV.

        Each score has four columns: ``gene_f1``, ``gene_f1_low``, ``gene_f1_high``, ``gene_f1_n``.
        """
        header = [
            *self._name_headings,
            *(heading + part for heading in self._headings for part in ("", "_low", "_high", "_n")),
        ]
        body = (
            [*_split_row_name(name), *(part for score in scores for part in score)]
            for name, scores in self._rows.items()
        )
        return _write_if_requested(format_csv([header, *body]), path)

    def to_latex(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return a ``tabular``, which needs the package booktabs."""
        return _write_if_requested(format_latex_table(self._format_rows(), len(self._name_headings)), path)

    def to_markdown(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return a pipe table, as on GitHub."""
        return _write_if_requested(format_markdown_table(self._format_rows(), len(self._name_headings)), path)

    @property
    def _name_headings(self) -> list[str]:
        return ["data_set", "method"] if any(isinstance(name, tuple) for name in self._rows) else ["method"]

    def _format_rows(self) -> list[list[str]]:
        """Return the header and the body as rows of text."""
        body = ([*_split_row_name(name), *map(self._format_score, scores)] for name, scores in self._rows.items())
        return [[*self._name_headings, *self._headings], *body]

    def _format_score(self, score: Score) -> str:
        value, low, high = ("n/a" if part is None else f"{part:z.{self._digits}f}" for part in score[:3])
        return value if score.low is None else f"{value} [{low}, {high}]"


def table(
    reports: Mapping[str, Report] | Mapping[str, Mapping[str, Report]],
    keys: str | Iterable[str] | Mapping[str, str] | None = None,
    *,
    digits: int = 3,
) -> Table:
    """Return a row for each method, with each score and its 95% interval. An undefined score is "n/a".

    It rejects reports whose scores are not comparable, as with different scopes, references, sequences or tolerances.

    Args:
        reports: by the method's name. One that was made without ``details=True`` has no intervals. A dict of such
            dicts, by data set, gives a block for each data set, and one with each method's macro mean over them all.
        keys: those of ``Report.scalars``, or a mapping from them to headings. By default, the main ones that all the
            reports have, and to which their labels give the same meaning.
        digits: the decimals shown. CSV is not rounded.

    >>> from gtbench_torch import LabelConfig, evaluate
    >>> config, target = LabelConfig(background_label=0, exon_label=1, intron_label=2), [[0, 1, 0]] * 40
    >>> reports = {"half": evaluate([[0, 1, 0], [0, 0, 0]] * 20, target, config)}
    >>> print(table(reports, {"gene_recall": "Genes found"}, digits=2).to_markdown())
    | method | Genes found |
    | :-- | --: |
    | half | 0.50 [0.35, 0.65] |
    """
    blocks = _validate_blocks(reports)
    reports_by_row = {
        method if data_set is None else (data_set, method): report
        for data_set, block in blocks.items()
        for method, report in block.items()
    }
    headings = _resolve_headings(reports_by_row, keys)
    if not 0 <= (digits := validate_integer("digits", digits)) <= 17:
        raise ValueError(f"digits must be from 0 to 17, not {digits}")
    pairs = [pair for data_set, block in blocks.items() for pair in list_report_pairs(block, data_set)]
    conflicts = [key for key in headings if keys is None and any(find_track_conflict(a, b, key) for a, b, _ in pairs)]
    headings = {key: heading for key, heading in headings.items() if key not in conflicts} or headings
    for a, b, names in pairs:
        check_comparable(a, b, headings, names)

    rows: dict[RowName, list[Score]] = {
        name: compute_table_scores(report, headings)
        for name, report in iterate_with_progress(reports_by_row.items(), "computing intervals", "reports")
    }
    footnotes = _build_footnotes(reports_by_row, rows)
    if conflicts:
        footnotes.append(
            f"Left out, as the reports' label tracks give them different meanings: {', '.join(conflicts)}."
        )
    if None not in blocks:
        for method in dict.fromkeys(method for block in blocks.values() for method in block):
            if missing := [str(data_set) for data_set, block in blocks.items() if method not in block]:
                footnotes.append(f"{method} has no macro mean, as it has no report for {', '.join(missing)}.")
                rows[_MACRO_MEAN, method] = [Score(None)] * len(headings)
            else:
                rows[_MACRO_MEAN, method] = _compute_macro_means([block[method] for block in blocks.values()], headings)
    return Table(rows, list(headings.values()), digits, footnotes)


def compute_table_scores(report: Report, keys: Collection[str]) -> list[Score]:
    """Return the value, the 95% interval and the denominator of each of `keys` in `report`."""
    ratios = dict.fromkeys(keys, Ratio(0, 0)) | report.ratios
    bounds = report.compute_confidence_intervals(keys)
    scores = []
    for key in keys:
        value = ratios[key].value(math.nan)  # not `zero_division`, which is no measurement
        n = int(ratios[key].n)
        low, high = bounds.get(key, (None, None))
        scores.append(Score(None, n=n) if math.isnan(value) else Score(value, low, high, n))
    return scores


def _compute_macro_means(reports: Sequence[Report], keys: Collection[str]) -> list[Score]:
    """Return the unweighted mean of each of `keys` over `reports`. It is undefined if any of its terms is."""
    samples_by_report = [{} if report.records is None else report.compute_bootstrap_samples(keys) for report in reports]
    means = []
    for key, scores in zip(
        keys, zip(*(compute_table_scores(report, keys) for report in reports), strict=True), strict=True
    ):
        values, lows, highs = np.array([score[:3] for score in scores], dtype=np.float64).T
        if math.isnan(mean := float(values.mean())):
            means.append(Score(None))
        elif np.isnan(lows).any():
            means.append(Score(mean, n=len(reports)))
        else:
            # All reports are resampled with one seed. A permutation for each makes the data sets independent.
            samples = np.array(
                [np.random.default_rng(seed).permutation(row[key]) for seed, row in enumerate(samples_by_report)]
            )
            low, high = np.nanquantile(samples.mean(0), [0.025, 0.975]).tolist()
            # A rate of 0 or 1 has no bootstrap variance, so its Wilson interval is added by Newcombe's method.
            is_constant = np.nanmin(samples, 1) == np.nanmax(samples, 1)
            lower_margin, upper_margin = (
                math.hypot(*(bounds - values)[is_constant]) / len(reports) for bounds in (lows, highs)
            )
            low = mean - math.hypot(mean - low, lower_margin) if lower_margin else low
            high = mean + math.hypot(high - mean, upper_margin) if upper_margin else high
            means.append(Score(mean, low, high, len(reports)))
    return means


def list_report_pairs(block: dict[str, Report], data_set: str | None) -> list[tuple[Report, Report, tuple[str, str]]]:
    """Return each report of `block` with the one that allows the strictest check, and the names of both."""
    methods = list(block)
    anchor = max(
        methods,
        key=lambda name: (
            block[name].records is not None,
            block[name].reference is not None,
            block[name].unknown_length_sequence is None,
        ),
    )
    suffix = "" if data_set is None else f" of {data_set!r}"
    pairs = (sorted((anchor, method), key=methods.index) for method in methods if method != anchor)
    return [(block[a], block[b], (f"{a!r}{suffix}", f"{b!r}{suffix}")) for a, b in pairs]


def _split_row_name(name: RowName) -> tuple[str, ...]:
    return name if isinstance(name, tuple) else (name,)


def _validate_blocks(reports: Mapping[str, Any]) -> dict[str | None, dict[str, Report]]:
    """Return `reports` by data set and method. Reports that are not nested have the data set None."""
    is_nested = isinstance(reports, Mapping) and any(
        isinstance(block, Mapping) and any(isinstance(report, Report) for report in block.values())
        for block in reports.values()
    )
    if not is_nested:
        return {None: validate_reports(reports)}
    blocks: dict[str | None, dict[str, Report]] = {}
    for data_set, block in reports.items():
        if not isinstance(block, Mapping) or not block:
            raise ValueError(f"the data set {data_set!r} must be a dict with a Report for each method, as others are")
        if str(data_set) in (*blocks, _MACRO_MEAN):
            raise ValueError(f"the data set {data_set!r} would be shown like another block; rename it")
        blocks[str(data_set)] = validate_reports(block)
    return blocks


def validate_reports(reports: Mapping[str, Report]) -> dict[str, Report]:
    """Validate that `reports` maps distinct method names to reports, and return it with the names as strings."""
    if not isinstance(reports, Mapping) or not reports:
        raise ValueError("reports must be a dict with a Report for each method, as in {'mine': report}")
    for name, report in reports.items():
        if not isinstance(report, Report):
            raise ValueError(
                f"{name!r} is a {type(report).__name__}, and not a Report; call the metric's report(), "
                "or for an annotation evaluate(annotation, reference)"
            )
    reports_by_method = {str(name): report for name, report in reports.items()}
    if len(reports_by_method) < len(reports):
        raise ValueError(f"two of the methods {list(reports)} would be shown alike; rename one")
    return reports_by_method


def _resolve_headings(
    reports: dict[RowName, Report], keys: str | Iterable[str] | Mapping[str, str] | None
) -> dict[str, str]:
    """Return the column heading for each of `keys`, which all `reports` must have. None selects the main keys."""
    if keys is None:
        shared_keys = set.intersection(*(set(report.ratios) for report in reports.values()))
        keys = select_headline_keys([report.layout for report in reports.values()], shared_keys)
    selected_keys = [keys] if isinstance(keys, str) else list(keys)
    if not selected_keys:
        raise ValueError("the table has no column; give keys that all the reports have in their scalars")
    for name, report in reports.items():
        for key in selected_keys:
            if key in CONFIDENCE_KEYS and any(key in other.ratios for other in reports.values()):
                continue  # a baseline has no confidences, and gets "n/a"
            if not isinstance(key, str) or key not in report.ratios:
                raise ValueError(f"the report of {name!r} has no {key!r}; choose from {', '.join(report.ratios)}")
    return {key: str(keys[key]) if isinstance(keys, Mapping) else key for key in selected_keys}


def _build_footnotes(reports: dict[RowName, Report], rows: dict[RowName, list[Score]]) -> list[str]:
    """Return footnotes on the intervals in `rows` and the notes of `reports`. The exported formats omit them."""
    footnotes = []
    if any(score.low is not None for scores in rows.values() for score in scores):
        footnotes.append("In brackets: 95% bootstrap intervals, or Wilson's for a rate of 0 or 1.")
    labels = {name: " on ".join(reversed(_split_row_name(name))) for name in reports}
    for name, report in reports.items():
        if report.records is None:
            footnotes.append(f"{labels[name]} has no intervals, as its metric was made without details=True.")
        elif any(score.value is not None and score.low is None for score in rows[name]):
            footnotes.append(f"{labels[name]} has too few sequences to resample for some intervals.")
    if labels_with_notes := [labels[name] for name, report in reports.items() if report.notes]:
        footnotes.append(f"Read report.notes before you cite {', '.join(labels_with_notes)}.")
    return footnotes


def _write_if_requested(text: str, path: str | os.PathLike[str] | None) -> str:
    """Write `text` atomically to `path` unless that is None, and return `text`."""
    if path is not None:
        write_atomically(Path(path), text.encode())
    return text
